"""Matched scaling, and familiarity."""

from functools import partial

import dask.array as da
import numpy as np
import pytest
import scenes
from fields import CELLS, RAMP, SHAPE, VIGNETTE, compute_accuracy, make_field, make_noise
from scipy import ndimage

import napari_o2p as o2p
from napari_o2p.images.inputs import InputSpec
from napari_o2p.images.tiles import make_full_slices
from napari_o2p.jobs.preview import freeze_normalization

train_matched = partial(o2p.train_areas, scaling="matched")


@pytest.fixture(scope="module")
def model():
    return train_matched(*make_field(0, (70, 150)))


@pytest.mark.parametrize(
    "change",
    [
        lambda a: a / 4,
        lambda a: (a * 256).astype(np.uint16),
        lambda a: a * 1e-6,
        lambda a: 0.6 * a + 70,
        lambda a: a * RAMP,
        lambda a: a * VIGNETTE,
    ],
    ids=["dim", "16 bits", "tiny", "hazy", "uneven", "vignetted"],
)
def test_other_illumination(model, change):
    image, expected = make_field(1, (70, 150))
    assert (
        compute_accuracy(model, change(image), expected)
        > compute_accuracy(model, image, expected) - 0.01
        > 0.95
    )
    assert not o2p.segment(change(image), model).unfamiliar


def test_a_field_that_lacks_the_bright_class(model):
    assert compute_accuracy(model, *make_field(1, (70,))) > 0.97


def test_bright_debris_and_padding_do_not_set_the_range(model):
    image, expected = make_field(1, (70, 150))
    for gain in (1, 0.5):
        with_debris = gain * image
        with_debris[:20, :20] += 2000
        assert np.mean((o2p.segment(with_debris, model).labels == expected)[60:]) > 0.95
        padded = np.pad(gain * (image + 200), ((0, 61), (0, 83)))
        assert np.mean(o2p.segment(padded, model).labels[:180, :220] == expected[:180, :220]) > 0.95


@pytest.mark.parametrize("blur", [0, 1.2])
@pytest.mark.parametrize(("gain", "offset"), [(1, 0), (0.3, 0), (0.7, 40), (16, 0)])
def test_blank_field_stays_blank_at_any_gain(blur, gain, offset):
    model = train_matched(*make_field(0, blur=blur))
    assert compute_accuracy(model, gain * (30 + 3 * make_noise(5, blur)) + offset, 1) == 1


def test_a_smear_without_its_darkest_cells_is_not_stretched():
    def make_smear(seed, darkness):
        image, classes = make_field(seed, darkness)
        return 250 - image, classes

    model = train_matched(*make_smear(0, (50, 180)))
    assert compute_accuracy(model, *make_smear(1, (58,))) > 0.95


def test_an_empty_channel_stays_empty():
    def make_stained_field(seed, positive):
        nuclei, classes = make_field(seed, (150, 150))
        marker = make_field(seed, (0, 100 * positive))[0] + make_noise(9)
        return np.array([nuclei, marker]), np.minimum(classes, 2 + positive)

    model = train_matched(*make_stained_field(0, True), channel_axis=0)
    for gains in ([1, 1], [0.5, 0.5]):
        image, expected = make_stained_field(1, False)
        assert compute_accuracy(model, image * np.reshape(gains, (2, 1, 1)), expected) > 0.97
    image, expected = make_stained_field(1, True)
    assert compute_accuracy(model, image * [[[1.5]], [[0.3]]], expected) > 0.97


def test_classes_that_differ_in_brightness_from_image_to_image():
    def make_texture(seed, level):
        return level * (1 + 0.15 * make_noise(seed, 2))

    annotations = np.ones(SHAPE, int)
    model = train_matched(
        [make_texture(0, 90), make_texture(1, 140)], [annotations, 2 * annotations]
    )
    assert (
        compute_accuracy(model, make_texture(2, 90), 1)
        > 0.97
        < compute_accuracy(model, make_texture(3, 140), 2)
    )


def test_dim_and_bright_cells_annotated_in_separate_images():
    (dim, first_labels), (bright, second_labels) = make_field(0, (100,)), make_field(1, (160,))
    trainer = o2p.AreaTrainer([dim, bright], scaling="matched")
    model = trainer.train([first_labels, 2 * second_labels - 1])
    assert model.inputs.intensity.scaling == "frozen"
    assert compute_accuracy(model, *make_field(2, (100, 160))) > 0.97
    assert np.mean(o2p.segment(dim, model, reuse=trainer).labels == first_labels) > 0.97
    assert trainer.train([first_labels, second_labels]).inputs.intensity.scaling == "matched"


