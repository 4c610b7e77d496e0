"""The state that the controllers of one viewer share, and the events that report its changes."""

from collections.abc import Callable, Iterable
from typing import Any

from napari import layers
from psygnal import Signal

from napari_o2p.jobs.model import Model
from napari_o2p.measurement.properties import Table
from napari_o2p.widgets.logic.annotations import AnnotationWatcher
from napari_o2p.widgets.logic.image_list import ImageList
from napari_o2p.widgets.logic.job_views import JobView, get_job_view
from napari_o2p.widgets.logic.open_image import OpenImage
from napari_o2p.widgets.logic.predictions import Prediction
from napari_o2p.widgets.logic.result_layers import make_class_colormap
from napari_o2p.widgets.logic.tasks import NEXT_POLL, USER_ERRORS, TaskRunner
from napari_o2p.workflows.project.image import ProjectImage
from napari_o2p.workflows.project.project import JobSettings, Project


class SessionState:
    """The project, the current image and model, and the task runners.

    It knows no controller. Controllers read and change it, and subscribe to its signals.

    Attributes
    ----------
    runner : TaskRunner
        Runs the long tasks and holds the status line. Short tasks have runners of their own, so
        that a click does not wait for a training.
    model : Model or None
        The current job's model with the user's settings, as it is shown, saved and exported.
    model_scripts : dict
        For each job, the Python expression that gives its model, or None.
    familiarity : dict
        The familiarity of each image that the current model has rated.
    object_counts : dict
        The object count of each image whose whole result is known, under the current model.
    """

    changed = Signal()  # anything that a control may display
    idle = Signal()  # no runner has a task left
    modified = Signal(bool)  # the project differs from its file; the argument is `by_user`
    edited = Signal()  # something that training depends on has changed
    job_closing = Signal()  # the job or the project is about to be replaced
    job_opened = Signal()
    project_opened = Signal()
    image_changed = Signal()  # soon after the current image or the job has changed
    rejections_edited = Signal()
    review_edited = Signal()
    regions_detected = Signal()

    def __init__(self, viewer: Any) -> None:
        self.viewer = viewer
        self.runner = TaskRunner()
        self.runners = [self.runner]
        self.images = ImageList(viewer, Project())
        self.annotations = AnnotationWatcher(self.images, self.create_side_runner())
        self.model: Any = None
        self.model_scripts: dict[str, str | None] = {}
        self.familiarity: dict[ProjectImage, float] = {}
        self.object_counts: dict[ProjectImage, float] = {}
        self._is_polling = False
        self._scheduler = self.create_side_runner()
        self._announced_image: OpenImage | None = None
        self.images.changed.connect(self._on_layers_changed)
        self.images.input_changed.connect(self._on_input_changed)
        self.images.orphaned.connect(self._on_layers_orphaned)
        self.job_opened.connect(self._announce_image)
        self.annotations.counted.connect(self.changed.emit)
        self.annotations.edited.connect(self._on_layer_edited)
        self.annotations.stroked.connect(self._on_stroke)

    def create_side_runner(self) -> TaskRunner:
        """Create a runner that works beside `runner`, and reports its errors there."""
        self.runners.append(TaskRunner(self.runner))
        return self.runners[-1]

    @property
    def busy(self) -> bool:
        return any(runner.busy for runner in self.runners)

    def poll_runners(self) -> None:
        """Deliver finished results and start waiting tasks. Call it regularly while `busy`."""
        if self._is_polling:  # adding a layer may process events, which must not re-enter
            return
        self._is_polling = True
        try:
            for runner in self.runners[::-1]:
                runner.poll_task()
        finally:
            self._is_polling = False
        if not self.busy:
            self.idle.emit()

    def with_error_handling(
        self, action: Callable[[], object], quiet: bool = False
    ) -> Callable[..., None]:
        """Wrap `action` as a callback that shows `USER_ERRORS` as a message."""

        def call_action(*_: object) -> None:
            try:
                action()
            except USER_ERRORS as error:
                self.runner.report_error(error, quiet)

        return call_action

    @property
    def project(self) -> Project:
        """The project. Open images hold their annotations in layers: see `take_snapshot`."""
        return self.images.project

    @property
    def job_view(self) -> JobView:
        return get_job_view(self.project)

    @property
    def settings(self) -> JobSettings:
        return self.project.settings[self.project.job]

    @property
    def fitted_model(self) -> Model | None:
        """The model as it was trained or loaded, without the user's settings."""
        return self.project.models.get(self.project.job)

    @property
    def shows_generalist(self) -> bool:
        """Whether the current model is the pretrained one that needs no annotations."""
        return self.fitted_model is not None and self.fitted_model.is_generalist

    def require_model(self) -> Model:
        if self.model is None:
            raise ValueError("There is no model yet. Train one in the Train widget, or load one.")
        return self.model

    @property
    def is_locked(self) -> bool:
        """Whether the current job's model is locked for reviewing."""
        return self.project.locked and self.job_view.has_tools

    def require_unlocked(self, job: str | None = None) -> None:
        """Raise ValueError if the model of `job`, by default the current one, is locked."""
        if self.project.locked and get_job_view(self.project, job).has_tools:
            raise ValueError("The model is locked for reviewing. Untick Lock model to change it.")

    def clear_review_marks(self) -> None:
        """Withdraw the review marks, since the current job's model now gives other results."""
        if self.job_view.has_tools:
            for entry in self.project.images:
                entry.reviewed = False

    @property
    def image(self) -> OpenImage:
        return self.images.require_current_image()

    @property
    def annotation_layer(self) -> Any:
        image = self.images.current_image
        return image and image.annotation_layers.get(self.project.job)

    @property
    def colormap(self) -> Any:
        """The colormap of the annotation layer, so that results match it."""
        layer = self.annotation_layer
        return layer.colormap if isinstance(layer, layers.Labels) else make_class_colormap()

    @property
    def prediction(self) -> Prediction | None:
        """The result on the current image."""
        image = self.images.current_image
        return image.prediction if image else None

    def require_prediction(self) -> Prediction:
        if self.prediction is None:
            raise ValueError("There is no result yet. Press Train or Segment first.")
        return self.prediction

    @property
    def object_table(self) -> Table:
        """The table of `measure`; empty until `prediction` has been measured."""
        return self.prediction.tables.get("table", {}) if self.prediction else {}

    @property
    def summary_table(self) -> Table:
        """The table of `summarise`; empty until `prediction` has been measured."""
        return self.prediction.tables.get("summary", {}) if self.prediction else {}

    @property
    def shows_partial_result(self) -> bool:
        """Whether results cover less than the whole image by default."""
        source = self.images.current_image and self.images.current_image.source
        return bool(source and (len(source.label_axes) > source.spatial_ndim or source.is_huge))

    def mark_modified(self, by_user: bool = True) -> None:
        """Report that the project differs from its file."""
        self.modified.emit(by_user)

    def mark_edited(self) -> None:
        """Report that something that training depends on has changed."""
        self.mark_modified()
        self.project.outdated.add(self.project.job)
        self.edited.emit()
        self.changed.emit()

    def update_training_settings(self, jobs: Iterable[str] = (), **changes: Any) -> None:
        """Change settings that training depends on, for `jobs` or else for the current job."""
        project = self.project
        for job in jobs or [project.job]:
            settings = vars(project.settings[job])
            if settings | changes != settings:
                settings.update(changes)
                project.outdated.add(job)
                if job == project.job:
                    self.mark_edited()

    def set_job(self, job: str) -> None:
        if job != self.project.job:
            self.job_closing.emit()
            self.project.job = job
            self.job_opened.emit()
            self.images.isolate_layers(include_images=False)

    def replace_project(self, project: Project) -> None:
        self.runner.cancel_tasks()
        self.job_closing.emit()
        self.images.replace_project(project)
        self.job_opened.emit()
        self.runner.set_message("")
        self.project_opened.emit()

    def _on_layers_changed(self) -> None:
        if self.images.current_image is not self._announced_image:
            self._announce_image()

    def _announce_image(self) -> None:
        # Subscribers add layers, which they must not do from within an event of the layer list.
        self._announced_image, self.runner.error = self.images.current_image, None
        self._scheduler.call_later("Announcing", self.image_changed.emit, NEXT_POLL)

    def _on_layers_orphaned(self) -> None:
        self._scheduler.call_later("Removing", self.images.remove_orphaned_layers, NEXT_POLL)

    def _on_stroke(self, _: object) -> None:
        self.mark_modified()

    def _on_layer_edited(self, entry: ProjectImage, job: str) -> None:
        if entry in self.project.images:  # another project may have been opened meanwhile
            if get_job_view(self.project, job).has_tools:
                entry.reviewed = False
            self._mark_jobs_edited([job])

    def _on_input_changed(self, jobs: list[str]) -> None:
        project = self.project

        def mark_unless_closed() -> None:
            # Closing the window removes every layer, and changes nothing in the project.
            self.images.commit_removals()
            if project is self.project and len(self.viewer.layers):
                self._mark_jobs_edited(jobs)

        self._scheduler.call_later(f"Marking {jobs}", mark_unless_closed, NEXT_POLL)

    def _mark_jobs_edited(self, jobs: list[str]) -> None:
        self.project.outdated.update(jobs)
        if self.project.job in jobs:
            self.mark_edited()
        else:
            self.mark_modified()
            self.changed.emit()
