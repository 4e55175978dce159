"""Average marginal effects, with standard errors by the delta method."""

import warnings
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from newtonjax.glm.data.columns import ColumnsByName, MatrixReader
from newtonjax.glm.data.model_data import ModelData, center_columns
from newtonjax.glm.estimation.covariance import compute_degrees_of_freedom
from newtonjax.glm.estimation.solve import map_over_batch
from newtonjax.glm.estimation.specification import ModelSpec
from newtonjax.glm.inference.fit_state import EstimateTable, FitState, FittedBatch
from newtonjax.glm.inference.summary import format_nan_errors_warning, require_estimate
from newtonjax.runtime.tracing import call_with_jit

if TYPE_CHECKING:
    from newtonjax.glm.data.formula import FormulaReader

_RELATIVE_STEP = 1e-6  # Relative step of a central difference; gives about 10 correct digits.
_STEP_RATIO = 8  # Ratio of the coarse to the fine finite-difference step.
# A derivative is NaN if its coarse- and fine-step estimates differ by more than this fraction.
_MAX_DISCREPANCY = 1e-4
_NO_SLOPE_MESSAGE = (
    "{} has no marginal effect, since the formula is discontinuous or has an infinite slope in "
    "that variable. For the effect of a step, add the step as a categorical column."
)


class DesignDerivative(NamedTuple):
    """The derivative of the design matrix, without its intercept, with respect to one variable."""

    name: str
    change: np.ndarray  # A derivative (NaN where undefined), or a difference between categories.
    reference: np.ndarray | None = None  # The design matrix at a categorical's reference level.


def compute_marginal_effects(state: FitState) -> EstimateTable:
    batches, names, columns = list(state.iterate_batches()), [], []
    require_estimate(state, "marginal effect")
    for derivative in _differentiate_design(state):
        if np.isnan(derivative.change).any():
            warnings.warn(_NO_SLOPE_MESSAGE.format(derivative.name), stacklevel=3)
        names.append(derivative.name)
        columns.append(_compute_variable_effect(state, batches, derivative))
    if not names:
        raise ValueError("The model has no variables, and so no marginal effects.")
    effects, errors, limits = (x if state.batch_shape else x[0] for x in np.stack(columns, -1))
    if (is_undefined := np.isnan(limits) & ~np.isnan(effects)).any():
        warnings.warn(format_nan_errors_warning(state.spec, names, is_undefined), stacklevel=3)
    errors, limits = np.where(is_undefined, np.nan, errors), state.get_t_test_df(effects, limits)
    return EstimateTable(names, state.metadata.classes, effects, errors, limits)


def _differentiate_design(state: FitState) -> Iterator[DesignDerivative]:
    reader: Any = state.metadata.reader
    if isinstance(reader, MatrixReader):  # Without a formula, each column is a variable.
        names = state.metadata.terms[state.spec.intercept :]
        yield from map(DesignDerivative, names, np.eye(len(names))[:, None], strict=True)
        return
    if state.variables is None:
        raise ValueError("This fit was stored without its formula's variables. Fit it again.")
    data, levels = state.variables
    reader.validate_row_independence(data)
    for name, column in data.items():
        if name not in levels:
            yield DesignDerivative(name, _compute_design_derivative(reader, data, name))
            continue
        first, *others = reader.sort_levels(name, levels[name])
        columns = (np.full(len(column), level, column.dtype) for level in (first, *others))
        matrices = (reader.build_matrix(data | {name: x}) for x in columns)
        reference = next(matrices)
        for level, matrix in zip(others, matrices, strict=True):
            yield DesignDerivative(f"{name}[{level} vs {first}]", matrix - reference, reference)


def _compute_design_derivative(reader: FormulaReader, data: ColumnsByName, name: str) -> np.ndarray:
    """Return d(design)/d(`name`) by central differences, as JAX cannot trace a formula."""
    if reader.has_discontinuity(data, name):
        return np.full_like(reader.build_matrix(data), np.nan)
    x = np.where(np.isinf(data[name]), np.nan, data[name])  # Treat an infinite x as missing.
    std, low, high = np.nanstd(x) or 1, np.nanmin(x), np.nanmax(x)
    doubled = {key: np.concatenate([column, column]) for key, column in data.items()}

    def compute_difference_quotient(step: np.ndarray) -> np.ndarray:
        points = np.stack([x - step, x + step])
        points = np.clip(points, low, high) if low < high else points  # Splines cannot extrapolate.
        before, after = np.split(reader.build_matrix(doubled | {name: points.ravel()}), 2)
        return np.where(np.isnan(x[:, None]), 0, (after - before) / np.diff(points, axis=0).T)

    def estimate_slope(scale: Any) -> np.ndarray:
        step = np.maximum(_RELATIVE_STEP * scale, _STEP_RATIO * np.spacing(abs(x)))
        coarse, fine = map(compute_difference_quotient, (step, step / _STEP_RATIO))
        tolerance = _MAX_DISCREPANCY * (abs(fine) + np.mean(abs(fine), axis=0))
        return np.where(abs(coarse - fine) <= tolerance, fine, np.nan)

    if np.isnan(slope := estimate_slope(std)).any():  # Near 0, log(x) needs a step relative to x.
        slope = np.where(np.isnan(slope), estimate_slope(np.where(x == 0, std, abs(x))), slope)
    return slope if slope.any() else slope * np.nan


