"""The termination tests. Only this module, `degeneracy` and `constrained` return CONVERGED.

| Metrics              | Test                                   | Accepts                        |
|----------------------|----------------------------------------|--------------------------------|
| `ConvergenceMetrics` | `has_converged`                        | a regular minimum or root      |
| `DegeneracyMetrics`  | `degeneracy.classify_degenerate_point` | any smooth minimum             |
| Newton step          | `classify_kkt_point`                   | a penalized minimum            |
| `ScalarRootMetrics`  | `classify_scalar_root`                 | any root of one equation       |
| residuals            | `classify_system_root`                 | any root of a system           |

`has_converged` ends nearly every solve. The minimizers call it through `check_termination`.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from newtonjax.result import Status
from newtonjax.solver import scales
from newtonjax.solver.linalg import get_epsilon
from newtonjax.solver.problem import PenalizedProblem
from newtonjax.solver.scales import Reduction, get_cbrt_epsilon, get_sqrt_epsilon
from newtonjax.solver.state import Iterate, SolverInput, State
from newtonjax.solver.status import (
    NEEDS_FALLBACK,
    PENDING_TERMINATION_TEST,
    decode_status,
    select_status,
)

# The maximum `hessian_change` at convergence. Kantorovich's theorem requires less than 0.5, and
# near a singular point (x**3 at 0, exp(-x)) `hessian_change` is 0.5 or more.
MAX_HESSIAN_CHANGE = 0.2
STAGNATION_RATIO = 0.9  # The steps stagnate if step norm / previous step norm reaches this ratio.
FAST_CONTRACTION_RATIO = 0.5  # Below this `contraction_ratio`, later steps sum to < the last.
MAX_SOLUTION_STEP = 1 / 256  # The maximum relative Newton step at a point accepted as a minimum.
_MAX_LOCAL_DISTANCE = 0.3  # Over a larger relative distance, the Hessian may have become singular.
# The floor on `rate` in `has_converged_if_convex`, as quasi-Newton steps rarely contract faster.
_MIN_QUASI_NEWTON_RATIO = 1 / 16
# The cap on `tol`. A larger `tol` would accept exp(-x), whose steps of 1 are small at x = 1000.
_MAX_TOL = 1e-3
_TOL_MARGIN = 32  # `tol` is divided by this margin, since `parameter_scale` can exceed |w|.
# A simulator or a costly function has a rounding error of about eps**(3/4), so that is its default.
_COSTLY_DIGIT_FRACTION = 3 / 4
# Normally contraction_ratio / hessian_change is about 1/2. A ratio below this indicates noise.
_MIN_CONTRACTION_FRACTION = 1 / 256
# If `pivots * w**2 / |point.value|` is below this ratio, rounding error may have determined `w`.
_MIN_SENSITIVITY = 1 / 4
# If the exact Newton step exceeds the approximate one by this factor, the approximation is wrong.
_MAX_EXACT_STEP_RATIO = 8
# Residuals need only the relative accuracy eps**(2/3), since ill-conditioning amplifies roundoff.
_RESIDUAL_DIGIT_FRACTION = 2 / 3
_RESIDUAL_EPSILONS = 4  # The assumed relative rounding error of the unknowns, in machine epsilons.
# The minimum `near_residual / residual` at a scalar root. A discontinuity has a lower ratio.
_MIN_RESIDUAL_INCREASE = 4

type Scalar = Array | float


def get_relative_tolerance(inputs: SolverInput, is_costly: bool = False) -> Scalar:
    floor, tol = scales.get_rounding_tolerance(inputs.w0), inputs.tol
    if is_costly or inputs.problem.is_adaptive:
        floor = get_epsilon(inputs.w0) ** _COSTLY_DIGIT_FRACTION
    return floor if tol is None else jnp.maximum(floor, jnp.minimum(tol, _MAX_TOL) / _TOL_MARGIN)


class ConvergenceMetrics(NamedTuple):
    """A Newton step, compared with the previous step. For a root, the Hessian is the Jacobian."""

    is_regular: Any  # Whether the step is undamped, with a positive definite or nonsingular matrix.
    step_norm: Array  # The infinity norm of the step, relative to the parameter scales.
    contraction_ratio: Array  # step_norm / the norm of the previous step.
    hessian_change: Array  # The relative change in the Hessian over the previous step.
    is_within_noise: Array  # Rounding error in the gradient could cause the step.
    tolerance: Scalar  # The relative tolerance on `w`, from `get_relative_tolerance`.


def is_step_negligible(step_norm: Array, tolerance: Scalar) -> Array:
    """Return whether the error after a Newton step, about `step_norm**2`, is within tolerance."""
    return step_norm**2 <= tolerance


def has_converged(
    metrics: ConvergenceMetrics, is_quadratic: bool = True, is_hessian_exact: bool = True
) -> Array:
    """Return whether the step ends within the tolerance of a regular solution.

    If the Hessian changes little over this step and the previous one, a solution lies within two
    steps (Kantorovich), and only rounding error can stop the steps from shrinking.
    """
    is_regular, step_norm, contraction, change, is_within_noise, tolerance = metrics
    is_stable = change * jnp.maximum(contraction, 1) <= MAX_HESSIAN_CHANGE
    error = step_norm * contraction
    if is_quadratic:
        error *= jnp.maximum(contraction, change) if is_hessian_exact else change
    is_accurate = is_step_negligible(step_norm, tolerance) & (error <= tolerance)
    is_at_noise_floor = is_within_noise & (contraction >= STAGNATION_RATIO)
    return is_regular & is_stable & (is_accurate | is_at_noise_floor)


class TerminationOptions(NamedTuple):
    is_quadratic: bool  # Whether the final step is an exact Newton step, which squares the error.
    max_stall_count: int  # The limit on consecutive trials without progress.
    max_step_count: int | None  # The step limit of this algorithm, in addition to `max_steps`.
    limit_status: int  # The status on reaching `max_stall_count` or `max_step_count`.
    is_hessian_exact: bool = True  # If False, `hessian_change` predicts the error after the step.


class IterationMetrics(NamedTuple):
    """The result of one trial step. A flag that a stage does not compute is False."""

    convergence: ConvergenceMetrics
    stall_count: Array
    step_count: Array
    has_diverged: Array | bool = False
    needs_fallback: Array | bool = False  # Whether this algorithm failed, so a fallback must run.
    is_step_exhausted: Array | bool = False  # Further trials cannot change `w`.


def check_termination(
    metrics: IterationMetrics, options: TerminationOptions
) -> tuple[Array, Array]:
    """Return the status after a trial of any minimizer, and the result of `has_converged`."""
    converged = has_converged(metrics.convergence, options.is_quadratic, options.is_hessian_exact)
    is_at_limit = metrics.stall_count >= options.max_stall_count
    if options.max_step_count is not None:
        is_at_limit |= metrics.step_count >= options.max_step_count
    status = select_status(
        (metrics.has_diverged, Status.UNBOUNDED),
        (metrics.needs_fallback, NEEDS_FALLBACK),
        (converged, PENDING_TERMINATION_TEST),
        (is_at_limit, options.limit_status),
        (metrics.is_step_exhausted, options.limit_status),
    )
    return status, converged


def is_factorization_reusable(contraction_ratio: Array, distance: Array) -> Array:
    """Return whether `contraction_ratio` and `distance` are small enough to reuse a Hessian."""
    return (contraction_ratio < FAST_CONTRACTION_RATIO) & (distance <= _MAX_LOCAL_DISTANCE)


def has_converged_if_convex(step_norm: Array, ratio: Array, distance: Array, tol: Scalar) -> Array:
    """Return whether steps that reuse a Hessian have converged, given the contraction `ratio`."""
    rate = jnp.maximum(jnp.maximum(ratio, distance), _MIN_QUASI_NEWTON_RATIO)
    return is_factorization_reusable(ratio, distance) & (step_norm * rate <= tol)


def is_decrease_consistent(
    metrics: ConvergenceMetrics, reduction: Reduction, noise: Array, was_newton_step: Any = True
) -> Array:
    """Return whether the previous step fits a smooth function with correct derivatives.

    The actual and trapezoidal reductions must agree to within the change in the Hessian. Also, an
    exact Newton step over which the Hessian changes cannot end at a stationary point.
    """
    is_regular, step_norm, contraction, change, _, tolerance = metrics
    max_error = (change + contraction + get_sqrt_epsilon(change)) * abs(reduction.linear) + noise
    # If hessian_change > 1, the trapezoidal estimate of the reduction is unreliable.
    is_mismatch = (change <= 1) & (abs(reduction.actual - reduction.trapezoidal) > max_error)
    is_abrupt = contraction < _MIN_CONTRACTION_FRACTION * change
    is_spurious = (is_abrupt & (change > _MIN_CONTRACTION_FRACTION)) | (change > MAX_HESSIAN_CHANGE)
    is_spurious &= was_newton_step & is_step_negligible(step_norm, tolerance)
    return ~(is_regular & (is_mismatch | is_spurious))


def has_objective_increased(reduction: Reduction, step_norm: Array) -> Array:
    """Return whether the objective rose over a long step, so that its noise was overestimated."""
    max_increase = get_cbrt_epsilon(step_norm) * reduction.value_magnitude
    return (step_norm > _MAX_LOCAL_DISTANCE) & (reduction.actual < -max_increase)


def verify_minimum(inputs: SolverInput, point: Iterate, pivots: Array) -> Array | bool:
    """Return False if the gradient may be zero only because of rounding error.

    A false zero can occur if |w| is far larger than |w0| but barely affects the objective, or if
    `w` is still near a tiny `w0`, where curvature changes the objective by less than roundoff.
    """
    if inputs.problem.convex:
        return True
    w, w0, value = point.w, inputs.w0, abs(point.value)
    has_grown = abs(w) > scales.LARGE_GROWTH_RATIO * scales.get_typical_magnitude(w0)
    is_insensitive = pivots * w**2 < _MIN_SENSITIVITY * value
    size = jnp.maximum(abs(w), abs(w0))
    resolution = get_epsilon(size) * value + scales.get_underflow_threshold(size)
    is_unresolved = (w0 != 0) & (size < scales.MAX_SMALL_START) & (pivots * size**2 <= resolution)
    return ~jnp.any((has_grown & is_insensitive) | is_unresolved)


def verify_large_minimum(inputs: SolverInput, point: Iterate, diagonal: Array) -> Array | bool:
    """Run `verify_minimum` for thousands of parameters, each with a small effect on the value.

    Among so many, some entries of `w0` are small by chance, so each counts as at least the mean.
    """
    start = jnp.maximum(abs(inputs.w0), jnp.mean(abs(inputs.w0)))
    return verify_minimum(inputs._replace(w0=start), point, diagonal / get_sqrt_epsilon(diagonal))


def verify_exact_step(inputs: SolverInput, is_regular: Array, step_norm: Array) -> Array:
    """Return whether the exact Hessian's step confirms convergence with an approximate Hessian."""
    tolerance = get_relative_tolerance(inputs)
    return is_regular & is_step_negligible(step_norm / _MAX_EXACT_STEP_RATIO, tolerance)


