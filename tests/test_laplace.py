"""Tests of the Laplace approximation: `laplace` and its `Posterior` result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, stats

import newtonjax as nj
from benchmarks import nist
from tests.support import (
    REFERENCE,
    TABLE_ERRORS,
    TABLE_X,
    TABLE_Y,
    make_two_group_data,
    needs_reference,
    solve_expecting_failure,
)


def compute_laplace_posterior(f, w0, args=(), dispersion=None, **options):
    w = nj.newton_solve(f, w0, args, **options).w
    return nj.laplace(f, w, args, dispersion=dispersion, **options)


@pytest.fixture
def regression(rng):
    X = rng.standard_normal((30, 4))
    return X, X @ rng.standard_normal(4) + rng.standard_normal(30)


def compute_exact_evidence(X, y, l2, noise):
    return stats.multivariate_normal(cov=noise * (np.eye(len(y)) + X @ X.T / l2)).logpdf(y)


def test_laplace_is_exact_for_gaussian_linear_model(regression, dtype):
    X, y = regression
    posterior = compute_laplace_posterior(
        nj.Gaussian(l2=3.0), np.zeros(4), regression, dispersion=0.5
    )
    covariance, tolerance = 0.5 * np.linalg.inv(X.T @ X + 3 * np.eye(4)), 200 * np.finfo(dtype).eps
    assert posterior.valid
    np.testing.assert_allclose(posterior.covariance, covariance, atol=tolerance / 50)
    np.testing.assert_allclose(
        posterior.log_evidence, compute_exact_evidence(X, y, 3, 0.5), rtol=tolerance
    )


def test_laplace_matches_closed_form_logistic_errors(dtype):
    posterior = compute_laplace_posterior("logistic", np.zeros(2), (TABLE_X, TABLE_Y))
    np.testing.assert_allclose(posterior.std_errors, TABLE_ERRORS, rtol=100 * np.finfo(dtype).eps)


def test_laplace_is_accurate_for_uncentered_column_in_float32(x64_off):
    posterior = compute_laplace_posterior(
        "logistic", np.zeros(2), (TABLE_X + np.array([0, 2020]), TABLE_Y)
    )
    assert posterior.std_errors[1] == pytest.approx(TABLE_ERRORS[1], rel=0.01)


def test_sample_matches_pytree_posterior():
    covariance = np.array([[4.0, 1, 0], [1, 1, 0.3], [0, 0.3, 0.5]])

    def compute_log_density(p):
        flat = jnp.append(p["a"], p["b"])
        return jax.scipy.stats.multivariate_normal.logpdf(flat, jnp.arange(3.0), covariance)

    posterior = compute_laplace_posterior(
        compute_log_density, {"a": np.zeros(2), "b": 0.0}, maximize=True
    )
    assert posterior.log_evidence == pytest.approx(0, abs=1e-12)
    assert posterior.std_errors["b"] == pytest.approx(0.5**0.5)
    draws = posterior.sample(jax.random.key(0), 100_000)
    draws = np.column_stack([draws["a"], draws["b"]])
    np.testing.assert_allclose(draws.mean(axis=0), [0, 1, 2], atol=0.03)
    np.testing.assert_allclose(np.cov(draws.T), covariance, atol=0.05)


def test_log_evidence_can_be_maximized_over_l2(regression):
    def compute_log_evidence(log_l2):
        model = nj.Gaussian(l2=jnp.exp(log_l2))
        return compute_laplace_posterior(
            model, np.zeros(4), regression, dispersion=1.0
        ).log_evidence

    expected = optimize.minimize_scalar(
        lambda t: -compute_exact_evidence(*regression, np.exp(t), 1)
    ).x
    result = nj.newton_solve(compute_log_evidence, 3.0, maximize=True)
    assert result.converged
    assert result.w == pytest.approx(expected, abs=1e-6)


def test_least_squares_covariance_matches_scipy(rng):
    t = np.linspace(0, 3, 25)
    y = 2 * np.exp(-t) + 0.1 * rng.standard_normal(25)
    expected = optimize.curve_fit(lambda t, a, b: a * np.exp(-b * t), t, y, xtol=1e-14)[1]
    posterior = compute_laplace_posterior(
        nj.LeastSquares(lambda p: p[0] * jnp.exp(-p[1] * t) - y), np.ones(2)
    )
    np.testing.assert_allclose(posterior.covariance, expected, rtol=1e-4)


def test_laplace_fixes_parameter_on_bound():
    def compute_loss(w):
        return (w[0] + 1) ** 2 + 2 * (w[1] - w[0] - 3) ** 2

    posterior = compute_laplace_posterior(compute_loss, np.ones(2), bounds=(0, 9))
    assert posterior.valid
    np.testing.assert_allclose(posterior.std_errors, [np.nan, 0.5])
    assert np.all(np.asarray(posterior.sample(jax.random.key(0), 5))[:, 0] == 0)


@pytest.mark.parametrize(
    ("f", "w"),
    [
        (lambda w: w[0] ** 2 - w[1] ** 2, [0.0, 0.0]),
        (lambda w: (w[0] + w[1]) ** 2, [1.0, -1.0]),
        (lambda x: x**2, 1.0),
        (lambda x: x**4, 1e-6),
        (lambda x: jnp.exp(-x), 40.0),
        (nj.LeastSquares(lambda x: jnp.array([x**2 - 4, x / 10])), 0.0),
    ],
    ids=["saddle", "ridge", "not stationary", "degenerate", "asymptote", "maximum of the squares"],
)
def test_laplace_is_invalid_without_strict_optimum(f, w, dtype):
    posterior = nj.laplace(f, w)
    assert not posterior.valid
    assert np.isnan(posterior.std_errors).all() and np.isnan(posterior.log_evidence)


def test_laplace_validates_each_batch_element(dtype):
    ys = np.stack([TABLE_Y, make_two_group_data(6, 20)[1]])
    posterior = jax.vmap(
        lambda y: compute_laplace_posterior("logistic", np.zeros(2), (TABLE_X, y))
    )(ys)
    assert list(posterior.valid) == [True, False]
    np.testing.assert_allclose(posterior.std_errors[0], TABLE_ERRORS, rtol=1e-5)
    assert not solve_expecting_failure("logistic", np.zeros(2), (TABLE_X, ys[1])).converged


def test_invalid_batch_element_does_not_affect_shared_gradient():
    def sum_log_evidence(scale):
        def compute_quadratic_posterior(a):
            return compute_laplace_posterior(lambda w: a * scale * w**2 / 2, 1.0)

        posterior = jax.vmap(compute_quadratic_posterior)(np.array([1, np.nan, -1, 4]))
        return jnp.sum(jnp.where(posterior.valid, posterior.log_evidence, 0))

    assert jax.grad(sum_log_evidence)(2.0) == pytest.approx(2 * -1 / (2 * 2))


@needs_reference
@pytest.mark.parametrize("name", ["Bennett5", "Hahn1", "Lanczos3", "MGH10", "Misra1a", "Thurber"])
def test_std_errors_match_nist(name):
    case = nist.load_nist_case(REFERENCE / f"nist/{name}.dat")
    posterior = compute_laplace_posterior(nj.LeastSquares(case.residual), case.starts[1])
    np.testing.assert_allclose(posterior.std_errors, case.deviations, rtol=1e-6)


def test_posterior_summary_conf_int_and_transform():
    def compute_loss(w):
        return (
            jnp.sum(((w["slopes"] - jnp.array([1, 2])) / 0.5) ** 2) / 2 + (w["log"] - 1) ** 2 * 50
        )

    posterior = nj.laplace(compute_loss, {"slopes": [1.0, 2.0], "log": 1.0})
    rows = [line.split() for line in posterior.summary(0.9).splitlines()]
    assert rows[1] == ["log", "1.0000", "0.1000", "0.8355", "1.164"] and rows[3][0] == "slopes[1]"
    np.testing.assert_allclose(posterior.conf_int()["slopes"][1], [1.020018, 2.979982], rtol=1e-6)

    def compute_derived_quantities(w):
        return {"ratio": w["slopes"][0] / w["slopes"][1], "scale": jnp.exp(w["log"])}

    transformed = posterior.transform(compute_derived_quantities)
    np.testing.assert_allclose(transformed.covariance, np.diag([5 / 64, np.e**2 / 100]), atol=1e-15)
    np.testing.assert_allclose(
        np.std(np.asarray(transformed.sample(jax.random.key(0), 4000)["scale"])), 0.272, atol=0.01
    )
    batch = jax.tree.map(lambda x: np.stack([x, x]), posterior).transform(
        compute_derived_quantities
    )
    np.testing.assert_allclose(batch.std_errors["ratio"], [5**0.5 / 8] * 2)
    assert "2 of 2 posteriors" in batch.summary()


def test_transform_of_parameter_on_bound_has_nan_error():
    posterior = nj.laplace(lambda w: (w - 1) @ (w - 1) / 2, [1.0, 0.0], bounds=(-9, [9, 0]))
    errors = posterior.transform(lambda w: [2 * w[0], w[0] + w[1]]).std_errors
    np.testing.assert_allclose(errors, [2, np.nan])
