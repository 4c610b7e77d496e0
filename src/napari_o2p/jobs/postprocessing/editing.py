"""Results whose labels the user has changed."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from napari_o2p.images.labels import validate_labels
from napari_o2p.images.tiles import Slices
from napari_o2p.jobs.model import Model
from napari_o2p.jobs.objects.result import ObjectTable
from napari_o2p.jobs.postprocessing.gating import apply_gate
from napari_o2p.jobs.postprocessing.instances import Instances, look_up_objects, relabel_instances
from napari_o2p.jobs.result import Result, iterate_label_blocks
from napari_o2p.measurement.totals import Blocks
from napari_o2p.regions import Regions


def edited(result: Any, model: Model, labels: Any) -> Any:
    """Return `result` with the edited `labels`, to measure, summarise or export them.

    Parameters
    ----------
    result : Segmentation or Classification
    model : Model
        If it has a gate, the edited objects are gated again.
    labels : label image
        Replaces the one that the table's ``index`` refers to: the ids of objects, particles or
        regions, or else the classes of areas. Objects keep their class and score by their id. A new
        one has no score, and is "unclassified" (0) unless only one class is possible.
    """
    labels, result = validate_labels(result.image, labels), result.ungated
    if isinstance(labels, np.ndarray):
        labels = labels.copy()
    if result.has_class_rows:
        result = copy.copy(result)
        result.labels = labels
        return result
    frame_ids = [
        np.unique(_collect_ids(iterate_label_blocks(result.image, labels, frame)))
        for frame in range(len(result.image.get_frame_indices()))
    ]
    if result.instances is None:
        return EditedRegions(result, labels, _look_up_regions(result, frame_ids))
    ids = np.unique(np.concatenate(frame_ids))
    if result.particle_classes:
        objects = look_up_objects(result.objects, ids, result.default_class)
        return apply_gate(replace(result, instances=labels, objects=objects), model)
    default_class = model.classes[0] if len(model.classes) == 1 else 0
    instances = Instances(
        result,
        labels,
        look_up_objects(result.objects, ids, default_class),
        result.background,
        default_class=default_class,
        excluded_mask=result.excluded_mask,
    )
    return apply_gate(instances, model)


@dataclass(eq=False, repr=False)
class EditedRegions(Result):
    """Classified regions after an edit. An id may have another class in each frame."""

    source: Result
    regions: Any
    frame_tables: list[ObjectTable]

    def __post_init__(self) -> None:
        self.image, self.frames = self.source.image, self.source.frames
        self.confidence, self.probabilities = self.source.confidence, None
        self.labels = np.zeros(self.image.label_shape, self.frame_tables[0].classes.dtype)
        indices = map(self.image.get_label_index, self.image.get_frame_indices())
        for where, table in zip(indices, self.frame_tables, strict=True):
            self.labels[where] = relabel_instances(self.regions[where], table.ids, table.classes, 0)

    @property
    def index_labels(self) -> Any:
        return self.regions

    def iterate_blocks(self, frame: int) -> Iterator[tuple[Slices, Regions]]:
        return iterate_label_blocks(self.image, self.regions, frame)

    def get_classes_and_scores(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        classes = np.concatenate([table.classes for table in self.frame_tables])
        return classes, np.concatenate([table.scores for table in self.frame_tables])


def _look_up_regions(result: Any, frame_ids: list[np.ndarray]) -> list[ObjectTable]:
    """Return the classes and scores that `result` has for the ids of each frame."""
    old_ids = [_collect_ids(result.iterate_blocks(frame)) for frame in range(len(frame_ids))]
    all_ids = np.concatenate(old_ids)
    table = ObjectTable(all_ids, *result.get_classes_and_scores(all_ids))
    frame_rows = np.split(np.arange(len(all_ids)), np.cumsum(list(map(len, old_ids)))[:-1])
    return [
        look_up_objects(table[rows], ids) for rows, ids in zip(frame_rows, frame_ids, strict=True)
    ]


def _collect_ids(blocks: Blocks) -> np.ndarray:
    return np.concatenate([regions.ids for _, regions in blocks])
