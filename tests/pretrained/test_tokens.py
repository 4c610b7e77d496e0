"""Windows, interpolation and pooling, which need no torch."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scipy import ndimage

import napari_o2p as o2p
from napari_o2p.features import pretrained
from napari_o2p.features.backbone import KNOWN_BACKBONES
from napari_o2p.features.pretrained import PretrainedFeature
from napari_o2p.images.frames import ArrayPixelSource
from napari_o2p.images.tiles import make_full_slices
from napari_o2p.pooling.grouping import erode_regions

FEATURE = PretrainedFeature(4, backbone=KNOWN_BACKBONES["dinov2"].backbone)


def compute_tokens(pixels, slices=None, feature=FEATURE):
    source = ArrayPixelSource(pixels.astype(np.float32))
    slices, aspect = slices or make_full_slices(source.shape), (1.0,) * len(source.shape)
    return feature.compute_tokens(feature.read_crop(source, slices, aspect), slices)


def interpolate_first_features(tokens, slices):
    return pretrained.Tokens(
        tokens.values[..., :4].copy(), tokens.cell_slices, tokens.cell_shape
    ).interpolate_over_slices(slices)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=15)
@given(st.data(), st.sampled_from([(1, 1), (3, 430), (201, 263), (5, 9, 210)]))
def test_tokens_of_any_crop_match_the_whole_image(fake_network_calls, data, shape):
    pixels = np.random.default_rng(0).random((2, *shape)) * np.linspace(0, 1, shape[-1])
    starts = [data.draw(st.integers(0, n - 1)) for n in shape]
    stops = [data.draw(st.integers(a + 1, n)) for a, n in zip(starts, shape, strict=True)]
    slices = tuple(map(slice, starts, stops, strict=True))
    expected = interpolate_first_features(compute_tokens(pixels), make_full_slices(shape))
    actual = interpolate_first_features(compute_tokens(pixels, slices), slices)
    np.testing.assert_allclose(actual, expected[:, *slices], atol=1e-6)


def test_overlapping_windows_blend_smoothly(fake_network_calls):
    ramp = np.tile(np.linspace(0, 1, 400), (1, 8, 1))
    values = compute_tokens(ramp).values[0]
    assert len(fake_network_calls) == 3
    np.testing.assert_allclose(values[:, 1], ramp[0, 0].reshape(-1, 4).mean(axis=1), atol=1e-3)
    assert np.ptp(values[:, 0]) > 0.6 and np.abs(np.diff(values[:, 0])).max() < 0.05


def test_interpolation_is_linear(fake_network_calls):
    rng = np.random.default_rng(0)
    tokens, points = compute_tokens(rng.random((1, 30, 41))), rng.integers(0, (30, 41), (50, 2))
    coordinates = (points.T + 0.5) / 4 - 0.5
    expected = ndimage.map_coordinates(tokens.values[..., 1], coordinates, order=1, mode="nearest")
    np.testing.assert_allclose(tokens.interpolate_at_points(points)[:, 1], expected, atol=1e-6)
    np.testing.assert_allclose(
        interpolate_first_features(tokens, make_full_slices((30, 41)))[1, *points.T], expected, 1e-5
    )


@pytest.mark.parametrize(
    ("channels", "rgb"),
    [([0.2], [0.2] * 3), ([0.2, 0.6], [0.2, 0.6, 0.4]), ([0, 0.4, 0.5, 0.7, 3], [0.2, 0.6, 1])],
)
def test_any_channel_count_is_converted_to_rgb(fake_network_calls, channels, rgb):
    pixels = np.multiply.outer(channels, np.ones((8, 8)))
    np.testing.assert_allclose(compute_tokens(pixels).values[0, 0, 1:4], rgb, atol=1e-3)


def test_token_cache_is_keyed_on_pixels_and_evicts_when_full(fake_network_calls, monkeypatch):
    first, second = np.random.default_rng(0).random((2, 1, 20, 20))
    monkeypatch.setattr(pretrained, "CACHE_BYTES", 2 * 25 * FEATURE.feature_count)
    for pixels, call_count in ((first, 1), (first.copy(), 1), (second, 2), (first, 3)):
        compute_tokens(pixels)
        assert len(fake_network_calls) == call_count


def test_mean_pooling_equals_the_mean_token(fake_network_calls):
    image = np.random.default_rng(0).random((64, 96), np.float32)
    labels = np.zeros(image.shape, int)
    labels[16:48, 32:80], labels[3, 3] = 1, 2
    options = {"features": "dinov2", "intensity_range": (0, 1), "power": 1}
    rows = o2p.describe(image, labels, pooling="1avg", **options)
    tokens = compute_tokens(image[None], feature=PretrainedFeature(16, backbone=FEATURE.backbone))
    np.testing.assert_allclose(
        rows[0], tokens.interpolate_at_points(np.argwhere(labels == 1)).mean(axis=0), atol=1e-3
    )
    np.testing.assert_allclose(rows[1], tokens.values[0, 0], atol=1e-6)
    assert o2p.describe(image, labels, **options).shape == (2, 124 * 125 // 2)
    assert len(fake_network_calls) == 1


def test_erode_regions_matches_scipy_and_keeps_thin_regions():
    labels = np.zeros((20, 30), int)
    labels[3:15, 2:14], labels[5:17, 14:25], labels[18:, 5:20] = 4, 9, 11
    eroded_regions = erode_regions(o2p.Regions.from_labels(labels), 2)
    for n, value in enumerate((4, 9)):
        eroded = ndimage.binary_erosion(labels == value, np.ones((5, 5)))
        np.testing.assert_array_equal(eroded_regions.mask(n), eroded)
    np.testing.assert_array_equal(eroded_regions.mask(2), labels == 11)
