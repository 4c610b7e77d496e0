"""Recognizing and writing OME-Zarr. ngff-zarr writes the metadata, and zarr the pixels."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from napari_o2p.images.units import get_unit_name
from napari_o2p.io.atomic import write_atomically
from napari_o2p.io.image_file import OME_AXIS_ORDER, ImageFile, transpose_axes

NGFF_VERSION = "0.4"
ZARR_CHUNK = 512
MIN_LEVEL_SIZE = 256
# jzarr, through which Bio-Formats and QuPath read Zarr 2, has only zlib and blosc.
COMPRESSOR = {"id": "blosc", "cname": "lz4", "clevel": 5, "shuffle": 1, "blocksize": 0}
_AXIS_TYPES = {"T": "time", "C": "channel", "Z": "space", "Y": "space", "X": "space"}


def find_zarr_root(path: Path) -> Path | None:
    """Return the OME-Zarr that `path` is, or is a group or an array in."""
    is_node = any((path / name).exists() for name in (".zgroup", ".zarray", "zarr.json"))
    candidates = (path, *path.absolute().parents) if is_node else (path,)
    return next((root for root in candidates if root.suffix.lower() == ".zarr"), None)


def write_zarrs(arrays: Mapping[Path, tuple[Any, str]], like: ImageFile) -> None:
    """Write each (array, axes) pair as a pyramid, with the calibration of `like`.

    Integer arrays without channels become label images. Dask arrays share one computation.
    """
    import dask.array as da

    with ExitStack() as stack:
        sources, pyramids = [], []
        for path, (data, axes) in arrays.items():
            data, axes = transpose_axes(data, axes, OME_AXIS_ORDER)
            sources.append(data)
            temporary_path = stack.enter_context(write_atomically(path))
            pyramids.append(_create_pyramid(temporary_path, data, axes, like))
        for levels in zip(*pyramids, strict=True):
            if any(isinstance(data, da.Array) for data in sources):
                # Each task must write whole chunks, or two would write the same file.
                aligned_sources = [
                    da.asarray(data).rechunk(_get_chunk_shape(data, 2 * ZARR_CHUNK))
                    for data in sources
                ]
                da.store(aligned_sources, list(levels), lock=False)
                sources = [
                    da.from_array(level, _get_chunk_shape(level, 4 * ZARR_CHUNK), name=False)
                    for level in levels
                ]
            else:
                for data, level in zip(sources, levels, strict=True):
                    level[...] = data
            sources = [data[..., ::2, ::2] for data in sources]


def _get_chunk_shape(data: Any, side: int) -> tuple[int, ...]:
    return (1,) * (data.ndim - 2) + (side, side)


def _create_pyramid(path: Path, data: Any, axes: str, like: ImageFile) -> list[Any]:
    """Write the metadata of a pyramid, and return its empty levels as zarr arrays."""
    import dask.array as da
    import ngff_zarr
    import numcodecs
    import zarr
    from ngff_zarr.v04 import zarr_metadata as ngff

    names = list(axes.lower())
    units = {axis: like.units for axis in "ZYX" if like.is_calibrated(axis)} | {"T": like.time_unit}
    ngff_axes: list[Any] = []
    for name, axis in zip(names, axes, strict=True):
        unit = units.get(axis)
        ngff_axes.append(ngff.Axis(name, _AXIS_TYPES[axis], unit and get_unit_name(unit)))  # type: ignore[arg-type]
    scale = np.array([1.0 if axis == "C" else like.sizes.get(axis, 1.0) for axis in axes])
    translation = [0.0 if axis == "C" else like.origin.get(axis, 0.0) for axis in axes]
    level = da.empty(data.shape, dtype=data.dtype, chunks=-1)
    images: list[Any] = []
    datasets = []
    while not images or max(images[-1].data.shape[-2:]) > MIN_LEVEL_SIZE:
        transforms: list[Any] = [ngff.Scale(scale.tolist()), ngff.Translation(translation)]
        datasets.append(ngff.Dataset(str(len(images)), transforms))
        images.append(
            ngff_zarr.NgffImage(
                level.rechunk(_get_chunk_shape(level, ZARR_CHUNK)),
                names,
                dict(zip(names, scale.tolist(), strict=True)),
                dict(zip(names, translation, strict=True)),
            )
        )
        level = level[..., ::2, ::2]
        scale[-2:] *= 2
    image_name = path.name.removesuffix(".zarr").removesuffix(".ome")
    is_label_image = data.dtype.kind in "iu" and "C" not in axes
    pyramid = ngff_zarr.NgffMultiscales(
        images,
        ngff.Metadata(ngff_axes, datasets, None, name=image_name),
        root_attributes={"image-label": {"version": NGFF_VERSION}} if is_label_image else None,
    )
    ngff_zarr.to_ome_zarr(
        path,
        pyramid,
        NGFF_VERSION,
        metadata_only=True,
        consolidate_metadata=False,
        compressor=numcodecs.get_codec(COMPRESSOR),
    )
    group: Any = zarr.open_group(path.absolute(), mode="r+")
    # The standard allows any axis names, but ngff-zarr writes only t, c, z, y and x.
    multiscales = group.attrs["multiscales"]
    for axis, entry in zip(axes, multiscales[0]["axes"], strict=True):
        entry["name"] = like.axis_names.get(axis, entry["name"])
    group.attrs["multiscales"] = multiscales
    return [group[dataset.path] for dataset in datasets]
