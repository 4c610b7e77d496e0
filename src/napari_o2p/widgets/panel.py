"""What the widgets have in common: layout, the status line, and following the session."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from magicgui import widgets
from qtpy.QtCore import QSize, Qt, QTimer
from qtpy.QtWidgets import (
    QAbstractButton,
    QApplication,
    QComboBox,
    QDockWidget,
    QFileDialog,
    QFormLayout,
    QFrame,
    QHBoxLayout,
    QLabel,
    QMainWindow,
    QMessageBox,
    QOpenGLWidget,
    QProgressBar,
    QScrollArea,
    QSizePolicy,
    QVBoxLayout,
    QWidget,
)

from napari_o2p.kernels.parallel import PROGRESS_TOTAL
from napari_o2p.widgets.logic.session import Session
from napari_o2p.widgets.logic.tasks import Task
from napari_o2p.widgets.logic.tools import CLICK_TOLERANCE

POLL_MILLISECONDS = 3
_timers: WeakKeyDictionary[Session, QTimer] = WeakKeyDictionary()


def create_label(content: str = "") -> QLabel:
    """Create a label that wraps, and never reads users' names as markup."""
    label = QLabel(content)
    label.setTextFormat(Qt.TextFormat.PlainText)
    label.setWordWrap(True)
    return label


def create_optional_number_box(zero_text: str, maximum: int, step: int = 1) -> Any:
    """Create a box for whole numbers that shows `zero_text` for 0, as magicgui's SpinBox cannot."""
    box = widgets.FloatSpinBox(min=0, max=maximum, step=step)
    box.native.setDecimals(0)
    box.native.setSpecialValueText(zero_text)
    box.native.setKeyboardTracking(False)
    return box


def get_polled_session(viewer: Any) -> Session:
    """Return the viewer's session, with a timer that polls it even when no widget is open."""
    session = Session.for_viewer(viewer)
    if session not in _timers:
        timer = _timers[session] = QTimer()
        timer.setInterval(POLL_MILLISECONDS)
        timer.timeout.connect(session.poll_runners)
        for runner in session.runners:
            runner.changed.connect(lambda: timer.isActive() or timer.start())
        session.idle.connect(lambda: timer.stop())
        QApplication.instance().aboutToQuit.connect(session.storage.flush_autosave)
        timer.start()
    return session


