import io
import json
import shutil
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pandas as pd
import PIL.Image
import pytest
import scenes
import tifffile
from scipy import ndimage

import napari_o2p as o2p
from napari_o2p.cli import main
from napari_o2p.store.model_file import serialize_model
from napari_o2p.workflows.project.project import Project


def run_command(line, *arguments):
    return main([*line.split(), *map(str, arguments)])


@pytest.fixture
def workspace(tmp_path, monkeypatch, object_model, area_model):
    monkeypatch.chdir(tmp_path)
    for index in range(2):
        image, instances, classes = scenes.make_cells(index)
        for directory, name, array in (
            ("images", f"c{index}.tif", image),
            ("instances", f"c{index}_masks.tif", instances),
            ("classes", f"c{index}.tif", classes),
        ):
            (tmp_path / directory).mkdir(exist_ok=True)
            tifffile.imwrite(tmp_path / directory / name, array)
    o2p.save_model(object_model, "objects.o2p")
    o2p.save_model(area_model, "areas.o2p")
    return tmp_path


def test_descriptors_of_files_with_clashing_names_stay_apart(workspace):
    PIL.Image.fromarray(scenes.make_cells(3)[0]).save("images/c0.png")
    (workspace / "images/broken.tif").write_text("no image")
    assert run_command("describe images classes/c1.tif --features lbp -o d") == 1
    names = {path.name.removesuffix("_descriptors.npz") for path in (workspace / "d").iterdir()}
    assert names == {"c0.png", "c0.tif", "3_c1", "4_c1"}


def test_objects_from_training_to_scores(workspace, capsys):
    shutil.copy("images/c0.tif", "images/lonely.tif")
    assert (
        run_command(
            "train objects images --instances instances --background 0 --names 1==cell -o m.o2p"
        )
        == 0
    )
    assert "lonely.tif has no partner" in capsys.readouterr().err
    assert run_command("segment m.o2p images -o out") == 0
    expected = o2p.segment(scenes.make_cells(1)[0], o2p.load_model("m.o2p")).instances
    assert np.array_equal(tifffile.imread("out/c1_instances.ome.tif"), expected)
    assert ",'=cell," in (workspace / "out/c1_table.csv").read_text("utf-8")
    assert run_command("evaluate m.o2p images --instances instances -o scores") == 0
    assert pd.read_csv("scores/scores.csv", index_col="score")["value"]["instance F1"] > 0.95
    assert PIL.Image.open("scores/c0_overlay.png").size == (380, 150)
    assert run_command("info m.o2p") == 0 and "threshold" in capsys.readouterr().out


def test_regions_areas_and_descriptors(workspace):
    assert run_command("train regions images --labels classes --regions instances -o r.o2p") == 0
    assert run_command("classify r.o2p images --regions instances -o out") == 0
    assert np.array_equal(tifffile.imread("out/c0_labels.ome.tif"), scenes.make_cells(0)[2])
    assert run_command("train areas images --labels classes -o a.o2p") == 0
    assert run_command("segment a.o2p images/c0.tif --probabilities -o areas") == 0
    assert tifffile.imread("areas/c0_probabilities.ome.tif").shape == (2, 150, 190)
    assert run_command("describe images --regions instances --features elbp -o d") == 0
    with np.load("d/c1_descriptors.npz") as saved:
        assert np.array_equal(
            saved["descriptors"], o2p.describe(*scenes.make_cells(1)[:2], features="elbp")
        )
        assert saved["ids"][0] == 1


def test_a_batch_survives_a_bad_file_resumes_and_notices_another_model(workspace, capsys):
    (workspace / "images/broken.png").write_text("no")
    assert run_command("segment objects.o2p images -o images") == 1
    assert (
        "2 done, 0 already done, 1 failed" in (report := capsys.readouterr().err)
        and "broken.png" in report
    )
    (workspace / "images/broken.png").unlink()
    (workspace / "images/c1_table.csv").unlink()
    assert run_command("segment objects.o2p images -o images") == 0
    assert "1 done, 1 already done" in capsys.readouterr().out
    assert run_command("segment areas.o2p images -o images") == 0
    assert "2 done" in capsys.readouterr().out
    assert not (workspace / "images/c0_instances.ome.tif").exists()


def test_inputs_and_edited_outputs_are_never_overwritten(workspace, capsys):
    run_command("segment areas.o2p images -o out")
    tifffile.imwrite("out/c0_labels.ome.tif", np.ones((150, 190), np.uint8))
    assert run_command("segment objects.o2p images -o out") == 1
    assert "edited" in capsys.readouterr().err
    assert (
        run_command("segment objects.o2p images/c0.tif out/c0_labels.ome.tif -o out --overwrite")
        == 1
    )
    assert np.all(tifffile.imread("out/c0_labels.ome.tif") == 1)
    assert run_command("train areas images --labels classes -o areas.o2p") == 2


