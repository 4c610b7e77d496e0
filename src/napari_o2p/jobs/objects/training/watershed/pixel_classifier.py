"""Training the pixel classifier of objects, from full masks or from a few outlines."""

from collections.abc import Sequence

import numpy as np
from scipy import special

from napari_o2p.features import unet
from napari_o2p.features.filters import DIRECTIONS, FilterBank
from napari_o2p.features.generalist import GeneralistBank
from napari_o2p.images.frames import ArrayPixelSource
from napari_o2p.jobs.objects.auto_context_stage import AutoContextStage
from napari_o2p.jobs.objects.ground_truth import UNKNOWN
from napari_o2p.jobs.objects.training.watershed.crops import LabelledCrop, take_pixels
from napari_o2p.jobs.objects.training.watershed.network_prior import (
    NetworkPrior,
    compute_network_ious,
)
from napari_o2p.kernels import parallel
from napari_o2p.learning.auto_context import PIXEL_CLASS_COUNT, compute_context, predict_pixels
from napari_o2p.learning.cross_validation import CrossValidated, cross_validate
from napari_o2p.learning.feature_stack import FeatureExtractor, sample_pixels_by_label
from napari_o2p.learning.network import Network
from napari_o2p.learning.network_training import fit_network

MAX_EXAMPLES = 240_000
CONTEXT_BANKS = {2: FilterBank(scales=4, textures=False), 3: FilterBank(scales=2, textures=False)}
HIDDEN_SIZES, WIDE_HIDDEN_SIZES = (32, 16), (64, 32)
WIDE_NETWORK_MIN_OBJECTS = 100  # from this object count, the second network is the wide one
STEP_COUNT_RANGE = (800, 6000)
EXAMPLES_PER_STEP = 40  # sets the number of optimizer steps within STEP_COUNT_RANGE
INPUT_NOISE = {10: 0.4, 300: 0.1}  # standard deviation, by object count
DIRECTION_NOISE = 3  # on oriented filters, because objects may have any orientation
LEARNING_RATE = 0.015
CLASS_WEIGHT_EXPONENT = 0.75  # from 0 for equal classes to 1 for their true frequencies
MAX_EXAMPLES_PER_STRATUM = 20_000  # in one crop
PSEUDO_LABEL_COUNT = 20_000  # unannotated pixels that the generalist network labels
PSEUDO_LABEL_GAINS = (0.25, 2.5)  # of the contrast, each for a third of them


