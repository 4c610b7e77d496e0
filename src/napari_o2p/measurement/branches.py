"""The branches of skeletons, as skan finds them: their lengths, and which are artefacts.

Lengths here are in units of the finest pixel size.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy

from napari_o2p.regions import find_run_starts

# Each scale is the largest of three lengths: so many local radii, so many of the image's finest
# pixel size, and so many of its coarsest.
CHORD_SCALE = (2.5, 8, 4)  # length is summed over chords, because pixel steps add up to 13%
TRIM_SCALE = (1.5, 2, 1)  # this close to its end, a branch is displaced from the centreline
SPUR_SCALE = (1.5, 5, 2)  # a real branch protrudes at least this far from the one that it leaves
ROUND_SCALE = (1, 3, 1)  # an unbranched object is at least this much longer than it is wide
LOOP_SCALE = (5, 8, 4)  # a cycle whose branches are all shorter than this encloses a pinhole
CROSSING_SCALE = (1.5, 3, 2)  # junctions closer than this are one branch point

MIN_CYCLE_CHORDS = 16
MIN_STRAIGHTNESS = 0.7  # end-to-end distance over arc length; a digital line has at least 0.88
JUNCTION_DAMPING = 0.05  # the weight of a junction's own position, against 1 for each branch
MIN_RAY_RADIUS = 2  # a ray may leave a thinner branch through its side
RAY_STEPS = 40


@dataclass(frozen=True, eq=False)
class Branches:
    """The paths between the junctions and end points of a skeleton.

    Attributes
    ----------
    indptr, nodes : arrays
        Branch n passes through the skeleton pixels ``nodes[indptr[n] : indptr[n + 1]]``.
    coordinates, degrees : arrays
        For each skeleton pixel: its indices, and its number of neighbours.
    distances : array
        The distance transform of the objects, whose pixel size is `spacing`.
    coarsest_spacing : float
        The largest pixel size before the objects were upsampled.
    """

    indptr: np.ndarray
    nodes: np.ndarray
    coordinates: np.ndarray
    degrees: np.ndarray
    distances: np.ndarray
    spacing: np.ndarray
    coarsest_spacing: float

    @classmethod
    def from_skeleton(
        cls, skeleton: np.ndarray, distances: np.ndarray, spacing: np.ndarray, coarsest: float
    ) -> Branches:
        """Trace the boolean `skeleton`, which must have two adjacent pixels."""
        import skan  # slow to import

        graph = skan.Skeleton(skeleton, keep_images=False)
        indptr, nodes = graph.paths.indptr, graph.paths.indices
        return cls(indptr, nodes, graph.coordinates, graph.degrees, distances, spacing, coarsest)

    @cached_property
    def ends(self) -> np.ndarray:
        """(2, branches): the first and the last node."""
        return self.nodes[[self.indptr[:-1], self.indptr[1:] - 1]]

    @cached_property
    def is_tip(self) -> np.ndarray:
        """(2, branches): whether each of `ends` is an end point of the skeleton."""
        return self.degrees[self.ends] == 1

    @cached_property
    def is_round(self) -> np.ndarray:
        """Whether a branch is the whole skeleton of a blob that is about as wide as it is long."""
        max_radii = np.maximum.reduceat(self._radii[self.nodes], self.indptr[:-1])
        elongation = self._path_lengths + self._radii[self.ends].sum(axis=0) - 2 * max_radii
        return self.is_tip.all(axis=0) & (elongation < self._get_scale(ROUND_SCALE, max_radii))

    def find_artefact_nodes(self) -> np.ndarray:
        """Return the nodes of spurs and of branches that close tiny cycles, but no junctions."""
        is_removed = self._find_spurs() | self._find_cycle_closers()
        nodes = self.nodes[np.repeat(is_removed, np.diff(self.indptr))]
        return nodes[self.degrees[nodes] <= 2]

    def measure_centrelines(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the length of each branch, and one node of each branch point.

        Thinning pulls a junction into the sharpest fork, splits a crossing in two, and may stop
        anywhere in a tip. So both ends of a branch are cut off at an anchor, and extrapolated.
        """
        starts, stops = self._arc_limits
        radii = np.where(self.is_tip, self._mean_radii, self._radii[self.ends])
        trims = np.minimum(self._get_scale(TRIM_SCALE, radii), (stops - starts) / 2)
        trims[self.degrees[self.ends] == 2] = 0  # a cycle has no ends
        inward = np.array([[1], [-1]])
        anchor_arcs = self._arc_limits + inward * trims
        baseline = self._get_scale(CHORD_SCALE, self._mean_radii)
        anchors = self._interpolate_points(anchor_arcs)
        inner_points = self._interpolate_points(
            (anchor_arcs + inward * baseline).clip(starts, stops)
        )
        directions = anchors - inner_points
        directions /= np.linalg.norm(directions, axis=-1, keepdims=True).clip(1e-9)
        weights = ((anchor_arcs[1] - anchor_arcs[0]) / baseline).clip(0, 1)

        points = self._locate_junctions(anchors, directions, weights)
        extensions = np.linalg.norm(points - anchors, axis=-1)
        extensions[self.is_tip] = self._extend_tips(anchors, directions, extensions)
        lengths = self._sum_chords(*anchor_arcs) + extensions.sum(axis=0)
        lengths = np.where(self.is_round, 0, lengths.clip(0))

        is_crossing = lengths < self._get_scale(CROSSING_SCALE, radii.max(axis=0))
        edges = self.ends[:, is_crossing & ~self.is_tip.any(axis=0)]
        graph = scipy.sparse.coo_array((np.ones(edges.shape[1]), edges), (len(self.degrees),) * 2)
        groups = scipy.sparse.csgraph.connected_components(graph, directed=False)[1]
        junctions = np.flatnonzero(self.degrees > 2)
        return lengths, junctions[np.unique(groups[junctions], return_index=True)[1]]

    @cached_property
    def _radii(self) -> np.ndarray:
        return self.distances[*self.coordinates.T]

    @cached_property
    def _mean_radii(self) -> np.ndarray:
        return np.add.reduceat(self._radii[self.nodes], self.indptr[:-1]) / np.diff(self.indptr)

    @cached_property
    def _points(self) -> np.ndarray:
        return self.coordinates[self.nodes] * self.spacing

    @cached_property
    def _arc(self) -> np.ndarray:
        """The position of each of `nodes` along one path through all branches."""
        return np.append(0, np.cumsum(np.linalg.norm(np.diff(self._points, axis=0), axis=1)))

    @cached_property
    def _arc_limits(self) -> np.ndarray:
        return self._arc[[self.indptr[:-1], self.indptr[1:] - 1]]

    @cached_property
    def _path_lengths(self) -> np.ndarray:
        return self._sum_chords(*self._arc_limits)

    def _interpolate_points(self, arcs: np.ndarray) -> np.ndarray:
        return np.stack([np.interp(arcs, self._arc, values) for values in self._points.T], axis=-1)

    def _sum_chords(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """Return the length of a polyline through evenly spaced points of each branch."""
        arc_lengths = stops - starts
        spans = self._interpolate_points(stops) - self._interpolate_points(starts)
        straightness = np.linalg.norm(spans, axis=1) / arc_lengths.clip(1e-9)
        min_counts = MIN_CYCLE_CHORDS * (1 - straightness / MIN_STRAIGHTNESS)
        counts = arc_lengths / self._get_scale(CHORD_SCALE, self._mean_radii)
        counts = np.maximum(counts, min_counts).round().clip(1).astype(int)
        branch = np.repeat(np.arange(len(counts)), counts)
        ranks = np.arange(len(branch)) - (np.cumsum(counts) - counts)[branch]
        arcs = starts[branch] + (ranks + [[0], [1]]) * (arc_lengths / counts)[branch]
        return np.bincount(
            branch, np.linalg.norm(np.subtract(*self._interpolate_points(arcs)), axis=1)
        )

    def _locate_junctions(
        self, anchors: np.ndarray, directions: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        """Return the point of each of `ends`; for a junction, where its branches' lines meet."""
        points, identity = self.coordinates[self.ends] * self.spacing, np.eye(len(self.spacing))
        is_junction = self.degrees[self.ends] > 2
        junctions, rows = np.unique(self.ends[is_junction], return_inverse=True)
        projections = identity - directions[..., None] * directions[..., None, :]
        projections = (projections * weights[:, None, None])[is_junction]
        matrices = np.tile(JUNCTION_DAMPING * identity, (len(junctions), 1, 1))
        vectors = np.zeros((len(junctions), len(identity), 1))
        np.add.at(matrices, rows, projections)
        np.add.at(vectors, rows, projections @ (anchors - points)[is_junction, :, None])
        points[is_junction] += np.linalg.solve(matrices, vectors)[rows, :, 0]
        return points

    def _extend_tips(
        self, anchors: np.ndarray, directions: np.ndarray, tip_distances: np.ndarray
    ) -> np.ndarray:
        """Return the distance from each tip's anchor to one radius inside the object's boundary."""
        is_tip = self.is_tip
        radii = np.broadcast_to(self._mean_radii, is_tip.shape)[is_tip]
        tip_radii, tip_distances = self._radii[self.ends[is_tip]], tip_distances[is_tip]
        step_lengths = (tip_distances + 2 * radii) / RAY_STEPS
        steps = (np.arange(RAY_STEPS)[:, None] + 0.5) * step_lengths
        samples = (anchors[is_tip] + steps[..., None] * directions[is_tip]) / self.spacing
        indices = samples.round().astype(int).clip(0, np.subtract(self.distances.shape, 1))
        is_inside = self.distances[*np.moveaxis(indices, -1, 0)] > 0
        ray_lengths = np.logical_and.accumulate(is_inside).sum(axis=0) * step_lengths
        from_skeleton = tip_distances + np.minimum(tip_radii - radii, 0)
        from_ray = ray_lengths - radii
        return np.where(radii < MIN_RAY_RADIUS, np.maximum(from_skeleton, from_ray), from_ray)

    def _find_spurs(self) -> np.ndarray:
        """Find the short terminal branches, but leave each junction its two longest branches."""
        tips, junctions = np.where(self.is_tip[0], self.ends, self.ends[::-1])
        protrusions = self._path_lengths + self._radii[tips] - self._radii[junctions]
        is_short = protrusions < self._get_scale(SPUR_SCALE, self._radii[junctions])
        candidates = np.flatnonzero((self.is_tip.sum(axis=0) == 1) & is_short)
        candidates = candidates[np.lexsort((protrusions[candidates], junctions[candidates]))]
        starts = find_run_starts(junctions[candidates])
        indices = np.arange(len(candidates))
        ranks = indices - np.repeat(starts, np.diff(starts, append=len(candidates)))
        is_spur = np.zeros(len(tips), bool)
        is_spur[candidates] = ranks < self.degrees[junctions[candidates]] - 2
        return is_spur

    def _find_cycle_closers(self) -> np.ndarray:
        """Find the short branches that are not in the minimum spanning forest of the short ones."""
        scale = self._get_scale(LOOP_SCALE, self._radii[self.ends].max(axis=0))
        short = np.flatnonzero(~self.is_tip.any(axis=0) & (self._path_lengths < scale))
        short = short[np.argsort(self._path_lengths[short], kind="stable")]
        # Each branch becomes a vertex between its ends, so that parallel ones stay distinct.
        ranks, node_count = np.arange(len(short)), len(self.degrees)
        edges = np.tile(node_count + ranks, 2), self.ends[:, short].ravel()
        graph = scipy.sparse.csr_array(
            (np.tile(ranks + 1.0, 2), edges), (node_count + len(short),) * 2
        )
        forest = scipy.sparse.csgraph.minimum_spanning_tree(graph).tocoo()
        edge_counts = np.bincount(np.maximum(*forest.coords) - node_count, minlength=len(short))
        is_closer = np.zeros(len(scale), bool)
        is_closer[short] = edge_counts < 2
        return is_closer

    def _get_scale(self, factors: tuple[float, float, float], radii: np.ndarray) -> np.ndarray:
        return np.maximum(factors[0] * radii, max(factors[1], factors[2] * self.coarsest_spacing))
