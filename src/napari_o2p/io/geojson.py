"""Reading GeoJSON as QuPath means it."""

import json
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import scipy
import skimage

from napari_o2p.io.outlines import (
    OBJECT_NAME,
    UNCLASSIFIED,
    Drawing,
    Outline,
    Part,
    convert_to_row_column,
)

# QuPath's object types, as "objectType" spells them and, before version 0.3, as "id" did.
DETECTION_TYPES = {"detection", "cell", "tile"} | {
    f"Path{name}Object" for name in ("Detection", "Cell", "Tile")
}
CONTAINER_TYPES = {"root", "tmaCore", "tma_core", "PathRootObject", "TMACoreObject"}
REGION_CLASS = "Region*"  # marks an area of interest, and QuPath never trains on it
SUBCELLULAR_CLASS_PREFIX = "Subcellular "
# An annotation beside detections is one more object if it is at most this many times as wide.
MAX_ADDED_OBJECT_SCALE = 2


def parse_geojson(documents: Sequence[bytes]) -> Drawing:
    annotations: list[Outline] = []
    detections: list[Outline] = []
    for document in documents:
        try:
            content = json.loads(document)
        except ValueError as error:
            raise ValueError(f"it is not valid JSON ({error})") from error
        for feature, is_detection in _iterate_features(content):
            (detections if is_detection else annotations).extend(_parse_feature(feature))
    annotations = [item for item in annotations if item.category != REGION_CLASS]
    detections = [x for x in detections if not str(x.category).startswith(SUBCELLULAR_CLASS_PREFIX)]
    exported = [item for item in annotations if OBJECT_NAME.match(item.name)]
    if objects := detections + exported:
        others = [item for item in annotations if not OBJECT_NAME.match(item.name)]
        outlines = _add_annotations_to_objects(objects, others, bool(detections))
    else:
        outlines = annotations

    classes = {item.category for item in outlines} - {UNCLASSIFIED}
    if classes:  # having no class is not a class, but an object added to an export joins the rest
        default = next(iter(classes)) if exported and len(classes) == 1 else 0
        outlines = [
            replace(item, category=default) if item.category == UNCLASSIFIED else item
            for item in outlines
        ]
    are_points = all(len(paths[0]) == 1 for item in outlines for paths, _ in item.parts)
    return Drawing(outlines, bool(objects) or not classes or (are_points and len(classes) == 1))


def _iterate_features(content: Any) -> Iterator[tuple[dict[str, Any], bool]]:
    """Yield each feature of a collection or hierarchy, and whether it is a detection.

    The children of a detection, such as a cell's spots, are parts of it and are skipped.
    """
    if isinstance(content, list):
        for member in content:
            yield from _iterate_features(member)
    elif isinstance(content, dict) and ("features" in content or "root" in content):
        yield from _iterate_features(content.get("features") or content.get("root") or [])
    elif isinstance(content, dict) and ("geometry" in content or "type" in content):
        properties = content.get("properties") or {}
        type_names = (properties.get(key) for key in ("objectType", "object_type", "type"))
        object_type = str(next(filter(None, type_names), content.get("id")))
        if object_type not in CONTAINER_TYPES:
            yield content, object_type in DETECTION_TYPES
        children = properties.get("childObjects") or properties.get("children")
        if isinstance(children, list) and object_type not in DETECTION_TYPES:
            yield from _iterate_features(children)
    else:
        raise ValueError("it is JSON, but not GeoJSON. In QuPath, use Export objects as GeoJSON")


def _parse_feature(feature: dict[str, Any]) -> list[Outline]:
    """Return one outline for each point, and one for all the feature's other geometry."""
    geometry, properties = feature.get("geometry", feature), feature.get("properties") or {}
    if geometry is None:
        return []
    plane = geometry.get("plane") or {}
    parts = list(_parse_geometry(geometry))
    groups = [[part] for part in parts] if geometry["type"] == "MultiPoint" else [parts]
    name, category = str(properties.get("name", "")), _parse_class_name(properties)
    z, t = (int(plane.get(key, 0)) for key in "zt")
    if min(z, t) < 0:
        raise ValueError(f"it has an object on plane z={z}, t={t}; expected indices from 0")
    return [Outline(group, name, category, z, t) for group in groups if group]


def _parse_class_name(properties: dict[str, Any]) -> str:
    name = properties.get("classification")
    if isinstance(name, dict):
        name = name.get("name") or name.get("names")
    if isinstance(name, list):  # a derived class, such as "Tumor: Positive"
        name = ": ".join(name)
    return unicodedata.normalize("NFC", str(name or "")).strip() or UNCLASSIFIED


def _parse_geometry(geometry: dict[str, Any]) -> Iterator[Part]:
    type_name, coordinates = geometry.get("type", ""), geometry.get("coordinates")
    if type_name == "GeometryCollection":
        for member in geometry["geometries"]:
            yield from _parse_geometry(member)
        return
    if type_name.removeprefix("Multi") not in ("Polygon", "LineString", "Point"):
        raise ValueError(
            f"it has a geometry of type {type_name!r}; expected polygons, lines or points"
        )
    members = (coordinates or ()) if type_name.startswith("Multi") else [coordinates]
    for member in filter(None, members):
        if type_name.endswith("Polygon"):
            yield [convert_to_row_column(ring) for ring in member], 0
        else:
            yield [convert_to_row_column(member)], 1


def _add_annotations_to_objects(
    objects: list[Outline], annotations: list[Outline], has_detections: bool
) -> list[Outline]:
    """Return the objects, and what each annotation beside them means.

    One with objects inside is their parent and no object; its class applies only if no object has
    one. One without a class that is much wider than any object is an area that was searched in
    vain. Any other is an object or a stroke that was added by hand.
    """
    if not annotations:
        return objects
    boxes = np.array([_get_bounding_box(item) for item in objects])
    max_width = MAX_ADDED_OBJECT_SCALE * np.max(boxes[:, 1] - boxes[:, 0])
    centres, planes = boxes.mean(axis=1), np.array([(item.z, item.t) for item in objects])
    tree = scipy.spatial.KDTree(centres)
    are_unclassified = all(item.category == UNCLASSIFIED for item in objects)
    outlines = list(objects)
    for annotation in annotations:
        low, high = _get_bounding_box(annotation)
        width = np.max(high - low)
        nearby = np.array(tree.query_ball_point((low + high) / 2, width / 2, p=np.inf), int)
        nearby = nearby[(planes[nearby] == (annotation.z, annotation.t)).all(axis=1)]
        may_be_parent = has_detections or width > max_width  # else it replaces an exported object
        is_parent = may_be_parent and _contains_any(annotation, centres[nearby])
        if annotation.category == UNCLASSIFIED:
            if not is_parent and width <= max_width:
                outlines.append(annotation)
        elif not is_parent:
            outlines.append(annotation)
        elif are_unclassified:
            outlines.append(replace(annotation, is_instance=False))
    return outlines


def _get_bounding_box(outline: Outline) -> np.ndarray:
    points = np.concatenate([paths[0] for paths, _ in outline.parts])
    return np.array([points.min(axis=0), points.max(axis=0)])


def _contains_any(outline: Outline, points: np.ndarray) -> bool:
    """Return whether a polygon of `outline` covers one of `points`. Holes cover none."""
    for rings, width in outline.parts:
        if width == 0 and len(points):
            ring_counts = sum(skimage.measure.points_in_poly(points, ring) for ring in rings)
            if np.any(ring_counts % 2):
                return True
    return False
