"""Locating the annotations, so that training reads little else."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from napari_o2p.images.frames import Frame
from napari_o2p.images.labels import as_integer_labels
from napari_o2p.images.tiles import Slices, Tiling, get_slices_shape, split_into_tiles
from napari_o2p.jobs.model import check_class_count
from napari_o2p.kernels import parallel
from napari_o2p.regions import find_unique_labels


@dataclass(frozen=True)
class Patch:
    """A crop of a training frame, the values annotated in it, and their total pixel count."""

    frame_index: int
    slices: Slices
    values: frozenset[int]
    annotated_count: int = 0


@dataclass(frozen=True)
class FullMask:
    """Labels in which 0 is a class, read as annotations: values are shifted by 1, `void` is 0."""

    labels: Any
    void: int | None

    def __getitem__(self, index: Any) -> np.ndarray:
        values = as_integer_labels(self.labels[index])
        shifted = values.astype(np.min_scalar_type(int(values.max()) + 1)) + 1
        return shifted if self.void is None else shifted * (values != self.void)


def scan_annotations(
    frames: Sequence[Frame], labels: Sequence[Any], tiling: Tiling, background: int | None = None
) -> list[Patch]:
    """Split the frames into patches. A frame that fits one tile is one patch.

    With a `background`, the labels are instances: all other values count as one, the smallest.
    """

    def scan_block(task: tuple[int, Slices, np.ndarray]) -> list[Patch]:
        index, block, patch_shape = task
        values = frames[index].read_labels(labels[index], block)
        patches = []
        for part in split_into_tiles(values.shape, patch_shape):
            slices = tuple(
                slice(outer.start + inner.start, outer.start + inner.stop)
                for outer, inner in zip(block, part, strict=True)
            )
            unique_values = find_unique_labels(values[part])
            if background is not None:
                unique_values = np.unique(
                    np.where(unique_values == background, unique_values, 1 + (background == 1))
                )
            check_class_count(len(unique_values))
            annotated_count = np.count_nonzero(values[part])
            patches.append(
                Patch(index, slices, frozenset(unique_values.tolist()), int(annotated_count))
            )
        return patches

    tasks = []
    for index, frame in enumerate(frames):
        patch_shape = get_patch_shape(frame, tiling)
        tasks += [
            (index, block, patch_shape) for block in split_into_tiles(frame.shape, 4 * patch_shape)
        ]
    return [patch for patches in parallel.map_in_threads(scan_block, tasks) for patch in patches]


def get_patch_shape(frame: Frame, tiling: Tiling) -> np.ndarray:
    if len(tiling.make_tiles(frame.shape)) == 1:
        return np.array(frame.shape)
    return -(-4 * np.array(tiling.halo) // tiling.alignment) * tiling.alignment


def select_patches(patches: Sequence[Patch], pixel_budget: float) -> list[Patch]:
    """Select patches of about `pixel_budget` pixels, taking classes in round-robin order."""
    order = np.random.default_rng(0).permutation(len(patches)).tolist()
    values = sorted(set().union(*(patch.values for patch in patches))) or [0]
    queues = [[n for n in order if value in (patches[n].values or [0])] for value in values]
    selected: set[int] = set()
    while pixel_budget > 0 and any(queues):
        for queue in filter(None, queues):
            index = queue.pop()
            pixel_budget -= np.prod(get_slices_shape(patches[index].slices)) * (
                index not in selected
            )
            selected.add(index)
    return [patches[index] for index in sorted(selected)]
