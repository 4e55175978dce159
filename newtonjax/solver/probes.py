"""Evaluations of the objective around a point: its noise, line searches and profile paths."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from newtonjax.solver import scales
from newtonjax.solver.batch_ops import select_tree
from newtonjax.solver.linalg import generate_pseudorandom_vector, get_epsilon
from newtonjax.solver.scales import Reduction, get_typical_magnitude
from newtonjax.solver.state import Bounds, Iterate, SolverInput
from newtonjax.solver.subproblems.damped import DampedModel

NOISE_MARGIN = 4  # The safety factor on measured rounding error, which few samples underestimate.
_NOISE_SAMPLE_COUNT = 4  # The number of pairs of opposite perturbations in `measure_roundoff`.
_SEARCH_GROWTH = 4  # The ratio between consecutive distances in a line search.
# A line is one-sided if the objective increases within the relative distance _NEAR_DISTANCE in one
# direction, and not within _MAX_DISTANCE in the other.
_NEAR_DISTANCE, _MAX_DISTANCE = 4, 64
_PERTURBATION = 1 / 4  # The relative change in a parameter that tests whether it is identifiable.
_MAX_CANDIDATE_COUNT = 100  # Limits the identifiability tests, which cost two evaluations each.
# The offsets from `w`, relative to |w|, at which a residual is tested for being identically 0.
# A residual rounds to 0 only within 1/64 of a root. At 1/16, rounding cannot hide a flat region.
_FLATNESS_DISTANCES = np.array([-1 / 64, 1 / 64, -1 / 16, 1 / 16])

# A profile multiplies or divides a parameter by up to 2**PROFILE_LENGTH. The limit on the divisor
# is larger by the factor |w / w0|.
PROFILE_LENGTH = 6
_MIN_PROFILE_UNIT = 1 / 8  # The minimum scale of a profile step, relative to the parameter's size.
# A `ProfileState.stride` below this limit means that the objective increases along the path.
_MIN_PROFILE_STRIDE = 1 / 32
_MAX_PROFILE_POINTS = 60  # Limits the trial points, and so the cost, of a strongly curved profile.
_MAX_INNER_STEPS = 30  # The step limit of the minimization at each point of a profile.
_DAMPING_FACTOR = 10  # The damping is divided by 10 after an accepted step, else multiplied by 100.
_MIN_DAMPING_EXPONENT = 3 / 4  # The damping is at least eps**0.75, to exceed eigenvalue roundoff.


def measure_roundoff(inputs: SolverInput, point: Iterate, diagonal: Array) -> tuple[Array, Array]:
    """Estimate the rounding noise in the objective value, and in the gradient (a row per sample).

    Noise is the deviation from a quadratic over relative steps of about cbrt(eps) from `point.w`.
    Including the quadratic part would let one large parameter loosen the tolerances of the others.
    """
    w, is_on_bound = point.w, inputs.bounds.is_on_bound
    tolerance = scales.get_rounding_tolerance(w)
    scale = scales.compute_curvature_scale(point.value, diagonal)
    scale = jnp.fmin(scale, w * w / scale)  # Small curvature does not bound the cubic terms.
    # Use the largest radius with negligible cubic terms, to detect cancellation as in 1 - exp(x).
    radius = scales.get_cbrt_epsilon(w) / NOISE_MARGIN * scale + tolerance * abs(w)
    radius = jnp.where(is_on_bound(w - radius) | is_on_bound(w + radius), 0, radius)

    def sample_noise(index: Array) -> tuple[Array, Array]:
        step = jnp.where(index % 2 == 0, radius, -radius)
        step *= generate_pseudorandom_vector(w, index // 2)
        sample = Iterate.from_parameters(inputs, w + step)
        reduction = Reduction.from_points(point, sample)
        return reduction.actual - reduction.trapezoidal, sample.grad - point.grad

    values, grads = lax.map(sample_noise, np.arange(2 * _NOISE_SAMPLE_COUNT, dtype=np.uint32))
    values, grads = (jnp.where(jnp.isfinite(x), x, 0) for x in (values, grads[::2] + grads[1::2]))
    floor = tolerance * abs(point.value) + scales.get_underflow_threshold(w)
    return NOISE_MARGIN * jnp.max(abs(values)) + (floor + inputs.problem.resolution), grads


def measure_nearby_residuals(inputs: SolverInput, w: Array, probe_count: int = 4) -> Array:
    """Return each equation's minimum |residual| over `probe_count` points near `w`."""
    size = abs(w) + jnp.minimum(get_typical_magnitude(inputs.w0), 1)
    size *= 1 + generate_pseudorandom_vector(w) / 4

    def evaluate_residuals(distance: Array) -> Array:
        is_outside = inputs.bounds.is_on_bound(w + distance * size)
        probe = inputs.bounds.clip(w + jnp.where(is_outside, -distance, distance) * size)
        residuals = abs(inputs.problem.evaluate_optimality_residual(probe))
        return jnp.where(jnp.any(probe != w), residuals, np.inf)

    distances = _FLATNESS_DISTANCES[:probe_count].astype(w.dtype)
    return jnp.nanmin(lax.map(evaluate_residuals, distances), axis=0)


