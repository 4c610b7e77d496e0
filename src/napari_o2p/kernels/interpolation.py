"""Linear interpolation of a grid of vectors at scattered points."""

import numpy as np
from scipy import sparse


def interpolate_grid(grid: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Interpolate a (*cells, values) `grid` at (points, ndim) `positions`, as (points, values).

    The centre of the first cell is at 0.5. Beyond the outermost centres, values are constant.
    """
    corners = np.array(list(np.ndindex((2,) * positions.shape[1])))
    centred = positions[:, None] - 0.5
    cells = np.floor(centred).astype(np.intp) + corners
    weights = np.prod(1 - np.abs(cells - centred), axis=2, dtype=np.float32)
    indices = np.ravel_multi_index(tuple(cells.T), grid.shape[:-1], mode="clip").T
    rows = grid.reshape(-1, grid.shape[-1])
    indptr = np.arange(len(positions) + 1) * len(corners)
    matrix = sparse.csr_array(
        (weights.ravel(), indices.ravel(), indptr), (len(positions), len(rows))
    )
    return matrix @ rows
