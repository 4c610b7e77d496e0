"""The kernel decorator: lazy compilation, with a disk cache keyed on the source."""

import hashlib
import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba import extending


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` in nogil mode at its first call, and cache the result on disk."""
    # Numba names the cache file after the function, and invalidates it only when that function's
    # file changes. The digest also invalidates it when an inlined kernel's file changes.
    function.__qualname__ += f"_{_compute_source_digest(function.__module__)}"
    compiled = numba.njit(
        nogil=True,
        error_model="numpy",
        fastmath={"contract", "reassoc", "nsz", "arcp"},  # NaN and infinity keep their meaning
    )(function)
    if extending.is_jitted(compiled):  # False under NUMBA_DISABLE_JIT
        with suppress(RuntimeError):  # neither the installation nor the home directory is writable
            compiled.enable_caching()
    return compiled


@cache
def _compute_source_digest(module_name: str) -> str:
    """Hash a module's source and, recursively, the kernel modules that it imports from."""
    source = Path(inspect.getfile(sys.modules[module_name])).read_text("utf-8")
    digest = hashlib.sha256(source.encode())
    for line in source.splitlines():
        if line.startswith("from napari_o2p.") and _has_kernels(imported := line.split()[1]):
            digest.update(_compute_source_digest(imported).encode())
    return digest.hexdigest()[:12]


def _has_kernels(module_name: str) -> bool:
    return hasattr(sys.modules.get(module_name), "kernel")
