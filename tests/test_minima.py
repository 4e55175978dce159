"""Minimization of smooth functions."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import logit

import newtonjax as nj
from tests.support import (
    TABLE_W,
    TABLE_X,
    TABLE_Y,
    assert_solved,
    build_switched_objective,
    make_two_group_data,
    solve_expecting_failure,
)

with_each_method = pytest.mark.parametrize("method", ["dense", "cg"])


def evaluate_rosenbrock(w):
    return jnp.sum(100 * (w[1:] - w[:-1] ** 2) ** 2 + (1 - w[:-1]) ** 2)


def evaluate_double_well(w):
    return w[0] ** 4 / 4 - w[0] ** 2 / 2 + w[1] ** 2 / 2


def evaluate_singular_quadratic(w):
    return (w[0] + w[1] - 1) ** 2


def evaluate_quartic(x):
    return x**4


def build_solver_arguments(f, w0):
    """Return `newton_solve` arguments for `f` and the initial point `w0`.

    All test cases with the same shape of `w0` use one compiled program.
    """
    others = (
        (evaluate_rosenbrock, [0, 0]),
        (evaluate_double_well, [0, 0]),
        (evaluate_singular_quadratic, [0, 0]),
        (evaluate_quartic, 0),
    )
    f, args = build_switched_objective(
        [g for g, w in (*others, *WITHOUT_MINIMUM) if np.shape(w) == np.shape(w0)], f
    )
    return f, np.array(w0, float), args


@with_each_method
def test_rosenbrock_converges(method, dtype):
    assert_solved(
        nj.newton_solve(*build_solver_arguments(evaluate_rosenbrock, [-1.2, 1]), method=method),
        [1, 1],
    )


@with_each_method
def test_start_near_a_saddle_converges_to_a_minimum(method, dtype):
    for start in [0.2, 1], [0, 1], [0, 0]:
        result = nj.newton_solve(
            *build_solver_arguments(evaluate_double_well, start), method=method
        )
        assert_solved(result, [np.sign(result.w[0]) or 1, 0])


def test_pure_newton_reports_a_saddle_point():
    result = solve_expecting_failure(evaluate_double_well, [0.2, 1.0], method="pure")
    assert result.status == nj.Status.SADDLE


def test_nan_at_a_trial_point_rejects_the_step(dtype):
    assert_solved(nj.newton_solve(lambda x: 20 * x - jnp.log(x), 0.9), 0.05)


@pytest.mark.parametrize(
    ("f", "w0"), [(evaluate_quartic, 1.0), (evaluate_singular_quadratic, [3.0, 3.0])]
)
def test_singular_minimum_converges(f, w0, dtype):
    result = nj.newton_solve(*build_solver_arguments(f, w0))
    assert result.converged
    assert 0 <= result.value < 100 * np.finfo(dtype).eps ** 2


WITHOUT_MINIMUM = [
    (lambda x: x, 0.0),
    (lambda x: x**3, -1.0),
    (lambda x: x**3, 1.0),
    (lambda x: jnp.exp(-x), 0.0),
    (lambda w: w[0] * w[1] * w[2], [0.0, 0.0, 0.0]),
]


@pytest.mark.parametrize(
    ("f", "w0"),
    WITHOUT_MINIMUM,
    ids=["line", "cubic", "inflection", "asymptote", "flat saddle"],
)
def test_function_without_a_minimum_is_unbounded(f, w0, dtype):
    result = solve_expecting_failure(*build_solver_arguments(f, w0))
    assert result.status == nj.Status.UNBOUNDED
    assert "no finite optimum" in result.message


@with_each_method
def test_zero_curvature_at_the_start_converges(method, dtype):
    def compute_huber_loss(w):
        return optax.huber_loss(w - jnp.array([1.0, 2, 3])).sum()

    assert_solved(nj.newton_solve(compute_huber_loss, 100, method=method), 2.0)


def test_nondifferentiable_term_at_the_start_converges(dtype):
    def compute_log_loss(w, X, y):
        z = X @ w
        return jnp.sum(jnp.maximum(z, 0) - z * y + jnp.log1p(jnp.exp(-jnp.abs(z))))

    result = nj.newton_solve(compute_log_loss, np.zeros(2), args=make_two_group_data(2, 7))
    assert_solved(result, [logit(0.1), logit(0.35) - logit(0.1)])


def test_incorrect_gradient_gives_stalled_status(dtype):
    @jax.custom_jvp
    def compute_square(x):
        return x**2

    compute_square.defjvp(lambda x, t: (x[0] ** 2, 2 * (x[0] - 1) * t[0]))
    result = jax.vmap(lambda x: nj.newton_solve(compute_square, x))(
        np.array([-30, -2, 0.5, 1, 3, 30.0])
    )
    assert list(result.status) == [nj.Status.STALLED] * 6


@with_each_method
def test_custom_vjp_supports_solving_and_differentiation(method):
    @jax.custom_vjp
    def compute_exp(x):
        return jnp.exp(x)

    compute_exp.defvjp(lambda x: (jnp.exp(x), x), lambda x, g: (g * jnp.exp(x),))

    def solve_with_custom_vjp(a):
        return nj.newton_solve(
            lambda w: jnp.sum(compute_exp(w) - a * w), np.zeros(2), method=method
        )

    assert_solved(solve_with_custom_vjp(2.0), np.log([2, 2]))
    assert jax.grad(lambda a: solve_with_custom_vjp(a).w[0])(2.0) == pytest.approx(0.5)


def test_maximize_preserves_the_objective_sign():
    def compute_log_likelihood(w, X, y):
        return jnp.sum(y * (X @ w) - jnp.logaddexp(0, X @ w))

    data = (TABLE_X, TABLE_Y)
    result = nj.newton_solve(compute_log_likelihood, [0, 0], data, maximize=True, history=True)
    assert_solved(result, TABLE_W)
    assert result.value == pytest.approx(float(compute_log_likelihood(TABLE_W, *data)), rel=1e-14)
    assert result.history.value[0] == pytest.approx(40 * np.log(0.5))


def test_pure_steps_converge_quadratically():
    result = nj.newton_solve(
        "logistic", np.zeros(2), (TABLE_X, TABLE_Y), method="pure", history=True, max_steps=20
    )
    assert_solved(result, TABLE_W)
    errors = np.linalg.norm(result.history.w[:5] - TABLE_W, axis=1)
    assert np.all(errors[1:] < errors[:-1] ** 2 / 2)


def test_max_steps_limits_the_step_count():
    result = solve_expecting_failure(
        *build_solver_arguments(evaluate_rosenbrock, [-1.2, 1.0]), max_steps=3
    )
    assert (result.status, result.steps) == (nj.Status.MAX_STEPS, 3)


@with_each_method
def test_tol_is_the_relative_accuracy(method):
    def solve_with_tolerance(tol):
        return nj.newton_solve(evaluate_rosenbrock, -np.ones(6) / 2, tol=tol, method=method)

    results = {tol: solve_with_tolerance(tol) for tol in (1e-1, 1e-3, 1e-6, 1e-12)}
    for tol, result in results.items():
        assert result.converged
        assert np.max(abs(np.asarray(result.w) - 1)) <= tol
    assert results[1e-1].steps < results[1e-12].steps


@with_each_method
def test_solution_and_status_are_independent_of_units(method, rng, dtype):
    def solve_scaled_rosenbrock(size, units):
        start = units * jnp.array([-1.2, 1])
        return nj.newton_solve(
            lambda w: size * (evaluate_rosenbrock(w / units) + 1), start, method=method
        )

    units = 10 ** rng.uniform(-4, 4, (60, 2))
    result = jax.vmap(solve_scaled_rosenbrock)(np.repeat([1e-9, 1, 1e9], 20), units)
    assert result.converged.all(), result.message
    np.testing.assert_allclose(
        np.asarray(result.w) / units, 1, rtol=1e-4 if dtype is np.float32 else 1e-11
    )


@with_each_method
def test_random_convex_problems_converge(method, rng, dtype):
    def compute_loss(w, A, optimum):
        z = A @ (w - optimum)
        return jnp.sum(jnp.sqrt(1 + z**2) + jnp.logaddexp(0, z) - z / 2)

    def solve_convex_problem(w0, *args):
        return nj.newton_solve(compute_loss, w0, args, method=method)

    A, optimum = rng.standard_normal((200, 15, 5)), rng.standard_normal((200, 5))
    starts = rng.standard_normal((200, 5)) * 10 ** rng.uniform(-1, 3, (200, 1))
    assert_solved(jax.vmap(solve_convex_problem)(starts, A, optimum), optimum)


def test_large_problem_converges_matrix_free(rng, dtype):
    optimum = rng.standard_normal(50_000)

    def compute_chain_loss(w):
        error = w - optimum
        return jnp.sum(jnp.cosh(error)) + jnp.sum(jnp.diff(error) ** 2)

    assert_solved(nj.newton_solve(compute_chain_loss, np.zeros(50_000)), optimum)


def test_minimum_narrower_than_the_initial_radius_is_located():
    def evaluate_smoothed_abs(x):
        return jnp.logaddexp(1e14 * (x - 1), 1e14 * (1 - x))

    result = nj.newton_solve(evaluate_smoothed_abs, 1 + 1e-11, method="cg", max_steps=30)
    assert result.w == pytest.approx(1, abs=1e-15)


def test_near_zero_start_matches_zero_start(dtype, rng):
    starts = np.array([0, 1e-4, 1e-9, 1e-20, np.finfo(dtype).tiny * 100], dtype)
    inflection = jax.vmap(lambda w: nj.newton_solve(lambda w: 2 + w**5 + w**6, w))
    assert_solved(inflection(starts), -5 / 6)
    y = rng.standard_normal(40)
    mean = jax.vmap(lambda w: nj.newton_solve(nj.LeastSquares(lambda w: w - (y - y.mean())), w))
    assert_solved(mean(starts), 0, atol=10 * np.finfo(dtype).eps)


DIVERGING = {
    "a, c": lambda w: 1 + jnp.exp(-w["a"]) + (w["b"] - 300) ** 2 + 1 / (1 + w["c"] ** 2),
    "b": lambda w: (w["a"] - 2000) ** 2 - jnp.log(w["b"]) + w["c"] ** 2,
}


@pytest.mark.parametrize("names", DIVERGING)
def test_unbounded_message_names_the_diverging_parameters(names, dtype):
    f, args = build_switched_objective([*DIVERGING.values()], DIVERGING[names])
    result = solve_expecting_failure(f, dict.fromkeys("abc", 1.0), args)
    assert result.message.endswith(f"Diverging: {names}.")


def test_unbounded_message_names_one_of_many_parameters():
    result = solve_expecting_failure(
        lambda w: 1 + jnp.sum((w[:29] - 3) ** 2) + jnp.exp(w[29]), np.zeros(30)
    )
    assert result.status == nj.Status.UNBOUNDED and "w[29]" in result.message
