"""Downloads from Hugging Face, and the record of which directory contains which weights."""

import re
import threading
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants
from tqdm.auto import tqdm

from napari_o2p.kernels import parallel


def resolve_source(source: str | Path) -> tuple[str, str, str | None]:
    """Return the repository and revision for `source`. A name without an owner is a timm model.

    The third result is that model's full name if the repository has another name, and else None.
    Such a repository's config.json may describe a different architecture, or none of timm's.
    """
    match = re.fullmatch(r"(?:hf[-_]hub:)?(\w[\w.-]*/)?(\w[\w.-]*)(?:@(\w[\w./-]*))?", str(source))
    if isinstance(source, Path) or not match:
        raise FileNotFoundError(f"There is no directory {source}; expected one with the weights.")
    owner, name, revision = match[1], match[2], match[3] or "main"
    if owner:
        return owner + name, revision, None
    import timm

    if not (timm.is_model(name) and timm.is_model_pretrained(name)):
        raise ValueError(
            f"pretrained is {source!r}; expected 'dinov2', a directory, a repository as "
            "'owner/name', or one of timm.list_pretrained()."
        )
    config = timm.get_pretrained_cfg(name)
    if not config.hf_hub_id:
        raise ValueError(
            f"pretrained is {source!r}, whose weights are not on Hugging Face. Save the model with "
            "timm.models.save_for_hf(model, directory, safe_serialization=True), and pass that "
            "directory."
        )
    full_name = f"{config.architecture}.{config.tag}"
    architecture = None if config.hf_hub_id == f"timm/{full_name}" else full_name
    return config.hf_hub_id, revision, architecture


def is_cached(name: str, revision: str, file: str) -> bool:
    return isinstance(huggingface_hub.try_to_load_from_cache(name, file, revision=revision), str)


def download_file(name: str, revision: str, file: str) -> Path:
    """Download a file to Hugging Face's cache if absent. Its directory is named for the commit.

    The transfer has its own thread, so that cancelling does not wait for a stalled connection.
    """
    result: Future[str] = Future()
    abandoned, fraction = threading.Event(), 0.0

    class ProgressBar(tqdm):
        def update(self, n: Any = 1) -> None:
            nonlocal fraction
            if abandoned.is_set():
                raise parallel.Cancelled
            super().update(n)
            fraction = self.n / self.total if self.total else 0.0

    def fetch_file() -> None:
        try:
            path = huggingface_hub.hf_hub_download(
                name, file, revision=revision, tqdm_class=ProgressBar
            )
            result.set_result(path)
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=fetch_file, daemon=True).start()
    try:
        while wait([result], parallel.HEARTBEAT_SECONDS).not_done:
            with parallel.progress_range(fraction, fraction):
                pass
    finally:
        abandoned.set()
    if error := result.exception():
        raise OSError(
            f"Could not download {file} of {name} from Hugging Face ({type(error).__name__}). "
            "Check the network, the name and, for a gated model, your login. Or fetch the files of "
            f"https://huggingface.co/{name} elsewhere, and pass their directory as pretrained."
        ) from error
    return Path(result.result())


def save_weights_directory(checksum: str, directory: Path) -> None:
    pointer_path = _get_pointer_path(checksum)
    if load_weights_directory(checksum) != directory:
        pointer_path.parent.mkdir(parents=True, exist_ok=True)
        pointer_path.write_text(str(directory), "utf-8")


def load_weights_directory(checksum: str) -> Path | None:
    pointer_path = _get_pointer_path(checksum)
    return Path(pointer_path.read_text("utf-8")) if pointer_path.is_file() else None


def _get_pointer_path(checksum: str) -> Path:
    return Path(constants.HF_ASSETS_CACHE, "napari-o2p", checksum)
