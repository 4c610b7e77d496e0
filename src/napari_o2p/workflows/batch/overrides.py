"""What a project knows about the images of a batch run, beyond what their files hold."""

import zlib
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from napari_o2p.images.image import Image
from napari_o2p.store.project_file import compute_checksum
from napari_o2p.workflows.batch.layouts import Layout, LayoutCorrection
from napari_o2p.workflows.batch.sources import ImageSource
from napari_o2p.workflows.content_hash import compute_content_hash


@dataclass(frozen=True, eq=False)
class ImageOverrides:
    """The fields of a `ProjectImage` that affect its outputs. `corrections` are its outlines."""

    layout: Layout | None = None
    upright: bool = True
    corrections: Any = None
    rejections: tuple[Any, ...] = ()
    review_edits: Any = None
    reviewed: bool = False
    content_hash: str | None = None

    @property
    def has_edits(self) -> bool:
        has_labels = self.corrections is not None or self.review_edits is not None
        return has_labels or bool(self.rejections)

    def compute_fingerprint(self) -> int:
        """Return a checksum of everything that changes the image's outputs."""
        arrays = (self.corrections, self.review_edits, *self.rejections)
        checksums = [None if array is None else compute_checksum(array) for array in arrays]
        return zlib.crc32(repr((self.layout, self.upright, checksums)).encode())


@dataclass(frozen=True)
class Overrides:
    """The overrides of a project's images, and the corrections that extend to other files.

    Attributes
    ----------
    images : dict
        By resolved path and scene.
    layout_corrections : tuple of LayoutCorrection
        For the images that have no layout of their own.
    model_name : str or None
        Which of the run's models the corrections, rejections and review edits belong to.
    """

    images: dict[tuple[Path, Any], ImageOverrides] = field(default_factory=dict)
    layout_corrections: tuple[LayoutCorrection, ...] = ()
    model_name: str | None = ""

    @cached_property
    def _by_file_name(self) -> dict[tuple[str, Any], list[ImageOverrides]]:
        by_file_name: dict[tuple[str, Any], list[ImageOverrides]] = {}
        for (path, scene), overrides in self.images.items():
            if overrides.content_hash:
                by_file_name.setdefault((path.name, scene), []).append(overrides)
        return by_file_name

    def find_overrides(self, source: ImageSource) -> ImageOverrides:
        """Return the overrides of the project's image at that path, or of which it is a copy."""
        if (overrides := self.images.get(source.key)) is None:
            for overrides in self._by_file_name.get((source.key[0].name, source.scene), []):
                if overrides.content_hash == compute_content_hash(source.path):
                    return overrides
            return ImageOverrides()
        if overrides.content_hash and overrides.content_hash != compute_content_hash(source.path):
            if not overrides.has_edits:
                return replace(overrides, reviewed=False, upright=True)
            raise ValueError(
                "The file has changed since it was annotated in the project. Locate it there to "
                "keep its annotations, or remove it from the project."
            )
        return overrides

    def find_layout_correction(self, image: Image) -> Layout | None:
        return next((x.layout for x in self.layout_corrections if x.matches_image(image)), None)
