"""The `Objective` protocol, and the base classes of the problems that objectives build."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from newtonjax.runtime.derivative_modes import select_differentiator
from newtonjax.runtime.problem_instance import ObjectiveProblem, ParameterLayout
from newtonjax.runtime.sharding import NO_AXES, Axes
from newtonjax.runtime.tracing import TracedFunction, trace_function
from newtonjax.solver.differentiation import Differentiator
from newtonjax.util.arrays import as_real, has_integer_overflow, is_sparse
from newtonjax.util.static import restore_static_leaves


class BindContext(NamedTuple):
    layout: ParameterLayout
    args: tuple[Any, ...]
    maximize: bool = False
    has_aux: bool = False
    varying_axes: Axes = NO_AXES

    def trace_with_args(self, fn: Callable[..., Any]) -> tuple[TracedFunction, Any]:
        """Return `fn(w, *args)` as a map from flat `w` to `(output, aux)`, and `output`'s shape."""

        def call_objective(flat: Array, *args: Any) -> tuple[Any, Any]:
            output = fn(restore_static_leaves(self.layout.unravel(flat)), *args)
            if not self.has_aux:
                return output, None
            if not (isinstance(output, (tuple, list)) and len(output) == 2):
                raise TypeError("With has_aux=True, f must return a pair (value, aux).")
            return output[0], output[1]

        args, inputs = jax.tree.map(convert_argument, self.args), [self.layout.flat_type]
        try:
            traced, (shape, _) = trace_function(call_objective, inputs, args, self.varying_axes)
        except TypeError as error:
            _raise_for_unsupported_argument(args, error)
            raise
        for leaf in jax.tree.leaves(shape):
            if not jnp.issubdtype(leaf.dtype, jnp.floating):
                raise TypeError(f"f must return real floating-point numbers, not {leaf.dtype}.")
        return traced, shape

    def reject_maximize(self, objective_name: str) -> None:
        if self.maximize:
            raise ValueError(f"maximize=True does not apply to {objective_name}.")


def convert_argument(leaf: Any) -> Any:
    """Convert a numeric pandas Series to an array, and integers that overflow int32 to floats."""
    is_series = hasattr(leaf, "iloc") and leaf.ndim == 1 and leaf.dtype.kind in "biuf"
    return as_real(leaf, "args") if is_series or has_integer_overflow(leaf) else leaf


def _raise_for_unsupported_argument(args: tuple[Any, ...], error: TypeError) -> None:
    for path, leaf in jax.tree.leaves_with_path(args):
        name = f"args{jax.tree_util.keystr(path)}"
        if is_sparse(leaf):
            remedy = "jax.experimental.sparse.BCOO.from_scipy_sparse(X)"
            raise TypeError(f"{name} is a SciPy matrix. For JAX, pass {remedy}.") from error
        if hasattr(leaf, "columns"):
            remedy = "its .to_numpy(), or a dictionary of the columns that f needs"
            raise TypeError(f"{name} is a data frame. For JAX, pass {remedy}.") from error


class Objective(Protocol):
    """The interface of the objectives that `newton_solve` accepts."""

    def bind(self, call: BindContext) -> ObjectiveProblem:
        """Validate the arguments in `call`, and return the problem with its data."""


class Likelihood(ObjectiveProblem):
    """A problem whose value `laplace` can treat as a negative log density."""

    def compute_log_density(self, w: Array, dispersion: Array | None) -> tuple[Array, Array]:
        """Return the log density at `w`, with its constants, and the dispersion that was used."""
        dispersion = jnp.ones((), w.dtype) if dispersion is None else dispersion
        return -self.compute_value(w) / dispersion, dispersion

    def compute_information_matrix(self, w: Array) -> Array:
        """Return the exact Hessian, computed by differentiable operations."""
        return self.compute_exact_quadratic_model(w).hessian

    def compute_information_factor(self, w: Array) -> Array | None:
        """Return `R` if `R.T @ R` replaces the Hessian as the information matrix, else None."""
        return None

    def is_minimum(self, w: Array, free: Array) -> Array:
        """Test whether a stationary point with positive definite information is a minimum."""
        return jnp.array(True)


@dataclass(frozen=True)
class TracedProblem(Likelihood):
    """A problem defined by a user's traced function, which returns `(output, aux)`."""

    fn: TracedFunction

    @property
    def differentiator(self) -> Differentiator:
        return select_differentiator(self.fn)

    @property
    def is_adaptive(self) -> bool:
        names = self.fn.program.primitives
        return "while" in names or {"scan", "cond"} <= names

    def estimate_flop_count(self, size: int) -> int:
        return self.fn.program.flop_count

    def compute_aux(self, w: Array) -> Any:
        structure = self.fn.program.outputs.children()[1]
        return self.fn(w)[1] if structure.num_leaves else structure.unflatten([])

    def estimate_workspace_size(self, size: int) -> int:
        return (size + 1) * (self.fn.program.max_array_size + size)
