"""The project's images in a viewer. The visible one is the one that is annotated."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from napari import layers
from psygnal import Signal

from napari_o2p.images.image import Image
from napari_o2p.jobs.job import JOBS
from napari_o2p.widgets.logic.file_layers import create_image_layers, make_layer_source
from napari_o2p.widgets.logic.job_views import JOB_VIEWS, get_job_view
from napari_o2p.widgets.logic.open_image import BRUSH_SIZE, OpenImage
from napari_o2p.widgets.logic.read_specs import ImageReadSpec, LabelsReadSpec
from napari_o2p.widgets.logic.result_layers import HIGHLIGHT_ROLE, ResultLayers, make_class_colormap
from napari_o2p.widgets.logic.sources import LayerSource
from napari_o2p.workflows.project.image import ProjectImage, has_annotations
from napari_o2p.workflows.project.project import Project

REGIONS_OPACITY = 0.15


@dataclass(frozen=True)
class ProjectSnapshot:
    """The project at one moment. A worker completes it by calling `read_annotations`."""

    project: Project
    read_specs: dict[ProjectImage, ImageReadSpec]  # of the images that are open
    copies: dict[ProjectImage, ProjectImage]  # from the session's images to this project's

    def read_annotations(self) -> dict[int, str | None]:
        """Copy the layers' labels into `project`. Return the code for each array, by its ``id``."""
        codes = {}
        for image in self.read_specs:
            for arrays in (image.paint, image.regions):
                for job, read_spec in arrays.items():
                    arrays[job] = read_spec.read_labels()
                    codes[id(arrays[job])] = read_spec.source_code
        return codes


