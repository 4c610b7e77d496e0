"""Batch runs of a project."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scenes
import tifffile

import napari_o2p as o2p
from napari_o2p.workflows.batch_run import run_batch

IMAGE, INSTANCES, _ = scenes.make_cells(4)


def write_image(path, image=IMAGE, pixel_size=1):
    metadata = {"imagej": True, "metadata": {"unit": "um"}, "resolution": (1 / pixel_size,) * 2}
    tifffile.imwrite(path, image, **metadata)


@pytest.fixture
def project(tmp_path, monkeypatch, object_model):
    """A project with an objects model and the files in/a.tif and in/b.tif."""
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    write_image("in/a.tif")
    write_image("in/b.tif", IMAGE[::-1])
    project = o2p.Project("objects", models={"objects": object_model})
    project.add(["in"])
    return project


def run_saved_project(project, images="in"):
    project.save("a.o2proj")
    report = run_batch(images, o2p.Project.load("a.o2proj"), "out")
    return report, pd.read_csv("out/summary.csv")


def test_review_edits_and_rejections_are_used_also_on_copies(project):
    before = run_saved_project(project)[1].groupby("image")["count"].sum()
    detected = tifffile.imread("out/a_instances.ome.tif")
    image = project.images[0]
    image.review_edits = np.isin(detected, [1, 2]).astype(np.uint8)
    image.rejections, image.reviewed = ((detected == 3).astype(np.uint8),), True
    shutil.copytree("in", "copy")
    report, summary = run_saved_project(project)
    assert (len(report.done), len(report.skipped)) == (1, 1)
    assert summary.groupby("image")["reviewed"].all().tolist() == [True, False]
    assert (before - summary.groupby("image")["count"].sum()).tolist() == [3, 0]
    assert not tifffile.imread("out/a_instances.ome.tif")[np.isin(detected, [1, 2])].any()
    run_batch("in", project, "out", threshold=0.9)
    assert not pd.read_csv("out/summary.csv")["reviewed"].any()
    shutil.rmtree("out")
    pd.testing.assert_frame_equal(run_saved_project(project, "copy")[1], summary)


def test_edits_follow_the_objects_model_when_another_job_is_active(project, area_model):
    project.images[0].review_edits = np.ones(IMAGE.shape, np.uint8)
    project.named_models["cells"] = project.model
    project.job, project.models["areas"] = "areas", area_model
    summary = run_saved_project(project)[1]
    assert set(summary["model"]) == {"cells", "areas"}
    assert summary.groupby("image")["count"].sum().astype(bool).tolist() == [False, True]


def test_edits_are_not_applied_to_a_replaced_image(project):
    project.images[0].review_edits = (INSTANCES == 1).astype(np.uint8)
    project.save("a.o2proj")
    shutil.copy("in/b.tif", "in/a.tif")
    report, summary = run_saved_project(project)
    assert "a.tif: The file has changed" in str(report) and set(summary["image"]) == {"b.tif"}


def test_corrected_pixel_size_extends_to_files_that_state_the_same_one(project):
    def get_pixel_sizes():
        return [o2p.read_image(f"out/{name}_labels.ome.tif").spacing[0] for name in "abc"]

    write_image("in/c.tif", pixel_size=2)
    project.images[0].layout = {"spacing": (0.5, 0.5), "units": "µm"}
    assert "1 image(s) got the pixel size" in str(run_saved_project(project)[0])
    assert get_pixel_sizes() == [0.5, 0.5, 2]
    project.images[1].reviewed = True  # so the user has accepted its own pixel size
    run_saved_project(project)
    assert get_pixel_sizes() == [0.5, 1, 2]


def test_named_models_run_together_and_are_related(project, object_model):
    large = object_model.with_filters(min_size=np.median(np.bincount(INSTANCES.ravel())[1:]))
    project.named_models = {"large cells": large, "gated": object_model.with_gate("mean_0", 90)}
    project.relations = {"objects": "large cells"}
    project.settings["objects"].ring_width = 2
    report, summary = run_saved_project(project)
    assert not report.failed and Path("out/a_large_cells_instances.ome.tif").exists()
    assert set(summary.query("model == 'gated'")["class_name"]) == {"negative", "positive"}
    objects = pd.read_csv("out/objects.csv").query("image == 'a.tif'")
    children, parents = (objects[objects["model"] == name] for name in ("objects", "large cells"))
    assert 0 < len(parents) == (children["parent"] > 0).sum() < len(children)
    assert set(parents["child_count"]) == {1} and objects["ring_mean_0"].notna().all()
    project.relations["gated"] = "large cells"
    run_saved_project(project)
    parents = pd.read_csv("out/a_large_cells_table.csv")
    assert set(parents["gated_child_count"]) == set(parents["objects_child_count"]) == {1}
