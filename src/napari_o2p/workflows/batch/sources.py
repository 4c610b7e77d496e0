"""Finding the images in files and directories, and naming their outputs."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from napari_o2p.io.formats import SUFFIXES, get_stem, list_scenes, read_image_file
from napari_o2p.io.image_file import ImageFile, Scene
from napari_o2p.io.ome_zarr import find_zarr_root
from napari_o2p.kernels import parallel
from napari_o2p.workflows.batch.records import list_outputs

MAX_LISTED_NOTES = 20
MAX_SCENE_LABEL_LENGTH = 60
CELLPOSE_ENDING = "_seg.npy"  # a pickle
# Files that commonly lie beside images, and are skipped without a note.
SIDECAR_ENDINGS = (
    *(
        ".csv",
        ".db",
        ".geojson",
        ".geojson.gz",
        ".html",
        ".ilp",
        ".ini",
        ".json",
        ".log",
        ".md",
        ".npz",
    ),
    *(".o2p", ".o2proj", ".roi", ".txt", ".xlsx", ".xml", CELLPOSE_ENDING),
)


@dataclass(frozen=True)
class ImageSource:
    """One image: a file, or one scene of a file that has several.

    Attributes
    ----------
    path : Path
    scene : int or None
    label : str
        Distinguishes the scenes of one file in output names.
    files : tuple of Path
        The files that hold its pixels.
    root : Path or None
        The OME-Zarr that `path` lies in.
    directory : str
        The subdirectory of the input directory that it lies in, which its outputs mirror.
    """

    path: Path
    scene: int | None = None
    label: str = ""
    files: tuple[Path, ...] = field(default=(), compare=False)
    root: Path | None = field(default=None, compare=False)
    directory: str = field(default="", compare=False)

    def __str__(self) -> str:
        path = escape_undecodable(str(self.path))
        return path if self.scene is None else f"{path} ({self.label})"

    @property
    def name(self) -> str:
        return self._append_label((self.root or self.path).name)

    @property
    def stem(self) -> str:
        return self._append_label(get_stem(self.root or self.path))

    @property
    def relative_name(self) -> str:
        return str(PurePosixPath(self.directory, self.name))

    @property
    def display_name(self) -> str:
        """The name in tables, such as ``control/a.tif``."""
        return escape_undecodable(self.relative_name)

    @property
    def key(self) -> tuple[Path, int | None]:
        """The resolved path and the scene, which identify the image however it was reached."""
        return self.path.resolve(), self.scene

    def _append_label(self, name: str) -> str:
        return f"{name}_{self.label}" if self.label else name

    def read_file(
        self, axes: str | None = None, alpha: bool = False, upright: bool = True
    ) -> ImageFile:
        image_file = read_image_file(self.path, axes, self.scene, alpha=alpha, upright=upright)
        name = image_file.name if self.scene is None else self.name
        return replace(image_file, name=escape_undecodable(name))

    def resolve_paths(self) -> ImageSource:
        """Return a copy that does not depend on the working directory."""
        files = tuple(path.resolve() for path in self.files or [self.path])
        return replace(self, path=self.path.absolute(), files=files)


def normalize_path(path: Path) -> Path:
    """Make `path` absolute, keeping its symlinks: a link's target may have no suffix."""
    path = path.absolute()
    if ".." not in path.parts:
        return path
    end = len(path.parts) - path.parts[::-1].index("..")
    return Path(*path.parts[:end]).resolve().joinpath(*path.parts[end:])


def escape_undecodable(text: str) -> str:
    r"""Write the bytes of a file name that are not valid UTF-8 as escapes, such as ``\xb5``."""
    return text.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")


def find_sources(
    paths: Iterable[Path], suffixes: Sequence[str] = SUFFIXES, *, recursive: bool = False
) -> tuple[list[ImageSource], dict[Path, str]]:
    """Return each image in these files and directories once, and why other files are excluded.

    With `recursive`, subdirectories are searched too. If inputs from different directories then
    have the same name, each `ImageSource.directory` starts at their common ancestor.
    """
    subdirectories, excluded = _list_files(list(paths), suffixes, recursive)
    sources: list[ImageSource] = []
    covered_files: set[Path] = set()
    seen_series: set[tuple[tuple[Path, ...], str]] = set()
    for path, subdirectory in subdirectories.items():
        parallel.check_cancelled()
        if path.resolve() in covered_files:
            continue
        try:
            scenes = list_scenes(path)
        except ValueError, OSError, ImportError:  # the error is reported when the file is read
            scenes = []
        if not scenes:
            sources.append(ImageSource(path, directory=subdirectory))
            continue
        for scene, source in zip(scenes, _make_sources(path, scenes), strict=True):
            linked = tuple(file.resolve() for file in scene.files) if len(scene.files) > 1 else ()
            if not linked or (linked, scene.name) not in seen_series:
                sources.append(replace(source, directory=subdirectory))
                seen_series.add((linked, scene.name))
            if len(scenes) == 1:  # opening each file of a linked series would open all the others
                covered_files.update(linked)
    if recursive and len({source.relative_name.casefold() for source in sources}) < len(sources):
        directories = get_relative_directories(sources)
        sources = [replace(source, directory=directories[source]) for source in sources]
    return sources, excluded


