"""NRRD files, through pynrrd."""

from pathlib import Path
from typing import Any

import numpy as np

from napari_o2p.io.image_file import (
    UNKNOWN_AXIS,
    ImageFile,
    Scene,
    drop_singleton_axes,
    guess_axes,
    make_calibration,
    make_relative_calibration,
)
from napari_o2p.io.readers.base import Reader, ReadOptions, import_library

SPATIAL_KINDS = ("domain", "space")
UNSPECIFIED_KINDS = ("???", "none")
# ITK and 3D Slicer give no unit for a patient's coordinates, which DICOM defines in millimetres.
ANATOMICAL_SPACE_PREFIXES = ("left-", "right-", "lps", "ras", "las")


def list_nrrd_scenes(path: Path) -> list[Scene]:
    header = import_library("nrrd").read_header(str(path))
    data_file = header.get("data file") or header.get("datafile")
    return [Scene(path, files=(path, path.parent / data_file) if data_file else (path,))]


def read_nrrd(path: Path, options: ReadOptions) -> ImageFile:
    options.select_scene([Scene(path)])
    data, header = import_library("nrrd").read(str(path), index_order="C")
    header_axes = _name_axes(header)
    axes = header_axes[::-1] if header_axes else guess_axes(data.shape)
    fields = _parse_calibration(header, axes[::-1])
    guessed_axes = "" if header_axes else axes.replace("YX", "")
    data, axes = drop_singleton_axes(data, axes)
    return ImageFile(path.name, data, axes, **fields, guessed_axes=guessed_axes)


def _get_steps(header: Any) -> np.ndarray:
    """Return the step along each axis, fastest first. It is NaN where the header gives none."""
    if "space directions" in header:
        return np.linalg.norm(header["space directions"], axis=1)
    return np.asarray(header.get("spacings", np.full(header["dimension"], np.nan)))


def _name_axes(header: Any) -> str:
    """Return a letter for each axis, fastest first, or "" if the header does not describe them."""
    steps = _get_steps(header)
    kinds = [kind.lower() for kind in header.get("kinds", ["none"] * len(steps))]
    if np.isnan(steps).all() and set(kinds) <= set(UNSPECIFIED_KINDS):
        return ""
    spatial_letters, axes = iter("XYZT"), ""
    for kind, step in zip(kinds, steps, strict=True):
        if kind in SPATIAL_KINDS or (kind in UNSPECIFIED_KINDS and not np.isnan(step)):
            axes += next(spatial_letters, UNKNOWN_AXIS)
        else:
            axes += "T" if kind == "time" else "C"
    return axes


def _parse_calibration(header: Any, axes: str) -> dict[str, Any]:
    """Return fields of `ImageFile`, given the letters of the `axes`, fastest first."""
    steps = dict(zip(axes, _get_steps(header), strict=True))
    units = dict(zip(axes, header.get("units", ()), strict=False))
    if header.get("space", "").lower().startswith(ANATOMICAL_SPACE_PREFIXES):
        units |= dict.fromkeys("XYZ", "mm")
    units |= dict(zip("XYZT", header.get("space units", ()), strict=False))
    fields = make_calibration({axis: (step, units.get(axis)) for axis, step in steps.items()})
    if not units.get("X"):
        fields["sizes"] |= make_relative_calibration(steps)["sizes"]
    return fields


READER = Reader((".nrrd", ".nhdr"), read_nrrd, list_nrrd_scenes)
