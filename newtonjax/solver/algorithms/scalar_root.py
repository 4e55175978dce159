"""The stages for one equation f(x) = 0: plain Newton steps, then Newton steps with a bracket."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from newtonjax.result import Status
from newtonjax.solver import scales, termination
from newtonjax.solver.batch_ops import run_if_any, select_tree
from newtonjax.solver.linalg import get_epsilon
from newtonjax.solver.loop import Algorithm
from newtonjax.solver.probes import measure_nearby_residuals
from newtonjax.solver.scales import enforce_min_step, get_zero_threshold, is_root_step_noise
from newtonjax.solver.state import Iterate, SolverInput, State
from newtonjax.solver.status import NEEDS_FALLBACK, PENDING_TERMINATION_TEST, RUNNING, select_status

_MAX_FAST_STEPS = 30  # The step limit of `ScalarNewton`, which a multiple root typically exceeds.
_MAX_ZERO_WIDTH = 1e-3  # The maximum relative width of an interval of zeros that counts as a root.
_MAX_STEP_FROM_ZERO = 1000  # From a tiny `w0`, a longer Newton step indicates a zero slope at 0.

_MAX_BACKTRACKS = 12  # The number of failed trials before the scan for a sign change begins.
_MAX_BACKTRACK_STEP = 64  # Backtracking cannot sufficiently shorten a step longer than 64 |x|.
_DEFAULT_STEP = 1 / 8  # The step, as a fraction of |x|, if the Newton step or slope is not finite.
_SCAN_TRIAL_COUNT = 220  # The trial limit of the scan for a sign change, which reaches 1e25 |x|.
_SCAN_START = 1 / 16  # The first offset of the scan for a sign change, in sqrt(eps) * |x|.
_MAX_ARITHMETIC_BISECTIONS = 20  # After 20 midpoints, bisect at the median float (<= 64 times).
# The offset of `far_residual`, as a fraction of |x|. An underflowed function is still near 0 there.
_FAR_DISTANCE = 1 / 64
_NOISE_DISTANCES = 2.1 ** np.arange(8)  # Offsets of the noise samples, in sqrt(eps) * |x| / 16.
_NOISE_MARGIN = 8  # The safety factor on the measured noise, which few samples underestimate.
# The bisection count in `_has_underflowed`, enough to distinguish underflow of f from max(x, 0).
_UNDERFLOW_BISECTIONS = 12


class Tangent(NamedTuple):
    """The function's tangent at `x`. Fields are scalars, as a batch of short vectors is slow."""

    x: Array
    value: Array
    slope: Array

    @classmethod
    def from_position(cls, inputs: SolverInput, x: Array) -> Tangent:
        x, residual_fn = inputs.bounds.clip(x[None])[0], inputs.problem.evaluate_optimality_residual
        value, jvp = inputs.problem.differentiator.linearize(lambda x: residual_fn(x[None])[0], x)
        return cls(x, value, jvp(jnp.ones_like(x)))

    @classmethod
    def from_iterate(cls, point: Iterate) -> Tangent:
        return cls(point.w[0], point.value, point.grad[0])

    @property
    def step(self) -> Array:
        return -self.value / self.slope

    @property
    def point(self) -> Iterate:
        return Iterate(self.x[None], self.value, self.slope[None])

    def apply_final_step(self, inputs: SolverInput, converged: Array) -> Iterate:
        x = self.x + jnp.where(converged, self.step, 0)
        return self.point._replace(w=inputs.bounds.clip(x[None]))


def _has_converged(inputs: SolverInput, old: Tangent, new: Tangent) -> Array:
    """Return whether the Newton step from `new` ends within the tolerance of a root."""
    step, x0 = abs(new.step), inputs.w0[0]
    metrics = termination.ConvergenceMetrics(
        is_regular=jnp.isfinite(new.slope) & inputs.bounds.is_feasible(new.x + new.step),
        step_norm=step / (abs(new.x) + get_zero_threshold(x0)),
        contraction_ratio=scales.compute_safe_ratio(step, abs(new.x - old.x)),
        hessian_change=abs(old.slope / new.slope - 1),
        is_within_noise=is_root_step_noise(step, new.x, x0),
        tolerance=termination.get_relative_tolerance(inputs),
    )
    return termination.has_converged(metrics)


