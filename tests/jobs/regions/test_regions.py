import numpy as np
import pytest
import scenes
from scipy import ndimage

import napari_o2p as o2p


def test_five_points_a_class_with_ids_in_the_billions(region_model):
    image, instances, classes = scenes.make_cells(5)
    result = o2p.classify(image, instances.astype(np.int64) * 10**9, region_model)
    assert result.ids.tolist() == [n * 10**9 for n in range(1, instances.max() + 1)]
    assert np.array_equal(result.labels, classes)
    np.testing.assert_allclose(result.probabilities.sum(axis=1), 1, atol=1e-5)


@pytest.mark.parametrize("difference", ["brightness", "size", "one of 40 channels"])
def test_small_cells_that_differ_in_one_way(difference):
    _, instances, classes = scenes.make_cells(radius=5)
    if difference == "size":
        instances = instances * (
            (classes == 2) | (ndimage.distance_transform_edt(instances > 0) > 1.5)
        )
    image = np.random.default_rng(0).normal(
        100.0 * (instances > 0), 8, (40 if "40" in difference else 1, *classes.shape)
    )
    image[-1] += 25 * (classes == 7) * (difference != "size")
    model = o2p.train_regions(
        image, scenes.make_point_annotations(instances, classes), instances, channel_axis=0
    )
    assert (
        np.mean(
            o2p.classify(image, instances, model).labels[instances > 0] == classes[instances > 0]
        )
        > 0.93
    )


def test_small_cells_that_differ_in_the_size_of_their_grain():
    _, instances, classes = scenes.make_cells(radius=6)
    noise = np.random.default_rng(0).normal(50, 12, classes.shape)
    coarse = noise.repeat(2, 0).repeat(2, 1)[:150, :190]
    image = np.where(classes == 7, coarse, noise) + 100 * (instances > 0)
    model = o2p.train_regions(image, scenes.make_point_annotations(instances, classes), instances)
    labels = o2p.classify(image, instances, model).labels
    assert np.mean(labels[instances > 0] == classes[instances > 0]) > 0.9


def test_probabilities_are_near_chance_on_noise():
    _, instances, classes = scenes.make_cells(radius=4)
    noise = np.random.default_rng(0).random(classes.shape)
    model = o2p.train_regions(
        noise, scenes.make_point_annotations(instances, classes, 60), instances
    )
    assert o2p.classify(noise, instances, model).probabilities[60:].max(axis=1).mean() < 0.66


def test_ambiguous_region_is_excluded_and_reported():
    image, instances, classes = scenes.make_cells()
    annotations = scenes.make_point_annotations(instances, classes)
    annotations[instances == 12] = np.resize([2, 7], np.sum(instances == 12))
    with pytest.warns(UserWarning, match="several classes"):
        assert o2p.train_regions(image, annotations, instances).ambiguous == ((0, 12),)


@pytest.mark.parametrize("stack_axis", [None, 0])
def test_volumes_and_stacks(stack_axis):
    image, instances, classes = (np.array([array] * 5) for array in scenes.make_cells())
    model = o2p.train_regions(
        image, scenes.make_point_annotations(instances, classes), instances, stack_axis=stack_axis
    )
    result = o2p.classify(image, instances, model)
    assert np.array_equal(result.labels, classes)
    assert len(result.ids) == instances.max() * (1 if stack_axis is None else 5)


def test_large_regions_and_no_regions():
    image, expected, _ = scenes.make_textures(shape=(200, 400))
    blocks = np.arange(1, 33).reshape(4, 8).repeat(50, 0).repeat(50, 1)
    model = o2p.train_regions(image, expected * np.isin(blocks % 8, (1, 2, 7, 0)), blocks)
    assert np.mean(o2p.classify(image, blocks, model).labels == expected) > 0.95
    assert o2p.classify(image, 0 * blocks, model).probabilities.shape == (0, 2)
