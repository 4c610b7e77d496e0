"""Second-order statistics of regions, with the computation shared where regions overlap."""

from typing import Any

import numpy as np

from napari_o2p.features.sampler import Sampler
from napari_o2p.kernels import parallel
from napari_o2p.kernels.compiling import kernel
from napari_o2p.kernels.simd import LANES, load, maximum, round_up, splat, store
from napari_o2p.pooling.sampling import RegionSampling

MIN_BOX_SIZE = 16  # pixels; below this, position and scale terms would dominate the descriptor
POSITION_TERM_COUNT = 6
MAX_SUM_LENGTH = 2048  # floats (128 samples) in a partial sum, which limits the rounding error


def is_first_order(pooling: str) -> bool:
    return pooling in ("1avg", "1max")


def compute_position_maps(boxes: np.ndarray, origin: np.ndarray, scale_weight: float) -> np.ndarray:
    """Return (regions, 6, 4) maps from (1, x, y, size) to position and scale within each box."""
    top, left = (boxes[:, 0] - origin)[:, -2:].T
    height, width = np.maximum(boxes[:, 1] - boxes[:, 0], MIN_BOX_SIZE)[:, -2:].T
    position_maps = np.zeros((len(boxes), POSITION_TERM_COUNT, 4))
    for term, (start, axis, side) in enumerate(
        ((left, 1, width), (top, 2, height), (left, 1, height), (top, 2, width))
    ):
        position_maps[:, term, 0], position_maps[:, term, axis] = -start / side, 1 / side
    position_maps[:, 4, 3], position_maps[:, 5, 3] = scale_weight / height, scale_weight / width
    return position_maps