def get_relative_directories(sources: Sequence[ImageSource]) -> dict[ImageSource, str]:
    """Return each image's directory relative to the common ancestor of the input directories."""
    parents = {source: normalize_path(source.root or source.path).parent for source in sources}
    input_directories = [
        parent.parts[: len(parent.parts) - len(PurePosixPath(source.directory).parts)]
        for source, parent in parents.items()
    ]
    depth = max(len(os.path.commonprefix(input_directories)), 1)
    return {source: "/".join(parent.parts[depth:]) for source, parent in parents.items()}


def _list_files(
    paths: list[Path], suffixes: Sequence[str], recursive: bool
) -> tuple[dict[Path, str], dict[Path, str]]:
    """Return the subdirectory of each file, and the reason for each excluded path.

    Hidden files, and the outputs of earlier runs, are skipped.
    """
    files: dict[Path, tuple[Path, str]] = {}  # by a key that is equal however a path is spelled
    excluded: dict[Path, str] = {}
    visited: set[Path] = set()

    def add_file(path: Path, subdirectory: str) -> None:
        key = path.resolve() if path.name in ("", "..") else path.parent.resolve() / path.name
        files.setdefault(key, (path, subdirectory))

    def add_directory(directory: Path, subdirectory: str) -> None:
        if directory.resolve() in visited:  # also ends a cycle of symlinks
            return
        visited.add(directory.resolve())
        parallel.check_cancelled()
        try:
            items, outputs = sorted(directory.iterdir()), list_outputs(directory)
        except OSError as error:
            excluded[directory] = f"cannot be listed: {error.strerror}"
            return
        children = []
        for item in items:
            if item.name.startswith(".") or item.name in outputs or item.name == "__MACOSX":
                continue
            name = item.name.lower()
            has_suffix = name.endswith(tuple(suffixes)) and not name.endswith(CELLPOSE_ENDING)
            if has_suffix or (item.is_dir() and find_zarr_root(item)):
                add_file(item, subdirectory)
            elif item.is_dir():
                children.append(item)
            elif not name.endswith(SIDECAR_ENDINGS):
                excluded[item] = "not a format that can be read; export it as OME-TIFF or OME-Zarr"
        for child in children:
            if recursive:
                add_directory(child, str(PurePosixPath(subdirectory, child.name)))
            elif child not in paths and not list_outputs(child):
                excluded[child] = "a subdirectory; give it as an input to use its images"

    for path in paths:
        if not path.exists(follow_symlinks=False):
            raise FileNotFoundError(f"{path} does not exist.")
        if path.is_dir() and not find_zarr_root(path):
            add_directory(path, "")
        else:
            add_file(path, "")
    if not files:
        message = f"Found no images ({', '.join(suffixes)}) in {', '.join(map(str, paths))}."
        raise ValueError("\n".join([message, *format_excluded(excluded)]))
    return dict(files.values()), excluded


def _make_sources(path: Path, scenes: list[Scene]) -> list[ImageSource]:
    if root := find_zarr_root(path):  # each image has its own path
        image_paths = [scene.path for scene in scenes] if len(scenes) != 1 else [path]
        return [
            ImageSource(
                image_path,
                label="_".join(image_path.absolute().relative_to(root.absolute()).parts),
                root=root,
            )
            for image_path in image_paths
        ]
    if len(scenes) == 1:
        return [ImageSource(path, files=scenes[0].files)]
    names = (scene.name.removeprefix(f"{path.stem}-") for scene in scenes)
    labels = [re.sub(r"[^\w#.-]+", "_", name).strip("_")[:MAX_SCENE_LABEL_LENGTH] for name in names]
    if not all(labels) or len({label.casefold() for label in labels}) < len(labels):
        labels = [f"{index}_{label}".rstrip("_") for index, label in enumerate(labels)]
    return [
        ImageSource(path, scene.index, label, scene.files)
        for scene, label in zip(scenes, labels, strict=True)
    ]


def format_excluded(excluded: dict[Path, str]) -> list[str]:
    """Return the lines of a message that lists excluded paths."""
    lines = [escape_undecodable(f"  {path}: {reason}") for path, reason in excluded.items()]
    if len(lines) > MAX_LISTED_NOTES:
        lines[MAX_LISTED_NOTES:] = [f"  and {len(lines) - MAX_LISTED_NOTES} more"]
    return ["Excluded:", *lines] if lines else []


def make_output_names(sources: Sequence[ImageSource]) -> dict[ImageSource, str]:
    """Return the prefix of each image's outputs in its directory: its stem, if that is unique."""

    def make_key(source: ImageSource, name: str) -> tuple[str, str]:
        return source.directory.casefold(), name.casefold()

    stem_counts = Counter(make_key(source, source.stem) for source in sources)
    name_counts = Counter(make_key(source, source.name) for source in sources)

    def make_name(index: int, source: ImageSource) -> str:
        if name_counts[make_key(source, source.name)] > 1:
            return f"{index}_{source.stem}"
        return source.name if stem_counts[make_key(source, source.stem)] > 1 else source.stem

    return {source: make_name(index, source) for index, source in enumerate(sources)}
