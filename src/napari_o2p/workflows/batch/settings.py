"""The settings of a batch run."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from napari_o2p.jobs.model import Model, check_model_type
from napari_o2p.measurement.properties import resolve_names
from napari_o2p.store.model_file import serialize_model
from napari_o2p.validation import check_value
from napari_o2p.workflows.batch.groups import Grouping
from napari_o2p.workflows.batch.layouts import PixelSize
from napari_o2p.workflows.batch.overrides import Overrides

EXPORT_FILE_NAMES = {"geojson": "objects.geojson", "rois": "rois.zip"}


@dataclass(frozen=True)
class BatchSettings:
    """What a run computes and writes. The other attributes are the parameters of `run_batch`.

    Attributes
    ----------
    models : mapping
        The models by name. A single model may have the name "", which outputs then omit.
    overrides : Overrides
        The layouts, annotations and review edits of a project's images.
    """

    models: Mapping[str, Model]
    output_directory: Path
    axes: str | None = None
    spacing: PixelSize | None = None
    threshold: float | None = None
    relations: Mapping[str, str] = field(default_factory=dict)
    properties: Sequence[str] | None = None
    ring_width: float | None = None
    grouping: Grouping = Grouping()
    probabilities: bool = False
    export: Sequence[str] = ()
    overwrite: bool = False
    scheduler: str | None = None
    overrides: Overrides = field(default_factory=Overrides)

    def __post_init__(self) -> None:
        names = list(self.models)
        for model in self.models.values():
            check_model_type(model, Model)  # type: ignore[type-abstract]
        suffixes = {get_model_suffix(name).casefold() for name in names}
        is_valid = 0 < len(names) == len(suffixes)
        check_value(is_valid, "models", names, "names that differ in their letters or digits")
        is_valid = set(self.export) <= set(EXPORT_FILE_NAMES)
        check_value(is_valid, "export", self.export, f"some of {list(EXPORT_FILE_NAMES)}")
        if self.relations and len(names) == 1:
            raise ValueError("A relation needs two models. Add one by name, as with --add-model.")
        for child, parent in self.relations.items():
            is_valid = child != parent and {child, parent} <= set(names)
            check_value(is_valid, "A relation", f"{child}={parent}", f"two of the models {names}")
        resolve_names(set(self.properties or ()) - {"all", "default"})
        if self.ring_width is not None:
            check_value(self.ring_width > 0, "ring_width", self.ring_width, "a positive number")
            if not any(map(has_object_rows, self.models.values())):
                raise ValueError(
                    "ring_width needs objects, but the model gives classes of areas. Separate a "
                    "class into particles."
                )

    def compute_fingerprint(self) -> str:
        """Return a hash of the settings that determine every image's labels and tables."""
        digests = {
            name: hashlib.sha256(serialize_model(model)).hexdigest()
            for name, model in self.models.items()
        }
        overrides = self.overrides.layout_corrections, self.overrides.model_name
        text = repr((digests, self.get_explicit_values(), overrides))
        return hashlib.sha256(text.encode()).hexdigest()

    def get_explicit_values(self) -> dict[str, Any]:
        """Return the settings that affect the results and were given, as a report lists them."""
        values = {
            "threshold": self.threshold,
            "axes": self.axes,
            "pixel size of the inputs": self.spacing and str(self.spacing),
            "ring width": self.ring_width,
            "properties": self.properties and ", ".join(self.properties),
            "relations": ", ".join(" in ".join(pair) for pair in self.relations.items()) or None,
        }
        return {name: value for name, value in values.items() if value is not None}


def has_object_rows(model: Model) -> bool:
    """Return whether the model's table lists objects or regions, and not classes of areas."""
    return model.yields_objects or bool(model.required_labels)


def get_model_suffix(name: str) -> str:
    """Return the part of an output's file name that identifies the model called `name`."""
    return "_" + re.sub(r"[^\w-]+", "_", name) if name else ""
