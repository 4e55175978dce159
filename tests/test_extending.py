"""Tests of the `curvature` and `convex` options of `Loss`, and of user-defined families."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm

import newtonjax as nj
from newtonjax.objectives import registry
from tests.support import (
    TABLE_W,
    TABLE_X,
    TABLE_Y,
    assert_solved,
    fit_logistic_irls,
    make_logistic_data,
)


def compute_log_likelihood(w, X, y):
    return jnp.sum(y * (X @ w) - jnp.logaddexp(0, X @ w))


def test_approximate_hessian_does_not_converge_at_saddle(dtype):
    def compute_double_well(w):
        return w[0] ** 4 / 4 - w[0] ** 2 / 2 + w[1] ** 2 / 2

    result = nj.newton_solve(
        nj.Loss(compute_double_well, curvature=lambda w: jnp.eye(2)), [0.0, 1.0]
    )
    assert_solved(result, [np.sign(result.w[0]) or 1, 0])


def test_approximate_hessian_may_have_either_sign_with_maximize(dtype):
    def compute_hessian_bound(w, X, y):
        return X.T @ X / 4

    first_step = np.linalg.solve(compute_hessian_bound(0, TABLE_X, 0), TABLE_X.T @ (TABLE_Y - 0.5))
    for sign in 1.0, -1.0:
        for scale in 1.0, 1.25:
            f = nj.Loss(
                compute_log_likelihood,
                curvature=lambda *a, k=sign * scale: k * compute_hessian_bound(*a),
            )
            options = {"maximize": True, "history": True, "max_steps": 60}
            result = nj.newton_solve(f, np.zeros(2), (TABLE_X, TABLE_Y), **options)
            assert_solved(result, TABLE_W)
            np.testing.assert_allclose(result.history.w[1], first_step / scale, rtol=1e-5)


def test_approximate_hessian_pytree_does_not_affect_derivatives():
    def compute_loss(p, a):
        return jnp.sum(jnp.exp(p["x"]) - a * p["x"]) + (p["y"] - p["x"][0]) ** 2

    def compute_optimal_y(a):
        f = nj.Loss(
            compute_loss,
            curvature=lambda p, a: jax.hessian(compute_loss)(p | {"x": jnp.log(a) + 0.1}, a),
        )
        return nj.newton_solve(f, {"x": np.ones(2), "y": 0.0}, (a,)).w["y"]

    value, gradient = jax.value_and_grad(compute_optimal_y)(np.array([2.0, 3.0]))
    np.testing.assert_allclose([value, *gradient], [np.log(2), 0.5, 0], atol=1e-12)


def test_loss_rejects_curvature_of_wrong_shape():
    with pytest.raises(ValueError, match=r"curvature must return a matrix of shape \(2, 2\)"):
        nj.newton_solve(nj.Loss(jnp.sum, curvature=lambda w: w), np.zeros(2))


def test_convex_loss_takes_fewer_steps_in_large_batch(rng, x64_off):
    Xs, ys = make_logistic_data(rng, 300, 20, (1000,))

    def solve_batch(convex):
        f = nj.Loss(compute_log_likelihood, convex=convex)
        return jax.vmap(lambda *data: nj.newton_solve(f, np.zeros(20), data, maximize=True))(Xs, ys)

    plain, convex = solve_batch(False), solve_batch(True)
    expected = np.array([fit_logistic_irls(X, y) for X, y in zip(Xs, ys, strict=True)])
    for result in plain, convex:
        assert_solved(result, expected, 1e-5)
    plain_steps, convex_steps = np.asarray(plain.steps), np.asarray(convex.steps)
    assert convex_steps.sum() < plain_steps.sum()
    # The step limits 6.5 and 10 detect two regressions: a missing BFGS correction of the
    # approximate Hessian, and problems that need the fallback stage.
    assert convex_steps.mean() < 6.5 and plain_steps.max() < 10


def test_custom_family_matches_statsmodels(rng, monkeypatch):
    monkeypatch.setattr(registry, "_factories", dict(registry._factories))

    class NegativeBinomial(nj.Family):
        mean, link = staticmethod(jnp.exp), staticmethod(jnp.log)

        @staticmethod
        def loss(z, y):
            return (y + size) * jnp.logaddexp(z, jnp.log(size)) - y * z

    nj.register("counts", NegativeBinomial)
    X, y = make_logistic_data(rng, 200, 3)[0], rng.negative_binomial(2, 0.4, 200)
    for size in 2.0, 5.0:  # The loss closes over `size`, so a cached trace would be stale.
        expected = sm.GLM(y, X, sm.families.NegativeBinomial(alpha=1 / size)).fit(tol=1e-14)
        fit = nj.glm.fit(X[:, 1:], y, "counts")
        np.testing.assert_allclose(
            [fit.coef, fit.std_errors], [expected.params, expected.bse], 1e-6
        )
        assert_solved(nj.newton_solve("counts", np.zeros(3), (X, y)), fit.coef)
