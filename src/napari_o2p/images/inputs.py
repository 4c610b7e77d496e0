"""What a model expects of an image, and the conversion of other images to that."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from napari_o2p.images.channels import find_channels, has_alpha, match_by_name
from napari_o2p.images.frames import Frame, check_finite
from napari_o2p.images.image import MAX_CHANNELS, Axes, Image, as_array, as_axes
from napari_o2p.images.normalization.intensity import (
    IntensitySpec,
    Scaling,
    find_same_bit_depth,
    sample_evenly,
)
from napari_o2p.images.units import get_unit_ratio, parse_length_unit
from napari_o2p.images.xarrays import get_named_axes
from napari_o2p.validation import check_range, check_value

AsTrained = Literal["as trained"]
AS_TRAINED: AsTrained = "as trained"

SAMPLE_PIXELS = 20_000
MAX_ZOOM = 8
ZOOM_TOLERANCE = 0.02  # pixel sizes that differ by a smaller fraction are not resampled
MAX_PIXEL_ASPECT = 64.0


@dataclass(frozen=True)
class InputSpec:
    """The axes, channels, pixel size and intensity range of a model's training images.

    Attributes
    ----------
    ndim : int
        The number of spatial axes.
    channel_axis : int or None
        The index of the channel axis among the axes of one frame.
    channel_count : int
        The number of channels, without alpha.
    channels : tuple of int
        The indices of the channels in use.
    intensity : IntensitySpec
    least_shape : tuple of int
        The shortest length of each axis of the training arrays.
    """

    ndim: int
    channel_axis: int | None
    stack_axis: tuple[int, ...]
    channel_count: int
    channels: tuple[int, ...]
    channel_names: tuple[str, ...] | None
    spacing: tuple[float, ...] | None
    units: str | None
    intensity: IntensitySpec
    least_shape: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        check_value(self.ndim in (2, 3), "inputs.ndim", self.ndim, "2 or 3")
        check_range("inputs.channel_count", self.channel_count, 1, MAX_CHANNELS)
        if self.channel_axis is not None:
            check_range("inputs.channel_axis", self.channel_axis, 0, self.ndim)
        check_value(
            len(self.channels) == len(self.intensity.low)
            and all(0 <= channel < self.channel_count for channel in self.channels),
            "inputs.channels",
            self.channels,
            f"{len(self.intensity.low)} indices below {self.channel_count}",
        )
        check_value(
            self.channel_names is None or len(self.channel_names) == self.channel_count,
            "inputs.channel_names",
            self.channel_names,
            f"{self.channel_count} names",
        )
        check_value(
            self.spacing is None
            or (len(self.spacing) == self.ndim and all(0 < s < np.inf for s in self.spacing)),
            "inputs.spacing",
            self.spacing,
            f"{self.ndim} positive numbers",
        )

    @classmethod
    def from_images(
        cls,
        images: Sequence[Image],
        channels: Sequence[int | str] | None = None,
        scaling: Scaling | None = None,
        objects: bool = False,
    ) -> InputSpec:
        """Take the layout of the first image, and the intensity range of them all.

        With a `scaling`, also store their appearance and background; without, their range alone.
        `objects` says that they show objects on a background.
        """
        first = images[0]
        pixel_count = max(SAMPLE_PIXELS * 16 // max(len(images), 16), 500)
        samples = [image.sample_pixels(pixel_count) for image in images]
        is_rgba = all(
            has_alpha(*pair) for pair in zip(images, samples, strict=True) if len(pair[1]) > 3
        )
        count = first.channel_count
        if count == 4 and is_rgba and (channels is None or 3 not in channels):
            count = 3
        names = None if first.channel_names is None else tuple(first.channel_names)
        channel_indices = (
            tuple(range(count)) if channels is None else find_channels(channels, names, count)
        )
        shapes = [image.data.shape for image in images if image.data.ndim == first.data.ndim]
        calibrated = next((image for image in images if image.spacing is not None), first)
        axis = None if first.channel_axis is None else first.channel_axis % first.data.ndim
        spec = cls(
            ndim=len(first.spatial_axes),
            channel_axis=None if axis is None else axis - sum(s < axis for s in first.stack_axes),
            stack_axis=first.stack_axes,
            channel_count=count,
            channels=channel_indices,
            channel_names=names,
            spacing=None if calibrated.spacing is None else tuple(calibrated.spacing),
            units=calibrated.units,
            intensity=IntensitySpec(
                "frozen", "", (0.0,) * len(channel_indices), (1.0,) * len(channel_indices)
            ),
            least_shape=tuple(np.min(shapes, axis=0).tolist()),
        )
        samples = [
            check_finite(sample[spec._match_channels(image, sample)], image.name)
            for image, sample in zip(images, samples, strict=True)
        ]
        # With "auto", images of another bit depth are converted, as they are after training.
        indices = find_same_bit_depth(images, samples) if scaling == "auto" else range(len(images))
        references = [images[index] for index in indices]
        intensity = IntensitySpec.from_samples(
            references, [samples[index] for index in indices], scaling or "frozen"
        )
        spec = replace(spec, intensity=intensity)
        if scaling is None:
            return spec
        max_count = intensity.max_training_frames
        frames = [
            frame
            for image in sample_evenly(references, max_count)
            for frame in spec.get_frames(image, check_range=False)
        ]
        frames = sample_evenly(frames, max_count)
        spec = replace(spec, intensity=intensity.with_statistics(frames, objects))
        for index in set(range(len(images))) - set(indices):
            spec.get_frames(images[index])  # raises if it cannot be converted
        return spec

    @property
    def pixel_aspect(self) -> tuple[float, ...]:
        """The size of a pixel along each axis, relative to the smallest."""
        spacing = self.spacing or (1.0,) * self.ndim
        return tuple(min(size / min(spacing), MAX_PIXEL_ASPECT) for size in spacing)

    def interpret_image(
        self,
        image: Any,
        channel_axis: int | None | AsTrained = AS_TRAINED,
        stack_axis: Axes | AsTrained = AS_TRAINED,
        spacing: Sequence[float] | None = None,
    ) -> Image:
        """Call `read_axes`, but give a 2D model a volumetric `Image` as a stack of slices."""
        interpreted = self.read_axes(image, channel_axis, stack_axis, spacing, volumes=True)
        has_axes = isinstance(image, Image) or get_named_axes(image)
        is_volume = has_axes and len(interpreted.spatial_axes) > self.ndim
        return interpreted.as_slice_stack() if is_volume else interpreted

    def read_axes(
        self,
        image: Any,
        channel_axis: int | None | AsTrained = AS_TRAINED,
        stack_axis: Axes | AsTrained = AS_TRAINED,
        spacing: Sequence[float] | None = None,
        volumes: bool = False,
    ) -> Image:
        """Read the axes of a bare array as in training, unless told otherwise.

        `spacing` is in the image's unit or else the model's. With `volumes`, a 2D model takes a
        bare volume too.
        """
        if isinstance(image, list | tuple):
            raise TypeError("Got a list of images; expected one array. Call this once for each.")
        if named_axes := get_named_axes(image, channel_axis, stack_axis):
            image = Image(image, **named_axes)
        if not isinstance(image, Image):
            image = self._infer_axes(as_array(image, "the image"), channel_axis, stack_axis)
            has_extra_axis = len(image.spatial_axes) > self.ndim
            is_inferred = isinstance(channel_axis, str) and image.channel_axis is None
            if (has_extra_axis and not volumes) or (
                is_inferred and self._has_undeclared_channels(image)
            ):
                details = f" ({len(image.spatial_axes)}D, {image.channel_count} channel(s))"
                raise self.make_mismatch_error(image.name, image.data.shape, details)
        if spacing is None:
            return image
        return replace(image, spacing=spacing, units=image.units or self.units)

    def _infer_axes(
        self, data: Any, channel_axis: int | None | AsTrained, stack_axis: Axes | AsTrained
    ) -> Image:
        channels = self.channel_axis if channel_axis == AS_TRAINED else channel_axis
        if isinstance(stack_axis, str):
            is_stack = data.ndim > self.ndim + (channels is not None)
            stack_axis = self.stack_axis if is_stack else ()
        if isinstance(channel_axis, str):
            stack_axes = {axis % max(data.ndim, 1) for axis in as_axes(stack_axis)}
            frame_axes = [axis for axis in range(data.ndim) if axis not in stack_axes]
            if self.channel_axis is None or len(frame_axes) == self.ndim:
                channel_axis = None
            elif len(frame_axes) < self.ndim:
                raise self.make_mismatch_error("the image", data.shape)
            else:
                # A volume has one more axis than a 2D model's frames: CZYX or ZCYX, but ZYXC.
                candidates = frame_axes[self.channel_axis :][: len(frame_axes) - self.ndim]
                candidates = candidates[::-1] if self.channel_axis == self.ndim else candidates
                matching = (axis for axis in candidates if data.shape[axis] == self.channel_count)
                channel_axis = next(matching, candidates[0])
        return Image(data, channel_axis, stack_axis)

    def _has_undeclared_channels(self, image: Image) -> bool:
        """Return whether a spatial axis is so much shorter than in training that it is channels."""
        shape, last_axis = image.data.shape, image.data.ndim - 1
        if len(shape) < 3:
            return False
        has_extra_axis = len(image.spatial_axes) > self.ndim
        short_axes = [
            a for a in image.spatial_axes if shape[a] <= 4 and (has_extra_axis or a == last_axis)
        ]
        may_be_depth = self.ndim == 3 and not self.least_shape
        is_narrow = shape[-1] <= min(MAX_CHANNELS, *(length // 2 for length in shape[-3:-1]))
        if is_narrow and not may_be_depth and last_axis in image.spatial_axes:
            short_axes.append(last_axis)
        is_comparable = len(self.least_shape) == len(shape)
        return any(
            not is_comparable or self.least_shape[axis] > 2 * shape[axis] for axis in short_axes
        )

    def make_mismatch_error(self, name: str, shape: Sequence[int], details: str = "") -> ValueError:
        hint = ""
        if self.ndim == 3:
            hint = " To use a model on single planes, train it with stack_axis=0."
        return ValueError(
            f"{name} has shape {tuple(shape)}{details}, but the model's images are "
            f"{self.ndim}D with {self.channel_count} channel(s). Check channel_axis and stack_axis "
            f"or, for a file, its axes (--axes).{hint}"
        )

    def get_frames(self, image: Image, check_range: bool = True) -> list[Frame]:
        """Return each frame of `image`, converted on reading. Raise if it cannot be converted."""
        sample = image.sample_pixels(SAMPLE_PIXELS)
        channels = self._match_channels(image, sample)
        sample = check_finite(sample[channels], image.name)
        low, high = np.array(self.intensity.low), np.array(self.intensity.high)
        transform = (
            image.name,
            image.spatial_shape,
            channels,
            low,
            high,
            self._compute_steps(image),
        )
        frames = [Frame(*transform, image, index) for index in image.get_frame_indices()]
        return self.intensity.normalize_frames(frames, sample, check_range)

    def get_training_frame(self, image: Image) -> Frame:
        """Return the single frame that this was fitted on, which needs no further checks."""
        low, high = np.array(self.intensity.low), np.array(self.intensity.high)
        steps = (1.0,) * self.ndim
        return Frame(
            image.name, image.spatial_shape, list(self.channels), low, high, steps, image, ()
        )

    def _match_channels(self, image: Image, sample: np.ndarray) -> list[int]:
        ndim, count = len(image.spatial_axes), image.channel_count
        mismatch_error = self.make_mismatch_error(
            image.name, image.data.shape, f" ({ndim}D, {count} channel(s))"
        )
        if ndim != self.ndim:
            raise mismatch_error
        if (named_indices := match_by_name(self.channel_names, self.channels, image)) is not None:
            return named_indices
        if count != self.channel_count and not (
            self.channel_count == 3 and has_alpha(image, sample)
        ):
            raise mismatch_error
        return list(self.channels)

    def _compute_steps(self, image: Image) -> tuple[float, ...]:
        """Return how many of the image's pixels make one of the model's, along each axis."""
        sizes, steps = image.spacing or image.plane_spacing, np.ones(self.ndim)
        # A size without a unit says nothing about one with a unit.
        if (
            self.spacing
            and sizes
            and (parse_length_unit(self.units) is None) == (image.units is None)
        ):
            known_axes = slice(-len(sizes), None)
            steps[known_axes] = np.divide(self.spacing[known_axes], sizes) * get_unit_ratio(
                self.units, image.units
            )
        if not np.all((steps >= 1 / MAX_ZOOM) & (steps <= MAX_ZOOM)):
            raise ValueError(
                f"The pixel size of {image.name} is {sizes} {image.units or ''}, but the "
                f"model's is {self.spacing} {self.units or ''}: more than {MAX_ZOOM} times apart. "
                "Correct the pixel size, or train at this magnification."
            )
        return tuple(1.0 if abs(step - 1) < ZOOM_TOLERANCE else float(step) for step in steps)
