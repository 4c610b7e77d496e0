"""Features from which the ranker predicts a candidate's overlap with an object."""

import numpy as np

from napari_o2p.kernels import parallel
from napari_o2p.kernels.compiling import kernel
from napari_o2p.kernels.simd import load, splat, store
from napari_o2p.proposals.cpmc import graph as channels
from napari_o2p.proposals.cpmc.graph import SuperpixelGraph
from napari_o2p.proposals.cpmc.hierarchy import Hierarchy
from napari_o2p.regions import Regions, get_csr_indices


def count_rank_features(supervised: bool) -> int:
    return 38 if supervised else 24


def compute_rank_features(
    regions: Regions, graph: SuperpixelGraph, hierarchy: Hierarchy, size: float | None
) -> np.ndarray:
    """Return (regions, features) that describe each region's cut, shape and contrast.

    Objects of a known `size` may lie anywhere. Without one, the position in the frame is a feature.
    """
    members, areas, boxes = regions.members, regions.areas, regions.boxes
    parallel.check_cancelled()
    local_strength, merge_threshold = hierarchy.strengths
    # Columns of `values`, summed along each border: 0 length, 1-5 strength terms, 6-8 the figure,
    # outline and core probabilities, and 9 the difference in figure probability.
    strength_terms = [
        np.ones_like(local_strength),
        local_strength,
        merge_threshold,
        merge_threshold < 0.3,
        merge_threshold > 0.7,
        local_strength > 0.5,
    ]
    classifier_terms = [
        *graph.border_sums.T[channels.FIGURE : channels.ONE],
        graph.border_differences[:, channels.FIGURE],
    ]
    values = np.zeros((len(local_strength), 16), np.float32)
    values[:, :10] = np.transpose(
        [*(np.array(strength_terms) * graph.border_lengths), *classifier_terms]
    )
    sums = np.zeros((2, len(regions), 16), np.float32)
    starts, heads, _, edges = graph.arcs
    adjacency = (starts, heads, edges, values)
    parallel.run_in_chunks(
        _sum_cuts, len(regions), *get_csr_indices(members), *adjacency, *sums, grain=64
    )
    cut, inner = sums[0].T, sums[1].T / 2
    length, inner_length = cut[0] + 1, inner[0] + 1

    labels, (height, width) = regions.atoms.labels, regions.shape
    frame = [labels[0], labels[-1], labels[:, [0, -1]].ravel()]
    frame_counts = np.array([np.bincount(side, minlength=len(graph.node_areas)) for side in frame])
    frame_contact = frame_counts @ members.T
    perimeter = length + frame_contact.sum(axis=0)
    centroids, covariances = regions.centroids_and_covariances
    box_height, box_width = (boxes[:, 1] - boxes[:, 0]).T
    scale = np.sqrt(height * width) if size is None else 3 * size
    position = (
        centroids.T / [[height], [width]] - 0.5 if size is None else np.zeros((2, len(areas)))
    )
    ellipse_scale = np.sqrt(covariances[:, 0, 0] * covariances[:, 1, 1] - covariances[:, 0, 1] ** 2)
    means = (members @ graph.nodes[:, : channels.CHANNEL_COUNT]).T / areas
    salience = np.full(len(areas), 0.7)
    if size is None:  # the Hellinger distance from the colours along the frame
        colours = members @ graph.colour_histograms / areas[:, None]
        frame_colours = frame_counts.sum(axis=0) / graph.node_areas @ graph.colour_histograms
        salience = np.linalg.norm(
            np.sqrt(colours) - np.sqrt(3 * frame_colours / frame_colours.sum()), axis=1
        )
    features = [
        np.log(areas / scale**2),
        np.log(box_height / box_width),
        areas / (box_height * box_width),
        areas / (4 * np.pi * ellipse_scale),
        np.log((covariances[:, 0, 0] + covariances[:, 1, 1]) / ellipse_scale),
        np.log(perimeter / np.sqrt(areas)),
        position[0],
        np.abs(position[1]),
        *np.sqrt(frame_contact / perimeter),
        *(cut[1:6] / length),
        *(inner[[1, 2, 4]] / inner_length),
        np.sqrt(inner[4] / perimeter),
        salience,
        means[channels.TEXTURE],
        means[channels.GREY],
        np.sqrt(np.hypot(*means[channels.TINT : channels.TINT + 2])),
    ]
    if graph.supervised:
        features += [
            *means[channels.FIGURE : channels.ONE],
            *(cut[6:10] / length),
            inner[7] / inner_length,
            np.sqrt(inner[7] / perimeter),
            (1 - means[channels.FIGURE]) * np.sqrt(areas) / scale,
            *_compute_core_features(regions, graph, cut[8]),
        ]
    return np.array(features, np.float32).T


def _compute_core_features(
    regions: Regions, graph: SuperpixelGraph, cut_core: np.ndarray
) -> list[np.ndarray]:
    """Measure the core probability's spread, offset and cut.

    A single object has one compact core at its centre, which its outline does not cut.
    """
    centroids, covariances = regions.centroids_and_covariances
    sums = regions.atoms.boxes_and_moments[1]
    moments = np.column_stack([sums[:, 0], sums[:, 1, 1] + sums[:, 2, 2]])
    core = regions.members @ ((graph.get_node_means(channels.CORE) + 1e-3)[:, None] * moments)
    mass, core_centroid = core[:, 0], core[:, 1:3] / core[:, :1]
    scatter = (core[:, 3] / mass - np.square(core_centroid).sum(axis=1)).clip(0)
    offset = np.square(core_centroid - centroids).sum(axis=1)
    extent = covariances[:, 0, 0] + covariances[:, 1, 1]
    return [
        np.sqrt(scatter / extent),
        np.sqrt(offset / extent),
        np.sqrt(scatter * 2 * np.pi / mass).clip(max=8) / 4,
        np.sqrt(cut_core / np.sqrt(mass)),
    ]


@kernel
def _sum_cuts(
    indptr: np.ndarray,
    indices: np.ndarray,
    starts: np.ndarray,
    heads: np.ndarray,
    edges: np.ndarray,
    values: np.ndarray,
    cut: np.ndarray,
    inner: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Sum the 16 `values` of the arcs that leave each region, and of those inside it."""
    node_regions = np.zeros(len(starts), np.intp)
    for region in range(start, stop):
        nodes = indices[indptr[region] : indptr[region + 1]]
        for node in nodes:
            node_regions[np.uintp(node)] = region + 1
        low = high = inner_low = inner_high = splat(0)
        for node in nodes:
            for arc in range(starts[np.uintp(node)], starts[np.uintp(node + 1)]):
                first, second = load(values, edges[arc] * 16), load(values, edges[arc] * 16 + 8)
                is_inner = splat(node_regions[heads[arc]] == region + 1)
                is_cut = splat(1) - is_inner
                low, high = low + is_cut * first, high + is_cut * second
                inner_low, inner_high = inner_low + is_inner * first, inner_high + is_inner * second
        store(cut, region * 16, low), store(cut, region * 16 + 8, high)
        store(inner, region * 16, inner_low), store(inner, region * 16 + 8, inner_high)
