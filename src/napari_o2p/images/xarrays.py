"""The axes and channel names of an xarray DataArray, which is recognized without importing it."""

from numbers import Integral
from typing import Any

CHANNEL_DIMENSIONS = ("c", "ch", "channel", "channels", "band")
TIME_DIMENSIONS = ("t", "time")


def is_data_array(data: Any) -> bool:
    return hasattr(data, "dims") and hasattr(data, "coords")


def get_named_axes(data: Any, channel_axis: Any = None, stack_axis: Any = None) -> dict[str, Any]:
    """Return the axis arguments of `Image` for a DataArray with a channel axis, or else {}.

    A `channel_axis` or `stack_axis` that is neither None nor a string overrides the dimensions.
    """
    names = [str(name).lower() for name in data.dims] if is_data_array(data) else []
    if not isinstance(channel_axis, Integral):
        channel_axis = next((i for i, name in enumerate(names) if name in CHANNEL_DIMENSIONS), None)
    if not names or channel_axis is None:
        return {}
    if stack_axis is not None and not isinstance(stack_axis, str):
        return {"channel_axis": channel_axis, "stack_axis": stack_axis}
    time_axis = next((i for i, name in enumerate(names) if name in TIME_DIMENSIONS), None)
    leading_names = names[: min(map(names.index, "yx"))] if {"y", "x"} <= set(names) else []
    stack_axes = [
        axis
        for axis, name in enumerate(leading_names)
        if axis != channel_axis % len(names) and (name != "z" or data.shape[axis] == 1)
    ]
    return {"channel_axis": channel_axis, "stack_axis": stack_axes, "time_axis": time_axis}


def get_channel_names(data: Any, channel_axis: int | None) -> tuple[str, ...] | None:
    """Return a DataArray's coordinates along `channel_axis`, if they are strings."""
    if channel_axis is None or not is_data_array(data):
        return None
    if not -data.ndim <= channel_axis < data.ndim:  # `Image` raises the error
        return None
    names = data[data.dims[channel_axis]].values.tolist()
    return tuple(names) if all(isinstance(name, str) for name in names) else None
