"""Large sparse systems and least squares, beside sparse Newton by hand and `least_squares`."""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize, sparse
from scipy.sparse.linalg import splu

import newtonjax as nj
from benchmarks.timing import (
    compare_solver_times,
    compute_error_quantile,
    measure_solver_time_and_error,
    tune_tolerance,
)

ACCURACY = 1e-8
# `least_squares` is stopped after this multiple of newtonjax's time, since it may need hours.
LEAST_SQUARES_TIME_RATIO = 10


class SparseProblem(NamedTuple):
    objective: type
    residual: Callable  # `residual(w, numpy_module)` runs on NumPy and on JAX.
    compute_jacobian: Callable  # The Jacobian as a SciPy matrix, derived by hand.
    w0: np.ndarray


def build_grid_problem(size, velocity, source, source_slope):
    """Discretize `-Δu + velocity · ∇u = source(u)` on the unit square, with a boundary of 0."""
    side = round(size**0.5)
    h = 1 / (side + 1)
    bx, by = (h * component / 2 for component in velocity)

    def compute_residual(w, xp):
        u = w.reshape(side, side)
        p = xp.pad(u, 1)
        neighbors = (1 - bx) * p[2:, 1:-1] + (1 + bx) * p[:-2, 1:-1]
        neighbors += (1 - by) * p[1:-1, 2:] + (1 + by) * p[1:-1, :-2]
        return (4 * u - neighbors - h**2 * source(u, xp)).ravel()

    def build_difference(b):
        return sparse.diags_array([-1.0 - b, 2.0, b - 1.0], offsets=[-1, 0, 1], shape=(side, side))

    operator = sparse.kronsum(build_difference(by), build_difference(bx), format="csc")
    return SparseProblem(
        nj.Root,
        compute_residual,
        lambda w: (operator - sparse.diags_array(h**2 * source_slope(w))).tocsc(),
        np.zeros(side**2),
    )


def build_pose_graph(size, noise=0.02, closure_distance=1):
    """Return planar poses (x, y, angle) on a serpentine path, with closures between its rows."""
    rng, side = np.random.default_rng(size), round((size / 3) ** 0.5)
    grid = np.arange(side**2).reshape(side, side)
    grid[1::2] = grid[1::2, ::-1].copy()
    truth = np.zeros((side**2, 3))
    truth[grid.ravel(), :2] = np.indices(grid.shape).reshape(2, -1).T
    truth[:, 2] = rng.uniform(-1, 1, side**2)
    closures = np.stack([grid[:-closure_distance].ravel(), grid[closure_distance:].ravel()], axis=1)
    odometry = np.arange(side**2 - 1)[:, None] + [0, 1]
    i, j = np.concatenate([odometry, closures[rng.random(len(closures)) < 0.5]]).T

    def compute_relative_poses(poses, xp):
        dx, dy, angle = (poses[j] - poses[i]).T
        cos, sin = xp.cos(poses[i, 2]), xp.sin(poses[i, 2])
        return xp.stack([cos * dx + sin * dy, cos * dy - sin * dx, angle], axis=1)

    measured = compute_relative_poses(truth, np) + noise * rng.standard_normal((len(i), 3))

    def compute_residual(w, xp):
        errors = compute_relative_poses(w.reshape(-1, 3), xp) - measured
        return xp.concatenate([errors.ravel(), w[:3] - truth[0]])

    def compute_jacobian(w):
        x, y, _ = compute_relative_poses(w.reshape(-1, 3), np).T
        cos, sin, one = np.cos(w[3 * i + 2]), np.sin(w[3 * i + 2]), np.ones(len(i))
        entries = [(0, i, 2, y), (1, i, 2, -x), (2, i, 2, -one), (2, j, 2, one)]
        for row, column, value in (0, 0, cos), (0, 1, sin), (1, 0, -sin), (1, 1, cos):
            entries += [(row, j, column, value), (row, i, column, -value)]
        rows = [3 * np.arange(len(i)) + entry[0] for entry in entries] + [3 * len(i) + np.arange(3)]
        columns = [3 * entry[1] + entry[2] for entry in entries] + [np.arange(3)]
        values = np.concatenate([entry[3] for entry in entries] + [np.ones(3)])
        return sparse.csc_array((values, (np.concatenate(rows), np.concatenate(columns))))

    w0 = truth + [0.3, 0.3, 0.1] * rng.standard_normal(truth.shape)
    return SparseProblem(nj.LeastSquares, compute_residual, compute_jacobian, w0.ravel())


