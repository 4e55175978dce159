"""`fit`, `fit_formula` and `fit_many`, and the validation of their arguments."""

import inspect
import warnings
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Literal, get_args

import jax
import numpy as np

from newtonjax.glm.data import columns
from newtonjax.glm.data.columns import Labels, MatrixReader, read_floats, read_matrix
from newtonjax.glm.data.groups import GroupedData
from newtonjax.glm.data.model_data import ModelData
from newtonjax.glm.estimation.aliasing import find_pooled_aliases
from newtonjax.glm.estimation.pipeline import FitRunner
from newtonjax.glm.estimation.specification import EstimationSpec, ModelSpec, Penalty
from newtonjax.glm.inference.fit_state import DesignReader, FitMetadata, FitState
from newtonjax.glm.inference.summary import LASSO_MESSAGE, get_covariance_warning
from newtonjax.glm.result import Fit
from newtonjax.objectives.extended import Ordinal
from newtonjax.objectives.families import Binomial
from newtonjax.objectives.methods import DENSE_LIMIT
from newtonjax.objectives.registry import get_registered_families
from newtonjax.result import ConvergenceWarning
from newtonjax.runtime.host import copy_aligned
from newtonjax.util.arrays import validate_alignment

if TYPE_CHECKING:
    from newtonjax.glm.data.formula import FormulaData

Covariance = Literal["model", "hc0", "hc1", "hc3"]


def fit(
    X: Any,
    y: Any,
    family: str = "logistic",
    *,
    intercept: bool = True,
    weights: Any = None,
    offset: Any = None,
    l2: Any = 0.0,
    l1: Any = 0.0,
    firth: bool = False,
    covariance: Covariance = "model",
    cluster: Any = None,
) -> Fit:
    """Fit a generalized linear model, with standard errors and a convergence status.

    Args:
        X: The predictors: a matrix, a single column, or a numeric DataFrame.
        y: The outcomes. Classes may have any labels. A binary model predicts the last level, in
            sorted order or, for a categorical `y`, in category order. For binomial counts, pass
            the proportions as `y` and the trial counts as `weights`.
        family: `"logistic"`, `"probit"`, `"cloglog"`, `"poisson"`, `"quasipoisson"`,
            `"negative_binomial"`, `"gamma"` (log link), `"gaussian"`, `"multinomial"` or
            `"ordinal"`.
        intercept: Whether to fit an intercept.
        weights: The weight of each row. A row of weight 0 is ignored, even if it contains NaN.
        offset: A value for each row that is added to the linear predictor.
        l2: A ridge penalty `sum(l2 * coef**2) / 2`: a number, or one for each column of `X`.
            A pandas Series is matched by column name. The intercept is never penalized.
        l1: A lasso penalty `sum(l1 * abs(coef))`, given like `l2`. It disables standard errors.
        firth: Penalize by Jeffreys' prior, which keeps estimates finite under separation.
        covariance: `"model"` for the inverse of the expected information, or a sandwich estimator:
            `"hc0"`, `"hc1"` or `"hc3"`.
        cluster: A label for each row. Standard errors then allow for within-cluster correlation.

    Examples:
        >>> x, y = [0, 0, 1, 1], ["no", "yes", "no", "yes"]
        >>> fit = nj.glm.fit(x, y, weights=[14, 6, 5, 15])
        >>> print(fit.event, fit.coef.round(3), fit.std_errors.round(3))
        yes [-0.847  1.946] [0.488 0.71 ]
    """
    validate_alignment({"X": X, "y": y, "weights": weights, "offset": offset, "cluster": cluster})
    reader = MatrixReader.from_data(X)
    names = reader.names or (getattr(X, "name", None) and [X.name])
    spec = _build_model_spec(family, intercept, firth, covariance, cluster, l1)
    data = ModelData(read_matrix(X), y, weights, offset, cluster)
    return _fit_model(spec, (l2, l1), reader, names, data)


