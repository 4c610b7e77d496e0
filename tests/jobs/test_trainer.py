"""The contract that the three trainers share."""

import numpy as np
import pytest
import scenes

import napari_o2p as o2p
from napari_o2p.jobs.job import JOBS
from napari_o2p.jobs.patches import Patch

IMAGE, INSTANCES, CLASSES = scenes.make_cells()
TRAINING_ARGUMENTS = {
    "areas": {"labels": 1 + (INSTANCES > 0)},
    "objects": {"instances": INSTANCES, "background": 0},
    "regions": {"labels": scenes.make_point_annotations(INSTANCES, CLASSES)},
}


@pytest.fixture(params=["areas", "objects", "regions"])
def job(request):
    return request.param


def get_required_labels(job):
    return {"regions": INSTANCES} if job == "regions" else {}


def create_trainer(job, image=IMAGE, **image_arguments):
    return JOBS[job].trainer(image, **get_required_labels(job), **image_arguments)


def compute_confidence(model, image=IMAGE, **options):
    if model.job == "regions":
        return o2p.classify(image, INSTANCES, model, **options).confidence
    return o2p.segment(image, model, **options).confidence


def test_trainer_equals_the_function_with_and_without_reuse(job):
    expected_model = JOBS[job].train(IMAGE, **get_required_labels(job), **TRAINING_ARGUMENTS[job])
    expected = compute_confidence(expected_model)
    trainer = create_trainer(job)
    model = trainer.train(**TRAINING_ARGUMENTS[job])
    other_image_trainer = create_trainer(job, IMAGE[::-1])
    for reuse in (None, trainer, other_image_trainer):
        np.testing.assert_allclose(compute_confidence(model, reuse=reuse), expected, atol=1e-5)


def test_image_arguments_reach_the_inputs(job):
    image = np.array([IMAGE // 2, IMAGE])
    arguments = {"channel_axis": 0, "channels": [1], "spacing": (2, 2), "scaling": "per-image"}
    inputs = create_trainer(job, image, **arguments).inputs
    assert (inputs.channel_axis, inputs.channels, inputs.spacing) == (0, (1,), (2, 2))
    assert inputs.intensity.scaling == "per-image"


def test_unknown_scaling_is_rejected(job):
    with pytest.raises(ValueError, match="scaling is 'other'"):
        create_trainer(job, scaling="other")


def test_cache_is_returned_only_for_the_same_pixels_and_inputs(job):
    trainer = create_trainer(job)
    other_inputs = create_trainer(job, scaling="per-image").inputs
    assert trainer.get_cache(trainer.inputs, o2p.Image(IMAGE)) is not None
    assert trainer.get_cache(trainer.inputs, o2p.Image(IMAGE.copy())) is None
    assert trainer.get_cache(trainer.inputs, o2p.Image(IMAGE, spacing=(2, 2))) is None
    assert trainer.get_cache(other_inputs, o2p.Image(IMAGE)) is None


def test_variant_is_created_once_and_its_cache_is_found(job):
    trainer = create_trainer(job)
    variant = trainer.get_variant("per-image")
    assert variant is trainer.get_variant("per-image") and type(variant) is type(trainer)
    assert trainer.inputs.intensity.scaling != variant.inputs.intensity.scaling == "per-image"
    assert trainer.get_cache(variant.inputs, o2p.Image(IMAGE)) is not None


@pytest.mark.parametrize("job", ["areas", "objects"])
def test_scaling_is_frozen_if_classes_are_annotated_apart_at_different_gains(job):
    frames = np.array([gain * IMAGE for gain in (1.0, 1.05, 2.0)])
    trainer = create_trainer(job, frames, stack_axis=0, scaling="matched")

    def select_scaling(*frame_values):
        patches = [Patch(i, (), frozenset(values)) for i, values in enumerate(frame_values)]
        return trainer.select_scaling_variant(trainer.frames, patches).inputs.intensity.scaling

    assert select_scaling({1, 2}, (), {1, 3}) == "frozen"
    assert select_scaling({1, 2}, {1, 3}, ()) == select_scaling({1, 2}, (), {1, 2, 3}) == "matched"
