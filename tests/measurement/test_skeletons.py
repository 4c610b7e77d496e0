import dask.array as da
import numpy as np
import pandas as pd
import pytest
import tubes
from hypothesis import given
from hypothesis import strategies as st
from results import make_blob_labels, make_result
from scipy import ndimage
from skimage.measure import euler_number

import napari_o2p as o2p
from napari_o2p.measurement import skeletons
from napari_o2p.measurement.properties import SKELETON_NAMES
from napari_o2p.measurement.thinning import thin_in_place


def measure_skeleton(mask, spacing=None):
    table = o2p.measure(o2p.Image(mask, spacing=spacing), properties=SKELETON_NAMES)
    return [column[0] for column in list(table.values())[-4:]]


@pytest.mark.parametrize("name", tubes.SHAPES)
@pytest.mark.parametrize(
    ("spacing", "radius", "roughness"),
    [
        ((1, 1), 0.75, 0),
        ((1, 1), 5, 0),
        ((1, 1), 4, 0.6),
        ((2, 0.8), 3, 0),
        ((1, 1, 1), 3, 0),
        ((1, 1, 1), 3.5, 0.5),
        ((3, 1, 1), 3, 0),
    ],
)
def test_trees_have_their_length_width_and_topology(name, spacing, radius, roughness):
    for seed in range(100, 105 if len(spacing) == 2 else 101):
        mask, expected_length = tubes.make_tree(name, seed, spacing, radius, roughness)
        length, width, *counts = measure_skeleton(mask, np.multiply(spacing, 0.1))
        assert length == pytest.approx(0.1 * expected_length, rel=0.03)
        assert width == pytest.approx(0.2 * radius, rel=0.08)
        assert tuple(counts) == tubes.SHAPES[name][1:]


@pytest.mark.parametrize("shape", [(1, 100), (100, 2), (6, 100), (100, 2, 2), (4, 100, 4)])
def test_bars_along_an_axis_survive_thinning(shape):
    length, _, *counts = measure_skeleton(np.ones(shape, bool))
    assert length == pytest.approx(100 - min(shape), abs=1.5) and counts == [0, 2]


def test_a_ring_has_no_ends_and_a_disc_has_no_length():
    distances = np.hypot(*(np.indices((70, 70)) - 35.3))
    expected = [2 * np.pi * 25, 8, 0, 0]
    assert measure_skeleton(np.abs(distances - 25) < 4) == pytest.approx(expected, rel=0.02)
    assert measure_skeleton(distances < 20) == pytest.approx([0, 40, 0, 0], rel=0.01)
    assert measure_skeleton(np.ones((1, 1), bool))[::2] == [0, 0]


def test_pinholes_add_no_branches():
    mask, expected_length = tubes.make_tree("line", 0, (1, 1), 5)
    mask &= np.random.default_rng(0).random(mask.shape) > 0.04
    assert measure_skeleton(mask)[::2] == pytest.approx([expected_length, 0], rel=0.03)


@given(st.integers(0, 999), st.sampled_from([(19, 23), (8, 9, 10)]))
def test_thinning_keeps_the_topology_and_leaves_nothing_removable(seed, shape):
    def get_topology(mask):
        foreground = ndimage.label(mask, np.ones((3,) * mask.ndim))[1]
        return foreground, ndimage.label(~mask)[1], euler_number(mask, mask.ndim)

    mask = np.pad(make_blob_labels(seed, shape, 1) > 0, 1)
    skeleton, levels = mask.copy(), ndimage.distance_transform_cdt(mask)[mask]
    indices = thin_in_place(skeleton, np.flatnonzero(mask), levels)
    assert np.array_equal(indices, np.flatnonzero(skeleton & mask))
    assert get_topology(skeleton) == get_topology(mask)
    if mask.ndim == 2:  # in 3D, equal counts do not prove equal topology
        neighbour_counts = ndimage.convolve(skeleton.astype(int), np.ones((3, 3))) - 1
        for pixel in np.argwhere(skeleton & (neighbour_counts > 1)):
            thinner = skeleton.copy()
            thinner[*pixel] = False
            assert get_topology(thinner) != get_topology(mask)


@pytest.mark.parametrize("shape", [(60, 70), (12, 20, 22)])
def test_an_object_is_measured_the_same_alone_in_a_mosaic_and_lazily(shape):
    labels = make_blob_labels(2, shape)
    table = pd.DataFrame(o2p.measure(da.from_array(labels, 16), properties=SKELETON_NAMES))
    expected = [measure_skeleton(labels == index) for index in table["index"]]
    assert np.allclose(table.iloc[:, -4:], expected) and table["branch_count"].any()


def test_a_class_of_areas_has_a_skeleton_unless_it_is_too_large(area_model, monkeypatch):
    mask, expected_length = tubes.make_tree("comb", 0, (1, 1), 2)
    labels = np.where(mask, 300, 2).astype(np.uint16)
    table = o2p.measure(make_result(area_model, labels), area_model, properties="skeleton_length")
    assert table["skeleton_length (px)"][1] == pytest.approx(expected_length, rel=0.03)

    def fail_to_read(block):
        raise AssertionError("The labels were computed.")

    monkeypatch.setattr(skeletons, "MAX_BOX_PIXELS", 1000)
    result = make_result(area_model, da.from_array(labels).map_blocks(fail_to_read, meta=labels))
    with pytest.raises(ValueError, match="the limit for one object or class is 1,000"):
        o2p.measure(result, area_model, properties="mean_width")