def _is_contracting(old: Tangent, new: Tangent) -> Array:
    return abs(new.step) < termination.STAGNATION_RATIO * abs(old.step)


def _may_be_zero_interval(old: Tangent, new: Tangent) -> Array:
    """Return whether `new.value` is 0, possibly on an interval wider than _MAX_ZERO_WIDTH."""
    is_close = (old.value != 0) & (abs(new.x - old.x) <= _MAX_ZERO_WIDTH * abs(new.x))
    return (new.value == 0) & ~is_close


def _is_bad_bracket(inputs: SolverInput, end_values: Array | None = None) -> Array | np.bool_:
    """Return whether both bounds are finite and the function has the same sign at both."""
    if inputs.bounds.lo is None:
        return np.False_
    evaluated = (inputs.problem.evaluate_optimality_residual(end)[0] for end in inputs.bounds)
    lo, hi = evaluated if end_values is None else end_values
    return inputs.bounds.is_finite() & ~(jnp.sign(lo) * jnp.sign(hi) <= 0)


@dataclass(frozen=True)
class ScalarNewton(Algorithm):
    """The fast stage for a scalar root: undamped Newton steps while the step norm decreases."""

    defers_failures = True

    def initialize_state(self, inputs: SolverInput, start: Array) -> tuple[Iterate, Any, Array]:
        line = Tangent.from_position(inputs, start[0])
        is_undefined = inputs.bounds.lo is None and jnp.isnan(line.value)
        is_tiny = (line.x != 0) & (abs(line.x) < scales.MAX_SMALL_START)
        is_unsafe = _is_bad_bracket(inputs) | (is_tiny & (abs(line.step) > _MAX_STEP_FROM_ZERO))
        status = select_status((is_undefined, Status.NON_FINITE), (is_unsafe, NEEDS_FALLBACK))
        return line.point, np.False_, status

    def take_step(self, inputs: SolverInput, state: State) -> State:
        old = Tangent.from_iterate(state.point)
        new = Tangent.from_position(inputs, old.x + enforce_min_step(old.step, old.x))
        is_stalled = ~(_is_contracting(old, new) & (state.steps < _MAX_FAST_STEPS))
        converged = _has_converged(inputs, old, new)
        status = select_status((converged, PENDING_TERMINATION_TEST), (is_stalled, NEEDS_FALLBACK))
        return state.record_step(new.point, _may_be_zero_interval(old, new), status)

    def finalize_state(self, inputs: SolverInput, state: State) -> State:
        is_pending, w = state.is_pending(), state.point.w
        measure = partial(measure_nearby_residuals, inputs, w, probe_count=2)
        nearby = run_if_any(is_pending & state.algorithm_state, measure, jnp.ones_like(w))
        status = termination.classify_regular_point(state, nearby[0] != 0)
        point = Tangent.from_iterate(state.point).apply_final_step(inputs, is_pending)
        return state._replace(point=point, status=status)


