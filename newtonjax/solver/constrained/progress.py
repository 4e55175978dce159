"""The history of one run of constrained steps, the test that ends it, and its status."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from newtonjax.result import Status
from newtonjax.solver import scales, termination
from newtonjax.solver.batch_ops import select_tree
from newtonjax.solver.constrained.funnel import Trial, TrialQuality
from newtonjax.solver.constrained.model import ConstrainedIterate, compute_bound_distance, get_box
from newtonjax.solver.constrained.optimality import KKTMetrics
from newtonjax.solver.constrained.step import StepModel
from newtonjax.solver.linalg import get_diagonal, get_epsilon
from newtonjax.solver.probes import Neighborhood
from newtonjax.solver.state import Iterate, SolverInput
from newtonjax.solver.status import PENDING_TERMINATION_TEST, encode_status, select_status

_TERMINATION = termination.TerminationOptions(
    is_quadratic=False,  # The multipliers in the Hessian are from the previous step.
    max_stall_count=12,  # This many rejections shrink the radius to sqrt(eps).
    max_step_count=None,  # Only `max_steps` limits the steps, since no other stage follows.
    limit_status=PENDING_TERMINATION_TEST,
)
# At a singular point, a Newton step is at least half of the previous one. A quarter excludes that.
_MAX_SUPERLINEAR_RATIO = 0.25
# On an asymptote, 4 or more long steps each add less than 1e-6 of the run's total decrease.
_MAX_FLAT_FRACTION, _MIN_FLAT_STEP_COUNT = 1e-6, 4
_RESOLVED_EXPONENT = -1 / 4  # A reduction of eps**(-1/4) times the noise is not rounding error.
# After 6 steps without progress, any regular direction has converged, so the others are suppressed.
_MIN_STAGNANT_COUNT = 6
# A long restoration usually follows a curved valley that another start avoids. Each restart is
# allowed more steps, in case the valley cannot be avoided.
_RESTORATION_STEPS, _RESTORATION_STEPS_PER_RESTART = 60, 20
_MAX_SLOW_FRACTION = 0.25  # A restoration step is slow if it removes less of the violation merit.
_ZERO = np.int32(0)


class Progress(NamedTuple):
    """The history of one run, which starts at `w0` or at a restart point."""

    initial_value: Array
    step_norm: Array  # The relative norm of the last accepted optimality step.
    curvatures: Array  # The Hessian's diagonal at the start of that step.
    min_infeasibility: Array
    stall_count: Any = _ZERO
    flat_step_count: Any = _ZERO
    restoration_budget: Any = _ZERO  # The number of slow restoration steps that remain.
    is_superlinear: Any = np.True_  # Whether the last steps above rounding error shrank quickly.
    was_feasible: Any = np.False_
    has_converged: Any = np.False_

    @classmethod
    def from_start(cls, point: Iterate, restart_count: Any) -> Progress:
        unknown = (jnp.full_like(x, np.inf) for x in (point.value, point.w, point.value))
        budget = _RESTORATION_STEPS + _RESTORATION_STEPS_PER_RESTART * restart_count
        return cls(point.value, *unknown)._replace(restoration_budget=budget)

    @property
    def is_stagnant(self) -> Array:
        return self.stall_count >= _MIN_STAGNANT_COUNT

    def record_trial(
        self, inputs: SolverInput, trial: Trial, quality: TrialQuality, is_accepted: Array
    ) -> tuple[Progress, Array]:
        """Return the history after `trial`, and the status."""
        old, new, model, hessian, step = trial
        step = step._replace(norm=_compute_step_norm(inputs, old, step.w))
        is_optimality_step = ~model.is_restoring & quality.is_consistent
        contraction = jnp.minimum(scales.compute_safe_ratio(step.norm, self.step_norm), 1)
        is_long = step.norm > scales.get_sqrt_epsilon(step.w)
        changes = self._measure_curvature_changes(trial, quality)
        metrics = termination.ConvergenceMetrics(
            is_regular=is_optimality_step & step.is_interior,
            step_norm=step.norm,
            contraction_ratio=jnp.where(is_accepted, contraction, 1),
            hessian_change=jnp.max(changes),
            is_within_noise=~is_long,
            tolerance=termination.get_relative_tolerance(inputs),
        )
        min_decrease = (1 - termination.STAGNATION_RATIO) * model.fraction
        # Steps along a curve of minima keep causing small violations, so compare with the least.
        is_small = old.infeasibility <= scales.get_cbrt_epsilon(step.w)
        min_infeasibility = jnp.minimum(self.min_infeasibility, old.infeasibility)
        reference = jnp.where(is_small, min_infeasibility, old.infeasibility)
        is_closer = is_optimality_step & (new.infeasibility < (1 - min_decrease) * reference)
        is_moving = model.is_restoring | (contraction < termination.STAGNATION_RATIO)
        is_moving |= trial.step.norm > scales.get_sqrt_epsilon(step.w)
        is_significant = is_closer | (is_moving & (abs(quality.predicted) > quality.noise))
        is_significant &= trial.step.norm > scales.ACCUMULATED_ERROR_EPSILONS * get_epsilon(step.w)
        # Steps that leave a singularity, such as log(w) near 0, are short but grow quickly.
        is_growing = abs(new.point.w) > scales.LARGE_GROWTH_RATIO * abs(old.point.w)
        is_significant |= jnp.any(is_growing & (changes > 1))
        is_stalled = model.is_restoring | quality.is_consistent
        stall_count = jnp.where(
            is_accepted & is_significant, 0, self.stall_count + is_stalled.astype(np.int32)
        )
        is_exhausted = is_accepted & scales.has_diverged(inputs, new.point)
        merit = model.compute_violation_merit(old.violations)
        is_slow = model.is_restoring & (quality.predicted < _MAX_SLOW_FRACTION * merit)
        budget = self.restoration_budget - is_slow.astype(np.int32)
        is_exhausted |= model.is_restoring & ((step.norm == 0) | (budget == 0))
        iteration = termination.IterationMetrics(metrics, stall_count, stall_count)
        iteration = iteration._replace(is_step_exhausted=is_exhausted)
        status, converged = termination.check_termination(iteration, _TERMINATION)

        is_fast = (contraction <= _MAX_SUPERLINEAR_RATIO) & ~model.is_stagnant
        was_long = self.step_norm > scales.get_sqrt_epsilon(step.w)
        stepped = self._replace(
            step_norm=step.norm,
            curvatures=get_diagonal(hessian),
            flat_step_count=self._count_flat_steps(inputs, trial, quality, contraction),
            is_superlinear=(is_fast & was_long) | (self.is_superlinear & ~is_long),
        )
        progress = select_tree((is_accepted | converged) & is_optimality_step, stepped, self)
        was_feasible = self.was_feasible | old.is_feasible()
        progress = progress._replace(stall_count=stall_count, restoration_budget=budget)
        progress = progress._replace(min_infeasibility=min_infeasibility)
        return progress._replace(was_feasible=was_feasible, has_converged=converged), status

    def _measure_curvature_changes(self, trial: Trial, quality: TrialQuality) -> Array:
        """Return the change in the Hessian's diagonal, relative to it and to the gradient."""
        old, curvatures = trial.old, get_diagonal(trial.hessian)
        slopes = abs(old.point.grad) + abs(trial.model.multipliers) @ abs(old.jacobian)
        floor = (slopes + quality.noise / old.scale) / old.scale
        return scales.compute_safe_ratio(abs(curvatures - self.curvatures), abs(curvatures) + floor)

    def _count_flat_steps(
        self, inputs: SolverInput, trial: Trial, quality: TrialQuality, contraction: Array
    ) -> Array:
        """Count the outward steps that do not shrink, since the objective last clearly fell."""
        old, new = trial.old, trial.new
        decrease = abs(self.initial_value - new.point.value)
        is_flat = abs(quality.predicted) <= _MAX_FLAT_FRACTION * decrease + quality.noise
        # On an asymptote, only rounding error can make the steps contract quickly.
        min_reduction = quality.noise * get_epsilon(decrease) ** _RESOLVED_EXPONENT
        is_resolved = quality.predicted > min_reduction
        is_flat &= ~(is_resolved & trial.step.is_interior & (contraction <= _MAX_SUPERLINEAR_RATIO))
        growth = (abs(new.point.w) - abs(old.point.w)) / old.scale
        growth = jnp.sum(jnp.where(_may_diverge(inputs, new.point.w), growth, 0))
        is_outward = (growth > termination.MAX_SOLUTION_STEP) & (trial.model.fraction == 1)
        is_outward &= contraction >= termination.STAGNATION_RATIO
        return jnp.where(is_flat, self.flat_step_count + is_outward.astype(np.int32), 0)

    def is_strict_minimum(self, metrics: KKTMetrics) -> Array:
        is_kkt_point = metrics.is_feasible & metrics.is_stationary
        is_regular = self.is_superlinear & (self.flat_step_count < _MIN_FLAT_STEP_COUNT)
        return is_kkt_point & metrics.is_definite & self.has_converged & is_regular

    def classify_run(
        self,
        inputs: SolverInput,
        iterate: ConstrainedIterate,
        model: StepModel,
        metrics: KKTMetrics,
    ) -> Array:
        """Return the status of the final `iterate`, which restarts must confirm unless strict."""
        (w, _, grad), is_strict = iterate.point, self.is_strict_minimum(metrics)
        is_kkt_point = metrics.is_feasible & metrics.is_stationary
        has_flat_steps = self.flat_step_count >= _MIN_FLAT_STEP_COUNT
        growth = jnp.max(abs(w) / jnp.maximum(abs(inputs.w0), 1) * _may_diverge(inputs, w))
        is_diverging = has_flat_steps & (growth > scales.LARGE_GROWTH_RATIO)
        is_far = growth > scales.DIVERGENCE_GROWTH_RATIO
        is_diverging |= ~is_kkt_point & self.was_feasible & is_far
        is_infeasible = ~metrics.is_feasible & model.is_restoring & ~self.was_feasible
        is_infeasible &= self.restoration_budget > 0
        row_violations = abs(iterate.violations) / model.violation_scales

        is_unused = abs(grad) * iterate.scale <= metrics.value_error
        is_unused &= (iterate.jacobian == 0).all(axis=0)
        is_unused &= inputs.bounds.is_free(w, grad) & is_kkt_point & ~is_strict
        neighborhood = Neighborhood(inputs, iterate.point, iterate.scale)
        index = neighborhood.find_nonidentifiable_parameter(is_unused, metrics.value_error)
        return select_status(
            (is_strict, Status.CONVERGED),
            (is_infeasible, encode_row_status(Status.INFEASIBLE, w, row_violations)),
            (is_diverging | scales.has_diverged(inputs, iterate.point), Status.UNBOUNDED),
            (~is_kkt_point | has_flat_steps, Status.STALLED),
            (index >= 0, encode_status(Status.UNDETERMINED, index)),
            default=Status.CONVERGED,
        )


def _compute_step_norm(inputs: SolverInput, old: ConstrainedIterate, w: Array) -> Array:
    """Return the step's norm relative to each parameter's scale or distance from a bound."""
    distance = jnp.maximum(*(compute_bound_distance(inputs, x) for x in (old.point.w, w)))
    move = abs(w - old.point.w)
    return scales.compute_scaled_norm(move, jnp.minimum(old.scale, jnp.maximum(distance, move)))


def _may_diverge(inputs: SolverInput, w: Array) -> Array:
    box = get_box(inputs)
    return jnp.isinf(jnp.where(w > 0, box.hi, box.lo))


def encode_row_status(status: Status, w: Array, scores: Array) -> Array:
    """Pack `status` with the row of the largest score. Rows are numbered after the parameters."""
    return encode_status(status, w.size + jnp.argmax(scores).astype(np.int32))
