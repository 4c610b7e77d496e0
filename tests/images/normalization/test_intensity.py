import numpy as np
import pytest
import scenes

import napari_o2p as o2p

IMAGE, LABELS, ANNOTATIONS = scenes.make_textures()


def train_and_segment(image, annotations=ANNOTATIONS, **options):
    return o2p.segment(image, o2p.train_areas(image, annotations, **options)).labels


@pytest.mark.parametrize("conversion", scenes.ARRAY_CONVERSIONS)
def test_any_dtype_and_layout_of_one_image(conversion, area_model):
    assert (
        np.mean(
            train_and_segment(scenes.ARRAY_CONVERSIONS[conversion](IMAGE))
            == o2p.segment(IMAGE, area_model).labels
        )
        > 0.995
    )
    instances = scenes.make_cells(shape=IMAGE.shape)[1]
    np.testing.assert_allclose(
        o2p.describe(scenes.ARRAY_CONVERSIONS[conversion](IMAGE), instances),
        o2p.describe(IMAGE, instances),
        atol=0.02,
    )


@pytest.mark.parametrize(
    "trained",
    [IMAGE, IMAGE / 255, IMAGE.astype(np.uint16) * 257, IMAGE.astype(np.uint16) * 16],
    ids=["8 bits", "floats", "16 bits", "12 bits"],
)
def test_frozen_scaling_rejects_another_bit_depth(trained):
    model = o2p.train_areas(trained, ANNOTATIONS, scaling="frozen")
    for other in (IMAGE, IMAGE / 255, IMAGE.astype(np.uint16) * 257, IMAGE.astype(np.uint16) * 16):
        if other.max() != trained.max():
            with pytest.raises(ValueError, match="per-image"):
                o2p.segment(other, model)


def test_frozen_scaling_rejects_training_on_mixed_bit_depths():
    with pytest.raises(ValueError, match=r"image 0 .*per-image"):
        o2p.train_areas(
            [IMAGE, IMAGE.astype(np.uint16) * 257], [ANNOTATIONS, ANNOTATIONS], scaling="frozen"
        )


def test_per_image_scaling_accepts_any_range():
    model = o2p.train_areas(IMAGE, ANNOTATIONS, scaling="per-image")
    assert np.mean(o2p.segment(IMAGE * 1e4, model).labels == LABELS) > 0.95


def test_blank_tiles_and_hot_pixels_make_no_objects(object_model):
    background = np.random.default_rng(0).normal(20, 4, (80, 90)).astype(np.float32)
    hot = background.copy()
    hot[40, 40] = 65535
    for image in (background, hot, np.zeros((80, 90), np.uint8), np.full((5, 5), 20, np.uint8)):
        assert not o2p.segment(image, object_model).instances.any()


def test_brightness_alone_can_be_a_class():
    rng = np.random.default_rng(0)
    dim, bright = (rng.normal(level, 5, (64, 64)) for level in (60, 110))
    annotations = np.pad(np.ones((4, 40), int), ((30, 30), (12, 12)))
    model = o2p.train_areas([dim, bright], [annotations, 2 * annotations])
    assert np.all(o2p.segment(dim.T, model).labels == 1) and np.all(
        o2p.segment(bright.T, model).labels == 2
    )
