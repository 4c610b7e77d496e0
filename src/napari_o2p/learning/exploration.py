"""Model inspection: descriptor embedding, nearest neighbours, and uncertain areas to annotate."""

import numpy as np
from scipy import ndimage

from napari_o2p.images.tiles import expand_slices

UNCERTAINTY_PATCH_SIZE = 16  # pixels
UNCERTAINTY_STRIDE = 4  # pixels between the points at which uncertainty is sampled
MAX_PCA_SAMPLES = 2000


def embed_descriptors(descriptors: np.ndarray) -> np.ndarray:
    """Return (regions, 2) coordinates: the first two principal components, scaled to 0..1."""
    from sklearn.utils.extmath import randomized_svd  # takes a second to import

    sample = descriptors[:: len(descriptors) // MAX_PCA_SAMPLES + 1]
    axes = randomized_svd(sample - sample.mean(axis=0), 2, random_state=0)[2]
    points = np.pad(descriptors @ axes.T, ((0, 0), (0, 2 - len(axes))))
    return (points - points.min(axis=0)) / np.maximum(np.ptp(points, axis=0), 1e-12)


def find_nearest_descriptors(descriptors: np.ndarray, index: int, count: int) -> np.ndarray:
    """Return the indices of the `count` descriptors nearest to the one at `index`, itself first."""
    squared_norms = np.einsum("ij,ij->i", descriptors, descriptors)
    distances = squared_norms - 2 * (descriptors @ descriptors[index])
    distances[index] = -np.inf
    return np.argsort(distances)[:count]


def find_uncertain_points(
    confidence: np.ndarray, annotations: np.ndarray | None, count: int = 10
) -> np.ndarray:
    """Return (points, ndim) unannotated pixels in the most uncertain areas, most uncertain first.

    Uncertainty is averaged over a patch, since a thin line of it along a boundary is uninformative.
    """
    leading = [1] * (confidence.ndim - 2)
    strides = (*leading, UNCERTAINTY_STRIDE, UNCERTAINTY_STRIDE)
    lattice = tuple(slice(None, None, stride) for stride in strides)
    patch_side = UNCERTAINTY_PATCH_SIZE // UNCERTAINTY_STRIDE
    patch_shape = np.array([*leading, patch_side, patch_side])
    uncertainty = ndimage.uniform_filter(1 - confidence[lattice], patch_shape + (patch_shape > 1))
    if annotations is not None:
        uncertainty[ndimage.maximum_filter(annotations[lattice] != 0, patch_shape)] = -1
    local_maxima = ndimage.maximum_filter(uncertainty, 4 * patch_shape - 3)
    peaks = np.argwhere((uncertainty == local_maxima) & (uncertainty > 0))
    points = peaks[np.argsort(-uncertainty[tuple(peaks.T)], kind="stable")[:count]] * strides
    for point in points:  # the centre of an uncertain patch may itself be confident
        point_slices = tuple(map(slice, point, point + 1, strict=True))
        patch = expand_slices(point_slices, patch_shape * strides // 2, confidence.shape)
        cost = confidence[patch]
        if annotations is not None:
            cost = cost + (annotations[patch] != 0)
        origin = [axis.start for axis in patch]
        point[:] = np.add(np.unravel_index(cost.argmin(), cost.shape), origin)
    return points
