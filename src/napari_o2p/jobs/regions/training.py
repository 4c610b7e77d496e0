"""Training for regions: reading the annotations, and selecting and weighting descriptors."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from napari_o2p.features.pretrained import BackboneSource, PretrainedFeature
from napari_o2p.images.image import Axes, as_list, pair_with_images
from napari_o2p.images.labels import validate_label_list
from napari_o2p.images.normalization.intensity import Scaling
from napari_o2p.jobs.model import check_class_count, name_classes
from napari_o2p.jobs.regions.model import RegionModel
from napari_o2p.jobs.regions.result import FrameRegions, split_regions_by_frame
from napari_o2p.jobs.trainer import Trainer
from napari_o2p.kernels import parallel
from napari_o2p.kernels.parallel import Progress
from napari_o2p.learning.blocks import fit_blocks, sample_balanced
from napari_o2p.learning.metrics import Quality, compute_confusion
from napari_o2p.pooling.descriptors import DescriptorSettings, make_pretrained_descriptors
from napari_o2p.regions import find_row_maxima, renumber_labels

MAJORITY_FRACTION = 2 / 3
MAX_EXAMPLES = 4000
MIN_PHOTO_AREA_FRACTION, MIN_PHOTO_COUNT = 0.03, 10
MIN_TEXTURED_DIAMETER = 32  # smaller regions hold too few SIFT samples to be worth their cost


class RegionTrainer(Trainer[tuple[Any, list[FrameRegions]]]):
    """Caches the descriptors of the regions, for `classify` to reuse.

    Takes the image and region arguments of `train_regions`, and `memory`: the cache's capacity in
    bytes. The images and regions must not change while it is in use.
    """

    default_scaling = "frozen"

    def __init__(self, images: Any, regions: Any, **image_arguments: Any) -> None:
        if (scaling := image_arguments.get("scaling")) not in (None, "frozen", "auto", "per-image"):
            raise ValueError(
                f"scaling is {scaling!r}; expected 'frozen', 'auto' or 'per-image'. Brightness "
                "often distinguishes classes of regions, so it is not matched."
            )
        self.regions = as_list(regions)
        super().__init__(images, **image_arguments)

    def _create_cache(self) -> None:
        pair_with_images(self.images, self.regions, "regions")
        # Up to three kinds of descriptor of each frame are large.
        max_bytes = self.memory // (3 * len(self.frames))
        self._frame_regions = [
            (image_index, replace(part, max_bytes=max_bytes))
            for image_index, frames in enumerate(self.frames_by_image)
            for part in split_regions_by_frame(frames, self.regions[image_index])
        ]
        self._pretrained_feature = PretrainedFeature.from_source(
            self.backbone, None, [frame.shape for frame in self.frames]
        )

    def _get_image_cache(self, image_index: int) -> tuple[Any, list[FrameRegions]]:
        """Return the regions that were given for an image, and those of each of its frames."""
        parts = [part for index, part in self._frame_regions if index == image_index]
        return self.regions[image_index], parts

    def train(
        self,
        labels: Any,
        *,
        void: int | None = None,
        class_names: Mapping[int, str] | None = None,
        workers: int | None = None,
        progress: Progress | None = None,
    ) -> RegionModel:
        """Fit a model to `labels`: one label image for each image."""
        with parallel.execution_context(workers, progress):
            indices, values, ambiguous = self._read_annotations(labels, void)
            if not len(values):
                raise ValueError(
                    "No region is annotated. Put a brush dot on a few regions of each class."
                )
            classes, names = name_classes(values.tolist(), class_names)
            targets = np.searchsorted(np.array(classes, values.dtype), values)
            selected = sample_balanced(targets, MAX_EXAMPLES)
            indices, targets = indices[selected], targets[selected]
            descriptors = self._select_descriptors(indices)
            with parallel.progress_range(0.05, 0.85):
                blocks = parallel.map_sequentially(
                    lambda settings: self._describe_regions(settings, indices), descriptors
                )
            scorers, held_out = fit_blocks(blocks, targets, len(classes))
        quality = Quality(
            classes, compute_confusion(targets, held_out.argmax(axis=1), len(classes)), "region"
        )
        selected_descriptors = tuple(descriptors[part_index] for part_index in scorers)
        return RegionModel(
            self.inputs,
            classes,
            names,
            quality,
            selected_descriptors,
            tuple(scorers.values()),
            ambiguous,
        )

    def _read_annotations(
        self, labels: Any, void: int | None
    ) -> tuple[np.ndarray, np.ndarray, tuple[tuple[int, int], ...]]:
        """Return each annotated region's (frame, row) index and class, and the ambiguous ones."""
        label_images = validate_label_list(self.images, labels, void=void)
        indices, classes, ambiguous = [], [], []
        for part_index, (image_index, part) in enumerate(self._frame_regions):
            native = replace(part.frame, steps=(1.0,) * self.inputs.ndim)
            values, class_numbers = renumber_labels(native.read_labels(label_images[image_index]))
            check_class_count(len(values))
            votes = part.native_regions.count_overlaps(class_numbers, len(values) + 1)[:, 1:]
            annotated = np.flatnonzero(np.diff(votes.indptr))
            max_votes, majority = find_row_maxima(votes[annotated])
            has_majority = max_votes >= MAJORITY_FRACTION * votes.sum(axis=1)[annotated]
            indices.append(
                np.column_stack([np.full(has_majority.sum(), part_index), annotated[has_majority]])
            )
            classes.append(values[majority[has_majority]].astype(np.uint64))
            ambiguous += [
                (image_index, region)
                for region in part.native_regions.ids[annotated[~has_majority]].tolist()
            ]
        return np.concatenate(indices), np.concatenate(classes), tuple(ambiguous)

    def _select_descriptors(self, indices: np.ndarray) -> list[DescriptorSettings]:
        """Return the descriptors that suit the annotated regions' sizes, cheapest first."""
        areas = np.array(
            [
                self._frame_regions[part_index][1].scaled_regions.areas[row]
                for part_index, row in indices
            ]
        )
        area_fractions = areas / [
            np.prod(self._frame_regions[part_index][1].frame.shape) for part_index in indices[:, 0]
        ]
        descriptors = [
            DescriptorSettings(("shape",)),
            DescriptorSettings(("intensity",), power=1.0),
            DescriptorSettings(("zones",), ridge=1e-2),
        ]
        if (
            self.inputs.ndim == 2
            and np.percentile(areas, 75) > np.pi / 4 * MIN_TEXTURED_DIAMETER**2
        ):
            # The ground descriptor locates a region in a photo. Among many cells, it would only
            # identify the image.
            ground = bool(
                np.median(area_fractions) > MIN_PHOTO_AREA_FRACTION
                and len(np.unique(indices[:, 0])) > MIN_PHOTO_COUNT
            )
            descriptors += [
                DescriptorSettings((name,), ground=ground) for name in ("elbp", "esift")
            ]
            descriptors.append(DescriptorSettings(("emsift",)))
        elif (
            self.inputs.ndim == 2
        ):  # in a small cell, the outline dominates the filters, but not LBP
            descriptors.append(DescriptorSettings(("lbp",), "1avg", step=2))
        return [*descriptors, *make_pretrained_descriptors(self._pretrained_feature)]

    def _describe_regions(self, settings: DescriptorSettings, indices: np.ndarray) -> np.ndarray:
        def describe_frame(part_index: int) -> np.ndarray:
            part = self._frame_regions[part_index][1]
            return part.make_describer(settings, self.inputs)(
                part.scaled_regions[indices[indices[:, 0] == part_index, 1]]
            )

        return np.concatenate(
            parallel.map_in_threads(
                describe_frame, np.unique(indices[:, 0]).tolist(), report_progress=True
            )
        )


