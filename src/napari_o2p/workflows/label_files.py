"""Measuring label images that are stored in files, without a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from napari_o2p.images.labels import as_integer_labels, validate_labels
from napari_o2p.io.masks import MASK_SUFFIXES, read_mask
from napari_o2p.jobs.postprocessing.filters import Gate
from napari_o2p.measurement.totals import Table
from napari_o2p.workflows.batch.layouts import PixelSize, apply_pixel_size
from napari_o2p.workflows.batch.pairing import find_masks
from napari_o2p.workflows.batch.sources import ImageSource, find_sources, format_excluded
from napari_o2p.workflows.evaluation import label_connected_components
from napari_o2p.workflows.measurement_inputs import read_label_image
from napari_o2p.workflows.measurements import measure_and_summarise

MAX_COMPONENT_PIXELS = 1 << 28  # of lazy labels, which labelling components reads whole

MaskSources = dict[str, ImageSource]  # by "labels", "children" and "parents"


def pair_label_files(
    image_paths: Sequence[Path], mask_paths: Mapping[str, Sequence[Path]]
) -> tuple[dict[ImageSource, MaskSources], list[str]]:
    """Return the images that have a mask for every role in `mask_paths`, and notes on the others.

    Without `image_paths`, each file of "labels" stands for its own image.
    """
    mask_paths, notes = dict(mask_paths), []
    if image_paths:
        sources, excluded = find_sources(image_paths, recursive=True)
    else:
        sources, excluded = find_sources(mask_paths.pop("labels"), MASK_SUFFIXES, recursive=True)
    paired: dict[ImageSource, MaskSources] = {source: {} for source in sources}
    for role, paths in mask_paths.items():
        pairs, pairing_notes = find_masks(sources, paths, recursive=True)
        notes += [f"{note} ({role})" for note in pairing_notes]
        paired = {x: masks | {role: pairs[x]} for x, masks in paired.items() if x in pairs}
        for mask in pairs.values():
            excluded.pop(mask.path, None)
    if not paired:
        raise ValueError("\n".join(["No image has a mask of the same name.", *notes]))
    return paired, notes + format_excluded(excluded)


@dataclass(frozen=True)
class LabelFileMeasurer:
    """The settings of ``o2p measure``. With `components`, each connected part is an object."""

    axes: str | None = None
    pixel_size: PixelSize | None = None
    properties: Sequence[str] | None = None
    ring_width: float | None = None
    gate: Gate | None = None
    components: bool = False

    def measure_source(self, source: ImageSource, masks: MaskSources) -> tuple[Table, Table]:
        """Return the tables of `measure` and `summarise` for one entry of `pair_label_files`."""
        has_intensities = "labels" in masks
        if has_intensities:
            image = source.read_file(self.axes).to_image()
        else:
            image = read_label_image(source.path, self.axes, source.scene)
        if self.pixel_size:
            image = apply_pixel_size(image, self.pixel_size)
        arrays: dict[str, Any] = {"labels": image.data} | {
            role: validate_labels(image, read_mask(mask.path, image, mask.scene).instances, role)
            for role, mask in masks.items()
        }
        if self.components:
            if arrays["labels"].size > MAX_COMPONENT_PIXELS and not all(
                isinstance(array, np.ndarray) for array in arrays.values()
            ):
                raise ValueError(
                    f"{image.name} has {arrays['labels'].size:,} pixels; the limit for "
                    f"--components is {MAX_COMPONENT_PIXELS:,}."
                )
            arrays = {
                role: label_connected_components(image, as_integer_labels(array), None)
                for role, array in arrays.items()
            }
        labels = arrays.pop("labels")
        return measure_and_summarise(
            labels if has_intensities else replace(image, data=labels),
            None,
            self.properties,
            image=image if has_intensities else None,
            ring_width=self.ring_width,
            gate=self.gate,
            **arrays,
        )
