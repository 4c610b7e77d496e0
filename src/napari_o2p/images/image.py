"""Arrays with named axes. Users' images are validated here."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from os import PathLike
from typing import Any

import numpy as np

from napari_o2p.images.tiles import Slices, make_full_slices, split_into_tiles
from napari_o2p.images.units import parse_length_unit
from napari_o2p.images.xarrays import get_channel_names, get_named_axes

MAX_CHANNELS = 256
MAX_CLASSES = 64
MAX_REGIONS = 5_000_000
MAX_FULLY_SAMPLED_PIXELS = 1 << 22  # a larger frame is sampled in tiles, to read few chunks
MAX_SAMPLED_TILES = 24

Axes = int | Sequence[int] | None


@dataclass(frozen=True, eq=False)
class Image:
    """An array with its metadata. Every function that takes an array also takes an `Image`.

    Parameters
    ----------
    data : array
        A NumPy, dask or zarr array. Two or three of its axes are spatial.
    channel_axis : int, optional
        The axis of the channels, if there is one.
    stack_axis : int or sequence of int, optional
        Axes, such as time, along which each frame is a separate image.
    spacing : sequence of float, optional
        The pixel size along each spatial axis.
    units : str, optional
        The unit of `spacing`, such as ``"µm"``. Anything but a length counts as no unit.
    channel_names : sequence of str, optional
    name : str
        The name of this image in messages.
    plane_spacing : pair of float, optional
        Replaces `spacing` for a volume whose distance between slices is unknown.
    data_bar : int
        The number of rows of text that were cropped from the bottom. Labels may still have them.
    time_axis : int, optional
        The axis of time. It is a stack axis, whether or not `stack_axis` names it.
    time_interval : float, optional
        The time between consecutive frames along `time_axis`, in seconds.
    """

    data: Any
    channel_axis: int | None = None
    stack_axis: Axes = None
    spacing: Sequence[float] | None = None
    units: str | None = None
    channel_names: Sequence[str] | None = None
    name: str = "the image"
    plane_spacing: Sequence[float] | None = None
    data_bar: int = 0
    time_axis: int | None = None
    time_interval: float | None = None

    def __post_init__(self) -> None:
        if self.channel_names is None:
            names = get_channel_names(self.data, self.channel_axis)
            object.__setattr__(self, "channel_names", names)
        object.__setattr__(self, "data", as_array(self.data, self.name))
        object.__setattr__(self, "units", parse_length_unit(self.units))
        self._validate_time()
        self._validate_axes()
        if self.spacing is not None:
            spacing = np.atleast_1d(np.asarray(self.spacing, float))
            ndim = len(self.spatial_axes)
            is_positive = np.all((spacing > 0) & (spacing < np.inf))
            if spacing.shape not in ((1,), (ndim,)) or not is_positive:
                raise ValueError(
                    f"The spacing of {self.name} is {self.spacing}; "
                    f"expected {ndim} positive numbers."
                )
            object.__setattr__(self, "spacing", tuple(np.resize(spacing, ndim).tolist()))

    def _validate_time(self) -> None:
        """Make `time_axis` non-negative, and add it to `stack_axis`."""
        if self.time_interval is not None and not 0 < self.time_interval < np.inf:
            raise ValueError(
                f"The time_interval of {self.name} is {self.time_interval}; "
                "expected a positive number of seconds."
            )
        if self.time_axis is None:
            return
        ndim, stack_axes = self.data.ndim, as_axes(self.stack_axis)
        if not -ndim <= self.time_axis < ndim:
            raise ValueError(
                f"time_axis={self.time_axis} is not an axis of {self.name}, "
                f"whose shape is {self.data.shape}."
            )
        time_axis = int(self.time_axis) % ndim
        object.__setattr__(self, "time_axis", time_axis)
        if time_axis not in stack_axes and time_axis - ndim not in stack_axes:
            object.__setattr__(self, "stack_axis", (*stack_axes, time_axis))

    def _validate_axes(self) -> None:
        shape = self.data.shape
        named_axes = [*as_axes(self.stack_axis), *as_axes(self.channel_axis)]
        valid_axes = {axis % len(shape) for axis in named_axes if -len(shape) <= axis < len(shape)}
        if len(valid_axes) < len(named_axes):
            raise ValueError(
                f"channel_axis={self.channel_axis} and stack_axis={self.stack_axis} do not name "
                f"different axes of {self.name}, whose shape is {shape}."
            )
        if len(shape) - len(named_axes) not in (2, 3) or 0 in shape:
            raise ValueError(
                f"{self.name} has shape {shape}; expected 2 or 3 spatial axes that are not empty. "
                "Name the other axes with channel_axis and stack_axis."
            )
        if self.channel_count > MAX_CHANNELS:
            raise ValueError(
                f"{self.name} has {self.channel_count} channels along axis {self.channel_axis}; "
                f"the limit is {MAX_CHANNELS}. Check channel_axis."
            )
        if self.channel_names is not None and len(self.channel_names) != self.channel_count:
            raise ValueError(
                f"{self.name} has {self.channel_count} channels, "
                f"but {len(self.channel_names)} channel names."
            )

    @property
    def stack_axes(self) -> tuple[int, ...]:
        return tuple(sorted(axis % self.data.ndim for axis in as_axes(self.stack_axis)))

    @property
    def label_axes(self) -> tuple[int, ...]:
        """The axes that a label image has: all but the channel axis."""
        channel_axes = [axis % self.data.ndim for axis in as_axes(self.channel_axis)]
        return tuple(axis for axis in range(self.data.ndim) if axis not in channel_axes)

    @property
    def spatial_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis in self.label_axes if axis not in self.stack_axes)

    @property
    def label_shape(self) -> tuple[int, ...]:
        return tuple(self.data.shape[axis] for axis in self.label_axes)

    @property
    def spatial_shape(self) -> tuple[int, ...]:
        return tuple(self.data.shape[axis] for axis in self.spatial_axes)

    @property
    def channel_count(self) -> int:
        return 1 if self.channel_axis is None else int(self.data.shape[self.channel_axis])

    @property
    def is_lazy(self) -> bool:
        return not isinstance(self.data, np.ndarray)

    def get_frame_indices(self) -> list[tuple[int, ...]]:
        """Return the index of each frame (2D or 3D) along the stack axes."""
        return list(np.ndindex(*(self.data.shape[axis] for axis in self.stack_axes)))

    def get_time_index(self, frame_index: tuple[int, ...]) -> int | None:
        """Return the component of `frame_index` along `time_axis`, if there is one."""
        if self.time_axis is None:
            return None
        return frame_index[self.stack_axes.index(self.time_axis)]

    def get_label_index(
        self, frame_index: tuple[int, ...], slices: Slices | None = None
    ) -> tuple[Any, ...]:
        """Return the index of a crop of one frame into an array of `label_shape`."""
        slices = slices or make_full_slices(self.spatial_shape)
        by_axis = dict(zip(self.stack_axes + self.spatial_axes, frame_index + slices, strict=True))
        return tuple(by_axis[axis] for axis in self.label_axes)

    def crop_frame(self, frame_index: tuple[int, ...], slices: Slices | None = None) -> Any:
        """Return a crop of one frame, in its own dtype, with the channels first.

        Dask arrays stay lazy.
        """
        index = list(self.get_label_index(frame_index, slices))
        if self.channel_axis is None:
            return self.data[tuple(index)][None]
        channel_axis = self.channel_axis % self.data.ndim
        index.insert(channel_axis, slice(None))
        dropped_count = sum(axis < channel_axis for axis in self.stack_axes)
        return np.moveaxis(self.data[tuple(index)], channel_axis - dropped_count, 0)

    def sample_pixels(self, pixel_count: int) -> np.ndarray:
        """Return about `pixel_count` pixels from all over the image, as (channels, pixels)."""
        frame_indices, shape = self.get_frame_indices(), self.spatial_shape
        tiles = [make_full_slices(shape)]
        if prod(shape) > MAX_FULLY_SAMPLED_PIXELS:
            tiles = split_into_tiles(shape, 256 if len(shape) == 2 else 64)
        total_count = len(frame_indices) * len(tiles)
        tile_count = min(total_count, MAX_SAMPLED_TILES)
        samples = []
        for flat_index in np.random.default_rng(0).choice(total_count, tile_count, replace=False):
            frame, tile = divmod(flat_index, len(tiles))
            crop = np.asarray(self.crop_frame(frame_indices[frame], tiles[tile]))
            step = max(1, int((crop[0].size * tile_count / pixel_count) ** (1 / len(shape))))
            samples.append(crop[:, *[slice(None, None, step)] * len(shape)].reshape(len(crop), -1))
        return np.concatenate(samples, axis=1)

    def as_slice_stack(self) -> Image:
        """Return a volume as a stack of its 2D slices."""
        return replace(
            self,
            stack_axis=(*self.stack_axes, self.spatial_axes[0]),
            spacing=self.spacing[1:] if self.spacing else self.plane_spacing,
            plane_spacing=None,
        )

    def shares_pixels_with(self, other: Image) -> bool:
        """Return whether `other` has the same array, and the same metadata for reading it."""
        return self.data is other.data and all(
            np.array_equal(getattr(self, name), getattr(other, name))
            for name in ("spatial_axes", "label_axes", "spacing", "units", "channel_names")
        )


def as_axes(axes: Axes) -> tuple[int, ...]:
    return () if axes is None else tuple(int(axis) for axis in np.atleast_1d(axes))


def as_array(data: Any, name: str) -> Any:
    """Return a NumPy array or, if `data` is chunked, the lazy array itself."""
    if isinstance(data, Image):
        data = data.data
    if isinstance(data, str | PathLike):
        raise TypeError(
            f"{name} is the path {str(data)!r}; expected an array. Read the file with read_image "
            "or read_labels."
        )
    if not (hasattr(data, "chunks") and data.chunks and not hasattr(data, "dims")):
        data = np.asarray(data)
    if np.dtype(data.dtype).kind not in "biuf":
        raise TypeError(f"{name} holds values of type {data.dtype}; expected an array of numbers.")
    return data


def as_list(items: Any) -> list[Any]:
    """Return a list or tuple as a list, and wrap anything else in one."""
    return list(items) if isinstance(items, list | tuple) else [items]


def as_images(images: Any, **metadata: Any) -> list[Image]:
    """Give each bare array the `metadata`. An `Image` keeps its axes, and takes the rest."""
    items = as_list(images)
    if not items:
        raise ValueError("The list of images is empty; expected at least one.")
    axes = {key: metadata.pop(key, None) for key in ("channel_axis", "stack_axis")}
    overrides = {key: value for key, value in metadata.items() if value is not None}

    def convert_item(index: int, item: Any) -> Image:
        if isinstance(item, Image):
            return replace(item, **overrides)
        name = f"image {index}" if len(items) > 1 else "the image"
        return Image(item, **axes | get_named_axes(item, **axes) | overrides, name=name)

    return [convert_item(index, item) for index, item in enumerate(items)]


def pair_with_images(images: Sequence[Image], items: Any, name: str) -> list[Any]:
    """Return `items` as a list, after checking that there is one for each image."""
    items = as_list(items)
    if len(items) != len(images):
        raise ValueError(
            f"Got {len(images)} images but {name} for {len(items)}; expected one each."
        )
    return items
