"""Generated objects of several shapes, in 2D and 3D, and typical annotations of them."""

import numpy as np
from scipy import ndimage

BACKGROUND = 999


def render_image(brightness, seed=0, blur=0.7):
    noise = np.random.default_rng(seed).standard_normal(brightness.shape)
    image = 20 + ndimage.gaussian_filter(brightness.astype(float), blur) + 5 * noise
    return image.clip(0, 255).astype(np.uint8)


def label_nearest_centres(seed, shape, gap, margin, spacing=None):
    """Return the label of the nearest of some random centres, `gap` apart, and its distance."""
    spacing = np.ones(len(shape)) if spacing is None else np.array(spacing)
    size, centres = shape * spacing, np.empty((0, len(shape)))
    attempt_count = int(2 * np.prod(size / gap))
    for point in np.random.default_rng(seed).uniform(
        margin, size - margin, (attempt_count, len(shape))
    ):
        if np.all(np.linalg.norm(centres - point, axis=1) > gap):
            centres = np.vstack([centres, point])
    seeds = np.zeros(shape, np.int32)
    seeds[*(centres / spacing).astype(int).T] = np.arange(1, len(centres) + 1)
    distance, indices = ndimage.distance_transform_edt(seeds == 0, spacing, return_indices=True)
    return seeds[*indices], distance


def make_balls(seed=0, shape=(32, 56, 64), radius=5, spacing=None, gap=2.0):
    """Bright balls or discs, whose centres lie `gap` radii apart or more: image and instances."""
    nearest, distance = label_nearest_centres(seed, shape, gap * radius, radius + 1, spacing)
    inside = distance < radius
    return render_image(inside * (150 - 60 * (distance / radius) ** 2), seed, 0.5), nearest * inside


def make_tissue(seed=0, shape=(130, 160)):
    """Cells with bright walls that fill the whole frame."""
    instances = label_nearest_centres(seed, shape, 17, 0)[0]
    walls = ndimage.morphological_gradient(instances, 2) > 0
    return render_image(40 + 150 * walls, seed), instances


def make_rods(seed=0, shape=(260, 300), length=140, width=5):
    """Long thin rods in all directions, which do not touch."""
    rng, (y, x), instances = np.random.default_rng(seed), np.indices(shape), np.zeros(shape, int)
    for top, left, angle in rng.uniform(
        (20, 20, 0), (shape[0] - 20, shape[1] - 20, np.pi), (60, 3)
    ):
        along = abs((y - top) * np.sin(angle) + (x - left) * np.cos(angle)) - length / 2
        across = abs((y - top) * np.cos(angle) - (x - left) * np.sin(angle)) - width / 2
        if not instances[(along < 4) & (across < 4)].any():
            instances[(along < 0) & (across < 0)] = instances.max() + 1
    return render_image(140 * (instances > 0), seed), instances


def make_mixed_sizes(seed=0, shape=(190, 240)):
    """Many small discs, and two that are seven times as wide, with the values 1 and 2."""
    small = make_balls(seed, shape, 5, gap=4)[1]
    instances, (y, x) = np.where(small, small + 2, 0), np.indices(shape)
    for value, (top, left) in enumerate([(55 + 9 * seed, 60), (130, 180 - 9 * seed)], 1):
        distance = np.hypot(y - top, x - left)
        instances[np.isin(instances, instances[distance < 39])] = 0
        instances[distance < 35] = value
    return render_image(140 * (instances > 0), seed), instances


def make_glands(seed=0, shape=(330, 400), radius=36):
    """Thick bright rings, each one object with its lumen, which looks like background."""
    nearest, distance = label_nearest_centres(seed, shape, 2.3 * radius, radius)
    wall = (distance < radius) & (distance > 0.7 * radius)
    return render_image(140 * wall, seed), nearest * (distance < radius)


def make_photo(seed=0, shape=(120, 150)):
    """A colour photo of one large red ellipse on mottled green."""
    rng, (y, x) = np.random.default_rng(seed), np.indices(shape)
    top, left = rng.uniform(0.4, 0.6, 2) * shape
    inside = np.hypot((y - top) / shape[0], (x - left) / shape[1]) < rng.uniform(0.2, 0.3)
    texture = 150 * ndimage.gaussian_filter(rng.standard_normal(shape), 4)
    channels = [
        render_image(np.where(inside, foreground, background) + texture, 3 * seed + n)
        for n, (foreground, background) in enumerate([(180, 50), (60, 130), (40, 60)])
    ]
    return np.stack(channels, axis=-1), inside.astype(np.uint8)


def annotate_objects(instances, count=10, strokes=True):
    """Annotate the first `count` objects and, with `strokes`, some rows of background."""
    annotations = instances * (instances <= count)
    if strokes:
        is_background = ~ndimage.binary_dilation(instances, iterations=2)
        annotations[..., 20::50, :][is_background[..., 20::50, :]] = BACKGROUND
    return annotations


def annotate_slices(instances, *sections):
    """Annotate whole slices, each given as (axis, index)."""
    annotations, complete = np.zeros_like(instances), np.where(instances, instances, BACKGROUND)
    for axis, index in sections:
        annotations.swapaxes(0, axis)[index] = complete.swapaxes(0, axis)[index]
    return annotations


def get_centroid(instances, value):
    return tuple(np.argwhere(instances == value).mean(axis=0).round().astype(int).tolist())


def annotate_sections(instances, values, axis=0):
    """Annotate each object in `values` on the slice through its centroid."""
    annotations = np.zeros_like(instances)
    for value in values:
        section = (slice(None),) * axis + (get_centroid(instances, value)[axis],)
        annotations[section][instances[section] == value] = value
    return annotations


def compute_iou(first, second):
    return np.sum(first & second) / np.sum(first | second)


def find_matching_object(mask, detected):
    """Return the mask of the detected object that covers most of `mask`."""
    return detected == 1 + np.bincount(detected[mask], minlength=2)[1:].argmax()


def compute_f1(ground_truth, detected):
    """Return the F1 of objects at IoU > 0.5. Unlike that of `scenes`, it is fast on volumes."""
    detected_labels, true_labels = (
        np.unique(np.append(0, a), return_inverse=True)[1] for a in (detected, ground_truth)
    )
    table = np.zeros((detected_labels.max() + 1, true_labels.max() + 1))
    np.add.at(table, (detected_labels, true_labels), 1)
    union = table.sum(axis=0) + table.sum(axis=1)[:, None] - table
    return 2 * np.sum((table > 0.5 * union)[1:, 1:]) / (detected_labels.max() + true_labels.max())
