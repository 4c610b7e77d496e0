"""Rejecting ambiguous labels, and models that learned nothing from them."""

from collections.abc import Sequence

import numpy as np

from napari_o2p.images.tiles import get_slices_shape
from napari_o2p.jobs.patches import Patch
from napari_o2p.learning.feature_stack import PixelExamples
from napari_o2p.learning.pixels import PixelClassifier, fit_pooled

# Skill runs from 0 (chance) to 1. Correct masks reach 0.6 or more on hard data.
MIN_SKILL = 0.3
MIN_RECALL = 0.02
MAX_STROKE_FRACTION, MIN_MASK_FRACTION = 0.25, 0.9  # of the pixels that are labelled


def check_zero_is_unambiguous(patches: Sequence[Patch]) -> None:
    """Raise a ValueError if too many pixels are labelled for strokes, and too few for masks."""
    annotated_frames = {patch.frame_index for patch in patches if patch.values}
    area = sum(
        np.prod(get_slices_shape(patch.slices))
        for patch in patches
        if patch.frame_index in annotated_frames
    )
    fraction = sum(patch.annotated_count for patch in patches) / max(area, 1)
    values = set().union(*(patch.values for patch in patches))
    if len(values) == 1 and fraction < 1:
        raise ValueError(
            f"Only class {min(values)} is annotated. Add a second class, such as background. "
            "If the labels are full masks in which 0 is a class, pass background=0."
        )
    if MAX_STROKE_FRACTION <= fraction <= MIN_MASK_FRACTION:
        raise ValueError(
            f"The labels look like full masks, but {1 - fraction:.0%} of their pixels are 0. Pass "
            "background=0 if 0 is a class, or void=0 if it means unlabelled."
        )


def check_training_succeeded(
    classifier: PixelClassifier, examples: PixelExamples, names: Sequence[str]
) -> None:
    """Raise if the classifier does little better than chance, or never predicts some class."""
    labels = examples.classes[examples.cell_indices]

    def compute_recalls(scores: np.ndarray) -> np.ndarray:
        return np.bincount(labels, scores.argmax(axis=1) == labels) / np.bincount(labels).clip(1)

    def compute_skill(scores: np.ndarray) -> float:
        return float((compute_recalls(scores).mean() * len(names) - 1) / (len(names) - 1))

    # The local network is too small to overfit; the pooled scores must be held out.
    local_skill = compute_skill(classifier.local(examples.filters))
    if local_skill < 2 * MIN_SKILL:
        pooled_skill = compute_skill(fit_pooled(examples, len(names))[1][examples.cell_indices])
        if (local_skill + pooled_skill) / 2 < MIN_SKILL:
            raise ValueError(
                "Training failed: the model follows the labels little better than guessing. Most "
                "likely they belong to other images, or are shifted or flipped. Check that images "
                "and labels are in the same order, and that the channels show these classes."
            )
    scores = classifier.predict_examples(examples).T
    worst_class = int(compute_recalls(scores).argmin())
    if compute_recalls(scores)[worst_class] < MIN_RECALL and (labels == worst_class).any():
        confused_class = int(np.bincount(scores[labels == worst_class].argmax(axis=1)).argmax())
        raise ValueError(
            f"Training failed: {names[worst_class]!r} is predicted for almost none of its "
            f"annotations, which look like {names[confused_class]!r}. Check those annotations, "
            "add more where the classes differ, or merge them."
        )
