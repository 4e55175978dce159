"""The stages of a solve as GPU kernels, each of which takes the whole batch in one launch."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from newtonjax.codegen.compiler import Options
from newtonjax.codegen.gpu_emitter import WARP_SIZE
from newtonjax.codegen.gpu_kernel import Selector
from newtonjax.codegen.graph import UnsupportedError
from newtonjax.codegen.ptx import GpuKernel, call_gpu_kernel, compile_gpu_kernel
from newtonjax.result import Result
from newtonjax.runtime.native_stages import NativeStages, enter_native_context, trace_stage
from newtonjax.runtime.plan import ExecutionPlan
from newtonjax.runtime.tracing import MAX_CACHED_PROGRAMS, find_programs
from newtonjax.solver.status import NEEDS_FALLBACK
from newtonjax.util.padding import round_up

# The maximum trip counts of unrolled loops. A 16 x 16 Hessian fits in a thread's 255 registers.
_FIRST_UNROLL_LIMIT, _FALLBACK_UNROLL_LIMIT = 16, 6
# The minimum terms per block of a blocked sum, since blocking doubles the sum's register use.
_BLOCK_LENGTH = 256
_MIN_ROWS_PER_THREAD = 4  # With fewer data rows per thread, reductions across threads dominate.
_MAX_BYTES_PER_THREAD = 1 << 10  # The target input size per thread, so that data stays in cache.
_MIN_THREAD_COUNT = 1 << 16  # The total number of threads that fully occupies a large GPU.


def trace_call(plan: ExecutionPlan, leaves: Sequence[Any]) -> Result:
    """Trace one kernel launch per solver stage. Later stages update the outputs in place."""
    stages, batch_shape = NativeStages.from_plan(plan, leaves), plan.get_batch_shape(leaves)
    if not (batch_size := math.prod(batch_shape)):
        raise UnsupportedError("its batch is empty")
    kernels = [_compile_stage(stages, i, batch_size) for i in range(len(stages.algorithms))]
    output_types = stages.get_batched_types(batch_shape)
    outputs: Sequence[Any] = []
    for kernel in kernels:
        aliases = {len(leaves) + k: k for k in range(len(outputs))}
        outputs = call_gpu_kernel(kernel, [*leaves, *outputs], output_types, aliases)
    return stages.output_structure.unflatten(outputs)[0]


def select_thread_group_size(stages: NativeStages, batch_size: int) -> int:
    """Return the minimum thread count per problem that fills the GPU and keeps data in cache."""
    plan, types = stages.plan, stages.input_types
    row_count = max((max(x.shape, default=1) for x in types), default=1)
    programs = find_programs(plan.get_instance(types))
    primitives = {eqn.primitive.name for program in programs for eqn in program.body.eqns}
    if primitives & {"scan", "while"} or row_count <= _FIRST_UNROLL_LIMIT:
        return 1
    min_for_cache = plan.count_batched_bytes(types) / _MAX_BYTES_PER_THREAD
    min_size = math.ceil(max(min_for_cache, _MIN_THREAD_COUNT / batch_size))
    max_size = 1 << (row_count // _MIN_ROWS_PER_THREAD).bit_length() - 1
    return min(round_up(min_size, bits=1), max_size, WARP_SIZE)


@functools.lru_cache(maxsize=MAX_CACHED_PROGRAMS)
def _compile_stage(stages: NativeStages, stage_index: int, batch_size: int) -> GpuKernel:
    # A fallback stage also takes the previous outputs as operands, which precede its own outputs.
    first_output_index = len(stages.input_types) + bool(stage_index) * len(stages.output_types)
    jaxpr, inputs, outputs, status = trace_stage(stages, stage_index, 1, first_output_index)
    limit = _FALLBACK_UNROLL_LIMIT if stage_index else _FIRST_UNROLL_LIMIT
    group_size = select_thread_group_size(stages, batch_size)
    options = Options(1, group_size, limit, max_fused_side=limit, min_block_length=_BLOCK_LENGTH)
    selector = Selector(status.buffer_index, NEEDS_FALLBACK) if stage_index else None
    with enter_native_context():
        return compile_gpu_kernel(jaxpr, inputs, outputs, options, batch_size, selector)
