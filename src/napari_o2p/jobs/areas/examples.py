"""Sampling training examples from the annotations, and assigning them to folds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from napari_o2p.images.frames import Frame
from napari_o2p.images.tiles import Tiling, get_slices_shape, make_relative_slices
from napari_o2p.jobs.feature_cache import FeatureCache
from napari_o2p.jobs.model import name_classes
from napari_o2p.jobs.patches import Patch, select_patches
from napari_o2p.kernels import parallel
from napari_o2p.learning.cross_validation import assign_stroke_folds
from napari_o2p.learning.feature_stack import PixelExamples, sample_pixels_by_label

MAX_ANNOTATED_PIXELS = 16e6  # the total area of the annotated patches that are read
MAX_UNANNOTATED_PIXELS = 1e6
MAX_EXAMPLES = 60_000
MIN_EXAMPLES_PER_PATCH = 20  # for each class
PRIOR_EXAMPLE_COUNT = 6_000


@dataclass(frozen=True)
class AnnotatedPixels:
    """The annotated `examples`, and `prior_examples`: a uniform sample of all pixels."""

    classes: tuple[int, ...]
    names: tuple[str, ...]
    examples: PixelExamples
    frame_indices: np.ndarray  # of each cell of the examples
    prior_examples: PixelExamples

    def assign_folds(self) -> tuple[str, np.ndarray]:
        """Return the unit that is held out, and each cell's fold."""
        return assign_stroke_folds(self.examples.classes, self.frame_indices, self.examples.centres)


def collect_examples(
    frames: Sequence[Frame],
    frame_labels: Sequence[Any],
    patches: Sequence[Patch],
    feature_cache: FeatureCache,
    tiling: Tiling,
    class_names: Mapping[int, str] | None,
    is_full_mask: bool,
) -> AnnotatedPixels:
    """Sample the features under the annotations of `patches`.

    If `is_full_mask`, each of `frame_labels` is a `FullMask`.
    """
    values = sorted({value for patch in patches for value in patch.values})
    value_offset = 1 if is_full_mask else 0
    default_names = {0: "background"} if is_full_mask and 1 in values else {}
    classes, names = name_classes(
        (value - value_offset for value in values), {**default_names, **(class_names or {})}
    )
    annotated = select_patches([patch for patch in patches if patch.values], MAX_ANNOTATED_PIXELS)
    selected = annotated + select_patches(
        [patch for patch in patches if not patch.values], MAX_UNANNOTATED_PIXELS
    )
    max_count = max(
        MAX_EXAMPLES // sum(len(patch.values) for patch in annotated), MIN_EXAMPLES_PER_PATCH
    )
    total_area = sum(np.prod(get_slices_shape(patch.slices)) for patch in selected)

    def sample_patch(patch: Patch) -> tuple[PixelExamples, PixelExamples]:
        frame, rng = frames[patch.frame_index], np.random.default_rng(0)
        padded_slices = tiling.get_padded_slices(patch.slices, frame.shape)
        inner_slices = make_relative_slices(patch.slices, padded_slices)
        stack = feature_cache(frame, padded_slices)
        labels = frame.read_labels(frame_labels[patch.frame_index], patch.slices)
        class_numbers = np.zeros(get_slices_shape(padded_slices), np.uint8)  # from 1
        mask = labels != 0
        class_numbers[inner_slices][mask] = 1 + np.searchsorted(
            values, labels[mask].astype(np.int64)
        )
        indices = sample_pixels_by_label(class_numbers, max_count, rng)
        examples = stack.extract_examples(indices, class_numbers.ravel()[indices] - 1)
        examples.centres[:] += [part.start for part in padded_slices]
        prior_count = int(PRIOR_EXAMPLE_COUNT * labels.size / total_area) + 1
        points = [rng.integers(part.start, part.stop, prior_count) for part in inner_slices]
        prior_indices = np.sort(np.ravel_multi_index(points, class_numbers.shape))
        return examples, stack.extract_examples(prior_indices, np.zeros(prior_count, np.uint8))

    examples, prior_examples = zip(
        *parallel.map_in_threads(sample_patch, selected, report_progress=True), strict=True
    )
    frame_indices = np.repeat(
        [patch.frame_index for patch in selected], [len(part.counts) for part in examples]
    )
    return AnnotatedPixels(
        classes,
        names,
        PixelExamples.concatenate(examples),
        frame_indices,
        PixelExamples.concatenate(prior_examples),
    )
