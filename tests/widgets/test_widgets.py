import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import dask.array as da
import numpy as np
import PIL.Image
import pytest
import scenes
import tifffile
from napari.utils.notifications import notification_manager

import napari_o2p as o2p
from napari_o2p.kernels import parallel

IMAGE, TRUTH, ANNOTATIONS = scenes.make_textures()


def run_script(script):
    namespace = {}
    exec(script, namespace)
    return namespace["result"]


def open_annotated_image(window, image=IMAGE, annotations=ANNOTATIONS, **transforms):
    window.viewer.add_image(image, name="steel", **transforms)
    train = window.open_widget("Train")
    train.new_paint().data = annotations.copy()
    window.wait_until_idle()
    return train


def test_nuclei_through_all_four_widgets(window, tmp_path):
    viewer = window.viewer
    viewer.open_sample("napari-o2p", "nuclei")
    annotations = viewer.layers["nuclei paint"]
    proposals = window.open_widget("Proposals")
    proposals.object_size.value = 22
    assert window.press_button(proposals.propose_button) is None
    train = window.open_widget("Train")
    assert (train.job.value, train.paint.value.name) == ("objects", annotations.name)

    window.open_widget("Proposals")
    window.drag_mouse((28, 135))
    assert (
        viewer.layers["nuclei proposal"].data[28, 135] and "at that point" in proposals.note.text()
    )
    window.press_button(proposals.accept_button)
    assert annotations.data[28, 135] == 16 and 250 < np.sum(annotations.data == 16) < 900

    descriptors = window.open_widget("Descriptors")
    assert window.press_button(descriptors.describe_button) is None
    window.drag_mouse((28, 135))
    window.press_button(descriptors.similar_button)
    assert len(descriptors.map.marked) == 9 and viewer.layers["nuclei selection"].data[28, 135] == 1
    descriptors.export(tmp_path / "d.npz")
    window.wait_until_idle()
    assert np.load(tmp_path / "d.npz")["ids"].shape == (300,)

    assert window.press_button(train.train_button) is None
    segment = window.open_widget("Segment")
    assert window.press_button(segment.segment_button) is None
    objects = viewer.layers["nuclei objects"]
    count = objects.data.max()
    assert 36 < count < 60 and objects.features["index"].tolist() == list(range(1, count + 1))
    segment.threshold.value = 0.75
    window.wait_until_idle()
    assert 0 < objects.data.max() < count
    assert np.array_equal(run_script(segment.copy_script()).instances, objects.data)

    segment.export_table(tmp_path / "t.csv")
    segment.save_model(tmp_path / "m.o2p")
    window.wait_until_idle()
    assert len((tmp_path / "t.csv").read_text("utf-8").splitlines()) == objects.data.max() + 1
    model = o2p.load_model(tmp_path / "m.o2p")
    repeated = o2p.segment(viewer.layers["nuclei"].data, model, corrections=annotations.data)
    assert np.array_equal(repeated.instances, objects.data)
    assert all(widget.minimumSizeHint().width() < 400 for widget in window.widgets)


def test_a_second_widget_takes_no_room_and_its_clicks_do_not_paint(window):
    image, instances, _ = scenes.make_cells()
    window.viewer.add_image(image, name="cells")
    train = window.open_widget("Train")
    height, annotations = train.height(), train.new_paint()
    proposals = window.open_widget("Proposals")
    proposals.object_size.value = 16
    window.click_control(proposals.propose_button)
    window.drag_mouse(np.argwhere(instances == 3).mean(axis=0))
    assert "at that point" in proposals.note.text() and not annotations.data.any()
    assert window.open_widget("Train").height() > 0.9 * height


def test_settings_for_objects_and_for_all_jobs_may_be_given_in_any_order(window):
    train = open_annotated_image(window)
    train.unpainted.value, train.colouring.value, train.void.value = 0, False, 255
    assert window.press_button(train.train_button) is None and train.model.classes == (2, 300)
    train.job.value = "objects"
    assert (train.unpainted.value, train.colouring.value, train.void.value) == (0, False, 255)


