"""Rings around objects, and the relation between two sets of objects."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import skimage

from napari_o2p.images.image import Image
from napari_o2p.images.labels import as_integer_labels
from napari_o2p.images.tiles import Slices, expand_slices, make_relative_slices, split_into_tiles
from napari_o2p.measurement.totals import Blocks, Table, divide_or_nan, find_rows, get_spacing
from napari_o2p.regions import Regions, find_run_starts, renumber_labels

MAX_RING_PIXELS = 512
RING_BLOCK_SHAPES = {2: (1024, 1024), 3: (64, 256, 256)}  # by the number of spatial axes
DISTANCE_TOLERANCE = 1e-9  # relative; without it, 3 pixels of 0.1 would exceed 0.3


def check_ring_width(image: Image, ring_width: float) -> None:
    """Raise a ValueError unless `ring_width` spans from 1 to `MAX_RING_PIXELS` pixels."""
    pixel_size = get_spacing(image).min()
    if not 1 <= ring_width * (1 + DISTANCE_TOLERANCE) / pixel_size < MAX_RING_PIXELS + 1:
        unit = (image.units or "units") if image.spacing else "px"
        raise ValueError(
            f"ring_width is {ring_width}; expected {pixel_size:g} to "
            f"{MAX_RING_PIXELS * pixel_size:g} {unit} (1 to {MAX_RING_PIXELS} pixels of "
            f"{image.name})."
        )


def iterate_ring_blocks(
    image: Image, frame_index: tuple[int, ...], labels: Any, excluded_mask: Any, ring_width: float
) -> Iterator[tuple[Slices, Regions]]:
    """Yield the background within `ring_width` of an object, with the id of the nearest one.

    The objects in `excluded_mask`, if it is given, take their own share of the background.
    """
    shape, spacing = image.spatial_shape, get_spacing(image)
    distance = ring_width * (1 + DISTANCE_TOLERANCE)
    halo = (distance / spacing).astype(int)
    for slices in split_into_tiles(shape, np.maximum(RING_BLOCK_SHAPES[len(shape)], 2 * halo)):
        padded_slices = expand_slices(slices, halo, shape)
        where = image.get_label_index(frame_index, padded_slices)
        ids, seeds = renumber_labels(as_integer_labels(np.asarray(labels[where])))
        rings = seeds
        if len(ids):
            if excluded_mask is not None:
                seeds[np.asarray(excluded_mask[where]) & (seeds == 0)] = len(ids) + 1
            rings = skimage.segmentation.expand_labels(seeds, distance, spacing)
            rings[(seeds > 0) | (rings > len(ids))] = 0
        ring_ids = np.insert(ids, 0, 0)[rings[make_relative_slices(slices, padded_slices)]]
        yield slices, Regions.from_labels(ring_ids)


def find_parents(
    image: Image, frame_index: tuple[int, ...], blocks: Blocks, parent_labels: Any, children: Table
) -> Table:
    """Return the ``parent`` that covers most of each child, and that fraction of the child.

    `children` has the ``index`` and ``pixel_count`` of the objects in `blocks`. A child that
    overlaps no parent has the parent 0. A tie goes to the lower id.
    """
    pairs = []
    for slices, regions in blocks:
        block = np.asarray(parent_labels[image.get_label_index(frame_index, slices)])
        ids, numbered = renumber_labels(as_integer_labels(block, "parents"))
        overlaps = regions.count_overlaps(numbered, len(ids) + 1)[:, 1:].tocoo()
        pairs.append((regions.ids[overlaps.row], ids[overlaps.col], overlaps.data))
    child_ids, parent_ids, counts = map(np.concatenate, zip(*pairs, strict=True))

    order = np.lexsort((parent_ids, child_ids))  # a pair may span several blocks
    starts = find_run_starts(child_ids[order], parent_ids[order])
    overlap_counts = np.add.reduceat(counts[order], starts)
    child_ids, parent_ids = child_ids[order[starts]], parent_ids[order[starts]]
    by_overlap = np.lexsort((-overlap_counts, child_ids))
    largest = by_overlap[find_run_starts(child_ids[by_overlap])]

    rows = find_rows(child_ids[largest], children["index"])
    overlap = _take_rows(overlap_counts[largest], rows)
    return {
        "parent": _take_rows(parent_ids[largest], rows),
        "parent_overlap": divide_or_nan(overlap, children["pixel_count"]),
    }


def sum_by_owner(totals: Table, owner_ids: np.ndarray, ids: np.ndarray, prefix: str) -> Table:
    """Add up the rows of `totals` that belong to each of `ids`, according to `owner_ids`."""
    rows = find_rows(ids, owner_ids)
    is_owned = rows >= 0
    sums: Table = {f"{prefix}count": np.bincount(rows[is_owned], minlength=len(ids))}
    for name in totals.keys() & {"pixel_count", "sum"}:
        sums[prefix + name] = np.zeros((len(ids), *totals[name].shape[1:]))
        np.add.at(sums[prefix + name], rows[is_owned], totals[name][is_owned])
    return sums


def _take_rows(column: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Index `column`, with 0 where `rows` is -1."""
    return np.append(column, column.dtype.type(0))[rows]
