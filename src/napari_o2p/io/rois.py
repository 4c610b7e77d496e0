"""Reading ImageJ's ROIs as ImageJ draws them, through roifile."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import scipy

from napari_o2p.images.shapes import make_ellipse
from napari_o2p.io.outlines import (
    OBJECT_NAME,
    UNCLASSIFIED,
    Drawing,
    Outline,
    Part,
    convert_to_row_column,
)

LINE_TYPES = ("LINE", "POLYLINE", "FREELINE", "ANGLE")
# The ROI Manager's default name: "slice-y-x" in a stack, and "y-x" otherwise.
DEFAULT_NAME = re.compile(r"(?:(\d{4,})-)?\d{4,}-\d{4,}(-\d{1,3})?")
NUMBERED_NAME = re.compile(r"(?P<stem>.*?)(?P<separator>[-_ #]*)(?P<number>\d+)", re.DOTALL)
WORD_ENDING = re.compile(r"(?:[^\W\d_]{2}[^\W\d_A-Z]|ROI)$")  # "cell", but not "CD", "IL" or "Ki"
SAMPLES_PER_CURVE = 32
MIN_KNOT_DISTANCE = 0.001  # ImageJ's, for repeated points
# The segments of a composite ROI, as in java.awt.geom.PathIterator, and each one's point count.
MOVE_TO, LINE_TO, QUADRATIC_TO, CUBIC_TO, CLOSE = range(5)
SEGMENT_POINT_COUNTS = {MOVE_TO: 1, LINE_TO: 1, QUADRATIC_TO: 2, CUBIC_TO: 3, CLOSE: 0}


def parse_rois(documents: Sequence[bytes]) -> Drawing:
    """The class of a ROI is its group, or else its point counter, or else given by its name."""
    import roifile

    rois = map(roifile.ImagejRoi.frombytes, documents)
    overlay_types = (roifile.ROI_SUBTYPE.TEXT, roifile.ROI_SUBTYPE.IMAGE)
    outlines = [x for roi in rois if roi.subtype not in overlay_types for x in _parse_roi(roi)]
    exported_classes = {item.category for item in outlines if OBJECT_NAME.match(item.name)}
    class_names = _derive_class_names([item for item in outlines if not item.category])
    if len(exported_classes) == 1 and 0 not in exported_classes:  # added objects join the rest
        (group,) = exported_classes
        class_names = {k: group if v == UNCLASSIFIED else v for k, v in class_names.items()}
    outlines = [replace(x, category=x.category or class_names[x.name]) for x in outlines]
    classes = {item.category for item in outlines}
    has_one_name = len(classes) == 1 and all(isinstance(name, str) for name in classes)
    return Drawing(outlines, bool(exported_classes) or has_one_name)


def _derive_class_names(outlines: Sequence[Outline]) -> dict[str, Any]:
    """Map each ROI name to a class name, by removing serial numbers from its end.

    The names with the most numbers go first, so "CD4-1", a duplicate of "CD4", counts as "CD4".
    """
    class_names = {item.name: item.name.strip() for item in outlines}
    for name in class_names:
        if not re.search(r"[^-_ \d]", name):
            class_names[name] = UNCLASSIFIED
        elif OBJECT_NAME.match(name):
            class_names[name] = "object"

    def count_numbers(name: str) -> int:
        return len(re.findall(r"\d+", name))

    for number_count in range(max(map(count_numbers, class_names.values()), default=0), 0, -1):
        families: dict[tuple[str, bool], list[tuple[int, Outline]]] = defaultdict(list)
        for outline in outlines:
            match = NUMBERED_NAME.fullmatch(class_names[outline.name])
            if match and count_numbers(match[0]) == number_count:
                key = match["stem"], bool(match["separator"])
                families[key].append((int(match["number"]), outline))
        current_names = set(class_names.values())
        for (stem, is_separated), members in families.items():
            if _are_serial_numbers(stem, is_separated, members, current_names):
                class_names |= {outline.name: stem for _, outline in members}
    return class_names


def _are_serial_numbers(
    stem: str, is_separated: bool, members: list[tuple[int, Outline]], names: set[str]
) -> bool:
    """Return whether the numbers after `stem` count objects ("pore-1"), and are no part of names.

    They are part of names if most repeat on one slice ("Type 1", "Type 1", "Type 2"), or follow an
    abbreviation ("CD4", "IL-6").
    """
    counts = Counter((number, x.z, x.t, x.position) for number, x in members)
    if 2 * sum(count for count in counts.values() if count > 1) > len(members):
        return False
    is_word = bool(WORD_ENDING.search(stem))
    starts_at_one = min(number for number, _ in members) <= 1
    if is_separated:
        return is_word or starts_at_one or stem in names
    return is_word and starts_at_one


def _parse_roi(roi: Any) -> Iterator[Outline]:
    """Yield an outline for each point, or else just one. Its category is 0 if the name decides."""
    default_name = DEFAULT_NAME.fullmatch(roi.name)
    position = roi.position or int(default_name and default_name[1] or 0)
    z, t, position = (n - 1 if n > 0 else None for n in (roi.z_position, roi.t_position, position))
    outline = Outline([], roi.name, roi.group, z, t, position)
    if roi.roitype.name != "POINT":
        paths, width = _parse_shape(roi)
        if paths:
            yield replace(outline, parts=[(paths, width)])
        return
    has_counters = roi.counters is not None and roi.counters.any()
    for index, point in enumerate(roi.coordinates()):
        item = replace(outline, parts=[([convert_to_row_column(point) + 0.5], 1)])
        if has_counters and not roi.group:
            item = replace(item, category=f"counter {roi.counters[index]}")
        if roi.counter_positions is not None and (number := int(roi.counter_positions[index])):
            item = replace(item, z=None, t=None, position=number - 1, position_counts_channels=True)
        yield item


def _parse_shape(roi: Any) -> Part:
    """ImageJ's integer coordinates are pixel corners for areas, but pixel centres for lines."""
    import roifile

    roi_type = roi.roitype.name
    if roi.composite:
        return [convert_to_row_column(path) for path in _flatten_path(roi.multi_coordinates)], 0
    if roi_type in ("OVAL", "RECT"):
        box = [roi.top, roi.left, roi.bottom - roi.top, roi.right - roi.left]
        if roi.widthd:
            box = [roi.yd, roi.xd, roi.heightd, roi.widthd]
        origin, size = np.reshape(box, (2, 2))
        if roi_type == "OVAL":
            return [make_ellipse(origin + size / 2, *np.diag(size / 2))], 0
        return [_make_rectangle(origin, size, roi.rounded_rect_arc_size)], 0
    if not len(points := roi.coordinates()):
        return [], 0
    path, is_line = convert_to_row_column(points), roi_type in LINE_TYPES
    if roi.options & roifile.ROI_OPTIONS.SPLINE_FIT and len(path) > 2:
        path = _fit_spline(path, is_closed=not is_line)
    if not is_line:
        return [path], 0
    path, width = path + 0.5, max(roi.float_stroke_width or roi.stroke_width, 1)
    if roi_type == "LINE" and width > 1 and (length := np.hypot(*(path[1] - path[0]))):
        normal = (path[1] - path[0])[::-1] * (1, -1) * width / (2 * length)  # its ends are square
        return [np.concatenate([path + normal, path[::-1] - normal])], 0
    return [path], width


