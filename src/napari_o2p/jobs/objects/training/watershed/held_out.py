"""The candidates of a crop from a pixel classifier that did not see them, with their IoUs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from napari_o2p.jobs.objects.exemplars import describe_candidates
from napari_o2p.jobs.objects.ground_truth import BACKGROUND, GroundTruth
from napari_o2p.jobs.objects.training.annotations import TrainingCrop
from napari_o2p.jobs.objects.training.rejections import apply_rejections
from napari_o2p.jobs.objects.training.threshold import MATCH_IOU, HeldOutPrediction
from napari_o2p.jobs.objects.training.watershed.crops import LabelledCrop
from napari_o2p.proposals.candidates import Candidates, PixelMaps, collect_candidates
from napari_o2p.proposals.training import compute_object_ious
from napari_o2p.proposals.watershed.generator import WatershedGenerator
from napari_o2p.regions import Regions

MIN_POSITIVE_IOU = 0.3  # from which a candidate counts as an example of its nearest object
NEGATIVE_WEIGHT = 0.4  # of each candidate below MIN_POSITIVE_IOU


@dataclass(frozen=True, eq=False)
class HeldOutFold:
    """One fold of a crop, with candidates from a pixel classifier that did not see that fold.

    Attributes
    ----------
    ground_truth : GroundTruth
    objects : (objects,) boolean array
        Those of this fold.
    overlaps, nearest, trusted : (candidates,) arrays
        The best IoU with an object, that object's index, and whether this fold determines the IoU.
    weights : (candidates,) array
    exemplars : tuple of arrays
        The features, descriptors and classes of this fold's objects.
    """

    fold: int
    ground_truth: GroundTruth
    objects: np.ndarray
    candidates: Candidates
    descriptors: np.ndarray
    overlaps: np.ndarray
    nearest: np.ndarray
    trusted: np.ndarray
    weights: np.ndarray
    exemplars: tuple[np.ndarray, np.ndarray, np.ndarray]


def predict_held_out_fold(
    crop: LabelledCrop, fold: int, maps: PixelMaps, generator: WatershedGenerator, propose: bool
) -> HeldOutFold:
    """Generate and describe candidates on `maps`, from a pixel stage that did not see `fold`."""
    ranker, ground_truth = generator(maps), crop.ground_truth
    candidates = collect_candidates(ranker, crop.user_candidates, propose)
    descriptors = describe_candidates(maps, candidates.regions)

    in_fold, labels = crop.folds == fold, ground_truth.labels
    objects = np.bincount(labels[in_fold], minlength=len(ground_truth.pixel_counts))[2:] > 0
    intersections = candidates.regions.members @ ground_truth.count_atom_pixels(
        candidates.regions.atoms
    )
    ious, trusted = compute_object_ious(intersections, ground_truth.pixel_counts)
    overlaps, nearest = np.zeros(len(candidates)), np.zeros(len(candidates), np.intp)
    order = np.argsort(ious.data, kind="stable")  # so that the best is written last
    overlaps[ious.row[order]], nearest[ious.row[order]] = (
        ious.data[order],
        ious.col[order].clip(1) - 2,
    )
    centres = tuple(candidates.regions.centroids_and_covariances[0].round().astype(np.intp).T)
    is_held_out = np.where(overlaps > 0, np.append(objects, False)[nearest], in_fold[centres])
    weights = compute_candidate_weights(overlaps, nearest)
    overlaps, trusted, weights = apply_rejections(
        candidates.regions, crop.rejections, overlaps, trusted, weights
    )
    trusted &= is_held_out

    # A whole object is its own exemplar. For a section, the best matching candidate is used.
    is_whole = objects & ~ground_truth.is_section
    regions = Regions.from_labels(labels * (labels > BACKGROUND))[is_whole]
    section_matches = np.flatnonzero(
        (overlaps > MATCH_IOU) & np.append(objects & ~is_whole, False)[nearest]
    )
    section_matches = section_matches[
        np.argsort(-(overlaps * candidates.ranks)[section_matches], kind="stable")
    ]
    section_matches = section_matches[np.unique(nearest[section_matches], return_index=True)[1]]
    exemplars = (
        np.vstack([ranker.measure_regions(regions).features, candidates.features[section_matches]]),
        np.vstack([describe_candidates(maps, regions), descriptors[section_matches]]),
        np.append(ground_truth.classes[is_whole], ground_truth.classes[nearest[section_matches]]),
    )
    return HeldOutFold(
        fold,
        ground_truth,
        objects,
        candidates,
        descriptors,
        overlaps,
        nearest,
        trusted,
        weights,
        exemplars,
    )


def count_whole_objects(held_out_folds: Sequence[HeldOutFold]) -> int:
    return sum(
        int(result.objects.sum())
        for result in held_out_folds
        if result.ground_truth.annotated_mask is None
    )


def compute_candidate_weights(overlaps: np.ndarray, nearest: np.ndarray) -> np.ndarray:
    """Return weights that balance the objects, because large ones have many more candidates."""
    is_positive = overlaps > MIN_POSITIVE_IOU
    candidate_counts = np.bincount(nearest[is_positive], minlength=nearest.max(initial=0) + 1)[
        nearest.clip(0)
    ]
    return np.where(is_positive, 3 / (candidate_counts + 2), NEGATIVE_WEIGHT)


def make_held_out_prediction(
    crop: TrainingCrop, result: HeldOutFold, scores: np.ndarray
) -> HeldOutPrediction:
    values = np.append([True, True], result.objects)
    return HeldOutPrediction(
        crop, result.candidates.regions, scores, result.ground_truth, values, result.trusted
    )
