"""Format 3 of the model file, declared separately from the classes that it is loaded into.

A change here changes users' files: once released, it needs a new version and a migration.
"""

from napari_o2p.store.schema.areas import AreaModelRecord
from napari_o2p.store.schema.chain import ChainRecord
from napari_o2p.store.schema.model import ModelRecord
from napari_o2p.store.schema.objects import ObjectModelRecord
from napari_o2p.store.schema.regions import RegionModelRecord

VERSION = 3
RECORDS: dict[str, type[ModelRecord]] = {
    "areas": AreaModelRecord,
    "chain": ChainRecord,
    "objects": ObjectModelRecord,
    "regions": RegionModelRecord,
}
