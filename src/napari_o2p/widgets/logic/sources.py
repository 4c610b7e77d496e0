"""Reading napari's layers as images and labels, and placing results exactly on them."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from napari.layers import Labels, Points, Shapes

from napari_o2p.images.shapes import convert_napari_shapes, rasterize_shapes
from napari_o2p.images.tiles import Slices, make_full_slices
from napari_o2p.widgets.logic.calibration import (
    FileMetadata,
    compute_steps,
    get_spacing_arguments,
    get_time_arguments,
    get_unit_factors,
)
from napari_o2p.widgets.logic.read_specs import LabelsReadSpec

PREVIEW_SIDE = 2048
MIN_VIEW_SIDE = 64  # in pixels; also the extent along a spatial axis that is not displayed
MAX_GRID_ERROR = 0.25  # in pixels, between layers that count as aligned
FOCUS_SIZE = 40  # the least size on the screen of an object that the view is centred on, in pixels
FIRST_OBJECT_VALUE = 2  # 1 is the background


def get_full_resolution(layer: Any) -> Any:
    """Return the layer's array. A multiscale layer's data would convert to its coarsest level."""
    return layer.data[0] if layer.multiscale else layer.data


def format_layer_code(layer: Any) -> str:
    code = f"viewer.layers[{layer.name!r}].data"
    return f"{code}[0]" if layer.multiscale else code


def get_shear_matrix(layer: Any) -> np.ndarray:
    """Return the whole matrix, of which napari may give just the upper triangle."""
    if np.ndim(layer.shear) == 2:
        return np.array(layer.shear)
    matrix = np.eye(layer.ndim)
    matrix[np.triu_indices(layer.ndim, 1)] = layer.shear
    return matrix


@dataclass(frozen=True)
class LayerSource:
    """How to read an image: its layers, which are channels if there are several, and its axes.

    `channel_axis` is an axis of the layer. With `volume`, the last three other axes are spatial.
    `file` supplies the metadata that the layer lacks.
    """

    layers: tuple[Any, ...]
    channel_axis: int | None = None
    volume: bool = False
    file: FileMetadata | None = None

    @property
    def layer(self) -> Any:
        return self.layers[0]

    @property
    def label_axes(self) -> list[int]:
        """The axes of the layer that labels have."""
        return [axis for axis in range(self.layer.ndim) if axis != self.channel_axis]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(get_full_resolution(self.layer).shape[axis] for axis in self.label_axes)

    @property
    def spatial_ndim(self) -> int:
        return 3 if self.volume and len(self.label_axes) > 2 else 2

    @property
    def channel_names(self) -> list[str]:
        if len(self.layers) > 1:
            return [layer.name for layer in self.layers]
        axis = -1 if self.layer.rgb else self.channel_axis
        count = 1 if axis is None else get_full_resolution(self.layer).shape[axis]
        return list(self._get_file_channel_names() or (f"channel {i}" for i in range(count)))

    @property
    def length_unit(self) -> str | None:
        return self.get_layout()["units"]

    @property
    def is_huge(self) -> bool:
        """Whether to show results only for what is visible."""
        is_lazy = self.layer.multiscale or not isinstance(self.layer.data, np.ndarray)
        return is_lazy and prod(self.shape[-2:]) > PREVIEW_SIDE**2

    def get_layout(self, model_channel_names: Sequence[str] | None = None) -> dict[str, Any]:
        """Return the arguments of `Image`.

        The layers' names become channel names, unless they lack one of `model_channel_names`.
        """
        layer, is_split = self.layer, len(self.layers) > 1
        stack_axes = tuple(self.label_axes[: -self.spatial_ndim])
        is_rgb = not isinstance(layer, Labels) and layer.rgb
        names = self._get_file_channel_names()
        if is_split:
            layer_names = tuple(self.channel_names)
            has_names = model_channel_names and set(model_channel_names) <= set(layer_names)
            names = layer_names if model_channel_names is None or has_names else None
        return {
            "channel_axis": -1 if is_split or is_rgb else self.channel_axis,
            "stack_axis": stack_axes,
            **get_spacing_arguments(layer, self.label_axes[-self.spatial_ndim :], self.file),
            "channel_names": names,
            **get_time_arguments(layer, stack_axes, self.file),
        }

    def _get_file_channel_names(self) -> tuple[str, ...] | None:
        if self.file is None or self.channel_axis != self.file.axes.find("C"):
            return None
        names, count = self.file.channel_names, get_full_resolution(self.layer).shape
        return names if names and len(names) == count[self.channel_axis] else None

    def check_channels(self) -> None:
        layer, shape = self.layer, get_full_resolution(self.layer).shape
        for other in self.layers[1:]:
            self._check_grid(other, shape, list(range(layer.ndim)), list(range(other.ndim)))
            if layer.rgb or self.channel_axis is not None:
                raise ValueError(
                    f"{layer.name} has channels of its own, so other layers cannot be added as "
                    "channels."
                )

    def make_labels_spec(
        self, layer: Any, by_object: bool = False, check: bool = True
    ) -> LabelsReadSpec:
        """Read a Shapes or Points layer, or a Labels layer on this image's grid.

        With `by_object` each shape or point gets its own value; otherwise each colour does. Labels
        may have the channel axis too.
        """
        if isinstance(layer, Shapes):
            return LabelsReadSpec(self._rasterize_shapes(layer, by_object), None)
        if isinstance(layer, Points):
            return LabelsReadSpec(self._rasterize_points(layer, by_object), None)
        data, shape = get_full_resolution(layer), list(self.shape)
        channel_axis = self.channel_axis if data.ndim == self.layer.ndim else None
        if channel_axis is not None:
            shape.insert(channel_axis, data.shape[channel_axis])
        if check:
            axes = [axis for axis in range(data.ndim) if axis != channel_axis]
            self._check_grid(layer, tuple(shape), self.label_axes, axes)
        return LabelsReadSpec(data, format_layer_code(layer), channel_axis)

    def _rasterize_shapes(self, layer: Any, by_object: bool) -> np.ndarray:
        self._check_ndim(layer, "Shapes")
        edge_colours, face_colours = (
            _number_colours(x) for x in (layer.edge_color, layer.face_color)
        )
        values = max(edge_colours, face_colours, key=lambda numbers: len(set(numbers)))
        if by_object:
            values = list(range(FIRST_OBJECT_VALUE, FIRST_OBJECT_VALUE + layer.nshapes))
        vertices = [self._transform_to_pixels(layer, shape) for shape in layer.data]
        unit_step = self._transform_to_pixels(layer, np.eye(layer.ndim + 1, layer.ndim)[-2:])
        widths = np.multiply(layer.edge_width, np.linalg.norm(unit_step[0] - unit_step[1]))
        shapes = convert_napari_shapes(vertices, layer.shape_type, widths.tolist())
        return rasterize_shapes(shapes, values, self.shape)

    def _rasterize_points(self, layer: Any, by_object: bool) -> np.ndarray:
        """Label one pixel for each point, in the point's own slice."""
        self._check_ndim(layer, "Points")
        values = np.array(_number_colours(layer.face_color), int)
        if by_object:
            values = FIRST_OBJECT_VALUE + np.arange(len(layer.data))
        pixels = np.floor(self._transform_to_pixels(layer, layer.data) + 0.5).astype(int)
        is_inside = ((pixels >= 0) & (pixels < self.shape)).all(axis=1)
        labels = np.zeros(self.shape, np.min_scalar_type(values.max(initial=0)))
        labels[*pixels[is_inside].T] = values[is_inside]
        return labels

    def _check_ndim(self, layer: Any, layer_type: str) -> None:
        if layer.ndim < len(self.label_axes):
            raise ValueError(
                f"{layer.name} has {layer.ndim} axes, but {self.layer.name} has "
                f"{len(self.label_axes)}, so the planes of its {layer_type.lower()} are not known. "
                f"Add a {layer_type} layer above the image."
            )

    def _transform_to_pixels(self, layer: Any, points: np.ndarray) -> np.ndarray:
        """Convert the data coordinates of another `layer` to pixels along `label_axes`."""
        factors = get_unit_factors(layer.units, self.layer.units)
        basis = np.eye(layer.ndim + 1, layer.ndim)  # the unit vectors, then the origin
        mapped = np.array(
            [self.layer.world_to_data(layer.data_to_world(x) * factors) for x in basis]
        )
        return (points @ (mapped[:-1] - mapped[-1]) + mapped[-1])[:, self.label_axes]

    def _check_grid(
        self, other: Any, shape: tuple[int, ...], image_axes: list[int], other_axes: list[int]
    ) -> None:
        image_layer, other_shape = self.layer, get_full_resolution(other).shape
        if tuple(other_shape) != tuple(shape):
            raise ValueError(
                f"{other.name} has shape {other_shape}, but {image_layer.name} needs "
                f"{tuple(shape)}."
            )

        def get_world_corners(layer: Any, axes: list[int]) -> np.ndarray:
            """Return the end of each axis, and then the origin."""
            points = np.zeros((len(axes) + 1, layer.ndim))
            points[range(len(axes)), axes] = np.take(get_full_resolution(layer).shape, axes)
            world = np.array([layer.data_to_world(point) for point in points])
            return (world * get_unit_factors(layer.units, image_layer.units))[:, axes]

        corners = get_world_corners(image_layer, image_axes)
        extents = np.linalg.norm(corners[:-1] - corners[-1], axis=1)
        pixel_size = np.min(extents / np.take(get_full_resolution(image_layer).shape, image_axes))
        error = np.abs(corners - get_world_corners(other, other_axes)).max()
        if error > MAX_GRID_ERROR * pixel_size:
            other_transform, image_transform = (
                f"scale {x.scale.tolist()} {x.units[-1]:~}, translate {x.translate.tolist()}"
                for x in (other, image_layer)
            )
            raise ValueError(
                f"{other.name} ({other_transform}) does not lie on {image_layer.name} "
                f"({image_transform}). "
                "Give both the same scale, units, translation, rotation and affine."
            )

    def get_transforms(self, slices: Slices | None = None) -> dict[str, Any]:
        """Return the transforms of a layer that covers `slices`, after `insert_channel_axis`."""
        layer, origin = self.layer, np.zeros(self.layer.ndim)
        origin[self.label_axes] = [item.start for item in slices or make_full_slices(self.shape)]
        scale = np.array(layer.scale)
        if self.channel_axis is not None:  # one thick slice that spans the channels
            channel_count = get_full_resolution(layer).shape[self.channel_axis]
            origin[self.channel_axis] = (channel_count - 1) / 2
            scale[self.channel_axis] *= channel_count
        start = 1 if self.channel_axis == 0 else 0  # napari broadcasts over a missing first axis
        return {
            "scale": scale[start:],
            "translate": layer.affine.inverse(layer.data_to_world(origin))[start:],
            "rotate": np.array(layer.rotate)[start:, start:],
            "shear": get_shear_matrix(layer)[start:, start:],
            "affine": layer.affine.affine_matrix[start:, start:],
            "units": layer.units[start:],
            "axis_labels": layer.axis_labels[start:],
        }

    def insert_channel_axis(self, array: Any) -> Any:
        """Give labels the axes that `get_transforms` describes."""
        return np.expand_dims(array, self.channel_axis) if self.channel_axis else array

    def world_to_pixel(self, viewer: Any, world: Sequence[float]) -> np.ndarray:
        """Return the pixel, along `label_axes`, at a position in the viewer's units."""
        position = np.array(world[-self.layer.ndim :]) / self._get_unit_factors(viewer)
        return np.round(self.layer.world_to_data(position)).astype(int)[self.label_axes]

    def centre_view(self, viewer: Any, point: Sequence[float], width: float) -> None:
        """Centre the view on a pixel, zoomed in enough to see an object `width` pixels wide."""
        dims, camera, factors = viewer.dims, viewer.scene.camera, self._get_unit_factors(viewer)
        position = np.array(self.layer.world_to_data(dims.point[-len(factors) :] / factors), float)
        position[self.label_axes] = point
        world = self.layer.data_to_world(position) * factors
        dims.point = (*dims.point[: dims.ndim - len(world)], *world)
        camera.center = tuple(dims.point[axis] for axis in dims.displayed)
        (pixel_size,) = compute_steps(self.layer, [self.layer.ndim - 1])
        camera.zoom = max(camera.zoom, FOCUS_SIZE / (width * pixel_size * factors[-1]))

    def _get_unit_factors(self, viewer: Any) -> np.ndarray:
        return get_unit_factors(self.layer.units, viewer.layers.units)

    def get_view_slices(self, viewer: Any) -> Slices:
        """Return the slices of the current frame or, in a huge image, of its visible part."""
        if self.is_huge:
            max_side = PREVIEW_SIDE if self.spatial_ndim == 2 else PREVIEW_SIDE // 4
            return self.get_visible_slices(viewer, max_side)
        return self._get_frame_slices(viewer) + make_full_slices(self.shape[-self.spatial_ndim :])

    def get_visible_slices(
        self, viewer: Any, max_side: int, focus: Sequence[float] | None = None
    ) -> Slices:
        """Return the visible slices, cropped to `max_side` around their centre or `focus`."""
        factors = self.layer.downsample_factors[self.layer.data_level]
        low, high = ((self.layer.corner_pixels + [[0], [1]]) * factors)[:, self.label_axes]
        current_pixel = self.world_to_pixel(viewer, viewer.dims.point)
        slices = []
        for axis in range(-self.spatial_ndim, 0):
            start, stop = low[axis], high[axis]
            if stop - start <= factors[self.label_axes[axis]]:  # this axis is not displayed
                start = current_pixel[axis] - MIN_VIEW_SIDE // 2
                stop = start + MIN_VIEW_SIDE
            side = int(min(max_side, max(stop - start, MIN_VIEW_SIDE), self.shape[axis]))
            centre = (start + stop) / 2 if focus is None else focus[axis]
            first = np.clip(centre - side / 2, min(start, stop - side), max(start, stop - side))
            first = int(np.clip(first, 0, self.shape[axis] - side))
            slices.append(slice(first, first + side))
        return self._get_frame_slices(viewer) + tuple(slices)

    def _get_frame_slices(self, viewer: Any) -> Slices:
        pixel = self.world_to_pixel(viewer, viewer.dims.point).clip(0, np.array(self.shape) - 1)
        return tuple(slice(index, index + 1) for index in pixel[: -self.spatial_ndim].tolist())


def _number_colours(colours: np.ndarray) -> list[int]:
    """Number the distinct colours from 1, in order of appearance."""
    numbers: dict[tuple[float, ...], int] = {}
    return [numbers.setdefault(tuple(colour), len(numbers) + 1) for colour in colours]
