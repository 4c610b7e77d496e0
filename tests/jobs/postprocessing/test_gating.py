from dataclasses import replace

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scenes

import napari_o2p as o2p


@pytest.fixture(scope="module")
def image():
    return o2p.Image(scenes.make_cells(5)[0], spacing=0.5, units="µm")


@pytest.fixture(scope="module")
def median_area(object_model, image):
    """In pixels, and between two whole numbers."""
    table = o2p.measure(o2p.segment(image.data, object_model))
    return np.quantile(table["area (px²)"], 0.5, method="lower") + 0.5


def get_positive_ids(result):
    return list(result.objects.ids[result.objects.classes == 2])


@pytest.mark.parametrize(
    "column", ["mean_0", "area (µm²)", "centroid_x (µm)", "circularity", "score", "ring_mean_0"]
)
def test_a_stored_gate_splits_the_table_at_its_threshold(object_model, image, column, tmp_path):
    ungated = o2p.measure(o2p.segment(image, object_model), object_model, ring_width=1.5)
    threshold = np.quantile(ungated[column], 0.7, method="lower")
    is_positive = ungated[column] > threshold
    gated = object_model.with_gate(column, threshold, ("low", "high"), ring_width=1.5)
    o2p.save_model(gated, tmp_path / "gated.o2p")
    model = o2p.load_model(tmp_path / "gated.o2p")
    result = o2p.segment(image, model)
    table, summary = o2p.measure(result, model), o2p.summarise(result, model)
    assert list(table["class_name"]) == list(np.where(is_positive, "high", "low"))
    assert np.array_equal(table[column], ungated[column])
    assert np.array_equal(result.labels == 2, np.isin(result.instances, get_positive_ids(result)))
    assert list(summary["class_name"]) == ["low", "high"]
    assert list(summary["count"]) == [np.sum(~is_positive), np.sum(is_positive)]
    assert summary["percentage"][1] == pytest.approx(100 * is_positive.mean())


def test_a_gate_converts_units_and_needs_a_pixel_size_for_them(object_model, image, median_area):
    expected = get_positive_ids(
        o2p.segment(image, object_model.with_gate("area (px²)", median_area))
    )
    assert 0 < len(expected) < len(o2p.segment(image, object_model).objects.ids)
    for column, pixel_area in ("area (µm²)", 0.25), ("area (nm²)", 0.25e6), ("area", 0.25):
        model = object_model.with_gate(column, median_area * pixel_area)
        assert get_positive_ids(o2p.segment(image, model)) == expected
    with pytest.raises(ValueError, match="has no pixel size"):
        o2p.segment(image.data, object_model.with_gate("area (µm²)", 45))


def test_a_gate_follows_filters_thresholds_edits_and_lazy_images(object_model, image, median_area):
    model = object_model.with_filters(min_size=median_area - 9).with_gate("area (px²)", median_area)
    result = o2p.segment(image.data, model)
    expected = get_positive_ids(result)
    assert get_positive_ids(o2p.segment(da.from_array(image.data, 64), model)) == expected
    assert get_positive_ids(result.with_threshold(2).with_threshold(result.threshold)) == expected
    assert get_positive_ids(o2p.particles(result, model, min_size=0)) == expected
    assert set(o2p.particles(result, object_model).objects.classes) == {2, 7}
    labels = result.instances.copy()
    labels[*np.argwhere(labels == expected[0])[5:].T] = 0
    labels[:2] = 999
    assert get_positive_ids(o2p.edited(result, model, labels)) == [*expected[1:], 999]


def test_tables_of_an_earlier_result_follow_the_gate_of_the_model(object_model, image, tmp_path):
    result = o2p.segment(image, object_model)
    gated = object_model.with_gate("centroid_x", 40)
    gated_result = o2p.segment(image, gated)
    expected = list(o2p.measure(gated_result)["class_name"])
    assert set(expected) == {"negative", "positive"}
    assert list(o2p.measure(result, gated)["class_name"]) == expected
    assert o2p.summarise(result, gated)["count"][0] == expected.count("negative")
    assert set(o2p.measure(gated_result, object_model)["class"]) == {2, 7}
    o2p.export_objects(tmp_path / "a.geojson", result, gated)
    assert (tmp_path / "a.geojson").read_text().count("negative") == expected.count("negative")


def test_an_uncalibrated_image_has_the_pixel_size_of_the_model(object_model, image):
    inputs = replace(object_model.inputs, spacing=(0.5, 0.5), units="µm")
    model = replace(object_model, inputs=inputs).with_gate("centroid_x", 40, ring_width=2)
    tables = [o2p.measure(o2p.segment(x, model), model) for x in (image, image.data)]
    for name in "class", "ring_sum_0":
        assert np.array_equal(tables[0][name], tables[1][name])


def test_particles_and_chains_can_be_gated(area_model, object_model, region_model, image):
    models = area_model.with_filters(classes=300), o2p.chain(object_model, region_model)
    for model, pixels in zip(models, (scenes.make_textures(3)[0], image), strict=True):
        count = len(o2p.segment(pixels, model).objects.ids)
        gated = model.with_gate("area", 0)
        summary = pd.DataFrame(o2p.summarise(o2p.segment(pixels, gated), gated))
        assert summary[["count", "percentage"]].values.tolist() == [[0, 0], [count, 100]]


def test_a_project_stores_the_gate(object_model, tmp_path):
    project, gated = o2p.Project(), object_model.with_gate("ring_mean_0", 5, ring_width=2)
    project.job = project.use_model(gated)
    project.save(tmp_path / "gated.o2proj")
    assert o2p.Project.load(tmp_path / "gated.o2proj").model.gate == gated.gate


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("girth", 1), "column is 'girth'"),
        (("child_count", 1), "column is 'child_count'"),
        (("area", np.nan), "threshold is nan"),
        (("area", 1, "ab"), "two different names"),
        (("ring_mean_0", 1), "needs a ring_width"),
        (("mean_GFP", 1), "has no channel 'GFP'; it has 0"),
    ],
)
def test_an_invalid_gate_is_refused(object_model, image, arguments, message):
    with pytest.raises(ValueError, match=message):
        o2p.segment(image, object_model.with_gate(*arguments))


def test_a_model_without_objects_takes_no_gate(area_model, region_model):
    for model in area_model, region_model:
        with pytest.raises(ValueError, match="A gate classifies objects"):
            model.with_gate("area", 1)
