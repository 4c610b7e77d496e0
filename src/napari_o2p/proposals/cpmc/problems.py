"""CPMC's figure-ground problems: their seeds, windows and families of unaries."""

import numpy as np
from scipy import sparse

from napari_o2p.proposals.cpmc.graph import CORE, FIGURE, SuperpixelGraph, make_summation_matrix
from napari_o2p.proposals.cpmc.hierarchy import Hierarchy
from napari_o2p.proposals.cpmc.solver import CutProblems
from napari_o2p.regions import get_csr_indices, make_membership_matrix

TOP, LEFT, RIGHT, BOTTOM, PEAKS = 1, 2, 4, 8, 16
FRAME = TOP | LEFT | RIGHT | BOTTOM
# Each family has the weights of the colour, geodesic and pixel-classifier unaries, and the roles of
# the nodes that are constrained to the background, in addition to those outside the window.
FAMILIES = np.array(
    [
        (0, 0, 0, FRAME),
        (1, 0, 0.5, FRAME - BOTTOM),
        (0, 1, 0, TOP),
        (0.5, 0.5, 1, 0),
        (0, 1, 0, FRAME),
    ]
)
PEAK_FAMILIES = np.array([(0, 1, 0.5, 0), (0, 0.5, 1, PEAKS), (0, 0, 0.5, 0), (0, 1, 0, PEAKS)])
SHARPNESS = 4.0  # edge weights fall exponentially with border strength
WINDOW_SIZE_RATIO = 3.0  # the side of a window, in object diameters
BACKGROUND_MERGE_THRESHOLD, LOOSE_MERGE_THRESHOLD = 0.42, 0.55  # thresholds in the hierarchy
SEED_AREA_FRACTION = 0.3  # of the square around an object
MIN_PEAK_CORE, MIN_PEAK_FIGURE = 0.01, 0.3  # mean probabilities in a superpixel that is a peak


def build_cut_problems(
    graph: SuperpixelGraph,
    hierarchy: Hierarchy,
    grid_shape: tuple[int, int],
    sizes: np.ndarray,
    photo: bool,
) -> CutProblems:
    """Seed objects of each of `sizes`, which are diameters in cells of the superpixel grid.

    Except in a `photo`, seeds are placed where the pixel classifier predicts cores or, without one,
    outside large uniform regions.
    """
    seed_at_peaks = graph.supervised and not photo
    prior = (
        graph.get_node_means(FIGURE) if graph.supervised else np.full(len(graph.node_areas), 0.5)
    )
    coordinates = np.column_stack(np.divmod(np.arange(len(prior)), grid_shape[1]))
    peaks = _find_peaks(graph) if seed_at_peaks else np.zeros(len(prior), bool)
    if seed_at_peaks:
        # Large windows are costly, and help only where a region exceeds the previous window.
        region_sizes = hierarchy.get_region_sizes(LOOSE_MERGE_THRESHOLD)
        large_peaks = [peaks & (region_sizes > (1.5 * size) ** 2) for size in sizes[:-1]]
        seed_sets = [
            _make_peak_seeds(peaks, PEAK_FAMILIES),
            *(_make_peak_seeds(mask, PEAK_FAMILIES[:2]) for mask in large_peaks),
        ]
    else:
        region_sizes = (
            np.zeros(len(prior))
            if photo
            else hierarchy.get_region_sizes(BACKGROUND_MERGE_THRESHOLD)
        )
        seed_sets = [
            _make_region_seeds(
                hierarchy, prior * (region_sizes < (WINDOW_SIZE_RATIO * size) ** 2), size
            )
            for size in sizes
        ]
    seeds = sparse.vstack([members for members, _ in seed_sets], "csr")
    families = np.concatenate([seed_families for _, seed_families in seed_sets])
    centres = seeds @ coordinates / seeds.sum(axis=1)[:, None]
    radii = (
        WINDOW_SIZE_RATIO
        / 2
        * np.repeat(sizes, [len(seed_families) for _, seed_families in seed_sets])[:, None]
    )
    low, high = (
        np.floor(centres - radii).clip(0),
        np.minimum(np.ceil(centres + radii) + 1, grid_shape),
    )
    windows = np.hstack([low, high]).astype(np.intp)

    strength = hierarchy.strengths.mean(axis=0)
    weights = graph.border_lengths * (np.exp(-SHARPNESS * strength) + 0.002)
    roles = (
        (coordinates == 0) @ [TOP, LEFT]
        + (coordinates + 1 == grid_shape) @ [BOTTOM, RIGHT]
        + PEAKS * peaks
    )
    starts, heads, reverse, edges = graph.arcs
    return CutProblems(
        starts,
        heads,
        reverse,
        weights=weights[edges].astype(float),
        distances=(strength**2 + 0.01)[edges].astype(float),
        coordinates=coordinates,
        roles=roles,
        sums=graph.nodes,
        prior=(2 * prior - 1).astype(float),
        seed_starts=get_csr_indices(seeds)[0],
        seeds=get_csr_indices(seeds)[1],
        windows=windows,
        families=families,
        sides=np.sqrt(_compute_window_sums(graph.node_areas, grid_shape, windows)),
        colours=_compute_colour_unaries(graph, seeds, grid_shape, windows, not seed_at_peaks),
    )


