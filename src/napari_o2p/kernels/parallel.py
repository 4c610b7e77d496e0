"""The thread pool, progress and cancellation.

Kernels release the GIL and run on ordinary threads. Numba's own ``parallel=True`` is
never used: under its workqueue layer, a second parallel kernel (napari has one) aborts
the process.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numba
from threadpoolctl import ThreadpoolController

Progress = Callable[[int, int], object]

CORE_COUNT: int = numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]
PROGRESS_TOTAL = 1000
HEARTBEAT_SECONDS = 0.1  # the callback is called at least this often, so that it can cancel
MIN_PROGRESS_STEP = 0.01  # a fraction; smaller advances wait for the heartbeat
MAX_UNFINISHED_PROGRESS = 0.999  # only the end of the outermost context reports 1
CHUNKS_PER_WORKER = 4  # balances the load when chunks differ in cost
MAX_CONCURRENT_CONTEXTS = 4  # that the thread pool can serve with all cores each


@dataclass
class _ProgressReporter:
    """Calls `callback` at a limited rate, and only on the thread with `thread_id`."""

    callback: Progress
    thread_id: int
    fraction: float = 0.0
    reported_at: float = 0.0
    cancellation: BaseException | None = None

    def report_progress(self, fraction: float = 0.0) -> None:
        if self.cancellation is not None:
            raise self.cancellation
        if threading.get_ident() != self.thread_id:
            return
        now = time.monotonic()
        has_advanced = fraction > self.fraction + MIN_PROGRESS_STEP or fraction == 1
        if has_advanced or now > self.reported_at + HEARTBEAT_SECONDS:
            self.fraction, self.reported_at = max(fraction, self.fraction), now
            try:
                self.callback(round(self.fraction * PROGRESS_TOTAL), PROGRESS_TOTAL)
            except BaseException as error:
                self.cancellation = error  # so that the other threads stop too
                raise


@dataclass(frozen=True)
class _ExecutionContext:
    """The thread budget, and the progress interval from `start` to ``start + width``."""

    workers: int = CORE_COUNT
    reporter: _ProgressReporter | None = None
    start: float = 0.0
    width: float = 1.0

    def report_progress(self, fraction: float = 0.0) -> None:
        if self.reporter is not None:
            overall = self.start + fraction * self.width
            self.reporter.report_progress(min(overall, MAX_UNFINISHED_PROGRESS))


_context = ContextVar("context", default=_ExecutionContext())  # noqa: B039  (it is frozen)


@contextmanager
def _use_context(context: _ExecutionContext) -> Iterator[None]:
    token = _context.set(context)
    try:
        yield
    finally:
        _context.reset(token)


class _SerialBlas:
    """Limits BLAS to one thread while any context is active, as its idle threads busy-wait."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.active_count = 0
        self.limit = ExitStack()

    def __enter__(self) -> None:
        with self.lock:
            if self.active_count == 0:
                self.limit.enter_context(_get_blas_controller().limit(limits=1, user_api="blas"))
            self.active_count += 1

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.active_count -= 1
            if self.active_count == 0:
                self.limit.close()


@cache
def _get_blas_controller() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  (the controller sees only libraries that are loaded)

    return ThreadpoolController()


@cache
def _get_thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MAX_CONCURRENT_CONTEXTS * CORE_COUNT, "o2p")


_serial_blas = _SerialBlas()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_thread_pool.cache_clear)


@contextmanager
def execution_context(
    workers: int | None = None, progress: Progress | None = None
) -> Iterator[None]:
    """Set the thread count and the progress callback for the enclosed code.

    An argument that is None is inherited from the enclosing context. ``workers=-1`` uses all cores.
    """
    context = _context.get()
    if workers is not None:
        if workers < 1 and workers != -1:
            raise ValueError(f"workers is {workers}; expected a positive number, or -1 for all.")
        context = replace(
            context, workers=CORE_COUNT if workers == -1 else min(workers, CORE_COUNT)
        )
    reporter = None if progress is None else _ProgressReporter(progress, threading.get_ident())
    if reporter is not None:
        context = _ExecutionContext(context.workers, reporter)
    with _serial_blas, _use_context(context):
        context.report_progress()
        yield
    if reporter is not None:
        reporter.report_progress(1.0)


