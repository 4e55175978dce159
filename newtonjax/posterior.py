"""The Laplace approximation: a Gaussian whose precision is the Hessian at an optimum."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import zero_from_primal

from newtonjax.objectives.base import Likelihood
from newtonjax.objectives.methods import DENSE_LIMIT
from newtonjax.objectives.precision import run_in_sufficient_precision
from newtonjax.objectives.preparation import build_problem_instance
from newtonjax.objectives.registry import ObjectiveLike
from newtonjax.result import Result, VersionedState, get_parameter_names
from newtonjax.runtime import derivatives
from newtonjax.runtime.problem_instance import ParameterLayout, ProblemInstance
from newtonjax.runtime.sharding import NO_AXES, cast_axes, get_varying_axes
from newtonjax.runtime.tracing import call_with_jit
from newtonjax.solver import linalg
from newtonjax.solver.batch_ops import run_if_any
from newtonjax.solver.problem import RootFindingProblem, has_l1_penalty
from newtonjax.solver.scales import get_rounding_tolerance, get_typical_magnitude
from newtonjax.solver.state import Bounds
from newtonjax.util.arrays import as_arrays, is_concrete
from newtonjax.util.environment import set_target_platform
from newtonjax.util.intervals import compute_margin_of_error
from newtonjax.util.static import hide_static_leaves, restore_static_leaves
from newtonjax.util.text import Verbatim, format_estimates_table

# The maximum Newton step at an optimum, as a fraction of each parameter's standard error.
_MAX_MODE_DISTANCE = 0.02
_ROUNDING_MARGIN = 4  # A converged solve may end this many rounding tolerances from the optimum.
# Maximum relative change of the inverse Hessian factor's diagonal over the Newton step.
_MAX_FACTOR_CHANGE = 0.1


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Posterior(VersionedState):
    """A Gaussian approximation. It is a pytree, and its values are NaN where `valid` is False.

    Attributes:
        mean: The optimum, in the structure of `w`.
        std_errors: Standard deviations, in the structure of `w`. NaN for a parameter on a bound.
        covariance: The covariance matrix, in the order of `jax.flatten_util.ravel_pytree`.
        log_evidence: The log of the integral of the density over the parameters not on a bound.
        dispersion: The variance of the noise, as given or as estimated.
        valid: Whether `w` passed the test for a strict local optimum.
    """

    mean: Any
    std_errors: Any
    covariance: Array
    log_evidence: Array
    dispersion: Array
    valid: Array
    # covariance = _factor.T @ _factor, with a zero column for each parameter on a bound.
    _factor: Array = field(repr=False, metadata={"key": "covariance_factor"})

    @property
    def _layout(self) -> ParameterLayout:
        leaves, structure = jax.tree.flatten(hide_static_leaves(self.mean)[0])
        shapes = tuple(leaf.shape[np.ndim(self.valid) :] for leaf in leaves)
        return ParameterLayout(structure, shapes, self._factor.dtype)

    def sample(self, key: Array, n: int) -> Any:
        """Return `n` random draws on a new leading axis. A parameter on a bound is constant."""
        noise = jax.random.normal(key, (n, *self._factor.shape[:-1]), self._factor.dtype)
        flat = jnp.einsum("n...i,...ij->n...j", noise, self._factor, precision="highest")
        mean, restore_leaves = hide_static_leaves(self.mean)
        return restore_leaves(
            jax.tree.map(lambda m, x: m[None] + x, mean, self._layout.unravel(flat))
        )

    def conf_int(self, level: float = 0.95) -> Any:
        """Return Gaussian intervals at `level`, structured like `w`, with a last axis of size 2."""
        quantile = float(compute_margin_of_error(np.ones(()), np.inf, level))

        def compute_interval(mean: Array, errors: Array) -> Array:
            return jnp.stack([mean - quantile * errors, mean + quantile * errors], axis=-1)

        arrays, restore_leaves = hide_static_leaves((self.mean, self.std_errors))
        return restore_leaves(jax.tree.map(compute_interval, *arrays))

    def summary(self, level: float = 0.95) -> str:
        """Return a text table of each parameter's estimate and confidence interval at `level`."""
        if np.ndim(self.valid):
            count = f"{np.sum(self.valid)} of {np.size(self.valid)} posteriors are valid"
            return Verbatim(f"{count}. For a table, use jax.tree.map(lambda x: x[i], posterior).")
        arrays = hide_static_leaves((self.mean, self.std_errors))[0]
        mean, errors = (np.asarray(self._layout.ravel(x)) for x in arrays)
        margin = compute_margin_of_error(errors, np.inf, level)
        columns = mean, errors, mean - margin, mean + margin
        lines = format_estimates_table(get_parameter_names(self.mean), columns, None, level)
        if not self.valid:
            lines.append("NOT VALID: w is not a strict optimum.")
        return Verbatim("\n".join(lines))

    def transform(self, fn: Callable[[Any], Any]) -> Posterior:
        """Return the Gaussian for `fn(w)` by the delta method. `fn` may return any pytree.

        An output that depends on a parameter on a bound has a NaN standard error.
        """
        transform: Callable[[Posterior], Posterior] = partial(
            _apply_delta_method, lambda w: fn(restore_static_leaves(w))
        )
        for _ in range(np.ndim(self.valid)):
            transform = jax.vmap(transform)
        with jax.default_matmul_precision("highest"):
            return transform(hide_static_leaves(self)[0])


