"""The current image's result: showing it, measuring it, and exporting it."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from napari_o2p.images.tiles import Slices
from napari_o2p.io.tables import write_csv
from napari_o2p.jobs.postprocessing.editing import edited
from napari_o2p.measurement.properties import Table
from napari_o2p.widgets.logic.highlighting import Highlighter
from napari_o2p.widgets.logic.predictions import Prediction, PredictionTarget
from napari_o2p.widgets.logic.result_layers import LayerData, contains_slices
from napari_o2p.widgets.logic.saving import ProjectStorage
from napari_o2p.widgets.logic.scripts import generate_result_script
from napari_o2p.widgets.logic.state import SessionState
from napari_o2p.widgets.logic.tasks import Task
from napari_o2p.workflows.export import export_objects
from napari_o2p.workflows.measurements import measure_and_summarise
from napari_o2p.workflows.project.settings import JobSettings


class ResultController:
    """Tables describe the labels as they are now, also after they have been edited by hand."""

    def __init__(
        self, state: SessionState, highlighter: Highlighter, storage: ProjectStorage
    ) -> None:
        self._state, self._highlighter, self._storage = state, highlighter, storage
        self._measurer = state.create_side_runner()
        self._was_edited = False
        state.images.results_edited.connect(self._on_result_edited)
        state.job_closing.connect(self.clear_layers)

    @property
    def is_current(self) -> bool:
        """Whether the result on show is the model's, and covers what is in view."""
        prediction, state = self._state.prediction, self._state
        if prediction is None or prediction.model is not state.model:
            return False
        window = prediction.target.slices
        return window is None or contains_slices(
            window, state.image.source.get_view_slices(state.viewer)
        )

    @property
    def warning_message(self) -> str:
        """Why the result on show should not be trusted."""
        prediction, project = self._state.prediction, self._state.project
        notes = []
        if prediction is None or self._state.runner.busy:
            return ""
        needs_training = not (self._state.is_locked or self._state.shows_generalist)
        if needs_training and project.job in project.outdated - project.loaded:
            notes.append("Out of date: the annotations or settings have changed. Press Train.")
        elif prediction.model is not self._state.model:
            notes.append("Out of date: this result is from an earlier model. Press Segment.")
        if prediction.result.unfamiliar:
            notes.append(
                f"{prediction.target.image.name} is unlike the training images (familiarity "
                f"{prediction.result.familiarity:.2f}). Check its channel, focus and stain, or "
                "annotate it and train again."
            )
        return " ".join(notes)

    def show_prediction(self, prediction: Prediction) -> None:
        state, image = self._state, prediction.target.image
        if image.loaded and image not in state.images.open_images.values():
            return  # the user has opened another file
        roles = [layer.role for layer in prediction.layer_data]
        with state.images.suspend_tracking():
            for layer in prediction.layer_data:
                image.show_layer(prediction.target.slices, layer)
            for layer in image.prediction.layer_data if image.prediction else ():
                if layer.role not in roles:
                    image.results.remove_layer(layer.role)
            image.prediction = prediction
            state.familiarity[image.entry] = prediction.result.familiarity
            self._highlighter.reset_state()
            if image is not state.images.current_image:
                state.images.isolate_layers(include_images=False)
        state.runner.set_message(prediction.status_message)
        self.start_measuring(prediction)

    def show_preview(self, target: PredictionTarget, window: Slices, layer: LayerData) -> None:
        if (image := target.image) is self._state.images.current_image:
            image.results.update_region(image.source, image.name, window, layer)

    def clear_layers(self) -> None:
        """Remove the result layers of the current job."""
        with self._state.images.suspend_tracking():
            for image in self._state.images.open_images.values():
                for layer in image.prediction.layer_data if image.prediction else ():
                    image.results.remove_layer(layer.role)
                image.prediction = None

    def toggle_visibility(self) -> None:
        """Hide the result, or show it again."""
        if (prediction := self._state.prediction) is not None:
            layers_by_role = prediction.target.image.results.layers_by_role
            visible_roles = [
                x.role for x in prediction.layer_data if (x.style | x.state).get("visible", True)
            ]
            layers = [layers_by_role[role] for role in visible_roles if role in layers_by_role]
            is_hidden = not any(layer.visible for layer in layers)
            for layer in layers:
                layer.visible = is_hidden

    def _on_result_edited(self) -> None:
        """Measure again if a result layer was edited; hiding or slicing it emits the same event."""

        def measure_if_edited() -> None:
            if (prediction := self._state.prediction) and (
                self._was_edited or _get_edited_labels(prediction) is not None
            ):
                self.start_measuring(prediction)

        self._measurer.call_later("Comparing", measure_if_edited, 0.1)

    def stop_measuring(self) -> None:
        self._measurer.cancel_tasks()

    def start_measuring(self, prediction: Prediction) -> None:
        labels, target = _get_edited_labels(prediction), prediction.target
        compute_tables = partial(_compute_tables, prediction, labels, replace(self._state.settings))
        self._was_edited = labels is not None

        def store_tables(tables: tuple[Table, Table]) -> None:
            prediction.tables.update(table=tables[0], summary=tables[1])
            self._highlighter.row = None
            layer = target.image.results.layers_by_role.get(
                target.job_view.get_table_role(prediction.result)
            )
            if layer is not None and target.image.prediction is prediction:
                layer.features = tables[0]
            self._state.changed.emit()

        self._measurer.submit_task(Task("Measuring", compute_tables, store_tables, quiet=True))

    def export_result(self, path: str | Path) -> None:
        """Write the table as CSV, or the objects for QuPath (.geojson) or Fiji (.zip)."""
        prediction, runner = self._state.require_prediction(), self._state.runner
        labels, settings = _get_edited_labels(prediction), replace(self._state.settings)

        def write_file() -> None:
            if Path(path).suffix.lower() == ".csv":
                write_csv(path, _compute_tables(prediction, labels, settings)[0])
            else:
                result = _apply_edits(prediction, labels)
                export_objects(path, result, prediction.model, corner=prediction.target.origin)

        message = f"Wrote {Path(path).name}."
        task = Task("Exporting", write_file, lambda _: runner.set_message(message))
        runner.submit_task(task, replace=False)

    def generate_script(self) -> str:
        """Return Python code that repeats the result, for napari's console."""
        state, prediction = self._state, self._state.require_prediction()
        if prediction.fitted_model is not state.fitted_model:
            raise ValueError("This result is from an earlier model. Press Segment first.")
        code = None if state.settings.sorter else state.model_scripts.get(state.project.job)
        if code is None and self._storage.path and not self._storage.has_unsaved_changes:
            code = f"o2p.Project.load({str(self._storage.path)!r}).model"
        if code is None:
            raise ValueError("The layers alone do not give this model. Save the project first.")
        if (script := generate_result_script(prediction, state.project, code)) is None:
            raise ValueError(
                "A script cannot read corrections from shapes. Convert them to labels."
            )
        return script


def _get_edited_labels(prediction: Prediction) -> np.ndarray | None:
    """Return the labels that the table refers to, if the user has changed them."""
    target = prediction.target
    return target.image.results.get_edited_labels(target.job_view.get_table_role(prediction.result))


def _compute_tables(
    prediction: Prediction, labels: np.ndarray | None, settings: JobSettings
) -> tuple[Table, Table]:
    result = _apply_edits(prediction, labels)
    return measure_and_summarise(
        result,
        prediction.model,
        settings.properties,
        ring_width=None if result.has_class_rows else settings.ring_width,
        corner=prediction.target.origin,
    )


def _apply_edits(prediction: Prediction, labels: np.ndarray | None) -> Any:
    result = prediction.result
    if labels is None:
        return result
    return edited(result, prediction.model, labels.reshape(result.image.label_shape))
