"""The XLA stages of a concrete batch on a CPU, as sub-batches on a thread pool.

An XLA loop over sub-batches would use one core. The pool uses every core, compiles a program
that is independent of the batch size, and reads a memory map one sub-batch at a time.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import make_single_device_sharding

from newtonjax.result import Result
from newtonjax.runtime.host import align_host_array, allocate_buffer, map_in_threads, on_progress
from newtonjax.runtime.plan import ElementTypes, ExecutionPlan, run_stages_from_host
from newtonjax.runtime.sharding import get_committed_sharding
from newtonjax.runtime.sub_batches import compute_sub_batch_size, run_sub_batch
from newtonjax.runtime.tracing import MAX_CACHED_PROGRAMS
from newtonjax.solver.loop import Algorithm, SubBatch
from newtonjax.solver.status import NEEDS_FALLBACK, RUNNING
from newtonjax.util.environment import set_target_platform
from newtonjax.util.padding import pad_indices, round_up, scatter_results


def can_use_thread_pool(plan: ExecutionPlan, leaves: Sequence[Any]) -> bool:
    """Return whether `leaves` are a nonempty batch on one CPU, with no history or PRNG keys."""
    if not any(plan.get_batch_shape(leaves)) or plan.history_length or jax.device_count("cpu") > 1:
        return False
    if plan.method == "sparse":  # The host caches one factorization.
        return False
    types = plan.get_element_types(leaves)
    arrays = jax.tree.leaves((types, plan.get_result_types(types)))
    return all(isinstance(x.dtype, np.dtype) for x in arrays)


def run_stages_in_threads(plan: ExecutionPlan, leaves: Sequence[Any]) -> Result:
    (batch_size,), types = plan.get_batch_shape(leaves), plan.get_element_types(leaves)
    sharding = get_committed_sharding(leaves, plan.is_batched)
    device = sharding and make_single_device_sharding(*sharding.device_set)
    arrays = [
        np.asarray(x) if flag else jax.device_put(align_host_array(x), device)
        for x, flag in zip(leaves, plan.is_batched, strict=True)
    ]
    result_types = plan.get_result_types(types)
    result = jax.tree.map(lambda x: allocate_buffer((batch_size, *x.shape), x.dtype), result_types)
    stages, report_progress = plan.select_stages(types, batch_size), on_progress.get()
    rounded_size = round_up(batch_size, bits=1)  # Batches of similar sizes share their programs.

    def solve_sub_batch(program: Any, steps: np.ndarray, size: int, indices: np.ndarray) -> None:
        count, start, stop = len(indices), indices[0], indices[-1] + 1
        index: Any = slice(start, stop) if stop - start == count else indices  # A slice is a view.
        padded = index if count == size else pad_indices(indices, size)
        data = [x[padded] if flag else x for x, flag in zip(arrays, plan.is_batched, strict=True)]
        output = program(data, steps[padded])
        scatter_results(result, index, jax.tree.map(lambda x: np.asarray(x)[:count], output))
        report_progress(int(np.sum(result.status[index] >= 0)))

    def run_stage(stage_index: int, _: Any) -> tuple[Result, Any]:
        steps, pending = np.zeros(batch_size, np.int32), np.arange(batch_size)
        if stage_index:
            steps, pending = np.array(result.steps), np.flatnonzero(result.status == NEEDS_FALLBACK)
        size = compute_sub_batch_size(plan, types, rounded_size, stages[stage_index], stage_index)
        compiled = _compile_sub_batch(plan, stages[stage_index], types, size, device)
        while pending.size:
            program = functools.partial(compiled, np.bool_(pending.size > size))
            sub_batches = [pending[i : i + size] for i in range(0, pending.size, size)]
            map_in_threads(functools.partial(solve_sub_batch, program, steps, size), sub_batches)
            pending = np.flatnonzero(result.status == RUNNING)
        return result, result.status.min()

    return jax.device_put(run_stages_from_host(stages, run_stage), sharding)


@functools.lru_cache(maxsize=MAX_CACHED_PROGRAMS)
def _compile_sub_batch(
    plan: ExecutionPlan, algorithm: Algorithm, types: ElementTypes, size: int, device: Any
) -> Any:
    """Compile ahead of time, because thread-local JAX settings would cause a trace per thread."""

    @set_target_platform(cpu=True)
    def run_newton_stage(allow_early_exit: Any, leaves: list[Any], steps: Any) -> Result:
        previous = plan.create_initial_result(leaves, size)._replace(steps=steps)
        sub_batch = SubBatch(size, allow_early_exit)
        output = run_sub_batch(plan, algorithm, leaves, previous, sub_batch)
        return plan.build_result(leaves, output)

    inputs = [
        jax.ShapeDtypeStruct((size,) * flag + x.shape, x.dtype, sharding=device)
        for x, flag in zip(types, plan.is_batched, strict=True)
    ]
    return jax.jit(run_newton_stage).lower(np.True_, inputs, np.zeros(size, np.int32)).compile()
