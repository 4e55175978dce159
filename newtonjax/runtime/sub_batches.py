"""The stages of a batch inside one XLA program, run on one sub-batch at a time.

A sub-batch's data stays in the cache between steps. A sub-batch exits early when few of its
elements are unfinished, and those are queued again. Elements exchange no data, so the partition
affects only rounding.
"""

import math
from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata

from newtonjax.runtime.plan import ElementTypes, ExecutionPlan
from newtonjax.runtime.sharding import get_mesh, shard_batch
from newtonjax.runtime.tracing import assume_finite_data, has_sharded_constants
from newtonjax.runtime.verbose import report_step
from newtonjax.solver.batch_ops import select_tree
from newtonjax.solver.loop import Algorithm, StageResult, SubBatch, run_algorithm
from newtonjax.solver.status import NEEDS_FALLBACK, RUNNING
from newtonjax.util.environment import get_memory_limit, is_cpu_target_assumed

_IN_BOUNDS: Any = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
_MAX_CPU_SUB_BATCH_BYTES = 4 << 20  # Caps a sub-batch's data and workspace to fit in CPU cache.
_MIN_CPU_SUB_BATCH_BYTES = 256 << 10  # In a smaller sub-batch, the loop overhead dominates.
_MIN_SUB_BATCH_COUNT = 12  # The target sub-batch count, so a slow problem delays few others.
_GPU_MEMORY_FRACTION = 1 / 16  # The fraction of GPU memory that one stage's sub-batch may use.
_ASSUMED_GPU_BYTES = 8 << 30  # The assumed GPU memory when compiling without a device.
_FALLBACK_SIZE_DIVISOR = 32  # Divides the sub-batch size in fallback stages, which run rarely.
_MIN_CPU_FALLBACK_SIZE = 16  # The minimum size of a fallback sub-batch: one or two SIMD vectors.
_MIN_GPU_SUB_BATCH_SIZE = 4096  # A GPU takes no less time for a sub-batch below this size.
_MAX_GPU_FALLBACK_SIZE = 1 << 14  # Batched `eigh` reportedly fails at a batch size of 2**15.
_REQUEUE_SIZE_DIVISOR = 16  # An early exit rarely leaves more than batch_size / 16 unfinished.


def chain_stages(plan: ExecutionPlan, leaves: Sequence[Any]) -> StageResult:
    first_stage, *fallback_stages = plan.select_batch_stages(leaves)

    def run_fallbacks(result: StageResult) -> StageResult:
        for algorithm in fallback_stages:
            result = run_stage(plan, algorithm, leaves, result)
        return result

    result = run_stage(plan, first_stage, leaves, None)
    if is_cpu_target_assumed() or get_mesh(leaves):
        return run_fallbacks(result)
    # Each predicate synchronizes a GPU with the host, so one predicate skips all fallback stages.
    return lax.cond(jnp.any(result.status == NEEDS_FALLBACK), run_fallbacks, lambda x: x, result)


def run_stage(
    plan: ExecutionPlan, algorithm: Algorithm, leaves: Sequence[Any], previous: StageResult | None
) -> StageResult:
    """Run `algorithm` where `previous.status` is NEEDS_FALLBACK, or everywhere if no `previous`."""
    if not any(plan.is_batched):
        start = previous or plan.create_initial_result(leaves)
        solve = partial(solve_batch_element, plan, algorithm, leaves, start, SubBatch())
        if previous is None:
            return solve()
        return lax.cond(previous.status == NEEDS_FALLBACK, solve, lambda: previous)
    if (mesh := get_mesh(leaves)) is None:
        return _run_local_batch(plan, algorithm, leaves, previous)
    (batch_size,) = plan.get_batch_shape(leaves)
    if batch_size % mesh.size or has_sharded_constants(plan.get_instance(leaves)):
        return _run_full_batch(plan, algorithm, leaves, previous)  # XLA partitions this program.
    solve = shard_batch(partial(_run_local_batch, plan, algorithm), mesh, plan.is_batched)
    return solve(list(leaves), previous)


def solve_batch_element(
    plan: ExecutionPlan, algorithm: Algorithm, leaves: Any, previous: Any, sub_batch: SubBatch
) -> StageResult:
    """Run `algorithm` on one problem, continuing the `steps` and `history` of `previous`."""
    inputs = (instance := plan.get_instance(leaves)).build_solver_input()
    if plan.verbose:
        inputs = inputs._replace(report_step=partial(report_step, instance))
    # XLA would hoist parts of each copy of a simulator through every nested loop, which more than
    # doubles the compile time. The stages that defer failures are short, and keep that hoisting.
    disables_hoisting = inputs.problem.is_adaptive and not algorithm.defers_failures
    metadata = {"_xla_disable_loop_instr_hoisting": True} if disables_hoisting else {}
    with assume_finite_data(algorithm.defers_failures), set_xla_metadata(**metadata):
        return run_algorithm(algorithm, inputs, previous.steps, previous.history, sub_batch)


