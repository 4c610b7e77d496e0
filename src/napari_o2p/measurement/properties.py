"""The registry of what `measure` can report: each property's formula, unit and column names."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from napari_o2p.images.image import Image
from napari_o2p.measurement.shapes import Shapes, compute_equivalent_diameter
from napari_o2p.measurement.totals import Table as Table
from napari_o2p.measurement.totals import divide_or_nan

Source = Literal["totals", "shapes", "ring", "children", "parents"]


@dataclass(frozen=True)
class Property:
    """One measurement.

    Attributes
    ----------
    compute : callable
        Takes `Shapes` if `source` is "shapes", and otherwise `Totals`. It returns one value for
        each object, or one row if there is a column `per` axis or channel.
    length_power : int
        The power of the unit of length: 1 for a length, 2 for an area, 0 for none.
    name_3d : str, optional
        The name in a volume. There, a `length_power` other than 0 is one higher.
    fixed_unit : str, optional
        A unit that does not depend on the image.
    source : str
        What `compute` needs. "ring", "children" and "parents" follow from arguments of `measure`.
    default_ndims : tuple of int
        The numbers of spatial axes for which objects get it by default.
    for_classes : bool
        Whether the classes of an areas result get it by default.
    """

    name: str
    compute: Callable[[Any], np.ndarray]
    length_power: int = 0
    name_3d: str | None = None
    fixed_unit: str | None = None
    per: Literal["axis", "channel"] | None = None
    source: Source = "totals"
    default_ndims: tuple[int, ...] = (2, 3)
    for_classes: bool = False

    def get_length_power(self, ndim: int) -> int:
        if ndim == 3 and self.name_3d and self.length_power:
            return self.length_power + 1
        return self.length_power

    def get_column_names(self, image: Image) -> list[str]:
        """Return the name of each of its columns, with the unit."""
        ndim = len(image.spatial_axes)
        name = self.name_3d if ndim == 3 and self.name_3d else self.name
        if self.per == "channel":
            return [f"{name}_{channel}" for channel in get_channel_names(image)]
        names = [f"{name}_{axis}" for axis in "zyx"[-ndim:]] if self.per == "axis" else [name]
        unit = self.fixed_unit
        if power := self.get_length_power(ndim):
            unit = get_length_unit(image) + {1: "", 2: "²", 3: "³"}[power]
        return [f"{name} ({unit})" for name in names] if unit else names


def _define_shape(name: str, compute: Callable[[Shapes], np.ndarray], **fields: Any) -> Property:
    return Property(name, compute, source="shapes", **fields)


def _define_skeleton(name: str, compute: Callable[[Shapes], np.ndarray], **fields: Any) -> Property:
    return _define_shape(name, compute, default_ndims=(), **fields)


def _define_intensity(name: str, compute: Callable[[Any], np.ndarray], **fields: Any) -> Property:
    return Property(name, compute, per="channel", for_classes=True, **fields)


def _define_related(prefix: str, source: Source) -> list[Property]:
    """Define the size and intensities of an object's ring or children."""
    return [
        Property(
            f"{prefix}area",
            lambda totals: totals.compute_size(prefix),
            length_power=2,
            name_3d=f"{prefix}volume",
            source=source,
        ),
        _define_intensity(
            f"{prefix}mean", lambda totals: totals.compute_related_mean(prefix), source=source
        ),
        _define_intensity(f"{prefix}sum", lambda totals: totals[f"{prefix}sum"], source=source),
    ]


