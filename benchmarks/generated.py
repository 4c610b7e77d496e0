"""Generated scenes of many kinds of objects, in 2D and 3D, with their true masks."""

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree
from scipy.stats import special_ortho_group

SCENE_TYPES = (
    "round",
    "round",
    "irregular",
    "irregular",
    "rods",
    "mosaic",
    "mixed",
    "hollow",
    "rings",
)


def make_noise(rng, shape, sigma):
    field = ndimage.gaussian_filter(rng.standard_normal(shape, np.float32), sigma)
    return field / field.std()


def make_mosaic(rng, shape, radius):
    points = rng.uniform(
        0, shape, (int(3 * np.prod(shape) / (2 * radius) ** len(shape)), len(shape))
    )
    pairs = KDTree(points).query_pairs(rng.uniform(0.7, 1.3) * radius, output_type="ndarray")
    coordinates = np.indices(shape) + [
        rng.uniform(0, 2) * make_noise(rng, shape, radius / 2) for _ in shape
    ]
    labels = 1 + KDTree(np.delete(points, pairs[:, 1], 0)).query(np.moveaxis(coordinates, 0, -1))[1]
    is_absent = rng.random(labels.max() + 1) < rng.choice([0, 0, 0.15])
    return labels * ~is_absent[labels]


def scatter_objects(rng, shape, radius, scene_type):
    """Return labels of objects that deform each other where they would overlap."""
    ndim, labels, depth = len(shape), np.zeros(shape, int), np.ones(shape)
    size_sigma, max_overlap = rng.uniform(0.05, 0.35), rng.uniform(0.02, 0.35)
    max_elongation = rng.choice([3, 6, 15]) if scene_type == "rods" else rng.uniform(1.1, 2.5)
    roughness = rng.uniform(0.15, 0.4) if scene_type == "irregular" else rng.uniform(0, 0.08)
    bumps = roughness * make_noise(rng, shape, radius * rng.uniform(0.3, 0.7))
    coverage, clustering, centres = rng.uniform(0.12, 0.6), rng.random(), []
    for _ in range(500):
        size = radius * np.exp(size_sigma * rng.normal())
        size *= rng.uniform(2.5, 5) if scene_type == "mixed" and rng.random() < 0.1 else 1
        length = size * rng.uniform(1 + (max_elongation - 1) / 4, max_elongation)
        centre = rng.uniform(0, shape)
        if centres and rng.random() < clustering:
            centre = centres[rng.integers(len(centres))] + rng.normal(0, 2 * radius, ndim)
        extent = 1.5 * length if scene_type != "rods" else length + 2
        box = tuple(
            slice(*np.clip([c - extent, c + extent], 0, n).astype(int))
            for c, n in zip(centre, shape, strict=True)
        )
        offsets = (np.moveaxis(np.mgrid[box], 0, -1) - centre) @ special_ortho_group.rvs(
            ndim, random_state=rng
        )
        along = np.abs(offsets[..., 0])
        offsets[..., 0] = (
            (along - length + size).clip(0) if scene_type == "rods" else along * size / length
        )
        distance = np.linalg.norm(offsets, axis=-1) / size + bumps[box]
        components = ndimage.label(distance < 1)[0]
        if not components.any():
            continue
        inside = components == 1 + np.bincount(components.ravel())[1:].argmax()
        existing_labels = labels[box][inside]
        if np.mean(existing_labels > 0) < max_overlap and (
            not existing_labels.any() or distance[inside][existing_labels > 0].min() > 0.3
        ):
            centres.append(centre)
            is_nearer = inside & (distance < depth[box])
            labels[box][is_nearer], depth[box][is_nearer] = len(centres), distance[is_nearer]
        if len(centres) > 24 and np.mean(labels > 0) > coverage:
            break
    return labels


def render_image(rng, labels, radius, scene_type):
    """Render fluorescence, phase contrast or relief, with random texture, debris, blur and
    noise."""
    shape, inside = labels.shape, labels > 0
    outline = ndimage.morphological_gradient(labels, 3) > 0
    depth = ndimage.distance_transform_edt(~outline)
    relative = (
        depth / np.maximum(ndimage.maximum(depth, labels, range(labels.max() + 1)), 1)[labels]
    )
    brightness = np.exp(rng.uniform(0.05, 0.45) * rng.normal(size=labels.max() + 1))[labels]
    membrane = scene_type in ("mosaic", "hollow")
    body = rng.choice([0, 0.3] if membrane else [0.2, 1, 1])
    profile = body * (1 + rng.uniform(-0.2, 1) * (np.sqrt(relative) - 1) * 0.7)
    if scene_type == "hollow":
        profile = 1.0 * (relative < rng.uniform(0.3, 0.6))
    grain = rng.uniform(0, 0.25) if body > 0.5 else rng.uniform(0.03, 0.35)
    image = inside * brightness * (profile + grain * make_noise(rng, shape, rng.uniform(0.6, 2.5)))
    line = rng.uniform(0.3, 1) if body < 0.5 else rng.uniform(0, 0.5) * rng.integers(2)
    gaps = (1 + rng.uniform(0, 0.7) * make_noise(rng, shape, 3)).clip(0)
    image += rng.choice([-1, 1]) * line * gaps * np.exp(-((depth / rng.uniform(0.5, 2)) ** 2))
    specks = make_noise(rng, shape, radius * rng.uniform(0.15, 0.6)) > rng.uniform(2.3, 4)
    image += rng.uniform(-0.5, 1) * specks
    if rng.random() < 0.35:  # a halo
        image -= rng.uniform(0.3, 0.9) * ndimage.gaussian_filter(image, rng.uniform(2, 5))
    if rng.random() < 0.15:  # relief
        image = 0.3 * image + np.gradient(ndimage.gaussian_filter(image, 1), axis=-1) * 3
    image += rng.uniform(0, 0.1) * make_noise(rng, shape, rng.uniform(1, 6)) * ~inside
    image += rng.uniform(0, 0.15) * make_noise(rng, shape, 25)
    image = ndimage.gaussian_filter(image, rng.uniform(0.4, 1.4))
    image += rng.normal(0, rng.uniform(0.01, 0.12), shape)
    return (rng.choice([-1, 1]) * image).astype(np.float32)


def make_scene(seed, ndim=2):
    """Return an image and its instances."""
    rng, scene_type = np.random.default_rng([seed, ndim]), SCENE_TYPES[seed % len(SCENE_TYPES)]
    radius = rng.uniform(
        *{"rods": (2.5, 6), "mixed": (4, 7), "hollow": (9, 14), "rings": (9, 16)}.get(
            scene_type, (4.5, 12)
        )
    )
    radius = radius if ndim == 2 else min(radius, 8)
    shape = (int(np.clip(radius * 26, 200, 300)),) * 2 if ndim == 2 else (48, 80, 80)
    labels = (
        make_mosaic(rng, shape, radius)
        if scene_type == "mosaic"
        else scatter_objects(rng, shape, radius, scene_type)
    )
    labels = np.unique(np.append(0, labels), return_inverse=True)[1][1:].reshape(shape)
    if scene_type == "rings":  # the hole is background
        depth = ndimage.distance_transform_edt(ndimage.morphological_gradient(labels, 3) == 0)
        labels = labels * (depth < rng.uniform(1.5, 4))
    return render_image(rng, labels, radius, scene_type), labels
