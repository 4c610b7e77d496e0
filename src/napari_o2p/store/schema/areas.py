"""The records of the pixel classifier and the areas model."""

from typing import Literal

import numpy as np
from pydantic import Field

from napari_o2p.features.filters import FilterBank
from napari_o2p.features.generalist import GeneralistBank
from napari_o2p.jobs.areas.model import AreaModel
from napari_o2p.learning.feature_stack import FeatureExtractor
from napari_o2p.learning.pixels import PixelClassifier
from napari_o2p.pooling.windows import WindowSettings
from napari_o2p.store.schema.model import ModelRecord
from napari_o2p.store.schema.pretrained import TokenClassifierRecord
from napari_o2p.store.schema.record import LinearRecord, NetworkRecord, Record, check_version


class FilterSettingsRecord(Record):
    stride: Literal[1]
    scales: int = 4
    textures: bool = True


class FilterBankRecord(Record):
    name: Literal["filters"]
    version: int
    settings: FilterSettingsRecord

    def build_object(self) -> FilterBank:
        check_version(self.name, self.version, FilterBank.version)
        return FilterBank(**dict(self.settings))


class GeneralistSettingsRecord(FilterSettingsRecord):
    channel_weights: tuple[tuple[float, ...], ...]


class GeneralistBankRecord(Record):
    name: Literal["generalist"]
    version: int
    settings: GeneralistSettingsRecord

    def build_object(self) -> GeneralistBank:
        check_version(self.name, self.version, GeneralistBank.version)
        return GeneralistBank(**dict(self.settings))


class WindowsRecord(Record):
    """The defaults are those of format 1."""

    target_class = WindowSettings
    sigmas: tuple[float, ...] = (0.7, 2.0, 2.2)
    ridge: float = 0.01
    power: float = 0.75


class ExtractorRecord(Record):
    target_class = FeatureExtractor
    bank: FilterBankRecord | GeneralistBankRecord
    projection: np.ndarray
    windows: WindowsRecord = Field(default_factory=WindowsRecord)


class ClassifierRecord(Record):
    target_class = PixelClassifier
    extractor: ExtractorRecord
    pooled: LinearRecord
    local: NetworkRecord
    stacked: NetworkRecord | None
    priors: np.ndarray


class AreaModelRecord(ModelRecord):
    target_class = AreaModel
    classifier: ClassifierRecord
    pretrained: TokenClassifierRecord | None = None