def test_preview_keeps_the_normalization_of_the_whole(model):
    image = make_field(1, (70, 150))[0]
    stack = o2p.Image(np.array([image, image * RAMP / 3]), stack_axis=0)
    slices = np.s_[1:2, 60:130, 10:50]
    crop = o2p.segment(stack.data[slices], freeze_normalization(model, stack, slices), stack_axis=0)
    assert np.mean(crop.labels == o2p.segment(stack, model).labels[slices]) > 0.97


def test_training_on_mixed_bit_depths():
    (first, first_labels), (second, second_labels), (third, third_labels) = (
        make_field(n, (70, 150)) for n in range(3)
    )
    model = train_matched(
        [first.astype(np.uint8), (second * 257).astype(np.uint16)], [first_labels, second_labels]
    )
    assert compute_accuracy(model, third * 16, third_labels) > 0.96


@pytest.mark.parametrize("is_trained_on_stack", [False, True])
def test_a_time_lapse_that_bleaches(is_trained_on_stack):
    frames = np.array([make_field(1, (level,))[0] for level in (150, 110, 70, 45, 30, 0)])
    expected = np.array([make_field(1)[1]] * 5 + [np.ones(SHAPE, int)])
    annotations = expected * (np.arange(6) == 0)[:, None, None]
    model = (
        train_matched(frames, annotations, stack_axis=0)
        if is_trained_on_stack
        else train_matched(*make_field(0))
    )
    labels = o2p.segment(frames, model, stack_axis=0).labels
    assert np.mean(labels == expected, axis=(1, 2)).min() > 0.96
    lazy = o2p.segment(da.from_array(frames, (2, 90, 90)), model, stack_axis=0)
    assert np.array_equal(lazy.labels, labels) and lazy.plane_familiarity.shape == (6,)


@pytest.mark.parametrize("is_background_attenuated", [False, True])
def test_volume_attenuated_with_depth(is_background_attenuated):
    def make_volume(seed, last):
        inside = make_noise(seed, 3, (32, 64, 72)) > 0.8
        gain = np.geomspace(1, last, 32)[:, None, None]
        signal = gain * 150 * ndimage.gaussian_filter(1.0 * inside, 0.7)
        return signal + 30 * gain**is_background_attenuated + 2 * make_noise(
            7, 0, inside.shape
        ), 1 + inside

    model = train_matched(*make_volume(0, 1))
    image, expected = make_volume(1, 0.2)
    assert np.mean((o2p.segment(image, model).labels == expected)[-6:]) > 0.96


@pytest.mark.parametrize("scaling", ["auto", "matched", "frozen", "per-image"])
def test_familiarity(scaling):
    model = o2p.train_areas(*make_field(0), scaling=scaling)
    image = make_field(1)[0]
    assert 0.8 < o2p.segment(image, model).familiarity <= 1
    for other in (ndimage.gaussian_filter(image, 3), 100 + 25 * make_noise(0, 1)):
        result = o2p.segment(other, model)
        assert result.unfamiliar and result.familiarity >= 0


def test_a_blank_field_is_familiar_and_a_flat_one_is_not(model):
    assert not o2p.segment(30 + 3 * make_noise(5), model).unfamiliar
    assert o2p.segment(np.zeros(SHAPE), model).familiarity == 0


def test_a_field_of_one_texture_at_another_bit_depth():
    image, _, annotations = scenes.make_textures()
    area_model = train_matched(image, annotations)
    grainy = 120 + 25 * make_noise(0)
    for gain in (1, 16, 1 / 255):
        assert compute_accuracy(area_model, gain * grainy, 300) > 0.95


def test_objects_in_a_time_lapse_that_bleaches():
    model = o2p.train_objects(make_field(0)[0], instances=CELLS[0], background=0, scaling="matched")
    frames = np.array([make_field(1, (level,))[0] for level in (150, 70, 35, 0)])
    *faded, blank = o2p.segment(frames, model, stack_axis=0).instances
    assert (
        min(scenes.compute_f1(CELLS[1], detected) for detected in faded) > 0.9 and not blank.any()
    )


def test_a_bright_background_is_kept_apart_from_bright_objects():
    dark = 30 + 150 * (CELLS[0] % 4 == 1) + make_noise(0)
    images = [o2p.Image(dark), o2p.Image(250 - dark)]
    for objects, expected in ((True, [0, 1.5]), (False, [0, 1])):
        inputs = InputSpec.from_images(images, None, "matched", objects)
        background_levels = [
            np.median(inputs.get_frames(image)[0].read_pixels(make_full_slices(SHAPE)))
            for image in images
        ]
        np.testing.assert_allclose(background_levels, expected, atol=0.05)
