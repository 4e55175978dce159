"""Cache keys for jaxprs. Equal keys imply equal values and equal derivatives.

A jaxpr does not contain its custom derivative rules, so each rule is traced too. An unhashable
parameter or an untraceable rule gives a unique key, which always misses the cache.
"""

import hashlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from newtonjax.runtime.costs import estimate_flop_count
from newtonjax.runtime.interpreter import JaxprBody, apply_equation, is_hoisted

_RULE_THUNKS = {
    "custom_jvp_call": ("jvp_jaxpr_fun",),
    "custom_vjp_call": ("fwd_jaxpr_thunk", "bwd", "out_trees"),
}
_DERIVATIVE_ORDER = 2  # Custom derivative rules are traced twice, since a Hessian needs order 2.
_MAX_INLINE_BYTES = 32  # A larger constant is keyed by its SHA-256 hash, which has 32 bytes.


class Fingerprint(NamedTuple):
    key: Hashable  # Identifies the function and its first and second derivatives.
    covers_all_rules: bool  # Whether `key` also covers all higher derivatives.
    primitives: frozenset[str]  # The names of the primitives in the function and in its rules.
    flop_count: int  # The estimated cost of one evaluation.
    max_array_size: int  # The element count of the largest intermediate array.


def compute_fingerprint(body: JaxprBody) -> Fingerprint:
    summary = _summarize_jaxpr_body(body, is_top_level=True)
    parts = [_summarize_rules(summary.own_rules), *(x.rule_summary for x in summary.nested)]
    key = _HashedKey((summary.key, *(x.key for x in parts)))
    primitives = summary.primitives.union(*(x.primitives for x in parts))
    covers_all_rules = all(x.is_complete for x in parts)
    return Fingerprint(
        key, covers_all_rules, primitives, summary.flop_count, summary.max_array_size
    )


class _HashedKey:
    def __init__(self, key: Hashable):
        try:
            self.key, self.hash = key, hash(key)
        except TypeError:
            self.key, self.hash = object(), id(self)

    def __hash__(self) -> int:
        return self.hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, _HashedKey) and self.key == other.key)


class _RuleSummary(NamedTuple):
    key: Hashable  # Identifies the first and second derivatives of some custom rules.
    primitives: frozenset[str]
    is_complete: bool  # Whether `key` also covers all higher derivatives.


@dataclass
class _Summary:
    key: Hashable
    own_rules: Sequence[JaxprEqn] = ()  # The equations that have a custom derivative.
    nested: Sequence[_Summary] = ()  # The summaries of the called jaxprs that contain such rules.
    max_array_size: int = 1
    primitives: frozenset[str] = frozenset()
    flop_count: int = 0

    @cached_property
    def rules(self) -> list[JaxprEqn]:
        return [*self.own_rules, *(eqn for inner in self.nested for eqn in inner.rules)]

    @cached_property
    def rule_summary(self) -> _RuleSummary:
        return _summarize_rules(self.rules)


# JAX traces a jitted function and its rules once, so summaries can be cached by jaxpr identity.
_summaries: WeakKeyDictionary[Any, _Summary] = WeakKeyDictionary()
_derivative_summaries: WeakKeyDictionary[Any, tuple[Any, _Summary]] = WeakKeyDictionary()


def _summarize_jaxpr_body(body: JaxprBody, is_top_level: bool = False) -> _Summary:
    indices: dict[Any, int] = {}
    nested: list[_Summary] = []

    def define_variable(var: Any) -> Hashable:
        indices[var] = len(indices)
        return var.aval

    def compute_operand_key(atom: Any, eqn: JaxprEqn | None = None) -> Hashable:
        if not isinstance(atom, Literal):
            return indices[atom]
        is_input = is_top_level and eqn and is_hoisted(atom, eqn)
        return atom.aval, None if is_input else _compute_digest(atom.val)

    def compute_param_key(param: Any) -> Any:
        if hasattr(param, "eqns"):
            if param not in _summaries:
                _summaries[param] = _summarize_jaxpr_body(JaxprBody.from_jaxpr(param))
            nested.append(_summaries[param])
            return nested[-1].key, tuple(map(_compute_digest, getattr(param, "consts", ())))
        return tuple(map(compute_param_key, param)) if isinstance(param, (tuple, list)) else param

    key: list[Any] = [define_variable(var) for var in body.inputs]
    flop_count = 0
    for eqn in body.eqns:
        thunks, start = _RULE_THUNKS.get(eqn.primitive.name, ()), len(nested)
        params = tuple((k, compute_param_key(v)) for k, v in eqn.params.items() if k not in thunks)
        operands = tuple(compute_operand_key(atom, eqn) for atom in eqn.invars)
        outputs = tuple(map(define_variable, eqn.outvars))
        key.append((eqn.primitive, eqn.ctx, params, operands, outputs))
        flop_count += estimate_flop_count(eqn, [inner.flop_count for inner in nested[start:]])
    key.append(tuple(map(compute_operand_key, body.outputs)))
    sizes = [getattr(var.aval, "size", 1) for eqn in body.eqns for var in eqn.outvars]
    own_rules = [eqn for eqn in body.eqns if eqn.primitive.name in _RULE_THUNKS]
    max_array_size = max([1, *sizes, *(inner.max_array_size for inner in nested)])
    names = frozenset(eqn.primitive.name for eqn in body.eqns)
    names = names.union(*(inner.primitives for inner in nested))
    with_rules = [inner for inner in nested if inner.rules]
    return _Summary(
        _HashedKey(tuple(key)), own_rules, with_rules, max_array_size, names, flop_count
    )


