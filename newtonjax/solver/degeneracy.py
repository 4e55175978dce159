"""The degeneracy test, which classifies the point where a fallback minimizer has stopped.

The point may be a minimum with a singular Hessian, a saddle, an inflection, a nondifferentiable
point or part of a flat region. Derivatives cannot distinguish these, so the objective f is sampled
along the directions of least curvature.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from newtonjax.result import Status
from newtonjax.solver import probes, scales, termination
from newtonjax.solver.batch_ops import run_if_any
from newtonjax.solver.linalg import get_epsilon
from newtonjax.solver.problem import LeastSquaresProblem
from newtonjax.solver.scales import LARGE_GROWTH_RATIO, compute_scaled_norm, get_cbrt_epsilon
from newtonjax.solver.state import SolverInput, State
from newtonjax.solver.status import encode_status, select_status
from newtonjax.solver.subproblems.interface import SubproblemSolver

# Over a smaller `step_norm`, the objective may be constant at a strict minimum.
_MIN_LONG_STEP = 1e-4
_MIN_COMPONENT = 1 / 4  # A parameter below 1/4 of a direction's largest entry is ignored.
# Caps `cancellation_error / |point.value|`, since a noisy Hessian inflates that error.
_MAX_ERROR_FRACTION = 1 / 16
_EXCESS_NOISE_RATIO = 64  # A larger ratio of measured to expected noise indicates cancellation.
_MIN_FLAT_LENGTH = 1 / 16  # If `profile_lengths.sum()` is smaller, flatness is unproven.
# If the objective increases along a profile only as |w| grows, `is_asymmetric` requires
# `profile_lengths[0]` below this limit. A later increase may be due to another parameter.
_MAX_ONE_SIDED_LENGTH = 1.5
_ZERO = np.int32(0)


class TrajectorySummary(NamedTuple):
    max_magnitude: Array  # The largest |w[i]| over all iterates, for each coordinate i.
    diagonal: Array
    flat_step: Array  # The last step above _MIN_LONG_STEP, or 0 if it changed the objective.
    newton_norm: Any  # The last Newton step's norm, or NaN without a positive definite Hessian.
    has_converged: Any = np.False_  # The last result of `termination.has_converged`.
    was_definite: Any = np.False_  # Whether any previous Hessian was positive definite.
    restart_count: Any = _ZERO  # The number of restarts from a point with a lower objective value.

    @classmethod
    def from_start(cls, w: Array) -> TrajectorySummary:
        return cls(abs(w), jnp.zeros_like(w), jnp.zeros_like(w), np.zeros((), w.dtype))

    def record_step(
        self, w: Array, step: Array, metrics: termination.ConvergenceMetrics, is_significant: Array
    ) -> TrajectorySummary:
        """Update `max_magnitude`, and set `flat_step` if `step` changed only the Hessian."""
        is_converging = is_significant | (metrics.hessian_change <= termination.MAX_HESSIAN_CHANGE)
        is_converging |= metrics.contraction_ratio <= termination.FAST_CONTRACTION_RATIO
        is_long = (metrics.step_norm > _MIN_LONG_STEP) & jnp.any(step != 0)
        step = jnp.where(is_long, jnp.where(is_converging, 0, step), self.flat_step)
        return self._replace(max_magnitude=jnp.maximum(self.max_magnitude, abs(w)), flat_step=step)


class DegeneracyMetrics(NamedTuple):
    """Measurements of the objective f. A profile minimizes f with one parameter held fixed."""

    is_verified_minimum: Array  # `w` is a strict minimum, or on a curve of objective value 0.
    is_stationary: Array  # The steps converged, or the Newton step is negligible.
    is_gradient_noisy: Array  # Rounding error could have caused the zero gradient.
    has_excess_noise: Array  # The objective's noise is _EXCESS_NOISE_RATIO times the expected.
    descent_distance: Array  # The relative distance to a lower objective value, or 0 if none.
    nonidentifiable_index: Array  # The index of a parameter with no effect on the objective, or -1.
    has_one_sided_increase: Array  # Along some line, the objective increases on only one side.
    # Whether the objective increases along the profile as |w| grows (index 0) or shrinks (index 1).
    profile_increases: Array
    profile_lengths: Array  # log2 of the factor by which |w| grew and shrank along the profile.
    is_collinear: Array  # The Hessian is singular along a combination of several parameters.
    had_full_rank: Array  # A least-squares Jacobian had full rank at an earlier iterate.
    has_negative_curvature: Array  # The Hessian has a negative eigenvalue beyond rounding error.
    has_flat_steps: Array  # `TrajectorySummary.flat_step` is nonzero.
    has_restarted: Array
    growth_ratio: Array  # The largest |w| / |w0| among the parameters of the flat direction.
    is_value_zero: Array  # The objective value is 0 to within its rounding error.
    has_underflowed: Array  # The absolute objective value is below `get_underflow_threshold`.


def classify_degenerate_point(metrics: DegeneracyMetrics) -> Array:
    distance, index = metrics.descent_distance, metrics.nonidentifiable_index
    has_descent = distance > get_cbrt_epsilon(distance)  # A shorter descent stays in one minimum.
    # Negative curvature also occurs near a curve of minima, so a saddle requires `has_flat_steps`.
    is_saddle = metrics.has_negative_curvature & metrics.has_flat_steps & ~metrics.is_value_zero
    is_stalled = metrics.is_gradient_noisy | has_descent | ~metrics.is_stationary | is_saddle
    return select_status(
        (metrics.is_verified_minimum & ~has_descent, Status.CONVERGED),  # For example, x**2.
        (_is_unbounded(metrics), Status.UNBOUNDED),  # For example, exp(-x).
        (index >= 0, encode_status(Status.UNDETERMINED, index)),  # For example, exp(-x**2) at 1000.
        (is_stalled, Status.STALLED),  # For example, abs(x) at 0.
        (_is_spuriously_flat(metrics), Status.UNDETERMINED),  # E.g. a peak fitted to one point.
        default=Status.CONVERGED,  # For example, x**4 or (x * y - 1)**2.
    )


def _is_one_sided_minimum(metrics: DegeneracyMetrics) -> Array:
    """Detect a minimum like that of `max(x, 0)**2`: the value is 0, and no step was flat."""
    return metrics.is_value_zero & ~metrics.has_flat_steps


def _is_unbounded(metrics: DegeneracyMetrics) -> Array:
    """Return whether the infimum is approached only as some parameters diverge."""
    outward, inward = metrics.profile_increases
    has_flat_steps, is_one_sided = metrics.has_flat_steps, metrics.has_one_sided_increase
    is_far = metrics.growth_ratio > scales.DIVERGENCE_GROWTH_RATIO
    # On an asymptote, the profile is constant as |w| grows and increases as |w| shrinks. At large
    # |w|, rounding error can falsify either result, so the history of the iterates is used too.
    has_false_increase = inward & (is_far | has_flat_steps | metrics.has_restarted)
    is_masked_asymptote = metrics.is_collinear & (has_false_increase | (is_far & has_flat_steps))
    is_asymptote = (inward & ~outward) | is_masked_asymptote
    # Detect an objective that still decreases after restarts, while `growth_ratio` is large.
    is_descending = (metrics.descent_distance > 0) | ~metrics.is_stationary
    is_descending &= is_far & metrics.has_restarted
    is_diverging = (is_asymptote | is_descending) & ~_is_one_sided_minimum(metrics)
    # On an asymptote, the iteration can also stop because of underflow or a noisy gradient.
    is_diverging |= metrics.has_underflowed & (is_one_sided | has_flat_steps)
    is_diverging |= metrics.is_gradient_noisy & ~metrics.is_value_zero
    has_grown = metrics.growth_ratio > LARGE_GROWTH_RATIO
    return (is_one_sided & has_flat_steps) | (has_grown & is_diverging)


def _is_spuriously_flat(metrics: DegeneracyMetrics) -> Array:
    """Return whether the objective is constant only locally, without redundant parameters."""
    (outward, inward), lengths = metrics.profile_increases, metrics.profile_lengths
    # Redundant parameters would keep the objective constant in both directions along the profile.
    is_one_sided = metrics.has_one_sided_increase & ~_is_one_sided_minimum(metrics)
    is_asymmetric = (outward != inward) & (inward | (lengths[0] < _MAX_ONE_SIDED_LENGTH))
    # Redundant parameters cannot explain an `inward` increase with noise or negative curvature, or
    # a Jacobian that had full rank at an earlier iterate.
    is_local = (metrics.has_excess_noise | metrics.has_negative_curvature) & inward
    is_local |= metrics.had_full_rank
    is_flat = metrics.is_collinear & (lengths.sum() >= _MIN_FLAT_LENGTH)
    return is_one_sided | ((is_asymmetric | (is_flat & is_local)) & ~metrics.is_value_zero)


def run_degeneracy_test(
    inputs: SolverInput, solver: SubproblemSolver, state: State, trajectory: TrajectorySummary
) -> tuple[Array, Array, Array]:
    """Return the status, a lower point to restart from (or NaN), and the mask of diverging `w`."""
    problem, point, is_needed = inputs.problem, state.point, state.is_pending()
    w, magnitude, diagonal = point.w, abs(point.value), trajectory.diagonal
    eps, sqrt_eps, cbrt_eps = get_epsilon(w), scales.get_sqrt_epsilon(w), get_cbrt_epsilon(w)
    is_free, is_fit = inputs.bounds.is_free(w, point.grad), isinstance(problem, LeastSquaresProblem)
    start_size = scales.get_typical_magnitude(inputs.w0)
    size, growth = jnp.maximum(trajectory.max_magnitude, start_size), abs(w) / start_size
    local_size = abs(w) + jnp.minimum(start_size, 1)
    errors = scales.ErrorScales.from_point(inputs, point, diagonal)
    is_value_zero = magnitude <= errors.rounding_error
    noise, grad_noise = probes.measure_roundoff(inputs, point, diagonal)
    spectrum = solver.estimate_spectrum(inputs, point, size, noise, is_needed)

    # Measure the Newton step from the Hessian diagonal, and the steps that gradient noise causes.
    # A coordinate that approaches a singular minimum at 0 attains only half the working precision.
    grad_scale = diagonal * (errors.parameter_scale + sqrt_eps**0.5 * local_size)
    coordinate_step = compute_scaled_norm(jnp.where(is_free, point.grad, 0), grad_scale)
    noise_step = compute_scaled_norm(jnp.where(is_free, abs(grad_noise).max(axis=0), 0), grad_scale)
    weakest = jnp.where(is_free, spectrum.min_curvature_direction, 0)
    weakest_step = compute_scaled_norm(jnp.max(abs(grad_noise @ weakest)) * weakest, local_size)
    has_no_curvature = is_free & probes.is_curvature_negligible(diagonal, size, noise)
    is_unlocated = probes.is_curvature_negligible(diagonal, size, _EXCESS_NOISE_RATIO * noise)
    is_unlocated &= is_free & (growth > LARGE_GROWTH_RATIO)
    noise_allowance = jnp.where(is_unlocated.any(), 0, cbrt_eps * magnitude)
    has_cancellation = noise > _EXCESS_NOISE_RATIO * errors.cancellation_error + noise_allowance
    is_noisy = has_cancellation | (weakest_step > termination.MAX_SOLUTION_STEP)
    is_noisy = (is_noisy & (growth.max() > LARGE_GROWTH_RATIO)) | ~(noise_step <= cbrt_eps)
    is_strict = trajectory.has_converged & ~is_noisy & ~spectrum.is_indefinite
    if not solver.is_direct:  # Iterative steps can converge without detecting a singular Hessian.
        is_strict &= ~spectrum.is_singular
    is_degenerate = is_needed & ~is_strict

    flat_direction = jnp.where(is_free, spectrum.directions[0], 0)
    components = abs(flat_direction) * jnp.sqrt(diagonal)
    is_component = components >= _MIN_COMPONENT * components.max()
    is_singular = spectrum.is_singular | jnp.isnan(trajectory.newton_norm)
    is_collinear = is_singular & ~has_no_curvature.any() & (jnp.sum(is_component) > 1)

    # If the steps converged, ignore any objective decrease that the tolerance on `w` can explain.
    slack = abs(point.grad) @ errors.parameter_scale * termination.get_relative_tolerance(inputs)
    slack += jnp.minimum(errors.cancellation_error, _MAX_ERROR_FRACTION * magnitude)
    threshold = noise + jnp.where(trajectory.has_converged, slack + sqrt_eps * magnitude, 0)
    neighborhood = probes.Neighborhood(inputs, point, size)
    scaled_grad = point.grad / jnp.where(diagonal > 0, diagonal, 1)
    directions = flat_direction, trajectory.flat_step, spectrum.directions[1:], scaled_grad, w
    rays = probes.create_rays(jnp.vstack(directions), size, is_free)
    points, values, is_one_sided = neighborhood.run_line_searches(rays, threshold, is_needed)
    increases, lengths, is_zero_path = jnp.zeros(2, bool), jnp.zeros(2, w.dtype), jnp.bool(False)
    if solver.is_direct and not problem.convex:  # A convex objective has no curved flat path.
        # On a curve of objective value 0, rounding `w` by `offsets` can resemble a descent. A
        # second profile, with the larger threshold `rounding`, detects such a curve.
        offsets = jnp.where(is_component, eps * w, 0)
        rounding = threshold + probes.NOISE_MARGIN * diagonal @ offsets**2
        has_path = is_degenerate & jnp.any(flat_direction != 0)
        is_zero_path = has_path & is_collinear & is_value_zero & ~is_one_sided
        cases = jnp.stack([threshold, rounding]), jnp.stack([has_path, is_zero_path])
        paths = lax.map(lambda x: neighborhood.compute_profile(flat_direction, *x), cases)
        points = jnp.vstack([points, paths.best_w[0]])
        values = jnp.append(values, paths.best_value[0])
        increases, lengths = paths.has_objective_increase[0], paths.length[0]
        is_long = paths.length[1] >= probes.PROFILE_LENGTH
        is_zero_path &= (is_long & ~paths.has_objective_increase[1]).all()
        is_zero_path &= point.value - jnp.minimum(values.min(), paths.best_value.min()) <= rounding
    best_w, decrease = points[jnp.argmin(values)], point.value - jnp.min(values)
    distance = compute_scaled_norm(best_w - w, local_size)
    # Near a singular minimum at 0, a lower value always exists, so ignore a `distance` <= `eps`.
    is_negligible = (distance <= eps) & (decrease <= diagonal @ (eps * local_size) ** 2)
    has_descent = (decrease > 0) & ~is_negligible & ~is_zero_path

    # Mask the parameters with a large component in `flat_direction` or `trajectory.flat_step`.
    is_moving = jnp.maximum(abs(rays[0]), abs(rays[1])) >= _MIN_COMPONENT * size
    # Noise in the objective can stop the iteration early, so also limit `newton_norm`.
    is_step_long = trajectory.newton_norm > termination.MAX_SOLUTION_STEP
    is_stationary = trajectory.has_converged | ((coordinate_step <= sqrt_eps) & ~is_step_long)
    index = neighborhood.find_nonidentifiable_parameter(has_no_curvature & is_degenerate, noise)
    metrics = DegeneracyMetrics(
        is_verified_minimum=is_strict | (is_zero_path & is_stationary & ~is_noisy),
        is_stationary=is_stationary,
        is_gradient_noisy=is_noisy,
        has_excess_noise=noise > _EXCESS_NOISE_RATIO * scales.get_rounding_tolerance(w) * magnitude,
        descent_distance=jnp.where(has_descent, distance, 0),
        nonidentifiable_index=index,
        has_one_sided_increase=is_one_sided,
        profile_increases=increases,
        profile_lengths=lengths,
        is_collinear=is_collinear,
        had_full_rank=trajectory.was_definite & is_fit,
        has_negative_curvature=spectrum.is_indefinite & (magnitude > noise),
        has_flat_steps=jnp.any(trajectory.flat_step != 0),
        has_restarted=trajectory.restart_count > 0,
        growth_ratio=jnp.max(jnp.where(is_moving | (is_unlocated & has_cancellation), growth, 0)),
        is_value_zero=is_value_zero,
        has_underflowed=magnitude <= scales.get_underflow_threshold(w),
    )
    status = classify_degenerate_point(metrics)
    is_undiagnosed = is_degenerate | (is_needed & spectrum.is_singular)
    status = run_if_any(is_undiagnosed, lambda: problem.diagnose_status(w, is_free, status), status)

    # If a fit has a nonidentifiable parameter, a distant restart would find a spurious minimum.
    has_descent &= ~(is_fit & (index >= 0) & (distance > LARGE_GROWTH_RATIO))
    # If `w` diverged until the gradient is noise, restart only if `best_w` halves max |w / w0|.
    is_inward = 2 * compute_scaled_norm(best_w, start_size) < growth.max()
    has_descent &= ~(is_noisy & (status == Status.UNBOUNDED.value) & ~is_inward)
    is_diverging = (is_moving | is_unlocated) & (abs(w) > abs(inputs.w0))
    return status, jnp.where(has_descent, best_w, np.nan), is_diverging
