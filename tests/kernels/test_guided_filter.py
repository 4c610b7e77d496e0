import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage
from sklearn.linear_model import Ridge

from napari_o2p.kernels.guided_filter import apply_guided_filter
from napari_o2p.kernels.separable import get_blur_radius


@settings(max_examples=4)
@given(st.integers(0, 10**6), st.integers(1, 3), st.sampled_from([1e-4, 0.1]))
def test_guided_filter_averages_local_ridge_regressions(seed, channel_count, ridge):
    rng, shape, sigma = np.random.default_rng(seed), (6, 9), 1.5
    guide, maps = (rng.random((count, *shape), np.float32) for count in (channel_count, 2))
    impulses = np.eye(np.prod(shape)).reshape(-1, *shape)
    windows = ndimage.gaussian_filter(impulses, sigma, radius=get_blur_radius(sigma), axes=(1, 2))
    windows = windows.reshape(len(windows), -1).T  # row n has the weights around pixel n
    samples, targets = guide.reshape(channel_count, -1).T, maps.reshape(2, -1).T
    predictions = [Ridge(ridge).fit(samples, targets, w).predict(samples) for w in windows]
    expected = np.einsum("pw,wpk->kp", windows, predictions).reshape(maps.shape)
    np.testing.assert_allclose(apply_guided_filter(maps, guide, sigma, ridge), expected, atol=1e-3)
