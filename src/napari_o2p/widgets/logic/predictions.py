"""Where a model is applied, and its result with the layers that show it."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from napari_o2p.images.image import Image
from napari_o2p.images.tiles import (
    Slices,
    expand_slices,
    get_slices_shape,
    make_full_slices,
    make_relative_slices,
)
from napari_o2p.jobs.job import JOBS
from napari_o2p.jobs.model import Model
from napari_o2p.jobs.objects.review import apply_review_edits
from napari_o2p.jobs.postprocessing.particles import apply_filters
from napari_o2p.jobs.preview import describe_normalization, freeze_normalization
from napari_o2p.widgets.logic.image_list import ImageList
from napari_o2p.widgets.logic.job_views import JobView, get_job_view, make_uncertainty_layer
from napari_o2p.widgets.logic.open_image import OpenImage
from napari_o2p.widgets.logic.read_specs import ImageReadSpec, LabelsReadSpec, crop_image
from napari_o2p.widgets.logic.result_layers import LayerData

MAX_SHOWN_PIXELS = 1 << 28
PREVIEW_MARGIN = 32


@dataclass(frozen=True)
class PredictionTarget:
    """Where to apply a model, and the user's label images there.

    `labels` and `rejections` are arguments of `Model.apply_to_image`. `review_edits` covers the
    whole image, or is None.
    """

    image: OpenImage
    job_view: JobView
    read_spec: ImageReadSpec
    labels: dict[str, LabelsReadSpec]
    colormap: Any
    rejections: tuple[LabelsReadSpec, ...] = ()
    review_edits: Any = None

    def __post_init__(self) -> None:
        if self.slices is None and prod(self.image.source.shape) > MAX_SHOWN_PIXELS:
            raise ValueError(
                f"{self.image.name} is too large to hold a result for all of it in the window. "
                "Segment what is visible, or use 'Run on a folder', which works in tiles."
            )

    @property
    def slices(self) -> Slices | None:
        return self.read_spec.slices

    @property
    def origin(self) -> list[int]:
        return [part.start for part in self.slices or make_full_slices(self.image.source.shape)]

    def apply_model(self, model: Model, trainer: Any = None, image_index: int | None = None) -> Any:
        """Apply `model` and its filters, reusing the `trainer`'s work on its `image_index`."""
        options = {name: read_spec.read_labels() for name, read_spec in self.labels.items()}
        if self.rejections:
            options["rejections"] = [spec.read_labels(copy=False) for spec in self.rejections]
        if image_index is None or self.slices is not None or trainer.images[image_index].is_lazy:
            image = self.read_spec.read_image()
        else:
            image = trainer.images[image_index]
            options |= {name: getattr(trainer, name)[image_index] for name in model.required_labels}
            options["reuse"] = trainer
        return apply_filters(model.apply_to_image(image, **options), model)

    def compute_preview(self, model: Model, image: Image, slices: Slices) -> LayerData:
        """Compute the classes in the small region `slices` of the whole `image`."""
        spatial_ndim = len(image.spatial_axes)
        margins = [0] * (len(slices) - spatial_ndim) + [PREVIEW_MARGIN] * spatial_ndim
        padded_slices = expand_slices(slices, margins, image.label_shape)
        result = freeze_normalization(model, image, padded_slices).apply_to_image(
            crop_image(image, padded_slices)
        )
        classes = self.job_view.make_layers(result, model, self.colormap)[0]
        return replace(classes, data=classes.data[make_relative_slices(slices, padded_slices)])


@dataclass(frozen=True)
class Prediction:
    """A result, and the layers that show it. It is built on a worker thread.

    `model` is `fitted_model` with the user's threshold, filters and names. `model_result` is what
    it gives, and `result` is that with the review edits.
    """

    target: PredictionTarget
    fitted_model: Model | None
    model: Model
    model_result: Any
    probabilities: bool = False
    uncertainty: bool = False
    tables: dict[str, Any] = field(default_factory=dict, init=False)  # once it is measured

    @cached_property
    def result(self) -> Any:
        if self.target.review_edits is None:
            return self.model_result
        edits = LabelsReadSpec(self.target.review_edits, None, slices=self.target.slices)
        return apply_review_edits(self.model_result, self.model, edits.read_labels(copy=False))

    @cached_property
    def layer_data(self) -> list[LayerData]:
        job, arguments = self.target.job_view, (self.result, self.model, self.target.colormap)
        layers = job.make_layers(*arguments)
        if self.probabilities:
            layers += job.make_probability_layers(*arguments)
        if self.uncertainty:
            layers.append(make_uncertainty_layer(self.result))
        return list({layer.role: layer for layer in layers}.values())

    @cached_property
    def status_message(self) -> str:
        status = self.target.job_view.format_status(self.result, self.model)
        return f"{status} {describe_normalization(self.model_result.frames)}".strip()

    def precompute_display(self) -> Prediction:
        """Compute what displaying needs, which is too slow for the main thread. Return self."""
        _ = self.layer_data, self.status_message, self.result.familiarity
        return self

    def with_model(self, model: Model) -> Prediction:
        """Apply another threshold, other filters or another gate, without detecting again."""
        result, threshold = self.model_result, model.settings.get("threshold")
        result = result if threshold is None else result.with_threshold(threshold)
        return replace(self, model=model, model_result=apply_filters(result, model))

    def with_review_edits(self, review_edits: Any) -> Prediction:
        return replace(self, target=replace(self.target, review_edits=review_edits))

    def read_instances(self, slices: Slices) -> np.ndarray:
        """Return the instances in the image's region `slices`; 0 where there is no result."""
        instances = np.zeros(get_slices_shape(slices), np.uint32)
        covered = self.target.slices or make_full_slices(self.target.image.source.shape)
        pairs = zip(slices, covered, strict=True)
        overlap = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)
        if min(get_slices_shape(overlap)) > 0:
            source = self.result.instances[make_relative_slices(overlap, covered)]
            instances[make_relative_slices(overlap, slices)] = source
        return instances


def make_prediction_target(
    images: ImageList, job: str, slices: Slices | None, channel_names: Any, colormap: Any
) -> PredictionTarget:
    """Collect what applying `job`'s model to the region `slices` of the current image needs."""
    image, job_view = images.require_current_image(), get_job_view(images.project, job)
    source, entry = image.source, image.entry
    slices = None if slices == make_full_slices(source.shape) else slices
    labels = {}
    for name in JOBS[job].model.required_labels:
        if job not in image.region_layers:
            raise ValueError(f"Choose the layer of {name} for {image.name}.")
        labels[name] = source.make_labels_spec(image.region_layers[job]).with_slices(slices)
    read_spec = image.make_read_spec(channel_names or ()).with_slices(slices)
    if not job_view.has_tools:
        return PredictionTarget(image, job_view, read_spec, labels, colormap)
    if job in image.annotation_layers:
        spec = source.make_labels_spec(image.annotation_layers[job], by_object=True)
        labels["corrections"] = replace(spec, slices=slices, void=images.project.settings[job].void)
    entry_code = f"project.images[{images.project.images.index(entry)}]"
    rejections = tuple(
        LabelsReadSpec(array, f"{entry_code}.rejections[{index}]", slices=slices)
        for index, array in enumerate(entry.rejections)
    )
    return PredictionTarget(
        image, job_view, read_spec, labels, colormap, rejections, entry.review_edits
    )
