import os
import stat
import subprocess
import sys

import pytest

from napari_o2p.io.atomic import write_atomically

pytestmark = pytest.mark.skipif(os.name == "nt", reason="needs POSIX modes and symlinks")


def write_text(path, text):
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text)


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_replacing_follows_the_symlink_and_keeps_the_mode(tmp_path, mode):
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch()
    target.chmod(mode)
    link.symlink_to(target)
    write_text(link, "new")
    assert link.is_symlink() and target.read_text() == "new"
    assert stat.S_IMODE(target.stat().st_mode) == mode


def test_new_file_has_the_default_mode(tmp_path):
    (tmp_path / "reference").touch()
    write_text(tmp_path / "new", "")
    assert (tmp_path / "new").stat().st_mode == (tmp_path / "reference").stat().st_mode


def test_temporary_files_of_a_killed_writer_are_removed_but_not_those_of_a_live_one(tmp_path):
    code = """
import os, sys
from napari_o2p.io.atomic import write_atomically
with write_atomically(sys.argv[1]) as path:
    path.write_text("partial")
    os._exit(3)
"""
    with write_atomically(tmp_path / "live") as live_path:
        live_path.write_text("live")
        assert subprocess.run([sys.executable, "-c", code, tmp_path / "a"]).returncode == 3
        assert len(list(tmp_path.iterdir())) == 2
        write_text(tmp_path / "a", "complete")
    assert {path.name for path in tmp_path.iterdir()} == {"a", "live"}
