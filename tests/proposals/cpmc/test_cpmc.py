import numpy as np
import pytest
import scenes
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage, sparse, special
from scipy.sparse.csgraph import breadth_first_order, maximum_flow
from skimage.graph import RAG

import napari_o2p as o2p
from napari_o2p.features.filters import FilterBank
from napari_o2p.proposals.cpmc import graph as channels
from napari_o2p.proposals.cpmc.hierarchy import build_hierarchy, compute_border_features
from napari_o2p.proposals.cpmc.problems import build_cut_problems
from napari_o2p.proposals.cpmc.ranking import compute_rank_features
from napari_o2p.proposals.cpmc.solver import (
    BIASES,
    HARD_CONSTRAINT,
    MIN_FOREGROUND_PRIOR,
    UNARY_GAIN,
    solve_problems,
)
from napari_o2p.proposals.diversity import select_diverse
from napari_o2p.proposals.min_cut import Arcs, solve_parametric_cut


def compute_cut_levels(pairs, weights, gains, slopes, biases):
    starts, heads, reverse, edges = Arcs.from_edges(pairs, len(gains))
    levels = np.empty(len(gains), np.intp)
    values = (array.astype(float) for array in (weights[edges], gains, slopes, biases))
    solve_parametric_cut(starts, heads, reverse, *values, levels)
    return levels


def find_smallest_source_side(pairs, weights, excess):
    count = len(excess)
    capacity = np.zeros((count + 2, count + 2), np.int32)
    capacity[*pairs.T] = capacity[*pairs.T[::-1]] = weights
    capacity[count, :count], capacity[:count, -1] = excess.clip(0), (-excess).clip(0)
    residual = capacity - maximum_flow(sparse.csr_array(capacity), count, count + 1).flow.toarray()
    return set(breadth_first_order(sparse.csr_array(residual > 0), count)[0]) - {count}


@settings(max_examples=150)
@given(st.integers(0, 10**6), st.integers(2, 60))
def test_parametric_cuts_equal_separate_maximum_flows(seed, count):
    rng = np.random.default_rng(seed)
    pairs = np.argwhere(np.triu(rng.random((count, count)) < rng.uniform(1, 8) / count, 1))
    weights = rng.integers(0, 7, len(pairs))
    gains = rng.integers(-15, 6, count)
    slopes = rng.integers(0, 4, count)
    biases = np.arange(-2, 8)
    levels = compute_cut_levels(pairs, weights, gains, slopes, biases)
    for level, bias in enumerate(biases):
        assert set(np.flatnonzero(levels <= level)) == find_smallest_source_side(
            pairs, weights, gains + bias * slopes
        )


def test_superpixels_follow_edges_and_their_graph_is_complete():
    _, ground_truth, _ = scenes.make_textures(shape=(50, 67))
    pixels = (ground_truth == 2)[None].astype(np.float32)
    bank = FilterBank()(pixels)
    atoms, graph = channels.build_superpixel_graph(pixels, bank, None, 6)
    atom_indices = np.arange(atoms.count)
    fractions = ndimage.mean(pixels[0], atoms.labels, atom_indices)
    assert np.minimum(fractions, 1 - fractions) @ graph.node_areas < 0.01 * ground_truth.size
    assert set(map(tuple, graph.pairs.tolist())) == {
        tuple(sorted(edge)) for edge in RAG(atoms.labels, connectivity=1).edges
    }
    assert graph.border_lengths.sum() == sum(
        np.count_nonzero(np.diff(atoms.labels, axis=a)) for a in (0, 1)
    )
    np.testing.assert_allclose(
        graph.nodes[:, channels.GREY],
        ndimage.sum(bank["smooth 0.7"], atoms.labels, atom_indices),
        atol=1e-3,
    )


def make_random_graph(seed):
    """Return superpixels of smooth noise, their graph, and the maps of four of its channels."""
    noise = np.random.default_rng(seed).standard_normal((7, 31, 45), np.float32)
    smooth = 5 * ndimage.gaussian_filter(noise, (0, 2, 2))
    pixels, probabilities = 0.5 + smooth[:3] / 4, special.softmax(4 * smooth[3:], axis=0)
    bank = FilterBank()(pixels)
    maps = {
        channels.GREY: bank["smooth 0.7"],
        channels.RIDGE: bank["curvature 1.5"],
        channels.FIGURE: 1 - probabilities[0],
        channels.CORE: probabilities[3],
    }
    return *channels.build_superpixel_graph(pixels, bank, probabilities, 4), maps


@settings(max_examples=5)
@given(st.integers(0, 10**6))
def test_a_merged_graph_and_its_border_features_agree_with_the_pixels(seed):
    atoms, graph, maps = make_random_graph(seed)
    groups = np.random.default_rng(seed).permutation(atoms.count) % 5
    graph, labels = graph.merge_nodes(groups, 5), groups[atoms.labels]
    features = compute_border_features(graph, 4)

    def get_neighbour_pairs(channel_map):
        return np.hstack(
            [
                [channel_map[1:].ravel(), channel_map[:-1].ravel()],
                [channel_map[:, 1:].ravel(), channel_map[:, :-1].ravel()],
            ]
        )

    assert len(graph.pairs) == 10
    for pair, row in zip(graph.pairs, features.T, strict=True):
        border = (pair == np.sort(get_neighbour_pairs(labels), axis=0).T).all(axis=1)
        grey, ridge, figure, core = (
            get_neighbour_pairs(channel_map)[:, border] for channel_map in maps.values()
        )
        greys, _, figures, cores = (
            ndimage.mean(channel_map, labels, pair) for channel_map in maps.values()
        )
        roots = np.sqrt(graph.colour_histograms[pair] / graph.node_areas[pair, None])
        expected = {
            0: np.abs(grey[0] - grey[1]).mean() ** 0.5,
            6: np.ptp(greys) ** 0.5,
            11: np.linalg.norm((roots[0] - roots[1])[channels.BIN_COUNT :]),
            12: ridge.mean(),
            16: np.log(np.bincount(labels.ravel())[pair].min() / 16),
            21: core.mean(),
            22: np.abs(figure[0] - figure[1]).mean(),
            23: figures.min(),
            28: cores.max(),
        }
        np.testing.assert_allclose(row[list(expected)], list(expected.values()), atol=1e-3)


