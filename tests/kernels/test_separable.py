import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from napari_o2p.kernels.separable import TRUNCATE, gaussian_blur, get_blur_radius, resize_array

seeds = st.integers(0, 10**6)
sides = st.integers(1, 70)


@given(seeds, st.lists(sides, min_size=2, max_size=3), st.floats(0.3, 7))
def test_blur_matches_scipy(seed, shape, sigma):
    array = np.random.default_rng(seed).random(shape, np.float32)
    sigmas = sigma * np.array([0.5, 1, 1.3])[-len(shape) :]
    expected = ndimage.gaussian_filter(
        array, sigmas, truncate=TRUNCATE, radius=list(map(get_blur_radius, sigmas))
    )
    np.testing.assert_allclose(gaussian_blur(array, sigmas), expected, atol=1e-5)


def test_resize_interpolates_and_averages():
    array = np.random.default_rng(0).random((9, 40), np.float32)
    expected = ndimage.zoom(array, (3, 2), order=1, grid_mode=True, mode="nearest")
    np.testing.assert_allclose(resize_array(array, (27, 80)), expected, atol=1e-5)
    stripes = np.tile(np.float32([0, 1]), (4, 60))
    np.testing.assert_allclose(resize_array(stripes, (4, 30))[:, 1:-1], 0.5, atol=1e-5)