@dataclass(frozen=True)
class UnrolledNewton(Algorithm):
    """A fixed number of Newton steps in one kernel, which is the first stage on an accelerator."""

    initial_step_count: int
    is_iterative = False
    defers_failures = True

    def initialize_state(self, inputs: SolverInput, start: Array) -> tuple[Iterate, None, Array]:
        new, is_valid = Tangent.from_position(inputs, start[0]), ~_is_bad_bracket(inputs)
        may_be_flat = new.value == 0
        for _ in range(self.initial_step_count):
            old, new = new, Tangent.from_position(inputs, new.x + enforce_min_step(new.step, new.x))
            may_be_flat |= (old.value != 0) & _may_be_zero_interval(old, new)
            is_valid &= _is_contracting(old, new) | is_root_step_noise(new.step, new.x, start[0])
        is_valid &= ~may_be_flat & _has_converged(inputs, old, new)
        # Without the barrier, XLA would recompute the Newton steps for each output array.
        x = lax.optimization_barrier(jnp.where(is_valid, new.x + new.step, np.nan))
        status = select_status((jnp.isnan(x), NEEDS_FALLBACK), default=PENDING_TERMINATION_TEST)
        return Iterate(x[None], x, x[None]), None, status

    def finalize_state(self, inputs: SolverInput, state: State) -> State:
        return state._replace(status=termination.classify_regular_point(state))


class _BracketState(NamedTuple):
    line: Tangent
    endpoint: Array  # The end of the bracket with the opposite sign to `line.value`, or NaN.
    last_step: Array
    failure_count: Any  # The number of consecutive rejected trials without a sign change.
    initial_residual: Array  # The maximum absolute function value at `w0` and at the bounds.
    has_converged: Any
    step_count: Any  # The number of steps taken by `SafeguardedNewton`.

    def is_bracket_minimal(self) -> Array:
        """Return whether `endpoint` and `line.x` differ by at most about 2 * eps * |line.x|."""
        x, info = self.line.x, np.finfo(self.line.x.dtype)
        return abs(self.endpoint - x) <= 2 * (float(info.eps) * abs(x) + 2 * float(info.tiny))

    def is_newton_step_safe(self, step: Array) -> Array:
        """Return whether `step` is finite and, given a bracket, inside it and <= last_step / 2."""
        fraction = step / (self.endpoint - self.line.x)
        is_inside = (fraction > 0) & (fraction < 1) & (2 * abs(step) <= self.last_step)
        is_valid = (self.failure_count == 0) & jnp.isfinite(step) & jnp.isfinite(self.line.slope)
        return is_valid & (is_inside | jnp.isnan(self.endpoint))

    def select_safeguarded_trial(self, step: Array) -> Array:
        """Return the next x: by bisection given a bracket, else by backtracking, then scanning."""
        (x, _, slope), endpoint, failures = self.line, self.endpoint, self.failure_count
        size, factor = scales.get_typical_magnitude(x), jnp.exp2(-failures.astype(x.dtype))
        is_early = self.step_count < _MAX_ARITHMETIC_BISECTIONS
        middle = jnp.where(is_early, x / 2 + endpoint / 2, _compute_median_float(x, endpoint))
        bisection = jnp.where(failures == 0, middle, x + (middle - x) * factor)

        limit = _MAX_BACKTRACK_STEP * size
        step = jnp.where(failures < 2, step, jnp.clip(step, -limit, limit))
        step = jnp.where(jnp.isfinite(step + slope), step, jnp.copysign(_DEFAULT_STEP * size, x))
        index = (failures - _MAX_BACKTRACKS).astype(x.dtype)
        scan = (1 - 2 * (index % 2)) * size * _SCAN_START * get_epsilon(x) ** 0.5
        step = jnp.where(failures < _MAX_BACKTRACKS, step * factor, scan * jnp.exp2(index / 2))
        return jnp.where(jnp.isnan(endpoint), x + step, bisection)

    def record_trial(self, new: Tangent, converged: Array) -> _BracketState:
        old, has_bracket = self.line, ~jnp.isnan(self.endpoint)
        has_crossed = jnp.where(old.value > 0, new.value < 0, new.value > 0)
        # While scanning, require |value| to halve, since each accepted trial restarts the scan.
        limit = jnp.where(self.failure_count < _MAX_BACKTRACKS, 1, 0.5) * abs(old.value)
        # A trial with the first sign change but a larger |value| is stored as `endpoint` only.
        is_accepted = (abs(new.value) < limit) | converged | (has_bracket & ~jnp.isnan(new.value))
        line = select_tree(is_accepted, new, old)
        endpoint = jnp.where(has_crossed, jnp.where(is_accepted, old.x, new.x), self.endpoint)
        last_step = jnp.where(is_accepted, abs(new.x - old.x), np.inf)
        failures = jnp.where(is_accepted | has_crossed, 0, self.failure_count + 1)
        residual, step_count = self.initial_residual, self.step_count + 1
        return _BracketState(line, endpoint, last_step, failures, residual, converged, step_count)


