"""What the commands share: the progress bar, finding masks, and reporting."""

import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tqdm import tqdm

from napari_o2p.images.image import Image
from napari_o2p.io.masks import Annotations, read_mask
from napari_o2p.kernels import parallel
from napari_o2p.workflows.batch.pairing import find_masks
from napari_o2p.workflows.batch.processing import BatchReport, process_sources
from napari_o2p.workflows.batch.sources import ImageSource, find_sources, make_output_names

Masks = dict[str, Annotations]


@contextmanager
def show_progress(options: Namespace) -> Iterator[None]:
    """Set the thread count, and show a progress bar, for the enclosed block."""
    bar = tqdm(
        total=parallel.PROGRESS_TOTAL,
        desc=options.command,
        bar_format="{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}",
        leave=False,
        disable=options.quiet or None,
    )
    with bar, parallel.execution_context(options.workers, lambda done, _: bar.update(done - bar.n)):
        yield


def find_examples(
    options: Namespace, *mask_options: str
) -> dict[ImageSource, dict[str, ImageSource]]:
    """Return the images that have a mask for each of `mask_options`, and print the others."""
    images, excluded = find_sources(options.images)
    notes = []
    examples: dict[ImageSource, dict[str, ImageSource]] = {image: {} for image in images}
    for option in (name for name in mask_options if getattr(options, name)):
        pairs, pairing_notes = find_masks(images, getattr(options, option))
        notes += [f"{note} (--{option})" for note in pairing_notes]
        examples = {
            image: masks | {option: pairs[image]}
            for image, masks in examples.items()
            if image in pairs
        }
        for path in (*getattr(options, option), *(mask.path for mask in pairs.values())):
            excluded.pop(path, None)
    for note in notes + [f"{path} is excluded: {reason}." for path, reason in excluded.items()]:
        print(f"o2p: {note}", file=sys.stderr)
    if not examples:
        raise ValueError("No image has a mask of the same name.")
    return examples


def read_example(
    options: Namespace, source: ImageSource, masks: dict[str, ImageSource], alpha: bool = False
) -> tuple[Image, Masks]:
    image = source.read_file(options.axes, alpha).to_image()
    return image, {
        option: read_mask(mask.path, image, mask.scene) for option, mask in masks.items()
    }


def process_examples(
    options: Namespace,
    process: Callable[[str, Image, Masks], None],
    *mask_options: str,
    alpha: bool = False,
) -> BatchReport:
    """Call ``process(output_name, image, masks)`` for each example of `find_examples`."""
    examples = find_examples(options, *mask_options)
    names = make_output_names(list(examples))
    if options.output:
        options.output.mkdir(parents=True, exist_ok=True)
    with show_progress(options):
        return process_sources(
            list(examples),
            lambda source: process(
                names[source], *read_example(options, source, examples[source], alpha)
            ),
        )


def print_report(report: BatchReport) -> int:
    print(report, file=sys.stderr if report.failed else sys.stdout)
    return 1 if report.failed else 0


def check_output_is_new(options: Namespace, path: Path) -> None:
    if path.exists() and not options.overwrite:
        raise FileExistsError(f"{path} exists. Choose another name, or pass --overwrite.")