def fit_formula(
    formula: str,
    data: Any,
    family: str = "logistic",
    *,
    weights: Any = None,
    offset: Any = None,
    l2: Any = 0.0,
    l1: Any = 0.0,
    firth: bool = False,
    covariance: Covariance = "model",
    cluster: Any = None,
    by: str | list[str] | None = None,
) -> Fit:
    """Fit a model as `fit` does, from a formula and a DataFrame. Requires the `formula` extra.

    A formula is evaluated as Python code, so never take one from a source you do not trust.
    It may refer to the caller's variables and functions. A row is dropped if it lacks a value that
    the model uses. `weights`, `offset` and `cluster` may be column names.

    `by` names columns whose values form groups. The result is then a batch, as from `fit_many`,
    and its `groups` lists the keys. `fits[key]` is the fit of one group.

    Examples:
        >>> data = {"dose": ["low", "low", "high", "high"], "cured": [0, 1, 0, 1]}
        >>> fit = nj.glm.fit_formula("cured ~ dose", data, weights=[5, 15, 14, 6])
        >>> print(fit.terms, fit.coef.round(3))
        ['Intercept', 'dose[T.low]'] [-0.847  1.946]
    """
    from newtonjax.glm.data.formula import apply_formula

    caller: Any = inspect.currentframe()
    scope = caller.f_back.f_globals | dict(caller.f_back.f_locals)
    options = {"weights": weights, "offset": offset, "cluster": cluster}
    applied = apply_formula(formula, data, scope, options, by)
    spec = _build_model_spec(family, applied.intercept, firth, covariance, cluster, l1)
    names = applied.reader.spec.column_names[applied.intercept :]
    return _fit_model(spec, (l2, l1), applied.reader, names, applied.data, formula=applied)


def fit_many(
    X: Any,
    y: Any,
    family: str = "logistic",
    *,
    intercept: bool = True,
    weights: Any = None,
    offset: Any = None,
    l2: Any = 0.0,
    l1: Any = 0.0,
    firth: bool = False,
    covariance: Covariance = "model",
    cluster: Any = None,
    progress: bool | None = None,
) -> Fit:
    """Fit a batch, with a leading axis on any of `X`, `y`, `weights`, `offset` and `cluster`.

    Each field of the result has that batch axis, and `fits[i]` is one fit. A fit with invalid data
    gets a failure status, and raises no error. `progress` is as in `batch_solve`, and the other
    options are as in `fit`.

    Examples:
        >>> counts = [[14, 6, 5, 15], [14, 6, 9, 11]]
        >>> fits = nj.glm.fit_many([0, 0, 1, 1], [0, 1, 0, 1], weights=counts)
        >>> print(fits.coef[:, 1].round(3), fits.converged)
        [1.946 1.048] [ True  True]
    """
    vectors = {"y": y, "weights": weights, "offset": offset, "cluster": cluster}
    columns.validate_batch_alignment({"X": X}, vectors)
    reader = MatrixReader.from_data(X)
    spec = _build_model_spec(family, intercept, firth, covariance, cluster, l1)
    data = ModelData(read_matrix(X), y, weights, offset, cluster)
    return _fit_model(spec, (l2, l1), reader, reader.names, data, is_batch=True, progress=progress)


