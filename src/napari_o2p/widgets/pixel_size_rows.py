"""The row that sets the pixel size."""

from typing import Any

from magicgui import widgets

from napari_o2p.widgets.panel import Panel

PIXELS = "px"
UNITS = (PIXELS, "nm", "µm", "mm", "cm", "m")
UNIT_WIDTH = 60  # screen pixels
DEFAULT_UNIT = "µm"  # when a size is typed for an image that has no unit
TOOLTIPS = {
    "pixel_size": "The width of a pixel. Tables and runs on a folder use it.",
    "slice_spacing": "The distance between the planes of the volume.",
    "pixel_size_all_button": "Give every image of the project this pixel size.",
}


class PixelSizeRows(Panel):
    def add_pixel_size_rows(self) -> None:
        session, controller = self.session, self.session.pixel_size

        def get_spacing() -> tuple[float, ...]:
            return controller.get_pixel_size()[0]

        def get_unit() -> str:
            return controller.get_pixel_size()[1] or PIXELS

        def set_spacing(*spacing: float) -> None:
            controller.set_pixel_size(spacing, controller.get_pixel_size()[1] or DEFAULT_UNIT)

        def set_unit(unit: str) -> None:
            if unit == PIXELS:
                controller.set_pixel_size([1.0] * len(get_spacing()), None)
            else:
                controller.set_pixel_size(get_spacing(), unit)

        self.pixel_size = self.bind_control(
            _create_size_box(),
            lambda: get_spacing()[-1],
            lambda size: set_spacing(*get_spacing()[:-2], size, size),
        )
        self.pixel_unit = self.bind_control(
            widgets.ComboBox(),
            get_unit,
            set_unit,
            lambda: [(unit, unit) for unit in dict.fromkeys([*UNITS, get_unit()])],
        )
        self.pixel_unit.min_width = UNIT_WIDTH
        self.pixel_size_all_button = self.create_button(
            "For all", controller.copy_to_all_images, lambda: len(session.project.images) > 1
        )
        self.add_row("Pixel size", self.pixel_size, self.pixel_unit, self.pixel_size_all_button)
        self.slice_spacing = self.bind_control(
            _create_size_box(),
            lambda: get_spacing()[0],
            lambda size: set_spacing(size, *get_spacing()[1:]),
        )
        self.add_row("Slice spacing", self.slice_spacing, when=lambda: len(get_spacing()) == 3)
        self.set_tooltips(TOOLTIPS)


def _create_size_box() -> Any:
    box = widgets.FloatSpinBox(value=1, min=0, max=1e6, step=0.00001)
    box.native.setSingleStep(0.1)
    box.native.setKeyboardTracking(False)
    return box
