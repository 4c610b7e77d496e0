import os
import subprocess
import sys

import numpy as np
import pytest
import scenes
import tifffile
from npe2 import PluginManager

import napari_o2p as o2p
from napari_o2p.store import incremental
from napari_o2p.store.model_file import serialize_model
from napari_o2p.widgets.logic import saving

IMAGE, _, ANNOTATIONS = scenes.make_textures()


@pytest.fixture(autouse=True)
def register_napari_readers():
    if "napari" not in PluginManager.instance():
        PluginManager.instance().register("napari")


def test_saved_project_reopens_and_trains_the_same_model_headless(session, new_session, tmp_path):
    tifffile.imwrite(tmp_path / "file.tif", scenes.make_textures(1)[0])
    session.viewer.open(tmp_path / "file.tif", plugin="napari")
    session.input_layers.create_annotation_layer().data = scenes.make_textures(1)[2]
    session.viewer.add_image(IMAGE * 0, name="unrelated")
    session.painted(IMAGE, ANNOTATIONS, "array")
    session.classes.rename_class(2, "smooth")
    session.update_training_settings(scaling="per-image")
    session.train()
    session.storage.save_project(tmp_path / "a.o2proj")
    assert session.wait() is None and not session.storage.has_unsaved_changes

    project = o2p.Project.load(tmp_path / "a.o2proj")
    assert [(x.path, len(x.pixels)) for x in project.images] == [
        (tmp_path / "file.tif", 0),
        (None, 1),
    ]
    assert serialize_model(project.train()) == serialize_model(session.model)

    reopened = new_session()
    assert not reopened.storage.recoverable
    reopened.storage.open_project(tmp_path / "a.o2proj")
    assert (
        reopened.wait() is None
        and not reopened.storage.has_unsaved_changes
        and reopened.results.warning_message == ""
    )
    for name in ("array paint", "array classes"):
        assert np.array_equal(reopened.viewer.layers[name].data, session.viewer.layers[name].data)
    reopened.train()
    assert serialize_model(reopened.model) == serialize_model(session.model)


