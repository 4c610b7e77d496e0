import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from skimage.measure import regionprops

import napari_o2p as o2p

seeds = st.integers(0, 10**6)


@given(seeds, st.lists(st.integers(1, 12), min_size=2, max_size=3), st.integers(0, 70))
def test_overlapping_masks_round_trip(seed, shape, count):
    rng = np.random.default_rng(seed)
    masks = rng.random((count, *shape)) < rng.random((count, *[1] * len(shape))) ** 2
    regions = o2p.Regions.from_masks(masks)
    doubled = o2p.Regions.concatenate([regions, regions[::-1]])
    assert len(regions) == count
    for n, mask in enumerate(masks):
        assert np.array_equal(regions.mask(n), mask)
        assert np.array_equal(doubled.mask(2 * count - 1 - n), mask)
        assert regions.areas[n] == mask.sum()


def test_region_properties_match_scikit_image_with_large_ids():
    labels = np.random.default_rng(0).integers(0, 6, (13, 21))
    regions = o2p.Regions.from_labels(labels.astype(np.uint64) * 3_000_000_000)
    assert regions.ids.tolist() == [3_000_000_000 * n for n in range(1, 6)]
    for n, expected in enumerate(regionprops(labels)):
        assert tuple(regions.boxes[n].ravel()) == expected.bbox
        np.testing.assert_allclose(regions.centroids_and_covariances[0][n], expected.centroid)
        np.testing.assert_allclose(
            regions.centroids_and_covariances[1][n],
            np.cov(expected.coords.T, bias=True) + np.eye(2) / 12,
        )
