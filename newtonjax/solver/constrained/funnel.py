"""Acceptance of a trial point by a funnel (Kiessling, Leyffer and Vanaret, 2025).

The funnel is a decreasing limit on the infeasibility. A step that predicts a lower objective must
achieve it within the funnel. Any other step must stay inside the funnel, which then narrows. No
penalty weighs the objective against the constraints, so their units do not matter.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from newtonjax.solver.batch_ops import select_tree
from newtonjax.solver.constrained.model import ConstrainedIterate
from newtonjax.solver.constrained.step import Step, StepModel
from newtonjax.solver.scales import get_cbrt_epsilon, get_rounding_tolerance
from newtonjax.solver.state import SolverInput

MAX_LOCAL_STEP = 0.1  # Below this relative step norm, the multiplier estimates are reliable.
# The linearized constraints count as satisfied if they leave a tenth of the infeasibility.
_CONSISTENCY_FRACTION = 0.1
# A step is judged by its objective if it predicts a relative decrease of 1e-4 * infeasibility**2.
_SWITCHING_FACTOR = 1e-4
_FUNNEL_MARGIN = 0.01  # A full feasibility step must end this fraction below the funnel.
# The ratio of a feasibility step that does not halve the infeasibility, which keeps the radius.
_NEUTRAL_RATIO = 0.5
# The funnel exceeds the infeasibility of a phase's first point by this factor.
_WIDTH_MARGIN = 1.25


class Trial(NamedTuple):
    old: ConstrainedIterate
    new: ConstrainedIterate
    model: StepModel
    hessian: Array
    step: Step


class TrialQuality(NamedTuple):
    ratio: Array  # The actual / predicted reduction, or -1 if the point is outside the funnel.
    predicted: Array  # The predicted reduction of the Lagrangian, or of the violation merit.
    noise: Array  # The rounding error of that function.
    is_consistent: Array  # Whether the step satisfies the linearized constraints.
    funnel: Array  # The funnel's next width, if the trial point is accepted.


def widen_funnel(width: Array, iterate: ConstrainedIterate) -> Array:
    return jnp.maximum(width, _WIDTH_MARGIN * iterate.infeasibility)


def assess_trial(inputs: SolverInput, trial: Trial, funnel: Array) -> TrialQuality:
    restoration = _assess_restoration_step(inputs, trial, funnel)
    optimality = _assess_optimality_step(inputs, trial, funnel)
    return select_tree(trial.model.is_restoring, restoration, optimality)


def _assess_optimality_step(inputs: SolverInput, trial: Trial, funnel: Array) -> TrialQuality:
    old, new, model, hessian, step = trial
    (w, value, grad), move = old.point, step.w - old.point.w
    linearized, row_scales = old.values + old.jacobian @ move, old.row_scales
    remaining = jnp.linalg.norm(inputs.constraints.compute_violations(linearized) / row_scales)
    slack = get_cbrt_epsilon(w) * step.norm + jnp.linalg.norm(old.rounding_errors / row_scales)
    required = model.fraction * ((1 - _CONSISTENCY_FRACTION) * old.infeasibility - slack)
    is_consistent = remaining <= old.infeasibility - required

    predicted, actual = -move @ (grad + hessian @ move / 2), value - new.point.value
    noise = get_rounding_tolerance(w) * (abs(value) + abs(grad) @ abs(w))
    noise += abs(step.multipliers) @ old.rounding_errors + inputs.problem.resolution
    # Near a solution, the constraints' curvature can increase the objective (the Maratos effect).
    # The Lagrangian has no such error.
    correction = jnp.maximum(model.multipliers @ (linearized - new.values), 0)
    actual += jnp.where(step.is_interior & (step.norm < MAX_LOCAL_STEP), correction, 0)
    threshold = _SWITCHING_FACTOR * (abs(grad) @ old.scale) * old.infeasibility**2
    is_objective_step = (predicted > threshold - noise) | (old.infeasibility == 0)

    # A trial point must not appear feasible only because its row scales have grown.
    infeasibility = jnp.maximum(new.infeasibility, jnp.linalg.norm(new.violations / row_scales))
    is_effective = infeasibility < (1 - model.fraction / 2) * old.infeasibility
    ratio = jnp.where(is_effective, 1, _NEUTRAL_RATIO).astype(w.dtype)
    ratio = jnp.where(is_objective_step, _compute_ratio(actual, abs(predicted), noise), ratio)
    limit = jnp.where(is_objective_step, funnel, (1 - _FUNNEL_MARGIN * model.fraction) * funnel)
    ratio = jnp.where(infeasibility <= limit, ratio, -1)
    funnel = jnp.where(is_objective_step, funnel, (funnel + infeasibility) / 2)
    predicted -= step.multipliers @ (linearized - old.values)
    return TrialQuality(ratio, predicted, noise, is_consistent | old.is_feasible(), funnel)


def _assess_restoration_step(inputs: SolverInput, trial: Trial, funnel: Array) -> TrialQuality:
    old, new, model, hessian, step = trial
    move, compute_merit = step.w - old.point.w, model.compute_violation_merit
    linearized = inputs.constraints.compute_violations(old.values + old.jacobian @ move)
    merit, linear_merit = compute_merit(old.violations), compute_merit(linearized)
    predicted = merit - linear_merit - move @ hessian @ move / 2
    noise = abs(model.compute_merit_weights(old.violations)) @ old.rounding_errors
    noise += get_rounding_tolerance(merit) * merit
    ratio = _compute_ratio(merit - compute_merit(new.violations), predicted, noise)
    is_consistent = linear_merit <= _CONSISTENCY_FRACTION**2 * merit
    funnel = widen_funnel((funnel + new.infeasibility) / 2, new)
    ratio = jnp.where(predicted >= -noise, ratio, -1)
    return TrialQuality(ratio, predicted, noise, is_consistent, funnel)


def _compute_ratio(actual: Array, predicted: Array, noise: Array) -> Array:
    """Return actual / predicted, which is about 1 if both are within `noise`."""
    return jnp.where(actual == predicted, 1, (actual + noise) / (predicted + noise))
