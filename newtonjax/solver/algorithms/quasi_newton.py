"""The fast stage for a costly objective: BFGS steps between a few evaluations of the Hessian.

Each trial costs one gradient. When the steps are short, the Hessian is computed by differences of
the gradient, and the last steps start from it. The stage converges only if that Hessian is positive
definite, and still holds at the final point.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from newtonjax.solver import linalg, scales, termination
from newtonjax.solver.batch_ops import run_if_any, select_tree
from newtonjax.solver.loop import Algorithm
from newtonjax.solver.scales import ErrorScales, Reduction, compute_scaled_norm
from newtonjax.solver.state import Iterate, SolverInput, State
from newtonjax.solver.status import PENDING_TERMINATION_TEST, RUNNING, select_status
from newtonjax.solver.subproblems.damped import DampedModel

_TERMINATION = termination.TerminationOptions(
    is_quadratic=False,  # BFGS converges superlinearly.
    max_stall_count=6,  # A new Hessian replaces an approximation that makes no progress.
    max_step_count=None,  # _MAX_HESSIAN_COUNT limits the steps.
    limit_status=PENDING_TERMINATION_TEST,
)
_ARMIJO_FRACTION = 1e-4  # The required fraction of the reduction that the slope predicts.
_MIN_BACKTRACK, _MAX_BACKTRACK = 0.1, 0.5  # The range of the factor on a rejected step's length.
_MAX_STEP = 2  # The limit on a step, relative to max(|w|, 1), since a longer one may overflow.
_MIN_CURVATURE_FRACTION = 0.2  # Powell's damping of the update (Nocedal and Wright, 18.15).
_MAX_HESSIAN_STEP = 3e-3  # Below this relative step norm, the Hessian is nearly the final one.
# A Hessian is also computed after 20 + 4 * size steps, and then adds at most a quarter to the cost.
_MIN_PERIOD, _PERIOD_PER_PARAMETER = 20, 4
# `_verify_hessian` uses this fraction of the difference step of `_compute_hessian`. Curvature that
# is due to a cubic term or to noise depends on the step, and so fails that test.
_PROBE_FRACTION = 1 / 8
_MAX_HESSIAN_COUNT = 8  # More Hessians indicate a singular minimum, which needs the fallback stage.


class _QuasiNewtonState(NamedTuple):
    approximation: Array  # The BFGS approximation of the Hessian.
    hessian: Array  # The last Hessian from differences, or NaN if it was not positive definite.
    step: Array  # The next trial step.
    fraction: Any  # The length of `step` relative to the full quasi-Newton step.
    stall_count: Any
    step_count: Any  # The number of steps since the last Hessian.
    hessian_count: Any
    has_converged: Any


@dataclass(frozen=True)
class QuasiNewton(Algorithm):
    initial_step_count = -1
    defers_failures = may_resume = True

    def initialize_state(self, inputs: SolverInput, start: Array) -> tuple[Iterate, Any, Any]:
        w, count = inputs.bounds.clip(start), np.int32(0)
        zeros, matrix = jnp.zeros_like(w), jnp.full((w.size, w.size), np.nan, w.dtype)
        fraction = np.ones((), w.dtype)
        carry = _QuasiNewtonState(matrix, matrix, zeros, fraction, count, count, count, np.False_)
        return Iterate(w, jnp.full((), np.nan, w.dtype), zeros), carry, RUNNING

    def get_damping(self, old: State, new: State) -> Array:
        return 1 / old.algorithm_state.fraction - 1

    def take_step(self, inputs: SolverInput, state: State) -> State:
        old, carry, is_first = state.point, state.algorithm_state, state.steps < 0
        new = Iterate.from_parameters(inputs, inputs.bounds.clip(old.w + carry.step))
        has_hessian = jnp.isfinite(carry.hessian[0, 0])
        errors = ErrorScales.from_point(inputs, new, linalg.get_diagonal(carry.approximation))
        errors = errors.add_value_noise(inputs, new)
        reduction = Reduction.from_points(old, new)
        actual = reduction.select_estimate(errors, np.True_)
        is_accepted = actual >= _ARMIJO_FRACTION * abs(reduction.linear) - errors.rounding_error
        is_accepted = is_first | (is_accepted & new.is_finite())
        point, distance = select_tree(is_accepted, new, old), errors.compute_norm(new.w - old.w)

        # Over a shorter step, the change in the gradient could be rounding error.
        is_informative = is_accepted & (distance > scales.get_sqrt_epsilon(distance))
        matrix = _apply_bfgs_update(carry.approximation, new.w - old.w, new.grad - old.grad)
        matrix = jnp.where(is_informative, matrix, carry.approximation)
        matrix = jnp.where(is_first, _create_initial_approximation(new), matrix)
        model = DampedModel.from_hessian(inputs, point, matrix)
        # The minimum of the parabola through both values and the slope (Nocedal and Wright, 3.58).
        factor = jnp.nan_to_num(reduction.linear / (reduction.linear - reduction.actual) / 2)
        factor = jnp.clip(factor, _MIN_BACKTRACK, _MAX_BACKTRACK)
        step = jnp.where(
            is_accepted, _limit_step(inputs, point, matrix, model.step), factor * carry.step
        )

        step_norm = errors.compute_norm(model.step)
        metrics = termination.ConvergenceMetrics(
            is_regular=has_hessian & is_accepted & model.is_newton,
            step_norm=step_norm,
            contraction_ratio=jnp.minimum(scales.compute_safe_ratio(step_norm, distance), 1),
            hessian_change=jnp.zeros_like(distance),  # `_verify_hessian` measures the change.
            is_within_noise=errors.is_step_within_noise(new.value, step_norm, model.decrement),
            tolerance=termination.get_relative_tolerance(inputs, is_costly=True),
        )
        is_progress = reduction.actual > errors.rounding_error
        is_progress |= metrics.contraction_ratio < termination.FAST_CONTRACTION_RATIO
        stall_count = jnp.where(is_first | (is_accepted & is_progress), 0, carry.stall_count + 1)
        needs_hessian = ~has_hessian & is_accepted & (step_norm <= _MAX_HESSIAN_STEP)
        needs_hessian |= carry.step_count >= _MIN_PERIOD + _PERIOD_PER_PARAMETER * step.size
        iteration = termination.IterationMetrics(
            metrics, stall_count, carry.step_count, False, ~point.is_finite(), needs_hessian
        )
        status, converged = termination.check_termination(iteration, _TERMINATION)
        fraction = jnp.where(is_accepted, 1, factor * carry.fraction)
        counts = stall_count, carry.step_count + 1, carry.hessian_count
        carry = _QuasiNewtonState(matrix, carry.hessian, step, fraction, *counts, converged)
        return state.record_step(point, carry, status)

    def finalize_state(self, inputs: SolverInput, state: State) -> State:
        """Verify a converged point. Otherwise compute a Hessian, and resume the steps."""
        point, carry, is_pending = state.point, state.algorithm_state, state.is_pending()
        errors = ErrorScales.from_point(inputs, point, linalg.get_diagonal(carry.approximation))
        lengths = scales.get_cbrt_epsilon(point.w) * errors.parameter_scale
        verify = partial(_verify_hessian, inputs, point, carry.hessian, errors)
        is_verified = run_if_any(is_pending & carry.has_converged, verify, jnp.array(False))
        resumes = is_pending & ~is_verified & (carry.hessian_count < _MAX_HESSIAN_COUNT)
        hessian = run_if_any(
            resumes, partial(_compute_hessian, inputs, point, lengths), carry.hessian
        )

        is_definite, matrix = _make_definite(inputs, point, hessian, carry.approximation)
        step = DampedModel.from_hessian(inputs, point, matrix).step
        # A short step with an indefinite Hessian indicates a saddle point.
        resumes &= is_definite | (errors.compute_norm(step) > _MAX_HESSIAN_STEP)
        step, zero = _limit_step(inputs, point, matrix, step), np.int32(0)
        hessian, count = jnp.where(is_definite, hessian, np.nan), carry.hessian_count + 1
        resumed = _QuasiNewtonState(
            matrix, hessian, step, jnp.ones_like(carry.fraction), zero, zero, count, np.False_
        )
        status = termination.classify_regular_point(state, is_verified)
        point = select_tree(is_verified, point.apply_final_step(inputs.bounds, carry.step), point)
        carry = select_tree(resumes, resumed, carry)
        status = select_status((resumes, RUNNING), default=status)
        return state._replace(point=point, algorithm_state=carry, status=status)


def _create_initial_approximation(point: Iterate) -> Array:
    """Return the diagonal Hessian whose step has unit length, relative to max(|w|, 1)."""
    size = jnp.maximum(abs(point.w), 1)
    return jnp.diag(scales.get_typical_magnitude(jnp.linalg.norm(size * point.grad)) / size**2)


def _apply_bfgs_update(matrix: Array, s: Array, y: Array) -> Array:
    """Return the damped BFGS update for the step `s` and the change `y` in the gradient."""
    product = matrix @ s
    curvature = s @ product
    weight = (1 - _MIN_CURVATURE_FRACTION) * curvature / (curvature - s @ y)
    y = jnp.where(s @ y < _MIN_CURVATURE_FRACTION * curvature, product + weight * (y - product), y)
    return matrix + jnp.outer(y, y / (s @ y)) - jnp.outer(product, product / curvature)


def _make_definite(
    inputs: SolverInput, point: Iterate, hessian: Array, approximation: Array
) -> tuple[Array, Array]:
    """Return whether `hessian` is positive definite, and `hessian` with positive eigenvalues."""
    restricted = inputs.bounds.restrict_model(point, hessian)[1]
    inverse = linalg.compute_inverse_factor(restricted)
    is_definite = linalg.is_positive_definite(inverse, linalg.get_diagonal(restricted))

    def reflect_eigenvalues() -> Array:
        weights = jnp.sqrt(linalg.get_diagonal(approximation))
        values, vectors = jnp.linalg.eigh(hessian / jnp.outer(weights, weights))
        vectors, floor = weights[:, None] * vectors, scales.get_sqrt_epsilon(values)
        return vectors * jnp.maximum(abs(values), floor)[None] @ vectors.T

    return is_definite, run_if_any(
        ~is_definite & jnp.isfinite(hessian).all(), reflect_eigenvalues, hessian
    )


def _limit_step(inputs: SolverInput, point: Iterate, matrix: Array, step: Array) -> Array:
    length = compute_scaled_norm(step, _MAX_STEP * jnp.maximum(abs(point.w), 1))
    return inputs.bounds.search_projected_path(point, matrix, step / jnp.maximum(length, 1))


def _compute_hessian(inputs: SolverInput, point: Iterate, lengths: Array) -> Array:
    """Return the Hessian from one gradient per parameter, at a distance of `lengths`."""
    w, clip = point.w, inputs.bounds.clip
    targets = clip(w + jnp.where(clip(w + lengths) == w + lengths, lengths, -lengths))

    def compute_column(index: Array) -> Array:
        grad = inputs.problem.compute_gradient(jnp.where(jnp.arange(w.size) == index, targets, w))
        return jnp.where(targets[index] == w[index], 0, (grad - point.grad) / (targets - w)[index])

    columns = lax.map(compute_column, jnp.arange(w.size))
    return (columns + columns.T) / 2


def _verify_hessian(
    inputs: SolverInput, point: Iterate, hessian: Array, errors: ErrorScales
) -> Array:
    """Return whether `hessian` predicts the gradient near `point`, and gives a short step there.

    The test direction has a similar component along each eigenvector, in the norm of `hessian`.
    """
    model = DampedModel.from_hessian(inputs, point, hessian)
    is_free = inputs.bounds.is_free(point.w, point.grad)
    z = linalg.generate_pseudorandom_vector(point.w)
    direction = jnp.where(is_free, (z / 2 + jnp.sign(z) * 3 / 4) @ model.inverse, 0)
    norm = scales.get_typical_magnitude(errors.compute_norm(direction))
    length = _PROBE_FRACTION * scales.get_cbrt_epsilon(z) / norm
    w = inputs.bounds.clip(point.w + length * direction)
    error = inputs.problem.compute_gradient(w) - point.grad - hessian @ (w - point.w)
    change = jnp.max(abs(model.inverse @ jnp.where(is_free, error, 0))) / length
    tolerance = termination.get_relative_tolerance(inputs, is_costly=True)
    is_short = termination.is_step_negligible(errors.compute_norm(model.step), tolerance)
    return model.is_newton & is_short & (change <= termination.MAX_HESSIAN_CHANGE)
