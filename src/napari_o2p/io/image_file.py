"""An array as a file stores it, with its axes and calibration."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import inf, prod
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from napari_o2p.images.image import MAX_CHANNELS, Image
from napari_o2p.images.units import (
    convert_to_seconds,
    get_unit_ratio,
    parse_length_unit,
    parse_time_unit,
)

LAZY_BYTES = 256 << 20  # larger images are read a chunk at a time
CHUNK_PIXELS = 1 << 22
UNKNOWN_AXIS = "Q"  # as in tifffile
OME_AXIS_ORDER = "TCZYX"
MIN_SPATIAL_TO_CHANNEL_RATIO = 4  # an unnamed last axis that is this much shorter holds channels


@dataclass(frozen=True)
class Scene:
    """One image of a file: the `index`-th of `path`, whose pixels are stored in `files`.

    A scene that `is_redundant` repeats pixels of another, as a tile does of its mosaic. It is read
    only if it is selected by index or name.
    """

    path: Path
    index: int = 0
    name: str = ""
    files: tuple[Path, ...] = ()
    is_redundant: bool = False


@dataclass(frozen=True)
class ImageFile:
    """An array with a letter from "TZCYX" for each axis, and its calibration by letter.

    Attributes
    ----------
    sizes, origin : dict
        The step and the first coordinate along each axis for which the file gives them, in `units`
        or, for T, in `time_unit`.
    axis_names : dict
        The file's own name for each letter.
    uncalibrated_axes : str
        The axes whose `sizes` position the image in a viewer but are no physical measurement.
    guessed_axes : str
        The letters that were inferred from the shape, because the file does not name the axis.
    data_bar : int
        The number of rows of text that were cropped from the bottom.
    """

    name: str
    data: Any
    axes: str
    sizes: dict[str, float] = field(default_factory=dict)
    units: str | None = None
    channel_names: tuple[str, ...] | None = None
    origin: dict[str, float] = field(default_factory=dict)
    time_unit: str | None = None
    axis_names: dict[str, str] = field(default_factory=dict)
    uncalibrated_axes: str = ""
    guessed_axes: str = ""
    data_bar: int = 0

    @property
    def label_axes(self) -> str:
        return self.axes.replace("C", "")

    @property
    def is_large(self) -> bool:
        return is_large(self.data.shape, self.data.dtype)

    @property
    def time_interval(self) -> float | None:
        """The time between frames in seconds, if it is known."""
        if "T" in self.axes and self.is_calibrated("T") and self.time_unit:
            return convert_to_seconds(self.sizes["T"], self.time_unit)
        return None

    def is_calibrated(self, axis: str) -> bool:
        return axis in self.sizes and axis not in self.uncalibrated_axes

    def to_image(self) -> Image:
        lengths = dict(zip(self.axes, self.data.shape, strict=True))
        spatial = [axis for axis in self.axes if axis in "YX" or (axis == "Z" and lengths["Z"] > 1)]
        spacing = tuple(self.sizes[axis] for axis in spatial if self.is_calibrated(axis))
        is_complete = len(spacing) == len(spatial)
        has_plane_spacing = all(map(self.is_calibrated, spatial[-2:]))
        return Image(
            self.data,
            channel_axis=self.axes.index("C") if "C" in self.axes else None,
            stack_axis=[i for i, axis in enumerate(self.axes) if axis not in (*spatial, "C")],
            spacing=spacing if is_complete else None,
            units=self.units if has_plane_spacing else None,
            channel_names=self.channel_names,
            name=self.name,
            plane_spacing=spacing if has_plane_spacing and not is_complete else None,
            data_bar=self.data_bar,
            time_axis=self.axes.index("T") if "T" in self.axes else None,
            time_interval=self.time_interval,
        )


def make_calibration(steps: Mapping[str, tuple[Any, Any]]) -> dict[str, Any]:
    """Convert a (step, unit) pair for each axis to `ImageFile`'s sizes, units and time_unit.

    Lengths are converted to the unit of X. A step is omitted if it is missing, zero or not finite,
    or if its unit is not one of length (of time, for T).
    """
    valid_steps = {
        axis: (abs(float(step)), unit)
        for axis, (step, unit) in steps.items()
        if isinstance(step, Real) and 0 < abs(float(step)) < inf
    }
    units = parse_length_unit(steps["X"][1]) if "X" in steps else None
    sizes = {
        axis: step * get_unit_ratio(unit, units)
        for axis, (step, unit) in valid_steps.items()
        if units and axis in "ZYX" and parse_length_unit(unit)
    }
    fields: dict[str, Any] = {"sizes": sizes, "units": units if sizes else None}
    if "T" in valid_steps and (time_unit := parse_time_unit(valid_steps["T"][1])):
        sizes["T"], fields["time_unit"] = valid_steps["T"][0], time_unit
    return fields


def make_relative_calibration(steps: Mapping[str, Any]) -> dict[str, Any]:
    """Return `ImageFile`'s sizes for steps without a unit. Steps that are all 1 are a default."""
    sizes = make_calibration({axis: (step, "m") for axis, step in steps.items()})["sizes"]
    return {"sizes": {} if set(sizes.values()) == {1} else sizes}


