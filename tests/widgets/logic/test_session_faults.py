"""No edit in the session is lost, and no result is stale."""

import csv
import os

import numpy as np
import pytest
import scenes
import tifffile

import napari_o2p as o2p

IMAGE, _, ANNOTATIONS = scenes.make_textures()


@pytest.fixture
def annotated_session(session, tmp_path):
    """A session with one image file, which has one brush stroke."""
    tifffile.imwrite(tmp_path / "image.tif", IMAGE)
    session.model_controller.set_live(False)
    session.navigator.add_paths([tmp_path / "image.tif"])
    session.wait()
    session.input_layers.create_annotation_layer().paint((20, 20), 1)
    session.wait()
    return session


@pytest.mark.parametrize("side_length", [1024, 4096])
def test_training_includes_a_region_added_since_the_last_training(session, side_length):
    image = np.full((side_length, side_length), 50, np.uint8)
    regions, annotations = np.zeros(image.shape, np.int32), np.zeros(image.shape, np.uint16)
    corner = np.s_[:150, :190]
    image[corner], regions[corner], annotations[corner] = scenes.make_cells()
    session.set_job("regions")
    session.model_controller.set_live(False)
    session.viewer.add_image(image)
    regions_layer = session.viewer.add_labels(regions)
    session.input_layers.use_layer(regions_layer, as_regions=True)
    session.input_layers.create_annotation_layer().data = annotations
    session.wait()
    session.train()
    regions_layer.brush_size = 13
    regions_layer.paint((518, 600), 999)
    session.wait()
    session.train()
    assert 999 in session.object_table["index"].tolist()


def test_batch_run_uses_the_pixel_size_stored_in_the_project(session, tmp_path):
    input_directory, output_directory = tmp_path / "images", tmp_path / "results"
    input_directory.mkdir()
    calibration = {"imagej": True, "metadata": {"unit": "um"}, "resolution": (1, 1)}
    tifffile.imwrite(input_directory / "image.tif", IMAGE, **calibration)
    session.model_controller.set_live(False)
    session.navigator.add_paths([input_directory])
    session.wait()
    session.image.source.layer.scale = (0.5, 0.5)
    session.input_layers.create_annotation_layer().data = ANNOTATIONS.copy()
    session.wait()
    session.train()
    expected_area = session.summary_table["area (µm²)"].sum()
    session.batch.start_batch(input_directory, output_directory)
    session.wait()
    with (output_directory / "summary.csv").open(encoding="utf-8-sig") as file:
        actual_area = sum(float(row["area (µm²)"]) for row in csv.DictReader(file))
    assert actual_area == pytest.approx(expected_area)


def test_failed_autosave_is_retried_on_close(annotated_session, recovery_folder):
    resource = pytest.importorskip("resource", reason="file size limits need POSIX")
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    annotated_session.annotation_layer.paint((70, 70), 2)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300, original_limits[1]))
    try:
        annotated_session.wait()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
    annotated_session.viewer.layers.clear()
    annotated_session.wait()
    (recovery_path,) = recovery_folder.glob("*.o2proj")
    labels = o2p.Project.load(recovery_path).images[0].paint["areas"]
    assert np.unique(labels).tolist() == [0, 1, 2]


def test_recovery_file_of_an_open_viewer_is_not_offered(annotated_session, new_session):
    assert new_session().storage.recovery_message == ""


def test_recovery_file_is_offered_after_pid_reuse(annotated_session, new_session, recovery_folder):
    (recovery_path,) = recovery_folder.glob("*.o2proj")
    suffix = recovery_path.name.partition("-")[2]
    recovery_path.rename(recovery_path.with_name(f"{os.getppid()}-{suffix}"))
    assert new_session().storage.recovery_message != ""


def test_deleting_the_annotation_layer_marks_the_project_unsaved(annotated_session, tmp_path):
    annotated_session.storage.save_project(tmp_path / "project.o2proj")
    annotated_session.wait()
    annotated_session.viewer.layers.remove(annotated_session.annotation_layer)
    annotated_session.wait()
    assert annotated_session.storage.has_unsaved_changes


def test_deleting_all_selected_layers_does_not_raise(annotated_session):
    layers = annotated_session.viewer.layers
    for layer in list(layers):  # as `remove_selected` does, in arbitrary order
        layers.remove(layer)
    assert len(layers) == 0


def replace_pixels(layer):
    layer.data = layer.data[::-1].copy()


@pytest.mark.parametrize(
    "edit",
    [
        lambda session, regions: regions.fill((0, 0), 999),
        lambda session, regions: replace_pixels(regions),
        lambda session, regions: session.viewer.layers.remove(regions),
        lambda session, regions: session.annotation_layer.undo(),
        lambda session, regions: replace_pixels(session.annotation_layer),
        lambda session, regions: replace_pixels(session.image.source.layer),
        lambda session, regions: session.viewer.layers.remove(session.image.source.layer),
        lambda session, regions: setattr(session.image.source.layer, "scale", (2, 2)),
    ],
    ids=[
        *("fill_regions", "replace_regions", "delete_regions", "undo", "replace_annotations"),
        *("replace_image", "delete_image", "rescale_image"),
    ],
)
def test_any_edit_marks_the_project_unsaved_and_the_model_outdated(session, tmp_path, edit):
    image, regions, annotations = scenes.make_cells()
    session.set_job("regions")
    session.model_controller.set_live(False)
    session.viewer.add_image(image)
    regions_layer = session.viewer.add_labels(regions)
    session.input_layers.use_layer(regions_layer, as_regions=True)
    session.input_layers.create_annotation_layer().data = annotations
    session.annotation_layer.paint((20, 20), 2)
    session.wait()
    session.storage.save_project(tmp_path / "project.o2proj")
    session.wait()
    session.project.outdated.clear()
    assert not session.storage.has_unsaved_changes
    edit(session, regions_layer)
    session.wait()
    assert session.storage.has_unsaved_changes and session.project.outdated == {"regions"}


def test_review_data_alone_is_autosaved(session, tmp_path, recovery_folder):
    tifffile.imwrite(tmp_path / "image.tif", IMAGE)
    session.navigator.add_paths([tmp_path / "image.tif"])
    session.wait()
    session.project.images[0].review_edits = ANNOTATIONS
    session.mark_modified()
    session.wait()
    (recovery_path,) = recovery_folder.glob("*.o2proj")
    assert np.array_equal(o2p.Project.load(recovery_path).images[0].review_edits, ANNOTATIONS)
