import struct

import numpy as np
import PIL.Image
import pytest
import tifffile

import napari_o2p as o2p
from napari_o2p.io.formats import list_scenes, read_image_file
from napari_o2p.io.tiff import write_tiff
from napari_o2p.workflows.batch.sources import find_sources

FRAMES = np.random.default_rng(0).integers(0, 250, (10, 40, 48), np.uint8)
PLANE = FRAMES[0]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.tif"


@pytest.fixture(params=["in memory", "lazy"])
def eager_or_lazy(request, monkeypatch):
    if request.param == "lazy":
        monkeypatch.setattr("napari_o2p.io.image_file.LAZY_BYTES", 0)


@pytest.mark.parametrize("dtype", ["u1", "u2", "f4"])
@pytest.mark.parametrize("planes", ["separate", "contig"])
def test_four_planes_tagged_as_rgba_are_preserved(path, dtype, planes, eager_or_lazy):
    data = FRAMES[:4].astype(dtype)
    data = data if planes == "separate" else np.moveaxis(data, 0, -1)
    tifffile.imwrite(path, data, photometric="rgb", planarconfig=planes, extrasamples=[2])
    image = o2p.read_image(path)
    assert image.channel_count == 4 and np.array_equal(image.data, data)


def test_opaque_alpha_is_dropped_unless_requested(path):
    data = np.dstack([*FRAMES[:3], np.full_like(PLANE, 255)])
    for name in ("a.tif", "a.png"):
        PIL.Image.fromarray(data).save(path.with_name(name))
        assert np.array_equal(o2p.read_image(path.with_name(name)).data, data[..., :3])
        assert np.array_equal(o2p.read_image(path.with_name(name), alpha=True).data, data)


@pytest.mark.parametrize("first", [{}, {"imagej": True}, {"ome": True}, {"metadata": None}])
@pytest.mark.parametrize("later", [{}, {"metadata": None}])
def test_appended_frames_are_one_stack(path, first, later, eager_or_lazy):
    tifffile.imwrite(path, PLANE, **first)
    for frame in FRAMES[1:]:
        tifffile.imwrite(path, frame, append="force", **later)
    assert np.array_equal(o2p.read_image(path).data, FRAMES)


def test_appended_stacks(path):
    tifffile.imwrite(path, PLANE)
    tifffile.imwrite(path, FRAMES[1:], append=True)
    assert np.array_equal(o2p.read_image(path).data, FRAMES)
    for half in (0, 1):
        tifffile.imwrite(path, FRAMES[5 * half :][:5], append=bool(half))
    file = read_image_file(path)
    assert file.axes == "TZYX" and np.array_equal(file.data, FRAMES.reshape(2, 5, 40, 48))


def test_channels_last_that_were_written_as_thin_pages(path):
    tifffile.imwrite(path, np.dstack(FRAMES[:7]))
    image = o2p.read_image(path)
    assert (image.channel_count, image.spatial_shape) == (7, (40, 48))


def test_scenes_have_their_own_calibration_and_exclude_previews(path, eager_or_lazy):
    with tifffile.TiffWriter(path, ome=True) as file:
        for n, name in enumerate(("left", "right")):
            sizes = {"PhysicalSizeX": n + 1, "PhysicalSizeY": n + 1}
            file.write(FRAMES[n], metadata={"Name": name, **sizes})
        file.write(PLANE[::4, ::4], metadata={"Name": "thumbnail"})
    for scene in (1, "right", -1):
        image = o2p.read_image(path, scene=scene)
        assert np.array_equal(image.data, FRAMES[1]) and image.spacing == (2, 2)
    for scene in (None, 2, "middle"):
        with pytest.raises(ValueError, match=r"2 image.*0 'left', 1 'right'.*scene"):
            o2p.read_image(path, scene=scene)


def write_linked_files(directory, images):
    """A file for each frame. `images` lists the frames of each image."""
    uuid = "urn:uuid:00000000-0000-0000-0000-00000000000{}".format
    xml = tifffile.OmeXml()
    for frames in images:
        xml.addimage("u1", (len(frames), 40, 48), (len(frames), 1, 1, 40, 48, 1), axes="TYX")
    text = xml.tostring(declaration=False)
    first = 0
    for frames in images:
        links = "".join(
            f'<TiffData FirstT="{t}" PlaneCount="1"><UUID FileName="{n}.ome.tif">{uuid(n)}</UUID>'
            "</TiffData>"
            for t, n in enumerate(frames)
        )
        text = text.replace(f'<TiffData IFD="{first}" PlaneCount="{len(frames)}"/>', links)
        first += len(frames)
    root = text.split('UUID="')[1].split('"')[0]
    for n in range(first):
        description = text.replace(root, uuid(n))
        tifffile.imwrite(
            directory / f"{n}.ome.tif", FRAMES[n], description=description, metadata=None
        )


@pytest.mark.parametrize("images", [[[0], [1], [2]], [[0, 1, 2]], [[0, 1], [2, 3]]])
def test_each_image_of_linked_files_is_listed_once(tmp_path, images, eager_or_lazy):
    write_linked_files(tmp_path, images)
    sources = find_sources([tmp_path])[0]
    assert len(sources) == len(images)
    for source, frames in zip(sources, images, strict=True):
        assert np.array_equal(source.read_file().data, FRAMES[frames].squeeze())


