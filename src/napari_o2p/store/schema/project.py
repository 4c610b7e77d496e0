"""Format 2 of the project file, declared separately from the classes that it is loaded into.

A change here changes users' files: once released, it needs a new version and a migration.
"""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from napari_o2p.jobs.model import Model
from napari_o2p.store.schema.model import FiltersRecord, GateRecord
from napari_o2p.store.schema.pretrained import BackboneRecord
from napari_o2p.store.schema.record import Record

VERSION = 2


def _validate_array(value: Any) -> Any:
    if not hasattr(value, "shape"):
        raise ValueError("expected an array")
    return value


Array = Annotated[Any, AfterValidator(_validate_array)]
JobName = Literal["areas", "objects", "regions"]
LabelValue = Annotated[int, Field(ge=0, lt=2**63)]


class LayoutRecord(Record):
    """Arguments of `Image`. Only those that were set are stored."""

    channel_axis: int | None = None
    stack_axis: int | tuple[int, ...] | None = ()
    spacing: float | tuple[float, ...] | None = None
    plane_spacing: tuple[float, ...] | None = None
    units: str | None = None
    time_axis: int | None = None
    time_interval: float | None = None
    channel_names: tuple[str, ...] | None = None


class ImageRecord(Record):
    """One image. `places` are candidate paths; a relative one starts at the project's directory."""

    name: str
    places: tuple[str, ...]
    content_hash: str | None
    upright: bool
    scene: int | str | None
    layout: LayoutRecord | None
    pixels: tuple[Array, ...]
    paint: dict[JobName, Array]
    regions: dict[JobName, Array]
    rejections: tuple[Array, ...] = ()
    review_edits: Array | None = None
    reviewed: bool = False


class SettingsRecord(Record):
    classes: dict[LabelValue, str]
    channels: tuple[int | str, ...] | None
    scaling: Literal["auto", "matched", "frozen", "per-image"] | None
    pretrained: str | BackboneRecord | None
    void: int | None
    background: LabelValue | None
    by_object: bool
    preset: Literal["default", "paper"] | None
    photo: bool | None
    threshold: float | None
    filters: FiltersRecord
    sorter: Model | None
    ring_width: float | None = None
    properties: tuple[str, ...] | None = None
    gate: GateRecord | None = None


class ProjectRecord(Record):
    job: JobName
    images: tuple[ImageRecord, ...]
    current: int
    settings: dict[JobName, SettingsRecord]
    models: dict[JobName, Model]
    outdated: tuple[JobName, ...]
    loaded: tuple[JobName, ...]
    locked: bool = False
    named_models: dict[str, Model] = {}
    relations: dict[str, str] = {}
