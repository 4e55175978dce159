"""The public results of a regression, their pickle format, and the likelihood-ratio test.

A stored fit consists of dictionaries of built-in types, arrays, the family and a formula. The keys
are the field names of the internal records. To rename a field, increase `migration.FORMAT_VERSION`
and convert the older format in `migration.upgrade_state`.
"""

from collections.abc import Iterator
from typing import Any, Literal

import jax
import numpy as np

from newtonjax.glm.data.columns import FormulaVariables, MatrixReader
from newtonjax.glm.data.groups import GroupedData, Grouping
from newtonjax.glm.data.model_data import ModelData
from newtonjax.glm.estimation.aliasing import LinearDependencies
from newtonjax.glm.estimation.pipeline import EstimationResult
from newtonjax.glm.estimation.solve import Estimate
from newtonjax.glm.estimation.specification import ModelSpec, Penalty
from newtonjax.glm.inference import prediction, summary
from newtonjax.glm.inference.fit_state import EstimateTable, FitMetadata, FitState
from newtonjax.glm.inference.likelihood_ratio import LikelihoodRatio, compute_likelihood_ratio
from newtonjax.glm.inference.marginal_effects import compute_marginal_effects
from newtonjax.glm.inference.profile import compute_profile_intervals
from newtonjax.migration import FORMAT_VERSION, upgrade_state
from newtonjax.result import Status
from newtonjax.util.text import Verbatim


