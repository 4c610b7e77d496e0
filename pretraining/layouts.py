"""The geometry of a generated scene: objects, and the structures that are not objects."""

import cv2
import numpy as np
from contours import sample_contours
from scipy.spatial import cKDTree
from skimage.measure import label as label_components
from targets import TARGETS, compute_depth, compute_targets

SCENE_SIZE = 192
SHAPE = (SCENE_SIZE, SCENE_SIZE)
GRID = np.indices(SHAPE).astype("f4")
MAX_OBJECT_COUNT = 1023
MIN_OBJECT_AREA = 6
# An amodal map describes the top object's whole shape, also where others occlude it.
OBJECT_MAPS = ("index", "amodal_depth", "amodal_relative_depth", "elevation", "nucleus_distance")
SCENE_MAPS = ("thickness", "outside_distance", "container_distance", "lines", "debris")
GEOMETRY = TARGETS + OBJECT_MAPS + SCENE_MAPS


def sample_log_uniform(rng, low, high):
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def sample_smooth_field(rng, wavelength):
    side = int(SCENE_SIZE / wavelength) + 2
    noise = rng.normal(size=(side, side)).astype("f4")
    return cv2.resize(noise, SHAPE, interpolation=cv2.INTER_CUBIC)


def compute_distance(mask):
    return cv2.distanceTransform(mask.astype("u1"), cv2.DIST_L2, 5).clip(0, 200)


def make_rotation(angle):
    return np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])


def sample_container(rng):
    """Return the signed distance into a well, a margin or a piece of tissue, or 200 for none."""
    kind = rng.choice(["none", "well", "margin", "tissue"], p=[0.72, 0.13, 0.08, 0.07])
    if kind == "none":
        return np.full(SHAPE, 200, "f4")
    if kind == "tissue":
        field = sample_smooth_field(rng, 110) + 0.15 * rng.random() * sample_smooth_field(rng, 15)
        mask = field > np.quantile(field[::4, ::4], rng.uniform(0.15, 0.6))
    else:
        radius = sample_log_uniform(rng, 70, 300)
        offset = rng.normal(size=2)
        offset *= max(radius - rng.uniform(0, 90), 0) / np.hypot(*offset)
        rotation = make_rotation(rng.choice([0, rng.uniform(0, 7)]))
        points = np.tensordot(rotation, GRID - (SCENE_SIZE / 2 + offset)[:, None, None], 1)
        exponent = rng.choice([2, 2, 5]) if kind == "well" else 30
        mask = (np.abs(points / radius) ** exponent).sum(axis=0) < 1
    return compute_distance(mask) - compute_distance(~mask)


def sample_lines(rng):
    """Return the coverage by cracks, scratches and fibres, which are not objects."""
    canvas = np.zeros((2 * SCENE_SIZE, 2 * SCENE_SIZE), "u1")
    jaggedness, width = rng.choice([0, 0.1, 0.4, 0.8]), sample_log_uniform(rng, 1.5, 10)
    points = np.zeros((0, 2))
    for _ in range(rng.choice([0, 1, 2, 4, 9], p=[0.72, 0.1, 0.08, 0.07, 0.03])):
        start = rng.uniform(0, 2 * SCENE_SIZE, 2)
        is_branch = len(points) and rng.random() < 0.5
        heading = rng.uniform(0, 7) + np.cumsum(rng.normal(size=140)) * 0.12 * rng.random()
        heading += jaggedness * rng.normal(size=140)
        steps = 5 * np.column_stack([np.cos(heading), np.sin(heading)])
        curve = np.cumsum(steps, axis=0)
        points = curve + (points[rng.integers(40, 100)] if is_branch else start - curve[70])
        widths = width * np.exp(0.25 * rng.normal() + 0.4 * jaggedness * rng.normal(size=139))
        vertices = points.astype(int).tolist()
        for first, second, thickness in zip(vertices, vertices[1:], widths, strict=False):
            cv2.line(canvas, first, second, 255, max(1, round(thickness)))
    return cv2.resize(canvas, SHAPE, interpolation=cv2.INTER_AREA) / 255


def sample_debris(rng, diameter):
    """Return the coverage by specks that are much smaller than the objects."""
    canvas = np.zeros(SHAPE, "u1")
    max_radius = np.clip(diameter * 0.09, 0.6, 3)
    for _ in range(int(sample_log_uniform(rng, 2, 200)) if rng.random() < 0.45 else 0):
        centre = rng.integers(0, 16 * SCENE_SIZE, 2).tolist()
        axes = (16 * max_radius * rng.uniform(0.15, 1, 2)).astype(int).tolist()
        value = int(rng.uniform(60, 255))
        cv2.ellipse(canvas, centre, axes, rng.uniform(0, 180), 0, 360, value, -1, cv2.LINE_8, 4)
    return canvas / 255