class Panel(QWidget):
    """Forms over a status line.

    Its controls are magicgui widgets, so scripts set their ``value``. They hold no state: each is
    bound to the session, and is set from it whenever that changes.
    """

    def __init__(self, napari_viewer: Any) -> None:
        super().__init__()
        self.session = get_polled_session(napari_viewer)
        self.viewer, self.runner = self.session.viewer, self.session.runner
        self._updates: list[Callable[[], object]] = []
        self._refreshing = self._docked = False
        cleanups: list[Callable[[], object]] = []
        self._cleanups, self._alive = cleanups, [True]
        cleanups.append(self._alive.clear)
        self.destroyed.connect(lambda: [step() for step in cleanups])  # must not hold the widget

        self.body = QVBoxLayout()
        self.status, self.warning, self._bar = create_label(), create_label(), QProgressBar()
        self.warning.setStyleSheet("color: #e69f00")
        self.status.setMinimumHeight(2 * self.fontMetrics().lineSpacing())
        self.status.setAlignment(Qt.AlignmentFlag.AlignTop)
        self._bar.setRange(0, PROGRESS_TOTAL)
        self._bar.setTextVisible(False)
        self.cancel_button = self.create_button("Cancel", self.runner.cancel_tasks)
        self._progress = _create_row([self._bar, self.cancel_button])
        layout = QVBoxLayout(self)
        layout.setContentsMargins(4, 2, 4, 2)
        layout.setSpacing(3)
        layout.addLayout(self.body, stretch=1)
        for part in (self.warning, self.status, self._progress):
            layout.addWidget(part)
        self.setSizePolicy(QSizePolicy.Policy.Preferred, QSizePolicy.Policy.Expanding)
        self.setMinimumWidth(340)

        self._ticker = QTimer(self)  # for the progress bar
        self._ticker.timeout.connect(self._show_status)
        self.connect_signal(self.runner.changed, self._show_status)
        self.connect_signal(self.session.changed, self.refresh_controls)
        self.connect_signal(self.viewer.layers.events.renamed, self.refresh_controls)
        # When a layer goes, napari sends OpenGL commands to whichever context is current. If that
        # is not its canvas's, as after a menu has been open, the next frame can crash the process.
        self.connect_signal(
            self.viewer.layers.events.removing, lambda: self._call_canvas_method("makeCurrent")
        )

    def sizeHint(self) -> QSize:  # noqa: N802
        return QSize(370, 600)

    def showEvent(self, event: Any) -> None:  # noqa: N802
        super().showEvent(event)
        if not self._docked:
            self._docked = True
            QTimer.singleShot(0, self._tabify_with_siblings)

    def hideEvent(self, event: Any) -> None:  # noqa: N802
        super().hideEvent(event)
        self.session.storage.flush_autosave()

    def _call_canvas_method(self, method: str) -> None:
        """Call a method of napari's canvas, if this widget is in its window."""
        slices = self.parent() and self.parent().parent()
        if isinstance(slices, QMainWindow):
            getattr(slices.centralWidget().findChild(QOpenGLWidget), method)()

    def _tabify_with_siblings(self) -> None:
        """Become a tab beside the other panels. napari would stack them, too short to use."""
        dock, slices = self.parent(), self.window()
        if isinstance(dock, QDockWidget) and isinstance(slices, QMainWindow):
            for other in slices.findChildren(QDockWidget):
                is_sibling = (
                    other is not dock and isinstance(other.widget(), Panel) and other.isVisible()
                )
                is_same_area = slices.dockWidgetArea(other) == slices.dockWidgetArea(dock)
                if (
                    is_sibling
                    and is_same_area
                    and not other.isFloating()
                    and not slices.tabifiedDockWidgets(dock)
                ):
                    slices.tabifyDockWidget(other, dock)
                    dock.raise_()

    @property
    def busy(self) -> bool:
        """Whether work is running or waiting. A script can process events until this is false."""
        return self.session.is_working

    def connect_signal(self, signal: Any, callback: Callable[[], object]) -> None:
        """Connect for as long as this widget exists."""

        def call_callback(*_: object) -> None:
            callback()

        signal.connect(call_callback)
        self._cleanups.append(lambda: signal.disconnect(call_callback))

    def start_task(
        self, title: str, function: Callable[[], Any], callback: Callable[[Any], object]
    ) -> None:
        """Run `function` on a thread, then `callback`, unless this widget has been closed."""
        is_alive, runner = self._alive, self.runner
        closed = "The widget was closed before its result came."
        runner.submit_task(
            Task(title, function, lambda x: callback(x) if is_alive else runner.set_message(closed))
        )

    def begin_form(self, scrolls: bool = True) -> QWidget:
        """Begin a form, to which `add_row` adds from now on. Return the widget that holds it."""
        page = QWidget()
        self.form = QFormLayout(page)
        self.form.setContentsMargins(2, 4, 2, 2)
        self.form.setVerticalSpacing(4)
        self.form.setFieldGrowthPolicy(QFormLayout.FieldGrowthPolicy.AllNonFixedFieldsGrow)
        if not scrolls:
            return page
        scroller = QScrollArea()
        scroller.setWidget(page)
        scroller.setWidgetResizable(True)
        scroller.setFrameShape(QFrame.Shape.NoFrame)
        return scroller

    def add_row(self, label: str, *controls: Any, when: Callable[[], object] | None = None) -> Any:
        """Add a row, which is shown only `when` that holds. Return its first control."""
        form, row = self.form, _create_row(controls)
        for native in (getattr(control, "native", None) for control in controls):
            if isinstance(native, QComboBox | QAbstractButton):  # so that keys go to the canvas
                signal = native.activated if isinstance(native, QComboBox) else native.clicked
                signal.connect(lambda: self._call_canvas_method("setFocus"))
        if label:
            form.addRow(label, row)
        else:
            form.addRow(row)
        if when is not None:
            self.add_updater(lambda: form.setRowVisible(row, bool(when())))
        return controls[0]

    def create_button(
        self, title: str, action: Callable[[], object], when: Callable[[], object] | None = None
    ) -> Any:
        """Create a button that is enabled only `when` that holds."""
        button = widgets.PushButton(text=title)
        button.clicked.connect(self.session.with_error_handling(action))
        if when is not None:
            self.add_updater(lambda: button.native.setEnabled(bool(when())))
        return button

    def create_bound_label(self, content: Callable[[], str]) -> QLabel:
        label = create_label()
        self.add_updater(lambda: label.setText(content()))
        return label

    def bind_control(
        self,
        control: Any,
        get_value: Callable[[], Any],
        set_value: Callable[[Any], object],
        choices: Callable[[], list[tuple[str, Any]]] | None = None,
    ) -> Any:
        """Make `control` show `get_value()`, and call `set_value` when the user changes it."""
        displayed_choices: list[Any] = []

        def update_control() -> None:
            if choices is not None and (current_choices := choices()) != displayed_choices:
                control.choices = displayed_choices[:] = current_choices
            if (choices is None or displayed_choices) and control.value != (value := get_value()):
                control.value = value

        def on_control_changed(value: Any) -> None:
            if not self._refreshing:
                self.session.with_error_handling(lambda: set_value(value))()
                self.refresh_controls()

        self.add_updater(update_control)
        control.changed.connect(on_control_changed)
        return control

    def add_updater(self, update: Callable[[], object]) -> None:
        self._updates.append(update)

    def refresh_controls(self) -> None:
        if not self._refreshing and not self.session.images.is_updating:
            self._refreshing = True
            try:
                for update in self._updates:
                    update()
            finally:
                self._refreshing = False
            self._show_status()

    def make_control_predicate(self, control: str) -> Callable[[], bool]:
        """Return a predicate for `when`: whether the current job has `control`."""
        return lambda: control in self.session.job_view.controls

    def set_tooltips(self, tooltips: Mapping[str, str]) -> None:
        for name, tooltip in tooltips.items():
            getattr(self, name).tooltip = tooltip

    def ask_path(
        self, title: str, pattern: str | None = None, save_as: str | None = None
    ) -> Path | None:
        """Ask for a file that matches `pattern` or, without one, for a directory."""
        if pattern is None:
            selected_path = QFileDialog.getExistingDirectory(self, title)
        else:
            dialog = QFileDialog.getOpenFileName if save_as is None else QFileDialog.getSaveFileName
            selected_path = dialog(self, title, save_as or "", pattern)[0]
        if (
            selected_path and save_as and not Path(selected_path).suffix
        ):  # Qt's own dialog adds none
            selected_path += Path(save_as).suffix
        return Path(selected_path) if selected_path else None

    def ask_confirmation(self, question: str) -> bool:
        return bool(QMessageBox.question(self, "O2P", question) == QMessageBox.StandardButton.Yes)

    def connect_canvas_click(
        self, callback: Callable[[Sequence[float]], object], within: Any = None
    ) -> None:
        """Report clicks on the canvas that do nothing else, while `within` is visible."""

        def on_mouse_drag(viewer: Any, event: Any) -> Iterator[None]:
            position, start = event.position, np.array(event.pos)
            active = viewer.layers.selection.active
            is_unclaimed = active is None or (
                active.mode == "pan_zoom" and not self.session.tools.current_tool
            )
            is_enabled = is_unclaimed and not (within or self).visibleRegion().isEmpty()
            yield
            while event.type == "mouse_move":
                yield
            if is_enabled and np.abs(np.array(event.pos) - start).max() < CLICK_TOLERANCE:
                self.session.with_error_handling(lambda: callback(position))()

        callbacks = self.viewer.mouse_drag_callbacks
        callbacks.append(on_mouse_drag)
        self._cleanups.append(lambda: callbacks.remove(on_mouse_drag))

    def _show_status(self) -> None:
        task, warning = self.runner.task, self.session.results.warning_message
        self.status.setText(self.runner.status_text)
        self.warning.setText(warning)
        self.warning.setVisible(bool(warning))
        self._progress.setVisible(task is not None)
        self._bar.setValue(task.progress if task else 0)
        if not self.runner.busy:
            self._ticker.stop()
        elif not self._ticker.isActive():
            self._ticker.start(100)


def _create_row(controls: Sequence[Any]) -> QWidget:
    row = QWidget()
    layout = QHBoxLayout(row)
    layout.setContentsMargins(0, 0, 0, 0)
    layout.setSpacing(4)
    for control in controls:
        native = getattr(control, "native", control)
        if isinstance(native, QComboBox):  # so that a long layer name does not widen the dock
            native.setSizeAdjustPolicy(
                QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon
            )
        layout.addWidget(native, stretch=isinstance(native, QComboBox | QLabel))
    if not any(getattr(control, "grows", False) for control in controls):
        row.setSizePolicy(QSizePolicy.Policy.Preferred, QSizePolicy.Policy.Maximum)
    return row
