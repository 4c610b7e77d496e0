"""The interface of the first stage of an objects model, which classifies every pixel.

To add a stage, implement `PixelStage`, fit it in a module of `training`, and list its record in
``store/schema/objects.py``.
"""

from typing import Protocol

import numpy as np

from napari_o2p.proposals.candidates import PixelMaps


class PixelStage(Protocol):
    """Owns its filter bank and projection. Its fields are what a model file stores."""

    def predict_maps(self, pixels: np.ndarray, aspect: tuple[float, ...]) -> PixelMaps:
        """Classify (channels, *shape) `pixels`, whose relative size along each axis is `aspect`."""

    def get_halo(self, ndim: int) -> int:
        """Return the radius of the receptive field, in pixels of the finest axis."""

    def get_alignment(self, ndim: int) -> tuple[int, ...]:
        """Return the multiples at which tiles must start in order to agree with the whole."""

    def validate_fields(self, channel_count: int, ndim: int) -> None:
        """Raise a ValueError if stored fields do not match each other or the model's inputs."""