def test_another_plate_with_the_same_names_does_not_replace_results(workspace, capsys):
    shutil.copytree("images", "plate2")
    assert run_command("segment areas.o2p images -o out") == 0
    assert run_command("segment areas.o2p plate2 -o out") == 1
    assert "would replace" in capsys.readouterr().err


def test_a_killed_batch_continues(workspace, capsys):
    for index in range(2, 40):
        shutil.copy("images/c0.tif", f"images/c{index}.tif")
    code = "from napari_o2p.cli import main; main('segment objects.o2p images -o out'.split())"
    with subprocess.Popen([sys.executable, "-c", code]) as process:
        while len(list(workspace.glob("out/*_table.csv"))) < 4 and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    assert run_command("segment objects.o2p images -o out") == 0
    done, skipped = (int(part.split()[0]) for part in capsys.readouterr().out.split(",")[:2])
    assert done and skipped and done + skipped == 40
    assert all(tifffile.imread(path).any() for path in workspace.glob("out/*.tif"))


def write_boxes(path, boxes):
    """Write QuPath's GeoJSON from a class name and slices for each box."""
    features = [
        {
            "type": "Feature",
            "geometry": {
                "type": "Polygon",
                "coordinates": [
                    [[x.start, y.start], [x.stop, y.start], [x.stop, y.stop], [x.start, y.stop]]
                ],
            },
            "properties": {"classification": {"name": name}},
        }
        for name, (y, x) in boxes
    ]
    path.write_text(json.dumps(features))


def test_geojson_brings_its_class_names_to_training_and_scoring(workspace, capsys):
    (workspace / "drawn").mkdir()
    for index, names in enumerate((("light",), ("light", "dark"))):
        tifffile.imwrite(
            f"drawn/{index}.tif", np.repeat([[200] * 40 + [20] * 40], 60, 0).astype("u1")
        )
        slices = {"light": np.s_[5:15, 5:15], "dark": np.s_[5:15, 60:70]}
        write_boxes(workspace / f"drawn/{index}.geojson", [(name, slices[name]) for name in names])
    assert run_command("train areas -o m.o2p drawn --labels drawn") == 0
    assert o2p.load_model("m.o2p").names == {1: "dark", 2: "light"}
    assert run_command("evaluate m.o2p drawn/0.tif --labels drawn/0.geojson") == 0
    assert "1.000  IoU of 'light' (2)" in capsys.readouterr().out


@pytest.mark.parametrize(("name", "option"), [("Background", ""), ("glass", "--names 1=glass")])
def test_outlined_objects_and_background(workspace, name, option):
    boxes = [("cell", box) for box in ndimage.find_objects(scenes.make_cells(0)[1])]
    write_boxes(workspace / "c0.geojson", [*boxes, (name, np.s_[0:2, 0:190])])
    line = f"train objects images/c0.tif --instances c0.geojson --background 1 {option} -o m.o2p"
    assert run_command(line) == 0
    assert o2p.load_model("m.o2p").names == {2: "cell"}


def test_particles_sorting_and_export(workspace, region_model):
    o2p.save_model(region_model, "types.o2p")
    image, instances, classes = scenes.make_cells(0)
    tifffile.imwrite("c0_mask.tif", (instances > 0).astype(np.uint8))
    line = "train areas images/c0.tif --labels c0_mask.tif --background 0 --names 1=cell -o m.o2p"
    assert run_command(line, "--particles", "cell", "--min-size", 20) == 0
    assert (
        run_command(line, *["--particles", "1", "--gate", "mean_0", "90", "-o", "gated.o2p"]) == 0
    )
    assert o2p.load_model("gated.o2p").gate.threshold == 90
    assert (
        run_command("segment m.o2p images/c0.tif --sort types.o2p --export geojson rois -o out")
        == 0
    )
    detected = tifffile.imread("out/c0_instances.ome.tif")
    assert abs(len(np.unique(detected)) - len(np.unique(instances))) <= 1
    assert np.mean(tifffile.imread("out/c0_labels.ome.tif") == classes) > 0.93
    for name in ("out/c0_objects.geojson", "out/c0_rois.zip"):
        assert np.array_equal(o2p.read_labels(name, image), detected)


def test_a_project_trains_without_a_window(workspace, capsys):
    project = Project()
    project.add(["images/c0.tif"])[0].paint["areas"] = scenes.make_cells(0)[2]
    project.save("a.o2proj")
    assert run_command("train a.o2proj -o m.o2p") == 0
    assert serialize_model(o2p.load_model("m.o2p")) == serialize_model(project.train())
    assert run_command("train a.o2proj --background 0 -o n.o2p") == 2
    assert "its own background" in capsys.readouterr().err


