"""The ``o2p`` command's arguments."""

from argparse import ArgumentParser, BooleanOptionalAction
from pathlib import Path

from napari_o2p.cli.measuring import add_measure_arguments
from napari_o2p.cli.options import (
    add_execution_arguments,
    add_filter_arguments,
    add_flag,
    add_gate_arguments,
    add_group_arguments,
    add_image_arguments,
    add_mask_argument,
    add_measurement_arguments,
    add_option,
    add_output_argument,
    add_overwrite_flag,
    add_spacing_argument,
)

JOBS = ("areas", "objects", "regions")
MODEL_HELP = "a .o2p file, or a .o2proj project that has a model"
EXIT_CODES = "Exit codes: 0 done, 1 some files failed, 2 nothing could be done, 130 interrupted."


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="o2p", description="Trainable segmentation by second-order pooling.", epilog=EXIT_CODES
    )
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module, add_arguments, summary in COMMANDS:
        subparser = subparsers.add_parser(
            name, help=summary, description=summary, epilog=EXIT_CODES
        )
        subparser.set_defaults(module=module)
        add_execution_arguments(subparser)
        if add_arguments is not None:
            add_arguments(subparser)
    return parser


def _add_info_arguments(parser: ArgumentParser) -> None:
    add_option(parser, "model", MODEL_HELP, type=Path)


def _add_demo_arguments(parser: ArgumentParser) -> None:
    add_option(parser, "--job", "which sample (default: objects)", choices=JOBS, default="objects")
    add_output_argument(
        parser, "write labels and an overlay picture to this directory, without a display", False
    )
    add_overwrite_flag(parser)


def _add_train_arguments(parser: ArgumentParser) -> None:
    add_option(
        parser,
        "job",
        "areas (a class for each pixel), objects (separate objects), regions (a class for each "
        "given region), or a project file",
    )
    add_image_arguments(parser, required=False)
    _add_ground_truth_arguments(parser)
    add_option(
        parser,
        "--background",
        "0 if the labels are full masks, in which 0 is background; or, for objects, the value of "
        "annotated background",
        type=int,
    )
    add_option(parser, "--preset", "for objects: the recipe", choices=("default", "paper"))
    add_option(
        parser,
        "--photo",
        "for objects: whether a few fill much of each frame (default: judged from the labels)",
        action=BooleanOptionalAction,
    )
    help_text = "use only these channels, by number from 0 or by name"
    add_option(parser, "--channels", help_text, nargs="+", metavar="CHANNEL")
    add_option(
        parser,
        "--scaling",
        "auto (default; frozen for regions) corrects the changes of gain, offset, white balance "
        "and shading that the background shows; frozen corrects none; matched and per-image also "
        "rescale by the brightness of the specimen",
        choices=("auto", "frozen", "matched", "per-image"),
    )
    add_option(
        parser, "--names", "names of the classes", nargs="+", default=[], metavar="VALUE=NAME"
    )
    _add_network_arguments(
        parser,
        "add a pretrained network's features: dinov2, another timm model, or a directory of "
        "weights (needs the deep extra)",
    )
    add_filter_arguments(parser)
    add_gate_arguments(parser)
    add_option(parser, "--ring-width", "for a gate on a ring's column", type=float, metavar="WIDTH")
    add_output_argument(parser, "the .o2p file to write")
    add_overwrite_flag(parser)


def _add_segment_arguments(parser: ArgumentParser) -> None:
    _add_model_arguments(parser)
    add_option(
        parser, "--threshold", "for objects: the score threshold (default: as fitted)", type=float
    )
    add_flag(parser, "--probabilities", "also write probabilities (areas) or confidence (objects)")
    help_text = "classify the detected objects with this regions model"
    add_option(parser, "--sort", help_text, type=Path, metavar="MODEL")
    add_filter_arguments(parser)
    add_gate_arguments(parser)
    _add_batch_arguments(parser)


def _add_classify_arguments(parser: ArgumentParser) -> None:
    _add_model_arguments(parser)
    add_mask_argument(parser, "regions", "the regions to classify", required=True)
    _add_batch_arguments(parser)


