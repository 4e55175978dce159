"""A builder of LLVM IR text with structured control flow. It is faster than `llvmlite.ir`."""

import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np


def format_type(dtype: np.dtype, width: int = 1) -> str:
    """Return the LLVM type of a register that holds `width` values of `dtype`."""
    if dtype.kind == "f":
        name = "float" if dtype.itemsize == 4 else "double"
    else:
        name = "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"
    return name if width == 1 else f"<{width} x {name}>"


def format_memory_type(dtype: np.dtype, width: int = 1) -> str:
    return format_type(np.dtype(np.uint8) if dtype.kind == "b" else dtype, width)


def format_constant(value: Any, width: int = 1) -> str:
    if value.dtype.kind == "f":
        text = f"0x{struct.pack('>d', np.nan if value != value else value).hex()}"
    else:
        text = str(int(value))
    return text if width == 1 else f"splat ({format_type(value.dtype)} {text})"


def format_vector(values: Sequence[int]) -> str:
    return f"<{len(values)} x i32> <{', '.join(f'i32 {value}' for value in values)}>"


class Module:
    def __init__(self) -> None:
        self.definitions: dict[str, str] = {}

    def __str__(self) -> str:
        return "\n".join(self.definitions.values())

    @contextmanager
    def define_function(
        self, name: str, parameters: str, result_type: str = "void", linkage: str = ""
    ) -> Iterator[Builder]:
        builder = Builder(self)
        yield builder
        signature = f'define {linkage} {result_type} @{name}({parameters}) nounwind "probe-stack"='
        lines = [signature + '"inline-asm" {', *builder.allocations, *builder.lines]
        self.definitions[name] = "\n".join([*lines, "ret void" * (result_type == "void"), "}"])


class Builder:
    """Appends LLVM instructions to one function.

    A typed operand is a string that contains an LLVM type and a value, such as `"i32 %v1"`.
    """

    def __init__(self, module: Module):
        self.module = module
        self.lines: list[str] = []
        self.allocations: list[str] = []
        self._names = map("%v{}".format, itertools.count())

    def emit_ir(self, instruction: str) -> str:
        self.lines.append(f"{(name := next(self._names))} = {instruction}")
        return name

    def emit_store(self, type_name: str, value: object, pointer: str) -> None:
        self.lines.append(f"store {type_name} {value}, ptr {pointer}")

    def emit_load(self, type_name: str, pointer: str) -> str:
        return self.emit_ir(f"load {type_name}, ptr {pointer}")

    def offset_pointer(self, pointer: str, type_name: str, typed_index: str) -> str:
        return self.emit_ir(f"getelementptr {type_name}, ptr {pointer}, {typed_index}")

    def emit_call(self, result_type: str, name: str, *arguments: str) -> str:
        """Emit a call to `name`, a function pointer or a function that is declared on first use."""
        if not name.startswith("%"):
            if name not in self.module.definitions:
                types = (x[: x.index(">") + 1] if x[0] == "<" else x.split()[0] for x in arguments)
                self.module.definitions[name] = f"declare {result_type} @{name}({', '.join(types)})"
            name = "@" + name
        instruction = f"call {result_type} {name}({', '.join(arguments)})"
        if result_type != "void":
            return self.emit_ir(instruction)
        self.lines.append(instruction)
        return ""

    def emit_memcpy(self, target: str, source: str, byte_count: int) -> None:
        arguments = f"ptr {target}", f"ptr {source}", f"i64 {byte_count}", "i1 0"
        self.emit_call("void", "llvm.memcpy.p0.p0.i64", *arguments)

    def emit_broadcast(self, value: str, type_name: str, width: int) -> str:
        vector_type = f"<{width} x {type_name}>"
        first = self.emit_ir(f"insertelement {vector_type} poison, {type_name} {value}, i32 0")
        operands = f"{vector_type} {first}, {vector_type} poison"
        return self.emit_ir(f"shufflevector {operands}, <{width} x i32> zeroinitializer")

    def create_variable(self, type_name: str, initial: object = None) -> str:
        """Return a pointer to a new stack variable of `type_name`, set to `initial` if given.

        LLVM promotes the variable to a register.
        """
        self.allocations.append(f"{(name := next(self._names))} = alloca {type_name}")
        if initial is not None:
            self.emit_store(type_name, initial, name)
        return name

    @contextmanager
    def emit_if_block(self, condition: str) -> Iterator[None]:
        label = next(self._names)[1:]
        self.lines += [f"br i1 {condition}, label %{label}, label %{label}.end", f"{label}:"]
        yield
        self.lines += [f"br label %{label}.end", f"{label}.end:"]

    @contextmanager
    def emit_infinite_loop(self) -> Iterator[Callable[[str], None]]:
        """Emit an infinite loop, and yield a function that emits `if not condition: break`."""
        label = next(self._names)[1:]

        def emit_loop_condition(condition: str) -> None:
            rest = next(self._names)[1:]
            self.lines += [f"br i1 {condition}, label %{rest}, label %{label}.end", f"{rest}:"]

        self.lines += [f"br label %{label}", f"{label}:"]
        yield emit_loop_condition
        self.lines += [f"br label %{label}", f"{label}.end:"]

    @contextmanager
    def emit_for_loop(
        self, start: object, stop: object, step: object = 1, type_name: str = "i64"
    ) -> Iterator[str]:
        """Emit a loop over `range(start, stop, step)`, and yield the loop index.

        The exit test follows the loop body, which saves one jump per iteration.
        """
        counter, label = self.create_variable(type_name, start), next(self._names)[1:]

        def emit_branch(index: object) -> None:
            condition = self.emit_ir(f"icmp slt {type_name} {index}, {stop}")
            self.lines.append(f"br i1 {condition}, label %{label}, label %{label}.end")

        is_constant = all(str(limit).isdigit() for limit in (start, stop))
        if is_constant and int(str(start)) < int(str(stop)):
            self.lines.append(f"br label %{label}")
        else:
            emit_branch(start)
        self.lines.append(f"{label}:")
        yield (index := self.emit_load(type_name, counter))
        index = self.emit_ir(f"add nsw {type_name} {index}, {step}")
        self.emit_store(type_name, index, counter)
        emit_branch(index)
        self.lines.append(f"{label}.end:")
