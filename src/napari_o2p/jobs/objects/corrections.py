"""Annotations that a result must agree with."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from napari_o2p.images.frames import Frame
from napari_o2p.images.tile_grid import Tile, TileGrid
from napari_o2p.images.tiles import Tiling, get_slices_shape
from napari_o2p.jobs.objects.ground_truth import BACKGROUND, FIRST_OBJECT, UNKNOWN, GroundTruth
from napari_o2p.jobs.objects.rejections import MIN_CONTAINMENT, compute_ious
from napari_o2p.jobs.objects.selection import BREAK_EVEN_SCORE, suppress_non_maxima
from napari_o2p.jobs.objects.training.annotations import FrameAnnotation
from napari_o2p.jobs.objects.user_candidates import UserCandidates
from napari_o2p.kernels import parallel
from napari_o2p.proposals.candidates import PixelMaps
from napari_o2p.regions import Atoms, Regions, make_membership_matrix

MAX_OVERLAP_FRACTION = 0.25  # of a candidate's area, with drawn objects and annotated background
MAX_BACKGROUND_PIXELS = 2  # of annotated background in the interior of a candidate
MAX_TIP_FRACTION = 0.1  # of a candidate's volume, that a slice of background may cut off
MAX_SLIVER_RATIO = 0.4  # of a leftover candidate's area to the redrawn area of its detection
MIN_SECTION_OVERLAP = 0.3  # the fraction of a drawn section that lies on the detection it adopts


@dataclass(frozen=True, eq=False)
class Corrections:
    """The annotations in a padded tile: on the native grid, and on the model's."""

    ground_truth: GroundTruth
    model_grid_labels: np.ndarray

    @classmethod
    def from_annotations(
        cls, annotations: Any, background: int, frame: Frame, tile: Tile
    ) -> Corrections:
        """Read a tile of `annotations`. Pixels of value 0 are unknown for any `background`."""
        native_frame = replace(frame, steps=(1.0,) * len(frame.steps))
        annotation = FrameAnnotation(
            native_frame, None, annotations, background or -1, None, 1, UserCandidates()
        )
        ground_truth = annotation.read_ground_truth(tile.padded_slices)
        axes = zip(tile.model_slices, tile.padded_slices, frame.steps, strict=True)
        native_indices = [
            ((np.arange(part.start, part.stop) + 0.5) * step)
            .astype(int)
            .clip(padded.start, padded.stop - 1)
            - padded.start
            for part, padded, step in axes
        ]
        labels = ground_truth.labels[np.ix_(*native_indices)]
        if max(frame.steps) > 1:  # subsampling may miss a thin stroke of background
            is_background = ground_truth.labels == BACKGROUND
            for axis, (indices, step) in enumerate(zip(native_indices, frame.steps, strict=True)):
                starts = (indices - int(step / 2)).clip(0)
                is_background = np.logical_or.reduceat(is_background, starts, axis)
            labels[is_background & (labels == UNKNOWN)] = BACKGROUND
        return cls(ground_truth, labels)

    def exceeds_tile(self, tile: Tile, shape: tuple[int, ...]) -> bool:
        """Return whether an object extends from the inner part of a tile to the end of its halo."""
        return any(
            (box.start == 0 < padded.start and padded.start + box.stop > inner.start)
            or (
                padded.start + box.stop == padded.stop < length
                and padded.start + box.start < inner.stop
            )
            for boxes in self.ground_truth.bounding_boxes
            for box, padded, inner, length in zip(
                boxes, tile.padded_slices, tile.inner_slices, shape, strict=True
            )
        )

    @property
    def regions(self) -> Regions:
        """The drawn objects on the model's grid."""
        count = len(self.ground_truth.classes)
        atoms = Atoms(self.model_grid_labels, FIRST_OBJECT + count)
        indices = np.arange(FIRST_OBJECT, atoms.count)
        members = make_membership_matrix(indices, np.arange(count + 1), atoms.count)
        return Regions(atoms, members, np.arange(1, count + 1))

    def get_allowed_mask(self, regions: Regions, scores: np.ndarray, maps: PixelMaps) -> np.ndarray:
        """Return a mask of the candidates that do not conflict with the annotations."""
        is_annotated = np.append([False, True], ~self.ground_truth.is_section)
        _, body, _, core = maps.probabilities
        depths = (body + core > 0.5) * (1 + (core > 0.5).astype(np.uint8))
        # 1 is a drawn object or background at an outline; 2 and 3 are background in a body or core.
        conflicts = is_annotated[self.model_grid_labels]
        conflicts = conflicts + (self.model_grid_labels == BACKGROUND) * depths
        _, overlap_areas, body_areas, core_areas = regions.count_overlaps(conflicts, 4).toarray().T
        background_areas = body_areas + core_areas
        if self.ground_truth.annotated_mask is not None:
            is_tip = background_areas <= MAX_TIP_FRACTION * regions.areas
            background_areas = np.where(is_tip, core_areas, background_areas)
        is_free = overlap_areas + background_areas < MAX_OVERLAP_FRACTION * regions.areas
        is_free &= background_areas <= MAX_BACKGROUND_PIXELS
        return is_free & ~self._find_redrawn(regions, scores)

    def _find_redrawn(self, regions: Regions, scores: np.ndarray) -> np.ndarray:
        """Return a mask of the candidates that would remain as a ring around a drawn object, or
        as a sliver of the detection that one replaces."""
        if self.ground_truth.is_section.all() or not len(regions):
            return np.zeros(len(regions), bool)
        is_drawn = np.append([False, False], ~self.ground_truth.is_section)
        labels = self.model_grid_labels * is_drawn[self.model_grid_labels]
        overlaps = regions.count_overlaps(labels, len(is_drawn))
        central_labels = labels[*regions.centroids_and_covariances[0].round().astype(np.intp).T]
        central_areas = np.bincount(labels.ravel())[central_labels]
        is_ring = (central_labels > 0) & (
            overlaps[np.arange(len(regions)), central_labels] > MIN_CONTAINMENT * central_areas
        )

        drawn_areas = overlaps @ is_drawn.astype(float)
        detections = suppress_non_maxima(regions, scores * (scores > BREAK_EVEN_SCORE))[0]
        is_replaced = is_ring | (drawn_areas >= MAX_OVERLAP_FRACTION * regions.areas)
        replaced = detections[is_replaced[detections]]
        indices, _, containments = compute_ious(regions, regions[replaced])
        max_areas = MAX_SLIVER_RATIO * np.append(drawn_areas[replaced], 0)[indices]
        return is_ring | ((containments > MIN_CONTAINMENT) & (regions.areas < max_areas))

    def merge_with_detections(self, detected: np.ndarray, is_accepted: np.ndarray) -> np.ndarray:
        """Return a label image of the drawn objects from 1, followed by the `detected` ones.

        A drawn section adopts the detection that it intersects, if that `is_accepted`.
        """
        ground_truth, labels = self.ground_truth, self.ground_truth.labels
        drawn_count = len(ground_truth.classes)
        detection_map = np.append(0, drawn_count + 1 + np.arange(len(is_accepted))).astype(np.int32)
        drawn_map = np.arange(-1, drawn_count + 1, dtype=np.int32).clip(0)
        sections = np.flatnonzero(ground_truth.is_section).tolist()
        for index in sections:
            box = ground_truth.bounding_boxes[index]
            covered = detected[box][labels[box] == index + FIRST_OBJECT]
            votes = np.bincount(covered, minlength=len(detection_map))
            votes *= np.append(False, is_accepted)
            if votes.max() > MIN_SECTION_OVERLAP * len(covered):
                best = votes.argmax()
                detection_map[best] = min(detection_map[best], index + 1)
                drawn_map[index + FIRST_OBJECT] = detection_map[best]
        merged = detection_map[detected]
        for index in sections:
            box = ground_truth.bounding_boxes[index]
            if 1 in get_slices_shape(box):  # within its slice, the object is exactly as drawn
                view = merged[tuple(s if s.stop - s.start == 1 else slice(None) for s in box)]
                view[view == drawn_map[index + FIRST_OBJECT]] = 0
        return np.where(labels == UNKNOWN, merged, drawn_map[labels])


def expand_halo_for_corrections(
    annotations: Any, background: int, tile_grid: TileGrid, tiling: Tiling
) -> TileGrid:
    """Return a grid whose halo is wide enough for one tile to contain each drawn object."""

    def exceeds_tile(tile_index: int) -> bool:
        tile, frame = tile_grid.tiles[tile_index], tile_grid.get_frame(tile_index)
        corrections = Corrections.from_annotations(annotations, background, frame, tile)
        return corrections.exceeds_tile(tile, frame.native_shape)

    if tile_grid.tiles_per_frame == 1 or not any(
        parallel.map_in_threads(exceeds_tile, range(len(tile_grid.tiles)))
    ):
        return tile_grid
    wider_tiling = replace(tiling, halo=tuple(2 * size for size in tiling.halo))
    wider_grid = TileGrid.from_frames(tile_grid.image, tile_grid.frames, wider_tiling)
    return expand_halo_for_corrections(annotations, background, wider_grid, wider_tiling)
