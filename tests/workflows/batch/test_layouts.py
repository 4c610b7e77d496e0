import numpy as np
import pytest

from napari_o2p.io.image_file import ImageFile
from napari_o2p.workflows.batch.layouts import (
    apply_layout,
    apply_pixel_size,
    parse_spacing,
    update_file_metadata,
)

VOLUME = np.zeros((3, 8, 8))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0.65um", ((0.65,), "µm")),
        (" .65 µm/px", ((0.65,), "µm")),
        ("2 x 0.3×0.3 microns", ((2, 0.3, 0.3), "µm")),
        ("1e2, 50 nm", ((100, 50), "nm")),
    ],
)
def test_parse_spacing(text, expected):
    assert parse_spacing(text) == expected


@pytest.mark.parametrize("text", ["0.65", "0,65 um", "0 um", "-1 um", "1 px", "1 1 1 1 um", ""])
def test_ambiguous_spacing_is_refused(text):
    with pytest.raises(ValueError, match="unit"):
        parse_spacing(text)


def test_one_size_keeps_the_slice_distance_of_a_volume():
    file = ImageFile("a", VOLUME, "ZYX", {"Z": 2, "Y": 1, "X": 1}, "µm")
    image = apply_pixel_size(file.to_image(), parse_spacing("300 nm"))
    assert (image.spacing, image.units) == ((2000, 300, 300), "nm")
    image = apply_pixel_size(ImageFile("a", VOLUME, "ZYX").to_image(), parse_spacing("300 nm"))
    assert (image.spacing, image.plane_spacing) == (None, (300, 300))


@pytest.mark.parametrize(
    ("axes", "layout", "expected_axes"),
    [
        ("TYX", {"stack_axis": (), "spacing": (2, 1, 1), "units": "µm"}, "ZYX"),
        ("CYX", {"stack_axis": (0,), "channel_axis": None}, "TYX"),
        ("ZYX", {"channel_axis": 0, "spacing": (1, 1), "units": "µm"}, "CYX"),
    ],
)
def test_outputs_get_the_corrected_axes_and_pixel_size(axes, layout, expected_axes):
    file = ImageFile("a", VOLUME, axes)
    updated = update_file_metadata(file, apply_layout(file.to_image(), layout))
    assert (updated.axes, updated.to_image().spacing) == (expected_axes, layout.get("spacing"))
