"""Linear models: ridge regression with held-out scores, and support-vector regression."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from scipy import linalg

from napari_o2p.kernels import parallel
from napari_o2p.kernels.compiling import kernel
from napari_o2p.learning.cross_validation import NO_FOLD
from napari_o2p.validation import check_shape, check_value

# With very many samples, the ridge must also exceed float32's rounding error in the Gram matrix.
MIN_STRENGTH_PER_SAMPLE = 4e-6
SVR_MAX_EPOCHS = 300
SVR_FULL_EPOCH_INTERVAL = 10  # the epochs in between visit only the support vectors
SVR_TOLERANCE = 0.01  # of the largest gradient in a full epoch


@dataclass(frozen=True)
class LinearModel:
    """``samples @ weights + bias``, with (dims, outputs) weights."""

    weights: np.ndarray
    bias: np.ndarray

    def __post_init__(self) -> None:
        check_value(self.weights.ndim == 2, "weights.shape", self.weights.shape, "two axes")
        check_shape("bias", self.bias, self.weights.shape[1:])
        for name, array in (("weights", self.weights), ("bias", self.bias)):
            check_value(array.dtype == np.float32, f"{name}.dtype", array.dtype, "float32")

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        check_shape("descriptors", samples, (len(samples), len(self.weights)))
        return samples @ self.weights + self.bias


def compute_gram_matrix(rows: np.ndarray) -> np.ndarray:
    """Compute ``rows @ rows.T``, in blocks on the thread pool."""
    out = np.empty((len(rows), len(rows)), rows.dtype)
    block_size = max(256, min(len(rows) // 4, 1024))
    blocks = [slice(start, start + block_size) for start in range(0, len(rows), block_size)]

    def fill_block(pair: tuple[slice, slice]) -> None:
        product = rows[pair[0]] @ rows[pair[1]].T
        out[pair], out[pair[::-1]] = product, product.T

    parallel.map_in_threads(
        fill_block, [(a, b) for n, a in enumerate(blocks) for b in blocks[n:]], report_progress=True
    )
    return out


def compute_balanced_weights(classes: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Rescale `weights` (default: ones) to a mean of 1 and the same sum in each class."""
    weights = np.ones(len(classes)) if weights is None else weights
    weights = weights / np.bincount(classes, weights)[classes]
    return (weights / weights.mean()).astype(np.float32)


def fit_ridge(
    samples: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    folds: np.ndarray,
    strengths: Sequence[float],
) -> tuple[LinearModel, dict[int, LinearModel], np.ndarray]:
    """Fit weighted ridge regression, selecting one of `strengths` by cross-validation.

    Returns the fit to all samples, the fit without each fold, and each sample's held-out scores.
    Strengths are relative to the samples' total variance. `NO_FOLD` is never held out.
    This overwrites `samples`, which may fill much of the memory.
    """
    root_weights = np.sqrt(weights / weights.mean()).astype(np.float32)[:, None]
    fractions = root_weights[:, 0] ** 2 / len(root_weights)
    sample_mean, target_mean = fractions @ samples, (fractions @ targets).astype(np.float32)
    samples -= sample_mean
    samples *= root_weights
    targets = ((targets - target_mean) * root_weights).astype(np.float32)
    variance = np.einsum("ij,ij->i", samples, samples).mean()
    is_primal = len(samples) > samples.shape[1]
    gram = compute_gram_matrix(samples.T if is_primal else samples)
    fold_ids = [NO_FOLD]  # stands for the fit to all samples
    fold_ids += [n for n in np.unique(folds).tolist() if n != NO_FOLD and (folds != n).any()]

    def fit_fold(fold: int) -> list[np.ndarray]:
        """Solve the normal equations without `fold`, once for each strength."""
        is_training = (folds != fold) | (fold == NO_FOLD)
        if is_primal:
            excluded = samples[~is_training]
            matrix = gram - excluded.T @ excluded
            right_side = samples.T @ (targets * is_training[:, None])
        else:
            matrix, right_side = gram[np.ix_(is_training, is_training)], targets[is_training]
        solutions = np.zeros((len(strengths), len(gram), targets.shape[1]), np.float32)
        for solution, strength in zip(solutions, strengths, strict=True):
            ridge = variance * max(strength, MIN_STRENGTH_PER_SAMPLE * len(samples)) + 1e-6
            regularized = matrix.copy()
            regularized.flat[:: len(matrix) + 1] += ridge
            factor = linalg.cho_factor(regularized.T, overwrite_a=True, check_finite=False)
            rows = slice(None) if is_primal else is_training
            solution[rows] = linalg.cho_solve(factor, right_side, check_finite=False)
            parallel.check_cancelled()
        return list(solutions)

    solutions = np.hstack(list(chain.from_iterable(parallel.map_in_threads(fit_fold, fold_ids))))
    coefficients = solutions if is_primal else samples.T @ solutions
    layout = (len(fold_ids), len(strengths), targets.shape[1])
    fold_indices = np.argmax(folds[:, None] == fold_ids, axis=1)
    held_out = (samples @ coefficients).reshape(-1, *layout)[np.arange(len(samples)), fold_indices]
    best = np.square(held_out - targets[:, None]).sum(axis=(0, 2)).argmin()
    selected = np.ascontiguousarray(coefficients.reshape(-1, *layout)[:, :, best].swapaxes(0, 1))
    models = {
        fold: LinearModel(fit, target_mean - sample_mean @ fit)
        for fold, fit in zip(fold_ids, selected, strict=True)
    }
    return models.pop(NO_FOLD), models, held_out[:, best] / root_weights + target_mean


