"""Test data with known solutions, and assertions shared by several test files."""

import os
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from jax import lax
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

import newtonjax as nj

ROOT = Path(__file__).parents[1]
REFERENCE = ROOT.parent / "shared" / "data"
needs_reference = pytest.mark.skipif(not REFERENCE.is_dir(), reason="../shared/data is absent")
CLINICS = pd.read_csv(ROOT / "tests/r/clinics.csv")
_LINES = map(str.split, (ROOT / "tests/r/expected.txt").read_text().splitlines())
_R_VALUES = {(case, name): np.array(values, float) for case, name, *values in _LINES}


def run_python(*args, **environment):
    env = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(ROOT), **environment}
    process = subprocess.run([sys.executable, *args], env=env, capture_output=True, text=True)
    assert not process.returncode, process.stderr
    return process.stdout


def assert_matches_r(case, **statistics):
    """Assert that each of `statistics` matches the value computed in R for `case`, to 1e-6."""
    for name, actual in statistics.items():
        np.testing.assert_allclose(np.ravel(actual), _R_VALUES[case, name], rtol=1e-6, err_msg=name)


def make_two_group_data(events_at_0, events_at_1):
    """Return `X` (an intercept and a binary column) and `y`, for two groups of 20 rows.

    `events_at_0` and `events_at_1` are the counts of `y == 1` where the binary column is 0 and 1.
    """
    X = np.column_stack([np.ones(40), np.repeat([0.0, 1.0], 20)])
    return X, np.concatenate([np.arange(20) < events_at_0, np.arange(20) < events_at_1]) * 1.0


# A 2 x 2 table, for which the logistic model is saturated: the coefficients `TABLE_W` are the log
# odds and the log odds ratio, and their variances are sums of reciprocal cell counts.
TABLE_X, TABLE_Y = make_two_group_data(6, 15)
TABLE_W = np.log([3 / 7, 7])
TABLE_ERRORS = np.sqrt([1 / 6 + 1 / 14, 1 / 6 + 1 / 14 + 1 / 15 + 1 / 5])


def make_logistic_data(rng, rows, columns, batch_shape=()):
    X = rng.standard_normal((*batch_shape, rows, columns))
    X[..., 0] = 1
    w = rng.standard_normal((*batch_shape, columns, 1)) / columns**0.5
    return X, 1.0 * (rng.random((*batch_shape, rows)) < expit(X @ w)[..., 0])


def fit_logistic_irls(X, y, l2=0.0, weights=1.0):
    """Return logistic coefficients with penalty `l2` and row `weights`, as a NumPy reference."""
    w, penalty = np.zeros(X.shape[1]), l2 * np.eye(X.shape[1])
    for _ in range(30):
        p = expit(X @ w)
        hessian = X.T * (weights * p * (1 - p)) @ X + penalty
        w = w - np.linalg.solve(hessian, X.T @ (weights * (p - y)) + penalty @ w)
    return w


def fit_liblinear_lasso(X, y, l1):
    """Return liblinear's logistic lasso coefficients for the penalty `l1`, with no intercept."""
    model = LogisticRegression(C=1 / l1, l1_ratio=1, solver="liblinear", fit_intercept=False)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        return model.set_params(tol=1e-9, max_iter=1000, random_state=0).fit(X, y).coef_[0]


def assert_solved(result, expected, atol=0.0):
    """Assert that `result` converged, and that `result.w` matches `expected`.

    The tolerance is `rtol * (abs(expected) + floor) + atol`, where `rtol` depends on the dtype, and
    `floor` is `min(max(abs(expected)), 1) / 10` for each batch element.
    """
    assert np.all(result.converged), result.message
    rtol = 1e-10 if result.w.dtype == np.float64 else 3e-5
    expected = np.broadcast_to(expected, result.w.shape)
    parameter_axes = tuple(range(result.status.ndim, expected.ndim))
    floor = np.minimum(np.max(abs(expected), parameter_axes, keepdims=True), 1) / 10
    error, tolerance = abs(np.asarray(result.w) - expected), rtol * (abs(expected) + floor) + atol
    assert np.all(error <= tolerance), (
        f"{result.w} exceeds the tolerance by {np.max(error - tolerance)}"
    )


def build_switched_objective(functions, f):
    """Return an objective and `args` that select `f` from `functions` with `lax.switch`.

    All of `functions` then use one compiled program.
    """
    return lambda w, i: lax.switch(i, functions, w), (np.array(functions.index(f)),)


def solve_expecting_failure(*args, **options):
    """Return the result of an eager solve, which must fail with a `ConvergenceWarning`."""
    with pytest.warns(nj.ConvergenceWarning):
        result = nj.newton_solve(*args, **options)
    assert not result.converged
    return result
