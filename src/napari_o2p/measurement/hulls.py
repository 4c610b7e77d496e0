"""Convex hulls of objects, and their Feret diameters.

As in scikit-image, a hull contains the midpoint of every pixel edge, and covers the pixels whose
centres lie in it. All `runs` are from `Runs.to_local_coordinates`.
"""

import numpy as np
import scipy

from napari_o2p.kernels import parallel
from napari_o2p.kernels.compiling import kernel
from napari_o2p.measurement.runs import Runs
from napari_o2p.regions import find_run_starts

MAX_BRUTE_FORCE_VERTICES = 3000  # above this, Qhull is faster than comparing all pairs
ROUNDING_TOLERANCE = 1e-7  # pixels


def measure_hulls_2d(runs: Runs, spacing: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the pixel count, minimum width and maximum width of each 2D object's hull."""
    rows, row_ends = _find_row_ends(runs)
    heights = runs.reduce_by_object(runs.y, np.maximum) + 1
    first_rows = np.cumsum(heights) - heights
    row_objects = np.repeat(np.arange(len(heights)), heights)
    y = np.arange(len(row_objects)) - first_rows[row_objects]
    pixel_counts, vertices = heights.copy(), []
    for sign, x in zip((1, -1), row_ends, strict=True):  # the right side is a mirrored left side
        hull_objects, hull_y, hull_x = _find_left_hull(rows.object_index, rows.y, sign * x)
        # With the objects stacked along y, one row apart, one interpolation serves them all.
        stacked_y = 2 * (first_rows[hull_objects] + hull_objects) + hull_y
        boundary_x = np.interp(2 * (first_rows[row_objects] + row_objects + y), stacked_y, hull_x)
        first_x = np.ceil(boundary_x / 2 - ROUNDING_TOLERANCE).astype(np.int64)
        pixel_counts -= np.add.reduceat(first_x, first_rows)
        hull_objects, hull_y, hull_x = _find_left_hull(row_objects, y, first_x)
        vertices.append(np.column_stack([hull_objects, hull_y, sign * hull_x])[::sign])
    indptr, points = _group_by_object(np.concatenate(vertices), spacing / 2)
    max_widths = _compute_max_width(indptr, points, np.zeros(2))
    return pixel_counts, _compute_min_width(indptr, points), max_widths


def measure_max_feret_3d(runs: Runs, spacing: np.ndarray) -> np.ndarray:
    """Return the maximum width of each 3D object."""
    indptr, points = _find_hull_vertices_3d(runs, spacing)
    is_vertex = np.ones(len(points), bool)
    for index in np.flatnonzero(np.diff(indptr) > MAX_BRUTE_FORCE_VERTICES):
        parallel.check_cancelled()
        rows = slice(indptr[index], indptr[index + 1])
        is_vertex[rows] = False
        is_vertex[rows][scipy.spatial.ConvexHull(points[rows], qhull_options="QJ").vertices] = True
    indptr = np.append(0, np.cumsum(is_vertex))[indptr]
    return _compute_max_width(indptr, points[is_vertex], spacing)


def measure_hulls_3d(runs: Runs, spacing: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the voxel count of each 3D object's hull, and its minimum width across a facet."""
    indptr, points = _find_hull_vertices_3d(runs, np.ones(3))
    face_offsets = np.vstack([np.eye(3), -np.eye(3)]) / 2
    voxel_counts, widths = np.zeros((2, len(indptr) - 1))
    for index, centres in enumerate(np.split(points, indptr[1:-1])):
        parallel.check_cancelled()
        hull = scipy.spatial.ConvexHull((centres[:, None] + face_offsets).reshape(-1, 3))
        box_shape = centres.max(axis=0).astype(int) + 1
        voxel_counts[index], widths[index] = _measure_polyhedron(
            hull.equations, hull.points[hull.vertices], box_shape, spacing
        )
    return voxel_counts, widths


def _find_row_ends(runs: Runs) -> tuple[Runs, tuple[np.ndarray, np.ndarray]]:
    """Return the first run in each row of each object, and the first and last x of that row."""
    starts = find_run_starts(runs.object_index, runs.z, runs.y)
    return runs[starts], (runs.x[starts], np.maximum.reduceat(runs.x + runs.length - 1, starts))


def _find_left_hull(
    object_index: np.ndarray, y: np.ndarray, x: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the object index, y and x, in half pixels, of the left vertices of each hull.

    The arguments give the first pixel of each row.
    """
    chain = _find_monotone_chain(object_index, y, x)
    object_index = np.repeat(object_index[chain], 3)
    y, x = (2 * y[chain, None] + [-1, 0, 1]).ravel(), (2 * x[chain, None] - [0, 1, 0]).ravel()
    chain = _find_monotone_chain(object_index, y, x)
    return object_index[chain], y[chain], x[chain]


def _find_hull_vertices_3d(runs: Runs, spacing: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the voxels that are vertices of an object's 2D hull in their slice, by object."""
    rows, row_ends = _find_row_ends(runs)
    slice_keys, vertices = rows.object_index * (rows.z.max() + 1) + rows.z, []
    for sign, x in zip((1, -1), row_ends, strict=True):
        chain = _find_monotone_chain(slice_keys, rows.y, sign * x)
        vertices.append(np.column_stack([rows.object_index, rows.z, rows.y, x])[chain])
    return _group_by_object(np.concatenate(vertices), spacing)


def _group_by_object(vertices: np.ndarray, scale: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sort rows of (object index, *coordinates); return CSR row pointers and scaled points."""
    vertices = vertices[np.argsort(vertices[:, 0], kind="stable")]
    return np.append(find_run_starts(vertices[:, 0]), len(vertices)), vertices[:, 1:] * scale


@kernel
def _find_monotone_chain(group: np.ndarray, y: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Return the indices on the left side of each group's hull (Andrew's algorithm); y ascends."""
    chain, count = np.empty(len(y), np.int64), 0
    for c in range(len(y)):
        while count > 1 and group[chain[count - 2]] == group[c]:
            a, b = chain[count - 2], chain[count - 1]
            if (y[b] - y[a]) * (x[c] - x[a]) > (x[b] - x[a]) * (y[c] - y[a]):
                break
            count -= 1
        chain[count] = c
        count += 1
    return chain[:count]


@kernel
def _compute_max_width(indptr: np.ndarray, points: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    """Compute each group's diameter, with points extended by half a `spacing` along one axis."""
    out = np.empty(len(indptr) - 1)
    for group in range(len(out)):
        max_square = 0.0
        for a in range(indptr[group], indptr[group + 1]):
            for b in range(a, indptr[group + 1]):
                square = extension = 0.0
                for axis in range(len(spacing)):
                    distance = abs(points[a, axis] - points[b, axis])
                    square += distance * distance
                    extension = max(extension, spacing[axis] * (2 * distance + spacing[axis]))
                max_square = max(max_square, square + extension)
        out[group] = np.sqrt(max_square)
    return out


@kernel
def _compute_min_width(indptr: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Compute the minimum width of each convex polygon, which is normal to one of its edges."""
    out = np.empty(len(indptr) - 1)
    for group in range(len(out)):
        min_width = np.inf
        for a in range(indptr[group], indptr[group + 1]):
            successor = a + 1 if a + 1 < indptr[group + 1] else indptr[group]
            dy, dx = points[successor, 0] - points[a, 0], points[successor, 1] - points[a, 1]
            low, high = np.inf, -np.inf
            for b in range(indptr[group], indptr[group + 1]):
                projection = points[b, 0] * dx - points[b, 1] * dy
                low, high = min(low, projection), max(high, projection)
            if high > low:
                min_width = min(min_width, (high - low) / np.sqrt(dy * dy + dx * dx))
        out[group] = min_width
    return out


@kernel
def _measure_polyhedron(
    facets: np.ndarray, vertices: np.ndarray, box_shape: np.ndarray, spacing: np.ndarray
) -> tuple[float, float]:
    """Count the voxels of `box_shape` inside all `facets`; find the minimum width across one."""
    voxel_count, min_width = 0.0, np.inf
    for z in range(box_shape[0]):
        for y in range(box_shape[1]):
            low, high = 0.0, box_shape[2] - 1.0
            for facet in facets:
                slack = ROUNDING_TOLERANCE - facet[0] * z - facet[1] * y - facet[3]
                if facet[2] < 0:
                    low = max(low, slack / facet[2])
                else:
                    high = min(high, slack / max(facet[2], 1e-30))
            voxel_count += max(np.floor(high) - np.ceil(low) + 1, 0)
    for facet in facets:
        depth = squared_norm = 0.0
        for z, y, x in vertices:
            depth = max(depth, -facet[0] * z - facet[1] * y - facet[2] * x - facet[3])
        for axis in range(3):
            squared_norm += (facet[axis] / spacing[axis]) ** 2
        min_width = min(min_width, depth / np.sqrt(squared_norm))
    return voxel_count, min_width
