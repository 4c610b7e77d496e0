"""Measuring the objects of every frame."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from napari_o2p.images.image import Image
from napari_o2p.images.tiles import Slices
from napari_o2p.kernels import parallel
from napari_o2p.measurement.compartments import (
    check_ring_width,
    find_parents,
    iterate_ring_blocks,
    sum_by_owner,
)
from napari_o2p.measurement.properties import PROPERTIES, Property
from napari_o2p.measurement.runs import Runs
from napari_o2p.measurement.shapes import Shapes
from napari_o2p.measurement.totals import (
    Table,
    Totals,
    accumulate_totals,
    concatenate_tables,
    get_spacing,
    scatter_rows,
)
from napari_o2p.regions import Regions


class ObjectSource(Protocol):
    """What measuring needs of a result; `jobs.result.Result` documents each member."""

    @property
    def index_labels(self) -> Any: ...

    @property
    def excluded_mask(self) -> Any: ...

    def iterate_blocks(self, frame: int, /) -> Iterator[tuple[Slices, Regions]]: ...


@dataclass(frozen=True, eq=False)
class Measurement:
    """What to measure on `objects`, which lie on the grid of `image`.

    `names` are keys of `PROPERTIES`. `ring_width` is in the unit of ``image.spacing``.
    """

    objects: ObjectSource
    image: Image
    names: Collection[str]
    ring_width: float | None = None
    children: ObjectSource | None = None
    parents: ObjectSource | None = None

    def __post_init__(self) -> None:
        if self.ring_width is not None:
            check_ring_width(self.image, self.ring_width)

    @property
    def properties(self) -> list[Property]:
        return [definition for name, definition in PROPERTIES.items() if name in self.names]

    def compute_rows(self) -> Table:
        """Return ``frame``, ``index``, ``pixel_count`` and each property, by name, without units.

        ``frame`` indexes ``image.get_frame_indices()``.
        """
        frames = list(enumerate(self.image.get_frame_indices()))
        with parallel.execution_context():
            tables = parallel.map_sequentially(lambda frame: self._measure_frame(*frame), frames)
        return concatenate_tables(tables)

    def _measure_frame(self, frame: int, frame_index: tuple[int, ...]) -> Table:
        image, objects, spacing = self.image, self.objects, get_spacing(self.image)
        shape_properties = [item for item in self.properties if item.source == "shapes"]
        with_intensities = any(item.per == "channel" for item in self.properties)
        columns, runs = accumulate_totals(
            image,
            frame_index,
            objects.iterate_blocks(frame),
            with_intensities,
            with_runs=bool(shape_properties),
        )
        ids = columns["index"]
        if self.ring_width is not None:
            blocks = iterate_ring_blocks(
                image, frame_index, objects.index_labels, objects.excluded_mask, self.ring_width
            )
            rings = accumulate_totals(image, frame_index, blocks, with_intensities)[0]
            columns |= sum_by_owner(rings, rings["index"], ids, "ring_")
        if self.children is not None:
            blocks = self.children.iterate_blocks(frame)
            children = accumulate_totals(image, frame_index, blocks, with_intensities)[0]
            blocks = self.children.iterate_blocks(frame)
            relation = find_parents(image, frame_index, blocks, objects.index_labels, children)
            columns |= sum_by_owner(children, relation["parent"], ids, "child_")
        if self.parents is not None:
            blocks = objects.iterate_blocks(frame)
            columns |= find_parents(image, frame_index, blocks, self.parents.index_labels, columns)

        totals = Totals(columns, spacing)
        rows = {"frame": np.full(len(ids), frame), "index": ids}
        rows["pixel_count"] = columns["pixel_count"]
        for item in self.properties:
            if item.source != "shapes":
                rows[item.name] = item.compute(totals)
        if runs is not None:
            rows |= scatter_rows(_measure_shapes(runs, spacing, shape_properties), runs, len(ids))
        return rows


def _measure_shapes(runs: Runs, spacing: np.ndarray, properties: Sequence[Property]) -> Table:
    def measure_batch(batch: Runs) -> Table:
        shapes = Shapes(batch.to_local_coordinates(), spacing)
        return {item.name: item.compute(shapes) for item in properties}

    tables = parallel.map_in_threads(measure_batch, list(runs.iterate_batches()))
    if not tables:  # int64, so that the other frames' counts stay integers
        return {item.name: np.empty(0, np.int64) for item in properties}
    return concatenate_tables(tables)
