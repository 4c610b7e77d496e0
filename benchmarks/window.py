"""Count the sand grains of eight images by mouse, from an empty window to a reviewed table.

The gestures are chosen from the ground truth, and sent to a real window; on a server, run this
under xvfb-run. Other benchmarks import `Window`, which times the widgets from outside.
"""

import argparse
import os
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import napari
import numpy as np
import pandas as pd
from qtpy.QtWidgets import QApplication
from scipy import ndimage
from skimage.measure import approximate_polygon, find_contours
from skimage.metrics import contingency_table

import napari_o2p as o2p

IMAGE_COUNT = 8
MATCH_IOU = 0.5
MIN_ERROR_AREA = 50  # pixels; smaller errors are not corrected, but do count in the F1
OUTLINE_TOLERANCE = 1.5  # pixels
MAX_REVIEW_GESTURES = 300  # per image

# So that no benchmark's annotations are later offered for recovery.
_data = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
os.environ["XDG_DATA_HOME"] = _data.name


class Window:
    def __init__(self):
        self.viewer, self.widgets = napari.Viewer(), []

    def open(self, name):
        _, widget = self.viewer.window.add_plugin_dock_widget("napari-o2p", name, tabify=True)
        self.widgets.append(widget)
        return widget

    def add_image(self, widget, data):
        """Add a channels-last array, and tell the widgets its axes."""
        count = data.shape[-1]
        shown = data if count == 3 else data.transpose(-1, *range(data.ndim - 1)).squeeze()
        layer = widget.image.value = self.viewer.add_image(shown, rgb=count == 3)
        if count not in (1, 3):
            widget.channel_axis.value = 0
        widget.volume.value = data.ndim == 4
        return layer

    def add_labels(self, data):
        return self.viewer.add_labels(data.copy())

    def wait(self):
        """Return the seconds until all is idle, and the longest gap between event loop passes."""
        start = last = time.perf_counter()
        stall = 0
        while any(widget.busy for widget in self.widgets):
            QApplication.processEvents()
            time.sleep(0.002)
            stall, last = max(stall, time.perf_counter() - last), time.perf_counter()
        if error := self.widgets[0].runner.error:
            raise RuntimeError(error)
        return last - start, stall

    def idle(self, seconds):
        """Let time pass, and return the longest that the window went without events."""
        start = last = time.perf_counter()
        stall = 0
        while last < start + seconds:
            QApplication.processEvents()
            time.sleep(0.01)
            stall, last = max(stall, time.perf_counter() - last), time.perf_counter()
        return stall

    def time(self, action):
        """`wait` for an action, once the window has drawn what came before."""
        self.wait()
        self.idle(0.8)
        action()
        return self.wait()


def match_objects(ground_truth, instances):
    """Return the overlap counts, and the true and the detected labels that have no match."""
    overlaps = contingency_table(ground_truth, instances).toarray()
    unions = overlaps.sum(axis=0) + overlaps.sum(axis=1)[:, None] - overlaps
    true_labels, detected_labels = np.nonzero((overlaps > MATCH_IOU * unions)[1:, 1:])
    missed = np.setdiff1d(ground_truth, [0, *(true_labels + 1)])
    return overlaps, missed, np.setdiff1d(instances, [0, *(detected_labels + 1)])


def compute_f1(ground_truths, results):
    error_count = object_count = 0
    for ground_truth, instances in zip(ground_truths, results, strict=True):
        error_count += sum(map(len, match_objects(ground_truth, instances)[1:]))
        object_count += sum(len(np.unique(x[x > 0])) for x in (ground_truth, instances))
    return 1 - error_count / object_count


def find_deepest_point(mask):
    depth = ndimage.distance_transform_edt(np.pad(mask, 1))[1:-1, 1:-1]
    return np.unravel_index(depth.argmax(), depth.shape)


def trace_outline(mask):
    """Return a polygon round `mask`, about as exact as a hand would draw it."""
    contour = max(find_contours(np.pad(mask, 1).astype(float), 0.5), key=len) - 1
    return approximate_polygon(contour, OUTLINE_TOLERANCE)


