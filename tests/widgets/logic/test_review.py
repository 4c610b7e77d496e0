"""Reviewing results with the model locked, and what follows from detected objects."""

import numpy as np
import pandas as pd
import pytest
import scenes
import tifffile
from scipy import ndimage

import napari_o2p as o2p

IMAGE, INSTANCES, CLASSES = scenes.make_cells()
OUTLINES = ((INSTANCES + 1) * (INSTANCES > 0) * (INSTANCES < 12)).astype(np.uint16)
CENTRES = np.array(ndimage.center_of_mass(INSTANCES > 0, INSTANCES, range(1, INSTANCES.max() + 1)))
IMAGE_NAMES = ["control/a.tif", "treated/a.tif", "treated/b.tif"]


@pytest.fixture
def trained_session(session, tmp_path):
    """Three files in nested directories, of which the first is annotated and current."""
    for seed, name in enumerate(IMAGE_NAMES):
        (tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(tmp_path / "images" / name, scenes.make_cells(seed)[0])
    session.set_job("objects")
    session.navigator.add_paths([tmp_path / "images"])
    session.wait()
    session.input_layers.create_annotation_layer().data = OUTLINES.copy()
    assert session.wait() is None
    return session


def get_instances(session):
    return session.image.results.layers_by_role["objects"].data.copy()


def apply_tool(session, tool, *points):
    session.tools.select_tool(tool)
    session.tools.apply_gesture(points)
    assert session.wait() is None
    return get_instances(session)


def get_label(labels, point):
    return labels[*np.round(point).astype(int)]


def test_locked_tools_edit_only_the_result_and_can_be_undone(trained_session):
    session = trained_session
    session.review.set_locked(True)
    model, original = session.model, get_instances(session)
    count = len(session.object_table["index"])

    expected = original > 0
    for centre in CENTRES[[2, 14]]:  # an annotated and a detected object
        expected &= original != get_label(original, centre)
        assert np.array_equal(apply_tool(session, "Delete", centre) > 0, expected)
    assert len(session.object_table["index"]) == count - 2
    apply_tool(session, "Split", CENTRES[16] - [11, 0], CENTRES[16] + [11, 0])
    assert get_label(apply_tool(session, "Add", CENTRES[14]), CENTRES[14])
    assert len(session.object_table["index"]) == session.object_counts[session.image.entry] == count
    assert session.model is model and np.array_equal(session.annotation_layer.data, OUTLINES)
    assert not session.project.outdated and session.results.warning_message == ""

    for _ in range(4):
        session.history.undo_step(session.annotation_layer)
    session.wait()
    assert np.array_equal(get_instances(session), original)
    assert session.image.entry.review_edits is None


def test_a_locked_model_cannot_be_changed(trained_session):
    session = trained_session
    session.review.set_locked(True)
    for action in (
        session.train,
        lambda: session.model_controller.update_settings(threshold=0.9),
        lambda: session.classes.select_brush_value(1),
    ):
        with pytest.raises(ValueError, match="locked"):
            action()
    session.annotation_layer.mode = "paint"
    assert session.annotation_layer.mode == "pan_zoom"


def test_review_is_saved_and_reaches_exports_and_the_batch_run(
    trained_session, new_session, tmp_path
):
    session = trained_session
    apply_tool(session, "Delete", CENTRES[12])
    session.review.set_locked(True)
    expected = apply_tool(session, "Delete", CENTRES[14])
    count = len(session.object_table["index"])
    session.results.export_result(tmp_path / "table.csv")
    session.finish_review()
    session.storage.save_project(tmp_path / "a.o2proj")
    assert session.wait() is None and session.image.name == IMAGE_NAMES[1]
    assert len(pd.read_csv(tmp_path / "table.csv")) == count

    reopened = new_session()
    reopened.storage.open_project(tmp_path / "a.o2proj")
    reopened.wait()
    entries = reopened.project.images
    assert reopened.is_locked and [entry.reviewed for entry in entries] == [True, False, False]
    reopened.batch.start_batch(tmp_path / "images", tmp_path / "results")
    assert reopened.wait() is None
    summary = pd.read_csv(tmp_path / "results/summary.csv")
    assert summary["count"].tolist() == [reopened.object_counts[entry] for entry in entries]
    assert summary["count"][0] == count and summary["reviewed"].tolist() == [True, False, False]
    reopened.navigator.open_image(entries[0])
    reopened.wait()
    assert np.array_equal(get_instances(reopened), expected)


def test_retraining_clears_review_marks_and_keeps_the_edits(trained_session):
    session = trained_session
    session.review.set_locked(True)
    apply_tool(session, "Delete", CENTRES[14])
    session.review.set_reviewed(True)
    session.review.set_locked(False)
    session.wait()
    assert session.image.entry.reviewed
    assert not get_label(apply_tool(session, "Accept", CENTRES[16]), CENTRES[14])
    assert not session.image.entry.reviewed
    assert get_label(apply_tool(session, "Add", CENTRES[14]), CENTRES[14])


def test_detected_objects_become_the_regions_of_every_image(trained_session):
    session = trained_session
    expected = apply_tool(session, "Delete", CENTRES[14])
    session.set_job("regions")
    assert session.wait() is None
    assert np.array_equal(session.image.region_layers["regions"].data, expected)
    annotations = scenes.make_point_annotations(INSTANCES, CLASSES)
    session.input_layers.create_annotation_layer().data = annotations
    assert session.train() is None

    session.navigator.step_by(1)
    session.wait()
    classes, true_classes = session.prediction.result.labels, scenes.make_cells(1)[2]
    is_object = (classes > 0) & (true_classes > 0)
    assert is_object.sum() > 0.8 * np.count_nonzero(true_classes)
    assert np.mean(classes[is_object] == true_classes[is_object]) > 0.9


def test_a_pixel_size_reaches_the_table_and_all_images(trained_session):
    session = trained_session
    pixel_area = np.sum(get_instances(session) > 0)
    session.review.set_locked(True)
    session.pixel_size.set_pixel_size((0.5, 0.5), "µm")
    session.pixel_size.copy_to_all_images()
    assert session.wait() is None
    assert session.object_table["area (µm²)"].sum() == pytest.approx(pixel_area / 4)
    session.navigator.step_by(1)
    session.wait()
    assert session.pixel_size.get_pixel_size() == ((0.5, 0.5), "µm")


def test_named_models_are_stored_selected_and_removed(trained_session, tmp_path):
    session, library = trained_session, trained_session.model_library
    expected = get_instances(session)
    library.store_named_model("all")
    session.model_controller.update_settings(threshold=1.0)
    assert library.selected_name is None
    with pytest.raises(ValueError, match="same file names"):
        library.store_named_model("ALL")
    library.store_named_model("strict")
    session.project.relations["strict"] = "all"
    library.select_named_model("all")
    session.storage.save_project(tmp_path / "a.o2proj")
    assert session.wait() is None and library.selected_name == "all"
    assert np.array_equal(get_instances(session), expected)
    project = o2p.Project.load(tmp_path / "a.o2proj")
    assert project.named_models["strict"].threshold == 1 and project.relations == {"strict": "all"}
    library.remove_named_model("all")
    assert list(session.project.named_models) == ["strict"] and not session.project.relations


def test_the_generalist_is_corrected_reviewed_and_run_without_training(
    session, new_session, tmp_path
):
    (tmp_path / "images").mkdir()
    tifffile.imwrite(tmp_path / "images/a.tif", IMAGE)
    session.set_job("objects")
    session.navigator.add_paths([tmp_path / "images"])
    assert session.wait() is None and session.shows_generalist
    original = get_instances(session)
    assert scenes.compute_f1(INSTANCES, original) > 0.8

    expected = (original > 0) & (original != get_label(original, CENTRES[12]))
    assert np.array_equal(apply_tool(session, "Delete", CENTRES[12]) > 0, expected)
    assert np.array_equal(apply_tool(session, "Accept", CENTRES[16]) > 0, expected)
    assert session.shows_generalist and session.results.warning_message == ""
    session.review.set_reviewed(True)
    reviewed = apply_tool(session, "Delete", CENTRES[14])
    session.storage.save_project(tmp_path / "a.o2proj")
    session.batch.start_batch(tmp_path / "images", tmp_path / "results")
    assert session.wait() is None
    written = tifffile.imread(tmp_path / "results/a_instances.ome.tif")
    assert np.array_equal(written > 0, reviewed > 0)

    reopened = new_session()
    reopened.storage.open_project(tmp_path / "a.o2proj")
    assert reopened.wait() is None and reopened.shows_generalist
    assert np.array_equal(get_instances(reopened), reviewed)


def test_reverting_to_the_generalist_keeps_the_corrections(trained_session):
    session = trained_session
    assert not session.shows_generalist
    session.model_controller.revert_to_generalist()
    instances = apply_tool(session, "Accept", CENTRES[16])
    assert session.shows_generalist and session.prediction.model.is_generalist
    assert np.array_equal(instances == get_label(instances, CENTRES[0]), OUTLINES == 2)
