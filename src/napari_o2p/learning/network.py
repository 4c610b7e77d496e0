"""A small multilayer perceptron, evaluated on runs of pixels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg

from napari_o2p.kernels.compiling import kernel
from napari_o2p.kernels.simd import copy_floats, load, maximum, multiply_matrices, splat, store
from napari_o2p.validation import check_range, check_shape, check_value

PIXELS_PER_RUN = 128  # pixels evaluated at a time
PIXELS_PER_BLOCK = 16  # neighbouring pixels that are evaluated or skipped together
TILE_HEIGHT = 4  # `multiply_matrices` computes this many units at a time
MAX_LAYER_SIZE = 4095
SKIP_OFFSET = 8.0


@dataclass(frozen=True)
class Network:
    """Two ReLU hidden layers and a linear output, as (inputs + 1, outputs) matrices.

    The last row of each is its bias.
    """

    first: np.ndarray
    second: np.ndarray
    last: np.ndarray

    def __post_init__(self) -> None:
        for name, layer in (("first", self.first), ("second", self.second), ("last", self.last)):
            check_value(layer.ndim == 2, f"network.{name}.shape", layer.shape, "two axes")
            check_value(layer.dtype == np.float32, f"network.{name}.dtype", layer.dtype, "float32")
            check_range(f"network.{name}.shape[0]", len(layer), 2, MAX_LAYER_SIZE)
            check_range(f"network.{name}.shape[1]", layer.shape[1], 1, MAX_LAYER_SIZE)
        hidden = (self.first.shape[1], self.second.shape[1])
        is_tiled = all(size % TILE_HEIGHT == 0 for size in hidden)
        check_value(is_tiled, "network.hidden_sizes", hidden, f"multiples of {TILE_HEIGHT}")
        check_shape("network.second", self.second, (hidden[0] + 1, hidden[1]))
        check_shape("network.last", self.last, (hidden[1] + 1, self.output_count))

    def validate_shapes(self, name: str, input_count: int, output_count: int) -> None:
        """Raise a ValueError unless the network called `name` has these input and output counts."""
        actual, expected = (self.input_count, self.output_count), (input_count, output_count)
        check_value(
            actual == expected, f"(inputs, outputs) of network {name}", actual, str(expected)
        )

    @classmethod
    def from_ensemble(
        cls, networks: Sequence[Network], weights: Sequence[float] | None = None
    ) -> Network:
        """Merge `networks` into one wide network that outputs the weighted mean of their scores."""
        firsts, seconds, lasts = zip(
            *((network.first, network.second, network.last) for network in networks), strict=True
        )
        second = [
            linalg.block_diag(*(layer[:-1] for layer in seconds)),
            np.hstack([layer[-1] for layer in seconds]),
        ]
        fractions = np.array(weights or [1] * len(networks), np.float32)
        scaled = [
            layer * fraction
            for layer, fraction in zip(lasts, fractions / fractions.sum(), strict=True)
        ]
        last = [*(layer[:-1] for layer in scaled), sum(layer[-1] for layer in scaled)]
        return cls(np.hstack(firsts), np.vstack(second), np.vstack(last))

    def add_skip_connection(self, input_indices: Sequence[int], weight: float) -> Network:
        """Return a network whose scores are these plus `weight` times some of its inputs.

        There is one index for each output. The inputs must be above ``-SKIP_OFFSET``.
        """
        count = len(input_indices)
        first = np.zeros((len(self.first), count), np.float32)
        first[input_indices, range(count)], first[-1] = 1, SKIP_OFFSET  # passes through the ReLUs
        second = np.eye(count + 1, count, dtype=np.float32)
        last = np.float32(2 * weight) * second
        last[-1] = -2 * weight * SKIP_OFFSET
        doubled = Network(self.first, self.second, 2 * self.last)
        return Network.from_ensemble([doubled, Network(first, second, last)])

    @property
    def input_count(self) -> int:
        return len(self.first) - 1

    @property
    def output_count(self) -> int:
        return int(self.last.shape[1])

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        """Return the (samples, outputs) scores for (samples, inputs) `samples`."""
        return self.compute_scores(np.ascontiguousarray(samples.T, np.float32)).T

    def compute_scores(
        self, rows: np.ndarray, extra_rows: np.ndarray | None = None, columns: slice = slice(None)
    ) -> np.ndarray:
        """Return the (outputs, columns) scores for ``vstack([rows, extra_rows])[:, columns]``."""
        extra_rows = rows[:0] if extra_rows is None else extra_rows
        check_shape("extra_rows", extra_rows, (self.input_count - len(rows), rows.shape[1]))
        start, stop, _ = columns.indices(rows.shape[1])
        out = np.empty((self.output_count, stop - start), np.float32)
        _evaluate_network(rows, extra_rows, *self._padded_layers, start, np.empty(0, np.intp), out)
        return out

    def compute_block_scores(
        self, rows: np.ndarray, extra_rows: np.ndarray, starts: np.ndarray
    ) -> np.ndarray:
        """Return `compute_scores` for the `PIXELS_PER_BLOCK` columns from each of `starts`."""
        check_shape("extra_rows", extra_rows, (self.input_count - len(rows), rows.shape[1]))
        out = np.empty((self.output_count, PIXELS_PER_BLOCK * len(starts)), np.float32)
        _evaluate_network(rows, extra_rows, *self._padded_layers, 0, starts, out)
        return out

    @cached_property
    def _padded_layers(self) -> list[np.ndarray]:
        last = np.pad(self.last, ((0, 0), (0, -self.output_count % TILE_HEIGHT)))
        return [
            np.require(layer, requirements=["C", "W"]) for layer in (self.first, self.second, last)
        ]


def softmax(scores: np.ndarray, axis: int = 0) -> np.ndarray:
    """Compute the softmax in place, which SciPy's cannot; this runs on every pixel."""
    scores -= scores.max(axis=axis, keepdims=True)
    np.maximum(scores, -40, out=scores)  # avoids slow subnormal numbers
    np.exp(scores, out=scores)
    scores /= scores.sum(axis=axis, keepdims=True)
    return scores


