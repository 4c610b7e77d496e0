"""The mouse tools that add and correct objects: which one is active, and its mouse events."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from napari_o2p.widgets.logic import corrections
from napari_o2p.widgets.logic.classes import ClassController
from napari_o2p.widgets.logic.gestures import GestureProcessor
from napari_o2p.widgets.logic.highlighting import Highlighter
from napari_o2p.widgets.logic.input_layers import InputLayerController
from napari_o2p.widgets.logic.open_image import OpenImage
from napari_o2p.widgets.logic.state import SessionState

CLICK_TOLERANCE = 4  # screen pixels; a gesture that moves less is a click
RIGHT_BUTTON = 2  # in napari's mouse events


class Tool(NamedTuple):
    key: str
    description: str


TOOLS = {
    "Add": Tool(
        "A",
        "Click on an object, or draw round it. Shift-click extends the last one, and a right "
        "click trims it.",
    ),
    "Delete": Tool(
        "D", "Click on a wrong object, or drag over several. Shift also marks it as background."
    ),
    "Split": Tool("S", "Draw a stroke across an object."),
    "Merge": Tool("G", "Draw a stroke from one object into another."),
    "Accept": Tool("K", "Click on an object that is right, or drag over several."),
}


class ObjectTools:
    """`current_tool` receives its mouse events through the current image's annotation layer.

    It follows a change of image, and ends when another layer or one of napari's modes is selected.
    """

    def __init__(
        self,
        state: SessionState,
        input_layers: InputLayerController,
        classes: ClassController,
        highlighter: Highlighter,
        gestures: GestureProcessor,
    ) -> None:
        self._state, self._input_layers = state, input_layers
        self._highlighter, self._gestures = highlighter, gestures
        self.current_tool: str | None = None
        self._layer: Any = None
        self._image: OpenImage | None = None
        state.viewer.layers.selection.events.active.connect(self._check_layer)
        state.viewer.dims.events.ndisplay.connect(self._check_layer)
        state.images.changed.connect(self._check_layer)
        state.image_changed.connect(self.restore_tool)
        state.job_closing.connect(self.deactivate_tool)
        classes.brush_selected.connect(self.deactivate_tool)

    @property
    def key_bindings(self) -> dict[str, Callable[[], object]]:
        keys = {tool.key: partial(self._on_tool_key, name) for name, tool in TOOLS.items()}
        return {**keys, "Escape": self.deactivate_tool}

    def _on_tool_key(self, name: str) -> None:
        if self._state.job_view.has_tools:
            self.select_tool(name)

    def select_tool(self, name: str | None) -> None:
        state = self._state
        if name is None and self.current_tool is None:
            return
        if name is not None and not state.job_view.has_tools:
            raise ValueError("The tools need one colour for each object. Choose that in Settings.")
        if name is not None and state.viewer.dims.ndisplay == 3:
            raise ValueError("The tools work on a plane. Switch napari to its 2D view.")
        if self.current_tool and state.runner.message == TOOLS[self.current_tool].description:
            state.runner.set_message("")
        self._detach_layer()
        self.current_tool = None
        try:
            if name is not None:
                self._attach_layer()
                self.current_tool = name
                state.runner.set_message(TOOLS[name].description)
        finally:
            state.changed.emit()

    def deactivate_tool(self) -> None:
        self.select_tool(None)

    def restore_tool(self) -> None:
        """Continue with the current tool after a change of image."""
        state = self._state
        if self.current_tool and self._layer is None and state.images.current_image:
            state.with_error_handling(partial(self.select_tool, self.current_tool), quiet=True)()

    def apply_gesture(self, positions: Sequence[Any], modifier: int = 0) -> None:
        """Apply the current tool, as `GestureProcessor.submit_gesture` describes."""
        if self.current_tool is None:
            raise ValueError("No tool is active. Select one first.")
        self._gestures.submit_gesture(self.current_tool, positions, modifier)

    def _attach_layer(self) -> None:
        layer = self._input_layers.activate_annotation_layer()
        layer.mode, layer.mouse_pan = "pan_zoom", False
        layer.mouse_drag_callbacks.append(self._on_mouse_drag)
        layer.mouse_move_callbacks.append(self._on_mouse_move)
        layer.events.mode.connect(self._check_layer)
        layer.bind_key("Space", self._on_pan_key, overwrite=True)
        self._layer, self._image = layer, self._state.image

    def _detach_layer(self) -> None:
        layer, self._layer, self._image = self._layer, None, None
        if layer is not None:
            layer.mouse_drag_callbacks.remove(self._on_mouse_drag)
            layer.mouse_move_callbacks.remove(self._on_mouse_move)
            layer.events.mode.disconnect(self._check_layer)
            layer.bind_key("Space", None, overwrite=True)
            layer.mouse_pan = layer.mode == "pan_zoom"
            self._gestures.cancel_preview()

    def _check_layer(self, _: object = None) -> None:
        """Release the layer if it can no longer serve the tool."""
        state, layer = self._state, self._layer
        if layer is None or state.images.is_updating:
            return
        active = state.viewer.layers.selection.active
        if state.images.current_image is not self._image:
            self._detach_layer()  # until `restore_tool`
        elif (
            layer.mode != "pan_zoom"
            or layer is not state.annotation_layer
            or (active not in (layer, None) and not state.images.is_result(active))
            or state.viewer.dims.ndisplay == 3  # where dragging must rotate the view
            or not state.job_view.has_tools
        ):
            self.deactivate_tool()

    def _on_pan_key(self, layer: Any) -> Iterator[None]:
        layer.mouse_pan = True
        yield
        layer.mouse_pan = layer is not self._layer

    def _on_mouse_drag(self, layer: Any, event: Any) -> Iterator[None]:
        if layer.mouse_pan:
            return
        positions, start, is_drag = [event.position], np.array(event.pos), False
        modifier = -1 if event.button == RIGHT_BUTTON else int("Shift" in event.modifiers)
        self._gestures.cancel_preview()
        yield
        while event.type == "mouse_move":
            positions.append(event.position)
            is_drag |= bool(np.abs(np.array(event.pos) - start).max() >= CLICK_TOLERANCE)
            if is_drag:
                self._show_trail(positions)
            yield
        gesture = partial(self.apply_gesture, positions if is_drag else positions[:1], modifier)
        self._state.with_error_handling(gesture, quiet=True)()

    def _on_mouse_move(self, _: Any, event: Any) -> None:
        if self.current_tool == "Add" and not event.is_dragging:
            preview = partial(self._gestures.preview_click, event.position)
            self._state.with_error_handling(preview, quiet=True)()

    def _show_trail(self, positions: Sequence[Any]) -> None:
        source, viewer = self._state.image.source, self._state.viewer
        stroke = np.array([source.world_to_pixel(viewer, position) for position in positions])
        if len(points := corrections.rasterize_stroke(stroke, source.shape)):
            origin = points.min(axis=0)
            mask = corrections.points_to_mask(points - origin, tuple(np.ptp(points, axis=0) + 1))
            self._highlighter.highlight_mask(mask, origin.tolist())
