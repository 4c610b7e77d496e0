"""The interface of local features."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import numpy as np

from napari_o2p.images.tiles import Slices, expand_slices


@dataclass(frozen=True)
class Feature(ABC):
    """Values that describe the neighbourhood of a point. A subclass's fields are its settings.

    Attributes
    ----------
    name, version
        How a model file refers to it. Weights only have meaning with the values that they were
        fitted on, so any change to those needs a new version or a new setting.
    sizes : tuple of int
        The scales at which each point is described.
    stride : int
        The distance between points, in pixels.
    """

    name: ClassVar[str]
    version: ClassVar[int] = 1
    sizes: ClassVar[tuple[int, ...]] = (1,)

    stride: int = 1

    @property
    def settings(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def halo(self) -> int:
        """The radius of a point's receptive field, in pixels."""
        return 3 * max(self.sizes)

    def get_padded_slices(
        self, slices: Slices, shape: Sequence[int], aspect: Sequence[float]
    ) -> Slices:
        """Return the slices that must be read to describe the points within `slices`."""
        return expand_slices(slices, self.halo, shape)

    @abstractmethod
    def get_output_names(self, channels: int, ndim: int) -> tuple[str, ...]:
        """Return the name of each output value."""

    def make_grid(
        self, shape: Sequence[int], aspect: Sequence[float], margin: int
    ) -> list[np.ndarray]:
        """Return the points' coordinates along each axis, at least `margin` from the border."""
        strides = [max(1, round(self.stride / size)) for size in aspect]
        margins = [min(margin, length // 3) for length in shape]
        axes = zip(shape, strides, margins, strict=True)
        return [
            np.arange(min(border + stride // 2, length - border - 1), length - border, stride)
            for length, stride, border in axes
        ]

    @abstractmethod
    def compute_at_points(
        self, crop: Crop, points: np.ndarray, out: np.ndarray
    ) -> np.ndarray | None:
        """Return the (points, outputs) values at (points, ndim) positions within `crop`.

        To save a copy, a feature may instead write them to `out`, in the layout of `Sampler`.
        """


@dataclass(frozen=True)
class Crop:
    """(channels, ...) `pixels` of relative size `aspect`, from `origin` of an image of `shape`."""

    pixels: np.ndarray
    origin: np.ndarray
    aspect: tuple[float, ...]
    shape: tuple[int, ...]


@dataclass(frozen=True)
class FilterResponses:
    """A feature's (outputs, ...) `values` at every pixel, which are looked up by their `names`."""

    names: tuple[str, ...]
    values: np.ndarray

    def __getitem__(self, name: str) -> np.ndarray:
        return self.values[self.names.index(name)]

    def get_indices(self, names: Sequence[str]) -> np.ndarray:
        return np.array([self.names.index(name) for name in names])
