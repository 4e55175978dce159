"""Tests that the native backend matches XLA, and tests of each way to launch a kernel."""

import gc
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy.special import expit

import newtonjax as nj
from newtonjax.codegen import ffi
from newtonjax.runtime import native
from tests.support import assert_solved, fit_logistic_irls, make_logistic_data, run_python

solve_on_native_backend = partial(nj.newton_solve, backend="native")
BATCH_SIZE = 37


@pytest.fixture(autouse=True)
def use_cpu_device():
    with jax.default_device("cpu"):
        yield


def sample_regression_data(rng, draw_outcomes, column_count=3):
    X = rng.standard_normal((BATCH_SIZE, 45, column_count))
    return X, draw_outcomes(X @ np.linspace(-0.6, 0.6, column_count))


def sample_binary_data(rng, column_count=3):
    return sample_regression_data(
        rng, lambda z: 1.0 * (rng.random(z.shape) < expit(z)), column_count
    )


def compute_gaussian_spot_residuals(p, image):
    rows, columns = jnp.indices(image.shape) - 2
    return p[0] * jnp.exp(-((rows - p[1]) ** 2 + (columns - p[2]) ** 2) / 3) - image


def compute_autoregressive_loss(w, series):
    errors = lax.scan(
        lambda mean, y: (w["mean"] + w["slope"] * y, y - mean), 0 * series[0], series
    )[1]
    return jnp.sum(jnp.log1p(errors**2 / 4))


# Each entry is an objective, its initial point, a sampler of its batched arguments, and options.
OBJECTIVES = {
    "logistic": ("logistic", np.zeros(3), sample_binary_data, {}),
    "wide ridge": (
        nj.Logistic(l2=1.0),
        np.zeros(17),
        partial(sample_binary_data, column_count=17),
        {},
    ),
    "lasso": (nj.Logistic(l1=2.0), np.zeros(3), sample_binary_data, {}),
    "probit": ("probit", np.zeros(3), sample_binary_data, {"bounds": (-0.2, 1)}),
    "poisson": (
        "poisson",
        np.zeros(3),
        lambda rng: sample_regression_data(rng, lambda z: rng.poisson(np.exp(z))),
        {"method": "cg"},
    ),
    "multinomial": (
        nj.Multinomial(l2=1.0),
        np.zeros((3, 2)),
        lambda rng: sample_regression_data(rng, lambda z: rng.integers(0, 3, z.shape)),
        {},
    ),
    "image": (
        nj.LeastSquares(compute_gaussian_spot_residuals),
        np.array([4.0, 0.2, -0.2]),
        lambda rng: [
            rng.normal(
                compute_gaussian_spot_residuals(np.array([5, 0, 0.5]), np.zeros((5, 6))),
                0.1,
                (BATCH_SIZE, 5, 6),
            )
        ],
        {},
    ),
    "scan": (
        compute_autoregressive_loss,
        {"mean": 0.0, "slope": 0.0},
        lambda rng: [rng.standard_normal((BATCH_SIZE, 60))],
        {"tol": 1e-9},
    ),
    "root": (
        nj.Root(lambda x, a: x * jnp.exp(x) - a),
        1.0,
        lambda rng: [rng.uniform(-0.3, 9, BATCH_SIZE)],
        {"bounds": (-1, 5)},
    ),
    "system": (
        nj.Root(lambda w, a: w**3 + jnp.roll(w, 1) / 9 + w - a),
        np.ones(5),
        lambda rng: [rng.normal(0, 3, (BATCH_SIZE, 5))],
        {"method": "auto"},
    ),
}


@pytest.mark.parametrize("name", OBJECTIVES)
def test_backends_agree_on_statuses_and_solutions(name, dtype, rng):
    objective, w0, draw_arguments, options = OBJECTIVES[name]
    arguments = draw_arguments(rng)
    arguments[0][5] = np.nan

    def solve_on_backend(backend, *args):
        return nj.newton_solve(objective, w0, args, backend=backend, **options)

    actual, expected = (
        jax.vmap(partial(solve_on_backend, x))(*arguments) for x in ("native", "xla")
    )
    np.testing.assert_array_equal(actual.status, expected.status)
    assert np.flatnonzero(~np.asarray(actual.converged)).tolist() == [5]
    single, tolerance = (
        solve_on_backend("native", *(x[0] for x in arguments)),
        np.finfo(dtype).eps ** 0.6,
    )
    for one, batch, reference in zip(
        *(jax.tree.leaves((x.w, x.value)) for x in (single, actual, expected)), strict=True
    ):
        np.testing.assert_allclose(
            np.delete(batch, 5, 0), np.delete(reference, 5, 0), tolerance, tolerance
        )
        np.testing.assert_allclose(one, reference[0], tolerance, tolerance)


