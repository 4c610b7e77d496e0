"""Reading labels: label images, colour masks, and the outlines of other programs."""

import gzip
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from napari_o2p.images.image import Image
from napari_o2p.images.labels import crop_data_bar
from napari_o2p.io.formats import SUFFIXES, get_suffix, read_image_file, wrap_read_errors
from napari_o2p.io.geojson import parse_geojson
from napari_o2p.io.outlines import Drawing, exclude_background, rasterize_outlines
from napari_o2p.io.rois import parse_rois

GEOJSON_SUFFIXES = (".geojson", ".json")
OUTLINE_SUFFIXES = (*GEOJSON_SUFFIXES, ".geojson.gz", ".json.gz", ".roi", ".zip")
MASK_SUFFIXES = (*SUFFIXES, *OUTLINE_SUFFIXES)
COLOUR_VALUE_OFFSET = 1 << 24  # a colour's value depends on nothing else, so that files agree
MAX_DECOMPRESSED_BYTES = 4 << 30


@dataclass(frozen=True)
class Annotations:
    """The result of `read_annotations`.

    Attributes
    ----------
    labels : array, or a list of them
        The class of each pixel, and 0 where nothing is drawn.
    instances : array, or a list of them
        A value for each outline; for a label image, the same as `labels`.
    class_names : dict
        The name, or the colour as ``"#rrggbb"``, of each value that has one.
    lists_objects : bool
        Whether the file is a list of objects more than a drawing of classes.
    """

    labels: Any
    instances: Any
    class_names: dict[int, str] = field(default_factory=dict)
    lists_objects: bool = False

    @property
    def has_outlines(self) -> bool:
        return self.instances is not self.labels


def read_mask(path: Path, like: Image | None, scene: int | str | None = None) -> Annotations:
    """Read one file, with the values that `read_labels` gives to names and colours."""
    if get_suffix(path) in OUTLINE_SUFFIXES:
        drawing = _read_drawing(path)
        if like is None:
            raise ValueError(
                f"{path.name} holds outlines. Pass the image that they lie on as like."
            )
        outlines = drawing.outlines
        if drawing.lists_objects:
            outlines = exclude_background(outlines)
        labels, instances, names = rasterize_outlines(outlines, like, path.name)
        return Annotations(labels, instances, names, drawing.lists_objects)
    if get_suffix(path) in (".jpg", ".jpeg"):
        raise ValueError(
            f"{path.name} is a JPEG, which does not keep label values. Use PNG or TIFF."
        )
    file = read_image_file(path, scene=scene, as_labels=True, alpha=True)
    data, names = file.data, {}
    # tifffile tags any three or four planes as colours, so only an image can confirm that they are.
    may_be_colour = file.axes.endswith("C") or ("C" in file.axes and like is not None)
    if may_be_colour and not (like is not None and _matches_shape(data, like)):
        channel_axis = file.axes.index("C")
        if data.shape[channel_axis] in (1, 3, 4):
            data, names = _decode_colour_mask(np.moveaxis(data, channel_axis, -1), file.name)
    if like is not None:
        data = crop_data_bar(like, data)
        if data.shape != like.label_shape and _matches_shape(data, like):
            data = data.reshape(like.label_shape)
    return Annotations(data, data, names)


def renumber_classes(
    masks: Sequence[Annotations], known_names: Mapping[int, str]
) -> list[Annotations]:
    """Give each name and colour a small value: that in `known_names`, or else the next unused."""
    names = {name for mask in masks for name in mask.class_names.values()}
    if not names:
        return list(masks)
    values = {name: value for value, name in known_names.items()}
    for mask in masks:
        values |= {name: value for value, name in mask.class_names.items() if value in known_names}
    unnamed_values = {
        int(value)
        for mask in masks
        for value in np.asarray(np.unique(mask.labels))
        if value < COLOUR_VALUE_OFFSET
    }
    used_values = unnamed_values | set(known_names)
    unused_values = sorted(set(range(1, len(used_values) + len(names) + 1)) - used_values)
    values |= dict(zip(sorted(names - set(values)), unused_values, strict=False))
    dtype = np.min_scalar_type(max(unnamed_values | set(values.values())))

    def renumber_mask(mask: Annotations) -> Annotations:
        old_values = sorted(unnamed_values | {0} | set(mask.class_names))
        new_values = np.array([values.get(mask.class_names.get(x, ""), x) for x in old_values])

        def map_values(chunk: np.ndarray) -> np.ndarray:
            return new_values.astype(dtype)[np.searchsorted(old_values, chunk)]

        if isinstance(mask.labels, np.ndarray):
            labels = map_values(mask.labels)
        else:
            labels = mask.labels.map_blocks(map_values, dtype=dtype)
        class_names = dict(sorted((values[name], name) for name in mask.class_names.values()))
        instances = mask.instances if mask.has_outlines else labels
        return replace(mask, labels=labels, instances=instances, class_names=class_names)

    return list(map(renumber_mask, masks))


