"""A jaxpr interpreter that takes constants as inputs, and guards derivatives at singular data.

In `(t / a) ** n` with `t = 0`, the derivative is 0, but autodiff computes 0 * inf = NaN. So each
value carries a mask of the entries that are constant in the parameters. A constant entry that is
infinite, or is a zero under a radical, gets the derivative 0. Other entries are unaffected.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from operator import and_, or_
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from newtonjax.runtime.vectorization import EquationRule, Groups, evaluate_groups, group_equations
from newtonjax.util.environment import is_cpu_target_known

# Inlining a longer jitted function, such as an ODE solver, would slow every eager solve. Such a
# function is converted once, to a jitted function that takes its constants as arguments.
_MAX_INLINED_EQUATIONS = 64
_converted_calls: WeakKeyDictionary[Any, tuple[Callable[..., Any], list[Any]]] = WeakKeyDictionary()
_conversion_flags: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()


class JaxprBody(NamedTuple):
    """A jaxpr without the values of its constants, which are its first inputs."""

    inputs: Sequence[Var]
    eqns: Sequence[JaxprEqn]
    outputs: Sequence[Any]

    @classmethod
    def from_jaxpr(cls, jaxpr: Any) -> JaxprBody:
        return cls([*jaxpr.constvars, *jaxpr.invars], jaxpr.eqns, jaxpr.outvars)


def is_hoisted(atom: Any, eqn: JaxprEqn) -> bool:
    """Return whether `atom` is a float literal that becomes an input. Exponents stay literals."""
    is_float = not isinstance(atom, Var) and atom.aval.shape == () and atom.aval.dtype.kind == "f"
    return is_float and not (eqn.primitive.name == "pow" and atom is eqn.invars[1])


def _needs_conversion(eqn: JaxprEqn) -> bool:
    """Return whether `eqn` is a jitted call that closes over arrays or has an unrolled loop."""
    if eqn.primitive.name != "jit":
        return False
    inner: ClosedJaxpr = eqn.params["jaxpr"]
    if inner not in _conversion_flags:
        is_needed = inner.consts or any(map(_needs_conversion, inner.eqns))
        _conversion_flags[inner] = bool(is_needed or group_equations(inner, apply_equation))
    return _conversion_flags[inner]


def simplify_jaxpr(closed: Any, arguments: Sequence[Any]) -> Any:
    """Retrace with unrolled loops vectorized, and the constants of jitted calls made its own."""
    groups = group_equations(closed, _apply_inlined_equation)
    if not groups and not any(map(_needs_conversion, closed.eqns)):
        return closed
    return jax.make_jaxpr(functools.partial(_inline_jaxpr, closed, groups))(*arguments)


def _apply_inlined_equation(eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """Apply `eqn` or, if it is a jitted call that needs conversion, the body of that call."""
    if not _needs_conversion(eqn):
        return apply_equation(eqn, operands)
    inner = eqn.params["jaxpr"]
    if len(inner.eqns) <= _MAX_INLINED_EQUATIONS:
        return _inline_jaxpr(inner, None, *operands)
    if inner not in _converted_calls:
        groups = group_equations(inner, _apply_inlined_equation)
        closed = jax.make_jaxpr(functools.partial(_inline_jaxpr, inner, groups))(*inner.in_avals)
        evaluate = functools.partial(evaluate_jaxpr_body, JaxprBody.from_jaxpr(closed))
        _converted_calls[inner] = jax.jit(evaluate), closed.consts
    call, constants = _converted_calls[inner]
    return call([*constants, *operands])


def _inline_jaxpr(closed: Any, groups: Groups | None, *operands: Any) -> list[Any]:
    inputs = [*closed.consts, *operands]
    if groups:
        return evaluate_groups(closed, groups, inputs)
    return evaluate_jaxpr_body(JaxprBody.from_jaxpr(closed), inputs)


def evaluate_jaxpr_body(
    body: JaxprBody,
    values: Sequence[Any],
    scalars: Iterator[Any] | None = None,
    rule: EquationRule = _apply_inlined_equation,
) -> list[Any]:
    """Evaluate each equation with `rule`. `scalars` replace the hoisted literals, in order."""
    env = dict(zip(body.inputs, values, strict=True))

    def read_atom(atom: Any, eqn: JaxprEqn | None = None) -> Any:
        if scalars is not None and eqn is not None and is_hoisted(atom, eqn):
            return jnp.asarray(next(scalars), atom.aval.dtype)
        return atom.val if isinstance(atom, Literal) else env[atom]

    for eqn in body.eqns:
        results = rule(eqn, [read_atom(atom, eqn) for atom in eqn.invars])
        env.update(zip(eqn.outvars, results, strict=True))
    return [read_atom(atom) for atom in body.outputs]


def apply_equation(eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """Apply the primitive of `eqn` to `operands`, in the context of `eqn` on the current mesh."""
    mesh, params = jax.sharding.get_abstract_mesh(), eqn.params
    if is_cpu_target_known() and params.get("precision") == (lax.Precision.HIGHEST,) * 2:
        params = params | {"precision": None}
    with eqn.ctx.manager, nullcontext() if mesh.empty else jax.sharding.use_abstract_mesh(mesh):
        results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(params))
    return results if eqn.primitive.multiple_results else [results]


_RADICALS = {"pow", "sqrt", "cbrt"}
_POLES = {"log": 0, "rsqrt": 0, "pow": 0, "div": 1}  # The index of the operand with a pole at 0.
_PRODUCTS = {"mul", "div"}
_ELEMENTWISE = {*_RADICALS, *_POLES, *_PRODUCTS, "add", "sub", "neg", "abs", "exp", "expm1"}
_ELEMENTWISE |= {"log1p", "integer_pow", "square", "max", "min", "select_n", "convert_element_type"}
_SHAPE_OPERATIONS = {"broadcast_in_dim", "reshape", "squeeze", "transpose", "slice"}


class _Value(NamedTuple):
    array: Any
    constant_mask: Any = False  # Marks entries independent of `w`. A bool applies to all entries.
    may_be_infinite: bool = False  # Whether a constant entry may be infinite.
    is_literal: bool = False  # A literal is assumed to be finite and nonzero.


def evaluate_with_guards(
    body: JaxprBody, has_inf: bool, data: Any, inputs: Any, scalars: Any
) -> Any:
    """Evaluate `body`, avoiding 0 * inf in derivatives. If `has_inf`, `data` may contain inf."""
    values = [*(_Value(x, True, has_inf) for x in data), *map(_Value, inputs)]
    outputs = evaluate_jaxpr_body(body, values, iter(scalars), _apply_with_guards)
    return [_as_masked_value(x).array for x in outputs]


def _as_masked_value(x: Any) -> _Value:
    return x if isinstance(x, _Value) else _Value(x, True, is_literal=True)


def _apply_with_guards(eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    name, values = eqn.primitive.name, list(map(_as_masked_value, operands))
    if name == "jit":
        body = JaxprBody.from_jaxpr(inner := eqn.params["jaxpr"])
        return evaluate_jaxpr_body(body, [*inner.consts, *values], rule=_apply_with_guards)
    arrays, masks = [x.array for x in values], [x.constant_mask for x in values]
    results, may_be_infinite = apply_equation(eqn, arrays), any(x.may_be_infinite for x in values)
    if name in _POLES:
        may_be_infinite |= masks[_POLES[name]] is not False and not values[_POLES[name]].is_literal
    if all(mask is True for mask in masks):
        is_literal = bool(values) and all(x.is_literal for x in values)
        return [_Value(x, True, may_be_infinite, is_literal) for x in results]
    if name in _SHAPE_OPERATIONS and masks[0] is not False:
        return [_Value(results[0], apply_equation(eqn, masks[:1])[0], may_be_infinite)]
    if name not in _ELEMENTWISE or not jnp.issubdtype(results[0].dtype, jnp.floating):
        return list(map(_Value, results))

    result, mask = results[0], _compute_constant_mask(name, values, may_be_infinite)
    if mask is False:
        return [_Value(result)]
    mask = jnp.broadcast_to(mask, result.shape)  # Dead-code elimination removes an unused mask.
    conditions = [jnp.isinf(x) for x in (result, *arrays) if may_be_infinite]
    if conditions := conditions + ([arrays[0] == 0] if name in _RADICALS else []):
        guard = functools.partial(_mask_derivative, mask & functools.reduce(or_, conditions))
        result = guard(apply_equation(eqn, list(map(guard, arrays)))[0])
    return [_Value(result, mask, may_be_infinite)]


def _compute_constant_mask(name: str, values: list[_Value], may_be_infinite: bool) -> Any:
    """Return a mask of the elementwise result's entries that are locally constant in `w`."""
    masks = [x.constant_mask for x in values]
    if name == "select_n":
        cases = [jnp.broadcast_to(flag, jnp.shape(values[1].array)) for flag in masks[1:]]
        return any(x is not False for x in masks[1:]) and lax.select_n(values[0].array, *cases)
    conditions = [] if any(x is False for x in masks) else [functools.reduce(and_, masks)]
    for x, other in zip(values, values[::-1], strict=True):
        if x.constant_mask is False:
            continue
        if name in ("max", "min"):
            is_selected = x.array > other.array if name == "max" else x.array < other.array
            conditions.append(x.constant_mask & is_selected)
        if not x.is_literal and (name in _PRODUCTS or (name == "pow" and x is values[0])):
            conditions.append(x.constant_mask & (x.array == 0))
        if not x.is_literal and may_be_infinite:
            conditions.append(x.constant_mask & jnp.isinf(x.array))
    return bool(conditions) and functools.reduce(or_, conditions)


def _mask_derivative(is_singular: Any, array: Any) -> Any:
    """Return `array`, with zero derivative where `is_singular`, even if the tangent is NaN."""
    if not jnp.issubdtype(jnp.result_type(array), jnp.floating):
        return array
    array = jnp.broadcast_to(array, is_singular.shape)
    return lax.select(is_singular, lax.stop_gradient(array), array)
