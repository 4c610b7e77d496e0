"""Writing OME-TIFF."""

from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from napari_o2p.images.units import get_unit_ratio
from napari_o2p.io.atomic import write_atomically
from napari_o2p.io.image_file import OME_AXIS_ORDER, ImageFile, transpose_axes


def write_tiff(path: Path, data: np.ndarray, axes: str, like: ImageFile) -> None:
    """Write an OME-TIFF with the calibration of `like`."""
    data, axes = transpose_axes(np.asarray(data), axes, OME_AXIS_ORDER)
    if data.dtype == np.uint64:
        raise ValueError(f"TIFF readers do not take the 64-bit values in {path.name}.")
    with write_atomically(path) as temporary_path:
        tifffile.imwrite(
            temporary_path,
            data,
            ome=True,
            photometric="minisblack",
            metadata=_make_ome_metadata(like, data.shape, axes),
            compression="zlib",
            compressionargs={"level": 1},
        )


def _make_ome_metadata(like: ImageFile, shape: tuple[int, ...], axes: str) -> dict[str, Any]:
    """Return the metadata with which tifffile writes the calibration of `like`, in micrometres."""
    metadata: dict[str, Any] = {"axes": axes}
    factor, plane_count = get_unit_ratio(like.units, "µm"), prod(shape[:-2])
    for axis in "ZYX":
        if not (like.units and axis in axes and like.is_calibrated(axis)):
            continue
        metadata[f"PhysicalSize{axis}"] = step = like.sizes[axis] * factor
        if any(like.origin.values()):
            positions = np.full(plane_count, like.origin.get(axis, 0) * factor)
            if axis == "Z":
                positions += step * np.indices(shape[:-2])[axes.index("Z")].ravel()
            plane = metadata.setdefault("Plane", {})
            plane[f"Position{axis}"] = positions.tolist()
            plane[f"Position{axis}Unit"] = ["µm"] * plane_count
    if "T" in axes and "T" in like.sizes and like.time_unit:
        metadata |= {"TimeIncrement": like.sizes["T"], "TimeIncrementUnit": like.time_unit}
    return metadata
