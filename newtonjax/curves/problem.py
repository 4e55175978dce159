"""The optimization problem for one curve: its losses, and the covariance of its solution."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from newtonjax.curves.models import CurveModel, evaluate_model
from newtonjax.objectives.base import BindContext, TracedProblem
from newtonjax.objectives.preparation import build_problem_instance, build_solver_options
from newtonjax.runtime.derivatives import solve_instance
from newtonjax.runtime.plan import Backend
from newtonjax.solver import linalg
from newtonjax.solver.problem import LeastSquaresProblem, QuadraticModel


class _RobustLoss(NamedTuple):
    rho: Callable[[Array], Array]  # SciPy's loss ρ(z), where z = (residual / f_scale) ** 2.
    # Ratio of the kernel bandwidth to a residual quantile, tuned for confidence interval coverage.
    bandwidth_factor: float
    decay_exponent: int  # For a small f_scale, mean curvature ∝ (f_scale / noise) ** this value.
    # The covariance is NaN if bandwidth / f_scale exceeds max_bandwidth_ratio.
    max_bandwidth_ratio: float = jnp.inf


# Maximum kernel bandwidth / f_scale for a nonconvex loss, above which the loss has many local
# minima. In simulations, a lower limit accepts mostly the fits that underestimate the noise.
_MAX_NONCONVEX_BANDWIDTH_RATIO = 4.0
_ROBUST_LOSSES = {
    "soft_l1": _RobustLoss(lambda z: 2 * z / (jnp.sqrt(1 + z) + 1), 0.6, 1),
    "huber": _RobustLoss(
        lambda z: jnp.where(z <= 1, z, 2 * jnp.sqrt(jnp.where(z <= 1, 1, z)) - 1), 1.0, 1
    ),
    "cauchy": _RobustLoss(jnp.log1p, 1.25, 2, _MAX_NONCONVEX_BANDWIDTH_RATIO),
    "arctan": _RobustLoss(jnp.arctan, 2.0, 3, _MAX_NONCONVEX_BANDWIDTH_RATIO),
}
LOSS_NAMES = ("linear", *_ROBUST_LOSSES, "poisson")

_MIN_WEIGHT_FRACTION = 1 / 8  # Minimum Hessian weight of a point, relative to its IRLS weight.
# The kernel window covers the fraction _HALL_SHEATHER_FACTOR / cbrt(n) of the n residuals.
_HALL_SHEATHER_FACTOR = 2.0
# Maximum fraction of residuals in the kernel window, so that up to 40% may be outliers.
_MAX_WINDOW_FRACTION = 0.6
_BISECTION_STEPS = 14  # Gives `_find_order_statistic` a 0.5% error for values up to 1e30.
_LIVE_JACOBIAN_COUNT = 3  # Jacobian-sized arrays in memory while the covariance is computed.


class CurveFitOptions(NamedTuple):
    model: CurveModel
    loss: str
    f_scale: float
    absolute_sigma: bool
    tol: float
    max_steps: int
    backend: Backend
    progress: bool | None


class CurveEstimate(NamedTuple):
    params: Any  # The last iterate, regardless of status.
    covariance: Any
    chi_square: Any
    n_used: Any
    degrees_of_freedom: Any  # For Student's t intervals; infinite if the dispersion is known.
    status: Any


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class CurveProblem(TracedProblem, LeastSquaresProblem):
    y: Array  # NaN marks a missing point.
    # Standard deviations or a covariance. `prepare_data` stores 1 / sigma, or the inverse Cholesky
    # factor of the covariance.
    sigma: Array | None
    f_scale: Array
    loss: str = field(metadata={"static": True})

    def prepare_data(self, dtype: Any) -> tuple[CurveProblem, Array]:
        sigma, is_used = self.sigma, ~jnp.isnan(self.y)
        is_valid = ~jnp.any(jnp.isinf(self.y) | ((self.y < 0) & (self.loss == "poisson")))
        if sigma is not None and sigma.ndim == 2:
            sigma = linalg.compute_inverse_cholesky(linalg.restrict_matrix(sigma, is_used))
        elif sigma is not None:
            sigma = jnp.where(is_used, 1 / sigma, 0)
        return replace(self, sigma=sigma), is_valid

    def compute_residuals(self, w: Array) -> Array:
        errors = jnp.where(jnp.isnan(self.y), 0, self.fn(w)[0].astype(w.dtype) - self.y)
        if self.sigma is None:
            return errors
        return self.sigma @ errors if self.sigma.ndim == 2 else self.sigma * errors

    def compute_point_losses(self, residuals: Array) -> Array:
        if self.loss == "linear":
            return residuals**2 / 2
        if self.loss in _ROBUST_LOSSES:
            return _compute_robust_losses(self.loss, self.f_scale, residuals)
        counts = jnp.nan_to_num(self.y)  # Half the Poisson deviance; NaN for a negative mean.
        losses = residuals - counts * jnp.log1p(residuals / jnp.where(counts > 0, counts, jnp.inf))
        return jnp.where(residuals + counts < 0, jnp.nan, losses)

    def compute_value(self, w: Array) -> Array:
        return jnp.sum(self.compute_point_losses(self.compute_residuals(w)))

    def evaluate_quadratic_model(self, w: Array, subsample: Array | None = None) -> QuadraticModel:
        if self.loss == "linear":
            return LeastSquaresProblem.evaluate_quadratic_model(self, w)
        value, grad, jacobian, weights = self._linearize_loss(w)
        return self._build_model(w, value, grad, jacobian.T * weights[None] @ jacobian)

    def compute_factor(self, w: Array) -> Array:
        _, _, jacobian, weights = self._linearize_loss(w)
        return jacobian * jnp.sqrt(weights)[:, None]

    def estimate_workspace_size(self, size: int) -> int:
        return _LIVE_JACOBIAN_COUNT * TracedProblem.estimate_workspace_size(self, size)

    def _linearize_loss(self, w: Array) -> tuple[Array, Array, Array, Array]:
        """Return the loss, gradient, Jacobian J and weights. The Hessian is Jᵀ diag(weights) J."""
        residuals, jacobian = self.compute_value_and_jacobian(self.compute_residuals, w)
        value, scores, curvatures = _differentiate_losses(self.compute_point_losses, residuals)
        irls_weights = scores / jnp.where(residuals == 0, 1, residuals)
        weights = jnp.maximum(curvatures, _MIN_WEIGHT_FRACTION * irls_weights)
        return value, jacobian.T @ scores, jacobian, weights


def _compute_robust_losses(loss: str, f_scale: Array, residuals: Array) -> Array:
    return f_scale**2 * _ROBUST_LOSSES[loss].rho((residuals / f_scale) ** 2) / 2


def _differentiate_losses(losses: Callable[[Array], Array], residuals: Array) -> tuple[Array, ...]:
    """Return `sum(losses(residuals))`, and the first and second derivative of each term."""
    value_and_grad = jax.value_and_grad(lambda residuals: jnp.sum(losses(residuals)))
    primals, tangents = jax.jvp(value_and_grad, (residuals,), (jnp.ones_like(residuals),))
    return *primals, tangents[1]


class _CurveObjective(NamedTuple):
    options: CurveFitOptions
    y: Array
    sigma: Array | None

    def bind(self, call: BindContext) -> CurveProblem:
        model, loss, f_scale, *_ = self.options
        traced, _ = call.trace_with_args(
            lambda w, x: evaluate_model(model, x, w) + jnp.zeros(self.y.shape, w.dtype)
        )
        return CurveProblem(traced, self.y, self.sigma, call.layout.dtype.type(f_scale), loss)


def fit_curve(
    options: CurveFitOptions, x: Any, y: Array, sigma: Array | None, p0: Array, bounds: Any
) -> CurveEstimate:
    objective = _CurveObjective(options, y, sigma)
    instance = build_problem_instance(objective, p0, (x,), bounds=bounds or None, tol=options.tol)
    postprocess_fn = Partial(_compute_fit_statistics, bounds, options.absolute_sigma)
    instance = instance._replace(postprocess_fn=postprocess_fn)
    max_steps, backend = options.max_steps, options.backend
    solver_options = build_solver_options(instance, max_steps, "dense", backend=backend)
    result = solve_instance(instance, solver_options)
    return CurveEstimate._make([result.w, *result.aux, result.status])


def _compute_fit_statistics(
    bounds: tuple[Array, ...], is_dispersion_known: Array | bool, problem: CurveProblem, w: Array
) -> tuple[Array, Array, Array, Array]:
    """Return the covariance, χ², the number of points and the degrees of freedom.

    As in SciPy, a parameter on a bound counts as free. A parameter with equal bounds is fixed.
    """
    problem, is_used = problem.prepare_data(w.dtype)[0], ~jnp.isnan(problem.y)
    is_free = bounds[0] < bounds[1] if bounds else jnp.ones(w.shape, bool)
    residuals, jacobian = problem.compute_value_and_jacobian(problem.compute_residuals, w)
    point_count, free_count = jnp.sum(is_used, dtype=jnp.int32), jnp.sum(is_free, dtype=w.dtype)
    degrees_of_freedom = point_count - free_count
    if problem.loss == "poisson":  # Use Pearson residuals and the Fisher information.
        means, is_dispersion_known = jnp.where(is_used, residuals + problem.y, 0), True
        scales = jnp.where(means > 0, jax.lax.rsqrt(means), 0)
        residuals, jacobian = residuals * scales, jacobian * scales[:, None]
    chi_square = residuals @ residuals
    dispersion, is_reliable = chi_square / degrees_of_freedom, jnp.array(True)
    if problem.loss in _ROBUST_LOSSES:
        is_dispersion_known = False
        dispersion, degrees_of_freedom, is_reliable = _estimate_robust_dispersion(
            problem.loss, residuals, problem.f_scale, is_used, free_count
        )

    inverse = linalg.factorize_qr_with_rank_check(linalg.restrict_factor(jacobian, is_free))[0]
    inverse = jnp.where(is_free[None], inverse, 0)
    covariance = inverse.T @ inverse * jnp.where(is_dispersion_known, 1, dispersion)
    is_estimable = jnp.all(jnp.isfinite(covariance))
    covariance = jnp.where(is_estimable, jnp.where(is_reliable, covariance, jnp.nan), jnp.inf)
    degrees_of_freedom = jnp.where(is_dispersion_known, jnp.inf, degrees_of_freedom)
    return covariance, chi_square, point_count, degrees_of_freedom


def _estimate_robust_dispersion(
    loss: str, residuals: Array, f_scale: Array, is_used: Array, parameter_count: Array
) -> tuple[Array, Array, Array]:
    """Return the dispersion, its degrees of freedom, and whether the dispersion is reliable.

    The estimator is Huber's H1, as in statsmodels. H1 divides by the mean curvature of the loss, a
    kernel estimate with bandwidth `f_scale`. A small `f_scale` covers only the points that the fit
    interpolates, so the curvature is averaged at a wider bandwidth and extrapolated to `f_scale`.
    """
    _, bandwidth_factor, decay_exponent, max_bandwidth_ratio = _ROBUST_LOSSES[loss]
    point_count = jnp.sum(is_used, dtype=residuals.dtype)
    residual_count = point_count - parameter_count
    fraction = jnp.minimum(_HALL_SHEATHER_FACTOR * residual_count ** (-1 / 3), _MAX_WINDOW_FRACTION)
    standardized = residuals / f_scale
    bandwidth_ratios = jnp.where(is_used, bandwidth_factor * jnp.abs(standardized), 0)
    max_exceedances = jnp.floor((1 - fraction) * residual_count)
    bandwidth_ratio = _find_order_statistic(bandwidth_ratios, max_exceedances)

    compute_losses = partial(_compute_robust_losses, loss, jnp.ones_like(f_scale))
    scores = f_scale * _differentiate_losses(compute_losses, standardized)[1]
    curvatures = _differentiate_losses(compute_losses, standardized / bandwidth_ratio)[2]
    mean = jnp.sum(curvatures, where=is_used) / point_count
    relative_variance = jnp.sum((curvatures / mean - 1) ** 2, where=is_used) / point_count
    correction = 1 + parameter_count / point_count * relative_variance
    inverse_curvature = correction * bandwidth_ratio**decay_exponent / mean
    dispersion = inverse_curvature**2 * (scores @ scores) / residual_count
    # Satterthwaite's approximation accounts for the sampling variance of the mean curvature.
    degrees_of_freedom = residual_count / (1 + 2 * relative_variance)
    return dispersion, degrees_of_freedom, (mean > 0) & (bandwidth_ratio <= max_bandwidth_ratio)


def _find_order_statistic(values: Array, max_exceedances: Array) -> Array:
    """Return the smallest number >= 1 that at most `max_exceedances` of `values` exceed."""

    def is_upper_bound(limit: Array) -> Array:
        return jnp.sum(values > limit, dtype=values.dtype) <= max_exceedances

    def bisect_interval(_: Array, interval: tuple[Array, Array]) -> tuple[Array, Array]:
        lower, upper = interval
        middle = lower * jnp.sqrt(upper / lower)
        is_above = is_upper_bound(middle)
        return jnp.where(is_above, lower, middle), jnp.where(is_above, middle, upper)

    # Use bisection, because the native backend's sort supports only small array sizes.
    one = jnp.ones((), values.dtype)
    initial_interval = one, 2 * jnp.maximum(jnp.max(values), one)
    _, upper = jax.lax.fori_loop(0, _BISECTION_STEPS, bisect_interval, initial_interval)
    return jnp.where(is_upper_bound(one), one, upper)
