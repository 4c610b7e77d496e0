"""Fitting the scorer of the watershed pipeline on held-out candidates."""

from collections.abc import Sequence

import numpy as np

from napari_o2p.jobs.objects.exemplars import Exemplars, ExemplarScorer, compute_class_scores
from napari_o2p.jobs.objects.training.threshold import MATCH_IOU
from napari_o2p.jobs.objects.training.watershed.held_out import (
    MIN_POSITIVE_IOU,
    HeldOutFold,
    count_whole_objects,
)
from napari_o2p.learning.cross_validation import cross_validate
from napari_o2p.learning.linear import LinearModel, compute_balanced_weights, fit_ridge
from napari_o2p.learning.network import Network
from napari_o2p.proposals.candidates import estimate_iou
from napari_o2p.proposals.training import fit_logistic

MIN_OBJECTS_TO_FIT = 25  # with fewer, the scorer's network is the pretrained one
# Ensemble weight of the pretrained scorer. The newly fitted network has weight `object_count`.
PRETRAINED_SCORER_WEIGHT = 40
HIDDEN_SIZES, INPUT_NOISE = (16, 16), 0.2
RIDGE_STRENGTHS = (30, 100, 1000)
CLASS_RIDGE_STRENGTHS = (0.3, 1, 3)


def collect_exemplars(
    held_out_folds: Sequence[HeldOutFold], exemplar_class: type[Exemplars], excluded_fold: int = -1
) -> Exemplars:
    """Collect the exemplars of all folds but `excluded_fold`, or of all if that leaves none."""
    for selected in (
        [result for result in held_out_folds if result.fold != excluded_fold],
        held_out_folds,
    ):
        if sum(len(result.exemplars[0]) for result in selected):
            features, descriptors, _ = map(
                np.concatenate, zip(*(result.exemplars for result in selected), strict=True)
            )
            return exemplar_class.from_features(features, descriptors)
    raise ValueError(
        "Training failed: nothing like the outlined objects stands out in the images. Check that "
        "the labels belong to them, or outline more objects."
    )


def fit_scorer(
    held_out_folds: Sequence[HeldOutFold],
    classes: np.ndarray,
    scorer_class: type[ExemplarScorer],
    pretrained: Network,
) -> tuple[ExemplarScorer, list[np.ndarray]]:
    """Return the scorer, and the held-out (candidates, classes) scores of each fold."""
    exemplar_class = scorer_class.exemplar_class
    final_exemplars = collect_exemplars(held_out_folds, exemplar_class)
    exemplars = {
        fold: collect_exemplars(held_out_folds, exemplar_class, fold)
        for fold in {result.fold for result in held_out_folds}
    }
    inputs = np.concatenate(
        [
            exemplars[result.fold].compare_candidates(result.candidates, result.descriptors)
            for result in held_out_folds
        ]
    )
    rows = final_exemplars.make_linear_inputs(
        inputs, np.concatenate([result.descriptors for result in held_out_folds])
    )
    folds = np.repeat(
        [result.fold for result in held_out_folds],
        [len(result.candidates) for result in held_out_folds],
    )
    overlaps = np.concatenate([result.overlaps for result in held_out_folds])
    trusted = np.concatenate([result.trusted for result in held_out_folds])
    weights = np.concatenate([result.weights for result in held_out_folds])
    # A section does not distinguish an object from a slab of it, so it gives no IoU target.
    has_iou_target = trusted & np.concatenate(
        [
            np.full(len(result.candidates), result.ground_truth.annotated_mask is None)
            for result in held_out_folds
        ]
    )
    object_count = count_whole_objects(held_out_folds)

    def fit_overlap(is_training: np.ndarray) -> Network:
        is_training = is_training & has_iou_target
        if object_count < MIN_OBJECTS_TO_FIT or not is_training.any():
            return pretrained
        fitted = fit_logistic(
            inputs[is_training],
            overlaps[is_training] ** 2,
            weights[is_training],
            HIDDEN_SIZES,
            INPUT_NOISE,
        )
        return Network.from_ensemble([pretrained, fitted], [PRETRAINED_SCORER_WEIGHT, object_count])

    networks = cross_validate(fit_overlap, folds, np.zeros(len(folds)), len(exemplars))
    # The ensemble has less variance than any of its members.
    members = [networks.final, *networks.by_fold.values()]
    final = Network.from_ensemble(members) if object_count >= MIN_OBJECTS_TO_FIT else networks.final
    estimates = np.zeros(len(folds), np.float32)
    for fold in exemplars:
        network = networks.by_fold.get(fold, networks.final)
        estimates[folds == fold] = estimate_iou(network, inputs[folds == fold])

    values = np.concatenate(
        [
            np.append(result.ground_truth.classes, classes[:1])[result.nearest]
            for result in held_out_folds
        ]
    )
    one_hot_classes = np.eye(len(classes))[np.searchsorted(classes, values)]
    # Only candidates that may be selected need a correction, and only matches have a class.
    is_selectable, is_positive = (
        has_iou_target & (estimates > MIN_POSITIVE_IOU),
        trusted & (overlaps > MATCH_IOU),
    )
    correction = _fit_held_out_ridge(
        rows, (overlaps - estimates)[:, None], weights, folds, is_selectable, RIDGE_STRENGTHS
    )
    class_weights = compute_balanced_weights(
        one_hot_classes.argmax(axis=1), weights * is_positive + 1e-6
    )
    class_fit = _fit_held_out_ridge(
        rows, one_hot_classes, class_weights, folds, is_positive, CLASS_RIDGE_STRENGTHS
    )
    linear = LinearModel(
        np.hstack([correction[0].weights, class_fit[0].weights]),
        np.append(correction[0].bias, class_fit[0].bias),
    )
    ends = np.cumsum([len(result.candidates) for result in held_out_folds])[:-1]
    parts = np.split(estimates, ends), np.split(np.hstack([correction[1], class_fit[1]]), ends)
    scores = list(
        map(
            compute_class_scores,
            *parts,
            (result.candidates for result in held_out_folds),
            strict=True,
        )
    )
    return scorer_class(final_exemplars, final, linear), scores


def _fit_held_out_ridge(
    rows: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    folds: np.ndarray,
    is_used: np.ndarray,
    strengths: Sequence[float],
) -> tuple[LinearModel, np.ndarray]:
    """Return a ridge fit to the rows where `is_used`, and the held-out scores of all rows."""
    if is_used.sum() < 2:
        zeros = np.zeros((rows.shape[1] + 1, targets.shape[1]), np.float32)
        return LinearModel(zeros[1:], zeros[0]), np.zeros(targets.shape)
    final, by_fold, _ = fit_ridge(
        rows[is_used], targets[is_used], weights[is_used], folds[is_used], strengths
    )
    scores = np.empty(targets.shape)
    for fold in np.unique(folds).tolist():
        scores[folds == fold] = by_fold.get(fold, final)(rows[folds == fold])
    return final, scores
