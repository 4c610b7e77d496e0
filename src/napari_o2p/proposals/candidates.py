"""The interface of proposal generators, and the data that they take and return."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from scipy import special

from napari_o2p.features.feature import FilterResponses
from napari_o2p.images.tiles import Tiling
from napari_o2p.learning.network import Network
from napari_o2p.regions import Regions


@dataclass(frozen=True, eq=False)
class PixelMaps:
    """The outputs of a pixel stage, from which candidates are generated and scored.

    Attributes
    ----------
    pixels : (channels, *shape) array
    responses : FilterResponses
        Those of the stage's filter bank.
    projection : (responses + 1, components) array
        Maps the responses and a constant to the features that are pooled. The last component is
        constant.
    probabilities : (4, *shape) array
        Of background, and of the body, the outline and the core of an object.
    aspect : tuple of float
        The relative size of a pixel along each axis.
    """

    pixels: np.ndarray
    responses: FilterResponses
    projection: np.ndarray
    probabilities: np.ndarray
    aspect: tuple[float, ...]


@dataclass(frozen=True, eq=False)
class Candidates:
    """Regions that may be objects.

    Attributes
    ----------
    regions : Regions
    features : (regions, features) array
    ranks : (regions,) array
        The IoU with an object, as estimated from those features.
    max_scores : (regions,) array
        An upper bound on the score.
    """

    regions: Regions
    features: np.ndarray
    ranks: np.ndarray
    max_scores: np.ndarray

    def __len__(self) -> int:
        return len(self.ranks)

    def __getitem__(self, index: Any) -> Candidates:
        return Candidates(*(column[index] for column in vars(self).values()))

    @classmethod
    def concatenate(cls, parts: Sequence[Candidates]) -> Candidates:
        regions, *columns = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(Regions.concatenate(regions), *map(np.concatenate, columns))


class CandidateRanker(Protocol):
    """A proposal generator that is bound to one image."""

    def propose_candidates(self, max_count: int | None = None) -> Candidates:
        """Return the best `max_count` candidates in a diversified order, or by default all that are
        worth scoring."""

    def rank_regions(self, regions: Regions) -> Candidates:
        """Compute the features and ranks of arbitrary regions, such as the user's."""


class ProposalGenerator(Protocol):
    """Generates and ranks candidates. Its fields are what a model file stores."""

    @property
    def photo(self) -> bool:
        """Whether objects fill much of their frame, so that an image cannot be tiled."""

    @property
    def has_smooth_outlines(self) -> bool:
        """Whether its outlines are fine enough to be interpolated, if the image was shrunk."""

    def validate_shapes(self, ndim: int) -> None:
        """Raise a ValueError if stored fields do not match each other or `ndim`."""

    def make_tiling(self, aspect: Sequence[float], stage_halo: int) -> Tiling:
        """Return a tiling whose halo is the pixel stage's plus the radius of an object."""

    def __call__(self, maps: PixelMaps) -> CandidateRanker: ...


def estimate_iou(network: Network, features: np.ndarray) -> np.ndarray:
    """Estimate the IoU of each row of `features`.

    The network is fitted to the squared IoU, which concentrates its capacity on good candidates.
    """
    return np.sqrt(special.expit(network(features)[:, 0]))


def collect_candidates(
    ranker: CandidateRanker, user_regions: Regions | None, propose: bool
) -> Candidates:
    """Return the generator's candidates if `propose`, followed by any `user_regions`."""
    parts = [ranker.propose_candidates()] if propose else []
    if user_regions is not None:
        parts.append(ranker.rank_regions(user_regions[user_regions.areas > 0]))
    return Candidates.concatenate(parts)
