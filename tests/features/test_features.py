import numpy as np
import pytest
from references import sample_feature
from scipy import ndimage
from skimage.color import rgb2hsv

from napari_o2p.features.colour import compute_colour_features
from napari_o2p.features.filters import FilterBank

RNG = np.random.default_rng(0)
PHOTO = ndimage.gaussian_filter(RNG.random((45, 70, 3)), (1, 1, 0)).astype(np.float32)
Y, X = np.indices(PHOTO.shape[:2])
GRID = np.argwhere((Y % 4 == 2) & (X % 4 == 2))


def make_triangular_window(size, centre, length):
    return np.maximum(size - np.abs(np.arange(length) - centre), 0)


def test_sift_matches_numpy():
    grey = np.pad(PHOTO.mean(axis=2), 1, "edge").astype(float)
    dy, dx = grey[2:, 1:-1] - grey[:-2, 1:-1], grey[1:-1, 2:] - grey[1:-1, :-2]
    angle_differences = (np.arctan2(dy, dx)[..., None] * 4 / np.pi - np.arange(8) + 4) % 8 - 4
    orientation_maps = np.hypot(dy, dx)[..., None] * np.maximum(1 - np.abs(angle_differences), 0)
    actual = sample_feature("sift", PHOTO, GRID)
    for n in (0, 40, 100, len(GRID) - 1):
        for size_index, size in enumerate((2, 4, 6, 8)):
            row_weights, column_weights = (
                [make_triangular_window(size, centre + (k - 1.5) * size, length) for k in range(4)]
                for centre, length in zip(GRID[n], Y.shape, strict=True)
            )
            bins = np.einsum(
                "iy,jx,yxo->ijo", row_weights, column_weights, orientation_maps
            ).ravel()
            bins = np.minimum(bins / np.linalg.norm(bins), 0.2)
            np.testing.assert_allclose(
                actual[n, size_index], 2 * bins / np.linalg.norm(bins), atol=3e-3
            )


def test_lbp_matches_numpy():
    grey = PHOTO.mean(axis=2)
    offsets = [(-1, -1), (-1, 0), (-1, 1), (0, 1), (1, 1), (1, 0), (1, -1), (0, -1)]
    bits = [
        ndimage.shift(grey, (-y, -x), order=0, mode="nearest") > grey + 1e-6 for y, x in offsets
    ]
    codes = np.tensordot(2 ** np.arange(8), bits, 1)
    uniform = [
        code
        for code in range(256)
        if sum((code >> k & 1) != (code >> (k + 1) % 8 & 1) for k in range(8)) <= 2
    ]
    for n in (0, 77):
        weights = np.outer(
            make_triangular_window(6, GRID[n, 0], 45), make_triangular_window(6, GRID[n, 1], 70)
        )
        histogram = np.bincount(codes.ravel(), weights.ravel(), 256)[uniform]
        np.testing.assert_allclose(
            sample_feature("lbp", PHOTO, GRID)[n, 2],
            np.sqrt(histogram / histogram.sum()),
            atol=1e-5,
        )


def test_colour_features_match_scikit_image():
    values = RNG.random((3, 200), np.float32) * 0.7 + 0.3
    np.testing.assert_allclose(
        compute_colour_features(values)[:, :6], np.hstack([values.T, rgb2hsv(values.T)]), atol=0.03
    )


@pytest.mark.parametrize(("shape", "aspect"), [((30, 41), (1, 1)), ((9, 20, 35), (2, 1, 1))])
def test_filter_bank_matches_hessian_eigenvalues(shape, aspect):
    bank = FilterBank()(RNG.random((1, *shape), np.float32), aspect)
    assert len(bank.values) == len(set(bank.names)) == 4 * len(shape) + 18
    smooth = bank["smooth 0.7"].astype(float)
    gains, axes = 0.7 / np.array(aspect), range(len(shape))
    gradient = [
        ndimage.correlate1d(smooth, [-0.5, 0, 0.5], a, mode="nearest") * gains[a] for a in axes
    ]
    hessian = np.array(
        [
            [
                ndimage.correlate1d(gradient[a], [-0.5, 0, 0.5], b, mode="nearest") * gains[b]
                for b in axes
            ]
            for a in axes
        ]
    )
    for a in axes:
        hessian[a, a] = ndimage.correlate1d(smooth, [1, -2, 1], a, mode="nearest") * gains[a] ** 2
    values = np.linalg.eigvalsh(np.moveaxis(hessian, (0, 1), (-2, -1)))
    mean, anisotropy = values.mean(axis=-1), values.std(axis=-1) * np.sqrt(len(shape) / 2)
    expected = [
        np.sqrt(np.linalg.norm(gradient, axis=0) + 1e-4),
        mean / np.sqrt(np.abs(mean) + 1e-4),
        np.sqrt(anisotropy + 1e-4),
    ]
    actual = [bank[f"{name} 0.7"] for name in ("slope", "curvature", "anisotropy")]
    np.testing.assert_allclose(actual, expected, atol=1e-4)
