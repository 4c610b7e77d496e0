"""Pixel classification from filter responses and second-order pooling over windows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from napari_o2p.features.feature import FilterResponses
from napari_o2p.features.filters import DIRECTIONS
from napari_o2p.kernels import parallel
from napari_o2p.learning.cross_validation import assign_contiguous_folds
from napari_o2p.learning.feature_stack import FeatureExtractor, FeatureStack, PixelExamples
from napari_o2p.learning.linear import LinearModel, compute_balanced_weights, fit_ridge
from napari_o2p.learning.network import Network, softmax
from napari_o2p.learning.network_training import fit_network
from napari_o2p.pooling.windows import get_window_count
from napari_o2p.validation import check_shape, check_value

LOGIT_SCALE = 6.0  # turns ridge scores, between about 0 and 1, into logits
PIXELS_PER_BATCH = 1 << 14
POOLED_RIDGE_STRENGTH = 0.5
PRIOR_SATURATION_FREQUENCY = 0.3  # the class frequency at which a prior is half of its limit
PRIOR_EM_STEPS = 2
MIN_RETAINED_RECALL = 0.5  # the fraction of a class's training recall that priors must retain
PRIOR_BOOST, MAX_PRIOR_BOOSTS = 1.4, 12  # the factor on the prior of a class that retains less
MAX_LOG_GAIN_STD = 0.2  # the standard deviation of the logarithm of the gain


@dataclass(frozen=True)
class TrainingSettings:
    """Hyperparameters. Scribbles need a small network and much noise; full masks the opposite."""

    steps: int = 400
    hidden: tuple[int, int] = (16, 16)
    noise: float = 0.5
    learning_rate: float = 0.02
    pooled: bool = True
    output_names: tuple[str, ...] = ()  # of the filters; if given, gain augmentation is applied


@dataclass(frozen=True)
class PixelClassifier:
    """The mean probabilities of three classifiers. Without `stacked`, only `local` is used.

    Attributes
    ----------
    extractor : FeatureExtractor
    pooled : LinearModel
        Scores the window descriptors.
    local : Network
        Takes the filter responses only.
    stacked : Network or None
        Takes the filter responses and the pooled scores. It is trained on held-out pooled scores.
    priors : (classes,) array
        Multiply the probabilities, which are trained as if classes were equally common.
    """

    extractor: FeatureExtractor
    pooled: LinearModel
    local: Network
    stacked: Network | None
    priors: np.ndarray

    def validate_shapes(self, channels: int, ndim: int, classes: int) -> None:
        filter_count = len(self.extractor.bank.get_output_names(channels, ndim))
        self.extractor.validate_filter_count(filter_count)
        size = self.extractor.projection.shape[1]
        descriptor_length = get_window_count(ndim) * size * (size + 1) // 2
        check_shape("pooled.weights", self.pooled.weights, (descriptor_length, classes))
        check_shape("priors", self.priors, (classes,))
        check_value(self.priors.min() > 0, "priors", self.priors.tolist(), "positive values")
        self.local.validate_shapes("local", filter_count, classes)
        if self.stacked is not None:
            self.stacked.validate_shapes("stacked", filter_count + classes, classes)

    @classmethod
    def from_examples(
        cls,
        examples: PixelExamples,
        class_count: int,
        extractor: FeatureExtractor,
        settings: TrainingSettings,
        weights: np.ndarray | None = None,
    ) -> PixelClassifier:
        """Train on class indices below `class_count`.

        `weights` has a value for each pixel. By default, the classes are balanced.
        """
        one_hot = np.eye(class_count, dtype=np.float32)
        pooled, held_out = fit_pooled(examples, class_count)
        labels = examples.classes[examples.cell_indices]
        weights = compute_balanced_weights(labels) if weights is None else weights

        names = extractor.bank.get_output_names(1, examples.centres.shape[1])
        directions = [names.index(name) for name in DIRECTIONS]
        filters = _augment_gain(examples.filters, labels, settings.output_names)

        def train_network(is_stacked: bool) -> Network:
            inputs = (
                np.hstack([filters, held_out[examples.cell_indices]]) if is_stacked else filters
            )
            noise = np.full(inputs.shape[1], settings.noise)
            noise[directions] *= 2  # scribbles sample few orientations
            noise *= _compute_noise_scales(inputs, labels, class_count)
            return fit_network(
                inputs,
                one_hot[labels],
                weights,
                steps=settings.steps,
                hidden=settings.hidden,
                noise=noise,
                learning_rate=settings.learning_rate,
            )

        stacked = None
        if settings.pooled:
            local, stacked = parallel.map_in_threads(train_network, [False, True])
        else:
            local = parallel.map_in_threads(train_network, [False])[0]
        return cls(extractor, pooled, local, stacked, np.ones(class_count, np.float32))

    def predict_probabilities(self, stack: FeatureStack) -> np.ndarray:
        """Return the (classes, *shape) probabilities."""
        shape = stack.shape
        scores = stack.windows.compute_scores(self.pooled.weights, self.pooled.bias, shape)
        self._combine_predictions(stack.flat_responses, scores.reshape(len(scores), -1))
        return scores

    def classify_pixels(
        self, pixels: np.ndarray, aspect: Sequence[float]
    ) -> tuple[FilterResponses, np.ndarray]:
        """Return the filter responses of `pixels`, and their probabilities."""
        stack = self.extractor(pixels, aspect)
        return stack.responses, self.predict_probabilities(stack)

    def predict_examples(self, examples: PixelExamples) -> np.ndarray:
        """Return the (classes, pixels) probabilities."""
        scores = np.ascontiguousarray(self.pooled(examples.descriptors)[examples.cell_indices].T)
        self._combine_predictions(np.ascontiguousarray(examples.filters.T), scores)
        return scores

    def _combine_predictions(self, filters: np.ndarray, scores: np.ndarray) -> None:
        """Overwrite the pooled `scores` with probabilities, in batches that fit the cache."""

        def combine_batch(start: int) -> None:
            batch = slice(start, start + PIXELS_PER_BATCH)
            total = softmax(self.local.compute_scores(filters, None, batch))
            if self.stacked:
                total += softmax(self.stacked.compute_scores(filters, scores, batch))
                total += softmax(LOGIT_SCALE * scores[:, batch])
            total *= self.priors[:, None]
            np.divide(total, total.sum(axis=0), out=scores[:, batch])

        parallel.map_in_threads(combine_batch, range(0, scores.shape[1], PIXELS_PER_BATCH))

    def with_priors(
        self, random_examples: PixelExamples, annotated: PixelExamples
    ) -> PixelClassifier:
        """Estimate class priors, since scribbles overrepresent rare classes.

        Frequencies come from expectation maximisation on `random_examples`, a sample of all pixels.
        The prior is proportional to the frequency of a rare class, and saturates for common ones:
        scribbles avoid boundaries, so a full prior would give every boundary pixel to the larger
        class, and erode thin ones. A prior is raised if its class would lose much of its recall on
        the `annotated` examples.
        """
        probabilities = self.predict_examples(random_examples)
        frequencies = np.ones((len(probabilities), 1))
        for _ in range(PRIOR_EM_STEPS):
            posterior = probabilities * frequencies
            frequencies = (posterior / posterior.sum(axis=0)).mean(axis=1, keepdims=True)
        frequency = frequencies[:, 0] + 1e-3
        priors = frequency / (frequency + PRIOR_SATURATION_FREQUENCY)

        predictions = self.predict_examples(annotated)
        labels = annotated.classes[annotated.cell_indices]

        def count_correct(factors: np.ndarray) -> np.ndarray:
            return np.bincount(
                labels, (predictions.T * factors).argmax(axis=1) == labels, len(factors)
            )

        min_correct = MIN_RETAINED_RECALL * count_correct(np.ones_like(priors))
        for _ in range(MAX_PRIOR_BOOSTS):
            is_suppressed = count_correct(priors) < min_correct
            if not is_suppressed.any():
                break
            priors[is_suppressed] *= PRIOR_BOOST
        return replace(self, priors=priors.astype(np.float32))


def fit_pooled(examples: PixelExamples, class_count: int) -> tuple[LinearModel, np.ndarray]:
    """Fit ridge regression on the window descriptors; also return each cell's held-out scores."""
    weights = compute_balanced_weights(examples.classes, np.sqrt(examples.counts))
    targets = np.eye(class_count, dtype=np.float32)[examples.classes]
    samples = examples.descriptors.copy()
    folds = assign_contiguous_folds(examples.classes)
    pooled, _, held_out = fit_ridge(samples, targets, weights, folds, [POOLED_RIDGE_STRENGTH])
    return pooled, held_out


