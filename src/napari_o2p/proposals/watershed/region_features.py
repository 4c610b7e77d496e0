"""Features of a candidate that mean the same for any type of object, in 2D and 3D."""

from collections.abc import Sequence

import numpy as np

from napari_o2p.kernels.compiling import kernel
from napari_o2p.kernels.separable import gaussian_blur
from napari_o2p.proposals.candidates import PixelMaps
from napari_o2p.proposals.min_cut import Arcs
from napari_o2p.proposals.watershed.merging import Borders
from napari_o2p.regions import Regions, as_volume, get_csr_indices

CHANNEL_NAMES = ("height", "outline", "core", "foreground", "slope 0.7", "slope 1.5")
SHAPE_FEATURES = ("size", "elongation", "thickness", "slack", "roughness", "breadth")
APPEARANCE_FEATURES = (
    *(f"mean {name}" for name in CHANNEL_NAMES[:4]),
    *(f"border {name}" for name in CHANNEL_NAMES),
    *("peak", "edge contrast", "core scatter", "core offset", "core slack"),
)
CONTEXT_FEATURES = (
    *("on frame", "touching", "contact height", "contact outline", "contact core", "contact"),
    *("saddle", "saddle depth", "inner outline", "inner edge", "contact edge", "volume"),
)
REGION_FEATURES = SHAPE_FEATURES + APPEARANCE_FEATURES + CONTEXT_FEATURES
# For a disc and a ball of radius 1: the area, that of the faces round it, and the variance.
UNIT_BALLS = {2: (np.pi, 8.0, 1 / 4), 3: (4 / 3 * np.pi, 6 * np.pi, 1 / 5)}


def compute_feature_channels(maps: PixelMaps, smoothing: float) -> np.ndarray:
    """Compute the (channels, *shape) maps that `CHANNEL_NAMES` names."""
    background, body, outline, core = maps.probabilities
    channels = np.empty((len(CHANNEL_NAMES), *core.shape), np.float32)
    gaussian_blur(core + 0.75 * body, smoothing / np.array(maps.aspect), channels[0])
    channels[1], channels[2], channels[4], channels[5] = (
        outline,
        core,
        *(maps.responses[name] for name in CHANNEL_NAMES[4:]),
    )
    np.subtract(1, background, out=channels[3])
    return channels


def compute_region_features(
    regions: Regions, borders: Borders, channels: np.ndarray, aspect: Sequence[float], width: float
) -> np.ndarray:
    """Compute the (regions, features) `REGION_FEATURES`, with lengths relative to `width`."""
    ndim, pixel_size = len(aspect), np.array(aspect)
    unit_area, unit_surface, unit_variance = UNIT_BALLS[ndim]
    pixels, area = regions.areas.clip(1), regions.areas.clip(1) * pixel_size.prod()
    radius = (area / unit_area) ** (1 / ndim)
    centres, covariances = regions.centroids_and_covariances
    axes = np.sqrt(
        np.linalg.eigvalsh(covariances * np.outer(pixel_size, pixel_size)).clip(1e-3)
        / unit_variance
    )

    sums, peaks = _compute_atom_sums(regions, channels, pixel_size)
    outer, contact, inner, (saddle, peak) = _compute_border_sums(regions, borders, peaks)
    on_frame, means, mass = (
        sums[0],
        sums[1 : 1 + len(CHANNEL_NAMES)] / pixels,
        sums[1 + len(CHANNEL_NAMES)] + 1e-9,
    )
    surface = outer[0] + on_frame + 1e-3
    border, touching = outer[1:] / (outer[0] + 0.1), contact[1:] / (contact[0] + 1)
    core_centroid = sums[-ndim:] / mass
    core_variance = (
        sums[2 + len(CHANNEL_NAMES)] / mass - np.square(core_centroid).sum(axis=0)
    ).clip(0)
    extent = np.square(axes).sum(axis=1) * unit_variance
    compact_variance = (
        ndim * unit_variance * (mass * pixel_size.prod() / unit_area + 0.03) ** (2 / ndim)
    )

    shape = np.log(
        [
            2 * radius / width,
            axes[:, -1] / axes[:, 0],
            2 * axes[:, 0] / width,
            radius / axes.prod(axis=1) ** (1 / ndim),
            surface / (unit_surface * radius ** (ndim - 1)),
            2 * area / surface / width * unit_surface / unit_area,
        ]
    )
    appearance = [
        *means[:4],
        *border[:4],
        *np.log(border[4:] + 0.01),
        peak,
        np.log((border[4] + 0.01) / (means[4] + 0.01)),
        np.sqrt(core_variance / extent),
        np.sqrt(np.square(core_centroid - (centres * pixel_size).T).sum(axis=0) / extent),
        np.log(core_variance / compact_variance + 0.3),
    ]
    context = [
        on_frame / surface,
        contact[0] / surface,
        *touching[:2],
        np.sqrt(contact[3] / surface),
        np.sqrt(contact[0] / radius ** (ndim - 1)),
        saddle,
        saddle / (peak + 0.01),
        np.sqrt(inner[2] / surface),
        (inner[5] + means[4]) / (inner[0] + 1) / (border[4] + 0.01),
        touching[4] / (border[4] + 0.01),
        np.full(len(area), ndim - 2),
    ]
    return np.array([*shape, *appearance, *context], np.float32).T


