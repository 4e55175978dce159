"""A linear model bound to its data: per-row derivatives from autodiff, and products with X."""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from types import ModuleType
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from newtonjax.objectives.base import Likelihood
from newtonjax.objectives.design import DesignMatrix
from newtonjax.objectives.diagnosis import diagnose_singularity
from newtonjax.result import Status
from newtonjax.runtime.sharding import reduce_sharded_factor
from newtonjax.runtime.tracing import TracedFunction
from newtonjax.solver import linalg
from newtonjax.solver.batch_ops import run_if_any
from newtonjax.solver.differentiation import Differentiator
from newtonjax.solver.problem import LinearMap, PenalizedProblem, QuadraticModel

# If rows * columns * outputs² exceeds this, Hessian blocks are built sequentially to save memory.
_MAX_VECTORIZED_ELEMENTS = 1 << 18


class RowModel:
    """The optional properties of a row loss. The defaults hold for any loss."""

    convex: ClassVar[bool] = False
    saturates: ClassVar[bool] = False  # Whether the loss can stay finite as the predictor diverges.
    has_dispersion: ClassVar[bool] = False
    takes_integers: ClassVar[bool] = True  # If False, integer outcomes are cast to floats.

    @staticmethod
    def rejects(y: Array | np.ndarray, outputs: int) -> Array | np.ndarray:
        """Return a mask of the invalid outcomes in `y`. NaN is instead reported as NON_FINITE."""
        return np.zeros(len(y), bool)

    @staticmethod
    def pearson(z: Array, y: Array) -> Array:
        """Return the squared Pearson residuals, for a model with `has_dispersion`."""
        raise NotImplementedError

    @staticmethod
    def log_likelihood(loss: Array, y: Array, weights: Array, dispersion: Array) -> Array:
        """Return each row's log-likelihood with its constants, given its unweighted `loss`."""
        return -weights * loss / dispersion


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LinearProblem(Likelihood, PenalizedProblem):
    row_loss: Any  # The per-row loss function, as a callable pytree.
    design: DesignMatrix
    y: Array
    weights: Array | None
    offset: Array | None
    l2: Array
    model: type[RowModel] = field(metadata={"static": True})
    shape: tuple[int, ...] = field(metadata={"static": True})  # The shape of the coefficients.
    sign: int = field(default=1, metadata={"static": True})  # -1 with maximize=True.
    is_sanitized: bool = field(default=False, metadata={"static": True})
    ancillary: tuple[Array, ...] = ()  # The third argument of row_loss, if it has one.

    @property
    def convex(self) -> bool:
        return self.model.convex

    @property
    def differentiator(self) -> Differentiator:
        is_traced = isinstance(self.row_loss, TracedFunction)
        has_custom_vjp = is_traced and "custom_vjp_call" in self.row_loss.program.primitives
        return Differentiator(jacobian_mode="reverse" if has_custom_vjp else "forward")

    @property
    def resolution(self) -> Array | float:
        if not self.model.saturates:
            return 0.0
        is_unpenalized = jnp.any(self.l2 == 0).astype(self.l2.dtype)
        return linalg.get_epsilon(self.l2) * jnp.mean(self.get_row_weights()) * is_unpenalized

    @property
    def output_count(self) -> int:
        """The `outputs` argument of `RowModel.rejects`: in classification, the largest label."""
        return len(self.ancillary[0]) + 1 if self.ancillary else self.shape[-1]

    def split_parameters(self, w: Array) -> tuple[LinearProblem, Array]:
        """Return `self` with `ancillary` taken from `w`, and the coefficients in `w`."""
        return self, w

    def get_row_weights(self) -> Array:
        return jnp.ones(len(self.y), self.l2.dtype) if self.weights is None else self.weights

    def _sanitize_data(self, dtype: DTypeLike) -> LinearProblem:
        """Cast the data to `dtype`, flatten `l2`, and make the rows of weight 0 finite."""
        if self.is_sanitized:
            return self
        design, y = self.design.map_entries(lambda x: x.astype(dtype)), jnp.asarray(self.y)
        if not (jnp.issubdtype(y.dtype, jnp.integer) and self.model.takes_integers):
            y = y.astype(dtype)
        weights, offset = jax.tree.map(lambda x: jnp.asarray(x, dtype), (self.weights, self.offset))
        if weights is not None:
            # Mark non-finite rows in `weights`, so that under `vmap` of weights, X stays unbatched.
            weights = jnp.where(design.find_finite_rows() | (weights == 0), weights, jnp.nan)
            design = design.map_entries(lambda x: jnp.where(jnp.isfinite(x), x, 0))
            y = _fill_unused_outcomes(y, weights != 0)
        l2 = flatten_penalty(jnp.asarray(self.l2, dtype), self.shape, jnp)
        return replace(
            self, design=design, y=y, weights=weights, offset=offset, l2=l2, is_sanitized=True
        )

    def prepare_data(self, dtype: DTypeLike) -> tuple[LinearProblem, Any]:
        problem = self._sanitize_data(dtype)
        is_valid = self.is_sanitized or problem._has_valid_data()
        return replace(problem, design=problem.design.optimize_layout()), is_valid

    def _has_valid_data(self) -> Array:
        weights, is_rejected = self.get_row_weights(), self.model.rejects(self.y, self.output_count)
        return ~jnp.any((is_rejected & (weights != 0)) | (weights < 0)) & ~jnp.any(self.l2 < 0)

    def compute_predictor(self, w: Array) -> Array:
        z = self.design.matvec(w.reshape(self.shape))
        return z if self.offset is None else z + self.offset

    def _zero_unused_rows(self, z: Array) -> Array:
        return z if self.weights is None else jnp.where(_pad_axes(self.weights != 0, z.ndim), z, 0)

    def _compute_unweighted_losses(self, z: Array) -> Array:
        return self.row_loss(self._zero_unused_rows(z), self.y, *self.ancillary)

    def compute_losses(self, z: Array) -> Array:
        losses = self.sign * self._compute_unweighted_losses(z).astype(z.dtype)
        return losses if self.weights is None else _pad_axes(self.weights, losses.ndim) * losses

    def _compute_loss_and_scores(self, z: Array) -> tuple[Array, Array]:
        return jax.value_and_grad(lambda z: jnp.sum(self.compute_losses(z)))(z)

    def compute_scores(self, z: Array) -> Array:
        """Return the derivative of each row's weighted loss with respect to `z`."""
        return self._compute_loss_and_scores(z)[1]

    def compute_working_weights(self, z: Array, direction: Array | int = 1) -> Array:
        """Return the second derivative of each row's loss in `z`, multiplied by `direction`."""
        _, jvp = self.differentiator.linearize(self.compute_scores, z)
        return jvp(jnp.broadcast_to(jnp.asarray(direction, z.dtype), z.shape))

    def compute_value(self, w: Array) -> Array:
        self = self._sanitize_data(w.dtype)
        losses = self.compute_losses(self.compute_predictor(w))
        return jnp.sum(losses) + jnp.sum(self.l2 * w * w) / 2

    def value_and_grad(self, w: Array) -> tuple[Array, Array]:
        self = self._sanitize_data(w.dtype)
        loss, scores = self._compute_loss_and_scores(self.compute_predictor(w))
        return self.add_penalty(w, loss, self.design.rmatvec(scores))

    def add_penalty(self, w: Array, loss: Array, grad: Array) -> tuple[Array, Array]:
        return loss + jnp.sum(self.l2 * w * w) / 2, grad.ravel() + self.l2 * w

    def evaluate_quadratic_model(self, w: Array, subsample: Array | None = None) -> QuadraticModel:
        design, z = self.design, self.compute_predictor(w)
        if subsample is not None and not design.get_subsample_stride():
            subsample = None
        (loss, scores), jvp = self.differentiator.linearize(self._compute_loss_and_scores, z)
        if z.ndim == 1 and subsample is None:
            gram, grad = design.compute_normal_equations(jvp(jnp.ones_like(z))[1], scores)
            value, grad = self.add_penalty(w, loss, grad)
            return QuadraticModel(value, grad, linalg.add_diagonal(gram, self.l2))
        value, grad = self.add_penalty(w, loss, design.rmatvec(scores))
        assemble = partial(self._assemble_hessian, z, lambda dz: jvp(dz)[1])
        if subsample is None:
            hessian = assemble(lambda weights: design.compute_normal_equations(weights)[0])
            return QuadraticModel(value, grad, hessian)

        zeros = jnp.zeros((w.size, w.size), w.dtype)
        hessian = run_if_any(subsample, lambda: assemble(design.compute_subsampled_gram), zeros)
        # Use all rows if the subsampled Hessian is singular, as columns may differ in omitted rows.
        is_subsampled = _is_positive_definite(hessian)
        hessian = run_if_any(~is_subsampled, lambda: assemble(design.compute_gram), hessian)
        return QuadraticModel(value, grad, hessian, is_subsampled)

    def compute_hessian_diagonal(self, w: Array) -> Array:
        z, gram_diagonal = self.compute_predictor(w), self.design.compute_gram_diagonal
        if z.ndim == 1:
            return gram_diagonal(self.compute_working_weights(z)) + self.l2
        axes = jnp.eye(z.shape[1], dtype=z.dtype)
        rows = lax.map(lambda x: gram_diagonal(self.compute_working_weights(z, x) @ x), axes)
        return rows.T.ravel() + self.l2

    def compute_information(self, z: Array) -> Array:
        """Return the Hessian at the predictors `z`, computed by differentiable operations."""
        _, jvp = self.differentiator.linearize(self.compute_scores, z)
        return self._assemble_hessian(z, jvp, self.design.compute_gram)

    def _assemble_hessian(self, z: Array, jvp: LinearMap, gram: LinearMap) -> Array:
        """Return the Hessian from the scores' `jvp` and from `gram(d) = X.T @ diag(d) @ X`."""
        if z.ndim == 1:
            return linalg.add_diagonal(gram(jvp(jnp.ones_like(z))), self.l2)
        is_small = math.prod(self.design.shape) * z.shape[1] ** 2 <= _MAX_VECTORIZED_ELEMENTS

        def map_rows(fn: LinearMap, rows: Array) -> Array:
            return jax.vmap(fn)(rows) if is_small else lax.map(fn, rows)

        axes = linalg.create_identity(z.shape[1], z.dtype)
        blocks = map_rows(lambda axis: map_rows(gram, jvp(jnp.broadcast_to(axis, z.shape)).T), axes)
        return linalg.add_diagonal(blocks.transpose(2, 0, 3, 1).reshape(self.l2.size, -1), self.l2)

    def compute_factor(self, w: Array) -> Array:
        z = self.compute_predictor(w)
        if z.ndim == 1:
            return self.build_weighted_rows(self.compute_working_weights(z), self.l2)
        # Orthonormalize X's columns, so that only the working weights affect the condition number.
        min_l2, outputs = self.l2.reshape(self.shape).min(axis=1), np.eye(z.shape[1], dtype=z.dtype)
        upper = jnp.linalg.qr(self.build_weighted_rows(self.get_row_weights(), min_l2), mode="r")
        basis = linalg.invert_lower_triangle(upper.T).T
        rotated = replace(self, design=DesignMatrix(self.design.matrix @ basis), l2=0 * self.l2)
        prior = jnp.kron(basis, outputs) * _compute_safe_sqrt(self.l2)[:, None]
        hessian = rotated.compute_information(z) + prior.T @ prior
        factor = jnp.linalg.cholesky(hessian).T @ jnp.kron(upper, outputs)
        return jnp.where(_is_positive_definite(hessian), factor, jnp.nan)

    def build_weighted_rows(self, row_weights: Array, penalty: Array) -> Array:
        """Return `R` such that `R.T @ R = X.T @ diag(row_weights) @ X + diag(penalty)`."""
        rows = reduce_sharded_factor(self.design.matrix * _compute_safe_sqrt(row_weights)[:, None])
        return jnp.concatenate([rows, jnp.diag(_compute_safe_sqrt(penalty))])

    def compute_outputs(self, value: Array, w: Array) -> tuple[Array, None]:
        return self.sign * value, None

    def diagnose_status(self, w: Array, free: Array, status: Array) -> Array:
        return diagnose_singularity(self, w, free, status)

    def estimate_workspace_size(self, size: int) -> int:
        return 4 * self.y.shape[0] * (size // self.shape[0]) ** 2 + 3 * size * size

    def estimate_copy_size(self, is_fallback: bool) -> int:
        return self.design.estimate_copy_size(is_fallback)

    def compute_information_matrix(self, w: Array) -> Array:
        return self.compute_information(self.compute_predictor(w))

    def compute_information_factor(self, w: Array) -> Array | None:
        return self.compute_factor(w) if self.convex and len(self.shape) == 1 else None

    def is_minimum(self, w: Array, free: Array) -> Array:
        return self.diagnose_status(w, free, jnp.int32(Status.CONVERGED)) == Status.CONVERGED.value

    def compute_log_density(self, w: Array, dispersion: Array | None) -> tuple[Array, Array]:
        self = self._sanitize_data(w.dtype)
        z = self.compute_predictor(w)
        dispersion = self.estimate_dispersion(z, w.size) if dispersion is None else dispersion
        # The estimate minimizes loss + penalty, so the prior has the same dispersion as the loss.
        precision = jnp.where(self.l2 > 0, self.l2 / dispersion, 2 * jnp.pi)
        prior = jnp.log(precision / (2 * jnp.pi)) - self.l2 * w * w / dispersion
        return self.compute_log_likelihood(z, dispersion) + jnp.sum(prior) / 2, dispersion

    def compute_log_likelihood(self, z: Array, dispersion: Array) -> Array:
        is_unused = (weights := self.get_row_weights()) == 0
        loss = self.sign * self._compute_unweighted_losses(z).reshape(len(z), -1).sum(axis=1)
        rows = self.model.log_likelihood(loss, self.y, jnp.where(is_unused, 1, weights), dispersion)
        return jnp.sum(jnp.where(is_unused, 0, rows))

    def estimate_dispersion(self, z: Array, parameter_count: Array | int) -> Array:
        """Return the Pearson estimate of the dispersion, or 1 if the model has no dispersion."""
        if not self.model.has_dispersion:
            return jnp.ones((), z.dtype)
        weights = self.get_row_weights()
        degrees_of_freedom = (jnp.count_nonzero(weights) - parameter_count).astype(z.dtype)
        chi_square = weights @ self.model.pearson(self._zero_unused_rows(z), self.y)
        return chi_square / jnp.where(degrees_of_freedom > 0, degrees_of_freedom, jnp.nan)


def mark_data_sanitized[T](problem: T) -> T:
    """Return `problem` with `is_sanitized` set, so that validated data skip casts and checks."""

    def mark_sanitized(node: Any) -> Any:
        if not isinstance(node, LinearProblem):
            return node
        return replace(node, l2=flatten_penalty(node.l2, node.shape, np), is_sanitized=True)

    return jax.tree.map(mark_sanitized, problem, is_leaf=lambda x: isinstance(x, LinearProblem))


def flatten_penalty(penalty: Array, shape: tuple[int, ...], xp: ModuleType) -> Array:
    """Broadcast `penalty` to `shape` and flatten it, using `xp`: NumPy or `jax.numpy`."""
    return xp.broadcast_to(_pad_axes(xp.asarray(penalty), len(shape)), shape).ravel()


def _pad_axes(values: Array, ndim: int) -> Array:
    return values.reshape(values.shape + (1,) * (ndim - values.ndim))


def _fill_unused_outcomes(y: Array, is_used: Array) -> Array:
    """Fill `y` outside `is_used` with its first used row. A masked sum reads a sharded `y`."""
    is_first = _pad_axes(jnp.arange(len(y)) == jnp.argmax(is_used), y.ndim)
    first = jnp.sum(y, 0, y.dtype, keepdims=True, where=is_first)
    return jnp.where(_pad_axes(is_used, y.ndim), y, first)


def _is_positive_definite(matrix: Array) -> Array:
    inverse_factor = linalg.compute_inverse_factor(matrix)
    return linalg.is_positive_definite(inverse_factor, linalg.get_diagonal(matrix))


def _compute_safe_sqrt(x: Array) -> Array:
    """Return `sqrt(x)`, with a finite derivative at 0."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))
