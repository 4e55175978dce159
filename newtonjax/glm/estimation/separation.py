"""Detection of separation, and of the terms that cause it. Every array has a batch axis.

A row's margin is the linear predictor of its observed class minus that of another class. Data is
separated if some direction in the coefficients increases some margins and changes no others.
"""

from itertools import permutations
from typing import NamedTuple

import numpy as np
from scipy import linalg

from newtonjax.glm.data.model_data import ModelData, apply_rowwise
from newtonjax.objectives.families import Binomial, Family

_NULL_EIGENVALUE = 1e-10  # Eigenvalues of the whitened Gram matrix below this are rounding error.
_ZERO_TOLERANCE = 1e-7  # Margins and directions below this relative size are rounding error.
# Maximum decrease of a margin along a separating direction, relative to the largest margin. Above
# this ratio the classes overlap, so the estimate may be finite.
_MAX_OVERLAP = 1e-11
_SATURATED_MARGIN = 40  # At this margin, an unobserved class's probability is below epsilon.

_MAX_CANDIDATES = 12  # Maximum terms tested one by one for separation, largest effects first.
_MAX_LINEAR_PROGRAMS = 100  # Maximum linear programs per batch; each takes a few milliseconds.
_MAX_CONSTRAINT_SIZE = 1 << 24  # Maximum elements in a linear program's constraint matrix.
_CONSTRAINT_BLOCK_SIZE = 500  # Constraint generation adds this many rows in each round.
_RANK_TOLERANCE = 1e-8


class ClassRows(NamedTuple):
    """Design rows and class indices. Class 0 has linear predictor 0. A count's class is `y > 0`."""

    X: np.ndarray  # Zero in unused rows, and in the columns whose coefficients cannot diverge.
    class_index: np.ndarray
    other_class_mask: np.ndarray  # (fits, rows, classes): True for a used row's unobserved classes.

    def compute_margins(self, w: np.ndarray) -> np.ndarray:
        scores = np.pad(self.X @ w, ((0, 0), (0, 0), (1, 0)))
        return np.take_along_axis(scores, self.class_index[..., None], axis=2) - scores

    def compute_gram(self, mask: np.ndarray) -> np.ndarray:
        """Return the quadratic form in `w` that sums the squared margins that `mask` selects."""
        (batch_size, _, terms), classes = self.X.shape, mask.shape[2]
        if classes == 2:
            return (self.X * mask.any(axis=2, keepdims=True)).mT @ self.X
        blocks = np.zeros((batch_size, terms, classes, terms, classes))
        members = [np.flatnonzero(np.any(self.class_index == k, axis=0)) for k in range(classes)]
        for k, other in permutations(range(classes), 2):
            X = self.X[:, members[k]]
            selected = mask[:, members[k], other] & (self.class_index[:, members[k]] == k)
            block = (X * selected[..., None]).mT @ X
            for a, b in (k, other), (other, k):
                blocks[:, :, a, :, a] += block
                blocks[:, :, a, :, b] -= block
        return blocks[:, :, 1:, :, 1:].reshape(batch_size, terms * (classes - 1), -1)


class Separation(NamedTuple):
    rows: ClassRows
    # Columns (zero-padded) that span the coefficient directions changing only saturated margins.
    null_space_basis: np.ndarray
    direction: np.ndarray  # The solver's iterate, projected on `null_space_basis`.
    separated_mask: np.ndarray  # The margins that `direction` increases.
    is_verified: np.ndarray  # Whether `direction` increases some margin and decreases none.
    saturation_step: np.ndarray  # The step along `direction` that saturates the separated margins.

    @property
    def is_complete(self) -> np.ndarray:
        return np.all(self.separated_mask == self.rows.other_class_mask, axis=(1, 2))

    def find_diverging_terms(self, combinations: np.ndarray) -> np.ndarray:
        """Return whether each row of `combinations` varies over the null space, for each output."""
        basis = self.null_space_basis.reshape(*self.direction.shape[:2], -1)
        norms = np.linalg.norm(self.rows.X, axis=1, keepdims=True)
        sizes = np.linalg.norm(basis * norms.mT, axis=(1, 2))[:, None, None]
        scales = np.linalg.norm(combinations / np.where(norms > 0, norms, np.inf), axis=2)
        changes = (combinations @ basis).reshape(*self.direction.shape, -1)
        return np.linalg.norm(changes, axis=3) > _ZERO_TOLERANCE * sizes * scales[..., None]

    def select_fixed_coefficients(self) -> np.ndarray:
        """Return a mask of the coefficients to fix so that the others are identifiable."""
        norms = np.linalg.norm(self.rows.X, axis=1).repeat(self.direction.shape[2], axis=1)
        nullity = np.count_nonzero(self.null_space_basis.any(axis=1), axis=1)
        is_full = nullity == np.count_nonzero(norms, axis=1)
        fixed, basis = is_full[:, None] & (norms > 0), self.null_space_basis * norms[..., None]
        nullity[is_full], indices = 0, np.arange(len(norms))
        for step in range(nullity.max()):
            pivot = np.argmax(np.vecdot(basis, basis), axis=1)
            fixed[indices, pivot] |= step < nullity
            row = basis[indices, pivot][:, None]
            basis = basis - basis @ row.mT * row / np.maximum(row @ row.mT, np.finfo(float).tiny)
        return fixed.reshape(self.direction.shape)


