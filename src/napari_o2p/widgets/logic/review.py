"""Reviewing results with the model locked: the lock, the review marks and the object counts."""

from typing import Any

import numpy as np

import napari_o2p as o2p
from napari_o2p.widgets.logic.model_controller import ModelController
from napari_o2p.widgets.logic.state import SessionState
from napari_o2p.widgets.logic.tasks import USER_ERRORS, Task
from napari_o2p.workflows.project.image import ProjectImage, clear_void


class ReviewController:
    """While the model is locked, the tools edit only the current image's result.

    The objects of the other images are then counted on the runner `counter`, one image at a time.
    """

    def __init__(self, state: SessionState, models: ModelController) -> None:
        self._state, self._models = state, models
        self.counter = state.create_side_runner()
        state.image_changed.connect(self._count_next_image)
        state.job_closing.connect(self._stop_counting)

    def set_locked(self, locked: bool) -> None:
        state = self._state
        if locked == state.project.locked:
            return
        if locked:
            state.require_model()
            state.runner.cancel_tasks("Training")
        state.project.locked = locked
        # napari's brush does not work on a hidden layer.
        if state.annotation_layer is not None:
            state.annotation_layer.visible = not locked
        self._stop_counting()
        self._models.update_result(always=locked and state.project.job in state.project.outdated)
        self._count_next_image()
        if not locked and any(entry.reviewed for entry in state.project.images):
            state.runner.set_message("A change of the model clears the review marks. Edits stay.")
        state.mark_modified()
        state.changed.emit()

    def set_reviewed(self, reviewed: bool) -> None:
        """Mark the current image as reviewed, which locks the model, or remove its mark."""
        state, entry = self._state, self._state.image.entry
        if reviewed:
            state.require_prediction()
            self.set_locked(True)
        entry.reviewed = reviewed
        state.mark_modified()
        state.changed.emit()

    def _stop_counting(self) -> None:
        self.counter.cancel_tasks("Counting")

    def _count_next_image(self) -> None:
        state, counts, model = self._state, self._state.object_counts, self._state.model
        entries = (x for x in state.project.images if x not in state.images.open_images)
        entry = next((entry for entry in entries if entry not in counts), None)
        if entry is None or not state.is_locked or model is None:
            return
        corrections = entry.paint.get(state.project.job)
        void = state.settings.void

        def store_count(count: float) -> None:
            counts.setdefault(entry, count)
            state.changed.emit()
            self._count_next_image()

        self.counter.submit_task(
            Task("Counting", lambda: _count_objects(entry, model, corrections, void), store_count)
        )


def _count_objects(entry: ProjectImage, model: Any, corrections: Any, void: int | None) -> float:
    """Return NaN for an image that is lazy, or that cannot be read or segmented."""
    try:
        if (image := entry.read()).is_lazy:
            return np.nan
        result = o2p.segment(
            image,
            model,
            corrections=None if corrections is None else clear_void(corrections, void),
            rejections=list(entry.rejections),
            review_edits=entry.review_edits,
        )
    except USER_ERRORS:  # opening the image reports the cause
        return np.nan
    return len(result.objects.ids)
