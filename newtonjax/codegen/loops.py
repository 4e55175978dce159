"""Range loops that reduce elements or write them to a buffer.

An axis no longer than `unroll_limit` may be unrolled with constant indices. All loops of the same
extent and depth have the same index node, which lets the scheduler fuse them.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from newtonjax.codegen.graph import (
    INT32,
    Node,
    apply_op,
    create_node,
    current_graph,
    ensure_node,
    merge_scopes,
    select_node,
)
from newtonjax.codegen.indices import (
    Affine,
    Index,
    Indices,
    access_memory,
    clamp_index,
    compute_offset,
    compute_strides,
    declare_index,
    get_index_bounds,
    get_index_node,
    get_vector_index,
    is_index_less,
)

# The maximum number of terms that an unrolled sum adds sequentially. A longer sum is split into two
# partial sums, which halves its latency.
_MAX_CHAIN_LENGTH = 4
# The minimum number of terms per block in the blocked summation of a matrix product. Shorter blocks
# add loop overhead.
_TILE_BLOCK_LENGTH = 256
# Maps the number of axes of a product to its tile shape. The accumulators and operands of one tile
# fit in 16 vector registers.
TILE_SHAPES = {1: (8,), 2: (3, 3)}
_COMBINERS = {"add": Node.__add__, "mul": Node.__mul__, "and": Node.__and__, "or": Node.__or__}

type Shape = tuple[int, ...]
type ElementFunction = Callable[[Indices], Node]


def select_loop_axes(shape: Shape) -> list[int]:
    """Return the axes of `shape` that become loops instead of being unrolled, longest first."""
    limit = current_graph.get().unroll_limit
    axes = sorted(range(len(shape)), key=shape.__getitem__) if math.prod(shape) > limit else []
    unrolled_size = 1
    while axes and shape[axes[0]] <= limit and unrolled_size * shape[axes[0]] <= limit**2:
        unrolled_size *= shape[axes.pop(0)]
    return axes[::-1]


def select_strides(shape: Shape) -> tuple[int, ...]:
    """Return the strides for an array of `shape`.

    The longest axis is innermost if that axis is vectorized, and outermost otherwise.
    """
    order = sorted(range(len(shape)), key=shape.__getitem__)
    order = order if shape and get_vector_width(max(shape)) > 1 else order[::-1]
    strides = compute_strides([shape[axis] for axis in order])
    return tuple(strides[order.index(axis)] for axis in range(len(shape)))


def get_vector_width(extent: int) -> int:
    width = current_graph.get().row_width
    return width if extent >= width else 1


class Writes(NamedTuple):
    """A loop nest that writes values to a buffer."""

    loop_indices: list[Node]  # The loop index nodes, outermost first.
    values: list[tuple[Index, Node]]  # (offset, value) pairs.

    def create_store_nodes(self, buffer: Node, size: int) -> tuple[Node, ...]:
        effects = tuple(access_memory(buffer, size, *write) for write in self.values)
        for index in reversed(self.loop_indices):
            effects = (create_node("each", (index, *effects), INT32, None, get_loop_scope(index)),)
        return effects


def plan_writes(
    shape: Shape,
    compute: ElementFunction,
    strides: Sequence[int],
    start: Index = 0,
    reduction_length: int = 0,
    is_symmetric: bool = False,
) -> Writes:
    """Return the loop nest that writes `compute(indices)` for all `indices` of `shape`.

    The buffer offset of each write is `start + compute_offset(indices, strides)`. If each element
    is a reduction over `reduction_length` terms, the elements of a tile use one reduction loop. If
    `is_symmetric` is true, one triangle of the matrix is computed and copied to the other triangle.
    """
    loop_axes = select_loop_axes(shape)
    positions: list[Sequence[Index]] = [range(extent) for extent in shape]
    tile_shape = [1] * len(loop_axes)
    if reduction_length and math.prod(shape) == math.prod(shape[axis] for axis in loop_axes):
        tile_shape[-2:] = TILE_SHAPES[min(len(loop_axes), 2)]
    with _nest_loops() as loop_indices:
        for axis, tile in zip(loop_axes, tile_shape, strict=True):
            is_vectorized = axis == loop_axes[0] and shape[axis] > reduction_length
            width = get_vector_width(shape[axis]) if is_vectorized and not is_symmetric else 1
            tile = min(tile, shape[axis] // width)
            stop = None
            # For a symmetric matrix, stop the inner loop at the tile that contains the diagonal.
            if is_symmetric and axis != loop_axes[0]:
                stop = positions[loop_axes[0]][-1] // tile + 1
            first, _ = _open_axis_loop(loop_indices, shape[axis], tile * width, stop)
            first += get_vector_index() if width > 1 else 0
            positions[axis] = [first + k * width for k in range(tile)]
        values = []
        for indices in itertools.product(*positions):
            for target in (indices, indices[::-1]) if is_symmetric else (indices,):
                values.append((start + compute_offset(target, strides), compute(indices)))
    return Writes(loop_indices, values)


def fill_buffer(size: int, dtype: np.dtype, *parts: Writes) -> Node:
    """Return a buffer of `size` elements, initialized by `parts`, whose writes must be disjoint."""
    contents = tuple((*part.loop_indices, *part.values) for part in parts)
    buffer = create_node("buffer", (), dtype, (size, contents))
    for loop_indices, values in parts:
        bound_scopes = sum(map(get_loop_scope, loop_indices))
        buffer.scopes |= merge_scopes(value for _, value in values) & ~bound_scopes
    effects = (effect for part in parts for effect in part.create_store_nodes(buffer, size))
    return create_node("filled_buffer", (buffer, *effects), dtype)


@contextmanager
def _nest_loops() -> Iterator[list[Node]]:
    """Collect the indices of the range loops that are opened in this context."""
    loop_indices: list[Node] = []
    yield loop_indices
    current_graph.get().range_depth -= len(loop_indices)


def _open_loop(
    loop_indices: list[Node], start: Index, stop: Index | Node, count: int, group: object = None
) -> Index:
    graph = current_graph.get()
    limits = get_index_node(start), stop if isinstance(stop, Node) else get_index_node(stop)
    node = create_node("index", limits, INT32, (graph.range_depth, count, group))
    if node.scopes == merge_scopes(limits):
        node.scopes |= graph.create_scope()
    graph.range_depth += 1
    loop_indices.append(node)
    return declare_index(node, 0, count - 1)


def _open_axis_loop(
    loop_indices: list[Node],
    extent: int,
    step: int,
    stop: Index | None = None,
    group: object = None,
) -> tuple[Index, Index]:
    """Open a loop over `range(0, extent, step)`, and return `(first_index, overlap)`.

    If `step` does not divide `extent`, the last iteration starts early to stay in bounds, and
    repeats `overlap` indices of the previous iteration. `stop` overrides the trip count.
    """
    start: Index = 0
    count = -(-extent // step)
    limit: Index | Node = count if stop is None else stop
    # Split a long loop into blocks of about √count iterations, which minimizes the rounding error
    # of a sum.
    graph = current_graph.get()
    is_tile = group is not None or graph.range_depth > 0
    min_length = _TILE_BLOCK_LENGTH if is_tile else graph.min_block_length
    block_length = max(1 << count.bit_length() // 2, min_length)
    if stop is None and count > 2 * block_length:
        block_count = -(-count // block_length)
        start = _open_loop(loop_indices, 0, block_count, block_count, group) * block_length
        limit = apply_op("min", get_index_node(start + block_length), count)
    position = _open_loop(loop_indices, start, limit, count, group) * step
    first = clamp_index(position, extent - step)
    return first, position - first


def get_loop_scope(index: Node) -> int:
    return index.scopes & ~merge_scopes(index.args)


def get_reduction_identity(op: str, dtype: np.dtype) -> object:
    """Return the identity element of the reduction `op` for `dtype`."""
    if op in ("add", "or", "xor", "mul", "and"):
        return ~dtype.type(0) if op == "and" else int(op == "mul")
    if dtype.kind in "iu":
        return np.iinfo(dtype).min if op == "max" else np.iinfo(dtype).max
    return op == "min" if dtype.kind == "b" else -np.inf if op == "max" else np.inf


def apply_reduction_op(op: str, a: Node, b: Node) -> Node:
    return _COMBINERS[op](a, b) if op in _COMBINERS else apply_op(op, a, b)


def reduce_axes(
    op: str,
    extents: Shape,
    dtype: np.dtype,
    compute: ElementFunction,
    indices: Indices = (),
    group: object = None,
) -> Node:
    """Reduce `compute(inner)` with `op`, over all indices `inner` of the shape `extents`.

    `indices` is the index of the output element. The reduction loop is fused only with loops that
    have the same `group` key.
    """
    identity = ensure_node(get_reduction_identity(op, dtype), dtype)
    if math.prod(extents) <= current_graph.get().unroll_limit:
        terms = [compute(inner) for inner in itertools.product(*map(range, extents))]
        combine_terms = functools.partial(apply_reduction_op, op)
        is_split = len(terms) > _MAX_CHAIN_LENGTH
        chains = [terms[::2], terms[1::2]] if is_split else [terms or [identity]]
        return functools.reduce(
            combine_terms, [functools.reduce(combine_terms, chain) for chain in chains]
        )
    index_terms = (term for i in indices if type(i) is Affine for term in i.terms)
    is_in_vector = any(node.op == "vector_index" for node, _ in index_terms)
    width = 1 if is_in_vector else get_vector_width(max(extents))
    positions: list[Index] = [0] * len(extents)
    with _nest_loops() as loop_indices:
        axes = sorted(range(len(extents)), key=extents.__getitem__, reverse=True)
        positions[axes[0]], overlap = _open_axis_loop(
            loop_indices, extents[axes[0]], width, group=group
        )
        positions[axes[0]] += get_vector_index() if width > 1 else 0
        for axis in axes[1:]:
            if extents[axis] > 1:
                positions[axis], _ = _open_axis_loop(loop_indices, extents[axis], 1)
        term = compute(tuple(positions))
    if term.op == "zero" and op == "add":
        return term
    if width > 1:
        term = _mask_term(op, term, is_index_less(get_vector_index(), overlap), identity)
    total = _create_reduction_nodes(op, term, loop_indices)
    return create_node("vector_reduction", (total,), dtype, op) if width > 1 else total


def sum_prefix(stop: Index, extent: int, dtype: np.dtype, compute: Callable[[Index], Node]) -> Node:
    """Sum `compute(k)` over `0 <= k < stop`, where `stop <= extent`."""
    if not isinstance(stop, Affine):
        return sum(map(compute, range(stop)), ensure_node(0, dtype))
    with _nest_loops() as loop_indices:
        term = compute(_open_loop(loop_indices, 0, stop, min(extent, get_index_bounds(stop)[1])))
    return _create_reduction_nodes("add", term, loop_indices)


def _mask_term(op: str, term: Node, is_repeated: Node, identity: Node) -> Node:
    # If `term` is a product in a sum, mask its factors instead of `term`, so that the
    # multiplication and the addition still fuse into an FMA.
    if op == "add" and term.op in ("mul", "tangent"):
        return select_node(is_repeated, 0, term.args[0]) * select_node(is_repeated, 0, term.args[1])
    return select_node(is_repeated, identity, term)


def _create_reduction_nodes(op: str, term: Node, loop_indices: list[Node]) -> Node:
    for index in reversed(loop_indices):
        term = create_node("reduce", (index, term), term.dtype, op, get_loop_scope(index))
    return term
