"""Candidates from both the watershed and the flow field of the generalist network, in 2D."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np
from scipy import sparse

from napari_o2p.features import unet
from napari_o2p.proposals.candidates import Candidates, PixelMaps, estimate_iou
from napari_o2p.proposals.flow import compute_flow_basins
from napari_o2p.proposals.watershed.generator import (
    MIN_AREA,
    SMOOTHING_SIGMA,
    WatershedGenerator,
    WatershedRanker,
)
from napari_o2p.proposals.watershed.merging import Borders, build_merge_tree
from napari_o2p.proposals.watershed.region_features import (
    CHANNEL_NAMES,
    REGION_FEATURES,
    SHAPE_FEATURES,
    compute_feature_channels,
    compute_region_features,
)
from napari_o2p.regions import Atoms, Regions, find_unique_rows

FLOW_FEATURES = (
    *("alignment", "imbalance", "speed", "size error", "absolute size error", "size deviation"),
    *("mean depth", "basin IoU", "log diameter"),
)
# Shape does not depend on the maps, so it is not repeated for those of the network.
NETWORK_FEATURES = tuple(f"network {name}" for name in REGION_FEATURES[len(SHAPE_FEATURES) :])
FEATURES = REGION_FEATURES + FLOW_FEATURES + NETWORK_FEATURES
MAX_MERGE_AREA = 100**2  # pixels; a larger union of flow basins stops growing
MAX_FRAME_FRACTION = 0.9  # a region that fills its frame has no visible outline
MAX_SCORE_RAMP = (0.05, 0.3), (0.0, 1.0)  # mean foreground probabilities, and score limits
MIN_FLOW_AREA = 8  # pixels
FOREGROUND, OUTLINE = CHANNEL_NAMES.index("foreground"), CHANNEL_NAMES.index("outline")


@dataclass(frozen=True)
class FlowGenerator(WatershedGenerator):
    """A `ProposalGenerator` for pixel maps whose responses include `unet.OUTPUTS`."""

    method: ClassVar[str] = "flow"

    def validate_shapes(self, ndim: int) -> None:
        self.ranker.validate_shapes("maker.ranker", len(FEATURES), 1)

    def __call__(self, maps: PixelMaps) -> FlowRanker:
        return FlowRanker(self, maps)


class FlowRanker(WatershedRanker):
    """Describes each candidate on the maps of the pixel stage, and on those of the network alone.

    The two fail on different images, so the scorer gets the evidence of both.
    """

    @cached_property
    def _network_channels(self) -> np.ndarray:
        probabilities = unet.get_probabilities(self.maps.responses)
        if np.array_equal(probabilities, self.maps.probabilities):  # the stage is the network alone
            return self._feature_channels
        return compute_feature_channels(
            replace(self.maps, probabilities=probabilities), SMOOTHING_SIGMA
        )

    @cached_property
    def _flow(self) -> np.ndarray:
        return np.array([self.maps.responses[name] for name in unet.FLOW_OUTPUTS])

    @cached_property
    def _masks(self) -> list[np.ndarray]:
        """The foreground according to the network, and according to the pixel stage."""
        return [each[FOREGROUND] > 0.5 for each in (self._network_channels, self._feature_channels)]

    @cached_property
    def _basins(self) -> Atoms:
        return compute_flow_basins(self._flow, self._masks[0] | self._masks[1])

    def _generate_flow_regions(self) -> Regions:
        """Return the basins and their unions, restricted to each of the two foregrounds."""
        basins = self._basins
        # The flow along an elongated object has several sinks, with no outline between them.
        borders = Borders.from_atoms(basins, self._network_channels[OUTLINE, None], (1.0, 1.0))
        lengths, outline_sums = borders.sums.T
        strengths = np.minimum(2 * outline_sums / lengths, 1)
        tree = build_merge_tree(borders.pairs, lengths, strengths, basins.areas, MAX_MERGE_AREA)
        # Each basin has three parts: under the first mask, under the second, and under both.
        parts = self._masks[0].view(np.uint8) + 2 * self._masks[1].view(np.uint8)
        atoms = Atoms(4 * basins.labels + parts, 4 * basins.count)
        members = sparse.kron(tree, np.array([[0, 1, 0, 1], [0, 0, 1, 1]], np.float32), "csr")
        members.eliminate_zeros()
        return Regions(atoms, members, np.arange(1, members.shape[0] + 1))

    @cached_property
    def _tree_candidates(self) -> Candidates:
        flow_regions = self._generate_flow_regions()
        regions = Regions.concatenate(
            [
                self._generate_watershed_regions()[0],
                flow_regions[flow_regions.areas > MIN_FLOW_AREA],
            ]
        )
        is_selected = np.zeros(len(regions), bool)
        is_selected[find_unique_rows(regions.members)[0]] = True
        has_outline = regions.areas < MAX_FRAME_FRACTION * regions.atoms.labels.size
        return self.measure_regions(regions[is_selected & has_outline & (regions.areas > MIN_AREA)])

    def measure_regions(self, regions: Regions) -> Candidates:
        stage_features = network_features = self._describe_regions(regions, self._feature_channels)
        if self._network_channels is not self._feature_channels:
            network_features = self._describe_regions(regions, self._network_channels)
        flow_features = self._compute_flow_features(regions)
        features = np.hstack(
            [stage_features, flow_features, network_features[:, len(SHAPE_FEATURES) :]]
        )
        ranks = estimate_iou(self.generator.ranker, features)
        # The pixel stage has seen the annotated background, so it can overrule the network.
        foreground = features[:, FEATURES.index("mean foreground")]
        return Candidates(regions, features, ranks, np.interp(foreground, *MAX_SCORE_RAMP))

    def _describe_regions(self, regions: Regions, channels: np.ndarray) -> np.ndarray:
        aspect, width = self.maps.aspect, self.generator.sizes.width
        borders = Borders.from_atoms(regions.atoms, channels, aspect)
        return compute_region_features(regions, borders, channels, aspect, width)

    def _compute_flow_features(self, regions: Regions) -> np.ndarray:
        """Compute the (regions, features) `FLOW_FEATURES`."""
        flow, responses = self._flow, self.maps.responses
        rows, columns = np.indices(regions.shape, np.float32, sparse=True)
        log_diameters = responses["log_diameter"]
        channels = [*flow, flow[0] * rows + flow[1] * columns, np.sqrt(np.square(flow).sum(axis=0))]
        channels += [log_diameters, np.square(log_diameters), responses["relative_depth"]]
        means = regions.compute_means(np.array(channels))
        mean_flow, (moment, speed, predicted, predicted_square, depth) = means[:, :2], means.T[2:]
        centroids, covariances = regions.centroids_and_covariances
        # The mean of flow . (centroid - position), relative to the radius of gyration.
        alignment = (mean_flow * centroids).sum(axis=1) - moment
        alignment /= np.sqrt(np.trace(covariances, axis1=1, axis2=2))
        areas = regions.areas.clip(1)
        log_diameter = np.log(np.sqrt(4 / np.pi * areas) / unet.REFERENCE_DIAMETER)
        size_deviation = np.sqrt((predicted_square - predicted**2).clip(0))

        basins = Atoms(self._basins.labels * self._masks[0], self._basins.count)
        overlaps = regions.count_overlaps(basins.labels, basins.count).tocoo()
        unions = areas[overlaps.row] + basins.areas[overlaps.col] - overlaps.data
        basin_iou = np.zeros(len(regions))
        np.maximum.at(basin_iou, overlaps.row, overlaps.data / unions * (overlaps.col > 0))
        size_error = predicted - log_diameter
        features = [alignment, np.hypot(*mean_flow.T), speed, size_error, np.abs(size_error)]
        return np.array([*features, size_deviation, depth, basin_iou, log_diameter], np.float32).T
