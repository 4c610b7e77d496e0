"""The registry of readers, and the formats that have no test module of their own."""

import json
import pickle
import re
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
from microscope_files import write_dm
from npe2 import PluginManifest

import napari_o2p as o2p
from napari_o2p.cli import main
from napari_o2p.io.formats import SUFFIXES, get_stem, get_suffix, read_image_file

DATA = np.random.default_rng(0).integers(0, 250, (3, 5, 20, 30), np.uint8)  # TZYX
VOLUME, PLANE = DATA[0], DATA[0, 0]
RGB = np.dstack(VOLUME[:3])
NAPARI_SUFFIXES = ".png .jpg .jpeg .bmp .tif .tiff .btf .tf2 .tf8 .zarr .npy"


@pytest.fixture(params=[False, True], ids=["eager", "lazy"])
def read_image(request, monkeypatch):
    """`o2p.read_image`, either whole or in chunks that are smaller than a plane."""
    monkeypatch.setattr("napari_o2p.io.image_file.LAZY_BYTES", 0 if request.param else 1e9)
    monkeypatch.setattr("napari_o2p.io.image_file.CHUNK_PIXELS", 200)

    def read_and_check(path, **options):
        image = o2p.read_image(path, **options)
        assert image.is_lazy == request.param
        return pickle.loads(pickle.dumps(image))  # as when it is sent to a cluster's worker

    return read_and_check


def test_manifest_has_the_formats_that_napari_lacks():
    manifest = PluginManifest.from_file(Path(o2p.__file__).with_name("napari.yaml"))
    (reader,) = (x for x in manifest.contributions.readers if x.command.endswith("open_image"))
    expected = {f"*{suffix}" for suffix in SUFFIXES if suffix not in NAPARI_SUFFIXES.split()}
    assert set(reader.filename_patterns) == expected


def test_docs_list_each_suffix():
    page = (Path(__file__).parents[2] / "docs" / "inputs.md").read_text(encoding="utf-8")
    table = page.partition("\n## Files\n")[2].strip().partition("\n\n")[0]
    assert set(re.findall(r"`(\.[\w.]+)`", table)) == set(SUFFIXES)


@pytest.mark.parametrize(
    ("name", "stem", "suffix"),
    [("a.1.NII.gz", "a.1", ".nii.gz"), ("a.OME.tif", "a", ".tif"), ("a", "a", "")],
)
def test_stem_and_suffix(name, stem, suffix):
    assert (get_stem(Path(name)), get_suffix(Path(name))) == (stem, suffix)


@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd", ".h5", ".npy", ".dm3", ".svs"])
@pytest.mark.parametrize("content", [b"", b"not an image" * 100])
def test_damaged_file_is_named(tmp_path, suffix, content):
    (tmp_path / f"a{suffix}").write_bytes(content)
    with pytest.raises(ValueError, match=f"a{suffix} cannot be read: [^.]"):
        o2p.read_image(tmp_path / f"a{suffix}")


@pytest.mark.parametrize("orientation", range(1, 9))
def test_jpeg_is_upright(tmp_path, orientation):
    upright = np.kron(VOLUME[0, :3, :4], np.ones((8, 8), np.uint8))  # flat blocks survive JPEG
    stored = [upright, upright[:, ::-1], upright[::-1, ::-1], upright[::-1]]
    stored += [pixels.T for pixels in stored]  # orientations 5 to 8 exchange rows and columns
    exif = PIL.Image.Exif()
    exif[PIL.ExifTags.Base.Orientation] = orientation
    PIL.Image.fromarray(stored[orientation - 1]).save(tmp_path / "a.jpg", exif=exif, quality=100)
    assert np.array_equal(o2p.read_image(tmp_path / "a.jpg").data, upright)
    as_stored = read_image_file(tmp_path / "a.jpg", upright=False).data
    assert np.array_equal(as_stored, stored[orientation - 1])


@pytest.mark.parametrize(("data", "channel_axis"), [(PLANE, None), (VOLUME, None), (RGB, 2)])
@pytest.mark.parametrize("order", "CF")
def test_npy(tmp_path, read_image, data, channel_axis, order):
    np.save(tmp_path / "a.npy", np.asarray(data, order=order))
    image = read_image(tmp_path / "a.npy")
    assert np.array_equal(image.data, data) and image.channel_axis == channel_axis


