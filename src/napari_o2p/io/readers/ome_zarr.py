"""OME-Zarr images, plates and wells.

ngff-zarr reads the metadata. The pixels are read through zarr, whose arrays can be sent to a
cluster's workers.
"""

from pathlib import Path
from typing import Any

import numpy as np

from napari_o2p.images.units import get_unit_ratio, parse_length_unit, parse_time_unit
from napari_o2p.io.image_file import ImageFile, Scene, guess_axes
from napari_o2p.io.ome_zarr import find_zarr_root
from napari_o2p.io.readers.base import Reader, ReadOptions


def list_zarr_scenes(path: Path) -> list[Scene]:
    """List the image at `path`, or those of a plate, a well or any other group."""
    return [
        Scene(image_path, 0, image_path.relative_to(path).as_posix(), (image_path,))
        for image_path in _find_images(path)
    ]


def _find_images(path: Path) -> list[Path]:
    import zarr

    node: Any = zarr.open(path, mode="r")
    attributes = _get_attributes(node)
    if isinstance(node, zarr.Array) or "multiscales" in attributes:
        return [path]
    entries = attributes.get("plate", {}).get("wells") or attributes.get("well", {}).get("images")
    names = [entry["path"] for entry in entries or ()]
    names = names or sorted(node.keys(), key=lambda name: (len(name), name))
    return [image_path for name in names for image_path in _find_images(path / name)]


def _get_attributes(node: Any) -> Any:
    return node.attrs.get("ome", node.attrs)  # version 0.5 nests what 0.4 has at the top level


def read_zarr(path: Path, options: ReadOptions) -> ImageFile:
    import dask.array as da
    import zarr

    # Another process would resolve a relative path differently, and zarr reads missing chunks as 0.
    path = options.select_scene(list_zarr_scenes(path)).path.absolute()
    root = find_zarr_root(path) or path
    name = path.relative_to(root.absolute().parent).as_posix()
    node: Any = zarr.open(path, mode="r")
    if isinstance(node, zarr.Array):
        axes = guess_axes(node.shape)
        return ImageFile(name, da.from_zarr(node), axes, guessed_axes=axes.replace("YX", ""))

    import ngff_zarr

    pyramid: Any = ngff_zarr.from_ome_zarr(path)
    finest_level, ngff_axes = pyramid.images[0], pyramid.metadata.intrinsic_coordinate_system.axes
    data = da.from_zarr(node[pyramid.metadata.datasets[0].path])
    axes = _get_axis_letters(ngff_axes)
    scale = np.array([finest_level.scale[axis.name] for axis in ngff_axes], float)
    translation = np.array([finest_level.translation[axis.name] for axis in ngff_axes], float)
    # ngff-zarr omits the transformations that all levels share, and channels without a window.
    attributes = _get_attributes(node)
    for transform in attributes["multiscales"][0].get("coordinateTransformations") or ():
        factor = np.array(transform.get("scale", 1.0))
        scale = scale * factor
        translation = translation * factor + transform.get("translation", 0.0)
    transforms = zip(ngff_axes, scale.tolist(), translation.tolist(), strict=True)
    fields = _parse_calibration(dict(zip(axes, transforms, strict=True)))
    channels = attributes.get("omero", {}).get("channels", [])
    names = tuple(channel.get("label") for channel in channels)
    if "C" in axes and all(names) and len(names) == data.shape[axes.index("C")]:
        fields["channel_names"] = tuple(map(str, names))
    return ImageFile(name, data, axes, **fields)


def _get_axis_letters(ngff_axes: list[Any]) -> str:
    """Name the axes by type. Spatial ones are Z, Y and X in order, unless they have those names."""
    names = [axis.name for axis in ngff_axes if axis.type == "space"]
    if all(name.upper() in ("Z", "Y", "X") for name in names):
        spatial_letters = {name: name.upper() for name in names}
    else:
        spatial_letters = {name: "?ZYX"[i - len(names)] for i, name in enumerate(names)}
    letters_by_type = {"time": "T", "channel": "C"}
    return "".join(
        spatial_letters.get(axis.name) or letters_by_type.get(axis.type) or axis.name[:1].upper()
        for axis in ngff_axes
    )


def _parse_calibration(transforms: dict[str, tuple[Any, float, float]]) -> dict[str, Any]:
    """Return fields of `ImageFile`, given the NGFF axis, scale and translation for each letter."""
    units = {letter: axis.unit for letter, (axis, _, _) in transforms.items()}
    length_unit = parse_length_unit(units.get("X"))
    sizes, origin = {}, {}
    for letter, (_, scale, translation) in transforms.items():
        factor = get_unit_ratio(units[letter], length_unit)
        sizes[letter], origin[letter] = abs(scale) * factor or 1.0, translation * factor
    spatial_axes = [letter for letter in "ZYX" if letter in transforms]
    # NGFF requires a scale for every axis, so a 1 without a unit means that it is unknown.
    is_relative = not any(units[letter] for letter in spatial_axes) and any(
        sizes[letter] != 1 for letter in spatial_axes
    )

    def is_calibrated(letter: str) -> bool:
        has_unit = length_unit and parse_length_unit(units[letter])
        return bool(transforms[letter][1] and (is_relative or has_unit))

    return {
        "sizes": sizes,
        "units": length_unit,
        "origin": origin,
        "time_unit": parse_time_unit(units.get("T")),
        "axis_names": {letter: axis.name for letter, (axis, _, _) in transforms.items()},
        "uncalibrated_axes": "".join(x for x in spatial_axes if not is_calibrated(x)),
    }


READER = Reader((".zarr",), read_zarr, list_zarr_scenes)
