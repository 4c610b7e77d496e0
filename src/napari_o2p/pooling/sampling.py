"""The assignment of grid points to regions."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from napari_o2p.features.sampler import Sampler
from napari_o2p.images.tiles import compute_bounds, make_full_slices
from napari_o2p.regions import (
    Regions,
    find_run_starts,
    find_unique_rows,
    get_csr_indices,
    make_membership_matrix,
)

SAMPLES_PER_BATCH = 100_000


@dataclass(frozen=True)
class RegionSampling:
    """Grid `points`, the group of each, and the (regions, groups) membership matrix."""

    points: np.ndarray
    groups: np.ndarray
    members: sparse.csr_array

    @classmethod
    def from_regions(
        cls, regions: Regions, grid: list[np.ndarray], include_image: bool
    ) -> RegionSampling:
        """Assign the `grid` to `regions`. `include_image` appends a region with all points."""
        slices = make_full_slices(regions.shape) if include_image else regions.get_bounding_slices()
        axes = [
            axis[(axis >= bounds.start) & (axis < bounds.stop)]
            for axis, bounds in zip(grid, slices, strict=True)
        ]
        # Atoms that belong to the same regions form one group.
        first_atoms, atom_groups = find_unique_rows(regions.members.T)
        group_count = len(first_atoms)
        members = regions.members[:, first_atoms]
        groups = atom_groups[regions.atoms.labels[np.ix_(*axes)]]
        is_used = np.full(group_count, include_image)
        is_used[members.indices] = True
        indices = np.nonzero(is_used[groups])
        points = np.column_stack([axis[index] for axis, index in zip(axes, indices, strict=True)])
        groups = groups[indices]

        # A region that contains no grid point gets the one nearest to its centroid, as a new group.
        point_counts = members @ np.bincount(groups, minlength=group_count)
        unsampled = np.flatnonzero((point_counts == 0) & (regions.areas > 0))
        if len(unsampled):
            centroids = regions.centroids_and_covariances[0][unsampled].T
            nearest = [
                axis[np.searchsorted((axis[1:] + axis[:-1]) / 2, coordinates)]
                for axis, coordinates in zip(grid, centroids, strict=True)
            ]
            points = np.vstack([points, np.column_stack(nearest)])
            groups = np.append(groups, group_count + np.arange(len(unsampled)))
            new_columns = sparse.eye_array(len(regions), dtype=np.float32, format="csr")[
                :, unsampled
            ]
            members = sparse.hstack([members, new_columns], "csr")
        if include_image:
            is_grid_group = np.arange(members.shape[1]) < group_count
            image_row = sparse.csr_array(is_grid_group[None], dtype=np.float32)
            members = sparse.vstack([members, image_row], "csr")
        return cls(points, groups, members)

    @classmethod
    def from_points(cls, points: np.ndarray) -> RegionSampling:
        """Create one region that contains all `points`."""
        return cls(
            points,
            np.zeros(len(points), np.intp),
            make_membership_matrix(np.zeros(1, int), np.arange(2), 1),
        )

    def get_complement(self) -> RegionSampling:
        """Return the complement of each region but the last, within the last."""
        is_member = self.members.toarray() > 0
        members = sparse.csr_array(is_member[-1] & ~is_member[:-1], dtype=np.float32)
        return RegionSampling(self.points, self.groups, members)

    def iterate_batches(
        self, sampler: Sampler, origin: np.ndarray
    ) -> Iterator[tuple[np.ndarray, ...]]:
        """Yield each tile's samples in group order, the group starts, and the CSR membership."""
        if not len(self.points):
            return
        size_count = len(sampler.feature.sizes)
        low, high = compute_bounds(self.points)
        tile_keys = np.zeros(len(self.points), np.intp)
        max_samples = SAMPLES_PER_BATCH // (1 + sampler.feature_count // 256)
        if np.prod(high - low + 1.0) * size_count > max_samples * sampler.feature.stride**2:
            side = max(128 * sampler.feature.stride, 256) if len(low) == 2 else 96
            tile_keys = (self.points - low) // side @ (1 << 20) ** np.arange(len(low))
        order = np.lexsort(
            (self.groups.astype(np.min_scalar_type(self.members.shape[1])), tile_keys)
        )
        for indices in np.split(order, np.flatnonzero(np.diff(tile_keys[order])) + 1):
            samples = sampler.sample_points(self.points[indices], origin)
            groups = self.groups[indices]
            starts = find_run_starts(groups)
            has_all_groups = len(starts) == self.members.shape[1]
            members = self.members if has_all_groups else self.members[:, groups[starts]]
            starts = np.append(starts, len(groups)) * size_count
            yield samples.reshape(len(samples), -1, 16), starts, *get_csr_indices(members)
