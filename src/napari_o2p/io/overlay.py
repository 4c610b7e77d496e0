"""Rendering label images over their images."""

from math import ceil
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
from PIL import ImageColor

from napari_o2p.images.image import Image
from napari_o2p.io.atomic import write_atomically

MAX_OVERLAY_SIZE = 2048
# Okabe and Ito's colours, which colour-blind readers can tell apart.
OKABE_ITO = ("#e69f00", "#56b4e9", "#009e73", "#cc79a7", "#0072b2", "#d55e00", "#f0e442")
COLOURS = np.array([ImageColor.getrgb(colour) for colour in OKABE_ITO])
MAX_READ_SIZE = 8192  # of a lazy image with a longer side, only the centre is shown
CONTRAST_PERCENTILES = (0.1, 99.9)
FILL_OPACITY = 64  # of 255


def get_colour(values: Any) -> np.ndarray:
    return COLOURS[_get_colour_index(values)]


def _get_colour_index(values: Any) -> np.ndarray:
    return (np.asarray(values, np.int64) - 1) % len(COLOURS)


def write_overlay(path: Path, image: Image, *label_images: Any) -> None:
    """Write one panel for each label image, on the central slice of `image`."""
    picture, label_slices = make_preview(image, label_images, MAX_OVERLAY_SIZE)
    panels = [draw_overlay(picture, labels, labels, labels != 0) for labels in label_slices]
    with write_atomically(path) as temporary_path:
        PIL.Image.fromarray(np.hstack(panels)).save(temporary_path, compress_level=1)


def make_preview(
    image: Image, label_images: Any, max_size: int
) -> tuple[PIL.Image.Image, list[np.ndarray]]:
    """Return the central slice of `image` in RGB, and of each label image, within `max_size`."""
    stack = image.as_slice_stack() if len(image.spatial_axes) == 3 else image
    frame_index = tuple(stack.data.shape[axis] // 2 for axis in stack.stack_axes)
    shape = np.array(stack.spatial_shape)
    margins = np.maximum(shape - MAX_READ_SIZE, 0) // 2 if image.is_lazy else np.zeros(2, int)
    step = ceil(max(shape - 2 * margins) / max_size)
    slices = tuple(slice(margin, -margin or None, step) for margin in margins.tolist())
    pixels = np.moveaxis(np.asarray(stack.crop_frame(frame_index, slices)[:3], np.float32), 0, -1)
    pixels = pixels if pixels.shape[2] == 3 else pixels.mean(axis=2)
    pixels = np.nan_to_num(pixels, posinf=0, neginf=0)
    low, high = np.percentile(pixels[::3, ::3], CONTRAST_PERCENTILES).astype(np.float32)
    scaled = 255 * ((pixels - low) / max(high - low, 1e-12)).clip(0, 1)
    picture = PIL.Image.fromarray(scaled.astype(np.uint8)).convert("RGB")
    label_index = stack.get_label_index(frame_index, slices)
    return picture, [np.asarray(labels[label_index]) for labels in label_images]


def draw_overlay(
    picture: PIL.Image.Image, classes: np.ndarray, ids: np.ndarray, mask: Any
) -> np.ndarray:
    """Within `mask`, tint `picture` by class, and draw the boundaries between `ids`."""
    opacity = np.full(ids.shape, FILL_OPACITY, np.uint8)
    for opacity_view, id_view in (opacity, ids), (opacity.T, ids.T):
        is_boundary = id_view[1:] != id_view[:-1]
        opacity_view[1:][is_boundary] = opacity_view[:-1][is_boundary] = 255
    tint = PIL.Image.fromarray(_get_colour_index(classes).astype(np.uint8))
    tint.putpalette(COLOURS.astype(np.uint8).tobytes())
    alpha = PIL.Image.fromarray(opacity * mask)
    return np.asarray(PIL.Image.composite(tint.convert("RGB"), picture, alpha))