def convert_to_micrometres(fields: dict[str, Any]) -> dict[str, Any]:
    """Convert `make_calibration`'s lengths, so that a microscope has one unit at any zoom."""
    if fields["units"] is None:
        return fields
    factor = get_unit_ratio(fields["units"], "µm")
    sizes = {axis: size * (1 if axis == "T" else factor) for axis, size in fields["sizes"].items()}
    return fields | {"sizes": sizes, "units": "µm"}


def guess_axes(shape: Sequence[int]) -> str:
    """Name the axes of a bare array: a short last axis holds channels, and a third one is Z."""
    channel_axis = ""
    if len(shape) > 2:
        max_channel_count = min(MAX_CHANNELS, min(shape[-3:-1]) // MIN_SPATIAL_TO_CHANNEL_RATIO)
        channel_axis = "C" if shape[-1] <= max_channel_count else ""
    ndim = len(shape) - len(channel_axis)
    return ("ZYX"[-ndim:] if ndim <= 3 else "YX".rjust(ndim, UNKNOWN_AXIS)) + channel_axis


def merge_samples_into_channels(data: Any, axes: str) -> tuple[Any, str]:
    """Treat a pixel's samples (S), such as red, green and blue, as channels."""
    if "S" in axes and "C" in axes:
        data = np.moveaxis(data, [axes.index("C"), axes.index("S")], [-2, -1])
        return data.reshape(*data.shape[:-2], -1), axes.replace("C", "").replace("S", "") + "C"
    return data, axes.replace("S", "C")


def transpose_axes(data: Any, axes: str, order: str) -> tuple[Any, str]:
    """Sort the axes by their index in `order`. Letters that `order` lacks come first."""
    permutation = sorted(range(len(axes)), key=lambda i: order.find(axes[i]))
    return data.transpose(permutation), "".join(axes[i] for i in permutation)


def drop_singleton_axes(data: Any, axes: str) -> tuple[Any, str]:
    """Remove the axes of length 1, other than Y and X."""
    is_retained = [
        axis in "YX" or length > 1 for axis, length in zip(axes, data.shape, strict=True)
    ]
    data = data[tuple(slice(None) if flag else 0 for flag in is_retained)]
    return data, "".join(axis for axis, flag in zip(axes, is_retained, strict=True) if flag)


def is_large(shape: Sequence[int], dtype: Any) -> bool:
    return prod(shape) * np.dtype(dtype).itemsize > LAZY_BYTES


def load_array(
    read_slices: Callable[[tuple[slice, ...]], np.ndarray],
    shape: Sequence[int],
    dtype: Any,
    axes: str,
) -> Any:
    """Read a whole array or, if it is large, return a lazy one whose chunks are bands of rows."""
    if not is_large(shape, dtype):
        return read_slices((slice(None),) * len(shape))
    lengths = dict(zip(axes, shape, strict=True))
    sides = {"X": -1, "Y": max(CHUNK_PIXELS // lengths.get("X", 1), 1)}
    if axes.endswith("C"):
        sides["C"] = -1
    return create_lazy_array(read_slices, shape, dtype, tuple(sides.get(axis, 1) for axis in axes))


def create_lazy_array(
    read_slices: Callable[[Any], np.ndarray], shape: Any, dtype: Any, chunks: Any
) -> Any:
    """Return a dask array. `read_slices` must open its file itself, to work in any process."""
    import dask.array as da

    reader = _ChunkReader(read_slices, tuple(shape), np.dtype(dtype))
    return da.from_array(reader, chunks, name=False, meta=np.empty((0,) * len(shape), dtype))


@dataclass(frozen=True)
class _ChunkReader:
    read_slices: Callable[[Any], np.ndarray]
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, slices: Any) -> np.ndarray:
        return self.read_slices(slices)
