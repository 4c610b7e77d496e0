"""Annotations that a result must agree with."""

from types import SimpleNamespace

import dask.array as da
import numpy as np
import pytest
import scenes
import specimens
from scipy import ndimage
from specimens import BACKGROUND, compute_f1, compute_iou, find_matching_object, get_centroid

import napari_o2p as o2p
from napari_o2p.jobs.objects.corrections import Corrections
from napari_o2p.jobs.objects.ground_truth import FIRST_OBJECT, GroundTruth


def contains_drawn_objects(annotations, detected):
    masks = (annotations == value for value in np.setdiff1d(annotations, [0, BACKGROUND]))
    return all(
        np.array_equal(mask, find_matching_object(mask, np.asarray(detected))) for mask in masks
    )


def make_shifted_outlines(instances, step=3):
    """Return every `step`-th object, shifted by one pixel along each axis."""
    return np.roll(instances * (instances % step == 0), (1, -1), (-2, -1))


def test_outlines_are_in_the_result_as_drawn_at_any_threshold(ten_outlines):
    image, instances, _ = scenes.make_cells(5)
    annotations = make_shifted_outlines(instances)
    annotations[:4, :30] = 500  # where there is nothing to see
    result = o2p.segment(image, ten_outlines, corrections=annotations)
    assert (
        contains_drawn_objects(annotations, result.instances)
        and compute_f1(instances, result.instances) > 0.9
    )
    assert contains_drawn_objects(annotations, result.with_threshold(0.05).instances)
    for threshold in (0.999, 1.0):
        thresholded = result.with_threshold(threshold).instances
        assert contains_drawn_objects(annotations, thresholded) and np.array_equal(
            thresholded > 0, annotations > 0
        )


@pytest.mark.parametrize(("drawn_width", "is_remnant_allowed"), [(34, False), (20, True)])
def test_remnant_of_a_redrawn_detection_is_no_object_if_it_is_a_sliver(
    drawn_width, is_remnant_allowed
):
    columns = np.indices((4, 60))[1]
    detection, neighbour = columns < 40, (columns >= 40) & (columns < 44)
    drawn = columns < drawn_width
    regions = o2p.Regions.from_masks([detection, detection & ~drawn, neighbour])
    labels = FIRST_OBJECT * drawn.astype(np.int32)
    corrections = Corrections(GroundTruth(labels, np.ones(1)), labels)
    maps = SimpleNamespace(probabilities=np.full((4, *labels.shape), 0.25))
    is_allowed = corrections.get_allowed_mask(regions, np.array([0.9, 0.8, 0.7]), maps)
    assert is_allowed.tolist() == [False, is_remnant_allowed, True]


def test_small_outline_in_the_centre_of_a_detection_leaves_no_ring(ten_outlines):
    image, instances, _ = scenes.make_cells(5)
    annotations, (y, x) = np.zeros_like(instances), get_centroid(instances, 4)
    annotations[y - 1 : y + 2, x - 4 : x + 5] = 2
    detected = o2p.segment(image, ten_outlines, corrections=annotations).instances
    assert np.array_equal(detected[instances == 4] > 0, annotations[instances == 4] > 0)


def test_empty_corrections_change_nothing(ten_outlines):
    image, instances, _ = scenes.make_cells(5)
    corrected = o2p.segment(image, ten_outlines, corrections=0 * instances)
    assert np.array_equal(corrected.instances, o2p.segment(image, ten_outlines).instances)


def test_an_outline_splits_or_joins_objects(ten_outlines):
    image, instances, _ = scenes.make_cells(5)
    annotations = np.where(instances == 1, 1 + (np.arange(190) > get_centroid(instances, 1)[1]), 0)
    annotations[ndimage.binary_dilation(instances == 2, iterations=14) & (annotations == 0)] = 3
    assert contains_drawn_objects(
        annotations, o2p.segment(image, ten_outlines, corrections=annotations).instances
    )


def test_background_stroke_suppresses_an_object(ten_outlines):
    image, instances, _ = scenes.make_cells(5)
    annotations, (y, x) = np.zeros_like(instances), get_centroid(instances, 4)
    annotations[y, x - 3 : x + 4] = annotations[:, :40] = BACKGROUND
    result = o2p.segment(image, ten_outlines, corrections=annotations)
    for detected in (result.instances, result.with_threshold(0.3).instances):
        assert not detected[annotations > 0].any() and np.mean(detected[instances == 4] > 0) < 0.1
    untouched = instances * ~np.isin(instances, instances[annotations > 0])
    assert compute_f1(untouched, result.instances) > 0.9


def test_a_drawn_object_gets_the_class_that_it_looks_like(object_model):
    image, instances, classes = scenes.make_cells(5)
    result = o2p.segment(image, object_model, corrections=instances)
    assert contains_drawn_objects(instances, result.instances)
    assert np.mean((result.labels == classes)[classes > 0]) > 0.9
    assert len(o2p.measure(result, object_model)["area (px²)"]) == instances.max()


