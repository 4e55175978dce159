"""LLVM IR for a GPU, where each lane of a SIMD vector of rows becomes one thread.

The threads of a *group* solve one batch element. Each thread computes its own rows, and all threads
compute the remaining values redundantly. The threads of a group therefore never diverge, and need
no masks.
"""

from collections.abc import Sequence

import numpy as np

from newtonjax.codegen.builder import Builder, format_memory_type, format_type
from newtonjax.codegen.emitter import Emitter
from newtonjax.codegen.graph import BOOL, Node
from newtonjax.codegen.instructions import emit_conversion, emit_operation
from newtonjax.codegen.schedule import Schedule

WARP_SIZE = 32
_UINT32, _UINT64 = np.dtype(np.uint32), np.dtype(np.uint64)


class GpuEmitter(Emitter):
    # Do not interleave loop iterations: other warps hide the latency, and GPU registers are scarce.
    can_pair_iterations = False

    def __init__(self, builder: Builder, schedule: Schedule, group_size: int, thread_index: str):
        """Create an emitter for groups of `group_size` threads.

        `thread_index` is the i32 index of the thread within its thread block.
        """
        super().__init__(builder, schedule, 1, False)
        schedule.varying.clear()
        self.group_size = group_size
        self._index_in_group = builder.emit_ir(f"and i32 {thread_index}, {group_size - 1}")
        group_start = builder.emit_ir(f"and i32 {thread_index}, {WARP_SIZE - group_size}")
        self._group_mask = builder.emit_ir(f"shl i32 {2**group_size - 1}, {group_start}")

    def emit_barrier(self) -> None:
        """Synchronize the threads of the group, and order their memory accesses."""
        if self.group_size > 1:
            self.builder.emit_call("void", "llvm.nvvm.bar.warp.sync", f"i32 {self._group_mask}")

    def emit_effects(self, effects: Sequence[Node]) -> None:
        if effects:
            self.emit_barrier()
            super().emit_effects(effects)
            self.emit_barrier()

    def _emit_buffer(self, node: Node) -> str:
        # Emit a barrier first, since another thread may still read the scratch memory that the new
        # buffer reuses.
        self.emit_barrier()
        return super()._emit_buffer(node)

    def _emit_filled_buffer(self, node: Node) -> str:
        self.emit_barrier()
        return super()._emit_filled_buffer(node)

    def _emit_vector_index(self, node: Node) -> str:
        return self._index_in_group

    def _emit_address(self, node: Node) -> tuple[str, int, bool]:
        pointer, *_ = super()._emit_address(node)
        if node.attribute[1]:  # Consecutive threads access consecutive elements.
            element_type = format_memory_type(node.dtype)
            typed_index = f"i32 {self._index_in_group}"
            pointer = self.builder.offset_pointer(pointer, element_type, typed_index)
        return pointer, 1, False

    def _emit_rem(self, node: Node) -> str:
        """Call `fmod` for floats, since PTX has no exact floating-point remainder."""
        operands = [self.get_operand(arg, 1) for arg in node.args]
        op = "fmod" if node.dtype.kind == "f" else "rem"
        return emit_operation(self.builder, op, node.dtype, 1, operands)

    def _emit_vector_reduction(self, node: Node) -> str:
        """Emit a butterfly reduction, which gives a bitwise identical result in every thread.

        If the results differed, the threads of a group could diverge at a branch on the result.
        """
        value, op, distance = self.get_operand(node.args[0], 1), node.attribute, 1
        while distance < self.group_size:
            other = self._shuffle_value(value, node.dtype, "bfly", distance)
            # Omit LLVM's `contract` flag: a fused multiply-add would round differently in the two
            # threads that exchange `value`.
            if node.dtype.kind == "f" and op in ("add", "mul"):
                value = self.builder.emit_ir(f"f{op} {format_type(node.dtype)} {value}, {other}")
            else:
                value = emit_operation(self.builder, op, node.dtype, 1, (value, other))
            distance *= 2
        # The sign of max(0, -0) depends on operand order, so broadcast the result of thread 0.
        if node.dtype.kind == "f" and op in ("max", "min"):
            value = self._shuffle_value(value, node.dtype, "idx", 0)
        return value

    def _shuffle_value(self, value: str, dtype: np.dtype, mode: str, operand: int) -> str:
        """Emit a warp shuffle that reads `value` from another thread of the group, in 32-bit words.

        If `mode` is "idx", the source thread's index is `operand`. If `mode` is "bfly", that index
        is the current thread's index XOR `operand`.
        """
        builder, bits = self.builder, np.dtype(f"u{dtype.itemsize}") if dtype != BOOL else BOOL
        segment = (WARP_SIZE - self.group_size) << 8 | (WARP_SIZE - 1)

        def shuffle_word(word: str, source: np.dtype, target: np.dtype) -> str:
            word = emit_conversion(builder, source, _UINT32, 1, word)
            arguments = (f"i32 {x}" for x in (self._group_mask, word, operand, segment))
            word = builder.emit_call("i32", f"llvm.nvvm.shfl.sync.{mode}.i32", *arguments)
            if target == BOOL:
                return builder.emit_ir(f"icmp ne i32 {word}, 0")
            return emit_conversion(builder, _UINT32, target, 1, word)

        value = builder.emit_ir(f"bitcast {format_type(dtype)} {value} to {format_type(bits)}")
        result = shuffle_word(value, bits, bits)
        if bits == _UINT64:
            high = shuffle_word(builder.emit_ir(f"lshr i64 {value}, 32"), bits, bits)
            result = builder.emit_ir(f"or i64 {result}, {builder.emit_ir(f'shl i64 {high}, 32')}")
        return builder.emit_ir(f"bitcast {format_type(bits)} {result} to {format_type(dtype)}")