def test_live_areas_follow_real_strokes_and_undo(window):
    viewer = window.viewer
    viewer.add_image(IMAGE, name="steel")
    train = window.open_widget("Train")
    window.press_button(train.new_paint_button)
    annotations, train.live.value = viewer.layers["steel paint"], True
    window.drag_mouse((20, 15), (50, 25), (80, 20))
    assert "second class" in train.status.text()
    train.paint_with(2)
    window.drag_mouse((20, 115), (50, 105), (80, 120))
    assert train.runner.error is None, np.unique(annotations.data, return_counts=True)
    result = viewer.layers["steel classes"]
    before = result.data.copy()
    assert np.mean(before == 1 + (TRUTH == 300)) > 0.93
    assert viewer.layers.selection.active is annotations and viewer.layers[-1] is annotations

    window.press_button(train.add_class_button)
    window.drag_mouse((10, 60), (10, 75))
    assert result.data[10, 68] == 3
    annotations.undo()
    window.wait_until_idle()
    assert np.array_equal(result.data, before)

    train.uncertainty.value = True
    window.press_button(train.next_spot_button)
    uncertainty, (y, x) = (
        viewer.layers["steel uncertainty"].data,
        np.int_(viewer.scene.camera.center[1:]),
    )
    assert uncertainty[y, x] > 0.2
    ring = viewer.layers["steel marker"]
    assert ring.visible and ring.data.any() and ring.get_value((y, x), world=True) == 0
    window.press_button(train.check_button)
    assert "second stroke" in train.quality_note.text()


def test_regions_follow_annotations_and_recomputed_regions(window):
    image, instances, classes = scenes.make_cells()
    window.viewer.add_image(image, name="cells")
    regions = window.viewer.add_labels(instances, name="masks")
    train = window.open_widget("Train")
    train.job.value, train.regions.value = "regions", regions
    train.new_paint().data = scenes.make_point_annotations(instances, classes)
    train.live.value = True
    window.wait_until_idle()
    result = window.viewer.layers["cells classes"]
    assert np.array_equal(result.data, classes)
    regions.data = np.where(instances % 5, 1000 - instances, 0) * (instances > 0)
    window.wait_until_idle()
    assert np.array_equal(result.data, classes * (regions.data > 0))
    segment = window.open_widget("Segment")
    segment.probabilities.value = True
    assert window.press_button(segment.segment_button) is None
    assert np.array_equal(run_script(segment.copy_script()).labels, result.data)
    assert window.viewer.layers["cells measured regions"].features["index"].max() == 999


def test_outputs_lie_on_a_transformed_image_and_corrections_survive(window):
    transforms = {
        "scale": (0.5, 2),
        "translate": (7, -30),
        "rotate": 25,
        "affine": [[1, 0.2, 3], [0, 1, 4], [0, 0, 1]],
        "units": "um",
    }
    train = open_annotated_image(window, **transforms)
    image = window.viewer.layers["steel"]
    assert window.press_button(train.train_button) is None
    # The affine shears a pixel, whose area of 0.5 x 2 does not change.
    width = np.linalg.norm(np.subtract(image.data_to_world((0, 1)), image.data_to_world((0, 0))))
    assert train.session.model.inputs.spacing == pytest.approx((0.5 * 2 / width, width))
    first = window.viewer.layers["steel classes"]
    for layer in (image, train.paint.value):
        layer.translate = (100, 100)
    assert window.press_button(train.train_button) is None
    np.testing.assert_allclose(first.data_to_world((9, 40)), image.data_to_world((9, 40)))
    assert first.units == image.units

    first.paint((5, 5), 9)
    window.press_button(train.train_button)
    assert first.data[5, 5] == 9 and first.name == "steel classes (edited)"
    assert window.viewer.layers["steel classes"].data[5, 5] == 2

    train.paint.value.translate = (0, 0)
    assert "does not lie on steel" in window.press_button(train.train_button)
    train.paint.value = window.viewer.add_labels(np.ones((5, 5), int))
    assert "(5, 5)" in window.press_button(train.train_button)


