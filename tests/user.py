"""A real napari window on a small laptop's screen, driven by mouse and keyboard as a user would."""

import time
from unittest import mock

from qtpy.QtCore import QEvent, QPointF, Qt
from qtpy.QtGui import QMouseEvent
from qtpy.QtTest import QTest
from qtpy.QtWidgets import QApplication, QFileDialog, QOpenGLWidget

LEFT, RIGHT = Qt.MouseButton.LeftButton, Qt.MouseButton.RightButton
NO_MODIFIER, SHIFT = Qt.KeyboardModifier.NoModifier, Qt.KeyboardModifier.ShiftModifier
CONTROL = Qt.KeyboardModifier.ControlModifier


class WindowDriver:
    """In `click_count`, a stroke counts as one, and so does the answer to a file dialog."""

    def __init__(self, viewer):
        self.viewer, self.widgets, self.click_count, self.key_count = viewer, [], 0, 0
        viewer.window.set_geometry(0, 0, 1366, 700)  # a title bar and a task bar take the rest
        self.canvas = viewer.window._qt_window.findChild(QOpenGLWidget)

    def open_widget(self, name):
        dock, widget = self.viewer.window.add_plugin_dock_widget("napari-o2p", name)
        self.widgets.append(widget)
        self.wait_until_idle()
        dock.raise_()
        self.process_events()
        self.wait_until_visible(widget)
        return widget

    def wait_until_visible(self, widget, timeout=10):
        """A dock takes several event loop passes to become a tab, and one may outlast
        `process_events`."""
        deadline = time.monotonic() + timeout
        while widget.visibleRegion().isEmpty():
            assert time.monotonic() < deadline, f"{widget} is not visible after {timeout=} s"
            self.process_events()

    def process_events(self, seconds=0.03):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            QApplication.processEvents()
            time.sleep(0.002)

    def wait_until_idle(self):
        """Process events until no task is left. Return the error, if there was one."""
        deadline = time.monotonic() + 180
        self.process_events(0.005)
        while any(widget.busy for widget in self.widgets):
            assert time.monotonic() < deadline
            self.process_events(0.005)
        return self.widgets[0].runner.error if self.widgets else None

    def press_button(self, button):
        """Press `button` as a script would, even if it is out of sight."""
        button.native.click()
        return self.wait_until_idle()

    def click_control(self, control, position=None, answers=()):
        """Click on a control, which must be in sight, and give `answers` to its file dialogs."""
        widget, answers = getattr(control, "native", control), [str(x) for x in answers]
        position = position or widget.rect().center()
        assert widget.visibleRegion().contains(position)
        self.click_count += 1 + len(answers)
        with mock.patch.multiple(
            QFileDialog,
            getExistingDirectory=lambda *_: answers.pop(0),
            getOpenFileName=lambda *_: (answers.pop(0), ""),
            getSaveFileName=lambda *_: (answers.pop(0), ""),
        ):
            QTest.mouseClick(widget, LEFT, pos=position)
        assert not answers
        return self.wait_until_idle()

    def toggle_checkbox(self, box):
        return self.click_control(box, QPointF(8, box.native.height() / 2).toPoint())

    def select_item(self, box, row):
        view = box.native.view()
        self.click_control(box)
        self.process_events(0.5)  # Qt ignores a click that comes at once
        return self.click_row(view, row)

    def click_row(self, view, row, column=0):
        return self.click_control(
            view.viewport(), view.visualRect(view.model().index(row, column)).center()
        )

    def click_tab(self, tabs, title):
        index = [tabs.tabText(n) for n in range(tabs.count())].index(title)
        return self.click_control(tabs.tabBar(), tabs.tabBar().tabRect(index).center())

    def press_key(self, name, modifier=NO_MODIFIER):
        self.key_count += 1
        QTest.keyClick(
            self.canvas.window().focusWidget() or self.canvas, Qt.Key[f"Key_{name}"], modifier
        )
        return self.wait_until_idle()

    def send_mouse_event(
        self, kind, point, button=Qt.MouseButton.NoButton, held=None, modifier=NO_MODIFIER
    ):
        """Send the canvas one event, at a position in the world."""
        camera, (y, x) = self.viewer.scene.camera, point
        position = QPointF(
            self.canvas.width() / 2 + (x - camera.center[2]) * camera.zoom,
            self.canvas.height() / 2 + (y - camera.center[1]) * camera.zoom,
        )
        event = QMouseEvent(
            kind, position, position, button, button if held is None else held, modifier
        )
        QApplication.sendEvent(self.canvas, event)
        self.process_events()  # napari drops moves that come too fast

    def hover_at(self, point):
        self.send_mouse_event(QEvent.Type.MouseMove, point)
        return self.wait_until_idle()

    def drag_mouse(self, *points, button=LEFT, modifier=NO_MODIFIER):
        """Press, move and release the mouse on the canvas. With one point, that is a click."""
        self.click_count += 1
        self.canvas.setFocus()
        self.send_mouse_event(QEvent.Type.MouseButtonPress, points[0], button, modifier=modifier)
        for point in points[1:]:
            self.send_mouse_event(QEvent.Type.MouseMove, point, button, modifier=modifier)
        self.send_mouse_event(
            QEvent.Type.MouseButtonRelease, points[-1], button, Qt.MouseButton.NoButton, modifier
        )
        return self.wait_until_idle()
