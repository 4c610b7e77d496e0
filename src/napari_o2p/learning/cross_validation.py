"""The rules that assign examples to folds, and fitting with each fold held out.

Each stage of a model is fitted on held-out outputs of the previous stage, so that it sees the same
errors in training as on new images.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import scipy
from scipy import sparse

from napari_o2p.kernels import parallel

FOLD_COUNT = 3  # for the stages of an objects model
PIXEL_FOLD_COUNT = 4  # for a pixel classifier that is trained on strokes
WITHIN_CROP_FOLD_COUNT = 2  # of `assign_object_folds`
MIN_FOLD_FRACTION = 0.2  # of the objects; if hashing gives a fold fewer, they alternate
NO_FOLD = -1  # marks an example that is never held out
STROKE_GAP = 16  # pixels; annotated pixels that are closer than this belong to one stroke


def hash_indices(indices: np.ndarray) -> np.ndarray:
    """Map each integer to a fixed pseudorandom number from 0 to 1, by multiply-xorshift rounds."""
    state = indices.astype(np.uint64) + np.uint64(1)
    for _ in range(3):
        state *= np.uint64(0x9E3779B97F4A7C15)
        state ^= state >> np.uint64(31)
    return (state >> np.uint64(11)) / 2.0**53


def can_hold_out_crops(crop_count: int) -> bool:
    """Return whether there are enough crops for each fold to consist of whole crops."""
    return crop_count >= 2 * FOLD_COUNT


def assign_group_folds(group_indices: Any, fold_count: int = FOLD_COUNT) -> Any:
    """Assign whole groups, such as crops, frames or strokes, to folds in round-robin order."""
    return group_indices % fold_count


def assign_object_folds(object_labels: np.ndarray, block_size: int, crop_index: int) -> np.ndarray:
    """Return the fold of each pixel of a crop, holding out whole objects.

    Pixels where `object_labels` is 0 alternate in a checkerboard of `block_size` pixels.
    """
    lines = (np.arange(length) // block_size for length in object_labels.shape)
    groups = reduce(np.add, np.ix_(*lines))
    is_object = object_labels > 0
    labels = object_labels[is_object]
    _, first_pixels, object_indices = np.unique(labels, return_index=True, return_inverse=True)
    # A hash of its position keeps an object in its fold when others are added.
    object_groups = (hash_indices(np.flatnonzero(is_object)[first_pixels]) < 0.5).astype(np.intp)
    if min(object_groups.sum(), np.sum(object_groups == 0)) < MIN_FOLD_FRACTION * len(first_pixels):
        object_groups = np.arange(len(first_pixels))
    groups[is_object] = object_groups[object_indices]
    return assign_group_folds(crop_index + groups, WITHIN_CROP_FOLD_COUNT).astype(np.uint8)


def assign_contiguous_folds(classes: np.ndarray) -> np.ndarray:
    """Split the examples of each class into consecutive runs of equal length.

    With examples in spatial order, folds are other images or other ends of a stroke. A class with
    fewer examples than folds gets `NO_FOLD`.
    """
    folds = np.full(len(classes), NO_FOLD)
    for class_index in np.unique(classes):
        rows = np.flatnonzero(classes == class_index)
        if len(rows) >= PIXEL_FOLD_COUNT:
            folds[rows] = np.arange(len(rows)) * PIXEL_FOLD_COUNT // len(rows)
    return folds


def assign_stroke_folds(
    classes: np.ndarray, frame_indices: np.ndarray, points: np.ndarray
) -> tuple[str, np.ndarray]:
    """Return the unit that is held out, "image" or "stroke", and the fold of each example.

    Frames are held out if every class then remains in every training set, and else strokes. A
    class with a single stroke gets `NO_FOLD`. `points` has shape (examples, ndim).
    """
    class_masks = [classes == class_index for class_index in np.unique(classes)]
    folds = assign_group_folds(np.unique(frame_indices, return_inverse=True)[1], PIXEL_FOLD_COUNT)
    if all(np.ptp(folds[mask]) for mask in class_masks):
        return "image", folds
    # Examples of other frames or classes are at a distance of at least 2, so they are not linked.
    coordinates = np.column_stack([points / STROKE_GAP, 2 * frame_indices, 2 * classes])
    pairs = scipy.spatial.KDTree(coordinates).query_pairs(1, output_type="ndarray")
    graph = sparse.coo_array((np.ones(len(pairs)), tuple(pairs.T)), (len(coordinates),) * 2)
    strokes = sparse.csgraph.connected_components(graph, directed=False)[1]
    folds = np.full(len(classes), NO_FOLD)
    for mask in class_masks:
        stroke_indices = np.unique(strokes[mask], return_inverse=True)[1]
        if stroke_indices.any():
            folds[mask] = assign_group_folds(stroke_indices, PIXEL_FOLD_COUNT)
    return "stroke", folds


@dataclass(frozen=True)
class FoldSplitter:
    """Holds out whole crops if `by_image`, and else squares of `block_size` pixels within them."""

    crop_indices: Mapping[Any, int]
    by_image: bool
    block_size: float

    def get_crop_fold(self, crop: Hashable) -> int:
        """Return the fold of a whole crop, for use if `by_image`."""
        return assign_group_folds(self.crop_indices[crop])

    def assign_folds(self, crop: Hashable, points: np.ndarray) -> np.ndarray:
        """Return the fold of each of a crop's (..., ndim) `points`."""
        if self.by_image:
            return np.full(points.shape[:-1], self.get_crop_fold(crop))
        blocks = (points // self.block_size).sum(axis=-1).astype(int)
        return assign_group_folds(self.crop_indices[crop] + blocks)


@dataclass(frozen=True)
class CrossValidated[T]:
    """The `final` fit to all examples, and in `by_fold` the fit that excludes each fold."""

    final: T
    by_fold: Mapping[int, T]


def cross_validate[T](
    fit: Callable[[np.ndarray], T], folds: np.ndarray, strata: np.ndarray, min_fold_count: int = 2
) -> CrossValidated[T]:
    """Call `fit` with the mask of all examples, and with that of each training set.

    A value of `strata` that occurs only in the held-out fold stays in the training set.
    """

    def fit_excluding_fold(fold: int) -> T:
        is_training = folds != fold
        return fit(is_training | ~np.isin(strata, strata[is_training]))

    fold_count = max(folds.max(initial=0) + 1, min_fold_count)
    # No example is in fold number `fold_count`, so the first fit is to all of them.
    final, *by_fold = parallel.map_in_threads(
        fit_excluding_fold, [fold_count, *range(fold_count)], report_progress=True
    )
    return CrossValidated(final, dict(enumerate(by_fold)))
