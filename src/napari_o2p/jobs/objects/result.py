"""The result of an objects model: assigning ids to the objects of all tiles, and rasterizing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from napari_o2p.images.image import Image
from napari_o2p.images.tile_grid import TileGrid
from napari_o2p.images.tiles import Slices, make_full_slices
from napari_o2p.jobs.postprocessing.slice_linking import link_slices
from napari_o2p.jobs.result import Segmentation, iterate_label_blocks
from napari_o2p.measurement.tile_objects import TileObjects, rasterize_objects
from napari_o2p.regions import Regions

IDS_PER_TILE = 1 << 17
MAX_THRESHOLD = 0.999999  # objects that the user has drawn score 1, and pass any threshold


@dataclass(frozen=True)
class ObjectTable:
    """The id, class and score of every selected candidate. The id is 0 below the threshold."""

    ids: np.ndarray
    classes: np.ndarray
    scores: np.ndarray

    def __getitem__(self, index: Any) -> ObjectTable:
        return ObjectTable(self.ids[index], self.classes[index], self.scores[index])


@dataclass(eq=False, repr=False)
class ObjectSegmentation(Segmentation):
    """Also has `threshold`, `objects` and `with_threshold`."""

    background: np.generic
    image: Image
    tile_grid: TileGrid
    detections: Sequence[Any]  # a TileObjects, or a dask task for one, for each tile
    threshold: float

    def __post_init__(self) -> None:
        if np.isnan(self.threshold):
            raise ValueError("threshold is NaN; expected a number, usually between 0 and 1.")
        self.frames = self.tile_grid.frames

    def with_threshold(self, threshold: float) -> ObjectSegmentation:
        """Return the same result at another threshold; nothing is detected again."""
        return replace(self, threshold=float(threshold))

    @cached_property
    def instances(self) -> Any:
        return self._render_layer("instances", self._id_dtype.type(0))

    @cached_property
    def labels(self) -> Any:
        return self._render_layer("labels", self.background)

    @cached_property
    def confidence(self) -> Any:
        return self._render_layer("confidence", np.float32(1))

    @cached_property
    def objects(self) -> ObjectTable:
        """The ``ids``, ``classes`` and ``scores`` of the objects, in ascending order of id.

        This computes lazy tiles.
        """
        parts = self._tile_tables
        if self._is_deferred:
            import dask

            parts = dask.compute(*parts)
        table = ObjectTable(
            *(_concatenate_field(parts, name) for name in ("ids", "classes", "scores"))
        )
        ids, first_rows = np.unique(table.ids, return_index=True)
        return table[first_rows[ids > 0]]

    def get_layers(self, probabilities: bool = False) -> dict[str, Any]:
        names = ["labels", "instances"]
        if probabilities:
            names.append("confidence")
        return {name: getattr(self, name) for name in names}

    def iterate_blocks(self, frame_index: int) -> Iterator[tuple[Slices, Regions]]:
        return iterate_label_blocks(self.image, self.instances, frame_index)

    def get_classes_and_scores(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not np.isin(ids, self.objects.ids).all():
            raise ValueError(
                "The instances hold new ids. Measure edited(result, model, instances)."
            )
        rows = np.searchsorted(self.objects.ids, ids)
        return self.objects.classes[rows], self.objects.scores[rows]

    def settled(self) -> ObjectSegmentation:
        """Return it with every tile computed, and ids counted from 1.

        The arrays of a lazy image stay lazy.
        """
        if not self._is_deferred:
            return self
        import dask

        return replace(self, detections=dask.compute(*self.detections))

    @property
    def _is_deferred(self) -> bool:
        return not isinstance(self.detections[0], TileObjects)

    @property
    def _id_dtype(self) -> np.dtype:
        needs_64_bits = self._is_deferred and len(self.detections) * IDS_PER_TILE >= 2**32
        return np.dtype(np.uint64 if needs_64_bits else np.uint32)

    @cached_property
    def _tile_tables(self) -> Sequence[Any]:
        """The `ObjectTable` of each tile.

        A deferred tile has its own range of ids, so that it depends on no other tile.
        """
        tile_grid, volumes = self.tile_grid, None
        if len(self.image.spatial_axes) > len(tile_grid.image.spatial_axes):
            axes, shape = tile_grid.image.stack_axes, tile_grid.image.data.shape
            frame_indices = np.arange(len(tile_grid.frames)).reshape([shape[axis] for axis in axes])
            slice_indices = np.moveaxis(frame_indices, axes.index(self.image.spatial_axes[0]), -1)
            volumes = slice_indices.reshape(-1, slice_indices.shape[-1]).tolist()
        threshold = min(self.threshold, MAX_THRESHOLD)
        arguments = (threshold, volumes, tile_grid.tiles_per_frame, tile_grid.image.spatial_shape)
        if not self._is_deferred:
            return _assign_global_ids(self.detections, *arguments)
        from dask import delayed

        if volumes is not None:
            return list(
                delayed(_assign_global_ids, nout=len(self.detections))(self.detections, *arguments)
            )
        return [
            delayed(_assign_tile_ids)(detections, threshold, n * IDS_PER_TILE)
            for n, detections in enumerate(self.detections)
        ]

    def _render_layer(self, layer_name: str, fill: np.generic) -> Any:
        tile_grid = self.tile_grid
        tile_arguments = [
            (
                layer_name,
                [self.detections[n] for n in neighbours],
                [self._tile_tables[n] for n in neighbours],
                tile.inner_slices,
                fill,
            )
            for tile, neighbours in zip(
                tile_grid.tiles, tile_grid.iterate_neighbours(), strict=True
            )
        ]
        if tile_grid.image.is_lazy:
            from dask import delayed

            return tile_grid.assemble_array(
                [delayed(_render_tile)(*arguments) for arguments in tile_arguments], fill.dtype
            )
        layer = np.empty(tile_grid.image.label_shape, fill.dtype)
        for tile, arguments in zip(tile_grid.tiles, tile_arguments, strict=True):
            layer[tile_grid.image.get_label_index(tile.frame_index, tile.inner_slices)] = (
                _render_tile(*arguments)
            )
        return layer


def _concatenate_field(parts: Sequence[Any], name: str) -> np.ndarray:
    return np.concatenate([getattr(part, name) for part in parts])


def _render_tile(
    layer_name: str,
    detections: Sequence[TileObjects],
    tables: Sequence[ObjectTable],
    slices: Slices,
    fill: np.generic,
) -> np.ndarray:
    def get_values(objects: ObjectTable) -> np.ndarray:
        is_accepted = objects.ids > 0
        if layer_name == "confidence":
            return np.where(is_accepted, objects.scores, 1 - objects.scores).clip(0, 1)
        return (
            objects.ids
            if layer_name == "instances"
            else np.where(is_accepted, objects.classes, fill)
        )

    return rasterize_objects(detections, list(map(get_values, tables)), slices, fill)


def _assign_tile_ids(detections: TileObjects, threshold: float, first_id: int) -> ObjectTable:
    ranks = np.arange(1, len(detections.scores) + 1)
    is_accepted = (detections.scores > threshold) & (ranks < IDS_PER_TILE)
    return ObjectTable((first_id + ranks) * is_accepted, detections.classes, detections.scores)


def _assign_global_ids(
    detections: Sequence[TileObjects],
    threshold: float,
    volumes: list[list[int]] | None,
    tiles_per_frame: int,
    shape: tuple[int, ...],
) -> list[ObjectTable]:
    """Assign ids from 1 in descending order of score.

    An object that is linked across slices takes the class and score of its best slice.
    """
    classes, scores = (
        _concatenate_field(detections, "classes"),
        _concatenate_field(detections, "scores"),
    )
    splits = np.cumsum([len(part.scores) for part in detections])[:-1]
    groups = np.arange(len(scores))
    if volumes is not None and len(scores):
        tile_labels = np.split((groups + 1) * (scores > threshold), splits)

        def render_slice(n: int) -> np.ndarray:
            frame_tiles = slice(n * tiles_per_frame, (n + 1) * tiles_per_frame)
            return rasterize_objects(
                detections[frame_tiles],
                tile_labels[frame_tiles],
                make_full_slices(shape),
                np.int32(0),
            )

        groups = link_slices(render_slice, volumes, len(scores))
    order = np.argsort(-scores, kind="stable")
    first_positions = np.unique(groups[order], return_index=True)[1]
    best_members, ids = (
        order[first_positions][groups],
        (np.argsort(np.argsort(first_positions)) + 1)[groups],
    )
    columns = (ids * (scores > threshold), classes[best_members], scores[best_members])
    return [
        ObjectTable(*parts)
        for parts in zip(*(np.split(column, splits) for column in columns), strict=True)
    ]
