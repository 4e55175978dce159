"""Conversion of a formula and a DataFrame to arrays."""

import importlib
import math
import re
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from newtonjax.glm.data import columns, factors
from newtonjax.glm.data.columns import ColumnsByName, FormulaVariables, read_floats, sort_levels
from newtonjax.glm.data.factors import FactorValues, find_used_columns, get_factors
from newtonjax.glm.data.groups import Grouping, find_groups
from newtonjax.glm.data.model_data import ModelData
from newtonjax.objectives.methods import DENSE_LIMIT
from newtonjax.util.arrays import validate_alignment
from newtonjax.util.environment import require_extra

with require_extra("formula"):
    import formulaic
    import pandas as pd
    from formulaic.parser.types import Factor
    from formulaic.transforms.contrasts import TreatmentContrasts

_MAX_MATRIX_SIZE = 1 << 31  # Maximum number of model matrix entries (17 GB in float64).


@dataclass(frozen=True)
class FormulaReader:
    spec: formulaic.ModelSpec
    columns: list[str]
    categories: dict[str, list[Any]]
    offset: str | None  # The name of the offset column.
    variables: dict[str, Any]  # The caller's variables that the formula uses, except modules.
    modules: dict[str, str]  # Each module variable's import path, as modules cannot be pickled.
    row_dependent: list[str]  # The factors whose value in a row depends on other rows.

    def read_design(self, data: Any) -> tuple[np.ndarray, np.ndarray | None]:
        data = factors.split_columns(data)
        self.validate_row_independence(data)
        offset = read_floats(data[self.offset], "offset") if self.offset in data else None
        return self.build_matrix(data), offset

    def validate_row_independence(self, data: ColumnsByName) -> None:
        expressions, terms = self.row_dependent, self.spec.formula
        # A dependence such as `x.fillna(x.mean())` may be detectable only in the new rows.
        if not expressions and any(map(factors.is_computed_factor, get_factors(terms))):
            frame = self._build_frame(data)
            expressions = factors.find_row_dependent_factors(terms, frame, self._evaluator)
        if expressions:
            raise ValueError(
                f"The value of {', '.join(expressions)} in a row depends on the other rows, so it "
                "cannot be evaluated for new rows or for marginal effects. Use center() or scale(),"
                " which store the statistics of the fitted rows, or compute the column beforehand."
            )

    def has_discontinuity(self, data: ColumnsByName, name: str) -> bool:
        frame = self._build_frame(data)
        return factors.has_discontinuity(self.spec.formula, frame, self._evaluator, name)

    def sort_levels(self, name: str, levels: list[Any]) -> list[Any]:
        """Sort the `levels` of column `name` in its factor's encoding order, reference first."""
        for factor in filter(factors.is_computed_factor, get_factors(self.spec.formula)):
            encoding = self.spec.encoder_state.get(factor.expr, (None, {}))[1].get("contrasts")
            if encoding and find_used_columns([factor], self.columns) == [name]:
                order = list(encoding.levels)
                if isinstance(encoding.contrasts, TreatmentContrasts):
                    order.insert(0, encoding.contrasts.get_drop_field(order, reduced_rank=False))
                frame = pd.DataFrame({name: self._convert_column(levels, name)})
                try:
                    labels = self._evaluator(factor, frame).values
                except ValueError:  # The factor needs the column's categorical dtype.
                    continue
                ranks = [order.index(x) if x in order else len(order) for x in labels]
                return [levels[i] for i in np.argsort(ranks, kind="stable")]
        return levels

    def build_matrix(self, data: ColumnsByName) -> np.ndarray:
        """Return the design matrix without the intercept. A row with a missing value is NaN."""
        frame = self._build_frame(data)
        complete = np.ones(len(frame), bool)
        for factor in get_factors(self.spec.formula):
            complete &= ~self._evaluator(factor, frame).missing
        X = np.full((len(frame), len(self.spec.column_names)), np.nan)
        if complete.any():
            X[complete] = _build_model_matrix(self.spec, frame, self._context, complete)
        return X[:, _has_intercept(self.spec) :]

    @property
    def _context(self) -> dict[str, Any]:
        modules = {name: importlib.import_module(path) for name, path in self.modules.items()}
        return factors.SCALINGS | self.variables | modules

    @property
    def _evaluator(self) -> factors.Evaluator:
        return partial(factors.evaluate_factor, self._context, self.spec.transform_state)

    def _build_frame(self, data: ColumnsByName) -> pd.DataFrame:
        columns.require_columns(data, self.columns)
        series = {name: self._convert_column(data[name], name) for name in self.columns}
        return pd.DataFrame(series, range(_count_rows(data)))

    def _convert_column(self, values: Any, name: str) -> pd.Series:
        column = factors.convert_to_pandas(values, name, categories := self.categories.get(name))
        if categories is None and column.dtype.kind != "b":
            return pd.Series(read_floats(column, f"Column {name!r}"))
        if categories is not None and (unseen := set(column.dropna()) - set(categories)):
            raise ValueError(
                f"{name!r} holds categories that the fit has not seen: "
                f"{sorted(map(str, unseen))}. The fitted categories are {categories}."
            )
        return column


