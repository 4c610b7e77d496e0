"""Choosing the working scale, the search and the descriptors of the CPMC pipeline."""

from collections.abc import Callable
from functools import partial

import numpy as np

from napari_o2p.jobs.objects.cpmc.scoring import DescriptorBlocks
from napari_o2p.jobs.objects.training.cpmc.stages import fit_cpmc_stages
from napari_o2p.jobs.objects.training.threshold import FittedStages
from napari_o2p.pooling.descriptors import DescriptorSettings
from napari_o2p.proposals.cpmc.generator import SearchSettings

FIGURE_GROUND_DESCRIPTOR = DescriptorSettings(("esift",), ground=True)
PAPER_DESCRIPTORS = (FIGURE_GROUND_DESCRIPTOR, DescriptorSettings(("emsift", "elbp")))
TARGET_PHOTO_SIDE = 450  # pixels at the working scale
TARGET_DIAMETER = 48  # of the median object, in pixels at the working scale
MIN_SHRINK = 1.3  # a smaller downscaling factor is not worth the resampling
SUPERPIXELS_PER_PHOTO_SIDE = 37
SUPERPIXELS_PER_DIAMETER = 2.6  # of an object at the lower quartile of sizes
MIN_STEP, MAX_STEP = 3, 10  # the side of a superpixel, in pixels
MIN_SIZE_IN_STEPS, MAX_SIZE_IN_STEPS = 3.0, 16  # bounds on the diameters that are searched
SIZE_RATIO = 2.5  # between consecutive diameters that are searched
SIZE_TOLERANCE = 1.6  # the ratio by which an object may differ from a searched diameter


def plan_cpmc(
    diameters: np.ndarray, frame_side: float, photo: bool, use_paper_descriptors: bool
) -> tuple[float, Callable[..., FittedStages]]:
    """Return the downscaling factor, and the function that fits the stages at that scale."""
    small, median, large = np.percentile(diameters, [25, 50, 97])
    shrink = float(frame_side / TARGET_PHOTO_SIDE if photo else median / TARGET_DIAMETER)
    shrink = 1.0 if shrink < MIN_SHRINK else shrink
    if photo:
        step = max(MIN_STEP, round(frame_side / shrink / SUPERPIXELS_PER_PHOTO_SIDE))
        search = SearchSettings(step, photo=True)
    else:
        step = int(np.clip(round(small / shrink / SUPERPIXELS_PER_DIAMETER), MIN_STEP, MAX_STEP))
        sizes = [max(min(median, SIZE_TOLERANCE * small) / shrink, MIN_SIZE_IN_STEPS * step)]
        while sizes[-1] < min(large / shrink / SIZE_TOLERANCE, MAX_SIZE_IN_STEPS * step):
            sizes.append(SIZE_RATIO * sizes[-1])
        search = SearchSettings(step, photo=False, sizes=tuple(map(float, sizes)))
    if use_paper_descriptors:
        blocks = DescriptorBlocks(PAPER_DESCRIPTORS, zones=False)
    else:
        blocks = DescriptorBlocks((FIGURE_GROUND_DESCRIPTOR,), zones=True)
    return shrink, partial(fit_cpmc_stages, search=search, blocks=blocks)