def _compute_atom_sums(
    regions: Regions, channels: np.ndarray, pixel_size: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Return the sums of `_sum_atoms` over each region, and each atom's peak height."""
    labels = as_volume(regions.atoms.labels)
    sums, peaks = np.zeros((regions.atoms.count, len(channels) + 6)), np.zeros(regions.atoms.count)
    is_used = np.zeros(regions.atoms.count, bool)
    is_used[regions.members.indices] = True
    _sum_atoms(
        labels,
        is_used,
        channels.reshape(-1, *labels.shape),
        np.append(1, pixel_size)[-3:],
        sums,
        peaks,
    )
    for axis, length in enumerate(pixel_size):
        faces = regions.atoms.labels.take([0, -1], axis).ravel()
        sums[:, 0] += np.bincount(faces, minlength=len(sums)) * pixel_size.prod() / length
    return (regions.members @ sums).T, peaks


def _compute_border_sums(regions: Regions, borders: Borders, peaks: np.ndarray) -> list[np.ndarray]:
    """Sum `Borders.sums` over each region's outer borders, its borders with other basins, and its
    inner borders. The last item is its highest saddle and peak."""
    starts, heads, _, edges = Arcs.from_edges(borders.pairs, regions.atoms.count)
    sums = np.zeros((len(regions), 3, borders.sums.shape[1]))
    maxima = np.zeros((len(regions), 2))
    graph = (starts, heads, edges, borders.sums, borders.saddles, peaks)
    _sum_borders(*get_csr_indices(regions.members), *graph, sums, maxima)
    return [*sums.transpose(1, 2, 0), maxima.T]


@kernel
def _sum_atoms(
    labels: np.ndarray,
    is_used: np.ndarray,
    channels: np.ndarray,
    pixel_size: np.ndarray,
    sums: np.ndarray,
    peaks: np.ndarray,
) -> None:
    """Accumulate from column 1: each channel, then the core times (1, z² + y² + x², z, y, x)."""
    for z in range(labels.shape[0]):
        for y in range(labels.shape[1]):
            for x in range(labels.shape[2]):
                atom = np.uintp(labels[z, y, x])
                if not is_used[atom]:
                    continue
                row, core, offset = sums[atom], channels[2, z, y, x] + 1e-3, len(channels) + 1
                for k in range(len(channels)):
                    row[k + 1] += channels[k, z, y, x]
                w, v, u = z * pixel_size[0], y * pixel_size[1], x * pixel_size[2]
                for k, term in enumerate((1.0, w * w + v * v + u * u, w, v, u)):
                    row[offset + k] += core * term
                peaks[atom] = max(peaks[atom], channels[0, z, y, x])


@kernel
def _sum_borders(
    indptr: np.ndarray,
    indices: np.ndarray,
    starts: np.ndarray,
    heads: np.ndarray,
    edges: np.ndarray,
    values: np.ndarray,
    saddles: np.ndarray,
    peaks: np.ndarray,
    sums: np.ndarray,
    maxima: np.ndarray,
) -> None:
    last_region = np.zeros(len(starts), np.intp)
    for region in range(len(sums)):
        atoms = indices[indptr[region] : indptr[region + 1]]
        for atom in atoms:
            last_region[atom] = region + 1
        for atom in atoms:
            maxima[region, 1] = max(maxima[region, 1], peaks[atom])
            for arc in range(starts[atom], starts[atom + 1]):
                edge, is_outgoing = edges[arc], last_region[heads[arc]] != region + 1
                weights = (
                    1.0 * is_outgoing,
                    1.0 * (is_outgoing and heads[arc] > 0),
                    0.5 * (not is_outgoing),
                )
                for part in range(3):
                    for k in range(values.shape[1] if weights[part] else 0):
                        sums[region, part, k] += weights[part] * values[edge, k]
                if is_outgoing:
                    maxima[region, 0] = max(maxima[region, 0], saddles[edge])


def compute_equivalent_diameter(area: float, ndim: int) -> float:
    return float(2 * (area / UNIT_BALLS[ndim][0]) ** (1 / ndim))
