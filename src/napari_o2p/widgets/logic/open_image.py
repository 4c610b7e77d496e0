"""An image of the project that has layers in the viewer."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from napari import layers

from napari_o2p.images.image import Image, as_array
from napari_o2p.images.tiles import Slices, get_slices_shape, make_full_slices
from napari_o2p.regions import Regions
from napari_o2p.store.project_file import create_sparse_zeros
from napari_o2p.widgets.logic.read_specs import ImageReadSpec
from napari_o2p.widgets.logic.result_layers import LayerData, ResultLayers
from napari_o2p.widgets.logic.sources import LayerSource, format_layer_code, get_full_resolution
from napari_o2p.workflows.batch.sources import normalize_path
from napari_o2p.workflows.project.image import ProjectImage, adapt_layout

BRUSH_SIZE = 5  # pixels


@dataclass(eq=False)
class OpenImage:
    """The layers of `entry`: its own, its annotations and regions for each job, and its results.

    `loaded` is set if the layers were made from the project, and go again when another image is
    shown. Otherwise they are the user's, and stay.
    """

    entry: ProjectImage
    source: LayerSource
    results: ResultLayers
    loaded: Image | None = None
    annotation_layers: dict[str, Any] = field(default_factory=dict)
    region_layers: dict[str, Any] = field(default_factory=dict)
    prediction: Any = None
    hidden: list[Any] = field(default_factory=list)  # while another image is current

    def __post_init__(self) -> None:
        self._first_layout = self.source.get_layout()

    @property
    def name(self) -> str:
        return self.entry.name if self.loaded else self.source.layer.name

    @property
    def input_layers(self) -> list[Any]:
        return [*self.annotation_layers.values(), *self.region_layers.values()]

    @property
    def all_layers(self) -> list[Any]:
        results = [*self.results.layers_by_role.values(), *self.results.released_layers]
        return list(dict.fromkeys([*self.source.layers, *self.input_layers, *results]))

    def show_layer(self, slices: Slices | None, layer_data: LayerData) -> None:
        self.results.show_layer(self.source, self.name, slices, layer_data)

    def make_read_spec(
        self,
        channel_names: Sequence[str] | None = None,
        check: bool = True,
        source: LayerSource | None = None,
    ) -> ImageReadSpec:
        """Take a snapshot of the image without its labels. `channel_names` are a model's."""
        source = source or self.source
        layout = source.get_layout(channel_names)
        if check:
            source.check_channels()
        image = replace(self.entry, name=self.name, paint={}, regions={})
        if self.loaded is None:
            path = source.layer.source.path
            image.pixels = tuple(as_array(get_full_resolution(x), x.name) for x in source.layers)
            image.path, image.layout = normalize_path(Path(path)) if path else None, layout
        else:
            image.loaded = self.loaded
            if (
                source.get_layout() != self._first_layout
            ):  # such as a pixel size that was set by hand
                image.layout = adapt_layout(self.loaded, layout, len(source.layers) > 1)
        return ImageReadSpec(image, tuple(map(format_layer_code, source.layers)), layout)

    def write_labels(self, layer: Any, points: np.ndarray, values: Any) -> None:
        """Write `values` at `points`, of shape (pixels, axes), as one undo step of `layer`."""
        dtype = layer.data.dtype
        if np.max(values, initial=0) > np.iinfo(dtype).max:
            raise ValueError(f"{layer.name} cannot hold more objects. Convert it to a wider type.")
        indices = list(points.T)
        if (axis := self.source.make_labels_spec(layer, check=False).channel_axis) is not None:
            indices.insert(axis, np.zeros(len(points), int))
        layer.data_setitem(tuple(indices), np.broadcast_to(values, len(points)).astype(dtype))

    def create_labels_layer(self, role: str, data: Any = None, **options: Any) -> Any:
        """Create a Labels layer on the image's grid; an empty one without `data`."""
        shape = self.source.insert_channel_axis(np.broadcast_to(0, self.source.shape)).shape
        if data is None:
            data = create_sparse_zeros(shape)
        elif data.shape != shape and isinstance(data, np.ndarray):
            data = self.source.insert_channel_axis(data)
        return layers.Labels(
            data, name=f"{self.name} {role}", **options, **self.source.get_transforms()
        )


class ImageRegions(NamedTuple):
    """Regions of one plane or volume of an image."""

    image: OpenImage
    source: LayerSource
    read_spec: ImageReadSpec
    regions: Regions

    @property
    def slices(self) -> Slices:
        return self.read_spec.slices or make_full_slices(self.source.shape)

    def find_regions_at(self, viewer: Any, position: Sequence[float]) -> np.ndarray | None:
        """Return the regions at a position in the viewer, or None outside their frame."""
        point = self.source.world_to_pixel(viewer, position) - [part.start for part in self.slices]
        is_inside = np.all((point >= 0) & (point < get_slices_shape(self.slices)))
        return (
            self.regions.containing(tuple(point[-self.source.spatial_ndim :]))
            if is_inside
            else None
        )
