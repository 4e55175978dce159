"""The static description of a solve, which is the cache key of its compiled programs."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray

from newtonjax.result import History, Result
from newtonjax.runtime.problem_instance import ProblemInstance
from newtonjax.runtime.sharding import suspend_mesh
from newtonjax.runtime.tracing import MAX_CACHED_PROGRAMS
from newtonjax.solver.loop import Algorithm, StageResult
from newtonjax.solver.stages import Method, select_stages
from newtonjax.solver.status import NEEDS_FALLBACK
from newtonjax.util.arrays import count_bytes
from newtonjax.util.environment import is_cpu_target_assumed

Backend = Literal["auto", "native", "xla"]
type ElementTypes = tuple[jax.ShapeDtypeStruct, ...]

# The number of Newton steps unrolled for a scalar root on an accelerator, enough for most roots.
_UNROLLED_STEP_COUNTS = {"float32": 7, "float64": 8}
# With a larger `workspace_size`, evaluating the function costs more than unrolling saves.
_MAX_UNROLLED_WORKSPACE = 16
# Unrolled steps count toward `max_steps` even if discarded, so unrolling requires this `max_steps`.
_MIN_UNROLLED_MAX_STEPS = 128


@dataclass(frozen=True)
class SolverOptions:
    method: Method
    max_steps: int
    history: bool
    backend: Backend = "auto"
    verbose: bool = False
    sparsity: Any = None  # The `SparsityPattern`, if `method` is "sparse".


@jax.tree_util.register_static
@dataclass(frozen=True)
class ExecutionPlan:
    """The static options of a solve. Its data are `leaves`, the flattened `ProblemInstance`."""

    structure: Any
    is_batched: tuple[bool, ...]  # Whether each leaf has a leading batch axis.
    method: Method
    backend: Backend
    history_length: int  # The number of history rows: max_steps + 1, or 0 without a history.
    can_unroll: bool
    verbose: bool
    stage_count: int | None = None  # The number of stages to run, or None for all of them.

    @classmethod
    def from_options(cls, structure: Any, options: SolverOptions) -> ExecutionPlan:
        method, max_steps, history, backend, verbose, _ = vars(options).values()
        can_unroll = method == "scalar" and max_steps >= _MIN_UNROLLED_MAX_STEPS
        can_unroll &= not (history or verbose)
        is_batched = (False,) * structure.num_leaves
        return cls(
            structure, is_batched, method, backend, history * (max_steps + 1), can_unroll, verbose
        )

    @property
    def in_axes(self) -> list[int | None]:
        return [0 if flag else None for flag in self.is_batched]

    def get_batch_shape(self, leaves: Sequence[Any]) -> tuple[int, ...]:
        """Return `(batch_size,)`, or `()` for a single problem."""
        return next((leaf.shape[:1] for leaf in compress(leaves, self.is_batched)), ())

    def get_instance(self, leaves: Sequence[Any]) -> ProblemInstance:
        return self.structure.unflatten(leaves)

    def get_element_types(self, leaves: Sequence[Any]) -> ElementTypes:
        return _remove_batch_axes(self.is_batched, get_leaf_types(leaves))

    def get_result_types(self, types: ElementTypes) -> Result:
        return _infer_result_types(self, types)

    def count_batched_bytes(self, types: ElementTypes) -> int:
        """Return the byte count of one batch element's inputs, excluding unbatched leaves."""
        return count_bytes(list(compress(types, self.is_batched)))

    def select_stages(self, types: ElementTypes, batch_size: int) -> tuple[Algorithm, ...]:
        problem, layout, *_ = self.get_instance(types)
        workspace_size = problem.estimate_workspace_size(layout.size)
        is_unrolled = self.can_unroll and batch_size > 1 and not is_cpu_target_assumed()
        is_unrolled &= workspace_size <= _MAX_UNROLLED_WORKSPACE
        unroll = _UNROLLED_STEP_COUNTS[layout.dtype.name] * is_unrolled
        # With `verbose`, each step must be an iteration of the loop, so no Hessian is reused.
        work = 0 if self.verbose else batch_size * workspace_size * layout.size
        return select_stages(problem, self.method, layout.size, work, unroll)[: self.stage_count]

    def select_batch_stages(self, leaves: Sequence[Any]) -> tuple[Algorithm, ...]:
        batch_size = math.prod(self.get_batch_shape(leaves))
        return self.select_stages(self.get_element_types(leaves), batch_size)

    def create_initial_result(self, leaves: Sequence[Any], *batch_shape: int) -> StageResult:
        """Return the input of the first stage: 0 steps, NEEDS_FALLBACK, and NaN elsewhere."""
        instance, length = self.get_instance(leaves), self.history_length
        layout = instance.layout

        def create_nans(*shape: int) -> jax.Array:
            return jnp.full((*batch_shape, *shape), np.nan, layout.dtype)

        history = None
        if length:
            history = History(
                create_nans(length, layout.size), create_nans(length), create_nans(length)
            )
        steps, status = (jnp.full(batch_shape, code, np.int32) for code in (0, NEEDS_FALLBACK))
        multipliers = create_nans(instance.row_count) if instance.row_count else None
        return StageResult(
            create_nans(layout.size), create_nans(), steps, status, history, multipliers
        )

    def build_result(self, leaves: Sequence[Any], stage_result: StageResult) -> Result:
        def build_element_result(leaves: Sequence[Any], stage_result: StageResult) -> Result:
            return self.get_instance(leaves).build_result(stage_result)

        build = jax.vmap(build_element_result, (self.in_axes, 0)) if any(self.is_batched) else None
        return (build or build_element_result)(list(leaves), stage_result)

    def unflatten_result(self, leaves: Sequence[Any], outputs: Sequence[Any]) -> Result:
        types = self.get_result_types(self.get_element_types(leaves))
        return jax.tree.unflatten(jax.tree.structure(types), outputs)


def run_stages_from_host[T](
    stages: Sequence[Algorithm], run_stage: Callable[[int, T | None], tuple[T, Any]]
) -> T:
    """Run stages until no batch element needs a fallback, so that the rest are never compiled.

    `run_stage(stage_index, previous_output)` returns its output and the minimum of its statuses.
    """
    output, min_status = run_stage(0, None)
    for stage_index in range(1, len(stages)):
        if int(min_status) != NEEDS_FALLBACK:
            break
        output, min_status = run_stage(stage_index, output)
    return output


def get_leaf_types(leaves: Sequence[Any]) -> tuple[ShapedArray, ...]:
    return tuple(x if isinstance(x, ShapedArray) else jax.typeof(x) for x in leaves)


@functools.lru_cache(maxsize=MAX_CACHED_PROGRAMS)
def _remove_batch_axes(is_batched: tuple[bool, ...], types: tuple[Any, ...]) -> ElementTypes:
    pairs = zip(types, is_batched, strict=True)
    return tuple(jax.ShapeDtypeStruct(x.shape[flag:], x.dtype) for x, flag in pairs)


@functools.lru_cache(maxsize=MAX_CACHED_PROGRAMS)
def _infer_result_types(plan: ExecutionPlan, types: ElementTypes) -> Result:
    if any(plan.is_batched):
        return _infer_result_types(replace(plan, is_batched=(False,) * len(types)), types)
    with suspend_mesh():
        return jax.eval_shape(lambda x: plan.build_result(x, plan.create_initial_result(x)), types)
