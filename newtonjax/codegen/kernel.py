"""The kernel function: a loop over batch elements that loads inputs and stores outputs.

    i32 kernel(ptr buffers, ptr scratch, ptr elements, i64 count, i32 pass_index, ptr routes)

`elements` lists `count` int32 batch indices, padded to a full vector. The jaxpr's first input is
`pass_index`, and its first output is stored in `routes`. The kernel returns 0 only if all routes
are 0.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from newtonjax.codegen.arrays import Array, copy_array, fill_array, read_buffer, write_row_major
from newtonjax.codegen.builder import (
    Builder,
    Module,
    format_memory_type,
    format_type,
    format_vector,
)
from newtonjax.codegen.emitter import Emitter
from newtonjax.codegen.graph import INT32, Node, create_node, current_graph
from newtonjax.codegen.indices import compute_strides
from newtonjax.codegen.instructions import emit_vector_reduction
from newtonjax.codegen.interpreter import evaluate_jaxpr, validate_type
from newtonjax.codegen.loops import get_vector_width
from newtonjax.codegen.schedule import Schedule

_PARAMETERS = "ptr %buffers, ptr %scratch, ptr %elements, i64 %count, i32 %pass, ptr %routes"
# The size in bytes of one row of the square blocks that are transposed in registers.
_TRANSPOSE_BYTES = 32


class Operand(NamedTuple):
    """An input or output of the jaxpr, as an entry of the `buffers` table."""

    buffer_index: int
    is_batched: bool = True


class KernelSource(NamedTuple):
    text: str
    scratch_bytes: int
    operation_count: float  # The estimated instruction count for one SIMD vector of batch elements.


def emit_kernel(
    jaxpr: Any, inputs: Sequence[Operand], outputs: Sequence[Operand], batch_width: int
) -> KernelSource:
    """Emit a CPU kernel that evaluates `jaxpr` for each batch element.

    A SIMD vector holds `batch_width` batch elements, or the current graph's `row_width` rows.
    """
    graph, types = current_graph.get(), jaxpr.in_avals[1:]
    scope, pass_index = graph.create_scope(), create_node("parameter", (), INT32)
    buffers, arrays = [], [fill_array((), pass_index)]
    for k, (aval, operand) in enumerate(zip(types, inputs, strict=True)):
        validate_type(aval)
        buffers.append(buffer := create_node("input", (), aval.dtype, (k, aval.size)))
        buffer.scopes = scope * operand.is_batched
        arrays.append(_read_input(buffer, aval.shape))
    route, *results = evaluate_jaxpr(jaxpr, arrays)
    written = list(map(write_row_major, results))
    roots = [route[()], *written]
    batched = [x for x, operand in zip(buffers, inputs, strict=True) if operand.is_batched]
    schedule = Schedule(roots, [*batched, *(x.args[0] for x in written)] if batch_width > 1 else [])

    module = Module()
    with module.define_function("kernel", _PARAMETERS, "i32") as builder:
        emitter = Emitter(builder, schedule, max(batch_width, graph.row_width), batch_width > 1)
        emitter.values[pass_index] = "%pass"
        pointers = {}
        for index, _ in (*inputs, *outputs):
            entry = builder.offset_pointer("%buffers", "ptr", f"i64 {index}")
            pointers[index] = builder.emit_load("ptr", entry)
        live = [pair for pair in zip(buffers, inputs, strict=True) if pair[0] in schedule.live]
        emitter.values |= {x: pointers[o.buffer_index] for x, o in live if not o.is_batched}
        emitter.emit_nodes(schedule.find_captured_nodes(roots, lambda node: node.scopes & scope))
        any_route, route_type = builder.create_variable("i32", 0), format_type(INT32, batch_width)
        with builder.emit_for_loop(0, "%count", batch_width) as position:
            transfer = _Transfer(builder, position, batch_width)
            for buffer, operand in live:
                if operand.is_batched:
                    pointer = pointers[operand.buffer_index]
                    emitter.values[buffer] = transfer.load_input(emitter, pointer, buffer)
            emitter.emit_nodes(roots)
            for buffer, aval, operand in zip(written, jaxpr.out_avals[1:], outputs, strict=True):
                transfer.store_output(emitter.values[buffer], pointers[operand.buffer_index], aval)
            routes = emitter.get_operand(route[()], batch_width)
            address = builder.offset_pointer("%routes", "i32", f"i64 {position}")
            builder.emit_store(route_type, routes, f"{address}, align 4")
            merged = emit_vector_reduction(builder, "or", INT32, batch_width, routes)
            merged = builder.emit_ir(f"or i32 {builder.emit_load('i32', any_route)}, {merged}")
            builder.emit_store("i32", merged, any_route)
        builder.lines.append(f"ret i32 {builder.emit_load('i32', any_route)}")
    return KernelSource(str(module), emitter.scratch_bytes, emitter.operation_count)


def _read_input(buffer: Node, shape: tuple[int, ...]) -> Array:
    """Return `buffer` as an array of `shape`.

    If the longest axis is vectorized but not contiguous, return a copy in which it is contiguous.
    """
    array, strides = read_buffer(buffer, shape, compute_strides(shape)), compute_strides(shape)
    longest = max(range(len(shape)), key=shape.__getitem__, default=None)
    if longest is None or get_vector_width(shape[longest]) == 1 or strides[longest] <= 1:
        return array
    return copy_array(array)


class _Transfer:
    """Copies between the caller's arrays and scratch memory, which interleaves batch elements."""

    def __init__(self, builder: Builder, position: str, width: int):
        self.builder, self.width = builder, width
        self.elements = builder.offset_pointer("%elements", "i32", f"i64 {position}")
        self.first = _load_element(builder, self.elements, 0)
        if width > 1:
            vector = builder.emit_load(f"<{width} x i32>", f"{self.elements}, align 4")
            first = builder.emit_broadcast(builder.emit_load("i32", self.elements), "i32", width)
            expected = builder.emit_ir(f"add {format_vector(range(width))}, {first}")
            differs = builder.emit_ir(f"icmp ne <{width} x i32> {vector}, {expected}")
            bits = builder.emit_ir(f"bitcast <{width} x i1> {differs} to i{width}")
            self.is_consecutive = builder.emit_ir(f"icmp eq i{width} {bits}, 0")
            self.is_scattered = builder.emit_ir(f"icmp ne i{width} {bits}, 0")

    def load_input(self, emitter: Emitter, array: str, buffer: Node) -> str:
        dtype, size = buffer.dtype, buffer.attribute[1]
        if self.width == 1:
            return self._emit_first_element_address(array, dtype, size)
        scratch = emitter.allocate_scratch(size * dtype.itemsize * self.width)
        self._copy_elements(scratch, array, dtype, size, is_output=False)
        return scratch

    def store_output(self, scratch: str, array: str, aval: Any) -> None:
        if self.width == 1:
            target = self._emit_first_element_address(array, aval.dtype, aval.size)
            self.builder.emit_memcpy(target, scratch, aval.size * aval.dtype.itemsize)
        else:
            self._copy_elements(scratch, array, aval.dtype, aval.size, is_output=True)

    def _emit_first_element_address(self, array: str, dtype: np.dtype, size: int) -> str:
        element_type = f"[{size * dtype.itemsize} x i8]"
        return self.builder.offset_pointer(array, element_type, f"i64 {self.first}")

    def _copy_elements(
        self, scratch: str, array: str, dtype: np.dtype, size: int, is_output: bool
    ) -> None:
        builder = self.builder
        block = min(self.width, _TRANSPOSE_BYTES // max(dtype.itemsize, 4))
        block = block if size >= block and not is_output else 1
        name = _define_copy_function(builder.module, dtype.itemsize, self.width, block, is_output)
        with builder.emit_if_block(self.is_scattered if size == 1 else "1"):
            pointers = (f"ptr {pointer}" for pointer in (scratch, array, self.elements))
            builder.emit_call("void", name, *pointers, f"i64 {size}")
        if size == 1:
            with builder.emit_if_block(self.is_consecutive):
                ends = scratch, self._emit_first_element_address(array, dtype, 1)
                target, source = ends[::-1] if is_output else ends
                builder.emit_memcpy(target, source, self.width * dtype.itemsize)


def _load_element(builder: Builder, elements: str, position: object) -> str:
    index = builder.emit_load("i32", builder.offset_pointer(elements, "i32", f"i64 {position}"))
    return builder.emit_ir(f"zext i32 {index} to i64")


def _define_copy_function(
    module: Module, itemsize: int, width: int, block: int, is_output: bool
) -> str:
    """Define an LLVM function that copies `%size` values for each of `width` batch elements.

    The function copies from scratch memory if `is_output` is true, and otherwise to scratch memory,
    by transposing `block` x `block` submatrices. Return the function's name.
    """
    name = f"{'store' if is_output else 'load'}.{itemsize}.{block}"
    if name in module.definitions:
        return name
    dtype = np.dtype(f"{'f' if itemsize >= 4 else 'u'}{itemsize}")
    scalar, vector = format_memory_type(dtype), format_memory_type(dtype, block)
    parameters = "ptr %scratch, ptr %array, ptr %elements, i64 %size"
    with (
        module.define_function(name, parameters, linkage="internal") as builder,
        builder.emit_for_loop(0, width, block) as first_row,
    ):
        elements = builder.offset_pointer("%elements", "i32", f"i64 {first_row}")
        indices = (_load_element(builder, elements, k) for k in range(block))
        offsets = (builder.emit_ir(f"mul i64 %size, {index}") for index in indices)
        rows = [builder.offset_pointer("%array", scalar, f"i64 {offset}") for offset in offsets]
        columns = builder.offset_pointer("%scratch", scalar, f"i64 {first_row}")
        last = builder.emit_ir(f"sub i64 %size, {block}")
        with builder.emit_for_loop(0, "%size", block) as position:
            start = builder.emit_call("i64", "llvm.smin.i64", f"i64 {position}", f"i64 {last}")
            square = builder.offset_pointer(columns, f"[{width} x {scalar}]", f"i64 {start}")
            sources = [builder.offset_pointer(row, scalar, f"i64 {start}") for row in rows]
            targets = [
                builder.offset_pointer(square, scalar, f"i64 {k * width}") for k in range(block)
            ]
            sources, targets = (targets, sources) if is_output else (sources, targets)
            values = [builder.emit_load(vector, f"{source}, align 1") for source in sources]
            values = _transpose_square(builder, vector, values)
            for value, target in zip(values, targets, strict=True):
                builder.emit_store(vector, value, f"{target}, align 1")
    return name


def _transpose_square(builder: Builder, vector_type: str, rows: list[str]) -> list[str]:
    """Transpose the square matrix `rows` by swapping off-diagonal blocks of size 1, 2, 4, etc."""
    size, step = len(rows), 1
    while step < size:
        for i in (i for i in range(size) if not i & step):
            operands = f"{vector_type} {rows[i]}, {vector_type} {rows[i + step]}"
            upper = [size + k - step if k & step else k for k in range(size)]
            masks = format_vector(upper), format_vector([k + step for k in upper])
            shuffles = [builder.emit_ir(f"shufflevector {operands}, {mask}") for mask in masks]
            rows[i], rows[i + step] = shuffles
        step *= 2
    return rows
