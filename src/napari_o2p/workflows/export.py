"""Writing a result's objects for other programs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from napari_o2p.images.image import Image
from napari_o2p.io.tables import write_csv
from napari_o2p.io.tracing import TracedObject, trace_polygons, write_geojson, write_rois
from napari_o2p.jobs.model import Model
from napari_o2p.jobs.postprocessing.particles import update_gate
from napari_o2p.jobs.result import Result
from napari_o2p.kernels import parallel
from napari_o2p.measurement.runs import Runs
from napari_o2p.regions import find_run_starts
from napari_o2p.workflows.measurements import get_axis_offsets, make_class_columns, measure

WRITERS = {".geojson": write_geojson, ".zip": write_rois}
MAX_BOX_PIXELS = 1 << 27


def export_objects(
    path: str | Path, result: Result, model: Model, *, corner: Sequence[int] | None = None
) -> None:
    """Write what `measure` lists, in the format that the suffix of `path` names.

    ``.geojson`` is for QuPath, ``.zip`` holds ROIs for Fiji, and ``.csv`` is the table. Outlines
    follow the edges of pixels, one for each object and slice, so `read_labels` gives the same ids.
    The other parameters are those of `measure`.
    """
    suffix = Path(path).suffix.lower()
    if suffix == ".csv":
        write_csv(path, measure(result, model, corner=corner))
    elif suffix in WRITERS:
        WRITERS[suffix](path, _trace_objects(update_gate(result, model), model, corner))
    else:
        raise ValueError(f"Cannot export to {path}; expected a .geojson, .zip or .csv file.")


def _trace_objects(
    result: Result, model: Model, corner: Sequence[int] | None
) -> Iterator[TracedObject]:
    image = result.image
    is_volume = len(image.spatial_axes) == 3
    if len(image.stack_axes) + is_volume > 2:
        raise ValueError(
            f"{image.name} has shape {image.data.shape}, but outlines can only be placed in z and "
            "time. Export a part of it."
        )
    offset = get_axis_offsets(image, image.spatial_axes, corner)
    stack_offset = get_axis_offsets(image, image.stack_axes, corner)
    frame_indices = image.get_frame_indices()
    frames = [_collect_runs(result, frame, offset) for frame in range(len(frame_indices))]
    classes = result.get_classes_and_scores(np.concatenate([ids for ids, _ in frames]))[0]
    class_names = make_class_columns(model, classes)["class_name"]
    first_row = 0
    for frame_index, (ids, runs) in zip(frame_indices, frames, strict=True):
        stack_index = (stack_offset + frame_index).astype(int).tolist()
        starts = find_run_starts(runs.object_index, runs.z).tolist()
        for start, stop in zip(starts, [*starts[1:], None], strict=False):
            parallel.check_cancelled()
            slice_runs, object_index = runs[start:stop], runs.object_index[start]
            row = first_row + object_index
            yield TracedObject(
                trace_polygons(*_rasterize_runs(slice_runs)),
                int(ids[object_index]),
                int(classes[row]),
                class_names[row],
                *_get_z_and_t(image, stack_index, int(slice_runs.z[0]) if is_volume else None),
            )
        first_row += len(ids)


def _get_z_and_t(
    image: Image, stack_index: list[int], depth: int | None
) -> tuple[int | None, int | None]:
    """Return the indices of a slice. Without a `time_axis`, T is the outer of two axes."""
    indices = stack_index.copy() if depth is None else [*stack_index, depth]
    t = None
    if image.time_axis is not None:
        t = indices.pop(image.stack_axes.index(image.time_axis))
    elif len(indices) == 2:
        t = indices.pop(0)
    return indices[0] if indices else None, t


def _collect_runs(result: Result, frame: int, offset: np.ndarray) -> tuple[np.ndarray, Runs]:
    """Return the ids of one frame, in the order of its table, and their runs."""
    tiles = []
    for slices, regions in result.iterate_blocks(frame):
        origin = offset + [axis_slice.start for axis_slice in slices]
        tiles.append((regions.ids, Runs.from_regions(regions, origin.tolist())[0]))
    if len(tiles) == 1:
        return tiles[0]
    ids = np.unique(np.concatenate([tile_ids for tile_ids, _ in tiles]))
    renumbered_runs = [
        replace(runs, object_index=np.searchsorted(ids, tile_ids)[runs.object_index])
        for tile_ids, runs in tiles
    ]
    return ids, Runs.concatenate(renumbered_runs)


def _rasterize_runs(runs: Runs) -> tuple[np.ndarray, tuple[int, int]]:
    """Return the mask of one object in one slice, and the coordinates of its first pixel."""
    top, left = int(runs.y[0]), int(runs.x.min())
    y, x = runs.y - top, runs.x - left
    shape = (int(y[-1]) + 1, int((x + runs.length).max()) + 1)
    if shape[0] * shape[1] > MAX_BOX_PIXELS:
        raise ValueError(
            f"One outline would span {shape[0]} x {shape[1] - 1} pixels; the limit is "
            f"{MAX_BOX_PIXELS >> 20} million. Export particles, or a part of the image."
        )
    differences = np.zeros(shape, np.int8)
    differences[y, x] = 1
    differences[y, x + runs.length] -= 1
    return differences.cumsum(axis=1, dtype=np.int8) > 0, (top, left)
