"""The record of a model's intensities."""

from typing import Literal

import numpy as np

from napari_o2p.images.normalization.appearance import Appearance
from napari_o2p.images.normalization.background import BackgroundModel
from napari_o2p.images.normalization.intensity import IntensitySpec
from napari_o2p.store.schema.record import Record


class AppearanceRecord(Record):
    target_class = Appearance
    exemplars: np.ndarray
    descriptors: np.ndarray
    cells: int
    matches: bool
    two_grounds: bool


class BackgroundRecord(Record):
    target_class = BackgroundModel
    levels: np.ndarray
    noise: np.ndarray
    amplitudes: np.ndarray


class IntensityRecord(Record):
    target_class = IntensitySpec
    scaling: Literal["auto", "matched", "frozen", "per-image"]
    dtype: str
    low: tuple[float, ...]
    high: tuple[float, ...]
    appearance: AppearanceRecord | None = None
    background: BackgroundRecord | None = None
