"""`newton_solve` on `LinearModel` and the built-in families."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import statsmodels.api as sm
from scipy.special import expit

import newtonjax as nj
from newtonjax.objectives.preparation import build_problem_instance
from tests.support import (
    REFERENCE,
    TABLE_W,
    TABLE_X,
    TABLE_Y,
    assert_solved,
    fit_logistic_irls,
    make_logistic_data,
    make_two_group_data,
    needs_reference,
    solve_expecting_failure,
)


def solve_linear_model(X, y, *rest, f="logistic"):
    return nj.newton_solve(f, np.zeros(X.shape[1]), args=(X, y, *rest))


def test_logistic_matches_closed_form(dtype):
    assert_solved(solve_linear_model(TABLE_X, TABLE_Y), TABLE_W)


def test_logistic_is_invariant_to_column_scale(dtype):
    result = solve_linear_model(TABLE_X * [1, 1e-9], TABLE_Y)
    assert result.converged
    np.testing.assert_allclose(result.w, TABLE_W * [1, 1e9], rtol=1e-5)


def test_logistic_applies_weights_and_ignores_zero_weight_rows(dtype):
    X = np.array([[1, 0], [1, 0], [1, 1], [1, 1], [np.nan, np.inf]])
    offset = np.array([1, 1, 1, 1, np.nan])
    result = solve_linear_model(
        X, np.array([0, 1, 0, 1, np.nan]), np.array([14, 6, 5, 15, 0]), offset
    )
    assert_solved(result, TABLE_W - [1, 0])


def test_quadratic_model_matches_closed_form_and_autodiff(rng):
    X, y = make_logistic_data(rng, 30, 4)
    w = rng.standard_normal(4)
    problem, p = build_problem_instance("logistic", w, (X, y)).problem, expit(X @ w)
    evaluate_model = jax.jit(lambda w: problem.prepare_data(w.dtype)[0].evaluate_quadratic_model(w))
    _, gradient, curvature, _ = evaluate_model(w)

    def compute_loss(w):
        return jnp.sum(jnp.logaddexp(0, X @ w) - y * (X @ w))

    for expected in X.T @ (p - y), jax.jit(jax.grad(compute_loss))(w):
        np.testing.assert_allclose(gradient, expected, rtol=1e-12)
    for expected in X.T * (p * (1 - p)) @ X, jax.jit(jax.hessian(compute_loss))(w):
        np.testing.assert_allclose(curvature, expected, rtol=1e-12)


@pytest.mark.parametrize("family", ["logistic", "probit", "cloglog"])
def test_binomial_family_converges_from_saturated_start(family, dtype):
    link = {"logistic": "Logit", "probit": "Probit", "cloglog": "CLogLog"}[family]
    low, high = getattr(sm.families.links, link)()(np.array([0.3, 0.75]))
    start = [-3000.0, 3030.0 if family == "cloglog" else 9000.0]
    assert_solved(nj.newton_solve(family, start, (TABLE_X, TABLE_Y)), [low, high - low])


@pytest.mark.parametrize(
    ("X", "y"),
    [
        (np.vander(np.arange(40) % 6 + 1.0, 2), 1.0 * (np.arange(40) % 6 > 2)),
        make_two_group_data(6, 20),
    ],
    ids=["complete", "quasi"],
)
def test_logistic_reports_separation_unless_penalized(X, y, dtype):
    result = solve_expecting_failure("logistic", np.zeros(2), (X, y))
    assert result.status == nj.Status.SEPARATED
    assert "Separation" in result.message
    assert_solved(solve_linear_model(X, y, f=nj.Logistic(l2=0.1)), fit_logistic_irls(X, y, 0.1))


def test_logistic_reports_separation_exactly_when_classes_do_not_overlap(rng, dtype):
    X, y = make_logistic_data(rng, 8, 2, (2000,))
    x = X[..., 1]
    low, high = np.where(y == 1, x, np.inf).min(1), np.where(y == 1, x, -np.inf).max(1)
    x_at_0 = np.where(y == 0, x, np.nan)
    overlap = np.any(x_at_0 > low[:, None], 1) & np.any(x_at_0 < high[:, None], 1)
    status = jax.vmap(solve_linear_model)(X, y).status
    np.testing.assert_array_equal(status, np.where(overlap, 0, nj.Status.SEPARATED))


def test_logistic_reports_collinear_columns(dtype):
    X = np.column_stack([TABLE_X, 1 - TABLE_X[:, 1]])
    result = solve_expecting_failure("logistic", np.zeros(3), (X, TABLE_Y))
    assert result.status == nj.Status.COLLINEAR


def test_collinear_message_suggests_float64(x64_off):
    X = np.float32(TABLE_X + np.array([0, 1.7e9]))
    message = solve_expecting_failure("logistic", np.zeros(2), (X, TABLE_Y)).message
    assert "collinear" in message and "jax_enable_x64" in message


def test_logistic_reports_invalid_traced_labels():
    for y in 2 * TABLE_Y - 1, TABLE_Y + 1:
        assert jax.jit(solve_linear_model)(TABLE_X, y).status == nj.Status.INVALID_DATA


def test_linear_model_accepts_custom_row_loss(rng, dtype):
    X, y = make_logistic_data(rng, 200, 20)
    model = nj.LinearModel(optax.sigmoid_binary_cross_entropy, l2=np.arange(20.0))
    assert_solved(solve_linear_model(X, y, f=model), fit_logistic_irls(X, y, np.arange(20.0)))


@functools.cache
def make_badly_scaled_data():
    """Return `X` with one nearly all-zero column, sorted `y`, and the reference coefficients."""
    X, y = make_logistic_data(np.random.default_rng(0), 100_003, 18)
    order = np.argsort(y)
    X, y = X[order], y[order]
    X[:, 5] = np.arange(len(X)) % 10_000 == 4321
    return X, y, fit_logistic_irls(X, y)


def test_logistic_solves_large_badly_scaled_design(dtype):
    (X, y, expected), scales = make_badly_scaled_data(), np.geomspace(1e-4, 1e4, 18)
    result = solve_linear_model(X * scales, y)
    assert result.converged
    w = np.asarray(result.w) * scales
    np.testing.assert_allclose(w, expected, atol=1000 * np.finfo(dtype).eps)


@needs_reference
@pytest.mark.parametrize(
    "name", ["menarche_grouped", "mroz", "mtcars", "ucb_weighted", "urine", "wells"]
)
def test_logistic_matches_r(name):
    table = np.loadtxt(REFERENCE / f"glm/{name}.design.csv", delimiter=",", skiprows=1)
    result = solve_linear_model(table[:, :-3], *table[:, -3:].T)
    assert result.converged
    expected = json.loads((REFERENCE / f"glm/{name}.json").read_text())["coef"]
    np.testing.assert_allclose(result.w, expected, rtol=1e-9)


def test_logistic_reports_separation_with_loose_tol(dtype):
    result = solve_expecting_failure("logistic", [0.0], ([[-1.0], [1.0]], [0.0, 1.0]), tol=0.1)
    assert result.status == nj.Status.SEPARATED


@pytest.mark.parametrize(
    ("family", "outputs"), [("logistic", ()), ("poisson", ()), ("multinomial", (2,))]
)
def test_family_reports_separation_by_column_combination(family, outputs, rng, dtype):
    """Class 0 is absent from one group. After centering, no single column separates class 0."""
    X, group = make_logistic_data(rng, 100, 4, (300,))[0], np.arange(100) >= 60
    X[..., 1] = group - 0.4
    y = np.where(group, rng.integers(1, 3, (300, 100)), rng.integers(0, 3, (300, 100)))
    y = y if outputs else y == 0
    solve_batch = jax.vmap(lambda w0, *args: nj.newton_solve(family, w0, args))
    first_result = solve_batch(np.zeros((300, 4, *outputs), dtype), X, y)
    for result in first_result, solve_batch(first_result.w, X, y):
        assert np.all(np.asarray(result.status) == nj.Status.SEPARATED), result.message


def test_multinomial_memory_is_linear_in_class_count():
    def fit_multinomial_model(X, y):
        return nj.newton_solve("multinomial", np.zeros((10, 99)), (X, y))

    program = (
        jax.jit(fit_multinomial_model).lower(np.zeros((20_000, 10)), np.zeros(20_000)).compile()
    )
    # A dense float64 intermediate array of shape (20_000, 99, 99) would take 1.6e9 bytes.
    assert program.memory_analysis().temp_size_in_bytes < 1e9
