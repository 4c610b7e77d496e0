"""Deciding whether a frame's acquisition differs from that of the training images.

No change is the null hypothesis. Each alternative (a gain, an offset, a white balance, shading) is
fitted to the frame's background. It is accepted only if it fits much better, and loses almost no
tile that fitted before: a change of the acquisition affects every pixel, while a change of the
specimen leaves some background as it was.

The brightness of the objects is never the reason for a correction. It can only count against one.
"""

from dataclasses import replace

import numpy as np

from napari_o2p.images.normalization.background import MIN_NOISE, BackgroundModel, BackgroundTiles
from napari_o2p.images.normalization.illumination import Normalization
from napari_o2p.images.normalization.registration import (
    MIN_SIGNIFICANT_LEVEL,
    AcquisitionChange,
    Hypothesis,
    Match,
    Registration,
    compute_cost,
)

HYPOTHESES = (
    Hypothesis(),
    Hypothesis(gain=False, offset=True),
    Hypothesis(shot_noise=True),
    Hypothesis(per_channel=True),
    Hypothesis(offset=True),
    Hypothesis(shading=True),
    Hypothesis(per_channel=True, shading=True),
    Hypothesis(per_channel=True, offset=True),
)
MAX_ACCEPTED_COST = 0.6  # the mean over the tiles
MAX_NEAR_MISS_COST = 0.75
MAX_LOST_FRACTION = 0.08  # the mean increase in cost, ignoring decreases
MIN_FLAT_FRACTION = 0.2  # of the tiles, above which a constant value is the background
MIN_SCORE = 0.1  # of a perfect fit
MIN_SCORE_RATIO = 1.4  # of the null hypothesis to the best alternative
SMALL_TILE_COUNT = 3  # at which that ratio is doubled, since few tiles fit by chance
# An alternative's score grows by these fractions: for each kind of parameter beyond one gain, for
# each unit of its size, and for each unit by which the objects' log amplitude contradicts it.
PARAMETER_PENALTY, SIZE_PENALTY, CONFLICT_PENALTY = 0.1, 0.6, 0.9
# Differences of levels, as fractions of the training range.
MAX_OFFSET_DIFFERENCE = 0.06  # between channels, on a bright background
MATERIAL_DIFFERENCE = 0.2  # between two materials
MAX_LEVEL_IN_RANGE = 2.0
MIN_COMMON_FRACTION = 0.05  # of the exemplars that are near a familiar level
MIN_FAMILIAR_FRACTION = 0.6  # of the tiles
LOG_AMPLITUDE_TOLERANCE = 0.15
MAX_LOG_CONFLICT = 2.0
MIN_OBJECT_SNR = 12
MIN_LOG_GAIN = 0.05  # smaller gains are rounded to 1
MAX_LOG_NOISE_CHANGE = 1.2  # that may have another cause than the gain


def estimate_change(
    model: BackgroundModel,
    tiles: BackgroundTiles,
    reference: Normalization,
    baseline: AcquisitionChange | None = None,
) -> tuple[AcquisitionChange, bool]:
    """Return the change that `tiles` show, and whether their background is then as in training.

    A `baseline`, such as the change of a whole movie, is returned unless an alternative beats it.
    """
    null_change = baseline or AcquisitionChange.create_identity(len(reference.low))
    informative = tiles if model.flat_fraction >= MIN_FLAT_FRACTION else tiles[~tiles.is_flat]
    if not len(informative):  # it is all margin or saturation
        return null_change, False
    registration = Registration(model, informative, -reference.low / reference.span)
    null = registration.match_tiles(null_change)
    if np.mean(informative.is_flat & (null.costs < 0.5)) >= MIN_FLAT_FRACTION:
        return null_change, False  # a background that is clipped to black or white shows no gain
    min_ratio = MIN_SCORE_RATIO * (1 + SMALL_TILE_COUNT / len(informative))
    best_change, best_score = None, _compute_score(null) / min_ratio
    for hypothesis in HYPOTHESES:
        parameter_count = sum(hypothesis) - hypothesis.gain
        penalty = (1 + PARAMETER_PENALTY) ** parameter_count
        if MIN_SCORE * penalty >= best_score or not _is_applicable(hypothesis, model):
            continue
        match = registration.fit_hypothesis(hypothesis)
        score = _compute_score(match) * penalty * _compute_change_penalty(registration, match)
        if score < best_score and _is_acceptable(registration, match, null):
            change = _limit_gain(registration, match, hypothesis)
            applied = replace(change, log_noise_gain=hypothesis.noise_exponent * change.log_gain)
            if registration.match_tiles(applied).mean_cost < null.mean_cost:
                best_change, best_score = change, score
    if best_change is None:
        return null_change, null.mean_cost < MAX_ACCEPTED_COST
    if baseline is not None:  # this frame differs from its stack, so compare it with no change
        return estimate_change(model, tiles, reference)
    return best_change, True


def _compute_score(match: Match) -> float:
    """Undo the saturation of the mean cost, so that a near miss differs from a far one."""
    return MIN_SCORE - float(np.log1p(-0.98 * match.mean_cost))


def _is_applicable(hypothesis: Hypothesis, model: BackgroundModel) -> bool:
    if not hypothesis.per_channel:
        return True
    # On a bright background, a gain and an offset for each channel could mimic any stain.
    return model.levels.shape[1] > 1 and (model.is_dark_field or not hypothesis.offset)


