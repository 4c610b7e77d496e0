"""First impressions: start-up with and without compilation, and how the Train widget responds."""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial

import cases
import numpy as np
from scipy import ndimage
from timings import Discs

JOBS = ("areas", "regions", "objects")
PAINTING_SECONDS = 20


def time_command(*command, repeats=1, **environment):
    options = {"env": os.environ | environment, "check": True, "stdout": subprocess.DEVNULL}
    return f"{cases.time_call(subprocess.run, command, repeats=repeats, **options)[1]:.2f} s"


def benchmark_startup():
    print("import:", time_command(sys.executable, "-c", "import napari_o2p"))
    print("o2p --help:", time_command(cases.O2P, "--help"))
    for job in JOBS:
        with tempfile.TemporaryDirectory() as directory:
            demo = (cases.O2P, "demo", "--job", job, "-o", directory)
            cold, warm = (time_command(*demo, repeats=n, NUMBA_CACHE_DIR=directory) for n in (1, 2))
        print(f"o2p demo --job {job}: {cold} at first, then {warm}", flush=True)


def benchmark_new_install():
    """Time the first result after annotating for a while, with an empty kernel cache."""
    for sample in ("land_cover", "nuclei"):
        with tempfile.TemporaryDirectory() as directory:
            code = f"import impressions; impressions.time_first_result({sample!r})"
            environment = os.environ | {"NUMBA_CACHE_DIR": directory}
            subprocess.run(
                [sys.executable, "-c", code], check=True, env=environment, cwd=sys.path[0]
            )


def time_first_result(sample):
    from window import Window

    window = Window()
    window.viewer.open_sample("napari-o2p", sample)
    train = window.open("Train")
    stall = window.idle(PAINTING_SECONDS)
    seconds = window.time(train.train)[0]
    print(f"{sample}: first result after {seconds:.2f} s; longest stall before it {stall:.2f} s")


def benchmark_strokes():
    """Time from the end of a stroke to the result layer's first update, and to its last."""
    from window import Window

    for side in (1024, 4096):
        discs, window = Discs((1024, 1024), 3, 3), Window()
        train = window.open("Train")
        window.add_image(train, np.tile(discs.image, (side // 1024, side // 1024, 1)))
        annotations = train.new_paint()
        annotations.data[:1024, :1024] = ndimage.grey_dilation(discs.scribbles, (3, 1))
        window.idle(5)
        print(f"{side} x {side}: Train {window.time(train.train)[0]:.2f} s")
        train.live.value, update_times = True, []
        window.viewer.layers[-2].events.set_data.connect(partial(record_time, update_times))
        times = []
        for n in range(5):
            window.viewer.cursor.position = position = (602, 14 + 28 * n)
            stall = window.time(partial(draw_stroke, window, annotations, position, update_times))[
                1
            ]
            times.append(
                (update_times[1] - update_times[0], update_times[-1] - update_times[0], stall)
            )
        first, whole, stall = np.median(times, axis=0)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(
            f"  stroke to visible part {first:.3f} s, to all {whole:.2f} s, longest stall "
            f"{stall:.2f} s (medians); peak {peak:.1f} GB"
        )
        window.viewer.close()


def draw_stroke(window, annotations, position, times):
    """Draw a stroke as with the mouse: the labels change before the button is released."""
    with annotations.block_history():
        annotations.paint(position, 2)
        window.idle(0.2)
        times[:] = [time.perf_counter()]


def record_time(times, *_):
    times.append(time.perf_counter())


def benchmark_response():
    from window import Window

    discs = Discs((1024, 1024), 3, 3)
    annotations = ndimage.grey_dilation(discs.scribbles, (3, 1))
    outlines = np.where(discs.regions % 97 == 5, discs.regions + 1, annotations == 1)
    for job, labels in zip(
        JOBS, (annotations, annotations * (annotations > 1), outlines), strict=True
    ):
        window = Window()
        train = window.open("Train")
        window.add_image(train, discs.image)
        train.job.value, train.live.value = job, False
        if job == "regions":
            train.regions.value = window.add_labels(discs.regions)
        layer = train.paint.value = window.add_labels(labels.astype(np.uint16))
        if job == "objects":
            train.unpainted.value = 1
        seconds, stall = window.time(train.train)
        print(f"{job}: first result {seconds:.2f} s, longest stall {stall:.2f} s")
        train.live.value = True
        clicks = [partial(layer.paint, (602, 14 + 28 * n), 2) for n in range(5)]
        seconds, stall = np.median(list(map(window.time, clicks)), axis=0)
        print(f"  stroke to layer and table {seconds:.2f} s, longest stall {stall:.2f} s (medians)")
        window.viewer.close()


if __name__ == "__main__":
    parts = {
        "start": benchmark_startup,
        "response": benchmark_response,
        "strokes": benchmark_strokes,
        "new-install": benchmark_new_install,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts, help="all but start need a display")
    parts[parser.parse_args().part]()