class FormulaData(NamedTuple):
    reader: FormulaReader
    data: ModelData  # The fitted arrays, without a batch axis. An omitted argument is None.
    variables: FormulaVariables
    intercept: bool
    dropped_count: int
    grouping: Grouping | None
    group_indices: np.ndarray


def apply_formula(
    formula: str, data: Any, scope: Mapping[str, Any], options: dict[str, Any], by: Any
) -> FormulaData:
    """Evaluate the factors on all the rows, and then drop the incomplete rows, as R does.

    `options` has the arguments `weights`, `offset` and `cluster`, in that order.
    """
    inputs = {"data": columns.join_series(data), **options}
    data = factors.split_columns(inputs["data"])
    validate_alignment(inputs)
    vectors: list[Any] = [_read_row_values(data, values, name) for name, values in options.items()]
    by = () if by is None else (by,) if isinstance(by, str) else tuple(by)
    if not all(isinstance(name, str) for name in by):
        raise TypeError("by must be the name of a column, or a list of names.")
    grouping, group_indices = find_groups(data, by) if by else (None, np.zeros(_count_rows(data)))
    reserved = [x for x in (*options.values(), *by) if isinstance(x, str)]
    outcome, terms = _parse_formula(formula, data, reserved)
    predictors = get_factors(terms)
    frame, variables = _collect_formula_inputs([outcome, *predictors], inputs, data, scope)

    context = factors.SCALINGS | variables
    y = factors.evaluate_factor(context, {}, outcome, frame)
    values = {x.expr: factors.evaluate_factor(context, {}, x, frame) for x in predictors}
    missing = [x.missing for x in (y, *values.values())]
    missing += [np.isnan(x) for x in vectors if x is not None]
    if not (complete := ~np.any(missing, axis=0) & (group_indices >= 0)).any():
        empty = [name for name in frame if len(frame) and frame[name].isna().all()]
        cause = f" The columns {empty} are empty." if empty else ""
        raise ValueError(f"There are no rows to fit without a missing value.{cause}")

    names = find_used_columns(predictors, frame.columns)
    declared = [name for name in names if factors.is_declared_categorical(name, predictors)]
    for name in set(names) - set(declared):
        factors.validate_text_column(frame[name][complete])
    levels = {key: _find_levels(x, complete, key) for key, x in values.items() if x.is_categorical}
    _validate_matrix_size(terms, values, levels, int(complete.sum()))

    encoders = {expr: (Factor.Kind.CATEGORICAL, {"categories": x}) for expr, x in levels.items()}
    spec = formulaic.ModelSpec(terms, output="numpy", na_action="ignore", encoder_state=encoders)
    design = _build_model_matrix(spec, frame, context, complete)
    spec, intercept = design.model_spec, _has_intercept(design.model_spec)
    X = read_floats(np.asarray(design)[:, intercept:], "The model matrix")
    labeled = [name for name in names if name in declared or frame[name].dtype.kind == "O"]
    categories = {name: frame[name].dropna().drop_duplicates().tolist() for name in labeled}
    offset = options["offset"] if isinstance(options["offset"], str) else None
    modules = {name: x.__name__ for name, x in variables.items() if isinstance(x, ModuleType)}
    variables = {name: x for name, x in variables.items() if name not in modules}
    evaluate = partial(factors.evaluate_factor, context, spec.transform_state)
    row_dependent = factors.find_row_dependent_factors(spec.formula, frame, evaluate)
    vectors = [None if vector is None else vector[complete] for vector in vectors]
    reader = FormulaReader(spec, names, categories, offset, variables, modules, row_dependent)
    arrays = ModelData(X, _extract_outcome(y, complete, outcome.expr), *vectors)
    copies = _copy_formula_variables(frame.loc[complete, names], categories)
    dropped_count, group_indices = int(np.sum(~complete)), group_indices[complete]
    return FormulaData(reader, arrays, copies, intercept, dropped_count, grouping, group_indices)


