"""Second-order pooling over Gaussian windows around every cell of a grid."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from napari_o2p.kernels import parallel
from napari_o2p.kernels.compiling import kernel
from napari_o2p.kernels.interpolation import interpolate_grid
from napari_o2p.kernels.separable import apply_taps, make_gaussian_taps, make_linear_taps
from napari_o2p.kernels.simd import add_products, multiply_matrices
from napari_o2p.pooling.matrix_log import log_triangles
from napari_o2p.pooling.normalise import combine_blocks
from napari_o2p.validation import check_value

POOLED_FEATURE_COUNT = 15
WINDOW_STRIDES = (1, 2, 2)  # the factor by which each window's grid subsamples the previous one
MAX_SIGMA = 4  # cells
COMPONENT_GAIN = 0.7  # sets the principal components' magnitude relative to the constant feature


@dataclass(frozen=True)
class WindowSettings:
    """Each window blurs the previous one by one of the `sigmas`, in units of its cells.

    `ridge` is added to the eigenvalues before their logarithm, and `power` is applied after it.
    """

    sigmas: tuple[float, ...] = (0.4, 1.2, 2.5)
    ridge: float = 0.1
    power: float = 1.0

    def __post_init__(self) -> None:
        count = len(WINDOW_STRIDES)
        is_valid = len(self.sigmas) == count and all(
            0 < sigma <= MAX_SIGMA for sigma in self.sigmas
        )
        check_value(is_valid, "windows.sigmas", self.sigmas, f"{count} values in (0, {MAX_SIGMA}]")
        check_value(0 < self.ridge <= 1, "windows.ridge", self.ridge, "a value in (0, 1]")
        check_value(0 < self.power <= 1, "windows.power", self.power, "a value in (0, 1]")


def get_cell_shape(aspect: Sequence[float]) -> tuple[int, ...]:
    """Return a nearly isotropic cell shape in pixels, whose sides are powers of two."""
    side = 8 if len(aspect) == 2 else 4
    return tuple(2 ** max(round(np.log2(side / size)), 0) for size in aspect)


def get_window_count(ndim: int) -> int:
    """Return the number of windows. Volumes omit the widest, whose halo would exceed a tile."""
    return len(WINDOW_STRIDES) if ndim == 2 else len(WINDOW_STRIDES) - 1


def fit_projection(samples: np.ndarray) -> np.ndarray:
    """Fit the map from ``[samples, 1]`` to the leading principal components and 1."""
    mean, std = samples.mean(axis=0, dtype=float), samples.std(axis=0, dtype=float) + 5e-3
    standardised = (samples - mean) / std
    vectors = np.linalg.eigh(standardised.T @ standardised)[1][:, : -POOLED_FEATURE_COUNT - 1 : -1]
    scaled = COMPONENT_GAIN * vectors / std[:, None]
    projection = np.block([[scaled, np.zeros((len(mean), 1))], [-mean @ scaled, 1]])
    return projection.astype(np.float32, "C")


@dataclass(frozen=True)
class WindowDescriptors:
    """Log descriptors on successively coarser grids: a (*cells, triangle) array per window."""

    grids: list[np.ndarray]
    cell_shape: tuple[int, ...]

    @classmethod
    def from_features(
        cls,
        features: np.ndarray,
        projection: np.ndarray,
        aspect: Sequence[float],
        settings: WindowSettings,
    ) -> WindowDescriptors:
        cell_shape = get_cell_shape(aspect)
        cell_spacing = np.multiply(cell_shape, aspect) / max(cell_shape)
        moments, grids = compute_cell_moments(features, projection, cell_shape), []
        for sigma, step in zip(
            settings.sigmas, WINDOW_STRIDES[: get_window_count(len(cell_shape))], strict=False
        ):
            for axis, length in enumerate(moments.shape[:-1]):
                moments = apply_taps(
                    moments, axis, make_gaussian_taps(length, sigma / cell_spacing[axis], step)
                )
            logs = log_triangles(moments.reshape(-1, moments.shape[-1]), settings.ridge)
            grids.append(combine_blocks([logs], settings.power).reshape(moments.shape))
        return cls(grids, cell_shape)

    def interpolate_at_points(self, points: np.ndarray) -> np.ndarray:
        """Interpolate the descriptors of all windows at (points, ndim) pixel positions."""
        parts, side = [], np.array(self.cell_shape)
        for grid, step in zip(self.grids, WINDOW_STRIDES, strict=False):
            side = side * step
            parts.append(interpolate_grid(grid, (points + 0.5) / side))
        return np.hstack(parts)

    def compute_scores(
        self, weights: np.ndarray, bias: np.ndarray, shape: Sequence[int]
    ) -> np.ndarray:
        """Return ``interpolate_at_points(pixel) @ weights + bias`` as (outputs, *shape).

        Both steps are linear, so the coarse grids are scored first, and only scores are
        interpolated.
        """
        total: Any = bias.reshape(-1, *[1] * len(shape))
        for n, grid_weights in reversed(list(enumerate(np.split(weights, len(self.grids))))):
            grid = self.grids[n]
            total = total + (grid_weights.T @ grid.reshape(-1, len(grid_weights)).T).reshape(
                -1, *grid.shape[:-1]
            )
            finer_shape = self.grids[n - 1].shape[:-1] if n else shape
            steps = [WINDOW_STRIDES[n]] * len(shape) if n else self.cell_shape
            for axis in reversed(range(len(shape))):
                taps = make_linear_taps(
                    total.shape[axis + 1], 1 / steps[axis], slice(0, finer_shape[axis])
                )
                total = apply_taps(total, axis + 1, taps)
        return total


def compute_cell_moments(
    features: np.ndarray, projection: np.ndarray, cell_shape: Sequence[int]
) -> np.ndarray:
    """Return each cell's mean outer product of ``[features, 1] @ projection``.

    The result has shape (*cells, triangle). Filter responses are smooth, so only every second pixel
    is sampled along the sides of a cell that are 4 pixels or longer.
    """
    shape, size = features.shape[1:], projection.shape[1]
    strides = [2 if side > 3 else 1 for side in cell_shape]
    offsets = np.indices(cell_shape)[:, *(slice(0, None, stride) for stride in strides)].reshape(
        len(cell_shape), -1
    )
    offsets[-1] += offsets[-2] // 2 % strides[-1]  # stagger alternate rows
    pixel_indices: Any = 0
    for length, side, axis_offsets in zip(shape, cell_shape, offsets, strict=True):
        coordinates = np.minimum(np.arange(0, length, side)[:, None] + axis_offsets, length - 1)
        pixel_indices = (
            np.expand_dims(np.multiply(pixel_indices, length), -2) + coordinates
            if np.ndim(pixel_indices)
            else coordinates
        )
    grid_shape, pixel_indices = (
        pixel_indices.shape[:-1],
        pixel_indices.reshape(-1, offsets.shape[1]).view(np.uintp),
    )
    out = np.zeros((len(pixel_indices), size * (size + 1) // 2), np.float32)
    weights = np.pad(projection, ((0, 0), (0, -size % 16))) / np.float32(
        np.sqrt(pixel_indices.shape[1])
    )
    flat = features.reshape(len(features), -1)
    parallel.run_in_chunks(_pool_cells, len(out), flat, pixel_indices, weights, size, out, grain=64)
    return out.reshape(*grid_shape, -1)


@kernel
def _pool_cells(
    features: np.ndarray,
    pixel_indices: np.ndarray,
    projection: np.ndarray,
    size: int,
    out: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Add the upper triangle of ``x.T @ x`` to `out`, for the cells `start` to `stop`.

    x is ``[*features[:, pixel_indices[cell]], 1].T @ projection``.
    """
    sample_count, side = pixel_indices.shape[1], projection.shape[1]
    gathered = np.ones((len(projection), 8 * sample_count), np.float32)
    samples, product = (
        np.empty((8 * sample_count, side), np.float32),
        np.empty((side, side), np.float32),
    )
    for first in range(start, stop, 8):  # neighbouring cells share cache lines
        count = min(8, stop - first)
        for k in range(len(features)):
            for cell in range(count):
                for n in range(sample_count):
                    gathered[k, np.uintp(cell * sample_count + n)] = features[
                        k, pixel_indices[first + cell, n]
                    ]
        multiply_matrices(gathered, np.bool_(True), projection, samples)
        for cell in range(count):
            add_products(
                samples[cell * sample_count : (cell + 1) * sample_count],
                size,
                product,
                out[first + cell],
            )
