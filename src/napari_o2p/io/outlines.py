"""Vector annotations from other programs, and rasterizing them as labels."""

import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from napari_o2p.images.image import Image
from napari_o2p.images.shapes import Shape, rasterize_shapes
from napari_o2p.io.image_file import is_large

UNCLASSIFIED = "unclassified"
BACKGROUND_CLASSES = ("background", "ignore*")
NAME_VALUE_OFFSET = 1 << 30  # a class name's value depends on nothing else, so that files agree
OBJECT_NAME = re.compile(r"object-([1-9]\d{0,8})\b")  # as `export_objects` names them
MAX_COORDINATE = 1e7
LAZY_CHUNK_SIDE = 2048

type Part = tuple[list[np.ndarray], float]  # the `paths` and the `width` of a `Shape`


@dataclass(frozen=True)
class Outline:
    """One object or area on one slice.

    Attributes
    ----------
    parts : list of (paths, width)
    category : str or int
        The name or the value of its class, or 0 if it has none.
    z, t : int or None
        Its index along each axis.
    position : int or None
        Its index among all slices, if `z` and `t` are None.
    position_counts_channels : bool
        Whether each channel is a slice of its own in `position`, as in an ImageJ stack.
    is_instance : bool
        False for background, and for an area that only gives the class of the objects in it.
    """

    parts: list[Part]
    name: str = ""
    category: str | int = UNCLASSIFIED
    z: int | None = None
    t: int | None = None
    position: int | None = None
    position_counts_channels: bool = False
    is_instance: bool = True


@dataclass(frozen=True)
class Drawing:
    """The outlines of a file, and whether they are a list of objects more than areas of classes."""

    outlines: list[Outline]
    lists_objects: bool


def exclude_background(outlines: Sequence[Outline]) -> list[Outline]:
    """Mark the outlines of `BACKGROUND_CLASSES` as no instances, unless they were exported."""
    return [
        replace(outline, is_instance=False)
        if str(outline.category).casefold() in BACKGROUND_CLASSES
        and not OBJECT_NAME.match(outline.name)
        else outline
        for outline in outlines
    ]


def convert_to_row_column(points: Any) -> np.ndarray:
    """Convert one (x, y) point or a list of them to an (n, 2) array of rows and columns."""
    path = np.atleast_2d(np.asarray(points, float))[:, 1::-1]
    if path.shape[1:] != (2,) or not (np.abs(path) < MAX_COORDINATE).all():
        raise ValueError("it has a point that is not a pair of pixel coordinates")
    return path


def rasterize_outlines(
    outlines: Sequence[Outline], image: Image, file_name: str
) -> tuple[Any, Any, dict[int, str]]:
    """Return the class labels, the instance labels, and the name of each named class value."""
    shape = image.label_shape
    names = {outline.category for outline in outlines if isinstance(outline.category, str)}
    values: dict[str | int, int] = {
        name: NAME_VALUE_OFFSET | zlib.crc32(name.encode()) % NAME_VALUE_OFFSET for name in names
    }
    shapes, classes, instances = [], [], []
    for outline, object_id in zip(outlines, _assign_object_ids(outlines), strict=True):
        slice_index = _get_slice_index(outline, image, file_name)
        for paths, width in outline.parts:
            shapes.append(Shape(paths, width, slice_index))
            classes.append(values.get(outline.category, outline.category))
            instances.append(object_id)
    boxes = np.reshape([item.bounding_box for item in shapes], (-1, 2, 2))
    if outside_count := np.sum(((boxes[:, 1] <= 0) | (boxes[:, 0] >= shape[-2:])).any(axis=1)):
        raise ValueError(
            f"{outside_count} of the {len(shapes)} outlines in {file_name} lie outside the image, "
            f"whose shape is {shape}. Export them in pixels, from this image at its full size."
        )
    return (
        _rasterize_labels(shapes, classes, shape),
        _rasterize_labels(shapes, instances, shape),
        {values[name]: name for name in names},
    )


def _assign_object_ids(outlines: Sequence[Outline]) -> list[int]:
    """Keep the ids of exported objects. Those that were added, copied or split get unused ones."""
    matches = [OBJECT_NAME.match(outline.name) for outline in outlines]
    last_id = max((int(match[1]) for match in matches if match), default=0)
    object_ids, seen = [], set()
    for outline, match in zip(outlines, matches, strict=True):
        key = match and (match[1], outline.z, outline.t, outline.position)
        if not outline.is_instance:
            object_ids.append(0)
        elif match and key not in seen:
            seen.add(key)
            object_ids.append(int(match[1]))
        else:
            last_id += 1
            object_ids.append(last_id)
    return object_ids


def _get_slice_index(outline: Outline, image: Image, file_name: str) -> tuple[int | None, ...]:
    """Return the index along each label axis before the last two, or None for all of an axis.

    Without a `time_axis`, Z is the last of those axes and T the one before it. A single axis takes
    either index, since programs disagree on whether a plain stack is depth or time.
    """
    lengths = image.label_shape[:-2]
    axes = [axis for axis, length in enumerate(lengths) if length > 1][-2:]
    if len(axes) == 2 and image.label_axes[axes[1]] == image.time_axis:
        axes.reverse()
    z, t = outline.z, outline.t
    if z is None and t is None and outline.position is not None and axes:
        position = outline.position
        if outline.position_counts_channels and not _is_rgb(image):
            position //= image.channel_count
        t, z = divmod(position, lengths[axes[-1]])
    indices = [t, z] if len(axes) == 2 or (z and t) else [z or t or (t if z is None else z)]
    if not axes and not any(indices):
        return ()
    index_by_axis = dict(zip(axes, indices, strict=False))
    if len(indices) > len(axes) or any(i and i >= lengths[a] for a, i in index_by_axis.items()):
        raise ValueError(
            f"{file_name} has an outline on plane z={z}, t={t}, but the image's planes are "
            f"{lengths or 'just one'}. Check that they belong together."
        )
    return tuple(index_by_axis.get(axis) for axis in range(len(lengths)))


def _is_rgb(image: Image) -> bool:
    is_channel_last = image.channel_axis in (-1, image.data.ndim - 1)
    return is_channel_last and image.channel_count == 3 and image.data.dtype == np.uint8


def _rasterize_labels(shapes: list[Shape], values: list[Any], shape: tuple[int, ...]) -> Any:
    """Rasterize the shapes whose value is not 0: lazily, if the image is as large as a slide."""
    shapes = [item for item, value in zip(shapes, values, strict=True) if value]
    values = [value for value in values if value]
    if not is_large(shape, np.uint8):
        return rasterize_shapes(shapes, values, shape)
    import dask.array as da

    def rasterize_chunk(block_info: Any) -> np.ndarray:
        slices = tuple(slice(*bounds) for bounds in block_info[None]["array-location"])
        return rasterize_shapes(shapes, values, shape, slices)

    meta = np.empty((0,) * len(shape), np.min_scalar_type(max(values, default=0)))
    chunk_shape = (1,) * (len(shape) - 2) + (LAZY_CHUNK_SIDE, LAZY_CHUNK_SIDE)
    chunks = da.core.normalize_chunks(chunk_shape, shape)
    return da.map_blocks(rasterize_chunk, chunks=chunks, dtype=meta.dtype, meta=meta)
