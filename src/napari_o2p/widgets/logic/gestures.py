"""Turning the gestures of the object tools into edits, on a worker thread."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import ndimage

from napari_o2p.images.tiles import Slices, get_slices_shape
from napari_o2p.widgets.logic import corrections
from napari_o2p.widgets.logic.classes import ClassController
from napari_o2p.widgets.logic.highlighting import Highlighter
from napari_o2p.widgets.logic.history import EditHistory, ImageEdit
from napari_o2p.widgets.logic.label_edits import find_max_label
from napari_o2p.widgets.logic.open_image import OpenImage
from napari_o2p.widgets.logic.picking import PickerCache, PickFunction
from napari_o2p.widgets.logic.predictions import Prediction
from napari_o2p.widgets.logic.schemes import BACKGROUND
from napari_o2p.widgets.logic.state import SessionState
from napari_o2p.widgets.logic.tasks import Task
from napari_o2p.widgets.logic.user_labels import UserLabels

HOVER_DELAY_SECONDS = 0.15
_MASK_FUNCTIONS = {
    "Delete": corrections.find_touched_objects,
    "Split": corrections.split_objects,
    "Merge": corrections.merge_objects,
    "Accept": corrections.find_touched_objects,
}


@dataclass(frozen=True)
class _PickedObject:
    """The last object that was added by a click, which further clicks refine."""

    context: tuple[Any, ...]
    value: int | None = None
    inside: tuple[Any, ...] = ()
    outside: tuple[Any, ...] = ()


@dataclass(frozen=True)
class _Gesture:
    """A gesture and what was displayed when it was made. `stroke` is relative to `slices`."""

    image: OpenImage
    layer: Any
    slices: Slices
    stroke: np.ndarray
    prediction: Prediction | None
    is_review: bool
    pick_object: PickFunction

    @property
    def shape(self) -> tuple[int, ...]:
        return get_slices_shape(self.slices)[-self.stroke.shape[1] :]

    def read_frame(self, labels: Any) -> np.ndarray:
        """Read the gesture's frame of a label image. None stands for zeros."""
        if labels is None:
            return np.zeros(self.shape, np.uint32)
        return np.asarray(labels[self.slices]).reshape(self.shape)

    def read_detections(self) -> np.ndarray:
        if self.prediction is None:
            return self.read_frame(None)
        return self.prediction.read_instances(self.slices).reshape(self.shape)


