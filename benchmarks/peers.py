"""Common alternatives to O2P, with default settings on all cores."""

import numpy as np
from scipy import ndimage
from skimage.feature import multiscale_basic_features
from skimage.segmentation import find_boundaries, watershed
from sklearn.ensemble import RandomForestClassifier


def compute_pixel_features(image, channel_axis):
    stack = multiscale_basic_features(image, channel_axis=channel_axis)
    return stack.reshape(-1, stack.shape[-1])


class Forest:
    """scikit-image's trainable segmentation, the method of ilastik."""

    def __init__(self, images, labels, channel_axis, tree_count=100, **options):
        self.channel_axis = channel_axis
        pairs = list(zip(images, labels, strict=True))
        rows = [
            compute_pixel_features(image, channel_axis)[annotations.ravel() > 0]
            for image, annotations in pairs
        ]
        self.forest = RandomForestClassifier(tree_count, n_jobs=-1, random_state=0, **options)
        self.forest.fit(
            np.concatenate(rows),
            np.concatenate([annotations[annotations > 0] for annotations in labels]),
        )

    def predict_probabilities(self, image):
        shape = image.shape if self.channel_axis is None else image.shape[:-1]
        return self.forest.predict_proba(compute_pixel_features(image, self.channel_axis)).reshape(
            *shape, -1
        )

    def __call__(self, image):
        return self.forest.classes_[self.predict_probabilities(image).argmax(axis=-1)]


class ForestWatershed:
    """A forest for background, classes and outlines, then a watershed from the objects' cores."""

    def __init__(self, split):
        rng, labels = np.random.default_rng(0), []
        for classes, instances in zip(split.classes, split.instances, strict=True):
            outlines = find_boundaries(instances, mode="inner")
            if instances.ndim == 3 and not classes.all():  # only some slices are annotated
                outlines = np.array(
                    [find_boundaries(labels_2d, mode="inner") for labels_2d in instances]
                )
            pixel_classes = np.where(outlines, 255, classes)
            labels.append(
                pixel_classes
                * (
                    rng.random(pixel_classes.shape)
                    < 120_000 / len(split.images) / np.count_nonzero(pixel_classes)
                )
            )
        self.pixels = Forest(split.images, labels, split.channel_axis, 50, min_samples_leaf=3)
        areas = np.concatenate(
            [np.bincount(instances.ravel())[1:] for instances in split.instances]
        )
        self.min_core_area = np.percentile(areas[areas > 0], 10) / 3

    def __call__(self, image):
        probabilities = np.moveaxis(self.pixels.predict_probabilities(image), -1, 0)
        background, outline = (
            probabilities[0] * (self.pixels.forest.classes_[0] == 1),
            probabilities[-1],
        )
        cores = ndimage.label(background + outline < 0.5)[0]
        cores[np.bincount(cores.ravel())[cores] <= self.min_core_area] = 0
        return self.pixels.forest.classes_[probabilities[:-1].argmax(axis=0)], watershed(
            outline, cores, mask=background < 0.5
        )
