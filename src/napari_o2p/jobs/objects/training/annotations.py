"""Reading training objects from class labels, instance labels or both."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np
import skimage

from napari_o2p.images.frames import Frame
from napari_o2p.images.labels import validate_label_list
from napari_o2p.images.tiles import Slices, Tiling, make_relative_slices, split_into_tiles
from napari_o2p.jobs.objects.click_expansion import expand_clicks
from napari_o2p.jobs.objects.ground_truth import (
    BACKGROUND,
    UNKNOWN,
    GroundTruth,
    fill_outlines,
    find_planar_annotations,
    label_connected_components,
)
from napari_o2p.jobs.objects.user_candidates import UserCandidates
from napari_o2p.jobs.patches import Patch, get_patch_shape, scan_annotations, select_patches
from napari_o2p.regions import Regions, find_row_maxima, renumber_labels

MAX_TRAINING_PIXELS = 6e6  # that are held in memory
VOID_BAND_RADIUS = 4  # pixels
EMPTY_PATCH_FRACTION = 1 / 8  # of the pixel budget, for patches of a complete mask with no object
PATCH_TILINGS = {
    2: Tiling((128, 128), (32, 32), 1100**2),
    3: Tiling((24,) * 3, (8,) * 3, 3_000_000),
}


@dataclass(frozen=True, eq=False)
class FrameAnnotation:
    """The annotations of one frame. With no `labels`, all instances are of `only_class`.

    With `split`, each connected component of an instance is an object of its own.
    """

    frame: Frame
    labels: Any
    instances: Any
    background: int
    void: int | None
    only_class: int | None
    candidates: UserCandidates
    split: bool = True

    def read_ground_truth(self, slices: Slices) -> GroundTruth:
        values = self._read_labels(self.instances if self.labels is None else self.labels, slices)
        is_void = np.zeros(values.shape, bool) if self.void is None else values == self.void
        is_background = values == self.background
        is_object = (values != 0) & ~is_background & ~is_void
        if self.instances is None:
            instances = skimage.measure.label(
                renumber_labels(values * is_object)[1], connectivity=1
            )
        elif self.labels is None:
            instances = values * is_object
        else:
            instances = self._read_labels(self.instances, slices, "instances") * ~is_void
            is_background &= instances == 0
        if self.instances is not None and self.split:
            instances = label_connected_components(instances)
        objects = Regions.from_labels(instances)
        classes = np.full(len(objects), self.only_class or 0, np.uint64)
        if self.only_class is None and len(objects):
            class_values, class_indices = renumber_labels(values * is_object)
            votes = objects.count_overlaps(class_indices, len(class_values) + 1)
            votes.data[votes.indices == 0] = (
                0.5  # unannotated pixels have less than one vote in all
            )
            classes = np.insert(class_values.astype(np.uint64), 0, 0)[find_row_maxima(votes)[1]]
        label_map = np.append(UNKNOWN, (1 + np.cumsum(classes > 0)) * (classes > 0)).astype(
            np.int32
        )
        labels = label_map[objects.atoms.labels]
        labels[is_background] = BACKGROUND
        if (
            is_void.any()
        ):  # a void band around objects, as in PASCAL VOC, is split between its sides
            labels[is_void] = skimage.segmentation.expand_labels(labels, VOID_BAND_RADIUS)[is_void]
        fill_outlines(labels, is_complete=self.background == 0)
        return GroundTruth(labels, classes[classes > 0])

    def _read_labels(self, labels: Any, slices: Slices, name: str = "labels") -> np.ndarray:
        frame = self.frame
        resampled = frame.read_labels(labels, slices, name)
        if resampled.ndim == 2 or max(frame.steps) <= 1 or self.background == 0:
            return resampled
        # An annotated slice that subsampling would skip moves to the nearest slice of the grid.
        source, steps = frame.get_source_slices(slices), np.array(frame.steps)
        native = replace(frame, steps=(1.0,) * 3).read_labels(labels, source, name)
        resampled = resampled.copy()
        for axis, is_planar in enumerate(find_planar_annotations(native)):
            for index in np.flatnonzero(is_planar.mean(tuple(np.delete(range(3), axis))) > 0):
                section = native.take(index, axis)
                if is_planar.take(index, axis).sum() < 0.5 * np.count_nonzero(section):
                    continue
                target_index = int((index + source[axis].start + 0.5) / steps[axis])
                target_index = min(target_index, frame.shape[axis] - 1) - slices[axis].start
                if 0 <= target_index < resampled.shape[axis]:
                    indices = [
                        (
                            ((np.arange(part.start, part.stop) + 0.5) * step).astype(int)
                            - source_part.start
                        ).clip(0, source_part.stop - source_part.start - 1)
                        for other_axis, (part, step, source_part) in enumerate(
                            zip(slices, steps, source, strict=True)
                        )
                        if other_axis != axis
                    ]
                    target = np.moveaxis(resampled, axis, 0)[target_index]
                    np.copyto(target, section[np.ix_(*indices)], where=target == 0)
        return resampled


@dataclass(frozen=True, eq=False)
class TrainingCrop:
    """A crop of an annotated frame that is small enough to train on at once.

    `slices` is `inner_slices` with a halo, so crops overlap. Each annotation belongs only to the
    crop whose `inner_slices` contain it, and is unknown in the others.
    """

    annotation: FrameAnnotation
    slices: Slices
    inner_slices: Slices

    @property
    def relative_inner_slices(self) -> Slices:
        return make_relative_slices(self.inner_slices, self.slices)

    def read_pixels(self) -> np.ndarray:
        return self.annotation.frame.read_pixels(self.slices)

    def read_ground_truth(self) -> GroundTruth:
        ground_truth = self.annotation.read_ground_truth(self.slices)
        if self.inner_slices == self.slices:
            return ground_truth
        return ground_truth.restrict_to_slices(self.relative_inner_slices)

    def read_candidates(self) -> Regions | None:
        return self.annotation.candidates.read_regions(self.annotation.frame, self.slices)

    def read_rejections(self) -> Regions | None:
        """Read the rejections whose centroids lie in `inner_slices`; None if there are none."""
        regions = self.annotation.candidates.read_rejections(self.annotation.frame, self.slices)
        if regions is None:
            return None
        centroids = regions.centroids_and_covariances[0].round()
        starts, stops = np.transpose([(s.start, s.stop) for s in self.relative_inner_slices])
        return regions[((centroids >= starts) & (centroids < stops)).all(axis=1)] or None


class AnnotationSet:
    """All annotated frames, and the patches of them that contain annotations."""

    def __init__(self, annotations: Sequence[FrameAnnotation]) -> None:
        self.annotations = annotations
        first, frames = annotations[0], [annotation.frame for annotation in annotations]
        self.tiling = PATCH_TILINGS[len(first.frame.shape)]
        if first.labels is not None:
            self.patches = scan_annotations(
                frames, [annotation.labels for annotation in annotations], self.tiling
            )
        if first.instances is not None:
            instance_patches = scan_annotations(
                frames,
                [annotation.instances for annotation in annotations],
                self.tiling,
                first.background,
            )
            self.patches = instance_patches if first.labels is None else self.patches
        values = set().union(*(patch.values for patch in self.patches))
        self.classes = values - {first.background, first.void}
        if first.labels is not None and first.instances is not None and not self.classes:
            # The labels hold only background strokes, so the instances are of one class.
            only_class = 1 + (first.background == 1)
            self.annotations = [
                replace(annotation, only_class=only_class) for annotation in annotations
            ]
            pairs = zip(self.patches, instance_patches, strict=True)
            self.patches = [
                replace(class_patch, values=class_patch.values | instance_patch.values)
                for class_patch, instance_patch in pairs
            ]
            self.classes = (
                {only_class} if any(patch.values for patch in instance_patches) else set()
            )
        if first.background in values and not self.classes:
            raise ValueError("Only background is annotated. Fill in a few whole objects too.")
        self._crops: dict[int, TrainingCrop] = {}

    @classmethod
    def from_labels(
        cls,
        frames_by_image: Sequence[Sequence[Frame]],
        labels: Any,
        instances: Any,
        background: int,
        void: int | None,
        candidates: Sequence[UserCandidates],
    ) -> AnnotationSet:
        """Validate the annotations of each image, and expand the clicks among them."""
        images = [frames[0].image for frames in frames_by_image]
        if labels is None and instances is None:
            raise ValueError("There is nothing to learn from; pass labels, instances or both.")
        is_integer = isinstance(background, int | np.integer)
        if not is_integer or not 0 <= background < 2**63 or background == void:
            raise ValueError(
                f"background is {background!r}; expected 0 if every object is labelled, or else "
                "the value with which background is annotated. It must differ from void."
            )
        class_layers, instance_layers = (
            [None] * len(images) if layers is None else validate_label_list(images, layers, name)
            for layers, name in ((labels, "labels"), (instances, "instances"))
        )

        def expand_layers(layers: list[Any]) -> list[Any]:
            return [
                expand_clicks(
                    image,
                    layer,
                    int(background),
                    void=void,
                    channels=frames[0].channels,
                    are_classes=instances is None,
                )
                for image, layer, frames in zip(images, layers, frames_by_image, strict=True)
            ]

        if instances is None:
            class_layers = expand_layers(class_layers)
        else:
            instance_layers = expand_layers(instance_layers)
        only_class = None if labels is not None else 1 + (background == 1)
        annotations = [
            FrameAnnotation(
                frame,
                class_layers[image_index],
                instance_layers[image_index],
                int(background),
                void,
                only_class,
                candidates[image_index],
            )
            for image_index, frames in enumerate(frames_by_image)
            for frame in frames
        ]
        return cls(annotations)

    def downscale_by(self, shrink: Sequence[float], split: bool) -> AnnotationSet:
        """Return a copy on a coarser grid, whose patches have the values of those that they
        cover."""
        downscaled = copy(self)
        downscaled.annotations = [
            replace(annotation, frame=annotation.frame.downscale_by(shrink), split=split)
            for annotation in self.annotations
        ]
        downscaled._crops, downscaled.patches = {}, []
        for frame_index, patches in groupby(self.patches, lambda patch: patch.frame_index):
            frame, native_patches = downscaled.annotations[frame_index].frame, list(patches)
            bounds = np.array(
                [[(s.start, s.stop) for s in patch.slices] for patch in native_patches]
            )
            bounds = bounds / np.array(shrink)[:, None]
            for slices in split_into_tiles(frame.shape, get_patch_shape(frame, self.tiling)):
                starts, stops = np.transpose([(part.start, part.stop) for part in slices])
                is_covered = ((bounds[..., 0] < stops) & (bounds[..., 1] > starts)).all(axis=1)
                values = frozenset().union(
                    *(native_patches[n].values for n in np.flatnonzero(is_covered))
                )
                downscaled.patches.append(Patch(frame_index, slices, values))
        return downscaled

    def select_crops(self, pixel_budget: float) -> list[TrainingCrop]:
        """Select crops of about `pixel_budget` pixels in all.

        If all objects are labelled, some crops with no object are included.
        """
        patches: list[Patch] = select_patches(
            [patch for patch in self.patches if patch.values], pixel_budget
        )
        if self.annotations[0].background == 0:
            empty_patches = select_patches(
                [patch for patch in self.patches if not patch.values],
                pixel_budget * EMPTY_PATCH_FRACTION,
            )
            patches += empty_patches[: len(patches)]
        return list(map(self._get_crop, patches))

    def select_rejection_crops(self, excluded: Sequence[TrainingCrop]) -> list[TrainingCrop]:
        """Return the crops that contain a rejection and are not among the `excluded` ones."""
        crops = [
            self._get_crop(patch)
            for patch in self.patches
            if self.annotations[patch.frame_index].candidates.rejections
        ]
        return [crop for crop in crops if crop not in excluded and crop.read_rejections()]

    def _get_crop(self, patch: Patch) -> TrainingCrop:
        if id(patch) not in self._crops:
            annotation = self.annotations[patch.frame_index]
            slices = self.tiling.get_padded_slices(patch.slices, annotation.frame.shape)
            self._crops[id(patch)] = TrainingCrop(annotation, slices, patch.slices)
        return self._crops[id(patch)]
