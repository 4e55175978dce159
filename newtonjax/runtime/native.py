"""The stages of a solve as native kernels, for small problems on a CPU."""

import functools
import math
import platform
import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from newtonjax.codegen import compiler
from newtonjax.codegen.compiler import Kernel, Options
from newtonjax.codegen.ffi import call_passes
from newtonjax.codegen.graph import UnsupportedError
from newtonjax.codegen.launcher import run_passes
from newtonjax.result import Result
from newtonjax.runtime.host import allocate_buffer, as_contiguous, count_usable_cores, on_progress
from newtonjax.runtime.native_stages import NativeStages, enter_native_context, trace_stage
from newtonjax.runtime.plan import ExecutionPlan, run_stages_from_host
from newtonjax.runtime.sharding import get_committed_sharding
from newtonjax.runtime.tracing import MAX_CACHED_PROGRAMS
from newtonjax.solver.status import NEEDS_FALLBACK

_SUPPORTED_MACHINES = ("x86_64", "arm64", "aarch64")
_MAX_INTERLEAVED_BYTES = 1 << 20  # The data limit per SIMD vector of problems, to fit in L2 cache.
# Up to this `array_element_count`, a kernel processes two SIMD vectors to hide instruction latency.
_MAX_DOUBLED_ELEMENTS = 33
# The maximum trip counts of unrolled loops. Fallback code is 4x longer, so its limit is lower.
_FIRST_UNROLL_LIMIT, _FALLBACK_UNROLL_LIMIT = 12, 6
# With fewer operations per step, LLVM optimization of a fallback stage takes longer than it saves.
_MIN_OPTIMIZED_WORK = 1 << 17


def run_eager_stages(plan: ExecutionPlan, leaves: Sequence[Any]) -> Result:
    if not all(getattr(x, "is_fully_addressable", True) for x in leaves):
        raise UnsupportedError("its arrays are distributed over several processes")
    stages, batch_shape = NativeStages.from_plan(plan, leaves), plan.get_batch_shape(leaves)
    batch_size, thread_count = math.prod(batch_shape), count_usable_cores()
    first_kernel = _get_kernel(stages, 0, batch_size)  # Fail before the inputs are copied.
    inputs = map(as_contiguous, leaves, [x.dtype for x in stages.input_types], strict=True)
    outputs = [allocate_buffer((*batch_shape, *x.shape), x.dtype) for x in stages.output_types]
    arrays, result = [*inputs, *outputs], stages.output_structure.unflatten(outputs)[0]

    def run_stage(stage_index: int, _: Any) -> tuple[Result, Any]:
        if stage_index == 0:
            run_passes([first_kernel] * 2, arrays, batch_size, thread_count, on_progress.get())
        else:
            pending = np.flatnonzero(result.status == NEEDS_FALLBACK).astype(np.int32)
            kernel = _get_kernel(stages, stage_index, batch_size)
            run_passes([kernel], arrays, pending, thread_count, lambda count: None)
        return result, result.status.min(initial=0)

    run_stages_from_host(stages.algorithms, run_stage)
    sharding = get_committed_sharding(leaves, plan.is_batched)
    return jax.device_put(result, sharding) if sharding or batch_shape else _transfer_result(result)


@jax.jit
def _transfer_result(result: Result) -> Result:
    """Transfer `result` to the device by `jit`, which is several times as fast as `device_put`."""
    return result


def trace_call(plan: ExecutionPlan, leaves: Sequence[Any]) -> Result:
    """Trace one XLA custom call that runs the kernels of all solver stages."""
    stages, batch_shape = NativeStages.from_plan(plan, leaves), plan.get_batch_shape(leaves)
    batch_size, types = math.prod(batch_shape), stages.get_batched_types(batch_shape)
    kernels = [_get_kernel(stages, i, batch_size) for i in range(len(stages.algorithms))]
    outputs = call_passes([kernels[0], *kernels], leaves, types, batch_size, count_usable_cores())
    return stages.output_structure.unflatten(outputs)[0]


def _select_kernel_options(stages: NativeStages, is_fallback: bool, batch_size: int) -> Options:
    """Vectorize across problems if a SIMD vector of them fits in cache, else across data rows."""
    layout = stages.plan.get_instance(stages.input_types).layout
    width = compiler.get_vector_bytes() // layout.dtype.itemsize
    work = batch_size * stages.array_element_count * layout.size
    unroll_limit = _FALLBACK_UNROLL_LIMIT if is_fallback else _FIRST_UNROLL_LIMIT
    optimize = not is_fallback or work >= _MIN_OPTIMIZED_WORK
    options = Options(unroll_limit=unroll_limit, optimize=optimize)
    vector_bytes = width * stages.plan.count_batched_bytes(stages.input_types)
    if batch_size < width or vector_bytes > _MAX_INTERLEAVED_BYTES:
        return options._replace(row_width=width)
    is_doubled = not is_fallback and stages.array_element_count <= _MAX_DOUBLED_ELEMENTS
    return options._replace(batch_width=width * (1 + is_doubled))


def _get_kernel(stages: NativeStages, stage_index: int, batch_size: int) -> Kernel:
    options = _select_kernel_options(stages, stage_index > 0, batch_size)
    if isinstance(kernel := _compile_stage(stages, stage_index, options), str):
        raise UnsupportedError(kernel)
    return kernel


@functools.lru_cache(maxsize=MAX_CACHED_PROGRAMS)
def _compile_stage(stages: NativeStages, stage_index: int, options: Options) -> Kernel | str:
    """Return the kernel, or an error message as a string, so that failures are cached too."""
    if sys.platform == "win32" or platform.machine() not in _SUPPORTED_MACHINES:
        return f"the platform {sys.platform} {platform.machine()} is not supported"
    traced = trace_stage(stages, stage_index, options.batch_width, len(stages.input_types))
    try:
        with enter_native_context():
            return compiler.compile_kernel(*traced[:3], options)
    except UnsupportedError as error:
        if not isinstance(error, compiler.ScratchSizeError) or options.batch_width == 1:
            return str(error)
    row_options = options._replace(batch_width=1, row_width=options.batch_width)
    return _compile_stage(stages, stage_index, row_options)
