"""Factorizations of small symmetric matrices, singly or in a batch.

A positive definite `A` is stored as its inverse Cholesky factor: the lower triangular `W` with
`W.T @ W == inv(A)`. A solve with `W` takes two products, which vectorize, unlike substitution.
A *factor* of `A` is any `R` with `R.T @ R == A`.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.custom_batching import custom_vmap
from jax.extend.core import Primitive

from newtonjax.solver.batch_ops import run_if_any
from newtonjax.util.environment import is_native_target

# In machine epsilons, the rounding error of an eigenvalue of a matrix with unit diagonal.
SINGULARITY_EPSILONS = 1024
# In machine epsilons, the rounding error of a singular value of a matrix with unit-norm columns.
_QR_SINGULARITY_EPSILONS = 16
_QR_MAX_DIGIT_LOSS = 2 / 3  # A QR solve is unreliable above the condition number eps**(-2/3).
_MAX_ELIMINATION_SIZE = 24  # Above this matrix dimension, LAPACK is faster than elimination.
_MAX_BATCHED_ELIMINATION_SIZE = 48  # For a batch, LAPACK is faster above this matrix dimension.
_MIN_VECTORIZED_BATCH_SIZE = 16  # A smaller batch does not fill a SIMD vector.
_PANEL_ROW_COUNT = 16  # The maximum number of rows per block in `_factorize_by_blocks`.
_MAX_CONSTANT_SIZE = 24  # Above this dimension, an identity matrix is computed instead of embedded.
_MAX_FOLDED_SIZE = 1000  # XLA evaluates constants slowly, so longer ones are computed at run time.


_identity_p = Primitive("structural_identity")
_identity_p.def_abstract_eval(lambda size, dtype: ShapedArray((size, size), dtype))


def create_identity(size: int, dtype: Any) -> Any:
    """Return an identity matrix. The native compiler omits every product with its zeros."""
    if is_native_target() and np.dtype(dtype).kind == "f":
        return _identity_p.bind(size=size, dtype=np.dtype(dtype))
    return (np if size <= _MAX_CONSTANT_SIZE else jnp).eye(size, dtype=dtype)


def get_epsilon(array: Array) -> float:
    return float(np.finfo(array.dtype).eps)


def get_diagonal(matrix: Array) -> Array:
    """Return the diagonal by slicing, since the gather in `jnp.diagonal` transposes a batch."""
    return lax.slice(matrix.ravel(), (0,), (matrix.size,), (len(matrix) + 1,))


def add_diagonal(matrix: Array, diagonal: Array) -> Array:
    return matrix + jnp.where(create_identity(len(matrix), bool), diagonal[None], 0)


def compute_inverse_factor(matrix: Array) -> Array:
    """Return the inverse Cholesky factor of `matrix` (NaN if indefinite). Not differentiable."""
    return (compute_inverse_cholesky if is_native_target() else _compute_inverse_factor_xla)(matrix)


@custom_vmap
def _compute_inverse_factor_xla(matrix: Array) -> Array:
    is_small = len(matrix) <= _MAX_ELIMINATION_SIZE
    return _eliminate_panel(matrix) if is_small else compute_inverse_cholesky(matrix)


@_compute_inverse_factor_xla.def_vmap
def _factorize_matrix_batch(batch_size: int, _: list[bool], matrices: Array) -> tuple[Array, bool]:
    is_vectorized = batch_size >= _MIN_VECTORIZED_BATCH_SIZE
    max_size = _MAX_BATCHED_ELIMINATION_SIZE if is_vectorized else _MAX_ELIMINATION_SIZE
    if matrices.shape[1] <= max_size:
        return _factorize_by_blocks(matrices), True
    return jax.vmap(compute_inverse_cholesky)(matrices), True


def compute_inverse_cholesky(matrix: Array) -> Array:
    """Return the inverse Cholesky factor, differentiably. `matrix.T` is column-major for LAPACK."""
    return invert_lower_triangle(lax.linalg.cholesky(matrix.T, symmetrize_input=False))


def compute_inverse_factor_qr(factor: Array) -> Array:
    """Return the inverse Cholesky factor of `factor.T @ factor`, from a QR of `factor`."""
    padding = max(0, factor.shape[1] - factor.shape[0])
    return invert_lower_triangle(jnp.linalg.qr(jnp.pad(factor, ((0, padding), (0, 0))), mode="r").T)


def invert_lower_triangle(lower: Array) -> Array:
    identity = create_identity(len(lower), lower.dtype)
    return lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True)


def _eliminate_panel(panel: Array) -> Array:
    """Given `panel = [A, B]`, return `[W, W @ B]`, where `W` is the inverse Cholesky factor of A.

    Gaussian elimination stores the inverse unit triangular factor in place. Batch axes come last.
    """
    size, width, *batch_shape = panel.shape
    rows, columns = np.indices((size, width, *[1] * len(batch_shape)), np.int32, sparse=True)[:2]

    def eliminate_column(k: Array, a: Array) -> Array:
        row = lax.dynamic_index_in_dim(a, k, keepdims=False)
        ratios = row[:size] / lax.dynamic_index_in_dim(row, k)
        multipliers = jnp.where(rows > k, ratios[:, None], 0)
        return jnp.where((columns == k) & (rows > k), -multipliers, a - multipliers * row[None])

    # The unrolled loop fuses into a few GPU kernels, but compiles slowly on a CPU.
    run_loop = partial(lax.fori_loop, np.int32(0), np.int32(size - 1), eliminate_column)
    a = lax.platform_dependent(panel, cpu=run_loop, default=partial(run_loop, unroll=True))
    pivots = a.reshape(size * width, 1, *batch_shape)[:: width + 1]
    is_stored = (columns < rows) | (columns >= size)
    return jnp.where(is_stored, a, (columns == rows).astype(a.dtype)) * lax.rsqrt(pivots)


def _factorize_by_blocks(matrices: Array) -> Array:
    """Return the inverse Cholesky factors of `matrices`, by recursion on the Schur complement."""
    size = matrices.shape[1]
    top = math.ceil(size / math.ceil(size / _PANEL_ROW_COUNT))
    panel = _eliminate_panel(matrices[:, :top].transpose(1, 2, 0)).transpose(2, 0, 1)
    if top == size:
        return panel
    upper_left, coupling = panel[..., :top], panel[..., top:]
    update = jnp.matmul(coupling.mT, panel, precision="highest")
    lower_right = _factorize_by_blocks(matrices[:, top:, top:] - update[..., top:])
    lower_left = -jnp.matmul(lower_right, update[..., :top], precision="highest")
    return jnp.block([[upper_left, jnp.zeros_like(coupling)], [lower_left, lower_right]])


def apply_inverse(inverse: Array, vector: Array) -> Array:
    """Return `inv(A) @ vector`, where `inverse` is the inverse Cholesky factor of `A`."""
    return (inverse @ vector) @ inverse


def estimate_condition_number(inverse: Array, diagonal: Array) -> Array:
    """Return `sum(A[i, i] * inv(A)[i, i])`, given A's `inverse` Cholesky factor and `diagonal`."""
    return jnp.sum(jnp.sum(inverse * inverse, axis=0) * diagonal)