def test_a_time_series_with_a_channel_axis_and_a_channel_excluded(window):
    stack = np.array(
        [[IMAGE, 255 * (TRUTH == 2)], [IMAGE[::-1], 0 * IMAGE], [IMAGE, 0 * IMAGE]], np.uint8
    )
    window.viewer.add_image(stack, name="film")
    train = window.open_widget("Train")
    train.channel_axis.value = 1
    train.left_out.value = [1]
    annotations = train.new_paint()
    annotations.data[0, 0] = ANNOTATIONS
    window.viewer.dims.current_step = (1, 1, 0, 0)
    assert window.press_button(train.train_button) is None
    result = window.viewer.layers["film classes"]
    assert result.data.shape == (1, 1, 96, 136) and result.get_value((1, 1, 50, 5), world=True) == 2
    assert train.session.model.inputs.channels == (0,)
    segment = window.open_widget("Segment")
    assert np.array_equal(run_script(segment.copy_script()).labels, result.data[:, 0])
    segment.everything.value = True
    window.press_button(segment.segment_button)
    assert np.mean(result.data[2, 0] == TRUTH) > 0.95 and result.features["plane"].max() == 2


def test_layers_as_channels_and_several_images(window):
    viewer, train = window.viewer, window.open_widget("Train")
    for n, value in enumerate((2, 300)):
        first, second = (
            viewer.add_image(array, name=f"{name} {n}'")
            for name, array in (("flat", IMAGE // 9), ("grain", IMAGE))
        )
        train.image.value = first
        train.more_channels.value = [second]
        train.new_paint().data = ANNOTATIONS * (value == ANNOTATIONS)
    assert window.press_button(train.train_button) is None
    assert "2 images" in train.hint.text() and train.session.model.channel_count == 2
    assert np.array_equal(
        run_script(window.open_widget("Segment").copy_script()).labels,
        viewer.layers["flat 1' classes"].data,
    )


def test_a_multiscale_image_is_previewed_at_full_resolution(window):
    image = da.from_array(np.tile(IMAGE, (50, 40)), 512)
    window.viewer.add_image(
        [image, image[::4, ::4], image[::16, ::16]], name="slide", contrast_limits=(0, 255)
    )
    train = window.open_widget("Train")
    train.new_paint().data[:96, :136] = ANNOTATIONS
    camera = window.viewer.scene.camera
    camera.center, camera.zoom = (0, 2400, 2720), 2
    window.process_events(0.3)
    assert window.press_button(train.train_button) is None
    result = window.viewer.layers["slide classes"]
    assert max(result.data.shape) <= 1024
    assert [result.get_value((2440, 2720 + x), world=True) for x in (30, 105)] == [2, 300]


def test_a_palette_mask_with_void(window, tmp_path):
    png_image = PIL.Image.fromarray(
        np.select([ANNOTATIONS == 2, ANNOTATIONS == 300], [1, 2], 255).astype(np.uint8)
    )
    png_image.putpalette(list(range(256)) * 3)
    png_image.save(tmp_path / "mask.png")
    window.viewer.add_image(IMAGE, name="steel")
    train = window.open_widget("Train")
    train.open_mask(tmp_path / "mask.png")
    window.wait_until_idle()
    train.void.value = 255
    assert window.press_button(train.train_button) is None
    assert train.session.model.classes == (1, 2)


def test_mistakes_are_explained(window):
    train = window.open_widget("Train")
    assert "no annotations" in window.press_button(train.train_button)
    assert "Open an image" in window.press_button(train.new_paint_button)
    train = open_annotated_image(window)
    train.name_class(5, "<b>pore</b>")
    assert "no annotations for '<b>pore</b>'" in window.press_button(train.train_button)
    train.job.value = "objects"
    train.paint.value = window.viewer.layers["steel paint"]
    assert "unannotated" in window.press_button(train.train_button)


def test_cancelling_and_internal_errors(window, monkeypatch):
    train, stopped = open_annotated_image(window), threading.Event()

    def run_forever():
        try:
            while True:
                time.sleep(0.01)
                parallel.check_cancelled()
        finally:
            stopped.set()

    train.start_task("Waiting", run_forever, pytest.fail)
    assert train.cancel_button.native.isVisible()
    train.cancel_button.native.click()
    assert not train.busy and stopped.wait(5)

    def raise_error(*_, **__):
        raise RuntimeError("a fault")

    monkeypatch.setattr(o2p.AreaTrainer, "train", raise_error)
    messages = []
    monkeypatch.setattr(
        notification_manager, "dispatch", lambda note: messages.append(note.message)
    )
    assert window.press_button(train.train_button) == "a fault"
    assert messages == ["a fault"]


def test_layers_and_widgets_may_vanish_during_a_run(window):
    train, viewer = open_annotated_image(window), window.viewer
    train.train()
    viewer.layers["steel"].name = "iron"
    window.wait_until_idle()
    assert "iron classes" in viewer.layers
    train.train()
    viewer.layers.remove("iron")
    window.wait_until_idle()
    assert "was removed" in train.runner.error

    viewer.add_image(IMAGE)
    segment = window.open_widget("Segment")
    segment.segment()
    viewer.window.remove_dock_widget(window.widgets.pop())
    segment.deleteLater()
    window.wait_until_idle()
    assert train.status.text() in ("Done.", "The widget was closed before its result came.")


def test_a_loaded_model_runs_on_a_directory(window, area_model, tmp_path):
    o2p.save_model(area_model, tmp_path / "m.o2p")
    tifffile.imwrite(tmp_path / "a.tif", IMAGE)
    segment = window.open_widget("Segment")
    segment.load_model(tmp_path / "m.o2p")
    window.wait_until_idle()
    segment.run_folder(tmp_path, tmp_path / "out")
    window.wait_until_idle()
    assert np.array_equal(
        tifffile.imread(tmp_path / "out/a_labels.ome.tif"), o2p.segment(IMAGE, area_model).labels
    )


def test_the_workqueue_layer_and_closing_during_a_run():
    """Under this layer, two parallel Numba kernels at once abort the process."""
    code = """
import napari, numpy as np
from qtpy.QtWidgets import QApplication
from napari_o2p.widgets.demo import start_demo
viewer = napari.Viewer()
wide = viewer.add_labels(np.random.default_rng(0).integers(0, 10**6, (512, 512), np.int32))
train = start_demo(viewer, "areas")
while train.busy:
    wide.refresh()
    QApplication.processEvents()
assert len(np.unique(viewer.layers["Dubai classes"].data)) == 4
train.train()
viewer.close()
QApplication.processEvents()
"""
    subprocess.run(
        [sys.executable, "-c", code],
        check=True,
        timeout=300,
        env=os.environ | {"NUMBA_THREADING_LAYER": "workqueue"},
    )


def test_the_example_in_the_docs(window):
    page = (Path(__file__).parents[2] / "docs" / "widgets.md").read_text("utf-8")
    exec(page.split("```python")[1].split("```")[0], {"viewer": window.viewer})
    assert len(np.unique(window.viewer.layers["Dubai classes"].data)) == 4


def test_a_hidden_table_reads_few_of_its_rows(window):
    read_rows = set()

    class Column(list):
        def __getitem__(self, row):
            read_rows.add(row)
            return super().__getitem__(row)

    table = window.open_widget("Train").table
    table.show_table({"area": Column(range(20_000))}, None)
    assert 0 < len(read_rows) < 100
