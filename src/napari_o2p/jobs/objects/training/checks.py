"""Refusing a trained model that does not work on its own training images."""

from napari_o2p.jobs.objects.model import ObjectModel
from napari_o2p.jobs.objects.training.annotations import TrainingCrop
from napari_o2p.jobs.objects.training.threshold import FittedStages
from napari_o2p.proposals.candidates import collect_candidates


def check_detections(model: ObjectModel, stages: FittedStages) -> None:
    """Raise a ValueError that names the likely cause if `model` detects next to nothing."""
    if stages.counts.has_failed and not model.photo:
        raise ValueError(
            "Training failed: hardly any of the labelled objects is detected when it is held out. "
            "Most likely the labels are shifted, or belong to other images."
        )
    if model.pretrained and model.pretrained.weight:
        return  # a rescorer is active only if it has detected held-out objects
    crops = dict.fromkeys(prediction.crop for prediction in stages.predictions)
    best_score = 0.0
    for crop in crops:
        best_score = max(best_score, _compute_best_score(model, crop))
        if best_score > model.threshold:
            return
    raise ValueError(
        "Training failed: the model detects no object in its training images (the best score is "
        f"{best_score:.2f}, and the threshold is {model.threshold:.2f}). Most likely the annotated "
        "objects are too few for their variety, or are not fully outlined. Annotate more whole "
        "objects, including some that touch each other, and some background."
    )


def _compute_best_score(model: ObjectModel, crop: TrainingCrop) -> float:
    maps = model.compute_pixel_maps(crop.read_pixels())
    propose = crop.annotation.candidates.propose
    candidates = collect_candidates(model.maker(maps), crop.read_candidates(), propose)
    return float(model.score_candidates(maps, candidates).max(initial=0))