def test_outlines_are_exact_though_the_model_shrinks_the_image(shrunk_model):
    image, instances = specimens.make_balls(1, (261, 303), 24)
    annotations = make_shifted_outlines(instances)
    annotations[1, 1:4], annotations[3, 10:60], annotations[-9:] = 500, 501, BACKGROUND
    detected = o2p.segment(image, shrunk_model, corrections=annotations).instances
    assert (
        shrunk_model.shrink > 1.5
        and contains_drawn_objects(annotations, detected)
        and not detected[-9:].any()
    )


@pytest.mark.parametrize(
    ("name", "radius", "shape"), [("ten_outlines", 8, (300, 420)), ("shrunk_model", 24, (330, 990))]
)
def test_tiles_agree_with_the_whole(name, radius, shape, request):
    model, (image, instances) = (
        request.getfixturevalue(name),
        specimens.make_balls(2, shape, radius),
    )
    annotations = make_shifted_outlines(instances, 2)
    annotations[100:103][annotations[100:103] == 0] = BACKGROUND
    whole = o2p.segment(image, model, corrections=annotations).instances
    request.getfixturevalue("small_tiles")
    for array in (image, da.from_array(image, 128)):
        result = o2p.segment(array, model, corrections=annotations)
        detected = np.asarray(result.instances)
        assert len(result.tile_grid.tiles) > 1 and not detected[annotations == BACKGROUND].any()
        assert contains_drawn_objects(annotations, detected) and compute_f1(whole, detected) > 0.98


def test_an_outline_that_is_longer_than_a_tile_stays_one_object(ten_outlines, small_tiles):
    image, instances = specimens.make_balls(2, (120, 620), 8)
    annotations = np.zeros_like(instances)
    annotations[50:60, 20:600] = 1
    assert len(ten_outlines.tiling.make_tiles(image.shape)) > 2
    assert contains_drawn_objects(
        annotations, o2p.segment(image, ten_outlines, corrections=annotations).instances
    )


@pytest.mark.parametrize("axis", range(3))
def test_a_section_becomes_a_whole_object(volume_model, axis):
    image, instances = specimens.make_balls(1, (24, 40, 44))
    annotations = specimens.annotate_sections(instances, [1, 2, 3], axis)
    result = o2p.segment(image, volume_model, corrections=annotations)
    assert compute_f1(instances, result.instances) > 0.9
    for detected in (result.instances, result.with_threshold(0.999).instances):
        for value in (1, 2, 3):
            mask, index = (
                find_matching_object(annotations == value, detected),
                get_centroid(instances, value)[axis],
            )
            assert compute_iou(mask, instances == value) > 0.7
            assert np.array_equal(mask.take(index, axis), annotations.take(index, axis) == value)


def test_section_is_exact_with_a_2d_model_in_a_volume(ten_outlines):
    image, instances = specimens.make_balls(1, (22, 60, 70), 8)
    annotations = specimens.annotate_sections(instances, [1, 2])
    detected = o2p.segment(image, ten_outlines, corrections=annotations).instances
    for value in (1, 2):
        mask, index = (
            find_matching_object(annotations == value, detected),
            get_centroid(instances, value)[0],
        )
        assert np.array_equal(mask[index], annotations[index] == value)
        assert compute_iou(mask, instances == value) > 0.6


def test_a_thin_stroke_counts_though_the_model_shrinks_the_image(shrunk_model):
    image, instances = specimens.make_balls(1, (130, 150), 24)
    y, x = get_centroid(instances, 1)
    for row in range(y, y + 3):
        annotations = np.zeros_like(instances)
        annotations[row, x - 10 : x + 10] = BACKGROUND
        detected = o2p.segment(image, shrunk_model, corrections=annotations).instances
        assert np.mean(detected[instances == 1] > 0) < 0.1


def test_stroke_suppresses_a_ball_beside_a_section_on_two_slices():
    image, instances = specimens.make_balls(1, (24, 40, 44))
    model = o2p.train_objects(
        image, instances=instances * (instances < 6), background=BACKGROUND, spacing=(1, 1, 1)
    )
    annotations, (z, y, x) = np.zeros_like(instances), get_centroid(instances, 1)
    annotations[z : z + 2] = instances[z : z + 2] == 1
    z, y, x = get_centroid(instances, 2)
    annotations[z, y, x - 2 : x + 3] = BACKGROUND
    detected = o2p.segment(image, model, corrections=annotations).instances
    assert compute_iou(find_matching_object(annotations == 1, detected), instances == 1) > 0.7
    assert np.mean(detected[instances == 2] > 0) < 0.1


def test_corrections_of_another_shape_are_refused(ten_outlines):
    image, instances, _ = scenes.make_cells(5)
    with pytest.raises(ValueError, match=r"\(149, 190\).*\(150, 190\)"):
        o2p.segment(image, ten_outlines, corrections=instances[1:])
