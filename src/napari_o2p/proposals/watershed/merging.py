"""The graph of touching atoms, and trees that merge them weakest border first, in 2D and 3D."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from napari_o2p.kernels.compiling import kernel
from napari_o2p.proposals.edges import find_or_add_edge
from napari_o2p.regions import Atoms, as_volume, make_membership_matrix

MIN_GROWTH_RATIO = 1.15  # of a region's area to that of its largest retained descendant
MIN_STABLE_LIFETIME = 0.1  # in border strength; such a region is retained at any growth ratio


@dataclass(frozen=True)
class Borders:
    """The borders between adjacent atoms.

    Attributes
    ----------
    pairs : (borders, 2) array
        The higher and the lower of two atoms.
    sums : (borders, 1 + channels) array
        The area of the faces between them, then the integral of each feature channel over those.
    saddles : (borders,) array
        The highest value of the first channel at which the border can be crossed.
    """

    pairs: np.ndarray
    sums: np.ndarray
    saddles: np.ndarray

    @classmethod
    def from_atoms(cls, atoms: Atoms, channels: np.ndarray, aspect: tuple[float, ...]) -> Borders:
        """Find the borders, and integrate the (channels, *shape) feature `channels` over them."""
        face_areas = np.prod(aspect) / np.append(1, aspect)[-3:]
        labels, rows = as_volume(atoms.labels), channels.reshape(len(channels), -1)
        capacity = 8 * atoms.count + 8
        while True:
            links = np.empty((capacity, 3), np.intp)
            sums, saddles = (
                np.zeros((capacity, len(channels) + 1)),
                np.full(capacity, -np.inf, np.float32),
            )
            count = _sum_borders(labels, atoms.count, rows, face_areas, links, sums, saddles)
            if count < capacity:
                return cls(links[:count, :2].copy(), sums[:count], saddles[:count])
            capacity *= 4


def build_merge_tree(
    pairs: np.ndarray,
    weights: np.ndarray,
    strengths: np.ndarray,
    areas: np.ndarray,
    max_area: float,
) -> sparse.csr_array:
    """Return the (regions, atoms) membership matrix of an average-linkage tree.

    A region stops merging once its area exceeds `max_area`. Atom 0 is excluded, and so are regions
    that barely differ from a descendant.
    """
    count, inner = len(areas), pairs[:, 1] > 0
    sizes = np.append(areas, np.zeros(count))
    parents, formation_levels = np.full(2 * count, -1), np.zeros(2 * count)
    sums = np.column_stack([weights, weights * strengths])[inner]
    node_count = _merge_by_average_linkage(
        pairs[inner], sums, count, max_area, sizes, parents, formation_levels
    )
    merge_levels = np.where(parents < 0, 1.0, formation_levels[parents])[:node_count]
    is_retained = np.zeros(node_count, bool)
    _prune_tree(parents, sizes, merge_levels - formation_levels[:node_count], is_retained)
    indices, indptr = _collect_descendants(parents, count, is_retained)
    return make_membership_matrix(indices, indptr, count)


@kernel
def _sum_borders(
    labels: np.ndarray,
    atom_count: int,
    channels: np.ndarray,
    face_areas: np.ndarray,
    links: np.ndarray,
    sums: np.ndarray,
    saddles: np.ndarray,
) -> int:
    """Fill the fields of `Borders`. Return the border count, or the capacity if it is exhausted."""
    depth, height, width = labels.shape
    flat, latest, count = labels.reshape(-1), np.zeros(atom_count, np.intp), 0
    for line in range(depth * height):
        for axis, step in enumerate((height * width, width, 1)):
            if (axis == 0 and line < height) or (axis == 1 and line % height == 0):
                continue
            for index in range(line * width + (axis == 2), (line + 1) * width):
                current, previous = np.uintp(index), np.uintp(index - step)
                a, b = np.intp(flat[current]), np.intp(flat[previous])
                if a == b:
                    continue
                row = find_or_add_edge(max(a, b), min(a, b), links, latest, np.intp(count))
                count = max(count, row + 1)
                if count == len(links):
                    return count
                sums[row, 0] += face_areas[axis]
                for k in range(len(channels)):
                    sums[row, k + 1] += (
                        0.5 * face_areas[axis] * (channels[k, current] + channels[k, previous])
                    )
                saddles[row] = max(saddles[row], min(channels[0, current], channels[0, previous]))
    return count


@kernel
def _merge_by_average_linkage(
    pairs: np.ndarray,
    sums: np.ndarray,
    node_count: int,
    max_area: float,
    sizes: np.ndarray,
    parents: np.ndarray,
    formation_levels: np.ndarray,
) -> int:
    """In rounds, merge the regions that are mutual nearest neighbours. Return the node count.

    For average linkage, this gives the same tree as always merging across the weakest border.
    """
    edge_count, links = len(pairs), np.empty((len(pairs) + 1, 3), np.intp)
    weakest, latest = np.zeros(len(parents), np.intp), np.zeros(len(parents), np.intp)
    while edge_count:
        for row in range(edge_count):
            weakest[pairs[row, 0]] = weakest[pairs[row, 1]] = row
        for row in range(edge_count):
            for node in pairs[row]:
                other = weakest[node]
                gap = sums[row, 1] / sums[row, 0] - sums[other, 1] / sums[other, 0]
                if gap < 0 or (gap == 0 and row > other):
                    weakest[node] = row
        previous_node_count = node_count
        for row in range(edge_count):
            a, b = pairs[row, 0], pairs[row, 1]
            if weakest[a] == row and weakest[b] == row:
                parents[a] = parents[b] = node_count
                sizes[node_count] = sizes[a] + sizes[b]
                formation_levels[node_count] = max(
                    sums[row, 1] / sums[row, 0], formation_levels[a], formation_levels[b]
                )
                node_count += 1
        remaining_count = 0
        for row in range(edge_count if node_count > previous_node_count else 0):
            a, b = pairs[row, 0], pairs[row, 1]
            a, b = max(a, parents[a]), max(b, parents[b])
            if a != b and max(sizes[a], sizes[b]) <= max_area:
                weight, total = sums[row, 0], sums[row, 1]
                target = find_or_add_edge(
                    max(a, b), min(a, b), links, latest, np.intp(remaining_count)
                )
                if target == remaining_count:
                    sums[remaining_count, 0], sums[remaining_count, 1], remaining_count = (
                        0,
                        0,
                        remaining_count + 1,
                    )
                sums[target, 0] += weight
                sums[target, 1] += total
        for row in range(remaining_count):
            pairs[row, 0], pairs[row, 1], latest[links[row, 0]] = links[row, 0], links[row, 1], 0
        edge_count = remaining_count
    return node_count


@kernel
def _prune_tree(
    parents: np.ndarray, sizes: np.ndarray, lifetimes: np.ndarray, is_retained: np.ndarray
) -> None:
    """Mark the nodes that are stable, or clearly larger than their largest marked descendant."""
    largest_retained = np.zeros(len(parents))
    for node in range(1, len(is_retained)):
        has_grown = sizes[node] > MIN_GROWTH_RATIO * largest_retained[node]
        is_retained[node] = has_grown or lifetimes[node] > MIN_STABLE_LIFETIME or parents[node] < 0
        if parents[node] >= 0:
            size = sizes[node] if is_retained[node] else largest_retained[node]
            largest_retained[parents[node]] = max(largest_retained[parents[node]], size)


@kernel
def _collect_descendants(
    parents: np.ndarray, atom_count: int, is_retained: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Return the atoms under each retained node, as the indices and indptr of a CSR matrix."""
    ancestors, counts = np.zeros(len(is_retained), np.intp), np.zeros(len(is_retained), np.intp)
    for node in range(len(is_retained) - 1, 0, -1):  # the nearest retained ancestor, or 0
        if parents[node] >= 0:
            ancestors[node] = (
                parents[node] if is_retained[parents[node]] else ancestors[parents[node]]
            )
    for node in range(1, len(is_retained)):
        counts[node] += node < atom_count
        if parents[node] >= 0:
            counts[parents[node]] += counts[node]
    write_offsets, indptr, row_count = (
        np.zeros(len(is_retained), np.intp),
        np.zeros(len(is_retained) + 1, np.intp),
        0,
    )
    for node in range(1, len(is_retained)):
        if is_retained[node]:
            write_offsets[node], indptr[row_count + 1] = (
                indptr[row_count],
                indptr[row_count] + counts[node],
            )
            row_count += 1
    indices = np.empty(indptr[row_count], np.intp)
    for atom in range(1, atom_count):
        node = atom if is_retained[atom] else ancestors[atom]
        while node:
            indices[write_offsets[node]] = atom
            write_offsets[node], node = write_offsets[node] + 1, ancestors[node]
    return indices, indptr[: row_count + 1]
