"""The AdamW kernel, against backpropagation in plain NumPy."""

from itertools import pairwise

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

from napari_o2p.learning import network_training as training

STEP_COUNT, LEARNING_RATE = 30, 0.02


def compute_gradients(layers, samples, targets, offsets):
    """Return the summed cross-entropy's gradient for layers whose last row is the bias."""
    inputs = []
    for layer in layers:
        inputs.append(np.column_stack([samples, np.ones(len(samples))]))
        scores = inputs[-1] @ layer
        samples = np.maximum(scores, 0)
    error, gradients = special.softmax(scores + offsets, axis=1) - targets, []
    for layer, layer_inputs in zip(layers[::-1], inputs[::-1], strict=True):
        gradients.insert(0, layer_inputs.T @ error)
        error = (error @ layer[:-1].T) * (layer_inputs[:, :-1] > 0)
    return gradients


def run_reference_adamw(layers, samples, targets, offsets, order, noise_table):
    first_moments = [np.zeros_like(layer) for layer in layers]
    second_moments = [np.zeros_like(layer) for layer in layers]
    for step in range(STEP_COUNT):
        draws = step * training.BATCH_SIZE + np.arange(training.BATCH_SIZE)
        rows = order[draws % len(order)]
        batch = samples[rows] + noise_table[draws % len(noise_table)]
        step_size = LEARNING_RATE * min((step + 1) / training.WARMUP_STEPS, 1 - step / STEP_COUNT)
        bias_correction = np.sqrt(1 - training.BETA_2 ** (step + 1))
        gradients = compute_gradients(layers, batch, targets[rows], offsets[rows])
        for layer, m, v, g in zip(layers, first_moments, second_moments, gradients, strict=True):
            m += (1 - training.BETA_1) * (g - m)
            v += (1 - training.BETA_2) * (g**2 - v)
            update = bias_correction * m / (np.sqrt(v) + training.ADAM_EPSILON)
            layer -= step_size * (update + training.WEIGHT_DECAY * layer)


@settings(max_examples=8)
@given(
    st.integers(0, 10**6),
    st.sampled_from([8, 24]),
    st.sampled_from([(16, 16), (12, 8), (32, 20)]),
    st.integers(2, 5),
)
def test_adamw_steps_match_numpy(seed, feature_count, hidden, class_count):
    rng = np.random.default_rng(seed)
    samples = rng.standard_normal((200, feature_count), np.float32)
    targets = special.softmax(3 * samples[:, :class_count], axis=1)
    offsets = rng.standard_normal(targets.shape, np.float32)
    order = rng.integers(len(samples), size=333)
    noise_table = rng.standard_normal((101, feature_count), np.float32) / 4
    shapes = list(pairwise((feature_count, *hidden, class_count)))
    padded_layers = training._initialize_layers(feature_count, shapes, rng)

    def copy_weights():
        return [
            layer[0, [*range(input_count), -training.BIAS_ROWS], :output_count].astype(float)
            for layer, (input_count, output_count) in zip(padded_layers, shapes, strict=True)
        ]

    initial, expected = copy_weights(), copy_weights()
    run_reference_adamw(expected, samples, targets, offsets, order, noise_table)
    training._run_adamw_steps(
        samples, targets, offsets, order, noise_table, padded_layers, LEARNING_RATE, STEP_COUNT, 0
    )
    for start, reference, actual in zip(initial, expected, copy_weights(), strict=True):
        assert np.abs(reference - start).max() > 0.05
        np.testing.assert_allclose(actual, reference, atol=1e-4)


def test_a_residual_with_a_skip_connection_corrects_the_offsets():
    rng = np.random.default_rng(0)
    samples = rng.standard_normal((2000, 6), np.float32)
    offsets = 0.5 * samples[:, 2:]
    expected = special.softmax(offsets + np.outer(samples[:, 0], [1, 0, 0, -1]), axis=1)
    residual = training.fit_network(samples, expected, steps=300, offsets=offsets)
    scores = residual.add_skip_connection([2, 3, 4, 5], 0.5)(samples)
    np.testing.assert_allclose(scores, residual(samples) + offsets, atol=1e-4)
    assert np.abs(special.softmax(scores, axis=1) - expected).mean() < 0.005
