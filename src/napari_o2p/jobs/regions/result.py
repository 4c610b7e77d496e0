"""The regions of each frame, and their classes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from napari_o2p.images.frames import Frame
from napari_o2p.images.image import Image
from napari_o2p.images.inputs import InputSpec
from napari_o2p.images.labels import validate_labels
from napari_o2p.images.tiles import Slices, make_full_slices
from napari_o2p.jobs.result import Result
from napari_o2p.learning.linear import LinearModel
from napari_o2p.pooling.describe import as_regions
from napari_o2p.pooling.descriptors import Describer, DescriptorSettings
from napari_o2p.regions import Regions, read_regions


@dataclass(frozen=True, eq=False)
class Classification(Result):
    """The result of `classify`.

    Attributes
    ----------
    ids, classes : (regions,) arrays
    probabilities : (regions, classes) array
        Columns follow ``model.classes``. They assume that all classes are equally common.
    planes : (regions, stack axes) array
        The index of each region's frame. An id may recur in another frame.
    labels : array
        The class of each pixel's region, and 0 outside the regions.
    """

    ids: np.ndarray
    classes: np.ndarray
    probabilities: np.ndarray
    planes: np.ndarray
    image: Image
    frame_regions: Sequence[FrameRegions]

    def __post_init__(self) -> None:
        object.__setattr__(self, "frames", [part.frame for part in self.frame_regions])

    def rasterize_values(self, values: np.ndarray) -> np.ndarray:
        """Return an image that shows one value for each region."""
        out, start = np.zeros(self.image.label_shape, values.dtype), 0
        for part in self.frame_regions:
            stop = start + len(part.native_regions)
            out[self.image.get_label_index(part.frame.index)] = part.native_regions.paint(
                values[start:stop]
            )
            start = stop
        return out

    @cached_property
    def labels(self) -> np.ndarray:
        return self.rasterize_values(self.classes)

    @cached_property
    def confidence(self) -> np.ndarray:
        """The probability of its region's class at each pixel, and 1 outside the regions."""
        return 1 - self.rasterize_values(1 - self.probabilities.max(axis=1))

    def iterate_blocks(self, frame: int) -> Iterator[tuple[Slices, Regions]]:
        yield make_full_slices(self.image.spatial_shape), self.frame_regions[frame].native_regions

    def get_classes_and_scores(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.classes, self.probabilities.max(axis=1)


@dataclass(frozen=True, eq=False)
class FrameRegions:
    """The regions of one frame, on the image's grid and on the model's."""

    frame: Frame
    native_regions: Regions
    max_bytes: int = 0  # for each kind of descriptor that is cached
    cached_descriptors: dict[DescriptorSettings, np.ndarray] = field(default_factory=dict)

    @cached_property
    def scaled_regions(self) -> Regions:
        unstacked = replace(self.frame, image=Image(self.native_regions.atoms.labels), index=())
        return read_regions(self.native_regions, unstacked, make_full_slices(self.frame.shape))

    def compute_logits(
        self, settings: DescriptorSettings, scorer: LinearModel, inputs: InputSpec
    ) -> np.ndarray:
        describer = self.make_describer(settings, inputs)
        size = 4 * len(self.native_regions) * sum(describer.block_sizes)
        if size > self.max_bytes:
            return describer.map_descriptors(scorer, self.scaled_regions)
        if settings not in self.cached_descriptors:
            self.cached_descriptors[settings] = describer(self.scaled_regions)
        return scorer(self.cached_descriptors[settings])

    def make_describer(self, settings: DescriptorSettings, inputs: InputSpec) -> Describer:
        return Describer(settings, self.frame, len(inputs.channels), inputs.pixel_aspect)


def split_regions_by_frame(frames: Sequence[Frame], regions: Any) -> list[FrameRegions]:
    """Pair all `frames` of one image with their part of `regions`."""
    image = frames[0].image
    if not image.stack_axes:
        return [FrameRegions(frames[0], as_regions(image, regions))]
    labels = regions.paint(regions.ids) if isinstance(regions, Regions) else regions
    labels = validate_labels(image, labels, "regions")
    return [
        FrameRegions(frame, Regions.from_labels(labels[image.get_label_index(frame.index)]))
        for frame in frames
    ]
