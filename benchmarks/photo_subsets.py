"""Objects with DINOv2 on small subsets of msrc, against logistic regression on the same tokens.

Needs the deep extra. Each subset trains on a few images of the training split, and is scored on
all images of the test split that contain only its classes.
"""

from dataclasses import replace

import cases
import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import napari_o2p as o2p
from napari_o2p.images.tiles import make_full_slices

# The label for each of msrc's classes, and the number of training images for each label.
SUBSETS = {
    "cow": ({5: 5}, 12),
    "person": ({12: 23, 23: 23}, 12),  # face and body
    "cat and dog": ({21: 21, 22: 22}, 7),
}
PENALTIES = (1, 100)  # scikit-learn's default, and a stronger one that scores higher


def select_images(split, class_map):
    """Return the (image, classes, instances) whose objects are all in `class_map`, relabelled."""
    lookup = np.arange(256, dtype=np.uint8)
    lookup[list(class_map)] = list(class_map.values())
    return [
        (image, lookup[classes], instances)
        for image, classes, instances in zip(
            split.images, split.classes, split.instances, strict=True
        )
        if set() < set(np.unique(classes[classes > 1])) <= set(class_map)
    ]


def sample_images(examples, count_per_label):
    order = np.random.default_rng(0).permutation(len(examples))
    labels = [examples[index][1].max() for index in order]
    return [
        examples[index]
        for position, index in enumerate(order)
        if labels[:position].count(labels[position]) < count_per_label
    ]


def compute_tokens(model, image):
    """Return the tokens that `model` uses for `image`, and the slices that cover it."""
    (frame,) = model.get_frames(o2p.Image(image, -1))
    feature, slices = model.pretrained.classifier.feature, make_full_slices(frame.shape)
    return feature.compute_tokens(feature.read_crop(frame, slices, (1, 1)), slices), slices


def predict_by_regression(model, train, test_images, penalty):
    """Fit the label at each token's centre, and interpolate the probabilities to pixels."""
    samples, targets = [], []
    for image, classes, _ in train:
        tokens = compute_tokens(model, image)[0]
        labels = classes[*(slice(side // 2, None, side) for side in tokens.cell_shape)]
        samples.append(tokens.values[make_full_slices(labels.shape)][labels > 0])
        targets.append(labels[labels > 0])
    pipeline = make_pipeline(StandardScaler(), LogisticRegression(alpha=penalty))
    pipeline.fit(np.concatenate(samples), np.concatenate(targets))
    predictions = []
    for image in test_images:
        tokens, slices = compute_tokens(model, image)
        *grid_shape, feature_count = tokens.values.shape
        probabilities = pipeline.predict_proba(tokens.values.reshape(-1, feature_count))
        grid = replace(tokens, values=probabilities.astype(np.float32).reshape(*grid_shape, -1))
        predictions.append(pipeline.classes_[grid.interpolate_over_slices(slices).argmax(axis=0)])
    return predictions


def evaluate_subset(train_split, test_split, class_map, count_per_label):
    """Return the mean IoU with DINOv2, and that of logistic regression at each penalty."""
    train = sample_images(select_images(train_split, class_map), count_per_label)
    images, classes, instances = map(list, zip(*train, strict=True))
    if len(set(class_map.values())) < len(class_map):
        instances = None  # the parts of a person are separate instances
    model = o2p.train_objects(
        images, classes, instances=instances, background=1, channel_axis=-1, pretrained="dinov2"
    )
    test_images, test_classes, _ = zip(*select_images(test_split, class_map), strict=True)
    results = [[o2p.segment(image, model).labels for image in test_images]]
    results += [predict_by_regression(model, train, test_images, value) for value in PENALTIES]
    return [cases.compute_mean_iou(test_classes, predictions) for predictions in results]


if __name__ == "__main__":
    root = cases.create_parser(__doc__).parse_args().data
    splits = [cases.load_split(root, "objects/msrc", split) for split in ("train", "test")]
    print("mean IoU | O2P", *(f"regression, penalty {value}" for value in PENALTIES), sep=" | ")
    for name, subset in SUBSETS.items():
        scores = evaluate_subset(*splits, *subset)
        print(name, *(f"{score:.3f}" for score in scores), sep=" | ", flush=True)