def _find_peaks(graph: SuperpixelGraph) -> np.ndarray:
    """Return a mask of the nodes at which the core probability has a local maximum."""
    core, (first, second) = graph.get_node_means(CORE), graph.pairs.T
    peaks = (core > MIN_PEAK_CORE) & (graph.get_node_means(FIGURE) > MIN_PEAK_FIGURE)
    peaks[np.where(core[first] < core[second], first, second)] = False
    return peaks


def _make_peak_seeds(
    peaks: np.ndarray, families: np.ndarray
) -> tuple[sparse.csr_array, np.ndarray]:
    """Return one single-node seed for each peak and family, and the family of each."""
    nodes = np.flatnonzero(peaks).repeat(len(families))
    seeds = make_membership_matrix(nodes, np.arange(len(nodes) + 1), len(peaks))
    return seeds, np.resize(families, (len(nodes), 4))


def _make_region_seeds(
    hierarchy: Hierarchy, prior: np.ndarray, size: float
) -> tuple[sparse.csr_array, np.ndarray]:
    """Return the largest hierarchy regions that fit well inside an object, and their families.

    They cover the image as CPMC's grid of seeds does, but never cross a strong border. A seed's
    size selects its family, which is thus independent of the tiling.
    """
    node_count, max_size = len(prior), max(SEED_AREA_FRACTION * size**2, 1)
    region_ids = np.arange(node_count)
    for round_index, groups in enumerate(hierarchy.rounds.values()):
        is_small = np.bincount(groups)[groups] <= max_size
        region_ids[is_small] = round_index * node_count + groups[is_small]
    _, region_ids, sizes = np.unique(region_ids, return_inverse=True, return_counts=True)
    members = make_summation_matrix(region_ids, len(sizes)).tocsr()
    is_seed = (sizes >= max_size / 6) & (members @ prior > 0.3 * sizes)
    return members[np.flatnonzero(is_seed)], FAMILIES[sizes[is_seed] % len(FAMILIES)]


def _compute_window_sums(
    values: np.ndarray, grid_shape: tuple[int, int], windows: np.ndarray
) -> np.ndarray:
    """Sum per-node `values` over each window, with a summed-area table."""
    table = np.zeros((grid_shape[0] + 1, grid_shape[1] + 1, *values.shape[1:]))
    table[1:, 1:] = values.reshape(*grid_shape, *values.shape[1:])
    table = table.cumsum(axis=0).cumsum(axis=1)
    top, left, bottom, right = windows.T
    return table[bottom, right] - table[top, right] - table[bottom, left] + table[top, left]


def _compute_colour_unaries(
    graph: SuperpixelGraph,
    seeds: sparse.csr_array,
    grid_shape: tuple[int, int],
    windows: np.ndarray,
    is_required: bool,
) -> np.ndarray:
    """Return (problems, bins) log odds of each colour: the seed against the rest of its window."""
    if not is_required:
        return np.empty((len(windows), 0))
    figure = seeds @ graph.colour_histograms
    ground = (_compute_window_sums(graph.colour_histograms, grid_shape, windows) - figure).clip(0)
    figure_histograms, ground_histograms = (
        sums / (sums.sum(axis=1, keepdims=True) + 1e-9) for sums in (figure, ground)
    )
    return np.log((figure_histograms + 0.003) / (ground_histograms + 0.003))
