"""Profile-likelihood intervals. Each endpoint is a root of a system (Venzon and Moolgavkar, 1988).

At an endpoint, the deviance has increased by the critical value, and its gradient is parallel to
the coefficient's axis. In units of standard errors, that system is nearly linear.

Two fallbacks handle unconverged endpoints. At a small total weight, the endpoint is far outside
the quadratic region, so the critical value is increased in stages. At a large total weight, the
difference of two deviances suffers catastrophic cancellation, so the gradient is integrated.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from newtonjax.glm.data.model_data import build_uncentering_matrix, clear_nonfinite_values
from newtonjax.glm.estimation.solve import build_fit_instance, map_over_batch
from newtonjax.glm.inference.fit_state import FitMetadata, FitState, FittedBatch
from newtonjax.glm.inference.summary import require_estimate
from newtonjax.result import ConvergenceWarning, Result
from newtonjax.runtime.derivatives import solve_instance
from newtonjax.runtime.plan import SolverOptions
from newtonjax.runtime.problem_instance import ObjectiveProblem, ParameterLayout, ProblemInstance
from newtonjax.solver.problem import RootFindingProblem
from newtonjax.util.intervals import compute_margin_of_error

# The solver's unknowns are u + _ORIGIN, where u is the distance from the estimate in standard
# errors. The shift is needed because the solver's tolerance is relative, and u can be near 0.
_ORIGIN = 16
_TOL = 1e-8  # Solver tolerance for an endpoint, limited by rounding error in the deviance.
_MAX_STEPS = 200  # Solver step limit per interval endpoint. A typical solve takes 5 steps.
# Multiples of the estimate used as initial points, as Firth's likelihood can be multimodal.
_MULTISTART_FACTORS = 1, 1.5, 2.5, 4, 6
# Skip an initial point more than this many standard errors from 0, which implies no separation.
_MAX_START_DISTANCE = 48
# Exponent of (deviance increase / critical value) in `_EndpointPenaltyProblem`. A high exponent
# keeps the minimum of that problem near the interval endpoint.
_PENALTY_EXPONENT = 6
_PENALTY_TOL = 1e-3  # Loose tolerance, as `_EndpointPenaltyProblem` only gives an initial point.
_MAX_VALUE_ERROR = 1e-7  # Maximum rounding error of a deviance; keeps 7 digits of an endpoint.
_QUANTILE_GROWTH = 2  # Factor by which `quantile` grows per stage; a low one saves Newton steps.
_NODE_COUNT = 12  # Gauss-Legendre nodes for integrating the gradient; gives about 8 digits.
_MAX_QUADRATURE_ERROR = 1e-6  # Maximum change of the deviance when the node count is doubled.
_QUADRATURE_TOLERANCES = _TOL, 1e-5, 1e-2  # Solver tolerances, tried in this order.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _ScaledDeviance(ObjectiveProblem):
    """The deviance at the parameters `estimate + u @ basis`, where `u` is in standard errors."""

    objective: Any
    estimate: Array
    basis: Array  # Maps `u` to parameters. If row i is zero, `u[i]**2` is added to the deviance.
    direction: Array  # The unit vector along which the coefficient moves toward the endpoint.
    dispersion: Array
    quantile: Array
    # The number of quadrature nodes, or 0 to subtract two deviances without integrating.
    node_count: int = field(default=0, metadata={"static": True})

    def prepare_data(self, dtype: Any) -> tuple[Self, Any]:
        objective, is_valid = self.objective.prepare_data(dtype)
        return replace(self, objective=objective), is_valid

    def compute_deviance_increase(self, u: Array) -> tuple[Array, Array]:
        """Return the deviance at `u` minus the deviance at `estimate`, and half its gradient."""
        value, grad = self.objective.value_and_grad(self.estimate + u @ self.basis)
        unused = jnp.where(self.basis.any(axis=1), 0, u)
        if self.node_count:
            increase = self._integrate_gradient(u @ self.basis)
        else:
            increase = value - self.objective.compute_value(self.estimate)
        increase = 2 * increase / self.dispersion + unused @ unused
        return increase, self.basis @ grad / self.dispersion + unused

    def _integrate_gradient(self, step: Array) -> Array:
        nodes, weights = np.polynomial.legendre.leggauss(self.node_count)
        points = self.estimate + (nodes[:, None] + 1) / 2 * step
        gradients = jax.lax.map(lambda w: self.objective.value_and_grad(w)[1], points)
        return weights @ gradients @ step / 2

    def estimate_workspace_size(self, size: int) -> int:
        return self.objective.estimate_workspace_size(size) * size * (1 + self.node_count)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _EndpointEquations(_ScaledDeviance, RootFindingProblem):
    def compute_residuals(self, unknowns: Array) -> Array:
        u, direction = unknowns - _ORIGIN, self.direction
        increase, grad = self.compute_deviance_increase(u)
        excess = jnp.sign(direction @ u) * jnp.sqrt(increase) - self.quantile
        return grad + direction * (excess - direction @ grad)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _EndpointPenaltyProblem(_ScaledDeviance):
    """An objective whose minimum is near an interval endpoint (Neale and Miller, 1997)."""

    def compute_value(self, unknowns: Array) -> Array:
        u = unknowns - _ORIGIN
        penalty = (self.compute_deviance_increase(u)[0] / self.quantile**2) ** _PENALTY_EXPONENT
        return penalty / (2 * _PENALTY_EXPONENT) - self.direction @ u / self.quantile


class _EndpointInputs(NamedTuple):
    """Inputs of `_solve_endpoint`. Axis 0 indexes the endpoints, or is broadcast (length 1)."""

    args: Any
    w: Any
    factor: Any
    free: Any
    dispersion: Any
    quantile: Any
    # Gradient of ±coefficient in the unknowns of `_ScaledDeviance`. Its norm is the standard error.
    gradient: Any
    tol: Any = np.full(1, _TOL)


def compute_profile_intervals(state: FitState, level: float) -> np.ndarray:
    quantile = compute_margin_of_error(np.ones(1), np.inf, level)
    if state.spec.robust:
        raise ValueError(
            "A profile interval assumes the likelihood, and would ignore the robust errors. Use "
            'method="wald", or fit again without covariance= and cluster=.'
        )
    if np.isnan(state.metadata.penalty.l2).any():
        raise ValueError("This fit was stored without its penalty. Fit it again.")
    require_estimate(state, "profile interval")
    result, is_finite = state.add_batch_axis((state.result, state.is_finite))
    offsets = np.full((2, len(is_finite), *state.w.shape[-2:]), np.nan)
    for batch in state.iterate_batches():
        free = np.repeat(~result.aliased[batch.indices], state.w.shape[-1], axis=1)
        args = free, result.estimate.dispersion[batch.indices], quantile
        batch = batch._replace(w=np.where(is_finite[batch.indices, None], batch.w, np.nan))
        offsets[:, batch.indices] = _compute_endpoint_offsets(state.metadata, batch, *args)

    below, above = state.reshape_to_coef(offsets if state.batch_shape else offsets[:, 0])
    coef = state.coefficients.values
    if np.any(np.isnan(below + above).T & ~np.isnan(coef).T & state.is_finite):
        message = "Some endpoints of the profile intervals did not converge, and are NaN."
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    return np.stack([coef - below, coef + above], axis=-1)


def _compute_endpoint_offsets(
    metadata: FitMetadata, batch: FittedBatch, free: Any, dispersion: Any, quantile: Any
) -> np.ndarray:
    """Return distances from estimates to confidence limits, shaped (2, fits, terms, outputs)."""
    (batch_size, size), term_count, factor = free.shape, len(metadata.terms), batch.factor.copy()
    factor[..., size:] *= not metadata.spec.is_ancillary_fixed
    gradients = factor[..., :size].reshape(batch_size, -1, term_count, size // term_count)
    gradients = build_uncentering_matrix(batch.centers)[:, None] @ gradients
    gradients = gradients.reshape(batch_size, -1, size)
    gradients = np.concatenate([-gradients, gradients], axis=2).transpose(2, 0, 1)
    shifts = [None, *(_build_multistart_shifts(batch.w, factor) if metadata.spec.firth else [])]

    def solve_batch(inputs: Any, start: np.ndarray, node_count: int = 0, shift: Any = None) -> Any:
        solve = partial(_solve_endpoint, metadata, node_count)
        return map_over_batch(solve, (inputs, start, shift), *batch.sizes)

    def solve_endpoints(gradient: np.ndarray) -> np.ndarray:
        args = batch.data[:4]
        inputs = _EndpointInputs(args, batch.w, factor, free, dispersion, quantile, gradient)
        with np.errstate(invalid="ignore"):  # An aliased term has gradient 0, so `start` is NaN.
            start = quantile * gradient / np.linalg.norm(gradient, axis=1, keepdims=True)
        start = np.where(np.isnan(batch.w[:, :1]), np.nan, start)
        # Each start gives a point in the interval, so the endpoint is the largest of their offsets.
        offsets = np.fmax.reduce([solve_batch(inputs, start, 0, shift)[0] for shift in shifts])

        def mask_solved_starts() -> np.ndarray:
            return np.where(np.isnan(offsets)[:, None], start, np.nan)

        if np.isfinite(unsolved := mask_solved_starts()).any():
            scale = _compute_continuation_scale(batch, factor[..., :size])
            offsets = np.fmax(offsets, _solve_by_continuation(solve_batch, inputs, unsolved, scale))
        for tol in _QUADRATURE_TOLERANCES:
            if np.isfinite(unsolved := mask_solved_starts()).any():
                inputs = inputs._replace(tol=np.full(1, tol))
                offsets = np.fmax(offsets, solve_batch(inputs, unsolved, _NODE_COUNT)[0])
        return offsets

    # Batch the endpoints if batch_size == 1. Otherwise loop over the endpoints, and batch the fits.
    offsets = np.stack([*map(solve_endpoints, gradients.swapaxes(0, int(batch_size == 1)))])
    return offsets.reshape(2, term_count, -1, batch_size).transpose(0, 3, 1, 2)


def _compute_continuation_scale(batch: FittedBatch, factor: np.ndarray) -> np.ndarray:
    """Return a step size, in standard errors, that changes each linear predictor by at most ~1."""
    X = clear_nonfinite_values(batch.data.X)
    magnitudes = np.max(abs(X) * (batch.data.weights != 0)[..., None], axis=1)
    errors = np.linalg.norm(factor, axis=1).reshape(len(factor), X.shape[2], -1).max(axis=2)
    return 1 / np.fmax(np.vecdot(errors, magnitudes), 1)


def _solve_by_continuation(
    solve_batch: Callable[..., Any], inputs: _EndpointInputs, start: np.ndarray, scale: np.ndarray
) -> np.ndarray:
    """Solve for a growing `quantile`, with the unknowns in units of `scale` standard errors."""
    target, quantile = inputs.quantile / scale, np.broadcast_to(inputs.quantile, scale.shape)
    factor, gradient = inputs.factor * scale[:, None, None], inputs.gradient * scale[:, None]
    dispersion = inputs.dispersion * scale**2
    inputs = inputs._replace(factor=factor, dispersion=dispersion, gradient=gradient)
    last_root, last_value = np.zeros_like(start), np.zeros_like(scale)
    while True:
        offsets, root = solve_batch(inputs._replace(quantile=quantile), start)
        if np.all(quantile == target):
            return offsets
        # Extrapolate `root` linearly in quantile**2: far from the estimate, the deviance is linear.
        value, quantile = quantile**2, np.minimum(_QUANTILE_GROWTH * quantile, target)
        ratio = (quantile**2 - value) / np.where(value > last_value, value - last_value, 1)
        start, last_root, last_value = root + ratio[:, None] * (root - last_root), root, value


def _build_multistart_shifts(w: np.ndarray, factor: np.ndarray) -> list[np.ndarray]:
    """Return the shift from `w` to `k * w` in the basis `factor`, for k in _MULTISTART_FACTORS.

    A shift is NaN if `k * w` is more than _MAX_START_DISTANCE standard errors from 0.
    """
    ray = np.vecdot(np.linalg.pinv(np.nan_to_num(factor)), w[..., None], axis=1)
    max_factor = _MAX_START_DISTANCE / np.maximum(np.linalg.norm(ray, axis=1, keepdims=True), 1)
    return [np.where(k < max_factor, (k - 1) * ray, np.nan) for k in _MULTISTART_FACTORS]


def _solve_endpoint(
    metadata: FitMetadata, node_count: int, inputs: _EndpointInputs, start: Any, shift: Any
) -> tuple[Array, Array]:
    """Return the distance from estimate to confidence limit (NaN on failure), and the root."""
    spec, (args, w, factor, free, dispersion, quantile, gradient, tol) = metadata.spec, inputs
    shaped_w = w if spec.extended else spec.split_parameters(w, args[0].shape[1])[0]
    objective = build_fit_instance(spec, metadata.penalty, args, shaped_w, free).problem
    fields = objective, w, factor, gradient / jnp.sqrt(gradient @ gradient), dispersion, quantile

    def run_solver(w0: Array, problem: _ScaledDeviance, tol: Any, postprocess: Any) -> Result:
        layout = ParameterLayout.from_tree(w0)
        instance = ProblemInstance(problem, layout, w0, None, tol, postprocess)
        method: Any = "fast_only" if spec.firth else "dense"
        return solve_instance(instance, SolverOptions(method, _MAX_STEPS, False))

    w0 = _ORIGIN + start
    if shift is not None:
        problem = _EndpointPenaltyProblem(*fields)
        w0 = run_solver(w0 + shift, problem, np.array(_PENALTY_TOL), None).w
    equations = _EndpointEquations(*fields, node_count)
    result = run_solver(w0, equations, tol, Partial(_is_endpoint_accurate, tol))
    root = result.w - _ORIGIN
    return jnp.where(result.converged & result.aux, gradient @ root, np.nan), root


def _is_endpoint_accurate(tol: Array, problem: _ScaledDeviance, unknowns: Array) -> Array:
    """Return whether the deviance's rounding error, or quadrature error, is within tolerance."""
    problem, u = problem.prepare_data(unknowns.dtype)[0], unknowns - _ORIGIN
    if not problem.node_count:
        error = np.finfo(float).eps * abs(problem.objective.compute_value(problem.estimate))
        return error / problem.dispersion < _MAX_VALUE_ERROR * jnp.maximum(problem.quantile**2, 1)
    refined = replace(problem, node_count=2 * problem.node_count)
    error = problem.compute_deviance_increase(u)[0] - refined.compute_deviance_increase(u)[0]
    return abs(error) < jnp.maximum(_MAX_QUADRATURE_ERROR, tol)
