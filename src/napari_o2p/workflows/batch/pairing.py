"""Pairing images with their masks by file name."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from napari_o2p.io.formats import SUFFIXES, get_stem
from napari_o2p.io.masks import MASK_SUFFIXES
from napari_o2p.workflows.batch.sources import ImageSource, find_sources

IMAGE_WORDS = "im|img|image|raw"
MASK_WORDS = (
    "(cp_)?masks?|labels?|instances?|regions?|gt|seg|scribbles?|annotations?|objects|rois?|roiset"
    # ilastik's exports
    r"|simple segmentation( stage \d)?|multicut segmentation|segmentation|binary image"
    "|object predictions|object identities"
)
ILASTIK_MAP_PATTERN = re.compile(r"_(object )?(probabilities|uncertainty)( stage \d)?$", re.I)


def find_masks(
    images: Sequence[ImageSource], paths: Iterable[Path], *, recursive: bool = False
) -> tuple[dict[ImageSource, ImageSource], list[str]]:
    """Return each image's mask among these files and directories, and notes for the user.

    ``a.tif`` and ``a_img.tif`` pair with ``a.png`` and ``a_masks.png``. With `recursive`, a mask
    lies in the same subdirectory as its image or, if the image's name is unique, at the top.
    """
    masks = find_sources(paths, MASK_SUFFIXES, recursive=recursive)[0]
    masks = [mask for mask in masks if not ILASTIK_MAP_PATTERN.search(mask.stem)]
    masks_by_name: dict[tuple[str, str], list[ImageSource]] = {}
    for mask in masks:
        for name in _get_pairing_names(mask, MASK_WORDS):
            masks_by_name.setdefault((mask.directory, name), []).append(mask)
    directories_by_stem: dict[str, set[str]] = {}
    for image in images:
        directories_by_stem.setdefault(image.stem, set()).add(image.directory)

    def find_mask(image: ImageSource) -> ImageSource | None:
        is_unique = len(directories_by_stem[image.stem]) == 1
        for directory in [image.directory, ""] if is_unique else [image.directory]:
            for name in _get_pairing_names(image, IMAGE_WORDS):
                candidates = masks_by_name.get((directory, name), [])
                matches = [mask for mask in candidates if mask.key != image.key]
                if len(matches) > 1:
                    names = ", ".join(mask.name for mask in matches)
                    raise ValueError(f"{image.name} has several masks: {names}. Keep one.")
                if matches:
                    return matches[0]
        return None

    pairs = {image: match for image in images if (match := find_mask(image))}
    if len(images) == len(masks) == 1 and not pairs and images[0].key != masks[0].key:
        note = f"{images[0]} is paired with {masks[0]}, although their names differ."
        return {images[0]: masks[0]}, [note]
    paired_keys = {source.key for pair in pairs.items() for source in pair}
    unpaired = [x for x in dict.fromkeys([*images, *masks]) if x.key not in paired_keys]
    return pairs, [f"{source} has no partner of the same name." for source in unpaired]


def exclude_masks(images: Sequence[ImageSource], masks: Iterable[ImageSource]) -> list[ImageSource]:
    mask_keys = {mask.key for mask in masks}
    return [image for image in images if image.key not in mask_keys]


def _get_pairing_names(source: ImageSource, words: str) -> list[str]:
    """Return its stem, with and without one of `words` at either end. Scenes also pair by index."""
    stem = get_stem(source.root or source.path).casefold()
    stripped = re.sub(rf"[_\-. ]({words})$|^({words})([_\-. ]|(?=\d))", "", stem, count=1)
    names = [stem, stripped]
    if stripped.endswith(SUFFIXES):  # QuPath and Fiji keep the image's suffix
        names.append(get_stem(Path(stripped)))
    if source.label:
        labels = [source.label.casefold()]
        if source.scene is not None:
            labels.append(f"/{source.scene}")
        names = [f"{name}_{label}" for name in names for label in labels]
    return list(dict.fromkeys(names))
