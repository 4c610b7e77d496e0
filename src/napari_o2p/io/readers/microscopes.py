"""What the readers of CZI, LIF and ND2 share: axis order, lazy reading and stitching."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np

from napari_o2p.io.image_file import (
    ImageFile,
    is_large,
    make_calibration,
    merge_samples_into_channels,
    transpose_axes,
)

AXIS_ORDER = "TCZYXS"  # S holds the samples of a colour camera
CHUNK_SIDE = 4096

type Region = dict[str, range]  # the indices along each axis, in the file's axis order
type Offset = dict[str, int]  # the coordinates of a tile's first pixel along Y and X


def load_scene(
    path: Path,
    read_region: Callable[[Region], np.ndarray],
    lengths: Mapping[str, int],
    dtype: Any,
    *,
    steps: Mapping[str, float | None],
    channel_names: Sequence[str] | None,
) -> ImageFile:
    """Read one scene, lazily if it is large, with its axes in `AXIS_ORDER`.

    Parameters
    ----------
    read_region : callable
        Returns an array with every axis of `lengths`. It must be picklable and open the file
        itself, so that any process can call it.
    lengths : mapping
        The length of each axis, in the file's order. Axes of length 1 are dropped.
    steps : mapping
        The step along X, Y and Z in micrometres, and along T in seconds, where known.
    channel_names : sequence of str or None
        Used only if there is a non-empty name for each channel.
    """
    axes = [axis for axis, length in lengths.items() if length > 1]
    if unsupported := [axis for axis in axes if axis not in set(AXIS_ORDER)]:
        raise ValueError(
            f"it has the axes {dict(lengths)}; export each {unsupported[0]} as an image"
        )
    if "Y" not in axes and "Z" in axes:  # an XZ scan is a plane whose rows are depths
        axes[axes.index("Z")] = "Y"
        steps = {**steps, "Y": steps.get("Z"), "Z": None}
    data = _load_array(read_region, lengths, dtype).squeeze()
    data, ordered_axes = transpose_axes(data, "".join(axes), AXIS_ORDER)

    fields = make_calibration(
        {axis: (steps.get(axis), "s" if axis == "T" else "µm") for axis in "XYZT"}
    )
    names = tuple(channel_names or ())
    if "S" not in axes and len(names) == lengths.get("C", 1) and all(names):
        fields["channel_names"] = names
    return ImageFile(path.name, *merge_samples_into_channels(data, ordered_axes), **fields)


def get_mosaic_lengths(
    tile_lengths: Mapping[str, int], offsets: Sequence[Offset]
) -> dict[str, int]:
    return {
        axis: length + max(offset.get(axis, 0) for offset in offsets)
        for axis, length in tile_lengths.items()
    }


def stitch_region(
    read_tile: Callable[[int, Region], np.ndarray],
    tile_lengths: Mapping[str, int],
    offsets: Sequence[Offset],
    dtype: Any,
    region: Region,
) -> np.ndarray:
    """Read a region of a mosaic, given a function that reads a region of the tile with an index.

    Where tiles overlap, the later one is used. Pixels outside every tile are 0.
    """
    data = np.zeros([len(indices) for indices in region.values()], dtype)
    for tile_index, offset in enumerate(offsets):
        source, target = {}, []
        for axis, indices in region.items():
            shift = offset.get(axis, 0)
            start = max(indices.start, shift)
            stop = min(indices.stop, shift + tile_lengths[axis])
            source[axis] = range(start - shift, stop - shift)
            target.append(range(start - indices.start, stop - indices.start))
        if all(target):
            data[to_slices(target)] = read_tile(tile_index, source)
    return data


def to_slices(ranges: Iterable[range]) -> tuple[slice, ...]:
    return tuple(slice(indices.start, indices.stop) for indices in ranges)


def _load_array(
    read_region: Callable[[Region], np.ndarray], lengths: Mapping[str, int], dtype: Any
) -> Any:
    shape = tuple(lengths.values())
    if not is_large(shape, dtype):
        return read_region({axis: range(length) for axis, length in lengths.items()})
    import dask.array as da

    chunk_shape = tuple(CHUNK_SIDE if axis in "YXS" else 1 for axis in lengths)
    return da.map_blocks(
        partial(_read_chunk, read_region, tuple(lengths)),
        name=f"read-{uuid4().hex}",  # not a hash of the path: the file may be replaced
        chunks=da.empty(shape, chunks=chunk_shape).chunks,
        meta=np.empty((0,) * len(shape), dtype),
    )


def _read_chunk(
    read_region: Callable[[Region], np.ndarray], axes: Sequence[str], block_info: Any
) -> np.ndarray:
    bounds = block_info[None]["array-location"]
    return read_region({axis: range(*pair) for axis, pair in zip(axes, bounds, strict=True)})
