"""Rings, skeletons, relations and gates, by mouse in a real window."""

import numpy as np
import pandas as pd
import pytest
import scenes
import tubes
from qtpy.QtCore import QPoint, Qt
from qtpy.QtTest import QTest
from results import make_ball_mask
from user import LEFT

import napari_o2p as o2p


def drag_threshold(window, histogram, value):
    start, stop = (QPoint(round(x), 20) for x in (2, histogram.get_x(value)))
    assert histogram.visibleRegion().contains(stop)
    QTest.mousePress(histogram, LEFT, pos=start)
    QTest.mouseMove(histogram, stop)
    QTest.mouseRelease(histogram, LEFT, pos=stop)
    return window.wait_until_idle()


def type_text(window, control, text):
    field = getattr(control, "native", control)
    window.click_control(field)
    field.selectAll()
    QTest.keyClicks(field, text)
    QTest.keyClick(field, Qt.Key.Key_Return)
    return window.wait_until_idle()


def select_choice(window, box, text):
    index = box.native.findText(text)
    assert index >= 0, f"{text!r} is not among {box.choices}"
    box.native.setCurrentIndex(index)
    return window.wait_until_idle()


def test_a_dragged_gate_is_shown_exported_and_stored_with_the_model(window, object_model, tmp_path):
    image = o2p.Image(scenes.make_cells(5)[0], spacing=0.5, units="µm")
    window.viewer.add_image(image.data, name="cells", scale=(0.5, 0.5), units="µm")
    o2p.save_model(object_model, tmp_path / "model.o2p")
    train = window.open_widget("Train")
    train.load_model(tmp_path / "model.o2p")
    window.wait_until_idle()
    train.session.model_controller.start_segmentation()
    window.click_tab(train.tabs, "Results")

    assert type_text(window, train.ring_width, "1.5") is None
    expected = o2p.measure(o2p.segment(image, object_model), object_model, ring_width=1.5)
    ratios = expected["object_to_ring_ratio_0"]
    assert train.session.object_table["object_to_ring_ratio_0"] == pytest.approx(ratios)
    select_choice(window, train.column, "object_to_ring_ratio_0")
    assert drag_threshold(window, train.histogram, np.median(ratios)) is None
    assert type_text(window, train.positive_name, "nuclear") is None
    gate = train.session.model.gate
    assert gate.threshold == pytest.approx(np.median(ratios), abs=np.ptp(ratios) / 100)
    is_positive = ratios > gate.threshold
    assert f"nuclear: {is_positive.sum()} ({is_positive.mean():.1%})" in train.summary.text()
    assert not train.session.results.warning_message.startswith("Out of date")
    assert not train.tabs.currentWidget().verticalScrollBar().maximum()

    window.click_control(train.table_button, answers=[tmp_path / "table.csv"])
    window.click_control(train.save_button, answers=[tmp_path / "gated.o2p"])
    table, model = pd.read_csv(tmp_path / "table.csv"), o2p.load_model(tmp_path / "gated.o2p")
    assert list(table["class_name"] == "nuclear") == list(is_positive) and "ring_mean_0" in table
    layer = window.viewer.layers["cells object classes"]
    assert layer.visible and np.array_equal(layer.data, o2p.segment(image, model).labels)

    assert "expected a number" in type_text(window, train.threshold_field, "1,5")
    assert "Remove the gate first" in type_text(window, train.ring_width, "0")
    assert train.session.model.gate == gate
    window.click_control(train.remove_gate_button)
    assert set(train.session.object_table["class"]) == {2, 7}


def test_any_labels_layer_is_measured_related_and_gated(window, tmp_path):
    discs = [(20, 20, 10), (20, 60, 10), (60, 40, 12)]
    nuclei = sum(index * make_ball_mask((80, 80), disc) for index, disc in enumerate(discs, 1))
    spots = np.zeros_like(nuclei)
    spots[[18, 22, 60, 2], [18, 22, 40, 2]] = [1, 2, 3, 4]
    viewer = window.viewer
    viewer.add_image(10 + 100 * nuclei, name="stain", scale=(2, 2), units="nm")
    viewer.add_labels(spots, name="spots", scale=(2, 2), units="nm")
    viewer.add_labels(nuclei, name="nuclei", scale=(2, 2), units="nm")
    widget = window.open_widget("Measure")
    assert window.click_control(widget.measure_button) is None
    select_choice(window, widget.child_labels, "spots")
    select_choice(window, widget.column, "mean_0")
    assert drag_threshold(window, widget.histogram, 160) is None
    assert widget.summary.text() == "negative: 1 (33.3%); positive: 2 (66.7%)"
    assert np.array_equal(viewer.layers["nuclei gate"].data, nuclei.clip(0, 2))
    window.click_control(widget.export_button, answers=[tmp_path / "nuclei.csv"])
    table = pd.read_csv(tmp_path / "nuclei.csv")
    assert list(table["child_count"]) == [2, 0, 1] and list(table["child_area (nm²)"]) == [8, 0, 4]
    window.click_row(widget.table, 1)
    assert viewer.scene.camera.center[1:] == pytest.approx((40, 120))
    assert np.array_equal(viewer.layers["nuclei marker"].data, nuclei == 2)

    window.click_control(widget.remove_gate_button)
    select_choice(window, widget.child_labels, "None")
    select_choice(window, widget.labels, "spots")
    select_choice(window, widget.parent_labels, "nuclei")
    assert list(widget.controller.tables[0]["parent"]) == [1, 1, 3, 0]
    assert "nuclei gate" not in viewer.layers
    viewer.layers.remove("spots")
    assert "Choose a Labels layer" in window.click_control(widget.measure_button)
    viewer.add_labels(np.ones((9, 9), int), name="small")
    select_choice(window, widget.labels, "small")
    assert "has shape (9, 9)" in window.click_control(widget.measure_button)


def test_skeletons_of_a_stack_of_labels_without_an_image(window):
    mask, length = tubes.make_tree("fork", 0, (1, 1), 3)
    window.viewer.add_labels(np.stack([mask, mask]).astype(np.uint8), name="roots")
    widget = window.open_widget("Measure")
    window.toggle_checkbox(widget.skeleton)
    assert window.click_control(widget.measure_button) is None
    table = widget.controller.tables[0]
    assert table["skeleton_length (px)"] == pytest.approx([length] * 2, rel=0.03)
    assert window.click_row(widget.table, 1) is None and window.viewer.dims.point[0] == 1
    window.toggle_checkbox(widget.is_volume)
    assert list(widget.controller.tables[0]["volume (px³)"]) == [2 * mask.sum()]
