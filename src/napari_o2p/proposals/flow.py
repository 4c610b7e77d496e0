"""The basins of a flow field that points towards the centres of objects (Stringer et al. 2021)."""

import numpy as np
import scipy

from napari_o2p.kernels import parallel
from napari_o2p.kernels.compiling import kernel
from napari_o2p.regions import Atoms

EULER_STEP_COUNT = 4
MIN_SPEED = 0.35  # a flow of at least this magnitude moves by one pixel in each step
DOUBLING_COUNT = 6  # so a path is up to EULER_STEP_COUNT * 2**DOUBLING_COUNT pixels long


def compute_flow_basins(flow: np.ndarray, mask: np.ndarray) -> Atoms:
    """Label each pixel under `mask`, from 1, by its sink in the (2, height, width) `flow`."""
    successors = np.empty(mask.shape, np.int32)
    parallel.run_in_chunks(_integrate_flow, len(mask), flow, mask, successors, grain=32)
    # Pointer doubling follows all paths at once, in a logarithmic number of passes.
    ends, indices = successors.ravel(), np.flatnonzero(mask)
    for _ in range(DOUBLING_COUNT):
        ends[indices] = ends[ends[indices]]
    is_sink = np.zeros(mask.shape, bool)
    is_sink.flat[ends[indices]] = True
    is_sink[1:] |= is_sink[:-1]  # ends that are up to 2 pixels apart belong to one sink
    is_sink[:, 1:] |= is_sink[:, :-1]
    sinks, sink_count = scipy.ndimage.label(is_sink, np.ones((3, 3)))
    labels = np.zeros(mask.shape, np.int32)
    labels.flat[indices] = sinks.flat[ends[indices]]
    return Atoms(labels, sink_count + 1)


@kernel
def _integrate_flow(
    flow: np.ndarray, mask: np.ndarray, successors: np.ndarray, start: int, stop: int
) -> None:
    """Write the flat index that each pixel reaches by Euler steps which stay under `mask`."""
    height, width = mask.shape
    for row in range(start, stop):
        for column in range(width):
            y, x, current_row, current_column = row + 0.5, column + 0.5, row, column
            for _ in range(EULER_STEP_COUNT if mask[row, column] else 0):
                dy, dx = flow[0, current_row, current_column], flow[1, current_row, current_column]
                gain = 1 / max(np.sqrt(dy * dy + dx * dx), MIN_SPEED)
                y, x = y + gain * dy, x + gain * dx
                if not (0 <= y < height and 0 <= x < width and mask[int(y), int(x)]):
                    break
                current_row, current_column = int(y), int(x)
            successors[row, column] = current_row * width + current_column
