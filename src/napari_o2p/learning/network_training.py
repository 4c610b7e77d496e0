"""Training the small multilayer perceptron with AdamW, in a fraction of a second."""

from itertools import pairwise

import numpy as np

from napari_o2p.kernels import parallel
from napari_o2p.kernels.compiling import kernel
from napari_o2p.kernels.simd import load, maximum, multiply_matrices, round_up, splat, store
from napari_o2p.learning.network import Network

BATCH_SIZE = 128
WEIGHT_DECAY = 0.05
BETA_1, BETA_2 = 0.9, 0.99  # Adam's decay rates for the gradient's first and second moments
ADAM_EPSILON = 1e-4
WARMUP_STEPS = 20
STEPS_PER_CALL = 500  # of the kernel, between which training can be cancelled
NOISE_TABLE_LENGTH = 1021  # a prime, so that a sample gets other noise in each epoch
BIAS_ROWS = 4  # appended to each layer to fill a tile; the first of them is the bias


def fit_network(
    samples: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray | None = None,
    *,
    steps: int,
    hidden: tuple[int, int] = (16, 16),
    learning_rate: float = 0.02,
    noise: float | np.ndarray = 0.0,
    min_std: float = 1e-3,
    offsets: np.ndarray | None = None,
) -> Network:
    """Fit (samples, outputs) `targets` by AdamW on the cross-entropy.

    Samples are drawn in proportion to `weights`. Gaussian `noise`, in standard deviations of each
    feature, is added to them. Standardization does not amplify features whose standard deviation is
    below `min_std`. The sizes in `hidden` must be multiples of 4.

    With (samples, outputs) `offsets`, the network is a residual that starts at zero: the loss is on
    the sum of its scores and the offsets.
    """
    rng = np.random.default_rng(0)
    sample_count, feature_count = samples.shape
    mean = samples.mean(axis=0, dtype=float)
    std = np.hypot(samples.std(axis=0, dtype=float), min_std)
    inputs = np.zeros((sample_count, round_up(feature_count, 8)), np.float32)
    inputs[:, :feature_count] = (samples - mean.astype(np.float32)) * (1 / std).astype(np.float32)
    shapes = list(pairwise((feature_count, *hidden, targets.shape[1])))
    layers = _initialize_layers(inputs.shape[1], shapes, rng)
    # A nearly constant feature starts with weights near zero.
    layers[0][0, :feature_count] *= np.sqrt(1 - (min_std / std[:, None]) ** 2 + 1e-12)
    if offsets is None:
        offsets = np.zeros(targets.shape, np.float32)
    else:
        layers[-1][0, :-BIAS_ROWS] = 0

    cumulative = np.cumsum(np.ones(sample_count) if weights is None else weights)
    draw_count = min(steps * BATCH_SIZE, 4 * sample_count + BATCH_SIZE)
    order = rng.permutation(
        cumulative.searchsorted((np.arange(draw_count) + 0.5) * (cumulative[-1] / draw_count))
    )
    noise_table = np.zeros((NOISE_TABLE_LENGTH, inputs.shape[1]), np.float32)
    noise_table[:, :feature_count] = (
        rng.standard_normal((NOISE_TABLE_LENGTH, feature_count), np.float32) * noise
    )
    targets, offsets = (np.ascontiguousarray(array, np.float32) for array in (targets, offsets))
    data = (inputs, targets, offsets, order, noise_table)
    parallel.map_sequentially(
        lambda start: _run_adamw_steps(*data, layers, learning_rate, steps, start),
        range(0, steps, STEPS_PER_CALL),
    )

    pairs = zip(layers, shapes, strict=True)
    first, second, last = (
        layer[0, [*range(input_count), -BIAS_ROWS], :output_count]
        for layer, (input_count, output_count) in pairs
    )
    first[:-1] /= std[:, None]  # fold the standardization into the first layer
    first[-1] -= mean @ first[:-1]
    return Network(first, second, last)


def _initialize_layers(
    row_count: int, shapes: list[tuple[int, int]], rng: np.random.Generator
) -> tuple[np.ndarray, ...]:
    """Create a (3, rows, columns) array for each layer: its weights and Adam's two moments.

    Rows and columns are padded to whole tiles of `multiply_matrices`.
    """
    layers = []
    for input_count, output_count in shapes:
        layer = np.zeros((3, row_count + BIAS_ROWS, round_up(output_count)), np.float32)
        layer[0, :input_count, :output_count] = rng.standard_normal(
            (input_count, output_count)
        ) / np.sqrt(input_count)
        layer[0, -BIAS_ROWS, output_count:] = -1e3  # padding units never activate
        layers.append(layer)
        row_count = round_up(output_count)
    return tuple(layers)


