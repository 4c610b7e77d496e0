"""Geodesics, superpixel growth, joins and the seeded cut, against SciPy and brute force."""

from itertools import product

import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import ndimage, sparse
from scipy.sparse.csgraph import connected_components, dijkstra

from napari_o2p.proposals import clicks
from napari_o2p.proposals.cpmc import hierarchy, solver, superpixels
from napari_o2p.proposals.min_cut import Arcs

seeds = st.integers(0, 10**6)
aspects = st.sampled_from([(1.0, 1.0), (1.0, 1.5), (1.0, 1.0, 1.0), (2.5, 1.0, 1.0)])


def find_neighbour_pairs(shape, offset):
    """Return the flat indices of all pairs of pixels that are `offset` apart."""
    tails = np.argwhere(np.ones(shape))
    tails = tails[((tails + offset >= 0) & (tails + offset < shape)).all(axis=1)]
    return np.array([np.ravel_multi_index(points.T, shape) for points in (tails, tails + offset)])


def make_directed_graph(arcs, lengths, count):
    return sparse.csr_matrix((np.concatenate(lengths), np.hstack(arcs)), (count, count))


@given(seeds, st.integers(2, 25))
def test_geodesics_on_a_graph_equal_dijkstras(seed, count):
    rng = np.random.default_rng(seed)
    pairs = np.argwhere(np.triu(rng.random((count, count)) < 0.25, 1))
    lengths, sources = rng.uniform(0.1, 1, len(pairs)), rng.choice(count, 2)
    arcs, distances = Arcs.from_edges(pairs, count), np.full(count, 99.0)
    distances[sources] = 0
    solver._relax_distances(arcs.starts, arcs.heads, lengths[arcs.edges], distances)
    expected = dijkstra(
        make_directed_graph([pairs.T], [lengths], count), False, sources, min_only=True
    )
    np.testing.assert_allclose(distances, expected.clip(max=99), atol=0.01)


@given(seeds, aspects)
def test_geodesics_on_pixels_equal_dijkstras_among_paths_that_turn_back_three_times(seed, aspect):
    rng, ndim = np.random.default_rng(seed), len(aspect)
    shape = tuple(rng.integers(1, 10, ndim))
    cost, points = rng.uniform(0.05, 1, shape), rng.integers(shape, size=(2, ndim))
    # Four copies of the image lead one into the next. In each, paths go one way across the rows.
    arcs = [np.arange(3 * cost.size) + np.array([[0], [cost.size]])]
    lengths = [np.full(3 * cost.size, 1e-12)]
    for layer, offset in product(range(4), product((-1, 0, 1), repeat=ndim)):
        if any(offset[:-2]) != any(offset[-2:]) and sum(offset[:-1]) != (-1, 1)[layer % 2]:
            pairs = find_neighbour_pairs(shape, offset)
            arcs.append(pairs + layer * cost.size)
            lengths.append(cost.flat[pairs[1]] * np.linalg.norm(np.multiply(offset, aspect)))
    sources = np.ravel_multi_index(points.T, shape)
    expected = dijkstra(
        make_directed_graph(arcs, lengths, 4 * cost.size), indices=sources, min_only=True
    )
    actual = clicks.compute_geodesic_distances(cost, points, aspect)
    np.testing.assert_allclose(actual.ravel(), expected[-cost.size :], atol=1e-5)


