"""Tests of a prepared `LinearProblem` for collinear columns and for separation."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from newtonjax.result import Status
from newtonjax.solver import linalg
from newtonjax.solver.batch_ops import run_if_any
from newtonjax.solver.status import select_status

_MAX_COEFFICIENTS = 4000  # The diagnosis is skipped for more coefficients, since QR is too slow.
_NO_FAULT = -1


def diagnose_singularity(problem: Any, w: Array, free: Array, status: Array) -> Array:
    """Return COLLINEAR or SEPARATED if the `free` coefficients are either, else `status`."""
    if w.size > _MAX_COEFFICIENTS:
        return status
    l2, free = (x.reshape(problem.shape[0], -1) for x in (problem.l2, free))
    weights = problem.get_row_weights()
    is_collinear = _is_gram_singular(problem, weights, l2.min(axis=1), free.any(axis=1))
    fault = select_status((is_collinear, Status.COLLINEAR), default=_NO_FAULT)
    can_diverge = free & (l2 == 0)
    if problem.model.saturates:
        for check in [_detect_output_separation, _detect_joint_separation][: len(problem.shape)]:
            needs_check = (fault == _NO_FAULT) & can_diverge.any()
            fault = run_if_any(needs_check, partial(check, problem, w, can_diverge), fault)
    return jnp.where(fault == _NO_FAULT, status, fault)


def _detect_output_separation(problem: Any, w: Array, can_diverge: Array) -> Array:
    """Return SEPARATED if, for some output, the unsaturated rows of X are rank-deficient."""

    def is_separated(output: tuple[Array, Array]) -> Array:
        weights = jnp.where(_is_row_saturated(problem, w, output[0]), 0, problem.get_row_weights())
        return _is_gram_singular(problem, weights, jnp.zeros(len(can_diverge), w.dtype), output[1])

    separated = lax.map(is_separated, (jnp.eye(can_diverge.shape[1], dtype=w.dtype), can_diverge.T))
    return select_status((separated.any(), Status.SEPARATED), default=_NO_FAULT)


def _detect_joint_separation(problem: Any, w: Array, can_diverge: Array) -> Array:
    """Test the full Hessian for singularity, since separation may involve several classes."""
    weights, outputs = problem.get_row_weights(), can_diverge.shape[1]
    pinned = replace(problem, l2=jnp.where(can_diverge.ravel(), 0, problem.l2 + weights.sum()))
    is_flat = ~linalg.factorize_qr_with_rank_check(pinned.compute_factor(w))[1]
    directions = jnp.eye(outputs + 1, outputs, dtype=w.dtype).at[outputs].set(1)
    mask = lax.map(partial(_is_row_saturated, problem, w), directions).any(axis=0) & (weights > 0)
    cases = (is_flat & mask.any(), Status.SEPARATED), (is_flat, Status.COLLINEAR)
    return select_status(*cases, default=_NO_FAULT)


def _is_gram_singular(problem: Any, row_weights: Array, penalty: Array, free: Array) -> Array:
    factor = linalg.restrict_factor(problem.build_weighted_rows(row_weights, penalty), free)
    return ~linalg.factorize_qr_with_rank_check(factor)[1]


def _is_row_saturated(problem: Any, w: Array, direction: Array) -> Array:
    """Return for each row whether the loss's slope and curvature along `direction` are near 0."""
    z = problem.compute_predictor(jnp.where(problem.l2 == 0, w, 0))  # Drop penalized coefficients.
    derivatives = problem.compute_scores(z), problem.compute_working_weights(z, direction)
    magnitude = jnp.maximum(*(abs(x.reshape(len(z), -1) @ direction) for x in derivatives))
    return magnitude < linalg.get_epsilon(w) ** 0.5 * problem.get_row_weights()
