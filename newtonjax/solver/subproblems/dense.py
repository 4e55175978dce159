"""Trust-region steps from a factorized Hessian, by the method of Moré and Sorensen (1983)."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from newtonjax.solver import linalg
from newtonjax.solver.batch_ops import run_if_any, select_tree
from newtonjax.solver.problem import LeastSquaresProblem
from newtonjax.solver.state import Iterate, SolverInput
from newtonjax.solver.subproblems import interface
from newtonjax.solver.subproblems.interface import Spectrum, Subproblem, SubproblemSolution

_MAX_TRIALS = 30  # The trial limit of the damping search, enough to bisect any range.
_MIN_NORM, _MAX_NORM = 0.7, 1.2  # Accepted step norm / radius. A narrower range saves no steps.
_MIN_BRACKET_RATIO = 1.2  # The damping search ends when `high / low` is below this ratio.
_NEGLIGIBLE_DAMPING = 0.01  # A damping below 1% of the curvature along the step has no effect.
_SAFEGUARD_FRACTION = 1e-3  # `next_damping` is at least this fraction of its upper bound `high`.
_MAX_DIRECTION_COUNT = 8  # Limit on returned eigenvectors. A random combination covers the rest.


@dataclass(frozen=True)
class DenseSolver(interface.SubproblemSolver):
    is_direct: ClassVar[bool] = True

    def solve_subproblem(self, inputs: SolverInput, subproblem: Subproblem) -> SubproblemSolution:
        problem, (point, is_free, radius, _, is_exact, is_running) = inputs.problem, subproblem
        w, use_qr = point.w, is_running
        if isinstance(problem, LeastSquaresProblem):
            hessian = problem.evaluate_quadratic_model(w).hessian
            hessian = run_if_any(is_exact & is_running, lambda: problem.compute_hessian(w), hessian)
            use_qr &= ~is_exact
        else:
            hessian = problem.compute_hessian(w)
        grad, hessian = inputs.bounds.restrict_model(point, hessian)
        diagonal = abs(_clear_nonfinite_values(linalg.get_diagonal(hessian)))
        scaling = interface.compute_step_scaling(point, diagonal)

        factor = partial(problem.compute_factor, w)
        inverse, is_definite = linalg.factorize_with_rank_check(hessian, factor, is_free, use_qr)
        newton = -linalg.apply_inverse(inverse, grad)
        is_damped = ~(interface.compute_rms_norm(newton, scaling) <= _MAX_NORM * radius)
        is_needed = is_damped & is_running
        solve = partial(compute_damped_step, hessian, grad, scaling * radius, is_needed)
        step, reduction = run_if_any(is_needed, solve, (newton, jnp.zeros_like(point.value)))
        step, pivots = jnp.where(is_free, step, 0), linalg.get_diagonal(inverse) ** -2
        flags = is_damped, is_definite
        return SubproblemSolution(step, newton, reduction, diagonal, pivots, scaling, *flags)

    def estimate_spectrum(
        self, inputs: SolverInput, point: Iterate, size: Array, noise: Array, is_needed: Array
    ) -> Spectrum:
        hessian = inputs.bounds.restrict_model(point, inputs.problem.compute_hessian(point.w))[1]
        hessian = _clear_nonfinite_values(hessian)
        limit = linalg.SINGULARITY_EPSILONS * linalg.get_epsilon(size)
        # Scale to a unit diagonal, except where the curvature is below the noise in the value.
        weight = jnp.sqrt(abs(linalg.get_diagonal(hessian))) + jnp.sqrt(noise) / size
        weight = jnp.where(weight > 0, weight, 1 / size)
        values, vectors = jnp.linalg.eigh(hessian / weight[None] / weight[:, None])
        # The objective may be flat along each axis only (x * y * z), so also test a combination.
        is_flat, least = (values <= limit) | (values == values[0]), values[0]
        combination = vectors @ jnp.where(is_flat, linalg.generate_pseudorandom_vector(values), 0)
        rows = jnp.concatenate([combination[None], vectors.T[:_MAX_DIRECTION_COUNT]])
        direction = jnp.where(least > limit, vectors[:, 0] / weight * lax.rsqrt(least), 0)
        return Spectrum(rows / weight[None], least <= limit, least < -limit, direction)

    def solve_linear_system(self, inputs: SolverInput, w: Array, free: Array, rhs: Array) -> Array:
        residual_fn = inputs.problem.evaluate_optimality_residual
        jacobian = inputs.problem.compute_value_and_jacobian(residual_fn, w)[1]
        return jnp.linalg.solve(linalg.restrict_matrix(jacobian, free), rhs)


def _clear_nonfinite_values(array: Array) -> Array:
    """Replace NaN and infinite curvature in `array` by 0, which gives a gradient step."""
    return jnp.where(jnp.isfinite(array), array, 0)


class _DampingSearch(NamedTuple):
    next_damping: Array
    low: Array
    high: Array
    failed_damping: Array  # The largest damping at which the factorization failed.
    inverse: Array  # The inverse Cholesky factor from the last successful factorization.
    damping: Array  # The damping with which `inverse` was computed.
    trial_count: Array | np.int32
    is_done: Array


def compute_damped_step(
    hessian: Array, grad: Array, radii: Array, is_needed: Array
) -> tuple[Array, Array]:
    """Return the damped step with `rms(step / radii) ≈ 1`, and its `damping_reduction`."""
    # Rescale so that the trust region is the unit ball and no entry of `a` or `b` exceeds 1.
    units = radii * len(grad) ** 0.5
    a, b = _clear_nonfinite_values(hessian) * units[None] * units[:, None], grad * units
    scale = jnp.maximum(jnp.max(abs(a)), jnp.max(abs(b))) + jnp.finfo(a.dtype).tiny
    a, b, identity = a / scale, b / scale, jnp.eye(len(b), dtype=a.dtype)

    def try_damping(search: _DampingSearch) -> _DampingSearch:
        damping = search.next_damping
        inverse = linalg.compute_inverse_factor(a + damping * identity)
        p = linalg.apply_inverse(inverse, b)
        norm = jnp.linalg.norm(p)
        is_definite = jnp.isfinite(norm)
        low, high = select_tree(norm <= 1, (search.low, damping), (damping, search.high))
        # Take a Newton step in `damping` toward `norm` = 1 (Nocedal and Wright, equation 4.44).
        newton = damping + (norm - 1) * norm**2 / jnp.sum((inverse @ p) ** 2)
        midpoint = jnp.maximum(jnp.sqrt(low * high), _SAFEGUARD_FRACTION * high)
        is_negligible = damping * norm**2 <= _NEGLIGIBLE_DAMPING * (b @ p)
        is_negligible &= jnp.min(linalg.get_diagonal(a)) >= 0
        is_long_enough = (norm >= _MIN_NORM) | (damping < _MIN_BRACKET_RATIO * low) | is_negligible
        next_damping = jnp.where((low < newton) & (newton < high), newton, midpoint)
        failed = jnp.where(is_definite, search.failed_damping, damping)
        kept = select_tree(is_definite, (inverse, damping), (search.inverse, search.damping))
        count, is_done = search.trial_count + 1, (norm <= _MAX_NORM) & is_long_enough
        return _DampingSearch(next_damping, low, high, failed, *kept, count, is_done)

    zero, grad_norm = jnp.zeros_like(scale), jnp.linalg.norm(b)
    high = grad_norm + _MIN_BRACKET_RATIO * jnp.linalg.norm(a)  # An upper bound on the damping.
    guess = _NEGLIGIBLE_DAMPING**0.5 * grad_norm + linalg.get_epsilon(a) * high
    start = _DampingSearch(guess, zero, high, zero, 0 * identity, zero, np.int32(0), ~is_needed)
    end = lax.while_loop(lambda x: ~x.is_done & (x.trial_count < _MAX_TRIALS), try_damping, start)
    p = _add_negative_curvature(-linalg.apply_inverse(end.inverse, b), b, end)
    return p * units, scale * end.damping * (p @ p) / 2


def _add_negative_curvature(p: Array, grad: Array, search: _DampingSearch) -> Array:
    """Extend the step `p` if `grad` is orthogonal to the lowest eigenvector (the "hard case")."""
    direction = linalg.generate_pseudorandom_vector(p)
    for _ in range(2):  # Inverse iteration approximates the lowest eigenvector.
        direction = linalg.apply_inverse(search.inverse, direction) * search.damping
    direction = direction / jnp.linalg.norm(direction) * jnp.where(direction @ grad > 0, -1, 1)
    is_hard = (search.failed_damping > linalg.get_epsilon(p) ** 0.5) & (p @ p < _MIN_NORM**2)
    is_hard &= search.damping < _MIN_BRACKET_RATIO * search.failed_damping
    return jnp.where(is_hard, p + (1 - jnp.linalg.norm(p)) * direction, p)
