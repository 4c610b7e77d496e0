"""Random closed contours in several shape families."""

import cv2
import numpy as np
from scipy import ndimage as ndi
from scipy.spatial import ConvexHull

ANGLES = np.linspace(0, 2 * np.pi, 64, endpoint=False)
DIRECTIONS = np.column_stack([np.cos(ANGLES), np.sin(ANGLES)])


def sample_blob(rng, roughness, elongation, amplitude=0.35):
    harmonics = np.arange(2, 12)[:, None]
    phases = rng.uniform(0, 2 * np.pi, harmonics.shape)
    weights = amplitude * roughness * rng.normal(size=harmonics.shape) / harmonics**1.15
    radii = np.exp((weights * np.cos(harmonics * ANGLES + phases)).sum(axis=0))
    return DIRECTIONS * radii[:, None] * [1 + rng.random() * (elongation - 1), 1]


def sample_ellipse(rng, roughness, elongation):
    return sample_blob(rng, roughness, elongation, amplitude=0.08)


def subdivide_polygon(vertices, roughness):
    """Return 8 points for each edge, with corners that are rounder at low `roughness`."""
    points = np.linspace(vertices, np.roll(vertices, -1, axis=0), 8, endpoint=False, axis=1)
    return ndi.gaussian_filter1d(points.reshape(-1, 2), 3.3 - 3 * roughness, axis=0, mode="wrap")


def sample_fragment(rng, roughness, elongation):
    points = rng.uniform(-1, 1, (rng.integers(6, 16), 2))
    points = subdivide_polygon(points[ConvexHull(points).vertices], roughness)
    points += 0.03 * roughness * rng.normal(size=points.shape)
    return points * [1 + rng.random() * (elongation - 1), 1]


def sample_crystal(rng, roughness, elongation):
    vertex_count = rng.choice([3, 4, 4, 4, 6])
    angles = (np.arange(vertex_count) + 0.5) * 2 * np.pi / vertex_count
    points = subdivide_polygon(np.column_stack([np.cos(angles), np.sin(angles)]), 0.9)
    return points * [1 + rng.uniform(0.5, 2) * (elongation - 1), 1]


def sweep_profile(rng, length, curvature, get_half_width):
    """Return the contour round a random curve, whose parameter runs from -1 to 1."""
    parameter = -np.cos(np.linspace(0, np.pi, 40))
    wave = np.sin(rng.uniform(2, 5) * parameter + rng.uniform(0, 7))
    heading = curvature * (rng.normal() * parameter + 0.7 * rng.normal() * wave)
    tangents = np.column_stack([np.cos(heading), np.sin(heading)])
    centres = np.cumsum(tangents * np.gradient(parameter)[:, None], axis=0) * length / 2
    normals = tangents[:, ::-1] * [-1, 1] * get_half_width(parameter)[:, None]
    return np.vstack([centres + normals, (centres - normals)[::-1]])


def sample_rod(rng, roughness, elongation):
    length = max(1.3, 2.2 * elongation * np.exp(0.35 * rng.normal()))

    def get_half_width(parameter):
        cap = (np.abs(parameter) * length - (length - 1)).clip(0, 1)
        return 0.5 * np.sqrt(1 - cap**2)

    return sweep_profile(rng, length, 0.05 * roughness * length**0.8, get_half_width)


def sample_worm(rng, roughness, elongation):
    length, taper = rng.uniform(0.75, 1.25) * (5 + 4 * elongation), rng.uniform(2, 6)
    curvature = 1.1 * roughness * rng.choice([0.15, 1])
    return sweep_profile(rng, length, curvature, lambda t: 0.5 * (1 - np.abs(t) ** taper) ** 0.6)


def sample_spindle(rng, roughness, elongation):
    length, centre = rng.uniform(2, 4.5) * elongation, rng.uniform(-0.4, 0.4)
    width = rng.uniform(0.25, 0.7)

    def get_half_width(parameter):
        body = 0.08 + 0.45 * np.exp(-(((parameter - centre) / width) ** 2))
        return body * (1 - parameter**8) * np.exp(0.15 * roughness * rng.normal(size=40))

    return sweep_profile(rng, length, 0.4 * roughness, get_half_width)


