"""The histogram of a table's column, on which a threshold can be dragged."""

from typing import Any

import numpy as np
from qtpy.QtCore import QLineF, QRectF, Qt, Signal
from qtpy.QtGui import QColor, QPainter, QPen
from qtpy.QtWidgets import QApplication, QWidget

from napari_o2p.widgets.logic.tables import format_number
from napari_o2p.widgets.tables import ROW_HEIGHT

BAR_COLOUR, HIGHLIGHT_COLOUR = QColor(86, 180, 233), QColor(240, 228, 66)
NEGATIVE_COLOUR, POSITIVE_COLOUR = QColor("#7f9cc0"), QColor("#ff8c00")  # as on the image
MIN_BIN_COUNT, MAX_BIN_COUNT = 10, 40
HEIGHT = 80  # pixels


class Histogram(QWidget):
    """A click on a bar emits the indices of its values. A drag emits a threshold on release."""

    picked = Signal(list)
    dragged = Signal(float)

    def __init__(self) -> None:
        super().__init__()
        self.values, self.is_logarithmic = np.empty(0), False
        self.threshold: float | None = None
        self.accepts_drags = False
        # The edges are logarithms on a logarithmic axis. A value that has no bar has the bin -1.
        self._edges, self._bins, self._current_bin = np.arange(2.0), np.empty(0, int), -1
        self._press_x: float | None = None
        self._dragged_threshold: float | None = None
        self.setFixedHeight(HEIGHT)

    def show_values(self, values: np.ndarray, is_logarithmic: bool, current: int | None) -> None:
        """Show `values`, with the bar of the one at index `current` highlighted."""
        is_logarithmic = is_logarithmic and bool(np.any(values > 0))
        if values is not self.values or is_logarithmic != self.is_logarithmic:
            self.values, self.is_logarithmic, self._current_bin = values, is_logarithmic, -1
            is_finite, positions = np.isfinite(values), values.astype(float)
            if is_logarithmic:  # the first bar holds the values that have no logarithm
                positions = np.log10(positions.clip(positions[positions > 0].min()))
            bin_count = int(np.clip(2 * np.sqrt(len(values)), MIN_BIN_COUNT, MAX_BIN_COUNT))
            # Rounding keeps values that differ only by floating-point error in one bar.
            limits = np.float32(positions[is_finite]).astype(float)
            self._edges = np.histogram_bin_edges(limits, bin_count)
            self._bins = np.where(is_finite, np.digitize(positions, self._edges[1:-1]), -1)
        if current is not None and current < len(values):
            self._current_bin = self._bins[current]
        self.update()

    def get_x(self, value: float) -> float:
        """Return the position of `value` in pixels, limited to the widget."""
        position = np.log10(max(value, np.finfo(float).tiny)) if self.is_logarithmic else value
        return float(np.interp(position, self._edges[[0, -1]], [0, self.width() - 1]))

    def get_value(self, x: float) -> float:
        """Return the value at `x`, with no more digits than a pixel resolves."""
        positions = np.interp([x, x + 1, x - 1], [0, self.width() - 1], self._edges[[0, -1]])
        value, above, below = 10**positions if self.is_logarithmic else positions
        return round(float(value), -int(np.floor(np.log10(max(above - below, 1e-300) / 2))))

    def mousePressEvent(self, event: Any) -> None:  # noqa: N802
        if event.button() == Qt.MouseButton.LeftButton:
            self._press_x = event.pos().x()

    def mouseMoveEvent(self, event: Any) -> None:  # noqa: N802
        if self._press_x is None or not self.accepts_drags:
            return
        is_drag = abs(event.pos().x() - self._press_x) >= QApplication.startDragDistance() / 2
        if is_drag or self._dragged_threshold is not None:
            self._dragged_threshold = self.get_value(event.pos().x())
            self.update()

    def mouseReleaseEvent(self, event: Any) -> None:  # noqa: N802
        press_x, threshold = self._press_x, self._dragged_threshold
        self._press_x = self._dragged_threshold = None
        if threshold is not None:
            self.dragged.emit(threshold)
        elif press_x is not None:
            self._current_bin = int(press_x * (len(self._edges) - 1) // self.width())
            self.picked.emit(np.flatnonzero(self._bins == self._current_bin).tolist())
        self.update()

    def paintEvent(self, _: Any) -> None:  # noqa: N802
        painter, height = QPainter(self), self.height() - ROW_HEIGHT
        threshold = self.threshold if self._dragged_threshold is None else self._dragged_threshold
        counts = np.bincount(self._bins[self._bins >= 0], minlength=len(self._edges) - 1)
        bar_width = self.width() / len(counts)
        for index, bar_height in enumerate(height * counts / max(counts.max(), 1)):
            bar_height = max(bar_height, 2) if counts[index] else 0  # so that an outlier shows
            bar = QRectF(index * bar_width, height - bar_height, bar_width - 1, bar_height)
            if index == self._current_bin or threshold is None:
                painter.fillRect(
                    bar, HIGHLIGHT_COLOUR if index == self._current_bin else BAR_COLOUR
                )
            else:
                painter.fillRect(bar, NEGATIVE_COLOUR)
                above = QRectF(self.get_x(threshold), 0, self.width(), height)
                painter.fillRect(bar.intersected(above), POSITIVE_COLOUR)

        caption = "drag to set a gate" if self.accepts_drags else ""
        if threshold is not None:
            count = np.count_nonzero(self.values > threshold)
            caption = f"{count:,} of {len(self.values):,} above {threshold:g}"
        limits = self._edges[[0, -1]]
        low, high = map(format_number, 10**limits if self.is_logarithmic else limits)
        axis, align = QRectF(0, height, self.width(), ROW_HEIGHT), Qt.AlignmentFlag
        painter.drawText(axis, align.AlignLeft, low)
        painter.drawText(axis, align.AlignHCenter, caption)
        painter.drawText(axis, align.AlignRight, high)
        if threshold is not None:
            painter.setPen(QPen(self.palette().text().color(), 2))
            painter.drawLine(QLineF(self.get_x(threshold), 0, self.get_x(threshold), height))
