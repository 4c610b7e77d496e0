import os
import sys

import pytest
import scenes
from hypothesis import settings

import napari_o2p as o2p

HAS_DISPLAY = sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY")))
# A machine without a display often lacks the libraries that importing Qt needs.
pytest_plugins = ["pytestqt.plugin"] if HAS_DISPLAY else []

# Hypothesis also draws constants from the source, so its examples change when that does.
settings.register_profile("quick", max_examples=30, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def area_model():
    image, _, annotations = scenes.make_textures()
    return o2p.train_areas(image, annotations, class_names={2: "smooth", 300: "=grainy()"})


@pytest.fixture(scope="session")
def object_model():
    images, instances, classes = zip(*map(scenes.make_cells, range(2)), strict=True)
    names = {2: "=even()", 7: "grainy"}
    return o2p.train_objects(
        list(images), list(classes), instances=list(instances), background=0, class_names=names
    )


@pytest.fixture(scope="session")
def region_model():
    image, instances, classes = scenes.make_cells()
    return o2p.train_regions(image, scenes.make_point_annotations(instances, classes), instances)
