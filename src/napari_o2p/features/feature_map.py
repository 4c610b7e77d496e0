"""User-supplied features, given as an array."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from napari_o2p.features.colour import get_random_projection
from napari_o2p.features.feature import Crop, Feature

MAX_POOLED_FEATURES = 124  # wider features are projected down before pooling
RMS_RANGE = (0.1, 2)  # the ridge assumes features of about unit magnitude; others are rescaled


@dataclass(frozen=True, eq=False, kw_only=True)
class FeatureMap(Feature):
    """A (*grid, features) array whose grid spans an image of `shape`."""

    name = "own map"

    values: np.ndarray
    shape: tuple[int, ...]
    gain: float

    @classmethod
    def from_array(cls, shape: tuple[int, ...], values: np.ndarray) -> FeatureMap:
        ndim = len(shape)
        values = values[..., None] if values.ndim == ndim else values
        if values.ndim != ndim + 1 or 0 in values.shape or values.dtype.kind not in "biuf":
            raise ValueError(
                f"The feature map has shape {values.shape} and type {values.dtype}; "
                f"expected numbers on {ndim} spatial axes, followed by an axis of features."
            )
        cell_shape = np.divide(shape, values.shape[:-1])
        if cell_shape.min() < 1 or cell_shape.max() > 2 * cell_shape.min():
            raise ValueError(
                f"The feature map has shape {values.shape}, which is not the image's grid "
                f"{shape}, or a coarser one, followed by an axis of features."
            )
        rows = values.reshape(-1, values.shape[-1])
        rms = np.sqrt(np.einsum("ij,ij->", rows, rows, dtype=float, casting="unsafe") / rows.size)
        if not np.isfinite(rms):
            raise ValueError("The feature map contains NaN or infinity; expected finite numbers.")
        gain = np.clip(rms, *RMS_RANGE) / rms if rms else 1.0
        return cls(values=values, shape=shape, gain=float(gain))

    def get_output_names(self, channels: int, ndim: int) -> tuple[str, ...]:
        return tuple(f"feature {n}" for n in range(min(self.values.shape[-1], MAX_POOLED_FEATURES)))

    def make_grid(self, *_: Any) -> list[np.ndarray]:
        axes = zip(self.values.shape[:-1], self.shape, strict=True)
        return [
            ((np.arange(cell_count) + 0.5) * length / cell_count).astype(np.intp)
            for cell_count, length in axes
        ]

    def compute_at_points(self, crop: Crop, points: np.ndarray, out: np.ndarray) -> np.ndarray:
        axes = zip(self.make_grid(), (points + crop.origin).T, strict=True)
        cells = [np.searchsorted(*pair) for pair in axes]
        values = (self.values[*cells] * self.gain).astype(np.float32, copy=False)
        if values.shape[1] > MAX_POOLED_FEATURES:
            return values @ get_random_projection(values.shape[1], MAX_POOLED_FEATURES)
        return values
