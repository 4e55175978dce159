"""Proximal Newton (Lee, Sun and Saunders, 2014) for penalized problems.

Each step minimizes a damped quadratic model of the smooth part plus the exact L1 penalty, so zeros
are exact. The matrix-free variant without an L1 penalty is the truncated Newton method.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jax import Array

from newtonjax.result import Status
from newtonjax.solver import scales, termination
from newtonjax.solver.batch_ops import run_if_any, select_tree
from newtonjax.solver.linalg import get_epsilon
from newtonjax.solver.loop import Algorithm
from newtonjax.solver.problem import PenalizedProblem
from newtonjax.solver.scales import ErrorScales, get_typical_magnitude
from newtonjax.solver.state import Iterate, SolverInput, State
from newtonjax.solver.status import NEEDS_FALLBACK, PENDING_TERMINATION_TEST, select_status
from newtonjax.solver.subproblems import active_set
from newtonjax.solver.subproblems.cg import create_hessian_operator
from newtonjax.solver.subproblems.damped import Damping
from newtonjax.solver.subproblems.interface import MAX_FORCING, get_min_forcing

_TERMINATION = termination.TerminationOptions(
    is_quadratic=True,  # `take_step` sets this to False for inexact, matrix-free steps.
    max_stall_count=8,  # The same limit on trials without progress as in `DampedNewton`.
    max_step_count=None,  # No step limit, since the next stage would repeat the same steps.
    limit_status=PENDING_TERMINATION_TEST,  # A stalled solve may be at a singular minimum.
)


class _ProximalState(NamedTuple):
    grad: Array  # The gradient without the L1 penalty. `Iterate.grad` includes the penalty.
    diagonal: Array  # The diagonal of the Hessian at the previous iterate.
    step_norm: Any  # The relative norm of the last accepted step.
    damping: Any
    stall_count: Any
    has_converged: Any


@dataclass(frozen=True)
class ProximalNewton(Algorithm):
    is_dense: bool
    is_final: bool  # Whether this is the last stage. If not, a failure gives NEEDS_FALLBACK.
    max_cg_iterations: int | None = None  # The CG iteration limit. A step that exceeds it fails.

    def _create_hessian(self, problem: PenalizedProblem, w: Array) -> active_set.Hessian:
        if self.is_dense:
            get_factor = partial(problem.compute_factor, w) if self.is_final else lambda: None
            return active_set.DenseHessian(problem.compute_hessian(w), get_factor)
        matvec, diagonal = create_hessian_operator(problem, w), problem.compute_hessian_diagonal(w)
        return active_set.HessianOperator(matvec, diagonal, self.max_cg_iterations)

    def initialize_state(self, inputs: SolverInput, start: Array) -> tuple[Iterate, Any, Array]:
        point, grad = _evaluate_penalized_iterate(inputs, inputs.bounds.clip(start))
        zero = np.zeros((), grad.dtype)
        carry = _ProximalState(grad, 0 * grad, zero + np.inf, zero, np.int32(0), np.False_)
        return point, carry, point.get_initial_status()

    def get_damping(self, old: State, new: State) -> Array:
        return old.algorithm_state.damping

    def take_step(self, inputs: SolverInput, state: State) -> State:
        problem = cast(PenalizedProblem, inputs.problem)
        old, carry = state.point, state.algorithm_state
        hessian = self._create_hessian(problem.smooth, old.w)
        diagonal, size = abs(hessian.diagonal), abs(old.w) + get_typical_magnitude(inputs.w0)
        scaling = get_typical_magnitude(diagonal + abs(old.grad) / size)
        # `min_damping` keeps the model solvable if the Hessian is singular on the free coordinates.
        min_damping = scales.ACCUMULATED_ERROR_EPSILONS * get_epsilon(old.w)
        hessian = hessian.add_diagonal((carry.damping + min_damping) * scaling)
        forcing = jnp.clip(carry.step_norm, get_min_forcing(old.w), MAX_FORCING)
        w, is_solved = active_set.minimize_l1_model(inputs, state, hessian, carry.grad, forcing)
        (new, grad), step = _evaluate_penalized_iterate(inputs, w), w - old.w

        errors = ErrorScales.from_point(inputs, old, diagonal)
        l1_reduction = 0 if problem.l1 is None else problem.l1 @ (abs(old.w) - abs(w))
        linear = l1_reduction - carry.grad @ step
        trapezoidal = l1_reduction - (carry.grad + grad) @ step / 2
        reduction = scales.Reduction(old.value - new.value, trapezoidal, linear, abs(old.value))
        curvature = scales.compute_safe_ratio(abs(linear), step @ (scaling * step))
        damping = Damping(carry.damping, curvature)
        is_accepted, factor = damping.evaluate_trial(reduction, errors, carry.stall_count)

        step_norm = errors.compute_norm(step)
        ratio = scales.compute_safe_ratio(step_norm, carry.step_norm)
        metrics = termination.ConvergenceMetrics(
            is_regular=is_accepted & is_solved & (carry.damping == 0),
            step_norm=step_norm,
            contraction_ratio=ratio,
            hessian_change=scales.compute_scaled_norm(diagonal - carry.diagonal, diagonal),
            is_within_noise=errors.is_step_within_noise(old.value, step_norm, linear),
            tolerance=termination.get_relative_tolerance(inputs),
        )
        is_progress = (ratio > 0) & (ratio < termination.FAST_CONTRACTION_RATIO)
        is_progress |= reduction.actual > errors.rounding_error
        stall_count = jnp.where(is_accepted & is_progress, 0, carry.stall_count + 1)
        point = select_tree(is_accepted, new, old)
        kept = select_tree(is_accepted, (grad, diagonal, step_norm), carry[:3])
        flags = scales.has_diverged(inputs, point), not self.is_final and jnp.isnan(curvature)
        iteration = termination.IterationMetrics(metrics, stall_count, state.steps, *flags)
        options = _TERMINATION._replace(is_quadratic=self.is_dense)
        status, converged = termination.check_termination(iteration, options)
        carry = _ProximalState._make((*kept, factor, stall_count, converged))
        return state.record_step(point, carry, status)

    def finalize_state(self, inputs: SolverInput, state: State) -> State:
        problem, point = cast(PenalizedProblem, inputs.problem), state.point
        hessian = self._create_hessian(problem.smooth, point.w)
        tolerance = termination.get_relative_tolerance(inputs)
        is_free = ~active_set.is_fixed_entry(inputs.bounds, problem.l1, point.w) | (point.grad != 0)
        is_free &= ~termination.is_subgradient_negligible(problem, point, tolerance)
        step = hessian.solve_with_rank_check(is_free & state.is_pending(), -point.grad)
        step_norm = ErrorScales.from_point(inputs, point, abs(hessian.diagonal)).compute_norm(step)
        status = termination.classify_kkt_point(step_norm, state.algorithm_state.has_converged)
        status = select_status((state.is_pending(), status), default=state.status)

        has_failed = (status == Status.STALLED.value) | (status == Status.UNBOUNDED.value)
        if not self.is_final:
            status = select_status((has_failed, NEEDS_FALLBACK), default=status)
            return state._replace(status=status)
        is_interior = ~inputs.bounds.is_on_bound(point.w)
        diagnose = partial(problem.diagnose_status, point.w, is_interior, status)
        return state._replace(status=run_if_any(has_failed, diagnose, status))


def _evaluate_penalized_iterate(inputs: SolverInput, w: Array) -> tuple[Iterate, Array]:
    """Return the iterate at `w`, and the gradient of the smooth part."""
    problem = cast(PenalizedProblem, inputs.problem)
    value, grad = problem.smooth.value_and_grad(w)
    value = value if problem.l1 is None else value + problem.l1 @ abs(w)
    subgradient = active_set.compute_min_norm_subgradient(inputs.bounds, problem.l1, w, grad)
    return Iterate(w, value, subgradient), grad
