"""`scan`, which fits one regression per column of a matrix, and its result class `Scan`."""

import warnings
from dataclasses import dataclass, fields
from typing import Any, Literal

import jax
import numpy as np

from newtonjax.glm.data.columns import encode_response, read_matrix, read_response, wrap_dataframe
from newtonjax.glm.scans.runner import ScanData, run_scan
from newtonjax.objectives.families import Family, Gaussian, Logistic, Poisson
from newtonjax.result import ConvergenceWarning, Status, VersionedState, format_status_message
from newtonjax.util.arrays import validate_alignment
from newtonjax.util.environment import require_extra

_FAMILIES = {"logistic": Logistic, "binomial": Logistic, "gaussian": Gaussian, "poisson": Poisson}


@dataclass(frozen=True, repr=False, eq=False)
class Scan(VersionedState):
    """The result of `scan`. Each array has an entry for each column; a failed estimate is NaN.

    Attributes:
        coef: Each column's coefficient. `std_errors` and `p_values` have the same shape.
        n_used: The number of rows in which the column, the outcome and the covariates are present.
        firth: Whether the estimate has Firth's correction.
        status: A `Status` code. A constant or aliased column is `COLLINEAR`.
        names: The column names if `G` is a DataFrame, and otherwise the column indices.
        event: The outcome that a logistic model predicts: the last level, as for `fit`.
    """

    names: Any
    event: Any
    coef: np.ndarray
    std_errors: np.ndarray
    p_values: np.ndarray
    n_used: np.ndarray
    firth: np.ndarray
    status: np.ndarray

    @property
    def converged(self) -> np.ndarray:
        return self.status == Status.CONVERGED

    @property
    def message(self) -> str:
        """The number of columns with each status, with a remedy for each failure."""
        note = f"\n{np.sum(self.firth)} have Firth's correction." if self.firth.any() else ""
        return format_status_message(self.status) + note

    def to_frame(self) -> Any:
        """Return a pandas DataFrame with a row for each column of `G`."""
        with require_extra("formula"):
            import pandas as pd
        columns = {field.name: getattr(self, field.name) for field in fields(self)[2:]}
        columns["status"] = np.array([status.name for status in Status])[self.status]
        columns["converged"] = self.converged
        return pd.DataFrame(columns, pd.Index(self.names, name="column"))

    def __repr__(self) -> str:
        counts = f"{np.sum(self.converged)} of {len(self.status)} columns converged"
        counts += f" for the event {self.event!r}" * (self.event not in (None, 1))
        return f"Scan({counts}, {np.sum(self.firth)} with Firth's correction)"


def scan(
    G: Any,
    y: Any,
    covariates: Any = None,
    family: str = "logistic",
    *,
    firth: bool | Literal["fallback"] = "fallback",
    test: Literal["wald", "lrt"] = "wald",
    missing: float | None = None,
    progress: bool | None = None,
) -> Scan:
    """Regress `y` on an intercept, the covariates and each column of `G` in turn.

    Args:
        G: A numeric matrix of shape (rows, columns), which may be memory-mapped.
        y: The outcomes, as for `fit`. A row with a missing outcome or covariate is dropped.
        covariates: A matrix or a numeric DataFrame of predictors included in every regression.
        family: `"logistic"`, `"gaussian"` or `"poisson"`.
        firth: Which columns get Firth's correction: the separated ones (`"fallback"`), all (True)
            or none (False).
        test: `"wald"`, or `"lrt"` for the likelihood ratio, which is penalized for a Firth fit.
        missing: A sentinel value treated as NaN in `G`, `y` and the covariates. A missing entry of
            `G` excludes its row only from the regression on that column.
        progress: Whether to show a progress bar, as in `batch_solve`.

    Examples:
        >>> G = np.array([[0, 0, 0, 1, 1, 1, 1, -9], [0, 0, 0, 0, 0, 1, 1, 0]], np.int8).T
        >>> result = nj.glm.scan(G, [0, 0, 1, 0, 1, 1, 1, 0], missing=-9)
        >>> print(result.coef.round(3), result.n_used, result.firth)
        [1.792 2.197] [7 8] [False  True]
    """
    if family not in _FAMILIES:
        raise ValueError(f"family must be one of {', '.join(_FAMILIES)}, not {family!r}.")
    if firth not in ("fallback", True, False) or test not in ("wald", "lrt"):
        raise ValueError('firth must be "fallback", True or False, and test "wald" or "lrt".')
    if firth is True and family == "gaussian":
        raise ValueError("firth=True has no effect on a gaussian model, which cannot separate.")
    validate_alignment({"G": G, "y": y, "covariates": covariates})
    names, G = _read_named_matrix(G)
    if missing is not None and G.dtype.kind != "f" and np.array(missing).astype(G.dtype) != missing:
        raise ValueError(f"G is of type {G.dtype}, which cannot hold the code missing={missing}.")
    rows, y, C, event = _read_complete_rows(y, covariates, _FAMILIES[family], len(G), missing)
    code = np.array(np.nan if missing is None else missing, float)
    data = ScanData(family, _FAMILIES[family], G, rows, y, C, code, progress)
    with jax.enable_x64():
        (coef, errors, p_values, status, n_used), corrected = run_scan(data, firth, test)
    result = Scan(names, event, coef, errors, p_values, n_used, corrected, status)
    if not result.converged.all():
        warnings.warn(result.message, ConvergenceWarning, stacklevel=2)
    return result


def _read_named_matrix(G: Any) -> tuple[Any, np.ndarray]:
    names = None if (frame := wrap_dataframe(G)) is None else frame.columns
    if not isinstance(G, np.ndarray) or G.dtype.kind not in "biuf" or np.ma.isMaskedArray(G):
        G = read_matrix(G)
    if G.ndim != 2 or not G.size:
        raise ValueError(f"G must be a matrix of rows by columns, but has shape {G.shape}.")
    return names or np.arange(G.shape[1]), G


def _read_complete_rows(
    y: Any, covariates: Any, family: type[Family], rows: int, missing: float | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray, Any]:
    """Return the complete-row mask, `y` and `covariates` on those rows, and the event level."""
    C = np.empty((rows, 0)) if covariates is None else read_matrix(covariates)
    y, labels = read_response(y, family)
    if C.ndim != 2 or len(C) != rows or y.shape != (rows,):
        raise ValueError(f"G has {rows} rows, but y has shape {y.shape} and covariates {C.shape}.")
    complete = ~np.isnan(y) & ~np.isnan(C).any(axis=1)
    if missing is not None:
        codes = [i for i, x in enumerate(labels or ()) if x in (missing, f"{missing:g}")]
        complete &= ~np.isin(y, codes if labels else missing) & ~np.any(missing == C, axis=1)
    C, y = C[complete], y[complete]
    (y,), levels = encode_response(y[None], labels, np.ones((1, len(y)), bool), family)
    return complete, y, C, levels and levels[-1]
