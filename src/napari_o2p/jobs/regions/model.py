"""The regions model, and applying it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from napari_o2p.features.backbone import Backbone
from napari_o2p.images.image import Image
from napari_o2p.jobs.model import Model
from napari_o2p.jobs.regions.result import Classification, FrameRegions, split_regions_by_frame
from napari_o2p.kernels import parallel
from napari_o2p.learning.linear import LinearModel
from napari_o2p.pooling.descriptors import DescriptorSettings, find_backbone
from napari_o2p.validation import check_range, check_shape, check_value

MAX_DESCRIPTOR_COUNT = 16


@dataclass(frozen=True, eq=False, repr=False)
class RegionModel(Model):
    """The result of `train_regions`: class logits are the sum of each scorer on its descriptor.

    Attributes
    ----------
    ambiguous : tuple of (int, int)
        The image index and id of each region that was excluded, having no majority class.
    """

    job = "regions"
    usage = "classify(image, regions, model)"
    required_labels = ("regions",)

    descriptors: tuple[DescriptorSettings, ...]
    scorers: tuple[LinearModel, ...]
    ambiguous: tuple[tuple[int, int], ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("The number of descriptors", len(self.descriptors), 1, MAX_DESCRIPTOR_COUNT)
        count = len(self.scorers)
        check_value(
            count == len(self.descriptors),
            "The number of scorers",
            count,
            "one for each descriptor",
        )
        for settings in self.descriptors:
            check_value(
                settings.is_storable, "descriptors.features", settings.features, "built-in features"
            )
        for scorer in self.scorers:
            check_shape("scorers.bias", scorer.bias, (len(self.classes),))

    @property
    def backbone(self) -> Backbone | None:
        return find_backbone(self.descriptors)

    def apply_to_image(
        self, image: Image, regions: Any = None, reuse: Any = None, **options: Any
    ) -> Classification:
        self.reject_options(options)
        image = self.inputs.interpret_image(image)

        def compute_logits(part: FrameRegions) -> np.ndarray:
            pairs = list(zip(self.descriptors, self.scorers, strict=True))
            return np.sum(
                parallel.map_sequentially(
                    lambda pair: part.compute_logits(*pair, self.inputs), pairs
                ),
                axis=0,
            )

        cache = None if reuse is None else reuse.get_cache(self.inputs, image)
        if cache is not None and cache[0] is regions:
            parts = cache[1]
        else:
            parts = split_regions_by_frame(self.inputs.get_frames(image), regions)
        probabilities = special.softmax(
            np.concatenate(parallel.map_sequentially(compute_logits, parts)), axis=1
        )
        classes = np.array(self.classes, self.label_dtype)[probabilities.argmax(axis=1)]
        ids = np.concatenate([part.native_regions.ids for part in parts])
        indices = np.array([part.frame.index for part in parts], int).reshape(len(parts), -1)
        frame_indices = np.repeat(indices, [len(part.native_regions) for part in parts], axis=0)
        return Classification(ids, classes, probabilities, frame_indices, image, parts)