def _augment_gain(filters: np.ndarray, labels: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """Apply a random gain and offset to each pixel's responses, to model normalization error.

    Both scale with the within-class standard deviation of the intensity, so that classes which
    differ only in brightness stay separable.
    """
    if not names:
        return filters
    is_smooth, is_tint = (np.char.startswith(names, prefix) for prefix in ("smooth", "tint"))
    intensity = filters[:, np.flatnonzero(is_smooth)[-1]]
    class_means = np.bincount(labels, intensity) / np.bincount(labels).clip(1)
    within_class_std = np.std(intensity - class_means[labels])
    draws = np.random.default_rng(0).standard_normal((2, len(filters), 1), np.float32)
    log_gains, offsets = draws * np.float32(min(2 * within_class_std, MAX_LOG_GAIN_STD))
    gains = np.exp(log_gains)
    # The other responses grow as the square root of the contrast.
    augmented = filters * np.where(is_smooth | is_tint, gains, np.sqrt(gains))
    augmented[:, is_smooth] += 0.5 * (1 - gains) + 0.4 * offsets  # the gain pivots on 0.5
    return augmented


def _compute_noise_scales(samples: np.ndarray, labels: np.ndarray, class_count: int) -> np.ndarray:
    """Return a noise factor for each feature: 1 for the three best by Fisher score, else more.

    With few scribbles and many channels, some features would otherwise fit the annotations by
    chance.
    """
    weights = np.eye(class_count, dtype=np.float32)[labels]
    weights /= weights.sum(axis=0).clip(1)
    means = weights.T @ samples
    variances = np.maximum(weights.T @ samples**2 - means**2, 0)
    squared_differences = (means[:, None] - means) ** 2
    fisher_scores = np.max(
        squared_differences / (variances[:, None] + variances + 1e-6), axis=(0, 1)
    )
    separation = fisher_scores / (2 + fisher_scores)
    return np.sqrt(np.maximum(np.sort(separation)[-3] / (separation + 0.03), 1))
