"""The buttons that apply the project's models to a directory of images."""

from dataclasses import replace
from pathlib import Path

from napari_o2p.widgets.batch_dialog import BatchDialog, open_report
from napari_o2p.widgets.image_rows import ImageRows

TOOLTIPS = {
    "folder_button": "Apply the model to every image in a folder and its subfolders, and compare "
    "groups of images. A stopped run continues where it was.",
    "report_button": "Open the report of the last run on a folder, in your browser.",
}


class BatchRows(ImageRows):
    """`batch_dialog` is created when it is first shown."""

    batch_dialog: BatchDialog | None = None

    def add_batch_rows(self) -> None:
        batch = self.session.batch
        self.folder_button = self.create_button(
            "Run on a folder…", self.run_folder, lambda: batch.has_model
        )
        self.report_button = self.create_button(
            "Open its report", self.open_report, lambda: batch.report_path
        )
        self.add_row("", self.folder_button, self.report_button)
        self.set_tooltips(TOOLTIPS)
        self.connect_signal(batch.finished, self._show_problems)

    def run_folder(
        self,
        folder: str | Path | None = None,
        output: str | Path | None = None,
        regions: str | Path | None = None,
    ) -> None:
        """Apply the model to a directory. A regions model needs a directory of `regions` too.

        If a path is omitted, a dialog asks for it.
        """
        batch = self.session.batch
        if folder and output and (regions or not batch.needs_regions):
            batch.start_batch(Path(folder), Path(output), Path(regions) if regions else None)
            return
        paths = {
            "input_directory": folder,
            "output_directory": output,
            "regions_directory": regions,
        }
        batch.choices = replace(
            batch.choices, **{name: str(path) for name, path in paths.items() if path}
        )
        self._show_dialog()

    def open_report(self) -> None:
        open_report(self.session)

    def _show_dialog(self) -> None:
        if self.batch_dialog is None:
            self.batch_dialog = BatchDialog(self.session, self)
            self.connect_signal(self.runner.changed, self.batch_dialog.refresh_controls)
            self.add_updater(self.batch_dialog.refresh_controls)
        self.batch_dialog.show_choices()

    def _show_problems(self) -> None:
        """Open the dialog if the run has failures or warnings to list."""
        is_shown = self.batch_dialog is not None and self.batch_dialog.isVisible()
        is_in_front = not self.visibleRegion().isEmpty()
        if "\n" in str(self.session.batch.report) and is_in_front and not is_shown:
            self._show_dialog()
