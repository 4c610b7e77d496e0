"""Metrics that compare a segmentation with the ground truth."""

from dataclasses import dataclass

import numpy as np

from napari_o2p.regions import Regions, renumber_labels
from napari_o2p.validation import check_shape


@dataclass(frozen=True)
class Quality:
    """How predictions compare with the ground truth.

    Attributes
    ----------
    classes : tuple of int
    confusion : (classes, classes) array
        Counts, with the true class down the rows and the predicted one along the columns.
    held_out : str
        The unit that was held out of training: "image", "stroke", "region", "block",
        "object" or "".
    matches : (matched, true, found) or None
        For objects, the counts behind `precision`, `recall` and `f1`, which are NaN without them.
    """

    classes: tuple[int, ...]
    confusion: np.ndarray
    held_out: str = ""
    matches: tuple[int, int, int] | None = None

    def __post_init__(self) -> None:
        check_shape("confusion", self.confusion, (len(self.classes), len(self.classes)))

    @property
    def iou(self) -> np.ndarray:
        """Intersection over union for each class; NaN for those absent from the ground truth."""
        true_counts, intersection = self.confusion.sum(axis=1), np.diag(self.confusion)
        union = true_counts + self.confusion.sum(axis=0) - intersection
        return np.divide(
            intersection, union, out=np.full(len(intersection), np.nan), where=true_counts > 0
        )

    @property
    def mean_iou(self) -> float:
        return float(np.nanmean(self.iou)) if self.confusion.any() else np.nan

    @property
    def precision(self) -> float:
        return self.matches[0] / max(self.matches[2], 1) if self.matches else np.nan

    @property
    def recall(self) -> float:
        return self.matches[0] / max(self.matches[1], 1) if self.matches else np.nan

    @property
    def f1(self) -> float:
        return compute_f1(np.array(self.matches)) if self.matches else np.nan


def compute_confusion(
    ground_truth: np.ndarray,
    predicted: np.ndarray,
    class_count: int,
    weights: np.ndarray | None = None,
) -> np.ndarray:
    """Compute the confusion matrix of class indices below `class_count`."""
    pairs = ground_truth.astype(np.intp).ravel() * class_count + predicted.ravel()
    return np.bincount(pairs, weights, class_count * class_count).reshape(class_count, class_count)


def count_matches(ground_truth: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Count the (matched, true, predicted) objects of two instance images, at IoU > 0.5."""
    objects = Regions.from_labels(ground_truth)
    ids, renumbered = renumber_labels(predicted)
    overlaps = objects.count_overlaps(renumbered, len(ids) + 1).tocoo()
    predicted_areas = np.bincount(renumbered.ravel())
    union = objects.areas[overlaps.row] + predicted_areas[overlaps.col] - overlaps.data
    match_count = np.sum((2 * overlaps.data > union) & (overlaps.col > 0))
    return np.array([match_count, len(objects), len(ids)])


def compute_f1(matches: np.ndarray) -> float:
    """Compute the F1 score from a sum of `count_matches` results."""
    return float(2 * matches[0] / max(matches[1] + matches[2], 1))
