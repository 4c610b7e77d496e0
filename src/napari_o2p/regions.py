"""Sets of possibly overlapping regions, stored as unions of disjoint atoms."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from napari_o2p.images.frames import Frame
from napari_o2p.images.image import MAX_REGIONS
from napari_o2p.images.labels import as_integer_labels
from napari_o2p.images.tiles import Slices, make_full_slices
from napari_o2p.kernels.compiling import kernel

PIXEL_VARIANCE = 1 / 12  # of a uniform distribution over one pixel, along each axis


@dataclass(frozen=True, eq=False)
class Atoms:
    """A partition of an image: `labels` (int32) gives each pixel's atom, below `label_count`."""

    labels: np.ndarray
    count: int

    @cached_property
    def boxes_and_moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Boxes (atoms, 2, ndim), and sums of outer products of (1, *coordinates)."""
        boxes = np.zeros((self.count, 2, 3), np.int32)
        boxes[:, 0] = np.iinfo(np.int32).max
        sums = np.zeros((self.count, 4, 4))
        _measure_atoms(as_volume(self.labels), boxes, sums)
        axes = [0, *range(4 - self.labels.ndim, 4)]
        return boxes[..., -self.labels.ndim :], sums[:, axes][:, :, axes]

    @property
    def areas(self) -> np.ndarray:
        return self.boxes_and_moments[1][:, 0, 0]

    def count_overlaps(self, labels: np.ndarray, label_count: int) -> sparse.csr_array:
        """Count each atom's pixels for each value of `labels`, which are below `label_count`."""
        atoms, values = self.labels.ravel(), labels.ravel()
        starts = find_run_starts(atoms, values)
        lengths = np.diff(starts, append=len(atoms)).astype(float)
        return sparse.csr_array(
            (lengths, (atoms[starts], values[starts])), (self.count, label_count)
        )


