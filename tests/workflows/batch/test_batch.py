import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import PIL.Image
import pytest
import scenes
import tifffile
import zarr
from distributed import Client, LocalCluster

import napari_o2p as o2p
from napari_o2p.io.image_file import ImageFile
from napari_o2p.io.ome_zarr import write_zarrs
from napari_o2p.workflows.batch import cluster, records
from napari_o2p.workflows.batch.pairing import find_masks
from napari_o2p.workflows.batch.sources import ImageSource
from napari_o2p.workflows.batch_run import run_batch

IMAGE = scenes.make_textures()[0]
IN, OUT = Path("in"), Path("out")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    IN.mkdir()
    tifffile.imwrite("in/a.tif", IMAGE)


def test_every_file_is_processed_or_reported(area_model):
    PIL.Image.fromarray(IMAGE).save("in/b.bmp")
    with tifffile.TiffWriter("in/c.ome.tif") as file:
        for name in ("../left", "right"):
            file.write(IMAGE, metadata={"Name": name})
    (IN / "day2").mkdir()
    (IN / "d.vsi").touch()
    (IN / "notes.txt").touch()
    report = run_batch(IN, area_model, OUT)
    names = {path.name.removesuffix("_labels.ome.tif") for path in OUT.glob("*_labels*")}
    assert names == {"a", "b", "c_.._left", "c_right"} and len(report.done) == 4
    assert set(report.excluded) == {IN / "d.vsi"} and "d.vsi" in str(report)


def test_an_output_edited_after_a_run_that_failed_halfway_is_preserved(object_model, monkeypatch):
    def move_until_labels(temporary_path, path, move=records.replace_path):
        if path.name.endswith("labels.ome.tif"):
            raise OSError("The disk is full.")
        move(temporary_path, path)

    def fail_halfway():
        with monkeypatch.context() as patch:
            patch.setattr(records, "replace_path", move_until_labels)
            assert run_batch(IN, object_model, OUT).failed

    fail_halfway()
    assert not run_batch(IN, object_model, OUT).failed
    tifffile.imwrite("in/a.tif", IMAGE[::-1])
    fail_halfway()
    (OUT / "a_instances.ome.tif").write_text("edited")
    assert "edited" in str(run_batch(IN, object_model, OUT))
    assert (OUT / "a_instances.ome.tif").read_text() == "edited"


def test_two_runs_share_a_directory_and_remove_temporary_files(area_model):
    for index in range(11):
        tifffile.imwrite(f"in/{index}.tif", IMAGE)
    (OUT / ".o2p-partial-killed").mkdir(parents=True)
    with ThreadPoolExecutor(2) as pool:
        reports = list(pool.map(lambda _: run_batch(IN, area_model, OUT), range(2)))
    assert sum(len(report.done) for report in reports) == 12
    assert not any(report.failed for report in reports) and not list(OUT.glob(".o2p-partial*"))


def test_temporary_files_of_a_live_run_are_preserved():
    with records.register_run(OUT):
        (OUT / ".o2p-partial-live").mkdir()
        with records.register_run(OUT):
            assert (OUT / ".o2p-partial-live").exists()


def test_a_cluster_that_runs_elsewhere_gives_the_local_results(object_model, tmp_path, monkeypatch):
    small, large = scenes.make_cells(4)[0], np.tile(scenes.make_cells(5)[0], (2, 2))
    zarr.open_group(IN / "wells.zarr", zarr_format=2)
    for name, image in (("small", small), ("large", large)):
        write_zarrs({IN / "wells.zarr" / name: (image, "YX")}, ImageFile("", image, "YX"))
    (IN / "broken.tif").touch()
    local = run_batch(IN, object_model, Path("local"))

    def lower_limit():
        from napari_o2p.io import image_file

        image_file.LAZY_BYTES = 100_000

    monkeypatch.setattr("napari_o2p.io.image_file.LAZY_BYTES", 100_000)
    with chdir(tmp_path.parent):
        local_cluster = LocalCluster(n_workers=1, host="127.0.0.1", dashboard_address="127.0.0.1:0")
    with local_cluster:
        with Client(local_cluster) as client:
            client.run(lower_limit)
            assert os.getcwd() not in client.run(os.getcwd).values()  # noqa: PTH109
        report = run_batch(IN, object_model, OUT, scheduler=local_cluster.scheduler_address)
        assert set(report.done) == set(local.done) and list(report.failed) == list(local.failed)
        assert (
            len(run_batch(IN, object_model, OUT, scheduler=local_cluster.scheduler_address).skipped)
            == 3
        )
    for name in (
        "a_instances.ome.tif",
        "wells_small_instances.ome.zarr",
        "wells_large_instances.ome.zarr",
    ):
        assert np.array_equal(o2p.read_labels(OUT / name), o2p.read_labels(f"local/{name}"))
    assert np.asarray(o2p.read_labels(OUT / "wells_large_instances.ome.zarr")).max() > 20
    for name in ("summary.csv", "objects.csv"):
        pd.testing.assert_frame_equal(
            pd.read_csv(OUT / name), pd.read_csv(f"local/{name}"), rtol=1e-4
        )


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("b_img.tif", "b_masks.png"),
        ("img_007.png", "mask_007.png"),
        ("image7.png", "Label7.png"),
        ("b.ome.tif", "b.ome.tif.geojson"),
        ("b.tif", "b_RoiSet.zip"),
        ("b.tif", "b_Simple Segmentation.h5"),
        ("b.nii.gz", "b_seg.nii.gz"),
    ],
)
def test_pairing_by_name(image, mask):
    Path("masks").mkdir()
    for name in (mask, "other.png"):
        Path("masks", name).touch()
    pairs, notes = find_masks([ImageSource(IN / image)], [Path("masks")])
    assert pairs == {ImageSource(IN / image): ImageSource(Path("masks", mask))}
    assert len(notes) == 1 and "other.png has no partner" in notes[0]


