"""Plain NumPy references for kernels, and their inputs, shared by several test modules."""

import numpy as np

from napari_o2p.images.frames import ArrayPixelSource
from napari_o2p.pooling.descriptors import make_sampler


def compute_reference_pooling(rows, pooling):
    if pooling[0] == "1":
        return rows.max(axis=0) if pooling == "1max" else rows.mean(axis=0)
    matrix = (
        np.max([np.outer(row, row) for row in rows], axis=0)
        if pooling == "2max"
        else rows.T @ rows / len(rows)
    )
    if pooling == "log-2avg":
        values, vectors = np.linalg.eigh(matrix)
        matrix = vectors * np.log(values + 1e-3) @ vectors.T
    return matrix[np.triu_indices(len(matrix))]


def sample_feature(name, rgb_image, points):
    """Return the (points, sizes, values) samples that pooling starts from, at a step of 4."""
    sampler = make_sampler(name, ArrayPixelSource(np.moveaxis(rgb_image, -1, 0)), 3, 4, None)
    blocks = sampler.sample_points(points, np.zeros(2, int))
    samples = np.moveaxis(blocks, 0, 2).reshape(len(points), len(sampler.feature.sizes), -1)
    return samples[..., : sampler.feature_count]
