"""Reading and validating columns and outcomes from NumPy, pandas, polars and Arrow."""

import unicodedata
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np

from newtonjax.objectives.extended import Ordinal
from newtonjax.objectives.families import Binomial, Family
from newtonjax.util.arrays import as_real, validate_alignment

type ColumnsByName = dict[Any, Any]
type Labels = list[Any] | None

_UNKNOWN_CODE = -1.0  # Class index of an outcome label that is not a level; fails the fit.
# Maximum level count of an ordinal outcome with non-integer values, such as ratings 0.5, 1, 1.5.
_MAX_FRACTIONAL_LEVELS = 30


class Column(NamedTuple):
    values: np.ndarray  # Any shape. Entries are arbitrary where `missing` is True.
    missing: np.ndarray
    levels: list[Any] | None = None  # The categories of a categorical dtype, in their order.
    ordered: bool = False  # Whether the dtype is an ordered categorical.

    @classmethod
    def from_values(cls, values: Any) -> Column:
        if hasattr(values, "isna") and not hasattr(values, "iloc"):  # A pandas extension array.
            values = nw.dependencies.get_pandas().Series(values)
        series = nw.from_native(values, series_only=True, pass_through=True)
        if not isinstance(series, nw.Series):
            array = np.asarray(values, object if isinstance(values, (list, tuple)) else None)
            return cls(array, np.ma.getmask(values) | _is_missing(array))
        is_null = series.is_null().to_numpy()
        present = (series.drop_nulls() if is_null.any() else series).to_numpy()
        array = np.zeros(len(is_null), present.dtype)
        array[~is_null] = present
        missing = is_null | _is_missing(array)
        return cls(array, missing, _get_categories(series), nw.is_ordered_categorical(series))

    @property
    def is_text(self) -> bool:
        if self.values.dtype.kind != "O":
            return self.values.dtype.kind in "UST"
        return any(isinstance(x, (str, bytes)) for x in self.values[~self.missing].flat)

    def to_floats(self, name: str) -> np.ndarray:
        values = self.values
        if self.levels is not None or values.dtype.kind in "Mm":
            kind = "times" if self.levels is None else "categories"
            raise TypeError(f"{name} holds {kind}. Make it numeric, or use fit_formula.")
        if self.missing.any():
            values = values if values.dtype.kind in "biufc" else values.astype(object)
            values = np.where(self.missing, np.nan, values)
        return np.asarray(as_real(values, name), float)

    def encode_labels(self, known_labels: Collection[Any] = ()) -> tuple[np.ndarray, list[Any]]:
        """Return each entry's label index (-1 if missing), and the ordered labels.

        Labels with equal `normalize_label` values are merged, unless both are in `known_labels`.
        """
        items = self.values[~self.missing].tolist()
        mapping = _canonicalize_labels(dict.fromkeys([*(self.levels or ()), *items]), known_labels)
        labels = list(dict.fromkeys(mapping.values()))
        labels = labels if self.levels is not None else sort_levels(labels)
        index_by_label = {label: index for index, label in enumerate(labels)}
        codes = np.full(self.values.shape, -1)
        codes[~self.missing] = [index_by_label[mapping[item]] for item in items]
        return codes, labels


@dataclass(frozen=True)
class MatrixReader:
    """Converts a matrix or a numeric DataFrame to the design matrix, for fitting and prediction."""

    names: tuple[Any, ...] | None = None

    @classmethod
    def from_data(cls, X: Any) -> MatrixReader:
        return cls(None if (frame := wrap_dataframe(X)) is None else tuple(frame.columns))

    def read_design(self, X: Any) -> tuple[np.ndarray, None]:
        return read_matrix(X, self.names), None


class FormulaVariables(NamedTuple):
    """The fitted rows of the data columns that a formula reads."""

    values: dict[str, np.ndarray]
    levels: dict[str, list[Any]]  # Only categorical columns have an entry.

    def select_rows(self, mask: np.ndarray) -> FormulaVariables:
        return self._replace(values={name: x[mask] for name, x in self.values.items()})


