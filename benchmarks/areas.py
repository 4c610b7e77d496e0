"""The areas job against scikit-image's filters and forest: accuracy, speed, live updates and 3D."""

import cases
import numpy as np
import peers

import napari_o2p as o2p


def compare_with_forest(root, name, overlays):
    train, test = (cases.load_split(root, f"areas/{name}", split) for split in ("train", "test"))
    channel_axis = train.channel_axis
    model, train_seconds = cases.time_call(
        o2p.train_areas, train.images, train.scribbles, channel_axis=channel_axis, repeats=2
    )
    predictions, segment_seconds = cases.time_each_call(
        lambda image: o2p.segment(image, model).labels, test.images
    )
    forest, forest_train_seconds = cases.time_call(
        peers.Forest, train.images, train.scribbles, channel_axis
    )
    forest_predictions, forest_segment_seconds = cases.time_each_call(forest, test.images)
    unpooled_model = o2p.AreaTrainer(train.images, channel_axis=channel_axis).train(
        train.scribbles, pooled=False
    )
    unpooled = [o2p.segment(image, unpooled_model).labels for image in test.images]

    pairs = list(zip(train.images, train.scribbles, strict=True))
    single_image = [
        o2p.segment(image, o2p.train_areas(image, annotations, channel_axis=channel_axis)).labels
        for image, annotations in pairs
    ]
    forest_single_image = [
        peers.Forest([image], [annotations], channel_axis)(image) for image, annotations in pairs
    ]
    if overlays:
        from napari_o2p.io.overlay import write_overlay

        worst_index = np.argmin(
            [
                cases.compute_mean_iou([a], [b])
                for a, b in zip(test.classes, predictions, strict=True)
            ]
        )
        write_overlay(
            overlays / f"{name}.png",
            o2p.Image(test.images[worst_index], channel_axis),
            test.classes[worst_index],
            predictions[worst_index],
        )
    scores = [
        cases.compute_mean_iou(test.classes, labels)
        for labels in (predictions, unpooled, forest_predictions)
    ]
    scores += [
        cases.compute_mean_iou(train.classes, labels)
        for labels in (single_image, forest_single_image)
    ]
    print(
        name,
        *(f"{score:.3f}" for score in scores),
        f"{segment_seconds:.3f} s ({forest_segment_seconds / segment_seconds:.1f}x)",
        f"{train_seconds:.2f} s ({forest_train_seconds / train_seconds:.0f}x)",
        sep=" | ",
        flush=True,
    )
    return scores


def time_live_update(root):
    split = cases.load_split(root, "areas/dubai", "train")
    image, annotations = (
        np.vstack([np.hstack(x[2:4]), np.hstack(x[4:6])]) for x in (split.images, split.scribbles)
    )
    trainer = o2p.AreaTrainer(image, channel_axis=-1)

    def add_stroke(row):
        annotations[row : row + 4, 100:200] = 3
        return o2p.segment(image, trainer.train(annotations), reuse=trainer).labels

    seconds = cases.time_each_call(add_stroke, range(0, 50, 5))[1]
    print(f"stroke to labels on {image.shape}: {seconds:.3f} s")


def score_volumes(root):
    directory, spacing = root / "volumes" / "embryo3d", (2.18, 1, 1)
    images, ground_truths = (
        [o2p.read_labels(p) for p in sorted((directory / k).iterdir())]
        for k in ("images", "classes")
    )
    for training_index in (0, 1):
        annotations = np.zeros_like(ground_truths[training_index])
        slices = np.linspace(0, len(annotations), 7).astype(int)[1:-1]
        annotations[slices] = ground_truths[training_index][slices]
        image, ground_truth = images[1 - training_index], ground_truths[1 - training_index]
        result, seconds = cases.time_call(
            o2p.segment,
            image,
            o2p.train_areas(images[training_index], annotations, spacing=spacing),
            repeats=2,
        )
        forest = peers.Forest([images[training_index]], [annotations], None)(image)
        scores = [
            cases.compute_mean_iou([ground_truth], [labels]) for labels in (result.labels, forest)
        ]
        print(
            f"embryo3d, 5 slices of one volume: mIoU {scores[0]:.3f} in {seconds:.2f} s (forest "
            f"{scores[1]:.3f})"
        )


if __name__ == "__main__":
    parser = cases.create_parser(__doc__)
    parser.add_argument(
        "--overlays", type=cases.Path, help="a directory for each case's worst image"
    )
    options = parser.parse_args()
    print(
        "case | O2P | without pooling | forest | one image: O2P | one image: forest | segment | "
        "train"
    )
    rows = [compare_with_forest(options.data, name, options.overlays) for name in cases.AREAS]
    print("mean", *(f"{score:.3f}" for score in np.mean(rows, axis=0)), sep=" | ")
    time_live_update(options.data)
    score_volumes(options.data)
