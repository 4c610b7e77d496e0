import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scenes
from hypothesis import given
from hypothesis import strategies as st
from results import make_ball_mask, make_blob_labels, make_result
from scipy import special
from skimage.measure import label, perimeter_crofton, regionprops

import napari_o2p as o2p
from napari_o2p.images.tiles import split_into_tiles
from napari_o2p.jobs import result as result_module
from napari_o2p.measurement import hulls, runs

SAME_NAMES = ("feret_diameter_max", "axis_major_length", "axis_minor_length", "solidity")


def strip_units(table):
    return {name.split(" (")[0]: column for name, column in table.items()}


def test_measurements_are_in_physical_units(object_model):
    image = scenes.make_cells(5)[0]
    result = o2p.segment(o2p.Image(image, spacing=(0.5, 0.25), units="µm"), object_model)
    table, first = o2p.measure(result, object_model), result.instances == 1
    assert list(table)[:9] == [
        *("index", "class", "class_name", "score", "plane"),
        *("centroid_y (µm)", "centroid_x (µm)", "area (µm²)", "mean_0"),
    ]
    assert table["area (µm²)"][0] == first.sum() / 8
    assert table["centroid_x (µm)"][0] == pytest.approx(np.nonzero(first)[1].mean() / 4)
    assert table["mean_0"][0] == pytest.approx(image[first].mean())


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("spacing", [(0.5, 0.5), (2, 0.75)])
@pytest.mark.parametrize("is_separated", [False, True])
def test_objects_agree_with_scikit_image(object_model, seed, spacing, is_separated):
    labels = (
        label(make_blob_labels(seed, (13, 17)))
        if is_separated
        else make_blob_labels(seed, (13, 17))
    )
    result = make_result(object_model, labels, spacing=spacing)
    table = strip_units(o2p.measure(result, object_model))
    regions = regionprops(labels, result.image.data.astype(float), spacing=spacing)
    names = {name: name for name in ("area", *SAME_NAMES)}
    names |= {"index": "label", "equivalent_diameter": "equivalent_diameter_area"}
    names |= {f"{name}_0": f"intensity_{name}" for name in ("mean", "std", "min", "max")}
    names |= {"perimeter": "perimeter_crofton"} if spacing[0] == spacing[1] else {}
    for name, reference_name in names.items():
        assert table[name] == pytest.approx([r[reference_name] for r in regions], abs=1e-6), name
    is_elongated = table["axis_major_length"] > 1.01 * table["axis_minor_length"]
    angle_error = table["orientation"] - [region.orientation for region in regions]
    assert np.sin(angle_error[is_elongated]) == pytest.approx(0, abs=1e-6)
    edge = np.concatenate([labels[[0, -1]].ravel(), labels[:, [0, -1]].ravel()])
    assert list(table["touches_edge"]) == list(np.isin(table["index"], edge))
    assert list(table["sum_0"]) == [region.image_intensity.sum() for region in regions]
    # The minimum width, by trying many directions.
    angles = np.linspace(0, np.pi, 4000)
    for width, region in zip(table["feret_diameter_min"], regions, strict=True):
        corners = np.argwhere(region.image_convex)[:, None] + [
            [0.5, 0],
            [-0.5, 0],
            [0, 0.5],
            [0, -0.5],
        ]
        projections = (corners.reshape(-1, 2) * spacing) @ [np.cos(angles), np.sin(angles)]
        assert width == pytest.approx(np.ptp(projections, axis=0).min(), abs=0.02)


@pytest.mark.parametrize("seed", range(3))
def test_volumes_agree_with_scikit_image(object_model, seed, monkeypatch):
    monkeypatch.setattr(hulls, "MAX_BRUTE_FORCE_VERTICES", 60)
    labels, spacing = make_blob_labels(seed, (7, 9, 12)), (2, 1, 0.5)
    result = make_result(object_model, labels, spacing=spacing, units="µm")
    table = o2p.measure(result, object_model, properties="all")
    assert {"volume (µm³)", "surface (µm²)", "sphericity"} < set(table)
    for name in SAME_NAMES:
        expected = [region[name] for region in regionprops(labels, spacing=spacing)]
        assert strip_units(table)[name] == pytest.approx(
            expected, rel=0.02 if "feret" in name else 1e-6
        )


@pytest.mark.parametrize("spacing", [(1, 1), (1, 0.4), (1, 1, 1), (1, 0.6, 0.6)])
def test_a_disc_and_a_ball_match_their_closed_forms(object_model, spacing):
    ndim, radius = len(spacing), 30  # scikit-image's Feret diameter adds over a pixel
    shape = np.divide(64, spacing).astype(int)
    mask = make_ball_mask(shape, (*[31.3] * ndim, radius), spacing=spacing)
    result = make_result(object_model, mask.astype(np.uint8), spacing=spacing)
    table = strip_units(o2p.measure(result, object_model, properties="all"))
    expected_2d = {"area": np.pi * radius**2, "perimeter": 2 * np.pi * radius, "circularity": 1}
    expected_3d = {
        "volume": 4 / 3 * np.pi * radius**3,
        "surface": 4 * np.pi * radius**2,
        "sphericity": 1,
    }
    lengths = {name: 2 * radius for name in table if "diameter" in name or "axis" in name}
    for name, value in ((expected_2d if ndim == 2 else expected_3d) | lengths).items():
        assert table[name] == pytest.approx([value], rel=0.03), name


