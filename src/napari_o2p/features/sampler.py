"""Local features on a grid of points, in the layout that pooling reads.

Samples are stored as (blocks, points, sizes, 16): a sample's values run through the blocks,
so that pooling a 16 x 16 block of the moment matrix streams through two of them. The last
four values of every sample are (1, x, y, size).
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from napari_o2p.features.colour import (
    compute_colour_features,
    count_colour_features,
    get_random_projection,
)
from napari_o2p.features.feature import Crop, Feature
from napari_o2p.features.feature_map import MAX_POOLED_FEATURES
from napari_o2p.features.filters import FilterBank
from napari_o2p.images.frames import PixelSource
from napari_o2p.images.tiles import compute_bounds
from napari_o2p.kernels import parallel
from napari_o2p.kernels.compiling import kernel
from napari_o2p.kernels.simd import round_up

FILTER_GAIN = 2.0  # sets the filter responses' magnitude relative to the ridge


@dataclass(frozen=True, eq=False)
class Sampler:
    """Samples one feature of one image. `enriched` appends colour, position and scale."""

    feature: Feature
    pixels: PixelSource
    channels: int
    enriched: bool = False
    aspect: tuple[float, ...] | None = None
    margin: int = 0  # pixels at the image border that contain no points

    @cached_property
    def feature_count(self) -> int:
        """The number of values, with colour but without position and scale."""
        output_count = len(self.feature.get_output_names(self.channels, len(self.pixels.shape)))
        return output_count + (count_colour_features(self.channels) if self.enriched else 0)

    @property
    def _pixel_aspect(self) -> tuple[float, ...]:
        return self.aspect or (1.0,) * len(self.pixels.shape)

    def make_grid(self) -> list[np.ndarray]:
        """Return the points' coordinates along each axis."""
        return self.feature.make_grid(self.pixels.shape, self._pixel_aspect, self.margin)

    def sample_points(self, points: np.ndarray, origin: np.ndarray) -> np.ndarray:
        """Describe (points, ndim) grid points. Positions are relative to `origin`."""
        sizes = np.array(self.feature.sizes, np.float32)
        out = np.empty(
            (round_up(self.feature_count + 4) // 16, len(points), len(sizes), 16), np.float32
        )
        low, high = compute_bounds(points)
        shape, aspect = self.pixels.shape, self._pixel_aspect
        slices = self.feature.get_padded_slices(
            tuple(map(slice, low, high + 1, strict=True)), shape, aspect
        )
        crop_origin = np.array([axis.start for axis in slices])
        crop = Crop(self.pixels.read_pixels(slices), crop_origin, aspect, shape)
        crop_points = points - crop_origin
        values = self.feature.compute_at_points(crop, crop_points, out)
        if self.enriched:
            values = compute_colour_features(crop.pixels[:, *crop_points.T])
        values = np.empty((len(points), 0), np.float32) if values is None else values
        first_index = self.feature_count - values.shape[1]
        positions = (points[:, :-3:-1] - origin[:-3:-1]).astype(np.float32, "C")  # (x, y)
        values = np.ascontiguousarray(values, np.float32)
        parallel.run_in_chunks(
            _fill_samples, len(points), values, first_index, positions, sizes, out, grain=2048
        )
        return out


@dataclass(frozen=True)
class PooledFilters(FilterBank):
    """The filter bank, reduced if it is wide, and a constant so that moments include the means."""

    def get_output_names(self, channels: int, ndim: int) -> tuple[str, ...]:
        names = super().get_output_names(channels, ndim)
        reduced = tuple(f"component {n}" for n in range(MAX_POOLED_FEATURES - 1))
        return (*(names if len(names) < MAX_POOLED_FEATURES else reduced), "constant")

    def compute_at_points(self, crop: Crop, points: np.ndarray, out: np.ndarray) -> np.ndarray:
        values = FilterBank().compute_at_points(crop, points, out)
        gains = FILTER_GAIN * get_random_projection(values.shape[1], MAX_POOLED_FEATURES - 1)
        return np.column_stack([values @ gains, np.ones(len(points), np.float32)])


@kernel
def _fill_samples(
    values: np.ndarray,
    first_index: int,
    positions: np.ndarray,
    sizes: np.ndarray,
    out: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Fill each sample from `first_index` on with `values`, zeros, then (1, x, y, size)."""
    end = len(out) * 16
    sample = np.zeros(end, np.float32)
    for n in range(start, stop):
        source, target = values[n], sample[first_index:]
        for k in range(len(source)):
            target[k] = source[k]
        sample[end - 4], sample[end - 3], sample[end - 2] = 1, positions[n, 0], positions[n, 1]
        for size_index in range(len(sizes)):
            sample[end - 1] = sizes[size_index]
            for block in range(first_index // 16, len(out)):
                for k in range(max(first_index - block * 16, 0), 16):
                    out[block, n, size_index, np.uintp(k)] = sample[np.uintp(block * 16 + k)]
