"""The base class of the three trainers."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any, ClassVar, Self

import numpy as np

from napari_o2p.features.pretrained import BackboneSource, load_optional_backbone
from napari_o2p.images.frames import Frame
from napari_o2p.images.image import Axes, Image, as_images
from napari_o2p.images.inputs import InputSpec
from napari_o2p.images.normalization.intensity import DEFAULT_SCALING, Scaling
from napari_o2p.jobs.model import Model
from napari_o2p.jobs.patches import Patch
from napari_o2p.kernels import parallel

MAX_LOG_GAIN_DIFFERENCE = 0.2  # between two classes that are annotated on separate frames
MAX_COMPARED_FRAMES = 8  # for each class


class Trainer[Cache](ABC):
    """Caches the work that does not depend on the annotations, so that new ones only refit.

    Takes the image arguments of `train_areas`, and `memory`: the cache's capacity in bytes.
    The images must not change while it is in use.

    Attributes
    ----------
    images : list of Image
    inputs : InputSpec
    frames_by_image : list of list of Frame
    backbone : Backbone or None
        The network that `pretrained` names.
    """

    default_scaling: ClassVar[Scaling] = DEFAULT_SCALING
    default_memory: ClassVar[int] = 2 << 30
    detects_objects: ClassVar[bool] = False  # whether the images show objects on a background

    def __init__(
        self,
        images: Any,
        *,
        channel_axis: int | None = None,
        stack_axis: Axes = None,
        spacing: Sequence[float] | None = None,
        channels: Sequence[int | str] | None = None,
        scaling: Scaling | None = None,
        pretrained: BackboneSource | None = None,
        device: str | None = None,
        memory: int | None = None,
    ) -> None:
        self.is_image_list = isinstance(images, list | tuple)
        self.memory = self.default_memory if memory is None else memory
        self.backbone = load_optional_backbone(pretrained, device)
        self._channels = channels
        self._read_images(
            as_images(images, channel_axis=channel_axis, stack_axis=stack_axis, spacing=spacing),
            self.default_scaling if scaling is None else scaling,
        )

    def _read_images(self, images: list[Image], scaling: Scaling) -> None:
        self.images = images
        self._variants: dict[tuple[Scaling, bool], Self] = {}
        with parallel.execution_context():
            self.inputs = InputSpec.from_images(
                images, self._channels, scaling, self.detects_objects
            )
            self.frames_by_image = [
                self.inputs.get_frames(image, check_range=False) for image in images
            ]
            self._create_cache()

    @property
    def frames(self) -> list[Frame]:
        """The frames of all images, in order."""
        return [frame for frames in self.frames_by_image for frame in frames]

    @property
    def all_variants(self) -> list[Self]:
        """This trainer, and those that `get_variant` has created from it."""
        return [self, *self._variants.values()]

    @abstractmethod
    def train(self, *args: Any, **kwargs: Any) -> Model:
        """Fit a model to the annotations."""

    @abstractmethod
    def _create_cache(self) -> None:
        """Set up whatever depends on `inputs` and `frames`. Each variant calls this again."""

    @abstractmethod
    def _get_image_cache(self, image_index: int) -> Cache:
        """Return what is cached for one of `images`."""

    def get_cache(self, inputs: InputSpec, image: Image) -> Cache | None:
        """Return what is cached for `image` as a model with these `inputs` reads it, or None.

        A model calls this on the trainer that it is given as ``reuse``.
        """
        if inputs == self.inputs:
            for index, candidate in enumerate(self.images):
                if candidate.shares_pixels_with(image):
                    return self._get_image_cache(index)
        caches = (variant.get_cache(inputs, image) for variant in self._variants.values())
        return next((cache for cache in caches if cache is not None), None)

    def get_variant(self, scaling: Scaling | None = None, *, by_slice: bool = False) -> Self:
        """Return a trainer with another `scaling`, or one that takes volumes as 2D slices."""
        key = (scaling or self.inputs.intensity.scaling, by_slice)
        if key not in self._variants:
            variant = copy.copy(self)
            images = [image.as_slice_stack() if by_slice else image for image in self.images]
            variant._read_images(images, key[0])
            variant.inputs = replace(variant.inputs, stack_axis=self.inputs.stack_axis)
            self._variants[key] = variant
        return self._variants[key]

    def select_scaling_variant(self, frames: Sequence[Frame], patches: Sequence[Patch]) -> Self:
        """Return this trainer, or a frozen variant if normalization could hide a class.

        That is so if two classes are annotated only on separate `frames`, whose estimated gains
        differ: nothing then distinguishes a change of gain from a change of class.
        """
        if not frames[0].intensity_estimator.is_adaptive:
            return self
        frame_indices: dict[int, set[int]] = {}
        for patch in patches:
            for value in patch.values:
                frame_indices.setdefault(value, set()).add(patch.frame_index)

        def compute_log_gain(indices: set[int]) -> np.ndarray:
            spans = [frames[i].normalization.span for i in sorted(indices)[:MAX_COMPARED_FRAMES]]
            return np.log(spans).mean(axis=0)

        for first, second in combinations(frame_indices.values(), 2):
            if first.isdisjoint(second):
                difference = np.abs(compute_log_gain(first) - compute_log_gain(second))
                if difference.max() > MAX_LOG_GAIN_DIFFERENCE:
                    return self.get_variant("frozen")
        return self
