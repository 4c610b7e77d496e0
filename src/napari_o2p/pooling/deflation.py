"""Deflation of a matrix's largest eigenvalue, which makes its logarithm cheaper.

Second moments have one eigenvalue, that of the mean, far above the rest. With its eigenvector v,
``log M = log(M - (large - small) v v^T) + log(large / small) v v^T``. Matrices are stored as packed
upper triangles, one in each row.
"""

import numpy as np

from napari_o2p.kernels.compiling import kernel

POWER_ITERATIONS = 6
MAX_SHRINK_FACTOR = 32  # beyond this, rounding errors become significant
TOLERANCE = 1e-3  # of the eigenvector's residual, relative to the deflated eigenvalue


@kernel
def deflate_matrices(
    rows: np.ndarray, ridge: float, max_eigenvalue: float, vectors: np.ndarray
) -> None:
    """Shrink each matrix's largest eigenvalue in place, if power iteration converges on it.

    Eigenvalues above `max_eigenvalue` are left unchanged. Adding the outer product of a matrix's
    row of `vectors` to ``log(matrix + ridge I)`` gives the logarithm of the original.
    """
    size = vectors.shape[1]
    product = np.empty(size, np.float32)
    for n in range(len(rows)):
        row, vector = rows[n], vectors[n]
        product[:] = 1
        for _ in range(POWER_ITERATIONS):
            gain = np.float32(1 / np.sqrt(_dot_product(product, product) + 1e-30))
            for i in range(size):
                vector[i], product[i] = gain * product[i], 0
            _add_product(row, vector, product)
        large = _dot_product(vector, product)  # the Rayleigh quotient
        diagonal_squares, residual, offset = 0.0, 0.0, 0
        for i in range(size):
            residual += (product[i] - large * vector[i]) ** 2
            diagonal_squares += row[offset] ** 2
            offset += size - i
        squared_norm = 2 * _dot_product(row, row) - diagonal_squares
        remaining_norm = np.sqrt(max(squared_norm - large**2, 0))  # of the other eigenvalues
        small = max(remaining_norm / 2, large / MAX_SHRINK_FACTOR)
        gain = np.float32(0)
        if small < large < max_eigenvalue and np.sqrt(residual) < TOLERANCE * small:
            _add_outer(row, vector, np.float32(small - large))
            gain = np.float32(np.sqrt(np.log((large + ridge) / (small + ridge))))
        for i in range(size):
            vector[i] *= gain


@kernel
def undo_deflation(logs: np.ndarray, vectors: np.ndarray) -> None:
    """Add the outer product of each row of `vectors` to its triangle in `logs`."""
    for n in range(len(logs)):
        _add_outer(logs[n], vectors[n], np.float32(1))


@kernel
def _dot_product(left: np.ndarray, right: np.ndarray) -> float:
    total = np.float32(0)
    for k in range(len(left)):
        total += left[k] * right[k]
    return float(total)


@kernel
def _add_product(triangle: np.ndarray, vector: np.ndarray, out: np.ndarray) -> None:
    """Compute ``out += matrix @ vector``, for the symmetric matrix packed in `triangle`."""
    offset, size = 0, len(vector)
    for i in range(size):
        row_values = triangle[offset + 1 : offset + size - i]
        tail, target = vector[i + 1 :], out[i + 1 :]
        factor, total = vector[i], triangle[offset] * vector[i]
        for j in range(len(row_values)):
            total += row_values[j] * tail[j]
            target[j] += row_values[j] * factor
        out[i] += total
        offset += size - i


@kernel
def _add_outer(triangle: np.ndarray, vector: np.ndarray, gain: np.float32) -> None:
    """Compute ``matrix += gain * outer(vector, vector)``, for the matrix packed in `triangle`."""
    offset, size = 0, len(vector)
    for i in range(size):
        row_values, tail, factor = triangle[offset:], vector[i:], gain * vector[i]
        for j in range(size - i):
            row_values[j] += factor * tail[j]
        offset += size - i
