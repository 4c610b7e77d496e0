import json

import numpy as np
import pytest
import roifile
import scenes
from hypothesis import given
from hypothesis import strategies as st
from results import make_blob_labels, make_result

import napari_o2p as o2p
from napari_o2p.io.tracing import trace_polygons


@given(st.integers(0, 999))
def test_rings_are_simple_and_enclose_the_mask(seed):
    mask, area = make_blob_labels(seed, (11, 14), 1) > 0, 0
    for polygon in trace_polygons(mask, (5, 7)):
        for n, ring in enumerate(polygon):
            (x, y), (next_x, next_y) = ring.T, np.roll(ring, -1, axis=0).T
            signed = np.sum(x * next_y - next_x * y) / 2
            assert (signed > 0) == (n == 0)
            assert len(np.unique(ring, axis=0)) == len(ring)
            area += signed
    assert area == mask.sum()


@pytest.mark.parametrize("name", ["objects.geojson", "rois.zip"])
@pytest.mark.parametrize(
    ("shape", "stack_axis"),
    [((21, 34), None), ((5, 9, 12), None), ((3, 9, 12), 0), ((2, 5, 9, 12), 0)],
)
def test_objects_read_back_as_the_same_masks(object_model, tmp_path, name, shape, stack_axis):
    for seed in range(3):
        labels = make_blob_labels(seed, shape)
        result = make_result(object_model, labels, stack_axis=stack_axis)
        o2p.export_objects(tmp_path / name, result, object_model)
        assert np.array_equal(o2p.read_labels(tmp_path / name, result.image), labels)


@pytest.mark.parametrize("name", ["objects.geojson", "rois.zip"])
@pytest.mark.parametrize("axes", [{"time_axis": 0}, {"time_axis": 1, "stack_axis": 0}])
def test_frames_are_exported_as_time(object_model, tmp_path, name, axes):
    labels = np.zeros((3, 4, 9, 12)[-2 - len(axes) :], np.uint8)
    labels[(1, 3)[-len(axes) :]][2:5, 2:5] = 1
    result = make_result(object_model, labels, **axes)
    o2p.export_objects(tmp_path / name, result, object_model)
    if name == "rois.zip":
        (roi,) = roifile.roiread(tmp_path / name)
        assert (roi.z_position, roi.t_position) == (2 if "stack_axis" in axes else 0, 4)
    else:
        (feature,) = json.loads((tmp_path / name).read_text())["features"]
        assert feature["geometry"]["plane"] == {"c": -1, "z": len(axes) - 1, "t": 3}
    assert np.array_equal(o2p.read_labels(tmp_path / name, result.image), labels)


def test_classes_and_the_corner_are_exported(object_model, tmp_path):
    image, path = scenes.make_cells(5)[0], tmp_path / "objects.geojson"
    result = o2p.segment(image[20:, 30:], object_model)
    o2p.export_objects(path, result, object_model, corner=(20, 30))
    features = json.loads(path.read_text())["features"]
    names = [feature["properties"]["classification"]["name"] for feature in features]
    assert names == list(o2p.measure(result, object_model)["class_name"])
    assert np.array_equal(o2p.read_labels(path, o2p.Image(image))[20:, 30:], result.instances)
    with pytest.raises(ValueError, match="expected a .geojson"):
        o2p.export_objects(tmp_path / "objects.txt", result, object_model)
