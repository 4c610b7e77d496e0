"""CSV files that spreadsheets read as plain text, and files of descriptors."""

import csv
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from napari_o2p.io.atomic import write_atomically

ROWS_PER_BATCH = 4096


def write_csv(path: str | Path, table: Mapping[str, Any]) -> None:
    """Write columns atomically.

    NaN is an empty cell. Text that a spreadsheet would run as a formula gets a leading quote.
    """
    write_csv_parts(path, list(table), [table])


def write_csv_parts(
    path: str | Path, columns: list[str], parts: Iterable[Mapping[str, Any]]
) -> None:
    """Write a table from several `parts`, which may lack columns or hold scalars."""
    # pandas is slower at this, and slow to import. With a byte-order mark, Excel reads µ as µ.
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open(
            "w", newline="", encoding="utf-8-sig", errors="backslashreplace"
        ) as file,
    ):
        writer = csv.writer(file)
        writer.writerow(map(_escape_formula, columns))
        for part in parts:
            arrays = np.broadcast_arrays(*(part.get(name, "") for name in columns))
            for start in range(0, len(arrays[0]), ROWS_PER_BATCH):
                cells = (_format_cells(array[start : start + ROWS_PER_BATCH]) for array in arrays)
                writer.writerows(zip(*cells, strict=True))


def _format_cells(column: np.ndarray) -> list[Any]:
    if column.dtype.kind == "f":
        return [f"{value:.9g}" if value == value else "" for value in column.tolist()]
    if column.dtype.kind in "biu":
        return column.tolist()
    return list(map(_escape_formula, column.tolist()))


def _escape_formula(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    is_formula = value.lstrip().startswith(tuple("=+-@")) or value.startswith(("\t", "\r"))
    return f"'{value}" if is_formula else value


def write_descriptors(path: str | Path, ids: np.ndarray, descriptors: np.ndarray) -> None:
    """Write ``ids`` and ``descriptors`` to a ``.npz`` file or, if the name says so, a CSV table."""
    if Path(path).suffix.lower() == ".csv":
        columns = {f"d{index}": column for index, column in enumerate(descriptors.T)}
        write_csv(path, {"index": ids} | columns)
        return
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, ids=ids, descriptors=descriptors)
