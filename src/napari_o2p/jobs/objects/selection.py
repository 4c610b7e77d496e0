"""Selecting objects among overlapping candidates."""

import numpy as np

from napari_o2p.kernels.compiling import kernel
from napari_o2p.regions import Regions, get_csr_indices

BREAK_EVEN_SCORE = 0.5  # the score from which a region is more likely an object than not
MIN_UNCOVERED_FRACTION = 0.85  # of a region, for it to count as another object


def suppress_non_maxima(
    regions: Regions, scores: np.ndarray, is_occupied: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Select regions in descending order of score, skipping those that are largely covered.

    Returns the indices of the selected regions, and for each atom 0 or the 1-based index of its
    region among them. A score threshold only truncates this list, so it can be applied afterwards.
    Atoms where `is_occupied` count as covered from the start.
    """
    order = np.argsort(-scores, kind="stable")
    atom_labels = np.zeros(regions.atoms.count, np.int32)
    if is_occupied is not None:
        atom_labels[is_occupied] = -1
    areas = np.ascontiguousarray(regions.atoms.areas)
    selected = _suppress_non_maxima(
        *get_csr_indices(regions.members), areas, order[scores[order] > 0], atom_labels
    )
    return selected, atom_labels.clip(0)


def find_dominated_regions(regions: Regions, scores: np.ndarray) -> np.ndarray:
    """Return a mask of the regions that score higher than each of their parts, but gain less than
    their parts together.

    The union of a large and a small object has almost as high an IoU as the large object alone, so
    selection by score would often lose the small one.
    """
    gains = np.asarray(scores - BREAK_EVEN_SCORE, float)
    order = np.argsort(regions.areas, kind="stable")
    is_dominated, atom_regions = np.zeros(len(regions), bool), np.full(regions.atoms.count, -1)
    _pack_disjoint_regions(
        *get_csr_indices(regions.members),
        gains,
        order[gains[order] > 0],
        atom_regions,
        is_dominated,
    )
    return is_dominated


@kernel
def _pack_disjoint_regions(
    indptr: np.ndarray,
    indices: np.ndarray,
    gains: np.ndarray,
    order: np.ndarray,
    atom_regions: np.ndarray,
    is_dominated: np.ndarray,
) -> None:
    """In ascending order of area, let a region replace those that it overlaps if its gain exceeds
    their total.

    In a tree, this finds the disjoint regions with the largest total gain.
    """
    last_visitor, is_selected = np.full(len(gains), -1), np.zeros(len(gains), np.bool_)
    for region in order:
        atoms, total_gain, best_gain = indices[indptr[region] : indptr[region + 1]], 0.0, 0.0
        for atom in atoms:
            other = atom_regions[atom]
            if other >= 0 and is_selected[other] and last_visitor[other] != region:
                last_visitor[other], total_gain, best_gain = (
                    region,
                    total_gain + gains[other],
                    max(best_gain, gains[other]),
                )
        is_dominated[region], is_selected[region] = (
            best_gain < gains[region] <= total_gain,
            gains[region] > total_gain,
        )
        if not is_selected[region]:
            continue
        for atom in atoms:
            if atom_regions[atom] >= 0:
                is_selected[atom_regions[atom]] = False
            atom_regions[atom] = region


@kernel
def _suppress_non_maxima(
    indptr: np.ndarray,
    indices: np.ndarray,
    areas: np.ndarray,
    order: np.ndarray,
    atom_labels: np.ndarray,
) -> np.ndarray:
    selected_count = 0
    for region in order:
        atoms = indices[indptr[region] : indptr[region + 1]]
        uncovered_area = total_area = 0.0
        for atom in atoms:
            total_area += areas[atom]
            uncovered_area += areas[atom] * (atom_labels[atom] == 0)
        if uncovered_area > MIN_UNCOVERED_FRACTION * total_area:
            order[selected_count], selected_count = region, selected_count + 1
            for atom in atoms:
                atom_labels[atom] = atom_labels[atom] or selected_count
    return order[:selected_count]
