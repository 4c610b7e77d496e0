"""The masks that a stroke selects, given the annotations and the detections.

Arrays are one plane or one volume. A stroke is a (points, ndim) array of pixels in one plane.
"""

import numpy as np
from scipy import ndimage
from skimage.draw import line_nd, polygon

from napari_o2p.widgets.logic.schemes import BACKGROUND

MIN_PART_FRACTION = 0.03  # of an object; smaller pieces that a cut leaves join their neighbours


def rasterize_stroke(stroke: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return every pixel along a stroke that lies within `shape`, in order."""
    lines = [np.transpose(line_nd(a, b)) for a, b in zip(stroke, stroke[1:], strict=False)]
    points = np.concatenate([*lines, stroke[-1:]]).astype(int)
    return points[np.all((points >= 0) & (points < shape), axis=1)]


def points_to_mask(points: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    mask = np.zeros(shape, bool)
    mask[tuple(points.T)] = True
    return mask


def fill_stroke(stroke: np.ndarray, shape: tuple[int, ...]) -> list[np.ndarray]:
    """Return the area that a stroke encloses."""
    stroke_axes = np.sort(np.argsort(np.ptp(stroke, axis=0), kind="stable")[-2:])
    rows, columns = polygon(
        stroke[:, stroke_axes[0]], stroke[:, stroke_axes[1]], np.array(shape)[stroke_axes]
    )
    points = np.tile(stroke[0], (len(rows), 1))
    points[:, stroke_axes] = np.column_stack([rows, columns])
    mask = points_to_mask(points, shape)
    if mask.sum() < 2 * len(rasterize_stroke(stroke, shape)) ** 0.5 + 6:
        raise ValueError("Click on an object to add it, or draw all the way round it.")
    return [mask]


def find_touched_objects(
    stroke: np.ndarray, annotations: np.ndarray, detections: np.ndarray
) -> list[np.ndarray]:
    """Return the objects under a stroke. Annotated ones take precedence over detections."""
    points, masks = rasterize_stroke(stroke, annotations.shape), []
    points = points[
        (annotations[*points.T] > BACKGROUND)
        | (detections[*points.T] > 0) & (annotations[*points.T] == 0)
    ]
    while len(points):
        annotated_values, label = annotations[*points[0]], detections[*points[0]]
        detection_mask = detections == label if label else np.zeros(annotations.shape, bool)
        if not annotated_values:  # in a volume, it may have grown from an outline on another plane
            inside = np.unique(annotations[detection_mask & (annotations > BACKGROUND)])
            annotated_values = [
                value for value in inside if detection_mask[annotations == value].all()
            ]
        masks.append(detection_mask & (annotations == 0) | np.isin(annotations, annotated_values))
        points = points[~masks[-1][*points.T]]
    if not masks:
        raise ValueError("There is no object there.")
    return masks


def merge_objects(
    stroke: np.ndarray, annotations: np.ndarray, detections: np.ndarray
) -> list[np.ndarray]:
    """Return the union of the objects under a stroke, with narrow gaps closed."""
    masks = find_touched_objects(stroke, annotations, detections)
    if len(masks) < 2:
        raise ValueError("Draw a stroke from one object into another to merge them.")
    union = np.any(masks, axis=0)
    slices = ndimage.find_objects(union.view(np.uint8))[0]
    closed_mask = ndimage.binary_closing(np.pad(union[slices], 2), iterations=2)[
        (slice(2, -2),) * union.ndim
    ]
    union[slices] |= closed_mask & (annotations[slices] <= BACKGROUND) & (detections[slices] == 0)
    return [union]


def split_objects(
    stroke: np.ndarray, annotations: np.ndarray, detections: np.ndarray
) -> list[np.ndarray]:
    """Return the parts into which a stroke cuts objects, in a volume through all planes."""
    cut_mask, parts = (
        points_to_mask(rasterize_stroke(stroke, annotations.shape), annotations.shape),
        [],
    )
    if annotations.ndim == 3:
        depth_axis = int(np.argmin(np.ptp(stroke, axis=0)))
        cut_mask = np.broadcast_to(cut_mask.any(axis=depth_axis, keepdims=True), annotations.shape)
    for mask in find_touched_objects(stroke, annotations, detections):
        slices = ndimage.find_objects(mask.view(np.uint8))[0]
        components = ndimage.label(mask[slices] & ~cut_mask[slices])[0]
        sizes = np.bincount(components.ravel())
        large_labels = 1 + np.flatnonzero(sizes[1:] >= MIN_PART_FRACTION * mask[slices].sum())
        if len(large_labels) > 1:
            nearest = ndimage.distance_transform_edt(
                ~np.isin(components, large_labels), return_indices=True
            )[1]
            for label in large_labels:
                parts.append(np.zeros_like(mask))
                parts[-1][slices] = mask[slices] & (components[*nearest] == label)
    if not parts:
        raise ValueError("Draw the stroke right across an object, from outside to outside.")
    return parts