def classify_regular_point(state: State, is_verified: Any = np.True_) -> Array:
    """Replace PENDING_TERMINATION_TEST by CONVERGED if `is_verified`, else by NEEDS_FALLBACK."""
    is_pending = state.is_pending()
    cases = (is_pending & is_verified, Status.CONVERGED), (is_pending, NEEDS_FALLBACK)
    return select_status(*cases, default=state.status)


def is_subgradient_negligible(problem: PenalizedProblem, point: Iterate, tol: Scalar) -> Array:
    """Return for each coordinate whether its subgradient is negligible relative to its penalty.

    The penalty bounds the distance to the minimum. On a convex function, such coordinates can
    therefore reduce the objective value only negligibly, even if the Hessian is singular.
    """
    scale = abs(point.value) + problem.l2 @ point.w**2
    slope = jnp.sqrt(problem.l2 * scale / point.w.size) + (0 if problem.l1 is None else problem.l1)
    fraction = jnp.maximum(get_cbrt_epsilon(point.w), tol**0.5)
    return problem.convex & (abs(point.grad) < fraction * slope)


def classify_kkt_point(step_norm: Array, converged: Array) -> Array:
    """Return CONVERGED if the Newton step of the KKT violators is within tolerance, else STALLED.

    `step_norm` is the norm of that step, or NaN if the Hessian of those coordinates is not positive
    definite. The tolerance is looser if `converged`.
    """
    is_short = step_norm <= get_cbrt_epsilon(step_norm)
    is_minimum = is_short | (converged & (step_norm <= MAX_SOLUTION_STEP))
    return select_status((is_minimum, Status.CONVERGED), default=Status.STALLED)


