"""Gatan's DM3 and DM4 files, through RosettaSciIO."""

from pathlib import Path
from typing import Any

import numpy as np

from napari_o2p.images.units import parse_length_unit, parse_time_unit
from napari_o2p.io.image_file import (
    UNKNOWN_AXIS,
    ImageFile,
    Scene,
    convert_to_micrometres,
    drop_singleton_axes,
    is_large,
    make_calibration,
)
from napari_o2p.io.readers.base import Reader, ReadOptions, import_library, make_scenes


def list_dm_scenes(path: Path) -> list[Scene]:
    return _make_scenes(path, _read_signals(path))


def read_dm(path: Path, options: ReadOptions) -> ImageFile:
    signals = _read_signals(path)
    signal = signals[options.select_scene(_make_scenes(path, signals)).index]
    data, dimensions = signal["data"], signal["axes"]
    axes, guessed_axes = "YX".rjust(data.ndim, UNKNOWN_AXIS), ""
    if data.ndim == 3:
        axes = _name_leading_axis(dimensions[0]) + "YX"
        guessed_axes = "" if dimensions[0]["units"] else "Z"
    steps = {axis: (x["scale"], x["units"]) for axis, x in zip(axes, dimensions, strict=True)}
    if data.dtype.names:
        data, axes = np.stack([data[colour] for colour in "RGB"], axis=-1), axes + "C"
    data, axes = drop_singleton_axes(data, axes)
    fields = convert_to_micrometres(make_calibration(steps))
    return ImageFile(path.name, data, axes, **fields, guessed_axes=guessed_axes)


def _name_leading_axis(dimension: dict[str, Any]) -> str:
    """Return T for a time series, C for the energies or wavelengths of a spectrum image, or Z."""
    unit = dimension["units"]
    if parse_time_unit(unit):
        return "T"
    is_depth = not unit or (parse_length_unit(unit) and dimension["name"] != "Wavelength")
    return "Z" if is_depth else "C"


def _read_signals(path: Path) -> list[dict[str, Any]]:
    """Return RosettaSciIO's dictionary for each image, without thumbnails and single spectra."""
    is_lazy = is_large([path.stat().st_size], np.uint8)
    library = import_library("rsciio.digitalmicrograph")
    signals = library.file_reader(str(path.absolute()), lazy=is_lazy)
    return [signal for signal in signals if signal["data"].ndim >= 2]


def _make_scenes(path: Path, signals: list[dict[str, Any]]) -> list[Scene]:
    return make_scenes(path, (signal["metadata"]["General"]["title"] for signal in signals))


READER = Reader((".dm3", ".dm4"), read_dm, list_dm_scenes)
