"""A figure-ground cut that is seeded by clicks, in 2D and 3D.

Small pretrained networks turn the distances from the clicks, and the contrast with them, into the
unary terms. They expect objects that are about `DIAMETERS` wide.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from math import prod

import numpy as np
import scipy
from scipy import special

from napari_o2p.features.filters import FilterBank
from napari_o2p.kernels.compiling import kernel
from napari_o2p.kernels.separable import gaussian_blur
from napari_o2p.learning.network import Network
from napari_o2p.proposals.min_cut import Arcs, solve_parametric_cut
from napari_o2p.regions import as_volume

DIAMETERS = {2: 24.0, 3: 10.0}  # pixels, by ndim
FILTER_BANK = FilterBank(scales=3, textures=False)
RESPONSE_NAMES = FILTER_BANK.get_output_names(1, 2)  # those that 2D and 3D have in common
STAGE_NAMES = ("first", "second", "third")
HARD_CONSTRAINT = 1e9
SMOOTHNESS = 0.8  # the pairwise weight where there is no contrast, in log odds
CONTRAST_SHARPNESS = 8  # the pairwise weight decays as exp(-CONTRAST_SHARPNESS * contrast**2)
# Distances from the clicks, in diameters:
CLICK_RADIUS = 0.22  # within which the object's colour is sampled
INNER_RING_RADIUS, CONTEXT_RADIUS = 0.6, 1.3  # between which the surroundings are sampled
TEXTURE_SIGMA = 2.5  # pixels
BASE_STEP_COST = 0.02  # of a geodesic path, as a fraction of the mean cost
PINHOLE_WINDOW, MIN_PINHOLE_COVERAGE = 5, 0.7  # pixels; the fraction of that window in the figure
PINHOLE_DISTANCE_RATIO = 0.6


@dataclass(frozen=True, eq=False)
class ClickProblem:
    """(channels, *shape) `pixels` of relative size `aspect`, and (points, ndim) clicks on them."""

    pixels: np.ndarray
    aspect: tuple[float, ...]
    inside: np.ndarray
    outside: np.ndarray

    @cached_property
    def click_distances(self) -> np.ndarray:
        """The distance to the nearest click inside, in diameters."""
        return self._compute_distances(self.inside)

    @cached_property
    def contrast_map(self) -> np.ndarray:
        """The projection onto the colour axis between the clicks and their surroundings: 0 at the
        clicks, and mostly negative."""
        click_weights, context_weights = (
            np.exp(-((self.click_distances / CLICK_RADIUS) ** 2)),
            (self.click_distances < CONTEXT_RADIUS).astype(np.float32),
        )
        rows = self.pixels.reshape(len(self.pixels), -1)
        click_colour, context_colour = (
            rows @ weights.ravel() / weights.sum() for weights in (click_weights, context_weights)
        )
        values = (click_colour - context_colour + np.float32(1e-6)) @ (rows - click_colour[:, None])
        standard_deviation = values[context_weights.ravel() > 0].std() + np.float32(1e-12)
        return np.arcsinh(values / (2 * standard_deviation)).reshape(self.click_distances.shape)

    @cached_property
    def feature_maps(self) -> np.ndarray:
        """The (features, *shape) inputs of the first network."""
        sigmas, radii = 1 / np.array(self.aspect), self.click_distances
        filters = self._apply_filters(self.contrast_map)
        grey, is_context = self.pixels.mean(axis=0), radii < CONTEXT_RADIUS
        ridges = self._apply_filters(grey / (2 * grey[is_context].std() + np.float32(1e-12)))[
            [2, 6]
        ]
        smooth, slope = filters[0], filters[1] ** 2
        texture = gaussian_blur(filters[1], TEXTURE_SIGMA * sigmas)
        texture -= texture[*self.inside.T].mean()
        ridge_costs = [np.maximum(sign * ridges, 0).prod(axis=0) for sign in (1, -1)]
        costs = [slope**2, np.maximum(-smooth, 0) ** 2, smooth**2, *ridge_costs, texture**2]
        geodesics = [self._compute_geodesics(cost, self.inside) for cost in costs]
        ring = (
            (radii > INNER_RING_RADIUS) & is_context
            if (radii > INNER_RING_RADIUS).any()
            else is_context
        )
        relative = [
            np.log1p(2 * geodesic / (np.median(geodesic[ring]) + 1e-6)) for geodesic in geodesics
        ]
        outside_features = np.ones((2, *radii.shape), np.float32)
        if len(self.outside):
            outside_paths = self._compute_geodesics(costs[0], self.outside)
            outside_features[0] = (outside_paths - geodesics[0]) / (
                outside_paths + geodesics[0] + 1e-6
            )
            outside_features[1] = self._compute_distances(self.outside).clip(max=1)
        outwards = sum(a * b for a, b in zip(np.gradient(smooth), np.gradient(radii), strict=True))
        constants = (len(self.aspect) - 2, len(self.inside) > 1, smooth[ring].mean())
        features = [radii, *filters, *ridges, texture, *relative, *outside_features, 20 * outwards]
        return np.array(
            [*features, *(np.full(radii.shape, value) for value in constants)], np.float32
        )

    def compute_context(self, logits: np.ndarray) -> np.ndarray:
        """Compute (features, *shape) inputs for the next network from one network's outputs."""
        probabilities = special.expit(logits)
        path = self._compute_geodesics((1 - probabilities) ** 2, self.inside)
        size = np.full(
            path.shape,
            np.log1p(probabilities.sum() * prod(self.aspect))
            - path.ndim * np.log(DIAMETERS[path.ndim]),
        )
        filters = self._apply_filters(probabilities)
        return np.array([*filters, np.log1p(path), size], np.float32)

    def compute_inputs(self, previous_networks: Sequence[Network]) -> np.ndarray:
        """Compute the (inputs, pixels) of the network that follows `previous_networks`."""
        context = (
            self.compute_context(self.compute_logits(previous_networks))
            if previous_networks
            else self.feature_maps[:0]
        )
        return np.concatenate([self.feature_maps, context]).reshape(-1, self.click_distances.size)

    def compute_logits(self, networks: Sequence[Network]) -> np.ndarray:
        """Compute the log odds that each pixel belongs to the clicked object."""
        return (
            networks[-1]
            .compute_scores(self.compute_inputs(networks[:-1]))
            .reshape(self.click_distances.shape)
        )

    def solve_cut(self, logits: np.ndarray) -> np.ndarray:
        """Return the components of the minimum cut that contain a click, with pinholes widened."""
        figure = self.find_min_cut(logits)
        components = scipy.ndimage.label(figure & ~self._expand_pinholes(figure))[0]
        return np.isin(components, components[*self.inside.T])

    def find_min_cut(self, logits: np.ndarray) -> np.ndarray:
        """Return the mask that maximizes its sum of `logits` minus the cost of its boundary.

        It contains the clicks inside, and none of those outside.
        """
        gains = logits.astype(float)
        gains[*self.outside.T], gains[*self.inside.T] = -HARD_CONSTRAINT, HARD_CONSTRAINT
        is_free = gains > -2 * gains.ndim * SMOOTHNESS  # neighbours cannot outweigh a lower gain
        node_indices = np.cumsum(is_free).reshape(gains.shape) - 1
        pairs, weights = [], []
        for axis, size in enumerate(self.aspect):
            step = np.diff(self.contrast_map, axis=axis)
            weight = np.moveaxis(SMOOTHNESS / size * np.exp(-CONTRAST_SHARPNESS * step**2), axis, 0)
            free_view, index_view, gain_view = (
                np.moveaxis(a, axis, 0) for a in (is_free, node_indices, gains)
            )
            gain_view[1:] -= weight * ~free_view[:-1]
            gain_view[:-1] -= weight * ~free_view[1:]
            is_edge = free_view[1:] & free_view[:-1]
            pairs.append(np.column_stack([index_view[1:][is_edge], index_view[:-1][is_edge]]))
            weights.append(weight[is_edge])
        excess, levels = gains[is_free], np.empty(is_free.sum(), np.intp)
        starts, heads, reverse, edges = Arcs.from_edges(np.concatenate(pairs), len(excess))
        residual = np.concatenate(weights)[edges].astype(float)
        solve_parametric_cut(
            starts, heads, reverse, residual, excess, 0 * excess, np.zeros(1), levels
        )
        is_free[is_free] = levels == 0
        return is_free

    def _expand_pinholes(self, figure: np.ndarray) -> np.ndarray:
        """Return a mask of the pixels to remove around outside clicks that `figure` surrounds.

        Where the image has no edge, the cut excludes only the clicked pixel. Every pixel that is
        much nearer to such a click than to the clicks inside is then removed.
        """
        coverage = scipy.ndimage.uniform_filter(figure.astype(np.float32), PINHOLE_WINDOW)[
            *self.outside.T
        ]
        pinholes = self.outside[coverage > MIN_PINHOLE_COVERAGE]
        if not len(pinholes):
            return np.zeros_like(figure)
        return self._compute_distances(pinholes) < PINHOLE_DISTANCE_RATIO * self._compute_distances(
            self.inside
        )

    def _apply_filters(self, channel: np.ndarray) -> np.ndarray:
        responses = FILTER_BANK(channel[None].astype(np.float32), self.aspect)
        return responses.values[responses.get_indices(RESPONSE_NAMES)]

    def _compute_distances(self, points: np.ndarray) -> np.ndarray:
        lines = np.ix_(*(np.arange(n, dtype=np.float32) for n in self.pixels.shape[1:]))
        axes = list(zip(lines, self.aspect, strict=True))
        squares = [
            reduce(
                np.add,
                (
                    ((line - coordinate) * size) ** 2
                    for (line, size), coordinate in zip(axes, point, strict=True)
                ),
            )
            for point in points.tolist()
        ]
        return np.sqrt(reduce(np.minimum, squares)) / DIAMETERS[len(axes)]

    def _compute_geodesics(self, cost: np.ndarray, points: np.ndarray) -> np.ndarray:
        return compute_geodesic_distances(
            cost + np.float32(BASE_STEP_COST) * cost.mean(), points, self.aspect
        )


