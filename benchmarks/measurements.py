"""Measuring: speed against scikit-image, scaling, accuracy, and the counts of particles."""

import sys
import time
from functools import partial
from pathlib import Path

import cases
import numpy as np
from scipy import ndimage
from skimage import feature, measure, segmentation

import napari_o2p as o2p
from napari_o2p.jobs.postprocessing.filters import Gate
from napari_o2p.learning.metrics import compute_f1, count_matches
from napari_o2p.measurement.properties import SKELETON_NAMES
from napari_o2p.workflows.measurements import measure_and_summarise

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import tubes  # noqa: E402

REFERENCE_PROPERTIES = (
    *("label", "centroid", "area", "equivalent_diameter_area", "feret_diameter_max"),
    *("axis_major_length", "axis_minor_length", "bbox"),
    *("intensity_mean", "intensity_std", "intensity_min", "intensity_max"),
)
REFERENCE_PROPERTIES_2D = (*REFERENCE_PROPERTIES, "perimeter_crofton", "orientation", "solidity")
CELL_SIDES = {2: 24, 3: 12}  # pixels for each object, by the number of axes
TUBE_CASES = {  # spacing, radius, and the standard deviation of the edge
    "2D": [((1, 1), radius, 0) for radius in (0.75, 1.5, 4, 7)],
    "2D, anisotropic": [((2, 1), 3, 0), ((1, 0.25), 2, 0)],
    "2D, ragged": [((1, 1), 4, 0.7), ((2, 1), 4, 0.7)],
    "3D": [((1, 1, 1), radius, 0) for radius in (1, 3)],
    "3D, anisotropic": [((3, 1, 1), 3, 0), ((5, 1, 1), 4, 0)],
    "3D, ragged": [((1, 1, 1), 4, 0.7), ((3, 1, 1), 4, 0.7)],
}


def make_grid(count, patterns):
    """Return labels of about `count` objects on a grid, each a random one of `patterns`."""
    ndim, cell_side = patterns.ndim - 1, patterns.shape[1]
    grid_shape = [round(count ** (1 / ndim))] * (ndim - 1)
    grid_shape.append(round(count / np.prod(grid_shape)))
    ids = np.arange(1, np.prod(grid_shape) + 1, dtype=np.uint32).reshape(grid_shape)
    cells = patterns[np.random.default_rng(0).integers(len(patterns), size=grid_shape)]
    cells = cells * ids.reshape(*grid_shape, *[1] * ndim)
    interleaved_axes = np.arange(2 * ndim).reshape(2, ndim).T.ravel()
    return cells.transpose(interleaved_axes).reshape(np.multiply(grid_shape, cell_side))


def make_balls(count, ndim, scale=1.0):
    side = CELL_SIDES[ndim]
    distances = np.linalg.norm(np.indices([side] * ndim) - side / 2 + 0.3, axis=0)
    radii = np.linspace(0.25, 0.48, 50) * side * scale
    return make_grid(count, np.array([distances < radius for radius in radii]))


def make_rods(count, ndim):
    side, rng = CELL_SIDES[ndim], np.random.default_rng(0)
    points = np.moveaxis(np.indices([side] * ndim), 0, -1) - side / 2 + 0.3
    patterns = []
    for direction in rng.normal(size=(50, ndim)):
        direction /= np.linalg.norm(direction)
        nearest = (points @ direction).clip(-0.35 * side, 0.35 * side)[..., None] * direction
        patterns.append(np.linalg.norm(points - nearest, axis=-1) < side / 10)
    return make_grid(count, np.array(patterns))


def make_image(shape):
    return np.random.default_rng(0).integers(0, 4096, shape, np.uint16)


def measure_cpu_seconds(function):
    start = time.process_time()
    function()
    return time.process_time() - start


