"""Leica LIF files, through liffile. Tile scans are stitched here."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from napari_o2p.io.image_file import ImageFile, Scene
from napari_o2p.io.readers.base import Reader, ReadOptions, import_library, make_scenes
from napari_o2p.io.readers.microscopes import (
    Offset,
    Region,
    get_mosaic_lengths,
    load_scene,
    stitch_region,
    to_slices,
)

WAVELENGTH_AXES = ("λ", "Λ")  # emission and excitation
TILE_AXIS = "M"
BLUE_TAG = "3"


def list_lif_scenes(path: Path) -> list[Scene]:
    with import_library("liffile").LifFile(path) as file:
        return make_scenes(path, [image.path for image in file.images])


def read_lif(path: Path, options: ReadOptions) -> ImageFile:
    scene_index = options.select_scene(list_lif_scenes(path)).index
    with import_library("liffile").LifFile(path) as file:
        image = file.images[scene_index]
        steps = {  # `coords` is in metres and seconds
            axis: abs(float(values[1] - values[0])) * (1 if axis == "T" else 1e6)
            for axis, values in image.coords.items()
            if axis in set("XYZT")
        }
        offsets = _compute_tile_offsets(image, steps)
        lengths = get_mosaic_lengths(_get_tile_lengths(image), offsets)
        names, dtype = _get_channel_names(image), image.dtype
    wavelength_axes = [axis for axis in lengths if axis in WAVELENGTH_AXES]
    if len(wavelength_axes) == 1 and "C" not in lengths:
        lengths = {
            "C" if axis in wavelength_axes else axis: length for axis, length in lengths.items()
        }
    read_region = partial(_read_region, path.absolute(), scene_index, offsets)
    return load_scene(path, read_region, lengths, dtype, steps=steps, channel_names=names)


def _get_channel_names(image: Any) -> list[str]:
    """Name the channels. Stored models find theirs by these names, which must not change."""
    channels = image.xml_element.findall("./Data/Image//ChannelDescription")
    settings = image.xml_element.findall("./Data/Image//WideFieldChannelInfo")
    if len(settings) < len(channels):
        return [channel.get("LUTName") for channel in channels]
    keys = ("LUT", "ContrastingMethodName", "FluoCubeName")
    return [
        "--".join(setting.get(key, "") for key in keys) for setting in settings[: len(channels)]
    ]


def _compute_tile_offsets(image: Any, steps: dict[str, float]) -> list[Offset]:
    """Convert stage positions to pixels, so that the area where tiles overlap appears once."""
    tile_count = image.sizes.get(TILE_AXIS, 1)
    if tile_count == 1:
        return [{}]
    scan = image.tilescan
    if scan is None or len(scan) != tile_count or not (steps.get("Y") and steps.get("X")):
        raise ValueError(
            f"it has {tile_count} tiles, but no pixel size or no stage position for each. "
            "Merge the tiles in LAS X"
        )
    positions = np.column_stack([scan["pos_y"], scan["pos_x"]]) * 1e6
    if scan.swap_xy:
        positions = positions[:, ::-1]
    positions = positions * np.where([scan.flip_y, scan.flip_x], -1, 1)
    offsets = np.rint((positions - positions.min(axis=0)) / (steps["Y"], steps["X"])).astype(int)
    if len(np.unique(offsets, axis=0)) < tile_count:
        raise ValueError(
            f"some of its {tile_count} tiles have equal stage positions. Merge the tiles in LAS X"
        )
    return [{"Y": row, "X": column} for row, column in offsets.tolist()]


def _read_region(path: Path, scene_index: int, offsets: list[Offset], region: Region) -> np.ndarray:
    with import_library("liffile").LifFile(path) as file:
        image = file.images[scene_index]
        tiles = _map_tiles(image)
        # `region` may call the wavelength axis C, so the lengths are matched by order.
        tile_lengths = dict(zip(region, _get_tile_lengths(image).values(), strict=True))

        def read_tile(tile_index: int, tile_region: Region) -> np.ndarray:
            return tiles[tile_index][to_slices(tile_region.values())]

        return stitch_region(read_tile, tile_lengths, offsets, image.dtype, region)


def _get_tile_lengths(image: Any) -> dict[str, int]:
    return {axis: length for axis, length in image.sizes.items() if axis != TILE_AXIS}


def _map_tiles(image: Any) -> np.ndarray:
    """Return a memory map of the pixels in RGB order, whose first axis is the tile.

    For a colour camera, `image.asarray` copies the whole image and `image.frame` ignores the
    padding at the end of each row. The padding stays in the map, beyond `image.sizes["X"]`.
    """
    lengths, is_bgr = dict(image.sizes), False
    if "S" in lengths:
        description = image.xml_element.find("./Data/Image/ImageDescription")
        row_stride = int(description.find("Dimensions/*[@DimID='2']").get("BytesInc"))
        lengths["X"] = row_stride // (lengths["S"] * image.itemsize)
        is_bgr = description.find("Channels/*[@BytesInc='0']").get("ChannelTag") == BLUE_TAG
    pixels = image.memory_block.read_array(tuple(lengths.values()), image.dtype, out="memmap")
    pixels = pixels[..., ::-1] if is_bgr else pixels
    if TILE_AXIS not in lengths:
        return pixels[np.newaxis]
    return np.moveaxis(pixels, image.dims.index(TILE_AXIS), 0)


READER = Reader((".lif",), read_lif, list_lif_scenes)
