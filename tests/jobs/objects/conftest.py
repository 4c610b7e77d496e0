import numpy as np
import pytest
import scenes
import specimens

import napari_o2p as o2p
from napari_o2p.images.tiles import Tiling
from napari_o2p.jobs.objects.model import ObjectModel


@pytest.fixture(scope="session")
def ten_outlines():
    """A model from ten cells and some background."""
    image, instances, _ = scenes.make_cells()
    annotations = specimens.annotate_objects(instances)
    return o2p.train_objects(image, instances=annotations, background=specimens.BACKGROUND)


@pytest.fixture(scope="session")
def shrunk_model():
    image, instances = specimens.make_balls(0, (260, 300), 24)
    annotations = specimens.annotate_objects(instances)
    return o2p.train_objects(image, instances=annotations, background=specimens.BACKGROUND)


@pytest.fixture(scope="session")
def volume_model():
    image, instances = specimens.make_balls()
    return o2p.train_objects(image, instances=instances, background=0, spacing=(1, 1, 1))


@pytest.fixture
def small_tiles(monkeypatch):
    tiling = ObjectModel.tiling.fget
    smallest_tiling = property(lambda self: Tiling(tiling(self).halo, tiling(self).alignment, 1))
    monkeypatch.setattr(ObjectModel, "tiling", smallest_tiling)


@pytest.fixture
def segment_after_reload(tmp_path):
    """A function that segments, and checks that a saved and loaded model gives the same result."""

    def segment_and_compare(model, image, **options):
        o2p.save_model(model, tmp_path / "model.o2p")
        loaded = o2p.load_model(tmp_path / "model.o2p")
        first, second = (
            o2p.segment(image, candidate_model, **options) for candidate_model in (model, loaded)
        )
        assert loaded.settings == model.settings and loaded.quality.matches == model.quality.matches
        assert np.array_equal(first.instances, second.instances)
        assert np.array_equal(first.labels, second.labels)
        return second.instances

    return segment_and_compare
