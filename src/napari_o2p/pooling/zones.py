"""Pooling over three zones of each region: its core, its rim and a ring around it.

A single average cannot distinguish a whole cell from half of one, or from two. The zones can: the
rim and the ring differ if the outline is correct, and the core is uniform if it is one object.
"""

import numpy as np

from napari_o2p.kernels import parallel
from napari_o2p.kernels.compiling import kernel
from napari_o2p.kernels.simd import add_products, copy_floats, multiply_matrices, round_up
from napari_o2p.regions import Regions, as_volume, get_csr_indices

ZONE_COUNT = 3
CORE_ZONE, RIM_ZONE, RING_ZONE = range(ZONE_COUNT)
OUTSIDE, INSIDE, BEYOND_IMAGE = 0, 1, 2  # the state of a lattice point
RING_WIDTH = 4  # lattice steps
RIM_WIDTH = 2.2  # lattice steps; the chamfer distances below this are 1, 1.4 and 2
MAX_DEPTH = 12  # lattice steps, at which the depth feature is clipped
MAX_LATTICE_SIDE = 128
MAX_SAMPLED_SLICES = 12
EXTRA_FEATURE_COUNT = 3  # a constant, the depth within the region, and the distance from its centre
SAMPLES_PER_REGION = 250
SAMPLES_PER_RUN = 128  # samples that are multiplied at a time


def get_zone_margin(regions: Regions) -> int:
    """Return how many pixels the rings of `regions` extend beyond their bounding boxes."""
    return int((RING_WIDTH + 1) * _compute_strides(regions).max())


def _compute_strides(regions: Regions) -> np.ndarray:
    """Return each region's lattice stride, which grows with its size and widens its zones."""
    sides = np.diff(regions.boxes, axis=1)[:, 0]
    area = regions.areas / (sides[:, 0].clip(1) if sides.shape[1] == 3 else 1)
    strides = np.maximum(
        np.sqrt(area / SAMPLES_PER_REGION), sides[:, -2:].max(axis=1) / MAX_LATTICE_SIDE
    )
    return np.maximum(strides, 1)


def compute_feature_map(
    channels: np.ndarray, weights: np.ndarray, extra_channels: np.ndarray
) -> np.ndarray:
    """Return (*shape, features): ``[*channels, 1] @ weights``, then the `extra_channels`."""
    width, pixel_count = weights.shape[1], channels[0].size
    out = np.empty((pixel_count, width + len(extra_channels)), np.float32)
    rows = (channels.reshape(-1, pixel_count), extra_channels.reshape(-1, pixel_count))
    weights = np.pad(weights, ((0, 0), (0, -width % 16)))
    parallel.run_in_chunks(
        _project_features, pixel_count, *rows, weights, out, grain=32 * SAMPLES_PER_RUN
    )
    return out.reshape(*channels.shape[1:], -1)


