"""The public function that computes descriptors."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from napari_o2p.features.backbone import KNOWN_BACKBONES, Backbone
from napari_o2p.features.pretrained import PretrainedFeature
from napari_o2p.images.image import Image, as_images
from napari_o2p.images.inputs import InputSpec
from napari_o2p.images.labels import validate_labels
from napari_o2p.kernels import parallel
from napari_o2p.kernels.parallel import Progress
from napari_o2p.pooling.descriptors import MAX_STEP, USER_FEATURE_MAP, Describer, DescriptorSettings
from napari_o2p.regions import Regions

MAX_RESULT_BYTES = 8 << 30
STEPS_PER_TOKEN = 4


def describe(
    image: Any,
    regions: Any = None,
    *,
    features: Any = "esift",
    pooling: str = "log-2avg",
    ground: bool = False,
    pyramid: int = 1,
    power: float = 0.75,
    ridge: float = 1e-3,
    step: int = 4,
    intensity_range: tuple[Any, Any] | None = None,
    channel_axis: int | None = None,
    spacing: Sequence[float] | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
) -> np.ndarray:
    """Describe regions of an image by pooling local features.

    Parameters
    ----------
    image : array or Image
        One 2D image or one volume.
    regions : Regions or label image, optional
        By default the whole image is one region.
    features : str, array, Backbone, or a sequence of them
        "sift", "esift", "emsift", "lbp", "elbp", "filters", "zones", "shape", "intensity", or your
        own map of shape (*grid, features), whose grid may be coarser than the image's. SIFT and
        LBP need a 2D image. "dinov2", or another network from `load_backbone`, needs the ``deep``
        extra.
    pooling : {"1max", "1avg", "2max", "2avg", "log-2avg"}
    ground : bool
        Also describe the rest of the image, after each figure block.
    pyramid : int
        Levels of a spatial pyramid over each region's box: 3 gives 1 + 4 + 16 cells.
    power : float
        The exponent h of ``sign(v) |v|^h``.
    ridge : float
        Added to the diagonal before the logarithm.
    step : int
        Pixels between SIFT and LBP samples. Filters are sampled twice as densely, and a network
        has a token for every four steps.
    intensity_range : (low, high), optional
        The intensities that map to 0 and 1: numbers, or one for each channel. By default
        they are taken from this image; set them to compare brightness between images.
    channel_axis : int, optional
    spacing : sequence of float, optional
        The pixel size along each spatial axis.
    workers, progress
        Number of threads, and a callback ``progress(done, total)`` that cancels by raising.

    Returns
    -------
    (regions, dims) float32 array
    """
    requested = list(features) if isinstance(features, list | tuple) else [features]
    names = tuple(_resolve_feature(feature, step) for feature in requested)
    feature_maps = [
        np.asarray(feature) for feature in requested if not isinstance(feature, str | Backbone)
    ]
    settings = DescriptorSettings(names, pooling, ground, power, ridge, step, pyramid)
    (source,) = as_images([image], channel_axis=channel_axis, spacing=spacing)
    if source.stack_axes:
        raise ValueError(f"{source.name} is a stack; expected one 2D image or one volume.")
    whole_image = regions is None
    with parallel.execution_context(workers, progress):
        if whole_image:
            regions = np.ones(source.label_shape, np.uint8)
        regions = as_regions(source, regions)
        spec = InputSpec.from_images([source])
        frame = spec.get_training_frame(source)
        if intensity_range is not None:
            low, high = (
                np.broadcast_to(bound, len(spec.channels)).astype(float)
                for bound in intensity_range
            )
            if not np.all(high > low):
                raise ValueError(f"intensity_range is {intensity_range}; expected (low, high).")
            frame = replace(frame, low=low, high=high)
        describer = Describer(
            settings, frame, len(spec.channels), spec.pixel_aspect, feature_maps, whole_image
        )
        result_bytes = 4 * len(regions) * sum(describer.block_sizes)
        if result_bytes > MAX_RESULT_BYTES:
            raise ValueError(
                f"These descriptors would take {result_bytes / 2**30:.0f} GB; the limit is "
                f"{MAX_RESULT_BYTES >> 30}. Describe fewer regions at a time, or use 'filters'."
            )
        return describer(regions)


def _resolve_feature(feature: Any, step: int) -> str | PretrainedFeature:
    if isinstance(feature, str) and feature in KNOWN_BACKBONES:
        feature = KNOWN_BACKBONES[feature].backbone
    if isinstance(feature, Backbone):
        # Clipped so that an invalid step is reported by `DescriptorSettings`, under its own name.
        return PretrainedFeature(
            STEPS_PER_TOKEN * int(np.clip(step, 1, MAX_STEP)), backbone=feature
        )
    return feature if isinstance(feature, str) else USER_FEATURE_MAP


def as_regions(image: Image, regions: Any) -> Regions:
    """Convert a `Regions` or a label image to `Regions`, checking its shape against `image`."""
    if isinstance(regions, Regions):
        validate_labels(image, regions.atoms.labels, "regions")
        return regions
    return Regions.from_labels(validate_labels(image, regions, "regions"))
