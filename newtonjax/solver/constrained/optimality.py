"""The termination test under constraints: feasibility, the KKT conditions and curvature.

Every tolerance is relative to the terms of its own equation, so no unit matters.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from newtonjax.solver import linalg, scales
from newtonjax.solver.constrained.model import (
    ConstrainedIterate,
    compute_bound_distance,
    compute_positive_median,
    compute_row_norms,
    get_box,
    get_initial_floor,
)
from newtonjax.solver.state import SolverInput
from newtonjax.solver.termination import get_relative_tolerance

_NOISE_EXPONENT = 3 / 4  # A sum of many terms is assumed accurate to eps**(3/4) of the largest.
# If all terms of a row tend to 0, a relative test cannot pass. Its parameters may therefore err by
# this fraction of their initial scale, in either dtype.
_MIN_RELATIVE_ERROR = 2e-16
_TOLERANCE_MARGIN = 4  # The residuals may exceed the estimated error of `w` by this factor.
# The curvature test adds eps**(-1/3) times the active rows' Gram matrix, which is positive across
# them, and requires eigenvalues of 64 times the rounding error of the sum.
_PENALTY_EXPONENT, _CURVATURE_EPSILONS = -1 / 3, 64


class KKTMetrics(NamedTuple):
    multipliers: Array  # The estimates, with 0 for each constraint that is not at its limit.
    is_feasible: Array
    is_stationary: Array  # Whether the gradient of the Lagrangian is 0 in the free parameters.
    # Whether the Hessian of the Lagrangian is positive definite on the directions that keep each
    # constraint and bound with a nonzero multiplier active (Nocedal and Wright, theorem 12.6).
    is_definite: Array
    value_error: Array  # The uncertainty of the objective value at the solution.
    is_falsely_active: Array  # Whether each parameter is at a bound but is not stationary.


def measure_optimality(
    inputs: SolverInput,
    iterate: ConstrainedIterate,
    multipliers: Array,
    hessian: Array,
    resolution: Array,
) -> KKTMetrics:
    """Test `iterate`. At a singular point, a decrease below `resolution` is negligible."""
    (w, value, grad), (lo, hi), box = iterate.point, inputs.constraints.limits, get_box(inputs)
    noise, sqrt_eps = linalg.get_epsilon(w) ** _NOISE_EXPONENT, scales.get_sqrt_epsilon(w)
    tolerance = jnp.maximum(noise, _TOLERANCE_MARGIN * get_relative_tolerance(inputs))
    row_terms = abs(iterate.jacobian) @ iterate.scale
    min_errors = _MIN_RELATIVE_ERROR * get_initial_floor(inputs)
    row_errors = iterate.rounding_errors + abs(iterate.jacobian) @ min_errors
    is_feasible = jnp.all(abs(iterate.violations) <= tolerance * row_terms + row_errors)
    slacks = abs(iterate.values - jnp.where(multipliers > 0, hi, lo))
    is_active = slacks <= jnp.maximum(tolerance, sqrt_eps) * row_terms + iterate.rounding_errors
    multipliers, slacks = (jnp.where(is_active, x, 0) for x in (multipliers, slacks))
    residual = iterate.compute_lagrangian_gradient(multipliers)
    is_free = inputs.bounds.is_free(w, residual)

    # Near a bound, curvature may be huge, as for log(w), and hold only up to that distance.
    scale, max_step = iterate.scale, jnp.minimum(iterate.scale, compute_bound_distance(inputs, w))

    def compute_limits(max_scale: Array) -> tuple[Array, Array]:
        """Return the limits on `residual * scale`, and the typical magnitude of its terms."""
        step = jnp.minimum(max_step, max_scale)
        slopes = jnp.where(is_free, abs(grad), 0) * scale
        coupling = jnp.where(is_free, abs(hessian) @ step * scale, 0)
        fractions = max_step / scale  # Near a bound, `scale` may far exceed the parameter's unit.
        typical = jnp.max(slopes * fractions) + compute_positive_median(coupling * fractions)
        # Large multipliers that cancel each other must not loosen the tolerance.
        slopes += jnp.minimum(abs(multipliers) @ abs(iterate.jacobian) * scale, typical)
        slopes += abs(linalg.get_diagonal(hessian)) * step * scale
        limits = jnp.maximum(tolerance, _TOLERANCE_MARGIN * sqrt_eps) * slopes
        return limits + tolerance * coupling + noise * typical, typical

    errors, (limits, typical) = abs(residual) * scale, compute_limits(scale)
    is_binding = abs(multipliers) * iterate.row_norms > scales.get_cbrt_epsilon(w) * typical
    is_fixed = (~is_free & (errors > limits)) | (box.lo == box.hi)
    min_curvature = linalg.get_epsilon(w) * (abs(value) + typical)
    is_binding |= lo == hi
    is_definite = _is_reduced_hessian_definite(
        iterate, hessian, is_binding, ~is_fixed, min_curvature
    )
    # Along a singular direction, `w` can grow until the Hessian's terms exceed any gradient.
    start = scales.LARGE_GROWTH_RATIO * jnp.maximum(abs(inputs.w0), 1)
    singular_limits = compute_limits(start)[0] + linalg.get_epsilon(w) * abs(value) + resolution
    is_violated = is_free & ~((errors <= singular_limits) | (is_definite & (errors <= limits)))
    is_falsely_active = is_violated & (max_step <= scales.get_cbrt_epsilon(w) * scale)
    value_error = noise * (abs(value) + typical) + abs(multipliers) @ slacks + resolution
    return KKTMetrics(
        multipliers, is_feasible, ~is_violated.any(), is_definite, value_error, is_falsely_active
    )


def _is_reduced_hessian_definite(
    iterate: ConstrainedIterate,
    hessian: Array,
    is_binding: Array,
    is_free: Array,
    min_curvature: Array,
) -> Array:
    eps, scale = linalg.get_epsilon(hessian), jnp.where(is_free, iterate.scale, 0)
    curvatures = abs(linalg.get_diagonal(hessian)) * scale**2
    typical = compute_positive_median(curvatures)
    scale *= jnp.where(curvatures > typical, jnp.sqrt(typical / curvatures), 1)
    hessian, rows = hessian * scale[None] * scale[:, None], iterate.jacobian * scale[None]
    row_norms = scales.get_typical_magnitude(compute_row_norms(rows))
    rows = jnp.where(is_binding[:, None], rows / row_norms[:, None], 0)
    unit = scales.get_typical_magnitude(jnp.maximum(jnp.max(abs(hessian)), min_curvature))
    matrix = hessian / unit + eps**_PENALTY_EXPONENT * (rows.T @ rows)
    margin = _CURVATURE_EPSILONS * eps * (1 + linalg.get_diagonal(matrix)) + min_curvature / unit
    matrix = linalg.add_diagonal(matrix, jnp.where(is_free, -margin, 1))
    return jnp.isfinite(linalg.compute_inverse_factor(matrix)).all()