def report_speed():
    for ndim, side in CELL_SIDES.items():
        labels = make_balls(20_000, ndim)
        image = make_image(labels.shape)
        o2p.measure(labels[:side], image[:side])
        table, seconds = cases.time_call(o2p.measure, labels, image, repeats=2)
        # scikit-image's time is proportional to the count, so it gets a part of the image.
        part = np.s_[: labels.shape[0] // side // 12 * side]
        properties = REFERENCE_PROPERTIES_2D if ndim == 2 else REFERENCE_PROPERTIES
        reference, reference_seconds = cases.time_call(
            measure.regionprops_table, labels[part], image[part], properties
        )
        reference_seconds *= len(table["index"]) / len(reference["label"])
        print(
            f"{len(table['index'])} objects in {ndim}D: {seconds:.2f} s, "
            f"{reference_seconds / seconds:.0f}x regionprops_table ({reference_seconds:.0f} s, "
            f"from {len(reference['label'])})"
        )


def report_scaling():
    """Print the CPU seconds of each kind of measurement, after a run that compiles it."""
    for ndim in CELL_SIDES:
        seconds = {}
        for count in 50, 2_000, 20_000:
            labels, spots = make_balls(count, ndim), make_balls(count, ndim, 0.4)
            image, gate = make_image(labels.shape), Gate("mean_0", 2048)
            measure_labels = partial(o2p.measure, labels, image)
            tasks = {
                "default properties": measure_labels,
                "ring of 3 pixels": partial(measure_labels, "mean", ring_width=3),
                "relate_objects": partial(o2p.relate_objects, spots, labels),
                "children": partial(measure_labels, "mean", children=spots),
                "gate": partial(
                    measure_and_summarise, labels, None, "mean", image=image, gate=gate
                ),
                "skeletons": partial(o2p.measure, make_rods(count, ndim), None, SKELETON_NAMES),
            }
            for name, task in tasks.items():
                seconds.setdefault(name, []).append(measure_cpu_seconds(task))
        for name, (_, small, large) in seconds.items():
            print(f"{name} in {ndim}D: {small:.2f} CPU s for 2,000, {large:.2f} for 20,000")


def report_closed_forms():
    for ndim, radius in (2, 10), (2, 30), (3, 10), (3, 30):
        offsets = np.indices([2 * radius + 4] * ndim) - radius - 1.3
        table = o2p.measure(np.linalg.norm(offsets, axis=0) < radius)
        expected = {"area": np.pi * radius**2, "volume": 4 / 3 * np.pi * radius**3}
        expected |= {"perimeter": 2 * np.pi * radius, "surface": 4 * np.pi * radius**2}
        expected |= dict.fromkeys(("equivalent_diameter", "feret_diameter_max"), 2 * radius)
        actual = {name.split(" (")[0]: column[0] for name, column in table.items()}
        errors = (
            f"{k} {actual[k] / value - 1:+.1%}" for k, value in expected.items() if k in actual
        )
        print(f"radius {radius} in {ndim}D: {', '.join(errors)}")


def report_skeletons():
    for title, settings in TUBE_CASES.items():
        errors, correct_count = [], 0
        for spacing, radius, roughness in settings:
            for name, (_, *expected_counts) in tubes.SHAPES.items():
                for _ in range(10 if len(spacing) == 2 else 3):
                    seed = 1000 + len(errors)
                    mask, length = tubes.make_tree(name, seed, spacing, radius, roughness)
                    table = o2p.measure(o2p.Image(mask, spacing=spacing), None, SKELETON_NAMES)
                    actual_length, _, *counts = (column[0] for column in list(table.values())[-4:])
                    errors.append(abs(actual_length / length - 1))
                    correct_count += counts == expected_counts
        print(
            f"skeletons, {title}: length error {np.mean(errors):.1%} on average, at most "
            f"{max(errors):.1%}, within 3% for {np.sum(np.less_equal(errors, 0.03))} and right "
            f"counts for {correct_count} of {len(errors)}"
        )


def separate_with_scikit_image(mask):
    """Follow the recipe in its gallery: a watershed from the peaks of the distance transform."""
    distances = ndimage.distance_transform_edt(ndimage.binary_fill_holes(mask))
    markers = np.zeros(mask.shape, int)
    peaks = feature.peak_local_max(distances, min_distance=5, exclude_border=False)
    markers[*peaks.T] = np.arange(1, len(peaks) + 1)
    return segmentation.watershed(-distances, markers, mask=distances > 0)


def report_particle_counts(root, case, value):
    """Compare the particles of one class with the connected components of the true class."""
    train, test = (cases.load_split(root, case, split) for split in ("train", "test"))
    annotations = train.scribbles or train.classes
    model = o2p.train_areas(train.images, annotations, void=0, channel_axis=train.channel_axis)
    results = o2p.segment(test.images, model)
    ground_truths = test.instances or [measure.label(classes == value) for classes in test.classes]
    methods = {
        "connected components": lambda result: measure.label(result.labels == value),
        "scikit-image": lambda result: separate_with_scikit_image(result.labels == value),
        "particles": lambda result: o2p.particles(result, model, classes=value).instances,
    }
    for name, method in methods.items():
        instances, seconds = cases.time_each_call(method, results)
        matches = sum(map(count_matches, ground_truths, instances, strict=True))
        print(
            f"{case}, {name}: {matches[2]} of {matches[1]}, F1 {compute_f1(matches):.2f}, "
            f"{1000 * seconds:.0f} ms an image"
        )


if __name__ == "__main__":
    data = cases.create_parser(__doc__).parse_args().data
    report_speed()
    report_scaling()
    report_closed_forms()
    report_skeletons()
    for case, value in ("objects/dsb2018", 2), ("areas/vnc", 4), ("areas/wbc2", 3):
        report_particle_counts(data, case, value)
