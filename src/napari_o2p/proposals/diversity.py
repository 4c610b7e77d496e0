"""Greedy selection of diverse candidates, by maximal marginal relevance."""

import numpy as np

from napari_o2p.kernels.compiling import kernel
from napari_o2p.kernels.simd import count_bits
from napari_o2p.regions import Regions, get_csr_indices

DUPLICATE_IOU = 0.95  # a candidate that overlaps a selected one this much is dropped


def select_diverse(
    regions: Regions, scores: np.ndarray, max_count: int, min_score: float
) -> np.ndarray:
    """Repeatedly select the candidate with the highest ``score * (1 - max IoU with selected)``.

    Stops after `max_count`, or when that value falls to `min_score`. The IoU counts atoms, which
    are of similar size.
    """
    order = np.argsort(-scores, kind="stable")
    bit_sets = _build_bit_sets(*get_csr_indices(regions.members), regions.atoms.count)
    sizes = np.diff(regions.members.indptr).astype(np.int64)
    initial_scores, reduced_scores = scores.astype(np.float32), scores.astype(np.float32)
    return _select_diverse(
        *bit_sets,
        sizes,
        initial_scores,
        reduced_scores,
        order,
        min(max_count, len(order)),
        float(min_score),
    )


@kernel
def _build_bit_sets(
    indptr: np.ndarray, indices: np.ndarray, atom_count: int
) -> tuple[np.ndarray, ...]:
    """Encode CSR rows as sparse bit sets.

    Returns the row starts, the index and value of each nonzero 64-bit word, and a zeroed word
    array.
    """
    starts, scratch = np.zeros(len(indptr), np.intp), np.zeros(atom_count // 64 + 1, np.int64)
    word_indices, words = np.empty(len(indices), np.uint32), np.empty(len(indices), np.int64)
    word_count = 0
    for row in range(len(indptr) - 1):
        for atom in indices[indptr[row] : indptr[row + 1]]:
            if scratch[atom >> 6] == 0:
                word_indices[word_count], word_count = atom >> 6, word_count + 1
            scratch[atom >> 6] |= 1 << (atom & 63)
        for k in range(starts[row], word_count):
            words[k], scratch[word_indices[k]] = scratch[word_indices[k]], 0
        starts[row + 1] = word_count
    return starts, word_indices[:word_count], words[:word_count], scratch


@kernel
def _select_diverse(
    starts: np.ndarray,
    word_indices: np.ndarray,
    words: np.ndarray,
    list_heads: np.ndarray,
    sizes: np.ndarray,
    scores: np.ndarray,
    reduced_scores: np.ndarray,
    heap: np.ndarray,
    max_count: int,
    min_score: float,
) -> np.ndarray:
    """Run the greedy selection lazily: scores only fall, so only the heap's top is updated."""
    compared_counts = np.zeros(len(scores), np.intp)
    selected = np.empty(max_count, np.intp)
    overlapping = np.empty(max_count, np.intp)
    intersections = np.zeros(max_count, np.intp)
    # For each word index, a linked list of (selection index, word, next link), newest first.
    links = np.empty((len(words) + 1, 3), np.int64)
    links[0, 0] = -1
    count, link_count = 0, 1
    while count < max_count and reduced_scores[heap[0]] > min_score:
        best = heap[0]
        if compared_counts[best] == count:
            for k in range(starts[best], starts[best + 1]):
                links[link_count, 0], links[link_count, 1] = count, words[k]
                links[link_count, 2] = list_heads[word_indices[k]]
                list_heads[word_indices[k]], link_count = link_count, link_count + 1
            selected[count], reduced_scores[best] = best, -np.inf
            count += 1
        else:
            overlap_count = 0
            for k in range(starts[best], starts[best + 1]):
                link = np.uintp(list_heads[word_indices[k]])
                while links[link, 0] >= compared_counts[best]:
                    other = np.uintp(links[link, 0])
                    bit_count = count_bits(links[link, 1] & words[k])
                    if bit_count and intersections[other] == 0:
                        overlapping[overlap_count], overlap_count = other, overlap_count + 1
                    intersections[other] += bit_count
                    link = np.uintp(links[link, 2])
            for other in overlapping[:overlap_count]:
                union = sizes[best] + sizes[selected[other]] - intersections[other]
                iou = intersections[other] / union
                reduced_score = scores[best] * (1 - iou) if iou < DUPLICATE_IOU else -np.inf
                reduced_scores[best] = min(reduced_scores[best], reduced_score)
                intersections[other] = 0
            compared_counts[best] = count
        parent = 0  # sift the top of the heap down
        while 2 * parent + 1 < len(heap):
            child = 2 * parent + 1
            if child + 1 < len(heap):
                child += reduced_scores[heap[child + 1]] > reduced_scores[heap[child]]
            if reduced_scores[heap[child]] <= reduced_scores[best]:
                break
            heap[parent], heap[child], parent = heap[child], best, child
    return selected[:count]
