import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg

import napari_o2p as o2p
from napari_o2p.pooling.matrix_log import log_triangles

seeds = st.integers(0, 10**6)


@given(
    seeds,
    st.sampled_from([1, 2, 7, 32, 50]),
    st.integers(0, 80),
    st.integers(-4, 3),
    st.sampled_from([1e-3, 1.0]),
)
def test_logm_at_any_rank_and_scale(seed, size, sample_count, magnitude, ridge):
    rng = np.random.default_rng(seed)
    features = rng.normal(0.3, 1, (11, sample_count, size)) * 10.0 ** (
        magnitude + rng.uniform(-1, 0, (11, 1, size))
    )
    matrices = features.swapaxes(1, 2) @ features / max(sample_count, 1)
    values, vectors = np.linalg.eigh(matrices)
    expected = (vectors * np.log(values.clip(0) + ridge)[:, None]) @ vectors.swapaxes(1, 2)
    errors = np.linalg.norm(o2p.logm(matrices, ridge=ridge) - expected, axis=(1, 2))
    assert np.all(errors <= 1e-3 * np.linalg.norm(expected, axis=(1, 2)) + 1e-12)


def test_logm_inverts_the_exponential_at_the_papers_size():
    features = np.random.default_rng(0).random((60, 143), np.float32) / 4
    matrix = features.T @ features / 60
    np.testing.assert_allclose(
        linalg.expm(o2p.logm(matrix).astype(float)), matrix + 1e-3 * np.eye(143), atol=2e-4
    )


def test_logm_clamps_negative_eigenvalues_and_rejects_invalid_input():
    np.testing.assert_allclose(
        o2p.logm(np.diag([-1.0, 2.0])), np.diag(np.log([1e-3, 2.001])), atol=1e-5
    )
    assert o2p.logm(np.zeros((0, 4, 4))).shape == (0, 4, 4)
    with pytest.raises(ValueError, match="NaN"):
        o2p.logm(np.full((3, 3), np.nan))
    with pytest.raises(ValueError, match="shape"):
        o2p.logm(np.ones((2, 3)))


@given(
    seeds, st.sampled_from([0, 1, 40, 300]), st.sampled_from([0, 0.3, 1, 30]), st.integers(-3, 1)
)
def test_large_triangles_with_or_without_a_dominant_mean(seed, sample_count, mean, magnitude):
    rng, upper = np.random.default_rng(seed), np.triu_indices(110)
    features = (
        rng.normal(mean * rng.normal(0.5, 1, 110), 1, (3, sample_count, 110)) * 10.0**magnitude
    )
    matrices = (features.swapaxes(1, 2) @ features / max(sample_count, 1)).astype(np.float32)
    values, vectors = np.linalg.eigh(matrices.astype(float))
    expected = (vectors * np.log(values.clip(0) + 1e-3)[:, None]) @ vectors.swapaxes(1, 2)
    actual = log_triangles(np.ascontiguousarray(matrices[:, *upper]), 1e-3)
    errors = np.linalg.norm(actual - expected[:, *upper], axis=1)
    assert np.all(errors <= 2e-3 * np.linalg.norm(expected, axis=(1, 2)))
