"""Scales for steps and for changes in the objective, which make the tests scale-invariant."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from newtonjax.solver.linalg import get_epsilon
from newtonjax.solver.state import Iterate, SolverInput

ROUNDING_ERROR_EPSILONS = 16  # The assumed relative error of one result, in machine epsilons.
ACCUMULATED_ERROR_EPSILONS = 256  # The assumed error of many operations, in machine epsilons.
LARGE_GROWTH_RATIO = 4  # Above this |w| / |w0|, a parameter may be diverging.
DIVERGENCE_GROWTH_RATIO = 1000  # Above this |w| / |w0|, an unconverged parameter probably diverges.
MAX_SMALL_START = 1 / 32  # An entry of `w0` below this magnitude may be too small to set a scale.
# `zero_negligible_start` tries setting to 0 the entries of |w0| below each of these thresholds.
_START_THRESHOLDS = MAX_SMALL_START ** np.array([1, 2, 4, 8])
# Autodiff ignores an ODE solver's choice of steps. The resulting relative error in the objective is
# about the solver's tolerance. Above 1e-4, the derivatives are too inaccurate to converge anyway.
_ADAPTIVE_VALUE_RTOL = 1e-4
_OVERFLOW_EXPONENT = 0.85  # An objective below -max_float**0.85 could overflow in one more step.
_MAX_REDUCTION_RATIO = 16  # Limits actual / predicted reduction, which is < 2 if smooth.
_LINE_MINIMUM_SLOPE_RATIO = 1 / 8  # At a line minimum, |new slope / old slope| is at most this.


def get_rounding_tolerance(like: Array) -> float:
    return ROUNDING_ERROR_EPSILONS * get_epsilon(like)


def get_sqrt_epsilon(like: Array) -> float:
    """Return sqrt(machine epsilon), the relative accuracy to which values locate a minimum."""
    return get_epsilon(like) ** (1 / 2)


def get_cbrt_epsilon(like: Array) -> float:
    """Return cbrt(machine epsilon), the relative distance at which cubic terms are roundoff."""
    return get_epsilon(like) ** (1 / 3)


def get_underflow_threshold(like: Array) -> float:
    """Return `finfo.tiny / finfo.eps`, below which a sum can lose digits to underflow."""
    return float(np.finfo(like.dtype).tiny) / get_epsilon(like)


def get_typical_magnitude(w: Array) -> Array:
    """Return `abs(w)`, with zeros replaced by 1, so that the result can serve as a scale."""
    return jnp.where(w == 0, 1, abs(w))


def get_zero_threshold(w0: Array) -> Array:
    """Return the absolute floor on each parameter's magnitude in the relative step tests."""
    return get_epsilon(w0) * jnp.minimum(get_typical_magnitude(w0), 1)


def compute_safe_ratio(numerator: Array, denominator: Array) -> Array:
    """Return `numerator / denominator`, with 0 / 0 defined as 0."""
    return lax.select(numerator == 0, numerator, numerator / denominator)


def compute_scaled_norm(vector: Array, scale: Array) -> Array:
    """Return `max(abs(vector) / scale)`. The result may be NaN, so test it only with `<`."""
    return jnp.max(compute_safe_ratio(abs(vector), scale))


def compute_curvature_scale(value: Array, diagonal: Array) -> Array:
    """Return `sqrt(|value| / diagonal)`, the step whose quadratic term equals `|value| / 2`."""
    return jnp.where(diagonal > 0, jnp.sqrt(abs(value) / diagonal), np.inf)


def enforce_min_step(step: Array, w: Array, epsilons: Array | int = 2) -> Array:
    """Lengthen each entry of `step` to at least `epsilons * finfo.eps * |w|`, so `w` changes."""
    minimum = abs(w) * (get_epsilon(w) * epsilons)
    return jnp.where(step < 0, jnp.minimum(step, -minimum), jnp.maximum(step, minimum))


def zero_negligible_start(inputs: SolverInput) -> SolverInput:
    """Set entries of `w0` below MAX_SMALL_START to 0 if f changes by at most sqrt(eps) * |f|."""
    w0, zero = inputs.bounds.clip(inputs.w0), inputs.bounds.clip(0 * inputs.w0)
    thresholds = np.append(0, _START_THRESHOLDS).astype(w0.dtype)
    masks = (abs(w0)[None] < thresholds[:, None]) & (abs(zero) <= abs(w0) / 2)[None]
    values = lax.map(lambda mask: inputs.problem.compute_value(jnp.where(mask, zero, w0)), masks)
    tolerance = get_sqrt_epsilon(w0) * abs(values[0]) + get_underflow_threshold(w0)
    is_negligible = jnp.any(masks & (abs(values - values[0]) <= tolerance)[:, None], axis=0)
    return inputs._replace(w0=jnp.where(is_negligible, 0 * inputs.w0, inputs.w0))


