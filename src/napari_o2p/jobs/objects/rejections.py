"""Selecting objects among candidates, some of which the user has rejected."""

import numpy as np

from napari_o2p.jobs.objects.selection import suppress_non_maxima
from napari_o2p.regions import Regions

IDENTICAL_IOU = 0.8  # above this, a candidate is the rejected region itself
SIMILAR_IOU = 0.5  # above this, it is either that region or the larger of its parts
MIN_CONTAINMENT = 0.6  # the fraction of a part's area that lies within the rejected region
MIN_PART_SCORE = 0.3  # of a second part, as evidence that the rejected region is a clump


def compute_ious(regions: Regions, rejections: Regions) -> tuple[np.ndarray, ...]:
    """Match each region to the rejection with which its IoU is highest.

    Returns that rejection's index (-1 if none overlaps), the IoU, and the fraction of the region's
    area that lies within the rejection.
    """
    atom_areas = regions.count_overlaps(rejections.atoms.labels, rejections.atoms.count)
    intersections = (atom_areas @ rejections.members.T).tocoo()
    (rows, columns), areas = intersections.coords, intersections.data
    pair_ious = areas / (regions.areas[rows] + rejections.areas[columns] - areas)
    order = np.argsort(-pair_ious, kind="stable")
    best = order[np.unique(rows[order], return_index=True)[1]]
    indices, (ious, containments) = np.full(len(regions), -1), np.zeros((2, len(regions)))
    indices[rows[best]], ious[rows[best]] = columns[best], pair_ious[best]
    containments[rows[best]] = areas[best] / regions.areas[rows[best]]
    return indices, ious, containments


def select_objects(
    regions: Regions, scores: np.ndarray, rejections: Regions | None
) -> tuple[np.ndarray, np.ndarray]:
    """Apply `suppress_non_maxima`, then replace each rejected selection by its parts.

    Suppressing rejected candidates beforehand would let a union with a neighbour displace that
    neighbour. In this order, every other selection keeps exactly its atoms.
    """
    selected, atom_labels = suppress_non_maxima(regions, scores)
    if rejections is None:
        return selected, atom_labels
    rejection_indices, ious, containments = compute_ious(regions, rejections)
    selected, atom_labels = _filter_selection(
        selected, atom_labels, ious[selected] <= IDENTICAL_IOU
    )

    is_part = (containments > MIN_CONTAINMENT) & (ious <= IDENTICAL_IOU)
    parts, part_labels = suppress_non_maxima(regions, scores * is_part, atom_labels > 0)
    atom_labels = np.where(part_labels > 0, part_labels + len(selected), atom_labels)
    selected = np.append(selected, parts)

    # A similar candidate with no second part beside it is the same detection, outlined differently.
    plausible_parts = selected[is_part[selected] & (scores[selected] > MIN_PART_SCORE)]
    part_counts = np.bincount(rejection_indices[plausible_parts], minlength=len(rejections))
    is_one_of_several = is_part & (part_counts[rejection_indices] > 1)
    is_retained = (ious <= SIMILAR_IOU) | is_one_of_several
    return _filter_selection(selected, atom_labels, is_retained[selected])


def _filter_selection(
    selected: np.ndarray, atom_labels: np.ndarray, is_retained: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    new_labels = np.append(0, np.cumsum(is_retained) * is_retained).astype(np.int32)
    return selected[is_retained], new_labels[atom_labels]
