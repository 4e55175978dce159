"""Deviances, covariance matrices, and degrees of freedom for robust standard errors."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import block_diag
from scipy import special

from newtonjax.glm.data.model_data import ModelData, apply_rowwise, clear_nonfinite_values
from newtonjax.glm.estimation.specification import ModelSpec
from newtonjax.objectives.families import Family, Gamma
from newtonjax.objectives.linear_problem import LinearProblem
from newtonjax.runtime.host import map_in_threads
from newtonjax.solver import linalg

_MAX_CHOLESKY_CONDITION = 1e6  # Cholesky factorization keeps 10 digits up to this condition number.
_MAX_LEVERAGE = 1 - 1e-10  # Above this leverage, a residual is rounding error and HC3 gives NaN.
# A robust standard error is NaN below this many degrees of freedom. 2 clusters give at most 1.
_MIN_DEGREES_OF_FREEDOM = 1.5
# Assumed ratio of a cluster's random-effect variance to a row's error variance. At 0.25, a large
# cluster counts as one observation, except for terms that vary within the cluster.
_CLUSTER_VARIANCE = 0.25
_CALIBRATION_QUANTILE = 0.975  # The upper quantile of the default 95% interval.
_RIDGE = 1e-24  # Relative ridge penalty that keeps the information invertible under separation.


class CovarianceInputs(NamedTuple):
    null_w: Any  # The flat parameters of the intercept-only model.
    free: Any  # The flat mask of the free parameters, or None if all are free.
    rank: Any
    clusters: Any  # Each row's cluster number (0, 1, ...), or None without clustering.


def compute_fit_statistics(
    spec: ModelSpec, inputs: CovarianceInputs, problem: Any, w: Array
) -> tuple[Array, Array, Array]:
    """Return the unscaled covariance factor, `is_accurate`, and `Estimate`'s scalar statistics."""
    full = (problem.likelihood if spec.firth else problem.smooth).prepare_data(w.dtype)[0]
    problem, coef = full.split_parameters(w)
    z, weights = problem.compute_predictor(coef), problem.get_row_weights()
    rank = jnp.count_nonzero(coef) if spec.lasso else inputs.rank
    dispersion = problem.estimate_dispersion(z, rank)
    deviance = _compute_deviance(problem, z)
    # R's log-likelihood uses deviance / row_count as the dispersion, and not Pearson's estimate.
    row_count = jnp.sum(weights) if issubclass(spec.family, Gamma) else jnp.count_nonzero(weights)
    scale = deviance / row_count.astype(z.dtype) if spec.family.has_dispersion else dispersion
    null, null_coef = full.split_parameters(inputs.null_w)
    null_z = null.compute_predictor(null_coef)
    null_deviance = _compute_deviance(problem if spec.is_ancillary_fixed else null, null_z)
    log_likelihood = problem.compute_log_likelihood(z, scale)
    scalars = jnp.stack([log_likelihood, deviance, null_deviance, dispersion])
    if spec.lasso:
        return jnp.full(w.shape * 2, jnp.nan), jnp.array(True), scalars

    if spec.extended:  # As in R, ancillary parameters use the observed information.
        matrix, count = full.evaluate_quadratic_model(w).hessian, len(coef)
        if spec.is_ancillary_fixed:
            matrix = block_diag(compute_expected_information(problem, z), matrix[count:, count:])
        matrix = matrix if inputs.free is None else linalg.restrict_matrix(matrix, inputs.free)
    else:
        matrix = compute_expected_information(problem, z, inputs.free)
    inverse = linalg.compute_inverse_factor(matrix)
    condition = linalg.estimate_condition_number(inverse, linalg.get_diagonal(matrix))
    has_no_qr_form = z.ndim > 1 or bool(spec.extended)
    is_accurate = (condition < _MAX_CHOLESKY_CONDITION) | has_no_qr_form
    return _build_covariance_factor(spec, inputs, problem, z, inverse), is_accurate, scalars


def recompute_covariance_factor(
    spec: ModelSpec, inputs: CovarianceInputs, problem: Any, w: Array, inverse: Array | None
) -> Array:
    """Return the unscaled covariance factor from `inverse`, or by QR if `inverse` is None."""
    problem, coef = problem.prepare_data(w.dtype)[0].split_parameters(w)
    z = problem.compute_predictor(coef)
    if inverse is None:
        weights = _substitute_expected_outcomes(problem, z).compute_working_weights(z)
        rows = problem.build_weighted_rows(jnp.maximum(weights, 0), problem.l2)
        rows = rows if inputs.free is None else linalg.restrict_factor(rows, inputs.free)
        inverse = linalg.compute_inverse_factor_qr(rows)
    return _build_covariance_factor(spec, inputs, problem, z, inverse)


