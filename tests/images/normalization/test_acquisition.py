"""The default scaling corrects changes of the acquisition, and never those of the specimen."""

import re

import dask.array as da
import numpy as np
import pytest
import scenes
from fields import CELLS, RAMP, SHAPE, VIGNETTE, compute_accuracy, make_field, make_noise
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from skimage import color, data

import napari_o2p as o2p
from napari_o2p.images.inputs import InputSpec
from napari_o2p.images.tiles import make_full_slices
from napari_o2p.jobs.preview import describe_normalization

TWO_CLASSES = (70, 150)
IMAGE, LABELS = make_field(1, TWO_CLASSES)
BACKGROUND = make_field(1, (0,))[0]
DIM_IMAGE = make_field(1, (70,))[0]


def fit_inputs(*images, channel_axis=None):
    return InputSpec.from_images([o2p.Image(a, channel_axis) for a in images], scaling="auto")


def read_normalized(inputs, image, **axes):
    frames = inputs.get_frames(inputs.interpret_image(image, **axes))
    return np.array([frame.read_pixels(make_full_slices(frame.shape)) for frame in frames])


def is_unchanged(inputs, image, **axes):
    """Return whether every frame is scaled exactly as by frozen scaling."""
    frames = inputs.get_frames(inputs.interpret_image(image, **axes))
    expected = (inputs.intensity.low, inputs.intensity.high)
    return all(
        n.is_uniform and np.array_equal((n.low, n.high), expected)
        for n in (frame.normalization for frame in frames)
    )


def replace_pixels(image, index, value):
    image = image.copy()
    image[index] = value
    return image


@pytest.fixture(scope="module")
def inputs():
    return fit_inputs(make_field(0, TWO_CLASSES)[0])


@pytest.fixture(scope="module")
def model():
    return o2p.train_areas(*make_field(0, TWO_CLASSES))


SPECIMEN_CHANGES = {
    "none": IMAGE,
    "negative control": BACKGROUND,
    "autofluorescence": BACKGROUND + 20 * make_noise(3, 8).clip(0),
    "dim class only": DIM_IMAGE,
    "bright class only": make_field(1, (150,))[0],
    "faded": make_field(1, (15,))[0],
    "all 20 times as bright": make_field(1, (3000,))[0],
    "one bright object": IMAGE + 5000 * (CELLS[1] == 5),
    "saturated specks": np.where(make_noise(4, 2) > 2, 65535, IMAGE),
    "black margin": np.pad(IMAGE, 150),
    "white margin": np.pad(IMAGE, 150, constant_values=65535),
    "noisy black margin": np.hstack([IMAGE, 6 + 0.6 * make_noise(5), 6 + 0.6 * make_noise(6)]),
    "more read noise": IMAGE + 4 * make_noise(7),
    "crop": IMAGE[40:110, 100:190],
    "crop of one object": IMAGE[ndimage.find_objects(CELLS[1])[4]],
}


@pytest.mark.parametrize("name", SPECIMEN_CHANGES)
def test_change_of_the_specimen_is_not_corrected(inputs, name):
    assert is_unchanged(inputs, SPECIMEN_CHANGES[name])


ACQUISITION_CHANGES = {
    "dimmer": lambda a: a / 4,
    "brighter": lambda a: a * 1.4,
    "16 bits": lambda a: (a * 257).astype(np.uint16),
    "tiny floats": lambda a: a * 1e-6,
    "offset": lambda a: a + 500,
    "hazy": lambda a: 0.6 * a + 70,
    "ramp": lambda a: a * RAMP,
    "vignette": lambda a: a * VIGNETTE,
}


@pytest.mark.parametrize("specimen", ["none", "negative control", "dim class only", "crop"])
@pytest.mark.parametrize("name", ACQUISITION_CHANGES)
def test_change_of_the_acquisition_is_corrected(inputs, name, specimen):
    original = SPECIMEN_CHANGES["none" if specimen == "crop" else specimen]
    changed = ACQUISITION_CHANGES[name](original)
    crop = np.s_[20:150, 60:200] if specimen == "crop" else np.s_[:, :]
    errors = read_normalized(inputs, changed[crop]) - read_normalized(inputs, original[crop])
    assert np.quantile(np.abs(errors), 0.95) < 0.08


@given(st.floats(-8, 8).filter(lambda x: abs(x) > 0.3), st.sampled_from([0, 70, 400]))
def test_gain_is_estimated_whatever_the_brightness_of_the_objects(inputs, log_gain, brightness):
    image = np.exp(log_gain) * make_field(2, (brightness,))[0]
    (frame,) = inputs.get_frames(o2p.Image(image))
    estimate = np.log(frame.normalization.span / frame.reference.span)
    assert estimate == pytest.approx(log_gain, abs=0.05)


