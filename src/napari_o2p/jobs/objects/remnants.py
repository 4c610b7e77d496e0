"""Deciding what remains of an object when another is drawn over it."""

import numpy as np
import scipy

from napari_o2p.jobs.objects.label_updates import find_bounding_slices

# A remnant is an object of its own, such as the other half of a clump, only if it retains these
# fractions of the original's area and of its inscribed radius. Crescents, rings and tips do not.
MIN_AREA_FRACTION = 0.3
MIN_RADIUS_FRACTION = 0.55


def find_remainder(object_mask: np.ndarray, covered_mask: np.ndarray) -> np.ndarray:
    """Return what remains of an object: its largest uncovered component, or nothing."""
    components, component_count = scipy.ndimage.label(object_mask & ~covered_mask)
    if not component_count:
        return np.zeros_like(object_mask)
    remainder = components == 1 + np.bincount(components.ravel())[1:].argmax()
    is_large = remainder.sum() >= MIN_AREA_FRACTION * object_mask.sum()
    is_wide = _measure_radius(remainder) >= MIN_RADIUS_FRACTION * _measure_radius(object_mask)
    return remainder if is_large and is_wide else np.zeros_like(object_mask)


def remove_remnants(labels: np.ndarray, mask: np.ndarray, min_label: int = 1) -> None:
    """Clear, in place, the objects under `mask` except for what `find_remainder` retains.

    Values below `min_label`, such as annotated background, are not objects and are unchanged.
    """
    for label in np.unique(labels[mask & (labels >= min_label)]):
        # A value may be used again elsewhere, for other objects.
        components = scipy.ndimage.label(labels == label, np.ones((3,) * labels.ndim))[0]
        boxes = scipy.ndimage.find_objects(components)
        for component in np.unique(components[mask & (components > 0)]):
            box = boxes[component - 1]
            object_mask = components[box] == component
            labels[box][object_mask & ~find_remainder(object_mask, mask[box])] = 0


def _measure_radius(mask: np.ndarray) -> float:
    """Return the radius of the largest inscribed ball, or disc if `mask` lies in one slice."""
    cropped = np.atleast_1d(mask[find_bounding_slices(mask)].squeeze())
    return float(scipy.ndimage.distance_transform_edt(np.pad(cropped, 1)).max())
