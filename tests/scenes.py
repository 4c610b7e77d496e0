"""Small synthetic images with their ground truth."""

import numpy as np
from scipy import ndimage


def make_textures(seed=0, shape=(96, 136), values=(2, 300)):
    """Return an image of a smooth and a grainy area of equal mean, its ground truth, and two
    strokes."""
    rng = np.random.default_rng(seed)
    y, x = np.indices(shape)[-2:]
    grainy = x + 8 * np.sin(y / 11 + seed) > shape[-1] / 2
    noise = rng.standard_normal(shape)
    image = 120 + np.where(grainy, 25 * noise, 60 * ndimage.gaussian_filter(noise, 2.5))
    ground_truth = np.where(grainy, values[1], values[0]).astype(np.uint16)
    annotations = np.zeros_like(ground_truth)
    for columns in (np.s_[8:40], np.s_[-40:-8]):
        annotations[..., 40:43, columns] = ground_truth[..., 40:43, columns]
    return image.clip(0, 255).astype(np.uint8), ground_truth, annotations


def make_cells(seed=0, shape=(150, 190), radius=8):
    """Round cells, of which some touch: the image, instances, and classes 2 (even) and 7
    (grainy)."""
    rng = np.random.default_rng(seed)
    centres = np.empty((0, 2))
    for point in rng.uniform(
        radius, np.array(shape) - radius, (shape[0] * shape[1] // (11 * radius**2), 2)
    ):
        if np.all(np.hypot(*(centres - point).T) > 1.9 * radius):
            centres = np.vstack([centres, point])
    seeds = np.zeros(shape, np.int32)
    seeds[*centres.astype(int).T] = np.arange(1, len(centres) + 1)
    distance, nearest = ndimage.distance_transform_edt(seeds == 0, return_indices=True)
    instances = seeds[*nearest] * (distance < radius)
    classes = np.where(instances % 2, 2, 7) * (instances > 0)
    body = (instances > 0) * (150 - 60 * (distance / radius) ** 2)
    image = (
        20
        + ndimage.gaussian_filter(body, 0.7)
        + rng.standard_normal(shape) * np.where(classes == 7, 22, 4)
    )
    return image.clip(0, 255).astype(np.uint8), instances, classes


def make_point_annotations(instances, classes, count=10):
    """Annotate one pixel in each of the first `count` regions."""
    annotations = np.zeros_like(classes)
    for centre in ndimage.center_of_mass(instances > 0, instances, range(1, count + 1)):
        index = tuple(np.round(centre).astype(int))
        annotations[index] = classes[index]
    return annotations


def compute_f1(ground_truth, detected):
    """Return the F1 of objects at IoU > 0.5, independently of the package's metric."""
    detected_labels = np.unique(detected[detected > 0])
    true_labels = np.unique(ground_truth[ground_truth > 0])
    match_count = 0
    for value in true_labels:
        mask = ground_truth == value
        match_count += any(
            np.sum(mask & (detected == k)) > 0.5 * np.sum(mask | (detected == k))
            for k in np.unique(detected[mask])
            if k
        )
    return 2 * match_count / (len(detected_labels) + len(true_labels))


def make_read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


# Equivalent representations of one image.
ARRAY_CONVERSIONS = {
    "uint16": lambda a: a.astype(np.uint16) * 257,
    "12 bits": lambda a: a.astype(np.uint16) * 16,
    "signed": lambda a: a.astype(np.int16) - 1000,
    "big-endian": lambda a: a.astype(">u2"),
    "float16": lambda a: a.astype(np.float16),
    "tiny floats": lambda a: a * 1e-9,
    "offset floats": lambda a: a + 1e9,
    "Fortran": np.asfortranarray,
    "strided": lambda a: a[::-1].repeat(2, 1)[::-1, ::2],
    "read-only": make_read_only,
}
