"""The Proposals widget: step through candidate objects, and accept them as training labels."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from magicgui import widgets

import napari_o2p as o2p
from napari_o2p.images.tiles import get_slices_shape
from napari_o2p.widgets.image_rows import ImageRows
from napari_o2p.widgets.logic.annotations import AnnotationCount
from napari_o2p.widgets.logic.open_image import ImageRegions
from napari_o2p.widgets.logic.result_layers import make_highlight_layer
from napari_o2p.widgets.logic.schemes import BACKGROUND
from napari_o2p.widgets.panel import create_label, create_optional_number_box
from napari_o2p.workflows.precompilation import compile_in_background

TOOLTIPS = {
    "max_regions": "How many candidate regions to keep.",
    "object_size": "The typical diameter in pixels, for many small objects. 'Any' suits photos.",
    "use_model": "Proposals then follow what it has learnt from your labels.",
    "propose_button": "Find regions that may be whole objects, by parametric min-cuts (CPMC).",
    "rank": "Step through the regions, best first.",
    "all_button": "Step through all regions again, not just those at the clicked point.",
    "accept_button": "Paint this region on the training layer. Undo works there as usual.",
}


class ProposalsWidget(ImageRows):
    """Scripts call `propose`, then set `rank` or call `pick`, and `accept`."""

    def __init__(self, napari_viewer: Any) -> None:
        super().__init__(napari_viewer)
        session = self.session
        self._listed = np.empty(0, int)
        self.body.addWidget(self.begin_form())
        self.add_image_rows()
        self.max_regions = self.add_row("At most", widgets.SpinBox(value=300, min=1, max=100_000))
        self.object_size = create_optional_number_box("Any", 5000)
        self.add_row("Object size", self.object_size, when=lambda: self._objects_model is None)
        self.use_model = widgets.CheckBox(value=True, text="Use the trained objects model")
        self.add_row("", self.use_model, when=lambda: self._trained_model)
        self.propose_button = self.add_row("", self.create_button("Propose", self.propose))
        self.rank = self.add_row(
            "Region", widgets.Slider(min=1, max=1), when=lambda: session.proposals
        )
        self.note = self.add_row("", create_label())
        self.all_button = self.create_button("Show all", self.show_all)
        self.accept_button = self.create_button("Accept as an object", self.accept)
        self.add_row("", self.accept_button, self.all_button, when=lambda: session.proposals)

        self.set_tooltips(TOOLTIPS)
        self.rank.changed.connect(session.with_error_handling(self._show_current_region))
        self.use_model.changed.connect(lambda: self.refresh_controls())
        self.connect_signal(session.proposals_changed, session.with_error_handling(self.show_all))
        self.connect_canvas_click(self.pick)
        self.show_all()
        compile_in_background("proposals")

    @property
    def _trained_model(self) -> o2p.Model | None:
        model = self.session.project.models.get("objects")
        return None if model is None or model.is_generalist else model

    @property
    def _objects_model(self) -> o2p.Model | None:
        return self._trained_model if self.use_model.value else None

    @property
    def current_index(self) -> int:
        """The index of the displayed region among the proposals."""
        if self.session.proposals is None or not len(self._listed):
            raise ValueError("There is no region on show. Press Propose, then click on an object.")
        return int(self._listed[self.rank.value - 1])

    def propose(self) -> None:
        """Find proposals in the 2D plane that is in view, also of a volume."""
        session, model = self.session, self._objects_model
        image, source = session.image, replace(self.layer_source, volume=False)
        slices = source.get_view_slices(self.viewer)
        read_spec = image.make_read_spec(
            (model.inputs.channel_names or ()) if model else (), source=source
        )
        options = {
            "max_regions": self.max_regions.value,
            "object_size": None if model else self.object_size.value or None,
        }

        def compute_proposals() -> o2p.Regions:
            return o2p.propose(read_spec.with_slices(slices).read_frame(), model=model, **options)

        def store_proposals(regions: o2p.Regions) -> None:
            session.proposals = ImageRegions(image, source, read_spec.with_slices(slices), regions)
            session.deactivate_tools()
            session.proposals_changed.emit()

        self.start_task("Proposing", compute_proposals, store_proposals)

    def show_all(self) -> None:
        proposals = self.session.proposals
        self._set_listed_regions(np.arange(len(proposals.regions) if proposals else 0))

    def pick(self, position: Sequence[float]) -> None:
        """List only the regions that hold a position in the viewer."""
        if (proposals := self.session.proposals) is not None:
            indices, scores = (
                proposals.find_regions_at(self.viewer, position),
                proposals.regions.scores,
            )
            if indices is not None and scores is not None:
                self._set_listed_regions(indices[np.argsort(-scores[indices], kind="stable")])

    def showEvent(self, event: Any) -> None:  # noqa: N802
        super().showEvent(event)
        if self.session.proposals is not None:
            self.session.deactivate_tools()

    def _set_listed_regions(self, indices: np.ndarray) -> None:
        self._listed = indices
        with self.rank.changed.blocked():
            self.rank.max, self.rank.value = max(len(indices), 1), 1
        self.refresh_controls()
        self._show_current_region()

    def _show_current_region(self) -> None:
        if (proposals := self.session.proposals) is None:
            self.note.setText(
                "Propose, click on an object, and accept the region that fits it: a quick way to "
                "outline training objects."
            )
            return
        regions, mask = proposals.regions, np.zeros(get_slices_shape(proposals.slices), np.uint8)
        self.note.setText("No region holds that point. Keep more regions, or set the object size.")
        if len(self._listed) and regions.scores is not None:
            mask[...] = regions.mask(self.current_index)
            suffix = "" if len(self._listed) == len(regions) else " at that point"
            self.note.setText(
                f"Region {self.rank.value} of {len(self._listed)}{suffix}: "
                f"{regions.areas[self.current_index]:,.0f} pixels, "
                f"score {regions.scores[self.current_index]:.2f}. "
                "Click on an object to see its regions."
            )
        proposals.image.show_layer(proposals.slices, make_highlight_layer("proposal", mask))

    def accept(self) -> None:
        """Write the displayed region to the unannotated pixels of the objects' annotations."""
        index, session, proposals = self.current_index, self.session, self.session.proposals
        assert proposals is not None
        image, slices = proposals.image, proposals.slices
        session.require_unlocked("objects")
        session.set_job("objects")
        session.images.select_image(image.entry)
        layer = session.input_layers.activate_annotation_layer()
        session.deactivate_tools()
        annotations_spec = image.source.make_labels_spec(layer)

        def find_unannotated_pixels() -> tuple[np.ndarray, int]:
            unannotated_mask = proposals.regions.mask(index) & (
                annotations_spec.with_slices(slices).read_labels() == 0
            )
            next_value = (
                max([BACKGROUND, *AnnotationCount.from_labels(annotations_spec.data).pixel_counts])
                + 1
            )
            return np.argwhere(unannotated_mask) + [part.start for part in slices], next_value

        def write_object(result: tuple[np.ndarray, int]) -> None:
            points, next_value = result
            value = next_value if session.job_view.has_tools else layer.selected_label
            image.write_labels(layer, points, value)
            self.runner.set_message(
                f"Painted {len(points):,} pixels with the value {value} on {layer.name}."
            )

        self.start_task(f"Accepting region {index + 1}", find_unannotated_pixels, write_object)
