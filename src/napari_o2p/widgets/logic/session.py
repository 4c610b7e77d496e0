"""The session of one viewer: its state, and the controllers that work on it."""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from app_model.types import KeyCode, KeyMod
from napari import layers
from psygnal import Signal

from napari_o2p.widgets.logic.batch_runs import BatchController
from napari_o2p.widgets.logic.classes import ClassController
from napari_o2p.widgets.logic.detected_regions import DetectedRegionsController
from napari_o2p.widgets.logic.gestures import GestureProcessor
from napari_o2p.widgets.logic.highlighting import Highlighter
from napari_o2p.widgets.logic.history import EditHistory
from napari_o2p.widgets.logic.input_layers import InputLayerController
from napari_o2p.widgets.logic.model_controller import ModelController
from napari_o2p.widgets.logic.model_library import ModelLibrary
from napari_o2p.widgets.logic.navigation import ImageNavigator
from napari_o2p.widgets.logic.open_image import ImageRegions
from napari_o2p.widgets.logic.pixel_size import PixelSizeController
from napari_o2p.widgets.logic.results import ResultController
from napari_o2p.widgets.logic.review import ReviewController
from napari_o2p.widgets.logic.saving import ProjectStorage
from napari_o2p.widgets.logic.state import SessionState
from napari_o2p.widgets.logic.tools import ObjectTools

UNDO_KEY = KeyMod.CtrlCmd | KeyCode.KeyZ  # as napari binds them on Labels layers
REDO_KEY = KeyMod.CtrlCmd | KeyMod.Shift | KeyCode.KeyZ


class Session(SessionState):
    """What the widgets of one viewer share. Get it with `Session.for_viewer`.

    Each controller receives the state and the controllers below it. It reaches those above it only
    through signals.
    """

    proposals_changed = Signal()
    _instances: WeakValueDictionary[int, Session] = WeakValueDictionary()

    def __init__(self, viewer: Any) -> None:
        super().__init__(viewer)
        self.storage = ProjectStorage(self)
        self.highlighter = Highlighter(self)
        self.input_layers = InputLayerController(self)
        self.results = ResultController(self, self.highlighter, self.storage)
        self.model_controller = ModelController(self, self.results)
        self.model_library = ModelLibrary(self, self.model_controller)
        self.batch = BatchController(self, self.model_controller)
        self.review = ReviewController(self, self.model_controller)
        self.detected_regions = DetectedRegionsController(self)
        self.classes = ClassController(self, self.input_layers, self.model_controller)
        self.pixel_size = PixelSizeController(self, self.model_controller)
        self.history = EditHistory(self)
        gestures = GestureProcessor(self, self.classes, self.highlighter, self.history)
        self.tools = ObjectTools(self, self.input_layers, self.classes, self.highlighter, gestures)
        self.navigator = ImageNavigator(
            self, self.model_controller, self.classes, gestures, self.tools
        )
        self.proposals: ImageRegions | None = None

        self.images.changed.connect(self._on_images_changed)
        self.annotations.layer_watched.connect(self._bind_layer_keys)
        actions: dict[str, Callable[[], object]] = {
            "H": self.results.toggle_visibility,
            "R": self.finish_review,
            "PageUp": partial(self.navigator.step_by, -1),
            "PageDown": partial(self.navigator.step_by, 1),
        }
        for key, action in actions.items():  # these bindings keep the session alive
            viewer.bind_key(key, self.with_error_handling(action), overwrite=True)
        self.images.connect_events()
        self._on_images_changed()

    @classmethod
    def for_viewer(cls, viewer: Any) -> Session:
        # Layers reached through a proxy lose their identity.
        viewer = getattr(viewer, "__wrapped__", viewer)
        session = cls._instances.get(id(viewer))
        if session is None:
            session = cls._instances[id(viewer)] = cls(viewer)
        return session

    @property
    def is_working(self) -> bool:
        """Whether a task other than the autosave and the background count is running or waiting."""
        writer = self.storage.writer
        others = (runner for runner in self.runners if runner not in (writer, self.review.counter))
        return writer.has_task("Saving") or any(runner.busy for runner in others)

    def finish_review(self) -> None:
        """Mark the current image as reviewed, and open the next one that is not."""
        if not self.job_view.has_tools:
            return
        self.review.set_reviewed(True)
        entries = self.project.images
        index = entries.index(self.image.entry)
        if unreviewed := [x for x in entries[index:] + entries[:index] if not x.reviewed]:
            self.navigator.open_image(unreviewed[0])
        else:
            self.runner.set_message("Every image is reviewed.")

    def deactivate_tools(self) -> None:
        """Release the mouse from tools and brushes, so that a widget can receive clicks."""
        self.tools.select_tool(None)
        if isinstance(active := self.viewer.layers.selection.active, layers.Labels):
            active.mode = "pan_zoom"
        self.changed.emit()

    def _on_images_changed(self) -> None:
        self.input_layers.adopt_samples()
        if self.proposals and self.proposals.image not in self.images.open_images.values():
            self.proposals = None
            self.proposals_changed.emit()
        if not len(self.viewer.layers) and not self.project.images:  # as when the window closes
            self.runner.cancel_tasks()
        self.annotations.update_watched_layers()
        self.changed.emit()

    def _bind_layer_keys(self, layer: Any, is_watched: bool) -> None:
        actions: dict[Any, Callable[[], object]] = {
            str(number): partial(self.classes.select_row, number) for number in range(1, 10)
        }
        actions |= self.tools.key_bindings
        actions[UNDO_KEY] = partial(self.history.undo_step, layer)
        actions[REDO_KEY] = partial(self.history.redo_step, layer)
        for key, action in actions.items():
            callback = self.with_error_handling(action) if is_watched else None
            layer.bind_key(key, callback, overwrite=True)
