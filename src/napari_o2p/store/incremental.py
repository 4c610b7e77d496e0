"""Writing a project repeatedly, at a cost that depends only on what has changed."""

import glob
import shutil
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from napari_o2p.io.atomic import write_atomically
from napari_o2p.store.project_file import (
    FORMAT,
    Entry,
    EntryIndex,
    ProjectFile,
    create_zip_file,
    format_document,
    read_revision,
    write_value,
)
from napari_o2p.store.schema.project import ProjectRecord

MAX_COPIED_BYTES = 512 << 20


class IncrementalWriter:
    """Writes the project file `path`, with its arrays and models in zip files beside it.

    Each of those parts is written once and never modified. Values are recognized by identity, so
    the caller must pass an array that was modified in place to `forget_value`.

    Parameters
    ----------
    path : Path
    entries : EntryIndex, optional
        Those of `path`, if it exists and has been read.
    """

    def __init__(self, path: Path, entries: EntryIndex | None = None) -> None:
        self.path, self._entries = path, entries or EntryIndex()

    def forget_value(self, value: Any) -> None:
        self._entries.discard_entry(value)

    def write_project(self, record: ProjectRecord, base: ProjectFile | None = None) -> None:
        """Write `record` atomically. Values that `base` holds are copied, and not encoded again."""
        existing_parts = {path.name for path in self._list_parts()}
        new_part, base_part = self._make_part_path(), self._make_part_path()
        entries, used_parts = EntryIndex(), set()

        def find_base_entry(value: Any) -> Entry | None:
            nonlocal base
            entry = base.entries.get_entry(value) if base else None
            if base is None or entry is None or "part" in entry:
                return None
            if base_part.name not in used_parts and not _copy_project_file(base, base_part):
                base = None
                return None
            return entry | {"part": base_part.name}

        with write_atomically(new_part) as temporary_path, create_zip_file(temporary_path) as part:

            def encode_value(value: Any) -> Entry:
                entry = self._entries.get_entry(value)
                if entry is None or entry.get("part") not in existing_parts:
                    entry = find_base_entry(value)
                entry = entry or write_value(part, value) | {"part": new_part.name}
                entries.set_entry(value, entry)
                used_parts.add(entry["part"])
                return entry

            document = format_document(record, encode_value)
        with write_atomically(self.path) as temporary_path, create_zip_file(temporary_path) as file:
            file.writestr(FORMAT.document_name, document)
        self._entries = entries
        for path in self._list_parts():
            if path.name not in used_parts:
                path.unlink(missing_ok=True)

    def delete_files(self) -> None:
        for path in (self.path, *self._list_parts()):
            path.unlink(missing_ok=True)

    def _make_part_path(self) -> Path:
        return self.path.with_name(f"{self.path.stem}.{uuid.uuid4().hex[:12]}.part")

    def _list_parts(self) -> list[Path]:
        return list(self.path.parent.glob(f"{glob.escape(self.path.stem)}.*.part"))


def _copy_project_file(file: ProjectFile, target: Path) -> bool:
    """Copy `file` to `target`. Return False if it is too large, unreadable or has changed."""
    with suppress(OSError):
        if file.path.stat().st_size <= MAX_COPIED_BYTES:
            with write_atomically(target) as temporary_path:
                shutil.copyfile(file.path, temporary_path)
            return read_revision(target) == file.revision
    return False
