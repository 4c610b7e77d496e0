"""Training, loading and applying each job's model."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import napari_o2p as o2p
from napari_o2p.features.backbone import KNOWN_BACKBONES
from napari_o2p.images.tiles import Slices, get_slices_shape, make_full_slices
from napari_o2p.jobs.model import Model, check_model_type
from napari_o2p.jobs.regions.model import RegionModel
from napari_o2p.kernels import parallel
from napari_o2p.learning.metrics import Quality
from napari_o2p.widgets.logic.predictions import (
    Prediction,
    PredictionTarget,
    make_prediction_target,
)
from napari_o2p.widgets.logic.results import ResultController
from napari_o2p.widgets.logic.schemes import count_objects
from napari_o2p.widgets.logic.scripts import generate_training_code
from napari_o2p.widgets.logic.state import SessionState
from napari_o2p.widgets.logic.tasks import Task
from napari_o2p.workflows.project.project import TrainerCache

PREVIEW_SIDE = 256  # pixels
VIEW_DELAY_SECONDS = 0.2  # after the view has stopped moving
# The settings that decide which objects a result has, and their classes.
RESULT_SETTINGS = {"threshold", "filters", "sorter"}
MIN_LIVE_OBJECTS = 5  # a model that is trained on fewer is worse than the generalist
MAX_CACHED_PIXELS = 2048**2
Update = Callable[[], object]


class ModelController:
    """A model is replaced only by Train, by Load, or by an edit while `live` is set.

    Its tasks yield functions, each of which shows one more step on the main thread.
    """

    def __init__(self, state: SessionState, results: ResultController) -> None:
        self._state, self._results = state, results
        self._cache = TrainerCache()
        self._edit_count = 0
        self._live_preference: bool | None = None
        self.quality: Quality | None = None
        self.live = self.probabilities = self.uncertainty = False
        state.edited.connect(self._on_edited)
        state.rejections_edited.connect(self._show_corrections)
        state.regions_detected.connect(self._show_corrections)
        state.review_edited.connect(self._on_review_edited)
        state.image_changed.connect(self._on_image_changed)
        state.job_opened.connect(self.reset_state)
        viewer = state.viewer
        camera = viewer.scene.camera.events
        for emitter in (viewer.dims.events.current_step, camera.center, camera.zoom):
            emitter.connect(self._on_view_changed)

    def reset_state(self) -> None:
        """Adopt the model of another job or project."""
        project = self._state.project
        is_live = (
            self._state.job_view.live if self._live_preference is None else self._live_preference
        )
        self.live = is_live and project.job not in project.loaded
        self._cache = TrainerCache()
        self._set_model(project.model)

    def _set_model(self, model: Model | None) -> None:
        self._state.model, self._state.familiarity = model, {}
        self._state.object_counts = {}
        self.quality = self._state.fitted_model.quality if self._state.fitted_model else None
        self._state.changed.emit()

    def set_live(self, live: bool) -> None:
        self.live = self._live_preference = live
        if self._should_train_live():
            self._start_live_training()

    def _should_train_live(self) -> bool:
        state = self._state
        is_ready = state.annotations.has_annotations and state.images.current_image is not None
        if state.shows_generalist and state.job_view.has_tools:
            is_ready &= self.count_missing_objects() == 0
        return self.live and is_ready and not state.is_locked

    def count_missing_objects(self) -> int:
        """Return how many more annotated objects Live needs to replace the generalist."""
        state = self._state
        counts = map(state.annotations.get_pixel_counts, state.project.images)
        count = sum(count_objects(pixel_counts, state.settings) for pixel_counts in counts)
        return max(MIN_LIVE_OBJECTS - count, 0)

    def set_object_size(self, object_size: float | None) -> None:
        """Use the generalist for objects of this diameter in pixels; None estimates it."""
        self._state.require_unlocked()
        self._state.clear_review_marks()
        self._use_generalist(object_size)
        self._state.mark_modified()
        self.update_result()

    def revert_to_generalist(self) -> None:
        """Replace the trained model by the generalist, and turn Live off so that it stays."""
        self._state.require_unlocked()
        self._state.runner.cancel_tasks("Training")
        self.live = False
        self._state.settings.threshold = None
        self._state.project.loaded.add(self._state.project.job)
        self.set_object_size(None)

    def _use_generalist(self, object_size: float | None = None) -> None:
        state, project = self._state, self._state.project
        project.models[project.job] = o2p.load_generalist(object_size=object_size)
        state.model_scripts[project.job] = f"o2p.load_generalist({object_size=})"
        self._set_model(project.model)

    def _start_live_training(self) -> None:
        self._state.with_error_handling(partial(self.start_training, quiet=True), quiet=True)()

    def _on_edited(self) -> None:
        self._edit_count += 1
        if self._should_train_live():
            self._start_live_training()
        elif self._state.job_view.has_tools:
            self._show_corrections()

    def _show_corrections(self) -> None:
        """Apply the current model again, so that corrections show without waiting for training."""
        self.update_result(always=True)

    def _on_image_changed(self) -> None:
        state = self._state
        if state.runner.error is not None:  # a new task would erase the message
            return
        if state.job_view.has_tools and not state.runner.has_task("Training", "Loading"):
            if state.fitted_model is None and state.images.current_image is not None:
                self._use_generalist()
            self.update_result()

    def _make_target(self, all_frames: bool, channel_names: Any) -> PredictionTarget:
        state = self._state
        slices = None if all_frames else state.image.source.get_view_slices(state.viewer)
        return make_prediction_target(
            state.images, state.project.job, slices, channel_names, state.colormap
        )

    def start_training(self, quiet: bool = False) -> None:
        """Train on all annotated images, and show the result on the current frame."""
        self._state.require_unlocked()
        state, cache, edit_count = self._state, self._cache, self._edit_count
        project, job = state.project, state.project.job
        snapshot = state.images.take_snapshot(job)
        if not any(job in entry.paint for entry in snapshot.project.images):
            raise ValueError("There are no annotations yet. Annotate a few examples first.")
        current_entry = snapshot.copies[state.image.entry]
        channel_names = snapshot.read_specs[current_entry].layout["channel_names"]
        target = self._make_target(False, channel_names)
        settings = snapshot.project.settings[job]
        preview, uncertainty = self._get_preview_slices(target), self.uncertainty

        def store_model(fitted_model: Model, model: Model, code: str | None) -> None:
            project.models[job], self._state.model_scripts[job] = fitted_model, code
            project.loaded.discard(job)
            if edit_count == self._edit_count:
                project.outdated.discard(job)
            state.mark_modified(by_user=False)
            if project is state.project and job == project.job:
                state.clear_review_marks()
                self._set_model(model if settings == state.settings else project.model)

        def run_training() -> Iterator[Update]:
            codes = snapshot.read_annotations()
            call = snapshot.project.make_training_call()
            backbone = KNOWN_BACKBONES.get(str(settings.pretrained))
            if backbone and (size := backbone.download_bytes):
                yield partial(
                    state.runner.set_message, f"Downloading DINOv2 ({size / 1e6:.0f} MB)…"
                )
                o2p.load_backbone(settings.pretrained)
                yield partial(state.runner.set_message, "")
            with parallel.progress_range(0, 0.7):
                fitted_model = call.train_model(cache)
            model = settings.apply_to_model(fitted_model)
            image_index = call.images.index(current_entry) if current_entry in call.images else None
            if preview is not None:
                image = (
                    target.read_spec.image.read()
                    if image_index is None
                    else cache.trainer.images[image_index]
                )
                classes = target.compute_preview(fitted_model, image, preview)
                yield partial(self._results.show_preview, target, preview, classes)
            yield partial(
                store_model, fitted_model, model, generate_training_code(call, snapshot, codes)
            )
            with parallel.progress_range(0.7, 1):
                # The features of a large image would only evict the annotations' from the trainer.
                fits = preview is None or prod(target.image.source.shape) <= MAX_CACHED_PIXELS
                result = target.apply_model(model, cache.trainer, image_index if fits else None)
            prediction = Prediction(
                target, fitted_model, model, result, uncertainty=uncertainty
            ).precompute_display()
            yield partial(self._show_prediction, prediction)
            yield partial(self._follow_image_change, target)

        if not quiet:  # a stroke that has not been counted yet is part of this training
            state.annotations.schedule_count(state.image.entry, emit_edited=False)
        self._results.stop_measuring()
        state.runner.cancel_tasks("Drawing")
        self._submit_task("Training", run_training, quiet)

    def _follow_image_change(self, target: PredictionTarget) -> None:
        """Apply a new model to the image that the user has selected while it was trained."""
        if target.image is not self._state.images.current_image:
            self.update_result()

    def _show_prediction(self, prediction: Prediction) -> None:
        if prediction.target.job_view.job == self._state.project.job:
            self._results.show_prediction(prediction)
            self._store_object_count(prediction)
            self._reapply_settings()  # they may have changed meanwhile

    def _store_object_count(self, prediction: Prediction) -> None:
        state, target = self._state, prediction.target
        is_complete = prediction.model is state.model and target.slices is None
        if is_complete and prediction.result.instances is not None:
            state.object_counts[target.image.entry] = len(prediction.result.objects.ids)
            state.changed.emit()

    def _get_preview_slices(self, target: PredictionTarget) -> Slices | None:
        """Return the region round the last stroke, or None if it is not much smaller."""
        source, state = target.image.source, self._state
        stroke = state.annotations.last_stroke
        fits = stroke is not None and len(stroke) == state.viewer.dims.ndim
        stroke_pixel = source.world_to_pixel(state.viewer, stroke).tolist() if fits else None
        side_length = PREVIEW_SIDE if source.spatial_ndim == 2 else PREVIEW_SIDE // 4
        slices = source.get_visible_slices(state.viewer, side_length, stroke_pixel)
        is_small = 4 * prod(get_slices_shape(slices)) < prod(
            get_slices_shape(target.slices or make_full_slices(source.shape))
        )
        return (
            slices
            if is_small and state.job_view.supports_preview and not state.settings.sorter
            else None
        )

    def start_segmentation(
        self, all_frames: bool = False, quiet: bool = False, delay: float = 0
    ) -> None:
        """Apply the model to the current image."""
        model, fitted_model = self._state.require_model(), self._state.fitted_model
        target = self._make_target(all_frames, model.inputs.channel_names)
        show_extras = self.probabilities, self.uncertainty

        def run_segmentation() -> Update:
            prediction = Prediction(
                target, fitted_model, model, target.apply_model(model), *show_extras
            )
            return partial(self._show_prediction, prediction.precompute_display())

        self._submit_task("Segmenting", run_segmentation, quiet, delay)

    def update_result(self, always: bool = False, delay: float = 0) -> None:
        """Show the model's result on what is in view, unless it is there."""
        image, state = self._state.images.current_image, self._state
        if (
            image is not None
            and self._state.model is not None
            and (always or not self._results.is_current)
        ):
            state.with_error_handling(
                partial(self.start_segmentation, False, True, delay), quiet=True
            )()

    def _on_view_changed(self, _: object) -> None:
        image = self._state.images.current_image
        if (
            image is not None
            and image.prediction is not None
            and (self.live or image.loaded or self._state.job_view.has_tools)
        ):
            self.update_result(delay=VIEW_DELAY_SECONDS)

    def update_settings(self, **settings: Any) -> None:
        """Change what needs no training: names, threshold, filters, gate or classifier."""
        state = self._state
        if RESULT_SETTINGS & settings.keys():
            state.require_unlocked()
            state.clear_review_marks()
            state.object_counts = {}
        vars(state.settings).update(settings)
        state.model = state.project.model
        state.mark_modified()
        if not state.runner.has_task("Training", "Segmenting"):
            self._reapply_settings()
        state.changed.emit()

    def set_object_classifier(self, classifier: Model) -> None:
        """Have a regions model give each object its class."""
        self.update_settings(sorter=check_model_type(classifier, RegionModel))

    def _reapply_settings(self) -> None:
        """Bring the result up to date with the settings and review edits, without training."""
        state, prediction, model = self._state, self._state.prediction, self._state.model
        if prediction is None or prediction.fitted_model is not state.fitted_model:
            return
        edits = prediction.target.image.entry.review_edits if state.job_view.has_tools else None
        if prediction.model is model:
            if prediction.target.review_edits is not edits:
                self._redraw_prediction(lambda: prediction.with_review_edits(edits))
        elif state.settings.sorter or prediction.model.job != model.job:
            self.update_result(always=True)
        else:
            self._redraw_prediction(lambda: prediction.with_review_edits(edits).with_model(model))

    def _on_review_edited(self) -> None:
        if not self._state.runner.has_task("Training", "Segmenting"):  # these reapply at their end
            self._reapply_settings()

    def _redraw_prediction(self, make_prediction: Callable[[], Prediction]) -> None:
        self._submit_task(
            "Drawing",
            lambda: partial(self._show_prediction, make_prediction().precompute_display()),
        )

    def set_uncertainty(self, is_shown: bool) -> None:
        self.uncertainty, prediction = is_shown, self._state.prediction
        if prediction is not None and is_shown:
            self._redraw_prediction(lambda: replace(prediction, uncertainty=True))
        elif prediction is not None:
            prediction.target.image.results.remove_layer("uncertainty")

    def start_assessment(self) -> None:
        """Estimate the quality of a model whose training does not."""
        state, cache = self._state, self._cache
        snapshot = state.images.take_snapshot(state.project.job)

        def show_quality(quality: Quality) -> None:
            self.quality = quality
            state.changed.emit()

        def run_assessment() -> Update:
            snapshot.read_annotations()
            call = snapshot.project.make_training_call()
            options = {k: v for k, v in call.options.items() if k != "class_names"}
            return partial(
                show_quality, call.get_trainer(cache).assess(**call.annotations, **options)
            )

        self._submit_task("Checking", run_assessment)

    def _submit_task(
        self, title: str, function: Callable[[], Any], quiet: bool = False, delay: float = 0
    ) -> None:
        self._state.runner.submit_task(Task(title, function, lambda update: update(), quiet, delay))