def wrap_dataframe(data: Any) -> nw.DataFrame[Any] | None:
    if not nw.dependencies.is_into_dataframe(data):
        return None
    try:
        return nw.from_native(data, eager_only=True)
    except nw.exceptions.DuplicateError as error:
        raise ValueError(f"The data has columns of the same name. {error}") from None


def read_matrix(X: Any, names: Collection[Any] | None = None) -> np.ndarray:
    """Return `X` in float64. For a DataFrame, `names` selects and orders the columns."""
    if (frame := wrap_dataframe(X)) is None:
        array = read_floats(X, "X")
        return array[:, None] if array.ndim == 1 else array
    names = frame.columns if names is None else names
    require_columns(frame.columns, names)
    matrix = np.empty((len(frame), len(names)), order="F")
    for index, name in enumerate(names):
        matrix[:, index] = read_floats(frame.get_column(name), f"Column {name!r}")
    return matrix


def read_floats(values: Any, name: str) -> np.ndarray:
    if hasattr(values, "isna") or hasattr(values, "is_null"):
        return Column.from_values(values).to_floats(name)
    return np.asarray(as_real(values, name), float)


def read_label_codes(values: Any, name: str) -> np.ndarray:
    if isinstance(values, str):
        raise TypeError(f"{name} must have a label for each row. Only fit_formula takes a name.")
    codes = Column.from_values(values).encode_labels()[0]
    return np.where(codes < 0, np.nan, codes)


def join_series(data: Any) -> Any:
    """Convert a mapping that contains pandas Series to a DataFrame, aligning them by index."""
    if isinstance(data, Mapping) and any(hasattr(column, "iloc") for column in data.values()):
        return nw.dependencies.get_pandas().DataFrame(data)
    return data


def normalize_label(label: Any) -> Any:
    """Strip whitespace from a string `label`, or each string in a tuple, and normalize to NFC."""
    if isinstance(label, tuple):
        return tuple(map(normalize_label, label))
    return unicodedata.normalize("NFC", label.strip()) if isinstance(label, str) else label


def sort_levels(labels: Iterable[Any]) -> list[Any]:
    """Sort `labels` as R does: alphabetically, with case and accents only as tie-breakers."""

    def build_sort_key(label: Any) -> tuple[Any, ...]:
        if not isinstance(label, str):
            return 0, label
        return 1, unicodedata.normalize("NFKD", label).casefold(), label.swapcase()

    return sorted(labels, key=build_sort_key)


def validate_label_case(labels: Iterable[Any], name: str) -> None:
    seen: dict[str, str] = {}
    for label in (x for x in labels if isinstance(x, str)):
        if (other := seen.setdefault(normalize_label(label).casefold(), label)) != label:
            raise ValueError(
                f"{name} holds both {other!r} and {label!r}, which differ only in case. Use one "
                "spelling. If they are distinct, make the column categorical or wrap it in C()."
            )


def validate_batch_alignment(design: Mapping[str, Any], vectors: Mapping[str, Any]) -> None:
    """Raise `ValueError` if the pandas labels of `design` and `vectors` differ.

    A DataFrame in `vectors` has a row per fit, and a column per row of the design matrix.
    """
    frames = {name: x for name, x in vectors.items() if hasattr(x, "iloc") and x.ndim == 2}
    frames = {name: x for name, x in frames.items() if x.shape[1] > 1}
    validate_alignment(frames)
    validate_alignment({**design, **vectors} | {name: x.iloc[:0].T for name, x in frames.items()})


def require_columns(available: Collection[Any], names: Iterable[Any]) -> None:
    if absent := [name for name in names if name not in available]:
        raise ValueError(f"The data lacks the columns {absent}. It has {list(available)}.")


def _canonicalize_labels(labels: Collection[Any], known_labels: Collection[Any]) -> dict[Any, Any]:
    """Map each of `labels` to its equivalent in `known_labels`, or else to its NFC normal form.

    A new label that occurs in only one Unicode form keeps that form, to match a formula's literals.
    """
    text_labels = {label: normalize_label(label) for label in labels if isinstance(label, str)}
    spellings: dict[str, str] = {}
    for label, normalized in text_labels.items():
        if spellings.setdefault(normalized, label.strip()) != label.strip():
            spellings[normalized] = normalized
    spellings |= {normalize_label(label): label for label in known_labels}
    respelled = {x: spellings[key] for x, key in text_labels.items() if x not in known_labels}
    return {label: respelled.get(label, label) for label in labels}


