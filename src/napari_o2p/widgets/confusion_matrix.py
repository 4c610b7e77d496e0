"""The confusion matrix of the Quality tab."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from qtpy.QtCore import QRectF, Qt
from qtpy.QtGui import QColor, QPainter
from qtpy.QtWidgets import QWidget

from napari_o2p.learning.metrics import Quality
from napari_o2p.widgets.tables import ROW_HEIGHT

_CORRECT_COLOUR, _ERROR_COLOUR = (0, 158, 115), (213, 94, 0)
NAME_FRACTION = 0.33  # of the width
IOU_WIDTH = 44  # pixels
MIN_NUMBER_WIDTH = 22  # pixels, for a cell to show its percentage


class ConfusionMatrix(QWidget):
    """A row for each true class: the fraction predicted as each class, and its IoU."""

    def __init__(self) -> None:
        super().__init__()
        self.quality: Quality | None = None
        self.names: Mapping[int, str] = {}
        self.setToolTip(
            "Each row is an annotated class. Its cells give the percentage predicted as each class."
        )

    def show_quality(self, quality: Quality | None, names: Mapping[int, str]) -> None:
        self.quality, self.names = quality, names
        self.setFixedHeight(ROW_HEIGHT * (len(quality.classes if quality else ()) + 1) + 2)
        self.update()

    def _elide_text(self, text: str, width: float) -> str:
        return str(self.fontMetrics().elidedText(text, Qt.TextElideMode.ElideRight, int(width)))

    def paintEvent(self, _: Any) -> None:  # noqa: N802
        if self.quality is None:
            return
        quality, painter, count = self.quality, QPainter(self), len(self.quality.classes)
        fractions = quality.confusion / np.maximum(quality.confusion.sum(axis=1, keepdims=True), 1)
        left, right = self.width() * NAME_FRACTION, self.width() - IOU_WIDTH
        width, centred = (right - left) / count, Qt.AlignmentFlag.AlignCenter
        painter.drawText(
            QRectF(0, 0, left, ROW_HEIGHT), Qt.AlignmentFlag.AlignVCenter, "% predicted as"
        )
        painter.drawText(QRectF(right, 0, IOU_WIDTH, ROW_HEIGHT), centred, "IoU")
        for row, (value, iou) in enumerate(zip(quality.classes, quality.iou, strict=True)):
            top = ROW_HEIGHT * (row + 1)
            name = self.names.get(value, "background")
            painter.drawText(
                QRectF(0, top, left, ROW_HEIGHT),
                Qt.AlignmentFlag.AlignVCenter,
                self._elide_text(name, left),
            )
            painter.drawText(
                QRectF(left + row * width, 0, width, ROW_HEIGHT),
                centred,
                self._elide_text(name, width),
            )
            painter.drawText(
                QRectF(right, top, IOU_WIDTH, ROW_HEIGHT),
                centred,
                "–" if np.isnan(iou) else f"{iou:.2f}",
            )
            for column, fraction in enumerate(fractions[row]):
                cell = QRectF(left + column * width, top, width - 1, ROW_HEIGHT - 1)
                painter.fillRect(
                    cell,
                    QColor(
                        *(_CORRECT_COLOUR if row == column else _ERROR_COLOUR),
                        int(15 + 200 * fraction),
                    ),
                )
                if width > MIN_NUMBER_WIDTH and fraction >= 0.005:
                    painter.drawText(cell, centred, f"{100 * fraction:.0f}")
