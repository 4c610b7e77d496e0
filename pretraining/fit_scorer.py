"""Fit the small networks that rank and score the candidates of the 2D objects pipeline.

Each trial trains a model on a few objects of one image, and lists its candidates for the other
objects. The images are generated scenes and CC0 nuclei. The generalist network has seen scenes
like these, so many trials are altered until it fails as it does on real images.
"""

import argparse
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np
import torch
from layouts import GEOMETRY, sample_geometry
from real_images import load_nuclei
from rendering import render_scenes, sort_by_renderer
from scipy import ndimage
from skimage.measure import label as label_components

import napari_o2p as o2p
from napari_o2p.features import unet
from napari_o2p.jobs.objects.exemplars import describe_candidates
from napari_o2p.jobs.objects.training.watershed.held_out import compute_candidate_weights
from napari_o2p.proposals.candidates import Candidates, estimate_iou
from napari_o2p.proposals.training import compute_object_ious, fit_logistic
from napari_o2p.regions import find_row_maxima

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))
import cases  # noqa: E402
import generated  # noqa: E402  (a second generator, on which the network was not trained)
import protocols  # noqa: E402

RENDER_BATCH_SIZE = 48
MIN_OBJECT_COUNT = 10  # of a scene that is annotated
SHIFTED_SIDE = 224
INPUT_NOISE = 0.3
WEIGHT_NOISES = (0, 0.1, 0, 0.2)  # relative, in successive batches


@dataclass(frozen=True)
class Examples:
    """The candidates of one trial, without their regions. A generalist has no `exemplars`."""

    candidates: Candidates
    ious: np.ndarray
    weights: np.ndarray
    exemplars: object = None
    descriptors: np.ndarray | None = None


def generate_scenes(seed, photos):
    """Return a list of (image, instances), with channels last."""
    torch.manual_seed(seed)
    maps = [sample_geometry((seed, index, 1, 1)) for index in range(RENDER_BATCH_SIZE)]
    geometry = sort_by_renderer(torch.from_numpy(np.stack(maps)))
    images = render_scenes(geometry, photos).permute(0, 2, 3, 1).numpy()
    indices, depths = (geometry[:, GEOMETRY.index(name)].numpy() for name in ("index", "depth"))
    instances = map(label_components, indices.astype(int) * (depths > 0))
    images = [image if np.ptp(image, axis=2).max() > 0.02 else image[..., :1] for image in images]
    return list(zip(images, instances, strict=True))


def add_distractors(rng, scene, other):
    """Paste some objects of another scene, which are not meant, onto the background.

    In half of the cases they are downscaled to debris.
    """
    (image, instances), (other_image, other_instances) = scene, other
    step = rng.choice([1, 1, 2, 3])
    other_image = ndimage.gaussian_filter(other_image, (0.4 * step, 0.4 * step, 0))
    other_image = image.min() + np.ptp(image) * other_image
    if image.shape[2] == 1:
        other_image = other_image.mean(axis=2, keepdims=True)
    rows, columns = (np.arange(length) * step % len(other_instances) for length in instances.shape)
    other_image = other_image[np.ix_(rows, columns)]
    other_instances = label_components(other_instances[np.ix_(rows, columns)])
    is_blocked = ndimage.binary_dilation(instances > 0, iterations=2)
    is_kept = np.bincount(other_instances.ravel(), is_blocked.ravel()) == 0
    is_kept &= rng.random(len(is_kept)) * is_kept.sum() < rng.uniform(4, 20)
    mask = (is_kept[other_instances] & (other_instances > 0)).astype("f4")
    opacity = rng.uniform(0.5, 1) * ndimage.gaussian_filter(mask, 0.7)[..., None]
    return (image + opacity * (other_image - image)).astype("f4"), instances


def change_convention(rng, instances):
    """Return instances as an annotator with wider or tighter outlines draws them."""
    labels = instances.astype("u2")
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (rng.choice([3, 3, 5]),) * 2)
    if rng.random() < 0.5:
        return np.where(labels > 0, labels, cv2.dilate(labels, kernel))
    return label_components(labels * (cv2.erode(labels, kernel) == cv2.dilate(labels, kernel)))


