"""What the values of an annotation layer mean: a class each, or an object each."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from napari_o2p.images.image import MAX_CLASSES
from napari_o2p.images.labels import as_integer_labels
from napari_o2p.io.outlines import BACKGROUND_CLASSES
from napari_o2p.workflows.project.project import JobSettings

BACKGROUND = 1  # the value of background when only some objects are annotated


class ClassRow(NamedTuple):
    """One row of the class list."""

    value: int
    name: str
    amount: str


class AnnotationUsage(NamedTuple):
    """The pixel count of each value, on every image and on the current one."""

    settings: JobSettings
    all_counts: Sequence[Counter[int]]
    current_counts: Counter[int]
    brush_value: int

    @property
    def total_counts(self) -> Counter[int]:
        total = Counter[int]()
        for counts in self.all_counts:
            total.update(counts)
        return total


class ClassScheme:
    """Each value is a class. It is listed from when it is added, named or used until deleted."""

    first_value = 1
    by_object = False

    def list_class_values(self, usage: AnnotationUsage) -> list[int]:
        settings = usage.settings
        values = {*settings.classes, *usage.total_counts} - {settings.void}
        if not settings.classes and values <= {1, 2, 3} or len(values) < 2:
            values |= {1, 2}
        return sorted(values)[:MAX_CLASSES]

    def get_next_value(self, usage: AnnotationUsage) -> int:
        return max(self.list_class_values(usage)) + 1

    def list_rows(self, usage: AnnotationUsage) -> list[ClassRow]:
        return self._make_rows(usage, self.list_class_values(usage))

    def get_row_value(self, usage: AnnotationUsage, row: ClassRow) -> int:
        """Return the brush value that the number key of `row` selects."""
        return row.value

    def get_class_value(self, usage: AnnotationUsage, value: int) -> int:
        """Return the class that the annotation value `value` stands for."""
        return value

    def carry_over_value(self, usage: AnnotationUsage, value: int) -> int:
        """Return the brush value that continues `value` on another image."""
        return value

    def list_values_to_register(self, usage: AnnotationUsage, value: int) -> list[int]:
        """Return the classes that the settings must list once `value` has been added."""
        return [*self.list_class_values(usage), value]

    def format_amount(self, counts: Counter[int], settings: JobSettings) -> str:
        return f"{counts.total():,} px"

    def convert_annotations(self, annotations: Any) -> tuple[np.ndarray, dict[int, str]]:
        """Convert the result of `read_annotations` to a label image and its class names."""
        return as_integer_labels(annotations.labels), annotations.class_names

    def _make_rows(self, usage: AnnotationUsage, values: list[int]) -> list[ClassRow]:
        names, counts = usage.settings.class_names, usage.total_counts
        if usage.settings.background == BACKGROUND:
            names.setdefault(BACKGROUND, "background")
        return [ClassRow(x, names.get(x, f"class {x}"), f"{counts[x]:,} px") for x in values]


class ObjectScheme(ClassScheme):
    """Each value is one object, except that `BACKGROUND` may be background."""

    first_value = BACKGROUND + 1
    by_object = True

    def get_next_value(self, usage: AnnotationUsage) -> int:
        return max([BACKGROUND, *usage.current_counts]) + 1

    def list_rows(self, usage: AnnotationUsage) -> list[ClassRow]:
        settings, value = usage.settings, usage.brush_value
        rows = self._make_rows(usage, [BACKGROUND] if settings.background == BACKGROUND else [])
        if value in (0, settings.background):
            value = self.get_next_value(usage)
        name = settings.class_names.get(self.get_class_value(usage, value), "object")
        count = sum(count_objects(counts, settings) for counts in usage.all_counts)
        return [*rows, ClassRow(value, name, f"{count:,} annotated")]

    def get_row_value(self, usage: AnnotationUsage, row: ClassRow) -> int:
        return self.carry_over_value(usage, row.value)

    def get_class_value(self, usage: AnnotationUsage, value: int) -> int:
        if usage.settings.background != BACKGROUND:
            return 1
        return min(value, BACKGROUND + 1)

    def carry_over_value(self, usage: AnnotationUsage, value: int) -> int:
        return value if value == usage.settings.background else self.get_next_value(usage)

    def list_values_to_register(self, usage: AnnotationUsage, value: int) -> list[int]:
        return []

    def format_amount(self, counts: Counter[int], settings: JobSettings) -> str:
        return f"{count_objects(counts, settings):,}"

    def convert_annotations(self, annotations: Any) -> tuple[np.ndarray, dict[int, str]]:
        labels = as_integer_labels(annotations.instances)
        if annotations.has_outlines:
            labels = np.where(labels > 0, labels.astype(np.uint32) + BACKGROUND, 0)
            names = annotations.class_names
            values = [value for value in names if names[value].casefold() in BACKGROUND_CLASSES]
            labels[np.isin(annotations.labels, values)] = BACKGROUND
        return labels, {}


def count_objects(counts: Counter[int], settings: JobSettings) -> int:
    return len(counts.keys() - {settings.background, settings.void})
