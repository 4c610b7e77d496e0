"""The list of classes, and the brush that annotates them."""

from typing import Any, NamedTuple

from napari import layers
from psygnal import Signal

from napari_o2p.widgets.logic.annotations import find_pixels
from napari_o2p.widgets.logic.input_layers import InputLayerController
from napari_o2p.widgets.logic.label_edits import copy_labels
from napari_o2p.widgets.logic.model_controller import ModelController
from napari_o2p.widgets.logic.schemes import AnnotationUsage, ClassRow, ClassScheme
from napari_o2p.widgets.logic.state import SessionState
from napari_o2p.workflows.project.image import ProjectImage


class Brush(NamedTuple):
    layer: Any
    mode: str
    value: int
    size: int


class ClassController:
    """Adds, renames, deletes and selects classes. The job's scheme says what each value means."""

    brush_selected = Signal()

    def __init__(
        self, state: SessionState, input_layers: InputLayerController, models: ModelController
    ) -> None:
        self._state, self._input_layers, self._models = state, input_layers, models

    @property
    def _scheme(self) -> ClassScheme:
        return self._state.job_view.scheme

    @property
    def _usage(self) -> AnnotationUsage:
        state, get_counts = self._state, self._state.annotations.get_pixel_counts
        all_counts = [get_counts(entry) for entry in state.project.images]
        current_counts = get_counts(state.images.selected)
        return AnnotationUsage(state.settings, all_counts, current_counts, self.brush_value)

    @property
    def class_values(self) -> list[int]:
        return self._scheme.list_class_values(self._usage)

    @property
    def next_value(self) -> int:
        """The value for a new class, or for a new object on the current image."""
        return self._scheme.get_next_value(self._usage)

    @property
    def brush_value(self) -> int:
        """The value that the brush writes, or 0 if no brush is active."""
        layer = self._state.annotation_layer
        is_painting = isinstance(layer, layers.Labels) and layer.mode != "pan_zoom"
        return int(layer.selected_label) if is_painting else 0

    def list_rows(self) -> list[ClassRow]:
        return self._scheme.list_rows(self._usage)

    def select_brush_value(self, value: int) -> None:
        self._state.require_unlocked()
        layer = self._input_layers.activate_annotation_layer()
        self.brush_selected.emit()
        layer.selected_label, layer.mode = value, "paint"
        self._state.changed.emit()

    def get_brush(self) -> Brush | None:
        """Return the state of napari's brush on the annotation layer, or None if it is off."""
        layer = self._state.annotation_layer
        if not isinstance(layer, layers.Labels) or layer.mode == "pan_zoom":
            return None
        return Brush(layer, layer.mode, layer.selected_label, layer.brush_size)

    def restore_brush(self, brush: Brush) -> None:
        """Continue with `brush` on the current image, which may be another one."""
        layer, value = self._input_layers.activate_annotation_layer(), brush.value
        if layer is not brush.layer:
            value = self._scheme.carry_over_value(self._usage, value)
        self.select_brush_value(value)
        layer.mode, layer.brush_size = brush.mode, brush.size

    def select_row(self, number: int) -> None:
        """Select the brush for a row of the class list, counted from 1."""
        rows = self.list_rows()
        if number <= len(rows):
            self.select_brush_value(self._scheme.get_row_value(self._usage, rows[number - 1]))

    def add_class(self) -> None:
        """Select the brush for a new class or a new object."""
        value = self.next_value
        self._register_class(value)
        self.select_brush_value(value)

    def rename_class(self, value: int, name: str) -> None:
        value = self._scheme.get_class_value(self._usage, value)
        self._register_class(value)
        self._state.settings.classes[value] = name.strip()
        self._models.update_settings()

    def delete_class(self, value: int) -> None:
        """Remove a class from the list, and its annotations from every image."""
        state = self._state
        self._register_class(value)
        state.settings.classes.pop(value, None)
        for entry in state.project.images:
            if state.annotations.get_pixel_counts(entry)[value]:
                self._erase_value(entry, value)
                state.annotations.schedule_count(entry)
        if self.brush_value == value:
            self.select_brush_value(next(other for other in self.class_values if other != value))
        state.mark_modified()
        state.changed.emit()

    def _erase_value(self, entry: ProjectImage, value: int) -> None:
        job, image = self._state.project.job, self._state.images.open_images.get(entry)
        if image is None:  # the autosave recognizes unchanged arrays by their identity
            labels = copy_labels(entry.paint[job], entry.paint[job].shape, entry.paint[job].dtype)
            labels[find_pixels(labels, value)] = 0
            entry.paint[job] = labels
        elif isinstance(layer := image.annotation_layers[job], layers.Labels):
            layer.data_setitem(find_pixels(layer.data, value), 0)
        else:
            raise ValueError(
                f"{layer.name} is not a Labels layer. Delete this class's items there."
            )

    def _register_class(self, value: int) -> None:
        settings = self._state.settings
        values = self._scheme.list_values_to_register(self._usage, value)
        settings.classes = dict.fromkeys(values, "") | settings.classes
