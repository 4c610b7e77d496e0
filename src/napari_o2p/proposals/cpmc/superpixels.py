"""Geodesic superpixels: each pixel joins the grid seed with the cheapest path to it."""

from collections.abc import Sequence

import numpy as np

from napari_o2p.kernels import parallel
from napari_o2p.kernels.compiling import kernel

STEP_COST = 0.01  # of moving one pixel through a uniform area
QUADRATIC_WEIGHT = 20  # makes one sharp edge cost more than a gradual change of equal size
SWEEP_COUNT = 6


def compute_superpixels(
    guides: Sequence[np.ndarray], ridges: np.ndarray | None, step: int
) -> np.ndarray:
    """Label each pixel with the row-major index of a grid cell of side `step`.

    A path's cost is the sum of its length, the changes in the `guides`, and the `ridges` that it
    crosses. The result is local, so aligned tiles agree.
    """
    shape = guides[0].shape
    base_cost = np.float32(STEP_COST) if ridges is None else ridges + np.float32(STEP_COST)

    def compute_step_costs(axis: int) -> np.ndarray:
        squared_differences = np.zeros(shape, np.float32)
        for guide in guides:
            difference = np.diff(guide, axis=axis)
            squared_differences[1 - axis :, axis:] += np.square(difference, out=difference)
        return np.sqrt(squared_differences) + QUADRATIC_WEIGHT * squared_differences + base_cost

    down, right = parallel.map_in_threads(compute_step_costs, (0, 1))
    labels = np.zeros(shape, np.int32)
    _grow_superpixels(right, down, step, np.full(shape, np.inf, np.float32), labels)
    return labels


@kernel
def _grow_superpixels(
    right: np.ndarray, down: np.ndarray, step: int, distances: np.ndarray, labels: np.ndarray
) -> None:
    """Seed each cell at its smoothest central pixel, and propagate labels by raster sweeps.

    `right` and `down` are the costs of entering a pixel from its left and from above.
    """
    height, width = labels.shape
    cell = 0
    for top in range(0, height, step):
        for left in range(0, width, step):
            best, seed_y, seed_x = np.inf, top, left
            for y in range(top, min(top + step, height)):
                for x in range(left, min(left + step, width)):
                    roughness = (
                        right[y, x]
                        + down[y, x]
                        + right[y, min(x + 1, width - 1)]
                        + down[min(y + 1, height - 1), x]
                    )
                    roughness *= 1 + (abs(2 * (y - top) - step) + abs(2 * (x - left) - step)) / step
                    if roughness < best:
                        best, seed_y, seed_x = roughness, y, x
            distances[seed_y, seed_x], labels[seed_y, seed_x] = 0, cell
            cell += 1
    for sweep in range(SWEEP_COUNT):
        for row in range(height):
            y = row if sweep & 1 == 0 else height - 1 - row
            row_distances, row_labels, horizontal_costs = distances[y], labels[y], right[y]
            if row:
                previous_y = y - 1 if sweep & 1 == 0 else y + 1
                previous_distances, previous_labels = distances[previous_y], labels[previous_y]
                vertical_costs = down[max(y, previous_y)]
                for x in range(width):
                    distance = previous_distances[x] + vertical_costs[x]
                    row_labels[x] = (
                        previous_labels[x] if distance <= row_distances[x] else row_labels[x]
                    )
                    row_distances[x] = min(distance, row_distances[x])
            direction = 1 if (sweep + row) & 1 else -1
            for k in range(1, width):
                x = k if direction == 1 else width - 1 - k
                index, previous_index = np.uintp(x), np.uintp(x - direction)
                distance = (
                    row_distances[previous_index] + horizontal_costs[max(index, previous_index)]
                )
                if distance <= row_distances[index]:
                    row_distances[index], row_labels[index] = distance, row_labels[previous_index]
