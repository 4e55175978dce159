"""Lazy arrays: functions from indices to scalar nodes, so that consecutive operations fuse."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from newtonjax.codegen.graph import BOOL, Node, current_graph, ensure_node, select_node
from newtonjax.codegen.indices import (
    Affine,
    Index,
    Indices,
    access_memory,
    clamp_index,
    compute_offset,
    compute_strides,
    is_in_bounds,
    is_index_equal,
)
from newtonjax.codegen.loops import (
    ElementFunction,
    Shape,
    Writes,
    fill_buffer,
    plan_writes,
    select_loop_axes,
    select_strides,
)

# The maximum number of chained lazy operations before an array is stored. Each operation uses two
# Python stack frames, so a longer chain could exceed the recursion limit.
_MAX_DEPTH = 120
# The maximum number of elements among which a read at a variable index chooses with select
# instructions. For more elements, a load from memory is faster.
_MAX_SELECT_COUNT = 4


@dataclass(eq=False, slots=True)
class Array:
    shape: Shape
    dtype: np.dtype
    compute_element: ElementFunction
    # True if the elements are in registers or a buffer, so that `compute_element` only reads them.
    is_stored: bool = False
    depth: int = 0  # The number of lazy operations since the last stored array.
    # The arguments (base, starts, window), if `update_window` created this array.
    update: tuple[Array, Indices, Array] | None = None
    elements: dict[Indices, Node] = field(default_factory=dict)

    def __getitem__(self, key: Index | Indices) -> Node:
        indices = key if isinstance(key, tuple) else (key,)
        if (node := self.elements.get(indices)) is None:
            node = self.elements[indices] = self.compute_element(indices)
        return node


def create_array(
    shape: Sequence[int], dtype: np.dtype, compute: ElementFunction, *operands: Array
) -> Array:
    """Return a lazy array whose element at `indices` is `compute(indices)`.

    `operands` are the arrays that `compute` reads. The array is evaluated immediately if its size
    is at most `unroll_limit`, or its depth exceeds `_MAX_DEPTH`.
    """
    if not shape:  # Most values are scalars, which need no index arithmetic.
        return fill_array((), compute(()))
    depth = 1 + max([x.depth for x in operands], default=0)
    array = Array(tuple(shape), dtype, compute, False, depth)
    is_short = math.prod(shape) <= current_graph.get().unroll_limit
    return store_array(array) if is_short or depth > _MAX_DEPTH else array


def create_view(operand: Array, shape: Sequence[int], remap: Callable[[Indices], Indices]) -> Array:
    """Return the array whose element at `indices` is `operand[remap(indices)]`."""
    if not operand.is_stored or not math.prod(shape) or operand.depth >= _MAX_DEPTH:
        return create_array(shape, operand.dtype, lambda i: operand[remap(i)], operand)
    return Array(tuple(shape), operand.dtype, lambda i: operand[remap(i)], True, operand.depth + 1)


def fill_array(shape: Shape, value: Node) -> Array:
    return Array(shape, value.dtype, lambda _: value, True)


def create_zeros(shape: Shape, dtype: np.dtype) -> Array:
    return fill_array(shape, ensure_node(0, dtype))


def read_buffer(buffer: Node, shape: Shape, strides: Sequence[int]) -> Array:
    def load_element(indices: Indices) -> Node:
        return access_memory(buffer, math.prod(shape), compute_offset(indices, strides))

    if not math.prod(shape):
        return create_zeros(shape, buffer.dtype)
    return Array(shape, buffer.dtype, load_element, True)


def read_registers(shape: Shape, dtype: np.dtype, nodes: Sequence[Node]) -> Array:
    """Return an array of `shape` whose elements are `nodes`, in row-major order.

    If a read at variable indices can refer to more than `_MAX_SELECT_COUNT` elements, `nodes` are
    spilled to a buffer and the read loads from that buffer.
    """
    spilled: Array | None = None

    def get_element(indices: Indices) -> Node:
        nonlocal spilled
        strides = compute_strides(shape)
        if not isinstance(offset := compute_offset(indices, strides), Affine):
            return nodes[offset]
        variable = [axis for axis, index in enumerate(indices) if isinstance(index, Affine)]
        if math.prod(shape[axis] for axis in variable) > _MAX_SELECT_COUNT:
            if spilled is None:
                buffer = fill_buffer(len(nodes), dtype, Writes([], list(enumerate(nodes))))
                spilled = read_buffer(buffer, shape, strides)
            return spilled[indices]
        axis = variable[0]
        options = [get_element(replace_axis(indices, axis, k)) for k in range(shape[axis])]
        node = options[0]
        for k, option in enumerate(options[1:], 1):
            node = select_node(is_index_equal(indices[axis], k), option, node)
        return node

    if not nodes:
        return create_zeros(shape, dtype)
    elements: dict[Indices, Node] = dict(zip(_iterate_indices(shape), nodes, strict=True))
    return Array(shape, dtype, get_element, True, elements=elements)


def _iterate_indices(shape: Shape) -> Iterator[tuple[int, ...]]:
    return itertools.product(*map(range, shape))


def replace_axis[T](values: Sequence[T], axis: int, *new_values: T) -> tuple[T, ...]:
    return (*values[:axis], *new_values, *values[axis + 1 :])


def get_elements(array: Array) -> list[Node]:
    return [array[indices] for indices in _iterate_indices(array.shape)]


def store_array(array: Array, reduction_length: int = 0, is_symmetric: bool = False) -> Array:
    """Evaluate each element of `array` once, and store the result in registers or a buffer.

    If each element is a reduction, `reduction_length` is its number of terms. If `is_symmetric` is
    true, one triangle of `array` is evaluated and copied to the other triangle.
    """
    shape, dtype = array.shape, array.dtype
    if array.is_stored:
        return array
    if not select_loop_axes(shape):
        positions = _iterate_indices(shape)
        nodes = [array[i[::-1] if is_symmetric and i[0] < i[1] else i] for i in positions]
        return read_registers(shape, dtype, nodes)
    strides = select_strides(shape)
    writes = plan_writes(array.shape, array.__getitem__, strides, 0, reduction_length, is_symmetric)
    return read_buffer(fill_buffer(math.prod(shape), dtype, writes), shape, strides)


def store_concatenation(shape: Shape, axis: int, parts: Sequence[Array]) -> Array:
    """Concatenate `parts` along `axis` in a buffer, with one loop nest per part."""
    strides, dtype = select_strides(shape), parts[0].dtype
    starts = itertools.accumulate((part.shape[axis] * strides[axis] for part in parts), initial=0)
    writes = [plan_writes(part.shape, part.__getitem__, strides, next(starts)) for part in parts]
    return read_buffer(fill_buffer(math.prod(shape), dtype, *writes), shape, strides)


def copy_array(array: Array) -> Array:
    """Copy `array`, even if it is a view, to new storage with the default layout."""
    return store_array(Array(array.shape, array.dtype, array.compute_element))


def write_row_major(array: Array) -> Node:
    """Return a buffer that contains `array` in row-major order."""
    size = math.prod(array.shape)
    strides = compute_strides(array.shape)
    writes = plan_writes(array.shape, array.__getitem__, strides) if size else Writes([], [])
    return fill_buffer(size, array.dtype, writes)


def update_window(base: Array, starts: Indices, window: Array) -> Array:
    """Return `base` with `window` written at the indices `starts`. `window` must fit in `base`."""
    if not math.prod(window.shape):
        return base
    window = store_array(window)

    def get_element(indices: Indices) -> Node:
        is_inside, inner = ensure_node(True, BOOL), []
        for index, start, extent in zip(indices, starts, window.shape, strict=True):
            is_inside &= is_in_bounds(index - start, extent)
            inner.append(clamp_index(index - start, extent - 1))
        if is_inside.value is not None:
            return window[*inner] if is_inside.value else base[indices]
        return select_node(is_inside, window[*inner], base[indices])

    array = create_array(base.shape, base.dtype, get_element, base, window)
    array.update = base, starts, window
    return array
