"""Which image is worked on, and how layers are read."""

import numpy as np
import pytest
import scenes
import tifffile

import napari_o2p as o2p
from napari_o2p.widgets.logic.sources import LayerSource

IMAGE, TRUTH, ANNOTATIONS = scenes.make_textures()


def list_visible_layers(session):
    return [layer.name for layer in session.viewer.layers if layer.visible]


def test_the_image_that_is_seen_is_annotated_and_trained_on(session):
    viewer = session.viewer
    for name in "abc":
        viewer.add_image(IMAGE if name == "b" else 255 - IMAGE[::-1], name=name)
    assert session.image.name == "c"
    viewer.layers["c"].visible = False
    session.input_layers.create_annotation_layer().data = ANNOTATIONS.copy()
    assert session.train() is None
    assert list_visible_layers(session) == ["b", "b classes", "b paint"]
    assert np.mean(viewer.layers["b classes"].data == TRUTH) > 0.93

    viewer.layers["c"].visible = True
    assert session.image.name == "c" and viewer.layers.selection.active.name == "c"
    assert list_visible_layers(session) == ["b", "c"]
    viewer.layers.selection.active = viewer.layers["b paint"]
    assert list_visible_layers(session) == ["b", "b classes", "b paint"]


def test_a_list_of_files_has_layers_for_one_and_keeps_all_annotations(
    session, tmp_path, monkeypatch
):
    for n in range(500):
        (tmp_path / f"{n:03}.png").touch()  # these would fail to be read
    for n in range(2):
        tifffile.imwrite(tmp_path / f"0{n}.tif", scenes.make_textures(n)[0])
    session.navigator.add_paths([tmp_path / "00.tif", tmp_path / "01.tif", tmp_path])
    session.wait()
    assert len(session.project.images) == 502 and list_visible_layers(session) == ["00.tif"]
    session.input_layers.create_annotation_layer().data[:] = ANNOTATIONS
    assert session.train() is None

    session.navigator.step_by(1)
    session.wait()
    assert [x.name for x in session.viewer.layers] == ["01.tif", "01.tif classes", "01.tif paint"]
    assert np.mean(session.viewer.layers[1].data == scenes.make_textures(1)[1]) > 0.9
    assert session.annotation_layer.mode == "paint" and not session.annotation_layer.data.any()
    assert session.annotations.get_pixel_counts(
        session.project.images[0]
    ).total() == np.count_nonzero(ANNOTATIONS)
    assert session.train() is None

    session.navigator.step_by(1)
    assert "000.png cannot be read" in session.wait() and not session.viewer.layers
    session.navigator.step_by(-1)
    session.navigator.step_by(-1)
    session.wait()
    assert np.array_equal(session.annotation_layer.data, ANNOTATIONS)
    session.viewer.layers.clear()
    session.navigator.open_image(session.project.images[0])
    session.wait()
    assert np.array_equal(session.annotation_layer.data, ANNOTATIONS)


