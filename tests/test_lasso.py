"""L1 and elastic-net penalties, against closed-form solutions, the KKT conditions and liblinear."""

import jax
import numpy as np
import pytest
from scipy.special import expit

import newtonjax as nj
from tests.support import (
    CLINICS,
    assert_solved,
    fit_liblinear_lasso,
    make_logistic_data,
    solve_expecting_failure,
)


def compute_kkt_violation(X, y, w, l1, l2=0.0):
    """Return the KKT violation of each logistic elastic-net coefficient in `w`, divided by `l1`."""
    w = np.asarray(w, float)
    grad = np.vecdot(X.mT, (expit(np.vecdot(X, w[..., None, :])) - y)[..., None, :]) + l2 * w
    return np.where(w == 0, np.maximum(abs(grad) - l1, 0), abs(grad + l1 * np.sign(w))) / l1


def test_orthogonal_columns_give_soft_thresholding_and_its_derivatives(dtype):
    y, lo = np.array([3, -2, 0.5, -4], dtype), np.array([-9, -9, -9, -1], dtype)

    def solve_bounded_lasso(l1):
        return nj.newton_solve(
            nj.Gaussian(1.0, l1), np.ones(4, dtype), (np.eye(4), y), bounds=(lo, 9)
        )

    w, slopes = jax.jvp(lambda l1: solve_bounded_lasso(l1).w, (dtype(1),), (dtype(1),))
    np.testing.assert_allclose([w, slopes], [[1, -0.5, 0, -1], [-0.5, 0.5, 0, 0]], rtol=1e-6)


def test_random_problems_meet_the_optimality_conditions(dtype, rng):
    """Wide, correlated, rank-deficient design matrices make many active-set Hessians singular."""
    X, y = make_logistic_data(rng, 30, 40, (300,))
    X[..., 1:] += rng.uniform(0, 3, (300, 1, 1)) * X[..., 1:2]
    X[::3, :, 5] = X[::3, :, 4]
    X, l1 = X.astype(dtype), 10 ** rng.uniform(-1.5, 1, (300, 1))
    l2 = rng.choice([0, 0.5], (300, 1))

    def solve_elastic_net(X, y, l1, l2):
        return nj.newton_solve(nj.Logistic(l2[0], l1[0]), np.zeros(40, dtype), (X, y))

    result = jax.vmap(solve_elastic_net)(X, y, l1, l2)
    assert result.converged.all(), result.message
    assert compute_kkt_violation(X, y, result.w, l1, l2).max() < (
        1e-10 if dtype is np.float64 else 5e-3
    )


@pytest.mark.parametrize("method", ["dense", "cg"])
def test_lasso_matches_liblinear(method, rng):
    X, y = make_logistic_data(rng, 200, 45)
    for l1 in 0.5, 6.0, 100.0:
        result = nj.newton_solve(nj.Logistic(l1=l1), np.zeros(45), (X, y), method=method)
        w = fit_liblinear_lasso(X, y, l1)
        assert_solved(result, w, atol=1e-7)
        assert np.array_equal(result.w == 0, w == 0)
        np.testing.assert_allclose(
            result.value, np.sum(np.logaddexp(0, X @ w) - y * (X @ w)) + l1 * abs(w).sum()
        )


def test_unpenalized_columns_can_be_separated_or_collinear(rng):
    X, y = make_logistic_data(rng, 200, 45)
    X[:, 1], X[:, 2], X[:, 3] = y * (rng.random(200) < 0.1), X[:, 4], X[:, 4]
    for unpenalized, status in ([1], nj.Status.SEPARATED), ([2, 3], nj.Status.COLLINEAR):
        l1 = np.where(np.isin(np.arange(45), unpenalized), 0, 2.0)
        assert solve_expecting_failure(nj.Logistic(l1=l1), np.zeros(45), (X, y)).status == status


def test_column_below_float32_resolution_does_not_converge(x64_off, rng):
    X, y = make_logistic_data(rng, 300, 2)
    X[:, 1] = 1.7e9 + 1e4 * (y + X[:, 1])
    X = X.astype(np.float32)  # A float64 array would be solved in float64.
    result = solve_expecting_failure(nj.Logistic(l1=[0, 1.0]), np.zeros(2), (X, y))
    assert result.status != nj.Status.CONVERGED


def test_glm_with_l1_reports_that_it_has_no_standard_errors():
    X, y = CLINICS[["age", "years", "w"]].to_numpy(), CLINICS.cured.to_numpy()
    fit = nj.glm.fit(X, y, l1=6)
    assert fit.converged and 0 < np.sum(fit.coef == 0) < 3
    design, l1 = np.insert(X, 0, 1, axis=1), np.array([1e-300, 6, 6, 6])
    assert compute_kkt_violation(design, y, fit.coef, l1)[1:].max() < 1e-9
    np.testing.assert_allclose(
        [fit.predict().mean(), fit.aic], [y.mean(), fit.deviance + 2 * np.sum(fit.coef != 0)]
    )
    assert np.isnan(fit.std_errors).all() and "no standard errors" in fit.summary()
    for call in fit.conf_int, lambda: fit.predict(interval=0.9):
        with pytest.raises(ValueError, match="no standard errors"):
            call()


@pytest.mark.parametrize(
    ("call", "pattern"),
    [
        (lambda args: nj.newton_solve(nj.Logistic(l1=-1), [0], args), "l1 must not be negative"),
        (
            lambda args: nj.newton_solve(nj.Logistic(l1=1), [0], args, method="pure"),
            "nondifferentiable",
        ),
        (lambda args: nj.laplace(nj.Logistic(l1=1), [0], args), "nondifferentiable"),
        (lambda args: nj.glm.fit(*args, l1=1, covariance="hc1"), "no standard errors"),
    ],
)
def test_l1_rejects_unsupported_options(call, pattern):
    with pytest.raises(ValueError, match=pattern):
        call((np.ones((2, 1)), np.arange(2)))
