"""The fast stage for a minimum: damped Newton, which for least squares is Levenberg-Marquardt.

Each trial costs one evaluation and one factorization. The stage either converges to a strict
minimum or returns NEEDS_FALLBACK.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from newtonjax.result import Status
from newtonjax.solver import linalg, scales, termination
from newtonjax.solver.batch_ops import select_tree
from newtonjax.solver.loop import Algorithm
from newtonjax.solver.scales import ErrorScales, Reduction, compute_scaled_norm
from newtonjax.solver.state import Iterate, SolverInput, State
from newtonjax.solver.status import NEEDS_FALLBACK, PENDING_TERMINATION_TEST, RUNNING, select_status
from newtonjax.solver.subproblems.damped import ACCEPT_RATIO, DampedModel, Damping

_TERMINATION = termination.TerminationOptions(
    is_quadratic=True,  # Convergence is quadratic, as the final step uses the exact Hessian.
    max_stall_count=8,  # The limit on stalled trials is low, since a fallback stage follows.
    max_step_count=200,  # The step limit is high, since the fallback stage restarts from `w0`.
    limit_status=NEEDS_FALLBACK,
)
_MIN_SUBSAMPLING_STEP = 0.1  # Above this relative step norm, a subsampled Hessian suffices.
_MIN_REUSE_STEPS = 2  # The minimum number of steps per Hessian before its accuracy is tested.


class _NewtonState(NamedTuple):
    hessian: Array  # The Hessian at the current iterate.
    step: Any  # The next trial step.
    damping: Damping  # The damping with which `step` was computed.
    factorization_point: Array
    inverse_diagonal: Any  # The last `DampedModel.inverse_diagonal`, or NaN if it is unreliable.
    subsample: Any  # Whether the next Hessian may be subsampled.
    stall_count: Any


@dataclass(frozen=True)
class DampedNewton(Algorithm):
    max_reuse_steps: int = 0  # The step limit per factorization. 0 disables reuse and subsampling.
    initial_step_count = -1
    defers_failures = True

    def initialize_state(self, inputs: SolverInput, start: Array) -> tuple[Iterate, Any, Any]:
        w = inputs.bounds.clip(start)
        zeros, hessian = np.zeros(w.shape, w.dtype), jnp.eye(w.size, dtype=w.dtype)
        damping = Damping(np.zeros((), w.dtype), np.ones((), w.dtype))
        subsample = np.True_ if self.max_reuse_steps else None
        carry = _NewtonState(hessian, zeros, damping, w, zeros, subsample, np.int32(0))
        return Iterate(w, jnp.full((), np.nan, w.dtype), zeros), carry, RUNNING

    def get_damping(self, old: State, new: State) -> Array:
        return old.algorithm_state.damping.factor

    def take_step(self, inputs: SolverInput, state: State) -> State:
        problem, bounds = inputs.problem, inputs.bounds
        old, carry, is_first = state.point, state.algorithm_state, state.steps < 0
        w = bounds.clip(old.w + carry.step)
        value, grad, hessian, is_subsampled = problem.evaluate_quadratic_model(w, carry.subsample)
        new = Iterate(w, value, grad).clip_active_gradient(bounds)

        errors = ErrorScales.from_point(inputs, new, abs(linalg.get_diagonal(hessian)))
        errors, reduction = errors.add_value_noise(inputs, new), Reduction.from_points(old, new)
        is_accepted, damping = carry.damping.evaluate_trial(reduction, errors, carry.stall_count)
        is_accepted, damping = is_accepted | is_first, jnp.where(is_first, 0, damping)
        point, hessian = select_tree(is_accepted, (new, hessian), (old, carry.hessian))

        model = DampedModel.from_hessian(inputs, point, hessian, damping)
        is_newton = is_accepted & model.is_newton
        is_reliable = is_newton & ~is_subsampled
        step_norm, diagonal = errors.compute_norm(model.step), model.inverse_diagonal
        distance = errors.compute_norm(w - carry.factorization_point)
        metrics = termination.ConvergenceMetrics(
            is_regular=is_reliable & ~is_first,
            step_norm=step_norm,
            contraction_ratio=scales.compute_safe_ratio(step_norm, distance),
            hessian_change=compute_scaled_norm(diagonal - carry.inverse_diagonal, diagonal / 2),
            is_within_noise=errors.is_step_within_noise(value, step_norm, model.decrement),
            tolerance=termination.get_relative_tolerance(inputs),
        )
        # For a nonconvex objective, check that the step fits a smooth, noise-free function.
        is_invalid: Array | bool = False
        if not problem.convex:
            is_fresh = not self.max_reuse_steps or jnp.all(carry.factorization_point == old.w)
            noise, was_newton = errors.cancellation_error, problem.exact and is_fresh
            is_invalid = ~termination.is_decrease_consistent(metrics, reduction, noise, was_newton)
            is_invalid |= is_accepted & termination.has_objective_increased(reduction, distance)

        is_progress = reduction.actual > errors.rounding_error
        is_progress |= metrics.contraction_ratio < termination.FAST_CONTRACTION_RATIO
        # Negligible damped steps indicate a saddle. If Cholesky failed, test the last `distance`.
        last_norm = jnp.where(model.damping.directional_curvature >= 0, step_norm, distance)
        is_progress &= is_newton | ~termination.is_step_negligible(last_norm, metrics.tolerance)
        stalls = jnp.where(is_first | (is_accepted & is_progress), 0, carry.stall_count + 1)
        iteration = termination.IterationMetrics(metrics, stalls, state.steps, False, is_invalid)
        options = _TERMINATION._replace(is_hessian_exact=problem.exact)
        status, converged = termination.check_termination(iteration, options)
        # The objective may be undefined on a bound. The fallback stage retries from the interior.
        may_retry = bounds.lo is not None and bounds.is_on_bound(inputs.w0).any()
        failure = select_status((may_retry, NEEDS_FALLBACK), default=Status.NON_FINITE)
        status = select_status((is_first & ~jnp.isfinite(value), failure), default=status)

        step = model.step
        if not problem.convex:  # A nonconvex objective can have another minimum at the bounds.
            step = bounds.search_projected_path(point, hessian, step)
        # Enforce a minimum step in each free coordinate, or an unchanged Hessian would falsely
        # imply convergence. The first step must also be long enough to change the value.
        epsilons = jnp.where(is_first, scales.ACCUMULATED_ERROR_EPSILONS, 2).astype(w.dtype)
        is_final = converged | ~bounds.is_free(point.w, point.grad)
        step = jnp.where(is_final, step, scales.enforce_min_step(step, point.w, epsilons))
        diagonal, subsample = jnp.where(is_reliable, diagonal, np.nan), carry.subsample
        if self.max_reuse_steps:
            subsample &= is_newton & (step_norm > _MIN_SUBSAMPLING_STEP)
        carry = _NewtonState(hessian, step, model.damping, point.w, diagonal, subsample, stalls)
        state = state.record_step(point, carry, status)
        if not self.max_reuse_steps:
            return state
        model = model._replace(is_newton=is_newton)
        state, step = self._reuse_hessian(inputs, state, model, errors)
        return state._replace(algorithm_state=carry._replace(step=step))

    def finalize_state(self, inputs: SolverInput, state: State) -> State:
        """Verify the minimum and take the last step, with the exact Hessian."""
        point, carry = state.point, state.algorithm_state
        step, pivots = carry.step, carry.inverse_diagonal**-2
        is_verified = state.is_pending() & termination.verify_minimum(inputs, point, pivots)
        if not inputs.problem.exact:
            diagonal = abs(linalg.get_diagonal(carry.hessian))
            hessian = inputs.problem.compute_exact_quadratic_model(point.w).hessian
            model = DampedModel.from_hessian(inputs, point, hessian, floor=diagonal)
            step = model.step
            step_norm = ErrorScales.from_point(inputs, point, diagonal).compute_norm(step)
            is_verified &= termination.verify_exact_step(inputs, model.is_newton, step_norm)
        status = termination.classify_regular_point(state, is_verified)
        point = select_tree(is_verified, point.apply_final_step(inputs.bounds, step), point)
        return state._replace(point=point, status=status)

    def _reuse_hessian(
        self, inputs: SolverInput, state: State, model: DampedModel, errors: ErrorScales
    ) -> tuple[State, Array]:
        """Take quasi-Newton steps with one factorization. Return the state and the next step.

        Only a convex problem with a reliable Hessian can converge in these steps. Other problems
        need a new Hessian, to verify that the curvature is still positive.
        """
        bounds, origin = inputs.bounds, state.point
        may_converge = ~jnp.isnan(state.algorithm_state.inverse_diagonal[0]) & inputs.problem.convex
        tolerance = termination.get_relative_tolerance(inputs)

        def should_take_step(state: State, step: Array) -> Array:
            is_last = termination.is_step_negligible(errors.compute_norm(step), tolerance)
            return state.is_running(inputs) & ~(is_last & ~may_converge)

        def take_quasi_newton_step(reuse: _ReuseState) -> _ReuseState:
            old, count = reuse.state.point, reuse.step_count
            new = Iterate.from_parameters(inputs, bounds.clip(old.w + reuse.step))
            reduction = Reduction.from_points(old, new)
            required = ACCEPT_RATIO * reduction.linear / 2
            is_accepted = reduction.select_estimate(errors, np.True_) > required
            is_accepted &= jnp.isfinite(reduction.actual + reduction.trapezoidal)
            is_valid = is_accepted & bounds.is_active_set_unchanged(old, reuse.step, new.grad)

            grad = jnp.where(bounds.is_free(origin.w, origin.grad), new.grad, 0)
            hg = linalg.apply_inverse(model.inverse, grad)
            step = -_apply_bfgs_update(new.w - old.w, new.grad - old.grad, grad, hg, hg - reuse.hg)
            step_norm = errors.compute_norm(jnp.maximum(abs(step), abs(hg)))
            ratio = scales.compute_safe_ratio(step_norm, errors.compute_norm(reuse.step))
            distance = errors.compute_norm(new.w - origin.w)
            converged = termination.has_converged_if_convex(step_norm, ratio, distance, tolerance)
            status = select_status((is_valid & may_converge & converged, PENDING_TERMINATION_TEST))
            state = reuse.state.record_step(select_tree(is_accepted, new, old), None, status)

            # Unless `is_valid`, `take_step` retries a rejected first step or refactorizes.
            step = jnp.where(is_valid, step, jnp.where(~is_accepted & (count == 1), reuse.step, 0))
            is_usable = termination.is_factorization_reusable(ratio, distance)
            is_usable = (is_usable | (count < _MIN_REUSE_STEPS)) & (count < self.max_reuse_steps)
            is_running = is_valid & is_usable & should_take_step(state, step)
            return _ReuseState(state, step, hg, count + 1, is_running)

        is_running = model.is_newton & should_take_step(state, model.step)
        step, state = state.algorithm_state.step, state._replace(algorithm_state=None)
        start = _ReuseState(state, step, -model.step, np.int32(1), is_running)
        return lax.while_loop(lambda reuse: reuse.is_running, take_quasi_newton_step, start)[:2]


class _ReuseState(NamedTuple):
    state: State
    step: Array  # The next trial step.
    hg: Array  # The inverse of the factorized Hessian times the current gradient.
    step_count: Any
    is_running: Array


def _apply_bfgs_update(s: Array, y: Array, grad: Array, hg: Array, hy: Array) -> Array:
    """Return `hg`, the inverse Hessian times `grad`, after a scaled BFGS update with step `s`,
    gradient change `y` and `hy` = inverse Hessian times `y` (Nocedal and Wright, 6.17, 6.20)."""
    sy, yhy = s @ y, y @ hy
    alpha = s @ grad / sy
    r = (hg - alpha * hy) * (sy / yhy)
    return jnp.where((sy > 0) & (yhy > 0), r + (alpha - y @ r / sy) * s, hg)
