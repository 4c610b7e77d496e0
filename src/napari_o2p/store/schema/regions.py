"""The records of descriptors and the regions model."""

from typing import Any

from pydantic import model_validator

from napari_o2p.jobs.regions.model import RegionModel
from napari_o2p.pooling.descriptors import FEATURE_VERSIONS, DescriptorSettings
from napari_o2p.store.schema.model import ModelRecord
from napari_o2p.store.schema.pretrained import PretrainedRecord
from napari_o2p.store.schema.record import LinearRecord, Record, check_version


class FeatureRecord(Record):
    """A feature of a descriptor, whose settings it shares with the others."""

    name: str
    version: int

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return (
            {"name": value, "version": FEATURE_VERSIONS.get(value)}
            if isinstance(value, str)
            else value
        )

    def build_object(self) -> str:
        check_version(self.name, self.version, FEATURE_VERSIONS.get(self.name))
        return self.name


class DescriptorRecord(Record):
    target_class = DescriptorSettings
    features: tuple[PretrainedRecord | FeatureRecord, ...]
    step: int
    pooling: str
    ground: bool
    power: float
    ridge: float
    pyramid: int
    margin: int = 0


class RegionModelRecord(ModelRecord):
    target_class = RegionModel
    descriptors: tuple[DescriptorRecord, ...]
    scorers: tuple[LinearRecord, ...]
    ambiguous: tuple[tuple[int, int], ...]
