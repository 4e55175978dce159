"""Sparse factorizations on the host, by SciPy's SuperLU in float64."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

# The matrix to factorize, given the Jacobian J of the residuals or the gradient: J itself; J, which
# is a Hessian; or J.T @ J. The last two are shifted until they are positive definite.
type MatrixKind = Literal["general", "symmetric", "gram"]

# The multiples of the diagonal that are tried as shifts. The first is 64 machine epsilons, so that
# a singular matrix needs no second factorization.
_MIN_SHIFT_EPSILONS, _LARGER_SHIFTS = 64, (1e-5, 1e-3, 1e-1, 10)
# A diagonal pivot of at least this fraction of its column is accepted, which preserves sparsity.
_PIVOT_THRESHOLD = 0.01
# Minimum-degree ordering takes quadratic time if a column has over 10 * sqrt(size) nonzeros.
_DENSE_COLUMN_FACTOR = 10
# A pattern counts as symmetric if at least this fraction of its entries have a transposed entry.
_MIN_SYMMETRY = 0.5


def create_solver(
    kind: MatrixKind, values: np.ndarray, rows: np.ndarray, columns: np.ndarray, is_free: np.ndarray
) -> Callable[[np.ndarray, bool], np.ndarray]:
    """Return a solver for the matrix on the `is_free` coordinates, or its diagonal if singular."""
    size, is_kept = len(is_free), is_free[columns] & (True if kind == "gram" else is_free[rows])
    shape = rows.max() + 1 if kind == "gram" else size, size
    entries = np.where(is_kept, values, 0).astype(float), np.array(rows)
    matrix = sparse.csc_array((*entries, np.searchsorted(columns, np.arange(size + 1))), shape)
    if kind != "general":
        matrix = (matrix.T @ matrix if kind == "gram" else (matrix + matrix.T) / 2).tocsc()
    if not is_free.all():
        matrix = (matrix + sparse.diags_array(1.0 * ~is_free)).tocsc()

    if kind == "general":  # Row scaling makes the pivots independent of each equation's unit.
        row_scales, column_scales = _invert_scales(abs(matrix).sum(axis=1)), np.ones(size)
    else:
        row_scales = column_scales = np.sqrt(_invert_scales(abs(matrix.diagonal())))
    matrix.data *= row_scales[matrix.indices] * np.repeat(column_scales, np.diff(matrix.indptr))
    min_shift = _MIN_SHIFT_EPSILONS * float(np.finfo(values.dtype).eps)
    lu = factorize_matrix(matrix) if kind == "general" else _factorize_shifted(matrix, min_shift)

    def solve_scaled(rhs: np.ndarray, transpose: bool) -> np.ndarray:
        before, after = (column_scales, row_scales) if transpose else (row_scales, column_scales)
        return after * (lu.solve(before * rhs, "T" if transpose else "N") if lu else before * rhs)

    return solve_scaled


def _invert_scales(scales: np.ndarray) -> np.ndarray:
    return 1 / np.where(scales > 0, scales, 1)


def _factorize_shifted(matrix: sparse.csc_array, min_shift: float) -> Any:
    """Factorize `matrix + shift * I` with the least shift that gives positive pivots, or None."""
    identity = sparse.eye_array(matrix.shape[0], format="csc")
    for shift in (min_shift, *_LARGER_SHIFTS):
        lu = factorize_matrix(matrix + shift * identity, is_definite=True)
        if lu and np.array_equal(lu.perm_r, lu.perm_c) and np.all(lu.U.diagonal() > 0):
            return lu
    return None


def factorize_matrix(matrix: sparse.csc_array, is_definite: bool = False) -> Any:
    """Return the `SuperLU` factorization of `matrix`, or None if it is singular."""
    max_count = _DENSE_COLUMN_FACTOR * matrix.shape[0] ** 0.5
    is_symmetric = is_definite or _has_stable_diagonal_pivots(matrix)
    use_min_degree = is_symmetric and np.diff(matrix.indptr).max() <= max_count
    ordering = "MMD_AT_PLUS_A" if use_min_degree else "COLAMD"
    threshold = 0 if is_definite else _PIVOT_THRESHOLD if is_symmetric else 1
    try:
        return splu(matrix, ordering, threshold, options={"SymmetricMode": is_symmetric})
    except RuntimeError:
        return None


def _has_stable_diagonal_pivots(matrix: sparse.csc_array) -> bool:
    """Return whether the pattern is mostly symmetric, and each diagonal entry can be a pivot."""
    magnitudes = abs(matrix)
    if np.any(magnitudes.diagonal() <= _PIVOT_THRESHOLD * magnitudes.sum(axis=0)):
        return False
    return magnitudes.multiply(magnitudes.T).nnz >= _MIN_SYMMETRY * magnitudes.nnz
