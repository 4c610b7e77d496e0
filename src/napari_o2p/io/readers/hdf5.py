"""HDF5 files as ilastik and Fiji write them, through h5py. Each dataset is a scene."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from napari_o2p.io.image_file import (
    ImageFile,
    Scene,
    drop_singleton_axes,
    guess_axes,
    load_array,
    make_calibration,
    transpose_axes,
)
from napari_o2p.io.readers.base import Reader, ReadOptions, import_library, make_scenes


def list_hdf5_scenes(path: Path) -> list[Scene]:
    h5py, names = import_library("h5py"), []

    def add_if_image(name: str, node: Any) -> None:
        if isinstance(node, h5py.Dataset) and node.ndim >= 2 and node.dtype.kind in "biuf":
            names.append(name)

    with h5py.File(path) as file:
        file.visititems(add_if_image)
    return make_scenes(path, names)


def read_hdf5(path: Path, options: ReadOptions) -> ImageFile:
    name = options.select_scene(list_hdf5_scenes(path)).name
    with import_library("h5py").File(path) as file:
        dataset = file[name]
        tags = json.loads(dataset.attrs.get("axistags", "{}")).get("axes", [])
        keys = [tag["key"] for tag in tags] or [dimension.label for dimension in dataset.dims]
        is_named = len(keys) == dataset.ndim and all(len(key) == 1 for key in keys)
        axes = "".join(keys).upper() if is_named else guess_axes(dataset.shape)
        shape, dtype, fields = dataset.shape, dataset.dtype, _parse_calibration(dataset, tags)
    data = load_array(partial(_read_slices, path.absolute(), name), shape, dtype, axes)
    if not is_named:
        return ImageFile(path.name, data, axes, **fields, guessed_axes=axes.replace("YX", ""))
    data, axes = transpose_axes(*drop_singleton_axes(data, axes), "TZYXC")
    return ImageFile(path.name, data, axes, **fields)


def _parse_calibration(dataset: Any, tags: list[dict[str, Any]]) -> dict[str, Any]:
    """Read ilastik's resolution and units of each axis, or else Fiji's ``element_size_um``."""
    units = json.loads(dataset.attrs.get("axis_units", "{}")) if tags else {}
    fields = make_calibration(
        {tag["key"].upper(): (tag.get("resolution"), units.get(tag["key"])) for tag in tags}
    )
    if fields["units"] or "element_size_um" not in dataset.attrs:
        return fields
    steps = zip("XYZ", np.ravel(dataset.attrs["element_size_um"])[::-1], strict=False)
    return make_calibration({axis: (step, "µm") for axis, step in steps})


def _read_slices(path: Path, name: str, slices: Any) -> np.ndarray:
    with import_library("h5py").File(path) as file:
        return file[name][slices]


READER = Reader((".h5", ".hdf5"), read_hdf5, list_hdf5_scenes)
