"""What the dock shows of a result's measurements, and the settings that its controls change."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from napari_o2p.jobs.postprocessing.filters import GATE_CLASS_NAMES, Gate, is_gate_column
from napari_o2p.measurement.properties import SKELETON_NAMES, Table, parse_column_name
from napari_o2p.workflows.project.settings import JobSettings

_LEADING_COLUMNS = (
    *("index", "class_name", "parent", "child_count", *SKELETON_NAMES),
    *("area", "volume", "equivalent_diameter", "fraction", "score"),
)


class TableController(Protocol):
    """What the controls of a table read and change.

    Of `settings`, they use ``gate``, ``ring_width`` and ``properties``.
    """

    @property
    def settings(self) -> JobSettings: ...

    @property
    def tables(self) -> tuple[Table, Table]:
        """Those of `measure` and `summarise`; empty until something has been measured."""

    @property
    def highlighted_row(self) -> int | None: ...

    @property
    def length_unit(self) -> str: ...

    @property
    def has_object_rows(self) -> bool:
        """Whether the rows are objects or regions, and not whole classes."""

    @property
    def accepts_gate(self) -> bool: ...

    @property
    def gate_unit_ratio(self) -> float:
        """The factor from the image's unit of length to that of a gate's ring width."""

    def update_settings(self, **changes: Any) -> None: ...

    def highlight_rows(self, rows: Sequence[int], centre_view: bool = False) -> None: ...


def set_gate_threshold(controller: TableController, column: str, threshold: float) -> None:
    """Gate on `column`, keeping the class names of the gate that it replaces."""
    settings = controller.settings
    names = settings.gate.class_names if settings.gate else GATE_CLASS_NAMES
    ring_width = _get_gate_ring_width(controller, column, settings.ring_width)
    if settings.gate and settings.gate.column == column:
        ring_width = settings.gate.ring_width
    controller.update_settings(gate=Gate(column, threshold, names, ring_width))


def set_ring_width(controller: TableController, ring_width: float | None) -> None:
    """Change the ring of the table, and that of a gate on it."""
    changes: dict[str, Any] = {"ring_width": ring_width}
    if (gate := controller.settings.gate) and _is_ring_column(gate.column):
        if ring_width is None:
            raise ValueError(f"The gate on {gate.column} needs the ring. Remove the gate first.")
        gate_ring_width = _get_gate_ring_width(controller, gate.column, ring_width)
        changes["gate"] = replace(gate, ring_width=gate_ring_width)
    controller.update_settings(**changes)


def get_ring_width(controller: TableController) -> float | None:
    """Return the table's ring width: that of the settings, or else that of a loaded gate."""
    settings = controller.settings
    if settings.ring_width is None and settings.gate and settings.gate.ring_width:
        return settings.gate.ring_width / controller.gate_unit_ratio
    return settings.ring_width


def has_skeleton_properties(settings: JobSettings) -> bool:
    return not {"all", *SKELETON_NAMES}.isdisjoint(settings.properties or ())


def list_histogram_columns(table: Table) -> list[str]:
    """Return the names of the measured columns."""
    return [
        name for name in table if name != "parent" and parse_column_name(name) or name == "score"
    ]


def can_gate_column(controller: TableController, column: str) -> bool:
    return controller.accepts_gate and is_gate_column(column)


def select_display_columns(table: Table) -> Table:
    """Put the most used columns first, and drop those that carry no information."""

    def get_sort_key(name: str) -> int:
        stem = name.split(" (")[0]
        return _LEADING_COLUMNS.index(stem) if stem in _LEADING_COLUMNS else len(_LEADING_COLUMNS)

    def is_constant(name: str) -> bool:
        return bool(np.all(table[name] == table[name][:1]))

    hidden = {"class", *filter(is_constant, table.keys() & {"class_name", "plane"})}
    return {name: table[name] for name in sorted(table, key=get_sort_key) if name not in hidden}


def format_number(value: float) -> str:
    if np.isnan(value):
        return ""
    return f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:.3g}"


def format_summary(summary: Table) -> str:
    """Describe each class's count or area fraction, over the frames that are shown."""
    if not summary:
        return "Once there is a result, its measurements appear here."
    parts, is_counted = [], ~np.isnan(summary["count"])
    total_count = summary["count"][is_counted].sum()
    for value in np.unique(summary["class"]):
        rows = summary["class"] == value
        name, fraction = summary["class_name"][rows][0], summary["fraction"][rows].mean()
        count = summary["count"][rows].sum()
        if np.isnan(count):
            parts.append(f"{name}: {fraction:.1%}")
        elif total_count and is_counted[~rows].any():
            parts.append(f"{name}: {count:,.0f} ({count / total_count:.1%})")
        else:
            parts.append(f"{name}: {count:,.0f}, covering {fraction:.1%}")
    return "; ".join(parts)


def _is_ring_column(column: str) -> bool:
    parsed = parse_column_name(column)
    return parsed is not None and parsed[0].source == "ring"


def _get_gate_ring_width(
    controller: TableController, column: str, ring_width: float | None
) -> float | None:
    if not _is_ring_column(column):
        return None
    ring_width = ring_width or get_ring_width(controller)
    return ring_width and ring_width * controller.gate_unit_ratio
