"""Count misreported convergence on random problems, and compare a subset with SciPy.

The reference solver shares no code with newtonjax. From each result it takes undamped Newton steps
in float64, with NumPy's linear algebra. If the steps converge to a nonsingular solution, the
result's error is its distance from that solution. For a fit that is reported as converged, the
steps may start from SciPy's refinement of the result.
"""

import argparse
import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize

import newtonjax as nj
from benchmarks.problems import FAMILIES

# Relative thresholds (max_error, max_excess, accuracy) for each dtype. A result is wrong if the
# error in `w` exceeds max_error and the error in the objective value exceeds max_excess. Both are
# required, since the dtype may not resolve `w` in a direction of low curvature. A result is
# accurate if the error in `w` is at most `accuracy`.
ERROR_LIMITS = {np.float32: (1e-2, 1e-3, 1e-5), np.float64: (1e-5, 1e-10, 1e-11)}
SCIPY_PROBLEM_COUNT = 60  # The number of problems in each family that SciPy also solves.


class Outcome(NamedTuple):
    result: nj.Result
    is_false_success: np.ndarray  # The result is reported as converged, but is wrong.
    is_accurate: np.ndarray
    is_false_alarm: np.ndarray  # The result is accurate, but is not reported as converged.


def build_objective_function(sample):
    if sample.kind == "loss":
        return sample.fn
    return lambda *args: jnp.sum(sample.fn(*args) ** 2) / 2


def solve_sampled_problems(sample, dtype):
    classes = {"loss": nj.Loss, "squares": nj.LeastSquares, "root": nj.Root}
    f = sample.objective or classes[sample.kind](sample.fn)
    with jax.enable_x64(dtype is np.float64):
        return jax.vmap(lambda w0, *args: nj.newton_solve(f, w0, args))(sample.starts, *sample.args)


def run_reference_newton(sample, w):
    """Take 20 undamped Newton steps from `w`, and return the last iterates and Jacobians.

    An iterate is NaN if its problem had a singular Jacobian at any step.
    """
    residual_fn = sample.fn if sample.kind == "root" else jax.grad(build_objective_function(sample))
    evaluate_residual_and_jacobian = jax.jit(
        jax.vmap(lambda *a: (residual_fn(*a), jax.jacfwd(residual_fn)(*a)))
    )
    size = w[0].size
    for _ in range(20):
        vector, matrix = map(np.array, evaluate_residual_and_jacobian(w, *sample.args))
        matrix = matrix.reshape(-1, size, size)
        is_singular = ~np.isfinite(np.linalg.slogdet(matrix)[1])
        matrix[is_singular] = np.eye(size)
        step = np.linalg.solve(matrix, vector.reshape(-1, size, 1))
        w = w - np.where(is_singular[:, None, None], np.nan, step).reshape(w.shape)
    return w, matrix


@jax.enable_x64()
@np.errstate(all="ignore")
def estimate_relative_errors(sample, points, starts=None):
    """Return the relative errors of `points` and of their objective values.

    The reference solver begins at `starts`, by default `points`. Both errors are inf if it does not
    converge to a nonsingular solution.
    """
    points = np.asarray(points, float)
    # Run Newton's method from `starts * (1 + 1e-5)` and `starts * (1 - 1e-5)`. The two results
    # agree at a solution, but not at a pole or where rounding error dominates.
    starts = points if starts is None else starts
    (w, matrix), (other, _) = (
        run_reference_newton(sample, starts * (1 + x)) for x in (1e-5, -1e-5)
    )
    solution_value, value = (
        np.asarray(jax.vmap(build_objective_function(sample))(x, *sample.args)) for x in (w, points)
    )
    w, other, points = (x.reshape(len(x), -1) for x in (w, other, points))
    if sample.kind == "root":
        scale, is_regular, excess = abs(w) + 0.01 * (w.shape[1] < 3), True, np.inf
    else:
        diagonal = np.diagonal(matrix, axis1=1, axis2=2)
        unit = matrix / np.sqrt(diagonal[:, None] * diagonal[:, :, None])
        is_regular = np.linalg.eigvalsh(np.nan_to_num(unit, posinf=0, neginf=0))[:, 0] > 1e-13
        scale = abs(w) + np.minimum(np.sqrt(abs(solution_value[:, None] / diagonal)), 1)
        excess = abs(value / solution_value - 1)
    has_converged = is_regular & np.all(abs(w - other) <= 1e-6 * scale, axis=1)
    return np.where(
        has_converged, np.broadcast_arrays(np.max(abs(w - points) / scale, axis=1), excess), np.inf
    )


