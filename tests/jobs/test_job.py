import pytest
import scenes

import napari_o2p as o2p


def test_a_model_for_another_job_names_the_right_function(area_model, region_model):
    image, instances, _ = scenes.make_cells()
    with pytest.raises(ValueError, match="classify"):
        o2p.segment(image, region_model)
    with pytest.raises(ValueError, match="segment"):
        o2p.classify(image, instances, area_model)
