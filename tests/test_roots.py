"""Roots of one equation and of systems."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

import newtonjax as nj
from tests.support import assert_solved, build_switched_objective, solve_expecting_failure

SOLVABLE = {
    "overshoot": (lambda x: jnp.tanh(x - 1), 3.0, 1.0),
    "cycle": (lambda x: x**3 - 2 * x + 2, 0.0, np.roots([1, 0, -2, 2])[0].real),
    "step leaves the domain": (lambda x: jnp.log(x) - 1, 20.0, np.e),
    "infinite slope": (lambda x: jnp.cbrt(x - 2), 5.0, 2.0),
}
SPECIAL = {
    "zero derivative": (lambda x: x**2 - 6 * x + 5, 3.0),
    "tiny root": (lambda x: x**3 - 8e-42, 1.0),
    "double root": (lambda x: (x - 3) ** 2, 1.0),
    "start at the root": (lambda x: 2 * x - 6, 3.0),
    "rootless system": (lambda w: jnp.array([w[0] ** 2 + 1, w[1] - 1]), [2.0, 0.0]),
}


def build_solver_arguments(f, x0):
    """Return `newton_solve` arguments for `f` and the initial point `x0`.

    All test cases with the same shape of `x0` use one compiled program.
    """
    cases = *SOLVABLE.values(), *SPECIAL.values(), *ROOTLESS, *FALSE_ROOTS, *IRREGULAR_ROOTS
    f, args = build_switched_objective(
        [case[0] for case in cases if np.shape(case[1]) == np.shape(x0)], f
    )
    return nj.Root(f), x0, args


@pytest.mark.parametrize("case", SOLVABLE)
def test_scalar_root_converges_where_pure_newton_fails(case, dtype):
    f, x0, root = SOLVABLE[case]
    assert_solved(nj.newton_solve(*build_solver_arguments(f, x0)), root)


def test_zero_derivative_at_the_start_converges(dtype):
    result = nj.newton_solve(*build_solver_arguments(SPECIAL["zero derivative"][0], 3))
    assert_solved(result, 1.0 if result.w < 3 else 5.0)


def test_near_zero_root_has_full_relative_accuracy():
    assert_solved(nj.newton_solve(*build_solver_arguments(*SPECIAL["tiny root"])), 2e-14)


def test_double_root_converges(dtype):
    assert_solved(nj.newton_solve(*build_solver_arguments(*SPECIAL["double root"])), 3.0)


ROOTLESS = [
    (lambda x: x**6 - x**2 + 3, 0.002, None),
    (lambda x: jnp.exp(-x), 0.0, None),
    (lambda x: 1 / (x - 1), 2.5, (0, 3)),
    (lambda x: jnp.where(x > 1, x, x - 2), 2.5, (0, 3)),
]


@pytest.mark.parametrize(
    ("f", "x0", "bounds"),
    ROOTLESS,
    ids=["no real root", "asymptote", "pole", "jump"],
)
def test_function_without_a_root_gives_no_root(f, x0, bounds, dtype):
    assert (
        solve_expecting_failure(*build_solver_arguments(f, x0), bounds=bounds).status
        == nj.Status.NO_ROOT
    )


def test_invalid_bracket_affects_only_its_batch_element(dtype):
    def find_square_root(c):
        return nj.newton_solve(nj.Root(lambda x: x**2 - c), 5.0, bounds=(0, 10))

    result = jax.vmap(find_square_root)(jnp.array([4.0, 400, 9]))
    assert list(result.status) == [nj.Status.CONVERGED, nj.Status.BAD_BRACKET, nj.Status.CONVERGED]
    np.testing.assert_allclose(result.w[::2], [2, 3], rtol=1e-6)


def test_bracket_guarantees_convergence(rng, dtype):
    def find_arctan_root(root, steepness, x0):
        f = nj.Root(lambda x: jnp.arctan(steepness * (x - root)))
        return nj.newton_solve(f, x0, bounds=(-1e4, 1e4))

    roots, starts = rng.uniform(1, 100, (2, 5000)).astype(dtype)
    result = jax.vmap(find_arctan_root)(roots, 10 ** rng.uniform(-3, 6, 5000), -starts)
    assert_solved(result, roots)
    assert result.steps.max() < 100


def test_scalar_root_is_independent_of_units(rng, dtype):
    def solve_scaled_equation(size, unit):
        return nj.newton_solve(nj.Root(lambda x: size * (jnp.cos(x / unit) - x / unit)), 5 * unit)

    size, unit = 10 ** rng.uniform(-9, 9, (2, 200))
    result = jax.vmap(solve_scaled_equation)(size, unit)
    assert result.converged.all()
    root = optimize.brentq(lambda x: np.cos(x) - x, 0, 1, xtol=1e-15)
    np.testing.assert_allclose(result.w / unit, root, rtol=100 * np.finfo(dtype).eps)


@pytest.mark.parametrize("method", ["dense", "cg"])
def test_system_converges_with_pytree_residuals(method, dtype):
    def compute_residuals(p):
        return {"circle": 1e6 * (p["x"] ** 2 + p["y"] ** 2 - 25), "line": 4 * p["x"] - 3 * p["y"]}

    result = nj.newton_solve(nj.Root(compute_residuals), {"x": 10, "y": 1}, method=method)
    assert result.converged
    np.testing.assert_allclose([result.w["x"], result.w["y"]], [3, 4], rtol=1e-5)
    assert abs(result.value["line"]) < 1e-4


def test_system_without_a_root_gives_no_root(dtype):
    result = solve_expecting_failure(*build_solver_arguments(*SPECIAL["rootless system"]))
    assert result.status == nj.Status.NO_ROOT


def test_bounds_choose_among_the_roots_of_a_system():
    f = nj.Root(lambda w: w**2 - jnp.array([4.0, 9.0]))
    assert_solved(nj.newton_solve(f, [-5.0, -5.0], bounds=([0.1, -9], 9)), [2, -3])
    assert solve_expecting_failure(f, [0.5, 0.5], bounds=(0, 2.5)).status == nj.Status.NO_ROOT


def test_pure_steps_match_herons_method():
    f = nj.Root(lambda x: x**2 - 2)
    result = nj.newton_solve(f, 1.0, method="pure", history=True, max_steps=10)
    np.testing.assert_allclose(result.history.w[:4], [1, 3 / 2, 17 / 12, 577 / 408], rtol=1e-15)
    assert_solved(result, np.sqrt(2))


def test_pure_steps_that_cycle_do_not_converge():
    f, x0, _ = SOLVABLE["cycle"]
    result = solve_expecting_failure(nj.Root(f), x0, method="pure", max_steps=50)
    assert result.status != nj.Status.CONVERGED


FALSE_ROOTS = [
    (lambda x: x**3 + jnp.where(x > 0.5, 1.0, -1.0), -100.0, (-100, 100)),
    (lambda x: x**5 + jnp.exp(x * x / 2000) / (x - 0.3), -100.0, (-100, 100)),
    (lambda x: jnp.exp(-x * x), 0.01, None),
    (lambda p: p.sum() - jnp.array([0, 1]), [1e5, 1e5], None),
    (lambda p: p + 1e-6, [0.0], (0, np.inf)),
    (lambda p: jnp.array([jnp.sqrt(p[0]) + 1, p[1] - 1]), [4.0, 0.0], None),
]


@pytest.mark.parametrize(
    ("f", "x0", "bounds"),
    FALSE_ROOTS,
    ids=["jump", "pole", "underflow", "inconsistent", "outside", "infinite slope"],
)
def test_far_start_or_wide_bracket_does_not_loosen_the_tolerance(f, x0, bounds, dtype):
    assert (
        solve_expecting_failure(*build_solver_arguments(f, x0), bounds=bounds).status
        == nj.Status.NO_ROOT
    )


IRREGULAR_ROOTS = [
    (lambda x: jnp.maximum(x - 1, (x - 1) / 9), 3.0, 1),
    (lambda x: jnp.cbrt(x - 0.3), 2.0, 0.3),
    (lambda x: jnp.cos(x + np.pi / 2), 1.0, 0),
    (lambda p: jnp.array([jnp.cos(p[0] + np.pi / 2), p[1] - 1]), [0.5, 3.0], [0, 1]),
    (lambda p: jnp.array([p[0] ** 2, p[1] - 1]), [0.5, 3.0], [0, 1]),
]


@pytest.mark.parametrize(
    ("f", "x0", "root"),
    IRREGULAR_ROOTS,
    ids=["nondifferentiable", "steep", "noisy zero", "noisy system", "singular system"],
)
def test_irregular_roots_converge(f, x0, root, dtype):
    assert_solved(
        nj.newton_solve(*build_solver_arguments(f, x0)), root, atol=100 * np.finfo(dtype).eps
    )


def test_history_includes_the_steps_of_the_fast_stage():
    result = nj.newton_solve(nj.Root(lambda x: jnp.tanh(x - 1)), 3.0, history=True, max_steps=50)
    path = result.history.w
    assert list(path[:2]) == [3, 3] and path[result.steps] == result.w
    assert np.isnan(path[result.steps + 1 :]).all()


def test_systems_from_far_starts_converge_only_to_roots(dtype):
    systems = {
        "circle": lambda p: jnp.array([p @ p - 1, p[0] - p[1]]),
        "steep": lambda p: jnp.array([jnp.exp(p[0]) - 3, p[0] - p[1]]),
        "disjoint": lambda p: jnp.array([p @ p - 1, p.sum() - 1.5]),
        "asymptote": lambda p: jnp.array([jnp.exp(-p[0]), p[1] - p[0] / 3]),
    }

    def solve_system_from_starts(name, starts):
        f, args = build_switched_objective([*systems.values()], systems[name])
        solve_batch = jax.vmap(lambda x: nj.newton_solve(nj.Root(f), jnp.array([x, 0]), args))
        return solve_batch(np.resize(starts, len(far)))

    far = np.geomspace(1, 1e9, 19)
    circle = solve_system_from_starts("circle", far)
    assert circle.converged.all(), circle.message
    np.testing.assert_allclose(abs(circle.w), 0.5**0.5, rtol=1e-5)
    steep = solve_system_from_starts("steep", np.arange(5.0, 60, 5))
    assert_solved(steep, np.log(3))
    assert not solve_system_from_starts("disjoint", far).converged.any()
    assert not solve_system_from_starts("asymptote", np.arange(5.0)).converged.any()


def test_large_batch_of_scalar_roots_uses_every_stage(rng, dtype):
    """Most equations converge in a few steps, and those with a distant root need more steps.

    The equations without a root reach the solver's last stage.
    """
    squares = rng.uniform(0.7, 1.5, 140_000)
    squares[::1000], squares[1::5000], squares[2] = 1e4, -1, np.nan
    solve_system_from_starts = jax.vmap(
        lambda c: nj.newton_solve(nj.Root(lambda x: x * x - c), 1.0)
    )
    for result in solve_system_from_starts(squares), jax.jit(solve_system_from_starts)(squares):
        np.testing.assert_array_equal(result.converged, squares > 0)
        assert (result.status[1], result.status[2]) == (nj.Status.NO_ROOT, nj.Status.NON_FINITE)
        solvable = jax.tree.map(lambda x: np.asarray(x)[squares > 0], result)
        assert_solved(solvable, np.sqrt(squares[squares > 0]))


def test_system_rescales_an_equation_whose_magnitude_decreased(rng):
    f = nj.Root(lambda w: jnp.array([jnp.exp(w[0]) - 2 - w[1], w[0] + w[1] - 1]))
    starts = rng.uniform(1, 3, (8, 2)) * [15, 1]
    x = optimize.brentq(lambda x: np.exp(x) + x - 3, 0, 1, xtol=1e-15)
    assert_solved(jax.vmap(lambda w: nj.newton_solve(f, w, method="cg"))(starts), [x, 1 - x])


@pytest.mark.parametrize("shape", [(), (2,)], ids=["scalar", "system"])
def test_residual_that_is_zero_on_an_interval_is_undetermined(shape, dtype):
    # `functions[1]` is x - 1 in exact arithmetic, so its derivative is 1 even where its value
    # rounds to 0.
    offset = 1 / np.finfo(dtype).eps
    functions = [lambda x: x - jnp.clip(x, 1, 2), lambda x: jnp.abs(x + offset) - (offset + 1)]
    starts = np.multiply.outer([-3, 0.9, 1.2, 1.4, 8], np.ones(shape)).astype(dtype)
    for function in functions:
        f, args = build_switched_objective(functions, function)
        result = jax.vmap(partial(nj.newton_solve, nj.Root(f), args=args))(starts)
        np.testing.assert_array_equal(result.status, nj.Status.UNDETERMINED)


def test_start_at_an_isolated_root_converges(dtype):
    assert_solved(nj.newton_solve(*build_solver_arguments(*SPECIAL["start at the root"])), 3)
    assert_solved(nj.newton_solve(nj.Root(lambda x: x[0] * x - 4), [2.0, 2.0], bounds=(2, 9)), 2)


def test_distant_double_roots_of_a_system_converge(rng):
    roots = 10 ** rng.uniform(2, 6.3, 200)
    f = nj.Root(lambda w, root: jnp.stack([w[0] - root, w[1] - w[0]]) ** 2)
    result = jax.vmap(lambda w0, x: nj.newton_solve(f, w0, (x,)))(rng.normal(size=(200, 2)), roots)
    assert_solved(result, roots[:, None])


def test_near_zero_start_converges_to_the_root_of_the_same_sign(dtype):
    starts = np.array([1e-9, 1e-25, -1e-25], dtype)
    result = jax.vmap(lambda x: nj.newton_solve(nj.Root(lambda x: jnp.cos(x) - 0.5), x))(starts)
    w = np.asarray(result.w)
    assert result.converged.all() and np.all((w * np.sign(starts) > 0) & (abs(w) < 9))
    np.testing.assert_allclose(np.cos(w), 0.5, rtol=1e-5)


def test_system_without_a_root_fails_near_a_singular_jacobian(x64_off):
    def compute_position_error(angles, target):
        angles = jnp.cumsum(angles)
        return jnp.stack([jnp.cos(angles), jnp.sin(angles)]) @ jnp.array([1.0, 0.6]) - target

    target = np.array([1.58708144, -0.20566841])  # Its norm exceeds the arm's length, 1.6.
    solve_expecting_failure(nj.Root(compute_position_error), [2.76477009, -1.46034971], (target,))
