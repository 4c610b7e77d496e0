"""Counting what the annotation layers hold, and detecting edits of any layer that is trained on."""

import zlib
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
from napari import layers
from psygnal import Signal

from napari_o2p.kernels import parallel
from napari_o2p.store.project_file import list_used_blocks
from napari_o2p.widgets.logic.image_list import ImageList
from napari_o2p.widgets.logic.job_views import get_job_view
from napari_o2p.widgets.logic.tasks import NEXT_POLL, Task, TaskRunner
from napari_o2p.workflows.project.image import ProjectImage, compute_checksum

type _Key = tuple[ProjectImage, str]  # an image and a job


class AnnotationCount(NamedTuple):
    """The pixel count of each annotated value, and checksums of the annotations and regions."""

    pixel_counts: Counter[int]
    labels_checksum: int = 0
    regions_checksum: Any = None

    @classmethod
    def from_labels(cls, labels: Any, regions: Any = None) -> AnnotationCount:
        pixel_counts, checksum = Counter[int](), 0
        for slices in [] if labels is None else list_used_blocks(labels):
            block = np.asarray(labels[slices])
            if block.any():
                values, counts = np.unique(block[block != 0], return_counts=True)
                pixel_counts.update(dict(zip(values.tolist(), counts.tolist(), strict=True)))
                checksum = zlib.crc32(repr(slices).encode(), checksum)
                checksum = zlib.crc32(np.ascontiguousarray(block).data, checksum)
            parallel.check_cancelled()
        return cls(pixel_counts, checksum, None if regions is None else compute_checksum(regions))

    def differs_from(self, previous: AnnotationCount) -> bool:
        """Return whether a layer was edited. Whoever adds or removes regions reports that."""
        checksums = {self.regions_checksum, previous.regions_checksum} - {None}
        return self.labels_checksum != previous.labels_checksum or len(checksums) > 1


