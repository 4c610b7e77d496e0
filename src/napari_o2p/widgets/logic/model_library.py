"""Models from elsewhere: model files, and the project's named models."""

from pathlib import Path

import napari_o2p as o2p
from napari_o2p.jobs.model import Model
from napari_o2p.jobs.postprocessing.chain import ChainModel
from napari_o2p.widgets.logic.model_controller import ModelController
from napari_o2p.widgets.logic.state import SessionState
from napari_o2p.widgets.logic.tasks import Task
from napari_o2p.workflows.batch.settings import get_model_suffix


class ModelLibrary:
    """A loaded or selected model brings its job, classes and filters, and turns Live off."""

    def __init__(self, state: SessionState, models: ModelController) -> None:
        self._state, self._models = state, models
        self._selection: tuple[str, Model] | None = None

    @property
    def selected_name(self) -> str | None:
        """The name of the current model, or None if it has changed since it was named."""
        name, model = self._selection or (None, None)
        is_current = model is self._state.model and name in self._state.project.named_models
        return name if is_current else None

    def load_model(self, path: str | Path) -> None:
        state = self._state

        def use_loaded_model(model: Model) -> None:
            self._use_model(model, f"o2p.load_model({str(Path(path).resolve())!r})")
            state.runner.set_message(f"Loaded {Path(path).name}.")

        state.runner.submit_task(Task("Loading", lambda: o2p.load_model(path), use_loaded_model))

    def select_named_model(self, name: str) -> None:
        self._use_model(self._state.project.named_models[name], None)
        self._selection = name, self._state.model
        self._models.update_result()
        self._state.changed.emit()

    def store_named_model(self, name: str) -> None:
        """Keep the current model, with its settings, under `name`."""
        state, name = self._state, name.strip()
        if not name:
            raise ValueError("The name of the model is empty.")
        suffix = get_model_suffix(name).casefold()
        for other in state.project.named_models.keys() - {name}:
            if get_model_suffix(other).casefold() == suffix:
                raise ValueError(f"{name!r} would give the same file names as the model {other!r}.")
        state.project.named_models[name] = state.require_model()
        self._selection = name, state.model
        self._report_change()

    def remove_named_model(self, name: str) -> None:
        project = self._state.project
        del project.named_models[name]
        project.relations = {
            child: parent
            for child, parent in project.relations.items()
            if name not in (child, parent)
        }
        self._report_change()

    def _use_model(self, model: Model, script: str | None) -> None:
        state = self._state
        state.require_unlocked((model.finder if isinstance(model, ChainModel) else model).job)
        state.runner.cancel_tasks("Training")
        state.set_job(state.project.use_model(model))
        state.model_scripts[state.project.job] = script
        state.clear_review_marks()
        self._models.reset_state()
        state.mark_modified(by_user=False)

    def _report_change(self) -> None:
        self._state.mark_modified()
        self._state.changed.emit()
