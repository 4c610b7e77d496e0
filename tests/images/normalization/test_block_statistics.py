import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from napari_o2p.images.normalization.block_statistics import (
    BlockStatistics,
    compute_block_statistics,
    get_sample_slices,
)
from napari_o2p.images.normalization.illumination import Normalization


def measure_blocks(pixels):
    shape = pixels.shape[1:]
    blocks = [
        compute_block_statistics(pixels[:, *slices].copy()) for slices in get_sample_slices(shape)
    ]
    return BlockStatistics.from_samples(shape, blocks)


def test_statistics_equal_a_numpy_reference():
    pixels = np.random.default_rng(0).normal(1e6, 3, (2, 19, 27))
    block = pixels[1, 8:16, 16:24]
    means = [block.reshape(8 // n, n, 8 // n, n).mean(axis=(1, 3)) for n in (1, 2, 4, 8)]
    contrasts = np.sqrt(-np.diff([mean.var() for mean in means]))
    values = compute_block_statistics(pixels)
    assert values.shape == (6, 2, 2, 3)
    expected = [block.mean(), means[1].min(), means[1].max(), *contrasts]
    np.testing.assert_allclose(values[:, 1, 1, 2], expected, rtol=1e-8)


@given(st.sampled_from([(9, 1500), (1030, 40), (3, 20, 300), (40, 17, 8)]))
def test_coordinates_are_the_centres_of_the_blocks(shape):
    for axis, length in enumerate(shape):
        statistics = measure_blocks(
            np.indices(shape, float, sparse=True)[axis] + np.zeros((1, *shape))
        )
        levels = np.moveaxis(statistics.values[0, 0], axis, -1)
        np.testing.assert_allclose(
            (levels + 0.5) / length - 0.5 - statistics.coordinates[axis], 0, atol=1e-9
        )


@given(st.floats(1e-3, 1e3), st.floats(-0.7, 0.7).filter(lambda slope: abs(slope) > 0.2))
def test_stretched_frame_is_invariant_to_gain_and_shading(gain, slope):
    y, x = np.indices((160, 200))
    noise = np.random.default_rng(0).normal(0, 1, y.shape)
    frame = (50 + 100 * (np.hypot(y % 37 - 18, x % 41 - 20) < 9) + noise)[None]
    reference = Normalization(np.zeros(1), np.ones(1))
    original, changed = (
        measure_blocks(frame),
        measure_blocks(gain * frame * np.exp(slope * (x / 200 - 0.5))),
    )
    scaled = [
        Normalization.from_statistics(statistics, reference).normalize_blocks(statistics)
        for statistics in (original, changed)
    ]
    np.testing.assert_allclose(*scaled, atol=0.05)
