"""Rescoring candidates by their agreement with the classes predicted from a network's tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import skimage

from napari_o2p.features.pretrained import convert_to_rgb
from napari_o2p.images.tile_grid import Tile, TileGrid
from napari_o2p.images.tiles import Tiling, make_relative_slices
from napari_o2p.jobs.blending import expand_tiles, make_crop
from napari_o2p.kernels.guided_filter import apply_guided_filter
from napari_o2p.learning.network import Network
from napari_o2p.learning.tokens import TokenClassifier
from napari_o2p.proposals.candidates import estimate_iou
from napari_o2p.regions import Regions
from napari_o2p.validation import check_range

INPUT_COUNT = 7
MIN_COMPONENT_FRACTION = 0.002  # of a photo's area, for a connected component to be a candidate
EDGE_RIDGE = 1e-4  # of the guided filter; the variance of intensities in 0..1 that counts as noise
MAX_EDGE_SIGMA = 128  # pixels


@dataclass(frozen=True)
class Rescorer:
    """Mixes each candidate's score with an estimate that also draws on pretrained features.

    Attributes
    ----------
    classifier : TokenClassifier
        Predicts each pixel's fraction of background and of each class.
    network : Network
        Estimates the IoU with an object from `RescoringFeatures.inputs`.
    weight : float
        Of that estimate. If it is 0, the pretrained network is not run.
    edge_sigma : float
        See `align_to_edges`.
    max_increase : float
        The fraction of the way from a candidate's first score to 1 that the estimate may reach.
    """

    classifier: TokenClassifier
    network: Network
    weight: float
    edge_sigma: float = 0.0
    max_increase: float = 1.0

    def validate_shapes(self, classes: int) -> None:
        self.classifier.validate_shapes(1 + classes)
        self.network.validate_shapes("pretrained.network", INPUT_COUNT, 1)
        check_range("pretrained.weight", self.weight, 0, 1)
        check_range("pretrained.max_increase", self.max_increase, 0, 1)
        if self.edge_sigma != 0:
            check_range("pretrained.edge_sigma", self.edge_sigma, 1, MAX_EDGE_SIGMA)

    def expand_tiles(self, tile_grid: TileGrid, aspect: Sequence[float]) -> TileGrid:
        """Return the tiles with the larger `model_slices` that `read_tile` needs."""
        return expand_tiles(tile_grid, self.classifier, aspect, lambda tile: tile.model_slices)

    def read_tile(
        self, expanded: Tile, pixels: np.ndarray, tiling: Tiling, aspect: Sequence[float]
    ) -> tuple[Tile, np.ndarray, np.ndarray]:
        """Given an `expanded` tile, return the original tile, its pixels and class fractions."""
        slices = tiling.align_slices(expanded.transform.get_covering_slices(expanded.padded_slices))
        fractions = self.classifier.compute_scores(make_crop(expanded, pixels, aspect), slices)
        pixels = np.ascontiguousarray(
            pixels[:, *make_relative_slices(slices, expanded.model_slices)]
        )
        fractions = align_to_edges(fractions, pixels, self.edge_sigma)
        return replace(expanded, model_slices=slices), pixels, fractions

    def __call__(
        self, fractions: np.ndarray, regions: Regions, scores: np.ndarray, add_components: bool
    ) -> tuple[Regions, np.ndarray]:
        """Return new candidates and scores. See `RescoringFeatures.from_fractions`."""
        features = RescoringFeatures.from_fractions(fractions, regions, scores, add_components)
        return features.regions, features.mix_scores(self.network, self.weight, self.max_increase)


def align_to_edges(fractions: np.ndarray, pixels: np.ndarray, sigma: float) -> np.ndarray:
    """Move the class boundaries, which tokens only give coarsely, to nearby edges of `pixels`.

    `sigma` is the guided filter's window in pixels. With 0, `fractions` are returned unchanged.
    """
    if sigma == 0:
        return fractions
    return apply_guided_filter(fractions, convert_to_rgb(pixels), sigma, EDGE_RIDGE)


@dataclass(frozen=True)
class RescoringFeatures:
    """Candidates, their first-stage `scores`, and the network's `inputs` for their best class."""

    regions: Regions
    scores: np.ndarray
    class_indices: np.ndarray
    inputs: np.ndarray

    @classmethod
    def from_fractions(
        cls, fractions: np.ndarray, regions: Regions, scores: np.ndarray, add_components: bool
    ) -> RescoringFeatures:
        """With `add_components`, each class's connected components are appended as candidates."""
        pixel_classes = fractions.argmax(axis=0)
        components = skimage.measure.label(pixel_classes, connectivity=1)
        component_areas, is_component = np.bincount(components.ravel()), np.zeros(len(regions))
        if add_components:
            is_large = component_areas > MIN_COMPONENT_FRACTION * components.size
            added = Regions.from_labels(components * is_large[components])
            regions = Regions.concatenate([regions, added])
            is_component = np.append(is_component, np.ones(len(added)))
            scores = np.pad(scores, ((0, len(added)), (0, 0)))
        means = regions.compute_means(fractions)[:, 1:]
        class_indices, rows = (means + scores / 2).argmax(axis=1), np.arange(len(regions))

        # Each region's best IoU with a component of its class, and the fraction that those cover.
        overlaps = regions.count_overlaps(components, len(component_areas)).tocoo()
        component_classes = np.zeros(len(component_areas), np.intp)
        component_classes[components] = pixel_classes
        is_same_class = component_classes[overlaps.col] == 1 + class_indices[overlaps.row]
        intersections = overlaps.data * is_same_class
        unions = regions.areas[overlaps.row] + component_areas[overlaps.col] - intersections
        best_ious = np.zeros(len(regions))
        np.maximum.at(best_ious, overlaps.row, intersections / unions)
        coverage = np.bincount(overlaps.row, intersections, len(regions)) / regions.areas.clip(1)
        columns = [
            scores[rows, class_indices],
            scores.max(axis=1),
            means[rows, class_indices],
            means.sum(axis=1),
            best_ious,
            coverage,
            is_component,
        ]
        return cls(regions, scores, class_indices, np.column_stack(columns).astype(np.float32))

    def mix_scores(self, network: Network, weight: float, max_increase: float) -> np.ndarray:
        """Return (regions, classes) scores in which the `network`'s estimate has `weight`."""
        mixed = (1 - weight) * self.scores
        limits = 1 - (1 - max_increase) * (1 - self.scores.max(axis=1))
        estimates = np.minimum(estimate_iou(network, self.inputs), limits)
        mixed[np.arange(len(mixed)), self.class_indices] += weight * estimates
        return mixed