class Fit:
    """A fitted regression. From `fit_many` or `by=`, each array has a leading batch axis.

    Attributes:
        terms: The names of the coefficients, with the intercept first. An ordinal model has
            cutpoints and no intercept.
        levels: The outcome's classes, or None. `event` is the class that a binary model predicts.
        coef: The estimated coefficients; NaN for a term that is aliased or has no finite estimate.
            A multinomial model has a row for each class except the reference (first) class.
        std_errors: The standard errors, shaped like `coef`, as are `statistics` and `p_values`. A
            robust standard error is NaN if too few clusters or rows determine its coefficient.
        covariance: The covariance matrix of the flattened `coef`.
        ancillary: The likelihood's other parameters by name, such as `"theta"` or the cutpoints.
            `ancillary_errors` has their standard errors.
        log_likelihood: The unpenalized log-likelihood, with constant terms, as in R. `deviance`,
            `null_deviance`, `aic`, `dispersion` and `df_residual` also follow R's definitions.
        n_used: The number of rows of positive weight. `n_dropped` counts the incomplete rows.
        status: A `Status` code. `converged` is `status == Status.CONVERGED`.
        aliased: The omitted terms, which are linear combinations of earlier terms. With `by=` or a
            shared `X`, also the terms collinear with an omitted term only on this fit's rows.
        separated: The terms that cause separation.
        groups: With `by=`, the key of each fit; otherwise None.
    """

    def __init__(self, state: FitState):
        self._state, metadata, table = state, state.metadata, state.coefficients
        self.terms, self.levels, self.event = table.terms, metadata.levels, metadata.event_level
        self.n_used, self.n_dropped = state.result.n_used, metadata.dropped_count
        self.groups = metadata.grouping and metadata.grouping.keys
        self.status, self.converged = state.status, state.status == Status.CONVERGED
        self.aliased = state.get_term_names(state.nonestimable)
        self.separated = state.get_term_names(state.result.separating)
        self.coef, self.std_errors = table.values, table.std_errors
        self.statistics, self.p_values = table.statistics, table.p_values
        self.covariance, self.df_residual = state.covariance, state.df_residual
        self.ancillary, self.ancillary_errors = state.ancillary
        values = state.statistics
        self.deviance, self.null_deviance = values["deviance"], values["null_deviance"]
        self.log_likelihood, self.aic = values["log_likelihood"], values["aic"]
        self.dispersion = values["dispersion"]

    @property
    def message(self) -> str:
        """A description of `status`, with a suggested remedy if the fit failed."""
        return summary.format_fit_message(self._state)

    def conf_int(
        self, level: float = 0.95, method: Literal["wald", "profile"] = "wald"
    ) -> np.ndarray:
        """Return confidence intervals at `level`, with shape `(*coef.shape, 2)`.

        `method="profile"` inverts the (penalized) likelihood-ratio test, as R's `confint` does.
        """
        if method not in ("wald", "profile"):
            raise ValueError(f'method must be "wald" or "profile", not {method!r}.')
        if self._state.spec.lasso:
            raise ValueError(summary.LASSO_MESSAGE)
        if method == "wald":
            return self._state.coefficients.compute_intervals(level)
        with jax.enable_x64():
            return compute_profile_intervals(self._state, level)

    def predict(
        self, data: Any = None, *, offset: Any = None, interval: float | None = None
    ) -> Any:
        """Return each row's expected outcome; with several classes, each class's probability.

        Args:
            data: New rows, of the same type as in the fit. A DataFrame's columns are matched by
                name. By default, the fitted rows. With `by=`, each row uses its own group's fit.
                A row that is not estimable, because of aliased terms, gets NaN.
            offset: Each row's offset. Required with `data` if the fit's offset was an array.
            interval: A confidence level such as 0.95. The result is then a `Prediction`.
        """
        return prediction.predict_outcomes(self._state, data, offset, interval)

    def residuals(
        self, kind: Literal["response", "pearson", "deviance"] = "deviance"
    ) -> np.ndarray:
        """Return each row's residual of type `kind`, which must be "response" if multiclass."""
        with jax.enable_x64():
            return prediction.compute_residuals(self._state, kind)

    def margins(self) -> Margins:
        """Return each variable's average marginal effect, including transforms and interactions.

        The effect is a derivative or, for a category, a contrast with the reference level.
        """
        with jax.enable_x64():
            return Margins(self._state.drop_data(), compute_marginal_effects(self._state))

    def without_data(self) -> Fit:
        """Return a copy without the fitted rows. It supports `summary` and `predict(data)`."""
        return Fit(self._state.drop_data())

    def summary(self, level: float = 0.95) -> str:
        """Return a text table of coefficients, their intervals at `level` and fit statistics."""
        return summary.format_summary(self._state, level)

    def to_frame(self, level: float = 0.95) -> Any:
        """Return a pandas DataFrame of each fit's coefficients, with intervals at `level`."""
        return summary.build_result_frame(self._state, self._state.coefficients, "coef", level)

    def __getitem__(self, key: Any) -> Fit:
        """Return one fit of a batch. `key` is an index (`fit_many`) or a group key (`by=`)."""
        indices, grouping = self._get_batch_indices(), self._state.metadata.grouping
        index = grouping.get_index(key) if grouping else indices[key]
        return Fit(self._state.select_element(index))

    def __iter__(self) -> Iterator[Fit]:
        return map(Fit, map(self._state.select_element, self._get_batch_indices()))

    def _get_batch_indices(self) -> range:
        if not self._state.batch_shape:
            raise TypeError("Only the result of fit_many or of by= is a batch of fits.")
        return range(len(self.status))

    def __repr__(self) -> str:
        if self._state.batch_shape:
            return f"Fit({np.sum(self.converged)} of {len(self.status)} fits converged)"
        return f"Fit({self.status.name}, {len(self.terms)} terms, {self.n_used} rows)"

    def __getstate__(self) -> dict[str, Any]:
        return _serialize_fit(self._state)

    def __setstate__(self, stored: dict[str, Any]) -> None:
        Fit.__init__(self, _deserialize_fit(upgrade_state("Fit", stored)))


