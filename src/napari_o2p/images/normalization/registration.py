"""Mapping a frame's background tiles onto the training exemplars, by iterative closest points."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from napari_o2p.images.normalization.background import (
    LOG_NOISE_TOLERANCES,
    MIN_LEVEL_TOLERANCE,
    BackgroundModel,
    BackgroundTiles,
)
from napari_o2p.images.normalization.illumination import Normalization, compute_shading_basis

# A tile's cost rises from 0 to 1 with its squared distance from the nearest exemplar.
HALF_COST_SQUARED_DISTANCE = 2.0
TILE_GROUP_COUNT, EXEMPLAR_GROUP_COUNT = 4, 8  # each pair of groups gives a start
SCREENING_STEP = 3  # starts are ranked on every third tile
REFINED_START_COUNT = 2
MAX_ITERATIONS = 8
MIN_COST_DECREASE = 0.002  # in one iteration
MAX_SHADING = 1.5  # in the logarithm of the brightness, across the frame
SHADING_RIDGE = 1e-3
TREND_TOLERANCE = 0.02  # in the logarithm of the level; smaller residuals have equal weights
MIN_SIGNIFICANT_LEVEL = 2  # in level tolerances above black; a lower level shows no gain
TINY = 1e-30


class Hypothesis(NamedTuple):
    """The free parameters of a change.

    With `per_channel`, each channel has its own gain. With `shot_noise`, the noise grows as the
    square root of the gain, as it does with the exposure.
    """

    gain: bool = True
    per_channel: bool = False
    offset: bool = False
    shading: bool = False
    shot_noise: bool = False

    @property
    def noise_exponent(self) -> float:
        return 0.5 if self.shot_noise else 1.0


@dataclass(frozen=True, eq=False)
class AcquisitionChange:
    """Intensities are ``(trained + offset) * exp(log_gain + shading @ basis)``.

    Attributes
    ----------
    log_gain, offset : (channels,) arrays
        The offset is a fraction of the training range.
    shading : (5,) array
        The weights of a slope along z, and of `compute_shading_basis` along y and along x.
    log_noise_gain : (channels,) array
        Takes the place of `log_gain` for the noise.
    """

    log_gain: np.ndarray
    offset: np.ndarray
    shading: np.ndarray
    log_noise_gain: np.ndarray

    @classmethod
    def create_identity(cls, channel_count: int) -> AcquisitionChange:
        zeros = np.zeros(channel_count)
        return cls(zeros, zeros, np.zeros(5), zeros)

    def get_normalization(self, reference: Normalization) -> Normalization:
        """Return the normalization that undoes this change, and then applies `reference`."""
        gain, shift = np.exp(self.log_gain), self.offset * reference.span
        z_slope, in_plane = self.shading[0], self.shading[1:].reshape(2, 2)
        attenuation = np.outer([z_slope, 0, -0.5, 0.5], np.ones(len(gain)))
        return Normalization(
            (reference.low + shift) * gain,
            (reference.high + shift) * gain,
            in_plane if in_plane.any() else None,
            attenuation if z_slope else None,
        )


class Match(NamedTuple):
    """A change, and each tile's nearest exemplar and cost once that change is undone."""

    change: AcquisitionChange
    exemplar_indices: np.ndarray
    costs: np.ndarray

    @property
    def mean_cost(self) -> float:
        return float(self.costs.mean())

    @property
    def weights(self) -> np.ndarray:
        """The tiles' weights in a robust mean."""
        weights = (1.001 - self.costs) ** 2
        return weights / weights.sum()


def compute_cost(squared_distances: np.ndarray) -> np.ndarray:
    return squared_distances / (squared_distances + HALF_COST_SQUARED_DISTANCE)


