"""The interface of the stage of an objects model that scores candidates."""

from typing import Protocol

import numpy as np

from napari_o2p.proposals.candidates import Candidates, PixelMaps


class Scorer(Protocol):
    """Scores candidates on their O2P descriptors. Its fields are what a model file stores."""

    def validate_shapes(self, class_count: int) -> None:
        """Raise a ValueError if stored fields do not match each other or `class_count`."""

    def __call__(self, maps: PixelMaps, candidates: Candidates) -> np.ndarray:
        """Return the (candidates, classes) estimated IoU with an object of each class."""