def _add_describe_arguments(parser: ArgumentParser) -> None:
    add_image_arguments(parser)
    add_mask_argument(parser, "regions", "the regions (default: each whole image)")
    names = "sift, esift (default), emsift, lbp, elbp, filters, zones, shape, intensity, dinov2"
    add_option(parser, "--features", names, nargs="+", default=["esift"], metavar="NAME")
    poolings = ("1max", "1avg", "2max", "2avg", "log-2avg")
    add_option(parser, "--pooling", "default: log-2avg", default="log-2avg", choices=poolings)
    add_flag(parser, "--ground", "also describe the rest of the image")
    add_option(parser, "--pyramid", "levels of a spatial pyramid (default: 1)", type=int, default=1)
    _add_network_arguments(parser)
    add_output_argument(parser, "a directory for the results")
    add_overwrite_flag(parser)


def _add_evaluate_arguments(parser: ArgumentParser) -> None:
    _add_model_arguments(parser)
    _add_ground_truth_arguments(parser)
    add_output_argument(
        parser, "a directory for scores.csv and the overlay pictures", required=False
    )


def _add_voc_arguments(parser: ArgumentParser) -> None:
    add_option(parser, "directory", "such as VOCdevkit/VOC2011", type=Path)
    add_option(parser, "--train", "the image set to train on (default: train)", default="train")
    add_option(parser, "--test", "the image set to score (default: val)", default="val")
    recipes = ("default", "paper")
    add_option(parser, "--preset", "the recipe (default: paper)", choices=recipes, default="paper")


def _add_model_arguments(parser: ArgumentParser) -> None:
    """Add a model, and the images to apply it to."""
    add_option(parser, "model", MODEL_HELP, type=Path)
    add_image_arguments(parser)
    _add_network_arguments(
        parser, "where the model's pretrained weights are: a directory, or a name to download"
    )


def _add_ground_truth_arguments(parser: ArgumentParser) -> None:
    add_mask_argument(
        parser, "labels", "classes: label images, colour masks, QuPath GeoJSON or Fiji ROIs"
    )
    add_mask_argument(parser, "instances", "labels with one value for each object, or outlines")
    add_mask_argument(parser, "regions", "the regions to classify")
    add_option(parser, "--void", "a label value to ignore, such as 255; 0 for strokes", type=int)


def _add_batch_arguments(parser: ArgumentParser) -> None:
    add_spacing_argument(parser)
    add_group_arguments(parser)
    add_measurement_arguments(parser)
    repeatable = {"action": "extend", "nargs": "+", "default": []}
    help_text = "also apply this model; the main one is then named after its file"
    add_option(
        parser, "--add-model", help_text, dest="add_models", metavar="NAME=FILE", **repeatable
    )
    help_text = "give each object of one model its parent among the objects of another"
    add_option(parser, "--relate", help_text, metavar="CHILD=PARENT", **repeatable)
    help_text = "also write outlines: GeoJSON for QuPath, or a zip of ROIs for Fiji"
    add_option(parser, "--export", help_text, nargs="+", choices=("geojson", "rois"), default=())
    help_text = "work on this dask.distributed cluster, whose workers see the same files"
    add_option(parser, "--scheduler", help_text, metavar="ADDRESS")
    add_output_argument(
        parser, "a directory for the results; a re-run continues where the last stopped"
    )
    add_overwrite_flag(parser)


def _add_network_arguments(parser: ArgumentParser, pretrained: str = "") -> None:
    if pretrained:
        add_option(parser, "--pretrained", pretrained, metavar="NAME")
    add_option(parser, "--device", "for a pretrained network: cpu, cuda or mps (default: any GPU)")


# A command's name, the module that has its function ``run_NAME``, its arguments and its summary.
COMMANDS = (
    ("demo", "samples", _add_demo_arguments, "Open napari on a sample, train and segment."),
    ("train", "training", _add_train_arguments, "Train a model on labelled images or a project."),
    ("segment", "inference", _add_segment_arguments, "Segment images with a model or a project."),
    ("classify", "inference", _add_classify_arguments, "Classify regions with a regions model."),
    ("measure", "measuring", add_measure_arguments, "Measure label images, with no model."),
    ("describe", "inference", _add_describe_arguments, "Write descriptors of regions as .npz."),
    ("evaluate", "training", _add_evaluate_arguments, "Score a model against ground truth."),
    ("info", "models", _add_info_arguments, "Print a model's inputs, classes and scores."),
    ("voc", "training", _add_voc_arguments, "Train and score on PASCAL VOC by its protocol."),
    ("compile", "samples", None, "Compile all kernels now, as for a cluster or a container."),
)