@settings(max_examples=5)
@given(st.integers(0, 10**6))
def test_figures_equal_cuts_of_the_whole_graph(seed):
    """Check the family without geodesics, constraining the window's outside to the ground."""
    atoms, graph, _ = make_random_graph(seed)
    hierarchy = build_hierarchy(graph, 4, None)
    problems = build_cut_problems(graph, hierarchy, (8, 12), np.array([2.5]), photo=False)
    weights = np.empty(len(graph.pairs))
    weights[graph.arcs.edges] = problems.weights
    actual = solve_problems(problems)
    assert actual.shape[0] > len(problems.seeds)
    actual = {frozenset(row) for row in actual.tolil().rows}
    for n in range(2, len(problems.seeds), 4):
        node, (low, high) = problems.seeds[n], problems.windows[n].reshape(2, 2)
        inside = ((problems.coordinates >= low) & (problems.coordinates < high)).all(axis=1)
        slopes = UNARY_GAIN * graph.node_areas / np.sqrt(graph.node_areas[inside].sum(dtype=float))
        gains = np.where(
            inside & (problems.prior >= MIN_FOREGROUND_PRIOR),
            slopes * problems.prior / 2,
            -HARD_CONSTRAINT,
        )
        gains[node] = HARD_CONSTRAINT
        levels, previous_size = compute_cut_levels(graph.pairs, weights, gains, slopes, BIASES), 0
        for level in range(len(BIASES)):
            links = graph.pairs[(levels[graph.pairs] <= level).all(axis=1)]
            joined = sparse.csr_array((np.ones(len(links)), links.T), (atoms.count,) * 2)
            figure = frozenset(breadth_first_order(joined, node, directed=False)[0])
            if len(figure) > 1.08 * previous_size:
                assert figure in actual
                previous_size = len(figure)


def test_rank_features_sum_cut_and_inner_borders():
    atoms, graph, _ = make_random_graph(0)
    hierarchy = build_hierarchy(graph, 4, None)
    members = hierarchy.get_memberships()[-20:]
    features = compute_rank_features(
        o2p.Regions(atoms, members, np.arange(20)), graph, hierarchy, 10
    )
    member_counts = members.toarray()[:, graph.pairs].sum(axis=2)
    for column, member_count in ((11, 1), (16, 2)):
        lengths = (member_counts == member_count) * graph.border_lengths
        expected = lengths @ hierarchy.strengths[0] / (lengths.sum(axis=1) + 1)
        np.testing.assert_allclose(features[:, column], expected, atol=1e-4)


@given(st.integers(0, 10**6))
def test_select_diverse_matches_naive_greedy_selection(seed):
    rng = np.random.default_rng(seed)
    regions = o2p.Regions.from_masks(rng.random((25, 12, 17)) < rng.uniform(0.1, 0.7, (25, 1, 1)))
    members, scores = regions.members.toarray(), rng.random(25)
    intersections = members @ members.T
    ious = intersections / (members.sum(axis=1) + members.sum(axis=1)[:, None] - intersections)
    expected = []
    for _ in range(10):
        expected.append(np.argmax(scores * (1 - ious[:, expected].max(axis=1, initial=0))))
    assert select_diverse(regions, scores, 10, -np.inf).tolist() == expected


def compute_best_ious(regions, instances):
    masks = np.array([regions.mask(n) for n in range(len(regions))])
    objects = [instances == k for k in range(1, instances.max() + 1)]
    return np.array(
        [
            np.max((masks & object_mask).sum(axis=(1, 2)) / (masks | object_mask).sum(axis=(1, 2)))
            for object_mask in objects
        ]
    )


def test_one_large_object_and_many_small_ones():
    y, x = np.indices((600, 800))
    animal = ((y - 330) / 130) ** 2 + ((x - 380) / 220) ** 2 < 1
    noise = np.random.default_rng(0).normal(0, 0.05, (600, 800, 3))
    photo = np.where(animal[..., None], (0.6, 0.4, 0.3), (0.3, 0.55, 0.25)) + noise
    assert (
        compute_best_ious(o2p.propose(photo, max_regions=5, channel_axis=-1), animal.astype(int))
        > 0.9
    )

    image, instances, _ = scenes.make_cells()
    regions = o2p.propose(image, object_size=16)
    assert len(regions) == 150 and regions.scores[0] == regions.scores.max()
    assert np.mean(compute_best_ious(regions, instances) > 0.6) > 0.9


def test_proposals_from_a_model_match_the_objects(object_model):
    image, instances, _ = scenes.make_cells(5)
    regions = o2p.propose(image, model=object_model, max_regions=2 * instances.max())
    assert compute_best_ious(regions, instances).mean() > 0.85


@pytest.mark.parametrize("shape", [(1, 1), (5, 5), (2, 300), (64, 64)])
def test_blank_and_tiny_images(shape):
    regions = o2p.propose(np.zeros(shape))
    assert regions.shape == shape and np.isfinite(regions.scores).all()


def test_colour_image_requires_channel_axis():
    with pytest.raises(ValueError, match="channel_axis"):
        o2p.propose(np.zeros((20, 30, 3)))
