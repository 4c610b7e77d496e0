"""Content hashes, by which a project recognizes the image files that were annotated."""

import hashlib
from functools import lru_cache
from pathlib import Path

import numpy as np

from napari_o2p.io.formats import read_image_file

# A larger file is hashed by its size and by this many evenly spaced blocks.
BLOCK_COUNT, BLOCK_BYTES = 64, 1 << 20
# A directory is hashed by its shape and by this many windows along the array's diagonal.
WINDOW_COUNT, WINDOW_SIZE = 3, 256


def compute_content_hash(path: Path) -> str:
    """Return the SHA-256 hash of an image file, or of a sample of an OME-Zarr's pixels."""
    if path.is_dir():
        return _hash_pixels(path)
    status = path.stat()
    return _hash_file(path, status.st_size, (status.st_ino, status.st_mtime_ns, status.st_ctime_ns))


@lru_cache(maxsize=1 << 16)
def _hash_file(path: Path, size: int, cache_key: tuple[int, ...]) -> str:
    with path.open("rb") as file:
        if size <= BLOCK_COUNT * BLOCK_BYTES:
            return hashlib.file_digest(file, "sha256").hexdigest()
        digest = hashlib.sha256(str(size).encode())
        for index in range(BLOCK_COUNT):
            file.seek((size - BLOCK_BYTES) * index // (BLOCK_COUNT - 1))
            digest.update(file.read(BLOCK_BYTES))
        return digest.hexdigest()


def _hash_pixels(path: Path) -> str:
    """Hash pixels, since a directory may gain labels and may hold too many chunks to list."""
    data = read_image_file(path).data
    shape = [int(length) for length in data.shape]
    digest = hashlib.sha256(str(shape).encode())
    longest_axes = np.argsort(shape, kind="stable")[-2:]
    sizes = [WINDOW_SIZE if axis in longest_axes else 1 for axis in range(len(shape))]
    for index in range(1, WINDOW_COUNT + 1):
        starts = np.maximum(np.subtract(shape, sizes), 0) * index // (WINDOW_COUNT + 1)
        slices = tuple(map(slice, starts.tolist(), (starts + sizes).tolist(), strict=True))
        digest.update(np.asarray(data[slices]).astype("<f8").tobytes())
    return digest.hexdigest()
