"""Sparse changes to a label image, which may be lazy and of any size."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy

from napari_o2p.images.image import Image
from napari_o2p.images.labels import as_integer_labels
from napari_o2p.images.tiles import Slices, make_relative_slices, split_into_tiles

BLOCK_SHAPES = {2: (2048, 2048), 3: (128, 256, 256)}  # by ndim


@dataclass(frozen=True, eq=False)
class FrameLabels:
    """One frame of a label image, which is read a crop at a time."""

    image: Image
    labels: Any
    frame_index: tuple[int, ...]

    def read_crop(self, slices: Slices) -> np.ndarray:
        return as_integer_labels(self.labels[self.image.get_label_index(self.frame_index, slices)])

    def create_update(self, slices: Slices, mask: np.ndarray, value: int) -> LabelUpdate:
        """Return the update that writes `value` under the `mask` of a crop of this frame."""
        index = self.image.get_label_index(self.frame_index, slices)
        stack_axes = [axis for axis, part in enumerate(index) if not isinstance(part, slice)]
        full_slices = (part if isinstance(part, slice) else slice(part, part + 1) for part in index)
        return LabelUpdate(tuple(full_slices), np.expand_dims(mask, tuple(stack_axes)), value)


@dataclass(frozen=True, eq=False)
class LabelUpdate:
    """Writes `value` where `mask` is true. `slices` locates the mask on all axes of the labels."""

    slices: Slices
    mask: np.ndarray
    value: int


def iterate_blocks(image: Image, labels: Any) -> Iterator[tuple[FrameLabels, Slices]]:
    """Yield each frame of `labels` with the slices of each of its blocks."""
    blocks = split_into_tiles(image.spatial_shape, BLOCK_SHAPES[len(image.spatial_shape)])
    for frame_index in image.get_frame_indices():
        frame = FrameLabels(image, labels, frame_index)
        for block in blocks:
            yield frame, block


def find_bounding_slices(mask: np.ndarray) -> Slices:
    """Return the bounding box of a boolean mask that is not empty."""
    return scipy.ndimage.find_objects(mask.view(np.uint8))[0]


def make_absolute_slices(slices: Slices, outer: Slices) -> Slices:
    """Invert `make_relative_slices`."""
    return tuple(
        slice(part.start + origin.start, part.stop + origin.start)
        for part, origin in zip(slices, outer, strict=True)
    )


def intersect_slices(first: Slices, second: Slices) -> Slices:
    """Return the common part of two boxes. If there is none, some start is not below its stop."""
    return tuple(
        slice(max(a.start, b.start), min(a.stop, b.stop))
        for a, b in zip(first, second, strict=True)
    )


def apply_updates(labels: Any, updates: Sequence[LabelUpdate]) -> Any:
    """Return a copy of `labels` with the `updates` applied in order. Lazy labels stay lazy."""
    if isinstance(labels, np.ndarray):
        return _update_block(labels, [(0, length) for length in labels.shape], updates)
    import dask.array as da

    def update_block(block: np.ndarray, block_info: Any) -> np.ndarray:
        return _update_block(block, block_info[0]["array-location"], updates)

    meta = np.empty((0,) * labels.ndim, labels.dtype)
    return da.asarray(labels).map_blocks(update_block, meta=meta)


def _update_block(
    block: np.ndarray, bounds: Sequence[tuple[int, int]], updates: Sequence[LabelUpdate]
) -> np.ndarray:
    block, block_slices = np.array(block), tuple(slice(*pair) for pair in bounds)
    for update in updates:
        intersection = intersect_slices(update.slices, block_slices)
        if all(part.start < part.stop for part in intersection):
            mask = update.mask[make_relative_slices(intersection, update.slices)]
            block[make_relative_slices(intersection, block_slices)][mask] = update.value
    return block
