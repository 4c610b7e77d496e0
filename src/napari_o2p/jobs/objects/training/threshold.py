"""Choosing the score threshold from held-out scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from napari_o2p.jobs.objects.ground_truth import GroundTruth
from napari_o2p.jobs.objects.pixel_stage import PixelStage
from napari_o2p.jobs.objects.rescoring import Rescorer
from napari_o2p.jobs.objects.scoring import Scorer
from napari_o2p.jobs.objects.selection import suppress_non_maxima
from napari_o2p.jobs.objects.training.annotations import TrainingCrop
from napari_o2p.learning.metrics import Quality
from napari_o2p.proposals.candidates import ProposalGenerator
from napari_o2p.proposals.cpmc.graph import make_summation_matrix
from napari_o2p.proposals.training import compute_object_ious
from napari_o2p.regions import Regions

THRESHOLDS = np.arange(0.1, 0.76, 0.01)
MATCH_IOU = 0.5  # a detection matches an object if their IoU is above this
FAILURE_F1, FAILURE_MIN_OBJECTS = 0.1, 20  # training has failed below this F1, given enough objects
CHANCE_SCORE = 0.2  # it has also failed if both F1 and foreground IoU are below this
SMOOTHING_RADIUS = 4  # of the Hann window over `THRESHOLDS`, in steps


@dataclass(frozen=True)
class MatchCounts:
    """At each of `THRESHOLDS`: the numbers of (matched, true, detected) objects, and a confusion
    matrix of pixels whose first class is the background."""

    matches: np.ndarray
    confusion_matrices: np.ndarray

    @classmethod
    def from_scores(
        cls,
        regions: Regions,
        scores: np.ndarray,
        ground_truth: GroundTruth,
        classes: np.ndarray,
        values: np.ndarray | bool = True,
        counted: np.ndarray | bool = True,
    ) -> MatchCounts:
        """Select candidates by their (regions, classes) `scores`, and match them to `ground_truth`.

        `values` masks the labels of the ground truth that count, and `counted` the regions.
        """
        selected, atom_labels = suppress_non_maxima(regions, scores.max(axis=1))
        class_count, predicted_classes = len(classes) + 1, 1 + scores[selected].argmax(axis=1)
        is_detected = (scores[selected].max(axis=1) > THRESHOLDS[:, None]).astype(float)
        is_detected *= np.broadcast_to(counted, len(regions))[selected]
        sizes = ground_truth.pixel_counts * values
        intersections = (
            make_summation_matrix(atom_labels, len(selected) + 1).tocsr()
            @ ground_truth.count_atom_pixels(regions.atoms)
        )[1:]
        ious, trusted = compute_object_ious(intersections, ground_truth.pixel_counts)
        true_classes = np.append(
            [class_count, 0], 1 + np.searchsorted(classes, ground_truth.classes)
        )
        is_match = (ious.data > MATCH_IOU) & (true_classes[ious.col] == predicted_classes[ious.row])
        matched_count = is_detected[:, ious.row[is_match]].sum(axis=1)
        true_count = np.full(len(is_detected), np.count_nonzero(sizes[2:]))

        class_areas = intersections @ np.eye(class_count + 1)[true_classes, :class_count]
        tables = np.einsum(
            "tn,ni,nj->tij",
            is_detected,
            class_areas,
            np.eye(class_count)[predicted_classes],
            optimize=True,
        )
        missed = np.bincount(true_classes, sizes, class_count + 1)[:class_count] - tables.sum(
            axis=2
        )
        tables[:, :, 0] = missed.clip(0)
        return cls(np.column_stack([matched_count, true_count, is_detected @ trusted]), tables)

    def __add__(self, other: MatchCounts) -> MatchCounts:
        return MatchCounts(
            self.matches + other.matches, self.confusion_matrices + other.confusion_matrices
        )

    def compute_objective(self, by_area: bool) -> np.ndarray:
        """Return the F1 at each threshold, plus the mean IoU of pixels if `by_area`."""
        objective = 2 * self.matches[:, 0] / self.matches[:, 1:].sum(axis=1).clip(1)
        if by_area:
            objective += [
                Quality(tuple(range(len(table))), table).mean_iou
                for table in self.confusion_matrices
            ]
        return objective

    @property
    def has_failed(self) -> bool:
        """Whether the matches are at chance level at every threshold."""
        f1 = self.compute_objective(by_area=False).max()
        tables = self.confusion_matrices
        unions = tables.sum(axis=(1, 2)) - tables[:, 0, 0]
        foreground_iou = (tables[:, 1:, 1:].sum(axis=(1, 2)) / unions.clip(1)).max()
        is_chance = f1 < FAILURE_F1 or max(f1, foreground_iou) < CHANCE_SCORE
        return bool(self.matches[0, 1] >= FAILURE_MIN_OBJECTS and is_chance)

    def select_threshold(
        self, prior_threshold: float, prior_strength: float, by_area: bool = False
    ) -> int:
        """Return the index of the threshold that maximizes `compute_objective`.

        The curve is noisy with few objects, so it is smoothed, and has a quadratic penalty on the
        distance from `prior_threshold`.
        """
        window = np.hanning(2 * SMOOTHING_RADIUS + 1) / SMOOTHING_RADIUS
        padded = np.pad(self.compute_objective(by_area), SMOOTHING_RADIUS, "edge")
        smoothed = np.convolve(padded, window, "valid")
        return int(np.argmax(smoothed - prior_strength * (THRESHOLDS - prior_threshold) ** 2))

    def get_quality(self, threshold_index: int, values: tuple[int, ...], held_out: str) -> Quality:
        """Return the scores at one threshold. `values` are the background, then the classes."""
        matched_count, true_count, detected_count = (
            self.matches[threshold_index].round().astype(int).tolist()
        )
        table = self.confusion_matrices[threshold_index].round().astype(np.int64)
        return Quality(
            values,
            table,
            held_out,
            (matched_count, true_count, detected_count) if held_out else None,
        )


@dataclass(frozen=True)
class HeldOutPrediction:
    """Held-out scores in a `crop`. The rest is as in `MatchCounts.from_scores`."""

    crop: TrainingCrop
    regions: Regions
    scores: np.ndarray
    ground_truth: GroundTruth
    values: np.ndarray | bool = True
    counted: np.ndarray | bool = True

    def count_matches(self, classes: np.ndarray) -> MatchCounts:
        return MatchCounts.from_scores(
            self.regions, self.scores, self.ground_truth, classes, self.values, self.counted
        )


class FittedStages(NamedTuple):
    """The stages of an objects model, its held-out `counts`, and its index in `THRESHOLDS`."""

    classifier: PixelStage
    generator: ProposalGenerator
    scorer: Scorer
    counts: MatchCounts
    threshold_index: int
    held_out: str
    predictions: Sequence[HeldOutPrediction]
    pretrained: Rescorer | None = None
    cached_arrays: Sequence[object] = ()  # which the next fit reuses if they are still referenced
