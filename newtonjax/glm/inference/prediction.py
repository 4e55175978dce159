"""Expected outcomes with delta-method intervals, and residuals as R defines them."""

import warnings
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import special

from newtonjax.glm.data.columns import join_series, read_floats, validate_batch_alignment
from newtonjax.glm.data.groups import GroupedData
from newtonjax.glm.data.model_data import apply_rowwise, center_columns
from newtonjax.glm.estimation.covariance import compute_expected_curvature
from newtonjax.glm.estimation.pipeline import merge_batch_results
from newtonjax.glm.estimation.solve import map_over_batch
from newtonjax.glm.estimation.specification import ModelSpec
from newtonjax.glm.inference.fit_state import FitState
from newtonjax.glm.inference.summary import LASSO_MESSAGE
from newtonjax.runtime.tracing import call_with_jit
from newtonjax.util.intervals import Prediction, compute_margin_of_error

_RESIDUAL_KINDS = ("response", "pearson", "deviance")
_NONESTIMABLE_MESSAGE = (
    "Some predictions are NaN: their rows combine values that the fitted rows never do, such as a "
    "level that a group lacks, so they depend on the effects of aliased terms."
)


def predict_outcomes(state: FitState, data: Any, offset: Any, level: float | None) -> Any:
    if level is not None and state.spec.lasso:
        raise ValueError(LASSO_MESSAGE)
    X, offset = _read_design(state, data := join_series(data), offset)
    if (grouping := state.metadata.grouping) is None:
        output, is_nonestimable = _predict_rows(state, X, offset, level)
    else:
        from newtonjax.glm.data.factors import split_columns

        fitted: Any = state.data
        groups = fitted.group_indices if data is None else grouping.assign_rows(split_columns(data))
        offset = np.broadcast_to(offset, (len(X), *np.shape(offset)[1:]))
        output = np.full((1 if level is None else 3, len(X), *state.metadata.class_shape), np.nan)
        is_nonestimable, state = np.zeros(len(X), bool), state.drop_data()
        order = np.argsort(groups, kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1):
            if rows.size and groups[rows[0]] >= 0:
                args = state.select_element(groups[rows[0]]), X[rows], offset[rows], level
                output[:, rows], is_nonestimable[rows] = _predict_rows(*args)
    if data is not None and is_nonestimable.any():
        warnings.warn(_NONESTIMABLE_MESSAGE, stacklevel=3)
    return output[0] if level is None else Prediction(*output)


def _read_design(state: FitState, data: Any, offset: Any) -> tuple[np.ndarray, Any]:
    metadata = state.metadata
    if data is not None:
        validate_batch_alignment({"data": data}, {"offset": offset})
        X, default_offset = metadata.reader.read_design(data)
    elif hasattr(offset, "iloc"):
        raise ValueError(
            "offset has an index, but a fit does not store the index of its rows. Pass the "
            "data too, or offset.to_numpy() to pair the rows by position."
        )
    else:
        fitted = state.get_fitted_data()
        X, _, _, default_offset, _ = fitted.rows if isinstance(fitted, GroupedData) else fitted
    if X.shape[-1:] != (column_count := len(metadata.terms) - state.spec.intercept,):
        raise ValueError(f"The data must have {column_count} columns, not shape {X.shape}.")
    if offset is None and default_offset is None and metadata.has_offset:
        raise ValueError("The model has an offset, so predict needs offset= for new rows.")
    offset = default_offset if offset is None else read_floats(offset, "offset")
    return X, 0.0 if offset is None else offset


def _predict_rows(
    state: FitState, raw_X: np.ndarray, offset: Any, level: float | None
) -> tuple[Any, np.ndarray]:
    """Return `[mean]` (`[mean, lower, upper]` if `level` is set) and the nonestimable-row mask."""
    spec, X = state.spec.family_only, center_columns(raw_X, state.result.centers)
    is_nonestimable = np.zeros((*state.batch_shape, X.shape[-2]), bool)
    for index, dependencies in state.dependencies.items():
        rows = X if X.ndim == 2 else X[index % len(X)]
        np.atleast_2d(is_nonestimable)[index] = dependencies.find_nonestimable_rows(rows)
    z = X @ np.where(state.can_predict[..., None, None], state.w, np.nan)
    z = np.where(is_nonestimable[..., None], np.nan, z)
    z = z if spec.family.predictor_axes == 2 else z + np.expand_dims(offset, -1)
    z = _append_to_rows(z, state.result.estimate.ancillary) if spec.extended else z
    mean = apply_rowwise(_compute_fitted_means, z, 1, spec)
    if level is None:
        return [mean], is_nonestimable

    # `factor` is a square-root factor of the covariance of each row's linear predictors.
    factor = X[..., None, :, :] @ state.factors[0]
    if spec.family.has_classes:  # Build the interval on each class's one-vs-rest log odds.
        with np.errstate(divide="ignore", invalid="ignore"):
            errors = _compute_log_probability_errors(state, z, mean, factor) / (1 - mean)
    else:
        errors = np.linalg.norm(factor[..., 0], axis=-2)
    degrees_of_freedom = state.get_t_test_df(errors, _get_row_degrees_of_freedom(state, raw_X))
    margin = compute_margin_of_error(errors, degrees_of_freedom, level)
    margin = np.where(state.is_finite, margin.T, np.nan).T  # Separation invalidates Wald intervals.
    if spec.family.has_classes:
        limits = [special.expit(special.logit(mean) + x) for x in (-margin, margin)]
    else:
        shift = (np.arange(z.shape[-1]) == 0) * margin[..., None]
        limits = [apply_rowwise(_compute_fitted_means, z + x, 1, spec) for x in (-shift, shift)]
    return [mean, *limits], is_nonestimable