def find_separation(
    family: type[Family], data: ModelData, w: np.ndarray, free: np.ndarray, threshold: float
) -> Separation:
    """Test for separation at `w`. A class probability below `threshold` is treated as 0."""
    rows, probabilities = _build_class_rows(family, data, w, free)
    w, is_other = w.reshape(*free.shape, -1), rows.other_class_mask
    is_perfect = np.all((probabilities < 1 / is_other.shape[2]) | ~is_other, axis=(1, 2))
    thresholds = np.where(is_perfect & free.all(axis=1), 1, threshold)
    active = is_other & ~(probabilities < thresholds[:, None, None])

    # With orthonormal columns, only separation makes the Gram matrix of the active rows singular.
    fixed, outputs = np.eye(free.shape[1]) * ~free[:, None], np.eye(w.shape[2])
    triangle = np.linalg.qr(np.concatenate([rows.X, fixed], axis=1), mode="r")
    inverse = np.linalg.inv(triangle)
    gram = rows._replace(X=rows.X @ inverse).compute_gram(active) + np.kron(fixed, outputs)
    eigenvalues, vectors = np.linalg.eigh(gram)
    vectors *= eigenvalues[:, None] < _NULL_EIGENVALUE
    basis = (inverse @ vectors.reshape(*free.shape, -1)).reshape(vectors.shape)
    direction = (basis @ (vectors.mT @ (triangle @ w).reshape(len(w), -1, 1))).reshape(w.shape)

    margins = rows.compute_margins(direction)
    largest = np.max(abs(margins), axis=(1, 2), keepdims=True)
    increased = is_other & ~active & (margins > _ZERO_TOLERANCE * largest)
    decreased = is_other & (margins < -_MAX_OVERLAP * largest)
    is_verified = increased.any(axis=(1, 2)) & ~decreased.any(axis=(1, 2))
    smallest = np.min(margins, axis=(1, 2), where=increased, initial=np.inf)
    step = is_verified * _SATURATED_MARGIN / smallest
    return Separation(rows, basis, direction, increased, is_verified, step)


def _build_class_rows(
    family: type[Family], data: ModelData, w: np.ndarray, free: np.ndarray
) -> tuple[ClassRows, np.ndarray]:
    """Return `ClassRows` and the class probabilities, set to 1 in rows that cannot be separated."""
    used = np.broadcast_to(data.weights > 0, (len(w), data.y.shape[1]))
    y = np.where(used, data.y, 0)
    z = (data.X @ w.reshape(*free.shape, -1)).reshape(*y.shape, *w.shape[2:]) + data.offset
    means = apply_rowwise(family.mean, z, w.ndim - 2)
    if w.ndim == 2:
        is_at_limit = (y == 0) | ((y == 1) & issubclass(family, Binomial))
        means, y = np.where(is_at_limit, abs(means - y), 1)[..., None].repeat(2, axis=2), y > 0
    is_other = used[..., None] & (y.astype(int)[..., None] != np.arange(means.shape[2]))
    return ClassRows(data.X * (used[..., None] & free[:, None]), y.astype(int), is_other), means


def find_separating_terms(separation: Separation, intercept: bool) -> np.ndarray:
    """Return the mask of a subset of terms that separates the same rows as all the terms."""
    mask = separation.find_diverging_terms(np.eye(separation.direction.shape[1])).any(axis=2)
    mask[:, 0] &= ~(intercept & mask[:, 1:].any(axis=1))
    single = _find_nonoverlapping_terms(separation, intercept)
    mask = np.where(single.any(axis=1, keepdims=True), single & (single.cumsum(axis=1) == 1), mask)
    counts, nullity = mask.sum(axis=1), separation.null_space_basis.any(axis=1).sum(axis=1)
    reducible = np.flatnonzero((counts > 1) & (nullity > 1))
    if np.minimum(counts[reducible], _MAX_CANDIDATES).sum() <= _MAX_LINEAR_PROGRAMS:
        for index in reducible.tolist():
            mask[index] = _minimize_separating_set(separation, index, mask[index])
    return mask