def _matches_shape(data: Any, image: Image) -> bool:
    """Return whether `data` has the shape of the image's labels, but for axes of length 1."""
    return [n for n in data.shape if n != 1] == [n for n in image.label_shape if n != 1]


def _decode_colour_mask(data: Any, file_name: str) -> tuple[Any, dict[int, str]]:
    """Return labels and their colours. Greys keep their values; black or transparent is 0."""
    if data.shape[-1] == 1:
        return data[..., 0], {}
    data = np.asarray(data)
    is_grey = (data[..., 1:3] == data[..., :1]).all(axis=-1)
    is_transparent = data[..., 3] == 0 if data.shape[-1] == 4 else np.False_
    if is_grey.all() and not is_transparent.any():
        return data[..., 0], {}
    if data.dtype.kind != "u":
        raise ValueError(
            f"{file_name} has channels of type {data.dtype}; expected labels or colours."
        )
    red, green, blue = (data[..., i].astype(np.uint32) >> 8 * (data.itemsize - 1) for i in range(3))
    if is_transparent.any():  # on a transparent layer, black is a colour like any other
        is_grey &= red > 0
    labels = np.where(is_grey, red, COLOUR_VALUE_OFFSET | red << 16 | green << 8 | blue)
    labels *= ~is_transparent

    # Antialiasing adds many colours, few of which equal both the pixel above and that to the left.
    inner = labels[..., 1:, 1:]
    is_flat = (inner == labels[..., 1:, :-1]) & (inner == labels[..., :-1, 1:])
    values = np.unique(labels[labels > 0]).tolist()
    flat_count = len(np.unique(inner[is_flat & (inner > 0)]))
    if len(values) - flat_count > max(2, flat_count):
        raise ValueError(
            f"{file_name} is a colour picture with {len(values)} colours, most of them in single "
            "pixels; expected one flat colour for each class. Save it without smoothed edges."
        )
    colour_values = (value for value in values if value >= COLOUR_VALUE_OFFSET)
    return labels, {value: f"#{value - COLOUR_VALUE_OFFSET:06x}" for value in colour_values}


def _read_drawing(path: Path) -> Drawing:
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    suffix = get_suffix(path)
    with wrap_read_errors(path):
        if suffix == ".zip":
            return _read_zipped_drawing(path)
        if suffix == ".roi":
            return parse_rois([path.read_bytes()])
        if suffix in GEOJSON_SUFFIXES:
            return parse_geojson([path.read_bytes()])
        with gzip.open(path) as file:
            _check_decompressed_size(file.seek(MAX_DECOMPRESSED_BYTES + 1))
            file.seek(0)
            return parse_geojson([file.read()])


def _read_zipped_drawing(path: Path) -> Drawing:
    """Read the ROIs in a zip file, or else its GeoJSON. macOS adds hidden files of either name."""
    with zipfile.ZipFile(path) as archive:
        for suffixes, parse_documents in ((".roi",), parse_rois), (GEOJSON_SUFFIXES, parse_geojson):
            members = [
                member
                for member in archive.infolist()
                if member.filename.lower().endswith(suffixes)
                and not PurePosixPath(member.filename).name.startswith("._")
            ]
            if members:
                _check_decompressed_size(sum(member.file_size for member in members))
                return parse_documents([archive.read(member) for member in members])
        if archive.namelist():
            raise ValueError("it holds no .roi or .geojson file")
    return Drawing([], lists_objects=True)  # as exported for an image without objects


def _check_decompressed_size(byte_count: int) -> None:
    if byte_count > MAX_DECOMPRESSED_BYTES:
        raise ValueError(
            f"it decompresses to more than the limit of {MAX_DECOMPRESSED_BYTES >> 30} GB. "
            "Export the objects without their measurements"
        )
