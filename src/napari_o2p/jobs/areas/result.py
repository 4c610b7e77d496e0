"""The result of an areas model."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from napari_o2p.images.tile_grid import TileGrid
from napari_o2p.images.tiles import Slices
from napari_o2p.jobs.patches import FullMask
from napari_o2p.jobs.result import Segmentation, iterate_label_blocks
from napari_o2p.kernels import parallel
from napari_o2p.kernels.compiling import kernel
from napari_o2p.regions import Regions

PIXELS_PER_BATCH = 2048


class AreaSegmentation(Segmentation):
    def __init__(self, classes: np.ndarray, tile_grid: TileGrid, probabilities: Any) -> None:
        """Wrap `probabilities`, which have the classes first."""
        self.image, self.frames = tile_grid.image, tile_grid.frames
        self.probabilities = np.moveaxis(probabilities, 0, -1)
        if isinstance(probabilities, np.ndarray):
            self.labels, self.confidence = _compute_labels_and_confidence(probabilities, classes)
        else:
            meta = np.empty((0,) * (probabilities.ndim - 1), classes.dtype)
            self.labels = probabilities.map_blocks(_compute_labels, classes, drop_axis=0, meta=meta)
            self.confidence = probabilities.max(axis=0)

    def get_layers(self, probabilities: bool = False) -> dict[str, Any]:
        return super().get_layers() | (
            {"probabilities": self.probabilities} if probabilities else {}
        )

    def iterate_blocks(self, frame: int) -> Iterator[tuple[Slices, Regions]]:
        # Regions exclude the value 0, which may be a class here.
        for slices, regions in iterate_label_blocks(self.image, FullMask(self.labels, None), frame):
            yield slices, replace(regions, ids=(regions.ids - 1).astype(self.labels.dtype))

    def get_classes_and_scores(self, ids: np.ndarray) -> tuple[np.ndarray, None]:
        return ids, None


def _compute_labels(probabilities: np.ndarray, classes: np.ndarray) -> np.ndarray:
    with parallel.execution_context(1):
        return _compute_labels_and_confidence(probabilities, classes)[0]


def _compute_labels_and_confidence(
    probabilities: np.ndarray, classes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    rows = np.require(probabilities, requirements=["C", "W"]).reshape(len(probabilities), -1)
    labels, confidence = np.empty(rows.shape[1], classes.dtype), np.empty(rows.shape[1], np.float32)
    parallel.run_in_chunks(
        _compute_argmax, len(labels), rows, classes, labels, confidence, grain=1 << 14
    )
    return labels.reshape(probabilities.shape[1:]), confidence.reshape(probabilities.shape[1:])


@kernel
def _compute_argmax(
    rows: np.ndarray,
    classes: np.ndarray,
    labels: np.ndarray,
    confidence: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Fill `labels` and `confidence` as ``rows.argmax(axis=0)`` would, without a transpose."""
    for first in range(start, stop, PIXELS_PER_BATCH):
        best_labels, best_values = (
            labels[first : min(first + PIXELS_PER_BATCH, stop)],
            confidence[first:],
        )
        for class_index in range(len(rows)):
            values, class_value = rows[class_index, first:], classes[class_index]
            for pixel in range(len(best_labels)):
                is_better = class_index == 0 or values[pixel] > best_values[pixel]
                best_labels[pixel], best_values[pixel] = (
                    class_value if is_better else best_labels[pixel],
                    values[pixel] if is_better else best_values[pixel],
                )
