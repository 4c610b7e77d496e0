"""The public functions that train an objects model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from napari_o2p.features.pretrained import BackboneSource
from napari_o2p.images.frames import Frame
from napari_o2p.images.image import Axes, pair_with_images
from napari_o2p.images.normalization.intensity import DEFAULT_SCALING, Scaling
from napari_o2p.jobs.model import name_classes
from napari_o2p.jobs.objects.model import ObjectModel
from napari_o2p.jobs.objects.training.annotations import AnnotationSet
from napari_o2p.jobs.objects.training.checks import check_detections
from napari_o2p.jobs.objects.training.plan import Preset, make_plan
from napari_o2p.jobs.objects.training.threshold import THRESHOLDS
from napari_o2p.jobs.objects.user_candidates import UserCandidates
from napari_o2p.jobs.trainer import Trainer
from napari_o2p.kernels import parallel
from napari_o2p.kernels.parallel import Progress


class ObjectTrainer(Trainer[list[Frame]]):
    """Caches the work that does not depend on the annotations, so that new ones only refit.

    That is the statistics of the images and the normalization of each frame; the scale at which
    they are filtered depends on the annotations. Takes the image arguments of `train_objects`, and
    `memory`: the bytes of filter responses that it may cache during training.
    The images must not change while it is in use.
    """

    detects_objects = True
    default_memory = 1 << 29

    def _create_cache(self) -> None:
        self._cached_arrays: Sequence[object] = ()  # each frame caches its own normalization

    def _get_image_cache(self, image_index: int) -> list[Frame]:
        return self.frames_by_image[image_index]

    def train(
        self,
        labels: Any = None,
        *,
        background: int,
        instances: Any = None,
        void: int | None = None,
        rejections: Any = None,
        candidates: Any = None,
        propose: bool = True,
        preset: Preset = "default",
        photo: bool | None = None,
        class_names: Mapping[int, str] | None = None,
        workers: int | None = None,
        progress: Progress | None = None,
    ) -> ObjectModel:
        """Fit a model to the annotations. The arguments are those of `train_objects`."""
        if preset not in ("default", "paper"):
            raise ValueError(f"preset is {preset!r}; expected 'default' or 'paper'.")
        user_candidates = [
            UserCandidates.from_sources(image, sources, propose, rejected)
            for image, sources, rejected in zip(
                self.images,
                self._pair_with_images(candidates, "candidates"),
                self._pair_with_images(rejections, "rejections"),
                strict=True,
            )
        ]
        with parallel.execution_context(workers, progress):
            with parallel.progress_range(0, 0.05):
                annotations = AnnotationSet.from_labels(
                    self.frames_by_image, labels, instances, background, void, user_candidates
                )
                classes, names = _name_classes(annotations, class_names or {}, (background, void))
                plan = make_plan(annotations, self.inputs.pixel_aspect, preset, photo, self.memory)
            patches = [
                replace(patch, values=patch.values & annotations.classes)
                for patch in annotations.patches
            ]
            variant = self.select_scaling_variant(self.frames, patches)
            if plan is None:
                variant = variant.get_variant(by_slice=True)
            if plan is None or variant.inputs != self.inputs:
                return variant.train(
                    labels,
                    background=background,
                    instances=instances,
                    void=void,
                    rejections=rejections,
                    candidates=candidates,
                    propose=propose,
                    preset=preset,
                    photo=photo,
                    class_names=class_names,
                )
            with parallel.progress_range(0.05, 1):
                stages = plan.fit_stages(annotations, np.array(classes, np.uint64), self.backbone)
        self._cached_arrays = stages.cached_arrays
        quality = stages.counts.get_quality(
            stages.threshold_index, (int(background), *classes), stages.held_out
        )
        threshold = float(THRESHOLDS[stages.threshold_index].round(2))
        model = ObjectModel(
            self.inputs,
            classes,
            names,
            quality,
            background=int(background),
            threshold=threshold,
            shrink=plan.shrink,
            aspect=plan.aspect,
            classifier=stages.classifier,
            maker=stages.generator,
            scorer=stages.scorer,
            pretrained=stages.pretrained,
        )
        with parallel.execution_context(workers):
            check_detections(model, stages)
        return model

    def _pair_with_images(self, sources: Any, name: str) -> list[Any]:
        """Return the `sources` of each image. For a single image, a list is several sources."""
        if self.is_image_list and sources is not None:
            return pair_with_images(self.images, sources, name)
        return [sources for _ in self.images]


def train_objects(
    images: Any,
    labels: Any = None,
    *,
    background: int,
    instances: Any = None,
    void: int | None = None,
    rejections: Any = None,
    candidates: Any = None,
    propose: bool = True,
    preset: Preset = "default",
    photo: bool | None = None,
    channel_axis: int | None = None,
    stack_axis: Axes = None,
    spacing: Sequence[float] | None = None,
    channels: Sequence[int | str] | None = None,
    scaling: Scaling = DEFAULT_SCALING,
    pretrained: BackboneSource | None = None,
    device: str | None = None,
    class_names: Mapping[int, str] | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
) -> ObjectModel:
    """Learn to find separate objects, and their classes, from outlined examples.

    Parameters
    ----------
    images : array or Image, or a list of them
        2D images or volumes. Annotations in a volume may lie on single slices, in any orientation.
    labels : array, or a list of them, optional
        The class of each object. Without `instances`, each connected part is one object.
    background : int
        0 declares that every object is labelled. Any other value is that of annotated background,
        if there is any; unannotated pixels are then unknown.
    instances : array, or a list of them, optional
        Each connected part of each value is one object. Without `labels`, all are of one class.
        A point or a brush dot, here or in `labels`, is a click: it stands for the object under it.
    void : int, optional
        A value that marks pixels to ignore, such as 255 in PASCAL VOC.
    rejections : optional
        For each image, a label image or a list of them. Each value marks a region that is not an
        object, such as debris or a clump. It trains the scorer; no pixel becomes background.
    candidates : optional
        For each image, a label image or `Regions`, or a list of them: your own proposals.
    propose : bool
        Whether our proposals are used beside the `candidates`.
    preset : {"default", "paper"}
        "paper" is the published recipe: eSIFT on figure and ground, masked eSIFT, eLBP, support-
        vector regression, mirrored examples and hard-example mining. It is several times slower.
    photo : bool, optional
        Whether a few objects fill much of each frame. By default this is so if fully labelled
        colour images hold under six objects each, which are at least 15% as wide as the image.
    channel_axis, stack_axis, spacing, channels, scaling, pretrained, device
        As in `train_areas`.
    class_names, workers, progress
        As in `train_areas`.

    Returns
    -------
    Model
        For `segment` and `propose`.
    """
    with parallel.execution_context(workers, progress):
        trainer = ObjectTrainer(
            images,
            channel_axis=channel_axis,
            stack_axis=stack_axis,
            spacing=spacing,
            channels=channels,
            scaling=scaling,
            pretrained=pretrained,
            device=device,
        )
        return trainer.train(
            labels,
            background=background,
            instances=instances,
            void=void,
            rejections=rejections,
            candidates=candidates,
            propose=propose,
            preset=preset,
            photo=photo,
            class_names=class_names,
        )


def _name_classes(
    annotations: AnnotationSet, names: Mapping[int, str], non_class_values: tuple[int | None, ...]
) -> tuple[tuple[int, ...], tuple[str, ...]]:
    only_class = annotations.annotations[0].only_class
    class_names = {only_class: "object"} if only_class and annotations.classes else {}
    class_names |= {value: name for value, name in names.items() if value not in non_class_values}
    return name_classes(annotations.classes, class_names, min_count=1)
