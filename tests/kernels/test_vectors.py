"""The compiled SIMD intrinsics, against their Python bodies."""

import numba
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from napari_o2p.kernels import simd


def apply_all_intrinsics(values, offset, count, out):
    a, b = simd.load(values, offset), simd.load(values, offset + 11)
    results = (
        *(a + b, a - b, a * b, a / b, simd.maximum(a, b), simd.minimum(a, b)),
        *(simd.absolute(a), simd.square_root(simd.absolute(b)), simd.splat(simd.sum_lanes(a))),
    )
    for n, result in enumerate(results):
        simd.store(out, 1 + 9 * n, result)
    simd.copy_floats(values, offset, out, 90, count)


def count_bits(word):
    return simd.count_bits(word)


compiled = {function: numba.njit(function) for function in (apply_all_intrinsics, count_bits)}


@given(st.integers(0, 10**6), st.integers(0, 20), st.integers(0, 19))
def test_intrinsics_match_their_python_bodies(seed, offset, count):
    values = np.random.default_rng(seed).standard_normal((5, 8), np.float32)
    actual, expected = np.zeros((2, 10, 11), np.float32)
    compiled[apply_all_intrinsics](values, offset, count, actual)
    apply_all_intrinsics(values, offset, count, expected)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)
    assert np.count_nonzero(actual) == 9 * simd.LANES + count


@given(st.integers(-(2**63), 2**63 - 1))
def test_count_bits_matches_the_binary_representation(word):
    expected_count = np.binary_repr(word, 64).count("1")
    assert compiled[count_bits](word) == count_bits(word) == expected_count
