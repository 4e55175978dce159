"""On-demand compilation of stages, and agreement between eager, jit and vmap calls."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import newtonjax as nj
from newtonjax.runtime import driver
from newtonjax.util.environment import set_target_platform
from tests.support import TABLE_X, TABLE_Y, assert_solved, make_logistic_data, make_two_group_data

Status = nj.Status


def evaluate_quartic(w, c):
    return c[0] * w[0] ** 4 + c[1] * w[0] ** 2 + c[2] * w[0] + (w[1] - 1) ** 2


def evaluate_cubic(x, c):
    return c[0] * x**3 + c[1] * x**2 + c[2] * x + c[3]


def evaluate_circle_and_line(p, c):
    return jnp.array([p @ p - c[0], p[0] - c[1] * p[1]])


# Each entry is a solve function, its input cases and their expected statuses. The first case needs
# only the solver's fast stage, and the last cases need the fallback stage.
PROBLEMS = {
    "minimum": (
        lambda c: nj.newton_solve(evaluate_quartic, np.array([0.0, 3]), (c,)),
        [[1, 1, -2], [1, np.nan, 0], [1, -1, 0], [1, 0, 0], [-1, -1, 1]],
        [Status.CONVERGED, Status.NON_FINITE, Status.CONVERGED, Status.CONVERGED, Status.UNBOUNDED],
    ),
    "one equation": (
        lambda c: nj.newton_solve(nj.Root(evaluate_cubic), 0.0, (c,)),
        [[0.1, 0, 3, -1], [1, 0, 1, np.nan], [1, 0, -2, 2], [0, 1, -2, 1], [0, 1, 1, 1]],
        [Status.CONVERGED, Status.NON_FINITE, Status.CONVERGED, Status.CONVERGED, Status.NO_ROOT],
    ),
    "system": (
        lambda c: nj.newton_solve(nj.Root(evaluate_circle_and_line), np.array([1.0, 1]), (c,)),
        [[4, 2], [np.nan, 1], [0, 1], [-1, 1]],
        [Status.CONVERGED, Status.NON_FINITE, Status.CONVERGED, Status.NO_ROOT],
    ),
    "linear model": (
        lambda y: nj.newton_solve("logistic", np.zeros(2), (TABLE_X, y)),
        [TABLE_Y, np.nan * TABLE_Y, make_two_group_data(6, 20)[1]],
        [Status.CONVERGED, Status.NON_FINITE, Status.SEPARATED],
    ),
}


@pytest.mark.filterwarnings("ignore::newtonjax.ConvergenceWarning")
@pytest.mark.both_backends
@pytest.mark.parametrize("name", PROBLEMS)
def test_newton_solve_agrees_across_eager_jit_and_vmap(name, rng, x64_off):
    solve, cases, statuses = PROBLEMS[name]
    cases, indices = np.array(cases, np.float32), rng.integers(0, len(statuses), 20_000)
    indices[: len(cases)] = range(len(cases))
    indices[len(cases) :][rng.random(len(indices) - len(cases)) < 0.95] = 0
    single_results = [solve(case) for case in cases]
    assert [result.status for result in single_results] == statuses
    jitted = jax.jit(solve)
    assert [jitted(case).status for case in cases] == statuses
    is_converged = np.array(statuses)[indices] == Status.CONVERGED
    for solve_batch in jax.vmap(solve), jax.jit(jax.vmap(solve)):
        result = solve_batch(cases[indices])
        np.testing.assert_array_equal(result.status, np.array(statuses)[indices])
        expected = np.array([result.w for result in single_results])[indices]
        np.testing.assert_allclose(result.w[is_converged], expected[is_converged], atol=1e-3)


@pytest.mark.parametrize(
    "transform", [lambda f: f, jax.vmap, jax.grad], ids=["eager", "vmap", "grad"]
)
def test_fallback_stage_is_compiled_only_when_needed(transform, compilations):
    def minimize_quartic(c):
        return nj.newton_solve(lambda w: (w - 1) ** 4 + c * (w - 1) ** 2, 3.0).w

    def count_compilations(c):
        compilations.clear()
        transform(minimize_quartic)(np.array([1.0, c]) if transform is jax.vmap else np.array(c))
        return len(compilations)

    assert count_compilations(1.0) and not count_compilations(2.0)
    assert (count_compilations(0.0), count_compilations(0.0)) == (1, 0)


def test_similar_batch_sizes_share_a_program(compilations):
    find_square_roots = jax.vmap(lambda c: nj.newton_solve(nj.Root(lambda x: x * x - c), c))
    find_square_roots(np.arange(2.0, 1000))
    compilations.clear()
    result = find_square_roots(np.arange(2.0, 900))
    assert not compilations
    assert_solved(result, np.sqrt(np.arange(2, 900)))


@pytest.mark.both_backends
def test_changing_max_steps_does_not_recompile(compilations):
    def solve_with_step_limit(max_steps):
        return nj.newton_solve(lambda w: jnp.exp(w) - 2 * w, 5.0, max_steps=max_steps)

    assert solve_with_step_limit(100).converged
    compilations.clear()
    assert solve_with_step_limit(50).converged and not compilations
    with pytest.warns(nj.ConvergenceWarning):
        assert (result := solve_with_step_limit(3)).steps == 3 and result.status == Status.MAX_STEPS


@pytest.mark.parametrize("name", PROBLEMS)
def test_jitted_solve_has_no_callback_or_type_promotion(name, dtype, default_backend):
    solve, cases, _ = PROBLEMS[name]
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        program = jax.jit(lambda case: solve(case)).lower(np.array(cases[0], dtype)).as_text()
    assert {"native": "newtonjax_kernel", "xla": "while"}[default_backend] in program
    assert "callback" not in program


@pytest.mark.parametrize(
    ("f", "options"),
    [
        (evaluate_quartic, {"method": "cg", "bounds": (-1, 2), "tol": 1e-3}),
        (evaluate_quartic, {"method": "pure", "history": True, "max_steps": 5}),
        (nj.LeastSquares(evaluate_circle_and_line), {"bounds": (-1, 2)}),
    ],
)
def test_other_methods_have_no_type_promotion(f, options):
    """x64 is enabled, so a float64 constant would promote the float32 solve to float64."""

    def solve_in_float32(c):
        return nj.newton_solve(f, np.ones(2, np.float32), (c,), **options).w

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        program = jax.jit(jax.vmap(solve_in_float32)).lower(np.ones((3, 3), np.float32))
    assert program.out_info.dtype == np.float32


@pytest.mark.both_backends
def test_batch_history_spans_both_stages():
    def solve_with_history(c):
        return nj.newton_solve(
            evaluate_quartic, np.array([0.0, 3]), (c,), history=True, max_steps=200
        )

    result = jax.vmap(solve_with_history)(np.array([[1.0, 1, -2], [1, -1, 0]]))
    assert result.converged.all()
    for index, steps in enumerate(result.steps):
        path = result.history.w[index]
        assert list(path[0]) == [0, 3] and list(path[steps]) == list(result.w[index])
        assert np.isfinite(path[:steps]).all() and np.isnan(path[steps + 1 :]).all()


def test_objective_can_call_debug_print(capsys):
    def compute_loss(w):
        jax.debug.print("at {}", w)
        return (w - 2) ** 2

    assert_solved(jax.jit(lambda: nj.newton_solve(compute_loss, 5.0))(), 2)
    jax.effects_barrier()
    assert "at 5.0" in capsys.readouterr().out


def lower_for_accelerator(monkeypatch):
    monkeypatch.setattr(driver, "_AUTO_NATIVE_PLATFORMS", ())
    monkeypatch.setattr(driver, "set_target_platform", lambda cpu: set_target_platform(False))


def test_accelerator_program_matches_cpu_solution(rng, x64_off, monkeypatch):
    """Run the program lowered for a GPU, including its requeue pass, on the default device."""
    X, y = make_logistic_data(rng, 30, 3, (5000,))
    fit_batch = jax.vmap(lambda X, y: nj.newton_solve(nj.Logistic(0.01), np.zeros(3), (X, y)))
    expected = fit_batch(X, y)
    lower_for_accelerator(monkeypatch)
    actual = jax.jit(fit_batch)(X, y)
    assert_solved(actual, np.asarray(expected.w), atol=1e-5)
    assert abs(actual.steps - expected.steps).max() <= 1 < np.ptp(actual.steps)


def test_accelerator_program_gives_expected_root_statuses(x64_off, monkeypatch):
    """In the program lowered for a GPU, a small batch of scalar roots gets `statuses`.

    That program runs an unrolled stage first, and the fallback stages under one condition.
    """
    solve, cases, statuses = PROBLEMS["one equation"]
    lower_for_accelerator(monkeypatch)
    actual = jax.jit(jax.vmap(solve))(np.array(cases, np.float32))
    assert list(actual.status) == statuses
    assert actual.w[0] == pytest.approx(np.roots(cases[0])[2].real, rel=1e-6)
