"""The Measure widget: tables of any Labels layer, with no model."""

from pathlib import Path
from typing import Any

from magicgui import widgets
from napari import layers

from napari_o2p.io.tables import write_csv
from napari_o2p.widgets.image_rows import NO_SELECTION, ImageRows
from napari_o2p.widgets.logic.layer_table import LayerTableController
from napari_o2p.widgets.table_rows import TableRows

TOOLTIPS = {
    "uses_image": "Take intensities, axes and the pixel size from the image above.",
    "labels": "Each value of this layer is one object.",
    "child_labels": "Objects within those, such as spots in nuclei. Each row gets their count, "
    "area and intensities.",
    "parent_labels": "Objects around those, such as cells around nuclei. Each row gets the id of "
    "the one that covers most of it.",
    "measure_button": "Measure the layers as they are now.",
}


class MeasureWidget(ImageRows, TableRows):
    """Scripts set ``labels.value``, then call `measure_labels` and `export_table`."""

    def __init__(self, napari_viewer: Any) -> None:
        super().__init__(napari_viewer)
        self.controller = controller = LayerTableController(self.session, self.start_task)
        self.body.addWidget(self.begin_form())
        self.add_image_rows()
        self.uses_image = self._create_checkbox("uses_image", "Measure this image's intensities")
        self.add_row("", self.uses_image, when=lambda: self.session.images.current_image)
        self.labels = self.add_row("Labels", self._create_role_selector("labels", "Choose…"))
        self.is_volume = self.add_row(
            "",
            self._create_checkbox("is_volume", "The labels form a 3D volume"),
            when=lambda: (
                not controller.has_intensities
                and any(layer.ndim > 2 for layer in controller.layers.values())
            ),
        )
        self.child_labels = self.add_row("Children", self._create_role_selector("children", "None"))
        self.parent_labels = self.add_row("Parents", self._create_role_selector("parents", "None"))
        self.measure_button = self.create_button("Measure", self.measure_labels)
        self.export_button = self.create_button(
            "Export…", self.export_table, lambda: controller.measured
        )
        self.add_row("", self.measure_button, self.export_button)
        self.add_table_rows(controller)
        self.set_tooltips(TOOLTIPS)

        def forget_removed_layer(event: Any) -> None:
            controller.forget_layer(event.value)

        events = self.viewer.layers.events
        events.removed.connect(forget_removed_layer)
        self._cleanups.append(lambda: events.removed.disconnect(forget_removed_layer))
        for signal in events.inserted, events.removed:
            self.connect_signal(signal, self.refresh_controls)
        if isinstance(active := self.viewer.layers.selection.active, layers.Labels):
            controller.select_layer("labels", active)
        self.refresh_controls()

    def measure_labels(self) -> None:
        self.controller.start_measuring()

    def export_table(self, path: str | Path | None = None) -> None:
        if not (table := self.controller.tables[0]):
            raise ValueError("There is no table yet. Press Measure first.")
        if target := path or self.ask_path("Export the table", "CSV (*.csv)", "table.csv"):
            self.start_task(
                "Exporting",
                lambda: write_csv(target, table),
                lambda _: self.runner.set_message(f"Wrote {Path(target).name}."),
            )

    def _create_checkbox(self, attribute: str, text: str) -> Any:
        def set_value(value: bool) -> None:
            setattr(self.controller, attribute, value)
            self.controller.update_settings()

        return self.bind_control(
            widgets.CheckBox(text=text), lambda: getattr(self.controller, attribute), set_value
        )

    def _create_role_selector(self, role: str, empty_label: str) -> Any:
        controller = self.controller

        def list_choices() -> list[tuple[str, Any]]:
            choices = self.list_layer_choices((layers.Labels,), empty_label)
            return [choice for choice in choices if not controller.is_overlay(choice[1])]

        def get_layer() -> Any:
            layer = controller.layers.get(role)
            return layer if layer in list(self.viewer.layers) else NO_SELECTION

        return self.bind_control(
            widgets.ComboBox(),
            get_layer,
            lambda layer: controller.select_layer(role, None if layer == NO_SELECTION else layer),
            list_choices,
        )
