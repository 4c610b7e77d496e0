"""Fit the border and ranking networks that `propose` uses without a model, on training splits."""

import cases
import numpy as np
from scipy import ndimage
from skimage.draw import ellipse
from skimage.segmentation import expand_labels
from skimage.transform import resize

from napari_o2p import Image
from napari_o2p.jobs.objects.propose import compute_untrained_superpixels, make_untrained_search
from napari_o2p.kernels import parallel
from napari_o2p.proposals.cpmc.generator import CpmcSearch
from napari_o2p.proposals.training import (
    LabelledImage,
    fit_borders,
    fit_ranker,
    select_ranking_examples,
)

HIDDEN_SIZES = (12, 8)
SOURCES = ("proposals/voc2007_subset", "objects/msrc", "objects/dsb2018")


def prepare_image(image, ground_truth, object_size=None):
    frame, search = make_untrained_search(
        Image(image, -1 if image.ndim == 3 else None), object_size
    )
    return LabelledImage(
        compute_untrained_superpixels(frame, search),
        frame.read_labels(expand_labels(ground_truth, 4)),
    )


def list_labelled_images(split):
    triples = zip(split.images, split.classes, split.instances, strict=True)
    return [
        (image, np.where(classes > 0, instances.astype(int) + 1, 0))
        for image, classes, instances in triples
        if instances.any()
    ]


def make_collage(photos):
    """Tile four photos at half size, for objects that are small and off centre."""
    images = [resize(image, (188, 250), preserve_range=True) for image, _ in photos]
    label_images = [
        resize(ground_truth + 20 * n * (ground_truth > 1), (188, 250), order=0)
        for n, (_, ground_truth) in enumerate(photos)
    ]
    return tuple(
        np.vstack([np.hstack(parts[:2]), np.hstack(parts[2:])]) for parts in (images, label_images)
    )


def generate_blobs(seed):
    """Generate uniform shapes on a uniform background, as in micrographs but few photos."""
    rng = np.random.default_rng(seed)
    ground_truth, count = np.ones((240, 320), int), rng.integers(1, 8)
    for n in range(count):
        radii = rng.uniform(0.5, 1, 2) * 100 / np.sqrt(count)
        ground_truth[
            ellipse(*rng.uniform(50, (190, 270)), *radii, ground_truth.shape, rng.uniform(0, 3))
        ] = n + 2
    colours = rng.random((count + 2, 3 if seed % 2 else 1))
    image = ndimage.gaussian_filter(colours[ground_truth], (rng.uniform(0, 2),) * 2 + (0,))
    return image + rng.normal(0, rng.uniform(0.003, 0.08), image.shape), ground_truth


def main(root):
    voc, msrc, nuclei = (
        list_labelled_images(cases.load_split(root, name, "train")) for name in SOURCES
    )
    scenes = (
        voc
        + [make_collage(voc[n : n + 4]) for n in range(0, len(voc) - 3, 2)]
        + msrc[::10]
        + nuclei[::10]
    )
    scenes += [
        (*pair, 2 * np.sqrt(np.median(np.bincount(pair[1].ravel())[2:]) / np.pi))
        for pair in nuclei[2::7]
    ]
    training_images = parallel.map_in_threads(
        lambda scene: prepare_image(*scene), scenes + list(map(generate_blobs, range(12)))
    )
    borders = fit_borders(training_images, HIDDEN_SIZES)

    def collect_examples(image):
        regions, features = CpmcSearch(image.superpixels, borders).segments
        is_sampled, overlaps, weights = select_ranking_examples(image, regions, 2000)
        return features[is_sampled], overlaps, weights

    ranker = fit_ranker(
        *map(
            np.concatenate,
            zip(*parallel.map_in_threads(collect_examples, training_images), strict=True),
        ),
        HIDDEN_SIZES,
    )
    cases.store_networks("cuts", borders=borders, ranker=ranker)


if __name__ == "__main__":
    with parallel.execution_context():
        main(cases.create_parser(__doc__).parse_args().data)
