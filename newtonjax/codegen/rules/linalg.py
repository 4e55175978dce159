"""Factorizations of small matrices, with LAPACK's conventions for signs, pivots and failure."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from newtonjax.codegen.arrays import (
    Array,
    copy_array,
    create_array,
    create_view,
    create_zeros,
    fill_array,
    store_array,
    update_window,
)
from newtonjax.codegen.graph import (
    INT32,
    Node,
    UnsupportedError,
    apply_op,
    current_graph,
    ensure_node,
    select_node,
)
from newtonjax.codegen.indices import (
    Index,
    Indices,
    clamp_index,
    get_index_node,
    is_index_equal,
    is_index_less,
)
from newtonjax.codegen.loops import Shape, reduce_axes, select_loop_axes, sum_prefix
from newtonjax.codegen.regions import Arrays, build_for_loop, build_while_loop
from newtonjax.codegen.rules.indexing import (
    reshape_array,
    transpose_array,
    unravel_index,
    update_subarray,
)
from newtonjax.codegen.rules.reductions import compute_sort_order, find_extremum, reduce_array
from newtonjax.codegen.rules.registry import get_shape, register_rule

# The maximum column count for which the QR factorization is unrolled. The limit is low because
# unrolled code recomputes each Householder reflection for each later column.
_MAX_UNROLLED_COLUMNS = 6
# The maximum sweep count of the Jacobi eigenvalue algorithm, which converges quadratically and
# rarely needs 10 sweeps.
_MAX_SWEEPS = 30


def _store_elements(
    shape: Shape, dtype: np.dtype, compute: Callable[..., Node], terms: int = 0
) -> Array:
    """Return a stored array of `shape` whose element at `indices` is `compute(*indices)`.

    If each element is a sum, `terms` is the maximum number of terms in that sum.
    """
    return store_array(Array(shape, dtype, lambda indices: compute(*indices)), terms)


def _register_matrix_rule(name: str) -> Callable[[Any], Any]:
    """Return a decorator that registers a single-matrix rule for the primitive `name`.

    The registered rule loops over any leading batch axes.
    """

    def lower_batched_matrices(rule: Any, equation: JaxprEqn, *operands: Array) -> Any:
        batch_shape = operands[0].shape[:-2]
        rank = len(batch_shape)
        types: Any = [var.aval for var in equation.outvars]
        outputs = [create_zeros(x.shape, x.dtype) for x in types]

        def lower_single_matrix(count: Index, outputs: Arrays) -> Arrays:
            position = unravel_index(count, batch_shape)
            matrices = (create_view(x, x.shape[rank:], position.__add__) for x in operands)
            results = rule(equation, *matrices)
            return [update_subarray(x, position, y) for x, y in zip(outputs, results, strict=True)]

        if all(math.prod(x.shape) for x in operands):
            if rank:
                outputs = build_for_loop(math.prod(batch_shape), lower_single_matrix, outputs)
            else:
                outputs = rule(equation, *operands)
        return outputs if equation.primitive.multiple_results else outputs[0]

    return lambda rule: register_rule(name)(functools.partial(lower_batched_matrices, rule))


def _is_matrix_unrolled(matrix: Array) -> bool:
    return not select_loop_axes(matrix.shape)


@_register_matrix_rule("cholesky")
def _factorize_cholesky(equation: JaxprEqn, a: Array) -> Arrays:
    """Compute the Cholesky factor of `a` by columns. A pivot <= 0 makes every entry NaN."""
    size, dtype, unroll = a.shape[0], a.dtype, _is_matrix_unrolled(a)

    def compute_next_row(j: Index, state: Arrays) -> Arrays:
        def eliminate_element(i: Index) -> Node:
            if is_index_less(i, j).value:
                return ensure_node(0, dtype)
            return a[j, i] - sum_prefix(j, size, dtype, lambda k: u[k, i] * u[k, j])

        (u,) = state
        row = _store_elements((size,), dtype, eliminate_element, size - 1)
        root = apply_op("sqrt", select_node(row[j] > 0, row[j], np.nan))
        scaled = _store_elements(
            (1, size),
            dtype,
            lambda _, i: select_node(is_index_equal(i, j), root, row[i] * (1 / root)),
        )
        return [update_window(u, (j, 0), scaled)]

    a = transpose_array(a, (1, 0))
    a = a if unroll else copy_array(a)
    (upper,) = build_for_loop(size, compute_next_row, [create_zeros(a.shape, dtype)], unroll)
    nan_if_failed = upper[size - 1, size - 1] * 0
    return [create_array(a.shape, dtype, lambda i: upper[i[::-1]] + nan_if_failed, upper)]


@_register_matrix_rule("triangular_solve")
def _solve_triangular_system(equation: JaxprEqn, a: Array, b: Array) -> Arrays:
    """Solve the triangular system with matrix `a` and right-hand side `b` by forward substitution.

    Transposed and reversed views reduce each variant to `a @ x = b` with a lower triangular `a`.
    """
    params, size, dtype = equation.params, a.shape[0], a.dtype
    is_transposed = params["transpose_a"] == params["left_side"]

    def get_substitution_view(x: Array, axis_count: int) -> Array:
        if params["lower"] != is_transposed:
            return x
        return create_view(
            x, x.shape, lambda i: (*(size - 1 - k for k in i[:axis_count]), *i[axis_count:])
        )

    def compute_next_row(i: Index, state: Arrays) -> Arrays:
        def substitute_element(_: Index, c: Index) -> Node:
            return (b[i, c] - sum_prefix(i, size, dtype, lambda k: a[i, k] * x[k, c])) * scale

        (x,) = state
        scale = 1 if params["unit_diagonal"] else 1 / a[i, i]
        row = _store_elements((1, b.shape[1]), dtype, substitute_element, size - 1)
        return [update_window(x, (i, 0), row)]

    a = get_substitution_view(transpose_array(a, (1, 0)) if is_transposed else a, 2)
    b = get_substitution_view(b if params["left_side"] else transpose_array(b, (1, 0)), 1)
    unroll = _is_matrix_unrolled(a)
    a, b = (a, b) if unroll else (store_array(a), store_array(b))
    (x,) = build_for_loop(size, compute_next_row, [create_zeros(b.shape, dtype)], unroll)
    x = get_substitution_view(x, 1)
    return [x if params["left_side"] else transpose_array(x, (1, 0))]


def _swap_entries(x: Array, first: Index, second: Node) -> Array:
    other = clamp_index(second, x.shape[0] - 1)

    def get_element(i: Index) -> Node:
        moved = select_node(is_index_equal(i, other), x[first], x[i])
        return select_node(is_index_equal(i, first), x[other], moved)

    return _store_elements(x.shape, x.dtype, get_element)


@_register_matrix_rule("lu")
def _factorize_lu(equation: JaxprEqn, a: Array) -> Arrays:
    """Compute the LU factorization of `a` by Doolittle's method with partial pivoting.

    The row permutation is applied once, after the elimination.
    """
    (row_count, column_count), rank, dtype = a.shape, min(a.shape), a.dtype

    def eliminate_column(k: Index, state: Arrays) -> Arrays:
        def subtract_products(x: Array, row: Index, weights: Array, factor: Array) -> Array:
            def compute_element(_: Index, j: Index) -> Node:
                products = sum_prefix(k, rank, dtype, lambda m: weights[m] * factor[m, j])
                return x[row, j] - products

            return _store_elements((1, x.shape[1]), dtype, compute_element, rank - 1)

        def compute_pivot_magnitude(i: Index) -> Node:
            return select_node(is_index_less(i, k), -1, abs(column[0, get_source_index(order, i)]))

        multipliers, upper, pivots, order = state
        upper_column = create_view(upper, (rank,), lambda m: (*m, k))
        column = subtract_products(transposed, k, upper_column, multipliers)
        pivot = find_extremum("max", _store_elements((row_count,), dtype, compute_pivot_magnitude))
        new_order = _swap_entries(order, k, pivot[()])
        source = get_source_index(new_order, k)
        weights = _store_elements((rank,), dtype, lambda m: multipliers[m, source])
        divisor = select_node(apply_op("eq", column[0, source], 0), 1, column[0, source])
        ratios = _store_elements(column.shape, dtype, lambda *i: column[i] / divisor)
        return [
            update_window(multipliers, (k, 0), ratios),
            update_window(upper, (k, 0), subtract_products(a, source, weights, upper)),
            update_window(pivots, (k,), reshape_array(pivot, (1,))),
            new_order,
        ]

    def get_source_index(order: Array, i: Index) -> Index:
        return clamp_index(order[i], row_count - 1)

    def get_packed_lu_element(i: Index, j: Index) -> Node:
        lower = multipliers[clamp_index(j, rank - 1), get_source_index(order, i)]
        return select_node(is_index_less(j, i), lower, upper[clamp_index(i, rank - 1), j])

    a, transposed = copy_array(a), copy_array(transpose_array(a, (1, 0)))
    initial = [create_zeros((rank, n), dtype) for n in (row_count, column_count)]
    initial += [create_zeros((rank,), INT32), _store_elements((row_count,), INT32, get_index_node)]
    unroll = _is_matrix_unrolled(a)
    multipliers, upper, pivots, order = build_for_loop(rank, eliminate_column, initial, unroll)
    return [_store_elements(a.shape, dtype, get_packed_lu_element), pivots, order]


@register_rule("lu_pivots_to_permutation")
def _convert_pivots_to_permutation(equation: JaxprEqn, pivots: Array) -> Array:
    if len(pivots.shape) > 1:
        raise UnsupportedError("the primitive lu_pivots_to_permutation has batch axes")
    identity = _store_elements(get_shape(equation), INT32, get_index_node)
    unroll = _is_matrix_unrolled(identity)
    return build_for_loop(
        pivots.shape[0], lambda k, x: [_swap_entries(x[0], k, pivots[k])], [identity], unroll
    )[0]


@register_rule("qr")
def _factorize_qr(equation: JaxprEqn, matrix: Array) -> Arrays:
    """Compute the R factor of the QR factorization of `matrix` by Householder reflections.

    The columns are scaled first, so that their norms do not overflow.
    """
    if len(matrix.shape) > 2 or equation.params["pivoting"] or not math.prod(matrix.shape):
        raise UnsupportedError("the primitive qr has batch axes, pivoting or an empty operand")
    (row_count, column_count), dtype, matrix = matrix.shape, matrix.dtype, store_array(matrix)

    def reflect_column(k: Index, state: Arrays) -> Arrays:
        def get_subdiagonal(i: Index) -> Node:
            return select_node(is_index_less(k, i), a[i, k], 0)

        def get_weight(j: Index) -> Node:
            weight = (products[j] + (head - norm) * a[k, j]) / (norm * (norm - head))
            return select_node(apply_op("eq", products[k], 0) | is_index_less(j, k), 0, weight)

        (a,) = state

        def compute_term(j: Indices, i: Indices) -> Node:
            return get_subdiagonal(*i) * a[*i, *j]

        products = store_array(reduce_array("add", (column_count,), (row_count,), compute_term, a))
        head = a[k, k]
        norm = -apply_op("copysign", apply_op("sqrt", head * head + products[k]), head)
        weights = _store_elements((column_count,), dtype, get_weight)

        def update_element(indices: Any) -> Node:
            i, j = indices
            reflector = select_node(is_index_equal(i, k), head - norm, get_subdiagonal(i))
            return a[i, j] - reflector * weights[j]

        return [create_array(a.shape, dtype, update_element, a)]

    def get_r_element(i: Index, j: Index) -> Node:
        return select_node(is_index_less(j, i), 0, a[i, j] * scales[j])

    def reject_q_access(_: Any) -> Node:
        raise UnsupportedError("the primitive qr is supported with mode='r' only")

    largest = reduce_array("max", (column_count,), (row_count,), lambda j, i: abs(matrix[*i, *j]))
    scales = _store_elements(
        (column_count,), dtype, lambda j: select_node(largest[j] > 0, largest[j], 1)
    )
    scaled = create_array(matrix.shape, dtype, lambda i: matrix[i] / scales[i[1]], matrix)
    unroll = column_count <= min(_MAX_UNROLLED_COLUMNS, current_graph.get().unroll_limit)
    scaled = store_array(scaled) if unroll else scaled
    (a,) = build_for_loop(min(matrix.shape), reflect_column, [scaled], unroll)
    r = _store_elements(get_shape(equation, 1), dtype, get_r_element)
    return [Array(get_shape(equation), dtype, reject_q_access), r]


@_register_matrix_rule("eigh")
def _compute_eigendecomposition(equation: JaxprEqn, matrix: Array) -> Arrays:
    """Compute the eigenvectors and eigenvalues of `matrix` by the Jacobi eigenvalue algorithm.

    Each round of a sweep rotates the disjoint index pairs `(i, j)` for which
    `(i + j) % len(matrix)` equals `round_index`.
    """
    if equation.params["subset_by_index"] is not None:
        raise UnsupportedError("the primitive eigh has subset_by_index")
    shape, size, dtype = matrix.shape, matrix.shape[0], matrix.dtype

    def get_symmetric_element(i: Index, j: Index) -> Node:
        is_stored_half = is_index_less(j, i) if equation.params["lower"] else is_index_less(i, j)
        return select_node(is_stored_half, matrix[i, j], matrix[j, i])

    def should_continue_sweeps(state: Arrays) -> Node:
        def square_off_diagonal_element(indices: Any) -> Node:
            return select_node(is_index_equal(*indices), 0, state[1][indices] * state[1][indices])

        off_diagonal = reduce_axes("add", shape, dtype, square_off_diagonal_element)
        return (off_diagonal > np.finfo(dtype).eps ** 2) & (state[0][()] < _MAX_SWEEPS)

    def rotate_pairs(round_index: Index, state: Arrays) -> Arrays:
        def get_paired_index(i: Index) -> Index:
            return (round_index + size - i) % size

        def compute_rotation_tangent(i: Index) -> Node:
            j = get_paired_index(i)
            coupling, gap = a[i, j] + a[j, i], a[i, i] - a[j, j]
            length = apply_op("sqrt", gap * gap + coupling * coupling)
            is_negative = select_node(apply_op("eq", gap, 0), is_index_less(j, i), gap < 0)
            tangent = coupling / (gap + select_node(is_negative, -length, length))
            return select_node(is_index_equal(i, j) | apply_op("eq", length, 0), 0, tangent)

        def rotate_rows(x: Array) -> Array:
            """Apply the Jacobi rotations of `round_index` to the rows of `x`, then transpose."""

            def rotate_element(j: Index, i: Index) -> Node:
                return cosines[i] * (x[i, j] + tangents[i] * x[get_paired_index(i), j])

            return _store_elements(shape, dtype, rotate_element)

        a, vectors = state
        tangents = _store_elements((size,), dtype, compute_rotation_tangent)
        cosines = _store_elements(
            (size,), dtype, lambda i: 1 / apply_op("sqrt", 1 + tangents[i] * tangents[i])
        )
        return [rotate_rows(rotate_rows(a)), transpose_array(rotate_rows(vectors), (1, 0))]

    def run_sweep(state: Arrays) -> Arrays:
        return [fill_array((), state[0][()] + 1), *build_for_loop(size, rotate_pairs, state[1:])]

    symmetric = _store_elements(shape, dtype, get_symmetric_element)
    largest = reduce_axes("max", shape, dtype, lambda i: abs(symmetric[i]))
    scale = select_node(apply_op("eq", largest, 0), 1, largest)
    initial = [
        create_zeros((), INT32),
        Array(shape, dtype, lambda i: symmetric[i] / scale),
        Array(shape, dtype, lambda i: select_node(is_index_equal(*i), 1, scale * 0)),
    ]
    _, a, vectors = build_while_loop(should_continue_sweeps, run_sweep, initial)
    values = _store_elements((size,), dtype, lambda i: a[i, i] * scale)
    get_source_index = compute_sort_order(values)
    return [
        _store_elements(shape, dtype, lambda i, j: vectors[get_source_index((j,)), i]),
        _store_elements((size,), dtype, lambda j: values[get_source_index((j,))]),
    ]
