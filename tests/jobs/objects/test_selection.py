"""From scored candidates to a label image, against NumPy references."""

from itertools import combinations
from types import SimpleNamespace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from napari_o2p.images.tile_grid import Tile
from napari_o2p.images.tiles import expand_slices, make_full_slices, split_into_tiles
from napari_o2p.jobs.objects.selection import (
    BREAK_EVEN_SCORE,
    MIN_UNCOVERED_FRACTION,
    find_dominated_regions,
    suppress_non_maxima,
)
from napari_o2p.jobs.objects.upsampling import upsample_labels
from napari_o2p.measurement.tile_objects import TileObjects, rasterize_objects
from napari_o2p.regions import Regions

seeds = st.integers(0, 10**6)
dimensions = st.sampled_from([2, 3])


def make_random_boxes(rng, shape, count, longest):
    masks = np.zeros((count, *shape), bool)
    for mask in masks:
        origin = rng.integers(shape)
        mask[
            *map(slice, origin, origin + rng.integers(1, longest + 1, len(shape)), strict=True)
        ] = True
    return masks


@given(seeds, dimensions)
def test_suppression_equals_that_of_dense_masks(seed, ndim):
    rng = np.random.default_rng(seed)
    masks = make_random_boxes(rng, (4, 14, 17)[-ndim:], 25, 7)
    scores = rng.uniform(-0.2, 1, len(masks)).round(1)  # with ties
    canvas, order = np.zeros(masks.shape[1:], int), []
    for n in sorted(np.flatnonzero(scores > 0), key=lambda n: -scores[n]):
        uncovered = masks[n] & (canvas == 0)
        if uncovered.sum() > MIN_UNCOVERED_FRACTION * masks[n].sum():
            order.append(n)
            canvas[uncovered] = len(order)
    regions = Regions.from_masks(masks)
    selected, atom_labels = suppress_non_maxima(regions, scores)
    assert selected.tolist() == order and np.array_equal(atom_labels[regions.atoms.labels], canvas)


@given(seeds)
def test_region_is_dominated_by_the_best_subset_of_its_parts(seed):
    rng, spans, pending = np.random.default_rng(seed), [], [(0, 6)]
    while pending:
        spans.append(span := pending.pop())
        if span[1] - span[0] > 1:
            middle = int(rng.integers(span[0] + 1, span[1]))
            pending += [(span[0], middle), (middle, span[1])]
    masks = np.array([[[start <= x < stop for x in range(6)]] for start, stop in spans])
    gains = rng.uniform(-0.1, 0.2, len(masks)) + 0.04 * masks.sum(axis=(1, 2))
    expected = []
    for n, mask in enumerate(masks):
        parts = [k for k, part in enumerate(masks) if k != n and (part <= mask).all()]
        choices = [[*c] for size in range(7) for c in combinations(parts, size)]
        disjoint = [c for c in choices if masks[c].sum(axis=0).max() <= 1]
        best = gains[max(disjoint, key=lambda c: gains[c].sum())]
        expected.append(best.max(initial=0) < gains[n] <= best.sum())
    assert (
        find_dominated_regions(Regions.from_masks(masks), gains + BREAK_EVEN_SCORE).tolist()
        == expected
    )


@given(seeds, dimensions)
def test_upsampling_gives_the_label_with_the_largest_weight(seed, ndim):
    rng = np.random.default_rng(seed)
    shape, origin, steps = (
        rng.integers(1, 6, ndim),
        rng.integers(4, size=ndim),
        rng.uniform(1, 4, ndim),
    )
    labels = rng.integers(4, size=shape, dtype=np.int32)
    slices = tuple(map(slice, origin, origin + shape, strict=True))
    padded = tuple(
        map(
            slice,
            *(np.ceil(end * steps).astype(int) for end in (origin, origin + shape)),
            strict=True,
        )
    )
    actual = upsample_labels(labels, Tile(SimpleNamespace(steps=steps), (), padded, padded, slices))
    coordinates = (np.moveaxis(np.mgrid[padded], 0, -1) + 0.5) / steps - 0.5 - origin
    weights = np.array(
        [
            ndimage.map_coordinates(1.0 * (labels == n), coordinates.T, order=1, mode="nearest").T
            for n in range(4)
        ]
    )
    np.testing.assert_allclose(np.choose(actual, weights), weights.max(axis=0), atol=1e-9)


@given(seeds, dimensions)
def test_runs_from_tiles_give_each_object_once_and_whole(seed, ndim):
    rng, shape = np.random.default_rng(seed), (7, 12, 13)[-ndim:]
    labels = Regions.from_masks(make_random_boxes(rng, shape, 20, 4)).paint(np.arange(1, 21))
    values, scores = np.arange(101, 121), np.ones(20)
    expected, actual = np.where(labels, labels + 100, 0), []
    for inner in split_into_tiles(shape, 5):
        padded = expand_slices(inner, 4, shape)
        actual.append(TileObjects.from_labels(labels[padded], padded, inner, values, scores))
    tile_classes = [objects.classes for objects in actual]
    assert sorted(np.concatenate(tile_classes)) == np.setdiff1d(expected, [0]).tolist()
    for slices in (make_full_slices(shape), *split_into_tiles(shape, 6)):
        assert np.array_equal(
            rasterize_objects(actual, tile_classes, slices, np.int64(0)), expected[slices]
        )