def _is_missing(array: np.ndarray) -> np.ndarray:
    missing = np.asarray(array != array)
    return missing | (array == np.array(None)) if array.dtype.kind == "O" else missing


def _get_categories(series: nw.Series[Any]) -> list[Any] | None:
    if series.dtype not in (nw.Categorical, nw.Enum):
        return None
    # A polars Categorical has no level order, so sort the labels.
    if series.dtype == nw.Categorical and series.implementation.is_polars():
        return sort_levels(series.drop_nulls().unique().to_list())
    return series.cat.get_categories().to_list()


def read_response(y: Any, family: type[Family]) -> tuple[np.ndarray, Labels]:
    """Return `(y, None)` for a numeric `y`, or `(label indices, labels)` for a categorical one."""
    if not (issubclass(family, Binomial) or family.has_classes):
        return read_floats(y, "y"), None
    column = Column.from_values(y)
    if column.values.dtype.kind == "b":
        return column.to_floats("y"), [False, True]
    if column.levels is None and not column.is_text:
        return column.to_floats("y"), None
    codes, labels = column.encode_labels()
    if column.levels is None:
        validate_label_case(labels, "The outcome")
    is_unordered_text = column.is_text and not column.ordered
    if family is Ordinal and is_unordered_text and labels == sort_levels(labels):
        raise ValueError(
            f"The outcome's labels have no order but the alphabet's: {labels}. Make it an ordered "
            "categorical, as by pd.Categorical(y, levels, ordered=True), or use numbers."
        )
    return np.where(codes < 0, np.nan, codes), labels


def encode_response(
    y: np.ndarray, labels: Labels, used: np.ndarray, family: type[Family]
) -> tuple[np.ndarray, Labels]:
    """Return the class indices of `y`, and the levels. `y` and the row mask `used` are batched.

    A level must occur in over half of the fits, so that a mistyped label fails only its own fit.
    """
    is_binary = issubclass(family, Binomial)
    if not is_binary and not family.has_classes:
        return y, None
    seen = np.isfinite(y) & (used if len(y) > 1 else used.any(axis=0))
    if is_binary and labels is None and np.mean(np.any(seen & ((y < 0) | (y > 1)), axis=1)) <= 0.5:
        return y, [0, 1]

    ordered = np.sort(np.where(seen, y, np.nan), axis=1)
    is_first = np.isfinite(ordered) & (np.diff(ordered, axis=1, prepend=np.nan) != 0)
    values, fit_counts = np.unique(ordered[is_first], return_counts=True)
    level_count = max(2, np.sum(2 * fit_counts > len(y)))
    values = np.sort(values[np.argsort(-fit_counts, kind="stable")[:level_count]])
    if labels is None:
        levels = [int(value) if value % 1 == 0 else float(value) for value in values]
    else:
        levels = [labels[int(value)] for value in values]
    _validate_levels(levels, is_binary, family is Ordinal)
    codes = np.where(np.isin(y, values), np.searchsorted(values, y), _UNKNOWN_CODE)
    return np.where(np.isfinite(y), codes, y), levels


def _validate_levels(levels: list[Any], is_binary: bool, is_ordinal: bool) -> None:
    examples = ", ".join(map(repr, levels[:5])) + ", ..." * (len(levels) > 5)
    if len(levels) < 2:
        raise ValueError(f"The outcome has only one class: {examples or 'none is present'}.")
    if is_binary and len(levels) > 2:
        raise ValueError(
            f"The outcome has {len(levels)} distinct values ({examples}), but a binary model needs "
            'two labels, or proportions with the trials as weights. Or use family="multinomial".'
        )
    if is_ordinal and len(levels) == 2:
        raise ValueError(f'The outcome has two levels ({examples}). Use family="logistic".')
    is_scale = is_ordinal and len(levels) <= _MAX_FRACTIONAL_LEVELS
    if not is_binary and not is_scale and any(isinstance(level, float) for level in levels):
        raise ValueError(f"The outcome is continuous ({examples}), but the model needs classes.")
