"""The paper's table of features and poolings on MSRC's true regions, the default regions job, and
a linear model against an exp-chi-squared kernel."""

import cases
import numpy as np
from skimage.feature import hog
from skimage.transform import resize
from sklearn.metrics import balanced_accuracy_score
from sklearn.metrics.pairwise import additive_chi2_kernel
from sklearn.model_selection import StratifiedKFold
from sklearn.svm import SVC

import napari_o2p as o2p
from napari_o2p.learning.linear import LinearModel, compute_gram_matrix
from napari_o2p.pooling.descriptors import POOLINGS


def get_region_classes(split):
    pairs = zip(split.instances, split.classes, strict=True)
    return np.array(
        [np.bincount(c[i == k]).argmax() for i, c in pairs for k in np.unique(i[i > 0])]
    )


def compute_descriptors(split, **options):
    pairs = zip(split.images, split.instances, strict=True)
    return np.concatenate(
        [
            o2p.describe(*pair, channel_axis=-1, intensity_range=(0, 255), **options)
            for pair in pairs
        ]
    )


def compute_hog_descriptors(split):
    rows = []
    for image, regions in zip(
        split.images, map(o2p.Regions.from_labels, split.instances), strict=True
    ):
        for n in range(len(regions)):
            crop = (image * regions.mask(n)[..., None])[regions.get_bounding_slices(n)]
            rows.append(hog(resize(crop, (64, 64)), channel_axis=-1, cells_per_block=(2, 2)))
    return np.array(rows, np.float32)


def fit_one_vs_rest(gram, classes, cost=10):
    """Return the (samples, classes) dual weights and the biases of support-vector machines."""
    dual, bias = np.zeros((len(classes), len(np.unique(classes))), np.float32), []
    for column, value in enumerate(np.unique(classes)):
        svm = SVC(kernel="precomputed", C=cost).fit(gram, classes == value)
        dual[svm.support_, column] = svm.dual_coef_[0]
        bias.append(svm.intercept_[0])
    return dual, np.array(bias, np.float32)


def select_cost(gram, classes):
    """Select the cost by cross-validation on the training regions, which are in image order."""

    def compute_accuracy(cost):
        predictions = np.empty_like(classes)
        for training, held_out in StratifiedKFold(3).split(classes, classes):
            dual, bias = fit_one_vs_rest(gram[np.ix_(training, training)], classes[training], cost)
            scores = gram[np.ix_(held_out, training)] @ dual + bias
            predictions[held_out] = np.unique(classes[training])[scores.argmax(axis=1)]
        return balanced_accuracy_score(classes, predictions)

    return max((0.1, 1, 10, 100), key=compute_accuracy)


def fit_linear_svm(rows, classes, tuned=False):
    gram = compute_gram_matrix(rows)
    scale = np.trace(gram) / len(rows) - gram.mean()
    gram /= scale
    cost = select_cost(gram, classes) if tuned else 10
    dual, bias = fit_one_vs_rest(gram, classes, cost)
    return LinearModel(rows.T @ dual / scale, bias)


def fit_tuned_svm(rows, classes):
    return fit_linear_svm(rows, classes, tuned=True)


def fit_chi2_svm(rows, classes):
    distances = additive_chi2_kernel(rows)
    scale = -distances.mean()
    dual, bias = fit_one_vs_rest(np.exp(distances / scale), classes)
    return lambda new: np.exp(additive_chi2_kernel(new, rows) / scale) @ dual + bias


def main(root):
    train, test = (cases.load_split(root, "regions/msrc", split) for split in ("train", "test"))
    train_classes, test_classes = get_region_classes(train), get_region_classes(test)

    def evaluate_pipeline(describe, fit=fit_tuned_svm, **options):
        model, fit_seconds = cases.time_call(fit, describe(train, **options), train_classes)
        scores, predict_seconds = cases.time_call(model, describe(test, **options))
        score = balanced_accuracy_score(
            test_classes, np.unique(train_classes)[scores.argmax(axis=1)]
        )
        return (
            f"{score:.3f}",
            f"learning {fit_seconds:.2f} s, "
            f"predicting {1e3 * predict_seconds / len(test_classes):.4f} ms a region",
        )

    model, seconds = cases.time_call(
        o2p.train_regions, train.images, train.classes, train.instances, channel_axis=-1
    )
    results, seconds_per_image = cases.time_each_call(
        lambda pair: o2p.classify(*pair, model), list(zip(test.images, test.instances, strict=True))
    )
    predictions = np.concatenate([r.classes for r in results])
    confidence = np.concatenate([r.probabilities.max(axis=1) for r in results])
    print(
        "train_regions: mean class accuracy "
        f"{balanced_accuracy_score(test_classes, predictions):.3f}, "
        f"trained in {seconds:.0f} s, {seconds_per_image:.3f} s an image"
    )
    print(
        f"  mean confidence {confidence.mean():.3f}, "
        f"accuracy {np.mean(predictions == test_classes):.3f}",
        flush=True,
    )

    print("features", *POOLINGS, sep=" | ")
    for features in ("sift", "esift"):
        print(
            features,
            *(
                evaluate_pipeline(compute_descriptors, features=features, pooling=p)[0]
                for p in POOLINGS
            ),
            sep=" | ",
            flush=True,
        )
    print("HOG", evaluate_pipeline(compute_hog_descriptors)[0], sep=" | ")
    print("linear on log-2avg:", *evaluate_pipeline(compute_descriptors, fit_linear_svm))
    # The kernel needs values that are not negative, which 2avg gives.
    print(
        "exp-chi-squared on 2avg:",
        *evaluate_pipeline(
            lambda split: np.abs(compute_descriptors(split, pooling="2avg")), fit_chi2_svm
        ),
    )


if __name__ == "__main__":
    main(cases.create_parser(__doc__).parse_args().data)
