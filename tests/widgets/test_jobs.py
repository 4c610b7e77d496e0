"""Three whole jobs by mouse and keyboard, in one dock on a small screen."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scenes
import tifffile
from qtpy.QtTest import QTest
from qtpy.QtWidgets import QScrollArea
from scipy import ndimage
from user import CONTROL, LEFT, RIGHT


def compute_centres(labels):
    return np.array(ndimage.center_of_mass(labels > 0, labels, np.unique(labels[labels > 0])))


def fits_screen(train):
    """Return whether all of the open tab is in sight, in a window that has not grown."""
    page: QScrollArea = train.tabs.currentWidget()
    scrolls = page.verticalScrollBar().maximum() or page.horizontalScrollBar().maximum()
    return not scrolls and train.window().height() <= 700 and train.width() < 420


def name_class(window, train, row, name):
    window.click_row(train.classes, row, 1)
    point = train.classes.visualRect(train.classes.model().index(row, 1)).center()
    QTest.mouseDClick(train.classes.viewport(), LEFT, pos=point)
    window.click_count += 1
    QTest.keyClicks(train.classes.indexWidget(train.classes.model().index(row, 1)), name)
    window.press_key("Return")


def test_phase_fractions_of_a_folder_continued_in_a_new_process(window, tmp_path):
    (tmp_path / "study/images").mkdir(parents=True)
    ground_truths = [scenes.make_textures(n)[1] for n in range(5)]
    for n in range(5):
        tifffile.imwrite(tmp_path / f"study/images/{n}.tif", scenes.make_textures(n)[0])
    train = window.open_widget("Train")
    window.click_control(train.add_folder_button, answers=[tmp_path / "study/images"])
    name_class(window, train, 0, "ferrite")
    window.drag_mouse((20, 15), (50, 25), (80, 20))
    window.press_key("2")
    window.drag_mouse((20, 115), (50, 105), (80, 120))
    assert window.toggle_checkbox(train.live) is None and fits_screen(train)
    window.press_key("H")
    assert not window.viewer.layers["0.tif classes"].visible
    window.press_key("PageDown")
    assert [x.name for x in window.viewer.layers] == ["1.tif", "1.tif classes", "1.tif paint"]
    assert window.drag_mouse((10, 90), (85, 95)) is None
    window.click_control(train.save_project_button, answers=[tmp_path / "study/steel"])
    assert window.click_count == 10

    (tmp_path / "study").rename(tmp_path / "moved")
    code = f"""
import sys
sys.path.insert(0, {str(Path(__file__).parents[1])!r})
import napari
from user import WindowDriver
window = WindowDriver(napari.Viewer())
window.viewer.open("moved/steel.o2proj", plugin=None)  # as dropping it does
train = window.open_widget("Train")
assert train.paint.value.name == "1.tif paint" and train.paint.value.data.any()
assert "1.tif classes" in window.viewer.layers
window.click_tab(train.tabs, "Results")
assert "ferrite" in train.summary.text()
window.click_control(train.folder_button)
dialog = train.batch_dialog
window.wait_until_visible(dialog)
window.click_control(dialog.browse_buttons["input_directory"], answers=["moved/images"])
window.click_control(dialog.browse_buttons["output_directory"], answers=["out"])
assert window.click_control(dialog.run_button) is None
assert train.report_button.enabled and window.click_count == 7
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=300, cwd=tmp_path)
    summary = pd.read_csv(tmp_path / "out/summary.csv").query("class_name == 'ferrite'")
    fractions = summary.sort_values("image")["fraction"].tolist()
    assert fractions == pytest.approx([np.mean(truth == 2) for truth in ground_truths], abs=0.02)
    assert (tmp_path / "out/report.html").exists()