def _get_row_degrees_of_freedom(state: FitState, X: np.ndarray) -> Any:
    """Return, per row of `X`, the minimum robust degrees of freedom over the row's nonzero terms.

    Several nonzero terms may cancel, so their minimum also includes the degrees of freedom of the
    mean linear predictor, which are the last entry of `result.degrees_of_freedom`.
    """
    if (values := state.result.degrees_of_freedom) is None:
        return np.inf
    is_nonzero = center_columns(X, np.zeros(len(state.metadata.terms))) != 0
    is_nonzero = is_nonzero & ~state.result.aliased[..., None, :]
    is_relevant = np.concatenate([is_nonzero, is_nonzero.sum(axis=-1, keepdims=True) > 1], axis=-1)
    minimum = np.where(is_relevant, values[..., None, :], np.inf).min(axis=-1)
    return minimum[..., None] if state.spec.family.has_classes else minimum


def _compute_log_probability_errors(
    state: FitState, z: np.ndarray, mean: np.ndarray, factor: np.ndarray
) -> np.ndarray:
    if state.spec.extended:
        factor = _append_to_rows(factor, state.factors[1])
        jacobians = apply_rowwise(_compute_outcome_jacobians, z, 1, state.spec.family_only)
        factor = np.einsum("...fnp,...nkp->...fnk", factor, jacobians / mean[..., None])
    else:  # For probabilities p = softmax(z), d log(p) = dz - p @ dz.
        factor = np.insert(factor, 0, 0, axis=-1)
        factor = factor - np.sum(factor * mean[..., None, :, :], axis=-1, keepdims=True)
    return np.linalg.norm(factor, axis=-3)


def _append_to_rows(rows: np.ndarray, values: np.ndarray) -> np.ndarray:
    shape = *rows.shape[:-1], values.shape[-1]
    return np.concatenate([rows, np.broadcast_to(values[..., None, :], shape)], axis=-1)


def _compute_fitted_means(spec: ModelSpec, z: Array) -> Array:
    """Return the expected outcomes. A row of `z` has linear predictors, then ancillary values."""
    if spec.extended:
        return jax.vmap(lambda row: spec.family.expected(row[:1], row[1:])[0])(z)
    return spec.family.mean(z if spec.family.predictor_axes == 2 else z[:, 0])


def _compute_outcome_jacobians(spec: ModelSpec, z: Array) -> Array:
    return jax.vmap(jax.jacfwd(lambda row: _compute_fitted_means(spec, row[None])[0]))(z)


def compute_residuals(state: FitState, kind: str) -> np.ndarray:
    if kind not in _RESIDUAL_KINDS:
        raise ValueError(f"kind must be one of {', '.join(_RESIDUAL_KINDS)}, not {kind!r}.")
    if state.spec.family.has_classes and kind != "response":
        raise ValueError(
            f"An outcome with several classes has no {kind} residuals, since they have no sign. "
            'Use residuals("response"), which has a column for each class.'
        )
    compute, parts = partial(call_with_jit, _compute_all_residuals, state.spec.family_only), []
    for batch in state.iterate_batches():
        args = batch.data._replace(clusters=None), batch.w
        residuals = map_over_batch(compute, args, *batch.sizes)[_RESIDUAL_KINDS.index(kind)]
        if batch.rows is None or not isinstance(state.data, GroupedData):
            return residuals if state.batch_shape else residuals[0]
        mask = state.data.get_row_mask(batch.indices, batch.rows.shape[1])
        parts.append((batch.rows[mask], residuals[mask]))
    return merge_batch_results(parts)


def _compute_all_residuals(spec: ModelSpec, data: Any, w: Array) -> tuple[Array, ...]:
    family, (X, y, weights, offset, _) = spec.family, data
    coef, ancillary = spec.split_parameters(w, X.shape[1])
    z = X @ coef + offset
    mean, slope = jax.jvp(lambda z: family.expected(z, *ancillary), (z,), (jnp.ones_like(z),))
    if family.has_classes:
        return (jax.nn.one_hot(y.astype(int), mean.shape[1], dtype=z.dtype) - mean,)

    # The outcome's variance is slope**2 / curvature.
    response, curvature = y - mean, compute_expected_curvature(family, z, *ancillary)
    pearson = response * jnp.sqrt(weights * curvature) / abs(slope)
    excess = family.loss(z, y, *ancillary) - family.best_loss(y, *ancillary)
    deviance = jnp.sign(response) * jnp.sqrt(2 * weights * jnp.maximum(excess, 0))
    is_zero = (weights == 0) | (response == 0)
    return response, jnp.where(is_zero, 0, pearson), jnp.where(is_zero, 0, deviance)
