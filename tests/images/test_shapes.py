import numpy as np
import skimage
from hypothesis import given
from hypothesis import strategies as st

from napari_o2p.images.shapes import Shape, convert_napari_shapes, rasterize_shapes

SEEDS = st.integers(0, 10_000)


@given(SEEDS)
def test_any_polygon_is_filled_as_scikit_image_fills_it(seed):
    vertices = np.random.default_rng(seed).uniform(-8, 38, (seed % 9 + 3, 2))
    expected = skimage.draw.polygon2mask((23, 31), vertices - 0.5)
    assert np.array_equal(rasterize_shapes([Shape([vertices])], [1], (23, 31)), expected)


@given(SEEDS)
def test_crop_equals_that_part_of_the_whole(seed):
    rng = np.random.default_rng(seed)
    shapes = [Shape([rng.uniform(0, 30, (4, 2))], width, (width % 3,)) for width in (0, 1, 5)]
    slices = (slice(1, 3), slice(seed % 9, 20), slice(11, 29))
    whole = rasterize_shapes(shapes, [1, 2, 300], (3, 23, 31))
    assert np.array_equal(rasterize_shapes(shapes, [1, 2, 300], (3, 23, 31), slices), whole[slices])


def test_the_shapes_of_a_napari_layer():
    box = np.array([[-0.5, -0.5], [-0.5, 9.5], [9.5, 9.5], [9.5, -0.5]])
    vertices = [np.c_[[0] * 4, box], np.c_[[1] * 4, box], np.array([[2, 5, 0], [2, 5, 11]])]
    shapes = convert_napari_shapes(vertices, ["rectangle", "ellipse", "line"], [1, 1, 3])
    labels = rasterize_shapes(shapes, [1, 2, 3], (3, 12, 12))
    assert np.array_equal(labels[0], np.pad(np.ones((10, 10)), (0, 2)))
    assert np.array_equal(labels[1] == 2, np.hypot(*np.indices((12, 12)) - 4.5) < 5)
    assert np.flatnonzero(labels[2].all(axis=1)).tolist() == [4, 5, 6]
