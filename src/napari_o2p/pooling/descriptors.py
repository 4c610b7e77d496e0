"""Computing one descriptor for each region of an image."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, get_args

import numpy as np

from napari_o2p.features import sift
from napari_o2p.features.backbone import KNOWN_BACKBONES, Backbone
from napari_o2p.features.colour import count_colour_features, get_random_projection
from napari_o2p.features.feature_map import FeatureMap
from napari_o2p.features.filters import FilterBank
from napari_o2p.features.lbp import Lbp
from napari_o2p.features.pretrained import PretrainedFeature, ReducedPretrainedFeature
from napari_o2p.features.sampler import FILTER_GAIN, PooledFilters, Sampler
from napari_o2p.features.sift import MaskedSift, Sift
from napari_o2p.images.frames import ArrayPixelSource, PixelSource
from napari_o2p.images.tiles import expand_slices
from napari_o2p.kernels import parallel
from napari_o2p.kernels.separable import resize_array
from napari_o2p.pooling import zones
from napari_o2p.pooling.grouping import (
    compute_size_classes,
    erode_regions,
    make_pyramid_cells,
    split_into_batches,
)
from napari_o2p.pooling.matrix_log import log_triangles
from napari_o2p.pooling.measures import (
    SHAPE_TERM_COUNT,
    compute_intensity_terms,
    compute_shape_terms,
)
from napari_o2p.pooling.moments import (
    POSITION_TERM_COUNT,
    compute_position_maps,
    compute_statistics,
    is_first_order,
    pool_moments,
)
from napari_o2p.pooling.normalise import combine_blocks
from napari_o2p.pooling.sampling import RegionSampling
from napari_o2p.regions import Regions
from napari_o2p.validation import check_range, check_value

Pooling = Literal["1max", "1avg", "2max", "2avg", "log-2avg"]
POOLINGS: tuple[str, ...] = get_args(Pooling)
# Model files record the version of each feature.
FEATURE_VERSIONS = {
    **dict.fromkeys(("sift", "esift"), Sift.version),
    "emsift": MaskedSift.version,
    **dict.fromkeys(("lbp", "elbp"), Lbp.version),
    **dict.fromkeys(("filters", "zones"), FilterBank.version),
    **dict.fromkeys(("shape", "intensity"), 1),
}
FEATURES = tuple(FEATURE_VERSIONS)
VOLUME_FEATURES = ("filters", "zones", "shape", "intensity")
USER_FEATURE_MAP = "own map"

BATCH_BYTES = 64 << 20
MASKED_HEIGHT = 75  # pixels; each region is resized to this height for "emsift"
ZONE_FEATURE_COUNT = 45  # filter responses are projected to at most this many for "zones"
WHOLE_IMAGE_MARGIN = 8  # pixels at the border that are not sampled when describing a whole image
MAX_FEATURE_COUNT, MAX_STEP, MAX_PYRAMID_LEVELS, MAX_MARGIN = 16, 64, 4, 128
REGION_SCALE_WEIGHT, IMAGE_SCALE_WEIGHT = 8.0, 24.0  # of the enrichment's scale terms


@dataclass(frozen=True)
class DescriptorSettings:
    """The settings of a descriptor. `describe` documents all of them except `margin`.

    `margin` is the number of pixels by which regions are eroded before pooling.
    """

    features: tuple[str | PretrainedFeature, ...] = ("esift",)
    pooling: str = "log-2avg"
    ground: bool = False
    power: float = 0.75
    ridge: float = 1e-3
    step: int = 4
    pyramid: int = 1
    margin: int = 0

    def __post_init__(self) -> None:
        unknown_names = self.feature_names - {*FEATURES, USER_FEATURE_MAP}
        if unknown_names or not 0 < len(self.features) <= MAX_FEATURE_COUNT:
            raise ValueError(
                f"features is {self.features}; expected some of {(*FEATURES, *KNOWN_BACKBONES)}, "
                "an array, or a network from load_backbone."
            )
        if self.pooling not in POOLINGS:
            raise ValueError(f"pooling is {self.pooling!r}; expected one of {POOLINGS}.")
        if not (0 < self.power <= 2 and 0 < self.ridge < np.inf):
            raise ValueError(
                f"power is {self.power} and ridge is {self.ridge}; "
                "expected a power above 0 and at most 2, and a positive ridge."
            )
        limits = {"step": MAX_STEP, "pyramid": MAX_PYRAMID_LEVELS}
        for name, limit in limits.items():
            value = getattr(self, name)
            check_value(value in range(1, limit + 1), name, value, f"an integer from 1 to {limit}")
        check_range("margin", self.margin, 0, MAX_MARGIN)
        if "zones" in self.features and not self.pooling.endswith("2avg"):
            raise ValueError(f"pooling is {self.pooling!r}; 'zones' needs '2avg' or 'log-2avg'.")

    @property
    def feature_names(self) -> set[str]:
        """The names of the features that are not pretrained."""
        return {name for name in self.features if isinstance(name, str)}

    @property
    def pyramid_cell_count(self) -> int:
        """1 + 4 + 16 + ..., with one term for each level."""
        return 4**self.pyramid // 3

    @property
    def is_storable(self) -> bool:
        """Whether a model file can store these settings."""
        return self.pyramid == 1 and USER_FEATURE_MAP not in self.features


@dataclass(eq=False)
class Describer:
    """Describes regions of one image, in batches of neighbouring regions."""

    settings: DescriptorSettings
    pixels: PixelSource
    channels: int
    aspect: tuple[float, ...] | None = None
    feature_maps: Sequence[np.ndarray] = ()
    whole_image: bool = False
    _image_moments: dict[int, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        features, feature_maps = self.settings.features, iter(self.feature_maps)
        planar_names = self.settings.feature_names - {*VOLUME_FEATURES, USER_FEATURE_MAP}
        if len(self.pixels.shape) == 3 and planar_names:
            raise ValueError(
                f"The image is a volume of shape {self.pixels.shape}, but {features} need a 2D "
                "image. Pass its channel_axis if it has channels, or choose from "
                f"{VOLUME_FEATURES}."
            )
        # A whole image has enough samples to omit those whose support crosses its border.
        margin = WHOLE_IMAGE_MARGIN if self.whole_image else 0
        self.scale_weight = IMAGE_SCALE_WEIGHT if self.whole_image else REGION_SCALE_WEIGHT
        self._samplers: dict[int, Sampler] = {}  # of the blocks whose regions share samples
        for block, feature in enumerate(features):
            if feature == USER_FEATURE_MAP:
                feature_map = FeatureMap.from_array(self.pixels.shape, next(feature_maps))
                self._samplers[block] = Sampler(feature_map, self.pixels, self.channels)
            elif isinstance(feature, PretrainedFeature):
                if not is_first_order(self.settings.pooling):
                    feature = ReducedPretrainedFeature(feature.stride, backbone=feature.backbone)
                self._samplers[block] = Sampler(
                    feature, self.pixels, self.channels, aspect=self.aspect
                )
            elif feature in ("sift", "esift", "lbp", "elbp", "filters"):
                self._samplers[block] = make_sampler(
                    feature, self.pixels, self.channels, self.settings.step, self.aspect, margin
                )

    @property
    def block_sizes(self) -> list[int]:
        """The length of each block of a descriptor."""
        settings, ndim, sizes = self.settings, len(self.pixels.shape), []

        def get_pooled_length(width: int) -> int:
            return width if is_first_order(settings.pooling) else width * (width + 1) // 2

        for block, name in enumerate(settings.features):
            if sampler := self._samplers.get(block):
                position_count = POSITION_TERM_COUNT if sampler.enriched else 0
                size = get_pooled_length(sampler.feature_count + position_count)
                sizes.append(size * settings.pyramid_cell_count)
                if settings.ground:
                    sizes.append(size)
            elif name == "emsift":
                width = sift.DESCRIPTOR_LENGTH + count_colour_features(self.channels)
                sizes.append(get_pooled_length(width + POSITION_TERM_COUNT))
            elif name == "zones":
                width = min(
                    len(FilterBank().get_output_names(self.channels, ndim)), ZONE_FEATURE_COUNT
                )
                sizes.append(
                    zones.ZONE_COUNT * get_pooled_length(width + zones.EXTRA_FEATURE_COUNT)
                )
            elif name == "intensity":
                sizes.append(2 * self.channels)
            else:
                sizes.append(SHAPE_TERM_COUNT)
        return sizes

    def map_descriptors(
        self, function: Callable[[np.ndarray], np.ndarray], regions: Regions
    ) -> np.ndarray:
        """Apply `function` to (regions, dims) descriptors in batches, to bound the memory."""
        regions = erode_regions(regions, self.settings.margin) if self.settings.margin else regions
        descriptor_length = sum(self.block_sizes)
        batch_size = max(8, BATCH_BYTES // (4 * descriptor_length))
        batches = split_into_batches(
            regions, batch_size, similar_sizes="zones" in self.settings.features
        )
        if len(batches) == 1:
            return function(self._describe_batch(regions))
        empty = function(np.empty((0, descriptor_length), np.float32))
        out = np.empty((len(regions), *empty.shape[1:]), empty.dtype)

        def describe_batch(indices: np.ndarray) -> None:
            out[indices] = function(self._describe_batch(regions[indices]))

        if self.settings.ground:  # the first batch caches the whole image's moments for the others
            parallel.map_in_threads(describe_batch, batches[:1])
            batches = batches[1:]
        parallel.map_in_threads(describe_batch, batches, report_progress=True)
        return out

    def __call__(self, regions: Regions) -> np.ndarray:
        return self.map_descriptors(lambda rows: rows, regions)

    def _describe_batch(self, regions: Regions) -> np.ndarray:
        blocks = []
        for block, name in enumerate(self.settings.features):
            if block in self._samplers:
                blocks += self._describe_shared_samples(block, regions)
            elif name == "emsift":
                rows = parallel.map_in_threads(
                    lambda index: self._describe_masked(regions, index), range(len(regions))
                )
                blocks.append(self._apply_log(np.concatenate(rows)))
            elif name == "zones":
                blocks.append(self._describe_zones(regions))
            elif name == "intensity":
                blocks.append(compute_intensity_terms(regions, self.pixels))
            else:
                blocks.append(compute_shape_terms(regions, self.aspect))
        return combine_blocks(blocks, self.settings.power)

    def _apply_log(self, rows: np.ndarray) -> np.ndarray:
        settings = self.settings
        return log_triangles(rows, settings.ridge) if settings.pooling == "log-2avg" else rows

    def _describe_shared_samples(self, block: int, regions: Regions) -> list[np.ndarray]:
        """Return the figure block and, if `settings.ground`, the ground block."""
        sampler, settings = self._samplers[block], self.settings
        pooling, cell_count = settings.pooling, settings.pyramid_cell_count
        parts = make_pyramid_cells(regions, settings.pyramid) if cell_count > 1 else regions
        origin = np.array([(axis.start + axis.stop) // 2 for axis in regions.get_bounding_slices()])
        by_subtraction = settings.ground and pooling.endswith("avg")
        include_image = by_subtraction and block not in self._image_moments
        position_maps = compute_position_maps(
            np.repeat(regions.boxes, cell_count, axis=0), origin, self.scale_weight
        )
        sampling = RegionSampling.from_regions(parts, sampler.make_grid(), include_image)
        moments, position_maxima = pool_moments(sampler, sampling, origin, pooling, position_maps)
        figure = self._apply_log(
            compute_statistics(
                sampler, moments[: len(parts)], position_maxima, pooling, position_maps
            )
        )
        if cell_count > 1:
            counts = 4 ** np.arange(settings.pyramid)
            weights = np.repeat(counts[::-1] / cell_count, counts).astype(np.float32)
            figure = figure.reshape(len(regions), cell_count, -1) * weights[:, None]
        if not settings.ground:
            return [figure.reshape(len(regions), -1)]

        image_boxes = np.array([[np.zeros_like(origin), regions.shape]] * len(regions))
        position_maps = compute_position_maps(image_boxes, origin, IMAGE_SCALE_WEIGHT)
        if by_subtraction:  # the ground's sums are the image's minus the figure's
            if include_image:
                self._image_moments[block] = moments[-1].copy(), origin
            moments = (
                _shift_origin(*self._image_moments[block], origin)
                - moments[: len(parts) : cell_count]
            )
        else:
            outside = RegionSampling.from_regions(
                regions, sampler.make_grid(), True
            ).get_complement()
            moments, position_maxima = pool_moments(
                sampler, outside, origin, pooling, position_maps
            )
        ground = self._apply_log(
            compute_statistics(sampler, moments, position_maxima, pooling, position_maps)
        )
        return [figure.reshape(len(regions), -1), ground]

    def _describe_masked(self, regions: Regions, index: int) -> np.ndarray:
        """Pool "emsift" over one region, resized to `MASKED_HEIGHT` or to twice that width."""
        slices = expand_slices(regions.get_bounding_slices(index), 1, regions.shape)
        mask = regions.mask(index, slices).astype(np.float32)
        scale = MASKED_HEIGHT / max(len(mask), mask.shape[1] / 2)
        shape = [max(2, round(side * scale)) for side in mask.shape]
        mask = resize_array(mask, shape)
        pixels = ArrayPixelSource(resize_array(self.pixels.read_pixels(slices), shape))
        sampler = Sampler(MaskedSift(2, mask=mask), pixels, self.channels, enriched=True)
        on_grid = mask[1::2, 1::2]
        sampling = RegionSampling.from_points(2 * np.argwhere(on_grid >= on_grid.max() / 2) + 1)
        origin = np.array(shape) // 2
        position_maps = compute_position_maps(
            np.array([[[0, 0], shape]]), origin, self.scale_weight
        )
        pooling = self.settings.pooling
        return compute_statistics(
            sampler,
            *pool_moments(sampler, sampling, origin, pooling, position_maps),
            pooling,
            position_maps,
        )

    def _describe_zones(self, regions: Regions) -> np.ndarray:
        downsampling = 2 ** int(compute_size_classes(regions).max())
        margin = zones.get_zone_margin(regions) + FilterBank().halo * downsampling
        slices = expand_slices(regions.get_bounding_slices(), margin, regions.shape)
        pixels = self.pixels.read_pixels(slices)[
            :, *[slice(None, None, downsampling)] * len(slices)
        ]
        responses = FilterBank()(np.ascontiguousarray(pixels), self.aspect).values
        weights = np.pad(
            FILTER_GAIN * get_random_projection(len(responses), ZONE_FEATURE_COUNT),
            ((0, 1), (0, 0)),
        )
        features = zones.compute_feature_map(responses, weights, responses[:0])
        origin = np.array([axis.start for axis in slices])
        moments = zones.compute_zone_moments(features, regions, origin, downsampling)
        return self._apply_log(moments).reshape(len(regions), -1)


def make_pretrained_descriptors(
    feature: PretrainedFeature | None,
) -> tuple[DescriptorSettings, ...]:
    """Return the descriptors trained on a network: second-order pooling, and the full mean."""
    if feature is None:
        return ()
    # A token on a border mixes a region with its surroundings.
    pooled = DescriptorSettings((feature,), ridge=1e-2, margin=feature.stride // 2)
    return pooled, replace(pooled, pooling="1avg")


def find_backbone(descriptors: Sequence[DescriptorSettings]) -> Backbone | None:
    features = (feature for settings in descriptors for feature in settings.features)
    return next(
        (feature.backbone for feature in features if isinstance(feature, PretrainedFeature)), None
    )


def make_sampler(
    name: str,
    pixels: PixelSource,
    channels: int,
    step: int,
    aspect: tuple[float, ...] | None,
    margin: int = 0,
) -> Sampler:
    """Create the sampler for a feature whose samples overlapping regions share."""
    if name == "filters":
        return Sampler(PooledFilters(max(1, step // 2)), pixels, channels, aspect=aspect)
    feature = Lbp(step) if name.endswith("lbp") else Sift(step)
    return Sampler(feature, pixels, channels, enriched=name.startswith("e"), margin=margin)


def _shift_origin(moments: np.ndarray, origin: np.ndarray, new_origin: np.ndarray) -> np.ndarray:
    """Convert `moments` from positions relative to `origin` to those relative to `new_origin`."""
    shift = np.eye(4)
    shift[1:3, 0] = (origin - new_origin)[:-3:-1]
    shifted = moments.astype(float)
    shifted[:, -4:] = shifted[:, -4:] @ shift.T
    shifted[-4:, -4:] = shift @ shifted[-4:, -4:]
    return shifted.astype(np.float32)
