"""Objects with pretrained features."""

from dataclasses import replace

import dask.array as da
import numpy as np
import pytest
import scenes
import skimage

import napari_o2p as o2p
from napari_o2p.jobs.objects.rescoring import RescoringFeatures
from napari_o2p.jobs.objects.training.rescorer import select_weight
from napari_o2p.jobs.objects.training.threshold import MatchCounts
from napari_o2p.regions import Regions


def make_photo(seed):
    """Return a grey crop of a cat or a coffee cup on another photo, and its classes."""
    rng = np.random.default_rng(seed)

    def crop_photo(source):
        top, left = rng.integers(0, 50, 2)
        grey = source[::2, ::2][top : top + 96, left : left + 128].mean(axis=-1)
        return (grey - grey.mean()) * rng.uniform(0.4, 1) + rng.uniform(100, 150)

    y, x = np.indices((96, 128)) - rng.integers((40, 45), (56, 83))[:, None, None]
    inside, class_index = np.hypot(y, x / 1.2) < 32, seed % 2
    foreground = crop_photo((skimage.data.chelsea, skimage.data.coffee)[class_index]())
    return np.where(inside, foreground, crop_photo(skimage.data.astronaut())), (
        1 + class_index
    ) * inside


def test_photos(dinov2, tmp_path):
    images, classes = map(list, zip(*map(make_photo, range(12)), strict=True))
    model = o2p.train_objects(
        images[:8], classes[:8], background=0, photo=True, pretrained="dinov2", scaling="matched"
    )
    o2p.save_model(model, tmp_path / "m")
    model = o2p.load_model(tmp_path / "m")
    assert model.photo and model.backbone == dinov2

    def compute_error_rate(weight, scorer=model.scorer):
        changed = replace(model, scorer=scorer, pretrained=replace(model.pretrained, weight=weight))
        actual = [o2p.segment(image, changed).labels for image in images[8:]]
        return np.mean(np.array(actual) != classes[8:])

    assert compute_error_rate(model.pretrained.weight) < compute_error_rate(0) / 2
    assert model.pretrained.edge_sigma > 0  # it survived saving
    # The tokens detect and classify the objects even if the first-stage scores are all zero.
    linear = model.scorer.linear
    zero_scorer = replace(
        model.scorer, linear=replace(linear, weights=0 * linear.weights, bias=0 * linear.bias)
    )
    assert compute_error_rate(1, zero_scorer) < 0.05 and compute_error_rate(0, zero_scorer) > 0.3


def test_rescoring_features_of_a_known_layout():
    fractions = np.zeros((3, 6, 10), np.float32)
    fractions[0], fractions[2, :4, :5] = 0.5, 0.9
    half = np.zeros((6, 10), int)
    half[:2, :6] = 1
    actual = RescoringFeatures.from_fractions(
        fractions, Regions.from_labels(half), np.float32([[0.3, 0.1]]), add_components=True
    )
    assert actual.class_indices.tolist() == [1, 1] and actual.regions.areas.tolist() == [12, 20]
    expected = [[0.1, 0.3, 0.75, 0.75, 10 / 22, 10 / 12, 0], [0, 0, 0.9, 0.9, 1, 1, 1]]
    np.testing.assert_allclose(actual.inputs, expected, atol=1e-6)


def make_counts(matched_count, missed_pixels):
    """Return held-out counts and a threshold index, for 16 objects with 1000 pixels in total."""
    confusion = np.array([[[4000, 0], [missed_pixels, 1000 - missed_pixels]]], float)
    return MatchCounts(np.array([[matched_count, 16, 16]]), confusion), 0


@pytest.mark.parametrize(
    ("photo", "results", "expected"),
    [
        (True, [(12, 100), (12, 90), (12, 80)], 1),  # a small gain suffices in photos
        (True, [(12, 100), (16, 100), (10, 120)], 1),  # as does a loss within the noise
        (True, [(12, 100), (12, 200), (12, 300)], 0),
        (False, [(12, 100), (13, 50), (14, 0)], 0),
        (False, [(12, 100), (16, 100), (15, 0)], 0.5),
    ],
)
def test_default_weight_holds_unless_another_is_significantly_better(photo, results, expected):
    options = dict(zip((0, 0.5, 1), (make_counts(*result) for result in results), strict=True))
    assert select_weight(options, photo) == expected


def test_a_network_that_does_not_help_is_not_run(fake_network_calls):
    image, instances, _ = scenes.make_cells()
    options = {"instances": instances, "background": 0}
    model = o2p.train_objects(image, pretrained="dinov2", **options)
    other, call_count = scenes.make_cells(1)[0], len(fake_network_calls)
    expected = o2p.segment(other, o2p.train_objects(image, **options)).instances
    np.testing.assert_array_equal(o2p.segment(other, model).instances, expected)
    assert len(fake_network_calls) == call_count


@pytest.mark.parametrize("lazy", [False, True])
def test_tiled_result_matches_untiled(fake_network_calls, monkeypatch, lazy):
    image, instances, _ = scenes.make_cells()
    model = o2p.train_objects(image, instances=instances, background=0, pretrained="dinov2")
    model = replace(model, pretrained=replace(model.pretrained, weight=1.0))
    wide, ground_truth, _ = scenes.make_cells(1, (100, 1000))
    expected = o2p.segment(wide, model).instances
    small = replace(model.tiling, max_pixels=1)
    monkeypatch.setattr(type(model), "tiling", small)
    assert len(small.make_tiles(wide.shape)) > 1
    actual = np.asarray(o2p.segment(da.from_array(wide, 128) if lazy else wide, model).instances)
    assert (
        scenes.compute_f1(expected, actual) > 0.99 and scenes.compute_f1(ground_truth, actual) > 0.9
    )


def test_volumes(fake_network_calls):
    z, y, x = np.indices((26, 52, 52))
    balls = np.sqrt(sum((axis % 13 - 6) ** 2 for axis in (z, y, x))) < 5
    instances = skimage.measure.label(balls)
    image = 100.0 * balls + np.random.default_rng(0).normal(0, 10, balls.shape)
    model = o2p.train_objects(image, instances=instances, background=0, pretrained="dinov2")
    model = replace(model, pretrained=replace(model.pretrained, weight=0.5))
    assert scenes.compute_f1(instances, o2p.segment(image, model).instances) > 0.95
