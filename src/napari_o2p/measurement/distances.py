"""The Euclidean distance transform, and the holes of a mask."""

from math import prod

import numpy as np
import skimage

from napari_o2p.kernels.compiling import kernel

INFINITE_SQUARE = 1e12  # stands for an infinite squared distance, which would give NaN


def compute_distance_transform(mask: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    """Compute SciPy's ``distance_transform_edt``, with work only for the pixels in `mask`."""
    squares = np.multiply(mask, INFINITE_SQUARE, order="C")
    for axis, size in reversed(list(enumerate(spacing))):
        lines = squares.reshape(prod(mask.shape[:axis]), mask.shape[axis], -1)
        _compute_lower_envelope(lines, size**2)
    return np.sqrt(squares, out=squares)


def label_holes(mask: np.ndarray) -> np.ndarray:
    """Label the background components that do not reach the edge of `mask`, from 1."""
    components = skimage.measure.label(np.pad(~mask, 1, constant_values=True), connectivity=1)
    return components[(slice(1, -1),) * mask.ndim] - ~mask


@kernel
def _compute_lower_envelope(squares: np.ndarray, weight: float) -> None:
    """Along axis 1, replace f(i) by the minimum over j of f(j) + `weight` (i - j) ** 2.

    That is the lower envelope of parabolas (Felzenszwalb and Huttenlocher), computed for each
    interval between two zeros.
    """
    length = squares.shape[1]
    vertices, heights, starts = np.empty(length), np.empty(length), np.empty(length)
    for plane in squares:
        for column in range(plane.shape[1]):
            line, count, first = plane[:, column], 0, 0
            for j in range(length):
                height = line[j] / weight
                if height == 0 and j == first:
                    vertices[0], heights[0], starts[0], count, first = j, 0, -np.inf, 1, j + 1
                    continue
                start = -np.inf
                while count:
                    offset = j - vertices[count - 1]
                    start = (height - heights[count - 1]) / (2 * offset) + j - offset / 2
                    if start > starts[count - 1]:
                        break
                    count -= 1
                vertices[count], heights[count], starts[count] = j, height, start
                count += 1
                if height == 0 or j == length - 1:
                    for i in range(j, first - 1, -1):
                        while starts[count - 1] > i:
                            count -= 1
                        line[i] = weight * (heights[count - 1] + (i - vertices[count - 1]) ** 2)
                    vertices[0], heights[0], starts[0], count, first = j, 0, -np.inf, 1, j + 1
