"""Evaluation of a jaxpr on lazy arrays, with the rules for calls and control flow."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from newtonjax.codegen.arrays import (
    Array,
    create_view,
    create_zeros,
    fill_array,
    read_buffer,
    store_array,
)
from newtonjax.codegen.graph import INT32, UnsupportedError, apply_op, create_node, ensure_node
from newtonjax.codegen.indices import Affine, Index, compute_strides
from newtonjax.codegen.regions import Arrays, build_for_loop, build_switch, build_while_loop
from newtonjax.codegen.rules import elementwise, indexing, linalg, products, reductions  # noqa: F401
from newtonjax.codegen.rules.registry import RULES, register_rule

_DTYPES = {np.dtype(code) for code in ("?", "f4", "f8")} | {
    np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)
}
_MAX_ARRAY_SIZE = 2**31 - 1  # The maximum element count of an array, since indices are int32.
# Maps each call primitive to the name of the parameter that contains the called jaxpr.
_CALL_PARAMETERS = {
    **dict.fromkeys(("jit", "remat2"), "jaxpr"),
    **dict.fromkeys(
        ("closed_call", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr"
    ),
    "custom_vmap_call": "call",
}


def validate_type(aval: Any) -> None:
    if getattr(aval, "dtype", None) not in _DTYPES:
        raise UnsupportedError(f"the type {aval} is not a real or Boolean array of 32 or 64 bits")
    if not all(isinstance(n, (int, np.integer)) for n in aval.shape) or aval.size > _MAX_ARRAY_SIZE:
        raise UnsupportedError(f"the shape {aval.shape} is symbolic or too large")


def evaluate_jaxpr(jaxpr: Any, operands: Sequence[Array]) -> Arrays:
    constants = map(_convert_constant, jaxpr.consts, jaxpr.constvars, strict=True)
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *operands), strict=True))

    def read_atom(atom: Any) -> Array:
        return _convert_constant(atom.val, atom) if type(atom) is Literal else values[atom]

    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if name not in RULES:
            raise UnsupportedError(f"the primitive {name} has no rule")
        for var in equation.outvars:
            validate_type(var.aval)
        outputs = RULES[name](equation, *map(read_atom, equation.invars))
        outputs = outputs if equation.primitive.multiple_results else [outputs]
        values.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read_atom, jaxpr.outvars))


def _convert_constant(value: Any, atom: Any) -> Array:
    validate_type(atom.aval)
    if isinstance(value, jax.core.Tracer):
        raise UnsupportedError("a derivative rule closes over a traced value")
    array = np.asarray(value, atom.aval.dtype)
    data = array.tobytes()
    if data == data[: array.itemsize] * array.size:
        return fill_array(array.shape, ensure_node(array.flat[0] if array.size else 0, array.dtype))
    table = create_node("table", (), array.dtype, data)
    loads = read_buffer(table, array.shape, compute_strides(array.shape))

    def get_element(indices: Any) -> Any:
        is_variable = Affine in map(type, indices)
        return loads[indices] if is_variable else ensure_node(array[indices], array.dtype)

    return Array(array.shape, array.dtype, get_element, True)


@register_rule("stop_gradient", "copy", "name", "sharding_constraint", "reshard", "pvary")
@register_rule("optimization_barrier", "device_put", "cast_axes")
def _lower_identity(equation: JaxprEqn, *operands: Array) -> Any:
    return operands if equation.primitive.multiple_results else operands[0]


@register_rule(*_CALL_PARAMETERS)
def _lower_call(equation: JaxprEqn, *operands: Array) -> Arrays:
    return evaluate_jaxpr(equation.params[_CALL_PARAMETERS[equation.primitive.name]], operands)


@register_rule("call_hi_primitive")
def _lower_composite_primitive(equation: JaxprEqn, *operands: Array) -> Arrays:
    """Lower a composite primitive, such as `searchsorted`, by expanding it into simpler ones."""
    expand_primitive = functools.partial(equation.primitive.to_lojax, **equation.params)
    return evaluate_jaxpr(
        jax.make_jaxpr(expand_primitive)(*(x.aval for x in equation.invars)), operands
    )


@register_rule("custom_linear_solve")
def _lower_linear_solve(equation: JaxprEqn, *operands: Array) -> Arrays:
    counts = equation.params["const_lengths"]
    start = counts.matvec + counts.vecmat
    inputs = (*operands[start : start + counts.solve], *operands[sum(counts) :])
    return evaluate_jaxpr(equation.params["jaxprs"].solve, inputs)


@register_rule("platform_index")
def _lower_platform_index(equation: JaxprEqn) -> Array:
    matches = [names is None or "cpu" in names for names in equation.params["platforms"]]
    return fill_array((), ensure_node(matches.index(True), INT32))


@register_rule("cond")
def _lower_conditional(equation: JaxprEqn, index: Array, *operands: Array) -> Arrays:
    branches = [functools.partial(evaluate_jaxpr, x, operands) for x in equation.params["branches"]]
    return build_switch(apply_op("min", apply_op("max", index[()], 0), len(branches) - 1), branches)


@register_rule("while")
def _lower_while_loop(equation: JaxprEqn, *operands: Array) -> Arrays:
    params, split = equation.params, equation.params["cond_nconsts"]
    if params["cond_jaxpr"].out_avals[0].shape:
        raise UnsupportedError("the primitive while has a batched predicate")
    constants = list(map(store_array, operands[: split + params["body_nconsts"]]))
    return build_while_loop(
        lambda state: evaluate_jaxpr(params["cond_jaxpr"], [*constants[:split], *state])[0][()],
        lambda state: evaluate_jaxpr(params["body_jaxpr"], [*constants[split:], *state]),
        list(operands[len(constants) :]),
    )


@register_rule("scan")
def _lower_scan(equation: JaxprEqn, *operands: Array) -> Arrays:
    params, length = equation.params, equation.params["length"]
    constants, carry, xs = map(list, params["ft_in"].update(operands).unpack())
    constants, xs, split = list(map(store_array, constants)), list(map(store_array, xs)), len(carry)

    def run_iteration(count: Index, state: Arrays) -> Arrays:
        index = length - 1 - count if params["reverse"] else count
        rows = [create_view(x, x.shape[1:], (index,).__add__) for x in xs]
        outputs = evaluate_jaxpr(params["jaxpr"], [*constants, *state[:split], *rows])
        pairs = zip(state[split:], outputs[split:], strict=True)
        stacked = [indexing.update_subarray(ys, (index,), y) for ys, y in pairs]
        return [*outputs[:split], *stacked]

    types: Any = [var.aval for var in equation.outvars[split:]]
    zeros = [create_zeros(x.shape, x.dtype) for x in types]
    return build_for_loop(length, run_iteration, carry + zeros)
