"""Creating the layers that show a file, and reading the metadata of a layer's file."""

from collections.abc import Iterable
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from napari import layers

from napari_o2p.images.image import Image
from napari_o2p.io.formats import read_image_file
from napari_o2p.io.image_file import ImageFile
from napari_o2p.io.readers.pictures import has_exif_rotation
from napari_o2p.widgets.logic.calibration import FileMetadata
from napari_o2p.widgets.logic.sources import LayerSource, get_full_resolution

CHANNEL_COLOURS = ("green", "magenta", "cyan", "yellow", "red", "blue")
MAX_TEXTURE_SIDE = 8192
MAX_COARSEST_LEVEL_SIDE = 4096
PYRAMID_FACTOR = 4
METADATA_KEY = "o2p_file"  # the layers that are channels of one file share one `FileMetadata`

type LayerArguments = tuple[Any, dict[str, Any]]


def create_image_layers(image: Image, name: str) -> LayerSource:
    """Create the layers that show `image`."""
    arguments, channel_axis = make_layer_arguments(image, name)
    image_layers = tuple(layers.Image(data, **options) for data, options in arguments)
    return LayerSource(image_layers, channel_axis, len(image.spatial_axes) == 3)


def make_layer_arguments(image: Image, name: str) -> tuple[list[LayerArguments], int | None]:
    """Return the arguments of each layer, and the layer's channel axis if it keeps one.

    Each channel gets a layer of its own, unless the image is RGB or has very many.
    """
    data, channel_count = image.data, image.channel_count
    channel_axis = None if image.channel_axis is None else image.channel_axis % data.ndim
    is_rgb = channel_count == 3 and channel_axis == data.ndim - 1 and data.dtype == np.uint8
    keeps_channel_axis = not is_rgb and channel_count > len(CHANNEL_COLOURS)
    axes = range(data.ndim) if keeps_channel_axis else image.label_axes
    spacing = image.spacing or image.plane_spacing or ()
    steps = dict(zip(image.spatial_axes[::-1], spacing[::-1], strict=False))
    options = {
        "name": name,
        "scale": [steps.get(axis, 1) for axis in axes],
        "units": [image.units if axis in steps else None for axis in axes],
        "rgb": is_rgb,
    }
    if channel_axis is None or is_rgb or keeps_channel_axis:
        return [_add_pyramid(data, options)], None if is_rgb else channel_axis
    if image.is_lazy:
        import dask.array as da

        data = da.asarray(data)  # zarr would read a whole channel
    channels = np.moveaxis(data, channel_axis, 0)
    if channel_count == 1:
        return [_add_pyramid(channels[0], options)], None
    names = image.channel_names or [f"{name} channel {index}" for index in range(channel_count)]
    return [
        _add_pyramid(channel, options | {"name": name, "colormap": colour, "blending": "additive"})
        for channel, name, colour in zip(channels, names, CHANNEL_COLOURS, strict=False)
    ], None


def _add_pyramid(data: Any, options: dict[str, Any]) -> LayerArguments:
    """Make an image that is too large for a texture multiscale, so that napari reads part of it."""
    row_axis = data.ndim - (3 if options["rgb"] else 2)
    if prod(data.shape[row_axis : row_axis + 2]) <= MAX_TEXTURE_SIDE**2:
        return data, options
    import dask.array as da

    levels = [data if isinstance(data, np.ndarray) else da.asarray(data)]
    slices = (slice(None),) * row_axis + (slice(None, None, PYRAMID_FACTOR),) * 2
    while max(levels[-1].shape[row_axis : row_axis + 2]) > MAX_COARSEST_LEVEL_SIDE:
        levels.append(levels[-1][slices])
    return levels, options | {"multiscale": True}


def make_layer_data(file: ImageFile) -> list[tuple[Any, dict[str, Any], str]]:
    """Return what a napari reader returns for `file`."""
    arguments, channel_axis = make_layer_arguments(file.to_image(), file.name)
    metadata = FileMetadata.from_file(file, file.label_axes if channel_axis is None else file.axes)
    return [
        (data, options | {"metadata": {METADATA_KEY: metadata}}, "image")
        for data, options in arguments
    ]


def make_layer_source(layer: Any, viewer_layers: Iterable[Any]) -> LayerSource:
    """Return the default way to read one of the user's layers: as its file states, if known."""
    metadata = layer.metadata.get(METADATA_KEY)
    if metadata is None and layer.source.reader_plugin == "napari" and layer.source.path:
        # Annotations that exist already lie on the pixels as they are shown.
        may_edit = all(isinstance(other, layers.Image) for other in viewer_layers)
        try:
            metadata = _read_builtin_layer_file(layer, Path(layer.source.path), may_edit)
        except ValueError, OSError:  # napari also reads URLs, directories and other formats
            metadata = None
    if metadata is None or len(metadata.axes) != layer.ndim:
        return LayerSource((layer,))
    channel_axis = metadata.axes.index("C") if "C" in metadata.axes else None
    return LayerSource((layer,), channel_axis, metadata.is_volume, metadata)


def _read_builtin_layer_file(layer: Any, path: Path, may_edit: bool) -> FileMetadata | None:
    """Read the metadata that napari's own reader drops, unless the layer no longer fits the file.

    With `may_edit`, also apply a JPEG's orientation and ImageJ's offset of signed pixels.
    """
    data = get_full_resolution(layer)
    if path.suffix.lower() in (".jpg", ".jpeg"):
        is_rotated = may_edit and has_exif_rotation(path)
        if is_rotated and np.array_equal(data, read_image_file(path, upright=False).data):
            layer.data = read_image_file(path).data
    if path.suffix.lower() in (".jpg", ".jpeg", ".png", ".bmp", ".npy"):  # these have no metadata
        return None
    file = read_image_file(path, scene=0, as_labels=True, alpha=True, lazy=True)
    shape = list(file.data.shape)
    shape[file.axes.index("Y")] += file.data_bar
    if list(data.shape) != shape:
        return None
    if may_edit and (data.dtype, file.data.dtype) == (np.uint16, np.int16):
        signed_data = np.asarray(file.data)
        if np.array_equal(signed_data.view(np.uint16) ^ np.uint16(1 << 15), data):
            layer.data = signed_data
            layer.reset_contrast_limits_range()
            layer.reset_contrast_limits()
    return FileMetadata.from_file(file, file.axes[: layer.ndim])
