"""Training the rescorer, and selecting its weight on the held-out scores of earlier stages."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from napari_o2p.features.backbone import Backbone
from napari_o2p.features.pretrained import PretrainedFeature
from napari_o2p.jobs.objects.rescoring import Rescorer, RescoringFeatures, align_to_edges
from napari_o2p.jobs.objects.training.annotations import AnnotationSet, TrainingCrop
from napari_o2p.jobs.objects.training.rejections import apply_rejections
from napari_o2p.jobs.objects.training.threshold import FittedStages, HeldOutPrediction, MatchCounts
from napari_o2p.kernels import parallel
from napari_o2p.learning.cross_validation import (
    FOLD_COUNT,
    CrossValidated,
    FoldSplitter,
    assign_group_folds,
    can_hold_out_crops,
    cross_validate,
)
from napari_o2p.learning.feature_stack import sample_pixels_by_label
from napari_o2p.learning.metrics import Quality
from napari_o2p.learning.network import Network
from napari_o2p.learning.tokens import TOKEN_MARGIN, SamplePoints, TokenClassifier, fit_tokens
from napari_o2p.proposals.training import compute_object_ious, fit_logistic

MAX_TOKEN_PIXELS = 25e6
MAX_EXAMPLES, MAX_EXAMPLES_PER_CROP = 40_000, 3000
FOLD_CELLS = 8  # the side, in tokens, of the blocks that are held out if there are few crops
RESCORER_WEIGHTS = (0.5, 1.0)
# Tokens do not separate touching objects, so they must not revive a clump that scored low.
MAX_SCORE_INCREASE = 0.6
PRIOR_THRESHOLD, PRIOR_STRENGTH = 0.4, 0.2  # see `MatchCounts.select_threshold`
# The held-out gain that overrides the default weight, times the root of the number of objects.
F1_MARGIN = 0.6  # about twice the noise in a change of F1
MEAN_IOU_MARGIN = 0.2
# The discount on the IoU of min-cut candidates, times the same root, and its limit.
CUT_DISCOUNT, MAX_CUT_DISCOUNT = 0.6, 0.3
EDGE_SIGMA_CELLS = 0.5  # the window in which class boundaries are aligned to edges, in tokens


def add_rescorer(
    stages: FittedStages,
    backbone: Backbone,
    annotations: AnnotationSet,
    aspect: tuple[float, ...],
    classes: np.ndarray,
) -> FittedStages:
    """Return `stages` with a rescorer, and with the matching held-out counts and threshold."""
    predictions, photo = stages.predictions, stages.generator.photo
    predicted_crops = [prediction.crop for prediction in predictions]
    crops = list(dict.fromkeys([*predicted_crops, *annotations.select_crops(MAX_TOKEN_PIXELS)]))
    feature = PretrainedFeature.from_backbone(
        backbone, [crop.annotation.frame.shape for crop in crops]
    )
    crop_indices = {crop: n for n, crop in enumerate(crops)}
    folds = FoldSplitter(crop_indices, can_hold_out_crops(len(crops)), FOLD_CELLS * feature.stride)
    with parallel.progress_range(0, 0.85):
        classifiers = _fit_classifiers(feature, crops, folds, aspect, classes)
    max_increase = 1.0 if photo else MAX_SCORE_INCREASE
    # Connected components become candidates only in photos, so only there do their outlines matter.
    add_components = photo and annotations.annotations[0].candidates.propose
    edge_sigma = EDGE_SIGMA_CELLS * feature.stride if add_components else 0.0

    def compute_features(prediction: HeldOutPrediction) -> RescoringFeatures:
        fractions = _predict_held_out_fractions(classifiers, prediction.crop, folds, aspect)
        fractions = align_to_edges(fractions, prediction.crop.read_pixels(), edge_sigma)
        return RescoringFeatures.from_fractions(
            fractions, prediction.regions, prediction.scores, add_components
        )

    with parallel.progress_range(0.85, 0.95):
        features = parallel.map_in_threads(compute_features, predictions, report_progress=True)
    root_count = np.sqrt(max(stages.counts.matches[0, 1], 1))
    discount = min(CUT_DISCOUNT / root_count, MAX_CUT_DISCOUNT) if add_components else 0.0
    networks = _fit_networks(predictions, features, classes, discount)

    def evaluate_weight(weight: float) -> FittedStages:
        crop_counts = []
        for n, (prediction, crop_features) in enumerate(zip(predictions, features, strict=True)):
            scores = crop_features.mix_scores(
                networks.by_fold[assign_group_folds(n)], weight, max_increase
            )
            rescored = replace(prediction, regions=crop_features.regions, scores=scores)
            crop_counts.append(rescored.count_matches(classes))
        counts = sum(crop_counts[1:], crop_counts[0])
        index = counts.select_threshold(PRIOR_THRESHOLD, PRIOR_STRENGTH, by_area=photo)
        return stages._replace(counts=counts, threshold_index=index)

    rescored_stages = parallel.map_in_threads(evaluate_weight, RESCORER_WEIGHTS)
    options = {0.0: stages} | dict(zip(RESCORER_WEIGHTS, rescored_stages, strict=True))
    weight = select_weight(
        {weight: (option.counts, option.threshold_index) for weight, option in options.items()},
        photo,
    )
    rescorer = Rescorer(classifiers.final, networks.final, weight, edge_sigma, max_increase)
    return options[weight]._replace(pretrained=rescorer)


def select_weight(options: Mapping[float, tuple[MatchCounts, int]], photo: bool) -> float:
    """Select a weight, given the held-out counts and the threshold index of each.

    Held-out scores of a few objects are noisy, so a default holds unless another weight is
    significantly better. In photos, pretrained tokens nearly always beat the built-in features, so
    the default is 1, and weights are compared by the mean IoU of pixels: the F1 of a dozen objects
    jumps with each match. Elsewhere the default is 0, which saves running the network.
    """

    def compute_score(weight: float) -> float:
        counts, index = options[weight]
        if not photo:
            return float(counts.compute_objective(by_area=False)[index])
        confusion = counts.confusion_matrices[index]
        return Quality(tuple(range(len(confusion))), confusion).mean_iou

    default, margin = (1.0, MEAN_IOU_MARGIN) if photo else (0.0, F1_MARGIN)
    object_count = max(options[default][0].matches[0, 1], 1)
    best = max(options, key=compute_score)
    is_significant = compute_score(best) > compute_score(default) + margin / np.sqrt(object_count)
    return best if is_significant else default


def _fit_classifiers(
    feature: PretrainedFeature,
    crops: Sequence[TrainingCrop],
    folds: FoldSplitter,
    aspect: tuple[float, ...],
    classes: np.ndarray,
) -> CrossValidated[TokenClassifier]:
    max_count = min(MAX_EXAMPLES // len(crops), MAX_EXAMPLES_PER_CROP) // 2 + 1

    def sample_crop(crop: TrainingCrop) -> tuple[np.ndarray, ...]:
        ground_truth = crop.read_ground_truth()
        # 0 is unknown, 1 is background, and the classes follow.
        lookup = np.append([0, 1], 2 + np.searchsorted(classes, ground_truth.classes))
        label_image = lookup[ground_truth.labels]
        indices = sample_pixels_by_label(label_image, max_count, np.random.default_rng(0))
        labels = label_image.flat[indices]
        points = np.column_stack(np.unravel_index(indices, label_image.shape))
        weights = np.bincount(label_image.ravel())[labels] / np.bincount(labels)[labels]
        positions = points + [axis.start for axis in crop.slices]
        crop_indices = np.full(len(indices), folds.crop_indices[crop])
        return crop_indices, positions, labels - 1, weights, folds.assign_folds(crop, points)

    columns = map(np.concatenate, zip(*parallel.map_in_threads(sample_crop, crops), strict=True))
    crop_indices, positions, labels, weights, fold_indices = columns
    # A quarter of the way from the true class frequencies to balanced classes.
    weights = weights / np.bincount(labels, weights)[labels] ** 0.25
    sample_points = SamplePoints(
        [crop.annotation.frame for crop in crops], aspect, crop_indices, positions
    )
    targets = np.eye(1 + len(classes), dtype=np.float32)[labels]
    penalty = 0.1 + 5 / len(crops)  # the tokens of few images are highly correlated
    final, by_fold, _ = fit_tokens(feature, sample_points, targets, weights, fold_indices, penalty)
    return CrossValidated(final, {fold: by_fold.get(fold, final) for fold in range(FOLD_COUNT)})


def _predict_held_out_fractions(
    classifiers: CrossValidated[TokenClassifier],
    crop: TrainingCrop,
    folds: FoldSplitter,
    aspect: tuple[float, ...],
) -> np.ndarray:
    feature, slices = classifiers.final.feature, crop.slices
    pixels = feature.read_crop(crop.annotation.frame, slices, aspect, TOKEN_MARGIN)
    tokens = feature.compute_tokens(pixels, slices, TOKEN_MARGIN)

    def predict_fractions(fold: int) -> np.ndarray:
        return classifiers.by_fold[fold].score_tokens(tokens).interpolate_over_slices(slices)

    if folds.by_image:
        return predict_fractions(folds.get_crop_fold(crop))
    fractions = [predict_fractions(fold) for fold in classifiers.by_fold]
    points = np.moveaxis(np.indices(fractions[0].shape[1:]), 0, -1)
    return np.choose(folds.assign_folds(crop, points), fractions)


def _fit_networks(
    predictions: Sequence[HeldOutPrediction],
    features: Sequence[RescoringFeatures],
    classes: np.ndarray,
    discount: float,
) -> CrossValidated[Network]:
    """Learn each candidate's IoU with an object of its class, holding out whole crops.

    The targets of candidates that are not connected components are lowered by the fraction
    `discount`. A component usually outlines an object better than a similar min-cut does, but there
    is only one for each object to learn that from. Without the discount, noise decides between the
    two.
    """

    def collect_examples(n: int) -> tuple[np.ndarray, ...]:
        prediction, regions, inputs = predictions[n], features[n].regions, features[n].inputs
        ground_truth = prediction.ground_truth
        overlap_counts = regions.members @ ground_truth.count_atom_pixels(regions.atoms)
        ious, is_reliable = compute_object_ious(overlap_counts, ground_truth.pixel_counts)
        true_classes = np.append([0, 0], np.searchsorted(classes, ground_truth.classes))
        is_same_class = true_classes[ious.col] == features[n].class_indices[ious.row]
        targets = np.zeros(len(regions))
        np.maximum.at(targets, ious.row, ious.data * is_same_class)
        # Good candidates decide the result, and components are few beside the other candidates.
        is_component = inputs[:, -1]
        weights = (0.2 + targets) * (1 + 4 * is_component)
        targets, is_reliable, weights = apply_rejections(
            regions, prediction.crop.read_rejections(), targets, is_reliable, weights
        )
        targets = targets * np.where(is_component, 1, 1 - discount)
        mask = is_reliable & prediction.counted
        return (
            inputs[mask],
            targets[mask],
            weights[mask],
            np.full(mask.sum(), assign_group_folds(n)),
        )

    examples = parallel.map_in_threads(collect_examples, range(len(predictions)))
    inputs, targets, weights, folds = map(np.concatenate, zip(*examples, strict=True))

    def fit_subset(mask: np.ndarray) -> Network:
        return fit_logistic(inputs[mask], targets[mask] ** 2, weights[mask], (16, 16), noise=0.1)

    return cross_validate(fit_subset, folds, np.zeros(len(folds)), FOLD_COUNT)
