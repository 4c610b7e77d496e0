"""The watershed that splits particles, against a definition by connected superlevel sets."""

from itertools import product

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from napari_o2p.jobs.postprocessing.separation import (
    MAX_NECK_RATIO,
    MIN_NECK_DEPTH,
    _split_at_necks,
)


def find_persistent_cores(depth):
    """Return a mask around each peak that no path above its neck level joins to a higher peak."""
    footprint = np.ones((3,) * depth.ndim)
    is_peak = (depth > 0) & (depth == ndimage.maximum_filter(depth, footprint=footprint))
    cores = []
    for index in zip(*np.nonzero(is_peak), strict=True):
        neck_level = min(MAX_NECK_RATIO * depth[index], depth[index] - MIN_NECK_DEPTH)
        components = ndimage.label(depth > max(neck_level, 0), footprint)[0]
        core = components == components[index]
        if depth[core].max() == depth[index]:
            cores.append(core)
    return cores


@given(
    st.integers(0, 10**6),
    st.sampled_from([((30, 37), (1, 1)), ((30, 37), (1, 2.5)), ((7, 12, 13), (3, 1, 1))]),
    st.sampled_from([1, 3, 15]),
)
def test_particles_are_the_persistent_basins(seed, geometry, amplitude):
    shape, aspect = geometry
    field = ndimage.gaussian_filter(np.random.default_rng(seed).standard_normal(shape), 1.2)
    depth = amplitude * (field / field.std() + 0.5).clip(0)
    labels = _split_at_necks(depth, np.array(aspect, float))

    np.testing.assert_array_equal(labels > 0, depth > 0)
    core_labels = sorted(np.unique(labels[core]).tolist() for core in find_persistent_cores(depth))
    assert core_labels == [[label] for label in range(1, labels.max() + 1)]

    # Every other pixel belongs to the particle that its steepest ascent leads to.
    points = np.argwhere(depth > 0)
    steps = np.array([step for step in product((-1, 0, 1), repeat=depth.ndim) if any(step)])
    neighbour_depths = np.pad(depth, 1)[*(points[:, None] + steps + 1).T]
    slopes = (neighbour_depths - depth[*points.T]) / np.linalg.norm(steps * aspect, axis=1)[:, None]
    has_ascent = slopes.max(axis=0) > 0
    uphill = (points + steps[slopes.argmax(axis=0)])[has_ascent]
    np.testing.assert_array_equal(labels[*points[has_ascent].T], labels[*uphill.T])
