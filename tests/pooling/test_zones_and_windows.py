import numpy as np
import pytest
from references import compute_reference_pooling
from scipy import ndimage

import napari_o2p as o2p
from napari_o2p.pooling import windows, zones

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("extra_count", [0, 3])
def test_feature_map_matches_numpy(extra_count):
    rng = np.random.default_rng(0)
    channels, weights = rng.random((5, 9, 31), np.float32), rng.random((6, 17), np.float32)
    expected = np.tensordot(channels, weights[:-1], (0, 0)) + weights[-1]
    expected = np.dstack([expected, *channels[:extra_count]])
    np.testing.assert_allclose(
        zones.compute_feature_map(channels, weights, channels[:extra_count]), expected, 1e-5
    )


def test_zones_of_a_rectangle():
    features, mask = RNG.random((45, 70, 5), np.float32), np.zeros((45, 70), bool)
    mask[10:22, 20:35] = True
    depth = np.where(mask, *(ndimage.distance_transform_edt(m) for m in (mask, ~mask)))
    actual = zones.compute_zone_moments(features, o2p.Regions.from_masks([mask]))
    is_feature_entry = np.triu_indices(8)[1] < 5
    for triangle, zone in zip(
        actual, (mask & (depth > 2), mask & (depth <= 2), ~mask & (depth < 3.5)), strict=True
    ):
        np.testing.assert_allclose(
            triangle[is_feature_entry], compute_reference_pooling(features[zone], "2avg"), atol=1e-5
        )


def test_window_moments_and_scores_match_numpy():
    features, projection = RNG.random((6, 48, 72), np.float32), RNG.random((7, 4), np.float32)
    rows = features[:, 8:16, 16:24].reshape(6, -1).T @ projection[:-1] + projection[-1]
    y, x = np.divmod(np.arange(64), 8)
    lattice = (y % 2 == 0) & (x % 2 == y // 2 % 2)
    np.testing.assert_allclose(
        windows.compute_cell_moments(features, projection, (8, 8))[1, 2],
        compute_reference_pooling(rows[lattice], "2avg"),
        rtol=1e-5,
    )

    settings = windows.WindowSettings((0.7, 2.0, 2.2), 0.01, 0.75)
    pooled = windows.WindowDescriptors.from_features(features, projection, (1, 1), settings)
    weights = RNG.random((30, 2), np.float32)
    centres = np.array([[19.5, 27.5], [20, 30], [27, 44]])
    scores = pooled.compute_scores(weights, np.ones(2, np.float32), (48, 72))
    expected = [ndimage.map_coordinates(channel, centres.T, order=1) for channel in scores]
    np.testing.assert_allclose(
        pooled.interpolate_at_points(centres) @ weights + 1, np.transpose(expected), atol=0.03
    )
