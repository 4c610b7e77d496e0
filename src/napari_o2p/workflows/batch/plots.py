"""The geometry of the report's plots, which report.html draws as SVG."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from napari_o2p.workflows.batch.comparison import GroupStatistics

BIN_COUNT = 24
HISTOGRAM_PERCENTILE = 99.5  # larger values share the last bin
TICK_INTERVAL_COUNT = 5
# The layout of a dot plot, in SVG units.
PLOT_LEFT, PLOT_TOP, PLOT_HEIGHT, MIN_PLOT_WIDTH, RIGHT_MARGIN = 58, 10, 150, 280, 12
MIN_GROUP_WIDTH, MAX_JITTER, CHARACTER_WIDTH, MAX_LABEL_LENGTH = 26, 22, 7, 24
GOLDEN_RATIO = (1 + 5**0.5) / 2


def make_histogram(values: np.ndarray) -> dict[str, Any]:
    """Count `values` in bins of a round width, starting at 0."""
    width = _find_round_step(np.percentile(values, HISTOGRAM_PERCENTILE) / BIN_COUNT * 1.001)
    bins = np.minimum(values // width, BIN_COUNT - 1).astype(int)
    return {
        "width": width,
        "counts": np.bincount(bins, minlength=BIN_COUNT).tolist(),
        "quartiles": np.percentile(values, [25, 50, 75]),
        "is_clipped": values.max() >= width * BIN_COUNT,
    }


def make_dot_plot(
    groups: Sequence[GroupStatistics], starts_at_zero: bool, is_percentage: bool
) -> dict[str, Any]:
    """Lay out a dot for each image, and each group's mean and confidence interval.

    An interval is clipped to the values that the quantity can have.
    """
    values = [value for group in groups for value in group.values.values()]
    bounds = np.array([(group.low, group.high) for group in groups]).ravel()
    extent = np.clip(
        [*values, *bounds[np.isfinite(bounds)]],
        0 if min(values) >= 0 else -np.inf,
        100 if is_percentage else np.inf,
    )
    low, high = 0 if starts_at_zero else extent.min(), extent.max()
    step = _find_round_step(((high - low) or abs(high) or 1) / TICK_INTERVAL_COUNT)
    first_tick = np.floor(low / step)
    ticks = np.arange(first_tick, max(np.ceil(high / step), first_tick + 1) + 1) * step
    decimal_count = len(np.format_float_positional(step, 10, trim=".").partition(".")[2])

    def get_y(value: float) -> float:
        fraction = np.clip((value - ticks[0]) / (ticks[-1] - ticks[0]), 0, 1)
        return round(float(PLOT_TOP + PLOT_HEIGHT * (1 - fraction)), 1)

    group_width = max(MIN_PLOT_WIDTH / len(groups), MIN_GROUP_WIDTH)
    jitter = min(group_width * 0.3, MAX_JITTER)
    labels = [_shorten_label(group.group or "(no group)") for group in groups]
    label_width = max(map(len, labels)) * CHARACTER_WIDTH
    is_rotated = label_width > group_width
    columns = []
    for index, (group, label) in enumerate(zip(groups, labels, strict=True)):
        x = round(PLOT_LEFT + group_width * (index + 0.5), 1)
        # Multiples of the golden ratio spread dots of similar value evenly.
        dots = [
            (
                round(x + jitter * (2 * ((0.5 + rank * GOLDEN_RATIO) % 1) - 1), 1),
                get_y(value),
                name,
                value,
            )
            for rank, (name, value) in enumerate(sorted(group.values.items(), key=lambda x: x[1]))
        ]
        y = {key: get_y(getattr(group, key)) for key in ("mean", "low", "high")}
        columns.append({"x": x, "label": label, "dots": dots, "y": y, "statistics": group})
    right = PLOT_LEFT + group_width * len(groups)
    return {
        "left": PLOT_LEFT,
        "right": right,
        "top": PLOT_TOP,
        "bottom": PLOT_TOP + PLOT_HEIGHT,
        "width": right + RIGHT_MARGIN,
        "height": round(PLOT_TOP + PLOT_HEIGHT + 24 + (label_width if is_rotated else 0)),
        "is_wide": group_width * len(groups) > MIN_PLOT_WIDTH + 1,
        "is_rotated": is_rotated,
        "bar_width": round(jitter, 1),
        "ticks": [(get_y(tick), f"{tick + 0.0:,.{decimal_count}f}") for tick in ticks],
        "columns": columns,
    }


def _find_round_step(min_step: float) -> float:
    """Return the smallest of 1, 2, 2.5 and 5 times a power of ten that is at least `min_step`."""
    min_step = max(float(min_step), 1e-30)
    steps = 10 ** np.floor(np.log10(min_step)) * np.array([1, 2, 2.5, 5, 10, 20])
    return float(steps[steps >= min_step][0])


def _shorten_label(text: str) -> str:
    return text if len(text) <= MAX_LABEL_LENGTH else f"…{text[1 - MAX_LABEL_LENGTH :]}"
