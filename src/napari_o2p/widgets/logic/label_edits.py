"""Undoable edits of the label images that a project holds outside any layer."""

from typing import Any, NamedTuple

import numpy as np

from napari_o2p.images.tiles import Slices, get_slices_shape
from napari_o2p.store.project_file import create_sparse_zeros, list_used_blocks


class PixelEdit(NamedTuple):
    """The old and new values of some pixels. `points` has the shape (pixels, axes)."""

    points: np.ndarray
    old_values: np.ndarray
    new_values: np.ndarray

    @classmethod
    def from_difference(cls, old: np.ndarray, new: np.ndarray, slices: Slices) -> PixelEdit | None:
        """Compare two versions of an image's region `slices`. Return None if they are equal."""
        is_changed = old != new
        if not is_changed.any():
            return None
        points = np.argwhere(is_changed.reshape(get_slices_shape(slices)))
        return cls(points + [part.start for part in slices], old[is_changed], new[is_changed])

    def apply_to_copy(self, labels: Any, shape: tuple[int, ...], undo: bool = False) -> Any:
        """Return an edited copy of `labels`. None stands for an array of zeros of `shape`.

        The original is never modified, since workers and the autosave may still refer to it.
        """
        edited = copy_labels(labels, shape, np.uint32)
        edited[*self.points.T] = self.old_values if undo else self.new_values
        return edited if find_max_label(edited) else None


def copy_labels(labels: Any, shape: tuple[int, ...], dtype: Any) -> Any:
    """Copy the nonzero blocks of `labels`, which may be None, into a new sparse array."""
    copy = create_sparse_zeros(shape, dtype)
    for slices in [] if labels is None else list_used_blocks(labels):
        if (block := np.asarray(labels[slices])).any():
            copy[slices] = block
    return copy


def find_max_label(labels: Any) -> int:
    """Return the largest value of `labels`, or 0 for None. Only stored blocks are read."""
    blocks = [] if labels is None else list_used_blocks(labels)
    return max((int(np.max(labels[slices])) for slices in blocks), default=0)