@kernel
def _run_adamw_steps(
    samples: np.ndarray,
    targets: np.ndarray,
    offsets: np.ndarray,
    order: np.ndarray,
    noise_table: np.ndarray,
    layers: tuple[np.ndarray, ...],
    learning_rate: float,
    steps: int,
    start: int,
) -> None:
    """Run up to `STEPS_PER_CALL` minibatch steps from step `start`, updating `layers` in place."""
    width, output_count = samples.shape[1], targets.shape[1]
    activations = (
        np.empty((BATCH_SIZE, width), np.float32),
        np.empty((BATCH_SIZE, layers[0].shape[2]), np.float32),
        np.empty((BATCH_SIZE, layers[1].shape[2]), np.float32),
        np.empty((BATCH_SIZE, layers[2].shape[2]), np.float32),
    )
    for step in range(start, min(start + STEPS_PER_CALL, steps)):
        # The minibatch: samples[order] + noise.
        for n in range(BATCH_SIZE):
            draw = step * BATCH_SIZE + n
            sample_offset = order[draw % len(order)] * width
            noise_offset = draw % len(noise_table) * width
            for k in range(0, width, 8):
                noisy = load(samples, sample_offset + k) + load(noise_table, noise_offset + k)
                store(activations[0], n * width + k, noisy)

        # The forward pass: relu(x @ weights + bias), without the ReLU in the last layer.
        for depth in range(3):
            weights, out = layers[depth][0], activations[depth + 1]
            multiply_matrices(activations[depth], np.bool_(False), weights[:-BIAS_ROWS], out)
            lower_bound, size = splat(0 if depth < 2 else -np.inf), out.shape[1]
            for n in range(0, out.size, size):
                for k in range(0, size, 8):
                    bias = load(weights, (len(weights) - BIAS_ROWS) * size + k)
                    store(out, n + k, maximum(load(out, n + k) + bias, lower_bound))

        # The gradient of the cross-entropy: softmax(scores + offsets) - targets.
        error = activations[3]
        for n in range(BATCH_SIZE):
            sample = order[(step * BATCH_SIZE + n) % len(order)]
            row, target = error[n], targets[sample]
            max_score, total = np.float32(-np.inf), np.float32(0)
            for k in range(output_count):
                row[k] += offsets[sample, k]
                max_score = max(max_score, row[k])
            for k in range(output_count):
                row[k] = np.exp(max(row[k] - max_score, np.float32(-20)))
                total += row[k]
            for k in range(output_count):
                row[k] /= total
            for k in range(len(row)):
                row[k] = row[k] - target[k] if k < output_count else 0

        # The backward pass, with linear warm-up and linear decay of the step size.
        step_size = learning_rate * min((step + 1) / WARMUP_STEPS, 1 - step / steps)
        for depth in range(2, -1, -1):
            error = _backpropagate_layer(
                layers[depth], activations[depth], error, depth > 0, step_size, step
            )


@kernel
def _backpropagate_layer(
    layer: np.ndarray,
    inputs: np.ndarray,
    error: np.ndarray,
    has_hidden_inputs: bool,
    step_size: float,
    step: int,
) -> np.ndarray:
    """Update `layer` from the `error` of its outputs, and return the error of its `inputs`.

    The gradient is ``inputs.T @ error``, and the result ``(error @ weights.T) * (inputs > 0)``.
    Without `has_hidden_inputs`, the result is not computed.
    """
    _, row_count, column_count = layer.shape
    input_count = row_count - BIAS_ROWS
    gradient = np.zeros((row_count, column_count), np.float32)
    multiply_matrices(inputs, np.bool_(True), error, gradient[:input_count])
    bias_gradient = gradient[input_count]
    for n in range(BATCH_SIZE):
        for k in range(0, column_count, 8):
            store(bias_gradient, k, load(bias_gradient, k) + load(error, n * column_count + k))
    input_error = np.empty(inputs.shape, np.float32)
    if has_hidden_inputs:
        transposed = np.empty((column_count, input_count), np.float32)
        for i in range(input_count):
            for j in range(column_count):
                transposed[j, i] = layer[0, i, j]
        multiply_matrices(error, np.bool_(False), transposed, input_error)
        flat_inputs, flat_error = inputs.reshape(-1), input_error.reshape(-1)
        for k in range(len(flat_error)):
            flat_error[k] = flat_error[k] if flat_inputs[k] > 0 else np.float32(0)

    f32 = np.float32
    weights = layer[0].reshape(-1)
    first_moment = layer[1].reshape(-1)
    second_moment = layer[2].reshape(-1)
    flat_gradient = gradient.reshape(-1)
    rate = f32(step_size * np.sqrt(1 - BETA_2 ** (step + 1.0)))
    decay = f32(1 - step_size * WEIGHT_DECAY)
    for k in range(len(flat_gradient)):
        g = flat_gradient[k] + f32(1e-12)  # keeps the moments clear of slow subnormal numbers
        first_moment[k] = f32(BETA_1) * first_moment[k] + f32(1 - BETA_1) * g
        second_moment[k] = f32(BETA_2) * second_moment[k] + f32(1 - BETA_2) * g * g
        scale = np.sqrt(second_moment[k]) + f32(ADAM_EPSILON)
        weights[k] = decay * weights[k] - rate * first_moment[k] / scale
    return input_error
