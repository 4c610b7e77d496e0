import numpy as np
from scipy import special

from napari_o2p.learning.network import Network
from napari_o2p.learning.network_training import fit_network


def test_network_learns_xor_and_evaluates_like_numpy():
    samples = np.random.default_rng(0).uniform(-50, 50, (999, 2)).astype(np.float32)
    classes = (samples.prod(axis=1) > 0).astype(int)
    network = fit_network(samples, np.eye(2)[classes], steps=600, hidden=(12, 8))
    values = samples
    for layer in (network.first, network.second):
        values = np.maximum(values @ layer[:-1] + layer[-1], 0)
    np.testing.assert_allclose(
        network(samples), values @ network.last[:-1] + network.last[-1], atol=1e-3
    )
    assert np.mean(special.softmax(network(samples), axis=1)[np.arange(999), classes]) > 0.9


def test_ensemble_outputs_the_mean_score():
    rng = np.random.default_rng(0)
    shapes = ((6, 8), (9, 4), (5, 3))
    networks = [
        Network(*(rng.standard_normal(shape, np.float32) for shape in shapes)) for _ in range(3)
    ]
    samples = rng.standard_normal((20, 5), np.float32)
    expected = np.mean([network(samples) for network in networks], axis=0)
    np.testing.assert_allclose(Network.from_ensemble(networks)(samples), expected, atol=1e-4)
