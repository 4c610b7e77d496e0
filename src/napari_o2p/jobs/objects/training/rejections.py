"""Rejected candidates as negative examples for a scorer."""

import numpy as np

from napari_o2p.jobs.objects.rejections import compute_ious
from napari_o2p.jobs.objects.training.threshold import MATCH_IOU
from napari_o2p.regions import Regions

# Both parts of a clump of two have an IoU near 0.5 with it, and must not become negatives.
NEGATIVE_MIN_IOU = 0.75
REJECTION_WEIGHT = 3.0  # shared by the matches of one rejection; about that of one object


def apply_rejections(
    regions: Regions,
    rejections: Regions | None,
    targets: np.ndarray,
    trusted: np.ndarray,
    weights: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Adjust the training examples of any set of candidates for the user's rejections.

    A candidate that matches a rejection becomes a trusted example with a target of 0, unless it
    also matches an annotated object. All other candidates are unchanged.

    Parameters
    ----------
    regions : Regions
        The candidates.
    rejections : Regions or None
        On the same grid, as from `TrainingCrop.read_rejections`.
    targets : (candidates,) or (candidates, classes) array
        The IoU with an annotated object.
    trusted : (candidates,) boolean array
        Whether the annotations determine the target.
    weights : (candidates,) array

    Returns
    -------
    targets, trusted, weights
        The arguments are not modified.
    """
    if rejections is None or not len(regions):
        return targets, trusted, weights
    rejection_indices, ious, _ = compute_ious(regions, rejections)
    best_targets = targets.reshape(len(regions), -1).max(axis=1)
    is_negative = (ious > NEGATIVE_MIN_IOU) & (best_targets <= MATCH_IOU)
    matches = rejection_indices[is_negative]
    targets, weights = targets.copy(), weights.astype(float)
    targets[is_negative] = 0
    weights[is_negative] = REJECTION_WEIGHT / np.bincount(matches)[matches]
    return targets, trusted | is_negative, weights
