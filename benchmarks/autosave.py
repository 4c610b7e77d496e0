"""CPU time from a brush stroke to the end of its autosave, by the number of annotated images.

    python benchmarks/autosave.py

Each image is 2048 x 2048, with strokes in every block. The project with one image is the reference.
"""

import tempfile
import time
from pathlib import Path

import numpy as np
import tifffile
from napari.components import ViewerModel

import napari_o2p as o2p
from napari_o2p.widgets.logic import saving
from napari_o2p.widgets.logic.session import Session

SHAPE = (2048, 2048)
IMAGE_COUNTS = (1, 200)
STROKE_COUNT = 6


def write_project(directory, image_count):
    tifffile.imwrite(directory / "0.tif", np.random.default_rng(0).integers(0, 255, SHAPE, "u1"))
    for index in range(1, image_count):
        (directory / f"{index}.tif").hardlink_to(directory / "0.tif")
    annotations = np.zeros(SHAPE, np.uint16)
    annotations[500:505], annotations[1500:1505] = 1, 2
    project = o2p.Project()
    for image in project.add([directory]):
        image.paint["areas"] = annotations
    project.save(directory / "project.o2proj")
    return directory / "project.o2proj"


def wait_until_idle(session):
    while session.busy:
        session.poll_runners()
        time.sleep(0.005)


def measure_strokes(image_count):
    with tempfile.TemporaryDirectory() as name:
        saving.get_recovery_directory = lambda: Path(name, "recovery")
        session = Session(ViewerModel())
        session.model_controller.set_live(False)
        session.storage.open_project(write_project(Path(name), image_count))
        wait_until_idle(session)
        seconds = []
        for index in range(STROKE_COUNT):
            start = time.process_time()
            session.annotation_layer.paint((100 + 20 * index, 100), 1)
            wait_until_idle(session)
            seconds.append(time.process_time() - start)
        assert len(o2p.Project.load(*Path(name).glob("recovery/*.o2proj")).images) == image_count
        return seconds


if __name__ == "__main__":
    for count in IMAGE_COUNTS:
        first, *later = measure_strokes(count)
        print(f"{count} image(s): first stroke {first:.2f} s, then {np.median(later):.2f} s")
