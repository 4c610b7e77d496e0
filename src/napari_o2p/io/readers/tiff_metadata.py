"""The calibration and channel names of TIFF files, as each program writes them."""

import re
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile

from napari_o2p.images.units import get_unit_ratio, parse_length_unit
from napari_o2p.io.image_file import convert_to_micrometres, make_calibration

IMAGEJ_STRAIGHT_LINE = 0  # the value of "cf" for the calibration function c0 + c1 * x
IMAGEJ_INT16_OFFSET = 32768
# Bio-Formats labels each plane with its position and the file's name, as in "c:1/3 - a.nd2".
BIOFORMATS_LABEL = re.compile(r"[czt]:\d+\b")

SIS_TAG = 33560
# Digital Micrograph's private tags for the step and the unit along each axis.
DIGITAL_MICROGRAPH_TAGS = {"X": (65009, 65003), "Y": (65010, 65004), "Z": (65011, 65005)}
# In micrometres. Resolution tags with larger pixels are those of screens and printers (1,270 dpi).
MAX_TAGGED_PIXEL_SIZE = 20
UNCALIBRATED_SERIES_KINDS = ("generic", "uniform", "shaped", "imagej", "ome")

# The top edge of Zeiss's data bar is a row in which most pixels are equal, unlike the row above.
MIN_BAR_EDGE_FRACTION, MAX_IMAGE_ROW_FRACTION = 0.9, 0.5


def read_metadata(file: tifffile.TiffFile, series: Any) -> dict[str, Any]:
    """Return what the file states about one of its series, as fields of `ImageFile`."""
    if series.kind == "ome":
        return _parse_ome_metadata(_find_ome_pixels(file, series), series)
    fields: dict[str, Any] = {}
    if file.imagej_metadata:
        fields = _parse_imagej_metadata(file.imagej_metadata, series)
        if "unit" in file.imagej_metadata:  # the user's calibration overrides the instrument's
            return fields
    calibration = convert_to_micrometres(make_calibration(_get_instrument_steps(file, series)))
    sizes = calibration["sizes"] | fields.get("sizes", {})
    return fields | calibration | {"sizes": sizes}


def _parse_imagej_metadata(metadata: dict[str, Any], series: Any) -> dict[str, Any]:
    def get_text(key: str, default: str) -> str:
        escaped = str(metadata.get(key, default))
        return re.sub(r"\\u([0-9a-fA-F]{4})", lambda match: chr(int(match[1], 16)), escaped)

    unit = get_text("unit", "")
    width, height = (1 / value if value else None for value in series.keyframe.resolution)
    steps = {
        "X": (width, unit),
        "Y": (height, get_text("yunit", unit)),
        "T": (metadata.get("finterval"), get_text("tunit", "sec")),
    }
    if "spacing" in metadata or set("ZI") & set(series.axes):
        steps["Z"] = (metadata.get("spacing", 1), get_text("zunit", unit))  # ImageJ omits a 1
    fields = make_calibration(steps)
    # ImageJ's origin is the pixel at which the coordinates are zero.
    fields["origin"] = {
        axis: -pixel * step
        for axis, step in fields["sizes"].items()
        if isinstance(pixel := metadata.get(f"{axis.lower()}origin"), int | float)
    }
    fields["channel_names"] = _parse_imagej_channel_names(metadata, series)
    return fields


def _parse_imagej_channel_names(metadata: dict[str, Any], series: Any) -> tuple[str, ...] | None:
    """Return each channel's slice label, if it is the same on all slices that have one."""
    channel_count, labels = series.sizes.get("C", 1), metadata.get("Labels")
    if channel_count == 1 or not isinstance(labels, list):
        return None
    labels = [str(label).partition("\n")[0].strip() for label in labels]  # as ImageJ shows them
    names = [set(labels[channel::channel_count]) - {""} for channel in range(channel_count)]
    if any(len(candidates) != 1 for candidates in names):
        return None
    if any(BIOFORMATS_LABEL.match(label) for label in labels[:channel_count]):
        return None
    return tuple(candidates.pop() for candidates in names)


def apply_imagej_intensity_calibration(data: Any, series: Any, as_labels: bool) -> Any:
    """Return the values that ImageJ measures, if its calibration function is a straight line.

    ImageJ stores signed 16-bit pixels as unsigned ones with such a function. Labels get only that.
    """
    function, offset, slope = (series.attrs.get(key) for key in ("cf", "c0", "c1"))
    if function != IMAGEJ_STRAIGHT_LINE or data.dtype.kind != "u" or "S" in series.axes:
        return data
    if data.dtype.itemsize == 2 and (offset, slope) == (-IMAGEJ_INT16_OFFSET, 1):
        return (data ^ np.uint16(IMAGEJ_INT16_OFFSET)).view(np.int16)
    if as_labels or offset is None or not slope or (offset, slope) == (0, 1):
        return data
    return data * np.float32(slope) + np.float32(offset)


def _parse_ome_metadata(pixels: ElementTree.Element, series: Any) -> dict[str, Any]:
    def get_quantity(element: ElementTree.Element, key: str, unit: str) -> tuple[Any, str]:
        text = element.get(key)
        return float(text) if text else None, element.get(f"{key}Unit", unit)

    steps = {axis: get_quantity(pixels, f"PhysicalSize{axis}", "µm") for axis in "XYZ"}
    steps["T"] = get_quantity(pixels, "TimeIncrement", "s")
    if not steps["T"][0] and "T" in series.axes:  # tifffile derives it from the planes' DeltaT
        steps["T"] = (series.coord_scales.get("T"), series.coord_units.get("T", ""))
    fields = make_calibration(steps)
    fields["origin"] = {}
    if (plane := pixels.find("{*}Plane")) is not None:
        for axis in fields["sizes"]:
            position, unit = get_quantity(plane, f"Position{axis}", "")
            if position is not None and parse_length_unit(unit):
                fields["origin"][axis] = position * get_unit_ratio(unit, fields["units"])
    names = tuple(channel.get("Name") for channel in pixels.iterfind("{*}Channel"))
    return fields | {"channel_names": names if all(names) else None}


