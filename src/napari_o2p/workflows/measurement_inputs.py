"""Interpreting the results, label images, images and paths that `measure` takes."""

from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from napari_o2p.images.image import Image, as_array
from napari_o2p.images.labels import validate_labels
from napari_o2p.io.files import read_image
from napari_o2p.io.masks import read_mask
from napari_o2p.jobs.result import LabelImage, Result


def resolve_objects(labels: Any, image: Any) -> tuple[Result, Image, bool]:
    """Return `labels` as a result, the image to measure it on, and whether that has intensities.

    Without `image`, a result brings its own, and a label image serves as the grid.
    """
    if isinstance(image, str | PathLike):
        image = read_image(Path(image))
    if isinstance(labels, Result):
        if image is None:
            return labels, labels.image, True
        image = _match_image(image, labels.image)
        _check_same_grid(labels.image, image, "objects")
        return labels, image, True
    if isinstance(labels, str | PathLike):
        if isinstance(image, Image):
            labels = read_mask(Path(labels), image).instances
        else:
            labels = read_label_image(Path(labels))
    grid = labels if isinstance(labels, Image) else None
    if grid is None and not isinstance(image, Image):
        grid = Image(labels, name="the label image")
    if image is None and grid is not None:
        return LabelImage(grid, grid.data), grid, False
    if grid is not None:
        image = _match_image(image, grid)
    return LabelImage(image, labels), image, True


def resolve_related_objects(objects: Any, image: Image, name: str) -> Result:
    """Return the children or parents, called `name` in errors, as a result on `image`."""
    if isinstance(objects, Result) and not isinstance(objects, LabelImage):
        _check_same_grid(objects.image, image, name)
        return objects
    if isinstance(objects, LabelImage):
        objects = objects.instances
    elif isinstance(objects, str | PathLike):
        objects = read_mask(Path(objects), image).instances
    return LabelImage(image, validate_labels(image, objects, name))


def read_label_image(path: Path, axes: str | None = None, scene: int | str | None = None) -> Image:
    """Read a label image with the axes and pixel size of its own file."""
    image = read_image(path, axes, scene=scene)
    labels = read_mask(path, image, scene).instances
    if image.channel_axis is None:
        return replace(image, data=labels)
    label_axes = image.label_axes  # a colour mask, which loses its channel axis
    return replace(
        image,
        data=labels,
        channel_axis=None,
        channel_names=None,
        stack_axis=[label_axes.index(axis) for axis in image.stack_axes],
        time_axis=None if image.time_axis is None else label_axes.index(image.time_axis),
    )


def _match_image(image: Any, grid: Image) -> Image:
    """Complete `image` with the axes and pixel size of the labels, which `grid` has."""
    if isinstance(image, Image):
        if image.spacing is None and len(image.spatial_axes) == len(grid.spatial_axes):
            return replace(image, spacing=grid.spacing, units=grid.units)
        return image
    data, shape = as_array(image, "the image"), grid.label_shape
    channel_axis = None
    if data.shape != shape:
        axes = [n for n in range(data.ndim) if data.shape[:n] + data.shape[n + 1 :] == shape]
        if len(axes) != 1:
            raise ValueError(
                f"The image has shape {data.shape}, but the labels have shape {shape}; expected "
                "the same, apart from one channel axis. Name it with Image(data, channel_axis)."
            )
        channel_axis = axes[0]
    image_axes = [axis for axis in range(data.ndim) if axis != channel_axis]
    new_axes = dict(zip(grid.label_axes, image_axes, strict=True))
    return Image(
        data,
        channel_axis,
        [new_axes[axis] for axis in grid.stack_axes],
        grid.spacing,
        grid.units,
        time_axis=None if grid.time_axis is None else new_axes[grid.time_axis],
        time_interval=grid.time_interval,
    )


def _check_same_grid(actual: Image, expected: Image, name: str) -> None:
    if (actual.label_shape, actual.spatial_shape) != (expected.label_shape, expected.spatial_shape):
        raise ValueError(
            f"The {name} have shape {actual.label_shape} with frames of {actual.spatial_shape}; "
            f"expected {expected.label_shape} with frames of {expected.spatial_shape}."
        )
