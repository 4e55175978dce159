"""The choice between dense, sparse and matrix-free steps, by their estimated costs."""

from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from newtonjax.objectives.base import TracedProblem
from newtonjax.runtime.costs import CALLBACK_PRIMITIVES
from newtonjax.runtime.problem_instance import ProblemInstance
from newtonjax.runtime.sharding import get_mesh
from newtonjax.runtime.tracing import call_with_jit
from newtonjax.solver.linalg import generate_pseudorandom_vector
from newtonjax.solver.problem import LeastSquaresProblem, RootFindingProblem
from newtonjax.solver.scales import get_typical_magnitude
from newtonjax.solver.sparse.matrix import SparsityPattern, get_sparse_function
from newtonjax.solver.stages import Method
from newtonjax.util.arrays import is_concrete
from newtonjax.util.environment import get_platform

DENSE_LIMIT = 10_000  # The maximum parameter count for a dense Hessian (800 MB in float64).
_MAX_DENSE_WORKSPACE = 1 << 28  # The limit on the intermediate elements of a costly dense step.
_MAX_AUTO_SPARSE_SIZE = 500_000  # With more parameters, detecting a pattern takes over 1 GB.
_BLOCK_SIZE = 8  # The number of Jacobian products that share one evaluation of the function.
_PERTURBATION = 0.01  # The pattern is detected at this relative distance from `w0`.
_MAX_CACHED_PATTERNS = 8  # A pattern takes 8 bytes per nonzero, so few are cached.

# Costs are in FLOPs per Newton step, at the speed of sparse or elementwise arithmetic.
_DENSE_SPEEDUP = 16  # Dense matrix products and factorizations run this many times as fast.
_MIN_SPARSE_SAVING = 2e6  # A cheaper dense step does not repay the detection of a pattern.
_MAX_CHEAP_DENSE_FLOPS = 7e7  # Up to this cost, a dense step is preferred for its reliability.
_MAX_CHEAP_SPARSE_FLOPS = 4e9  # Up to this cost, so is a sparse factorization.
_KRYLOV_ITERATIONS = 64  # The typical iteration count for a well-conditioned dense matrix.
# A sparse matrix is assumed to need 10 * sqrt(size) iterations, as on a two-dimensional grid.
_GRID_ITERATION_FACTOR = 10
_NORMAL_EQUATIONS_FACTOR = 10  # Least squares needs this many times the iterations.
_VECTOR_FLOPS = 10  # The cost of a Krylov iteration per unknown, without the product.


def select_linear_method(
    method: str, instance: ProblemInstance, sparsity: Any
) -> tuple[Method, SparsityPattern | None]:
    """Resolve a `method` of "auto" or "sparse". Also return the pattern, if there is one."""
    problem, size = instance.problem, instance.layout.size
    is_requested = method == "sparse" or sparsity is not None
    if is_requested and not isinstance(problem, TracedProblem):
        raise ValueError(
            'method="sparse" and sparsity apply to a function, a Root or LeastSquares. '
            "For a linear model, pass a sparse X."
        )
    product_flops = problem.estimate_flop_count(size)
    dense_flops = size * (product_flops + size**2) / _DENSE_SPEEDUP
    iteration_flops = product_flops + _VECTOR_FLOPS * size
    iteration_flops *= _NORMAL_EQUATIONS_FACTOR if _uses_normal_equations(problem) else 1

    may_be_faster = size**3 / _DENSE_SPEEDUP >= _MIN_SPARSE_SAVING and size <= _MAX_AUTO_SPARSE_SIZE
    if (is_requested or may_be_faster) and _can_factorize_on_host(instance):
        krylov_flops = _GRID_ITERATION_FACTOR * size**0.5 * iteration_flops
        limit = min(dense_flops, max(krylov_flops, _MAX_CHEAP_SPARSE_FLOPS))
        if pattern := _find_pattern(instance, sparsity, np.inf if method == "sparse" else limit):
            return "sparse", pattern
    if method == "sparse" or problem.is_sparse or size > DENSE_LIMIT:
        return "cg", None
    fits = (
        problem.estimate_workspace_size(size) <= _MAX_DENSE_WORKSPACE
        or size <= _KRYLOV_ITERATIONS * _DENSE_SPEEDUP
    )
    is_dense = fits and dense_flops <= _KRYLOV_ITERATIONS * iteration_flops + _MAX_CHEAP_DENSE_FLOPS
    return "dense" if is_dense else "cg", None


def _uses_normal_equations(problem: Any) -> bool:
    return isinstance(problem, LeastSquaresProblem) and not isinstance(problem, RootFindingProblem)


