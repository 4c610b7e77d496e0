"""The objects model: generate candidates, score them, and suppress those that overlap."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from napari_o2p.features.backbone import Backbone
from napari_o2p.images.frames import Frame
from napari_o2p.images.image import Image
from napari_o2p.images.labels import validate_labels
from napari_o2p.images.tile_grid import Tile, TileGrid
from napari_o2p.images.tiles import Tiling
from napari_o2p.jobs.model import Model
from napari_o2p.jobs.objects.click_expansion import expand_clicks
from napari_o2p.jobs.objects.corrections import Corrections, expand_halo_for_corrections
from napari_o2p.jobs.objects.pixel_stage import PixelStage
from napari_o2p.jobs.objects.rejections import select_objects
from napari_o2p.jobs.objects.rescoring import Rescorer
from napari_o2p.jobs.objects.result import ObjectSegmentation
from napari_o2p.jobs.objects.scoring import Scorer
from napari_o2p.jobs.objects.upsampling import upsample_labels
from napari_o2p.jobs.objects.user_candidates import UserCandidates
from napari_o2p.kernels import parallel
from napari_o2p.measurement.tile_objects import TileObjects
from napari_o2p.proposals.candidates import (
    Candidates,
    PixelMaps,
    ProposalGenerator,
    collect_candidates,
)
from napari_o2p.regions import Regions
from napari_o2p.validation import check_range, check_value

MAX_UNTILED_PIXELS = 4096**2  # for work that cannot be tiled
MAX_SHRINK = 1024
MAX_ASPECT = 64


@dataclass(frozen=True, eq=False, repr=False)
class ObjectModel(Model):
    """The result of `train_objects`.

    Attributes
    ----------
    background : int
        The value of the background in results.
    threshold : float
        The minimum score of an object, fitted on held-out training scores.
    shrink : float
        The factor by which an image is downscaled before objects are detected.
    aspect : tuple of float
        The relative size of a pixel along each axis, as the model reads it. An axis with larger
        pixels is downscaled by a correspondingly smaller factor.
    classifier : PixelStage
    maker : ProposalGenerator
    scorer : Scorer
    pretrained : Rescorer or None
    photo : bool
        Whether objects fill much of their frame. Each image is then processed without tiling.
    """

    job = "objects"
    usage = "segment(image, model) or propose(image, model=model)"
    links_slices = True

    background: int
    threshold: float
    shrink: float
    aspect: tuple[float, ...]
    classifier: PixelStage
    maker: ProposalGenerator
    scorer: Scorer
    pretrained: Rescorer | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        ndim = self.inputs.ndim
        check_range("shrink", self.shrink, 1, MAX_SHRINK)
        check_value(
            0 <= self.background < 2**63 and self.background not in self.classes,
            "background",
            self.background,
            f"a non-negative 64-bit integer that is not in classes {self.classes}",
        )
        check_value(
            len(self.aspect) == ndim and all(1 <= size <= MAX_ASPECT for size in self.aspect),
            "aspect",
            self.aspect,
            f"{ndim} values from 1 to {MAX_ASPECT}",
        )
        check_value(np.isfinite(self.threshold), "threshold", self.threshold, "a finite number")
        self.scorer.validate_shapes(len(self.classes))
        self.classifier.validate_fields(self.channel_count, ndim)
        self.maker.validate_shapes(ndim)
        if self.pretrained:
            self.pretrained.validate_shapes(len(self.classes))

    @property
    def backbone(self) -> Backbone | None:
        return self.pretrained.classifier.feature.backbone if self.pretrained else None

    @property
    def _active_rescorer(self) -> Rescorer | None:
        return self.pretrained if self.pretrained and self.pretrained.weight else None

    @property
    def _working_aspect(self) -> tuple[float, ...]:
        return compute_working_aspect(self.shrink, self.aspect)

    @property
    def label_dtype(self) -> np.dtype:
        return np.min_scalar_type(max(self.classes[-1], self.background))

    @property
    def photo(self) -> bool:
        return self.maker.photo

    @property
    def settings(self) -> dict[str, object]:
        settings = {"background": self.background, "threshold": self.threshold, "photo": self.photo}
        return settings | super().settings

    @property
    def tiling(self) -> Tiling:
        stage, ndim = self.classifier, self.inputs.ndim
        tiling = self.maker.make_tiling(self._working_aspect, stage.get_halo(ndim))
        alignment = np.lcm(tiling.alignment, stage.get_alignment(ndim))
        return replace(tiling, alignment=tuple(alignment.tolist()))

    def get_frames(self, image: Image, reuse: Any = None) -> list[Frame]:
        """Return the frames of `image` at the working scale."""
        cache = reuse and reuse.get_cache(self.inputs, image)
        steps = compute_working_steps(self.shrink, self.aspect)
        native_frames = cache if isinstance(cache, list) else self.inputs.get_frames(image)
        frames = [frame.downscale_by(steps) for frame in native_frames]
        return [check_untiled_size(frame) for frame in frames] if self.photo else frames

    def apply_to_image(
        self,
        image: Image,
        threshold: float | None = None,
        candidates: Any = None,
        propose: bool = True,
        corrections: Any = None,
        rejections: Any = None,
        reuse: Any = None,
        **options: Any,
    ) -> ObjectSegmentation:
        self.reject_options(options)
        interpreted = self.inputs.interpret_image(image)
        tile_grid = TileGrid.from_frames(
            interpreted, self.get_frames(interpreted, reuse), self.tiling
        )
        user_candidates = UserCandidates.from_sources(interpreted, candidates, propose, rejections)
        annotations = (
            None
            if corrections is None
            else validate_labels(interpreted, corrections, "corrections")
        )
        if annotations is not None:
            annotations = expand_clicks(interpreted, annotations, self.background or -1, model=self)
            tile_grid = expand_halo_for_corrections(
                annotations, self.background, tile_grid, self.tiling
            )
        read_grid = (
            self._active_rescorer.expand_tiles(tile_grid, self._working_aspect)
            if self._active_rescorer
            else tile_grid
        )

        def detect_in_tile(tile_index: int) -> TileObjects:
            tile, frame = tile_grid.tiles[tile_index], tile_grid.get_frame(tile_index)
            regions = user_candidates.read_regions(frame, tile.model_slices)
            rejected = user_candidates.read_rejections(frame, tile.model_slices)
            tile_corrections = (
                None
                if annotations is None
                else Corrections.from_annotations(annotations, self.background, frame, tile)
            )
            tile = read_grid.tiles[tile_index]
            pixels = frame.read_pixels(tile.model_slices)
            return self.apply_to_tile(tile, pixels, regions, propose, tile_corrections, rejected)

        if interpreted.is_lazy and user_candidates.is_empty and annotations is None:
            detections = read_grid.create_tasks(ObjectModel.apply_to_tile, self)
        else:
            detections = tile_grid.map_tiles(detect_in_tile)
        min_score = self.threshold if threshold is None else threshold
        background = self.label_dtype.type(self.background)
        return ObjectSegmentation(background, image, tile_grid, detections, min_score)

    def apply_to_tile(
        self,
        tile: Tile,
        pixels: np.ndarray,
        user_regions: Regions | None = None,
        propose: bool = True,
        corrections: Corrections | None = None,
        rejections: Regions | None = None,
    ) -> TileObjects:
        """Detect the objects whose centroids lie in ``tile.inner_slices``."""
        with parallel.progress_range(0, 0.7):
            if self._active_rescorer:
                tile, pixels, class_fractions = self._active_rescorer.read_tile(
                    tile, pixels, self.tiling, self._working_aspect
                )
            maps = self.compute_pixel_maps(pixels)
            ranker = self.maker(maps)
            candidates = collect_candidates(ranker, user_regions, propose)
        with parallel.progress_range(0.7, 1):
            scores = self.score_candidates(maps, candidates)
        regions = candidates.regions
        if self._active_rescorer:
            regions, scores = self._active_rescorer(
                class_fractions, regions, scores, self.photo and propose
            )
        allowed = (
            True
            if corrections is None
            else corrections.get_allowed_mask(regions, scores.max(axis=1), maps)
        )
        selected, atom_labels = select_objects(regions, scores.max(axis=1) * allowed, rejections)
        instances, scores = (
            self._resample_to_native(atom_labels[regions.atoms.labels], tile),
            scores[selected],
        )
        class_indices, best_scores = scores.argmax(axis=1), scores.max(axis=1)
        if corrections is not None:
            drawn_classes = np.zeros(len(corrections.ground_truth.classes), np.intp)
            if len(self.classes) > 1:
                drawn_classes = self.score_candidates(
                    maps, ranker.rank_regions(corrections.regions)
                ).argmax(axis=1)
            instances = corrections.merge_with_detections(instances, best_scores > self.threshold)
            class_indices, best_scores = (
                np.append(drawn_classes, class_indices),
                np.append(np.ones(len(drawn_classes), np.float32), best_scores),
            )
        classes = np.array(self.classes, self.label_dtype)[class_indices]
        return TileObjects.from_labels(
            instances, tile.padded_slices, tile.inner_slices, classes, best_scores
        )

    def compute_pixel_maps(self, pixels: np.ndarray) -> PixelMaps:
        return self.classifier.predict_maps(pixels, self._working_aspect)

    def score_candidates(self, maps: PixelMaps, candidates: Candidates) -> np.ndarray:
        """Return the (candidates, classes) estimated IoU."""
        return self.scorer(maps, candidates)

    def _resample_to_native(self, instances: np.ndarray, tile: Tile) -> np.ndarray:
        """Resample a label image from the working scale to the native grid."""
        if self.maker.has_smooth_outlines and max(tile.transform.steps) > 1:
            return upsample_labels(instances, tile)
        return tile.transform.resample_to_native(instances, tile.model_slices, tile.padded_slices)


def compute_working_steps(shrink: float, aspect: Sequence[float]) -> tuple[float, ...]:
    return tuple(max(shrink / size, 1.0) for size in aspect)


def compute_working_aspect(shrink: float, aspect: Sequence[float]) -> tuple[float, ...]:
    return tuple(max(size / shrink, 1.0) for size in aspect)


def check_untiled_size(frame: Frame) -> Frame:
    """Return `frame`, or raise a ValueError if it is too large to process without tiling."""
    if prod(frame.shape) > MAX_UNTILED_PIXELS:
        raise ValueError(
            f"{frame.name} has shape {frame.native_shape}, but proposals and models in photo "
            "mode see the whole image, up to 4096 x 4096 pixels. Crop it, or use segment with a "
            "model that was trained with photo=False, which works in tiles."
        )
    return frame
