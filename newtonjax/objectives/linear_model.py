"""Losses that are a sum over rows of a function of the linear predictor."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from newtonjax.objectives.base import BindContext
from newtonjax.objectives.design import DesignMatrix
from newtonjax.objectives.linear_problem import LinearProblem, RowModel, flatten_penalty
from newtonjax.runtime.problem_instance import ObjectiveProblem
from newtonjax.runtime.tracing import trace_function
from newtonjax.solver.problem import PenalizedProblem
from newtonjax.util.arrays import as_arrays, as_real, is_concrete, is_sparse


class LinearModel(RowModel):
    """Minimize `sum(weights * row_loss(X @ w + offset, y)) + sum(l2 * w**2 / 2 + l1 * abs(w))`.

    The `args` are `(X, y)`, `(X, y, weights)` or `(X, y, weights, offset)`. No intercept is
    added. `X` may be a SciPy or JAX sparse matrix. A row of weight 0 is ignored, even if it
    contains NaN. With `maximize=True` the sum is maximized and the penalty is subtracted.

    Args:
        row_loss: Maps the predictors and outcomes of all rows to one loss for each row. A row's
            loss must depend on that row alone.
        l2: The ridge penalty: a number, or one for each coefficient. It may be traced.
        l1: The lasso penalty, in the same form as `l2`. Coefficients shrunk to 0 are exactly 0.

    Examples:
        >>> X, y = jnp.ones((3, 1)), jnp.array([1.0, 2.0, 30.0])
        >>> robust = nj.LinearModel(lambda z, y: jnp.sqrt(1e-4 + (z - y) ** 2))
        >>> print(nj.newton_solve(robust, [0.0], args=(X, y)).w.round(2))
        [2.]
    """

    def __init__(self, row_loss: Callable[..., Any], l2: Any = 0.0, l1: Any = 0.0):
        self.row_loss, self.l2, self.l1 = row_loss, l2, l1

    def bind(self, call: BindContext) -> ObjectiveProblem:
        if call.has_aux:
            raise ValueError("has_aux=True does not apply to a linear model, which has no aux.")
        X, y, weights, offset = _parse_data_args(call.args)
        shape, ancillary_count = self._parse_w0_layout(call, X.shape[1])
        if y.ndim == 2 and y.shape[1] == 1 and len(shape) == 1:
            y = y[:, 0]
        if offset is not None and offset.shape not in ((), expected := (X.shape[0], *shape[1:])):
            raise ValueError(f"offset must have shape {expected}, not {offset.shape}.")
        l2, l1 = _parse_penalty(self.l2, "l2", shape), _parse_penalty(self.l1, "l1", shape)
        _validate_nonnegative_array(weights, "weights")

        design = X if hasattr(X, "problem_type") else DesignMatrix(X)
        problem_type = getattr(design, "problem_type", LinearProblem)
        ancillary: Any = (np.zeros(ancillary_count, call.layout.dtype),) if ancillary_count else ()
        fields = design, y, weights, offset, l2, type(self), shape, -1 if call.maximize else 1
        linear = problem_type(None, *fields, ancillary=ancillary)
        problem = self._extend_problem(replace(linear, row_loss=self._bind_row_loss(call, linear)))
        if is_concrete(l1) and not np.any(np.asarray(l1)):
            return problem
        xp = np if is_concrete(l1) else jnp
        return LassoProblem(problem, xp.pad(flatten_penalty(l1, shape, xp), (0, ancillary_count)))

    def _parse_w0_layout(self, call: BindContext, columns: int) -> tuple[tuple[int, ...], int]:
        """Return the shape of the coefficients in `w0`, and the number of ancillary parameters."""
        shape = call.layout.shapes[0]
        if len(call.layout.shapes) > 1 or len(shape) not in (1, 2) or shape[0] != columns:
            raise ValueError(
                f"w0 must be one array with an entry for each of the {columns} columns of X, "
                f"but has shape {', '.join(map(str, call.layout.shapes))}. No intercept is added."
            )
        return shape, 0

    def _extend_problem(self, problem: LinearProblem) -> ObjectiveProblem:
        return problem

    def _bind_row_loss(self, call: BindContext, problem: LinearProblem) -> Callable[..., Array]:
        """Return `row_loss` as a callable pytree, traced for the shapes and dtypes of `problem`."""
        y, dtype = problem.y, call.layout.dtype
        z = jax.ShapeDtypeStruct((y.shape[0], *problem.shape[1:]), dtype)
        if np.issubdtype(y.dtype, np.integer) and self.takes_integers:
            dtype = jax.dtypes.canonicalize_dtype(y.dtype)
        inputs = [z, jax.ShapeDtypeStruct(y.shape, dtype), *problem.ancillary]
        traced, output = trace_function(self.row_loss, inputs, varying_axes=call.varying_axes)
        if (shape := getattr(output, "shape", output)) not in (z.shape[:1], z.shape):
            raise ValueError(
                f"row_loss must return one loss for each row, shape {z.shape[:1]}, not {shape}. "
                "Do not sum them."
            )
        return traced


def _parse_penalty(penalty: Any, name: str, shape: tuple[int, ...]) -> Array:
    penalty = as_arrays(penalty, name)
    if penalty.shape not in ((), shape, (shape[0],)):
        raise ValueError(f"{name} must be a number or have shape {shape}, not {penalty.shape}.")
    _validate_nonnegative_array(penalty, name)
    return penalty


def _validate_nonnegative_array(array: Array | None, name: str) -> None:
    if is_concrete(array) and np.any(np.asarray(array) < 0):
        raise ValueError(f"{name} must not be negative.")


def _parse_data_array(array: Any, name: str) -> Any:
    if name == "X" and is_sparse(array):
        from newtonjax.objectives.sparse import parse_sparse_design  # Slow to import.

        return parse_sparse_design(array)
    if isinstance(array, list):
        array = as_arrays(array, name)
    return None if array is None else as_real(array, name)


def _parse_data_args(args: tuple[Any, ...]) -> tuple[Any, ...]:
    if not 2 <= len(args) <= 4 or args[0] is None or args[1] is None:
        raise TypeError("A linear model takes args=(X, y), optionally with weights and an offset.")
    names = "X", "y", "weights", "offset"
    X, y, weights, offset = map(_parse_data_array, (*args, None, None), names, strict=False)
    if len(X.shape) != 2 or 0 in X.shape:
        raise ValueError(
            f"X must be a matrix with rows and columns, but has shape {X.shape}. "
            "Use X[:, None] for one column, and vmap for a batch."
        )
    if y.shape[:1] != X.shape[:1]:
        raise ValueError(f"X has {X.shape[0]} rows, but y has shape {y.shape}.")
    if weights is not None and weights.shape not in ((), X.shape[:1]):
        raise ValueError(f"X has {X.shape[0]} rows, but weights has shape {weights.shape}.")
    return X, y, weights, offset


@dataclass(frozen=True)
class DelegatingProblem(ObjectiveProblem, PenalizedProblem):
    inner: Any  # A LinearProblem or an ExtendedProblem.

    convex = property(lambda self: self.inner.convex)
    differentiator = property(lambda self: self.inner.differentiator)
    resolution = property(lambda self: self.inner.resolution)
    is_sparse = property(lambda self: self.inner.is_sparse)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LassoProblem(DelegatingProblem):
    l1: Array  # The L1 penalty weight of each parameter.

    smooth = property(lambda self: self.inner)

    @property
    def l2(self) -> Array:  # type: ignore[override]
        return self.inner.l2

    def prepare_data(self, dtype: DTypeLike) -> tuple[LassoProblem, Array]:
        inner, is_valid = self.inner.prepare_data(dtype)
        return LassoProblem(inner, jnp.asarray(self.l1, dtype)), is_valid & ~jnp.any(self.l1 < 0)

    def compute_value(self, w: Array) -> Array:
        # Unlike abs(w), sign(w) * w has the derivative 0 at w = 0.
        return self.inner.compute_value(w) + jnp.asarray(self.l1, w.dtype) @ (jnp.sign(w) * w)

    def compute_outputs(self, value: Array, w: Array) -> tuple[Any, Any]:
        return self.inner.compute_outputs(value, w)

    def diagnose_status(self, w: Array, free: Array, status: Array) -> Array:
        """Diagnose with `l1` added to `l2`, since either penalty keeps a coefficient finite."""
        linear, coef = self.inner.split_parameters(w)
        ridge = replace(linear, l2=linear.l2 + self.l1[: coef.size])
        return ridge.diagnose_status(coef, free[: coef.size], status)

    def estimate_workspace_size(self, size: int) -> int:
        return self.inner.estimate_workspace_size(size)

    def estimate_copy_size(self, is_fallback: bool) -> int:
        return self.inner.estimate_copy_size(True)
