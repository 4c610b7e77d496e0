"""The Segment widget: apply, save and load a model, and export results."""

from functools import partial
from typing import Any

from magicgui import widgets

from napari_o2p.widgets.model_rows import ModelRows

EXTENT_CHOICES = [("What is in view", False), ("The whole stack", True)]
TOOLTIPS = {
    "regions": "The regions to classify.",
    "everything": "The current plane (of a huge image, its visible part), or all of the image.",
    "probabilities": "Add a layer for each class or, for objects, one layer of uncertainty.",
    "segment_button": "Apply the model, and add the results as layers.",
}


class SegmentWidget(ModelRows):
    """Scripts set `image` and the other controls, and call `segment`."""

    def __init__(self, napari_viewer: Any) -> None:
        super().__init__(napari_viewer)
        session, models = self.session, self.session.model_controller
        self.body.addWidget(self.begin_form())
        self.model_note = self.add_row("", self.create_bound_label(self._format_model_note))
        self.add_image_rows()
        self.add_regions_row()
        self.everything = widgets.ComboBox(choices=EXTENT_CHOICES)
        self.add_row("Apply to", self.everything, when=lambda: session.shows_partial_result)
        self.probabilities = self.bind_control(
            widgets.CheckBox(text="Also show probabilities"),
            lambda: models.probabilities,
            partial(setattr, models, "probabilities"),
        )
        self.add_row("", self.probabilities)
        self.segment_button = self.create_button("Segment", self.segment, lambda: session.model)
        self.add_row("", self.segment_button)
        self.add_threshold_row()
        self.add_export_rows()
        self.set_tooltips(TOOLTIPS)
        self.refresh_controls()

    def _format_model_note(self) -> str:
        if (model := self.session.model) is None:
            return "No model yet. Train one in the Train widget, or load one."
        return f"Model for {model.job}: {', '.join(model.class_names)}"

    def segment(self) -> None:
        """Apply the model to the selected image."""
        self.session.model_controller.start_segmentation(self.everything.value)
