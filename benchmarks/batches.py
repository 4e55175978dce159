"""Benchmarks of batches of float32 problems, solved with `jax.vmap`."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from scipy.special import expit

import newtonjax as nj
from benchmarks import baselines
from benchmarks.timing import (
    TOLERANCES,
    compare_solver_times,
    measure_solver_time_and_error,
    tune_tolerance,
)

ACCURACY = 1e-4
ON_CPU = jax.default_backend() == "cpu"
BATCH_SCALE = 1 if ON_CPU else 16  # Batch size multiplier that saturates an accelerator.
# The matmul precisions at which each baseline solver is timed. An accelerator uses both the default
# (None) and "highest", since either may reach ACCURACY faster.
PRECISIONS = [None] if ON_CPU else [None, "highest"]
NEWTON_BASELINES = (baselines.run_undamped_newton, baselines.solve_optimistix_newton)
FIRST_ORDER_BASELINES = (baselines.solve_optax_lbfgs, baselines.solve_optax_gradient_ascent)


def compute_logistic_loss(w, X, y, weights=None, l2=1.0):
    z = X @ w
    losses = jnp.logaddexp(0, z) - y * z
    return jnp.sum(losses if weights is None else weights * losses) + l2 * w @ w / 2


def make_logistic_data(batch_size, row_count, column_count, is_design_shared=False):
    rng = np.random.default_rng([batch_size, row_count, column_count])
    design_count = 1 if is_design_shared else batch_size
    X = rng.standard_normal((design_count, row_count, column_count), np.float32)
    X[..., 0] = 1
    w = rng.standard_normal((batch_size, column_count, 1), np.float32) / column_count**0.5
    y = rng.random((batch_size, row_count)) < expit(X @ w)[..., 0]
    return X[0] if is_design_shared else X, y.astype(np.float32)


def choose_batch_size(row_count, column_count):
    return BATCH_SCALE * int(np.clip(3e7 / (row_count * column_count), 200, 20_000))


class BatchWorkload(NamedTuple):
    """A batch of problems.

    `solve(w0, *args)` solves one problem with newtonjax. The baseline solvers receive the objective
    `f`.
    """

    title: str
    solve: Callable[..., nj.Result]
    f: Callable[..., jax.Array]
    w0: ArrayLike
    args: Sequence[ArrayLike | None]
    in_axes: tuple[int | None, ...]
    baselines: tuple[Callable[..., tuple[jax.Array, jax.Array]], ...] = NEWTON_BASELINES
    tolerances: tuple[float, ...] = TOLERANCES
    accuracy: float = ACCURACY
    # The fraction of problems that must converge and reach `accuracy`.
    min_success_fraction: float = 1

    def cast_to_device(self, dtype):
        w0, *args = jax.tree.map(lambda x: jnp.asarray(x, dtype), (self.w0, *self.args))
        return self._replace(w0=w0, args=args)

    def build_batched_solver(self, **options):
        return jax.vmap(partial(self.solve, self.w0, **options), self.in_axes)

    def build_baseline_solver(self, baseline, precision=None):
        """Return a jitted function of `tol` that runs `baseline` at the matmul `precision`."""

        @jax.default_matmul_precision(precision)
        def solve_element(args, tol):
            return baseline(self.f, self.w0, args, tol)

        return partial(jax.jit(jax.vmap(solve_element, (list(self.in_axes), None))), self.args)


def compare_backends(batch, backends=("auto",)):
    """Time newtonjax on `batch` with each of `backends`, under `jit`, against the baselines.

    Return `(seconds, batch_size)`. The dict `seconds` has a key for each backend, and the key
    "baseline" for the fastest baseline solver.
    """
    with jax.enable_x64():
        reference = batch.cast_to_device(float)
        expected = np.asarray(jax.jit(reference.build_batched_solver())(*reference.args).w)
    del reference  # Free the float64 copy before timing.
    batch, solvers = batch.cast_to_device(np.float32), []
    quantile = batch.min_success_fraction
    for backend in backends:
        solve = partial(jax.jit(batch.build_batched_solver(backend=backend)), *batch.args)

        def solve_with_newtonjax(solve=solve):
            result = solve()
            return result.w, result.steps

        solvers.append(
            measure_solver_time_and_error(
                f"newtonjax, {backend}", solve_with_newtonjax, expected, quantile
            )
        )
        assert np.asarray(solve().converged).mean() >= quantile, solve().message
    for baseline, precision in itertools.product(batch.baselines, PRECISIONS):
        name = f"{baseline.__name__.removeprefix('solve_')} {precision or ''}".strip()
        solve = batch.build_baseline_solver(baseline, precision)
        solvers.append(
            tune_tolerance(name, solve, expected, batch.accuracy, batch.tolerances, quantile)
        )
    title = f"{batch.title}, {len(expected):,} problems"
    times = compare_solver_times(title, solvers, batch.accuracy, len(expected))
    baseline_seconds = min(times[len(backends) :])
    return dict(zip(backends, times, strict=False), baseline=baseline_seconds), len(expected)


def fit_logistic_model(w0, X, y, weights=None, l2=1.0, **options):
    return nj.newton_solve(nj.Logistic(l2), w0, args=(X, y, weights), **options)


def build_logistic_workload(row_count, column_count, batch_size=None):
    """Return a workload of logistic regressions, each with its own design matrix."""
    batch_size = batch_size or choose_batch_size(row_count, column_count)
    data = make_logistic_data(batch_size, row_count, column_count)
    title = f"logistic, own X, {row_count} x {column_count}"
    return BatchWorkload(
        title, fit_logistic_model, compute_logistic_loss, np.zeros(column_count), data, (0, 0)
    )


def build_optax_workload(row_count, column_count):
    """Return a logistic regression workload with first-order optax methods as its baselines."""
    return build_logistic_workload(row_count, column_count)._replace(
        baselines=FIRST_ORDER_BASELINES
    )


def build_shared_design_workload(row_count, column_count, varied_input, batch_size=None):
    """Return a workload of logistic regressions with one common design matrix.

    `varied_input` names the batched input: "outcomes", "weights" or "l2".
    """
    batch_size = batch_size or max(choose_batch_size(row_count, column_count), 1000)
    X, y = make_logistic_data(batch_size, row_count, column_count, is_design_shared=True)
    args, in_axes = (X, y), (None, 0)
    if varied_input == "weights":
        probabilities = np.ones(row_count) / row_count
        counts = np.random.default_rng(0).multinomial(row_count, probabilities, batch_size)
        args, in_axes = (X, y[0], counts), (None, None, 0)
    elif varied_input == "l2":
        args, in_axes = (X, y[0], None, np.geomspace(0.1, 100, batch_size)), (None, None, None, 0)
    title = f"logistic, shared X, varied {varied_input}, {row_count} x {column_count}"
    return BatchWorkload(
        title, fit_logistic_model, compute_logistic_loss, np.zeros(column_count), args, in_axes
    )


def build_custom_loss_workload(row_count, column_count, batch_size=None):
    """Return a logistic regression workload with a custom loss function instead of `Logistic`."""

    def solve_problem(w0, *args, **options):
        return nj.newton_solve(compute_logistic_loss, w0, args=args, **options)

    batch_size = batch_size or choose_batch_size(row_count, column_count)
    data = make_logistic_data(batch_size, row_count, column_count)
    title = f"custom loss, {row_count} x {column_count}"
    return BatchWorkload(
        title, solve_problem, compute_logistic_loss, np.zeros(column_count), data, (0, 0)
    )


EQUATIONS = {
    "kepler": (lambda x, a, b: x - 0.8 * a * jnp.sin(x) - 3 * b, 2.0),
    "cubic": (lambda x, a, b: x**3 + (1 + a) * x - 10 * b, 1.0),
    "lambert": (lambda x, a, b: x * jnp.exp(x) - 5 * a - b, 1.0),
    "colebrook": (lambda x, a, b: x + 2 * jnp.log10(a / 400 + 2.51e-4 * b * x), 6.0),
    "wien": (lambda x, a, b: x + (3 + 2 * a) * jnp.expm1(-x) - b, 4.0),
}


def build_root_workload(millions, equation, batch_size=None):
    f, x0 = EQUATIONS[equation]
    batch_size = batch_size or BATCH_SCALE * int(millions * 1e6)
    args = np.random.default_rng(0).uniform(0.01, 1, (2, batch_size))

    def solve_problem(x0, *args, **options):
        return nj.newton_solve(nj.Root(f), x0, args=args, **options)

    return BatchWorkload(
        f"roots, {equation}", solve_problem, f, x0, args, (0, 0), (baselines.solve_optimistix_root,)
    )


CURVES = {
    "saturation": (lambda p, t: p[0] * t / (p[1] + t), [3.0, 0.8]),
    "decay": (lambda p, t: p[0] * jnp.exp(-p[1] * t) + p[2], [2.0, 1.0, 0.5]),
    "sigmoid": (lambda p, t: p[0] + p[1] / (1 + jnp.exp(p[2] * (p[3] - t))), [0.5, 2.0, 3.0, 2.0]),
    "Gompertz": (lambda p, t: p[0] * jnp.exp(-p[1] * jnp.exp(-p[2] * t)), [3.0, 4.0, 1.5]),
    "peak": (
        lambda p, t: p[0] * jnp.exp(-(((t - p[1]) / p[2]) ** 2) / 2) + p[3] + p[4] * t,
        [2.0, 2.0, 0.5, 1.0, 0.2],
    ),
}


def build_curve_workload(cpu_batch_size, point_count, curve, batch_size=None):
    """Return a workload of fits of the model `CURVES[curve]` to `point_count` points.

    Each true parameter is within a factor of 2 of its initial value.
    """
    model, w0 = CURVES[curve]
    rng, t = np.random.default_rng(0), np.linspace(0, 4, point_count)
    batch_size = batch_size or BATCH_SCALE * cpu_batch_size
    true_params = w0 * 2 ** rng.uniform(-1, 1, (batch_size, len(w0)))
    noise = 0.05 * rng.standard_normal((batch_size, point_count))
    y = jax.vmap(model, (0, None))(true_params, t) + noise

    def compute_residual(p, t, y):
        return model(p, t) - y

    def solve_problem(w0, *args, **options):
        return nj.newton_solve(nj.LeastSquares(compute_residual), w0, args=args, **options)

    title = f"curve fits, {curve}, {point_count} points"
    return BatchWorkload(
        title,
        solve_problem,
        compute_residual,
        np.array(w0),
        (t, y),
        (None, 0),
        baselines=(baselines.solve_optimistix_levenberg_marquardt,),
        tolerances=(1e-3,),
        accuracy=1e-2,
        min_success_fraction=0.9,
    )
