"""Particles of areas, and the filters that apply to objects too."""

import copy
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from napari_o2p.images.image import Image
from napari_o2p.jobs.model import Model, check_model_type
from napari_o2p.jobs.objects.result import ObjectTable
from napari_o2p.jobs.postprocessing.gating import apply_gate, get_pixel_volume
from napari_o2p.jobs.postprocessing.instances import (
    Instances,
    count_instance_pixels,
    look_up_objects,
    relabel_instances,
)
from napari_o2p.jobs.postprocessing.separation import compute_lazy_arrays, separate_all_particles
from napari_o2p.jobs.result import Segmentation
from napari_o2p.kernels import parallel
from napari_o2p.kernels.parallel import Progress

CONFIDENT_PROBABILITY = 0.8  # speckle seldom reaches it
SMALL_SIZE_RATIO = 1 / 2  # of the typical size
TINY_SIZE_RATIO = 1 / 30
TINY_PIXEL_COUNT = 5
MIN_POPULATION_COUNT = 10
SIZE_TOLERANCE = 1e-9  # relative; so that rounding excludes no object of exactly min_size


def particles(
    result: Segmentation,
    model: Model,
    *,
    classes: int | str | Iterable[int | str] | None = None,
    min_size: float | None = None,
    unit: str | None = None,
    exclude_edges: bool | None = None,
    split: bool | None = None,
    fill_holes: bool | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
) -> Any:
    """Separate classes of an areas result into particles, or filter the objects of a result.

    Settings that are not given are those that the model stores: see `Model.with_filters`.

    Parameters
    ----------
    result : Segmentation
    model : Model
    classes : values or names, optional
        For areas. By default, all but the one that covers most of the image's edge.
    min_size : float, optional
        The minimum area or volume. By default all objects are kept, and speckle is removed from
        particles.
    unit : str
        The unit of length of `min_size`: "px", or with "µm" it is in µm² or µm³.
    exclude_edges : bool
        Exclude whatever touches the edge of the image. False by default.
    split : bool
        For areas: separate particles where they meet in a neck. True by default.
    fill_holes : bool
        For areas. True by default.
    workers, progress
        As in `segment`.

    Returns
    -------
    Segmentation
        Its ``instances`` and ``objects`` are the particles. The ``labels`` of areas stay whole.
    """
    model = check_model_type(model, Model)  # type: ignore[type-abstract]
    if not isinstance(result, Segmentation):
        raise TypeError(f"Got a {type(result).__name__}; expected the result of segment.")
    source = result.unfiltered
    settings: dict[str, Any] = {"min_size": min_size, "unit": unit, "exclude_edges": exclude_edges}
    area_settings = {
        "classes": _resolve_class_values(classes, model),
        "split": split,
        "fill_holes": fill_holes,
    }
    settings = {
        name: value for name, value in (settings | area_settings).items() if value is not None
    }
    if not source.has_class_rows:
        model.reject_options({name: None for name in area_settings if name in settings})
    model = model.with_filters(**settings)
    with parallel.execution_context(workers, progress):
        if source.has_class_rows and not model.filters.classes:
            background = _find_dominant_edge_class(source.image, source.labels)
            model = model.with_filters(classes=sorted(set(model.classes) - {background}))
        return apply_filters(source, model)


def apply_filters(result: Any, model: Model) -> Any:
    """Apply the filters and the gate of `model` to `result`, replacing any that it had."""
    result = result.unfiltered
    if result.has_class_rows:
        if not model.filters.classes:
            return result
        return apply_gate(_extract_particles(result, model), model)
    if not model.yields_objects:
        return result
    return apply_gate(_filter_objects(result, model), model)


def update_gate(result: Any, model: Model | None) -> Any:
    """Return `result` with the classes that `model` names, if they have different gates."""
    if model is None or result.gate == model.gate or not result.has_classes:
        return result
    if result.instances is None:
        return apply_filters(result, model)
    return apply_gate(result.ungated, model)


def _filter_objects(result: Any, model: Model) -> Any:
    """Exclude objects by size and by contact with the edge. The others keep their ids."""
    filters = model.filters
    if not (filters.min_size or filters.exclude_edges):
        return result
    result = result.settled()
    ids, pixel_counts, at_edge = count_instance_pixels(result.image, result.instances)
    is_large = pixel_counts >= _get_min_pixel_count(result.image, model)
    ids = ids[is_large & ~(at_edge & filters.exclude_edges)]
    instances = relabel_instances(result.instances, ids, ids, 0)
    return Instances(
        result,
        instances,
        look_up_objects(result.objects, ids),
        result.background,
        is_filtered=True,
        excluded_mask=instances != result.instances,
        derive=partial(_filter_objects, model=model),
    )


