"""What is particular to each job in the window: its texts, its controls and its layers."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from napari.utils.colormaps import CyclicLabelColormap

from napari_o2p.jobs.model import Model
from napari_o2p.learning.metrics import Quality
from napari_o2p.widgets.logic.result_layers import LayerData
from napari_o2p.widgets.logic.schemes import BACKGROUND, ClassScheme, ObjectScheme
from napari_o2p.workflows.project.project import JobSettings, Project

FILL_STYLE = {"opacity": 0.3}
# Saturated colours, which specimens seldom have. Yellow is reserved for highlights.
_OUTLINE_COLOURS = "transparent #00ffff #ff00ff #00ff00 #ff2020 #2080ff #00ff99 #b040ff"
_OUTLINE_COLORMAP = CyclicLabelColormap(colors=_OUTLINE_COLOURS.split())
MAX_OUTLINE_WIDTH = 3  # pixels
TYPICAL_CANVAS_SIDE = 700  # screen pixels
MIN_DIAMETER_IN_OUTLINES = 8  # so that a wide outline does not fill its object
GATE_COLORMAP = CyclicLabelColormap(colors=["transparent", "#7f9cc0", "#ff8c00"])
MAX_UNCERTAINTY = 0.6  # the upper contrast limit of the uncertainty layer


@dataclass(frozen=True)
class JobView:
    """One job, as the widgets present it. This class itself serves for areas.

    Attributes
    ----------
    hint, next_hint : str
        What to do before a model is trained, and afterwards.
    controls : set of str
        Those of the widgets' optional controls that it uses.
    live : bool
        Whether Live starts ticked.
    supports_preview : bool
        Whether a part of an image gives the labels that the whole would, and so can come first.
    has_tools : bool
        Whether the object tools work, and annotations correct the result.
    has_instances : bool
        Whether every result has separate objects.
    default_background : int or None
        The `background` setting that goes with a new annotation layer.
    scheme : ClassScheme
        What the values of the annotation layer mean.
    scalings : tuple of str
        The values that the `scaling` setting may take, with the default first.
    """

    job: str
    title: str
    hint: str
    next_hint: str
    controls: frozenset[str]
    annotation_opacity: float = 1.0
    live: bool = False
    supports_preview: bool = False
    has_tools: bool = False
    has_instances: bool = False
    default_background: int | None = None
    scheme: ClassScheme = ClassScheme()
    scalings: tuple[str, ...] = ("auto", "frozen", "matched", "per-image")

    def adapt_to_settings(self, settings: JobSettings) -> JobView:
        """Return the view that applies under the job's `settings`."""
        return self

    def get_table_role(self, result: Any) -> str:
        """Return the role of the layer whose values are the ``index`` of the table."""
        return "classes" if result.instances is None else "particles"

    def make_layers(self, result: Any, model: Model, colormap: Any) -> list[LayerData]:
        state = {"colormap": GATE_COLORMAP if model.gate else colormap}
        layer_data = [LayerData("classes", np.asarray(result.labels), "labels", FILL_STYLE, state)]
        if result.instances is not None:
            layer_data.append(_make_outline_layer("particles", result))
        return layer_data

    def make_probability_layers(self, result: Any, model: Model, colormap: Any) -> list[LayerData]:
        if result.probabilities is None:
            return [make_uncertainty_layer(result)]
        layer_data = []
        for column, (value, name) in enumerate(model.names.items()):
            class_colormap = {
                "colors": [(0, 0, 0, 1), colormap.map(value)],
                "name": f"class {value}",
            }
            layer_data.append(
                _make_heatmap_layer(
                    f"probability of {name}",
                    self._get_probability_map(result, column),
                    class_colormap,
                )
            )
        return layer_data

    def _get_probability_map(self, result: Any, column: int) -> np.ndarray:
        return np.asarray(result.probabilities[..., column])

    def shows_confusion(self, model: Model) -> bool:
        """Return whether the confusion matrix adds to what `format_quality` says."""
        return True

    def format_status(self, result: Any, model: Model) -> str:
        """Describe a result for the status line."""
        if result.instances is None:
            return "Done."
        return f"Found {len(result.objects.ids):,} particles."

    def format_quality(self, quality: Quality) -> str:
        """Explain what a held-out score does and does not say."""
        if not quality.confusion.any():
            return "Nothing could be held out. Paint a second stroke of each class."
        note = (
            f"Expect a mean IoU of about {quality.mean_iou:.1f} on new images like these."
            if quality.held_out == "image"
            else f"Mean IoU is about {quality.mean_iou:.1f} on the annotated image. To estimate it "
            "for other images, paint every class on a second one."
        )
        if np.isnan(quality.iou).any():
            note += " Classes marked – need a second stroke."
        return note


