"""Results that are derived from other results: objects after filtering, classifying or editing."""

from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import skimage

from napari_o2p.images.image import Image
from napari_o2p.images.labels import as_integer_labels
from napari_o2p.images.tiles import Slices
from napari_o2p.jobs.objects.result import ObjectTable
from napari_o2p.jobs.postprocessing.filters import Gate
from napari_o2p.jobs.result import Segmentation, iterate_label_blocks
from napari_o2p.measurement.totals import find_rows
from napari_o2p.regions import Regions


@dataclass(eq=False, repr=False)
class Instances(Segmentation):
    """Objects that replace those of `source`, or particles of its areas.

    Attributes
    ----------
    default_class : int
        The class of an id that is not in `objects`. Such an id has no score.
    particle_classes : tuple of int
        The classes of areas that were separated. The `labels` then stay those of the areas.
    is_filtered : bool
        Whether a model's filters derived this from `source`.
    derive : callable, optional
        Derives the same kind of result from another `source`, for `with_threshold`.
    """

    source: Any
    instances: Any = field()  # without the default of Result
    objects: ObjectTable
    background: np.generic
    _: KW_ONLY
    default_class: int = 0
    particle_classes: tuple[int, ...] = ()
    is_filtered: bool = False
    gate: Gate | None = None
    excluded_mask: Any = None
    derive: Callable[[Any], Any] | None = None

    def __post_init__(self) -> None:
        self.image, self.frames = self.source.image, self.source.frames
        if self.particle_classes:
            self.labels, self.probabilities = self.source.labels, self.source.probabilities

    @cached_property
    def labels(self) -> Any:
        objects = self.objects
        return relabel_instances(self.instances, objects.ids, objects.classes, self.background)

    @cached_property
    def confidence(self) -> Any:
        return self.source.confidence

    @property
    def threshold(self) -> float:
        return self.source.threshold

    @property
    def area_result(self) -> Segmentation | None:
        return self.source if self.particle_classes else None

    @property
    def unfiltered(self) -> Any:
        return self.source.unfiltered if self.is_filtered or self.gate else self

    @property
    def ungated(self) -> Any:
        return self.source if self.gate else self

    def with_threshold(self, threshold: float) -> Any:
        """Return the same result at another score threshold; nothing is detected again."""
        if threshold == self.threshold:
            return self
        if self.derive is None:
            raise ValueError(
                "Edited objects cannot take another threshold; the edits would be lost."
            )
        return self.derive(self.source.with_threshold(threshold))

    def get_layers(self, probabilities: bool = False) -> dict[str, Any]:
        if self.particle_classes:
            return self.source.get_layers(probabilities) | {"instances": self.instances}
        layers = {"labels": self.labels, "instances": self.instances}
        return layers | {"confidence": self.confidence} if probabilities else layers

    def iterate_blocks(self, frame: int) -> Iterator[tuple[Slices, Regions]]:
        return iterate_label_blocks(self.image, self.instances, frame)

    def get_classes_and_scores(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        objects = look_up_objects(self.objects, ids, self.default_class)
        return objects.classes, None if self.ungated.particle_classes else objects.scores


def look_up_objects(objects: ObjectTable, ids: np.ndarray, default_class: int = 0) -> ObjectTable:
    """Return the rows of `objects` for `ids`. An unknown id has `default_class` and a NaN score."""
    rows = find_rows(objects.ids, ids)
    classes = np.append(objects.classes, objects.classes.dtype.type(default_class))
    return ObjectTable(ids, classes[rows], np.append(objects.scores, np.float32(np.nan))[rows])


def relabel_instances(labels: Any, ids: np.ndarray, values: np.ndarray, fill: Any) -> Any:
    """Replace `ids` in `labels` by `values`, and everything else by `fill`."""
    if not isinstance(labels, np.ndarray):
        import dask
        import dask.array as da

        tables = (dask.delayed(table, traverse=False) for table in (ids, values))
        meta = np.empty((0,) * labels.ndim, values.dtype)
        return da.asarray(labels).map_blocks(relabel_instances, *tables, fill, meta=meta)
    # map_array needs writable arrays, and gives 0 for other ids; XOR swaps that 0 with `fill`.
    labels, fill = np.require(as_integer_labels(labels), requirements="W"), values.dtype.type(fill)
    mapped = skimage.util.map_array(labels, ids.astype(labels.dtype), values ^ fill)
    return np.bitwise_xor(mapped, fill, out=mapped) if fill else mapped


def count_instance_pixels(
    image: Image, instances: Any
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the ascending ids, their pixel counts, and whether each touches the image's edge."""

    def count_block(slices: Slices, regions: Regions) -> tuple[np.ndarray, ...]:
        boxes = regions.boxes + [part.start for part in slices]
        at_edge = (boxes[:, 0] == 0) | (boxes[:, 1] == image.spatial_shape)
        return regions.ids, regions.areas, at_edge.any(axis=1)

    block_counts = [
        count_block(*block)
        for frame in range(len(image.get_frame_indices()))
        for block in iterate_label_blocks(image, instances, frame)
    ]
    ids, pixel_counts, at_edge = map(np.concatenate, zip(*block_counts, strict=True))
    ids, rows = np.unique(ids, return_inverse=True)
    return ids, np.bincount(rows, pixel_counts, len(ids)), np.bincount(rows, at_edge, len(ids)) > 0
