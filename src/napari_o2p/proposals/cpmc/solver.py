"""Solving figure-ground problems, each on the subgraph that is reachable from its seed."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from napari_o2p.kernels import parallel
from napari_o2p.kernels.compiling import kernel
from napari_o2p.proposals.cpmc.graph import CHANNEL_COUNT, ONE
from napari_o2p.proposals.min_cut import solve_parametric_cut
from napari_o2p.regions import make_membership_matrix

BIASES = np.sinh(np.linspace(-2.6, 2.6, 21)) / 4
UNARY_GAIN = 12.0
MIN_FOREGROUND_PRIOR = -0.94  # nodes with a lower prior are excluded from the subgraph
HARD_CONSTRAINT = 1e9
UNREACHED = 99  # the initial geodesic distance
MAX_GROUND_DISTANCE = 1.5  # the geodesic distance to the ground is clipped to this
RELAXATION_SWEEPS = 8
MIN_GROWTH = 1.08  # a nested cut is kept if it has this many times the previous one's nodes


class CutProblems(NamedTuple):
    """Parametric cut problems on one graph, which `problems.build_cut_problems` makes."""

    starts: np.ndarray
    # For each arc
    heads: np.ndarray
    reverse: np.ndarray
    weights: np.ndarray
    distances: np.ndarray
    # For each node
    coordinates: np.ndarray  # on the grid
    roles: np.ndarray  # bit flags, by which a family constrains it to the background
    sums: np.ndarray  # as in SuperpixelGraph.nodes
    prior: np.ndarray  # from -1 for ground to 1 for figure
    # For each problem
    seed_starts: np.ndarray
    seeds: np.ndarray
    windows: np.ndarray  # top, left, bottom and right
    families: np.ndarray
    sides: np.ndarray  # of the window, in pixels
    colours: np.ndarray


def solve_problems(problems: CutProblems) -> sparse.csr_array:
    """Return the seed's connected component in every cut, omitting near-duplicates."""
    top, left, bottom, right = problems.windows.T
    offsets = np.append(0, np.cumsum((bottom - top) * (right - left)))
    orders, sizes = np.empty(offsets[-1], np.int32), np.zeros((len(top), len(BIASES)), np.intp)
    chunk_size = min(len(top) // 32 + 4, 2048)  # small, to balance load and cancel quickly
    parallel.run_in_chunks(
        _solve_range, len(top), problems, offsets, orders, sizes, max_chunk_size=chunk_size
    )
    problem_indices, levels = np.nonzero(sizes)
    spans = zip(
        offsets[problem_indices].tolist(), sizes[problem_indices, levels].tolist(), strict=True
    )
    indices = np.concatenate(
        [orders[:0], *(orders[offset : offset + size] for offset, size in spans)]
    )
    return make_membership_matrix(
        indices, np.append(0, np.cumsum(sizes[problem_indices, levels])), len(problems.prior)
    )


@kernel
def _solve_range(
    problems: CutProblems,
    offsets: np.ndarray,
    orders: np.ndarray,
    sizes: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Solve problems `start` to `stop`.

    Each figure of problem n is a prefix of ``orders[offsets[n]:]``, with a length from
    ``sizes[n]``.
    """
    scratch = np.zeros(len(problems.prior) + len(problems.heads), np.uint32)
    for n in range(start, stop):
        nodes, seed_count, starts, heads, reverse, residual, gains, slopes = build_subgraph(
            problems, n, scratch
        )
        levels = np.empty(len(nodes), np.intp)
        solve_parametric_cut(starts, heads, reverse, residual, gains, slopes, BIASES, levels)
        _order_nested_cuts(starts, heads, nodes, seed_count, levels, orders[offsets[n] :], sizes[n])


@kernel
def build_subgraph(problems: CutProblems, n: int, scratch: np.ndarray) -> tuple[Any, ...]:
    """Extract the subgraph that seed n reaches within its window, by breadth-first search.

    Returns its nodes (the seed's first), the seed's size, and arguments for `solve_parametric_cut`.
    `scratch` maps each node to its 1-based index in the subgraph, and each arc to its index.
    """
    p = problems
    top, left, bottom, right = p.windows[n]
    colour_weight, distance_weight, prior_weight, ground_roles = p.families[n]
    node_indices, arc_indices = scratch[: len(p.prior)], scratch[len(p.prior) :]
    grid_width = p.coordinates[len(p.coordinates) - 1, 1] + 1
    max_nodes, max_arcs = (bottom - top) * (right - left), 0
    for y in range(top, bottom):
        row = y * grid_width
        max_arcs += np.intp(p.starts[row + right]) - np.intp(p.starts[row + left])
    nodes, starts = np.empty(max_nodes, np.uint32), np.empty(max_nodes + 1, np.uint32)
    heads, reverse = np.empty(max_arcs, np.uint32), np.empty(max_arcs, np.uint32)
    residual, lengths = np.empty(max_arcs, np.float64), np.empty(max_arcs, np.float64)
    gains, slopes = np.empty(max_nodes, np.float64), np.empty(max_nodes, np.float64)
    from_seed, from_ground = np.empty(max_nodes, np.float64), np.empty(max_nodes, np.float64)

    count = 0
    for k in range(p.seed_starts[n], p.seed_starts[n + 1]):
        node = np.uint32(p.seeds[k])
        if top <= p.coordinates[node, 0] < bottom and left <= p.coordinates[node, 1] < right:
            nodes[count], node_indices[node] = node, count + 1
            count += 1
    seed_count, v, arc_count, starts[0] = count, 0, 0, 0
    while v < count:
        node = nodes[v]
        gain = -HARD_CONSTRAINT if p.roles[node] & int(ground_roles) else 0.0
        for arc in range(p.starts[node], p.starts[node + 1]):
            head = p.heads[arc]
            if not (
                top <= p.coordinates[head, 0] < bottom
                and left <= p.coordinates[head, 1] < right
                and p.prior[head] >= MIN_FOREGROUND_PRIOR
                and p.prior[node] >= MIN_FOREGROUND_PRIOR
            ):
                gain -= p.weights[arc]  # an arc to an excluded node is cut if `node` is figure
                continue
            if node_indices[head] == 0:
                nodes[count], node_indices[head] = head, count + 1
                count += 1
            heads[arc_count], arc_indices[arc] = node_indices[head] - 1, arc_count
            residual[arc_count], lengths[arc_count] = p.weights[arc], p.distances[arc]
            if heads[arc_count] < v:
                reverse[arc_count] = reverse_arc = arc_indices[p.reverse[arc]]
                reverse[reverse_arc] = arc_count
            arc_count += 1
        gains[v], starts[v + 1] = gain, arc_count
        from_seed[v] = 0 if v < seed_count else UNREACHED
        from_ground[v] = 0 if v >= seed_count and gain < 0 else UNREACHED
        v += 1

    for distances in (from_seed, from_ground):
        _relax_distances(starts, heads, lengths, distances[: count if distance_weight else 0])
    for v in range(count):
        node, colour = nodes[v], 0.0
        node_indices[node] = 0
        for k in range(p.colours.shape[1] if colour_weight else 0):
            colour += p.colours[n, k] * p.sums[node, np.uintp(CHANNEL_COUNT + k)]
        area, to_ground = p.sums[node, ONE], min(from_ground[v], MAX_GROUND_DISTANCE)
        unary = colour_weight * colour / (2 * area + abs(colour)) + prior_weight * p.prior[node]
        unary += distance_weight * (to_ground - from_seed[v]) / (to_ground + from_seed[v])
        slopes[v] = UNARY_GAIN * area / p.sides[n]
        gains[v] = HARD_CONSTRAINT if v < seed_count else gains[v] + slopes[v] * unary
    return (
        nodes[:count],
        seed_count,
        starts,
        heads,
        reverse,
        residual,
        gains[:count],
        slopes[:count],
    )


@kernel
def _relax_distances(
    starts: np.ndarray, heads: np.ndarray, lengths: np.ndarray, distances: np.ndarray
) -> None:
    """Lower `distances` to shortest-path lengths, by Bellman-Ford sweeps in alternating order."""
    count = len(distances)
    is_dirty = np.empty(count, np.bool_)
    for v in range(count):
        is_dirty[v] = distances[v] == 0
    for sweep in range(RELAXATION_SWEEPS):
        for k in range(count):
            v = np.uintp(count - 1 - k if sweep & 1 else k)
            if is_dirty[v]:
                is_dirty[v] = False
                for arc in range(starts[v], starts[v + 1]):
                    head, distance = heads[arc], distances[v] + lengths[arc]
                    if distance < distances[head] - 1e-3:
                        distances[head], is_dirty[head] = distance, True


@kernel
def _order_nested_cuts(
    starts: np.ndarray,
    heads: np.ndarray,
    nodes: np.ndarray,
    seed_count: int,
    levels: np.ndarray,
    order: np.ndarray,
    sizes: np.ndarray,
) -> None:
    """Order nodes by the level at which they connect to the seed, so each figure is a prefix."""
    # One linked list of 1-based nodes for each level. Visited nodes get level -1.
    list_heads, next_nodes = np.zeros(len(sizes) + 1, np.intp), np.empty(len(levels), np.intp)
    for v in range(seed_count):
        levels[v], next_nodes[v], list_heads[0] = -1, list_heads[0], v + 1
    size = previous_size = 0
    for level in range(len(sizes)):
        while list_heads[level]:
            v = list_heads[level] - 1
            list_heads[level], order[size] = next_nodes[v], nodes[v]
            size += 1
            for arc in range(starts[v], starts[v + 1]):
                w = np.intp(heads[arc])
                if levels[w] >= 0:
                    join_level = max(levels[w], level)
                    levels[w], next_nodes[w], list_heads[join_level] = (
                        -1,
                        list_heads[join_level],
                        w + 1,
                    )
        if MIN_GROWTH * previous_size < size:
            sizes[level] = previous_size = size
