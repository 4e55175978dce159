"""The likelihood-ratio test of nested models."""

from typing import Any, NamedTuple

import numpy as np
from scipy import special

from newtonjax.glm.inference.fit_state import FitState, FittedBatch
from newtonjax.glm.inference.summary import format_fit_message
from newtonjax.objectives.extended import NegativeBinomial
from newtonjax.objectives.families import Poisson

# A column is in the span of X if norm(projection residual) / norm(column) is at most this value.
_MAX_RESIDUAL_FRACTION = 1e-7


class LikelihoodRatio(NamedTuple):
    """A χ² statistic, its degrees of freedom and its p-value. For batches, each is an array."""

    statistic: Any
    df: Any
    p_value: Any


def compute_likelihood_ratio(small: FitState, big: FitState) -> LikelihoodRatio:
    _validate_comparable_fits(small, big)
    is_nested = True
    for batches in zip(small.iterate_batches(), big.iterate_batches(), strict=True):
        if not _has_same_rows(*batches):
            raise ValueError("The fits use different rows: outcomes, weights or orders differ.")
        is_nested &= _is_nested(*batches)
    df = big.parameter_count - small.parameter_count
    if np.all(df < 0):
        raise ValueError("small has more parameters than big. Pass the small one first.")
    if not is_nested:
        raise ValueError("The models are not nested: the terms of big do not span those of small.")
    if np.all(df <= 0):
        raise ValueError("The two fits are the same model, so there is nothing to test.")

    reduced, full = small.statistics, big.statistics
    if big.spec.family.has_dispersion:
        statistic = np.maximum((reduced["deviance"] - full["deviance"]) / full["dispersion"], 0)
    else:
        statistic = np.maximum(2 * (full["log_likelihood"] - reduced["log_likelihood"]), 0)
    if is_at_boundary := small.spec.family is not big.spec.family:
        # With df == 1 and an infinite theta, the two fits are equal up to rounding error.
        statistic = statistic * ~((df == 1) & np.isinf(big.ancillary[0]["theta"]))
    p_value = special.chdtrc(np.where(df > 0, df, np.nan), statistic)
    if is_at_boundary:  # A χ² with 0 degrees of freedom is a point mass at 0.
        reduced_tail = np.where(df == 1, statistic == 0, special.chdtrc(df - 1, statistic))
        p_value = (p_value + reduced_tail) / 2
    return LikelihoodRatio(statistic, df, p_value)


def _validate_comparable_fits(small: FitState, big: FitState) -> None:
    first, second = small.spec.family, big.spec.family
    if first is not second and (first, second) != (Poisson, NegativeBinomial):
        raise ValueError(f"A {first.__name__} model is not nested in a {second.__name__} one.")
    for state in small, big:
        if state.spec.firth or not state.metadata.penalty.unpenalized_mask.all():
            raise ValueError("lr_test needs maximum-likelihood fits, but one is penalized.")
        if state.spec.robust:
            raise ValueError("lr_test assumes the likelihood, and would ignore the robust errors.")
        if not state.batch_shape and np.isnan(state.statistics["deviance"]):
            raise ValueError(f"lr_test needs two estimates. {format_fit_message(state)}")
    keys = [x.metadata.grouping and x.metadata.grouping.keys for x in (small, big)]
    if small.batch_shape != big.batch_shape or keys[0] != keys[1]:
        raise ValueError("The two fits must have the same batch size and the same groups.")
    for counts in zip(np.ravel(small.result.n_used), np.ravel(big.result.n_used), strict=True):
        if counts[0] != counts[1]:
            raise ValueError(
                f"The fits use different rows: {counts[0]} and {counts[1]}. If missing values are "
                "the cause, drop the rows that the big model cannot use, and fit both again."
            )


def _has_same_rows(small: FittedBatch, big: FittedBatch) -> bool:
    if small.data.y.shape[1] != big.data.y.shape[1]:
        return False
    pairs = (small.data.y, big.data.y), (small.data.weights, big.data.weights)
    same_y, same_weights = ((a == b) | (np.isnan(a) & np.isnan(b)) for a, b in pairs)
    return bool(np.all(same_weights & (same_y | (big.data.weights == 0))))


def _is_nested(small: FittedBatch, big: FittedBatch) -> bool:
    """Return whether `big.X` spans the columns of `small.X` and the difference of the offsets."""
    size = max(len(x) for data in (small.data, big.data) for x in (data.X, data.offset))
    used = big.data.weights != 0
    used = used if size > 1 else used.any(axis=0, keepdims=True)
    has_estimate = ~np.isnan(big.w[:size, 0]) | (size == 1)

    def zero_unused_rows(X: np.ndarray) -> np.ndarray:
        return np.where(used[..., None] & np.isfinite(X), X, 0)

    basis = np.linalg.qr(zero_unused_rows(big.data.X))[0]

    def is_in_span(X: np.ndarray, magnitudes: np.ndarray) -> bool:
        X, norms = zero_unused_rows(X), np.linalg.norm(zero_unused_rows(magnitudes), axis=1)
        residuals = np.linalg.norm(X - basis @ (basis.mT @ X), axis=1)
        return bool(np.all((residuals <= _MAX_RESIDUAL_FRACTION * norms)[has_estimate]))

    a, b = (x.offset.reshape(*x.offset.shape[:2], -1) for x in (small.data, big.data))
    return is_in_span(small.data.X, small.data.X) and is_in_span(a - b, abs(a) + abs(b))