def test_curve_fit_has_the_same_covariance_on_both_backends(rng):
    t = np.linspace(0, 4, 30)
    y = rng.normal(2 * np.exp(-t), 0.05, (BATCH_SIZE, 30))
    actual, expected = (
        nj.curve_fit(lambda t, a, b: a * jnp.exp(-b * t), t, y, backend=x)
        for x in ("native", "xla")
    )
    np.testing.assert_allclose(actual.params, expected.params, rtol=1e-8)
    np.testing.assert_allclose(actual.covariance, expected.covariance, rtol=1e-7)


@pytest.mark.parametrize(
    ("f", "size", "reason"),
    [
        (lambda w: jnp.sum(jnp.convolve(w - 1, jnp.ones(2)) ** 2), 3, "conv_general_dilated"),
        (lambda w: jnp.sum((w - 1) ** 2), 65, "65 parameters exceed 64"),
        (lambda w: jnp.mean((w - jnp.ones(1 << 21)) ** 2), 1, "array elements exceed"),
    ],
)
def test_auto_backend_falls_back_where_native_backend_raises(f, size, reason):
    assert_solved(nj.newton_solve(f, np.zeros(size)), 1)
    for solve in partial(solve_on_native_backend, f), jax.jit(partial(solve_on_native_backend, f)):
        with pytest.raises(ValueError, match=reason):
            solve(np.zeros(size))


def test_unknown_backend_raises():
    with pytest.raises(ValueError, match="backend must be"):
        nj.newton_solve(jnp.cosh, 1.0, backend="llvm")


def fit_ridge(X, y):
    return solve_on_native_backend(nj.Logistic(l2=1.0), np.zeros(X.shape[1]), (X, y))


def make_misaligned_copy(array):
    copy = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    copy[:] = array
    return copy


@pytest.mark.parametrize("batch_size", [0, 1, 3, 9, 1031])
def test_memory_layout_does_not_change_a_result(batch_size, rng):
    X, y = make_logistic_data(rng, 19, 3, (batch_size,))
    expected = np.reshape(
        [fit_logistic_irls(*data, 1.0) for data in zip(X, y, strict=True)], (-1, 3)
    )
    read_only = np.frombuffer(X.tobytes()).reshape(X.shape)
    layouts = (
        np.asfortranarray(X),
        np.repeat(X, 2, 1)[:, ::2],
        X[::-1].copy()[::-1],
        make_misaligned_copy(X),
    )
    for design in *layouts, read_only:
        np.testing.assert_allclose(jax.vmap(fit_ridge)(design, y).w, expected, atol=1e-12)


def find_square_root(c):
    return solve_on_native_backend(nj.Root(lambda x, c: x * x - c), 1.0, (c,))


def test_jitted_call_runs_no_python():
    solve, calls = jax.jit(jax.vmap(find_square_root)), []
    squares = jnp.linspace(0, 9, 100_000)  # The root at 0 needs the fallback stage.
    jax.block_until_ready(solve(squares + 1))
    threading.setprofile_all_threads(lambda frame, *_: calls.append(frame.f_code.co_filename))
    try:
        result = jax.block_until_ready(solve(squares))
    finally:
        threading.setprofile_all_threads(None)
    assert not [name for name in calls if name.endswith(("ffi.py", "native.py", "launcher.py"))]
    assert calls and result.steps[0] > 30
    assert_solved(result, np.sqrt(squares), atol=1e-12)


def test_solve_inside_scan_has_a_derivative():
    def iterate_square_root(c):
        return lax.scan(lambda c, _: (find_square_root(c).w, None), c, length=3)[0]

    assert jax.jit(jax.value_and_grad(iterate_square_root))(256.0) == pytest.approx(
        (2, 2 / 8 / 256)
    )


