"""Snapshots of layers for a worker thread, and the source code that reads them again."""

from dataclasses import dataclass, replace
from typing import Any

import dask.array as da
import numpy as np

from napari_o2p.images.image import Image
from napari_o2p.images.tiles import Slices, split_into_tiles
from napari_o2p.workflows.project.image import ProjectImage, clear_void

COPY_BLOCK_ROWS = 128


@dataclass(frozen=True)
class ImageReadSpec:
    """An image, or the `slices` of it.

    `codes` are the expressions that give its layers' arrays, and `layout` the arguments of `Image`.
    """

    image: ProjectImage
    codes: tuple[str, ...]
    layout: dict[str, Any]
    slices: Slices | None = None

    def with_slices(self, slices: Slices | None) -> ImageReadSpec:
        return replace(self, slices=slices)

    def read_image(self) -> Image:
        """Read it into memory, since a lazy result would be computed on the main thread."""
        return crop_image(self.image.read(), self.slices)

    def read_frame(self) -> Image:
        """Read the one frame that `slices` select."""
        image = self.read_image()
        data = image.crop_frame((0,) * len(image.stack_axes))
        return replace(image, data=data, channel_axis=0, stack_axis=None, time_axis=None)

    @property
    def source_code(self) -> str:
        is_split = len(self.codes) > 1
        slices = _insert_channel_slice(
            self.slices, None if is_split else self.layout["channel_axis"]
        )
        arrays = [f"np.asarray({x}{_format_slices(slices)})" if slices else x for x in self.codes]
        data = f"np.stack([{', '.join(arrays)}], axis=-1)" if is_split else arrays[0]
        keywords = [f"{name}={x!r}" for name, x in self.layout.items() if x not in (None, ())]
        return f"o2p.Image({', '.join([data, *keywords])})"


@dataclass(frozen=True)
class LabelsReadSpec:
    """A layer's labels, or the `slices` of them. `layer_code` is None if they were rasterized."""

    data: Any
    layer_code: str | None
    channel_axis: int | None = None
    slices: Slices | None = None
    void: int | None = None

    def with_slices(self, slices: Slices | None) -> LabelsReadSpec:
        return replace(self, slices=slices)

    def read_labels(self, copy: bool = True) -> Any:
        """Return a copy, since the user may edit the layer meanwhile. Lazy labels stay lazy."""
        data = self.data
        if self.channel_axis is not None:
            array = data if isinstance(data, np.ndarray) else da.asarray(data)
            data = array.max(axis=self.channel_axis)
        if self.slices:
            return clear_void(np.array(data[self.slices]), self.void)
        if self.void:
            return clear_void(data, self.void)
        return _copy_nonzero_blocks(data) if copy and isinstance(data, np.ndarray) else data

    @property
    def source_code(self) -> str | None:
        code = self.layer_code
        if code is None:
            return None
        if self.channel_axis is not None:
            code = f"np.max({code}, axis={self.channel_axis})"
        code += _format_slices(self.slices or ())
        return f"np.where({code} == {self.void}, 0, {code})" if self.void else code


def _copy_nonzero_blocks(labels: np.ndarray) -> np.ndarray:
    """Copy sparse labels. Pages of zeros take no memory until they are written."""
    copy = np.zeros(labels.shape, labels.dtype)
    block_shape = (1,) * (labels.ndim - 2) + (COPY_BLOCK_ROWS, labels.shape[-1])
    for slices in split_into_tiles(labels.shape, block_shape):
        if labels[slices].any():
            copy[slices] = labels[slices]
    return copy


def crop_image(image: Image, slices: Slices | None) -> Image:
    """Read `slices`, which index the axes that labels have, into memory."""
    data = image.data[_insert_channel_slice(slices, image.channel_axis)] if slices else image.data
    return replace(image, data=np.asarray(data))


def _insert_channel_slice(slices: Slices | None, channel_axis: int | None) -> Slices:
    index = list(slices or ())
    if index and channel_axis is not None:
        index.insert(channel_axis % (len(index) + 1), slice(None))
    return tuple(index)


def _format_slices(slices: Slices) -> str:
    items = [":" if item.start is None else f"{item.start}:{item.stop}" for item in slices]
    return f"[{', '.join(items)}]" if items else ""
