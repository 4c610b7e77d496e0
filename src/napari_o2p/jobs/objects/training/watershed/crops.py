"""Training crops with a class and a fold for each pixel."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

import numpy as np

from napari_o2p.features import unet
from napari_o2p.features.feature import FilterResponses
from napari_o2p.features.filters import FilterBank
from napari_o2p.features.generalist import GeneralistBank
from napari_o2p.images.tiles import get_slices_shape
from napari_o2p.jobs.objects.ground_truth import BACKGROUND, OUTLINE, GroundTruth
from napari_o2p.jobs.objects.training.annotations import TrainingCrop
from napari_o2p.jobs.objects.training.watershed.network_prior import fit_channel_weights
from napari_o2p.kernels import parallel
from napari_o2p.kernels.separable import gaussian_blur
from napari_o2p.learning.auto_context import PIXEL_CLASS_COUNT, predict_pixels
from napari_o2p.learning.cross_validation import (
    assign_group_folds,
    assign_object_folds,
    can_hold_out_crops,
)
from napari_o2p.learning.feature_stack import sample_pixels_by_label
from napari_o2p.learning.linear import compute_balanced_weights
from napari_o2p.learning.network_training import fit_network
from napari_o2p.regions import Regions

FOLD_BLOCK_SIZE = 48  # pixels; the side of the squares of background that alternate between folds
CONTACT_DISTANCE = 3  # pixels
# For `infer_background`:
BACKGROUND_EXAMPLE_COUNT = 20_000  # of annotated pixels, and of unannotated ones
MAX_OBJECT_PROBABILITY = 0.2  # of a pixel that is taken for background
MIN_NEARBY_BACKGROUND_FRACTION = 0.3  # of the pixels near objects; less indicates a dense tissue
BACKGROUND_SAMPLING_RATE = 0.25


@dataclass(frozen=True, eq=False)
class LabelledCrop:
    """Pixels at the working scale, with their `classes` (0 is unknown) and their `folds`."""

    pixels: np.ndarray
    aspect: tuple[float, ...]
    ground_truth: GroundTruth
    classes: np.ndarray
    folds: np.ndarray
    user_candidates: Regions | None
    bank: FilterBank
    cached_responses: FilterResponses | None = None
    rejections: Regions | None = None
    network_outputs: np.ndarray | None = None  # while this is referenced, `bank` reuses it

    @property
    def filter_responses(self) -> FilterResponses:
        return self.cached_responses or self.bank(self.pixels, self.aspect)

    @cached_property
    def network_background(self) -> np.ndarray | None:
        """The pixels that the generalist network takes for background, if `bank` includes it."""
        return None if self.network_outputs is None else unet.is_background(self.network_outputs)

    @cached_property
    def sampling_strata(self) -> np.ndarray:
        """`classes`, with one more for the rare pixels near a border between two objects."""
        instances, touching = self.ground_truth.labels, np.zeros(self.classes.shape, bool)
        for axis in range(instances.ndim):
            labels, touching_view = np.moveaxis(instances, axis, 0), np.moveaxis(touching, axis, 0)
            first, second = labels[:-CONTACT_DISTANCE], labels[CONTACT_DISTANCE:]
            between = (first != second) & (np.minimum(first, second) > BACKGROUND)
            for shift in range(CONTACT_DISTANCE + 1):
                touching_view[shift : len(first) + shift] |= between
        return np.where(
            touching & (self.classes > 0), np.uint8(PIXEL_CLASS_COUNT + 1), self.classes
        )

    @cached_property
    def fold_indices(self) -> list[int]:
        return np.flatnonzero(np.bincount(self.folds[self.classes > 0])).tolist()


def label_crops(
    crops: Sequence[TrainingCrop],
    bank: FilterBank,
    aspect: tuple[float, ...],
    width: float,
    memory: int,
) -> list[LabelledCrop]:
    """Read each crop, and assign a class and a fold to each of its pixels.

    Filter responses are cached between the stages if they fit in `memory` bytes.
    """
    channel_count = len(crops[0].annotation.frame.channels)
    if isinstance(bank, GeneralistBank) and channel_count > unet.INPUT_COUNT:
        pairs = ((crop.read_pixels(), crop.read_ground_truth()) for crop in crops)
        bank = replace(bank, channel_weights=fit_channel_weights(pairs))
    filter_count = len(bank.get_output_names(channel_count, len(aspect)))
    can_cache = (
        4 * filter_count * sum(prod(get_slices_shape(crop.slices)) for crop in crops) < memory
    )

    def label_crop(crop_index: int) -> tuple[LabelledCrop, np.ndarray]:
        crop = crops[crop_index]
        pixels, ground_truth = crop.read_pixels(), crop.read_ground_truth()
        classes, adjacent_labels = ground_truth.compute_pixel_classes(aspect)
        outputs = bank.compute_network_outputs(pixels) if isinstance(bank, GeneralistBank) else None
        responses = bank(pixels, aspect) if can_cache else None
        if can_hold_out_crops(len(crops)):
            folds = np.broadcast_to(np.uint8(assign_group_folds(crop_index)), classes.shape)
        else:
            labels = np.maximum(ground_truth.labels, adjacent_labels)
            folds = assign_object_folds(labels * (labels > BACKGROUND), FOLD_BLOCK_SIZE, crop_index)
        user_regions, rejections = crop.read_candidates(), crop.read_rejections()
        return LabelledCrop(
            pixels,
            aspect,
            ground_truth,
            classes,
            folds,
            user_regions,
            bank,
            responses,
            rejections,
            outputs,
        ), adjacent_labels > 0

    labelled, adjacent_maps = zip(
        *parallel.map_in_threads(label_crop, range(len(crops))), strict=True
    )
    has_background = any((crop.classes == BACKGROUND).any() for crop in labelled)
    # Scribbles never reach the pixels adjacent to an object. In a tissue, these are another object.
    adjacent_class = BACKGROUND if has_background or infer_background(labelled, width) else OUTLINE
    for crop, adjacent_labels in zip(labelled, adjacent_maps, strict=True):
        crop.classes[adjacent_labels] = adjacent_class
        if crop.network_background is not None:
            crop.classes[adjacent_labels & crop.network_background] = BACKGROUND
    return list(labelled)


def read_rejection_crop(
    crop: TrainingCrop, bank: FilterBank, aspect: tuple[float, ...]
) -> LabelledCrop:
    """Read a crop that only the scorer trains on. All its pixels are unknown, and in fold 0."""
    zeros = np.zeros(get_slices_shape(crop.slices), np.uint8)
    ground_truth = GroundTruth(zeros.astype(np.int32), np.empty(0, np.uint64))
    return LabelledCrop(
        crop.read_pixels(),
        aspect,
        ground_truth,
        zeros,
        zeros,
        crop.read_candidates(),
        bank,
        rejections=crop.read_rejections(),
    )


def infer_background(crops: Sequence[LabelledCrop], width: float) -> bool:
    """Label pixels that are unlike the objects as background, in place.

    Return whether such pixels surround the objects, which they do not in a dense tissue.
    A classifier is fitted to separate annotated from unannotated pixels. It cannot separate the
    unannotated objects, so it is confident only on background.
    """
    rng, rows, targets = np.random.default_rng(0), [], []
    for crop in crops:
        indices = sample_pixels_by_label(
            1 + (crop.classes > 0), BACKGROUND_EXAMPLE_COUNT // len(crops), rng
        )
        rows.append(take_pixels(crop.filter_responses.values, indices))
        targets.append(crop.classes.ravel()[indices] > 0)
    is_object = np.concatenate(targets).astype(np.intp)
    network = fit_network(
        np.concatenate(rows),
        np.eye(2)[is_object],
        compute_balanced_weights(is_object),
        steps=300,
        noise=0.5,
    )
    background_masks, nearby_samples = [], []
    for crop in crops:
        sigmas, is_annotated = 1 / np.array(crop.aspect), crop.classes > 0
        object_probability = gaussian_blur(
            predict_pixels(network, crop.filter_responses.values)[1], 1.5 * sigmas
        )
        is_background = ~is_annotated & (object_probability < MAX_OBJECT_PROBABILITY)
        if crop.network_background is not None:  # an object may be unlike the annotated ones
            is_background &= crop.network_background
        background_masks.append(is_background)
        annotation_density = gaussian_blur(is_annotated.astype(np.float32), sigmas * max(width, 8))
        nearby_samples.append(
            background_masks[-1][
                ~is_annotated & (annotation_density > 0) & (annotation_density < 0.1)
            ]
        )
    is_sparse = np.concatenate(nearby_samples).sum() > MIN_NEARBY_BACKGROUND_FRACTION * sum(
        map(len, nearby_samples)
    )
    for crop, mask in zip(crops, background_masks, strict=True):
        if is_sparse or crop.network_background is not None:
            is_sampled = rng.random(mask.shape, np.float32) < BACKGROUND_SAMPLING_RATE
            crop.classes[mask & is_sampled] = BACKGROUND
    return bool(is_sparse)


def take_pixels(channels: np.ndarray, indices: np.ndarray) -> np.ndarray:
    return channels.reshape(len(channels), -1).take(indices, axis=1).T