def _fit_model(
    spec: ModelSpec,
    penalties: tuple[Any, Any],
    reader: DesignReader,
    column_names: Any,
    arguments: ModelData,
    is_batch: bool = False,
    progress: bool | None = None,
    formula: FormulaData | None = None,
) -> Fit:
    y, labels = columns.read_response(arguments.y, spec.family)
    raw = _convert_to_batched_data(arguments._replace(y=y), is_batch)
    names = [str(name) for name in column_names or (f"x{i}" for i in range(raw.X.shape[-1]))]
    grouping, variables = (formula.grouping, formula.variables) if formula else (None, None)
    if is_single := not (is_batch or grouping):
        _validate_model_data(raw.select_element(0), names)
    y, levels = columns.encode_response(raw.y, labels, raw.weights != 0, spec.family)
    raw, has_offset = raw._replace(y=y), arguments.offset is not None
    l2 = _align_penalty(penalties[0], "l2", names, bool(column_names))
    l1 = _align_penalty(penalties[1], "l1", names, bool(column_names))
    penalty = Penalty.from_arguments(l2, l1, len(names), spec.intercept)
    model = _build_estimation_spec(spec, penalty, levels)
    if len(model.shape) == 2:
        if has_offset:
            raise ValueError("A multinomial model takes no offset.")
        raw = raw._replace(offset=np.zeros((*raw.offset.shape, model.shape[1])))
    if is_single:
        spec.family.check_outcomes(y[0], used := raw.weights[0] != 0, len(levels or ()) - 1)
        if issubclass(spec.family, Binomial) and any(np.all(y[0, used] == k) for k in (0, 1)):
            raise ValueError("The outcome has only one class.")

    get_pooled = cache(partial(find_pooled_aliases, raw, spec.intercept, penalty.unpenalized_mask))
    is_shared = not is_single and len(raw.X) == 1
    runner = FitRunner(model, is_single, progress, get_pooled if is_shared else None)
    terms, dropped = ["Intercept"] * spec.intercept + names, formula.dropped_count if formula else 0
    metadata = FitMetadata(spec, penalty, terms, levels, reader, has_offset, dropped, grouping)
    data: ModelData | GroupedData  # Copied, since the caller may modify the input arrays.
    with jax.enable_x64():
        if formula and grouping:
            data = GroupedData(raw.select_element(0).map_arrays(np.array), formula.group_indices)
            result = runner.fit_groups(data, len(grouping.keys))
        else:  # Copy `raw` after fit_batch returns, to lower the peak memory.
            result, data = runner.fit_batch(raw), raw.map_arrays(copy_aligned)
        if is_single:
            result, data = result.select_element(0), data.select_element(0)
        fit = Fit(state := FitState(metadata, result, data, variables))
    if not np.all(fit.converged):
        warnings.warn(fit.message, ConvergenceWarning, stacklevel=3)
    if message := get_covariance_warning(state):
        warnings.warn(message, stacklevel=3)
    return fit


def _build_model_spec(
    name: str, intercept: bool, firth: bool, covariance: str, cluster: Any, l1: Any
) -> ModelSpec:
    families, kind = get_registered_families(), str(covariance).lower()
    if not isinstance(name, str) or name not in families:
        raise ValueError(f"Unknown family {name!r}. Known names: {', '.join(families)}.")
    if kind not in get_args(Covariance):
        raise ValueError(f'covariance must be "model", "hc0", "hc1" or "hc3", not {covariance!r}.')
    family, clustered, lasso = families[name], cluster is not None, read_floats(l1, "l1").any()
    robust, correction = kind != "model" or clustered, 0 if kind == "model" else int(kind[2:])
    intercept = bool(intercept) or family is Ordinal  # The first cutpoint acts as the intercept.
    spec = ModelSpec(family, intercept, bool(firth), bool(lasso), robust, clustered, correction)
    if firth and not family.saturates:
        raise ValueError(f"firth=True has no effect on a {name} model, which cannot separate.")
    if firth and (spec.extended or family.has_dispersion):
        raise ValueError(f"firth=True is not defined for a {name} model. Use l2 > 0.")
    if firth and lasso:
        raise ValueError("firth=True and l1 do not combine. l1 alone keeps the estimates finite.")
    if robust and lasso:
        raise ValueError(f"covariance and cluster have no effect with l1. {LASSO_MESSAGE}")
    if correction == 3 and (clustered or family.has_classes):
        unit = "a cluster" if clustered else f"a row of a {name} model"
        raise ValueError(f'"hc3" needs one leverage per unit, but {unit} has several. Use "hc1".')
    return spec