class Registration:
    """Fits changes to the background `tiles` of one frame.

    Its levels are fractions of the training range above `black_level`, which is a raw 0.
    """

    def __init__(
        self, model: BackgroundModel, tiles: BackgroundTiles, black_level: np.ndarray
    ) -> None:
        self.model, self.tiles = model, tiles
        self.levels, self.exemplar_levels = tiles.levels - black_level, model.levels - black_level
        self.level_tolerance = model.compute_level_tolerance(black_level)
        self._log_noise = np.log(np.maximum(tiles.noise, TINY))
        self._log_floor = np.log(model.noise_floor)
        self._exemplar_log_noise = np.log(np.maximum(model.noise, model.noise_floor))
        self._noise_tolerance = np.array(LOG_NOISE_TOLERANCES)[:, None]
        z, y, x = tiles.coordinates.T
        self.basis = np.column_stack([z, compute_shading_basis(y), compute_shading_basis(x)])
        self._design = np.column_stack([np.ones(len(tiles)), self.basis])
        self._level_origin = self.exemplar_levels.mean(axis=0)
        self._exemplars = self._compute_features(self.exemplar_levels, self._exemplar_log_noise)
        norms = np.square(self._exemplars).sum(axis=1)
        self._search_matrix = np.vstack([-2 * self._exemplars.T, norms])

    def _compute_features(self, levels: np.ndarray, log_noise: np.ndarray) -> np.ndarray:
        """Return coordinates whose squared distance is the mean over the channels."""
        scaled_levels = ((levels - self._level_origin) / self.level_tolerance).clip(-1e6, 1e6)
        scaled_noise = np.maximum(log_noise - self._log_floor, 0) / self._noise_tolerance
        features = np.hstack([scaled_levels, scaled_noise.reshape(len(levels), -1)])
        return (features / np.sqrt(levels.shape[1])).astype(np.float32)

    def _find_nearest(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the index of the exemplar nearest to each row of `features`, and its cost."""
        homogeneous = np.hstack([features, np.ones((len(features), 1), np.float32)])
        indices = (homogeneous @ self._search_matrix).argmin(axis=1)
        differences = features - self._exemplars[indices]
        return indices, compute_cost(np.square(differences, dtype=float).sum(axis=1))

    def undo_change(self, change: AcquisitionChange) -> tuple[np.ndarray, np.ndarray]:
        """Return the tiles' levels and the logarithm of their noise, as without `change`."""
        log_shading = (self.basis @ change.shading)[:, None]
        levels = self.levels * np.exp(-change.log_gain - log_shading) - change.offset
        return levels, self._log_noise - (change.log_noise_gain + log_shading)[:, None]

    def match_tiles(self, change: AcquisitionChange) -> Match:
        return Match(change, *self._find_nearest(self._compute_features(*self.undo_change(change))))

    def fit_hypothesis(self, hypothesis: Hypothesis) -> Match:
        """Refine the best starts, without shading and with the trend of the tiles' levels."""
        shadings = [np.zeros(5)]
        if hypothesis.shading:
            shadings.append(self._fit_level_trend())
        matches = [
            self._refine_change(start, hypothesis)
            for shading in shadings
            for start in self._find_starts(hypothesis, shading)
        ]
        return min(matches, key=lambda match: match.mean_cost)

    def _fit_level_trend(self) -> np.ndarray:
        """Return the shading that an L1 regression of the logarithm of the level gives."""
        log_levels = np.log(self.levels.mean(axis=1).clip(MIN_LEVEL_TOLERANCE))
        weights = np.ones(len(log_levels))
        for _ in range(MAX_ITERATIONS):
            solution = _solve_ridge(self._design, weights, weights * log_levels)
            weights = 1 / (np.abs(log_levels - self._design @ solution) + TREND_TOLERANCE)
        return solution[1:].clip(-MAX_SHADING, MAX_SHADING)

    def _find_starts(self, hypothesis: Hypothesis, shading: np.ndarray) -> list[AcquisitionChange]:
        """Return the best of the changes that turn a typical exemplar into a typical tile."""
        channel_count = self.levels.shape[1]
        shaded = replace(AcquisitionChange.create_identity(channel_count), shading=shading)
        levels, log_noise = self.undo_change(shaded)
        log_gains, offsets = self._solve_pairs(hypothesis, levels, log_noise)
        log_noise_gains = hypothesis.noise_exponent * log_gains
        step = SCREENING_STEP if len(levels) > 10 * SCREENING_STEP else 1
        features = self._compute_features(
            np.concatenate(levels[::step] * np.exp(-log_gains[:, None]) - offsets[:, None]),
            np.concatenate(log_noise[::step] - log_noise_gains[:, None, None]),
        )
        costs = self._find_nearest(features)[1].reshape(len(log_gains), -1).mean(axis=1)
        best = np.argsort(costs)[:REFINED_START_COUNT]
        return [
            AcquisitionChange(log_gains[index], offsets[index], shading, log_noise_gains[index])
            for index in best
        ]

    def _solve_pairs(
        self, hypothesis: Hypothesis, levels: np.ndarray, log_noise: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return (pairs, channels) log gains and offsets, for groups of tiles and of exemplars."""
        levels, log_noise = _summarize_groups(levels, log_noise, TILE_GROUP_COUNT)[:, :, None]
        target_levels, target_noise = _summarize_groups(
            self.exemplar_levels, self._exemplar_log_noise, EXEMPLAR_GROUP_COUNT
        )
        log_gains = np.zeros((len(levels), *target_levels.shape))
        if hypothesis.gain:
            has_noise = (log_noise > np.log(TINY) / 2) & (target_noise > self._log_floor)
            log_gains += has_noise * (log_noise - target_noise)
            if not hypothesis.offset:
                is_lit = target_levels > MIN_SIGNIFICANT_LEVEL * self.level_tolerance
                ratios = levels / target_levels.clip(self.level_tolerance)
                np.log(ratios, out=log_gains, where=is_lit & (levels > 0))
            if not hypothesis.per_channel:
                log_gains[:] = np.median(log_gains, axis=2, keepdims=True)
        offsets = np.zeros_like(log_gains)
        if hypothesis.offset:
            offsets = levels * np.exp(-log_gains) - target_levels
        return log_gains.reshape(-1, levels.shape[-1]), offsets.reshape(-1, levels.shape[-1])

    def _refine_change(self, change: AcquisitionChange, hypothesis: Hypothesis) -> Match:
        match = self.match_tiles(change)
        for _ in range(MAX_ITERATIONS):
            previous, match = match, self.match_tiles(self._update_change(match, hypothesis))
            if previous.mean_cost - match.mean_cost < MIN_COST_DECREASE:
                break
        return match

    def _update_change(self, match: Match, hypothesis: Hypothesis) -> AcquisitionChange:
        """Take one Gauss-Newton step of robustly weighted least squares."""
        change, indices, weights = match.change, match.exemplar_indices, match.weights
        levels, log_noise = self.undo_change(change)
        level_errors = levels - self.exemplar_levels[indices]
        level_slopes = levels + change.offset  # the negative derivative by the log gain
        mean_error, mean_slope = weights @ level_errors, weights @ level_slopes
        if hypothesis.offset:  # it absorbs the mean
            level_errors, level_slopes = level_errors - mean_error, level_slopes - mean_slope
        exponent = hypothesis.noise_exponent
        noise_weights = (log_noise > self._log_floor) * (exponent / self._noise_tolerance) ** 2
        noise_errors = (log_noise - self._exemplar_log_noise[indices]) / exponent
        # For each tile and channel, the two sides of the normal equation for its log gain.
        gradients = level_slopes * level_errors / self.level_tolerance**2
        gradients = weights[:, None] * (gradients + (noise_weights * noise_errors).sum(axis=1))
        curvatures = (level_slopes / self.level_tolerance) ** 2 + noise_weights.sum(axis=1)
        curvatures *= weights[:, None]
        shading, offset, step = change.shading, change.offset, np.zeros(len(mean_error))
        if hypothesis.shading:
            shading_step = _solve_ridge(self._design, curvatures.sum(1), gradients.sum(1))[1:]
            gradients -= curvatures * (self.basis @ shading_step)[:, None]
            shading = (shading + shading_step).clip(-MAX_SHADING, MAX_SHADING)
        if hypothesis.gain:
            axis = 0 if hypothesis.per_channel else None
            step += (gradients.sum(axis) / (curvatures.sum(axis) + TINY)).clip(-1, 1)
        if hypothesis.offset:
            offset = offset + mean_error + mean_slope * np.expm1(-step)
        log_gain = change.log_gain + step
        return AcquisitionChange(log_gain, offset, shading, exponent * log_gain)


def _summarize_groups(levels: np.ndarray, log_noise: np.ndarray, group_count: int) -> np.ndarray:
    """Group tiles by level. Return each group's median level, and median log of the fine noise."""
    group_count = min(group_count, len(levels))
    ranks = np.arange(len(levels) // group_count * group_count)
    rows = np.argsort(levels.sum(axis=1))[ranks * len(levels) // len(ranks)]
    return np.median(np.array([levels, log_noise[:, 0]])[:, rows.reshape(group_count, -1)], axis=2)


def _solve_ridge(
    design: np.ndarray, weights: np.ndarray, weighted_targets: np.ndarray
) -> np.ndarray:
    """Solve weighted least squares, with a penalty on all but the first coefficient."""
    normal = design.T * weights @ design
    penalties = np.full(len(normal), SHADING_RIDGE * normal[0, 0])
    penalties[0] = 0
    return np.linalg.solve(normal + np.diag(penalties + 1e-12), design.T @ weighted_targets)
