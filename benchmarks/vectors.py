"""The speed-up from the SIMD vectors of kernels/simd.py, and from `fit_svr`."""

import cases
import numba
import numpy as np
from scipy import ndimage
from sklearn.svm import LinearSVR

from napari_o2p.kernels import parallel, simd
from napari_o2p.kernels.separable import gaussian_blur
from napari_o2p.learning.linear import fit_svr


@numba.njit(fastmath=True)
def multiply_with_loops(left, transposed, right, out):
    out[:] = 0
    for i in range(len(out)):
        for k in range(len(right)):
            for j in range(out.shape[1]):
                out[i, j] += left[k, i] * right[k, j]


def make_repeated(multiply):
    @numba.njit
    def run_repeatedly(left, right, out):
        for _ in range(2000):
            multiply(left, np.bool_(True), right, out)

    return run_repeatedly


def measure_seconds(function, *arguments, **options):
    return cases.time_call(function, *arguments, repeats=4, **options)[1]


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    layer = [rng.random(shape, np.float32) for shape in ((40, 32), (40, 128), (32, 128))]
    image, samples = (
        rng.random((1024, 1024), np.float32),
        rng.random((1500, 10_000), np.float32) / 50,
    )
    targets = (samples[:, :200].sum(axis=1, keepdims=True) - 2) * 4
    with parallel.execution_context(1):
        ratio = measure_seconds(make_repeated(multiply_with_loops), *layer) / measure_seconds(
            make_repeated(simd.multiply_matrices), *layer
        )
        print(f"a network's layer: {ratio:.1f}x plain Numba loops")
        ratio = measure_seconds(ndimage.gaussian_filter, image, 3, truncate=2.5) / measure_seconds(
            gaussian_blur, image, (3, 3)
        )
        print(f"blur: {ratio:.1f}x SciPy")
        reference_svr = LinearSVR(
            C=3, epsilon=0.25, loss="squared_epsilon_insensitive", dual=True, tol=0.01
        )
        ratio = measure_seconds(reference_svr.fit, samples, targets[:, 0]) / measure_seconds(
            fit_svr, samples, targets
        )
        print(f"support-vector regression: {ratio:.1f}x scikit-learn")
