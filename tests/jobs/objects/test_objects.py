import numpy as np
import pytest
import scenes
from scipy import ndimage

import napari_o2p as o2p
from napari_o2p.jobs.postprocessing.slice_linking import link_slices


def test_touching_cells_and_their_classes(object_model):
    image, instances, classes = scenes.make_cells(5)
    result = o2p.segment(image, object_model)
    assert scenes.compute_f1(instances, result.instances) > 0.93
    assert np.mean(result.labels == classes) > 0.96
    assert result.objects.ids.tolist() == list(range(1, result.instances.max() + 1))
    assert result.confidence.min() >= 0 and result.confidence.max() <= 1


def test_with_threshold_retains_the_highest_scores(object_model):
    image = scenes.make_cells(5)[0]
    result = o2p.segment(image, object_model)
    threshold = float(result.objects.scores[5])
    stricter = result.with_threshold(threshold).instances
    assert np.array_equal(stricter, result.instances * (result.instances <= 5))
    assert np.array_equal(stricter, o2p.segment(image, object_model, threshold=threshold).instances)


def test_ten_cells_and_background_strokes():
    image, instances, _ = scenes.make_cells()
    annotations = instances * (instances <= 10)
    annotations[20::50][~ndimage.binary_dilation(instances, iterations=2)[20::50]] = 999
    result = o2p.segment(image, o2p.train_objects(image, instances=annotations, background=999))
    assert scenes.compute_f1(instances, result.instances) > 0.85
    assert set(np.unique(result.labels)) == {1, 999}


def test_linked_slices_are_split_at_a_constriction():
    radii = [4, 7, 8, 8, 7, 6, 5, 6, 7, 8, 8, 7, 4]
    distance = np.hypot(*(np.indices((21, 21)) - 10))
    groups = link_slices(lambda n: (n + 1) * (distance < radii[n]), [range(13)], 13)
    assert len(set(groups[:6])) == len(set(groups[7:])) == 1 and groups[0] != groups[-1]


def test_linked_slices_are_split_at_an_unusual_drop_in_overlap():
    def count_linked(lefts, widths):
        columns = np.arange(200)[None].repeat(3, axis=0)
        boxes = [
            (columns >= left) & (columns < left + width)
            for left, width in zip(lefts, widths, strict=True)
        ]
        return len(set(link_slices(lambda n: (n + 1) * boxes[n], [range(12)], 12)))

    assert count_linked([0] * 12, [40] * 6 + [21] * 6) == 2
    assert count_linked(range(0, 168, 14), [30] * 12) == 1  # slanted, in coarse steps


def test_user_candidates_replace_proposals(object_model):
    image, instances, _ = scenes.make_cells(5)
    user_candidates = [np.roll(instances, 5, axis=1), o2p.Regions.from_labels(instances)]
    detected = o2p.segment(image, object_model, candidates=user_candidates, propose=False).instances
    assert np.mean((detected > 0) == (instances > 0)) > 0.99
    model = o2p.train_objects(
        image, instances=instances, background=0, candidates=user_candidates, propose=False
    )
    assert (
        scenes.compute_f1(
            instances, o2p.segment(image, model, candidates=user_candidates).instances
        )
        > 0.9
    )


def test_paper_preset_detects_cells():
    image, instances, classes = scenes.make_cells(shape=(120, 150), radius=11)
    model = o2p.train_objects(image, classes, instances=instances, background=0, preset="paper")
    assert [settings.features for settings in model.scorer.blocks.descriptors] == [
        ("esift",),
        ("emsift", "elbp"),
    ]
    image, instances, _ = scenes.make_cells(1, shape=(120, 150), radius=11)
    assert scenes.compute_f1(instances, o2p.segment(image, model).instances) > 0.7


def test_large_objects_are_detected_at_a_smaller_scale():
    image, instances, _ = (array.repeat(6, 0).repeat(6, 1) for array in scenes.make_cells())
    model = o2p.train_objects(image, instances=instances, background=0)
    assert (
        model.shrink > 1.5
        and scenes.compute_f1(instances[::4, ::4], o2p.segment(image, model).instances[::4, ::4])
        > 0.9
    )


def test_ids_are_unique_in_a_stack_and_linked_in_a_volume(object_model):
    image = scenes.make_cells(5, shape=(70, 90))[0]
    count = o2p.segment(image, object_model).instances.max()
    slices = np.array([image] * 6)
    slices[3] = 20  # a missed slice is bridged
    assert (
        len(np.unique(o2p.segment(slices, object_model, stack_axis=0).instances)) == 5 * count + 1
    )
    linked = o2p.segment(slices, object_model)
    assert linked.instances.max() == count and np.array_equal(
        linked.instances[0], linked.instances[5]
    )
    assert len(o2p.measure(linked, object_model)["volume (px³)"]) == count


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda instances, classes: {"labels": 0 * classes}, "Nothing is annotated"),
        (
            lambda instances, classes: {
                "labels": np.arange(classes.size).reshape(classes.shape) // 99
            },
            "instance mask",
        ),
        (lambda instances, classes: {}, "pass labels, instances or both"),
        (lambda instances, classes: {"instances": instances[1:]}, r"\(149, 190\).*\(150, 190\)"),
    ],
)
def test_invalid_labels_raise_an_error_that_names_the_cause(change, message):
    image, instances, classes = scenes.make_cells()
    with pytest.raises(ValueError, match=message):
        o2p.train_objects(image, **{"background": 0} | change(instances, classes))
