import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

from napari_o2p.kernels.convolution import Convolution, FeatureMap


def make_feature_map(values):
    feature_map = FeatureMap.allocate(*values.shape)
    feature_map.values[...] = values
    return feature_map


def convolve_reference(values, weights, bias, stride, is_rectified):
    margin = len(weights) // 2
    padded = np.pad(values, ((margin, margin), (margin, margin), (0, 0)))
    windows = sliding_window_view(padded, weights.shape[:2], (0, 1))[::stride, ::stride]
    outputs = np.einsum("yxcij,ijco->yxo", windows, weights) + bias
    return outputs.clip(0) if is_rectified else outputs


LAYERS = st.tuples(
    st.sampled_from([1, 3]), st.sampled_from([16, 48]), st.sampled_from([1, 2]), st.booleans()
)


@settings(max_examples=40, deadline=None)
@given(st.integers(1, 20), st.integers(1, 27), st.integers(1, 5), st.lists(LAYERS, max_size=3))
def test_stacked_layers_equal_the_reference(height, width, channel_count, layers):
    """Later layers also check that each one leaves a border of zeros."""
    rng = np.random.default_rng(0)
    expected = rng.normal(size=(height, width, channel_count))
    actual = make_feature_map(expected)
    for size, output_count, stride, is_rectified in layers:
        weights = rng.normal(size=(size, size, expected.shape[2], output_count)) / 8
        parameters = weights, rng.normal(size=output_count), stride, is_rectified
        expected = convolve_reference(expected, *parameters)
        actual = Convolution.pack(*parameters)(actual)
        np.testing.assert_allclose(actual.values, expected, atol=1e-3)


@settings(max_examples=20, deadline=None)
@given(st.integers(1, 14), st.integers(1, 14))
def test_upsampled_addition_equals_repetition(height, width):
    rng = np.random.default_rng(0)
    fine = rng.normal(size=(height, width, 16))
    coarse = rng.normal(size=((height + 1) // 2, (width + 1) // 2, 16))
    actual = make_feature_map(fine)
    actual.add_upsampled(make_feature_map(coarse))
    expected = fine + coarse.repeat(2, 0).repeat(2, 1)[:height, :width]
    np.testing.assert_allclose(actual.values, expected, atol=1e-5)
    assert np.count_nonzero(actual.buffer) == fine.size
