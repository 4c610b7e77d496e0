"""The rules that assign folds, and fitting with each fold held out."""

import numpy as np
import pytest

from napari_o2p.learning.cross_validation import (
    NO_FOLD,
    FoldSplitter,
    assign_contiguous_folds,
    assign_object_folds,
    assign_stroke_folds,
    cross_validate,
)


def test_object_folds_do_not_split_an_object_across_blocks():
    labels = np.zeros((4, 8), int)
    labels[0, 1:6], labels[3, 1:6] = 2, 3
    folds = assign_object_folds(labels, block_size=4, crop_index=1)
    assert sorted(np.unique(folds[labels == label]).tolist() for label in (2, 3)) == [[0], [1]]
    assert folds[1].tolist() == [1, 1, 1, 1, 0, 0, 0, 0]


def test_an_object_keeps_its_fold_when_another_is_added():
    labels = np.zeros((40, 40), int)
    labels[2::8, 2::8] = np.arange(2, 27).reshape(5, 5)
    extended = labels + (labels > 0)
    extended[0, 0] = 2
    before, after = (assign_object_folds(each, 4, 0)[labels > 0] for each in (labels, extended))
    assert np.array_equal(before, after) and 5 <= before.sum() <= 20


def test_contiguous_folds_split_each_class_into_quarters():
    classes = np.array([0, 0, 0, 1, 0, 0, 1, 0, 0, 0])
    folds = assign_contiguous_folds(classes)
    assert folds[classes == 0].tolist() == [0, 0, 1, 1, 2, 2, 3, 3]
    assert (folds[classes == 1] == NO_FOLD).all()


@pytest.mark.parametrize(
    ("frame_indices", "expected_unit", "expected_folds"),
    [
        ([3, 3, 7, 3, 7], "image", [0, 0, 1, 0, 1]),
        ([0, 0, 0, 0, 0], "stroke", [0, 0, 1, NO_FOLD, NO_FOLD]),
    ],
)
def test_every_class_remains_in_every_training_set(frame_indices, expected_unit, expected_folds):
    classes, points = np.array([0, 0, 0, 1, 1]), np.array([[0, x] for x in (0, 10, 60, 20, 30)])
    unit, folds = assign_stroke_folds(classes, np.array(frame_indices), points)
    assert (unit, folds.tolist()) == (expected_unit, expected_folds)


@pytest.mark.parametrize(("by_image", "expected"), [(True, [1, 1, 1]), (False, [1, 2, 0])])
def test_splitter_holds_out_crops_or_blocks(by_image, expected):
    splitter = FoldSplitter({"crop": 4}, by_image, block_size=10)
    assert splitter.assign_folds("crop", np.array([[0, 9], [0, 10], [15, 15]])).tolist() == expected


def test_cross_validate_excludes_each_fold_but_no_whole_stratum():
    folds, strata = np.array([0, 0, 1, 1]), np.array([5, 6, 5, 5])
    fits = cross_validate(lambda mask: np.flatnonzero(mask).tolist(), folds, strata)
    assert fits.final == [0, 1, 2, 3] and fits.by_fold == {0: [1, 2, 3], 1: [0, 1]}