def _compute_variable_effect(
    state: FitState, batches: list[FittedBatch], derivative: DesignDerivative
) -> np.ndarray:
    """Return effects, standard errors and degrees of freedom, of shape (3, fits[, classes])."""
    is_finite, (_, change, reference) = state.add_batch_axis(state.is_finite), derivative
    output = np.full((3, len(is_finite), *state.metadata.class_shape), np.nan)
    compute = partial(call_with_jit, _compute_average_effect, state.spec.family_only)
    for batch in batches:
        data = batch.data._replace(clusters=None)
        dX = np.pad(change, ((0, 0), (state.spec.intercept, 0)))[batch.rows]
        if reference is not None:
            data = data._replace(X=center_columns(reference[batch.rows], batch.centers))
        args = data, dX, batch.w, batch.factor, np.array([reference is not None])
        *estimates, gradients = map_over_batch(compute, args, *batch.sizes)
        output[:, batch.indices] = *estimates, _compute_robust_df(state, batch, gradients)
        for position, index in enumerate(batch.indices.tolist()):
            if dependencies := state.dependencies.get(index):
                X, _, weights, *_ = data.select_element(position)
                matrices = np.stack(np.broadcast_arrays(X, dX[position % len(dX)]))
                for rows in matrices[:, weights != 0]:
                    # Pass each column's mean magnitude, which scales its finite-difference error.
                    if dependencies.find_nonestimable_rows(rows, abs(rows).mean(axis=0)).any():
                        output[:, index] = np.nan
    output[:, ~is_finite] = np.nan
    return output


def _compute_robust_df(state: FitState, batch: FittedBatch, gradients: Any) -> np.ndarray:
    """Return the robust degrees of freedom, with each effect's gradient as the contrast."""
    if state.result.degrees_of_freedom is None:
        return np.full(gradients.shape[:-1], np.inf)
    term_count, output_count = state.w.shape[-2:]
    contrasts = np.nan_to_num(gradients[..., : term_count * output_count])
    contrasts = contrasts.reshape(len(gradients), -1, term_count, output_count)
    # For each class's effect, use the linear predictor with the largest gradient norm.
    largest = np.linalg.norm(contrasts, axis=2, keepdims=True).argmax(axis=3, keepdims=True)
    contrasts = np.take_along_axis(contrasts, largest, axis=3)[..., 0]
    data, aliased = batch.data, state.add_batch_axis(state.result.aliased)[batch.indices]
    data = data._replace(X=data.X * ~aliased[:, None]) if aliased.any() else data
    l2, shape = state.metadata.penalty.l2, gradients.shape[:-1]
    return compute_degrees_of_freedom(state.spec, l2, data, batch.w, contrasts).reshape(shape)


def _compute_average_effect(
    spec: ModelSpec, data: ModelData, dX: Array, w: Array, factor: Array, is_contrast: Array
) -> tuple[Array, ...]:
    """Return the average marginal effect, its standard error and its gradient in `w`."""
    X, offset = (jnp.where(jnp.isfinite(x), x, 0) for x in (data.X, data.offset))

    def compute_mean_effect(w: Array) -> Array:
        coef, ancillary = spec.split_parameters(w, X.shape[1])
        z = ((X @ coef + offset).T * (data.weights != 0).astype(w.dtype)).T
        dz = jnp.broadcast_to(dX @ coef, z.shape)
        mean, slope = jax.jvp(lambda z: spec.family.expected(z, *ancillary), (z,), (dz,))
        shifted_mean = spec.family.expected(z + is_contrast * dz, *ancillary)
        effects = jnp.where(is_contrast, shifted_mean - mean, slope)
        return data.weights @ effects / jnp.sum(data.weights)

    gradient = jax.jacrev(compute_mean_effect)(w)
    return compute_mean_effect(w), jnp.linalg.norm(gradient @ factor.T, axis=-1), gradient
