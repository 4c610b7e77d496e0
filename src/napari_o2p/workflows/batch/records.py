"""Records of what produced each output, and the locks with which runs share a directory."""

import json
import shutil
import uuid
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from napari_o2p.io.atomic import TEMPORARY_PREFIX, remove_path, replace_path
from napari_o2p.kernels import parallel

RECORDS_DIRECTORY = ".o2p-records"
SUMMARY_FILE_NAME = ".summary"  # among new outputs: a file that is stored with the record instead
LOCK_POLL_SECONDS = 0.2
SAMPLE_BYTES = 16 << 10

FileState = list[int]
FileStates = dict[str, FileState]


@dataclass(frozen=True)
class OutputRecord:
    """The `origin` of some outputs in `directory`, and their states, which reveal later edits.

    A journal, which is written before any output is replaced, holds the states a second time. So
    neither a killed run nor a damaged record makes an unedited output look edited.

    Attributes
    ----------
    overwrite : bool
        Whether files that were edited, or not written by a run, may be replaced.
    inputs : collection of Path
        Resolved paths that are never replaced.
    orphans : mapping
        The states of outputs in `directory` whose input is gone, which may be replaced.
    """

    directory: Path
    name: str
    overwrite: bool = False
    inputs: Collection[Path] = ()
    orphans: Mapping[str, FileState] = field(default_factory=dict)

    @property
    def path(self) -> Path:
        return self.directory / RECORDS_DIRECTORY / f"{self.name}.json"

    @property
    def summary_path(self) -> Path:
        return self.path.with_suffix(".npz")

    def load_content(self) -> dict[str, Any]:
        return load_record(self.path)

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Wait while another run works on these outputs."""
        with _acquire_lock(self.directory / RECORDS_DIRECTORY / "locks" / f"{self.name}.lock"):
            yield

    def is_current(self, origin: Any, **notes: Any) -> bool:
        """Return whether all outputs exist, and were published with this `origin` and `notes`."""
        content, expected = self.load_content(), _to_json_data({"origin": origin, **notes})
        is_complete = all((self.directory / name).exists() for name in content.get("outputs", ()))
        is_equal = all(content.get(key) == value for key, value in expected.items())
        return not self.overwrite and is_equal and is_complete

    def check_replaceable(self, names: Iterable[str]) -> None:
        """Raise a ValueError unless the outputs with these `names` may be replaced."""
        known_states = self._load_known_states()
        for name in names:
            if not (path := self.directory / name).exists():
                continue
            if path.resolve() in self.inputs:
                raise ValueError(
                    f"The output {name} is also an input. Choose another output directory."
                )
            is_unedited = get_file_state(path) in [
                *known_states.get(name, []),
                self.orphans.get(name),
            ]
            if not is_unedited and not self.overwrite:
                raise ValueError(
                    f"{name} exists, and was not made here or has been edited. "
                    "Move it, or overwrite."
                )

    def publish_outputs(self, temporary_directory: Path, origin: Any, **notes: Any) -> None:
        """Move the files in `temporary_directory` into `directory`.

        An earlier output that is not replaced is removed only if it is unedited, and is stale
        because its `origin` differs.
        """
        outputs = {
            path.name: get_file_state(path)
            for path in sorted(temporary_directory.iterdir())
            if path.name != SUMMARY_FILE_NAME
        }
        self.check_replaceable(outputs)
        is_stale = self.load_content().get("origin") != _to_json_data(origin)
        earlier_states: FileStates = {}
        stale_paths = []
        for name, states in self._load_known_states().items():
            if (path := self.directory / name).exists():
                is_unedited = (state := get_file_state(path)) in states
                earlier_states[name] = state if is_unedited else states[0]
                is_input = path.resolve() in self.inputs
                if is_stale and is_unedited and not is_input and name not in outputs:
                    stale_paths.append(path)
        _save_record(
            self.path.with_suffix(".journal"), {"outputs": outputs, "replaced": earlier_states}
        )
        self.path.unlink(missing_ok=True)
        for path in stale_paths:
            remove_path(path)
        for name in outputs:
            replace_path(temporary_directory / name, self.directory / name)
        if (temporary_directory / SUMMARY_FILE_NAME).exists():
            replace_path(temporary_directory / SUMMARY_FILE_NAME, self.summary_path)
        _save_record(self.path, {"origin": origin, "outputs": outputs, **notes})

    def _load_known_states(self) -> dict[str, list[FileState]]:
        """Return the states in which runs have left each output."""
        known_states: dict[str, list[FileState]] = {}
        for path in (self.path, self.path.with_suffix(".journal")):
            for name, state in _list_output_states(load_record(path)):
                known_states.setdefault(name, []).append(state)
        return known_states


def get_file_state(path: Path) -> FileState:
    """Return the size and modification time of a file, or of all files in a directory."""
    paths = path.rglob("*") if path.is_dir() else [path]
    statuses = [file.stat() for file in paths if file.is_file()]
    return [
        sum(status.st_size for status in statuses),
        max((status.st_mtime_ns for status in statuses), default=0),
    ]


def get_input_state(path: Path) -> FileState:
    """Extend `get_file_state` by a checksum of a sample: unzipped files share size and time."""
    state, checksum = get_file_state(path), 0
    if path.is_file():
        with path.open("rb") as file:
            for quarter in range(4):
                file.seek(state[0] * quarter // 4)
                checksum = zlib.crc32(file.read(SAMPLE_BYTES), checksum)
    return [*state, checksum]


def load_record(path: Path) -> dict[str, Any]:
    """Return a record's content, which is empty if the record is missing or damaged."""
    with suppress(OSError, ValueError, TypeError, AttributeError):
        content = dict(json.loads(path.read_text()))
        _list_output_states(content)  # raises if the structure is wrong
        return content
    return {}


