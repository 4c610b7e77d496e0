"""The command that measures label images. It imports nothing heavy until it runs."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from napari_o2p.cli.options import (
    add_flag,
    add_gate_arguments,
    add_group_arguments,
    add_image_arguments,
    add_mask_argument,
    add_measurement_arguments,
    add_output_argument,
    add_overwrite_flag,
    add_spacing_argument,
)

MASK_OPTIONS = ("labels", "children", "parents")


def add_measure_arguments(parser: ArgumentParser) -> None:
    add_image_arguments(parser, required=False)
    add_mask_argument(parser, "labels", "the objects: label images or outlines", required=True)
    add_mask_argument(parser, "children", "objects to count and measure within those")
    add_mask_argument(parser, "parents", "objects to look for around those")
    add_flag(parser, "--components", "each connected part is one object, as in a binary mask")
    add_spacing_argument(parser)
    add_measurement_arguments(parser)
    add_gate_arguments(parser)
    add_group_arguments(parser)
    add_output_argument(parser, "a directory for objects.csv and summary.csv, or a .csv file")
    add_overwrite_flag(parser)


def run_measure(options: Namespace) -> int:
    from napari_o2p.cli.common import check_output_is_new, print_report, show_progress
    from napari_o2p.cli.models import parse_gate
    from napari_o2p.io.tables import write_csv_parts
    from napari_o2p.measurement.properties import resolve_names
    from napari_o2p.workflows.batch.groups import Grouping
    from napari_o2p.workflows.batch.layouts import parse_spacing
    from napari_o2p.workflows.batch.processing import process_sources
    from napari_o2p.workflows.label_files import LabelFileMeasurer, pair_label_files

    output_paths = _get_output_paths(options.output)
    for path in output_paths:
        check_output_is_new(options, path)
    resolve_names(options.properties or ())  # so that a misspelling fails once, not for each image
    measurer = LabelFileMeasurer(
        options.axes,
        options.spacing and parse_spacing(options.spacing),
        options.properties,
        options.ring_width,
        parse_gate(options),
        options.components,
    )
    mask_paths = {option: paths for option in MASK_OPTIONS if (paths := getattr(options, option))}
    paired, notes = pair_label_files(options.images or (), mask_paths)
    grouping = Grouping(options.group_pattern, options.groups)
    groups, group_notes = grouping.assign_groups(list(paired))
    tables = {}

    def measure_source(source: Any) -> None:
        leading_columns = {"image": source.display_name, "group": groups[source]}
        source_tables = measurer.measure_source(source, paired[source])
        tables[source] = [leading_columns | table for table in source_tables]

    with show_progress(options):
        report = process_sources(list(paired), measure_source)
    for index, path in enumerate(output_paths if tables else ()):
        parts = [tables[source][index] for source in paired if source in tables]
        path.parent.mkdir(parents=True, exist_ok=True)
        write_csv_parts(path, list(dict.fromkeys(name for part in parts for name in part)), parts)
    report.notes += notes + group_notes
    return print_report(report)


def _get_output_paths(output: Path) -> list[Path]:
    """Return the path of the table of objects and, for a directory, that of the summary."""
    if output.suffix.lower() == ".csv":
        return [output]
    return [output / "objects.csv", output / "summary.csv"]
