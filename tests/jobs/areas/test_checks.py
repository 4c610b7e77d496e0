import dask.array as da
import numpy as np
import pytest
import scenes

import napari_o2p as o2p

IMAGE, LABELS, ANNOTATIONS = scenes.make_textures()
GRAINY = LABELS == 300


@pytest.mark.parametrize(
    "mask",
    [GRAINY, GRAINY * np.uint8(255), da.from_array(GRAINY * 7.0)],
    ids=lambda a: a.dtype.name,
)
def test_zero_as_a_class(mask):
    model = o2p.train_areas(IMAGE, mask, background=0)
    assert model.classes == (0, int(mask.max())) and model.class_names[0] == "background"
    result = o2p.segment(IMAGE, model)
    assert np.mean(result.labels == np.asarray(mask)) > 0.98
    assert tuple(o2p.measure(result, model)["class"]) == model.classes


def test_void_beside_a_zero_class():
    mask = GRAINY.astype(np.uint8)
    mask[:30] = 255
    assert o2p.train_areas(IMAGE, mask, background=0, void=255).classes == (0, 1)
    with pytest.raises(ValueError, match="one or the other"):
        o2p.train_areas(IMAGE, mask, background=0, void=0)


def test_a_full_mask_whose_zero_may_be_a_class():
    mask = LABELS.copy()
    mask[:30] = 0
    with pytest.raises(ValueError, match=r"31% .* background=0 .* void=0"):
        o2p.train_areas(IMAGE, mask)
    assert o2p.train_areas(IMAGE, mask, void=0).classes == (2, 300)
    with pytest.raises(ValueError, match="background=0"):
        o2p.train_areas(IMAGE, ANNOTATIONS == 2)


def test_masks_of_other_images():
    images, instances, _ = zip(*map(scenes.make_cells, range(3)), strict=True)
    masks = [mask > 0 for mask in instances]
    with pytest.raises(ValueError, match=r"Training failed.* other images"):
        o2p.train_areas(list(images), masks[1:] + masks[:1], background=0)


def test_class_that_is_never_predicted():
    image = np.where(np.indices((96, 600))[1] < 100, IMAGE[:, :1], 0)
    annotations = np.zeros(image.shape, np.uint8)
    annotations[40:43, 10:60], annotations[20:23, 500:550], annotations[60:63, 500:550] = 1, 2, 3
    with pytest.raises(
        ValueError, match=r"Training failed: 'class [23]' is predicted .* 'class [23]'"
    ):
        o2p.train_areas(image, annotations)
