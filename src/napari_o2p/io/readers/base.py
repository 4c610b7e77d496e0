"""The interface between `io.formats` and the reader of one format."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from importlib import import_module
from numbers import Integral
from pathlib import Path
from typing import Any

from napari_o2p.io.image_file import ImageFile, Scene

MAX_LISTED_SCENES = 20


@dataclass(frozen=True)
class ReadOptions:
    """The choices of `read_image_file` that a reader applies."""

    scene: int | str | None = None
    as_labels: bool = False
    alpha: bool = False
    upright: bool = True
    lazy: bool = False

    def select_scene(self, scenes: Sequence[Scene]) -> Scene:
        """Return the scene that `scene` names, or else the only one that is not redundant."""
        if not scenes:
            raise ValueError("it holds no image")
        distinct_scenes = [scene for scene in scenes if not scene.is_redundant]
        names = [scene.name for scene in scenes]
        if self.scene is None and len(distinct_scenes) == 1:
            return distinct_scenes[0]
        if isinstance(self.scene, str) and names.count(self.scene) == 1:
            return scenes[names.index(self.scene)]
        if isinstance(self.scene, Integral) and -len(scenes) <= int(self.scene) < len(scenes):
            return scenes[int(self.scene)]
        entries = [
            f"{index} {scene.name!r}" if scene.name else str(index)
            for index, scene in enumerate(scenes)
            if not scene.is_redundant
        ]
        if len(entries) > MAX_LISTED_SCENES:
            entries[MAX_LISTED_SCENES:] = ["..."]
        rejected = "" if self.scene is None else f", not {self.scene!r}"
        raise ValueError(
            f"it holds {len(distinct_scenes)} image(s): {', '.join(entries)}. "
            f"Pass the number or name of one as scene{rejected}"
        )


@dataclass(frozen=True)
class Reader:
    """The reader of one format.

    Attributes
    ----------
    suffixes : tuple of str
        In lower case, with the leading dot.
    read_file : callable
        Returns one image. With `list_scenes`, it calls `ReadOptions.select_scene` to choose which.
    list_scenes : callable or None
        None if a file always holds exactly one image.
    """

    suffixes: tuple[str, ...]
    read_file: Callable[[Path, ReadOptions], ImageFile]
    list_scenes: Callable[[Path], list[Scene]] | None = None


def make_scenes(path: Path, names: Iterable[str]) -> list[Scene]:
    return [Scene(path, index, name, (path,)) for index, name in enumerate(names)]


def import_library(module_name: str) -> Any:
    """Import a library of the ``formats`` extra. If it is broken, its own error propagates."""
    try:
        return import_module(module_name)
    except ModuleNotFoundError as error:
        if error.name not in (module_name, module_name.partition(".")[0]):
            raise
        raise ImportError("its reader comes with: pip install 'napari-o2p[formats]'") from error
