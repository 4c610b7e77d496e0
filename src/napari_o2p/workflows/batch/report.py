"""The report of a batch run: one HTML page that needs no other file."""

import base64
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import metadata, resources
from pathlib import Path
from typing import Any

import numpy as np

from napari_o2p.images.normalization.intensity import FAMILIARITY_THRESHOLD
from napari_o2p.io.atomic import write_atomically
from napari_o2p.io.overlay import get_colour
from napari_o2p.jobs.model import Model
from napari_o2p.measurement.totals import Table, divide_or_nan
from napari_o2p.workflows.batch.comparison import CONFIDENCE_LEVEL, Comparisons, Quantity
from napari_o2p.workflows.batch.plots import make_dot_plot, make_histogram
from napari_o2p.workflows.model_metadata import get_model_metadata

PERCENTAGE, COUNT, FRACTION = "percentage of objects", "count", "percentage of the image"
# The columns of `measure` whose mean over an image's objects is compared between groups.
COMPARED_COLUMNS = re.compile(
    r"(area|volume|equivalent_diameter|skeleton_length|mean_width) \(.*|branch_count"
    r"|(ring_mean|mean|object_to_ring_ratio)_.*|(.*_)?child_count"
)
ALL_CLASSES, ALL_CLASSES_NAME, ALL_CLASSES_COLOUR = -1, "all objects", "#777777"
MAX_PLOTS = 120  # the rest are only in comparison.csv


@dataclass(eq=False)
class ReportEntry:
    """One model's result on one image.

    Attributes
    ----------
    classes : dict of columns
        The table of `summarise`.
    thumbnail : bytes or None
        A JPEG.
    diameters : dict
        The objects' equivalent diameters, by class and unit.
    means : dict
        The mean of each of the `COMPARED_COLUMNS`, by column and class.
    """

    name: str
    group: str
    reviewed: bool
    model_name: str
    classes: Table
    thumbnail: bytes | None = None
    diameters: dict[tuple[int, str], np.ndarray] = field(default_factory=dict)
    means: dict[tuple[str, int], float] = field(default_factory=dict)

    @property
    def familiarity(self) -> float:
        return float(self.classes["familiarity"].mean())

    def record_objects(self, table: Table) -> None:
        """Keep what the report needs of the table of `measure`."""
        masks = {
            value: table["class"] == value for value in np.unique(self.classes["class"]).tolist()
        }
        if self._has_several_object_classes():
            masks = {ALL_CLASSES: np.ones(len(table["class"]), bool)} | masks
        for column in filter(COMPARED_COLUMNS.fullmatch, table):
            for value, mask in masks.items():
                values = table[column][mask & np.isfinite(table[column])]
                self.means[column, value] = float(values.mean()) if len(values) else np.nan
                if (
                    column.startswith("equivalent_diameter (")
                    and len(values)
                    and value != ALL_CLASSES
                ):
                    self.diameters[value, column.partition(" ")[2][1:-1]] = values.astype("f4")

    def summarise_classes(self) -> list[dict[str, Any]]:
        """Return each class's count, its percentage of all objects, and its mean area fraction."""
        table = self.classes
        values, first_rows, rows = np.unique(table["class"], return_index=True, return_inverse=True)
        counts = np.bincount(rows, table["count"])
        # With a single class, the percentage would always be 100.
        total = np.nansum(counts) if self._has_several_object_classes() else 0
        columns = {
            "value": values.tolist(),
            "name": table["class_name"][first_rows].tolist(),
            COUNT: counts,
            PERCENTAGE: divide_or_nan(100 * counts, np.full(len(counts), total)),
            FRACTION: 100 * np.bincount(rows, table["fraction"]) / np.bincount(rows),
        }
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def get_values(self) -> dict[Quantity, float]:
        """Return the quantities that are compared between groups, the most important first."""
        rows = {row["value"]: row for row in self.summarise_classes()}
        if self._has_several_object_classes():
            total = {"name": ALL_CLASSES_NAME, COUNT: np.nansum(self.classes["count"])}
            rows = {ALL_CLASSES: total | {PERCENTAGE: np.nan, FRACTION: np.nan}} | rows
        values = {
            (measurement, value): row[measurement]
            for measurement in (PERCENTAGE, COUNT, FRACTION)
            for value, row in rows.items()
        }
        return {
            Quantity(self.model_name, value, rows[value]["name"], measurement): float(number)
            for (measurement, value), number in (values | self.means).items()
        }

    def _has_several_object_classes(self) -> bool:
        return len(np.unique(self.classes["class"][np.isfinite(self.classes["count"])])) > 1


