"""The scorer of the CPMC pipeline: linear regression on second-order descriptors."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from napari_o2p.images.frames import ArrayPixelSource
from napari_o2p.kernels import parallel
from napari_o2p.learning.linear import LinearModel
from napari_o2p.pooling.descriptors import Describer, DescriptorSettings
from napari_o2p.pooling.matrix_log import log_triangles
from napari_o2p.pooling.normalise import combine_blocks
from napari_o2p.pooling.zones import ZONE_COUNT, compute_feature_map, compute_zone_moments
from napari_o2p.proposals.candidates import Candidates, PixelMaps
from napari_o2p.regions import Regions
from napari_o2p.validation import check_range, check_shape, check_value

REGIONS_PER_BATCH = 1500
MAX_DESCRIPTORS = 8
ZONE_RIDGE = 1e-2  # added to the diagonal before the matrix logarithm
ZONE_POWER = 0.75  # the exponent of power normalization
PROBABILITY_GAIN = 6  # scales probabilities to the range of the projected filter responses
RANK_KNOTS = np.linspace(0, 0.8, 5, dtype=np.float32)
# The standard deviation that ridge regression gives each block.
BLOCK_GAINS = {"descriptor": 1.3, "zones": 0.4, "features": 0.2, "ranks": 0.6}


@dataclass(frozen=True)
class DescriptorBlocks:
    """The blocks of the feature vector of a candidate.

    Attributes
    ----------
    descriptors : tuple of DescriptorSettings
        The paper's descriptors that are in use.
    zones : bool
        Whether to add the filters and the pixel classifier's outputs, pooled over the candidate's
        core, rim and surroundings, and the ranker's features and score.
    """

    descriptors: tuple[DescriptorSettings, ...]
    zones: bool

    def __post_init__(self) -> None:
        min_count = 0 if self.zones else 1
        check_range("len(blocks.descriptors)", len(self.descriptors), min_count, MAX_DESCRIPTORS)
        for settings in self.descriptors:
            check_value(settings.is_storable, "blocks.descriptors", settings, "built-in features")

    @property
    def block_gains(self) -> list[float]:
        names = ["descriptor" for _ in self.descriptors]
        if self.zones:
            names += ["zones", "features", "ranks"]
        return [BLOCK_GAINS[name] for name in names]

    def describe_regions(self, pixels: np.ndarray, regions: Regions) -> list[np.ndarray]:
        """Compute the blocks that do not depend on the pixel stage."""
        return [
            Describer(settings, ArrayPixelSource(pixels), len(pixels))(regions)
            for settings in self.descriptors
        ]


@dataclass(frozen=True, eq=False)
class CandidateDescriber:
    """Describes the candidates of one image."""

    blocks: DescriptorBlocks
    maps: PixelMaps

    @cached_property
    def _zone_features(self) -> np.ndarray:
        probabilities = PROBABILITY_GAIN * self.maps.probabilities[[0, 2, 3]]
        return compute_feature_map(
            self.maps.responses.values, self.maps.projection[:, :-1], probabilities
        )

    def __call__(self, candidates: Candidates) -> list[np.ndarray]:
        """Compute the (candidates, dims) blocks, in the order of `DescriptorBlocks.block_gains`."""
        blocks = self.blocks.describe_regions(self.maps.pixels, candidates.regions)
        if self.blocks.zones:
            logs = log_triangles(
                compute_zone_moments(self._zone_features, candidates.regions), ZONE_RIDGE
            )
            blocks.append(
                combine_blocks([logs.reshape(-1, ZONE_COUNT * logs.shape[1])], ZONE_POWER)
            )
            blocks += [candidates.features, np.maximum(candidates.ranks[:, None] - RANK_KNOTS, 0)]
        return blocks

    def score_candidates(self, scorer: LinearModel, candidates: Candidates) -> np.ndarray:
        """Return the (candidates, classes) estimated IoU."""

        def score_batch(start: int) -> np.ndarray:
            return scorer(np.hstack(self(candidates[start : start + REGIONS_PER_BATCH])))

        scores = parallel.map_sequentially(
            score_batch, range(0, len(candidates), REGIONS_PER_BATCH)
        )
        return np.concatenate([np.empty((0, len(scorer.bias)), np.float32), *scores])


@dataclass(frozen=True)
class OverlapRegressor:
    """The paper's `Scorer`: one `linear` regressor for each class, on `blocks` of descriptors."""

    method: ClassVar[str] = "regression"

    blocks: DescriptorBlocks
    linear: LinearModel

    def validate_shapes(self, class_count: int) -> None:
        check_shape("scorer.linear.bias", self.linear.bias, (class_count,))

    def __call__(self, maps: PixelMaps, candidates: Candidates) -> np.ndarray:
        return CandidateDescriber(self.blocks, maps).score_candidates(self.linear, candidates)
