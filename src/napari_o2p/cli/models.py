"""Opening a model for a command, and describing it."""

from argparse import Namespace
from dataclasses import fields, replace
from pathlib import Path

import napari_o2p as o2p
from napari_o2p.features.backbone import load_backbone
from napari_o2p.jobs.postprocessing.filters import GATE_CLASS_NAMES, Filters, Gate
from napari_o2p.workflows.model_metadata import get_model_metadata
from napari_o2p.workflows.project.project import SUFFIX, Project


def load_model_or_project(path: Path) -> o2p.Model:
    """Load a model file, or the current model of a project file."""
    if path.suffix.lower() != SUFFIX:
        return o2p.load_model(path)
    if (model := Project.load(path).model) is None:
        raise ValueError(f"{path} has no model yet. Train one with: o2p train {path} -o MODEL.o2p")
    return model


def open_model(options: Namespace) -> o2p.Model:
    """Load the model in ``options.model``, and any pretrained weights that it needs."""
    model = load_model_or_project(options.model)
    if options.pretrained:
        load_backbone(options.pretrained)
    model.prepare()
    return model


def apply_filter_options(model: o2p.Model, options: Namespace) -> o2p.Model:
    """Return `model` with the filters in `options`, where a class is a value or a name."""
    filters = {
        field.name: value
        for field in fields(Filters)
        if (value := getattr(options, field.name, None)) is not None
    }
    if "classes" in filters:
        values = {key: value for value, name in model.names.items() for key in (name, str(value))}
        if not set(filters["classes"]) <= set(values):
            raise ValueError(
                f"--particles is {filters['classes']}; expected some of {model.names}."
            )
        filters["classes"] = tuple(values[key] for key in filters["classes"])
    return model.with_filters(**filters) if filters else model


def apply_gate_options(model: o2p.Model, options: Namespace) -> o2p.Model:
    gate = parse_gate(options)
    return model if gate is None else replace(model, gate=gate)


def parse_gate(options: Namespace) -> Gate | None:
    if getattr(options, "gate", None) is None:
        if getattr(options, "gate_names", None):
            raise ValueError("--gate-names needs --gate COLUMN THRESHOLD.")
        return None
    column, text = options.gate
    try:
        threshold = float(text)
    except ValueError:
        raise ValueError(f"The threshold of --gate is {text!r}; expected a number.") from None
    class_names = options.gate_names or GATE_CLASS_NAMES
    return Gate(column, threshold, class_names, options.ring_width)


def run_info(options: Namespace) -> None:
    print(format_model_summary(load_model_or_project(options.model)))


def format_model_summary(model: o2p.Model) -> str:
    return "\n".join(f"{name}: {value}" for name, value in get_model_metadata(model).items())
