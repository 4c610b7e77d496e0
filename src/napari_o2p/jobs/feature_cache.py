"""Caching the features of the training images between fits."""

import threading
from collections.abc import Sequence
from typing import Any

from napari_o2p.images.frames import Frame
from napari_o2p.images.image import Image
from napari_o2p.images.tiles import Slices
from napari_o2p.learning.feature_stack import FeatureExtractor, FeatureStack


class FeatureCache:
    """Extracts features, and caches those of its own `images` up to `max_bytes`."""

    def __init__(
        self,
        images: Sequence[Image],
        extractor: FeatureExtractor,
        aspect: Sequence[float],
        max_bytes: int,
    ) -> None:
        self.images, self.extractor = images, extractor
        self.aspect, self.max_bytes = aspect, max_bytes
        self._cached_stacks: dict[Any, FeatureStack] = {}
        self._lock = threading.Lock()

    @property
    def nbytes(self) -> int:
        return sum(stack.nbytes for stack in self._cached_stacks.values())

    def clear(self) -> None:
        with self._lock:
            self._cached_stacks.clear()

    def __call__(self, frame: Frame, slices: Slices) -> FeatureStack:
        image_index = next(
            (i for i, image in enumerate(self.images) if image.shares_pixels_with(frame.image)),
            None,
        )
        bounds = [(part.start, part.stop) for part in slices]
        key = (image_index, frame.index, frame.steps, *frame.channels, *bounds)
        if (stack := self._cached_stacks.get(key)) is not None:
            return stack
        stack = self.extractor(frame.read_pixels(slices), self.aspect)
        if image_index is not None:
            self._store_stack(key, stack)
        return stack

    def _store_stack(self, key: Any, stack: FeatureStack) -> None:
        with self._lock:
            # Training cycles through its patches, so evicting the oldest would never give a hit.
            while self._cached_stacks and self.nbytes + stack.nbytes > self.max_bytes:
                self._cached_stacks.popitem()
            if stack.nbytes <= self.max_bytes:
                self._cached_stacks[key] = stack
