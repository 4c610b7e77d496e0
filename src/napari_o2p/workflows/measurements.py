"""Tables of objects, regions and classes."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from napari_o2p.images.image import Image
from napari_o2p.jobs.model import Model, check_model_type
from napari_o2p.jobs.postprocessing.filters import Gate
from napari_o2p.jobs.postprocessing.gating import get_gate_ring_width
from napari_o2p.jobs.postprocessing.particles import update_gate
from napari_o2p.jobs.result import LabelImage, Result
from napari_o2p.measurement.frames import Measurement
from napari_o2p.measurement.properties import (
    PROPERTIES,
    SKELETON_NAMES,
    get_default_names,
    get_length_unit,
    parse_column_name,
    resolve_names,
)
from napari_o2p.measurement.skeletons import check_box_size
from napari_o2p.measurement.totals import Table as Table
from napari_o2p.measurement.totals import divide_or_nan, get_spacing
from napari_o2p.workflows.measurement_inputs import resolve_objects, resolve_related_objects

QUARTILES = {"diameter_q1": 25, "diameter_median": 50, "diameter_q3": 75}
SUMMARY_PROPERTIES = {"equivalent_diameter"}
UNCLASSIFIED = "unclassified"

PropertyNames = str | Iterable[str] | None


def measure(
    labels: Any = None,
    image: Any = None,
    properties: PropertyNames = None,
    *,
    ring_width: float | None = None,
    children: Any = None,
    parents: Any = None,
    corner: Sequence[int] | None = None,
    result: Result | None = None,
    model: Model | None = None,
) -> Table:
    """Measure each object, particle or region; for areas, each class in each frame.

    Call it as ``measure(result, model)`` for what a model gave, or as ``measure(labels, image)``
    for a label image from any source. Lazy arrays are read a block at a time.

    Parameters
    ----------
    labels : label image, Image or path
        Each value other than 0 is one object.
    image : array, Image or path, optional
        Gives the intensities, pixel size and axes. Without it, `labels` gives the last two.
    properties : "all" or a list of names, optional
        Of "centroid", "area", "equivalent_diameter", "perimeter", "feret_diameter_max",
        "feret_diameter_min", "axis_major_length", "axis_minor_length", "orientation",
        "circularity", "solidity", "touches_edge", each channel's raw "mean", "sum", "std", "min"
        and "max", and "skeleton_length", "mean_width", "branch_count" and "endpoint_count".
        "default" stands for the default: for objects, all but the last four and, in 3D,
        "feret_diameter_min" and "solidity"; for classes, centroids, areas and intensities.
    ring_width : float, optional
        Also measure the background within this distance of each object, in the image's unit, or
        in pixels if it has no pixel size. By default, that of the model's gate.
    children : result or label image, optional
        Also count and measure those of these objects that belong to each one: see
        `relate_objects`.
    parents : result or label image, optional
        Also give each object its ``parent`` among these.
    corner : sequence of int, optional
        If the image was cropped from a larger one, the origin of its labels in that one's.
    result : Segmentation or Classification
    model : Model
        The model that gave `result`. If it has another gate by now, that one is applied.

    Returns
    -------
    dict of columns, which ``pandas.DataFrame`` takes
        ``index`` (the value in the label image); for a result, ``class``, ``class_name`` and
        ``score``; ``plane``; for a time-lapse, ``frame`` and ``time (s)``; and the properties,
        whose names end in their physical unit.
    """
    if (labels is None) == (result is None):
        raise TypeError("measure takes either a result or a label image.")
    if isinstance(image, Model):
        image, model = None, image
    objects, picture, has_intensities = resolve_objects(labels if result is None else result, image)
    objects = update_gate(objects, _check_model(model))
    measurement = _plan_measurement(
        objects, picture, has_intensities, model, properties, ring_width, children, parents
    )
    return _format_table(measurement, model, _compute_rows(measurement), corner)


def summarise(
    result: Any, model: Model | None = None, *, corner: Sequence[int] | None = None
) -> Table:
    """Give one row for each frame and class. The parameters are those of `measure`.

    Returns
    -------
    dict of columns, which ``pandas.DataFrame`` takes
        ``plane``, ``class``, ``class_name``, the ``count`` of objects and its ``percentage`` of the
        frame's, the ``area`` (or ``volume``) of the class and its ``fraction`` of the frame, the
        quartiles of the objects' equivalent diameters, and the frame's ``familiarity``. A class of
        areas has a count and diameters only if it was separated into `particles`; otherwise they
        are NaN.
    """
    objects, image, _ = resolve_objects(result, None)
    objects = update_gate(objects, _check_model(model))
    rows = _compute_rows(Measurement(objects, image, SUMMARY_PROPERTIES))
    return _summarise_rows(objects, _get_class_names(objects, model), rows, corner)


def relate_objects(children: Any, parents: Any) -> Table:
    """Find the parent of each child: the object that covers most of it.

    Parameters
    ----------
    children, parents : result, label image, Image or path
        Of the same shape, such as nuclei and cells. In a stack, each frame is related separately.

    Returns
    -------
    dict of columns, which ``pandas.DataFrame`` takes
        A row for each child: its ``index``, its ``plane``, the index of its ``parent`` (0 if it
        overlaps none), and ``parent_overlap``, the fraction of the child that lies in that parent.
        ``measure(parents, children=children)`` gives a row for each parent.
    """
    child_objects, parent_objects = (resolve_objects(item, None)[0] for item in (children, parents))
    # A bare array does not say whether it is a stack, so it takes the other one's axes.
    image = (parent_objects if parent_objects.image.stack_axes else child_objects).image
    child_objects = resolve_related_objects(child_objects, image, "children")
    parent_objects = resolve_related_objects(parent_objects, image, "parents")
    names = ("parent", "parent_overlap")
    rows = Measurement(child_objects, image, names, parents=parent_objects).compute_rows()
    frame_columns = _make_frame_columns(image, rows["frame"], None)
    return {"index": rows["index"], **frame_columns, **{name: rows[name] for name in names}}


def measure_and_summarise(
    result: Any,
    model: Model | None,
    properties: PropertyNames = None,
    *,
    image: Image | None = None,
    ring_width: float | None = None,
    children: Any = None,
    parents: Any = None,
    corner: Sequence[int] | None = None,
    gate: Gate | None = None,
) -> tuple[Table, Table]:
    """Return the tables of `measure` and `summarise`, reading the labels once.

    `gate` classifies the objects of a label image, which has no model to store one.
    """
    objects, image, has_intensities = resolve_objects(result, image)
    objects = update_gate(objects, model)
    measurement = _plan_measurement(
        objects, image, has_intensities, model, properties, ring_width, children, parents
    )
    rows = _compute_rows(replace(measurement, names={*measurement.names, *SUMMARY_PROPERTIES}))
    table, names = _format_table(measurement, model, rows, corner), _get_class_names(objects, model)
    if gate is not None:
        rows["class"], names = gate.classify_values(_get_column(table, gate.column)), gate.names
        table = {"index": rows["index"]} | _name_classes(names, rows["class"]) | table
    return table, _summarise_rows(objects, names, rows, corner)


def make_class_columns(model: Model, classes: np.ndarray) -> Table:
    return _name_classes(model.result_names, classes)


def get_axis_offsets(image: Image, axes: Sequence[int], corner: Sequence[int] | None) -> np.ndarray:
    """Return the components of `corner` along `axes`."""
    starts = dict(zip(image.label_axes, corner or [0] * len(image.label_axes), strict=True))
    return np.array([starts[axis] for axis in axes], int)


def _check_model(model: Any) -> Model | None:
    return None if model is None else check_model_type(model, Model)  # type: ignore[type-abstract]


def _get_class_names(objects: Result, model: Model | None) -> dict[int, str]:
    if not objects.has_classes:
        return LabelImage.CLASS_NAMES
    if objects.gate:
        return objects.gate.names
    return model.names if model else {}


def _name_classes(names: dict[int, str], classes: np.ndarray) -> Table:
    values, rows = np.unique(classes, return_inverse=True)
    names = {0: UNCLASSIFIED} | names
    value_names = np.array(
        [names.get(value, f"class {value}") for value in values.tolist()], object
    )
    return {"class": classes, "class_name": value_names[rows]}


def _get_column(table: Table, column: str) -> np.ndarray:
    """Return the column with this name, which may lack its unit."""
    for name, values in table.items():
        if column in (name, name.rpartition(" (")[0]):
            return values
    raise ValueError(f"There is no column {column!r}; expected one of {', '.join(table)}.")


def _plan_measurement(
    objects: Result,
    image: Image,
    has_intensities: bool,
    model: Model | None,
    properties: PropertyNames,
    ring_width: float | None,
    children: Any,
    parents: Any,
) -> Measurement:
    """Check the arguments of `measure`, and select the properties that they imply."""

    def select_available(names: Iterable[str]) -> set[str]:
        return {name for name in names if has_intensities or PROPERTIES[name].per != "channel"}

    defaults = get_default_names(len(image.spatial_axes), objects.has_class_rows)
    if model and model.gate:
        parsed = parse_column_name(model.gate.column)
        if parsed and parsed[0].source != "ring":
            defaults.append(parsed[0].name)
        if ring_width is None:
            ring_width = get_gate_ring_width(image, model)
    if properties is None or isinstance(properties, str):
        properties = ["default" if properties is None else properties]
    requested = list(properties)
    explicit = resolve_names(name for name in requested if name not in ("all", "default"))
    if missing := explicit - select_available(explicit):
        raise ValueError(f"The property {min(missing)!r} needs intensities; pass the image too.")
    if ring_width is not None and objects.has_class_rows:
        raise ValueError(
            "ring_width needs objects, but this result has classes of areas. Separate a class into "
            "particles first."
        )
    names = resolve_names(requested, defaults)
    if objects.has_class_rows and not names.isdisjoint(SKELETON_NAMES):
        check_box_size(image.spatial_shape, get_spacing(image))  # before a lazy result is computed
    arguments = {"ring": ring_width, "children": children, "parents": parents}
    implied = {name for name, item in PROPERTIES.items() if arguments.get(item.source) is not None}
    return Measurement(
        objects,
        image,
        select_available(names | implied),
        ring_width,
        None if children is None else resolve_related_objects(children, image, "children"),
        None if parents is None else resolve_related_objects(parents, image, "parents"),
    )


def _compute_rows(measurement: Measurement) -> Table:
    """Return `Measurement.compute_rows`, with each row's ``class`` and any ``score``."""
    result: Any = measurement.objects
    rows = measurement.compute_rows()
    rows["class"], scores = result.get_classes_and_scores(rows["index"])
    return rows if scores is None else rows | {"score": scores}


