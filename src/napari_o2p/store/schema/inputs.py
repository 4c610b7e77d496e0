"""The record of what a model expects of an image."""

from napari_o2p.images.inputs import InputSpec
from napari_o2p.store.schema.intensity import IntensityRecord
from napari_o2p.store.schema.record import Record


class InputsRecord(Record):
    target_class = InputSpec
    ndim: int
    channel_axis: int | None
    stack_axis: tuple[int, ...]
    channel_count: int
    channels: tuple[int, ...]
    channel_names: tuple[str, ...] | None
    spacing: tuple[float, ...] | None
    units: str | None
    intensity: IntensityRecord
    least_shape: tuple[int, ...] = ()
