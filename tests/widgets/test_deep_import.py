import subprocess
import sys
from importlib.util import find_spec

import pytest

SCRIPT = """
import napari, napari_o2p as o2p

viewer = napari.Viewer()
try:
    o2p.load_backbone("unknown_network")  # imports timm to look the name up
except ValueError as error:
    print(error)
"""


@pytest.mark.skipif(find_spec("timm") is None, reason="needs the deep extra")
def test_importing_timm_with_a_window_open_does_not_crash(display):
    """A new process is needed, because triton must not have been imported before OpenGL."""
    process = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "timm.list_pretrained()" in process.stdout
