"""Homotopic thinning to a curve skeleton, in 2D and 3D.

scikit-image's ``skeletonize`` erases a 3D bar of even width, and ignores the pixel size.
"""

from itertools import product

import numpy as np

from napari_o2p.kernels.compiling import kernel

# Sets of voxels in a 3 x 3 x 3 neighbourhood, as masks with the bit 9 z + 3 y + x.
_BITS = (1 << np.arange(27)).reshape(3, 3, 3)
_CITY_BLOCK_DISTANCES = np.abs(np.indices((3, 3, 3)) - 1).sum(axis=0)
_FACES = int(_BITS[_CITY_BLOCK_DISTANCES == 1].sum())
_FACES_AND_EDGES = _FACES | int(_BITS[_CITY_BLOCK_DISTANCES == 2].sum())
_LOW_X, _HIGH_X = int(_BITS[:, :, :2].sum()), int(_BITS[:, :, 1:].sum())
_LOW_Y, _HIGH_Y = int(_BITS[:, :2].sum()), int(_BITS[:, 1:].sum())
_LOW_Z, _HIGH_Z = int(_BITS[:2].sum()), int(_BITS[1:].sum())


def thin_in_place(mask: np.ndarray, indices: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Remove every pixel of `mask` that is neither an end point nor needed for its topology.

    Parameters
    ----------
    mask : bool array
        C-contiguous, with a border of background.
    indices : array
        The flat indices of its foreground.
    levels : integer array
        One for each of `indices`. Lower levels are removed first.

    Returns
    -------
    array
        The flat indices of the skeleton, in ascending order.
    """
    steps = np.array([step for step in product((-1, 0, 1), repeat=mask.ndim) if any(step)])
    offsets = steps @ np.array(mask.strides)
    bits = 1 << (13 + steps @ np.array([9, 3, 1])[-mask.ndim :])
    directions = np.array([sign * stride for stride in mask.strides for sign in (1, -1)])
    order = np.argsort(levels, kind="stable")
    level_stops = np.cumsum(np.bincount(levels))
    return np.sort(_thin(mask.ravel(), indices[order], level_stops, offsets, bits, directions))


@kernel
def _thin(
    mask: np.ndarray,
    indices: np.ndarray,
    level_stops: np.ndarray,
    offsets: np.ndarray,
    bits: np.ndarray,
    directions: np.ndarray,
) -> np.ndarray:
    """Peel each level from one direction at a time, so that a plateau is thinned to its middle."""
    active, is_border = np.empty_like(indices), np.empty(len(indices), np.bool_)
    active_count = start = 0
    for level, stop in enumerate(level_stops):
        for pixel in indices[start:stop]:
            active[active_count] = pixel
            active_count += 1
        previous_count, start = active_count + (stop > start), stop
        while active_count < previous_count:
            previous_count = active_count
            for direction in directions:
                # A pixel of a sheet that is one pixel thick in this direction is not a border.
                for n in range(active_count):
                    is_border[n] = mask[active[n] - direction] and not mask[active[n] + direction]
                active_count = _peel(mask, active[:active_count], is_border, offsets, bits)
            if active_count == previous_count and level == len(level_stops) - 1:
                is_border[:active_count] = True  # what is connected only diagonally
                active_count = _peel(mask, active[:active_count], is_border, offsets, bits)
    return active[:active_count]


@kernel
def _peel(
    mask: np.ndarray,
    active: np.ndarray,
    is_border: np.ndarray,
    offsets: np.ndarray,
    bits: np.ndarray,
) -> int:
    """Remove the removable border pixels. Move the rest to the front; return their count."""
    count = 0
    for n, pixel in enumerate(active):
        neighbours = 0
        if is_border[n]:
            for k in range(len(offsets)):
                neighbours |= bits[k] * mask[pixel + offsets[k]]
        if neighbours & (neighbours - 1) and _is_simple(neighbours):  # two or more neighbours
            mask[pixel] = False
        else:
            active[count] = pixel
            count += 1
    return count


@kernel
def _is_simple(neighbours: int) -> bool:
    """Test whether removing a voxel keeps the topology (Bertrand and Malandain, 1994).

    Its neighbours must form one 26-connected component, and the background at its faces must be
    6-connected within the 18-neighbourhood.
    """
    component, previous = neighbours & -neighbours, 0
    while component != previous:
        previous = component
        component |= (component & _LOW_X) << 1 | (component & _HIGH_X) >> 1
        component |= (component & _LOW_Y) << 3 | (component & _HIGH_Y) >> 3
        component |= (component & _LOW_Z) << 9 | (component & _HIGH_Z) >> 9
        component &= neighbours
    background_faces = ~neighbours & _FACES
    if component != neighbours or background_faces == 0:
        return False
    component, previous = background_faces & -background_faces, 0
    while component != previous:
        previous = component
        component |= (previous & _LOW_X) << 1 | (previous & _HIGH_X) >> 1
        component |= (previous & _LOW_Y) << 3 | (previous & _HIGH_Y) >> 3
        component |= (previous & _LOW_Z) << 9 | (previous & _HIGH_Z) >> 9
        component &= ~neighbours & _FACES_AND_EDGES
    return component & _FACES == background_faces
