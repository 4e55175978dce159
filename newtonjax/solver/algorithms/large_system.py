"""The fast stage for a large system: Newton steps by a Krylov method on the Jacobian itself."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from newtonjax.solver import scales, termination
from newtonjax.solver.algorithms.system_root import (
    PROBE_COUNT,
    SystemNewton,
    Trial,
    compute_probe_products,
    is_correction_shorter,
)
from newtonjax.solver.batch_ops import run_if_any
from newtonjax.solver.scales import compute_scaled_norm, get_typical_magnitude, get_zero_threshold
from newtonjax.solver.state import SolverInput
from newtonjax.solver.subproblems.bicgstab import run_bicgstab
from newtonjax.solver.subproblems.cg import ConjugateGradientSolver
from newtonjax.solver.subproblems.interface import get_min_forcing

# After a step that changed the unknowns by over 1%, the next needs only 3 digits.
_MIN_LONG_STEP, _LOOSE_FORCING = 0.01, 1e-3
# A random product may be this many times smaller than the sum of the magnitudes of its terms.
_PROBE_MARGIN = 16


class _KrylovLinearization(NamedTuple):
    w: Array
    residuals: Array
    step: Array
    probes: Array  # The Jacobian times PROBE_COUNT fixed vectors, which measure its change.
    row_scales: Array  # The change in each residual when the unknowns change by their magnitudes.
    factor: Any  # The `SparseFactor` that preconditioned the step, or None.


@dataclass(frozen=True)
class LargeSystemNewton(SystemNewton):
    solver: ConjugateGradientSolver  # Provides the preconditioner.

    def create_placeholder(self, inputs: SolverInput, w: Array) -> _KrylovLinearization:
        zeros, probes = jnp.zeros_like(w), jnp.zeros((PROBE_COUNT, w.size), w.dtype)
        factor = self.solver.create_state(inputs)
        return _KrylovLinearization(w, zeros, zeros, probes, zeros + 1, factor)

    def evaluate_trial(self, inputs: SolverInput, old: Any, w: Array, is_forced: Array) -> Trial:
        problem, scale = inputs.problem, abs(w) + get_zero_threshold(inputs.w0)
        residuals, jvp = problem.differentiator.linearize(problem.evaluate_optimality_residual, w)
        probes = compute_probe_products(problem, jvp, get_typical_magnitude(inputs.w0))
        sensitivity = jnp.max(abs(compute_probe_products(problem, jvp, scale)), axis=0)
        is_within_noise = jnp.all(abs(residuals) <= scales.get_rounding_tolerance(w) * sensitivity)
        row_scales = get_typical_magnitude(sensitivity + jnp.max(abs(probes), axis=0))
        correction = _estimate_correction(inputs, old, residuals, is_forced)
        is_decreasing = is_correction_shorter(inputs, old, w, correction)

        # A rejected trial needs no step, so its right-hand side is 0 and nothing is factorized.
        rhs = jnp.where(is_forced | is_decreasing | is_within_noise, -residuals, 0)
        solver, free = self.solver.bind_state(old.factor), jnp.ones(w.shape, bool)
        preconditioner = solver.create_preconditioner(inputs, w, free, jvp, is_symmetric=False)
        min_forcing = get_min_forcing(w)
        is_local = jnp.linalg.norm(w - old.w) < _MIN_LONG_STEP * jnp.linalg.norm(w)
        forcing = jnp.where(is_local, min_forcing, _LOOSE_FORCING)
        solution = run_bicgstab(jvp, rhs, preconditioner.apply_inverse, 1 / row_scales, forcing)
        step = jnp.where(solution.relative_residual <= forcing, solution.x, np.nan)
        factor = preconditioner.record_iterations(solution.iteration_count)

        # The residuals bound the exact step from below, even if the Krylov norm hides an equation.
        min_step_norm = compute_scaled_norm(residuals, _PROBE_MARGIN * sensitivity)
        step_norm = jnp.maximum(compute_scaled_norm(step, scale), min_step_norm)
        is_exact = (solution.relative_residual <= min_forcing) & jnp.all(rhs == -residuals)
        metrics = termination.ConvergenceMetrics(
            is_regular=is_exact & inputs.bounds.is_feasible(w + step),
            step_norm=step_norm,
            contraction_ratio=scales.compute_safe_ratio(
                step_norm, compute_scaled_norm(w - old.w, scale)
            ),
            hessian_change=compute_scaled_norm(probes - old.probes, abs(probes).max(0)[None]),
            is_within_noise=is_within_noise,
            tolerance=termination.get_relative_tolerance(inputs),
        )
        new = _KrylovLinearization(w, residuals, step, probes, row_scales, factor)
        return Trial(new, metrics, is_decreasing)


def _estimate_correction(
    inputs: SolverInput, old: Any, residuals: Array, is_forced: Array
) -> Array:
    """Estimate the Newton step for `residuals` with the Jacobian of the previous iterate `old`."""
    if old.factor is None:
        new_norm, old_norm = (
            jnp.linalg.norm(x / old.row_scales) for x in (residuals, old.residuals)
        )
        return old.step * (new_norm / old_norm)
    solve = partial(old.factor.solve_system, inputs.sparsity, "general", -residuals)
    return run_if_any(~is_forced, solve, old.step)
