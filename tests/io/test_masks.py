import json

import numpy as np
import PIL.Image
import pytest
import roifile
import tifffile
from roifile import ROI_TYPE, ImagejRoi

import napari_o2p as o2p
from napari_o2p.io.files import read_annotations

IMAGE = o2p.Image(np.zeros((20, 30)))


def make_ring(left, top, right, bottom):
    return [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]


def make_feature(
    coordinates, name=None, geometry_type="Polygon", object_type="annotation", **plane
):
    properties = {"objectType": object_type} | ({"classification": {"name": name}} if name else {})
    geometry = {"type": geometry_type, "coordinates": coordinates, "plane": plane}
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def write_geojson(path, *features):
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return path


@pytest.mark.parametrize("lazy", [False, True])
def test_geojson_with_holes_nested_areas_and_lines(tmp_path, monkeypatch, lazy):
    monkeypatch.setattr("napari_o2p.io.image_file.LAZY_BYTES", 0 if lazy else 1e9)
    path = write_geojson(
        tmp_path / "a.geojson",
        make_feature([make_ring(3, 3, 5, 5)], "Stroma"),
        make_feature([make_ring(2, 1, 12, 9), make_ring(8, 4, 10, 6)], "Tumor"),
        make_feature([[20.5, 15.5], [25.5, 15.5]], "Stroma", "LineString"),
    )
    expected = np.zeros((20, 30), int)
    expected[1:9, 2:12], expected[4:6, 8:10], expected[3:5, 3:5], expected[15, 20:26] = 2, 0, 1, 3
    annotations = read_annotations(path, IMAGE)
    assert np.array_equal(annotations.instances, expected)
    assert np.array_equal(annotations.labels, np.where(expected == 3, 1, expected))
    assert annotations.class_names == {1: "Stroma", 2: "Tumor"}


def test_a_class_has_one_value_in_files_that_lack_others(tmp_path):
    tumor, stroma = (
        make_feature([make_ring(0, 0, 5, 5)], "Tumor"),
        make_feature([make_ring(9, 9, 15, 15)], "Stroma"),
    )
    paths = [
        write_geojson(tmp_path / "a.geojson", tumor),
        write_geojson(tmp_path / "b.geojson", stroma, tumor),
    ]
    first, second = (o2p.read_labels(path, IMAGE) for path in paths)
    assert first[0, 0] == second[0, 0] != second[9, 9] > 0
    annotations = read_annotations(paths, [IMAGE] * 2, {1: "Tumor"})
    assert [x[0, 0] for x in annotations.labels] == [1, 1] and annotations.class_names == {
        1: "Tumor",
        2: "Stroma",
    }


def test_unclassified_annotation_around_detections_is_no_object(tmp_path):
    cells = [
        make_feature([make_ring(x, 2, x + 4, 6)], "Nucleus", object_type="cell") for x in (2, 6)
    ]
    labels = o2p.read_labels(
        write_geojson(tmp_path / "a.json", make_feature([make_ring(0, 0, 30, 20)]), *cells), IMAGE
    )
    assert np.bincount(labels.ravel()).tolist() == [568, 16, 16]


def test_outlines_lie_on_their_slices(tmp_path):
    path = write_geojson(tmp_path / "a.geojson", make_feature([make_ring(0, 0, 1, 1)], z=2, t=1))
    movie = o2p.Image(np.zeros((2, 3, 20, 30)), stack_axis=0)
    assert np.argwhere(o2p.read_labels(path, movie)).tolist() == [[1, 2, 0, 0]]
    roi = ImagejRoi(roitype=ROI_TYPE.RECT, right=1, bottom=1, position=3)
    roi.tofile(tmp_path / "a.roi")
    volume = o2p.Image(np.zeros((4, 20, 30)))
    assert np.argwhere(o2p.read_labels(tmp_path / "a.roi", volume)).tolist() == [[2, 0, 0]]