@pytest.mark.parametrize("margin_value", [0, 65535])
def test_margin_does_not_hide_a_change(model, margin_value):
    padded = np.pad(IMAGE / 2, ((0, 300), (0, 83)), constant_values=margin_value)
    assert np.mean(o2p.segment(padded, model).labels[:160, :200] == LABELS[:160, :200]) > 0.95


@pytest.mark.parametrize("margin_value", [0, 65535])
def test_margin_does_not_set_the_training_range(margin_value):
    image = IMAGE + 5000
    expected = fit_inputs(image).intensity
    actual = fit_inputs(np.pad(image, 60, constant_values=margin_value)).intensity
    np.testing.assert_allclose((actual.low, actual.high), (expected.low, expected.high), atol=5)


def test_saturated_objects_set_the_training_range():
    assert fit_inputs(np.where(CELLS[0] > 0, 4095, BACKGROUND)).intensity.high == (4095,)


def test_sharper_texture_is_not_a_gain():
    def make_texture(seed, noise):
        return 130 + 35 * make_noise(seed, 6, (400, 400)) + noise * make_noise(9, 0, (400, 400))

    assert is_unchanged(fit_inputs(make_texture(0, 8)), make_texture(1, 12))


def test_corrections_are_described(inputs):
    def describe(image):
        return describe_normalization(inputs.get_frames(o2p.Image(image)))

    assert describe(DIM_IMAGE) == ""
    assert describe(IMAGE + 500) == "Intensity corrected: offset."
    assert re.fullmatch(r"Intensity corrected: gain 0\.7\d*, shading\.", describe(IMAGE * RAMP))


def test_longer_exposure_with_shot_noise():
    def expose(seed, duration):
        flux = 1000 - 3 * ndimage.gaussian_filter(150.0 * (CELLS[seed] > 0), 0.8)
        return np.random.default_rng(seed).poisson(duration * flux)

    inputs = fit_inputs(expose(0, 1))
    for duration in (0.4, 3):
        (frame,) = inputs.get_frames(o2p.Image(expose(1, duration)))
        assert frame.normalization.span / frame.reference.span == pytest.approx(duration, rel=0.1)


@pytest.mark.parametrize("gain", [1, 0.5])
def test_frames_share_one_normalization_while_a_signal_fades(inputs, gain):
    levels = (0, 150, 400, 70, 20, 0)
    movie = gain * np.array([make_field(i % 3, (level,))[0] for i, level in enumerate(levels)])
    frames = inputs.get_frames(o2p.Image(movie, stack_axis=0))
    (span,) = {frame.normalization.span.item() for frame in frames}
    assert span == pytest.approx(gain * frames[0].reference.span.item(), rel=0.03)


def test_autofluorescence_is_an_offset_that_the_frames_share():
    def expose(seed, brightness, background):
        return np.random.default_rng(seed).poisson(background + brightness * (CELLS[seed] > 0))

    inputs = fit_inputs(expose(0, 1000, 100))
    movie = np.array([expose(1, level, 300) for level in (1000, 1000, 3000, 400, 1000, 1000)])
    for frame in inputs.get_frames(o2p.Image(movie, stack_axis=0)):
        assert frame.normalization.span == pytest.approx(frame.reference.span, rel=0.06)
        assert frame.normalization.low - frame.low == pytest.approx(200, abs=15)


def test_frames_differ_if_their_backgrounds_do(model):
    movie = np.array([gain * IMAGE for gain in (0.5, 0.5, 0.5, 0.5, 1, 3)])
    labels = o2p.segment(movie, model, stack_axis=0).labels
    assert np.mean(labels == LABELS, axis=(1, 2)).min() > 0.95
    lazy = o2p.segment(da.from_array(movie, (2, 90, 90)), model, stack_axis=0)
    assert np.array_equal(lazy.labels, labels)


def test_dic_movie_under_constant_illumination():
    def make_frame(seed, contrast, cell_count):
        thickness = ndimage.gaussian_filter(1.0 * np.isin(CELLS[seed], range(1, cell_count)), 1.5)
        return 128 + contrast * np.gradient(thickness)[0] + 2 * make_noise(seed + cell_count)

    inputs = fit_inputs(make_frame(0, 100, 12))
    settings = [(0, 100, 12), (1, 400, 3), (2, 30, 12), (1, 100, 1), (2, 150, 99)]
    movie = np.array([make_frame(*each) for each in settings])
    assert is_unchanged(inputs, movie, stack_axis=0)
    assert all(is_unchanged(inputs, frame) for frame in movie)


