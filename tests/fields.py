"""Fields of fluorescent cells and changes of illumination, for the tests of normalization."""

import numpy as np
import scenes
from scipy import ndimage

import napari_o2p as o2p

SHAPE = (200, 240)
CELLS = [scenes.make_cells(seed, SHAPE)[1] for seed in range(3)]
RAMP = np.linspace(0.55, 1, SHAPE[1])
VIGNETTE = np.outer(*(1 - 0.3 * np.linspace(-1, 1, length) ** 2 for length in SHAPE))


def make_noise(seed, blur=0.0, shape=SHAPE):
    values = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), blur)
    return values / values.std()


def make_field(seed, brightness=(150,), blur=0.0):
    """Return cells that take each `brightness` in turn, and their classes, with background as 1."""
    classes = CELLS[seed] % len(brightness)
    signal = ndimage.gaussian_filter((CELLS[seed] > 0) * np.array(brightness, float)[classes], 0.8)
    return 30 + signal + 3 * make_noise(seed, blur), np.where(CELLS[seed] > 0, 2 + classes, 1)


def compute_accuracy(model, image, expected):
    return np.mean(np.asarray(o2p.segment(image, model).labels) == expected)