def fit_auto_context(crops: Sequence[LabelledCrop]) -> CrossValidated[AutoContextStage]:
    aspect, bank = crops[0].aspect, crops[0].bank
    extractor, prior = fit_extractor(crops), fit_network_prior(crops)
    names = bank.get_output_names(len(crops[0].pixels), len(aspect))
    logit_columns = [names.index(name) for name in unet.CLASS_OUTPUTS if name in names]
    context_bank, max_per_stratum = (
        CONTEXT_BANKS[len(aspect)],
        min(MAX_EXAMPLES // (PIXEL_CLASS_COUNT * len(crops)), MAX_EXAMPLES_PER_STRATUM),
    )
    crop_indices = [
        sample_pixels_by_label(crop.sampling_strata, max_per_stratum, np.random.default_rng(0))
        for crop in crops
    ]
    if prior and prior.pseudo_label_weight:
        crop_indices = [
            np.append(indices, _sample_unannotated(crop, PSEUDO_LABEL_COUNT // len(crops)))
            for crop, indices in zip(crops, crop_indices, strict=True)
        ]
    pairs = list(zip(crops, crop_indices, strict=True))
    labels = np.concatenate([crop.classes.ravel()[indices] for crop, indices in pairs])
    folds = np.concatenate([crop.folds.flat[indices] for crop, indices in pairs])
    weights = np.concatenate(
        [_compute_sample_weights(crop.sampling_strata, indices) for crop, indices in pairs]
    )
    object_count = sum(len(crop.ground_truth.classes) for crop in crops)

    def fit_stage(samples: np.ndarray, hidden: tuple[int, int]) -> CrossValidated[Network]:
        noise = np.full(
            samples.shape[1],
            np.interp(np.log(object_count), np.log([*INPUT_NOISE]), [*INPUT_NOISE.values()]),
        )
        noise[np.flatnonzero(np.isin(names, DIRECTIONS + unet.FLOW_OUTPUTS))] = DIRECTION_NOISE
        steps = int(np.clip(np.count_nonzero(labels) / EXAMPLES_PER_STEP, *STEP_COUNT_RANGE))

        def fit_subset(is_training: np.ndarray) -> Network:
            subset = samples[is_training]
            network = fit_network(
                subset,
                targets[is_training],
                weights[is_training],
                steps=steps,
                hidden=hidden,
                noise=noise,
                learning_rate=LEARNING_RATE,
                offsets=prior.logit_weight * subset[:, logit_columns] if prior else None,
            )
            return (
                network.add_skip_connection(logit_columns, prior.logit_weight) if prior else network
            )

        return cross_validate(fit_subset, folds, labels)

    filter_samples = np.concatenate(
        parallel.map_in_threads(lambda pair: _take_examples(*pair), pairs)
    )
    targets = np.eye(1 + PIXEL_CLASS_COUNT, dtype=np.float32)[labels, 1:]
    if prior and (is_pseudo_label := labels == UNKNOWN).any():
        targets[is_pseudo_label] = special.softmax(
            filter_samples[is_pseudo_label][:, logit_columns], 1
        )
        total_weight = prior.pseudo_label_weight * weights[~is_pseudo_label].sum()
        weights[is_pseudo_label] = total_weight / is_pseudo_label.sum()
    with parallel.progress_range(0.1, 0.4):
        first = fit_stage(filter_samples, HIDDEN_SIZES)

    def compute_held_out_context(pair: tuple[LabelledCrop, np.ndarray]) -> np.ndarray:
        crop, indices = pair
        values, rows = (
            crop.filter_responses.values,
            np.empty(
                (len(indices), len(context_bank.get_output_names(1, len(aspect)))), np.float32
            ),
        )

        def fill_fold(fold: int) -> None:
            in_fold = crop.folds.flat[indices] == fold
            responses = compute_context(
                predict_pixels(first.by_fold[fold], values), context_bank, aspect
            )
            rows[in_fold] = take_pixels(responses, indices[in_fold])

        parallel.map_in_threads(fill_fold, crop.fold_indices)
        return rows

    with parallel.progress_range(0.4, 0.6):
        context_samples = np.concatenate(
            parallel.map_in_threads(compute_held_out_context, pairs, report_progress=True)
        )
    with parallel.progress_range(0.6, 1):
        second = fit_stage(
            np.hstack([filter_samples, context_samples]),
            WIDE_HIDDEN_SIZES
            if object_count >= WIDE_NETWORK_MIN_OBJECTS and len(aspect) == 2
            else HIDDEN_SIZES,
        )
    by_fold = {
        fold: AutoContextStage(extractor, network, context_bank, second.by_fold[fold])
        for fold, network in first.by_fold.items()
    }
    return CrossValidated(
        AutoContextStage(extractor, first.final, context_bank, second.final), by_fold
    )


def fit_extractor(crops: Sequence[LabelledCrop]) -> FeatureExtractor:
    """Fit the projection of the filters. Any outputs of the generalist network are not pooled."""
    bank, sources = crops[0].bank, [ArrayPixelSource(crop.pixels) for crop in crops]
    if not isinstance(bank, GeneralistBank):
        return FeatureExtractor.from_frames(bank, sources, crops[0].aspect)
    projection = FeatureExtractor.from_frames(bank.filter_bank, sources, crops[0].aspect).projection
    return FeatureExtractor(bank, np.insert(projection, [-1] * len(unet.OUTPUTS), 0, axis=0))


def fit_network_prior(crops: Sequence[LabelledCrop]) -> NetworkPrior | None:
    ious = [
        compute_network_ious(crop.network_outputs, crop.ground_truth)
        for crop in crops
        if crop.network_outputs is not None
    ]
    return NetworkPrior.from_ious(np.concatenate(ious)) if ious else None


def _sample_unannotated(crop: LabelledCrop, max_count: int) -> np.ndarray:
    """Return flat indices of unannotated pixels, which do not move as annotations are added."""
    indices = np.unique(np.random.default_rng(0).integers(crop.classes.size, size=max_count))
    is_unknown = crop.classes.ravel()[indices] == UNKNOWN
    return indices[is_unknown & np.isin(crop.folds.flat[indices], crop.fold_indices)]


def _take_examples(crop: LabelledCrop, indices: np.ndarray) -> np.ndarray:
    """Return the (indices, features) responses, with varied contrast at unannotated pixels.

    The classifier then follows the network on objects that are dimmer or brighter than those that
    are annotated, instead of extrapolating.
    """
    examples = take_pixels(crop.filter_responses.values, indices)
    rows = np.flatnonzero(crop.classes.ravel()[indices] == UNKNOWN)
    if isinstance(crop.bank, GeneralistBank) and len(rows):
        median = np.median(crop.pixels[:, ::4, ::4], axis=(1, 2), keepdims=True)
        for offset, gain in enumerate(PSEUDO_LABEL_GAINS):
            responses = crop.bank.filter_bank(median + gain * (crop.pixels - median)).values
            selected = rows[indices[rows] % (len(PSEUDO_LABEL_GAINS) + 1) == offset]
            examples[selected, : len(responses)] = take_pixels(responses, indices[selected])
    return examples


def _compute_sample_weights(classes: np.ndarray, indices: np.ndarray) -> np.ndarray:
    sampled_classes = classes.ravel()[indices]
    return (
        np.bincount(classes.ravel())[sampled_classes] ** CLASS_WEIGHT_EXPONENT
        / np.bincount(sampled_classes)[sampled_classes]
    )
