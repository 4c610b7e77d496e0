"""Two ways to fit the linear regressors of IoU, both in bounded memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from napari_o2p.kernels import parallel
from napari_o2p.learning.cross_validation import CrossValidated
from napari_o2p.learning.linear import LinearModel, fit_ridge, fit_svr

CACHE_BYTES = 1 << 30
MAX_PRIMAL_DIMS = 4000  # below this, ridge regression is solved in the space of features
MAX_PRIMAL_EXAMPLES, MAX_DUAL_EXAMPLES = 40_000, 7000
VARIANCE_SAMPLE_COUNT = 500
DUAL_STRENGTHS, PRIMAL_STRENGTHS = (0.5, 2), (2, 10, 50)  # of the ridge penalty
IMAGES_PER_CHUNK = 8
MIN_RETAINED_EXAMPLES = 500
MIN_NEW_EXAMPLES = 1500  # between two fits


@dataclass(frozen=True)
class DescribedBatch:
    """Described regions, their (regions, classes) true overlaps, and their folds."""

    blocks: list[np.ndarray]
    targets: np.ndarray
    folds: np.ndarray


def get_max_examples(dims: int) -> int:
    """Return a limit on the example count; the cost is cubic in the smaller of it and `dims`."""
    if dims < MAX_PRIMAL_DIMS:
        return MAX_PRIMAL_EXAMPLES
    return min(MAX_DUAL_EXAMPLES, CACHE_BYTES // (4 * dims))


def fit_ridge_regressors(
    batches: list[DescribedBatch], gains: Sequence[float]
) -> CrossValidated[LinearModel]:
    """Scale each block to the standard deviation in `gains`, and regress. Empties `batches`."""
    targets = np.concatenate([batch.targets for batch in batches])
    folds = np.concatenate([batch.folds for batch in batches])
    block_bounds = np.cumsum([0, *(block.shape[1] for block in batches[0].blocks)])
    samples, stop = np.empty((len(targets), block_bounds[-1]), np.float32), len(targets)
    while batches:
        rows = np.hstack(batches.pop().blocks)
        samples[stop - len(rows) : stop], stop = rows, stop - len(rows)
    variances = np.add.reduceat(
        samples[:: len(samples) // VARIANCE_SAMPLE_COUNT + 1].var(axis=0), block_bounds[:-1]
    )
    scales = (
        np.divide(gains, np.sqrt(variances) + 1e-3).repeat(np.diff(block_bounds)).astype(np.float32)
    )
    samples *= scales
    strengths = DUAL_STRENGTHS if len(samples) < block_bounds[-1] else PRIMAL_STRENGTHS
    final, by_fold, _ = fit_ridge(samples, targets, 1 + 2 * targets.max(axis=1), folds, strengths)

    def undo_scaling(model: LinearModel) -> LinearModel:
        return LinearModel(model.weights * scales[:, None], model.bias)

    by_fold = {fold: undo_scaling(model) for fold, model in by_fold.items()}
    return CrossValidated(undo_scaling(final), by_fold)


def fit_svr_with_mining(
    describe: Callable[[int], DescribedBatch], image_count: int, margin: float = 0.25
) -> CrossValidated[LinearModel]:
    """Fit support-vector regression with hard-example mining, as in the paper.

    Each chunk of images adds only the regions whose error exceeds `margin`, and only support
    vectors are retained.
    """
    first = describe(0)
    width = sum(block.shape[1] for block in first.blocks)
    capacity = 2 * CACHE_BYTES // (4 * width)
    samples = np.empty((capacity, width), np.float32)
    targets, folds = (
        np.empty((capacity, first.targets.shape[1]), np.float32),
        np.empty(capacity, int),
    )
    used_count, new_count, model = 0, 0, None

    def refit_and_prune() -> LinearModel:
        nonlocal used_count, new_count
        fitted, dual = fit_svr(samples[:used_count], targets[:used_count], margin=margin)
        importance = np.abs(dual).max(axis=1)
        max_count = min(max(np.count_nonzero(importance), MIN_RETAINED_EXAMPLES), capacity // 2)
        retained = np.sort(np.argsort(-importance)[:max_count])
        for target_row, row in enumerate(retained):  # in place, as a copy would double the memory
            samples[target_row], targets[target_row], folds[target_row] = (
                samples[row],
                targets[row],
                folds[row],
            )
        used_count, new_count = len(retained), 0
        return fitted

    def add_hard_examples(start: int) -> None:
        nonlocal used_count, new_count, model
        image_indices = range(start, min(start + IMAGES_PER_CHUNK, image_count))
        for batch in parallel.map_in_threads(lambda n: describe(n) if n else first, image_indices):
            rows, errors = np.hstack(batch.blocks), np.ones(len(batch.targets))
            if model is not None:
                errors = np.abs(model(rows) - batch.targets).max(axis=1)
            hard_rows = np.argsort(-errors, kind="stable")[
                : min(np.sum(errors > margin), capacity // 4)
            ]
            end = used_count + len(hard_rows)
            samples[used_count:end] = rows[hard_rows]
            targets[used_count:end] = batch.targets[hard_rows]
            folds[used_count:end] = batch.folds[hard_rows]
            used_count, new_count = end, new_count + len(hard_rows)
            if new_count > min(max(used_count - new_count, MIN_NEW_EXAMPLES), capacity // 4):
                with parallel.progress_range(0, 0):
                    model = refit_and_prune()

    with parallel.progress_range(0, 0.9):
        parallel.map_sequentially(add_hard_examples, range(0, image_count, IMAGES_PER_CHUNK))
    with parallel.progress_range(0.9, 1):
        final = refit_and_prune()
        by_fold = {}
        for fold in np.unique(folds[:used_count]).tolist():
            if len(rows := np.flatnonzero(folds[:used_count] != fold)):
                by_fold[fold] = fit_svr(samples[rows], targets[rows], margin=margin)[0]
    return CrossValidated(final, by_fold)
