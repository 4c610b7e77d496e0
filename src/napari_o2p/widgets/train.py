"""The Train widget: a whole job, from the first stroke to the table."""

from functools import partial
from typing import Any

from magicgui import widgets
from qtpy.QtWidgets import QTabWidget

from napari_o2p.widgets.class_list import ClassList
from napari_o2p.widgets.confusion_matrix import ConfusionMatrix
from napari_o2p.widgets.logic.classes import Brush
from napari_o2p.widgets.logic.job_views import JOB_VIEWS
from napari_o2p.widgets.logic.tools import TOOLS
from napari_o2p.widgets.panel import create_optional_number_box
from napari_o2p.widgets.project_rows import ProjectRows
from napari_o2p.widgets.result_rows import ResultRows
from napari_o2p.widgets.settings_rows import SettingsRows
from napari_o2p.workflows.precompilation import compile_in_background

MAX_OBJECT_SIZE = 1000  # pixels
REVIEW_HINT = (
    "The model is locked, so the tools edit only this image's result. When that is right, press "
    "Reviewed, next (key R)."
)
TOOLTIPS = {
    "job": "Areas gives every pixel a class. Objects detects separate things. "
    "The last classifies a segmentation that you already have.",
    "regions": "A segmentation from anywhere, with one value for each region.",
    "paint": "This image's labels, shapes or points. Every annotated image is trained on.",
    "new_paint_button": "Add an empty annotation layer that lies exactly on this image.",
    "add_class_button": "Paint with the next unused colour.",
    "delete_class_button": "Remove the selected class, and its annotations from every image.",
    "train_button": "Learn from the annotations, and show the result on this image.",
    "generalist_button": "Go back to the pretrained model, with your corrections. Live turns off.",
    "live": "Train again after every edit and undo.",
    "hide_button": "Hide the result, or show it again (H).",
    "next_spot_button": "Circle the unannotated area where the model is least certain.",
    "uncertainty": "Add a layer that is bright where the model is uncertain.",
    "check_button": "Score the annotations with models that did not see them.",
    "object_size": "The typical diameter of the objects. Auto estimates it in each image.",
    "locked": "Stop learning. The tools then edit only the result of the image in view.",
    "reviewed": "Whether you have checked this image's result. summary.csv reports it.",
    "review_button": "Lock the model, mark this image as reviewed, and open the next one (R).",
}


