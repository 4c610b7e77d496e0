"""Candidates from a watershed of the pixel classifier's outputs, in 2D and 3D."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np
from scipy import sparse

from napari_o2p.images.tiles import Tiling
from napari_o2p.kernels.separable import gaussian_blur
from napari_o2p.learning.network import Network
from napari_o2p.proposals.candidates import Candidates, PixelMaps, estimate_iou
from napari_o2p.proposals.diversity import select_diverse
from napari_o2p.proposals.watershed.basins import label_basins
from napari_o2p.proposals.watershed.merging import Borders, build_merge_tree
from napari_o2p.proposals.watershed.region_features import (
    CHANNEL_NAMES,
    REGION_FEATURES,
    compute_feature_channels,
    compute_region_features,
)
from napari_o2p.regions import Regions, find_unique_rows
from napari_o2p.validation import check_value

SMOOTHING_SIGMA = 0.8  # pixels
FOREGROUND_THRESHOLD = 0.5
SCORE_MARGIN = 0.15  # by which a region's score may exceed its best IoU with a tree candidate
HALO_PER_EXTENT = 0.55  # slightly over half of the longest object
MAX_AREA_RATIO = 8  # of a candidate to the largest annotated object
MIN_AREA_RATIO = 1 / 12  # of a candidate to the smallest annotated objects
MIN_AREA = 4  # pixels
FOREGROUND_SIGMA, NEIGHBOURHOOD_SIGMA = 0.6, 2.5  # pixels
# The foreground threshold is this linear function of the local mean, up to FOREGROUND_THRESHOLD.
LOCAL_THRESHOLD_OFFSET, LOCAL_THRESHOLD_SLOPE = 0.1, 1.6
TILE_PIXELS = {2: 1100**2, 3: 6_000_000}


@dataclass(frozen=True)
class ObjectSizes:
    """The annotated objects' median `width`, minimum (`least`) and maximum (`most`) area, and
    maximum `extent` along an axis."""

    width: float
    least: float
    most: float
    extent: float

    def __post_init__(self) -> None:
        check_value(0 < self.width < 1e4, "sizes.width", self.width, "a value between 0 and 1e4")
        check_value(0 < self.extent < 1e5, "sizes.extent", self.extent, "a value between 0 and 1e5")
        expected = f"a positive value up to sizes.most ({self.most})"
        check_value(0 < self.least <= self.most, "sizes.least", self.least, expected)


@dataclass(frozen=True)
class WatershedGenerator:
    """A `ProposalGenerator` that merges the basins of a watershed, for objects of these `sizes`."""

    method: ClassVar[str] = "watershed"
    photo: ClassVar[bool] = False
    has_smooth_outlines: ClassVar[bool] = True

    sizes: ObjectSizes
    ranker: Network

    def validate_shapes(self, ndim: int) -> None:
        self.ranker.validate_shapes("maker.ranker", len(REGION_FEATURES), 1)

    def make_tiling(self, aspect: Sequence[float], stage_halo: int) -> Tiling:
        # An object belongs to the tile that contains its centroid, so the halo must cover the rest.
        radius = (stage_halo + HALO_PER_EXTENT * self.sizes.extent) / np.array(aspect)
        halo = np.ceil(radius).astype(int)
        return Tiling(tuple(halo.tolist()), (1,) * len(aspect), TILE_PIXELS[len(aspect)])

    def __call__(self, maps: PixelMaps) -> WatershedRanker:
        return WatershedRanker(self, maps)


@dataclass(frozen=True, eq=False)
class WatershedRanker:
    generator: WatershedGenerator
    maps: PixelMaps

    @cached_property
    def _feature_channels(self) -> np.ndarray:
        return compute_feature_channels(self.maps, SMOOTHING_SIGMA)

    def propose_candidates(self, max_count: int | None = None) -> Candidates:
        candidates = self._tree_candidates
        if max_count is None:
            return candidates
        best = candidates[
            select_diverse(candidates.regions, candidates.ranks**2, max_count, -np.inf)
        ]
        ids = np.arange(1, len(best) + 1)
        return replace(best, regions=replace(best.regions, ids=ids, scores=best.ranks))

    @cached_property
    def _tree_candidates(self) -> Candidates:
        return self._make_candidates(*self._generate_watershed_regions())

    def _generate_watershed_regions(self) -> tuple[Regions, Borders]:
        """Return the basins and their unions across the weakest borders, and those borders."""
        aspect, sizes, channels = self.maps.aspect, self.generator.sizes, self._feature_channels
        foreground = gaussian_blur(
            channels[CHANNEL_NAMES.index("foreground")], FOREGROUND_SIGMA / np.array(aspect)
        )
        # A faint object ends at half of its peak probability, so the threshold is local.
        local_mean = gaussian_blur(foreground, NEIGHBOURHOOD_SIGMA / np.array(aspect))
        atoms = label_basins(
            channels[0],
            foreground
            > (LOCAL_THRESHOLD_OFFSET + LOCAL_THRESHOLD_SLOPE * local_mean).clip(
                max=FOREGROUND_THRESHOLD
            ),
            aspect,
        )
        borders = Borders.from_atoms(atoms, channels, aspect)
        border_areas, areas = borders.sums[:, 0], atoms.areas * np.prod(aspect)
        # One tree follows the mean height of borders, and one their saddle heights.
        trees = [
            build_merge_tree(
                borders.pairs, border_areas, 1 - heights, areas, MAX_AREA_RATIO * sizes.most
            )
            for heights in (borders.sums[:, 1] / border_areas, borders.saddles)
        ]
        members = sparse.vstack(trees, "csr")
        unique_rows = np.sort(find_unique_rows(members)[0])
        selected = unique_rows[
            (members @ areas)[unique_rows] > max(MIN_AREA_RATIO * sizes.least, MIN_AREA)
        ]
        return Regions(atoms, members[selected], np.arange(1, len(selected) + 1)), borders

    def rank_regions(self, regions: Regions) -> Candidates:
        # The networks are trained on unions of basins, so the scores of other regions are capped.
        tree_regions = self._tree_candidates.regions
        intersections = (
            regions.count_overlaps(tree_regions.atoms.labels, tree_regions.atoms.count)
            @ tree_regions.members.T
        ).tocoo()
        iou = intersections.data / (
            regions.areas[intersections.row]
            + tree_regions.areas[intersections.col]
            - intersections.data
        )
        max_scores = np.full(len(regions), SCORE_MARGIN)
        np.maximum.at(max_scores, intersections.row, iou + SCORE_MARGIN)
        candidates = self.measure_regions(regions)
        return replace(candidates, max_scores=np.minimum(candidates.max_scores, max_scores))

    def measure_regions(self, regions: Regions) -> Candidates:
        """Compute the features and ranks of arbitrary regions, with no cap on their scores."""
        return self._make_candidates(
            regions, Borders.from_atoms(regions.atoms, self._feature_channels, self.maps.aspect)
        )

    def _make_candidates(self, regions: Regions, borders: Borders) -> Candidates:
        generator = self.generator
        features = compute_region_features(
            regions, borders, self._feature_channels, self.maps.aspect, generator.sizes.width
        )
        return Candidates(
            regions, features, estimate_iou(generator.ranker, features), np.ones(len(regions))
        )