def _apply_delta_method(fn: Callable[[Any], Any], posterior: Posterior) -> Posterior:
    mean, source = as_arrays(fn(posterior.mean), "fn(w)"), posterior._layout
    layout = replace(ParameterLayout.from_tree(mean), dtype=source.dtype)
    differentiate = jax.jacrev(lambda w: layout.ravel(as_arrays(fn(source.unravel(w)), "fn(w)")))
    jacobian = differentiate(source.ravel(posterior.mean))
    is_fixed = jnp.isnan(source.ravel(posterior.std_errors))[None]
    factor = posterior._factor @ jnp.where(is_fixed, 0, jacobian).T
    is_defined = ~jnp.any(is_fixed & (jacobian != 0), axis=1)
    mean = layout.unravel(layout.ravel(mean))
    errors = layout.unravel(jnp.where(is_defined, jnp.linalg.norm(factor, axis=0), jnp.nan))
    covariance = jnp.where(is_defined[:, None] & is_defined[None], factor.T @ factor, jnp.nan)
    return replace(posterior, mean=mean, std_errors=errors, covariance=covariance, _factor=factor)


def laplace(
    f: ObjectiveLike,
    w: Any,
    args: tuple[Any, ...] = (),
    *,
    maximize: bool = False,
    bounds: tuple[Any, Any] | None = None,
    dispersion: Any = None,
    has_aux: bool = False,
) -> Posterior:
    """Approximate the density `exp(-f / dispersion)` by a Gaussian at its mode `w`.

    The call composes with `jit`, `vmap` and `grad`. The covariance is `dispersion` times the
    inverse of the exact Hessian (Gauss-Newton for least squares). For a built-in model,
    `log_evidence` includes the constants of the likelihood and of the Gaussian prior set by `l2`.

    Args:
        f: The objective. `f`, `args`, `maximize`, `bounds` and `has_aux` are as in `newton_solve`.
        w: The optimum, or the `Result` that contains it.
        dispersion: The variance of the noise. By default it is estimated from the residuals for
            least squares and for Gaussian, gamma and quasi-Poisson models, and is otherwise 1.

    Examples:
        >>> def loss(w):
        ...     return ((w - 3) / 0.5) ** 2 / 2
        >>> posterior = nj.laplace(loss, nj.newton_solve(loss, 0.0).w)
        >>> print(f"{posterior.mean:.3f} ± {posterior.std_errors:.3f}")
        3.000 ± 0.500
    """
    if isinstance(w, Result) and w.multipliers is not None:
        raise ValueError("laplace does not support constraints, but w is a constrained solution.")
    w, restore_leaves = hide_static_leaves(w.w if isinstance(w, Result) else w)
    posterior = run_in_sufficient_precision(
        lambda w: build_problem_instance(f, w, args, maximize, bounds, has_aux),
        partial(_run_laplace_approximation, dispersion=dispersion),
        w,
    )
    return restore_leaves(posterior)


