"""The Numba U-Net against its definition in torch, with which it was trained."""

import importlib
from importlib import resources
from pathlib import Path

import numpy as np
import pytest
import scenes

from napari_o2p.features import unet

torch = pytest.importorskip("torch")


@pytest.fixture
def network_module(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "pretraining")
    return importlib.import_module("network")


def test_pretrained_outputs_equal_those_of_torch(network_module):
    path = resources.files("napari_o2p.features") / "weights" / f"generalist_{unet.VERSION}.npz"
    model = network_module.UNet()
    model.import_arrays(np.load(path))
    pixels = np.stack(
        [scenes.make_cells(seed, (160, 160))[0] / 255 for seed in range(3)], dtype="f4"
    )
    floors = torch.full((1, 1, 1, 1), unet.CONTRAST_FLOOR)
    inputs = unet.normalize_contrast(pixels)
    expected_inputs = network_module.normalize_contrast(torch.from_numpy(pixels)[None], floors)
    assert np.abs(inputs - expected_inputs[0].numpy()).mean() < 0.03  # they differ at the edges

    expected = model(torch.from_numpy(inputs)[None])[0].detach()
    expected[:4] = (expected[:4].softmax(0) + unet.MIN_PROBABILITY).log()
    expected[-1] = expected[-1].sigmoid()
    assert network_module.OUTPUTS == unet.OUTPUTS
    np.testing.assert_allclose(unet.load_network().predict_outputs(pixels), expected, atol=1e-3)
