"""Elementwise primitives, with XLA's results for NaN, infinity and integer overflow."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from newtonjax.codegen import elementary
from newtonjax.codegen.arrays import Array, create_array, store_array
from newtonjax.codegen.graph import (
    BOOL,
    Node,
    UnsupportedError,
    apply_op,
    cast_bits,
    cast_node,
    current_graph,
    ensure_node,
    select_node,
)
from newtonjax.codegen.loops import select_loop_axes
from newtonjax.codegen.rules.indexing import broadcast_array
from newtonjax.codegen.rules.registry import get_dtype, get_shape, register_rule
from newtonjax.codegen.special import compute_polygamma


def _compute_division(op: str, x: Node, y: Node) -> Node:
    """Return the quotient of `x` and `y` if `op` is "div", or the remainder if `op` is "rem".

    The integer divisions `x / 0` and `INT_MIN / -1` return XLA's results instead of trapping.
    """
    if x.dtype.kind == "f":
        return x / y if op == "div" else apply_op("rem", x, y)
    is_zero = apply_op("eq", y, 0)
    is_minus_one = apply_op("eq", y, -1) if x.dtype.kind == "i" else ensure_node(False, BOOL)
    result = apply_op(op, x, select_node(is_zero | is_minus_one, 1, y))
    if op == "rem":
        return select_node(is_zero, x, result)
    return select_node(is_zero, ~x.dtype.type(0), select_node(is_minus_one, -x, result))


def _shift_bits(op: str, x: Node, count: Node) -> Node:
    last = 8 * x.dtype.itemsize - 1
    is_valid = (count >= 0) & (count <= last)
    result = apply_op(op, x, select_node(is_valid, count, last))
    return result if op == "ashr" else select_node(is_valid, result, 0)


def _compute_sign(x: Node) -> Node:
    positive = select_node(x > 0, 1, x)
    return positive if x.dtype.kind == "u" else select_node(x < 0, -1, positive)


def _select_case(which: Node, *cases: Node) -> Node:
    if which.dtype == BOOL:
        return select_node(which, cases[-1], cases[0])
    result = cases[-1]
    for k in reversed(range(len(cases) - 1)):
        result = select_node(which <= k, cases[k], result)
    return result


def compute_sort_key(x: Node) -> Node:
    """Return an integer key for the IEEE 754 total order of `x`, or `x` if it is not a float."""
    if x.dtype.kind != "f":
        return x
    bits = cast_bits(x, np.dtype(f"i{x.dtype.itemsize}"))
    return select_node(bits < 0, apply_op("xor", bits, np.iinfo(bits.dtype).max), bits)


def _compare_sort_keys(op: str, x: Node, y: Node) -> Node:
    return apply_op(op, compute_sort_key(x), compute_sort_key(y))


_ARITHMETIC: dict[str, Callable[..., Node]] = {
    **{op: partial(apply_op, op) for op in ("eq", "ne", "lt", "le", "max", "min", "xor")},
    **{op: partial(apply_op, op) for op in ("sqrt", "floor", "ceil", "fma")},
    **{f"{op}_to": partial(_compare_sort_keys, op) for op in ("eq", "lt", "le")},
    **dict.fromkeys(("add", "add_any"), Node.__add__),
    "sub": Node.__sub__,
    "mul": Node.__mul__,
    "neg": Node.__neg__,
    "gt": Node.__gt__,
    "ge": Node.__ge__,
    "and": Node.__and__,
    "or": Node.__or__,
    "not": Node.__invert__,
    "div": partial(_compute_division, "div"),
    "rem": partial(_compute_division, "rem"),
    "shift_left": partial(_shift_bits, "shl"),
    "shift_right_arithmetic": partial(_shift_bits, "ashr"),
    "shift_right_logical": partial(_shift_bits, "lshr"),
    "abs": lambda x: abs(x) if x.dtype.kind == "f" else select_node(x < 0, -x, x),
    "sign": _compute_sign,
    "select_n": _select_case,
    "clamp": lambda low, x, high: apply_op("min", apply_op("max", x, low), high),
    "is_finite": lambda x: abs(x) < np.inf,
    "square": lambda x: x * x,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "fmuladd": lambda x, y, z: x * y + z,
    "rsqrt": lambda x: 1 / apply_op("sqrt", x),
    "polynomial": lambda x, *coefficients: elementary.evaluate_polynomial(x, coefficients),
}
_C_FUNCTIONS = ("asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh", "cbrt", "erf", "erfc")
_TRANSCENDENTAL: dict[str, Callable[..., Node]] = {
    **{name: partial(apply_op, name) for name in (*_C_FUNCTIONS, "lgamma", "nextafter")},
    **{name: partial(elementary.compute_trig_function, name) for name in ("sin", "cos", "tan")},
    **{f"{name}pi": partial(elementary.compute_sinpi_or_cospi, name) for name in ("sin", "cos")},
    "exp": elementary.compute_exp,
    "exp2": elementary.compute_exp2,
    "expm1": elementary.compute_expm1,
    "log": elementary.compute_log,
    "log2": lambda x: elementary.compute_log(x) * (1 / math.log(2)),
    "log1p": elementary.compute_log1p,
    "logistic": lambda x: 1 / (1 + elementary.compute_exp(-x)),
    "pow": elementary.compute_pow,
    "sinh": elementary.compute_sinh,
    "cosh": elementary.compute_cosh,
    "tanh": elementary.compute_tanh,
    "digamma": lambda x: compute_polygamma(ensure_node(0, x.dtype), x),
    "polygamma": compute_polygamma,
}


def _map_elements(equation: JaxprEqn, function: Callable[..., Node], *operands: Array) -> Array:
    shape, dtype = get_shape(equation), get_dtype(equation)
    arrays = [x if x.shape == shape else broadcast_array(x, shape) for x in operands]
    return create_array(shape, dtype, lambda i: function(*[x[i] for x in arrays]), *arrays)


@register_rule(*_ARITHMETIC)
def _lower_arithmetic_op(equation: JaxprEqn, *operands: Array) -> Array:
    if equation.params.get("out_dtype") is not None:
        raise UnsupportedError(f"the primitive {equation.primitive.name} has an out_dtype")
    return _map_elements(equation, _ARITHMETIC[equation.primitive.name], *operands)


@register_rule(*_TRANSCENDENTAL)
def _lower_transcendental_op(equation: JaxprEqn, *operands: Array) -> Array:
    """Lower an elementwise transcendental function.

    A loop-invariant result is stored, so that the enclosing while loop does not recompute it.
    """
    array = _map_elements(equation, _TRANSCENDENTAL[equation.primitive.name], *operands)
    scope = current_graph.get().while_scope
    if scope and math.prod(array.shape) and select_loop_axes(array.shape):
        samples = (x[*[k * (n - 1) for n in x.shape]] for x in operands for k in (0, 1))
        if not any(node.scopes & scope for node in samples):
            return store_array(array)
    return array


@register_rule("integer_pow")
def _lower_integer_power(equation: JaxprEqn, x: Array) -> Array:
    power = partial(elementary.compute_integer_power, exponent=equation.params["y"])
    return _map_elements(equation, power, x)


@register_rule("round")
def _lower_rounding(equation: JaxprEqn, x: Array) -> Array:
    to_even = equation.params["rounding_method"].name == "TO_NEAREST_EVEN"
    return _map_elements(equation, partial(apply_op, "roundeven" if to_even else "round"), x)


@register_rule("convert_element_type")
def _lower_conversion(equation: JaxprEqn, x: Array) -> Array:
    dtype: Any = equation.params["new_dtype"]
    return x if x.dtype == dtype else _map_elements(equation, partial(cast_node, dtype=dtype), x)


@register_rule("bitcast_convert_type")
def _lower_bitcast(equation: JaxprEqn, x: Array) -> Array:
    if (dtype := equation.params["new_dtype"]).itemsize != x.dtype.itemsize:
        raise UnsupportedError("the primitive bitcast_convert_type changes the item size")
    return _map_elements(equation, partial(cast_bits, dtype=dtype), x)
