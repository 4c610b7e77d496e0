"""The length, width, branch points and end points of thin objects.

Objects are stacked into a few mosaic images, so that each library call serves many of them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod

import numpy as np
import scipy

from napari_o2p.images.tiles import make_full_slices
from napari_o2p.kernels import parallel
from napari_o2p.measurement.branches import Branches
from napari_o2p.measurement.distances import compute_distance_transform, label_holes
from napari_o2p.measurement.runs import Runs
from napari_o2p.measurement.thinning import thin_in_place
from napari_o2p.measurement.totals import Table
from napari_o2p.regions import find_run_starts

MAX_BOX_PIXELS = 1 << 28
MOSAIC_PIXELS = 1 << 22
PINHOLE_AREA_RATIO = 0.5  # of the squared maximum radius of the object
MIN_PINHOLE_PIXELS = 4  # a hole up to this size is a pinhole in any object
SMOOTHING_SIGMA = 1.2  # pixels
LEVELS_PER_PIXEL = 6  # the resolution of the order of thinning
MAX_UPSAMPLING = 8
PADDING = 2  # pixels around each object in a mosaic; smoothing reaches no further than twice this
MAX_PRUNING_PASSES = 32
BISECTION_STEPS = 50


def check_box_size(shape: Sequence[int], spacing: np.ndarray) -> None:
    """Raise a ValueError if a bounding box of `shape` is too large to thin in memory."""
    shape = (shape * _get_upsampling_factors(spacing)).tolist()
    if prod(shape) > MAX_BOX_PIXELS:
        raise ValueError(
            f"A skeleton would span {' x '.join(map(str, shape))} pixels; the limit for one object "
            f"or class is {MAX_BOX_PIXELS:,}. Measure particles, or a part of the image."
        )


def measure_skeletons(runs: Runs, spacing: np.ndarray) -> Table:
    """Return each object's ``length``, ``branch_count`` and ``endpoint_count``.

    `runs` are in local coordinates. A round object has 0 for all three.
    """
    last_pixels = (runs.z, runs.y, runs.x + runs.length - 1)[-len(spacing) :]
    boxes = np.column_stack([runs.reduce_by_object(v, np.maximum) + 1 for v in last_pixels])
    check_box_size(boxes[boxes.prod(axis=1, dtype=float).argmax()].tolist(), spacing)
    columns = np.zeros((3, len(boxes)))
    for objects in _group_by_box(boxes + 2 * PADDING):
        parallel.check_cancelled()
        mask, starts = _stack_objects(runs, objects, boxes[objects] + 2 * PADDING)
        columns[:, objects] = _measure_mosaic(mask, starts, spacing / spacing.min())
    branch_count, endpoint_count = columns[1:].astype(np.int64)
    length = columns[0] * spacing.min()
    return {"length": length, "branch_count": branch_count, "endpoint_count": endpoint_count}


def compute_mean_width(skeletons: Table, size: np.ndarray, ndim: int) -> np.ndarray:
    """Compute the width of the band or tube that has the object's skeleton and its `size`.

    It has a rounded cap at each end point. For a round object this is the equivalent diameter.
    """
    length = skeletons["length"]
    ball_count = np.where(length > 0, skeletons["endpoint_count"] / 2, 1)
    section = 1 if ndim == 2 else np.pi / 4  # of a tube of width 1
    ball = np.pi / (2 * ndim)  # the size of a ball of width 1
    with np.errstate(divide="ignore"):
        high = np.minimum(
            (size / (section * length)) ** (1 / (ndim - 1)),
            (size / (ball * ball_count)) ** (1 / ndim),
        )
    low = np.zeros_like(high)
    for _ in range(BISECTION_STEPS):
        width = (low + high) / 2
        is_large = section * length * width ** (ndim - 1) + ball * ball_count * width**ndim > size
        low, high = np.where(is_large, low, width), np.where(is_large, width, high)
    return high


def _get_upsampling_factors(spacing: np.ndarray) -> np.ndarray:
    """Return how often to repeat pixels along each axis; thinning needs them nearly isotropic."""
    return np.minimum(spacing / spacing.min() + 1e-6, MAX_UPSAMPLING).astype(int)


def _group_by_box(boxes: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the indices of objects whose boxes stack along axis 0 with little waste."""
    size_classes = np.ceil(np.log2(boxes[:, 1:])).astype(int).T
    order = np.lexsort(size_classes)
    for objects in np.split(order, find_run_starts(*size_classes[:, order])[1:]):
        stops = np.cumsum(boxes[objects, 0]) * boxes[objects, 1:].max(axis=0).prod()
        yield from np.split(objects, find_run_starts(stops // MOSAIC_PIXELS)[1:])


def _stack_objects(
    runs: Runs, objects: np.ndarray, boxes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return a mask of `objects` in their padded `boxes`, and each one's start along axis 0."""
    starts = np.cumsum(boxes[:, 0]) - boxes[:, 0]
    mask = np.zeros((boxes[:, 0].sum(), *boxes[:, 1:].max(axis=0)), bool)
    shifts = np.zeros(len(runs.first_runs), np.int64)
    shifts[objects] = starts + PADDING
    runs = runs[shifts[runs.object_index] > 0]
    if mask.ndim == 2:
        runs = replace(runs, y=runs.y + shifts[runs.object_index], x=runs.x + PADDING)
    else:
        runs = replace(
            runs, z=runs.z + shifts[runs.object_index], y=runs.y + PADDING, x=runs.x + PADDING
        )
    runs.rasterize_into(mask, np.ones(len(runs.x), bool), make_full_slices(mask.shape))
    return mask, starts


def _measure_mosaic(mask: np.ndarray, starts: np.ndarray, aspect: np.ndarray) -> np.ndarray:
    """Return the length, branch count and end point count of each object. `mask` is consumed."""
    factors = _get_upsampling_factors(aspect)
    for axis in np.flatnonzero(factors > 1):
        mask = mask.repeat(factors[axis], axis)
    starts, spacing = starts * factors[0], aspect / factors
    mask |= _smooth_array(mask) > 0.5  # fills the pits of a ragged edge, and keeps thin lines
    distances = _fill_pinholes(mask, starts, spacing)
    indices = np.flatnonzero(mask)
    levels = LEVELS_PER_PIXEL * _smooth_array(distances).ravel()[indices]
    indices = thin_in_place(mask, indices, levels.astype(np.int64))
    for remaining_passes in reversed(range(MAX_PRUNING_PASSES)):
        if not _has_adjacent_pixels(mask, indices):
            return np.zeros((3, len(starts)))
        branches = Branches.from_skeleton(mask, distances, spacing, aspect.max())
        artefacts = branches.find_artefact_nodes()
        if not (len(artefacts) and remaining_passes):
            break
        mask[*branches.coordinates[artefacts].T] = False
        indices = indices[mask.ravel()[indices]]
        indices = thin_in_place(mask, indices, np.zeros_like(indices))

    def sum_by_object(nodes: np.ndarray, values: np.ndarray | None = None) -> np.ndarray:
        objects = np.searchsorted(starts, branches.coordinates[nodes, 0], "right") - 1
        return np.bincount(objects, values, len(starts))

    branch_lengths, branch_points = branches.measure_centrelines()
    lengths = sum_by_object(branches.ends[0], branch_lengths)
    tips = branches.ends[branches.is_tip & ~branches.is_round]
    return np.array([lengths, sum_by_object(branch_points), sum_by_object(tips)])


def _smooth_array(array: np.ndarray) -> np.ndarray:
    return scipy.ndimage.gaussian_filter(
        array, SMOOTHING_SIGMA, output=np.float32, mode="constant", radius=2 * PADDING
    )


def _fill_pinholes(mask: np.ndarray, starts: np.ndarray, aspect: np.ndarray) -> np.ndarray:
    """Fill the small holes of `mask`, or in 3D all cavities. Return its distance transform."""
    holes = label_holes(mask)
    indices = np.flatnonzero(holes)
    if mask.ndim == 2 and len(indices):
        row_radii = compute_distance_transform(mask, aspect).max(axis=1)
        objects = np.searchsorted(starts, indices // mask.shape[1], "right") - 1
        radii = np.maximum.reduceat(row_radii, starts)[objects]
        limits = np.maximum(PINHOLE_AREA_RATIO * radii**2 / aspect.prod(), MIN_PINHOLE_PIXELS)
        hole_ids = holes.ravel()[indices]
        indices = indices[np.bincount(hole_ids)[hole_ids] <= limits]
    mask.ravel()[indices] = True
    return compute_distance_transform(mask, aspect)


def _has_adjacent_pixels(mask: np.ndarray, indices: np.ndarray) -> bool:
    steps = np.indices((3,) * mask.ndim).reshape(mask.ndim, -1).T - 1
    offsets = steps @ np.array(mask.strides)
    return any(mask.ravel()[indices + offset].any() for offset in offsets[offsets > 0])
