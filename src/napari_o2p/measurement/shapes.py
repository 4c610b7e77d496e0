"""Shape statistics of many objects at once, from their runs."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import product

import numpy as np
import scipy

from napari_o2p.kernels.compiling import kernel
from napari_o2p.measurement.hulls import measure_hulls_2d, measure_hulls_3d, measure_max_feret_3d
from napari_o2p.measurement.runs import Runs
from napari_o2p.measurement.skeletons import compute_mean_width, measure_skeletons

MAX_CROFTON_STEP = 16  # pixels along one axis


@dataclass(frozen=True, eq=False)
class Shapes:
    """A batch of objects, with the statistics that several properties share.

    `runs` are in local coordinates. Lengths are in the unit of `spacing`.
    """

    runs: Runs
    spacing: np.ndarray

    @property
    def ndim(self) -> int:
        return len(self.spacing)

    @cached_property
    def pixel_count(self) -> np.ndarray:
        return self.runs.reduce_by_object(self.runs.length)

    @cached_property
    def perimeter(self) -> np.ndarray:
        return compute_perimeters(self.runs, self.spacing)

    @cached_property
    def covariance(self) -> np.ndarray:
        return compute_covariances(self.runs, self.spacing)

    @cached_property
    def axis_lengths(self) -> np.ndarray:
        """(objects, ndim), ascending: the axes of the ellipsoid with the same second moments."""
        return 2 * np.sqrt((self.ndim + 2) * np.linalg.eigvalsh(self.covariance).clip(0))

    @cached_property
    def hull(self) -> tuple[np.ndarray, ...]:
        """The pixel count and minimum width of each convex hull; in 2D also its maximum width."""
        measure_hulls = measure_hulls_2d if self.ndim == 2 else measure_hulls_3d
        return measure_hulls(self.runs, self.spacing)

    @cached_property
    def skeleton(self) -> dict[str, np.ndarray]:
        return measure_skeletons(self.runs, self.spacing)

    def compute_mean_width(self) -> np.ndarray:
        return compute_mean_width(self.skeleton, self.pixel_count * self.spacing.prod(), self.ndim)

    def compute_max_feret(self) -> np.ndarray:
        return self.hull[2] if self.ndim == 2 else measure_max_feret_3d(self.runs, self.spacing)

    def compute_circularity(self) -> np.ndarray:
        """Compute 4 pi area / perimeter ** 2, or in 3D the sphericity.

        Crofton's formula underestimates the boundary of an object that is only a few pixels thick,
        so the ratio is clipped to its isoperimetric bound of 1.
        """
        diameter = compute_equivalent_diameter(self.pixel_count * self.spacing.prod(), self.ndim)
        ratio = np.minimum(np.pi * diameter ** (self.ndim - 1) / self.perimeter, 1)
        return ratio**2 if self.ndim == 2 else ratio

    def compute_orientation(self) -> np.ndarray:
        """Compute the angle of the major axis to the first image axis, in radians."""
        if self.ndim == 3:
            major_axis = np.linalg.eigh(self.covariance).eigenvectors[:, :, -1]
            return np.arccos(np.abs(major_axis[:, 0]).clip(0, 1))
        yy, yx, xx = self.covariance[:, 0, 0], self.covariance[:, 0, 1], self.covariance[:, 1, 1]
        diagonal = np.where(yx > 0, np.pi, -np.pi) / 4
        return np.where(yy == xx, diagonal, np.arctan2(2 * yx, yy - xx) / 2)


def compute_equivalent_diameter(size: np.ndarray, ndim: int) -> np.ndarray:
    """Compute the diameter of the disc with the area `size`, or of the ball with that volume."""
    return (2 * ndim * size / np.pi) ** (1 / ndim)


def compute_covariances(runs: Runs, spacing: np.ndarray) -> np.ndarray:
    """Compute the (objects, ndim, ndim) covariance of each object's pixel centres."""
    ndim, length = len(spacing), runs.length.astype(float)
    count, centres = runs.reduce_by_object(length), runs.get_centres(ndim)
    sums = [runs.reduce_by_object(length * centre) for centre in centres]
    out = np.empty((len(count), ndim, ndim))
    for i, j in zip(*np.triu_indices(ndim), strict=True):
        variance_within_run = (length**2 - 1) / 12 if i == ndim - 1 else 0
        products = runs.reduce_by_object(length * (centres[i] * centres[j] + variance_within_run))
        out[:, i, j] = out[:, j, i] = (count * products - sums[i] * sums[j]) / count**2
    return out * np.outer(spacing, spacing)


def compute_perimeters(runs: Runs, spacing: np.ndarray) -> np.ndarray:
    """Compute each object's perimeter or surface area, by Crofton's formula.

    The formula counts how often lines enter an object. The lines run along the axes and diagonals:
    4 directions in 2D, 13 in 3D. Each is weighted by the angle of the directions nearest to it.
    """
    ndim, (steps, weights) = len(spacing), _get_crofton_directions(*spacing.tolist())
    # Flat indices into one padded box for each object, so that no step wraps into another row.
    box = np.add([runs.z.max(), runs.y.max(), (runs.x + runs.length).max()], steps.max() + 1)
    starts = ((runs.object_index * box[0] + runs.z) * box[1] + runs.y) * box[2] + runs.x
    shifts = steps @ np.array([box[1] * box[2], box[2], 1])[-ndim:]
    stops, crossings = starts + runs.length, np.zeros(len(starts))
    for shift, weight in zip(shifts[shifts > 0], weights[shifts > 0], strict=True):
        _add_crossings(starts, stops, shift, weight, crossings)
    return runs.reduce_by_object(crossings)


@lru_cache
def _get_crofton_directions(*spacing: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the step of each line direction, and the weight of one crossing along it."""
    steps = np.array([step for step in product((-1, 0, 1), repeat=len(spacing)) if any(step)])
    # On anisotropic pixels, diagonals step further along the fine axes, to stay near 45 degrees.
    steps *= np.divide(max(spacing), spacing).round().clip(1, MAX_CROFTON_STEP).astype(int)
    steps //= np.gcd.reduce(steps, axis=1, keepdims=True)
    lengths = np.linalg.norm(steps * spacing, axis=1)
    if len(spacing) == 2:  # the Voronoi cells on a circle, without importing scipy.spatial
        slope = np.arctan2(*steps[-1] * spacing)
        angles = np.select(steps.T == 0, [slope, np.pi / 2 - slope], np.pi / 4)
    else:
        directions = steps * spacing / lengths[:, None]
        angles = scipy.spatial.SphericalVoronoi(directions).calculate_areas()
    factor = 2 * np.pi if len(spacing) == 2 else 8
    return steps, factor * angles / angles.sum() * np.prod(spacing) / lengths


@kernel
def _add_crossings(
    starts: np.ndarray, stops: np.ndarray, shift: int, weight: float, out: np.ndarray
) -> None:
    """For each run, add `weight` to `out` for every pixel that `shift` moves out of all runs."""
    first = 0
    for run in range(len(starts)):
        low, high = starts[run] + shift, stops[run] + shift
        while first < len(starts) and stops[first] <= low:
            first += 1
        outside_count, other = high - low, first
        while other < len(starts) and starts[other] < high:
            outside_count -= min(high, stops[other]) - max(low, starts[other])
            other += 1
        out[run] += weight * outside_count
