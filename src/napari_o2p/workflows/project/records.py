"""Converting a project's images and settings to and from the records of its file."""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from napari_o2p.store.schema.project import ImageRecord, SettingsRecord
from napari_o2p.store.schema.record import build_value
from napari_o2p.workflows.batch.sources import normalize_path
from napari_o2p.workflows.content_hash import compute_content_hash
from napari_o2p.workflows.project.image import ProjectImage
from napari_o2p.workflows.project.settings import JobSettings


def make_settings_record(settings: JobSettings) -> SettingsRecord:
    fields = dict(vars(settings))
    if isinstance(settings.pretrained, Path):
        fields["pretrained"] = str(settings.pretrained.absolute())
    return SettingsRecord.model_validate(fields)


def build_settings(record: SettingsRecord) -> JobSettings:
    return JobSettings(**{name: build_value(value) for name, value in record})


def make_image_records(images: Sequence[ProjectImage], directory: Path) -> list[ImageRecord]:
    """Make the records of `images` for a project file in the resolved `directory`.

    Each path is stored as a relative one, for a project that moves with its images, and then as an
    absolute one. Only images with user data have a content hash.
    """

    @cache
    def make_relative_directory(path: Path) -> Path:
        """Resolve only the symlinks above `directory`, so that the others stay in the path."""
        for ancestor in (path, *path.parents):
            if directory.is_relative_to(resolved := ancestor.resolve()):
                return make_relative_path(resolved, directory) / path.relative_to(ancestor)
        return path

    records = []
    for image in images:
        if image.path and image.has_user_data and image.content_hash is None:
            with suppress(ValueError, OSError):  # an offline image must not prevent the save
                image.content_hash = compute_content_hash(image.path)
        fields: dict[str, Any] = {
            name: getattr(image, name, None) for name in ImageRecord.model_fields
        }
        fields["content_hash"] = image.content_hash if image.has_user_data else None
        paths = map(normalize_path, (image.path, *image.fallback_paths)) if image.path else ()
        fields["places"] = [
            stored_path.as_posix()
            for path in paths
            for stored_path in (make_relative_directory(path.parent) / path.name, path)
        ]
        records.append(ImageRecord(**fields))
    return records


def build_images(records: Sequence[ImageRecord], directory: Path) -> list[ProjectImage]:
    """Build the images of a project file in `directory`, and choose each one's path.

    The relative path is preferred, unless the content hashes show that the project has moved
    without its images. An image that is not found keeps all its paths.
    """
    images, candidate_paths = [], []
    for record in records:
        fields = {name: value for name, value in record if name not in ("places", "layout")}
        layout = record.layout.model_dump(exclude_unset=True) if record.layout else None
        images.append(ProjectImage(**fields, layout=layout))
        paths = (normalize_path(directory / path) for path in record.places)
        candidate_paths.append(list(dict.fromkeys(paths)))

    has_moved_alone = False
    for image, candidates in zip(images, candidate_paths, strict=True):
        if image.content_hash and len(candidates) > 1:
            image.path = next(filter(image.matches_file, candidates), None)
            has_moved_alone |= image.path is not None and image.path != candidates[0]
    for image, candidates in zip(images, candidate_paths, strict=True):
        if image.path is None and candidates:
            ordered = candidates[::-1] if has_moved_alone else candidates
            image.path = next(filter(Path.exists, ordered), candidates[-1])
            if image.is_missing or image.content_hash:
                image.fallback_paths = tuple(path for path in candidates if path != image.path)
    return images


def make_relative_path(path: Path, directory: Path) -> Path:
    with suppress(ValueError):  # on Windows, they may lie on different drives
        return Path(os.path.relpath(path, directory))
    return path
