"""Primitives that rearrange elements. An out-of-bounds index is clamped or dropped, as in JAX."""

import math
from collections.abc import Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from newtonjax.codegen.arrays import (
    Array,
    create_array,
    create_view,
    create_zeros,
    fill_array,
    replace_axis,
    store_array,
    store_concatenation,
    update_window,
)
from newtonjax.codegen.graph import (
    BOOL,
    INT32,
    Node,
    UnsupportedError,
    apply_op,
    cast_node,
    current_graph,
    ensure_node,
    select_node,
)
from newtonjax.codegen.indices import (
    Index,
    Indices,
    clamp_index,
    compute_offset,
    compute_strides,
    get_index_node,
    is_in_bounds,
    is_index_equal,
    is_index_less,
)
from newtonjax.codegen.loops import Shape, apply_reduction_op, select_loop_axes
from newtonjax.codegen.regions import Arrays, build_for_loop
from newtonjax.codegen.rules.registry import get_shape, register_rule

_SCATTER_OPERATIONS = {f"scatter-{op}": op for op in ("add", "sub", "mul", "min", "max")}


def broadcast_array(x: Array, shape: Shape, axes: Sequence[int] | None = None) -> Array:
    """Broadcast `x` to `shape`, where axis `k` of `x` becomes axis `axes[k]` of the result.

    `x` is stored first if a loop would recompute its elements.
    """
    axes = range(len(x.shape)) if axes is None else axes
    if not x.is_stored:
        kept = {axis for axis, extent in zip(axes, x.shape, strict=True) if extent > 1}
        x = x if kept.issuperset(select_loop_axes(shape)) else store_array(x)
    pairs = list(zip(axes, x.shape, strict=True))
    return create_view(x, shape, lambda i: tuple([i[axis] if n > 1 else 0 for axis, n in pairs]))


def transpose_array(x: Array, permutation: Sequence[int]) -> Array:
    inverse = sorted(range(len(permutation)), key=permutation.__getitem__)
    shape = [x.shape[axis] for axis in permutation]
    return create_view(x, shape, lambda i: tuple([i[axis] for axis in inverse]))


