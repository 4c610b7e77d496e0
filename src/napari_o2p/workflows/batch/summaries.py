"""The summary that a batch run stores for each image, and the tables that combine them."""

import io
import json
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import PIL.Image

from napari_o2p.io.atomic import write_atomically
from napari_o2p.io.overlay import draw_overlay, make_preview
from napari_o2p.io.tables import write_csv_parts
from napari_o2p.jobs.model import Model
from napari_o2p.jobs.result import Result
from napari_o2p.measurement.totals import Table
from napari_o2p.workflows.batch.comparison import compare_groups, write_comparison_table
from napari_o2p.workflows.batch.report import ReportEntry, get_colour_index, write_report

THUMBNAIL_SIZE = 640
THUMBNAIL_QUALITY = 80
MAX_THUMBNAILS = 500  # a report of more results shows the least familiar
MAX_HEADER_BYTES = 1 << 20  # of an array in a .npz file; it lists the fields of a table


class ModelSummary(NamedTuple):
    """One model's result on one image: the tables of `measure` and `summarise`, and a JPEG."""

    objects: Table
    classes: Table
    thumbnail: bytes


class SummarizedImage(NamedTuple):
    """An image of the tables. `summary_path` is its file from `save_image_summary`."""

    name: str
    group: str
    reviewed: bool
    summary_path: Path


def save_image_summary(path: Path, summaries: Mapping[str, ModelSummary]) -> None:
    """Write each model's summary of one image to a ``.npz`` file."""
    arrays: dict[str, Any] = {}
    column_names = {}
    for index, summary in enumerate(summaries.values()):
        arrays[f"thumbnail_{index}"] = np.frombuffer(summary.thumbnail, np.uint8)
        for key, table in (
            (f"objects_{index}", summary.objects),
            (f"classes_{index}", summary.classes),
        ):
            arrays[key], column_names[key] = _to_record_array(table), list(table)
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, column_names=json.dumps(column_names), **arrays)


def is_summary_readable(path: Path) -> bool:
    with suppress(Exception), zipfile.ZipFile(path) as file:  # damage raises many kinds of errors
        return "column_names.npy" in file.namelist() and file.testzip() is None
    return False


def write_batch_summary(
    directory: Path,
    models: Mapping[str, Model],
    images: Sequence[SummarizedImage],
    settings: Mapping[str, Any] | None = None,
    failures: Mapping[str, str] | None = None,
) -> None:
    """Write summary.csv, objects.csv, report.html and, for several groups, comparison.csv.

    The report also lists the run's `settings`, and the reason for each of the `failures`.
    """
    key_columns = ["image", "group"] if list(models) == [""] else ["image", "group", "model"]
    object_columns = dict.fromkeys(key_columns)
    entries: dict[SummarizedImage, list[ReportEntry]] = {}
    for image in images:
        with np.load(image.summary_path, max_header_size=MAX_HEADER_BYTES) as arrays:
            column_names = json.loads(arrays["column_names"].item())
            for index, model_name in enumerate(models):
                classes = _load_table(arrays, f"classes_{index}")
                entry = ReportEntry(image.name, image.group, image.reviewed, model_name, classes)
                entries.setdefault(image, []).append(entry)
                object_columns |= dict.fromkeys(column_names[f"objects_{index}"])
    all_entries = [entry for image_entries in entries.values() for entry in image_entries]
    by_familiarity = sorted(all_entries, key=lambda entry: np.nan_to_num(entry.familiarity))
    shown_entries = set(by_familiarity[:MAX_THUMBNAILS])

    def get_keys(entry: ReportEntry) -> dict[str, Any]:
        return {"image": entry.name, "group": entry.group, "model": entry.model_name}

    def iterate_object_tables() -> Iterator[dict[str, Any]]:
        """Read one image's objects at a time, and give its entries what the report needs."""
        for image, image_entries in entries.items():
            with np.load(image.summary_path, max_header_size=MAX_HEADER_BYTES) as arrays:
                for index, entry in enumerate(image_entries):
                    entry.record_objects(table := _load_table(arrays, f"objects_{index}"))
                    if entry in shown_entries:
                        entry.thumbnail = arrays[f"thumbnail_{index}"].tobytes()
                    yield get_keys(entry) | table

    class_columns = [column for entry in all_entries for column in entry.classes]
    write_csv_parts(
        directory / "summary.csv",
        list(dict.fromkeys([*key_columns, *class_columns, "reviewed"])),
        (get_keys(entry) | entry.classes | {"reviewed": entry.reviewed} for entry in all_entries),
    )
    write_csv_parts(directory / "objects.csv", list(object_columns), iterate_object_tables())
    comparisons = compare_groups(
        [(entry.group, entry.name, entry.get_values()) for entry in all_entries]
    )
    if comparisons:
        write_comparison_table(directory / "comparison.csv", comparisons)
    write_report(
        directory / "report.html",
        models,
        by_familiarity,
        comparisons,
        settings or {},
        failures or {},
    )


def render_thumbnail(result: Result, model: Model) -> bytes:
    """Return a JPEG of the image's middle frame, with the result's outlines in class colours."""
    layers = [result.labels] if result.instances is None else [result.labels, result.instances]
    preview, previews = make_preview(result.image, layers, THUMBNAIL_SIZE)
    classes, outlined = previews[0], previews[-1]
    is_shown = (outlined != 0) | (result.area_result is not None and model.gate is None)
    overlay = draw_overlay(preview, get_colour_index(model, classes), outlined, is_shown)
    file = io.BytesIO()
    PIL.Image.fromarray(overlay).save(file, "JPEG", quality=THUMBNAIL_QUALITY, subsampling=0)
    return file.getvalue()


def _to_record_array(table: Table) -> np.ndarray:
    """Convert to one array, which is much faster to store and load than one for each column."""
    columns = [
        column.astype(str) if column.dtype == object else column for column in table.values()
    ]
    return np.rec.fromarrays(columns)


def _load_table(arrays: Any, key: str) -> Table:
    records, names = arrays[key], json.loads(arrays["column_names"].item())[key]
    return {name: records[field] for name, field in zip(names, records.dtype.names, strict=True)}
