"""The appearance of the training images, for matched scaling and for familiarity.

Stored models depend on every constant here.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np

from napari_o2p.images.normalization.block_statistics import (
    COARSE,
    DARKEST,
    FINE,
    LEVEL,
    BlockStatistics,
)
from napari_o2p.images.normalization.illumination import Normalization
from napari_o2p.validation import check_value

EXEMPLAR_COUNT = 1024
PROBE_COUNT = 32  # blocks of each group that are compared with the exemplars
MIN_BLOCK_COUNT = 4
# What counts as one unit of distance: a tenth of the range, or 1.6 times the contrast.
LEVEL_UNIT, CONTRAST_UNIT, MIN_CONTRAST = 0.1, 0.5, 0.004
# The range of white noise is about 3 times its standard deviation in a block, and more if blurred.
WHITE_NOISE_SNR, BLURRED_NOISE_SNR, CLEAR_SIGNAL_SNR = 4.3, 10, 16
POOR_FIT_COST = 0.45  # a cost above which less likely normalizations are tried
MIN_DEBRIS_GAP = 2.5  # between the middle of the range and typical debris, in ranges
MAX_BLACK_LEVEL_SHIFT = 0.5  # how far black may move in a blank field, as a fraction of the range
COST_FLOOR = 0.1  # added to every cost, since the penalties are factors
NARROWED_PENALTY, TRIMMED_PENALTY, RESCALED_PENALTY, BLANK_PENALTY = 1.2, 1.5, 1.5, 2
MIN_COST_FOR_BLANK, MIN_COST_FOR_RESCALING = 1.5 * POOR_FIT_COST, 3 * POOR_FIT_COST
MIN_RESCALING = 3  # the ratio of levels that suggests another bit depth
SPAN_DIVISORS = (2, 3, 5)
MAX_DARK_LEVEL = 0.12  # the normalized median level of a dark-field frame
DARK_GROUND, BRIGHT_GROUND, MIN_TWO_GROUNDS_FRACTION = 0.3, 0.6, 0.85
# A frame's size is relative to that of the training frames, which count as at most this large.
LARGE_FRAME_BLOCK_COUNT = 4096
MIN_LOG2_SIZE = -2.5
# Piecewise linear functions, as the arguments of np.interp.
REFERENCE_PENALTY_BY_LOG2_SIZE = (-3, -0.5), (0.55, 1.4)
MAX_REFERENCE_COST_BY_SNR = (BLURRED_NOISE_SNR, CLEAR_SIGNAL_SNR), (1.5, 0.4)


@dataclass(frozen=True, eq=False)
class Appearance:
    """Normalized blocks of the training images.

    Attributes
    ----------
    exemplars : (blocks, 4 * channels) array
        Each channel's level, and the logarithms of its three contrasts.
    descriptors : (frames, dimensions) array
        The second-order descriptor of each sampled training frame.
    cells : int
        The median number of blocks in such a frame.
    matches : bool
        Whether each frame is matched to the exemplars.
    two_grounds : bool
        Whether it was trained on objects on both dark and bright backgrounds. See
        `_estimate_normalization`.
    """

    exemplars: np.ndarray
    descriptors: np.ndarray
    cells: int
    matches: bool
    two_grounds: bool = False

    def __post_init__(self) -> None:
        exemplars, descriptors = self.exemplars, self.descriptors
        check_value(
            exemplars.ndim == 2
            and exemplars.dtype == np.float32
            and 0 < len(exemplars) <= 4 * EXEMPLAR_COUNT,
            "appearance.exemplars",
            f"{exemplars.dtype} of shape {exemplars.shape}",
            f"a float32 matrix of 1 to {4 * EXEMPLAR_COUNT} rows",
        )
        size = len(_compute_descriptor(np.ones((6, exemplars.shape[1] // 4, 2))))
        check_value(
            descriptors.shape[1:] == (size,) and len(descriptors),
            "appearance.descriptors.shape",
            descriptors.shape,
            f"(frames, {size})",
        )
        check_value(self.cells > 0, "appearance.cells", self.cells, "a positive number")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Appearance) and all(
            np.array_equal(getattr(self, field.name), getattr(other, field.name))
            for field in fields(self)
        )

    def __hash__(self) -> int:
        return hash(self.cells)

    @classmethod
    def from_statistics(
        cls,
        frames: Sequence[BlockStatistics],
        normalizations: Sequence[Normalization],
        matches: bool,
    ) -> Appearance:
        """Sample `frames` of at least `MIN_BLOCK_COUNT` blocks, each with its normalization."""
        count = max(EXEMPLAR_COUNT // len(frames) // 8, 1)
        exemplars, descriptors = [], []
        for statistics, normalization in zip(frames, normalizations, strict=True):
            table = normalization.normalize_blocks(statistics)
            block_indices = [
                *_select_probe_blocks(table, count)[:3].ravel(),
                *_select_probe_blocks(table, 5 * count)[3],
            ]
            exemplars.append(_compute_block_features(table[..., np.unique(block_indices)]))
            descriptors.append(
                _compute_descriptor(table[..., _select_probe_blocks(table, 2 * PROBE_COUNT)])
            )
        size = int(np.median([statistics.nonuniform_values.shape[2] for statistics in frames]))
        return cls(np.vstack(exemplars), np.array(descriptors), size, matches)

    def estimate_normalization(
        self, statistics: BlockStatistics, reference: Normalization
    ) -> tuple[Normalization, float]:
        """Return a frame's normalization, which is `reference` unless matched, and familiarity.

        Familiarity falls as its blocks lie far from the exemplars and its descriptor from those of
        the training frames. Both are needed: a field of one class differs in its descriptor alone.
        """
        if statistics.nonuniform_values.shape[2] < MIN_BLOCK_COUNT:
            return reference, 0.0
        stretched = (
            _estimate_normalization(statistics, reference, self.two_grounds)
            if self.matches
            else reference
        )
        block_indices = _select_probe_blocks(
            stretched.normalize_blocks(statistics), 2 * PROBE_COUNT
        )
        normalization = (
            self._match_reference(statistics, block_indices[:, ::2], reference, stretched)
            if self.matches
            else reference
        )
        probe = normalization.normalize_blocks(statistics, block_indices)
        distance = np.linalg.norm(self.descriptors - _compute_descriptor(probe), axis=1).min()
        return normalization, 0.5 ** float(distance * self._compute_cost(probe[..., ::2]))

    def _match_reference(
        self,
        statistics: BlockStatistics,
        block_indices: np.ndarray,
        reference: Normalization,
        stretched: Normalization,
    ) -> Normalization:
        """Return the normalization that makes the probe blocks most like the exemplars.

        A frame's own range, `stretched`, is right if it shows what the training images show. If it
        shows only a part of that, such as one class or nothing, `reference` fits better.
        """

        def compute_cost(normalization: Normalization) -> float:
            return (
                self._compute_cost(normalization.normalize_blocks(statistics, block_indices))
                + COST_FLOOR
            )

        # A field that is much smaller than the training images more likely shows only a part.
        log2_size = np.log2(
            statistics.nonuniform_values.shape[2] / min(self.cells, LARGE_FRAME_BLOCK_COUNT)
        )
        costs = {
            reference: compute_cost(reference)
            * float(np.interp(log2_size, *REFERENCE_PENALTY_BY_LOG2_SIZE))
        }
        snr, ratios = _estimate_snr(statistics, stretched), stretched.span / reference.span
        if snr > WHITE_NOISE_SNR:
            costs[stretched] = compute_cost(stretched)
            if (is_faint := ratios < ratios.max() / 2).any():  # such a channel may be empty
                spans = np.where(is_faint, reference.span * ratios.max(), stretched.span)
                balanced = replace(stretched, high=stretched.low + spans)
                costs[balanced] = compute_cost(balanced)
        if (
            snr > CLEAR_SIGNAL_SNR
            and min(costs.values()) > POOR_FIT_COST
            and _estimate_background_level(statistics, stretched) < MAX_DARK_LEVEL
        ):
            # A few objects may be much brighter than the rest, as mitotic nuclei are.
            for narrowed in (
                replace(stretched, high=stretched.low + stretched.span / n) for n in SPAN_DIVISORS
            ):
                costs[narrowed] = NARROWED_PENALTY * compute_cost(narrowed)
        if min(costs.values()) > POOR_FIT_COST and (inliers := statistics.remove_outliers()):
            # Debris or padding may have set the range.
            trimmed = _estimate_normalization(inliers, reference, self.two_grounds)
            # Sparse objects are outliers too, but unlike debris they have no gap to the rest.
            extremes = trimmed.normalize_blocks(statistics)[DARKEST:FINE][
                ..., ~inliers.nonuniform_mask[statistics.nonuniform_mask]
            ]
            is_debris = np.median(np.abs(extremes - 0.5).max(axis=(0, 1))) > MIN_DEBRIS_GAP
            if is_debris and _estimate_snr(inliers, trimmed) > WHITE_NOISE_SNR:
                table = trimmed.normalize_blocks(inliers)
                costs[trimmed] = TRIMMED_PENALTY * (
                    self._compute_cost(table[..., _select_probe_blocks(table, PROBE_COUNT)])
                    + COST_FLOOR
                )
        if snr < BLURRED_NOISE_SNR and min(costs.values()) > MIN_COST_FOR_BLANK:
            blank = self._normalize_as_blank(statistics)
            if (
                np.abs(blank.low / blank.span - reference.low / reference.span).max()
                < MAX_BLACK_LEVEL_SHIFT
            ):
                costs[blank] = BLANK_PENALTY * compute_cost(blank)
        if min(costs.values()) > MIN_COST_FOR_RESCALING and (
            rescaled := self._rescale_reference(statistics, reference)
        ):
            costs[rescaled] = RESCALED_PENALTY * compute_cost(rescaled)
        # Faded objects fit badly in any range, since stretching amplifies the noise. So a clear
        # signal in a large, dark field stays faint only if the reference fits well.
        max_cost = np.interp(snr, *MAX_REFERENCE_COST_BY_SNR)
        is_unexplained = stretched in costs and costs[reference] > max_cost
        if (
            is_unexplained
            and log2_size > MIN_LOG2_SIZE
            and _estimate_background_level(statistics, reference) < MAX_DARK_LEVEL
        ):
            del costs[reference]
        return min(costs, key=costs.__getitem__)

    @cached_property
    def _squared_norms(self) -> np.ndarray:
        return np.einsum("ij,ij->i", self.exemplars, self.exemplars)

    def _compute_cost(self, probe: np.ndarray) -> float:
        """Return the distance to the nearest exemplars, over all groups and in the worst one."""
        features = _compute_block_features(probe)
        squares = features @ (-2 * self.exemplars.T)
        squares += self._squared_norms
        norms = np.einsum("ij,ij->i", features, features)
        nearest = np.maximum(squares.min(axis=1) + norms, 0) * (4 / features.shape[1])
        groups = np.log1p(nearest).reshape(probe.shape[2:]).mean(axis=1)
        return float(groups.mean() + groups.max()) / 2

    def _rescale_reference(
        self, statistics: BlockStatistics, reference: Normalization
    ) -> Normalization | None:
        """Return `reference` at another bit depth, if the frame's level suggests one."""
        level = LEVEL_UNIT * np.median(self.exemplars[:, : len(reference.low)], axis=0)
        training_level = np.sum(reference.low + level * reference.span)
        frame_level = np.median(statistics.nonuniform_values[LEVEL], axis=1).sum()
        if (
            min(training_level, frame_level) <= 0
            or 1 / MIN_RESCALING < frame_level / training_level < MIN_RESCALING
        ):
            return None
        return Normalization(
            reference.low * (frame_level / training_level),
            reference.high * (frame_level / training_level),
        )

    def _normalize_as_blank(self, statistics: BlockStatistics) -> Normalization:
        """Return the normalization that maps a frame to the training images' background."""
        rows = self.exemplars.reshape(len(self.exemplars), 4, -1)
        background = rows[np.argsort(rows[:, 3].sum(axis=1))[: len(rows) // 4 + 1]]
        level, fine = np.quantile(background[:, :2], 0.5, axis=0, method="lower").astype(float)
        noise = np.maximum(np.exp(fine * CONTRAST_UNIT) - MIN_CONTRAST, MIN_CONTRAST / 4)
        medians = np.median(statistics.nonuniform_values, axis=2)
        span = (
            np.where(medians[FINE] > 0, medians[FINE], statistics.nonuniform_values[FINE:].max())
            / noise
        )
        low = medians[LEVEL] - level * LEVEL_UNIT * span
        return Normalization(low, low + span)


def fit_reference(
    frames: Sequence[BlockStatistics], pooled: Normalization, objects: bool
) -> tuple[Normalization, Appearance]:
    """Return the reference normalization of training `frames`, and their matched appearance.

    Those of the highest SNR are assumed to show every class, and the rest are matched to them.
    With `objects`, the median level of a frame is taken as its background.
    """
    normalizations = [Normalization.from_statistics(statistics, pooled) for statistics in frames]
    snr = np.array([_estimate_snr(*pair) for pair in zip(frames, normalizations, strict=True)])
    clear_indices = np.flatnonzero(snr > np.clip(snr.max() / 3, WHITE_NOISE_SNR, BLURRED_NOISE_SNR))
    if not len(clear_indices):
        return pooled, Appearance.from_statistics(frames, [pooled] * len(frames), False)
    background_levels = np.array(
        [_estimate_background_level(frames[n], normalizations[n]) for n in clear_indices.tolist()]
    )
    dark, bright = (
        np.mean(background_levels < DARK_GROUND),
        np.mean(background_levels > BRIGHT_GROUND),
    )
    has_two_grounds = bool(
        objects and dark > 0 and bright > 0 and dark + bright > MIN_TWO_GROUNDS_FRACTION
    )
    if has_two_grounds:
        normalizations = [
            _estimate_normalization(statistics, pooled, True) for statistics in frames
        ]
    spans = np.array([normalizations[n].span for n in clear_indices])
    distances = np.abs(np.log2(spans / np.quantile(spans, 0.7, axis=0, method="higher"))).max(
        axis=1
    )
    complete_indices = clear_indices[distances <= max(1, distances.min())].tolist()
    low, span = np.median(
        [(normalizations[n].low, normalizations[n].span) for n in complete_indices], axis=0
    )
    reference = Normalization(low, low + span)
    appearance = Appearance.from_statistics(
        [frames[n] for n in complete_indices], [normalizations[n] for n in complete_indices], True
    )
    appearance = replace(appearance, two_grounds=has_two_grounds)
    if len(complete_indices) < len(frames):
        for n in set(range(len(frames))) - set(complete_indices):
            normalizations[n] = appearance.estimate_normalization(frames[n], reference)[0]
        appearance = replace(
            Appearance.from_statistics(frames, normalizations, True), two_grounds=has_two_grounds
        )
    return reference, appearance


def _estimate_normalization(
    statistics: BlockStatistics, reference: Normalization, has_two_grounds: bool
) -> Normalization:
    """Stretch a frame to 0 to 1 or, with `has_two_grounds`, a bright one to 0.5 to 1.5.

    One frame's bright background would otherwise look like another's objects.
    """
    normalization = Normalization.from_statistics(statistics, reference)
    if has_two_grounds and _estimate_background_level(statistics, normalization) > 0.5:
        return replace(
            normalization,
            low=normalization.low - normalization.span / 2,
            high=normalization.high - normalization.span / 2,
        )
    return normalization


def _estimate_background_level(statistics: BlockStatistics, normalization: Normalization) -> float:
    return float(np.median(normalization.normalize_blocks(statistics)[LEVEL].mean(axis=0)))


def _estimate_snr(statistics: BlockStatistics, normalization: Normalization) -> float:
    """Return the range of the best channel, in units of its noise."""
    deviations = np.linalg.norm(statistics.nonuniform_values[FINE:], axis=0)
    noise = np.sort(deviations, axis=1)[:, deviations.shape[1] // 4]
    is_varying = statistics.nonuniform_values[FINE:].any(axis=(0, 2))
    return float(
        np.max(is_varying * normalization.span / np.maximum(noise, 1e-3 * normalization.span))
    )


def _select_probe_blocks(table: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of `count` blocks in four groups: dark, bright, high-contrast and any.

    The objects may cover very little of a frame, and must count nevertheless.
    """
    size = table.shape[2]
    keys = [-table[LEVEL].min(axis=0), table[LEVEL].max(axis=0), table[COARSE].sum(axis=0)]
    orders = [np.argsort(-key.astype(np.float32)) for key in keys]
    groups = [*(order[: max(size // 32, 6)] for order in orders), orders[1]]
    return np.array(
        [group[(2 * np.arange(count) + 1) * len(group) // (2 * count)] for group in groups]
    )


def _compute_block_features(table: np.ndarray) -> np.ndarray:
    levels = table[:1].clip(-1e3, 1e3) / LEVEL_UNIT
    contrasts = np.log(table[FINE:] + MIN_CONTRAST) / CONTRAST_UNIT
    return np.vstack([levels, contrasts]).reshape(4 * table.shape[1], -1).T.astype(np.float32, "C")


def _compute_descriptor(probe: np.ndarray) -> np.ndarray:
    """Return the log covariance and mean of blocks' level, contrast, sharpness and colour."""
    features = _compute_block_features(probe).reshape(-1, 4, probe.shape[1]).astype(float)
    level, fine, medium, coarse = features.mean(axis=2).T
    colours = features[:, 0, :3].T - level
    rows = np.vstack([level / 2, coarse / 2, 2 * (fine - medium), 2 * (medium - coarse), colours])
    values, vectors = np.linalg.eigh(np.cov(rows) + 0.05 * np.eye(len(rows)))
    logarithm = (vectors * np.log(values)) @ vectors.T
    return np.append(logarithm / 2, rows.mean(axis=1)).astype(np.float32)
