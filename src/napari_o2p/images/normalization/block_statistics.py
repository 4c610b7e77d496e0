"""The level and contrast of a frame, in blocks of 8 x 8 pixels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import prod

import numpy as np

from napari_o2p.images.tiles import Slices
from napari_o2p.kernels.compiling import kernel

BLOCK_SIZE = 8
LEVEL, DARKEST, BRIGHTEST, FINE, MEDIUM, COARSE = range(6)
SAMPLED_SLICE_COUNT = 16
OUTLIER_QUANTILE = 0.08
OUTLIER_MARGIN = 0.6  # as a fraction of the range between those quantiles
MIN_INLIER_FRACTION, MIN_INLIER_COUNT = 0.8, 16


def get_sample_ranges(shape: Sequence[int]) -> list[list[slice]]:
    """Return the ranges that are sampled along each axis: about a million pixels in all."""
    side, count = (256, 4) if len(shape) == 2 else (128, 2)
    sides = [(1, SAMPLED_SLICE_COUNT)] * (len(shape) - 2) + [(side, count)] * 2
    ranges = []
    for length, (side, count) in zip(shape, sides, strict=True):
        if side > 1 and length <= side * count:
            ranges.append([slice(0, length)])
        else:  # starting on multiples of the side, they touch few chunks of a lazy image
            coordinates = np.unique(
                ((np.arange(count) + 0.5) / count * (length // side)).astype(int)
            )
            ranges.append(
                [slice(index * side, index * side + side) for index in coordinates.tolist()]
            )
    return ranges


def get_sample_slices(shape: Sequence[int]) -> list[Slices]:
    return list(product(*get_sample_ranges(shape)))


@dataclass(frozen=True, eq=False)
class BlockStatistics:
    """Statistics on a grid of blocks, in the image's own units.

    Attributes
    ----------
    values : (6, channels, *grid) array
        The mean; the minimum and maximum mean of 2 x 2 pixels; and the root mean square contrast
        between pixels, squares of 2 x 2, and squares of 4 x 4.
    coordinates : list of arrays
        For each axis, the centres of the blocks, from -0.5 to 0.5.
    """

    values: np.ndarray
    coordinates: list[np.ndarray]

    @classmethod
    def from_samples(cls, shape: Sequence[int], blocks: Sequence[np.ndarray]) -> BlockStatistics:
        """Join `compute_block_statistics` of each of the `get_sample_slices`."""
        ranges, sides = get_sample_ranges(shape), [1] * (len(shape) - 2) + [BLOCK_SIZE] * 2
        samples = np.fromiter(blocks, object, len(blocks))
        coordinates = [
            np.hstack(
                [
                    np.arange(part.start, part.stop - side + 1, side) + side / 2
                    for part in axis_ranges
                ]
            )
            for axis_ranges, side in zip(ranges, sides, strict=True)
        ]
        values = np.block(samples.reshape([len(axis_ranges) for axis_ranges in ranges]).tolist())
        return cls(
            values,
            [centres / length - 0.5 for centres, length in zip(coordinates, shape, strict=True)],
        )

    @cached_property
    def nonuniform_mask(self) -> np.ndarray:
        """The mask of the blocks that are not constant, as padding and saturated parts are."""
        return self.values[FINE:].max(axis=(0, 1)) > 0

    @cached_property
    def nonuniform_values(self) -> np.ndarray:
        """The (6, channels, blocks) values under `nonuniform_mask`."""
        return self.values.reshape(*self.values.shape[:2], -1).compress(
            self.nonuniform_mask.ravel(), axis=2
        )

    def remove_outliers(self) -> BlockStatistics | None:
        """Mark a few blocks far outside the range of the rest as constant, or return None."""
        shape = (-1, *[1] * len(self.coordinates))
        low = np.quantile(self.nonuniform_values[DARKEST], OUTLIER_QUANTILE, axis=1).reshape(shape)
        high = np.quantile(self.nonuniform_values[BRIGHTEST], 1 - OUTLIER_QUANTILE, axis=1).reshape(
            shape
        )
        margin = OUTLIER_MARGIN * (high - low)
        is_outlier = (self.values[DARKEST] < low - margin) | (
            self.values[BRIGHTEST] > high + margin
        )
        is_kept = self.nonuniform_mask & ~is_outlier.any(axis=0)
        count = self.nonuniform_values.shape[2]
        if not max(MIN_INLIER_FRACTION * count, MIN_INLIER_COUNT) < is_kept.sum() < count:
            return None
        values = self.values.copy()
        values[FINE:] *= is_kept
        return BlockStatistics(values, self.coordinates)


def compute_block_statistics(pixels: np.ndarray) -> np.ndarray:
    """Return `BlockStatistics.values` for (channels, ...) floats, without incomplete blocks."""
    *leading, height, width = pixels.shape
    out = np.empty((6, prod(leading), height // BLOCK_SIZE, width // BLOCK_SIZE))
    _measure_blocks(pixels.reshape(-1, height, width), out)
    return out.reshape(6, *leading, *out.shape[2:])


@kernel
def _measure_blocks(frames: np.ndarray, out: np.ndarray) -> None:
    """Fill `out`. A contrast is the root of the variance that 2 x 2 averaging removes."""
    rows, columns = out.shape[2:]
    means = np.empty((4, 4))
    for frame in range(len(frames)):
        for row in range(rows):
            for column in range(columns):
                block = frames[frame, row * 8 : row * 8 + 8, column * 8 : column * 8 + 8]
                origin = np.float64(block[0, 0])
                mean_square_1 = mean_square_2 = mean_square_4 = block_mean = 0.0
                minimum, maximum = np.inf, -np.inf
                for y in range(4):
                    for x in range(4):
                        a, b = block[2 * y, 2 * x] - origin, block[2 * y, 2 * x + 1] - origin
                        c, d = (
                            block[2 * y + 1, 2 * x] - origin,
                            block[2 * y + 1, 2 * x + 1] - origin,
                        )
                        mean = means[y, x] = (a + b + c + d) / 4
                        mean_square_1 += (a * a + b * b + c * c + d * d) / 64
                        mean_square_2 += mean * mean / 16
                        minimum, maximum = min(minimum, mean), max(maximum, mean)
                for y in range(0, 4, 2):
                    for x in range(0, 4, 2):
                        mean = means[y, x] + means[y, x + 1] + means[y + 1, x] + means[y + 1, x + 1]
                        mean_square_4 += mean * mean / 64
                        block_mean += mean / 16
                out[LEVEL, frame, row, column] = origin + block_mean
                out[DARKEST, frame, row, column] = origin + minimum
                out[BRIGHTEST, frame, row, column] = origin + maximum
                out[FINE, frame, row, column] = np.sqrt(max(mean_square_1 - mean_square_2, 0))
                out[MEDIUM, frame, row, column] = np.sqrt(max(mean_square_2 - mean_square_4, 0))
                out[COARSE, frame, row, column] = np.sqrt(
                    max(mean_square_4 - block_mean * block_mean, 0)
                )
