"""Products with a dense design matrix, each in the form that is fastest for the matrix's shape."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

from newtonjax.runtime.sharding import get_mesh
from newtonjax.solver.batch_ops import run_if_any
from newtonjax.solver.linalg import add_diagonal
from newtonjax.util.environment import is_cpu_target_assumed, is_native_target

_MAX_NARROW_COLUMNS = 16  # Up to this column count, a row of X is too short for SIMD.
_BLOCK_ELEMENTS = 1 << 17  # A row block of X with this many entries fits in the CPU cache.
_MAX_PRODUCT_ELEMENTS = 1 << 24  # Bounds the memory of compute_column_products.
_MIN_PRODUCT_BATCH_SIZE = 8  # A smaller batch does not amortize compute_column_products.
_QR_COPIES = 3  # The copies of X that a QR factorization allocates.
_SUBSAMPLE_STRIDES = (23, 11)  # Candidate row strides, prime to avoid aliasing with periodic data.
# The minimum sampled rows per column of X, for a relative error near 7% in the Gram matrix.
_SUBSAMPLE_ROWS_PER_COLUMN = 200
_MIN_SUBSAMPLE_NONZEROS = 10  # With fewer sampled nonzeros, a column norm may be off by 50%.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DesignMatrix:
    stored: Array
    by_columns: bool = field(default=False, metadata={"static": True})

    @property
    def matrix(self) -> Array:
        return self.stored.T if self.by_columns else self.stored

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `X`, without batch axes."""
        return self.stored.shape[-2:][:: -1 if self.by_columns else 1]

    @property
    def _block_rows(self) -> int:
        return max(_BLOCK_ELEMENTS // self.shape[1], 4 * self.shape[1])

    def map_entries(self, fn: Callable[[Array], Array]) -> DesignMatrix:
        return replace(self, stored=fn(self.stored))

    def find_finite_rows(self) -> Array:
        return jnp.all(jnp.isfinite(self.matrix), axis=1)

    def optimize_layout(self) -> DesignMatrix:
        """On a CPU, store a narrow or small X by columns, which makes its products faster."""
        is_faster = self.shape[1] <= _MAX_NARROW_COLUMNS or self.stored.size <= _BLOCK_ELEMENTS
        return DesignMatrix(self.matrix.T, True) if is_faster and is_cpu_target_assumed() else self

    def matvec(self, w: Array) -> Array:
        """Return `X @ w`. `w` is the left operand, so that a batch axis of `w` stays first."""
        return jnp.tensordot(w, self.stored, (0, int(not self.by_columns))).T

    def rmatvec(self, rows: Array) -> Array:
        if self._should_use_blocks() and rows.ndim == 1 and not self.by_columns:
            return jnp.sum(rows[:, None] * self.stored, axis=0)  # XLA's dot is single-threaded.
        return jnp.tensordot(rows, self.stored, (0, int(self.by_columns))).T

    def compute_gram(self, weights: Array) -> Array:
        """Return `X.T @ diag(weights) @ X`."""
        axis = int(self.by_columns)
        return self._sum_row_blocks(
            lambda X, d: jnp.tensordot(X * jnp.expand_dims(d, 1 - axis), X, (axis, axis)), weights
        )

    def compute_gram_diagonal(self, weights: Array) -> Array:
        return self._sum_row_blocks(lambda X, d: d @ (X.T if self.by_columns else X) ** 2, weights)

    def _sum_row_blocks(self, fn: Callable[[Array, Array], Array], weights: Array) -> Array:
        """Sum `fn(stored, weights)` over blocks of rows, so that temporaries stay in the cache."""
        if not self._should_use_blocks():
            return fn(self.stored, weights)

        def sum_row_block(start: Array | int, size: int) -> Array:
            block = lax.dynamic_slice_in_dim(self.stored, start, size, int(self.by_columns))
            return fn(block, lax.dynamic_slice_in_dim(weights, start, size))

        count, remainder = divmod(self.shape[0], size := self._block_rows)
        last = sum_row_block(count * size, remainder)
        return lax.fori_loop(0, count, lambda i, total: total + sum_row_block(i * size, size), last)

    def compute_normal_equations(
        self, weights: Array, scores: Array | None = None
    ) -> tuple[Array, Any]:
        """Return the Gram matrix and `X.T @ scores`: fast under `vmap`, but not differentiable."""
        return _dispatch_normal_equations(self, lax.optimization_barrier(weights), scores)

    def compute_column_products(self) -> Any:
        """Return the elementwise product of each pair of columns, in upper-triangular order."""
        (first, second), columns = np.triu_indices(self.shape[1]), self.matrix.T
        return (columns[first] * columns[second]).T

    @staticmethod
    def unpack_gram(packed: Any, columns: int) -> Any:
        """Return the Gram matrix from `packed = weights @ compute_column_products()`."""
        first, second = np.triu_indices(columns)
        indices = np.zeros((columns, columns), np.int32)
        indices[first, second] = indices[second, first] = np.arange(len(first))
        return packed[..., indices]

    def compute_subsampled_gram(self, weights: Array) -> Array:
        """Estimate the Gram matrix from strided rows. Mostly zero columns keep only a diagonal."""
        stride = self.get_subsample_stride()
        sample = self.matrix[::stride]
        matrix = stride * DesignMatrix(sample).compute_gram(weights[::stride])
        is_rare = jnp.count_nonzero(sample, axis=0) < _MIN_SUBSAMPLE_NONZEROS
        matrix = jnp.where(is_rare[:, None] | is_rare[None], 0, matrix)
        zeros = jnp.zeros_like(matrix[0])
        diagonal = run_if_any(is_rare.any(), lambda: self.compute_gram_diagonal(weights), zeros)
        return add_diagonal(matrix, jnp.where(is_rare, diagonal, 0))

    def get_subsample_stride(self) -> int:
        """Return the largest row stride that samples enough rows, or 0 if none or X is sharded."""
        rows, min_rows = self.shape[0], _SUBSAMPLE_ROWS_PER_COLUMN * self.shape[1]
        strides = (stride for stride in _SUBSAMPLE_STRIDES if rows >= stride * min_rows)
        return 0 if get_mesh(self) else next(strides, 0)

    def estimate_copy_size(self, is_fallback: bool) -> int:
        """Return the number of entries in one batch element's weighted copies of X."""
        return self.stored.size * (_QR_COPIES if is_fallback else not self._can_store_products())

    def _can_store_products(self) -> bool:
        return self.shape[0] * self.shape[1] ** 2 <= 2 * _MAX_PRODUCT_ELEMENTS

    def _should_use_blocks(self) -> bool:
        is_xla_cpu = is_cpu_target_assumed() and not is_native_target() and not get_mesh(self)
        return is_xla_cpu and self.shape[0] > 4 * self._block_rows


Design = DesignMatrix  # The class name in older pickles.


def _compute_gram_and_grad(design: DesignMatrix, weights: Array, scores: Any) -> tuple[Array, Any]:
    return design.compute_gram(weights), None if scores is None else design.rmatvec(scores)


def _fuse_gram_and_grad(design: DesignMatrix, weights: Array, scores: Array) -> tuple[Array, Array]:
    """Compute the Gram matrix and gradient in one reduction, so a GPU reads X once, uncopied."""
    X, is_first = design.matrix, np.arange(design.shape[1]) == 0
    padded = jnp.where(is_first[None, None], scores[:, None, None], 0)
    terms = X[..., None] * X[:, None] * weights[:, None, None], X[..., None] * padded
    zeros = (np.zeros((), X.dtype),) * 2
    gram, grad = lax.reduce(terms, zeros, lambda a, b: (a[0] + b[0], a[1] + b[1]), (0,))
    return gram, grad[:, 0]


_dispatch_normal_equations = custom_vmap(_compute_gram_and_grad)


@_dispatch_normal_equations.def_vmap
def _vectorize_normal_equations(
    batch_size: int, in_batched: list[Any], design: DesignMatrix, weights: Array, scores: Any
) -> tuple[Any, Any]:
    is_x_batched, out_batched = in_batched[0].stored, (True, None if scores is None else True)
    axes = [0 if is_batched else None for is_batched in (is_x_batched, *in_batched[1:])]
    is_amortized = batch_size >= _MIN_PRODUCT_BATCH_SIZE and design._can_store_products()
    # With X unbatched and `weights` batched, one matrix product gives every Gram matrix.
    if is_amortized and in_batched[1] and not is_x_batched:
        gram = design.unpack_gram(weights @ design.compute_column_products(), design.shape[1])
        rmatvec = jax.vmap(design.rmatvec, axes[2], axis_size=batch_size)
        return (gram, None if scores is None else rmatvec(scores)), out_batched
    can_fuse = is_x_batched and scores is not None and design.shape[1] <= _MAX_NARROW_COLUMNS
    fn = _fuse_gram_and_grad if can_fuse and not is_cpu_target_assumed() else _compute_gram_and_grad
    return jax.vmap(fn, axes, axis_size=batch_size)(design, weights, scores), out_batched
