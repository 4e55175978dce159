"""Objectives defined by a user's function: a loss, least-squares residuals or equations."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from newtonjax.objectives.base import BindContext, TracedProblem
from newtonjax.runtime.costs import FACTORIZATIONS
from newtonjax.runtime.problem_instance import ParameterLayout
from newtonjax.runtime.sharding import reduce_sharded_factor
from newtonjax.runtime.tracing import TracedFunction
from newtonjax.solver import linalg
from newtonjax.solver.problem import LeastSquaresProblem, QuadraticModel, RootFindingProblem
from newtonjax.solver.scales import get_underflow_threshold
from newtonjax.util.arrays import as_arrays

_MIN_COSTLY_FLOPS = 3e5  # A cheaper function takes about as long as the overhead of a step.


@dataclass(frozen=True)
class Loss:
    """Minimize the scalar `fn(w, *args)`. `newton_solve` wraps a plain function in this class.

    Args:
        fn: The function to minimize, or to maximize with `maximize=True`.
        curvature: `curvature(w, *args)` returns an approximate Hessian, such as the Fisher
            information: a matrix over the flattened parameters, or a pytree as from `jax.hessian`.
            With `maximize=True`, either sign is accepted. `curvature` sets the steps, but the
            termination test uses the exact Hessian. `method="cg"` and `"pure"` ignore it.
        convex: Assume that `fn` is convex, or concave with `maximize=True`. A large solve may
            then skip its final Hessian evaluation.

    Examples:
        >>> def loss(w, counts):
        ...     return jnp.sum(jnp.exp(w) - counts * w)
        >>> poisson = nj.Loss(loss, curvature=lambda w, counts: jnp.diag(counts), convex=True)
        >>> print(nj.newton_solve(poisson, [0.0, 0.0], (jnp.array([2.0, 3.0]),)).w.round(4))
        [0.6931 1.0986]
    """

    fn: Callable[..., Any]
    _: KW_ONLY
    curvature: Callable[..., Any] | None = None
    convex: bool = False

    def bind(self, call: BindContext) -> LossProblem:
        traced, shape = call.trace_with_args(self.fn)
        if isinstance(shape, (tuple, list)):
            raise TypeError("f must return a scalar, not a sequence. Did you mean has_aux=True?")
        if getattr(shape, "shape", None) != ():
            raise ValueError(
                f"f must return a scalar, but returns shape {getattr(shape, 'shape', shape)}. "
                "Sum it, or use Root(f) or LeastSquares(f) for a vector of residuals."
            )
        hessian = None
        if (curvature := self.curvature) is not None:
            hessian, _ = call._replace(has_aux=False).trace_with_args(
                lambda *args: _flatten_hessian(curvature(*args), call.layout)
            )
        return LossProblem(traced, hessian, -1 if call.maximize else 1, bool(self.convex))


def _flatten_hessian(hessian: Any, layout: ParameterLayout) -> Array:
    leaves = jax.tree.leaves(as_arrays(hessian, "curvature"))
    blocks = [jnp.asarray(leaf, layout.dtype) for leaf in leaves]
    sizes = [math.prod(shape) for shape in layout.shapes] if len(blocks) > 1 else [layout.size]
    if [block.size for block in blocks] != [m * n for m in sizes for n in sizes]:
        raise ValueError(
            f"curvature must return a matrix of shape {(layout.size,) * 2}, or a pytree as "
            f"jax.hessian does, but returns shapes {[block.shape for block in blocks]}."
        )
    return jnp.block([[blocks.pop(0).reshape(m, n) for n in sizes] for m in sizes])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LossProblem(TracedProblem):
    approximate_hessian: TracedFunction | None
    sign: int = field(metadata={"static": True})  # -1 with maximize=True.
    convex: bool = field(default=False, metadata={"static": True})

    @property
    def exact(self) -> bool:
        return self.approximate_hessian is None

    def has_costly_hessian(self, size: int) -> bool:
        # Matrix products share their work between the columns of a Hessian, but these do not.
        is_repeated = not self.fn.program.primitives.isdisjoint({*FACTORIZATIONS, "scan", "while"})
        is_repeated &= self.fn.program.flop_count >= max(_MIN_COSTLY_FLOPS, size**3)
        return self.exact and (is_repeated or self.differentiator.jacobian_mode == "differences")

    def compute_value(self, w: Array) -> Array:
        value = self.fn(w)[0].astype(w.dtype)
        return value if self.sign > 0 else -value

    def evaluate_quadratic_model(self, w: Array, subsample: Array | None = None) -> QuadraticModel:
        if self.approximate_hessian is None:
            return self.compute_exact_quadratic_model(w)
        matrix = self.approximate_hessian(w)[0]
        if self.sign < 0:  # With maximize=True, `curvature` may return either sign of the Hessian.
            matrix = jnp.where(jnp.trace(matrix) < 0, -matrix, matrix)
        return QuadraticModel(*self.value_and_grad(w), matrix)

    def compute_outputs(self, value: Array, w: Array) -> tuple[Array, Any]:
        return self.sign * value, self.compute_aux(w)


@dataclass(frozen=True)
class LeastSquares:
    """Minimize half the sum of squares of `residual(w, *args)`, an array or a pytree of them.

    The solver takes Levenberg-Marquardt steps, from the normal equations or, if those are
    ill-conditioned, from a QR factorization. `laplace` treats a residual that is identically 0 as
    padding, and does not count it as a data point.

    Examples:
        >>> t = jnp.arange(4.0)
        >>> decay = nj.LeastSquares(lambda p, t, y: p[0] * jnp.exp(-p[1] * t) - y)
        >>> print(nj.newton_solve(decay, [1.0, 1.0], args=(t, 3 * jnp.exp(-t / 2))).w.round(4))
        [3.  0.5]
    """

    residual: Callable[..., Any]

    def bind(self, call: BindContext) -> TracedLeastSquaresProblem:
        call.reject_maximize("least squares")
        traced, shape = call.trace_with_args(self.residual)
        if not any(leaf.size for leaf in jax.tree.leaves(shape)):
            raise ValueError("residual must return at least one number, but its output is empty.")
        _reject_outer_broadcast(jax.tree.leaves(shape), [np.shape(x) for x in traced.data])
        return TracedLeastSquaresProblem(traced)


def _reject_outer_broadcast(residuals: list[Any], shapes: list[tuple[int, ...]]) -> None:
    """Reject an (n, n) residual from (n, 1) data, unless other data is (1, n) or has n² entries."""
    for n in (x.shape[0] for x in residuals if x.ndim == 2 and x.shape[0] == x.shape[1]):
        has_image = any(math.prod(shape) >= n * n for shape in shapes)
        if (n, 1) in shapes and (1, n) not in shapes and not has_image:
            raise ValueError(
                f"The residual has shape {(n, n)}, since a column of shape {(n, 1)} was "
                f"broadcast against a row of shape {(n,)}. Flatten the column with ravel()."
            )


@dataclass(frozen=True)
class TracedResiduals(TracedProblem, LeastSquaresProblem):
    def compute_residuals(self, w: Array) -> Array:
        return jnp.concatenate([r.astype(w.dtype).ravel() for r in jax.tree.leaves(self.fn(w)[0])])

    def compute_factor(self, w: Array) -> Array:
        return reduce_sharded_factor(LeastSquaresProblem.compute_factor(self, w))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TracedLeastSquaresProblem(TracedResiduals):
    def compute_outputs(self, value: Array, w: Array) -> tuple[Any, Any]:
        return value, self.compute_aux(w)

    def compute_log_density(self, w: Array, dispersion: Array | None) -> tuple[Array, Array]:
        residuals, jacobian = self.compute_value_and_jacobian(self.compute_residuals, w)
        is_data = (residuals != 0) | jnp.any(jacobian != 0, axis=1)  # All-zero rows are padding.
        rss, count = residuals @ residuals, jnp.sum(is_data, dtype=w.dtype)
        if dispersion is None:
            dispersion = rss / jnp.where(count > w.size, count - w.size, jnp.nan)
            has_underflowed = (rss < get_underflow_threshold(w)) & jnp.any(residuals != 0)
            dispersion = jnp.where(has_underflowed, jnp.nan, dispersion)
        return -(rss / dispersion + count * jnp.log(2 * jnp.pi * dispersion)) / 2, dispersion

    def compute_information_factor(self, w: Array) -> Array:
        return self.compute_factor(w)

    def is_minimum(self, w: Array, free: Array) -> Array:
        # The Hessian is well conditioned in coordinates where `factor.T @ factor` is the identity.
        factor = linalg.restrict_factor(self.compute_factor(w), free)
        inverse = linalg.compute_inverse_factor_qr(factor)
        inverse, residuals = jnp.where(free[None], inverse, 0), self.compute_residuals(w)

        # `second_order` is the sum over residuals of each residual times that residual's Hessian.
        def compute_gradient(u: Array) -> Array:
            return inverse @ self.differentiator.create_vjp(
                self.compute_residuals, w + u @ inverse
            )(residuals)

        _, second_order = self.compute_value_and_jacobian(compute_gradient, jnp.zeros_like(w))
        hessian = jnp.eye(len(w), dtype=w.dtype) + second_order
        return jnp.all(jnp.isfinite(linalg.compute_inverse_cholesky(hessian)))


@dataclass(frozen=True)
class Root:
    """Solve `fn(w, *args) = 0`.

    A scalar `w0` defines one equation, and `bounds` is then its bracket. Any other `w0` defines one
    system with as many equations as unknowns. Use `vmap` for many independent equations.

    Examples:
        >>> print(f"{nj.newton_solve(nj.Root(lambda x: x**2 - 2), 1.0).w:.6f}")
        1.414214
    """

    fn: Callable[..., Any]

    def bind(self, call: BindContext) -> TracedRootProblem:
        call.reject_maximize("a root")
        traced, shape = call.trace_with_args(self.fn)
        count = sum(leaf.size for leaf in jax.tree.leaves(shape))
        if count != call.layout.size:
            raise ValueError(
                f"Root needs one equation for each unknown, but f returns {count} and w0 has "
                f"{call.layout.size}. Use LeastSquares(f) for a system that is not square, or "
                "has_aux=True if f also returns aux."
            )
        return TracedRootProblem(traced)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TracedRootProblem(TracedResiduals, RootFindingProblem):
    def compute_outputs(self, value: Array, w: Array) -> tuple[Any, Any]:
        return self.fn(w)
