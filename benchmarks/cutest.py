"""Reliability on the unconstrained CUTEst problems, as implemented by sif2jax.

Usage: python -m benchmarks.cutest PROBLEMS.json [SOLVER ...]

PROBLEMS.json lists each problem's `name` and `f_best`, the lowest known objective value.
"""

import json
import sys
import warnings
from collections import defaultdict
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix
import sif2jax
from jax import lax
from scipy import optimize

import newtonjax as nj

MAX_STEPS = 3000
# Each variant is (objective scale, maximum relative perturbation of the initial point).
VARIANTS = {
    "as given": (1.0, 0.0),
    "x 1e9, perturbed": (1e9, 0.05),
    "x 1e-9, perturbed": (1e-9, 0.05),
}


def build_newtonjax_solver(f):
    def solve_problem(w0, scale):
        result = nj.newton_solve(f, w0, (scale,))
        if result.status == nj.Status.UNDETERMINED:
            return result.w, None if has_nonidentifiable_parameter(f, result.w, scale) else False
        return result.w, result.converged

    return solve_problem


def has_nonidentifiable_parameter(f, w, scale):
    perturbed_values = jax.vmap(f, (0, None))(w + np.diag(1 + abs(w)), scale)
    return bool(np.any(abs(perturbed_values / f(w, scale) - 1) < 1e-12))


def build_trust_exact_solver(f):
    value_and_grad, hessian = jax.jit(jax.value_and_grad(f)), jax.jit(jax.hessian(f))

    def solve_problem(w0, scale):
        options = {"maxiter": MAX_STEPS, "gtol": 1e-8}
        try:
            result = optimize.minimize(
                value_and_grad, w0, (scale,), "trust-exact", jac=True, hess=hessian, options=options
            )
        except ValueError, UnboundLocalError:  # SciPy raises these exceptions on non-finite values.
            return w0, False
        return result.x, result.success

    return solve_problem


def build_optimistix_bfgs_solver(f):
    @jax.jit
    def solve_problem(w0, scale):
        solver = optimistix.BFGS(1e-8, 1e-8)
        solution = optimistix.minimise(f, solver, w0, scale, max_steps=MAX_STEPS, throw=False)
        return solution.value, solution.result == optimistix.RESULTS.successful

    return solve_problem


def build_optax_lbfgs_solver(f):
    @jax.jit
    def solve_problem(w0, scale):
        def compute_loss(w):
            return f(w, scale)

        def take_step(carry):
            w, state, _, steps = carry
            value, grad = optax.value_and_grad_from_state(compute_loss)(w, state=state)
            updates, state = optimizer.update(
                grad, state, w, value=value, grad=grad, value_fn=compute_loss
            )
            return w + updates, state, jnp.linalg.norm(optax.tree.get(state, "grad")), steps + 1

        optimizer = optax.lbfgs()
        start = (w0, optimizer.init(w0), jnp.inf, 0)
        w, _, norm, _ = lax.while_loop(
            lambda c: (c[2] > 1e-8) & (c[3] < MAX_STEPS), take_step, start
        )
        return w, norm <= 1e-8

    return solve_problem


# Each builder returns a function of (w0, scale) that returns the final point and a success flag.
# The flag is None if the status is UNDETERMINED and a parameter is in fact non-identifiable.
SOLVERS = {
    "newtonjax": build_newtonjax_solver,
    "trust_exact": build_trust_exact_solver,
    "optimistix_bfgs": build_optimistix_bfgs_solver,
    "optax_lbfgs": build_optax_lbfgs_solver,
}


def verify_optimality(f, w, best_value):
    """Return whether `f(w)` attains `best_value` or `w` is a strict local minimum.

    The second return value is a diagnostic message.
    """
    value = float(f(w))
    if value - best_value <= 1e-6 * max(1, abs(best_value)):
        return True, ""
    grad, hessian = np.asarray(jax.jit(jax.grad(f))(w)), np.asarray(jax.jit(jax.hessian(f))(w))
    if not (np.isfinite(hessian).all() and np.isfinite(grad).all()):
        return False, "not finite"
    scales = np.sqrt(abs(np.diag(hessian))) + 1e-300
    eigenvalues, eigenvectors = np.linalg.eigh(hessian / scales / scales[:, None])
    gradient_components = eigenvectors.T @ (grad / scales)
    decrement = np.sum(gradient_components**2 / np.maximum(abs(eigenvalues), 1e-300))
    diagnostics = f"f {value:.6g}, min eigenvalue {eigenvalues[0]:.1e}, decrement {decrement:.1e}"
    return eigenvalues[0] > 0 and decrement <= 1e-10 * max(1, abs(value)), diagnostics


def solve_problem_variants(problem, best_value, solvers):
    """Solve each of `VARIANTS` of `problem` with each of `solvers`.

    For each run, yield the variant and solver names, and three flags: solved, reported as converged
    but unsolved, and solved but reported as failed.
    """
    f = jax.jit(lambda w: problem.objective(w, problem.args))
    start = np.asarray(problem.y0, float)
    direction = np.random.default_rng(list(problem.name.encode())).uniform(-1, 1, start.shape)
    for name in solvers:
        solve_problem = SOLVERS[name](lambda w, scale: scale * f(w))
        for title, (scale, perturbation) in VARIANTS.items():
            w, reported_success = solve_problem(
                start + perturbation * direction * np.where(start == 0, 1, start), np.array(scale)
            )
            solved, diagnostics = verify_optimality(f, np.asarray(w), best_value)
            is_false_alarm = solved and reported_success is not None and not reported_success
            if name == "newtonjax" and (is_false_alarm or not solved):
                outcome = f"{solved=:d} reported_success={bool(reported_success):d}"
                print(f"{problem.name}, {title}: {outcome} {diagnostics}", flush=True)
            yield (title, name), (solved, bool(reported_success) and not solved, is_false_alarm)


def main(path, *solvers):
    warnings.simplefilter("ignore")
    problems = {problem.name: problem for problem in sif2jax.unconstrained_minimisation_problems}
    entries, totals = json.loads(Path(path).read_text()), defaultdict(lambda: np.zeros(3, int))
    for entry in entries:
        for key, flags in solve_problem_variants(
            problems[entry["name"]], entry["f_best"], solvers or SOLVERS
        ):
            totals[key] += np.array(flags, int)
        jax.clear_caches()
    print(f"\n{len(entries)} problems: solved, false successes, false alarms")
    for (title, name), counts in sorted(totals.items()):
        print(f"  {title:19}{name:18}", *(f"{count:4}" for count in counts))


if __name__ == "__main__":
    main(*sys.argv[1:])
