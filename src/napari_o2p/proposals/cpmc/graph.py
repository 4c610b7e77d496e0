"""The superpixel adjacency graph, with sums of feature channels on its nodes and edges."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from napari_o2p.features.feature import FilterResponses
from napari_o2p.features.filters import DIRECTIONS, SIGMAS
from napari_o2p.kernels.compiling import kernel
from napari_o2p.kernels.separable import gaussian_blur
from napari_o2p.kernels.simd import LANES, absolute, load, splat, store
from napari_o2p.proposals.cpmc.superpixels import compute_superpixels
from napari_o2p.proposals.edges import find_or_add_edge
from napari_o2p.proposals.min_cut import Arcs
from napari_o2p.regions import Atoms

# Indices of a pixel's feature channels. The first eight are `FILTER_NAMES`. FIGURE, the outline
# (at 13) and CORE are probabilities, or zero without a pixel classifier. ONE counts the pixels.
GREY, TEXTURE, RIDGE, DIRECTION, TINT, WIDE_TINT = 0, 4, 5, 6, 8, 10
FIGURE, CORE, ONE, CHANNEL_COUNT = 12, 14, 15, 16
FILTER_NAMES = (
    *(f"smooth {sigma:g}" for sigma in SIGMAS),
    "mean slope 3",
    "curvature 1.5",
    *DIRECTIONS,
)
BIN_COUNT = 12  # for each of grey and the two tints


@dataclass(frozen=True)
class SuperpixelGraph:
    """Regions and their borders. All values are sums, so merging regions sums their rows.

    Attributes
    ----------
    pairs : (edges, 2) array
    borders : (edges, 2 * CHANNEL_COUNT) array
        Along each border: each channel's absolute difference across it, then its mean.
    nodes : (nodes, CHANNEL_COUNT + 3 * BIN_COUNT) array
        The channels, then colour histograms.
    supervised : bool
        Whether the channels include a pixel classifier's probabilities.
    """

    pairs: np.ndarray
    borders: np.ndarray
    nodes: np.ndarray
    supervised: bool

    @property
    def border_differences(self) -> np.ndarray:
        return self.borders[:, :CHANNEL_COUNT]

    @property
    def border_sums(self) -> np.ndarray:
        return self.borders[:, CHANNEL_COUNT:]

    @property
    def border_lengths(self) -> np.ndarray:
        return self.border_sums[:, ONE]

    @property
    def node_areas(self) -> np.ndarray:
        return self.nodes[:, ONE]

    @property
    def colour_histograms(self) -> np.ndarray:
        return self.nodes[:, CHANNEL_COUNT:]

    @cached_property
    def arcs(self) -> Arcs:
        return Arcs.from_edges(self.pairs, len(self.nodes))

    def get_node_means(self, channel: int) -> np.ndarray:
        """Return the mean of one `channel` in each node."""
        return self.nodes[:, channel] / self.node_areas

    def merge_nodes(self, groups: np.ndarray, group_count: int) -> SuperpixelGraph:
        """Return the graph in which each node is merged into its group."""
        pairs, borders = _allocate_edges(min(len(self.pairs) + 1, 4 * group_count))
        edge_count = _merge_borders(groups[self.pairs], self.borders, group_count, pairs, borders)
        nodes = make_summation_matrix(groups, group_count) @ self.nodes
        return SuperpixelGraph(
            pairs[:edge_count, :2].copy(), borders[:edge_count], nodes, self.supervised
        )


def make_summation_matrix(groups: np.ndarray, group_count: int) -> sparse.csc_array:
    """Return the (groups, rows) matrix that sums rows by their group."""
    ones, indptr = np.ones(len(groups), np.float32), np.arange(len(groups) + 1)
    return sparse.csc_array((ones, groups, indptr), (group_count, len(groups)))


def build_superpixel_graph(
    pixels: np.ndarray, responses: FilterResponses, probabilities: np.ndarray | None, step: int
) -> tuple[Atoms, SuperpixelGraph]:
    """Compute superpixels of side `step`, and their graph.

    `probabilities`, if given, are those of background, body, outline and core.
    """
    extra_channels = np.empty((4 if probabilities is None else 7, *pixels.shape[1:]), np.float32)
    # Two DCT components over the channels, which for RGB are the opponent colours.
    angles = np.pi * (np.arange(len(pixels)) + 0.5) / len(pixels)
    opponents = np.cos(np.outer([1, 2], angles)) * (np.arange(2) < len(pixels) - 1)[:, None]
    tints = np.tensordot((opponents * 3 / len(pixels)).astype(np.float32), pixels, 1)
    gaussian_blur(gaussian_blur(tints, (1, 1), extra_channels[:2]), (3, 3), extra_channels[2:4])
    guides = [responses[FILTER_NAMES[0]], *extra_channels[: min(len(pixels) - 1, 2)]]
    if probabilities is None:
        labels = compute_superpixels(guides, None, step)
    else:
        extra_channels[4], extra_channels[5:] = 1 - probabilities[0], probabilities[2:]
        labels = compute_superpixels(
            [*(guide / 2 for guide in guides), extra_channels[4]], extra_channels[5] / 2, step
        )

    node_count = int(labels.max()) + 1
    nodes = np.zeros((node_count, CHANNEL_COUNT + 3 * BIN_COUNT), np.float32)
    pairs, borders = _allocate_edges(4 * node_count)  # a planar graph has under 3 edges per node
    edge_count = _sum_channels(
        labels,
        responses.values,
        responses.get_indices(FILTER_NAMES),
        extra_channels,
        nodes,
        pairs,
        borders,
    )
    graph = SuperpixelGraph(
        pairs[:edge_count, :2].copy(), borders[:edge_count], nodes, probabilities is not None
    )
    return Atoms(labels, node_count), graph


def _allocate_edges(capacity: int) -> tuple[np.ndarray, np.ndarray]:
    return np.zeros((capacity, 3), np.intp), np.zeros((capacity, 2 * CHANNEL_COUNT), np.float32)


@kernel
def _sum_channels(
    labels: np.ndarray,
    responses: np.ndarray,
    response_indices: np.ndarray,
    extra_channels: np.ndarray,
    nodes: np.ndarray,
    pairs: np.ndarray,
    borders: np.ndarray,
) -> int:
    """Accumulate the arrays of a `SuperpixelGraph` in one raster scan, and return the edge count.

    A pixel's channels are ``[*responses[response_indices], *extra_channels]``, padded, and 1.
    """
    height, width = labels.shape
    f32 = np.float32
    edge_count, list_heads = 0, np.zeros(len(nodes), np.intp)
    values = np.zeros(2 * width * CHANNEL_COUNT, np.float32)  # two rows, as (x, channel)
    for y in range(height):
        current_row = (y & 1) * width * CHANNEL_COUNT
        previous_row = (~y & 1) * width * CHANNEL_COUNT
        for k in range(TINT + len(extra_channels)):
            row = responses[response_indices[k], y] if k < TINT else extra_channels[k - TINT, y]
            for x in range(width):
                values[np.uintp(current_row + x * CHANNEL_COUNT + k)] = row[x]

        for x in range(width):
            pixel, node = current_row + x * CHANNEL_COUNT, np.intp(labels[y, x])
            values[pixel + ONE] = 1
            for k in range(0, CHANNEL_COUNT, LANES):
                offset = node * nodes.shape[1] + k
                store(nodes, offset, load(nodes, offset) + load(values, pixel + k))

            # Linearly interpolated histograms of grey, and of the two tints compressed to 0..1.
            a, b = values[pixel + TINT], values[pixel + TINT + 1]
            a = f32(0.5) + a / (f32(0.4) + f32(2) * abs(a))
            b = f32(0.5) + b / (f32(0.2) + f32(2) * abs(b))
            for k in range(3):
                colour = values[pixel] if k == 0 else a if k == 1 else b
                position = min(max(colour, f32(0)), f32(0.999)) * f32(BIN_COUNT - 1)
                fraction = position - f32(int(position))
                column = CHANNEL_COUNT + k * BIN_COUNT + int(position)
                nodes[node, np.uintp(column)] += f32(1) - fraction
                nodes[node, np.uintp(column + 1)] += fraction

            for is_above in range(2):  # the left neighbour, then the upper one
                neighbour = np.intp(labels[max(y - is_above, 0), max(x - 1 + is_above, 0)])
                if neighbour == node:
                    continue
                low, high = min(node, neighbour), max(node, neighbour)
                edge = find_or_add_edge(low, high, pairs, list_heads, np.intp(edge_count))
                edge_count = min(max(edge_count, edge + 1), len(pairs) - 1)
                adjacent = previous_row + x * CHANNEL_COUNT if is_above else pixel - CHANNEL_COUNT
                for k in range(0, CHANNEL_COUNT, LANES):
                    first, second = load(values, pixel + k), load(values, adjacent + k)
                    offset = edge * 2 * CHANNEL_COUNT + k
                    store(borders, offset, load(borders, offset) + absolute(first - second))
                    offset += CHANNEL_COUNT
                    store(borders, offset, load(borders, offset) + splat(0.5) * (first + second))
    return edge_count


@kernel
def _merge_borders(
    old_pairs: np.ndarray,
    old_borders: np.ndarray,
    node_count: int,
    pairs: np.ndarray,
    borders: np.ndarray,
) -> int:
    """Sum the borders that join the same two distinct nodes, and return the edge count."""
    edge_count, list_heads = 0, np.zeros(node_count, np.intp)
    for old_edge in range(len(old_pairs)):
        first, second = old_pairs[old_edge, 0], old_pairs[old_edge, 1]
        if first != second:
            edge = find_or_add_edge(
                min(first, second), max(first, second), pairs, list_heads, np.intp(edge_count)
            )
            edge_count = min(max(edge_count, edge + 1), len(pairs) - 1)
            for k in range(0, 2 * CHANNEL_COUNT, LANES):
                offset = edge * 2 * CHANNEL_COUNT + k
                store(
                    borders,
                    offset,
                    load(borders, offset) + load(old_borders, old_edge * 2 * CHANNEL_COUNT + k),
                )
    return edge_count
