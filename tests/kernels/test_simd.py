import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from napari_o2p.kernels import simd

seeds = st.integers(0, 10**6)


@given(seeds, st.integers(1, 5), st.integers(0, 40), st.integers(1, 3), st.booleans())
def test_matrix_product_matches_numpy(seed, rows, depth, columns, transposed):
    rng = np.random.default_rng(seed)
    left = rng.random((4 * rows, depth), np.float32)
    right = rng.random((depth, 16 * columns), np.float32)
    out = np.empty((4 * rows, 16 * columns), np.float32)
    simd.multiply_matrices(left.T.copy() if transposed else left, transposed, right, out)
    np.testing.assert_allclose(out, left @ right, rtol=1e-5)
