"""Choosing the working scale of the watershed pipeline."""

from collections.abc import Callable
from functools import partial

from napari_o2p.features.unet import select_shrink
from napari_o2p.jobs.objects.model import compute_working_aspect
from napari_o2p.jobs.objects.training.threshold import FittedStages
from napari_o2p.jobs.objects.training.watershed.stages import fit_watershed_stages

TARGET_WIDTH_3D = 11.0  # pixels at the working scale
MIN_SHRINK = 1.15  # a smaller downscaling factor is not worth the resampling


def plan_watershed(
    object_width: float, object_diameter: float, aspect: tuple[float, ...], memory: int
) -> tuple[float, Callable[..., FittedStages]]:
    """Return the downscaling factor, and the function that fits the stages at that scale."""
    if len(aspect) == 2:
        shrink = select_shrink(object_diameter, object_width, step=2)
    else:
        shrink = object_width / TARGET_WIDTH_3D
        shrink = shrink if shrink > MIN_SHRINK else 1.0
    return shrink, partial(
        fit_watershed_stages,
        aspect=compute_working_aspect(shrink, aspect),
        width=object_width / shrink,
        memory=memory,
    )
