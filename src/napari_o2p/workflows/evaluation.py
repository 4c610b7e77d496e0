"""Scoring a model against ground truth."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import scipy
import skimage

from napari_o2p.images.image import Axes, Image, as_list, pair_with_images
from napari_o2p.images.inputs import AS_TRAINED, AsTrained
from napari_o2p.images.labels import as_integer_labels, validate_labels
from napari_o2p.io.files import read_annotations
from napari_o2p.io.overlay import write_overlay
from napari_o2p.jobs.model import Model, check_model_type
from napari_o2p.jobs.postprocessing.particles import apply_filters
from napari_o2p.jobs.segment import prepare_image
from napari_o2p.kernels import parallel
from napari_o2p.kernels.parallel import Progress
from napari_o2p.learning.metrics import Quality, compute_confusion, compute_f1, count_matches
from napari_o2p.regions import find_unique_labels, renumber_labels

MAX_OBJECT_COMPONENTS = 2  # a value in more connected components looks like background strokes
MAX_OBJECT_SIZE_RATIO = 2  # so does one that is this much larger than every other object


def evaluate(
    model: Model,
    images: Any,
    labels: Any = None,
    *,
    instances: Any = None,
    regions: Any = None,
    void: int | None = None,
    channel_axis: int | None | AsTrained = AS_TRAINED,
    stack_axis: Axes | AsTrained = AS_TRAINED,
    workers: int | None = None,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Apply a model to images that it was not trained on, and compare with the ground truth.

    Parameters
    ----------
    model : Model
    images : array, Image or path, or a list of them
    labels, instances : label image or path, or a list of them
        The true classes, the true objects, or both. They are read as in training, so 0 is
        excluded as unlabelled unless it is the model's background or one of its classes.
    regions : label image or path, or a list of them
        For a regions model: what it classifies.
    void : int, optional
        A value of the ground truth to exclude.
    channel_axis, stack_axis, workers, progress
        As in `segment`.

    Returns
    -------
    dict
        ``iou`` by class and ``mean_iou``, over all images' pixels; ``precision``, ``recall`` and
        ``f1`` of objects matched above an IoU of 0.5, or without objects the means over the classes
        of those of pixels; for objects ``count_error``, the sum of each image's absolute error as a
        fraction of the true count; and ``left_out``, the fraction of the pixels in no score.
    """
    model, items = check_model_type(model, Model), as_list(images)  # type: ignore[type-abstract]
    arguments = {"labels": labels, "instances": instances, "regions": regions}
    mask_lists = {
        name: pair_with_images(items, masks, name)
        for name, masks in arguments.items()
        if masks is not None
    }
    if not items:
        raise ValueError("The list of images is empty; expected at least one.")
    evaluation = Evaluation(model, void)

    def evaluate_image(index: int) -> None:
        image = prepare_image(items[index], model, channel_axis, stack_axis)
        masks = {name: mask_list[index] for name, mask_list in mask_lists.items()}
        for name, mask in masks.items():
            if isinstance(mask, str | Path):
                annotations = read_annotations(mask, image, model.result_names)
                masks[name] = annotations.labels if name == "labels" else annotations.instances
        evaluation.add_image(image, **masks)

    with parallel.execution_context(workers, progress):
        parallel.map_sequentially(evaluate_image, range(len(items)))
    return evaluation.compute_scores()


