"""Choosing the pipeline from the annotated objects."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Literal

import numpy as np

from napari_o2p.features.backbone import Backbone
from napari_o2p.jobs.objects.ground_truth import UNKNOWN
from napari_o2p.jobs.objects.model import compute_working_aspect, compute_working_steps
from napari_o2p.jobs.objects.training.annotations import (
    MAX_TRAINING_PIXELS,
    AnnotationSet,
    TrainingCrop,
)
from napari_o2p.jobs.objects.training.cpmc.plan import plan_cpmc
from napari_o2p.jobs.objects.training.rescorer import add_rescorer
from napari_o2p.jobs.objects.training.threshold import FittedStages
from napari_o2p.jobs.objects.training.watershed.plan import plan_watershed
from napari_o2p.kernels import parallel

Preset = Literal["default", "paper"]
MIN_SLICES_PER_OBJECT = 2.5  # 3D filters are of no use for objects that span fewer slices
MAX_ISOTROPIC_ASPECT = 1.5  # a volume that is at most this anisotropic is always trained in 3D
WIDTH_SAMPLE_COUNT, MIN_WIDTH_SAMPLES_PER_CROP = 60, 4  # objects whose width is measured
# Colour images are photos if they meet all of these conditions:
PHOTO_MAX_OBJECT_COUNT = 6  # per crop, of objects with over a quarter of the largest diameter
PHOTO_MIN_ANNOTATED_FRACTION = 0.5
PHOTO_MIN_DIAMETER, PHOTO_MIN_RELATIVE_DIAMETER = 40, 0.15  # pixels; fraction of the frame's side


@dataclass(frozen=True)
class TrainingPlan:
    """`shrink` and `aspect` as in `ObjectModel`, `split` as in `FrameAnnotation`, and the function
    that fits the stages."""

    shrink: float
    aspect: tuple[float, ...]
    split: bool
    stage_function: Callable[..., FittedStages]

    def fit_stages(
        self, annotations: AnnotationSet, classes: np.ndarray, backbone: Backbone | None
    ) -> FittedStages:
        downscaled = annotations.downscale_by(
            compute_working_steps(self.shrink, self.aspect), self.split
        )
        with parallel.progress_range(0, 0.4 if backbone else 1):
            stages = self.stage_function(downscaled, classes=classes)
        if backbone is None:
            return stages
        with parallel.progress_range(0.4, 1):
            return add_rescorer(
                stages,
                backbone,
                downscaled,
                compute_working_aspect(self.shrink, self.aspect),
                classes,
            )


def make_plan(
    annotations: AnnotationSet,
    aspect: tuple[float, ...],
    preset: Preset,
    photo: bool | None,
    memory: int,
) -> TrainingPlan | None:
    """Choose the pipeline and its scale. Return None if volumes must be trained slice by slice."""
    if len(aspect) == 3 and (preset == "paper" or photo):
        return None
    crops = annotations.select_crops(MAX_TRAINING_PIXELS)

    def measure_objects(crop: TrainingCrop) -> tuple[np.ndarray, np.ndarray, int, float]:
        ground_truth = crop.read_ground_truth()
        widths = ground_truth.measure_widths(
            aspect, max(WIDTH_SAMPLE_COUNT // len(crops), MIN_WIDTH_SAMPLES_PER_CROP)
        )
        diameters = 2 * np.sqrt(ground_truth.object_areas / np.pi)
        large_count = np.sum(diameters > diameters.max(initial=0) / 4)
        return (
            widths,
            diameters,
            int(large_count),
            float(np.mean(ground_truth.labels[crop.relative_inner_slices] != UNKNOWN)),
        )

    crop_widths, crop_diameters, counts, annotated_fractions = zip(
        *parallel.map_in_threads(measure_objects, crops), strict=True
    )
    diameters = np.concatenate(crop_diameters)
    if not len(diameters):
        raise ValueError(
            "No object has both an instance label and a class. Check that they overlap."
        )
    frames = [crop.annotation.frame for crop in crops]
    frame_side = float(np.median([np.sqrt(prod(frame.shape)) for frame in frames]))
    if photo is None:
        min_diameter = max(PHOTO_MIN_RELATIVE_DIAMETER * frame_side, PHOTO_MIN_DIAMETER)
        photo = bool(
            len(aspect) == 2
            and len(frames[0].channels) == 3
            and np.mean(counts) < PHOTO_MAX_OBJECT_COUNT
            and np.mean(annotated_fractions) > PHOTO_MIN_ANNOTATED_FRACTION
            and np.median(diameters) > min_diameter
        )
    if photo or preset == "paper":
        shrink, stage_function = plan_cpmc(diameters, frame_side, photo, preset == "paper")
        # In a photo, an occluded object may be visible as several components.
        return TrainingPlan(shrink, (1.0, 1.0), not photo, stage_function)

    width = float(np.median(np.concatenate(crop_widths)))
    is_anisotropic_volume = len(aspect) == 3 and max(aspect) > MAX_ISOTROPIC_ASPECT
    if is_anisotropic_volume and width / max(aspect) < MIN_SLICES_PER_OBJECT:
        return None
    shrink, stage_function = plan_watershed(width, float(np.median(diameters)), aspect, memory)
    return TrainingPlan(shrink, aspect, True, stage_function)
