"""A table that shows columns of any length, and reports the row that is clicked."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from qtpy.QtCore import QAbstractTableModel, Qt, Signal
from qtpy.QtWidgets import QAbstractItemView, QHeaderView, QTableView

from napari_o2p.widgets.logic.tables import format_number

ROW_HEIGHT = 20


class _ColumnTableModel(QAbstractTableModel):
    """`order` holds, for each displayed row, its index into the columns."""

    def __init__(self) -> None:
        super().__init__()
        self.columns: dict[str, Any] = {}
        self.order = np.empty(0, int)
        self._sorted_by: tuple[int, Any] = -1, None

    def set_columns(self, columns: Mapping[str, Any]) -> None:
        self.beginResetModel()
        self.columns, (column, order) = dict(columns), self._sorted_by
        values = list(columns.values())
        self.order = np.arange(len(values[0]) if values else 0)
        if 0 <= column < len(values):
            self.order = np.argsort(values[column], kind="stable")
            self.order = self.order[:: -1 if order == Qt.SortOrder.DescendingOrder else 1]
        self.endResetModel()

    def sort(self, column: int, order: Any) -> None:
        self._sorted_by = column, order
        self.set_columns(self.columns)

    def rowCount(self, _: Any = None) -> int:  # noqa: N802
        return len(self.order)

    def columnCount(self, _: Any = None) -> int:  # noqa: N802
        return len(self.columns)

    def headerData(self, section: int, orientation: Any, role: int) -> Any:  # noqa: N802
        is_title = role == Qt.ItemDataRole.DisplayRole and orientation == Qt.Orientation.Horizontal
        return list(self.columns)[section] if is_title and section < len(self.columns) else None

    def data(self, index: Any, role: int) -> Any:
        if role != Qt.ItemDataRole.DisplayRole:
            return None
        value = list(self.columns.values())[index.column()][self.order[index.row()]]
        if isinstance(value, float | np.floating):
            return format_number(float(value))
        return str(value)


class TableView(QTableView):
    """At least `rows` rows are visible. A table that `sorts` also grows with the dock."""

    picked = Signal(int)

    def __init__(self, rows: int, sorts: bool = False, first_stretches: bool = False) -> None:
        super().__init__()
        self._columns, self._first_stretches = _ColumnTableModel(), first_stretches
        self.grows = sorts
        self.setModel(self._columns)
        self.setSelectionBehavior(QAbstractItemView.SelectionBehavior.SelectRows)
        self.setSelectionMode(QAbstractItemView.SelectionMode.SingleSelection)
        self.setFocusPolicy(Qt.FocusPolicy.NoFocus)  # keys keep going to the canvas
        self.setShowGrid(False)
        self.setWordWrap(False)
        self.setTextElideMode(Qt.TextElideMode.ElideMiddle)
        self.verticalHeader().hide()
        self.verticalHeader().setMinimumSectionSize(ROW_HEIGHT)
        self.verticalHeader().setDefaultSectionSize(ROW_HEIGHT)
        header = self.horizontalHeader()
        header.setFixedHeight(ROW_HEIGHT)
        header.setHighlightSections(False)
        header.setResizeContentsPrecision(30)  # with 0, a hidden table measures every row
        header.setSortIndicator(-1, Qt.SortOrder.AscendingOrder)
        self.setSortingEnabled(sorts)
        (self.setMinimumHeight if sorts else self.setFixedHeight)(ROW_HEIGHT * (rows + 1) + 4)
        self.clicked.connect(lambda index: self.picked.emit(int(self._columns.order[index.row()])))

    def sizeHint(self) -> Any:  # noqa: N802
        return self.minimumSize()

    def show_table(self, columns: Mapping[str, Sequence[Any]], current: int | None) -> None:
        previous = self._columns.columns
        is_unchanged = list(previous) == list(columns) and all(
            previous[name] is values or (isinstance(values, list) and previous[name] == values)
            for name, values in columns.items()
        )
        if not is_unchanged:
            scroll_position = self.verticalScrollBar().value()
            self._columns.set_columns(columns)
            self.resizeColumnsToContents()
            if self._first_stretches:
                self.horizontalHeader().setSectionResizeMode(0, QHeaderView.ResizeMode.Stretch)
            self.verticalScrollBar().setValue(scroll_position)
        rows = np.flatnonzero(self._columns.order == current).tolist()
        if rows != [index.row() for index in self.selectionModel().selectedRows()]:
            self.clearSelection()
            for row in rows:
                self.selectRow(row)
