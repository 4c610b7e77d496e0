"""Running work off the main thread, one task at a time, with progress and cancellation.

napari's workers share one pool with a thread for each core. On two cores, a run on a folder and a
save would fill it, and a stroke would wait for them. So each task has a plain thread.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any

from napari.utils.notifications import notification_manager, show_error
from psygnal import Signal

from napari_o2p.kernels import parallel
from napari_o2p.kernels.parallel import Cancelled
from napari_o2p.workflows.precompilation import is_compiling

NEXT_POLL = 1e-6  # a delay, in seconds, that only lets the caller finish
USER_ERRORS = (ValueError, OSError, ImportError, MemoryError)


@dataclass(eq=False)
class Task:
    """`function` runs on a thread, and `callback` gets its result on the main thread.

    If `function` is a generator, `callback` gets each thing that it yields. A `quiet` task's errors
    go to the status line only. It waits at least `delay` seconds, in which a newer one may replace
    it.
    """

    title: str
    function: Callable[[], Any]
    callback: Callable[[Any], object]
    quiet: bool = False
    delay: float = 0.0
    progress: int = 0
    cancelled: bool = False
    error: Exception | None = None
    results: deque[Any] = field(default_factory=deque)
    created_at: float = field(default_factory=time.monotonic)

    def run_in_thread(self, previous_thread: threading.Thread | None) -> None:
        def report_progress(done: int, _: int) -> None:
            self.progress = done
            if self.cancelled and has_started:
                raise Cancelled

        has_started = previous_thread is not None and previous_thread.is_alive()
        if previous_thread is not None:  # a cancelled task may still be using the trainer
            previous_thread.join()
        try:
            with parallel.execution_context(progress=report_progress):
                has_started = True
                result = self.function()
                for item in result if isinstance(result, Generator) else [result]:
                    self.results.append(item)
                    parallel.check_cancelled()
        except Exception as error:
            self.error = error


class TaskRunner:
    """Tasks run in order, so an older result never replaces a newer one.

    The main thread calls `poll_task`, so workers never touch layers or a window that has been
    closed.
    A runner with a `parent` reports its errors there.
    """

    changed = Signal()

    def __init__(self, parent: TaskRunner | None = None) -> None:
        self.task: Task | None = None
        self.message = ""
        self.error: str | None = None
        self._parent = parent
        self._waiting: list[Task] = []
        self._thread: threading.Thread | None = None

    @property
    def busy(self) -> bool:
        return self.task is not None or bool(self._waiting)

    @property
    def status_text(self) -> str:
        if self.task is None or self.message:
            return self.message
        return "Compiling, which is needed only once…" if is_compiling() else f"{self.task.title}…"

    def has_task(self, *titles: str) -> bool:
        return any(task and task.title in titles for task in (self.task, *self._waiting))

    def submit_task(self, task: Task, replace: bool = True) -> None:
        """With `replace`, the tasks that have its title are dropped."""
        if replace:
            self.cancel_tasks(task.title)
        self._waiting.append(task)
        if not task.delay:
            self._start_next_task()
        self.changed.emit()

    def call_later(self, title: str, action: Callable[[], object], delay: float) -> None:
        """Call `action` on the main thread, unless this is asked for again first."""
        self.submit_task(Task(title, lambda: None, lambda _: action(), quiet=True, delay=delay))

    def cancel_tasks(self, title: str | None = None) -> None:
        """Drop all tasks, or those with a title. A thread stops at its next report of progress."""
        self._waiting = [task for task in self._waiting if title not in (None, task.title)]
        if self.task is not None and title in (None, self.task.title):
            self.task.cancelled, self.task = True, None
            self.set_message("Cancelled." if title is None else "")

    def join_thread(self) -> None:
        """Wait for the thread, without taking its results."""
        if self._thread is not None:
            self._thread.join()

    def set_message(self, message: str) -> None:
        self.message = message
        self.changed.emit()

    def report_error(self, error: Exception, quiet: bool = False) -> None:
        """Show `USER_ERRORS` as a message, and any other error with its traceback."""
        if self._parent is not None:
            self._parent.report_error(error, quiet)
            return
        self.error = str(error) or type(error).__name__
        self.set_message(self.error)
        if not isinstance(error, USER_ERRORS):
            notification_manager.receive_error(type(error), error, error.__traceback__)
        elif not quiet:
            show_error(self.error)

    def poll_task(self) -> None:
        """Deliver one result, if there is one, and start the next task when this one is over."""
        task = self.task
        if task is not None and self._thread is not None:
            try:
                if task.results:
                    task.callback(task.results.popleft())
                if self._thread.is_alive() or task.results or self.task is not task:
                    return
                if task.error is not None:
                    raise task.error
            except Exception as error:
                task.cancelled = True
                self.report_error(error, task.quiet)
            if self.task is task:
                self.task = None
                self.changed.emit()
        self._start_next_task()

    def _start_next_task(self) -> None:
        now = time.monotonic()
        due_tasks = [task for task in self._waiting if now >= task.created_at + task.delay]
        if self.task is None and due_tasks:
            self.task, self.error, self.message = due_tasks[0], None, ""
            self._waiting.remove(self.task)
            self._thread = threading.Thread(
                None, self.task.run_in_thread, "o2p-task", [self._thread]
            )
            self._thread.start()
