"""Compiling the kernels before their first use, by running each job on a small generated image."""

import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import numpy as np
from numba.core import event

import napari_o2p as o2p
from napari_o2p.kernels import parallel
from napari_o2p.kernels.parallel import Cancelled
from napari_o2p.pooling.descriptors import FEATURES


def compile_kernels(parts: Iterable[str] | None = None) -> None:
    """Compile the kernels of the named `WARM_UPS`, or of all, into the disk cache."""
    with parallel.execution_context():
        parallel.map_sequentially(lambda name: WARM_UPS[name](), list(parts or WARM_UPS))


def compile_in_background(*parts: str) -> None:
    """Compile missing kernels in a subprocess, then load them here. Returns immediately.

    The compiler holds the GIL, so on a thread it would make the GUI unresponsive.
    """
    new_parts = [part for part in parts if part not in _requested]
    _requested.update(new_parts)
    if new_parts:
        threading.Thread(
            target=_load_or_compile, args=[new_parts], name=_LOADER_THREAD_NAME
        ).start()


def is_compiling() -> bool:
    """Whether this process is waiting for the compiler."""
    return _compilations.running > 0


_LOADER_THREAD_NAME = "o2p-loader"
_requested: set[str] = set()


class _NotCompiledError(BaseException):
    """Not an Exception, which Numba would report as an error in the kernel."""


class _CompilationListener(event.Listener):
    """Counts running compilations. Numba emits these events only on a miss in the disk cache."""

    running = 0

    def on_start(self, _: Any) -> None:
        self.running += 1
        if threading.current_thread().name == _LOADER_THREAD_NAME:
            raise _NotCompiledError

    def on_end(self, _: Any) -> None:
        self.running -= 1


_compilations = _CompilationListener()
event.register("numba:compile", _compilations)


def _load_or_compile(parts: list[str]) -> None:
    # One worker, so that every kernel is called on this thread.
    with suppress(Cancelled), parallel.execution_context(workers=1, progress=_stop_at_exit):
        for part in parts:
            if not _try_load_cached(part):
                _compile_in_subprocess(part)
                _try_load_cached(part)


def _stop_at_exit(*_: int) -> None:
    if not threading.main_thread().is_alive():
        raise Cancelled


def _try_load_cached(part: str) -> bool:
    try:
        WARM_UPS[part]()
    except _NotCompiledError:
        return False
    return True


def _compile_in_subprocess(part: str) -> None:
    process = subprocess.Popen([sys.executable, "-m", __name__, part], stderr=subprocess.DEVNULL)
    try:
        while process.poll() is None:
            time.sleep(0.05)
            parallel.check_cancelled()
    finally:
        process.kill()
        process.wait()


def _generate_scene(
    shape: tuple[int, ...], radius: int = 7
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Generate a grid of balls: the image, instance ids, and sparse annotations.

    The annotations are 1 on some background, and 2, 3, ... on the first eight balls.
    """
    pitch = 3 * radius
    coordinates = np.indices(shape)
    inside = np.sum((coordinates % pitch - pitch / 2) ** 2, axis=0) < radius**2
    cells = np.ravel_multi_index(tuple(coordinates // pitch), -(-np.array(shape) // pitch))
    ids = ((cells + 1) * inside).astype(np.uint16)
    image = np.random.default_rng(0).normal(40 + inside * (100 + 60 * (ids % 2)), 8)
    annotations = np.where(inside, (ids + 1) * (ids < 9), coordinates[-2] % pitch == 0).astype(
        np.uint16
    )
    return image.clip(0, 255).astype(np.uint8), ids, annotations


def _warm_up_areas(shape: tuple[int, ...] = (84, 105)) -> None:
    image, _, annotations = _generate_scene(shape)
    model = o2p.train_areas(image, np.minimum(annotations, 2), void=0)
    o2p.measure(o2p.segment(image, model), model)


def _warm_up_objects(shape: tuple[int, ...] = (84, 105)) -> None:
    image, _, annotations = _generate_scene(shape)
    point = [10] * len(shape)
    o2p.ObjectPicker(image).pick([point])
    model = o2p.train_objects(image, instances=annotations, background=1)
    o2p.ObjectPicker(image, model=model).pick([point], [np.add(point, 3)])
    o2p.measure(o2p.segment(image, model, corrections=annotations), model)


def _warm_up_regions(shape: tuple[int, ...] = (126, 189), radius: int = 21) -> None:
    image, ids, _ = _generate_scene(shape, radius)
    model = o2p.train_regions(image, (1 + ids % 2) * (ids > 0), ids)
    o2p.measure(o2p.classify(image, ids, model), model)


def _warm_up_volumes() -> None:
    _warm_up_areas((21, 42, 63))
    _warm_up_objects((21, 42, 63))
    _warm_up_regions((21, 42, 63), 7)


def _warm_up_proposals() -> None:
    image = _generate_scene((84, 105))[0]
    regions = o2p.propose(image, max_regions=10)
    for name in FEATURES:
        o2p.describe(image, regions, features=name)


WARM_UPS: dict[str, Callable[[], None]] = {
    "areas": _warm_up_areas,
    "objects": _warm_up_objects,
    "regions": _warm_up_regions,
    "volumes": _warm_up_volumes,
    "proposals": _warm_up_proposals,
}

if __name__ == "__main__":
    compile_kernels(sys.argv[1:])
