import numpy as np
import pytest
import scenes
from scipy import ndimage
from sklearn.metrics import jaccard_score

import napari_o2p as o2p
from napari_o2p.learning.feature_stack import FeatureExtractor


def test_two_strokes_segment_another_image(area_model):
    image, expected_labels, _ = scenes.make_textures(1)
    result = o2p.segment(image, area_model)
    assert np.mean(result.labels == expected_labels) > 0.95
    np.testing.assert_allclose(result.probabilities.sum(axis=-1), 1, atol=1e-5)
    assert np.array_equal(result.confidence, result.probabilities.max(axis=-1))
    assert np.array_equal(result.labels, np.array([2, 300])[result.probabilities.argmax(axis=-1)])


def test_full_masks_and_single_pixels():
    image, expected_labels, _ = scenes.make_textures()
    assert (
        np.mean(
            o2p.segment(image, o2p.train_areas(image, expected_labels)).labels == expected_labels
        )
        > 0.98
    )
    annotations = np.zeros_like(expected_labels)
    annotations[50, 10], annotations[50, -10] = 2, 300
    assert (
        np.mean(o2p.segment(image, o2p.train_areas(image, annotations)).labels == expected_labels)
        > 0.7
    )


def test_volume_from_one_annotated_slice():
    image, expected_labels, annotations = scenes.make_textures(shape=(12, 64, 100))
    annotations[np.arange(12) != 5] = 0
    model = o2p.train_areas(image, annotations, spacing=(2.2, 1, 1))
    assert (
        model.inputs.ndim == 3
        and np.mean(o2p.segment(image, model).labels == expected_labels) > 0.93
    )


def test_annotations_on_all_frames_are_used():
    image, expected_labels, annotations = scenes.make_textures(shape=(3, 64, 100))
    annotations[0][annotations[0] == 2], annotations[1], annotations[2][annotations[2] == 300] = (
        0,
        0,
        0,
    )
    model = o2p.train_areas(image, annotations, stack_axis=0)
    labels = o2p.segment(image, model).labels
    assert np.mean(labels == expected_labels) > 0.9
    assert np.array_equal(o2p.segment(image[1], model).labels, labels[1])


def test_trainer_reuses_its_features_and_equals_the_function(area_model, monkeypatch):
    image, _, annotations = scenes.make_textures()
    trainer = o2p.AreaTrainer(image)
    trainer.train(annotations[::-1])
    expected = o2p.segment(image, area_model, workers=1).probabilities
    monkeypatch.delattr(FeatureExtractor, "__call__")
    assert np.array_equal(
        o2p.segment(image, trainer.train(annotations), reuse=trainer).probabilities, expected
    )


def test_cache_stays_within_memory():
    images, _, annotation_images = map(list, zip(*map(scenes.make_textures, range(4)), strict=True))
    trainer = o2p.AreaTrainer(images, memory=4 << 20)
    trainer.train(annotation_images)
    assert 0 < trainer.nbytes <= 4 << 20


def test_quality_is_held_out():
    images, _, annotation_images = map(list, zip(*map(scenes.make_textures, range(2)), strict=True))
    quality = o2p.AreaTrainer(images).assess(annotation_images)
    assert quality.held_out == "image" and quality.mean_iou > 0.9
    assert np.isnan(o2p.AreaTrainer(images[0]).assess(annotation_images[0]).iou).all()

    noise, annotations = np.random.default_rng(0).random((300, 300)), np.zeros((300, 300), int)
    for y, x in np.ndindex(6, 6):
        annotations[50 * y + 10 : 50 * y + 13, 50 * x + 5 : 50 * x + 25] = 1 + (y + x) % 2
    quality = o2p.AreaTrainer(noise).assess(annotations)
    assert quality.held_out == "stroke" and quality.mean_iou < 0.5  # chance is a third


def test_quality_tracks_the_score_on_other_images():
    def make_scene(seed):
        rng = np.random.default_rng(seed)
        field = ndimage.gaussian_filter(rng.normal(size=(160, 160)), 4)
        expected_labels = 1 + (
            field > field.std()
        )  # a sixth of the image, but half of the annotations
        annotations = expected_labels * (
            rng.random(expected_labels.shape) < np.where(expected_labels == 1, 0.01, 0.05)
        )
        return (
            expected_labels + rng.normal(0, 2, expected_labels.shape),
            expected_labels,
            annotations,
        )

    images, ground_truths, annotation_images = map(
        list, zip(*map(make_scene, range(4)), strict=True)
    )
    trainer = o2p.AreaTrainer(images[:3])
    labels = o2p.segment(images[3], trainer.train(annotation_images[:3])).labels
    true_iou = jaccard_score(ground_truths[3].ravel(), labels.ravel(), average="macro")
    assert trainer.assess(annotation_images[:3]).mean_iou == pytest.approx(true_iou, abs=0.07)
