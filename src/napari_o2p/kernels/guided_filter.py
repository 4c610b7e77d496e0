"""The guided filter of He, Sun and Tang (ECCV 2010), which transfers an image's edges to a map."""

import numpy as np

from napari_o2p.kernels.separable import gaussian_blur


def apply_guided_filter(
    maps: np.ndarray, guide: np.ndarray, sigma: float, ridge: float
) -> np.ndarray:
    """Replace (maps, ..., y, x) `maps` by local linear functions of the (channels, ...) `guide`.

    The coefficients come from ridge regression in a Gaussian window of `sigma` pixels in y and x,
    and are averaged over the same window. Where the guide's variance is well below `ridge`, this
    only blurs the maps.
    """

    def compute_local_mean(array: np.ndarray) -> np.ndarray:
        return gaussian_blur(array, (sigma, sigma))

    guide_mean = compute_local_mean(guide)
    covariance = compute_local_mean(guide[:, None] * guide) - guide_mean[:, None] * guide_mean
    covariance[np.diag_indices(len(guide))] += ridge
    inverse = np.linalg.inv(np.moveaxis(covariance, (0, 1), (-2, -1)))
    precision = np.ascontiguousarray(np.moveaxis(inverse, (-2, -1), (0, 1)))
    out = np.empty(maps.shape, np.float32)
    for values, filtered in zip(maps, out, strict=True):
        mean = compute_local_mean(values)
        cross_covariance = compute_local_mean(guide * values) - guide_mean * mean
        slopes = np.einsum("ij...,j...->i...", precision, cross_covariance)
        intercept = mean - (slopes * guide_mean).sum(axis=0)
        filtered[:] = (compute_local_mean(slopes) * guide).sum(axis=0)
        filtered += compute_local_mean(intercept)
    return out
