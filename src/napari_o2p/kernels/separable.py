"""Separable linear filters: Gaussian blur and resampling."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod

import numpy as np

from napari_o2p.kernels import parallel
from napari_o2p.kernels.compiling import kernel
from napari_o2p.kernels.simd import LANES, load, splat, store

TRUNCATE = 2.5  # the radius of a Gaussian kernel, in standard deviations

# Two (outputs, taps) arrays: the input indices that each output sums, and their weights.
Taps = tuple[np.ndarray, np.ndarray]


def get_blur_radius(sigma: float) -> int:
    return int(np.ceil(TRUNCATE * sigma))


@lru_cache(256)
def make_gaussian_taps(length: int, sigma: float, step: int = 1) -> Taps:
    """Return Gaussian taps centred on each block of `step` inputs, reflected at the ends."""
    offsets = np.arange(-get_blur_radius(sigma), get_blur_radius(sigma) + step)
    weights = np.exp(-0.5 * ((offsets - (step - 1) / 2) / sigma) ** 2)
    sources = (np.arange(0, length, step)[:, None] + offsets) % (2 * length)
    sources = np.minimum(sources, 2 * length - 1 - sources)
    return sources, np.tile(weights / weights.sum(), (len(sources), 1)).astype(np.float32)


def make_linear_taps(length: int, step: float, outputs: slice) -> Taps:
    """Return linear taps for `outputs` that lie `step` inputs apart, antialiased if step > 1."""
    centres = (np.arange(outputs.start, outputs.stop)[:, None] + 0.5) * step - 0.5
    radius = max(step, 1.0)
    sources = np.floor(centres - radius).astype(np.intp) + 1 + np.arange(int(np.ceil(2 * radius)))
    weights = np.maximum(1 - np.abs(sources - centres) / radius, 0)
    weights /= weights.sum(axis=1, keepdims=True)
    return sources.clip(0, length - 1), weights.astype(np.float32)


def apply_taps(array: np.ndarray, axis: int, taps: Taps) -> np.ndarray:
    """Replace an axis of a float32 array by weighted sums along it."""
    array = np.ascontiguousarray(array)
    outer_shape, inner_shape = array.shape[:axis], array.shape[axis + 1 :]
    out = np.empty((*outer_shape, len(taps[0]), *inner_shape), np.float32)
    lines = array.reshape(prod(outer_shape), array.shape[axis], prod(inner_shape))
    parallel.run_in_chunks(
        _sum_lines, len(lines) * len(taps[0]), lines, *taps, out.reshape(-1), grain=128
    )
    return out


def resize_array(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Resample the last axes of a float32 array to `shape`."""
    for axis, size in enumerate(shape, array.ndim - len(shape)):
        length = array.shape[axis]
        if size != length:
            array = apply_taps(array, axis, make_linear_taps(length, length / size, slice(0, size)))
    return array


def gaussian_blur(
    array: np.ndarray, sigmas: Sequence[float], out: np.ndarray | None = None
) -> np.ndarray:
    """Blur the last axes of a float32 array, with one sigma for each."""
    for axis, sigma in enumerate(sigmas[:-2], array.ndim - len(sigmas)):
        array = apply_taps(array, axis, make_gaussian_taps(array.shape[axis], sigma))
    images = np.ascontiguousarray(array).reshape(-1, *array.shape[-2:])
    out = np.empty(array.shape, np.float32) if out is None else out
    vertical_taps = make_gaussian_taps(array.shape[-2], sigmas[-2])
    sources, weights = make_gaussian_taps(array.shape[-1], sigmas[-1])
    padded_columns = np.concatenate([sources[:, 0], sources[-1, 1:]])
    row_count = len(images) * images.shape[1]
    parallel.run_in_chunks(
        _blur_rows,
        row_count,
        images,
        *vertical_taps,
        padded_columns,
        weights[0],
        out.reshape(-1),
        grain=128,
    )
    return out