class TrainWidget(ProjectRows, ResultRows, SettingsRows):
    """Scripts set `job`, `image`, `paint` and the other controls, and call `train`."""

    def __init__(self, napari_viewer: Any) -> None:
        super().__init__(napari_viewer)
        session = self.session
        self.body.addWidget(self.begin_form(scrolls=False))
        self.add_project_rows()
        jobs = widgets.ComboBox(choices=[(view.title, job) for job, view in JOB_VIEWS.items()])
        self.job = self.add_row(
            "Find", self.bind_control(jobs, lambda: session.project.job, session.set_job)
        )
        self.add_list_rows()
        self.add_regions_row()
        self.tools = {name: self._create_tool_button(name) for name in TOOLS}
        self.add_row("Tool", *self.tools.values(), when=lambda: session.job_view.has_tools)

        self.tabs = QTabWidget()
        self._suspended_brush: Brush | None = None
        self.body.addWidget(self.tabs, stretch=1)
        pages = {
            "Annotate": self._add_annotation_rows,
            "Results": self.add_result_rows,
            "Quality": self._add_quality_rows,
            "Settings": self.add_settings_rows,
        }
        for title, add_rows in pages.items():
            self.tabs.addTab(self.begin_form(), title)
            add_rows()
        self.tabs.currentChanged.connect(self._on_tab_changed)
        self.set_tooltips(TOOLTIPS)
        self.add_updater(self._request_compilation)
        self.refresh_controls()

    def _request_compilation(self) -> None:
        """Compile in the background. Objects take longest, so they start before being chosen."""
        image = self.session.images.current_image
        volumes = ["volumes"] if image and image.source.spatial_ndim == 3 else []
        compile_in_background(self.session.project.job, "objects", *volumes)

    def _on_tab_changed(self) -> None:
        """Keep the tool. Suspend the brush beside the table, where a click selects a row."""
        session, brush = self.session, self._suspended_brush
        self._suspended_brush = None
        if self.table.isVisible():
            self._suspended_brush = session.classes.get_brush()
            if self._suspended_brush is not None:
                session.deactivate_tools()
        elif brush and brush.layer is session.annotation_layer and not session.tools.current_tool:
            session.with_error_handling(partial(session.classes.restore_brush, brush), quiet=True)()
        self.refresh_controls()

    def _add_annotation_rows(self) -> None:
        session, models, classes = (
            self.session,
            self.session.model_controller,
            self.session.classes,
        )

        def is_unlocked() -> bool:
            return not session.is_locked

        self.new_paint_button = self.create_button("New", self.new_paint)
        self.paint = self.add_row(
            "Annotations",
            self.create_layer_selector("paint", "None"),
            self.new_paint_button,
            when=is_unlocked,
        )
        self.paint.changed.connect(lambda: self._prompt_for_background())
        self.classes = self.add_row("", ClassList(), when=is_unlocked)
        self.classes.picked.connect(
            lambda value: session.with_error_handling(partial(self.paint_with, value))()
        )
        self.classes.renamed.connect(self.name_class)
        self.add_updater(
            lambda: self.classes.show_classes(
                classes.list_rows(), session.colormap, classes.brush_value
            )
        )
        self.add_class_button = self.create_button("Add a class", self.add_class)
        self.delete_class_button = self.create_button(
            "Delete class", self._delete_class, lambda: classes.brush_value
        )
        self.add_row(
            "",
            self.add_class_button,
            self.delete_class_button,
            when=lambda: not session.job_view.has_tools,
        )
        self.hint = self.add_row("", self.create_bound_label(self._format_hint))

        self.live = self.bind_control(
            widgets.CheckBox(text="Live"), lambda: models.live, models.set_live
        )
        self.train_button = self.create_button("Train", self.train, is_unlocked)
        self.hide_button = self.create_button(
            "Hide result", session.results.toggle_visibility, lambda: session.prediction
        )
        self.generalist_button = self.create_button(
            "Pretrained", models.revert_to_generalist, is_unlocked
        )
        self.add_updater(
            lambda: self.generalist_button.native.setVisible(
                session.job_view.has_tools and bool(session.model) and not session.shows_generalist
            )
        )
        self.add_row("", self.train_button, self.generalist_button, self.hide_button, self.live)
        self.add_updater(lambda: self.live.native.setEnabled(is_unlocked()))
        self.uncertainty = self.bind_control(
            widgets.CheckBox(text="Show uncertainty"),
            lambda: models.uncertainty,
            models.set_uncertainty,
        )
        self.next_spot_button = self.create_button("Go to uncertain area", self.go_to_doubt)
        self.add_row(
            "",
            self.next_spot_button,
            self.uncertainty,
            when=lambda: session.prediction and is_unlocked(),
        )
        self.add_threshold_row()
        self._add_object_size_row()
        self._add_review_row()

    def _add_object_size_row(self) -> None:
        session = self.session

        def get_object_size() -> int:
            model: Any = session.fitted_model
            return round(model.object_size or 0) if session.shows_generalist else 0

        self.object_size = self.bind_control(
            create_optional_number_box("Auto", MAX_OBJECT_SIZE, step=5),
            get_object_size,
            lambda size: session.model_controller.set_object_size(size or None),
        )
        self.object_size.native.setSuffix(" px")
        self.add_row(
            "Object size",
            self.object_size,
            when=lambda: session.shows_generalist and not session.is_locked,
        )

    def _add_review_row(self) -> None:
        session, review = self.session, self.session.review
        self.locked = self.bind_control(
            widgets.CheckBox(text="Lock model"), lambda: session.is_locked, review.set_locked
        )
        self.reviewed = self.bind_control(
            widgets.CheckBox(text="Reviewed"),
            lambda: bool(session.images.selected and session.images.selected.reviewed),
            review.set_reviewed,
        )
        self.review_button = self.create_button(
            "Reviewed, next", session.finish_review, lambda: session.prediction
        )
        self.add_row(
            "",
            self.locked,
            self.reviewed,
            self.review_button,
            when=lambda: session.job_view.has_tools and session.model,
        )

    def _create_tool_button(self, name: str) -> Any:
        tools, (key, description) = self.session.tools, TOOLS[name]
        button = self.create_button(
            name, lambda: tools.select_tool(None if tools.current_tool == name else name)
        )
        button.tooltip = f"{description} Key: {key}. Hold Space to pan."
        button.native.setCheckable(True)
        self.add_updater(lambda: button.native.setChecked(tools.current_tool == name))
        button.clicked.connect(lambda: self.refresh_controls())
        return button

    def _add_quality_rows(self) -> None:
        session, models = self.session, self.session.model_controller
        self.check_button = self.create_button("Check quality", self.check_quality)
        self.add_row("", self.check_button, when=self.make_control_predicate("check_button"))
        placeholder = (
            "Once a model is trained, this says how it does on annotations that it did not see."
        )
        quality_label = self.create_bound_label(
            lambda: (
                session.job_view.format_quality(models.quality) if models.quality else placeholder
            )
        )
        self.quality_note = self.add_row("", quality_label)
        self.confusion = self.add_row(
            "",
            ConfusionMatrix(),
            when=lambda: models.quality and session.job_view.shows_confusion(session.model),
        )
        self.add_updater(
            lambda: self.confusion.show_quality(
                models.quality, session.model.names if session.model else {}
            )
        )

    def _format_hint(self) -> str:
        session = self.session
        if session.images.current_image is None:
            return "Open an image in napari, or add files or a folder above."
        if session.is_locked:
            return REVIEW_HINT
        if session.shows_generalist:
            count = session.model_controller.count_missing_objects()
            if count and session.model_controller.live:
                return (
                    f"{session.job_view.hint} Learning starts once you add or accept {count} more."
                )
        if session.model is None or session.shows_generalist:
            hint = session.job_view.hint
        else:
            hint = session.job_view.next_hint
        counts = map(session.annotations.get_pixel_counts, session.project.images)
        if (annotated_count := sum(map(bool, counts))) > 1:
            hint += f" Training on {annotated_count} images."
        return hint

    def _prompt_for_background(self) -> None:
        session = self.session
        if (
            self.make_control_predicate("colouring")()
            and session.annotation_layer
            and session.settings.background is None
        ):
            self.tabs.setCurrentIndex(self.tabs.count() - 1)
            self.runner.set_message("Say what the colours and the label 0 of this layer mean.")

    def _delete_class(self) -> None:
        session, value = self.session, self.session.classes.brush_value
        other_entries = [x for x in session.project.images if x is not session.images.selected]
        is_used_elsewhere = any(
            session.annotations.get_pixel_counts(entry)[value] for entry in other_entries
        )
        if not is_used_elsewhere or self.ask_confirmation(
            "This class is annotated on other images too. Delete it?"
        ):
            self.delete_class(value)

    def new_paint(self) -> Any:
        """Add an annotation layer for the current image, and return it."""
        return self.session.input_layers.create_annotation_layer()

    def paint_with(self, value: int) -> None:
        self.session.classes.select_brush_value(value)

    def add_class(self) -> None:
        """Select the brush with the next unused value: a new class or a new object."""
        self.session.classes.add_class()

    def name_class(self, value: int, name: str) -> None:
        self.session.classes.rename_class(value, name)

    def delete_class(self, value: int) -> None:
        self.session.classes.delete_class(value)

    def train(self) -> None:
        """Train on all annotated images, and show the result on the current frame."""
        self.session.model_controller.start_training()

    def check_quality(self) -> None:
        """Estimate the quality of an areas model. The other jobs do so as they train."""
        self.session.model_controller.start_assessment()

    def go_to_doubt(self) -> None:
        """Circle the next uncertain area."""
        self.session.highlighter.go_to_uncertain_point()
