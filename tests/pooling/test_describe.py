import numpy as np
import pytest
import scenes
from references import compute_reference_pooling, sample_feature
from scipy import ndimage

import napari_o2p as o2p
from napari_o2p.pooling import descriptors
from napari_o2p.pooling.descriptors import FEATURES, POOLINGS

RNG = np.random.default_rng(0)
PHOTO = ndimage.gaussian_filter(RNG.random((45, 70, 3)), (1, 1, 0)).astype(np.float32)
Y, X = np.indices(PHOTO.shape[:2])
MASKS = np.array([np.hypot(Y - 20, X - 30) < 17, (X > 25) & (Y > 9), (X + Y) % 9 < 5])
GRID = np.argwhere((Y % 4 == 2) & (X % 4 == 2))


def compute_enriched_samples(mask, box, weight):
    (top, left), (height, width) = box[0], np.maximum(np.subtract(box[1], box[0]), 16)
    inside = mask[*GRID.T]
    y, x = np.repeat(GRID[inside] - (top, left), 4, axis=0).T
    size = weight * np.tile([2, 4, 6, 8], inside.sum())
    terms = [x / width, y / height, x / height, y / width, size / height, size / width]
    return np.column_stack(
        [sample_feature("esift", PHOTO, GRID)[inside].reshape(len(x), -1), *terms]
    )


def apply_power(values):
    return np.sign(values) * np.abs(values) ** 0.75


@pytest.mark.parametrize("pooling", POOLINGS)
def test_figure_and_ground_equal_pooling_each_region_alone(pooling):
    regions = o2p.Regions.from_masks(MASKS)
    actual = o2p.describe(
        PHOTO, regions, pooling=pooling, ground=True, channel_axis=-1, intensity_range=(0, 1)
    )
    assert actual.dtype == np.float32 and actual.shape == (
        3,
        2 * (143 if pooling[0] == "1" else 10296),
    )
    for row, mask, box in zip(actual, MASKS, regions.boxes, strict=True):
        blocks = [
            compute_reference_pooling(compute_enriched_samples(*part), pooling)
            for part in ((mask, box, 8), (~mask, [(0, 0), Y.shape], 24))
        ]
        expected = apply_power(
            np.concatenate([block / np.linalg.norm(block) for block in blocks]) / np.sqrt(2)
        )
        assert np.linalg.norm(row - expected) < 1e-3 * np.linalg.norm(expected)


def test_pyramid_of_a_whole_image():
    actual = o2p.describe(
        PHOTO, pooling="1avg", pyramid=2, channel_axis=-1, intensity_range=(0, 1)
    ).reshape(5, -1)
    for row, weight, mask in ((0, 4 / 5, Y >= 0), (2, 1 / 5, (Y < 22) & (X >= 35))):
        inner = (Y >= 8) & (Y < 37) & (X >= 8) & (X < 62)
        expected = weight * compute_enriched_samples(mask & inner, [(0, 0), Y.shape], 24).mean(
            axis=0
        )
        np.testing.assert_allclose(actual[row], apply_power(expected), atol=1e-4)


def test_user_feature_maps_fine_coarse_wide_and_badly_scaled():
    regions, fine = o2p.Regions.from_masks(MASKS), RNG.standard_normal((45, 70, 6))
    actual = o2p.describe(PHOTO, regions, features=fine, power=1, channel_axis=-1)
    np.testing.assert_allclose(
        actual, [compute_reference_pooling(fine[mask], "log-2avg") for mask in MASKS], atol=2e-3
    )
    coarse = o2p.describe(
        PHOTO, regions, features=fine[2::5, 2::5], pooling="1avg", power=1, channel_axis=-1
    )
    np.testing.assert_allclose(
        coarse, [fine[2::5, 2::5][mask[2::5, 2::5]].mean(axis=0) for mask in MASKS], atol=1e-5
    )
    wide = RNG.integers(0, 256, (9, 14, 700), np.uint8)
    large, larger = (
        o2p.describe(PHOTO, regions, features=feature_map, channel_axis=-1)
        for feature_map in (wide, wide * 1e3)
    )
    assert large.shape == (3, 124 * 125 // 2)
    np.testing.assert_allclose(large, larger, atol=0.03)


def test_result_is_independent_of_batches_tiles_and_threads(monkeypatch):
    image, instances, _ = scenes.make_cells(shape=(300, 560), radius=20)
    options = {"features": ("esift", "filters", "zones"), "ground": True}
    joint = o2p.describe(image, instances, **options)
    assert np.array_equal(joint, o2p.describe(image, instances, workers=1, **options))
    monkeypatch.setattr(descriptors, "BATCH_BYTES", 1)
    monkeypatch.setattr("napari_o2p.pooling.sampling.SAMPLES_PER_BATCH", 1)
    np.testing.assert_allclose(o2p.describe(image, instances, **options), joint, atol=2e-3)


def test_wide_overlapping_regions_match_separate_calls():
    image = np.random.default_rng(0).random((40, 1300))
    masks = np.zeros((6, *image.shape), bool)
    for mask, start in zip(masks, (0, 30, 60, 90, 120, 1200), strict=True):
        mask[5:35, start:] = True
    joint = o2p.describe(image, o2p.Regions.from_masks(masks), features="elbp")
    separate = [o2p.describe(image, mask, features="elbp")[0] for mask in masks]
    np.testing.assert_allclose(joint, separate, atol=0.02)


@pytest.mark.parametrize("features", FEATURES)
@pytest.mark.parametrize("channels", [1, 2, 3, 40])
def test_degenerate_input_gives_finite_descriptors(features, channels):
    masks = np.zeros((3, 5, 5), bool)
    masks[0, 4, 0] = masks[1] = True
    regions = o2p.Regions.from_masks(masks)
    for image in (np.full((channels, 5, 5), 7), RNG.random((channels, 5, 5))):
        rows = o2p.describe(image, regions, features=features, ground=True, channel_axis=0)
        assert np.isfinite(rows).all()
        empty = o2p.describe(
            image, np.zeros((5, 5), int), features=features, ground=True, channel_axis=0
        )
        assert empty.shape == (0, rows.shape[1])


def test_masked_sift_depends_on_shape_and_not_position():
    square, disc = (abs(Y - 22) < 15) & (abs(X - 20) < 15), np.hypot(Y - 22, X - 20) < 15
    regions = o2p.Regions.from_masks([square, np.roll(square, 25, axis=1), disc])
    first, moved, other = o2p.describe(np.ones(Y.shape), regions, features="emsift")
    assert np.linalg.norm(first - moved) < 0.01 * np.linalg.norm(first - other)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"features": "surf"}, "expected some of"),
        ({"pooling": "3avg"}, "expected one of"),
        ({"features": np.ones((6, 45, 70))}, "feature map"),
        ({"channel_axis": None}, "channel_axis"),
        ({"ridge": 0}, "positive ridge"),
    ],
)
def test_errors_name_the_invalid_option(options, message):
    with pytest.raises(ValueError, match=message):
        o2p.describe(PHOTO, MASKS[0], **{"channel_axis": -1} | options)
