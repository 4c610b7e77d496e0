"""Caltech-101 by the published protocol: a three-level pyramid, 30 training and at most 50 test
images for each of 102 classes, 5 splits, and one-against-rest linear SVMs."""

import zipfile

import cases
import numpy as np
import PIL.Image
from regions import fit_one_vs_rest

import napari_o2p as o2p
from napari_o2p.kernels import parallel
from napari_o2p.learning.linear import compute_gram_matrix

BATCH_SIZE = 1024


def compute_descriptor_gram(images, features):
    """Compute the Gram matrix. Descriptors are stored as float16: 3 GB instead of 6."""
    transformer = o2p.O2PTransformer(features, pyramid=3, step=2, channel_axis=-1).fit(images)
    blocks = [
        transformer.transform(images[n : n + BATCH_SIZE]).astype(np.float16)
        for n in range(0, len(images), BATCH_SIZE)
    ]
    out = np.zeros((len(images), len(images)))
    for start in range(0, blocks[0].shape[1], 8192):
        columns = np.vstack([block[:, start : start + 8192] for block in blocks], dtype=np.float32)
        out += compute_gram_matrix(columns)
    return out


def main(root):
    with zipfile.ZipFile(root / "caltech101.zip") as archive:
        names = sorted(name for name in archive.namelist() if name.endswith(".jpg"))
        images = [np.array(PIL.Image.open(archive.open(name)).convert("RGB")) for name in names]
    classes = np.unique([name.split("/")[0] for name in names], return_inverse=True)[1]
    for features in ("sift", "esift"):
        gram, seconds = cases.time_call(compute_descriptor_gram, images, features)
        scores = []
        for seed in range(5):
            rng = np.random.default_rng(seed)
            orders = [
                rng.permutation(np.flatnonzero(classes == k)) for k in range(classes.max() + 1)
            ]
            train, test = (
                np.concatenate([order[part] for order in orders])
                for part in (np.s_[:30], np.s_[30:80])
            )
            dual, bias = fit_one_vs_rest(gram[np.ix_(train, train)], classes[train])
            is_correct = (gram[np.ix_(test, train)] @ dual + bias).argmax(axis=1) == classes[test]
            scores.append(
                [
                    is_correct.mean(),
                    np.mean(np.bincount(classes[test], is_correct) / np.bincount(classes[test])),
                ]
            )
        (overall, by_class) = 100 * np.mean(scores, axis=0)
        (std, _) = 100 * np.std(scores, axis=0)
        print(
            f"{features}: {overall:.1f} +- {std:.1f} (mean by class {by_class:.1f}), "
            f"{seconds:.0f} s, {cases.get_peak_gigabytes():.1f} GB",
            flush=True,
        )


if __name__ == "__main__":
    with parallel.execution_context():
        main(cases.create_parser(__doc__).parse_args().data)
