"""A bank of per-pixel filters for any number of channels, in 2D and 3D.

The outputs are, in this order:

- at each of `SIGMAS`: the smoothed mean of the channels ("smooth"), its gradient magnitude
  ("slope"), and the mean ("curvature"), standard deviation ("anisotropy") and, in a volume,
  skewness of its Hessian's eigenvalues;
- at each of `TEXTURE_SIGMAS`: local means of slope, curvature and anisotropy, and the coherence of
  the gradient's orientation;
- the two components of the local orientation, the only outputs that change under rotation;
- if there are several channels: each minus their mean at up to three scales ("tint"), and each
  one's high-frequency amplitude ("grain").
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from napari_o2p.features.feature import Crop, Feature, FilterResponses
from napari_o2p.kernels import parallel
from napari_o2p.kernels.compiling import kernel
from napari_o2p.kernels.separable import gaussian_blur
from napari_o2p.kernels.simd import LANES, absolute, copy_floats, load, splat, square_root, store
from napari_o2p.regions import as_volume
from napari_o2p.validation import check_range

SIGMAS = (0.7, 1.5, 3.0, 6.0)
TEXTURE_SIGMAS = (3.0, 6.0)
SMALL_IMAGE_PIXELS = 300_000
DIRECTIONS = ("direction cos", "direction sin")


@dataclass(frozen=True)
class FilterBank(Feature):
    """The features of the pixel classifier, and of the descriptors "filters" and "zones"."""

    name = "filters"

    scales: int = len(SIGMAS)  # how many of `SIGMAS` are used
    textures: bool = True  # whether to add the local averages and the direction

    def __post_init__(self) -> None:
        check_range("filters.scales", self.scales, len(TEXTURE_SIGMAS), len(SIGMAS))

    @property
    def halo(self) -> int:
        return 7 * self.scales

    def get_output_names(self, channels: int, ndim: int) -> tuple[str, ...]:
        local_names = ["smooth", "slope", "curvature", "anisotropy"]
        if ndim == 3:
            local_names.append("skew")
        names = [f"{name} {sigma:g}" for sigma in SIGMAS[: self.scales] for name in local_names]
        if self.textures:
            texture_names = ("mean slope", "mean curvature", "mean anisotropy", "coherence")
            names += [f"{name} {sigma:g}" for sigma in TEXTURE_SIGMAS for name in texture_names]
            names += DIRECTIONS
        if channels > 1:
            sigmas = _get_channel_sigmas(channels)
            names += [f"tint {n} {sigma:g}" for sigma in sigmas for n in range(channels)]
            names += [f"grain {n}" for n in range(channels)]
        return tuple(names)

    def __call__(
        self,
        pixels: np.ndarray,
        aspect: Sequence[float] | None = None,
        out: np.ndarray | None = None,
    ) -> FilterResponses:
        """Filter (channels, *shape) pixels of relative size `aspect`."""
        names = self.get_output_names(len(pixels), pixels.ndim - 1)
        out = np.empty((len(names), *pixels.shape[1:]), np.float32) if out is None else out
        spacing = np.array(aspect or [1.0] * (pixels.ndim - 1))
        grey = pixels[0] if len(pixels) == 1 else pixels.mean(axis=0)
        tasks: list[Callable[[], None]] = [lambda: _filter_grey(grey, spacing, self, names, out)]
        if len(pixels) > 1:
            tasks.append(
                lambda: _filter_tints(pixels, grey, spacing, out[names.index("tint 0 0.7") :])
            )
        # In a small image, one thread for each task is faster than all threads on each blur.
        parallel.map_in_threads(
            lambda task: task(), tasks, max_concurrency=2 if grey.size < SMALL_IMAGE_PIXELS else 1
        )
        return FilterResponses(names, out)

    def compute_at_points(self, crop: Crop, points: np.ndarray, out: np.ndarray) -> np.ndarray:
        values = self(crop.pixels, crop.aspect).values
        flat = np.ravel_multi_index(tuple(points.T), values.shape[1:])
        return values.reshape(len(values), -1).take(flat, axis=1).T


def _get_channel_sigmas(channels: int) -> tuple[float, ...]:
    return (0.7, 1.5, 6.0) if channels <= 4 else (0.7, 3.0)


def _filter_grey(
    grey: np.ndarray, spacing: np.ndarray, bank: FilterBank, names: Sequence[str], out: np.ndarray
) -> None:
    """Write all outputs but the tints and grains to `out`. Each scale blurs the previous one."""
    shape, ndim = grey.shape, grey.ndim
    volumes = out.reshape(len(out), *as_volume(out[0]).shape)
    directions = np.empty((2, *volumes.shape[1:]), np.float32)
    smooth = grey
    for scale, (sigma, previous_sigma) in enumerate(
        zip(SIGMAS[: bank.scales], (0, *SIGMAS), strict=False)
    ):
        index = names.index(f"smooth {sigma:g}")
        smooth = gaussian_blur(smooth, np.sqrt(sigma**2 - previous_sigma**2) / spacing, out[index])
        gains = (sigma / np.append(np.inf, spacing)[-3:]).astype(np.float32)
        local_shape = volumes[index + 1 : index + ndim + 2]
        row_count = smooth.size // shape[-1]
        parallel.run_in_chunks(
            _compute_local_shape,
            row_count,
            volumes[index],
            gains,
            local_shape,
            directions,
            grain=128,
        )
        if bank.textures and scale < len(TEXTURE_SIGMAS):
            direction_index = names.index(DIRECTIONS[0])
            sigmas = TEXTURE_SIGMAS[scale] / spacing
            texture_index = names.index(f"mean slope {TEXTURE_SIGMAS[scale]:g}")
            gaussian_blur(
                out[index + 1 : index + 4], sigmas, out[texture_index : texture_index + 3]
            )
            destination = out[direction_index : direction_index + 2] if scale == 0 else None
            mean_direction = gaussian_blur(directions.reshape(2, *shape), sigmas, destination)
            np.sqrt(
                np.einsum("i...,i...", mean_direction, mean_direction), out=out[texture_index + 3]
            )


def _filter_tints(
    pixels: np.ndarray, grey: np.ndarray, spacing: np.ndarray, out: np.ndarray
) -> None:
    tints = pixels - grey
    *tint_outputs, grain_output = np.split(out, len(out) // len(pixels))
    for sigma, tint_output in zip(_get_channel_sigmas(len(pixels)), tint_outputs, strict=True):
        gaussian_blur(tints, sigma / spacing, tint_output)
    grain = gaussian_blur(pixels, 1.5 / spacing)
    grain -= pixels
    gaussian_blur(np.sqrt(np.abs(grain, out=grain), out=grain), 3 / spacing, grain_output)


@kernel
def _compute_local_shape(
    smooth: np.ndarray,
    gains: np.ndarray,
    out: np.ndarray,
    directions: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Compute the gradient magnitude, Hessian invariants and doubled in-plane gradient angle.

    For the gradient g, the Hessian's mean eigenvalue m and its traceless part D, `out` gets
    sqrt|g|, m / sqrt|m|, sqrt(|D| / sqrt 2) and, in 3D, a scaled det(D). Each grows as the square
    root of the contrast, which compresses their long tails. `gains` scales the differences along
    (z, y, x).
    """
    depth, height, width = smooth.shape
    is_volume = len(out) == 4
    gz, gy, gx = splat(gains[0]), splat(gains[1]), splat(gains[2])
    zero, epsilon, quarter, half = splat(0), splat(1e-4), splat(0.25), splat(0.5)
    # `rows` buffers the 3 x 3 padded rows around the current one, then a row of each output.
    x_stride, y_stride = np.intp(1), width + 2 + LANES
    z_stride, output_offset = 3 * y_stride, 9 * y_stride
    rows = np.zeros(15 * y_stride, np.float32)
    for line in range(start, stop):
        z, y = divmod(line, height)
        for k in range(0 if is_volume else 3, 9 if is_volume else 6):
            neighbour = (
                min(max(z + k // 3 - 1, 0), depth - 1),
                min(max(y + k % 3 - 1, 0), height - 1),
            )
            offset = k * y_stride + 1
            copy_floats(smooth, (neighbour[0] * height + neighbour[1]) * width, rows, offset, width)
            rows[offset - 1], rows[offset + width] = rows[offset], rows[offset + width - 1]
        for x in range(0, width, LANES):
            offset = 4 * y_stride + 1 + x
            dx, xx = _compute_derivatives(rows, offset, x_stride, gx)
            dy, yy = _compute_derivatives(rows, offset, y_stride, gy)
            xy = _compute_mixed_derivative(rows, offset, x_stride, y_stride) * gx * gy * quarter
            dz = zz = xz = yz = zero
            if is_volume:
                dz, zz = _compute_derivatives(rows, offset, z_stride, gz)
                xz = _compute_mixed_derivative(rows, offset, x_stride, z_stride) * gx * gz * quarter
                yz = _compute_mixed_derivative(rows, offset, y_stride, z_stride) * gy * gz * quarter
            mean = (xx + yy + zz) * splat(1 / (len(out) - 1))
            xx, yy, zz = xx - mean, yy - mean, zz - mean if is_volume else zero
            squared_norm = (xx * xx + yy * yy + zz * zz) * half + xy * xy + xz * xz + yz * yz
            slope = square_root(square_root(dx * dx + dy * dy + dz * dz) + epsilon)
            anisotropy = square_root(square_root(squared_norm) + epsilon)
            gain = splat(1) / (slope * slope * slope)
            offset = output_offset + x
            store(rows, offset, (dx * dx - dy * dy) * gain)
            store(rows, offset + y_stride, (dx + dx) * dy * gain)
            store(rows, offset + 2 * y_stride, slope)
            store(rows, offset + 3 * y_stride, mean / square_root(absolute(mean) + epsilon))
            store(rows, offset + 4 * y_stride, anisotropy)
            if is_volume:
                det = xx * (yy * zz - yz * yz) - xy * (xy * zz - yz * xz) + xz * (xy * yz - yy * xz)
                store(
                    rows,
                    offset + 5 * y_stride,
                    det / ((squared_norm + epsilon * epsilon) * anisotropy),
                )
        for k in range(2):
            copy_floats(
                rows,
                output_offset + k * y_stride,
                directions,
                k * smooth.size + line * width,
                width,
            )
        for k in range(len(out)):
            copy_floats(
                rows, output_offset + (2 + k) * y_stride, out, k * smooth.size + line * width, width
            )


@kernel
def _compute_derivatives(rows: np.ndarray, offset: int, stride: int, gain: Any) -> tuple[Any, Any]:
    """Return the first and second central differences along `stride`, scaled by `gain`."""
    before, centre, after = (
        load(rows, offset - stride),
        load(rows, offset),
        load(rows, offset + stride),
    )
    return (after - before) * gain * splat(0.5), (after + before - (centre + centre)) * gain * gain


@kernel
def _compute_mixed_derivative(rows: np.ndarray, offset: int, stride: int, other_stride: int) -> Any:
    """Return four times the mixed second difference."""
    forward = load(rows, offset + other_stride + stride) - load(
        rows, offset + other_stride - stride
    )
    return (
        forward
        - load(rows, offset - other_stride + stride)
        + load(rows, offset - other_stride - stride)
    )
