"""Which objects count, and which are positive. A model stores these, so a batch repeats them."""

import math
from dataclasses import dataclass

import numpy as np

from napari_o2p.measurement.properties import parse_column_name
from napari_o2p.validation import check_value

GATE_CLASSES = (1, 2)  # at or below the threshold, and above it
GATE_CLASS_NAMES = ("negative", "positive")


@dataclass(frozen=True)
class Filters:
    """The settings of `particles`. The first three apply to objects too.

    Attributes
    ----------
    min_size : float or None
        The minimum area or volume. With None, all objects are kept, and speckle is removed from
        particles.
    unit : str
        The unit of length of `min_size`: with "µm", it is in µm² or µm³.
    exclude_edges : bool
        Exclude whatever touches the edge of the image.
    classes : tuple of int
        The classes of an areas model that are separated into particles.
    split : bool
        Separate particles that touch.
    fill_holes : bool
    """

    min_size: float | None = None
    unit: str = "px"
    exclude_edges: bool = False
    classes: tuple[int, ...] = ()
    split: bool = True
    fill_holes: bool = True

    def __post_init__(self) -> None:
        is_valid = self.min_size is None or 0 <= self.min_size < math.inf
        check_value(is_valid, "min_size", self.min_size, "0 or a positive number")
        classes = np.unique(self.classes)
        is_valid = not len(classes) or classes.dtype.kind in "iu"
        check_value(is_valid, "classes", self.classes, "the classes' values")
        object.__setattr__(self, "classes", tuple(classes.tolist()))

    def __str__(self) -> str:
        """Describe the settings, for a methods section."""
        clauses = []
        if self.classes:
            clauses.append(f"particles of class {', '.join(map(str, self.classes))}")
            if self.split:
                clauses.append("split at necks")
            if self.fill_holes:
                clauses.append("holes filled")
            if self.min_size is None:
                clauses.append("speckle excluded")
        if self.min_size:
            unit = "pixels" if self.unit == "px" else f"{self.unit}² ({self.unit}³ in 3D)"
            clauses.append(f"at least {self.min_size:g} {unit}")
        if self.exclude_edges:
            clauses.append("none at the edge")
        return "; ".join(clauses) or "none"


@dataclass(frozen=True)
class Gate:
    """A threshold on a column of `measure`. The fields are the arguments of `Model.with_gate`."""

    column: str
    threshold: float
    class_names: tuple[str, ...] = GATE_CLASS_NAMES
    ring_width: float | None = None

    def __post_init__(self) -> None:
        check_value(math.isfinite(self.threshold), "threshold", self.threshold, "a finite number")
        names = tuple(map(str, np.atleast_1d(self.class_names)))
        is_valid = len(names) == len(set(names)) == 2
        check_value(is_valid, "class_names", self.class_names, "two different names")
        is_valid = self.ring_width is None or 0 < self.ring_width < math.inf
        check_value(is_valid, "ring_width", self.ring_width, "a positive number")
        if not is_gate_column(self.column):
            raise ValueError(
                f"column is {self.column!r}; expected 'score', or a column that measure computes "
                "from the objects and their image, such as 'mean_0' or 'area (µm²)'."
            )
        parsed = parse_column_name(self.column)
        if parsed and parsed[0].source == "ring" and self.ring_width is None:
            raise ValueError(f"A gate on {self.column!r} needs a ring_width.")
        object.__setattr__(self, "threshold", float(self.threshold))
        object.__setattr__(self, "class_names", names)

    @property
    def names(self) -> dict[int, str]:
        return dict(zip(GATE_CLASSES, self.class_names, strict=True))

    def classify_values(self, values: np.ndarray) -> np.ndarray:
        """Return the class of each value; 0 for NaN."""
        conditions = [values <= self.threshold, values > self.threshold]
        return np.select(conditions, GATE_CLASSES).astype(np.uint8)

    def __str__(self) -> str:
        """Describe the gate, for a methods section."""
        negative, positive = self.class_names
        text = f"{positive} if {self.column} > {self.threshold:g}, else {negative}"
        return text if self.ring_width is None else f"{text}; ring width {self.ring_width:g}"


def is_gate_column(column: str) -> bool:
    """Return whether a model can compute `column` by itself, without other objects."""
    parsed = parse_column_name(column)
    return parsed[0].source not in ("children", "parents") if parsed else column == "score"
