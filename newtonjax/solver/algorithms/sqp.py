"""The only stage under constraints: trust-region sequential quadratic programming."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from newtonjax.result import Status
from newtonjax.solver.batch_ops import select_tree
from newtonjax.solver.constrained.funnel import MAX_LOCAL_STEP, Trial, assess_trial, widen_funnel
from newtonjax.solver.constrained.model import ConstrainedIterate, get_initial_floor
from newtonjax.solver.constrained.optimality import measure_optimality
from newtonjax.solver.constrained.progress import Progress, encode_row_status
from newtonjax.solver.constrained.quadratic import REGULARIZATION_EXPONENT
from newtonjax.solver.constrained.restarts import Candidate, RestartState
from newtonjax.solver.constrained.step import (
    MAX_MULTIPLIER_RATIO,
    Step,
    StepModel,
    compute_model_hessian,
    compute_step,
)
from newtonjax.solver.linalg import get_epsilon
from newtonjax.solver.loop import Algorithm
from newtonjax.solver.scales import get_sqrt_epsilon
from newtonjax.solver.state import Iterate, SolverInput, State
from newtonjax.solver.status import PENDING_TERMINATION_TEST, RUNNING, select_status

# The first relative radius and funnel width. A restart near a feasible point must stay local.
_INITIAL_RADIUS, _RESTART_RADIUS = 1.0, 0.1
# `StepModel.fraction` is divided by 4 while the constraints are inconsistent, and doubled after
# an accepted step. Restoration starts below 1e-5, where the progress would be negligible.
_FRACTION_FACTOR, _MIN_FRACTION = 4, 1e-5
_MAX_RADIUS = 10  # A larger box would make the scaled quadratic program ill-conditioned.
# Thresholds on actual / predicted reduction, for accepting a step and for changing the radius.
_ACCEPT_RATIO, _SHRINK_RATIO, _EXPAND_RATIO = 0.05, 0.25, 0.7
_RESTORED_MERIT_FRACTION = 0.01  # Restoration ends when it has divided the violation by 10.
# After a short step, multipliers may reach this power of eps times the objective's gradient. Larger
# ones only cancel each other.
_MAX_LOCAL_RATIO_EXPONENT = -1 / 3


class _SQPState(NamedTuple):
    iterate: ConstrainedIterate
    model: StepModel
    objective_hessian: Array  # From the start of the last step, which is short when a run ends.
    funnel: Array
    target_merit: Array  # The violation merit at which restoration ends.
    progress: Progress
    restarts: RestartState
    start: Array  # The first point of the next run.
    is_starting: Any  # Whether the next step evaluates `start`.


@dataclass(frozen=True)
class SequentialQuadratic(Algorithm):
    initial_step_count = -1
    may_resume = True

    def initialize_state(self, inputs: SolverInput, start: Array) -> tuple[Iterate, Any, Any]:
        w, (lo, hi) = inputs.bounds.clip(start), inputs.constraints.limits
        zero, rows, count = jnp.zeros((), w.dtype), jnp.zeros_like(lo), np.int32(0)
        point = Iterate(w, zero + np.nan, jnp.zeros_like(w))
        iterate = ConstrainedIterate(point, rows, jnp.outer(rows, point.grad), rows, point.grad + 1)
        model = StepModel(
            rows, zero + _INITIAL_RADIUS, np.False_, rows + 1, zero + 1, jnp.zeros(w.shape, bool)
        )
        candidate = Candidate(point, rows, rows, rows + 1, zero, np.False_, count)
        restarts = RestartState(candidate, count, count)
        hessian, progress = jnp.zeros((w.size, w.size), w.dtype), Progress.from_start(point, count)
        carry = _SQPState(iterate, model, hessian, zero, zero, progress, restarts, w, np.True_)
        is_invalid = ~(lo <= hi) | (lo == np.inf) | (hi == -np.inf)
        failure = encode_row_status(Status.INVALID_DATA, w, is_invalid)
        return point, carry, select_status((is_invalid.any(), failure))

    def get_multipliers(self, state: State) -> Array:
        return state.algorithm_state.model.multipliers

    def get_damping(self, old: State, new: State) -> Array:
        return 1 / old.algorithm_state.model.radius

    def take_step(self, inputs: SolverInput, state: State) -> State:
        carry = state.algorithm_state
        old, model, is_starting = carry.iterate, carry.model, carry.is_starting
        objective_hessian = inputs.problem.compute_hessian(old.point.w)
        hessian = compute_model_hessian(inputs, old, model, objective_hessian)
        step = compute_step(inputs, old, model, hessian, state.is_running(inputs) & ~is_starting)
        curvature = jnp.where(model.is_restoring, objective_hessian, hessian)
        floor = old.adapt_floor(inputs, step.w, curvature, model.multipliers)
        start = carry.start, get_initial_floor(inputs)
        new = ConstrainedIterate.from_parameters(
            inputs, *select_tree(is_starting, start, (step.w, floor))
        )
        stepped = _evaluate_trial(inputs, carry, Trial(old, new, model, hessian, step))
        carry, status = select_tree(is_starting, _start_run(inputs, carry, new), stepped)
        carry = carry._replace(objective_hessian=objective_hessian)
        return state.record_step(carry.iterate.point, carry, status)

    def finalize_state(self, inputs: SolverInput, state: State) -> State:
        """Classify the end of a run. Unless it is a strict minimum, restart near it."""
        carry = state.algorithm_state
        iterate, model, progress = carry.iterate, carry.model, carry.progress
        # The last step's Hessian had the previous multipliers, which may be far from these.
        hessian = compute_model_hessian(inputs, iterate, model, carry.objective_hessian)
        # A local restart finds a singular minimum to sqrt(eps) of the decrease from its start.
        decrease = abs(progress.initial_value - iterate.point.value)
        resolution = get_sqrt_epsilon(decrease) * decrease
        resolution = jnp.where(carry.restarts.best.is_feasible, resolution, 0)
        metrics = measure_optimality(inputs, iterate, model.multipliers, hessian, resolution)
        status = progress.classify_run(inputs, iterate, model, metrics)
        candidate = Candidate(
            point=iterate.point,
            multipliers=metrics.multipliers,
            violations=iterate.violations,
            violation_scales=jnp.where(
                model.is_restoring, model.violation_scales, iterate.row_scales
            ),
            value_error=metrics.value_error,
            is_feasible=metrics.is_feasible & iterate.is_finite(),
            status=status,
        )
        restarts, is_best = carry.restarts.record_candidate(candidate)
        is_conclusive = progress.is_strict_minimum(metrics) | (status == Status.UNBOUNDED.value)
        best, status = restarts.best, restarts.get_status(is_best & is_conclusive)

        is_bound_open = model.is_bound_open | metrics.is_falsely_active
        model = model._replace(multipliers=best.multipliers, is_bound_open=is_bound_open)
        start = restarts.create_restart_point(inputs)
        carry = carry._replace(model=model, restarts=restarts, start=start, is_starting=np.True_)
        finalized = state._replace(point=best.point, algorithm_state=carry, status=status)
        return select_tree(state.is_pending(), finalized, state)


def _start_run(
    inputs: SolverInput, carry: _SQPState, new: ConstrainedIterate
) -> tuple[_SQPState, Array]:
    w, is_first = new.point.w, carry.restarts.restart_count == 0
    is_local = carry.restarts.best.is_feasible
    radius = jnp.where(is_local, _RESTART_RADIUS, _INITIAL_RADIUS).astype(w.dtype)
    model = StepModel(
        jnp.zeros_like(new.values),
        radius,
        np.False_,
        new.row_scales,
        jnp.ones_like(radius),
        carry.model.is_bound_open,
    )
    # A function may be undefined on a bound, as log(0) is, so retry from the interior.
    interior = w if inputs.bounds.lo is None else inputs.bounds.move_to_interior(w)
    retries = ~new.is_finite() & jnp.any(interior != w) & inputs.bounds.is_feasible(w)
    status = select_status(
        (new.is_finite() | retries, RUNNING),
        (~is_first, PENDING_TERMINATION_TEST),
        (new.point.is_finite(), encode_row_status(Status.NON_FINITE, w, ~new.is_row_finite())),
        default=new.point.get_initial_status(),
    )
    progress = Progress.from_start(new.point, carry.restarts.restart_count)
    width = widen_funnel(radius, new)
    run = new, model, carry.objective_hessian, width, carry.target_merit, progress
    return _SQPState(*run, carry.restarts, interior, retries), status


def _evaluate_trial(inputs: SolverInput, carry: _SQPState, trial: Trial) -> tuple[_SQPState, Array]:
    """Accept or reject `trial`, and switch between optimality steps and restoration steps."""
    old, new, model, _, step = trial
    quality = assess_trial(inputs, trial, carry.funnel)
    # A long step leaves a violation within the accuracy of the quadratic program, which the next
    # step may not reduce. That does not indicate inconsistent rows.
    is_negligible = old.infeasibility <= get_epsilon(step.w) ** REGULARIZATION_EXPONENT
    is_negligible &= (carry.progress.step_norm > get_sqrt_epsilon(step.w)) & ~model.is_restoring
    quality = quality._replace(is_consistent=quality.is_consistent | is_negligible)
    is_inconsistent = ~model.is_restoring & ~quality.is_consistent
    is_inconsistent |= ~model.is_restoring & model.is_stagnant & (model.fraction < 1)
    starts_restoring = is_inconsistent & ((model.fraction < _MIN_FRACTION) | model.is_stagnant)
    fraction = jnp.where(is_inconsistent, model.fraction / _FRACTION_FACTOR, model.fraction)
    is_accepted = (quality.ratio > _ACCEPT_RATIO) & new.is_finite() & ~is_inconsistent
    fraction = jnp.where(is_accepted, jnp.minimum(2 * fraction, 1), fraction)
    has_reached_target = model.compute_violation_merit(new.violations) <= carry.target_merit
    is_restored = is_accepted & (quality.is_consistent | has_reached_target)
    is_restoring = jnp.where(model.is_restoring, ~is_restored, starts_restoring)
    progress, status = carry.progress.record_trial(inputs, trial, quality, is_accepted)

    is_current = is_accepted | progress.has_converged
    multipliers = jnp.where(is_current, _limit_multipliers(new, step), model.multipliers)
    radius = _update_radius(model.radius, step, quality.ratio, is_accepted)
    is_undefined = ~(jnp.isfinite(new.point.grad) & jnp.isfinite(new.jacobian).all(axis=0))
    opens_bound = is_undefined & inputs.bounds.is_on_bound(step.w) & ~model.is_bound_open
    opens_bound &= ~inputs.bounds.is_on_bound(old.point.w)
    model = StepModel(
        multipliers=jnp.where(model.is_restoring | starts_restoring, 0, multipliers),
        radius=jnp.where(is_inconsistent | opens_bound.any(), model.radius, radius),
        is_restoring=is_restoring,
        violation_scales=jnp.where(starts_restoring, old.row_scales, model.violation_scales),
        fraction=jnp.where(starts_restoring, 1, fraction),
        is_bound_open=model.is_bound_open | opens_bound,
        is_stagnant=progress.is_stagnant,
    )
    target = _RESTORED_MERIT_FRACTION * model.compute_violation_merit(old.violations)
    carry = carry._replace(
        iterate=select_tree(is_accepted, new, old),
        model=model,
        funnel=jnp.where(is_accepted & ~is_restoring, quality.funnel, carry.funnel),
        target_merit=jnp.where(starts_restoring, target, carry.target_merit),
        progress=progress,
    )
    return carry, status


def _limit_multipliers(new: ConstrainedIterate, step: Step) -> Array:
    """Clip the multipliers, which a long step inflates, and which in turn inflate the Hessian."""
    is_local = step.is_interior & (step.norm <= MAX_LOCAL_STEP)
    local_ratio = get_epsilon(step.w) ** _MAX_LOCAL_RATIO_EXPONENT
    return new.clip_multipliers(
        step.multipliers, jnp.where(is_local, local_ratio, MAX_MULTIPLIER_RATIO)
    )


def _update_radius(radius: Array, step: Step, ratio: Array, is_accepted: Array) -> Array:
    resized = jnp.where(ratio < _SHRINK_RATIO, radius / 2, radius)
    resized = jnp.where(ratio > _EXPAND_RATIO, jnp.minimum(2 * radius, _MAX_RADIUS), resized)
    shrunk = _SHRINK_RATIO * jnp.where(step.norm > 0, step.norm, radius)
    return jnp.where(is_accepted, jnp.where(step.is_interior, radius, resized), shrunk)
