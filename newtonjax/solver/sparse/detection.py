"""Detection and coloring of a Jacobian's sparsity pattern on the host, from products alone.

The columns are assigned to buckets at random. If a row has exactly one undetected nonzero in a
bucket, the ratio of two products, with the seeds `s` and `s * index`, is that nonzero's column.
Detected entries are subtracted from later products, which exposes the other nonzeros of the row.
"""

import math
from collections.abc import Callable
from itertools import pairwise

import numpy as np
from scipy import sparse

from newtonjax.solver.sparse.matrix import SparsityPattern

type Products = Callable[[np.ndarray], np.ndarray]  # Maps each row `v` of its argument to `J @ v`.

MAX_COLOR_COUNT = 256  # Each color costs one product per step, so more make a Krylov method faster.
_GROUP_SIZE = 8  # The number of buckets whose products are in memory at once.
_MAX_GROUP_COUNT = 200  # Enough groups for several passes with MAX_COLOR_COUNT buckets.
# If a smaller fraction of the nonzero products identifies a column, the bucket count is doubled.
_MIN_SUCCESS_RATE = 0.25
_NOISE_EPSILONS = 64  # The relative rounding error of a product, in machine epsilons.
_MAX_RATIO_ERROR_EXPONENT = 1 / 4  # A ratio within eps**(1/4) of an integer is that integer.
_MAX_DENSITY = 1 / 8  # With a larger fraction of nonzeros in a row, the Jacobian counts as dense.


def detect_jacobian(
    multiply: Products, shape: tuple[int, int], eps: float
) -> sparse.csr_array | None:
    """Return the Jacobian, or None if a row has too many nonzeros or a product is not finite."""
    rng, jacobian, size = np.random.default_rng(0), sparse.csr_array(shape), shape[1]
    max_bucket_count = min(MAX_COLOR_COUNT, max(_MAX_DENSITY * size, _GROUP_SIZE))
    bucket_count, remaining = _GROUP_SIZE, np.arange(0)
    for _ in range(_MAX_GROUP_COUNT):
        if not remaining.size:  # Start a new pass over all columns.
            if verify_jacobian(multiply, jacobian, eps):
                return jacobian
            remaining = rng.permutation(size)
        group, remaining = np.split(remaining, [_GROUP_SIZE * math.ceil(size / bucket_count)])
        entries, success_rate = _detect_entries(multiply, jacobian, group, eps, rng)
        jacobian = _remove_noise(jacobian + entries, eps)
        if not success_rate >= _MIN_SUCCESS_RATE:
            if np.isnan(success_rate) or (bucket_count >= max_bucket_count and not entries.nnz):
                return None
            bucket_count = min(2 * bucket_count, math.ceil(max_bucket_count))
    return None


def _detect_entries(
    multiply: Products,
    jacobian: sparse.csr_array,
    group: np.ndarray,
    eps: float,
    rng: np.random.Generator,
) -> tuple[sparse.csr_array, float]:
    """Return entries of the `group` columns that `jacobian` lacks, and the fraction identified."""
    ranks, buckets = np.divmod(np.arange(len(group)), _GROUP_SIZE)
    weights = rng.uniform(1, 2, len(group))

    def multiply_remainder(factors: np.ndarray | int) -> np.ndarray:
        seeds = np.zeros((_GROUP_SIZE, jacobian.shape[1]))
        seeds[buckets, group] = weights * factors
        return multiply(seeds) - seeds @ jacobian.T

    if not np.isfinite(products := multiply_remainder(1)).all():
        return sparse.csr_array(jacobian.shape), np.nan
    positions, rows = cells = np.nonzero(abs(products) > _estimate_noise(jacobian, eps))
    if not rows.size:
        return sparse.csr_array(jacobian.shape), 1
    # A rank is transmitted in digits, since a ratio has limited precision.
    base, unit, is_single = int(eps ** (-1 / 3)), 1, np.ones(rows.shape, bool)
    while unit <= max(int(ranks[-1]), 1):
        ratios = multiply_remainder(ranks // unit % base)[cells] / products[cells]
        digits = np.rint(np.clip(np.nan_to_num(ratios), 0, base - 1))
        is_single &= abs(ratios - digits) <= eps**_MAX_RATIO_ERROR_EXPONENT
        positions, unit = positions + _GROUP_SIZE * unit * digits.astype(int), unit * base
    is_single &= positions < len(group)
    positions, rows = positions[is_single], rows[is_single]
    values = products[cells][is_single] / weights[positions]
    return sparse.csr_array((values, (rows, group[positions])), jacobian.shape), np.mean(is_single)


def _estimate_noise(jacobian: sparse.csr_array, eps: float) -> np.ndarray:
    return _NOISE_EPSILONS * eps * abs(jacobian).sum(axis=1)


def _remove_noise(jacobian: sparse.csr_array, eps: float) -> sparse.csr_array:
    """Remove the entries that a later pass has canceled, since their columns were misidentified."""
    limits = np.repeat(_estimate_noise(jacobian, eps), np.diff(jacobian.indptr))
    jacobian.data[abs(jacobian.data) <= limits / _NOISE_EPSILONS] = 0
    jacobian.eliminate_zeros()
    return jacobian


def verify_jacobian(multiply: Products, jacobian: sparse.sparray, eps: float) -> bool:
    """Return whether `jacobian` reproduces the product with a random vector."""
    vector = np.random.default_rng(1).uniform(1, 2, jacobian.shape[1])
    errors = abs(multiply(vector[None])[0] - jacobian @ vector)
    return bool(np.all(errors <= eps**0.5 * abs(jacobian).sum(axis=1)))


def evaluate_jacobian(
    multiply: Products, pattern: SparsityPattern, row_count: int
) -> sparse.csc_array:
    """Return the Jacobian, which is wrong if it has a nonzero outside of `pattern`."""
    rows, columns, colors, color_indices = pattern
    values = multiply(colors == color_indices[:, None])[colors[columns], rows]
    starts = np.searchsorted(columns, np.arange(len(colors) + 1))
    return sparse.csc_array((values, rows, starts), (row_count, len(colors)))


def color_columns(matrix: sparse.sparray) -> SparsityPattern | None:
    """Color the columns greedily. Return None if that needs more than MAX_COLOR_COUNT colors."""
    matrix = matrix.tocsc().sorted_indices()
    rows, row_masks, colors = matrix.indices.tolist(), [0] * matrix.shape[0], []
    for start, stop in pairwise(matrix.indptr.tolist()):
        used = 0  # The bit mask of the colors that share a row with this column.
        for row in rows[start:stop]:
            used |= row_masks[row]
        bit = ~used & (used + 1)  # The lowest bit that is not in `used`.
        for row in rows[start:stop]:
            row_masks[row] |= bit
        colors.append(bit.bit_length() - 1)
        if colors[-1] >= MAX_COLOR_COUNT:
            return None
    columns = np.repeat(np.arange(len(colors)), np.diff(matrix.indptr))
    arrays = matrix.indices, columns, colors, np.arange(max(colors) + 1)
    return SparsityPattern(*(np.asarray(x, np.int32) for x in arrays))
