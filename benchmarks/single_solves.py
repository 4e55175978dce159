"""Benchmarks of single problems: a large fit, an already compiled eager call and a first call."""

import subprocess
import sys
import time

import glum
import jax
import jax.numpy as jnp
import numpy as np
import optimistix
from scipy import optimize
from sklearn.linear_model import LogisticRegression

import newtonjax as nj
from benchmarks.batches import compute_logistic_loss, make_logistic_data
from benchmarks.scripts import compile_bytecode
from benchmarks.timing import compare_solver_times, measure_solver_time_and_error, tune_tolerance

ACCURACY = 1e-8


def make_single_logistic_data(row_count, column_count):
    X, y = make_logistic_data(1, row_count, column_count, is_design_shared=True)
    return X.astype(float), y[0].astype(float)


def make_sorted_data_with_rare_column(row_count, column_count):
    X, y = make_single_logistic_data(row_count, column_count)
    X[:, -1] = np.random.default_rng(0).random(row_count) < 30 / row_count
    return tuple(array[np.argsort(y, kind="stable")] for array in (X, y))


@jax.enable_x64()
def time_large_fit(row_count, column_count):
    """Time one float64 logistic fit from NumPy arrays."""
    X, y = make_sorted_data_with_rare_column(row_count, column_count)

    def solve_with_newtonjax():
        result = nj.newton_solve(nj.Logistic(l2=1.0), np.zeros(column_count), (X, y))
        assert result.converged
        return result.w, result.steps

    def solve_with_scikit_learn(tol):
        model = LogisticRegression(solver="newton-cholesky", fit_intercept=False, tol=tol).fit(X, y)
        return model.coef_[0], model.n_iter_

    def solve_with_glum(tol):
        options = {"alpha": 1 / row_count, "fit_intercept": False, "gradient_tol": tol}
        model = glum.GeneralizedLinearRegressor(family="binomial", **options).fit(X, y)
        return model.coef_, model.n_iter_

    expected, tolerances = solve_with_scikit_learn(1e-13)[0], 10.0 ** -np.arange(3, 12)
    solvers = [measure_solver_time_and_error("newtonjax", solve_with_newtonjax, expected)]
    for baseline in solve_with_scikit_learn, solve_with_glum:
        solvers.append(tune_tolerance(baseline.__name__, baseline, expected, ACCURACY, tolerances))
    compare_solver_times(f"one logistic fit, {row_count:,} x {column_count}", solvers, ACCURACY)


def compute_rosenbrock(w):
    return jnp.sum(100 * (w[1:] - w[:-1] ** 2) ** 2 + (1 - w[:-1]) ** 2)


def compute_student_t_loss(w, X, y):
    return jnp.sum(jnp.log1p((X @ w - y) ** 2 / 4))


def build_small_problem(name, parameter_count):
    """Return the loss function, initial point and arguments of the problem `name`."""
    if name == "rosenbrock":
        return compute_rosenbrock, np.zeros(parameter_count), ()
    loss = {"logistic": compute_logistic_loss, "student": compute_student_t_loss}[name]
    return loss, np.zeros(parameter_count), make_single_logistic_data(200, parameter_count)


@jax.enable_x64()
def time_eager_call(name, parameter_count):
    """Time an already compiled solve outside `jit`. SciPy uses jitted derivatives."""
    loss, w0, args = build_small_problem(name, parameter_count)
    device_args = jax.device_put(args)
    value_and_grad, hessian = jax.jit(jax.value_and_grad(loss)), jax.jit(jax.hessian(loss))

    def solve_with_newtonjax():
        result = nj.newton_solve(loss, w0, args)
        return result.w, result.steps

    def solve_with_trust_exact(tol):
        result = optimize.minimize(
            lambda w: tuple(map(np.asarray, value_and_grad(w, *device_args))),
            w0,
            jac=True,
            hess=lambda w: np.asarray(hessian(w, *device_args)),
            method="trust-exact",
            tol=tol,
        )
        return result.x, result.nit

    expected = optimize.root(
        lambda w: value_and_grad(w, *args)[1], solve_with_trust_exact(1e-9)[0], tol=1e-14
    ).x
    solvers = [
        measure_solver_time_and_error("newtonjax", solve_with_newtonjax, expected),
        tune_tolerance("SciPy", solve_with_trust_exact, expected, ACCURACY),
    ]
    compare_solver_times(
        f"warm eager call, {name}, {parameter_count} parameters", solvers, ACCURACY
    )


def time_first_call(name, parameter_count, batch_size=0, mode="eager"):
    """Time the first solve of the problem `name` in a new process, as the minimum of three runs.

    A nonzero `batch_size` applies `vmap`, and `mode` is "eager" or "jit".
    """

    def run_subprocess(solver):
        arguments = map(str, (solver, name, parameter_count, batch_size, mode))
        command = [sys.executable, "-m", "benchmarks.single_solves", *arguments]
        return float(subprocess.check_output(command))

    compile_bytecode()
    runs = [[run_subprocess(solver) for solver in ("newtonjax", "optimistix")] for _ in range(3)]
    seconds, baseline_seconds = np.min(runs, axis=0)
    print(
        f"\nfirst {mode} call, {name}, {parameter_count} parameters, batch size {batch_size or 1}"
    )
    print(f"  newtonjax {seconds:.2f} s, optimistix BFGS {baseline_seconds:.2f} s", end="")
    print(f" => {baseline_seconds / seconds:.2f}x")


def time_first_jit_call(name, parameter_count, batch_size):
    time_first_call(name, parameter_count, batch_size, "jit")


@jax.enable_x64()
def _print_first_call_time(solver, name, parameter_count, batch_size, mode):
    loss, w0, args = build_small_problem(name, int(parameter_count))

    def solve_problem(w0):
        if solver == "newtonjax":
            return nj.newton_solve(loss, w0, args).w
        bfgs = optimistix.BFGS(ACCURACY, ACCURACY)
        return optimistix.minimise(lambda w, a: loss(w, *a), bfgs, w0, args, max_steps=3000).value

    if int(batch_size):
        solve_problem = jax.vmap(solve_problem)
        w0 = w0 + np.linspace(0, 0.1, int(batch_size))[:, None]
    w0 = jnp.asarray(w0) + 0  # Initialize XLA before timing either solver.
    start = time.perf_counter()
    (jax.jit(solve_problem) if mode == "jit" else solve_problem)(w0).block_until_ready()
    print(time.perf_counter() - start)


if __name__ == "__main__":
    _print_first_call_time(*sys.argv[1:])