def test_counting_cells_from_clicks_and_corrections(window, tmp_path):
    image, instances, _ = scenes.make_cells()
    centres, viewer = compute_centres(instances), window.viewer
    viewer.add_image(image, name="cells")
    train = window.open_widget("Train")
    window.select_item(train.job, 1)
    window.click_control(train.tools["Add"])
    window.hover_at(centres[0])
    marker = viewer.layers["cells marker"]
    assert marker.visible and max(marker.data.shape) == pytest.approx(16, abs=3)
    for point in centres[:10]:
        assert window.drag_mouse(point) is None
    objects = viewer.layers["cells objects"]
    assert (
        window.click_count == 13
        and scenes.compute_f1(instances, objects.data) > 0.9
        and fits_screen(train)
    )
    assert objects.contour and not train.paint.value.contour

    def get_label(point):
        return objects.data[*np.round(point).astype(int)]

    area = np.sum(objects.data == get_label(centres[9]))
    window.drag_mouse(centres[9] + [0, 5], button=RIGHT)
    assert np.sum(objects.data == get_label(centres[9])) < area
    window.press_key("Z", CONTROL)
    assert np.sum(objects.data == get_label(centres[9])) == area
    left, right = centres[12] - [0, 4], centres[12] + [0, 4]
    window.press_key("S")
    window.drag_mouse(centres[12] - [11, 0], centres[12], centres[12] + [11, 0])
    assert get_label(left) != get_label(right)
    window.press_key("G")
    window.drag_mouse(left, centres[12], right)
    assert get_label(left) == get_label(right)
    window.press_key("D")
    window.drag_mouse(centres[14])
    assert not get_label(centres[14])
    window.press_key("A")
    angles = np.linspace(0, 2 * np.pi, 10)
    window.drag_mouse(*(centres[14] + 7.5 * np.column_stack([np.sin(angles), np.cos(angles)])))
    window.press_key("K")
    window.drag_mouse(centres[16])
    assert get_label(centres[14]) and "13 annotated" in train.classes.item(1, 2).text()

    window.click_tab(train.tabs, "Results")
    assert fits_screen(train) and train.tools["Accept"].native.isChecked()
    window.press_key("Escape")
    window.drag_mouse(centres[20])
    assert train.session.object_table["index"][train.session.highlighter.row] == get_label(
        centres[20]
    )
    window.click_row(train.table, train.table.rowAt(30))
    assert (
        get_label(viewer.scene.camera.center[1:])
        == train.session.object_table["index"][train.session.highlighter.row]
    )
    window.click_control(train.histogram)
    window.click_control(train.table_button, answers=[tmp_path / "cells.csv"])
    assert len(pd.read_csv(tmp_path / "cells.csv")) == pytest.approx(len(centres), abs=1)
    assert window.click_count == 25


def test_counting_in_a_volume(window, tmp_path):
    rng = np.random.default_rng(0)
    grid = np.argwhere(np.ones((2, 4, 5))) * [10, 22, 22] + [6, 14, 14]
    centres = grid + rng.integers(-2, 3, grid.shape) * [0, 1, 1]
    seeds = np.ones((23, 96, 118), bool)
    seeds[*centres.T] = False
    sphere_mask = ndimage.distance_transform_edt(seeds, (2, 1, 1)) < 7.5
    volume = rng.normal(30 + 120 * ndimage.gaussian_filter(1.0 * sphere_mask, 0.7), 8).clip(0, 255)
    metadata = {"axes": "ZYX", "spacing": 2, "unit": "um"}
    tifffile.imwrite(
        tmp_path / "a.tif",
        volume.astype(np.uint8),
        imagej=True,
        resolution=(1, 1),
        metadata=metadata,
    )

    train = window.open_widget("Train")
    window.click_control(train.add_folder_button, answers=[tmp_path])
    window.select_item(train.job, 1)
    window.click_control(train.tools["Add"])
    for _ in range(window.viewer.dims.current_step[0] - 6):
        window.press_key("Left")
    for point in centres[:6]:
        assert window.drag_mouse(point[1:]) is None
    assert np.ptp(np.nonzero(train.paint.value.data == 2)[0]) > 3
    window.click_tab(train.tabs, "Results")
    window.click_control(train.table_button, answers=[tmp_path / "a.csv"])
    table = pd.read_csv(tmp_path / "a.csv")
    assert len(table) == len(centres) and fits_screen(train) and window.click_count == 14
    assert table["volume (µm³)"].median() == pytest.approx(4 / 3 * np.pi * 7.5**3, rel=0.25)
    assert train.model.inputs.ndim == 3
