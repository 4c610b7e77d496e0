"""Inference with a timm model. Only this module imports torch."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import timm
import torch
from torch.nn import functional

from napari_o2p.kernels import parallel

MAX_PATCH_SIZE = 16  # a convolutional network's coarser layers are interpolated

_gpu_lock = threading.Lock()


class TimmNetwork:
    """Extracts the features at a half, three quarters and the whole of a network's depth."""

    def __init__(self, weights: Path, architecture: str | None, device: str | None) -> None:
        """Load `weights`. Without an `architecture`, read it from the adjacent config.json."""
        self.device = _select_device(device)
        try:
            self.model = _create_model(weights, architecture).eval().to(self.device)
            levels = self.model.feature_info
            self.layers = sorted({max(len(levels) * quarter // 4 - 1, 0) for quarter in (2, 3, 4)})
            self.patch_size = levels[-1]["reduction"]
            if levels[0]["reduction"] < self.patch_size:  # a plain transformer has one resolution
                self.patch_size = min(self.patch_size, MAX_PATCH_SIZE)
            # A non-square input fails now if the model accepts only one image shape.
            test_layers = self._compute_layers(np.zeros((3, 4, 6), np.float32), (2, 3))
        except Exception as error:
            raise ValueError(
                f"timm cannot use {weights.parent} ({type(error).__name__}: {error}). Expected the "
                "weights and config.json of a timm model that takes RGB images of any size."
            ) from error
        self.widths = tuple(layer.shape[1] for layer in test_layers)
        for module in self.model.modules():
            if isinstance(module, torch.nn.Linear | torch.nn.Conv2d):
                module.register_forward_pre_hook(lambda *_: parallel.check_cancelled())

    def __call__(self, rgb: np.ndarray, grid: tuple[int, ...]) -> np.ndarray:
        """Return (*grid, features) for (3, y, x) values in 0..1, L2-normalised in each layer."""
        with _run_on_cpu() if self.device.type == "cpu" else _run_on_gpu():
            concatenated = torch.cat(
                [functional.normalize(x) for x in self._compute_layers(rgb, grid)], 1
            )
            return concatenated[0].permute(1, 2, 0).half().contiguous().numpy()

    @torch.inference_mode()
    def _compute_layers(self, rgb: np.ndarray, grid: tuple[int, ...]) -> list[torch.Tensor]:
        config = self.model.pretrained_cfg
        mean, std = (torch.tensor(config[key])[:, None, None] for key in ("mean", "std"))
        image = _resize_batch(torch.from_numpy(rgb)[None], tuple(self.patch_size * n for n in grid))
        layers = self.model.forward_intermediates(
            ((image - mean) / std).to(self.device),
            indices=self.layers,
            norm=True,
            intermediates_only=True,
        )
        return [_resize_batch(layer.cpu(), grid) for layer in layers]


@contextmanager
def _run_on_cpu() -> Iterator[None]:
    thread_count = torch.get_num_threads()
    torch.set_num_threads(parallel.get_worker_count())
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


@contextmanager
def _run_on_gpu() -> Iterator[None]:
    """Serialize GPU calls, and disable TF32 so that results match the CPU's."""
    with _gpu_lock, torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def _create_model(weights: Path, architecture: str | None) -> torch.nn.Module:
    name = architecture or f"local-dir:{weights.parent}"
    source = {"file": str(weights)} if architecture else None
    options = {"pretrained": True, "pretrained_cfg_overlay": source}
    with torch.random.fork_rng([]):  # weight initialization would advance the global RNG
        try:
            return timm.create_model(name, dynamic_img_size=True, **options)
        except TypeError:  # only transformers need and accept dynamic_img_size
            return timm.create_model(name, **options)


def _resize_batch(batch: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    if batch.shape[2:] == shape:
        return batch
    return functional.interpolate(batch, shape, mode="bilinear", antialias=True)


def _select_device(name: str | None) -> torch.device:
    if name is None:
        availability = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
        return torch.device(
            next(
                (device_type for device_type, is_available in availability.items() if is_available),
                "cpu",
            )
        )
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        raise ValueError(
            f"device is {name!r}, which torch cannot use here ({str(error).splitlines()[0]}). "
            "Omit it, or pass 'cpu'."
        ) from error
