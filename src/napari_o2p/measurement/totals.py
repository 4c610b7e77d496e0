"""Sums over each object's pixels, accumulated a block at a time."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from napari_o2p.images.image import Image
from napari_o2p.images.tiles import Slices
from napari_o2p.kernels import parallel
from napari_o2p.measurement.runs import Runs
from napari_o2p.regions import Regions

Table = dict[str, np.ndarray]
Blocks = Iterable[tuple[Slices, Regions]]  # an id that is in several blocks is one object

# How the totals of one object in several blocks combine. All others are added.
_REDUCERS = {"min": np.minimum, "max": np.maximum, "touches_edge": np.maximum}


@dataclass(frozen=True, eq=False)
class Totals:
    """The totals of the objects in one frame.

    `columns` has ``index``, ``pixel_count``, ``coordinate_sum`` and ``touches_edge``; with
    intensities, also ``sum``, ``square_sum``, ``min`` and ``max`` as (objects, channels) arrays.
    The totals of an object's ring or children have the prefix ``ring_`` or ``child_``.
    """

    columns: Table
    spacing: np.ndarray

    def __getitem__(self, name: str) -> np.ndarray:
        return self.columns[name]

    def compute_size(self, prefix: str = "") -> np.ndarray:
        """Compute the area or volume, in physical units."""
        return self[f"{prefix}pixel_count"] * self.spacing.prod()

    def compute_mean(self, name: str) -> np.ndarray:
        """Divide a sum by the object's pixel count. An empty region gives 0."""
        return self[name] / self["pixel_count"].clip(1)[:, None]

    def compute_std(self) -> np.ndarray:
        count = self["pixel_count"].clip(1)[:, None]
        return np.sqrt((count * self["square_sum"] - self["sum"] ** 2).clip(0)) / count

    def compute_related_mean(self, prefix: str) -> np.ndarray:
        """Compute the mean intensity of the ring or the children; NaN if they have no pixels."""
        return divide_or_nan(self[f"{prefix}sum"], self[f"{prefix}pixel_count"][:, None])


def accumulate_totals(
    image: Image,
    frame_index: tuple[int, ...],
    blocks: Blocks,
    with_intensities: bool,
    with_runs: bool = False,
) -> tuple[Table, Runs | None]:
    """Return the columns of `Totals` and, if `with_runs`, the runs of each row."""
    tables, block_runs = [], []
    for slices, regions in blocks:
        parallel.check_cancelled()
        runs, starts, run_indices = Runs.from_regions(regions, [part.start for part in slices])
        totals = _sum_positions(runs, image.spatial_shape)
        if with_intensities:
            channels = image.crop_frame(frame_index, slices)
            totals |= _sum_intensities(runs, starts, run_indices, channels)
        tables.append(scatter_rows(totals, runs, len(regions)) | {"index": regions.ids})
        if with_runs:
            block_runs.append(runs)
    totals = concatenate_tables(tables)
    if len(tables) > 1:
        totals, rows = _merge_rows(totals)
        block_rows = np.split(rows, np.cumsum([len(table["index"]) for table in tables]))
        block_runs = [
            replace(runs, object_index=block_rows[block][runs.object_index])
            for block, runs in enumerate(block_runs)
        ]
    return totals, Runs.concatenate(block_runs) if with_runs else None


def get_spacing(image: Image) -> np.ndarray:
    """Return the pixel size along each spatial axis; 1 if it is unknown."""
    return np.array(image.spacing or [1.0] * len(image.spatial_axes))


def divide_or_nan(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return numerator / np.where(denominator != 0, denominator, np.nan)


def concatenate_tables(tables: Sequence[Table]) -> Table:
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}


def scatter_rows(table: Table, runs: Runs, row_count: int) -> Table:
    """Expand `table`, which has a row for each object in `runs`, with zeros for empty regions."""
    rows = runs.object_index[runs.first_runs]
    if len(rows) == row_count:
        return table
    expanded = {}
    for name, column in table.items():
        expanded[name] = np.zeros((row_count, *column.shape[1:]), column.dtype)
        expanded[name][rows] = column
    return expanded


def find_rows(ids: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Return the index into `ids` of each of `queries`, or -1 if it is absent."""
    if not len(ids):
        return np.full(len(queries), -1)
    order = np.argsort(ids)
    rows = order[np.searchsorted(ids[order], queries).clip(max=len(ids) - 1)]
    return np.where(ids[rows] == queries, rows, -1)


def _merge_rows(totals: Table) -> tuple[Table, np.ndarray]:
    """Return a table with one row for each id, and the new index of each old row."""
    ids, rows, counts = np.unique(totals.pop("index"), return_inverse=True, return_counts=True)
    order, starts = np.argsort(rows, kind="stable"), np.cumsum(counts) - counts
    merged = {
        name: _REDUCERS.get(name, np.add).reduceat(column[order], starts)
        for name, column in totals.items()
    }
    return merged | {"index": ids}, rows.astype(np.int32)


def _sum_positions(runs: Runs, shape: Sequence[int]) -> Table:
    length, ndim = runs.length.astype(float), len(shape)
    first, last = (runs.z, runs.y, runs.x), (runs.z, runs.y, runs.x + runs.length - 1)
    at_edge = [(first[axis] == 0) | (last[axis] == shape[axis] - 1) for axis in range(-ndim, 0)]
    sums = [runs.reduce_by_object(length * centres) for centres in runs.get_centres(ndim)]
    return {
        "pixel_count": runs.reduce_by_object(length),
        "coordinate_sum": np.column_stack(sums),
        "touches_edge": runs.reduce_by_object(np.any(at_edge, axis=0), np.maximum),
    }


def _sum_intensities(
    runs: Runs, starts: np.ndarray, run_indices: np.ndarray, channels: Any
) -> Table:
    """Reduce each of `channels`. The other arguments are the result of `Runs.from_regions`."""

    def reduce_channel(channel: np.ndarray) -> list[np.ndarray]:
        pixels = channel.astype(float, order="C").ravel()
        pairs = (np.add, pixels), (np.add, pixels**2), (np.minimum, pixels), (np.maximum, pixels)
        return [
            runs.reduce_by_object(reducer.reduceat(values, starts)[run_indices], reducer)
            for reducer, values in pairs
        ]

    by_channel = parallel.map_in_threads(reduce_channel, list(np.asarray(channels)))
    columns = np.transpose(by_channel, (1, 2, 0))
    return dict(zip(("sum", "square_sum", "min", "max"), columns, strict=True))
