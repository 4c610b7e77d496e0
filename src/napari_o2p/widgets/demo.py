"""``o2p demo``: a napari window with a sample, trained and segmented."""

import os
import sys
from importlib.util import find_spec
from typing import Any

from napari_o2p import samples


def start_demo(viewer: Any, job: str) -> Any:
    """Open the sample and the Train widget, start training, and return the widget."""
    for data, options, kind in samples.load(job).get_layer_data():
        getattr(viewer, f"add_{kind}")(data, **options)
    train = viewer.window.add_plugin_dock_widget("napari-o2p", "Train")[1]
    train.train()
    return train


def open_demo(job: str) -> None:
    if not (find_spec("PyQt6") or find_spec("PySide6") or find_spec("PyQt5")):
        raise ValueError(
            "The window needs Qt: install the 'qt' extra, or run o2p demo --output DIR."
        )
    if sys.platform == "linux" and not (
        os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    ):
        raise ValueError(
            "There is no display. Run o2p demo --output DIR to get the result as files."
        )
    import napari

    start_demo(napari.Viewer(title="napari-o2p"), job)
    napari.run()