class ImageList:
    """Every Image layer of the user's is in the list, and so is every file that was added.

    A file has layers only while it is `current_image`. A file that is missing can be `selected`
    too.
    """

    changed = Signal()
    removing = Signal()
    results_edited = Signal()
    input_changed = Signal(list)  # an input layer was removed or transformed; the affected jobs
    orphaned = Signal()  # someone must call `remove_orphaned_layers` after the current event

    def __init__(self, viewer: Any, project: Project) -> None:
        self.viewer, self.project = viewer, project
        self.open_images: dict[ProjectImage, OpenImage] = {}
        self.selected: ProjectImage | None = None
        self.is_updating = False
        # Annotations that leave the viewer together with their file's layers stay in the project.
        self._removed: dict[Any, Callable[[], None]] = {}
        self._orphaned_layers: list[Any] = []

    def connect_events(self) -> None:
        events = self.viewer.layers.events
        events.inserted.connect(self._on_layer_inserted)
        events.removing.connect(self._on_layer_removing)
        events.removed.connect(self._on_layer_removed)
        events.reordered.connect(self._select_visible_image)
        self.viewer.layers.selection.events.active.connect(self._on_layer_activated)
        for layer in list(self.viewer.layers):
            self._adopt_layer(layer)
        self._select_visible_image()

    @property
    def current_image(self) -> OpenImage | None:
        return self.open_images.get(self.selected) if self.selected else None

    def require_current_image(self) -> OpenImage:
        if self.current_image is None:
            raise ValueError("Open an image first. File > Open Sample has some to try.")
        return self.current_image

    def find_by_layer(self, layer: Any) -> OpenImage | None:
        """Return the image that `layer` belongs to, preferring the current one."""
        images = filter(None, [self.current_image, *self.open_images.values()])
        return next((image for image in images if layer in image.all_layers), None)

    def is_input_layer(self, layer: Any) -> bool:
        return any(layer in image.input_layers for image in self.open_images.values())

    def is_result(self, layer: Any) -> bool:
        return any(
            layer in image.results.layers_by_role.values() for image in self.open_images.values()
        )

    def is_marker(self, layer: Any) -> bool:
        return any(
            layer is image.results.layers_by_role.get(HIGHLIGHT_ROLE)
            for image in self.open_images.values()
        )

    @property
    def is_missing(self) -> bool:
        """Whether the selected image cannot be found, or its file has been replaced."""
        entry = self.selected if self.current_image is None else None
        return entry is not None and (entry.is_missing or entry.is_replaced)

    @contextmanager
    def suspend_tracking(self) -> Iterator[None]:
        """Ignore the events of the layer changes made inside, and emit `changed` afterwards."""
        previous, self.is_updating = self.is_updating, True
        try:
            yield
        finally:
            self.is_updating = previous
        if not previous:
            self.changed.emit()

    def select_image(self, entry: ProjectImage | None, loaded: Image | None = None) -> None:
        """Show an image and none of the others. A file needs its `loaded` content."""
        with self.suspend_tracking():
            for image in list(self.open_images.values()):
                if image.loaded and image.entry is not entry:
                    self._close_image(image)
            self.remove_orphaned_layers()
            self.selected = entry
            if entry and loaded and entry not in self.open_images:
                self._open_image(entry, loaded)
            self.isolate_layers()

    def isolate_layers(self, include_images: bool = True) -> None:
        """Hide what belongs to other images and other jobs, and show the rest."""
        job, current = self.project.job, self.current_image
        visible_layers = []
        if current is not None:
            job_layers = [current.annotation_layers.get(job), current.region_layers.get(job)]
            visible_layers = [
                x for x in current.all_layers if x in job_layers or x not in current.input_layers
            ]
        with self.suspend_tracking():
            for image in self.open_images.values():
                for layer in image.all_layers:
                    is_exempt = not include_images and layer in image.source.layers
                    if layer.visible and layer not in visible_layers and not is_exempt:
                        image.hidden.append(layer)
                        layer.visible = False
            if current is not None:
                for layer in visible_layers:
                    if layer in current.hidden or layer in current.source.layers:
                        layer.visible = True
                current.hidden = [layer for layer in current.hidden if layer not in visible_layers]
                selection = self.viewer.layers.selection
                if self.find_by_layer(selection.active) and selection.active not in visible_layers:
                    selection.active = current.annotation_layers.get(job, current.source.layer)

    def set_source(self, image: OpenImage, source: LayerSource) -> None:
        """Change how `image` is read. Layers that become its channels leave the list."""
        with self.suspend_tracking():
            previous, image.source = image.source, source
            if source.shape != previous.shape:  # they refer to results on other axes
                image.entry.rejections, image.entry.review_edits = (), None
            for other in list(self.open_images.values()):
                if other is not image and other.source.layer in source.layers:
                    self._unregister_image(other)
            for layer in previous.layers:
                self._adopt_layer(layer, join_channels=False)
            for layer in source.layers:
                layer.visible = True

    def add_annotation_layer(self, image: OpenImage, job: str, data: Any = None) -> Any:
        style = {"opacity": JOB_VIEWS[job].annotation_opacity, "colormap": make_class_colormap()}
        layer = image.create_labels_layer("paint", data, metadata={"o2p": {"job": job}}, **style)
        layer.brush_size, image.annotation_layers[job] = BRUSH_SIZE, layer
        layer.visible = not (self.project.locked and get_job_view(self.project, job).has_tools)
        with self.suspend_tracking():
            self.viewer.add_layer(layer)
        return layer

    def add_region_layer(self, image: OpenImage, job: str, data: Any) -> Any:
        """Add a layer of regions, directly above the image's own layers."""
        layer = image.create_labels_layer("regions", data, opacity=REGIONS_OPACITY)
        image.region_layers[job], viewer_layers = layer, self.viewer.layers
        with self.suspend_tracking():
            selection = list(viewer_layers.selection)
            viewer_layers.insert(max(map(viewer_layers.index, image.source.layers)) + 1, layer)
            viewer_layers.selection = selection or [layer]
        return layer

    def remove_orphaned_layers(self) -> None:
        """Remove the remaining layers of the images that have been closed."""
        orphans, self._orphaned_layers = self._orphaned_layers, []
        with self.suspend_tracking(), self.viewer.layers.batched_update():
            for layer in orphans:
                if layer in list(self.viewer.layers) and not self.find_by_layer(layer):
                    self.viewer.layers.remove(layer)

    def remove_image(self, entry: ProjectImage) -> None:
        """Take an image out of the project, and its layers out of the viewer."""
        with self.suspend_tracking():
            if image := self.open_images.get(entry):
                self._close_image(image)
                self.remove_orphaned_layers()
            self.project.images.remove(entry)
            self.selected = None if self.selected is entry else self.selected

    def replace_project(self, project: Project) -> None:
        """Switch to `project`. The user's own layers stay, as images without annotations."""
        with self.suspend_tracking():
            self.select_image(None)
            self.project, self.open_images = project, {}
            for layer in list(self.viewer.layers):
                self._adopt_layer(layer)

    def commit_removals(self) -> None:
        """Make the removal of annotation layers final: closing their image no longer keeps them."""
        self._removed.clear()

    def take_snapshot(self, job: str | None = None) -> ProjectSnapshot:
        """Copy the project. With `job`, take and validate only that job's annotations."""
        self.commit_removals()
        annotated_images = [x for x in self.open_images.values() if job in x.annotation_layers]
        channel_names = (
            annotated_images[0].source.get_layout()["channel_names"] or ()
            if annotated_images
            else None
        )
        read_specs, copies = {}, {}
        for entry in self.project.images:
            entry_copy = replace(entry, paint=dict(entry.paint), regions=dict(entry.regions))
            if image := self.open_images.get(entry):
                read_spec = image.make_read_spec(channel_names, check=image in annotated_images)
                entry_copy, read_specs[read_spec.image] = read_spec.image, read_spec
                entry_copy.paint, entry_copy.regions = self._get_label_specs(image, job)
            copies[entry] = entry_copy
        project = self.project.copy_with_images(list(copies.values()))
        project.current = self.project.images.index(self.selected) if self.selected else 0
        return ProjectSnapshot(project, read_specs, copies)

    def _get_label_specs(
        self, image: OpenImage, job: str | None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        def make_read_spec(name: str, layer: Any) -> LabelsReadSpec:
            by_object = get_job_view(self.project, name).scheme.by_object
            return image.source.make_labels_spec(layer, by_object, check=job is not None)

        jobs = list(JOBS) if job is None else [job] if job in image.annotation_layers else []
        annotations, regions = (
            {
                name: make_read_spec(name, layers_by_job[name])
                for name in jobs
                if name in layers_by_job
            }
            for layers_by_job in (image.annotation_layers, image.region_layers)
        )
        return annotations, regions

    def _open_image(self, entry: ProjectImage, loaded: Image) -> None:
        source = create_image_layers(replace(loaded, **entry.layout or {}), entry.name)
        image = self._register_image(entry, source, loaded)
        for layer in source.layers:
            self.viewer.add_layer(layer)
        for job, data in entry.regions.items():
            self.add_region_layer(image, job, data)
        for job, data in entry.paint.items():
            self.add_annotation_layer(image, job, data)
        self.viewer.reset_view()

    def _close_image(self, image: OpenImage) -> None:
        """Store the annotations in the project, and orphan the layers but for edited results."""
        for restore in self._removed.values():
            restore()
        self._removed.clear()
        entry = image.entry
        entry.layout = image.make_read_spec(check=False).image.layout
        entry.paint, entry.regions = (
            {job: read_spec.read_labels(copy=False) for job, read_spec in layers_by_job.items()}
            for layers_by_job in self._get_label_specs(image, None)
        )
        entry.paint = {
            job: annotations
            for job, annotations in entry.paint.items()
            if has_annotations(annotations)
        }
        image.results.release_edited_layers()
        del self.open_images[entry]
        for layer in image.all_layers[::-1]:
            if layer in image.results.released_layers:
                layer.visible = False
            else:
                self._orphaned_layers.append(layer)

    def _register_image(
        self, entry: ProjectImage, source: LayerSource, loaded: Image | None
    ) -> OpenImage:
        results = ResultLayers(self.viewer, self.is_input_layer)
        results.edited.connect(self.results_edited.emit)
        image = self.open_images[entry] = OpenImage(entry, source, results, loaded)
        for layer in source.layers:
            layer.events.visible.connect(self._select_visible_image)
            for emitter in (layer.events.data, layer.events.scale, layer.events.units):
                emitter.connect(self._on_image_layer_changed)
        return image

    def _unregister_image(self, image: OpenImage) -> None:
        del self.open_images[image.entry]
        self.project.images.remove(image.entry)

    def _adopt_layer(self, layer: Any, join_channels: bool = True) -> None:
        """Add an Image layer to the list or, with `join_channels`, to its file's other channels."""
        if not isinstance(layer, layers.Image) or self.find_by_layer(layer) is not None:
            return
        source = make_layer_source(layer, self.viewer.layers)
        for image in self.open_images.values():
            if join_channels and source.file is not None and image.source.file is source.file:
                image.source = replace(image.source, layers=(*image.source.layers, layer))
                return
        self.project.images.append(ProjectImage(layer.name))
        self._register_image(self.project.images[-1], source, None)

    def _on_layer_inserted(self, event: Any) -> None:
        if not self.is_updating and self.find_by_layer(event.value) is None:
            with self.suspend_tracking():
                self._adopt_layer(event.value)
            if isinstance(event.value, layers.Image):
                self._select_visible_image()

    def _on_layer_removing(self, _: object) -> None:
        if not self.is_updating:
            self.removing.emit()

    def _on_layer_removed(self, event: Any) -> None:
        layer = event.value
        with self.suspend_tracking():
            for image in list(self.open_images.values()):
                image.results.forget_layer(layer)
                for layers_by_job in (image.annotation_layers, image.region_layers):
                    for job in [job for job in layers_by_job if layers_by_job[job] is layer]:
                        self._removed[layer] = partial(layers_by_job.update, {job: layer})
                        del layers_by_job[job]
                        self.input_changed.emit([job])
                if layer in image.source.layers:
                    self._on_image_layer_removed(image, layer)
        if isinstance(layer, layers.Image) and self.current_image is None:
            self._select_visible_image()

    def _on_image_layer_removed(self, image: OpenImage, layer: Any) -> None:
        if image.loaded:
            # napari may be about to remove the other layers itself, and fails if they are gone.
            self._close_image(image)
            self.orphaned.emit()
            return
        self._report_input_change(image)
        if layer is not image.source.layer:
            remaining_layers = tuple(other for other in image.source.layers if other is not layer)
            image.source = replace(image.source, layers=remaining_layers)
        else:
            self._unregister_image(image)
            self.selected = None if self.selected is image.entry else self.selected
            for other in image.source.layers[1:]:
                self._adopt_layer(other)

    def _on_image_layer_changed(self, event: Any) -> None:
        if image := self.find_by_layer(event.source):
            self._report_input_change(image)

    def _report_input_change(self, image: OpenImage) -> None:
        """Report a change of `image` itself, unless it is a layer that the project ignores."""
        if image.loaded or image.input_layers or image.entry.has_user_data:
            self.input_changed.emit(list(image.annotation_layers))

    def _select_visible_image(self, _: object = None) -> None:
        """Select the image that the user sees: the top one that covers those below it."""
        images_by_layer = {
            x: image for image in self.open_images.values() for x in image.source.layers
        }
        visible_layers = [x for x in self.viewer.layers if x.visible and x in images_by_layer][::-1]
        top_layer = next(
            (x for x in visible_layers if x.blending != "additive"),
            visible_layers[-1] if visible_layers else None,
        )
        if not self.is_updating and top_layer is not None:
            self._switch_to_image(images_by_layer[top_layer], include_images=False)

    def _on_layer_activated(self, event: Any) -> None:
        """Select the image whose annotation layer the user has selected."""
        image = self.find_by_layer(event.value)
        if not self.is_updating and image and event.value in image.annotation_layers.values():
            self._switch_to_image(image, include_images=True)

    def _switch_to_image(self, image: OpenImage, include_images: bool) -> None:
        if image is not self.current_image:
            self.selected = image.entry
            self.isolate_layers(include_images)
