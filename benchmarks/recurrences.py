"""Workloads with a `lax.scan` around the solve or inside the objective."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy import optimize

import newtonjax as nj
from benchmarks import baselines
from benchmarks.timing import (
    compare_solver_times,
    measure_min_time,
    measure_solver_time_and_error,
    time_call,
    tune_tolerance,
)

STEP_COUNT, TIME_STEP = 5000, 0.01
ACCURACY = 1e-4
SAMPLE_SIZE = 100  # The number of series that SciPy also fits.


def compute_van_der_pol_derivative(y):
    return jnp.stack([y[1], 5 * (1 - y[0] ** 2) * y[1] - y[0]])


def compute_robertson_derivative(y):
    slow, fast = 0.04 * y[0] - 1e4 * y[1] * y[2], 3e7 * y[1] ** 2
    return jnp.stack([-slow, slow - fast, fast])


def compute_reaction_diffusion_derivative(y):
    return 20 * jnp.diff(jnp.pad(y, 1, constant_values=0.5), 2) + y * (1 - y**2)


def compute_seir_derivative(y):
    infections, onsets, recoveries = 2 * y[0] * y[2], y[1] / 2, y[2] / 4
    return jnp.stack([-infections, infections - onsets, onsets - recoveries, recoveries])


ODES = {
    "van der Pol": (compute_van_der_pol_derivative, [2.0, 0.0]),
    "Robertson": (compute_robertson_derivative, [1.0, 1e-5, 1e-5]),
    "SEIR": (compute_seir_derivative, [0.98, 0.01, 0.01, 0.001]),
    "reaction-diffusion": (compute_reaction_diffusion_derivative, np.linspace(-1, 1, 8)),
}


def find_root_undamped(residual, y, args, tol):
    def take_step(state):
        y, _, step_count = state
        step = jnp.linalg.solve(jax.jacfwd(residual)(y, *args), residual(y, *args))
        return y - step, jnp.max(abs(step)), step_count + 1

    state = lax.while_loop(lambda s: (s[1] > tol) & (s[2] < 50), take_step, (y, jnp.inf, 0))
    return state[0], state[2]


def run_newtonjax_solver(residual, y, args, tol):
    result = nj.newton_solve(nj.Root(residual), y, args)
    return jnp.where(result.converged, result.w, np.nan), result.steps


def time_implicit_euler(name):
    """Time an integrator that solves one small float32 system at each time step."""
    compute_slope, y0 = ODES[name]

    def compute_residual(y, previous):
        return y - previous - TIME_STEP * compute_slope(y)

    @partial(jax.jit, static_argnums=0)
    def integrate_ode(solve, y, tol):
        y, steps = lax.scan(
            lambda y, _: solve(compute_residual, y, (y,), tol), y, length=STEP_COUNT
        )
        return y[None], steps

    with jax.enable_x64():
        expected = np.asarray(integrate_ode(find_root_undamped, np.array(y0), 1e-12)[0])
    y0 = jnp.float32(np.array(y0))
    solvers = [
        measure_solver_time_and_error(
            "newtonjax", partial(integrate_ode, run_newtonjax_solver, y0, 0.0), expected
        )
    ]
    for baseline in find_root_undamped, baselines.solve_optimistix_root:
        solvers.append(
            tune_tolerance(
                baseline.__name__, partial(integrate_ode, baseline, y0), expected, ACCURACY
            )
        )
    compare_solver_times(
        f"implicit Euler, {name}, {STEP_COUNT:,} steps", solvers, ACCURACY, STEP_COUNT
    )


def compute_garch_loss(w, returns):
    def update_variance(variance, value):
        return w[0] + w[1] * value**2 + w[2] * variance, variance

    variances = lax.scan(update_variance, jnp.var(returns), returns)[1]
    return jnp.sum(jnp.log(variances) + returns**2 / variances) / 2


def simulate_garch_series(series_count, length):
    rng = np.random.default_rng(length)
    omega, alpha, beta = rng.uniform([0.05, 0.05, 0.7], [0.2, 0.15, 0.84], (series_count, 3)).T
    variance, returns = omega / (1 - alpha - beta), rng.standard_normal((length, series_count))
    for row in returns:
        row *= np.sqrt(variance)
        variance = omega + alpha * row**2 + beta * variance
    return np.ascontiguousarray(returns.T)


@jax.enable_x64()
def time_garch_fits(series_count, length):
    """Time bound-constrained GARCH(1, 1) fits in float64. L-BFGS-B uses a jitted gradient."""
    returns = jnp.asarray(simulate_garch_series(series_count, length))
    w0, bounds = np.array([0.1, 0.1, 0.8]), (np.array([1e-6, 0, 0]), np.array([10, 1, 1.0]))
    solve_batch = jax.jit(
        jax.vmap(lambda x: nj.newton_solve(compute_garch_loss, w0, (x,), bounds=bounds))
    )
    value_and_grad = jax.jit(jax.value_and_grad(compute_garch_loss))
    sample = list(returns[:SAMPLE_SIZE])

    def fit_sample_with_scipy():
        options = {"method": "L-BFGS-B", "jac": True, "bounds": optimize.Bounds(*bounds)}
        return np.array(
            [
                optimize.minimize(
                    lambda w, x=x: jax.device_get(value_and_grad(w, x)), w0, **options
                ).fun
                for x in sample
            ]
        )

    (first_call_seconds, result), (_, values) = (
        time_call(partial(solve_batch, returns)),
        time_call(fit_sample_with_scipy),
    )
    seconds, baseline_seconds = (
        measure_min_time(run, 3) for run in (partial(solve_batch, returns), fit_sample_with_scipy)
    )
    excess = np.asarray(result.value[:SAMPLE_SIZE]) - values
    print(
        f"\n{series_count:,} GARCH series of {length:,}: {np.mean(result.converged):.2%} converged",
        end="",
    )
    print(f", {np.mean(excess > 1e-4):.0%} above L-BFGS-B and {np.mean(excess < -1e-4):.0%} below")
    ratio = baseline_seconds / SAMPLE_SIZE * series_count / seconds
    print(f"  {1e3 * seconds:.0f} ms, first {first_call_seconds:.1f} s", end="")
    print(f" => {ratio:.0f}x a loop over L-BFGS-B", flush=True)
