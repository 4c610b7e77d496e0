from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile
from results import make_ball_mask

from napari_o2p.cli import main

DISCS = [(15, 15, 8), (15, 45, 8), (45, 30, 8)]
LABELS = sum(index * make_ball_mask((60, 60), disc) for index, disc in enumerate(DISCS, 1))
SPOTS = make_ball_mask((60, 60), (12, 12, 2), (18, 18, 2), (45, 30, 2))


@pytest.fixture(autouse=True)
def experiment(tmp_path, monkeypatch):
    """Two groups with the same file name. The treated objects are twice as bright."""
    monkeypatch.chdir(tmp_path)
    for group, gain in ("control", 100), ("treated", 200):
        arrays = {"images": 10 + gain * LABELS, "masks": LABELS, "spots": SPOTS}
        for directory, array in arrays.items():
            Path(directory, group).mkdir(parents=True)
            tifffile.imwrite(Path(directory, group, "a.tif"), array.astype(np.uint16))


def run_measure(arguments):
    return main(["measure", *arguments.split(), "--quiet"])


def test_groups_rings_gates_and_children():
    arguments = "images --labels masks --children spots --components --spacing 0.5um --ring-width 1"
    assert run_measure(f"{arguments} --gate mean_0 250 -o out") == 0
    objects, summary = pd.read_csv("out/objects.csv"), pd.read_csv("out/summary.csv")
    assert list(objects["image"].unique()) == ["control/a.tif", "treated/a.tif"]
    assert list(objects["object_to_ring_ratio_0"]) == [11, 21, 31, 21, 41, 61]
    assert list(objects["child_count"]) == [2, 0, 1] * 2
    assert objects["area (µm²)"][0] == np.sum(LABELS == 1) / 4
    positive = summary[summary["class_name"] == "positive"].set_index("group")["percentage"]
    assert positive.to_dict() == pytest.approx({"control": 100 / 3, "treated": 200 / 3})


def test_labels_alone_give_shapes_and_parents():
    arguments = "--labels spots --components --parents masks --properties area mean_width -o a.csv"
    assert run_measure(arguments) == 0
    table = pd.read_csv("a.csv")
    assert list(table["parent"]) == [1, 1, 3] * 2
    assert list(table)[4:6] == ["area (px²)", "mean_width (px)"]


def test_a_movie_of_labels_has_the_interval_of_its_file():
    metadata = {"axes": "TYX", "finterval": 30}
    tifffile.imwrite("movie.tif", np.uint8([LABELS] * 2), imagej=True, metadata=metadata)
    assert run_measure("--labels movie.tif -o out") == 0
    assert pd.read_csv("out/summary.csv")[["frame", "time (s)"]].values.tolist() == [
        [0, 0],
        [1, 30],
    ]
    assert list(pd.read_csv("out/objects.csv")["time (s)"]) == [0] * 3 + [30] * 3


def test_errors_name_their_cause_and_lose_nothing(capsys):
    tifffile.imwrite("masks/treated/a.tif", np.ones((9, 9), np.uint8))
    assert run_measure("images --labels masks -o out") == 1
    assert "shape (9, 9)" in capsys.readouterr().err
    assert set(pd.read_csv("out/objects.csv")["group"]) == {"control"}
    for arguments, message in ("-o out", "--overwrite"), ("--properties girth -o new", "'girth'"):
        assert run_measure(f"images --labels masks {arguments}") == 2
        assert message in capsys.readouterr().err
    assert not Path("new").exists()