def compute_geodesic_distances(
    cost: np.ndarray, points: np.ndarray, aspect: Sequence[float]
) -> np.ndarray:
    """Compute the minimum cost of a path from any of `points`, summed over the pixels entered."""
    distances = np.full(cost.shape, np.inf, np.float32)
    distances[*points.T] = 0
    lengths = np.append(1, aspect)[-3:].astype(np.float32)
    _sweep_distances(
        as_volume(np.ascontiguousarray(cost, np.float32)), lengths, as_volume(distances)
    )
    return distances


@kernel
def _sweep_distances(cost: np.ndarray, lengths: np.ndarray, distances: np.ndarray) -> None:
    """Sweep forwards and backwards twice, which is exact for paths with up to three reversals."""
    depth, height, width = cost.shape
    diagonal = np.sqrt(lengths[1] * lengths[1] + lengths[2] * lengths[2])
    for direction in (1, -1, 1, -1):
        for k in range(depth * height):
            z, y = divmod(k if direction == 1 else depth * height - 1 - k, height)
            row, row_cost = distances[z, y], cost[z, y]
            if 0 <= z - direction < depth:
                previous_row = distances[z - direction, y]
                for x in range(width):
                    row[x] = min(row[x], previous_row[x] + lengths[0] * row_cost[x])
            if 0 <= y - direction < height:
                previous_row = distances[z, y - direction]
                for x in range(width):
                    diagonal_min = min(
                        previous_row[max(x - 1, 0)], previous_row[min(x + 1, width - 1)]
                    )
                    row[x] = min(
                        row[x],
                        previous_row[x] + lengths[1] * row_cost[x],
                        diagonal_min + diagonal * row_cost[x],
                    )
            for x in range(1, width):
                row[x] = min(row[x], row[x - 1] + lengths[2] * row_cost[x])
            for x in range(width - 2, -1, -1):
                row[x] = min(row[x], row[x + 1] + lengths[2] * row_cost[x])