@dataclass(frozen=True)
class SafeguardedNewton(Algorithm):
    """The fallback stage for a scalar root: Newton steps, with bisection given a bracket.

    Without a bracket, a step must reduce `|value|`. If none does, a scan seeks a sign change.
    """

    zeroes_start = True

    def initialize_state(self, inputs: SolverInput, start: Array) -> tuple[Iterate, Any, Array]:
        if inputs.bounds.lo is None:
            line, is_bad = Tangent.from_position(inputs, inputs.w0[0]), _is_bad_bracket(inputs)
            endpoint, residual = jnp.full_like(line.value, np.nan), abs(line.value)
        else:
            positions = jnp.concatenate([inputs.w0, *inputs.bounds])
            lines = lax.map(partial(Tangent.from_position, inputs), positions)
            line, lo, hi = (Tangent(*(x[i] for x in lines)) for i in range(3))
            is_finite, is_bad = inputs.bounds.is_finite(), _is_bad_bracket(inputs, lines.value[1:])
            for end in lo, hi:
                is_better = (end.value == 0) | jnp.isnan(line.value)
                line = select_tree(is_finite & is_better, end, line)
            endpoint = jnp.where(jnp.sign(lo.value) == jnp.sign(line.value), hi.x, lo.x)
            endpoint = jnp.where(is_finite, endpoint, np.nan)
            residuals = abs(jnp.stack([line.value, lo.value, hi.value]))
            residual = jnp.max(jnp.where(jnp.isfinite(residuals), residuals, 0))
        is_undefined = jnp.isnan(line.value) | (jnp.isinf(line.value) & jnp.isnan(endpoint))
        status = select_status(
            (is_undefined | ~jnp.isfinite(line.x), Status.NON_FINITE),
            (line.value == 0, PENDING_TERMINATION_TEST),
            (is_bad, Status.BAD_BRACKET),
        )
        last_step, zero = jnp.full_like(line.value, np.inf), np.int32(0)
        carry = _BracketState(line, endpoint, last_step, zero, residual, np.False_, zero)
        return line.point, carry, status

    def take_step(self, inputs: SolverInput, state: State) -> State:
        carry, old = state.algorithm_state, state.algorithm_state.line
        step = enforce_min_step(old.step, old.x)
        is_newton = carry.is_newton_step_safe(step)
        select_trial = partial(carry.select_safeguarded_trial, step)
        x = run_if_any((state.status == RUNNING) & ~is_newton, select_trial, old.x + step)
        new = Tangent.from_position(inputs, x)
        converged = is_newton & _has_converged(inputs, old, new)
        carry = carry.record_trial(new, converged)

        line, has_bracket = carry.line, ~jnp.isnan(carry.endpoint)
        zero = get_zero_threshold(inputs.w0[0])
        # Treat x within `zero` of 0 as stationary, since steps relative to |x| never reach 0.
        is_stationary = (line.slope == 0) & (abs(line.x) <= zero)
        is_stationary |= abs(line.step) <= get_epsilon(x) * (abs(line.x) + zero)
        is_stationary &= ~has_bracket & (abs(line.value) < carry.initial_residual)
        has_diverged = scales.has_diverged(inputs, line._replace(value=abs(line.value)).point)
        is_done = converged | (line.value == 0) | carry.is_bracket_minimal() | is_stationary
        status = select_status(
            (is_done, PENDING_TERMINATION_TEST),
            (has_bracket & (carry.failure_count > _MAX_BACKTRACKS), Status.NON_FINITE),
            (~has_bracket & has_diverged, Status.NO_ROOT),
            (carry.failure_count >= _MAX_BACKTRACKS + _SCAN_TRIAL_COUNT, PENDING_TERMINATION_TEST),
        )
        return state.record_step(line.apply_final_step(inputs, converged), carry, status)

    def finalize_state(self, inputs: SolverInput, state: State) -> State:
        carry, status = state.algorithm_state, termination.classify_regular_point(state)
        status = jnp.where(carry.has_converged, status, state.status)
        is_needed = state.is_pending() & (~carry.has_converged | (carry.line.value == 0))
        status = run_if_any(is_needed, partial(_classify_root_candidate, inputs, carry), status)
        return state._replace(status=status)


