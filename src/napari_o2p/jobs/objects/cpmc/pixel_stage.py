"""The pixel stage of the CPMC pipeline: the pixel classifier of the areas job."""

import numpy as np

from napari_o2p.learning.auto_context import PIXEL_CLASS_COUNT
from napari_o2p.learning.pixels import PixelClassifier
from napari_o2p.proposals.candidates import PixelMaps

HALO = 64  # pixels
ALIGNMENT = 32  # pixels; a multiple of the stride of every grid of pooling windows


class PooledWindowStage(PixelClassifier):
    """A `PixelClassifier` as a `PixelStage`."""

    def predict_maps(self, pixels: np.ndarray, aspect: tuple[float, ...]) -> PixelMaps:
        responses, probabilities = self.classify_pixels(pixels, aspect)
        return PixelMaps(pixels, responses, self.extractor.projection, probabilities, aspect)

    def get_halo(self, ndim: int) -> int:
        return HALO

    def get_alignment(self, ndim: int) -> tuple[int, ...]:
        return (ALIGNMENT,) * ndim

    def validate_fields(self, channel_count: int, ndim: int) -> None:
        self.validate_shapes(channel_count, ndim, PIXEL_CLASS_COUNT)