def _find_ome_pixels(file: tifffile.TiffFile, series: Any) -> ElementTree.Element:
    """Return the Pixels element of a series. ``tifffile.xml2dict`` would make "007" the int 7."""
    images = ElementTree.fromstring(file.ome_metadata or "").findall("{*}Image")
    if len(images) == len(file.series):
        image = images[next(i for i, other in enumerate(file.series) if other is series)]
    else:  # tifffile omits the images whose files are absent
        local_images = [image for image in images if file.filename in _get_file_names(image)]
        candidates = (x for x in local_images + images if x.get("Name", "") == series.name)
        image = next(candidates, images[0])
    return image.findall("{*}Pixels")[0]


def list_linked_files(file: tifffile.TiffFile, series: Any) -> set[str]:
    """List the names of the files that hold an OME series."""
    return _get_file_names(_find_ome_pixels(file, series))


def _get_file_names(element: ElementTree.Element) -> set[str]:
    return {link.attrib["FileName"] for link in element.iterfind(".//{*}UUID[@FileName]")}


def _get_instrument_steps(file: tifffile.TiffFile, series: Any) -> dict[str, tuple[Any, Any]]:
    """Return the (step, unit) of each axis that a vendor's tags or the resolution tags give."""
    page = series.keyframe
    if file.fei_metadata:
        scan = file.fei_metadata.get("Scan", {})
        return {"X": (scan.get("PixelWidth"), "m"), "Y": (scan.get("PixelHeight"), "m")}
    if file.sem_metadata:
        return dict.fromkeys("XY", _parse_zeiss_pixel_size(file.sem_metadata, page.imagewidth))
    steps = {
        axis: (page.tags.valueof(step_tag), page.tags.valueof(unit_tag))
        for axis, (step_tag, unit_tag) in DIGITAL_MICROGRAPH_TAGS.items()
    }
    if isinstance(steps["X"][0], float) and isinstance(steps["X"][1], str):
        return steps
    if series.kind not in UNCALIBRATED_SERIES_KINDS and series.mpp:  # SVS, NDPI, LSM, SIS and more
        units = series.coord_units
        return {axis: (step, units.get(axis)) for axis, step in series.coord_scales.items()}
    if isinstance(sis := page.tags.valueof(SIS_TAG), dict):  # tifffile checks only the first page
        return {"X": (sis.get("pixelsizex"), "m"), "Y": (sis.get("pixelsizey"), "m")}
    return _parse_resolution_tags(series)


def _parse_resolution_tags(series: Any) -> dict[str, tuple[Any, Any]]:
    """Return the steps of the baseline TIFF tags, if they are at a microscope's scale.

    Dots per inch are a setting for printing, unless a slide scanner wrote them into tiles or a
    pyramid. JEOL's tags give the pixel size on the camera, not on the specimen.
    """
    page = series.keyframe
    is_slide = page.is_tiled or series.is_pyramidal
    is_metric = page.resolutionunit > tifffile.RESUNIT.INCH
    if not (is_metric or (is_slide and page.resolutionunit == tifffile.RESUNIT.INCH)):
        return {}
    if "XResolution" not in page.tags or str(page.tags.valueof("Make")).startswith("JEOL"):
        return {}
    resolution = page.get_resolution("micrometer")
    if min(resolution) * MAX_TAGGED_PIXEL_SIZE < 1:
        return {}
    return {axis: (1 / value, "µm") for axis, value in zip("XY", resolution, strict=True)}


def _parse_zeiss_pixel_size(metadata: dict[str, Any], width: int) -> tuple[Any, Any]:
    """Return a (step, unit) pair. "ap_pixel_size" comes last, as it may be that of the screen."""
    for key, pixel_count in (("ap_image_pixel_size", 1), ("ap_width", width), ("ap_pixel_size", 1)):
        if len(entry := metadata.get(key, ())) == 3:
            _, length, unit = entry
            return length / pixel_count, unit
    return None, None


def count_rows_above_data_bar(file: tifffile.TiffFile, data: Any, axes: str) -> int:
    """Return the height of an electron microscope's image without the text at its bottom."""
    height = data.shape[axes.index("Y")]
    if file.fei_metadata:
        scan = file.fei_metadata.get("Image", {})
        has_same_width = scan.get("ResolutionX") == data.shape[axes.index("X")]
        return min(scan.get("ResolutionY", height), height) if has_same_width else height
    if not file.sem_metadata or not isinstance(data, np.ndarray):
        return height
    # Zeiss draws the bar over the image and does not record where, so search for its top edge.
    plane = data[tuple(slice(None) if axis in "YX" else 0 for axis in axes)]
    for row in range(max(1, 2 * height // 3), height):
        fraction_above, fraction = np.mean(plane[row - 1 : row + 1] == np.median(plane[row]), 1)
        if fraction > MIN_BAR_EDGE_FRACTION and fraction_above < MAX_IMAGE_ROW_FRACTION:
            return row
    return height
