"""The pixel stage of the watershed pipeline: auto-context on a filter bank."""

import numpy as np

from napari_o2p.features import unet
from napari_o2p.features.generalist import GeneralistBank
from napari_o2p.learning.auto_context import PIXEL_CLASS_COUNT, AutoContext
from napari_o2p.proposals.candidates import PixelMaps

HALOS = {2: 40, 3: 10}  # pixels, by ndim; the influence of pixels further away is negligible


class AutoContextStage(AutoContext):
    """An `AutoContext` as a `PixelStage`."""

    def predict_maps(self, pixels: np.ndarray, aspect: tuple[float, ...]) -> PixelMaps:
        responses, probabilities = self.classify_pixels(pixels, aspect)
        return PixelMaps(pixels, responses, self.extractor.projection, probabilities, aspect)

    def get_halo(self, ndim: int) -> int:
        return unet.HALO if isinstance(self.extractor.bank, GeneralistBank) else HALOS[ndim]

    def get_alignment(self, ndim: int) -> tuple[int, ...]:
        return (unet.ALIGNMENT if isinstance(self.extractor.bank, GeneralistBank) else 1,) * ndim

    def validate_fields(self, channel_count: int, ndim: int) -> None:
        self.validate_shapes(channel_count, ndim, PIXEL_CLASS_COUNT)
