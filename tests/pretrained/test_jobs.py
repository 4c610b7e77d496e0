"""The three jobs with pretrained features."""

import json
import zipfile
from dataclasses import replace

import dask.array as da
import numpy as np
import pytest
import scenes
import skimage

import napari_o2p as o2p
from napari_o2p.features import backbone


def save_and_load(model, path):
    o2p.save_model(model, path)
    return o2p.load_model(path)


def make_collage():
    """Return three grey photos side by side, and a label image of the three."""
    photos = [skimage.data.chelsea(), skimage.data.coffee(), skimage.data.astronaut()]
    image = np.hstack([skimage.color.rgb2gray(photo[:288:2, 64:352:2]) for photo in photos])
    return image, 1 + np.indices(image.shape)[1] // 144


def test_regions_of_photos(dinov2, tmp_path):
    """With two regions for each class, tokens classify tiles better than built-in features."""
    image, ground_truth = make_collage()
    y, x = np.indices(image.shape)
    regions = 1 + x // 36 * 4 + y // 36
    annotations = ground_truth * np.isin((regions - 1) % 16, (5, 10))

    def compute_accuracy(model):
        return np.mean(o2p.classify(image, regions, model).labels == ground_truth)

    model = save_and_load(
        o2p.train_regions(image, annotations, regions, pretrained="dinov2"), tmp_path / "m"
    )
    assert compute_accuracy(model) > max(
        0.8, compute_accuracy(o2p.train_regions(image, annotations, regions)) + 0.1
    )
    document = zipfile.ZipFile(tmp_path / "m").read("model.json").decode()
    assert all(json.dumps(v) in document for v in (dinov2.name, dinov2.revision, dinov2.checksum))
    assert (tmp_path / "m").stat().st_size < 1 << 20
    assert model.backbone == dinov2


@pytest.mark.parametrize(("shape", "channel_axis"), [((9, 40, 56), None), ((40, 56, 7), -1)])
def test_describe_takes_volumes_and_channels(dinov2, shape, channel_axis):
    image = np.random.default_rng(0).random(shape)
    image[:, 20:] = np.sort(image[:, 20:], axis=1)
    labels = 1 + np.indices(shape[:2] if channel_axis else shape)[1] // 10
    rows = o2p.describe(image, labels, features="dinov2", channel_axis=channel_axis, step=2)
    near_distance, far_distance = np.linalg.norm(rows[[1, -1]] - rows[0], axis=1)
    assert 0 < near_distance < far_distance


def test_areas_of_photos(dinov2, tmp_path):
    image, ground_truth = make_collage()
    annotations = np.zeros_like(ground_truth)
    annotations[[40, 41, 100, 101]] = ground_truth[[40, 41, 100, 101]]
    trainer = o2p.AreaTrainer(image, pretrained="dinov2")
    model = trainer.train(annotations)
    labels = o2p.segment(image, model, reuse=trainer).labels
    baseline = o2p.segment(image, o2p.train_areas(image, annotations)).labels
    assert np.mean(labels != ground_truth) < np.mean(baseline != ground_truth) / 1.5
    np.testing.assert_array_equal(
        o2p.segment(image, save_and_load(model, tmp_path / "m")).labels, labels
    )
    assert (
        trainer.assess(annotations).mean_iou > o2p.AreaTrainer(image).assess(annotations).mean_iou
    )


def test_coarse_tokens_do_not_degrade_thin_lines(dinov2):
    rng = np.random.default_rng(0)
    ground_truth = 1 + (np.indices((120, 150)).sum(axis=0) % 23 < 3)
    image, other = 100.0 * ground_truth + rng.normal(0, 25, (2, *ground_truth.shape))
    annotations = ground_truth * (np.arange(120) % 40 < 3)[:, None]
    accuracies = [
        np.mean(
            o2p.segment(other, o2p.train_areas(image, annotations, pretrained=source)).labels
            == ground_truth
        )
        for source in (None, "dinov2")
    ]
    assert accuracies[1] > accuracies[0] - 0.002


def test_retraining_reuses_cached_tokens(fake_network_calls):
    image, ground_truth, annotations = scenes.make_textures()
    trainer = o2p.AreaTrainer(image, pretrained="dinov2")
    for row in (10, 80):
        annotations[row] = ground_truth[row]
        labels = o2p.segment(image, trainer.train(annotations), reuse=trainer).labels
    assert len(fake_network_calls) == 1 and np.mean(labels == ground_truth) > 0.95


@pytest.mark.parametrize("shape", [(150, 1200), (9, 60, 500)])
def test_tiled_result_matches_untiled(fake_network_calls, monkeypatch, shape):
    image, _, annotations = scenes.make_textures(shape=shape)
    model = o2p.train_areas(image, annotations, pretrained="dinov2")
    model = replace(model, pretrained=model.pretrained.scale_scores(6))
    expected = o2p.segment(image, model).probabilities
    without_tokens = o2p.segment(image, replace(model, pretrained=None)).probabilities
    assert np.abs(expected - without_tokens).max() > 0.1
    monkeypatch.setattr("napari_o2p.jobs.areas.model.TILE_BYTES", 1)
    assert len(model.tiling.make_tiles(shape)) > 2
    for source in (image, da.from_array(image, 128)):
        actual = np.asarray(o2p.segment(source, model).probabilities)
        np.testing.assert_allclose(actual, expected, atol=0.01)


def test_a_file_opens_without_the_extra(fake_network_calls, monkeypatch, tmp_path):
    image, _, annotations = scenes.make_textures()
    o2p.save_model(o2p.train_areas(image, annotations, pretrained="dinov2"), tmp_path / "m")
    monkeypatch.undo()
    monkeypatch.setattr(backbone, "find_spec", lambda _: None)
    model = o2p.load_model(tmp_path / "m")
    with pytest.raises(ImportError, match="deep extra"):
        o2p.segment(image, model)
