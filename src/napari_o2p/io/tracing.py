"""Tracing objects along the edges of their pixels, and writing them for QuPath and Fiji."""

import json
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import scipy

from napari_o2p.io.atomic import write_atomically
from napari_o2p.io.overlay import get_colour
from napari_o2p.io.rois import CLOSE, LINE_TO, MOVE_TO
from napari_o2p.kernels.compiling import kernel

Polygon = list[np.ndarray]  # the (x, y) vertices of its outer ring, then of each hole
MAX_ROI_COORDINATE = 60535
MAX_ROI_GROUP = 255
MAX_POLYGON_ROI_VERTICES = (1 << 15) - 1


@dataclass(frozen=True)
class TracedObject:
    """One object in one slice. `z` and `t` are indices, and are None without such an axis."""

    polygons: list[Polygon]
    object_id: int
    class_value: int
    class_name: str
    z: int | None
    t: int | None


def trace_polygons(mask: np.ndarray, origin: tuple[int, int]) -> list[Polygon]:
    """Return the polygons of a mask whose first pixel is at the (y, x) coordinates `origin`.

    Rings may touch at a vertex but never touch themselves, which QuPath's geometry requires.
    """
    padded = np.zeros(np.add(mask.shape, 2), bool)
    padded[1:-1, 1:-1] = mask
    components, component_count = scipy.ndimage.label(padded)
    vertices, rings = _trace_rings(components)
    vertices += (origin[1] - 1, origin[0] - 1)
    polygons: list[Polygon] = [[] for _ in range(component_count)]
    for component, start, stop in rings.tolist():
        polygons[component - 1].append(vertices[start:stop])
    return polygons


@kernel
def _trace_rings(components: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return all vertices, and each ring's component, start and stop. Outer rings come first.

    A ring keeps its component on the right. Vertex (x, y) is the top left corner of that pixel.
    """
    is_top_edge_traced, edge_count = np.zeros(components.shape, np.bool_), 0
    for y in range(1, components.shape[0]):
        for x in range(components.shape[1]):
            edge_count += components[y, x] != components[y - 1, x]
    vertices, rings = np.empty((2 * edge_count, 2), np.int64), np.empty((edge_count, 3), np.int64)
    vertex_count = ring_count = 0
    for top in range(1, components.shape[0]):
        for left in range(components.shape[1]):
            label = components[top, left]
            if label == 0 or components[top - 1, left] == label or is_top_edge_traced[top, left]:
                continue
            rings[ring_count, 0], rings[ring_count, 1] = label, vertex_count
            x, y, dx, dy = left, top, 1, 0
            while not (dx == 1 and is_top_edge_traced[y, x]):
                is_top_edge_traced[y, x] |= dx == 1
                x, y = x + dx, y + dy
                ahead_left = components[y + (dy - dx - 1) // 2, x + (dx + dy - 1) // 2]
                ahead_right = components[y + (dy + dx - 1) // 2, x + (dx - dy - 1) // 2]
                if ahead_left == label or ahead_right != label:
                    dx, dy = (dy, -dx) if ahead_left == label else (-dy, dx)
                    vertices[vertex_count, 0], vertices[vertex_count, 1] = x, y
                    vertex_count += 1
            rings[ring_count, 2] = vertex_count
            ring_count += 1
    return vertices[:vertex_count], rings[:ring_count]


def write_geojson(path: str | Path, objects: Iterable[TracedObject]) -> None:
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8") as file,
    ):
        file.write('{"type": "FeatureCollection", "features": [')
        for index, item in enumerate(objects):
            file.write(",\n" if index else "\n")
            file.write(json.dumps(_make_geojson_feature(item)))
        file.write("\n]}\n")


def _make_geojson_feature(item: TracedObject) -> dict[str, Any]:
    closed = [[[*ring.tolist(), ring[0].tolist()] for ring in rings] for rings in item.polygons]
    geometry: dict[str, Any] = {"type": "Polygon", "coordinates": closed[0]}
    if len(closed) > 1:
        geometry = {"type": "MultiPolygon", "coordinates": closed}
    geometry["plane"] = {"c": -1, "z": item.z or 0, "t": item.t or 0}
    properties = {
        "objectType": "annotation",
        "name": f"object-{item.object_id}",
        "classification": {"name": item.class_name, "color": get_colour(item.class_value).tolist()},
    }
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def write_rois(path: str | Path, objects: Iterable[TracedObject]) -> None:
    with write_atomically(path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
        for roi in map(_make_roi, objects):
            archive.writestr(zipfile.ZipInfo(f"{roi.name}.roi"), roi.tobytes())


def _make_roi(item: TracedObject) -> Any:
    import roifile

    rings = [ring for polygon in item.polygons for ring in polygon]
    vertices = np.concatenate(rings)
    (left, top), (right, bottom) = vertices.min(axis=0).tolist(), vertices.max(axis=0).tolist()
    if max(right, bottom) > MAX_ROI_COORDINATE:
        raise ValueError(
            f"An object reaches pixel {max(right, bottom)}, and Fiji's ROIs only reach "
            f"{MAX_ROI_COORDINATE}. Export GeoJSON instead."
        )
    indices = {"z": item.z, "t": item.t}
    suffix = "".join(f"-{axis}{i + 1}" for axis, i in indices.items() if i is not None)
    roi = roifile.ImagejRoi(
        name=f"object-{item.object_id}{suffix}",
        group=item.class_value if item.class_value <= MAX_ROI_GROUP else 0,
        z_position=0 if item.z is None else item.z + 1,
        t_position=0 if item.t is None else item.t + 1,
    )
    roi.left, roi.top, roi.right, roi.bottom = left, top, right, bottom
    if len(rings) == 1 and len(vertices) <= MAX_POLYGON_ROI_VERTICES:
        roi.roitype, roi.n_coordinates = roifile.ROI_TYPE.TRACED, len(vertices)
        roi.integer_coordinates = vertices - (left, top)
    else:
        segments: list[Any] = []
        for ring in rings:
            segment_types = np.where(np.arange(len(ring)) == 0, MOVE_TO, LINE_TO)
            segments += [np.column_stack([segment_types, ring]).ravel(), [CLOSE]]
        roi.multi_coordinates = np.concatenate(segments).astype(np.float32)
        roi.roitype, roi.shape_roi_size = roifile.ROI_TYPE.RECT, len(roi.multi_coordinates)
    return roi
