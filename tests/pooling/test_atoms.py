import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from napari_o2p.kernels import parallel
from napari_o2p.pooling.atoms import FEATURE_COUNT, RIDGE, pool_atoms
from napari_o2p.regions import Regions


@given(st.integers(0, 10**6), st.sampled_from([(9, 11), (4, 5, 6)]), st.integers(1, 3))
def test_pooling_atoms_equals_pooling_each_mask(seed, shape, workers):
    rng = np.random.default_rng(seed)
    channels, extra_channels = (
        rng.standard_normal((n, *shape), np.float32) for n in rng.integers(1, 8, 2)
    )
    weights = (
        rng.standard_normal((len(channels) + 1, FEATURE_COUNT - len(extra_channels)), np.float32)
        / 3
    )
    masks = rng.random((4, *shape)) < rng.uniform(0, 0.6)
    masks[:, *[1] * len(shape)] = True
    with parallel.execution_context(workers):
        actual = pool_atoms(Regions.from_masks(masks), channels, weights, extra_channels)
    for mask, row in zip(masks, actual, strict=True):
        projected = channels[:, mask].T @ weights[:-1].astype(float) + weights[-1]
        features = np.hstack([projected, extra_channels[:, mask].T])
        values, vectors = np.linalg.eigh(features.T @ features / mask.sum())
        expected = ((vectors * np.log(values + RIDGE)) @ vectors.T)[np.triu_indices(FEATURE_COUNT)]
        without_power = np.sign(row) * np.abs(row) ** (1 / 0.75)
        assert np.linalg.norm(without_power - expected) < 2e-3 * np.linalg.norm(expected)
