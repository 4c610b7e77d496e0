"""Agglomerating superpixels in rounds, weakest borders first, by a learned border strength."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import sparse, special

from napari_o2p.kernels import parallel
from napari_o2p.kernels.compiling import kernel
from napari_o2p.learning.network import Network
from napari_o2p.proposals.cpmc.graph import (
    BIN_COUNT,
    CHANNEL_COUNT,
    DIRECTION,
    FIGURE,
    GREY,
    ONE,
    RIDGE,
    TEXTURE,
    TINT,
    WIDE_TINT,
    SuperpixelGraph,
)
from napari_o2p.regions import make_membership_matrix

THRESHOLDS = np.r_[3, 6, 10:30:5, 30:91:6, 95] / 100
CONTRAST_FEATURE_COUNT = 12  # the first border features
MAX_LOG_AREA = 6  # in superpixels; a larger area would depend on the tiling


@dataclass(frozen=True)
class Hierarchy:
    """Rounds of merging.

    Attributes
    ----------
    rounds : dict
        For 0 and for each threshold that merged any regions, the region of each superpixel.
    strengths : (2, edges) array
        The strength between an edge's two superpixels, and the threshold that merged them.
    """

    rounds: dict[float, np.ndarray]
    strengths: np.ndarray

    def get_region_sizes(self, threshold: float) -> np.ndarray:
        """Return, for each superpixel, the superpixel count of its region at `threshold`."""
        groups = self.rounds[max(level for level in self.rounds if level <= threshold)]
        return np.bincount(groups)[groups]

    def get_memberships(self) -> sparse.csr_array:
        """Return the (regions, superpixels) membership matrix of all regions of all rounds."""
        node_count = len(self.rounds[0])
        region_ids = (
            np.array([*self.rounds.values()]) + node_count * np.arange(len(self.rounds))[:, None]
        )
        sizes = np.bincount(region_ids.ravel())[region_ids]
        new_entries = np.flatnonzero(np.diff(sizes, axis=0, prepend=0))
        ones = np.ones(len(new_entries), np.float32)
        members = sparse.csr_array(
            (ones, (region_ids.ravel()[new_entries], new_entries % node_count))
        )
        indptr = np.append(members.indptr[:-1][np.diff(members.indptr) > 0], members.nnz)
        return make_membership_matrix(members.indices, indptr, node_count)


def count_border_features(supervised: bool) -> int:
    return 29 if supervised else 19


def compute_border_features(graph: SuperpixelGraph, step: int) -> np.ndarray:
    """Return (features, edges): the contrast at each border, and between its two regions."""
    means = graph.nodes / graph.node_areas[:, None]
    histogram_roots = np.sqrt(means[:, CHANNEL_COUNT:])
    log_areas = np.log(graph.node_areas / step**2)
    perimeters = np.bincount(
        graph.pairs.ravel(), np.repeat(graph.border_lengths, 2), len(log_areas)
    )
    out = np.empty((count_border_features(True), len(graph.pairs)), np.float32)
    nodes = (means, histogram_roots, log_areas, perimeters)
    parallel.run_in_chunks(
        _compare_regions, len(graph.pairs), graph.pairs, graph.borders, *nodes, out, grain=8192
    )
    np.sqrt(out[:CONTRAST_FEATURE_COUNT], out=out[:CONTRAST_FEATURE_COUNT])
    return out[: count_border_features(graph.supervised)]


def build_hierarchy(
    graph: SuperpixelGraph,
    step: int,
    network: Network | None,
    on_round: Callable[[SuperpixelGraph, np.ndarray, np.ndarray], None] | None = None,
) -> Hierarchy:
    """Merge by the border strengths that `network` predicts or, without one, by contrast.

    `on_round` is called with each round's graph, groups and border features.
    """
    first, second = graph.pairs.T
    groups = np.arange(len(graph.node_areas))
    rounds = {0.0: groups}
    strengths = np.ones((2, len(first)), np.float32)
    scores, open_edges = None, np.arange(len(first))
    for threshold in THRESHOLDS:
        if not len(graph.pairs):
            break
        if scores is None:
            features = compute_border_features(graph, step)
            if network:
                scores = special.expit(network.compute_scores(features)[0])
            else:
                scores = np.tanh(3 * features[:8].mean(axis=0)) ** 2
            if on_round:
                on_round(graph, groups, features.T)
            if len(rounds) == 1:
                strengths[0] = scores
        merged_groups = np.empty(len(graph.node_areas), np.intp)
        group_count = _merge_weakest_borders(
            graph.pairs, scores, graph.node_areas.copy(), threshold, merged_groups
        )
        if group_count < len(merged_groups):
            rounds[threshold] = groups = merged_groups[groups]
            graph, scores = graph.merge_nodes(merged_groups, group_count), None
            is_merged = groups[first[open_edges]] == groups[second[open_edges]]
            strengths[1, open_edges[is_merged]], open_edges = threshold, open_edges[~is_merged]
    return Hierarchy(rounds, strengths)


@kernel
def _compare_regions(
    pairs: np.ndarray,
    borders: np.ndarray,
    means: np.ndarray,
    histogram_roots: np.ndarray,
    log_areas: np.ndarray,
    perimeters: np.ndarray,
    out: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Compute `compute_border_features`, before the square root of the contrasts.

    Rows 0-5 are mean differences across the border, 6-9 differences of the regions' means, 10-11
    Hellinger distances of their histograms, 12-15 intensity and texture, 16-18 geometry, and 19-28
    the pixel classifier's probabilities.
    """
    for edge in range(np.uintp(start), np.uintp(stop)):
        a, b = np.uintp(pairs[edge, 0]), np.uintp(pairs[edge, 1])
        means_a, means_b = means[a], means[b]
        differences, sums = borders[edge], borders[edge, CHANNEL_COUNT:]
        row, inverse_length = out[:, edge], np.float32(1) / sums[ONE]
        for k in range(4):
            row[k] = inverse_length * differences[GREY + k]
        row[4] = inverse_length * _compute_norm(differences[TINT], differences[TINT + 1])
        row[5] = inverse_length * _compute_norm(differences[WIDE_TINT], differences[WIDE_TINT + 1])
        for k, channel in enumerate((GREY, TINT, TEXTURE, DIRECTION), 6):
            second = means_a[channel + 1] - means_b[channel + 1] if k & 1 else np.float32(0)
            row[k] = _compute_norm(means_a[channel] - means_b[channel], second)
        for k, (low, high) in enumerate(((0, BIN_COUNT), (BIN_COUNT, 3 * BIN_COUNT)), 10):
            squared_distance = np.float32(0)
            for column in range(np.uintp(low), np.uintp(high)):
                difference = histogram_roots[a, column] - histogram_roots[b, column]
                squared_distance += difference * difference
            row[k] = squared_distance
        row[12], row[13] = inverse_length * sums[RIDGE], min(means_a[TEXTURE], means_b[TEXTURE])
        row[14], row[15] = inverse_length * sums[TEXTURE], inverse_length * sums[GREY]
        row[16] = min(log_areas[a], log_areas[b])
        row[17] = min(max(log_areas[a], log_areas[b]), np.float32(MAX_LOG_AREA))
        row[18] = np.sqrt(sums[ONE] / min(perimeters[a], perimeters[b]))
        row[22] = inverse_length * differences[FIGURE]
        for k in range(3):
            value_a, value_b = means_a[FIGURE + k], means_b[FIGURE + k]
            row[19 + k] = inverse_length * sums[FIGURE + k]
            row[23 + k], row[26 + k] = min(value_a, value_b), max(value_a, value_b)