class ObjectsView(JobView):
    def adapt_to_settings(self, settings: JobSettings) -> JobView:
        if settings.by_object:
            return self
        return replace(self, has_tools=False, scheme=JobView.scheme)

    def get_table_role(self, result: Any) -> str:
        return "objects"

    def make_layers(self, result: Any, model: Model, colormap: Any) -> list[LayerData]:
        class_colormap = _make_value_transparent(colormap, int(result.background))
        if model.gate:
            class_colormap = GATE_COLORMAP
        state = {"colormap": class_colormap, "visible": len(model.result_names) > 1}
        classes = LayerData(
            "object classes", np.asarray(result.labels), "labels", FILL_STYLE, state
        )
        return [classes, _make_outline_layer("objects", result)]

    def format_status(self, result: Any, model: Model) -> str:
        if count := len(result.objects.ids):
            return f"Found {count:,} {'objects' if count > 1 else 'object'}."
        unfiltered = result.unfiltered
        if len(unfiltered.objects.ids):
            return "All objects are excluded, as too small or at the edge. See Settings."
        if len(scores := unfiltered.with_threshold(0).objects.scores):
            return (
                f"Found no objects: the best scores {scores.max():.2f}, and the threshold is "
                f"{result.threshold:.2f}. Lower it, or add some here."
            )
        return "Found no objects: nothing here looks like one. Add some here."

    def format_quality(self, quality: Any) -> str:
        if np.isnan(quality.f1):
            return "There are too few objects to hold any out. Add or accept some more."
        matched, annotated, detected = quality.matches
        return (
            f"When held out, {matched:,} of your {annotated:,} objects were detected and "
            f"{annotated - matched:,} were missed. Other detections where you have annotated: "
            f"{detected - matched:,}. That is an F1 of {quality.f1:.2f}. Corrections are the hard "
            "cases, so the rest of the image may do better."
        )

    def shows_confusion(self, model: Model) -> bool:
        return len(model.classes) > 1


class RegionsView(JobView):
    def get_table_role(self, result: Any) -> str:
        return "measured regions"

    def make_layers(self, result: Any, model: Model, colormap: Any) -> list[LayerData]:
        ids = LayerData(
            "measured regions",
            result.rasterize_values(_downcast_labels(result.ids)),
            style={"visible": False},
        )
        return [ids, *super().make_layers(result, model, colormap)]

    def _get_probability_map(self, result: Any, column: int) -> np.ndarray:
        return result.rasterize_values(result.probabilities[:, column])

    def format_status(self, result: Any, model: Any) -> str:
        if model.ambiguous:
            return f"Excluded {len(model.ambiguous)} regions that have several classes."
        return f"Classified {len(result.ids):,} regions. Annotate those that are wrong."

    def format_quality(self, quality: Quality) -> str:
        correct_count, total = np.trace(quality.confusion), quality.confusion.sum()
        return f"{correct_count:,.0f} of your {total:,.0f} regions got their class when held out."


JOB_VIEWS = {
    "areas": JobView(
        "areas",
        "Areas, from a few strokes",
        "Click a class and paint a few strokes of it. Then tick Live, or press Train.",
        "Paint where the result is wrong. Keys 1, 2, 3… switch class, and H hides the result.",
        frozenset({"check_button", "particles", "zero_is_class"}),
        supports_preview=True,
    ),
    "objects": ObjectsView(
        "objects",
        "Objects, from a few corrections",
        "A pretrained model found these objects. Correct them with the tools above.",
        "Correct the outlined objects with the tools above. Yours are filled.",
        frozenset({"colouring", "photo", "paper"}),
        annotation_opacity=0.45,
        live=True,
        has_tools=True,
        has_instances=True,
        default_background=BACKGROUND,
        scheme=ObjectScheme(),
    ),
    "regions": RegionsView(
        "regions",
        "Classes of existing regions",
        "Paint a dot on about five regions of each class. Then tick Live, or press Train.",
        "Keys 1, 2, 3… switch class, and H hides the result.",
        frozenset({"regions"}),
        scalings=("frozen", "auto", "per-image"),
    ),
}


def get_job_view(project: Project, job: str | None = None) -> JobView:
    """Return the view of `job`, by default the current one, under the project's settings."""
    job = job or project.job
    return JOB_VIEWS[job].adapt_to_settings(project.settings[job])


def make_uncertainty_layer(result: Any) -> LayerData:
    return _make_heatmap_layer(
        "uncertainty", 1 - np.asarray(result.confidence), "inferno", max_value=MAX_UNCERTAINTY
    )


def _make_outline_layer(role: str, result: Any) -> LayerData:
    """Outline the instances, more boldly on colour images and on images that are shown reduced."""
    instances = _downcast_labels(result.instances)
    width = max(instances.shape[-2:]) / TYPICAL_CANVAS_SIDE
    if result.image.channel_count > 1:
        width += 1
    if object_count := len(result.objects.ids):
        mean_size = np.count_nonzero(instances) / object_count
        diameter = mean_size ** (1 / len(result.image.spatial_axes))
        width = min(width, diameter / MIN_DIAMETER_IN_OUTLINES)
    contour = int(np.clip(round(width), 1, MAX_OUTLINE_WIDTH))
    style = {"opacity": 1.0, "contour": contour, "colormap": _OUTLINE_COLORMAP}
    return LayerData(role, instances, style=style)


def _make_value_transparent(class_colormap: Any, value: int) -> Any:
    """Return `palette` with `value` transparent. A direct colormap would make napari compile."""
    if not isinstance(class_colormap, CyclicLabelColormap) or value == 0:
        return class_colormap
    colormap = class_colormap.colors.copy()
    colormap[(value - 1) % (len(colormap) - 1) + 1] = 0
    return CyclicLabelColormap(colors=colormap)


def _downcast_labels(ids: Any) -> np.ndarray:
    """Convert to 16 bits if possible, which napari draws without another conversion."""
    ids = np.asarray(ids)
    return ids.astype(np.uint16) if ids.max(initial=0) < 1 << 16 else ids


def _make_heatmap_layer(
    role: str, values: np.ndarray, colormap: Any, max_value: float = 1
) -> LayerData:
    style = {"colormap": colormap, "contrast_limits": (0, max_value), "blending": "additive"}
    return LayerData(role, values, "image", style | {"opacity": 0.8})