def test_exported_program_needs_no_kernel():
    solve_problem = jax.jit(lambda c: nj.newton_solve(nj.Root(lambda x: x * x - c), 1.0).w)
    exported = jax.export.export(solve_problem)(np.float64(2))
    assert "newtonjax_kernel" not in exported.mlir_module()
    assert exported.call(np.float64(9)) == pytest.approx(3)


def test_second_process_hits_the_persistent_cache(tmp_path):
    script = """if True:
        import jax, newtonjax as nj
        jax.monitoring.register_event_listener(lambda event: print(event))
        solve = lambda c: nj.newton_solve(nj.Root(lambda x: x * x - c), 1.0, backend="native").w
        print(jax.jit(solve)(49.0))
    """
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    first, second = (run_python("-c", script, **settings) for _ in range(2))
    assert "cache_misses" in first and "cache_hits" in second and "cache_misses" not in second
    assert float(first.split()[-1]) == float(second.split()[-1]) == pytest.approx(7)


def test_machine_code_is_freed_with_its_program():
    def compile_power_solver(exponent):
        solve_problem = jax.jit(
            lambda c: solve_on_native_backend(nj.Root(lambda x: x**exponent - c), 1.5).w
        )
        return solve_problem.lower(2.0).compile()

    def clear_compilation_caches():
        native._compile_stage.cache_clear()
        jax.clear_caches()
        gc.collect()

    clear_compilation_caches()
    retained_program = compile_power_solver(2)
    loaded_count = len(ffi._instances)
    for exponent in range(3, 7):
        assert compile_power_solver(exponent)(2.0**exponent) == pytest.approx(2)
        clear_compilation_caches()
    assert len(ffi._instances) <= loaded_count + 2
    assert retained_program(81.0) == pytest.approx(9)


def test_large_kernel_does_not_overflow_a_small_stack(rng):
    X, y = make_logistic_data(rng, 3000, 12, (8,))
    y[0] = X[0, :, 1] > 0
    solve_batch = jax.vmap(lambda *args: solve_on_native_backend("logistic", np.zeros(12), args))
    solve_batch(X, y)
    previous = threading.stack_size(256 << 10)
    try:
        assert list(solve_batch(X, y).status) == [nj.Status.SEPARATED] + [nj.Status.CONVERGED] * 7
    finally:
        threading.stack_size(previous)


def test_threads_compile_and_solve_concurrently():
    def find_nth_root(exponent):
        with jax.default_device("cpu"):
            return jax.jit(
                lambda c: solve_on_native_backend(nj.Root(lambda x: x**exponent - c), 1.5).w
            )(2.0**exponent)

    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_allclose(list(pool.map(find_nth_root, range(7, 11))), 2)


def test_interrupt_stops_a_long_batch():
    def compute_slowly_converging_loss(w, c):
        return jnp.cosh(w - lax.fori_loop(0, 100_000, lambda _, x: jnp.cos(x), c))

    solve_batch = jax.vmap(
        lambda c: solve_on_native_backend(compute_slowly_converging_loss, 0.0, (c,))
    )
    assert_solved(solve_batch(np.ones(16)), 0.7390851332151607)
    # Restore the SIGINT handler, since a background job ignores SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(
        0.5, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT)
    ).start()
    with pytest.raises(KeyboardInterrupt):
        solve_batch(np.ones(10**7))  # Without the interrupt, this solve would take hours.
    deadline = time.monotonic() + 30
    while any(frame.f_code.co_name == "run_thread" for frame in sys._current_frames().values()):
        assert time.monotonic() < deadline, "A thread is still solving."
        time.sleep(0.01)


def test_early_exit_preserves_step_counts(rng):
    """Slowly converging problems exit the first kernel pass early, and restart in a later pass."""
    solve_problem = partial(solve_on_native_backend, lambda w: jnp.exp(w) - 2 * w)
    starts = np.where(rng.random(3000) < 0.05, 60.0, 1.0)
    expected = np.where(starts > 1, solve_problem(60.0).steps, solve_problem(1.0).steps)
    for batch in jax.vmap(solve_problem), jax.jit(jax.vmap(solve_problem)):
        assert_solved(result := batch(starts), np.log(2))
        np.testing.assert_array_equal(result.steps, expected)
    assert np.ptp(expected) > 30
