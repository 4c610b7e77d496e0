import itertools
import pickle
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
from microscope_files import write_czi, write_lif

import napari_o2p as o2p
from napari_o2p.io.formats import list_scenes

DATA = np.random.default_rng(0).integers(0, 250, (2, 2, 3, 20, 30), np.uint8)  # scene, CZYX
PLANE = DATA[0, 0, 0]
RGB = np.dstack(DATA[0, 0])
READER_MODULES = {
    "czi": "czifile",
    "nd2": "nd2",
    "lif": "liffile",
    "mrc": "mrcfile",
    "nii": "nibabel",
    "nrrd": "nrrd",
    "h5": "h5py",
}
CZI_METADATA = """
<Information><Image><Dimensions>
  <Channels><Channel Id="0" Name="DAPI"/><Channel Id="1" Name="GFP"/></Channels>
  <S><Scenes><Scene Index="0" Name="P1"><Shape Name="B2"/></Scene></Scenes></S>
</Dimensions></Image></Information>
<Scaling><Items>
  <Distance Id="X"><Value>5e-7</Value></Distance>
  <Distance Id="Y"><Value>5e-7</Value></Distance>
  <Distance Id="Z"><Value>2e-6</Value></Distance>
</Items></Scaling>
"""


@pytest.fixture(params=[False, True], ids=["eager", "lazy"])
def read_image(request, monkeypatch):
    """`o2p.read_image`, either whole or in chunks that are smaller than a plane."""
    for module_name in READER_MODULES.values():
        pytest.importorskip(module_name)
    monkeypatch.setattr("napari_o2p.io.image_file.LAZY_BYTES", 0 if request.param else 1e9)
    monkeypatch.setattr("napari_o2p.io.readers.microscopes.CHUNK_SIDE", 16)

    def read_and_check(path, **options):
        image = o2p.read_image(path, **options)
        assert image.is_lazy == request.param
        return pickle.loads(pickle.dumps(image))  # as when it is sent to a cluster's worker

    return read_and_check


def test_czi_with_scenes_channels_and_depth(tmp_path, read_image):
    subblocks = [
        (DATA[s, c, z], {"X": 100 * s - 7, "Y": 5, "Z": z + 2, "C": c, "S": s})
        for s, c, z in np.ndindex(DATA.shape[:3])
    ]
    path = write_czi(tmp_path / "a.czi", subblocks, CZI_METADATA)
    for scene, expected in (("P1-B2", DATA[0]), (-1, DATA[1])):
        image = read_image(path, scene=scene)
        assert np.array_equal(image.data, expected)
        assert image.spacing == pytest.approx((2, 0.5, 0.5)) and image.units == "µm"
        assert image.channel_names == ("DAPI", "GFP")
    with pytest.raises(ValueError, match="0 'P1-B2', 1 'Image:1'"):  # the metadata omits scene 1
        o2p.read_image(path)


def test_colour_czi_is_rgb(tmp_path, read_image):
    image = read_image(write_czi(tmp_path / "a.czi", [(RGB[..., ::-1], {"C": 0})]))
    assert np.array_equal(image.data, RGB) and image.spacing is None


def test_overlap_of_czi_tiles_appears_once(tmp_path, read_image):
    tiles = [(PLANE[:, :20], {"C": 0, "M": 0}), (PLANE[:, 10:], {"X": 10, "C": 0, "M": 1})]
    assert np.array_equal(read_image(write_czi(tmp_path / "a.czi", tiles)).data, PLANE)


def test_czi_xz_scan_is_a_plane(tmp_path, read_image):
    lines = [(row[None], {"Z": z}) for z, row in enumerate(PLANE)]
    image = read_image(write_czi(tmp_path / "a.czi", lines, CZI_METADATA))
    assert np.array_equal(image.data, PLANE) and image.spacing == pytest.approx((2, 0.5))


def test_czi_with_an_unsupported_axis_is_refused(tmp_path, read_image):
    path = write_czi(tmp_path / "a.czi", [(PLANE, {"H": phase}) for phase in range(2)])
    with pytest.raises(ValueError, match="export each H"):
        read_image(path)


@pytest.mark.parametrize("stored_axes", ["CZYX", "ZCYX", "CYZX"])
def test_lif_with_several_series(tmp_path, read_image, stored_axes):
    scenes = [scene.transpose(["CZYX".index(axis) for axis in stored_axes]) for scene in DATA]
    path = write_lif(tmp_path / "a.lif", scenes, stored_axes)
    image = read_image(path, scene="Series1")
    assert np.array_equal(image.data, DATA[1]) and image.spacing == pytest.approx((2, 0.5, 0.5))
    assert image.channel_names == ("Blue", "Green")
    with pytest.raises(ValueError, match="0 'Series0', 1 'Series1'"):
        o2p.read_image(path)


