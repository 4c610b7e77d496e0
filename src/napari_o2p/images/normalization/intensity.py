"""The intensities that a model was trained on, and how other images are scaled to them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

import numpy as np

from napari_o2p.images.frames import Frame
from napari_o2p.images.image import MAX_CHANNELS, Image
from napari_o2p.images.normalization.acquisition import estimate_change
from napari_o2p.images.normalization.appearance import MIN_BLOCK_COUNT, Appearance, fit_reference
from napari_o2p.images.normalization.background import (
    TILES_PER_FRAME,
    BackgroundModel,
    BackgroundTiles,
)
from napari_o2p.images.normalization.block_statistics import BLOCK_SIZE
from napari_o2p.kernels import parallel
from napari_o2p.validation import check_range, check_value

Scaling = Literal["auto", "matched", "frozen", "per-image"]
DEFAULT_SCALING: Scaling = "auto"
FAMILIARITY_THRESHOLD = 0.5  # results of a lower familiarity are flagged
# The numbers of training frames whose statistics are stored, for the background and the appearance.
MAX_BACKGROUND_FRAMES, MAX_APPEARANCE_FRAMES = 48, 16
MAX_BASELINE_FRAMES = 4  # of a stack, from which its shared normalization is estimated
MAX_BALANCED_SPAN_RATIO = 4  # channels share one range if it is at most this much wider than any
MIN_INLIER_FRACTION = 0.1  # of the pixels, which margins have to leave
MIN_MARGIN_SPAN_RATIO = 4  # of the range with margins to that without
MIN_SPAN_TO_NOISE = 15  # Gaussian noise alone has 6.5
# Ratios of intensities above which two training images have different bit depths.
BIT_DEPTH_RATIO, BIT_DEPTH_RATIO_ACROSS_DTYPES = 12, 4


@dataclass(frozen=True)
class IntensitySpec:
    """The intensities of the training images.

    Attributes
    ----------
    scaling : {"auto", "matched", "frozen", "per-image"}
    dtype : str
    low, high : tuple of float
        For each channel in use, the values that become 0 and 1 if the acquisition is unchanged.
    appearance : Appearance or None
        What other images are compared with, for matching and familiarity. Format 1 has none.
    background : BackgroundModel or None
        What "auto" compares other images' backgrounds with. Formats 1 and 2 have none.
    """

    scaling: Scaling
    dtype: str
    low: tuple[float, ...]
    high: tuple[float, ...]
    appearance: Appearance | None = None
    background: BackgroundModel | None = None

    def __post_init__(self) -> None:
        count = len(self.low)
        check_range("The length of intensity.low", count, 1, MAX_CHANNELS)
        check_value(
            len(self.high) == count
            and all(0 < high - low < np.inf for low, high in zip(self.low, self.high, strict=True)),
            "intensity.high",
            self.high,
            "one finite value above each of intensity.low",
        )
        if self.appearance:
            width = self.appearance.exemplars.shape[1]
            check_value(width == 4 * count, "appearance.exemplars.shape[1]", width, str(4 * count))
            check_value(
                self.scaling == "matched" or not self.appearance.matches,
                "intensity.scaling",
                self.scaling,
                "'matched', since appearance.matches is set",
            )
        if self.background:
            width = self.background.levels.shape[1]
            check_value(width == count, "background.levels.shape[1]", width, str(count))

    @classmethod
    def from_samples(
        cls, images: Sequence[Image], samples: Sequence[np.ndarray], scaling: Scaling
    ) -> IntensitySpec:
        """Fit the range to `samples`, which are (channels, pixels) values of each image."""
        if scaling not in get_args(Scaling):
            raise ValueError(f"scaling is {scaling!r}; expected one of {get_args(Scaling)}.")
        pooled = np.concatenate(samples, axis=1)
        low, high = _compute_intensity_range(_drop_margins(pooled) if scaling == "auto" else pooled)
        dtypes = [np.dtype(image.data.dtype).name for image in images]
        spec = cls(scaling, dtypes[0], tuple(low.tolist()), tuple(high.tolist()))
        if scaling == "frozen" and len(set(dtypes)) > 1:
            mixed = replace(spec, dtype="several types")
            for image, sample in zip(images, samples, strict=True):
                mixed.check_range(image, sample)
        return spec

    @property
    def max_training_frames(self) -> int:
        """The number of frames that `with_statistics` can use."""
        return (
            MAX_BACKGROUND_FRAMES if self.scaling in ("auto", "frozen") else MAX_APPEARANCE_FRAMES
        )

    def with_statistics(self, frames: Sequence[Frame], objects: bool = False) -> IntensitySpec:
        """Return a copy with the `appearance` and `background` of some training `frames`.

        `objects` says that they show objects on a background.
        """
        statistics = parallel.map_in_threads(Frame.compute_statistics, frames)
        spec, reference = self, frames[0].reference
        if self.scaling in ("auto", "frozen"):
            tiles = [BackgroundTiles.from_statistics(blocks, reference) for blocks in statistics]
            if any(map(len, tiles)):
                spec = replace(spec, background=BackgroundModel.from_tiles(tiles))
        usable = [
            index
            for index in sample_evenly(range(len(frames)), MAX_APPEARANCE_FRAMES)
            if statistics[index].nonuniform_values.shape[2] >= MIN_BLOCK_COUNT
        ]
        if not usable:
            return spec
        statistics = [statistics[index] for index in usable]
        if self.scaling != "matched":
            references = [frames[index].reference for index in usable]
            return replace(
                spec, appearance=Appearance.from_statistics(statistics, references, matches=False)
            )
        reference, appearance = fit_reference(statistics, reference, objects)
        low, high = tuple(reference.low.tolist()), tuple(reference.high.tolist())
        return replace(spec, low=low, high=high, appearance=appearance)

    def normalize_frames(
        self, frames: Sequence[Frame], sample: np.ndarray, check: bool
    ) -> list[Frame]:
        """Give all `frames` of one image their normalization. `sample` holds some of its pixels.

        With `check`, raise a ValueError if the image cannot be brought into the training range.
        """
        image, spec = frames[0].image, self
        background, baseline = None, None
        if self.scaling == "per-image":
            low, high = _compute_intensity_range(sample)
        else:
            if self.scaling == "auto":
                spec, background = self._convert_dtype(image, sample), self.background
            low, high = np.array(spec.low), np.array(spec.high)
            is_matching = self.appearance is not None and self.appearance.matches
            if is_matching and min(image.spatial_shape[-2:]) >= 2 * BLOCK_SIZE:
                check = False
            if background and (len(frames) > 1 or not spec.is_in_range(image, sample)):
                reference = replace(frames[0], low=low, high=high).reference
                tiles = [
                    BackgroundTiles.from_statistics(frame.compute_statistics(), reference)
                    for frame in sample_evenly(frames, MAX_BASELINE_FRAMES)
                ]
                pooled = BackgroundTiles.concatenate(tiles, TILES_PER_FRAME)
                change, is_explained = estimate_change(background, pooled, reference)
                baseline = change if len(frames) > 1 else None
                check = check and not is_explained
            if check:
                spec.check_range(image, sample)
        fields = {"appearance": self.appearance, "background": background, "baseline": baseline}
        return [replace(frame, low=low, high=high, **fields) for frame in frames]  # type: ignore[arg-type]

    def _convert_dtype(self, image: Image, sample: np.ndarray) -> IntensitySpec:
        """Return this range in the dtype of `image`, if that is what brings `sample` into it."""
        dtype = np.dtype(image.data.dtype).name
        if dtype == self.dtype or self.is_in_range(image, sample):
            return self
        ratio = _get_full_scale(dtype) / _get_full_scale(self.dtype)
        low, high = (tuple(ratio * value for value in values) for values in (self.low, self.high))
        converted = replace(self, low=low, high=high)
        fits = np.quantile(sample.astype(float), 0.99) <= 2 * max(high)
        return converted if fits and converted.is_in_range(image, sample) else self

    def is_in_range(self, image: Image, sample: np.ndarray) -> bool:
        """Return whether a `sample` of `image` is near enough to the training range."""
        if sample.min() == sample.max() == 0:  # an empty tile of a mosaic
            return True
        low, high = min(self.low), max(self.high)
        span = high - low
        bottom, median, upper, top = _compute_quantiles(sample, (0.01, 0.5, 0.99, 0.999))
        is_bright = bottom > high + 3 * span or upper > high + 12 * span
        # A faint image may be background alone, unless it is darker than any background in
        # training, or has another dtype or unit.
        is_faint = 0 < top - bottom < span / 8 and top < high / 8
        has_other_dtype = np.dtype(image.data.dtype).name != self.dtype and top < high / 14
        is_dark = is_faint and (median < low / 4 or has_other_dtype or top <= 1 < high / 50)
        return not (is_bright or is_dark or top < low - 3 * span)

    def check_range(self, image: Image, sample: np.ndarray) -> None:
        if self.is_in_range(image, sample):
            return
        bottom, top = _compute_quantiles(sample, (0.01, 0.999))
        reason = ", and its background does not show why" if self.scaling == "auto" else ""
        raise ValueError(
            f"The intensities of {image.name} ({image.data.dtype}, {bottom:.4g} to {top:.4g}) are "
            f"far from those in training ({self.dtype}, {min(self.low):.4g} to "
            f"{max(self.high):.4g}){reason}. Convert it to that range, or train with another "
            "scaling, such as scaling='per-image'."
        )


def find_same_bit_depth(images: Sequence[Image], samples: Sequence[np.ndarray]) -> list[int]:
    """Return the indices of the `images` whose intensities are on the scale of the first."""
    quantiles = np.array([_compute_quantiles(sample, (0.001, 0.5, 0.999)) for sample in samples])
    with np.errstate(divide="ignore", invalid="ignore"):
        log_levels, log_spans = np.log([quantiles[:, 1], quantiles[:, 2] - quantiles[:, 0]])
        level_ratios, span_ratios = log_levels - log_levels[0], log_spans - log_spans[0]

    def has_other_scale(index: int) -> bool:
        dtype, ratios = images[index].data.dtype, (level_ratios[index], span_ratios[index])
        if not np.isfinite(ratios[1]):
            return False
        if dtype != images[0].data.dtype:
            return bool(abs(ratios[1]) > np.log(BIT_DEPTH_RATIO_ACROSS_DTYPES))
        limit = np.log(BIT_DEPTH_RATIO)
        is_scaled = np.isfinite(ratios[0]) and (min(ratios) > limit or max(ratios) < -limit)
        return bool(np.dtype(dtype).itemsize > 1 and is_scaled)

    return [index for index in range(len(images)) if not has_other_scale(index)]


def sample_evenly[T](items: Sequence[T], max_count: int) -> list[T]:
    indices = np.linspace(0, len(items) - 1, min(len(items), max_count))
    return [items[round(index)] for index in indices]


def _get_full_scale(dtype: str) -> float:
    """Return the value that stands for white, by scikit-image's convention."""
    return {"uint8": 255.0, "uint16": 65535.0, "int16": 32767.0}.get(dtype, 1.0)


