"""The rows that Train and Segment share: the score threshold, saving and exporting."""

from pathlib import Path

import numpy as np
from magicgui import widgets
from qtpy.QtWidgets import QApplication

import napari_o2p as o2p
from napari_o2p.widgets.batch_rows import BatchRows

MODEL_FILE_FILTER = "O2P models (*.o2p)"
EXPORT_FILE_FILTER = "Table (*.csv);;QuPath objects (*.geojson);;Fiji ROIs (*.zip)"
TOOLTIPS = {
    "save_button": "Write the model to one .o2p file, with its threshold and filters.",
    "load_button": "Read a .o2p file. Live is turned off, so that annotating does not replace it.",
    "table_button": "Write the table as CSV, or the objects for QuPath or Fiji.",
    "script_button": "Copy a script that repeats the result, for napari's console.",
}


class ModelRows(BatchRows):
    """Methods that take a path ask for one if it is omitted."""

    @property
    def model(self) -> o2p.Model:
        return self.session.require_model()

    def add_threshold_row(self) -> None:
        session = self.session

        def get_threshold() -> object:
            return session.model and session.model.settings.get("threshold")

        self.threshold = self.bind_control(
            widgets.FloatSlider(min=0, max=1, step=0.01),
            lambda: float(np.clip(get_threshold() or 0, 0, 1)),  # type: ignore[call-overload]
            lambda value: session.model_controller.update_settings(threshold=round(value, 3)),
        )
        self.threshold.tooltip = "Lower it to find more objects, raise it for fewer mistakes."
        self.auto_button = self.create_button(
            "Auto",
            lambda: session.model_controller.update_settings(threshold=None),
            lambda: session.settings.threshold is not None,
        )
        self.auto_button.tooltip = "Go back to the score threshold that training fits."
        self.add_row(
            "Score threshold",
            self.threshold,
            self.auto_button,
            when=lambda: get_threshold() is not None and not session.is_locked,
        )

    def add_export_rows(self) -> None:
        session = self.session
        self.table_button = self.create_button(
            "Export…", self.export_table, lambda: self.session.prediction
        )
        self.script_button = self.create_button(
            "Copy as Python", self.copy_script, lambda: self.session.prediction
        )
        self.add_row("", self.table_button, self.script_button)
        self.save_button = self.create_button("Save model…", self.save_model, lambda: session.model)
        self.load_button = self.create_button("Load model…", self.load_model)
        self.add_row("", self.save_button, self.load_button)
        self.add_batch_rows()
        self.set_tooltips(TOOLTIPS)

    def save_model(self, path: str | Path | None = None) -> None:
        model = self.model
        if target := path or self.ask_path("Save the model", MODEL_FILE_FILTER, "model.o2p"):
            o2p.save_model(model, target)
            self.runner.set_message(f"Saved {Path(target).name}.")

    def load_model(self, path: str | Path | None = None) -> None:
        if target := path or self.ask_path("Load a model", MODEL_FILE_FILTER):
            self.session.model_library.load_model(target)

    def export_table(self, path: str | Path | None = None) -> None:
        self.session.require_prediction()
        if target := path or self.ask_path("Export the result", EXPORT_FILE_FILTER, "table.csv"):
            self.session.results.export_result(target)

    def copy_script(self) -> str:
        """Put a script that repeats the last result on the clipboard, and return it."""
        script = self.session.results.generate_script()
        QApplication.clipboard().setText(script)
        self.runner.set_message("Copied. Paste it into napari's console.")
        return script
