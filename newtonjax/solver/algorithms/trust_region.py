"""The fallback stage for a minimum: a trust region (Nocedal and Wright, algorithm 4.1).

The radius limits the relative change of the parameters, and is independent of the Hessian's
diagonal, which may be zero. When the steps converge or stall, the degeneracy test classifies
the point, and the iteration restarts if the test finds a lower objective value.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from newtonjax.result import Status
from newtonjax.solver import scales, termination
from newtonjax.solver.batch_ops import select_tree
from newtonjax.solver.degeneracy import TrajectorySummary, run_degeneracy_test
from newtonjax.solver.linalg import get_epsilon
from newtonjax.solver.loop import Algorithm
from newtonjax.solver.state import Iterate, SolverInput, State
from newtonjax.solver.status import PENDING_TERMINATION_TEST, RUNNING, encode_mask, select_status
from newtonjax.solver.subproblems import interface
from newtonjax.solver.subproblems.interface import MAX_FORCING, SubproblemSolution, get_min_forcing

_TERMINATION = termination.TerminationOptions(
    is_quadratic=False,  # The last step may be inexact (CG) or a Gauss-Newton step.
    max_stall_count=30,  # The limit on stalled trials is high, since no stage follows.
    max_step_count=256,  # After 256 steps, the degeneracy test searches for a lower point.
    limit_status=PENDING_TERMINATION_TEST,
)
_FAILURE_WEIGHT = 3  # The increase in `stall_count` for a rejected step or a singular Hessian.
_MAX_REJECTIONS = 12  # This many consecutive rejections shrink the radius below rounding error.
_MAX_RESTARTS = 8  # More restarts indicate a nondifferentiable point, noise or divergence.
_INITIAL_RADIUS = 0.1  # The first relative radius, which assumes one correct digit in `w0`.
_FAST_INITIAL_RADIUS = 10  # The first radius of `FastTrustRegion`, which admits most Newton steps.
_MAX_RADIUS = 1000  # The maximum relative radius. A longer step could reach a flat region.
# Thresholds on actual / predicted reduction, for accepting a step and for changing the radius.
_ACCEPT_RATIO, _SHRINK_RATIO, _EXPAND_RATIO = 1e-4, 0.25, 0.7
# Gauss-Newton converges slowly if the residuals are large. From step 64 on, 8 of every 32 steps
# therefore use the exact Hessian.
_EXACT_HESSIAN_START_STEP, _EXACT_STEP_COUNT, _EXACT_HESSIAN_PERIOD = 64, 8, 32


class _TrustRegionState(NamedTuple):
    radius: Array
    trajectory: TrajectorySummary
    pivots: Array  # The pivots of the factorized Hessian at the previous iterate.
    step_norm: Any  # The relative norm of the last accepted step.
    stall_count: Any  # The weighted count of steps since the objective last clearly decreased.
    rejection_count: Any  # The number of consecutive rejected steps.
    step_count: Any  # The number of steps since initialization or the last restart.
    damping: Any  # The predicted reduction that is due to damping, relative to the remainder.
    solver_state: Any

    @classmethod
    def from_trajectory(
        cls, trajectory: TrajectorySummary, radius: float, solver_state: Any
    ) -> _TrustRegionState:
        pivots, zero = jnp.full_like(trajectory.diagonal, np.nan), np.int32(0)
        size, step_norm, damping = (jnp.asarray(x, pivots.dtype) for x in (radius, np.inf, 0))
        return cls(size, trajectory, pivots, step_norm, zero, zero, zero, damping, solver_state)

    def compute_next_radius(self, solution: SubproblemSolution, ratio: Array) -> Array:
        radius, norm = self.radius, interface.compute_rms_norm(solution.step, solution.scaling)
        norm = jnp.where(jnp.isnan(norm), radius, jnp.minimum(norm, np.finfo(norm.dtype).max))
        # Consecutive rejections imply a much too large radius, so use _SHRINK_RATIO**count.
        factor = _SHRINK_RATIO ** jnp.maximum(self.rejection_count, 1).astype(norm.dtype)
        shrunk = norm * jnp.where(ratio > _ACCEPT_RATIO, 1 / 2, factor)
        expanded = 2 * jnp.where(solution.is_damped, jnp.maximum(norm, radius), norm)
        expanded = jnp.where(ratio > _EXPAND_RATIO, expanded.clip(radius, _MAX_RADIUS), radius)
        return jnp.where(ratio < _SHRINK_RATIO, shrunk, expanded)


@dataclass(frozen=True)
class TrustRegion(Algorithm):
    solver: interface.SubproblemSolver
    initial_radius: ClassVar[float] = _INITIAL_RADIUS
    may_resume = zeroes_start = True

    def initialize_state(self, inputs: SolverInput, start: Array) -> tuple[Iterate, Any, Array]:
        w, evaluate = inputs.bounds.clip(start), partial(Iterate.from_parameters, inputs)
        if inputs.bounds.lo is None:
            point = evaluate(w)
        else:  # If the objective is not finite on a bound, like log(0), start in the interior.
            points = lax.map(evaluate, jnp.stack([w, inputs.bounds.move_to_interior(w)]))
            point, interior = (Iterate(*(x[i] for x in points)) for i in (0, 1))
            point = select_tree(point.is_finite(), point, interior)
        trajectory = TrajectorySummary.from_start(point.w)
        solver_state = self.solver.create_state(inputs)
        carry = _TrustRegionState.from_trajectory(trajectory, self.initial_radius, solver_state)
        return point, carry, point.get_initial_status()

    def get_damping(self, old: State, new: State) -> Array:
        return new.algorithm_state.damping

    def take_step(self, inputs: SolverInput, state: State) -> State:
        old, carry, bounds = state.point, state.algorithm_state, inputs.bounds
        is_exact = carry.step_count % _EXACT_HESSIAN_PERIOD < _EXACT_STEP_COUNT
        is_exact &= carry.step_count >= _EXACT_HESSIAN_START_STEP
        forcing = jnp.clip(carry.step_norm**2, get_min_forcing(old.w), MAX_FORCING)
        is_free, is_running = bounds.is_free(old.w, old.grad), state.is_running(inputs)
        subproblem = interface.Subproblem(old, is_free, carry.radius, forcing, is_exact, is_running)
        solution = self.solver.bind_state(carry.solver_state).solve_subproblem(inputs, subproblem)
        step, pivots, is_definite = solution.step, solution.pivots, solution.is_definite
        is_undamped = ~solution.is_damped
        new = Iterate.from_parameters(inputs, bounds.clip(old.w + step))

        errors = scales.ErrorScales.from_point(inputs, old, solution.diagonal)
        reduction, is_finite = scales.Reduction.from_points(old, new), new.is_finite()
        predicted = solution.damping_reduction + reduction.linear / 2
        ratio = reduction.select_estimate(errors, is_undamped) / predicted
        ratio = jnp.where(is_finite & (predicted > 0), ratio, -1)
        is_accepted = ratio > _ACCEPT_RATIO
        change = jnp.where(is_accepted, jnp.minimum(reduction.actual, predicted), abs(predicted))
        is_significant = change > errors.rounding_error

        step_norm = errors.compute_norm(step)
        is_regular = is_undamped & is_definite & is_finite
        metrics = termination.ConvergenceMetrics(
            is_regular=is_regular & bounds.is_active_set_unchanged(old, step, new.grad),
            step_norm=step_norm,
            contraction_ratio=scales.compute_safe_ratio(step_norm, carry.step_norm),
            hessian_change=scales.compute_scaled_norm(pivots - carry.pivots, pivots),
            is_within_noise=errors.is_step_within_noise(old.value, step_norm, -old.grad @ step),
            tolerance=termination.get_relative_tolerance(inputs),
        )
        is_contracting = is_undamped & (metrics.contraction_ratio < termination.STAGNATION_RATIO)
        weight = jnp.where(is_accepted & is_definite, jnp.int32(~is_contracting), _FAILURE_WEIGHT)
        stall_count = jnp.where(is_accepted, 0, carry.stall_count)
        stall_count = jnp.where(is_significant, stall_count, carry.stall_count + weight)
        rejection_count = jnp.where(is_accepted, 0, carry.rejection_count + 1)
        is_exhausted = (step_norm <= scales.get_rounding_tolerance(step)) & (stall_count > 0)
        is_exhausted |= (step_norm <= get_epsilon(step)) | (rejection_count >= _MAX_REJECTIONS)
        point, step_count = select_tree(is_accepted, new, old), carry.step_count + 1
        flags = scales.has_diverged(inputs, point), False, is_exhausted
        iteration = termination.IterationMetrics(metrics, stall_count, step_count, *flags)
        status, converged = termination.check_termination(iteration, _TERMINATION)

        point = select_tree(converged, new, point)
        trajectory = carry.trajectory.record_step(point.w, point.w - old.w, metrics, is_significant)
        trajectory = trajectory._replace(
            diagonal=solution.diagonal,
            newton_norm=jnp.where(is_definite, errors.compute_norm(solution.newton_step), np.nan),
            has_converged=converged,
            was_definite=trajectory.was_definite | (is_definite & ~is_exact),
        )
        previous = select_tree(is_accepted, (pivots, step_norm), (carry.pivots, carry.step_norm))
        counts = stall_count, rejection_count, step_count
        radius = carry.compute_next_radius(solution, ratio)
        damping = scales.compute_safe_ratio(solution.damping_reduction, reduction.linear / 2)
        carry = _TrustRegionState(
            radius, trajectory, *previous, *counts, damping, solution.solver_state
        )
        return state.record_step(point, carry, status)

    def finalize_state(self, inputs: SolverInput, state: State) -> State:
        point, carry, is_pending = state.point, state.algorithm_state, state.is_pending()
        solver = self.solver.bind_state(carry.solver_state)
        status, w, mask = run_degeneracy_test(inputs, solver, state, carry.trajectory)
        candidate = Iterate.from_parameters(inputs, jnp.where(jnp.isnan(w), point.w, w))
        is_lower = (candidate.value < point.value) & candidate.is_finite()
        restart_count = carry.trajectory.restart_count + is_lower.astype(np.int32)
        # STALLED at `max_step_count` steps only means that the step limit was reached, so resume.
        is_interrupted = carry.step_count == _TERMINATION.max_step_count
        is_interrupted &= status == Status.STALLED.value
        resumes = is_pending & ((is_lower & (restart_count <= _MAX_RESTARTS)) | is_interrupted)
        new = select_tree(is_lower, candidate, point)
        # Record the move to the restart point as `flat_step`, for the next degeneracy test.
        trajectory = carry.trajectory._replace(flat_step=new.w - point.w, has_converged=np.False_)
        trajectory = trajectory._replace(restart_count=restart_count)
        carry = _TrustRegionState.from_trajectory(
            trajectory, self.initial_radius, carry.solver_state
        )
        status = select_status((is_pending, status), default=state.status)
        status = _encode_divergence(inputs, point.w, status, is_pending & mask)
        restarted = state.record_step(new, carry, jnp.int32(RUNNING))
        return select_tree(resumes, restarted, state._replace(status=status))


@dataclass(frozen=True)
class FastTrustRegion(TrustRegion):
    """The fast stage for a sparse minimum. It converges only to a strict minimum."""

    initial_radius = _FAST_INITIAL_RADIUS
    may_resume = zeroes_start = False

    def finalize_state(self, inputs: SolverInput, state: State) -> State:
        point, carry = state.point, state.algorithm_state
        is_verified = state.is_pending() & carry.trajectory.has_converged
        is_verified &= termination.verify_large_minimum(inputs, point, carry.trajectory.diagonal)
        solver, size = self.solver.bind_state(carry.solver_state), abs(point.w)
        spectrum = solver.estimate_spectrum(inputs, point, size, 0 * point.value, is_verified)
        status = termination.classify_regular_point(state, is_verified & ~spectrum.is_singular)
        return state._replace(status=status)


def _encode_divergence(inputs: SolverInput, w: Array, status: Array, mask: Array) -> Array:
    """Pack `mask` into an UNBOUNDED `status`. An all-False `mask` selects the largest |w / w0|."""
    growth = abs(w) / scales.get_typical_magnitude(inputs.w0)
    mask = jnp.where(mask.any(), mask, growth > jnp.sqrt(growth.max()))
    code = encode_mask(Status.UNBOUNDED, mask)
    return select_status((status == Status.UNBOUNDED.value, code), default=status)