def is_root_step_noise(
    step: Array, w: Array, w0: Array, epsilons: float = ACCUMULATED_ERROR_EPSILONS
) -> Array:
    """Return for each coordinate whether rounding error in the residuals could cause `step`."""
    floor = ACCUMULATED_ERROR_EPSILONS * get_zero_threshold(w0)
    return abs(step) <= epsilons * get_epsilon(w) * abs(w) + floor


def has_diverged(inputs: SolverInput, point: Iterate) -> Array:
    """Return whether `w**2` overflows, or the objective value is about to overflow to -inf."""
    max_float = float(np.finfo(point.w.dtype).max)
    is_far = jnp.any(abs(point.w) > max_float**0.5 + DIVERGENCE_GROWTH_RATIO * abs(inputs.w0))
    return is_far | (point.value < -(max_float**_OVERFLOW_EXPONENT))


class ErrorScales(NamedTuple):
    parameter_scale: Array  # The denominator of the relative error of each coordinate.
    rounding_error: Array  # The objective's absolute rounding error, assuming no cancellation.
    cancellation_error: Array  # The objective's rounding error if its quadratic terms cancel.

    @classmethod
    def from_point(cls, inputs: SolverInput, point: Iterate, diagonal: Array) -> ErrorScales:
        size, tolerance = abs(point.value), get_rounding_tolerance(point.value)
        terms = jnp.sum(diagonal * point.w * point.w)  # The magnitude of the quadratic terms.
        # Noise in the objective limits the accuracy of a coordinate near 0. Capping `floor` at |w0|
        # prevents the rounding error of one large parameter from loosening the other tolerances.
        floor = compute_curvature_scale(size + terms, diagonal)
        floor = jnp.minimum(floor, get_typical_magnitude(inputs.w0))
        cross_term = jnp.minimum(jnp.sqrt(size * terms), size + terms)  # The product may overflow.
        error = tolerance * (size + cross_term + tolerance * terms)
        error += get_underflow_threshold(size) + inputs.problem.resolution
        scale = abs(point.w) + floor + get_zero_threshold(inputs.w0)
        return cls(scale, error, error + tolerance * terms)

    def add_value_noise(self, inputs: SolverInput, point: Iterate) -> ErrorScales:
        """Add the error by which an adaptive simulator's value may disagree with its gradient."""
        if not inputs.problem.is_adaptive:
            return self
        noise = _ADAPTIVE_VALUE_RTOL * abs(point.value)
        return ErrorScales(self.parameter_scale, *(error + noise for error in self[1:]))

    def compute_norm(self, step: Array) -> Array:
        return compute_scaled_norm(step, self.parameter_scale)

    def is_step_within_noise(self, value: Array, step_norm: Array, decrement: Array) -> Array:
        """Return whether rounding error could explain `step_norm` and the Newton `decrement`."""
        limit = get_sqrt_epsilon(step_norm)
        return (step_norm <= limit) & (decrement <= self.rounding_error + limit * abs(value))


class Reduction(NamedTuple):
    actual: Array  # old.value - new.value.
    trapezoidal: Array  # The decrease estimated by the trapezoid rule from both gradients.
    linear: Array  # The decrease predicted by the gradient at the old point alone.
    value_magnitude: Array

    @classmethod
    def from_points(cls, old: Iterate, new: Iterate) -> Reduction:
        before, after = (jnp.sum(end.grad * (old.w - new.w)) for end in (old, new))
        return cls(old.value - new.value, (before + after) / 2, before, abs(old.value))

    def select_estimate(self, scales: ErrorScales, is_undamped: Array | np.bool_) -> Array:
        """Return the actual reduction, or the trapezoidal one if both are within rounding error.

        A reduction far above the gradients' prediction indicates a discontinuity or noise in the
        objective. Such a reduction is negated, so that the trial step is rejected.
        """
        actual, trapezoidal, linear, size = self
        is_line_minimum = abs(2 * trapezoidal - linear) <= _LINE_MINIMUM_SLOPE_RATIO * abs(linear)
        max_error = scales.cancellation_error + get_sqrt_epsilon(size) * size
        error = jnp.where(is_line_minimum & is_undamped, max_error, scales.rounding_error)
        is_noise = jnp.maximum(abs(actual), abs(trapezoidal)) <= error
        is_jump = actual > _MAX_REDUCTION_RATIO * jnp.maximum(linear, trapezoidal) + max_error
        return jnp.where(is_noise, trapezoidal, jnp.where(is_jump, -actual, actual))
