"""The top of the Train widget: the project's file, and its list of images."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from qtpy.QtWidgets import QFileDialog

from napari_o2p.io.formats import SUFFIXES
from napari_o2p.widgets.image_rows import ImageRows
from napari_o2p.widgets.tables import ROW_HEIGHT, TableView
from napari_o2p.workflows.project.image import ProjectImage
from napari_o2p.workflows.project.project import SUFFIX

PROJECT_FILE_FILTER = f"O2P projects (*{SUFFIX})"
IMAGE_FILE_FILTER = f"Images ({' '.join(f'*{suffix}' for suffix in SUFFIXES)})"
MIN_LIST_ROWS = 3
SMALL_DOCK_HEIGHT = 660  # pixels
LIST_SHARE = 0.7
TOOLTIPS = {
    "new_project_button": "Start an empty project. Unsaved work on this one can be recovered.",
    "open_button": "Open a project. Dropping its file on napari does the same.",
    "save_project_button": "Write the images' paths, the annotations, the settings and the models.",
    "previous_button": "The previous image (Page Up)",
    "next_button": "The next image (Page Down)",
    "add_files_button": "Add image files to the list. Each is read when it is shown.",
    "add_folder_button": "Add every image in a folder and its subfolders.",
    "remove_button": "Remove this image and its annotations from the project.",
    "unfamiliar_button": "Go to the unannotated image that is least like the training images.",
}


class ProjectRows(ImageRows):
    """Methods that take a path ask for one if it is omitted."""

    def add_project_rows(self) -> None:
        storage = self.session.storage
        self.recover_button = self.create_button("Recover", storage.recover_project)
        self.discard_button = self.create_button("Discard", storage.discard_recovery)
        recovery_label = self.create_bound_label(lambda: storage.recovery_message)
        recovery_label.setStyleSheet(self.warning.styleSheet())
        self.add_row(
            "",
            recovery_label,
            self.recover_button,
            self.discard_button,
            when=lambda: storage.recovery_message,
        )
        self.new_project_button = self.create_button("New", self.new_project)
        self.open_button = self.create_button("Open…", self.open_project)
        self.save_project_button = self.create_button("Save", self.save_project)
        save_as = self.create_button("Save as…", lambda: self.save_project(ask=True))
        self.add_row(
            "",
            self.create_bound_label(self._format_title),
            self.new_project_button,
            self.open_button,
            self.save_project_button,
            save_as,
        )

    def add_list_rows(self) -> None:
        session, images = self.session, self.session.images

        def has_multiple_images() -> bool:
            return len(session.project.images) > 1

        self.previous_button = self.create_button(
            "◀", lambda: session.navigator.step_by(-1), has_multiple_images
        )
        self.next_button = self.create_button(
            "▶", lambda: session.navigator.step_by(1), has_multiple_images
        )
        self.add_image_rows(self.previous_button, self.next_button)
        self.image_list = self.add_row(
            "", TableView(rows=MIN_LIST_ROWS, first_stretches=True), when=has_multiple_images
        )
        self.image_list.picked.connect(
            lambda row: session.with_error_handling(
                lambda: session.navigator.open_image(session.project.images[row])
            )()
        )
        self.add_updater(self._show_list)
        self.locate_button = self.create_button("Locate…", self.locate)
        missing = self.create_bound_label(
            lambda: (
                f"{images.selected.name} is missing or has been replaced. Its annotations are kept."
                if images.selected
                else ""
            )
        )
        missing.setStyleSheet(self.warning.styleSheet())
        self.add_row("", missing, self.locate_button, when=lambda: images.is_missing)
        self.add_files_button = self.create_button("Add files…", self._ask_files)
        self.add_folder_button = self.create_button("Add folder…", self._ask_folder)
        self.remove_button = self.create_button(
            "Remove", self._remove_selected_image, lambda: images.selected
        )
        self.unfamiliar_button = self.create_button(
            "Least familiar",
            session.navigator.find_least_familiar,
            lambda: has_multiple_images() and session.model,
        )
        self.add_row(
            "",
            self.add_files_button,
            self.add_folder_button,
            self.remove_button,
            self.unfamiliar_button,
        )
        self.set_tooltips(TOOLTIPS)

    def _format_title(self) -> str:
        storage = self.session.storage
        title = storage.path.stem if storage.path else "Untitled"
        return f"{title} •" if storage.has_unsaved_changes else title

    def _show_list(self) -> None:
        session, entries = self.session, self.session.project.images
        open_images, scheme = session.images.open_images, session.job_view.scheme

        def format_annotations(entry: ProjectImage) -> str:
            pixel_counts = session.annotations.get_pixel_counts(entry)
            return scheme.format_amount(pixel_counts, session.settings) if pixel_counts else ""

        def format_number(number: float, specification: str) -> str:
            return "" if np.isnan(number) else format(number, specification)

        names = [open_images.get(entry, entry).name for entry in entries]
        counts, familiarity = session.object_counts, session.familiarity
        optional_columns = {
            "Directory": _list_directories(entries),
            "Annotated": list(map(format_annotations, entries)),
            "Count": [format_number(counts.get(x, np.nan), ",.0f") for x in entries],
        }
        if session.is_locked or any(entry.reviewed for entry in entries):
            del optional_columns["Annotated"]  # the dock is too narrow for all columns
            review_states = {"Review": list(map(_format_review_state, entries))}
        else:
            review_states = {}
            ratings = [format_number(familiarity.get(x, np.nan), ".2f") for x in entries]
            optional_columns["Familiar"] = ratings
        names = [x.removeprefix(f"{y.directory}/") for x, y in zip(names, entries, strict=True)]
        columns = {f"{len(entries):,} images": names}
        columns |= {title: cells for title, cells in optional_columns.items() if any(cells)}
        selected = session.images.selected
        self.image_list.show_table(
            columns | review_states, entries.index(selected) if selected else None
        )
        self._resize_list()

    def _resize_list(self) -> None:
        """Give the list a share of the dock's height beyond what a small screen offers."""
        extra_rows = int((self.height() - SMALL_DOCK_HEIGHT) * LIST_SHARE) // ROW_HEIGHT
        row_count = min(MIN_LIST_ROWS + max(extra_rows, 0), len(self.session.project.images))
        self.image_list.setFixedHeight(ROW_HEIGHT * (row_count + 1) + 4)

    def resizeEvent(self, event: Any) -> None:  # noqa: N802
        super().resizeEvent(event)
        self._resize_list()

    def new_project(self) -> None:
        """Start an empty project. Unsaved work on the last one is offered for recovery."""
        self.session.storage.new_project()

    def open_project(self, path: str | Path | None = None) -> None:
        if target := path or self.ask_path("Open a project", PROJECT_FILE_FILTER):
            self.session.storage.open_project(target)

    def save_project(self, path: str | Path | None = None, ask: bool = False) -> None:
        """Save to `path`, or else to the project's file."""
        storage, images = self.session.storage, self.session.project.images
        directory = next((image.path.parent for image in images if image.path), Path())
        default_path = str(storage.path or directory / f"project{SUFFIX}")
        target = path or (None if ask else storage.path)
        if target := target or self.ask_path("Save the project", PROJECT_FILE_FILTER, default_path):
            storage.save_project(target)

    def add_images(self, paths: Iterable[str | Path]) -> None:
        """Add files, and the images in nested directories, to the list."""
        self.session.navigator.add_paths(list(paths))

    def _ask_files(self) -> None:
        if paths := QFileDialog.getOpenFileNames(self, "Add images", "", IMAGE_FILE_FILTER)[0]:
            self.add_images(paths)

    def _ask_folder(self) -> None:
        if directory := self.ask_path("Add a folder of images"):
            self.add_images([directory])

    def locate(self, path: str | Path | None = None) -> None:
        """Give the path of the selected image, which is missing or has been replaced."""
        entry = self.session.images.selected
        if entry and (
            target := path or self.ask_path(f"Where is {entry.name}?", IMAGE_FILE_FILTER)
        ):
            self.session.navigator.locate_image(entry, target)

    def _remove_selected_image(self) -> None:
        entry = self.session.images.selected
        if entry and (
            not (self.session.annotations.get_pixel_counts(entry) or entry.has_user_data)
            or self.ask_confirmation("Remove this image with its annotations and edits?")
        ):
            self.session.navigator.remove_image(entry)


def _list_directories(entries: list[ProjectImage]) -> list[str]:
    """Name each image's directory, unless all images are in the same one."""
    if len({entry.path.parent for entry in entries if entry.path}) < 2:
        return []
    return [x.directory or (x.path.parent.name if x.path else "") for x in entries]


def _format_review_state(entry: ProjectImage) -> str:
    if entry.reviewed:
        return "✓ reviewed"
    return "" if entry.review_edits is None else "edited"