class Evaluation:
    """Accumulates scores over images, from any thread.

    Pixels that are void, or unlabelled where 0 is not a class, are excluded.
    """

    def __init__(self, model: Model, void: int | None = None) -> None:
        self.model, self.void = model, void
        self.background: Any = model.settings.get("background")
        self._names = model.result_names
        self._pair_counts: list[dict[tuple[int, int], int]] = []  # by true and predicted value
        self._pixel_counts: list[int] = []
        self._matches: list[np.ndarray] = []

    def add_image(
        self,
        image: Image,
        labels: Any = None,
        instances: Any = None,
        regions: Any = None,
        overlay: Path | None = None,
    ) -> None:
        model, background = self.model, self.background
        has_ground_truth = labels is not None or instances is not None
        if not has_ground_truth or (regions is not None) != bool(model.required_labels):
            raise ValueError(
                "Give the ground truth as labels or instances, and regions for a regions model "
                "only."
            )
        if labels is None and (len(model.classes) > 1 or background is None):
            raise ValueError("This model has several classes, so scoring it needs true labels.")
        if labels is None:  # only the detection is scored
            model, self._names = replace(model, gate=None), model.names
        else:
            labels = as_integer_labels(validate_labels(image, labels))
            if model.gate:
                background = 0
        if instances is not None:
            instances = validate_labels(image, instances, "instances")
            instances = as_integer_labels(instances, "instances")

        options = dict.fromkeys(model.required_labels, regions)
        result = apply_filters(model.apply_to_image(image, **options), model)
        predicted = np.asarray(result.labels)
        detected = None if result.instances is None else np.asarray(result.instances)
        if labels is None:
            labels, instances, is_scored = self._interpret_instances(instances, detected)
        else:
            is_zero_scored = 0 in (background, *model.classes)
            is_scored = (labels != self.void) & ((labels != 0) | is_zero_scored)
        self._pair_counts.append(_count_pairs(labels[is_scored], predicted[is_scored]))
        self._pixel_counts.append(labels.size)

        overlay_layers = [labels, predicted]
        if detected is not None and (instances is not None or background is not None):
            if instances is None:
                foreground = labels * is_scored * (labels != background)
                instances = label_connected_components(image, foreground)
            elif len(find_unique_labels(instances * is_scored)) == 1:  # a binary mask
                instances = label_connected_components(image, instances * is_scored)
            self._matches.append(count_matches(instances * is_scored, detected * is_scored))
            if len(model.result_names) == 1:
                overlay_layers = [instances * is_scored, detected]
            else:
                overlay_layers = [classes * (classes != background) for classes in overlay_layers]
        if overlay is not None:
            write_overlay(overlay, image, *overlay_layers)

    def _interpret_instances(
        self, instances: np.ndarray, detected: Any
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the classes, the objects and the scored pixels, from `instances` alone."""
        is_scored = instances != self.void
        if _is_annotated_background(instances, is_scored, self.background, detected):
            is_scored &= instances != 0
            instances = instances * (instances != self.background)
        return np.where(instances > 0, self.model.classes[0], self.background), instances, is_scored

    def compute_scores(self) -> dict[str, Any]:
        """Compute what `evaluate` returns."""
        counts = sum(map(Counter, self._pair_counts), Counter[tuple[int, int]]())
        if not counts:
            raise ValueError(
                "Every pixel of the ground truth is unlabelled or void, so none is scored."
            )
        values = tuple(sorted({value for pair in counts for value in pair}))
        confusion = np.array([[counts[row, column] for column in values] for row in values])
        quality = Quality(values, confusion)
        if self._matches:
            match_count, true_count, predicted_count = total = np.sum(self._matches, axis=0)
            count_error = sum(abs(matches[2] - matches[1]) for matches in self._matches)
            f1_scores = {"f1": compute_f1(total), "count_error": count_error / max(true_count, 1)}
        else:
            totals = np.array([np.diag(confusion), confusion.sum(1), confusion.sum(0)])
            match_count, true_count, predicted_count = totals[:, confusion.any(axis=1)]
            f1_scores = {"f1": np.mean(2 * match_count / (true_count + predicted_count))}
        scores = {
            "mean_iou": quality.mean_iou,
            "precision": np.mean(match_count / np.maximum(predicted_count, 1)),
            "recall": np.mean(match_count / np.maximum(true_count, 1)),
            **f1_scores,
            "left_out": 1 - confusion.sum() / sum(self._pixel_counts),
        }
        ious = zip(values, quality.iou.tolist(), strict=True)
        finite_ious = {value: iou for value, iou in ious if np.isfinite(iou)}
        return {"iou": finite_ious} | {name: float(value) for name, value in scores.items()}

    def make_table(self) -> dict[str, list[Any]]:
        """Return the scores as columns, with descriptive names."""
        scores, unit = self.compute_scores(), "instance" if self._matches else "mean pixel"
        names = {0: "background"} if self.model.gate else {}
        names |= {self.background: "background"} | self._names
        rows: list[Any] = [
            ("IoU", value, names.get(value, "(not in the model)"), iou)
            for value, iou in scores.pop("iou").items()
        ]
        titles = {
            "mean_iou": "mean IoU",
            "f1": f"{unit} F1",
            "precision": f"{unit} precision",
            "recall": f"{unit} recall",
            "count_error": "count error",
            "left_out": "share of the pixels left out, as unlabelled or void",
        }
        rows += [(title, "", "", scores[key]) for key, title in titles.items() if key in scores]
        columns = map(list, zip(*rows, strict=True))
        return dict(zip(("score", "class", "class_name", "value"), columns, strict=True))


def _is_annotated_background(
    instances: np.ndarray, is_scored: np.ndarray, value: int, detected: np.ndarray
) -> bool:
    """Return whether `value` marks background, as in training, and not one object of a full mask.

    Size alone does not decide, so that scores do not depend on which object has that value.
    """
    mask = (instances == value) & is_scored
    if value == 0 or not mask.any():
        return False
    is_unlabelled = (instances == 0) & is_scored
    others = renumber_labels(instances * (is_scored & ~mask))[1]
    if not others.any():  # an empty field, or a binary mask
        return not is_unlabelled.any()
    if count_matches(mask.view(np.uint8), detected)[0]:
        return False
    if scipy.ndimage.label(mask, np.ones((3,) * mask.ndim))[1] > MAX_OBJECT_COMPONENTS:
        return True
    contacts = others[scipy.ndimage.binary_dilation(mask)]
    zero_contact = np.count_nonzero(others[scipy.ndimage.binary_dilation(is_unlabelled)])
    touches_majority = 2 * len(find_unique_labels(contacts)) > others.max()
    if touches_majority and np.count_nonzero(contacts) > zero_contact:  # it surrounds the others
        return True
    is_large = mask.sum() > MAX_OBJECT_SIZE_RATIO * np.bincount(others.ravel())[1:].max()
    is_sparse = 2 * np.count_nonzero(detected[is_unlabelled]) > np.count_nonzero(detected)
    return bool(is_large and is_sparse)


def _count_pairs(true_labels: np.ndarray, predicted: np.ndarray) -> dict[tuple[int, int], int]:
    true_ids, rows = renumber_labels(true_labels)
    predicted_ids, columns = renumber_labels(predicted)
    confusion = compute_confusion(rows, columns, max(len(true_ids), len(predicted_ids)) + 1)
    row_values, column_values = [0, *true_ids.tolist()], [0, *predicted_ids.tolist()]
    return {
        (row_values[row], column_values[column]): int(confusion[row, column])
        for row, column in np.argwhere(confusion)
    }


def label_connected_components(
    image: Image, labels: np.ndarray, connectivity: int | None = 1
) -> np.ndarray:
    """Give each connected component of each value its own id, unique over all frames.

    With a `connectivity` of None, diagonal neighbours are connected too.
    """
    components, count = np.zeros(labels.shape, np.int64), 0
    for where in map(image.get_label_index, image.get_frame_indices()):
        frame = skimage.measure.label(renumber_labels(labels[where])[1], connectivity=connectivity)
        components[where], count = np.where(frame > 0, frame + count, 0), count + frame.max()
    return components