@dataclass(frozen=True, eq=False)
class Regions:
    """Regions of one image. Build them with `from_labels`, `from_masks` or `propose`.

    Attributes
    ----------
    atoms : Atoms
        A partition of the image, such that every region is a union of its parts.
    members : (regions, atoms) sparse array
        1 where a region contains an atom.
    ids : (regions,) integer array
    scores : (regions,) float array or None
        For proposals, the estimated overlap with an object.
    """

    atoms: Atoms
    members: sparse.csr_array
    ids: np.ndarray
    scores: np.ndarray | None = None

    @classmethod
    def from_labels(cls, label_image: Any) -> Regions:
        """Create one region for each nonzero value, in ascending order of value."""
        labels = as_integer_labels(label_image, "regions")
        if labels.ndim < 2 or labels.size == 0:
            raise ValueError(f"The regions have shape {labels.shape}; expected a label image.")
        ids, renumbered = renumber_labels(labels)
        if len(ids) > MAX_REGIONS:
            raise ValueError(f"The label image has {len(ids)} regions; the limit is {MAX_REGIONS}.")
        members = make_membership_matrix(
            np.arange(1, len(ids) + 1), np.arange(len(ids) + 1), len(ids) + 1
        )
        return cls(Atoms(renumbered, len(ids) + 1), members, ids)

    @classmethod
    def from_masks(cls, masks: Iterable[Any]) -> Regions:
        """Create one region for each boolean mask, with ids from 1. Masks may overlap."""
        arrays = [np.asarray(mask) for mask in masks]
        shapes = {mask.shape for mask in arrays} or {np.shape(masks)[1:]}  # type: ignore[call-overload]
        if len(shapes) != 1 or len(min(shapes)) not in (2, 3):
            raise ValueError(f"The masks have shapes {shapes}; expected one 2D or 3D shape.")
        shape = shapes.pop()
        return cls.from_crops(shape, [(make_full_slices(shape), mask) for mask in arrays])

    @classmethod
    def from_crops(
        cls, shape: Sequence[int], crops: Sequence[tuple[Slices, np.ndarray]]
    ) -> Regions:
        """Create one region for each (slices, mask) pair, whose mask covers only those slices."""
        labels = np.zeros(shape, np.int32)
        # Each mask splits the atoms under it. This builds a tree, whose nodes record their parent
        # and the mask that created them. Node 0 is the root.
        parent_chunks, mask_index_chunks, node_count = [np.zeros(1, np.int32)], [np.full(1, -1)], 1
        children = np.zeros(1024, np.int32)
        for index, (slices, mask) in enumerate(crops):
            if len(children) < 2 * node_count:
                children = np.zeros(4 * node_count, np.int32)
            origin = np.array([0] * (3 - len(shape)) + [axis.start for axis in slices])
            volume_mask = as_volume(np.require(mask, bool, ["C", "W"]))
            split = _split_atoms(as_volume(labels), origin, volume_mask, node_count, children)
            parent_chunks.append(split)
            mask_index_chunks.append(np.full(len(split), index))
            node_count += len(split)
        parents, mask_indices = np.concatenate(parent_chunks), np.concatenate(mask_index_chunks)

        # An atom belongs to every mask on the path from its node to the root.
        nodes, renumbered = renumber_labels(labels)
        atoms, rows, columns = np.arange(1, len(nodes) + 1), [mask_indices[:0]], [mask_indices[:0]]
        while len(nodes):
            rows.append(mask_indices[nodes])
            columns.append(atoms)
            is_below_root = parents[nodes] > 0
            nodes, atoms = parents[nodes][is_below_root], atoms[is_below_root]
        coordinates = np.concatenate(rows), np.concatenate(columns)
        atom_count = int(renumbered.max()) + 1
        ones = np.ones(len(coordinates[0]), np.float32)
        members = sparse.csr_array((ones, coordinates), (len(crops), atom_count))
        return cls(Atoms(renumbered, atom_count), members, np.arange(1, len(crops) + 1))

    @classmethod
    def concatenate(cls, parts: Sequence[Regions]) -> Regions:
        """Join several sets of regions of one image, with new ids from 1."""
        atoms, members = parts[0].atoms, parts[0].members
        for part in parts[1:]:
            pairs = atoms.labels * np.int64(part.atoms.count) + part.atoms.labels
            keys, renumbered = renumber_labels(pairs)
            left_atoms, right_atoms = np.divmod(np.append(0, keys), part.atoms.count)
            members = sparse.vstack([members[:, left_atoms], part.members[:, right_atoms]], "csr")
            atoms = Atoms(renumbered, len(left_atoms))
        return cls(atoms, members, np.arange(1, members.shape[0] + 1))

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, selection: Any) -> Regions:
        """Select regions by a slice, indices or a boolean array."""
        rows = np.atleast_1d(np.arange(len(self))[selection])
        scores = None if self.scores is None else self.scores[rows]
        return Regions(self.atoms, self.members[rows], self.ids[rows], scores)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.atoms.labels.shape

    def get_atom_indices(self, index: int) -> np.ndarray:
        index = range(len(self))[index]
        return self.members.indices[self.members.indptr[index] : self.members.indptr[index + 1]]

    def mask(self, index: int, window: Slices | None = None) -> np.ndarray:
        """Return the boolean mask of the region at `index`, full-size or within `window`."""
        is_member = np.zeros(self.atoms.count, bool)
        is_member[self.get_atom_indices(index)] = True
        return is_member[self.atoms.labels[window or ...]]

    def containing(self, point: Sequence[int]) -> np.ndarray:
        """Return the indices of the regions that contain the pixel at `point`."""
        return self.members[:, [self.atoms.labels[tuple(point)]]].nonzero()[0]

    def paint(self, values: np.ndarray, fill: float = 0) -> np.ndarray:
        """Rasterize each region's value. Where regions overlap, the first one takes precedence."""
        lookup = np.full(self.atoms.count, fill, values.dtype)
        atoms, first = np.unique(self.members.indices, return_index=True)
        lookup[atoms] = values[np.searchsorted(self.members.indptr, first, "right") - 1]
        return lookup[self.atoms.labels]

    def count_overlaps(self, labels: np.ndarray, label_count: int) -> sparse.csr_array:
        """Count each region's pixels for each value of `labels`, which are below `label_count`."""
        return self.members @ self.atoms.count_overlaps(labels, label_count)

    def compute_means(self, channels: np.ndarray, slices: Slices | None = None) -> np.ndarray:
        """Return the (regions, channels) means of `channels`, which cover the image or `slices`."""
        atoms = self.atoms.labels[slices or ...].ravel().astype(np.intp)
        sums = [np.bincount(atoms, channel.ravel(), self.atoms.count) for channel in channels]
        return self.members @ np.transpose(sums) / np.maximum(self.areas, 1)[:, None]

    @cached_property
    def areas(self) -> np.ndarray:
        """The number of pixels in each region."""
        return self.members @ self.atoms.areas

    @cached_property
    def boxes(self) -> np.ndarray:
        """(regions, 2, ndim): the first pixel, and one past the last. Zero for empty regions."""
        boxes = np.zeros((len(self), 2, len(self.shape)), np.intp)
        _compute_bounding_boxes(
            *get_csr_indices(self.members),
            np.ascontiguousarray(self.atoms.boxes_and_moments[0]),
            boxes,
        )
        return boxes

    def get_bounding_slices(self, index: int | None = None) -> Slices:
        """Return the bounding box of the region at `index`, or of all regions."""
        boxes = self.boxes if index is None else self.boxes[index, None]
        starts, stops = boxes[:, 0].min(axis=0).tolist(), boxes[:, 1].max(axis=0).tolist()
        return tuple(map(slice, starts, stops, strict=True))

    @cached_property
    def centroids_and_covariances(self) -> tuple[np.ndarray, np.ndarray]:
        """The centroid of each region, and the covariance of its pixels' coordinates."""
        sums = self.atoms.boxes_and_moments[1]
        means = (self.members @ sums.reshape(len(sums), -1)).reshape(-1, *sums.shape[1:])
        means /= np.maximum(self.areas, 1)[:, None, None]
        centroids = means[:, 0, 1:]
        covariances = means[:, 1:, 1:] - centroids[:, :, None] * centroids[:, None]
        return centroids, covariances + np.eye(len(self.shape)) * PIXEL_VARIANCE