def list_records(directory: Path) -> list[Path]:
    return sorted((directory / RECORDS_DIRECTORY).glob("*.json"))


def list_outputs(directory: Path) -> set[str]:
    """Return the names of the files in `directory` that runs have written."""
    records = (directory / RECORDS_DIRECTORY).glob("*.j*")  # .json and .journal
    return {name for path in records for name, _ in _list_output_states(load_record(path))}


def _list_output_states(content: dict[str, Any]) -> list[tuple[str, FileState]]:
    return [
        (Path(name).name, state)
        for key in ("outputs", "replaced")
        for name, state in content.get(key, {}).items()
    ]


def _save_record(path: Path, content: dict[str, Any]) -> None:
    temporary_path = path.with_suffix(".tmp")
    temporary_path.write_text(json.dumps(content))
    temporary_path.replace(path)


def _to_json_data(value: Any) -> Any:
    return json.loads(json.dumps(value))


@contextmanager
def register_run(directory: Path) -> Iterator[None]:
    """Register a run in `directory`. If it is the only one, remove what killed runs have left."""
    from filelock import FileLock, Timeout

    runs_directory = directory / RECORDS_DIRECTORY / "runs"
    runs_directory.mkdir(parents=True, exist_ok=True)
    with _acquire_lock(directory / RECORDS_DIRECTORY / "locks" / "start"):
        with suppress(Timeout):
            # The operating system releases the lock of a killed process.
            for lock_path in list(runs_directory.iterdir()):
                with FileLock(lock_path, timeout=0):
                    pass
                lock_path.unlink(missing_ok=True)
            for temporary_directory in directory.glob(f"{TEMPORARY_PREFIX}*"):
                shutil.rmtree(temporary_directory, ignore_errors=True)
        run_lock = FileLock(runs_directory / uuid.uuid4().hex).acquire()
    with run_lock:
        yield


@contextmanager
def _acquire_lock(path: Path) -> Iterator[None]:
    """Wait for the lock at `path`, in a way that can be cancelled."""
    from filelock import FileLock, Timeout

    lock = FileLock(path, timeout=LOCK_POLL_SECONDS)
    while not lock.is_locked:
        parallel.check_cancelled()
        with suppress(Timeout):
            lock.acquire()
    try:
        yield
    finally:
        lock.release()
