"""Showing a normalization: on a crop that keeps that of the whole image, and as text."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from napari_o2p.images.frames import Frame
from napari_o2p.images.image import Image
from napari_o2p.images.normalization.intensity import IntensitySpec
from napari_o2p.images.tiles import Slices
from napari_o2p.jobs.model import Model


def freeze_normalization[M: Model](model: M, image: Image, slices: Slices) -> M:
    """Return `model`, frozen at the normalization at the centre of `slices` of the label axes.

    By itself, that crop might show too little evidence for the normalization of the whole image.
    """
    image = model.inputs.interpret_image(image)
    bounds = [part.indices(size) for part, size in zip(slices, image.label_shape, strict=True)]
    centre = dict(
        zip(image.label_axes, [(start + stop - 1) // 2 for start, stop, _ in bounds], strict=True)
    )
    index = tuple(centre[axis] for axis in image.stack_axes)
    normalization = model.inputs.get_frames(image)[
        image.get_frame_indices().index(index)
    ].normalization
    normalization = normalization.evaluate_at(
        [(centre[axis] + 0.5) / image.data.shape[axis] - 0.5 for axis in image.spatial_axes]
    )
    low, high, dtype = (
        normalization.low.tolist(),
        normalization.high.tolist(),
        np.dtype(image.data.dtype).name,
    )
    frozen = IntensitySpec("frozen", dtype, tuple(low), tuple(high))
    return replace(model, inputs=replace(model.inputs, intensity=frozen))


def describe_normalization(frames: Sequence[Frame]) -> str:
    """Return a sentence on what was corrected in `frames`, or "" if nothing was."""
    corrections = []
    gains = np.array([frame.normalization.span / frame.reference.span for frame in frames])
    if not np.allclose(gains, 1):
        low, high = f"{gains.min():.3g}", f"{gains.max():.3g}"
        corrections.append(f"gain {low}" if low == high else f"gain {low} to {high}")
    if not all(
        np.allclose(frame.normalization.low, frame.low * gain, atol=1e-6 * frame.normalization.span)
        for frame, gain in zip(frames, gains, strict=True)
    ):
        corrections.append("offset")
    if not all(frame.normalization.is_uniform for frame in frames):
        corrections.append("shading")
    return f"Intensity corrected: {', '.join(corrections)}." if corrections else ""
