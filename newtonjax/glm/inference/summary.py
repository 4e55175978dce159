"""The messages, text tables and DataFrames of a fit."""

import textwrap
from itertools import compress
from typing import Any

import numpy as np

from newtonjax.glm.estimation.specification import ModelSpec
from newtonjax.glm.inference.fit_state import EstimateTable, FitState
from newtonjax.result import Status, format_status_message
from newtonjax.util.environment import require_extra
from newtonjax.util.text import Verbatim, format_estimates_table

LASSO_MESSAGE = (
    "A fit with l1 has no standard errors: the penalty shrinks and selects the coefficients, "
    "which the usual formulas ignore."
)
_LINE_WIDTH = 88
_MAX_LISTED_TERMS = 20


def format_fit_message(state: FitState) -> str:
    spec = state.spec
    if state.batch_shape or not (terms := state.get_term_names(state.result.separating)):
        overrides = spec.extended and {Status.UNBOUNDED: spec.extended.unbounded}
        return format_status_message(state.status, overrides)
    kind = "Complete" if state.result.is_completely_separated else "Quasi-complete"
    remedy = "l2 > 0" if spec.extended or spec.family.has_dispersion else "firth=True or l2 > 0"
    return (
        f"{kind} separation by {_join_term_names(terms)}: some outcomes are predicted perfectly, "
        f"so no finite estimate exists. Use {remedy}."
    )


def require_estimate(state: FitState, quantity: str) -> None:
    """Raise `ValueError` if `state` is a single fit (not a batch) without a finite estimate."""
    if not state.batch_shape and not state.is_finite:
        message = format_fit_message(state)
        raise ValueError(f"There is no {quantity} without a finite estimate. {message}")


def get_covariance_warning(state: FitState) -> str | None:
    table = state.coefficients
    is_undefined = np.isnan(table.std_errors) & ~np.isnan(table.values)
    if not state.spec.robust or not is_undefined.any():
        return None
    if state.spec.correction == 3:
        return 'The "hc3" errors are undefined, since a row has leverage 1. Use covariance="hc1".'
    return format_nan_errors_warning(state.spec, table.terms, is_undefined)


def format_nan_errors_warning(spec: ModelSpec, terms: list[str], is_undefined: np.ndarray) -> str:
    names = _join_term_names([*compress(terms, is_undefined.reshape(-1, len(terms)).any(axis=0))])
    units = "clusters" if spec.clustered else "rows"
    example = "one cluster is treated" if spec.clustered else "a level has one row"
    return (
        f"The robust errors of {names} are NaN: too few {units} determine those estimates, as "
        f"when only {example}, so the residuals do not estimate their variance."
    )


def format_summary(state: FitState, level: float) -> str:
    title, message, table = _format_title(state), format_fit_message(state), state.coefficients
    if state.batch_shape:
        index = "key" if state.metadata.grouping else "i"
        hint = f"For tables, use fits[{index}].summary() or fits.to_frame()."
        return Verbatim(f"{title}\n{message}\n{hint}")

    labels = {"deviance": "Deviance", "null_deviance": "null deviance", "aic": "AIC"}
    labels["log_likelihood"] = "log-likelihood"
    labels |= {"dispersion": "dispersion"} if state.spec.family.has_dispersion else {}
    values = {label: state.statistics[name] for name, label in labels.items()}
    statistics = ", ".join(f"{label} {x:.6g}" for label, x in values.items() if not np.isnan(x))
    notes = [f"{statistics}."] if statistics else []
    if omitted := state.get_term_names(state.result.aliased):
        notes.append(f"Aliased with earlier terms, and left out: {_join_term_names(omitted)}.")
    if confounded := state.get_term_names(state.nonestimable & ~state.result.aliased):
        notes.append(f"Not estimable apart from those terms: {_join_term_names(confounded)}.")
    if _has_cluster_t_tests(state) and (has_error := np.isfinite(table.std_errors)).any():
        df = np.broadcast_to(table.degrees_of_freedom, has_error.shape)[has_error]
        extremes = dict.fromkeys(f"{x:.1f}" for x in (df.min(), df.max()))
        notes.append(f"Degrees of freedom of t, from the clusters: {' to '.join(extremes)}.")
    notes += filter(None, [LASSO_MESSAGE * state.spec.lasso, get_covariance_warning(state)])
    notes.append(message if state.status == Status.CONVERGED else f"NOT CONVERGED. {message}")
    notes = [textwrap.fill(note, _LINE_WIDTH) for note in notes]
    rows = f"{state.result.n_used} rows used"
    if dropped_count := state.metadata.dropped_count:
        rows += f" ({dropped_count} dropped for missing values)"
    lines = format_table_lines(state, table, level, *state.ancillary)
    return Verbatim("\n".join([title, rows, "", *lines, "", *notes]))


