"""The stages of training with a watershed: pixels, candidates, the scorer and the threshold."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from napari_o2p.features.filters import FilterBank
from napari_o2p.features.generalist import GeneralistBank
from napari_o2p.images.tiles import get_slices_shape
from napari_o2p.jobs.objects.auto_context_stage import AutoContextStage
from napari_o2p.jobs.objects.exemplars import ExemplarScorer, FlowExemplarScorer
from napari_o2p.jobs.objects.ground_truth import UNKNOWN
from napari_o2p.jobs.objects.training.annotations import MAX_TRAINING_PIXELS, AnnotationSet
from napari_o2p.jobs.objects.training.threshold import FittedStages
from napari_o2p.jobs.objects.training.watershed.crops import (
    LabelledCrop,
    label_crops,
    read_rejection_crop,
)
from napari_o2p.jobs.objects.training.watershed.held_out import (
    MIN_POSITIVE_IOU,
    HeldOutFold,
    count_whole_objects,
    make_held_out_prediction,
    predict_held_out_fold,
)
from napari_o2p.jobs.objects.training.watershed.pixel_classifier import fit_auto_context
from napari_o2p.jobs.objects.training.watershed.scorer import fit_scorer
from napari_o2p.kernels import parallel
from napari_o2p.learning.cross_validation import can_hold_out_crops
from napari_o2p.proposals.candidates import PixelMaps
from napari_o2p.proposals.pretrained_weights import load_pretrained_network
from napari_o2p.proposals.watershed.flow_generator import FlowGenerator
from napari_o2p.proposals.watershed.generator import ObjectSizes, WatershedGenerator

THRESHOLD_PER_SCORE = 0.72  # of the mean held-out score of the annotated objects
PRIOR_OBJECT_SCORES = (0.75, 0.75)  # pseudo-observations, which matter with very few objects
MIN_OBJECTS_TO_ASSESS = 4  # with fewer, held-out scores are not reported
THRESHOLD_PRIOR_STRENGTH = 30  # decays as 1 / (object_count + 1)
MIN_THRESHOLD_PRIOR_STRENGTH = 0.2
SPARSE_THRESHOLD_PRIOR_STRENGTH = 300  # times the squared fraction of unannotated pixels


@dataclass(frozen=True)
class Pipeline:
    """The parts that differ between 2D and 3D. `weights_name` is that of their pretrained file."""

    bank: FilterBank
    generator_class: type[WatershedGenerator]
    scorer_class: type[ExemplarScorer]
    weights_name: str
    threshold_range: tuple[float, float]

    def compute_prior_threshold(
        self, held_out_folds: Sequence[HeldOutFold], scores: Sequence[np.ndarray]
    ) -> float:
        """Return a fraction of the annotated objects' mean held-out score.

        Where all scores are low, a fixed threshold would reject the best candidates that there are.
        """
        object_scores = []
        for result, fold_scores in zip(held_out_folds, scores, strict=True):
            best, is_near = np.zeros(len(result.objects)), result.overlaps > MIN_POSITIVE_IOU
            np.maximum.at(best, result.nearest[is_near], fold_scores.max(axis=1)[is_near])
            object_scores += best[result.objects].tolist()
        mean_score = np.mean([*object_scores, *PRIOR_OBJECT_SCORES])
        return float(np.clip(THRESHOLD_PER_SCORE * mean_score, *self.threshold_range))


PIPELINES = {
    2: Pipeline(GeneralistBank(), FlowGenerator, FlowExemplarScorer, "flow", (0.25, 0.48)),
    3: Pipeline(FilterBank(scales=3), WatershedGenerator, ExemplarScorer, "objects", (0.53, 0.53)),
}


def fit_watershed_stages(
    annotations: AnnotationSet,
    aspect: tuple[float, ...],
    width: float,
    memory: int,
    classes: np.ndarray,
) -> FittedStages:
    pipeline = PIPELINES[len(aspect)]
    with parallel.progress_range(0, 0.1):
        training_crops = annotations.select_crops(MAX_TRAINING_PIXELS)
        crops = label_crops(training_crops, pipeline.bank, aspect, width, memory)
    generator = pipeline.generator_class(
        measure_object_sizes(crops, width), load_pretrained_network(pipeline.weights_name, "ranker")
    )
    with parallel.progress_range(0.1, 0.7):
        classifiers = fit_auto_context(crops)
    propose = annotations.annotations[0].candidates.propose

    def predict_fold(pair: tuple[LabelledCrop, int]) -> HeldOutFold:
        crop, fold = pair
        maps = predict_crop_maps(crop, classifiers.by_fold[fold])
        return predict_held_out_fold(crop, fold, maps, generator, propose)

    with parallel.progress_range(0.7, 0.9):
        held_out_folds = parallel.map_in_threads(
            predict_fold,
            [(crop, fold) for crop in crops for fold in crop.fold_indices],
            report_progress=True,
        )
    rejection_folds = parallel.map_in_threads(
        lambda crop: predict_fold((read_rejection_crop(crop, crops[0].bank, aspect), 0)),
        annotations.select_rejection_crops(training_crops),
    )
    with parallel.progress_range(0.9, 1):
        scorer, scores = fit_scorer(
            held_out_folds + rejection_folds,
            classes,
            pipeline.scorer_class,
            load_pretrained_network(pipeline.weights_name, "scorer"),
        )
        scores = scores[: len(held_out_folds)]
        sources = [
            training_crop
            for training_crop, crop in zip(training_crops, crops, strict=True)
            for _ in crop.fold_indices
        ]
        predictions = list(
            map(make_held_out_prediction, sources, held_out_folds, scores, strict=True)
        )
        counts = [prediction.count_matches(classes) for prediction in predictions]
    total, object_count = (
        sum(counts[1:], counts[0]),
        sum(result.objects.sum() for result in held_out_folds),
    )
    prior_strength = THRESHOLD_PRIOR_STRENGTH / (count_whole_objects(held_out_folds) + 1)
    prior_strength += MIN_THRESHOLD_PRIOR_STRENGTH
    if len(aspect) == 2:
        # False detections on unannotated pixels are not counted, which favours low thresholds.
        unknown_fraction = np.mean([np.mean(crop.ground_truth.labels == UNKNOWN) for crop in crops])
        prior_strength += SPARSE_THRESHOLD_PRIOR_STRENGTH * float(unknown_fraction) ** 2
    threshold_index = total.select_threshold(
        pipeline.compute_prior_threshold(held_out_folds, scores), prior_strength
    )
    held_out = "image" if can_hold_out_crops(len(crops)) else "object"
    if object_count < MIN_OBJECTS_TO_ASSESS:
        held_out = ""
    return FittedStages(
        classifiers.final,
        generator,
        scorer,
        total,
        threshold_index,
        held_out,
        predictions,
        cached_arrays=[crop.network_outputs for crop in crops],
    )


def measure_object_sizes(crops: Sequence[LabelledCrop], width: float) -> ObjectSizes:
    aspect, areas, extents = np.array(crops[0].aspect), [], []
    for ground_truth in (crop.ground_truth for crop in crops if len(crop.ground_truth.classes)):
        lengths = np.array([get_slices_shape(box) for box in ground_truth.bounding_boxes]) * aspect
        extents.append(lengths.max())
        # A section through an object is about two thirds of its width deep, on average.
        areas.append(
            ground_truth.object_areas
            * aspect.prod()
            * np.where(ground_truth.is_section, width / 1.5, 1)
        )
    if not areas:
        raise ValueError("The objects are too small to learn from. Fill in whole objects.")
    all_areas = np.concatenate(areas)
    return ObjectSizes(
        width, float(np.quantile(all_areas, 0.05)), float(all_areas.max()), float(max(extents))
    )


def predict_crop_maps(crop: LabelledCrop, stage: AutoContextStage) -> PixelMaps:
    """Compute ``stage.predict_maps`` from the crop's cached filter responses."""
    responses = crop.filter_responses
    probabilities = stage.predict_probabilities(responses, crop.aspect)
    return PixelMaps(crop.pixels, responses, stage.extractor.projection, probabilities, crop.aspect)
