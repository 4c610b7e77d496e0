import csv

import dask.array as da
import imagecodecs
import numpy as np
import PIL.Image
import pytest
import tifffile
import zarr

import napari_o2p as o2p
from napari_o2p.io.image_file import ImageFile
from napari_o2p.io.ome_zarr import write_zarrs
from napari_o2p.io.tables import write_csv
from napari_o2p.io.tiff import write_tiff

DATA = np.random.default_rng(0).integers(0, 60000, (3, 5, 2, 20, 30), np.uint16)  # TZCYX
PLANE = DATA[0, 0, 0]


def test_png_keeps_16_bits_and_drops_alpha(tmp_path):
    colour = np.moveaxis(DATA[0, :4, 0], 0, -1).copy()
    for saved, expected in (
        (PLANE, PLANE),
        (colour, colour[..., :3]),
        (colour[..., :3].copy(), colour[..., :3]),
    ):
        (tmp_path / "a.PNG").write_bytes(imagecodecs.png_encode(saved))
        assert np.array_equal(o2p.read_image(tmp_path / "a.PNG").data, expected)


def test_a_palette_gives_indices_as_labels_and_colours_as_an_image(tmp_path):
    indices = np.array([[0, 1], [2, 255]], np.uint8)
    picture = PIL.Image.fromarray(indices)
    picture.putpalette([0, 0, 0, 200, 0, 0, 0, 200, 0] + [9] * 759)
    picture.save(tmp_path / "a.png")
    assert np.array_equal(o2p.read_labels(tmp_path / "a.png"), indices)
    assert o2p.read_image(tmp_path / "a.png").data[0, 1].tolist() == [200, 0, 0]
    picture.convert("RGB").save(tmp_path / "colour.png")
    with pytest.raises(ValueError, match="colour picture"):
        o2p.read_labels(tmp_path / "colour.png")


@pytest.mark.parametrize("lazy", [False, True])
def test_imagej_tiff(tmp_path, lazy, monkeypatch):
    monkeypatch.setattr("napari_o2p.io.image_file.LAZY_BYTES", 0 if lazy else 1e9)
    metadata = {"axes": "TZCYX", "unit": "micron", "spacing": 2}
    tifffile.imwrite(tmp_path / "a.tif", DATA, imagej=True, resolution=(4, 2), metadata=metadata)
    image = o2p.read_image(tmp_path / "a.tif")
    assert (image.channel_axis, image.stack_axes, image.spacing, image.units) == (
        2,
        (0,),
        (2, 0.5, 0.25),
        "µm",
    )
    assert image.is_lazy == lazy and np.array_equal(image.data, DATA)


def test_compressed_ome_tiff(tmp_path):
    metadata = {
        "axes": "CYX",
        "PhysicalSizeX": 300,
        "PhysicalSizeXUnit": "nm",
        "PhysicalSizeY": 0.4,
        "Channel": {"Name": ["DAPI", "488"]},
    }
    tifffile.imwrite(tmp_path / "a.ome.tif", DATA[0, 0], compression="lzw", metadata=metadata)
    image = o2p.read_image(tmp_path / "a.ome.tif")
    assert image.spacing == pytest.approx((400, 300)) and image.units == "nm"
    assert image.channel_names == ("DAPI", "488") and np.array_equal(image.data, DATA[0, 0])


def test_a_plain_tiff_has_no_pixel_size_and_its_axes_can_be_named(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", DATA[0, :, 0], resolution=(72, 72))
    image = o2p.read_image(tmp_path / "a.tif")
    assert image.spacing is None and image.spatial_shape == (5, 20, 30)
    assert o2p.read_image(tmp_path / "a.tif", "cyx").channel_count == 5
    with pytest.raises(ValueError, match="one letter"):
        o2p.read_image(tmp_path / "a.tif", "YX")


def test_ome_zarr_05_with_axes_of_length_one(tmp_path):
    group = zarr.open_group(tmp_path / "a.zarr", mode="w")
    group.create_array("s0", data=DATA[:1, :2, :1])
    axes = [{"name": "t", "type": "time"}, {"name": "c", "type": "channel"}] + [
        {"name": a, "type": "space", "unit": "micrometer"} for a in "zyx"
    ]
    level = {
        "path": "s0",
        "coordinateTransformations": [{"type": "scale", "scale": [1, 1, 3, 0.5, 0.5]}],
    }
    group.attrs["ome"] = {"version": "0.5", "multiscales": [{"axes": axes, "datasets": [level]}]}
    image = o2p.read_image(tmp_path / "a.zarr")
    assert image.is_lazy and (image.channel_count, image.spatial_shape, image.spacing) == (
        2,
        (20, 30),
        (0.5, 0.5),
    )
    PIL.Image.fromarray(PLANE).save(tmp_path / "mask.png")
    assert o2p.read_labels(tmp_path / "mask.png", image).shape == (1, 1, 20, 30)


def test_outputs_keep_axes_and_pixel_size(tmp_path):
    like = ImageFile("a", DATA, "TZCYX", {"Z": 2000, "Y": 500, "X": 250}, "nm")
    labels = DATA[:, :, 0].astype(np.uint32)
    write_tiff(tmp_path / "a.ome.tif", labels, "TZYX", like)
    write_zarrs({tmp_path / "a.ome.zarr": (da.from_array(labels), "TZYX")}, like)
    for name, units, factor in (("a.ome.tif", "µm", 1), ("a.ome.zarr", "nm", 1000)):
        image = o2p.read_image(tmp_path / name)
        assert image.stack_axes == (0,) and image.units == units
        assert np.divide(image.spacing, factor) == pytest.approx((2, 0.5, 0.25))
        assert np.array_equal(image.data, labels)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.jpg", "a.zarr", "a.txt"])
def test_a_damaged_file_is_named(tmp_path, name):
    (tmp_path / name).write_bytes(b"II*\0 not an image")
    with pytest.raises(ValueError, match=name):
        o2p.read_image(tmp_path / name)


def test_text_in_a_table_stays_text(tmp_path):
    names = ["=1+1", "+a", " -b", "@c", "\tx", 'a,"b"\n', "µ"]
    write_csv(tmp_path / "a.csv", {"=name": np.array(names, object), "n": np.full(7, -1.5)})
    with (tmp_path / "a.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.reader(file))
    assert [row[0] for row in rows] == ["'=name", *(f"'{name}" for name in names[:5]), *names[5:]]
    assert rows[1][1] == "-1.5"
