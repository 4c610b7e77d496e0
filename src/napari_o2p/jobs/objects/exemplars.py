"""Scoring candidates by their similarity to the annotated objects.

The network is pretrained on many types of objects. It transfers because its inputs mean the same
for every type: agreement with the pixel stage, and similarity to the annotated objects in shape and
in O2P descriptor.
"""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from napari_o2p.jobs.objects.selection import find_dominated_regions
from napari_o2p.learning.linear import LinearModel
from napari_o2p.learning.network import Network
from napari_o2p.pooling.atoms import FEATURE_COUNT, pool_atoms
from napari_o2p.proposals.candidates import Candidates, PixelMaps, estimate_iou
from napari_o2p.proposals.watershed import flow_generator
from napari_o2p.proposals.watershed.region_features import (
    APPEARANCE_FEATURES,
    REGION_FEATURES,
    SHAPE_FEATURES,
)
from napari_o2p.regions import Regions
from napari_o2p.validation import check_range, check_shape, check_value

COMPARED_FEATURE_COUNT = len(SHAPE_FEATURES) + len(APPEARANCE_FEATURES)  # the first features
DESCRIPTOR_LENGTH = FEATURE_COUNT * (FEATURE_COUNT + 1) // 2
NETWORK_FIT_NAMES = ("alignment", "basin IoU", "network mean foreground", "network border outline")
SUMMARY_NAMES = (*NETWORK_FIT_NAMES, "mean foreground", "border outline", "elongation")
COMPARED_NAMES = (
    *SHAPE_FEATURES,
    *APPEARANCE_FEATURES,
    *NETWORK_FIT_NAMES,
    "imbalance",
    "size error",
)
MIN_STANDARD_DEVIATION = 0.15  # of a feature; a few objects may be similar by chance
PRIOR_SQUARED_DEVIATION = 10  # added to the summed squared deviations of the descriptors
DISTANCE_OFFSET = 0.3  # keeps the logarithm of the normalized descriptor distance bounded
PROBABILITY_GAIN = 3  # scales probabilities to the range of the projected filter responses


def describe_candidates(maps: PixelMaps, regions: Regions) -> np.ndarray:
    """Pool the leading components of the filters, a constant, and the outline and the core."""
    weights = maps.projection[:, [*range(FEATURE_COUNT - 3), -1]]
    return pool_atoms(
        regions, maps.responses.values, weights, PROBABILITY_GAIN * maps.probabilities[2:]
    )


@dataclass(frozen=True)
class Exemplars:
    """The annotated objects' median `features` with their standard deviations (`spreads`), and
    their mean `descriptor` with its total `variance`."""

    feature_count: ClassVar[int] = len(REGION_FEATURES)  # of a candidate
    compared_columns: ClassVar[np.ndarray] = np.arange(COMPARED_FEATURE_COUNT)
    # Indices into those, whose medians tell the scorer how well the pixel stage fits the objects.
    summary_columns: ClassVar[tuple[int, ...]] = ()

    features: np.ndarray
    spreads: np.ndarray
    descriptor: np.ndarray
    variance: float

    def __post_init__(self) -> None:
        check_shape("exemplars.features", self.features, self.compared_columns.shape)
        check_shape("exemplars.spreads", self.spreads, self.compared_columns.shape)
        check_shape("exemplars.descriptor", self.descriptor, (DESCRIPTOR_LENGTH,))
        check_value(self.spreads.min() > 0, "exemplars.spreads", self.spreads, "positive values")
        check_range("exemplars.variance", self.variance, 1e-6, 1e6)

    @classmethod
    def from_features(cls, features: np.ndarray, descriptors: np.ndarray) -> Self:
        compared, count = features[:, cls.compared_columns], len(features)
        spreads = np.hypot(compared.std(axis=0), np.float32(MIN_STANDARD_DEVIATION))
        variance = (count * descriptors.var(axis=0).sum() + PRIOR_SQUARED_DEVIATION) / count
        return cls(np.median(compared, axis=0), spreads, descriptors.mean(axis=0), float(variance))

    def compare_candidates(self, candidates: Candidates, descriptors: np.ndarray) -> np.ndarray:
        """Return the (candidates, input_count) inputs of the scorer's network."""
        deviations = (candidates.features[:, self.compared_columns] - self.features) / self.spreads
        distances = np.square(descriptors - self.descriptor).sum(axis=1) / self.variance
        columns = [candidates.features, np.arcsinh(deviations), candidates.ranks]
        summary = np.tile(self.features[list(self.summary_columns)], (len(candidates), 1))
        columns += [np.log(distances + DISTANCE_OFFSET), summary]
        return np.column_stack(columns).astype(np.float32)

    @property
    def input_count(self) -> int:
        return self.feature_count + len(self.compared_columns) + 2 + len(self.summary_columns)

    def make_linear_inputs(self, inputs: np.ndarray, descriptors: np.ndarray) -> np.ndarray:
        """Append the deviations in shape, from `compare_candidates`, to the descriptors."""
        return np.hstack([descriptors, inputs[:, self.feature_count :][:, : len(SHAPE_FEATURES)]])


class FlowExemplars(Exemplars):
    """For the candidates of a `FlowGenerator`, which also have features of the network."""

    feature_count = len(flow_generator.FEATURES)
    compared_columns = np.array([flow_generator.FEATURES.index(name) for name in COMPARED_NAMES])
    summary_columns = tuple(COMPARED_NAMES.index(name) for name in SUMMARY_NAMES)


@dataclass(frozen=True)
class ExemplarScorer:
    """A `Scorer` that needs few annotated objects.

    Attributes
    ----------
    exemplars : Exemplars
    network : Network
        Estimates the IoU with an object from `Exemplars.compare_candidates`.
    linear : LinearModel
        On the descriptor and the deviations in shape: a correction to that IoU, then a score
        for each class.
    """

    method: ClassVar[str] = "exemplars"
    exemplar_class: ClassVar[type[Exemplars]] = Exemplars

    exemplars: Exemplars
    network: Network
    linear: LinearModel

    def validate_shapes(self, class_count: int) -> None:
        self.network.validate_shapes("scorer.network", self.exemplars.input_count, 1)
        expected_shape = (DESCRIPTOR_LENGTH + len(SHAPE_FEATURES), 1 + class_count)
        check_shape("scorer.linear.weights", self.linear.weights, expected_shape)

    def __call__(self, maps: PixelMaps, candidates: Candidates) -> np.ndarray:
        descriptors = describe_candidates(maps, candidates.regions)
        inputs = self.exemplars.compare_candidates(candidates, descriptors)
        outputs = self.linear(self.exemplars.make_linear_inputs(inputs, descriptors))
        return compute_class_scores(estimate_iou(self.network, inputs), outputs, candidates)


class FlowExemplarScorer(ExemplarScorer):
    """An `ExemplarScorer` whose exemplars are `FlowExemplars`."""

    method = "flow-exemplars"
    exemplar_class = FlowExemplars


def compute_class_scores(
    ious: np.ndarray, outputs: np.ndarray, candidates: Candidates
) -> np.ndarray:
    """Return the corrected IoU in the column of each candidate's best class, and 0 in the
    others."""
    is_best_class = outputs[:, 1:].argmax(axis=1)[:, None] == np.arange(outputs.shape[1] - 1)
    corrected = ious + outputs[:, 0] * (1 - ious**4)  # preserves the order near an IoU of 1
    scores = corrected.clip(0, candidates.max_scores.clip(max=1))
    scores[find_dominated_regions(candidates.regions, scores)] = 0
    return scores[:, None].astype(np.float32) * is_best_class
