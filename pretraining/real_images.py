"""Collect the CC0 images for pretraining into one file: real_images.py DATA_DIRECTORY OUTPUT.npz

These are the training nuclei of BBBC038 (Caicedo et al., Nature Methods 2019), and photographs
that serve as textures. Nuclei images on which a benchmark is scored are excluded, with their
copies in the other data set.
"""

import sys
from pathlib import Path

import cv2
import numpy as np
import skimage
from layouts import SHAPE, sample_diameter
from PIL import Image
from targets import compute_targets

TRANSFER_IMAGE_COUNT = 8  # the first training images, on which transfer is scored
PHOTOS = ("brick", "grass", "camera", "coffee", "chelsea")  # CC0, in scikit-image
PHOTO_SIDE = 400


def read_images(directory):
    return [np.array(Image.open(path)) for path in sorted(directory.glob("*"))]


def is_overlapping(image, other):
    """Return whether the centre of the smaller image is a crop of the larger one."""
    small, large = sorted(
        (np.atleast_3d(a).mean(axis=2, dtype="f4")[::2, ::2] for a in (image, other)), key=np.size
    )
    template = small[4:-4, 4:-4]
    if np.any(np.greater(template.shape, large.shape)):
        return False
    return cv2.matchTemplate(large, template, cv2.TM_CCOEFF_NORMED).max() > 0.85


def collect_images(data_directory):
    cases = [data_directory / "objects" / name for name in ("stardist_dsb", "dsb2018")]
    excluded = [image for case in cases for image in read_images(case / "test/images")]
    excluded += read_images(cases[1] / "train/images")[:TRANSFER_IMAGE_COUNT]
    arrays = {}
    for case in cases:
        pairs = zip(
            *(read_images(case / "train" / d) for d in ("images", "instances")), strict=True
        )
        for image, labels in pairs:
            if not any(is_overlapping(image, other) for other in excluded):
                index = len(arrays) // 2
                scaled = cv2.normalize(image, None, 0, 255, cv2.NORM_MINMAX).astype("u1")
                arrays[f"image_{index}"], arrays[f"labels_{index}"] = scaled, labels.astype("u2")
    photos = [getattr(skimage.data, name)() for name in PHOTOS]
    photos += read_images(data_directory / "areas/dubai/train/images")[:4]
    photos = [
        cv2.resize(photo, (PHOTO_SIDE,) * 2, interpolation=cv2.INTER_AREA) for photo in photos
    ]
    photos = [np.atleast_3d(photo) * np.ones(3, "u1") for photo in photos]
    return arrays | {"photos": np.vstack([np.hstack(photos[n : n + 3]) for n in (0, 3, 6)])}


def load_nuclei(arrays):
    """Return a list of (image, labels) from the contents of the collected file."""
    return [(arrays[f"image_{n}"], arrays[f"labels_{n}"]) for n in range(len(arrays) // 2)]


def sample_nuclei_crop(seed, nuclei):
    """Return the targets of a zoomed and rotated crop, followed by its three channels."""
    rng = np.random.default_rng(seed)
    image, labels = nuclei[rng.integers(len(nuclei))]
    areas = np.unique(labels[labels > 0], return_counts=True)[1]
    zoom = np.clip(sample_diameter(rng) / np.sqrt(4 / np.pi * np.median(areas)), 0.4, 1.8)
    zoom = zoom ** rng.choice([0, 0.5, 1])
    centre = rng.uniform(0.2, 0.8, 2) * labels.shape[::-1]
    angle = rng.choice([90 * rng.integers(4), rng.uniform(0, 360)])
    matrix = cv2.getRotationMatrix2D(centre.round(), angle, zoom)
    matrix[:, 2] += np.divide(SHAPE, 2) - centre.round()
    image, labels = (
        cv2.warpAffine(array, matrix, SHAPE, flags=flags, borderMode=cv2.BORDER_REFLECT)
        for array, flags in ((image.astype("f4"), cv2.INTER_LINEAR), (labels, cv2.INTER_NEAREST))
    )
    if rng.random() < 0.5:
        image, labels = image[::-1], labels[::-1]
    channels = (np.atleast_3d(image) * np.ones(3)).transpose(2, 0, 1) / 255
    channels = 1 - channels if rng.random() < 0.15 else channels
    return np.concatenate([compute_targets(skimage.measure.label(labels)), channels]).astype("f2")


if __name__ == "__main__":
    collected = collect_images(Path(sys.argv[1]))
    np.savez_compressed(sys.argv[2], **collected)
    print(f"{len(collected) // 2} images of nuclei")
