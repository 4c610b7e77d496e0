"""Second-order pooling over every pixel of overlapping regions, in 2D and 3D.

Outer products are summed once for each atom, and then over the atoms of each region.
"""

import numpy as np

from napari_o2p.kernels import parallel
from napari_o2p.kernels.compiling import kernel
from napari_o2p.kernels.simd import load, splat, store
from napari_o2p.pooling.matrix_log import log_triangles
from napari_o2p.pooling.normalise import combine_blocks
from napari_o2p.regions import Regions

FEATURE_COUNT = 16  # of the pooled features, which fill two SIMD vectors
RIDGE = 1e-2  # added to the diagonal before the matrix logarithm
POWER = 0.75  # of the signed power normalisation


def pool_atoms(
    regions: Regions, channels: np.ndarray, weights: np.ndarray, extra_channels: np.ndarray
) -> np.ndarray:
    """Return the log-2avg descriptors of ``[[*channels, 1] @ weights, *extra_channels]``.

    That feature vector must have `FEATURE_COUNT` values.
    """
    used_atoms = np.unique(regions.members.indices)
    rows = np.full(regions.atoms.count, -1, np.int32)
    rows[used_atoms] = np.arange(len(used_atoms))
    projection = np.zeros((len(channels) + len(extra_channels) + 1, FEATURE_COUNT), np.float32)
    projection[[*range(len(channels)), -1], : weights.shape[1]] = weights
    projection[len(channels) : -1, weights.shape[1] :] = np.eye(len(extra_channels))
    sums = np.zeros((len(used_atoms), FEATURE_COUNT, FEATURE_COUNT), np.float32)
    inputs = channels.reshape(len(channels), -1), extra_channels.reshape(len(extra_channels), -1)
    worker_count = parallel.get_worker_count()  # each thread scans all pixels for its own atoms
    arguments = (regions.atoms.labels.ravel(), rows, *inputs, projection, sums)
    parallel.run_in_chunks(
        _sum_products,
        len(used_atoms),
        *arguments,
        grain=max(1, -(-len(used_atoms) // worker_count)),
    )
    triangles = regions.members[:, used_atoms] @ sums[:, *np.triu_indices(FEATURE_COUNT)]
    means = np.ascontiguousarray(triangles / regions.areas.clip(1)[:, None], np.float32)
    return combine_blocks([log_triangles(means, RIDGE)], POWER)


@kernel
def _sum_products(
    atoms: np.ndarray,
    rows: np.ndarray,
    channels: np.ndarray,
    extra_channels: np.ndarray,
    projection: np.ndarray,
    sums: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Add each pixel's ``outer(x, x)`` to ``sums[rows[atom]]``, for rows `start` to `stop`.

    x is ``[*channels, *extra_channels, 1] @ projection`` at that pixel.
    """
    x = np.empty(FEATURE_COUNT, np.float32)
    for pixel in range(len(atoms)):
        row = rows[np.uintp(atoms[pixel])]
        if not start <= row < stop:
            continue
        low, high = (
            load(projection, projection.size - FEATURE_COUNT),
            load(projection, projection.size - 8),
        )
        for k in range(len(projection) - 1):
            value = splat(
                channels[k, pixel]
                if k < len(channels)
                else extra_channels[k - len(channels), pixel]
            )
            low = low + value * load(projection, k * FEATURE_COUNT)
            high = high + value * load(projection, k * FEATURE_COUNT + 8)
        store(x, 0, low), store(x, 8, high)
        for k in range(FEATURE_COUNT):
            offset, value = (row * FEATURE_COUNT + k) * FEATURE_COUNT, splat(x[k])
            store(sums, offset, load(sums, offset) + value * low)
            store(sums, offset + 8, load(sums, offset + 8) + value * high)
