"""The LLVM instructions for each scalar operation, on one value or on a SIMD vector."""

from collections.abc import Sequence

import numpy as np

from newtonjax.codegen.builder import Builder, format_memory_type, format_type, format_vector
from newtonjax.codegen.graph import BOOL

# Each operation's instruction for a float, a signed integer, and an unsigned integer or Boolean.
_INSTRUCTIONS = {
    "add": ("fadd contract", "add", "add"),
    "sub": ("fsub contract", "sub", "sub"),
    "mul": ("fmul contract", "mul", "mul"),
    "tangent": ("fmul contract", "", ""),
    "fdiv": ("fdiv", "", ""),
    "div": ("", "sdiv", "udiv"),
    "rem": ("frem", "srem", "urem"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
    **{op: ("", op, op) for op in ("and", "or", "xor", "shl", "ashr", "lshr")},
}
_KIND_COLUMNS = {"f": 0, "i": 1, "u": 2, "b": 2}
_INTRINSICS = {"abs": "fabs"} | {
    op: op for op in ("sqrt", "fma", "floor", "ceil", "round", "roundeven", "copysign")
}


def emit_operation(
    builder: Builder, op: str, dtype: np.dtype, width: int, operands: Sequence[str]
) -> str:
    """Emit `op` on `operands` of `dtype`. An `op` with no instruction calls the C math library."""
    type_name, is_float = format_type(dtype, width), dtype.kind == "f"
    if op in _INSTRUCTIONS:
        instruction = _INSTRUCTIONS[op][_KIND_COLUMNS[dtype.kind]]
        return builder.emit_ir(f"{instruction} {type_name} {operands[0]}, {operands[1]}")
    if op == "neg":
        prefix = f"fneg {type_name}" if is_float else f"sub {type_name} zeroinitializer,"
        return builder.emit_ir(f"{prefix} {operands[0]}")
    if op in ("max", "min"):
        # If an operand is a constant, assign it to `a`, so that `a` is tested for NaN at compile
        # time.
        a, b = sorted(operands, key=lambda operand: operand.startswith("%"))
        is_first = emit_operation(builder, "lt", dtype, width, (b, a) if op == "max" else (a, b))
        # If `a` or `b` is NaN, `is_first` is false and `result` is `b`.
        result = emit_select(builder, dtype, width, is_first, a, b)
        if not is_float or (not a.startswith("%") and "0x7ff8" not in a):
            return result
        is_nan = emit_operation(builder, "ne", dtype, width, (a, a))
        return emit_select(builder, dtype, width, is_nan, a, result)
    if op in _INTRINSICS:
        name = f"llvm.{_INTRINSICS[op]}.{format_suffix(dtype, width)}"
    else:
        name = _define_library_call(builder, op, dtype, width, len(operands))
    return builder.emit_call(type_name, name, *(f"{type_name} {x}" for x in operands))


def emit_select(builder: Builder, dtype: np.dtype, width: int, mask: str, a: str, b: str) -> str:
    type_name, mask_type = format_type(dtype, width), format_type(BOOL, width)
    return builder.emit_ir(f"select {mask_type} {mask}, {type_name} {a}, {type_name} {b}")


def emit_conversion(
    builder: Builder, source: np.dtype, target: np.dtype, width: int, value: str
) -> str:
    source_type, target_type = format_type(source, width), format_type(target, width)
    is_wider = target.itemsize > source.itemsize or source == BOOL
    if source_type == target_type:
        return value
    if source.kind == "f" and target.kind != "f":
        # As in XLA, a float-to-integer cast saturates on overflow and converts NaN to 0.
        suffix = f"{format_suffix(target, width)}.{format_suffix(source, width)}"
        name = f"llvm.{'fptosi' if target.kind == 'i' else 'fptoui'}.sat.{suffix}"
        return builder.emit_call(target_type, name, f"{source_type} {value}")
    if source.kind == "f":
        instruction = "fpext" if is_wider else "fptrunc"
    elif target.kind == "f":
        instruction = "sitofp" if source.kind == "i" else "uitofp"
    else:
        instruction = "trunc" if not is_wider else "sext" if source.kind == "i" else "zext"
    return builder.emit_ir(f"{instruction} {source_type} {value} to {target_type}")


def emit_vector_reduction(
    builder: Builder, op: str, dtype: np.dtype, width: int, value: str
) -> str:
    """Reduce the vector `value` to a scalar with `op`, by repeatedly combining its two halves."""
    while width > 1:
        operands = f"{format_type(dtype, width)} {value}, {format_type(dtype, width)} poison"
        width //= 2
        if width == 1:
            source = operands.split(",")[0]
            halves = [builder.emit_ir(f"extractelement {source}, i32 {k}") for k in (0, 1)]
        else:
            masks = (format_vector(range(k, k + width)) for k in (0, width))
            halves = [builder.emit_ir(f"shufflevector {operands}, {mask}") for mask in masks]
        value = emit_operation(builder, op, dtype, width, halves)
    return value


def format_suffix(dtype: np.dtype, width: int) -> str:
    """Return the type suffix of an overloaded LLVM intrinsic, such as `v4f32`."""
    name = f"f{8 * dtype.itemsize}" if dtype.kind == "f" else format_memory_type(dtype)
    return name if width == 1 else f"v{width}{name}"


def _define_library_call(
    builder: Builder, op: str, dtype: np.dtype, width: int, operand_count: int
) -> str:
    """Return the name of a function that applies the C function `op` to each of `width` lanes."""
    c_name = op + "f" * (dtype.itemsize == 4)
    name = c_name if width == 1 else f"{c_name}.v{width}"
    if width == 1 or name in builder.module.definitions:
        return name
    scalar, vector = format_type(dtype), format_type(dtype, width)
    parameters = [f"{vector} %x{k}" for k in range(operand_count)]
    with builder.module.define_function(name, ", ".join(parameters), vector, "internal") as inner:
        result = "poison"
        for k in range(width):
            elements = [inner.emit_ir(f"extractelement {x}, i32 {k}") for x in parameters]
            element = inner.emit_call(scalar, c_name, *(f"{scalar} {x}" for x in elements))
            result = inner.emit_ir(f"insertelement {vector} {result}, {scalar} {element}, i32 {k}")
        inner.lines.append(f"ret {vector} {result}")
    return name
