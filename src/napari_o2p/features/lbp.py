"""Histograms of the 58 uniform local binary patterns of 3 x 3 pixels."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from napari_o2p.features.feature import Crop, Feature
from napari_o2p.kernels import parallel
from napari_o2p.kernels.compiling import kernel

PATTERN_COUNT = 58
_NEIGHBOUR_OFFSETS = ((0, 0), (0, 1), (0, 2), (1, 2), (2, 2), (2, 1), (2, 0), (1, 0))


@dataclass(frozen=True)
class Lbp(Feature):
    name = "lbp"
    sizes = (2, 4, 6, 8, 10)

    def get_output_names(self, channels: int, ndim: int) -> tuple[str, ...]:
        return tuple(f"pattern {n}" for n in range(PATTERN_COUNT))

    def compute_at_points(self, crop: Crop, points: np.ndarray, out: np.ndarray) -> None:
        """Write the square root of each point's L1-normalised histogram to `out`."""
        patterns = compute_patterns(crop.pixels.mean(axis=0))
        for size_index, size in enumerate(self.sizes):
            parallel.run_in_chunks(
                _compute_histograms, len(points), patterns, points, size, out, size_index, grain=512
            )


@cache
def _get_pattern_table() -> np.ndarray:
    """Map 8-bit codes to pattern indices.

    A uniform pattern has at most one circular run of ones. All others share index `PATTERN_COUNT`.
    """
    codes = np.arange(256, dtype=np.uint8)
    uniform = np.bitwise_count(codes ^ (codes << 1 | codes >> 7)) <= 2
    return np.where(uniform, np.cumsum(uniform) - 1, PATTERN_COUNT).astype(np.uint8)


def compute_patterns(grey: np.ndarray) -> np.ndarray:
    """Return the index of each pixel's pattern."""
    height, width = grey.shape
    padded = np.pad(grey, 1, "edge")
    threshold = grey + np.float32(1e-6)  # so that rounding does not break ties
    codes = np.zeros(grey.shape, np.uint8)
    for bit, (y, x) in enumerate(_NEIGHBOUR_OFFSETS):
        codes += (padded[y : y + height, x : x + width] > threshold) * np.uint8(1 << bit)
    return _get_pattern_table().take(codes)


@kernel
def _compute_histograms(
    patterns: np.ndarray,
    points: np.ndarray,
    size: int,
    out: np.ndarray,
    size_index: int,
    start: int,
    stop: int,
) -> None:
    """Write ``sqrt(h / h.sum())`` for each point's histogram h of uniform patterns.

    Pixels are weighted by a triangular window of radius `size`. The bins are padded to 4 blocks of
    16.
    """
    height, width = patterns.shape
    histogram = np.empty(64, np.int32)
    for n in range(start, stop):
        row, column = points[n, 0], points[n, 1]
        for k in range(64):
            histogram[k] = 0
        for y in range(max(row - size + 1, 0), min(row + size, height)):
            line, weight = patterns[y], size - abs(y - row)
            for x in range(max(column - size + 1, 0), min(column + size, width)):
                histogram[line[np.uintp(x)]] += weight * (size - abs(x - column))
        histogram[PATTERN_COUNT], total = 0, 0
        for k in range(64):
            total += histogram[k]
        gain = np.float32(1 / max(total, 1))
        for block in range(4):
            target = out[block, n, size_index]
            for k in range(16):
                target[k] = np.sqrt(np.float32(histogram[block * 16 + k]) * gain)
