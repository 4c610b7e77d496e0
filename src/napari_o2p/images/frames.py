"""Reading crops of an image as a model's input: its channels, intensity range and pixel size."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from napari_o2p.images.image import Image
from napari_o2p.images.labels import as_integer_labels
from napari_o2p.images.normalization.acquisition import estimate_change
from napari_o2p.images.normalization.appearance import Appearance
from napari_o2p.images.normalization.background import BackgroundModel, BackgroundTiles
from napari_o2p.images.normalization.block_statistics import (
    BlockStatistics,
    compute_block_statistics,
    get_sample_slices,
)
from napari_o2p.images.normalization.illumination import Normalization
from napari_o2p.images.normalization.registration import AcquisitionChange
from napari_o2p.images.tiles import Slices, make_full_slices
from napari_o2p.kernels import parallel
from napari_o2p.kernels.separable import Taps, apply_taps, make_linear_taps


class PixelSource(Protocol):
    """Normalized intensities that can be read one crop at a time."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def read_pixels(self, slices: Slices, /) -> np.ndarray:
        """Return a float32 array with the channels first, mostly between 0 and 1."""


@dataclass(frozen=True)
class ArrayPixelSource:
    """A `PixelSource` in memory."""

    array: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape[1:]

    def read_pixels(self, slices: Slices) -> np.ndarray:
        return np.ascontiguousarray(self.array[:, *slices])