def test_npy_with_four_axes_needs_their_names_unless_it_is_a_mask(tmp_path):
    np.save(tmp_path / "a.npy", DATA)
    with pytest.raises(ValueError, match="Name them with axes"):
        o2p.read_image(tmp_path / "a.npy")
    image = o2p.read_image(tmp_path / "a.npy", "TZYX")
    assert image.time_axis == 0 and np.array_equal(o2p.read_labels(tmp_path / "a.npy", image), DATA)


def test_pickled_npy_is_refused(tmp_path):
    np.save(tmp_path / "a_seg.npy", {"masks": PLANE})
    with pytest.raises(ValueError, match="Cellpose"):
        o2p.read_labels(tmp_path / "a_seg.npy")


def write_nifti(path, data, zooms, units=(), scaling=None):
    nibabel = pytest.importorskip("nibabel")
    file = nibabel.Nifti1Image(data.T, None)
    file.header.set_zooms(zooms[::-1])
    file.header.set_xyzt_units(*units)
    if scaling:
        file.header.set_slope_inter(*scaling)
    nibabel.save(file, path)
    return path


def test_nifti_time_series_with_scaled_values(tmp_path, read_image):
    path = write_nifti(tmp_path / "a.nii", DATA, (500, 2, 0.5, 0.25), ("micron", "msec"), (2, -9))
    image = read_image(path)
    assert np.array_equal(image.data, 2.0 * DATA - 9)
    assert (image.spacing, image.units) == ((2, 0.5, 0.25), "µm")
    assert (image.time_axis, image.time_interval) == (0, 0.5)


@pytest.mark.parametrize(("zooms", "spacing"), [((1, 1, 1), None), ((3, 1, 1), (3, 1, 1))])
def test_nifti_without_units(tmp_path, zooms, spacing):
    image = o2p.read_image(write_nifti(tmp_path / "a.nii.gz", VOLUME, zooms))
    assert np.array_equal(image.data, VOLUME) and (image.spacing, image.units) == (spacing, None)


def test_rgb_nifti_with_one_slice_is_a_picture(tmp_path):
    pixels = RGB.view([(colour, "u1") for colour in "RGB"]).reshape(1, 20, 30)
    image = o2p.read_image(write_nifti(tmp_path / "a.nii", pixels, (9, 2, 2), ["mm"]))
    assert np.array_equal(image.data, RGB) and (image.channel_axis, image.spacing) == (2, (2, 2))


OBLIQUE_DIRECTIONS = [[0.3, 0.4, 0], [-0.8, 0.6, 0], [0, 0, -2]]


@pytest.mark.parametrize("name", ["a.nrrd", "a.nhdr"])
@pytest.mark.parametrize(
    ("header", "spacing", "units"),
    [
        ({}, None, None),
        ({"spacings": [1, 1, 4]}, (4, 1, 1), None),
        ({"spacings": [1, 1, 4], "units": ["nm", "nm", "um"]}, (4000, 1, 1), "nm"),
        (
            {"space": "left-posterior-superior", "space directions": OBLIQUE_DIRECTIONS},
            (2, 1, 0.5),
            "mm",
        ),
        (
            {
                "space dimension": 3,
                "space directions": OBLIQUE_DIRECTIONS,
                "space units": ["microns"] * 3,
            },
            (2, 1, 0.5),
            "µm",
        ),
    ],
)
def test_nrrd_volume(tmp_path, name, header, spacing, units):
    pytest.importorskip("nrrd").write(str(tmp_path / name), VOLUME, dict(header), index_order="C")
    image = o2p.read_image(tmp_path / name)
    assert np.array_equal(image.data, VOLUME) and image.units == units
    assert image.spacing == (spacing and pytest.approx(spacing))


def test_nrrd_with_vector_components(tmp_path):
    data = np.moveaxis(DATA, 0, -1)
    header = {"kinds": ["vector", "domain", "domain", "domain"], "space": "RAS"}
    header["space directions"] = [[np.nan] * 3, *OBLIQUE_DIRECTIONS]
    pytest.importorskip("nrrd").write(str(tmp_path / "a.nrrd"), data, header, index_order="C")
    image = o2p.read_image(tmp_path / "a.nrrd")
    assert np.array_equal(image.data, data) and image.channel_axis == 3
    assert image.spacing == pytest.approx((2, 1, 0.5))


