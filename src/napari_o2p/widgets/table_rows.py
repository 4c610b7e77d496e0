"""The rows that show a table of measurements, its histogram and its gate."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from magicgui import widgets
from qtpy.QtWidgets import QLineEdit

from napari_o2p.measurement.properties import SKELETON_NAMES
from napari_o2p.widgets.histogram import Histogram
from napari_o2p.widgets.logic import tables
from napari_o2p.widgets.panel import Panel, create_label
from napari_o2p.widgets.tables import TableView

MAX_RING_WIDTH = 1e6  # in any unit; `measure` checks it against the pixel size
NO_VALUES = np.empty(0)
TOOLTIPS = {
    "ring_width": "Also measure a ring of this width around each object, such as the cytoplasm "
    "around a nucleus, and the ratio of their mean intensities.",
    "skeleton": "Also measure the length, mean width, branch points and end points of thin "
    "structures.",
    "column": "The column that the histogram shows.",
    "logarithmic": "Use a logarithmic axis.",
    "remove_gate_button": "Give the objects their classes as before.",
}


class TableRows(Panel):
    def add_table_rows(self, controller: tables.TableController, *summary_buttons: Any) -> None:
        self._controller, self._selected_column = controller, ""
        summary = self.create_bound_label(lambda: tables.format_summary(controller.tables[1]))
        self.summary = self.add_row("", summary, *summary_buttons)
        self.table = self.add_row("", TableView(rows=2, sorts=True))
        self.table.picked.connect(
            lambda row: self._call_action(controller.highlight_rows, [row], True)
        )
        self._add_property_row()
        self._add_histogram_rows()
        self._add_gate_row()
        self.add_updater(self._show_table)
        self.set_tooltips(TOOLTIPS)

    def _add_property_row(self) -> None:
        controller = self._controller
        self.ring_width = self.bind_control(
            widgets.FloatSpinBox(min=0, max=MAX_RING_WIDTH, step=1),
            lambda: tables.get_ring_width(controller) or 0,
            lambda width: tables.set_ring_width(controller, width or None),
        )
        spin_box = self.ring_width.native
        spin_box.setDecimals(3)
        spin_box.setSpecialValueText("None")
        spin_box.setKeyboardTracking(False)  # typing "12" must not measure a ring of 1 first
        self.skeleton = self.bind_control(
            widgets.CheckBox(text="Skeleton"),
            lambda: tables.has_skeleton_properties(controller.settings),
            lambda is_on: controller.update_settings(
                properties=("default", *SKELETON_NAMES) if is_on else None
            ),
        )
        self.add_row("Ring width", self.ring_width, self.skeleton)

        def update_ring_width() -> None:
            spin_box.setSuffix(f" {controller.length_unit}")
            spin_box.setEnabled(controller.has_object_rows)

        self.add_updater(update_ring_width)

    def _add_histogram_rows(self) -> None:
        def select_column(column: str) -> None:
            self._selected_column = column

        self.column = self.bind_control(
            widgets.ComboBox(),
            self._get_column,
            select_column,
            lambda: [(name, name) for name in self._list_columns()],
        )
        self.logarithmic = widgets.CheckBox(text="Log")
        self.logarithmic.changed.connect(lambda: self.refresh_controls())
        self.add_row("Histogram", self.column, self.logarithmic, when=self._list_columns)
        self.histogram = self.add_row("", Histogram(), when=self._list_columns)
        self.histogram.setToolTip(
            "Click a bar to mark its objects on the image. Drag to classify the objects as "
            "negative and positive at a threshold."
        )
        self.histogram.picked.connect(
            lambda rows: self._call_action(self._controller.highlight_rows, rows)
        )
        self.histogram.dragged.connect(
            lambda threshold: self._call_action(
                tables.set_gate_threshold, self._controller, self._get_column(), threshold
            )
        )

    def _add_gate_row(self) -> None:
        controller = self._controller
        self.negative_name, self.threshold_field, self.positive_name = fields = (
            QLineEdit(toolTip="The name of the objects at or below the threshold."),
            QLineEdit(),
            QLineEdit(toolTip="The name of the objects above the threshold."),
        )
        self.remove_gate_button = self.create_button(
            "Remove", partial(controller.update_settings, gate=None)
        )

        def get_texts() -> tuple[str, str, str]:
            gate = controller.settings.gate
            if gate is None:
                return "", "", ""
            return gate.class_names[0], f"{gate.threshold:.12g}", gate.class_names[1]

        def update_fields() -> None:
            gate = controller.settings.gate
            self.threshold_field.setToolTip(f"The threshold on {gate.column}." if gate else "")
            for field, text in zip(fields, get_texts(), strict=True):
                if not field.isModified():  # the user is not typing in it
                    field.setText(text)

        def apply_fields() -> None:
            negative, threshold, positive = texts = tuple(x.text().strip() for x in fields)
            for field in fields:
                field.setModified(False)
            if (gate := controller.settings.gate) and texts != get_texts():
                names = (negative or gate.class_names[0], positive or gate.class_names[1])
                gate = replace(gate, threshold=_parse_threshold(threshold), class_names=names)
                controller.update_settings(gate=gate)

        for field in fields:
            field.editingFinished.connect(lambda: self._call_action(apply_fields))
        self.add_row(
            "",
            self.negative_name,
            create_label("≤"),
            self.threshold_field,
            create_label("<"),
            self.positive_name,
            self.remove_gate_button,
            when=lambda: controller.settings.gate,
        )
        self.add_updater(update_fields)

    def _call_action(self, action: Any, *arguments: Any) -> None:
        self.session.with_error_handling(partial(action, *arguments))()
        self.refresh_controls()

    def _list_columns(self) -> list[str]:
        if not self._controller.has_object_rows:
            return []
        return tables.list_histogram_columns(self._controller.tables[0])

    def _get_column(self) -> str:
        """Return the selected column if the table has it; else the gate's, or the diameter."""
        columns, gate = self._list_columns(), self._controller.settings.gate
        diameters = (name for name in columns if name.startswith("equivalent_diameter"))
        preferred = (self._selected_column, gate.column if gate else "", *diameters, *columns)
        return next((name for name in preferred if name in columns), "")

    def _show_table(self) -> None:
        controller, column = self._controller, self._get_column()
        table, row, gate = (
            controller.tables[0],
            controller.highlighted_row,
            controller.settings.gate,
        )
        self.table.show_table(tables.select_display_columns(table), row)
        self.histogram.accepts_drags = tables.can_gate_column(controller, column)
        self.histogram.threshold = gate.threshold if gate and gate.column == column else None
        self.histogram.show_values(table.get(column, NO_VALUES), self.logarithmic.value, row)


def _parse_threshold(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"The threshold is {text!r}; expected a number such as 12.5.") from None
