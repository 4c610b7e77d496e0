"""Recognizing annotations that are clicks on objects, and not outlines of them.

A click is a point, or the footprint of a brush that was not dragged. A small round object may have
the same shape, but it also has an edge in the image.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy
import skimage

from napari_o2p.images.tiles import Slices, expand_slices, get_slices_shape
from napari_o2p.jobs.objects.label_updates import FrameLabels, make_absolute_slices
from napari_o2p.regions import find_unique_labels

MAX_POINT_WIDTH = 2  # pixels; an annotation this small is too small to be an outline
MAX_DOT_WIDTH = 15  # pixels; napari's default brush is 11 wide
MAX_DOT_ELONGATION = 1.5
MIN_EDGE_CONTRAST = 0.3  # as a fraction of the intensity range around the annotation
MIN_CONTEXT_MARGIN = 12  # pixels around an annotation, in which that range is measured
RANGE_PERCENTILES = (2, 98)


@dataclass(frozen=True, eq=False)
class Dot:
    """An annotation that is probably a click. `slices` locates its `mask` in the frame.

    With `shares_value`, a larger annotation has the same `value`, so it may be a stray part of it.
    """

    slices: Slices
    mask: np.ndarray
    value: int
    shares_value: bool

    @property
    def centre(self) -> tuple[int, ...]:
        return tuple((part.start + part.stop - 1) // 2 for part in self.slices)


def find_dots(
    frame: FrameLabels, block: Slices, non_object_values: Sequence[int], channels: Sequence[int]
) -> tuple[list[Dot], list[float]]:
    """Return the dots that start in `block`, and the diameters of the outlines that do."""
    padded = expand_slices(block, MAX_DOT_WIDTH + 1, frame.image.spatial_shape)
    labels = frame.read_crop(padded)
    is_object = labels != 0
    for value in non_object_values:
        is_object &= labels != value
    if not is_object.any():
        return [], []
    components = skimage.measure.label(np.where(is_object, labels, 0))
    boxes = scipy.ndimage.find_objects(components)
    widths = np.array([max(get_slices_shape(box)) for box in boxes])

    def is_brush_dot(index: int) -> bool:
        if not MAX_POINT_WIDTH < widths[index] <= MAX_DOT_WIDTH:
            return False
        mask = components[boxes[index]] == index + 1
        slices = make_absolute_slices(boxes[index], padded)
        return _is_brush_shaped(mask) and not has_edge(frame, slices, mask, channels)

    is_outline = (widths > MAX_POINT_WIDTH) & ~np.array([*map(is_brush_dot, range(len(boxes)))])
    outline_mask = np.append(False, is_outline)[components]
    outline_values = set(find_unique_labels(labels * outline_mask).tolist())
    dots, diameters = [], []
    for index, box in enumerate(boxes):
        slices = make_absolute_slices(box, padded)
        if not all(b.start <= s.start < b.stop for s, b in zip(slices, block, strict=True)):
            continue
        mask = components[box] == index + 1
        if is_outline[index]:
            diameters.append(measure_section_diameter(mask))
            continue
        context, ring = _find_ring(box, mask, labels.shape)
        is_enclosed = np.count_nonzero(labels[context][ring]) > ring.sum() / 2
        # A point that touches an outline is a sliver that an edit has left.
        is_sliver = widths[index] <= MAX_POINT_WIDTH and outline_mask[context][ring].any()
        if not is_enclosed and not is_sliver:
            value = int(labels[box][mask][0])
            dots.append(Dot(slices, mask, value, value in outline_values))
    return dots, diameters


def measure_section_diameter(mask: np.ndarray) -> float:
    """Return the equivalent diameter of a 2D mask, or of the largest section of a 3D one."""
    if mask.ndim == 3:
        area = max(mask.sum(axis=axes).max() for axes in ((1, 2), (0, 2), (0, 1)))
    else:
        area = mask.sum()
    return float(2 * np.sqrt(area / np.pi))


def has_edge(frame: FrameLabels, slices: Slices, mask: np.ndarray, channels: Sequence[int]) -> bool:
    """Return whether the pixels under `mask` differ from the adjacent ones in any channel."""
    shape = frame.image.spatial_shape

    def read_pixels(crop: Slices) -> np.ndarray:
        return np.asarray(frame.image.crop_frame(frame.frame_index, crop))[[*channels]].astype(
            float
        )

    ring_slices, ring = _find_ring(slices, mask, shape)
    if not ring.any():
        return True
    inside = np.median(read_pixels(slices)[:, mask], axis=1)
    outside = np.median(read_pixels(ring_slices)[:, ring], axis=1)
    margin = max(*mask.shape, MIN_CONTEXT_MARGIN) * _get_drawn_axes(mask)
    context = read_pixels(expand_slices(slices, margin, shape)).reshape(len(channels), -1)
    low, high = np.percentile(context, RANGE_PERCENTILES, axis=1)
    return bool(np.any(np.abs(inside - outside) > MIN_EDGE_CONTRAST * (high - low)))


def _is_brush_shaped(mask: np.ndarray) -> bool:
    """Return whether a tightly cropped mask is compact, filled and point-symmetric."""
    width, length = sorted(mask.shape)[-2:]
    is_filled = mask[tuple(size // 2 for size in mask.shape)]
    is_compact = length <= MAX_DOT_ELONGATION * width
    return bool(is_compact and is_filled and np.array_equal(mask, np.flip(mask)))


def _get_drawn_axes(mask: np.ndarray) -> np.ndarray:
    """Return 1 for each axis of the slice or volume that `mask` was drawn in, and else 0."""
    axes = np.ones(mask.ndim, int)
    if mask.ndim == 3 and min(mask.shape) == 1:
        axes[np.argmin(mask.shape)] = 0
    return axes


def _find_ring(slices: Slices, mask: np.ndarray, shape: Sequence[int]) -> tuple[Slices, np.ndarray]:
    """Return the bounding box and the mask of the pixels that are adjacent to `mask`."""
    margin = _get_drawn_axes(mask)
    outer = expand_slices(slices, margin, shape)
    pairs = zip(slices, outer, strict=True)
    padded = np.pad(mask, [(a.start - b.start, b.stop - a.stop) for a, b in pairs])
    return outer, scipy.ndimage.binary_dilation(padded, np.ones(2 * margin + 1)) & ~padded
