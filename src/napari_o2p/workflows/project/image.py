"""One image of a project: its file, how it is read, and its annotations."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from napari_o2p.images.image import Image
from napari_o2p.io.formats import read_image_file
from napari_o2p.store.project_file import compute_checksum
from napari_o2p.workflows.batch.layouts import apply_layout
from napari_o2p.workflows.content_hash import compute_content_hash

SAMPLE_PIXELS = 1 << 20


@dataclass(eq=False)
class ProjectImage:
    """An image, which is read only when it is needed.

    Attributes
    ----------
    name : str
        For a file, its path relative to the directory that was added.
    path : Path or None
    scene : int, str or None
        As in `read_image`.
    layout : dict or None
        Arguments of `Image` that override the file's metadata.
    pixels : tuple of arrays
        In place of a file: the image, or its channels.
    paint : dict
        The annotations of each job that has some, as a label image.
    regions : dict
        For the regions job, the regions. For the objects job, the objects' classes.
    loaded : Image or None
        The content, while it is open in a viewer. It is not saved.
    rejections : tuple of label images
        For the objects job, the rejected candidates, as in `train_objects`.
    review_edits : label image or None
        For the objects job, edits of the result that are not trained on, as in `segment`.
    reviewed : bool
        Whether the user has marked the result as checked.
    content_hash : str or None
        The hash of the file that was annotated.
    fallback_paths : tuple of Path
        Other stored paths of a file that was not found, which are saved again.
    upright : bool
        Whether a JPEG's orientation is applied. Annotations of project format 1 predate that.
    """

    name: str
    path: Path | None = None
    scene: int | str | None = None
    layout: dict[str, Any] | None = None
    pixels: tuple[Any, ...] = ()
    paint: dict[str, Any] = field(default_factory=dict)
    regions: dict[str, Any] = field(default_factory=dict)
    loaded: Image | None = None
    rejections: tuple[Any, ...] = ()
    review_edits: Any = None
    reviewed: bool = False
    content_hash: str | None = None
    fallback_paths: tuple[Path, ...] = ()
    upright: bool = True

    @property
    def source_key(self) -> tuple[Path | None, int | str | None]:
        """The resolved path and the scene, which identify the image however it was reached."""
        return self.path and self.path.resolve(), self.scene

    @property
    def directory(self) -> str:
        """The subdirectory in `name`, or "" if there is none."""
        return self.name.rpartition("/")[0] if self.path else ""

    @property
    def has_user_data(self) -> bool:
        """Whether it has annotations, regions, rejections, review edits or the reviewed flag."""
        has_review = self.reviewed or self.review_edits is not None
        return bool(self.paint or self.regions or self.rejections or has_review)

    @property
    def label_images(self) -> list[Any]:
        """The annotations, regions, rejections and review edits."""
        arrays = [*self.paint.values(), *self.regions.values(), *self.rejections, self.review_edits]
        return [array for array in arrays if array is not None]

    @property
    def is_missing(self) -> bool:
        return not self.pixels and not (self.path and self.path.exists())

    @property
    def is_replaced(self) -> bool:
        """Whether `path` holds another image than the one that was annotated. This reads it."""
        if self.pixels or self.path is None or self.is_missing or not self.has_user_data:
            return False
        return not self.matches_file(self.path)

    def matches_file(self, path: Path) -> bool:
        """Return whether `path` exists, and has `content_hash` if that is known."""
        with suppress(ValueError, OSError):
            return path.exists() and self.content_hash in (None, compute_content_hash(path))
        return False

    def read(self) -> Image:
        """Read the image. Raises ValueError if its file was replaced after it was annotated."""
        if self.loaded is not None:
            return apply_layout(self.loaded, self.layout)
        if self.pixels:
            return Image(stack_channels(self.pixels), name=self.name, **self.layout or {})
        if self.path is None or self.is_missing:
            raise FileNotFoundError(
                f"{self.path or self.name} is missing; its annotations are kept. Give its new "
                "path with Locate in the Train widget or with Project.locate."
            )
        content_hash = compute_content_hash(self.path)
        if self.has_user_data and self.content_hash not in (None, content_hash):
            raise ValueError(
                f"{self.path} has changed since it was annotated; its annotations are kept. Give "
                "the original file, or this one if they still apply, with Locate in the Train "
                "widget or with Project.locate."
            )
        file = read_image_file(self.path, scene=self.scene, upright=self.upright)
        self.content_hash = content_hash
        return apply_layout(file.to_image(), self.layout)

    def find_file_layout(self) -> dict[str, Any] | None:
        """Return the layout with which `path` gives `pixels`, or None if its content differs.

        Another reader may have produced `pixels`, or they may have been modified since.
        """
        try:
            layer_image = self.read()
            file_image = replace(self, pixels=(), layout=None, content_hash=None).read()
            layout = adapt_layout(file_image, self.layout or {}, len(self.pixels) > 1)
            file_image = apply_layout(file_image, layout)
            is_equal = layer_image.label_shape == file_image.label_shape and np.array_equal(
                layer_image.sample_pixels(SAMPLE_PIXELS), file_image.sample_pixels(SAMPLE_PIXELS)
            )
        except ValueError, OSError, IndexError, ImportError:
            return None
        return layout if is_equal else None

    def get_fingerprint(self) -> tuple[Any, ...]:
        """Return a value that changes whenever the result of `read` does."""
        if self.pixels or self.path is None or self.is_missing:
            return self.layout, *map(compute_checksum, self.pixels)
        status = self.path.stat()
        return self.layout, self.path, self.scene, status.st_mtime_ns, status.st_ctime_ns


def adapt_layout(image: Image, layout: dict[str, Any], split_channels: bool) -> dict[str, Any]:
    """Convert the `layout` of the layers that show `image` to the axes of `image`.

    With `split_channels`, each channel is a separate layer.
    """
    if not split_channels and layout.get("channel_axis") is not None or image.channel_axis is None:
        return layout
    stack_axes = tuple(image.label_axes[axis] for axis in layout.get("stack_axis", ()))
    changes: dict[str, Any] = {"stack_axis": stack_axes, "channel_axis": image.channel_axis}
    if layout.get("time_axis") is not None:
        changes["time_axis"] = image.label_axes[layout["time_axis"]]
    return layout | changes | {"channel_names": image.channel_names}


def stack_channels(arrays: tuple[Any, ...]) -> Any:
    """Stack several arrays along a new last axis. Return a single one unchanged."""
    if len(arrays) == 1:
        return arrays[0]
    if all(isinstance(array, np.ndarray) for array in arrays):
        return np.stack(arrays, axis=-1)
    import dask.array as da

    return da.stack(arrays, axis=-1)


def has_annotations(labels: Any) -> bool:
    """Return whether `labels` has a nonzero value. A lazy array is assumed to have one."""
    return labels is not None and (not isinstance(labels, np.ndarray) or bool(labels.any()))


def clear_void(labels: Any, void: int | None) -> Any:
    """Return `labels` with 0 in place of the value `void`."""
    return np.where(labels[...] == void, 0, labels[...]) if void else labels
