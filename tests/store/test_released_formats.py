"""Models of format 2 and projects of format 1 load and give the results of release 0.2.0.

The files were written by commit b40d008, from images that `scenes` and `specimens` generate. They
stand for what users have stored: never regenerate them. If a test fails, add a migration or a new
version of the feature that changed.

``format_2/MODEL.CASE.npz`` holds an input image and the result of ``format_2/MODEL.o2p`` for it.
In the cases `gain`, `shading` and `white_balance`, the model has to rescale the intensities.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
import specimens

import napari_o2p as o2p

MODEL_DIRECTORY = Path(__file__).parent / "format_2"
PROJECT_DIRECTORY = Path(__file__).parent / "project_format_1"
CASE_PATHS = sorted(MODEL_DIRECTORY.glob("*.npz"))


def apply_model(model, image, regions):
    if model.job == "regions":
        return o2p.classify(image, regions, model)
    return o2p.segment(image, model)


def test_no_stored_case_is_missing():
    assert (len(list(MODEL_DIRECTORY.glob("*.o2p"))), len(CASE_PATHS)) == (14, 22)


@pytest.mark.parametrize("resave", [False, True], ids=["stored", "resaved"])
@pytest.mark.parametrize("case_path", CASE_PATHS, ids=lambda path: path.stem)
def test_model_of_format_2_gives_its_result(case_path, resave, tmp_path):
    model = o2p.load_model(MODEL_DIRECTORY / f"{case_path.name.partition('.')[0]}.o2p")
    if resave:
        o2p.save_model(model, tmp_path / "model.o2p")
        model = o2p.load_model(tmp_path / "model.o2p")
    with np.load(case_path) as expected:
        result = apply_model(model, expected["image"], expected.get("regions"))
        # The tolerances allow for float32 rounding that differs between CPUs.
        assert np.mean(result.labels == expected["labels"]) > 0.998
        assert np.abs(result.confidence - expected["confidence"]).mean() < 0.001
        assert result.familiarity == pytest.approx(float(expected["familiarity"]), abs=0.002)
        if "instances" in expected:
            assert specimens.compute_f1(expected["instances"], np.asarray(result.instances)) == 1
            score_errors = np.abs(np.sort(result.objects.scores) - np.sort(expected["scores"]))
            assert np.quantile(score_errors, 0.75) < 1e-4


@pytest.fixture(params=["stored", "resaved"])
def project(request, tmp_path):
    """The project, moved to another directory together with its image file."""
    path = shutil.copytree(PROJECT_DIRECTORY, tmp_path / "moved") / "project.o2proj"
    if request.param == "resaved":
        o2p.Project.load(path).save(path)
    return o2p.Project.load(path)


@pytest.fixture(scope="module")
def expected_arrays():
    with np.load(PROJECT_DIRECTORY / "expected.npz") as arrays:
        return dict(arrays)


def test_project_keeps_its_images_and_annotations(project, expected_arrays, tmp_path):
    assert (project.job, project.current, project.missing) == ("objects", 1, [])
    assert (project.outdated, project.loaded) == ({"areas"}, {"regions"})
    assert [(image.name, image.path) for image in project.images] == [
        ("cells.tif", tmp_path.resolve() / "moved/images/cells.tif"),
        ("embedded", None),
    ]
    assert np.array_equal(project.images[1].read().data, expected_arrays["embedded_image"])
    arrays = {}
    for index, image in enumerate(project.images):
        assert (image.read().spacing, image.read().units) == ((0.5, 0.5), "µm")
        arrays |= {f"annotations_{index}_{job}": array for job, array in image.paint.items()}
        arrays |= {f"regions_{index}_{job}": array for job, array in image.regions.items()}
    prefixes = ("annotations_", "regions_")
    assert set(arrays) == {name for name in expected_arrays if name.startswith(prefixes)}
    for name, array in arrays.items():
        np.testing.assert_array_equal(array, expected_arrays[name], strict=True)


def test_project_keeps_its_settings(project):
    areas, objects, regions = (project.settings[job] for job in ("areas", "objects", "regions"))
    assert areas.classes == {2: "matrix", 300: "α-phase"}
    assert (areas.void, areas.scaling, areas.channels) == (255, "per-image", (0,))
    assert (areas.filters.classes, areas.filters.min_size) == ((300,), 5)
    assert areas.filters.split and areas.filters.fill_holes
    assert (objects.background, objects.threshold, objects.photo) == (999, 0.4, False)
    assert objects.filters.min_size == 10 and objects.filters.exclude_edges
    assert objects.sorter.class_names == ("even", "grainy")
    assert (regions.classes, regions.scaling) == ({2: "even", 7: "grainy"}, "frozen")


@pytest.mark.parametrize("job", ["areas", "objects", "regions"])
def test_project_model_gives_its_labels(project, expected_arrays, job):
    project.job = job
    image, regions = project.images[1].read(), expected_arrays["embedded_regions"]
    labels = apply_model(project.model, image, regions).labels
    assert np.mean(labels == expected_arrays[f"labels_{job}"]) > 0.998


def test_project_of_format_1_gains_content_hashes_and_keeps_its_orientation(project, tmp_path):
    assert not any(image.upright for image in project.images)
    project.save(tmp_path / "moved/project.o2proj")
    with project.images[0].path.open("ab") as file:
        file.write(b"changed")
    assert len(o2p.Project.load(tmp_path / "moved/project.o2proj").missing) == 1
