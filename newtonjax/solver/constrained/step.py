"""The trial step: a quadratic program in a box-shaped trust region (Fletcher and Leyffer, 2002).

An optimality step minimizes the model of the Lagrangian subject to the linearized constraints. If
those cannot be satisfied, the step removes only a fraction of every violation. If none works,
restoration steps minimize the model of the squared violations.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from newtonjax.solver import linalg
from newtonjax.solver.batch_ops import select_tree
from newtonjax.solver.constrained.model import (
    ConstrainedIterate,
    compute_positive_median,
    compute_row_norms,
    get_box,
)
from newtonjax.solver.constrained.quadratic import (
    REGULARIZATION_EXPONENT,
    QuadraticProgram,
    solve_quadratic_program,
)
from newtonjax.solver.scales import get_cbrt_epsilon, get_typical_magnitude
from newtonjax.solver.state import Bounds, SolverInput

_BOUNDARY_FRACTION = 0.99  # A step of this fraction of the radius is limited by the trust region.
# Once the KKT residual is below 1e-4 of its terms, 4 times that residual is added to the Hessian's
# diagonal. This keeps quadratic convergence, and prevents long steps along a curve of minima.
_MAX_PROXIMAL_RESIDUAL, _PROXIMAL_FACTOR = 1e-4, 4
# The objective's scale is at least this fraction of its gradient, which limits the multipliers.
_MIN_GRADIENT_FRACTION = 1e-4
# A variable is rescaled if its curvature exceeds 16 times the median, so that the regularization
# of the quadratic program does not hide the other variables.
_MAX_CURVATURE_RATIO = 16
# A step may leave the fraction min(sqrt(infeasibility), 0.01) of the violation.
_MAX_FORCING = 0.01
_OPEN_BOUND_FRACTION = 0.9  # The fraction of the distance to an open bound that a step may cover.
MAX_MULTIPLIER_RATIO = 10  # The usual limit on a multiplier's term / the objective's gradient.
_MAX_SNAP_DISTANCE = 1e-3  # Farther from a bound, a multiplier is from an unfinished search.


class StepModel(NamedTuple):
    """The quantities besides the iterate that define the quadratic program."""

    multipliers: Array
    radius: Array  # The limit on each entry of the step, relative to the parameter's scale.
    is_restoring: Any
    violation_scales: Array  # The divisor of each violation during one restoration phase.
    fraction: Any  # The fraction of each violation that an optimality step must remove.
    is_bound_open: Array  # Whether each parameter must avoid its bounds, which are singular.
    is_stagnant: Any = np.False_  # Whether to suppress steps along directions of no curvature.

    def compute_violation_merit(self, violations: Array) -> Array:
        return jnp.sum((violations / self.violation_scales) ** 2) / 2

    def compute_merit_weights(self, violations: Array) -> Array:
        """Return the derivative of `compute_violation_merit`."""
        return violations / self.violation_scales / self.violation_scales


class Step(NamedTuple):
    w: Array
    multipliers: Array
    norm: Array  # The largest change in a parameter, relative to its scale.
    is_interior: Array  # Whether the trust region does not limit the step.


def compute_model_hessian(
    inputs: SolverInput, iterate: ConstrainedIterate, model: StepModel, objective_hessian: Array
) -> Array:
    """Return the Hessian of the Lagrangian or, in restoration, the constraints' curvature."""
    merit_weights = model.compute_merit_weights(iterate.violations)
    weights = jnp.where(model.is_restoring, merit_weights, model.multipliers)
    hessian = jnp.where(model.is_restoring, 0, objective_hessian)
    hessian += inputs.constraints.compute_weighted_hessian(weights, iterate.point.w)
    return jnp.where(jnp.isfinite(hessian), hessian, 0)


