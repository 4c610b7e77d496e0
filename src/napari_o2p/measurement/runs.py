"""Run-length encoding of many objects at once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy

from napari_o2p.images.tiles import Slices
from napari_o2p.regions import Regions, as_volume, find_run_starts

RUNS_PER_BATCH = 1 << 16


@dataclass(frozen=True, eq=False)
class Runs:
    """Runs of pixels along x, sorted by object, z, y and x. A 2D image has z = 0."""

    object_index: np.ndarray
    z: np.ndarray
    y: np.ndarray
    x: np.ndarray
    length: np.ndarray

    @classmethod
    def from_labels(cls, labels: np.ndarray, origin: Sequence[int] = (0, 0)) -> Runs:
        """Encode `labels`, whose first pixel is at `origin`. Value n has ``object_index`` n - 1."""
        runs = _encode_rows(labels, origin)[0]
        runs = runs[runs.object_index > 0]
        runs = runs[np.argsort(runs.object_index, kind="stable")]
        return replace(runs, object_index=runs.object_index - 1)

    @classmethod
    def from_regions(
        cls, regions: Regions, origin: Sequence[int] = (0, 0)
    ) -> tuple[Runs, np.ndarray, np.ndarray]:
        """Encode `regions`, whose first pixel is at `origin`. They may overlap.

        Returns
        -------
        runs : Runs
            ``object_index`` is the index into `regions`.
        atom_run_starts : array
            The flat index at which each run of ``regions.atoms`` starts.
        atom_run_indices : array
            For each of `runs`, its index into `atom_run_starts`.
        """
        atom_runs, starts = _encode_rows(regions.atoms.labels, origin)
        entries = np.ones(len(starts), bool), atom_runs.object_index, np.arange(len(starts) + 1)
        runs_by_atom = scipy.sparse.csc_array(entries, (regions.atoms.count, len(starts)))
        runs_by_region = (regions.members @ runs_by_atom).tocsr().sorted_indices()
        run_counts = np.diff(runs_by_region.indptr)
        object_index = np.repeat(np.arange(len(regions), dtype=np.int32), run_counts)
        runs = replace(atom_runs[runs_by_region.indices], object_index=object_index)
        return runs, starts, runs_by_region.indices

    @classmethod
    def concatenate(cls, parts: Sequence[Runs]) -> Runs:
        if len(parts) == 1:
            return parts[0]
        runs = cls(*map(np.concatenate, zip(*(part.columns for part in parts), strict=True)))
        return runs[np.lexsort((runs.x, runs.y, runs.z, runs.object_index))]

    @property
    def columns(self) -> tuple[np.ndarray, ...]:
        return self.object_index, self.z, self.y, self.x, self.length

    def __getitem__(self, selection: Any) -> Runs:
        return Runs(*(column[selection] for column in self.columns))

    @cached_property
    def first_runs(self) -> np.ndarray:
        """The index of the first run of each object."""
        return find_run_starts(self.object_index)

    def reduce_by_object(self, values: np.ndarray, reducer: np.ufunc = np.add) -> np.ndarray:
        """Reduce `values`, one for each run, over the runs of each object."""
        return reducer.reduceat(values, self.first_runs)

    def iterate_batches(self) -> Iterator[Runs]:
        """Yield whole objects, about `RUNS_PER_BATCH` runs at a time."""
        starts = self.first_runs[find_run_starts(self.first_runs // RUNS_PER_BATCH)].tolist()
        for start, stop in zip(starts, [*starts[1:], None], strict=False):
            yield self[start:stop]

    def to_local_coordinates(self) -> Runs:
        """Convert to int64, with objects indexed from 0 and each bounding box at the origin."""
        run_counts = np.diff(self.first_runs, append=len(self.object_index))
        coordinates = (
            values - np.repeat(self.reduce_by_object(values, np.minimum), run_counts)
            for values in (self.z, self.y, self.x)
        )
        columns = np.repeat(np.arange(len(run_counts)), run_counts), *coordinates, self.length
        return Runs(*(column.astype(np.int64) for column in columns))

    def get_centres(self, ndim: int) -> list[np.ndarray]:
        """Return the coordinates of each run's centre, one array for each axis."""
        return [self.z, self.y, self.x + (self.length - 1) / 2][-ndim:]

    def rasterize_into(self, out: np.ndarray, values: np.ndarray, slices: Slices) -> None:
        """Write `values`, one for each run, into the C-contiguous `out`, which covers `slices`."""
        shape = as_volume(out).shape
        origin = (0, *(part.start for part in slices))[-3:]
        z, y, x = self.z - origin[0], self.y - origin[1], self.x - origin[2]
        is_inside = (z >= 0) & (z < shape[0]) & (y >= 0) & (y < shape[1])
        lengths = ((x + self.length).clip(0, shape[2]) - x.clip(0, shape[2])) * is_inside
        starts = np.ravel_multi_index((z, y, x), shape, "clip")
        offsets = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
        out.ravel()[offsets + np.arange(len(offsets))] = np.repeat(values, lengths)


def _encode_rows(labels: np.ndarray, origin: Sequence[int]) -> tuple[Runs, np.ndarray]:
    """Return all runs in raster order, with their value as ``object_index``, and their starts."""
    volume = as_volume(labels)
    is_start = np.ones(volume.shape, bool)
    np.not_equal(volume[..., 1:], volume[..., :-1], out=is_start[..., 1:])
    starts = np.flatnonzero(is_start)
    local = np.unravel_index(starts, volume.shape)
    z, y, x = (values + offset for values, offset in zip(local, (0, *origin)[-3:], strict=True))
    columns = volume[local], z, y, x, np.diff(starts, append=volume.size)
    return Runs(*(column.astype(np.int32) for column in columns)), starts
