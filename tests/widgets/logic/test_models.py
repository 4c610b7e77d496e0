"""What replaces a model, and what does not."""

import numpy as np
import pytest
import scenes
import tifffile

import napari_o2p as o2p
from napari_o2p.jobs.postprocessing.filters import Filters

IMAGE, TRUTH, ANNOTATIONS = scenes.make_textures()
CELLS, INSTANCES, CLASSES = scenes.make_cells()
OUTLINES = ((INSTANCES + 1) * (INSTANCES > 0) * (INSTANCES < 12)).astype(np.uint16)


@pytest.fixture
def objects_session(session):
    session.set_job("objects")
    session.painted(CELLS, OUTLINES, "cells")
    return session


def test_live_follows_strokes_and_undo_and_nothing_else(session):
    annotations = session.painted(np.array([IMAGE] * 2), np.array([ANNOTATIONS, 0 * ANNOTATIONS]))
    session.model_controller.set_live(True)
    session.wait()
    first = session.model
    annotations.visible = False
    session.viewer.dims.set_current_step(0, 1)
    annotations.visible = True
    session.wait()
    assert session.model is first and session.viewer.layers["steel classes"].translate[0] == 1
    annotations.paint((1, 10, 10), 7)
    session.wait()
    assert session.model.classes == (2, 7, 300)
    annotations.undo()
    session.wait()
    assert session.model.classes == (2, 300)


def test_a_loaded_model_stays_and_brings_its_names(session, area_model, tmp_path):
    annotations = session.painted(IMAGE, ANNOTATIONS)
    session.model_controller.set_live(True)
    o2p.save_model(area_model, tmp_path / "m.o2p")
    session.model_library.load_model(tmp_path / "m.o2p")
    session.wait()
    loaded = session.model
    annotations.paint((10, 10), 7)
    session.wait()
    assert session.model is loaded
    assert [row.name for row in session.classes.list_rows()] == ["smooth", "class 7", "=grainy()"]


def test_each_job_keeps_its_model(objects_session):
    objects = objects_session.fitted_model
    objects_session.set_job("areas")
    objects_session.input_layers.create_annotation_layer().data = np.where(INSTANCES, 2, 1)
    assert objects_session.train() is None and objects_session.model.job == "areas"
    assert [x.name for x in objects_session.viewer.layers if x.visible] == [
        "cells",
        "cells classes",
        "cells paint [1]",
    ]
    objects_session.set_job("objects")
    assert objects_session.fitted_model is objects and objects_session.annotation_layer.visible


def test_the_threshold_is_the_same_shown_trained_saved_and_on_a_directory(
    objects_session, tmp_path
):
    layer = objects_session.viewer.layers["cells objects"]
    before = layer.data.max()
    scores = objects_session.prediction.result.objects.scores
    threshold = round(float(np.median(scores[scores < 1])), 3)
    objects_session.model_controller.update_settings(threshold=threshold)
    objects_session.wait()
    count = layer.data.max()
    assert 11 < count < before
    objects_session.train()
    assert layer.data.max() == count and objects_session.model.threshold == threshold

    (tmp_path / "in").mkdir()
    tifffile.imwrite(tmp_path / "in/a.tif", scenes.make_cells(3)[0])
    objects_session.navigator.add_paths([tmp_path / "in"])
    objects_session.wait()
    objects_session.tools.select_tool("Delete")
    displayed = objects_session.viewer.layers["a.tif objects"]
    objects_session.tools.apply_gesture([np.argwhere(displayed.data == 1)[20]])
    objects_session.wait()
    objects_session.batch.start_batch(tmp_path / "in", tmp_path / "out")
    assert objects_session.wait() is None
    assert np.array_equal(tifffile.imread(tmp_path / "out/a_instances.ome.tif"), displayed.data)


def test_no_objects_has_its_cause_named(objects_session):
    objects_session.viewer.add_image(scenes.make_cells(3)[0])
    objects_session.model_controller.update_settings(threshold=1.0)
    objects_session.model_controller.start_segmentation()
    objects_session.wait()
    assert "threshold is 1.00. Lower it" in objects_session.runner.status_text
    objects_session.model_controller.update_settings(threshold=None, filters=Filters(min_size=1e4))
    objects_session.wait()
    assert "too small" in objects_session.runner.status_text


