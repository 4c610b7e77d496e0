"""Resolving the name of a pretrained network, and locating its weights.

Weights are identified by their checksum. A model file cannot specify where they come from: they are
either in `KNOWN_BACKBONES`, or in a directory that the user has passed to `load_backbone` on this
machine.
"""

import hashlib
import json
import os
import re
import sys
import threading
from dataclasses import dataclass, field, replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from napari_o2p.kernels import parallel
from napari_o2p.kernels.parallel import Progress
from napari_o2p.validation import check_range, check_value

if TYPE_CHECKING:
    from napari_o2p.features.timm_network import TimmNetwork

WEIGHTS_FILE, CONFIG_FILE = "model.safetensors", "config.json"
REQUIRED_MODULES = ("torch", "timm", "huggingface_hub")
MAX_LAYER_COUNT, MAX_LAYER_WIDTH = 4, 8192
_dlopen_lock = threading.Lock()


@dataclass(frozen=True)
class Backbone:
    """A pretrained network, as a model file refers to it.

    Attributes
    ----------
    name : str
        Its repository on Hugging Face, or the last part of its directory's path. A timm model whose
        repository has another name keeps its timm name.
    revision : str
        The repository's commit; empty for a directory.
    checksum : str
        The SHA-256 of its weights.
    widths : tuple of int
        The number of features in each layer that is used.
    device : str or None
        Where it runs. This is not saved.
    """

    name: str
    revision: str
    checksum: str
    widths: tuple[int, ...]
    device: str | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        is_digest = re.fullmatch("[0-9a-f]{64}", self.checksum)
        check_value(is_digest, "backbone.checksum", self.checksum, "64 hexadecimal digits")
        is_commit = re.fullmatch("[0-9a-f]{0,64}", self.revision)
        check_value(is_commit, "backbone.revision", self.revision, "up to 64 hexadecimal digits")
        is_name = 0 < len(self.name) < 256 and self.name.isprintable()
        check_value(is_name, "backbone.name", self.name, "1 to 255 printable characters")
        check_range("len(backbone.widths)", len(self.widths), 1, MAX_LAYER_COUNT)
        for index, width in enumerate(self.widths):
            check_range(f"backbone.widths[{index}]", width, 1, MAX_LAYER_WIDTH)

    @property
    def _architecture(self) -> str | None:
        """`name`, if it is a timm name: it has a revision, but no owner."""
        return self.name if self.revision and re.fullmatch(r"\w[\w.-]*", self.name) else None

    def prepare(self) -> TimmNetwork:
        """Return the network. Its weights are located, verified and loaded on first use."""
        _require_extra()
        key = (self.checksum, self._architecture, self.device or os.environ.get("O2P_DEVICE"))
        with _load_lock:
            if key not in _networks:
                _load_network(self._verify_weights(), *key)
        network = _networks[key]
        check_value(
            network.widths == self.widths, "backbone.widths", self.widths, str(network.widths)
        )
        return network

    def _verify_weights(self) -> Path:
        """Return the directory of the weights with this checksum, downloading known weights."""
        from napari_o2p.features import hub

        directory = hub.load_weights_directory(self.checksum)
        known_backbone = _find_known_backbone(self.checksum)
        if directory is None or not (directory / WEIGHTS_FILE).is_file():
            if known_backbone is None:
                source = f"{self.name}@{self.revision}" if self.revision else "DIRECTORY"
                raise FileNotFoundError(
                    f"The model needs the pretrained network {self.name!r}, which is only loaded "
                    f"when you ask. If you trust it, call load_backbone({source!r}) once on this "
                    "machine, or give that to the command as --pretrained."
                )
            directory = hub.download_file(
                known_backbone.backbone.name, known_backbone.backbone.revision, WEIGHTS_FILE
            ).parent
        if (checksum := _compute_checksum(directory)) != self.checksum:
            raise ValueError(
                f"The checksum of {(directory / WEIGHTS_FILE).resolve()} is {checksum}; expected "
                f"{self.checksum}. The file is damaged, or holds other weights. Delete a download "
                "to fetch it again, or pass the right directory to load_backbone or --pretrained."
            )
        return directory


@dataclass(frozen=True)
class KnownBackbone:
    """A backbone that is downloaded automatically, its timm name, and its file size in bytes."""

    backbone: Backbone
    architecture: str
    file_size: int

    @property
    def download_bytes(self) -> int:
        """The number of bytes that remain to be downloaded."""
        if not all(map(find_spec, REQUIRED_MODULES)):
            return self.file_size
        from napari_o2p.features import hub

        backbone = self.backbone
        is_local = hub.load_weights_directory(backbone.checksum) or hub.is_cached(
            backbone.name, backbone.revision, WEIGHTS_FILE
        )
        return 0 if is_local else self.file_size


KNOWN_BACKBONES = {
    "dinov2": KnownBackbone(
        Backbone(
            "timm/vit_small_patch14_reg4_dinov2.lvd142m",
            "c04b5193082a8d5b0c4856c7937384a48136c5de",
            "dca70548ecd7b03ffba6172c4db403014511b5ee6073f9fca72ba9e6e602a25d",
            (384, 384, 384),
        ),
        "vit_small_patch14_reg4_dinov2.lvd142m",
        88_245_200,
    )
}

# By checksum, architecture and device.
_networks: dict[tuple[str, str | None, str | None], TimmNetwork] = {}
_load_lock = threading.Lock()