def _extract_particles(areas: Segmentation, model: Model) -> Instances:
    areas, filters = copy.copy(areas), model.filters
    min_pixel_count = _get_min_pixel_count(areas.image, model)
    areas.labels, confident_mask = compute_lazy_arrays(
        areas.labels, areas.confidence > CONFIDENT_PROBABILITY
    )
    fragments = separate_all_particles(areas.image, areas.labels, confident_mask, filters)
    fragment_ids, pixel_counts, at_edge = count_instance_pixels(areas.image, fragments.labels)
    _, first_fragments, rows = np.unique(
        fragments.particle_indices[fragment_ids], return_index=True, return_inverse=True
    )
    classes = fragments.classes[fragment_ids[first_fragments]].astype(model.label_dtype)
    pixel_counts, edge_counts, confident_counts = (
        np.bincount(rows, values, len(classes))
        for values in (pixel_counts, at_edge, fragments.is_confident[fragment_ids])
    )
    if filters.min_size is None:
        is_retained = ~_find_speckle(pixel_counts, confident_counts > 0, classes)
    else:
        is_retained = pixel_counts >= min_pixel_count
    if filters.exclude_edges:
        is_retained &= edge_counts == 0
    ids = (np.cumsum(is_retained) * is_retained).astype(np.uint32)
    instances = relabel_instances(fragments.labels, fragment_ids, ids[rows], 0)
    return Instances(
        areas,
        instances,
        ObjectTable(ids, classes, np.full(len(ids), np.nan, np.float32))[is_retained],
        classes.dtype.type(0),
        default_class=filters.classes[0] if len(filters.classes) == 1 else 0,
        particle_classes=filters.classes,
        is_filtered=True,
        excluded_mask=(instances == 0) & (instances != fragments.labels),
    )


def _find_speckle(
    pixel_counts: np.ndarray, is_confident: np.ndarray, classes: np.ndarray
) -> np.ndarray:
    """Return whether each particle is tiny, or else both small for its class and not confident.

    Size alone would truncate a wide distribution.
    """
    is_speckle = np.zeros(len(pixel_counts), bool)
    for in_class in (classes == value for value in np.unique(classes)):
        sizes, confident = pixel_counts[in_class], is_confident[in_class]
        typical_size = np.quantile(sizes, 0.5, weights=sizes, method="inverted_cdf")
        is_tiny = sizes < min(TINY_SIZE_RATIO * typical_size, TINY_PIXEL_COUNT)
        # A few large particles can hold most of the pixels, beside a population of small ones.
        if len(reliable_sizes := sizes[confident & ~is_tiny]) >= MIN_POPULATION_COUNT:
            typical_size = min(typical_size, np.median(reliable_sizes))
        is_speckle[in_class] = is_tiny | (~confident & (sizes < SMALL_SIZE_RATIO * typical_size))
    return is_speckle


def _get_min_pixel_count(image: Image, model: Model) -> float:
    """Convert ``model.filters.min_size`` to pixels of `image`."""
    if not model.filters.min_size:
        return 0
    pixel_volume = get_pixel_volume(image, model, model.filters.unit, "min_size")
    return model.filters.min_size / pixel_volume * (1 - SIZE_TOLERANCE)


def _resolve_class_values(classes: Any, model: Model) -> list[int] | None:
    if classes is None:
        return None
    values: dict[Any, int] = {
        key: value for value, name in model.names.items() for key in (value, name)
    }
    keys = [classes] if np.isscalar(classes) else list(classes)
    if not keys or any(key not in values for key in keys):
        raise ValueError(f"classes is {classes!r}; expected values or names of {model.names}.")
    return [values[key] for key in keys]


def _find_dominant_edge_class(image: Image, labels: Any) -> int:
    axes = (image.label_axes.index(axis) for axis in image.spatial_axes)
    faces = [np.asarray(labels[(slice(None),) * axis + (end,)]) for axis in axes for end in (0, -1)]
    values, counts = np.unique(np.concatenate([face.ravel() for face in faces]), return_counts=True)
    return int(values[counts.argmax()])
