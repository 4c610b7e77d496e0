"""Applying the edits that the object tools make, with one undo history for each image."""

from collections import deque
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from napari_o2p.images.tiles import Slices
from napari_o2p.store.project_file import create_sparse_zeros
from napari_o2p.widgets.logic.label_edits import PixelEdit
from napari_o2p.widgets.logic.open_image import OpenImage
from napari_o2p.widgets.logic.state import SessionState
from napari_o2p.widgets.logic.user_labels import UserLabels

MAX_UNDO_STEPS = 100  # as in napari


@dataclass(frozen=True)
class ImageEdit:
    """What one gesture changes. `rejections` has the edit of each rejection array, by index."""

    annotations: PixelEdit | None = None
    rejections: dict[int, PixelEdit] = field(default_factory=dict)
    review_edits: PixelEdit | None = None

    @classmethod
    def from_difference(cls, old: UserLabels, new: UserLabels, slices: Slices) -> ImageEdit:
        pairs = zip_longest(old.rejections, new.rejections, fillvalue=0 * old.annotations)
        rejections = [PixelEdit.from_difference(*pair, slices) for pair in pairs]
        return cls(
            PixelEdit.from_difference(old.annotations, new.annotations, slices),
            {index: edit for index, edit in enumerate(rejections) if edit},
            PixelEdit.from_difference(old.review_edits, new.review_edits, slices),
        )


@dataclass(frozen=True)
class _Step:
    edit: ImageEdit
    changes_layer: bool  # whether napari's history of the annotation layer has a step for it


class EditHistory:
    """Interleaves the tools' edits with napari's brush strokes, which the layer itself undoes."""

    def __init__(self, state: SessionState) -> None:
        self._state = state
        # The undo and redo stacks of each annotation layer.
        self._stacks: WeakKeyDictionary[Any, tuple[deque[_Step], deque[_Step]]]
        self._stacks = WeakKeyDictionary()
        self._is_writing = False
        state.annotations.stroked.connect(self._on_stroke)

    def apply_edit(self, image: OpenImage, layer: Any, edit: ImageEdit) -> None:
        """Apply `edit` to `image`, whose annotation layer is `layer`, as one undo step."""
        if edit.annotations:
            self._is_writing = True
            try:
                image.write_labels(layer, edit.annotations.points, edit.annotations.new_values)
            finally:
                self._is_writing = False
        if edit.annotations or edit.rejections or edit.review_edits:
            self._update_entry(image, edit, undo=False)
            self._record_step(layer, _Step(edit, changes_layer=bool(edit.annotations)))

    def undo_step(self, layer: Any) -> None:
        self._move_step(layer, undo=True)

    def redo_step(self, layer: Any) -> None:
        self._move_step(layer, undo=False)

    def _move_step(self, layer: Any, undo: bool) -> None:
        state, image = self._state, self._state.images.find_by_layer(layer)
        source, destination = self._get_stacks(layer)[:: 1 if undo else -1]
        if not source or image is None:  # napari may have steps from before the layer was chosen
            self._move_layer_step(layer, undo)
            return
        step = source[-1]
        if state.is_locked and (step.changes_layer or step.edit.rejections):
            raise ValueError(
                "That step changes what the model learns from. Unlock the model first."
            )
        destination.append(source.pop())
        if step.changes_layer:
            self._move_layer_step(layer, undo)
        self._update_entry(image, step.edit, undo)

    def _move_layer_step(self, layer: Any, undo: bool) -> None:
        (layer.undo if undo else layer.redo)()
        self._state.annotations.recount_layer(layer)

    def _get_stacks(self, layer: Any) -> tuple[deque[_Step], deque[_Step]]:
        return self._stacks.setdefault(layer, (deque(maxlen=MAX_UNDO_STEPS), deque()))

    def _record_step(self, layer: Any, step: _Step) -> None:
        undo_stack, redo_stack = self._get_stacks(layer)
        undo_stack.append(step)
        redo_stack.clear()

    def _on_stroke(self, layer: Any) -> None:
        if not self._is_writing:
            self._record_step(layer, _Step(ImageEdit(), changes_layer=True))

    def _update_entry(self, image: OpenImage, edit: ImageEdit, undo: bool) -> None:
        state, entry, shape = self._state, image.entry, image.source.shape
        if edit.review_edits:
            entry.review_edits = edit.review_edits.apply_to_copy(entry.review_edits, shape, undo)
            state.mark_modified()
            state.review_edited.emit()
        if edit.rejections:
            arrays = dict(enumerate(entry.rejections))
            for index, pixel_edit in edit.rejections.items():
                arrays[index] = pixel_edit.apply_to_copy(arrays.get(index), shape, undo)
            # Other steps refer to arrays by index, so only trailing empty ones are dropped.
            used = {index: labels for index, labels in arrays.items() if labels is not None}
            entry.rejections = tuple(
                used[index] if index in used else create_sparse_zeros(shape, np.uint32)
                for index in range(max(used, default=-1) + 1)
            )
            entry.reviewed = False
            state.rejections_edited.emit()
            state.mark_edited()
