"""Results with given labels, for tests of postprocessing and measuring."""

import numpy as np
from scipy import ndimage

import napari_o2p as o2p


def make_result(model, labels, image=None, **metadata):
    """Return the result of `model` if it had detected these objects, or these classes of areas."""
    if image is None:
        image = np.random.default_rng(0).integers(0, 255, labels.shape, np.uint8)
    result = o2p.segment(np.zeros((16, 16), np.uint8) + np.eye(16, dtype=np.uint8) * 99, model)
    result.get_layers()  # rendered before the image is replaced
    result.image = o2p.Image(image, **metadata)
    result.confidence = np.ones(labels.shape, np.float32)
    result.frames = list(result.frames) * len(result.image.get_frame_indices())
    return o2p.edited(result, model, labels)


def make_blob_labels(seed, shape, count=4):
    """Return labels with holes, disconnected parts, thin lines and diagonal contacts."""
    rng = np.random.default_rng(seed)
    fields = [ndimage.gaussian_filter(rng.normal(size=shape), seed % 3) for _ in range(count + 1)]
    return np.argmax(fields, axis=0).astype(np.uint16) * 3


def make_ball_mask(shape, *spheres, spacing=1):
    """Return a mask of (*centre, radius) discs or balls."""
    points = np.moveaxis(np.indices(shape), 0, -1) * spacing
    return np.any([np.linalg.norm(points - s[:-1], axis=-1) < s[-1] for s in spheres], axis=0)