@dataclass(frozen=True, eq=False)
class FrameTransform:
    """Maps an image's native grid and intensities to a model's.

    One pixel of the model's grid spans `steps` native pixels along each axis.
    """

    name: str
    native_shape: tuple[int, ...]
    channels: list[int]
    low: np.ndarray
    high: np.ndarray
    steps: tuple[float, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        axes = zip(self.native_shape, self.steps, strict=True)
        return tuple(max(1, round(length / step)) for length, step in axes)

    @property
    def reference(self) -> Normalization:
        """The normalization of a frame that was acquired as the training images were."""
        return Normalization(self.low, self.high)

    def get_source_slices(self, slices: Slices) -> Slices:
        """Return the native slices that `slices` of the model's grid are resampled from."""
        taps = self._compute_taps(slices)
        return tuple(
            slice(int(taps[axis][0].min()), int(taps[axis][0].max()) + 1) if axis in taps else part
            for axis, part in enumerate(slices)
        )

    def convert_pixels(
        self, raw: np.ndarray, slices: Slices, normalization: Normalization | None = None
    ) -> np.ndarray:
        """Normalize and resample the (channels, ...) values of ``get_source_slices(slices)``."""
        normalization = normalization or self.reference
        pixels = np.empty((len(self.channels), *raw.shape[1:]), np.float32)
        coordinates = [
            (np.arange(part.start, part.stop) + 0.5) / length - 0.5
            for part, length in zip(self.get_source_slices(slices), self.native_shape, strict=True)
        ]

        def scale_channel(channel: int) -> None:
            values = raw[self.channels[channel]]
            if not normalization.is_uniform:
                values = normalization.correct_illumination(_as_float(values), channel, coordinates)
            low, span = normalization.low[channel], normalization.span[channel]
            self._scale_intensities(values, low, span, pixels[channel])

        parallel.map_in_threads(scale_channel, range(len(pixels)))
        return self.resample_pixels(pixels, slices)

    def resample_pixels(self, pixels: np.ndarray, slices: Slices) -> np.ndarray:
        """Resample the (channels, ...) floats of ``get_source_slices(slices)``."""
        for axis, (sources, weights) in self._compute_taps(slices).items():
            pixels = pixels.astype(np.float32, copy=False)
            pixels = apply_taps(pixels, axis + 1, (sources - sources.min(), weights))
        return pixels

    def get_covering_slices(self, native_slices: Slices) -> Slices:
        """Return the slices of the model's grid that cover `native_slices`."""
        return _get_bounding_slices(self._get_model_indices(native_slices))

    def resample_to_native(
        self, result: np.ndarray, slices: Slices, native_slices: Slices
    ) -> np.ndarray:
        """Return `native_slices` of a `result` that covers `slices` of the model's grid."""
        return self._take_indices(result, self._get_model_indices(native_slices), slices)

    def _compute_taps(self, slices: Slices) -> dict[int, Taps]:
        axes = enumerate(zip(self.native_shape, self.steps, slices, strict=True))
        return {
            axis: make_linear_taps(length, step, part)
            for axis, (length, step, part) in axes
            if step != 1
        }

    def _scale_intensities(self, raw: np.ndarray, low: float, span: float, out: np.ndarray) -> None:
        if raw.dtype.itemsize > 2:
            np.divide(np.subtract(raw, low, dtype=np.float64), span, out=out, casting="same_kind")
        else:
            np.subtract(raw, np.float32(low), out=out, dtype=np.float32)
            out *= np.float32(1 / span)
        if not -0.5 <= out.min() <= out.max() <= 1.5:
            check_finite(out, self.name)
            # Compress outliers logarithmically: they keep their order, but a hot pixel cannot
            # dominate the filter responses around it.
            is_outlier = np.abs(out - 0.5) > 1
            deviations = out[is_outlier] - 0.5
            out[is_outlier] = 0.5 + np.sign(deviations) * (1 + np.log(np.abs(deviations)) / 2)

    def _get_model_indices(self, native_slices: Slices) -> list[np.ndarray]:
        return _find_nearest_indices(native_slices, [1 / step for step in self.steps], self.shape)

    def _take_indices(
        self, array: np.ndarray, indices: list[np.ndarray], slices: Slices
    ) -> np.ndarray:
        """Index an `array` that covers `slices` by one array of global `indices` for each axis."""
        for axis, (part, step) in enumerate(zip(slices, self.steps, strict=True)):
            relative = indices[axis] - part.start
            selection = slice(relative[0], relative[-1] + 1) if step == 1 else relative
            array = array[(..., selection, *[slice(None)] * (len(slices) - axis - 1))]
        return array


@dataclass(frozen=True, eq=False)
class IntensityEstimator:
    """Estimates a frame's normalization from a few crops. It holds no image, so it can be pickled.

    Attributes
    ----------
    transform : FrameTransform
    appearance : Appearance or None
    background : BackgroundModel or None
        Given for ``scaling="auto"``.
    baseline : AcquisitionChange or None
        The change that the frames of one stack share.
    """

    transform: FrameTransform
    appearance: Appearance | None
    background: BackgroundModel | None = None
    baseline: AcquisitionChange | None = None

    @property
    def sample_slices(self) -> list[Slices]:
        """The native slices of the crops that `compute_statistics` takes."""
        return [
            self.transform.get_source_slices(slices)
            for slices in get_sample_slices(self.transform.shape)
        ]

    @property
    def is_adaptive(self) -> bool:
        """Whether a frame's normalization can differ from the reference."""
        is_matching = self.appearance is not None and self.appearance.matches
        return is_matching or self.background is not None

    def compute_statistics(self, crops: Iterable[Any]) -> BlockStatistics:
        transform = self.transform

        def measure_crop(crop: np.ndarray, slices: Slices) -> np.ndarray:
            channels = (
                transform.resample_pixels(_as_float(crop[channel : channel + 1]), slices)
                for channel in transform.channels
            )
            return np.concatenate([compute_block_statistics(pixels) for pixels in channels], axis=1)

        samples = map(
            measure_crop, map(np.asarray, crops), get_sample_slices(transform.shape), strict=True
        )
        statistics = BlockStatistics.from_samples(transform.shape, list(samples))
        check_finite(statistics.values, transform.name)
        return statistics

    def estimate_normalization(self, crops: Iterable[Any]) -> tuple[Normalization, float]:
        """Return the normalization of a frame, and its familiarity."""
        normalization = self.transform.reference
        if self.appearance is None and self.background is None:
            return normalization, np.nan
        statistics = self.compute_statistics(crops)
        if self.background is not None:
            tiles = BackgroundTiles.from_statistics(statistics, normalization)
            change = estimate_change(self.background, tiles, normalization, self.baseline)[0]
            normalization = change.get_normalization(normalization)
        if self.appearance is None:
            return normalization, np.nan
        return self.appearance.estimate_normalization(statistics, normalization)


@dataclass(frozen=True, eq=False)
class Frame(FrameTransform):
    """The `PixelSource` of one frame (2D or 3D). Its normalization is estimated on first use.

    `appearance`, `background` and `baseline` are those of its `IntensityEstimator`.
    """

    image: Image
    index: tuple[int, ...]
    appearance: Appearance | None = None
    background: BackgroundModel | None = None
    baseline: AcquisitionChange | None = None
    original: Frame | None = None  # of a downscaled frame

    @property
    def intensity_estimator(self) -> IntensityEstimator:
        transform = (self.original or self).get_transform()
        return IntensityEstimator(transform, self.appearance, self.background, self.baseline)

    @property
    def normalization(self) -> Normalization:
        if self.intensity_estimator.is_adaptive:
            return (self.original or self)._normalization_estimate[0]
        return self.reference

    @property
    def familiarity(self) -> float:
        """The similarity to the training images, from 0 to 1; NaN if the model stores none."""
        return (self.original or self)._normalization_estimate[1]

    def read_samples(self) -> Iterator[Any]:
        """Yield the crops that `intensity_estimator` takes."""
        for slices in self.intensity_estimator.sample_slices:
            yield self.image.crop_frame(self.index, slices)

    def compute_statistics(self) -> BlockStatistics:
        return self.intensity_estimator.compute_statistics(self.read_samples())

    @cached_property
    def _normalization_estimate(self) -> tuple[Normalization, float]:
        return self.intensity_estimator.estimate_normalization(self.read_samples())

    def downscale_by(self, factors: float | Sequence[float]) -> Frame:
        steps = tuple(np.multiply(self.steps, factors).tolist())
        return replace(self, steps=steps, original=self.original or self)

    def get_transform(self) -> FrameTransform:
        """Return this frame without its image, to send to another process."""
        return FrameTransform(
            self.name, self.native_shape, self.channels, self.low, self.high, self.steps
        )

    def read_pixels(self, slices: Slices) -> np.ndarray:
        raw = np.asarray(self.image.crop_frame(self.index, self.get_source_slices(slices)))
        return self.convert_pixels(raw, slices, self.normalization)

    def read_labels(
        self, labels: Any, slices: Slices | None = None, name: str = "labels"
    ) -> np.ndarray:
        """Return `slices` of the model's grid, from `labels` on the image's grid."""
        nearest = _find_nearest_indices(
            slices or make_full_slices(self.shape), self.steps, self.native_shape
        )
        source = _get_bounding_slices(nearest)
        crop = as_integer_labels(labels[self.image.get_label_index(self.index, source)], name)
        return self._take_indices(crop, nearest, source)


def check_finite(values: np.ndarray, name: str) -> np.ndarray:
    if not np.isfinite(values).all():
        raise ValueError(f"There is NaN or infinity in {name}. Replace those pixels by numbers.")
    return values


def _as_float(values: np.ndarray) -> np.ndarray:
    return np.require(values, np.promote_types(values.dtype, np.float32), ["C", "W"])


def _find_nearest_indices(
    slices: Slices, steps: Sequence[float], shape: Sequence[int]
) -> list[np.ndarray]:
    return [
        np.minimum(((np.arange(part.start, part.stop) + 0.5) * step).astype(np.intp), length - 1)
        for part, step, length in zip(slices, steps, shape, strict=True)
    ]


def _get_bounding_slices(indices: list[np.ndarray]) -> Slices:
    return tuple(slice(int(axis[0]), int(axis[-1]) + 1) for axis in indices)
