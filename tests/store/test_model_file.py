import json
import pickle
import re
import zipfile
from pathlib import Path

import numpy as np
import pytest
import scenes
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import napari_o2p as o2p

IMAGE, INSTANCES, CLASSES = scenes.make_cells(5, shape=(60, 80))

FORMAT_1 = Path(__file__).parent / "format_1"
INPUT_MISMATCH = "are far from those in training"


def apply_model(model):
    return (
        o2p.classify(IMAGE, INSTANCES, model)
        if model.job == "regions"
        else o2p.segment(IMAGE, model)
    )


@pytest.fixture(params=["area_model", "object_model", "region_model"])
def saved_model(request, tmp_path):
    model = request.getfixturevalue(request.param)
    o2p.save_model(model, tmp_path / "model.o2p")
    return model, tmp_path / "model.o2p"


def rewrite_archive(path, change, target=None):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    document = json.loads(members["model.json"])
    change(document, members)
    with zipfile.ZipFile(target or path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in (members | {"model.json": json.dumps(document)}).items():
            archive.writestr(name, content)


def test_round_trip(saved_model, tmp_path):
    model, path = saved_model
    loaded = o2p.load_model(path)
    assert np.array_equal(apply_model(loaded).confidence, apply_model(model).confidence)
    o2p.save_model(loaded, tmp_path / "again.o2p")
    assert (tmp_path / "again.o2p").read_bytes() == path.read_bytes()


@pytest.mark.parametrize("job", ["areas", "objects", "paper", "regions"])
def test_files_of_format_1_still_work(job):
    """These files stand for what users have stored. Never regenerate them: migrate."""
    with np.load(FORMAT_1 / "expected.npz") as expected:
        model, image = o2p.load_model(FORMAT_1 / f"{job}.o2p"), expected["image"]
        result = (
            o2p.classify(image, expected["instances"], model)
            if job == "regions"
            else o2p.segment(image, model)
        )
        assert np.mean(result.labels == expected[job]) > 0.995
        assert np.abs(result.confidence - expected[f"{job}_confidence"]).mean() < 0.003


@pytest.mark.parametrize("path", sorted(FORMAT_1.glob("*_*.o2p")), ids=lambda path: path.stem)
def test_every_configuration_of_format_1_gives_its_labels(path):
    with np.load(path.with_suffix(".npz")) as expected:
        regions = [expected["regions"]] if "regions" in expected else []
        apply = o2p.classify if regions else o2p.segment
        result = apply(expected["image"], *regions, o2p.load_model(path))
        assert np.mean(result.labels == expected["labels"]) > 0.998
        assert np.abs(result.confidence - expected["confidence"]).mean() < 0.002
        if "instances" in expected:
            assert scenes.compute_f1(expected["instances"], result.instances) == 1


def test_a_failed_save_keeps_the_old_file(area_model, tmp_path):
    """The write fails after 1,000 bytes, as on a full disk."""
    resource = pytest.importorskip("resource", reason="file size limits need POSIX")
    path = tmp_path / "model.o2p"
    path.write_text("old")
    save_model, original_limits = o2p.save_model, resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match="too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, original_limits[1]))
        try:
            save_model(area_model, path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
    assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]


def test_truncated_foreign_newer_and_oversized_files(area_model, tmp_path):
    path = tmp_path / "model.o2p"
    o2p.save_model(area_model, path)
    original = path.read_bytes()
    for content in (
        original[: len(original) // 2],
        b"",
        pickle.dumps(area_model),
        original[:-900] + bytes(20) + original[-880:],
    ):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="damaged"):
            o2p.load_model(path)
    for change, message in (
        (lambda document, _: document.update(version=4), "upgrade"),
        (
            lambda document, _: document["model"]["classifier"]["priors"].update(dtype="O"),
            "type 'O'",
        ),
        (lambda _, members: members.update({"arrays/0": bytes(257 << 20)}), "limit"),
    ):
        path.write_bytes(original)
        rewrite_archive(path, change)
        with pytest.raises(ValueError, match=message):
            o2p.load_model(path)


def iterate_fields(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from iterate_fields(node[key])


@settings(max_examples=120, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.integers(0, 10**6),
    st.sampled_from([0, -1, 3, 10**9, 1e300, None, "x", [], [4, -1], "arrays/1", {}]),
)
def test_any_changed_value_is_refused_or_harmless(saved_model, index, value):
    def change(document, _):
        fields = list(iterate_fields(document))
        node, key = fields[index % len(fields)]
        node[key] = value

    target = saved_model[1].with_name("changed.o2p")
    rewrite_archive(saved_model[1], change, target)
    try:
        model = o2p.load_model(target)
    except ValueError as error:
        assert str(error).startswith(f"{target} is not a model that can be read: ")
        return
    try:
        result = apply_model(model)
    except ValueError as error:
        # The changed model is valid, but for other images. The message must say so.
        assert re.search(INPUT_MISMATCH, str(error))
        return
    assert result.labels.shape == IMAGE.shape
    assert set(np.unique(result.labels)) <= {*model.classes, getattr(model, "background", 0)}
    assert np.all((result.confidence >= 0) & (result.confidence <= 1 + 1e-6))
