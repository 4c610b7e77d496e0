"""Scale: a 20,000 x 20,000 OME-Zarr, large volumes, 200 files, and 3,000 training images."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import cases
import dask.array as da
import numpy as np
import tifffile

import napari_o2p as o2p
from napari_o2p.io.image_file import ImageFile
from napari_o2p.io.ome_zarr import write_zarrs

SIDE = 20_000


def measure_process(*command):
    """Run `command`, and return its time in seconds and its peak memory in gigabytes."""

    def run_process():
        _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
        assert status == 0
        return usage.ru_maxrss / 2**20

    return cases.time_call(run_process)[::-1]


def save_areas_model(root, directory):
    split = cases.load_split(root, "areas/vnc", "train")
    model = o2p.train_areas(split.images, split.scribbles)
    o2p.save_model(model, directory / "m.o2p")
    return split.images, model


def benchmark_zarr(root, directory):
    images, model = save_areas_model(root, directory)
    square = np.block([images[:2], images[2:]])
    huge = da.tile(da.from_array(square), (20, 20))[:SIDE, :SIDE]
    write_zarrs({directory / "huge.ome.zarr": (huge, "YX")}, ImageFile("", huge, "YX"))
    seconds, peak = measure_process(
        cases.O2P,
        "segment",
        directory / "m.o2p",
        directory / "huge.ome.zarr",
        "-o",
        directory / "out",
    )
    small_seconds = cases.time_call(o2p.segment, square, model, repeats=5)[1]
    ratio = seconds / SIDE**2 / (small_seconds / square.size)
    print(
        f"{SIDE} x {SIDE}: {seconds:.0f} s, {peak:.2f} GB, {ratio:.2f}x the time a pixel of 1024 "
        "x 1024"
    )


def benchmark_volumes(root, directory):
    """Segment objects in mirrored copies of a real volume, each size in a new process."""
    train, spacing = cases.load_volumes(root, "gland3d", "train")
    options = {"instances": train.instances, "background": 0, "spacing": spacing}
    model = o2p.train_objects(train.images, **options)
    o2p.save_model(model, directory / "m.o2p")
    volume = cases.load_volumes(root, "gland3d", "test")[0].images[0][:64]
    block = np.pad(volume, ((0, 64), (0, 128), (0, 128)), "symmetric")
    np.save(directory / "small.npy", block[:64])
    small_seconds = cases.time_call(lambda: o2p.segment(block[:64], model).instances, repeats=3)[1]
    code = (
        "import sys, numpy, napari_o2p as o2p\n"
        "o2p.segment(numpy.load(sys.argv[1]), o2p.load_model(sys.argv[2])).instances"
    )
    peak = measure_process(
        sys.executable, "-c", code, directory / "small.npy", directory / "m.o2p"
    )[1]
    print(f"64 x 256 x 256: {small_seconds:.2f} s, {peak:.2f} GB")
    huge = da.tile(da.from_array(block), (2, 4, 4))
    write_zarrs({directory / "v.ome.zarr": (huge, "ZYX")}, ImageFile("", huge, "ZYX"))
    seconds, peak = measure_process(
        cases.O2P, "segment", directory / "m.o2p", directory / "v.ome.zarr", "-o", directory / "v"
    )
    ratio = seconds / 64 / small_seconds
    print(f"256 x 1024 x 1024: {seconds:.0f} s, {peak:.2f} GB, {ratio:.2f}x the time a voxel")


def benchmark_files(root, directory):
    images, model = save_areas_model(root, directory)
    arrays = [np.ascontiguousarray(images[n % 4][n : n + 256, n : n + 256]) for n in range(200)]
    (directory / "in").mkdir()
    for n, array in enumerate(arrays):
        tifffile.imwrite(directory / "in" / f"{n}.tif", array)
    np.save(directory / "arrays.npy", arrays)
    command_seconds = measure_process(
        cases.O2P, "segment", directory / "m.o2p", directory / "in", "-o", directory / "small"
    )[0]
    script_seconds = measure_process(
        sys.executable,
        "-c",
        f"import numpy, napari_o2p as o2p; model = o2p.load_model({str(directory / 'm.o2p')!r})\n"
        f"for image in numpy.load({str(directory / 'arrays.npy')!r}): o2p.segment(image, model)",
    )[0]
    warm_seconds = 200 * cases.time_each_call(lambda array: o2p.segment(array, model), arrays)[1]
    print(
        f"200 files: {command_seconds:.1f} s, "
        f"{command_seconds / script_seconds:.2f}x a script's loop, "
        f"{command_seconds / warm_seconds:.2f}x a warm loop"
    )


def benchmark_many_images(root, _):
    split = cases.load_split(root, "objects/msrc", "train")
    images, classes, instances = (
        (items * 9)[:3000] for items in (split.images, split.classes, split.instances)
    )
    seconds = cases.time_call(
        o2p.train_objects, images, classes, instances=instances, background=1, channel_axis=-1
    )[1]
    print(f"3000 photos: trained in {seconds:.0f} s and {cases.get_peak_gigabytes():.1f} GB")


if __name__ == "__main__":
    parts = {
        "files": benchmark_files,
        "zarr": benchmark_zarr,
        "volumes": benchmark_volumes,
        "many_images": benchmark_many_images,
    }
    parser = cases.create_parser(__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    options = parser.parse_args()
    for name in options.parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](options.data, Path(scratch))