def sample_mosaic(rng, diameter, size_deviation):
    """Return the labels of a warped, weighted and possibly stretched Voronoi tessellation."""
    stretch = make_rotation(rng.uniform(0, 7)) * np.exp(rng.exponential(0.17) * np.array([1, -1]))
    side = 1.8 * SCENE_SIZE
    seeds = rng.uniform(-side / 2, side / 2, (int(side**2 / (0.8 * diameter**2)) + 4, 2))
    if size_deviation > 0.4:  # fine-grained and coarse-grained regions
        indices = ((seeds / side + 0.5) * SCENE_SIZE).astype(int)
        density = sample_smooth_field(rng, diameter * 1.5)[*indices.T]
        seeds = seeds[np.argsort(density + 0.5 * rng.normal(size=len(seeds)))]
        seeds = seeds[: max(4, int(0.6 * len(seeds)))]
    for _ in range(rng.integers(0, 9) if size_deviation < 0.4 else 0):  # a regular tissue
        distance, index = cKDTree(seeds).query(seeds, 2)
        repulsion = (diameter / (distance[:, 1:] + 1) - 1).clip(0, 3)
        seeds += 0.35 * (seeds - seeds[index[:, 1]]) * repulsion
    points = GRID - SCENE_SIZE / 2
    for wavelength in (0.3 * diameter + 2, diameter):
        amplitude = 0.25 * wavelength * rng.random() ** 2
        points = points + [amplitude * sample_smooth_field(rng, wavelength) for _ in range(2)]
    distance, index = cKDTree(seeds).query(points.reshape(2, -1).T @ stretch, 3)
    weights = np.exp(rng.normal(size=len(seeds)) * size_deviation * 0.5)
    labels = index[np.arange(len(index)), (distance / weights[index]).argmin(1)].reshape(SHAPE) + 1
    labels *= (rng.random(len(seeds) + 1) > rng.choice([0, 0, 0, 0.1, 0.4]))[labels]
    if rng.random() < 0.35:  # rounded corners and gaps
        is_interior = (compute_depth(labels) > 1).astype("f4")
        sigma = rng.uniform(0.05, 0.14) * diameter
        labels *= cv2.GaussianBlur(is_interior, (0, 0), sigma) > 1 - rng.uniform(0.4, 0.6) / sigma
    return np.unique(np.append(0, labels), return_inverse=True)[1][1:].reshape(SHAPE)


def describe_mosaic(rng, labels):
    """Return the `OBJECT_MAPS`, the thickness and the full areas of non-overlapping objects."""
    depth, areas = compute_depth(labels), np.bincount(labels.ravel()).clip(1)
    max_depths = np.ones(len(areas), "f4")
    np.maximum.at(max_depths, labels.ravel(), depth.ravel())
    centres = np.array([np.bincount(labels.ravel(), axis.ravel()) / areas for axis in GRID])
    centres += 0.25 * max_depths * rng.normal(size=centres.shape)
    nucleus_distance = np.hypot(*(GRID - centres[:, labels])) / max_depths[labels]
    relative_depth, elevation = depth / max_depths[labels], rng.uniform(0.7, 1, len(areas))[labels]
    maps = np.array([labels, depth, relative_depth, elevation, nucleus_distance], "f4")
    return maps * (labels > 0), np.sqrt(relative_depth), areas


def sample_poses(rng, diameter, contours, container, occupancy, accepted):
    """Yield (centre, angle) proposals. The caller appends the poses that it uses to `accepted`."""
    arrangements = ["uniform", "clustered", "aligned", "radial"]
    length = np.median([np.ptp(contour[:, 0]) for contour in contours]) * diameter
    width = np.median([np.ptp(contour[:, 1]) for contour in contours]) * diameter
    is_elongated = length > 2 * width
    weights = np.array([0.5, 0.35, 0.5 if is_elongated else 0.05, 0.06])
    arrangement = rng.choice(arrangements, p=weights / weights.sum())
    cohesion = rng.uniform(0.85 if arrangement == "aligned" else 0.3, 1)
    hub = rng.uniform(40, SCENE_SIZE - 40, 2)
    while True:
        centre, angle = rng.uniform(-5, SCENE_SIZE + 5, 2), rng.uniform(0, 2 * np.pi)
        if arrangement == "radial" and rng.random() < 0.97:
            centre = hub + make_rotation(angle)[0] * length * rng.uniform(0.3, 1)
        elif arrangement != "uniform" and accepted and rng.random() < cohesion:
            anchor, anchor_angle = accepted[rng.integers(len(accepted))]
            if arrangement == "aligned":
                side = rng.choice([-1, 1]) * rng.uniform(0.8, 1.15)
                beside = [0.3 * length * rng.normal(), side * width]
                offset = beside if rng.random() < 0.7 else [side * length, 0.2 * width]
                centre = anchor + offset @ make_rotation(anchor_angle)
                angle = anchor_angle + 0.12 * rng.normal()
            else:
                centre = (
                    anchor + make_rotation(rng.uniform(0, 7))[0] * rng.uniform(0.5, 1.3) * diameter
                )
        x, y = centre.clip(0, SCENE_SIZE - 1).astype(int)
        is_free = container[y, x] > 2 and not (occupancy[y, x] and rng.random() < 0.9)
        yield (centre, angle) if is_free and np.abs(centre - [x, y]).max() < diameter / 3 else None