class GestureProcessor:
    """Processes gestures in order. While the model is locked, they edit only the result."""

    def __init__(
        self,
        state: SessionState,
        classes: ClassController,
        highlighter: Highlighter,
        history: EditHistory,
    ) -> None:
        self._state, self._classes = state, classes
        self._highlighter, self._history = highlighter, history
        self._runner = state.create_side_runner()
        self._pickers = PickerCache()
        self._picked: _PickedObject | None = None

    def submit_gesture(self, tool: str, positions: Sequence[Any], modifier: int = 0) -> None:
        """Apply `tool` along `positions`, which are in the viewer's coordinates.

        `modifier` is 1 with Shift, and -1 for the right button. For Add, the click is then a point
        inside or outside the last object. Shift makes Delete annotate background.
        """
        self.cancel_preview()
        if (gesture := self._make_gesture(positions)) is None:
            return
        entry, background = gesture.image.entry, self._state.settings.background or 0
        annotations_spec = gesture.image.source.make_labels_spec(gesture.layer)
        next_value = self._classes.next_value

        def read_labels() -> UserLabels:
            annotations = annotations_spec.with_slices(gesture.slices).read_labels()
            max_edit = max(map(find_max_label, [entry.review_edits, *entry.rejections]))
            return UserLabels(
                annotations.reshape(gesture.shape),
                [gesture.read_frame(labels) for labels in entry.rejections],
                gesture.read_frame(entry.review_edits),
                max(int(annotations.max()) + 1, next_value),
                max(max_edit, BACKGROUND) + 1,
            )

        def compute_edit() -> tuple[ImageEdit, _PickedObject | None]:
            old = read_labels()
            new, picked = old.copy_as_int64(), None
            drawn = old.review_edits if gesture.is_review else old.annotations
            if tool != "Add":
                masks = _MASK_FUNCTIONS[tool](gesture.stroke, drawn, gesture.read_detections())
            elif len(gesture.stroke) > 1:
                masks = corrections.fill_stroke(gesture.stroke, gesture.shape)
            else:
                picked = self._add_click(gesture, modifier)
                masks = [_pick_mask(gesture, picked, old.annotations, drawn)]
            if tool != "Delete":
                draw = new.draw_in_result if gesture.is_review else new.annotate_objects
                value = draw(masks, picked.value if picked else None)
                picked = picked and replace(picked, value=value)
            elif gesture.is_review:
                new.remove_from_result(masks)
            elif modifier > 0:
                new.annotate_background(masks, background)
            else:
                new.reject_objects(masks)
            return ImageEdit.from_difference(old, new, gesture.slices), picked

        def apply_edit(result: tuple[ImageEdit, _PickedObject | None]) -> None:
            edit, self._picked = result
            self._highlighter.clear_highlight()
            self._history.apply_edit(gesture.image, gesture.layer, edit)

        task = Task("Correcting", compute_edit, apply_edit, quiet=True)
        self._runner.submit_task(task, replace=False)

    @property
    def has_pending_gestures(self) -> bool:
        return self._runner.has_task("Correcting")

    def preview_click(self, position: Sequence[float]) -> None:
        """Outline what a click with Add at `position` would add."""
        self.cancel_preview()
        if (gesture := self._make_gesture([position])) is None:
            return
        image, slices = gesture.image, gesture.slices
        spec = image.source.make_labels_spec(gesture.layer, check=False).with_slices(slices)

        def compute_outline() -> np.ndarray | None:
            annotations = spec.read_labels().reshape(gesture.shape)
            drawn = (
                gesture.read_frame(image.entry.review_edits) if gesture.is_review else annotations
            )
            try:
                mask = _pick_mask(gesture, self._add_click(gesture, 0), annotations, drawn)
            except ValueError:  # a click would report the reason
                return None
            footprint = ndimage.generate_binary_structure(2, 1)
            return mask & ~ndimage.binary_erosion(mask, footprint, axes=(-2, -1))

        def show_outline(outline: np.ndarray | None) -> None:
            if outline is not None and image is self._state.images.current_image:
                origin = [part.start for part in slices]
                self._highlighter.highlight_mask(outline.reshape(get_slices_shape(slices)), origin)

        self._runner.submit_task(
            Task("Previewing", compute_outline, show_outline, quiet=True, delay=HOVER_DELAY_SECONDS)
        )

    def cancel_preview(self) -> None:
        self._runner.cancel_tasks("Previewing")
        self._highlighter.clear_highlight()

    def _make_gesture(self, positions: Sequence[Any]) -> _Gesture | None:
        """Return None if no position lies on the image."""
        state, image = self._state, self._state.image
        slices = image.source.get_view_slices(state.viewer)
        points = np.array([image.source.world_to_pixel(state.viewer, x) for x in positions])
        stroke = (points - [part.start for part in slices])[:, -image.source.spatial_ndim :]
        pick_object = self._pickers.make_pick_function(image, slices, state.fitted_model)
        gesture = _Gesture(
            image,
            state.annotation_layer,
            slices,
            stroke,
            image.prediction,
            state.is_locked,
            pick_object,
        )
        return gesture if len(corrections.rasterize_stroke(stroke, gesture.shape)) else None

    def _add_click(self, gesture: _Gesture, modifier: int) -> _PickedObject:
        context, point = (gesture.layer, gesture.slices, gesture.is_review), gesture.stroke[0]
        picked = self._picked if modifier else _PickedObject(context)
        if picked is None or picked.context != context:
            raise ValueError("Click on an object first. Then these clicks refine it.")
        if modifier < 0:
            return replace(picked, outside=(*picked.outside, point.tolist()))
        return replace(picked, inside=(*picked.inside, point.tolist()))


def _pick_mask(
    gesture: _Gesture, picked: _PickedObject, annotations: np.ndarray, drawn: np.ndarray
) -> np.ndarray:
    """Segment the clicked object, without the pixels of the other objects in `drawn`.

    In a review, detections that were not clicked keep their pixels too.
    """
    if picked.value is None and drawn[*picked.inside[0]] > BACKGROUND:
        raise ValueError("That object was added already. Draw round it to replace it, or undo.")
    is_free = drawn <= BACKGROUND
    if gesture.is_review:
        detections = gesture.read_detections()
        is_free &= np.isin(detections, [0, *detections[*np.transpose(picked.inside)]])
    mask = gesture.pick_object(annotations, list(picked.inside), list(picked.outside))
    mask &= is_free | (drawn == picked.value)
    if not mask.any():
        raise ValueError("No object was found there. Draw round it instead.")
    return mask
