"""Simulated annotation effort for objects, and the scores of each protocol.

Annotations are label images with 1 on background and 2, 3, ... on whole objects.
"""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

import napari_o2p as o2p

# The shipped networks that have seen real images have seen only the training splits of these.
PRETRAINING_CASES = ("dsb2018", "ecoli_long", "usiigaci", "cornea", "leaves")
OBJECTS = (*PRETRAINING_CASES, "axon_fibres", "grains", "sand", "tissue_nuclei", "worms")
VOLUMES = ("bbbc050", "gland3d")
BACKGROUND = 1
OTHER_IMAGE_TRIAL_COUNT, OTHER_IMAGE_COUNT = 3, 8  # ten-outline models; training images
CLICK_TRIAL_COUNT = 2
MIN_FALSE_FRACTION = 0.7  # of a detection's area on background, for a user to delete it


def is_freely_licensed(group):
    """Return whether a group of images is generated or in the public domain."""
    return group.startswith("generated") or group == "dsb2018"


def match_objects(instances, detected, is_scored=True):
    """Return the IoUs above 0.5, and the total number of true and detected objects.

    As in panoptic quality, only pixels where `is_scored` count, and a detection with most of its
    area elsewhere is ignored. The rim of an excluded object is therefore no false positive.
    """
    is_scored = np.broadcast_to(is_scored, instances.shape)
    regions = o2p.Regions.from_labels(np.asarray(detected))
    regions = regions[regions.compute_means(is_scored[None])[:, 0] >= 0.5]
    true_objects = o2p.Regions.from_labels(instances * is_scored)
    labels = np.where(is_scored, true_objects.atoms.labels + 1, 0)  # 1 is scored background
    intersections = regions.count_overlaps(labels, len(true_objects) + 2).toarray()[:, 1:]
    areas, intersections = intersections.sum(axis=1, keepdims=True), intersections[:, 1:]
    ious = intersections / (areas + true_objects.areas - intersections)
    return ious[ious > 0.5], len(regions) + len(true_objects)


def _match_split(split, results):
    rows = zip(split.instances, results, split.classes, strict=True)
    return [
        match_objects(instances, detected, classes > 0) for instances, detected, classes in rows
    ]


def compute_split_f1(split, results):
    """Return the F1 at IoU > 0.5, counted over all images of a split."""
    ious, totals = zip(*_match_split(split, results), strict=True)
    return 2 * sum(map(len, ious)) / max(sum(totals), 1)


def compute_average_precision(split, results, min_iou=0.5):
    """Return the mean over images of TP / (TP + FP + FN), as StarDist and Cellpose report it."""
    counts = [(np.sum(ious > min_iou), total) for ious, total in _match_split(split, results)]
    return np.mean([matched / (total - matched) for matched, total in counts if total])


@dataclass
class Trial:
    """An image, its true `instances`, the mask of where those are known, and `annotations`."""

    image: np.ndarray
    instances: np.ndarray
    is_known: np.ndarray
    annotations: np.ndarray

    @property
    def channel_axis(self):
        return -1 if self.image.ndim > self.instances.ndim else None

    def compute_f1(self, detected):
        """Return the F1 on the objects that are not annotated."""
        is_scored = self.is_known & (self.annotations <= BACKGROUND)
        ious, total = match_objects(self.instances, detected, is_scored)
        return 2 * len(ious) / max(total, 1)


