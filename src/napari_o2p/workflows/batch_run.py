"""The public way to apply models, or a project, to directories of images."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from napari_o2p.images.image import as_list
from napari_o2p.jobs.model import Model
from napari_o2p.kernels import parallel
from napari_o2p.kernels.parallel import Progress
from napari_o2p.store.model_file import serialize_model
from napari_o2p.workflows.batch.groups import Grouping
from napari_o2p.workflows.batch.layouts import (
    LayoutCorrection,
    apply_layout,
    find_layout_changes,
    get_axis_roles,
    get_calibration,
    parse_spacing,
)
from napari_o2p.workflows.batch.overrides import ImageOverrides, Overrides
from napari_o2p.workflows.batch.processing import BatchReport
from napari_o2p.workflows.batch.runner import process_paths
from napari_o2p.workflows.batch.settings import BatchSettings, has_object_rows
from napari_o2p.workflows.project.image import ProjectImage, clear_void, has_annotations
from napari_o2p.workflows.project.project import Project

Paths = str | PathLike | Sequence[str | PathLike]
FileComparison = tuple[tuple[Any, Any], dict[str, Any]]


def run_batch(
    images: Paths,
    model: Model | Mapping[str, Model] | Project,
    output_directory: str | PathLike,
    *,
    groups: str | PathLike | None = None,
    group_pattern: str | None = None,
    relations: Mapping[str, str] | None = None,
    properties: str | Iterable[str] | None = None,
    ring_width: float | None = None,
    regions: Paths = (),
    axes: str | None = None,
    spacing: str | None = None,
    threshold: float | None = None,
    probabilities: bool = False,
    export: Sequence[str] = (),
    overwrite: bool = False,
    scheduler: str | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
) -> BatchReport:
    """Write labels and tables for every image, and a report that compares their groups.

    This is what ``o2p segment`` and ``o2p classify`` do. A re-run skips what is up to date.

    Parameters
    ----------
    images : path, or a list of them
        Files and directories. Subdirectories are included, and are mirrored in the output.
    model : Model, mapping from name to Model, or Project
        Several models are applied to each image. A project gives its model and its
        ``named_models``, and its images' pixel sizes, axes, outlines and review edits.
    output_directory : path
    groups : path, optional
        A CSV file with a column of file names and one of groups. By default, an image's group is
        its subdirectory.
    group_pattern : str, optional
        A regular expression that finds the group in a file name, such as ``r"_(\\d+uM)"``.
    relations : mapping, optional
        For the name of a model, the name of the one whose objects are its objects' parents.
    properties, ring_width
        As in `measure`. By default, those of the project.
    regions : path, or a list of them
        For a regions model: label images, which are paired with the images by name.
    axes : str, optional
        As in `read_image`.
    spacing : str, optional
        The pixel size with its unit, in place of the files': "0.65 um", or "2 0.3 0.3 um".
    threshold : float, optional
        As in `segment`.
    probabilities : bool
        Whether to write probabilities (areas) or confidence (objects) too.
    export : sequence of {"geojson", "rois"}
        Outlines to write too, for QuPath and Fiji.
    overwrite : bool
        Whether to recompute everything, and replace even edited outputs.
    scheduler : str, optional
        The address of a dask cluster whose workers see the same files.
    workers, progress
        As in `segment`.

    Returns
    -------
    BatchReport
        Its ``done`` and ``skipped`` list images, and ``failed`` gives the reason for each of the
        others. ``str()`` describes it.
    """
    options: dict[str, Any] = {
        "axes": axes,
        "spacing": None if spacing is None else parse_spacing(spacing),
        "threshold": threshold,
        "relations": relations,
        "properties": [properties] if isinstance(properties, str) else properties and [*properties],
        "ring_width": ring_width,
        "grouping": Grouping(group_pattern, None if groups is None else Path(groups)),
        "probabilities": probabilities,
        "export": as_list(export),
        "overwrite": overwrite,
        "scheduler": scheduler,
    }
    options = {name: value for name, value in options.items() if value is not None}
    with parallel.execution_context(workers, progress):
        if isinstance(model, Project):
            options = get_project_options(model) | options
        else:
            options["models"] = model if isinstance(model, Mapping) else {"": model}
        settings = BatchSettings(output_directory=Path(output_directory), **options)
        for item in settings.models.values():
            item.prepare()
        return process_paths(settings, map(Path, as_list(images)), [*map(Path, as_list(regions))])


def get_project_options(project: Project) -> dict[str, Any]:
    """Return the arguments of `BatchSettings` that a project gives."""
    models = get_project_models(project)[0]
    objects_model = replace(project, job="objects").model
    edited_name = _find_model_name(models, objects_model) if objects_model else None
    settings = project.settings[project.job]
    has_objects = any(map(has_object_rows, models.values()))
    return {
        "models": models,
        "relations": {
            child: parent
            for child, parent in project.relations.items()
            if child in models and parent in models
        },
        "properties": settings.properties,
        "ring_width": settings.ring_width if has_objects else None,
        "overrides": replace(_collect_overrides(project), model_name=edited_name),
    }


def get_project_models(project: Project) -> tuple[dict[str, Model], str | None]:
    """Return the named models and the current one, and the name of the latter.

    Unless it equals a named model, the current one is named after its job, or "" if it is alone.
    """
    models, current_model = dict(project.named_models), project.model
    if current_model is None:
        if not models:
            raise ValueError("The project has no model yet. Train one first.")
        return models, None
    if not models:
        return {"": current_model}, ""
    if (name := _find_model_name(models, current_model)) is not None:
        return models, name
    name = project.job
    while name in models:
        name = f"current {name}"
    return models | {name: current_model}, name


def _find_model_name(models: Mapping[str, Model], model: Model) -> str | None:
    content = serialize_model(model)
    return next((name for name, x in models.items() if serialize_model(x) == content), None)


def _collect_overrides(project: Project) -> Overrides:
    """Collect what the project knows about each of its files.

    A corrected pixel size or axis order extends to other files that state the same metadata,
    unless such a file has other corrections or was annotated without any.
    """
    images = [x for x in project.images if x.path and (x.layout or x.has_user_data)]
    comparisons: list[FileComparison | None] = [None] * len(images)
    if any(image.layout for image in images):
        comparisons = parallel.map_in_threads(_compare_with_file, images)
    layouts: dict[tuple[Any, Any], list[dict[str, Any]]] = {}
    overrides = {}
    for image, comparison in zip(images, comparisons, strict=True):
        layout = None if image.pixels else image.layout
        if comparison is not None:
            metadata, layout = comparison
            if layout or image.has_user_data:
                layouts.setdefault(metadata, []).append(layout)
        overrides[image.source_key] = _make_image_overrides(project, image, layout)
    corrections = tuple(
        LayoutCorrection(axis_roles, calibration, file_layouts[0])
        for (axis_roles, calibration), file_layouts in layouts.items()
        if file_layouts[0] and all(layout == file_layouts[0] for layout in file_layouts)
    )
    return Overrides(overrides, corrections)  # type: ignore[arg-type]


def _compare_with_file(image: ProjectImage) -> FileComparison | None:
    """Return the axes and calibration that the image's file states, and the user's changes."""
    try:
        file_image = replace(image, pixels=(), layout=None, loaded=None).read()
        layout = (image.find_file_layout() if image.pixels else image.layout) or {}
        if image.pixels and layout.get("spacing") is None:  # another reader ignored the calibration
            layout = {name: layout[name] for name in layout.keys() - {"spacing", "units"}}
        changes = find_layout_changes(file_image, apply_layout(file_image, layout))
    except ValueError, OSError, ImportError:  # the image fails by itself if it is an input
        return None
    return (get_axis_roles(file_image), get_calibration(file_image)), changes


def _make_image_overrides(
    project: Project, image: ProjectImage, layout: dict[str, Any] | None
) -> ImageOverrides:
    """Collect the layout, and the outlines, rejections and review edits of the objects job."""
    settings, annotations = project.settings["objects"], image.paint.get("objects")
    has_outlines = settings.by_object and has_annotations(annotations)
    return ImageOverrides(
        layout=layout or None,
        upright=image.upright,
        corrections=clear_void(annotations, settings.void) if has_outlines else None,
        rejections=tuple(image.rejections),
        review_edits=image.review_edits,
        reviewed=image.reviewed,
        content_hash=image.content_hash if image.has_user_data else None,
    )
