"""Equality and inequality constraints."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

import newtonjax as nj
from newtonjax.solver.constrained.quadratic import QuadraticProgram, solve_quadratic_program
from tests.support import TABLE_X, TABLE_Y, assert_solved, solve_expecting_failure

INF = np.inf


def solve_polynomial_program(objective, rows, lower, upper, w0, bounds=(-INF, INF), scale=1.0):
    """Solve a problem in (x, y), with each function given as a dictionary of its coefficients.

    All such problems share one compiled program, with three constraints.
    """
    names = ["x", "y", "xx", "yy", "xy", "xxx", "xxxx", "exp(-x)", "1"]

    def evaluate(w, coefficients):
        x, y = w
        decay = jnp.exp(-x * jnp.any(coefficients[..., 7] != 0))
        return coefficients @ jnp.stack([x, y, x * x, y * y, x * y, x**3, x**4, decay, 1 + 0 * x])

    padding = 3 - len(rows)
    table = scale * np.array(
        [[row.get(name, 0.0) for name in names] for row in (objective, *rows, *[{}] * padding)]
    )
    limits = (
        scale * np.array([*side, *[default] * padding], float)
        for side, default in ((lower, -INF), (upper, INF))
    )
    constraint = nj.Constraint(evaluate, *limits, args=(table[1:],))
    bounds = tuple(np.broadcast_to(np.array(side, float), 2) for side in bounds)
    return nj.newton_solve(
        evaluate, np.array(w0, float), (table[0],), bounds=bounds, constraints=constraint
    )


CIRCLE, SUM = {"xx": 1, "yy": 1}, {"x": 1, "y": 1}
# The arguments of `solve_polynomial_program`, and the minimum value.
MINIMA = {
    "circle from its center": ((SUM, [CIRCLE], [2], [2], [0, 0]), -2),
    "stationary start": (({"xx": 1, "yy": 2}, [CIRCLE], [1], [1], [0, 0]), 1),
    "start at the maximum": (({"xx": 1, "yy": 2}, [CIRCLE], [1], [1], [0, 1]), 1),
    "distant start": ((SUM, [CIRCLE], [-INF], [2], [3e3, -1e3]), -2),
    "duplicate rows": ((CIRCLE, [SUM, SUM, {"x": 2, "y": 2}], [2, 2, 4], [2, 2, INF], [5, -1]), 2),
    "three rows at a vertex": (
        (SUM, [{"x": 1}, {"y": 1}, {"xy": 1}], [1, 1, 1], [INF] * 3, [3, 2]),
        2,
    ),
    "face of minima": ((SUM, [SUM], [1], [INF], [3, 2], (0, INF)), 1),
    "singular minimum": (({"xxxx": 1, "y": 1}, [{"y": 1}], [1], [INF], [1, 3]), 1),
    "weakly active saddle": (({"xx": -1, "yy": 1}, [{"x": 1}], [0], [1], [0, 0]), -1),
    "saddle at a corner": (({"xy": -1}, [SUM], [-INF], [2], [0, 0], (0, INF)), -1),
    "inflection": (({"xxx": 1, "yy": 1}, [{"x": 1}], [-1], [INF], [1, 1]), -1),
    "stiff parameter": (({"xx": 1e12, "x": -2e6, "yy": 1, "y": -4}, [SUM], [-9], [9], [0, 0]), -5),
    "long steps after a large decrease": (
        ({"xx": 1e-3, "x": -8, "y": 1e12}, [SUM], [0], [INF], [1, 1], (0, INF)),
        -16_000,
    ),
    "minimax": (
        ({"y": 1}, [{"x": 1, "y": 1}, {"x": -1, "y": 1}], [0.3, -0.3], [INF] * 2, [2, 5]),
        0,
    ),
    "equations alone": (({"1": 3}, [CIRCLE, {"xy": 1}], [25, 9], [25, 9], [2, 1]), 3),
    "constant objective": (({"1": 3}, [CIRCLE], [1], [4], [5, 5]), 3),
}
FAILURES = {
    "parallel rows": ((CIRCLE, [SUM, SUM], [2, -INF], [INF, 1], [0, 0]), "INFEASIBLE"),
    "disk and half plane": ((SUM, [CIRCLE, {"x": 1}], [-INF, 2], [1, INF], [1, 1]), "INFEASIBLE"),
    "row and bounds": ((CIRCLE, [SUM], [3], [3], [0, 0], (0, 1)), "INFEASIBLE"),
    "nearly feasible": ((SUM, [CIRCLE], [-INF], [-1e-3], [1, 1]), "INFEASIBLE"),
    "ray": (({"x": -1}, [{"x": 1, "y": -1}], [0], [0], [1, 1]), "UNBOUNDED"),
    "asymptote": (({"exp(-x)": 1, "y": 1}, [{"y": 1}], [1], [INF], [0, 2]), "UNBOUNDED"),
    "hyperbola": (({"y": 1}, [{"xy": 1}], [1], [INF], [1, 2], (0, INF)), "UNBOUNDED"),
    "flat start": (({"exp(-x)": 1, "y": 1}, [{"y": 1}], [1], [INF], [80, 2]), "UNDETERMINED"),
    "unused parameter": (({"xx": 1}, [{"x": 1}], [1], [INF], [3, 2]), "UNDETERMINED"),
}


@pytest.mark.parametrize("name", MINIMA)
def test_constrained_minimum_is_found_in_any_unit(name, dtype):
    arguments, value = MINIMA[name]
    for scale in 1.0, 1e-6, 1e6:
        result = solve_polynomial_program(*arguments, scale=scale)
        assert result.converged, result
        np.testing.assert_allclose(result.value / scale, value, *[100 * np.finfo(dtype).eps] * 2)


@pytest.mark.parametrize("name", FAILURES)
def test_problem_without_a_constrained_minimum_fails(name, dtype):
    arguments, status = FAILURES[name]
    with pytest.warns(nj.ConvergenceWarning):
        assert solve_polynomial_program(*arguments).status == nj.Status[status]


def test_failure_message_names_the_constraint():
    with pytest.warns(nj.ConvergenceWarning, match=r"most violated is constraints\[0\]\[1\]"):
        solve_polynomial_program(CIRCLE, [SUM, {"x": 1}], [-INF, 2], [9, INF], [0, 0], (0, 1))
    with pytest.warns(nj.ConvergenceWarning, match=r"constraints\[0\]\[1\] is non-finite"):
        solve_polynomial_program(CIRCLE, [SUM, {"x": np.nan}], [0, 0], [1, 1], [0, 0])


@pytest.mark.both_backends
def test_scipy_constraints_give_the_published_solution():
    """This is problem 71 of Hock and Schittkowski, with a linear constraint that is inactive."""
    constraints = [
        optimize.NonlinearConstraint(jnp.prod, 25, INF),
        nj.Constraint(lambda x: x @ x, 40, 40),
        optimize.LinearConstraint(np.ones((1, 4)), ub=20),
    ]
    result = nj.newton_solve(
        lambda x: x[0] * x[3] * x[:3].sum() + x[2],
        [1.0, 5, 5, 1],
        bounds=(1, 5),
        constraints=constraints,
    )
    assert_solved(result, [1, 4.7429994, 3.8211503, 1.3794082], atol=1e-6)
    multipliers = pickle.loads(pickle.dumps(result)).multipliers
    assert [x.shape for x in multipliers] == [(1,), (), (1,)] and result.w[0] == 1
    np.testing.assert_allclose(np.hstack(multipliers), [-0.552294, 0.161469, 0], atol=1e-6)


def test_random_convex_programs_match_slsqp(dtype, rng):
    def compute_loss(w, root, b, xp=jnp):
        return xp.sum((root @ w - b) ** 2) / 2 + xp.sum(xp.exp(w)) / 10

    def compute_rows(w, A, xp=jnp):
        return xp.append(A @ w, w @ w)

    lower, upper = np.array([0.1, -0.2, -INF, -INF]), np.array([0.1, 0.3, 0.2, 1])

    def solve_program(root, b, A, w0):
        constraint = nj.Constraint(compute_rows, lower, upper, (A,))
        return nj.newton_solve(
            compute_loss, w0, (root, b), bounds=(-0.5, INF), constraints=constraint
        )

    arrays = [rng.standard_normal((40, *shape)) for shape in ((7, 5), (7,), (3, 5), (5,))]
    result, expected = jax.jit(jax.vmap(solve_program))(*arrays), []
    for root, b, A, _ in zip(*arrays, strict=True):
        equality, inequalities = (
            optimize.NonlinearConstraint(
                lambda w, A=A, i=i: compute_rows(w, A, np)[i], lower[i], upper[i]
            )
            for i in (slice(1), slice(1, None))
        )
        options = {
            "bounds": [(-0.5, None)] * 5,
            "constraints": [equality, inequalities],
            "tol": 1e-13,
        }
        expected.append(
            optimize.minimize(compute_loss, np.zeros(5), (root, b, np), "SLSQP", **options).x
        )
    assert_solved(result, np.array(expected), atol=1e-5)


def test_large_batch_of_portfolios_converges_despite_rounding_in_the_constraints():
    rng, shape = np.random.default_rng(20), (2000, 20)
    factors = 0.1 * rng.standard_normal((*shape, 3))
    covariances = factors @ factors.mT + rng.uniform(0.01, 0.06, (*shape, 1)) * np.eye(20)
    returns = rng.uniform(0.02, 0.15, shape)

    def solve_portfolio(covariance, excess):
        constraints = [nj.Constraint(jnp.sum, 1, 1), nj.Constraint(lambda w: excess @ w, 0)]
        return nj.newton_solve(
            lambda w: w @ covariance @ w, np.full(20, 0.05), bounds=(0, 1), constraints=constraints
        )

    excess_returns = returns - np.quantile(returns, 0.75, 1, keepdims=True)
    result = jax.vmap(solve_portfolio)(covariances, excess_returns)
    assert result.converged.all(), result.message


def test_derivatives_match_finite_differences(rng):
    def solve_program(theta):
        total = nj.Constraint(lambda w: w["a"].sum() + w["b"], theta[0], theta[0])
        ellipse = nj.Constraint(
            lambda w, c: c * w["a"][0] ** 2 + w["b"] ** 2, upper=theta[1], args=(theta[2],)
        )
        inactive = nj.Constraint(lambda w: w["a"], upper=9 * theta[0])
        result = nj.newton_solve(
            lambda w: -jnp.sum((w["a"] - jnp.array([2, -1, theta[3]])) ** 2) - jnp.cosh(w["b"] - 2),
            {"a": np.zeros(3), "b": 0.0},
            maximize=True,
            bounds=(theta[4], INF),
            constraints=[total, ellipse, inactive],
        )
        return jnp.hstack([result.w["a"], result.w["b"], result.value, *result.multipliers])

    theta = np.array([2.0, 0.8, 1.5, 0.7, 0.1])
    differences = [solve_program(theta + h) - solve_program(theta - h) for h in 1e-6 * np.eye(5)]
    expected, (outputs, jvp) = np.transpose(differences) / 2e-6, jax.linearize(solve_program, theta)
    assert outputs[1] == theta[4] and outputs[6] > 0
    np.testing.assert_allclose(jax.vmap(jvp, out_axes=1)(np.eye(5)), expected, atol=1e-7)
    cotangent = rng.standard_normal(len(outputs))
    np.testing.assert_allclose(
        jax.linear_transpose(jvp, theta)(cotangent)[0], cotangent @ expected, atol=1e-7
    )


def test_second_derivative_allows_redundant_constraints():
    def compute_minimum(limit):  # The minimum is -sqrt(2 * limit).
        disks = nj.Constraint(lambda w: jnp.stack([w @ w, w @ w]), upper=limit)
        return nj.newton_solve(jnp.sum, np.zeros(2), constraints=disks).w.sum()

    np.testing.assert_allclose(jax.hessian(compute_minimum)(2.0), 1 / 8, rtol=1e-8)


def test_batch_reports_crossed_limits_per_element():
    def solve_interval(lower):
        return nj.newton_solve(lambda w: w**2, 3.0, constraints=nj.Constraint(jnp.exp, lower, 5.0))

    result = jax.vmap(solve_interval)(np.array([2.0, 6.0]))
    assert_solved(result[0], np.log(2))
    assert result[1].status == nj.Status.INVALID_DATA and "constraints[0]" in result[1].message


def test_linear_model_and_least_squares_accept_constraints():
    no_slope = nj.Constraint(lambda w: w[1], upper=0.0)
    result = nj.newton_solve("logistic", np.zeros(2), (TABLE_X, TABLE_Y), constraints=no_slope)
    assert_solved(result, [np.log(21 / 19), 0])
    f = nj.LeastSquares(lambda w: TABLE_X @ w - TABLE_Y)
    assert_solved(nj.newton_solve(f, np.zeros(2), constraints=no_slope), [21 / 40, 0])


@pytest.mark.parametrize("lower", [0.0, 1e-30])
def test_entropy_iterates_stay_within_the_bounds(lower):
    faces = np.arange(1.0, 7)
    expected = np.exp(faces) / np.exp(faces).sum()  # It has the largest entropy for its mean.
    moments = nj.Constraint(lambda w: jnp.stack([w.sum() - 1, (w - expected) @ faces]), 0, 0)
    options = {"bounds": (lower, 1), "constraints": moments, "history": True, "max_steps": 200}
    result = nj.newton_solve(lambda w: w @ jnp.log(w), [0.0, -1, 4, 0.1, 0, 0], **options)
    assert_solved(result, expected)
    assert np.nanmin(result.history.w) >= lower and np.nanmax(result.history.w) <= 1


def test_redundant_nonlinear_equalities_converge(dtype, rng):
    def project(target, w0):
        sphere = nj.Constraint(lambda w: (w @ w) ** jnp.array([0.5, 1, 2]), 1, 1)
        return nj.newton_solve(lambda w: jnp.sum((w - target) ** 2), w0, constraints=sphere)

    targets, starts = 2 * rng.standard_normal((2, 64, 3))
    expected = targets / np.linalg.norm(targets, axis=1, keepdims=True)
    assert_solved(jax.vmap(project)(targets, starts), expected, atol=np.finfo(dtype).eps ** 0.5)


def test_extreme_units_give_no_false_success(x64_off, rng):
    def solve_in_units(units, targets):
        total = nj.Constraint(lambda w: jnp.sum(w / units), 2, 2)
        options = {"bounds": (0, INF), "constraints": total}
        return nj.newton_solve(
            lambda w: jnp.sum(jnp.cosh(w / units - targets)), 0 * units, **options
        )

    units, targets = 10 ** rng.uniform(-6, 3, (256, 4)), rng.uniform(0.8, 1.2, (256, 4))
    result = jax.vmap(solve_in_units)(units, targets)
    errors = abs(result.w / units - (targets - targets.mean(axis=1, keepdims=True) + 0.5))
    assert result.converged.mean() > 0.8 and errors[result.converged].max() < 1e-2


def test_nondifferentiable_minimum_is_not_reported_as_a_kkt_point():
    total = nj.Constraint(jnp.sum, 1, 1)
    result = solve_expecting_failure(
        lambda w: abs(w[0] - np.pi) + w[1] / 2, np.ones(2), constraints=total
    )
    assert result.status == nj.Status.STALLED


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"constraints": [nj.Constraint(jnp.sum), nj.Constraint(jnp.sum, 2, 1)]},
            r"constraints\[1\] must have lower <= upper",
        ),
        (
            {"constraints": nj.Constraint(jnp.sin, np.zeros(3))},
            r"constraints\[0\].lower has shape \(3,\)",
        ),
        ({"constraints": nj.Constraint(lambda w: w > 0)}, r"constraints\[0\] must return real"),
        ({"constraints": {"type": "eq", "fun": jnp.sum}}, r"constraints\[0\] is a dict"),
        ({"constraints": optimize.LinearConstraint(np.eye(3))}, "A has 3 columns"),
        ({"method": "pure"}, "constraints need method"),
        ({"f": nj.Root(jnp.sin)}, "Root does not support constraints"),
        ({"f": nj.Logistic(l1=1.0), "args": (TABLE_X, TABLE_Y)}, "l1 is nondifferentiable"),
        ({"w0": np.ones(1001)}, "limited to 1,000 parameters"),
    ],
)
def test_invalid_constraints_are_rejected(options, message):
    defaults = {"f": jnp.sum, "w0": np.ones(2), "constraints": nj.Constraint(jnp.sum, 0)}
    with pytest.raises((TypeError, ValueError), match=message):
        nj.newton_solve(**defaults | options)


@pytest.mark.parametrize("is_convex", [True, False])
def test_quadratic_program_satisfies_the_kkt_conditions(is_convex, rng):
    roots, rows = rng.standard_normal((2, 50, 4, 4)) / 2
    hessians = roots @ roots.mT if is_convex else roots + roots.mT
    grads, limits = rng.standard_normal((50, 4)), np.array([0, 0.1, 0.2, INF, 1, 1, 1, 1])

    def solve_program(grad, hessian, rows):
        program = QuadraticProgram(
            grad, hessian, rows, -limits, limits, jnp.array(False), jnp.ones(4)
        )
        return solve_quadratic_program(program, jnp.zeros(8), jnp.array(True))

    u, y = map(np.asarray, jax.jit(jax.vmap(solve_program))(grads, hessians, rows))
    values = np.hstack([np.matvec(rows, u), u])
    residuals = grads + np.matvec(hessians, u) + np.vecmat(y[:, :4], rows) + y[:, 4:]
    assert abs(residuals).max() < 1e-5 and np.all(abs(values) <= limits + 1e-7)
    assert np.all((y == 0) | (np.sign(y) * values >= limits - 1e-7))