def get_colour_index(model: Model, values: Any) -> np.ndarray:
    """Return each class's rank, since class values such as 1 and 8 would share a colour."""
    return np.searchsorted(list(model.result_names), values, "right")


def write_report(
    path: Path,
    models: Mapping[str, Model],
    entries: Sequence[ReportEntry],
    comparisons: Comparisons,
    settings: Mapping[str, Any],
    failures: Mapping[str, str],
) -> None:
    import jinja2

    def format_colour(value: int, model_name: str) -> str:
        if value == ALL_CLASSES:
            return ALL_CLASSES_COLOUR
        return "#{:02x}{:02x}{:02x}".format(
            *get_colour(get_colour_index(models[model_name], value))
        )

    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {
        "base64": lambda data: base64.b64encode(data).decode(),
        "colour": format_colour,
        "count": lambda value: "–" if np.isnan(value) else f"{value:,.0f}",
        "percent": lambda value: "–" if np.isnan(value) else f"{value:.1f}%",
        "figure": _format_figure,
    }
    environment.tests["finite"] = lambda value: bool(np.isfinite(value))
    template = resources.files(__package__).joinpath("report.html").read_text("utf-8")
    totals = _compute_class_totals(entries)
    class_names = {(row["model_name"], row["value"]): row["name"] for row in totals}
    measurement_order = {PERCENTAGE: 0, COUNT: 1, FRACTION: 2}
    quantities = sorted(comparisons, key=lambda x: measurement_order.get(x.measurement, 3))
    page = environment.from_string(template).stream(
        entries=entries,
        image_count=len({entry.name for entry in entries}),
        reviewed_count=len({entry.name for entry in entries if entry.reviewed}),
        unfamiliar_count=len({x.name for x in entries if x.familiarity < FAMILIARITY_THRESHOLD}),
        familiarity_threshold=FAMILIARITY_THRESHOLD,
        failures=failures,
        keys={"count": COUNT, "percentage": PERCENTAGE, "fraction": FRACTION},
        totals=totals,
        has_counts=any(np.isfinite(row[COUNT]) for row in totals),
        has_percentages=any(np.isfinite(row[PERCENTAGE]) for row in totals),
        dot_plots=[
            (
                quantity,
                make_dot_plot(
                    comparisons[quantity],
                    quantity.measurement in measurement_order,
                    quantity.measurement == PERCENTAGE,
                ),
            )
            for quantity in quantities[:MAX_PLOTS]
        ],
        omitted_plot_count=max(len(quantities) - MAX_PLOTS, 0),
        confidence_level=f"{CONFIDENCE_LEVEL:.0%}",
        histograms=_compute_histograms(entries, class_names),
        metadata={name: get_model_metadata(model) for name, model in models.items()},
        settings=settings,
        version=metadata.version("napari-o2p"),
    )
    with write_atomically(path) as temporary_path:
        page.dump(str(temporary_path), "utf-8", "replace")


def _format_figure(value: float) -> str:
    """Format with three significant digits, but never round the integer part."""
    if np.isnan(value):
        return "–"
    if abs(value) >= 100:
        return f"{value:,.0f}"
    return np.format_float_positional(value + 0.0, 3, fractional=False, trim="-")


def _compute_class_totals(entries: Sequence[ReportEntry]) -> list[dict[str, Any]]:
    """Return each class's total count, and its percentages averaged over the images."""
    rows_by_class: dict[tuple[str, int], list[dict[str, Any]]] = {}
    for entry in entries:
        for row in entry.summarise_classes():
            rows_by_class.setdefault((entry.model_name, row["value"]), []).append(row)
    totals = []
    for (model_name, _), rows in sorted(rows_by_class.items()):
        total = rows[0] | {"model_name": model_name, COUNT: sum(row[COUNT] for row in rows)}
        for key in (PERCENTAGE, FRACTION):
            values = [row[key] for row in rows if np.isfinite(row[key])]
            total[key] = np.mean(values) if values else np.nan
            total[f"{key} sd"] = np.std(values, ddof=1) if len(values) > 1 else np.nan
        totals.append(total)
    return totals


def _compute_histograms(
    entries: Sequence[ReportEntry], class_names: Mapping[tuple[str, int], str]
) -> list[dict[str, Any]]:
    """Return a histogram of diameters for each model, class and unit."""
    diameters: dict[tuple[str, int, str], list[np.ndarray]] = {}
    for entry in entries:
        for (value, unit), array in entry.diameters.items():
            diameters.setdefault((entry.model_name, value, unit), []).append(array)
    return [
        make_histogram(np.concatenate(arrays))
        | {"model_name": name, "value": value, "name": class_names[name, value], "unit": unit}
        for (name, value, unit), arrays in sorted(diameters.items())
    ]
