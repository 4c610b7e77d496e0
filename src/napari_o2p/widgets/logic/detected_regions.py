"""Using the objects job's result as the regions that the regions job classifies."""

from typing import Any

import numpy as np

from napari_o2p.widgets.logic.open_image import OpenImage
from napari_o2p.widgets.logic.predictions import Prediction, make_prediction_target
from napari_o2p.widgets.logic.state import SessionState
from napari_o2p.widgets.logic.tasks import Task
from napari_o2p.workflows.project.image import compute_checksum

DETECTION_JOB = "objects"
CHECKSUM_KEY = "o2p detected regions"  # in the metadata of a layer that was made here


class DetectedRegionsController:
    """An image without regions gets its detected objects, with all corrections and review edits.

    Such a layer is refreshed on returning to the job, unless the user has edited it.
    """

    def __init__(self, state: SessionState) -> None:
        self._state = state
        state.image_changed.connect(self._on_image_changed)

    @property
    def is_available(self) -> bool:
        project = self._state.project
        return bool(project.required_labels) and DETECTION_JOB in project.models

    def use_detected_objects(self, quiet: bool = False) -> None:
        """Detect the objects of the current image, and make them its regions."""
        state, image, job = self._state, self._state.image, self._state.project.job
        fitted_model = state.project.models[DETECTION_JOB]
        model = state.project.settings[DETECTION_JOB].apply_to_model(fitted_model)
        target = make_prediction_target(
            state.images, DETECTION_JOB, None, model.inputs.channel_names, state.colormap
        )

        def detect_objects() -> np.ndarray:
            prediction = Prediction(target, fitted_model, model, target.apply_model(model))
            return np.array(prediction.result.instances)

        def use_regions(instances: np.ndarray) -> None:
            if image is state.images.current_image and job == state.project.job:
                self._set_regions(image, job, instances)

        state.runner.submit_task(Task("Detecting objects", detect_objects, use_regions, quiet))

    def _set_regions(self, image: OpenImage, job: str, instances: np.ndarray) -> None:
        state = self._state
        layer: Any = image.region_layers.get(job)
        if _is_unedited(layer):
            layer.data = image.source.insert_channel_axis(instances)
        else:
            layer = state.images.add_region_layer(image, job, instances)
            if state.annotations.get_pixel_counts(image.entry):
                state.mark_edited()
            state.mark_modified(by_user=False)
        layer.metadata[CHECKSUM_KEY] = compute_checksum(layer.data)
        state.runner.set_message(f"The regions are the detected objects of {image.name}.")
        state.regions_detected.emit()

    def _on_image_changed(self) -> None:
        state, image = self._state, self._state.images.current_image
        if image is not None and self.is_available:
            layer = image.region_layers.get(state.project.job)
            if layer is None or _is_unedited(layer):
                state.with_error_handling(lambda: self.use_detected_objects(True), quiet=True)()


def _is_unedited(layer: Any) -> bool:
    checksum = None if layer is None else layer.metadata.get(CHECKSUM_KEY)
    return checksum is not None and checksum == compute_checksum(layer.data)
