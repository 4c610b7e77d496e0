"""The pixel classifier's inputs: features of whole tiles, and examples sampled from them."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import numpy as np

from napari_o2p.features.feature import FilterResponses
from napari_o2p.features.filters import FilterBank
from napari_o2p.images.frames import PixelSource
from napari_o2p.images.tiles import Slices, split_into_tiles
from napari_o2p.kernels import parallel
from napari_o2p.pooling.windows import (
    WindowDescriptors,
    WindowSettings,
    fit_projection,
    get_cell_shape,
)
from napari_o2p.validation import check_range, check_shape, check_value

ORDER_BLOCK_SIZE = 128  # pixels; examples are ordered by blocks of this side length
MAX_CLASS_COUNT = 256
MAX_PROJECTED_FEATURES = 64
PROJECTION_WINDOW_COUNT = 16  # windows on which the projection is fitted
PROJECTION_PIXEL_STRIDE = 37  # a prime, so that the sampled pixels do not line up in columns


@dataclass(frozen=True)
class FeatureStack:
    """The features of a tile, which do not depend on the annotations."""

    responses: FilterResponses
    windows: WindowDescriptors

    @property
    def flat_responses(self) -> np.ndarray:
        """The responses as a (filters, pixels) array."""
        return self.responses.values.reshape(len(self.responses.values), -1)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.responses.values.shape[1:]

    @property
    def nbytes(self) -> int:
        return self.flat_responses.nbytes + sum(grid.nbytes for grid in self.windows.grids)

    def extract_examples(self, indices: np.ndarray, classes: np.ndarray) -> PixelExamples:
        """Return the examples at the flat pixel `indices`.

        Pixels of one class in one cell share a window descriptor.
        """
        points = np.array(np.unravel_index(indices, self.shape))
        # Ordering cells by blocks keeps neighbours together when they are split into folds.
        blocks, offsets = np.divmod(points, ORDER_BLOCK_SIZE)
        cells = offsets // np.array(self.windows.cell_shape)[:, None]
        key_shape = [
            *(length // ORDER_BLOCK_SIZE + 1 for length in self.shape),
            *[ORDER_BLOCK_SIZE] * len(self.shape),
            MAX_CLASS_COUNT,
        ]
        keys = np.ravel_multi_index([*blocks, *cells, classes], key_shape)
        _, first_pixels, cell_indices, counts = np.unique(
            keys, return_index=True, return_inverse=True, return_counts=True
        )
        centres = np.column_stack([np.bincount(cell_indices, axis) / counts for axis in points])
        return PixelExamples(
            self.flat_responses.take(indices, axis=1).T,
            cell_indices,
            self.windows.interpolate_at_points(centres),
            centres,
            classes[first_pixels],
            counts,
        )


@dataclass(frozen=True)
class PixelExamples:
    """Pixels of known class.

    `filters` and `cell_indices` have a row for each pixel, the other fields for each cell.
    """

    filters: np.ndarray
    cell_indices: np.ndarray
    descriptors: np.ndarray
    centres: np.ndarray
    classes: np.ndarray
    counts: np.ndarray

    @classmethod
    def concatenate(cls, parts: Sequence[PixelExamples]) -> PixelExamples:
        starts = np.cumsum([0, *(len(part.counts) for part in parts)])
        shifted = [
            replace(part, cell_indices=part.cell_indices + start)
            for part, start in zip(parts, starts, strict=False)
        ]
        return cls(
            *(
                np.concatenate([getattr(part, field.name) for part in shifted])
                for field in fields(cls)
            )
        )

    def __getitem__(self, cell_mask: np.ndarray) -> PixelExamples:
        """Select the cells under a boolean mask, with their pixels."""
        pixel_mask = cell_mask[self.cell_indices]
        cell_fields = (getattr(self, field.name)[cell_mask] for field in fields(self)[2:])
        return PixelExamples(
            self.filters[pixel_mask],
            (np.cumsum(cell_mask) - 1)[self.cell_indices[pixel_mask]],
            *cell_fields,
        )


@dataclass(frozen=True)
class FeatureExtractor:
    """A filter `bank`, and the `projection` from its responses to the features that are pooled."""

    bank: FilterBank
    projection: np.ndarray
    windows: WindowSettings = WindowSettings()

    def __post_init__(self) -> None:
        shape, dtype = self.projection.shape, self.projection.dtype
        check_value(len(shape) == 2, "projection.shape", shape, "two axes")
        check_value(dtype == np.float32, "projection.dtype", dtype, "float32")
        check_range("projection.shape[1]", shape[1], 2, MAX_PROJECTED_FEATURES)

    def validate_filter_count(self, filter_count: int) -> None:
        """Raise a ValueError unless `projection` has a row for each filter and a bias row."""
        check_shape("projection", self.projection, (filter_count + 1, self.projection.shape[1]))

    @classmethod
    def from_frames(
        cls, bank: FilterBank, frames: Sequence[PixelSource], aspect: Sequence[float]
    ) -> FeatureExtractor:
        """Fit the projection on a few windows sampled from `frames`."""
        rng = np.random.default_rng(0)
        cells_per_side = 24 if len(aspect) == 2 else 12
        window_shape = np.multiply(get_cell_shape(aspect), cells_per_side)
        selected = [frames[n] for n in rng.permutation(len(frames))[:PROJECTION_WINDOW_COUNT]]
        windows = []
        for frame in selected:
            tiles = split_into_tiles(frame.shape, window_shape)
            order = rng.permutation(len(tiles))[: PROJECTION_WINDOW_COUNT // len(selected)]
            windows += [(frame, tiles[n]) for n in order]

        def sample_window(window: tuple[PixelSource, Slices]) -> np.ndarray:
            frame, slices = window
            values = bank(frame.read_pixels(slices), aspect).values
            return values.reshape(len(values), -1)[:, ::PROJECTION_PIXEL_STRIDE].T

        samples = np.concatenate(parallel.map_in_threads(sample_window, windows))
        return cls(bank, fit_projection(samples))

    def __call__(self, pixels: np.ndarray, aspect: Sequence[float]) -> FeatureStack:
        responses = self.bank(pixels, aspect)
        windows = WindowDescriptors.from_features(
            responses.values, self.projection, aspect, self.windows
        )
        return FeatureStack(responses, windows)

    def is_equal_to(self, other: FeatureExtractor) -> bool:
        has_same_settings = (self.bank, self.windows) == (other.bank, other.windows)
        return has_same_settings and np.array_equal(self.projection, other.projection)


def sample_pixels_by_label(
    labels: np.ndarray, max_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Sample about `max_count` pixels at most of each nonzero label, as sorted flat indices."""
    indices = np.flatnonzero(labels.ravel() != 0)
    values = labels.ravel()[indices]
    counts = np.bincount(values)
    return indices[rng.random(len(indices), np.float32) * counts[values] < max_count]