def unravel_index(offset: Index, shape: Shape) -> Indices:
    return tuple(offset // s % n for s, n in zip(compute_strides(shape), shape, strict=True))


def reshape_array(x: Array, shape: Shape) -> Array:
    if not math.prod(shape):
        return create_zeros(shape, x.dtype)
    strides = compute_strides(shape)
    return create_view(x, shape, lambda i: unravel_index(compute_offset(i, strides), x.shape))


def update_subarray(x: Array, position: Indices, subarray: Array) -> Array:
    """Return `x` with `x[position] = subarray`."""
    window = reshape_array(subarray, (*[1] * len(position), *subarray.shape))
    return update_window(x, (*position, *[0] * len(subarray.shape)), window)


def slice_array(x: Array, starts: Sequence[Index], shape: Shape, steps: Any = None) -> Array:
    limits = list(zip(starts, steps or [1] * len(shape), strict=True))
    return create_view(
        x, shape, lambda i: tuple([a + k * b for k, (a, b) in zip(i, limits, strict=True)])
    )


def concatenate_arrays(parts: Sequence[Array], axis: int) -> Array:
    shape = replace_axis(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    dtype, parts = parts[0].dtype, [part for part in parts if math.prod(part.shape)]
    if len(parts) < 2:
        return parts[0] if parts else create_zeros(shape, dtype)
    if axis in select_loop_axes(shape):
        return store_concatenation(shape, axis, parts)

    def get_element(indices: Indices) -> Node:
        result, index = None, indices[axis]
        for part in parts:
            if is_in_bounds(index, extent := part.shape[axis]).value != 0:
                value = part[replace_axis(indices, axis, clamp_index(index, extent - 1))]
                result = (
                    value if result is None else select_node(is_index_less(index, 0), result, value)
                )
            index -= extent
        assert result is not None
        return result

    return create_array(shape, dtype, get_element, *parts)


@register_rule("broadcast_in_dim")
def _lower_broadcast(equation: JaxprEqn, x: Array) -> Array:
    return broadcast_array(x, get_shape(equation), equation.params["broadcast_dimensions"])


@register_rule("reshape", "squeeze")
def _lower_reshape(equation: JaxprEqn, x: Array) -> Array:
    if equation.primitive.name == "reshape" and equation.params["dimensions"] is not None:
        x = transpose_array(x, equation.params["dimensions"])
    return reshape_array(x, get_shape(equation))


@register_rule("transpose")
def _lower_transpose(equation: JaxprEqn, x: Array) -> Array:
    return transpose_array(x, equation.params["permutation"])


@register_rule("slice")
def _lower_slice(equation: JaxprEqn, x: Array) -> Array:
    starts, steps = equation.params["start_indices"], equation.params["strides"]
    return slice_array(x, starts, get_shape(equation), steps)


@register_rule("rev")
def _lower_reverse(equation: JaxprEqn, x: Array) -> Array:
    steps = [-1 if axis in equation.params["dimensions"] else 1 for axis in range(len(x.shape))]
    starts = [(n - 1) * (step < 0) for n, step in zip(x.shape, steps, strict=True)]
    return slice_array(x, starts, x.shape, steps)


@register_rule("tile")
def _lower_tile(equation: JaxprEqn, x: Array) -> Array:
    shape = get_shape(equation)
    return create_view(x, shape, lambda i: tuple(k % n for k, n in zip(i, x.shape, strict=True)))


@register_rule("concatenate", "stack")
def _lower_concatenation(equation: JaxprEqn, *parts: Array) -> Array:
    if (axis := equation.params.get("axis")) is None:
        return concatenate_arrays(parts, equation.params["dimension"])
    shape = (*parts[0].shape[:axis], 1, *parts[0].shape[axis:])
    return concatenate_arrays([reshape_array(part, shape) for part in parts], axis)


@register_rule("split", "unstack")
def _lower_split(equation: JaxprEqn, x: Array) -> Arrays:
    axis, parts, start = equation.params["axis"], [], 0
    for k, size in enumerate(map(int, equation.params.get("sizes", [1] * x.shape[axis]))):
        starts = replace_axis([0] * len(x.shape), axis, start)
        part = slice_array(x, starts, replace_axis(x.shape, axis, size))
        parts.append(reshape_array(part, get_shape(equation, k)))
        start += size
    return parts


def _interleave_padding(x: Array, padding: Node, axis: int, step: int) -> Array:
    def get_element(indices: Indices) -> Node:
        value = x[replace_axis(indices, axis, indices[axis] // step)]
        return select_node(is_index_equal(indices[axis] % step, 0), value, padding)

    shape = replace_axis(x.shape, axis, (x.shape[axis] - 1) * step + 1)
    return create_array(shape, x.dtype, get_element, x)


@register_rule("pad")
def _lower_padding(equation: JaxprEqn, x: Array, padding: Array) -> Array:
    for axis, limits in enumerate(equation.params["padding_config"]):
        low, high, gap = map(int, limits)
        if gap and x.shape[axis] > 1:
            x = _interleave_padding(x, padding[()], axis, gap + 1)
        shape = replace_axis(x.shape, axis, x.shape[axis] + low + high)
        before, after = (
            fill_array(replace_axis(shape, axis, max(n, 0)), padding[()]) for n in (low, high)
        )
        x = concatenate_arrays([before, x, after], axis)
        if min(low, high) < 0:
            x = slice_array(x, replace_axis([0] * len(shape), axis, max(-low, 0)), shape)
    return x


@register_rule("iota")
def _lower_iota(equation: JaxprEqn) -> Array:
    axis, dtype = equation.params["dimension"], equation.params["dtype"]
    shape = get_shape(equation)
    return Array(shape, dtype, lambda i: cast_node(get_index_node(i[axis]), dtype), True)


@register_rule("empty", "empty2")
def _lower_empty_array(equation: JaxprEqn) -> Array:
    return create_zeros(get_shape(equation), equation.params["dtype"])


def _clamp_starts(starts: Sequence[Node], shape: Shape, window_shape: Shape) -> Indices:
    limits = zip(starts, shape, window_shape, strict=True)
    return tuple(clamp_index(start, extent - size) for start, extent, size in limits)


@register_rule("dynamic_slice")
def _lower_dynamic_slice(equation: JaxprEqn, x: Array, *starts: Array) -> Array:
    shape = get_shape(equation)
    x = store_array(x)
    return slice_array(x, _clamp_starts([s[()] for s in starts], x.shape, shape), shape)


@register_rule("dynamic_update_slice")
def _lower_dynamic_update(equation: JaxprEqn, x: Array, window: Array, *starts: Array) -> Array:
    return update_window(x, _clamp_starts([s[()] for s in starts], x.shape, window.shape), window)


def _compute_window_starts(
    shape: Shape, window_shape: Shape, indices: Array, position: Indices, axes: Any, batch_axes: Any
) -> tuple[Indices, Node]:
    """Return the clamped start indices of a gather or scatter window, and an in-bounds flag.

    `indices[position]` contains the unclamped start index for each axis in `axes`.
    """
    starts: list[Index] = [0] * len(shape)
    is_valid = ensure_node(True, BOOL)
    for axis, position_axis in zip(*batch_axes, strict=True):
        starts[axis] = position[position_axis]
    for k, axis in enumerate(axes):
        start = indices[*position, k]
        starts[axis] = clamp_index(start, shape[axis] - window_shape[axis])
        is_nonnegative, narrow = start >= 0, cast_node(start, INT32)
        is_valid &= is_nonnegative & apply_op("eq", narrow, get_index_node(starts[axis]))
        if start.dtype.itemsize > INT32.itemsize:
            is_valid &= start < shape[axis]
    return tuple(starts), is_valid


@register_rule("gather")
def _lower_gather(equation: JaxprEqn, x: Array, indices: Array) -> Array:
    numbers, x = equation.params["dimension_numbers"], store_array(x)
    batch_axes = numbers.operand_batching_dims, numbers.start_indices_batching_dims
    axis_maps, window_shape = (numbers.start_index_map, batch_axes), equation.params["slice_sizes"]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    window_axes = [axis for axis in range(len(x.shape)) if axis not in dropped]

    def get_element(output: Indices) -> Node:
        position = tuple(i for axis, i in enumerate(output) if axis not in numbers.offset_dims)
        starts, is_valid = _compute_window_starts(
            x.shape, window_shape, indices, position, *axis_maps
        )
        offsets = {a: output[b] for a, b in zip(window_axes, numbers.offset_dims, strict=True)}
        value = x[*[start + offsets.get(axis, 0) for axis, start in enumerate(starts)]]
        if equation.params["mode"].name != "FILL_OR_DROP":
            return value
        return select_node(is_valid, value, equation.params["fill_value"])

    return create_array(get_shape(equation), x.dtype, get_element, indices)


@register_rule("scatter", *_SCATTER_OPERATIONS)
def _lower_scatter(equation: JaxprEqn, x: Array, indices: Array, updates: Array) -> Array:
    numbers, mode = equation.params["dimension_numbers"], equation.params["mode"].name
    op = _SCATTER_OPERATIONS.get(equation.primitive.name)
    if op is None and equation.params["update_jaxpr"] is not None:
        raise UnsupportedError("the primitive scatter applies a function")
    batch_axes = numbers.operand_batching_dims, numbers.scatter_indices_batching_dims
    axis_maps = numbers.scatter_dims_to_operand_dims, batch_axes
    dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    window_axes = [axis for axis in range(len(x.shape)) if axis not in dropped]
    sources = dict(zip(numbers.update_window_dims, window_axes, strict=True))
    extents = {axis: updates.shape[update_axis] for update_axis, axis in sources.items()}
    window_shape = tuple(extents.get(axis, 1) for axis in range(len(x.shape)))

    def scatter_window(count: Index, state: Arrays) -> Arrays:
        position = unravel_index(count, indices.shape[:-1])
        starts, is_valid = _compute_window_starts(
            x.shape, window_shape, indices, position, *axis_maps
        )
        previous = slice_array(state[0], starts, window_shape)

        def get_element(inner: Indices) -> Node:
            others, axes = iter(position), range(len(updates.shape))
            value = updates[*[inner[sources[a]] if a in sources else next(others) for a in axes]]
            old = previous[inner]
            if op is not None:
                value = old - value if op == "sub" else apply_reduction_op(op, old, value)
            return value if mode == "CLIP" else select_node(is_valid, value, old)

        window = create_array(window_shape, x.dtype, get_element, updates, previous)
        return [update_window(state[0], starts, window)]

    count = math.prod(indices.shape[:-1]) if math.prod(x.shape) else 0
    unroll = count <= current_graph.get().unroll_limit and not select_loop_axes(x.shape)
    updates = updates if unroll else store_array(updates)
    return build_for_loop(count, scatter_window, [x], unroll)[0]
