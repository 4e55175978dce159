"""The immutable state of a fit, and the quantities derived from it."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jax import Array

from newtonjax.glm.data import model_data
from newtonjax.glm.data.columns import FormulaVariables
from newtonjax.glm.data.groups import GroupedData, Grouping
from newtonjax.glm.data.model_data import ModelData, build_uncentering_matrix
from newtonjax.glm.estimation.aliasing import LinearDependencies
from newtonjax.glm.estimation.pipeline import EstimationResult
from newtonjax.glm.estimation.specification import ModelSpec, Penalty
from newtonjax.objectives.extended import Ordinal
from newtonjax.objectives.families import Binomial
from newtonjax.result import Status
from newtonjax.util.intervals import compute_margin_of_error, compute_wald_p_values


class DesignReader(Protocol):
    def read_design(self, data: Any, /) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the design matrix without the intercept, and the offset in `data` or None."""


class FitMetadata(NamedTuple):
    spec: ModelSpec
    penalty: Penalty  # l2 is NaN if loaded from an old pickle that lacks the penalty weights.
    terms: list[str]
    levels: list[Any] | None
    reader: DesignReader
    has_offset: bool
    dropped_count: int
    grouping: Grouping | None

    @property
    def event_level(self) -> Any:
        return self.levels[-1] if self.levels and issubclass(self.spec.family, Binomial) else None

    @property
    def classes(self) -> list[Any] | None:
        return self.levels if self.spec.family.has_classes else None

    @property
    def class_shape(self) -> tuple[int, ...]:
        return (len(self.classes),) if self.classes else ()


class EstimateTable(NamedTuple):
    """Coefficients or marginal effects. Each array has shape ([fits,] [classes,] terms)."""

    terms: list[str]
    classes: list[Any] | None
    values: np.ndarray
    std_errors: np.ndarray
    degrees_of_freedom: np.ndarray

    @property
    def statistics(self) -> np.ndarray:
        with np.errstate(divide="ignore", invalid="ignore"):  # Standard errors may be 0.
            return self.values / self.std_errors

    @property
    def p_values(self) -> np.ndarray:
        return compute_wald_p_values(self.statistics, self.degrees_of_freedom)

    def compute_intervals(self, level: float) -> np.ndarray:
        margin = compute_margin_of_error(self.std_errors, self.degrees_of_freedom, level)
        return np.stack([self.values - margin, self.values + margin], axis=-1)


class FittedBatch(NamedTuple):
    """A subset of a batch of fits. Each array has a batch axis, of length 1 if broadcast."""

    indices: np.ndarray
    rows: np.ndarray | None  # Each group's row indices with `by=`, and otherwise None.
    data: ModelData  # The columns of X are centered by `centers`.
    centers: np.ndarray
    w: np.ndarray  # The flat parameters, or NaN for a failed fit.
    factor: np.ndarray

    @property
    def sizes(self) -> tuple[int, int]:
        return self.w.shape[1], self.data.X.shape[1]


