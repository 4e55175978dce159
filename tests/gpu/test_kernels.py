"""The GPU kernels against XLA: on a GPU if JAX has one, and otherwise in the simulator."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import special

import newtonjax as nj
from newtonjax.codegen import gpu_kernel, ptx
from newtonjax.codegen.compiler import Options
from newtonjax.codegen.kernel import Operand
from newtonjax.runtime import driver, native, native_gpu
from tests.gpu.simulator import simulate_call
from tests.support import make_logistic_data

HAS_GPU = jax.default_backend() == "gpu"
call_kernel = ptx.call_gpu_kernel if HAS_GPU else simulate_call


@pytest.fixture(autouse=True)
def select_gpu_target(monkeypatch):
    """Without a GPU, route `backend="native"` through the GPU code generator to the simulator."""
    if not HAS_GPU:
        # Skip PTX generation, which test_compilation.py covers.
        monkeypatch.setattr(ptx, "compile_ptx", str)
        monkeypatch.setattr(native_gpu, "call_gpu_kernel", simulate_call)
        monkeypatch.setattr(native, "trace_call", native_gpu.trace_call)
        monkeypatch.setattr(native, "run_eager_stages", driver._run_jitted_stages)
    yield
    native_gpu._compile_stage.cache_clear()
    driver._get_jitted_stages.cache_clear()


def assert_kernel_matches(function, x, group_size, expected=None):
    """Assert that `function(x)` with `group_size` GPU threads per element matches `expected`.

    `expected` defaults to XLA's result.
    """
    jaxpr = jax.make_jaxpr(lambda route, x: (route, function(x)))(np.int32(0), x[0])
    types = [jax.ShapeDtypeStruct((len(x), *y.shape), y.dtype) for y in jaxpr.out_avals[1:]]
    outputs = [Operand(1 + k) for k in range(len(types))]
    options = Options(1, group_size, unroll_limit=4)
    kernel = ptx.compile_gpu_kernel(jaxpr, [Operand(0)], outputs, options, len(x))
    actual = jax.jit(lambda x: call_kernel(kernel, [x], types, {}))(x)
    expected = jax.tree.leaves(expected or jax.jit(jax.vmap(function))(x))
    tolerance = 300 * np.finfo(x.dtype).eps
    for k, pair in enumerate(zip(actual, expected, strict=True)):
        np.testing.assert_allclose(*pair, tolerance, tolerance, err_msg=f"output {k}")
    return kernel


@pytest.mark.parametrize(("group_size", "batch_size"), [(1, 131), (2, 67), (8, 19), (32, 5)])
def test_reductions_between_threads_match_numpy(group_size, batch_size, dtype, rng):
    def reduce_rows(x):
        floats = x.sum(0), x.T @ x, x.max(0), x.min(), (1 + x[:, 0] / 64).prod()
        integers = (x > 0).sum(), x.argmax(0), (8 * x[:, 1] // 1).astype(np.int8).min()
        return floats, integers, (x > 2.5).any(), (x > -2.5).all(0), x - x.mean(0)

    x = rng.standard_normal((batch_size, 45, 3)).astype(dtype)
    x[1, 40, 2] = np.nan
    expected = jax.tree.map(lambda *rows: np.stack(rows), *map(reduce_rows, x))
    assert_kernel_matches(reduce_rows, x, group_size, expected)


def run_shared_memory_loop(x):
    """Run a loop that reads other threads' writes, with a trip count that depends on `x`."""

    def update_state(state):
        count, v = state
        return count + 1, (v[::-1] + jnp.roll(v, 3) + jnp.sin(v[count])).at[count].set(v.sum()) / 3

    return lax.while_loop(lambda state: state[0] < 3 + 4 * (x[0] > 0), update_state, (0, x))


