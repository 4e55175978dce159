"""Batches of small constrained problems, beside a loop over SciPy's SLSQP."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize

import newtonjax as nj
from benchmarks.timing import compare_solver_times, measure_solver_time_and_error, tune_tolerance

BATCH_SIZE, ACCURACY = 2000, 1e-5
# This fraction of the solutions must reach ACCURACY, since SLSQP fails on a few problems, and may
# find another local minimum of a nonconvex one.
QUANTILE = 0.9


class Family(NamedTuple):
    """Functions of `(w, *data)` that run on NumPy and JAX, with derivatives by hand for SLSQP."""

    loss: Callable
    loss_gradient: Callable
    equality: Callable
    equality_jacobian: Callable
    inequality: Callable  # Must be at least 0.
    inequality_jacobian: Callable
    bounds: tuple
    w0: np.ndarray
    data: tuple


def build_portfolios(rng, size):
    """Minimize the variance of a long-only portfolio that has a target return."""
    factors = 0.1 * rng.standard_normal((BATCH_SIZE, size, 3))
    covariances = factors @ factors.mT + rng.uniform(0.01, 0.06, (BATCH_SIZE, size, 1)) * np.eye(
        size
    )
    returns = rng.uniform(0.02, 0.15, (BATCH_SIZE, size))
    returns -= np.quantile(returns, 0.75, axis=1, keepdims=True)
    return Family(
        lambda w, covariance, _: w @ covariance @ w,
        lambda w, covariance, _: 2 * covariance @ w,
        lambda w, *_: w.sum() - 1,
        lambda w, *_: np.ones(size),
        lambda w, _, excess: excess @ w,
        lambda w, _, excess: excess,
        (0, 1),
        np.full(size, 1 / size),
        (covariances, returns),
    )


def build_sphere_problems(rng, size):
    """Minimize an indefinite quadratic on the unit sphere, within a half space."""
    matrices = rng.standard_normal((BATCH_SIZE, size, size)) / 4
    vectors = rng.standard_normal((BATCH_SIZE, size))
    return Family(
        lambda w, A, b: w @ A @ w / 2 + b @ w,
        lambda w, A, b: A @ w + b,
        lambda w, *_: w @ w - 1,
        lambda w, *_: 2 * w,
        lambda w, *_: w.sum() - 0.5,
        lambda w, *_: np.ones(size),
        (-np.inf, np.inf),
        np.full(size, size**-0.5),
        ((matrices + matrices.mT) / 2, vectors),
    )


def build_product_problems(rng, size):
    """Vary the limits and the weights of Hock and Schittkowski's problem 71."""
    return Family(
        lambda w, c, _: c[0] * w[0] * w[3] * w[:3].sum() + c[1] * w[2],
        lambda w, c, _: (
            c[0]
            * np.array(
                [
                    w[3] * (w[0] + w[:3].sum()),
                    w[0] * w[3],
                    w[0] * w[3] + c[1] / c[0],
                    w[0] * w[:3].sum(),
                ]
            )
        ),
        lambda w, _, limits: w @ w - limits[0],
        lambda w, *_: 2 * w,
        lambda w, _, limits: w.prod() - limits[1],
        lambda w, *_: w.prod() / w,
        (1, 5),
        np.array([1.0, 5, 5, 1]),
        (rng.uniform(0.5, 2, (BATCH_SIZE, 2)), [40, 25] * rng.uniform(0.85, 1.15, (BATCH_SIZE, 2))),
    )


FAMILIES = {
    "portfolio": build_portfolios,
    "sphere": build_sphere_problems,
    "product": build_product_problems,
}


@jax.enable_x64()
def time_constrained_batch(name, size):
    family = FAMILIES[name](np.random.default_rng(size), size)

    @jax.jit
    @jax.vmap
    def solve_with_newtonjax(*data):
        constraints = [
            nj.Constraint(family.equality, 0, 0, data),
            nj.Constraint(family.inequality, 0, args=data),
        ]
        result = nj.newton_solve(
            family.loss, family.w0, data, bounds=family.bounds, constraints=constraints
        )
        return jnp.where(result.converged, result.w, np.nan), result.steps

    def solve_with_slsqp(tol):
        results, bounds = [], optimize.Bounds(*family.bounds)
        for data in zip(*family.data, strict=True):
            constraints = [
                {
                    "type": "eq",
                    "fun": family.equality,
                    "jac": family.equality_jacobian,
                    "args": data,
                },
                {
                    "type": "ineq",
                    "fun": family.inequality,
                    "jac": family.inequality_jacobian,
                    "args": data,
                },
            ]
            options = {"bounds": bounds, "constraints": constraints, "tol": tol}
            results.append(
                optimize.minimize(
                    family.loss, family.w0, data, "SLSQP", family.loss_gradient, **options
                )
            )
        return np.array([x.x for x in results]), [x.nit for x in results]

    expected, data = solve_with_slsqp(1e-15)[0], jax.device_put(family.data)
    solvers = [
        measure_solver_time_and_error(
            "newtonjax", lambda: solve_with_newtonjax(*data), expected, QUANTILE
        ),
        tune_tolerance(
            "SLSQP", solve_with_slsqp, expected, ACCURACY, (1e-6, 1e-8, 1e-10, 1e-12), QUANTILE
        ),
    ]
    failure_count = np.isnan(solve_with_newtonjax(*data)[0][:, 0]).sum()
    title = f"{name}: {BATCH_SIZE:,} problems of {size} parameters, {failure_count} not converged"
    compare_solver_times(title, solvers, ACCURACY, BATCH_SIZE)
