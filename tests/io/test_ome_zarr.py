import json
import pickle

import dask.array as da
import ngff_zarr
import numpy as np
import pytest
import zarr

import napari_o2p as o2p
from napari_o2p.io.formats import read_image_file
from napari_o2p.io.image_file import ImageFile
from napari_o2p.io.ome_zarr import write_zarrs
from napari_o2p.workflows.batch.sources import find_sources

DATA = np.random.default_rng(0).integers(0, 250, (3, 2, 20, 30), np.uint8)


def write_ome_zarr(path, data, axes, scale, translation=None, shared_scale=None, **attributes):
    """`axes` are given as "name type unit"."""
    group = zarr.open_group(path, mode="a", zarr_format=2, attributes=attributes)
    group.create_array("s0", data=data)
    transforms = [{"type": "scale", "scale": scale}]
    transforms += [{"type": "translation", "translation": translation}] if translation else []
    group.attrs["multiscales"] = [
        {
            "version": "0.4",
            "axes": [dict(zip(("name", "type", "unit"), a.split(), strict=False)) for a in axes],
            "datasets": [{"path": "s0", "coordinateTransformations": transforms}],
        }
        | (
            {"coordinateTransformations": [{"type": "scale", "scale": shared_scale}]}
            if shared_scale
            else {}
        )
    ]


def write_plane(path, data):
    write_ome_zarr(path, data, ["y space", "x space"], [1, 1])


def test_axes_of_any_name_keep_their_calibration_in_outputs(tmp_path):
    axes = ["when time minute", "dye channel", "row space nanometer", "col space micrometer"]
    omero = {"channels": [{"label": "DAPI"}, {"label": "GFP"}]}
    write_ome_zarr(
        tmp_path / "a.zarr",
        DATA,
        axes,
        [1, 1, 500, 0.5],
        [0, 0, 4000, 7],
        [30, 1, 1, 1],
        omero=omero,
    )
    file = read_image_file(tmp_path / "a.zarr")
    image = file.to_image()
    assert (file.axes, image.spacing, image.units) == ("TCYX", (0.5, 0.5), "µm")
    assert image.channel_names == ("DAPI", "GFP")
    write_zarrs({tmp_path / "b.zarr": (file.data[:, 0], "TYX")}, file)
    written = ngff_zarr.from_ome_zarr(tmp_path / "b.zarr").images[0]
    assert written.scale == {"when": 30, "row": 0.5, "col": 0.5}
    assert written.translation == {"when": 0, "row": 4, "col": 7}
    assert written.axes_units == {"when": "minute", "row": "micrometer", "col": "micrometer"}


@pytest.mark.parametrize(
    ("axes", "scale", "spacing", "units"),
    [
        (["t time second", "y space", "x space"], [30, 1, 1], None, None),
        (["z space", "y space", "x space"], [4, 1, 1], (4, 1, 1), None),
        (["z space", "y space micrometer", "x space micrometer"], [1, 2, 2], None, "µm"),
        (["t time", "y space pixel", "x space pixel"], [1, 2, 2], None, None),
    ],
)
def test_a_scale_is_not_always_a_pixel_size(tmp_path, axes, scale, spacing, units):
    write_ome_zarr(tmp_path / "a.zarr", DATA[:, 0], axes, scale)
    file = read_image_file(tmp_path / "a.zarr")
    assert (file.to_image().spacing, file.to_image().units) == (spacing, units)
    write_zarrs({tmp_path / "b.zarr": (file.data, file.axes)}, file)
    assert list(ngff_zarr.from_ome_zarr(tmp_path / "b.zarr").images[0].scale.values()) == scale


@pytest.mark.parametrize("convert_array", [np.asarray, da.asarray])
def test_labels_are_a_valid_pyramid(tmp_path, convert_array):
    labels = np.random.default_rng(0).integers(0, 9, (2, 601, 1100), np.uint16)
    like = ImageFile("a", labels, "ZYX", {"Z": 3, "Y": 1, "X": 1}, "µm")
    write_zarrs({tmp_path / "a.ome.zarr": (convert_array(labels), "ZYX")}, like)
    attributes = dict(zarr.open_group(tmp_path / "a.ome.zarr", mode="r").attrs)
    assert "image-label" in attributes
    ngff_zarr.validate(attributes, version="0.4", model="label")
    array_metadata = json.loads((tmp_path / "a.ome.zarr/0/.zarray").read_text())
    assert array_metadata["compressor"]["id"] == "blosc"  # QuPath's reader has no zstd
    assert array_metadata["dimension_separator"] == "/"
    levels = ngff_zarr.from_ome_zarr(tmp_path / "a.ome.zarr", validate=True).images
    for step, level in zip((1, 2, 4, 8), levels, strict=True):
        assert np.array_equal(level.data, labels[:, ::step, ::step])
        assert level.scale == {"z": 3, "y": step, "x": step}


def test_the_fields_of_a_plate_are_scenes_and_have_paths(tmp_path):
    plate, wells = tmp_path / "plate.ome.zarr", ["A/1", "A/2", "B/1"]
    zarr.open_group(plate, zarr_format=2).attrs["plate"] = {"wells": [{"path": w} for w in wells]}
    for well, fields in zip(wells, DATA, strict=True):
        group = zarr.open_group(plate).require_group(well)
        group.attrs["well"] = {"images": [{"path": "0"}, {"path": "1"}]}
        for n, field in enumerate(fields):
            write_plane(plate / well / str(n), field)
    write_plane(plate / "A/2/1/labels/cells", DATA[0, 0])
    for image in (
        o2p.read_image(plate, scene="A/2/1"),
        o2p.read_image(plate, scene=3),
        o2p.read_image(plate / "A/2", scene=1),
        o2p.read_image(plate / "A/2/1"),
    ):
        assert image.is_lazy and np.array_equal(image.data, DATA[1, 1])
    assert np.array_equal(o2p.read_labels(plate / "A/2/1/labels/cells"), DATA[0, 0])
    with pytest.raises(ValueError, match="6 image.*'B/1/1'"):
        o2p.read_image(plate)
    stems = [source.stem for source in find_sources([tmp_path])[0]]
    assert stems == [f"plate_{well.replace('/', '_')}_{n}" for well in wells for n in (0, 1)]


def test_the_series_of_bioformats2raw(tmp_path):
    root = zarr.open_group(tmp_path / "a.zarr", zarr_format=2)
    root.attrs["bioformats2raw.layout"] = 3
    root.create_group("OME")
    write_plane(tmp_path / "a.zarr/0", DATA[0, 0])
    assert np.array_equal(o2p.read_image(tmp_path / "a.zarr").data, DATA[0, 0])
    write_plane(tmp_path / "a.zarr/1", DATA[1, 0])
    assert np.array_equal(o2p.read_image(tmp_path / "a.zarr", scene=1).data, DATA[1, 0])


def test_a_lazy_image_reads_the_same_from_another_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_plane("a.zarr", DATA[0, 0])
    pickled = pickle.dumps(o2p.read_image("a.zarr").data)
    monkeypatch.chdir(tmp_path.parent)
    assert np.array_equal(pickle.loads(pickled), DATA[0, 0])
