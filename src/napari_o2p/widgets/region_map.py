"""The map of regions that the Descriptors widget draws."""

from typing import Any

import numpy as np
from qtpy.QtCore import QPointF, Qt, Signal
from qtpy.QtGui import QColor, QPainter, QPen, QPolygonF
from qtpy.QtWidgets import QWidget

_ACCENT_COLOUR, _HIGHLIGHT_COLOUR = QColor(86, 180, 233), QColor(230, 159, 0)


class RegionMap(QWidget):
    """A dot for each region. The first of `marked` is ringed."""

    picked = Signal(int)
    grows = True

    def __init__(self) -> None:
        super().__init__()
        self.points, self.marked = np.empty((0, 2)), np.empty(0, int)
        self.setMinimumHeight(220)
        self.setToolTip(
            "Regions that look alike lie close together. Click a dot to see its region."
        )

    def get_screen_positions(self) -> np.ndarray:
        return 10 + self.points * [self.width() - 20, self.height() - 20]

    def mousePressEvent(self, event: Any) -> None:  # noqa: N802
        if len(self.points):
            self.picked.emit(
                int(
                    np.argmin(
                        np.hypot(
                            *(self.get_screen_positions() - [event.pos().x(), event.pos().y()]).T
                        )
                    )
                )
            )

    def paintEvent(self, _: Any) -> None:  # noqa: N802
        painter, places = QPainter(self), self.get_screen_positions()
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        painter.fillRect(self.rect(), QColor(128, 128, 128, 40))
        groups = (
            (places[:: len(places) // 3000 + 1], _ACCENT_COLOUR, 5),
            (places[self.marked], _HIGHLIGHT_COLOUR, 7),
        )
        for dots, colour, size in groups:
            painter.setPen(QPen(colour, size, Qt.PenStyle.SolidLine, Qt.PenCapStyle.RoundCap))
            painter.drawPoints(QPolygonF([QPointF(*dot) for dot in dots]))
        for place in places[self.marked[:1]]:
            painter.setPen(QPen(self.palette().text().color(), 2))
            painter.drawEllipse(QPointF(*place), 7, 7)