@jax.enable_x64()
def refine_fits_with_scipy(sample, points, indices):
    """Return a copy of `points` in which SciPy's `least_squares` has refined the rows `indices`.

    SciPy's damped steps converge on ill-conditioned problems.
    """
    starts, jacobian = np.array(points, float), jax.jit(jax.jacfwd(sample.fn))
    for i in indices:
        options = {"args": tuple(x[i] for x in sample.args), "x_scale": "jac", "gtol": None}
        starts[i] = optimize.least_squares(sample.fn, starts[i], jacobian, **options).x
    return starts


def classify_sample_results(sample, dtype):
    """Solve `sample` in `dtype`, and classify each result against the reference solver.

    The reference solver also uses the data rounded to `dtype`.
    """
    sample = sample._replace(args=tuple(x.astype(dtype).astype(float) for x in sample.args))
    result = solve_sampled_problems(sample, dtype)
    (error, excess), converged = (
        estimate_relative_errors(sample, result.w),
        np.asarray(result.converged),
    )
    if sample.kind == "squares" and (indices := np.flatnonzero(converged & np.isinf(error))).size:
        error, excess = estimate_relative_errors(
            sample, result.w, refine_fits_with_scipy(sample, result.w, indices)
        )
    max_error, max_excess, accuracy = ERROR_LIMITS[dtype]
    is_wrong, is_accurate = (error > max_error) & (excess > max_excess), error <= accuracy
    return Outcome(result, converged & is_wrong, is_accurate, is_accurate & ~converged)


@jax.enable_x64()
def count_best_known_optima(sample, points):
    """Count the problems in `sample` on which each solver attains the best known objective value.

    The solvers are newtonjax, whose solutions are `points`, and SciPy.
    """
    value, fn, jacobian = (
        jax.jit(f) for f in (build_objective_function(sample), sample.fn, jax.jacfwd(sample.fn))
    )

    def solve_with_scipy(start, args):
        try:
            if sample.kind == "squares":
                return optimize.least_squares(fn, start, jacobian, args=args).x
            if sample.kind == "loss":
                return optimize.minimize(fn, start, args, jac=jacobian).x
            return optimize.root(lambda w: np.ravel(fn(w.reshape(start.shape), *args)), start).x
        except ValueError:  # SciPy raises ValueError for non-finite values.
            return start

    candidates = np.zeros((3, SCIPY_PROBLEM_COUNT, *points.shape[1:]))
    for i in range(SCIPY_PROBLEM_COUNT):
        args = tuple(x[i] for x in sample.args)
        other = (
            sample.starts[i] if sample.truth is None else solve_with_scipy(sample.truth[i], args)
        )
        candidates[:, i] = (
            points[i],
            solve_with_scipy(sample.starts[i], args).reshape(other.shape),
            other,
        )
    subset = sample._replace(args=tuple(x[:SCIPY_PROBLEM_COUNT] for x in sample.args))
    if sample.kind == "root":
        return np.array(
            [np.sum(estimate_relative_errors(subset, w)[0] < 1e-4) for w in candidates[:2]]
        )
    values = np.array([jax.vmap(value)(w, *subset.args) for w in candidates])
    best = np.nanmin(values, axis=0)
    return np.sum(values[:2] <= best + 1e-4 * abs(best), axis=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", nargs="?", type=int, default=1500, help="per family and dtype")
    parser.add_argument("families", nargs="*", choices=FAMILIES, metavar="family")
    parser.add_argument("--seed", type=int, default=0, help="selects the random problems")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    comparison = f"best of {SCIPY_PROBLEM_COUNT}: newtonjax, SciPy"
    print(f"{'':28}right, false successes, false alarms; {comparison}")
    totals, best_counts = np.zeros(4, int), np.zeros(2, int)
    for name in options.families or FAMILIES:
        for dtype in ERROR_LIMITS:
            rng = np.random.default_rng([dtype().nbytes + (options.seed << 4), *name.encode()])
            with jax.enable_x64():
                sample = FAMILIES[name](rng, options.count)
            outcome = classify_sample_results(sample, dtype)
            row = [
                outcome.is_accurate.sum(),
                outcome.is_false_success.sum(),
                outcome.is_false_alarm.sum(),
            ]
            totals += [options.count, *row]
            if dtype is np.float64:
                row += list(best := count_best_known_optima(sample, np.asarray(outcome.result.w)))
                best_counts += best
            print(f"{name:19}{dtype.__name__:9}", *(f"{number:6}" for number in row), flush=True)
        jax.clear_caches()
    print("\n{:,} problems: {:,} right, {} false successes, {} false alarms".format(*totals))
    print("The best optimum: newtonjax {} times, SciPy {}".format(*best_counts))


if __name__ == "__main__":
    main()
