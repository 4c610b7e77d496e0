"""Computing and writing the outputs of one image of a batch run."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from napari_o2p.images.image import Image
from napari_o2p.io.formats import read_image_file
from napari_o2p.io.image_file import ImageFile
from napari_o2p.io.masks import read_mask
from napari_o2p.io.ome_zarr import write_zarrs
from napari_o2p.io.tables import write_csv
from napari_o2p.io.tiff import write_tiff
from napari_o2p.jobs.model import Model
from napari_o2p.jobs.objects.review import apply_review_edits
from napari_o2p.jobs.postprocessing.editing import edited
from napari_o2p.jobs.postprocessing.particles import apply_filters
from napari_o2p.jobs.result import Result
from napari_o2p.jobs.segment import apply_training_axes
from napari_o2p.kernels import parallel
from napari_o2p.measurement.totals import Table
from napari_o2p.workflows.batch.layouts import apply_layout, apply_pixel_size, update_file_metadata
from napari_o2p.workflows.batch.overrides import ImageOverrides
from napari_o2p.workflows.batch.records import SUMMARY_FILE_NAME
from napari_o2p.workflows.batch.settings import EXPORT_FILE_NAMES, BatchSettings, get_model_suffix
from napari_o2p.workflows.batch.sources import ImageSource
from napari_o2p.workflows.batch.summaries import ModelSummary, render_thumbnail, save_image_summary
from napari_o2p.workflows.export import export_objects
from napari_o2p.workflows.measurements import measure, measure_and_summarise


def read_input(
    settings: BatchSettings, source: ImageSource, overrides: ImageOverrides
) -> tuple[ImageFile, Image, bool]:
    """Read an image with the axes and pixel size that apply to it.

    The run's settings take precedence over the image's layout in the project. Without either, it
    gets the correction that the project made to files with the same metadata.

    Returns
    -------
    file : ImageFile
        With the metadata for the outputs.
    image : Image
    is_corrected : bool
        Whether it got the correction of another file.
    """
    all_inputs = [model.inputs for model in settings.models.values()]
    alpha = any(inputs.channel_count == 4 for inputs in all_inputs)
    file = source.read_file(settings.axes, alpha, overrides.upright)
    layout = None if settings.axes else overrides.layout
    if is_inherited := layout is None:
        layout = settings.overrides.find_layout_correction(file.to_image())
    if not layout:
        for inputs in all_inputs:
            file = apply_training_axes(file, inputs)
    image = apply_layout(file.to_image(), layout)
    if settings.spacing:
        image = apply_pixel_size(image, settings.spacing)
    if layout or settings.spacing:
        file = update_file_metadata(file, image)
    return file, image, bool(layout) and is_inherited and not settings.spacing


def write_image_outputs(
    settings: BatchSettings,
    file: ImageFile,
    image: Image,
    regions: Sequence[ImageSource],
    overrides: ImageOverrides,
    prefix: Path,
    check_replaceable: Callable[[Iterable[str]], None],
) -> float:
    """Apply each model, and write files whose paths start with `prefix`. Return the familiarity.

    `check_replaceable` gets the names of label images before they are computed.
    """
    is_chunked = image.is_lazy and not regions
    if image.is_lazy and not file.is_large:
        image = replace(image, data=image.data.compute(scheduler="synchronous"))
    suffix = "ome.zarr" if is_chunked else "ome.tif"
    prefixes = {name: f"{prefix}{get_model_suffix(name)}" for name in settings.models}
    check_replaceable(Path(f"{start}_labels.{suffix}").name for start in prefixes.values())
    results, familiarities = {}, []
    for index, (name, model) in enumerate(settings.models.items()):
        with parallel.progress_range(index / len(prefixes), (index + 1) / len(prefixes)):
            edits = overrides if name == settings.overrides.model_name else ImageOverrides()
            result = _apply_model(settings, model, image, regions, edits)
            layers = result.get_layers(settings.probabilities)
            paths = {
                layer_name: Path(f"{prefixes[name]}_{layer_name}.{suffix}") for layer_name in layers
            }
            check_replaceable(path.name for path in paths.values())
            _write_layers(
                {paths[layer_name]: data for layer_name, data in layers.items()}, file, is_chunked
            )
        familiarities.append(result.familiarity)
        if is_chunked and file.is_large:  # measure the written labels, to compute no tile twice
            written = read_image_file(paths.get("instances", paths["labels"]))
            labels = written.data.transpose(*map(written.axes.index, file.label_axes))
            result = edited(result, model, labels)
        results[name] = result

    summaries = {}
    for name, model in settings.models.items():
        objects, classes = _measure_result(settings, name, results)
        write_csv(f"{prefixes[name]}_table.csv", objects)
        summaries[name] = ModelSummary(objects, classes, render_thumbnail(results[name], model))
        for export in settings.export:
            export_objects(f"{prefixes[name]}_{EXPORT_FILE_NAMES[export]}", results[name], model)
    save_image_summary(prefix.with_name(SUMMARY_FILE_NAME), summaries)
    return float(np.fmin.reduce(familiarities))


def _apply_model(
    settings: BatchSettings,
    model: Model,
    image: Image,
    regions: Sequence[ImageSource],
    edits: ImageOverrides,
) -> Result:
    options = {"corrections": edits.corrections, "rejections": list(edits.rejections) or None}
    if "threshold" in model.settings or len(settings.models) == 1:
        options["threshold"] = settings.threshold
    options = {name: value for name, value in options.items() if value is not None}
    for keyword, mask in zip(model.required_labels, regions, strict=False):
        options[keyword] = np.asarray(read_mask(mask.path, image, mask.scene).instances)
    result = apply_filters(model.apply_to_image(image, **options).settled(), model)
    if edits.review_edits is not None:
        result = apply_review_edits(result, model, edits.review_edits)
    return result


def _write_layers(layers: Mapping[Path, Any], file: ImageFile, is_chunked: bool) -> None:
    axes = file.label_axes
    arrays = {
        path: (data, axes if data.ndim == len(axes) else f"{axes}C")
        for path, data in layers.items()
    }
    if is_chunked:
        write_zarrs(arrays, file)
    else:
        parallel.map_in_threads(lambda path: write_tiff(path, *arrays[path], file), list(arrays))


def _measure_result(
    settings: BatchSettings, name: str, results: Mapping[str, Result]
) -> tuple[Table, Table]:
    """Return the tables of one model. Columns of several child models get their names."""
    result, model = results[name], settings.models[name]
    child_names = [child for child, parent in settings.relations.items() if parent == name]
    objects, classes = measure_and_summarise(
        result,
        model,
        settings.properties,
        ring_width=None if result.has_class_rows else settings.ring_width,
        children=results[child_names[0]] if len(child_names) == 1 else None,
        parents=results[settings.relations[name]] if name in settings.relations else None,
    )
    for child_name in child_names if len(child_names) > 1 else ():
        table = measure(result, model, (), children=results[child_name])
        objects |= {
            f"{child_name}_{column}": values
            for column, values in table.items()
            if column.startswith("child_")
        }
    return objects, classes
