"""A frame's normalization: its range, its shading, and its attenuation with depth."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from napari_o2p.images.normalization.block_statistics import (
    BRIGHTEST,
    DARKEST,
    FINE,
    LEVEL,
    MEDIUM,
    SAMPLED_SLICE_COUNT,
    BlockStatistics,
)

BAND_COUNT = 4
BLOCKS_PER_BAND = 384
MIN_SHADING = 0.08  # as a fraction of the range
MIN_LEVEL = 0.1  # as a fraction of the range
MAX_SHADING = 1.2  # as the logarithm of the ratio across the image
MIN_ATTENUATION, MAX_ATTENUATION = 0.25, 3  # as the logarithm of the ratio of top to bottom
MAX_SPAN_GROWTH = 1.25
MIN_PROMINENCE = 0.35  # as a fraction of the largest distance from the median
PROMINENT_QUANTILE = 0.9
BAND_AGREEMENT = 0.7  # the minimum ratio of a shading weight to its range over the bands
MIN_SLICE_SNR = 6


@dataclass(frozen=True, eq=False)
class Normalization:
    """Corrects the illumination, and then maps each channel's `low` and `high` to 0 and 1.

    Attributes
    ----------
    low, high : (channels,) arrays
        At the centre of the image.
    shading : (2, 2) array or None
        For y and for x, the weights of `compute_shading_basis` in the logarithm of the brightness.
    attenuation : (4, channels) array or None
        In a volume: the slope of the range's logarithm along z, the value that is not attenuated,
        and the two coordinates between which this holds.
    """

    low: np.ndarray
    high: np.ndarray
    shading: np.ndarray | None = None
    attenuation: np.ndarray | None = None

    @classmethod
    def from_statistics(
        cls, statistics: BlockStatistics, reference: Normalization
    ) -> Normalization:
        """Estimate the normalization that corrects a frame's shading and stretches it to 0 to 1.

        A constant channel keeps the span of `reference`.
        """
        normalization = cls(*_estimate_range(statistics.nonuniform_values, reference.span))
        with_shading = replace(
            normalization, shading=_estimate_shading(statistics, normalization)
        )._refit_range(statistics)
        if (
            with_shading.span.sum() < MAX_SPAN_GROWTH * normalization.span.sum()
        ):  # a right correction does not widen the range
            normalization = with_shading
        if len(statistics.coordinates) == 3:
            normalization = replace(
                normalization,
                attenuation=_estimate_attenuation(normalization.correct_blocks(statistics)),
            )._refit_range(statistics)
        return normalization

    def _refit_range(self, statistics: BlockStatistics) -> Normalization:
        if self.is_uniform:
            return self
        low, high = _estimate_range(self.correct_blocks(statistics).nonuniform_values, self.span)
        return replace(self, low=low, high=high)

    @property
    def span(self) -> np.ndarray:
        return self.high - self.low

    @property
    def is_uniform(self) -> bool:
        return self.shading is None and self.attenuation is None

    def correct_illumination(
        self,
        values: np.ndarray,
        channel: int,
        coordinates: Sequence[np.ndarray],
        is_level: bool = True,
    ) -> np.ndarray:
        """Correct one channel's levels, or else contrasts, on a grid of `coordinates`."""
        if self.shading is not None:
            y, x = (
                np.exp(-compute_shading_basis(coordinates[n]) @ self.shading[n]) for n in (-2, -1)
            )
            values = values * np.outer(y.astype(values.dtype), x.astype(values.dtype))
        if self.attenuation is not None:
            rate, pivot, *bounds = self.attenuation[:, channel].tolist()
            gains = np.exp(-rate * coordinates[0].clip(*bounds)).astype(values.dtype)[:, None, None]
            origin = pivot if is_level else 0
            values = (values - origin) * gains + origin
        return values

    def evaluate_at(self, point: Sequence[float]) -> Normalization:
        """Return the uniform normalization that equals this one at `point`."""
        coordinates = [np.array([position]) for position in point]
        bounds = np.reshape([0.0, 1.0], (2, *[1] * len(coordinates)))
        corrected = [
            self.correct_illumination(bounds, n, coordinates).ravel() for n in range(len(self.low))
        ]
        zero, one = np.transpose(corrected)
        return Normalization((self.low - zero) / (one - zero), (self.high - zero) / (one - zero))

    def normalize_blocks(
        self, statistics: BlockStatistics, block_indices: np.ndarray | slice = slice(None)
    ) -> np.ndarray:
        """Return the normalized `nonuniform_values` of the blocks at `block_indices`."""
        table = self.correct_blocks(statistics).nonuniform_values[..., block_indices]
        low, span = (a.reshape(-1, *[1] * (table.ndim - 2)) for a in (self.low, self.span))
        table = table / span
        table[:FINE] -= low / span
        return table

    def correct_blocks(self, statistics: BlockStatistics) -> BlockStatistics:
        """Return `statistics` as under uniform illumination."""
        if self.is_uniform:
            return statistics
        values = np.empty_like(statistics.values)
        for channel in range(len(self.low)):
            for part, is_level in ((slice(FINE), True), (slice(FINE, None), False)):
                uncorrected = statistics.values[part, channel]
                values[part, channel] = self.correct_illumination(
                    uncorrected, channel, statistics.coordinates, is_level
                )
        return BlockStatistics(values, statistics.coordinates)


