"""The objects detected in a tile, run-length encoded."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from napari_o2p.images.tiles import Slices, get_slices_shape
from napari_o2p.measurement.runs import Runs


@dataclass(frozen=True)
class TileObjects:
    """Objects in order of falling score. ``runs.object_index`` indexes `classes` and `scores`."""

    runs: Runs
    classes: np.ndarray
    scores: np.ndarray

    @classmethod
    def from_labels(
        cls,
        labels: np.ndarray,
        padded_slices: Slices,
        inner_slices: Slices,
        classes: np.ndarray,
        scores: np.ndarray,
    ) -> TileObjects:
        """Encode the objects whose centroids lie in `inner_slices`.

        `labels` covers `padded_slices`, and numbers the objects from 1.
        """
        runs = Runs.from_labels(labels, [part.start for part in padded_slices])
        areas = np.bincount(runs.object_index, runs.length, len(scores))
        is_selected = areas > 0
        for centres, part in zip(runs.get_centres(labels.ndim), inner_slices, strict=True):
            sums = np.bincount(runs.object_index, (centres + 0.5) * runs.length, len(scores))
            centroids = sums / areas.clip(1)
            is_selected &= (centroids >= part.start) & (centroids < part.stop)
        runs = runs[is_selected[runs.object_index]]
        new_indices = np.cumsum(is_selected, dtype=np.int32) - 1
        runs = replace(runs, object_index=new_indices[runs.object_index])
        return cls(runs, classes[is_selected], scores[is_selected])


def rasterize_objects(
    tiles: Sequence[TileObjects], values: Sequence[np.ndarray], slices: Slices, fill: np.generic
) -> np.ndarray:
    """Return an image of `slices` in which each object of each tile has its entry of `values`.

    Objects whose value is `fill` are skipped.
    """
    out = np.full(get_slices_shape(slices), fill)
    for objects, object_values in zip(tiles, values, strict=True):
        run_values = object_values[objects.runs.object_index]
        is_drawn = run_values != fill
        objects.runs[is_drawn].rasterize_into(out, run_values[is_drawn], slices)
    return out
