"""The stages for a system of equations: damped Newton steps, then scaled least squares."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import lu_factor, lu_solve

from newtonjax.result import Status
from newtonjax.solver import scales, termination
from newtonjax.solver.batch_ops import run_if_any, select_tree
from newtonjax.solver.linalg import generate_pseudorandom_vector, get_epsilon
from newtonjax.solver.loop import Algorithm
from newtonjax.solver.probes import measure_nearby_residuals
from newtonjax.solver.problem import LeastSquaresProblem, LinearMap, Problem
from newtonjax.solver.scales import compute_scaled_norm, get_typical_magnitude, get_zero_threshold
from newtonjax.solver.state import Iterate, SolverInput, State
from newtonjax.solver.status import NEEDS_FALLBACK, PENDING_TERMINATION_TEST, RUNNING, select_status

_FRACTION_FACTOR = 4  # The step fraction is multiplied by 4 after an accepted step, else by 1/4.
# A Newton attempt fails if `fraction` falls below this limit, as it does near a singular Jacobian.
_MIN_FRACTION = 1e-4
_MAX_ATTEMPT_STEPS = 60  # The limit on `step_count`. 60 halvings remove any float64 overshoot.
PROBE_COUNT = 4  # The number of random directions. Along only one, an equation's terms may cancel.
_ZERO_MARGIN = 4  # The error allowed in an unknown near 0, in multiples of `get_zero_threshold`.
_RESCALE_RATIO = 256  # Restart if a `row_scales` entry shrinks 256-fold, underweighting its row.


class Linearization(NamedTuple):
    w: Array
    residuals: Array
    jacobian: Array
    row_scales: Array  # The divisor of each equation, which makes pivoting scale-invariant.
    lu: tuple[Array, Array]
    step: Array

    @classmethod
    def from_parameters(cls, inputs: SolverInput, w: Array) -> Linearization:
        residual_fn = inputs.problem.evaluate_optimality_residual
        residuals, jacobian = inputs.problem.compute_value_and_jacobian(residual_fn, w)
        row_scales = get_typical_magnitude(abs(jacobian) @ get_typical_magnitude(w))
        new = cls(w, residuals, jacobian, row_scales, lu_factor(jacobian / row_scales[:, None]), w)
        return new._replace(step=new.compute_newton_step(residuals))

    def compute_newton_step(self, residuals: Array) -> Array:
        return -lu_solve(self.lu, residuals / self.row_scales)

    def compute_convergence_metrics(
        self, inputs: SolverInput, previous_w: Array, previous_jacobian: Array
    ) -> termination.ConvergenceMetrics:
        w, scale = self.w, abs(self.w) + get_zero_threshold(inputs.w0)
        step_norm, distance = (compute_scaled_norm(x, scale) for x in (self.step, w - previous_w))
        change = abs(self.jacobian - previous_jacobian) @ scale
        epsilons = 1 / scales.get_sqrt_epsilon(w)  # The relative noise is taken as sqrt(eps).
        return termination.ConvergenceMetrics(
            is_regular=inputs.bounds.is_feasible(w + self.step),
            step_norm=step_norm,
            contraction_ratio=scales.compute_safe_ratio(step_norm, distance),
            hessian_change=compute_scaled_norm(change, abs(self.jacobian) @ scale),
            is_within_noise=jnp.all(scales.is_root_step_noise(self.step, w, inputs.w0, epsilons)),
            tolerance=termination.get_relative_tolerance(inputs),
        )


class Trial(NamedTuple):
    linearization: Any  # A `Linearization`, or any pytree with its `w`, `residuals` and `step`.
    metrics: termination.ConvergenceMetrics
    is_decreasing: Array  # The result of `is_correction_shorter`.


def _get_iterate(linear: Linearization) -> Iterate:
    return Iterate(linear.w, jnp.sum(linear.residuals**2) / 2, linear.residuals)


def _get_correction_scale(inputs: SolverInput, old: Linearization, w: Array) -> Array:
    return jnp.maximum(abs(old.w), abs(w)) + get_zero_threshold(inputs.w0) + abs(old.step)


def is_correction_shorter(
    inputs: SolverInput, old: Linearization, w: Array, correction: Array
) -> Array:
    """Return whether `correction`, the step from `w` with the old Jacobian, is below `old.step`."""
    scale = _get_correction_scale(inputs, old, w)
    return jnp.sum((correction / scale) ** 2) < jnp.sum((old.step / scale) ** 2)


class _SystemState(NamedTuple):
    linearization: Linearization
    fraction: Any  # The fraction of the Newton step to try next. 0 restarts from `w0`.
    use_full_steps: Any  # Whether steps are undamped, as in the second attempt.
    step_count: Any  # The number of steps in the current attempt.


@dataclass(frozen=True)
class SystemNewton(Algorithm):
    """The fast stage: Newton steps with the natural monotonicity test (Deuflhard 2004, 3.3).

    A trial is accepted if the Newton correction from the old Jacobian is shorter at the trial
    point. This test is independent of the scales of the equations. If damped steps fail, as at a
    singular Jacobian, a second attempt takes undamped steps from `w0`.
    """

    initial_step_count = -1
    defers_failures = True

    def create_placeholder(self, inputs: SolverInput, w: Array) -> Any:
        zeros, matrix = jnp.zeros_like(w), jnp.zeros((w.size, w.size), w.dtype)
        return Linearization(w, zeros, matrix, zeros, (matrix, zeros.astype(np.int32)), zeros)

    def evaluate_trial(self, inputs: SolverInput, old: Any, w: Array, is_forced: Array) -> Trial:
        """Linearize at `w`. If `is_forced`, the trial is accepted without the monotonicity test."""
        new = Linearization.from_parameters(inputs, w)
        metrics = new.compute_convergence_metrics(inputs, old.w, old.jacobian)
        correction = old.compute_newton_step(new.residuals)
        scale = _get_correction_scale(inputs, old, w)
        # A nearly singular Jacobian can change little while its inverse changes much.
        norms = (compute_scaled_norm(x, scale) for x in (correction - new.step, new.step))
        change = jnp.maximum(metrics.hessian_change, scales.compute_safe_ratio(*norms))
        is_decreasing = is_correction_shorter(inputs, old, w, correction)
        return Trial(new, metrics._replace(hessian_change=change), is_decreasing)

    def initialize_state(self, inputs: SolverInput, start: Array) -> tuple[Iterate, Any, Any]:
        linear = self.create_placeholder(inputs, inputs.bounds.clip(start))
        carry = _SystemState(linear, np.zeros((), start.dtype), np.False_, np.int32(0))
        return _get_iterate(linear), carry, RUNNING

    def get_damping(self, old: State, new: State) -> Array:
        return 1 / get_typical_magnitude(old.algorithm_state.fraction) - 1

    def take_step(self, inputs: SolverInput, state: State) -> State:
        old, fraction, use_full_steps, step_count = state.algorithm_state
        is_first, step = fraction == 0, scales.enforce_min_step(fraction * old.step, old.w)
        w = inputs.bounds.clip(jnp.where(is_first, inputs.w0, old.w + step))
        new, metrics, is_decreasing = self.evaluate_trial(inputs, old, w, is_first | use_full_steps)
        converged = ~is_first & termination.has_converged(metrics)
        is_finite = jnp.all(jnp.isfinite(new.step))
        is_accepted = use_full_steps | is_decreasing | metrics.is_within_noise | converged
        is_accepted = is_first | (is_finite & is_accepted)
        fraction *= jnp.where(is_accepted, _FRACTION_FACTOR, 1 / _FRACTION_FACTOR)
        fraction = jnp.where(is_first, 1, jnp.minimum(fraction, 1))
        has_failed = (fraction < _MIN_FRACTION) | (step_count >= _MAX_ATTEMPT_STEPS)
        is_undefined = inputs.bounds.lo is None and is_first & ~jnp.isfinite(new.residuals).all()
        status = select_status(
            (is_undefined, Status.NON_FINITE),
            (converged, PENDING_TERMINATION_TEST),
            ((is_first & ~is_finite) | (has_failed & use_full_steps), NEEDS_FALLBACK),
        )
        linear = select_tree(is_accepted, new, old)
        fraction, step_count = (jnp.where(has_failed, 0, x) for x in (fraction, step_count + 1))
        carry = _SystemState(linear, fraction, use_full_steps | has_failed, step_count)
        return state.record_step(_get_iterate(linear), carry, status)

    def finalize_state(self, inputs: SolverInput, state: State) -> State:
        linear, is_pending = state.algorithm_state.linearization, state.is_pending()
        is_zero = is_pending & (linear.residuals == 0)

        def has_flat_equation() -> Array:
            return jnp.any(is_zero & (measure_nearby_residuals(inputs, linear.w) == 0))

        is_flat = run_if_any(is_zero.any(), has_flat_equation, jnp.array(False))
        point = state.point._replace(w=jnp.where(is_pending, linear.w + linear.step, linear.w))
        status = termination.classify_regular_point(state, ~is_flat)
        return state._replace(point=point, status=status)


@dataclass(frozen=True)
class _RowScaledProblem(LeastSquaresProblem):
    equations: Problem
    row_scales: Array

    differentiator = property(lambda self: self.equations.differentiator)

    def compute_residuals(self, w: Array) -> Array:
        # Multiply by the reciprocal, since the gradient of a division could overflow in scale**2.
        return self.equations.evaluate_optimality_residual(w) * (1 / self.row_scales)


@dataclass(frozen=True)
class SumOfSquares(Algorithm):
    """The fallback stage for a system: run `minimizer` on the sum of squared, scaled residuals."""

    minimizer: Algorithm
    may_resume = zeroes_start = True

    def initialize_state(self, inputs: SolverInput, start: Array) -> tuple[Iterate, Any, Array]:
        w = inputs.bounds.clip(start)
        row_scales = sum(_probe_residual_change(inputs.problem, w, get_typical_magnitude(w)))
        row_scales = jnp.where(jnp.isfinite(row_scales) & (row_scales > 0), row_scales, 1)
        inputs = inputs._replace(problem=_RowScaledProblem(inputs.problem, row_scales))
        point, inner, status = self.minimizer.initialize_state(inputs, start)
        return point, (row_scales, inner), status

    def take_step(self, inputs: SolverInput, state: State) -> State:
        return _call_with_row_scales(self.minimizer.take_step, inputs, state)

    def get_damping(self, old: State, new: State) -> Array | float:
        return self.minimizer.get_damping(
            *(x._replace(algorithm_state=x.algorithm_state[1]) for x in (old, new))
        )

    def finalize_state(self, inputs: SolverInput, state: State) -> State:
        has_ended = state.is_pending() | (state.status == Status.UNBOUNDED.value)
        state = _call_with_row_scales(self.minimizer.finalize_state, inputs, state)
        w, (old_scales, inner) = state.point.w, state.algorithm_state
        status = classify_root(inputs, w, inner.trajectory.has_converged, state.status)
        state = state._replace(status=jnp.where(has_ended, status, state.status))

        # Restart if a row scale shrank by _RESCALE_RATIO, unless that scale is near underflow.
        point, carry, initial_status = self.initialize_state(inputs, w)
        has_shrunk = _RESCALE_RATIO * carry[0] < old_scales
        has_shrunk &= carry[0] > np.finfo(w.dtype).tiny ** 0.25
        restarts = has_ended & (status == Status.NO_ROOT.value) & has_shrunk.any()
        return select_tree(restarts, state.record_step(point, carry, initial_status), state)


def _call_with_row_scales(method: Callable[..., State], inputs: SolverInput, state: State) -> State:
    row_scales, inner = state.algorithm_state
    inputs = inputs._replace(problem=_RowScaledProblem(inputs.problem, row_scales))
    state = method(inputs, state._replace(algorithm_state=inner))
    return state._replace(algorithm_state=(row_scales, state.algorithm_state))


def _probe_residual_change(equations: Problem, w: Array, step: Array) -> tuple[Array, Array]:
    """Return the absolute residuals, and their change when the unknowns change by about `step`."""
    values, jvp = equations.differentiator.linearize(equations.evaluate_optimality_residual, w)
    return abs(values), jnp.max(abs(compute_probe_products(equations, jvp, step)), axis=0)


def compute_probe_products(equations: Problem, jvp: LinearMap, step: Array) -> Array:
    """Return `jvp` of PROBE_COUNT pseudorandom vectors, whose entries are at most `step`."""
    create_vector = jax.vmap(lambda seed: step * generate_pseudorandom_vector(step, seed))
    return equations.differentiator.map_tangents(jvp, create_vector(jnp.arange(PROBE_COUNT)))


def classify_root(inputs: SolverInput, w: Array, converged: Array, status: Array) -> Array:
    """Test whether rounding error in the unknowns `w` accounts for every residual."""
    nearby = measure_nearby_residuals(inputs, w)
    # Also accept residuals that are negligible relative to `nearby`, as at a multiple root.
    residuals = abs(inputs.problem.evaluate_optimality_residual(w))
    converged |= jnp.all(residuals <= scales.get_rounding_tolerance(w) * nearby)
    tolerance = termination.get_residual_tolerance(inputs, converged)
    floor = jnp.where(inputs.bounds.is_on_bound(w), 0, _ZERO_MARGIN * get_zero_threshold(inputs.w0))

    def is_within_tolerance(w: Array) -> Array:
        residuals, limits = _probe_residual_change(inputs.problem, w, tolerance * abs(w) + floor)
        return jnp.all((residuals <= limits) & jnp.isfinite(limits))

    # A relative test cannot show that a coordinate converges to 0, so also test 0 itself.
    limit = scales.ACCUMULATED_ERROR_EPSILONS * get_epsilon(w) * get_typical_magnitude(inputs.w0)
    candidates = jnp.stack([w, inputs.bounds.clip(jnp.where(abs(w) <= limit, 0, w))])
    is_root = jnp.any(lax.map(is_within_tolerance, candidates))
    return termination.classify_system_root(is_root, jnp.any(nearby == 0), status)
