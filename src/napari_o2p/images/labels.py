"""Validating label images against their images."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from napari_o2p.images.image import Image, as_array, pair_with_images


def validate_labels(image: Image, labels: Any, name: str = "labels") -> Any:
    """Check that `labels` lie on the grid of `image`. Lazy labels stay lazy."""
    labels = crop_data_bar(image, as_array(labels, f"The {name} of {image.name}"))
    if tuple(labels.shape) != image.label_shape:
        hint = ""
        if image.channel_axis is None and len(labels.shape) == image.data.ndim - 1:
            hint = " If the image has channels, name their axis with channel_axis."
        raise ValueError(
            f"The {name} have shape {tuple(labels.shape)}, but {image.name} has shape "
            f"{tuple(image.data.shape)} and needs {name} of shape {image.label_shape}.{hint}"
        )
    return labels


def crop_data_bar(image: Image, labels: Any) -> Any:
    row_count = image.label_shape[-2]
    has_bar = image.data_bar and labels.shape[-2:-1] == (row_count + image.data_bar,)
    return labels[..., :row_count, :] if has_bar else labels


def validate_label_list(
    images: Sequence[Image], label_images: Any, name: str = "labels", void: int | None = None
) -> list[Any]:
    """Call `validate_labels` for each image, and replace the value `void` by 0."""
    pairs = zip(images, pair_with_images(images, label_images, name), strict=True)
    return [_clear_void(validate_labels(image, labels, name), void) for image, labels in pairs]


def _clear_void(labels: Any, void: int | None) -> Any:
    if not void:
        return labels
    if not isinstance(labels, np.ndarray):
        import dask.array as da

        labels = da.asarray(labels)
    return labels * (labels != void)


def as_integer_labels(labels: Any, name: str = "labels") -> np.ndarray:
    """Return `labels` as non-negative integers in native byte order."""
    labels = np.asarray(as_array(labels, f"The array of {name}"))
    if labels.dtype.kind == "f":
        if not np.all((np.abs(labels) < np.float64(2**63)) & (labels == np.floor(labels))):
            raise ValueError(f"The {name} hold fractions or NaN; expected whole numbers.")
        labels = labels.astype(np.int64)
    if labels.dtype.kind == "i" and labels.size and labels.min() < 0:
        raise ValueError(f"The {name} hold {labels.min()}; expected 0 or positive whole numbers.")
    dtype = np.uint8 if labels.dtype.kind == "b" else labels.dtype.newbyteorder("=")
    return labels.astype(dtype, copy=False)