def test_a_missing_linked_file_is_named(tmp_path):
    write_linked_files(tmp_path, [[0, 1, 2]])
    (tmp_path / "1.ome.tif").unlink()
    with pytest.raises(ValueError, match=r"planes are in 1\.ome\.tif"):
        o2p.read_image(tmp_path / "0.ome.tif")


def test_levels_of_a_pyramid_are_no_scenes(path):
    with tifffile.TiffWriter(path) as file:
        for step in (1, 2, 4):
            file.write(PLANE.repeat(8, 0).repeat(8, 1)[::step, ::step], subfiletype=int(step > 1))
    assert len(list_scenes(path)) == 1 and o2p.read_image(path).data.shape == (320, 384)


@pytest.mark.parametrize("suffix", ["tif", "png", "bmp"])
def test_a_display_table_is_ignored_and_a_palette_is_applied(tmp_path, suffix):
    ramp = np.arange(256)
    palette = np.random.default_rng(0).integers(0, 256, (256, 3))
    for colours, expected in (
        (np.c_[0 * ramp, ramp, ramp // 2], PLANE),
        (np.c_[ramp, ramp, ramp][::-1], PLANE),
        (palette, palette[PLANE]),
        (palette[:, [0, 0, 0]], palette[PLANE, 0]),
    ):
        picture = PIL.Image.fromarray(PLANE)
        picture.putpalette(colours.ravel().tolist())
        picture.save(tmp_path / f"a.{suffix}")
        assert np.array_equal(o2p.read_image(tmp_path / f"a.{suffix}").data, expected)
        assert np.array_equal(o2p.read_labels(tmp_path / f"a.{suffix}"), PLANE)


@pytest.mark.parametrize(
    ("metadata", "spacing", "units"),
    [
        *[({"unit": u, "spacing": 3}, None, None) for u in (" ", "px", "Pixels", "a.u.", "ell")],
        ({"unit": "\\u00B5m", "spacing": -3}, (3, 0.25, 0.5), "µm"),
        ({"unit": "\\u00c5", "spacing": 3}, (3, 0.25, 0.5), "Å"),
        ({"unit": "MICRONS", "spacing": 3}, (3, 0.25, 0.5), "µm"),
        ({"unit": "nm", "yunit": "um", "zunit": "mm", "spacing": 3}, (3e6, 250, 0.5), "nm"),
        ({"unit": "nm", "zunit": "pixel", "spacing": 3}, None, "nm"),
        ({"unit": "nm"}, (1, 0.25, 0.5), "nm"),
    ],
)
def test_imagej_calibration(path, metadata, spacing, units):
    metadata = metadata | {"axes": "ZYX"}
    tifffile.imwrite(path, FRAMES, imagej=True, resolution=(2, 4), metadata=metadata)
    image = o2p.read_image(path)
    assert (image.spacing, image.units) == (spacing, units)
    assert (image.as_slice_stack().spacing is None) == (units is None)


def test_origin_and_time_interval_survive_writing(path):
    metadata = {"axes": "TZYX", "unit": "nm", "spacing": 700, "xorigin": -10, "zorigin": 2}
    metadata |= {"finterval": 1.5, "tunit": "min"}
    data = FRAMES.reshape(2, 5, 40, 48)
    tifffile.imwrite(path, data, imagej=True, resolution=(0.01, 0.01), metadata=metadata)
    write_tiff(path.with_name("b.ome.tif"), data, "TZYX", read_image_file(path))
    file = read_image_file(path.with_name("b.ome.tif"))
    assert file.sizes == pytest.approx({"T": 1.5, "Z": 0.7, "Y": 0.1, "X": 0.1})
    assert file.origin == pytest.approx({"Z": -1.4, "Y": 0, "X": 1})
    assert (file.units, file.time_unit) == ("µm", "min")


FEI = (
    "[Scan]\r\nPixelWidth=2e-008\r\nPixelHeight=2e-008\r\n"
    "[Image]\r\nResolutionX=48\r\nResolutionY=32\r\n"
)
ZEISS = "0\r\n0\r\nAP_PIXEL_SIZE\r\nPixel Size = 40 nm\r\nAP_WIDTH\r\nWidth = 0.96 um\r\n"


@pytest.mark.parametrize(("tag", "header"), [(34682, FEI), (34118, ZEISS)])
def test_an_electron_microscopes_pixel_size_and_data_bar(path, tag, header):
    data = PLANE.copy()
    data[32:39] = 255
    data[34:37, 5:30] = PLANE[:3, :25]
    tifffile.imwrite(path, data, metadata=None, extratags=[(tag, "s", 0, header, True)])
    image = o2p.read_image(path)
    assert image.spacing == pytest.approx((0.02, 0.02)) and image.units == "µm"
    assert np.array_equal(image.data, PLANE[:32])
    PIL.Image.fromarray(data).save(path.with_name("mask.png"))
    assert np.array_equal(o2p.read_labels(path.with_name("mask.png"), image), PLANE[:32])


def test_a_zeiss_image_that_fades_to_black_has_no_data_bar(path):
    data = PLANE * (np.arange(40)[:, None] < np.linspace(20, 36, 48))
    tifffile.imwrite(path, data, metadata=None, extratags=[(34118, "s", 0, ZEISS, True)])
    assert o2p.read_image(path).data.shape == (40, 48)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["DAPI\nexposure=3", "GFP"] * 5, ("DAPI", "GFP")),
        (["DAPI", "488"] + [""] * 8, ("DAPI", "488")),
        ([f"slice {index}" for index in range(10)], None),
        (["c:1/2 - a.nd2", "c:2/2 - a.nd2"] * 5, None),
    ],
)
def test_imagej_slice_labels_name_the_channels(path, labels, expected):
    metadata = {"axes": "ZCYX", "Labels": labels}
    tifffile.imwrite(path, FRAMES.reshape(5, 2, 40, 48), imagej=True, metadata=metadata)
    assert o2p.read_image(path).channel_names == expected


