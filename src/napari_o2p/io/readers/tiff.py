"""TIFF files and the formats that are based on TIFF, through tifffile."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from napari_o2p.io.image_file import (
    CHUNK_PIXELS,
    UNKNOWN_AXIS,
    ImageFile,
    Scene,
    create_lazy_array,
    guess_axes,
    is_large,
    merge_samples_into_channels,
)
from napari_o2p.io.readers.base import Reader, ReadOptions
from napari_o2p.io.readers.pictures import apply_palette
from napari_o2p.io.readers.tiff_metadata import (
    apply_imagej_intensity_calibration,
    count_rows_above_data_bar,
    list_linked_files,
    read_metadata,
)

PREVIEW_SERIES_NAMES = ("thumbnail", "label", "macro", "overview")  # added by slide scanners
# tifffile's format flags. Micro-Manager's positions are separate images in its OME metadata.
METADATA_FLAGS = {"is_mmstack": False}
PAGE_FLAGS = METADATA_FLAGS | {"is_shaped": False, "is_imagej": False, "is_ome": False}
ALPHA_SAMPLES = {tifffile.EXTRASAMPLE.ASSOCALPHA, tifffile.EXTRASAMPLE.UNASSALPHA}
TILED_CHUNK_WIDTH = 2048
MIN_RGB_CHUNK_HEIGHT = 64


def list_tiff_scenes(path: Path) -> list[Scene]:
    with _open_tiff(path) as (file, _, _):
        return _make_scenes(path, _list_image_series(file))


def read_tiff(path: Path, options: ReadOptions) -> ImageFile:
    with _open_tiff(path) as (file, flags, described_series):
        image_series = _list_image_series(file)
        series = image_series[options.select_scene(_make_scenes(path, image_series)).index]
        if series.kind == "ome" and any(page is None for page in series):
            _check_linked_files(path, list_linked_files(file, series))
        if options.lazy or is_large(series.shape, series.dtype):
            series_index = next(i for i, other in enumerate(file.series) if other is series)
            read_slices = partial(_read_slices, path.absolute(), series_index, flags)
            chunk_shape = _get_chunk_shape(series)
            data = create_lazy_array(read_slices, series.shape, series.dtype, chunk_shape)
        else:
            data = series.asarray()
        axes, page = series.axes, series.keyframe
        if described_series is not None and described_series.keyframe.shape == page.shape:
            data, axes = _reshape_appended_pages(data, axes, described_series)
            series = described_series
        fields = read_metadata(series.parent if described_series else file, series)
        if series.kind == "imagej":
            data = apply_imagej_intensity_calibration(data, series, options.as_labels)
        if page.photometric == tifffile.PHOTOMETRIC.PALETTE and not options.as_labels:
            data, axes = _apply_colormap(file, page, data, axes)
        if "S" in axes and ALPHA_SAMPLES & set(page.extrasamples) and not options.alpha:
            data, axes = _drop_opaque_alpha(data, axes)
        row_count = count_rows_above_data_bar(file, data, axes)
    data_bar = data.shape[axes.index("Y")] - row_count
    data = data[tuple(slice(row_count if axis == "Y" else None) for axis in axes)]
    data, stated_axes = merge_samples_into_channels(data, axes)
    axes = _name_axes(stated_axes, data.shape)
    channel_count = data.shape[axes.index("C")] if "C" in axes else 1
    if len(fields.get("channel_names") or ()) != channel_count:
        fields["channel_names"] = None
    guessed_axes = "".join(axis for axis in axes if axis not in stated_axes)
    return ImageFile(path.name, data, axes, **fields, guessed_axes=guessed_axes, data_bar=data_bar)


@contextmanager
def _open_tiff(path: Path) -> Iterator[tuple[tifffile.TiffFile, dict[str, Any], Any]]:
    """Yield the file, the flags that it was opened with, and None.

    If frames were appended that its description does not cover, the file is opened as plain pages,
    and the third item is the series that the description does cover.
    """
    with tifffile.TiffFile(path, **METADATA_FLAGS) as file:  # type: ignore[arg-type]
        if not _has_appended_pages(file):
            yield file, METADATA_FLAGS, None
            return
        with tifffile.TiffFile(path, **PAGE_FLAGS) as plain_file:  # type: ignore[arg-type]
            yield plain_file, PAGE_FLAGS, file.series[0]


def _has_appended_pages(file: tifffile.TiffFile) -> bool:
    first_series, *other_series = file.series
    if first_series.kind == "shaped" and other_series:
        page_layouts = {(series.keyframe.shape, series.dtype) for series in file.series}
        return len(page_layouts) == 1 and len({series.name for series in file.series}) == 1
    if other_series or first_series.kind not in ("shaped", "imagej", "ome"):
        return False
    has_extra_pages = sum(len(level) for level in first_series.levels) < len(file.pages)
    return has_extra_pages and file.pages[-1].aspage().shape == first_series.keyframe.shape


def _list_image_series(file: tifffile.TiffFile) -> list[Any]:
    """List the series, without previews and without those that lie wholly in linked files."""
    path = Path(file.filehandle.path)
    local_series = [
        series
        for series in file.series
        if series.kind != "ome" or path in _list_series_files(series)
    ]
    full_size_series = [
        series
        for series in local_series
        if not series.keyframe.is_reduced and series.name.lower() not in PREVIEW_SERIES_NAMES
    ]
    return full_size_series or local_series or list(file.series)


def _make_scenes(path: Path, image_series: list[Any]) -> list[Scene]:
    """Olympus SIS stores a rendering with overlays before the calibrated image of the same size."""
    pages = [series.keyframe for series in image_series]
    sis_shapes = {(page.imagelength, page.imagewidth) for page in pages if page.is_sis}
    return [
        Scene(
            path,
            index,
            series.name,
            _list_series_files(series),
            is_redundant=not page.is_sis and (page.imagelength, page.imagewidth) in sis_shapes,
        )
        for index, (series, page) in enumerate(zip(image_series, pages, strict=True))
    ]


def _list_series_files(series: Any) -> tuple[Path, ...]:
    pages = series if series.is_multifile else [series.keyframe]
    paths = dict.fromkeys(page.parent.filehandle.path for page in pages if page is not None)
    return tuple(map(Path, paths))


def _check_linked_files(path: Path, names: set[str]) -> None:
    missing = sorted(name for name in names if not (path.parent / name).exists())
    if missing and len(names) > 1:  # tifffile would fill their planes with zeros
        raise ValueError(f"some of its planes are in {', '.join(missing)}; put those beside it")


def _reshape_appended_pages(data: Any, axes: str, first_series: Any) -> tuple[Any, str]:
    """Reshape the pages to repeats of `first_series` along T, if whole stacks were appended."""
    shapes = {series.shape for series in first_series.parent.series}
    repeat_count, remainder = divmod(data.size, first_series.size)
    if len(first_series) == 1 or len(shapes) > 1 or remainder or repeat_count == 1:
        return data, axes
    if first_series.axes.startswith("T"):
        return data.reshape(-1, *first_series.shape[1:]), first_series.axes
    return data.reshape(-1, *first_series.shape), "T" + first_series.axes


def _apply_colormap(file: tifffile.TiffFile, page: Any, data: Any, axes: str) -> tuple[Any, str]:
    """Apply a palette, unless a microscope or ImageJ attached it to display measured values."""
    is_measurement = file.is_imagej or file.is_ome or file.is_sem or file.is_fei
    if is_measurement or page.bitspersample > 8 or page.colormap is None:
        return data, axes
    colours = page.colormap.T
    pixels = apply_palette(data, colours >> 8 if colours.max() > 255 else colours)
    return pixels, axes + "S" if pixels.ndim > data.ndim else axes


def _drop_opaque_alpha(data: Any, axes: str) -> tuple[Any, str]:
    """Drop alpha only if it is opaque everywhere, since writers tag any fourth plane as alpha."""
    is_picture = data.dtype.kind == "u" and data.dtype.itemsize <= 2 and axes.endswith("S")
    if not (is_picture and isinstance(data, np.ndarray)):
        return data, axes
    if data[..., -1].min() < np.iinfo(data.dtype).max:
        return data, axes
    return (data[..., 0], axes[:-1]) if data.shape[-1] == 2 else (data[..., :-1], axes)


def _name_axes(axes: str, shape: tuple[int, ...]) -> str:
    """Replace the letters of unnamed axes (Q or I): by Z, unless the shape suggests otherwise."""
    axes = axes.replace("I", UNKNOWN_AXIS)
    if axes == "QYX":  # tifffile writes an array with its channels last as narrow pages
        return guess_axes(shape)
    if axes == "YXQ":
        return "YXC"
    if axes.startswith("QQ") and shape[0] == 1 and "T" not in axes:
        axes = "T" + axes[1:]
    return axes.replace(UNKNOWN_AXIS, "Z")


def _read_slices(path: Path, series_index: int, flags: dict[str, Any], slices: Any) -> np.ndarray:
    return tifffile.imread(path, series=series_index, level=0, selection=slices, **flags)


def _get_chunk_shape(series: Any) -> tuple[int, ...]:
    """Return the shape of a block of tiles, or else of a band of strips."""
    page = series.keyframe
    width = TILED_CHUNK_WIDTH if page.is_tiled else page.imagewidth
    min_height = MIN_RGB_CHUNK_HEIGHT if "S" in series.axes else page.chunks[0]
    sides = {"X": width, "Y": max(CHUNK_PIXELS // width, min_height), "S": -1}
    return tuple(sides.get(axis, 1) for axis in series.axes)


READER = Reader(
    (".tif", ".tiff", ".btf", ".tf2", ".tf8", ".svs", ".ndpi", ".qptiff", ".lsm"),
    read_tiff,
    list_tiff_scenes,
)
