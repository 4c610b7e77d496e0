import numpy as np
import pytest

from napari_o2p.features import backbone, pretrained


@pytest.fixture
def dinov2():
    """The real network. Its first use downloads the weights."""
    pytest.importorskip("timm", reason="the real DINOv2 needs the deep extra")
    return backbone.load_backbone("dinov2", device="cpu")


@pytest.fixture
def fake_network_calls(monkeypatch):
    """Replace DINOv2 by a fake that needs no torch; return the list of its input shapes.

    Its features are a projection of each cell's mean and standard deviation. Feature 0 is the mean
    of the whole window, since a transformer's features depend on all of its input.
    """
    calls = []
    projection = np.random.default_rng(0).standard_normal((6, 1152))

    def run_network(rgb, grid):
        calls.append(rgb.shape)
        cells = rgb.reshape(3, grid[0], rgb.shape[1] // grid[0], grid[1], -1)
        local = np.concatenate([cells.mean(axis=(2, 4)), 3 * cells.std(axis=(2, 4))])
        values = np.tanh(np.moveaxis(local, 0, -1) @ projection) / 20
        values[..., 0], values[..., 1:4] = rgb.mean(), np.moveaxis(local[:3], 0, -1)
        return values.astype(np.float16)

    monkeypatch.setattr(backbone, "REQUIRED_MODULES", ())
    monkeypatch.setattr(backbone.Backbone, "prepare", lambda _: run_network)
    monkeypatch.setattr(pretrained, "_token_cache", pretrained._TokenCache())
    return calls