def compute_step(
    inputs: SolverInput,
    iterate: ConstrainedIterate,
    model: StepModel,
    hessian: Array,
    is_needed: Array,
) -> Step:
    w, row_count = iterate.point.w, len(iterate.values)
    box = _get_step_limits(inputs, iterate, model)
    radii, units = model.radius * iterate.scale, _select_units(iterate, model, hessian)
    row_units = compute_row_norms(iterate.jacobian * units[None])
    row_units = jnp.where(row_units > 0, row_units, get_typical_magnitude(iterate.violations))
    values = iterate.values - (1 - model.fraction) * iterate.violations
    row_lo, row_hi = ((limit - values) / row_units for limit in inputs.constraints.limits)
    lo, hi = jnp.maximum(box.lo - w, -radii) / units, jnp.minimum(box.hi - w, radii) / units
    weights = (row_units / model.violation_scales) ** 2
    grad, shift, estimates, magnitude = select_tree(
        model.is_restoring,
        _build_restoration_objective(iterate, model, units, weights),
        _build_optimality_objective(inputs, iterate, model, hessian, units, row_units),
    )
    matrix = linalg.add_diagonal(hessian * units[None] * units[:, None], jnp.full_like(w, shift))
    scale = get_typical_magnitude(jnp.maximum(magnitude, jnp.max(abs(matrix))))
    # Redundant rows disagree by the square of the violation. Resolving that inflates multipliers.
    violation = jnp.max(abs(iterate.violations) / row_units)
    forcing = jnp.minimum(jnp.sqrt(iterate.infeasibility), _MAX_FORCING)
    program = QuadraticProgram(
        grad=grad / scale,
        hessian=matrix / scale,
        rows=iterate.jacobian * units[None] / row_units[:, None],
        lo=jnp.append(row_lo, lo),
        hi=jnp.append(row_hi, hi),
        is_elastic=model.is_restoring,
        weights=weights / scale,
        tolerance=jnp.where(
            model.is_restoring, 0, forcing * jnp.minimum(model.fraction * violation, 1)
        ),
    )
    u, multipliers = solve_quadratic_program(program, estimates / scale, is_needed)

    # The penalty method ends near an active bound, so move exactly onto it.
    sides = multipliers[row_count:]
    edges = jnp.where(sides > 0, hi, lo)
    u = jnp.where((sides != 0) & (abs(u - edges) < _MAX_SNAP_DISTANCE), edges, jnp.clip(u, lo, hi))
    new_w = jnp.where((u <= lo) & (w - box.lo < radii), box.lo, box.clip(w + u * units))
    new_w = jnp.where((u >= hi) & (box.hi - w < radii), box.hi, new_w)
    is_interior = (jnp.max(abs(u) * units / radii) < _BOUNDARY_FRACTION) & (model.fraction == 1)
    multipliers = multipliers[:row_count] * scale / row_units
    return Step(new_w, multipliers, jnp.max(abs(new_w - w) / iterate.scale), is_interior)


def _get_step_limits(inputs: SolverInput, iterate: ConstrainedIterate, model: StepModel) -> Bounds:
    """Return the bounds, with those where a function is undefined moved toward the iterate."""
    w, is_open = iterate.point.w, model.is_bound_open
    return Bounds(
        *(jnp.where(is_open, w + _OPEN_BOUND_FRACTION * (x - w), x) for x in get_box(inputs))
    )


def _select_units(iterate: ConstrainedIterate, model: StepModel, hessian: Array) -> Array:
    """Return the unit of each variable of the quadratic program: its radius, or less if stiff."""
    radii = model.radius * iterate.scale
    curvatures = abs(linalg.get_diagonal(hessian)) * radii**2
    typical = compute_positive_median(jnp.maximum(curvatures, abs(iterate.point.grad) * radii))
    is_stiff = ~model.is_restoring & (curvatures > _MAX_CURVATURE_RATIO * typical)
    return radii * jnp.where(is_stiff, jnp.sqrt(_MAX_CURVATURE_RATIO * typical / curvatures), 1)


class _ScaledObjective(NamedTuple):
    """The objective of the quadratic program, as a function of step / units."""

    grad: Array
    shift: Array  # The multiple of the identity that is added to the Hessian.
    estimates: Array  # The multipliers of the rows, then of the bounds.
    magnitude: Array  # The size of the terms other than the Hessian.


def _build_optimality_objective(
    inputs: SolverInput,
    iterate: ConstrainedIterate,
    model: StepModel,
    hessian: Array,
    units: Array,
    row_units: Array,
) -> _ScaledObjective:
    (w, _, grad), residual = iterate.point, iterate.compute_lagrangian_gradient(model.multipliers)
    is_free, scale = inputs.bounds.is_free(w, residual), units / model.radius
    # The quadratic program would keep any part of the estimates that cancels across rows.
    estimates = iterate.clip_multipliers(model.multipliers, MAX_MULTIPLIER_RATIO)
    estimates = jnp.append(estimates * row_units, jnp.where(is_free, 0, -residual) * units)
    slope = jnp.max(jnp.where(is_free, abs(residual) * scale, 0))
    error = jnp.maximum(slope, jnp.max(abs(model.multipliers * iterate.violations)))
    terms = jnp.max(jnp.where(is_free, (abs(grad) + abs(hessian) @ scale) * scale, 0))
    shift = jnp.where(error <= _MAX_PROXIMAL_RESIDUAL * terms, _PROXIMAL_FACTOR * error, 0)
    shift += jnp.where(model.is_stagnant, get_cbrt_epsilon(w) * terms, 0)
    min_magnitude = _MIN_GRADIENT_FRACTION * jnp.max(jnp.where(is_free, abs(grad) * units, 0))
    magnitude = jnp.maximum(model.radius * slope, min_magnitude)
    return _ScaledObjective(grad * units, shift * model.radius**2, estimates, magnitude)


def _build_restoration_objective(
    iterate: ConstrainedIterate, model: StepModel, units: Array, weights: Array
) -> _ScaledObjective:
    grad = model.compute_merit_weights(iterate.violations) @ iterate.jacobian * units
    curvature = jnp.max(jnp.where(iterate.violations != 0, weights, 0))
    # Without a shift, rounding error would move `w` along the directions of constant violation.
    shift = _PROXIMAL_FACTOR * linalg.get_epsilon(grad) ** REGULARIZATION_EXPONENT * curvature
    estimates = jnp.zeros(len(weights) + len(grad), grad.dtype)
    magnitude = jnp.maximum(jnp.max(abs(grad)), curvature)
    return _ScaledObjective(jnp.zeros_like(grad), shift, estimates, magnitude)