@pytest.mark.parametrize(
    ("group_size", "length", "memory"),
    [
        (1, 21, "local"),
        (4, 21, "shared"),
        (16, 37, "shared"),
        (1, 301, "global"),
        (4, 301, "global"),
    ],
)
def test_scratch_memory_is_ordered_and_private(group_size, length, memory, rng, monkeypatch):
    # With `_MAX_GLOBAL_BYTES = 1`, a single thread block loops over all batch elements.
    monkeypatch.setattr(gpu_kernel, "_MAX_GLOBAL_BYTES", 1)
    x = rng.standard_normal((3 + 128 // group_size, length))
    source = assert_kernel_matches(run_shared_memory_loop, x, group_size).source
    assert ("@shared" in source.text, source.global_bytes > 0) == (
        memory == "shared",
        memory == "global",
    )


def test_functions_match_xla_when_threads_diverge(dtype, rng):
    def evaluate_functions(x):
        periodic = jnp.sin(x**7), jnp.fmod(1e4 * x, 0.7) > 0.35
        return (
            periodic,
            special.erf(x),
            lax.lgamma(abs(x)),
            lax.digamma(abs(x)),
            x**2.5,
            jnp.arctan(x),
        )

    x = rng.choice([-8, -0.5, 0.25, 1, 2, 8], (6, 19)).astype(dtype)
    assert_kernel_matches(evaluate_functions, x, 4)


def build_logistic_problem(rng, rows=37, columns=3):
    return nj.Logistic(l2=0.1), np.zeros(columns), make_logistic_data(rng, rows, columns, (7,)), {}


def build_curve_problem(rng):
    t = np.linspace(0, 3, 21)
    y = rng.uniform(1, 3, (9, 1)) * np.exp(-t) + rng.normal(0, 0.02, (9, 21))
    y[2, 5] = np.nan
    f = nj.LeastSquares(lambda p, y: p[0] * jnp.exp(-p[1] * t) - y)
    return f, np.ones(2), (y,), {"bounds": (0, 2.5), "history": True, "max_steps": 40}


def build_degenerate_loss(rng):
    def compute_loss(w, x, a):
        return (
            a * jnp.mean((w[0] - x) ** 2) + jnp.mean(x**2) * (w[0] - 1) ** 4 + jnp.exp(w[1]) - w[1]
        )

    return compute_loss, np.array([2.0, 1]), (rng.normal(size=(3, 18)), np.array([1.0, 0, 2])), {}


def build_root_problem(rng):
    return nj.Root(lambda x, c: x**2 - c), 1.0, (np.append(rng.uniform(1, 9, 130), [-1, 0]),), {}


def build_system_problem(rng):
    f = nj.Root(lambda w, c: w**3 + w[::-1] / 4 - c)
    return f, np.ones(3), (rng.uniform(1, 2, (5, 3)),), {}


PROBLEMS = [
    build_logistic_problem,
    build_curve_problem,
    build_degenerate_loss,
    build_root_problem,
    build_system_problem,
]
PROBLEMS += [pytest.param(partial(build_logistic_problem, rows=31, columns=18), id="wide")]


@pytest.mark.parametrize("build_problem", PROBLEMS)
def test_solve_matches_xla(build_problem, dtype, rng):
    f, w0, args, options = build_problem(rng)
    actual, expected = (
        jax.vmap(partial(nj.newton_solve, f, w0, backend=backend, **options))(args)
        for backend in ("native", "xla")
    )
    assert native_gpu._compile_stage.cache_info().currsize
    np.testing.assert_array_equal(actual.status, expected.status)
    is_well_conditioned = np.asarray(expected.converged & (expected.steps < 20))
    tolerance = np.finfo(dtype).eps ** 0.6
    np.testing.assert_allclose(
        actual.w[is_well_conditioned], expected.w[is_well_conditioned], tolerance, tolerance
    )


def test_eager_call_compiles_the_fallback_stage_only_when_it_is_needed():
    solve_batch = jax.vmap(
        lambda c: nj.newton_solve(nj.Root(lambda x: x**2 - c), 1.0, backend="native")
    )
    assert solve_batch(np.array([4.0, 9.0])).converged.all()
    assert native_gpu._compile_stage.cache_info().currsize == 1
    result = solve_batch(np.array([4.0, -1.0]))
    assert (result.w[0], result.status[1]) == (pytest.approx(2), nj.Status.NO_ROOT)


def test_curve_fit_covariance_matches_xla(rng):
    t = np.linspace(0, 3, 23)
    y = 2 * np.exp(-t) + rng.normal(0, 0.02, (5, 23))
    fit_curves = partial(nj.curve_fit, lambda t, a, b: a * jnp.exp(-b * t), t, y)
    np.testing.assert_allclose(
        fit_curves(backend="native").covariance, fit_curves(backend="xla").covariance, 1e-6
    )
