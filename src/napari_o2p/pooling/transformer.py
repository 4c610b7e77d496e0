"""`describe` as a scikit-learn transformer."""

from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from napari_o2p.images.image import as_images
from napari_o2p.images.inputs import InputSpec
from napari_o2p.kernels import parallel
from napari_o2p.pooling.describe import describe
from napari_o2p.regions import Regions


class O2PTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """One descriptor for each sample, for use in `Pipeline` and `GridSearchCV`.

    A sample is an image, or an ``(image, mask)`` tuple for one region of an image. Fitting learns
    only the intensity range, and the number of columns for ``get_feature_names_out``. The
    parameters are those of `describe`.

    Attributes
    ----------
    intensity_range_ : (low, high)
    """

    def __init__(
        self,
        features: Any = "esift",
        *,
        pooling: str = "log-2avg",
        ground: bool = False,
        pyramid: int = 1,
        power: float = 0.75,
        ridge: float = 1e-3,
        step: int = 4,
        channel_axis: int | None = None,
        workers: int | None = None,
    ) -> None:
        self.features = features
        self.pooling = pooling
        self.ground = ground
        self.pyramid = pyramid
        self.power = power
        self.ridge = ridge
        self.step = step
        self.channel_axis = channel_axis
        self.workers = workers

    def fit(self, X: Any, y: Any = None) -> O2PTransformer:
        samples = list(X)
        images = [sample[0] if isinstance(sample, tuple) else sample for sample in samples]
        spec = InputSpec.from_images(as_images(images, channel_axis=self.channel_axis))
        self.intensity_range_ = spec.intensity.low, spec.intensity.high
        self._n_features_out = self._describe_samples(samples[:1]).shape[1]
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.three_d_array = False, True
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags

    def transform(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        if not len(X):
            return np.empty((0, self._n_features_out), np.float32)
        return self._describe_samples(X)

    def _describe_samples(self, X: Any) -> np.ndarray:
        options = self.get_params() | {"intensity_range": self.intensity_range_, "workers": None}
        samples = [sample if isinstance(sample, tuple) else (sample, None) for sample in X]
        # Regions of one image are described together, which shares its features.
        groups: dict[tuple[int, bool], list[int]] = {}
        for n, (image, mask) in enumerate(samples):
            groups.setdefault((id(image), mask is None), []).append(n)

        def describe_group(group: list[int]) -> np.ndarray:
            image, mask = samples[group[0]]
            regions = None if mask is None else Regions.from_masks([samples[n][1] for n in group])
            return describe(image, regions, **options)

        first_group, *other_groups = groups.values()
        with parallel.execution_context(self.workers):
            first_rows = describe_group(first_group)
            out = np.empty((len(samples), first_rows.shape[1]), np.float32)
            out[first_group] = first_rows
            parallel.map_in_threads(
                lambda group: out.__setitem__(group, describe_group(group)), other_groups
            )
        return out