def sample_annotations(instances, count=10, seed=0):
    """Annotate `count` objects, half of them in one cluster, and six strokes of background."""
    rng, ids = np.random.default_rng(seed), np.setdiff1d(instances, 0)
    centroids = np.array(ndimage.center_of_mass(instances > 0, instances, ids))
    distances = np.linalg.norm(centroids - rng.choice(centroids), axis=1)
    cluster = ids[np.argsort(distances)[: count // 2]]
    selected = np.append(cluster, rng.permutation(np.setdiff1d(ids, cluster)))[:count]
    strokes, half_length = np.zeros(instances.shape, np.int32), min(instances.shape) // 3
    for view in (strokes, strokes.T) * 3:
        y, x = rng.integers(view.shape)
        view[y : y + 3, max(x - half_length, 0) : x + half_length] = BACKGROUND
    values = np.zeros(int(ids[-1]) + 1, np.int32)
    values[selected] = BACKGROUND + 1 + np.arange(len(selected))
    return strokes * ndimage.binary_erosion(instances == 0) + values[instances]


def make_trials(split, outline_count=10, image_count=6, min_object_count=15):
    """Make a trial for each of the first images that have at least `min_object_count` objects."""
    rows = zip(split.images, split.instances, split.classes, strict=True)
    crowded = [row for row in rows if len(np.unique(row[1])) > min_object_count][:image_count]
    return [
        Trial(image, instances, classes > 0, sample_annotations(instances, outline_count, seed))
        for seed, (image, instances, classes) in enumerate(crowded)
    ]


def sample_hundred_outlines(split, total_count=100, max_per_image=20):
    """Return the first images of a split that have objects, and annotations of each."""
    images, annotations = [], []
    for image, instances in zip(split.images, split.instances, strict=True):
        count = min(max_per_image, total_count, len(np.setdiff1d(instances, 0)))
        if count:
            annotations.append(sample_annotations(instances, count, seed=len(images)))
            images.append(image)
            total_count -= count
    return images, annotations


def annotate_three_slices(instances):
    """Fully annotate the slices at 30, 50 and 70% of the depth range that contains objects."""
    occupied = np.flatnonzero(instances.max(axis=(1, 2)))
    indices = [occupied[int(fraction * len(occupied))] for fraction in (0.3, 0.5, 0.7)]
    is_annotated = np.isin(range(len(instances)), indices)
    return (instances.astype(np.int32) + 1) * is_annotated[:, None, None]


def sample_clicks(trial, count=12):
    """Return the deepest point and the mask of some unannotated objects, and their diameter."""
    ids = np.setdiff1d(trial.instances[trial.annotations <= BACKGROUND], 0)
    masks = [trial.instances == k for k in np.random.default_rng(0).permutation(ids)[:count]]
    inner = (slice(1, -1),) * trial.instances.ndim
    depths = (ndimage.distance_transform_edt(np.pad(mask, 1))[inner] for mask in masks)
    points = [np.unravel_index(depth.argmax(), depth.shape) for depth in depths]
    area = np.median([mask.sum() for mask in masks])
    diameter = 2 * (area / np.pi) ** 0.5 if len(inner) == 2 else (6 * area / np.pi) ** (1 / 3)
    return list(zip(points, masks, strict=True)), float(diameter)


def find_correctable_errors(instances, detected, annotations):
    """Return the ids of the unannotated objects that are missed, and of the false detections."""
    regions = o2p.Regions.from_labels(detected)
    true_areas = np.bincount(instances.ravel())
    intersections = regions.count_overlaps(instances, len(true_areas)).toarray()
    ious = intersections / (regions.areas[:, None] + true_areas - intersections)
    missed_ids = np.flatnonzero((true_areas > 0) & (ious.max(axis=0, initial=0) <= 0.5))
    missed_ids = np.setdiff1d(missed_ids, np.append(instances[annotations > BACKGROUND], 0))
    return missed_ids, regions.ids[intersections[:, 0] > MIN_FALSE_FRACTION * regions.areas]


def compute_correction_curve(
    trial, update, gesture_count=20, use_rejections=True, min_error_count=0
):
    """Return the number of errors before the first gesture, and after each.

    A gesture outlines a missed object or deletes a false detection, chosen at random. Deleting adds
    a rejection as in the window or, without `use_rejections`, annotates background.
    ``update(annotations, rejections)`` returns the instances that the window would show.
    Returns None if there are fewer than `min_error_count` errors at the start.
    """
    rng, annotations, rejections = np.random.default_rng(0), trial.annotations.copy(), []
    is_known, error_counts = trial.is_known | (annotations > BACKGROUND), []
    while len(error_counts) <= gesture_count:
        detected = np.asarray(update(annotations.copy(), list(rejections)))
        ious, total = match_objects(trial.instances, detected * is_known, is_known)
        error_counts.append(total - 2 * len(ious))
        if error_counts[0] < min_error_count:
            return None
        missed_ids, false_ids = find_correctable_errors(
            trial.instances, detected * is_known, annotations
        )
        if not len(missed_ids) and not len(false_ids):
            break
        index = rng.integers(len(missed_ids) + len(false_ids))
        if index < len(missed_ids):
            annotations[trial.instances == missed_ids[index]] = annotations.max() + 1
            continue
        mask = detected == false_ids[index - len(missed_ids)]
        if use_rejections:
            rejections.append(mask)
        else:
            annotations[mask & is_known & (annotations == 0)] = BACKGROUND
    return np.pad(error_counts, (0, gesture_count + 1 - len(error_counts)), "edge")