def _estimate_range(table: np.ndarray, spans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the range of the prominent structures, however few of them there are."""
    medians = np.median(table[LEVEL], axis=1)

    def estimate_extent(distances: np.ndarray) -> float:
        ordered = np.sort(distances)
        top = ordered[-1 - min(len(ordered) // 16, 2 + len(ordered) // 2000)]  # not a hot pixel
        prominent = ordered[min(ordered.searchsorted(MIN_PROMINENCE * top), len(ordered) - 1) :]
        return float(min(prominent[int(PROMINENT_QUANTILE * len(prominent))], top))

    below = [estimate_extent(line) for line in medians[:, None] - table[DARKEST]]
    above = [estimate_extent(line) for line in table[BRIGHTEST] - medians[:, None]]
    low, high = medians - below, medians + above
    return low, np.where(high > low, high, low + np.maximum(spans, 1e-6 * np.abs(low)))


def compute_shading_basis(coordinates: np.ndarray) -> np.ndarray:
    """Return a linear and a quadratic (vignetting) term. Both change by 1 across the image."""
    return np.stack([coordinates, 4 * coordinates**2 - 1 / 3], axis=-1)


def _estimate_shading(
    statistics: BlockStatistics, normalization: Normalization
) -> np.ndarray | None:
    """Estimate the smooth change of brightness on which all bands of the image agree."""
    span, minimum = normalization.span.mean(), normalization.low.mean()
    if min(statistics.nonuniform_mask.shape[-2:]) < 4 * BAND_COUNT or minimum < -0.2 * span:
        return None
    # The darkest or brightest part of a block is often background, where its mean is not.
    grey_levels = np.where(
        statistics.nonuniform_mask, statistics.values[DARKEST:FINE].mean(axis=1) / span, np.nan
    )
    grey_levels = grey_levels.reshape(-1, *grey_levels.shape[-2:])
    profiles = (grey_levels.transpose(2, 0, 1), grey_levels.transpose(1, 0, 2))
    shading = np.array(
        [
            _fit_shading_trend(*pair)
            for pair in zip(profiles, statistics.coordinates[-2:], strict=True)
        ]
    )
    brightness = max(normalization.high.mean() / span, 1)
    shading[np.abs(shading) * brightness < MIN_SHADING] = 0
    return shading.clip(-MAX_SHADING, MAX_SHADING) if shading.any() else None


def _fit_shading_trend(profiles: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
    """Fit the weights of `compute_shading_basis` to (lines, slices, coordinates) levels with NaNs.

    Nearby blocks mostly show the same material, so their ratio is that of the shading. The others
    are outliers of a robust fit. Several bands are fitted, and the result is 0 unless they agree.
    """
    count = len(coordinates)
    profiles = profiles[: len(profiles) // BAND_COUNT * BAND_COUNT].reshape(BAND_COUNT, -1, count)
    step = profiles[0].size // BLOCKS_PER_BAND | 1  # an odd one takes all slices in turn
    profiles = profiles[:, ::step]
    first = np.hstack([np.arange(count - count // 8), np.arange(count - count // 4)])
    second = np.hstack([np.arange(count // 8, count), np.arange(count // 4, count)])
    before, after = profiles[..., first], profiles[..., second]
    changes, levels = after - before, (after + before) / 2
    missing = np.isnan(levels)
    changes[missing] = levels[missing] = 0
    basis_changes = compute_shading_basis(coordinates[second]) - compute_shading_basis(
        coordinates[first]
    )
    products = (basis_changes[:, :, None] * basis_changes[:, None]).reshape(-1, 4)
    weights, ridge = np.zeros((BAND_COUNT, 2)), 1e-5 * changes[0].size * np.eye(2)
    for tolerance_factor in (1, 1, 1, 0.5, 0.2):
        residuals = changes - levels * (weights @ basis_changes.T)[:, None]
        tolerance = tolerance_factor * (np.abs(residuals).mean(axis=(1, 2), keepdims=True) + 0.02)
        inliers = np.square(~missing / (1 + np.square(residuals / tolerance)))
        weighted_levels = levels * inliers
        normal_matrix = ((weighted_levels * levels).sum(axis=1) @ products).reshape(
            BAND_COUNT, 2, 2
        ) + ridge
        weights = np.linalg.solve(
            normal_matrix, ((weighted_levels * changes).sum(axis=1) @ basis_changes)[..., None]
        )[..., 0]
    # A slope in nearly black blocks says little about the illumination of bright ones.
    weights[(inliers * (levels**2 - MIN_LEVEL**2)).sum(axis=(1, 2)) <= 0] = 0
    ordered = np.sort(weights, axis=0)
    centre = ordered[1:-1].mean(axis=0)
    return centre * (np.abs(centre) > BAND_AGREEMENT * (ordered[-1] - ordered[0]))


def _estimate_attenuation(statistics: BlockStatistics) -> np.ndarray | None:
    """Fit an exponential decay along z, to the contrast of non-empty slices or to the noise.

    A specimen's own contrast often varies too much to tell, but the noise does not.
    """
    values = statistics.values.reshape(*statistics.values.shape[:3], -1)
    ordered, count = np.sort(values[:MEDIUM], axis=-1), values.shape[-1]
    lows, noise_levels = ordered[DARKEST, ..., count // 50], ordered[FINE, ..., count // 4]
    spans = ordered[BRIGHTEST, ..., -1 - count // 200] - lows
    attenuation = np.zeros((4, len(spans)))
    for channel, (low, span, noise) in enumerate(zip(lows, spans, noise_levels, strict=True)):
        for series, usable in ((span, span > MIN_SLICE_SNR * noise), (noise, noise > 0)):
            z = statistics.coordinates[0][usable]
            if rate := _estimate_decay_rate(z, np.log(series[usable])):
                pivot = np.polynomial.polynomial.polyfit(np.exp(rate * z), low[usable], 1)[0]
                attenuation[:, channel] = (
                    rate,
                    pivot,
                    z[0] - 1 / SAMPLED_SLICE_COUNT,
                    z[-1] + 1 / SAMPLED_SLICE_COUNT,
                )
                break
    return attenuation if attenuation.any() else None


def _estimate_decay_rate(z: np.ndarray, log_values: np.ndarray) -> float:
    """Return the Theil-Sen slope, or 0 unless it is large and the residuals are small."""
    if len(z) < 5:
        return 0.0
    a, b = np.triu_indices(len(z), 1)
    rate = float(np.median((log_values[b] - log_values[a]) / (z[b] - z[a])))
    change, residuals = abs(rate) * np.ptp(z), log_values - rate * z
    scatter = np.quantile(np.abs(residuals - np.median(residuals)), 0.8)
    return (
        rate
        if MIN_ATTENUATION < change < MAX_ATTENUATION and scatter < min(change / 6, 0.25)
        else 0.0
    )
