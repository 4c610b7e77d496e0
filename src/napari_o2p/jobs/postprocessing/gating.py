"""Classifying objects by a threshold on one of their measurements."""

from functools import partial
from math import prod
from typing import Any

import numpy as np

from napari_o2p.images.image import Image
from napari_o2p.images.units import get_unit_ratio, parse_length_unit
from napari_o2p.jobs.model import Model
from napari_o2p.jobs.objects.result import ObjectTable
from napari_o2p.jobs.postprocessing.instances import Instances
from napari_o2p.measurement.frames import Measurement
from napari_o2p.measurement.properties import get_channel_names, get_length_unit, parse_column_name
from napari_o2p.measurement.totals import divide_or_nan, find_rows, get_spacing


def apply_gate(result: Any, model: Model) -> Any:
    """Give each object of `result` its class by ``model.gate``; 0 where the value is NaN."""
    if model.gate is None:
        return result
    result = result.settled()
    classes = model.gate.classify_values(_measure_column(result, model, model.gate.column))
    return Instances(
        result,
        result.instances,
        ObjectTable(result.objects.ids, classes, result.objects.scores),
        np.uint8(0),
        gate=model.gate,
        excluded_mask=result.excluded_mask,
        derive=partial(apply_gate, model=model),
    )


def get_gate_ring_width(image: Image, model: Model) -> float | None:
    """Return the ring width of the model's gate in the unit of `image`, if it has one."""
    if model.gate is None or model.gate.ring_width is None:
        return None
    return model.gate.ring_width / get_model_unit_ratio(image, model)


def get_model_unit_ratio(image: Image, model: Model) -> float:
    """Return the factor from the unit of length of `image` to that of the training images.

    An uncalibrated image is taken to have their pixel size. If they had no unit, the factor is 1.
    """
    if image.spacing is None and model.inputs.spacing and model.inputs.units:
        return model.inputs.spacing[-1]
    return get_unit_ratio(image.units, model.inputs.units)


def get_pixel_volume(image: Image, model: Model, unit: str, setting: str) -> float:
    """Return the area or volume of a pixel in `unit`. An uncalibrated image has the model's.

    `setting` names what is given in `unit`, for the error message.
    """
    if unit == "px":
        return 1.0
    for source in image, model.inputs:
        if source.spacing and source.units and len(source.spacing) == len(image.spatial_axes):
            return prod(size * get_unit_ratio(source.units, unit) for size in source.spacing)
    raise ValueError(
        f"{setting} is in {unit}, but {image.name} has no pixel size. Give it one, or use 'px'."
    )


def _measure_column(result: Any, model: Model, column: str) -> np.ndarray:
    """Return the value of `column` for each of ``result.objects``, in the column's unit."""
    parsed, image = parse_column_name(column), result.image
    if parsed is None:
        return result.objects.scores.astype(float)
    definition, component, unit = parsed
    component_index: int | None = None
    if definition.per == "channel":
        component_index = _find_channel(image, model, component, column)
    elif definition.per == "axis":
        if component == "z" and len(image.spatial_axes) == 2:
            raise ValueError(f"The gate is on {column!r}, but {image.name} has no z axis.")
        component_index = "zyx".index(str(component)) - 3
    ring_width = get_gate_ring_width(image, model) if definition.source == "ring" else None
    rows = Measurement(result, image, [definition.name], ring_width).compute_rows()
    values = rows[definition.name]
    if component_index is not None:
        values = values[:, component_index]
    if power := definition.get_length_power(len(image.spatial_axes)):
        values = values * _get_unit_factor(image, model, unit, column) ** power
    # After an edit, one id may be in several frames.
    object_rows, count = find_rows(result.objects.ids, rows["index"]), len(result.objects.ids)
    sums = np.bincount(object_rows, values, count)
    return divide_or_nan(sums, np.bincount(object_rows, minlength=count))


def _find_channel(image: Image, model: Model, channel: str | None, column: str) -> int:
    """Return the index of `channel`, which is the image's name for it, the model's or an index."""
    image_names = get_channel_names(image)
    candidates = [image_names, [str(index) for index in range(image.channel_count)]]
    if image.channel_names is None and image.channel_count == model.inputs.channel_count:
        candidates.append(list(model.inputs.channel_names or ()))
    for names in candidates:
        if channel in names:
            return names.index(channel)
    raise ValueError(
        f"The gate is on {column!r}, but {image.name} has no channel {channel!r}; it has "
        f"{', '.join(image_names)}."
    )


def _get_unit_factor(image: Image, model: Model, unit: str | None, column: str) -> float:
    """Return the factor from the image's unit of length to `unit`, by default the model's."""
    if unit is None:
        return get_model_unit_ratio(image, model)
    if unit == get_length_unit(image):
        return 1.0
    if unit != "px" and parse_length_unit(unit) is None:
        raise ValueError(f"The gate is on {column!r}, but {image.name} is not measured in {unit}.")
    pixel_volume = get_pixel_volume(image, model, unit, f"The gate on {column!r}")
    return (pixel_volume / get_spacing(image).prod()) ** (1 / len(image.spatial_axes))
