"""The records of pretrained features, and of the classifier on them."""

from typing import Literal

from napari_o2p.features.backbone import Backbone
from napari_o2p.features.pretrained import PretrainedFeature
from napari_o2p.learning.tokens import TokenClassifier
from napari_o2p.store.schema.record import LinearRecord, Record, check_version


class BackboneRecord(Record):
    target_class = Backbone
    name: str
    revision: str
    checksum: str
    widths: tuple[int, ...]


class PretrainedSettingsRecord(Record):
    stride: int
    backbone: BackboneRecord


class PretrainedRecord(Record):
    name: Literal["pretrained"]
    version: int
    settings: PretrainedSettingsRecord

    def build_object(self) -> PretrainedFeature:
        check_version(self.name, self.version, PretrainedFeature.version)
        return PretrainedFeature(
            self.settings.stride, backbone=self.settings.backbone.build_object()
        )


class TokenClassifierRecord(Record):
    target_class = TokenClassifier
    feature: PretrainedRecord
    projection: LinearRecord
    scorer: LinearRecord
