"""A pretrained network's features on a grid of cells: its tokens.

A transformer attends to its whole input, so an image is processed in overlapping windows that are
blended linearly. The windows depend only on the image's shape, never on the requested part. So
tiled results equal whole-image results, and a window's tokens can be cached.
"""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from napari_o2p.features.backbone import Backbone, load_backbone
from napari_o2p.features.colour import get_random_projection
from napari_o2p.features.feature import Crop, Feature
from napari_o2p.features.feature_map import MAX_POOLED_FEATURES
from napari_o2p.images.frames import PixelSource
from napari_o2p.images.tiles import (
    Slices,
    compute_bounds,
    expand_slices,
    get_slices_shape,
    make_relative_slices,
)
from napari_o2p.kernels import parallel
from napari_o2p.kernels.interpolation import interpolate_grid
from napari_o2p.kernels.separable import apply_taps, make_linear_taps
from napari_o2p.validation import check_range

BackboneSource = str | Path | Backbone

WINDOW_CELLS = 32
OVERLAP_CELLS = 4  # how far a window extends into the next
STRIDES = (8, 16)  # the minimum and maximum that training selects, in pixels per token
CACHE_BYTES = 1 << 30
REDUCED_GAIN = 6.0  # sets the projected tokens' magnitude relative to the ridge


@dataclass(frozen=True)
class Tokens:
    """The (*cells, features) `values` within `cell_slices`; a cell has `cell_shape` pixels."""

    values: np.ndarray
    cell_slices: Slices
    cell_shape: tuple[int, ...]

    def interpolate_at_points(self, points: np.ndarray) -> np.ndarray:
        """Interpolate the values at (points, ndim) pixel positions in the image."""
        origin = [axis_slice.start for axis_slice in self.cell_slices]
        return interpolate_grid(self.values, (points + 0.5) / self.cell_shape - origin)

    def interpolate_over_slices(self, slices: Slices) -> np.ndarray:
        """Interpolate the values at every pixel within `slices`, as (features, ...)."""
        values = np.moveaxis(self.values, -1, 0)
        for axis in reversed(range(len(slices))):
            cells = self.cell_slices[axis]
            sources, weights = make_linear_taps(cells.stop, 1 / self.cell_shape[axis], slices[axis])
            values = apply_taps(values, axis + 1, (sources - cells.start, weights))
        return values


class _Span(NamedTuple):
    """Along one axis: a window's pixels, its cells, and the weight of each cell."""

    pixels: slice
    cells: slice
    weights: np.ndarray


