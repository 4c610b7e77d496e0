"""Lines and trees of known length, width and topology."""

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

# Segments in a plane, with their numbers of branch points and end points.
SHAPES = {
    "line": ([[(0, 0), (100, 0)]], 0, 2),
    "fork": ([[(0, 0), (60, 0)], [(60, 0), (100, 35)], [(60, 0), (100, -35)]], 1, 3),
    "cross": ([[(0, 0), (100, 0)], [(50, -50), (50, 50)]], 1, 4),
    "comb": ([[(0, 0), (120, 0)], [(40, 0), (40, 45)], [(80, 0), (105, -40)]], 2, 4),
}


def make_tree(name, seed, spacing, radius, roughness=0.0):
    """Return a mask of a shape in a random direction, and its length."""
    rng, ndim = np.random.default_rng(seed), len(spacing)
    segments = np.pad(np.array(SHAPES[name][0], float), [(0, 0), (0, 0), (0, 1)])
    rotation = Rotation.from_rotvec([0, 0, rng.uniform(0, 2 * np.pi)])
    if ndim == 3:
        rotation = Rotation.random(rng=rng)
    segments = (segments @ rotation.as_matrix().T)[..., :ndim]
    length = np.linalg.norm(segments[:, 1] - segments[:, 0], axis=1).sum()
    return draw_tubes(segments, spacing, radius, roughness, rng), length


def draw_tubes(segments, spacing, radius, roughness=0.0, rng=None):
    """Return the pixels within `radius` of a segment; the edge's std is `roughness`."""
    margin = radius + 4 * roughness + 2 * max(spacing)
    segments = segments - segments.min(axis=(0, 1)) + margin
    if rng is not None:
        segments = segments + rng.uniform(0, spacing)
    shape = np.ceil((segments.max(axis=(0, 1)) + margin) / spacing).astype(int)
    points = (np.moveaxis(np.indices(shape), 0, -1) * spacing).astype(np.float32)
    distances = np.full(shape, np.inf)
    for start, stop in segments.astype(np.float32):
        direction = stop - start
        along = ((points - start) @ direction / (direction @ direction)).clip(0, 1)
        offsets = points - start - along[..., None] * direction
        distances = np.minimum(distances, np.linalg.norm(offsets, axis=-1))
    if roughness:
        noise = ndimage.gaussian_filter(rng.normal(size=shape), 0.8)
        distances += (noise / noise.std()).clip(-2.5, 2.5) * roughness
    return distances <= radius
