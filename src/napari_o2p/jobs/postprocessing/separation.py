"""Separating a mask into particles, whole or tile by tile."""

from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import scipy

from napari_o2p.images.image import Image
from napari_o2p.images.tiles import Slices, Tiling, expand_slices, make_relative_slices
from napari_o2p.jobs.postprocessing.filters import Filters
from napari_o2p.kernels import parallel
from napari_o2p.kernels.compiling import kernel
from napari_o2p.measurement.distances import compute_distance_transform, label_holes
from napari_o2p.measurement.totals import get_spacing
from napari_o2p.regions import find_unique_labels

# A neck separates two bodies if its radius is at most this fraction of the thinner one's,
MAX_NECK_RATIO = 0.85
# and smaller by this many pixels, which discretization alone does not cause.
MIN_NECK_DEPTH = 1.0
# Holes under this fraction of radius ** ndim of their particle are filled before splitting.
PINHOLE_AREA_RATIO = 0.5
TILINGS = {2: Tiling((192,) * 2, (64,) * 2, 1 << 23), 3: Tiling((32,) * 3, (16,) * 3, 1 << 23)}
MAX_CHUNK_SIDE = 1024  # pixels


def separate_particles(mask: np.ndarray, aspect: np.ndarray, filters: Filters) -> np.ndarray:
    """Label the particles of `mask` from 1. `aspect` is the spacing divided by its minimum."""
    labels = scipy.ndimage.label(mask, np.ones((3,) * mask.ndim))[0]
    holes = label_holes(mask) if filters.fill_holes else None
    if filters.split and not mask.all():
        distances = compute_distance_transform(mask, aspect)
        if holes is not None:
            radii = np.zeros(labels.max() + 1)
            np.maximum.at(radii, labels[mask], distances[mask])
            hole_sizes = np.bincount(holes[holes > 0], minlength=1) * aspect.prod()
            enclosing_radii = radii[_find_adjacent_particles(holes, labels)[1]]
            is_pinhole = hole_sizes < PINHOLE_AREA_RATIO * enclosing_radii**mask.ndim
            is_pinhole[0] = False
            if is_pinhole.any():
                pinholes = is_pinhole[holes]
                mask, holes = mask | pinholes, holes * ~pinholes
                distances = compute_distance_transform(mask, aspect)
        parallel.check_cancelled()
        labels = _split_at_necks(distances, aspect)
    if holes is not None:  # a gap between several particles is not a hole
        lowest, highest = _find_adjacent_particles(holes, labels)
        labels += np.where(lowest == highest, highest, 0)[holes]
    return labels


