"""The Descriptors widget: a map of regions by their descriptors, linked to the image."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from magicgui import widgets
from napari import layers

import napari_o2p as o2p
from napari_o2p.images.tiles import get_slices_shape
from napari_o2p.io.tables import write_descriptors
from napari_o2p.learning.exploration import embed_descriptors, find_nearest_descriptors
from napari_o2p.pooling.descriptors import FEATURES, POOLINGS
from napari_o2p.widgets.image_rows import NO_SELECTION, ImageRows
from napari_o2p.widgets.logic.open_image import ImageRegions
from napari_o2p.widgets.logic.result_layers import make_highlight_layer
from napari_o2p.widgets.panel import create_label
from napari_o2p.widgets.region_map import RegionMap
from napari_o2p.workflows.precompilation import compile_in_background

TOOLTIPS = {
    "regions": "The regions of the Proposals widget, or of any Labels layer.",
    "features": "The local features. 'zones' suits small cells and volumes; 'esift' is the "
    "paper's.",
    "pooling": "How features are summed up over a region. log-2avg is second-order pooling.",
    "ground": "The paper's figure and ground.",
    "describe_button": "Compute a descriptor for each region in the current plane.",
    "how_many": "How many similar regions to show.",
    "similar_button": "Mark the regions whose descriptors are nearest.",
    "export_button": "Write the descriptors with their region ids, as .npz or CSV.",
}


@dataclass(frozen=True)
class DescribedRegions:
    image_regions: ImageRegions
    descriptors: np.ndarray
    points: np.ndarray

    @property
    def regions(self) -> o2p.Regions:
        return self.image_regions.regions


class DescriptorsWidget(ImageRows):
    """Scripts set `regions` and call `describe`; the result is in `described`."""

    def __init__(self, napari_viewer: Any) -> None:
        super().__init__(napari_viewer)
        self.described: DescribedRegions | None = None
        self._layer: Any = NO_SELECTION
        self.body.addWidget(self.begin_form())
        self.add_image_rows()
        self.regions = self.bind_control(
            widgets.ComboBox(),
            lambda: self._layer if self._layer in list(self.viewer.layers) else NO_SELECTION,
            lambda layer: setattr(self, "_layer", layer),
            lambda: self.list_layer_choices((layers.Labels,), "The proposals"),
        )
        self.add_row("Regions", self.regions)
        self.features = self.add_row("Features", widgets.ComboBox(choices=FEATURES, value="esift"))
        self.pooling = self.add_row("Pooling", widgets.ComboBox(choices=POOLINGS, value="log-2avg"))
        self.ground = self.add_row("", widgets.CheckBox(text="Also describe the rest of the image"))
        self.describe_button = self.add_row("", self.create_button("Describe", self.describe))
        self.map = self.add_row("", RegionMap(), when=lambda: self.described)
        self.note = self.add_row(
            "",
            create_label(
                "Describe regions to see a map on which those that look alike lie close together."
            ),
        )
        self.how_many = widgets.SpinBox(value=8, min=1, max=1000)
        self.similar_button = self.add_row(
            "",
            self.create_button("Show regions like this one", self.show_similar),
            self.how_many,
            when=lambda: self.described,
        )
        self.export_button = self.add_row(
            "", self.create_button("Export…", self.export), when=lambda: self.described
        )

        self.set_tooltips(TOOLTIPS)
        self.map.picked.connect(
            lambda index: self.session.with_error_handling(lambda: self.select_region(index))()
        )
        self.connect_canvas_click(self.select_at_position)
        self.refresh_controls()
        compile_in_background("proposals")

    @property
    def _required_result(self) -> DescribedRegions:
        if self.described is None:
            raise ValueError("There are no descriptors yet. Press Describe first.")
        return self.described

    def describe(self) -> None:
        image, proposals, labels = self.session.image, self.session.proposals, None
        if self.regions.value != NO_SELECTION:
            source, slices = image.source, image.source.get_view_slices(self.viewer)
            read_spec, labels = (
                image.make_read_spec().with_slices(slices),
                source.make_labels_spec(self.regions.value).with_slices(slices),
            )
        elif proposals is not None and proposals.image is image:
            source, read_spec = proposals.source, proposals.read_spec
        else:
            raise ValueError(
                "This image has no proposals yet. Make some in the Proposals widget, or choose a "
                "Labels layer."
            )
        options = {
            "features": self.features.value,
            "pooling": self.pooling.value,
            "ground": self.ground.value,
        }

        def compute_descriptors() -> DescribedRegions:
            frame, regions = read_spec.read_frame(), proposals.regions if proposals else None
            if labels is not None:
                regions = o2p.Regions.from_labels(labels.read_labels().reshape(frame.spatial_shape))
            if not regions:
                raise ValueError("There are no regions in this plane.")
            descriptors = o2p.describe(frame, regions, **options)
            image_regions = ImageRegions(image, source, read_spec, regions)
            return DescribedRegions(image_regions, descriptors, embed_descriptors(descriptors))

        def show_descriptors(described: DescribedRegions) -> None:
            self.described, self.map.points = described, described.points
            self.session.deactivate_tools()
            self.select_region(0)

        self.start_task("Describing", compute_descriptors, show_descriptors)

    def select_at_position(self, position: Sequence[float]) -> None:
        """Select the first region that holds a position in the viewer."""
        indices = (
            self.described.image_regions.find_regions_at(self.viewer, position)
            if self.described
            else None
        )
        if indices is not None and len(indices):
            self.select_region(int(indices[0]))

    def select_region(self, index: int) -> None:
        """Mark the region at a position in the list, on the map and on the image."""
        self._highlight_regions(np.array([index]))

    def show_similar(self) -> None:
        descriptors = self._required_result.descriptors
        index = int(self.map.marked[0])
        count = self.how_many.value + 1
        self.start_task(
            "Comparing",
            lambda: find_nearest_descriptors(descriptors, index, count),
            self._highlight_regions,
        )

    def _highlight_regions(self, indices: np.ndarray) -> None:
        described = self._required_result
        self.map.marked = indices
        self.map.update()
        count, dimension_count = described.descriptors.shape
        self.note.setText(
            f"Region {described.regions.ids[indices[0]]} is marked. {count:,} regions have "
            f"{dimension_count:,} values each. Click a dot or the image."
        )
        image = described.regions[indices].paint(1 + (np.arange(len(indices)) > 0).astype(np.uint8))
        image_regions = described.image_regions
        image_regions.image.show_layer(
            image_regions.slices,
            make_highlight_layer(
                "selection", image.reshape(get_slices_shape(image_regions.slices))
            ),
        )

    def export(self, path: str | Path | None = None) -> None:
        described = self._required_result
        if target := path or self.ask_path(
            "Export descriptors", "NumPy (*.npz);;Table (*.csv)", "descriptors.npz"
        ):
            self.start_task(
                "Exporting",
                lambda: write_descriptors(target, described.regions.ids, described.descriptors),
                lambda _: self.runner.set_message(f"Wrote {Path(target).name}."),
            )
