"""Conversion between a user's pytrees and the solver's flat vectors."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from newtonjax.result import MAX_MASK_SIZE, History, Result
from newtonjax.runtime.derivative_modes import select_differentiator
from newtonjax.runtime.tracing import TracedFunction
from newtonjax.solver.constrained.model import Constraints
from newtonjax.solver.loop import StageResult
from newtonjax.solver.problem import Problem, RootFindingProblem
from newtonjax.solver.state import Bounds, SolverInput
from newtonjax.solver.status import decode_status


@jax.tree_util.register_static
@dataclass(frozen=True)
class ParameterLayout:
    structure: Any
    shapes: tuple[tuple[int, ...], ...]
    dtype: np.dtype

    @classmethod
    def from_tree(cls, tree: Any) -> ParameterLayout:
        leaves, structure = jax.tree.flatten(tree)
        floats = [x.dtype for x in leaves if jnp.issubdtype(x.dtype, jnp.floating)]
        is_wide = not floats or any(dtype.itemsize > 4 for dtype in floats)
        dtype = jax.dtypes.canonicalize_dtype(np.float64 if is_wide else np.float32)
        return cls(structure, tuple(x.shape for x in leaves), np.dtype(dtype))

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    @property
    def flat_type(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.size,), self.dtype)

    def ravel(self, tree: Any) -> Array:
        """Broadcast each leaf to its parameter's shape, and concatenate them."""
        pairs = zip(jax.tree.leaves(tree), self.shapes, strict=True)
        flat = [jnp.broadcast_to(jnp.asarray(x, self.dtype), shape).ravel() for x, shape in pairs]
        return jnp.concatenate(flat)

    def unravel(self, flat: Any) -> Any:
        """Split the last axis of `flat` into the parameter pytree."""
        leaves, start = [], 0
        for shape in self.shapes:
            stop = start + math.prod(shape)
            piece = flat if len(self.shapes) == 1 else flat[..., start:stop]
            leaves.append(piece.reshape(flat.shape[:-1] + shape))
            start = stop
        return jax.tree.unflatten(self.structure, leaves)


class ObjectiveProblem(Problem):
    """An objective bound to its data, as a pytree whose leaves are that data."""

    @property
    def is_sparse(self) -> bool:
        """Whether forming the Hessian costs far more than the products of a matrix-free step."""
        return False

    def compute_outputs(self, value: Array, w: Array) -> tuple[Any, Any]:
        """Return `Result.value` and `Result.aux` at `w`, given the minimized `value`."""
        return value, None

    def estimate_workspace_size(self, size: int) -> int:
        """Estimate the element count of the intermediate arrays, for `size` parameters."""
        return size * size

    def estimate_flop_count(self, size: int) -> int:
        """Estimate the cost of one evaluation of the objective, for `size` parameters."""
        return self.estimate_workspace_size(size) // size

    def estimate_copy_size(self, is_fallback: bool) -> int:
        """Estimate the element count of the data that XLA copies for each batch element."""
        return 0


class ConstraintSet(NamedTuple):
    """A user's constraints as a pytree. `fn(w)[0]`, `lower` and `upper` have one entry for each."""

    fn: TracedFunction
    layout: ParameterLayout
    lower: Any
    upper: Any

    def build_constraints(self) -> Constraints:
        ravel = self.layout.ravel
        limits = Bounds(ravel(self.lower), ravel(self.upper))
        return Constraints(lambda w: ravel(self.fn(w)[0]), limits, select_differentiator(self.fn))


class ProblemInstance(NamedTuple):
    """A problem with its initial `w`, bounds and tolerances, as a pytree of the user's arrays."""

    problem: Any  # An `ObjectiveProblem`.
    layout: ParameterLayout
    w: Any
    bounds: Any
    tol: Any = None
    postprocess_fn: Any = None  # A pytree callable that maps `(problem, flat w)` to aux.
    max_steps: Any = None
    sparsity: Any = None
    interrupt_flags: Any = None
    constraints: ConstraintSet | None = None

    @property
    def flat_bounds(self) -> Bounds:
        return Bounds() if self.bounds is None else Bounds(*map(self.layout.ravel, self.bounds))

    @property
    def row_count(self) -> int:
        """The number of scalar constraints."""
        return self.constraints.layout.size if self.constraints else 0

    def build_solver_input(self) -> SolverInput:
        tol = None if self.tol is None else jnp.asarray(self.tol, self.layout.dtype)
        w0 = self.layout.ravel(self.w)
        extras = self.max_steps, self.sparsity, self.interrupt_flags
        constraints = self.constraints and self.constraints.build_constraints()
        return SolverInput(self.problem, w0, self.flat_bounds, tol, *extras, constraints)

    def build_result(self, stage_result: StageResult) -> Result:
        value, aux = self.problem.compute_outputs(stage_result.value, stage_result.w)
        if self.postprocess_fn is not None:
            aux = self.postprocess_fn(self.problem, stage_result.w)
        history = stage_result.history and jax.vmap(self.convert_history_row)(stage_result.history)
        w = self.layout.unravel(stage_result.w)
        status, parameter_index = decode_status(stage_result.status)
        # The narrowest dtype for a bit mask or an index reduces the output size of a batch.
        limit = 2**size if (size := self.layout.size) <= MAX_MASK_SIZE else size
        parameter_index = parameter_index.astype(np.min_scalar_type(-limit - self.row_count))
        multipliers = self.constraints and self.constraints.layout.unravel(stage_result.multipliers)
        return Result(
            w, value, stage_result.steps, status, aux, history, multipliers, parameter_index
        )

    def convert_history_row(self, row: History) -> History:
        value, norm = self.problem.compute_outputs(row.value, row.w)[0], row.grad_norm
        if isinstance(self.problem, RootFindingProblem):
            norm = jnp.linalg.norm(self.problem.compute_residuals(row.w))
        value, norm = jax.tree.map(
            lambda x: jnp.where(jnp.isnan(row.w[0]), jnp.nan, x), (value, norm)
        )
        return History(self.layout.unravel(row.w), value, norm)