def _classify_root_candidate(inputs: SolverInput, carry: _BracketState) -> Array:
    line, zero, eps = carry.line, get_zero_threshold(inputs.w0[0]), get_epsilon(inputs.w0)
    near = eps**0.25 * abs(line.x) + zero / eps**0.5  # The offset of `near_residual`.
    far = _FAR_DISTANCE * (abs(line.x) + zero / eps)
    tiny = eps**0.5 * abs(line.x) / scales.ROUNDING_ERROR_EPSILONS + zero
    tiny *= _NOISE_DISTANCES.astype(zero.dtype)
    offsets = jnp.concatenate([jnp.stack([-near, near, -far, far]), tiny, -tiny])
    lines = lax.map(partial(Tangent.from_position, inputs), line.x + offsets)
    trapezoidal = (lines.slope + line.slope) * (lines.x - line.x) / 2
    errors = abs(lines.value - line.value - trapezoidal)[4:].reshape(2, -1)
    metrics = termination.ScalarRootMetrics(
        residual=abs(line.value),
        near_residual=jnp.nanmax(abs(lines.value[:2])),
        far_residual=jnp.min(abs(lines.value[2:4])),
        initial_residual=carry.initial_residual,
        noise=_NOISE_MARGIN * jnp.min(jnp.max(errors, axis=1)),  # Use the smoother side of x.
        step_norm=abs(line.step) / (abs(line.x) + zero),
        has_sign_change=carry.is_bracket_minimal(),
        is_flat=measure_nearby_residuals(inputs, line.x[None])[0] == 0,
        has_underflowed=_has_underflowed(inputs, line),
    )
    return termination.classify_scalar_root(metrics)


def _has_underflowed(inputs: SolverInput, line: Tangent) -> Array:
    """Return whether the function underflows between `inputs.w0` and the root `line.x`."""

    def bisect_interval(_: Array, ends: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        nonzero_x, zero_x, last_value = ends
        x, value, _ = Tangent.from_position(inputs, nonzero_x / 2 + zero_x / 2)
        return select_tree(value == 0, (nonzero_x, x, last_value), (x, zero_x, value))

    ends = inputs.w0[0], line.x, jnp.full_like(line.x, np.inf)
    last_value = lax.fori_loop(0, _UNDERFLOW_BISECTIONS, bisect_interval, ends)[2]
    return (line.slope == 0) & (abs(last_value) < np.finfo(line.x.dtype).tiny ** 0.5)


def _compute_median_float(a: Array, b: Array) -> Array:
    """Return the median of all the floating-point numbers between `a` and `b`."""
    dtype = jnp.int32 if a.dtype == jnp.float32 else jnp.int64
    i, j = (lax.bitcast_convert_type(abs(x), dtype) * jnp.sign(x).astype(dtype) for x in (a, b))
    rank = (i >> 1) + (j >> 1) + (i & j & 1)
    return lax.bitcast_convert_type(abs(rank), a.dtype) * jnp.sign(rank).astype(a.dtype)
