"""The pixel size and frame interval of a layer: from its transforms, or else from its file."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from napari_o2p.images.units import convert_to_seconds, parse_length_unit, parse_time_unit
from napari_o2p.io.image_file import ImageFile

SIGNIFICANT_DIGITS = 12  # so that a rotation leaves a step of 1 exactly 1
TIME_AXIS_LABELS = ("t", "time")


@dataclass(frozen=True, eq=False)
class FileMetadata:
    """What a layer's file states. `axes` has a letter of "TZCYX" for each axis of the layer."""

    axes: str
    steps: dict[str, float]
    units: str | None
    time_interval: float | None
    channel_names: tuple[str, ...] | None
    is_volume: bool

    @classmethod
    def from_file(cls, file: ImageFile, axes: str) -> FileMetadata:
        steps = {axis: file.sizes[axis] for axis in "ZYX" if file.is_calibrated(axis)}
        depth = dict(zip(file.axes, file.data.shape, strict=True)).get("Z", 1)
        is_volume = depth > 1 and "Z" not in file.guessed_axes
        return cls(axes, steps, file.units, file.time_interval, file.channel_names, is_volume)


def get_unit_factors(units: Sequence[Any], target_units: Sequence[Any] | None) -> np.ndarray:
    """Return each of `units` in `target_units`, matching axes from the last as napari does."""
    factors = np.ones(len(units))
    pairs = zip(units[::-1], (target_units or ())[::-1], strict=False)
    for axis, (unit, target_unit) in enumerate(pairs, 1):
        if unit != target_unit and unit.is_compatible_with(target_unit):
            factors[-axis] = (1 * unit).to(target_unit).magnitude
    return factors


def compute_steps(layer: Any, axes: Sequence[int]) -> list[float]:
    """Return the world distance between pixels along `axes`, in the unit of the last of them.

    This combines the layer's scale, rotation, shear and affine. Each step is measured perpendicular
    to the later axes, so that the product of the steps is a sheared pixel's true area or volume.
    """
    basis = np.eye(layer.ndim + 1, layer.ndim)[[*axes[::-1], -1]]  # the origin comes last
    world = np.array([layer.data_to_world(point) for point in basis])
    world *= get_unit_factors(layer.units, [layer.units[axes[-1]]] * layer.ndim)
    steps = np.abs(np.diag(np.linalg.qr((world[:-1] - world[-1]).T, mode="r")))
    return [float(f"{step:.{SIGNIFICANT_DIGITS}g}") for step in steps[::-1]]


def get_spacing_arguments(
    layer: Any, spatial_axes: Sequence[int], file: FileMetadata | None
) -> dict[str, Any]:
    """Return `Image`'s spacing and units. The layer's own calibration overrides its file's."""
    steps: list[Any] = compute_steps(layer, spatial_axes)
    axis_units = [parse_length_unit(f"{layer.units[axis]:~}") for axis in spatial_axes]
    units = axis_units[-1]
    if units is None and set(steps) == {1}:
        if file is None or len(file.axes) != layer.ndim:
            return {"spacing": None, "units": None}
        steps, units = [file.steps.get(file.axes[axis]) for axis in spatial_axes], file.units
    elif units and len(steps) == 3 and axis_units[0] is None and steps[0] == 1:
        steps[0] = None
    if None in steps[-2:]:
        return {"spacing": None, "units": None}
    if None in steps:
        return {"spacing": None, "plane_spacing": tuple(steps[-2:]), "units": units}
    return {"spacing": tuple(steps), "units": units}


def get_time_arguments(
    layer: Any, stack_axes: Sequence[int], file: FileMetadata | None
) -> dict[str, Any]:
    """Return `Image`'s time_axis and time_interval, if a unit, the file or a label gives them."""
    for axis in stack_axes:
        if unit := parse_time_unit(f"{layer.units[axis]:~}"):
            (step,) = compute_steps(layer, [axis])
            return {"time_axis": axis, "time_interval": convert_to_seconds(step, unit)}
        if file is not None and axis == file.axes.find("T"):
            return {"time_axis": axis, "time_interval": file.time_interval}
        if layer.axis_labels[axis].lower() in TIME_AXIS_LABELS:
            return {"time_axis": axis}
    return {}