def compute_expected_information(problem: LinearProblem, z: Array, free: Any = None) -> Array:
    matrix = _substitute_expected_outcomes(problem, z).compute_information(z)
    return matrix if free is None else linalg.restrict_matrix(matrix, free)


def compute_expected_curvature(family: type[Family], z: Array, *ancillary: Array) -> Array:
    """Return the expected second derivative of each row's loss with respect to its predictor."""
    mean = family.expected(z, *ancillary)
    compute_scores = jax.grad(lambda z: jnp.sum(family.loss(z, mean, *ancillary)))
    return jax.jvp(compute_scores, (z,), (jnp.ones_like(z),))[1]


def _substitute_expected_outcomes(problem: Any, z: Array) -> LinearProblem:
    """Return `problem` with `y` set to its fitted mean, which gives the expected Hessian."""
    if z.ndim > 1:
        return problem
    z = jnp.where(problem.get_row_weights() == 0, 0, z)
    return replace(problem, y=problem.model.expected(z, *problem.ancillary))


def _build_covariance_factor(
    spec: ModelSpec, inputs: CovarianceInputs, problem: LinearProblem, z: Array, inverse: Array
) -> Array:
    """Return F with covariance ∝ FᵀF: the sandwich factor if `spec.robust`, else `inverse`."""
    inverse = inverse if inputs.free is None else jnp.where(inputs.free[None], inverse, 0)
    if not spec.robust:
        return inverse
    X, row_count = problem.design.matrix, len(z)
    scores = X[:, :, None] * problem.compute_scores(z).reshape(row_count, 1, -1)
    scores = scores.reshape(row_count, -1)
    compute_scores = jax.jacfwd(lambda a: replace(problem, ancillary=(a,)).compute_losses(z))
    influences = jnp.hstack([scores, *map(compute_scores, problem.ancillary)]) @ inverse.T
    if spec.correction == 3:
        weights = _substitute_expected_outcomes(problem, z).compute_working_weights(z)
        leverages = weights * jnp.sum((X @ inverse[:, : X.shape[1]].T) ** 2, axis=1)
        influences /= 1 - jnp.where(leverages < _MAX_LEVERAGE, leverages, np.nan)[:, None]
    if spec.clustered:  # R's vcovCL multiplies the covariance by G / (G - 1) for G clusters.
        used = (problem.get_row_weights() != 0).astype(int)
        count = jnp.count_nonzero(jax.ops.segment_sum(used, inputs.clusters, row_count))
        influences = jax.ops.segment_sum(influences, inputs.clusters, row_count)
        influences *= jnp.sqrt(count.astype(float) / jnp.where(count > 1, count - 1, np.nan))
    padded = jnp.pad(influences, ((0, max(0, len(inverse) - row_count)), (0, 0)))
    return jnp.linalg.qr(padded, mode="r") @ inverse


def _compute_deviance(problem: Any, z: Array) -> Array:
    weights = problem.get_row_weights()
    losses = problem.compute_losses(z)
    excess = losses - weights * problem.model.best_loss(problem.y, *problem.ancillary)
    return 2 * jnp.maximum(jnp.sum(jnp.where(weights == 0, 0, excess)), 0)


def compress_cluster_codes(clusters: np.ndarray) -> np.ndarray:
    order, codes = np.argsort(clusters, axis=1), np.empty(clusters.shape, np.int32)
    ordered = np.take_along_axis(clusters, order, axis=1)
    ranks = np.cumsum(np.diff(ordered, axis=1, prepend=ordered[:, :1]) != 0, axis=1)
    np.put_along_axis(codes, order, ranks, axis=1)
    return codes


def compute_degrees_of_freedom(
    spec: ModelSpec, l2: np.ndarray, data: ModelData, w: np.ndarray, contrasts: np.ndarray
) -> np.ndarray:
    """Return the t degrees of freedom per fit and contrast; NaN below `_MIN_DEGREES_OF_FREEDOM`.

    The per-cluster variances of a contrast give the effective number of clusters G* (Carter,
    Schnepel and Steigerwald, 2017). The sandwich estimator is biased: its mean is a fraction of
    the true variance. The result is G* times that fraction: G - k for G balanced clusters and k
    cluster-level terms. Without `cluster`, each row is a cluster and the result is NaN or infinite.

    `data.X` is centered and zero in aliased columns, `w` has the flat parameters, and `contrasts`
    has shape (fits, contrasts, terms).
    """
    weights = np.broadcast_to(data.weights, (len(w), data.X.shape[1]))
    with np.errstate(invalid="ignore"):  # Rows and fits with non-finite data get weight 0.
        if not spec.family.has_classes:  # If has_classes, `weights` stays data.weights.
            term_count = data.X.shape[2]
            z = data.X @ w[:, :term_count, None] + data.offset[..., None]
            z = np.dstack([z, np.repeat(w[:, None, term_count:], z.shape[1], axis=1)])
            weights = weights * apply_rowwise(_compute_row_curvatures, z, 1, spec.family_only)
        weights = np.where(np.isfinite(weights) & (weights > 0), weights, 0)

    def compute_block_df(block: slice) -> np.ndarray:
        X, *_, clusters = data.select_batch(block)
        rows, directions = _whiten_rows(X, weights[block], l2, contrasts[block])
        with np.errstate(divide="ignore", invalid="ignore"):  # A zero contrast gives NaN.
            if spec.clustered:
                return _compute_clustered_df(rows, directions, weights[block] > 0, clusters)
            return _compute_unclustered_df(rows, directions)

    return np.concatenate(map_in_threads(compute_block_df, data.split_batch(len(w))))


