"""The inputs of a model that has no training images, and so takes any 2D image."""

from dataclasses import replace
from typing import Any, Self

import numpy as np

from napari_o2p.images.frames import Frame
from napari_o2p.images.image import Axes, Image, as_axes
from napari_o2p.images.inputs import AsTrained, InputSpec
from napari_o2p.images.normalization.intensity import IntensitySpec
from napari_o2p.images.tiles import get_central_slices
from napari_o2p.kernels.separable import gaussian_blur

COLOUR_CHANNEL_COUNTS = (3, 4)
SAMPLE_SIDE = 512  # pixels
SIGNAL_SIGMA = 1.5  # pixels; this blur removes 96% of the variance of white noise
MIN_CHANNEL_GAIN = 0.05


class UnconstrainedInputSpec(InputSpec):
    """Takes all channels of each image, scaled by that image's own intensity range."""

    @classmethod
    def create(cls) -> Self:
        intensity = IntensitySpec("per-image", "any", (0.0,), (1.0,))
        return cls(2, None, (), 1, (0,), None, None, None, intensity)

    def get_frames(self, image: Image, check_range: bool = True) -> list[Frame]:
        frames = InputSpec.from_images([image]).get_frames(image, check_range=False)
        frame = frames[len(frames) // 2]
        if len(frame.channels) == 1:
            return frames
        high = frame.low + (frame.high - frame.low) / compute_channel_gains(frame)
        return [replace(each, high=high) for each in frames]

    def _infer_axes(
        self, data: Any, channel_axis: int | None | AsTrained, stack_axis: Axes | AsTrained
    ) -> Image:
        """Take a last axis of length 3 or 4 for colour, as napari and scikit-image do."""
        stack_axes = () if isinstance(stack_axis, str) else as_axes(stack_axis)
        if isinstance(channel_axis, str):
            is_colour = data.ndim - len(stack_axes) > 2 and data.shape[-1] in COLOUR_CHANNEL_COUNTS
            channel_axis = -1 if is_colour else None
        return Image(data, channel_axis, stack_axes)

    def make_mismatch_error(self, name: str, shape: Any, found: str = "") -> ValueError:
        return ValueError(
            f"{name} has shape {tuple(shape)}{found}, whose axes are ambiguous. Give channel_axis "
            "(None if there are no channels) and stack_axis or, for a file, its axes (--axes)."
        )


def compute_channel_gains(frame: Frame) -> np.ndarray:
    """Return factors up to 1 that attenuate the channels which hold little but noise.

    Scaling by the range alone would amplify their noise to the contrast of the other channels.
    """
    pixels = frame.read_pixels(get_central_slices(frame.shape, SAMPLE_SIDE))
    smooth = gaussian_blur(pixels, (SIGNAL_SIGMA, SIGNAL_SIGMA))
    signal_ratios = (smooth.var(axis=(1, 2)) + 1e-12) / (pixels.var(axis=(1, 2)) + 1e-12)
    return np.clip(2 * signal_ratios / signal_ratios.max(), MIN_CHANNEL_GAIN, 1)
