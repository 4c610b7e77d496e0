"""Tiles, lazy arrays and clusters."""

import os
import threading

import dask.array as da
import numpy as np
import pytest
import scenes
import zarr
from distributed import Client, LocalCluster, as_completed, futures_of

import napari_o2p as o2p
from napari_o2p.images.tiles import Tiling
from napari_o2p.jobs.areas import model as areas
from napari_o2p.jobs.objects.model import ObjectModel


class CountingArray:
    """A chunked array that counts the pixels read from it."""

    def __init__(self, array, chunks):
        self.array, self.chunks, self.read_count, self.lock = array, chunks, 0, threading.Lock()
        self.shape, self.dtype, self.ndim = array.shape, array.dtype, array.ndim

    def __getitem__(self, index):
        part = self.array[index]
        with self.lock:
            self.read_count += part.size
        return part


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(areas, "TILE_BYTES", 1)
    tiling = ObjectModel.tiling.fget
    monkeypatch.setattr(
        ObjectModel,
        "tiling",
        property(lambda self: Tiling(tiling(self).halo, tiling(self).alignment, 1)),
    )


def test_tiled_areas_equal_the_whole(area_model, request):
    image = np.tile(scenes.make_textures()[0], (6, 5))
    whole = o2p.segment(image, area_model)
    request.getfixturevalue("small_tiles")
    assert len(area_model.tiling.make_tiles(image.shape)) > 4
    tiled = o2p.segment(image, area_model)
    assert np.mean(tiled.labels == whole.labels) > 0.999
    for lazy in (da.from_array(image, 100), zarr.array(image, chunks=(128, 128))):
        result = o2p.segment(lazy, area_model)
        assert isinstance(result.labels, da.Array)
        assert np.array_equal(result.labels, tiled.labels)
        assert np.array_equal(result.probabilities, tiled.probabilities)


def test_objects_across_tiles_are_detected_once(object_model, request):
    image = scenes.make_cells(3, shape=(400, 620))[0]
    whole = o2p.segment(image, object_model)
    request.getfixturevalue("small_tiles")
    assert len(object_model.tiling.make_tiles(image.shape)) > 4
    for array in (image, da.from_array(image, 200)):
        tiled = o2p.segment(array, object_model)
        labels, instances = da.compute(tiled.labels, tiled.instances)
        assert np.mean(labels == whole.labels) > 0.999
        assert scenes.compute_f1(whole.instances, instances) == 1
    assert tiled.objects.ids.tolist() == np.unique(instances)[1:].tolist()


def test_lazy_stacks_with_channels_and_another_pixel_size(small_tiles):
    image, _, annotations = scenes.make_textures()
    model = o2p.train_areas(
        np.array([image, image.T.ravel().reshape(image.shape)]),
        annotations,
        channel_axis=0,
        spacing=(1, 1),
    )
    stack = np.random.default_rng(0).integers(60, 180, (2, 300, 3, 250), np.uint8)
    options = {"channel_axis": 0, "stack_axis": 2, "spacing": (1.5, 0.7)}
    eager = o2p.segment(stack, model, **options).labels
    assert eager.shape == (300, 3, 250)
    assert np.array_equal(o2p.segment(da.from_array(stack, 90), model, **options).labels, eager)


def test_slices_of_a_lazy_volume_are_linked(object_model):
    volume = np.array([scenes.make_cells(5, shape=(70, 90))[0]] * 5)
    lazy = o2p.segment(da.from_array(volume, (1, 50, 50)), object_model)
    assert np.array_equal(lazy.instances, o2p.segment(volume, object_model).instances)


def test_only_what_is_needed_is_read():
    image, expected, strokes = scenes.make_textures(shape=(128, 128))
    huge = CountingArray(np.tile(image, (100, 100)), (512, 512))
    annotations = zarr.zeros(huge.shape, chunks=(2048, 2048), dtype=np.uint16)
    annotations[6400:6528, 6400:6528] = strokes
    model = o2p.train_areas(huge, annotations)
    assert huge.read_count < 0.08 * huge.array.size
    huge.read_count = 0
    assert np.mean(o2p.segment(huge, model).labels[:128, :128].compute() == expected) > 0.85
    assert huge.read_count < 0.08 * huge.array.size


def test_a_cluster_gives_the_same_labels_though_a_worker_dies(area_model, small_tiles):
    image = np.tile(scenes.make_textures()[0], (14, 12))
    expected = o2p.segment(image, area_model).labels
    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
    }
    with LocalCluster(**options) as cluster, Client(cluster) as client:
        worker_pid = next(iter(client.run(os.getpid).values()))
        labels = o2p.segment(da.from_array(image, 400), area_model).labels.persist()
        next(as_completed(futures_of(labels)))
        os.kill(worker_pid, 9)
        assert np.array_equal(labels.compute(), expected)
        assert worker_pid not in client.run(os.getpid).values()
