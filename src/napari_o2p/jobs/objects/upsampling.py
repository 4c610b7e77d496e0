"""Upsampling a label image without staircase artefacts."""

import numpy as np

from napari_o2p.images.tile_grid import Tile
from napari_o2p.images.tiles import get_slices_shape
from napari_o2p.kernels import parallel
from napari_o2p.kernels.compiling import kernel
from napari_o2p.regions import as_volume


def upsample_labels(labels: np.ndarray, tile: Tile) -> np.ndarray:
    """Resample `labels` from a tile's `model_slices` to its `padded_slices`.

    Each pixel takes the label with the largest weight in linear interpolation.
    """
    coordinates = [np.zeros(1)] * (3 - labels.ndim)
    axes = zip(
        tile.padded_slices, tile.model_slices, tile.transform.steps, labels.shape, strict=True
    )
    for native, model_part, step, length in axes:
        centres = (np.arange(native.start, native.stop) + 0.5) / step - 0.5 - model_part.start
        coordinates.append(centres.clip(0, length - 1))
    upsampled = np.empty(get_slices_shape(tile.padded_slices), np.int32)
    row_count = len(coordinates[0]) * len(coordinates[1])
    parallel.run_in_chunks(
        _interpolate_labels,
        row_count,
        as_volume(labels),
        *coordinates,
        as_volume(upsampled),
        grain=64,
    )
    return upsampled


@kernel
def _interpolate_labels(
    labels: np.ndarray,
    zs: np.ndarray,
    ys: np.ndarray,
    xs: np.ndarray,
    out: np.ndarray,
    start: int,
    stop: int,
) -> None:
    corner_labels, weights = np.empty(8, np.int32), np.empty(8)
    for row_index in range(start, stop):
        z, y = zs[row_index // len(ys)], ys[row_index % len(ys)]
        slices = labels[int(z)], labels[int(np.ceil(z))]
        rows = (
            slices[0][int(y)],
            slices[0][int(np.ceil(y))],
            slices[1][int(y)],
            slices[1][int(np.ceil(y))],
        )
        output_row, left, is_mixed = out[row_index // len(ys), row_index % len(ys)], -1, False
        for n, x in enumerate(xs):
            if int(x) != left:
                left, is_mixed = int(x), False
                for k in range(8):
                    corner_labels[k] = rows[k >> 1][min(left + (k & 1), labels.shape[2] - 1)]
                    is_mixed |= corner_labels[k] != corner_labels[0]
            output_row[n], max_weight = corner_labels[0], 0.0
            if not is_mixed:
                continue
            for k in range(8):
                weights[k] = abs(
                    (1 - (k >> 2) - z % 1) * (1 - (k >> 1 & 1) - y % 1) * (1 - (k & 1) - x % 1)
                )
            for label in corner_labels:
                total = 0.0
                for k in range(8):
                    total += weights[k] * (corner_labels[k] == label)
                if total > max_weight:
                    output_row[n], max_weight = label, total
