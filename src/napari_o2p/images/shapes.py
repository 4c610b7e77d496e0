"""Outlines, strokes and points, and rasterizing them as labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from napari_o2p.images.tiles import Slices, get_slices_shape, make_full_slices


@dataclass(frozen=True, eq=False)
class Shape:
    """A polygon or stroke on one 2D slice.

    Attributes
    ----------
    paths : sequence of (vertices, 2) arrays
        Rows and columns, in which the first pixel spans 0 to 1.
    width : float
        Of a stroke along the paths. With 0 they are filled, and one inside another is a hole.
    plane : tuple
        For each axis before the last two, an index, or None for all.
    """

    paths: Sequence[np.ndarray]
    width: float = 0.0
    plane: tuple[int | None, ...] = ()

    @cached_property
    def bounding_box(self) -> tuple[np.ndarray, np.ndarray]:
        """The inclusive lower and exclusive upper bounds of the pixels that it may cover."""
        points = np.concatenate(self.paths)
        low, high = points.min(axis=0) - self.width / 2, points.max(axis=0) + self.width / 2
        return np.floor(low).astype(int), np.floor(high).astype(int) + 1

    def rasterize_mask(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """Return the mask of the pixels from `low` to `high` whose centres it covers."""
        paths, size = [path - low for path in self.paths], tuple(high - low)
        return (
            _rasterize_paths(paths, self.width, size)
            if self.width
            else _rasterize_polygons(paths, size)
        )


def rasterize_shapes(
    shapes: Sequence[Shape], values: Any, shape: Sequence[int], slices: Slices | None = None
) -> np.ndarray:
    """Return labels of this `shape`, or `slices` of them, with a value for each of `shapes`.

    Where shapes overlap the smaller has priority, so that one inside another is kept.
    """
    slices = slices or make_full_slices(tuple(shape))
    labels = np.zeros(get_slices_shape(slices), np.min_scalar_type(max(values, default=0)))
    start, stop = np.transpose([(part.start, part.stop) for part in slices[-2:]])
    boxes = np.reshape([item.bounding_box for item in shapes], (-1, 2, 2)).astype(int)
    lows, highs = np.maximum(boxes[:, 0], start), np.minimum(boxes[:, 1], stop)
    order = np.argsort(-np.prod(boxes[:, 1] - boxes[:, 0], axis=1), kind="stable")
    for index in order[(lows < highs).all(axis=1)[order]]:
        plane = (*[None] * (len(shape) - 2 - len(shapes[index].plane)), *shapes[index].plane)
        leading_slices = [
            slice(None)
            if position is None
            else slice(max(position - part.start, 0), max(position + 1 - part.start, 0))
            for position, part in zip(plane, slices[:-2], strict=True)
        ]
        crop = labels[
            (*leading_slices, *map(slice, lows[index] - start, highs[index] - start, strict=True))
        ]
        crop[..., shapes[index].rasterize_mask(lows[index], highs[index])] = values[index]
    return labels


def make_ellipse(centre: Any, first: Any, second: Any) -> np.ndarray:
    """Return the outline of the ellipse with the semi-axis vectors `first` and `second`."""
    angles = np.linspace(0, 2 * np.pi, 256, endpoint=False)[:, None]
    return np.asarray(centre) + np.cos(angles) * first + np.sin(angles) * second


def convert_napari_shapes(
    vertices: Sequence[np.ndarray], shape_types: Sequence[str], widths: Sequence[float]
) -> list[Shape]:
    """Convert the ``data``, ``shape_type`` and ``edge_width`` of a Shapes layer, in pixels."""
    shapes = []
    for points, shape_type, width in zip(vertices, shape_types, widths, strict=True):
        plane = tuple(np.round(points[0, :-2]).astype(int).tolist())
        path = np.asarray(points[:, -2:], float) + 0.5  # napari's whole numbers are pixels' centres
        if shape_type == "ellipse":  # given by the corners of its box
            path = make_ellipse(path.mean(axis=0), (path[1] - path[0]) / 2, (path[2] - path[1]) / 2)
        shapes.append(Shape([path], max(width, 1) if shape_type in ("line", "path") else 0, plane))
    return shapes


def _rasterize_polygons(paths: Sequence[np.ndarray], size: tuple[int, ...]) -> np.ndarray:
    """Fill by the even-odd rule: a pixel is inside if an odd number of edges lie to its left.

    scikit-image tests every pixel against every edge, which takes minutes for a tissue's outline.
    """
    starts = np.concatenate(paths) - 0.5
    ends = np.concatenate([np.roll(path, -1, axis=0) for path in paths]) - 0.5
    first, last = np.ceil(np.sort([starts[:, 0], ends[:, 0]], axis=0)).clip(0, size[0]).astype(int)
    counts = last - first
    edges = np.repeat(np.arange(len(counts)), counts)
    rows = np.arange(len(edges)) + (first - np.cumsum(counts) + counts)[edges]
    (y, x), (dy, dx) = starts[edges].T, (ends - starts)[edges].T
    columns = np.ceil(x + (rows - y) * dx / dy).clip(0, size[1]).astype(int)
    crossings = np.zeros((size[0], size[1] + 1), bool)
    np.logical_xor.at(crossings, (rows, columns), True)
    return np.logical_xor.accumulate(crossings, axis=1)[:, :-1]


def _rasterize_paths(
    paths: Sequence[np.ndarray], width: float, size: tuple[int, ...]
) -> np.ndarray:
    """Return the mask of the pixels on the paths, or within ``width / 2`` of them."""
    from scipy import ndimage

    margin = int(width / 2) + 1  # a path just outside still covers pixels inside
    touched = np.zeros(np.add(size, 2 * margin), bool)
    for path in paths:
        arc_lengths = np.r_[0, np.cumsum(np.hypot(*np.diff(path, axis=0).T))]
        steps = np.linspace(0, arc_lengths[-1], int(2 * arc_lengths[-1]) + 2)
        points = np.floor(
            [np.interp(steps, arc_lengths, axis_values) + margin for axis_values in path.T]
        ).astype(int)
        touched[*points[:, ((points.T >= 0) & (touched.shape > points.T)).all(axis=1)]] = True
    if width >= 2 and touched.any():
        touched = ndimage.distance_transform_edt(~touched) <= width / 2
    return touched[margin:-margin, margin:-margin]
