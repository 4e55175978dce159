"""The fitting pipeline: fix aliased coefficients at 0, solve, and handle separation."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from newtonjax.glm.data.groups import GroupedData
from newtonjax.glm.data.model_data import ModelData, build_model_data, build_uncentering_matrix
from newtonjax.glm.estimation import aliasing, separation
from newtonjax.glm.estimation.covariance import compute_degrees_of_freedom
from newtonjax.glm.estimation.solve import AncillaryStart, BatchSolver, Estimate
from newtonjax.glm.estimation.specification import EstimationSpec
from newtonjax.objectives.extended import Ordinal
from newtonjax.objectives.families import Logistic
from newtonjax.objectives.preparation import MAX_STEPS
from newtonjax.result import Status
from newtonjax.util.padding import scatter_results

_SEPARATION_STATUSES = [Status.SEPARATED, Status.UNBOUNDED, Status.STALLED, Status.MAX_STEPS]
FIRST_PASS_MAX_STEPS = 20  # Step limit before the separation test; enough for most fits.
# First-pass step limit for a model with ancillary parameters, which make the loss nonconvex.
_EXTENDED_FIRST_PASS_MAX_STEPS = 32
# `find_separation` treats smaller probabilities as 0: (first pass, final pass).
_PROBABILITY_THRESHOLDS = 1e-4, 1e-8
# Log of the gap between the two cutpoints of an empty level: near 0, but with finite derivatives.
_LOG_ZERO_GAP = -100.0
# Log of an effectively infinite cutpoint gap. Adding exp(11) to a cutpoint keeps 10 digits.
_LOG_INFINITE_GAP = 11.0


class EstimationResult(NamedTuple):
    """The estimates and diagnostics of a batch of fits. Each array has a leading batch axis."""

    estimate: Estimate
    centers: np.ndarray
    aliased: np.ndarray  # A mask of the terms that are linear combinations of earlier terms.
    separating: np.ndarray
    infinite: np.ndarray  # A mask of the coefficients that have no finite estimate.
    is_completely_separated: np.ndarray
    n_used: np.ndarray
    # Degrees of freedom of robust t tests: one per term, then one for the mean linear predictor.
    degrees_of_freedom: Any = None
    nonestimable: Any = None  # Mask of the terms collinear in this fit but not over all fits' rows.
    infinite_cutpoints: Any = None
    empty_level_count: Any = None

    def select_element(self, index: int) -> EstimationResult:
        return jax.tree.map(lambda array: array[index], self)


class FitRunner(NamedTuple):
    """Fits a model to each element of a batch. Its methods require `jax.enable_x64`."""

    model: EstimationSpec
    is_validated: bool
    progress: bool | None
    # Returns the mask of the terms aliased over all fits' rows. None unless a batch shares one X.
    get_pooled_aliased: Callable[[], np.ndarray] | None

    def fit_groups(self, data: GroupedData, count: int) -> EstimationResult:
        parts = [(groups, self.fit_batch(x)) for groups, _, x in data.iterate_batches(count)]
        return merge_batch_results(parts)

    def fit_batch(self, raw: ModelData) -> EstimationResult:
        """Fit each batch element. An ordinal fit omits its empty levels, whose probability is 0."""
        if self.model.spec.family is not Ordinal:
            return self._run_solver_passes(raw)
        levels = np.arange(self.model.ancillary_count + 2)
        present = np.stack([np.any((raw.y == k) & (raw.weights > 0), 1) for k in levels], 1)
        if (present := np.broadcast_to(present, (raw.batch_size, len(levels)))).all():
            return self._run_solver_passes(raw)

        counts, parts = present.sum(axis=1), []
        for count in np.unique(counts).tolist():
            data = raw.select_batch(indices := np.flatnonzero(counts == count))
            y = np.broadcast_to(data.y, (len(indices), data.y.shape[1]))
            is_level = np.isin(y, levels)  # Keep invalid outcomes, so that their fit fails.
            ranks = np.maximum(present[indices].cumsum(axis=1) - 1, 0)
            codes = np.take_along_axis(ranks, np.where(is_level, y, 0).astype(int), axis=1)
            spec = self.model.spec if count > 2 else replace(self.model.spec, family=Logistic)
            model = self.model._replace(spec=spec, ancillary_count=max(count - 2, 0))
            data = data._replace(y=np.where(is_level, codes, y))
            result = self._replace(model=model)._run_solver_passes(data)
            if count == 1:  # No cutpoint is finite, so no term has an estimate.
                status, result.separating[:] = result.estimate.status, False
                status[status == Status.SEPARATED] = Status.UNBOUNDED
            parts.append((indices, _restore_empty_levels(result, present[indices])))
        return merge_batch_results(parts)

    def _run_solver_passes(self, raw: ModelData) -> EstimationResult:
        model, spec, penalty = self.model, self.model.spec, self.model.penalty
        data, padded, centers = build_model_data(raw, spec.intercept, math.prod(model.shape[1:]))
        size, solver = data.batch_size, BatchSolver(model, padded, self.is_validated, self.progress)
        aliased = aliasing.find_aliased_terms(data, centers, penalty.unpenalized_mask)
        aliased = np.broadcast_to(aliased, (size, model.shape[0]))
        free = _broadcast_term_mask(model, ~aliased)
        can_separate, is_ordinal = spec.family.saturates and not spec.firth, spec.family is Ordinal
        max_steps = _get_max_steps(model, is_final_pass=not can_separate)
        estimate = solver.estimate_parameters(free, max_steps=max_steps)
        result = EstimationResult(
            estimate,
            np.broadcast_to(centers, aliased.shape),
            aliased,
            separating=np.zeros(aliased.shape, bool),
            infinite=np.zeros(free.shape, bool),
            is_completely_separated=np.zeros(size, bool),
            n_used=np.broadcast_to(np.count_nonzero(data.weights, axis=1), size),
        )
        if is_ordinal:
            mask = np.zeros((size, model.ancillary_count + 1), bool)
            result = result._replace(infinite_cutpoints=mask, empty_level_count=np.zeros(size, int))
        if can_separate and estimate.status.any():
            _resolve_separation(solver, data, result, is_final_pass=False)
            if (pending := np.flatnonzero(estimate.status == Status.MAX_STEPS)).size:
                refit = solver.estimate_parameters(free[pending], pending)
                scatter_results(estimate, pending, refit)
            _resolve_separation(solver, data, result, is_final_pass=True)

        if spec.intercept and data.offset.any():  # With an offset, the null model must be fitted.
            is_intercept = np.broadcast_to(np.arange(model.shape[0]) == 0, aliased.shape)
            free = _broadcast_term_mask(model, is_intercept)
            fixed = AncillaryStart(estimate.ancillary, False) if spec.is_ancillary_fixed else None
            null = solver.estimate_parameters(free, ancillary_start=fixed)
            estimate.null_deviance[:] = null.deviance
        estimate.status[result.n_used == 0] = Status.INVALID_DATA
        if self.get_pooled_aliased:
            new_aliased = aliased & ~self.get_pooled_aliased() if aliased.any() else aliased
            result = result._replace(nonestimable=self._find_confounders(data, result, new_aliased))
        if spec.robust and spec.correction != 3:  # HC3 already corrects for leverage.
            data = data._replace(X=data.X * ~aliased[:, None]) if aliased.any() else data
            row_sum = np.broadcast_to((data.weights > 0)[:, None] @ data.X, aliased[:, None].shape)
            contrasts = np.hstack([build_uncentering_matrix(result.centers), row_sum])
            w = estimate.flat_parameters
            values = compute_degrees_of_freedom(spec, penalty.l2, data, w, contrasts)
            result = result._replace(degrees_of_freedom=values)
        return result

    def _find_confounders(
        self, data: ModelData, result: EstimationResult, aliased: np.ndarray
    ) -> np.ndarray:
        mask = np.zeros(aliased.shape, bool)
        has_estimate = np.isin(result.estimate.status, [Status.CONVERGED, Status.SEPARATED])
        for i in np.flatnonzero(aliased.any(axis=1) & has_estimate).tolist():
            X, _, weights, *_ = data.select_element(i)
            basis, X = ~result.aliased[i] & self.model.penalty.unpenalized_mask, X[weights > 0]
            mask[i] = aliasing.find_collinear_terms(X, result.centers[i], aliased[i], basis)
        return mask


def merge_batch_results[T](parts: Sequence[tuple[np.ndarray, T]]) -> T:
    """Concatenate pytrees, each paired with its batch indices, in the order of those indices."""
    indices, results = zip(*parts, strict=True)
    order = np.argsort(np.concatenate(indices))
    return jax.tree.map(lambda *arrays: np.concatenate(arrays)[order], *results)


def _get_max_steps(model: EstimationSpec, is_final_pass: bool) -> int:
    first = _EXTENDED_FIRST_PASS_MAX_STEPS if model.ancillary_count else FIRST_PASS_MAX_STEPS
    return MAX_STEPS if is_final_pass else first


def _broadcast_term_mask(model: EstimationSpec, mask: np.ndarray) -> np.ndarray:
    mask = mask if len(model.shape) == 1 else mask[..., None]
    return np.broadcast_to(mask, (len(mask), *model.shape))


def _resolve_separation(
    solver: BatchSolver, data: ModelData, result: EstimationResult, is_final_pass: bool
) -> None:
    """Update `result` with the limiting estimates of the fits whose data is separated."""
    model, spec, estimate = solver.model, solver.model.spec, result.estimate
    is_candidate = np.isin(estimate.status, _SEPARATION_STATUSES) & ~result.separating.any(axis=1)
    if not (indices := np.flatnonzero(is_candidate)).size:
        return
    term_count, gap_count = model.shape[0], model.ancillary_count * (spec.family is Ordinal)
    # On the final pass, mark all coefficients infinite unless separating terms are found.
    result.infinite[indices] = is_final_pass
    family, data, w = spec.family, data.select_batch(indices), estimate.w[indices]
    can_diverge = ~result.aliased[indices] & model.penalty.unpenalized_mask
    if gap_count:
        family, data = Logistic, separation.convert_ordinal_to_binary(data, gap_count)
        w = np.hstack([w, np.exp(estimate.ancillary[indices])])
        can_diverge = np.pad(can_diverge, ((0, 0), (0, gap_count)), constant_values=True)
    threshold = _PROBABILITY_THRESHOLDS[is_final_pass]
    test = separation.find_separation(family, data, w, can_diverge, threshold)
    is_separated = test.separated_mask.any(axis=(1, 2)) if is_final_pass else test.is_verified
    if not is_separated.any():
        return
    if not is_separated.all():
        indices, w, test = jax.tree.map(lambda x: x[is_separated], (indices, w, test))

    # Move `w` along the separating direction until probabilities saturate; refit the finite terms.
    w = w + (test.saturation_step[:, None, None] * test.direction).reshape(w.shape)
    free = ~test.select_fixed_coefficients().reshape(w.shape)
    combinations, gap_start = build_uncentering_matrix(result.centers[indices]), None
    if gap_count:
        combinations = separation.append_cutpoints(combinations, gap_count)
        gap_start = AncillaryStart(np.log(w[:, term_count:]), free[:, term_count:])
    free = _broadcast_term_mask(model, ~result.aliased[indices]) & free[:, :term_count]
    max_steps = _get_max_steps(model, is_final_pass)
    limit = solver.estimate_parameters(free, indices, max_steps, w[:, :term_count], gap_start)
    # The refit may modify the offset, so keep the null deviance of the original fit.
    if not model.ancillary_count:
        limit = limit._replace(null_deviance=estimate.null_deviance[indices])
    converged = limit.status == Status.CONVERGED
    limit.status[:] = Status.SEPARATED
    infinite = test.find_diverging_terms(combinations) | ~converged[:, None, None]
    cutpoints = infinite[:, np.r_[0, -gap_count:0], 0] if gap_count else None
    infinite = infinite[:, :term_count].reshape(free.shape)
    separating = separation.find_separating_terms(test, spec.intercept)[:, :term_count]
    separating[:, 0] &= not gap_count  # An ordinal model's intercept is reported as a cutpoint.

    accepted = converged | is_final_pass
    updates = limit, separating, infinite, test.is_complete, cutpoints
    targets = estimate, result.separating, result.infinite, result.is_completely_separated
    updates = jax.tree.map(lambda x: x[accepted], updates)
    scatter_results((*targets, result.infinite_cutpoints), indices[accepted], updates)


def _restore_empty_levels(result: EstimationResult, present: np.ndarray) -> EstimationResult:
    """Expand an ordinal fit of only the `present` levels to the cutpoints of all the levels."""
    estimate, batch_size = result.estimate, len(present)
    term_count, ranks = estimate.w.shape[1], present.cumsum(axis=1) - 1
    is_interior = present & (ranks > 0) & (ranks < ranks[:, -1:])
    is_fitted = np.hstack([np.ones((batch_size, term_count), bool), is_interior[:, 1:-1]])

    log_gaps = np.where(present[:, 1:-1], _LOG_INFINITE_GAP, _LOG_ZERO_GAP)
    if estimate.ancillary is not None:
        log_gaps[is_interior[:, 1:-1]] = estimate.ancillary.ravel()
    w = estimate.w.copy()
    w[:, 0] += ~present[:, 0] * np.exp(_LOG_INFINITE_GAP)  # The first cutpoint is fixed at 0.
    factor = np.zeros((batch_size, *is_fitted.shape[1:] * 2))
    factor[is_fitted[:, :, None] & is_fitted[:, None]] = estimate.factor.ravel()

    # Cutpoint k is cutpoint ranks[k] of the fit without empty levels; infinite if out of range.
    infinite = result.infinite[:, :1] if estimate.ancillary is None else result.infinite_cutpoints
    infinite = np.pad(infinite, ((0, 0), (1, 1)), constant_values=True)
    infinite = np.take_along_axis(infinite, ranks[:, :-1] + 1, axis=1)
    result = result._replace(infinite_cutpoints=infinite, empty_level_count=np.sum(~present, 1))
    return result._replace(estimate=estimate._replace(w=w, factor=factor, ancillary=log_gaps))