def load_backbone(
    source: str | Path | Backbone, *, device: str | None = None, progress: Progress | None = None
) -> Backbone:
    """Make a pretrained network ready for use, downloading it if necessary.

    The weights' location is recorded on this machine, so that models that need them can load them.

    Parameters
    ----------
    source : str, path or Backbone
        "dinov2"; the name of a timm model, such as "resnet18.a1_in1k"; a timm model's repository
        on Hugging Face, as "owner/name" or "owner/name@revision"; or a directory that holds
        ``model.safetensors`` and ``config.json``.
    device : str, optional
        "cpu", "cuda", "cuda:1", "mps" and so on. By default the variable ``O2P_DEVICE`` decides,
        and without it a GPU is used if there is one.
    progress : callable, optional
        Called as ``progress(done, total)`` during a download. Raising from it cancels.

    Returns
    -------
    Backbone
        For ``pretrained=`` in training, and for ``features=`` in `describe`.
    """
    if not isinstance(source, str | Path | Backbone) or source == "":
        raise TypeError(f"pretrained is {source!r}; expected 'dinov2', a name or a directory.")
    _require_extra()
    with parallel.execution_context(progress=progress):
        if isinstance(source, Backbone):
            backbone = replace(source, device=device or source.device)
        elif source in KNOWN_BACKBONES:
            backbone = replace(KNOWN_BACKBONES[str(source)].backbone, device=device)
        else:
            backbone = _resolve_backbone(source, device)
        backbone.prepare()
    return backbone


def needs_download_consent(source: str) -> bool:
    """Return whether `source`, if only a file names it, must not be passed to `load_backbone`.

    That is so if its weights are not cached, unless it is in `KNOWN_BACKBONES`, or is a timm name
    without a revision whose repository is timm's own.
    """
    if source in KNOWN_BACKBONES or Path(source).expanduser().is_dir():
        return False
    _require_extra()
    from napari_o2p.features import hub

    repository, revision, _ = hub.resolve_source(source)
    if "/" not in source and "@" not in source and repository.startswith("timm/"):
        return False
    return not hub.is_cached(repository, revision, WEIGHTS_FILE)


def _resolve_backbone(source: str | Path, device: str | None) -> Backbone:
    """Load the backbone in a user-specified directory or repository."""
    from napari_o2p.features import hub

    directory = Path(source).expanduser().absolute()
    if directory.is_dir():
        name, revision, architecture = directory.resolve().name, "", None
    else:
        repository, revision, architecture = hub.resolve_source(source)
        name = architecture or repository
        if architecture is None:
            config = hub.download_file(repository, revision, CONFIG_FILE)
            if "architecture" not in json.loads(config.read_bytes()):
                raise ValueError(f"{name} is not a timm model; expected 'dinov2', or one that is.")
            revision = config.parent.name
        directory = hub.download_file(repository, revision, WEIGHTS_FILE).parent
        revision = directory.name
    if not (directory / WEIGHTS_FILE).is_file():
        raise FileNotFoundError(
            f"There is no {WEIGHTS_FILE} in {directory}; expected that and {CONFIG_FILE}, as timm "
            "saves them. Other weight formats can contain code, so they are not read."
        )
    checksum = _compute_checksum(directory)
    with _load_lock:
        resolved_device = device or os.environ.get("O2P_DEVICE")
        widths = _load_network(directory, checksum, architecture, resolved_device).widths
    hub.save_weights_directory(checksum, directory)
    known_backbone = _find_known_backbone(checksum)
    backbone = (
        known_backbone.backbone if known_backbone else Backbone(name, revision, checksum, widths)
    )
    return replace(backbone, device=device)


def _load_network(
    directory: Path, checksum: str, architecture: str | None, device: str | None
) -> TimmNetwork:
    from napari_o2p.features.timm_network import TimmNetwork

    key = (checksum, architecture, device)
    if key not in _networks:
        if known_backbone := _find_known_backbone(checksum):
            architecture = known_backbone.architecture
        _networks[key] = TimmNetwork(directory / WEIGHTS_FILE, architecture, device)
    return _networks[key]


def _find_known_backbone(checksum: str) -> KnownBackbone | None:
    return next(
        (known for known in KNOWN_BACKBONES.values() if known.backbone.checksum == checksum), None
    )


def _compute_checksum(directory: Path) -> str:
    with (directory / WEIGHTS_FILE).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _require_extra() -> None:
    if missing := [name for name in REQUIRED_MODULES if find_spec(name) is None]:
        raise ImportError(
            f"Pretrained features need {' and '.join(missing)}. Install napari-o2p with its deep "
            'extra: in its directory, run pip install ".[deep]".'
        )
    _preload_triton()


def _preload_triton() -> None:
    """Import triton, before timm does, so that it binds to its own copy of LLVM.

    Mesa's OpenGL drivers load the system's LLVM globally. With napari open, a plain import
    resolves triton's symbols to that copy, and the process ends with a segmentation fault.
    """
    deep_bind = getattr(os, "RTLD_DEEPBIND", 0)
    if not deep_bind or "triton" in sys.modules or find_spec("triton") is None:
        return
    with _dlopen_lock:
        original_flags = sys.getdlopenflags()
        sys.setdlopenflags(original_flags | deep_bind)
        try:
            import_module("triton")
        finally:
            sys.setdlopenflags(original_flags)
