"""Dense SIFT: 4 x 4 x 8 histograms of gradients with a flat window."""

from dataclasses import dataclass, field
from math import gcd

import numpy as np

from napari_o2p.features.feature import Crop, Feature
from napari_o2p.images.tiles import compute_bounds
from napari_o2p.kernels import parallel
from napari_o2p.kernels.compiling import kernel
from napari_o2p.kernels.separable import gaussian_blur
from napari_o2p.kernels.simd import absolute, load, maximum, minimum, splat, store, sum_lanes

DESCRIPTOR_LENGTH = 128
CLIP_THRESHOLD = 0.2  # Lowe's limit on each value of the unit descriptor
MASK_PADDING = 4  # pixels of black around a masked region
MASK_FLOOR = 0.4  # the intensity of black inside the mask, so that its outline always has contrast
DESCRIPTOR_NORM = 2.0  # sets the descriptor's weight against the enrichment and the ridge


@dataclass(frozen=True)
class Sift(Feature):
    name = "sift"
    sizes = (2, 4, 6, 8)

    def get_output_names(self, channels: int, ndim: int) -> tuple[str, ...]:
        return tuple(f"bin {n // 8} direction {n % 8}" for n in range(DESCRIPTOR_LENGTH))

    def compute_at_points(self, crop: Crop, points: np.ndarray, out: np.ndarray) -> None:
        orientation_maps = compute_orientation_maps(crop.pixels.mean(axis=0))
        for size_index, size in enumerate(self.sizes):
            compute_sift(orientation_maps, points, self.stride, size, out, size_index)


@dataclass(frozen=True, eq=False)
class MaskedSift(Sift):
    """SIFT of one region on black, which captures its outline. The image is its bounding box."""

    name = "masked sift"
    sizes = (1, 3, 5, 7)

    mask: np.ndarray = field(kw_only=True)

    @property
    def halo(self) -> int:
        return max(self.mask.shape)

    def compute_at_points(self, crop: Crop, points: np.ndarray, out: np.ndarray) -> None:
        grey = MASK_FLOOR + (1 - MASK_FLOOR) * crop.pixels.mean(axis=0)
        masked = np.pad(grey * self.mask, MASK_PADDING)
        for size_index, size in enumerate(self.sizes):
            orientation_maps = compute_orientation_maps(gaussian_blur(masked, (size / 6, size / 6)))
            compute_sift(
                orientation_maps,
                points + MASK_PADDING,
                self.stride,
                size,
                out,
                size_index,
                root=True,
            )


def compute_orientation_maps(grey: np.ndarray) -> np.ndarray:
    """Return (height, width, 8) gradient magnitudes, split between the two nearest directions."""
    orientation_maps = np.empty((*grey.shape, 8), np.float32)
    parallel.run_in_chunks(_bin_orientations, len(grey), grey, orientation_maps, grain=32)
    return orientation_maps


def compute_sift(
    orientation_maps: np.ndarray,
    points: np.ndarray,
    step: int,
    size: int,
    out: np.ndarray,
    size_index: int,
    root: bool = False,
) -> None:
    """Describe `points`, which lie on a grid of `step`, with bins of `size` pixels.

    The descriptor of point n goes to ``out[:8, n, slot]``, in runs of 16 values.
    With `root`, it is the element-wise square root of the unit descriptor.
    """
    # The bins of all points lie on one lattice, so each bin is summed once.
    stride = gcd(step, size)
    first, last = compute_bounds(points)
    row_count, column_count = (last - first + 3 * size) // stride + 1
    bins = np.empty((row_count, column_count, 8), np.float32)
    top, left = first - 3 * size // 2
    parallel.run_in_chunks(
        _sum_bins, row_count, orientation_maps, top, left, stride, size, bins, grain=16
    )
    offsets = (points - first) // stride @ np.array([column_count * 8, 8])
    parallel.run_in_chunks(
        _normalise_descriptors,
        len(points),
        bins,
        offsets,
        size // stride,
        root,
        out,
        size_index,
        grain=1024,
    )