def test_a_file_with_channels_and_a_pixel_size_set_by_hand(session, tmp_path):
    time_series = np.array([[IMAGE, IMAGE // 2]] * 3)
    tifffile.imwrite(tmp_path / "a.tif", time_series, imagej=True, metadata={"axes": "TCYX"})
    session.navigator.add_paths([tmp_path / "a.tif"])
    session.wait()
    for layer in session.image.source.layers:
        layer.scale, layer.units = (1, 2, 2), (None, "um", "um")
    session.input_layers.create_annotation_layer().data[1] = ANNOTATIONS
    assert session.train() is None
    inputs = session.model.inputs
    assert (inputs.channel_count, inputs.stack_axis, inputs.spacing) == (2, (0,), (2, 2))
    assert np.mean(session.viewer.layers["a.tif classes"].data[0] == TRUTH) > 0.93


def test_the_least_familiar_image_is_found_and_called_so(session, tmp_path):
    for n in range(4):
        stripes = 255 * (np.indices(IMAGE.shape)[0] % 8 < 4).astype(np.uint8)
        tifffile.imwrite(tmp_path / f"{n}.tif", stripes if n == 2 else scenes.make_textures(n)[0])
    session.navigator.add_paths([tmp_path])
    session.wait()
    session.input_layers.create_annotation_layer().data[:] = ANNOTATIONS
    session.train()
    assert session.results.warning_message == ""
    session.navigator.find_least_familiar()
    session.wait()
    assert (
        session.image.name == "2.tif" and "unlike the training" in session.results.warning_message
    )


def test_layers_in_different_units(session):
    viewer = session.viewer
    viewer.add_image(np.zeros((2, 8, 8)), scale=(900, 500, 500), units="nm", name="other")
    stack = np.array([scenes.make_textures(n)[0] for n in range(4)])
    labels = ("depth", "down", "across")
    viewer.add_image(
        stack, scale=(2, 0.5, 0.5), translate=(10, 3, 4), units="um", axis_labels=labels, name="s"
    )
    annotations = viewer.add_labels(
        np.array([ANNOTATIONS, *[0 * ANNOTATIONS] * 3]),
        scale=(2000, 500, 500),
        translate=(10_000, 3000, 4000),
        units="nm",
    )
    session.input_layers.use_layer(annotations)
    viewer.dims.set_point(0, 14_000)
    assert session.train() is None
    result = viewer.layers["s classes"]
    assert result.translate.tolist() == [14, 3, 4] and result.axis_labels == labels
    assert np.mean(result.data[0] == scenes.make_textures(2)[1]) > 0.9
    annotations.units = "um"
    with pytest.raises(ValueError, match="does not lie on s"):
        session.train()


@pytest.mark.parametrize("names", [["Image", "Image [1]"], ["a: DAPI", "a: GFP"]])
def test_layers_as_channels_give_a_model_for_their_file(session, names):
    data = np.array([IMAGE // 9, IMAGE])
    layers = session.viewer.add_image(data, channel_axis=0, name=names)
    session.images.set_source(session.image, LayerSource(tuple(layers)))
    session.input_layers.create_annotation_layer().data = ANNOTATIONS.copy()
    assert session.train() is None and len(session.project.images) == 1
    file = o2p.Image(data, channel_axis=0, channel_names=["DAPI", "GFP"])
    displayed = session.viewer.layers[f"{names[0]} classes"].data
    assert np.array_equal(o2p.segment(file, session.model).labels, displayed)


def test_shapes_are_annotations(session):
    session.viewer.add_image(IMAGE, name="steel", scale=(2, 2))
    lines = [[[80, 16], [80, 80]], [[80, 200], [80, 250]], [[20, 16], [20, 80]]]
    colours = ["red", "blue", "red"]
    shapes = session.viewer.add_shapes(lines, shape_type="line", edge_color=colours, edge_width=6)
    session.input_layers.use_layer(shapes)
    assert session.train() is None
    assert np.mean(session.viewer.layers["steel classes"].data == 1 + (TRUTH == 300)) > 0.9
    shapes.add_lines([[150, 16], [150, 60]], edge_color="green")
    session.wait()
    assert 3 in session.classes.class_values and "Out of date" in session.results.warning_message


def test_annotations_that_cover_much_are_still_strokes(session):
    annotations = TRUTH.copy()
    annotations[:30] = 0
    session.painted(IMAGE, annotations)
    assert session.train() is None and session.model.classes == (2, 300)


@pytest.mark.parametrize(
    "edit",
    [
        lambda layers, session: layers["regions"].paint((5, 5), 999),
        lambda layers, session: layers.remove("regions"),
        lambda layers, session: session.history.undo_step(layers["cells paint"]),
        lambda layers, session: layers.remove("cells paint"),
        lambda layers, session: setattr(layers["cells"], "data", layers["cells"].data[::-1]),
        lambda layers, session: setattr(layers["cells"], "scale", (2, 2)),
    ],
    ids=["regions", "no regions", "undo", "no annotations", "pixels", "scale"],
)
@pytest.mark.parametrize("current_job", ["regions", "areas"])
def test_any_edit_marks_the_project_unsaved_and_the_model_outdated(
    session, tmp_path, edit, current_job
):
    image, instances, _ = scenes.make_cells()
    session.set_job("regions")
    session.viewer.add_image(image, name="cells")
    session.input_layers.use_layer(session.viewer.add_labels(instances, name="regions"), True)
    session.input_layers.create_annotation_layer().paint((20, 20), 1)
    session.set_job(current_job)
    session.wait()
    session.project.outdated.clear()
    session.storage.save_project(tmp_path / "a.o2proj")
    session.wait()
    assert not session.storage.has_unsaved_changes
    edit(session.viewer.layers, session)
    session.wait()
    assert session.storage.has_unsaved_changes and session.project.outdated == {"regions"}
