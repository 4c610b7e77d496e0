"""Scaling: accuracy under changed illumination, fields of one class, familiarity, and its cost."""

from collections import defaultdict
from dataclasses import replace

import cases
import numpy as np
import protocols
from scipy import ndimage

import napari_o2p as o2p
from napari_o2p.images.inputs import InputSpec
from napari_o2p.images.normalization.intensity import DEFAULT_SCALING, FAMILIARITY_THRESHOLD

AREAS = tuple(dict.fromkeys((*cases.AREAS, "axon_myelin", "cracks", "isbi2012")))


def vary_illumination(image):
    """Return the image under six illuminations, by name."""
    ramp = np.linspace(0.6, 1, image.shape[1], dtype=np.float32)
    is_colour = image.ndim == 3
    return {
        "unchanged": image,
        "dimmer": 0.5 * image,
        "brighter": 1.4 * image,
        "hazy": 0.7 * image + 0.16 * image.max(),
        "uneven": image * (ramp[:, None] if is_colour else ramp),
        "tinted": image * np.float32([1.15, 0.95, 0.8] if is_colour else 0.85),
    }


def load_splits(root, case):
    splits = (cases.load_split(root, case, split) for split in ("train", "test"))
    return [replace(s, images=[image.astype(np.float32) for image in s.images]) for s in splits]


def apply_under_each_illumination(images, function):
    results = defaultdict(list)
    for image in images:
        for name, changed in vary_illumination(image).items():
            results[name].append(function(changed))
    return results


def iterate_single_class_crops(split, size=64):
    """Yield up to eight crops of each image that show a single class, with their classes."""
    rng = np.random.default_rng(0)
    for image, classes in zip(split.images, split.classes, strict=True):
        origins = rng.integers(0, np.subtract(classes.shape, size), (300, 2))
        crops = [np.s_[y : y + size, x : x + size] for y, x in origins]
        uniform = [crop for crop in crops if 0 < classes[crop].min() == classes[crop].max()]
        yield from ((image[crop], classes[crop]) for crop in uniform[:8])


def compute_fraction_error(ground_truth, predictions):
    """Return the mean absolute error of a class's fraction of an image, in percentage points."""
    values = np.unique(np.concatenate([classes[classes > 0] for classes in ground_truth]))
    pairs = [(a[a > 0], b[a > 0]) for a, b in zip(ground_truth, predictions, strict=True)]
    return 100 * np.mean([abs(np.mean(a == c) - np.mean(b == c)) for a, b in pairs for c in values])


def score_areas(root, name, scaling):
    train, test = load_splits(root, f"areas/{name}")
    options = {"channel_axis": train.channel_axis, "scaling": scaling}
    model = o2p.train_areas(train.images, train.scribbles, **options)

    def predict_labels(image):
        return o2p.segment(image, model).labels

    results = apply_under_each_illumination(test.images, predict_labels)
    row = {key: cases.compute_mean_iou(test.classes, labels) for key, labels in results.items()}
    crops = iterate_single_class_crops(test)
    row["one class"] = np.mean([predict_labels(crop) == classes for crop, classes in crops])
    row["fraction error"] = compute_fraction_error(test.classes, results["unchanged"])
    return row


def score_objects(root, name, scaling):
    """Train on a hundred outlines."""
    train, test = load_splits(root, f"objects/{name}")
    images, annotations = protocols.sample_hundred_outlines(train)
    options = {"channel_axis": train.channel_axis, "scaling": scaling, "background": 1}
    model = o2p.train_objects(images, instances=annotations, **options)
    results = apply_under_each_illumination(test.images, lambda a: o2p.segment(a, model).instances)
    return {key: protocols.compute_split_f1(test, labels) for key, labels in results.items()}


def score_assessment(root, name, scaling):
    """Return the mean IoU that `assess` estimates from some images' strokes, and the true one."""
    train, test = load_splits(root, f"areas/{name}")
    row = {}
    for count, scored, key in ((1, train.take_first(1), "that image"), (4, test, "test images")):
        subset = train.take_first(count)
        trainer = o2p.AreaTrainer(subset.images, channel_axis=train.channel_axis, scaling=scaling)
        model = trainer.train(subset.scribbles)
        known = [classes * np.isin(classes, model.classes) for classes in scored.classes]
        row[f"estimate from {count}"] = trainer.assess(subset.scribbles).mean_iou
        row[key] = cases.compute_mean_iou(
            known, [o2p.segment(a, model).labels for a in scored.images]
        )
    return row


def measure_cost(root, name, scaling):
    """Alternate between `scaling` and frozen scaling, so that both meet the same load."""
    train, test = load_splits(root, f"areas/{name}")
    models = [
        o2p.train_areas(train.images, train.scribbles, channel_axis=train.channel_axis, scaling=s)
        for s in (scaling, "frozen")
    ]
    seconds = [
        [cases.time_call(o2p.segment, a, m, repeats=5)[1] for m in models] for a in test.images
    ]
    actual, frozen = 1000 * np.mean(seconds, axis=0)
    return {f"{scaling}, ms": actual, "frozen, ms": frozen, "ratio": actual / frozen}


def score_familiarity(root, case, scaling, test_images):
    """Return the fractions of images that are flagged, converting between grey and colour."""
    train = load_splits(root, case)[0]
    inputs = InputSpec.from_images(
        [o2p.Image(image, train.channel_axis) for image in train.images], None, scaling
    )

    def is_flagged(image):
        if train.channel_axis is None and image.ndim == 3:
            image = image.mean(axis=2)
        elif train.channel_axis is not None and image.ndim == 2:
            image = np.dstack([image] * 3)
        (frame,) = inputs.get_frames(o2p.Image(image, train.channel_axis), check_range=False)
        return frame.familiarity < FAMILIARITY_THRESHOLD

    groups = {
        "same case": test_images[case],
        "other cases": [a for key in test_images if key != case for a in test_images[key][:4]],
        "blurred": [ndimage.gaussian_filter(a, 2.5, axes=(0, 1)) for a in test_images[case]],
    }
    return {key: np.mean([is_flagged(image) for image in images]) for key, images in groups.items()}


def print_table(names, compute_row):
    rows = {}
    for name in names:
        rows[name] = compute_row(name)
        if len(rows) == 1:
            print("case", *rows[name], sep=" | ")
        print(name, *(f"{value:.3f}" for value in rows[name].values()), sep=" | ", flush=True)
    means = np.mean([list(row.values()) for row in rows.values()], axis=0)
    print("mean", *(f"{value:.3f}" for value in means), sep=" | ")


if __name__ == "__main__":
    parts = {
        "areas": (AREAS, score_areas),
        "objects": (protocols.OBJECTS, score_objects),
        "quality": (AREAS, score_assessment),
        "cost": (AREAS, measure_cost),
    }
    parser = cases.create_parser(__doc__)
    parser.add_argument("part", choices=[*parts, "familiarity"])
    parser.add_argument("--scaling", default=DEFAULT_SCALING)
    options = parser.parse_args()
    root, scaling = options.data, options.scaling
    if options.part in parts:
        names, function = parts[options.part]
        print_table(names, lambda name: function(root, name, scaling))
    else:
        names = [f"areas/{name}" for name in cases.AREAS]
        names += [f"objects/{name}" for name in protocols.PRETRAINING_CASES]
        test_images = {case: load_splits(root, case)[1].images for case in names}
        print_table(names, lambda case: score_familiarity(root, case, scaling, test_images))
