"""Splitting an image into overlapping tiles, and assembling their results."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from napari_o2p.images.frames import Frame, FrameTransform
from napari_o2p.images.image import Image
from napari_o2p.images.normalization.illumination import Normalization
from napari_o2p.images.tiles import (
    Slices,
    Tiling,
    expand_slices,
    get_slices_shape,
    split_into_tiles,
)
from napari_o2p.kernels import parallel

MAX_CONCURRENT_PIXELS = 8_000_000


@dataclass(frozen=True)
class Tile:
    """One tile of a frame.

    `inner_slices` is its part of the frame, and `padded_slices` adds its halo; both are in native
    pixels. `model_slices` is `padded_slices` on the model's grid.
    """

    transform: FrameTransform
    frame_index: tuple[int, ...]
    inner_slices: Slices
    padded_slices: Slices
    model_slices: Slices


@dataclass(frozen=True)
class TileGrid:
    """The tiles of every frame of an image, in order."""

    image: Image
    frames: Sequence[Frame]
    tiles: list[Tile]

    @classmethod
    def from_frames(cls, image: Image, frames: Sequence[Frame], tiling: Tiling) -> TileGrid:
        transform = frames[0].get_transform()
        tile_shape = np.array(tiling.get_tile_shape(transform.shape))
        native_tile_shape = np.where(
            tile_shape < transform.shape,
            np.ceil(tile_shape * transform.steps),
            transform.native_shape,
        ).astype(int)
        halo = np.ceil(np.multiply(tiling.halo, transform.steps)).astype(int)
        native_slices = [
            (inner, expand_slices(inner, halo, transform.native_shape))
            for inner in split_into_tiles(transform.native_shape, native_tile_shape)
        ]
        tile_slices = [
            (inner, padded, tiling.align_slices(transform.get_covering_slices(padded)))
            for inner, padded in native_slices
        ]
        tiles = [
            Tile(transform, frame.index, *slices) for frame in frames for slices in tile_slices
        ]
        return cls(image, frames, tiles)

    @property
    def tiles_per_frame(self) -> int:
        return len(self.tiles) // len(self.frames)

    def get_frame(self, tile_index: int) -> Frame:
        return self.frames[tile_index // self.tiles_per_frame]

    def iterate_neighbours(self) -> Iterator[list[int]]:
        """Yield, for each tile, the indices of the tiles whose halos overlap its inner part."""
        count = self.tiles_per_frame
        padded = np.array(
            [[(s.start, s.stop) for s in tile.padded_slices] for tile in self.tiles[:count]]
        )
        for tile_index, tile in enumerate(self.tiles):
            starts, stops = np.transpose([(part.start, part.stop) for part in tile.inner_slices])
            overlaps = ((padded[..., 0] < stops) & (padded[..., 1] > starts)).all(axis=1)
            yield (np.flatnonzero(overlaps) + tile_index - tile_index % count).tolist()

    def map_tiles(self, function: Callable[[int], Any]) -> list[Any]:
        """Call `function` on each tile's index now, on as many at once as memory allows."""
        tile_indices = range(len(self.tiles))
        if len(tile_indices) < 4:  # too few to keep the threads busy to the end
            return parallel.map_sequentially(function, tile_indices)
        max_concurrency = max(
            2, MAX_CONCURRENT_PIXELS // prod(get_slices_shape(self.tiles[0].model_slices))
        )
        return parallel.map_in_threads(
            function, tile_indices, report_progress=True, max_concurrency=max_concurrency
        )

    def create_tasks(self, function: Callable[..., Any], model: Any) -> list[Any]:
        """Return dask tasks ``function(model, tile, pixels)``, one for each tile."""
        import dask
        import dask.array as da

        image = self.image
        if not isinstance(image.data, da.Array):
            image = replace(image, data=da.from_array(image.data, image.data.chunks, name=False))
        delayed_model = dask.delayed(_OpaqueWrapper(model), traverse=False)
        # Dask supplies the threads, unless there is only one task.
        workers = None if len(self.tiles) == 1 else 1

        def get_delayed_crop(index: tuple[int, ...], source: Slices) -> Any:
            return (
                image.crop_frame(index, source).rechunk(-1).to_delayed(optimize_graph=False).item()
            )

        normalizations, estimator = {}, self.frames[0].intensity_estimator
        if estimator.is_adaptive:
            delayed_estimator = dask.delayed(_OpaqueWrapper(estimator), traverse=False)
            for frame in self.frames:
                crops = [
                    get_delayed_crop(frame.index, source) for source in estimator.sample_slices
                ]
                normalizations[frame.index] = dask.delayed(_estimate_normalization)(
                    delayed_estimator, *crops
                )
        tasks = []
        for tile in self.tiles:
            raw = get_delayed_crop(
                tile.frame_index, tile.transform.get_source_slices(tile.model_slices)
            )
            arguments = (_OpaqueWrapper(tile), workers, raw, normalizations.get(tile.frame_index))
            tasks.append(dask.delayed(_process_tile)(function, delayed_model, *arguments))
        return tasks

    def assemble_array(
        self, tasks: Sequence[Any], dtype: Any, leading: tuple[int, ...] = ()
    ) -> Any:
        """Return a (*leading, *label_shape) dask array from each tile's inner result."""
        import dask.array as da

        image = self.image
        stack_shape = [image.data.shape[axis] for axis in image.stack_axes]
        counts = [
            len({part.start for part in axis})
            for axis in zip(*(t.inner_slices for t in self.tiles), strict=True)
        ]
        blocks = np.empty(len(tasks), object)
        for index, (task, tile) in enumerate(zip(tasks, self.tiles, strict=True)):
            block = da.from_delayed(
                task, (*leading, *get_slices_shape(tile.inner_slices)), meta=np.empty((), dtype)
            )
            blocks[index] = block[(*[slice(None)] * len(leading), *[None] * len(stack_shape))]
        assembled = da.block(blocks.reshape(*stack_shape, *counts).tolist())
        order = np.argsort(image.stack_axes + image.spatial_axes) + len(leading)
        return assembled.transpose(*range(len(leading)), *order.tolist())


class _OpaqueWrapper:
    """Prevents dask from traversing a dataclass in search of tasks."""

    def __init__(self, content: Any) -> None:
        self.content = content


def _estimate_normalization(estimator: _OpaqueWrapper, *crops: np.ndarray) -> Normalization:
    with parallel.execution_context(1):
        return estimator.content.estimate_normalization(crops)[0]


def _process_tile(
    function: Callable[..., Any],
    model: _OpaqueWrapper,
    tile: _OpaqueWrapper,
    workers: int | None,
    raw: np.ndarray,
    normalization: Normalization | None,
) -> Any:
    with parallel.execution_context(workers):
        pixels = tile.content.transform.convert_pixels(
            np.asarray(raw), tile.content.model_slices, normalization
        )
        return function(model.content, tile.content, pixels)