def write_ilastik(path, data, axes, stored_axes, steps=None, **attributes):
    """Store `data`, which has `axes`, with `stored_axes`; the additional ones have length 1."""
    missing_axes = [axis for axis in stored_axes if axis not in axes]
    data = data.reshape(*data.shape, *[1] * len(missing_axes))
    data = data.transpose([[*axes, *missing_axes].index(axis) for axis in stored_axes])
    tags = [{"key": axis, "resolution": (steps or {}).get(axis, 0)} for axis in stored_axes]
    with pytest.importorskip("h5py").File(path, "w") as file:
        dataset = file.create_dataset("exported_data", data=data, compression="gzip")
        dataset.attrs.update(axistags=json.dumps({"axes": tags}), **attributes)
    return path


@pytest.mark.parametrize("stored_axes", ["tzyxc", "txyzc", "ctzyx"])
def test_ilastik_hdf5(tmp_path, read_image, stored_axes):
    steps = {"t": 2, "z": 3, "y": 0.5, "x": 0.25}
    units = json.dumps({"t": "min", "z": "μm", "y": "μm", "x": "μm", "c": ""})
    path = write_ilastik(tmp_path / "a.h5", DATA, "tzyx", stored_axes, steps, axis_units=units)
    image = read_image(path)
    assert np.array_equal(image.data, DATA) and image.channel_axis is None
    assert (image.spacing, image.units, image.time_interval) == ((3, 0.5, 0.25), "µm", 120)


def test_hdf5_datasets_are_scenes(tmp_path, read_image):
    with pytest.importorskip("h5py").File(tmp_path / "a.hdf5", "w") as file:
        file["raw"], file["t0/channel0"], file["times"] = RGB, VOLUME, np.arange(3)
        file["t0/channel0"].attrs["element_size_um"] = np.float32([2, 0.5, 0.25])
    assert read_image(tmp_path / "a.hdf5", scene="t0/channel0").spacing == (2, 0.5, 0.25)
    assert read_image(tmp_path / "a.hdf5", scene=0).channel_axis == 2
    with pytest.raises(ValueError, match="2 image.*'raw'.*'t0/channel0'"):
        o2p.read_image(tmp_path / "a.hdf5")


@pytest.mark.parametrize("version", [3, 4])
@pytest.mark.parametrize(
    ("unit", "axes", "spacing"),
    [("nm", "ZYX", (0.004, 0.5, 0.25)), ("s", "TYX", (0.5, 0.25)), ("eV", "CYX", (0.5, 0.25))],
)
def test_digital_micrograph(tmp_path, read_image, version, unit, axes, spacing):
    pytest.importorskip("rsciio")
    steps = [(4, unit), (500, "nm"), (250, "nm")]
    path = write_dm(tmp_path / f"a.dm{version}", VOLUME, steps, version)
    image = read_image(path)
    assert np.array_equal(image.data, VOLUME) and read_image_file(path).axes == axes
    assert image.spacing == pytest.approx(spacing) and image.units == "µm"


def test_diffraction_pattern_has_no_pixel_size(tmp_path):
    pytest.importorskip("rsciio")
    assert o2p.read_image(write_dm(tmp_path / "a.dm3", PLANE, [(2, "1/nm")] * 2)).spacing is None


def test_command_pairs_gzipped_images_with_ilastik_exports(tmp_path):
    for name in "ab":
        write_nifti(tmp_path / f"{name}.nii.gz", PLANE, (0.5, 0.5), ["mm"])
        mask_path = tmp_path / f"{name}_Simple Segmentation.h5"
        write_ilastik(mask_path, (1 + (PLANE > 125)).astype(np.uint8), "yx", "xyc")
    images, masks = (map(str, tmp_path.glob(pattern)) for pattern in ("*.nii.gz", "*.h5"))
    assert not main(["train", "areas", *images, "--labels", *masks, "-o", f"{tmp_path}/a.o2p"])
    assert o2p.load_model(tmp_path / "a.o2p").inputs.spacing == (0.5, 0.5)
