"""Colour features, which enrich the local descriptors."""

from functools import cache

import numpy as np

from napari_o2p.kernels.compiling import kernel

MAX_COLOUR_FEATURES = 9  # of a three-channel image: RGB, HSV and Lab
TOLERANCE = 1e-5  # channels that differ by less are equal, so that rounding cannot flip the hue


def count_colour_features(channels: int) -> int:
    return MAX_COLOUR_FEATURES if channels == 3 else min(channels, 4 * MAX_COLOUR_FEATURES)


def compute_colour_features(values: np.ndarray) -> np.ndarray:
    """Convert (channels, points) intensities to (points, features) colour features.

    Three channels are extended by their HSV and Lab coordinates. Those are only non-linear
    functions of the same values, so the channels need not be red, green and blue.
    """
    if len(values) != 3:
        return np.ascontiguousarray(
            values.T @ get_random_projection(len(values), count_colour_features(len(values)))
        )
    out = np.empty((values.shape[1], MAX_COLOUR_FEATURES), np.float32)
    _convert_to_rgb_hsv_lab(np.ascontiguousarray(values), out)
    return out


@cache
def get_random_projection(input_dimensions: int, max_dimensions: int) -> np.ndarray:
    """Return a fixed orthonormal projection to at most `max_dimensions` dimensions."""
    if input_dimensions <= max_dimensions:
        return np.eye(input_dimensions, dtype=np.float32)
    # RandomState's stream is frozen, and stored models depend on this matrix.
    basis, triangle = np.linalg.qr(
        np.random.RandomState(0).standard_normal((input_dimensions, max_dimensions))
    )
    return (basis * np.sign(np.diag(triangle))).astype(np.float32)


@kernel
def _convert_to_rgb_hsv_lab(values: np.ndarray, out: np.ndarray) -> None:
    """Write each point's RGB, HSV and Lab coordinates, each in about 0..1.

    Lab is approximated, with a gamma of 2 and a square root instead of the cube root.
    """
    for n in range(len(out)):
        r, g, b = max(values[0, n], 0), max(values[1, n], 0), max(values[2, n], 0)
        value = max(r, g, b)
        chroma = value - min(r, g, b)
        if chroma < TOLERANCE:
            hue = 0.0
        elif r >= value - TOLERANCE:
            hue = (g - b) / chroma + (6 if g < b - TOLERANCE else 0)
        elif g >= value - TOLERANCE:
            hue = (b - r) / chroma + 2
        else:
            hue = (r - g) / chroma + 4
        x = np.sqrt(0.434 * r * r + 0.376 * g * g + 0.190 * b * b)
        y = np.sqrt(0.213 * r * r + 0.715 * g * g + 0.072 * b * b)
        z = np.sqrt(0.018 * r * r + 0.109 * g * g + 0.873 * b * b)
        out[n, 0], out[n, 1], out[n, 2] = values[0, n], values[1, n], values[2, n]
        out[n, 3], out[n, 4], out[n, 5] = hue / 6, chroma / (value + 0.01), value
        out[n, 6], out[n, 7], out[n, 8] = y, 0.5 + 2 * (x - y), 0.5 + (y - z)
