"""The records of the objects model and its stages."""

from typing import Literal

import numpy as np

from napari_o2p.images.unconstrained_inputs import UnconstrainedInputSpec
from napari_o2p.jobs.objects.auto_context_stage import AutoContextStage
from napari_o2p.jobs.objects.cpmc.pixel_stage import PooledWindowStage
from napari_o2p.jobs.objects.cpmc.scoring import DescriptorBlocks, OverlapRegressor
from napari_o2p.jobs.objects.exemplars import (
    Exemplars,
    ExemplarScorer,
    FlowExemplars,
    FlowExemplarScorer,
)
from napari_o2p.jobs.objects.generalist import GeneralistModel, NetworkStage, RankScorer
from napari_o2p.jobs.objects.model import ObjectModel
from napari_o2p.jobs.objects.rescoring import Rescorer
from napari_o2p.proposals.cpmc.generator import CpmcGenerator, SearchSettings
from napari_o2p.proposals.watershed.flow_generator import FlowGenerator
from napari_o2p.proposals.watershed.generator import ObjectSizes, WatershedGenerator
from napari_o2p.store.schema.areas import (
    ClassifierRecord,
    ExtractorRecord,
    FilterBankRecord,
    GeneralistBankRecord,
)
from napari_o2p.store.schema.model import ModelRecord
from napari_o2p.store.schema.pretrained import TokenClassifierRecord
from napari_o2p.store.schema.record import LinearRecord, NetworkRecord, Record, build_value
from napari_o2p.store.schema.regions import DescriptorRecord


class SearchRecord(Record):
    target_class = SearchSettings
    step: int
    photo: bool
    sizes: tuple[float, ...]


class CpmcGeneratorRecord(Record):
    target_class = CpmcGenerator
    method: Literal["cuts"]
    search: SearchRecord
    borders: NetworkRecord
    ranker: NetworkRecord


class SizesRecord(Record):
    target_class = ObjectSizes
    width: float
    least: float
    most: float
    extent: float


class WatershedGeneratorRecord(Record):
    target_class = WatershedGenerator
    method: Literal["watershed"]
    sizes: SizesRecord
    ranker: NetworkRecord


class FlowGeneratorRecord(Record):
    target_class = FlowGenerator
    method: Literal["flow"]
    sizes: SizesRecord
    ranker: NetworkRecord


class AutoContextRecord(Record):
    target_class = AutoContextStage
    method: Literal["auto-context"]
    extractor: ExtractorRecord
    first: NetworkRecord
    context: FilterBankRecord
    second: NetworkRecord


class NetworkStageRecord(Record):
    target_class = NetworkStage
    method: Literal["network"]
    bank: GeneralistBankRecord


class PooledWindowStageRecord(ClassifierRecord):
    target_class = PooledWindowStage


class BlocksRecord(Record):
    target_class = DescriptorBlocks
    descriptors: tuple[DescriptorRecord, ...]
    zones: bool


class OverlapRegressorRecord(Record):
    target_class = OverlapRegressor
    method: Literal["regression"]
    blocks: BlocksRecord
    linear: LinearRecord


class ExemplarsRecord(Record):
    target_class = Exemplars
    features: np.ndarray
    spreads: np.ndarray
    descriptor: np.ndarray
    variance: float


class ExemplarScorerRecord(Record):
    target_class = ExemplarScorer
    method: Literal["exemplars"]
    exemplars: ExemplarsRecord
    network: NetworkRecord
    linear: LinearRecord


class FlowExemplarsRecord(ExemplarsRecord):
    target_class = FlowExemplars


class FlowExemplarScorerRecord(Record):
    target_class = FlowExemplarScorer
    method: Literal["flow-exemplars"]
    exemplars: FlowExemplarsRecord
    network: NetworkRecord
    linear: LinearRecord


class RankScorerRecord(Record):
    target_class = RankScorer
    method: Literal["ranks"]


class RescorerRecord(Record):
    target_class = Rescorer
    classifier: TokenClassifierRecord
    network: NetworkRecord
    weight: float
    edge_sigma: float = 0.0
    max_increase: float = 1.0


class ObjectModelRecord(ModelRecord):
    background: int
    threshold: float
    shrink: float
    aspect: tuple[float, ...]
    classifier: PooledWindowStageRecord | AutoContextRecord | NetworkStageRecord
    maker: CpmcGeneratorRecord | WatershedGeneratorRecord | FlowGeneratorRecord
    scorer: (
        OverlapRegressorRecord | ExemplarScorerRecord | FlowExemplarScorerRecord | RankScorerRecord
    )
    pretrained: RescorerRecord | None = None
    object_size: float | None = None  # of a generalist only

    def build_object(self) -> ObjectModel:
        fields = {name: build_value(value) for name, value in self}
        object_size = fields.pop("object_size")
        if not isinstance(self.classifier, NetworkStageRecord):
            return ObjectModel(**fields)
        fields["inputs"] = UnconstrainedInputSpec.create()
        return GeneralistModel(**fields, object_size=object_size)