@pytest.mark.parametrize("row_padding", [0, 2])
def test_colour_lif_is_rgb(tmp_path, read_image, row_padding):
    path = write_lif(tmp_path / "a.lif", [RGB[..., ::-1]], "YXS", row_padding=row_padding)
    image = read_image(path)
    assert np.array_equal(image.data, RGB) and image.channel_axis == 2


def test_lif_wavelengths_are_channels(tmp_path, read_image):
    image = read_image(write_lif(tmp_path / "a.lif", [DATA[0, 0]], "WYX"))
    assert np.array_equal(image.data, DATA[0, 0]) and image.channel_axis == 0


def test_lif_xz_scan_is_a_plane(tmp_path, read_image):
    image = read_image(write_lif(tmp_path / "a.lif", [DATA[0, 0]], "TZX"))
    assert np.array_equal(image.data, DATA[0, 0]) and image.spacing == pytest.approx((2, 0.5))


@pytest.mark.parametrize(("flip", "swap"), [(0, 0), (1, 0), (0, 1), (1, 1)])
def test_overlap_of_lif_tiles_appears_once(tmp_path, read_image, flip, swap):
    origins = [(0, 0), (0, 10), (8, 10), (8, 0)]
    tiles = np.stack([DATA[0, ..., y : y + 12, x : x + 20] for y, x in origins])
    positions = 0.04 + np.array(origins) * 5e-7 * (-1 if flip else 1)
    elements = "".join(
        f'<Tile PosY="{y}" PosX="{x}"/>' for y, x in (positions[:, ::-1] if swap else positions)
    )
    attachment = (
        f'<Attachment Name="TileScanInfo" FlipX="{flip}" FlipY="{flip}" SwapXY="{swap}">'
        f"{elements}</Attachment>"
    )
    image = read_image(write_lif(tmp_path / "a.lif", [tiles], "MCZYX", attachment))
    assert np.array_equal(image.data, DATA[0])


def test_lif_tiles_without_positions_are_refused(tmp_path, read_image):
    with pytest.raises(ValueError, match="3 tiles, but no pixel size or no stage position"):
        read_image(write_lif(tmp_path / "a.lif", [DATA[0, 0]], "MYX"))


def mock_nd2_file(monkeypatch, data, axes, voxel_size, positions=((0, 0), (0, 0)), matrix=None):
    """No library writes ND2, so replace `nd2.ND2File` by an object with the same interface."""
    frames = data.reshape(-1, *data.shape[-3:])
    points = [
        SimpleNamespace(name=None if index else "A1", stagePositionUm=SimpleNamespace(x=x, y=y))
        for index, (x, y) in enumerate(positions)
    ]
    loop = SimpleNamespace(type="XYPosLoop", parameters=SimpleNamespace(points=points))
    volume = SimpleNamespace(pixelToStageTransformationMatrix=matrix)
    channels = [
        SimpleNamespace(channel=SimpleNamespace(name=name), volume=volume)
        for name in ("DAPI", "GFP")
    ]
    file = SimpleNamespace(
        sizes=dict(zip(axes, data.shape, strict=True)),
        dtype=data.dtype,
        experiment=[loop] if "P" in axes else [],
        metadata=SimpleNamespace(channels=channels),
        voxel_size=lambda: voxel_size,
        read_frame=frames.__getitem__,
    )
    monkeypatch.setattr("nd2.ND2File", lambda path: nullcontext(file))


def test_nd2_with_positions_channels_and_depth(tmp_path, monkeypatch, read_image):
    mock_nd2_file(monkeypatch, DATA.transpose(2, 0, 1, 3, 4), "ZPCYX", (0.5, 0.5, 2))
    (tmp_path / "a.nd2").touch()
    for scene, expected in (("A1", DATA[0]), ("XYPos:1", DATA[1])):
        image = read_image(tmp_path / "a.nd2", scene=scene)
        assert np.array_equal(image.data, expected) and image.spacing == (2, 0.5, 0.5)
        assert image.channel_names == ("DAPI", "GFP")


@pytest.mark.parametrize(
    "pixel_to_stage", [[[0.5, 0], [0, 0.5]], [[-0.5, 0], [0, 0.5]], [[0, 0.5], [-0.5, 0]]]
)
def test_overlap_of_nd2_positions_appears_once(tmp_path, monkeypatch, read_image, pixel_to_stage):
    expected, origins = DATA[0, :, 0], [(0, 0), (10, 0), (10, 8), (0, 8)]
    tiles = [expected[:, y : y + 12, x : x + 20] for x, y in origins] + [DATA[1, :, 0, :12, :20]]
    positions = 4000 + np.array([*origins, (30, 0)]) @ np.transpose(
        pixel_to_stage
    )  # the last abuts
    matrix = np.column_stack([pixel_to_stage, (7, 7)]).ravel()
    mock_nd2_file(monkeypatch, np.stack(tiles), "PCYX", (0.5, 0.5, 1), positions, matrix)
    (path := tmp_path / "a.nd2").touch()
    scenes = [(scene.index, scene.name) for scene in list_scenes(path)]
    assert scenes == [(4, "XYPos:4"), (5, "A1-stitched")]
    assert np.array_equal(read_image(path, scene=5).data, expected)
    assert np.array_equal(read_image(path, scene=2).data, tiles[2])