def test_unrelated_names_are_paired_with_a_note():
    Path("z.png").touch()
    assert "names differ" in find_masks([ImageSource(IN / "a.tif")], [Path("z.png")])[1][0]


def test_the_summary_tables_cover_all_runs_and_are_preserved_when_edited(area_model):
    run_batch(IN, area_model, OUT)
    tifffile.imwrite("b.tif", IMAGE)
    run_batch(Path("b.tif"), area_model, OUT)
    assert set(pd.read_csv(OUT / "summary.csv")["image"]) == {"a.tif", "b.tif"}
    (OUT / "summary.csv").write_text("edited")
    tifffile.imwrite("in/c.tif", IMAGE)
    report = run_batch(IN, area_model, OUT)
    assert len(report.done) == 1 and "summary.csv exists" in str(report)
    assert (OUT / "summary.csv").read_text() == "edited"


@pytest.mark.parametrize("name", ["area_model", "object_model"])
def test_a_large_image_is_measured_as_a_small_one_is(name, request, monkeypatch):
    model, stack = (
        request.getfixturevalue(name),
        np.array([scenes.make_cells(n)[0] for n in (4, 5)]),
    )
    tifffile.imwrite("in/a.tif", stack, metadata={"axes": "TYX"})
    run_batch(IN, model, Path("small"))
    monkeypatch.setattr("napari_o2p.io.image_file.LAZY_BYTES", 0)
    assert not run_batch(IN, model, OUT).failed and (OUT / "a_labels.ome.zarr").exists()
    small, large = (pd.read_csv(f"{directory}/objects.csv") for directory in ("small", "out"))
    pd.testing.assert_frame_equal(small, large, rtol=1e-4)


def list_summarized_images():
    return pd.read_csv(OUT / "summary.csv").query("`class` == 2")["image"].tolist()


@pytest.mark.parametrize(
    ("change", "expected_images", "failure_count"),
    [
        (lambda path: path.rename(IN / "c.tif"), ["a.tif", "c.tif"], 0),
        (lambda path: path.rename(IN / "b.tiff"), ["a.tif", "b.tiff"], 0),
        (lambda path: os.renames(path, IN / "day2/b.tif"), ["a.tif", "day2/b.tif"], 0),
        (Path.unlink, ["a.tif"], 0),
        (lambda path: path.write_text("corrupt"), ["a.tif"], 1),
        (lambda path: (path.unlink(), path.symlink_to("missing.tif")), ["a.tif"], 1),
        (lambda path: (path.unlink(), path.symlink_to(path.name)), ["a.tif"], 1),
        (lambda _: (IN / "cycle").symlink_to("."), ["a.tif", "b.tif"], 0),
    ],
    ids=["renamed", "suffix", "moved", "deleted", "corrupt", "dangling", "loop", "cycle"],
)
def test_tables_hold_each_current_input_once(area_model, change, expected_images, failure_count):
    tifffile.imwrite("in/b.tif", IMAGE[::-1])
    run_batch(IN, area_model, OUT)
    change(IN / "b.tif")
    report = run_batch([IN, (IN / "a.tif").absolute()], area_model, OUT)
    assert (len(report.failed), len(report.skipped) > 0) == (failure_count, True)
    assert list_summarized_images() == expected_images


def test_tables_are_emptied_when_the_only_input_fails(area_model):
    run_batch(IN, area_model, OUT)
    (IN / "a.tif").write_text("corrupt")
    assert run_batch(IN, area_model, OUT).failed and pd.read_csv(OUT / "summary.csv").empty


def test_replaced_input_with_the_same_size_and_time_is_redone(area_model):
    run_batch(IN, area_model, OUT)
    status = (IN / "a.tif").stat()
    tifffile.imwrite("in/a.tif", IMAGE[::-1])
    os.utime("in/a.tif", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert len(run_batch(IN, area_model, OUT).done) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="needs file names that are not UTF-8")