def _summarize_rules(rules: Sequence[JaxprEqn]) -> _RuleSummary:
    keys: list[Hashable] = []
    seen: set[Hashable] = set()
    primitives: frozenset[str] = frozenset()
    for _ in range(_DERIVATIVE_ORDER):
        distinct = {eqn: _summarize_derivative(eqn) for eqn in set(rules)}
        derivatives = [distinct[eqn] for eqn in rules]
        primitives = primitives.union(*(x.primitives for x in distinct.values()))
        keys += [derivative.key for derivative in derivatives]
        # To end the recursion, skip a derivative already seen that has at most one custom call.
        unseen = [x for x in derivatives if x.key not in seen or len(x.rules) > 1]
        seen |= {derivative.key for derivative in unseen}
        rules = [eqn for derivative in unseen for eqn in derivative.rules]
    return _RuleSummary(_HashedKey(tuple(keys)), primitives, not rules)


def _compute_digest(value: Any) -> Hashable:
    if isinstance(value, jax.core.Tracer):
        return object()  # A tracer is valid in one trace only, so the key is unique.
    if jax.dtypes.issubdtype(getattr(value, "dtype", float), jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    data = np.asarray(value).tobytes()
    return data if len(data) <= _MAX_INLINE_BYTES else hashlib.sha256(data).digest()


def _summarize_derivative(eqn: JaxprEqn) -> _Summary:
    call_jaxpr, rule = eqn.params["call_jaxpr"], eqn.params[_RULE_THUNKS[eqn.primitive.name][0]]
    cached_rule, summary = _derivative_summaries.get(call_jaxpr, (None, None))
    if summary is None or cached_rule is not rule:
        summary = _trace_derivative(eqn)
        _derivative_summaries[call_jaxpr] = rule, summary
    return summary


def _trace_derivative(eqn: JaxprEqn) -> _Summary:
    def select_floats(values: Sequence[Any], first: int = 0) -> dict[int, Any]:
        pairs = enumerate(values[first:], first)
        return {i: x for i, x in pairs if jnp.issubdtype(x.dtype, jnp.inexact)}

    def apply_derivative_rule(operands: list[Any], tangents: Any, cotangents: Any) -> Any:
        def call_primal(primals: dict[int, Any]) -> Any:
            merged = [primals.get(i, x) for i, x in enumerate(operands)]
            return select_floats(apply_equation(eqn, merged))

        primals = {i: operands[i] for i in tangents}
        if eqn.primitive.name == "custom_jvp_call":
            return jax.jvp(call_primal, (primals,), (tangents,))
        return jax.vjp(call_primal, primals)[1](cotangents)

    inputs, outputs = ([x.aval for x in atoms] for atoms in (eqn.invars, eqn.outvars))
    # Closed-over operands come first and reject tangents. `num_consts` may undercount them, so
    # increase the index of the first differentiated operand until tracing succeeds.
    for first in range(eqn.params["num_consts"], len(inputs)):
        try:
            tangents, cotangents = select_floats(inputs, first), select_floats(outputs)
            traced = jax.make_jaxpr(apply_derivative_rule)(inputs, tangents, cotangents)
            summary = _summarize_jaxpr_body(JaxprBody.from_jaxpr(traced))
            digests = tuple(map(_compute_digest, traced.consts))
            return replace(summary, key=_HashedKey((first, summary.key, digests)))
        except Exception as error:
            # Without symbolic zeros, a rule that raises does so for every tangent, and is unusable.
            if (
                type(error) in (RuntimeError, NotImplementedError)
                and not eqn.params["symbolic_zeros"]
            ):
                return _Summary(str(error))
    return _Summary(object())
