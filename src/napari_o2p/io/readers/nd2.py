"""Nikon ND2 files, through nd2.

Each stage position is a scene. Each group of overlapping positions is stitched into one more scene,
which makes those of its tiles redundant.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy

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

POSITION_AXIS = "P"
FRAME_AXES = "CYXS"  # the other axes are acquisition loops
# Positions that are closer than this, as a fraction of the frame, are repeats of one field.
MIN_TILE_DISTANCE = 0.05

type Mosaic = dict[int, Offset]  # by the index of each stage position


def list_nd2_scenes(path: Path) -> list[Scene]:
    with import_library("nd2").ND2File(path) as file:
        return _make_scenes(path, file, _find_mosaics(file))


def read_nd2(path: Path, options: ReadOptions) -> ImageFile:
    with import_library("nd2").ND2File(path) as file:
        mosaics = _find_mosaics(file)
        scene = options.select_scene(_make_scenes(path, file, mosaics))
        mosaic_index = scene.index - file.sizes.get(POSITION_AXIS, 1)
        mosaic = mosaics[mosaic_index] if mosaic_index >= 0 else {scene.index: {}}
        tile_lengths = {axis: size for axis, size in file.sizes.items() if axis != POSITION_AXIS}
        steps: dict[str, float | None] = dict(zip("XYZ", file.voxel_size(), strict=True))
        if steps["X"] == steps["Y"] == 1:  # nd2's value for an uncalibrated file
            steps = {}
        steps["T"] = _get_time_step(file.experiment)
        names = [channel.channel.name for channel in file.metadata.channels or ()]
        dtype = file.dtype
    lengths = get_mosaic_lengths(tile_lengths, list(mosaic.values()))
    read_region = partial(_read_region, path.absolute(), mosaic)
    return load_scene(path, read_region, lengths, dtype, steps=steps, channel_names=names)


def _get_stage_points(file: Any) -> list[Any]:
    loops = [loop for loop in file.experiment if loop.type == "XYPosLoop"]
    return [point for loop in loops for point in loop.parameters.points]


def _make_scenes(path: Path, file: Any, mosaics: list[Mosaic]) -> list[Scene]:
    point_names = dict(enumerate(point.name for point in _get_stage_points(file)))
    position_count = file.sizes.get(POSITION_AXIS, 1)
    names = [point_names.get(index) or f"XYPos:{index}" for index in range(position_count)]
    names += [f"{names[min(mosaic)]}-stitched" for mosaic in mosaics]
    tiles = {index for mosaic in mosaics for index in mosaic}
    return [replace(scene, is_redundant=scene.index in tiles) for scene in make_scenes(path, names)]


def _find_mosaics(file: Any) -> list[Mosaic]:
    """Group the overlapping positions, if the file records how the camera lies on the stage."""
    points = _get_stage_points(file)[: file.sizes.get(POSITION_AXIS, 1)]
    if len(points) < 2 or not file.metadata.channels:
        return []
    # A pixel's stage coordinates are ``matrix @ (x, y, 1)`` plus its frame's stage position.
    matrix = file.metadata.channels[0].volume.pixelToStageTransformationMatrix
    if matrix is None or not np.linalg.det(linear_part := np.reshape(matrix, (2, 3))[:, :2]):
        return []
    positions = [(point.stagePositionUm.x, point.stagePositionUm.y) for point in points]
    origins = np.rint(np.linalg.solve(linear_part, np.transpose(positions)).T[:, ::-1])

    frame_shape = np.array([file.sizes["Y"], file.sizes["X"]])
    tree = scipy.spatial.KDTree(origins / frame_shape)
    max_distance = 1 - 0.5 / frame_shape.max()  # frames that only abut do not overlap
    groups = scipy.cluster.hierarchy.DisjointSet(range(len(points)))
    for first, second in tree.query_pairs(max_distance, p=np.inf):
        groups.merge(first, second)
    repeats = {first for first, _ in tree.query_pairs(MIN_TILE_DISTANCE, p=np.inf)}
    mosaics = []
    for indices in sorted(map(sorted, groups.subsets())):
        if len(indices) > 1 and repeats.isdisjoint(indices):
            offsets = (origins[indices] - origins[indices].min(axis=0)).astype(int).tolist()
            mosaics.append(
                {i: {"Y": y, "X": x} for i, (y, x) in zip(indices, offsets, strict=True)}
            )
    return mosaics


def _get_time_step(loops: list[Any]) -> float | None:
    """Return the interval between frames in seconds, if the whole experiment has only one."""
    periods = [loop.parameters for loop in loops if loop.type == "TimeLoop"]
    for loop in loops:
        if loop.type == "NETimeLoop":
            periods += loop.parameters.periods
    if len(periods) != 1:
        return None
    return (periods[0].periodMs or periods[0].periodDiff.avg or 0) / 1000


def _read_region(path: Path, mosaic: Mosaic, region: Region) -> np.ndarray:
    with import_library("nd2").ND2File(path) as file:
        positions = list(mosaic)

        def read_tile(tile_index: int, tile_region: Region) -> np.ndarray:
            return _read_position(file, positions[tile_index], tile_region)

        if len(positions) == 1:
            return read_tile(0, region)
        return stitch_region(read_tile, file.sizes, list(mosaic.values()), file.dtype, region)


def _read_position(file: Any, position: int, region: Region) -> np.ndarray:
    loop_lengths = {axis: size for axis, size in file.sizes.items() if axis not in FRAME_AXES}
    loop_axes = [axis for axis in region if axis not in FRAME_AXES]
    frame_slices = to_slices(region[axis] for axis in region if axis in FRAME_AXES)
    data = np.empty([len(indices) for indices in region.values()], file.dtype)
    for index in np.ndindex(data.shape[: len(loop_axes)]):
        coordinates = {axis: region[axis][i] for axis, i in zip(loop_axes, index, strict=True)}
        coordinates[POSITION_AXIS] = position
        frame_index = 0
        for axis, length in loop_lengths.items():
            frame_index = frame_index * length + coordinates[axis]
        data[index] = file.read_frame(frame_index)[frame_slices]
    # nd2 returns a colour camera's samples as they are stored: blue, green, red.
    return data[..., ::-1] if "S" in region else data


READER = Reader((".nd2",), read_nd2, list_nd2_scenes)