class ScalarRootMetrics(NamedTuple):
    """Measurements of the function f around the final point x of a search for f(x) = 0."""

    residual: Array  # |f(x)|.
    near_residual: Array  # The larger |f| at the two points x ± eps**(1/4) * |x|.
    far_residual: Array  # The smaller |f| at x ± (about `scalar_root._FAR_DISTANCE` * |x|).
    initial_residual: Array  # The largest |f| at the initial point and the bounds.
    noise: Array  # The change in f that its slope does not explain, over steps of sqrt(eps) * |x|.
    step_norm: Array  # The norm of the Newton step, relative to the parameter scale.
    has_sign_change: Array  # Whether f changes sign within 2 * eps * |x| of the final point x.
    is_flat: Array  # Whether f is exactly 0 at the distance of `far_residual` on either side.
    has_underflowed: Array  # Whether f underflows between the initial point and x.


def classify_scalar_root(metrics: ScalarRootMetrics) -> Array:
    """Return the status, distinguishing a root from a sign change at a pole or a discontinuity.

    Without a sign change, a small `step_norm` is insufficient: an infinite derivative gives one.
    """
    residual, near, far, initial, noise, step_norm, has_sign_change, is_flat, underflows = metrics
    fraction = get_sqrt_epsilon(residual)
    is_steep = step_norm <= fraction  # The residual is small relative to the slope.
    has_decreased = residual <= jnp.where(is_steep, 1, fraction) * initial
    is_minimum = near >= jnp.where(is_steep, 1, _MIN_RESIDUAL_INCREASE) * residual
    is_crossing = has_sign_change & ((has_decreased & is_minimum) | (residual <= fraction * far))
    is_tangent = (step_norm <= scales.get_rounding_tolerance(near)) & (residual <= fraction * near)
    is_small = (residual <= fraction * jnp.maximum(far, initial)) & (residual <= noise)
    is_noisy_zero = is_small & (far >= _MIN_RESIDUAL_INCREASE * residual)  # E.g. a double root.
    is_root = (is_crossing | is_tangent | is_noisy_zero) & ~jnp.isinf(far)
    is_root = jnp.where(residual == 0, ~(is_flat & underflows), is_root)
    cases = (is_root & is_flat, Status.UNDETERMINED), (is_root, Status.CONVERGED)
    return select_status(*cases, default=Status.NO_ROOT)


