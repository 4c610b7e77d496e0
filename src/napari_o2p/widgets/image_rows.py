"""The rows with which each widget chooses an image, says how to read it, and chooses its layers."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from magicgui import widgets
from napari import layers

from napari_o2p.widgets.logic.sources import LayerSource, get_full_resolution
from napari_o2p.widgets.panel import Panel
from napari_o2p.workflows.project.image import ProjectImage

NO_SELECTION = -1
TOOLTIPS = {
    "image": "The image to work on. Choosing one hides the others.",
    "channel_axis": "The axis, if any, along which the image has channels.",
    "volume": "Leave this off for a time series or separate images.",
    "more_channels": "Select the layers that are other channels of this same image. Ctrl-click "
    "deselects.",
}


class ImageRows(Panel):
    """All of a viewer's widgets work on the same image, and read it in the same way."""

    @property
    def layer_source(self) -> LayerSource:
        return self.session.image.source

    def _make_source_getter(
        self, get_value: Callable[[LayerSource], Any], default: Any
    ) -> Callable[[], Any]:
        return lambda: (
            get_value(self.layer_source) if self.session.images.current_image else default
        )

    def add_image_rows(self, *buttons: Any) -> None:
        self.image = self.bind_control(
            widgets.ComboBox(), self._get_image_value, self._select_image, self._list_image_choices
        )
        self.add_row("Image", self.image, *buttons)
        self.channel_axis = self.bind_control(
            widgets.ComboBox(),
            self._make_source_getter(
                lambda x: NO_SELECTION if x.channel_axis is None else x.channel_axis, NO_SELECTION
            ),
            lambda axis: self._update_source(channel_axis=None if axis == NO_SELECTION else axis),
            self._list_axis_choices,
        )
        self.volume = self.bind_control(
            widgets.CheckBox(text="3D volume"),
            self._make_source_getter(lambda source: source.volume, False),
            lambda volume: self._update_source(volume=volume),
        )

        def has_axis_choices() -> bool:
            return len(self._list_axis_choices()) > 1

        has_third_axis = self._make_source_getter(lambda x: len(x.label_axes) > 2, False)
        self.add_row(
            "Axes",
            self.channel_axis,
            self.volume,
            when=lambda: has_axis_choices() or has_third_axis(),
        )
        self.add_updater(lambda: self.channel_axis.native.setVisible(has_axis_choices()))
        self.add_updater(lambda: self.volume.native.setVisible(has_third_axis()))
        self.more_channels = self.bind_control(
            widgets.Select(),
            lambda: [x for _, x in self._list_channel_layers() if x in self.layer_source.layers],
            lambda channel_layers: self._update_source(
                layers=(self.layer_source.layer, *channel_layers)
            ),
            self._list_channel_layers,
        )
        self.more_channels.native.setFixedHeight(44)
        self.add_row("More channels", self.more_channels, when=self._list_channel_layers)
        self.set_tooltips(TOOLTIPS)

    def add_regions_row(self) -> None:
        self.regions = self.create_layer_selector(
            "regions", "Choose…", lambda: self.session.project.required_labels
        )
        detection = self.session.detected_regions
        self.detect_button = self.create_button(
            "Use objects", detection.use_detected_objects, lambda: detection.is_available
        )
        self.detect_button.tooltip = "Use the objects that the Objects job detects in this image."
        self.add_row(
            "Regions", self.regions, self.detect_button, when=self.make_control_predicate("regions")
        )

    def create_layer_selector(
        self, role: str, empty_label: str, when: Callable[[], object] = lambda: True
    ) -> Any:
        """Create a selector of the current image's "paint" or "regions", active only `when`."""
        session = self.session
        layer_types = (
            (layers.Labels, layers.Shapes, layers.Points) if role == "paint" else (layers.Labels,)
        )

        def get_layer() -> Any:
            image = session.images.current_image
            if image is None or not when():
                return NO_SELECTION
            layers_by_job = image.region_layers if role == "regions" else image.annotation_layers
            return layers_by_job.get(session.project.job, NO_SELECTION)

        def set_layer(layer: Any) -> None:
            session.input_layers.use_layer(
                None if layer == NO_SELECTION else layer, as_regions=role == "regions"
            )

        return self.bind_control(
            widgets.ComboBox(),
            get_layer,
            set_layer,
            lambda: self.list_layer_choices(layer_types, empty_label),
        )

    def list_layer_choices(
        self, layer_types: tuple[type, ...], empty_label: str
    ) -> list[tuple[str, Any]]:
        choices: list[Any] = [x for x in self.viewer.layers if isinstance(x, layer_types)]
        return [
            (empty_label, NO_SELECTION),
            *((x.name, x) for x in choices if not self.session.images.is_marker(x)),
        ]

    def _get_choice_value(self, entry: ProjectImage | None) -> Any:
        """Return what stands for `entry` in the dropdown: its layer if it has one."""
        image = self.session.images.open_images.get(entry) if entry else None
        return image.source.layer if image else entry or NO_SELECTION

    def _get_image_value(self) -> Any:
        return self._get_choice_value(self.session.navigator.requested_entry)

    def _list_image_choices(self) -> list[tuple[str, Any]]:
        entries, open_images = self.session.project.images, self.session.images.open_images
        names = [open_images.get(entry, entry).name for entry in entries]
        name_counts = Counter(names)  # magicgui keeps only one choice for each label
        choices = [
            (f"{name} ({number})" if name_counts[name] > 1 else name, self._get_choice_value(entry))
            for number, (name, entry) in enumerate(zip(names, entries, strict=True), 1)
        ]
        is_selected = self.session.navigator.requested_entry in entries
        return choices if is_selected else [("None", NO_SELECTION), *choices]

    def _select_image(self, choice: Any) -> None:
        if isinstance(choice, ProjectImage):
            self.session.navigator.open_image(choice)
        elif image := self.session.images.find_by_layer(choice):
            self.session.images.select_image(image.entry)

    def _update_source(self, **changes: Any) -> None:
        session = self.session
        session.images.set_source(session.image, replace(self.layer_source, **changes))
        if session.annotations.get_pixel_counts(session.image.entry):
            session.mark_edited()

    def _list_axis_choices(self) -> list[tuple[str, int]]:
        image = self.session.images.current_image
        shape: tuple[int, ...] = ()
        if image and image.source.layer.ndim > 2 and not image.source.layer.rgb:
            shape = (
                get_full_resolution(image.source.layer).shape
                if len(image.source.layers) == 1
                else ()
            )
        return [
            ("No channel axis", NO_SELECTION),
            *((f"{x} channels on axis {n}", n) for n, x in enumerate(shape)),
        ]

    def _list_channel_layers(self) -> list[tuple[str, Any]]:
        """List the user's layers that could be, or are, other channels of the current image."""
        images, image = self.session.images, self.session.images.current_image
        if image is None or image.loaded or image.source.layer.rgb:
            return []
        standalone_layers = [
            x.source.layer
            for x in images.open_images.values()
            if not (x.loaded or x.annotation_layers)
        ]
        others = {*standalone_layers, *image.source.layers} - {image.source.layer}
        shape = get_full_resolution(image.source.layer).shape
        return [
            (x.name, x)
            for x in self.viewer.layers
            if x in others and get_full_resolution(x).shape == shape
        ]
