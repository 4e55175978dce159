"""Lowering of `dot_general`, with special cases for identity operands and symmetric results."""

import functools
import math
from typing import Any

from jax.extend.core import JaxprEqn

from newtonjax.codegen.arrays import Array, create_array, create_zeros, store_array
from newtonjax.codegen.graph import (
    INT32,
    Node,
    UnsupportedError,
    cast_node,
    create_node,
    create_structural_zero,
    create_tangent,
    current_graph,
    ensure_node,
    select_node,
)
from newtonjax.codegen.indices import (
    Affine,
    Index,
    Indices,
    clamp_index,
    declare_index,
    is_in_bounds,
    is_index_equal,
)
from newtonjax.codegen.loops import TILE_SHAPES, Shape, reduce_axes, select_loop_axes
from newtonjax.codegen.rules.indexing import transpose_array
from newtonjax.codegen.rules.reductions import reduce_array
from newtonjax.codegen.rules.registry import get_dtype, get_shape, register_rule

# The maximum depth to which `has_symmetric_terms` expands a product into factors. A depth of 3
# covers the weighted Gram matrix term `(x * weight) * x`, and limits the cost of the expansion.
_MAX_FACTOR_DEPTH = 3
_PRODUCTS = ("mul", "tangent")


@register_rule("structural_identity")
def _lower_identity(equation: JaxprEqn) -> Array:
    def get_element(indices: Indices) -> Node:
        is_diagonal = is_index_equal(*indices)
        if is_diagonal.value is None:
            return create_node("delta", (is_diagonal,), dtype, indices[0] - indices[1])
        return ensure_node(1, dtype) if is_diagonal.value else create_structural_zero(dtype)

    dtype = get_dtype(equation)
    return Array(get_shape(equation), dtype, get_element, True)


@register_rule("dot_general")
def _lower_dot_general(equation: JaxprEqn, *operands: Array) -> Array:
    shape, dtype = get_shape(equation), get_dtype(equation)
    if dtype.kind == "b":
        raise UnsupportedError("the primitive dot_general has Boolean operands")
    if not all(math.prod(x.shape) for x in operands):
        return create_zeros(shape, dtype)
    (contracted, batched), arrays = equation.params["dimension_numbers"], []
    for x, inner, batch in zip(operands, contracted, batched, strict=True):
        free = [axis for axis in range(len(x.shape)) if axis not in (*batch, *inner)]
        arrays.append(transpose_array(x, [*batch, *free, *inner]))
    return _Product(arrays, len(batched[0]), len(contracted[0]), shape, dtype).lower_product()


