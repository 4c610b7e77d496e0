"""Training an objects model on 2D images."""

import numpy as np
import pytest
import scenes
import specimens
import tifffile
from scipy import ndimage
from skimage.segmentation import find_boundaries
from specimens import BACKGROUND, annotate_objects, compute_f1, compute_iou, find_matching_object

import napari_o2p as o2p
from napari_o2p.cli import main
from napari_o2p.jobs.objects.training import trainer as trainer_module
from napari_o2p.store.model_file import serialize_model


def train_model(image, annotations, background=BACKGROUND, **options):
    return o2p.train_objects(image, instances=annotations, background=background, **options)


def make_outlines(instances, width=1):
    size = 2 * width + 1
    inner = ndimage.minimum_filter(instances, size) == ndimage.maximum_filter(instances, size)
    return instances * ~inner


def test_ten_outlines_generalize_to_another_image(ten_outlines, segment_after_reload):
    image, instances, _ = scenes.make_cells(5)
    assert compute_f1(instances, segment_after_reload(ten_outlines, image)) > 0.9


def test_an_empty_field_has_no_objects(ten_outlines):
    for image in (specimens.render_image(np.zeros((90, 110))), np.full((90, 110), 20, np.uint8)):
        assert not o2p.segment(image, ten_outlines).instances.any()


@pytest.mark.parametrize(("count", "strokes"), [(10, False), (1, True), (1, False)])
def test_fewer_annotations_still_detect_separate_objects(count, strokes, segment_after_reload):
    image, instances = specimens.make_balls(0, (130, 160), 8, gap=2.5)
    model = train_model(image, annotate_objects(instances, count, strokes))
    assert compute_f1(instances, segment_after_reload(model, image)) > 0.85
    assert np.isnan(model.quality.f1) == (count == 1)  # nothing can be held out


def test_a_tissue_with_closed_walls_needs_no_background():
    def make_tissue(seed):
        instances = specimens.make_tissue(seed)[1]
        walls = find_boundaries(instances)
        return specimens.render_image(40 + 150 * walls, seed), instances

    image, instances = make_tissue(0)
    model = train_model(image, annotate_objects(instances, strokes=False))
    image, instances = make_tissue(1)
    detected = o2p.segment(image, model).instances
    assert compute_f1(instances, detected) > 0.9 and np.mean(detected > 0) > 0.9


@pytest.mark.xfail(
    reason="Half of these walls are invisible, and the 2D scorer does not split cells by size "
    "alone: F1 is 0.63, where the filter pipeline of 0.2.0 reached 0.95.",
    raises=AssertionError,
    strict=True,
)
def test_a_tissue_needs_no_background(segment_after_reload):
    image, instances = specimens.make_tissue()
    model = train_model(image, annotate_objects(instances, strokes=False))
    image, instances = specimens.make_tissue(1)
    detected = segment_after_reload(model, image)
    assert compute_f1(instances, detected) > 0.85 and np.mean(detected > 0) > 0.85


def test_image_with_only_background_gives_negative_examples():
    image, instances = specimens.make_balls(0, (130, 160), 8)
    grains = specimens.make_balls(1, (130, 160), 8, gap=3)[1] > 0
    debris = specimens.render_image(
        grains * np.random.default_rng(0).choice([0, 230], grains.shape)
    )
    background_only = np.zeros_like(instances)
    background_only[:65] = BACKGROUND
    model = train_model([image, debris], [annotate_objects(instances), background_only])
    assert compute_f1(instances, o2p.segment(image, model).instances) > 0.9
    assert o2p.segment(debris, model).instances.max() <= 1
    with pytest.raises(ValueError, match="Only background is annotated"):
        train_model(debris, background_only)


@pytest.mark.parametrize("make", [specimens.make_rods, specimens.make_glands])
@pytest.mark.parametrize("complete", [True, False])
def test_long_thin_and_large_hollow_objects(make, complete, segment_after_reload):
    image, instances = make()
    model = (
        train_model(image, instances, 0)
        if complete
        else train_model(image, annotate_objects(instances, 6))
    )
    image, instances = make(1)
    assert compute_f1(instances, segment_after_reload(model, image)) > 0.8


def test_rare_large_objects_among_small_ones(segment_after_reload):
    image, instances = specimens.make_mixed_sizes()
    model = train_model(image, annotate_objects(instances))
    image, instances = specimens.make_mixed_sizes(1)
    detected = segment_after_reload(model, image)
    assert compute_f1(instances, detected) > 0.9
    assert all(
        compute_iou(instances == n, find_matching_object(instances == n, detected)) > 0.85
        for n in (1, 2)
    )