def sample_shapes(rng, diameter, size_deviation, container, is_pile):
    """Return the `OBJECT_MAPS`, the thickness and the full areas of shapes that may overlap."""
    contours, has_constant_width = sample_contours(rng)
    if has_constant_width:
        size_deviation, diameter = 0.15 * size_deviation, max(1.15 * diameter, 12)
    coverage = rng.uniform(0.9, 2.4) if is_pile else 0.02 + 1.3 * rng.random() ** 2
    max_overlap = rng.uniform(0.3, 0.8) if is_pile else rng.choice([0.01, 0.06, 0.15, 0.3])
    occludes = is_pile or rng.random() < 0.4
    mean_area = 0.8 * diameter**2 * np.exp(2 * size_deviation**2)
    count = min(int(coverage * SCENE_SIZE**2 / mean_area) + 1, 600)
    scales = diameter * np.exp(np.clip(rng.normal(size=count) * size_deviation, -1.3, 1.5))
    if not is_pile:
        scales = np.sort(scales)[::-1]  # small objects fill the gaps between large ones
    maps, thickness = np.zeros((len(OBJECT_MAPS), *SHAPE), "f4"), np.zeros(SHAPE, "f4")
    accepted, areas = [], [0]
    poses = sample_poses(rng, diameter, contours, container, maps[0], accepted)
    for rank, scale in enumerate(scales):
        for _, pose in zip(range(min(40, 3000 // count)), poses, strict=False):
            if pose is None:
                continue
            points = (
                contours[rng.integers(len(contours))] @ make_rotation(pose[1]) * scale + pose[0]
            )
            start = np.maximum(points.min(axis=0).astype(int) - 2, 0)
            stop = np.minimum(points.max(axis=0).astype(int) + 3, SCENE_SIZE)
            if (stop <= start).any():
                continue
            box = np.s_[start[1] : stop[1], start[0] : stop[0]]
            vertices = ((points - start) * 16).astype("i4")
            mask = cv2.fillPoly(np.zeros((stop - start)[::-1], "u1"), [vertices], 1, shift=4) > 0
            is_occupied = maps[0][box] > 0
            if not mask.any() or is_occupied[mask].mean() > max_overlap:
                continue
            accepted.append(pose)
            areas.append(mask.sum())
            depth = compute_distance(mask)
            relative_depth = depth / depth.max()
            thickness[box] += np.sqrt(relative_depth)
            centre = np.unravel_index(depth.argmax(), depth.shape) + start[::-1]
            centre = centre + 0.2 * depth.max() * rng.normal(size=2)
            offsets = (GRID[:, *box] - centre[:, None, None]) * rng.uniform(0.8, 1.2, (2, 1, 1))
            is_visible = mask & ~is_occupied if occludes else depth > maps[1][box]
            elevation = 1 - rank / count if is_pile else rng.uniform(0.7, 1)
            values = (
                len(accepted),
                depth,
                relative_depth,
                elevation,
                np.hypot(*offsets) / depth.max(),
            )
            for target, value in zip(maps, values, strict=True):
                np.copyto(target[box], value, where=is_visible, casting="unsafe")
            break
    return maps, thickness, np.array(areas)


def sample_diameter(rng):
    """Return a scene's median object diameter: mostly near 22 pixels, and from 6 to 100."""
    if rng.random() < 0.2:
        return sample_log_uniform(rng, 6, 100)
    return float(np.clip(22 * np.exp(0.35 * rng.normal()), 8, 60))


def sample_geometry(seed):
    """Return the (maps, height, width) `GEOMETRY` of one scene."""
    rng = np.random.default_rng(seed)
    diameter, size_deviation = sample_diameter(rng), rng.uniform(0.05, 0.75)
    container = sample_container(rng)
    kind = rng.choice(["shapes", "pile", "mosaic", "empty"], p=[0.68, 0.11, 0.17, 0.04])
    if kind in ("shapes", "pile"):
        maps, thickness, areas = sample_shapes(
            rng, diameter, size_deviation, container, kind == "pile"
        )
    else:
        labels = np.zeros(SHAPE, int)
        if kind == "mosaic":
            labels = sample_mosaic(rng, max(diameter, 9), size_deviation)
            areas = np.bincount(labels.ravel()).clip(1)
            labels *= (np.bincount(labels.ravel(), container.ravel() > 0) > 0.5 * areas)[labels]
        maps, thickness, areas = describe_mosaic(rng, labels)

    # A sliver of an occluded object is rendered, but is not a target.
    indices = maps[0].astype(int)
    labels = label_components(indices, connectivity=2)
    part_areas = np.bincount(labels.ravel())[labels]
    labels *= part_areas >= np.maximum(MIN_OBJECT_AREA, 0.12 * areas[indices])
    maps[0] = np.where(indices > 0, (indices - 1) % MAX_OBJECT_COUNT + 1, 0)
    lines, debris = sample_lines(rng), sample_debris(rng, diameter)
    scene_maps = [thickness, compute_distance(indices == 0), container, lines, debris]
    return np.concatenate([compute_targets(labels), maps, scene_maps]).astype("f2")