class AnnotationWatcher:
    """Counts each image's annotations, and emits `edited` when they or its regions change.

    Undo sends napari's ``set_data`` event, but so do hiding a layer and stepping through planes.
    Only the content tells them apart.
    """

    counted = Signal()
    edited = Signal(object, str)  # the image and the job
    stroked = Signal(object)  # a Labels layer, at once and before the stroke has been counted
    layer_watched = Signal(object, bool)  # a Labels layer, and whether it is watched from now on

    def __init__(self, images: ImageList, runner: TaskRunner) -> None:
        self._images, self._runner = images, runner
        self._counts: dict[_Key, AnnotationCount] = {}
        self._pending: set[_Key] = set()
        self._stroked: set[_Key] = set()  # the checksum of lazy regions does not show a stroke
        self._watched: list[Any] = []
        self.last_stroke: Any = None  # in the viewer's coordinates

    def get_pixel_counts(self, entry: ProjectImage | None) -> Counter[int]:
        """Return the pixel count of each value that `entry` has for the current job."""
        count = self._counts.get((entry, self._images.project.job)) if entry else None
        return count.pixel_counts if count else Counter()

    @property
    def has_annotations(self) -> bool:
        """Whether any image has annotations for the current job."""
        return any(map(self.get_pixel_counts, self._images.project.images))

    def start_empty(self, entry: ProjectImage) -> None:
        """Record that `entry` has a new, empty annotation layer."""
        key = entry, self._images.project.job
        regions_checksum = self._counts[key].regions_checksum if key in self._counts else None
        self._counts[key] = AnnotationCount(Counter(), 0, regions_checksum)

    def update_watched_layers(self) -> None:
        """Watch the current input layers, and count those that have not been counted."""
        images = self._images.open_images
        input_layers = list(dict.fromkeys(x for y in images.values() for x in y.input_layers))
        for layer in self._watched:
            if layer not in input_layers:
                layer.events.disconnect(self)
                if isinstance(layer, layers.Labels):
                    self.layer_watched.emit(layer, False)
        for layer in input_layers:
            if layer not in self._watched:
                self._watch_layer(layer)
        self._watched = input_layers
        keys = set()
        for entry in self._images.project.images:
            image = images.get(entry)
            jobs = [*image.annotation_layers, *image.region_layers] if image else entry.paint
            keys |= {(entry, job) for job in jobs}
        self._counts = {key: count for key, count in self._counts.items() if key in keys}
        for entry, job in keys - self._counts.keys() - self._pending:
            if entry in images or job == self._images.project.job:
                self.schedule_count(entry, job)

    def schedule_count(
        self, entry: ProjectImage, job: str | None = None, emit_edited: bool = True
    ) -> None:
        """Count the annotations of `entry` for `job`, by default the current one.

        Pass ``emit_edited=False`` if the caller already handles any change that is found.
        """
        job = job or self._images.project.job
        key, image = (entry, job), self._images.open_images.get(entry)
        arrays = [entry.paint.get(job), entry.regions.get(job)]
        if image is not None:
            by_object = get_job_view(self._images.project, job).scheme.by_object
            arrays = [
                None if x is None else image.source.make_labels_spec(x, by_object, False).data
                for x in (image.annotation_layers.get(job), image.region_layers.get(job))
            ]

        def store_count(count: AnnotationCount) -> None:
            previous, self._counts[key] = self._counts.get(key), count
            is_edited = key in self._stroked or (previous and count.differs_from(previous))
            self._pending.discard(key)
            self._stroked.discard(key)
            if emit_edited and is_edited:
                self.edited.emit(entry, job)
            if previous != count:
                self.counted.emit()

        def count_pixels() -> AnnotationCount:
            return AnnotationCount.from_labels(*arrays)

        self._pending.add(key)
        # The delay lets the caller finish: napari reports a stroke before it has written it.
        title = f"Counting {job} {id(entry)}"
        self._runner.submit_task(Task(title, count_pixels, store_count, delay=NEXT_POLL))

    def _watch_layer(self, layer: Any) -> None:
        events = layer.events
        if isinstance(layer, layers.Labels):
            emitters = [events.paint, events.set_data, events.data]
            events.selected_label.connect(self._on_label_selected)
            events.paint.connect(self._on_stroke)
            self.layer_watched.emit(layer, True)
        elif isinstance(layer, layers.Shapes):
            emitters = [events.data, events.edge_color, events.face_color, events.edge_width]
        else:
            emitters = [events.data, events.face_color]
        for emitter in emitters:
            emitter.connect(self._on_data_changed)

    def _find_keys(self, layer: Any) -> list[_Key]:
        return [
            (entry, job)
            for entry, image in self._images.open_images.items()
            for job, other in (*image.annotation_layers.items(), *image.region_layers.items())
            if other is layer
        ]

    def _on_stroke(self, event: Any) -> None:
        self.last_stroke = self._images.viewer.cursor.position
        self._stroked.update(self._find_keys(event.source))
        self.stroked.emit(event.source)

    def _on_label_selected(self, _: object) -> None:
        self.counted.emit()

    def _on_data_changed(self, event: Any) -> None:
        self.recount_layer(event.source)

    def recount_layer(self, layer: Any) -> None:
        """Look for edits of `layer`. While it is hidden, napari sends no event for an undo."""
        for entry, job in self._find_keys(layer):
            self.schedule_count(entry, job)


def find_pixels(labels: Any, value: int) -> tuple[np.ndarray, ...]:
    """Return the indices of the pixels of `labels` that equal `value`, like ``np.nonzero``."""
    coordinates = [np.empty((0, labels.ndim), int)]
    for slices in list_used_blocks(labels):
        origin = [part.start for part in slices]
        coordinates.append(np.argwhere(np.asarray(labels[slices]) == value) + origin)
    return tuple(np.concatenate(coordinates).T)
