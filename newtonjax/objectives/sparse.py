"""A linear model with a sparse design matrix, using memory proportional to its nonzeros."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy import sparse

from newtonjax.objectives.linear_problem import LinearProblem
from newtonjax.solver import linalg
from newtonjax.util.arrays import as_real, is_concrete
from newtonjax.util.padding import round_up

_MIN_DENSE_FRACTION = 1 / 8  # With this fraction of nonzeros, a dense X needs no more memory.
_MAX_SMALL_ELEMENTS = 1 << 18  # A dense X with up to this many entries needs negligible memory.
_MAX_SEGMENT_LENGTH = 8  # The maximum nonzeros per row segment. Longer segments add padding.
# The segment count is rounded up to 4 significant bits, so that similar matrices share a program.
_SEGMENT_COUNT_BITS = 4
_MAX_DIAGNOSED_COEFFICIENTS = 1000  # Above this `w.size`, the slow `diagnose_status` is skipped.


def should_densify(X: Any) -> bool:
    entries = X.shape[0] * X.shape[1]
    return entries <= _MAX_SMALL_ELEMENTS or X.data.size >= _MIN_DENSE_FRACTION * entries


def parse_sparse_design(X: Any) -> SparseDesign | Array | np.ndarray:
    """Convert a SciPy or JAX sparse `X` to a `SparseDesign`, or to an array if that is cheaper."""
    if len(X.shape) != 2:
        raise ValueError(f"X must be a matrix, but has shape {X.shape}.")
    if not sparse.issparse(X):
        X = X.to_bcoo() if hasattr(X, "to_bcoo") else X
        if getattr(X, "n_sparse", 0) != 2:
            raise TypeError("A JAX sparse X must be a BCOO or BCSR with two sparse axes.")
        if not (is_concrete(X.data) and is_concrete(X.indices)):
            return X.todense() if should_densify(X) else SparseDesign.from_traced(X)
        values, indices = np.asarray(X.data), np.asarray(X.indices)
        is_entry = np.all(indices < X.shape, axis=1)  # JAX pads with out-of-range indices.
        X = sparse.coo_array((values[is_entry], tuple(indices[is_entry].T)), X.shape)
    X = sparse.csr_array(X)
    X = X.astype(np.promote_types(as_real(X.data, "X").dtype, np.float32), copy=False)
    if should_densify(X):
        return X.toarray()
    return SparseDesign(_RowSegments.from_csr(X), _RowSegments.from_csr(X.T.tocsr()))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _RowSegments:
    """Each row's nonzeros in segments of equal length, so that XLA scatters once per segment."""

    values: list[Any]  # values[k][s] is entry k of segment s.
    columns: list[Any]  # The column index of each entry of values.
    rows: Any  # The row index of each segment.
    row_count: int = field(metadata={"static": True})

    @classmethod
    def from_csr(cls, X: sparse.csr_array) -> _RowSegments:
        rows, nonzeros = X.shape[0], np.diff(X.indptr)
        length = int(np.clip(2 ** np.ceil(np.log2(X.nnz / rows / 4 + 1)), 1, _MAX_SEGMENT_LENGTH))
        counts = -(-nonzeros // length)
        total = round_up(int(counts.sum()) + 1, _SEGMENT_COUNT_BITS)
        shifts = (np.cumsum(counts) - counts) * length - X.indptr[:-1]
        indices = np.divmod(np.arange(X.nnz) + np.repeat(shifts, nonzeros), length)[::-1]
        values, columns = np.zeros((length, total), X.dtype), np.zeros((length, total), np.int32)
        values[indices], columns[indices] = X.data, X.indices
        counts = np.append(counts, total - counts.sum())  # Padding has an out-of-range row index.
        return cls([*values], [*columns], np.arange(rows + 1, dtype=np.int32).repeat(counts), rows)

    def matvec(self, w: Array) -> Array:
        w = lax.optimization_barrier(w)

        def multiply_entries(values: Array, columns: Array) -> Array:
            gathered = w.at[columns].get(mode="promise_in_bounds", wrap_negative_indices=False)
            return jnp.expand_dims(values, tuple(range(1, w.ndim))) * gathered

        # Add the terms one by one, since a reduction would materialize them.
        sums: Any = sum(map(multiply_entries, self.values, self.columns, strict=True))
        return jax.ops.segment_sum(lax.optimization_barrier(sums), self.rows, self.row_count)


_Runs = _RowSegments  # The class name in older pickles.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SparseProblem(LinearProblem):
    """A linear problem that factorizes the Hessian, since a QR factorization needs a dense X."""

    is_sparse = True

    def compute_factor(self, w: Array) -> Array:
        return _factorize_semidefinite_matrix(self.compute_information_matrix(w))

    def build_weighted_rows(self, row_weights: Array, penalty: Array) -> Array:
        matrix = linalg.add_diagonal(self.design.compute_gram(row_weights), penalty)
        return _factorize_semidefinite_matrix(matrix)

    def compute_information_factor(self, w: Array) -> None:
        return None

    def diagnose_status(self, w: Array, free: Array, status: Array) -> Array:
        is_small = w.size <= _MAX_DIAGNOSED_COEFFICIENTS
        return super().diagnose_status(w, free, status) if is_small else status

    def estimate_workspace_size(self, size: int) -> int:
        size_per_output = 4 * self.y.shape[0] + self.estimate_copy_size(False)
        return size_per_output * (size // self.shape[0]) + 16 * size


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SparseDesign:
    """A sparse matrix and its transpose, with the interface of a `DesignMatrix`."""

    forward: _RowSegments
    transposed: _RowSegments
    problem_type: ClassVar[type[LinearProblem]] = SparseProblem

    @classmethod
    def from_traced(cls, X: Any) -> SparseDesign:
        """Convert a traced BCOO matrix, with one segment per entry, as its indices are unknown."""
        is_entry = jnp.all(X.indices < np.array([X.shape], X.indices.dtype), axis=1)
        values = jnp.where(is_entry, X.data, 0)
        rows, columns = jnp.where(is_entry[None], X.indices.T, 0)
        forward = _RowSegments([values], [columns], rows, X.shape[0])
        return cls(forward, _RowSegments([values], [rows], columns, X.shape[1]))

    @property
    def shape(self) -> tuple[int, int]:
        return self.forward.row_count, self.transposed.row_count

    def map_entries(self, fn: Callable[[Array], Array]) -> SparseDesign:
        """Apply `fn`, which must map 0 to 0, to the stored entries."""
        both = self.forward, self.transposed
        return SparseDesign(*(replace(x, values=[*map(fn, x.values)]) for x in both))

    def find_finite_rows(self) -> Array:
        return self.matvec(jnp.zeros(self.shape[1], self.forward.values[0].dtype)) == 0

    def optimize_layout(self) -> SparseDesign:
        return self

    def matvec(self, w: Array) -> Array:
        return self.forward.matvec(jnp.asarray(w))

    def rmatvec(self, rows: Array) -> Array:
        return self.transposed.matvec(rows)

    def compute_gram_diagonal(self, weights: Array) -> Array:
        return self.map_entries(jnp.square).rmatvec(weights)

    def compute_gram(self, weights: Array) -> Array:
        axes = jnp.eye(self.shape[1], dtype=weights.dtype)
        return lax.map(lambda axis: self.rmatvec(weights * self.matvec(axis)), axes)

    def compute_normal_equations(self, weights: Array, scores: Any = None) -> tuple[Array, Any]:
        return self.compute_gram(weights), None if scores is None else self.rmatvec(scores)

    def get_subsample_stride(self) -> int:
        return 0

    def estimate_copy_size(self, is_fallback: bool) -> int:
        return 2 * sum(x.size for x in self.forward.values)


def _factorize_semidefinite_matrix(matrix: Array) -> Array:
    """Return `R` with `R.T @ R = matrix`, treating eigenvalues within rounding error as 0."""
    norms = jnp.sqrt(linalg.get_diagonal(matrix))
    scale = jnp.where(norms > 0, norms, 1)
    values, vectors = jnp.linalg.eigh(matrix / scale[None] / scale[:, None])
    values = jnp.where(values > linalg.SINGULARITY_EPSILONS * linalg.get_epsilon(matrix), values, 0)
    return jnp.sqrt(values)[:, None] * vectors.T * norms[None]
