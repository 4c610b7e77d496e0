"""Remake the pictures in docs/images from real windows. On a server, run it under xvfb-run."""

import os
import sys
import tempfile
from pathlib import Path

import napari
import numpy as np
import PIL.Image
import tifffile
from PIL import ImageDraw
from scipy import ndimage
from skimage.measure import regionprops

from napari_o2p import samples
from napari_o2p.widgets.demo import start_demo

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from user import WindowDriver  # noqa: E402

OUTPUT_DIRECTORY = Path(__file__).parent / "images"
MARGIN = 24  # screen pixels of the menu bar and of the status bar


def capture_window(window):
    window.wait_until_idle()
    window.process_events(0.3)
    return PIL.Image.fromarray(window.viewer.window.screenshot(flash=False)).convert("RGB")


def save_screenshot(window, name):
    window.viewer.reset_view()
    capture_window(window).save(OUTPUT_DIRECTORY / f"{name}.webp", quality=85)


def open_demo(job, theme="dark"):
    window = WindowDriver(napari.Viewer())
    window.viewer.theme = theme
    window.widgets.append(start_demo(window.viewer, job))
    window.wait_until_idle()
    return window, window.widgets[0]


def list_objects(train):
    return regionprops(np.asarray(train.session.prediction.result.instances))


def save_animation():
    """Go from an image without annotations to the table. A circle shows each click."""
    window, sample, frames = WindowDriver(napari.Viewer()), samples.load("objects"), []
    viewer, canvas = window.viewer, window.canvas
    viewer.add_image(sample.image.data, name="nuclei")
    train = window.open_widget("Train")

    def add_frame(milliseconds, *points):
        screenshot, camera = capture_window(window), viewer.scene.camera
        centre = canvas.mapTo(canvas.window(), canvas.rect().center())
        for y, x in (np.reshape(points, (-1, 2)) - camera.center[1:]) * camera.zoom:
            ImageDraw.Draw(screenshot).circle((centre.x() + x, centre.y() + y), 9, None, "white", 3)
        left = canvas.mapTo(canvas.window(), canvas.rect().topLeft()).x()
        box = (left, MARGIN, screenshot.width, screenshot.height - MARGIN)
        frames.append((screenshot.crop(box), milliseconds))

    viewer.reset_view()
    add_frame(1000)
    train.job.value = "objects"
    add_frame(1800)
    window.click_control(train.tools["Add"])
    for point in ndimage.center_of_mass(sample.paint > 0, sample.paint, range(2, 5)):
        window.drag_mouse(point)
        add_frame(600, point)
    window.toggle_checkbox(train.locked)
    window.click_control(train.tools["Delete"])
    point = min(list_objects(train), key=lambda region: region.area).centroid
    add_frame(1200, point)
    window.drag_mouse(point)
    add_frame(1000)
    window.click_tab(train.tabs, "Results")
    add_frame(2500)
    pictures, durations = zip(*frames, strict=True)
    options = {"append_images": pictures[1:], "duration": list(durations), "quality": 70}
    pictures[0].save(OUTPUT_DIRECTORY / "loop.webp", save_all=True, loop=0, **options)
    viewer.close()


def save_review(directory):
    """Review four crops of the sample, which lie in two directories."""
    halves = np.array_split(samples.load("objects").image.data, 2)
    for name, half in zip(("top", "bottom"), halves, strict=True):
        (directory / name).mkdir()
        for side, crop in zip(("left", "right"), np.array_split(half, 2, axis=1), strict=True):
            tifffile.imwrite(directory / name / f"{side}.tif", crop)
    window = WindowDriver(napari.Viewer())
    train = window.open_widget("Train")
    train.job.value = "objects"
    window.click_control(train.add_folder_button, answers=[directory])
    window.click_control(train.tools["Delete"])
    window.click_control(train.review_button)
    window.drag_mouse(min(list_objects(train), key=lambda region: region.area).centroid)
    while train.session.review.counter.busy:
        window.process_events()
    save_screenshot(window, "review")
    window.viewer.close()


def save_screenshots():
    window, train = open_demo("areas")
    save_screenshot(window, "areas")
    window.viewer.close()

    window, train = open_demo("objects")
    window.click_control(train.tools["Add"])
    save_screenshot(window, "objects")
    window.click_tab(train.tabs, "Results")
    window.click_control(train.histogram)
    save_screenshot(window, "results")
    train.session.highlighter.reset_state()
    window.viewer.layers["nuclei objects"].visible = False
    proposals = window.open_widget("Proposals")
    window.press_button(proposals.propose_button)
    proposals.pick((28, 135))
    save_screenshot(window, "proposals")
    window.viewer.close()

    window, train = open_demo("regions", "light")
    save_screenshot(window, "regions")
    window.viewer.layers["Dubai classes"].visible = False
    descriptors = window.open_widget("Descriptors")
    descriptors.regions.value, descriptors.how_many.value = window.viewer.layers["patches"], 80
    window.press_button(descriptors.describe_button)
    descriptors.select_at_position((200, 30))
    descriptors.show_similar()
    save_screenshot(window, "descriptors")
    window.viewer.close()


def main():
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:

        def use_data_directory(name):
            """Start afresh, so that no unsaved work is offered for recovery."""
            path = Path(directory, name)
            (path / "images").mkdir(parents=True)
            os.environ["XDG_DATA_HOME"] = str(path)
            return path

        use_data_directory("screenshots")
        save_screenshots()
        save_review(use_data_directory("review") / "images")
        use_data_directory("animation")
        save_animation()


if __name__ == "__main__":
    main()