def format_table_lines(
    state: FitState, table: EstimateTable, level: float, ancillary: Any, ancillary_errors: Any
) -> list[str]:
    """Format `table`, then the `ancillary` parameters, which have no null hypothesis to test."""
    last_rows = [[*ancillary.values()], [*ancillary_errors.values()]]
    last_rows += [[np.nan] * len(ancillary)] * 4
    columns = map(np.append, _build_table_columns(table, level), last_rows, strict=True)
    names = format_term_names(table.terms, table.classes) + format_term_names([*ancillary], None)
    statistic = "t" if state.spec.family.has_dispersion or _has_cluster_t_tests(state) else "z"
    return format_estimates_table(names, columns, statistic, level)


def build_result_frame(state: FitState, table: EstimateTable, name: str, level: float) -> Any:
    """Return `table` as a DataFrame, with estimates in column `name` and intervals at `level`."""
    with require_extra("formula"):
        import pandas as pd

    axes: dict[str, Any] = {"lane": range(*state.batch_shape)} if state.batch_shape else {}
    axes |= ({"class": table.classes} if table.classes else {}) | {"term": table.terms}
    frame = pd.MultiIndex.from_product([*axes.values()], names=[*axes]).to_frame(index=False)
    labels = name, "std_error", "statistic", "p_value", "lower", "upper"
    frame = frame.assign(**dict(zip(labels, _build_table_columns(table, level), strict=True)))
    rows_per_fit = len(frame) // np.size(state.status)
    frame["n_used"] = np.repeat(state.result.n_used, rows_per_fit)
    frame["status"] = np.repeat([Status(x).name for x in np.ravel(state.status)], rows_per_fit)
    if (grouping := state.metadata.grouping) is None:
        return frame
    batch_indices, key_names = frame.pop("lane"), []
    for key_name in grouping.columns:
        while key_name in frame.columns or key_name in key_names:
            key_name += "_group"
        key_names.append(key_name)
    keys = pd.DataFrame(grouping.keys, columns=key_names).iloc[batch_indices]
    return pd.concat([keys.reset_index(drop=True), frame], axis=1)


def format_term_names(terms: list[str], classes: list[Any] | None) -> list[str]:
    prefixes = [f"{level}: " for level in classes] if classes else [""]
    names = (prefix + term for prefix in prefixes for term in terms)
    return [name if name.isprintable() else repr(name)[1:-1] for name in names]


def _build_table_columns(table: EstimateTable, level: float) -> list[np.ndarray]:
    limits = np.moveaxis(table.compute_intervals(level), -1, 0)
    columns = table.values, table.std_errors, table.statistics, table.p_values, *limits
    return [column.ravel() for column in columns]


def _format_title(state: FitState) -> str:
    spec, metadata = state.spec, state.metadata
    options = ["Firth's correction"] * spec.firth + ["l1 penalty"] * spec.lasso
    options += ["l2 penalty"] * bool(metadata.penalty.l2.any())
    options += [f"{'clustered ' * spec.clustered}HC{spec.correction} errors"] * spec.robust
    title = ", ".join([f"{spec.family.__name__} regression", *options])
    if metadata.levels and state.coefficients.classes:
        return f"{title}; reference class: {metadata.levels[0]!r}"
    return title if metadata.event_level is None else f"{title}; event: {metadata.event_level!r}"


def _has_cluster_t_tests(state: FitState) -> bool:
    return state.spec.clustered and state.result.degrees_of_freedom is not None


def _join_term_names(terms: list[str]) -> str:
    suffix = f" and {len(terms) - _MAX_LISTED_TERMS} more" * (len(terms) > _MAX_LISTED_TERMS)
    return ", ".join(format_term_names(terms[:_MAX_LISTED_TERMS], None)) + suffix