def make_membership_matrix(
    indices: np.ndarray, indptr: np.ndarray, atom_count: int
) -> sparse.csr_array:
    """Build the matrix in which region n has the atoms ``indices[indptr[n] : indptr[n + 1]]``."""
    ones = np.ones(len(indices), np.float32)
    return sparse.csr_array((ones, indices, indptr), (len(indptr) - 1, atom_count))


def get_csr_indices(members: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
    """Return `indptr` and `indices` with fixed dtypes, so that kernels compile once."""
    return members.indptr.astype(np.int64, copy=False), members.indices.astype(np.int32, copy=False)


def find_unique_rows(members: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of the first of each group of equal rows, and each row's group."""
    keys = np.random.default_rng(0).integers(1 << 62, size=members.shape[1])
    ones = np.ones(members.nnz, np.int64)  # astype would first sort every row
    hashes = type(members)((ones, members.indices, members.indptr), members.shape) @ keys
    return np.unique(hashes, return_index=True, return_inverse=True)[1:]


def find_row_maxima(matrix: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
    """Return the largest entry of each row, and its column. No row may be empty.

    SciPy's argmax loops in Python.
    """
    rows = np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))
    last = np.lexsort((matrix.data, rows))[matrix.indptr[1:] - 1]
    return matrix.data[last], matrix.indices[last]


def renumber_labels(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted nonzero values, and an int32 image that has 1, 2, ... instead of them."""
    flat = labels.ravel()
    starts = find_run_starts(flat)  # sorting one pixel of each run is enough
    ids, indices = np.unique(np.append(flat[starts], flat.dtype.type(0)), return_inverse=True)
    lengths = np.diff(starts, append=len(flat))
    return ids[1:], np.repeat(indices[:-1].astype(np.int32), lengths).reshape(labels.shape)


def find_unique_labels(labels: np.ndarray) -> np.ndarray:
    """Return the nonzero values, in ascending order."""
    flat = labels.ravel()
    values = np.unique(flat[find_run_starts(flat)])
    return values[values != 0]


def as_volume(array: np.ndarray) -> np.ndarray:
    """View a 2D array as a volume of depth 1, so that one kernel serves 2D and 3D."""
    return array if array.ndim == 3 else array[None]


def find_run_starts(*arrays: np.ndarray) -> np.ndarray:
    """Return the first index of each run over which all the 1D `arrays` are constant."""
    changed = np.zeros(len(arrays[0]), bool)
    changed[:1] = True
    for array in arrays:
        changed[1:] |= array[1:] != array[:-1]
    return np.flatnonzero(changed)


@kernel
def _measure_atoms(labels: np.ndarray, boxes: np.ndarray, sums: np.ndarray) -> None:
    """Accumulate each atom's bounding box, and its sum of ``outer(v, v)`` for v = (1, z, y, x).

    Each run along x is added at once: its length times its centre's outer product, plus its
    variance.
    """
    depth, height, width = labels.shape
    for z in range(depth):
        for y in range(height):
            row, start = labels[z, y], 0
            for x in range(1, width + 1):
                if x < width and row[x] == row[start]:
                    continue
                atom, length = row[start], x - start
                centre = (1.0, float(z), float(y), (start + x - 1) / 2)
                for i in range(4):
                    for j in range(4):
                        sums[atom, i, j] += length * centre[i] * centre[j]
                sums[atom, 3, 3] += length * (length * length - 1) / 12
                for axis, (low, high) in enumerate(((z, z + 1), (y, y + 1), (start, x))):
                    boxes[atom, 0, axis] = min(boxes[atom, 0, axis], low)
                    boxes[atom, 1, axis] = max(boxes[atom, 1, axis], high)
                start = x


@kernel
def _compute_bounding_boxes(
    indptr: np.ndarray, indices: np.ndarray, atom_boxes: np.ndarray, boxes: np.ndarray
) -> None:
    """Set each region's box to the union of its atoms' boxes."""
    for region in range(len(boxes)):
        for axis in range(boxes.shape[2]):
            low, high = 1 << 30, 0
            for atom in indices[indptr[region] : indptr[region + 1]]:
                low = min(low, atom_boxes[np.uintp(atom), 0, axis])
                high = max(high, atom_boxes[np.uintp(atom), 1, axis])
            boxes[region, 0, axis], boxes[region, 1, axis] = min(low, high), high


@kernel
def _split_atoms(
    labels: np.ndarray, origin: np.ndarray, mask: np.ndarray, atom_count: int, children: np.ndarray
) -> np.ndarray:
    """Relabel the part of each atom under `mask`, counting from `atom_count`.

    Returns the previous label of each new atom. `children` is scratch space.
    """
    parents, new_count = np.empty(atom_count, np.int32), 0
    for z in range(mask.shape[0]):
        for y in range(mask.shape[1]):
            row, mask_row = labels[origin[0] + z, origin[1] + y, origin[2] :], mask[z, y]
            for x in range(len(mask_row)):
                if mask_row[x]:
                    atom = row[x]
                    if children[atom] < atom_count:
                        children[atom], parents[new_count] = atom_count + new_count, atom
                        new_count += 1
                    row[x] = children[atom]
    return parents[:new_count].copy()


def read_regions(source: Any, frame: Frame, slices: Slices) -> Regions:
    """Read `slices` of a `Regions` or of a label image, on the model's grid."""
    if not isinstance(source, Regions):
        return Regions.from_labels(frame.read_labels(source, slices, "regions"))
    labels = frame.read_labels(source.atoms.labels, slices)
    if labels.shape == source.shape and set(frame.steps) == {1}:
        return source
    return Regions(Atoms(labels.copy(), source.atoms.count), source.members, source.ids)
