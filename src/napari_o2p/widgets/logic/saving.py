"""Saving and opening the project, and autosaving unsaved work to a recovery file."""

import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import platformdirs
from napari import layers

from napari_o2p.store.project_file import EntryIndex
from napari_o2p.widgets.logic.image_list import ProjectSnapshot
from napari_o2p.widgets.logic.recovery import RecoveryFile, find_abandoned_files
from napari_o2p.widgets.logic.state import SessionState
from napari_o2p.widgets.logic.tasks import USER_ERRORS, Task
from napari_o2p.workflows.project.image import ProjectImage
from napari_o2p.workflows.project.project import Project

AUTOSAVE_DELAY_SECONDS = 0.5
# The delay before each retry of a failed autosave, as a multiple of AUTOSAVE_DELAY_SECONDS. After
# the last retry, the next attempt is made at the next change and when the viewer closes.
RETRY_DELAY_FACTORS = (2, 10, 40)
# Images that have no file are stored in the project, up to this total size.
MAX_EMBEDDED_BYTES, MAX_RECOVERY_BYTES = 4 << 30, 128 << 20


def get_recovery_directory() -> Path:
    return platformdirs.user_data_path("napari-o2p", appauthor=False) / "recovery"


class ProjectStorage:
    """Soon after each change, the project is written to a recovery file, never over the user's.

    Attributes
    ----------
    path : Path or None
        The file that the project was opened from or saved to.
    recoverable : list of RecoveryFile
        The unsaved work of viewers and projects that were closed, the most recent first.
    writer : TaskRunner
    """

    def __init__(self, state: SessionState) -> None:
        self._state, self.writer = state, state.create_side_runner()
        self.path: Path | None = None
        self._revision = self._saved_revision = self._autosaved_revision = 0
        self._failure_count = 0
        self._recovery_file = RecoveryFile.create_in(get_recovery_directory())
        self._file_layouts = EntryIndex()
        self._modified_arrays: deque[Any] = deque()
        self._is_removing_layers = self._is_closed = False
        self.recoverable = find_abandoned_files(get_recovery_directory())
        state.modified.connect(self._on_modified)
        state.images.removing.connect(self._on_layer_removing)
        state.images.changed.connect(self._on_images_changed)

    @property
    def has_unsaved_changes(self) -> bool:
        return self._revision != self._saved_revision

    @property
    def recovery_message(self) -> str:
        if not self.recoverable:
            return ""
        original = self.recoverable[0].read_original_file()
        local_time = time.localtime(self.recoverable[0].get_modification_time())
        subject = f"Unsaved work on {original.path.name}" if original else "Unsaved work"
        return f"{subject}, from {time.strftime('%d %b, %H:%M', local_time)}."

    def save_project(self, path: str | Path) -> None:
        """Save on a thread. It fails if another writer has changed the project's file."""
        state, project, target = self._state, self._state.project, Path(path).resolve()
        snapshot, revision = state.images.take_snapshot(), self._revision
        recovery_file = self._recovery_file

        def write_project() -> list[str]:
            snapshot.read_annotations()
            omitted_names = self._prepare_images(snapshot, MAX_EMBEDDED_BYTES, verify_pixels=True)
            snapshot.project.file = project.file  # an earlier save may have finished since
            snapshot.project.save(target)
            project.file = snapshot.project.file
            return omitted_names

        def finish_saving(omitted_names: list[str]) -> None:
            is_still_open = project is state.project
            if is_still_open:
                self.path, self._saved_revision = target, revision
            if not self.has_unsaved_changes and is_still_open:
                recovery_file.delete_files()
            message = f"Saved {target.name}."
            if omitted_names:
                message += f" Too large to store, and in no file: {', '.join(omitted_names)}."
            state.runner.set_message(message)
            state.changed.emit()

        self.writer.submit_task(Task("Saving", write_project, finish_saving), replace=False)

    def new_project(self) -> None:
        """Start an empty project. Unsaved work on the current one becomes `recoverable`."""
        self._switch_project(Project(job=self._state.project.job))

    def open_project(self, path: str | Path) -> None:
        """Open a project. Unsaved work on the current one becomes `recoverable`."""
        task = Task("Opening", lambda: Project.load(Path(path).resolve()), self._switch_project)
        self._state.runner.submit_task(task)

    def recover_project(self) -> None:
        """Open the most recent of the `recoverable` files. It is kept until the work is saved."""
        file = self.recoverable[0]

        def finish_recovering(project: Project) -> None:
            file.claim_file()
            self._switch_project(project, file)

        self._state.runner.submit_task(Task("Opening", file.load_project, finish_recovering))

    def discard_recovery(self) -> None:
        """Delete the most recent of the `recoverable` files."""
        self.recoverable.pop(0).delete_files()
        self._state.changed.emit()

    def flush_autosave(self) -> None:
        """Write the recovery file now, since the layers or the window are about to be closed."""
        self.writer.join_thread()
        if write_recovery_file := self._make_recovery_writer():
            self._state.with_error_handling(write_recovery_file)()

    def _switch_project(self, project: Project, recovered: RecoveryFile | None = None) -> None:
        self.flush_autosave()
        self._recovery_file.release_lock()
        self._recovery_file = recovered or RecoveryFile.create_in(get_recovery_directory())
        self.path = project.file.path if project.file else None
        self._saved_revision = self._revision + 1
        self._revision = self._autosaved_revision = self._saved_revision + (recovered is not None)
        self._is_closed = False
        self.recoverable = find_abandoned_files(get_recovery_directory())
        self._state.replace_project(project)
        self._state.changed.emit()

    def _on_modified(self, by_user: bool) -> None:
        """Count a change. A model that was only tried, as on a sample, is not worth recovering."""
        if by_user or self.has_unsaved_changes or self.path:
            self._revision += 1
            self._failure_count = 0
            if not self.writer.has_task("Waiting", "Keeping"):
                self.writer.call_later("Waiting", self._start_autosave, AUTOSAVE_DELAY_SECONDS)

    def _on_layer_removing(self) -> None:
        """Autosave before the first of several removals: closing a viewer removes all layers."""
        if not self._is_removing_layers:
            self.flush_autosave()
            self._is_removing_layers = True
            self.writer.call_later("Removing", self._finish_removal, delay=1e-6)

    def _finish_removal(self) -> None:
        self._is_removing_layers = False

    def _on_images_changed(self) -> None:
        viewer_layers = list(self._state.viewer.layers)
        if not viewer_layers and self._is_removing_layers:
            self._is_closed = True
            self._recovery_file.release_lock()
        elif viewer_layers and self._is_closed:
            self._is_closed = False
            # If another viewer has recovered the file meanwhile, it is that viewer's now.
            if not self._recovery_file.path.exists() or not self._recovery_file.acquire_lock():
                self._recovery_file = RecoveryFile.create_in(get_recovery_directory())
        for layer in viewer_layers:
            if isinstance(layer, layers.Labels):
                for emitter in (layer.events.paint, layer.events.set_data, layer.events.data):
                    emitter.connect(self._on_labels_changed)  # connecting twice has no effect
        self._mark_current_image_modified()

    def _on_labels_changed(self, event: Any) -> None:
        if self._state.images.is_input_layer(event.source):
            self._mark_array_modified(event.source.data)

    def _mark_current_image_modified(self) -> None:
        """Assume that its layers change, since a script can write to them without an event."""
        if (image := self._state.images.current_image) is not None:
            for layer in image.input_layers:
                if isinstance(layer, layers.Labels):
                    self._mark_array_modified(layer.data)

    def _mark_array_modified(self, array: Any) -> None:
        if not any(array is other for other in tuple(self._modified_arrays)):
            self._modified_arrays.append(array)

    def _start_autosave(self) -> None:
        if (write_recovery_file := self._make_recovery_writer()) is None:
            return

        def try_writing() -> Exception | None:
            try:
                write_recovery_file()
            except USER_ERRORS as error:
                return error
            return None

        def schedule_next_autosave(error: Exception | None) -> None:
            delay = AUTOSAVE_DELAY_SECONDS
            if error is not None:
                self.writer.report_error(OSError(f"Autosave failed: {error}"), quiet=True)
                if self._failure_count == len(RETRY_DELAY_FACTORS):
                    return
                delay *= RETRY_DELAY_FACTORS[self._failure_count]
                self._failure_count += 1
            if self._autosaved_revision != self._revision:
                self.writer.call_later("Waiting", self._start_autosave, delay)

        self.writer.submit_task(Task("Keeping", try_writing, schedule_next_autosave, quiet=True))

    def _make_recovery_writer(self) -> Callable[[], None] | None:
        """Take a snapshot, and return the function that writes it; None if there is no need."""
        is_up_to_date = self._revision in (self._autosaved_revision, self._saved_revision)
        if is_up_to_date or self._is_closed:
            return None
        snapshot, revision = self._state.images.take_snapshot(), self._revision
        if not any(image.has_user_data for image in snapshot.project.images):
            return None
        file, project = self._recovery_file, self._state.project
        self._mark_current_image_modified()

        def write_recovery_file() -> None:
            if revision <= self._autosaved_revision:  # `flush_autosave` has overtaken this task
                return
            snapshot.project.file = project.file
            while self._modified_arrays:
                array = self._modified_arrays.popleft()
                file.writer.forget_value(array)
                if project.file is not None:
                    project.file.entries.discard_entry(array)
            # Layers are not copied, so that unchanged arrays keep their identity. A stroke during
            # the write marks its array as modified, and causes another autosave.
            for image in snapshot.read_specs:
                for arrays in (image.paint, image.regions):
                    arrays |= {job: spec.read_labels(copy=False) for job, spec in arrays.items()}
            self._prepare_images(snapshot, MAX_RECOVERY_BYTES, verify_pixels=False)
            file.write_project(snapshot.project)
            self._autosaved_revision = revision

        return write_recovery_file

    def _prepare_images(
        self, snapshot: ProjectSnapshot, max_bytes: int, verify_pixels: bool
    ) -> list[str]:
        """Link each of the user's layers to its file, or embed it up to `max_bytes` in total.

        Returns the names of the images that are neither linked nor embedded.
        """
        project, omitted_names = snapshot.project, []
        current_image = project.images[project.current] if project.images else None
        for image in list(project.images):
            if not image.pixels or self._link_to_file(image, verify_pixels):
                continue
            size = sum(array.size * array.dtype.itemsize for array in image.pixels)
            is_user_layer = image.loaded is None and image in snapshot.read_specs
            if is_user_layer and not image.has_user_data:
                project.images.remove(image)  # an unrelated layer of the viewer
            elif size > max_bytes:
                image.pixels, image.path = (), None
                omitted_names.append(image.name)
            else:
                image.path, max_bytes = None, max_bytes - size
        is_kept = current_image in project.images
        project.current = project.images.index(current_image) if current_image and is_kept else 0
        return omitted_names

    def _link_to_file(self, image: ProjectImage, verify_pixels: bool) -> bool:
        """Refer to the file that a layer was read from, if it gives the same pixels.

        Without `verify_pixels`, the last answer is reused while the arrays are the same objects.
        """
        if image.path is None or not image.path.exists():
            return False
        key = image.path, image.path.stat().st_mtime_ns, image.layout, list(map(id, image.pixels))
        cached = self._file_layouts.get_entry(image.pixels[0])
        if verify_pixels or cached is None or cached["key"] != key:
            cached = {"key": key, "layout": image.find_file_layout()}
            self._file_layouts.set_entry(image.pixels[0], cached)
        if cached["layout"] is not None:
            image.pixels, image.layout = (), cached["layout"]
        return not image.pixels