@pytest.mark.parametrize(
    ("outline", "like", "message"),
    [
        (make_feature([make_ring(100, 0, 105, 5)]), IMAGE, "outside the image"),
        (make_feature([make_ring(0, 0, 5, 5)], z=3), IMAGE, "z=3"),
        (make_feature([make_ring(0, 0, 5, 5)]), None, "as like"),
        (make_feature([[[0, "x"]]]), IMAGE, "a.geojson cannot be read"),
        ({"name": "settings"}, IMAGE, "not GeoJSON"),
    ],
)
def test_invalid_outlines_raise_an_error_with_the_cause(tmp_path, outline, like, message):
    with pytest.raises(ValueError, match=message):
        o2p.read_labels(write_geojson(tmp_path / "a.geojson", outline), like)


def test_fiji_rois_are_objects_or_else_classes_by_name_or_group(tmp_path):
    def read_rois(names, groups):
        rois = [
            ImagejRoi(roitype=ROI_TYPE.RECT, left=1, top=2, right=5, bottom=4),
            ImagejRoi(roitype=ROI_TYPE.OVAL, left=10, top=0, right=20, bottom=10),
            ImagejRoi.frompoints([[0, 10], [6, 10], [6, 13], [0, 13]]),
        ]
        for roi, name, group in zip(rois, names, groups, strict=True):
            roi.name, roi.group, roi.version = name, group, 228
        roifile.roiwrite(tmp_path / "RoiSet.zip", rois, mode="w")
        return o2p.read_labels(tmp_path / "RoiSet.zip", IMAGE)

    for names in (["0003-0003", "0005-0015", "0011-0003"], ["cell 1", "cell 2", "cell 3"]):
        assert np.bincount(read_rois(names, [0] * 3).ravel())[1:].tolist() == [8, 80, 18]
    assert read_rois("abc", [7, 2, 7])[[2, 5, 11], [1, 15, 3]].tolist() == [7, 2, 7]
    first, second, third = read_rois(["pore-1", "matrix", "pore-2"], [0] * 3)[
        [2, 5, 11], [1, 15, 3]
    ]
    assert first == third != second


def test_a_colour_has_one_value_in_all_masks(tmp_path):
    colours = np.zeros((2, 20, 30, 3), np.uint8)
    colours[:, :5], colours[:, 5:9] = (255, 0, 0), (255, 255, 255)
    colours[1, 15:] = (0, 0, 255)
    paths = [tmp_path / "a.png", tmp_path / "b.tif"]
    for path, picture in zip(paths, colours, strict=True):
        PIL.Image.fromarray(picture).save(path)
    first, second = map(o2p.read_labels, paths)
    assert np.array_equal(first[:15], second[:15]) and len(np.unique(second)) == 4
    annotations = read_annotations(paths, [IMAGE] * 2)
    assert annotations.class_names == {1: "#0000ff", 2: "#ff0000"}
    assert annotations.labels[1][[0, 5, 10, 15], 0].tolist() == [2, 255, 0, 1]


def test_black_on_a_transparent_layer_is_a_class(tmp_path):
    layer = np.zeros((20, 30, 4), np.uint8)
    layer[:5], layer[5:9] = (0, 0, 0, 255), (9, 200, 9, 0)
    PIL.Image.fromarray(layer).save(tmp_path / "a.png")
    assert np.array_equal(read_annotations(tmp_path / "a.png", IMAGE).labels, layer[..., 3] > 0)


def test_a_mask_with_smoothed_edges_is_refused(tmp_path):
    colours = np.zeros((20, 30, 3), np.uint8)
    colours[np.hypot(*np.indices((20, 30))) < 15] = (255, 0, 0)
    PIL.Image.fromarray(colours).resize((41, 29), PIL.Image.BILINEAR).save(tmp_path / "a.png")
    with pytest.raises(ValueError, match="smoothed edges"):
        o2p.read_labels(tmp_path / "a.png")


def test_three_planes_of_labels_are_no_colours(tmp_path):
    labels = np.arange(3 * 20 * 30, dtype=np.uint16).reshape(3, 20, 30) // 100
    tifffile.imwrite(tmp_path / "a.tif", labels, photometric="rgb", planarconfig="separate")
    for like in (None, o2p.Image(labels)):
        assert np.array_equal(o2p.read_labels(tmp_path / "a.tif", like), labels)
