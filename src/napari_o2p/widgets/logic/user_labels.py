"""What each outcome of a tool does to the annotations, rejections and review edits of a frame."""

from dataclasses import dataclass

import numpy as np

from napari_o2p.jobs.objects.remnants import remove_remnants
from napari_o2p.widgets.logic.schemes import BACKGROUND

CONTRADICTION_IOU = 0.5  # above which a new outline withdraws a rejection


@dataclass
class UserLabels:
    """The user's label images in one plane or volume. The methods modify them in place.

    Attributes
    ----------
    annotations : array
    rejections : list of arrays
        Each nonzero value is one rejected candidate. Overlapping ones are in different arrays.
    review_edits : array
        0 where the result is untouched, `BACKGROUND` where it has no object, and larger values for
        drawn objects.
    next_annotation, next_edit : int
        The first values that the whole image does not use, in its annotations and in the others.
    """

    annotations: np.ndarray
    rejections: list[np.ndarray]
    review_edits: np.ndarray
    next_annotation: int
    next_edit: int

    def copy_as_int64(self) -> UserLabels:
        return UserLabels(
            self.annotations.astype(np.int64),
            [labels.astype(np.int64) for labels in self.rejections],
            self.review_edits.astype(np.int64),
            self.next_annotation,
            self.next_edit,
        )

    def annotate_objects(self, masks: list[np.ndarray], replaced_value: int | None = None) -> int:
        """Annotate each mask as an object, in place of what it redraws. Return the first value."""
        first_value = replaced_value or self.next_annotation
        _draw_objects(self.annotations, masks, first_value)
        self._clear_review_edits(masks)
        for mask in masks:
            self._withdraw_rejections(mask)
        return first_value

    def reject_objects(self, masks: list[np.ndarray]) -> None:
        """Record that no mask is an object, without claiming that its pixels are background."""
        for value, mask in enumerate(masks, self.next_edit):
            self.annotations[mask & (self.annotations > BACKGROUND)] = 0
            labels = next((x for x in self.rejections if not x[mask].any()), None)
            if labels is None:
                labels = np.zeros_like(self.annotations)
                self.rejections.append(labels)
            labels[mask] = value
        self._clear_review_edits(masks)

    def annotate_background(self, masks: list[np.ndarray], background: int) -> None:
        self.annotations[np.any(masks, axis=0)] = background
        self._clear_review_edits(masks)

    def draw_in_result(self, masks: list[np.ndarray], replaced_value: int | None = None) -> int:
        """Add each mask to the result as an object. Return the first value."""
        first_value, was_edited = replaced_value or self.next_edit, self.review_edits > 0
        _draw_objects(self.review_edits, masks, first_value)
        # A detection that an earlier edit replaced must not reappear.
        self.review_edits[was_edited & (self.review_edits == 0)] = BACKGROUND
        return first_value

    def remove_from_result(self, masks: list[np.ndarray]) -> None:
        self.review_edits[np.any(masks, axis=0)] = BACKGROUND

    def _clear_review_edits(self, masks: list[np.ndarray]) -> None:
        """Let a newer correction show, which review edits would otherwise override."""
        if self.review_edits.any():
            remove_remnants(self.review_edits, np.any(masks, axis=0), min_label=BACKGROUND + 1)
            self.review_edits[np.any(masks, axis=0)] = 0

    def _withdraw_rejections(self, mask: np.ndarray) -> None:
        for labels in self.rejections:
            for value in np.unique(labels[mask & (labels > 0)]):
                rejected = labels == value
                if np.sum(rejected & mask) > CONTRADICTION_IOU * np.sum(rejected | mask):
                    labels[rejected] = 0


def _draw_objects(labels: np.ndarray, masks: list[np.ndarray], first_value: int) -> None:
    labels[labels == first_value] = 0
    remove_remnants(labels, np.any(masks, axis=0), min_label=BACKGROUND + 1)
    for value, mask in enumerate(masks, first_value):
        labels[mask] = value
