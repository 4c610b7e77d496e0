"""Applying the project's models to a directory of images."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from psygnal import Signal

from napari_o2p.io.atomic import write_atomically
from napari_o2p.widgets.logic import saving
from napari_o2p.widgets.logic.model_controller import ModelController
from napari_o2p.widgets.logic.state import SessionState
from napari_o2p.widgets.logic.tasks import Task
from napari_o2p.workflows.batch.processing import BatchReport
from napari_o2p.workflows.batch_run import get_project_models, run_batch

TASK_TITLE = "Running on the folder"


@dataclass(frozen=True)
class BatchChoices:
    """What the user has entered for a run; "" where nothing is entered.

    Attributes
    ----------
    group_by : {"subdirectory", "pattern", "table"}
    """

    input_directory: str = ""
    output_directory: str = ""
    regions_directory: str = ""
    group_by: str = "subdirectory"
    group_pattern: str = ""
    group_table: str = ""
    spacing: str = ""


class BatchController:
    """Runs the project on a directory, and remembers the last run.

    Attributes
    ----------
    choices : BatchChoices
        Those of the last run. All but the pixel size are kept when napari is closed.
    report : BatchReport or None
    report_path : Path or None
    """

    finished = Signal()

    def __init__(self, state: SessionState, models: ModelController) -> None:
        self._state, self._models = state, models
        self.choices = _load_choices()
        self.report: BatchReport | None = None
        self.report_path: Path | None = None

    @property
    def has_model(self) -> bool:
        return bool(self._state.model or self._state.project.named_models)

    @property
    def is_running(self) -> bool:
        return self._state.runner.has_task(TASK_TITLE)

    @property
    def needs_regions(self) -> bool:
        models = [self._state.model, *self._state.project.named_models.values()]
        return any(model.required_labels for model in models if model)

    def get_model_names(self) -> list[str]:
        """Return the names of the models that a run applies; [""] for a single one."""
        return list(get_project_models(self._state.project)[0]) if self.has_model else []

    def set_parent(self, child_name: str, parent_name: str | None) -> None:
        """Relate the objects of one model to those of another, or to none."""
        relations = self._state.project.relations
        relations.pop(child_name, None)
        if parent_name:
            relations[child_name] = parent_name
        self._state.mark_modified()

    def start_batch(
        self, input_directory: Path, output_directory: Path, regions_directory: Path | None = None
    ) -> None:
        """Run on these directories, with the default grouping and the files' pixel sizes."""
        paths = (input_directory, output_directory, regions_directory or "")
        self.start_with_choices(BatchChoices(*map(str, paths)))

    def start_with_choices(self, choices: BatchChoices) -> None:
        """Start a run. The project's images keep their layouts, outlines and review edits."""
        state = self._state
        if not self.has_model:
            state.require_model()
        required_fields = {
            "the images": choices.input_directory,
            "the results": choices.output_directory,
            "the regions": choices.regions_directory or not self.needs_regions,
        }
        for description, value in required_fields.items():
            if not value:
                raise ValueError(f"Choose the folder for {description}.")
        group_pattern = choices.group_pattern if choices.group_by == "pattern" else None
        group_table = choices.group_table if choices.group_by == "table" else None
        if "" in (group_pattern, group_table):
            raise ValueError(f"Give the {choices.group_by} that assigns the groups.")
        regions = [choices.regions_directory] if self.needs_regions else []
        snapshot, probabilities = state.images.take_snapshot(), self._models.probabilities
        self.choices, self.report = choices, None
        _save_choices(choices)

        def process_images() -> BatchReport:
            snapshot.read_annotations()
            return run_batch(
                choices.input_directory,
                snapshot.project,
                choices.output_directory,
                groups=group_table,
                group_pattern=group_pattern,
                regions=regions,
                spacing=choices.spacing or None,
                probabilities=probabilities,
            )

        def show_report(report: BatchReport) -> None:
            self.report = report
            self.report_path = Path(choices.output_directory, "report.html").absolute()
            state.runner.set_message(str(report).partition("\n")[0])
            state.changed.emit()
            self.finished.emit()

        state.runner.submit_task(Task(TASK_TITLE, process_images, show_report), replace=False)


def _get_choices_path() -> Path:
    return saving.get_recovery_directory().with_name("batch.json")


def _load_choices() -> BatchChoices:
    with suppress(OSError, ValueError, TypeError, AttributeError):
        fields = json.loads(_get_choices_path().read_text())
        return BatchChoices(**{name: str(value) for name, value in fields.items()})
    return BatchChoices()


def _save_choices(choices: BatchChoices) -> None:
    """Store all but the pixel size, which would silently rescale another day's images."""
    with suppress(OSError):
        _get_choices_path().parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(_get_choices_path()) as temporary_path:
            temporary_path.write_text(json.dumps(asdict(replace(choices, spacing=""))))
