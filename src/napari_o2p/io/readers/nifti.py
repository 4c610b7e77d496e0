"""NIfTI files, through nibabel. Voxels keep their stored order, whatever the orientation."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from napari_o2p.io.image_file import (
    UNKNOWN_AXIS,
    ImageFile,
    drop_singleton_axes,
    load_array,
    make_calibration,
    make_relative_calibration,
    merge_samples_into_channels,
)
from napari_o2p.io.readers.base import Reader, ReadOptions, import_library

AXIS_ORDER = "XYZTC" + 2 * UNKNOWN_AXIS  # fastest first; the fifth holds a vector's components


def read_nifti(path: Path, options: ReadOptions) -> ImageFile:
    file = _open_nifti(path)
    axes, shape = AXIS_ORDER[: file.ndim][::-1], file.shape[::-1]
    read_slices = partial(_read_slices, path.absolute())
    if file.get_data_dtype().names:  # RGB or RGBA
        data, axes = structured_to_unstructured(read_slices(...))[..., :3], axes + "S"
    elif path.suffix.lower() == ".gz":  # each chunk would decompress all that precedes it
        data = read_slices(...)
    else:
        dtype = read_slices((slice(1),) * file.ndim).dtype  # after scl_slope and scl_inter
        data = load_array(read_slices, shape, dtype, axes)
    data, axes = merge_samples_into_channels(*drop_singleton_axes(data, axes))
    return ImageFile(path.name, data, axes, **_parse_calibration(file.header))


def _parse_calibration(header: Any) -> dict[str, Any]:
    length_unit, time_unit = header.get_xyzt_units()
    steps = dict(zip("XYZT", header.get_zooms(), strict=False))
    fields = make_calibration(
        {axis: (step, time_unit if axis == "T" else length_unit) for axis, step in steps.items()}
    )
    if fields["units"] is None:
        fields["sizes"] |= make_relative_calibration(steps)["sizes"]
    return fields


def _open_nifti(path: Path) -> Any:
    return import_library("nibabel").load(path, mmap=False)


def _read_slices(path: Path, slices: Any) -> np.ndarray:
    """Read `slices` of the transposed array, whose last axis is X."""
    return _open_nifti(path).dataobj[slices if slices is ... else slices[::-1]].T


READER = Reader((".nii", ".nii.gz"), read_nifti)
