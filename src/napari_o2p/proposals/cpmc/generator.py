"""Proposals from constrained parametric min-cuts (CPMC) on a graph of superpixels."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
from scipy import sparse

from napari_o2p.features.feature import FilterResponses
from napari_o2p.images.tiles import Tiling
from napari_o2p.kernels import parallel
from napari_o2p.kernels.simd import round_up
from napari_o2p.learning.network import Network
from napari_o2p.proposals.candidates import Candidates, PixelMaps, estimate_iou
from napari_o2p.proposals.cpmc.graph import FIGURE, SuperpixelGraph, build_superpixel_graph
from napari_o2p.proposals.cpmc.hierarchy import Hierarchy, build_hierarchy, count_border_features
from napari_o2p.proposals.cpmc.problems import build_cut_problems
from napari_o2p.proposals.cpmc.ranking import compute_rank_features, count_rank_features
from napari_o2p.proposals.cpmc.solver import CutProblems, solve_problems
from napari_o2p.proposals.diversity import select_diverse
from napari_o2p.regions import Atoms, Regions, find_unique_rows
from napari_o2p.validation import check_range, check_value

PHOTO_OBJECT_SIZES = (0.7, 0.35, 0.18)  # diameters, as fractions of a photo's side
MAX_PHOTO_SIDE = 60  # superpixels; the diameters stop growing with photos larger than this
MIN_REGION_PIXELS = 8
MIN_PHOTO_FRACTION = 1 / 2000  # the smallest area of a candidate in a photo
MIN_FOREGROUND_FRACTION = 0.1  # of a candidate's area, by the pixel classifier
PHOTO_CANDIDATE_COUNT, SUPERPIXELS_PER_PHOTO = 150, 3000  # a larger photo gets a multiple
MIN_RANK = 0.05
MAX_STEP, MAX_SIZE_COUNT, MAX_SIZE_IN_STEPS = 1024, 8, 100
TILE_PIXELS = 1600**2


@dataclass(frozen=True)
class SearchSettings:
    """The scales at which objects are searched for.

    Attributes
    ----------
    step : int
        The side length of a superpixel, in pixels.
    photo : bool
        Whether objects fill much of their frame. All sizes are then searched.
    sizes : tuple of float
        Otherwise, the diameters of the objects, in pixels.
    """

    step: int
    photo: bool
    sizes: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        check_range("search.step", self.step, 2, MAX_STEP)
        if self.photo:
            check_value(not self.sizes, "search.sizes", self.sizes, "no sizes for a photo")
        else:
            check_range("len(search.sizes)", len(self.sizes), 1, MAX_SIZE_COUNT)
        for index, size in enumerate(self.sizes):
            check_range(f"search.sizes[{index}]", size, self.step, MAX_SIZE_IN_STEPS * self.step)


@dataclass(frozen=True, eq=False)
class SuperpixelImage:
    """The superpixel graph of one image."""

    search: SearchSettings
    atoms: Atoms
    graph: SuperpixelGraph

    @classmethod
    def from_pixels(
        cls,
        search: SearchSettings,
        pixels: np.ndarray,
        responses: FilterResponses,
        probabilities: np.ndarray | None,
    ) -> SuperpixelImage:
        return cls(search, *build_superpixel_graph(pixels, responses, probabilities, search.step))

    def build_problems(self, hierarchy: Hierarchy) -> CutProblems:
        rows, columns = (-(-side // self.search.step) for side in self.atoms.labels.shape)
        if self.search.photo:
            sizes = np.multiply(PHOTO_OBJECT_SIZES, min(np.sqrt(rows * columns), MAX_PHOTO_SIDE))
        else:
            sizes = np.divide(self.search.sizes, self.search.step)
        return build_cut_problems(self.graph, hierarchy, (rows, columns), sizes, self.search.photo)

    def build_hierarchy(self, borders: Network) -> Hierarchy:
        return build_hierarchy(self.graph, self.search.step, borders)

    def compute_features(self, regions: Regions, hierarchy: Hierarchy) -> np.ndarray:
        """Compute the ranker's inputs. Regions on other atoms are first snapped to superpixels."""
        if regions.atoms is not self.atoms:
            regions = self._snap_regions(regions)
        size = None if self.search.photo else float(np.median(self.search.sizes))
        return compute_rank_features(regions, self.graph, hierarchy, size)

    def _snap_regions(self, regions: Regions) -> Regions:
        """Replace each region by the superpixels that it covers by half, or else covers most."""
        overlaps = regions.count_overlaps(self.atoms.labels, self.atoms.count)
        coverage = overlaps.multiply(1 / self.graph.node_areas).tocsr()
        thresholds = np.minimum(coverage.max(axis=1).toarray(), 0.5)
        is_member = coverage.data >= np.repeat(thresholds, np.diff(coverage.indptr))
        coverage.data = is_member.astype(np.float32)
        coverage.eliminate_zeros()
        return Regions(self.atoms, coverage, regions.ids)

    def find_segments(self, hierarchy: Hierarchy) -> Regions:
        """Return all distinct cuts and regions of the hierarchy that have a plausible size."""
        members = sparse.vstack(
            [hierarchy.get_memberships(), solve_problems(self.build_problems(hierarchy))], "csr"
        )
        areas, sizes = members @ self.graph.node_areas, self.search.sizes
        parallel.check_cancelled()
        if self.search.photo:
            is_plausible = areas >= max(
                self.atoms.labels.size * MIN_PHOTO_FRACTION, MIN_REGION_PIXELS
            )
        else:
            min_area = max((min(sizes) / 4) ** 2, MIN_REGION_PIXELS)
            is_plausible = (areas >= min_area) & (areas <= (2 * max(sizes)) ** 2)
            if self.graph.supervised:
                foreground_areas = members @ self.graph.nodes[:, FIGURE]
                is_plausible &= foreground_areas > MIN_FOREGROUND_FRACTION * areas
        unique_rows = np.sort(find_unique_rows(members)[0])
        parallel.check_cancelled()
        members = members[unique_rows[is_plausible[unique_rows]]]
        return Regions(self.atoms, members, np.arange(1, members.shape[0] + 1))


