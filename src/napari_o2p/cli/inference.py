"""The commands that process many images: segment, classify and describe."""

from argparse import Namespace
from inspect import signature
from pathlib import Path
from typing import Any

import numpy as np

import napari_o2p as o2p
from napari_o2p.cli.common import (
    Masks,
    check_output_is_new,
    print_report,
    process_examples,
    show_progress,
)
from napari_o2p.cli.models import apply_filter_options, apply_gate_options, load_model_or_project
from napari_o2p.features.backbone import load_backbone
from napari_o2p.io.tables import write_descriptors
from napari_o2p.jobs.postprocessing.chain import chain
from napari_o2p.workflows.batch_run import get_project_models, run_batch
from napari_o2p.workflows.project.project import SUFFIX, Project


def run_segment(options: Namespace) -> int:
    """Apply a model or a project. The options that change a model apply to the main one."""
    project = Project.load(options.model) if options.model.suffix.lower() == SUFFIX else None
    if project is None:
        main_name: str | None = options.model.stem if options.add_models else ""
        models = {main_name or "": o2p.load_model(options.model)}
    else:
        models, main_name = get_project_models(project)
        main_name = next(iter(models)) if main_name is None else main_name
    model = models[main_name or ""]
    if bool(model.required_labels) != (options.command == "classify"):
        command = "classify" if model.required_labels else "segment"
        raise ValueError(f"This model was trained for {model.job}. Use it with o2p {command}.")
    model = apply_filter_options(model, options)
    if getattr(options, "sort", None):
        model = chain(model, o2p.load_model(options.sort))
    model = apply_gate_options(model, options)
    added_models = {
        name: load_model_or_project(Path(path))
        for name, path in _parse_pairs("--add-model", "NAME=FILE", options.add_models).items()
    }
    if repeated_names := added_models.keys() & models.keys():
        raise ValueError(f"--add-model gives a second model called {min(repeated_names)!r}.")
    if project is None:
        return _run_batch(options, {main_name or "": model} | added_models)
    if project.model is not None:
        project.use_model(model)
    if main_name in project.named_models:
        project.named_models[main_name] = project.model or model
    project.named_models |= added_models
    return _run_batch(options, project)


run_classify = run_segment


def _run_batch(options: Namespace, model: Any) -> int:
    if options.pretrained:
        load_backbone(options.pretrained)
    keywords = signature(run_batch).parameters.keys() - {"images", "model", "workers"}
    arguments = {name: value for name, value in vars(options).items() if name in keywords}
    arguments["spacing"] = options.spacing and " ".join(options.spacing)
    arguments["relations"] = _parse_pairs("--relate", "CHILD=PARENT", options.relate) or None
    with show_progress(options):
        report = run_batch(options.images, model, options.output, **arguments)
    return print_report(report)


def _parse_pairs(option: str, form: str, words: list[str]) -> dict[str, str]:
    pairs = {key: value for key, _, value in (word.partition("=") for word in words)}
    if len(pairs) < len(words) or not all(key and value for key, value in pairs.items()):
        raise ValueError(f"{option} is {words}; expected {form}, with each name once.")
    return pairs


def run_describe(options: Namespace) -> int:
    settings = {key: getattr(options, key) for key in ("features", "pooling", "ground", "pyramid")}

    def describe_image(name: str, image: o2p.Image, masks: Masks) -> None:
        output_path = options.output / f"{name}_descriptors.npz"
        check_output_is_new(options, output_path)
        regions = o2p.Regions.from_labels(masks["regions"].instances) if masks else None
        ids = np.ones(1, int) if regions is None else regions.ids
        write_descriptors(output_path, ids, o2p.describe(image, regions, **settings))

    return print_report(process_examples(options, describe_image, "regions"))
