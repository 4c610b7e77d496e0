"""Pixel scores from a pretrained network's tokens, and second-order pooling around them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from napari_o2p.features.feature import Crop
from napari_o2p.features.pretrained import PretrainedFeature, Tokens, get_bounding_slices
from napari_o2p.images.frames import PixelSource
from napari_o2p.images.tiles import Slices
from napari_o2p.kernels import parallel
from napari_o2p.kernels.separable import apply_taps, get_blur_radius, make_gaussian_taps
from napari_o2p.learning.feature_stack import MAX_PROJECTED_FEATURES
from napari_o2p.learning.linear import LinearModel, fit_ridge
from napari_o2p.pooling.matrix_log import log_triangles
from napari_o2p.validation import check_range, check_shape

COMPONENT_COUNT = 23  # principal components that are pooled, together with a constant
SIGMA = 1.0  # of the pooling window, in tokens
TOKEN_MARGIN = get_blur_radius(SIGMA)
RIDGE = 0.1  # added to the diagonal before the matrix logarithm
BLOCK_CELLS = 64  # the side length, in tokens, of the blocks that are read at once
PROJECTION_BLOCKS, PROJECTION_SAMPLES = 16, 1000  # the most that the projection is fitted on


@dataclass(frozen=True)
class SamplePoints:
    """(points, ndim) `positions`, each in the frame that `frame_indices` gives."""

    frames: Sequence[PixelSource]
    aspect: tuple[float, ...]
    frame_indices: np.ndarray
    positions: np.ndarray

    def __getitem__(self, selection: np.ndarray) -> SamplePoints:
        return replace(
            self, frame_indices=self.frame_indices[selection], positions=self.positions[selection]
        )

    def group_by_cell(self, size: ArrayLike, classes: np.ndarray | None = None) -> np.ndarray:
        """Return a group index for each point, unique to its grid cell of `size` and its class."""
        columns = [self.frame_indices, *np.floor_divide(self.positions, size).astype(np.intp).T]
        keys = np.array(columns if classes is None else [*columns, classes])
        return np.unique(np.ravel_multi_index(keys, keys.max(axis=1) + 1), return_inverse=True)[1]

    def split_into_blocks(self, feature: PretrainedFeature) -> list[np.ndarray]:
        """Return arrays of the indices of points whose tokens are computed together."""
        cell = feature.get_cell_shape(self.aspect)
        groups = self.group_by_cell(np.multiply(cell, [1, BLOCK_CELLS, BLOCK_CELLS][-len(cell) :]))
        return np.split(np.argsort(groups, kind="stable"), np.cumsum(np.bincount(groups))[:-1])

    def compute_tokens(self, feature: PretrainedFeature, block: np.ndarray) -> Tokens:
        slices = get_bounding_slices(self.positions[block])
        frame = self.frames[self.frame_indices[block[0]]]
        crop = feature.read_crop(frame, slices, self.aspect, TOKEN_MARGIN)
        return feature.compute_tokens(crop, slices, TOKEN_MARGIN)


@dataclass(frozen=True)
class TokenClassifier:
    """A linear `scorer` on each token and its neighbourhood, whose `projection` is pooled."""

    feature: PretrainedFeature
    projection: LinearModel
    scorer: LinearModel

    def validate_shapes(self, classes: int) -> None:
        feature_count, size = self.feature.feature_count, self.projection.weights.shape[1]
        check_range("projection.weights.shape[1]", size, 1, MAX_PROJECTED_FEATURES)
        check_shape("projection.weights", self.projection.weights, (feature_count, size))
        descriptor_length = feature_count + size * (size + 1) // 2
        check_shape("scorer.weights", self.scorer.weights, (descriptor_length, classes))

    def get_padded_slices(
        self, slices: Slices, shape: Sequence[int], aspect: Sequence[float]
    ) -> Slices:
        """Return the slices that must be read to score `slices`."""
        return self.feature.get_padded_slices(slices, shape, aspect, TOKEN_MARGIN)

    def compute_scores(self, crop: Crop, slices: Slices) -> np.ndarray:
        """Return the (classes, ...) scores within `slices` of the image."""
        return self.score_tokens(
            self.feature.compute_tokens(crop, slices, TOKEN_MARGIN)
        ).interpolate_over_slices(slices)

    def score_tokens(self, tokens: Tokens) -> Tokens:
        token_weights, pooled_weights = np.split(self.scorer.weights, [self.feature.feature_count])
        rows = tokens.values.reshape(-1, len(token_weights))
        pooled = _pool_tokens(tokens, self.projection).reshape(len(rows), -1)
        scores = rows @ token_weights + pooled @ pooled_weights
        return replace(
            tokens, values=(scores + self.scorer.bias).reshape(*tokens.values.shape[:-1], -1)
        )

    def score_points(self, points: SamplePoints) -> np.ndarray:
        """Return the (points, classes) scores."""
        out = np.empty((len(points.frame_indices), len(self.scorer.bias)), np.float32)

        def score_block(block: np.ndarray) -> None:
            scores = self.score_tokens(points.compute_tokens(self.feature, block))
            out[block] = scores.interpolate_at_points(points.positions[block])

        parallel.map_in_threads(score_block, points.split_into_blocks(self.feature))
        return out

    def scale_scores(self, factor: float) -> TokenClassifier:
        gain = np.float32(factor)
        return replace(
            self, scorer=LinearModel(gain * self.scorer.weights, gain * self.scorer.bias)
        )


def fit_tokens(
    feature: PretrainedFeature,
    points: SamplePoints,
    targets: np.ndarray,
    weights: np.ndarray,
    folds: np.ndarray,
    penalty: float,
) -> tuple[TokenClassifier, dict[int, TokenClassifier], np.ndarray]:
    """Apply `fit_ridge` to the tokens at `points`. `penalty` is in variances of one feature."""
    with parallel.progress_range(0, 0.9):
        projection, samples = _describe_points(feature, points)
    std = samples.std(axis=0)
    gains = 1 / (std + 0.1 * np.median(std) + 1e-6)
    samples *= gains
    strength = penalty * len(samples) / samples.shape[1]
    with parallel.progress_range(0.9, 1):
        final, fold_fits, held_out = fit_ridge(samples, targets, weights, folds, [strength])

    def make_classifier(fit: LinearModel) -> TokenClassifier:
        return TokenClassifier(
            feature, projection, LinearModel(fit.weights * gains[:, None], fit.bias)
        )

    return (
        make_classifier(final),
        {fold: make_classifier(fit) for fold, fit in fold_fits.items()},
        held_out,
    )


def _describe_points(
    feature: PretrainedFeature, points: SamplePoints
) -> tuple[LinearModel, np.ndarray]:
    """Fit the projection on a subset of the blocks; return it, and a descriptor for each point."""
    blocks = points.split_into_blocks(feature)
    subset = range(0, len(blocks), -(-len(blocks) // PROJECTION_BLOCKS))
    with parallel.progress_range(0, len(subset) / len(blocks)):
        subset_tokens = parallel.map_in_threads(
            lambda n: points.compute_tokens(feature, blocks[n]), subset, report_progress=True
        )
    cached = dict(zip(subset, subset_tokens, strict=True))
    rows = np.concatenate(
        [tokens.interpolate_at_points(points.positions[blocks[n]]) for n, tokens in cached.items()]
    )
    projection = _fit_principal_axes(rows[:: -(-len(rows) // PROJECTION_SAMPLES)])
    size = len(projection.bias)
    descriptor_length = feature.feature_count + size * (size + 1) // 2
    samples = np.empty((len(points.frame_indices), descriptor_length), np.float32)

    def describe_block(n: int) -> None:
        tokens = cached.get(n) or points.compute_tokens(feature, blocks[n])
        pooled = replace(tokens, values=_pool_tokens(tokens, projection))
        positions = points.positions[blocks[n]]
        samples[blocks[n]] = np.hstack(
            [tokens.interpolate_at_points(positions), pooled.interpolate_at_points(positions)]
        )

    with parallel.progress_range(len(subset) / len(blocks), 1):
        parallel.map_in_threads(describe_block, range(len(blocks)), report_progress=True)
    return projection, samples


def _fit_principal_axes(samples: np.ndarray) -> LinearModel:
    """Fit a PCA of the standardised samples, scaled to mean variance 1, plus a constant output."""
    from sklearn.utils.extmath import randomized_svd

    mean, std = samples.mean(axis=0), samples.std(axis=0) + 1e-3
    _, singular_values, axes = randomized_svd(
        (samples - mean) / std, COMPONENT_COUNT, n_iter=2, random_state=0
    )
    weights = axes.T / std[:, None] / np.sqrt(np.mean(singular_values**2) / len(samples) + 1)
    weights = np.pad(weights, ((0, 0), (0, 1))).astype(np.float32)
    return LinearModel(weights, np.append(-mean @ weights[:, :-1], np.float32(1)))


def _pool_tokens(tokens: Tokens, projection: LinearModel) -> np.ndarray:
    """Return the (*cells, triangle) matrix logarithms of local mean outer products, per slice."""
    reduced = projection(tokens.values.reshape(-1, tokens.values.shape[-1]))
    rows, columns = np.triu_indices(reduced.shape[1])
    moments = (reduced[:, rows] * reduced[:, columns]).reshape(*tokens.values.shape[:-1], -1)
    for axis in (moments.ndim - 3, moments.ndim - 2):
        moments = apply_taps(moments, axis, make_gaussian_taps(moments.shape[axis], SIGMA))
    return log_triangles(moments.reshape(-1, len(rows)), RIDGE).reshape(moments.shape)
