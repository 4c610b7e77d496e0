"""One object from one click."""

import dask.array as da
import numpy as np
import pytest
import scenes
import specimens
from specimens import compute_iou, get_centroid

import napari_o2p as o2p


def compute_mean_click_iou(picker, instances, count=6):
    values = range(1, count + 1)
    return np.mean(
        [compute_iou(picker.pick([get_centroid(instances, n)]), instances == n) for n in values]
    )


@pytest.mark.parametrize("given", ["size", "model", "neither"])
def test_one_click_gives_the_cell_under_it(given, ten_outlines):
    image, instances, _ = scenes.make_cells(5)
    options = {"size": {"object_size": 16}, "model": {"model": ten_outlines}, "neither": {}}
    assert compute_mean_click_iou(o2p.ObjectPicker(image, **options[given]), instances) > 0.8


@pytest.mark.parametrize("radius", [4, 40])
def test_small_and_large_objects_need_no_size(radius):
    image, instances = specimens.make_balls(0, (9 * radius, 10 * radius), radius, gap=2.4)
    assert compute_mean_click_iou(o2p.ObjectPicker(image), instances, 3) > 0.8


def test_dark_objects():
    image, instances, _ = scenes.make_cells(5)
    assert compute_mean_click_iou(o2p.ObjectPicker(255 - image, object_size=16), instances) > 0.75


def test_a_shrunk_model_guides_the_cut(shrunk_model):
    image, instances = specimens.make_balls(1, (260, 300), 24)
    assert compute_mean_click_iou(o2p.ObjectPicker(image, model=shrunk_model), instances, 3) > 0.85


@pytest.mark.parametrize("guided", [False, True])
def test_further_clicks_add_and_remove(guided, ten_outlines):
    y, x = np.indices((60, 80))
    left, right = np.hypot(y - 30, x - 33) < 8.5, np.hypot(y - 30, x - 47) < 8.5
    image = specimens.render_image(130 * (left | right))
    picker = o2p.ObjectPicker(image, **{"model": ten_outlines} if guided else {"object_size": 17})
    assert compute_iou(picker.pick([(30, 33), (30, 47)]), left | right) > 0.8
    assert compute_iou(picker.pick([(30, 33)], [(30, 47)]), left) > 0.75
    adjacent = picker.pick([(30, 33)], [(30, 34), (2, 78)])
    assert adjacent[30, 33] and not adjacent[30, 34]


@pytest.mark.parametrize("point", [(0, 0), (0, 30), (49, 59), (25, 59)])
def test_objects_truncated_by_the_image_border(point, ten_outlines):
    y, x = np.indices((50, 60))
    disc = np.hypot(y - point[0], x - point[1]) < 9
    for options in ({"object_size": 18}, {"model": ten_outlines}, {}):
        picker = o2p.ObjectPicker(specimens.render_image(130 * disc), **options)
        assert compute_iou(picker.pick([point]), disc) > 0.65


@pytest.mark.parametrize("shape", [(1, 1), (2, 3), (1, 40), (7, 5), (30, 30), (6, 6, 7)])
def test_tiny_and_blank_images(shape, ten_outlines):
    point = (0,) * len(shape)
    for options in ({"object_size": 500}, {"model": ten_outlines}, {}):
        picker = o2p.ObjectPicker(np.zeros(shape, np.uint8), spacing=(1,) * len(shape), **options)
        mask = picker.pick([point])
        assert mask.shape == shape and mask.dtype == bool and mask[point]


@pytest.mark.parametrize("guided", [False, True])
def test_little_of_a_huge_lazy_image_is_read(guided, ten_outlines):
    image, instances = specimens.make_balls(0, (250, 250), 8)
    read_sizes = []

    def read_chunk(block):
        read_sizes.append(block.size)
        return image

    blank = da.zeros((20_000, 20_000), dtype=np.uint8, chunks=250)
    huge_image = blank.map_blocks(read_chunk, meta=image[:0, :0])
    picker = o2p.ObjectPicker(
        huge_image, **{"model": ten_outlines} if guided else {"object_size": 16}
    )
    mask = picker.pick([np.add(get_centroid(instances, 1), 10_000)])
    assert mask.shape == huge_image.shape and sum(read_sizes) < 0.1 * huge_image.size
    assert compute_iou(mask[10_000:10_250, 10_000:10_250], instances == 1) > 0.8


@pytest.mark.parametrize("axis", [0, -1])
def test_objects_that_differ_only_in_colour(axis):
    instances = specimens.make_balls(0, (100, 120), 9, gap=2.5)[1]
    colours = [100 + gain * (instances > 0) for gain in (60, -60, 0)]
    image = np.stack([specimens.render_image(c, seed) for seed, c in enumerate(colours)], axis)
    assert (
        compute_mean_click_iou(
            o2p.ObjectPicker(image, object_size=18, channel_axis=axis), instances
        )
        > 0.8
    )


@pytest.mark.parametrize("given", ["size", "model", "neither"])
@pytest.mark.parametrize("depth", [1, 2])
def test_one_click_gives_a_ball(given, depth, volume_model):
    image, instances = specimens.make_balls(1, (32 // depth, 48, 48), spacing=(depth, 1, 1))
    options = {"size": {"object_size": 10}, "model": {"model": volume_model}, "neither": {}}
    picker = o2p.ObjectPicker(image, spacing=(depth, 1, 1), **options[given])
    assert compute_mean_click_iou(picker, instances, 3) > 0.7


def test_2d_model_is_ignored_in_a_volume(ten_outlines):
    image, instances = specimens.make_balls(1, (26, 50, 50), 8)
    assert compute_mean_click_iou(o2p.ObjectPicker(image, model=ten_outlines), instances, 2) > 0.7


@pytest.mark.parametrize(
    "inside", [[], [(-1, 5)], [(5, 190)], [(5, 5, 5)], [(np.nan, 5)], [(np.inf, 5)], [(9, 9)]]
)
def test_invalid_points_raise_an_error(inside):
    with pytest.raises(ValueError, match="point"):
        o2p.ObjectPicker(scenes.make_cells()[0], object_size=16).pick(inside, [(9, 9)])


def test_points_may_be_fractions_or_arrays():
    image, instances, _ = scenes.make_cells()
    picker, point = o2p.ObjectPicker(image, object_size=16), get_centroid(instances, 1)
    for point_argument in (
        point,
        np.array([point], np.uint8),
        [np.add(point, 0.3)],
        [point, point],
    ):
        assert compute_iou(picker.pick(point_argument), picker.pick([point])) > 0.95


def test_invalid_arguments_raise_an_error(area_model):
    image = scenes.make_cells()[0]
    for size in (0, -3, np.nan):
        with pytest.raises(ValueError, match="object_size"):
            o2p.ObjectPicker(image, object_size=size)
    with pytest.raises(ValueError, match="trained for areas"):
        o2p.ObjectPicker(image, model=area_model)
    with pytest.raises(ValueError, match="stack"):
        o2p.ObjectPicker(o2p.Image(np.array([image] * 5), stack_axis=0))


def test_a_click_outside_trims_an_object_where_the_image_shows_no_border():
    disc = np.hypot(*(np.indices((64, 64)) - 32)) < 12
    picker = o2p.ObjectPicker(np.random.default_rng(0).normal(disc, 0.05), object_size=24)
    trimmed = picker.pick([(32, 32)], outside=[(32, 39)])
    assert not trimmed[30:35, 39:].any() and compute_iou(trimmed[:, :33], disc[:, :33]) > 0.9