@dataclass(frozen=True, kw_only=True)
class PretrainedFeature(Feature):
    """The tokens of a `backbone`, one for every `stride` pixels. Volumes go slice by slice."""

    name = "pretrained"

    backbone: Backbone

    def __post_init__(self) -> None:
        check_range("pretrained.stride", self.stride, 4, 256)

    @classmethod
    def from_source(
        cls, source: BackboneSource | None, device: str | None, shapes: Sequence[Sequence[int]]
    ) -> PretrainedFeature | None:
        """Create the feature from a trainer's `pretrained` and `device`, and its frames' shapes."""
        if (backbone := load_optional_backbone(source, device)) is None:
            return None
        return cls.from_backbone(backbone, shapes)

    @classmethod
    def from_backbone(
        cls, backbone: Backbone, shapes: Sequence[Sequence[int]]
    ) -> PretrainedFeature:
        """Select the stride from `shapes`, so that small frames are magnified to fill a window."""
        side = np.sqrt(np.median([prod(shape) for shape in shapes]))
        return cls(int(np.clip(round(side / WINDOW_CELLS), *STRIDES)), backbone=backbone)

    @property
    def settings(self) -> dict[str, Any]:
        return {"stride": self.stride, "backbone": self.backbone}

    @property
    def feature_count(self) -> int:
        return sum(self.backbone.widths)

    @property
    def halo(self) -> int:
        return 2 * WINDOW_CELLS * self.stride

    def get_output_names(self, channels: int, ndim: int) -> tuple[str, ...]:
        return tuple(f"feature {n}" for n in range(self.feature_count))

    def get_cell_shape(self, aspect: Sequence[float]) -> tuple[int, ...]:
        """Return a cell's shape in pixels. A token covers one slice, so 3D cells are thin in z."""
        depths = [max(1, round(self.stride / 4 * aspect[-1] / size)) for size in aspect[:-2]]
        return (*depths, self.stride, self.stride)

    def make_grid(
        self, shape: Sequence[int], aspect: Sequence[float], margin: int
    ) -> list[np.ndarray]:
        """Return points at half the token spacing, so that tokens are weighted by their overlap."""
        steps = [max(1, side // 2) for side in self.get_cell_shape(aspect)]
        return [
            np.arange(min(step // 2, length - 1), length, step)
            for length, step in zip(shape, steps, strict=True)
        ]

    def get_padded_slices(
        self, slices: Slices, shape: Sequence[int], aspect: Sequence[float], margin: int = 0
    ) -> Slices:
        spans = self._get_spans(self._get_cell_slices(slices, shape, aspect, margin), shape, aspect)
        # In a volume, `slices` may extend beyond the z range that its tokens come from.
        return tuple(
            slice(
                min(axis_spans[0].pixels.start, axis_slice.start),
                max(axis_spans[-1].pixels.stop, axis_slice.stop),
            )
            for axis_spans, axis_slice in zip(spans, slices, strict=True)
        )

    def read_crop(
        self, pixels: PixelSource, slices: Slices, aspect: Sequence[float], margin: int = 0
    ) -> Crop:
        """Read the crop that `compute_tokens` needs for `slices`."""
        padded_slices = self.get_padded_slices(slices, pixels.shape, aspect, margin)
        origin = np.array([axis_slice.start for axis_slice in padded_slices])
        return Crop(pixels.read_pixels(padded_slices), origin, tuple(aspect), pixels.shape)

    def compute_at_points(self, crop: Crop, points: np.ndarray, out: np.ndarray) -> np.ndarray:
        points = points + crop.origin
        return self.compute_tokens(crop, get_bounding_slices(points)).interpolate_at_points(points)

    def compute_tokens(self, crop: Crop, slices: Slices, margin: int = 0) -> Tokens:
        """Compute the tokens that cover `slices` of the image, plus `margin` tokens in y and x."""
        cells = self._get_cell_slices(slices, crop.shape, crop.aspect, margin)
        crop_origin = tuple(slice(start, start) for start in crop.origin.tolist())
        windows = list(product(*self._get_spans(cells, crop.shape, crop.aspect)))

        def compute_window(spans: tuple[_Span, ...]) -> np.ndarray:
            window_slices = make_relative_slices(tuple(span.pixels for span in spans), crop_origin)
            pixels = crop.pixels[:, *window_slices]
            tokens = self._compute_window_tokens(pixels.reshape(len(pixels), *pixels.shape[-2:]))
            return tokens.reshape(*(len(span.weights) for span in spans), -1)

        values = np.zeros((*get_slices_shape(cells), self.feature_count), np.float32)
        window_tokens = parallel.map_in_threads(compute_window, windows, report_progress=True)
        for spans, tokens in zip(windows, window_tokens, strict=True):
            window_cells = tuple(span.cells for span in spans)
            intersection = tuple(
                slice(max(a.start, b.start), min(a.stop, b.stop))
                for a, b in zip(window_cells, cells, strict=True)
            )
            weights = prod(np.ix_(*(span.weights for span in spans)), start=np.ones(1, np.float32))
            source = make_relative_slices(intersection, window_cells)
            target = make_relative_slices(intersection, cells)
            values[target] += tokens[source] * weights[source][..., None]
        return Tokens(values, cells, self.get_cell_shape(crop.aspect))

    def _get_cell_slices(
        self, slices: Slices, shape: Sequence[int], aspect: Sequence[float], margin: int
    ) -> Slices:
        """Return the cells whose centres enclose the pixels within `slices`."""
        cell_shape = self.get_cell_shape(aspect)
        cells = tuple(
            slice(
                (2 * axis_slice.start + 1 - side) // (2 * side),
                (2 * axis_slice.stop - 1 - side) // (2 * side) + 2,
            )
            for axis_slice, side in zip(slices, cell_shape, strict=True)
        )
        grid_shape = [-(-length // side) for length, side in zip(shape, cell_shape, strict=True)]
        return expand_slices(cells, [0, margin, margin][-len(cell_shape) :], grid_shape)

    def _get_spans(
        self, cells: Slices, shape: Sequence[int], aspect: Sequence[float]
    ) -> list[list[_Span]]:
        """Return, for each axis, the spans of the windows that intersect `cells`."""
        spans_by_axis = []
        for axis, side in enumerate(self.get_cell_shape(aspect)):
            get_spans = _get_slice_spans if axis < len(shape) - 2 else _get_window_spans
            start, stop = cells[axis].start, cells[axis].stop
            spans = get_spans(shape[axis], side)
            spans_by_axis.append(
                [span for span in spans if span.cells.start < stop and start < span.cells.stop]
            )
        return spans_by_axis

    def _compute_window_tokens(self, pixels: np.ndarray) -> np.ndarray:
        digest = hashlib.sha256(np.ascontiguousarray(pixels).data).digest()
        key = (self.backbone, self.backbone.device, self.stride, pixels.shape, digest)
        if (tokens := _token_cache.get(key)) is None:
            padding = [(0, -length % self.stride) for length in pixels.shape[1:]]
            rgb = np.pad(convert_to_rgb(pixels), [(0, 0), *padding], "symmetric")
            tokens = self.backbone.prepare()(rgb, tuple(n // self.stride for n in rgb.shape[1:]))
            _token_cache.put(key, tokens)
        return tokens


@dataclass(frozen=True, kw_only=True)
class ReducedPretrainedFeature(PretrainedFeature):
    """For second-order pooling: the last layer, projected down, and a constant."""

    def get_output_names(self, channels: int, ndim: int) -> tuple[str, ...]:
        count = min(self.backbone.widths[-1], MAX_POOLED_FEATURES - 1)
        return (*(f"component {n}" for n in range(count)), "constant")

    def compute_at_points(self, crop: Crop, points: np.ndarray, out: np.ndarray) -> np.ndarray:
        points, last_width = points + crop.origin, self.backbone.widths[-1]
        tokens = self.compute_tokens(crop, get_bounding_slices(points))
        reduced = tokens.values[..., -last_width:] @ (
            REDUCED_GAIN * get_random_projection(last_width, MAX_POOLED_FEATURES - 1)
        )
        values = Tokens(reduced, tokens.cell_slices, tokens.cell_shape).interpolate_at_points(
            points
        )
        return np.column_stack([values, np.ones(len(points), np.float32)])


def load_optional_backbone(source: BackboneSource | None, device: str | None) -> Backbone | None:
    """Call `load_backbone` for a trainer. A download can be cancelled, but reports no progress."""
    with parallel.progress_range(0, 0):
        return None if source is None else load_backbone(source, device=device)


def get_bounding_slices(points: np.ndarray) -> Slices:
    """Return the bounding box of (points, ndim) positions."""
    low, high = compute_bounds(points)
    return tuple(map(slice, np.floor(low).astype(int), np.ceil(high).astype(int) + 1, strict=True))


def _get_slice_spans(length: int, side: int) -> list[_Span]:
    """Return the spans along z: the central slice of each cell."""
    centres = np.minimum(np.arange(0, length, side) + side // 2, length - 1).tolist()
    one = np.ones(1, np.float32)
    return [_Span(slice(z, z + 1), slice(n, n + 1), one) for n, z in enumerate(centres)]


def _get_window_spans(length: int, side: int) -> list[_Span]:
    """Return the spans along y or x: windows of equal size, whose weights sum to 1 in overlaps."""
    cell_count = -(-length // side)
    edges = (
        np.linspace(0, cell_count, max(1, round(cell_count / WINDOW_CELLS)) + 1)
        .astype(int)
        .tolist()
    )
    ramp = (np.arange(2 * OVERLAP_CELLS) + 0.5) / (2 * OVERLAP_CELLS)
    spans = []
    for first, last in zip(edges, edges[1:], strict=False):
        start, stop = max(first - OVERLAP_CELLS, 0), min(last + OVERLAP_CELLS, cell_count)
        weights = np.ones(stop - start, np.float32)
        if first > 0:
            weights[: len(ramp)] = ramp
        if last < cell_count:
            weights[-len(ramp) :] = ramp[::-1]
        pixels = slice(start * side, min(stop * side, length))
        spans.append(_Span(pixels, slice(start, stop), weights))
    return spans


def convert_to_rgb(pixels: np.ndarray) -> np.ndarray:
    """Map one or two channels to (first, last, mean), and more to the means of three groups."""
    pixels = pixels.clip(0, 1)
    if len(pixels) < 3:
        return np.stack([pixels[0], pixels[-1], pixels.mean(axis=0)])
    return np.stack([group.mean(axis=0) for group in np.array_split(pixels, 3)])


class _TokenCache:
    """A thread-safe LRU cache of tokens, limited to `CACHE_BYTES`."""

    def __init__(self) -> None:
        self.arrays: OrderedDict[Any, np.ndarray] = OrderedDict()
        self.nbytes, self.lock = 0, threading.Lock()

    def get(self, key: Any) -> np.ndarray | None:
        with self.lock:
            if key in self.arrays:
                self.arrays.move_to_end(key)
            return self.arrays.get(key)

    def put(self, key: Any, array: np.ndarray) -> None:
        with self.lock:
            if key not in self.arrays:
                self.nbytes += array.nbytes
            self.arrays[key] = array
            while self.nbytes > CACHE_BYTES:
                self.nbytes -= self.arrays.popitem(last=False)[1].nbytes


_token_cache = _TokenCache()
