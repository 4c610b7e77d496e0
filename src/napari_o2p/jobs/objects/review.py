"""Applying the user's edits to a finished result, with no training and no detection."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy

from napari_o2p.images.labels import validate_labels
from napari_o2p.images.tiles import Slices, expand_slices
from napari_o2p.jobs.model import Model
from napari_o2p.jobs.objects.click_expansion import expand_clicks
from napari_o2p.jobs.objects.corrections import MIN_SECTION_OVERLAP
from napari_o2p.jobs.objects.ground_truth import MIN_COMPONENT_FRACTION
from napari_o2p.jobs.objects.label_updates import (
    FrameLabels,
    LabelUpdate,
    apply_updates,
    find_bounding_slices,
    iterate_blocks,
    make_absolute_slices,
)
from napari_o2p.jobs.objects.model import ObjectModel
from napari_o2p.jobs.objects.remnants import find_remainder
from napari_o2p.jobs.objects.result import ObjectTable
from napari_o2p.jobs.postprocessing.editing import edited
from napari_o2p.jobs.postprocessing.instances import look_up_objects
from napari_o2p.kernels import parallel
from napari_o2p.regions import renumber_labels

NO_OBJECT = 1  # in the edits; higher values are drawn objects
INITIAL_MARGIN = 32  # pixels that are read around an edit, to find the detection under it

type _BoxesByLabel = dict[tuple[tuple[int, ...], int], Slices]


def apply_review_edits(result: Any, model: Model, edits: Any) -> Any:
    """Return `result` with some objects deleted, redrawn or added, and the others unchanged.

    Parameters
    ----------
    result : Segmentation
        Of objects or particles. Lazy arrays stay lazy.
    model : Model
        The model that gave `result`.
    edits : label image
        0 is no edit, and 1 is no object. Each connected part of a higher value is an object as
        drawn, with a new id, a score of 1 and the class of the detection that it replaces. A dot
        is a click on an object. A detection under an edit is removed, unless a substantial part of
        it is not covered.
    """
    if result.instances is None:
        raise ValueError(
            "Review edits apply to objects or particles, and this result has no instances. "
            "Use edited(result, model, labels) for areas and regions."
        )
    image, original = result.image, result.ungated.settled()
    edits = validate_labels(image, edits, "review edits")
    with parallel.execution_context():
        guide = model if isinstance(model, ObjectModel) else None
        edits = expand_clicks(image, edits, NO_OBJECT, model=guide)
    drawn_boxes, covered_boxes = _find_edited_boxes(original, edits)
    if not drawn_boxes and not covered_boxes:
        return result

    removals = {
        (frame_index, object_id): _remove_covered_part(
            FrameLabels(image, original.instances, frame_index), edits, object_id, box
        )
        for (frame_index, object_id), box in covered_boxes.items()
    }
    additions: list[LabelUpdate] = []
    replaced_ids: list[int] = []
    redrawn_sections = set()
    first_id = int(original.objects.ids.max(initial=0)) + 1
    for frame_index, slices, mask in _iterate_drawn_objects(original, edits, drawn_boxes):
        frame = FrameLabels(image, original.instances, frame_index)
        detected = frame.read_crop(slices)[mask]
        ids, counts = np.unique(detected[detected > 0], return_counts=True)
        replaced_id = int(ids[counts.argmax()]) if len(ids) else 0
        axis = int(np.argmin(mask.shape))
        section = (frame_index, replaced_id, axis, slices[axis].start)
        is_section = mask.ndim == 3 and mask.shape[axis] == 1 and section not in redrawn_sections
        if is_section and counts.max(initial=0) > MIN_SECTION_OVERLAP * len(detected):
            # In a volume, an outline on one slice redraws only that slice of the detection.
            redrawn_sections.add(section)
            removals.pop((frame_index, replaced_id), None)
            section_removal = _clear_section(frame, replaced_id, slices, axis)
            additions = [
                section_removal,
                *additions,
                frame.create_update(slices, mask, replaced_id),
            ]
        else:
            additions.append(frame.create_update(slices, mask, first_id + len(replaced_ids)))
            replaced_ids.append(replaced_id)

    instances = apply_updates(original.instances, [*removals.values(), *additions])
    extended = copy.copy(original)
    extended.objects = _append_objects(original, model, first_id, replaced_ids)
    return edited(extended, model, instances)


def _find_edited_boxes(result: Any, edits: Any) -> tuple[_BoxesByLabel, _BoxesByLabel]:
    """Return the bounding box of each drawn value, and of the covered part of each detection."""
    drawn_boxes: _BoxesByLabel = {}
    covered_boxes: _BoxesByLabel = {}

    def add_boxes(boxes: _BoxesByLabel, frame: FrameLabels, labels: Any, slices: Slices) -> None:
        values, renumbered = renumber_labels(labels)
        for value, box in zip(values.tolist(), scipy.ndimage.find_objects(renumbered), strict=True):
            box = make_absolute_slices(box, slices)
            pairs = zip(box, boxes.get((frame.frame_index, value), box), strict=True)
            boxes[frame.frame_index, value] = tuple(
                slice(min(a.start, b.start), max(a.stop, b.stop)) for a, b in pairs
            )

    for frame, block in iterate_blocks(result.image, edits):
        values = frame.read_crop(block)
        if values.any():
            box = find_bounding_slices(values > 0)
            values, slices = values[box], make_absolute_slices(box, block)
            ids = FrameLabels(result.image, result.instances, frame.frame_index).read_crop(slices)
            add_boxes(drawn_boxes, frame, values * (values > NO_OBJECT), slices)
            add_boxes(covered_boxes, frame, ids * (values > 0), slices)
    return drawn_boxes, covered_boxes


def _iterate_drawn_objects(
    result: Any, edits: Any, drawn_boxes: _BoxesByLabel
) -> Iterator[tuple[tuple[int, ...], Slices, np.ndarray]]:
    """Yield the frame index, bounding box and mask of each drawn object, without stray parts."""
    for (frame_index, value), slices in sorted(drawn_boxes.items()):
        mask = FrameLabels(result.image, edits, frame_index).read_crop(slices) == value
        components = scipy.ndimage.label(mask, np.ones((3,) * mask.ndim))[0]
        areas = np.bincount(components[mask])
        for label, box in enumerate(scipy.ndimage.find_objects(components), 1):
            if areas[label] >= MIN_COMPONENT_FRACTION * areas.max():
                yield frame_index, make_absolute_slices(box, slices), components[box] == label


def _read_object(frame: FrameLabels, object_id: int, box: Slices) -> tuple[Slices, np.ndarray]:
    """Return the bounding box and mask of the whole object that has pixels in `box`."""
    shape, margin = frame.image.spatial_shape, INITIAL_MARGIN
    while True:
        slices = expand_slices(box, margin, shape)
        mask = frame.read_crop(slices) == object_id
        relative_box = find_bounding_slices(mask)
        box = make_absolute_slices(relative_box, slices)
        pairs = zip(expand_slices(box, 1, shape), slices, strict=True)
        if all(outer.start <= inner.start and inner.stop <= outer.stop for inner, outer in pairs):
            return box, mask[relative_box]
        margin *= 2


def _remove_covered_part(
    frame: FrameLabels, edits: Any, object_id: int, covered_box: Slices
) -> LabelUpdate:
    slices, mask = _read_object(frame, object_id, covered_box)
    is_covered = FrameLabels(frame.image, edits, frame.frame_index).read_crop(slices) > 0
    return frame.create_update(slices, mask & ~find_remainder(mask, is_covered), 0)


def _clear_section(frame: FrameLabels, object_id: int, section: Slices, axis: int) -> LabelUpdate:
    """Return the update that removes an object from the slice of `section` along `axis`."""
    box = _read_object(frame, object_id, section)[0]
    box = (*box[:axis], section[axis], *box[axis + 1 :])
    return frame.create_update(box, frame.read_crop(box) == object_id, 0)


def _append_objects(
    result: Any, model: Model, first_id: int, replaced_ids: list[int]
) -> ObjectTable:
    """Return the objects of `result`, and a row for each drawn object."""
    objects, count = result.objects, len(replaced_ids)
    if result.particle_classes:
        default_class = result.default_class
    else:
        default_class = model.classes[0] if len(model.classes) == 1 else 0
    replaced = look_up_objects(objects, np.array(replaced_ids, objects.ids.dtype), default_class)
    return ObjectTable(
        np.append(objects.ids, np.arange(first_id, first_id + count, dtype=objects.ids.dtype)),
        np.append(objects.classes, replaced.classes),
        np.append(objects.scores, np.ones(count, np.float32)),
    )
