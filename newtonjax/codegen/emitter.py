"""LLVM IR generation for a scheduled graph, with masks for SIMD lanes that diverge."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from newtonjax.codegen.builder import (
    Builder,
    format_constant,
    format_memory_type,
    format_type,
    format_vector,
)
from newtonjax.codegen.graph import BOOL, INT32, Node
from newtonjax.codegen.instructions import (
    emit_conversion,
    emit_operation,
    emit_select,
    emit_vector_reduction,
    format_suffix,
)
from newtonjax.codegen.loops import get_reduction_identity
from newtonjax.codegen.schedule import RANGE_LOOPS, Schedule, has_long_dependency_chain, is_buffer

CACHE_LINE_BYTES = 64
# The minimum trip count at which two loop iterations are interleaved. A shorter loop does not
# amortize compiling the body twice.
_MIN_PAIRED_TRIP_COUNT = 16
# The assumed number of iterations of a while loop, used to estimate `operation_count`.
_ASSUMED_TRIP_COUNT = 6


class Emitter:
    """Emits the LLVM IR of graph nodes into a function that has the parameter `%scratch`."""

    can_pair_iterations = True

    def __init__(self, builder: Builder, schedule: Schedule, width: int, is_across_batch: bool):
        self.builder, self.schedule = builder, schedule
        self.width, self.is_across_batch = width, is_across_batch
        # Maps each emitted node to its register, if that register dominates the current basic
        # block.
        self.values: dict[Any, str] = {}
        self.scratch_bytes = 0
        self.operation_count = 0.0  # The estimated instruction count of one kernel call.
        self._trip_count = 1.0
        self._scratch_offset = 0
        # The mask of the SIMD lanes that execute the current block, or None if all lanes do.
        self._active_mask: str | None = None
        self._store_mask: str | None = None
        self._variables: dict[Node, str] = {}

    def get_node_width(self, node: Node) -> int:
        return self.width if node in self.schedule.varying else 1

    def get_operand(self, node: Node, width: int) -> str:
        if node.value is not None:
            return format_constant(node.value, width)
        if width == self.get_node_width(node):
            return self.values[node]
        if (node, width) not in self.values:
            vector = self.builder.emit_broadcast(self.values[node], format_type(node.dtype), width)
            self.values[node, width] = vector
        return self.values[node, width]

    def allocate_scratch(self, byte_count: int) -> str:
        """Return a pointer to `byte_count` bytes of scratch memory, valid until the scope ends."""
        pointer = self.builder.offset_pointer("%scratch", "i8", f"i64 {self._scratch_offset}")
        self._scratch_offset += -(-byte_count // CACHE_LINE_BYTES) * CACHE_LINE_BYTES
        self.scratch_bytes = max(self.scratch_bytes, self._scratch_offset)
        return pointer

    @contextmanager
    def enter_scope(self, trip_count: float = 1) -> Iterator[None]:
        value_count, saved = len(self.values), (self._scratch_offset, self._active_mask)
        self._trip_count *= trip_count
        yield
        self._trip_count /= trip_count
        self._scratch_offset, self._active_mask = saved
        while len(self.values) > value_count:
            self.values.popitem()

    def emit_nodes(self, roots: Iterable[Node]) -> None:
        self._emit_scheduled_steps(self.schedule.order_nodes(roots, self.values))

    def emit_effects(self, effects: Sequence[Node]) -> None:
        """Emit the store nodes `effects`, which overwrite elements of existing buffers."""
        self.emit_nodes(effects)

    def _emit_scheduled_steps(self, steps: list[list[Node]]) -> None:
        self.operation_count += self._trip_count * len(steps)
        for step in steps:
            if step[0].op in RANGE_LOOPS:
                self._emit_range_loop(step)
            else:
                self.values[step[0]] = self._emit_node(step[0])

    def _emit_node(self, node: Node) -> str:
        if (emit := getattr(self, f"_emit_{node.op}", None)) is not None:
            return emit(node)
        builder, width, source = self.builder, self.get_node_width(node), node.args[0].dtype
        operands = [self.get_operand(arg, width) for arg in node.args]
        if node.op == "select":
            return emit_select(builder, node.dtype, width, *operands)
        if node.op in ("convert", "delta"):
            return emit_conversion(builder, source, node.dtype, width, *operands)
        if node.op == "bitcast":
            source_type, target_type = format_type(source, width), format_type(node.dtype, width)
            return builder.emit_ir(f"bitcast {source_type} {operands[0]} to {target_type}")
        if node.op == "tangent" and node.args[0].value == 1:
            return operands[1]
        return emit_operation(builder, node.op, source, width, operands)

    def _emit_vector_index(self, node: Node) -> str:
        return self.builder.emit_ir(f"add {format_vector(range(self.width))}, zeroinitializer")

    def _emit_vector_reduction(self, node: Node) -> str:
        vector = self.get_operand(node.args[0], self.width)
        return emit_vector_reduction(self.builder, node.attribute, node.dtype, self.width, vector)

    def _emit_batch_sum(self, node: Node) -> str:
        width = self.width if self.is_across_batch else 1
        vector = self.get_operand(node.args[0], width)
        return emit_vector_reduction(self.builder, "add", node.dtype, width, vector)

    def _emit_table(self, node: Node) -> str:
        name, escaped = f"table{node.serial}", "\\" + node.attribute.hex("\\")
        definition = f'@{name} = private constant [{len(node.attribute)} x i8] c"{escaped}"'
        self.builder.module.definitions[name] = f"{definition}, align {CACHE_LINE_BYTES}"
        return "@" + name

    def _emit_buffer(self, node: Node) -> str:
        size = node.attribute.size if node.op == "state" else node.attribute[0]
        return self.allocate_scratch(size * node.dtype.itemsize * self.get_node_width(node))

    def _emit_filled_buffer(self, node: Node) -> str:
        return self.values[node.args[0]]

    def _emit_address(self, node: Node) -> tuple[str, int, bool]:
        """Return `(pointer, width, is_gather_or_scatter)` for the load or store `node`."""
        (buffer, index, *_), (constant, is_contiguous) = node.args, node.attribute
        builder, element_type = self.builder, format_memory_type(node.dtype)
        stride_type = format_memory_type(node.dtype, self.get_node_width(buffer))
        has_varying_index = index in self.schedule.varying
        if (buffer, index) not in self.values:
            index_type = format_type(INT32, self.get_node_width(index))
            typed_index = f"{index_type} {self.get_operand(index, self.get_node_width(index))}"
            base = self.values[buffer]
            self.values[buffer, index] = builder.offset_pointer(base, stride_type, typed_index)
        pointer = self.values[buffer, index]
        width = self.width if is_contiguous else self.get_node_width(buffer)
        if not has_varying_index:
            return builder.offset_pointer(pointer, stride_type, f"i32 {constant}"), width, False
        first = constant * self.get_node_width(buffer)
        offsets = format_vector([first + k * (width > 1) for k in range(self.width)])
        pointers = f"getelementptr {element_type}, <{self.width} x ptr> {pointer}, {offsets}"
        return builder.emit_ir(pointers), self.width, True

    def _emit_load(self, node: Node) -> str:
        return self._load_value(node.dtype, *self._emit_address(node))

    def _load_value(self, dtype: np.dtype, pointer: str, width: int, is_gather: bool) -> str:
        type_name = format_memory_type(dtype, width)
        if is_gather:
            name = f"llvm.masked.gather.{format_suffix(dtype, width)}.v{width}p0"
            arguments = f"<{width} x ptr> {pointer}", f"<{width} x i1> splat (i1 1)"
            value = self.builder.emit_call(type_name, name, *arguments, f"{type_name} poison")
        else:
            value = self.builder.emit_ir(f"load {type_name}, ptr {pointer}, align {dtype.itemsize}")
        if dtype == BOOL:
            return self.builder.emit_ir(f"icmp ne {type_name} {value}, zeroinitializer")
        return value

    def _emit_store(self, node: Node) -> str:
        builder, dtype = self.builder, node.dtype
        pointer, width, is_scatter = self._emit_address(node)
        value, type_name = self.get_operand(node.args[2], width), format_memory_type(dtype, width)
        if self._store_mask is not None:
            previous = self._load_value(dtype, pointer, width, is_scatter)
            value = emit_select(builder, dtype, width, self._store_mask, value, previous)
        if dtype == BOOL:
            value = emit_conversion(builder, BOOL, np.dtype(np.uint8), width, value)
        if is_scatter:
            name = f"llvm.masked.scatter.{format_suffix(dtype, width)}.v{width}p0"
            arguments = f"<{width} x ptr> {pointer}", f"<{width} x i1> splat (i1 1)"
            return builder.emit_call("void", name, f"{type_name} {value}", *arguments)
        builder.emit_store(type_name, value, f"{pointer}, align {dtype.itemsize}")
        return ""

    def _emit_range_loop(self, loops: list[Node]) -> None:
        builder, index = self.builder, loops[0].args[0]
        roots: list[Node] = []
        # Sort the loops by creation order, so that matrix tiles are emitted in row order.
        for loop in sorted(loops, key=lambda loop: loop.serial):
            if loop.op == "each":
                roots += loop.args[1:]
                continue
            width = self.get_node_width(loop)
            identity = loop.dtype.type(get_reduction_identity(loop.attribute, loop.dtype))
            type_name, initial = format_type(loop.dtype, width), format_constant(identity, width)
            self._variables[loop] = builder.create_variable(type_name, initial)
            roots.append(Node("accumulation", loop.args[1:], loop.dtype, loop, 0, 0))
        start, stop = (self.get_operand(limit, 1) for limit in index.args)
        trip_count = index.attribute[1] / self._get_block_count(index)
        with self.enter_scope(trip_count):
            self.values[index] = ""
            steps = self.schedule.order_nodes(roots, self.values)
            is_long = self.can_pair_iterations and trip_count >= _MIN_PAIRED_TRIP_COUNT
            is_paired = is_long and has_long_dependency_chain(steps)
            with builder.emit_for_loop(start, stop, 1 + is_paired, "i32") as self.values[index]:
                if is_paired:
                    self._emit_iteration_pair(steps, index, stop)
                else:
                    self._emit_scheduled_steps(steps)
        for loop in loops:
            self.values[loop] = self._read_variable(loop) if loop.op == "reduce" else ""

    def _emit_iteration_pair(self, steps: list[list[Node]], index: Node, stop: str) -> None:
        """Interleave two loop iterations, so that each hides the other's instruction latency.

        If the trip count is odd, the last iteration is executed twice but accumulated once.
        """
        builder, first, second = self.builder, self.values, dict(self.values)
        second[index], is_valid = builder.emit_ir(f"add nsw i32 {first[index]}, 1"), None
        if index.attribute[1] % 2 or not (stop.isdigit() or self._get_block_count(index) > 1):
            is_valid = builder.emit_ir(f"icmp slt i32 {second[index]}, {stop}")
            second[index] = emit_select(builder, INT32, 1, is_valid, second[index], first[index])
        for (node,) in steps:
            self._emit_scheduled_steps([[node]])
            self.values = second
            if node.op == "accumulation":
                second[node] = self._emit_accumulation(node, is_valid)
            else:
                second[node] = self._emit_node(node)
            self.values = first

    def _get_block_count(self, index: Node) -> int:
        """Return the number of blocks into which an outer loop splits the range of `index`."""
        return next((x.attribute[1] for x in index.args[0].args if x.op == "index"), 1)

    def _emit_accumulation(self, node: Node, is_valid: str | None = None) -> str:
        loop, width = node.attribute, self.get_node_width(node.attribute)
        operands = self._read_variable(loop), self.get_operand(node.args[0], width)
        total = emit_operation(self.builder, loop.attribute, node.dtype, width, operands)
        if is_valid is not None:
            mask = self.builder.emit_broadcast(is_valid, "i1", width) if width > 1 else is_valid
            total = emit_select(self.builder, node.dtype, width, mask, total, operands[0])
        self.builder.emit_store(format_type(node.dtype, width), total, self._variables[loop])
        return ""

    def _read_variable(self, node: Node) -> str:
        type_name = format_type(node.dtype, self.get_node_width(node))
        return self.builder.emit_load(type_name, self._variables[node])

    def _emit_state(self, node: Node) -> str:
        return self._variables[node] if is_buffer(node) else self._read_variable(node)

    def _emit_result(self, node: Node) -> str:
        return self._emit_state(node.attribute)

    def _declare_states(self, region: Node) -> list[Node]:
        states = self.schedule.live_states[region]
        for state in states:
            type_name = format_type(state.dtype, self.get_node_width(state))
            if is_buffer(state):
                self._variables[state] = self._emit_buffer(state)
            else:
                self._variables[state] = self.builder.create_variable(type_name, "zeroinitializer")
        return states

    def _assign_states(self, states: Sequence[Node], case: int, mask: str | None = None) -> None:
        """Store each state's `assignments[case]` in `states`, in the SIMD lanes set in `mask`.

        All new values are computed before any store, since they may depend on the old state values.
        """
        scalars = [(x, *x.attribute.assignments[case]) for x in states if not is_buffer(x)]
        effects = [e for x in states if is_buffer(x) for e in x.attribute.assignments[case]]
        inputs = [x for effect in effects for x in self.schedule.get_dependencies(effect)]
        self.emit_nodes([*(value for _, value in scalars), *inputs])
        for state, node in scalars:
            width = self.get_node_width(state)
            value = self.get_operand(node, width)
            if mask is not None:
                previous = self._read_variable(state)
                value = emit_select(self.builder, state.dtype, width, mask, value, previous)
            self.builder.emit_store(format_type(state.dtype, width), value, self._variables[state])
        self._store_mask = mask
        self.emit_effects(effects)
        self._store_mask = None

    def _restrict_mask(self, condition: str, width: int) -> tuple[str, str | None]:
        """Deactivate the SIMD lanes where `condition` is false. Return `(is_any_active, mask)`."""
        if width == 1:
            return condition, None
        if self._active_mask is not None:
            masks = condition, self._active_mask
            condition = emit_operation(self.builder, "and", BOOL, width, masks)
        self._active_mask = condition
        bits = self.builder.emit_ir(f"bitcast <{width} x i1> {condition} to i{width}")
        return self.builder.emit_ir(f"icmp ne i{width} {bits}, 0"), condition

    def _emit_while(self, node: Node) -> str:
        states, (predicate,) = self._declare_states(node), node.args
        with self.enter_scope():
            self._assign_states(states, 0)
        limit = predicate.args[1].value if predicate.op == "lt" else None
        trip_count = max(int(limit), 1) if isinstance(limit, np.integer) else _ASSUMED_TRIP_COUNT
        with self.builder.emit_infinite_loop() as emit_loop_condition, self.enter_scope(trip_count):
            self.emit_nodes([predicate])
            width = self.get_node_width(predicate)
            is_any_active, mask = self._restrict_mask(self.get_operand(predicate, width), width)
            emit_loop_condition(is_any_active)
            self._assign_states(states, 1, mask)
        return ""

    def _emit_cond(self, node: Node) -> str:
        states, (index,) = self._declare_states(node), node.args
        width, case_count = self.get_node_width(index), len(states[0].attribute.assignments)
        for case in range(case_count):
            with self.enter_scope(1 / case_count):
                operands = self.get_operand(index, width), format_constant(np.int32(case), width)
                is_selected = emit_operation(self.builder, "eq", INT32, width, operands)
                is_any_active, mask = self._restrict_mask(is_selected, width)
                with self.builder.emit_if_block(is_any_active):
                    self._assign_states(states, case, mask)
        return ""