@pytest.mark.parametrize("byteorder", "<>")
@pytest.mark.parametrize(("offset", "slope", "dtype"), [(-32768, 1, "i2"), (-33792, 0.5, "f4")])
def test_imagej_linear_calibration(path, byteorder, offset, slope, dtype, eager_or_lazy):
    data = FRAMES * np.uint16(250)
    metadata = {"cf": 0, "c0": float(offset), "c1": float(slope)}
    tifffile.imwrite(path, data, imagej=True, byteorder=byteorder, metadata=metadata)
    actual = o2p.read_image(path).data
    assert actual.dtype == dtype and np.array_equal(actual, float(slope) * data + offset)


def test_ome_channel_names_stay_text(path):
    names = ("007", "1e3", "1,2", "true", "1.50")
    tifffile.imwrite(
        path, FRAMES[:5], ome=True, metadata={"axes": "CYX", "Channel": {"Name": names}}
    )
    assert o2p.read_image(path).channel_names == names


def test_ome_time_interval_from_the_planes(path):
    planes = {"DeltaT": [250.0 * index for index in range(10)], "DeltaTUnit": ["ms"] * 10}
    tifffile.imwrite(path, FRAMES, ome=True, metadata={"axes": "TYX", "Plane": planes})
    assert o2p.read_image(path).time_interval == 0.25


@pytest.mark.parametrize(
    ("resolution", "unit", "tile", "expected"),
    [
        (40_000, "centimeter", (16, 16), 0.25),
        (40_000, "centimeter", None, 0.25),
        (101_600, "inch", (16, 16), 0.25),
        (4800, "inch", None, None),
        (300, "inch", (16, 16), None),
        (28.35, "centimeter", (16, 16), None),  # 72 dpi
        (40_000, "none", (16, 16), None),
    ],
)
def test_resolution_tags_count_at_a_microscopes_scale(path, resolution, unit, tile, expected):
    tifffile.imwrite(path, PLANE, resolution=(resolution,) * 2, resolutionunit=unit, tile=tile)
    assert o2p.read_image(path).spacing == (expected and pytest.approx((expected, expected)))


def test_svs_pyramid_with_previews(tmp_path, eager_or_lazy):
    rgb, path = np.dstack(FRAMES[:3]), tmp_path / "a.svs"
    options = {"description": "Aperio Image Library v12\n48x40|MPP = 0.499", "metadata": None}
    with tifffile.TiffWriter(path) as file:
        file.write(rgb, tile=(16, 16), **options)
        file.write(rgb[::4, ::4], **options)
        file.write(rgb[::2, ::2], tile=(16, 16), **options)
        file.write(rgb[:9, :9], subfiletype=1, **options)
    image = o2p.read_image(path)
    assert np.array_equal(image.data, rgb) and image.spacing == pytest.approx((0.499, 0.499))


def test_digital_micrograph_tags(path):
    tags = [(code, "s", 0, b"\xb5m", True) for code in (65003, 65004)]
    tags += [(65009, "d", 1, 0.25, True), (65010, "d", 1, 0.5, True)]
    tifffile.imwrite(path, PLANE, metadata=None, resolution=(72, 72), extratags=tags)
    image = o2p.read_image(path)
    assert (image.spacing, image.units) == ((0.5, 0.25), "µm")


@pytest.mark.parametrize("has_rendering", [False, True])
def test_olympus_sis_tags(path, has_rendering):
    header_offset = 1 << 14
    with tifffile.TiffWriter(path) as file:
        if has_rendering:
            file.write(np.dstack([PLANE] * 3), metadata=None)
        file.write(PLANE, metadata=None, extratags=[(33560, "I", 1, header_offset, True)])
    with path.open("r+b") as file:
        file.seek(header_offset)
        file.write(struct.pack("<4s54xHhhI", b"SIS0", 1, 1, 112, header_offset + 68))
        file.write(struct.pack("<10xhdd84x", -9, 250, 500))  # nanometres along X and Y
    image = o2p.read_image(path)
    assert np.array_equal(image.data, PLANE) and image.spacing == pytest.approx((0.5, 0.25))
