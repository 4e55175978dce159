"""Vectorization of the equations that a Python loop in a user's function has unrolled.

Compile time grows faster than the equation count, so a loop over a few hundred observations would
take minutes. Operations are in one group if they apply the same primitive to operands from the same
groups. They are then independent of each other, and one `vmap` evaluates them all.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var, jaxprs_in_params
from jax.interpreters import batching

from newtonjax.runtime.costs import CALLBACK_PRIMITIVES

type EquationRule = Callable[[JaxprEqn, Sequence[Any]], list[Any]]

_MIN_EQUATION_COUNT = 256  # A shorter function compiles in a few seconds as it is.
_MAX_GROUP_FRACTION = 1 / 2  # With more groups per equation, the gathers outweigh the saving.
_MAX_STACKED_SIZE = 1 << 10  # A larger array is never copied for each operation of a group.
_MIN_SUM_LENGTH = 16  # A shorter chain of additions is part of a loop's body, not its accumulator.
# Under `vmap`, control flow evaluates the branches not taken, and a callback may fail.
_UNBATCHABLE_PRIMITIVES = {"cond", "while", *CALLBACK_PRIMITIVES}


class _Operation(NamedTuple):
    key: Hashable  # Equal keys imply equal functions.
    evaluate: Callable[..., list[Any]]
    operands: Sequence[Any]  # Variables and NumPy values.
    outputs: Sequence[Any]


class _Value(NamedTuple):
    array: Any
    row: int | None = None  # The index of the value along the first axis of `array`, if it has one.


class _Sum(NamedTuple):
    signs: tuple[int, ...]  # The first sign is positive.

    def add_terms(self, total: Any, *terms: Any) -> list[Any]:
        for sign, term in zip(self.signs[1:], terms, strict=True):
            total = lax.add(total, term) if sign > 0 else lax.sub(total, term)
        return [total]


type Groups = list[list[_Operation]]


def group_equations(jaxpr: Any, rule: EquationRule) -> Groups | None:
    """Return the groups in evaluation order, or None if vectorizing them would save little."""
    if len(jaxpr.eqns) < _MIN_EQUATION_COUNT or jaxpr.effects:
        return None
    groups: dict[Hashable, tuple[int, list[_Operation]]] = {}
    origins: dict[Var, Hashable] = {var: var.aval for var in jaxpr.constvars if _is_small(var)}
    for operation in _list_operations(jaxpr, rule):
        sources = (origins.get(x, x) if isinstance(x, Var) else x.dtype for x in operation.operands)
        index, members = groups.setdefault((operation.key, *sources), (len(groups), []))
        members.append(operation)
        origins |= {var: (index, i) for i, var in enumerate(operation.outputs) if _is_small(var)}
    is_worthwhile = len(groups) <= _MAX_GROUP_FRACTION * len(jaxpr.eqns)
    return [members for _, members in groups.values()] if is_worthwhile else None


def evaluate_groups(jaxpr: Any, groups: Groups, inputs: Sequence[Any]) -> list[Any]:
    """Evaluate `jaxpr` on `inputs`, which start with its constants."""
    values = _Values(zip([*jaxpr.constvars, *jaxpr.invars], map(_Value, inputs), strict=True))
    for members in groups:
        first, operands = members[0], zip(*(x.operands for x in members), strict=True)
        columns = [list(map(values.read_operand, column)) for column in operands]
        axes = [None if _is_uniform(column) else 0 for column in columns]
        if isinstance(first.key, _Sum) and 0 not in axes:
            arrays = values.reduce_terms(first.key.signs, [column[0] for column in columns])
        else:
            evaluate = jax.vmap(first.evaluate, axes) if 0 in axes else first.evaluate
            arrays = evaluate(*map(values.merge_column, columns, axes, strict=True))
        for row, member in enumerate(members):
            outputs = (_Value(array, row if 0 in axes else None) for array in arrays)
            values.by_variable.update(zip(member.outputs, outputs, strict=True))
    return [values.extract_row(values.read_operand(_read_literal(x))) for x in jaxpr.outvars]


class _Values:
    """The values of a jaxpr's variables. The outputs of one group are the rows of one array."""

    def __init__(self, inputs: Iterable[tuple[Var, _Value]]):
        self.by_variable = dict(inputs)
        self._rows_by_array: dict[int, Sequence[Any]] = {}

    def read_operand(self, operand: Any) -> _Value:
        return self.by_variable[operand] if isinstance(operand, Var) else _Value(operand)

    def extract_row(self, value: _Value) -> Any:
        if value.row is None:
            return value.array
        if (key := id(value.array)) not in self._rows_by_array:
            # With a slice for each row, the size of the derivative would be quadratic.
            self._rows_by_array[key] = jnp.unstack(value.array)
        return self._rows_by_array[key][value.row]

    def merge_column(self, column: list[_Value], axis: int | None) -> Any:
        """Return the common value of `column` if `axis` is None, or else its values stacked."""
        array, rows = column[0].array, [value.row for value in column]
        if axis is None:
            return self.extract_row(column[0])
        if rows[0] is not None:
            return array if rows == [*range(len(array))] else array[np.array(rows, np.int32)]
        arrays = [value.array for value in column]
        is_numpy = all(isinstance(x, (np.ndarray, np.generic)) for x in arrays)
        return np.stack(arrays) if is_numpy else jnp.stack(arrays)

    def reduce_terms(self, signs: Sequence[int], terms: list[_Value]) -> list[Any]:
        """Return the signed sum of `terms`, with one reduction for the rows of each array."""
        parts: dict[tuple[int, int], list[_Value]] = {}
        for sign, term in zip(signs, terms, strict=True):
            parts.setdefault((sign, id(term.array)), []).append(term)
        subtotals = [
            lax.reduce_sum(self.merge_column(part, 0), (0,))
            if part[1:]
            else self.extract_row(*part)
            for part in parts.values()
        ]
        return _Sum(tuple(sign for sign, _ in parts)).add_terms(*subtotals)