def test_repeats_of_an_nd2_position_are_not_stitched(tmp_path, monkeypatch, read_image):
    positions, matrix = [(0, 0), (0.2, 0)], (0.5, 0, 0, 0, 0.5, 0)
    mock_nd2_file(monkeypatch, DATA[:, :, 0], "PCYX", (0.5, 0.5, 1), positions, matrix)
    (tmp_path / "a.nd2").touch()
    assert [scene.index for scene in list_scenes(tmp_path / "a.nd2")] == [0, 1]


def test_colour_nd2_is_rgb(tmp_path, monkeypatch, read_image):
    mock_nd2_file(monkeypatch, RGB[..., ::-1], "YXS", (1, 1, 1))
    (tmp_path / "a.nd2").touch()
    image = read_image(tmp_path / "a.nd2")
    assert np.array_equal(image.data, RGB) and image.spacing is None


@pytest.mark.parametrize("lazy", [False, True])
def test_mrc(tmp_path, monkeypatch, lazy):
    mrcfile = pytest.importorskip("mrcfile")
    monkeypatch.setattr("napari_o2p.io.image_file.LAZY_BYTES", 0 if lazy else 1e9)
    mrcfile.write(tmp_path / "a.mrc", DATA[0, 0].astype(np.int16), voxel_size=(2, 3, 4))
    image = o2p.read_image(tmp_path / "a.mrc")
    assert image.is_lazy == lazy and np.array_equal(image.data, DATA[0, 0])
    assert (image.spacing, image.units) == ((4, 3, 2), "Å")
    mrcfile.write(tmp_path / "b.mrc", DATA[0, 0, 0].astype(np.int16))
    assert o2p.read_image(tmp_path / "b.mrc").spacing is None


@pytest.mark.parametrize(
    ("stamp", "flags", "maximum", "expected_dtype"),
    [
        (b"IMOD", 0, 127, "u1"),
        (b"IMOD", 1, 255, "i1"),
        (b"\0" * 4, 0, 249, "u1"),
        (b"\0" * 4, 0, 127, "i1"),
    ],
)
def test_sign_of_mrc_bytes(tmp_path, read_image, stamp, flags, maximum, expected_dtype):
    with pytest.importorskip("mrcfile").new(tmp_path / "a.rec", DATA[0, 0].view("i1")) as file:
        file.header.dmin, file.header.dmax = 0, maximum
    with (tmp_path / "a.rec").open("r+b") as file:
        file.seek(152)
        file.write(stamp + flags.to_bytes(4, "little"))
    assert np.array_equal(read_image(tmp_path / "a.rec").data, DATA[0, 0].view(expected_dtype))


@pytest.mark.parametrize("cell_axes", list(itertools.permutations(range(3))))
def test_mrc_pixel_sizes_follow_the_axis_order(tmp_path, cell_axes):
    with pytest.importorskip("mrcfile").new(tmp_path / "a.map", DATA[0, 0]) as file:
        file.header.maps, file.header.mapr, file.header.mapc = np.add(cell_axes, 1)
        file.voxel_size = (2, 3, 5)
    assert o2p.read_image(tmp_path / "a.map").spacing == tuple(np.take((2, 3, 5), cell_axes))


@pytest.mark.parametrize("suffix", READER_MODULES)
def test_without_the_extra_the_message_names_it(tmp_path, monkeypatch, suffix):
    monkeypatch.setitem(sys.modules, READER_MODULES[suffix], None)
    (tmp_path / f"a.{suffix}").touch()
    with pytest.raises(ValueError, match=r"napari-o2p\[formats\]"):
        o2p.read_image(tmp_path / f"a.{suffix}")


@pytest.mark.parametrize("suffix", READER_MODULES)
def test_broken_reader_gives_its_own_error(tmp_path, monkeypatch, suffix):
    (tmp_path / f"{READER_MODULES[suffix]}.py").write_text("import absent_dependency")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, READER_MODULES[suffix], raising=False)
    (tmp_path / f"a.{suffix}").touch()
    with pytest.raises(ValueError, match="cannot be read: No module named 'absent_dependency'"):
        o2p.read_image(tmp_path / f"a.{suffix}")
