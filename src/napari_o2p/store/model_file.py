"""The ``.o2p`` model file: a zip of one JSON document and the arrays that it refers to."""

import io
import json
import zipfile
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from napari_o2p.io.atomic import write_atomically
from napari_o2p.jobs.model import Model, check_model_type
from napari_o2p.store.archive import ArchiveFormat, ArchiveReader, open_archive
from napari_o2p.store.migrations import MODEL_MIGRATIONS
from napari_o2p.store.schema import RECORDS, VERSION

FORMAT = ArchiveFormat(
    "napari-o2p", VERSION, "model.json", max_document_bytes=16 << 20, max_total_bytes=256 << 20
)
FLOAT_DTYPE, INTEGER_DTYPE = "<f4", "<i8"


def save_model(model: Model, path: str | Path) -> None:
    """Write a model to one file, which by convention ends in ``.o2p``. The write is atomic."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(serialize_model(model))


def serialize_model(model: Model) -> bytes:
    """Return the content of a model file. Equal models give equal bytes."""
    arrays: dict[str, bytes] = {}

    def encode_array(array: np.ndarray) -> dict[str, Any]:
        name = f"arrays/{len(arrays)}"
        dtype = FLOAT_DTYPE if array.dtype.kind == "f" else INTEGER_DTYPE
        arrays[name] = array.astype(dtype).tobytes()
        return {"array": name, "dtype": dtype, "shape": array.shape}

    record_class = RECORDS[check_model_type(model, Model).job]  # type: ignore[type-abstract]
    fields = record_class.model_validate(model).model_dump()
    document = FORMAT.make_header() | {"job": model.job, "model": fields}
    text = json.dumps(document, default=encode_array, indent=1, allow_nan=False)
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as zip_file:
        for name, content in {FORMAT.document_name: text.encode(), **arrays}.items():
            zip_file.writestr(zipfile.ZipInfo(name), content)
    return file.getvalue()


def load_model(path: str | Path) -> Model:
    """Read a model. The file holds plain data, and every shape in it is checked."""
    with Path(path).open("rb") as file:
        return read_model(file, path)


def read_model(file: IO[bytes], name: object) -> Model:
    """Read a model from an open file, which error messages call `name`."""
    with open_archive(file, FORMAT, f"{name} is not a model that can be read") as archive:
        document = archive.read_document(partial(_decode_array, archive))
        job, fields = document["job"], document["model"]
        for version in range(int(document["version"]), VERSION):
            fields = MODEL_MIGRATIONS[version](job, fields)
        return RECORDS[job].model_validate(fields).build_object()


def _decode_array(archive: ArchiveReader, entry: dict[str, Any]) -> Any:
    if "array" not in entry:
        return entry
    if entry["dtype"] not in (FLOAT_DTYPE, INTEGER_DTYPE):
        raise ValueError(f"an array has the type {entry['dtype']!r}")
    content = archive.read_member(entry["array"])
    array = np.frombuffer(content, entry["dtype"]).reshape(entry["shape"])
    if not np.isfinite(array).all():
        raise ValueError("an array holds NaN or infinity")
    return array.astype(array.dtype.newbyteorder("="))