def _compute_change_penalty(registration: Registration, match: Match) -> float:
    """Return a factor that grows with a change's size, and as the objects contradict it."""
    change = match.change
    size = np.abs(change.log_gain).mean()
    if change.offset.any():
        size += np.abs(
            match.weights @ (registration.undo_change(change)[0] - registration.levels)
        ).mean()
    conflict = np.abs(change.log_gain - _compare_amplitudes(registration, match)).mean()
    return float((1 + SIZE_PENALTY * min(size, 1)) * (1 + CONFLICT_PENALTY * min(conflict, 1)))


def _compare_amplitudes(registration: Registration, match: Match) -> np.ndarray:
    """Return the log ratio of the objects' amplitude to that in the matching training frames."""
    amplitudes = np.median(registration.tiles.amplitudes, axis=0)
    trained = np.median(registration.model.amplitudes[match.exemplar_indices], axis=0)
    # The highest amplitudes lie on the bright side of any shading.
    log_shading = np.quantile(registration.basis @ match.change.shading, 0.8)
    return np.log(amplitudes.clip(MIN_NOISE) / trained.clip(MIN_NOISE)) - log_shading


def _is_acceptable(registration: Registration, match: Match, null: Match) -> bool:
    lost_fraction = np.maximum(match.costs - null.costs, 0).mean()
    if match.mean_cost >= MAX_ACCEPTED_COST or lost_fraction >= MAX_LOST_FRACTION:
        return False
    has_coloured_offset = np.ptp(match.change.offset) > MAX_OFFSET_DIFFERENCE
    if has_coloured_offset and not registration.model.is_dark_field:
        return False
    if _erases_objects(registration, match):
        return False
    levels = registration.undo_change(null.change)[0]
    if not _are_levels_familiar(registration, levels):
        return True
    # The evidence is then the noise alone. A single material fits some other one at some gain.
    corrected = registration.undo_change(match.change)[0]
    spread = max(np.ptp(np.quantile(each.mean(axis=1), (0.1, 0.9))) for each in (levels, corrected))
    shift = np.median(np.abs(corrected - levels))
    if spread < MATERIAL_DIFFERENCE < shift and null.mean_cost < MAX_NEAR_MISS_COST:
        return False
    # Noise also changes with focus, so the objects have to change with it.
    log_gain = np.mean(match.change.log_gain - null.change.log_gain)
    log_amplitude = np.mean(_compare_amplitudes(registration, match) - null.change.log_gain)
    unconfirmed = abs(log_gain) - np.sign(log_gain) * log_amplitude
    return bool(unconfirmed < max(abs(log_gain) / 2, LOG_AMPLITUDE_TOLERANCE))


def _erases_objects(registration: Registration, match: Match) -> bool:
    """Return whether a frame within the training range would lose its objects to a large gain.

    That is another kind of image, such as bright-field for a model of fluorescence.
    """
    tiles, log_gain = registration.tiles, match.change.log_gain.mean()
    conflict = log_gain - _compare_amplitudes(registration, match).mean()
    has_objects = np.median(tiles.amplitudes) > MIN_OBJECT_SNR * np.median(tiles.noise[:, 0])
    is_in_range = np.median(tiles.levels) < MAX_LEVEL_IN_RANGE
    return bool(min(log_gain, conflict) > MAX_LOG_CONFLICT and has_objects and is_in_range)


def _are_levels_familiar(registration: Registration, levels: np.ndarray) -> bool:
    """Return whether most of the tiles' `levels` are common among the exemplars."""
    exemplars = registration.exemplar_levels
    differences = (levels[:, None] - exemplars) / registration.level_tolerance
    is_near = compute_cost(np.square(differences).mean(axis=2)) < 0.5
    return bool(np.mean(is_near.mean(axis=1) > MIN_COMMON_FRACTION) > MIN_FAMILIAR_FRACTION)


def _limit_gain(
    registration: Registration, match: Match, hypothesis: Hypothesis
) -> AcquisitionChange:
    """Move an uncertain gain towards 1, as far as the objects contradict it.

    A gain is certain if level and noise change by one factor. Noise alone also changes with focus
    and averaging, and autofluorescence raises the level and its shot noise.
    """
    change, tolerance = match.change, registration.level_tolerance
    trained_level = match.weights @ registration.exemplar_levels[match.exemplar_indices]
    is_lit = trained_level > MIN_SIGNIFICANT_LEVEL * tolerance
    if is_lit.all() and not (hypothesis.offset or hypothesis.shot_noise):
        return change
    level = match.weights @ (registration.undo_change(change)[0] + change.offset)
    level *= np.exp(change.log_gain)
    noise_gain = change.log_noise_gain
    near_bound = noise_gain - noise_gain.clip(-MAX_LOG_NOISE_CHANGE, MAX_LOG_NOISE_CHANGE)
    amplitude_gain = _compare_amplitudes(registration, match)
    log_gain = np.median([near_bound, change.log_gain, amplitude_gain], axis=0)
    if not hypothesis.per_channel:
        log_gain[:] = np.median(log_gain)
    log_gain[np.abs(log_gain) < MIN_LOG_GAIN] = 0
    offset = level * np.exp(-log_gain) - trained_level
    offset[(log_gain == 0) & (np.abs(offset) < tolerance)] = 0
    return replace(change, log_gain=log_gain, offset=offset)
