"""The commands that need no input files: demo and compile."""

from argparse import Namespace

import napari_o2p as o2p
from napari_o2p import samples
from napari_o2p.cli.common import show_progress
from napari_o2p.io.atomic import create_temporary_directory
from napari_o2p.io.image_file import ImageFile
from napari_o2p.io.overlay import write_overlay
from napari_o2p.io.tiff import write_tiff
from napari_o2p.workflows.batch.records import OutputRecord, register_run
from napari_o2p.workflows.precompilation import compile_kernels


def run_demo(options: Namespace) -> None:
    if options.output is None:
        from napari_o2p.widgets.demo import open_demo

        open_demo(options.job)
        return
    sample = samples.load(options.job)
    record = OutputRecord(options.output, "demo", options.overwrite)
    record.check_replaceable(["model.o2p"])
    with register_run(options.output), create_temporary_directory(options.output) as directory:
        with show_progress(options):
            model, result = sample.train_and_apply()
        for name, array in result.get_layers().items():
            write_tiff(directory / f"{name}.ome.tif", array, "YX", ImageFile(name, array, "YX"))
        write_overlay(directory / "overlay.png", sample.image, sample.paint, array)
        o2p.save_model(model, directory / "model.o2p")
        record.publish_outputs(directory, None)
    print(f"Wrote labels, overlay.png and model.o2p to {options.output}.")


def run_compile(options: Namespace) -> None:
    with show_progress(options):
        compile_kernels()
    print("All kernels are compiled.")
