import gzip
import json
import zipfile

import numpy as np
import pytest

import napari_o2p as o2p

IMAGE = o2p.Image(np.zeros((60, 100)))


def make_feature(geometry_type, coordinates, class_name=None, plane=None, **properties):
    geometry = {"type": geometry_type, "coordinates": coordinates, "plane": plane}
    properties["classification"] = class_name and {"name": class_name}
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def make_square(x, y, side, class_name=None, **properties):
    ring = (x, y) + side * np.array([[0, 0], [1, 0], [1, 1], [0, 1], [0, 0]])
    return make_feature("Polygon", [ring.tolist()], class_name, **properties)


def make_cells(*class_names):
    return [
        make_square(5 + 10 * index, 5, 4, name, objectType="cell")
        for index, name in enumerate(class_names)
    ]


def count_pixels(labels):
    return np.unique(labels[labels > 0], return_counts=True)[1].tolist()


@pytest.fixture
def write_features(tmp_path):
    def write_json(content):
        (tmp_path / "a.geojson").write_text(json.dumps(content))
        return tmp_path / "a.geojson"

    return write_json


@pytest.mark.parametrize("parent_class", [None, "Tumor", "Region*"])
@pytest.mark.parametrize("layout", ["flat", "childObjects", "children", "hierarchy"])
def test_cells_inside_an_annotation_are_the_objects(write_features, parent_class, layout):
    cells = make_cells("Positive", "Negative", "Positive")
    spot = make_square(6, 6, 1, "Subcellular spot: Channel 2 object", objectType="detection")
    if layout == "flat":
        content = [make_square(0, 0, 50, parent_class), *cells, spot]
    else:
        key = "children" if layout == "children" else "childObjects"
        cells[0]["properties"][key] = [spot]
        content = make_square(0, 0, 50, parent_class, **{key: cells})
    if layout == "hierarchy":
        core = make_square(0, 0, 60, objectType="tmaCore", childObjects=[content])
        content = {"root": make_square(0, 0, 0, objectType="root", childObjects=[core])}
    path = write_features(content)
    assert count_pixels(o2p.read_labels(path, IMAGE)) == [16, 16, 16]
    annotations = o2p.read_annotations(path, IMAGE)
    assert annotations.class_names == {1: "Negative", 2: "Positive"}
    assert count_pixels(annotations.labels) == [16, 32]


def test_annotations_give_their_classes_to_unclassified_cells(write_features):
    parents = [make_square(0, 0, 12, "Stroma"), make_square(13, 0, 20, "Tumor")]
    empty_search_area = make_square(50, 20, 30)
    path = write_features([*parents, empty_search_area, *make_cells(*[None] * 4)])
    annotations = o2p.read_annotations(path, IMAGE)
    assert count_pixels(annotations.instances) == [16] * 4
    assert count_pixels(annotations.labels) == [12**2, 20**2]
    assert annotations.labels[6, 6:40:10].tolist() == [1, 2, 2, 0]


def test_only_trainable_annotations_are_classes(write_features):
    features = [make_square(0, 0, 60, "Region*"), make_square(0, 40, 9)]
    features += [make_square(5, 5, 10, "Tumor"), make_square(25, 5, 5, "Ignore*")]
    annotations = o2p.read_annotations(write_features(features), IMAGE)
    assert annotations.class_names == {1: "Ignore*", 2: "Tumor"}
    assert count_pixels(annotations.labels) == [25, 100]


def test_objects_added_or_copied_in_qupath_get_unused_ids(write_features):
    names = ["object-7", "object-3", "object-3"]
    features = [make_square(10 * i, 0, 5, "cell", name=name) for i, name in enumerate(names)]
    path = write_features([make_square(30, 0, 6), *features, make_square(40, 0, 30, "cell")])
    assert o2p.read_labels(path, IMAGE)[0, :50:10].tolist() == [7, 3, 8, 9, 10]
    assert o2p.read_annotations(path, IMAGE).labels[0, :50:10].tolist() == [1] * 5


@pytest.mark.parametrize("class_name", ["Background", "Ignore*"])
def test_background_beside_objects_is_a_class_but_no_object(write_features, class_name):
    path = write_features([*make_cells("cell", "cell"), make_square(50, 20, 5, class_name)])
    assert count_pixels(o2p.read_labels(path, IMAGE)) == [16, 16]
    assert count_pixels(o2p.read_annotations(path, IMAGE).labels) == [25, 32]


def test_each_point_is_one_pixel_with_its_own_value_and_frame(write_features):
    features = [
        make_feature("MultiPoint", [[3.9, 2.1], [8, 9]], "cell", plane={"z": 1, "t": 2}),
        make_feature("Point", [5.5, 5.5], "cell"),
    ]
    movie = o2p.Image(np.zeros((2, 3, 20, 20)), stack_axis=0, time_axis=1)
    labels = o2p.read_labels(write_features(features), movie)
    assert np.argwhere(labels).tolist() == [[0, 0, 5, 5], [1, 2, 2, 3], [1, 2, 9, 8]]
    assert labels[labels > 0].tolist() == [3, 1, 2]


@pytest.mark.parametrize("name", ["a.geojson.gz", "a.JSON.GZ", "a.zip", "a.geojson.zip"])
def test_compressed_geojson_within_the_size_limit(tmp_path, monkeypatch, name):
    path, text = tmp_path / name, json.dumps([make_square(5, 5, 20)])
    if name.endswith(".zip"):
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("a.geojson", text)
            archive.writestr("__MACOSX/._a.geojson", bytes(9))
    else:
        path.write_bytes(gzip.compress(text.encode()))
    assert count_pixels(o2p.read_labels(path, IMAGE)) == [400]
    monkeypatch.setattr("napari_o2p.io.masks.MAX_DECOMPRESSED_BYTES", len(text) - 1)
    with pytest.raises(ValueError, match="more than the limit"):
        o2p.read_labels(path, IMAGE)


def test_file_without_objects_gives_empty_labels(write_features):
    path = write_features({"type": "FeatureCollection", "features": []})
    assert np.array_equal(o2p.read_annotations(path, IMAGE).labels, IMAGE.data)
