import os
import shutil
import subprocess
import sys
from pathlib import Path

import napari_o2p


def test_importing_loads_no_gui_and_compiles_nothing():
    code = """
import sys, napari_o2p, napari_o2p.cli
assert "numpy" not in sys.modules
from numba.core import event
with event.install_recorder("numba:compile") as compiled:
    [getattr(napari_o2p, name) for name in napari_o2p.__all__]
assert not compiled.buffer and not {"napari", "qtpy", "PyQt6", "PySide6"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_kernels_run_without_a_writable_cache():
    code = """
from numba.core import caching
def raise_read_only(self): raise OSError("read-only")
caching._CacheLocator.ensure_cache_path = raise_read_only
import napari_o2p as o2p
assert o2p.Regions.from_labels([[0, 4, 4]]).areas.tolist() == [2]
"""
    subprocess.run(
        [sys.executable, "-c", code], check=True, env=os.environ | {"NUMBA_CACHE_DIR": ""}
    )


def test_changing_an_inlined_module_invalidates_the_cache(tmp_path):
    package = Path(napari_o2p.__file__).parent
    shutil.copytree(package, tmp_path / package.name, ignore=shutil.ignore_patterns("__pycache__"))
    code = """
import numpy as np
from napari_o2p.learning.network import _apply_relu
values = np.full(8, 5, np.float32)
_apply_relu(values)
print(values[0])
"""

    def run_kernel():
        command = [sys.executable, "-c", code]
        return float(
            subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(tmp_path)})
        )

    assert run_kernel() == 5
    simd = tmp_path / package.name / "kernels" / "simd.py"
    simd.write_text(simd.read_text("utf-8").replace('"maxnum"', '"minnum"'), "utf-8")
    assert run_kernel() == 0


def test_kernels_run_as_plain_python():
    code = """
import numpy as np, napari_o2p as o2p
[getattr(o2p, name) for name in o2p.__all__]
assert np.allclose(o2p.logm(np.diag([1.0, 3.0])), np.diag(np.log([1.001, 3.001])), atol=2e-3)
"""
    subprocess.run(
        [sys.executable, "-c", code], check=True, env=os.environ | {"NUMBA_DISABLE_JIT": "1"}
    )