def solve_leave_one_out(
    gram: np.ndarray, targets: np.ndarray, penalties: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Solve kernel ridge regression; return the dual weights and the leave-one-out scores."""
    factor = linalg.cholesky(gram + np.diag(penalties), lower=True, check_finite=False)
    inverse = linalg.lapack.dtrtri(factor, lower=True, overwrite_c=True)[0]
    dual = inverse.T @ (inverse @ targets)
    return dual, targets - dual / np.einsum("ij,ij->j", inverse, inverse)[:, None]


def fit_svr(
    samples: np.ndarray, targets: np.ndarray, cost: float = 3.0, margin: float = 0.25
) -> tuple[LinearModel, np.ndarray]:
    """Fit a squared-loss support-vector regressor to each column; also return the dual weights.

    This solves LIBLINEAR's problem, on centred targets and without a copy of the samples.
    """
    target_mean = targets.mean(axis=0).astype(np.float32)
    curvature = np.einsum("ij,ij->i", samples, samples) + 0.5 / cost

    def fit_column(column: int) -> Sequence[np.ndarray]:
        rng = np.random.default_rng(column)
        weights, dual = np.zeros(samples.shape[1], np.float32), np.zeros(len(samples))
        centred = (targets[:, column] - target_mean[column]).astype(float)
        for epoch in range(SVR_MAX_EPOCHS):
            is_full = epoch % SVR_FULL_EPOCH_INTERVAL == 0
            order = rng.permutation(np.flatnonzero(is_full | (dual != 0)))
            max_gradient = _run_coordinate_descent(
                samples, centred, curvature, order, cost, margin, dual, weights
            )
            parallel.check_cancelled()
            if is_full and max_gradient < SVR_TOLERANCE:
                break
        return weights, dual

    weights, duals = zip(
        *parallel.map_in_threads(fit_column, range(targets.shape[1]), report_progress=True),
        strict=True,
    )
    return LinearModel(np.column_stack(weights), target_mean), np.column_stack(duals)


@kernel
def _run_coordinate_descent(
    samples: np.ndarray,
    targets: np.ndarray,
    curvature: np.ndarray,
    order: np.ndarray,
    cost: float,
    margin: float,
    dual: np.ndarray,
    weights: np.ndarray,
) -> float:
    """Run one epoch of dual coordinate descent, and return the largest gradient.

    Each update is a Newton step on ``dual[n]``, soft-thresholded by `margin`, and maintains
    ``weights == samples.T @ dual``.
    """
    max_gradient = 0.0
    for n in order:
        row, score = samples[n], np.float32(0)
        for k in range(len(row)):
            score += row[k] * weights[k]
        newton_value = dual[n] - (score - targets[n] + dual[n] * 0.5 / cost) / curvature[n]
        change = np.sign(newton_value) * max(abs(newton_value) - margin / curvature[n], 0) - dual[n]
        if change:
            dual[n] += change
            max_gradient = max(max_gradient, abs(change) * curvature[n])
            for k in range(len(row)):
                weights[k] += np.float32(change) * row[k]
    return max_gradient
