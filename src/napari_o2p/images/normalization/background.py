"""The level and noise of the background, tile by tile: the evidence about an acquisition."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from math import prod

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from napari_o2p.images.normalization.block_statistics import (
    BRIGHTEST,
    COARSE,
    DARKEST,
    FINE,
    LEVEL,
    MEDIUM,
    BlockStatistics,
)
from napari_o2p.images.normalization.illumination import Normalization
from napari_o2p.validation import check_shape, check_value

TILE_SIZE = 6  # in blocks
TILES_PER_FRAME = 100
MAX_EXEMPLAR_COUNT = 512
BACKGROUND_FRACTION = 0.25  # of a tile's blocks: those of the lowest contrast
AMPLITUDE_QUANTILE = 0.95  # over the tiles of a frame
MIN_NOISE_RATIO = 0.1  # to the typical noise in training; lower noise counts as this much
MAX_DARK_FIELD_LEVEL = 0.25  # as a fraction of the range
# Differences that count as one unit of distance between tiles.
LOG_NOISE_TOLERANCES = (0.12, 0.25)  # fine and coarse
RELATIVE_LEVEL_TOLERANCE = 0.06
MAX_LEVEL_TOLERANCE = 0.04  # as a fraction of the range, as are the next two
MIN_LEVEL_TOLERANCE = 0.002
MIN_NOISE = 1e-5


@dataclass(frozen=True, eq=False)
class BackgroundTiles:
    """Statistics of the background in overlapping tiles, in normalized intensities.

    A tile's background is its blocks of the lowest contrast, so it does not depend on how many
    objects there are, or on how bright they are.

    Attributes
    ----------
    levels : (tiles, channels) array
    noise : (tiles, 2, channels) array
        The contrast between pixels, and between squares of 2 x 2 and 4 x 4 pixels.
    amplitudes : (tiles, channels) array
        How far the objects in the tile's frame differ from their background.
    coordinates : (tiles, 3) array
        z, y and x, from -0.5 to 0.5.
    """

    levels: np.ndarray
    noise: np.ndarray
    amplitudes: np.ndarray
    coordinates: np.ndarray

    def __len__(self) -> int:
        return len(self.levels)

    def __getitem__(self, index: np.ndarray) -> BackgroundTiles:
        return BackgroundTiles(*(getattr(self, field.name)[index] for field in fields(self)))

    @classmethod
    def concatenate(cls, parts: Sequence[BackgroundTiles], max_count: int) -> BackgroundTiles:
        """Join `parts`, and keep a random sample of at most `max_count` tiles."""
        tiles = cls(*(np.concatenate([getattr(p, f.name) for p in parts]) for f in fields(cls)))
        return tiles[np.sort(np.random.default_rng(0).permutation(len(tiles))[:max_count])]

    @classmethod
    def from_statistics(
        cls, statistics: BlockStatistics, reference: Normalization
    ) -> BackgroundTiles:
        """Measure a frame in the range of `reference`. One without a whole block has no tiles."""
        channel_count = statistics.values.shape[1]
        if not statistics.values.size:
            empty = np.empty((0, channel_count))
            return cls(empty, np.empty((0, 2, channel_count)), empty, np.empty((0, 3)))
        values = statistics.values.reshape(6, channel_count, -1, *statistics.values.shape[-2:])
        grid_shape = values.shape[2:]
        tile_shape = (1, *np.minimum(grid_shape[1:], TILE_SIZE).tolist())
        starts = _get_tile_starts(grid_shape, tile_shape)
        block_indices = sliding_window_view(
            np.arange(prod(grid_shape)).reshape(grid_shape), tile_shape
        )[np.ix_(*starts)].reshape(-1, prod(tile_shape))
        blocks = values.reshape(6, channel_count, -1)[..., block_indices]
        blocks /= reference.span[:, None, None]
        coarse = np.hypot(blocks[MEDIUM], blocks[COARSE])
        # Ranking by the coarse contrast alone leaves the fine one unbiased.
        count = max(round(BACKGROUND_FRACTION * prod(tile_shape)), 1)
        quietest = np.argsort(coarse.sum(axis=0), axis=1)[None, None, :, :count]
        background = np.take_along_axis(
            np.array([blocks[LEVEL], blocks[FINE], coarse]), quietest, 3
        )
        levels, *noise = np.sort(background, axis=3)[..., count // 2].transpose(0, 2, 1)
        amplitudes = np.maximum(
            blocks[BRIGHTEST].max(axis=2).T - levels, levels - blocks[DARKEST].min(axis=2).T
        )
        axes = [np.zeros(1), *statistics.coordinates][-3:]
        centres = [
            (axis[first] + axis[first + size - 1]) / 2
            for axis, first, size in zip(axes, starts, tile_shape, strict=True)
        ]
        return cls(
            levels - reference.low / reference.span,
            np.stack(noise, axis=1),
            np.broadcast_to(np.quantile(amplitudes, AMPLITUDE_QUANTILE, axis=0), levels.shape),
            np.stack(np.meshgrid(*centres, indexing="ij"), axis=-1).reshape(-1, 3),
        )

    @property
    def is_flat(self) -> np.ndarray:
        """For each tile, whether its background is constant, as padding and saturation are."""
        return self.noise.max(axis=(1, 2)) == 0


def _get_tile_starts(grid_shape: Sequence[int], tile_shape: Sequence[int]) -> list[np.ndarray]:
    """Return the first blocks of about `TILES_PER_FRAME` tiles, for each axis."""
    depth, height, width = np.subtract(grid_shape, tile_shape) + 1
    tiles_per_slice = TILES_PER_FRAME / depth
    row_count = np.clip(round(np.sqrt(tiles_per_slice * height / width)), 1, height)
    column_count = np.clip(round(tiles_per_slice / row_count), 1, width)
    return [
        np.arange(depth),
        np.linspace(0, height - 1, row_count).round().astype(int),
        np.linspace(0, width - 1, column_count).round().astype(int),
    ]


@dataclass(frozen=True, eq=False)
class BackgroundModel:
    """Exemplar tiles from the training images, with the attributes of `BackgroundTiles`."""

    levels: np.ndarray
    noise: np.ndarray
    amplitudes: np.ndarray

    def __post_init__(self) -> None:
        check_value(
            self.levels.ndim == 2 and 0 < len(self.levels) <= MAX_EXEMPLAR_COUNT,
            "background.levels.shape",
            self.levels.shape,
            f"(exemplars, channels), with 1 to {MAX_EXEMPLAR_COUNT} exemplars",
        )
        check_shape("background.noise", self.noise, (len(self.levels), 2, self.levels.shape[1]))
        check_shape("background.amplitudes", self.amplitudes, self.levels.shape)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BackgroundModel) and all(
            np.array_equal(getattr(self, field.name), getattr(other, field.name))
            for field in fields(self)
        )

    def __hash__(self) -> int:
        return hash(self.levels.shape)

    @classmethod
    def from_tiles(cls, frames: Sequence[BackgroundTiles]) -> BackgroundModel:
        tiles = BackgroundTiles.concatenate(frames, MAX_EXEMPLAR_COUNT)
        return cls(*(a.astype(np.float32) for a in (tiles.levels, tiles.noise, tiles.amplitudes)))

    @cached_property
    def flat_fraction(self) -> float:
        """The fraction of the exemplars whose background is constant."""
        return float(np.mean(self.noise.max(axis=(1, 2)) == 0))

    @cached_property
    def is_dark_field(self) -> bool:
        """Whether the background is at the bottom of the range, as in fluorescence."""
        return bool(np.median(self.levels, axis=0).max() < MAX_DARK_FIELD_LEVEL)

    @cached_property
    def noise_floor(self) -> np.ndarray:
        """For each channel, the noise below which differences are ignored."""
        return np.maximum(MIN_NOISE_RATIO * np.median(self.noise[:, 0], axis=0), MIN_NOISE)

    def compute_level_tolerance(self, black_level: np.ndarray) -> np.ndarray:
        """Return each channel's unit of distance between levels. A raw 0 is at `black_level`."""
        brightness = np.median(np.abs(self.levels - black_level), axis=0)
        tolerance = RELATIVE_LEVEL_TOLERANCE * brightness + np.median(self.noise[:, 0], axis=0) / 2
        return tolerance.clip(MIN_LEVEL_TOLERANCE, MAX_LEVEL_TOLERANCE)
