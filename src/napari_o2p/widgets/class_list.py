"""The list of classes that the brush can annotate."""

from collections.abc import Sequence
from typing import Any

from qtpy.QtCore import Qt, Signal
from qtpy.QtGui import QColor, QIcon, QPixmap
from qtpy.QtWidgets import (
    QAbstractItemView,
    QHeaderView,
    QSizePolicy,
    QTableWidget,
    QTableWidgetItem,
)

from napari_o2p.widgets.tables import ROW_HEIGHT

SWATCH_SIZE = 14  # pixels
MIN_ROWS, MAX_ROWS = 2, 5  # in sight


class ClassList(QTableWidget):
    """Each class's colour, name and amount of annotations."""

    picked = Signal(int)
    renamed = Signal(int, str)

    def __init__(self) -> None:
        super().__init__(0, 3)
        self.values: list[int] = []
        self._displayed: Any = None
        self.setToolTip(
            "Click a class to paint with it, or press its number in the list: 1, 2, 3… "
            "Double-click its name to change it."
        )
        self.setFocusPolicy(Qt.FocusPolicy.NoFocus)  # keys keep going to the canvas
        self.setSelectionBehavior(QAbstractItemView.SelectionBehavior.SelectRows)
        self.setSelectionMode(QAbstractItemView.SelectionMode.SingleSelection)
        self.setShowGrid(False)
        self.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Fixed)
        for header in (self.horizontalHeader(), self.verticalHeader()):
            header.hide()
        self.verticalHeader().setDefaultSectionSize(ROW_HEIGHT)
        self.verticalHeader().setMinimumSectionSize(ROW_HEIGHT)
        self.horizontalHeader().setSectionResizeMode(QHeaderView.ResizeMode.ResizeToContents)
        self.horizontalHeader().setSectionResizeMode(1, QHeaderView.ResizeMode.Stretch)
        self.cellClicked.connect(lambda row, _: self.picked.emit(self.values[row]))
        self.itemChanged.connect(
            lambda item: self.renamed.emit(self.values[item.row()], item.text())
        )

    def show_classes(
        self, rows: Sequence[tuple[int, str, str]], colormap: Any, current: int
    ) -> None:
        """Show `rows` of a value, a name and an amount, and select the value `current`."""
        displayed = rows, [colormap.map(row[0]).tolist() for row in rows], current
        if self.state() == QAbstractItemView.State.EditingState or displayed == self._displayed:
            return
        self._displayed = displayed
        self.blockSignals(True)
        self.values = [row[0] for row in rows]
        self.setRowCount(len(rows))
        for row, ((value, name, amount), colour) in enumerate(zip(*displayed[:2], strict=True)):
            swatch = QPixmap(SWATCH_SIZE, SWATCH_SIZE)
            swatch.fill(QColor.fromRgbF(*colour))
            icon = QIcon(swatch)
            icon.addPixmap(swatch, QIcon.Mode.Selected)
            items = (QTableWidgetItem(icon, ""), QTableWidgetItem(name), QTableWidgetItem(amount))
            items[0].setToolTip(f"Label value {value}")
            for column, item in enumerate(items):
                if column != 1:
                    item.setFlags(item.flags() & ~Qt.ItemFlag.ItemIsEditable)
                self.setItem(row, column, item)
        self.clearSelection()
        if current in self.values:
            self.selectRow(self.values.index(current))
        self.setFixedHeight(ROW_HEIGHT * min(max(len(rows), MIN_ROWS), MAX_ROWS) + 6)
        self.blockSignals(False)