@contextmanager
def progress_range(start: float, stop: float) -> Iterator[None]:
    """Map the enclosed code's progress to the fractions `start` to `stop` of the current range."""
    outer = _context.get()
    inner = replace(
        outer, start=outer.start + start * outer.width, width=(stop - start) * outer.width
    )
    with _use_context(inner):
        inner.report_progress()
        yield


def get_worker_count() -> int:
    """Return the number of threads that the current context may use."""
    return _context.get().workers


def check_cancelled() -> None:
    """Call the progress callback if it is due, and raise if it has cancelled."""
    _context.get().report_progress()


def map_sequentially[T, R](function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Map `function` over `items` in order, giving each an equal progress range."""
    results = []
    for index, item in enumerate(items):
        with progress_range(index / len(items), (index + 1) / len(items)):
            results.append(function(item))
    return results


def map_in_threads[T, R](
    function: Callable[[T], R],
    items: Sequence[T],
    *,
    report_progress: bool = False,
    max_concurrency: int = CORE_COUNT,
) -> list[R]:
    """Map `function` over `items` on the context's threads, checking for cancellation.

    With `report_progress`, the items make up the current progress range. At most `max_concurrency`
    items run at once, and they divide the context's threads between them.
    """
    outer = _context.get()
    thread_count = max(1, min(outer.workers, len(items), max_concurrency))
    inner = replace(outer, workers=outer.workers // thread_count, width=0.0)
    results: list[Any] = [None] * len(items)
    pending = list(range(len(items)))[::-1]

    def process_queue() -> None:
        with _use_context(inner):
            while True:
                try:
                    index = pending.pop()
                except IndexError:
                    return
                try:
                    outer.report_progress(index / len(items) if report_progress else 0.0)
                    results[index] = function(items[index])
                except BaseException:
                    pending.clear()
                    raise

    futures = [_get_thread_pool().submit(process_queue) for _ in range(thread_count - 1)]
    try:
        process_queue()
    finally:
        started = [future for future in futures if not future.cancel()]
        while wait(started, HEARTBEAT_SECONDS).not_done:
            outer.report_progress()
    for future in started:
        future.result()
    return results


def run_concurrently[T, R](first: Callable[[], T], second: Callable[[], R]) -> tuple[T, R]:
    """Call two functions concurrently, and return both results."""
    tasks: list[Callable[[], Any]] = [first, second]
    first_result, second_result = map_in_threads(lambda task: task(), tasks)
    return first_result, second_result


def run_in_chunks(
    function: Callable[..., object],
    count: int,
    *arguments: object,
    grain: int = 1,
    max_chunk_size: int = 0,
) -> None:
    """Call ``function(*arguments, start, stop)`` on ranges that cover ``range(count)``.

    Ranges start at multiples of `grain`, so that no result depends on the number of threads.
    `max_chunk_size`, unless 0, is a multiple of `grain` that limits their length.
    """
    worker_count = _context.get().workers
    chunk_size = (
        count
        if worker_count == 1
        else grain * -(-count // (grain * CHUNKS_PER_WORKER * worker_count))
    )
    chunk_size = min(chunk_size, max_chunk_size or chunk_size)
    if chunk_size >= count:
        check_cancelled()
        function(*arguments, 0, count)
        return
    map_in_threads(
        lambda start: function(*arguments, start, min(start + chunk_size, count)),
        range(0, count, chunk_size),
    )


class Cancelled(Exception):  # noqa: N818
    """Raise this from a progress callback to stop a whole batch, and not just one file."""
