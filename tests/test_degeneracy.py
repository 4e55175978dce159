"""Detection of false convergence, and convergence to degenerate solutions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import newtonjax as nj
from benchmarks import reliability
from benchmarks.problems import FAMILIES
from tests.support import assert_solved, make_logistic_data, solve_expecting_failure

S = nj.Status
pytestmark = pytest.mark.filterwarnings("ignore::newtonjax.ConvergenceWarning")


def evaluate_peak(p, t):
    return p[0] * jnp.exp(-(((t - p[1]) / p[2]) ** 2) / 2) + p[3]


def fit_peak(truth, t, start):
    f = nj.LeastSquares(lambda p, t, y: evaluate_peak(p, t) - y)
    return nj.newton_solve(f, np.array(start, float), (jnp.asarray(t), evaluate_peak(truth, t)))


def test_step_into_a_flat_region_is_not_converged(dtype):
    x, y = np.arange(36.0, 73, 4), np.array([5, 8, 25, 60, 110, 260, 640, 1200, 2000, 2400])
    growth = nj.LeastSquares(lambda p: p[0] * jnp.exp(-p[1] * x) + p[2] - y)
    result = nj.newton_solve(growth, np.ones(3))
    assert not result.converged or np.allclose(result.w, [3.679, -0.09198, -205.2], rtol=1e-3)


def test_start_in_a_flat_region_names_a_parameter(x64_off):
    result = fit_peak([3, 500, 8, 0.5], np.linspace(450, 550, 40), [1, 1, 1, 1])
    assert result.status == S.UNDETERMINED and "w[0] has no effect" in result.message


def test_rounding_of_a_large_parameter_does_not_loosen_other_tolerances(x64_off):
    t = 2459000.0 + np.arange(40)
    result = fit_peak([3, t[20], 4, 0.5], t, [1, t[18], 6, 0])
    assert not result.converged or np.allclose(result.w, [3, t[20], 4, 0.5], rtol=0, atol=1e-2)


def test_unused_parameter_is_named_unless_it_is_fixed():
    def compute_loss(p):
        return (p["used"] - 2) ** 2

    start = {"used": 0.0, "unused": 1.0}
    assert "unused has no effect" in solve_expecting_failure(compute_loss, start).message
    bounds = {"used": -np.inf, "unused": 1}, {"used": np.inf, "unused": 1}
    assert nj.newton_solve(compute_loss, start, bounds=bounds).converged


@pytest.mark.parametrize(("family", "outputs"), [("logistic", ()), ("multinomial", (2,))])
def test_rare_separating_column_gives_separated(family, outputs, rng, x64_off):
    X, y = make_logistic_data(rng, 120, 5, (2000 if family == "logistic" else 200,))
    y = y + rng.integers(0, 2, y.shape) * len(outputs)
    X[..., 4], y[:, :4] = np.arange(120) < 4, 0
    result = jax.vmap(lambda *data: nj.newton_solve(family, np.zeros((5, *outputs)), data))(X, y)
    assert np.all(result.status == S.SEPARATED), result.message


def test_multinomial_converges_with_unscaled_columns(rng, x64_off):
    X = np.column_stack([np.ones(500), rng.integers(2000, 2021, 500), rng.lognormal(10, 1, 500)])
    y = np.argmax(rng.gumbel(size=(500, 3)) + np.outer(X[:, 1] - 2010, [0, 0.1, -0.1]), axis=1)
    for columns in 2, 3:
        result = nj.newton_solve("multinomial", np.zeros((columns, 2)), (X[:, :columns], y))
        assert result.converged, result.message
        np.testing.assert_allclose(
            result.w, nj.glm.fit(X[:, 1:columns], y, "multinomial").coef.T, 1e-2
        )


def test_slowly_converging_fit_ends_at_a_strict_minimum():
    b = np.array([0, 10, 20, 40, 80, 110, 140, 170, 200, 300, 400, 600, 800, 1000])
    y = np.array([946, 1017, 974, 898, 828, 790, 711, 702, 717, 605, 556, 449, 327, 263])

    def compute_residuals(p):
        return (p[0] * (p[1] * jnp.exp(-b * p[2]) + (1 - p[1]) * jnp.exp(-b * p[3])) - y) / 20

    result = nj.newton_solve(nj.LeastSquares(compute_residuals), [1017.081, 0.1, 0.02, 0.001])
    assert result.converged and result.value == pytest.approx(11.465212)


def compute_softmax_loss(w):
    return 5 * jnp.logaddexp(w[0], w[1]) - 2 * w[0] - 3 * w[1]


# Each entry is a function of two parameters, its initial point, the expected status and a step
# limit.
TEST_FUNCTIONS = {
    "quartic": (lambda w: 1 + w[0] ** 4 + w[1] ** 2, [1, 1], S.CONVERGED, 250),
    "far quartic": (lambda w: 1 + (w[0] - 100) ** 4 + w[1] ** 2, [1, 1], S.CONVERGED, 250),
    "flat minimum": (
        lambda w: jnp.maximum(abs(w[0]) - 1, 0) ** 2 + w[1] ** 2,
        [5, 1],
        S.CONVERGED,
        60,
    ),
    "hinge": (lambda w: jnp.maximum(w[0], 0) ** 2 + w[1] ** 2, [5, 1], S.CONVERGED, 60),
    "softmax": (compute_softmax_loss, [0, 0], S.CONVERGED, 150),
    "product": (lambda w: (w[0] * w[1] - 60) ** 2 + 1, [1, 2], S.CONVERGED, 150),
    "ring": (lambda w: (w @ w - 100) ** 2 + 1, [1, 2], S.CONVERGED, 150),
    "Rosenbrock": (
        lambda w: 100 * (w[1] - w[0] ** 2) ** 2 + (1 - w[0]) ** 2,
        [-1.2, 1],
        S.CONVERGED,
        45,
    ),
    "indefinite start": (lambda w: jnp.sum(jnp.log1p((w - 3) ** 2)), [-9, 20], S.CONVERGED, 30),
    "no curvature": (lambda w: jnp.sum(jnp.logaddexp(w, -w)), [30, -8], S.CONVERGED, 30),
    "Peano surface": (
        lambda w: (w[1] - w[0] ** 2) * (w[1] - 2 * w[0] ** 2),
        [0, 0],
        S.UNBOUNDED,
        3000,
    ),
    "curved asymptote": (
        lambda w: (w[0] * w[1] - 1) ** 2 + w[1] ** 2 + 1,
        [1, 1],
        S.UNBOUNDED,
        1000,
    ),
    "asymptote": (lambda w: 1 + jnp.exp(-w[0]) + w[1] ** 2, [0, 1], S.UNBOUNDED, 200),
    "inflection": (lambda w: (w[0] - 1) ** 3 + w[1] ** 2, [2, 1], S.UNBOUNDED, 600),
    "flat region": (
        lambda w: w[1] ** 2 - jnp.exp(-((w[0] - 300) ** 2)),
        [1000, 1],
        S.UNDETERMINED,
        60,
    ),
    "nondifferentiable": (lambda w: abs(w[0] - 1) + w @ w / 4, [3, 1], S.STALLED, 1000),
}


def test_degenerate_functions_end_with_the_expected_status(dtype):
    functions, starts, statuses, step_limits = zip(*TEST_FUNCTIONS.values(), strict=True)
    failures = {}
    for i, name in enumerate(TEST_FUNCTIONS):
        # With lax.switch, all cases use one compiled program.
        start = np.array(starts[i], float)
        result = nj.newton_solve(
            lambda w, i: jax.lax.switch(i, functions, w), start, (np.array(i),)
        )
        if result.status != statuses[i] or result.steps > step_limits[i]:
            failures[name] = result
    assert not failures


@pytest.mark.parametrize(
    "f", [lambda w: (w[0] * w[1] - 1) ** 2, nj.LeastSquares(lambda w: w[0] * w[1] - 1)]
)
def test_curve_of_zero_minima_converges_from_small_starts(f, rng, dtype):
    """`f` is 0 on the curve `w[0] * w[1] == 1`, but fused multiply-adds leave a rounding error."""
    starts = np.vstack([[0.01, 0.01], 10 ** rng.uniform(-4, -0.5, (100, 2))])
    result = jax.vmap(lambda w0: nj.newton_solve(f, w0))(starts)
    assert np.all(result.converged), result.message
    np.testing.assert_allclose(np.prod(np.asarray(result.w), axis=1), 1, rtol=1e-5)


def test_curved_asymptote_whose_value_rounds_to_zero_is_not_converged(rng, x64_off):
    def solve_with_power(w0, power):
        return nj.newton_solve(lambda w: (w[0] * w[1] - 1) ** 2 + (w[1] ** 2) ** power, w0)

    result = jax.vmap(solve_with_power)(
        10 ** rng.uniform(-2, 1, (3000, 2)), np.tile([1.0, 2, 4], 1000)
    )
    assert not np.any(result.converged)


def test_inflection_that_is_stationary_by_rounding_is_unbounded(dtype):
    start = 1 + np.finfo(dtype).eps
    assert solve_expecting_failure(lambda x: (x - 1) ** 3, start).status == S.UNBOUNDED


def test_non_finite_derivative_names_its_parameter():
    result = solve_expecting_failure(lambda w: w[0] ** 2 + jnp.sqrt(abs(w[1])), [1.0, 0.0])
    assert result.status == S.NON_FINITE and "derivative with respect to w[1]" in result.message


def test_infinite_slope_or_underflow_is_not_a_root(dtype):
    solve_expecting_failure(nj.Root(lambda x: jnp.sqrt(x - 1) + 1), 1000.0, bounds=(1, np.inf))
    result = nj.newton_solve(nj.Root(lambda x: x * jnp.exp(-x * x)), 30.0, bounds=(-1, 30))
    assert not result.converged or abs(result.w) < 1e-6


def test_simple_root_at_zero_converges(x64_off):
    root = nj.Root(lambda x: jnp.exp(x) - 1 - x / 2)
    result = jax.vmap(lambda x: nj.newton_solve(root, x))(np.linspace(0.1, 3, 1000))
    assert_solved(result, 0.0, atol=1e-6)
    assert result.steps.max() < 100


@pytest.mark.parametrize(("offset", "converged"), [(0, True), (100, False)])
def test_double_root_converges_only_within_rounding_noise(offset, converged, dtype):
    eps = np.finfo(dtype).eps
    root = nj.Root(lambda x, offset: jnp.exp(x) - 1 - x + offset)
    solve_batch = jax.vmap(lambda x: nj.newton_solve(root, x, (np.array(offset * eps),)))
    result = solve_batch(np.linspace(0.1, 3, 1000))
    assert np.all(result.converged == converged), result.message
    assert abs(result.w).max() < 4 * eps**0.5


def test_overflow_is_not_a_root(x64_off):
    quartic = nj.Root(lambda x, c: x**4 - c * x**2 + c**2)
    result = jax.vmap(lambda x, c: nj.newton_solve(quartic, x, (c,)))(
        *np.linspace([-5, 1], [5, 3]).T
    )
    assert np.all(result.status == S.NO_ROOT), result.message


def test_size_that_diverges_into_rounding_noise_is_unbounded(rng):
    y = 1.0 * rng.binomial(12, 0.4, (300, 60))
    loss = FAMILIES["negative binomial"](rng, 1).fn
    result = jax.vmap(lambda y: nj.newton_solve(loss, np.zeros(2), (y,)))(y)
    assert np.all(result.status[y.var(axis=1) < y.mean(axis=1)] != S.CONVERGED)
    assert np.mean(result.status == S.UNBOUNDED) > 0.95


def test_singular_minimum_at_zero_terminates():
    def evaluate_denschnd_function(w):
        x, y, z = w
        terms = x**2 + y**3 - z**4, 2 * x * y * z, 2 * x * y - 3 * y * z + x * z
        return sum(term**2 for term in terms)

    result = nj.newton_solve(evaluate_denschnd_function, [10.0, 10, 10])
    assert result.converged and result.value < 1e-60


def test_equilibria_that_need_full_steps_converge(rng, dtype):
    result = reliability.solve_sampled_problems(FAMILIES["equilibrium"](rng, 300), dtype)
    assert result.converged.all() and result.steps.max() < 40 and np.all(result.w > 0)


def test_wood_equations_have_no_false_convergence(x64_off):
    def evaluate_wood_equations(x):
        first, second = x[1] - x[0] ** 2, x[3] - x[2] ** 2
        return jnp.array(
            [
                -200 * x[0] * first - (1 - x[0]),
                200 * first + 20.2 * (x[1] - 1) + 19.8 * (x[3] - 1),
                -180 * x[2] * second - (1 - x[2]),
                180 * second + 20.2 * (x[3] - 1) + 19.8 * (x[1] - 1),
            ]
        )

    result = nj.newton_solve(nj.Root(evaluate_wood_equations), [-30.0, -10, -30, -10])
    assert not result.converged or abs(result.value).max() < 2e-4


def test_equilibrium_converges_in_unscaled_concentrations():
    def compute_balance_residuals(w):
        h, o, n, m = w
        return jnp.array([h * o - 1e-14, m * o - 1.77e-5 * n, n + m - 0.1, h + m - o])

    result = nj.newton_solve(
        nj.Root(compute_balance_residuals), [1e-7, 1e-7, 0.1, 0], bounds=(0, np.inf)
    )
    assert result.converged and result.steps <= 100
    assert result.w[1] == pytest.approx(1.32159e-3, rel=1e-5)


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        ("peak", np.float32),
        ("saturation", np.float64),
        ("own logistic", np.float32),
        ("bump", np.float32),
    ],
)
def test_random_problems_agree_with_a_reference_solver(family, dtype, rng):
    outcome = reliability.classify_sample_results(FAMILIES[family](rng, 400), dtype)
    assert outcome.is_accurate.sum() > 100 and not outcome.is_false_success.any()
    assert outcome.is_false_alarm.sum() <= 1


@pytest.mark.parametrize(("family", "count"), [("saturation", 1500), ("beta binomial", 60)])
def test_rounding_noise_in_flat_directions_gives_no_false_success(family, count, rng):
    outcome = reliability.classify_sample_results(FAMILIES[family](rng, count), np.float32)
    assert outcome.result.converged.mean() > 0.4 and not outcome.is_false_success.any()


def test_large_residuals_do_not_stall_gauss_newton(rng):
    """A sinusoid with the wrong frequency has large residuals, and needs the exact Hessian."""
    result = reliability.solve_sampled_problems(FAMILIES["sinusoid"](rng, 300), np.float64)
    assert np.sum(result.status == S.STALLED) <= 3
