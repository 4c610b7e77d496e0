import os
import time

import pytest
from napari.components import ViewerModel
from napari.utils.notifications import notification_manager

from napari_o2p.widgets.logic import saving
from napari_o2p.widgets.logic.session import Session


@pytest.fixture(autouse=True)
def recovery_folder(tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("data")
    monkeypatch.setenv("XDG_DATA_HOME", str(directory))  # for the processes that tests start
    monkeypatch.setattr(saving, "get_recovery_directory", lambda: directory / "napari-o2p/recovery")
    monkeypatch.setattr(saving, "AUTOSAVE_DELAY_SECONDS", 0.02)
    return saving.get_recovery_directory()


class HeadlessSession(Session):
    """A session on a viewer that has no window."""

    def wait(self):
        """Poll until no task is left. Return the error, if there was one."""
        deadline = time.monotonic() + 180
        while self.busy:
            assert time.monotonic() < deadline
            self.poll_runners()
            time.sleep(0.001)
        return self.runner.error

    def painted(self, image, annotations, name="steel", **transforms):
        self.viewer.add_image(image, name=name, **transforms)
        layer = self.input_layers.create_annotation_layer()
        layer.data = annotations.copy()
        self.wait()
        return layer

    def train(self):
        self.model_controller.start_training()
        return self.wait()


@pytest.fixture
def new_session(monkeypatch):
    def raise_error(kind, error, traceback):
        raise error

    monkeypatch.setattr(notification_manager, "receive_error", raise_error)
    return lambda: HeadlessSession(ViewerModel())


@pytest.fixture
def session(new_session):
    session = new_session()
    yield session
    session.wait()


@pytest.fixture
def display(pytestconfig):
    if not pytestconfig.pluginmanager.has_plugin("pytestqt.plugin"):
        reason = "window tests need a display; on a server, run them under xvfb-run"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture
def window(display, request):
    from npe2 import PluginManager
    from user import WindowDriver

    viewer = request.getfixturevalue("make_napari_viewer")(show=True)
    if "napari-o2p" not in PluginManager.instance():
        PluginManager.instance().register("napari-o2p")
    window = WindowDriver(viewer)
    yield window
    window.wait_until_idle()
    viewer.layers.clear()
    window.wait_until_idle()
