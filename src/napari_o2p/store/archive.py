"""The container of models and projects: a zip of one JSON document and the members it refers to."""

import json
import math
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

from pydantic import ValidationError


@dataclass(frozen=True)
class ArchiveFormat:
    """One file format. `version` is the one that is written; all from 1 up to it are read."""

    name: str
    version: int
    document_name: str
    max_document_bytes: int
    max_total_bytes: int

    def make_header(self) -> dict[str, Any]:
        return {"format": self.name, "version": self.version}


class ArchiveReader:
    """Reads the members of a zip file, up to the size limits of its format."""

    def __init__(self, zip_file: zipfile.ZipFile, archive_format: ArchiveFormat) -> None:
        self.zip_file, self._format = zip_file, archive_format
        self._total_bytes = 0

    def read_member(self, name: str) -> bytes:
        """Decompress a member. Each call counts towards the limit, also for the same `name`."""
        member = self.zip_file.getinfo(name)
        self._total_bytes += member.file_size
        if self._total_bytes > self._format.max_total_bytes:
            limit = self._format.max_total_bytes >> 20
            raise ValueError(f"it holds more than the limit of {limit:,} MB")
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{name} uses the unsupported compression {member.compress_type}")
        with self.zip_file.open(member) as file:
            return file.read(member.file_size)

    def read_document(self, decode_object: Callable[[dict[str, Any]], Any]) -> dict[str, Any]:
        """Check the document's header, then parse it with `decode_object` as the object hook."""
        expected = self._format
        if self.zip_file.getinfo(expected.document_name).file_size > expected.max_document_bytes:
            limit = expected.max_document_bytes >> 20
            raise ValueError(f"{expected.document_name} is over the limit of {limit} MB")
        text = self.read_member(expected.document_name)
        header = json.loads(text)
        if not isinstance(header, dict) or header.get("format") != expected.name:
            raise ValueError("it was not written by napari-o2p")
        if header.get("version") not in range(1, expected.version + 1):
            raise ValueError(
                f"its format version is {header.get('version')}, and this release reads up to "
                f"{expected.version}. If it comes from a newer release, upgrade napari-o2p"
            )
        return json.loads(
            text,
            object_hook=decode_object,
            parse_float=_parse_finite_float,
            parse_constant=_parse_finite_float,
        )


@contextmanager
def open_archive(
    file: IO[bytes], archive_format: ArchiveFormat, error_prefix: str
) -> Iterator[ArchiveReader]:
    """Open `file`. Any error in the block becomes a ValueError that starts with `error_prefix`."""
    try:
        with zipfile.ZipFile(file) as zip_file:
            yield ArchiveReader(zip_file, archive_format)
        return
    except ValidationError as error:
        first_error = error.errors()[0]
        reason = f"{'.'.join(map(str, first_error['loc']))}: {first_error['msg']}"
    except (zipfile.BadZipFile, zlib.error, KeyError, EOFError, OSError) as error:
        reason = f"it is truncated, damaged or another kind of file ({error})"
    except (ValueError, TypeError, IndexError, RuntimeError, OverflowError) as error:
        reason = str(error)
    raise ValueError(f"{error_prefix}: {reason.rstrip('.')}.")


def _parse_finite_float(text: str) -> float:
    if not math.isfinite(float(text)):
        raise ValueError(f"it holds the number {text}")
    return float(text)
