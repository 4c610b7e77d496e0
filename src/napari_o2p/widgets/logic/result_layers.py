"""Result layers, which are updated in place unless the user has edited them or uses them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from napari.layers import Layer
from napari.utils.colormaps import CyclicLabelColormap, label_colormap
from psygnal import Signal

from napari_o2p.images.tiles import Slices, get_slices_shape, make_full_slices, make_relative_slices
from napari_o2p.io.overlay import COLOURS
from napari_o2p.widgets.logic.sources import LayerSource, get_shear_matrix

HIGHLIGHT_ROLE = "marker"


def make_class_colormap() -> CyclicLabelColormap:
    """Return napari's label colormap, starting with colours that are easier to tell apart."""
    colors = label_colormap(49, 0.5).colors.copy()
    colors[1 : 1 + len(COLOURS), :3] = COLOURS / 255
    return CyclicLabelColormap(colors=colors)


def make_highlight_layer(role: str, mask: np.ndarray, opacity: float = 0.5) -> LayerData:
    """Return a layer that shows 1 in yellow and 2 in orange."""
    colors = CyclicLabelColormap(colors=["transparent", "#f0e442", "#e69f00"])
    return LayerData(role, mask.astype(np.uint8), style={"colormap": colors, "opacity": opacity})


@dataclass
class LayerData:
    """An array to show. `style` applies when its layer is made, `state` at every update."""

    role: str
    data: np.ndarray
    kind: str = "labels"
    style: dict[str, Any] = field(default_factory=dict)
    state: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # The user may edit a Labels layer; comparing it with `data` detects that.
        self.displayed_data = self.data.copy() if self.kind == "labels" else self.data


@dataclass
class _DisplayedLayer:
    layer: Any
    original: np.ndarray
    slices: Slices


class ResultLayers:
    """The layers of one image's results, by role. `is_input` says whether a layer is an input."""

    edited = Signal()

    def __init__(self, viewer: Any, is_input: Callable[[Any], bool]) -> None:
        self._viewer, self._is_input = viewer, is_input
        self._displayed: dict[str, _DisplayedLayer] = {}
        self.released_layers: list[Any] = []

    @property
    def layers_by_role(self) -> dict[str, Any]:
        return {role: displayed.layer for role, displayed in self._displayed.items()}

    def forget_layer(self, layer: Any) -> None:
        self._displayed = {role: x for role, x in self._displayed.items() if x.layer is not layer}
        self.released_layers = [other for other in self.released_layers if other is not layer]

    def remove_layer(self, role: str) -> None:
        """Remove a layer, unless the user has edited it or uses it as an input."""
        if self._get_managed_layer(role) is not None:
            self._viewer.layers.remove(self._displayed.pop(role).layer)

    def release_edited_layers(self) -> None:
        """Hand the layers that the user has edited or uses as inputs over to the user."""
        for role in self.layers_by_role:
            self._get_managed_layer(role)

    def show_layer(
        self, source: LayerSource, name: str, slices: Slices | None, layer_data: LayerData
    ) -> None:
        layers = self._viewer.layers
        if source.layer not in list(layers):
            raise ValueError(f"{name} was removed, so there is nowhere to show the result.")
        data, transforms = (
            source.insert_channel_axis(layer_data.displayed_data),
            source.get_transforms(slices),
        )
        if (
            layer := self._get_managed_layer(layer_data.role)
        ) is not None and layer.ndim != data.ndim:
            self.remove_layer(layer_data.role)
            layer = None
        is_new = layer is None
        if layer is None:
            options = {"name": f"{name} {layer_data.role}", **transforms, **layer_data.style}
            image_options = {"rgb": False} if layer_data.kind == "image" else {}
            contour = options.pop("contour", 0)  # which a layer does not take when it is made
            layer = Layer.create(data, options | image_options, layer_data.kind)
            if contour:
                layer.contour = contour
        self._displayed[layer_data.role] = _DisplayedLayer(
            layer,
            source.insert_channel_axis(layer_data.data),
            slices or make_full_slices(source.shape),
        )
        if is_new:
            self._insert_layer(layer, source, on_top=layer_data.role == HIGHLIGHT_ROLE)
        else:
            with self.edited.blocked():
                layer.data = data
            _set_transforms(layer, transforms)
        for attribute, value in layer_data.state.items():
            if not _is_same_value(
                getattr(layer, attribute), value
            ):  # each change redraws the layer
                setattr(layer, attribute, value)

    def update_region(
        self, source: LayerSource, name: str, slices: Slices, layer_data: LayerData
    ) -> None:
        """Replace the region `slices` of a result, or show only it if the layer lacks it."""
        layer, displayed = (
            self._get_managed_layer(layer_data.role),
            self._displayed.get(layer_data.role),
        )
        if not (
            displayed
            and contains_slices(displayed.slices, slices)
            and layer.dtype == layer_data.data.dtype
        ):
            self.show_layer(source, name, slices, layer_data)
            return
        displayed.original = displayed.original.copy()  # it belongs to the last result
        for array in (layer.data, displayed.original):
            array.reshape(get_slices_shape(displayed.slices))[
                make_relative_slices(slices, displayed.slices)
            ] = layer_data.data
        with self.edited.blocked():
            layer.refresh(extent=False, thumbnail=False)

    def get_edited_labels(self, role: str) -> np.ndarray | None:
        """Return a layer's labels if the user has changed them, or else None."""
        displayed = self._displayed.get(role)
        if displayed is None or displayed.layer.data is displayed.original:
            return None
        if np.array_equal(displayed.layer.data, displayed.original):
            return None
        return np.array(displayed.layer.data)

    def _get_managed_layer(self, role: str) -> Any:
        """Return the layer of `role`. One that is edited or in use is renamed and released."""
        displayed = self._displayed.get(role)
        if displayed is None:
            return None
        edited = self.get_edited_labels(role) is not None
        if edited or self._is_input(displayed.layer):
            self.released_layers.append(self._displayed.pop(role).layer)
            displayed.layer.name += " (edited)" if edited else " (kept)"
            return None
        return displayed.layer

    def _insert_layer(self, layer: Any, source: LayerSource, on_top: bool) -> None:
        """Insert `layer` below the annotations, and keep the selection for the brush."""
        layers = self._viewer.layers
        selected, image_index = list(layers.selection), layers.index(source.layer)
        input_indices = [
            n for n, other in enumerate(layers) if n > image_index and self._is_input(other)
        ]
        layers.insert(input_indices[-1] if input_indices and not on_top else len(layers), layer)
        layers.selection = selected or [layer]
        if not on_top and hasattr(layer.events, "paint"):
            for emitter in (layer.events.paint, layer.events.set_data):  # undo sends only set_data
                emitter.connect(lambda _: self.edited.emit())


def _is_same_value(first: Any, second: Any) -> bool:
    return np.array_equal(getattr(first, "colors", first), getattr(second, "colors", second))


def contains_slices(outer: Slices, slices: Slices) -> bool:
    pairs = zip(outer, slices, strict=False)
    return len(outer) == len(slices) and all(
        a.start <= b.start and b.stop <= a.stop for a, b in pairs
    )


def _set_transforms(layer: Any, transforms: dict[str, Any]) -> None:
    """Set only the transforms that differ, as each one redraws the layer."""
    current_transforms = {name: getattr(layer, name) for name in transforms}
    current_transforms |= {"affine": layer.affine.affine_matrix, "shear": get_shear_matrix(layer)}
    for name, value in transforms.items():
        if not np.array_equal(current_transforms[name], value):
            setattr(layer, name, value)
