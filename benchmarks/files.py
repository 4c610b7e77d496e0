"""The time to start the command, and to read common files beside their libraries alone.

python benchmarks/files.py
"""

import subprocess
import sys
import tempfile
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import PIL.Image
import tifffile

import napari_o2p as o2p


def measure_best_time(function, repeat_count):
    return min(timeit.repeat(function, number=1, repeat=repeat_count))


def read_with_pillow(path):
    return np.array(PIL.Image.open(path))


def main(directory):
    for name, code in (
        ("o2p --help", "from napari_o2p.cli import main; main(['--help'])"),
        ("read_image in a new process", "import napari_o2p as o; o.read_image('plain.tif')"),
    ):
        tifffile.imwrite(directory / "plain.tif", np.zeros((8, 8), np.uint8))
        command = [sys.executable, "-c", code]
        run_command = partial(subprocess.run, command, cwd=directory, stdout=subprocess.DEVNULL)
        seconds = measure_best_time(run_command, 3)
        print(f"{name}: {seconds:.2f} s")

    stack = np.random.default_rng(0).poisson(30, (20, 1024, 1024)).astype(np.uint16)
    tifffile.imwrite(directory / "plain.tif", stack[0])
    tifffile.imwrite(directory / "stack.tif", stack, imagej=True, metadata={"axes": "ZYX"})
    tifffile.imwrite(directory / "zipped.ome.tif", stack[:2], compression="zlib")
    PIL.Image.fromarray(stack[0].astype(np.uint8)).save(directory / "grey.png")
    for path in sorted(directory.iterdir()):
        read_reference = tifffile.imread if path.suffix == ".tif" else read_with_pillow
        seconds = measure_best_time(partial(o2p.read_image, path), 20)
        ratio = seconds / measure_best_time(partial(read_reference, path), 20)
        print(f"{path.name}: {1000 * seconds:.2f} ms, {ratio:.2f}x its library's time")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
