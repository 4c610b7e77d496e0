"""The stages of training with min-cuts: pixels, borders, the ranker, the scorer, the threshold."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from napari_o2p.features.filters import FilterBank
from napari_o2p.images.frames import ArrayPixelSource
from napari_o2p.jobs.objects.cpmc.pixel_stage import PooledWindowStage
from napari_o2p.jobs.objects.cpmc.scoring import (
    CandidateDescriber,
    DescriptorBlocks,
    OverlapRegressor,
)
from napari_o2p.jobs.objects.ground_truth import BACKGROUND, UNKNOWN, GroundTruth
from napari_o2p.jobs.objects.training.annotations import (
    MAX_TRAINING_PIXELS,
    AnnotationSet,
    TrainingCrop,
)
from napari_o2p.jobs.objects.training.cpmc.regression import (
    DescribedBatch,
    fit_ridge_regressors,
    fit_svr_with_mining,
    get_max_examples,
)
from napari_o2p.jobs.objects.training.rejections import apply_rejections
from napari_o2p.jobs.objects.training.threshold import FittedStages, HeldOutPrediction
from napari_o2p.kernels import parallel
from napari_o2p.learning.auto_context import PIXEL_CLASS_COUNT
from napari_o2p.learning.cross_validation import (
    FOLD_COUNT,
    CrossValidated,
    FoldSplitter,
    can_hold_out_crops,
    cross_validate,
)
from napari_o2p.learning.feature_stack import (
    FeatureExtractor,
    PixelExamples,
    sample_pixels_by_label,
)
from napari_o2p.learning.linear import LinearModel
from napari_o2p.learning.network import Network
from napari_o2p.learning.pixels import PixelClassifier, TrainingSettings
from napari_o2p.pooling.descriptors import Describer
from napari_o2p.proposals.candidates import Candidates, PixelMaps, collect_candidates, estimate_iou
from napari_o2p.proposals.cpmc.generator import (
    CpmcGenerator,
    CpmcRanker,
    CpmcSearch,
    SearchSettings,
    SuperpixelImage,
)
from napari_o2p.proposals.training import (
    LabelledImage,
    fit_borders,
    fit_ranker,
    select_ranking_examples,
)
from napari_o2p.regions import Regions

MAX_SCORING_PIXELS = 1e9  # streamed past the scorer
MAX_PIXEL_EXAMPLES = 240_000
MAX_RANKING_EXAMPLES = 120_000
BACKGROUND_CONFIDENCE = 0.8  # the probability from which an unannotated pixel counts as background
PRIOR_THRESHOLD = 0.45
HIDDEN_SIZES = (16, 16)
THRESHOLD_PRIOR_STRENGTH = 0.2
MIN_FOLD_BLOCK_SIZE, FOLD_BLOCK_DIAMETERS = 48, 3  # pixels; diameters of the smallest objects
MAX_EXAMPLES_PER_CLASS = 12_000  # in one crop
EXAMPLES_PER_STEP, STEP_COUNT_RANGE = 40, (600, 4000)  # of the pixel classifier's optimizer
MIN_POSITIVE_IOU = 0.3
ZONE_DIMS = 700  # an upper estimate of the length of the blocks other than the descriptors
ISOTROPIC_ASPECT = (1.0, 1.0)


@dataclass(frozen=True)
class PredictedCrop:
    """A crop with the outputs of a pixel classifier that was not trained there."""

    crop: TrainingCrop
    maps: PixelMaps
    ground_truth: GroundTruth
    labelled: LabelledImage


@dataclass(frozen=True)
class RankedCrop(PredictedCrop):
    """With candidates, whose ranks were held out, and their folds."""

    describer: CandidateDescriber
    candidates: Candidates
    folds: np.ndarray

    def compute_targets(
        self, regions: Regions, classes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each region's best IoU with an object of each class, and whether that is known."""
        overlaps, trusted = self.labelled.compute_ious(regions)
        columns = np.append([0, 0], np.searchsorted(classes, self.ground_truth.classes))
        targets = np.zeros((len(regions), len(classes)), np.float32)
        np.maximum.at(targets, (overlaps.row, columns[overlaps.col]), overlaps.data)
        return targets, trusted

    def compute_examples(self, classes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return `compute_targets` of the candidates given the rejections, and sampling weights."""
        regions = self.candidates.regions
        targets, trusted = self.compute_targets(regions, classes)
        # Candidates with a high IoU or an early rank decide the result, so they are sampled most.
        weights = (0.15 + targets.max(axis=1) ** 2) / np.sqrt(5 + np.arange(len(targets)))
        return apply_rejections(regions, self.crop.read_rejections(), targets, trusted, weights)


def fit_cpmc_stages(
    annotations: AnnotationSet,
    search: SearchSettings,
    blocks: DescriptorBlocks,
    classes: np.ndarray,
) -> FittedStages:
    crops, scoring_crops = (
        annotations.select_crops(MAX_TRAINING_PIXELS),
        annotations.select_crops(MAX_SCORING_PIXELS),
    )
    scoring_crops += annotations.select_rejection_crops(scoring_crops)
    crop_indices = {
        crop: index for crop_list in (scoring_crops, crops) for index, crop in enumerate(crop_list)
    }
    folds = FoldSplitter(
        crop_indices,
        can_hold_out_crops(len(crops)),
        max(MIN_FOLD_BLOCK_SIZE, FOLD_BLOCK_DIAMETERS * min(search.sizes, default=32)),
    )
    with parallel.progress_range(0, 0.2):
        classifiers = fit_classifiers(crops, folds, thickness=int(search.step > 5))

    def predict_held_out(crop: TrainingCrop) -> PredictedCrop:
        return predict_crop(crop, classifiers, folds, search)

    with parallel.progress_range(0.2, 0.25):
        predicted = parallel.map_in_threads(predict_held_out, crops, report_progress=True)
    with parallel.progress_range(0.25, 0.35):
        borders = fit_borders([crop_result.labelled for crop_result in predicted], HIDDEN_SIZES)
    with parallel.progress_range(0.35, 0.5):
        searches = [
            CpmcSearch(crop_result.labelled.superpixels, borders) for crop_result in predicted
        ]
        rankers = fit_rankers(predicted, searches, folds)

    def rank_held_out(crop_result: PredictedCrop, cpmc_search: CpmcSearch) -> RankedCrop:
        describer = CandidateDescriber(blocks, crop_result.maps)
        return rank_crop(crop_result, cpmc_search, rankers, folds, describer)

    pairs = list(zip(predicted, searches, strict=True))
    ranked_crops = dict(
        zip(crops, parallel.map_in_threads(lambda pair: rank_held_out(*pair), pairs), strict=True)
    )
    del pairs, searches

    def get_ranked_crop(crop_index: int) -> RankedCrop:
        if scoring_crops[crop_index] in ranked_crops:
            return ranked_crops[scoring_crops[crop_index]]
        crop_result = predict_held_out(scoring_crops[crop_index])
        return rank_held_out(crop_result, CpmcSearch(crop_result.labelled.superpixels, borders))

    with parallel.progress_range(0.5, 0.9):
        if blocks.zones:
            scorers = fit_ridge_scorers(get_ranked_crop, len(scoring_crops), classes, folds)
        else:
            scorers = fit_svr_with_mining(
                lambda index: collect_paper_examples(get_ranked_crop(index), classes, folds),
                len(scoring_crops),
            )
    with parallel.progress_range(0.9, 1):
        predictions = parallel.map_in_threads(
            lambda crop_result: score_held_out(crop_result, scorers, classes),
            [*ranked_crops.values()],
        )
        counts = parallel.map_in_threads(
            lambda prediction: prediction.count_matches(classes), predictions
        )
    # Where objects are counted, their area would set the threshold too low.
    total = sum(counts[1:], counts[0])
    threshold_index = total.select_threshold(
        PRIOR_THRESHOLD, THRESHOLD_PRIOR_STRENGTH, by_area=search.photo
    )
    generator, scorer = (
        CpmcGenerator(search, borders, rankers.final),
        OverlapRegressor(blocks, scorers.final),
    )
    held_out = "image" if folds.by_image else "block"
    stage = PooledWindowStage(**vars(classifiers.final))
    return FittedStages(stage, generator, scorer, total, threshold_index, held_out, predictions)


def fit_classifiers(
    crops: Sequence[TrainingCrop], folds: FoldSplitter, thickness: int
) -> CrossValidated[PixelClassifier]:
    extractor = FeatureExtractor.from_frames(
        FilterBank(), [c.annotation.frame for c in crops], ISOTROPIC_ASPECT
    )
    max_per_class = min(
        MAX_PIXEL_EXAMPLES // (PIXEL_CLASS_COUNT * len(crops)), MAX_EXAMPLES_PER_CLASS
    )

    def sample_crop(crop: TrainingCrop) -> tuple[PixelExamples, np.ndarray, np.ndarray]:
        pixel_classes, adjacent_labels = crop.read_ground_truth().compute_pixel_classes(
            ISOTROPIC_ASPECT, thickness
        )
        pixel_classes[adjacent_labels > 0] = BACKGROUND  # likely, and rarely annotated
        indices = sample_pixels_by_label(pixel_classes, max_per_class, np.random.default_rng(0))
        sampled_classes = pixel_classes.ravel()[indices] - 1
        examples = extractor(crop.read_pixels(), ISOTROPIC_ASPECT).extract_examples(
            indices, sampled_classes
        )
        # The root gives the geometric mean of equal and true class frequencies.
        inverse_rates = (
            np.bincount(pixel_classes.ravel())[sampled_classes + 1]
            / np.bincount(sampled_classes)[sampled_classes]
        )
        return examples, np.sqrt(inverse_rates), folds.assign_folds(crop, examples.centres)

    parts, *columns = zip(*parallel.map_in_threads(sample_crop, crops), strict=True)
    examples, (weights, fold_indices) = (
        PixelExamples.concatenate(parts),
        map(np.concatenate, columns),
    )
    del parts
    settings = TrainingSettings(
        steps=int(np.clip(len(weights) / EXAMPLES_PER_STEP, *STEP_COUNT_RANGE)),
        hidden=(32, 16),
        noise=0.1 if folds.by_image else 0.2,
        learning_rate=0.01,
        # In one or two images, window statistics mostly learn where the labelled objects are.
        pooled=folds.by_image,
    )

    def fit_subset(is_training: np.ndarray) -> PixelClassifier:
        pixel_weights = weights[is_training[examples.cell_indices]]
        return PixelClassifier.from_examples(
            examples[is_training], PIXEL_CLASS_COUNT, extractor, settings, pixel_weights
        )

    return cross_validate(fit_subset, fold_indices, examples.classes, FOLD_COUNT)


def predict_crop(
    crop: TrainingCrop,
    classifiers: CrossValidated[PixelClassifier],
    folds: FoldSplitter,
    search: SearchSettings,
) -> PredictedCrop:
    pixels, ground_truth = crop.read_pixels(), crop.read_ground_truth()
    stack = classifiers.final.extractor(pixels, ISOTROPIC_ASPECT)
    if folds.by_image:
        probabilities = classifiers.by_fold[folds.get_crop_fold(crop)].predict_probabilities(stack)
    else:
        fold_indices = folds.assign_folds(crop, np.moveaxis(np.indices(stack.shape), 0, -1))
        by_fold = [
            classifier.predict_probabilities(stack) for classifier in classifiers.by_fold.values()
        ]
        probabilities = np.choose(fold_indices, by_fold)
    superpixels = SuperpixelImage.from_pixels(search, pixels, stack.responses, probabilities)
    # Without this, no candidate on unannotated background would count as a false positive.
    is_background = (ground_truth.labels == UNKNOWN) & (probabilities[0] > BACKGROUND_CONFIDENCE)
    labelled = LabelledImage(superpixels, np.where(is_background, BACKGROUND, ground_truth.labels))
    projection = classifiers.final.extractor.projection
    maps = PixelMaps(pixels, stack.responses, projection, probabilities, ISOTROPIC_ASPECT)
    return PredictedCrop(crop, maps, ground_truth, labelled)


def fit_rankers(
    predicted: Sequence[PredictedCrop], searches: Sequence[CpmcSearch], folds: FoldSplitter
) -> CrossValidated[Network]:
    def collect_examples(index: int) -> tuple[np.ndarray, ...]:
        crop_result, (regions, features) = predicted[index], searches[index].segments
        max_count = MAX_RANKING_EXAMPLES // len(predicted)
        selected, overlaps, weights = select_ranking_examples(
            crop_result.labelled, regions, max_count
        )
        return (
            features[selected],
            overlaps,
            weights,
            folds.assign_folds(crop_result.crop, regions.centroids_and_covariances[0][selected]),
        )

    columns = zip(
        *parallel.map_in_threads(collect_examples, range(len(predicted)), report_progress=True),
        strict=True,
    )
    features, overlaps, weights, fold_indices = map(np.concatenate, columns)
    if not (overlaps > MIN_POSITIVE_IOU).any():
        raise ValueError(
            "No proposal comes near a labelled object. Check that the labels fill whole "
            "objects that are at least 4 pixels wide, and that they belong to these images."
        )

    def fit_subset(selected: np.ndarray) -> Network:
        return fit_ranker(features[selected], overlaps[selected], weights[selected], HIDDEN_SIZES)

    rankers = cross_validate(fit_subset, fold_indices, overlaps > MIN_POSITIVE_IOU, FOLD_COUNT)
    # On unseen stains, the ensemble has less variance than any of its members.
    return replace(rankers, final=Network.from_ensemble([*rankers.by_fold.values(), rankers.final]))


def rank_crop(
    crop_result: PredictedCrop,
    search: CpmcSearch,
    rankers: CrossValidated[Network],
    folds: FoldSplitter,
    describer: CandidateDescriber,
) -> RankedCrop:
    crop, user_candidates = crop_result.crop, crop_result.crop.annotation.candidates
    network = rankers.by_fold[folds.get_crop_fold(crop)] if folds.by_image else rankers.final
    candidates = collect_candidates(
        CpmcRanker(search, network), crop.read_candidates(), user_candidates.propose
    )
    fold_indices = folds.assign_folds(crop, candidates.regions.centroids_and_covariances[0])
    ranks = [estimate_iou(ranker, candidates.features) for ranker in rankers.by_fold.values()]
    held_out = replace(candidates, ranks=np.choose(fold_indices, ranks))
    return RankedCrop(
        **vars(crop_result), describer=describer, candidates=held_out, folds=fold_indices
    )


def fit_ridge_scorers(
    get_ranked_crop: Callable[[int], RankedCrop],
    crop_count: int,
    classes: np.ndarray,
    folds: FoldSplitter,
) -> CrossValidated[LinearModel]:
    first = get_ranked_crop(0)
    blocks, channels = first.describer.blocks, len(first.maps.pixels)
    blank = ArrayPixelSource(np.zeros((channels, 1, 1), np.float32))
    dims = sum(
        sum(Describer(settings, blank, channels).block_sizes) for settings in blocks.descriptors
    )
    max_per_crop = max(2, get_max_examples(dims + ZONE_DIMS) // crop_count)

    def describe_crop(crop_index: int) -> DescribedBatch:
        crop_result = get_ranked_crop(crop_index) if crop_index else first
        targets, trusted, weights = crop_result.compute_examples(classes)
        random_keys = np.random.default_rng(folds.crop_indices[crop_result.crop]).random(
            len(targets)
        )
        selected = np.argsort(-weights * trusted * random_keys)[: min(max_per_crop, trusted.sum())]
        return DescribedBatch(
            crop_result.describer(crop_result.candidates[selected]),
            targets[selected],
            crop_result.folds[selected],
        )

    with parallel.progress_range(0, 0.75):
        batches = parallel.map_in_threads(describe_crop, range(crop_count), report_progress=True)
    if not any(batch.targets.any() for batch in batches):
        raise ValueError("No candidate overlaps a labelled object. Label more objects.")
    with parallel.progress_range(0.75, 1):
        return fit_ridge_regressors(batches, blocks.block_gains)


def collect_paper_examples(
    crop_result: RankedCrop, classes: np.ndarray, folds: FoldSplitter
) -> DescribedBatch:
    """Describe the proposals, the annotated masks, and those masks mirrored."""
    labels = crop_result.ground_truth.labels * (crop_result.ground_truth.labels > BACKGROUND)
    targets, trusted, _ = crop_result.compute_examples(classes)
    objects, pixels = Regions.from_labels(labels), crop_result.maps.pixels
    region_sets = [
        (pixels, crop_result.candidates.regions[trusted]),
        (pixels, objects),
        (pixels[..., ::-1], Regions.from_labels(labels[:, ::-1])),
    ]
    blocks = zip(
        *(crop_result.describer.blocks.describe_regions(*pair) for pair in region_sets), strict=True
    )
    object_targets, fold_indices = (
        crop_result.compute_targets(objects, classes)[0],
        folds.assign_folds(crop_result.crop, objects.centroids_and_covariances[0]),
    )
    return DescribedBatch(
        list(map(np.concatenate, blocks)),
        np.concatenate([targets[trusted], object_targets, object_targets]),
        np.concatenate([crop_result.folds[trusted], fold_indices, fold_indices]),
    )


def score_held_out(
    crop_result: RankedCrop, scorers: CrossValidated[LinearModel], classes: np.ndarray
) -> HeldOutPrediction:
    """Score a crop's candidates with scorers that did not see them."""
    regions = crop_result.candidates.regions
    scores = np.zeros((len(regions), len(classes)), np.float32)
    for fold in np.unique(crop_result.folds).tolist():
        in_fold, scorer = crop_result.folds == fold, scorers.by_fold.get(fold, scorers.final)
        scores[in_fold] = crop_result.describer.score_candidates(
            scorer, crop_result.candidates[in_fold]
        )
    ground_truth = replace(crop_result.ground_truth, labels=crop_result.labelled.labels)
    return HeldOutPrediction(crop_result.crop, regions, scores, ground_truth)