def get_residual_tolerance(inputs: SolverInput, converged: Array) -> Array:
    """Return the relative change in the unknowns that may account for a system's residuals.

    The tolerance is looser if `converged`, since a non-root then has clearly nonzero residuals.
    """
    eps = get_epsilon(inputs.w0)
    loose = eps**_RESIDUAL_DIGIT_FRACTION + _TOL_MARGIN * get_relative_tolerance(inputs)
    return jnp.where(converged, loose, _RESIDUAL_EPSILONS * eps).astype(inputs.w0.dtype)


def classify_system_root(is_within_tolerance: Array, is_flat: Array, status: Array) -> Array:
    """Convert the `status` of a least-squares solve to that of the system of equations.

    If an equation `is_flat`, the root is not isolated or is the limit of an asymptote.
    """
    code = decode_status(status)[0]
    stop_codes = PENDING_TERMINATION_TEST, Status.CONVERGED, Status.STALLED, Status.UNDETERMINED
    is_stationary = jnp.any(code == np.array(stop_codes, np.int32))
    has_ended = is_stationary | (code == Status.UNBOUNDED.value)
    return select_status(
        (has_ended & is_within_tolerance & ~is_flat, Status.CONVERGED),
        (is_stationary & is_within_tolerance, Status.UNDETERMINED),
        (has_ended, Status.NO_ROOT),
        default=status,
    )
