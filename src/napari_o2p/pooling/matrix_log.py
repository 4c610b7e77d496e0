"""The logarithm of symmetric matrices without eigendecomposition, eight matrices at a time.

Scale X so that its spectrum lies in (0, 1]. The squaring iteration Y -> Y (2p - Y) / p^2, with a
pivot p slightly under 1, keeps the spectrum there and doubles its lower end. The logarithm is, to
within 2e-3, a fixed linear combination of X and its iterates. Each iteration costs one symmetric
matrix square.
"""

from functools import cache

import numpy as np
from numpy.typing import ArrayLike

from napari_o2p.kernels import parallel
from napari_o2p.kernels.compiling import kernel
from napari_o2p.kernels.parallel import Progress
from napari_o2p.kernels.simd import LANES, create_aligned_zeros, load, round_up, splat, store
from napari_o2p.pooling.deflation import deflate_matrices, undo_deflation

# A lower pivot needs fewer iterations, and fits the logarithm less accurately.
EXACT_PIVOT, FAST_PIVOT = 0.93, 0.83
# Matrices whose bound on the relative error exceeds this fall back to an eigendecomposition.
EXACT_TOLERANCE, FAST_TOLERANCE = 1e-3, 1e-2
MIN_ITERATIONS = 3
MAX_CONDITION_NUMBER = 1e5  # beyond this, float32 rounding reaches the smallest eigenvalues
MIN_DEFLATION_SIZE = 100  # for smaller matrices, deflation costs about as much as it saves


def logm(
    matrices: ArrayLike,
    *,
    ridge: float = 1e-3,
    workers: int | None = None,
    progress: Progress | None = None,
) -> np.ndarray:
    """Compute ``log(M + ridge I)`` for a stack of positive semi-definite matrices.

    Parameters
    ----------
    matrices : (..., d, d) array
        Symmetric matrices. Eigenvalues that are clearly negative count as zero.
    ridge : float
        Added to the diagonal; must be positive.
    workers, progress
        Number of threads, and a callback ``progress(done, total)`` that cancels by raising.

    Returns
    -------
    (..., d, d) float32 array
        With a relative Frobenius error of at most 1e-3.
    """
    stack = np.asarray(matrices)
    if stack.ndim < 2 or stack.shape[-1] != stack.shape[-2] or stack.shape[-1] == 0:
        raise ValueError(f"matrices has shape {stack.shape}; expected (..., d, d).")
    if stack.dtype.kind not in "biuf":
        raise ValueError(f"matrices has type {stack.dtype}; expected real numbers.")
    if not 0 < ridge < np.inf:
        raise ValueError(f"ridge is {ridge}; expected a positive number.")
    size = stack.shape[-1]
    layout = np.arange(size * size, dtype=np.uint32).reshape(size, size)
    flat = stack.reshape(-1, size * size)
    out = np.empty(flat.shape, np.float32)
    with parallel.execution_context(workers, progress):
        parallel.run_in_chunks(
            _log_rows,
            len(flat),
            flat,
            layout,
            ridge,
            EXACT_PIVOT,
            EXACT_TOLERANCE,
            out,
            grain=LANES,
        )
    return out.reshape(stack.shape)


def log_triangles(triangles: np.ndarray, ridge: float) -> np.ndarray:
    """Compute `logm` of matrices that are stored as upper triangles, one in each row."""
    layout = _get_triangle_layout(int(np.sqrt(2 * triangles.shape[1])))
    out = np.empty_like(triangles)
    use_deflation = len(layout) >= MIN_DEFLATION_SIZE

    def compute_chunk(start: int, stop: int) -> None:
        rows, logs = triangles[start:stop], out[start:stop]
        if use_deflation:
            rows, vectors = rows.copy(), np.empty((len(rows), len(layout)), np.float32)
            deflate_matrices(rows, float(ridge), float(ridge * MAX_CONDITION_NUMBER), vectors)
        _log_rows(rows, layout, ridge, FAST_PIVOT, FAST_TOLERANCE, logs, 0, len(rows))
        if use_deflation:
            undo_deflation(logs, vectors)

    parallel.run_in_chunks(compute_chunk, len(out), grain=LANES)
    return out


@cache
def _get_triangle_layout(size: int) -> np.ndarray:
    """Return the index of each entry of a symmetric matrix within its packed upper triangle."""
    layout = np.zeros((size, size), np.uint32)
    upper = np.triu_indices(size)
    layout[upper] = layout.T[upper] = np.arange(len(upper[0]))
    return layout


