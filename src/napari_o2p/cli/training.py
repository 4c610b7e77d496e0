"""The commands that need ground truth: train, evaluate and voc."""

from argparse import Namespace

import napari_o2p as o2p
from napari_o2p.cli.common import (
    Masks,
    check_output_is_new,
    find_examples,
    print_report,
    process_examples,
    read_example,
    show_progress,
)
from napari_o2p.cli.ground_truth import add_labels_and_instances, convert_to_arrays
from napari_o2p.cli.models import (
    apply_filter_options,
    apply_gate_options,
    format_model_summary,
    open_model,
    parse_gate,
)
from napari_o2p.io.tables import write_csv
from napari_o2p.jobs.job import JOBS
from napari_o2p.workflows.evaluation import Evaluation
from napari_o2p.workflows.project.project import SUFFIX, Project
from napari_o2p.workflows.voc import evaluate_voc

MASK_OPTIONS = ("labels", "instances", "regions")
JOB_OPTIONS = (*MASK_OPTIONS, "background", "preset", "photo")
SETTINGS = (*JOB_OPTIONS, "void", "scaling", "pretrained")
ALPHA_CHANNEL = 3


def run_train(options: Namespace) -> None:
    if options.output.suffix != ".o2p" or not options.output.parent.is_dir():
        raise ValueError(
            f"The output is {options.output}; expected a .o2p file in a directory that exists."
        )
    check_output_is_new(options, options.output)
    parse_gate(options)  # so that a wrong gate fails before training
    model = _train_project(options) if options.job.endswith(SUFFIX) else _train_on_files(options)
    model = apply_gate_options(apply_filter_options(model, options), options)
    o2p.save_model(model, options.output)
    print(f"Wrote {options.output}.\n{format_model_summary(model)}")


def _train_project(options: Namespace) -> o2p.Model:
    conflicts = [
        name
        for name in ("images", *SETTINGS, "axes", "channels", "names")
        if getattr(options, name) not in (None, [])
    ]
    if conflicts:
        raise ValueError(f"A project brings its own {', '.join(conflicts)}; give only the output.")
    with show_progress(options):
        return Project.load(options.job).train()


def _train_on_files(options: Namespace) -> o2p.Model:
    if options.job not in JOBS or not options.images:
        raise ValueError(
            f"Got {options.job!r}; expected {', '.join(JOBS)} and then images, or a project."
        )
    job = JOBS[options.job]
    for name in JOB_OPTIONS:
        is_given = getattr(options, name) is not None
        if is_given != (name in job.required_arguments) and name not in job.optional_arguments:
            verb = "takes no" if is_given else "needs"
            raise ValueError(f"Training {options.job} {verb} --{name}; see o2p train --help.")
    names = _parse_class_names(options.names)
    channels = options.channels and [int(c) if c.isdecimal() else c for c in options.channels]

    uses_alpha = ALPHA_CHANNEL in (channels or ())
    examples = [
        read_example(options, source, mask_sources, uses_alpha)
        for source, mask_sources in find_examples(options, *MASK_OPTIONS).items()
    ]
    images, masks = zip(*examples, strict=True)
    files = {option: [image_masks[option] for image_masks in masks] for option in masks[0]}
    if "instances" in job.optional_arguments:
        files = add_labels_and_instances(files)
    arrays, names = convert_to_arrays(files, names, options.background)
    settings = {name: getattr(options, name) for name in SETTINGS} | arrays
    settings |= {"channels": channels, "class_names": names}
    settings = {name: value for name, value in settings.items() if value is not None}
    with show_progress(options):
        model = job.train(images, **settings)
    print(f"Trained on {len(images)} image(s).")
    return model


def _parse_class_names(pairs: list[str]) -> dict[int, str]:
    if not all(pair.partition("=")[0].isdecimal() and "=" in pair for pair in pairs):
        raise ValueError(f"--names is {pairs}; expected pairs such as 2=nucleus.")
    return {int(value): name for value, name in (pair.split("=", 1) for pair in pairs)}


def run_evaluate(options: Namespace) -> int:
    model = open_model(options)
    evaluation = Evaluation(model, options.void)
    needs_regions = "regions" in model.required_labels
    if not (options.labels or options.instances) or bool(options.regions) != needs_regions:
        raise ValueError(
            "Give the ground truth with --labels or --instances, and --regions for a regions "
            "model only."
        )

    def evaluate_image(name: str, image: o2p.Image, masks: Masks) -> None:
        files = {option: [mask] for option, mask in masks.items()}
        if evaluation.background is not None:
            files = add_labels_and_instances(files, model.class_names)
        array_lists = convert_to_arrays(files, model.names, evaluation.background)[0]
        arrays = {option: array for option, (array,) in array_lists.items()}
        overlay = options.output and options.output / f"{name}_overlay.png"
        evaluation.add_image(image, **arrays, overlay=overlay)

    report = process_examples(
        options, evaluate_image, *MASK_OPTIONS, alpha=model.inputs.channel_count == 4
    )
    if report.done:
        _print_scores(evaluation)
        if options.output:
            write_csv(options.output / "scores.csv", evaluation.make_table())
    return print_report(report)


def run_voc(options: Namespace) -> None:
    with show_progress(options):
        evaluation = evaluate_voc(options.directory, options.train, options.test, options.preset)
    _print_scores(evaluation)


def _print_scores(evaluation: Evaluation) -> None:
    rows = zip(*evaluation.make_table().values(), strict=True)
    for metric, class_value, class_name, score in rows:
        class_suffix = f" of {class_name!r} ({class_value})" if class_name else ""
        print(f"{score:.3f}  {metric}{class_suffix}")
