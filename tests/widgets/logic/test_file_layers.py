"""The pixel size, axes and channels that the session reads from layers and their files."""

import numpy as np
import PIL.Image
import pytest
import tifffile
from microscope_files import write_lif
from npe2 import PluginManager

import napari_o2p as o2p

DATA = np.random.default_rng(0).integers(0, 250, (3, 5, 2, 40, 48), np.uint8)  # TZCYX
PLANE = DATA[0, 0, 0]
ROTATION = np.array([[0.6, -0.8], [0.8, 0.6]])


@pytest.fixture(autouse=True)
def register_readers():
    for name in ("napari", "napari-o2p"):
        if name not in PluginManager.instance():
            PluginManager.instance().register(name)


def read_current_image(session):
    return session.image.make_read_spec().read_image()


def make_affine(linear_part):
    matrix = np.eye(3)
    matrix[:2, :2], matrix[:2, 2] = linear_part, (7, -3)
    return matrix


@pytest.mark.parametrize(
    ("transforms", "spacing"),
    [
        ({"affine": make_affine(np.diag([2, 0.5]))}, (2, 0.5)),
        ({"affine": make_affine(ROTATION * 3), "scale": (2, -1)}, (6, 3)),
        ({"affine": make_affine([[2, 0], [1, 0.5]])}, (2, 0.5)),  # sheared rows keep their area
        ({"affine": make_affine(ROTATION)}, None),
        ({"scale": (500, 0.25), "units": ("nm", "µm")}, (0.5, 0.25)),
    ],
)
def test_pixel_size_combines_all_transforms(session, transforms, spacing):
    session.viewer.add_image(PLANE, **transforms)
    assert read_current_image(session).spacing == spacing


def test_time_axis_is_found_by_its_unit(session):
    session.viewer.add_image(DATA[:, 0, 0], scale=(2, 1, 1), units=("min", "µm", "µm"))
    image = read_current_image(session)
    assert (image.time_axis, image.time_interval) == (0, 120)


def test_tiff_from_the_builtin_reader_keeps_its_metadata(session, tmp_path):
    metadata = {"axes": "TZCYX", "unit": "um", "spacing": 2, "finterval": 30}
    metadata["Labels"] = ["DAPI", "GFP"] * 15
    tifffile.imwrite(tmp_path / "a.tif", DATA, imagej=True, resolution=(4, 4), metadata=metadata)
    (layer,) = session.viewer.open(tmp_path / "a.tif", plugin=None)
    image = read_current_image(session)
    assert (image.spacing, image.units) == ((2, 0.25, 0.25), "µm")
    assert (image.channel_axis, image.channel_names) == (2, ("DAPI", "GFP"))
    assert (image.time_axis, image.time_interval) == (0, 30)

    layer.scale, layer.units = (1, 3, 1, 0.5, 0.5), (None, "nm", None, "nm", "nm")
    image = read_current_image(session)
    assert (image.spacing, image.units) == ((3, 0.5, 0.5), "nm")


def test_model_from_a_dropped_file_has_its_pixel_size(session, tmp_path):
    path, annotations = tmp_path / "a.ome.tif", 1 + (PLANE > 125).astype(np.uint8)
    tifffile.imwrite(path, PLANE, metadata={"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5})
    session.viewer.open(path)
    session.input_layers.use_layer(session.viewer.add_labels(annotations))
    assert session.train() is None
    assert (session.model.inputs.spacing, session.model.inputs.units) == ((0.5, 0.5), "µm")


@pytest.mark.parametrize("has_annotations", [False, True])
def test_dropped_jpeg_is_turned_upright_unless_annotated(session, tmp_path, has_annotations):
    exif = PIL.Image.Exif()
    exif[PIL.ExifTags.Base.Orientation] = 6
    PIL.Image.fromarray(PLANE).save(tmp_path / "a.jpg", exif=exif)
    if has_annotations:
        session.viewer.add_labels(PLANE)
    (layer,) = session.viewer.open(tmp_path / "a.jpg")
    assert layer.data.shape == ((40, 48) if has_annotations else (48, 40))


def test_dropped_imagej_tiff_has_signed_values(session, tmp_path):
    metadata = {"cf": 0, "c0": -32768, "c1": 1}
    tifffile.imwrite(tmp_path / "a.tif", PLANE + np.uint16(32700), imagej=True, metadata=metadata)
    (layer,) = session.viewer.open(tmp_path / "a.tif")
    assert np.array_equal(layer.data, PLANE.astype(int) - 68)


def test_channels_from_our_reader_are_one_image_that_links_to_its_file(session, tmp_path):
    pytest.importorskip("liffile")
    path = write_lif(tmp_path / "a.lif", [DATA], "TZCYX")
    blue, green = session.viewer.open(path, plugin=None)
    assert blue.scale == pytest.approx((1, 2, 0.5, 0.5)) and len(session.project.images) == 1
    session.input_layers.create_annotation_layer().paint((0, 0, 5, 5), 1)
    session.storage.save_project(tmp_path / "a.o2proj")
    assert session.wait() is None
    (entry,) = o2p.Project.load(tmp_path / "a.o2proj").images
    assert entry.path == path and not entry.pixels
    for image in (read_current_image(session), entry.read()):
        assert image.spacing == pytest.approx((2, 0.5, 0.5)) and image.units == "µm"
        assert image.channel_names == ("Blue", "Green")
        assert (image.time_axis, image.time_interval) == (0, pytest.approx(30))


def test_points_are_one_pixel_each_in_their_own_slice(session):
    session.viewer.add_image(DATA[0, :, 0], scale=(2, 0.5, 0.5))
    points = [[0, 1, 2], [6, 10.2, 5], [2, 4, 4], [2, 99, 4]]
    layer = session.viewer.add_points(points, face_color=["red", "blue", "red", "red"])
    for by_object, expected in ((True, [2, 4, 3]), (False, [1, 1, 2])):
        labels = session.image.source.make_labels_spec(layer, by_object).read_labels()
        assert np.argwhere(labels).tolist() == [[0, 2, 4], [1, 8, 8], [3, 20, 10]]
        assert labels[labels > 0].tolist() == expected
    layer.data = np.empty((0, 3))
    assert not session.image.source.make_labels_spec(layer).read_labels().any()