@pytest.mark.parametrize("stain_factors", [(1, 1, 0), (1, 1, 0.3), (1, 1, 1.6), (0, 1, 1)])
def test_change_of_one_stain_is_not_a_white_balance(stain_factors):
    slide = data.immunohistochemistry()
    changed = (255 * color.hed2rgb(color.rgb2hed(slide) * stain_factors)).astype(np.uint8)
    assert is_unchanged(fit_inputs(slide, channel_axis=-1), changed)


def test_white_balance_is_corrected():
    slide = data.immunohistochemistry()
    inputs = fit_inputs(slide, channel_axis=-1)
    tinted = slide[::-1] * [1.1, 0.9, 0.7]
    np.testing.assert_allclose(
        *(read_normalized(inputs, a) for a in (tinted, slide[::-1])), atol=0.04
    )


def test_each_channel_has_its_own_gain_and_an_empty_one_stays_empty():
    def make_channels(seed, marker):
        return np.array([make_field(seed)[0], make_field(seed, (0, marker))[0] + make_noise(9)])

    inputs = fit_inputs(make_channels(0, 100), channel_axis=0)
    negative = make_channels(1, 0)
    assert is_unchanged(inputs, negative)
    changed = read_normalized(inputs, negative * [[[1.5]], [[0.3]]])
    np.testing.assert_allclose(changed, read_normalized(inputs, negative), atol=0.04)


def test_attenuation_of_the_background_with_depth_is_corrected():
    def make_volume(seed):
        is_inside = make_noise(seed, 3, (32, 64, 72)) > 0.8
        signal = 150 * ndimage.gaussian_filter(1.0 * is_inside, 0.7)
        return 30 + signal + 2 * make_noise(7, 0, signal.shape)

    inputs, volume = fit_inputs(make_volume(0)), make_volume(1)
    attenuated = volume * np.geomspace(1, 0.3, 32)[:, None, None]
    assert is_unchanged(inputs, volume)
    np.testing.assert_allclose(
        *(read_normalized(inputs, a) for a in (attenuated, volume)), atol=0.1
    )


def test_clipped_background_leaves_only_the_dtype_as_evidence():
    def clip_background(seed, brightness):
        return (make_field(seed, brightness)[0] - 45).clip(0).astype(np.uint8)

    inputs, image = fit_inputs(clip_background(0, (150,))), clip_background(1, (150,))
    assert is_unchanged(inputs, clip_background(1, (50,)))
    for converted in (image.astype(np.uint16) * 257, image / 255):
        np.testing.assert_allclose(
            *(read_normalized(inputs, a) for a in (converted, image)), atol=1e-5
        )
    with pytest.raises(ValueError, match="background does not show why.*scaling"):
        read_normalized(inputs, image * 40.0)


@pytest.mark.parametrize("first_dtype", [np.uint8, np.uint16])
def test_training_on_mixed_bit_depths(first_dtype):
    (first, first_labels), (third, third_labels) = (make_field(i, TWO_CLASSES) for i in (0, 2))
    images = [first.astype(first_dtype), (IMAGE * 257).astype(np.uint16)]
    assert (
        compute_accuracy(o2p.train_areas(images, [first_labels, LABELS]), third * 16, third_labels)
        > 0.96
    )


def test_classes_that_differ_by_a_gain_stay_apart():
    def make_texture(seed, level):
        return level * (1 + 0.15 * make_noise(seed, 2))

    labels = np.ones(SHAPE, int)
    model = o2p.train_areas([make_texture(0, 90), make_texture(1, 140)], [labels, 2 * labels])
    assert compute_accuracy(model, make_texture(2, 90), 1) > 0.97
    assert compute_accuracy(model, make_texture(3, 140), 2) > 0.97


def test_chain_classifies_by_brightness_and_not_by_gain(tmp_path):
    image, labels = make_field(0, TWO_CLASSES)
    annotations = scenes.make_point_annotations(CELLS[0], labels, 20)
    classifier = o2p.train_regions(image, annotations, CELLS[0])
    detector = o2p.train_areas(image, np.minimum(labels, 2)).with_filters(classes=2)
    o2p.save_model(o2p.chain(detector, classifier), tmp_path / "a.o2p")
    chained = o2p.load_model(tmp_path / "a.o2p")
    for gain in (1, 2.2, 0.45):
        for brightness, expected in ((70, 2), (150, 3)):
            labels = o2p.segment(gain * make_field(1, (brightness,))[0], chained).labels
            assert np.mean(labels[CELLS[1] > 0] == expected) > 0.9