def _find_adjacent_particles(
    holes: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the lowest and highest label adjacent to each hole, islands in it included."""
    count, indices = holes.max() + 1, np.flatnonzero(holes)
    lowest, highest = np.full(count, np.iinfo(np.int32).max, np.int32), np.zeros(count, np.int32)
    for stride in np.cumprod([1, *holes.shape[:0:-1]]):
        for neighbours in labels.ravel()[indices - stride], labels.ravel()[indices + stride]:
            adjacent_holes = holes.ravel()[indices[neighbours > 0]]
            np.minimum.at(lowest, adjacent_holes, neighbours[neighbours > 0])
            np.maximum.at(highest, adjacent_holes, neighbours[neighbours > 0])
    return lowest, highest


def _split_at_necks(distances: np.ndarray, aspect: np.ndarray) -> np.ndarray:
    padded = np.ascontiguousarray(np.pad(distances, 1))
    steps = np.array([step for step in product((-1, 0, 1), repeat=distances.ndim) if any(step)])
    offsets = steps @ np.array(padded.strides) // padded.itemsize
    indices = np.flatnonzero(padded)
    order = indices[np.argsort(-padded.ravel()[indices], kind="stable")]
    labels = _flood_basins(padded.ravel(), order, offsets, np.linalg.norm(steps * aspect, axis=1))
    return np.ascontiguousarray(labels.reshape(padded.shape)[(slice(1, -1),) * distances.ndim])


@kernel
def _flood_basins(
    distances: np.ndarray, order: np.ndarray, offsets: np.ndarray, step_lengths: np.ndarray
) -> np.ndarray:
    """Run a watershed in `order` of falling distance; merge basins that meet without a neck."""
    labels = np.zeros(len(distances), np.int32)
    parents, peaks = np.zeros(len(order) + 1, np.int32), np.zeros(len(order) + 1)
    basin_count = 0
    for pixel in order:
        level, max_slope, basin = distances[pixel], -1.0, 0
        for k in range(len(offsets)):
            slope = (distances[pixel + offsets[k]] - level) / step_lengths[k]
            if labels[pixel + offsets[k]] and slope > max_slope:
                max_slope, basin = slope, labels[pixel + offsets[k]]
        if basin == 0:
            basin = basin_count = basin_count + 1
            parents[basin], peaks[basin] = basin, level
        while parents[basin] != basin:
            basin = parents[basin]
        for offset in offsets:
            other = labels[pixel + offset]
            while parents[other] != other:
                parents[other] = parents[parents[other]]
                other = parents[other]
            thinner = max(basin, other)  # basins are numbered from the highest peak
            neck_level = min(MAX_NECK_RATIO * peaks[thinner], peaks[thinner] - MIN_NECK_DEPTH)
            if other and level > neck_level:
                basin = parents[thinner] = min(basin, other)
        labels[pixel] = basin
    root_count = 0
    for basin in range(1, basin_count + 1):
        root_count += parents[basin] == basin
        parents[basin] = root_count if parents[basin] == basin else parents[parents[basin]]
    for pixel in order:
        labels[pixel] = parents[labels[pixel]]
    return labels


@dataclass(frozen=True)
class ParticleFragments:
    """The particles of each tile. One that crosses tiles has a fragment in each.

    Attributes
    ----------
    labels : label image
        A value for each fragment. Compressed, if the class labels were lazy.
    classes, particle_indices, is_confident : arrays
        For each value: its class, its particle, and whether it contains a confident pixel.
    """

    labels: Any
    classes: np.ndarray
    particle_indices: np.ndarray
    is_confident: np.ndarray


def separate_all_particles(
    image: Image, class_labels: Any, confident_mask: Any, filters: Filters
) -> ParticleFragments:
    """Apply `separate_particles` to each of ``filters.classes``, in every frame."""
    shape, spacing = image.spatial_shape, get_spacing(image)
    tiling = TILINGS[len(shape)]
    fragments = _create_zeros_like(class_labels, np.uint32)
    fragment_classes, links, confident_ids = [0], [np.empty((2, 0), np.uint32)], []

    def separate_tile(tile: tuple[tuple[int, ...], Slices]) -> None:
        frame_index, inner_slices = tile
        padded_slices = expand_slices(inner_slices, tiling.halo, shape)
        where = image.get_label_index(frame_index, padded_slices)
        block = np.asarray(class_labels[where])
        labels = np.zeros(block.shape, np.uint32)
        for value in filters.classes:
            particles = separate_particles(block == value, spacing / spacing.min(), filters)
            # A filled hole does not cover a particle of another class.
            is_written = (particles > 0) & ((labels == 0) | (block == value))
            labels[is_written] = particles[is_written] + (len(fragment_classes) - 1)
            fragment_classes.extend([value] * int(particles.max()))
        is_confident = np.isin(block, filters.classes) & np.asarray(confident_mask[where])
        confident_ids.append(find_unique_labels(labels * is_confident))
        overlap_slices = expand_slices(inner_slices, 1, shape)
        if overlap_slices != inner_slices:
            current = labels[make_relative_slices(overlap_slices, padded_slices)]
            earlier = fragments[image.get_label_index(frame_index, overlap_slices)]
            links.append(np.array([current, earlier])[:, (current > 0) & (earlier > 0)])
        inner_labels = labels[make_relative_slices(inner_slices, padded_slices)]
        fragments[image.get_label_index(frame_index, inner_slices)] = inner_labels

    tiles = list(product(image.get_frame_indices(), tiling.make_tiles(shape)))
    parallel.map_sequentially(separate_tile, tiles)
    pairs, classes = np.hstack(links), np.array(fragment_classes)
    pairs = pairs[:, classes[pairs[0]] == classes[pairs[1]]]
    graph = scipy.sparse.coo_array((np.ones(pairs.shape[1]), tuple(pairs)), (len(classes),) * 2)
    particle_indices = scipy.sparse.csgraph.connected_components(graph, directed=False)[1]
    is_confident = np.isin(np.arange(len(classes)), np.concatenate(confident_ids))
    return ParticleFragments(fragments, classes, particle_indices, is_confident)


def compute_lazy_arrays(*arrays: Any) -> list[Any]:
    """Compute lazy arrays that share a task graph in one pass, and cache them compressed."""
    if isinstance(arrays[0], np.ndarray):
        return list(arrays)
    import dask.array as da

    cached = [_create_zeros_like(arrays[0], array.dtype) for array in arrays]
    da.store(list(map(da.asarray, arrays)), cached, lock=True, scheduler="threads")
    return [da.from_array(array, array.chunks, name=False) for array in cached]


def _create_zeros_like(labels: Any, dtype: Any) -> Any:
    """Create zeros of the shape of `labels`; if those are lazy, compressed in memory."""
    if isinstance(labels, np.ndarray):
        return np.zeros(labels.shape, dtype)
    import dask.array as da
    import zarr

    chunks = tuple(min(size, MAX_CHUNK_SIDE) for size in da.asarray(labels).chunksize)
    return zarr.create_array({}, shape=labels.shape, chunks=chunks, dtype=dtype)
