"""Fit the pretrained ranker and scorer of the filter-bank pipeline, which trains on volumes.

Each trial trains a model on a few outlines or slices of one image, and lists its candidates for the
other objects. The 2D trials use that pipeline too. The images are generated scenes and training
splits; the ranker sees only those that are freely licensed.
"""

from dataclasses import dataclass, replace

import cases
import generated
import numpy as np
import protocols
from ablations import ablate_network
from scipy import ndimage

import napari_o2p as o2p
from napari_o2p.images.tiles import make_full_slices
from napari_o2p.jobs.objects.exemplars import Exemplars, describe_candidates
from napari_o2p.jobs.objects.training.watershed.held_out import compute_candidate_weights
from napari_o2p.kernels import parallel
from napari_o2p.proposals.candidates import Candidates, estimate_iou
from napari_o2p.proposals.training import compute_object_ious, fit_logistic
from napari_o2p.regions import find_row_maxima

SCENE_COUNTS = {2: 270, 3: 40}
TRIALS_PER_CASE = 24
GROUP_WEIGHTS = {"generated 2D": 4, "generated 3D": 1.5}  # a real 2D case has 1
VOLUME_CASE_WEIGHT = 0.4
MAX_ANNOTATED_FRACTION = 0.4  # of a candidate; with more, it is one of the training objects
INPUT_NOISE = 0.3


def iterate_trials(root):
    """Yield the group, the trial and the voxel size of each trial."""
    for name in protocols.PRETRAINING_CASES:
        case_trials = protocols.make_trials(
            cases.load_split(root, f"objects/{name}", "train"), image_count=99
        )
        for seed in range(min(TRIALS_PER_CASE, 2 * len(case_trials))):
            trial = case_trials[seed % len(case_trials)]
            annotations = protocols.sample_annotations(trial.instances, (10, 10, 6)[seed % 3], seed)
            yield name, replace(trial, annotations=annotations), None
    for name in protocols.VOLUMES:
        split, spacing = cases.load_volumes(root, name, "train")
        for image, instances in zip(split.images, split.instances, strict=True):
            for annotations in (
                protocols.annotate_three_slices(instances),
                annotate_every_third_object(instances),
            ):
                yield name, protocols.Trial(image, instances, True, annotations), spacing
    for ndim, count in SCENE_COUNTS.items():
        for seed in range(count):
            image, instances = generated.make_scene(seed, ndim)
            spacing = None if ndim == 2 else (1 + seed % 3, 1, 1)
            if ndim == 2:
                annotations = protocols.sample_annotations(
                    instances, (10, 10, 5, 20, 10)[seed % 5], seed
                )
                annotations[ndimage.binary_fill_holes(annotations > 1) & (instances == 0)] = 1
            else:
                image, instances = image[:: spacing[0]], instances[:: spacing[0]]
                annotations = (
                    protocols.annotate_three_slices if seed % 5 < 3 else annotate_every_third_object
                )(instances)
            if instances.max() > 24:
                yield (
                    f"generated {ndim}D",
                    protocols.Trial(image, instances, True, annotations),
                    spacing,
                )


def annotate_every_third_object(instances):
    """Annotate whole objects of a volume, and the background of every eighth slice."""
    annotations = (instances.astype(np.int32) + 1) * (instances % 3 == 1)
    annotations[::8][instances[::8] == 0] = 1
    return annotations


@dataclass(frozen=True)
class Examples:
    """The candidates of one trial, without their regions."""

    exemplars: Exemplars
    candidates: Candidates
    descriptors: np.ndarray
    ious: np.ndarray
    weights: np.ndarray


def collect_examples(trial, spacing):
    """Return the trial's examples, or None if it gives no model of its dimensionality."""
    image = o2p.Image(trial.image, trial.channel_axis, spacing=spacing)
    try:
        model = o2p.train_objects(image, instances=trial.annotations, background=1)
    except ValueError:  # a few generated scenes cannot be learnt
        return None
    if model.inputs.ndim != trial.instances.ndim:
        return None
    (frame,) = model.get_frames(image)
    maps = model.compute_pixel_maps(frame.read_pixels(make_full_slices(frame.shape)))
    candidates = model.maker(maps).propose_candidates()
    regions = candidates.regions
    ground_truth = frame.read_labels(trial.instances).astype(np.int32) + 1
    areas = np.bincount(ground_truth.ravel())
    table = compute_object_ious(regions.count_overlaps(ground_truth, len(areas)), areas)[0]
    ious, nearest = find_row_maxima(table.tocsr())
    annotated_fractions = regions.compute_means(frame.read_labels(trial.annotations)[None] > 1)
    weights = compute_candidate_weights(ious, nearest)
    weights *= annotated_fractions[:, 0] < MAX_ANNOTATED_FRACTION
    return Examples(
        model.scorer.exemplars,
        replace(candidates, regions=None),
        describe_candidates(maps, regions),
        ious,
        weights / np.sqrt(weights.sum() + 1),
    )


def collect_groups(root):
    """Return the examples of each trial, by group."""
    groups, trials = {}, list(iterate_trials(root))
    with ablate_network(), parallel.execution_context():
        results = parallel.map_in_threads(lambda row: collect_examples(*row[1:]), trials)
    for (group, *_), examples in zip(trials, results, strict=True):
        if examples is not None:
            groups.setdefault(group, []).append(examples)
    return groups


def fit_networks(groups):
    """Return the ranker and the scorer."""
    trials = [examples for group_trials in groups.values() for examples in group_trials]
    weights, is_free = [], []
    for group, group_trials in groups.items():
        group_weights = np.concatenate([examples.weights for examples in group_trials])
        total = GROUP_WEIGHTS.get(group, VOLUME_CASE_WEIGHT if group in protocols.VOLUMES else 1)
        weights.append(group_weights / group_weights.sum() * total)
        is_free.append(np.full(len(group_weights), protocols.is_freely_licensed(group)))
    weights, is_free = np.concatenate(weights), np.concatenate(is_free)
    targets = np.concatenate([examples.ious for examples in trials]) ** 2
    features = np.concatenate([examples.candidates.features for examples in trials])
    ranker = fit_logistic(
        features[is_free], targets[is_free], weights[is_free], (16, 16), INPUT_NOISE
    )
    inputs = [
        examples.exemplars.compare_candidates(
            replace(examples.candidates, ranks=estimate_iou(ranker, examples.candidates.features)),
            examples.descriptors,
        )
        for examples in trials
    ]
    scorer = fit_logistic(np.concatenate(inputs), targets, weights, (32, 16), INPUT_NOISE)
    return {"ranker": ranker, "scorer": scorer}


if __name__ == "__main__":
    data_directory = cases.create_parser(__doc__).parse_args().data
    cases.store_networks("objects", **fit_networks(collect_groups(data_directory)))