@kernel
def _compute_weighted_sum(
    source: np.ndarray,
    starts: np.ndarray,
    weights: np.ndarray,
    out: np.ndarray,
    offset: int,
    length: int,
) -> None:
    """Set ``out[offset + j] = sum(weights * source[starts + j])`` for j in range(length)."""
    if length < LANES:
        for j in range(length):
            value = np.float32(0)
            for tap in range(len(weights)):
                value += weights[tap] * source[starts[tap] + j]
            out[offset + j] = value
    elif length < 64:
        for block in range(0, length, LANES):
            j = min(block, length - LANES)  # the last block overlaps the previous one
            a = splat(0)
            for tap in range(len(weights)):
                a = a + splat(weights[tap]) * load(source, starts[tap] + j)
            store(out, offset + j, a)
    else:  # eight independent accumulators hide the latency of each addition
        for block in range(0, length, 64):
            j = min(block, length - 64)
            a = b = c = d = e = f = g = h = splat(0)
            for tap in range(len(weights)):
                weight, index = splat(weights[tap]), starts[tap] + j
                a, b = a + weight * load(source, index), b + weight * load(source, index + 8)
                c, d = c + weight * load(source, index + 16), d + weight * load(source, index + 24)
                e, f = e + weight * load(source, index + 32), f + weight * load(source, index + 40)
                g, h = g + weight * load(source, index + 48), h + weight * load(source, index + 56)
            index = offset + j
            (
                store(out, index, a),
                store(out, index + 8, b),
                store(out, index + 16, c),
                store(out, index + 24, d),
            )
            index += 32
            (
                store(out, index, e),
                store(out, index + 8, f),
                store(out, index + 16, g),
                store(out, index + 24, h),
            )


@kernel
def _sum_lines(
    lines: np.ndarray,
    sources: np.ndarray,
    weights: np.ndarray,
    out: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Apply taps to the middle axis of the (outer, length, inner) array `lines`.

    Equals ``einsum("pt,opti->opi", weights, lines[:, sources])``, for the flattened (o, p) indices
    from `start` to `stop`.
    """
    _, length, inner_size = lines.shape
    flat, starts = lines.reshape(-1), np.empty(sources.shape[1], np.intp)
    outer_index, position = divmod(start, len(sources))
    for line in range(start, stop):
        if inner_size == 1:
            value = np.float32(0)
            for tap in range(len(starts)):
                value += (
                    weights[position, tap] * flat[outer_index * length + sources[position, tap]]
                )
            out[line] = value
        else:
            for tap in range(len(starts)):
                starts[tap] = (outer_index * length + sources[position, tap]) * inner_size
            _compute_weighted_sum(
                flat, starts, weights[position], out, line * inner_size, inner_size
            )
        position += 1
        if position == len(sources):
            outer_index, position = outer_index + 1, 0


@kernel
def _blur_rows(
    images: np.ndarray,
    sources: np.ndarray,
    vertical_weights: np.ndarray,
    padded_columns: np.ndarray,
    horizontal_weights: np.ndarray,
    out: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Blur the rows `start` to `stop` of a stack of 2D images.

    Equals `apply_taps` along y and then along x, with one padded row as the only intermediate.
    """
    _, height, width = images.shape
    radius = len(horizontal_weights) // 2
    flat, row = images.reshape(-1), np.empty(len(padded_columns), np.float32)
    starts, shifts = np.empty(sources.shape[1], np.intp), np.empty(len(horizontal_weights), np.intp)
    for tap in range(len(horizontal_weights)):
        shifts[tap] = tap
    for line in range(start, stop):
        y = line % height
        for tap in range(len(starts)):
            starts[tap] = (line - y + sources[y, tap]) * width
        _compute_weighted_sum(flat, starts, vertical_weights[y], row, radius, width)
        for x in range(radius):
            row[x] = row[radius + padded_columns[x]]
            row[radius + width + x] = row[radius + padded_columns[radius + width + x]]
        _compute_weighted_sum(row, shifts, horizontal_weights, out, line * width, width)
