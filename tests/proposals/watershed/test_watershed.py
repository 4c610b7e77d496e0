"""Basins, borders, merge trees and region features, against NumPy references."""

from itertools import combinations, product

import numpy as np
import pytest
import skimage
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, sparse

from napari_o2p.proposals.watershed import merging
from napari_o2p.proposals.watershed.basins import label_basins
from napari_o2p.proposals.watershed.merging import Borders, build_merge_tree
from napari_o2p.proposals.watershed.region_features import (
    CHANNEL_NAMES,
    REGION_FEATURES,
    compute_region_features,
)
from napari_o2p.regions import Atoms, Regions

seeds = st.integers(0, 10**6)
aspects = st.sampled_from([(1.0, 1.0), (1.0, 1.5), (1.0, 1.0, 1.0), (2.5, 1.0, 1.0)])


def make_random_atoms(rng, ndim, count=9):
    labels = rng.integers(count, size=(3, 4, 5)[-ndim:]).repeat(2, -1).repeat(2, -2)
    labels.flat[:count] = np.arange(count)
    return Atoms(labels.astype(np.int32), count)


def iterate_faces(shape, aspect):
    """Yield each pair of pixels that share a face, and its area."""
    for pixel, axis in product(np.ndindex(shape), range(len(shape))):
        if pixel[axis] + 1 < shape[axis]:
            neighbour = tuple(coordinate + (k == axis) for k, coordinate in enumerate(pixel))
            yield pixel, neighbour, np.prod(aspect) / aspect[axis]


@given(seeds, aspects)
def test_basins_contain_the_pixels_that_ascend_to_one_peak(seed, aspect):
    rng, ndim = np.random.default_rng(seed), len(aspect)
    shape = tuple(rng.integers(1, 8, ndim))
    height, mask = rng.random(shape, np.float32), rng.random(shape) < 0.85
    offsets = [m for m in product((-1, 0, 1), repeat=ndim) if any(m[:-2]) != any(m[-2:])]
    masked_pixels = set(map(tuple, np.argwhere(mask)))

    def find_peak(pixel):
        slopes = {
            neighbour: (height[neighbour] - height[pixel])
            / np.linalg.norm(np.multiply(offset, aspect))
            for offset in offsets
            if (neighbour := tuple(np.add(pixel, offset))) in masked_pixels
        }
        return find_peak(max(slopes, key=slopes.get)) if max([0, *slopes.values()]) > 0 else pixel

    atoms, peaks = (
        label_basins(height, mask, aspect),
        {pixel: find_peak(pixel) for pixel in masked_pixels},
    )
    assert all(
        atoms.labels[pixel] == atoms.labels[peak_pixel] for pixel, peak_pixel in peaks.items()
    )
    assert sorted(atoms.labels[peak_pixel] for peak_pixel in {*peaks.values()}) == [
        *range(1, atoms.count)
    ]
    assert not atoms.labels[~mask].any()


@pytest.mark.parametrize("shape", [(5, 6), (3, 4, 5)])
def test_a_plateau_is_one_basin(shape):
    atoms = label_basins(np.ones(shape, np.float32), np.ones(shape, bool), (1.0,) * len(shape))
    assert atoms.count == 2 and (atoms.labels == 1).all()


@given(seeds, aspects, st.sampled_from([2, 9, 40]))
def test_borders_sum_over_faces(seed, aspect, count):
    rng, shape = np.random.default_rng(seed), (5, 7, 9)[-len(aspect) :]
    labels = rng.integers(
        count, size=shape, dtype=np.int32
    )  # in 3D, 40 exceed the initial capacity
    channels, sums, saddles = rng.random((3, *shape), np.float32), {}, {}
    for pixel, neighbour, area in iterate_faces(shape, aspect):
        if labels[pixel] != labels[neighbour]:
            pair = max(labels[pixel], labels[neighbour]), min(labels[pixel], labels[neighbour])
            sides = np.array([channels[:, *pixel], channels[:, *neighbour]])
            sums[pair] = sums.get(pair, 0) + area * np.append(1, sides.mean(axis=0))
            saddles[pair] = max(saddles.get(pair, 0), sides[:, 0].min())
    borders = Borders.from_atoms(Atoms(labels, count), channels, aspect)
    pairs = list(map(tuple, borders.pairs))
    assert sorted(pairs) == sorted(sums)
    np.testing.assert_allclose(borders.sums, [sums[pair] for pair in pairs], rtol=1e-5)
    assert borders.saddles.tolist() == [saddles[pair] for pair in pairs]


def make_random_graph(seed, count):
    rng = np.random.default_rng(seed)
    pairs = np.array([(b, a) for a, b in combinations(range(count), 2)])
    pairs = pairs[rng.random(len(pairs)) < 0.3]
    areas = rng.integers(1, 30, count).astype(float)
    return pairs, rng.uniform(1, 5, len(pairs)), rng.random(len(pairs)), areas


def merge_by_average_linkage(pairs, weights, strengths, areas):
    """Return each region's formation level and parent, always merging across the weakest border."""
    formation_levels, parents = {frozenset([atom]): 0.0 for atom in range(1, len(areas))}, {}
    while True:
        borders = []
        for a, b in combinations(
            [region for region in formation_levels if region not in parents], 2
        ):
            is_shared = np.isin(pairs, [*a]).any(axis=1) & np.isin(pairs, [*b]).any(axis=1)
            if is_shared.any():
                borders.append((np.average(strengths[is_shared], weights=weights[is_shared]), a, b))
        if not borders:
            return formation_levels, parents
        strength, a, b = min(borders)
        formation_levels[a | b], parents[a], parents[b] = strength, a | b, a | b