@pytest.mark.parametrize("shape", [(23, 31), (7, 11, 13)])
def test_lazy_tiles_give_the_table_of_the_whole(object_model, area_model, shape, monkeypatch):
    for model in object_model, area_model:
        labels = make_blob_labels(1, shape)
        whole = o2p.measure(make_result(model, labels), model, properties="all")
        with monkeypatch.context() as patch:
            patch.setattr(
                result_module, "split_into_tiles", lambda shape, _: split_into_tiles(shape, 6)
            )
            patch.setattr(runs, "RUNS_PER_BATCH", 50)
            tiled = make_result(model, da.from_array(labels, 16))
            table = o2p.measure(tiled, model, properties="all")
        pd.testing.assert_frame_equal(pd.DataFrame(table), pd.DataFrame(whole))


@pytest.mark.parametrize("radii", [(20, 60), (60, 20)])
def test_the_perimeter_of_an_ellipse_on_anisotropic_pixels(object_model, radii):
    spacing = np.array([1, 0.5])
    mask = make_ball_mask((125, 250), (*np.divide(61.3, radii), 1), spacing=spacing / radii)
    result = make_result(object_model, mask.astype(np.uint8), spacing=spacing)
    exact = 4 * 60 * special.ellipe(1 - (20 / 60) ** 2)
    assert o2p.measure(result, object_model)["perimeter (unit)"] == pytest.approx([exact], rel=0.03)


@given(st.integers(0, 999), st.sampled_from([(1, 1), (5, 1), (1, 1, 1), (0.215, 0.04, 0.04)]))
def test_ratios_stay_within_their_bounds(seed, spacing):
    labels = label(make_blob_labels(seed, (4, 9, 10)[-len(spacing) :]))
    table = o2p.measure(o2p.Image(labels, spacing=spacing), properties=["circularity", "solidity"])
    ratios = np.array(list(table.values())[-2:])
    assert np.all((ratios > 0) & (ratios <= 1))


def test_properties_select_the_columns(object_model):
    result = make_result(object_model, make_blob_labels(2, (9, 9)))
    table = o2p.measure(result, object_model, properties=["intensity_max", "perimeter"])
    assert list(table)[5:] == ["perimeter (px)", "max_0"]
    with pytest.raises(ValueError, match="no property 'girth'.*perimeter"):
        o2p.measure(result, object_model, properties="girth")


def test_an_empty_result_has_all_columns(object_model):
    full = o2p.measure(make_result(object_model, make_blob_labels(2, (9, 9))), object_model)
    empty_result = make_result(object_model, np.zeros((9, 9), int))
    table = o2p.measure(empty_result, object_model)
    assert list(table) == list(full) and pd.DataFrame(table).empty
    assert list(o2p.summarise(empty_result, object_model)["count"]) == [0, 0]


def test_overlapping_and_empty_regions_are_each_measured(region_model):
    image = scenes.make_cells()[0]
    masks = [make_ball_mask(image.shape, (40, 40, radius)) for radius in (20, 0, 9)]
    result = o2p.classify(image, o2p.Regions.from_masks(masks), region_model)
    table = o2p.measure(result, region_model)
    assert list(table["area (px²)"]) == [mask.sum() for mask in masks]
    assert list(table["sum_0"]) == [image[mask].sum() for mask in masks]
    assert table["perimeter (px)"] == pytest.approx([perimeter_crofton(mask) for mask in masks])


def test_summary_has_a_row_for_each_frame_and_class(object_model, area_model):
    stack = np.stack([scenes.make_cells(seed)[0] for seed in (5, 6)])
    result = o2p.segment(stack, object_model, stack_axis=0)
    summary = pd.DataFrame(o2p.summarise(result, object_model)).set_index(["plane", "class"])
    groups = pd.DataFrame(o2p.measure(result, object_model)).groupby(["plane", "class"])
    assert list(summary["count"]) == list(groups.size())
    quartile = groups["equivalent_diameter (px)"].quantile(0.25)
    assert list(summary["diameter_q1 (px)"]) == pytest.approx(list(quartile))
    assert summary["fraction"][1, 7] == np.mean(result.labels[1] == 7)
    assert list(summary["familiarity"][:, 2]) == pytest.approx(
        result.plane_familiarity, nan_ok=True
    )

    areas = o2p.segment(scenes.make_textures(3)[0], area_model)
    summary = o2p.summarise(areas, area_model)
    assert list(summary["fraction"]) == [np.mean(areas.labels == value) for value in (2, 300)]
    assert np.isnan(summary["count"]).all()


def test_tables_follow_edits(object_model):
    result = o2p.segment(scenes.make_cells(5)[0], object_model)
    before, labels = o2p.measure(result, object_model), result.instances.copy()
    labels[np.isin(labels, [1, 2, 3])] = 0
    labels[:2, :3] = 500
    table = o2p.measure(o2p.edited(result, object_model, labels), object_model)
    assert list(table["index"]) == [*before["index"][3:], 500]
    assert list(table["class_name"]) == [*before["class_name"][3:], "unclassified"]
    assert table["area (px²)"][-1] == 6 and np.isnan(table["score"][-1])


def test_edited_regions_keep_their_class_in_each_frame(region_model):
    images, regions, _ = map(np.stack, zip(*map(scenes.make_cells, (5, 6)), strict=True))
    result = o2p.classify(images, regions, region_model, stack_axis=0)
    edited = o2p.edited(result, region_model, regions * (regions != 2))
    assert list(o2p.measure(edited, region_model)["class"]) == list(result.classes[result.ids != 2])
    assert np.array_equal(edited.labels, result.labels * (regions != 2))