class Margins:
    """Average marginal effects: derivatives or contrasts of the mean, averaged over fitted rows.

    Attributes:
        terms: The variable names. A categorical variable has a term per non-reference level.
        effects: The effect of each term. A multiclass outcome has a row for each class, and
            a batch has a leading batch axis.
        std_errors: The standard errors, shaped like `effects`, as are `statistics` and `p_values`.
    """

    def __init__(self, state: FitState, table: EstimateTable):
        self._state, self._table = state, table
        self.terms, self.effects, self.std_errors = table.terms, table.values, table.std_errors
        self.statistics, self.p_values = table.statistics, table.p_values

    def conf_int(self, level: float = 0.95) -> np.ndarray:
        """Return Wald confidence intervals at `level`, with shape `(*effects.shape, 2)`."""
        return self._table.compute_intervals(level)

    def summary(self, level: float = 0.95) -> str:
        """Return a text table of the marginal effects, with confidence intervals at `level`."""
        if self._state.batch_shape:
            return Verbatim(f"Marginal effects of {len(self.effects)} fits. Use to_frame().")
        lines = summary.format_table_lines(self._state, self._table, level, {}, {})
        notes = [summary.LASSO_MESSAGE] * self._state.spec.lasso
        return Verbatim("\n".join(["Average marginal effects", *lines, *notes]))

    def to_frame(self, level: float = 0.95) -> Any:
        """Return a pandas DataFrame of each fit's marginal effects, with intervals at `level`."""
        return summary.build_result_frame(self._state, self._table, "effect", level)

    def __repr__(self) -> str:
        return self.summary()

    def __getstate__(self) -> dict[str, Any]:
        return _serialize_fit(self._state) | {"margins": self._table._asdict()}

    def __setstate__(self, stored: dict[str, Any]) -> None:
        stored = upgrade_state("Margins", stored)
        state = _deserialize_fit(stored)
        Margins.__init__(self, state, EstimateTable(**stored["margins"]))


def lr_test(small: Fit, big: Fit) -> LikelihoodRatio:
    """Run a likelihood-ratio test of `small` against `big`, nested fits of the same rows.

    The statistic is twice the increase in log-likelihood or, if the family has a dispersion, the
    decrease in deviance divided by the dispersion of `big`, as in R. Batches are tested pairwise.

    Poisson against negative binomial tests theta at the boundary of its range, so the p-value is
    that of an equal mixture of χ² with `df - 1` and `df` degrees of freedom (Self and Liang, 1987).

    Examples:
        >>> data = {"dose": [0, 0, 1, 1], "cured": [0, 1, 0, 1], "n": [14, 6, 5, 15]}
        >>> fits = [nj.glm.fit_formula(x, data, weights="n") for x in ("cured ~ 1", "cured ~ dose")]
        >>> statistic, df, p_value = nj.glm.lr_test(*fits)
        >>> print(f"{statistic:.3f} {df} {p_value:.4f}")
        8.424 1 0.0037
    """
    return compute_likelihood_ratio(small._state, big._state)


def _serialize_fit(state: FitState) -> dict[str, Any]:
    metadata, grouping = state.metadata, state.metadata.grouping
    data, group_indices = state.data if isinstance(state.data, GroupedData) else (state.data, None)
    return metadata._asdict() | {
        "format_version": FORMAT_VERSION,
        "spec": dict(vars(metadata.spec)),
        "penalty": metadata.penalty._asdict(),
        "reader": dict(vars(metadata.reader)),
        "grouping": grouping and {"columns": grouping.columns, "keys": grouping.keys},
        "result": state.result._asdict() | {"estimate": state.result.estimate._asdict()},
        "data": data and data._asdict(),
        "group_indices": group_indices,
        "variables": state.variables and state.variables._asdict(),
        "dependencies": {index: x._asdict() for index, x in state.stored_dependencies.items()},
    }


def _deserialize_fit(stored: dict[str, Any]) -> FitState:
    def build_record(cls: Any, key: str) -> Any:
        return stored[key] and cls(**stored[key])

    reader_class: Any = MatrixReader
    if "spec" in stored["reader"]:  # Import the optional `formula` extra only if used.
        from newtonjax.glm.data.formula import FormulaReader as reader_class

    metadata = FitMetadata._make(stored[name] for name in FitMetadata._fields)._replace(
        spec=build_record(ModelSpec, "spec"),
        penalty=build_record(Penalty, "penalty"),
        reader=build_record(reader_class, "reader"),
        grouping=build_record(Grouping, "grouping"),
    )
    estimate = Estimate(**stored["result"]["estimate"])
    result = EstimationResult(**stored["result"] | {"estimate": estimate})
    data, group_indices = build_record(ModelData, "data"), stored["group_indices"]
    data = data if group_indices is None else GroupedData(data, group_indices)
    dependencies = {index: LinearDependencies(**x) for index, x in stored["dependencies"].items()}
    variables = build_record(FormulaVariables, "variables")
    return FitState(metadata, result, data, variables, dependencies)
