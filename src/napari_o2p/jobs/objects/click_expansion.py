"""Replacing the clicks among annotations by the objects under them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy

from napari_o2p.images.image import Image
from napari_o2p.images.tiles import Slices, expand_slices, make_relative_slices
from napari_o2p.jobs.objects.dots import Dot, find_dots, has_edge, measure_section_diameter
from napari_o2p.jobs.objects.label_updates import (
    FrameLabels,
    LabelUpdate,
    apply_updates,
    find_bounding_slices,
    intersect_slices,
    iterate_blocks,
    make_absolute_slices,
)
from napari_o2p.kernels import parallel

if TYPE_CHECKING:
    from napari_o2p.jobs.objects.model import ObjectModel

PICKER_MARGINS = {2: 320, 3: 48}  # pixels around a block that the picker may read, by ndim
SIZE_SAMPLE_COUNT = 12  # clicks from which the object size is estimated, if nothing is outlined
MIN_OBJECT_SIZE = 2  # pixels, as `ObjectPicker` requires
MIN_GROWTH_RATIO = 2  # of the picked area to a dot's; below it, the dot is an outline after all


def expand_clicks(
    image: Image,
    labels: Any,
    background: int,
    *,
    void: int | None = None,
    channels: Sequence[int] | None = None,
    model: ObjectModel | None = None,
    are_classes: bool = False,
) -> Any:
    """Return `labels` with each dot replaced by the object that `ObjectPicker` finds there.

    Only unannotated pixels change, and `labels` itself is not modified.

    Parameters
    ----------
    image : Image
    labels : label image
        Validated annotations of `image`.
    background, void : int
        As in `train_objects`. A negative `background` is a value that does not occur.
    channels : sequence of int, optional
        The channels to use; by default all. A `model` selects its own.
    model : ObjectModel, optional
        Guides the picker.
    are_classes : bool
        Whether the values are classes, and so are expected to recur.
    """
    channels = range(image.channel_count) if channels is None else channels
    non_object_values = [value for value in (background, void) if value and value > 0]
    groups, diameters = [], []
    for frame, block in iterate_blocks(image, labels):
        dots, block_diameters = find_dots(frame, block, non_object_values, channels)
        diameters += block_diameters
        if dots:
            groups.append(_ClickGroup(frame, block, dots, channels, model))
    if not groups:
        return labels
    # In a complete mask that is mostly outlined, a dot may be a flaw of the mask.
    is_outlined_mask = background == 0 and len(diameters) > sum(len(g.dots) for g in groups)
    if not diameters and model is None:
        diameters = _estimate_diameters(groups)
    object_size = max(float(np.median(diameters)), MIN_OBJECT_SIZE) if diameters else None

    updates = []
    for group in groups:
        picks = []
        for dot, (slices, mask) in zip(group.dots, group.pick_objects(object_size), strict=True):
            may_be_stray = is_outlined_mask or (dot.shares_value and not are_classes)
            if mask.sum() >= MIN_GROWTH_RATIO * dot.mask.sum() and (
                not may_be_stray or has_edge(group.frame, slices, mask, channels)
            ):
                picks.append((dot, slices, mask))
        updates += group.create_updates(picks)
    return apply_updates(labels, updates)


@dataclass(frozen=True, eq=False)
class _ClickGroup:
    """The dots in one block of a frame."""

    frame: FrameLabels
    block: Slices
    dots: list[Dot]
    channels: Sequence[int]
    model: ObjectModel | None

    @cached_property
    def slices(self) -> Slices:
        shape = self.frame.image.spatial_shape
        return expand_slices(self.block, PICKER_MARGINS[len(shape)], shape)

    def pick_objects(
        self, object_size: float | None, max_count: int | None = None
    ) -> list[tuple[Slices, np.ndarray]]:
        """Return the bounding box in the frame, and the mask, of the object under each dot."""
        from napari_o2p.jobs.objects.picker import ObjectPicker  # it imports the model

        picker = ObjectPicker(self._crop_image(), model=self.model, object_size=object_size)
        points = np.array([dot.centre for dot in self.dots]) - [s.start for s in self.slices]

        def pick_object(index: int) -> tuple[Slices, np.ndarray]:
            point, others = points[[index]], np.delete(points, index, axis=0)
            mask = picker.pick(point)
            if mask[*others.T].any():  # each click is on an object of its own
                mask = picker.pick(point, outside=others[mask[*others.T]])
            box = find_bounding_slices(mask)
            return make_absolute_slices(box, self.slices), mask[box].copy()

        return parallel.map_in_threads(pick_object, range(len(points))[:max_count])

    def create_updates(self, picks: Sequence[tuple[Dot, Slices, np.ndarray]]) -> list[LabelUpdate]:
        """Grow each dot into the unannotated part of its picked mask."""
        labels, updates = np.array(self.frame.read_crop(self.slices)), []
        structure = np.ones((3,) * labels.ndim)
        for dot, slices, mask in picks:
            outer = expand_slices(slices, 1, self.frame.image.spatial_shape)
            outer = intersect_slices(outer, self.slices)
            crop = labels[make_relative_slices(outer, self.slices)]
            centre = tuple(x - part.start for x, part in zip(dot.centre, outer, strict=True))
            same_value = scipy.ndimage.label(crop == dot.value, structure)[0]
            is_dot = (same_value == same_value[centre]) & (same_value > 0)
            # Objects with equal values would merge if they touched.
            is_free = ~scipy.ndimage.binary_dilation((same_value > 0) & ~is_dot, structure)
            is_free &= crop == 0
            is_picked = np.zeros(crop.shape, bool)
            is_picked[make_relative_slices(slices, outer)] = mask
            grown = scipy.ndimage.binary_propagation(is_dot, mask=is_picked & is_free)
            crop[grown] = dot.value
            updates.append(self.frame.create_update(outer, grown, dot.value))
        return updates

    def _crop_image(self) -> Image:
        image = self.frame.image
        pixels = np.asarray(image.crop_frame(self.frame.frame_index, self.slices))
        if self.model is None:
            return Image(pixels[[*self.channels]], 0, spacing=image.spacing)
        return Image(
            pixels,
            0,
            spacing=image.spacing,
            units=image.units,
            channel_names=image.channel_names,
            name=image.name,
        )


def _estimate_diameters(groups: Sequence[_ClickGroup]) -> list[float]:
    """Return the diameters of the first objects, picked at no given size."""
    diameters: list[float] = []
    for group in groups:
        picks = group.pick_objects(None, SIZE_SAMPLE_COUNT - len(diameters))
        diameters += [measure_section_diameter(mask) for _, mask in picks]
        if len(diameters) == SIZE_SAMPLE_COUNT:
            break
    return diameters
