"""The objects job by the protocols of protocols.py: a row for each case, and their mean."""

from contextlib import nullcontext

import cases
import numpy as np
import peers
import protocols
from ablations import ABLATIONS

import napari_o2p as o2p

MIN_ERROR_COUNT = 25  # of a trial, for its correction curve to be computed
REGRESSION_ERROR_COUNT = 3  # a gesture that adds at least this many errors is a regression


def print_table(score_case, names, options):
    """Print the dict that ``score_case(name, options)`` returns for each case, then the means."""

    def print_row(title, scores):
        print(
            f"  {title:14}", *(f"{key} {value:.3f} " for key, value in scores.items()), flush=True
        )

    rows = []
    for name in names:
        if scores := score_case(name, options):
            rows.append(scores)
            print_row(name, scores)
    if len(rows) > 1:
        print_row("mean", {key: np.mean([row[key] for row in rows]) for key in rows[0]})


def load_split(name, split, options):
    return cases.load_split(options.data, f"objects/{name}", split)


def load_trials(name, options, **arguments):
    return protocols.make_trials(load_split(name, "test", options), **arguments)


def train_or_none(train, *arguments, **keywords):
    """Return the model, or None if it detects nothing in its training images."""
    try:
        return train(*arguments, background=protocols.BACKGROUND, **keywords)
    except ValueError as error:
        if "Training failed" not in str(error):
            raise
        return None


def train_on_trial(trial):
    arguments = {"instances": trial.annotations, "channel_axis": trial.channel_axis}
    return train_or_none(o2p.train_objects, trial.image, **arguments)


def detect_objects(image, model, **arguments):
    """Return the instances. With no model, nothing is detected in a 2D image."""
    if model is None:
        return np.zeros(image.shape[:2], np.int32)
    return o2p.segment(image, model, **arguments).instances


def score_split(split, model):
    results = [detect_objects(image, model) for image in split.images]
    return protocols.compute_split_f1(split, results)


def train_forest(images, annotations):
    classes = [labels.clip(max=2) for labels in annotations]
    instances = [labels * (labels > protocols.BACKGROUND) for labels in annotations]
    return peers.ForestWatershed(cases.Split(images, classes, instances, []))


def score_forest(split, forest):
    return protocols.compute_split_f1(split, [forest(image)[1] for image in split.images])


def score_generalist(name, options):
    """No annotation and no size, on the test split."""
    test, model = load_split(name, "test", options), o2p.load_generalist()
    results = [
        detect_objects(image, model, channel_axis=test.channel_axis) for image in test.images
    ]
    return {"F1": protocols.compute_split_f1(test, results)}


def score_ten(name, options):
    """Ten outlines: on the other objects of the same image, and on other images."""
    other_images = load_split(name, "train", options).take_first(protocols.OTHER_IMAGE_COUNT)
    scores = {"F1": [], "other images": []}
    for index, trial in enumerate(load_trials(name, options)):
        model = train_on_trial(trial)
        scores["F1"].append(trial.compute_f1(detect_objects(trial.image, model)))
        if index < protocols.OTHER_IMAGE_TRIAL_COUNT:
            scores["other images"].append(score_split(other_images, model))
        if options.peers:
            detected = train_forest([trial.image], [trial.annotations])(trial.image)[1]
            scores.setdefault("forest", []).append(trial.compute_f1(detected))
    return {key: np.mean(values) for key, values in scores.items()}


def score_hundred(name, options):
    """A hundred outlines in the training split, on the test split."""
    train, test = (load_split(name, split, options) for split in ("train", "test"))
    images, annotations = protocols.sample_hundred_outlines(train)
    arguments = {"instances": annotations, "channel_axis": train.channel_axis}
    scores = {"F1": score_split(test, train_or_none(o2p.train_objects, images, **arguments))}
    if options.peers:
        scores["forest"] = score_forest(test, train_forest(images, annotations))
    return scores


def score_full(name, options):
    """The full masks of the training split, on the test split."""
    train, test = (load_split(name, split, options) for split in ("train", "test"))
    arguments = {"instances": train.instances, "channel_axis": train.channel_axis}
    model, training_seconds = cases.time_call(
        o2p.train_objects, train.images, train.classes, background=1, **arguments
    )

    def segment_image(image):
        result = o2p.segment(image, model)
        return result.labels, result.instances

    results, seconds = cases.time_each_call(segment_image, test.images)
    labels, instances = zip(*results, strict=True)
    scores = {
        "F1": protocols.compute_split_f1(test, instances),
        "AP50": protocols.compute_average_precision(test, instances, 0.5),
        "AP75": protocols.compute_average_precision(test, instances, 0.75),
        "mIoU": cases.compute_mean_iou(test.classes, labels),
        "training s": training_seconds,
        "s/image": seconds,
    }
    if options.peers:
        results, scores["forest s/image"] = cases.time_each_call(
            peers.ForestWatershed(train), test.images
        )
        scores["forest F1"] = protocols.compute_split_f1(test, [result[1] for result in results])
    return scores


