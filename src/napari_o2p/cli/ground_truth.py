"""Converting label files to the arrays that training and evaluation take."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from napari_o2p.io.masks import Annotations, renumber_classes
from napari_o2p.io.outlines import UNCLASSIFIED

# For each of the options "labels", "instances" and "regions": one file for each image.
type AnnotationFiles = dict[str, list[Annotations]]


def add_labels_and_instances(
    files: AnnotationFiles, model_classes: Collection[str] | None = None
) -> AnnotationFiles:
    """Use outlines as instances, and also as labels if their classes matter."""
    masks = files.get("instances") or files.get("labels", [])
    if not masks or not all(mask.has_outlines for mask in masks):
        return files
    names = {name for mask in masks for name in mask.class_names.values()}
    if model_classes is None:
        has_classes = names != {UNCLASSIFIED}
    else:
        has_classes = len(model_classes) > 1 or not names.isdisjoint(model_classes)
    defaults = {"labels": masks, "instances": masks} if has_classes else {"instances": masks}
    return defaults | files


def convert_to_arrays(
    files: AnnotationFiles, class_names: Mapping[int, str], background: int | None
) -> tuple[dict[str, list[Any]], dict[int, str]]:
    """Return the arrays for each option, and `class_names` extended by the files' classes.

    A nonzero `background` is the class that `class_names` gives it, or else the one so named.
    """
    known_names = dict(class_names)
    if background and background not in known_names:
        all_masks = [mask for masks in files.values() for mask in masks]
        names = {name for mask in all_masks for name in mask.class_names.values()}
        candidates = (name for name in names if name.casefold() == "background")
        known_names[background] = min(candidates, default="")
    class_masks = renumber_classes(files.get("labels", []), known_names)
    arrays = {option: [mask.instances for mask in masks] for option, masks in files.items()}
    if class_masks:
        arrays["labels"] = [mask.labels for mask in class_masks]
    if background and "instances" in files:
        arrays["instances"] = [
            _offset_instances(mask, background, known_names[background])
            for mask in files["instances"]
        ]
    file_names = {value: name for mask in class_masks for value, name in mask.class_names.items()}
    return arrays, {**file_names, **class_names}


def _offset_instances(mask: Annotations, background: int, background_name: str) -> Any:
    """Number the outlines above `background`, and give that value to those of its class."""
    if not mask.has_outlines:
        return mask.instances
    ids = (mask.instances.astype(np.int64) + background) * (mask.instances > 0)
    values = [value for value, name in mask.class_names.items() if name == background_name]
    return np.where(np.isin(mask.labels, values), background, ids)