def test_the_demo_reslices_its_own_files_but_no_model_of_the_users(workspace, capsys):
    assert run_command("demo --job areas -o demo") == run_command("demo --job areas -o demo") == 0
    shutil.copy("objects.o2p", "demo/model.o2p")
    assert (
        run_command("demo --job areas -o demo") == 2
        and "model.o2p exists" in capsys.readouterr().err
    )
    assert o2p.load_model("demo/model.o2p").job == "objects"


def test_pascal_voc_layout(workspace, capsys):
    for directory in (
        "JPEGImages",
        "SegmentationClass",
        "SegmentationObject",
        "ImageSets/Segmentation",
    ):
        (workspace / directory).mkdir(parents=True)
    for index, image_set in enumerate(("train", "val")):
        image, instances, classes = scenes.make_cells(index)
        PIL.Image.fromarray(image).convert("RGB").save(f"JPEGImages/{index}.jpg", quality=95)
        for directory, labels in (
            ("SegmentationClass", classes),
            ("SegmentationObject", instances),
        ):
            labels[:9] = 255
            picture = PIL.Image.fromarray(labels.astype(np.uint8))
            picture.putpalette(list(range(256)) * 3)
            picture.save(f"{directory}/{index}.png")
        (workspace / f"ImageSets/Segmentation/{image_set}.txt").write_text(f"{index}\r\n")
    assert run_command("voc . --preset default") == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split("  ")[1] for line in lines[:4]] == [
        "IoU of 'background' (0)",
        "IoU of 'bicycle' (2)",
        "IoU of 'car' (7)",
        "mean IoU",
    ]
    assert float(lines[3].split()[0]) > 0.75


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train objects images --instances instances -o m.o2p", "needs --background"),
        ("segment objects.o2p nowhere -o out", "does not exist"),
        ("segment images/c0.tif images -o out", "not a model"),
        ("classify areas.o2p images --regions instances -o out", "segment"),
    ],
)
def test_invalid_arguments_give_a_message_and_exit_code_2(workspace, capsys, arguments, message):
    assert run_command(*arguments.split()) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("job", ["objects", "areas", "regions"])
def test_demo_without_a_display(tmp_path, job):
    assert run_command("demo --job", job, "--output", tmp_path) == 0
    assert (
        len(np.unique(tifffile.imread(tmp_path / "labels.ome.tif"))) > 1
        and (tmp_path / "overlay.png").exists()
    )
    if job == "objects":
        assert 36 < tifffile.imread(tmp_path / "instances.ome.tif").max() < 60  # the image has 52


def test_segment_takes_a_project_and_a_spacing_with_a_unit(workspace, object_model, capsys):
    project = Project("objects")
    project.save("a.o2proj")
    assert run_command("segment a.o2proj images -o out") == 2
    assert "no model yet" in capsys.readouterr().err
    project.models["objects"] = object_model
    project.add(["images"])[0].reviewed = True
    project.save("a.o2proj")
    assert run_command("segment a.o2proj images -o out --spacing 0.5") == 2
    assert "unit" in capsys.readouterr().err
    assert run_command("segment a.o2proj images --spacing 0.5 um --gate mean_0 90 -o out") == 0
    summary = pd.read_csv("out/summary.csv").query("image == 'c0.tif'")
    pixel_count = np.count_nonzero(tifffile.imread("out/c0_instances.ome.tif"))
    assert summary["area (µm²)"].sum() == pytest.approx(pixel_count / 4)
    assert summary["reviewed"].all() and summary["class_name"].tolist() == ["negative", "positive"]
    assert run_command("info a.o2proj") == 0


def test_several_models_with_groups_and_relations(workspace):
    (workspace / "groups.csv").write_text("file;group\nc0;control\nc1;treated\n")
    models = "objects.o2p images --add-model copy=objects.o2p --relate copy=objects"
    assert run_command(f"segment {models} --groups groups.csv --ring-width 2 -o out") == 0
    objects = pd.read_csv("out/objects.csv").query("model == 'copy'")
    assert objects["parent"].tolist() == objects["index"].tolist()
    assert objects["group"].unique().tolist() == ["control", "treated"]
    assert run_command(f"segment {models} --group-pattern c(.) --ring-width 2 -o out") == 0
    assert pd.read_csv("out/summary.csv")["group"].unique().tolist() == [0, 1]


def test_names_that_stdout_cannot_encode_are_escaped(workspace, area_model, monkeypatch):
    o2p.save_model(replace(area_model, class_names=("α", "é")), "greek.o2p")
    stdout = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    monkeypatch.setattr(sys, "stdout", stdout)
    assert run_command("info greek.o2p") == 0
    assert b"2: '\\u03b1', 300: '\xe9'" in stdout.buffer.getvalue()
