"""The registry of readers, and reading an image file through it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from napari_o2p.io.image_file import ImageFile, Scene
from napari_o2p.io.ome_zarr import find_zarr_root
from napari_o2p.io.readers.base import Reader, ReadOptions, make_scenes

READER_MODULES = (
    "pictures",
    "tiff",
    "ome_zarr",
    "czi",
    "nd2",
    "lif",
    "mrc",
    "digital_micrograph",
    "nifti",
    "nrrd",
    "hdf5",
    "npy",
)
READERS: dict[str, Reader] = {
    suffix: reader
    for reader in (import_module(f"napari_o2p.io.readers.{name}").READER for name in READER_MODULES)
    for suffix in reader.suffixes
}
SUFFIXES = tuple(READERS)


def read_image_file(
    path: str | Path,
    axes: str | None = None,
    scene: int | str | None = None,
    *,
    as_labels: bool = False,
    alpha: bool = False,
    upright: bool = True,
    lazy: bool = False,
) -> ImageFile:
    """Read one image of a file. `path`, `axes`, `scene` and `alpha` are those of `read_image`.

    Parameters
    ----------
    as_labels : bool
        Whether the values are labels. Then no palette or intensity calibration is applied, and the
        axes may stay unnamed.
    upright : bool
        Whether to apply a JPEG's EXIF orientation.
    lazy : bool
        Whether even a small TIFF is read lazily, for when only its metadata is needed.
    """
    path, options = Path(path), ReadOptions(scene, as_labels, alpha, upright, lazy)
    reader = _find_reader(path)
    with wrap_read_errors(path):
        if reader.list_scenes is None:
            options.select_scene(make_scenes(path, [""]))
        file = reader.read_file(path, options)
    if axes is not None:
        axes = axes.upper()
        names = file.channel_names if axes.find("C") == file.axes.find("C") else None
        file = replace(file, axes=axes, channel_names=names, guessed_axes="")
    letters = set(file.axes)
    are_distinct = len(letters) == len(file.axes) == file.data.ndim
    if not (as_labels or (are_distinct and set("YX") <= letters <= set("TZCYX"))):
        raise ValueError(
            f"{path.name} has shape {file.data.shape} and axes {file.axes!r}; "
            "expected one letter of TZCYX for each axis. Name them with axes (--axes)."
        )
    return file


def list_scenes(path: str | Path) -> list[Scene]:
    """List the images of a file, without those that repeat the pixels of another."""
    path = Path(path)
    reader = _find_reader(path)
    if reader.list_scenes is None:
        return make_scenes(path, [""])
    with wrap_read_errors(path):
        return [scene for scene in reader.list_scenes(path) if not scene.is_redundant]


def get_suffix(path: Path) -> str:
    """Return the suffix in lower case. That of a gzipped file has two parts, such as ".nii.gz"."""
    suffix = path.suffix.lower()
    return Path(path.stem).suffix.lower() + suffix if suffix == ".gz" else suffix


def get_stem(path: Path) -> str:
    """Return the file name without `get_suffix`, and without a preceding ".ome"."""
    stem = path.name[: len(path.name) - len(get_suffix(path))]
    return re.sub(r"\.ome$", "", stem, flags=re.IGNORECASE)


def _find_reader(path: Path) -> Reader:
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    suffix = ".zarr" if find_zarr_root(path) else get_suffix(path)
    if suffix not in READERS:
        raise ValueError(
            f"{path.name} has an unsupported format; expected one of {', '.join(SUFFIXES)}. "
            "Export it as OME-TIFF or OME-Zarr, for example with Fiji or bioformats2raw."
        )
    return READERS[suffix]


@contextmanager
def wrap_read_errors(path: Path) -> Iterator[None]:
    """Raise any exception as a ValueError that names the file."""
    try:
        yield
    except Exception as error:  # each decoder has its own exceptions, and few name the file
        reason = str(error).rstrip(".") or type(error).__name__
        raise ValueError(f"{path.name} cannot be read: {reason}.") from error