def _parse_formula(formula: str, data: ColumnsByName, reserved: list[str]) -> tuple[Factor, Any]:
    """Return the outcome and the right-hand side, in which `.` omits the `reserved` columns."""
    if re.search(r"\boffset\(", formula):
        raise ValueError("A formula takes no offset(). Pass offset=, an array or a column's name.")

    def parse_lhs_and_rhs(excluded: list[str]) -> tuple[Any, Any]:
        names = [name for name in data if isinstance(name, str) and name not in excluded]
        parsed = formulaic.Formula(formula, _context={"__formulaic_variables_available__": names})
        return getattr(parsed, "lhs", None), getattr(parsed, "rhs", None)

    lhs, rhs = parse_lhs_and_rhs(reserved)
    is_simple = all(isinstance(side, formulaic.SimpleFormula) for side in (lhs, rhs))
    if not is_simple or len(outcomes := get_factors(lhs)) != 1:
        raise ValueError(
            f'The formula must have one outcome, as in "y ~ x", but is {formula!r}. For counts '
            'of successes, write "I(successes / trials) ~ x" and pass weights="trials".'
        )
    if "." in formula:
        rhs = parse_lhs_and_rhs(reserved + find_used_columns(outcomes, data))[1]
    if outcomes[0] in get_factors(rhs):
        raise ValueError(f"The outcome {outcomes[0].expr} is among the predictors too.")
    return outcomes[0], rhs