@kernel
def _bin_orientations(
    grey: np.ndarray, orientation_maps: np.ndarray, start: int, stop: int
) -> None:
    """Set bin k of each pixel to ``|gradient| * max(1 - |angle - k|, 0)``.

    The angle is in eighths of a turn, and its distance from k is circular.
    """
    height, width = grey.shape
    x_differences = np.empty(width, np.float32)
    magnitudes, angles = np.empty(width, np.float32), np.empty(width, np.float32)
    directions = np.empty(8, np.float32)
    for k in range(8):
        directions[k] = k
    f32 = np.float32
    for y in range(start, stop):
        row, above, below = grey[y], grey[max(y - 1, 0)], grey[min(y + 1, height - 1)]
        for x in range(width - 2):
            x_differences[x + 1] = row[x + 2] - row[x]
        x_differences[0] = row[min(1, width - 1)] - row[0]
        x_differences[width - 1] = row[width - 1] - row[max(width - 2, 0)]
        for x in range(width):
            dx, dy = x_differences[x], below[x] - above[x]
            magnitudes[x] = np.sqrt(dx * dx + dy * dy)
            # arctan2(dy, dx) in eighths of a turn, by a polynomial that is accurate to 1e-3
            ratio = min(abs(dx), abs(dy)) / (max(abs(dx), abs(dy)) + f32(1e-30))
            angle = ratio * (
                f32(1.26733) + ratio * ratio * (f32(-0.36757) + ratio * ratio * f32(0.10102))
            )
            angle = f32(2) - angle if abs(dy) > abs(dx) else angle
            angle = f32(4) - angle if dx < 0 else angle
            angles[x] = f32(8) - angle if dy < 0 else angle
        for x in range(width):
            distance = absolute(load(directions, 0) - splat(angles[x]))
            weight = maximum(splat(1) - minimum(distance, splat(8) - distance), splat(0))
            store(orientation_maps, (y * width + x) * 8, weight * splat(magnitudes[x]))


@kernel
def _sum_bins(
    orientation_maps: np.ndarray,
    top: int,
    left: int,
    stride: int,
    size: int,
    bins: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Sum the maps under a triangular window at each lattice point, with zero padding."""
    height, width, _ = orientation_maps.shape
    line = np.empty(width * 8, np.float32)
    for row in range(start, stop):
        centre = top + row * stride
        for x in range(0, width * 8, 8):
            store(line, x, splat(0))
        for y in range(max(centre - size + 1, 0), min(centre + size, height)):
            weight = splat((size - abs(y - centre)) / size**4)
            for x in range(0, width * 8, 8):
                store(line, x, load(line, x) + weight * load(orientation_maps, y * width * 8 + x))
        for column in range(bins.shape[1]):
            centre = left + column * stride
            value = splat(0)
            for x in range(max(centre - size + 1, 0), min(centre + size, width)):
                value = value + splat(size - abs(x - centre)) * load(line, x * 8)
            store(bins, (row * bins.shape[1] + column) * 8, value)


@kernel
def _normalise_descriptors(
    bins: np.ndarray,
    offsets: np.ndarray,
    bin_spacing: int,
    root: bool,
    out: np.ndarray,
    size_index: int,
    start: int,
    stop: int,
) -> None:
    """Gather 4 x 4 bins, scale to unit length, clip at `CLIP_THRESHOLD`, and scale again."""
    values = np.empty(DESCRIPTOR_LENGTH, np.float32)
    _, point_count, size_count, _ = out.shape
    for n in range(start, stop):
        squares = splat(0)
        for k in range(16):
            value = load(bins, offsets[n] + ((k >> 2) * bins.shape[1] + (k & 3)) * bin_spacing * 8)
            store(values, k * 8, value)
            squares = squares + value * value
        limit = splat(np.float32(CLIP_THRESHOLD) * np.sqrt(sum_lanes(squares)))
        squares = splat(0)
        for k in range(0, DESCRIPTOR_LENGTH, 8):
            value = minimum(load(values, k), limit)
            store(values, k, value)
            squares = squares + value * value
        gain = np.float32(1) / (np.sqrt(sum_lanes(squares)) + np.float32(1e-5))
        if root:
            for k in range(DESCRIPTOR_LENGTH):
                values[k] = np.sqrt(values[k])
        scale = splat(np.sqrt(gain) if root else DESCRIPTOR_NORM * gain)
        for block in range(8):
            target = ((block * point_count + n) * size_count + size_index) * 16
            store(out, target, scale * load(values, block * 16))
            store(out, target + 8, scale * load(values, block * 16 + 8))
