"""Blending a pixel classifier's probabilities with the scores of a pretrained network's tokens."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from napari_o2p.features.feature import Crop
from napari_o2p.features.pretrained import PretrainedFeature
from napari_o2p.images.tile_grid import Tile, TileGrid
from napari_o2p.images.tiles import Slices
from napari_o2p.kernels import parallel
from napari_o2p.learning.blocks import sample_balanced
from napari_o2p.learning.cross_validation import assign_contiguous_folds
from napari_o2p.learning.feature_stack import PixelExamples
from napari_o2p.learning.linear import compute_balanced_weights
from napari_o2p.learning.pixels import PixelClassifier
from napari_o2p.learning.tokens import SamplePoints, TokenClassifier, fit_tokens

MAX_TOKENS = 4000
PENALTY = 5.0
# Strokes avoid boundaries, where tokens are too coarse, so they would favour larger weights.
BLEND_WEIGHTS = (0.5, 1.0, 2.0, 3.5)
STANDARD_ERRORS = 2.0
MIN_PROBABILITY = 1e-4


def fit_blend(
    feature: PretrainedFeature,
    points: SamplePoints,
    examples: PixelExamples,
    refit: Callable[[PixelExamples], PixelClassifier],
) -> TokenClassifier:
    """Fit scores for `blend_scores`, weighted by how much they help on held-out annotations.

    `points` are those of the examples' cells. `refit` trains the pixel classifier on some of them.
    """
    class_count, halves = (
        int(examples.classes.max()) + 1,
        assign_contiguous_folds(examples.classes) // 2,
    )
    # The cells of one class under one token make one sample.
    groups = points.group_by_cell(feature.get_cell_shape(points.aspect), examples.classes)
    first_indices, pixels = (
        np.unique(groups, return_index=True)[1],
        np.bincount(groups, examples.counts),
    )
    centres = [
        np.bincount(groups, coordinates * examples.counts) / pixels
        for coordinates in points.positions.T
    ]
    selected = sample_balanced(examples.classes[first_indices], MAX_TOKENS)
    samples = replace(points[first_indices], positions=np.column_stack(centres))[selected]
    classes, folds = examples.classes[first_indices[selected]], halves[first_indices[selected]]
    targets, weights = (
        np.eye(class_count, dtype=np.float32)[classes],
        compute_balanced_weights(classes, pixels[selected]),
    )
    with parallel.progress_range(0, 0.95):
        classifier, _, held_out = fit_tokens(feature, samples, targets, weights, folds, PENALTY)
    rows = np.searchsorted(selected, groups).clip(max=len(selected) - 1)
    is_evaluated = (halves >= 0) & (selected[rows] == groups) & (folds[rows] == halves)

    def evaluate_half(half: int) -> tuple[np.ndarray, ...]:
        """Return whether each held-out pixel is correct at each weight, and its sample index."""
        cell_mask = is_evaluated & (halves == half)
        held_out_examples = examples[cell_mask]
        probabilities, sample_indices = (
            refit(examples[halves != half]).predict_examples(held_out_examples),
            rows[cell_mask][held_out_examples.cell_indices],
        )
        predictions = [
            blend_scores(probabilities, weight * held_out[sample_indices].T).argmax(axis=0)
            for weight in BLEND_WEIGHTS
        ]
        return np.transpose(predictions) == classes[sample_indices, None], sample_indices

    if not is_evaluated.any():
        return classifier.scale_scores(BLEND_WEIGHTS[0])
    parts = parallel.map_in_threads(evaluate_half, np.unique(halves[is_evaluated]).tolist())
    is_correct, sample_indices = map(np.concatenate, zip(*parts, strict=True))
    return classifier.scale_scores(
        BLEND_WEIGHTS[_select_smallest_weight(is_correct, classes[sample_indices], sample_indices)]
    )


def _select_smallest_weight(
    is_correct: np.ndarray, classes: np.ndarray, samples: np.ndarray
) -> int:
    """Return the first column of `is_correct` that is not significantly worse than the best.

    Classes count equally. The errors of one sample's pixels are correlated, so they count as one.
    """
    scores = is_correct * compute_balanced_weights(classes)[:, None] / len(classes)
    losses = scores[:, [scores.sum(axis=0).argmax()]] - scores
    standard_errors = np.linalg.norm([np.bincount(samples, column) for column in losses.T], axis=1)
    return int(np.argmax(losses.sum(axis=0) <= STANDARD_ERRORS * standard_errors))


def blend_scores(probabilities: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Add (classes, ...) `scores` to the logarithm of probabilities."""
    product = np.exp(scores - scores.max(axis=0))
    product *= probabilities + np.float32(MIN_PROBABILITY)
    product /= product.sum(axis=0)
    return product


def blend_tile_grid(
    classifier: TokenClassifier, aspect: Sequence[float], tile_grid: TileGrid, probabilities: Any
) -> Any:
    """Apply `blend_scores` to (classes, *label_shape) probabilities. Lazy ones stay lazy."""
    padded_grid = expand_tiles(
        tile_grid,
        classifier,
        aspect,
        lambda tile: tile.transform.get_covering_slices(tile.inner_slices),
    )
    if not isinstance(probabilities, np.ndarray):
        tasks = padded_grid.create_tasks(_score_tile, (classifier, tuple(aspect)))
        scores = padded_grid.assemble_array(tasks, np.float32, (len(probabilities),))
        return probabilities.map_blocks(blend_scores, scores, meta=np.empty((), np.float32))

    def blend_tile(tile_index: int) -> None:
        tile = padded_grid.tiles[tile_index]
        pixels = padded_grid.get_frame(tile_index).read_pixels(tile.model_slices)
        part = probabilities[
            :, *tile_grid.image.get_label_index(tile.frame_index, tile.inner_slices)
        ]
        part[:] = blend_scores(part, _score_tile((classifier, tuple(aspect)), tile, pixels))

    padded_grid.map_tiles(blend_tile)
    return probabilities


def _score_tile(
    model: tuple[TokenClassifier, tuple[float, ...]], tile: Tile, pixels: np.ndarray
) -> np.ndarray:
    (classifier, aspect), transform = model, tile.transform
    slices = transform.get_covering_slices(tile.inner_slices)
    return transform.resample_to_native(
        classifier.compute_scores(make_crop(tile, pixels, aspect), slices),
        slices,
        tile.inner_slices,
    )


def expand_tiles(
    tile_grid: TileGrid,
    classifier: TokenClassifier,
    aspect: Sequence[float],
    get_scored_slices: Callable[[Tile], Slices],
) -> TileGrid:
    """Return the same tiles, padded as needed to score ``get_scored_slices(tile)``."""
    tiles = [
        replace(
            tile,
            model_slices=classifier.get_padded_slices(
                get_scored_slices(tile), tile.transform.shape, aspect
            ),
        )
        for tile in tile_grid.tiles
    ]
    return replace(tile_grid, tiles=tiles)


def make_crop(tile: Tile, pixels: np.ndarray, aspect: Sequence[float]) -> Crop:
    origin = np.array([part.start for part in tile.model_slices])
    return Crop(pixels, origin, tuple(aspect), tile.transform.shape)