class _Product:
    """The lowering of one `dot_general`. Operand axes are ordered as batch, free, contracted."""

    def __init__(
        self, operands: list[Array], batch_rank: int, inner_rank: int, shape: Shape, dtype: Any
    ):
        self.operands, self.shape, self.dtype = operands, shape, dtype
        self.batch_rank, self.split = batch_rank, len(operands[0].shape) - inner_rank
        self.extents = operands[0].shape[self.split :]
        # The weight arrays factored out of the operands, indexed only by the contracted axes.
        self.weights: list[Array] = []

    def get_outer_indices(self, side: int, i: Indices) -> Indices:
        return (*i[: self.batch_rank], *i[self.split :]) if side else i[: self.split]

    def get_factor(self, side: int, i: Indices, k: Indices) -> Node:
        return cast_node(self.operands[side][*self.get_outer_indices(side, i), *k], self.dtype)

    def compute_term(self, i: Indices, k: Indices) -> Node:
        right = math.prod((x[k] for x in self.weights), start=self.get_factor(1, i, k))
        return self.get_factor(0, i, k) * right

    def has_symmetric_terms(self, i: Indices, k: Indices) -> bool:
        first, second = (_list_factor_serials(self.compute_term(x, k)) for x in (i, i[::-1]))
        return first == second

    def lower_product(self) -> Array:
        shape, extents = self.shape, self.extents
        i, k = _create_probe_indices(shape), _create_probe_indices(extents, len(shape))
        for side in range(2 if len(extents) == 1 else 0):
            if (
                _find_one_hot_index(self.operands[side], self.get_outer_indices(side, i))
                is not None
            ):
                compute_element = functools.partial(self.compute_identity_product_element, side)
                return create_array(shape, self.dtype, compute_element, *self.operands)
        is_matrix = len(shape) == 2 and self.split == 1 and bool(extents)
        is_symmetric = is_matrix and shape[0] == shape[1]
        is_symmetric = is_symmetric and self.has_symmetric_terms(i, k)
        graph = current_graph.get()
        is_tiled = (is_matrix or len(shape) == 1) and min(shape) > graph.max_fused_side
        is_tiled &= math.prod(extents) > graph.unroll_limit
        loop_axes = set(select_loop_axes(shape))
        free_axes = range(self.batch_rank, self.split), range(self.split, len(shape))
        originals = tuple(self.operands)
        for side in range(2):
            # Store an operand whose elements the loops would otherwise recompute.
            if is_tiled or loop_axes.intersection(free_axes[1 - side]):
                self.store_operand(side, may_factor=is_tiled and is_matrix)
        if loop_axes or not is_tiled:
            return reduce_array(
                "add", shape, extents, self.compute_term, *originals, is_symmetric=is_symmetric
            )
        return store_array(
            Array(shape, self.dtype, self.compute_tile_sum), is_symmetric=is_symmetric
        )

    def compute_tile_sum(self, i: Indices) -> Node:
        """Return element `i` of an unrolled matrix product, with one reduction loop per tile."""
        sides = TILE_SHAPES[2] if len(i) == 2 else self.shape
        tile = tuple(index // side for index, side in zip(i, sides, strict=True))
        compute_term = functools.partial(self.compute_term, i)
        return reduce_axes("add", self.extents, self.dtype, compute_term, i, tile)

    def compute_identity_product_element(self, side: int, i: Indices) -> Node:
        """Return element `i` of the product, where `operands[side]` is an identity matrix."""
        position = _find_one_hot_index(self.operands[side], self.get_outer_indices(side, i))
        if position is None:
            compute_term = functools.partial(self.compute_term, i)
            return reduce_axes("add", self.extents, self.dtype, compute_term, i)
        value = self.get_factor(1 - side, i, (clamp_index(position, self.extents[0] - 1),))
        zero = create_structural_zero(self.dtype)
        return create_tangent(1, select_node(is_in_bounds(position, self.extents[0]), value, zero))

    def store_operand(self, side: int, may_factor: bool) -> None:
        """Store `operands[side]`, so that its elements are computed once.

        If `may_factor` is true and the operand is a stored matrix times a weight vector along the
        contracted axes, store only the weight vector, in `self.weights`.
        """
        x = self.operands[side]
        if not (may_factor and x.dtype == self.dtype and _has_weighted_loads(x)):
            self.operands[side] = store_array(x)
            return
        probe = _create_probe_indices(x.shape[:1], -1)

        def get_weight(k: Indices) -> Node:
            return _extract_common_factor(x[*probe, *k], x[0, *k])[0]

        def get_unweighted_element(indices: Indices) -> Node:
            return _extract_common_factor(x[indices], x[*probe, *indices[1:]])[1]

        self.weights.append(store_array(Array(self.extents, x.dtype, get_weight)))
        self.operands[side] = Array(x.shape, x.dtype, get_unweighted_element, True)


def _extract_common_factor(product: Node, other_product: Node) -> tuple[Node, Node]:
    """Return the factor of `product` that is common to `other_product`, then its other factor."""
    first, second = product.args
    return (first, second) if first in other_product.args else (second, first)


def _has_weighted_loads(x: Array) -> bool:
    """Return whether each element of `x` is a memory load times a weight common to all rows."""
    k = _create_probe_indices(x.shape[1:])
    constant_count = min(x.shape[0], current_graph.get().unroll_limit)
    positions = [*_create_probe_indices(x.shape[:1], -1), *range(constant_count)]
    products = [x[j, *k] for j in positions]
    if x.is_stored or x.shape[0] == 1 or any(node.op not in _PRODUCTS for node in products):
        return False
    pairs = [_extract_common_factor(products[0], products[1])]
    pairs += [_extract_common_factor(product, products[0]) for product in products[1:]]
    return all(weight is pairs[0][0] and load.op == "load" for weight, load in pairs)


def _create_probe_indices(shape: Shape, first_number: int = 0) -> Indices:
    """Return one symbolic index per axis of `shape`, to inspect an array element's expression.

    The indices have consecutive IDs that start at `first_number`.
    """
    nodes = (create_node("probe", (), INT32, key) for key in enumerate(shape, first_number))
    return tuple(declare_index(node, 0, n - 1) for node, n in zip(nodes, shape, strict=True))


def _find_one_hot_index(x: Array, outer: Indices) -> Index | None:
    """Return the column index of the 1 if `x[outer]` is a row of an identity matrix, else None.

    Only an identity matrix whose elements are "delta" nodes is recognized.
    """
    # Use `first_number=-2`, so that `probe` differs from every symbolic index in `outer`.
    (probe,) = _create_probe_indices(x.shape[-1:], -2)
    if not (x.is_stored and isinstance(probe, Affine) and x[*outer, probe].op == "delta"):
        return None
    difference, node = x[*outer, probe].attribute, probe.terms[0][0]
    sign = dict(difference.terms).get(node)
    position = probe - difference * sign if sign in (1, -1) else probe
    terms = position.terms if isinstance(position, Affine) else ()
    return None if any(_depends_on_node(term, node) for term, _ in terms) else position


def _depends_on_node(root: Node, node: Node) -> bool:
    return root is node or (
        root.serial > node.serial and any(_depends_on_node(x, node) for x in root.args)
    )


def _list_factor_serials(node: Node, depth: int = _MAX_FACTOR_DEPTH) -> list[int]:
    if depth and node.op in _PRODUCTS:
        return sorted(serial for x in node.args for serial in _list_factor_serials(x, depth - 1))
    return [] if node.value == 1 else [node.serial]