def _collect_formula_inputs(
    used: list[Factor], inputs: dict[str, Any], data: ColumnsByName, scope: Mapping[str, Any]
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """Return a DataFrame of the columns that the factors `used` read, and their other variables."""
    rows, variables = _count_rows(data), factors.capture_variables(used, scope)
    variables = {name: x for name, x in variables.items() if name not in data or callable(x)}
    indexed = {name: x for name, x in variables.items() if hasattr(x, "iloc") and len(x) == rows}
    validate_alignment(inputs | {f"`{k}`" if k in inputs else k: x for k, x in indexed.items()})
    per_row = [name for name, x in variables.items() if getattr(x, "shape", ()) == (rows,)]
    data = data | {name: variables.pop(name) for name in per_row}
    columns.require_columns(data, [x.expr for x in used if not factors.is_computed_factor(x)])
    series = {}
    for name in find_used_columns(used, data):
        labels = () if factors.is_declared_categorical(name, used) else None
        series[name] = factors.convert_to_pandas(data[name], name, labels)
    return pd.DataFrame(series, range(rows)), variables


def _count_rows(data: ColumnsByName) -> int:
    return len(next(iter(data.values()), ()))


def _read_row_values(data: ColumnsByName, values: Any, name: str) -> np.ndarray | None:
    if values is None:
        return None
    read_values = columns.read_label_codes if name == "cluster" else read_floats
    if isinstance(values, str):
        columns.require_columns(data, [values])
        values, name = data[values], f"Column {values!r}"
    vector, rows = read_values(values, name), _count_rows(data)
    if vector.shape not in ((), (rows,)):
        raise ValueError(f"The data has {rows} rows, but {name} has shape {vector.shape}.")
    return np.broadcast_to(vector, rows)


def _find_levels(factor: FactorValues, complete: np.ndarray, name: str) -> list[Any]:
    values = factor.values[complete]
    if values.dtype == "category":
        return values.cat.remove_unused_categories().cat.categories.tolist()
    levels = sort_levels(values.drop_duplicates().tolist())
    if not factor.is_declared:
        columns.validate_label_case(levels, repr(name))
    return levels


def _validate_matrix_size(
    terms: Any, values: dict[str, FactorValues], levels: dict[str, list[Any]], rows: int
) -> None:
    widths = {expr: x.column_count for expr, x in values.items() if expr not in levels}
    widths |= {expr: max(len(x) - 1, 1) for expr, x in levels.items()}

    def count_one_hot_columns(term: Any) -> int:  # Counts every level, including the reference.
        return math.prod(widths.get(x.expr, 1) + (x.expr in levels) for x in term.factors)

    count = sum(math.prod(widths.get(x.expr, 1) for x in term.factors) for term in terms)
    if count > DENSE_LIMIT or rows * count > _MAX_MATRIX_SIZE:
        term = max(terms, key=count_one_hot_columns)
        raise ValueError(
            f"The term {str(term)!r} has {count_one_hot_columns(term):,} levels or columns, which "
            f"makes a model matrix of {rows:,} x {count:,}. The limits are {DENSE_LIMIT:,} columns "
            f"and {_MAX_MATRIX_SIZE:,} entries. If the term is an identifier, remove it."
        )


def _build_model_matrix(spec: Any, frame: pd.DataFrame, context: Any, complete: np.ndarray) -> Any:
    with np.errstate(all="ignore"), warnings.catch_warnings():
        # Formulaic only warns about an unknown category, and encodes it as the reference level.
        warnings.simplefilter("error", formulaic.errors.DataMismatchWarning)
        try:
            return spec.get_model_matrix(frame, context, set(np.flatnonzero(~complete).tolist()))
        except formulaic.errors.DataMismatchWarning as mismatch:
            labels = re.search("{.*}", str(mismatch))
            raise ValueError(
                "The data holds categories that the fit has not seen, or that levels= omits: "
                f"{labels and labels[0]}."
            ) from None


def _extract_outcome(y: FactorValues, complete: np.ndarray, name: str) -> Any:
    if y.is_categorical:
        levels, ordered = _find_levels(y, complete, name), getattr(y.values.dtype, "ordered", False)
        return pd.Categorical(y.values[complete].astype(object), levels, ordered)
    if y.column_count != 1:
        raise ValueError(f"The outcome {name} must be one column. Compute it beforehand.")
    return pd.Series(np.ravel(y.values) if np.ndim(y.values) > 1 else y.values)[complete]


def _copy_formula_variables(frame: pd.DataFrame, categorical: Collection[str]) -> FormulaVariables:
    """Copy the columns to NumPy arrays, whose pickles are more stable than those of pandas."""
    values, levels = {}, {}
    for name, column in frame.items():
        is_numpy = isinstance(column.dtype, np.dtype)
        values[name] = np.array(column if is_numpy else column.to_numpy(object, na_value=None))
        if column.dtype == "category":
            levels[name] = column.dropna().drop_duplicates().sort_values().tolist()
        elif name in categorical or column.dtype.kind == "b":
            levels[name] = sort_levels(column.dropna().drop_duplicates().tolist())
    return FormulaVariables(values, levels)


def _has_intercept(spec: formulaic.ModelSpec) -> bool:
    return any(term == "1" for term in spec.terms)
