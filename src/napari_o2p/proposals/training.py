"""Fitting the networks that score borders and candidates."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from napari_o2p.kernels import parallel
from napari_o2p.learning.network import Network
from napari_o2p.learning.network_training import fit_network
from napari_o2p.proposals.cpmc.generator import SuperpixelImage
from napari_o2p.proposals.cpmc.graph import SuperpixelGraph, make_summation_matrix
from napari_o2p.proposals.cpmc.hierarchy import build_hierarchy, count_border_features
from napari_o2p.regions import Regions, find_row_maxima

BACKGROUND_WEIGHT = 0.3  # of borders within the background, which may separate unlabelled objects
BORDER_NOISE, RANKER_NOISE = 0.2, 0.5  # added in training, in standard deviations of each feature
MAX_BORDER_EXAMPLES = 100_000  # in each iteration
BORDER_ITERATIONS = 3
# A region's IoU is reliable below the first fraction of unknown pixels, or above the second one of
# annotated background.
MAX_UNKNOWN_FRACTION, MIN_BACKGROUND_FRACTION = 0.6, 0.1
MIN_POSITIVE_IOU = 0.3


@dataclass(frozen=True, eq=False)
class LabelledImage:
    """Superpixels and their ground truth: 0 is unknown, 1 is background, and the rest objects."""

    superpixels: SuperpixelImage
    labels: np.ndarray

    @cached_property
    def pixel_counts(self) -> sparse.csr_array:
        """The number of pixels of each superpixel with each ground-truth value."""
        return self.superpixels.atoms.count_overlaps(
            self.labels, max(int(self.labels.max()) + 1, 2)
        )

    def compute_ious(self, regions: Regions) -> tuple[sparse.coo_array, np.ndarray]:
        """Apply `compute_object_ious` to `regions`."""
        if regions.atoms is self.superpixels.atoms:
            overlap_counts = regions.members @ self.pixel_counts
        else:
            overlap_counts = regions.count_overlaps(self.labels, self.pixel_counts.shape[1])
        return compute_object_ious(overlap_counts, self.pixel_counts.sum(axis=0))


def compute_object_ious(
    overlap_counts: sparse.csr_array, sizes: np.ndarray
) -> tuple[sparse.coo_array, np.ndarray]:
    """Return each region's IoU with each object, and whether its ground truth is reliable.

    `overlap_counts` has each region's pixel count for each ground-truth value, and `sizes` the
    total pixel count of each value.
    """
    ious = overlap_counts.tocoo()
    (rows, columns), region_count = ious.coords, ious.shape[0]
    areas = np.bincount(rows, ious.data, region_count)
    unknown, background = (
        np.bincount(rows, ious.data * (columns == k), region_count) for k in (0, 1)
    )
    # An annotated object is complete, so unannotated pixels are not part of it.
    union = areas[rows] + sizes[columns] - ious.data
    ious.data = ious.data / np.maximum(union, 1) * (columns > 1)
    is_mostly_known = unknown < MAX_UNKNOWN_FRACTION * areas
    return ious, is_mostly_known | (background > MIN_BACKGROUND_FRACTION * areas)


def fit_borders(images: Sequence[LabelledImage], hidden: tuple[int, int]) -> Network:
    """Learn which borders separate objects, iterating on the network's own merges."""
    network: Network | None = None
    examples: list[tuple[np.ndarray, ...]] = []
    max_count = MAX_BORDER_EXAMPLES // len(images)

    def collect_border_examples(image: LabelledImage) -> tuple[np.ndarray, ...]:
        rng, rounds = np.random.default_rng(len(examples)), []

        def record_round(graph: SuperpixelGraph, groups: np.ndarray, features: np.ndarray) -> None:
            group_counts = (
                make_summation_matrix(groups, len(graph.node_areas)).tocsr() @ image.pixel_counts
            )
            majority_counts, majority_labels = find_row_maxima(group_counts)
            purity, (first, second) = majority_counts / graph.node_areas, graph.pairs.T
            weights = (purity[first] * purity[second]) ** 2 * np.sqrt(graph.border_lengths)
            is_background = np.maximum(majority_labels[first], majority_labels[second]) < 2
            weights *= np.where(
                is_background,
                BACKGROUND_WEIGHT * (majority_labels[first] * majority_labels[second]),
                1,
            )
            rounds.append((features, majority_labels[first] != majority_labels[second], weights))

        build_hierarchy(
            image.superpixels.graph, image.superpixels.search.step, network, record_round
        )
        no_features = np.zeros(
            (0, count_border_features(image.superpixels.graph.supervised)), np.float32
        )
        features, is_boundary, weights = map(
            np.concatenate, zip((no_features, [], []), *rounds, strict=True)
        )
        is_sampled = rng.random(len(weights)) * weights.sum() < weights * max_count
        return (
            features[is_sampled],
            is_boundary[is_sampled],
            np.maximum(weights[is_sampled], weights.sum() / max_count),
        )

    for _ in range(BORDER_ITERATIONS):
        examples += parallel.map_in_threads(collect_border_examples, images)
        features, is_boundary, weights = map(
            np.concatenate, zip(*examples[-2 * len(images) :], strict=True)
        )
        network = fit_logistic(features, is_boundary, weights, hidden, BORDER_NOISE)
    assert network is not None
    return network


def fit_logistic(
    features: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    hidden: tuple[int, int],
    noise: float,
    max_steps: int = 4000,
) -> Network:
    """Fit a network whose one output is the logit of a target between 0 and 1."""
    soft_targets = np.column_stack([1 - targets, targets])
    steps = int(np.clip(len(features) / 10, 300, max_steps))
    network = fit_network(
        features,
        soft_targets,
        weights,
        steps=steps,
        hidden=hidden,
        noise=noise,
        learning_rate=0.01,
        min_std=0.05,
    )
    return Network(network.first, network.second, np.diff(network.last, axis=1))


def fit_ranker(
    features: np.ndarray, overlaps: np.ndarray, weights: np.ndarray, hidden: tuple[int, int]
) -> Network:
    """Fit the network that `estimate_iou` evaluates."""
    return fit_logistic(features, overlaps**2, weights, hidden, RANKER_NOISE)


def select_ranking_examples(
    image: LabelledImage, regions: Regions, max_count: int
) -> tuple[np.ndarray, ...]:
    """Sample regions to train on; return their mask, IoUs, and weights that balance the objects."""
    overlaps, is_reliable = image.compute_ious(regions)
    best_ious, object_indices = find_row_maxima(overlaps.tocsr())
    is_positive = best_ious > MIN_POSITIVE_IOU
    # In a photo, negatives are so numerous that they would outweigh small objects.
    negative_weight = 0.04 if image.superpixels.search.photo else 0.1
    weights = (
        np.where(
            is_positive,
            5 / (np.bincount(object_indices, is_positive)[object_indices] + 3),
            negative_weight,
        )
        * is_reliable
    )
    is_sampled = (
        np.random.default_rng(0).random(len(best_ious)) * weights.sum() < weights * max_count
    )
    return (
        is_sampled,
        best_ious[is_sampled],
        np.maximum(weights[is_sampled], weights.sum() / max_count),
    )