def pool_moments(
    sampler: Sampler,
    sampling: RegionSampling,
    origin: np.ndarray,
    pooling: str,
    position_maps: np.ndarray,
) -> tuple[np.ndarray, np.ndarray | None]:
    """Compute the sum, or the maximum, of the outer products of each region's samples.

    Only the upper triangle is filled, and first-order poolings keep only the last 16 columns. A
    maximum does not commute with `position_maps`, so for "2max" the position columns are returned
    separately.
    """
    side = round_up(sampler.feature_count + 4)
    use_max = pooling.endswith("max")
    shape = (sampling.members.shape[0], side, 16 if is_first_order(pooling) else side)
    moments = np.full(shape, -np.inf, np.float32) if use_max else np.zeros(shape, np.float32)
    position_maxima = None
    if pooling == "2max" and sampler.enriched:
        position_maxima = np.full(
            (len(position_maps), POSITION_TERM_COUNT, side + LANES), -np.inf, np.float32
        )
    blocks = np.column_stack(np.triu_indices(side // 16))
    if is_first_order(pooling):
        blocks = blocks[blocks[:, 1] == blocks.max()]
    for batch in sampling.iterate_batches(sampler, origin):
        parallel.run_in_chunks(_pool_blocks, len(blocks), *batch, blocks, use_max, moments)
        if position_maxima is not None:
            parallel.run_in_chunks(
                _compute_position_maxima, len(position_maps), *batch, position_maps, position_maxima
            )
    return moments, position_maxima


def compute_statistics(
    sampler: Sampler,
    moments: np.ndarray,
    position_maxima: np.ndarray | None,
    pooling: str,
    position_maps: np.ndarray,
) -> np.ndarray:
    """Convert the result of `pool_moments` to vectors, or upper triangles, of enriched features."""
    width = sampler.feature_count
    counts = moments[:, -4, -4].astype(float)
    gains = np.where(counts > 0.5, 1 / np.maximum(counts, 1), 0)
    if not sampler.enriched:
        position_maps = position_maps[:, :0]
    columns = np.where(counts[:, None, None] > 0.5, moments[:, :, -4:], 0).astype(float)
    if is_first_order(pooling):
        values = np.hstack([columns[:, :width, 0], (position_maps @ columns[:, -4:, :1])[..., 0]])
        return (values * gains[:, None]).astype(np.float32)
    if position_maxima is None:
        columns = np.hstack(
            [columns[:, :width], position_maps @ columns[:, -4:]]
        ) @ position_maps.swapaxes(1, 2)
    else:
        columns = np.dstack(
            [position_maxima[:, :, :width], position_maxima[:, :, -LANES:-2]]
        ).swapaxes(1, 2)
    size = columns.shape[1]
    out = np.zeros((len(moments), size * (size + 1) // 2), np.float32)
    columns = np.ascontiguousarray(columns, np.float32)
    parallel.run_in_chunks(
        _pack_triangles, len(out), moments, width, columns, gains.astype(np.float32), out, grain=8
    )
    return out


@kernel
def _pool_blocks(
    samples: np.ndarray,
    starts: np.ndarray,
    indptr: np.ndarray,
    indices: np.ndarray,
    blocks: np.ndarray,
    use_max: bool,
    moments: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Reduce 16 x 16 blocks of ``outer(x, x)`` over each region's samples, by sum or maximum.

    Samples are first reduced within each group, which `starts` delimits. Then each region reduces
    its groups, which `indptr` and `indices` list.
    """
    (_, side, column_count), values = moments.shape, samples.reshape(-1)
    sums = np.empty((len(starts) - 1) * 256, np.float32)
    for block_row, block_column in blocks[start:stop]:
        left, right = block_row * samples[0].size, block_column * samples[0].size
        for k in range(0, len(sums), LANES):
            store(sums, k, splat(-np.inf if use_max else 0))
        for group in range(len(starts) - 1):
            end = 16 * starts[group + 1]
            for first in range(16 * starts[group], end, MAX_SUM_LENGTH):
                length = min(MAX_SUM_LENGTH, end - first)
                for row in range(0, 16, 4):
                    i, j = left + first + row, right + first
                    if use_max:  # a literal argument is compiled in, so the loop has no branch
                        tile = _reduce_products(values, i, j, length, True)
                    else:
                        tile = _reduce_products(values, i, j, length, False)
                    _merge_tile(sums, group * 256 + row * 16, np.intp(16), tile, use_max)

        for row in range(0, 16, 4):
            for region in range(len(indptr) - 1):
                groups = indices[indptr[region] : indptr[region + 1]]
                if len(groups):
                    if use_max:
                        tile = _reduce_rows(sums, row, groups, True)
                    else:
                        tile = _reduce_rows(sums, row, groups, False)
                    # `moments` has only the last `column_count` of the matrix's `side` columns.
                    column = block_column * 16 - (side - column_count)
                    offset = (region * side + block_row * 16 + row) * column_count + column
                    _merge_tile(moments.reshape(-1), offset, column_count, tile, use_max)


@kernel
def _reduce_pair(left: Any, right: Any, use_max: bool) -> Any:
    return maximum(left, right) if use_max else left + right


@kernel
def _reduce_products(values: np.ndarray, left: int, right: int, length: int, use_max: bool) -> Any:
    """Reduce, over a run of samples, the outer product of 4 values at `left` and 16 at `right`."""
    a0 = a1 = b0 = b1 = c0 = c1 = d0 = d1 = splat(-np.inf if use_max else 0)
    for k in range(0, length, 16):
        low, high, offset = load(values, right + k), load(values, right + k + 8), left + k
        a, b = splat(values[np.uintp(offset)]), splat(values[np.uintp(offset + 1)])
        c, d = splat(values[np.uintp(offset + 2)]), splat(values[np.uintp(offset + 3)])
        a0, a1 = _reduce_pair(a0, a * low, use_max), _reduce_pair(a1, a * high, use_max)
        b0, b1 = _reduce_pair(b0, b * low, use_max), _reduce_pair(b1, b * high, use_max)
        c0, c1 = _reduce_pair(c0, c * low, use_max), _reduce_pair(c1, c * high, use_max)
        d0, d1 = _reduce_pair(d0, d * low, use_max), _reduce_pair(d1, d * high, use_max)
    return a0, a1, b0, b1, c0, c1, d0, d1


@kernel
def _reduce_rows(sums: np.ndarray, row: int, groups: np.ndarray, use_max: bool) -> Any:
    """Reduce ``sums.reshape(-1, 16, 16)[groups, row : row + 4]`` over its first axis."""
    a0 = a1 = b0 = b1 = c0 = c1 = d0 = d1 = splat(-np.inf if use_max else 0)
    for group in groups:
        offset = group * 256 + row * 16
        a0 = _reduce_pair(a0, load(sums, offset), use_max)
        a1 = _reduce_pair(a1, load(sums, offset + 8), use_max)
        b0 = _reduce_pair(b0, load(sums, offset + 16), use_max)
        b1 = _reduce_pair(b1, load(sums, offset + 24), use_max)
        c0 = _reduce_pair(c0, load(sums, offset + 32), use_max)
        c1 = _reduce_pair(c1, load(sums, offset + 40), use_max)
        d0 = _reduce_pair(d0, load(sums, offset + 48), use_max)
        d1 = _reduce_pair(d1, load(sums, offset + 56), use_max)
    return a0, a1, b0, b1, c0, c1, d0, d1


@kernel
def _merge_tile(array: np.ndarray, start: int, stride: int, tile: Any, use_max: bool) -> None:
    """Reduce a 4 x 16 `tile` of eight vectors into `array`, from the flat index `start`."""
    for k in range(8):
        offset = start + (k >> 1) * stride + (k & 1) * LANES
        store(array, offset, _reduce_pair(load(array, offset), tile[k], use_max))


@kernel
def _compute_position_maxima(
    samples: np.ndarray,
    starts: np.ndarray,
    indptr: np.ndarray,
    indices: np.ndarray,
    position_maps: np.ndarray,
    position_maxima: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Write the maximum of ``outer(terms, [*x, *terms])`` over each region's samples x.

    `terms` is the region's position map applied to (1, x, y, size), the last four values of x.
    """
    block_count, sample_count, _ = samples.shape
    terms = np.zeros((64, LANES), np.float32)
    for region in range(start, stop):
        maxima, position_map = position_maxima[region], position_maps[region]
        row_length = position_maxima.shape[2]
        for member in range(indptr[region], indptr[region + 1]):
            end = starts[indices[member] + 1]
            for first in range(starts[indices[member]], end, 64):
                length = min(64, end - first)
                for n in range(length):
                    last_block = samples[block_count - 1, first + n]
                    for t in range(POSITION_TERM_COUNT):
                        terms[n, t] = (
                            position_map[t, 0]
                            + position_map[t, 1] * last_block[13]
                            + position_map[t, 2] * last_block[14]
                            + position_map[t, 3] * last_block[15]
                        )
                for j in range(0, row_length, LANES):
                    a = b = c = d = e = f = splat(-np.inf)
                    for n in range(length):
                        offset = ((j >> 4) * sample_count + first + n) * 16 + (j & 8)
                        value = (
                            load(samples, offset)
                            if j < block_count * 16
                            else load(terms, n * LANES)
                        )
                        a = maximum(a, value * splat(terms[n, 0]))
                        b = maximum(b, value * splat(terms[n, 1]))
                        c = maximum(c, value * splat(terms[n, 2]))
                        d = maximum(d, value * splat(terms[n, 3]))
                        e = maximum(e, value * splat(terms[n, 4]))
                        f = maximum(f, value * splat(terms[n, 5]))
                    for t, value in enumerate((a, b, c, d, e, f)):
                        store(
                            maxima,
                            t * row_length + j,
                            maximum(load(maxima, t * row_length + j), value),
                        )


@kernel
def _pack_triangles(
    moments: np.ndarray,
    width: int,
    columns: np.ndarray,
    gains: np.ndarray,
    out: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Write the upper triangle of ``gain * [moments[:width, :width], columns]`` for each region."""
    for region in range(start, stop):
        offset, gain = 0, gains[region]
        for i in range(columns.shape[1] if gain else 0):
            for part in (
                moments[region, min(i, width), i:width],
                columns[region, i, max(i - width, 0) :],
            ):
                target = out[region, offset:]
                for j in range(len(part)):
                    target[j] = gain * part[j]
                offset += len(part)
