"""Array indices as affine forms with known bounds, and the memory accesses that use them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from newtonjax.codegen.graph import (
    BOOL,
    INT32,
    Node,
    apply_op,
    cast_node,
    create_node,
    current_graph,
    ensure_node,
)


@dataclass(frozen=True, slots=True)
class Affine:
    """An affine index, `offset + sum(coefficient * node for node, coefficient in terms)`.

    `terms` is never empty.
    """

    terms: tuple[tuple[Node, int], ...]
    offset: int = 0

    def __add__(self, other: Index) -> Index:
        if not isinstance(other, Affine):
            return Affine(self.terms, self.offset + other)
        terms = dict(self.terms)
        for node, coefficient in other.terms:
            terms[node] = terms.get(node, 0) + coefficient
        return _create_index(terms, self.offset + other.offset)

    def __mul__(self, factor: int) -> Index:
        return _create_index({node: c * factor for node, c in self.terms}, self.offset * factor)

    def __sub__(self, other: Index) -> Index:
        return self + other * -1

    def __rsub__(self, other: int) -> Index:
        return self * -1 + other

    def __floordiv__(self, divisor: int) -> Index:
        """Return the floor division of this index, which must be nonnegative, by `divisor`."""
        multiples = {node: c // divisor for node, c in self.terms if c > 0 and c % divisor == 0}
        quotient = _create_index(multiples, 0)
        remainder = self - quotient * divisor
        low, high = get_index_bounds(remainder)
        if low // divisor == high // divisor:
            return quotient + low // divisor
        low, high = get_index_bounds(self)
        node = apply_op("div", get_index_node(self), divisor)
        return declare_index(node, low // divisor, high // divisor)

    def __mod__(self, divisor: int) -> Index:
        remainder = self - self // divisor * divisor
        low, high = get_index_bounds(remainder)
        if low >= 0 and high < divisor:
            return remainder
        return declare_index(get_index_node(remainder), 0, divisor - 1)

    __radd__, __rmul__ = __add__, __mul__


type Index = int | Affine
type Indices = tuple[Index, ...]


def _create_index(terms: dict[Node, int], offset: int) -> Index:
    nonzero = sorted(((n, c) for n, c in terms.items() if c), key=lambda term: term[0].serial)
    return Affine(tuple(nonzero), offset) if nonzero else offset


def declare_index(node: Node, low: int, high: int) -> Index:
    """Return the integer `node` as an `Index`. The caller guarantees `low <= node <= high`."""
    if node.value is not None or low == high:
        return low if node.value is None else int(node.value)
    node, bounds = cast_node(node, INT32), current_graph.get().index_bounds
    known_low, known_high = bounds.get(node, (low, high))
    bounds[node] = max(low, known_low), min(high, known_high)
    return Affine(((node, 1),))


def get_index_bounds(index: Index) -> tuple[int, int]:
    if not isinstance(index, Affine):
        return index, index
    bounds = current_graph.get().index_bounds
    ranges = [sorted(c * end for end in bounds[node]) for node, c in index.terms]
    return index.offset + sum(r[0] for r in ranges), index.offset + sum(r[1] for r in ranges)


def get_index_node(index: Index) -> Node:
    if not isinstance(index, Affine):
        return ensure_node(index, INT32)
    return sum((node * c for node, c in index.terms), ensure_node(0, INT32)) + index.offset


def clamp_index(index: Index | Node, high: int) -> Index:
    """Clamp `index`, an index or an integer node, to the range `0 <= index <= high`."""
    if isinstance(index, Node):
        node = index if index.dtype.itemsize >= INT32.itemsize else cast_node(index, INT32)
        return declare_index(apply_op("min", apply_op("max", node, 0), high), 0, high)
    lowest, highest = get_index_bounds(index)
    if lowest >= 0 and highest <= high:
        return index
    node = apply_op("max", get_index_node(index), 0) if lowest < 0 else get_index_node(index)
    node = apply_op("min", node, high) if highest > high else node
    return declare_index(node, min(max(lowest, 0), high), max(min(highest, high), 0))


def is_index_less(a: Index, b: Index) -> Node:
    low, high = get_index_bounds(a - b)
    return ensure_node(high < 0, BOOL) if high < 0 or low >= 0 else get_index_node(a - b) < 0


def is_index_equal(a: Index, b: Index) -> Node:
    low, high = get_index_bounds(a - b)
    if low == high or low > 0 or high < 0:
        return ensure_node(low == high == 0, BOOL)
    return apply_op("eq", get_index_node(a - b), 0)


def is_in_bounds(index: Index, extent: int) -> Node:
    return is_index_less(-1, index) & is_index_less(index, extent)


def compute_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """Return the strides, in elements, of a row-major array of `shape`."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def compute_offset(indices: Indices, strides: Sequence[int]) -> Index:
    return sum(index * stride for index, stride in zip(indices, strides, strict=True))


def get_vector_index() -> Index:
    """Return the SIMD lane index within a vector of consecutive loop iterations."""
    node = create_node("vector_index", (), INT32)
    return declare_index(node, 0, current_graph.get().row_width - 1)


def access_memory(buffer: Node, size: int, offset: Index, *value: Node) -> Node:
    """Return a load from `buffer` at `offset`, or a store if `value` is given.

    `size` is the element count of `buffer`, for the bounds check.
    """
    low, high = get_index_bounds(offset)
    # Bounds are checked at compile time, so kernels need no run-time check.
    if low < 0 or high >= size:
        raise AssertionError(f"Offsets {low} to {high} exceed a buffer of {size} elements.")
    terms, constant = (offset.terms, offset.offset) if isinstance(offset, Affine) else ((), offset)
    others = {node: c for node, c in terms if node.op != "vector_index" or c != 1}
    args = (buffer, get_index_node(_create_index(others, 0)), *value)
    is_contiguous = len(others) < len(terms)
    return create_node("store" if value else "load", args, buffer.dtype, (constant, is_contiguous))
