"""Choosing the working scale of an image without annotations, by detecting at several scales."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from napari_o2p.features import unet
from napari_o2p.images.frames import Frame
from napari_o2p.images.tiles import get_central_slices, get_slices_shape
from napari_o2p.jobs.objects.model import ObjectModel
from napari_o2p.jobs.objects.selection import suppress_non_maxima

SHRINKS = (1, 2, 4, 8, 16)
MAX_WINDOW_SIDE = 512  # pixels at each scale
MIN_FRAME_AREA = 60**2  # pixels at the coarsest scale
SAMPLED_FRAME_POSITIONS = (0.25, 0.5, 0.75)  # within a stack
# A single large detection is often a well or a dish, so it contributes only this fraction.
LARGEST_OBJECT_WEIGHT = 0.1


@dataclass(frozen=True)
class ScaleEvidence:
    """The `diameters` of the objects that are detected at one scale, in pixels of the image.

    Their `weights` are the score above the threshold times the diameter, per unit of area.
    """

    shrink: float
    diameters: np.ndarray
    weights: np.ndarray

    @property
    def total(self) -> float:
        return self.weights.sum() - (1 - LARGEST_OBJECT_WEIGHT) * self.weights.max(initial=0)


def collect_evidence(model: ObjectModel, frames: Sequence[Frame], shrink: float) -> ScaleEvidence:
    """Detect objects in a central window of each of `frames`, downscaled by `shrink`."""
    diameters, weights = [], []
    for frame in (frame.downscale_by(shrink) for frame in frames):
        window = get_central_slices(frame.shape, MAX_WINDOW_SIDE)
        maps = model.compute_pixel_maps(frame.read_pixels(window))
        candidates = model.maker(maps).propose_candidates()
        excess_scores = model.score_candidates(maps, candidates)[:, 0] - model.threshold
        selected = suppress_non_maxima(candidates.regions, excess_scores)[0]
        diameters.append(shrink * np.sqrt(4 / np.pi * candidates.regions.areas[selected]))
        window_area = prod(get_slices_shape(window)) * shrink**2
        weights.append(excess_scores[selected] * diameters[-1] / window_area)
    return ScaleEvidence(shrink, np.concatenate(diameters), np.concatenate(weights))


def estimate_shrink(model: ObjectModel, frames: Sequence[Frame]) -> float:
    """Return the downscaling factor at which `model` detects the objects of `frames` best."""
    indices = sorted({int(position * len(frames)) for position in SAMPLED_FRAME_POSITIONS})
    sampled, area = [frames[index] for index in indices], prod(frames[0].shape)
    shrinks = [shrink for shrink in SHRINKS if shrink == 1 or area >= MIN_FRAME_AREA * shrink**2]
    evidence = [collect_evidence(model, sampled, shrink) for shrink in shrinks]
    best = max(evidence, key=lambda each: each.total)
    if not len(best.diameters):
        return 1.0
    # Small objects are missed at a coarse scale, which biases the median upwards.
    shrink = unet.select_shrink(float(np.median(best.diameters)))
    return min(shrink, best.shrink * np.sqrt(2))
