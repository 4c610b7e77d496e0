"""Reading the benchmark data, and the scores and timing that the benchmarks share.

The data directory holds ``<task>/<name>/<train|test>/{images,classes,instances,scribbles}/``, with
files paired by their order. In ``classes``, 0 is void. docs/benchmarks.md names the sources.
"""

import argparse
import json
import resource
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import napari_o2p.proposals
from napari_o2p import read_image, read_labels
from napari_o2p.learning.metrics import Quality, compute_confusion, compute_f1, count_matches

O2P = Path(sys.executable).with_name("o2p")
AREAS = ("dubai", "nasa_ebc", "uhcs", "vnc", "wbc2")
MSRC_STUFF = (2, 3, 4, 8, 11, 20)  # building, grass, tree, sky, water and road


@dataclass
class Split:
    images: list
    classes: list
    instances: list
    scribbles: list

    @property
    def channel_axis(self):
        return -1 if self.images[0].ndim > self.classes[0].ndim else None

    def take_first(self, count):
        return Split(*(items[:count] for items in vars(self).values()))


def create_parser(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="the directory of benchmark cases")
    return parser


def load_split(root, case, split):
    """Load a split. ``objects/msrc`` is ``regions/msrc`` with its "stuff" as background."""
    directory = root / case.replace("objects/msrc", "regions/msrc") / split
    images = [read_image(path).data for path in sorted((directory / "images").iterdir())]
    subdirectories = ("classes", "instances", "scribbles")
    data = Split(
        images,
        *([read_labels(p) for p in sorted((directory / k).glob("*"))] for k in subdirectories),
    )
    if case == "objects/msrc":
        is_stuff = [np.isin(classes, MSRC_STUFF) for classes in data.classes]
        data.classes = [np.where(s, 1, c) for s, c in zip(is_stuff, data.classes, strict=True)]
        data.instances = [np.where(s, 0, i) for s, i in zip(is_stuff, data.instances, strict=True)]
    return data


def load_volumes(root, name, split):
    """Load a split of ``volumes/<name>``, and its voxel size."""
    directory = root / "volumes" / name
    images, instances = (
        [read_labels(path) for path in sorted((directory / split / subdirectory).glob("*.tif"))]
        for subdirectory in ("images", "instances")
    )
    spacing = json.loads((directory / "meta.json").read_text())["voxel_size_zyx"]
    return Split(images, [1 + (labels > 0) for labels in instances], instances, []), tuple(spacing)


def store_networks(file, **networks):
    """Write networks where `napari_o2p.proposals.pretrained_weights` reads them."""
    layers_by_name = {
        name: [layer.astype(float).round(4).tolist() for layer in (n.first, n.second, n.last)]
        for name, n in networks.items()
    }
    directory = Path(napari_o2p.proposals.__file__).with_name("networks")
    (directory / f"{file}.json").write_text(
        json.dumps(layers_by_name, separators=(",", ":")) + "\n"
    )


def compute_mean_iou(ground_truth, predicted):
    table = sum(
        compute_confusion(a[a > 0], b[a > 0], 256)
        for a, b in zip(ground_truth, predicted, strict=True)
    )
    return Quality(tuple(range(256)), table).mean_iou


def compute_instance_f1(split, predicted):
    triples = zip(split.instances, split.classes, predicted, strict=True)
    return compute_f1(
        sum(count_matches(a * (known > 0), b * (known > 0)) for a, known, b in triples)
    )


def compute_ious(regions, instances, classes):
    """Return the (regions, objects) IoU, excluding void pixels."""
    ground_truth = np.where(classes > 0, instances.astype(int) + 1, 0)
    areas = np.bincount(ground_truth.ravel(), minlength=2)
    intersections = regions.count_overlaps(ground_truth, len(areas)).toarray()
    union = intersections[:, 1:].sum(axis=1, keepdims=True) + areas - intersections
    return (intersections / np.maximum(union, 1))[:, 2:][:, areas[2:] > 0]


def time_call(function, *arguments, repeats=1, **options):
    """Call `function` `repeats` times; return its result and the minimum time in seconds."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = function(*arguments, **options)
        seconds.append(time.perf_counter() - start)
    return result, min(seconds)


def time_each_call(function, items):
    """Return the results and the mean time in seconds, after one warm-up call."""
    function(items[0])
    results, seconds = time_call(lambda: [function(item) for item in items])
    return results, seconds / len(items)


def get_peak_gigabytes(who=resource.RUSAGE_SELF):
    return resource.getrusage(who).ru_maxrss / 2**20  # Linux counts in kilobytes
