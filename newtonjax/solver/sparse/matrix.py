"""A sparse Jacobian in a compiled program, whose factorization preconditions a Krylov method.

The Krylov method multiplies by the true Jacobian. An outdated factorization or a wrong pattern
therefore increases the iteration count, and does not change the solution.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.buffer_callback import buffer_callback

from newtonjax.solver.batch_ops import select_tree
from newtonjax.solver.problem import LeastSquaresProblem, LinearMap, Problem

# A matrix is factorized again if an entry has changed by this fraction of the sum of its column,
# or if the last Krylov solve took more iterations than cost about half a factorization.
_MAX_ENTRY_CHANGE, _MAX_ITERATION_COUNT = 0.05, 12


class SparsityPattern(NamedTuple):
    """The positions of a Jacobian's nonzeros, sorted by column, and a coloring of its columns."""

    rows: Any
    columns: Any
    colors: Any  # The color of each column. Columns of one color have no row in common.
    color_indices: Any  # `arange(color_count)`, whose length is static.

    def compute_values(self, jvp: LinearMap, dtype: Any) -> Array:
        """Return the nonzeros, from one product `jvp(v)` for each color (Curtis et al., 1974)."""
        products = lax.map(lambda i: jvp((self.colors == i).astype(dtype)), self.color_indices)
        values = lax.stop_gradient(products)[jnp.asarray(self.colors)[self.columns], self.rows]
        return jnp.where(jnp.isfinite(values), values, 0)

    def sum_columns(self, values: Array) -> Array:
        return jax.ops.segment_sum(values, self.columns, len(self.colors), indices_are_sorted=True)


class SparseFactor(NamedTuple):
    """The matrix that the host has factorized. The factor itself stays in a cache on the host."""

    values: Array
    is_free: Array  # The matrix is the identity on the other coordinates.
    iteration_count: Any = np.int32(0)  # The iterations of the last solve with this factor.

    @classmethod
    def from_pattern(cls, pattern: SparsityPattern, dtype: Any) -> SparseFactor:
        """Return a placeholder, which the first `update_if_stale` replaces."""
        return cls(jnp.full(len(pattern.rows), np.nan, dtype), jnp.ones(len(pattern.colors), bool))

    def update_if_stale(self, pattern: SparsityPattern, new: SparseFactor) -> SparseFactor:
        limits = _MAX_ENTRY_CHANGE * pattern.sum_columns(abs(new.values))
        is_usable = jnp.all(abs(new.values - self.values) <= limits[pattern.columns])
        is_usable &= jnp.all(self.is_free == new.is_free)
        return select_tree(is_usable & (self.iteration_count <= _MAX_ITERATION_COUNT), self, new)

    def solve_system(
        self, pattern: SparsityPattern, kind: Any, rhs: Array, transpose: bool = False
    ) -> Array:
        """Solve with the matrix of `kind`, a `superlu.MatrixKind`."""
        callback = partial(_solve_on_host, kind, transpose)
        output_type = jax.ShapeDtypeStruct(rhs.shape, rhs.dtype)
        solve = buffer_callback(callback, output_type, vmap_method="sequential")
        return solve(rhs, self.values, pattern.rows, pattern.columns, self.is_free)


class _CacheEntry(NamedTuple):
    kind: str
    arrays: tuple[np.ndarray, ...]
    solve: Callable[[np.ndarray, bool], np.ndarray]


_cache: list[_CacheEntry] = []  # The last factorization, which a step applies several times.


def release_factor() -> None:
    _cache.clear()


@np.errstate(all="ignore")
def _solve_on_host(kind: Any, transpose: bool, context: Any, output: Any, *buffers: Any) -> None:
    """Write the solution to `output`. `buffers` are `rhs` and the arrays of `create_solver`."""
    from newtonjax.solver.sparse.superlu import create_solver  # SciPy is slow to import.

    rhs, *arrays = map(np.asarray, buffers)
    matches = (
        x
        for x in _cache[:]
        if x.kind == kind and all(map(np.array_equal, x.arrays, arrays, strict=True))
    )
    if (entry := next(matches, None)) is None:
        release_factor()  # Free the previous factor first, to halve the peak memory.
        entry = _CacheEntry(kind, tuple(map(np.array, arrays)), create_solver(kind, *arrays))
        _cache[:] = [entry]
    np.asarray(output)[...] = entry.solve(rhs, transpose)


def get_sparse_function(problem: Problem) -> LinearMap:
    """Return the function whose Jacobian is stored: the residuals, or else the gradient."""
    if isinstance(problem, LeastSquaresProblem):
        return problem.compute_residuals
    return problem.compute_gradient