def _run_laplace_approximation(instance: ProblemInstance, dispersion: Any) -> Posterior:
    if has_l1_penalty(problem := instance.problem):
        raise ValueError("laplace needs a smooth density, but l1 makes it nondifferentiable at 0.")
    if not isinstance(problem, Likelihood) or isinstance(problem, RootFindingProblem):
        raise TypeError("laplace needs a loss or a likelihood, and a root is neither.")
    if instance.layout.size > DENSE_LIMIT:
        raise ValueError(
            f"laplace forms the covariance and is limited to {DENSE_LIMIT:,} parameters, "
            f"but w has {instance.layout.size:,}."
        )
    if np.ndim(dispersion) or (is_concrete(dispersion) and not dispersion > 0):
        raise ValueError(f"dispersion must be a positive number, not {dispersion}.")
    return call_with_jit(_compute_posterior, instance, dispersion)


class _Inputs(NamedTuple):
    problem: Likelihood
    w: Array
    bounds: Bounds
    dispersion: Array | None


class _Gaussian(NamedTuple):
    inverse_factor: Array  # inverse_factor.T @ inverse_factor is the inverse information.
    log_evidence: Array
    dispersion: Array


def _compute_posterior(instance: ProblemInstance, dispersion: Array | None) -> Posterior:
    layout, bounds = instance.layout, instance.flat_bounds
    w = layout.ravel(instance.w)
    dispersion = None if dispersion is None else jnp.asarray(dispersion, w.dtype)
    inputs = _Inputs(instance.problem, w, bounds, dispersion)
    (inverse, log_evidence, dispersion), valid = _fit_verified_gaussian(inputs)
    is_free = ~bounds.is_on_bound(w)

    # Finite placeholders keep NaN out of the derivatives of an invalid batch element.
    dispersion, inverse = jnp.where(valid, dispersion, 1), jnp.where(valid, inverse, 1)
    factor = inverse * jnp.sqrt(dispersion) * is_free[None].astype(w.dtype)
    # Scale the columns, since a variance can overflow or underflow where its square root does not.
    scale = jax.lax.stop_gradient(get_typical_magnitude(jnp.max(abs(factor), axis=0)))
    errors = scale * jnp.sqrt(jnp.where(is_free, jnp.sum((factor / scale[None]) ** 2, axis=0), 1))

    def mask_invalid_entries(x: Array, where: Array | bool = True) -> Array:
        return jnp.where(valid & where, x, jnp.nan)

    posterior = Posterior(
        mean=layout.unravel(mask_invalid_entries(w)),
        std_errors=layout.unravel(mask_invalid_entries(errors, is_free)),
        covariance=mask_invalid_entries(factor.T @ factor, is_free[:, None] & is_free[None]),
        log_evidence=mask_invalid_entries(log_evidence),
        dispersion=mask_invalid_entries(dispersion),
        valid=valid,
        _factor=mask_invalid_entries(factor),
    )
    return derivatives.invalidate_derivative(valid, (instance, inputs.dispersion), posterior)


def _fit_gaussian(inputs: _Inputs) -> tuple[_Gaussian, Array]:
    """Return the Laplace approximation, and whether the information matrix is positive definite."""
    problem, w, bounds, dispersion = inputs
    problem, is_free = problem.prepare_data(w.dtype)[0], ~bounds.is_on_bound(w)
    log_density, dispersion = problem.compute_log_density(w, dispersion)
    inverse, is_definite = _factorize_information(problem, w, is_free)
    scales = jnp.where(is_free, abs(jnp.diagonal(inverse)) * jnp.sqrt(2 * jnp.pi * dispersion), 1)
    return _Gaussian(inverse, log_density + jnp.sum(jnp.log(scales)), dispersion), is_definite