def is_positive_definite(inverse: Array, diagonal: Array) -> Array:
    """Return whether the estimated condition number is below the threshold for singularity."""
    limit = len(diagonal) + 1 / (SINGULARITY_EPSILONS * get_epsilon(diagonal))
    return estimate_condition_number(inverse, diagonal) < limit


def factorize_qr_with_rank_check(factor: Array) -> tuple[Array, Array]:
    """Return the inverse Cholesky factor of `factor.T @ factor`, and whether it has full rank.

    The inverse Cholesky factor is NaN if `factor` is singular to within rounding error.
    """
    inverse, eps = compute_inverse_factor_qr(factor), get_epsilon(factor)
    condition = jnp.sqrt(estimate_condition_number(inverse, jnp.sum(factor**2, axis=0)))
    is_usable = condition < 1 / (_QR_SINGULARITY_EPSILONS * eps)
    return jnp.where(is_usable, inverse, jnp.nan), condition < eps**-_QR_MAX_DIGIT_LOSS


def factorize_with_rank_check(
    matrix: Array, get_factor: Callable[[], Array | None], free: Array, use_qr: Array | bool = True
) -> tuple[Array, Array]:
    """Return the inverse Cholesky factor of `matrix`, and whether `matrix` is positive definite.

    If the Cholesky factorization fails and `use_qr` is True, a QR factorization of `get_factor()`
    is used. `matrix` is already restricted to the `free` coordinates, and `get_factor()` is not.
    """
    inverse = compute_inverse_factor(matrix)
    is_definite = is_positive_definite(inverse, get_diagonal(matrix))

    def retry_with_qr() -> tuple[Array, Array]:
        if (factor := get_factor()) is None:
            return inverse, is_definite
        return factorize_qr_with_rank_check(restrict_factor(factor, free))

    return run_if_any(use_qr & ~is_definite, retry_with_qr, (inverse, is_definite))


def restrict_matrix(matrix: Array, free: Array) -> Array:
    return jnp.where(free[:, None] & free[None], matrix, jnp.eye(len(free), dtype=matrix.dtype))


def restrict_factor(factor: Array, free: Array) -> Array:
    """Return `R` such that `R.T @ R` equals `restrict_matrix(factor.T @ factor, free)`."""
    fixed_rows = jnp.diag(jnp.logical_not(free)).astype(factor.dtype)
    return jnp.concatenate([jnp.where(free[None], factor, 0), fixed_rows])


def generate_pseudorandom_vector(like: Array, seed: Array | int = 0) -> Array:
    """Return `like.size` numbers in (-1, 1), hashed from `seed` as `jax.random` compiles slowly.

    The constants are the golden ratio and those of the MurmurHash3 finalizer.
    """
    index = jnp.arange(1, like.size + 1, dtype=jnp.uint32)
    if like.size > _MAX_FOLDED_SIZE:
        index = lax.optimization_barrier(index)
    bits = (index + jnp.asarray(seed, jnp.uint32) * np.uint32(0x632BE5AB)) * np.uint32(0x9E3779B1)
    bits = (bits ^ (bits >> 15)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return ((bits >> 8).astype(like.dtype) + 0.5) / 2**23 - 1
