"""Evaluation of a formula's factors, and tests for row dependence and discontinuities."""

import ast
import numbers
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from newtonjax.glm.data.columns import Column, ColumnsByName, wrap_dataframe
from newtonjax.util.environment import require_extra

with require_extra("formula"):
    import pandas as pd
    from formulaic.materializers import PandasMaterializer
    from formulaic.parser.types import Factor
    from formulaic.transforms import TRANSFORMS, stateful_transform
    from formulaic.utils.stateful_transforms import stateful_eval

_MISSING_VALUE_CALL = re.compile(r"\b(fillna|isna|isnull|notna|notnull|isnan|nan_to_num)\(")
# Matches a number in any locale, with an optional currency sign, percent sign, `<` or `>`.
_NUMBER = re.compile(r"[\s<>$€£(]*[-+−]?[\s$€£]*[.,]?\d[\d.,'’\s]*([eE][-+]?\d+)?[%$€£)]*\s*")
_MAX_SAMPLE_SIZE = 2000  # Rows sampled for the row-dependence test, to bound its cost.
_MIN_TOLERANCE = 1e-11  # Minimum relative tolerance; `@` on a row subset may round differently.
_TOLERANCE_EPSILONS = 100  # Relative tolerance in machine epsilons, for low-precision factors.

_GRID_SIZE = 128  # The discontinuity test uses this many uniform points and this many quantiles.
# The discontinuity test varies one column, and fixes the others at up to this many distinct rows.
_MAX_BASE_ROWS = 8
_SUBDIVISIONS = 8
_SUBDIVISION_STEPS = 11  # Subdivisions that shrink a grid cell to 1e-12 of the column's range.
# Width ratio of the wide to the narrow interval in `_has_jump_in_grid`. At a discontinuity, a term
# changes equally over both intervals, whereas a continuous term changes less over the narrow one.
_WIDENING = 64
_MIN_JUMP = 1e-9  # A jump below this fraction of the term's maximum may be rounding error.


def get_factors(terms: Iterable[Any]) -> list[Factor]:
    factors = (factor for term in terms for factor in term.factors)
    return list(dict.fromkeys(x for x in factors if x.eval_method.value != "literal"))


def is_computed_factor(factor: Factor) -> bool:
    return factor.eval_method.value == "python"


def _find_referenced_names(factor: Factor) -> tuple[set[str], set[str]]:
    """Return the names of the variables that `factor` reads, and of the functions it calls."""
    if not is_computed_factor(factor):
        return {factor.expr}, set()
    nodes = list(ast.walk(ast.parse(re.sub("`.*?`", "0", factor.expr))))
    called = [x.func for x in nodes if isinstance(x, ast.Call) and isinstance(x.func, ast.Name)]
    read = {node.id for node in nodes if isinstance(node, ast.Name) and node not in called}
    read |= {a or b for a, b in re.findall(r"""`(.*?)`|Q\(['"](.*?)['"]\)""", factor.expr)}
    return read, {node.id for node in called}


def find_used_columns(factors: Iterable[Factor], columns: Iterable[Any]) -> list[str]:
    names = set().union(*(_find_referenced_names(factor)[0] for factor in factors))
    return [name for name in columns if name in names]


def is_declared_categorical(name: str, factors: list[Factor]) -> bool:
    call = re.compile(rf"""C\((Q\(['"]|`)?{re.escape(name)}['"`]?[,)]""")
    return any(call.match(factor.expr) for factor in factors)


def capture_variables(factors: list[Factor], scope: Mapping[str, Any]) -> dict[str, Any]:
    return {  # A built-in transform takes priority over a module or function of the same name.
        name: scope[name]
        for read, called in map(_find_referenced_names, factors)
        for name in (read | called) & scope.keys()
        if name not in TRANSFORMS or not (isinstance(scope[name], ModuleType) or name in called)
    }


