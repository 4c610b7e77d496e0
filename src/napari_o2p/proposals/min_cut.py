"""Exact parametric minimum cuts by Hochbaum's pseudoflow algorithm.

Each node has an excess (capacity from the source minus capacity to the sink). Nodes form a forest
in which only roots have excess. A root with positive excess searches its tree for a merger arc,
which leads one label closer to a deficit, re-roots the tree at that arc, and pushes its excess
along it. If no node has the next lower label (a gap), everything reachable from the root is
permanently on the source side. Raising the bias only adds excess, so the forest and the labels
carry over, and all cuts together cost little more than one.
"""

from typing import NamedTuple

import numpy as np

from napari_o2p.kernels.compiling import kernel


class Arcs(NamedTuple):
    """Both directions of each edge, sorted by tail node."""

    starts: np.ndarray  # of each node's arcs
    heads: np.ndarray
    reverse: np.ndarray  # the index of the opposite arc
    edges: np.ndarray  # the index of each arc's undirected edge

    @classmethod
    def from_edges(cls, pairs: np.ndarray, node_count: int) -> Arcs:
        tails = pairs.ravel()
        order = np.argsort(tails, kind="stable")
        ranks = np.empty_like(order)
        ranks[order] = np.arange(len(order))
        starts = np.searchsorted(tails[order], np.arange(node_count + 1))
        columns = (starts, tails[order ^ 1], ranks[order ^ 1], order >> 1)
        return cls(*(column.astype(np.uint32) for column in columns))


