"""Tracing of each solver stage for a single problem, shared by the CPU and GPU native backends."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from newtonjax.codegen.graph import UnsupportedError
from newtonjax.codegen.kernel import Operand
from newtonjax.result import History, Result
from newtonjax.runtime.costs import CALLBACK_PRIMITIVES
from newtonjax.runtime.plan import ElementTypes, ExecutionPlan
from newtonjax.runtime.sharding import get_mesh, shard_batch, suspend_mesh
from newtonjax.runtime.sub_batches import solve_batch_element
from newtonjax.runtime.tracing import MAX_CACHED_PROGRAMS, find_programs, has_sharded_constants
from newtonjax.solver.loop import Algorithm, SubBatch
from newtonjax.solver.status import NEEDS_FALLBACK, RUNNING, select_status
from newtonjax.util.environment import set_target_platform

# The native backend's size limits for one problem. The XLA backend is faster for larger problems.
_MAX_PARAMETER_COUNT, _MAX_ARRAY_ELEMENTS = 64, 1 << 21
_RETRY_PASS = 1  # The index of the pass that restarts the problems that pass 0 left RUNNING.
# A loop that exits before this iteration would restart problems that are about to converge.
_MIN_EXIT_ITERATION = 8
# The largest fraction of a SIMD vector's problems to restart. Above it, iterating on is cheaper.
_MAX_EXIT_FRACTION = 1 / 4


class NativeStages(NamedTuple):
    """The stages of a call, with the input and output types of one batch element."""

    plan: ExecutionPlan
    algorithms: tuple[Algorithm, ...]
    input_types: ElementTypes
    output_types: ElementTypes
    output_structure: Any  # The pytree structure of `(Result, flat history)`.
    array_element_count: int  # The estimated element count of the inputs and intermediate arrays.

    @classmethod
    def from_plan(cls, plan: ExecutionPlan, leaves: Sequence[Any]) -> NativeStages:
        """Return the stages of `plan`. Raise `UnsupportedError` if a size limit is exceeded."""
        batch_size = math.prod(plan.get_batch_shape(leaves))
        return _build_native_stages(plan, plan.get_element_types(leaves), batch_size)

    def get_batched_types(self, batch_shape: tuple[int, ...]) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct((*batch_shape, *x.shape), x.dtype) for x in self.output_types]


@functools.lru_cache(maxsize=MAX_CACHED_PROGRAMS)
def _build_native_stages(plan: ExecutionPlan, types: ElementTypes, batch_size: int) -> NativeStages:
    problem, layout, *_ = instance = plan.get_instance(types)
    count = sum(x.size for x in types) + problem.estimate_workspace_size(layout.size)
    count += instance.row_count * layout.size
    if has_sharded_constants(instance):
        raise UnsupportedError("f closes over a sharded array")
    if plan.verbose or plan.method == "sparse":
        raise UnsupportedError('verbose=True and method="sparse" call Python from the loop')
    if names := [x for fn in find_programs(instance) for x in fn.primitives & CALLBACK_PRIMITIVES]:
        raise UnsupportedError(f"the primitive {names[0]} has no rule")
    if batch_size > np.iinfo(np.int32).max:
        raise UnsupportedError(f"the batch size {batch_size:,} exceeds 2**31 - 1")
    if layout.size > _MAX_PARAMETER_COUNT:
        raise UnsupportedError(f"its {layout.size} parameters exceed {_MAX_PARAMETER_COUNT}")
    if count > _MAX_ARRAY_ELEMENTS:
        raise UnsupportedError(f"its {count:,} array elements exceed {_MAX_ARRAY_ELEMENTS:,}")
    with enter_native_context():
        algorithms, history = plan.select_stages(types, batch_size), None
        if plan.history_length:
            history = jax.eval_shape(lambda: plan.create_initial_result(types).history)
    output_types, structure = jax.tree.flatten((plan.get_result_types(types), history))
    return NativeStages(plan, algorithms, types, tuple(output_types), structure, count)


def trace_per_device(trace_call: Callable[..., Result], plan: ExecutionPlan, leaves: Any) -> Result:
    """Return `trace_call(plan, leaves)`, with the batch split among the devices of a mesh."""
    if (mesh := get_mesh(leaves)) is None:
        return trace_call(plan, leaves)
    if not any(plan.is_batched) or math.prod(plan.get_batch_shape(leaves)) % mesh.size:
        raise UnsupportedError("its arrays are sharded, and not evenly along a batch axis")
    return shard_batch(functools.partial(trace_call, plan), mesh, plan.is_batched)(list(leaves))


class _VectorSubBatch(SubBatch):
    """One SIMD vector of problems, which may exit once at most _MAX_EXIT_FRACTION are running."""

    def should_continue(self, running_count: Array, iteration: Array) -> Array:
        is_tail = running_count <= int(_MAX_EXIT_FRACTION * self.size)
        is_tail &= iteration >= _MIN_EXIT_ITERATION
        return (running_count > 0) & ~(self.allow_early_exit & is_tail)


def trace_stage(
    stages: NativeStages, stage_index: int, batch_width: int, first_output_index: int
) -> tuple[Any, list[Operand], list[Operand], Operand]:
    """Return a stage's jaxpr, its input and output operands, and the operand of its status."""
    plan, algorithms, types, output_types, structure, _ = stages

    def solve_element(pass_index: Array, leaves: Any, steps: Array, history: History | None) -> Any:
        previous, sub_batch = plan.create_initial_result(leaves), SubBatch(batch_width)
        if stage_index:
            previous = previous._replace(steps=steps, history=history)
        elif batch_width > 1:
            sub_batch = _VectorSubBatch(batch_width, pass_index != _RETRY_PASS)
        output = solve_batch_element(plan, algorithms[stage_index], leaves, previous, sub_batch)
        retry = output.status == RUNNING, _RETRY_PASS
        fallback = output.status == NEEDS_FALLBACK, _RETRY_PASS + stage_index + 1
        next_pass = select_status(retry, fallback, default=0)
        arrays = jax.tree.leaves((plan.get_instance(leaves).build_result(output), output.history))
        # Cast to the cached `output_types`, since `jax_enable_x64` may have changed since caching.
        pairs = zip(arrays, output_types, strict=True)
        return next_pass, [jnp.asarray(x, like.dtype).reshape(like.shape) for x, like in pairs]

    # A fallback stage reads `steps` and the history from the output buffers of the previous stage.
    result, history = structure.unflatten(output_types)
    outputs = [Operand(first_output_index + k) for k in range(len(output_types))]
    result_operands, history_operands = structure.unflatten(outputs)
    inputs = [*map(Operand, range(len(types)), plan.is_batched, strict=True), result_operands.steps]
    with enter_native_context():
        jaxpr = jax.make_jaxpr(solve_element)(np.int32(0), types, result.steps, history)
    return jaxpr, [*inputs, *(history_operands or ())], outputs, result_operands.status


@contextmanager
def enter_native_context() -> Iterator[None]:
    with suspend_mesh(), set_target_platform(cpu=True, native=True), jax.disable_jit(False):
        yield
