"""Zeiss CZI files, through czifile, which composites mosaic tiles and returns RGB order."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from napari_o2p.io.image_file import ImageFile, Scene
from napari_o2p.io.readers.base import Reader, ReadOptions, import_library, make_scenes
from napari_o2p.io.readers.microscopes import Region, load_scene

DIMENSIONS_XPATH = ".//Information/Image/Dimensions"


def list_czi_scenes(path: Path) -> list[Scene]:
    """List the scenes that have pixels. A name ends with that of the well, if there is one."""
    with _open_czi(path) as file:
        names = {}
        for scene in _find_elements(file, "S/Scenes/Scene"):
            parts = (element.get("Name") for element in (scene, *scene.findall("Shape")))
            names[scene.get("Index")] = "-".join(filter(None, parts))
        return make_scenes(path, [names.get(str(key)) or f"Image:{key}" for key in file.scenes])


def read_czi(path: Path, options: ReadOptions) -> ImageFile:
    scene_index = options.select_scene(list_czi_scenes(path)).index
    with _open_czi(path) as file:
        scene_key = list(file.scenes)[scene_index]
        image = file.scenes[scene_key]
        lengths = dict(image.sizes)
        lengths["S"] = min(lengths["S"], 3)  # without alpha
        scales = image.coord_scales  # in metres and seconds
        steps = {axis: scales[axis] * 1e6 for axis in "XYZ" if axis in scales}
        steps["T"] = scales.get("T")
        # `image.channels` is keyed by name, so it would merge channels with equal names.
        names = [channel.get("Name") for channel in _find_elements(file, "Channels/Channel")]
        first_channel = dict(zip(image.dims, image.start, strict=True)).get("C", 0)
        names = names[first_channel:][: lengths.get("C", 1)]
        dtype = image.dtype
    read_region = partial(_read_region, path.absolute(), scene_key)
    return load_scene(path, read_region, lengths, dtype, steps=steps, channel_names=names)


def _open_czi(path: Path) -> Any:
    return import_library("czifile").CziFile(path, squeeze=False)


def _find_elements(file: Any, xpath: str) -> list[Any]:
    root = file.xml_element
    return [] if root is None else root.findall(f"{DIMENSIONS_XPATH}/{xpath}")


def _read_region(path: Path, scene_key: int, region: Region) -> np.ndarray:
    with _open_czi(path) as file:
        image = file.scenes[scene_key]
        # czifile selects by the file's absolute coordinates, which need not start at 0.
        starts = dict(zip(image.dims, image.start, strict=True))
        selection = {
            axis: slice(starts[axis] + indices.start, starts[axis] + indices.stop)
            for axis, indices in region.items()
        }
        rows, columns, samples = (selection.pop(axis) for axis in "YXS")
        roi = (columns.start, rows.start, len(region["X"]), len(region["Y"]))
        return image(roi=roi, **selection).asarray()[..., samples]


READER = Reader((".czi",), read_czi, list_czi_scenes)