@kernel
def solve_parametric_cut(
    starts: np.ndarray,
    heads: np.ndarray,
    reverse: np.ndarray,
    residual: np.ndarray,
    excess: np.ndarray,
    slopes: np.ndarray,
    biases: np.ndarray,
    levels: np.ndarray,
) -> None:
    """Write to `levels` the index of the first bias at which each node is in the figure.

    The figure is the smallest set that maximises ``sum(excess + bias * slopes)`` over its nodes,
    minus the `residual` capacity of the arcs that leave it. Slopes are non-negative and biases
    ascend, so figures are nested. This overwrites `residual` and `excess`.
    """
    node_count = len(excess)
    source_label = node_count + 3  # the label of nodes on the source side
    label, stack = np.empty(node_count, np.uint32), np.empty(node_count, np.uint32)
    parent_arc = np.empty(node_count, np.int32)  # the arc to the parent, or -1
    child_counts = np.empty(node_count, np.int32)
    # Roots with positive excess are queued in one linked list (bucket) for each label.
    bucket_heads, next_roots = np.empty(source_label + 1, np.int32), np.empty(node_count, np.int32)
    label_counts = np.empty(source_label + 1, np.int32)
    for k in range(source_label + 1):
        bucket_heads[k], label_counts[k] = -1, 0

    # Initialize labels to the distance to a deficit, by breadth-first search.
    queue_end = 0
    for v in range(node_count):
        excess[v] += biases[0] * slopes[v]
        levels[v], parent_arc[v], label[v] = len(biases), -1, source_label
        if excess[v] < 0:
            label[v], stack[queue_end] = 0, v
            queue_end += 1
    queue_start = 0
    while queue_start < queue_end:
        v = stack[queue_start]
        queue_start += 1
        for a in range(starts[v], starts[v + 1]):
            if label[heads[a]] == source_label:
                label[heads[a]], stack[queue_end] = label[v] + 1, heads[a]
                queue_end += 1
    for v in range(node_count):
        label[v] = min(label[v], source_label - 1)
        label_counts[label[v]] += 1

    for level in range(len(biases)):
        bias_step = biases[level] - biases[max(level - 1, 0)]
        _raise_bias(
            heads,
            reverse,
            residual,
            excess,
            slopes,
            bias_step,
            label,
            source_label,
            parent_arc,
            child_counts,
        )
        top_label = 0
        for v in range(node_count):
            if parent_arc[v] < 0 and excess[v] > 0 and label[v] < source_label:
                next_roots[v], bucket_heads[label[v]] = bucket_heads[label[v]], v
                top_label = max(top_label, np.int64(label[v]))

        while top_label >= 0:
            if bucket_heads[top_label] < 0:
                top_label -= 1
                continue
            root = np.uint32(bucket_heads[top_label])
            bucket_heads[top_label] = next_roots[root]
            if label[root] == source_label:
                continue
            if top_label > 0 and label_counts[top_label - 1] == 0:
                # A gap: move everything that the root reaches to the source side.
                label_counts[top_label] -= 1
                label[root], stack[0], stack_size = source_label, root, 1
                while stack_size:
                    stack_size -= 1
                    v = stack[stack_size]
                    levels[v] = level
                    for a in range(starts[v], starts[v + 1]):
                        w = heads[a]
                        if label[w] < source_label and residual[a] > 0:
                            label_counts[label[w]] -= 1
                            label[w], stack[stack_size] = source_label, w
                            stack_size += 1
                continue

            # Search the subtree with the root's label for a merger arc; relabel nodes without one.
            merger_arc, stack_size, v = -1, 0, root
            while merger_arc < 0:
                child_arc = starts[v + 1]
                for a in range(starts[v + 1], starts[v], -1):
                    arc = np.uint32(a - 1)
                    head_label = label[heads[arc]]
                    if head_label + 1 == top_label and residual[arc] > 0:
                        merger_arc = arc
                    elif head_label == top_label and parent_arc[heads[arc]] == reverse[arc]:
                        child_arc = arc
                if merger_arc >= 0:
                    break
                if child_arc < starts[v + 1]:
                    stack[stack_size], v = v, heads[child_arc]
                    stack_size += 1
                    continue
                label[v] += 1
                label_counts[top_label] -= 1
                label_counts[top_label + 1] += 1
                if stack_size == 0:
                    break
                stack_size -= 1
                v = stack[stack_size]
            if merger_arc < 0:
                top_label += 1
                next_roots[root], bucket_heads[top_label] = bucket_heads[top_label], root
                continue

            while True:  # re-root the tree at the merger arc
                old_arc, parent_arc[v] = parent_arc[v], merger_arc
                if old_arc < 0:
                    break
                v, merger_arc = heads[np.uint32(old_arc)], reverse[np.uint32(old_arc)]
            # Push the old root's excess towards the new root.
            v, amount = root, excess[root]
            excess[root] = 0
            while amount > 0:
                if parent_arc[v] < 0:
                    remainder, amount, parent = amount, 0.0, v
                else:
                    arc = np.uint32(parent_arc[v])
                    remainder, parent = max(amount - residual[arc], 0.0), heads[arc]
                    amount = min(amount, residual[arc])
                    residual[arc] -= amount
                    residual[reverse[arc]] += amount
                    if remainder > 0:  # the arc is saturated, so the tree splits here
                        parent_arc[v] = -1
                if excess[v] <= 0 < excess[v] + remainder:
                    next_roots[v], bucket_heads[label[v]] = bucket_heads[label[v]], v
                    top_label = max(top_label, np.int64(label[v]))
                excess[v] += remainder
                v = parent


@kernel
def _raise_bias(
    heads: np.ndarray,
    reverse: np.ndarray,
    residual: np.ndarray,
    excess: np.ndarray,
    slopes: np.ndarray,
    bias_step: float,
    label: np.ndarray,
    source_label: int,
    parent_arc: np.ndarray,
    child_counts: np.ndarray,
) -> None:
    """Add ``bias_step * slopes`` to each undecided node, and push it up to the roots."""
    for v in range(len(excess)):
        child_counts[v] = 0
    for v in range(len(excess)):
        if label[v] < source_label:
            excess[v] += bias_step * slopes[v]
            if parent_arc[v] >= 0:
                child_counts[heads[np.uint32(parent_arc[v])]] += 1
    for leaf in range(len(excess)):
        v = np.uint32(leaf)
        while label[v] < source_label and child_counts[v] == 0 and parent_arc[v] >= 0:
            arc = np.uint32(parent_arc[v])
            amount = min(excess[v], residual[arc])
            residual[arc] -= amount
            residual[reverse[arc]] += amount
            excess[v] -= amount
            child_counts[v] = -1
            if excess[v] > 0:
                parent_arc[v] = -1
            v = heads[arc]
            excess[v] += amount
            child_counts[v] -= 1