def _ignore_missing_values(transform: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a scaling transform to compute its statistics without the NaN rows, as R does."""

    @stateful_transform
    def apply_transform(data: Any, *args: Any, _state: Any = None, **options: Any) -> Any:
        data = np.asarray(data, float)
        if not _state:
            is_present = ~np.isnan(data.reshape(len(data), -1)).any(axis=1)
            transform(data[is_present], *args, _state=_state, **options)
        return transform(data, *args, _state=_state, **options)

    return apply_transform


SCALINGS = {x: _ignore_missing_values(TRANSFORMS[x]) for x in ("scale", "center", "standardize")}


class FactorValues(NamedTuple):
    values: Any  # A pandas Series if `is_categorical`.
    is_categorical: bool
    is_declared: bool  # Whether `C()` or the dtype declares the factor categorical.
    missing: np.ndarray

    @property
    def column_count(self) -> int:
        values = self.values
        return len(values) if isinstance(values, dict) else int(np.prod(np.shape(values)[1:]))

    def to_matrix(self) -> np.ndarray:
        values = self.values
        if self.is_categorical:
            return values.astype(object).to_numpy(na_value=None)[:, None]
        columns = values.values() if isinstance(values, dict) else [values]
        arrays = (x.to_numpy(float, na_value=np.nan) if hasattr(x, "isna") else x for x in columns)
        return np.column_stack([np.atleast_1d(x) for x in arrays])


type Evaluator = Callable[[Factor, pd.DataFrame], FactorValues]


def evaluate_factor(context: Any, state: Any, factor: Factor, frame: pd.DataFrame) -> FactorValues:
    """Evaluate `factor`. A row is missing if an input column or a computed category is missing.

    An undefined number, such as log(-1), does not count as missing, and later raises an error.
    """
    if is_computed_factor(factor):
        environment = PandasMaterializer(frame, context).layered_context
        try:
            with np.errstate(all="ignore"):
                values = stateful_eval(factor.expr, environment, None, state, None)
        except Exception as error:
            raise ValueError(f"The formula's {factor.expr} fails: {error!r}.") from error
    else:
        values = frame[factor.expr]
    metadata = getattr(values, "__formulaic_metadata__", None)
    values = getattr(values, "__wrapped__", values)
    dtype = values.dtype if isinstance(values, (pd.Series, pd.Categorical)) else float
    is_declared = bool(dtype == "category" or (metadata and metadata.kind.value == "categorical"))

    missing = np.zeros(len(frame), bool)
    if not _MISSING_VALUE_CALL.search(factor.expr):
        for name in find_used_columns([factor], frame.columns):
            missing |= frame[name].isna().to_numpy()
    if is_categorical := is_declared or dtype in ("object", "str"):
        values = pd.Series(values)
        missing |= values.isna().to_numpy()
    return FactorValues(values, is_categorical, is_declared, missing)


def split_columns(data: Any) -> ColumnsByName:
    frame: Any = wrap_dataframe(data)
    frame = wrap_dataframe(pd.DataFrame(data)) if frame is None else frame
    return {name: frame.get_column(name) for name in frame.columns}


def convert_to_pandas(values: Any, name: str, labels: Collection[Any] | None = None) -> pd.Series:
    """Convert `values` to a Series. If `labels` is None, cast integers to float against overflow.

    `labels` has the fitted categories, or is empty for a column that is declared categorical.
    """
    column = Column.from_values(values)
    values, missing, levels, ordered = column
    if levels is not None or column.is_text:
        codes, labels = column.encode_labels(labels or ())
        categorical = pd.Series(pd.Categorical.from_codes(codes, labels, ordered))
        return categorical if levels is not None else categorical.astype(object)
    if values.dtype.kind == "O":
        present = pd.Series(values[~missing]).infer_objects()
        values = np.zeros(len(values), present.dtype)
        values[~missing] = present
    kind = values.dtype.kind
    if kind == "b" or (kind in "iu" and labels is not None):
        series = pd.Series(values)
        return series.convert_dtypes().mask(missing) if missing.any() else series
    if kind in "Mm" and labels is None:
        raise TypeError(f"Column {name!r} holds times. Convert them to numbers, such as days.")
    if kind in "iuf" or all(isinstance(x, numbers.Number) for x in values[~missing]):
        return pd.Series(Column(values, missing).to_floats(f"Column {name!r}"))
    return pd.Series(values).astype(object).mask(missing)


def validate_text_column(column: pd.Series) -> None:
    """Raise `ValueError` if most rows or most distinct values of a text column are numbers."""
    if column.dtype != object:
        return
    counts = column.dropna().astype(str).value_counts()
    is_number = np.array([bool(_NUMBER.fullmatch(text)) for text in counts.index], bool)
    if 2 * is_number.sum() > len(counts) or 2 * counts[is_number].sum() > counts.sum():
        unparsable = counts.index[pd.isna(pd.to_numeric(counts.index, errors="coerce"))]
        example = unparsable.append(counts.index)[0]
        raise ValueError(
            f"Column {column.name!r} looks numeric but holds text, such as {example!r}. Convert "
            "it, as with decimal= or na_values= in read_csv. For categories, wrap it in C()."
        )


def find_row_dependent_factors(terms: Any, frame: pd.DataFrame, evaluate: Evaluator) -> list[str]:
    """Return the factors, such as `x - x.mean()`, whose value in a row depends on other rows."""
    computed = filter(is_computed_factor, get_factors(terms) if len(frame) > 1 else ())
    return [factor.expr for factor in computed if _is_row_dependent(factor, frame, evaluate)]


def _is_row_dependent(factor: Factor, frame: pd.DataFrame, evaluate: Evaluator) -> bool:
    frame = frame[find_used_columns([factor], frame.columns)]
    values = evaluate(factor, frame)
    expected = values.to_matrix()
    for rows in _generate_row_subsets(frame, values.missing):
        try:
            actual = evaluate(factor, frame.take(rows).reset_index(drop=True))
        except ValueError:
            if len(rows) > 1:
                return True
            continue  # An elementwise function may still fail on an array of length 1.
        if not _is_within_tolerance(actual.to_matrix(), expected[rows]):
            return True
    return False


def _generate_row_subsets(frame: pd.DataFrame, missing: np.ndarray) -> Iterator[np.ndarray]:
    """Yield subsets of row indices whose column statistics differ most from those of `frame`."""
    if not (present := np.flatnonzero(~missing)).size:
        return
    sample = present[:: -(-len(present) // _MAX_SAMPLE_SIZE)]
    single_rows = {present[0], present[-1]}
    yield sample[:0:-1] if len(sample) > 1 else sample
    for _, column in frame.items():
        single_rows.update(np.flatnonzero(column.isna().to_numpy() & ~missing)[:1])
        if column.dtype.kind == "f" and not np.isnan(values := column.to_numpy()[present]).all():
            single_rows.update(present[[np.nanargmin(values), np.nanargmax(values)]])
            ordered = sample[np.argsort(column.to_numpy()[sample])]
            yield from np.array_split(ordered, min(len(ordered), 2))
    yield from np.array(sorted(single_rows))[:, None]


def _is_within_tolerance(actual: np.ndarray, expected: np.ndarray) -> bool:
    if actual.shape != expected.shape or expected.dtype.kind != "f" or actual.dtype.kind != "f":
        return np.array_equal(actual, expected)
    tolerance = max(_MIN_TOLERANCE, _TOLERANCE_EPSILONS * np.finfo(expected.dtype).eps)
    scale = np.max(abs(expected), where=np.isfinite(expected), initial=0)
    return np.allclose(actual, expected, rtol=0, atol=tolerance * scale, equal_nan=True)


def has_discontinuity(terms: Any, frame: pd.DataFrame, evaluate: Evaluator, name: str) -> bool:
    """Return whether a term is discontinuous within the range of the column `name`.

    The factors of a term are multiplied first, because `I(x > 1):I(x - 1)` is continuous.
    """
    products = {tuple(x for x in get_factors([t]) if find_used_columns([x], [name])) for t in terms}
    for product in (x for x in products if any(map(is_computed_factor, x))):
        columns = frame.loc[np.isfinite(frame[name]), find_used_columns(product, frame.columns)]
        if _has_jump_in_range(partial(_evaluate_interaction, product, evaluate), columns, name):
            return True
    return False


def _evaluate_interaction(factors: Any, evaluate: Evaluator, frame: pd.DataFrame) -> np.ndarray:
    """Return a scalar per row that is discontinuous wherever the product of `factors` is."""
    result = np.ones(len(frame))
    for factor in factors:
        values = evaluate(factor, frame.reset_index(drop=True))
        if values.is_categorical:
            result *= 1 + values.values.factorize()[0]
            continue
        matrix = values.to_matrix().astype(float)
        matrix[np.isinf(matrix)] = np.nan
        scales = np.fmax.reduce(abs(matrix), axis=0, initial=np.finfo(float).tiny)
        # Weight column j by sqrt(2 + j), so jumps do not cancel if the columns sum to a constant.
        result *= matrix / scales @ np.sqrt(2 + np.arange(len(scales)))
    return result


def _has_jump_in_range(evaluate: Callable[..., Any], frame: pd.DataFrame, name: str) -> bool:
    x = frame[name].to_numpy()
    if not len(x) or (low := x.min()) == (high := x.max()):
        return False
    # Add the rows of the term's minimum and maximum, which may lie between uniform grid points.
    fitted = np.nan_to_num(evaluate(frame))
    extremes = [fitted.argmin(), fitted.argmax()]
    quantiles = np.quantile(x, np.linspace(0, 1, _GRID_SIZE), method="nearest")
    grid = np.unique([*np.linspace(low, high, _GRID_SIZE), *quantiles, *x[extremes]])
    base_rows = frame.take(np.r_[extremes, : len(x)]).assign(**{name: low}).drop_duplicates()
    base_rows = base_rows[:_MAX_BASE_ROWS]

    def evaluate_points(points: np.ndarray) -> np.ndarray:
        rows = base_rows.take(np.repeat(np.arange(len(base_rows)), points[0].size))
        values = np.clip(points, low, high).ravel()
        return evaluate(rows.assign(**{name: values})).reshape(points.shape)

    try:
        return _has_jump_in_grid(evaluate_points, np.tile(grid, (len(base_rows), 1)))
    except ValueError:  # The term raises within [low, high], so its continuity is unknown.
        return True


def _has_jump_in_grid(evaluate: Callable[..., np.ndarray], grid: np.ndarray) -> bool:
    """Detect a discontinuity: a change in value that persists as a grid cell is subdivided."""
    # Each grid cell is refined twice, along axis 1: copy 0 keeps the subcell with the largest
    # change, and copy 1 the subcell farthest from the median change (a small jump on a slope).
    starts, widths = (np.stack([x, x], axis=1) for x in (grid[:, :-1], np.diff(grid)))
    for _ in range(_SUBDIVISION_STEPS):
        widths = widths / _SUBDIVISIONS
        points = starts[..., None] + widths[..., None] * np.arange(_SUBDIVISIONS + 1)
        changes = np.nan_to_num(np.diff(evaluate(points)))
        changes[:, 1] -= np.median(changes[:, 1], axis=-1, keepdims=True)
        starts = np.take_along_axis(points, abs(changes).argmax(-1, keepdims=True), -1)[..., 0]

    widths = np.maximum(widths, _SUBDIVISIONS * np.spacing(abs(starts)))
    multiples = np.array([-2 * _WIDENING, -2, 0, 2, 2 * _WIDENING])
    values = evaluate(starts[..., None] + widths[..., None] * multiples)
    narrow, wide = np.ptp(values[..., 1:-1], axis=-1), np.ptp(values, axis=-1)
    threshold = _MIN_JUMP * np.fmax.reduce(abs(values), axis=None)
    return bool(np.any((narrow > wide / 2) & (narrow > threshold)))
