"""Detection of aliased columns: linear combinations of earlier columns, as in R."""

from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import qr, solve_triangular

from newtonjax.glm.data.model_data import ModelData, build_model_data
from newtonjax.runtime.host import map_in_threads

# A column is aliased if norm(QR residual) / norm(column) is below this value (rounding error).
_MIN_RESIDUAL_FRACTION = 1e-9
_MIN_EIGENVALUE = 1e-10  # A correlation matrix with all eigenvalues above this has full rank.
_ROUNDING_ERROR = 8 * np.finfo(float).eps
# A term is in a dependency if it contributes over this fraction of the largest term's contribution.
# A smaller contribution is rounding error from lstsq.
_MIN_CONTRIBUTION = 1e-7
# A dependency involves the intercept if its constant term / the column means exceeds this value.
_MIN_CONSTANT = 1e-11
# A row is estimable if |row @ null_vector| is at most _MAX_VIOLATION * (|row| @ |null_vector|)
# plus _ERROR_MULTIPLE times the maximum of |row @ null_vector| over the fitted rows.
_MAX_VIOLATION = 1e-6
_ERROR_MULTIPLE = 16


class LinearDependencies(NamedTuple):
    null_vectors: np.ndarray  # A column for each aliased term. `X @ null_vectors` is 0.
    tolerances: np.ndarray  # The absolute tolerance on `X @ null_vectors`, per null vector.

    @classmethod
    def from_data(cls, data: ModelData, aliased: np.ndarray) -> LinearDependencies:
        X = data.X[data.weights != 0]
        vectors = _compute_null_vectors(X, aliased, ~aliased)
        rounding = np.finfo(float).eps * np.max(abs(X), axis=0) @ abs(vectors)
        return cls(vectors, _ERROR_MULTIPLE * (np.max(abs(X @ vectors), axis=0) + rounding))

    def find_nonestimable_rows(self, X: np.ndarray, min_magnitude: Any = 0) -> np.ndarray:
        """Return the mask of the rows of the centered `X` outside the span of the fitted rows."""
        sizes = np.maximum(abs(X), min_magnitude) @ abs(self.null_vectors)
        return np.any(abs(X @ self.null_vectors) > _MAX_VIOLATION * sizes + self.tolerances, axis=1)


def find_aliased_terms(data: ModelData, centers: np.ndarray, unpenalized: np.ndarray) -> np.ndarray:
    """Return a (fits, terms) mask of the aliased terms. Only `unpenalized` terms are tested."""
    batch_size = max(len(data.X), len(data.weights))
    aliased = np.zeros((batch_size, data.X.shape[2]), bool)
    if not unpenalized.any():
        return aliased
    roots = np.sqrt(np.where((data.weights > 0) & (data.weights < np.inf), data.weights, 0))
    # A centered column keeps the rounding error of the raw column, proportional to `centers`.
    noise = _ROUNDING_ERROR * abs(centers[:, unpenalized]) * np.linalg.norm(roots, axis=1)[:, None]

    def mark_aliased_in_block(block: slice) -> None:
        rows, scale = (x[block] if len(x) > 1 else x for x in (data.X, roots))
        rows = rows if unpenalized.all() else rows[..., unpenalized]
        rows = rows if batch_size == len(data.X) and np.all(scale == 1) else rows * scale[..., None]
        for i in np.flatnonzero(_is_nearly_singular(rows, noise[block])):
            aliased[block][i, unpenalized] = _find_dependent_columns(rows[i], noise[block][i])

    map_in_threads(mark_aliased_in_block, data.split_batch(batch_size))
    return aliased


def _is_nearly_singular(rows: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Return whether each fit's correlation matrix is nearly singular, and so needs a QR test."""
    gram = np.nan_to_num(rows.mT @ rows)
    norms = np.sqrt(np.diagonal(gram, axis1=1, axis2=2))
    norms = np.where(norms > 0, norms, 1)
    min_eigenvalue = np.linalg.eigvalsh(gram / norms[:, None] / norms[:, :, None])[:, 0]
    return min_eigenvalue < _MIN_EIGENVALUE + 100 * np.sum(noise / norms, axis=1) ** 2


def _find_dependent_columns(rows: np.ndarray, noise: np.ndarray) -> np.ndarray:
    count = rows.shape[1]
    triangle = np.zeros((count, count))
    triangle[: len(rows)] = np.linalg.qr(rows, mode="r")
    norms = np.linalg.norm(triangle, axis=0)
    kept, rank = list(range(count)), 0
    while rank < len(kept):
        earlier, column = kept[:rank], kept[rank]
        coefficients = solve_triangular(triangle[:rank, :rank], triangle[:rank, rank])
        error = noise[column] + abs(coefficients) @ (noise + _ROUNDING_ERROR * norms)[earlier]
        if abs(triangle[rank, rank]) > _MIN_RESIDUAL_FRACTION * norms[column] + error:
            rank += 1
        else:
            del kept[rank]
            triangle = qr(np.delete(triangle, rank, axis=1), mode="r", check_finite=False)[0]
    return ~np.isin(np.arange(count), kept)


def _compute_null_vectors(X: np.ndarray, aliased: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Return a null vector of `X` for each `aliased` column, using only the `basis` columns."""
    vectors, norms = np.eye(len(aliased))[:, aliased], np.linalg.norm(X[:, basis], axis=0)
    norms = np.where(norms > 0, norms, 1)
    vectors[basis] = -np.linalg.lstsq(X[:, basis] / norms, X[:, aliased])[0] / norms[:, None]
    return vectors


def find_pooled_aliases(raw: ModelData, intercept: bool, unpenalized: np.ndarray) -> np.ndarray:
    """Return the mask of the aliased terms of an unbatched `X`, over the rows that any fit uses."""
    used = 1.0 * np.any(raw.weights > 0, axis=0, keepdims=True)
    data, _, centers = build_model_data(ModelData(raw.X, used, used, used), intercept, 1)
    return find_aliased_terms(data, centers, unpenalized)[0]


def find_collinear_terms(
    X: np.ndarray, centers: np.ndarray, aliased: np.ndarray, basis: np.ndarray
) -> np.ndarray:
    """Return the mask of uncentered terms in a linear dependency with an `aliased` term."""
    vectors = _compute_null_vectors(X, aliased, basis)
    contributions = abs(vectors) * np.linalg.norm(X, axis=0)[:, None]
    is_involved = contributions > _MIN_CONTRIBUTION * contributions.max(axis=0)
    is_involved |= np.eye(len(aliased), dtype=bool)[:, aliased]
    if centers.any():  # Columns are centered only if column 0 is the intercept.
        offsets = centers[:, None] * vectors * is_involved
        sizes = abs(offsets).sum(axis=0) + contributions.max(axis=0) / len(X) ** 0.5
        is_involved[0] = abs(vectors[0] - offsets.sum(axis=0)) > _MIN_CONSTANT * sizes
    return is_involved.any(axis=1)
