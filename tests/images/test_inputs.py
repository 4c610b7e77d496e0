from dataclasses import replace

import numpy as np
import pytest
import scenes
from scipy import ndimage

import napari_o2p as o2p
from napari_o2p import samples
from napari_o2p.images.inputs import InputSpec

IMAGE, LABELS, ANNOTATIONS = scenes.make_textures()
NOISE = np.random.default_rng(1).integers(0, 255, IMAGE.shape, np.uint8)


def train_and_segment(image, annotations=ANNOTATIONS, **options):
    return o2p.segment(image, o2p.train_areas(image, annotations, **options)).labels


@pytest.mark.parametrize("conversion", ["big-endian", "float16", "Fortran", "strided", "read-only"])
def test_any_array_layout_of_labels(conversion, area_model):
    assert np.array_equal(
        train_and_segment(IMAGE, scenes.ARRAY_CONVERSIONS[conversion](ANNOTATIONS)),
        o2p.segment(IMAGE, area_model).labels,
    )


@pytest.mark.parametrize("count", [1, 2, 3, 4, 5, 40])
def test_channels_first_or_last(count):
    image = np.random.default_rng(0).integers(0, 64, (count, *IMAGE.shape), np.uint8)
    image[-1] = IMAGE // 2 + 30 * (LABELS == 2)
    first = train_and_segment(image, channel_axis=0)
    assert np.array_equal(first, train_and_segment(np.moveaxis(image, 0, -1), channel_axis=-1))
    assert np.mean(first == LABELS) > 0.9