def sample_paddle(rng, roughness, elongation):
    """Return a blade on a stalk, such as a leaf, a spore or a flagellate."""
    stalk_end, tip = rng.uniform(-1, 0), rng.uniform(0.4, 0.9)

    def get_half_width(parameter):
        blade = (2 * (parameter - stalk_end) / (1 - stalk_end) - 1).clip(-1, 1)
        return np.maximum(0.5 * (1 - blade**2) ** tip, 0.07 * (parameter < 0.5))

    length = rng.uniform(1, 1.3) * elongation**0.7 * 2 / (1 - stalk_end)
    return sweep_profile(rng, length, 0.15, get_half_width)


def sample_spread_cell(rng, roughness, elongation):
    """Return concave arcs between 3 to 8 adhesion points."""
    count = rng.integers(3, 9)
    angles = (np.arange(count) + rng.uniform(-0.4, 0.4, count)) * 2 * np.pi / count
    vertices = np.column_stack([np.cos(angles), np.sin(angles)])
    vertices *= np.exp(0.35 * rng.normal(size=(count, 1)))
    following, t = np.roll(vertices, -1, axis=0), np.linspace(0, 1, 10)[:-1, None, None]
    controls = (vertices + following) / 2 * rng.uniform(0.8 - 0.8 * roughness, 1.3, (count, 1))
    points = (1 - t) ** 2 * vertices + 2 * t * (1 - t) * controls + t**2 * following
    points = points.transpose(1, 0, 2).reshape(-1, 2)
    points += 0.025 * rng.normal(size=points.shape)
    return points * [1 + 2 * rng.random() * (elongation - 0.8), 1]


def sample_star(rng, roughness, elongation):
    points = sample_blob(rng, roughness, 1)
    for direction in rng.uniform(0, 2 * np.pi, rng.integers(1, 6)):
        process = np.exp((np.cos(ANGLES - direction) - 1) * rng.uniform(10, 90))
        points += DIRECTIONS * (rng.uniform(0.3, 2) * process)[:, None]
    return points * [1 + rng.random() * (elongation - 1), 1]


def sample_kidney(rng, roughness, elongation):
    points = sample_blob(rng, 0.5 * roughness, elongation + 0.4)
    points[:, 1] += rng.uniform(0.1, 0.6) * points[:, 0] ** 2 / np.abs(points[:, 0]).max()
    return points


FAMILY_PROBABILITIES = {
    sample_ellipse: 0.23,
    sample_blob: 0.16,
    sample_fragment: 0.13,
    sample_crystal: 0.04,
    sample_rod: 0.12,
    sample_worm: 0.07,
    sample_spindle: 0.05,
    sample_paddle: 0.05,
    sample_spread_cell: 0.08,
    sample_star: 0.04,
    sample_kidney: 0.03,
}
# In these families, the objects of a scene differ in length and hardly in width.
CONSTANT_WIDTH_FAMILIES = (sample_rod, sample_worm)


def sample_contours(rng, count=32):
    """Return `count` (points, 2) contours of one population, and whether their width is constant.

    Their median area is that of a disc of diameter 1.
    """
    families, probabilities = zip(*FAMILY_PROBABILITIES.items(), strict=True)
    selected = list(rng.choice(families, rng.choice([1, 1, 2]), p=probabilities))
    if selected[0] in (sample_spread_cell, sample_spindle):
        selected += [sample_spread_cell, sample_spindle, rng.choice([sample_ellipse, sample_star])]
    has_constant_width = selected[0] in CONSTANT_WIDTH_FAMILIES
    if has_constant_width:
        selected = selected[:1]
    roughness, elongation = rng.random(), 1 + min(rng.exponential(0.6), 2.5)
    contours = [rng.choice(selected)(rng, roughness, elongation) for _ in range(count)]
    areas = np.array([max(cv2.contourArea(points.astype("f4")), 1e-3) for points in contours])
    if has_constant_width:
        areas[:] = np.median(areas)
    scales = np.sqrt(np.pi / 4 / areas)
    scaled = [(c - c.mean(axis=0)) * scale for c, scale in zip(contours, scales, strict=True)]
    return scaled, has_constant_width