@kernel
def _compute_norm(x: float, y: float) -> float:
    return np.sqrt(x * x + y * y)


@kernel
def _merge_weakest_borders(
    pairs: np.ndarray, scores: np.ndarray, areas: np.ndarray, threshold: float, groups: np.ndarray
) -> int:
    """Merge each region across its weakest border below `threshold`, if the neighbour is larger.

    Writes each region's new index to `groups`, and returns the number of groups.
    """
    weakest, parents = np.empty(len(areas), np.float32), np.empty(len(areas), np.intp)
    for node in range(len(areas)):
        weakest[node], parents[node] = threshold, node
    for edge in range(len(pairs)):
        for node, neighbour in ((pairs[edge, 0], pairs[edge, 1]), (pairs[edge, 1], pairs[edge, 0])):
            if scores[edge] < weakest[node]:
                is_larger = areas[neighbour] > areas[node] or (
                    areas[neighbour] == areas[node] and neighbour > node
                )
                weakest[node], parents[node] = scores[edge], neighbour if is_larger else node
    group_count = 0
    for node in range(len(areas)):
        if parents[node] == node:
            groups[node], group_count = group_count, group_count + 1
    for node in range(len(areas)):
        root = node
        while parents[root] != root:
            root = parents[root]
        groups[node] = groups[root]
    return group_count
