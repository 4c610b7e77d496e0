"""Seconds and peak memory of each job through functions, widgets and commands, on generated images.

Each row runs in its own process. The widgets need a display.
"""

import argparse
import resource
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import cases
import numpy as np
import tifffile

import napari_o2p as o2p

ROWS = [  # shape, channels, classes
    ((128, 128), 1, 2),
    ((1024, 1024), 1, 2),
    ((1024, 1024), 3, 2),
    ((1024, 1024), 8, 20),
    ((64, 256, 256), 1, 2),
    ((4096, 4096), 1, 2),
]
STEPS = (
    "areas: train | apply | regions: train | apply | objects: train | apply | propose | describe"
)


class Discs:
    """Discs on a grid, whose class sets their brightness, and the annotations for each job."""

    def __init__(self, shape, channels, class_count):
        y, x = np.ogrid[: shape[-2], : shape[-1]]
        ids = (y // 28 * (shape[-1] // 28 + 1) + x // 28 + 1).astype(np.int32)
        ids *= np.hypot(y % 28 - 14, x % 28 - 14, dtype=np.float32) < 7 + ids % 5
        self.regions = np.broadcast_to(ids, shape).copy()
        classes = ((self.regions % class_count + 2) * (self.regions > 0)).astype(np.uint8)
        rng = np.random.default_rng(0)
        levels = rng.integers(80, 200, (class_count + 2, channels), np.uint8)
        levels[0] = 0
        self.image = levels[classes] + rng.integers(0, 40, (*shape, channels), np.uint8)

        middle = tuple(length // 2 for length in shape[:-2])
        strokes = (*middle, slice(14, 256, 28), slice(0, 512))
        self.scribbles = np.zeros(shape, np.uint8)
        self.scribbles[strokes] = classes[strokes].clip(1)
        self.dots = self.scribbles * (self.scribbles > 1)
        crop = (*middle, slice(0, 384), slice(0, 384))
        self.crop, self.outlines = self.image[crop], classes[crop]
        self.plane = self.image[middle]


def time_functions(discs):
    """Time each function, after the same calls on a small image have loaded the kernels."""

    def time_call(function, *arguments, **options):
        result, elapsed = cases.time_call(function, *arguments, **options)
        seconds.append(elapsed)
        return result

    for scene in (Discs((96, 96), 3, 2), discs):
        seconds = []
        model = time_call(o2p.train_areas, scene.image, scene.scribbles, channel_axis=-1)
        time_call(o2p.segment, scene.image, model)
        model = time_call(
            o2p.train_regions, scene.image, scene.dots, scene.regions, channel_axis=-1
        )
        time_call(o2p.classify, scene.image, scene.regions, model)
        model = time_call(
            o2p.train_objects, scene.crop, scene.outlines, background=0, channel_axis=-1
        )
        result = time_call(o2p.segment, scene.image, model)
        seconds[-1] += cases.time_call(getattr, result, "instances")[1]
        proposals = time_call(o2p.propose, scene.plane, channel_axis=-1)
        time_call(o2p.describe, scene.plane, proposals, channel_axis=-1)
        time_call(o2p.measure, result, model)
    return seconds, cases.get_peak_gigabytes()


def time_commands(discs):
    """Time each command, as a new process that reads and writes files. None runs `propose`."""
    lines = [
        "train areas image.tif --labels scribbles.tif -o areas.o2p",
        "segment areas.o2p image.tif -o areas",
        "train regions image.tif --labels dots.tif --regions regions.tif -o regions.o2p",
        "classify regions.o2p image.tif --regions regions.tif -o regions",
        "train objects crop.tif --labels outlines.tif --background 0 -o objects.o2p",
        "segment objects.o2p image.tif -o objects",
        "describe plane.tif -o descriptors",
    ]
    with tempfile.TemporaryDirectory() as directory:
        for name, array in vars(discs).items():
            has_channels = name in ("image", "crop", "plane")
            data = np.moveaxis(array, -1, 0) if has_channels else array
            metadata = {
                "axes": "C" + "ZYX"[1 - data.ndim :] if has_channels else "ZYX"[-data.ndim :]
            }
            tifffile.imwrite(f"{directory}/{name}.tif", data, photometric=1, metadata=metadata)
        options = {"cwd": directory, "check": True, "stdout": subprocess.DEVNULL}
        seconds = [
            cases.time_call(subprocess.run, [cases.O2P, *line.split()], **options)[1]
            for line in lines
        ]
    return [*seconds[:-1], np.nan, seconds[-1]], cases.get_peak_gigabytes(resource.RUSAGE_CHILDREN)


def time_widgets(discs):
    """Time from the button to the layers. Train also shows its result; Segment adds the table."""
    from window import Window

    for scene in (Discs((96, 96), 3, 2), discs):
        window, seconds = Window(), []
        train, segment = window.open("Train"), window.open("Segment")
        image, crop = (window.add_image(train, data) for data in (scene.image, scene.crop))
        segment.everything.value = True
        for job, training_image, annotations in (
            ("areas", image, scene.scribbles),
            ("regions", image, scene.dots),
            ("objects", crop, scene.outlines),
        ):
            train.job.value, train.image.value = job, training_image
            train.paint.value = window.add_labels(annotations)
            if job == "regions":
                train.regions.value = window.add_labels(scene.regions)
            train.colouring.value, train.unpainted.value = False, 0
            seconds.append(window.time(train.train)[0])
            segment.image.value = image
            seconds.append(window.time(segment.segment)[0])
        proposals, descriptors = window.open("Proposals"), window.open("Descriptors")
        proposals.image.value = descriptors.image.value = window.add_image(proposals, scene.plane)
        proposals.use_model.value, proposals.max_regions.value = False, 150
        seconds += [window.time(action)[0] for action in (proposals.propose, descriptors.describe)]
        window.viewer.close()
    return seconds, cases.get_peak_gigabytes()


def print_timings(interface, shape, channels, class_count):
    seconds, gigabytes = interface(Discs(shape, channels, class_count))
    name = f"{' x '.join(map(str, shape))}, {channels}, {class_count}"
    print(name, *(f"{value:.2f}" for value in seconds), f"{gigabytes:.1f}", sep=" | ", flush=True)


if __name__ == "__main__":
    interfaces = {"functions": time_functions, "widgets": time_widgets, "commands": time_commands}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("interface", choices=interfaces)
    parser.add_argument("rows", type=int, nargs="*", default=range(len(ROWS)))
    options = parser.parse_args()
    print(f"shape, channels, classes | {STEPS} | measure (functions only) | GB", flush=True)
    for row in options.rows:
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            process.submit(print_timings, interfaces[options.interface], *ROWS[row]).result()
