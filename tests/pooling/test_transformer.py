import numpy as np
import pytest
import scenes
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils import get_tags

import napari_o2p as o2p


def test_transformer_in_a_grid_search():
    image, instances, classes = scenes.make_cells()
    samples = [(image, instances == k) for k in range(1, 17)]
    pipeline = make_pipeline(o2p.O2PTransformer("filters"), RidgeClassifier())
    search = GridSearchCV(pipeline, {"o2ptransformer__pooling": ["1avg", "log-2avg"]}, cv=2)
    assert search.fit(samples, [classes[mask][0] for _, mask in samples]).best_score_ > 0.9
    assert o2p.O2PTransformer(pyramid=2).fit_transform([image, image[:50]]).shape == (
        2,
        5 * 135 * 136 // 2,
    )


def test_feature_names_and_tags_match_the_behaviour():
    images = np.stack([scenes.make_textures(seed)[0] for seed in range(3)]).astype(float)
    transformer = o2p.O2PTransformer("filters").fit(images)
    rows, tags = transformer.transform(images), get_tags(transformer)
    frame = transformer.set_output(transform="pandas").transform(images)
    assert list(frame) == list(transformer.get_feature_names_out()) and frame.shape == rows.shape
    assert tags.input_tags.three_d_array and not tags.input_tags.two_d_array
    assert tags.transformer_tags.preserves_dtype == [rows.dtype.name]
    images[0, 5, 5] = np.nan
    assert not tags.input_tags.allow_nan
    with pytest.raises(ValueError, match="NaN"):
        transformer.transform(images)
