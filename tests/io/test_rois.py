import zipfile

import numpy as np
import pytest
import skimage
from roifile import ROI_OPTIONS, ROI_TYPE, ImagejRoi

import napari_o2p as o2p

IMAGE = o2p.Image(np.zeros((100, 120)))
Y, X = np.indices(IMAGE.data.shape) + 0.5  # the pixels' centres


@pytest.fixture
def write_rois(tmp_path):
    def write_zip(*rois):
        with zipfile.ZipFile(tmp_path / "RoiSet.zip", "w") as archive:
            for index, roi in enumerate(rois):
                archive.writestr(f"RoiSet/{index}.roi", roi.tobytes())
                archive.writestr(f"__MACOSX/RoiSet/._{index}.roi", b"\0\5\x16\7" + bytes(200))
        return tmp_path / "RoiSet.zip"

    return write_zip


def make_square(index, **fields):
    return ImagejRoi(roitype=ROI_TYPE.RECT, left=4 * index, right=4 * index + 3, bottom=3, **fields)


def make_roi(roi_type, points, **fields):
    roi = ImagejRoi.frompoints(points)
    roi.roitype, roi.name = roi_type, ""
    vars(roi).update(fields)
    return roi


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("CD4,CD8", "CD4,CD8"),
        ("CD4,CD4-1,CD8,CD8-2,CD8-3", "CD4,CD4,CD8,CD8,CD8"),
        ("M1,M2,Ki67,p53,Sox2,Sox9,IL-6,IL-8", "M1,M2,Ki67,p53,Sox2,Sox9,IL-6,IL-8"),
        ("Type 1,Type 1,Type 2", "Type 1,Type 1,Type 2"),
        ("Type 1,Type 1-1,Type 2,Type 2-1", "Type 1,Type 1,Type 2,Type 2"),
        ("pore-4,pore-7,matrix_02,A-1,A-2", "pore,pore,matrix,A,A"),
        ("cell1,cell2,cell10,ROI1,ROI2", "cell,cell,cell,ROI,ROI"),
        ("cell 1,cell 1,cell 2,cell 3,cell 4", "cell,cell,cell,cell,cell"),
        ("0012-0034,0012-0034-1,7", "unclassified,unclassified,unclassified"),
    ],
)
def test_class_names_drop_only_serial_numbers(write_rois, names, expected):
    rois = [make_square(index, name=name) for index, name in enumerate(names.split(","))]
    annotations = o2p.read_annotations(write_rois(*rois), IMAGE)
    values = annotations.labels[0, : 4 * len(rois) : 4]
    assert ",".join(annotations.class_names[value] for value in values) == expected


def test_roi_added_to_an_export_gets_an_unused_id_and_the_class(write_rois):
    rois = [make_square(index, name=f"object-{n}", group=3) for index, n in enumerate((9, 4))]
    path = write_rois(*rois, make_square(2, name="0001-0009"))
    assert o2p.read_labels(path, IMAGE)[0, :12:4].tolist() == [9, 4, 10]
    assert o2p.read_annotations(path, IMAGE).labels[0, :12:4].tolist() == [3, 3, 3]


def test_closed_spline_through_points_of_a_circle_is_the_circle(write_rois):
    angles = np.radians([0, 40, 90, 150, 200, 240, 300])
    points = 50 + 40 * np.column_stack([np.cos(angles), np.sin(angles)])
    roi = make_roi(ROI_TYPE.POLYGON, points)
    roi.options |= ROI_OPTIONS.SPLINE_FIT
    mask, radii = o2p.read_labels(write_rois(roi), IMAGE) > 0, np.hypot(Y - 50, X - 50)
    assert mask[radii < 38.5].all() and not mask[radii > 41.5].any()


def test_open_spline_is_the_natural_cubic(write_rois):
    roi = make_roi(
        ROI_TYPE.POLYLINE, [[10, 10], [50, 74], [90, 10]], options=ROI_OPTIONS.SPLINE_FIT
    )
    # Halfway between two knots, 3 t / 2 - t ** 3 / 2 is 11 / 16.
    assert 10 + 44 in np.flatnonzero(o2p.read_labels(write_rois(roi), IMAGE)[:, 30])


@pytest.mark.parametrize("diameter", [20, 500])
def test_rounded_rectangle(write_rois, diameter):
    roi = ImagejRoi(roitype=ROI_TYPE.RECT, left=10, top=20, right=110, bottom=80)
    roi.rounded_rect_arc_size = diameter
    radius_y, radius_x = np.minimum(diameter, (60, 100)) / 2
    dy = np.maximum(np.abs(Y - 50) - (30 - radius_y), 0) / radius_y
    dx = np.maximum(np.abs(X - 60) - (50 - radius_x), 0) / radius_x
    assert np.sum((o2p.read_labels(write_rois(roi), IMAGE) > 0) != (np.hypot(dy, dx) < 1)) <= 4


def test_composite_with_curves_and_a_hole(write_rois):
    square = [0, 5, 5, 1, 95, 5, 1, 95, 95, 1, 5, 95, 4]
    lens = [0, 20, 50, 2, 50, 10, 80, 50, 3, 60, 77, 40, 77, 20, 50, 4]
    roi = ImagejRoi(roitype=ROI_TYPE.RECT, multi_coordinates=np.float32(square + lens))
    roi.shape_roi_size = len(roi.multi_coordinates)
    mask = o2p.read_labels(write_rois(roi), IMAGE) > 0
    # A parabola encloses 2/3 of its box, and this cubic half of its control polygon's box.
    assert 90**2 - mask.sum() == pytest.approx(60 * 20 * 2 / 3 + 60 * 27 / 2, rel=0.01)
    assert skimage.measure.euler_number(mask) == 0


def test_wide_line_has_square_ends(write_rois):
    roi = ImagejRoi(roitype=ROI_TYPE.LINE, x1=10, y1=20, x2=50, y2=20, stroke_width=9)
    mask = o2p.read_labels(write_rois(roi), IMAGE) > 0
    assert mask.sum() == 9 * 40 and mask[16:25, 11:50].all()


def test_each_point_is_one_pixel_with_its_own_value_and_slice(write_rois):
    roi = make_roi(ROI_TYPE.POINT, [[10, 10], [30, 31], [50, 20]], stroke_width=5)
    roi.counters, roi.counter_positions = np.uint8([0, 1, 0]), np.uint32([2, 5, 16])
    movie = o2p.Image(np.zeros((2, 4, 2, 64, 64)), channel_axis=2, time_axis=0)
    annotations = o2p.read_annotations(write_rois(roi), movie)
    pixels = np.argwhere(annotations.instances)
    assert pixels.tolist() == [[0, 0, 10, 10], [0, 2, 31, 30], [1, 3, 20, 50]]
    assert annotations.instances[*pixels.T].tolist() == [1, 2, 3]
    assert annotations.labels[*pixels.T].tolist() == [1, 2, 1]
    assert annotations.class_names == {1: "counter 0", 2: "counter 1"}


def test_zip_without_outlines_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.tif", b"")
    with pytest.raises(ValueError, match="a.zip cannot be read: it holds no .roi"):
        o2p.read_labels(tmp_path / "a.zip", IMAGE)
