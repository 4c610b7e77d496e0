"""NumPy's ``.npy`` files, which store neither axes nor a pixel size."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from napari_o2p.io.image_file import ImageFile, guess_axes, load_array
from napari_o2p.io.readers.base import Reader, ReadOptions


def read_npy(path: Path, options: ReadOptions) -> ImageFile:
    array = _map_array(path)
    axes = guess_axes(array.shape)
    data = load_array(partial(_read_slices, path.absolute()), array.shape, array.dtype, axes)
    return ImageFile(path.name, data, axes, guessed_axes=axes.replace("YX", ""))


def _map_array(path: Path) -> np.ndarray:
    """Return a read-only memory map. Pickled objects, which could run code, are never loaded."""
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except ValueError as error:
        raise ValueError(
            f"it is not a complete array of numbers ({str(error).rstrip('.')}). "
            "For Cellpose's _seg.npy, save the masks as PNG or TIFF"
        ) from error


def _read_slices(path: Path, slices: Any) -> np.ndarray:
    return np.array(_map_array(path)[slices])


READER = Reader((".npy",), read_npy)