def _compute_row_curvatures(spec: ModelSpec, rows: Array) -> Array:
    z, ancillary = rows[:, :1], [rows[:, 1:]] if spec.extended else []
    return jax.vmap(partial(compute_expected_curvature, spec.family))(z, *ancillary)[:, 0]


def _whiten_rows(
    X: np.ndarray, weights: np.ndarray, l2: np.ndarray, contrasts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weighted rows and the contrasts in a basis with an identity information matrix."""
    rows = clear_nonfinite_values(X) * np.sqrt(weights)[..., None]
    squares = np.einsum("bij,bij->bj", rows, rows)
    ridge = np.where(squares > 0, l2 + _RIDGE * squares, 1)
    penalty = np.sqrt(ridge)[:, None] * np.eye(len(l2))
    basis = np.linalg.inv(np.linalg.qr(np.hstack([rows, penalty]), mode="r"))
    contrasts = contrasts * (squares > 0)[:, None]
    return rows @ basis, contrasts @ basis


def _compute_unclustered_df(rows: np.ndarray, directions: np.ndarray) -> np.ndarray:
    variances = (directions @ rows.mT) ** 2
    variances /= variances.sum(axis=2, keepdims=True)
    fraction = np.matvec(variances, 1 - np.vecdot(rows, rows))
    is_defined = fraction / np.vecdot(variances, variances) >= _MIN_DEGREES_OF_FREEDOM
    return np.where(is_defined, np.inf, np.nan)


def _compute_clustered_df(
    rows: np.ndarray, directions: np.ndarray, used: np.ndarray, clusters: np.ndarray
) -> np.ndarray:
    from scipy import sparse

    batch_size, row_count, term_count = rows.shape
    codes = compress_cluster_codes(np.nan_to_num(clusters))
    code_count = codes.max() + 1
    indices = (codes + code_count * np.arange(batch_size)[:, None]).ravel()
    pointers, shape = np.arange(used.size + 1), (batch_size * code_count, used.size)

    def sum_by_cluster(values: np.ndarray, multipliers: np.ndarray) -> np.ndarray:
        matrix = sparse.csc_array((multipliers.ravel(), indices, pointers), shape)
        sums = matrix @ values.reshape(batch_size * row_count, -1)
        return sums.reshape(batch_size, code_count, *values.shape[2:])

    # In the eigenbasis of `matrix`, the bias of each cluster's variance is a sum over eigenvalues.
    totals = sum_by_cluster(rows, 1.0 * used)
    matrix = _CLUSTER_VARIANCE * totals.mT @ totals + rows.mT @ rows - 2 * np.eye(term_count)
    eigenvalues, rotation = np.linalg.eigh(matrix)
    rows, totals, directions = rows @ rotation, totals @ rotation, directions @ rotation

    effective_counts, fractions = np.empty((2, *directions.shape[:2]))
    for index in range(directions.shape[1]):
        influences = np.matvec(rows, directions[:, index])
        sums = np.matvec(totals, directions[:, index])
        loadings = sum_by_cluster(rows, influences)
        variances = np.matvec(loadings, directions[:, index]) + _CLUSTER_VARIANCE * sums**2
        change = np.matvec(loadings**2, eigenvalues)
        change -= 2 * _CLUSTER_VARIANCE * sums * np.vecdot(loadings, totals)
        variance = variances.sum(axis=1, keepdims=True)
        effective_counts[:, index] = 1 / np.sum((variances / variance) ** 2, axis=1)
        fractions[:, index] = 1 + np.sum(change / variance, axis=1)

    cluster_count = np.count_nonzero(sum_by_cluster(used, 1.0 * used), axis=1)[:, None]
    estimate = np.minimum(effective_counts * fractions, cluster_count - 1)
    estimate = np.where(estimate >= _MIN_DEGREES_OF_FREEDOM, estimate, np.nan)
    # The standard errors must match R's, so correct for `bias` by lowering the degrees of freedom.
    bias = np.minimum(fractions * cluster_count / (cluster_count - 1), 1)
    critical_value = special.stdtrit(estimate, _CALIBRATION_QUANTILE) / np.sqrt(bias)
    return special.stdtridf(_CALIBRATION_QUANTILE, critical_value)