def choose_gesture(ground_truth, instances, attempts):
    """Return the tool and points for the largest remaining error, or None if there is none.

    A missed object gets a click, and then an outline if that fails. `attempts` counts those.
    """
    overlaps, missed, unmatched = match_objects(ground_truth, instances)
    true_areas, detected_areas = overlaps.sum(axis=1), overlaps.sum(axis=0)
    missed = [x for x in missed if attempts[x] < 2 and true_areas[x] >= MIN_ERROR_AREA]
    if missed:
        label = max(missed, key=true_areas.__getitem__)
        mask = ground_truth == label
        attempts[label] += 1
        parts = [x for x in unmatched if overlaps[label, x] > 0.7 * detected_areas[x]]
        if attempts[label] == 2:
            return "Add", trace_outline(mask)
        if len(parts) == 2:
            return "Merge", [find_deepest_point(instances == part) for part in parts]
        return "Add", [find_deepest_point(mask)]
    for label in sorted(unmatched, key=detected_areas.__getitem__, reverse=True):
        point = find_deepest_point(instances == label)
        if detected_areas[label] >= MIN_ERROR_AREA and not attempts[point]:
            attempts[point] += 1
            return "Delete", [point]
    return None


def correct_image(driver, train, ground_truth, max_gestures):
    """Correct the current image with the mouse. Return the number of gestures."""
    attempts = Counter()
    for count in range(max_gestures):
        gesture = choose_gesture(ground_truth, train.session.prediction.result.instances, attempts)
        if gesture is None:
            return count
        tool, points = gesture
        if train.session.tools.current_tool != tool:
            driver.click_control(train.tools[tool])
        driver.drag_mouse(*points)
    return max_gestures


def count_grains(image_paths, ground_truths, teaching_gestures, directory):
    """Go from an empty window to a reviewed table, and print the gestures and the F1."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from user import WindowDriver

    (directory / "images").mkdir()
    for index, path in enumerate(image_paths):
        shutil.copy(path, directory / "images" / f"{index}{path.suffix}")
    driver = WindowDriver(napari.Viewer())
    train = driver.open_widget("Train")
    session = train.session

    def report_step(title, results):
        f1 = compute_f1(ground_truths, results)
        print(f"{title}: {driver.click_count} gestures in all, F1 {f1:.3f}", flush=True)

    def segment_all_images():
        """Apply the model alone, outside the window, which costs no gesture."""
        images = [entry.read() for entry in session.project.images]
        return [o2p.segment(image, session.model).instances for image in images]

    driver.click_control(train.add_folder_button, answers=[directory / "images"])
    driver.select_item(train.job, 1)
    report_step("No annotations", segment_all_images())
    for ground_truth in ground_truths:
        correct_image(driver, train, ground_truth, teaching_gestures)
        driver.click_control(train.next_button)
    report_step("Trained", segment_all_images())
    driver.toggle_checkbox(train.locked)
    for index, ground_truth in enumerate(ground_truths):
        count = correct_image(driver, train, ground_truth, MAX_REVIEW_GESTURES)
        print(f"  image {index}: {count} review gestures", flush=True)
        driver.click_control(train.review_button)
    driver.click_tab(train.tabs, "Results")
    driver.click_control(train.folder_button)
    dialog = train.batch_dialog
    driver.wait_until_visible(dialog)
    for name, answer in {"input_directory": "images", "output_directory": "results"}.items():
        driver.click_control(dialog.browse_buttons[name], answers=[directory / answer])
    if error := driver.click_control(dialog.run_button):
        raise RuntimeError(error)
    paths = sorted((directory / "results").glob("*_instances.ome.tif"))
    report_step("Reviewed", [o2p.read_labels(path) for path in paths])
    summary = pd.read_csv(directory / "results" / "summary.csv")
    summary["true count"] = [len(np.unique(labels[labels > 0])) for labels in ground_truths]
    print(summary[["image", "reviewed", "count", "true count"]].to_string(index=False))
    driver.viewer.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of benchmark data")
    parser.add_argument("--teach", type=int, default=5, help="gestures per image before locking")
    options = parser.parse_args()
    case_directory = options.data / "objects" / "sand"
    image_paths, label_paths = (
        sorted(case_directory.glob(f"*/{name}/*"))[:IMAGE_COUNT] for name in ("images", "instances")
    )
    ground_truths = [np.asarray(o2p.read_labels(path)) for path in label_paths]
    with tempfile.TemporaryDirectory() as directory:
        count_grains(image_paths, ground_truths, options.teach, Path(directory))


if __name__ == "__main__":
    main()
