"""The record of two models that run as one."""

from napari_o2p.jobs.postprocessing.chain import ChainModel
from napari_o2p.store.schema.areas import AreaModelRecord
from napari_o2p.store.schema.model import ModelRecord
from napari_o2p.store.schema.objects import ObjectModelRecord
from napari_o2p.store.schema.regions import RegionModelRecord


class ChainRecord(ModelRecord):
    target_class = ChainModel
    finder: ObjectModelRecord | AreaModelRecord
    sorter: RegionModelRecord
