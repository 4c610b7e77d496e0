"""Generating Python that repeats a training and a result in napari's console."""

from collections.abc import Mapping

from napari_o2p.jobs.postprocessing.filters import Filters
from napari_o2p.widgets.logic.image_list import ProjectSnapshot
from napari_o2p.widgets.logic.predictions import Prediction
from napari_o2p.widgets.logic.read_specs import LabelsReadSpec
from napari_o2p.workflows.project.project import Project
from napari_o2p.workflows.project.training import TrainingCall

SCRIPT = """\
import napari
import numpy as np

import napari_o2p as o2p

viewer = napari.current_viewer()
{project}model = {model}
image = {image}
result = o2p.{call}
"""
# Rejections and review edits are in no layer.
PROJECT_LINE = (
    'project = viewer.window.add_plugin_dock_widget("napari-o2p", "Train")[1].session.project\n'
)


def generate_result_script(prediction: Prediction, project: Project, model_code: str) -> str | None:
    """Return a script that repeats `prediction`, or None if the layers cannot give it."""
    target, model = prediction.target, prediction.model
    codes = {name: spec.source_code for name, spec in target.labels.items()}
    if None in codes.values():
        return None
    if target.rejections:
        codes["rejections"] = f"[{', '.join(str(x.source_code) for x in target.rejections)}]"
    if target.review_edits is not None:
        code = f"project.images[{project.images.index(target.image.entry)}].review_edits"
        codes["review_edits"] = LabelsReadSpec(None, code, slices=target.slices).source_code
    if model.filters != Filters():
        filters = ", ".join(f"{name}={value!r}" for name, value in vars(model.filters).items())
        model_code += f".with_filters({filters})"
    if gate := model.gate:
        arguments = f"{gate.column!r}, {gate.threshold!r}, {gate.class_names!r}"
        model_code += f".with_gate({arguments}, ring_width={gate.ring_width!r})"
    if "threshold" in model.settings:
        codes["threshold"] = repr(model.settings["threshold"])
    positional = "".join(f"{codes.pop(name)}, " for name in model.required_labels)
    options = "".join(f", {name}={code}" for name, code in codes.items())
    call = f"{'classify' if positional else 'segment'}(image, {positional}model{options})"
    project_line = PROJECT_LINE if "project.images[" in model_code + call else ""
    return SCRIPT.format(
        project=project_line, model=model_code, image=target.read_spec.source_code, call=call
    )


def generate_training_code(
    call: TrainingCall, snapshot: ProjectSnapshot, codes: Mapping[int, str | None]
) -> str | None:
    """Return a call of ``train_<job>``, or None if the viewer's layers do not hold its inputs.

    `codes` gives the expression for each label array, by its ``id``.
    """
    specs, entries = snapshot.read_specs, snapshot.project.images
    lists = {"": [specs[x].source_code if x in specs else None for x in call.images]}
    for name, arrays in call.labels.items():
        lists[f"{name}="] = [codes.get(id(array)) for array in arrays]
    if "rejections" in call.labels:
        indices = map(entries.index, call.images)
        lists["rejections="] = [f"list(project.images[{x}].rejections)" for x in indices]
    if any(None in items for items in lists.values()):
        return None
    lines = [
        f"{name}[\n" + "".join(f"        {code},\n" for code in items) + "    ]"
        for name, items in lists.items()
    ]
    lines += [f"{name}={value!r}" for name, value in (call.trainer_options | call.options).items()]
    return f"o2p.train_{call.job}(\n" + "".join(f"    {line},\n" for line in lines) + ")"