@cache
def _fit_schedules(min_pivot: float) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    """Fit the logarithm by least squares, for each iteration count.

    Returns the largest condition number covered, the pivots and the coefficients, each indexed by
    iteration count, and then the largest error of any fit.
    """
    max_conditions = 0.33 * (2 / min_pivot) ** np.arange(32)
    max_conditions = max_conditions[: np.searchsorted(max_conditions, MAX_CONDITION_NUMBER) + 1]
    max_conditions[:MIN_ITERATIONS] = 0
    pivots, coefficients = np.zeros((2, len(max_conditions), len(max_conditions) + 1))
    nodes, error = (1 - np.cos(np.linspace(0, np.pi, 400))) / 2, 0.0
    for iteration_count in range(MIN_ITERATIONS, len(max_conditions)):
        spectrum = max_conditions[iteration_count] ** -nodes
        terms = [np.ones_like(spectrum), spectrum]
        for iteration in range(iteration_count):
            last = terms[-1]
            pivots[iteration_count, iteration] = pivot = max(
                min_pivot, (last.min() + last.max()) / 2
            )
            terms.append(last * (2 * pivot - last) / pivot**2)
        fit = np.linalg.lstsq(np.transpose(terms), np.log(spectrum), rcond=None)[0]
        coefficients[iteration_count, : iteration_count + 2] = fit
        error = max(error, np.abs(fit @ terms - np.log(spectrum)).max())
    return max_conditions, pivots, coefficients, float(error)