def _make_rectangle(origin: np.ndarray, size: np.ndarray, corner_diameter: float) -> np.ndarray:
    if corner_diameter <= 0:
        return origin + size * np.array([[0, 0], [0, 1], [1, 1], [1, 0]])
    radii = np.minimum(corner_diameter, size) / 2
    arcs = []
    for quadrant, signs in enumerate([(1, 1), (1, -1), (-1, -1), (-1, 1)]):
        angles = (quadrant + np.linspace(0, 1, SAMPLES_PER_CURVE)) * np.pi / 2
        centre = origin + size / 2 + (size / 2 - radii) * signs
        arcs.append(centre + radii * np.column_stack([np.sin(angles), np.cos(angles)]))
    return np.concatenate(arcs)


def _fit_spline(knots: np.ndarray, is_closed: bool) -> np.ndarray:
    """Sample ImageJ's cubic spline, whose parameter advances by the square root of each chord."""
    if is_closed:
        knots = np.concatenate([knots, knots[:1]])
    steps = np.maximum(np.sqrt(np.hypot(*np.diff(knots, axis=0).T)), MIN_KNOT_DISTANCE)
    parameters = np.concatenate([[0], np.cumsum(steps)])
    boundary_condition = "periodic" if is_closed else "natural"
    spline = scipy.interpolate.CubicSpline(parameters, knots, bc_type=boundary_condition)
    return spline(np.linspace(0, parameters[-1], SAMPLES_PER_CURVE * len(steps)))


def _flatten_path(values: np.ndarray) -> list[np.ndarray]:
    """Convert a composite ROI to rings of (x, y). roifile refuses the Bézier curves of ovals."""
    rings: list[list[Any]] = []
    index = 0
    while index < len(values):
        segment_type = int(values[index])
        stop = index + 1 + 2 * SEGMENT_POINT_COUNTS[segment_type]
        points, index = values[index + 1 : stop].reshape(-1, 2), stop
        if segment_type == MOVE_TO:
            rings.append([])
        elif segment_type in (QUADRATIC_TO, CUBIC_TO):
            control_points = np.array([rings[-1][-1], *points], float)
            curve = scipy.interpolate.BPoly(control_points[:, np.newaxis], [0, 1])
            points = curve(np.linspace(0, 1, SAMPLES_PER_CURVE))
        rings[-1].extend(points)
    return [np.array(ring) for ring in rings]