def _build_estimation_spec(spec: ModelSpec, penalty: Penalty, levels: Labels) -> EstimationSpec:
    shape, ancillary_count = penalty.l2.shape, 0
    if spec.extended:  # Subtract 1 for an ordinal family: its first cutpoint is the intercept.
        ancillary_count = len(spec.extended.names(levels)) - spec.family.has_classes
    elif levels and spec.family.has_classes:
        shape += (len(levels) - 1,)
    if not 0 < (size := np.prod(shape) + ancillary_count) <= DENSE_LIMIT:
        raise ValueError(f"A model needs 1 to {DENSE_LIMIT:,} coefficients, not {size:,}.")
    return EstimationSpec(spec, penalty, shape, ancillary_count)


def _convert_to_batched_data(arguments: ModelData, is_batch: bool) -> ModelData:
    X, y, weights, offset, cluster = arguments
    if X.ndim not in (2, 2 + is_batch):
        raise ValueError(f"X must be a matrix, or a stack of them for fit_many, not {X.shape}.")
    if not (rows := X.shape[-2]):
        raise ValueError("There are no rows to fit.")

    def read_vector(values: Any, name: str) -> np.ndarray:
        array = read_floats(values, name)
        array = array[:, 0] if array.shape == (rows, 1) else array
        array = np.full(rows, array) if array.ndim == 0 and name != "y" else array
        if array.shape[-1:] != (rows,) or array.ndim > 1 + is_batch:
            hint = " The first axis indexes the fits." * is_batch
            raise ValueError(f"X has {rows} rows, but {name} has shape {array.shape}.{hint}")
        return np.atleast_2d(array)

    y, weights = read_vector(y, "y"), read_vector(1.0 if weights is None else weights, "weights")
    offset = read_vector(0.0 if offset is None else offset, "offset")
    if cluster is not None:
        cluster = read_vector(columns.read_label_codes(cluster, "cluster"), "cluster")
    data = ModelData(X if X.ndim == 3 else X[None], y, weights, offset, cluster)
    sizes = {name: len(x) for name, x in data._asdict().items() if x is not None}
    if 0 in sizes.values() or len(set(sizes.values()) - {1}) > 1:
        raise ValueError(f"The arguments must have equally many fits, at least 1, not {sizes}.")
    return data


def _align_penalty(values: Any, name: str, terms: list[str], has_names: bool) -> Any:
    """Order the Series `values` by the labels `terms` or, if not `has_names`, also by 0, 1, ..."""
    if not hasattr(values, "iloc"):
        return values
    labels = [str(label) for label in values.index]
    for expected in [terms] if has_names else [terms, [str(i) for i in range(len(terms))]]:
        if sorted(labels) == sorted(expected):
            return values.iloc[[labels.index(label) for label in expected]]
    raise ValueError(
        f"The index of {name} is {labels}, but the columns other than the intercept are {terms}. "
        f"Use those labels, or pass {name}.to_numpy() to pair them by position."
    )


def _validate_model_data(data: ModelData, names: list[str]) -> None:
    used, vectors = data.weights != 0, np.column_stack([data.weights, data.y, data.offset])
    _validate_finite_values(vectors, used, ["weights", "y", "offset"])
    _validate_finite_values(data.X, used, [f"Column {name!r}" for name in names])
    if np.any(data.weights < 0):
        raise ValueError(f"weights must not be negative, but the minimum is {data.weights.min()}.")
    if not used.any():
        raise ValueError("There are no rows to fit: every weight is 0.")
    if data.clusters is not None:
        _validate_finite_values(data.clusters[:, None], used, ["cluster"])
        if np.ptp(data.clusters[used]) == 0:
            raise ValueError("All the rows are in one cluster, but cluster= needs at least two.")


def _validate_finite_values(values: np.ndarray, used: np.ndarray, column_names: list[str]) -> None:
    if np.isfinite(values).all():
        return
    for row, column in np.argwhere(~np.isfinite(values) & used[:, None])[:1]:
        if np.isinf(values[row, column]):
            raise ValueError(f"{column_names[column]} has an infinite value in row {row}.")
        raise ValueError(
            f"{column_names[column]} has a missing or undefined value in row {row}. Fix that row, "
            "or give it weight 0. fit_formula drops missing values, but not undefined results."
        )
