"""Options that several commands share. This module imports nothing heavy."""

from argparse import ArgumentParser, BooleanOptionalAction
from pathlib import Path
from typing import Any


def add_option(parser: Any, name: str, help_text: str, **settings: Any) -> None:
    parser.add_argument(name, help=help_text, **settings)


def add_flag(parser: Any, name: str, help_text: str) -> None:
    add_option(parser, name, help_text, action="store_true")


def add_execution_arguments(parser: ArgumentParser) -> None:
    add_option(parser, "--workers", "number of threads (default: all cores)", type=int)
    add_flag(parser, "--quiet", "show no progress bar")


def add_image_arguments(parser: ArgumentParser, required: bool = True) -> None:
    help_text = "image files, such as TIFF, OME-Zarr, CZI, ND2, LIF or PNG, or directories of them"
    # With nargs="*", images could not follow an option.
    parser.add_argument("images", type=Path, nargs="+", help=help_text).required = required
    add_option(parser, "--axes", "the images' axes, such as TYX or CYX, where the files do not say")


def add_spacing_argument(parser: ArgumentParser) -> None:
    """Add ``--spacing``, whose value `napari_o2p.workflows.batch.layouts.parse_spacing` takes."""
    help_text = "the pixel size with its unit, in place of the files': '0.65 um' or '2 0.3 0.3 um'"
    add_option(parser, "--spacing", help_text, nargs="+", metavar="SIZE")


def add_mask_argument(
    parser: ArgumentParser, name: str, description: str, required: bool = False
) -> None:
    help_text = f"{description}; files or directories, paired with the images by name"
    add_option(
        parser, f"--{name}", help_text, type=Path, nargs="+", required=required, metavar="PATH"
    )


def add_group_arguments(parser: ArgumentParser) -> None:
    """Add the options that `napari_o2p.workflows.batch.groups.Grouping` takes."""
    group = parser.add_mutually_exclusive_group()
    help_text = (
        "take each image's group from its name with this regular expression, such as "
        r"'_(\d+uM)' (default: the group is the subdirectory)"
    )
    add_option(group, "--group-pattern", help_text, metavar="REGEX")
    help_text = "take each image's group from a table of file names and groups"
    add_option(group, "--groups", help_text, type=Path, metavar="CSV")


def add_measurement_arguments(parser: ArgumentParser) -> None:
    help_text = "what to measure, such as 'default skeleton_length mean_width'"
    add_option(parser, "--properties", help_text, nargs="+", metavar="NAME")
    help_text = "also measure a ring of this width round each object, in the image's unit"
    add_option(parser, "--ring-width", help_text, type=float, metavar="WIDTH")


def add_gate_arguments(parser: ArgumentParser) -> None:
    help_text = "classify objects by a threshold on a column of their table, such as 'mean_1 500'"
    add_option(parser, "--gate", help_text, nargs=2, metavar=("COLUMN", "THRESHOLD"))
    help_text = "the names of the gate's classes (default: negative positive)"
    add_option(parser, "--gate-names", help_text, nargs=2, metavar=("BELOW", "ABOVE"))


def add_filter_arguments(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("which objects count (stored in the model by train)")
    help_text = "for areas: separate these classes, by value or name, into particles"
    add_option(group, "--particles", help_text, nargs="+", dest="classes", metavar="CLASS")
    add_option(group, "--min-size", "the minimum area or volume", type=float)
    add_option(group, "--size-unit", "px (default) or a length, such as um", dest="unit")
    help_text = "exclude objects that touch the image's edge"
    add_option(group, "--exclude-edges", help_text, action=BooleanOptionalAction)
    help_text = "separate particles that touch (default: yes)"
    add_option(group, "--split", help_text, action=BooleanOptionalAction)
    add_option(group, "--fill-holes", "in particles (default: yes)", action=BooleanOptionalAction)


def add_output_argument(parser: ArgumentParser, help_text: str, required: bool = True) -> None:
    parser.add_argument("-o", "--output", type=Path, required=required, help=help_text)


def add_overwrite_flag(parser: ArgumentParser) -> None:
    add_flag(parser, "--overwrite", "replace existing outputs, even edited ones")
