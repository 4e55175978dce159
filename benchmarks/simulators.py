"""Costly objectives: ODE fits beside optimistix, and Gaussian processes beside L-BFGS-B."""

from functools import partial

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optimistix
from jax.scipy.linalg import solve_triangular
from scipy import optimize

import newtonjax as nj
from benchmarks.timing import compare_solver_times, measure_solver_time_and_error, tune_tolerance

ODE_ACCURACY = 1e-6
# L-BFGS-B compares function values, so it cannot reliably locate a minimum more accurately.
GAUSSIAN_PROCESS_ACCURACY = 1e-5
ADJOINTS = {
    "default": diffrax.RecursiveCheckpointAdjoint(),
    "forward": diffrax.ForwardMode(),
    "direct": diffrax.DirectAdjoint(),
}


def compute_predator_prey_rates(t, y, p):
    return jnp.stack([y[0] * (p[0] - p[1] * y[1]), y[1] * (p[3] * y[0] - p[2])])


def compute_epidemic_rates(t, y, p):
    infection, onset, recovery = p[0] * y[0] * y[2], p[1] * y[1], p[2] * y[2]
    return jnp.stack([-infection, infection - onset, onset - recovery])


# The vector field, the initial state and the true parameters of each model.
ODES = {
    "predator-prey": (compute_predator_prey_rates, [1.0, 1.0], [1.5, 1.0, 3.0, 1.0]),
    "epidemic": (compute_epidemic_rates, [0.95, 0.03, 0.02], [2.5, 1.2, 0.6]),
}


@jax.enable_x64()
def time_ode_fit(name, adjoint):
    (rates, y0, truth), rng = ODES[name], np.random.default_rng(0)

    def compute_residuals(p, observed):
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(rates),
            diffrax.Tsit5(),
            t0=0.0,
            t1=10.0,
            dt0=0.1,
            y0=np.array(y0),
            args=p,
            saveat=diffrax.SaveAt(ts=np.linspace(0, 10, 40)),
            stepsize_controller=diffrax.PIDController(1e-8, 1e-8),
            adjoint=ADJOINTS[adjoint],
        )
        return solution.ys - observed

    clean = np.asarray(compute_residuals(np.array(truth), 0))
    observed = jnp.asarray(clean + 0.05 * clean.std() * rng.standard_normal(clean.shape))
    w0 = jnp.asarray(truth * rng.uniform(0.9, 1.1, len(truth)))

    def solve_with_newtonjax(observed):
        result = nj.newton_solve(nj.LeastSquares(compute_residuals), w0, (observed,))
        return jnp.where(result.converged, result.w, np.nan)[None], result.steps

    @jax.jit
    def solve_with_optimistix(tol):
        solver = optimistix.LevenbergMarquardt(tol, tol)
        options = {"jac": "bwd" if adjoint == "default" else "fwd"}
        solution = optimistix.least_squares(compute_residuals, solver, w0, observed, options)
        return solution.value[None], solution.stats["num_steps"]

    expected = np.asarray(solve_with_optimistix(1e-11)[0])
    calls = {"newtonjax, jit": jax.jit(solve_with_newtonjax), "newtonjax": solve_with_newtonjax}
    solvers = [
        measure_solver_time_and_error(title, partial(solve, observed), expected)
        for title, solve in calls.items()
    ]
    solvers.append(tune_tolerance("optimistix", solve_with_optimistix, expected, ODE_ACCURACY))
    compare_solver_times(f"ODE fit: {name}, {adjoint} adjoint", solvers, ODE_ACCURACY)


def compute_covariance(w, X, kernel):
    """Return the covariance. `w` has the logarithms of the length scales, amplitude and noise."""
    Z = X * jnp.exp(-w[:-2])
    squared_distances = jnp.sum((Z[:, None] - Z) ** 2, axis=-1)
    if kernel == "Gaussian":
        correlations = jnp.exp(-squared_distances / 2)
    else:  # Matérn 3/2. The offset keeps the derivative finite at distance 0.
        distances = jnp.sqrt(3 * squared_distances + 1e-12)
        correlations = (1 + distances) * jnp.exp(-distances)
    return jnp.exp(2 * w[-2]) * correlations + jnp.exp(2 * w[-1]) * jnp.eye(len(X))


def compute_gaussian_process_loss(w, X, y, kernel):
    lower = jnp.linalg.cholesky(compute_covariance(w, X, kernel))
    z = solve_triangular(lower, y, lower=True)
    return z @ z / 2 + jnp.sum(jnp.log(jnp.diagonal(lower)))


@jax.enable_x64()
def time_gaussian_process(row_count, size, kernel):
    rng, column_count = np.random.default_rng(size), size - 2
    X = rng.standard_normal((row_count, column_count))
    length_scales = column_count**0.5 * rng.uniform(0.7, 1.5, column_count)
    covariance = compute_covariance(np.log([*length_scales, 1.5, 0.15]), X, kernel)
    y = np.linalg.cholesky(covariance) @ rng.standard_normal(row_count)
    X, y, w0 = jnp.asarray(X), jnp.asarray(y), np.zeros(size)
    loss = partial(compute_gaussian_process_loss, kernel=kernel)
    value_and_grad = jax.jit(jax.value_and_grad(loss))

    def solve_with_newtonjax():
        result = nj.newton_solve(loss, w0, (X, y))
        assert result.converged, result.message
        return result.w[None], result.steps

    def solve_with_lbfgsb(tol):
        options = {"ftol": 0, "gtol": tol}
        result = optimize.minimize(value_and_grad, w0, (X, y), "L-BFGS-B", True, options=options)
        return result.x[None], result.nfev

    expected = solve_with_lbfgsb(1e-6)[0][0]
    inverse = np.linalg.inv(jax.jit(jax.hessian(loss))(expected, X, y))
    for _ in range(3):
        expected = expected - inverse @ value_and_grad(expected, X, y)[1]
    expected, accuracy = np.asarray(expected)[None], GAUSSIAN_PROCESS_ACCURACY
    solvers = [
        measure_solver_time_and_error("newtonjax", solve_with_newtonjax, expected),
        tune_tolerance("L-BFGS-B", solve_with_lbfgsb, expected, accuracy),
    ]
    title = f"Gaussian process: {row_count} rows, {size} hyperparameters, {kernel} kernel"
    compare_solver_times(title, solvers, accuracy)
