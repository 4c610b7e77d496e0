"""The fields that the records of all models have."""

import numpy as np

from napari_o2p.jobs.postprocessing.filters import Filters, Gate
from napari_o2p.learning.metrics import Quality
from napari_o2p.store.schema.inputs import InputsRecord
from napari_o2p.store.schema.record import Record


class QualityRecord(Record):
    target_class = Quality
    classes: tuple[int, ...]
    confusion: np.ndarray
    held_out: str
    matches: tuple[int, int, int] | None = None


class FiltersRecord(Record):
    target_class = Filters
    min_size: float | None = None
    unit: str = "px"
    exclude_edges: bool = False
    classes: tuple[int, ...] = ()
    split: bool = True
    fill_holes: bool = True


class GateRecord(Record):
    target_class = Gate
    column: str
    threshold: float
    class_names: tuple[str, str]
    ring_width: float | None = None


class ModelRecord(Record):
    inputs: InputsRecord
    classes: tuple[int, ...]
    class_names: tuple[str, ...]
    quality: QualityRecord | None
    filters: FiltersRecord = FiltersRecord()
    gate: GateRecord | None = None
