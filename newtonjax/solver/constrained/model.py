"""The constraints of a problem, and their linearization at an iterate."""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from newtonjax.solver.differentiation import Differentiator
from newtonjax.solver.linalg import get_diagonal, get_epsilon
from newtonjax.solver.problem import LinearMap
from newtonjax.solver.scales import (
    compute_curvature_scale,
    get_rounding_tolerance,
    get_typical_magnitude,
)
from newtonjax.solver.state import Bounds, Iterate, SolverInput

# A row's scale is at least this fraction of its violation, since its gradient may be 0.
_MIN_VIOLATION_FRACTION = 1e-3


class Constraints(NamedTuple):
    """The rows `limits.lo <= fn(w) <= limits.hi`, on flat vectors."""

    fn: LinearMap
    limits: Bounds
    differentiator: Differentiator

    def compute_violations(self, values: Array) -> Array:
        return values - self.limits.clip(values)

    def compute_weighted_gradient(self, weights: Array, w: Array) -> Array:
        return self.differentiator.compute_value_and_grad(lambda w: weights @ self.fn(w), w)[1]

    def compute_weighted_hessian(self, weights: Array, w: Array) -> Array:
        gradient = partial(self.compute_weighted_gradient, weights)
        return self.differentiator.compute_jacobian(lambda w: (gradient(w), ()), w)[0]


class ConstrainedIterate(NamedTuple):
    point: Iterate
    values: Array
    jacobian: Array
    violations: Array  # Positive above the upper limit, negative below the lower one, else 0.
    floor: Array  # The lower limit on each parameter's scale.

    @classmethod
    def from_parameters(cls, inputs: SolverInput, w: Array, floor: Array) -> ConstrainedIterate:
        fn, _, differentiator = constraints = inputs.constraints
        jacobian, values = differentiator.compute_jacobian(lambda w: (fn(w),) * 2, w)
        violations = constraints.compute_violations(values)
        return cls(Iterate.from_parameters(inputs, w), values, jacobian, violations, floor)

    @property
    def scale(self) -> Array:
        return jnp.maximum(abs(self.point.w), self.floor)

    @property
    def row_norms(self) -> Array:
        """The change in each constraint when the parameters change by their magnitudes."""
        return compute_row_norms(self.jacobian * self.scale[None])

    @property
    def row_scales(self) -> Array:
        floor = _MIN_VIOLATION_FRACTION * abs(self.violations)
        return get_typical_magnitude(jnp.maximum(self.row_norms, floor))

    @property
    def infeasibility(self) -> Array:
        """The relative distance to the feasible set, to first order. It has no unit."""
        return jnp.linalg.norm(self.violations / self.row_scales)

    @property
    def rounding_errors(self) -> Array:
        """The assumed rounding error in each entry of `values`."""
        terms = abs(self.jacobian) @ self.scale + abs(self.values)
        return get_rounding_tolerance(terms) * terms

    def adapt_floor(
        self, inputs: SolverInput, w: Array, hessian: Array, multipliers: Array
    ) -> Array:
        """Lower the floor of a parameter whose derivatives show that its unit is much smaller."""
        slopes, diagonal = abs(self.point.grad), abs(get_diagonal(hessian))
        terms = slopes + diagonal * abs(w) + abs(multipliers) @ abs(self.jacobian)
        magnitude = abs(self.point.value) + terms @ abs(w)
        floor = jnp.minimum(compute_curvature_scale(magnitude, diagonal), magnitude / slopes)
        initial = get_initial_floor(inputs)
        # Curvature near a bound may be a singularity, as for log(w), and then implies no unit.
        floor = jnp.where(compute_bound_distance(inputs, self.point.w) < floor, initial, floor)
        floor = jnp.clip(floor, get_epsilon(w) * initial, initial)
        return jnp.where(magnitude > 0, floor, self.floor)

    def is_feasible(self) -> Array:
        return jnp.all(abs(self.violations) <= self.rounding_errors)

    def is_row_finite(self) -> Array:
        return jnp.isfinite(self.values) & jnp.isfinite(self.jacobian).all(axis=1)

    def is_finite(self) -> Array:
        return self.point.is_finite() & self.is_row_finite().all()

    def clip_multipliers(self, multipliers: Array, ratio: Array | float) -> Array:
        """Limit each multiplier's term in the Lagrangian's gradient to `ratio` times that of f."""
        limit = (abs(self.point.grad) @ self.scale) * ratio / self.row_scales
        return jnp.clip(multipliers, -limit, limit)

    def compute_lagrangian_gradient(self, multipliers: Array) -> Array:
        return self.point.grad + multipliers @ self.jacobian


def compute_row_norms(matrix: Array) -> Array:
    """Return the Euclidean norm of each row, without overflow in its squares."""
    largest = jnp.max(abs(matrix), axis=1)
    return largest * jnp.linalg.norm(matrix / get_typical_magnitude(largest)[:, None], axis=1)


def compute_positive_median(values: Array) -> Array:
    """Return the lower median of the positive `values`, or 0. Native kernels limit sorts."""
    is_positive = values > 0
    ranks = jnp.sum(values[None] > values[:, None], axis=1, dtype=np.int32)
    is_upper = is_positive & (2 * ranks <= jnp.sum(is_positive, dtype=np.int32))
    return jnp.where(is_positive.any(), jnp.min(jnp.where(is_upper, values, np.inf)), 0)


def get_box(inputs: SolverInput) -> Any:
    """Return `inputs.bounds`, or infinite bounds if there are none."""
    infinity = np.full(inputs.w0.shape, np.inf, inputs.w0.dtype)
    return Bounds(-infinity, infinity) if inputs.bounds.lo is None else inputs.bounds


def compute_bound_distance(inputs: SolverInput, w: Array) -> Array:
    box = get_box(inputs)
    return jnp.minimum(w - box.lo, box.hi - w)


def get_initial_floor(inputs: SolverInput) -> Array:
    """Return |w0| or, where that is negligible or on a bound, the bounds' width, capped at 1."""
    box, start = get_box(inputs), inputs.bounds.clip(inputs.w0)
    is_negligible = abs(start) <= get_rounding_tolerance(start) * jnp.max(abs(start))
    is_negligible |= inputs.bounds.is_on_bound(start)
    return jnp.minimum(
        jnp.where(is_negligible, get_typical_magnitude(box.hi - box.lo), abs(start)), 1
    )
