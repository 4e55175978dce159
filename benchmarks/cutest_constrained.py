"""Reliability on constrained CUTEst problems, as implemented by sif2jax.

Usage: python -m benchmarks.cutest_constrained PROBLEMS.json [NAME ...]

PROBLEMS.json lists each problem's `name`, its `module` and `class` in `sif2jax.cutest`, and
`f_best`, the lowest known feasible value.
"""

import importlib
import json
import sys
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from scipy.optimize import nnls

import newtonjax as nj

# Each variant is (largest log10 of a function's scale, maximum relative perturbation of the start).
VARIANTS = {
    "as given": (0, 0.0),
    "rescaled 1": (6, 0.1),
    "rescaled 2": (6, 0.1),
    "rescaled 3": (6, 0.3),
}
# A point is solved if it passes at the first tolerance, and inaccurate if only at the second.
TOLERANCES = 1e-6, 1e-4


def verify_solution(evaluate, w, bounds, is_equality, best_value, tolerance):
    """Return whether `w` is feasible, and attains `best_value` or satisfies the KKT conditions."""
    values, jacobian = map(np.asarray, evaluate(w))
    (value, grad), rows, identity = (values[0], jacobian[0]), jacobian[1:], np.eye(len(w))
    slacks = np.concatenate([values[1:], -values[1:][is_equality], w - bounds[0], bounds[1] - w])
    if not (slacks.min() >= -tolerance and np.isfinite(value)):
        return False
    if value - best_value <= tolerance * max(1, abs(best_value)):
        return True
    normals = np.vstack([rows, -rows[is_equality], identity, -identity])
    active = np.where(slacks <= tolerance, normals.T, 0)
    residual = grad - active @ nnls(active, grad)[0]
    return abs(residual).max() <= tolerance * max(1, abs(grad).max())


def solve_problem_variants(entry):
    """Yield each variant's name and outcome."""
    problem = getattr(
        importlib.import_module(f"sif2jax.cutest.{entry['module']}"), entry["class"]
    )()
    start = np.asarray(problem.y0, float)
    bounds = tuple(np.broadcast_to(x, start.shape) for x in problem.bounds or (-np.inf, np.inf))

    def compute_values(w):
        return jnp.append(
            problem.objective(w, problem.args), ravel_pytree(problem.constraint(w))[0]
        )

    evaluate = jax.jit(lambda w: (compute_values(w), jax.jacfwd(compute_values)(w)))
    is_equality = np.arange(len(evaluate(start)[0]) - 1) < entry["equality_count"]
    for seed, (title, (exponent, perturbation)) in enumerate(VARIANTS.items()):
        rng = np.random.default_rng([seed, *entry["name"].encode()])
        scales = 10 ** rng.uniform(-exponent, exponent, len(is_equality) + 1)
        w0 = start + perturbation * rng.uniform(-1, 1, start.shape) * np.where(start == 0, 1, start)
        constraint = nj.Constraint(
            lambda w, scales: scales * ravel_pytree(problem.constraint(w))[0],
            lower=0.0,
            upper=np.where(is_equality, 0, np.inf),
            args=(scales[1:],),
        )
        result = nj.newton_solve(
            lambda w, scale: scale * problem.objective(w, problem.args),
            w0,
            (np.array(scales[0]),),
            bounds=bounds,
            constraints=constraint,
        )
        arguments = evaluate, np.asarray(result.w), bounds, is_equality, entry["f_best"]
        is_solved, is_close = (verify_solution(*arguments, x) for x in TOLERANCES)
        if result.converged:
            outcome = "solved" if is_solved else "inaccurate" if is_close else "false success"
        else:
            outcome = "solved, but not reported" if is_solved else "failed"
        if outcome != "solved":
            print(f"{entry['name']}, {title}: {outcome}; {result}", flush=True)
        yield title, outcome


def main(path, *names):
    warnings.simplefilter("ignore")
    jax.config.update("jax_enable_x64", True)
    totals = defaultdict(Counter)
    for entry in json.loads(Path(path).read_text()):
        if not names or entry["name"] in names:
            for title, outcome in solve_problem_variants(entry):
                totals[title][outcome] += 1
            jax.clear_caches()
    for title, counts in totals.items():
        print(f"{title}: {dict(counts)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
