import os
import subprocess
import sys

CODE = """
import threading
import numpy as np
from numba.core import event
from napari_o2p.workflows import precompilation

with event.install_recorder("numba:run_pass") as passes:
    precompilation.compile_in_background("areas")
    for thread in threading.enumerate():
        if thread.name == "o2p-loader":
            thread.join()
    assert not precompilation.is_compiling()

    import napari_o2p as o2p
    image = np.random.default_rng(0).integers(0, 4000, (70, 90, 3), np.uint16)
    annotations = np.zeros((70, 90), np.uint16)
    image[:30] += 4000
    annotations[10], annotations[60] = 1, 2
    o2p.segment(image, o2p.train_areas(image, annotations, channel_axis=-1))
assert not passes.buffer, {x.data["qualname"] for _, x in passes.buffer}
"""


def test_a_subprocess_compiles_when_the_cache_is_empty(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", CODE], check=True, timeout=300, env=environment)
    assert any(tmp_path.rglob("*.nbc"))
