"""The table of the current result, for the controls of the Results tab."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from napari_o2p.jobs.postprocessing.gating import get_model_unit_ratio
from napari_o2p.measurement.properties import Table, get_length_unit
from napari_o2p.widgets.logic.highlighting import Highlighter
from napari_o2p.widgets.logic.model_controller import ModelController
from napari_o2p.widgets.logic.results import ResultController
from napari_o2p.widgets.logic.state import SessionState
from napari_o2p.workflows.project.settings import JobSettings


@dataclass
class ResultTableController:
    """A `TableController` whose settings are stored in the project, and its gate in the model."""

    state: SessionState
    model_controller: ModelController
    results: ResultController
    highlighter: Highlighter

    @property
    def settings(self) -> JobSettings:
        return self.state.settings

    @property
    def tables(self) -> tuple[Table, Table]:
        return self.state.object_table, self.state.summary_table

    @property
    def highlighted_row(self) -> int | None:
        return self.highlighter.row

    @property
    def length_unit(self) -> str:
        if prediction := self.state.prediction:
            return get_length_unit(prediction.result.image)
        image = self.state.images.current_image
        return (image.source.length_unit if image else None) or "px"

    @property
    def has_object_rows(self) -> bool:
        return not (self.state.prediction and self.state.prediction.result.has_class_rows)

    @property
    def accepts_gate(self) -> bool:
        return bool(self.state.model and self.state.model.yields_objects)

    @property
    def gate_unit_ratio(self) -> float:
        prediction = self.state.prediction
        return (
            get_model_unit_ratio(prediction.result.image, prediction.model) if prediction else 1.0
        )

    def update_settings(self, **changes: Any) -> None:
        if "gate" in changes:
            self.model_controller.update_settings(**changes)
            return
        vars(self.settings).update(changes)  # the layers stay as they are, with any edits
        self.state.mark_modified()
        if self.state.prediction:
            self.results.start_measuring(self.state.prediction)

    def highlight_rows(self, rows: Sequence[int], centre_view: bool = False) -> None:
        self.highlighter.highlight_rows(rows, centre_view)