def shift_domain(rng, image, instances):
    """Return a crop of the scene as another specimen or acquisition of its kind might show it."""
    zoom = np.exp(np.clip(0.6 * rng.normal() + 0.1, -0.7, 1.5))
    crop = (slice(int(SHIFTED_SIDE / zoom)),) * 2
    image = cv2.resize(image[crop], None, fx=zoom, fy=zoom, interpolation=cv2.INTER_CUBIC)
    image, size = np.atleast_3d(image), image.shape[1::-1]
    instances = cv2.resize(
        instances[crop].astype("i4"), size, interpolation=cv2.INTER_NEAREST_EXACT
    )
    if zoom > 1.5:  # larger objects have edges that are as sharp
        image = image + rng.uniform(0, 1.5) * (
            image - ndimage.gaussian_filter(image, (zoom, zoom, 0))
        )
    centre = np.median(image, axis=(0, 1))
    gains = np.exp(rng.uniform(-2, 1.2) + 0.12 * rng.normal(size=image.shape[2]))
    image = ndimage.gaussian_filter(image, (*[rng.uniform(0, 1)] * 2, 0))
    image = (image - centre) * gains + centre + rng.choice([0, 0.4]) * image.std() * rng.normal()
    image += rng.uniform(0, 0.15) * image.std() * rng.normal(size=(*instances.shape, 1))
    return image.astype("f4"), instances


def brighten_objects(rng, image, instances, annotations):
    """Raise the contrast of some objects that are not annotated, up to eight times."""
    is_selected = rng.random(instances.max() + 1) < 0.25
    is_selected[instances[annotations > 1]] = is_selected[0] = False
    opacity = ndimage.gaussian_filter(is_selected[instances].astype("f4"), 0.6)[..., None]
    background = np.median(image[instances == 0], axis=0)
    return image + rng.uniform(1, 7) * opacity * (image - background)


def make_empty_field(rng, image, instances):
    """Return a negative control: the scene's background level with haze, hot pixels and noise."""
    is_object, shape = instances > 0, instances.shape
    background = np.median(
        image[~is_object] if is_object.mean() < 0.9 else image[is_object], axis=0
    )
    contrast = np.mean(image[is_object], axis=0) - background + 0.1 * image.std()
    haze = ndimage.gaussian_filter(rng.normal(size=shape), rng.uniform(2.5, 10))
    haze = (haze / haze.std() - rng.uniform(-1, 1)).clip(0) * rng.choice([0, 1, 1, 1])
    haze = rng.uniform(0.03, 0.25) * haze + 5 * (rng.random(shape) < rng.choice([0, 1e-4, 1e-3]))
    noise = rng.uniform(0, 0.1) * image.std() * rng.normal(size=(*shape, 1))
    return (background + haze[..., None] * contrast + noise).astype("f4"), 0 * instances


def erase_borders(rng, image, instances):
    """Inpaint about half of the borders between touching objects."""
    high, low = ndimage.maximum_filter(instances, 5), ndimage.minimum_filter(instances, 5)
    is_erased = rng.random((instances.max() + 1,) * 2) < rng.uniform(0.3, 0.6)
    mask = (low > 0) & (high != low) & is_erased[high, low]
    return image[*ndimage.distance_transform_edt(mask, None, False, True)]


def collect_examples(model, image, instances, is_annotated):
    (frame,) = model.get_frames(o2p.Image(image, -1))
    maps = model.compute_pixel_maps(frame.read_pixels(tuple(slice(0, n) for n in frame.shape)))
    candidates = model.maker(maps).propose_candidates()
    if not len(candidates):
        return None
    truth = frame.read_labels(instances).astype("i4") + 1
    areas = np.bincount(truth.ravel(), minlength=2)
    overlaps = candidates.regions.count_overlaps(truth, len(areas))
    ious, nearest = find_row_maxima(compute_object_ious(overlaps, areas)[0].tocsr())
    annotated_fractions = candidates.regions.compute_means(frame.read_labels(is_annotated)[None])
    weights = (
        compute_candidate_weights(ious, nearest)
        * (annotated_fractions[:, 0] < 0.4)
        * (candidates.max_scores > 0.4)
    )
    examples = Examples(
        replace(candidates, regions=None), ious, weights / np.sqrt(weights.sum() + 9)
    )
    if model.is_generalist:
        return examples
    descriptors = describe_candidates(maps, candidates.regions)
    return replace(examples, exemplars=model.scorer.exemplars, descriptors=descriptors)


