"""Estimation of the cost of a sparse factorization, without computing all of it."""

import math

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee

from newtonjax.solver.sparse.superlu import factorize_matrix

MAX_FACTOR_NONZEROS = 1 << 27  # With their indices, the nonzeros of L and U then take 1.5 GB.
_MIN_SAMPLE_SIZE = 2000  # Even a dense block with this many rows is factorized in about a second.
# When the size doubles, the cost of a factorization grows by a factor between 2 (for a band matrix)
# and 8 (for a dense one).
_MIN_GROWTH, _MAX_GROWTH = 2, 8


def estimate_factorization_flops(pattern: sparse.sparray, is_gram: bool, limit: float) -> float:
    """Return the FLOP count for `pattern`, or for its Gram matrix if `is_gram`.

    Leading blocks of doubling size are factorized, and their costs are extrapolated. The result is
    inf as soon as a block implies more than `limit` FLOPs or MAX_FACTOR_NONZEROS nonzeros.
    """
    pattern = abs(pattern).sign()
    graph = (pattern.T @ pattern if is_gram else pattern + pattern.T).tocsr()
    size = graph.shape[0]
    order = reverse_cuthill_mckee(graph, symmetric_mode=True)[::-1]  # Each prefix is connected.
    graph = graph + sparse.diags_array(graph.sum(axis=1) + 1)  # Makes every block definite.
    doubling_count = max(math.ceil(math.log2(size / _MIN_SAMPLE_SIZE)), 2)
    costs = np.full(2, np.inf)
    for remaining in range(doubling_count, 0, -1):
        indices = np.sort(order[: max(size >> remaining, 1)])
        lower = factorize_matrix(graph[indices][:, indices].tocsc(), is_definite=True).L
        counts = np.diff(lower.indptr).astype(float)
        previous, costs = costs, 2 * np.array([counts @ counts, counts.sum()])
        growth = np.clip(costs / previous, _MIN_GROWTH, _MAX_GROWTH)
        flop_count, nonzero_count = costs * growth * _MIN_GROWTH ** (remaining - 1)
        if flop_count > limit or nonzero_count > MAX_FACTOR_NONZEROS:
            return np.inf
    return flop_count
