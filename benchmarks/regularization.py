"""A cross-validated lasso path and a sparse ridge fit, against scikit-learn."""

import re
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path

import jax
import numpy as np
from scipy import sparse
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV

import newtonjax as nj
from benchmarks.timing import compare_solver_times, measure_solver_time_and_error, tune_tolerance
from newtonjax import estimators

FOLD_COUNT, PENALTY_COUNT = 5, 50
TOLERANCES = 10.0 ** -np.arange(2, 13)


def time_lasso_path(row_count, column_count, correlation, dtype):
    """Time a lasso path. newtonjax starts each fit from 0, and scikit-learn warm-starts."""
    rng, accuracy = (
        np.random.default_rng([row_count, column_count]),
        1e-4 if dtype is np.float32 else 1e-8,
    )
    X = rng.standard_normal((row_count, column_count)) * (1 - correlation) ** 0.5
    X = (X + rng.standard_normal((row_count, 1)) * correlation**0.5).astype(dtype)
    y = (
        X @ (rng.normal(0, 0.7, column_count) * (rng.random(column_count) < 0.15))
        + rng.logistic(size=row_count)
        > 0
    )
    penalties = np.max(abs((y - 0.5) @ X)) * np.geomspace(1, 1e-3, PENALTY_COUNT)
    train_masks = np.arange(row_count) % FOLD_COUNT != np.arange(FOLD_COUNT)[:, None]

    def fit_lasso(train_mask, l1):
        return nj.newton_solve(
            nj.Logistic(l1=l1), np.zeros(column_count, dtype), (X, y, train_mask)
        )

    def solve_with_newtonjax():
        with jax.enable_x64(dtype is np.float64):
            result = jax.vmap(jax.vmap(fit_lasso, (None, 0)), (0, None))(train_masks, penalties)
        assert result.converged.all()
        return result.w, result.steps

    def solve_with_scikit_learn(solver, tol, X=X):
        folds = [
            (np.flatnonzero(train_mask), np.flatnonzero(~train_mask)) for train_mask in train_masks
        ]
        options = {"fit_intercept": False, "refit": False, "max_iter": 1000, "l1_ratios": [1]}
        model = LogisticRegressionCV(Cs=1 / penalties, cv=folds, solver=solver, tol=tol, **options)
        with warnings.catch_warnings(action="ignore"):
            paths = model.set_params(use_legacy_attributes=False).fit(X, y).coefs_paths_
        return paths.reshape(FOLD_COUNT, PENALTY_COUNT, column_count), model.n_iter_

    expected = solve_with_scikit_learn("newton-cd-gram", 1e-12, X.astype(float))[0]
    solvers = [measure_solver_time_and_error("newtonjax", solve_with_newtonjax, expected)]
    for solver in "newton-cd-gram", "liblinear":
        solvers.append(
            tune_tolerance(
                solver, partial(solve_with_scikit_learn, solver), expected, accuracy, TOLERANCES[:8]
            )
        )
    title = (
        f"lasso path, {row_count:,} x {column_count}, correlation {correlation}, {dtype.__name__}"
    )
    compare_solver_times(title, solvers, accuracy, FOLD_COUNT * PENALTY_COUNT)


def _make_sparse_data(row_count, column_count, nonzero_count, skew):
    """Return sparse `X` and `y`. The density of column j is proportional to `(10 + j) ** -skew`."""
    rng = np.random.default_rng([row_count, column_count])
    frequencies = 1 / (10 + np.arange(column_count)) ** skew
    indices = (
        rng.integers(row_count, size=nonzero_count),
        rng.choice(column_count, nonzero_count, p=frequencies / frequencies.sum()),
    )
    X = sparse.csr_array(
        (rng.random(nonzero_count), np.array(indices, np.int32)), (row_count, column_count)
    )
    return X, X @ rng.normal(0, 0.5, column_count) + rng.logistic(size=row_count) > 0


def time_sparse_ridge(*case):
    X, y = _make_sparse_data(*case)

    def fit_estimator(model):
        model.fit(X, y)
        return np.append(model.coef_, model.intercept_), model.n_iter_

    def solve_with_newton_cg(tol):
        with warnings.catch_warnings(action="ignore"):
            return fit_estimator(LogisticRegression(solver="newton-cg", tol=tol))

    expected = solve_with_newton_cg(1e-14)[0]
    solvers = [
        measure_solver_time_and_error(
            "newtonjax", lambda: fit_estimator(estimators.LogisticRegression()), expected
        )
    ]
    solvers.append(tune_tolerance("newton-cg", solve_with_newton_cg, expected, 1e-8, TOLERANCES))
    compare_solver_times(
        "sparse ridge, {:,} x {:,}, {:,} nonzeros, skew {}".format(*case), solvers, 1e-8
    )
    subprocess.run([sys.executable, "-m", __name__, *map(str, case)], check=True)


if __name__ == "__main__":
    estimators.LogisticRegression().fit(*_make_sparse_data(*map(int, sys.argv[1:])))
    peak_kilobytes = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    print(f"     a new process peaks at {peak_kilobytes / 1e6:.2f} GB")