@jax.custom_jvp
def _fit_verified_gaussian(inputs: _Inputs) -> tuple[_Gaussian, Array]:
    """Return the Gaussian and whether `w` is a strict optimum. The JVP omits the optimum test."""
    axes, inputs = get_varying_axes(*jax.tree.leaves(inputs)), cast_axes(inputs, NO_AXES)
    gaussian, is_definite = _fit_gaussian(inputs)
    problem, has_valid_data = inputs.problem.prepare_data(inputs.w.dtype)
    is_optimum = _is_optimum(problem, inputs.w, inputs.bounds, gaussian)
    return cast_axes((gaussian, has_valid_data & is_definite & is_optimum), axes)


@partial(_fit_verified_gaussian.defjvp, symbolic_zeros=True)
def _compute_gaussian_jvp(primals: tuple[_Inputs], tangents: tuple[_Inputs]) -> tuple[Any, Any]:
    with set_target_platform():
        gaussian, valid = _fit_verified_gaussian(inputs := primals[0])
        nonzero = derivatives.get_nonzero_leaves(tangents[0])
        rebuild, leaves, leaf_tangents = derivatives.split_perturbed_leaves(inputs, nonzero, valid)
        _, jvp = inputs.problem.differentiator.linearize_for_transpose(
            lambda x: _fit_gaussian(rebuild(x))[0], leaves
        )
        tangent = cast_axes(jvp(leaf_tangents), get_varying_axes(valid))
        return (gaussian, valid), (tangent, zero_from_primal(valid, symbolic_zeros=True))


def _factorize_information(problem: Likelihood, w: Array, is_free: Array) -> tuple[Array, Array]:
    """Return the inverse Cholesky factor of the information, and a positive-definiteness flag."""
    if (factor := problem.compute_information_factor(w)) is not None:
        return linalg.factorize_qr_with_rank_check(linalg.restrict_factor(factor, is_free))
    matrix = linalg.restrict_matrix(problem.compute_information_matrix(w), is_free)
    inverse = linalg.compute_inverse_cholesky(matrix)
    return inverse, linalg.is_positive_definite(inverse, linalg.get_diagonal(matrix))


def _is_optimum(problem: Likelihood, w: Array, bounds: Bounds, gaussian: _Gaussian) -> Array:
    """Return whether the Newton step from `w` is negligible and barely changes the Hessian."""
    inverse, _, dispersion = gaussian
    is_free, grad = ~bounds.is_on_bound(w), problem.compute_gradient(w)
    step = -linalg.apply_inverse(inverse, jnp.where(is_free, grad, 0))
    errors = jnp.sqrt(dispersion * jnp.sum(inverse**2, axis=0))
    noise = _ROUNDING_MARGIN * get_rounding_tolerance(w) * abs(w)
    is_step_negligible = jnp.all(abs(step) <= _MAX_MODE_DISTANCE * errors + noise)

    # `perturbation` reveals the change in the Hessian even if rounding has made `step` 0.
    perturbation = noise * linalg.generate_pseudorandom_vector(w) * jnp.asarray(is_free, w.dtype)
    trial, _ = _factorize_information(problem, bounds.clip(w + step + perturbation), is_free)
    before, after = abs(jnp.diagonal(inverse)), abs(jnp.diagonal(trial))
    is_stable = jnp.all(abs(after - before) <= _MAX_FACTOR_CHANGE * before)

    # On a bound, the negative gradient must not point into the feasible region.
    satisfies_kkt = jnp.all(is_free | ~bounds.is_free(w, grad) | (grad == 0))
    is_candidate = is_step_negligible & is_stable & satisfies_kkt & jnp.all(bounds.clip(w) == w)
    return run_if_any(is_candidate, lambda: problem.is_minimum(w, is_free), is_candidate)
