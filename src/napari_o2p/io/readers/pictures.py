"""PNG, JPEG and BMP files, through Pillow."""

from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import PIL.Image
from PIL import ExifTags, ImageOps, ImageSequence

from napari_o2p.io.image_file import ImageFile
from napari_o2p.io.readers.base import Reader, ReadOptions

MAX_RAMP_STEP = 16  # adjacent colours of a display lookup table differ by less than this, of 255
JPEG_FORMATS = ("JPEG", "MPO")  # MPO is a JPEG with an embedded preview, as cameras write it


def read_picture(path: Path, options: ReadOptions) -> ImageFile:
    with PIL.Image.open(path) as picture:
        axes = "YXC"
        if picture.format == "PNG" and getattr(picture, "is_animated", False):
            frames = ImageSequence.Iterator(picture)
            data = np.stack([_decode_pixels(frame, options.as_labels) for frame in frames])
            axes = "TYXC"
        elif picture.format == "PNG" and picture.mode in ("RGB", "RGBA"):
            data = imagecodecs.png_decode(path.read_bytes())  # Pillow would truncate 16 bits to 8
        else:
            if picture.format in JPEG_FORMATS and options.upright:
                ImageOps.exif_transpose(picture, in_place=True)
            data = _decode_pixels(picture, options.as_labels)
    if data.ndim == len(axes) and data.shape[-1] == 2:  # grey and alpha
        data = data[..., 0]
    elif data.ndim == len(axes) and not options.alpha:
        data = data[..., :3]
    return ImageFile(path.name, data, axes[: data.ndim])


def has_exif_rotation(path: Path) -> bool:
    """Return whether a picture must be rotated or mirrored to be upright."""
    with PIL.Image.open(path) as picture:
        return picture.getexif().get(ExifTags.Base.Orientation, 1) != 1


def _decode_pixels(picture: PIL.Image.Image, as_labels: bool) -> np.ndarray:
    if picture.mode == "P" and not as_labels:
        return apply_palette(np.array(picture), np.reshape(picture.getpalette() or [], (-1, 3)))
    return np.array(picture.convert("RGB") if picture.mode == "CMYK" else picture)


def apply_palette(indices: Any, colours: np.ndarray) -> Any:
    """Look up `indices` in an (entry_count, 3) array of 8-bit `colours`.

    A smooth ramp is a lookup table that only displays measured values, so `indices` is returned.
    """
    colours = colours.astype(np.int16)
    inner_colours = colours[1:-1]  # the first and last may mark under- and overexposure
    if len(colours) >= 256:
        steps = np.abs(np.diff(inner_colours, axis=0))
        is_grey = not np.ptp(inner_colours, axis=1).any()
        if (steps == 1).all() if is_grey else steps.max() < MAX_RAMP_STEP:
            return indices
    pixels = colours.astype(np.uint8).take(np.asarray(indices), axis=0, mode="clip")
    return pixels[..., 0] if (pixels == pixels[..., :1]).all() else pixels


READER = Reader((".png", ".jpg", ".jpeg", ".bmp"), read_picture)
