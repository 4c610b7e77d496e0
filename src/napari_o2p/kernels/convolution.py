"""Convolution layers on channel-last feature maps, for neural networks."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from napari_o2p.kernels import parallel
from napari_o2p.kernels.compiling import kernel
from napari_o2p.kernels.simd import load, maximum, round_up, splat, store

# The accumulators of one tile fill 12 of the 16 vector registers of AVX2.
TILE_PIXELS, TILE_CHANNELS = 6, 16
MIN_PRODUCTS_PER_TASK = 4_000_000


@dataclass(frozen=True)
class FeatureMap:
    """(height, width, channels) `values` within a `buffer` that has a border of zeros.

    The buffer has spare columns and a spare row, which partial tiles read and write.
    """

    buffer: np.ndarray
    height: int
    width: int

    @classmethod
    def allocate(cls, height: int, width: int, channel_count: int) -> Self:
        shape = (height + 3, round_up(width, TILE_PIXELS) + 2, channel_count)
        return cls(np.zeros(shape, np.float32), height, width)

    @property
    def values(self) -> np.ndarray:
        return self.buffer[1 : self.height + 1, 1 : self.width + 1]

    def add_upsampled(self, coarse: Self) -> None:
        """Add a map of half the resolution, by nearest-neighbour interpolation."""
        parallel.run_in_chunks(
            _add_upsampled, self.height, coarse.buffer, self.buffer, self.width, grain=64
        )


@dataclass(frozen=True)
class Convolution:
    """A zero-round_up convolution. `weights` is (output tiles, rows, columns * inputs, 16)."""

    weights: np.ndarray
    bias: np.ndarray
    stride: int
    is_rectified: bool

    @classmethod
    def pack(cls, weights: np.ndarray, bias: np.ndarray, stride: int, is_rectified: bool) -> Self:
        """Take (rows, columns, inputs, outputs) weights of size 1 or 3.

        The number of outputs is a multiple of `TILE_CHANNELS`.
        """
        tiles = weights.reshape(len(weights), -1, len(bias) // TILE_CHANNELS, TILE_CHANNELS)
        packed = np.ascontiguousarray(tiles.transpose(2, 0, 1, 3), np.float32)
        return cls(packed, bias.astype(np.float32), stride, is_rectified)

    def __call__(self, source: FeatureMap) -> FeatureMap:
        height, width = -(-source.height // self.stride), -(-source.width // self.stride)
        target = FeatureMap.allocate(height, width, len(self.bias))
        floor = 0.0 if self.is_rectified else -np.inf
        arguments = source.buffer, self.weights, self.bias, self.stride, floor, target.buffer, width
        grain = 1 + MIN_PRODUCTS_PER_TASK // (self.weights.size * width)
        parallel.run_in_chunks(_convolve_rows, height, *arguments, grain=grain)
        return target


@kernel
def _convolve_rows(
    source: np.ndarray,
    weights: np.ndarray,
    bias: np.ndarray,
    stride: int,
    floor: float,
    target: np.ndarray,
    width: int,
    start: int,
    stop: int,
) -> None:
    """``target[y, x] = maximum(tensordot(window at (y, x) * stride, weights) + bias, floor)``

    The columns and channels of one row of a window are contiguous, so they share one loop.
    """
    tile_count, size, run_length, _ = weights.shape
    inputs, lower_bound = source.reshape(-1), splat(floor)
    input_count, output_count = source.shape[2], target.shape[2]
    step, margin = np.uintp(stride * input_count), 1 - size // 2
    for y in range(start, stop):
        for tile in range(tile_count):
            for x in range(0, width, TILE_PIXELS):
                a0 = b0 = c0 = d0 = e0 = f0 = load(bias, tile * TILE_CHANNELS)
                a1 = b1 = c1 = d1 = e1 = f1 = load(bias, tile * TILE_CHANNELS + 8)
                for row in range(size):
                    pixel = (y * stride + row + margin) * source.shape[1] + x * stride + margin
                    first_weight = (tile * size + row) * run_length * TILE_CHANNELS
                    for k in range(run_length):
                        low = load(weights, first_weight + k * TILE_CHANNELS)
                        high = load(weights, first_weight + k * TILE_CHANNELS + 8)
                        index = np.uintp(pixel * input_count + k)
                        value = splat(inputs[index])
                        a0, a1, index = a0 + value * low, a1 + value * high, index + step
                        value = splat(inputs[index])
                        b0, b1, index = b0 + value * low, b1 + value * high, index + step
                        value = splat(inputs[index])
                        c0, c1, index = c0 + value * low, c1 + value * high, index + step
                        value = splat(inputs[index])
                        d0, d1, index = d0 + value * low, d1 + value * high, index + step
                        value = splat(inputs[index])
                        e0, e1, index = e0 + value * low, e1 + value * high, index + step
                        value = splat(inputs[index])
                        f0, f1 = f0 + value * low, f1 + value * high
                offset = ((y + 1) * target.shape[1] + x + 1) * output_count + tile * TILE_CHANNELS
                for low, high in ((a0, a1), (b0, b1), (c0, c1), (d0, d1), (e0, e1), (f0, f1)):
                    store(target, offset, maximum(low, lower_bound))
                    store(target, offset + 8, maximum(high, lower_bound))
                    offset += output_count
        border = ((y + 1) * target.shape[1] + width + 1) * output_count
        for k in range(0, output_count, 8):
            store(target, border + k, splat(0))


@kernel
def _add_upsampled(coarse: np.ndarray, fine: np.ndarray, width: int, start: int, stop: int) -> None:
    channel_count = fine.shape[2]
    for y in range(start, stop):
        for x in range(width):
            source = ((y // 2 + 1) * coarse.shape[1] + x // 2 + 1) * channel_count
            target = ((y + 1) * fine.shape[1] + x + 1) * channel_count
            for k in range(0, channel_count, 8):
                store(fine, target + k, load(fine, target + k) + load(coarse, source + k))
