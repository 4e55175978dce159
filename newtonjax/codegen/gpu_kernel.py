"""The GPU kernel function, whose parameters are the input and output buffers and scratch memory."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from newtonjax.codegen.arrays import fill_array, read_buffer
from newtonjax.codegen.builder import Builder, Module
from newtonjax.codegen.gpu_emitter import GpuEmitter
from newtonjax.codegen.graph import INT32, Node, create_node, current_graph, ensure_node
from newtonjax.codegen.indices import compute_strides
from newtonjax.codegen.interpreter import evaluate_jaxpr, validate_type
from newtonjax.codegen.kernel import Operand
from newtonjax.codegen.loops import plan_writes
from newtonjax.codegen.schedule import Schedule

# The number of threads per block. At 255 registers per thread, two blocks fit on a multiprocessor.
BLOCK_SIZE = 128
# The maximum scratch size in thread-local memory. The limit is low because the driver reserves
# local memory for every resident thread.
_MAX_LOCAL_BYTES = 2 << 10
_MAX_SHARED_BYTES = 48 << 10  # CUDA's limit on static shared memory per thread block.
# The maximum scratch size in global memory. If the batch's scratch memory would exceed
# `_MAX_GLOBAL_BYTES`, each thread group solves several batch elements in sequence.
_MAX_GLOBAL_BYTES = 256 << 20
# The total width of all shared memory banks, in bytes. Addresses that differ by a multiple of this
# width map to the same bank.
_BANK_CYCLE_BYTES = 128


class Selector(NamedTuple):
    """Restricts a launch to the batch elements whose entry in a buffer equals `value`.

    `buffer_index` is the index of that int32 buffer.
    """

    buffer_index: int
    value: int


class GpuSource(NamedTuple):
    text: str
    group_size: int
    block_count: int
    # The size of the global scratch buffer, which is the kernel's last parameter.
    global_bytes: int


def emit_gpu_kernel(
    jaxpr: Any,
    inputs: Sequence[Operand],
    outputs: Sequence[Operand],
    element_count: int,
    selector: Selector | None,
) -> GpuSource:
    """Emit a GPU kernel that evaluates `jaxpr` for `element_count` batch elements.

    Each element uses the current graph's `row_width` threads. If `selector` is given, only the
    selected elements are computed. The first input of `jaxpr`, `pass_index`, is always 0.
    """
    group_size = current_graph.get().row_width
    buffers: dict[Node, Operand] = {}

    def create_buffer(aval: Any, operand: Operand) -> Node:
        validate_type(aval)
        buffer = create_node("input", (), aval.dtype, (len(buffers), aval.size))
        buffers[buffer] = operand
        return buffer

    arrays = [
        read_buffer(create_buffer(aval, operand), aval.shape, compute_strides(aval.shape))
        for aval, operand in zip(jaxpr.in_avals[1:], inputs, strict=True)
    ]
    _, *results = evaluate_jaxpr(jaxpr, [fill_array((), ensure_node(0, INT32)), *arrays])
    effects: list[Node] = []
    for array, aval, operand in zip(results, jaxpr.out_avals[1:], outputs, strict=True):
        if aval.size:
            writes = plan_writes(array.shape, array.__getitem__, compute_strides(array.shape))
            effects += writes.create_store_nodes(create_buffer(aval, operand), aval.size)

    module, schedule = Module(), Schedule(effects, [])
    written = {x.buffer_index for x in outputs}
    read_only = {x.buffer_index for x in inputs} - written
    parameters = [
        f"ptr {'noalias readonly' * (k in read_only)} %buffer{k}" for k in range(max(written) + 1)
    ]
    signature = ", ".join([*parameters, "ptr %memory"])
    with module.define_function("kernel", signature, linkage="ptx_kernel") as builder:
        thread = builder.emit_call("i32", "llvm.nvvm.read.ptx.sreg.tid.x")
        emitter = GpuEmitter(builder, schedule, group_size, thread)
        local_group = builder.emit_ir(f"udiv i32 {thread}, {group_size}")
        local_group = builder.emit_ir(f"zext i32 {local_group} to i64")
        first = _emit_group_count(builder, "ctaid", group_size)
        group = builder.emit_ir(f"add i64 {first}, {local_group}")
        stride = _emit_group_count(builder, "nctaid", group_size)
        prologue_length = len(builder.lines)
        with (
            builder.emit_for_loop(group, element_count, stride) as element,
            builder.emit_if_block(_emit_selector_predicate(builder, selector, element)),
        ):
            for buffer, (buffer_index, is_batched) in buffers.items():
                row_type = f"[{buffer.attribute[1] * buffer.dtype.itemsize * is_batched} x i8]"
                base = f"%buffer{buffer_index}"
                emitter.values[buffer] = builder.offset_pointer(base, row_type, f"i64 {element}")
            # An output may alias an input, so emit all loads before any store.
            emitter.emit_nodes([x for effect in effects for x in schedule.get_dependencies(effect)])
            emitter.emit_effects(effects)
        block_count = math.ceil(element_count * group_size / BLOCK_SIZE)
        definition, block_bytes = _define_scratch_pointer(builder, emitter, local_group, group)
        builder.lines.insert(prologue_length, definition)
    if block_bytes:
        block_count = min(block_count, max(_MAX_GLOBAL_BYTES // block_bytes, 1))
    return GpuSource(str(module), group_size, block_count, block_count * block_bytes)


def _emit_group_count(builder: Builder, register: str, group_size: int) -> str:
    """Return the PTX special `register` multiplied by the number of thread groups per block."""
    blocks = builder.emit_call("i32", f"llvm.nvvm.read.ptx.sreg.{register}.x")
    blocks = builder.emit_ir(f"zext i32 {blocks} to i64")
    return builder.emit_ir(f"mul i64 {blocks}, {BLOCK_SIZE // group_size}")


def _emit_selector_predicate(builder: Builder, selector: Selector | None, element: str) -> str:
    if selector is None:
        return "1"
    pointer = builder.offset_pointer(f"%buffer{selector.buffer_index}", "i32", f"i64 {element}")
    return builder.emit_ir(f"icmp eq i32 {builder.emit_load('i32', pointer)}, {selector.value}")


def _define_scratch_pointer(
    builder: Builder, emitter: GpuEmitter, local_group: str, group: str
) -> tuple[str, int]:
    """Return the instruction that defines `%scratch`, and its global memory size.

    The size is in bytes per thread block, and is 0 if `%scratch` is in local or shared memory.
    """
    size, group_size = emitter.scratch_bytes, emitter.group_size
    # Use local memory if `size` is 0, or at most `_MAX_LOCAL_BYTES` for a single-thread group.
    if not size or (group_size == 1 and size <= _MAX_LOCAL_BYTES):
        return f"%scratch = alloca [{size // 8} x i64]", 0
    # Pad the scratch size so that adjacent thread groups use different shared memory banks.
    size += (8 * group_size - size) % _BANK_CYCLE_BYTES
    block_bytes = size * BLOCK_SIZE // group_size
    if block_bytes > _MAX_SHARED_BYTES:
        return f"%scratch = getelementptr [{size} x i8], ptr %memory, i64 {group}", block_bytes
    definition = f"@shared = internal addrspace(3) global [{block_bytes} x i8] undef, align 8"
    builder.module.definitions["shared"] = definition
    base = "addrspacecast (ptr addrspace(3) @shared to ptr)"
    return f"%scratch = getelementptr [{size} x i8], ptr {base}, i64 {local_group}", 0