@dataclass(frozen=True, eq=False)
class FitState:
    """The inputs and estimates of a fit. Arrays have a leading axis only for a batch of fits."""

    metadata: FitMetadata
    result: EstimationResult
    data: ModelData | GroupedData | None  # Uncentered input data; None after `drop_data`.
    variables: FormulaVariables | None = None
    stored_dependencies: dict[int, LinearDependencies] = field(default_factory=dict)

    @property
    def spec(self) -> ModelSpec:
        return self.metadata.spec

    @cached_property
    def batch_shape(self) -> tuple[int, ...]:
        return np.shape(self.result.estimate.status)

    @property
    def terms(self) -> list[str]:
        """The reported term names. An ordinal model omits the intercept, which is a cutpoint."""
        return self.metadata.terms[self.spec.family is Ordinal :]

    @cached_property
    def is_finite(self) -> Any:
        return np.equal(self.result.estimate.status, Status.CONVERGED)

    @cached_property
    def can_predict(self) -> Any:
        return self.is_finite | np.equal(self.result.estimate.status, Status.SEPARATED)

    @property
    def nonestimable(self) -> np.ndarray:
        aliased, confounded = self.result.aliased, self.result.nonestimable
        return aliased if confounded is None else aliased | confounded

    @cached_property
    def w(self) -> np.ndarray:
        """The coefficients of the centered columns, with shape (..., terms, outputs)."""
        return self.result.estimate.w.reshape(*self.batch_shape, len(self.metadata.terms), -1)

    @cached_property
    def factors(self) -> tuple[np.ndarray, np.ndarray]:
        """The covariance factor, split into its coefficient and its ancillary-parameter columns."""
        factor, (terms, outputs) = self.result.estimate.factor, self.w.shape[-2:]
        coefficients, ancillary = np.split(factor, [terms * outputs], axis=-1)
        return coefficients.reshape(*factor.shape[:-1], terms, outputs), ancillary

    @cached_property
    def _model_counts(self) -> tuple[Any, Any]:
        """The rank and the ancillary parameter count. A lasso's rank omits zero coefficients."""
        is_counted = self.w != 0 if self.spec.lasso else np.ones(self.w.shape, bool)
        rank = np.sum(is_counted & ~self.result.aliased[..., None], axis=(-1, -2))
        count = self.result.estimate.ancillary.shape[-1] if self.spec.extended else 0
        return rank, count - self._empty_level_count

    @property
    def _empty_level_count(self) -> Any:
        return 0 if self.result.empty_level_count is None else self.result.empty_level_count

    @property
    def parameter_count(self) -> Any:
        return sum(self._model_counts) + self.spec.family.has_dispersion

    @cached_property
    def df_residual(self) -> Any:
        count = self._model_counts[0] if self.spec.is_ancillary_fixed else sum(self._model_counts)
        return self.result.n_used * self.w.shape[-1] - count

    @cached_property
    def statistics(self) -> dict[str, Any]:
        mask, estimate = np.where(self.can_predict, 1, np.nan), self.result.estimate
        names = "deviance", "null_deviance", "log_likelihood", "dispersion"
        values = {name: mask * getattr(estimate, name) for name in names}
        return values | {"aic": 2 * (self.parameter_count - values["log_likelihood"])}

    @cached_property
    def status(self) -> Any:
        is_unbounded = np.isinf([*self.ancillary[0].values()]).any(axis=0)
        is_unbounded = self.is_finite & (is_unbounded | (self._empty_level_count > 0))
        status = np.where(is_unbounded, Status.UNBOUNDED, self.result.estimate.status)
        return status if self.batch_shape else Status(status.item())

    @cached_property
    def _robust_degrees_of_freedom(self) -> np.ndarray:
        values = self.result.degrees_of_freedom
        return np.full(self.result.aliased.shape, np.inf) if values is None else values[..., :-1]

    @cached_property
    def _uncentered_estimates(self) -> tuple[np.ndarray, np.ndarray]:
        """The reported coefficients, and a matrix F whose FᵀF is their covariance matrix."""
        is_unknown = self.result.infinite.reshape(self.w.shape) | self.nonestimable[..., None]
        mask = np.where(is_unknown | ~self.can_predict[..., None, None], np.nan, 1)
        uncentering = build_uncentering_matrix(self.result.centers)
        coef = self.reshape_to_coef(uncentering @ self.w * mask)
        mask = np.where(np.isnan(self._robust_degrees_of_freedom)[..., None], np.nan, mask)
        factor = uncentering[..., None, :, :] @ self.factors[0] * mask[..., None, :, :]
        shape = *factor.shape[:-2], len(self.terms) * self.w.shape[-1]
        return coef, self.reshape_to_coef(factor).reshape(shape)

    @property
    def covariance(self) -> np.ndarray:
        return self._uncentered_estimates[1].mT @ self._uncentered_estimates[1]

    @cached_property
    def coefficients(self) -> EstimateTable:
        (coef, factor), levels = self._uncentered_estimates, self.metadata.levels
        classes = levels[1:] if levels and self.spec.family.predictor_axes == 2 else None
        errors = np.linalg.norm(factor, axis=-2).reshape(coef.shape)
        limit = self.reshape_to_coef(self._robust_degrees_of_freedom[..., None])
        return EstimateTable(self.terms, classes, coef, errors, self.get_t_test_df(coef, limit))

    @cached_property
    def ancillary(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The reported ancillary parameters, and their delta-method standard errors, by name."""
        spec, result = self.spec, self.result
        if not spec.extended:
            return {}, {}
        intercept_map = spec.intercept * build_uncentering_matrix(result.centers)[..., :1, :].mT
        intercept = np.sum(intercept_map * self.w, axis=-2)
        point = np.concatenate([intercept, result.estimate.ancillary], axis=-1)
        factor = np.concatenate([self.factors[0][..., 0] @ intercept_map, self.factors[1]], axis=-1)
        outputs = model_data.apply_rowwise(_transform_ancillary_params, point, 1, spec.family_only)
        outputs = np.where(self.can_predict[..., None, None], outputs, np.nan)
        values, jacobian = outputs[..., 0], outputs[..., 1:]
        if (is_infinite := result.infinite_cutpoints) is not None:
            values = np.where(is_infinite | self.nonestimable[..., :1], np.nan, values)
        # A robust standard error is NaN if the degrees of freedom are NaN: for a cutpoint, those
        # of the intercept; for another ancillary parameter, those of every term.
        limits = self._robust_degrees_of_freedom[..., : 1 if spec.family.has_classes else None]
        has_error = np.isfinite(values) & ~np.isnan(limits).all(axis=-1, keepdims=True)
        jacobian = np.where(has_error[..., None], jacobian, np.nan)
        errors = np.linalg.norm(jacobian @ factor.mT, axis=-1)
        names = spec.extended.names(self.metadata.levels)
        return dict(zip(names, values.T, strict=True)), dict(zip(names, errors.T, strict=True))

    @cached_property
    def dependencies(self) -> dict[int, LinearDependencies]:
        """The linear dependencies of each batch element that has aliased terms."""
        aliased = self.add_batch_axis(self.result.aliased & self.can_predict[..., None])
        if self.data is None or not aliased.any():
            return self.stored_dependencies
        return {
            index: LinearDependencies.from_data(batch.data.select_element(position), aliased[index])
            for batch in self.iterate_batches()
            for position, index in enumerate(batch.indices.tolist())
            if aliased[index].any()
        }

    def get_t_test_df(self, like: np.ndarray, limit: Any) -> np.ndarray:
        """Return min(`df_residual` if has_dispersion else inf, `limit`) with `like.ndim` axes."""
        values = np.where(self.spec.family.has_dispersion, self.df_residual, np.inf)
        return np.minimum(np.expand_dims(values, tuple(range(values.ndim, like.ndim))), limit)

    def reshape_to_coef(self, array: np.ndarray) -> np.ndarray:
        """Convert an array of shape (..., terms, outputs) to the shape of `Fit.coef`."""
        array = array[..., self.spec.family is Ordinal :, :].mT
        return array if self.spec.family.predictor_axes == 2 else array[..., 0, :]

    def get_term_names(self, mask: np.ndarray) -> list[Any]:
        terms, masks = self.terms, np.atleast_2d(mask)[:, self.spec.family is Ordinal :]
        names = [list(compress(terms, row)) for row in masks.tolist()]
        return names if self.batch_shape else names[0]

    def add_batch_axis[T](self, tree: T) -> T:
        return tree if self.batch_shape else jax.tree.map(lambda x: np.asarray(x)[None], tree)

    def get_fitted_data(self) -> ModelData | GroupedData:
        if self.data is None:
            raise ValueError("This needs the fitted rows, and a fit from without_data() has none.")
        return self.data

    def iterate_batches(self) -> Iterator[FittedBatch]:
        data, result = self.get_fitted_data(), self.add_batch_axis(self.result)
        estimate, size = result.estimate, len(result.centers)
        w = np.where(np.reshape(self.can_predict, (-1, 1)), estimate.flat_parameters, np.nan)
        if isinstance(data, GroupedData):
            parts: Any = data.iterate_batches(size)
        else:
            parts = [(np.arange(size), None, self.add_batch_axis(data))]
        for indices, rows, x in parts:
            centers = result.centers[indices[: len(x.X)]]
            x = x._replace(X=model_data.center_columns(x.X, centers))
            yield FittedBatch(indices, rows, x, centers, w[indices], estimate.factor[indices])

    def drop_data(self) -> FitState:
        return replace(self, data=None, variables=None, stored_dependencies=self.dependencies)

    def select_element(self, index: int) -> FitState:
        metadata, result = self.metadata._replace(grouping=None), self.result.select_element(index)
        if self.data is None:
            dependencies = {0: self.dependencies[index]} if index in self.dependencies else {}
            return FitState(metadata, result, None, None, dependencies)
        variables = None
        if self.variables and isinstance(self.data, GroupedData):
            variables = self.variables.select_rows(self.data.group_indices == index)
        return FitState(metadata, result, self.data.select_element(index), variables)


def _transform_ancillary_params(spec: ModelSpec, points: Array) -> Array:
    """Return `[value, *gradient]` of the reported parameters per row `[intercept, *ancillary]`."""

    def transform_point(point: Array) -> Array:
        return spec.extended.report(point[1:], point[0])

    jacobians = jax.vmap(jax.jacfwd(transform_point))(points)
    return jax.numpy.dstack([jax.vmap(transform_point)(points), jacobians])
