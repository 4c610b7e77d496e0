import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from napari_o2p.learning.network import PIXELS_PER_BLOCK, Network


@given(st.integers(0, 10**6), st.integers(0, 3), st.integers(1, 6), st.integers(0, 20))
def test_block_scores_match_numpy(seed, extra_row_count, output_count, block_count):
    rng = np.random.default_rng(seed)
    layers = [
        rng.standard_normal(shape, np.float32)
        for shape in ((6 + extra_row_count, 8), (9, 12), (13, output_count))
    ]
    rows = rng.standard_normal((5 + extra_row_count, 300), np.float32)
    starts = rng.integers(300 - PIXELS_PER_BLOCK + 1, size=block_count)
    values = rows[:, (starts[:, None] + np.arange(PIXELS_PER_BLOCK)).ravel()].T
    for n, layer in enumerate(layers):
        values = (np.maximum(values, 0) if n else values) @ layer[:-1] + layer[-1]
    actual = Network(*layers).compute_block_scores(rows[:5], rows[5:], starts)
    np.testing.assert_allclose(actual, values.T, rtol=1e-4, atol=1e-4)
