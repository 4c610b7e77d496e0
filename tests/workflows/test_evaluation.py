import numpy as np
import pytest
import scenes
import tifffile
from scipy import ndimage
from skimage.segmentation import expand_labels
from sklearn import metrics

import napari_o2p as o2p


def test_areas_agree_with_scikit_learn_on_new_images(area_model, tmp_path):
    images, ground_truths, _ = zip(*map(scenes.make_textures, (4, 5)), strict=True)
    ground_truths[0][:48] = 0
    tifffile.imwrite(tmp_path / "truth.tif", ground_truths[1])
    scores = o2p.evaluate(area_model, list(images), [ground_truths[0], tmp_path / "truth.tif"])
    true = np.ravel(ground_truths)
    predicted = np.ravel([result.labels for result in o2p.segment(images, area_model)])
    pair = true[true > 0], predicted[true > 0]
    assert list(scores["iou"].values()) == pytest.approx(metrics.jaccard_score(*pair, average=None))
    expected = metrics.precision_recall_fscore_support(*pair, average="macro")[:3]
    assert [scores[name] for name in ("precision", "recall", "f1")] == pytest.approx(expected)
    assert scores["left_out"] == 0.25 and 0.9 < scores["mean_iou"] < 1


def test_zero_is_scored_where_it_was_trained_as_a_class():
    model = o2p.train_areas(*scenes.make_textures(0, values=(0, 1))[:2], background=0)
    scores = o2p.evaluate(model, *scenes.make_textures(4, values=(0, 1))[:2])
    assert list(scores["iou"]) == [0, 1] and scores["left_out"] == 0


def test_objects_are_matched_on_new_images(object_model):
    image, instances, classes = scenes.make_cells(7)
    instances[instances <= 5] = 0  # so that the model detects too many
    scores = o2p.evaluate(object_model, image, classes * (instances > 0), instances=instances)
    detected = o2p.segment(image, object_model).instances
    true_count, count = len(np.unique(instances)) - 1, detected.max()
    assert scores["f1"] == pytest.approx(scenes.compute_f1(instances, detected))
    assert scores["count_error"] == pytest.approx((count - true_count) / true_count)
    assert scores["precision"] * count == pytest.approx(scores["recall"] * true_count)
    assert scores["precision"] < scores["recall"]


@pytest.fixture(scope="module")
def model_with_background_1():
    image, instances, _ = scenes.make_cells()
    return o2p.train_objects(image, instances=instances + 1, background=1)


def test_the_background_is_read_as_in_training(model_with_background_1):
    model = model_with_background_1
    image, instances, _ = scenes.make_cells(7)
    annotated = o2p.evaluate(model, image, instances=instances + 1)
    assert annotated["mean_iou"] > 0.9 and annotated["f1"] > 0.9 and annotated["left_out"] == 0
    assert o2p.evaluate(model, image, instances=instances) == annotated  # 1 is an object here
    half = (instances + 1) * (np.arange(190) < 95)
    assert o2p.evaluate(model, image, instances=half)["left_out"] == 0.5


@pytest.mark.parametrize("layout", ["cells", "large", "large and missed", "tessellation"])
def test_scores_do_not_depend_on_which_object_has_the_value_1(model_with_background_1, layout):
    image, instances, _ = scenes.make_cells(7)
    instances = instances.astype(int)
    if layout == "tessellation":
        instances = expand_labels(instances, 999)
    elif layout != "cells":
        first = ndimage.binary_dilation(instances == 1, iterations=14)
        instances[first & (instances == 0)] = 1
        image[instances == 1] = np.median(image[instances == (0 if "missed" in layout else 2)])
    shifted = np.where(instances > 0, instances + 1, 0)
    expected = o2p.evaluate(model_with_background_1, image, instances=shifted)
    for value in 2, 9:
        renamed = np.where(shifted == value, 1, shifted)
        assert o2p.evaluate(model_with_background_1, image, instances=renamed) == expected


def test_background_strokes_beside_a_few_outlines_exclude_unlabelled_pixels(
    model_with_background_1,
):
    image, instances, _ = scenes.make_cells(7)
    annotations = np.where((instances > 0) & (instances < 6), instances + 1, 0)
    annotations[::40][instances[::40] == 0] = 1
    scores = o2p.evaluate(model_with_background_1, image, instances=annotations)
    assert scores["left_out"] == pytest.approx(np.mean(annotations == 0))


def test_a_gate_is_scored_by_its_classes_or_as_a_detector(model_with_background_1):
    image, instances, _ = scenes.make_cells(7)
    gated = model_with_background_1.with_gate("centroid_x", 95)
    expected = o2p.evaluate(model_with_background_1, image, instances=instances)
    assert o2p.evaluate(gated, image, instances=instances) == expected
    scores = o2p.evaluate(gated, image, o2p.segment(image, gated).labels)
    assert scores["iou"] == {0: 1, 1: 1, 2: 1}


def test_regions_and_missing_ground_truth(region_model, area_model):
    image, instances, classes = scenes.make_cells(7)
    scores = o2p.evaluate(region_model, image, classes, regions=instances)
    assert scores["mean_iou"] > 0.8 and scores["left_out"] == pytest.approx(np.mean(classes == 0))
    with pytest.raises(ValueError, match="regions for a regions model"):
        o2p.evaluate(region_model, image, classes)
    with pytest.raises(ValueError, match="none is scored"):
        o2p.evaluate(area_model, image, 0 * classes)