def _format_table(
    measurement: Measurement, model: Model | None, rows: Table, corner: Sequence[int] | None
) -> Table:
    """Select and name the columns that users see."""
    objects: Any = measurement.objects
    image, table = measurement.image, {"index": rows["index"]}
    if objects.has_classes:
        table |= _name_classes(_get_class_names(objects, model), rows["class"])
    if "score" in rows:
        table["score"] = rows["score"]
    table |= _make_frame_columns(image, rows["frame"], corner)
    for definition in measurement.properties:
        values = rows[definition.name]
        if definition.per == "axis":
            offsets = get_axis_offsets(image, image.spatial_axes, corner)
            values = values + offsets * get_spacing(image)
        columns = values.T if definition.per else [values]
        table.update(zip(definition.get_column_names(image), columns, strict=True))
    return table


def _summarise_rows(
    result: Result, names: dict[int, str], rows: Table, corner: Sequence[int] | None
) -> Table:
    image, frame_count = result.image, len(result.image.get_frame_indices())
    # A class of areas keeps all its pixels, whichever of its particles are excluded.
    area_rows = rows
    if result.area_result and not result.has_class_rows:
        area_rows = _compute_rows(Measurement(result.area_result, image, ()))
    present = (*np.unique(rows["class"]).tolist(), *np.unique(area_rows["class"]).tolist())
    classes = np.array(sorted({*names, *present}), np.int64)

    def get_group_indices(table: Table) -> np.ndarray:
        return table["frame"] * len(classes) + np.searchsorted(classes, table["class"])

    frames, values = np.repeat(np.arange(frame_count), len(classes)), np.tile(classes, frame_count)
    groups = get_group_indices(rows)
    pixel_counts = np.bincount(get_group_indices(area_rows), area_rows["pixel_count"], len(frames))
    counts = np.bincount(groups, minlength=len(frames))
    is_counted = np.isin(values, result.particle_classes) | (result.area_result is None)

    diameters = rows["equivalent_diameter"][np.argsort(groups, kind="stable")]
    quartiles = np.full((len(frames), len(QUARTILES)), np.nan)
    for group, stop in enumerate(np.cumsum(counts)):
        if is_counted[group] and counts[group]:
            group_diameters = diameters[stop - counts[group] : stop]
            quartiles[group] = np.percentile(group_diameters, list(QUARTILES.values()))
    frame_totals = np.bincount(frames, counts * is_counted, frame_count)
    counts = counts if is_counted.all() else np.where(is_counted, counts, np.nan)
    quartile_names = [f"{name} ({get_length_unit(image)})" for name in QUARTILES]
    return {
        **_make_frame_columns(image, frames, corner),
        **_name_classes(names, values),
        "count": counts,
        "percentage": divide_or_nan(100 * counts, frame_totals[frames]),
        PROPERTIES["area"].get_column_names(image)[0]: pixel_counts * get_spacing(image).prod(),
        "fraction": pixel_counts / np.prod(image.spatial_shape, dtype=float),
        **dict(zip(quartile_names, quartiles.T, strict=True)),
        "familiarity": _get_frame_familiarity(result)[frames],
    }


def _get_frame_familiarity(result: Result) -> np.ndarray:
    """Return a value for each frame; a volume that was segmented by slice has their mean."""
    image, values = result.image, result.plane_familiarity
    if len(values) == len(image.get_frame_indices()):
        return values
    axes = image.as_slice_stack().stack_axes
    stack = values.reshape([image.data.shape[axis] for axis in axes])
    return stack.mean(axis=axes.index(image.spatial_axes[0])).ravel()


def _make_frame_columns(image: Image, frames: np.ndarray, corner: Sequence[int] | None) -> Table:
    """Return each row's index along the stack axes and, in a time-lapse, its frame and time."""
    axes = image.stack_axes
    offsets = get_axis_offsets(image, axes, corner)
    indices = np.array(image.get_frame_indices(), int)[frames] + offsets
    if len(axes) < 2:
        columns = {"plane": indices.sum(axis=1)}
    else:
        columns = {f"plane_{axis}": column for axis, column in zip(axes, indices.T, strict=True)}
    if image.time_axis is not None:
        columns["frame"] = indices[:, axes.index(image.time_axis)]
        if image.time_interval is not None:
            columns["time (s)"] = columns["frame"] * float(image.time_interval)
    return columns
