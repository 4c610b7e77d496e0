"""Rejected candidates, in the result and in training."""

import dask.array as da
import numpy as np
import pytest
import scenes
import specimens
from specimens import BACKGROUND, compute_iou, find_matching_object

import napari_o2p as o2p
from napari_o2p.jobs.objects.rejections import compute_ious, select_objects
from napari_o2p.jobs.objects.training.rejections import REJECTION_WEIGHT, apply_rejections


def make_intervals(*bounds):
    """Make one region for each (start, stop) range of columns."""
    columns = np.indices((2, 100))[1]
    return o2p.Regions.from_masks([(columns >= start) & (columns < stop) for start, stop in bounds])


def select_intervals(scores_by_interval, *rejected):
    intervals, scores = list(scores_by_interval), np.array([*scores_by_interval.values()])
    selected, _ = select_objects(make_intervals(*intervals), scores, make_intervals(*rejected))
    return sorted(intervals[index] for index in selected)


def detect_instances(image, model, **options):
    return np.asarray(model.apply_to_image(o2p.Image(image), **options).instances)


def test_ious_equal_those_of_masks():
    masks = np.random.default_rng(0).random((9, 6, 7)) < 0.4
    indices, ious, containments = compute_ious(*map(o2p.Regions.from_masks, (masks[:6], masks[6:])))
    expected = np.array([[compute_iou(a, b) for b in masks[6:]] for a in masks[:6]])
    assert np.array_equal(indices, expected.argmax(axis=1))
    assert np.allclose(ious, expected.max(axis=1))
    assert np.allclose(containments, [masks[6 + k][masks[n]].mean() for n, k in enumerate(indices)])


def test_rejected_clump_is_replaced_by_its_unequal_parts():
    scores = {(0, 30): 0.9, (0, 28): 0.85, (0, 20): 0.7, (20, 30): 0.6}
    assert select_intervals(scores, (0, 30)) == [(0, 20), (20, 30)]
    assert select_intervals(scores, (0, 30), (20, 30)) == []


def test_rejected_object_does_not_return_with_another_outline():
    assert select_intervals({(0, 30): 0.9, (2, 29): 0.8, (5, 25): 0.7}, (0, 30)) == []
    assert select_intervals({(0, 40): 0.9}, (0, 30)) == []


def test_union_with_a_rejected_object_does_not_displace_its_neighbour():
    assert select_intervals({(0, 20): 0.9, (0, 50): 0.8, (20, 50): 0.7}, (0, 20)) == [(20, 50)]


@pytest.mark.parametrize("model_name", ["ten_outlines", "shrunk_model"])
def test_rejection_removes_one_object_and_changes_no_other(model_name, request):
    model = request.getfixturevalue(model_name)
    image = (
        scenes.make_cells(5)[0] if model.shrink == 1 else specimens.make_balls(1, (150, 200), 24)[0]
    )
    before = detect_instances(image, model)
    for label in range(1, 5):
        after = detect_instances(image, model, rejections=before == label)
        assert after.max() == before.max() - 1
        for other in np.setdiff1d(before, [0, label]):
            mask = before == other
            assert compute_iou(find_matching_object(mask, after), mask) > 0.99


def test_overlapping_rejections_apply_in_tiles_of_a_lazy_image(ten_outlines, small_tiles):
    image = specimens.make_balls(2, (300, 420), 8)[0]
    before = detect_instances(image, ten_outlines)
    rejections = [before * (before % 2), before * (before % 3 == 0)]
    after = detect_instances(da.from_array(image, 128), ten_outlines, rejections=rejections)
    assert specimens.compute_f1(before * (sum(rejections) == 0), after) == 1


def test_rejections_of_another_shape_are_refused(ten_outlines):
    image, instances, _ = scenes.make_cells(5)
    with pytest.raises(ValueError, match=r"rejections have shape \(149, 190\)"):
        detect_instances(image, ten_outlines, rejections=instances[1:])


def test_only_matches_of_a_rejection_become_negative_examples():
    regions = make_intervals((0, 30), (1, 29), (0, 15), (25, 50), (60, 80))
    arguments = np.array([0.4, 0, 0, 0.2, 0.9]), np.zeros(5, bool), np.ones(5)
    targets, trusted, weights = apply_rejections(
        regions, make_intervals((0, 30), (60, 80)), *arguments
    )
    assert targets.tolist() == [0, 0, 0, 0.2, 0.9] and arguments[0][0] == 0.4
    assert trusted.tolist() == [True, True, False, False, False]
    assert weights.tolist() == [REJECTION_WEIGHT / 2, REJECTION_WEIGHT / 2, 1, 1, 1]


def make_scene_with_debris(seed):
    """Return an image, its discs, and as many slightly smaller discs that are debris."""
    nearest, distance = specimens.label_nearest_centres(seed, (170, 200), 22, 10)
    discs = nearest * (distance < np.where(nearest % 2, 8, 6.5))
    return (
        specimens.render_image(140 * (discs > 0), seed),
        discs * (discs % 2),
        discs * (1 - discs % 2),
    )


@pytest.mark.parametrize("is_separate_image", [False, True])
def test_rejections_train_the_scorer_and_not_the_pixel_stage(is_separate_image):
    images, objects, debris = zip(*map(make_scene_with_debris, range(3)), strict=True)
    annotations = [specimens.annotate_objects(objects[0], 20, strokes=False), 0 * objects[1]]
    rejections = [None, debris[1]] if is_separate_image else [debris[0], None]
    trainer = o2p.ObjectTrainer(list(images[:2]))
    before = trainer.train(instances=annotations, background=BACKGROUND)
    after = trainer.train(instances=annotations, background=BACKGROUND, rejections=rejections)
    assert np.array_equal(before.classifier.second.last, after.classifier.second.last)

    def compute_score_gap(model):
        confidence = o2p.segment(images[2], model, threshold=0).confidence
        return np.median(confidence[objects[2] > 0]) - np.median(confidence[debris[2] > 0])

    assert compute_score_gap(after) > compute_score_gap(before) + 0.02
