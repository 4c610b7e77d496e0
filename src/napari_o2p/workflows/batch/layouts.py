"""Overriding the axes and the pixel size that a file states."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from napari_o2p.images.image import Image, as_axes
from napari_o2p.images.units import get_unit_ratio, parse_length_unit
from napari_o2p.io.image_file import ImageFile

Layout = Mapping[str, Any]  # arguments of `Image`
NUMBER_PATTERN = r"(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"


class PixelSize(NamedTuple):
    """One size for square pixels, or one for each of (y, x) or of (z, y, x)."""

    sizes: tuple[float, ...]
    unit: str

    def __str__(self) -> str:
        return f"{' x '.join(f'{size:g}' for size in self.sizes)} {self.unit}"


def parse_spacing(words: str | Sequence[str]) -> PixelSize:
    """Parse a pixel size such as ``"0.65um"`` or ``"2 x 0.3 x 0.3 µm"``. The unit is required."""
    text = words if isinstance(words, str) else " ".join(words)
    # A comma separates sizes only before a space: "0,65" might be a decimal number.
    separator = r"(?:,?\s+|\s*[x×]\s*)"
    pattern = rf"({NUMBER_PATTERN}(?:{separator}{NUMBER_PATTERN}){{0,2}})\s*([^\d\s,]+)"
    if match := re.fullmatch(pattern, text.strip(), re.IGNORECASE):
        sizes = tuple(map(float, re.findall(NUMBER_PATTERN, match[1], re.IGNORECASE)))
        unit = parse_length_unit(re.sub(r"/(px|pixel)$", "", match[2]))
        if unit and all(0 < size < np.inf for size in sizes):
            return PixelSize(sizes, unit)
    raise ValueError(
        f"spacing is {text!r}; expected 1 to 3 positive sizes with decimal points and then a unit "
        "of length, such as '0.65 um' or '2 0.3 0.3 um'."
    )


def apply_layout(image: Image, layout: Layout | None) -> Image:
    """Return `image` with `layout`, and without the metadata that `layout` contradicts."""
    changes = dict(layout or {})
    if "stack_axis" in changes:
        stack_axes = {axis % image.data.ndim for axis in as_axes(changes["stack_axis"])}
        if image.time_axis not in stack_axes:
            changes = {"time_axis": None, "time_interval": None} | changes
    if changes.get("spacing") is not None:
        changes.setdefault("plane_spacing", None)
    return replace(image, **changes)


def apply_pixel_size(image: Image, pixel_size: PixelSize) -> Image:
    """Set the pixel size. Sizes for (y, x) leave a volume's slice distance as it is."""
    ndim, unit = len(image.spatial_axes), pixel_size.unit
    sizes = pixel_size.sizes if len(pixel_size.sizes) > 1 else pixel_size.sizes * 2
    if len(sizes) >= ndim:
        return replace(image, spacing=sizes[-ndim:], plane_spacing=None, units=unit)
    if image.spacing and image.units:
        slice_distance = image.spacing[0] * get_unit_ratio(image.units, unit)
        return replace(image, spacing=(slice_distance, *sizes), units=unit)
    return replace(image, spacing=None, plane_spacing=sizes, units=unit)


def update_file_metadata(file: ImageFile, image: Image) -> ImageFile:
    """Return `file` with the axes and pixel size of `image`, for writing its outputs."""
    spatial_letters = "ZYX"[-len(image.spatial_axes) :]
    letters = dict(zip(image.spatial_axes, spatial_letters, strict=True))
    if image.channel_axis is not None:
        letters[image.channel_axis % image.data.ndim] = "C"
    # Stack axes keep their letter where it is free.
    for axis in sorted(image.stack_axes, key=lambda axis: file.axes[axis] not in "TZ"):
        candidates = [file.axes[axis], *"TZ"] if file.axes[axis] in "TZ" else [*"TZ"]
        free_letters = [letter for letter in candidates if letter not in letters.values()]
        if not free_letters:
            raise ValueError(f"{image.name} has more stack axes than an output file can hold.")
        letters[axis] = free_letters[0]
    file = replace(file, axes="".join(letter for _, letter in sorted(letters.items())))
    if get_calibration(file.to_image()) == get_calibration(image):
        return file
    spacing = image.spacing or image.plane_spacing or ()
    sizes = dict(zip(spatial_letters[::-1], spacing[::-1], strict=False))
    sizes |= {"T": file.sizes["T"]} if "T" in file.sizes else {}
    return replace(file, sizes=sizes, units=image.units, origin={}, uncalibrated_axes="")


def get_calibration(image: Image) -> tuple[tuple[float, ...], str | None]:
    """Return the known pixel sizes, rounded so that they can be compared, and their unit."""
    sizes = image.spacing or image.plane_spacing or ()
    return tuple(float(f"{size:.6g}") for size in sizes), image.units


def get_axis_roles(image: Image) -> tuple[int, int | None, tuple[int, ...]]:
    """Return the number of axes, the channel axis and the stack axes."""
    channel_axis = None if image.channel_axis is None else image.channel_axis % image.data.ndim
    return image.data.ndim, channel_axis, image.stack_axes


@dataclass(frozen=True)
class LayoutCorrection:
    """A user's `layout` for the files that state these `axis_roles` and this `calibration`."""

    axis_roles: tuple[Any, ...]
    calibration: tuple[Any, ...]
    layout: Layout

    def matches_image(self, image: Image) -> bool:
        return (get_axis_roles(image), get_calibration(image)) == (
            self.axis_roles,
            self.calibration,
        )


def find_layout_changes(file_image: Image, image: Image) -> dict[str, Any]:
    """Return the layout that gives `file_image` the axes and pixel size of `image`, or {}."""
    _, channel_axis, stack_axes = axis_roles = get_axis_roles(image)
    if axis_roles == get_axis_roles(file_image):
        if get_calibration(image) == get_calibration(file_image):
            return {}
        changes: dict[str, Any] = {}
    else:
        changes = {"channel_axis": channel_axis, "stack_axis": stack_axes}
        if channel_axis != get_axis_roles(file_image)[1]:
            changes["channel_names"] = None
    calibration = {"spacing": image.spacing, "plane_spacing": image.plane_spacing}
    return changes | calibration | {"units": image.units}