PROBLEMS = {
    "Bratu": lambda size: build_grid_problem(
        size, (0, 0), lambda u, xp: 6 * xp.exp(u), lambda u: 6 * np.exp(u)
    ),
    "convection": lambda size: build_grid_problem(
        size, (30, 10), lambda u, xp: 100 - 20 * u**3, lambda u: -60 * u**2
    ),
    "pose graph": build_pose_graph,
    "Poisson-Boltzmann": lambda size: build_grid_problem(
        size, (0, 0), lambda u, xp: 200 - 10 * xp.sinh(u), lambda u: -10 * np.cosh(u)
    ),
    "combustion": lambda size: build_grid_problem(
        size, (-8, 50), lambda u, xp: 40 * xp.exp(u) * (2 - u), lambda u: 40 * np.exp(u) * (1 - u)
    ),
    "noisy pose graph": partial(build_pose_graph, noise=0.05, closure_distance=2),
}


def run_sparse_newton(problem, ordering, tol):
    """Take full Newton or Gauss-Newton steps with SuperLU, until one is shorter than `tol`."""
    w, options = problem.w0, {"SymmetricMode": ordering != "COLAMD"}
    for step_count in range(1, 100):
        matrix, rhs = problem.compute_jacobian(w), problem.residual(w, np)
        if problem.objective is nj.LeastSquares:
            matrix, rhs = (matrix.T @ matrix).tocsc(), matrix.T @ rhs
        threshold = 0 if options["SymmetricMode"] else None
        w = w - (step := splu(matrix, ordering, threshold, options=options).solve(rhs))
        if abs(step).max() <= tol:
            return w[None], step_count
    return w[None], step_count


def report_least_squares(problem, expected, timeout):
    start = time.perf_counter()

    def stop_if_done(w):
        is_accurate = compute_error_quantile(w[None], expected, 1) <= ACCURACY
        if is_accurate or time.perf_counter() - start > timeout:
            raise StopIteration

    pattern = problem.compute_jacobian(problem.w0 + 0.1) != 0
    options = {"jac_sparsity": pattern, "callback": stop_if_done, "ftol": None, "gtol": None}
    w = optimize.least_squares(problem.residual, problem.w0, args=(np,), xtol=1e-15, **options).x
    error = compute_error_quantile(w[None], expected, 1)
    print(f"  least_squares: error {error:.1e} after {time.perf_counter() - start:.1f} s")


@jax.enable_x64()
def time_sparse_problem(name, size, with_least_squares=True):
    problem = PROBLEMS[name](size)
    expected = run_sparse_newton(problem, "MMD_AT_PLUS_A", ACCURACY)[0]

    def solve_with_newtonjax():
        result = nj.newton_solve(problem.objective(problem.residual), problem.w0, (jnp,))
        assert result.converged, result.message
        return result.w[None], result.steps

    solvers = [measure_solver_time_and_error("newtonjax", solve_with_newtonjax, expected)]
    for ordering in "COLAMD", "MMD_AT_PLUS_A":
        solve, tolerances = partial(run_sparse_newton, problem, ordering), (1e-3, 1e-4, 1e-6, 1e-8)
        solvers.append(tune_tolerance(ordering, solve, expected, ACCURACY, tolerances))
    seconds = compare_solver_times(f"{name}, {problem.w0.size:,} unknowns", solvers, ACCURACY)[0]
    if with_least_squares:
        report_least_squares(problem, expected, LEAST_SQUARES_TIME_RATIO * seconds)
