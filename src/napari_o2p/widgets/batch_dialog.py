"""The dialog that sets up a batch run, and lists its failures."""

from functools import partial
from pathlib import Path
from typing import Any

from qtpy.QtCore import QUrl
from qtpy.QtGui import QDesktopServices
from qtpy.QtWidgets import (
    QComboBox,
    QDialog,
    QFileDialog,
    QFormLayout,
    QHBoxLayout,
    QLineEdit,
    QPlainTextEdit,
    QPushButton,
    QVBoxLayout,
    QWidget,
)

from napari_o2p.widgets.logic.batch_runs import BatchChoices
from napari_o2p.widgets.logic.session import Session
from napari_o2p.widgets.panel import create_label

GROUP_CHOICES = {
    "subdirectory": "Subfolder",
    "pattern": "Pattern in the file name",
    "table": "Table of file names (CSV)",
}
PLACEHOLDERS = {
    "input_directory": "Subfolders are included",
    "output_directory": "A re-run skips what is up to date",
    "group_pattern": r"A regular expression, such as _(\d+uM) or ^[A-H]\d+",
    "group_table": "A column of file names, and one of groups",
    "spacing": "As in the files and the project; or such as 0.65 um",
}


class BatchDialog(QDialog):
    """It is not modal. `fields` holds a text box for each text of `BatchChoices`."""

    def __init__(self, session: Session, parent: QWidget) -> None:
        super().__init__(parent)
        self._session = session
        self.setWindowTitle("Run on a folder")
        self.fields: dict[str, QLineEdit] = {}
        self.browse_buttons: dict[str, QPushButton] = {}
        self.parent_boxes: dict[str, QComboBox] = {}
        self._rows: dict[str, QHBoxLayout] = {}
        self._form, self._relations_form = QFormLayout(), QFormLayout()
        self._form.setFieldGrowthPolicy(QFormLayout.FieldGrowthPolicy.AllNonFixedFieldsGrow)
        self._add_field("Images", "input_directory", "The folder of images")
        self._add_field("Regions", "regions_directory", "The folder of regions")
        self._add_field("Results", "output_directory", "A folder for the results")
        self.group_by = QComboBox()
        for key, title in GROUP_CHOICES.items():
            self.group_by.addItem(title, key)
        self._form.addRow("Group by", self.group_by)
        self._add_field("Pattern", "group_pattern")
        self._add_field("Table", "group_table", "The table of groups")
        self._add_field("Pixel size", "spacing")
        self._models_label = create_label()
        self.log = QPlainTextEdit()
        self.log.setReadOnly(True)
        self.log.setPlaceholderText("Images that fail are listed here, with the reason.")
        self.run_button, self.report_button = QPushButton("Run"), QPushButton("Open the report")
        self.run_button.setDefault(True)
        self.run_button.clicked.connect(session.with_error_handling(self._start_run))
        self.report_button.clicked.connect(lambda: open_report(session))
        buttons = QHBoxLayout()
        buttons.addWidget(self.run_button)
        buttons.addWidget(self.report_button)
        layout = QVBoxLayout(self)
        layout.addLayout(self._form)
        layout.addWidget(self._models_label)
        layout.addLayout(self._relations_form)
        layout.addLayout(buttons)
        layout.addWidget(self.log, stretch=1)
        self.group_by.currentIndexChanged.connect(lambda _: self.refresh_controls())
        self.resize(620, 400)

    def show_choices(self) -> None:
        """Open the dialog with the choices of the last run and the project's current models."""
        choices = self._session.batch.choices
        for name, field in self.fields.items():
            field.setText(getattr(choices, name))
        self.group_by.setCurrentIndex(max(self.group_by.findData(choices.group_by), 0))
        self._show_models()
        self.show()
        self.raise_()
        self.refresh_controls()

    def refresh_controls(self) -> None:
        batch, runner = self._session.batch, self._session.runner
        visible_rows = {
            "regions_directory": batch.needs_regions,
            "group_pattern": self.group_by.currentData() == "pattern",
            "group_table": self.group_by.currentData() == "table",
        }
        for name, is_visible in visible_rows.items():
            self._form.setRowVisible(self._rows[name], is_visible)
        self.run_button.setEnabled(batch.has_model and not batch.is_running)
        self.report_button.setEnabled(batch.report_path is not None)
        text = "Running…" if batch.is_running else runner.error or str(batch.report or "")
        if text != self.log.toPlainText():
            self.log.setPlainText(text)

    def _add_field(self, label: str, name: str, browse_title: str | None = None) -> None:
        field = self.fields[name] = QLineEdit()
        field.setPlaceholderText(PLACEHOLDERS.get(name, ""))
        row = self._rows[name] = QHBoxLayout()
        row.addWidget(field)
        if browse_title is not None:
            button = self.browse_buttons[name] = QPushButton("Browse…")
            button.setAutoDefault(False)
            button.clicked.connect(lambda: self._browse_path(name, browse_title))
            row.addWidget(button)
        self._form.addRow(label, row)

    def _browse_path(self, name: str, title: str) -> None:
        start = self.fields[name].text() or self.fields["input_directory"].text()
        if name == "group_table":
            path = QFileDialog.getOpenFileName(self, title, start, "Tables (*.csv *.tsv *.txt)")[0]
        else:
            path = QFileDialog.getExistingDirectory(self, title, start)
        if path:
            self.fields[name].setText(path)

    def _show_models(self) -> None:
        """List the models and, if there are several, offer a parent for each one's objects."""
        batch, relations = self._session.batch, self._session.project.relations
        names = batch.get_model_names()
        self._models_label.setText(f"Models: {', '.join(names)}")
        self._models_label.setVisible(len(names) > 1)
        while self._relations_form.rowCount():
            self._relations_form.removeRow(0)
        self.parent_boxes = {name: QComboBox() for name in names if len(names) > 1}
        for name, box in self.parent_boxes.items():
            box.addItem("(none)", None)
            for other_name in names:
                if other_name != name:
                    box.addItem(other_name, other_name)
            box.setCurrentIndex(max(box.findData(relations.get(name)), 0))
            box.currentIndexChanged.connect(partial(self._on_parent_selected, name, box))
            label = create_label(f"Parents of {name}")
            label.setWordWrap(False)
            self._relations_form.addRow(label, box)

    def _on_parent_selected(self, name: str, box: QComboBox, _: Any) -> None:
        self._session.batch.set_parent(name, box.currentData())

    def _start_run(self) -> None:
        texts = {name: field.text().strip() for name, field in self.fields.items()}
        for name in self.browse_buttons:  # "Copy as path" on Windows adds quotes
            texts[name] = texts[name] and str(Path(texts[name].strip('"')).expanduser())
        choices = BatchChoices(group_by=self.group_by.currentData(), **texts)
        self._session.batch.start_with_choices(choices)


def open_report(session: Session) -> None:
    QDesktopServices.openUrl(QUrl.fromLocalFile(str(session.batch.report_path)))