def is_curvature_negligible(diagonal: Array, size: Array, noise: Array) -> Array:
    """Return for each parameter whether `diagonal` changes the objective by less than `noise`."""
    return diagonal * (_PERTURBATION * size) ** 2 <= NOISE_MARGIN * noise


def create_rays(directions: Array, size: Array, is_free: Array) -> Array:
    """Return ±`directions`, each scaled so that some free parameter changes by its `size`."""
    rays = jnp.where(is_free[None], directions / size[None], 0)
    rays = rays / jnp.max(abs(rays), axis=1, keepdims=True)
    rays = jnp.where(jnp.isnan(rays), 0, rays)
    return jnp.concatenate([rays, -rays]) * size[None]


class _LineState(NamedTuple):
    best_value: Array  # The lowest sampled objective value, ignoring decreases within the noise.
    best_w: Array
    distance: Array  # The distance of the next probe or, if `is_done`, where the search stopped.
    is_done: Array


class ProfileState(NamedTuple):
    w: Array
    tangent: Array
    length: Any  # log2 of the factor by which the profiled parameter has changed.
    stride: Any
    best_value: Array  # The lowest sampled objective value, ignoring decreases within the noise.
    best_w: Array
    point_count: Any

    @property
    def has_objective_increase(self) -> Array:
        return self.stride < _MIN_PROFILE_STRIDE


