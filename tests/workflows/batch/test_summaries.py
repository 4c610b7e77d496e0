from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
import scenes
from results import make_result
from scipy import stats

import napari_o2p as o2p
from napari_o2p.workflows.batch.summaries import (
    ModelSummary,
    SummarizedImage,
    render_thumbnail,
    save_image_summary,
    write_batch_summary,
)
from napari_o2p.workflows.measurements import measure_and_summarise

MARKUP = '<img src=x onerror="1">&.tif'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def summarize_image(path, name, result, model, group=""):
    tables = measure_and_summarise(result, model)
    save_image_summary(path, {"": ModelSummary(*tables, render_thumbnail(result, model))})
    return SummarizedImage(name, group, False, path)


def test_tables_are_complete_and_the_report_keeps_names_as_text(object_model, tmp_path):
    images = {
        "=a.tif": o2p.Image(scenes.make_cells(5)[0], spacing=2, units="µm"),
        MARKUP: o2p.Image(scenes.make_cells(6)[0]),
        "other.tif": o2p.Image(scenes.make_textures()[0]),
    }
    results = {name: o2p.segment(image, object_model) for name, image in images.items()}
    summarized = [
        summarize_image(tmp_path / f"{index}.npz", name, result, object_model, f"<i>{index}")
        for index, (name, result) in enumerate(results.items())
    ]
    settings, failures = {"threshold": 0.25}, {"<b>bad": "<i>why"}
    write_batch_summary(tmp_path, {"": object_model}, summarized, settings, failures)

    counts = {name: len(result.objects.ids) for name, result in results.items()}
    summary, objects = (pd.read_csv(tmp_path / name) for name in ("summary.csv", "objects.csv"))
    assert summary.groupby("image")["count"].sum()["'=a.tif"] == counts["=a.tif"] > 20
    assert len(objects) == sum(counts.values()) and "'=even()" in set(objects["class_name"])
    is_calibrated = objects["image"] == "'=a.tif"
    assert np.array_equal(objects["area (µm²)"].notna(), is_calibrated)
    assert np.array_equal(objects["area (px²)"].notna(), ~is_calibrated)

    page = Page(tmp_path / "report.html")
    thumbnails = [attributes for tag, attributes in page.tags if tag == "img"]
    assert all(thumbnail["src"].startswith("data:image/jpeg") for thumbnail in thumbnails)
    order = sorted(images, key=lambda name: results[name].familiarity)
    assert [item["alt"] for item in thumbnails] == [f"The result on {name}" for name in order]
    assert not {tag for tag, _ in page.tags} & {"script", "link", "i"}
    for text in MARKUP, "<b>bad", "<i>why", "<i>2", "0.25", "Equivalent diameter (µm)":
        assert text in page.text


def test_groups_are_compared_over_images_and_not_over_objects(object_model, tmp_path):
    summarized = []
    for seed, group in enumerate(["10 µM"] * 3 + ["2 µM"] * 2 + ["single"]):
        result = o2p.segment(scenes.make_cells(seed)[0][: 60 + 15 * seed], object_model)
        path = tmp_path / f"{seed}.npz"
        summarized.append(summarize_image(path, f"{seed}.tif", result, object_model, group))
    write_batch_summary(tmp_path, {"": object_model}, summarized)
    summary, objects, comparison = (
        pd.read_csv(tmp_path / f"{name}.csv").query("class_name == 'grainy'")
        for name in ("summary", "objects", "comparison")
    )
    for measurement, table, column in [
        ("count", summary, "count"),
        ("percentage of objects", summary, "percentage"),
        ("area (px²)", objects, "area (px²)"),
        ("mean_0", objects, "mean_0"),
    ]:
        rows = comparison[comparison["measurement"] == measurement].set_index("group")
        assert rows.index.tolist() == ["2 µM", "10 µM", "single"]
        assert np.isnan(rows.loc["single", "ci_low"])
        image_means = table[table["group"] == "10 µM"].groupby("image")[column].mean()
        interval = stats.ttest_1samp(image_means, 0).confidence_interval()
        actual = rows.loc["10 µM", ["image_count", "mean", "ci_low", "ci_high"]].tolist()
        assert actual == pytest.approx([3, image_means.mean(), *interval], rel=1e-5)
    totals = pd.read_csv(tmp_path / "comparison.csv").query("class_name == 'all objects'")
    actual_total = totals.query("measurement == 'count' and group == 'single'")["mean"].item()
    assert actual_total == len(result.objects.ids)
    dot_count = sum(tag == "circle" for tag, _ in Page(tmp_path / "report.html").tags)
    assert dot_count == pd.read_csv(tmp_path / "comparison.csv")["image_count"].sum()


def test_areas_have_fractions(area_model, tmp_path):
    result = o2p.segment(scenes.make_textures(3)[0], area_model)
    image = summarize_image(tmp_path / "a.npz", "a.tif", result, area_model)
    write_batch_summary(tmp_path, {"": area_model}, [image])
    summary, fraction = pd.read_csv(tmp_path / "summary.csv"), np.mean(result.labels == 300)
    assert np.allclose(summary["fraction"], [1 - fraction, fraction])
    assert f"{fraction:.1%}" in Page(tmp_path / "report.html").text
    assert not (tmp_path / "comparison.csv").exists()


def test_many_channels_fit_in_an_image_summary(area_model, tmp_path):
    pixels, names = np.ones((256, 9, 9), np.uint8), [f"µ,{index}" for index in range(256)]
    result = make_result(area_model, pixels[0] * 2, pixels, channel_axis=0, channel_names=names)
    image = summarize_image(tmp_path / "a.npz", "a.tif", result, area_model)
    write_batch_summary(tmp_path, {"": area_model}, [image])
    assert list(pd.read_csv(tmp_path / "objects.csv")["sum_µ,255"]) == [81]


def test_run_in_which_everything_failed_has_a_report(area_model, tmp_path):
    write_batch_summary(tmp_path, {"": area_model}, [], failures={"a.tif": "It is damaged."})
    assert "It is damaged." in Page(tmp_path / "report.html").text
    assert pd.read_csv(tmp_path / "summary.csv").empty
