"""Reductions, cumulative operations and sorting."""

import math
from collections.abc import Callable, Sequence

from jax.extend.core import JaxprEqn

from newtonjax.codegen.arrays import (
    Array,
    create_array,
    fill_array,
    replace_axis,
    store_array,
    update_window,
)
from newtonjax.codegen.graph import (
    INT32,
    Node,
    UnsupportedError,
    apply_op,
    cast_node,
    create_node,
    current_graph,
    ensure_node,
    is_nan,
    select_node,
)
from newtonjax.codegen.indices import Index, Indices, clamp_index, get_index_node, is_index_less
from newtonjax.codegen.loops import Shape, apply_reduction_op, get_reduction_identity, reduce_axes
from newtonjax.codegen.regions import Arrays, build_for_loop
from newtonjax.codegen.rules.elementwise import compute_sort_key
from newtonjax.codegen.rules.indexing import slice_array, transpose_array
from newtonjax.codegen.rules.registry import get_shape, register_rule

_OPERATIONS = {"sum": "add", "prod": "mul", **{op: op for op in ("max", "min", "and", "or", "xor")}}
_MAX_SORT_LENGTH = 128  # The maximum length of a sorted axis, since rank sort takes quadratic time.


def reduce_array(
    op: str,
    shape: Shape,
    extents: Shape,
    compute_term: Callable[[Indices, Indices], Node],
    *operands: Array,
    is_symmetric: bool = False,
) -> Array:
    """Return an array of `shape` whose element at `outer` reduces `compute_term(outer, inner)`.

    The reduction applies `op` over all indices `inner` of the shape `extents`. `operands` are the
    arrays that `compute_term` reads. If `is_symmetric` is true, one triangle of the result is
    computed and copied to the other triangle.
    """
    dtype = compute_term((0,) * len(shape), (0,) * len(extents)).dtype

    def compute_element(outer: Indices) -> Node:
        return reduce_axes(op, extents, dtype, lambda inner: compute_term(outer, inner), outer)

    if math.prod(extents) <= current_graph.get().unroll_limit and not is_symmetric:
        return create_array(shape, dtype, compute_element, *operands)
    return store_array(Array(shape, dtype, compute_element), max(extents), is_symmetric)


def _move_axes_last(x: Array, axes: Sequence[int]) -> Array:
    return transpose_array(x, [*(a for a in range(len(x.shape)) if a not in axes), *axes])


@register_rule(*(f"reduce_{name}" for name in _OPERATIONS))
def _lower_reduction(equation: JaxprEqn, x: Array) -> Array:
    op, shape = _OPERATIONS[equation.primitive.name.removeprefix("reduce_")], get_shape(equation)
    if not math.prod(x.shape):
        return fill_array(shape, ensure_node(get_reduction_identity(op, x.dtype), x.dtype))
    x = _move_axes_last(x, equation.params["axes"])
    return reduce_array(op, shape, x.shape[len(shape) :], lambda i, k: x[*i, *k], x)


def find_extremum(op: str, x: Array) -> Array:
    """Return the argmax or argmin of `x` along its last axis, for `op` "max" or "min".

    If that axis contains NaN, the result is the index of the first NaN.
    """
    x, shape, extents = store_array(x), x.shape[:-1], x.shape[-1:]
    extreme = store_array(reduce_array(op, shape, extents, lambda i, k: x[*i, *k], x))

    def get_candidate_index(i: Indices, k: Indices) -> Node:
        is_extreme = apply_op("eq", x[*i, *k], extreme[i]) | is_nan(x[*i, *k])
        return select_node(is_extreme, get_index_node(*k), extents[0] - 1)

    return reduce_array("min", shape, extents, get_candidate_index, x)


@register_rule("argmax", "argmin")
def _lower_argmax(equation: JaxprEqn, x: Array) -> Array:
    index = find_extremum(equation.primitive.name[3:], _move_axes_last(x, equation.params["axes"]))
    dtype = equation.params["index_dtype"]
    return create_array(index.shape, dtype, lambda i: cast_node(index[i], dtype), index)


@register_rule("count_across_batch")
def _lower_batch_count(equation: JaxprEqn, count: Array) -> Array:
    return fill_array((), create_node("batch_sum", (count[()],), count.dtype))


@register_rule("cumsum", "cumprod", "cummax", "cummin")
def _lower_cumulative_op(equation: JaxprEqn, x: Array) -> Array:
    op, axis = _OPERATIONS[equation.primitive.name[3:]], equation.params["axis"]
    length, row_shape = x.shape[axis], replace_axis(x.shape, axis, 1)

    def accumulate_row(count: Index, state: Arrays) -> Arrays:
        index = length - 1 - count if equation.params["reverse"] else count
        starts = replace_axis([0] * len(x.shape), axis, index)
        row, (total, output) = slice_array(x, starts, row_shape), state
        updated = Array(row_shape, x.dtype, lambda i: apply_reduction_op(op, total[i], row[i]))
        updated = store_array(updated)
        return [updated, update_window(output, starts, updated)]

    identity = ensure_node(get_reduction_identity(op, x.dtype), x.dtype)
    initial = [fill_array(row_shape, identity), fill_array(x.shape, identity)]
    unroll = length <= current_graph.get().unroll_limit
    return build_for_loop(length, accumulate_row, initial, unroll)[1]


def compute_sort_order(keys: Array) -> Callable[[Indices], Index]:
    """Return the stable argsort of `keys` along the last axis, as a function of the indices."""
    keys, extents = store_array(keys), keys.shape[-1:]
    if extents[0] > _MAX_SORT_LENGTH:
        raise UnsupportedError(f"the primitive sort has more than {_MAX_SORT_LENGTH} elements")

    def get_sort_key(*indices: Index) -> Node:
        # As in JAX, -0 sorts equal to 0, and every NaN sorts last.
        x = keys[indices]
        if x.dtype.kind == "f":
            x = select_node(is_nan(x), abs(x), select_node(apply_op("eq", x, 0), 0, x))
        return compute_sort_key(x)

    def compute_rank_term(i: Indices, k: Indices) -> Node:
        own, other = get_sort_key(*i), get_sort_key(*i[:-1], *k)
        return cast_node(select_node(is_index_less(k[0], i[-1]), other <= own, other < own), INT32)

    def select_index_by_rank(i: Indices, k: Indices) -> Node:
        has_rank = apply_op("eq", ranks[*i[:-1], *k], get_index_node(i[-1]))
        return select_node(has_rank, get_index_node(*k), 0)

    ranks = store_array(reduce_array("add", keys.shape, extents, compute_rank_term))
    order = store_array(reduce_array("add", keys.shape, extents, select_index_by_rank))
    return lambda indices: clamp_index(order[indices], extents[0] - 1)


@register_rule("sort")
def _lower_sort(equation: JaxprEqn, *operands: Array) -> Arrays:
    if equation.params["num_keys"] != 1:
        raise UnsupportedError("the primitive sort has several keys")
    axis, shape = equation.params["dimension"], operands[0].shape
    if not math.prod(shape):
        return list(operands)
    get_source_index = compute_sort_order(_move_axes_last(operands[0], [axis]))

    def permute_array(x: Array) -> Array:
        def get_element(i: Indices) -> Node:
            return x[replace_axis(i, axis, get_source_index((*replace_axis(i, axis), i[axis])))]

        return create_array(shape, x.dtype, get_element, x)

    return [permute_array(store_array(x)) for x in operands]
