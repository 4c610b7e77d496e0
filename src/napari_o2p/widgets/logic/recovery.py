"""Recovery files, which hold a viewer's unsaved work."""

import os
import time
import uuid
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from napari_o2p.store.incremental import IncrementalWriter
from napari_o2p.store.project_file import ProjectFile
from napari_o2p.workflows.project.project import SUFFIX, Project


class RecoveryFile:
    """A project file that an `IncrementalWriter` updates, and a note of the project's own file.

    The viewer that uses it holds a lock, which the operating system releases after a crash.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.writer = path, IncrementalWriter(path)
        self._note_path = path.with_suffix(".txt")
        self._lock = FileLock(path.with_suffix(".lock"), timeout=0, thread_local=False)

    @classmethod
    def create_in(cls, directory: Path) -> RecoveryFile:
        """Choose a new name. Nothing is written yet."""
        return cls(directory / f"{time.strftime('%Y%m%d')}-{uuid.uuid4().hex}{SUFFIX}")

    def acquire_lock(self) -> bool:
        """Return whether this viewer holds the lock now."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if not self._lock.is_locked:
            with suppress(Timeout):
                self._lock.acquire()
        return self._lock.is_locked

    def release_lock(self) -> None:
        self._lock.release()

    def claim_file(self) -> None:
        if not self.acquire_lock():
            raise ValueError("That unsaved work is open in another window.")

    def write_project(self, project: Project) -> None:
        self.claim_file()
        self.writer.write_project(project.make_record(self.path.parent.resolve()), project.file)
        note = f"{project.file.path}\n{project.file.revision}" if project.file else ""
        self._note_path.write_bytes(os.fsencode(note))

    def load_project(self) -> Project:
        """Load the project, whose `file` is again the one that it was opened from."""
        project = Project.load(self.path)
        self.writer = IncrementalWriter(self.path, project.file.entries if project.file else None)
        project.file = self.read_original_file()
        return project

    def read_original_file(self) -> ProjectFile | None:
        """Return the file that the work started from, with the revision that it had then."""
        with suppress(OSError, ValueError):
            path, _, revision = os.fsdecode(self._note_path.read_bytes()).partition("\n")
            if path:
                return ProjectFile(Path(path), int(revision) if revision else None)
        return None

    def get_modification_time(self) -> float:
        with suppress(OSError):
            return self.path.stat().st_mtime
        return 0.0

    def delete_files(self) -> None:
        """Delete the files, unless another viewer has taken them over."""
        if self.acquire_lock():
            self.writer.delete_files()
            self._note_path.unlink(missing_ok=True)
            self.release_lock()
            self.path.with_suffix(".lock").unlink(missing_ok=True)


def find_abandoned_files(directory: Path) -> list[RecoveryFile]:
    """Return the recovery files that no open viewer uses, the most recent first."""
    abandoned = []
    for file in map(RecoveryFile, directory.glob(f"*{SUFFIX}")):
        with suppress(OSError):
            if file.acquire_lock():
                file.release_lock()
                abandoned.append(file)
    return sorted(abandoned, key=RecoveryFile.get_modification_time, reverse=True)