@dataclass(frozen=True, eq=False)
class CpmcSearch:
    """The hierarchy of one image's superpixels, and all its segments with ranking features."""

    superpixels: SuperpixelImage
    borders: Network

    @cached_property
    def hierarchy(self) -> Hierarchy:
        return self.superpixels.build_hierarchy(self.borders)

    @cached_property
    def segments(self) -> tuple[Regions, np.ndarray]:
        regions = self.superpixels.find_segments(self.hierarchy)
        return regions, self.superpixels.compute_features(regions, self.hierarchy)


@dataclass(frozen=True, eq=False)
class CpmcRanker:
    """A `CandidateRanker` for the segments of one `search`."""

    search: CpmcSearch
    network: Network

    def propose_candidates(self, max_count: int | None = None) -> Candidates:
        regions, features = self.search.segments
        scores, min_score = estimate_iou(self.network, features), -np.inf
        if max_count is None and self.search.superpixels.search.photo:
            max_count = PHOTO_CANDIDATE_COUNT * max(1, regions.atoms.count // SUPERPIXELS_PER_PHOTO)
        elif max_count is None:  # a threshold, unlike a count, is independent of the tiling
            max_count, min_score = len(regions), MIN_RANK
        priorities = np.where(scores**2 > 2 * min_score, scores**2, 0)
        selected = select_diverse(regions, priorities, max_count, min_score)
        ids = np.arange(1, len(selected) + 1)
        best = Regions(regions.atoms, regions.members[selected], ids, scores[selected])
        return Candidates(best, features[selected], scores[selected], np.ones(len(best)))

    def rank_regions(self, regions: Regions) -> Candidates:
        features = self.search.superpixels.compute_features(regions, self.search.hierarchy)
        return Candidates(
            regions, features, estimate_iou(self.network, features), np.ones(len(regions))
        )


@dataclass(frozen=True)
class CpmcGenerator:
    """A `ProposalGenerator`: `search` settings, and networks that score borders and segments."""

    method: ClassVar[str] = "cuts"
    has_smooth_outlines: ClassVar[bool] = False

    search: SearchSettings
    borders: Network
    ranker: Network

    @property
    def photo(self) -> bool:
        return self.search.photo

    def validate_shapes(self, ndim: int) -> None:
        check_value(ndim == 2, "ndim", ndim, "2 for CPMC proposals")
        self.borders.validate_shapes("borders", count_border_features(True), 1)
        self.ranker.validate_shapes("ranker", count_rank_features(True), 1)

    def make_tiling(self, aspect: Sequence[float], stage_halo: int) -> Tiling:
        alignment = int(np.lcm(32, self.search.step))
        halo = round_up(int(stage_halo + 1.5 * max(self.search.sizes, default=0)), 32)
        max_pixels = sys.maxsize if self.photo else max(TILE_PIXELS, 25 * halo**2)
        return Tiling((halo, halo), (alignment, alignment), max_pixels)

    def __call__(self, maps: PixelMaps) -> CpmcRanker:
        superpixels = SuperpixelImage.from_pixels(
            self.search, maps.pixels, maps.responses, maps.probabilities
        )
        return CpmcRanker(CpmcSearch(superpixels, self.borders), self.ranker)