def test_a_result_says_when_it_is_out_of_date(session):
    annotations = session.painted(IMAGE, ANNOTATIONS)
    session.train()
    assert session.results.warning_message == ""
    annotations.paint((10, 10), 2)
    session.wait()
    assert "Out of date" in session.results.warning_message
    session.train()
    assert session.results.warning_message == ""
    session.update_training_settings(scaling="per-image")
    assert "Out of date" in session.results.warning_message


def test_classes_stay_until_they_are_deleted(session):
    session.viewer.add_image(IMAGE)
    annotations = session.input_layers.create_annotation_layer()
    session.classes.add_class()
    for value in (3, 1):
        annotations.paint((10 * value, 10), value)
    session.wait()
    assert session.classes.class_values == [1, 2, 3]
    session.classes.select_row(2)
    assert annotations.selected_label == 2
    session.classes.delete_class(2)
    session.classes.delete_class(3)
    session.classes.add_class()
    session.wait()
    assert np.unique(annotations.data).tolist() == [0, 1]
    annotations.undo()
    assert 3 in annotations.data


def test_the_table_describes_the_labels_as_edited(objects_session, tmp_path):
    layer = objects_session.viewer.layers["cells objects"]
    count = len(objects_session.object_table["index"])
    for value in (3, 14, 20):
        layer.data_setitem(np.nonzero(layer.data == value), 0)
    objects_session.results.export_result(tmp_path / "t.csv")
    objects_session.wait()
    assert (
        len(objects_session.object_table["index"])
        == objects_session.summary_table["count"].sum()
        == count - 3
    )
    assert len((tmp_path / "t.csv").read_text("utf-8").splitlines()) == 1 + count - 3
    layer.undo()
    objects_session.wait()
    assert 20 in objects_session.object_table["index"]

    objects_session.highlighter.highlight_at_position(np.argwhere(layer.data == 20)[9])
    assert objects_session.object_table["index"][objects_session.highlighter.row] == 20
    assert objects_session.viewer.layers["cells marker"].data.sum() == np.sum(layer.data == 20)


def test_particles_of_a_class(session):
    session.painted(CELLS, np.where(INSTANCES, 2, 1) * (np.indices(CELLS.shape)[0] % 9 == 0))
    session.train()
    session.model_controller.update_settings(filters=Filters(classes=(2,)))
    assert session.wait() is None
    assert scenes.compute_f1(INSTANCES, session.viewer.layers["steel particles"].data) > 0.85
    assert session.model.filters.classes == (2,)
    session.model_controller.update_settings(filters=Filters())
    session.wait()
    assert "steel particles" not in session.viewer.layers


def test_detector_and_classifier_are_one_model(
    objects_session, region_model, tmp_path, new_session
):
    objects_session.model_controller.set_object_classifier(region_model)
    assert objects_session.wait() is None
    displayed = objects_session.viewer.layers["cells object classes"]
    is_object = (CLASSES > 0) & np.isin(displayed.data, (2, 7))
    assert displayed.visible and np.mean(displayed.data[is_object] == CLASSES[is_object]) > 0.9
    o2p.save_model(objects_session.model, tmp_path / "m.o2p")
    other = new_session()
    other.model_library.load_model(tmp_path / "m.o2p")
    assert other.wait() is None
    assert other.project.job == "objects" and other.model.classes == (2, 7)


def test_a_stroke_on_a_large_image_shows_near_itself_first(session):
    annotations = session.painted(
        np.tile(IMAGE, (9, 7)), np.pad(ANNOTATIONS, ((0, 8 * 96), (0, 6 * 136)))
    )
    session.model_controller.set_live(True)
    session.wait()
    result, snapshots = session.viewer.layers["steel classes"], []
    result.events.set_data.connect(lambda _: snapshots.append(result.data.copy()))
    session.viewer.layers[0].corner_pixels = np.array([[0, 0], [863, 951]])  # as a canvas sets it
    session.viewer.cursor.position = (800, 920)
    annotations.data_setitem(tuple(np.mgrid[780:850, 900:950].reshape(2, -1)), 5)
    session.wait()
    changed = np.argwhere(snapshots[0] == 5)
    assert changed.min() > 400 and np.argwhere(snapshots[-1] == 5).min() < 100
    assert np.mean(snapshots[0][-200:, -200:] == snapshots[-1][-200:, -200:]) > 0.97
    assert result.name == "steel classes"
