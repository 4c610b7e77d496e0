"""Setting the pixel size of the current image, and copying it to the others."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from napari_o2p.kernels import parallel
from napari_o2p.widgets.logic.model_controller import ModelController
from napari_o2p.widgets.logic.open_image import OpenImage
from napari_o2p.widgets.logic.state import SessionState
from napari_o2p.widgets.logic.tasks import USER_ERRORS, Task
from napari_o2p.workflows.project.image import ProjectImage


class PixelSizeController:
    """The pixel size of an open image is the scale and unit of its layers."""

    def __init__(self, state: SessionState, models: ModelController) -> None:
        self._state, self._models = state, models

    def get_pixel_size(self) -> tuple[tuple[float, ...], str | None]:
        """Return the current image's spacing along each spatial axis, and its unit."""
        image = self._state.images.current_image
        if image is None:
            return (1.0, 1.0), None
        layout = image.source.get_layout()
        return layout["spacing"] or (1.0,) * image.source.spatial_ndim, layout["units"]

    def set_pixel_size(self, spacing: Sequence[float], unit: str | None) -> None:
        """Set the current image's `spacing` along each spatial axis. None as `unit` is pixels."""
        if min(spacing) <= 0:
            raise ValueError(f"The pixel size is {min(spacing)}; expected a positive number.")
        _rescale_layers(self._state.image, spacing, unit)
        self._state.viewer.reset_view()
        self._models.update_result(always=True)

    def copy_to_all_images(self) -> None:
        """Give every image with as many spatial axes the current image's pixel size."""
        state, project, (spacing, unit) = self._state, self._state.project, self.get_pixel_size()
        closed_entries = [x for x in project.images if x not in state.images.open_images]

        def has_same_axes(entry: ProjectImage) -> bool:
            try:
                return len(entry.read().spatial_axes) == len(spacing)
            except USER_ERRORS:
                return False

        def check_axes() -> list[bool]:
            return parallel.map_in_threads(has_same_axes, closed_entries, report_progress=True)

        def store_pixel_size(matches: list[bool]) -> None:
            entries = {x for x, is_match in zip(closed_entries, matches, strict=True) if is_match}
            for entry in entries:
                entry.layout = (entry.layout or {}) | {"spacing": spacing, "units": unit}
            for entry, image in state.images.open_images.items():
                if image.source.spatial_ndim == len(spacing):
                    _rescale_layers(image, spacing, unit)
                    entries.add(entry)
            state.object_counts = {}
            state.mark_edited()
            message = f"Set the pixel size of {len(entries):,} of {len(project.images):,} images."
            state.runner.set_message(message)

        state.runner.submit_task(Task("Setting the pixel size", check_axes, store_pixel_size))


def _rescale_layers(image: OpenImage, spacing: Sequence[float], unit: str | None) -> None:
    """Scale every layer of `image` about the world's origin, so that they stay aligned."""
    source = image.source
    source_axes = source.label_axes[-len(spacing) :]
    previous_sizes = np.abs(source.layer.scale[source_axes])
    for layer in image.all_layers:
        axes = source_axes if layer.ndim == source.layer.ndim else list(range(-len(spacing), 0))
        scale, translate = np.array(layer.scale, float), np.array(layer.translate, float)
        scale[axes] = scale[axes] / previous_sizes * spacing
        translate[axes] = translate[axes] / previous_sizes * spacing
        units: list[Any] = list(layer.units)
        for axis in axes:
            units[axis] = unit
        layer.scale, layer.translate, layer.units = scale, translate, tuple(units)