def train_regions(
    images: Any,
    labels: Any,
    regions: Any,
    *,
    void: int | None = None,
    channel_axis: int | None = None,
    stack_axis: Axes = None,
    spacing: Sequence[float] | None = None,
    channels: Sequence[int | str] | None = None,
    scaling: Scaling = "frozen",
    pretrained: BackboneSource | None = None,
    device: str | None = None,
    class_names: Mapping[int, str] | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
) -> RegionModel:
    """Learn the classes of regions from annotations on a few of them.

    Parameters
    ----------
    images : array or Image, or a list of them
        2D images or volumes.
    labels : array, or a list of them
        The annotations. A region takes the class of two thirds of its annotated pixels; if there
        is none, it is excluded, with a warning, and listed in ``model.ambiguous``. Regions without
        annotations are ignored.
    regions : Regions or label image, or a list of them
    scaling : {"frozen", "auto", "per-image"}
        As in `train_areas`, but "frozen" is the default.
    void, channel_axis, stack_axis, spacing, channels, pretrained, device
        As in `train_areas`.
    class_names, workers, progress
        As in `train_areas`.

    Returns
    -------
    Model
        For `classify`.
    """
    with parallel.execution_context(workers, progress):
        trainer = RegionTrainer(
            images,
            regions,
            channel_axis=channel_axis,
            stack_axis=stack_axis,
            spacing=spacing,
            channels=channels,
            scaling=scaling,
            pretrained=pretrained,
            device=device,
        )
        model = trainer.train(labels, void=void, class_names=class_names)
    if model.ambiguous:
        warnings.warn(
            f"Excluded {len(model.ambiguous)} region(s) annotated with several classes; as (image, "
            f"id): {model.ambiguous[:10]}",
            stacklevel=2,
        )
    return model
