"""Slices of an array, and splitting it into tiles."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import numpy as np
from numpy.typing import ArrayLike

Slices = tuple[slice, ...]


def make_full_slices(shape: Sequence[int]) -> Slices:
    return tuple(slice(0, size) for size in shape)


def get_central_slices(shape: Sequence[int], side: int) -> Slices:
    """Return the centred window that has at most `side` pixels along each axis."""
    starts = [max(length - side, 0) // 2 for length in shape]
    return tuple(slice(a, min(a + side, n)) for a, n in zip(starts, shape, strict=True))


def get_slices_shape(slices: Slices) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in slices)


def compute_bounds(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the minimum and maximum of (points, ndim). NumPy reduces short rows slowly."""
    columns = np.ascontiguousarray(points.T)
    return columns.min(axis=1), columns.max(axis=1)


def split_into_tiles(shape: Sequence[int], size: ArrayLike) -> list[Slices]:
    """Return tiles of at most `size` that cover `shape`."""
    sizes = np.broadcast_to(size, len(shape)).tolist()
    counts = [-(-length // side) for length, side in zip(shape, sizes, strict=True)]
    return [
        tuple(
            slice(index * side, min(index * side + side, length))
            for index, side, length in zip(tile_index, sizes, shape, strict=True)
        )
        for tile_index in np.ndindex(*counts)
    ]


def expand_slices(slices: Slices, margin: ArrayLike, shape: Sequence[int]) -> Slices:
    """Return `slices` with a `margin`, clipped to `shape`."""
    margins = np.broadcast_to(margin, len(shape)).tolist()
    return tuple(
        slice(max(int(part.start) - width, 0), min(int(part.stop) + width, length))
        for part, width, length in zip(slices, margins, shape, strict=True)
    )


def make_relative_slices(slices: Slices, outer: Slices) -> Slices:
    """Return `slices` in the coordinates of the `outer` slices that contain them."""
    return tuple(
        slice(part.start - outer_part.start, part.stop - outer_part.start)
        for part, outer_part in zip(slices, outer, strict=True)
    )


TILE_BYTES = 480 << 20


@dataclass(frozen=True)
class Tiling:
    """How a model splits a large image, so that the tiles' results equal that of the whole.

    Tiles start on multiples of `alignment`, are padded by `halo` pixels, and with that
    halo hold about `max_pixels` at most.
    """

    halo: tuple[int, ...]
    alignment: tuple[int, ...]
    max_pixels: int

    def get_tile_shape(self, shape: Sequence[int]) -> list[int]:
        """Return the shape of a tile, without its halo."""
        halo, alignment, counts = (
            np.array(self.halo),
            np.array(self.alignment),
            np.ones(len(shape), int),
        )
        while True:
            sides = -(-np.array(shape) // (counts * alignment)) * alignment
            fits = prod(np.minimum(sides + 2 * halo, shape).tolist()) <= self.max_pixels
            if fits or (sides <= 2 * halo).all():
                return sides.tolist()
            counts[np.argmax(sides / halo)] += 1

    def make_tiles(self, shape: Sequence[int]) -> list[Slices]:
        return split_into_tiles(shape, self.get_tile_shape(shape))

    def align_slices(self, slices: Slices) -> Slices:
        pairs = zip(slices, self.alignment, strict=True)
        return tuple(
            slice(part.start // alignment * alignment, part.stop) for part, alignment in pairs
        )

    def get_padded_slices(self, slices: Slices, shape: Sequence[int]) -> Slices:
        """Return the slices that must be read to predict `slices`."""
        return self.align_slices(expand_slices(slices, self.halo, shape))
