"""Steps from the Hessian plus `damping * diag(scaling)`, with adaptive damping (Marquardt)."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from newtonjax.solver import linalg
from newtonjax.solver.scales import ErrorScales, Reduction, get_typical_magnitude
from newtonjax.solver.state import Iterate, SolverInput

# The minimum actual / predicted reduction of an accepted step. The value exceeds the 1e-4 of
# `TrustRegion`, because no radius keeps damped steps near the current local minimum.
ACCEPT_RATIO = 0.1
_RELAX_RATIO = 0.7  # Above this actual / predicted reduction, `Damping.factor` is reduced.
_RELAX_FACTOR = 0.2  # The multiplier of `Damping.factor` after a step above _RELAX_RATIO.
_MIN_DAMPING_EFFECT = 0.2  # The damping becomes 0 if it shortened the step by less than 20%.
# The damping after the first failed factorization, enough to make most Hessians positive definite.
_INITIAL_SHIFT = 1 / 16
# Multiplies the damping after each failed factorization, so that the third damping term exceeds
# the magnitude of any negative diagonal entry of the Hessian.
_SHIFT_GROWTH = 6


class Damping(NamedTuple):
    factor: Any  # The multiple of the diagonal `scaling` that is added to the Hessian.
    directional_curvature: Any  # `decrement / sum(scaling * step**2)`, or NaN without a step.

    def evaluate_trial(
        self, reduction: Reduction, scales: ErrorScales, failure_count: Array
    ) -> tuple[Array, Array]:
        """Return whether to accept the trial step, and the next damping `factor`."""
        factor, curvature = self
        is_undamped, has_step = factor == 0, curvature >= 0
        predicted, actual = reduction.linear / 2, reduction.select_estimate(scales, is_undamped)
        # Accept an undamped step if `predicted` is noise, unless the objective clearly increases.
        is_noise = abs(predicted) <= scales.rounding_error
        error = jnp.where(is_noise, scales.cancellation_error, scales.rounding_error)
        is_accepted = actual >= ACCEPT_RATIO * predicted - jnp.where(is_undamped, error, 0)
        is_accepted &= has_step & jnp.isfinite(reduction.actual + reduction.trapezoidal)

        relaxed = jnp.where(factor < _MIN_DAMPING_EFFECT * curvature, 0, _RELAX_FACTOR * factor)
        relaxed = jnp.where(actual > _RELAX_RATIO * predicted, relaxed, factor)
        # Adding k * `curvature` to `factor` divides the step by 1 + k, for k = 2, 4, 8, ...
        increased = factor + (2 << failure_count).astype(predicted.dtype) * curvature
        shifted = jnp.maximum(_SHIFT_GROWTH * factor, _INITIAL_SHIFT)
        return is_accepted, jnp.where(is_accepted, relaxed, jnp.where(has_step, increased, shifted))


class DampedModel(NamedTuple):
    """The damped quadratic model at a point, in the free coordinates."""

    step: Array  # Zero if the factorization failed.
    damping: Damping
    decrement: Array  # The Newton decrement, `-grad @ step`.
    inverse: Array  # The inverse Cholesky factor of the damped Hessian.
    inverse_diagonal: Array  # The diagonal of `inverse`, used to measure changes in the Hessian.
    is_newton: Array  # Undamped, with a positive definite Hessian and an unchanged active set.

    @classmethod
    def from_hessian(
        cls,
        inputs: SolverInput,
        point: Iterate,
        hessian: Array,
        damping: Array | None = None,
        floor: Array | None = None,
    ) -> DampedModel:
        """Factorize the damped Hessian. `floor` bounds the diagonal in the definiteness test."""
        bounds, w = inputs.bounds, point.w
        grad, matrix = bounds.restrict_model(point, hessian)
        diagonal = abs(linalg.get_diagonal(matrix))
        # Where `diagonal` is 0, the `grad` term limits the step to the parameter's magnitude.
        scaling = diagonal + abs(grad) / jnp.maximum(abs(w), get_typical_magnitude(inputs.w0))
        if damping is not None:
            matrix = linalg.add_diagonal(matrix, damping * scaling)
        if floor is not None:
            diagonal = jnp.maximum(diagonal, jnp.where(bounds.is_free(w, point.grad), floor, 0))
        inverse = linalg.compute_inverse_factor(matrix)
        step = -linalg.apply_inverse(inverse, grad)

        decrement, squared_norm = -jnp.sum(grad * step), jnp.sum(scaling * step * step)
        curvature = jnp.where(squared_norm == 0, 1, decrement / squared_norm)
        is_newton = linalg.is_positive_definite(inverse, diagonal)
        if damping is not None:
            is_newton &= damping == 0
        if bounds.lo is not None:
            is_newton &= bounds.is_active_set_unchanged(point, step, point.grad + hessian @ step)
        step, diagonal = jnp.where(curvature >= 0, step, 0), linalg.get_diagonal(inverse)
        return cls(step, Damping(damping, curvature), decrement, inverse, diagonal, is_newton)