def test_file_name_that_is_not_utf8(area_model):
    shutil.copy("in/a.tif", IN / os.fsdecode(b"5\xb5m.tif"))
    project = o2p.Project(models={"areas": area_model})
    project.add([IN])[0].reviewed = True
    project.save("a.o2proj")
    assert not run_batch(IN, o2p.Project.load("a.o2proj"), OUT).failed
    summary = pd.read_csv(OUT / "summary.csv").groupby("image")["reviewed"].all()
    assert summary.to_dict() == {"5\\xb5m.tif": True, "a.tif": False}


@pytest.mark.parametrize("content", [b"", b"[]", b'{"origin": 1, "outputs": 2}', b"\xff"])
@pytest.mark.parametrize("name", ["a.tif.json", "a.tif.npz", "a.tif.journal", "folder.json"])
def test_damaged_record_is_redone(area_model, name, content):
    run_batch(IN, area_model, OUT)
    (OUT / ".o2p-records" / name).write_bytes(content)
    tifffile.imwrite("in/b.tif", IMAGE)
    assert not run_batch(IN, area_model, OUT).failed
    assert list_summarized_images() == ["a.tif", "b.tif"]


def test_overwrite_removes_only_stale_and_unedited_outputs(object_model):
    run_batch(IN, object_model, OUT, export=["geojson", "rois"])
    (OUT / "a_objects.geojson").write_text("edited")
    assert not run_batch(IN, object_model, OUT, overwrite=True).failed
    assert (OUT / "a_rois.zip").exists()
    assert not run_batch(IN, object_model, OUT, threshold=0.9, overwrite=True).failed
    assert not (OUT / "a_rois.zip").exists()
    assert "edited" in str(run_batch(IN, object_model, OUT, export=["geojson"]))
    assert (OUT / "a_objects.geojson").read_text() == "edited"


def test_nested_directories_are_mirrored_and_outputs_are_no_inputs(area_model):
    names = ["control/a.tif", "treated/a.tif", "treated/day2/a.tif"]
    for name in names:
        (IN / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy("in/a.tif", IN / name)
    for output_directory in (IN / "results", IN, IN):
        assert not run_batch(IN, area_model, output_directory).failed
        summary = pd.read_csv(output_directory / "summary.csv", keep_default_na=False)
        assert summary["image"].unique().tolist() == ["a.tif", *names]
        assert summary["group"].unique().tolist() == ["", "control", "treated", "treated/day2"]
        assert (output_directory / "treated/day2/a_labels.ome.tif").exists()
    run_batch([IN / "control", IN / "treated"], area_model, OUT)
    assert list_summarized_images() == names


def test_nested_regions_pair_within_their_subdirectory(region_model):
    for seed, directory in enumerate("xy"):
        for root, array in zip(("cells", "masks"), scenes.make_cells(seed), strict=False):
            Path(root, directory).mkdir(parents=True)
            tifffile.imwrite(f"{root}/{directory}/a.tif", array)
    assert not run_batch("cells", region_model, OUT, regions="masks").failed
    labels = tifffile.imread(OUT / "y/a_labels.ome.tif")
    assert np.array_equal(labels > 0, scenes.make_cells(1)[1] > 0)


def test_time_lapse_tables_have_frame_and_time(area_model):
    metadata = {"axes": "TYX", "finterval": 30}
    tifffile.imwrite("in/a.tif", np.stack([IMAGE] * 3), imagej=True, metadata=metadata)
    run_batch(IN, area_model, OUT, spacing="0.5 um")
    for name in ("summary.csv", "objects.csv", "a_table.csv"):
        table = pd.read_csv(OUT / name).query("`class` == 2")
        assert table[["frame", "time (s)"]].to_numpy().tolist() == [[0, 0], [1, 30], [2, 60]]
    output = o2p.read_image(OUT / "a_labels.ome.tif")
    assert (output.spacing, output.time_interval) == ((0.5, 0.5), 30)


def test_unnamed_axis_is_read_as_in_training():
    frames, instances, _ = map(np.stack, zip(*map(scenes.make_cells, range(2)), strict=True))
    model = o2p.train_objects(frames, instances=instances, background=0, stack_axis=0)
    tifffile.imwrite("in/a.tif", np.concatenate([frames] * 3), photometric="minisblack")
    run_batch(IN, model, OUT)
    assert pd.read_csv(OUT / "summary.csv")["frame"].tolist() == list(range(6))


def test_device_is_set_on_cluster_workers_for_the_run_only(area_model, monkeypatch):
    def get_worker_devices():
        return set(client.run(os.getenv, "O2P_DEVICE").values())

    def record_devices(*arguments, process_sources=cluster.process_sources):
        devices.update(get_worker_devices())
        return process_sources(*arguments)

    devices = set()
    monkeypatch.setattr(cluster, "process_sources", record_devices)
    monkeypatch.delenv("O2P_DEVICE", raising=False)
    options = {"n_workers": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(**options) as local_cluster, Client(local_cluster) as client:
        monkeypatch.setenv("O2P_DEVICE", "cpu")
        assert run_batch(IN, area_model, OUT, scheduler=local_cluster.scheduler_address).done
        assert (devices, get_worker_devices()) == ({"cpu"}, {None})
