"""Photo mode: a few objects that fill much of each frame."""

import dask.array as da
import numpy as np
import pytest
import scenes
import specimens

import napari_o2p as o2p
from napari_o2p.cli import main


def train_on_photos(count, **options):
    images, masks = map(list, zip(*map(specimens.make_photo, range(count)), strict=True))
    return o2p.train_objects(images, masks, background=0, channel_axis=-1, **options)


@pytest.fixture(scope="module")
def photo_model():
    return train_on_photos(3)


def test_photo_mode_is_selected_for_photos_only(photo_model, object_model, segment_after_reload):
    assert photo_model.photo and not object_model.photo
    image, mask = specimens.make_photo(9)
    detected = segment_after_reload(photo_model, image)
    assert detected.max() == 1 and specimens.compute_iou(detected > 0, mask > 0) > 0.85


def test_photo_false_disables_photo_mode():
    model = train_on_photos(2, photo=False)
    image, mask = specimens.make_photo(9)
    assert not model.photo and specimens.compute_f1(mask, o2p.segment(image, model).instances) == 1


def test_photo_true_forces_photo_mode():
    image, instances, _ = scenes.make_cells(shape=(90, 110), radius=14)
    model = o2p.train_objects(image, instances=instances, background=0, photo=True)
    assert (
        model.photo and specimens.compute_f1(instances, o2p.segment(image, model).instances) > 0.7
    )


def test_info_command_prints_photo_mode(photo_model, object_model, tmp_path, capsys):
    for model in (photo_model, object_model):
        o2p.save_model(model, tmp_path / "model.o2p")
        assert main(["info", str(tmp_path / "model.o2p")]) == 0
        assert f"photo: {model.photo}".lower() in capsys.readouterr().out.lower()


def test_photo_is_not_tiled_and_a_huge_one_is_refused(photo_model):
    assert len(photo_model.tiling.make_tiles((4096, 4096))) == 1
    image = specimens.make_photo(9)[0]
    lazy = o2p.segment(da.from_array(image, (40, 40, 3)), photo_model).instances
    assert np.array_equal(lazy.compute(), o2p.segment(image, photo_model).instances)
    with pytest.raises(ValueError, match="photo=False"):
        o2p.segment(da.zeros((9000, 9000, 3), dtype=np.uint8), photo_model)


def test_corrections_and_clicks_work_on_photos(photo_model):
    image, mask = specimens.make_photo(9)
    picked = o2p.ObjectPicker(image, model=photo_model).pick([specimens.get_centroid(mask, 1)])
    assert specimens.compute_iou(picked, mask > 0) > 0.85
    drawn = np.roll(mask, 4, axis=1)
    assert np.array_equal(o2p.segment(image, photo_model, corrections=drawn).instances, drawn)
