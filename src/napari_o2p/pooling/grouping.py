"""Splitting regions into batches, eroding them, and dividing them into pyramid cells."""

from typing import Any

import numpy as np
import scipy
from scipy import sparse

from napari_o2p.regions import Atoms, Regions

BATCH_SIDE = 512  # pixels
MIN_CORE_FRACTION = 0.1  # a region is not eroded if less than this fraction would remain


def _get_batch_side(regions: Regions) -> int:
    return BATCH_SIDE if len(regions.shape) == 2 else BATCH_SIDE // 4


def compute_size_classes(regions: Regions) -> np.ndarray:
    """Return how many times the batch side must be doubled to contain each region."""
    side = _get_batch_side(regions)
    longest = np.diff(regions.boxes, axis=1).max(axis=(1, 2), initial=side)
    return np.ceil(np.log2(longest / side)).astype(np.intp)


def split_into_batches(regions: Regions, max_count: int, similar_sizes: bool) -> list[np.ndarray]:
    """Return batches of at most `max_count` indices of nearby regions of similar size.

    Unless `similar_sizes` is required, overlapping regions stay together, to share their samples.
    """
    is_overlapping = regions.members.nnz > 2 * regions.atoms.count
    if is_overlapping and len(regions) <= max_count and not similar_sizes:
        return [np.arange(len(regions))]
    side = _get_batch_side(regions)
    classes = compute_size_classes(regions)[:, None]
    keys = np.hstack([classes, regions.boxes.sum(axis=1) // (2 * side << classes)])
    order = np.lexsort(keys.T)
    groups = np.split(order, np.flatnonzero(np.diff(keys[order], axis=0).any(axis=1)) + 1)
    return [
        batch
        for group in groups
        if len(group)
        for batch in np.array_split(group, -(-len(group) // max_count))
    ]


def erode_regions(regions: Regions, margin: int) -> Regions:
    """Erode regions by `margin` pixels in y and x, except those that are too thin."""
    labels, size = regions.atoms.labels, 2 * margin + 1
    maxima = scipy.ndimage.maximum_filter(labels, size, axes=(-2, -1))
    is_interior = maxima == scipy.ndimage.minimum_filter(labels, size, axes=(-2, -1))
    atom_count = regions.atoms.count
    atoms = Atoms(labels + np.int32(atom_count) * is_interior, 2 * atom_count)
    is_thin = regions.members @ atoms.areas[atom_count:] < MIN_CORE_FRACTION * regions.areas
    rims = sparse.csr_array(regions.members.multiply(is_thin[:, None]))
    rims.eliminate_zeros()
    return Regions(atoms, sparse.hstack([rims, regions.members], "csr"), regions.ids)


def make_pyramid_cells(regions: Regions, levels: int) -> Regions:
    """Return each region's parts in 1 x 1, 2 x 2, 4 x 4, ... grids over its bounding box."""
    crops: list[Any] = []
    for index in range(len(regions)):
        *z_slices, rows, columns = regions.get_bounding_slices(index)
        for count in 2 ** np.arange(levels):
            ys = np.linspace(rows.start, rows.stop, count + 1).round().astype(int)
            xs = np.linspace(columns.start, columns.stop, count + 1).round().astype(int)
            for i, j in np.ndindex(count, count):
                cell = (*z_slices, slice(ys[i], ys[i + 1]), slice(xs[j], xs[j + 1]))
                crops.append((cell, regions.mask(index, cell)))
    return Regions.from_crops(regions.shape, crops)
