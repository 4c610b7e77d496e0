"""Atomic writes: a reader sees the old file or the complete new one, never a partial one."""

import os
import platform
import re
import shutil
import stat
import time
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

import psutil

TEMPORARY_PREFIX = ".o2p-partial-"
# Whether a process on another host is alive is unknown, so its temporary files expire instead.
FOREIGN_EXPIRY_SECONDS = 7 * 24 * 3600
_HOST_ID = f"{zlib.crc32(os.fsencode(platform.node())):08x}"


@contextmanager
def write_atomically(
    path: str | Path, guard: Callable[[Path], AbstractContextManager] = nullcontext
) -> Iterator[Path]:
    """Yield a temporary path, for a file or a directory, that replaces `path` on success.

    A symlink is followed, and an existing file keeps its mode and group. The replacement runs
    inside the context ``guard(resolved_path)``, which may raise to prevent it.
    """
    path = Path(path).resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the directory {path.parent} does not exist.")
    if any(parent.name.startswith(TEMPORARY_PREFIX) for parent in path.parents):
        yield path  # the caller's temporary directory already makes the write atomic
        return
    remove_abandoned_directories(path.parent)
    with create_temporary_directory(path.parent) as directory:
        temporary_path = directory / path.name
        yield temporary_path
        if temporary_path.is_file():  # or a power failure could leave an empty file at `path`
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
        with guard(path):
            replace_path(temporary_path, path)


@contextmanager
def create_temporary_directory(parent: Path) -> Iterator[Path]:
    """Create a hidden directory whose files can be renamed into `parent`."""
    directory = parent / f"{TEMPORARY_PREFIX}{_HOST_ID}-{os.getpid()}-{uuid.uuid4().hex[:8]}"
    # On Windows, files moved out of a `tempfile.mkdtemp` directory keep its owner-only ACL.
    directory.mkdir()
    try:
        with suppress(OSError):  # some file systems have no modes
            directory.chmod(stat.S_IMODE(directory.stat().st_mode) & ~0o077)
        yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def remove_abandoned_directories(parent: Path) -> None:
    """Remove the temporary directories that killed processes have left in `parent`."""
    for directory in parent.glob(f"{TEMPORARY_PREFIX}*"):
        with suppress(OSError):
            if match := re.match(rf"{TEMPORARY_PREFIX}{_HOST_ID}-(\d+)-", directory.name):
                is_abandoned = not psutil.pid_exists(int(match[1]))
            else:
                is_abandoned = time.time() - directory.stat().st_mtime > FOREIGN_EXPIRY_SECONDS
            if is_abandoned:
                shutil.rmtree(directory)


def replace_path(temporary_path: Path, path: Path) -> None:
    """Rename `temporary_path`, in a temporary directory, to `path`, keeping the latter's mode."""
    if path.exists() and path.is_dir() == temporary_path.is_dir():
        if hasattr(os, "chown"):
            with suppress(OSError):  # the user may not be a member of that group
                os.chown(temporary_path, -1, path.stat().st_gid)
        with suppress(OSError):
            shutil.copymode(path, temporary_path)
        if path.is_dir():
            path.rename(temporary_path.with_name(f"old-{path.name}"))
    temporary_path.replace(path)


def remove_path(path: Path) -> None:
    """Remove a file or a directory atomically."""
    with create_temporary_directory(path.parent) as directory:
        path.rename(directory / path.name)
