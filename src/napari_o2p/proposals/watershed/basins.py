"""The basins of a watershed, their adjacency graph, and trees of merged basins, in 2D and 3D."""

import numpy as np

from napari_o2p.kernels import parallel
from napari_o2p.kernels.compiling import kernel
from napari_o2p.regions import Atoms, as_volume


def label_basins(height: np.ndarray, mask: np.ndarray, aspect: tuple[float, ...]) -> Atoms:
    """Label, from 1, the pixels in `mask` whose steepest ascent ends at the same peak of `height`.

    Each step depends only on a pixel's neighbours, so tiles agree with the whole.
    """
    offsets = np.array([(0, y, x) for y in (-1, 0, 1) for x in (-1, 0, 1) if y or x])
    if height.ndim == 3:
        offsets = np.vstack([offsets, [(-1, 0, 0), (1, 0, 0)]])
    inverse_lengths = 1 / np.linalg.norm(offsets * np.append(1, aspect)[-3:], axis=1)
    padded = np.pad(
        as_volume(np.where(mask, height, np.float32(-np.inf))),
        _get_margins(height.ndim),
        constant_values=-np.inf,
    )
    strides = offsets @ np.array(padded.strides) // padded.itemsize
    parents = np.empty(padded.size, np.int32)
    flat = padded.ravel()
    parallel.run_in_chunks(
        _find_steepest_neighbours,
        len(flat),
        flat,
        strides,
        inverse_lengths.astype(np.float32),
        parents,
        grain=1 << 14,
    )
    count = _label_peaks(parents)
    inner = tuple(
        slice(before, length - after)
        for (before, after), length in zip(_get_margins(height.ndim), padded.shape, strict=True)
    )
    return Atoms(np.negative(parents.reshape(padded.shape)[inner]).reshape(height.shape), count + 1)


def _get_margins(ndim: int) -> list[tuple[int, int]]:
    return [(ndim - 2, ndim - 2), (1, 1), (1, 1)]


@kernel
def _find_steepest_neighbours(
    height: np.ndarray,
    strides: np.ndarray,
    inverse_lengths: np.ndarray,
    parents: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Write 1 plus the index of each pixel's steepest neighbour (at a peak, its own index), and 0
    outside the mask."""
    for index in range(start, stop):
        level, best, steepest = height[np.uintp(index)], index, np.float32(0)
        if level == -np.inf:
            parents[np.uintp(index)] = 0
            continue
        for k in range(len(strides)):
            slope = (height[np.uintp(index + strides[k])] - level) * inverse_lengths[k]
            # On a plateau, the neighbour with the highest index is taken.
            if slope > steepest or (slope == steepest and index + strides[k] > best):
                best, steepest = index + strides[k], slope
        parents[np.uintp(index)] = best + 1


@kernel
def _label_peaks(parents: np.ndarray) -> int:
    """Replace each of `parents` by the negated label of its peak. Return the peak count."""
    count = 0
    for start_index in range(len(parents)):
        index = start_index
        while parents[index] > 0 and parents[index] != index + 1:
            index = parents[index] - 1
        if parents[index] > 0:
            count += 1
            parents[index] = -count
        negative_label, index = parents[index], start_index
        while parents[index] > 0:
            parents[index], index = negative_label, parents[index] - 1
    return count