def test_alpha_is_dropped():
    rgb = np.dstack([IMAGE, IMAGE // 2, NOISE // 4])
    rgba = np.dstack([rgb, np.full_like(IMAGE, 255)])
    expected = train_and_segment(rgb, channel_axis=-1)
    model = o2p.train_areas(rgba, ANNOTATIONS, channel_axis=-1)
    assert all(np.array_equal(o2p.segment(image, model).labels, expected) for image in (rgb, rgba))


def test_a_channel_subset_and_named_channels(area_model):
    image = o2p.Image(np.array([NOISE, IMAGE]), 0, channel_names=["marker", "DAPI"])
    model = o2p.train_areas(image, ANNOTATIONS, channels=["DAPI"])
    expected = o2p.segment(IMAGE, area_model).labels
    swapped = o2p.Image(np.array([IMAGE, 0 * NOISE]), 0, channel_names=["DAPI", "marker"])
    assert np.array_equal(o2p.segment(swapped, model).labels, expected)
    with pytest.raises(ValueError, match=r"GFP.*DAPI"):
        o2p.segment(o2p.Image(swapped.data, 0, channel_names=["GFP", "marker"]), model)


def test_another_pixel_size_is_resampled():
    image, instances, classes = scenes.make_cells()
    fine, fine_instances, fine_classes = (
        a.repeat(2, 0).repeat(2, 1) for a in (image, instances, classes)
    )
    coarse = o2p.Image(image, spacing=(1, 1), units="µm")
    fine = o2p.Image(fine, spacing=(500, 500), units="nm")
    areas = o2p.train_areas(coarse, 1 + (instances > 0))
    assert np.mean(o2p.segment(fine, areas).labels == 1 + (fine_instances > 0)) > 0.97
    regions = o2p.train_regions(
        [coarse, fine], [classes, fine_classes], [instances, fine_instances]
    )
    assert np.array_equal(o2p.classify(fine, fine_instances, regions).labels, fine_classes)
    with pytest.raises(ValueError, match="pixel size"):
        o2p.segment(image, areas, spacing=(0.01, 0.01))


def test_other_axes_than_in_training(area_model, object_model):
    for model in (area_model, object_model):
        with pytest.raises(ValueError, match=r"\(96, 136, 3\).*2D with 1 channel"):
            o2p.segment(np.dstack([IMAGE] * 3), model)
    with pytest.raises(ValueError, match=r"2 channel.*1 channel"):
        o2p.segment(np.array([IMAGE] * 2), area_model, channel_axis=0)


@pytest.mark.parametrize("bad_value", [np.nan, np.inf])
def test_nan_is_refused_by_name(bad_value):
    image = ndimage.zoom(IMAGE.astype(float), 4, order=0)
    with_bad_value, annotations = image.copy(), ndimage.zoom(ANNOTATIONS, 4, order=0)
    with_bad_value[101, 77] = bad_value
    with pytest.raises(ValueError, match="NaN or infinity in image 1"):
        o2p.train_areas([image, with_bad_value], [annotations, annotations])


@pytest.mark.parametrize(
    ("annotations", "options", "message"),
    [
        (0 * ANNOTATIONS, {}, "Nothing is annotated"),
        (ANNOTATIONS == 2, {}, "second class"),
        (ANNOTATIONS, {"class_names": {9: "pore"}}, "no annotations for 'pore'"),
        (ANNOTATIONS / 7, {}, "whole numbers"),
        (ANNOTATIONS.astype(int) - 1, {}, "positive"),
        (ANNOTATIONS.T, {}, r"\(136, 96\).*\(96, 136\)"),
        ([ANNOTATIONS, ANNOTATIONS], {}, "1 images but labels for 2"),
        (ANNOTATIONS, {"spacing": (1, 1, 1)}, "2 positive numbers"),
        (ANNOTATIONS, {"channels": [3]}, "channels"),
        (ANNOTATIONS, {"channel_axis": 0}, "2 or 3 spatial axes"),
    ],
)
def test_bad_training_input_is_explained(annotations, options, message):
    with pytest.raises(ValueError, match=message):
        o2p.train_areas(IMAGE, annotations, **options)


@pytest.mark.parametrize("shape", [(1, 1), (5, 5), (1, 300)])
def test_tiny_images(shape, area_model):
    assert np.isfinite(o2p.segment(np.full(shape, 120, np.uint8), area_model).probabilities).all()


def test_void_counts_as_unannotated(area_model):
    annotations = np.where(ANNOTATIONS > 0, ANNOTATIONS, 255)
    assert np.array_equal(
        train_and_segment(IMAGE, annotations, void=255), o2p.segment(IMAGE, area_model).labels
    )


def test_too_many_channels_are_refused_before_reading():
    with pytest.raises(ValueError, match="limit is 256"):
        o2p.describe(np.broadcast_to(0, (9999, 9999, 9999)), channel_axis=0)


def fit_inputs(array, **metadata):
    return InputSpec.from_images([o2p.Image(array, **metadata)])


def test_a_fourth_channel_that_is_saturated_or_named_or_asked_for_is_kept():
    def add_fourth_channel(channel):
        return np.dstack([IMAGE, NOISE, NOISE, channel.astype(np.uint8)])

    clear_corner = add_fourth_channel(255 * (np.indices(IMAGE.shape).sum(axis=0) > 40))
    assert fit_inputs(clear_corner, channel_axis=-1).channels == (0, 1, 2)
    assert fit_inputs(clear_corner, channel_axis=-1, channel_names="abcd").channel_count == 4
    assert InputSpec.from_images([o2p.Image(clear_corner, -1)], [0, 3]).channels == (0, 3)
    assert (
        fit_inputs(
            add_fourth_channel(np.where(NOISE < 50, 120, 255)), channel_axis=-1
        ).channel_count
        == 4
    )


@pytest.mark.parametrize(
    ("layers", "in_file", "expected"),
    [
        (["a: GFP", "a: DAPI"], ["DAPI", "GFP"], [1, 0]),
        (["GFP", "DAPI"], ["b: DAPI [1]", "b: GFP [1]"], [1, 0]),
        (["Image", "Image [1]"], ["DAPI", "GFP"], [0, 1]),
        (["Image [3]", "Image [2]"], ["DAPI", "GFP"], [1, 0]),
        (["a layer 0", "a layer 2"], ["DAPI", "GFP", "RFP"], [0, 2]),
        (["DAPI", "GFP"], ["Image", "Image [1]"], [0, 1]),
    ],
)
def test_channels_named_after_layers_are_found_in_their_file(layers, in_file, expected):
    inputs = fit_inputs(np.array([IMAGE] * 2), channel_axis=0, channel_names=layers)
    image = o2p.Image(np.array([IMAGE] * len(in_file)), 0, channel_names=in_file)
    assert inputs.get_frames(image)[0].channels == expected


def test_pixel_sizes_without_comparable_units_are_not_resampled():
    volume = np.array([IMAGE] * 6)
    inputs = fit_inputs(volume, spacing=(2, 0.5, 0.5), units="micron")
    for metadata, steps in (
        ({"plane_spacing": (250, 250), "units": "nm"}, (1, 2, 2)),
        ({"spacing": (4, 1, 1)}, (1, 1, 1)),
        ({"spacing": (4, 1, 1), "units": "px"}, (1, 1, 1)),
    ):
        assert inputs.get_frames(o2p.Image(volume, **metadata))[0].steps == steps
    unitless = fit_inputs(IMAGE, spacing=(1, 1))
    assert unitless.get_frames(o2p.Image(IMAGE, spacing=(3, 3), units="mm"))[0].steps == (1, 1)


@pytest.mark.parametrize("channels", [3, 7, 40])
@pytest.mark.parametrize("axes", [{}, {"stack_axis": 0}])
def test_channels_are_never_read_as_a_thin_spatial_axis(channels, axes):
    with pytest.raises(ValueError, match="channel"):
        fit_inputs(np.array([IMAGE] * 5), **axes).read_axes(np.dstack([IMAGE] * channels))


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((4, 30, 40), None), ((90, 80, 4), None), ((6, 2, 30, 40), 1), ((2, 6, 30, 40), 0)],
)
@pytest.mark.parametrize("by_slice", [False, True])
def test_the_training_array_is_read_as_it_was(shape, axis, by_slice):
    image = o2p.Image(np.resize(IMAGE, shape), axis)
    inputs = replace(
        InputSpec.from_images([image.as_slice_stack() if by_slice else image]), stack_axis=()
    )
    assert inputs.read_axes(image.data, volumes=True).spatial_axes == image.spatial_axes


def test_a_path_or_an_unknown_sample_is_explained():
    with pytest.raises(TypeError, match="read_image"):
        o2p.train_areas("a.tif", ANNOTATIONS)
    with pytest.raises(ValueError, match="areas, objects, regions"):
        samples.load("nuclei")


def test_cached_descriptors_are_not_used_for_another_spacing():
    image, instances, classes = scenes.make_cells()
    trainer = o2p.RegionTrainer(image, instances, spacing=(1, 1))
    model = trainer.train(classes)
    cached, recomputed = (
        o2p.classify(image, instances, model, spacing=(2, 2), reuse=reuse).probabilities
        for reuse in (trainer, None)
    )
    assert np.array_equal(cached, recomputed)


def test_time_axis_is_a_stack_axis():
    data = np.zeros((2, 3, 8, 8))
    image = o2p.Image(data, stack_axis=0, time_axis=-3, time_interval=0.5)
    assert (image.stack_axes, image.time_axis, image.get_time_index((1, 2))) == ((0, 1), 1, 2)
    assert o2p.Image(data, stack_axis=-4, time_axis=0).stack_axes == (0,)
    for arguments in ({"time_axis": 4}, {"time_axis": 0, "time_interval": 0}):
        with pytest.raises(ValueError, match="time_"):
            o2p.Image(data, **arguments)
