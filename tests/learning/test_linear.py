import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.svm import LinearSVR

from napari_o2p.learning.linear import compute_gram_matrix, fit_ridge, fit_svr, solve_leave_one_out


@pytest.mark.parametrize("feature_count", [5, 90])
def test_primal_and_dual_ridge_match_scikit_learn(feature_count):
    rng = np.random.default_rng(0)
    samples = rng.random((40, feature_count), np.float32)
    targets = rng.random((40, 2))
    weights = rng.random(40) + 0.5
    weights, folds = weights / weights.mean(), np.arange(40) % 3
    model, fold_models, held_out = fit_ridge(samples.copy(), targets, weights, folds, [0.7])
    variance = np.average(
        np.square(samples - np.average(samples, 0, weights)).sum(axis=1), weights=weights
    )
    np.testing.assert_allclose(
        model(samples),
        Ridge(0.7 * variance).fit(samples, targets, weights).predict(samples),
        atol=1e-4,
    )
    np.testing.assert_allclose(held_out[folds == 1], fold_models[1](samples[folds == 1]), atol=1e-4)


def test_leave_one_out_matches_refitting():
    rng = np.random.default_rng(0)
    gram, targets = compute_gram_matrix(rng.random((300, 9))), rng.random((300, 2))
    dual = np.linalg.solve(gram[1:, 1:] + np.eye(299), targets[1:])
    np.testing.assert_allclose(
        solve_leave_one_out(gram, targets, np.ones(300))[1][0], gram[0, 1:] @ dual
    )


def test_svr_agrees_with_liblinear():
    rng = np.random.default_rng(0)
    samples = rng.standard_normal((120, 30), np.float32) / 5
    targets = samples @ rng.standard_normal(30) + rng.normal(0, 0.2, 120)
    reference = LinearSVR(
        C=3, epsilon=0.25, loss="squared_epsilon_insensitive", fit_intercept=False, tol=1e-6
    )
    expected = reference.fit(samples, targets - targets.mean()).coef_
    np.testing.assert_allclose(
        fit_svr(samples, targets[:, None])[0].weights[:, 0], expected, atol=0.02
    )
