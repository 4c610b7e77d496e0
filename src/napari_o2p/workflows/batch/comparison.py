"""Comparing groups of images. The image, never the object, is the unit of replication."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from napari_o2p.io.tables import write_csv_parts

CONFIDENCE_LEVEL = 0.95
TABLE_COLUMNS = "measurement class_name group image_count mean sd ci_low ci_high"


class Quantity(NamedTuple):
    """One measurement of one class of one model, such as the percentage of positive nuclei."""

    model_name: str
    class_value: int
    class_name: str
    measurement: str


@dataclass(frozen=True)
class GroupStatistics:
    """A quantity in one group: its value in each image, by name, and their statistics.

    `low` and `high` bound Student's t confidence interval of the mean. With one image, they and
    the standard deviation `sd` are NaN.
    """

    group: str
    values: Mapping[str, float]
    mean: float
    sd: float
    low: float
    high: float

    @classmethod
    def from_values(cls, group: str, values: Mapping[str, float]) -> GroupStatistics:
        array, count = np.fromiter(values.values(), float), len(values)
        mean = float(array.mean()) if count else np.nan
        sd = half_width = np.nan
        if count > 1:
            sd = float(array.std(ddof=1))
            half_width = special.stdtrit(count - 1, (1 + CONFIDENCE_LEVEL) / 2) * sd / count**0.5
        return cls(group, values, mean, sd, mean - half_width, mean + half_width)


Comparisons = dict[Quantity, list[GroupStatistics]]


def compare_groups(images: Iterable[tuple[str, str, Mapping[Quantity, float]]]) -> Comparisons:
    """Compute each quantity's statistics from ``(group, image name, values)`` tuples.

    NaN values are omitted. The result is empty unless there are at least two groups.
    """
    values: dict[Quantity, dict[str, dict[str, float]]] = {}
    groups = set()
    for group, name, image_values in images:
        groups.add(group)
        for quantity, value in image_values.items():
            by_group = values.setdefault(quantity, {})
            if np.isfinite(value):
                by_group.setdefault(group, {})[name] = value
    if len(groups) < 2:
        return {}
    ordered_groups = sorted(groups, key=_get_natural_key)
    return {
        quantity: [GroupStatistics.from_values(x, by_group.get(x, {})) for x in ordered_groups]
        for quantity, by_group in values.items()
        if by_group
    }


def write_comparison_table(path: Path, comparisons: Comparisons) -> None:
    """Write a row for each quantity and group."""

    def make_rows(quantity: Quantity, groups: Sequence[GroupStatistics]) -> dict[str, Any]:
        rows = [(x.group, len(x.values), x.mean, x.sd, x.low, x.high) for x in groups]
        table = dict(zip(TABLE_COLUMNS.split()[2:], zip(*rows, strict=True), strict=True))
        return quantity._asdict() | {"model": quantity.model_name} | table

    columns = TABLE_COLUMNS.split()
    if any(quantity.model_name for quantity in comparisons):
        columns.insert(0, "model")
    write_csv_parts(path, columns, (make_rows(*item) for item in comparisons.items()))


def _get_natural_key(text: str) -> list[Any]:
    """Return a key that sorts numbers by value, as in 0.5 µM, 2 µM, 10 µM."""
    parts = re.split(r"(\d+(?:\.\d+)?)", text.casefold())
    return [[float(part) if index % 2 else part for index, part in enumerate(parts)], text]