def test_several_classes_from_a_few_outlines(segment_after_reload):
    image, instances, classes = scenes.make_cells()
    annotations = annotate_objects(instances, 12)
    labels = np.where(annotations == BACKGROUND, BACKGROUND, classes * (annotations > 0))
    model = o2p.train_objects(
        image, labels, instances=annotations * (annotations != BACKGROUND), background=BACKGROUND
    )
    image, instances, classes = scenes.make_cells(5)
    assert (
        model.classes == (2, 7) and compute_f1(instances, segment_after_reload(model, image)) > 0.85
    )
    assert np.mean((o2p.segment(image, model).labels == classes)[classes > 0]) > 0.85


def test_a_binary_mask_holds_separate_objects():
    image, instances = specimens.make_balls(0, (100, 120), 7, gap=2.6)
    mask = (instances > 0).astype(np.uint8) * 255
    for model in (train_model(image, mask, 0), o2p.train_objects(image, mask, background=0)):
        assert model.quality.matches[1] == instances.max()
        assert compute_f1(instances, o2p.segment(image, model).instances) > 0.95


def test_outlines_in_one_colour_are_separate_objects():
    image, instances = specimens.make_balls(0, (130, 160), 8, gap=2.5)
    annotations = annotate_objects(instances)
    model = train_model(image, np.where(annotations == BACKGROUND, 1, 2 * (annotations > 0)), 1)
    assert model.quality.matches[1] == 10
    assert compute_f1(instances, o2p.segment(image, model).instances) > 0.9


def test_unfilled_outlines_count_as_filled(ten_outlines):
    image, instances, _ = scenes.make_cells()
    annotations = annotate_objects(instances)
    unfilled = np.where(annotations == BACKGROUND, BACKGROUND, make_outlines(annotations))
    assert serialize_model(train_model(image, unfilled)) == serialize_model(ten_outlines)


def test_complete_mask_of_unfilled_outlines_is_refused():
    image, instances = specimens.make_balls(0, (130, 160), 9, gap=2.5)
    with pytest.raises(ValueError, match="only outlined"):
        train_model(image, make_outlines(instances), 0)


def test_rings_keep_their_annotated_holes():
    discs = specimens.make_balls(0, (160, 200), 12, gap=2.5)[1]
    rings = make_outlines(discs, 4)
    image, annotations = specimens.render_image(140 * (rings > 0)), annotate_objects(rings)
    holes = (discs > 0) & (rings == 0)
    annotations[ndimage.binary_erosion(holes) & (discs <= 10)] = BACKGROUND
    detected = o2p.segment(image, train_model(image, annotations)).instances
    assert np.mean(detected[rings > 0] > 0) > 0.85 and np.mean(detected[holes] > 0) < 0.2
    assert compute_f1(rings, detected) > 0.85


def test_masks_of_another_image_are_refused():
    image, instances = scenes.make_cells(0)[0], scenes.make_cells(1)[1]
    with pytest.raises(ValueError, match="Training failed"):
        train_model(image, instances, 0)


def test_model_that_detects_nothing_is_an_error(monkeypatch):
    image, instances, _ = scenes.make_cells()
    monkeypatch.setattr(trainer_module, "THRESHOLDS", np.ones_like(trainer_module.THRESHOLDS))
    with pytest.raises(ValueError, match="detects no object.*threshold is 1.00.*Annotate more"):
        train_model(image, annotate_objects(instances))


def test_quality_counts_held_out_objects(object_model, ten_outlines):
    count = sum(scenes.make_cells(seed)[1].max() for seed in range(2))
    for quality, true_count in ((object_model.quality, count), (ten_outlines.quality, 10)):
        matched, _, detected_count = quality.matches
        assert quality.held_out and quality.matches[1] == true_count
        assert (quality.precision, quality.recall) == (
            matched / detected_count,
            matched / true_count,
        )
        assert (
            quality.f1 == pytest.approx(2 * matched / (true_count + detected_count))
            and quality.f1 > 0.8
        )


def test_quality_is_low_where_the_outlined_objects_resemble_the_background():
    image, instances, _ = scenes.make_cells()
    model = train_model(image, instances * (instances % 4 < 2), 0)
    assert model.quality.f1 < 0.8


@pytest.mark.parametrize("workers", [1, 3])
def test_trainer_gives_the_same_model_after_an_earlier_training(ten_outlines, workers):
    image, instances, _ = scenes.make_cells()
    trainer = o2p.ObjectTrainer(image)
    annotations = annotate_objects(instances, 3)
    trainer.train(instances=annotations, background=BACKGROUND, workers=workers)
    annotations[:] = annotate_objects(instances)  # as in a layer, which changes in place
    model = trainer.train(instances=annotations, background=BACKGROUND, workers=workers)
    assert serialize_model(model) == serialize_model(ten_outlines)
    reused = o2p.segment(image, model, reuse=trainer, workers=workers)
    assert np.array_equal(reused.instances, o2p.segment(image, model).instances)


def test_the_demo_counts_its_nuclei(tmp_path):
    assert main(["demo", "--job", "objects", "--output", str(tmp_path)]) == 0
    assert abs(int(tifffile.imread(tmp_path / "instances.ome.tif").max()) - 52) <= 4
