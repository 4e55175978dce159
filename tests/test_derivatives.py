"""Implicit differentiation of `newton_solve` and `laplace`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import newtonjax as nj
from tests.support import fit_logistic_irls, make_logistic_data

LOG_SOLVERS = {
    "argument": lambda a: nj.newton_solve(lambda w, a: jnp.exp(w) - a * w, 0.0, args=(a,)),
    "closure": lambda a: nj.newton_solve(lambda w: jnp.exp(w) - a * w, 0.0),
    "cg": lambda a: nj.newton_solve(lambda w: jnp.exp(w) - a * w, 0.0, method="cg"),
    "root": lambda a: nj.newton_solve(nj.Root(lambda w: jnp.exp(w) - a), 0.0, bounds=(-5, 5)),
}


@pytest.mark.parametrize("form", LOG_SOLVERS)
def test_solution_has_correct_first_and_second_derivatives(form, dtype):
    def solve_logarithm(a):
        return LOG_SOLVERS[form](a).w

    @jax.jit
    @jax.vmap
    def compute_derivatives(a):
        return (
            jax.jacfwd(solve_logarithm)(a),
            jax.grad(jax.grad(solve_logarithm))(a),
            jax.hessian(solve_logarithm)(a),
        )

    a = np.array([2.0, 5.0])
    np.testing.assert_allclose(compute_derivatives(a), [1 / a, -1 / a**2, -1 / a**2], rtol=1e-5)


def test_value_and_aux_derivatives_include_solution_change():
    def compute_value_and_aux(a):
        result = nj.newton_solve(lambda w: (a * w - jnp.exp(w), w**2), 0.0, **options)
        return result.value, result.aux

    options = {"maximize": True, "has_aux": True}
    np.testing.assert_allclose(
        jax.jacrev(compute_value_and_aux)(2.0), [np.log(2), np.log(2)], rtol=1e-12
    )


@pytest.mark.parametrize("method", ["dense", "cg"])
def test_least_squares_derivative_is_correct_with_large_residuals(method):
    def fit_exponential_model(y):
        residual = nj.LeastSquares(lambda p: p[0] * jnp.exp(p[1] * jnp.arange(4.0)) - y)
        return nj.newton_solve(residual, [1.0, 0.0], method=method).w

    y, h = np.array([3.0, 0.2, 2.5, 0.1]), 1e-6
    differences = [
        np.subtract(fit_exponential_model(y + h * e), fit_exponential_model(y - h * e)) / (2 * h)
        for e in np.eye(4)
    ]
    np.testing.assert_allclose(jax.jacrev(fit_exponential_model)(y).T, differences, atol=1e-7)


def test_logistic_is_differentiable_in_penalty_and_weights(rng):
    X, y = make_logistic_data(rng, 60, 4)
    weights, direction, h = rng.random(60) + 0.5, rng.standard_normal(60), 1e-6

    def solve_perturbed_problem(t):
        return nj.newton_solve(nj.Logistic(2 + t), np.zeros(4), (X, y, weights + t * direction)).w

    above, below = (fit_logistic_irls(X, y, 2 + t, weights + t * direction) for t in (h, -h))
    np.testing.assert_allclose(
        jax.jacrev(solve_perturbed_problem)(0.0), (above - below) / (2 * h), atol=1e-8
    )


@pytest.mark.parametrize("method", ["dense", "cg"])
def test_parameter_on_bound_has_derivative_of_bound(method):
    def solve_bounded_problem(p):
        def compute_loss(w):
            return (w[0] - p[0]) ** 2 + (w[1] - p[0] * w[0]) ** 2

        bounds = (-9, jnp.array([p[1], 99]))
        return nj.newton_solve(compute_loss, np.zeros(2), bounds=bounds, method=method).w

    # The upper bound `w[0] <= p[1]` is active, so the solution is `w = (p[1], p[0] * p[1])`.
    np.testing.assert_allclose(
        jax.jacrev(solve_bounded_problem)(np.array([3.0, 2])), [[0, 1], [2, 3]], atol=1e-12
    )


def test_failed_batch_element_does_not_affect_shared_gradient():
    def sum_solutions(scale):
        result = jax.vmap(lambda a: LOG_SOLVERS["closure"](a + scale))(np.array([1, np.nan, 4]))
        return jnp.sum(jnp.where(result.converged, result.w, 0))

    assert jax.grad(sum_solutions)(1.0) == pytest.approx(1 / 2 + 1 / 5)


@pytest.mark.parametrize("form", ["closure", "root"])
def test_failed_solve_has_derivative_nan_in_its_own_entry(form):
    solve_batch = jax.vmap(lambda a: LOG_SOLVERS[form](a).w)
    for jacobian in jax.jacfwd, jax.jacrev:
        np.testing.assert_allclose(
            jacobian(solve_batch)(np.array([2.0, -1])), [[0.5, 0], [0, np.nan]]
        )


def test_failed_solve_has_second_derivative_nan_unless_it_is_masked():
    def sum_squares(shift, keep_failed):
        result = jax.vmap(LOG_SOLVERS["closure"])(shift + jnp.array([0, -3, np.nan]))
        return jnp.sum(jnp.where(result.converged | keep_failed, result.w**2 + 0 * result.value, 0))

    for differentiate in jax.hessian, lambda f: jax.grad(jax.grad(f)):
        assert differentiate(sum_squares)(2.0, False) == pytest.approx((1 - np.log(2)) / 2)
        assert np.isnan(differentiate(sum_squares)(2.0, True))


def test_invalid_posterior_has_derivative_nan_unless_it_is_masked():
    def sum_variances(scale, keep_invalid):
        approximate = jax.vmap(lambda a: nj.laplace(lambda w: scale * a * w**2 / 2, 0.0))
        posterior = approximate(jnp.array([4.0, -1.0]))
        return jnp.sum(jnp.where(posterior.valid | keep_invalid, posterior.std_errors, 0) ** 2)

    assert jax.grad(sum_variances)(1.0, False) == pytest.approx(-1 / 4)
    assert np.isnan(jax.grad(sum_variances)(1.0, True))
