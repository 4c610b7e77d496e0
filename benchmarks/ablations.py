"""Context managers that remove one part of the objects pipeline."""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np

from napari_o2p.features.filters import FilterBank
from napari_o2p.jobs.objects import exemplars
from napari_o2p.jobs.objects.training.watershed import plan, stages
from napari_o2p.proposals.watershed.generator import WatershedGenerator

FILTER_TARGET_WIDTH = 22  # pixels; the object width that suits the filter bank in 2D


@contextmanager
def ablate_network():
    """Train 2D models as 3D ones are: on a filter bank, at the scale that suits it."""

    def select_shrink(object_diameter, object_width, step):
        shrink = object_width / FILTER_TARGET_WIDTH
        return shrink if shrink > plan.MIN_SHRINK else 1.0

    pipeline = stages.Pipeline(
        FilterBank(), WatershedGenerator, exemplars.ExemplarScorer, "objects", (0.53, 0.53)
    )
    with (
        patch.dict(stages.PIPELINES, {2: pipeline}),
        patch.object(plan, "select_shrink", select_shrink),
    ):
        yield


def ablate_descriptor():
    """Give every candidate the same second-order descriptor, of zeros."""

    def pool_zeros(regions, *_):
        return np.zeros((len(regions), exemplars.DESCRIPTOR_LENGTH), np.float32)

    return patch.object(exemplars, "pool_atoms", pool_zeros)


ABLATIONS = {"network": ablate_network, "descriptor": ablate_descriptor}
