"""The project file: a zip of one JSON document, and the arrays and models that it refers to.

An array is stored in blocks, without the blocks of zeros, so sparse annotations stay small.
"""

import asyncio
import io
import json
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from napari_o2p.images.tiles import Slices, get_slices_shape, split_into_tiles
from napari_o2p.io.atomic import write_atomically
from napari_o2p.jobs.model import Model
from napari_o2p.store.archive import ArchiveFormat, ArchiveReader, open_archive
from napari_o2p.store.migrations import PROJECT_MIGRATIONS
from napari_o2p.store.model_file import read_model, serialize_model
from napari_o2p.store.schema.project import VERSION, ProjectRecord
from napari_o2p.store.schema.record import Record

FORMAT = ArchiveFormat(
    "napari-o2p project",
    VERSION,
    "project.json",
    max_document_bytes=256 << 20,
    max_total_bytes=32 << 30,
)
BLOCK_SIZE = 1024
IN_MEMORY_PIXELS = 1 << 26
MAX_PIXELS = 1 << 40
COMPRESSIBILITY_SAMPLE_SIZE = 4096
LOCK_TIMEOUT_SECONDS = 10  # the lock is held for one comparison and one rename

Entry = dict[str, Any]  # the JSON object that stands for an array or a model


class EntryIndex:
    """The JSON entries of arrays and models, by identity. It keeps none of those objects alive."""

    def __init__(self) -> None:
        self._items: dict[int, tuple[weakref.ref, Entry]] = {}

    def get_entry(self, value: Any) -> Entry | None:
        reference, entry = self._items.get(id(value), (None, None))
        return entry if reference is not None and reference() is value else None

    def set_entry(self, value: Any, entry: Entry) -> None:
        self._items[id(value)] = weakref.ref(value), entry

    def discard_entry(self, value: Any) -> None:
        self._items.pop(id(value), None)

    def __reduce__(self) -> tuple[type, tuple]:
        return EntryIndex, ()  # a copy holds other objects


@dataclass(frozen=True)
class ProjectFile:
    """A project file, as it was last read or written.

    Attributes
    ----------
    path : Path
        The resolved path.
    revision : int or None
        A checksum of the content, which shows whether another writer has replaced it since.
    entries : EntryIndex
        Where each array and model lies in the file.
    earlier_revisions : mapping
        The revision at each other path that the same project was read from or written to.
    """

    path: Path
    revision: int | None
    entries: EntryIndex = field(default_factory=EntryIndex)
    earlier_revisions: Mapping[Path, int | None] = field(default_factory=dict)


def create_sparse_zeros(shape: tuple[int, ...], dtype: Any = np.uint16) -> Any:
    """Create an array of zeros that takes memory only where it is written to."""
    if prod(shape) <= IN_MEMORY_PIXELS:
        return np.zeros(shape, dtype)
    import zarr

    return zarr.zeros(shape, chunks=get_block_shape(shape), dtype=dtype)


