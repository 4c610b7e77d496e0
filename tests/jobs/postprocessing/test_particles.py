import dask.array as da
import numpy as np
import pytest
import scenes
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from results import make_ball_mask, make_blob_labels, make_result
from scipy import ndimage

import napari_o2p as o2p
from napari_o2p.images.tiles import Tiling
from napari_o2p.jobs.postprocessing import separation
from napari_o2p.measurement.distances import compute_distance_transform


def make_areas(model, mask, **metadata):
    return make_result(model, np.where(mask, 300, 2).astype(np.uint16), **metadata)


def count_objects(result):
    assert list(result.objects.ids) == list(np.setdiff1d(result.instances, 0))
    return len(result.objects.ids)


def is_same_partition(a, b):
    pairs = np.unique([np.ravel(a), np.ravel(b)], axis=1)
    return len(set(pairs[0])) == len(set(pairs[1])) == pairs.shape[1]


def test_splitting_holes_sizes_and_edges(area_model):
    discs = [(25, 25, 12), (25, 46, 12), (60, 30, 15), (2, 90, 10), (60, 90, 5)]
    mask = make_ball_mask((90, 120), *discs) & ~make_ball_mask(
        (90, 120), (60, 30, 8), (22, 22, 1.5)
    )
    mask[80, 60] = mask[5, 5] = True
    result = make_areas(area_model, mask, spacing=(0.5, 0.5), units="µm")
    detected = o2p.particles(result, area_model)
    assert count_objects(detected) == 5 and set(detected.objects.classes) == {300}
    assert np.array_equal(detected.instances > 0, make_ball_mask((90, 120), *discs))
    assert detected.instances[25, 34] == detected.instances[25, 25] != detected.instances[25, 37]
    assert count_objects(o2p.particles(result, area_model, split=False)) == 4
    assert count_objects(o2p.particles(result, area_model, min_size=0)) == 7
    assert count_objects(o2p.particles(result, area_model, min_size=100)) == 4
    assert count_objects(o2p.particles(result, area_model, min_size=25e6, unit="nm")) == 4
    assert not o2p.particles(result, area_model, fill_holes=False).instances[60, 30]
    inner = o2p.particles(detected, area_model, classes="=grainy()", exclude_edges=True)
    summary = o2p.summarise(inner, area_model)
    assert summary["count"][1] == 4 and np.isnan(summary["count"][0])
    assert summary["fraction"][1] == mask.mean()  # whichever particles are excluded


def test_speckle_is_told_from_small_particles_by_confidence(area_model):
    large, confident, uncertain = (
        make_ball_mask((60, 90), (30, x, r)) for x, r in [(20, 15), (55, 3), (75, 6)]
    )
    result = make_areas(area_model, large | confident | uncertain)
    result.confidence[large | uncertain] = 0.6
    assert np.array_equal(o2p.particles(result, area_model).instances > 0, large | confident)


def test_many_small_particles_beside_a_few_large_ones_all_count(area_model):
    small = [(y, x, 1.5) for y in range(5, 40, 8) for x in range(5, 150, 8)]
    mask = make_ball_mask((130, 160), (85, 40, 35), (85, 118, 35), *small)
    result = make_areas(area_model, mask)
    result.confidence[:10] = 0.7  # a row of faint ones
    assert count_objects(o2p.particles(result, area_model, classes=300)) == len(small) + 2


def test_a_lazy_image_gives_the_particles_of_an_array(area_model):
    image, model = scenes.make_textures(3)[0], area_model.with_filters(classes=300)
    eager, lazy = (o2p.segment(pixels, model) for pixels in (image, da.from_array(image, 50)))
    assert count_objects(eager) > 0 and np.array_equal(lazy.instances, eager.instances)
    assert list(lazy.get_layers(True)) == ["labels", "probabilities", "instances"]


@given(st.integers(0, 999), st.sampled_from([(1.0, 1.0), (1.0, 2.5), (3.0, 1.0, 1.0)]))
def test_distances_are_those_of_scipy(seed, aspect):
    mask = make_blob_labels(seed, (9, 14, 11)[-len(aspect) :]) > 0
    mask.flat[seed % 100] = False
    expected = ndimage.distance_transform_edt(mask, aspect)
    assert np.allclose(compute_distance_transform(mask, np.array(aspect)), expected)


def test_rods_stay_whole_and_gaps_between_particles_stay_open(area_model):
    rod = make_ball_mask((90, 120), *((10 + n / 2.3, 8 + n, 4) for n in range(50)))
    ring = [
        (55 + 17 * np.sin(angle), 85 + 17 * np.cos(angle), 9) for angle in np.arange(6) * np.pi / 3
    ]
    detected = o2p.particles(
        make_areas(area_model, rod | make_ball_mask((90, 120), *ring)), area_model
    )
    assert count_objects(detected) == 7 and not detected.instances[55, 85]


