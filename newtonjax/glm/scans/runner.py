"""The passes of a scan: maximum likelihood, then Firth's correction for separated columns."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, special

from newtonjax.glm import api
from newtonjax.glm.estimation.pipeline import FIRST_PASS_MAX_STEPS
from newtonjax.glm.result import Fit
from newtonjax.glm.scans.problem import ColumnEstimate, ColumnProblem, SharedScanData, fit_column
from newtonjax.objectives.design import DesignMatrix
from newtonjax.objectives.families import Family, Logistic
from newtonjax.objectives.preparation import MAX_STEPS
from newtonjax.result import ConvergenceWarning, Status
from newtonjax.runtime.chunks import BatchedInputs, compute_chunk_size, map_chunks
from newtonjax.runtime.host import map_in_threads, split_into_blocks
from newtonjax.util.intervals import compute_wald_p_values
from newtonjax.util.padding import pad_indices, scatter_results

_RESULT_BYTES = 256  # Estimated memory for one column's result, used to size chunks.
# A column is aliased if norm(residual on the covariates) / norm(column) is at most this value.
_MIN_RESIDUAL_FRACTION = 1e-7
_RANK_TOLERANCE = 1e-11  # Gram eigenvalues below this fraction of the largest are rounding error.
# A row is perfectly predicted if |mean - y| is below this value. Separation gives about exp(-40).
_MAX_SEPARATED_RESIDUAL = 1e-12
_MAX_REFIT_SIZE = 1 << 24  # Maximum total covariate elements in one batch of refits.


class ColumnResults(NamedTuple):
    coef: np.ndarray
    std_errors: np.ndarray
    p_values: np.ndarray
    status: np.ndarray
    n_used: np.ndarray


class _ColumnInputs(BatchedInputs):
    def __init__(self, runner: ScanRunner, indices: np.ndarray, redundant: np.ndarray):
        self.runner, self.indices = runner, indices
        self.batch_size, self.shared_leaves = len(indices), {}
        self.redundant = redundant if redundant.any() else None  # None skips the l2 penalty.

    @property
    def element_bytes(self) -> int:
        return 2 * len(self.runner.G) * self.runner.G.itemsize

    def load_chunk(self, start: int, size: int) -> dict[int, Any]:
        positions = pad_indices(np.arange(start, min(start + size, self.batch_size)), size)
        columns = np.empty((size, len(self.runner.shared.y)), self.runner.G.dtype)

        def copy_column_block(block: slice) -> None:
            columns[block] = self.runner.read_columns(self.indices[positions[block]])

        map_in_threads(copy_column_block, split_into_blocks(columns))
        return {0: columns} | ({} if self.redundant is None else {1: self.redundant[positions]})

    def unflatten_inputs(self, leaves: dict[int, Any]) -> dict[str, Any]:
        return {"column": leaves[0], "redundant": leaves.get(1)}


class ScanRunner(NamedTuple):
    """Fits the columns of `G`. In every method, `indices` lists columns in increasing order."""

    family: type[Family]
    shared: SharedScanData
    G: np.ndarray
    rows: np.ndarray | slice
    progress: bool | None

    def read_columns(self, indices: np.ndarray) -> np.ndarray:
        view = self.G[:, indices[0] : indices[-1] + 1]
        is_range = view.shape[1] == len(indices) and np.all(np.diff(indices) == 1)
        return np.ascontiguousarray((view if is_range else self.G[:, indices])[self.rows].T)

    def find_nonmissing_rows(self, columns: np.ndarray) -> np.ndarray:
        present, code = columns == columns, self.shared.missing_code
        return present if np.isnan(code) else present & (columns != code.item())

    def screen_columns(self, indices: np.ndarray) -> list[np.ndarray]:
        """Return per-column row counts and statuses. `MAX_STEPS` marks a column to be fitted."""
        return self._map_blocks(self._screen_column_block, indices)

    def find_dependencies(self, indices: np.ndarray) -> list[np.ndarray]:
        """Return the masks of the aliased columns and, per column, of the aliased covariates."""
        return self._map_blocks(self._find_block_dependencies, indices)

    def fit_columns(self, indices: np.ndarray, firth: bool, test: str) -> ColumnResults:
        n_used, status = self.screen_columns(indices)
        estimates, needs_fit = ColumnEstimate.from_status(status), status == Status.MAX_STEPS
        redundant = np.zeros((len(indices), len(self.shared.start)), bool)

        def fit_column_subset(output: Any, mask: np.ndarray, max_steps: int, is_null: bool) -> None:
            def fit_element(column: Any, redundant: Any) -> ColumnEstimate:
                problem = ColumnProblem(self.shared, column, redundant, self.family, firth)
                return fit_column(problem, is_null, max_steps)

            if mask.any():
                inputs = _ColumnInputs(self, indices[mask], redundant[mask])
                chunk_size = compute_chunk_size(inputs, _RESULT_BYTES)
                results = map_chunks(fit_element, inputs, chunk_size, self.progress)
                scatter_results(output, mask, results)

        if firth:
            status[status == Status.SEPARATED] = Status.MAX_STEPS
        else:
            fit_column_subset(estimates, needs_fit, FIRST_PASS_MAX_STEPS, is_null=False)
        # find_dependencies is expensive, so skip CONVERGED columns, which have no dependency.
        candidates = (needs_fit | (status != Status.COLLINEAR)) & (status != Status.CONVERGED)
        if candidates.any():
            aliased, redundant[candidates] = self.find_dependencies(indices[candidates])
            status[needs_fit & redundant.any(axis=1)] = Status.MAX_STEPS
            status[np.flatnonzero(candidates)[aliased]] = Status.COLLINEAR
        fit_column_subset(estimates, status == Status.MAX_STEPS, MAX_STEPS, is_null=False)

        converged = status == Status.CONVERGED
        coef, errors = np.where(converged, estimates[:2], np.nan)
        df = n_used - np.sum(~redundant, axis=1) - 1 if self.family.has_dispersion else np.inf
        with np.errstate(all="ignore"):
            if test == "wald":
                p_values = compute_wald_p_values(coef / errors, df)
            elif self.family.has_dispersion:
                p_values = special.chdtrc(1, n_used * np.log1p((coef / errors) ** 2 / df))
            else:
                null = ColumnEstimate.from_status(status.copy())
                fit_column_subset(null, converged, MAX_STEPS, is_null=True)
                null_value = np.where(null.status == Status.CONVERGED, null.value, np.nan)
                p_values = special.chdtrc(1, 2 * np.maximum(null_value - estimates.value, 0))
        return ColumnResults(coef, errors, p_values, status, n_used)

    def _map_blocks(self, fn: Callable[[np.ndarray], Any], indices: np.ndarray) -> list[np.ndarray]:
        blocks = split_into_blocks(np.broadcast_to(self.G[:, 0], (len(indices), len(self.G))))
        results = map_in_threads(lambda block: fn(self.read_columns(indices[block])), blocks)
        return [np.concatenate(arrays) for arrays in zip(*results, strict=True)]

    def _screen_column_block(self, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        present, y = self.find_nonmissing_rows(columns), self.shared.y
        columns = columns.view(np.uint8) if columns.dtype == bool else columns
        info = np.finfo(columns.dtype) if columns.dtype.kind == "f" else np.iinfo(columns.dtype)
        for_max, for_min = columns.copy(), columns.copy()
        for_max[~present], for_min[~present] = info.min, info.max

        def compute_column_ranges(rows: Any) -> tuple[np.ndarray, np.ndarray]:
            limits = np.array([info.min, info.max], columns.dtype)
            floor, ceiling = np.where(rows, *limits), np.where(rows, *limits[::-1])
            return np.maximum(for_min, floor).min(axis=1), np.minimum(for_max, ceiling).max(axis=1)

        status = np.full(len(columns), Status.MAX_STEPS, np.int32)
        if self.family.saturates:
            # A column separates if its ranges on y < 1 (Poisson: any y) and y > 0 do not overlap.
            low, high = compute_column_ranges(y < 1 if self.family is Logistic else y >= 0)
            other_low, other_high = compute_column_ranges(y > 0)
            status[(high <= other_low) | (other_high <= low)] = Status.SEPARATED
        status[np.greater_equal(*compute_column_ranges(True))] = Status.COLLINEAR
        return np.count_nonzero(present, axis=1), status

    def _find_block_dependencies(self, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        present, C = self.find_nonmissing_rows(columns), self.shared.covariates.matrix
        values = np.where(present, columns, 0).astype(float)
        values = present * (values - values.sum(1, keepdims=True) / present.sum(1, keepdims=True))
        grams = DesignMatrix.unpack_gram(present @ self.shared.column_products, C.shape[1])
        eigenvalues, vectors = np.linalg.eigh(np.asarray(grams))
        is_null = eigenvalues < _RANK_TOLERANCE * eigenvalues[:, -1:]
        coordinates = np.vecmat(values @ C, vectors) / np.where(is_null, np.inf, eigenvalues)
        residuals = present * (values - np.matvec(vectors, coordinates) @ C.T)
        residual_norms, norms = (np.linalg.norm(x, axis=1) for x in (residuals, values))

        redundant = np.zeros(is_null.shape, bool)
        for index in np.flatnonzero(is_null.any(axis=1)).tolist():
            basis = vectors[index][:, is_null[index]].T
            redundant[index, linalg.qr(basis, mode="r", pivoting=True)[1][: len(basis)]] = True
        return residual_norms <= _MIN_RESIDUAL_FRACTION * norms, redundant


class ScanData(NamedTuple):
    family_name: str
    family: type[Family]
    G: np.ndarray
    rows: np.ndarray  # Mask of the rows of G in which y and the covariates are not missing.
    y: np.ndarray
    covariates: np.ndarray
    missing_code: np.ndarray
    progress: bool | None

    def select_rows(self, mask: np.ndarray) -> ScanData:
        rows = self.rows.copy()
        rows[self.rows] = mask
        return self._replace(rows=rows, y=self.y[mask], covariates=self.covariates[mask])

    def fit_covariates(self, weights: Any = None, firth: bool = False) -> Fit:
        """Fit the covariates-only model: once, or once for each row of the matrix `weights`."""
        args = self.covariates, self.y, self.family_name
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            if weights is None:
                return api.fit(*args, firth=firth)
            return api.fit_many(*args, weights=weights, progress=False)

    def find_separated_rows(self, null: Fit) -> np.ndarray:
        is_extreme = (self.y == 0) | ((self.y == 1) & (self.family is Logistic))
        is_exact = abs(null.predict() - self.y) < _MAX_SEPARATED_RESIDUAL
        return is_extreme & is_exact & np.equal(null.status, Status.SEPARATED)[..., None]


def run_scan(data: ScanData, firth: Any, test: str) -> tuple[ColumnResults, np.ndarray]:
    """Return each column's results, and the mask of the columns fitted with Firth's correction."""
    columns, null = np.arange(data.G.shape[1]), data.fit_covariates()
    limit_data, limit_null = data, null
    # Rows that the covariates predict perfectly do not affect a maximum-likelihood estimate.
    if (separated := data.find_separated_rows(null)).any() and not separated.all():
        limit_data = data.select_rows(~separated)
        limit_null = limit_data.fit_covariates()
    if not limit_null.converged:
        raise ValueError(f"The model with the covariates alone has no estimate. {null.message}")
    runner = limit_runner = _build_scan_runner(limit_data, limit_null)
    if limit_data is not data:
        runner = _build_scan_runner(data, data.fit_covariates(firth=True))

    if firth is True:
        results = runner.fit_columns(columns, True, test)
        return results, results.status != Status.COLLINEAR
    results = limit_runner.fit_columns(columns, False, test)
    if data.family.saturates:
        _refit_without_separated_rows(limit_data, limit_runner, results, test)
    if limit_runner is not runner:
        results.n_used[:], status = runner.screen_columns(columns)
        # A column that varies only in the separated rows gets the status SEPARATED, not COLLINEAR.
        candidates = columns[(results.status == Status.COLLINEAR) & (status != Status.COLLINEAR)]
        if candidates.size:
            results.status[candidates[~runner.find_dependencies(candidates)[0]]] = Status.SEPARATED

    corrected = np.isin(results.status, [Status.SEPARATED, Status.UNBOUNDED])
    corrected &= bool(firth) and data.family.saturates
    if corrected.any():
        scatter_results(results, corrected, runner.fit_columns(columns[corrected], True, test))
    return results, corrected


def _build_scan_runner(data: ScanData, null: Fit) -> ScanRunner:
    kept = ~np.isnan(null.coef[1:])
    C, row_count = data.covariates[:, kept], len(data.y)
    design = np.column_stack([np.ones(row_count), C - C.mean(axis=0)])
    basis = np.linalg.qr(design)[0] * row_count**0.5
    start = (null.coef[0] + C @ null.coef[1:][kept]) @ basis / row_count
    covariates = DesignMatrix(basis.T.copy(), by_columns=True)
    products = DesignMatrix(basis).compute_column_products().copy()
    shared = SharedScanData(covariates, products, data.y, start, data.missing_code)
    rows = slice(None) if data.rows.all() else data.rows
    return ScanRunner(data.family, shared, data.G, rows, data.progress)


def _refit_without_separated_rows(
    data: ScanData, runner: ScanRunner, results: ColumnResults, test: str
) -> None:
    """Refit each failed column of `G` on whose nonmissing rows the covariates separate `y`."""
    has_failed = ~np.isin(results.status, [Status.CONVERGED, Status.COLLINEAR])
    candidates = np.flatnonzero(has_failed & (results.n_used < len(data.y)))
    if not candidates.size or not data.covariates.size:
        return
    candidates = candidates[runner.screen_columns(candidates)[1] != Status.SEPARATED]
    batch_size = max(_MAX_REFIT_SIZE // data.covariates.size, 1)
    for start in range(0, len(candidates), batch_size):
        columns = candidates[start : start + batch_size]
        values = runner.read_columns(columns)
        present = runner.find_nonmissing_rows(values)
        separated = data.find_separated_rows(data.fit_covariates(present)) & present
        if not (changed := separated.any(axis=1)).any():
            continue
        G = np.where(present & ~separated, values, np.nan)[changed].T
        refit_runner = runner._replace(G=G, rows=slice(None))
        refit = refit_runner.fit_columns(np.arange(G.shape[1]), False, test)
        converged = refit.status == Status.CONVERGED
        # Keep n_used (the last field) unchanged, so that it includes the separated rows.
        updates = [values[converged] for values in refit[:-1]]
        scatter_results(results[:-1], columns[changed][converged], updates)