def get_block_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return `BLOCK_SIZE` along the two longest axes, and 1 along channels and stack axes."""
    longest_axes = np.argsort(shape, kind="stable")[-2:]
    return tuple(BLOCK_SIZE if axis in longest_axes else 1 for axis in range(len(shape)))


def is_sparse_array(array: Any) -> bool:
    """Return whether `array` is an in-memory zarr array, as from `create_sparse_zeros`."""
    in_memory = type(getattr(array, "store", None)).__name__ == "MemoryStore"
    return in_memory and not array.fill_value and array.metadata.zarr_format == 3


def list_used_blocks(array: Any) -> list[Slices]:
    """List blocks that cover all nonzero values: of a sparse array, only the stored chunks."""
    if not is_sparse_array(array):
        return split_into_tiles(array.shape, get_block_shape(array.shape))

    async def list_keys() -> list[str]:
        return [key async for key in array.store.list_prefix(f"{array.path}/c/".lstrip("/"))]

    with ThreadPoolExecutor(1) as executor:  # this thread may already run an event loop
        keys = executor.submit(asyncio.run, list_keys()).result()
    chunk_indices = sorted(tuple(map(int, key.split("/")[-array.ndim :])) for key in keys)
    axis_sizes = list(zip(array.shards or array.chunks, array.shape, strict=True))
    return [
        tuple(
            slice(index * chunk_size, min((index + 1) * chunk_size, length))
            for index, (chunk_size, length) in zip(chunk_index, axis_sizes, strict=True)
        )
        for chunk_index in chunk_indices
    ]


def compute_checksum(array: Any) -> tuple[Any, ...]:
    """Return a checksum of every value of an array in memory, or the identity of a lazy one."""
    if not isinstance(array, np.ndarray) and not is_sparse_array(array):
        return (id(array),)
    checksum = 0
    for slices in list_used_blocks(array):
        checksum = zlib.crc32(repr(slices).encode(), checksum)
        checksum = zlib.crc32(np.ascontiguousarray(array[slices]).view(np.uint8).data, checksum)
    return array.shape, array.dtype, checksum


def write_project(
    path: str | Path, record: ProjectRecord, previous: ProjectFile | None = None
) -> ProjectFile:
    """Write a project atomically.

    Raises FileExistsError if `previous` has a revision for `path`, and another writer replaced it.
    """
    revisions = {**previous.earlier_revisions, previous.path: previous.revision} if previous else {}

    @contextmanager
    def guard_replacement(resolved_path: Path) -> Iterator[None]:
        from filelock import SoftFileLock

        lock_path = resolved_path.with_name(".o2p-project.lock")
        with SoftFileLock(lock_path, timeout=LOCK_TIMEOUT_SECONDS):
            expected = revisions.get(resolved_path)
            if expected is not None and read_revision(path) not in (None, expected):
                raise FileExistsError(
                    f"{resolved_path.name} was saved by another window or program after it was "
                    "opened here, so saving would discard that work. Save under another name."
                )
            yield

    entries = EntryIndex()
    with (
        write_atomically(path, guard_replacement) as temporary_path,
        create_zip_file(temporary_path) as zip_file,
    ):

        def encode_value(value: Any) -> Entry:
            entry = write_value(zip_file, value)
            entries.set_entry(value, entry)
            return entry

        zip_file.writestr(FORMAT.document_name, format_document(record, encode_value))
    return ProjectFile(Path(path).resolve(), compute_revision(zip_file), entries, revisions)


def create_zip_file(path: Path) -> zipfile.ZipFile:
    return zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1)


def format_document(record: ProjectRecord, encode_value: Callable[[Any], Entry]) -> str:
    """Return the JSON document, with ``encode_value(value)`` for each array and model."""
    document = FORMAT.make_header() | {"project": _to_plain_data(record)}
    return json.dumps(document, default=encode_value, allow_nan=False)


def write_value(zip_file: zipfile.ZipFile, value: Any) -> Entry:
    """Write an array or a model as members of `zip_file`, and return its JSON entry."""

    def write_member(content: bytes, compress: bool) -> str:
        name = f"data/{len(zip_file.filelist)}"
        zip_file.writestr(name, content, None if compress else zipfile.ZIP_STORED)
        return name

    if isinstance(value, Model):
        return {"$model": write_member(serialize_model(value), compress=False)}
    dtype, blocks = np.dtype(value.dtype).newbyteorder("<"), []
    for slices in list_used_blocks(value):
        block = np.asarray(value[slices], dtype)
        if block.any():
            # Labels shrink a hundredfold, but compressing intensities is slow and gains little.
            sample = block.ravel()[block.size // 2 :][:COMPRESSIBILITY_SAMPLE_SIZE]
            is_repetitive = np.count_nonzero(sample[1:] == sample[:-1]) > len(sample) / 2
            name = write_member(block.tobytes(), bool(is_repetitive))
            blocks.append([name, [[part.start, part.stop] for part in slices]])
    return {"$blocks": blocks, "dtype": dtype.str, "shape": value.shape}


def _to_plain_data(value: Any) -> Any:
    """Convert records to dicts. Unlike ``model_dump``, this leaves the models in them whole."""
    if isinstance(value, Record):
        value = {name: item for name, item in value if name in value.model_fields_set}
    if isinstance(value, dict):
        return {name: _to_plain_data(item) for name, item in value.items()}
    return list(map(_to_plain_data, value)) if isinstance(value, tuple) else value


def compute_revision(zip_file: zipfile.ZipFile) -> int:
    return zlib.crc32(
        repr([(member.CRC, member.file_size) for member in zip_file.filelist]).encode()
    )


def read_revision(path: str | Path) -> int | None:
    """Return the revision of the file at `path`, or None if there is no zip file to lose."""
    try:
        with zipfile.ZipFile(path) as zip_file:
            return compute_revision(zip_file)
    except FileNotFoundError, zipfile.BadZipFile:
        return None


def read_project(path: str | Path) -> tuple[ProjectRecord, ProjectFile]:
    """Read a project of any released format."""
    resolved_path, entries = Path(path).resolve(), EntryIndex()
    with ExitStack() as stack:
        file = stack.enter_context(Path(path).open("rb"))
        error_prefix = f"{path} is not a project that can be read"
        archive = stack.enter_context(open_archive(file, FORMAT, error_prefix))
        parts: dict[str, ArchiveReader] = {}

        def open_part(name: str) -> ArchiveReader:
            """Open a file beside the project, in which an `IncrementalWriter` keeps values."""
            if name not in parts:
                zip_file = zipfile.ZipFile(resolved_path.with_name(name))
                parts[name] = ArchiveReader(stack.enter_context(zip_file), FORMAT)
            return parts[name]

        def decode_object(entry: Entry) -> Any:
            if "$model" not in entry and "$blocks" not in entry:
                return entry
            value = _read_value(open_part(entry["part"]) if "part" in entry else archive, entry)
            entries.set_entry(value, entry)
            return value

        document = archive.read_document(decode_object)
        fields = document["project"]
        for version in range(int(document["version"]), VERSION):
            fields = PROJECT_MIGRATIONS[version](fields)
        revision = compute_revision(archive.zip_file)
        return ProjectRecord.model_validate(fields), ProjectFile(resolved_path, revision, entries)


def _read_value(archive: ArchiveReader, entry: Entry) -> Any:
    if "$model" in entry:
        return read_model(io.BytesIO(archive.read_member(entry["$model"])), "its model")
    dtype, shape = np.dtype(entry["dtype"]), tuple(entry["shape"])
    if dtype.kind not in "biuf" or not 0 < prod(shape) <= MAX_PIXELS:
        raise ValueError(f"an array has the type {dtype} and the shape {shape}")
    array = create_sparse_zeros(shape, dtype.newbyteorder("="))
    for name, ranges in entry["$blocks"]:
        slices = tuple(slice(start, stop) for start, stop in ranges)
        block = np.frombuffer(archive.read_member(name), dtype)
        array[slices] = block.reshape(get_slices_shape(slices))
    return array
