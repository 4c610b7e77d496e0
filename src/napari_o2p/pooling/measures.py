"""Shape and intensity measurements as descriptor blocks, for small regions and few labels."""

from collections.abc import Sequence

import numpy as np

from napari_o2p.images.frames import PixelSource
from napari_o2p.regions import Regions

# The bin centres of log size, log elongation, and log10 of the solidity deficit.
_SHAPE_GRIDS = (np.linspace(0, 12, 25), np.linspace(0, 2.4, 9), np.linspace(-2, 0, 9))
SHAPE_TERM_COUNT = sum(map(len, _SHAPE_GRIDS))


def compute_shape_terms(regions: Regions, aspect: Sequence[float] | None = None) -> np.ndarray:
    """Return soft histograms of size, elongation and solidity.

    With these, a linear model can favour any value of each.
    """
    ndim = len(regions.shape)
    spacing = np.array(aspect or (1.0,) * ndim)
    axis_lengths = np.sqrt(
        np.linalg.eigvalsh(regions.centroids_and_covariances[1] * np.outer(spacing, spacing)).clip(
            0.01
        )
    )
    volume = regions.areas.clip(1) * spacing.prod()
    ellipsoid_volume = axis_lengths.prod(axis=1) * (
        4 * np.pi if ndim == 2 else 4 / 3 * np.pi * 5**1.5
    )
    solidity_deficit = np.log(ellipsoid_volume / volume).clip(0)
    values = (
        np.log(volume) * 2 / ndim,
        np.log(axis_lengths[:, -1] / axis_lengths[:, 0]),
        np.log10(solidity_deficit + 0.01),
    )
    terms = [
        np.exp(-0.5 * ((value.clip(grid[0], grid[-1])[:, None] - grid) / (grid[1] - grid[0])) ** 2)
        for value, grid in zip(values, _SHAPE_GRIDS, strict=True)
    ]
    return np.hstack(terms).astype(np.float32)


def compute_intensity_terms(regions: Regions, pixels: PixelSource) -> np.ndarray:
    """Return the mean and the standard deviation of each channel in each region."""
    slices = regions.get_bounding_slices()
    if not regions.areas.any():
        slices = tuple(slice(0, 1) for _ in slices)
    values = pixels.read_pixels(slices)
    means, squares = regions.compute_means(values, slices), regions.compute_means(values**2, slices)
    return np.hstack([means, np.sqrt((squares - means**2).clip(0))]).astype(np.float32)