def _can_factorize_on_host(instance: ProblemInstance) -> bool:
    """Return whether the data is on one CPU device, and all of its index arrays are concrete."""
    if not isinstance(problem := instance.problem, TracedProblem):
        return False
    leaves = jax.tree.leaves(instance)
    if get_platform(list(filter(is_concrete, leaves))) != "cpu" or get_mesh(leaves):
        return False
    tracers = [x for x in jax.tree.leaves(problem) if not is_concrete(x)]
    if tracers and problem.fn.program.primitives & CALLBACK_PRIMITIVES:
        return False  # A callback could reject the numbers of `_replace_tracer`.
    is_known = all(jnp.issubdtype(x.dtype, jnp.floating) for x in tracers)
    return is_known and not problem.fn.program.varying_axes


@dataclass
class _CacheEntry:
    """The last result of `_find_pattern` for one function. The data may have changed since."""

    pattern: SparsityPattern | None = None
    is_dense: bool = False


@lru_cache(maxsize=_MAX_CACHED_PATTERNS)
def _get_cache_entry(structure: Any, flop_limit: float, has_tracers: bool) -> _CacheEntry:
    return _CacheEntry()


def _find_pattern(
    instance: ProblemInstance, sparsity: Any, flop_limit: float
) -> SparsityPattern | None:
    """Return a verified pattern whose factorization costs at most `flop_limit`, or None."""
    from newtonjax.solver.sparse import detection, fill  # SciPy is slow to import.

    leaves, structure = jax.tree.flatten(instance.problem)
    entry = _get_cache_entry(structure, flop_limit, not all(map(is_concrete, leaves)))
    if entry.is_dense and sparsity is None and flop_limit < np.inf:
        return None
    with jax.core.eval_context():
        instance = jax.device_put(jax.tree.map(_replace_tracer, instance))
        size = instance.layout.size
        multiply = partial(_multiply_jacobian, instance)
        product, eps = multiply(np.ones((1, size)))[0], _get_product_error(instance)
        shape = len(product), size
        if not np.isfinite(product).all():  # This says nothing about the next call's `w0`.
            return None

        def is_verified(pattern: SparsityPattern | None) -> bool:
            return pattern is not None and detection.verify_jacobian(
                multiply, detection.evaluate_jacobian(multiply, pattern, shape[0]), eps
            )

        matrix = None if sparsity is None else _convert_sparsity(sparsity, shape)
        if is_verified(entry.pattern):
            return entry.pattern
        if matrix is None or not is_verified(pattern := detection.color_columns(matrix)):
            matrix = detection.detect_jacobian(multiply, shape, eps)
            pattern = detection.color_columns(matrix) if matrix is not None and matrix.nnz else None
    is_gram = _uses_normal_equations(instance.problem)
    if pattern and fill.estimate_factorization_flops(matrix, is_gram, flop_limit) == np.inf:
        pattern = None
    entry.pattern, entry.is_dense = pattern, pattern is None
    return pattern


def _convert_sparsity(sparsity: Any, shape: tuple[int, int]) -> Any:
    from scipy import sparse

    if np.shape(sparsity) != shape:
        raise ValueError(
            f"sparsity must have the shape {shape}: a row for each residual (for a loss, for each "
            f"parameter) and a column for each parameter. Its shape is {np.shape(sparsity)}."
        )
    return sparse.csc_array(
        sparsity if sparse.issparse(sparsity) else np.asarray(sparsity), dtype=float
    )


def _replace_tracer(leaf: Any) -> Any:
    """Replace a traced array by generic numbers, which give the pattern of nearly all values."""
    if is_concrete(leaf):
        return leaf
    return np.random.default_rng(0).uniform(0.5, 1, leaf.shape).astype(leaf.dtype)


def _get_product_error(instance: ProblemInstance) -> float:
    eps = float(np.finfo(instance.layout.dtype).eps)
    return eps ** (2 / 3) if instance.problem.differentiator.jacobian_mode == "differences" else eps


def _multiply_jacobian(instance: ProblemInstance, vectors: np.ndarray) -> np.ndarray:
    """Return `J @ v` for each row `v` of `vectors`."""
    blocks = []
    for start in range(0, len(vectors), _BLOCK_SIZE):  # All blocks share one compiled program.
        block = np.zeros((_BLOCK_SIZE, vectors.shape[1]), instance.layout.dtype)
        count = min(len(vectors) - start, _BLOCK_SIZE)
        block[:count] = vectors[start : start + count]
        blocks.append(np.asarray(call_with_jit(_compute_products, instance, block, count))[:count])
    return np.concatenate(blocks, dtype=float)


def _compute_products(instance: ProblemInstance, vectors: Array, count: Array) -> Array:
    """Multiply the first `count` vectors by J near `w0`, since an entry may be 0 at `w0` only."""
    inputs = instance.build_solver_input()
    w, problem = inputs.w0, inputs.problem
    w += _PERTURBATION * get_typical_magnitude(w) * (1 + generate_pseudorandom_vector(w))
    y, jvp = problem.differentiator.linearize(get_sparse_function(problem), inputs.bounds.clip(w))
    products = jnp.zeros((len(vectors), y.size), y.dtype)
    return lax.fori_loop(0, count, lambda i, x: x.at[i].set(jvp(vectors[i])), products)
