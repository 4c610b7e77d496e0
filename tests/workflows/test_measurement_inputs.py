import numpy as np
import pandas as pd
import PIL.Image
import pytest
import scenes
import tifffile
from results import make_blob_labels
from skimage.measure import regionprops_table

import napari_o2p as o2p

LABELS = make_blob_labels(2, (21, 26))
CHANNELS = np.random.default_rng(0).integers(0, 999, (2, *LABELS.shape), np.uint16)


@pytest.mark.parametrize("channel_axis", [0, -1])
def test_a_label_image_is_measured_without_a_model(channel_axis):
    table = o2p.measure(labels=LABELS, image=np.moveaxis(CHANNELS, 0, channel_axis))
    names = ("label", "area", "intensity_mean")
    expected = regionprops_table(LABELS, np.moveaxis(CHANNELS, 0, -1), names)
    assert list(table)[:2] == ["index", "plane"]
    for name, expected_name in ("index", "label"), ("mean_1", "intensity_mean-1"):
        assert table[name] == pytest.approx(expected[expected_name])
    assert np.array_equal(table["area (px²)"], expected["area"])


def test_without_an_image_there_are_no_intensities():
    table = o2p.measure(o2p.Image(LABELS.astype(float), spacing=2, units="nm"))
    assert table["area (nm²)"].sum() == 4 * np.count_nonzero(LABELS) and "mean_0" not in table
    assert o2p.summarise(LABELS)["count"] == 4
    with pytest.raises(ValueError, match="'mean' needs intensities"):
        o2p.measure(LABELS, properties=["area", "mean"])


def test_files_give_the_pixel_size_and_channels(tmp_path):
    metadata = {"axes": "CYX", "unit": "um"}
    tifffile.imwrite(
        tmp_path / "a.tif", CHANNELS, imagej=True, resolution=(2, 2), metadata=metadata
    )
    colours = np.array([[0, 0, 0], [255, 0, 0], [0, 0, 255]], np.uint8)
    PIL.Image.fromarray(colours[LABELS // 3 % 3]).save(tmp_path / "colours.png")
    tifffile.imwrite(tmp_path / "labels.tif", LABELS)
    table = o2p.measure(tmp_path / "labels.tif", str(tmp_path / "a.tif"))
    assert table["area (µm²)"][0] == np.sum(LABELS == 3) / 4
    assert table["sum_1"][0] == CHANNELS[1][LABELS == 3].sum()
    expected = sorted(np.bincount((LABELS // 3 % 3).ravel())[1:])
    assert sorted(o2p.measure(tmp_path / "colours.png")["area (px²)"]) == expected


def test_a_result_can_be_measured_on_another_image(object_model):
    image = scenes.make_cells(5)[0]
    result = o2p.segment(image, object_model)
    expected = o2p.measure(result=result, model=object_model)
    table = o2p.measure(result, 2.0 * image, model=object_model)
    assert table["mean_0"] == pytest.approx(2 * expected["mean_0"])
    assert list(table["class_name"]) == list(expected["class_name"])


@pytest.mark.parametrize(
    ("labels", "image", "message"),
    [
        (LABELS, CHANNELS[:, 1:], "the labels have shape"),
        (LABELS, o2p.Image(CHANNELS), "name their axis with channel_axis"),
        (LABELS / 2, None, "whole numbers"),
        (-LABELS.astype(int), None, "0 or positive"),
    ],
)
def test_mismatched_or_invalid_labels_are_refused(labels, image, message):
    with pytest.raises(ValueError, match=message):
        o2p.measure(labels, image)


def test_a_time_lapse_has_frame_and_time_columns(object_model):
    frames = np.stack([scenes.make_cells(seed)[0] for seed in (5, 6, 7)])
    result = o2p.segment(o2p.Image(frames, time_axis=0, time_interval=2.5), object_model)
    summary = o2p.summarise(result, object_model, corner=(4, 0, 0))
    assert list(summary["frame"][::2]) == [4, 5, 6]
    assert list(summary["time (s)"][::2]) == [10, 12.5, 15]
    table = pd.DataFrame(o2p.measure(result.instances, result.image))
    assert list(table.groupby("time (s)").size()) == list(summary["count"].reshape(3, 2).sum(1))
    table = o2p.measure(o2p.Image(np.ones((2, 3, 4, 4), int), stack_axis=0, time_axis=1))
    assert list(table["frame"]) == [0, 1, 2] * 2 and "time (s)" not in table