_DEFINITIONS = [  # in the order of the columns
    Property(
        "centroid",
        lambda totals: totals.compute_mean("coordinate_sum") * totals.spacing,
        length_power=1,
        per="axis",
        for_classes=True,
    ),
    Property(
        "area",
        lambda totals: totals.compute_size(),
        length_power=2,
        name_3d="volume",
        for_classes=True,
    ),
    _define_intensity("mean", lambda totals: totals.compute_mean("sum")),
    Property(
        "equivalent_diameter",
        lambda totals: compute_equivalent_diameter(totals.compute_size(), len(totals.spacing)),
        length_power=1,
    ),
    _define_shape("perimeter", lambda shapes: shapes.perimeter, length_power=1, name_3d="surface"),
    _define_shape("feret_diameter_max", Shapes.compute_max_feret, length_power=1),
    _define_shape(
        "feret_diameter_min", lambda shapes: shapes.hull[1], length_power=1, default_ndims=(2,)
    ),
    _define_shape("axis_major_length", lambda shapes: shapes.axis_lengths[:, -1], length_power=1),
    _define_shape("axis_minor_length", lambda shapes: shapes.axis_lengths[:, 0], length_power=1),
    _define_shape("orientation", Shapes.compute_orientation, fixed_unit="rad"),
    _define_shape("circularity", Shapes.compute_circularity, name_3d="sphericity"),
    _define_shape(
        "solidity", lambda shapes: shapes.pixel_count / shapes.hull[0], default_ndims=(2,)
    ),
    Property("touches_edge", lambda totals: totals["touches_edge"]),
    _define_intensity("sum", lambda totals: totals["sum"]),
    _define_intensity("std", lambda totals: totals.compute_std()),
    _define_intensity("min", lambda totals: totals["min"]),
    _define_intensity("max", lambda totals: totals["max"]),
    _define_skeleton("skeleton_length", lambda shapes: shapes.skeleton["length"], length_power=1),
    _define_skeleton("mean_width", Shapes.compute_mean_width, length_power=1),
    _define_skeleton("branch_count", lambda shapes: shapes.skeleton["branch_count"]),
    _define_skeleton("endpoint_count", lambda shapes: shapes.skeleton["endpoint_count"]),
    *_define_related("ring_", "ring"),
    _define_intensity(
        "object_to_ring_ratio",
        lambda totals: divide_or_nan(
            totals.compute_mean("sum"), totals.compute_related_mean("ring_")
        ),
        source="ring",
    ),
    Property("child_count", lambda totals: totals["child_count"], source="children"),
    *_define_related("child_", "children"),
    Property("parent", lambda totals: totals["parent"], source="parents"),
    Property("parent_overlap", lambda totals: totals["parent_overlap"], source="parents"),
]
PROPERTIES = {definition.name: definition for definition in _DEFINITIONS}
# Those that `properties=` chooses among.
SELECTABLE_NAMES = [item.name for item in _DEFINITIONS if item.source in ("totals", "shapes")]
SKELETON_NAMES = ("skeleton_length", "mean_width", "branch_count", "endpoint_count")
_ALIASES = {
    **{item.name_3d: item.name for item in _DEFINITIONS if item.name_3d},
    **{f"intensity_{name}": name for name in ("mean", "sum", "std", "min", "max")},
    "equivalent_diameter_area": "equivalent_diameter",
    "perimeter_crofton": "perimeter",
}


def get_default_names(ndim: int, has_class_rows: bool = False) -> list[str]:
    selectable = [PROPERTIES[name] for name in SELECTABLE_NAMES]
    if has_class_rows:
        return [item.name for item in selectable if item.for_classes]
    return [item.name for item in selectable if ndim in item.default_ndims]


def resolve_names(properties: str | Iterable[str], defaults: Sequence[str] = ()) -> set[str]:
    """Translate "all", "default", 3D names and scikit-image's names to keys of `PROPERTIES`."""
    groups = {"all": SELECTABLE_NAMES, "default": defaults}
    names: set[str] = set()
    for name in [properties] if isinstance(properties, str) else properties:
        if name in groups:
            names.update(groups[name])
        elif _ALIASES.get(name, name) in SELECTABLE_NAMES:
            names.add(_ALIASES.get(name, name))
        else:
            raise ValueError(
                f"There is no property {name!r}; expected 'all', 'default' or some of "
                f"{', '.join(SELECTABLE_NAMES)}."
            )
    return names


def parse_column_name(column: str) -> tuple[Property, str | None, str | None] | None:
    """Return a column's property, its axis or channel, and its unit without the power.

    The name may lack the unit. Returns None if no property gives such a column.
    """
    match = re.fullmatch(r"(\w+)(?: \((\w+?)[²³]?\))?", column)
    name, unit = match.groups() if match else (column, None)
    definition = PROPERTIES.get(_ALIASES.get(name, name))
    if definition and not definition.per:
        return definition, None, unit
    for definition in _DEFINITIONS:
        prefix = f"{definition.name}_"
        if definition.per == "channel" and column.startswith(prefix):
            return definition, column.removeprefix(prefix), None
        if definition.per == "axis" and name in (prefix + axis for axis in "zyx"):
            return definition, name[-1], unit
    return None


def get_channel_names(image: Image) -> list[str]:
    """Return the channels' names or, unless all are distinct, their indices."""
    names = list(image.channel_names or ())
    if len(set(names)) < image.channel_count:
        return [str(index) for index in range(image.channel_count)]
    return names


def get_length_unit(image: Image) -> str:
    return (image.units or "unit") if image.spacing else "px"
