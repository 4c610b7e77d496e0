"""Creating and choosing the layers that training reads: annotations and regions."""

from pathlib import Path
from typing import Any

from napari import layers

from napari_o2p.io.files import read_annotations
from napari_o2p.widgets.logic.job_views import JOB_VIEWS
from napari_o2p.widgets.logic.open_image import BRUSH_SIZE, OpenImage
from napari_o2p.widgets.logic.result_layers import make_class_colormap
from napari_o2p.widgets.logic.state import SessionState
from napari_o2p.widgets.logic.tasks import Task


class InputLayerController:
    """Each open image has at most one annotation layer and one region layer for each job."""

    def __init__(self, state: SessionState) -> None:
        self._state = state

    def create_annotation_layer(self, select_brush: bool = True) -> Any:
        """Add an empty annotation layer for the current image, and return it."""
        state, image = self._state, self._state.image
        had_annotations = bool(state.annotations.get_pixel_counts(image.entry))
        if state.annotation_layer is not None:
            state.annotation_layer.visible = False
        state.annotations.start_empty(image.entry)
        self._set_default_background()
        layer = state.images.add_annotation_layer(image, state.project.job)
        state.images.isolate_layers()
        layer.selected_label = state.job_view.scheme.first_value
        layer.mode = "paint" if select_brush else "pan_zoom"
        if had_annotations:
            state.mark_edited()
        return layer

    def activate_annotation_layer(self) -> Any:
        """Select the current image's annotation layer, creating it if necessary, and return it."""
        state = self._state
        layer = state.annotation_layer or self.create_annotation_layer(select_brush=False)
        if not isinstance(layer, layers.Labels):
            raise ValueError(f"{layer.name} is not a Labels layer. Annotate there, or press New.")
        state.images.isolate_layers()
        state.viewer.layers.selection.active, layer.visible = layer, not state.is_locked
        return layer

    def use_layer(self, layer: Any, as_regions: bool = False) -> None:
        """Use `layer`, which may be None, as the current image's annotations or regions."""
        state, image, job = self._state, self._state.image, self._state.project.job
        layers_by_job = image.region_layers if as_regions else image.annotation_layers
        previous = layers_by_job.pop(job, None)
        was_managed = previous is not None and "o2p" in previous.metadata
        if was_managed and not as_regions and state.job_view.default_background is not None:
            state.settings.background = None  # the user's layer may follow another convention
        if layer is not None:
            layers_by_job[job] = layer
        if isinstance(layer, layers.Points):  # clicks never cover every object
            self._set_default_background()
        if not as_regions:  # so that its content is reported as an edit once it is counted
            state.annotations.start_empty(image.entry)
        state.images.isolate_layers(include_images=layer is not None)
        state.annotations.schedule_count(image.entry)
        state.mark_edited()

    def open_mask(self, image: OpenImage, path: Path) -> None:
        """Use a mask file, or another program's annotations, as the annotations of `image`."""
        state = self._state
        entry, scheme = image.make_read_spec().image, state.job_view.scheme
        class_names = state.settings.class_names

        def add_mask_layer(annotations: Any) -> None:
            mask, file_class_names = scheme.convert_annotations(annotations)
            if mask.shape != image.source.shape:
                raise ValueError(f"The mask has shape {mask.shape}; expected {image.source.shape}.")
            state.settings.classes |= file_class_names
            state.images.select_image(image.entry)
            layer = image.create_labels_layer("mask", mask, colormap=make_class_colormap())
            layer.name = path.stem
            self.use_layer(state.viewer.add_layer(layer))

        def read_mask() -> Any:
            return read_annotations(path, entry.read(), class_names)

        state.runner.submit_task(Task("Opening", read_mask, add_mask_layer))

    def adopt_samples(self) -> None:
        """Set up new sample data, whose annotation layer names its job, image and classes."""
        for layer in list(self._state.viewer.layers):
            if isinstance(layer, layers.Labels) and layer.metadata.get("o2p", {}).get("image"):
                self._adopt_sample(layer, layer.metadata["o2p"])

    def _adopt_sample(self, layer: Any, metadata: dict[str, Any]) -> None:
        state = self._state
        stack = list(state.viewer.layers)
        below = [x for x in stack[: stack.index(layer)] if not state.images.is_result(x)]

        def find_layer(name: str | None) -> Any:
            # A sample that is opened twice gets numbered names, so take the nearest.
            return next((x for x in below[::-1] if x.name.split(" [")[0] == name), None)

        job, image = metadata["job"], state.images.find_by_layer(find_layer(metadata.pop("image")))
        if image is None:
            return
        image.annotation_layers[job] = layer
        if (regions := find_layer(metadata.get("regions"))) is not None:
            image.region_layers[job] = regions
        layer.colormap, layer.brush_size = make_class_colormap(), BRUSH_SIZE
        layer.opacity = JOB_VIEWS[job].annotation_opacity
        state.set_job(job)
        state.settings.classes |= metadata.get("class_names", {})
        self._set_default_background()
        state.images.select_image(image.entry)

    def _set_default_background(self) -> None:
        if self._state.settings.background is None:
            self._state.settings.background = self._state.job_view.default_background