def test_a_layer_that_differs_from_its_file_is_kept_in_the_project(session, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", IMAGE)
    session.viewer.open(tmp_path / "a.tif", plugin="napari")[0].data = 255 - IMAGE
    session.input_layers.create_annotation_layer().data = ANNOTATIONS.copy()
    session.storage.save_project(tmp_path / "a.o2proj")
    session.wait()
    assert np.array_equal(
        o2p.Project.load(tmp_path / "a.o2proj").images[0].read().data, 255 - IMAGE
    )


def test_missing_image_can_be_located(session, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", IMAGE)
    project = o2p.Project()
    project.add([tmp_path])[0].paint["areas"] = ANNOTATIONS
    project.save(tmp_path / "a.o2proj")
    (tmp_path / "a.tif").rename(tmp_path / "b.tif")
    session.storage.open_project(tmp_path / "a.o2proj")
    session.wait()
    assert session.images.is_missing
    session.navigator.locate_image(session.images.selected, tmp_path / "b.tif")
    session.wait()
    assert np.array_equal(session.annotation_layer.data, ANNOTATIONS)


def test_annotations_survive_a_closed_window_and_another_project(session, new_session, tmp_path):
    session.painted(IMAGE, ANNOTATIONS).paint((5, 5), 9)
    session.viewer.layers.clear()  # as closing does, and before the stroke has been noticed
    second = new_session()
    second.storage.recover_project()
    second.wait()
    assert second.annotation_layer.data[5, 5] == 9 and not second.storage.recoverable

    o2p.Project().save(tmp_path / "empty.o2proj")
    second.storage.open_project(tmp_path / "empty.o2proj")
    second.wait()
    assert not second.viewer.layers and "Unsaved work" in second.storage.recovery_message
    second.storage.recover_project()
    second.wait()
    second.storage.save_project(tmp_path / "a.o2proj")
    second.wait()
    assert second.annotation_layer.data[5, 5] == 9 and not new_session().storage.recoverable


def test_annotations_survive_a_crash(new_session, recovery_folder):
    code = f"""
import os, pathlib, numpy as np
from napari.components import ViewerModel
from napari_o2p.widgets.logic import saving
from napari_o2p.widgets.logic.session import Session
saving.get_recovery_directory = lambda: pathlib.Path({str(recovery_folder)!r})
session = Session(ViewerModel())
session.viewer.add_image(np.eye(40))
session.input_layers.create_annotation_layer().paint((5, 5), 9)
while session.busy:
    session.poll_runners()
os._exit(3)
"""
    assert subprocess.run([sys.executable, "-c", code], timeout=120, env=os.environ).returncode == 3
    session = new_session()
    session.storage.recover_project()
    session.wait()
    assert session.annotation_layer.data[5, 5] == 9 and session.storage.has_unsaved_changes


@pytest.fixture
def project_path(tmp_path):
    """A saved project of four annotated image files."""
    for index in range(4):
        tifffile.imwrite(tmp_path / f"{index}.tif", scenes.make_textures(index)[0])
    project = o2p.Project()
    for image in project.add([tmp_path]):
        image.paint["areas"] = ANNOTATIONS.copy()
    project.save(tmp_path / "a.o2proj")
    return tmp_path / "a.o2proj"


def open_project(session, path):
    session.model_controller.set_live(False)
    session.storage.open_project(path)
    assert session.wait() is None
    return session


def load_recovered_annotations(recovery_directory):
    (path,) = recovery_directory.glob("*.o2proj")
    return [image.paint.get("areas") for image in o2p.Project.load(path).images]


def test_second_window_cannot_overwrite_the_first_even_after_recovery(new_session, project_path):
    first, second = (open_project(new_session(), project_path) for _ in range(2))
    for session, value in ((first, 8), (second, 9)):
        session.annotation_layer.paint((5, 5), value)
        session.storage.save_project(project_path)
        session.storage.save_project(project_path)
        error = session.wait()
        assert (error is None) == (session is first)
    assert "another window" in error and second.storage.has_unsaved_changes
    second.viewer.layers.clear()
    third = new_session()
    third.storage.recover_project()
    third.wait()
    third.storage.save_project(third.storage.path)
    assert "another window" in third.wait() and third.annotation_layer.data[5, 5] == 9
    assert o2p.Project.load(project_path).images[0].paint["areas"][5, 5] == 8


def test_autosave_encodes_only_edited_arrays(session, project_path, recovery_folder, monkeypatch):
    encoded = []

    def record_value(zip_file, value, write_value=incremental.write_value):
        encoded.append(value)
        return write_value(zip_file, value)

    monkeypatch.setattr(incremental, "write_value", record_value)
    open_project(session, project_path)
    for index in range(3):
        session.annotation_layer.paint((5 + 10 * index, 5), 9)
        session.wait()
    assert encoded and all(array is session.annotation_layer.data for array in encoded)
    assert len(list(recovery_folder.glob("*.part"))) == 2
    annotations = load_recovered_annotations(recovery_folder)
    assert np.array_equal(annotations[0], session.annotation_layer.data)
    assert all(np.array_equal(array, ANNOTATIONS) for array in annotations[1:])
    session.storage.save_project(project_path)
    session.wait()
    assert not list(recovery_folder.iterdir())


def test_autosave_includes_an_image_edited_and_closed_since_the_last_autosave(
    session, project_path, recovery_folder, monkeypatch
):
    open_project(session, project_path).annotation_layer.paint((5, 5), 9)
    session.wait()
    monkeypatch.setattr(saving.ProjectStorage, "_start_autosave", lambda _: None)
    for value in (10, 11):
        session.navigator.step_by(1)
        session.wait()
        session.annotation_layer.paint((5, 5), value)
    session.storage.flush_autosave()
    values = [array[5, 5] for array in load_recovered_annotations(recovery_folder)]
    assert values == [9, 10, 11, ANNOTATIONS[5, 5]]


def test_autosave_includes_a_class_removed_from_closed_images(
    session, project_path, recovery_folder
):
    open_project(session, project_path).annotation_layer.paint((5, 5), 2)
    session.wait()
    session.classes.delete_class(300)
    session.wait()
    assert not any(300 in array for array in load_recovered_annotations(recovery_folder))


def test_failed_autosave_is_retried_without_another_edit(
    session, project_path, recovery_folder, monkeypatch
):
    errors = [OSError("The disk is full.")] * 2

    def write_or_fail(zip_file, value, write_value=incremental.write_value):
        if errors:
            raise errors.pop()
        return write_value(zip_file, value)

    monkeypatch.setattr(incremental, "write_value", write_or_fail)
    open_project(session, project_path).annotation_layer.paint((5, 5), 9)
    session.wait()
    assert not errors and load_recovered_annotations(recovery_folder)[0][5, 5] == 9


def test_closing_keeps_the_annotations_of_every_layer(session, recovery_folder):
    for name in "ab":
        session.painted(IMAGE, ANNOTATIONS, name)
    session.viewer.layers.clear()
    session.wait()
    annotations = load_recovered_annotations(recovery_folder)
    assert [np.array_equal(array, ANNOTATIONS) for array in annotations] == [True, True]


def test_new_project_leaves_unsaved_work_recoverable(session, project_path):
    open_project(session, project_path).annotation_layer.paint((5, 5), 9)
    session.wait()
    session.storage.new_project()
    session.wait()
    assert not session.project.images and session.storage.path is None
    assert not session.storage.has_unsaved_changes
    assert "Unsaved work on a.o2proj" in session.storage.recovery_message
