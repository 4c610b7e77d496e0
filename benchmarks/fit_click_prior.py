"""Fit the networks that turn clicks into the unary terms of a cut.

The images are generated scenes and the training split of dsb2018. The last network also sees those
of the other object cases, whose licences allow less.
"""

import cases
import generated
import numpy as np
import protocols
from scipy import ndimage

import napari_o2p as o2p
from napari_o2p.images.tiles import expand_slices
from napari_o2p.kernels import parallel
from napari_o2p.kernels.separable import resize_array
from napari_o2p.proposals.clicks import STAGE_NAMES
from napari_o2p.proposals.training import fit_logistic
from napari_o2p.proposals.watershed.region_features import compute_equivalent_diameter

SCENE_COUNTS = {2: 240, 3: 32}
CLICK_COUNTS = {"generated 2D": 2400, "generated 3D": 320}
REAL_CASE_CLICK_COUNT = 400
PIXELS_PER_CROP = 120


def load_groups(root):
    """Return the (image, instances) pairs of each group."""
    groups = {
        f"generated {ndim}D": [generated.make_scene(seed, ndim) for seed in range(count)]
        for ndim, count in SCENE_COUNTS.items()
    }
    for name in sorted(protocols.PRETRAINING_CASES):
        split = cases.load_split(root, f"objects/{name}", "train")
        groups[name] = list(zip(split.images, split.instances, strict=True))
    return groups


def sample_clicks(rng, mask):
    """Return a click deep inside an object, and sometimes more inside and outside it."""
    depth = ndimage.distance_transform_edt(mask)
    inside = [rng.choice(np.argwhere(depth >= depth.max() * rng.choice([0.4, 0.7, 0.95])))]
    if rng.random() < 0.65:
        return np.array(inside), np.empty((0, mask.ndim), int)
    outside_points = np.argwhere(
        ndimage.binary_dilation(mask, iterations=int(depth.max()) + 1) & ~mask
    )
    inside += list(rng.choice(np.argwhere(mask), rng.integers(3)))
    return np.array(inside), rng.choice(outside_points, rng.integers(3))


def iterate_examples(image, instances, count, seed):
    """Yield `count` click problems, with the indices, targets and weights of some pixels."""
    rng, boxes = np.random.default_rng(seed), ndimage.find_objects(instances)
    picker = o2p.ObjectPicker(image, channel_axis=-1 if image.ndim > instances.ndim else None)
    areas = np.bincount(instances.ravel())[1:]
    for index in rng.choice(np.flatnonzero(areas > 12), count):
        box = expand_slices(boxes[index], 12, instances.shape)
        points = sample_clicks(rng, instances[box] == index + 1)
        area = np.median(areas[areas > 0]) if rng.random() < 0.5 else areas[index]
        size = compute_equivalent_diameter(area, instances.ndim) * np.exp(0.15 * rng.normal())
        slices, problem = picker.crop_around_clicks(
            size, *(p + [s.start for s in box] for p in points)
        )
        targets = resize_array(
            (instances[slices] == index + 1).astype(np.float32), problem.click_distances.shape
        )
        sampling_weights = np.where(
            ndimage.binary_dilation(targets > 0.5, iterations=5) | (problem.click_distances < 0.8),
            1,
            0.15,
        ).ravel()
        indices = rng.choice(
            sampling_weights.size, PIXELS_PER_CROP, p=sampling_weights / sampling_weights.sum()
        )
        weights = 1 / sampling_weights[indices] ** 0.7
        yield problem, indices, targets.ravel()[indices], weights / weights.mean()


def fit_networks(groups):
    networks = []

    def compute_examples(task):
        return [
            (problem.compute_inputs(networks)[:, indices].T, *rest)
            for problem, indices, *rest in iterate_examples(*task)
        ]

    for stage in STAGE_NAMES:
        tasks = [
            (*pair, -(-CLICK_COUNTS.get(group, REAL_CASE_CLICK_COUNT) // len(pairs)), seed)
            for group, pairs in groups.items()
            if protocols.is_freely_licensed(group) or stage == STAGE_NAMES[-1]
            for seed, pair in enumerate(pairs)
        ]
        with parallel.execution_context():
            rows = [
                row for part in parallel.map_in_threads(compute_examples, tasks) for row in part
            ]
        columns = map(np.concatenate, zip(*rows, strict=True))
        networks.append(fit_logistic(*columns, (24, 16), 0.05, 40_000))
    return dict(zip(STAGE_NAMES, networks, strict=True))


if __name__ == "__main__":
    cases.store_networks(
        "clicks", **fit_networks(load_groups(cases.create_parser(__doc__).parse_args().data))
    )
