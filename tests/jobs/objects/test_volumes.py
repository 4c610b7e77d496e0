"""Objects in volumes."""

import dask.array as da
import numpy as np
import pytest
import specimens
from specimens import BACKGROUND, annotate_sections, annotate_slices, compute_f1, make_balls

import napari_o2p as o2p


def train_model(image, annotations, background=BACKGROUND, spacing=(1, 1, 1)):
    return o2p.train_objects(image, instances=annotations, background=background, spacing=spacing)


def measure_volumes(result, model):
    return o2p.measure(result, model)["volume (px³)"]


def test_full_masks_give_whole_balls_and_their_volumes(volume_model, segment_after_reload):
    image, instances = make_balls(1)
    assert volume_model.inputs.ndim == 3 and volume_model.quality.f1 > 0.9
    assert compute_f1(instances, segment_after_reload(volume_model, image)) > 0.95
    result = o2p.segment(image, volume_model)
    volumes = measure_volumes(result, volume_model)
    assert volumes.tolist() == np.bincount(result.instances.ravel())[1:].tolist()
    assert np.median(volumes) == pytest.approx(4 / 3 * np.pi * 5**3, rel=0.2)


@pytest.mark.parametrize(
    "sections",
    [[(0, 8), (0, 16), (0, 24)], [(1, 14), (1, 28), (1, 42)], [(0, 16), (1, 28), (2, 32)]],
    ids=["XY", "XZ", "crossing"],
)
def test_training_on_three_annotated_slices(sections, segment_after_reload):
    image, instances = make_balls()
    model = train_model(image, annotate_slices(instances, *sections))
    image, instances = make_balls(1)
    assert (
        model.inputs.ndim == 3 and compute_f1(instances, segment_after_reload(model, image)) > 0.85
    )


@pytest.mark.parametrize(
    "sections", [[(1, 25), (1, 50), (1, 75)], [(0, 30), (1, 51), (2, 53)]], ids=["XZ", "crossing"]
)
def test_annotated_slices_are_retained_when_downscaling(sections, segment_after_reload):
    image, instances = make_balls(0, (60, 100, 104), 11)
    model = train_model(image, annotate_slices(instances, *sections))
    assert model.shrink > 1.4 and compute_f1(instances, segment_after_reload(model, image)) > 0.85


def test_last_slice_is_retained_when_downscaling():
    image, instances = (array[:31] for array in make_balls(0, (60, 100, 104), 11))
    model = train_model(image, annotate_slices(instances, (0, 30)))
    assert model.shrink > 1.4 and compute_f1(instances, o2p.segment(image, model).instances) > 0.8


@pytest.mark.parametrize("indices", [(15, 16), (15, 16, 17), range(0, 32, 2), range(0, 32, 4)])
def test_annotated_slices_that_intersect_the_same_objects(indices):
    image, instances = make_balls()
    model = train_model(image, annotate_slices(instances, *((0, index) for index in indices)))
    assert (
        compute_f1(instances, o2p.segment(image, model).instances) > 0.85 and model.quality.f1 > 0.7
    )


@pytest.mark.parametrize(("count", "axis"), [(6, 0), (6, 2), (20, 0)])
def test_objects_annotated_on_one_slice_each(count, axis):
    image, instances = make_balls()
    model = train_model(image, annotate_sections(instances, range(1, count + 1), axis))
    detected = o2p.segment(image, model).instances
    assert compute_f1(instances, detected) > 0.8 and model.quality.f1 > 0.7
    assert (
        specimens.compute_iou(detected > 0, instances > 0) > 0.65
    )  # above and below are not background


def test_volume_is_resampled_to_the_training_voxel_size(segment_after_reload):
    spacing = (2, 1, 1)
    image, instances = make_balls(0, (16, 56, 64), spacing=spacing)
    model = train_model(image, instances, 0, spacing)
    assert model.aspect == spacing
    for shape, other in (
        ((16, 56, 64), spacing),
        ((32, 56, 64), (1, 1, 1)),
        ((24, 80, 80), (1.3, 0.6, 0.6)),
    ):
        image, instances = make_balls(1, shape, spacing=other)
        assert compute_f1(instances, segment_after_reload(model, image, spacing=other)) > 0.9


def test_anisotropic_volume_trains_a_2d_model(segment_after_reload):
    spacing = (8, 1, 1)
    image, instances = make_balls(0, (5, 90, 100), 9, spacing, gap=2.6)
    model = train_model(image, instances, 0, spacing)
    image, instances = make_balls(1, (5, 90, 100), 9, spacing, gap=2.6)
    assert (
        model.inputs.ndim == 2 and compute_f1(instances, segment_after_reload(model, image)) > 0.8
    )


def test_2d_model_detects_balls_in_a_volume(ten_outlines):
    image, instances = make_balls(1, (26, 70, 80), 8, gap=2.4)
    assert compute_f1(instances, o2p.segment(image, ten_outlines).instances) > 0.85


def test_3d_model_refuses_a_2d_image(volume_model):
    with pytest.raises(ValueError, match="3D|volume"):
        o2p.segment(make_balls()[0][10], volume_model)


def test_a_time_series_of_volumes(volume_model):
    images, ground_truths = map(
        np.array, zip(*(make_balls(n, (24, 40, 44)) for n in range(2)), strict=True)
    )
    annotations = np.array(
        [0 * ground_truths[0], annotate_slices(ground_truths[1], (0, 7), (0, 12), (0, 17))]
    )
    series_model = o2p.train_objects(
        images, instances=annotations, background=BACKGROUND, stack_axis=0
    )
    for model in (volume_model, series_model):
        result = o2p.segment(images, model, stack_axis=0)
        first, second = result.instances
        assert (
            compute_f1(ground_truths[0], first) > 0.85
            and compute_f1(ground_truths[1], second) > 0.85
        )
        assert np.intersect1d(first, second).tolist() == [0]
        assert len(measure_volumes(result, model)) == result.instances.max()


def test_tiles_equal_the_whole(volume_model, request):
    image = make_balls(2, (24, 130, 140))[0]
    whole = o2p.segment(image, volume_model).instances
    request.getfixturevalue("small_tiles")
    for array_type in (image, da.from_array(image, 50)):
        result = o2p.segment(array_type, volume_model)
        assert isinstance(result.instances, type(array_type)) and len(result.tile_grid.tiles) > 2
        result = result.settled()
        detected, inner_slices = (
            np.asarray(result.instances),
            result.tile_grid.tiles[0].inner_slices,
        )
        assert compute_f1(whole, detected) == 1 and np.mean((detected > 0) == (whole > 0)) > 0.999
        outside = np.ones(detected.shape, bool)
        outside[inner_slices] = False
        assert (
            len(np.intersect1d(detected[inner_slices], detected[outside])) > 1
        )  # some cross the border
        volumes = measure_volumes(result, volume_model)
        assert volumes.tolist() == np.bincount(detected.ravel())[1:].tolist()
