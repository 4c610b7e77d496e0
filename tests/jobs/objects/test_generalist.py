"""The model that needs no annotations, and what the network adds to trained models."""

import dask.array as da
import numpy as np
import pytest
import scenes
import specimens
from scipy import ndimage
from specimens import BACKGROUND, annotate_objects, compute_f1, compute_iou

import napari_o2p as o2p
from napari_o2p.features import unet
from napari_o2p.store.model_file import serialize_model

IMAGE, INSTANCES, _ = scenes.make_cells(5)


def count_objects(image, model, **options):
    return len(o2p.segment(image, model, **options).objects.ids)


@pytest.mark.parametrize("transform", [lambda a: a, lambda a: 255 - a, lambda a: a * 1e-6 + 3.0])
def test_detects_cells_of_any_polarity_and_range(transform):
    result = o2p.segment(transform(IMAGE), o2p.load_generalist())
    assert compute_f1(INSTANCES, result.instances) > 0.95
    assert set(np.unique(result.labels)) == {1, 2}


@pytest.mark.parametrize("object_size", [None, 200])
def test_detects_objects_beyond_the_size_range_of_the_network(object_size):
    image, instances = specimens.make_balls(0, (900, 1000), 100, gap=1.9)
    model = o2p.load_generalist(object_size=object_size)
    detected = o2p.segment(image, model).instances
    assert compute_f1(instances[::8, ::8], detected[::8, ::8]) > 0.9


@pytest.mark.parametrize("channel_count", [2, 3, 7])
def test_takes_any_number_of_channels(channel_count):
    channels = np.random.default_rng(0).normal(20, 4, (channel_count, *IMAGE.shape))
    channels[-1] = IMAGE
    result = o2p.segment(channels, o2p.load_generalist(), channel_axis=0)
    assert compute_f1(INSTANCES, result.instances) > 0.9


def test_infers_colour_and_refuses_ambiguous_axes():
    model = o2p.load_generalist()
    assert count_objects(np.dstack([IMAGE] * 3), model) == count_objects(IMAGE, model)
    with pytest.raises(ValueError, match="channel_axis"):
        o2p.segment(np.stack([IMAGE] * 2), model)


@pytest.mark.parametrize("shading", [0, 60])
@pytest.mark.parametrize("noise", [0, 5])
def test_an_empty_field_has_no_objects(shading, noise):
    field = np.random.default_rng(0).normal(np.linspace(50, 50 + shading, 200), noise, (180, 200))
    assert count_objects(field, o2p.load_generalist()) == 0


@pytest.mark.parametrize("shape", [(1, 1), (1, 40), (7, 3), (17, 33)])
def test_tiny_images_are_accepted(shape):
    image = IMAGE[: shape[0], : shape[1]]
    assert o2p.segment(image, o2p.load_generalist()).instances.shape == shape


def test_links_the_slices_of_a_lazy_volume():
    volume = da.from_array(np.stack([IMAGE] * 5), (1, 80, 100))
    model = o2p.load_generalist()
    assert count_objects(o2p.Image(volume), model) == count_objects(IMAGE, model)


@pytest.mark.parametrize("object_size", [None, 40])
def test_survives_saving(tmp_path, object_size):
    model = o2p.load_generalist(object_size=object_size).with_filters(min_size=30)
    o2p.save_model(model, tmp_path / "model.o2p")
    loaded = o2p.load_model(tmp_path / "model.o2p")
    assert loaded.is_generalist and serialize_model(loaded) == serialize_model(model)
    image = np.dstack([IMAGE] * 3)
    assert np.array_equal(*(o2p.segment(image, each).instances for each in (model, loaded)))


@pytest.mark.parametrize("object_size", [0, -3, np.nan])
def test_an_invalid_size_is_refused(object_size):
    with pytest.raises(ValueError, match="object_size is"):
        o2p.load_generalist(object_size=object_size)


def test_a_trained_model_detects_objects_four_times_as_wide():
    image, instances = specimens.make_balls(0, (200, 200), 9, gap=2.5)
    model = o2p.train_objects(image, instances=annotate_objects(instances), background=BACKGROUND)
    image, instances = specimens.make_balls(1, (400, 400), 36, gap=2.5)
    assert compute_f1(instances, o2p.segment(image, model).instances) > 0.9


def test_brighter_objects_are_not_taken_for_background():
    instances = specimens.make_balls(0, (220, 240), 8, gap=2.8)[1]
    is_bright = (instances > 10) & (instances % 5 == 0)
    signal = ndimage.gaussian_filter(np.where(is_bright, 700.0, 100.0 * (instances > 0)), 0.7)
    image = np.random.default_rng(0).normal(signal, 5)
    annotations = annotate_objects(instances, strokes=False)
    model = o2p.train_objects(image, instances=annotations, background=BACKGROUND)
    assert np.mean(o2p.segment(image, model).instances[is_bright] > 0) > 0.9


def test_training_gives_the_network_the_channel_that_shows_the_objects(segment_after_reload):
    rng = np.random.default_rng(0)
    channels = 60 + 150 * ndimage.gaussian_filter(rng.normal(size=(6, *IMAGE.shape)), (0, 2, 2))
    channels[4] = IMAGE
    image = o2p.Image(channels, 0)
    model = o2p.train_objects(image, instances=annotate_objects(INSTANCES), background=BACKGROUND)
    assert np.flatnonzero(np.sum(model.classifier.extractor.bank.channel_weights, 0)) == [4]
    assert compute_f1(INSTANCES, segment_after_reload(model, image)) > 0.9


def test_retraining_does_not_run_the_network_again(monkeypatch):
    image, instances = specimens.make_balls(3, (640, 600), 9, gap=5)
    trainer = o2p.ObjectTrainer(image)
    trainer.train(instances=annotate_objects(instances, 4), background=BACKGROUND)
    monkeypatch.setattr(unet.UNet, "predict_outputs", None)
    model = trainer.train(instances=annotate_objects(instances, 5), background=BACKGROUND)
    assert count_objects(image, model, reuse=trainer) == instances.max()


def test_a_click_without_a_model_gives_a_whole_rod():
    image, instances = specimens.make_rods(length=60, width=9)
    picker = o2p.ObjectPicker(image)
    masks = [instances == label for label in range(1, 7)]
    points = [np.argwhere(mask)[mask.sum() // 2] for mask in masks]
    ious = [compute_iou(picker.pick([p]), mask) for p, mask in zip(points, masks, strict=True)]
    assert np.median(ious) > 0.8