def compute_zone_moments(
    features: np.ndarray, regions: Regions, origin: np.ndarray | None = None, downsampling: int = 1
) -> np.ndarray:
    """Return (3 * regions, triangle): the mean outer product of the features in each zone.

    `features` is (*shape, width). It starts at `origin` in the image, and has every
    `downsampling`-th pixel. In a volume, zones are computed slice by slice.
    """
    ndim, width = len(regions.shape), features.shape[-1]
    size = width + EXTRA_FEATURE_COUNT
    boxes = np.tile([[0], [1]], (len(regions), 1, 3))
    boxes[..., -ndim:] = regions.boxes
    origin_3d = np.zeros(3, np.intp)
    origin_3d[-ndim:] = 0 if origin is None else origin
    out = np.zeros((len(regions), ZONE_COUNT, size * (size + 1) // 2), np.float32)
    parallel.run_in_chunks(
        _pool_zones,
        len(regions),
        features.reshape(-1, *features.shape[-3:]),
        origin_3d,
        downsampling,
        as_volume(regions.atoms.labels),
        regions.atoms.count,
        *get_csr_indices(regions.members),
        boxes,
        np.ascontiguousarray(regions.centroids_and_covariances[0][:, -2:]),
        _compute_strides(regions),
        round_up(size),
        out,
        grain=8,
    )
    return out.reshape(-1, out.shape[2])


@kernel
def _project_features(
    channels: np.ndarray,
    extra_channels: np.ndarray,
    weights: np.ndarray,
    out: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Compute `compute_feature_map` for the flat pixel indices `start` to `stop`."""
    (pixel_count, column_count), side = out.shape, weights.shape[1]
    width = column_count - len(extra_channels)
    inputs = np.ones((len(weights), SAMPLES_PER_RUN), np.float32)
    product = np.empty((SAMPLES_PER_RUN, side), np.float32)
    for first in range(start, stop, SAMPLES_PER_RUN):
        count = min(SAMPLES_PER_RUN, stop - first)
        for k in range(len(channels)):
            copy_floats(channels, k * pixel_count + first, inputs, k * SAMPLES_PER_RUN, count)
        multiply_matrices(inputs, np.bool_(True), weights, product)
        for n in range(count):
            copy_floats(product, n * side, out, (first + n) * column_count, width)
            for k in range(len(extra_channels)):
                out[np.uintp(first + n), np.uintp(width + k)] = extra_channels[
                    k, np.uintp(first + n)
                ]


@kernel
def _compute_chamfer_distance(state: np.ndarray, depth: np.ndarray) -> None:
    """Write each `INSIDE` point's chamfer distance to the nearest `OUTSIDE` one, and vice versa.

    Points that are `BEYOND_IMAGE` count as neither.
    """
    height, width = state.shape
    for y in range(height):
        for x in range(width):
            depth[y, x] = 99
    states, depths = state.reshape(-1), depth.reshape(-1)
    for direction in (1, -1):
        for y in range(1, height - 1):
            for x in range(1, width - 1):
                index = y * width + x if direction == 1 else (height - y) * width - 1 - x
                point_state, best = states[np.uintp(index)], depths[np.uintp(index)]
                for k in range(4):  # three neighbours in the previous row, and one in this row
                    neighbour = np.uintp(index - direction * (width + k - 1 if k < 3 else 1))
                    is_opposite = states[neighbour] + point_state == INSIDE + OUTSIDE
                    distance = np.float32(0) if is_opposite else depths[neighbour]
                    best = min(best, np.float32(1 if k & 1 else 1.4) + distance)
                depths[np.uintp(index)] = best


@kernel
def _pool_zones(
    features: np.ndarray,
    origin: np.ndarray,
    downsampling: int,
    atoms: np.ndarray,
    atom_count: int,
    indptr: np.ndarray,
    indices: np.ndarray,
    boxes: np.ndarray,
    centres: np.ndarray,
    strides: np.ndarray,
    side: int,
    out: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Write each zone's mean outer product of ``[*features, 1, depth, distance from centre]``.

    Each region is rasterized on its own lattice, whose distance transform defines the zones.
    """
    width, scale = features.shape[3], 1 / downsampling
    atom_states = np.zeros(atom_count, np.uint8)
    size = width + EXTRA_FEATURE_COUNT
    rows = np.zeros((ZONE_COUNT, SAMPLES_PER_RUN, side), np.float32)  # buffered samples
    product = np.empty((side, side), np.float32)
    counts = np.empty(ZONE_COUNT, np.intp)
    for region in range(start, stop):
        for member in range(indptr[region], indptr[region + 1]):
            atom_states[indices[member]] = INSIDE
        box, stride = boxes[region], strides[region]
        box_height, box_width = box[1, 1] - box[0, 1], box[1, 2] - box[0, 2]
        shape = (
            int(box_height / stride) + 2 * RING_WIDTH + 3,
            int(box_width / stride) + 2 * RING_WIDTH + 3,
        )
        top, left = box[0, 1] - (RING_WIDTH + 0.5) * stride, box[0, 2] - (RING_WIDTH + 0.5) * stride
        state, depth = np.empty(shape, np.uint8), np.empty(shape, np.float32)
        radius = max(box_height + box_width, 1) / 4
        for zone in range(ZONE_COUNT):
            counts[zone] = 0
        for z in range(box[0, 0], box[1, 0], 1 + (box[1, 0] - box[0, 0]) // MAX_SAMPLED_SLICES):
            for i in range(shape[0]):
                for j in range(shape[1]):
                    y, x = top + i * stride, left + j * stride
                    is_in_image = 0 <= y < atoms.shape[1] and 0 <= x < atoms.shape[2]
                    state[i, j] = (
                        atom_states[atoms[z, int(y), int(x)]] if is_in_image else BEYOND_IMAGE
                    )
            _compute_chamfer_distance(state, depth)
            slice_index = min((z - origin[0]) // downsampling, len(features) - 1)
            for i in range(1, shape[0] - 1):
                for j in range(1, shape[1] - 1):
                    distance = min(depth[i, j], MAX_DEPTH)
                    if state[i, j] == INSIDE:
                        zone = RIM_ZONE if distance < RIM_WIDTH else CORE_ZONE
                    elif state[i, j] == OUTSIDE and distance <= RING_WIDTH - 0.5:
                        zone = RING_ZONE
                    else:
                        continue
                    y, x = int(top + i * stride), int(left + j * stride)
                    v = min(int(max(y - origin[1], 0) * scale), features.shape[1] - 1)
                    u = min(int(max(x - origin[2], 0) * scale), features.shape[2] - 1)
                    pixel = (slice_index * features.shape[1] + v) * features.shape[2] + u
                    n = counts[zone] % SAMPLES_PER_RUN
                    copy_floats(
                        features, pixel * width, rows, (zone * SAMPLES_PER_RUN + n) * side, width
                    )
                    dy, dx = y - centres[region, 0], x - centres[region, 1]
                    rows[zone, n, width], rows[zone, n, width + 1] = 1, distance / 3
                    rows[zone, n, width + 2] = np.sqrt(dy * dy + dx * dx) / radius
                    counts[zone] += 1
                    if n == SAMPLES_PER_RUN - 1:
                        add_products(rows[zone], size, product, out[region, zone])
        for zone in range(ZONE_COUNT):
            triangle, gain = out[region, zone], np.float32(1 / max(counts[zone], 1))
            add_products(rows[zone, : counts[zone] % SAMPLES_PER_RUN], size, product, triangle)
            for k in range(len(triangle)):
                triangle[k] *= gain
        for member in range(indptr[region], indptr[region + 1]):
            atom_states[indices[member]] = OUTSIDE
