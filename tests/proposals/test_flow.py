import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from napari_o2p.proposals.flow import compute_flow_basins


@settings(max_examples=25, deadline=None)
@given(st.integers(0, 2**16), st.floats(0.4, 1))
def test_basins_of_radial_flows_are_the_voronoi_cells(seed, speed):
    rng = np.random.default_rng(seed)
    centres = 24 * np.indices((3, 4)).reshape(2, -1).T + rng.uniform(5, 19, (12, 2))
    offsets = centres[:, :, None, None] - np.indices((72, 96))
    distances = np.linalg.norm(offsets, axis=1)
    cells, mask = distances.argmin(axis=0), distances.min(axis=0) < 15
    flow = np.take_along_axis(offsets, cells[None, None], 0)[0] / distances.min(axis=0)
    atoms = compute_flow_basins((speed * flow).astype(np.float32), mask)
    assert atoms.count == 13 and np.array_equal(atoms.labels > 0, mask)
    for index in range(12):
        labels = atoms.labels[mask & (cells == index)]
        assert np.bincount(labels).max() > 0.99 * len(labels)


def test_a_flow_does_not_cross_the_background():
    mask = np.ones((9, 200), bool)
    mask[:, 150:153] = False
    flow = np.zeros((2, *mask.shape), np.float32)
    flow[1] = 1
    labels = compute_flow_basins(flow, mask).labels
    assert (labels[:, :150] == 1).all() and (labels[:, 153:] == 2).all()