@given(seeds, st.integers(2, 6))
def test_superpixels_hold_the_pixels_nearest_to_their_seed(seed, step):
    """At an even height, rows are swept one way only. Stored models depend on that."""
    rng = np.random.default_rng(seed)
    shape = (2 * rng.integers(1, 10) + 1, rng.integers(2, 20))
    right, down = rng.uniform(0.3, 1, (2, *shape)).astype(np.float32)
    distances, labels = np.full(shape, np.inf, np.float32), np.zeros(shape, np.int32)
    superpixels._grow_superpixels(right, down, step, distances, labels)

    sources = np.flatnonzero(distances == 0)
    y, x = np.unravel_index(sources, shape)
    grid = -(-np.array(shape) // step)
    blocks = y // step * grid[1] + x // step
    assert sorted(blocks) == [*range(grid.prod())] and np.array_equal(labels.flat[sources], blocks)
    arcs = [find_neighbour_pairs(shape, (0, 1)), find_neighbour_pairs(shape, (1, 0))]
    graph = make_directed_graph(arcs, [right.flat[arcs[0][1]], down.flat[arcs[1][1]]], labels.size)
    expected, _, nearest = dijkstra(graph, False, sources, return_predecessors=True, min_only=True)
    assert (distances.ravel() >= expected - 1e-5).all()
    assert np.mean(np.isclose(distances.ravel(), expected, rtol=1e-5)) > 0.97
    assert np.mean(labels.ravel() == labels.flat[nearest]) > 0.97


@given(seeds, st.integers(1, 20), st.floats(0.05, 1))
def test_regions_join_a_larger_neighbour_behind_their_weakest_border(seed, count, threshold):
    rng = np.random.default_rng(seed)
    pairs = np.argwhere(np.triu(rng.random((count, count)) < 0.3, 1)).copy()
    scores, areas = rng.random(len(pairs), np.float32), rng.integers(1, 5, count).astype(np.float32)
    links = np.zeros((count, count))
    for node in np.unique(pairs):
        edge = min(np.flatnonzero((pairs == node).any(axis=1)), key=scores.take)
        other = pairs[edge].sum() - node
        links[node, other] = scores[edge] < threshold and (areas[other], other) > (
            areas[node],
            node,
        )
    component_count, expected = connected_components(links, directed=False)
    groups = np.empty(count, np.intp)
    assert (
        hierarchy._merge_weakest_borders(pairs, scores, areas, threshold, groups)
        == component_count
        == groups.max() + 1
    )
    assert np.array_equal(groups[:, None] == groups, expected[:, None] == expected)


@given(seeds, aspects, st.sampled_from([0.5, 2, 5]))
@example(41204, (1.0, 1.0, 1.0), 0.5)  # the figure nearly surrounds a click outside
def test_the_seeded_cut_is_the_best_of_all_masks(seed, aspect, logit_scale):
    rng, shape = np.random.default_rng(seed), (3, 4) if len(aspect) == 2 else (2, 2, 3)
    inside, outside = np.split(
        rng.permutation(np.argwhere(np.ones(shape)))[: rng.integers(1, 4)], [1]
    )
    pixels = ndimage.gaussian_filter(rng.random((1, *shape), np.float32), 1)
    problem = clicks.ClickProblem(pixels, aspect, inside, outside)
    logits = (logit_scale * rng.standard_normal(shape)).astype(np.float32)

    masks = (np.arange(1 << 12)[:, None] >> np.arange(12) & 1).astype(bool).reshape(-1, *shape)
    masks = masks[masks[:, *inside.T].all(axis=1) & ~masks[:, *outside.T].any(axis=1)]
    gains = masks.reshape(-1, 12) @ logits.ravel()
    for axis, size in enumerate(aspect):
        weights = (
            clicks.SMOOTHNESS / size * np.exp(-8 * np.diff(problem.contrast_map, axis=axis) ** 2)
        )
        gains -= np.diff(masks, axis=axis + 1).reshape(len(masks), -1) @ weights.ravel()
    assert np.array_equal(problem.find_min_cut(logits), masks[gains.argmax()])


def test_solve_cut_removes_detached_components_and_widens_pinholes():
    logits = np.full((11, 30), 5, np.float32)
    logits[:, 20:23] = -5
    inside, outside = np.array([[5, 3]]), np.array([[5, 14]])
    problem = clicks.ClickProblem(np.zeros((1, 11, 30), np.float32), (1.0, 1.0), inside, outside)
    rows, columns = np.indices(logits.shape)
    distance_ratios = np.hypot(rows - 5, columns - 14) / np.hypot(rows - 5, columns - 3).clip(0.1)
    assert np.array_equal(problem.find_min_cut(logits), (logits > 0) & (distance_ratios > 0))
    assert np.array_equal(problem.solve_cut(logits), (columns < 20) & (distance_ratios >= 0.6))
