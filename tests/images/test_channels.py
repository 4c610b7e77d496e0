import numpy as np
import pytest

import napari_o2p as o2p
from napari_o2p.images.channels import find_channels, match_by_name
from napari_o2p.images.image import as_images
from napari_o2p.images.inputs import InputSpec

DATA = np.random.default_rng(0).integers(0, 250, (2, 3, 1, 20, 30), np.uint8)  # TCZYX


def match_names(model_names, used_channels, image_names):
    names = image_names.split(",")
    image = o2p.Image(np.zeros((len(names), 2, 2)), channel_axis=0, channel_names=names)
    return match_by_name(tuple(model_names.split(",")), used_channels, image)


@pytest.mark.parametrize(
    ("model_names", "used_channels", "image_names", "expected"),
    [
        ("DAPI,blank,blank", [0], "blank,blank,DAPI", [2]),
        ("DAPI,blank,blank", [0], "GFP,GFP,GFP,DAPI", [3]),
        ("DAPI,Gray,Gray", [0, 1, 2], "Gray,DAPI,Gray", [1, 0, 2]),
        ("a1_DAPI.tif,a1_GFP.tif", [0], "b2_gfp.tif,b2_dapi.tif", [1]),
        ("C1-a.tif,C2-a.tif", [0, 1], "C1-b.tif,C2-b.tif", [0, 1]),
        ("Channel:0:0,Channel:0:1", [1], "DAPI,GFP", None),
        ("DAPI,GFP", [1], "Ch1,Ch2", None),
    ],
)
def test_channels_are_matched_by_name(model_names, used_channels, image_names, expected):
    assert match_names(model_names, used_channels, image_names) == expected


@pytest.mark.parametrize("image_names", ["CD3,CD8", "CD4,CD4,CD8", "a_CD3,a_CD8"])
def test_missing_or_ambiguous_channel_is_refused(image_names):
    with pytest.raises(ValueError, match=r"the model needs \['CD4'\]"):
        match_names("CD4,CD8", [0], image_names)


def test_duplicate_name_cannot_select_a_channel():
    with pytest.raises(ValueError, match="'Gray', which names several"):
        find_channels(["Gray"], ("Gray", "DAPI", "Gray"), 3)


def test_xarray_gives_axes_and_channel_names():
    xarray = pytest.importorskip("xarray")
    array = xarray.DataArray(DATA, {"C": ["DAPI", "GFP", "RFP"]}, tuple("TCZYX"))
    (image,) = as_images(array)
    assert (image.channel_axis, image.stack_axes, image.time_axis) == (1, (0, 2), 0)
    inputs = InputSpec.from_images([image], ["GFP"])
    reordered = array.sel(C=["RFP", "DAPI", "GFP"]).isel(T=0, Z=0).transpose("Y", "X", "C")
    assert inputs.get_frames(inputs.interpret_image(reordered))[0].channels == [2]
    (image,) = as_images(reordered.rename(C="dye"), channel_axis=-1)
    assert image.channel_names == ("RFP", "DAPI", "GFP")