def score_clicks(name, options):
    """The IoU of one click, with no size or model."""
    scores = {}
    for trial in load_trials(name, options, image_count=protocols.CLICK_TRIAL_COUNT):
        targets, size = protocols.sample_clicks(trial)
        hints = {"IoU": {}}
        if options.all:
            hints |= {
                "with size": {"object_size": size},
                "with model": {"model": train_on_trial(trial)},
            }
        for title, hint in hints.items():
            picker = o2p.ObjectPicker(trial.image, channel_axis=trial.channel_axis, **hint)
            for point, mask in targets:
                picked, seconds = cases.time_call(picker.pick, [point])
                scores.setdefault(title, []).append((picked & mask).sum() / (picked | mask).sum())
                scores.setdefault("s/click", []).append(seconds)
    return {key: np.mean(values) for key, values in scores.items()}


def make_window_update(trial):
    """Return the function from annotations and rejections to what the window shows."""
    trainer = o2p.ObjectTrainer(trial.image, channel_axis=trial.channel_axis)

    def update_result(annotations, rejections=None):
        model = train_or_none(trainer.train, instances=annotations, rejections=rejections)
        if model is None:
            return annotations * (annotations > protocols.BACKGROUND)
        arguments = {"corrections": annotations, "rejections": rejections, "reuse": trainer}
        return detect_objects(trial.image, model, **arguments)

    return update_result


def score_corrections(name, options):
    """Twenty gestures on ten-outline trials with many errors. The mean is over cases."""
    curves = []
    for trial in load_trials(name, options):
        curve = protocols.compute_correction_curve(
            trial,
            make_window_update(trial),
            use_rejections=options.rejections,
            min_error_count=MIN_ERROR_COUNT,
        )
        if curve is not None:
            print("    errors:", *curve)
            curves.append(curve)
        if len(curves) == options.curves:
            break
    if not curves:
        return {}
    changes = np.diff(curves)
    return {
        "fraction of regressions": np.mean(changes >= REGRESSION_ERROR_COUNT),
        "errors removed per gesture": -changes.mean(),
    }


def score_volumes(name, options):
    """The F1 in 3D, from full masks and from three annotated slices."""
    train, spacing = cases.load_volumes(options.data, name, "train")
    test, scores = cases.load_volumes(options.data, name, "test")[0], {}
    for title, annotations in (
        ("full masks", [labels.astype(np.int32) + 1 for labels in train.instances]),
        ("three slices", list(map(protocols.annotate_three_slices, train.instances))),
    ):
        model = o2p.train_objects(
            train.images, instances=annotations, background=1, spacing=spacing
        )
        scores[title], seconds = cases.time_call(score_split, test, model)
        scores[f"{title} s/volume"] = seconds / len(test.images)
        if options.peers:
            scores[f"{title} forest"] = score_forest(test, train_forest(train.images, annotations))
    return scores


def score_live(name, options):
    """The time from one more outline to the objects of a 512 x 512 image."""
    trial = load_trials(name, options, outline_count=11)[0]
    update_result = make_window_update(trial)
    update_result(trial.annotations * (trial.annotations < trial.annotations.max()))
    return {"s": cases.time_call(update_result, trial.annotations, repeats=3)[1]}


# For each part: its function, and its cases if they are not those of --cases.
PARTS = {
    "generalist": (score_generalist, None),
    "ten": (score_ten, None),
    "hundred": (score_hundred, None),
    "full": (score_full, None),
    "clicks": (score_clicks, None),
    "stardist": (score_full, ["stardist_dsb"]),
    "corrections": (score_corrections, None),
    "volumes": (score_volumes, protocols.VOLUMES),
    "photos": (score_full, ["msrc"]),
    "live": (score_live, ["usiigaci"]),
}

if __name__ == "__main__":
    parser = cases.create_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--cases", nargs="+", default=protocols.OBJECTS)
    parser.add_argument("--ablate", choices=ABLATIONS, help="train without this part")
    parser.add_argument("--peers", action="store_true", help="also score a forest and watershed")
    parser.add_argument("--all", action="store_true", help="also click with a size, and a model")
    parser.add_argument("--curves", type=int, default=1, help="correction curves for each case")
    parser.add_argument(
        "--rejections", action="store_true", help="delete by rejecting, not by marking background"
    )
    options = parser.parse_args()
    with ABLATIONS.get(options.ablate, nullcontext)():
        for part in options.only:
            score_case, names = PARTS[part]
            print(f"{part}: {score_case.__doc__}")
            print_table(score_case, names or options.cases, options)
