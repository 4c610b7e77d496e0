"""Reading annotations into training crops."""

import numpy as np
import pytest
import specimens
from specimens import BACKGROUND

import napari_o2p as o2p
from napari_o2p.images.tiles import Tiling
from napari_o2p.jobs.objects import ground_truth
from napari_o2p.jobs.objects.training import annotations as annotations_module
from napari_o2p.jobs.objects.training.annotations import AnnotationSet
from napari_o2p.jobs.objects.user_candidates import UserCandidates


@pytest.fixture(autouse=True)
def small_patches(monkeypatch):
    monkeypatch.setitem(annotations_module.PATCH_TILINGS, 2, Tiling((16, 16), (1, 1), 1))


def test_overlapping_crops_contain_each_annotation_once():
    image, instances = specimens.make_balls(0, (170, 200), 8)
    annotations = specimens.annotate_objects(instances, 30)
    rejections = instances * (instances > 30)
    trainer = o2p.ObjectTrainer(image)
    candidates = UserCandidates.from_sources(trainer.images[0], None, True, rejections)
    annotation_set = AnnotationSet.from_labels(
        trainer.frames_by_image, None, annotations, BACKGROUND, None, [candidates]
    )
    crops = annotation_set.select_crops(np.inf)
    references = [crop.read_ground_truth() for crop in crops]
    areas = np.concatenate([reference.object_areas for reference in references])
    assert len(crops) > 6 and sorted(areas) == sorted(np.bincount(instances.ravel())[1:31])
    background_area = sum(
        reference.pixel_counts[ground_truth.BACKGROUND] for reference in references
    )
    assert background_area == np.sum(annotations == BACKGROUND)
    crops += annotation_set.select_rejection_crops(crops)
    assert sum(len(crop.read_rejections() or ()) for crop in crops) == instances.max() - 30


def test_quality_counts_each_object_of_overlapping_crops_once():
    image, instances = specimens.make_balls(0, (130, 190), 8)
    annotations = specimens.annotate_objects(instances, 20)
    model = o2p.train_objects(image, instances=annotations, background=BACKGROUND)
    assert model.quality.matches[1] == 20 and model.quality.f1 > 0.8