class Neighborhood(NamedTuple):
    """Searches near `point` for a lower objective value, ignoring differences below `noise`."""

    inputs: SolverInput
    point: Iterate
    size: Array

    def run_line_searches(self, rays: Array, noise: Array, is_needed: Array) -> tuple[Array, ...]:
        """Return each ray's minimizer and minimum, and whether any line increases on one side only.

        A search stops when the objective increases, so it cannot reach another local minimum.
        """
        inputs, point, size = self
        eps, clip = get_epsilon(size), inputs.bounds.clip
        first_distance = eps * jnp.min(get_typical_magnitude(point.w) / size + eps)

        def run_line_search(ray: Array) -> _LineState:
            def evaluate_line_trial(line: _LineState) -> _LineState:
                w = clip(point.w + line.distance * ray)
                value, error = inputs.problem.compute_value(w), noise * (1 + line.distance)
                is_lower = (value < line.best_value - error) & jnp.isfinite(value)
                is_blocked = jnp.all(clip(w + ray) == w) & jnp.any(ray != 0)
                has_ended = ~(value <= line.best_value + error) | is_blocked
                distance = jnp.where(has_ended, line.distance, _SEARCH_GROWTH * line.distance)
                best = select_tree(is_lower, (value, w), line[:2])
                return _LineState(*best, distance, has_ended | (distance > _MAX_DISTANCE))

            start = _LineState(point.value, point.w, first_distance, ~is_needed)
            return lax.while_loop(lambda line: ~line.is_done, evaluate_line_trial, start)

        lines = lax.map(run_line_search, rays)
        sides = lines.distance.reshape(2, -1)
        is_one_sided = (sides.max(axis=0) > _MAX_DISTANCE) & (sides.min(axis=0) <= _NEAR_DISTANCE)
        return lines.best_w, lines.best_value, is_one_sided.any()

    def find_nonidentifiable_parameter(self, candidates: Array, noise: Array) -> Array:
        """Return the index of a candidate that changes the objective by at most `noise`, or -1."""
        problem, bounds, (_, point, size) = self.inputs.problem, self.inputs.bounds, self

        def check_parameter(search: tuple[Array, Array]) -> tuple[Array, Array]:
            index = jnp.argmax(search[0]).astype(np.int32)
            step = jnp.where(np.arange(size.size, dtype=np.int32) == index, _PERTURBATION * size, 0)
            ends = jnp.stack([bounds.clip(point.w + x) for x in (step, -step)])
            is_flat = jnp.all(abs(lax.map(problem.compute_value, ends) - point.value) <= noise)
            return search[0] & (step == 0) & ~is_flat, jnp.where(is_flat, index, -1)

        candidates &= jnp.cumsum(candidates, dtype=np.int32) <= _MAX_CANDIDATE_COUNT
        return lax.while_loop(lambda x: x[0].any(), check_parameter, (candidates, jnp.int32(-1)))[1]

    def compute_profile(self, direction: Array, noise: Array, is_needed: Array) -> ProfileState:
        """Trace two paths of constant objective value: [0] as |w| grows, and [1] as |w| shrinks.

        The parameter that changes fastest along `direction` is repeatedly multiplied or divided,
        and the objective is minimized over the other parameters.
        """
        inputs, point, size = self
        w, unit = point.w, jnp.maximum(abs(point.w), _MIN_PROFILE_UNIT * size)
        is_profiled = jnp.arange(w.size) == jnp.argmax(abs(direction) / unit)
        lo, hi = (-np.inf, np.inf) if inputs.bounds.lo is None else inputs.bounds

        def get_profiled_entry(vector: Array) -> Array:
            return jnp.sum(jnp.where(is_profiled, vector, 0))

        def trace_profile_path(sign: Array, max_length: Array) -> ProfileState:
            def extend_profile_path(path: ProfileState) -> ProfileState:
                length = path.length + path.stride
                target = w + jnp.where(w < 0, -unit, unit) * (jnp.exp2(sign * length) - 1)
                box = Bounds(*(jnp.where(is_profiled, target, x) for x in (lo, hi)))
                guess = box.clip(path.w + path.tangent * get_profiled_entry(target - path.w))
                new = _minimize_on_slice(inputs._replace(bounds=box), guess, path.best_value, noise)
                error = noise * jnp.exp2(jnp.maximum(sign * length, 0))
                is_flat = (new.value <= path.best_value + error) & inputs.bounds.is_feasible(new.w)
                is_lower = is_flat & (new.value < path.best_value - error)
                tangent = (new.w - path.w) / get_profiled_entry(new.w - path.w)
                kept = select_tree(is_flat, (new.w, tangent, length), path[:3])
                stride = jnp.where(is_flat, jnp.minimum(2 * path.stride, 1), path.stride / 4)
                best = select_tree(is_lower, (new.value, new.w), (path.best_value, path.best_w))
                return ProfileState(*kept, stride, *best, path.point_count + 1)

            def should_extend_path(path: ProfileState) -> Array:
                is_short = (path.length < max_length) & (path.point_count < _MAX_PROFILE_POINTS)
                return is_needed & is_short & ~path.has_objective_increase

            one, tangent = np.ones((), w.dtype), direction / get_profiled_entry(direction)
            start = ProfileState(w, tangent, 0 * one, one / 2, point.value, w, np.int32(0))
            return lax.while_loop(should_extend_path, extend_profile_path, start)

        growth = jnp.maximum(get_profiled_entry(abs(w) / get_typical_magnitude(inputs.w0)), 1)
        max_lengths = PROFILE_LENGTH + np.array([0, 1], w.dtype) * jnp.log2(growth)
        return lax.map(lambda x: trace_profile_path(*x), (np.array([1, -1], w.dtype), max_lengths))


class _DescentState(NamedTuple):
    point: Iterate
    hessian: Array
    step: Array
    damping: Any
    step_count: Any


def _minimize_on_slice(inputs: SolverInput, w: Array, target_value: Array, noise: Array) -> Iterate:
    """Minimize from `w` within the bounds, always with damping, as the Hessian may be singular."""
    min_damping = np.array(get_epsilon(w) ** _MIN_DAMPING_EXPONENT, w.dtype)

    def take_step(state: _DescentState) -> _DescentState:
        w = inputs.bounds.clip(state.point.w + state.step)
        value, grad, hessian, _ = inputs.problem.evaluate_quadratic_model(w)
        is_lower, damping = value < state.point.value, state.damping
        point, hessian = select_tree(is_lower, (Iterate(w, value, grad), hessian), state[:2])
        damping = jnp.where(is_lower, damping / _DAMPING_FACTOR, damping * _DAMPING_FACTOR**2)
        model = DampedModel.from_hessian(inputs, point, hessian, jnp.maximum(damping, min_damping))
        # With a large damping factor, a small Newton decrement does not imply a minimum.
        is_reliable = (value <= target_value + noise / 4) | (damping <= min_damping**0.5)
        is_done = is_lower & is_reliable & (4 * abs(model.decrement) <= noise)
        step_count = jnp.where(is_done, _MAX_INNER_STEPS, state.step_count + 1)
        return _DescentState(point, hessian, model.step, model.damping.factor, step_count)

    point, identity = Iterate(w, np.array(np.inf, w.dtype), w), jnp.eye(w.size, dtype=w.dtype)
    start = _DescentState(point, identity, jnp.zeros_like(w), min_damping, np.int32(0))
    return lax.while_loop(lambda x: x.step_count < _MAX_INNER_STEPS, take_step, start).point
