"""Training for areas, from a few brush strokes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from napari_o2p.features.filters import FilterBank
from napari_o2p.features.pretrained import BackboneSource, PretrainedFeature
from napari_o2p.images.image import Axes
from napari_o2p.images.labels import validate_label_list
from napari_o2p.images.normalization.intensity import DEFAULT_SCALING, Scaling
from napari_o2p.jobs.areas.checks import check_training_succeeded, check_zero_is_unambiguous
from napari_o2p.jobs.areas.examples import AnnotatedPixels, collect_examples
from napari_o2p.jobs.areas.model import AreaModel, make_pixel_tiling
from napari_o2p.jobs.blending import blend_scores, fit_blend
from napari_o2p.jobs.feature_cache import FeatureCache
from napari_o2p.jobs.patches import FullMask, scan_annotations
from napari_o2p.jobs.trainer import Trainer
from napari_o2p.kernels import parallel
from napari_o2p.kernels.parallel import Progress
from napari_o2p.learning.feature_stack import FeatureExtractor, PixelExamples
from napari_o2p.learning.metrics import Quality, compute_confusion
from napari_o2p.learning.pixels import PixelClassifier, TrainingSettings
from napari_o2p.learning.tokens import SamplePoints, TokenClassifier

TRAINING_STEP_COUNT = 800
EXPECTED_CONFUSION_WEIGHT = 0.5  # in `assess`; the held-out confusion matrix has the rest


class AreaTrainer(Trainer[FeatureCache]):
    """Caches the features of the images, so that new strokes only refit the classifier.

    Takes the image arguments of `train_areas`, and `memory`: the cache's capacity in bytes.
    The images must not change while it is in use.

    Examples
    --------
    ::

        trainer = AreaTrainer(image)
        model = trainer.train(labels)
        result = segment(image, model, reuse=trainer)
    """

    def _create_cache(self) -> None:
        aspect, frames = self.inputs.pixel_aspect, self.frames
        extractor = FeatureExtractor.from_frames(FilterBank(), frames, aspect)
        self.feature_cache = FeatureCache(self.images, extractor, aspect, self.memory)
        self._pretrained_feature = PretrainedFeature.from_source(
            self.backbone, None, [frame.shape for frame in frames]
        )

    def _get_image_cache(self, image_index: int) -> FeatureCache:
        return self.feature_cache

    @property
    def nbytes(self) -> int:
        """The number of bytes in the cache."""
        return sum(trainer.feature_cache.nbytes for trainer in self.all_variants)

    def train(
        self,
        labels: Any,
        *,
        background: int | None = None,
        void: int | None = None,
        class_names: Mapping[int, str] | None = None,
        pooled: bool = True,
        workers: int | None = None,
        progress: Progress | None = None,
    ) -> AreaModel:
        """Fit a model to `labels`: one label image for each image.

        With ``pooled=False``, pixels are classified by their filter responses alone, which shows
        what pooling adds.
        """
        with parallel.execution_context(workers, progress):
            examples_progress = 0.1 if self.backbone else 0.8
            with parallel.progress_range(0, examples_progress):
                trainer, annotated = self._collect_examples(labels, background, void, class_names)
            classifier = trainer._fit_classifier(annotated.examples, annotated, pooled)
            check_training_succeeded(classifier, annotated.examples, annotated.names)
            with parallel.progress_range(examples_progress, 1):
                tokens = trainer._fit_tokens(annotated, np.ones(len(annotated.frame_indices), bool))
        return AreaModel(
            trainer.inputs, annotated.classes, annotated.names, None, classifier, tokens
        )

    def assess(
        self,
        labels: Any,
        *,
        background: int | None = None,
        void: int | None = None,
        workers: int | None = None,
        progress: Progress | None = None,
    ) -> Quality:
        """Estimate how well the model labels whole images.

        The annotations are cross-validated: held out by image, or else by stroke. A class with a
        single stroke cannot be held out, and gets NaN. So few strokes give a noisy score, which is
        averaged with the score that the model's own probabilities predict for all pixels.
        """
        with parallel.execution_context(workers, progress):
            with parallel.progress_range(0, 0.5):
                trainer, annotated = self._collect_examples(labels, background, void, None)
            class_count, examples = len(annotated.classes), annotated.examples
            held_out_unit, folds = annotated.assign_folds()

            def score_fold(fold: int) -> np.ndarray:
                held_out = examples[folds == fold]
                classifier = trainer._fit_classifier(examples[folds != fold], annotated)
                probabilities = classifier.predict_examples(held_out)
                if tokens := trainer._fit_tokens(annotated, folds != fold):
                    points = trainer._get_sample_points(annotated)[folds == fold]
                    scores = tokens.score_points(points)[held_out.cell_indices]
                    probabilities = blend_scores(probabilities, scores.T)
                expected = held_out.classes[held_out.cell_indices]
                return compute_confusion(expected, probabilities.argmax(axis=0), class_count)

            with parallel.progress_range(0.5, 1):
                matrices = parallel.map_in_threads(
                    score_fold, np.unique(folds[folds >= 0]).tolist(), report_progress=True
                )
            classifier = trainer._fit_classifier(examples, annotated)
            probabilities = classifier.predict_examples(annotated.prior_examples)
        confusion = sum(matrices, np.zeros((class_count, class_count), int))
        # These probabilities do not include what a pretrained network adds.
        weight = 0.0 if self.backbone else EXPECTED_CONFUSION_WEIGHT
        confusion = _estimate_image_confusion(confusion, probabilities, weight)
        return Quality(annotated.classes, confusion, held_out_unit)

    def _collect_examples(
        self,
        labels: Any,
        background: int | None,
        void: int | None,
        class_names: Mapping[int, str] | None,
    ) -> tuple[AreaTrainer, AnnotatedPixels]:
        """Return the variant of this trainer that suits `labels`, and its examples."""
        if background is not None and background == void:
            raise ValueError(f"background and void are both {void}; expected one or the other.")
        is_full_mask = background == 0
        masks = validate_label_list(self.images, labels, void=None if is_full_mask else void)
        frame_labels = [
            FullMask(mask, void) if is_full_mask else mask
            for mask, frames in zip(masks, self.frames_by_image, strict=True)
            for _ in frames
        ]
        tiling = make_pixel_tiling(self.inputs, self.feature_cache.extractor.bank)
        patches = scan_annotations(self.frames, frame_labels, tiling)
        if background is None and void != 0:
            check_zero_is_unambiguous(patches)
        trainer = self.select_scaling_variant(self.frames, patches)
        for variant in self.all_variants:
            if variant is not trainer:  # the variants share one `memory`
                variant.feature_cache.clear()
        return trainer, collect_examples(
            trainer.frames,
            frame_labels,
            patches,
            trainer.feature_cache,
            tiling,
            class_names,
            is_full_mask,
        )

    def _fit_classifier(
        self, examples: PixelExamples, annotated: AnnotatedPixels, pooled: bool = True
    ) -> PixelClassifier:
        extractor = self.feature_cache.extractor
        names = extractor.bank.get_output_names(len(self.inputs.channels), self.inputs.ndim)
        settings = TrainingSettings(steps=TRAINING_STEP_COUNT, pooled=pooled, output_names=names)
        classifier = PixelClassifier.from_examples(
            examples, len(annotated.classes), extractor, settings
        )
        return classifier.with_priors(annotated.prior_examples, examples)

    def _fit_tokens(
        self, annotated: AnnotatedPixels, cell_mask: np.ndarray
    ) -> TokenClassifier | None:
        if self._pretrained_feature is None:
            return None
        return fit_blend(
            self._pretrained_feature,
            self._get_sample_points(annotated)[cell_mask],
            annotated.examples[cell_mask],
            lambda examples: self._fit_classifier(examples, annotated),
        )

    def _get_sample_points(self, annotated: AnnotatedPixels) -> SamplePoints:
        aspect, centres = self.inputs.pixel_aspect, annotated.examples.centres
        return SamplePoints(self.frames, aspect, annotated.frame_indices, centres)


def _estimate_image_confusion(
    confusion: np.ndarray, probabilities: np.ndarray, expected_weight: float
) -> np.ndarray:
    """Reweight a held-out `confusion` matrix to the class frequencies of the whole images.

    It is mixed, by `expected_weight`, with the matrix that (classes, pixels) `probabilities`
    predict.
    """
    expected = probabilities @ np.eye(len(confusion))[probabilities.argmax(axis=0)]
    class_counts = confusion.sum(axis=1, keepdims=True)
    held_out = confusion / class_counts.clip(1) * expected.sum(axis=1, keepdims=True)
    mixed = (class_counts > 0) * (expected_weight * expected + (1 - expected_weight) * held_out)
    return np.rint(mixed * max(confusion.sum() / expected.sum(), 1)).astype(int)


def train_areas(
    images: Any,
    labels: Any,
    *,
    background: int | None = None,
    void: int | None = None,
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
) -> AreaModel:
    """Learn to give every pixel a class, from brush strokes or full masks.

    Parameters
    ----------
    images : array or Image, or a list of them
        2D images or volumes.
    labels : array, or a list of them
        The annotations of each image, without its channel axis. 0 means not annotated.
    background : int, optional
        With ``background=0``, the labels are full masks and 0 is a class like any other.
    void : int, optional
        Another value that counts as not annotated, such as 255. Labels that look like full masks
        but hold many zeros need ``background=0`` or ``void=0``, to say what those mean.
    channel_axis : int, optional
    stack_axis : int or sequence of int, optional
        Axes along which each frame is a separate image.
    spacing : sequence of float, optional
        The pixel size along each spatial axis.
    channels : sequence of int or str, optional
        Use only these channels.
    scaling : {"auto", "frozen", "matched", "per-image"}
        "frozen" scales every image as the training images were. "auto" does too, but first corrects
        any change of gain, offset, white balance or shading that the image's background shows.
        "matched" also rescales by the brightness of the objects, and "per-image" by each image's
        own range; both can hide a change in the specimen.
    pretrained : str, path or Backbone, optional
        Add a network's features: "dinov2", or whatever `load_backbone` takes. This needs the
        ``deep`` extra.
    device : str, optional
        Where that network runs, such as "cpu". By default, on a GPU if there is one.
    class_names : mapping from class value to str, optional
    workers, progress
        Number of threads, and a callback ``progress(done, total)`` that cancels by raising.

    Returns
    -------
    Model
        For `segment`.
    """
    with parallel.execution_context(workers, progress):
        trainer = AreaTrainer(
            images,
            channel_axis=channel_axis,
            stack_axis=stack_axis,
            spacing=spacing,
            channels=channels,
            scaling=scaling,
            pretrained=pretrained,
            device=device,
            memory=0,
        )
        return trainer.train(labels, background=background, void=void, class_names=class_names)
