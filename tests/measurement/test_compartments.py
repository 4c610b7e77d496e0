import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scenes
from hypothesis import given
from hypothesis import strategies as st
from results import make_ball_mask, make_blob_labels, make_result
from scipy import ndimage
from skimage.segmentation import expand_labels

import napari_o2p as o2p
from napari_o2p.jobs import result as result_module
from napari_o2p.measurement import compartments


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(compartments, "RING_BLOCK_SHAPES", {2: 9, 3: 7})
    monkeypatch.setattr(result_module, "BLOCK_SHAPES", {2: 8, 3: 5})


@pytest.mark.parametrize("spacing", [(0.1, 0.1), (0.2, 0.1, 0.1)])
def test_a_ring_is_an_annulus_or_a_shell(spacing):
    ndim, shape = len(spacing), np.divide(6, spacing).astype(int)
    nucleus = make_ball_mask(shape, (*[3.03] * ndim, 1.5), spacing=spacing)
    image = o2p.Image(np.where(nucleus, 90, 30), spacing=spacing, units="µm")
    table = o2p.measure(nucleus, image, ring_width=1)
    name, factor = ("ring_area (µm²)", np.pi) if ndim == 2 else ("ring_volume (µm³)", 4 / 3 * np.pi)
    assert table[name] == pytest.approx([factor * (2.5**ndim - 1.5**ndim)], rel=0.07)
    assert (table["ring_mean_0"], table["object_to_ring_ratio_0"]) == (30, 3)


@pytest.mark.parametrize("spacing", [(1, 0.71), (1.9, 1, 0.71)])
def test_lazy_rings_agree_with_expand_labels(spacing, small_blocks):
    shape, rng = (14, 25, 31)[-len(spacing) :], np.random.default_rng(0)
    labels = (rng.integers(1, 9, shape) * (rng.random(shape) < 0.01)).astype(np.uint8)
    image = o2p.Image(da.from_array(rng.random(shape), 10), spacing=spacing)
    table = o2p.measure(da.from_array(labels, 10), image, "area", ring_width=2.5)
    rings = expand_labels(labels, 2.5, spacing) * (labels == 0)
    expected = ndimage.sum_labels(image.data.compute(), rings, table["index"])
    assert table["ring_sum_0"] == pytest.approx(expected)


def test_an_enclosed_object_has_an_empty_ring():
    labels = np.pad(np.pad([[1]], 1, constant_values=2), 2)
    table = o2p.measure(labels, np.ones(labels.shape), ring_width=1)
    assert list(table["ring_area (px²)"]) == [0, 12] and np.isnan(table["ring_mean_0"][0])


def test_a_ring_leaves_out_the_objects_that_filters_removed(object_model):
    labels = np.zeros((20, 30), np.uint8)
    labels[5:15, :8], labels[5:15, 11:20] = 1, 2
    result = make_result(object_model, labels, np.where(labels, 200, 10))
    expected = o2p.measure(result, object_model, ring_width=5)["ring_area (px²)"][1]
    filtered = o2p.particles(result, object_model, exclude_edges=True)
    table = o2p.measure(filtered, object_model, ring_width=5)
    assert (table["index"], table["ring_mean_0"], table["ring_area (px²)"]) == (2, 10, expected)


@pytest.mark.parametrize("ring_width", [0, -1, 0.2, np.nan, 1e4])
def test_a_ring_width_out_of_range_is_refused(ring_width):
    with pytest.raises(ValueError, match="ring_width is .*expected 0.5 to 256 µm"):
        o2p.measure(o2p.Image(np.eye(5), spacing=0.5, units="um"), ring_width=ring_width)


@given(st.integers(0, 999), st.sampled_from([(19, 23), (6, 9, 8)]))
def test_relations_agree_with_a_loop_over_objects(seed, shape):
    children = ndimage.label(make_blob_labels(seed, shape) == 3)[0]
    parents = make_blob_labels(seed + 1, shape) * np.uint32(1000)
    image = np.random.default_rng(seed).random(shape)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(result_module, "BLOCK_SHAPES", {2: 8, 3: 5})
        relation = o2p.relate_objects(children, parents)
        table = o2p.measure(parents, image, "area", children=children)
    assert list(relation["index"]) == list(range(1, children.max() + 1))
    for index, _, parent, overlap in zip(*relation.values(), strict=True):
        counts = np.bincount(parents[children == index], minlength=2)
        counts[0] = 0
        assert (parent, overlap) == (counts.argmax(), counts.max() / np.sum(children == index))
    for row, parent in enumerate(table["index"]):
        ids = relation["index"][relation["parent"] == parent]
        assert table["child_count"][row] == len(ids)
        assert table["child_sum_0"][row] == pytest.approx(image[np.isin(children, ids)].sum())


def test_results_and_stacks_are_related_frame_by_frame(object_model):
    images = np.stack([scenes.make_cells(seed)[0] for seed in (5, 6)])
    cells = o2p.segment(images, object_model, stack_axis=0)
    spots = np.zeros(images.shape, np.uint8)
    for frame, spot in (0, 1), (0, 2), (1, 1):
        spots[frame, *np.argwhere(cells.instances[frame] == cells.instances[frame].max())[spot]] = (
            spot
        )
    relation = pd.DataFrame(o2p.relate_objects(spots, cells))
    first, second = cells.instances.max(axis=(1, 2))
    assert relation.values.tolist() == [[1, 0, first, 1], [2, 0, first, 1], [1, 1, second, 1]]
    table = pd.DataFrame(o2p.measure(cells, object_model, children=spots)).set_index("index")
    assert table["child_count"].sum() == 3 and table["child_area (px²)"][first] == 2
    assert table["child_mean_0"][second] == images[1][spots[1] > 0]
    assert table["child_mean_0"].isna().sum() == len(table) - 2
    with pytest.raises(ValueError, match="children have shape"):
        o2p.relate_objects(spots[0], cells)


def test_classified_regions_and_areas_can_be_parents(region_model, area_model):
    image, regions, _ = scenes.make_cells(5)
    relation = o2p.relate_objects(regions, o2p.classify(image, regions, region_model))
    assert np.array_equal(relation["parent"], relation["index"])
    areas = make_result(area_model, np.full(regions.shape, 300))
    assert set(o2p.relate_objects(regions, areas)["parent"]) == {300}
    with pytest.raises(ValueError, match="ring_width needs objects"):
        o2p.measure(areas, area_model, ring_width=2)
