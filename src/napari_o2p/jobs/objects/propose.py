"""The public function that proposes regions, with or without a trained model."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from napari_o2p.features.filters import FilterBank
from napari_o2p.images.frames import Frame
from napari_o2p.images.image import Image, as_images
from napari_o2p.images.inputs import AS_TRAINED, InputSpec
from napari_o2p.images.tiles import make_full_slices
from napari_o2p.jobs.model import Model, check_model_type
from napari_o2p.jobs.objects.model import ObjectModel, check_untiled_size
from napari_o2p.kernels import parallel
from napari_o2p.kernels.parallel import Progress
from napari_o2p.proposals.candidates import CandidateRanker
from napari_o2p.proposals.cpmc.generator import (
    CpmcRanker,
    CpmcSearch,
    SearchSettings,
    SuperpixelImage,
)
from napari_o2p.proposals.pretrained_weights import load_pretrained_network
from napari_o2p.regions import Atoms, Regions

PHOTO_SIDE = 450  # larger photos are searched at this size
PHOTO_SUPERPIXELS = 3300
TARGET_DIAMETER = 40  # pixels; larger objects are searched at this size
MIN_SHRINK = 1.2  # a smaller downscaling factor is not worth the resampling
SUPERPIXELS_PER_DIAMETER = 4
MIN_STEP, MIN_PHOTO_STEP, MAX_STEP = 2, 3, 10  # the side of a superpixel, in pixels
MIN_OBJECT_SIZE, MAX_OBJECT_SIZE = 3, 1e5  # pixels


def propose(
    image: Any,
    *,
    max_regions: int = 150,
    model: Model | None = None,
    object_size: float | None = None,
    channel_axis: int | None = None,
    spacing: Sequence[float] | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
) -> Regions:
    """Propose overlapping regions that may be whole objects.

    Without a model, they come from constrained parametric min-cuts.

    Parameters
    ----------
    image : array or Image
        One 2D image.
    max_regions : int
    model : Model, optional
        From `train_objects`. The regions are then the candidates that it would score.
    object_size : float, optional
        Without a model: the typical diameter in pixels, if objects are small and may lie anywhere.
        By default they are searched for at all sizes, as in a photo.
    channel_axis : int, optional
        With a model, the default is as in training.
    spacing, workers, progress
        As in `segment`.

    Returns
    -------
    Regions
        Best first, and diversified. Their ``scores`` estimate their IoU with an object.
    """
    if max_regions < 1:
        raise ValueError(f"max_regions is {max_regions}; expected at least 1.")
    if object_size is not None and (
        model is not None or not MIN_OBJECT_SIZE <= object_size < MAX_OBJECT_SIZE
    ):
        raise ValueError(
            f"object_size is {object_size}; expected at least {MIN_OBJECT_SIZE} pixels, "
            "and no model."
        )
    with parallel.execution_context(workers, progress):
        if model is None:
            interpreted = _check_single_2d_image(as_images([image], channel_axis=channel_axis)[0])
            frame, search = make_untrained_search(interpreted, object_size)
            cpmc_search = CpmcSearch(
                compute_untrained_superpixels(check_untiled_size(frame), search),
                load_pretrained_network("cuts", "borders"),
            )
            ranker: CandidateRanker = CpmcRanker(
                cpmc_search, load_pretrained_network("cuts", "ranker")
            )
        else:
            trained = check_model_type(model, ObjectModel)
            axis = AS_TRAINED if channel_axis is None else channel_axis
            interpreted = _check_single_2d_image(
                trained.inputs.interpret_image(image, axis, spacing=spacing)
            )
            frame = check_untiled_size(trained.get_frames(interpreted)[0])
            ranker = trained.maker(
                trained.compute_pixel_maps(frame.read_pixels(make_full_slices(frame.shape)))
            )
        with parallel.progress_range(0.2, 0.9):
            regions = ranker.propose_candidates(max_regions).regions
    labels = frame.resample_to_native(
        regions.atoms.labels, make_full_slices(frame.shape), make_full_slices(frame.native_shape)
    )
    if labels.shape == regions.shape:
        return regions
    return replace(regions, atoms=Atoms(np.ascontiguousarray(labels), regions.atoms.count))


def make_untrained_search(image: Image, object_size: float | None) -> tuple[Frame, SearchSettings]:
    frame = InputSpec.from_images([image]).get_training_frame(image)
    side = np.sqrt(prod(frame.shape))
    shrink = float(side / PHOTO_SIDE if object_size is None else object_size / TARGET_DIAMETER)
    shrink = shrink if shrink > MIN_SHRINK else 1.0
    if object_size is None:
        step = max(MIN_PHOTO_STEP, round(side / shrink / PHOTO_SUPERPIXELS**0.5))
        return frame.downscale_by(shrink), SearchSettings(step, photo=True)
    size = object_size / shrink
    step = int(np.clip(round(size / SUPERPIXELS_PER_DIAMETER), MIN_STEP, MAX_STEP))
    return frame.downscale_by(shrink), SearchSettings(step, photo=False, sizes=(size, 2 * size))


def compute_untrained_superpixels(frame: Frame, search: SearchSettings) -> SuperpixelImage:
    pixels = frame.read_pixels(make_full_slices(frame.shape))
    return SuperpixelImage.from_pixels(search, pixels, FilterBank()(pixels), None)


def _check_single_2d_image(image: Image) -> Image:
    if image.stack_axes or len(image.spatial_axes) != 2:
        raise ValueError(
            f"{image.name} has shape {image.data.shape}; expected one 2D image. "
            "If it has channels, name their axis with channel_axis."
        )
    return image
