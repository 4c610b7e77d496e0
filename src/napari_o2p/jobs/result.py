"""The interface of what applying a model returns."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from napari_o2p.images.frames import Frame
from napari_o2p.images.image import Image
from napari_o2p.images.labels import validate_labels
from napari_o2p.images.normalization.intensity import FAMILIARITY_THRESHOLD
from napari_o2p.images.tiles import Slices, split_into_tiles
from napari_o2p.jobs.postprocessing.filters import Gate
from napari_o2p.regions import Regions

BLOCK_SHAPES = {2: (2048, 2048), 3: (16, 1024, 1024)}  # by the number of spatial axes


class Result(ABC):
    """Classes on an image, and how they are shown, written and measured.

    Attributes
    ----------
    instances : array or None
        An id for each object or particle; None for areas and regions.
    particle_classes : tuple of int
        The classes of areas that `instances` were separated from.
    excluded_mask : bool array or None
        The pixels of the objects that filters removed.
    gate : Gate or None
        The gate that gave the objects their classes.
    frames : sequence of Frame
        The frames as the model read them.
    has_classes : bool
        False for a label image, whose objects no model or gate classifies.
    """

    has_classes: ClassVar[bool] = True

    image: Image
    labels: Any
    confidence: Any
    probabilities: Any
    instances: Any = None
    particle_classes: tuple[int, ...] = ()
    excluded_mask: Any = None
    gate: Gate | None = None
    frames: Sequence[Frame] = ()

    @property
    def plane_familiarity(self) -> np.ndarray:
        """For each frame: from 0, if it is unlike anything in training, to 1."""
        return np.array([frame.familiarity for frame in self.frames])

    @property
    def familiarity(self) -> float:
        """The mean over the frames. NaN if the model stores nothing to compare with."""
        return float(self.plane_familiarity.mean())

    @property
    def unfamiliar(self) -> bool:
        return self.familiarity < FAMILIARITY_THRESHOLD

    @property
    def area_result(self) -> Segmentation | None:
        """Itself if it is a result for areas; for particles, the areas that they are from."""
        return None

    @property
    def has_class_rows(self) -> bool:
        """Whether the rows of its table are whole classes, and not objects or regions."""
        return self.area_result is self

    @property
    def unfiltered(self) -> Any:
        """The result before a model's filters and gate."""
        return self

    @property
    def ungated(self) -> Any:
        """The result before a model's gate."""
        return self

    @cached_property
    def index_labels(self) -> Any:
        """The label image whose values are the ``index`` column of its table."""
        labels = np.zeros(self.image.label_shape, np.int64)
        for frame, frame_index in enumerate(self.image.get_frame_indices()):
            for slices, regions in self.iterate_blocks(frame):
                labels[self.image.get_label_index(frame_index, slices)] = regions.paint(regions.ids)
        return labels

    def get_layers(self, probabilities: bool = False) -> dict[str, Any]:
        """Return the arrays to show or write, by name. "probabilities" has a last class axis."""
        return {"labels": self.labels}

    def settled(self) -> Result:
        """Return it with the computation done that its lazy arrays share. They stay lazy."""
        return self

    @abstractmethod
    def iterate_blocks(self, frame: int, /) -> Iterator[tuple[Slices, Regions]]:
        """Yield what its table lists in one frame. An id that is in several blocks is one row."""

    @abstractmethod
    def get_classes_and_scores(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Look up the `ids` of all `iterate_blocks`, concatenated in the order of the frames."""


def iterate_label_blocks(image: Image, labels: Any, frame: int) -> Iterator[tuple[Slices, Regions]]:
    """Yield the regions of one frame of a label image, reading a block at a time."""
    frame_index = image.get_frame_indices()[frame]
    for slices in split_into_tiles(image.spatial_shape, BLOCK_SHAPES[len(image.spatial_axes)]):
        block = np.asarray(labels[image.get_label_index(frame_index, slices)])
        yield slices, Regions.from_labels(block)


class Segmentation(Result):
    """The result of `segment`. Its arrays are dask arrays if the image was lazy.

    Attributes
    ----------
    labels : array
        The class of each pixel, as annotated.
    confidence : float32 array
        For areas, the probability of that class. For objects, the object's score, or in the
        background 1 minus the score of any candidate below the threshold.
    instances : array or None
        For objects: an id for each, unique over the whole image, and 0 for background.
    probabilities : float32 array or None
        For areas: a last axis follows ``model.classes``.
    image : Image
        The segmented image, with its axes as they were read.
    """

    probabilities: Any = None

    @property
    def area_result(self) -> Segmentation | None:
        return None if self.probabilities is None else self

    @property
    def index_labels(self) -> Any:
        return self.labels if self.has_class_rows else self.instances


class LabelImage(Result):
    """A label image from any source, so that it is measured like a model's result."""

    CLASS_NAMES: ClassVar = {1: "object"}
    has_classes = False

    def __init__(self, image: Image, labels: Any) -> None:
        self.image, self.instances = image, validate_labels(image, labels)
        self.labels, self.confidence, self.probabilities = self.instances, None, None

    @property
    def plane_familiarity(self) -> np.ndarray:
        return np.full(len(self.image.get_frame_indices()), np.nan)

    @property
    def index_labels(self) -> Any:
        return self.instances

    def iterate_blocks(self, frame: int) -> Iterator[tuple[Slices, Regions]]:
        return iterate_label_blocks(self.image, self.instances, frame)

    def get_classes_and_scores(self, ids: np.ndarray) -> tuple[np.ndarray, None]:
        return np.ones(len(ids), np.uint8), None
