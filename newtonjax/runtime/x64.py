"""A call that computes in 64 bits inside a program that JAX traces in 32 bits.

`jax.enable_x64` applies only while tracing, so each rule of `_call_p` enables x64 again.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from newtonjax.runtime.interpreter import JaxprBody, evaluate_jaxpr_body

_call_p = Primitive("call_with_x64")
_call_p.multiple_results = True


def call_with_x64[T](fn: Callable[[], T]) -> T:
    """Return `fn()` with x64 enabled. Its outputs and differentiated inputs must be 32-bit."""
    with jax.enable_x64():
        closed, shapes = jax.make_jaxpr(fn, return_shape=True)()
        evaluate = partial(evaluate_jaxpr_body, JaxprBody.from_jaxpr(closed))
        signature = tuple(closed.out_avals), frozenset(closed.effects)
        outputs = _call_p.bind(*closed.consts, fn=evaluate, signature=signature)
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


def _evaluate_x64_call(*operands: Any, fn: Any, signature: Any) -> list[Any]:
    with jax.enable_x64():
        return list(map(jax.numpy.asarray, fn(operands)))


def _lower_x64_call(context: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
    with jax.enable_x64():
        return mlir.lower_fun(_evaluate_x64_call)(context, *operands, **params)


def _vmap_x64_call(operands: Sequence[Any], axes: Sequence[Any], *, fn: Any, signature: Any) -> Any:
    outputs = call_with_x64(lambda: jax.vmap(fn, (tuple(axes),))(tuple(operands)))
    return outputs, [0] * len(outputs)


def _restrict_to_operands(fn: Any, operands: Sequence[Any], is_output_kept: Sequence[bool]) -> Any:
    """Return `fn` as a map from `{index: operand}` overrides to its `is_output_kept` outputs."""

    def call_with_operands(replaced: dict[int, Any]) -> dict[int, Any]:
        outputs = fn([replaced.get(i, x) for i, x in enumerate(operands)])
        return {i: x for i, x in enumerate(outputs) if is_output_kept[i]}

    return call_with_operands


def _differentiate_x64_call(operands: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    outputs = _call_p.bind(*operands, **params)
    is_float = [jax.dtypes.issubdtype(x.dtype, jax.numpy.floating) for x in outputs]
    call_with_operands = _restrict_to_operands(params["fn"], operands, is_float)
    nonzero = {i: t for i, t in enumerate(tangents) if type(t) is not ad.Zero}
    primals = {i: operands[i] for i in nonzero}
    dense = call_with_x64(lambda: jax.jvp(call_with_operands, (primals,), (nonzero,))[1])
    zeros = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in outputs]
    return outputs, [dense.get(i, zero) for i, zero in enumerate(zeros)]


def _transpose_x64_call(cotangents: Sequence[Any], *operands: Any, **params: Any) -> list[Any]:
    nonzero = {i: t for i, t in enumerate(cotangents) if type(t) is not ad.Zero}
    is_nonzero = [i in nonzero for i in range(len(cotangents))]
    call_with_operands = _restrict_to_operands(params["fn"], operands, is_nonzero)
    linear = {i: x.aval for i, x in enumerate(operands) if ad.is_undefined_primal(x)}
    (results,) = call_with_x64(lambda: jax.linear_transpose(call_with_operands, linear)(nonzero))
    return [results.get(i) for i in range(len(operands))]


_call_p.def_impl(_evaluate_x64_call)
_call_p.def_effectful_abstract_eval(lambda *types, fn, signature: signature)
mlir.register_lowering(_call_p, _lower_x64_call)
batching.primitive_batchers[_call_p] = _vmap_x64_call
ad.primitive_jvps[_call_p] = _differentiate_x64_call
ad.primitive_transposes[_call_p] = _transpose_x64_call