def run_sub_batch(
    plan: ExecutionPlan, algorithm: Algorithm, leaves: Any, previous: Any, sub_batch: SubBatch
) -> StageResult:
    solve = partial(solve_batch_element, plan, algorithm, sub_batch=sub_batch)
    return jax.vmap(solve, (plan.in_axes, 0))(list(leaves), previous)


def _run_full_batch(
    plan: ExecutionPlan, algorithm: Algorithm, leaves: Sequence[Any], previous: StageResult | None
) -> StageResult:
    (batch_size,) = plan.get_batch_shape(leaves)
    start = previous or plan.create_initial_result(leaves, batch_size)
    solve = partial(run_sub_batch, plan, algorithm, leaves, start, SubBatch(batch_size))
    if previous is None:
        return solve()
    is_pending = previous.status == NEEDS_FALLBACK
    select = partial(jax.vmap(select_tree), is_pending)
    return lax.cond(is_pending.any(), lambda: select(solve(), previous), lambda: previous)


def _run_local_batch(
    plan: ExecutionPlan, algorithm: Algorithm, leaves: Sequence[Any], previous: StageResult | None
) -> StageResult:
    (batch_size,), types = plan.get_batch_shape(leaves), plan.get_element_types(leaves)
    size = batch_size and compute_sub_batch_size(plan, types, batch_size, algorithm, bool(previous))
    if size < batch_size and algorithm.is_iterative:
        return _run_sub_batch_queue(plan, algorithm, leaves, previous, size, NEEDS_FALLBACK)
    is_small = batch_size <= _MIN_GPU_SUB_BATCH_SIZE
    if previous or is_cpu_target_assumed() or is_small or not algorithm.is_iterative:
        return _run_full_batch(plan, algorithm, leaves, previous)
    # On a GPU, run the full batch until `should_continue` is False, then restart RUNNING elements.
    start = plan.create_initial_result(leaves, batch_size)
    result = run_sub_batch(plan, algorithm, leaves, start, SubBatch(batch_size, np.True_))
    result = result._replace(steps=jnp.where(result.status == RUNNING, 0, result.steps))
    size = max(batch_size // _REQUEUE_SIZE_DIVISOR, _MIN_GPU_SUB_BATCH_SIZE)
    return _run_sub_batch_queue(plan, algorithm, leaves, result, size, RUNNING)


def _run_sub_batch_queue(
    plan: ExecutionPlan,
    algorithm: Algorithm,
    leaves: Sequence[Any],
    previous: StageResult | None,
    max_size: int,
    pending_status: int,
) -> StageResult:
    """Solve the elements with `previous.status == pending_status`, or all if no `previous`."""
    (batch_size,) = plan.get_batch_shape(leaves)
    size = math.ceil(batch_size / math.ceil(batch_size / max_size))
    pending = previous and IndexBitset.from_mask(previous.status == pending_status)

    def run_next_sub_batch(carry: tuple[StageResult, Any, IndexStack]) -> Any:
        # Pop from `requeued` if it fills a sub-batch or nothing is pending, else from `pending`.
        result, pending_count, requeued = carry
        is_first_run = (pending_count > 0) & (requeued.length < size)
        count = jnp.where(is_first_run, pending_count, requeued.length)
        start = jnp.maximum(count - size, 0)
        positions = start + jnp.arange(size, dtype=np.int32)
        ranks = jnp.minimum(positions, count - 1)  # A short sub-batch repeats its last element.
        indices = pending.select_indices(ranks) if pending else positions
        indices = jnp.where(is_first_run, indices, requeued.indices[ranks])

        def gather_elements(tree: Any) -> Any:
            return jax.tree.map(lambda x: x.at[indices].get(**_IN_BOUNDS), tree)

        def read_slice(tree: Any) -> Any:
            return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, size), tree)

        # In the first stage, the pending elements are a slice. The last two slices may overlap.
        batched = list(compress(leaves, plan.is_batched))
        if pending:
            batched, initial = gather_elements((batched, result))
        else:
            batched = lax.cond(is_first_run, read_slice, gather_elements, batched)
            initial = plan.create_initial_result(leaves, size)
        data = [batched.pop(0) if b else x for x, b in zip(leaves, plan.is_batched, strict=True)]
        sub_batch = SubBatch(size, pending_count + requeued.length > size)
        output = run_sub_batch(plan, algorithm, data, initial, sub_batch)
        needs_requeue = output.status == RUNNING

        def scatter_output() -> StageResult:
            targets = jnp.where(needs_requeue, batch_size, indices)
            return jax.tree.map(lambda x, y: x.at[targets].set(y, mode="drop"), result, output)

        def write_slice() -> StageResult:
            write = partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
            return jax.tree.map(write, result, output)

        if pending:
            result, mask = scatter_output(), needs_requeue & (positions < count)
        else:
            result, mask = lax.cond(is_first_run, write_slice, scatter_output), needs_requeue
        requeued = requeued.pop_indices(jnp.where(is_first_run, 0, np.int32(size)))
        pending_count = jnp.where(is_first_run, start, pending_count)
        return result, pending_count, requeued.push_indices(indices, mask)

    result = previous or plan.create_initial_result(leaves, batch_size)
    pending_count = pending.cumulative_counts[-1] if pending else np.int32(batch_size)
    carry = result, pending_count, IndexStack(jnp.zeros(2 * size, np.int32), np.int32(0))
    return lax.while_loop(lambda x: x[1] + x[2].length > 0, run_next_sub_batch, carry)[0]