def _compute_quantiles(sample: np.ndarray, quantiles: Sequence[float]) -> list[float]:
    ordered = np.sort(sample.astype(np.promote_types(sample.dtype, np.float32)), axis=None)
    return ordered[np.round(np.multiply(quantiles, ordered.size - 1)).astype(int)].tolist()


def _drop_margins(sample: np.ndarray) -> np.ndarray:
    """Return `sample` without black or white margins, if they lie far outside the other values."""
    minimum, maximum = sample.min(axis=1, keepdims=True), sample.max(axis=1, keepdims=True)
    inliers = sample[:, ~((sample == minimum).all(axis=0) | (sample == maximum).all(axis=0))]
    if inliers.shape[1] < MIN_INLIER_FRACTION * sample.shape[1] + 2:
        return sample
    full_span, span = (
        np.ptp(_compute_quantiles(each, (0.001, 0.999))) for each in (sample, inliers)
    )
    # Consecutive samples are neighbours. If the rest is only noise, the extremes are the objects.
    noise = np.median(np.abs(np.diff(inliers.astype(float))))
    is_margin = full_span > MIN_MARGIN_SPAN_RATIO * span and span > MIN_SPAN_TO_NOISE * noise > 0
    return inliers if is_margin else sample


def _compute_intensity_range(sample: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the range of each channel, without its lowest and highest thousandth."""
    ordered = np.sort(sample.astype(np.promote_types(sample.dtype, np.float32)), axis=1)
    skip = ordered.shape[1] // 1000
    minimum, low, high, maximum = ordered[:, [0, skip, -1 - skip, -1]].astype(float).T
    is_flat = high <= low
    low[is_flat], high[is_flat] = minimum[is_flat], maximum[is_flat]
    if high.max() - low.min() <= MAX_BALANCED_SPAN_RATIO * (high - low).min():
        low, high = np.full_like(low, low.min()), np.full_like(high, high.max())
    return low, np.where(high > low, high, low + np.maximum(np.abs(low), 1))
