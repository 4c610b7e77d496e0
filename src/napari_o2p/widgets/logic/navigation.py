"""Navigating the project's list of images."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from napari.utils.notifications import show_warning

from napari_o2p.kernels import parallel
from napari_o2p.widgets.logic.classes import ClassController
from napari_o2p.widgets.logic.gestures import GestureProcessor
from napari_o2p.widgets.logic.model_controller import ModelController
from napari_o2p.widgets.logic.state import SessionState
from napari_o2p.widgets.logic.tasks import USER_ERRORS, Task
from napari_o2p.widgets.logic.tools import ObjectTools
from napari_o2p.workflows.project.image import ProjectImage
from napari_o2p.workflows.project.project import find_images

RETRY_SECONDS = 0.02
MAX_LISTED_FILES = 10  # in the warning about skipped files


class ImageNavigator:
    """Files are read on a thread, and only the last one that was requested is shown."""

    def __init__(
        self,
        state: SessionState,
        models: ModelController,
        classes: ClassController,
        gestures: GestureProcessor,
        tools: ObjectTools,
    ) -> None:
        self._state, self._models, self._classes = state, models, classes
        self._gestures, self._tools = gestures, tools
        self._loader = state.create_side_runner()
        self._opening: ProjectImage | None = None
        state.project_opened.connect(self._open_first_image)

    @property
    def requested_entry(self) -> ProjectImage | None:
        """The image that is being opened, or else the selected one."""
        is_opening = self._opening in self._state.project.images
        return self._opening if is_opening else self._state.images.selected

    def _open_first_image(self) -> None:
        """Open an annotated image that is missing, or else the one that was current on saving."""
        project, open_images = self._state.project, self._state.images.open_images
        if entries := [entry for entry in project.images if entry not in open_images]:
            missing = [entry for entry in entries if entry.is_missing and entry.has_user_data]
            self.open_image(missing[0] if missing else entries[project.current % len(entries)])

    def add_paths(self, paths: Iterable[str | Path]) -> None:
        """Add files and nested directories to the list, and show the first."""

        def add_listed_images(listing: tuple[list[ProjectImage], dict[Path, str]]) -> None:
            added = self._state.project.add_new_images(listing[0])
            self._state.mark_modified()
            if added:
                self.open_image(added[0])
            if skipped := [f"{path.name}: {reason}" for path, reason in listing[1].items()]:
                show_warning("\n".join([f"Skipped {len(skipped):,}:", *skipped[:MAX_LISTED_FILES]]))

        self._loader.submit_task(
            Task("Listing", lambda: find_images(paths), add_listed_images), replace=False
        )

    def step_by(self, offset: int) -> None:
        """Open the image that lies `offset` rows further in the list."""
        entries, entry = self._state.project.images, self.requested_entry
        if entries:
            index = entries.index(entry) + offset if entry in entries else 0
            self.open_image(entries[index % len(entries)])

    def open_image(self, entry: ProjectImage) -> None:
        """Show an image of the list and the model's result on it. The tool or brush continues."""
        self._loader.cancel_tasks("Opening")
        state, self._opening = self._state, entry
        if state.images.current_image is not None:  # a script may have written to its array
            state.annotations.schedule_count(state.image.entry)

        def show_image(loaded: Any) -> None:
            if self._gestures.has_pending_gestures:  # they still need the current image's layers
                self._loader.call_later("Opening", lambda: show_image(loaded), RETRY_SECONDS)
                return
            self._opening, brush = None, self._classes.get_brush()
            state.images.select_image(entry, None if isinstance(loaded, Exception) else loaded)
            if isinstance(loaded, Exception):
                raise loaded
            if state.images.current_image is not None:
                state.runner.set_message("")
                self._tools.restore_tool()
                if brush is not None:
                    self._classes.restore_brush(brush)
                self._models.update_result()

        def read_image() -> Any:
            try:
                return entry.read()
            except USER_ERRORS as error:  # it is selected anyway, so that it can be removed
                return error

        if entry in state.images.open_images or entry.is_missing:
            show_image(None)
        else:
            self._loader.submit_task(Task("Opening", read_image, show_image))

    def remove_image(self, entry: ProjectImage) -> None:
        state, index = self._state, self._state.project.images.index(entry)
        was_trained_on = state.annotations.get_pixel_counts(entry) or entry.rejections
        state.images.remove_image(entry)
        if was_trained_on:
            state.mark_edited()
        else:
            state.mark_modified()
        if (entries := state.project.images) and state.images.selected is None:
            self.open_image(entries[min(index, len(entries) - 1)])

    def locate_image(self, entry: ProjectImage, path: str | Path) -> None:
        self._state.project.locate(entry, path)
        self._state.mark_modified()
        self.open_image(entry)

    def find_least_familiar(self) -> None:
        """Rate every image, and open the unannotated one that is least like the training data."""
        state, model = self._state, self._state.require_model()
        copies, familiarity = state.images.take_snapshot().copies, state.familiarity

        def compute_familiarity(entry: ProjectImage) -> float:
            try:
                image = model.inputs.interpret_image(copies[entry].read())
                return float(
                    np.mean([frame.familiarity for frame in model.inputs.get_frames(image)])
                )
            except FileNotFoundError:
                return np.nan
            except ValueError:  # the model cannot read it at all
                return 0.0

        def open_least_familiar(ratings: dict[ProjectImage, float]) -> None:
            familiarity.update(ratings)
            rated_entries = [
                x for x in state.project.images if not np.isnan(familiarity.get(x, np.nan))
            ]
            if not rated_entries:
                raise ValueError("This model is too old to rate images. Train it again.")
            unannotated = [
                entry for entry in rated_entries if not state.annotations.get_pixel_counts(entry)
            ]
            self.open_image(min(unannotated or rated_entries, key=familiarity.__getitem__))

        def rate_images() -> dict[ProjectImage, float]:
            entries = [entry for entry in copies if entry not in familiarity]
            ratings = parallel.map_in_threads(compute_familiarity, entries, report_progress=True)
            return dict(zip(entries, ratings, strict=True))

        state.runner.submit_task(Task("Rating the images", rate_images, open_least_familiar))
