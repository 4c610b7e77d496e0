"""A calibrated linear classifier on several blocks of descriptors, with learned block weights."""

import numpy as np
from scipy import special

from napari_o2p.kernels import parallel
from napari_o2p.learning.linear import (
    LinearModel,
    compute_balanced_weights,
    compute_gram_matrix,
    solve_leave_one_out,
)

MAX_SEARCH_EXAMPLES = 1000
PENALTY = 0.3  # of the ridge, relative to a Gram matrix with a mean diagonal of 1
GAIN_FACTORS = (0, 0.25, 4)  # the search multiplies one block's gain by each of these
MIN_IMPROVEMENT = 0.3  # relative decrease of the loss, times the root of the example count


def sample_balanced(classes: np.ndarray, max_count: int) -> np.ndarray:
    """Return at most `max_count` sorted indices, subsampling the largest classes first."""
    priorities = np.random.default_rng(0).random(len(classes)) * np.bincount(classes)[classes]
    return np.sort(np.argsort(priorities)[:max_count])


def fit_blocks(
    blocks: list[np.ndarray], classes: np.ndarray, class_count: int
) -> tuple[dict[int, LinearModel], np.ndarray]:
    """Fit ridge regression on weighted `blocks`, which are centred in place.

    Returns a scorer for each block with a nonzero weight, and the leave-one-out scores.
    """
    means = [block.mean(axis=0) for block in blocks]
    for block, mean in zip(blocks, means, strict=True):
        block -= mean
    gram_matrices = np.array([compute_gram_matrix(block) for block in blocks])
    variances = np.trace(gram_matrices, axis1=1, axis2=2) / len(classes) + 1e-6
    targets = np.eye(class_count)[classes] - 1 / class_count

    def solve_ridge(gains: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        terms = zip(gains / gains.sum() / variances, gram_matrices, strict=True)
        combined = sum(
            gain * matrix[np.ix_(rows, rows)].astype(float) for gain, matrix in terms if gain
        )
        return solve_leave_one_out(
            np.add(combined, 1), targets[rows], PENALTY / compute_balanced_weights(classes[rows])
        )

    search_rows = sample_balanced(classes, MAX_SEARCH_EXAMPLES)

    def compute_loss(gains: np.ndarray) -> float:
        scores = solve_ridge(gains, search_rows)[1]
        return float(
            compute_balanced_weights(classes[search_rows])
            @ np.square(scores - targets[search_rows]).sum(axis=1)
        )

    # Two passes of coordinate search. A new gain must lower the loss by a margin, while dropping
    # a block need only lower it.
    gains: np.ndarray = np.ones(len(blocks))
    best_loss = compute_loss(gains)
    for n in [*reversed(range(len(blocks)))] * 2:
        if not gains[n]:
            continue
        candidates = [
            gains * np.where(np.arange(len(blocks)) == n, factor, 1) for factor in GAIN_FACTORS
        ]
        candidates = [candidate for candidate in candidates if candidate.any()]
        for candidate, loss in zip(
            candidates, parallel.map_in_threads(compute_loss, candidates), strict=True
        ):
            margin = MIN_IMPROVEMENT / np.sqrt(len(search_rows)) if candidate[n] > 0 else 0
            if loss < best_loss * (1 - margin):
                gains, best_loss = candidate, loss

    dual, held_out = solve_ridge(gains, np.arange(len(classes)))
    logit_scale = _fit_calibration(held_out, classes)
    scorers = {}
    for n in np.flatnonzero(gains).tolist():
        gain = logit_scale * gains[n] / gains.sum() / variances[n]
        weights = blocks[n].T @ (gain * dual).astype(np.float32)
        bias = logit_scale * dual.sum(axis=0) / np.count_nonzero(gains) - means[n] @ weights
        scorers[n] = LinearModel(weights, bias.astype(np.float32))
    return scorers, held_out


def _fit_calibration(scores: np.ndarray, classes: np.ndarray) -> float:
    """Fit the factor from held-out scores to logits. Platt's soft targets keep it finite."""
    class_count = scores.shape[1]
    smoothing = 1 / (np.bincount(classes)[classes, None] + 2)
    targets = np.where(
        np.eye(class_count, dtype=bool)[classes], 1 - smoothing, smoothing / (class_count - 1)
    )
    targets *= compute_balanced_weights(classes)[:, None]

    factors = np.geomspace(0.3, 150, 60)
    log_likelihoods = [
        np.sum(targets * special.log_softmax(factor * scores, axis=1)) for factor in factors
    ]
    return float(factors[np.argmax(log_likelihoods)])