@kernel
def _apply_relu(values: np.ndarray) -> None:
    for k in range(0, values.size, 8):
        store(values, k, maximum(load(values, k), splat(0)))


@kernel
def _evaluate_network(
    rows: np.ndarray,
    extra_rows: np.ndarray,
    first: np.ndarray,
    second: np.ndarray,
    last: np.ndarray,
    start: int,
    block_starts: np.ndarray,
    out: np.ndarray,
) -> None:
    """Evaluate the columns from `start` or, if there are any, those from each of `block_starts`.

    Equals ``last.T @ relu(second.T @ relu(first.T @ vstack([rows, extra_rows])))``, where each
    layer's input has a last row of ones. Columns are copied to a buffer that stays in the cache.
    """
    inputs = np.ones((len(first), PIXELS_PER_RUN), np.float32)
    first_hidden = np.ones((len(second), PIXELS_PER_RUN), np.float32)
    second_hidden = np.ones((len(last), PIXELS_PER_RUN), np.float32)
    scores = np.empty((last.shape[1], PIXELS_PER_RUN), np.float32)
    for column in range(0, out.shape[1], PIXELS_PER_RUN):
        length = min(PIXELS_PER_RUN, out.shape[1] - column)
        blocks = block_starts[column // PIXELS_PER_BLOCK : (column + length) // PIXELS_PER_BLOCK]
        for source, first_row in ((rows, 0), (extra_rows, len(rows))):
            for k in range(len(source)):
                row_start, target = k * source.shape[1], (first_row + k) * PIXELS_PER_RUN
                if not len(block_starts):
                    copy_floats(source, row_start + start + column, inputs, target, length)
                for block in blocks:
                    store(inputs, target, load(source, row_start + block))
                    store(inputs, target + 8, load(source, row_start + block + 8))
                    target += PIXELS_PER_BLOCK
        multiply_matrices(first, np.bool_(True), inputs, first_hidden[:-1])
        _apply_relu(first_hidden)
        multiply_matrices(second, np.bool_(True), first_hidden, second_hidden[:-1])
        _apply_relu(second_hidden)
        multiply_matrices(last, np.bool_(True), second_hidden, scores)
        for k in range(len(out)):
            copy_floats(scores, k * PIXELS_PER_RUN, out, k * out.shape[1] + column, length)
