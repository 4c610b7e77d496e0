"""What DINOv2 adds to each job, what pooling adds to its mean, and what it costs.

Needs the deep extra. On 2 cores, speed and areas take about a minute, and the others several.
"""

from contextlib import contextmanager
from unittest import mock

import cases
import numpy as np
import timm
import torch

import napari_o2p as o2p
from napari_o2p.features.backbone import KNOWN_BACKBONES
from napari_o2p.jobs.regions.training import RegionTrainer
from napari_o2p.learning import tokens

DINOV2 = {"pretrained": "dinov2", "device": "cpu"}


@contextmanager
def without_pooling():
    """Give the token classifier the same tokens, but no second-order statistics."""
    pool = tokens._pool_tokens
    with mock.patch.object(tokens, "_pool_tokens", lambda *arguments: 0 * pool(*arguments)):
        yield


def print_row(name, values):
    print(name, *(f"{value:.3f}" for value in values), sep=" | ", flush=True)
    return values


def compare_variants(evaluate_model):
    """Evaluate without DINOv2, with its tokens alone, and with their pooling too."""
    with without_pooling():
        unpooled = evaluate_model(**DINOV2)
    return evaluate_model(), unpooled, evaluate_model(**DINOV2)


def benchmark_areas(root):
    def compare_case(name):
        train, test = (
            cases.load_split(root, f"areas/{name}", split) for split in ("train", "test")
        )

        def evaluate_model(**options):
            axis = train.channel_axis
            model = o2p.train_areas(train.images, train.scribbles, channel_axis=axis, **options)
            return cases.compute_mean_iou(
                test.classes, [o2p.segment(x, model).labels for x in test.images]
            )

        return print_row(name, compare_variants(evaluate_model))

    print("areas, mean IoU | without pretrained | with tokens | with tokens and their pooling")
    print_row("mean", np.mean([compare_case(name) for name in cases.AREAS], axis=0))


def benchmark_objects(root):
    train, test = (cases.load_split(root, "objects/msrc", split) for split in ("train", "test"))
    labels = {"instances": train.instances, "background": 1, "channel_axis": -1}

    def evaluate_model(**options):
        model = o2p.train_objects(train.images, train.classes, **labels, **options)
        return cases.compute_mean_iou(
            test.classes, [o2p.segment(x, model).labels for x in test.images]
        )

    print("objects, mean IoU | without pretrained | with tokens | with tokens and their pooling")
    print_row("msrc", compare_variants(evaluate_model))


def benchmark_regions(root):
    from regions import get_region_classes
    from sklearn.metrics import balanced_accuracy_score

    train, test = (cases.load_split(root, "regions/msrc", split) for split in ("train", "test"))
    trainer = RegionTrainer(train.images, train.instances, channel_axis=-1, **DINOV2)
    test_cache = RegionTrainer(test.images, test.instances, channel_axis=-1, memory=8 << 30)
    test_cache.inputs = trainer.inputs  # so that the test regions are described once
    train_classes, test_classes = get_region_classes(train), get_region_classes(test)
    ids = [np.unique(array[array > 0]) for array in train.instances]
    select_descriptors = trainer._select_descriptors

    def sample_annotations(seed):
        rng, is_selected = np.random.default_rng(seed), np.zeros(len(train_classes), bool)
        for value in np.unique(train_classes):
            is_selected[rng.permutation(np.flatnonzero(train_classes == value))[:5]] = True
        split = np.split(is_selected, np.cumsum([len(array) for array in ids]))
        parts = zip(train.classes, train.instances, ids, split, strict=False)
        return [
            classes * np.isin(instances, region_ids[mask])
            for classes, instances, region_ids, mask in parts
        ]

    def evaluate_model(annotations, blocks):
        with mock.patch.object(
            trainer, "_select_descriptors", lambda argument: select_descriptors(argument)[blocks]
        ):
            model = trainer.train(annotations)
        pairs = zip(test.images, test.instances, strict=True)
        predictions = [o2p.classify(*pair, model, reuse=test_cache).classes for pair in pairs]
        return balanced_accuracy_score(test_classes, np.concatenate(predictions))

    print(
        "regions, mean class accuracy | without pretrained | mean | pooled | mean and pooled | all"
    )
    block_subsets = [np.s_[:-2], np.s_[-1:], np.s_[-2:-1], np.s_[-2:], np.s_[:]]
    print_row("all regions", [evaluate_model(train.classes, blocks) for blocks in block_subsets])
    print_row(
        "5 a class",
        np.mean(
            [
                [evaluate_model(sample_annotations(n), blocks) for blocks in block_subsets]
                for n in range(5)
            ],
            0,
        ),
    )


def benchmark_speed(root):
    split = cases.load_split(root, "areas/dubai", "train")
    model = o2p.train_areas(split.images[0], split.scribbles[0], channel_axis=-1, **DINOV2)
    rng = np.random.default_rng(0)
    new_images = [np.roll(split.images[0], rng.integers(1, 500, 2), (0, 1)) for _ in range(6)]
    o2p.segment(new_images[0], model)
    segment_seconds = min(cases.time_call(o2p.segment, image, model)[1] for image in new_images[1:])
    network = timm.create_model(KNOWN_BACKBONES["dinov2"].architecture, pretrained=True).eval()
    with torch.inference_mode():
        network_seconds = cases.time_call(
            network.forward_features, torch.rand(1, 3, 518, 518), repeats=5
        )[1]
    print(
        f"512 x 512: {segment_seconds:.2f} s; "
        f"the network alone at full resolution takes {network_seconds:.2f} s"
    )

    collages = [
        np.vstack([np.hstack(x[2:4]), np.hstack(x[4:6])]) for x in (split.images, split.scribbles)
    ]
    for side in (512, 1024):
        image, annotations = (array[:side, :side].copy() for array in collages)
        trainer = o2p.AreaTrainer(image, channel_axis=-1, **DINOV2)

        def apply_stroke(top, image=image, annotations=annotations, trainer=trainer):
            annotations[top : top + 4, 100:200] = 3
            return o2p.segment(image, trainer.train(annotations), reuse=trainer).labels

        seconds = cases.time_each_call(apply_stroke, range(0, 50, 5))[1]
        print(f"apply_stroke to labels, {side} x {side}: {seconds:.3f} s")


if __name__ == "__main__":
    parts = {
        "speed": benchmark_speed,
        "areas": benchmark_areas,
        "regions": benchmark_regions,
        "objects": benchmark_objects,
    }
    parser = cases.create_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    for name in arguments.only:
        parts[name](arguments.data)
