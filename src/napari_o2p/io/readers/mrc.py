"""MRC files, through mrcfile."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from napari_o2p.io.image_file import ImageFile, load_array, make_calibration
from napari_o2p.io.readers.base import Reader, ReadOptions, import_library

# IMOD's fields at bytes 152 and 156 of the header, as indices of 32-bit words in `extra2`.
IMOD_STAMP_INDEX, IMOD_FLAGS_INDEX = 10, 11
IMOD_STAMP = 1146047817
IMOD_SIGNED_BYTES_FLAG = 1


def read_mrc(path: Path, options: ReadOptions) -> ImageFile:
    with import_library("mrcfile").mmap(path, permissive=True) as file:
        if file.data is None:
            raise ValueError("its header is not that of an MRC file, or its data is truncated")
        shape, dtype = file.data.shape, file.data.dtype
        if dtype == np.int8 and _has_unsigned_bytes(file.header):
            dtype = np.dtype(np.uint8)
        axes = "TYX" if file.is_image_stack() else "TZYX"[-len(shape) :]
        with np.errstate(divide="ignore", invalid="ignore"):  # the grid size may be left at 0
            voxel_size = file.voxel_size.item()
        steps = {
            axis: (voxel_size[cell_axis], "Å")
            for axis, cell_axis in zip("XYZ", _get_cell_axes(file.header), strict=True)
        }
    data = load_array(partial(_read_slices, path.absolute(), dtype), shape, dtype, axes)
    return ImageFile(path.name, data, axes, **make_calibration(steps))


def _has_unsigned_bytes(header: Any) -> bool:
    """Return whether mode 0 is unsigned. It is signed in MRC2014, but not in older programs."""
    words = np.frombuffer(header.extra2.tobytes(), header.mode.dtype)
    if words[IMOD_STAMP_INDEX] == IMOD_STAMP:
        return not words[IMOD_FLAGS_INDEX] & IMOD_SIGNED_BYTES_FLAG
    return bool(header.dmin >= 0 and header.dmax > np.iinfo(np.int8).max)


def _get_cell_axes(header: Any) -> list[int]:
    """Return the axis of the unit cell (0 is x) along which columns, rows and sections run."""
    axes = [int(header[name]) - 1 for name in ("mapc", "mapr", "maps")]
    return axes if sorted(axes) == [0, 1, 2] else [0, 1, 2]


def _read_slices(path: Path, dtype: np.dtype, slices: Any) -> np.ndarray:
    with import_library("mrcfile").mmap(path, permissive=True) as file:
        return np.array(file.data[slices]).view(dtype)


READER = Reader((".mrc", ".mrcs", ".rec", ".st", ".ali", ".map"), read_mrc)