def compute_sub_batch_size(
    plan: ExecutionPlan, types: ElementTypes, batch_size: int, stage: Algorithm, is_fallback: int
) -> int:
    if plan.method == "sparse":  # The host caches one factorization.
        return 1
    problem, layout, *_ = instance = plan.get_instance(types)
    element_bytes = plan.count_batched_bytes(types)
    element_bytes += instance.row_count * layout.size * layout.dtype.itemsize
    element_bytes += problem.estimate_workspace_size(layout.size) * layout.dtype.itemsize
    if is_cpu_target_assumed():
        size = max(batch_size // _MIN_SUB_BATCH_COUNT, _MIN_CPU_SUB_BATCH_BYTES // element_bytes)
        size = min(size, _MAX_CPU_SUB_BATCH_BYTES // element_bytes, batch_size)
        min_size, max_size = _MIN_CPU_FALLBACK_SIZE, batch_size
    else:
        element_bytes += problem.estimate_copy_size(stage.may_resume) * layout.dtype.itemsize
        budget = int(_GPU_MEMORY_FRACTION * (get_memory_limit() or _ASSUMED_GPU_BYTES))
        size, min_size = min(budget // element_bytes, batch_size), _MIN_GPU_SUB_BATCH_SIZE
        max_size = _MAX_GPU_FALLBACK_SIZE if stage.may_resume else batch_size
    if is_fallback:
        size = min(size, max(size // _FALLBACK_SIZE_DIVISOR, min_size), max_size)
    return max(size, 1)


_SHIFTS = np.arange(32, dtype=np.uint32)[None]


class IndexBitset(NamedTuple):
    """A set of indices stored as a bitset, which is much cheaper to build than `jnp.nonzero`."""

    words: Array
    cumulative_counts: Array  # The number of set bits up to the end of each word.

    @classmethod
    def from_mask(cls, mask: Array) -> IndexBitset:
        rows = jnp.pad(mask, (0, -len(mask) % _SHIFTS.size)).reshape(-1, _SHIFTS.size)
        words = lax.reduce(rows.astype(np.uint32) << _SHIFTS, np.uint32(0), lax.bitwise_or, (1,))
        return cls(words, jnp.cumsum(jnp.bitwise_count(words), dtype=np.int32))

    def select_indices(self, ranks: Array) -> Array:
        """Return `np.flatnonzero(mask)[ranks]`, for the `mask` that was passed to `from_mask`."""
        word = jnp.searchsorted(self.cumulative_counts, ranks, side="right")
        suffix_counts = jnp.bitwise_count(self.words[word][:, None] >> _SHIFTS).astype(np.int32)
        is_at_or_before = suffix_counts >= (self.cumulative_counts[word] - ranks)[:, None]
        return word * _SHIFTS.size + jnp.sum(is_at_or_before, axis=1, dtype=np.int32) - 1


class IndexStack(NamedTuple):
    """A stack of fixed capacity, whose entries are `indices[:length]`."""

    indices: Array
    length: Any

    def pop_indices(self, count: Array) -> IndexStack:
        return IndexStack(self.indices, jnp.maximum(self.length - count, 0))

    def push_indices(self, indices: Array, mask: Array) -> IndexStack:
        def push_masked_indices() -> IndexStack:
            lengths = self.length + jnp.cumsum(mask, dtype=np.int32)
            targets = jnp.where(mask, lengths - 1, len(self.indices))
            return IndexStack(self.indices.at[targets].set(indices, mode="drop"), lengths[-1])

        return lax.cond(mask.any(), push_masked_indices, lambda: self)
