"""Opening a project or an image that is dropped on napari, or chosen under File > Open."""

from collections.abc import Callable
from typing import Any


def get_project_reader(path: str | list[str]) -> Callable[[str], list[Any]] | None:
    return _open_project if isinstance(path, str) else None


def get_image_reader(path: str | list[str]) -> Callable[[str], list[Any]] | None:
    return _read_image_layers if isinstance(path, str) else None


def _open_project(path: str) -> list[Any]:
    import napari

    viewer = napari.current_viewer()
    if viewer is None:
        raise ValueError("A project opens in a napari window. In a script, use Project.load.")
    dock, train = viewer.window.add_plugin_dock_widget("napari-o2p", "Train", tabify=True)
    dock.show()
    dock.raise_()
    train.open_project(path)
    return [(None,)]  # napari's sentinel for a file that was read but gives no layers


def _read_image_layers(path: str) -> list[Any]:
    from napari.utils.notifications import show_info

    from napari_o2p.io.formats import list_scenes, read_image_file
    from napari_o2p.widgets.logic.file_layers import make_layer_data

    scenes = list_scenes(path)
    file = read_image_file(path, scene=scenes[0].index if scenes else None)
    if len(scenes) > 1:
        show_info(
            f"{file.name} holds {len(scenes)} images, and the first is shown. To go through all, "
            "add the file in O2P's Train widget."
        )
    return make_layer_data(file)
