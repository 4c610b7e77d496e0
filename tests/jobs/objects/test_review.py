"""Edits of a finished result, and what remains of an object that is drawn over."""

import dask.array as da
import numpy as np
import pytest
import scenes
import specimens
from scipy import ndimage
from specimens import compute_iou, find_matching_object, get_centroid

import napari_o2p as o2p
from napari_o2p.jobs.objects import label_updates
from napari_o2p.jobs.objects.remnants import remove_remnants
from napari_o2p.jobs.objects.review import apply_review_edits

ROWS, COLUMNS = np.indices((60, 120))


def make_disc(row, column, radius):
    return np.hypot(ROWS - row, COLUMNS - column) < radius


@pytest.mark.parametrize(
    ("original", "drawn"),
    [
        (make_disc(30, 30, 12), make_disc(30, 34, 12)),
        (make_disc(30, 30, 12), make_disc(30, 30, 7)),
        (make_disc(30, 30, 12), make_disc(30, 30, 15)),
        (abs(ROWS - 30) < 4, (abs(ROWS - 30) < 4) & (COLUMNS < 100)),
    ],
    ids=["crescent", "ring", "covered", "tip"],
)
def test_redrawing_leaves_no_sliver(original, drawn):
    labels = np.where(original, 5, 1)
    remove_remnants(labels, drawn, min_label=2)
    assert np.array_equal(labels, ~original)


def test_redrawing_keeps_the_other_half_of_a_clump_and_a_reused_value():
    first, second, distant = make_disc(30, 30, 12), make_disc(30, 50, 12), make_disc(30, 100, 4)
    labels = 5 * (first | second | distant)
    remove_remnants(labels, first)
    assert np.array_equal(labels, 5 * (second & ~first | distant))


@pytest.fixture(scope="module")
def result(object_model):
    return o2p.segment(scenes.make_cells(5)[0], object_model)


def make_edits(instances):
    """Delete object 1, redraw object 2 smaller, and add an object in a corner."""
    edits = np.zeros(instances.shape, np.uint8)
    edits[instances == 1] = 1
    edits[ndimage.binary_erosion(instances == 2) & np.roll(instances == 2, 3, 0)] = 2
    edits[:2, :20] = 3 * (instances[:2, :20] == 0)
    return edits


def test_edits_change_only_the_edited_objects(result, object_model):
    before, edits = result.instances.copy(), make_edits(result.instances)
    reviewed = apply_review_edits(result, object_model, edits)
    last_id = int(before.max())
    expected = np.where(edits > 1, last_id + edits - 1, before * (before > 2))
    assert np.array_equal(reviewed.instances, expected) and np.array_equal(result.instances, before)
    old, new = result.objects, reviewed.objects
    assert new.classes.tolist() == [*old.classes[2:], old.classes[1], 0]
    assert new.scores.tolist() == [*old.scores[2:], 1, 1]
    assert o2p.measure(reviewed, object_model)["index"].tolist() == list(range(3, last_id + 3))


def test_empty_edits_return_the_result(result, object_model):
    assert apply_review_edits(result, object_model, 0 * result.instances) is result


def test_lazy_stack_in_small_blocks_equals_the_array(object_model, monkeypatch):
    stack = np.stack([scenes.make_cells(seed)[0] for seed in (5, 6)], axis=-1)
    eager = o2p.segment(stack, object_model, stack_axis=-1)
    edits = np.zeros(stack.shape, np.uint8)
    edits[40:70, 30:90, 1], edits[100:, :, 0] = 2, 1
    expected = apply_review_edits(eager, object_model, edits).instances
    assert not expected[100:, :, 0].any() and np.ptp(expected[40:70, 30:90, 1]) == 0
    monkeypatch.setitem(label_updates.BLOCK_SHAPES, 2, (64, 64))
    lazy = o2p.segment(da.from_array(stack, (50, 50, 1)), object_model, stack_axis=-1)
    actual = apply_review_edits(lazy, object_model, da.from_array(edits, 40)).instances
    assert isinstance(actual, da.Array) and np.array_equal(actual, expected)


def test_click_adds_the_object_under_it(ten_outlines):
    image, instances, _ = scenes.make_cells(5)
    edits = np.zeros_like(instances)
    edits[get_centroid(instances, 3)] = 2
    empty = o2p.segment(image, ten_outlines, threshold=1)
    reviewed = apply_review_edits(empty, ten_outlines, edits)
    assert compute_iou(reviewed.instances == 1, instances == 3) > 0.8


def test_section_redraws_one_slice_of_a_detection(volume_model):
    image, instances = specimens.make_balls(1, (24, 40, 44))
    result = o2p.segment(image, volume_model)
    mask, depth = (
        find_matching_object(instances == 1, result.instances),
        get_centroid(instances, 1)[0],
    )
    edits = np.zeros_like(instances)
    edits[depth] = 2 * (mask[depth] & np.roll(mask[depth], (1, 4), (0, 1)))
    expected = result.instances.copy()
    expected[depth][mask[depth] & (edits[depth] == 0)] = 0
    assert np.array_equal(apply_review_edits(result, volume_model, edits).instances, expected)


def test_invalid_arguments_are_refused(result, object_model, area_model):
    with pytest.raises(ValueError, match=r"review edits have shape \(149, 190\)"):
        apply_review_edits(result, object_model, result.instances[1:])
    image, labels, _ = scenes.make_textures()
    with pytest.raises(ValueError, match="no instances"):
        apply_review_edits(o2p.segment(image, area_model), area_model, labels)
