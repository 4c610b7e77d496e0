"""The speed of `time_describe`, `logm` and `classify`, against OpenCV, NumPy and pyRiemann."""

import time

import cases
import cv2
import numpy as np
from pyriemann.geometry.base import logm as reference_logm
from skimage.color import rgb2hsv, rgb2lab

import napari_o2p as o2p
from napari_o2p.learning.linear import LinearModel
from napari_o2p.pooling.descriptors import FEATURES, POOLINGS


def describe_with_libraries(image, masks, boxes):
    """Compute the eSIFT log-2avg descriptor with OpenCV, NumPy and pyRiemann."""
    y, x, size = (
        a.ravel()
        for a in np.meshgrid(
            np.arange(2, image.shape[0], 4), np.arange(2, image.shape[1], 4), [2, 4, 6, 8]
        )
    )
    points = [cv2.KeyPoint(float(a), float(b), s / 1.5) for a, b, s in zip(x, y, size, strict=True)]
    sift = cv2.SIFT_create().compute(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), points)[1] / 256
    rgb = image[y, x] / np.float32(255)
    shared = np.hstack([sift, rgb, rgb2hsv(rgb), rgb2lab(rgb) / 100], dtype=np.float32)
    moments = []
    for mask, ((top, left), (bottom, right)) in zip(masks, boxes, strict=True):
        inside, height, width = mask[y, x], bottom - top, right - left
        u, v, s = x[inside] - left, y[inside] - top, 8 * size[inside]
        rows = np.column_stack(
            [u / width, v / height, u / height, v / width, s / height, s / width]
        )
        rows = np.hstack([shared[inside], rows], dtype=np.float32)
        moments.append(rows.T @ rows / max(len(rows), 1))
    upper = reference_logm(np.array(moments) + 1e-3 * np.eye(143))[:, *np.triu_indices(143)]
    return np.sign(upper) * np.abs(upper) ** 0.75


def time_when_idle(function, *arguments, repeats=7, **options):
    time.sleep(0.3)  # until the threads of a BLAS call before have stopped spinning
    return cases.time_call(function, *arguments, repeats=repeats, **options)


def benchmark_photo(image):
    regions = o2p.propose(image, channel_axis=-1)
    masks = [regions.mask(n) for n in range(len(regions))]

    def time_describe(**options):
        return time_when_idle(o2p.describe, image, regions, channel_axis=-1, **options)

    (rows, seconds), (_, serial_seconds) = time_describe(), time_describe(workers=1)
    reference_seconds = time_when_idle(
        describe_with_libraries, image, masks, regions.boxes, repeats=3
    )[1]
    print(
        f"esift of {len(regions)} proposals: {seconds:.3f} s, "
        f"{reference_seconds / seconds:.1f}x the libraries ({reference_seconds:.2f} s); "
        f"{serial_seconds / seconds:.2f}x one core"
    )
    print(
        "  "
        + ", ".join(
            f"{name} {time_describe(features=name, repeats=3)[1]:.3f} s" for name in FEATURES
        )
    )
    print(
        "  "
        + ", ".join(
            f"{name} {time_describe(pooling=name, repeats=3)[1]:.3f} s" for name in POOLINGS
        )
    )
    rows = np.tile(rows, 4)[:, :33_589].copy()
    scorer = LinearModel(np.ones((rows.shape[1], 20), np.float32), np.zeros(20, np.float32))
    seconds = time_when_idle(scorer, rows)[1]
    print(f"scoring {rows.shape} descriptors for 20 classes: {1000 * seconds:.1f} ms")


def benchmark_logm(size, count):
    samples = (
        np.random.default_rng(0).random((count, 2 * size, size), np.float32) * 2 / np.sqrt(size)
    )
    matrices = samples.swapaxes(1, 2) @ samples / (2 * size)
    actual, seconds = time_when_idle(o2p.logm, matrices)
    exact, reference_seconds = time_when_idle(
        reference_logm, matrices.astype(float) + 1e-3 * np.eye(size), repeats=3
    )
    error = np.max(np.linalg.norm(actual - exact, axis=(1, 2)) / np.linalg.norm(exact, axis=(1, 2)))
    print(
        f"logm at d = {size}: {1e6 * seconds / count:.1f} us a matrix, "
        f"{reference_seconds / seconds:.1f}x pyRiemann, error {error:.0e}"
    )


def benchmark_many_cells(side):
    """Classify discs 10 to 16 pixels wide.

    Their noise is equally strong, but coarser in every second one.
    """
    y, x = np.ogrid[:side, :side]
    cells = (y // 29 * (side // 29 + 1) + x // 29 + 1).astype(np.int32)
    cells *= np.hypot(y % 29 - 14, x % 29 - 14, dtype=np.float32) < 5 + cells % 7 / 2
    noise = np.random.default_rng(0).normal(50, 12, cells.shape).astype(np.uint8)
    image = np.where(cells % 2, noise, noise[y // 2, x // 2]) + np.uint8(100) * (cells > 0)
    training_slices = np.s_[:29, :290]
    model = o2p.train_regions(
        image[training_slices],
        (1 + cells[training_slices] % 2) * (cells[training_slices] > 0),
        cells[training_slices],
    )
    result, seconds = time_when_idle(o2p.classify, image, cells, model, repeats=2)
    accuracy = np.mean(result.classes == 1 + result.ids % 2)
    print(
        f"{len(result.ids)} cells in {side} x {side}, from 5 a class: {accuracy:.3f} correct, ",
        end="",
    )
    print(f"{seconds:.2f} s, {cases.get_peak_gigabytes():.2f} GB")
    if side == 4096:
        seconds = cases.time_call(o2p.describe, image, cells)[1]
        print(f"  their eSIFT descriptors: {seconds:.1f} s, {cases.get_peak_gigabytes():.2f} GB")


if __name__ == "__main__":
    root = cases.create_parser(__doc__).parse_args().data
    for side in (1024, 2048, 4096):
        benchmark_many_cells(side)
    benchmark_photo(
        next(
            image
            for image in cases.load_split(root, "proposals/voc2007_subset", "test").images
            if image.shape == (375, 500, 3)
        )
    )
    benchmark_logm(143, 150)
    benchmark_logm(32, 4000)