def run_trial(rng, image, instances):
    """Train on a few objects. Return the examples of this image, and of altered copies."""
    object_count = len(np.unique(instances)) - 1
    count = min(rng.choice([5, 10, 10, 10, 25]), object_count // 2)
    annotations = protocols.sample_annotations(instances, count, rng.integers(2**31))
    annotations[(annotations == 1) & (rng.random() < 0.3)] = 0
    annotations[ndimage.binary_fill_holes(annotations > 1) & (instances == 0)] = 1
    if rng.random() < 0.2 and np.mean(instances == 0) > 0.3:
        image = brighten_objects(rng, image, instances, annotations)
    try:
        model = o2p.train_objects(
            o2p.Image(image, -1), instances=annotations, background=1, photo=False, scaling="frozen"
        )
    except ValueError:  # a few scenes cannot be learnt
        return []
    examples = [collect_examples(model, image, instances, (annotations > 1).astype("u1"))]
    for transform in (shift_domain, shift_domain, make_empty_field):
        other, other_instances = transform(rng, image, instances)
        with suppress(ValueError):  # the image is beyond the range that the model accepts
            examples.append(collect_examples(model, other, other_instances, 0 * other_instances))
    return examples


def perturb_network(rng, noise):
    """Reload the generalist network, and multiply its hidden weights by Gaussian noise."""
    unet.load_network.cache_clear()
    for layers in unet.load_network().encoders:
        for layer in layers[1:]:
            layer.weights[...] *= 1 + noise * rng.normal(size=layer.weights.shape)


def collect_batch(seed, arrays):
    rng = np.random.default_rng(seed)
    scenes = generate_scenes(seed, torch.from_numpy(arrays["photos"]).permute(2, 0, 1)[None] / 255)
    unseen = [generated.make_scene(seed * 9 + index) for index in range(9)]
    nuclei = load_nuclei(arrays)
    nuclei = [nuclei[index] for index in rng.integers(len(nuclei), size=4)]
    others = [
        (np.atleast_3d(a[:256, :256]).astype("f4"), b[:256, :256]) for a, b in unseen + nuclei
    ]
    examples = []
    perturb_network(rng, WEIGHT_NOISES[seed % len(WEIGHT_NOISES)])
    for image, instances in scenes + others:
        generalist = o2p.load_generalist(object_size=20)
        examples.append(collect_examples(generalist, image, instances, 0 * instances))
        if len(np.unique(instances)) <= MIN_OBJECT_COUNT:
            continue
        if rng.random() < 0.55:
            image, instances = add_distractors(
                rng, (image, instances), scenes[rng.integers(len(scenes))]
            )
        if np.mean(instances > 0) > 0.6 and rng.random() < 0.5:
            image = erase_borders(rng, image, instances)
        if rng.random() < 0.1:
            examples.append(
                collect_examples(
                    generalist, *make_empty_field(rng, image, instances), 0 * instances
                )
            )
        if rng.random() < 0.25:
            instances = change_convention(rng, instances)
        if len(np.unique(instances)) > MIN_OBJECT_COUNT:
            examples += run_trial(rng, image, instances)
    return [each for each in examples if each is not None]


def fit_iou_network(trials, inputs, hidden):
    targets = np.concatenate([trial.ious for trial in trials]) ** 2
    weights = np.concatenate([trial.weights for trial in trials])
    return fit_logistic(np.concatenate(inputs), targets, weights, hidden, INPUT_NOISE, 12_000)


def fit_networks(examples):
    untrained = [trial for trial in examples if trial.exemplars is None]
    trained = [trial for trial in examples if trial.exemplars is not None]
    generalist, ranker = (
        fit_iou_network(trials, [trial.candidates.features for trial in trials], (32, 16))
        for trials in (untrained, trained)
    )
    inputs = [
        trial.exemplars.compare_candidates(
            replace(trial.candidates, ranks=estimate_iou(ranker, trial.candidates.features)),
            trial.descriptors,
        )
        for trial in trained
    ]
    scorer = fit_iou_network(trained, inputs, (32, 16))
    return {"generalist": generalist, "ranker": ranker, "scorer": scorer}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="the output of real_images.py")
    parser.add_argument("--batches", type=int, default=8)
    arguments = parser.parse_args()
    arrays = dict(np.load(arguments.images))
    batches = [collect_batch(seed, arrays) for seed in range(arguments.batches)]
    cases.store_networks("flow", **fit_networks([trial for batch in batches for trial in batch]))