def _find_nonoverlapping_terms(separation: Separation, intercept: bool) -> np.ndarray:
    X, class_index, is_other = separation.rows
    columns, ranges = np.ascontiguousarray(X.mT), []
    for label in 0, 1:
        members = (is_other.any(axis=2) & (class_index == label))[:, None]
        low = np.where(members, columns, np.inf).min(axis=2)
        ranges.append((low, np.where(members, columns, -np.inf).max(axis=2)))
    (low, high), (other_low, other_high) = ranges
    is_applicable = separation.is_complete[:, None] & (intercept and is_other.shape[2] == 2)
    return is_applicable & np.isfinite(low + other_low) & ((high < other_low) | (other_high < low))


def _minimize_separating_set(separation: Separation, index: int, mask: np.ndarray) -> np.ndarray:
    """Remove terms from `mask`, smallest effect first, while the others still separate the rows."""
    X, class_index, _ = (array[index] for array in separation.rows)
    norms, basis = np.linalg.norm(X, axis=0), separation.null_space_basis[index]
    basis = basis[:, basis.any(axis=0)].reshape(*separation.direction.shape[1:], -1)
    effects = np.linalg.norm(separation.direction[index], axis=1) * norms
    candidates = np.flatnonzero(mask)[np.argsort(effects[mask])]

    def compute_reduced_basis(terms: np.ndarray) -> np.ndarray:
        rows = (basis * norms[:, None, None])[terms].reshape(-1, basis.shape[2])
        return linalg.null_space(rows, _RANK_TOLERANCE) if len(terms) else np.eye(basis.shape[2])

    minor_terms, candidates = candidates[:-_MAX_CANDIDATES], candidates[-_MAX_CANDIDATES:]
    basis = basis @ compute_reduced_basis(minor_terms)
    if len(X) * basis[0].size > _MAX_CONSTRAINT_SIZE:
        return mask
    scores = np.pad(np.tensordot(X, basis, 1), ((0, 0), (1, 0), (0, 0)))
    margins = scores[np.arange(len(X)), class_index][:, None] - scores
    margins = margins[separation.separated_mask[index]]
    margins /= np.maximum(np.linalg.norm(margins, axis=1, keepdims=True), _RANK_TOLERANCE)
    if len(minor_terms) and not _has_separating_direction(margins):
        return mask
    required = np.isin(np.arange(len(mask)), candidates)
    for term in candidates:
        required[term] = False
        subspace = compute_reduced_basis(candidates[~required[candidates]])
        required[term] = not _has_separating_direction(margins @ subspace)
    return required if required.any() else mask


def _has_separating_direction(margins: np.ndarray) -> bool:
    """Return whether `margins @ x > 0` is feasible, by constraint generation."""
    from scipy.optimize import linprog

    working_set = np.arange(len(margins))[:_CONSTRAINT_BLOCK_SIZE]
    while margins.size:
        rows = margins[working_set]
        result = linprog(rows.sum(axis=0), -rows, -np.ones(len(rows)), bounds=(None, None))
        if not result.success:
            break
        if np.all((values := margins @ result.x) > 0):
            return True
        working_set = np.union1d(working_set, np.argsort(values)[:_CONSTRAINT_BLOCK_SIZE])
    return False


def convert_ordinal_to_binary(data: ModelData, gap_count: int) -> ModelData:
    """Return binary data that is separated if and only if the ordinal `data` is.

    Each row appears twice, with outcome 1 for its level's lower cutpoint and outcome 0 for the
    upper cutpoint. Each of the `gap_count` gaps between cutpoints is a new column's coefficient.
    """
    X, y, weights, offset = (np.broadcast_to(x, (data.batch_size, *x.shape[1:])) for x in data[:4])
    cutpoint, above = np.hstack([y - 1, y]), np.hstack([np.ones_like(y), np.zeros_like(y)])
    X, weights, offset = (np.concatenate([x, x], axis=1) for x in (X, weights, offset))
    X = np.concatenate([X, -1.0 * (cutpoint[..., None] > np.arange(gap_count))], axis=2)
    weights = np.where((cutpoint >= 0) & (cutpoint <= gap_count), weights, 0)
    return ModelData(X, above, weights, offset)


def append_cutpoints(uncentering: np.ndarray, gap_count: int) -> np.ndarray:
    """Extend `uncentering` with rows that map coefficients and gaps to cutpoints 1, 2, ..."""
    matrix = np.pad(uncentering, ((0, 0), (0, gap_count), (0, gap_count)))
    matrix[:, -gap_count:] = -matrix[:, :1]
    matrix[:, -gap_count:, -gap_count:] = np.tri(gap_count)
    return matrix