def test_balls_are_split_in_physical_space(area_model):
    spacing = (2, 1, 1)
    mask = make_ball_mask((24, 26, 26), (14, 13, 13, 10), (32, 13, 13, 10), spacing=spacing)
    assert (
        count_objects(o2p.particles(make_areas(area_model, mask, spacing=spacing), area_model)) == 2
    )


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("shape", [(19, 23), (6, 9, 8)])
def test_particles_are_the_connected_parts_or_divide_them(area_model, seed, shape):
    mask = make_blob_labels(seed, shape, 2) == 3
    result, settings = (
        make_areas(area_model, mask),
        {"classes": 300, "min_size": 0, "fill_holes": False},
    )
    parts = ndimage.label(mask, np.ones((3,) * len(shape)))[0]
    assert is_same_partition(
        o2p.particles(result, area_model, split=False, **settings).instances, parts
    )
    split = o2p.particles(result, area_model, **settings).instances
    assert np.array_equal(split > 0, mask)
    assert is_same_partition(split, split * np.int64(1000) + parts)


@pytest.mark.parametrize("split", [False, True])
def test_lazy_tiles_give_the_particles_of_the_whole(area_model, monkeypatch, split):
    mask = scenes.make_cells(3)[1] > 0
    mask[70:73] |= not split  # one particle that is longer than any tile
    labels = np.where(mask, 300, 2).astype(np.uint16)
    whole = o2p.particles(make_result(area_model, labels), area_model, classes=300, split=split)
    monkeypatch.setitem(separation.TILINGS, 2, Tiling((24, 24), (8, 8), 100**2))
    lazy = o2p.particles(
        make_result(area_model, da.from_array(labels, 64)), area_model, classes=300, split=split
    )
    assert isinstance(lazy.instances, da.Array)
    assert is_same_partition(lazy.instances.compute(), whole.instances)


def test_filters_apply_to_objects_and_are_stored(object_model, tmp_path):
    image = scenes.make_cells(5)[0][8:-8, 8:-8]
    unfiltered = o2p.measure(o2p.segment(image, object_model), object_model)
    is_retained = (unfiltered["area (px²)"] >= 185) & ~unfiltered["touches_edge"]
    assert 0 < is_retained.sum() < len(is_retained)
    o2p.save_model(object_model.with_filters(min_size=185, exclude_edges=True), tmp_path / "m.o2p")
    model = o2p.load_model(tmp_path / "m.o2p")
    for pixels in image, da.from_array(image):
        result = o2p.segment(pixels, model)
        assert list(o2p.measure(result, model)["index"]) == list(unfiltered["index"][is_retained])
        assert np.array_equal(result.labels > 0, result.instances > 0)
    assert count_objects(result.with_threshold(2)) == 0


def test_settings_that_cannot_apply_are_refused(object_model, area_model):
    result = o2p.segment(scenes.make_cells(5)[0], object_model)
    with pytest.raises(ValueError, match="has no pixel size"):
        o2p.particles(result, object_model, min_size=3, unit="µm")
    with pytest.raises(ValueError, match="does not take split"):
        o2p.particles(result, object_model, split=True)
    with pytest.raises(ValueError, match="min_size is nan"):
        o2p.particles(result, object_model, min_size=np.nan)
    with pytest.raises(ValueError, match="expected values or names"):
        o2p.particles(make_areas(area_model, np.eye(9)), area_model, classes=5)


def test_a_chain_equals_its_two_models_in_sequence(
    object_model, region_model, area_model, tmp_path
):
    o2p.save_model(o2p.chain(object_model, region_model), tmp_path / "m.o2p")
    image, model = scenes.make_cells(5)[0], o2p.load_model(tmp_path / "m.o2p")
    detected, result = o2p.segment(image, object_model), o2p.segment(image, model)
    classification = o2p.classify(image, detected.instances, region_model)
    assert np.array_equal(result.instances, detected.instances)
    assert np.array_equal(result.labels, classification.labels)
    table = o2p.measure(result, model)
    assert table["score"] == pytest.approx(classification.probabilities.max(axis=1))
    assert set(table["class_name"]) == set(region_model.class_names)
    assert count_objects(result.with_threshold(2)) == 0
    volume = o2p.segment(np.stack([image] * 5), model)
    assert np.array_equal(volume.labels[2], result.labels)
    with pytest.raises(ValueError, match="which classes are particles"):
        o2p.chain(area_model, region_model)


def test_segment_takes_lists_and_paths(area_model, tmp_path):
    images = [scenes.make_textures(seed)[0] for seed in (1, 2)]
    tifffile.imwrite(tmp_path / "b.tif", images[1])
    results = o2p.segment([images[0], str(tmp_path / "b.tif")], area_model)
    for result, image in zip(results, images, strict=True):
        assert np.array_equal(result.labels, o2p.segment(image, area_model).labels)
