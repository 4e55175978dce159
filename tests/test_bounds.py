"""Minimization within bounds."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

import newtonjax as nj
from tests.support import assert_solved, build_switched_objective, make_logistic_data


@pytest.mark.parametrize("method", ["dense", "cg"])
def test_bounded_least_squares_matches_lsq_linear(method, rng, dtype):
    A, b = rng.standard_normal((100, 12, 6)), 3 * rng.standard_normal((100, 12))
    lo, hi = -rng.random((100, 6)), np.where(rng.random((100, 6)) < 0.3, np.inf, 0.5)

    def solve_bounded_problem(w0, A, b, lo, hi):
        residual = nj.LeastSquares(lambda w: A @ w - b)
        return nj.newton_solve(residual, w0, bounds=(lo, hi), method=method)

    result = jax.vmap(solve_bounded_problem)(2 * rng.standard_normal((100, 6)), A, b, lo, hi)
    expected = [
        optimize.lsq_linear(A[i], b[i], (lo[i], hi[i]), "bvls", tol=1e-14).x for i in range(100)
    ]
    assert_solved(result, np.array(expected))


def test_bounded_logistic_regression_matches_l_bfgs_b(rng):
    def compute_loss(w, X, y):
        return np.sum(np.logaddexp(0, X @ w) - y * (X @ w)), X.T @ (1 / (1 + np.exp(-X @ w)) - y)

    Xs, ys = make_logistic_data(rng, 80, 5, (30,))
    result = jax.vmap(lambda *a: nj.newton_solve("logistic", np.ones(5), a, bounds=(-0.1, 0.3)))(
        Xs, ys
    )
    assert result.converged.all()
    options = {"jac": True, "bounds": [(-0.1, 0.3)] * 5, "tol": 1e-15, "method": "L-BFGS-B"}
    for w, *data in zip(np.asarray(result.w), Xs, ys, strict=True):
        expected = optimize.minimize(compute_loss, np.zeros(5), tuple(data), **options).x
        np.testing.assert_allclose(w, expected, atol=1e-6)


def test_bounds_accept_pytree_prefixes_and_equal_values(dtype):
    def compute_loss(p):
        return jnp.sum((p["free"] - p["fixed"]) ** 2) + p["fixed"] ** 2

    bounds = {"free": -np.inf, "fixed": 2}, {"free": np.array([1, 5]), "fixed": 2}
    result = nj.newton_solve(compute_loss, {"free": np.zeros(2), "fixed": 9}, bounds=bounds)
    assert result.converged
    np.testing.assert_allclose([*result.w["free"], result.w["fixed"]], [1, 2, 2], rtol=1e-6)


UNIT_INTERVAL_CASES = [
    (lambda x: x, 0.5, 0),
    (lambda x: -((x - 0.4) ** 2), 0.5, 1),
    (lambda x: -(x**2), 0.0, 1),
    (lambda x: jnp.sqrt(x), 0.5, 0),
    (lambda x: x * jnp.log(x), -3.0, 1 / np.e),
]


@pytest.mark.parametrize(
    ("f", "w0", "optimum"),
    UNIT_INTERVAL_CASES,
    ids=["linear", "concave", "maximum on a bound", "infinite slope", "edge of the domain"],
)
def test_minimum_on_the_unit_interval_is_found(f, w0, optimum, dtype):
    f, args = build_switched_objective([case[0] for case in UNIT_INTERVAL_CASES], f)
    assert_solved(nj.newton_solve(f, w0, args, bounds=(0, 1)), optimum)


def test_projected_steps_avoid_suboptimal_corners_in_garch_fits():
    rng, returns, variance = np.random.default_rng(7), np.zeros((150, 400)), 1.0
    for index in range(400):
        returns[:, index] = np.sqrt(variance) * rng.standard_normal(150)
        variance = 0.07 + 0.09 * returns[:, index] ** 2 + 0.84 * variance

    def compute_loss(p, series):
        def update_variance(variance, x):
            return p @ jnp.array([1, x**2, variance]), jnp.log(variance) + x**2 / variance

        return jnp.sum(jax.lax.scan(update_variance, jnp.var(series), series)[1]) / 2

    start, bounds = np.array([0.1, 0.1, 0.8]), (np.array([1e-6, 0, 0]), np.array([9, 1, 1]))
    result = jax.vmap(lambda x: nj.newton_solve(compute_loss, start, (x,), bounds=bounds))(returns)
    evaluate, box = jax.jit(jax.value_and_grad(compute_loss)), optimize.Bounds(*bounds)
    expected = [optimize.minimize(evaluate, start, (x,), jac=True, bounds=box).fun for x in returns]
    assert result.converged.all()
    assert np.sum(result.value > np.add(expected, 1)) <= 1
