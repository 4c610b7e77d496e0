"""Points and brush dots among the annotations are clicks on objects."""

import dask.array as da
import numpy as np
import pytest
import scenes
import specimens
from scipy import ndimage
from skimage.morphology import disk
from specimens import BACKGROUND, compute_f1, compute_iou, find_matching_object, get_centroid

import napari_o2p as o2p
from napari_o2p.jobs.objects import label_updates
from napari_o2p.jobs.objects.click_expansion import expand_clicks

IMAGE, INSTANCES, CLASSES = scenes.make_cells(5)


def make_dots(instances, labels, radius=0):
    dots = np.zeros_like(instances)
    for label in labels:
        dots[get_centroid(instances, label)] = label
    return ndimage.grey_dilation(dots, footprint=disk(radius)) if radius else dots


def compute_min_iou(expanded, instances, labels):
    return min(compute_iou(expanded == label, instances == label) for label in labels)


@pytest.mark.parametrize("radius", [0, 1, 4])
def test_dots_expand_to_their_objects(radius):
    dots = make_dots(INSTANCES, range(1, 9), radius)
    expanded = expand_clicks(o2p.Image(IMAGE), scenes.make_read_only(dots), BACKGROUND)
    assert compute_min_iou(expanded, INSTANCES, range(1, 9)) > 0.7


def test_training_on_points_detects_whole_objects():
    model = o2p.train_objects(IMAGE, instances=make_dots(INSTANCES, range(2, 12)), background=1)
    assert compute_f1(INSTANCES, o2p.segment(IMAGE, model).instances) > 0.9


def test_points_of_one_class_stay_separate_objects():
    points = (make_dots(INSTANCES, range(1, INSTANCES.max() + 1)) > 0).astype(np.uint8)
    expanded = expand_clicks(o2p.Image(IMAGE), points, 0, are_classes=True)
    assert compute_f1(INSTANCES, ndimage.label(expanded)[0]) == 1


def test_dot_in_corrections_is_its_whole_object(ten_outlines):
    dots = make_dots(INSTANCES, [3]) + make_dots(INSTANCES, [4], radius=3)
    result = o2p.segment(IMAGE, ten_outlines, corrections=dots)
    assert compute_f1(INSTANCES, result.instances) > 0.95
    drawn = result.with_threshold(1).instances
    for mask in (INSTANCES == 3, INSTANCES == 4):
        assert compute_iou(find_matching_object(mask, drawn), mask) > 0.8


@pytest.mark.parametrize("radius", [2, 3, 6])
def test_outlines_of_small_round_objects_are_not_clicks(radius):
    image, instances = specimens.make_balls(0, (80, 90), radius, gap=4)
    assert expand_clicks(o2p.Image(image), instances, BACKGROUND) is instances


def test_stray_pixels_are_not_clicks():
    outlines = INSTANCES * (INSTANCES < 6)
    outlines[get_centroid(INSTANCES, 1)] = 77
    distances = ndimage.distance_transform_edt(INSTANCES == 0)
    outlines.flat[distances.argmax()] = 2
    for background in (0, BACKGROUND):
        assert np.array_equal(expand_clicks(o2p.Image(IMAGE), outlines, background), outlines)


def test_click_stays_in_its_frame_of_a_lazy_stack(monkeypatch):
    monkeypatch.setitem(label_updates.BLOCK_SHAPES, 2, (64, 64))
    dots = np.stack([make_dots(INSTANCES, labels) for labels in ([1, 2], [], [3])])
    stack = o2p.Image(da.from_array(np.stack([IMAGE] * 3), 50), stack_axis=0)
    expanded = np.asarray(expand_clicks(stack, da.from_array(dots, 50), BACKGROUND))
    assert [np.unique(frame).tolist() for frame in expanded] == [[0, 1, 2], [0], [0, 3]]
    assert compute_min_iou(expanded.max(axis=0), INSTANCES, [1, 2, 3]) > 0.7


def test_click_in_a_volume_is_a_whole_ball():
    image, instances = specimens.make_balls(1, (24, 40, 44))
    expanded = expand_clicks(o2p.Image(image), make_dots(instances, [1, 2, 3]), BACKGROUND)
    assert compute_min_iou(expanded, instances, [1, 2, 3]) > 0.6
