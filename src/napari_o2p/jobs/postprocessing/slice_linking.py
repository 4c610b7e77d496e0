"""Linking objects across the slices of a volume."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import sparse

from napari_o2p.regions import Regions, find_row_maxima

MIN_LINK_OVERLAP = 0.5  # as a fraction of the smaller of two objects in neighbouring slices
WAIST_AREA_RATIO = 0.5  # of the maximum area on either side
JUMP_IOU_RATIO = 0.6  # the IoU of consecutive slices, as a fraction of the chain's median
END_SLICE_COUNT = 3  # a chain is not cut this close to its ends, where an object tapers


def link_slices(
    get_labels: Callable[[int], np.ndarray], volumes: Sequence[Sequence[int]], object_count: int
) -> np.ndarray:
    """Return the group of each 2D object.

    Objects in nearby slices are linked if each is the other's largest overlap, so touching
    neighbours stay separate. One missing slice is bridged, and an unlinked fragment joins the
    object that covers it. A chain is cut where it narrows or shifts sideways, as stacked objects
    do.

    Parameters
    ----------
    get_labels : callable
        Gives the label image of a slice index, with values from 1 to `object_count`.
    volumes : sequence of sequences of int
        The slice indices of each volume, in order.
    """
    links, covered_pairs = [np.zeros((0, 2), np.intp)], [np.zeros((0, 2), np.intp)]
    areas, next_ious = np.zeros((2, object_count + 1))
    has_next, has_previous = np.zeros((2, object_count + 1), bool)
    for slice_indices in volumes:
        previous_slices: list[Regions] = []
        for slice_index in slice_indices:
            current = Regions.from_labels(get_labels(slice_index))
            areas[current.ids] = current.areas
            for earlier in previous_slices if len(current) else []:
                pairs, overlaps, is_covered, is_link = _compute_overlaps(earlier, current)
                is_link &= ~has_next[pairs[:, 0]] & ~has_previous[pairs[:, 1]]
                links.append(pairs[is_link])
                ious = overlaps / (areas[pairs].sum(axis=1) - overlaps)
                next_ious[links[-1][:, 0]] = ious[is_link]
                has_next[links[-1][:, 0]] = has_previous[links[-1][:, 1]] = True
                covered_pairs += [pairs[is_covered[0]], pairs[is_covered[1], ::-1]]
            previous_slices = [current, *previous_slices[:1]]
    fragments = np.concatenate(covered_pairs)
    fragments = fragments[~(has_next | has_previous)[fragments[:, 0]]]
    fragments = fragments[np.unique(fragments[:, 0], return_index=True)[1]]
    edges = np.concatenate([_cut_chains(np.concatenate(links), areas, next_ious), fragments]) - 1
    graph = sparse.coo_array((np.ones(len(edges)), tuple(edges.T)), (object_count,) * 2)
    return sparse.csgraph.connected_components(graph, directed=False)[1]


def _compute_overlaps(earlier: Regions, later: Regions) -> tuple[np.ndarray, ...]:
    """Compare the objects of two slices.

    Returns the (pairs, 2) ids that overlap, their intersection in pixels, whether each of the two
    is covered by more than `MIN_LINK_OVERLAP`, and whether the pair qualifies as a link.
    """
    table = earlier.count_overlaps(later.atoms.labels, len(later) + 1)[:, 1:]
    entries = table.tocoo()
    (rows, columns), overlaps = entries.coords, entries.data
    pairs = np.column_stack([earlier.ids[rows], later.ids[columns]]).astype(np.intp)
    is_covered = overlaps > MIN_LINK_OVERLAP * np.array([earlier.areas[rows], later.areas[columns]])
    is_mutual = _find_argmax_columns(table)[rows] == columns
    is_mutual &= _find_argmax_columns(table.T.tocsr())[columns] == rows
    return pairs, overlaps, is_covered, is_mutual & is_covered.any(axis=0)


def _cut_chains(links: np.ndarray, areas: np.ndarray, next_ious: np.ndarray) -> np.ndarray:
    """Return the links that remain after repeatedly cutting each chain at its weakest link."""
    successors = dict(links.tolist())
    chains = [[first] for first in successors.keys() - successors.values()]
    for chain in chains:
        while chain[-1] in successors:
            chain.append(successors[chain[-1]])
    while chains:
        if len(chain := chains.pop()) <= 2 * END_SLICE_COUNT + 1:
            continue
        sizes, ious = areas[chain], next_ious[chain[:-1]]
        max_before = np.maximum.accumulate(sizes)[:-1]
        max_after = np.maximum.accumulate(sizes[::-1])[-2::-1]
        waists = np.minimum(sizes[:-1], sizes[1:]) / np.minimum(max_before, max_after)
        strengths = np.minimum(waists / WAIST_AREA_RATIO, ious / (JUMP_IOU_RATIO * np.median(ious)))
        strengths = strengths[END_SLICE_COUNT:-END_SLICE_COUNT]
        if strengths.min() < 1:
            index = END_SLICE_COUNT + int(strengths.argmin())
            del successors[chain[index]]
            chains += [chain[: index + 1], chain[index + 1 :]]
    return np.array(list(successors.items()), np.intp).reshape(-1, 2)


def _find_argmax_columns(table: sparse.csr_array) -> np.ndarray:
    """Return the column of each row's largest entry; -1 for an empty row."""
    columns, nonempty_rows = np.full(table.shape[0], -1), np.flatnonzero(np.diff(table.indptr))
    columns[nonempty_rows] = find_row_maxima(table[nonempty_rows])[1]
    return columns
