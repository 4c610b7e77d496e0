"""The per-pixel training targets of an instance image."""

import cv2
import numba
import numpy as np

TARGETS = ("flow_y", "flow_x", "depth", "relative_depth", "log_diameter")
SWEEP_COUNT = 28


@numba.njit(cache=True)
def diffuse_heat(labels, is_source):
    """Return the heat after Gauss-Seidel sweeps in four directions. It is 0 outside each object."""
    height, width = labels.shape
    heat = np.zeros((height, width))
    for sweep in range(SWEEP_COUNT):
        for row in range(1, height - 1):
            y = row if sweep & 1 else height - 1 - row
            for column in range(1, width - 1):
                x = column if sweep & 2 else width - 1 - column
                if labels[y, x]:
                    total = 1.0 * is_source[y, x]
                    for dy in range(-1, 2):
                        for dx in range(-1, 2):
                            total += heat[y + dy, x + dx] * (labels[y + dy, x + dx] == labels[y, x])
                    heat[y, x] = total / 9
    return heat


def compute_flow(labels, relative_depth):
    """Return the (2, height, width) unit vectors towards a central pixel of each object."""
    ys, xs = np.nonzero(labels)
    values = labels[ys, xs]
    areas = np.bincount(values).clip(1)
    distances = sum((a - (np.bincount(values, a) / areas)[values]) ** 2 for a in (ys, xs))
    order = np.argsort(distances + 1e6 * (relative_depth[ys, xs] < 0.6))
    sources = order[np.unique(values[order], return_index=True)[1]]
    padded, is_source = np.pad(labels, 1), np.zeros(np.add(labels.shape, 2), bool)
    is_source[ys[sources] + 1, xs[sources] + 1] = True
    heat = diffuse_heat(padded, is_source)

    def get_neighbour_heat(dy, dx):
        index = ys + 1 + dy, xs + 1 + dx
        return heat[index] * (padded[index] == values)

    gradient = [get_neighbour_heat(a, b) - get_neighbour_heat(-a, -b) for a, b in ((1, 0), (0, 1))]
    flow = np.zeros((2, *labels.shape), "f4")
    flow[:, ys, xs] = gradient / (np.hypot(*gradient) + 1e-300)
    return flow


def compute_depth(labels):
    """Return the distance from the background or another object: 1 on an object's outer pixels."""
    padded = np.pad(labels, 1, mode="edge")
    neighbours = padded[2:, 1:-1], padded[:-2, 1:-1], padded[1:-1, 2:], padded[1:-1, :-2]
    is_interior = np.all([neighbour == labels for neighbour in neighbours], axis=0) | (labels == 0)
    distances = cv2.distanceTransform(is_interior.astype("u1"), cv2.DIST_L2, 5)
    return (distances.clip(0, 200) + 1) * (labels > 0)


def compute_targets(labels):
    """Return the `TARGETS` of `labels`, in which each object is connected."""
    if not labels.any():
        return np.zeros((len(TARGETS), *labels.shape), "f4")
    depth = compute_depth(labels)
    max_depths = np.ones(labels.max() + 1, "f4")
    np.maximum.at(max_depths, labels.ravel(), depth.ravel())
    relative_depth = depth / max_depths[labels]
    log_diameters = 0.5 * np.log(4 / np.pi * np.bincount(labels.ravel()).clip(1))
    flow = compute_flow(labels, relative_depth)
    return np.array([*flow, depth, relative_depth, log_diameters[labels] * (labels > 0)], "f4")
