"""Selecting channels, and finding a model's channels in another image."""

import re
from collections.abc import Sequence

import numpy as np

from napari_o2p.images.image import Image

# napari names the layers of one image "Image", "Image [1]", ... or "Image layer 0", ...
_NUMBERED_LAYER = re.compile(r"(.*?)(?: \[(\d+)\]| layer (\d+))?", re.DOTALL)
_LAYER_PREFIX = re.compile(r".*:\s+")  # reader plugins name layers "image: DAPI"
_PLACEHOLDER = re.compile(r"(?:c|ch|(?:.* )?channel)[-_ :#]*\d+(?::\d+)?", re.IGNORECASE)
MIN_OPAQUE_FRACTION = 0.5
MIN_OPAQUE_OR_TRANSPARENT_FRACTION = 0.98


def find_channels(
    channels: Sequence[int | str], names: tuple[str, ...] | None, channel_count: int
) -> tuple[int, ...]:
    """Convert each index or name in `channels` to an index from 0."""
    indices: dict[int | str, int] = {
        index: index % channel_count for index in range(-channel_count, channel_count)
    }
    indices |= {name: index for index, name in enumerate(names or ())}
    if len(channels) == 0 or any(channel not in indices for channel in channels):
        expected = list(names or range(channel_count))
        raise ValueError(f"channels is {channels}; expected some of {expected}.")
    for channel in channels:
        if names and names.count(channel) > 1:
            raise ValueError(
                f"channels has {channel!r}, which names several of {list(names)}. Give its index."
            )
    return tuple(indices[channel] for channel in channels)


def has_alpha(image: Image, sample: np.ndarray) -> bool:
    """Return whether `image` is RGBA: its fourth channel is opaque, except where transparent."""
    is_channel_last = image.channel_axis in (-1, image.data.ndim - 1)
    if len(sample) != 4 or image.channel_names is not None or not is_channel_last:
        return False
    alpha = sample[3]
    if sample.dtype.kind != "u" or sample.dtype.itemsize > 2:  # converted from 8 bits
        return bool((alpha == 1).all() or (alpha == 255).all())
    opaque_fraction = np.mean(alpha == np.iinfo(sample.dtype).max)
    return bool(
        opaque_fraction > MIN_OPAQUE_FRACTION
        and opaque_fraction + np.mean(alpha == 0) > MIN_OPAQUE_OR_TRANSPARENT_FRACTION
    )


def match_by_name(
    names: tuple[str, ...] | None, used_channels: Sequence[int], image: Image
) -> list[int] | None:
    """Return the index in `image` of each of a model's `used_channels`, given all its `names`.

    Returns None if the names do not determine them, so that they are matched by order.
    """
    image_names = list(image.channel_names or ())
    if not names or max(len(names), image.channel_count) == 1:
        return None
    used_names = [names[channel] for channel in used_channels]
    if all(image_names.count(name) == names.count(name) for name in used_names):
        return [_find_occurrence(image_names, names[: channel + 1]) for channel in used_channels]
    if any(names.count(name) > 1 for name in used_names):
        return None
    for simplify_names in (_strip_layer_affixes, _strip_shared_words):
        keys, image_keys = simplify_names(names), simplify_names(image_names)
        used_keys = [keys[channel] for channel in used_channels]
        if all(key and keys.count(key) == image_keys.count(key) == 1 for key in used_keys):
            return [image_keys.index(key) for key in used_keys]
    if numbers := _parse_layer_numbers(names):
        if image.channel_count == len(names):
            return [sorted(numbers).index(numbers[channel]) for channel in used_channels]
        is_in_range = max(numbers) < image.channel_count
        return [numbers[channel] for channel in used_channels] if is_in_range else None
    if _are_placeholders(names) or _are_placeholders(image_names):
        return None
    raise ValueError(
        f"{image.name} has the channels {image_names}, but the model needs {used_names}."
    )


def _find_occurrence(names: Sequence[str], prefix: Sequence[str]) -> int:
    """Return the index of the last name of `prefix` in `names`. Equal names pair up in order."""
    indices = [index for index, name in enumerate(names) if name == prefix[-1]]
    return indices[prefix.count(prefix[-1]) - 1]


def _are_placeholders(names: Sequence[str]) -> bool:
    """Return whether there are no names, or only ones that count, such as "Channel:0:1"."""
    return all(map(_PLACEHOLDER.fullmatch, names)) or bool(_parse_layer_numbers(names))


def _strip_layer_affixes(names: Sequence[str]) -> list[str]:
    return [_split_layer_number(_LAYER_PREFIX.sub("", name))[0] for name in names]


def _strip_shared_words(names: Sequence[str]) -> list[str]:
    """Reduce "a1_DAPI.tif" and "a1_GFP.tif", as ImageJ labels merged files, to "dapi" and "gfp"."""
    word_lists = [re.split(r"[-_. ]+", name.casefold()) for name in _strip_layer_affixes(names)]
    shared_words = set.intersection(*map(set, word_lists)) if len(names) > 1 else set()
    return [" ".join(word for word in words if word not in shared_words) for words in word_lists]


def _parse_layer_numbers(names: Sequence[str]) -> list[int]:
    """Return the number of each name, if the names differ in nothing else."""
    stems, numbers = zip(*map(_split_layer_number, names), strict=True)
    return list(numbers) if len(set(stems)) == 1 < len(names) else []


def _split_layer_number(name: str) -> tuple[str, int]:
    match = _NUMBERED_LAYER.fullmatch(name)
    assert match is not None  # every part of the pattern is optional
    return match[1], int(match[2] or match[3] or 0)