def _log_rows(
    rows: np.ndarray,
    layout: np.ndarray,
    ridge: float,
    pivot: float,
    tolerance: float,
    out: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Write the logarithms of matrices `start` to `stop`, within the relative `tolerance`.

    Entry (i, j) of matrix n is ``rows[n, layout[i, j]]``.
    """
    rows, out = rows[start:stop], out[start:stop]
    with np.errstate(over="ignore"):
        rows_32 = np.require(rows, np.float32, ["C", "W", "A"])
    side = round_up(len(layout), 3)
    errors = np.empty(len(rows), np.float32)
    scratch = create_aligned_zeros(3, side, side, LANES)
    _log_by_squaring(rows_32, layout, float(ridge), *_fit_schedules(pivot), scratch, out, errors)
    inaccurate = np.flatnonzero(~(errors <= tolerance))
    if len(inaccurate):
        exact = rows[inaccurate][:, np.triu(layout) + np.triu(layout, 1).T].astype(np.float64)
        if not np.isfinite(exact).all():
            raise ValueError("A matrix contains NaN or infinity; expected finite numbers.")
        values, vectors = np.linalg.eigh(exact)
        logs = np.log(np.maximum(values, 0) + ridge)
        out[inaccurate[:, None, None], layout] = (vectors * logs[:, None]) @ vectors.swapaxes(1, 2)


@kernel
def _apply_squaring_step(
    matrix: np.ndarray, pivot: float, weight: float, iterate: np.ndarray, series: np.ndarray
) -> None:
    """Set ``iterate = matrix (2 pivot - matrix) / pivot^2``, and ``series += weight iterate``.

    Arrays are (side, side, LANES). The square is computed in 3 x 3 tiles of its upper triangle.
    """
    side = len(matrix)
    row = side * LANES
    linear, quadratic, gain = splat(2 / pivot), splat(1 / (pivot * pivot)), splat(weight)
    for band in range(0, side, 24):  # a band of rows stays in the cache
        for i in range(0, min(band + 24, side), 3):
            for j in range(max(band, i), min(band + 24, side), 3):
                s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = s8 = splat(0)
                for k in range(0, row, LANES):
                    p, q = i * row + k, j * row + k
                    a, b, c = load(matrix, p), load(matrix, p + row), load(matrix, p + 2 * row)
                    x, y, z = load(matrix, q), load(matrix, q + row), load(matrix, q + 2 * row)
                    s0, s1, s2 = s0 + a * x, s1 + a * y, s2 + a * z
                    s3, s4, s5 = s3 + b * x, s4 + b * y, s5 + b * z
                    s6, s7, s8 = s6 + c * x, s7 + c * y, s8 + c * z
                for m, (x, y, z) in enumerate(((s0, s1, s2), (s3, s4, s5), (s6, s7, s8))):
                    offset, mirror = (i + m) * row + j * LANES, j * row + (i + m) * LANES
                    x = linear * load(matrix, offset) - quadratic * x
                    y = linear * load(matrix, offset + 8) - quadratic * y
                    z = linear * load(matrix, offset + 16) - quadratic * z
                    (
                        store(iterate, offset, x),
                        store(iterate, offset + 8, y),
                        store(iterate, offset + 16, z),
                    )
                    store(iterate, mirror, x), store(iterate, mirror + row, y)
                    store(iterate, mirror + 2 * row, z)
                    store(series, offset, load(series, offset) + gain * x)
                    store(series, offset + 8, load(series, offset + 8) + gain * y)
                    store(series, offset + 16, load(series, offset + 16) + gain * z)


@kernel
def _compute_squared_norms(matrix: np.ndarray, size: int, shift: float, out: np.ndarray) -> None:
    """Write each lane's squared Frobenius norm of ``matrix - shift I``, from its upper triangle."""
    diagonal = upper = splat(0)
    for i in range(size):
        offset = (i * len(matrix) + i) * LANES
        value = load(matrix, offset) - splat(shift)
        diagonal = diagonal + value * value
        for j in range(1, size - i):
            value = load(matrix, offset + j * LANES)
            upper = upper + value * value
    store(out, 0, diagonal + upper + upper)


@kernel
def _log_by_squaring(
    rows: np.ndarray,
    layout: np.ndarray,
    ridge: float,
    max_conditions: np.ndarray,
    pivots: np.ndarray,
    coefficients: np.ndarray,
    fit_error: float,
    scratch: np.ndarray,
    out: np.ndarray,
    errors: np.ndarray,
) -> None:
    """Write each logarithm and a bound on its relative error. Each SIMD lane has one matrix."""
    size, side = len(layout), scratch.shape[1]
    norms, scales = np.empty(LANES, np.float32), np.empty(LANES, np.float32)
    residuals = np.empty(LANES, np.float32)
    for first in range(0, len(rows), LANES):
        matrix, iterate, series = scratch[0], scratch[1], scratch[2]
        count = min(LANES, len(rows) - first)
        # Transpose the matrices into lanes, and add the ridge.
        for i in range(size):
            for lane in range(LANES):
                source, target = rows[first + min(lane, count - 1)], series[i]
                for j in range(i, size):
                    target[np.uintp(j), np.uintp(lane)] = source[layout[i, np.uintp(j)]]
                target[i, lane] += ridge

        # Scale by the Frobenius norm, which bounds the spectrum and thus the condition number.
        _compute_squared_norms(series, size, 0.0, norms)
        iteration_count = MIN_ITERATIONS
        for lane in range(LANES):
            scales[lane] = 1 / np.sqrt(norms[lane])
            condition = np.sqrt(norms[lane]) / ridge
            while max_conditions[iteration_count] < condition <= max_conditions[-1]:
                iteration_count += 1
        for i in range(side):
            for j in range(i, side):
                offset = (i * side + j) * LANES
                value = load(series, offset) * load(scales, 0) if j < size else splat(0)
                store(matrix, offset, value), store(matrix, (j * side + i) * LANES, value)
                store(series, offset, splat(coefficients[iteration_count, 1]) * value)

        for iteration in range(iteration_count):
            _apply_squaring_step(
                matrix,
                pivots[iteration_count, iteration],
                coefficients[iteration_count, iteration + 2],
                iterate,
                series,
            )
            matrix, iterate = iterate, matrix

        # Add the constant term, undo the scaling, and transpose out of the lanes.
        for lane in range(count):
            shift = coefficients[iteration_count, 0] - np.log(scales[lane])
            for i in range(size):
                series[i, i, lane] += shift
        for i in range(size):
            for lane in range(count):
                source, result = series[i], out[first + lane]
                for j in range(i, size):
                    entry = source[np.uintp(j), np.uintp(lane)]
                    result[layout[i, np.uintp(j)]] = result[layout[np.uintp(j), i]] = entry

        # The iterates converge to I unless an eigenvalue lay below the covered range.
        _compute_squared_norms(matrix, size, 1.0, residuals)
        _compute_squared_norms(series, size, 0.0, norms)
        for lane in range(count):
            condition = 1 / (scales[lane] * ridge)
            error = (fit_error + 2e-8 * condition) * np.sqrt(size / norms[lane])
            converged = residuals[lane] < 1e-3 * size and condition <= max_conditions[-1]
            errors[first + lane] = error if converged else np.inf