def get_atom_sets(members):
    atom_sets = list(map(frozenset, members.tolil().rows))
    assert len(set(atom_sets)) == len(atom_sets)
    return set(atom_sets)


@given(seeds, st.integers(2, 11))
def test_tree_equals_average_linkage_without_near_duplicates(seed, count):
    *_, areas = graph = make_random_graph(seed, count)
    (formation_levels, parents), retained = merge_by_average_linkage(*graph), set()
    for region, strength in formation_levels.items():
        largest_retained = max(
            (areas[[*part]].sum() for part in retained if part < region), default=0
        )
        has_grown = areas[[*region]].sum() > merging.MIN_GROWTH_RATIO * largest_retained
        if (
            has_grown
            or region not in parents
            or formation_levels[parents[region]] - strength > merging.MIN_STABLE_LIFETIME
        ):
            retained.add(region)
    assert get_atom_sets(build_merge_tree(*graph, np.inf)) == retained


@given(seeds, st.booleans())
def test_regions_nest_and_stop_growing_when_they_are_too_large(seed, tied):
    pairs, weights, strengths, areas = make_random_graph(seed, 14)
    regions = get_atom_sets(
        build_merge_tree(pairs, weights, strengths.round(0 if tied else 9), areas, 40)
    )
    assert set().union(*regions) == set(range(1, 14))
    assert all(a <= b or b <= a or not a & b for a, b in combinations(regions, 2))
    assert max(areas[[*region]].sum() for region in regions) <= 2 * 40
    roots = [region for region in regions if not any(region < other for other in regions)]
    small = [region for region in roots if areas[[*region]].sum() <= 40]
    for a, b in combinations(small, 2):  # any two that touch would have been joined
        assert not (np.isin(pairs, [*a]).any(axis=1) & np.isin(pairs, [*b]).any(axis=1)).any()


@given(seeds, aspects)
def test_features_agree_with_the_pixels(seed, aspect):
    rng, size = np.random.default_rng(seed), np.array(aspect)
    atoms = make_random_atoms(rng, len(aspect))
    members = (rng.random((2, atoms.count)) < 0.4) & (np.arange(atoms.count) > 0)
    members[:, 1] = True
    regions = Regions(atoms, sparse.csr_array(members.astype(np.float32)), np.arange(2))
    channels = rng.random((len(CHANNEL_NAMES), *regions.shape), np.float32)
    table = compute_region_features(
        regions, Borders.from_atoms(atoms, channels, aspect), channels, aspect, 5.0
    )
    assert np.isfinite(table).all()
    for mask, row in zip(members[:, atoms.labels], table, strict=True):
        (outer, contact, inner), saddle = np.zeros((3, 1 + len(CHANNEL_NAMES))), 0
        for pixel, neighbour, area in iterate_faces(mask.shape, aspect):
            sides = np.array([channels[:, *pixel], channels[:, *neighbour]])
            values = area * np.append(1, sides.mean(axis=0))
            if mask[pixel] != mask[neighbour]:
                outer += values
                contact += values * (min(atoms.labels[pixel], atoms.labels[neighbour]) > 0)
                saddle = max(saddle, sides[:, 0].min())
            elif mask[pixel] and atoms.labels[pixel] != atoms.labels[neighbour]:
                inner += values
        frame = sum(mask.take([0, -1], k).sum() * size.prod() / size[k] for k in range(mask.ndim))
        surface, points, core = outer[0] + frame, np.argwhere(mask) * size, channels[2][mask]
        variance = points.var(axis=0).sum() + np.square(size).sum() / 12
        offset = np.average(points, 0, core) - points.mean(axis=0)
        expected = {
            **{
                f"mean {name}": channels[k][mask].mean() for k, name in enumerate(CHANNEL_NAMES[:4])
            },
            **{
                f"border {name}": outer[1 + k] / outer[0]
                for k, name in enumerate(CHANNEL_NAMES[:4])
            },
            "peak": channels[0][mask].max(),
            "saddle": saddle,
            "on frame": frame / surface,
            "touching": contact[0] / surface,
            "contact core": np.sqrt(contact[3] / surface),
            "inner outline": np.sqrt(inner[2] / surface),
            "core offset": np.sqrt(np.square(offset).sum() / variance),
            "core scatter": np.sqrt(np.cov(points.T, aweights=core, ddof=0).trace() / variance),
        }
        actual = {name: row[REGION_FEATURES.index(name)] for name in expected}
        assert actual == pytest.approx(expected, rel=0.05, abs=0.01)


@pytest.mark.parametrize("aspect", [(1.0, 1.0), (1.0, 1.0, 1.0), (2.0, 1.0, 1.0)])
def test_a_disc_and_a_ball_of_the_typical_width_have_a_neutral_shape(aspect):
    ball = skimage.morphology.ball(12) if len(aspect) == 3 else skimage.morphology.disk(12)
    regions = Regions.from_labels(np.pad(ball[:: int(aspect[0])], 2))
    channels = np.array(
        [ndimage.uniform_filter(regions.mask(0) * np.float32(1))] * len(CHANNEL_NAMES)
    )
    row = compute_region_features(
        regions, Borders.from_atoms(regions.atoms, channels, aspect), channels, aspect, 24.0
    )[0]
    for name in ("size", "elongation", "thickness", "slack", "roughness"):
        assert abs(row[REGION_FEATURES.index(name)]) < 0.07