def _list_operations(jaxpr: Any, rule: EquationRule) -> Iterator[_Operation]:
    sums = _find_long_sums(jaxpr)
    for eqn in jaxpr.eqns:
        name, params, operands = eqn.primitive.name, eqn.params, [*map(_read_literal, eqn.invars)]
        if eqn in sums:
            if signed_terms := sums[eqn]:
                signs, terms = zip(*signed_terms, strict=True)
                total, operands = _Sum(signs), [*map(_read_literal, terms)]
                yield _Operation(total, total.add_terms, operands, eqn.outvars)
        elif not _is_batchable(eqn) or not all(map(_is_small, eqn.outvars)):
            yield _Operation(eqn, partial(_apply_rule, rule, eqn), operands, eqn.outvars)
        elif name == "unstack":
            select = partial(_select_index, params["axis"])
            for i, var in enumerate(eqn.outvars):
                yield _Operation((name, params["axis"]), select, [*operands, np.uint32(i)], [var])
        elif name == "slice" and params["strides"] is None:
            shape, starts = eqn.outvars[0].aval.shape, map(np.uint32, params["start_indices"])
            select = partial(_select_slice, shape)
            yield _Operation((name, shape), select, [*operands, *starts], eqn.outvars)
        else:
            key = eqn.primitive, eqn.ctx, *params.items()
            yield _Operation(key, partial(_apply_rule, rule, eqn), operands, eqn.outvars)


def _find_long_sums(jaxpr: Any) -> dict[JaxprEqn, list[tuple[int, Any]]]:
    """Map the last equation of each chain `total ± term` to its signed terms, the others to []."""
    atoms = [*jaxpr.outvars, *(x for eqn in jaxpr.eqns for x in eqn.invars)]
    use_counts = Counter(x for x in atoms if isinstance(x, Var))
    chains: dict[Var, tuple[list[JaxprEqn], list[tuple[int, Any]]]] = {}
    for eqn in jaxpr.eqns:
        if eqn.primitive.name not in ("add", "sub") or len({x.aval.shape for x in eqn.invars}) > 1:
            continue
        total, term = eqn.invars
        is_extension = isinstance(total, Var) and use_counts[total] == 1 and total in chains
        eqns, terms = chains.pop(total) if is_extension else ([], [(1, total)])
        eqns.append(eqn)
        terms.append((1 if eqn.primitive.name == "add" else -1, term))
        chains[eqn.outvars[0]] = eqns, terms
    long_chains = [chain for chain in chains.values() if len(chain[0]) >= _MIN_SUM_LENGTH]
    return {x: terms if x is eqns[-1] else [] for eqns, terms in long_chains for x in eqns}


def _is_uniform(values: list[_Value]) -> bool:
    first = values[0]
    if all(isinstance(x.array, np.generic) for x in values):
        return len({x.array.tobytes() for x in values}) == 1
    return all(x.array is first.array and x.row == first.row for x in values)


def _is_batchable(eqn: JaxprEqn) -> bool:
    if inner := list(jaxprs_in_params(eqn.params)):
        has_rule = all(_is_batchable(x) for jaxpr in inner for x in jaxpr.eqns)
    else:
        has_rule = eqn.primitive in batching.fancy_primitive_batchers
    return has_rule and eqn.primitive.name not in _UNBATCHABLE_PRIMITIVES


def _is_small(var: Var) -> bool:
    return getattr(var.aval, "size", np.inf) <= _MAX_STACKED_SIZE


def _read_literal(atom: Any) -> Any:
    return atom if isinstance(atom, Var) else np.asarray(atom.val, atom.aval.dtype)[()]


def _apply_rule(rule: EquationRule, eqn: JaxprEqn, *operands: Any) -> list[Any]:
    return rule(eqn, operands)


def _select_index(axis: int, array: Any, index: Any) -> list[Any]:
    return [lax.dynamic_index_in_dim(array, index, axis, keepdims=False)]


def _select_slice(shape: tuple[int, ...], array: Any, *starts: Any) -> list[Any]:
    return [lax.dynamic_slice(array, starts, shape)]
