"""Measuring any Labels layer, without a model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from napari_o2p.images.image import Image
from napari_o2p.images.labels import validate_labels
from napari_o2p.jobs.postprocessing.instances import relabel_instances
from napari_o2p.measurement.properties import Table
from napari_o2p.measurement.totals import get_spacing
from napari_o2p.widgets.logic.job_views import GATE_COLORMAP
from napari_o2p.widgets.logic.result_layers import (
    HIGHLIGHT_ROLE,
    LayerData,
    ResultLayers,
    make_highlight_layer,
)
from napari_o2p.widgets.logic.sources import LayerSource
from napari_o2p.widgets.logic.state import SessionState
from napari_o2p.workflows.measurements import measure_and_summarise
from napari_o2p.workflows.project.settings import JobSettings

GATE_ROLE = "gate"
GATE_STYLE = {"colormap": GATE_COLORMAP, "opacity": 1.0, "contour": 2}

StartTask = Callable[[str, Callable[[], Any], Callable[[Any], object]], None]


@dataclass(frozen=True)
class MeasuredLayer:
    """The tables of `layer`, whose values were `labels`, on the grid of `source` and `image`."""

    layer: Any
    source: LayerSource
    image: Image
    labels: Any
    objects: Table
    summary: Table

    def get_frame_indices(self) -> np.ndarray:
        """Return the (rows, stack axes) index of each row's frame."""
        columns = [values for name, values in self.objects.items() if name.startswith("plane")]
        return np.column_stack(columns)[:, : len(self.image.stack_axes)]

    def rasterize_rows(self, values: np.ndarray) -> np.ndarray:
        """Return an image in which the object of each row has its entry of `values`."""
        out, frame_indices = np.zeros(self.labels.shape, values.dtype), self.get_frame_indices()
        for frame_index in self.image.get_frame_indices():
            rows = (frame_indices == frame_index).all(axis=1) & (values != 0)
            if rows.any():
                ids, frame = self.objects["index"][rows], self.labels[frame_index]
                out[frame_index] = relabel_instances(frame, ids, values[rows], 0)
        return out


class LayerTableController:
    """A `TableController` for the layers that the user selects.

    Attributes
    ----------
    layers : dict
        The Labels layer for "labels" and, optionally, for "children" and "parents".
    uses_image : bool
        Whether the current image gives intensities, axes and the pixel size.
    is_volume : bool
        Without an image: whether the last three axes of the labels are spatial.
    """

    has_object_rows = accepts_gate = True
    gate_unit_ratio = 1.0

    def __init__(self, state: SessionState, start_task: StartTask) -> None:
        self._state, self._start_task = state, start_task
        self._overlays = ResultLayers(state.viewer, lambda layer: layer in self.layers.values())
        self.settings = JobSettings()
        self.layers: dict[str, Any] = {}
        self.uses_image, self.is_volume = True, False
        self.measured: MeasuredLayer | None = None
        self.highlighted_row: int | None = None
        self._is_active = False

    @property
    def tables(self) -> tuple[Table, Table]:
        return (self.measured.objects, self.measured.summary) if self.measured else ({}, {})

    @property
    def has_intensities(self) -> bool:
        return self.uses_image and self._state.images.current_image is not None

    @property
    def length_unit(self) -> str:
        if not (self.has_intensities or "labels" in self.layers):
            return "px"
        layout = self._get_source().get_layout()
        return (layout["units"] or "unit") if layout["spacing"] else "px"

    def is_overlay(self, layer: Any) -> bool:
        return layer in self._overlays.layers_by_role.values()

    def forget_layer(self, layer: Any) -> None:
        """Drop the references to a layer that was removed."""
        self._overlays.forget_layer(layer)
        self.layers = {role: other for role, other in self.layers.items() if other is not layer}
        if self.measured and layer in (self.measured.layer, self.measured.source.layer):
            self.measured = None

    def select_layer(self, role: str, layer: Any) -> None:
        """Use `layer`, or with None no layer, as the "labels", "children" or "parents"."""
        self.layers.pop(role, None)
        self.measured = None  # if the new layer cannot be measured, no stale table remains
        if layer is not None:
            self.layers[role] = layer
        self.update_settings()

    def update_settings(self, **changes: Any) -> None:
        """Change `settings`. Once the user has asked for a table, measure again."""
        vars(self.settings).update(changes)
        if self._is_active and "labels" in self.layers:
            self.start_measuring()

    def start_measuring(self) -> None:
        if "labels" not in self.layers:
            raise ValueError("Choose a Labels layer to measure.")
        self.highlighted_row, self._is_active = None, True
        source, layer, settings = self._get_source(), self.layers["labels"], replace(self.settings)
        read_spec = self._state.image.make_read_spec() if self.has_intensities else None
        layout = source.get_layout()
        arrays = {
            role: source.make_labels_spec(other).read_labels()
            for role, other in self.layers.items()
        }

        def measure_layer() -> MeasuredLayer:
            labels = arrays.pop("labels")
            image = read_spec.image.read() if read_spec else Image(labels, **layout)
            labels = validate_labels(image, labels)
            objects, summary = measure_and_summarise(
                labels if read_spec else image,
                None,
                settings.properties,
                image=image if read_spec else None,
                ring_width=settings.ring_width,
                gate=settings.gate,
                **arrays,
            )
            return MeasuredLayer(layer, source, image, labels, objects, summary)

        self._start_task("Measuring", measure_layer, self._show_measured)

    def highlight_rows(self, rows: Sequence[int], centre_view: bool = False) -> None:
        if (measured := self.measured) is None:
            return
        self.highlighted_row = rows[0] if len(rows) == 1 else None
        is_selected = np.isin(np.arange(len(measured.objects["index"])), rows)
        if isinstance(measured.labels, np.ndarray):
            mask = measured.rasterize_rows(is_selected.view(np.uint8))
            self._show_overlay(measured, make_highlight_layer(HIGHLIGHT_ROLE, mask, 0.7))
        if centre_view:
            row = {
                name.split(" (")[0]: values[rows[0]] for name, values in measured.objects.items()
            }
            spacing = get_spacing(measured.image)
            centroid = [row[f"centroid_{axis}"] for axis in "zyx"[-len(spacing) :]] / spacing
            point = [*measured.get_frame_indices()[rows[0]], *centroid]
            width = row["equivalent_diameter"] / spacing[-1]
            measured.source.centre_view(self._state.viewer, point, width)

    def _get_source(self) -> LayerSource:
        if self.has_intensities:
            return self._state.image.source
        return LayerSource((self.layers["labels"],), volume=self.is_volume)

    def _show_measured(self, measured: MeasuredLayer) -> None:
        name = measured.layer.name
        if measured.layer is not self.layers.get("labels"):
            return
        self.measured, classes = measured, measured.objects.get("class")
        with self._state.images.suspend_tracking():
            self._overlays.remove_layer(HIGHLIGHT_ROLE)
            if classes is None or not isinstance(measured.labels, np.ndarray):
                self._overlays.remove_layer(GATE_ROLE)
            else:
                data = measured.rasterize_rows(classes)
                self._show_overlay(measured, LayerData(GATE_ROLE, data, style=GATE_STYLE))
        self._state.runner.set_message(f"Measured {name}.")
        self._state.changed.emit()

    def _show_overlay(self, measured: MeasuredLayer, layer_data: LayerData) -> None:
        layers = self._state.viewer.layers
        with self._state.images.suspend_tracking():
            self._overlays.show_layer(measured.source, measured.layer.name, None, layer_data)
            layers.move(layers.index(self._overlays.layers_by_role[layer_data.role]), len(layers))
