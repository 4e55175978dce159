"""One run of the solver over a batch of fits, with the statistics of each estimate."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from newtonjax.glm.data.model_data import ModelData, apply_rowwise, clear_nonfinite_values, pad_axis
from newtonjax.glm.estimation import covariance
from newtonjax.glm.estimation.covariance import CovarianceInputs
from newtonjax.glm.estimation.specification import EstimationSpec, ModelSpec, Penalty
from newtonjax.objectives.families import Gaussian
from newtonjax.objectives.linear_problem import LinearProblem, mark_data_sanitized
from newtonjax.objectives.preparation import MAX_STEPS, build_problem_instance, build_solver_options
from newtonjax.result import Status
from newtonjax.runtime.chunks import BatchedInputs, compute_chunk_size, map_chunks
from newtonjax.runtime.derivatives import solve_instance
from newtonjax.runtime.problem_instance import ObjectiveProblem, ProblemInstance
from newtonjax.runtime.tracing import call_with_jit
from newtonjax.solver.problem import QuadraticModel

_MIN_INITIAL_MAGNITUDE = 1e-4  # Minimum nonzero initial intercept; far above rounding error.
_WORK_VECTOR_COUNT = 32  # A fit allocates about this many vectors with an entry for each row.
# Up to this X.size, fixed columns are zeroed in a copy of X, which avoids a recompilation.
_MAX_COPIED_DESIGN_SIZE = 1 << 22


class Estimate(NamedTuple):
    """The solver's parameters and fit statistics, for the design matrix with centered columns."""

    w: np.ndarray
    factor: np.ndarray  # `factor.T @ factor` is the covariance of `flat_parameters`.
    status: np.ndarray
    steps: np.ndarray
    log_likelihood: np.ndarray
    deviance: np.ndarray
    null_deviance: np.ndarray
    dispersion: np.ndarray
    ancillary: Any = None  # The ancillary parameters of an `ExtendedFamily`, and otherwise None.

    @property
    def flat_parameters(self) -> np.ndarray:
        arrays = (x for x in (self.w, self.ancillary) if x is not None)
        return np.concatenate([x.reshape(*np.shape(self.status), -1) for x in arrays], axis=-1)


class AncillaryStart(NamedTuple):
    values: np.ndarray
    free: np.ndarray | bool


class BatchSolver(NamedTuple):
    model: EstimationSpec
    data: ModelData  # X is centered. Columns beyond the model's terms are zero padding.
    is_validated: bool
    progress: bool | None

    def estimate_parameters(
        self,
        free: np.ndarray,
        indices: np.ndarray | slice = slice(None),
        max_steps: int = MAX_STEPS,
        start: np.ndarray | None = None,
        ancillary_start: AncillaryStart | None = None,
    ) -> Estimate:
        """Fit the `free` coefficients of the batch elements `indices`; fix the others at `start`.

        Fixed coefficients are 0 if `start` is None. The caller must replace `null_deviance` if the
        model has an intercept and an offset, or if `start` is given and `ancillary_count` is 0.
        """
        model, data = self.model, self.data.select_batch(indices)
        spec, (term_count, *output_shape), columns = model.spec, model.shape, data.X.shape[2]
        w0, free, inputs = _build_initial_parameters(model, data, free, start, ancillary_start)
        penalty, is_single = model.penalty.pad_terms(columns), len(free) == 1

        # A single fit always passes weights and an offset, so all single fits share a compilation.
        # A batch passes None for trivial ones, and compiles the sandwich covariance in the solver.
        factor_spec = replace(spec, intercept=True, correction=3 if spec.correction == 3 else 0)
        single_spec = ModelSpec(spec.family, firth=spec.firth, lasso=spec.lasso)
        solver_spec, bounds, fixed_w = single_spec if is_single else factor_spec, None, None
        if not free.all():
            is_plain = not (output_shape or model.ancillary_count or spec.lasso)
            if is_single and is_plain and data.X.size <= _MAX_COPIED_DESIGN_SIZE:
                # Move the fixed terms into the offset, and treat their columns as padding.
                fixed_w, w0 = np.where(free, 0, w0), np.where(free, w0, 0)
                data = data._replace(X=data.X * free, offset=data.offset + data.X @ fixed_w[0])
                penalty = penalty._replace(l2=np.where(free[0], penalty.l2, 1))
            else:
                bounds = np.where(free, -np.inf, w0), np.where(free, np.inf, w0)
                inputs = inputs._replace(free=free.reshape(len(free), -1))
        args: Any = data[:4]
        if not is_single:
            weights = None if np.all(data.weights == 1) else data.weights
            args = data.X, data.y, weights, data.offset if data.offset.any() else None
        solver_inputs = inputs if solver_spec.clustered else inputs._replace(clusters=None)
        is_sanitized = self.is_validated and is_single
        solve = partial(_solve_batch_element, solver_spec, max_steps, penalty, is_sanitized)
        w, status, steps, (factor, is_accurate, scalars) = map_over_batch(
            solve, (args, w0, bounds, solver_inputs), w0[0].size, data.X.shape[1], self.progress
        )

        needs_qr = ~is_accurate & (status == Status.CONVERGED)
        for i in np.flatnonzero(needs_qr | (spec.robust and is_single)).tolist():
            args, element_inputs = jax.tree.map(lambda x, i=i: x[i % len(x)], (data[:4], inputs))
            problem = build_problem_instance(spec.family(penalty.l2), w0[i], args).problem
            problem = mark_data_sanitized(problem) if is_sanitized else problem
            args = element_inputs, problem, w[i].ravel(), None if needs_qr[i] else factor[i]
            factor[i] = call_with_jit(covariance.recompute_covariance_factor, factor_spec, *args)
        if fixed_w is not None:
            w, factor = np.where(free, w, fixed_w), factor * free
        factor = _scale_covariance_factor(model, data, factor, inputs.rank, scalars[:, -1])
        ancillary = w[:, columns:] if model.ancillary_count else None
        return Estimate._make([w[:, :term_count], factor, status, steps, *scalars.T, ancillary])


def map_over_batch(
    fn: Callable[..., Any], args: Any, size: int, row_count: int, progress: bool | None = False
) -> Any:
    """Map `fn` over axis 0 of `args`, broadcasting axes of length 1. `size` counts parameters."""
    arrays, structure = jax.tree.flatten(args)
    axes = [0 if len(x) > 1 else None for x in arrays]
    arrays = [x if len(x) > 1 else x[0] for x in arrays]

    def apply_to_element(arrays: list[Any]) -> Any:
        return fn(*jax.tree.unflatten(structure, arrays))

    if 0 not in axes:
        return jax.tree.map(lambda x: np.array(x)[None], apply_to_element(arrays))
    inputs = BatchedInputs({"arrays": tuple(arrays)}, {"arrays": tuple(axes)})
    work_bytes = np.dtype(float).itemsize * (size + _WORK_VECTOR_COUNT) * (size + row_count)
    return map_chunks(apply_to_element, inputs, compute_chunk_size(inputs, work_bytes), progress)


def build_fit_instance(
    spec: ModelSpec, penalty: Penalty, args: Any, w: Any, free: Any, bounds: Any = None
) -> ProblemInstance:
    """Return the objective of one fit. `free` is a flat mask, or None if no parameter is fixed."""
    family = spec.family(penalty.l2)
    family.l1 = penalty.l1  # The constructor of a user's family may accept only l2.
    instance = build_problem_instance(family, w, args, bounds=bounds)
    problem = FirthProblem(instance.problem, free) if spec.firth else instance.problem
    return instance._replace(problem=problem)


def _solve_batch_element(
    spec: ModelSpec, max_steps: int, penalty: Penalty, is_sanitized: bool, *arrays: Any
) -> tuple[Any, ...]:
    args, w0, bounds, inputs = arrays
    instance = build_fit_instance(spec, penalty, args, w0, inputs.free, bounds)
    problem = mark_data_sanitized(instance.problem) if is_sanitized else instance.problem
    postprocess_fn = Partial(covariance.compute_fit_statistics, spec, inputs)
    instance = instance._replace(problem=problem, postprocess_fn=postprocess_fn)
    result = solve_instance(instance, build_solver_options(instance, max_steps, "dense"))
    return result.w, result.status, result.steps, result.aux


def _scale_covariance_factor(
    model: EstimationSpec, data: ModelData, factor: np.ndarray, rank: Any, dispersion: np.ndarray
) -> np.ndarray:
    """Unpad the covariance `factor`, and scale it by the dispersion or the HC1 correction."""
    spec, kept = model.spec, np.r_[: np.prod(model.shape), -model.ancillary_count : 0]
    factor = factor[..., kept]
    # A sandwich covariance factor is not triangular, so its padding rows cannot be dropped.
    factor = np.linalg.qr(factor, mode="r") if spec.robust else factor[:, kept]
    if spec.correction == 1:  # HC1 scales the covariance by (n - clustered) / (n - k), as in Stata.
        n = np.count_nonzero(data.weights, axis=1)
        k = rank + (0 if spec.is_ancillary_fixed else model.ancillary_count)
        factor *= np.sqrt((n - spec.clustered) / np.where(n > k, n - k, np.nan))[:, None, None]
    elif spec.family.has_dispersion and not spec.robust:
        factor *= np.sqrt(dispersion)[:, None, None]
    return factor


def _build_initial_parameters(
    model: EstimationSpec,
    data: ModelData,
    free: np.ndarray,
    start: np.ndarray | None,
    ancillary_start: AncillaryStart | None,
) -> tuple[np.ndarray, np.ndarray, CovarianceInputs]:
    batch_size = len(free)

    def pad_parameters(coefficients: np.ndarray, padding: float, ancillary: Any) -> np.ndarray:
        padded = pad_axis(coefficients, data.X.shape[2], padding, axis=1)
        if not model.ancillary_count:
            return padded
        return np.hstack([padded, np.broadcast_to(ancillary, (batch_size, model.ancillary_count))])

    null, ancillary = _fit_null_model(model, data, batch_size)
    # The solver infers parameter scales from w0, so a nonzero |intercept| is at least `minimum`.
    minimum: Any = _MIN_INITIAL_MAGNITUDE
    if model.spec.family is Gaussian:
        minimum *= np.max(abs(data.y), 1, keepdims=True, where=np.isfinite(data.y), initial=0)
    default = np.where((null != 0) & (abs(null) < minimum), minimum, null)
    start = np.where(free, np.nan, 0) if start is None else start
    start = np.where(np.isnan(start), default, start)
    values, is_free = ancillary_start or (ancillary, True)
    null_w = pad_parameters(null, 0, ancillary).reshape(batch_size, -1)
    clusters = None if data.clusters is None else covariance.compress_cluster_codes(data.clusters)
    inputs = CovarianceInputs(null_w, None, free.reshape(batch_size, -1).sum(axis=1), clusters)
    return pad_parameters(start, 0, values), pad_parameters(free, True, is_free), inputs


def _fit_null_model(model: EstimationSpec, data: ModelData, size: int) -> tuple[np.ndarray, ...]:
    """Return the coefficients and ancillary parameters that match the mean outcome of each fit."""
    null, family = np.zeros((size, *model.shape)), model.spec.family
    if not (model.spec.intercept or model.ancillary_count):
        return null, np.zeros((size, 0))

    def compute_weighted_mean(values: np.ndarray) -> np.ndarray:
        return np.vecdot(data.weights, clear_nonfinite_values(values)) / total_weight

    with np.errstate(all="ignore"):  # The solver assigns the status of a fit with invalid data.
        total_weight, outputs = data.weights.sum(axis=1), null[0, 0].size
        if family.has_classes:
            classes = range(outputs + model.ancillary_count + 1)
            means = np.stack([compute_weighted_mean(data.y == k) for k in classes], axis=1)
        else:
            means = compute_weighted_mean(data.y)
        link = model.spec.extended.start if model.ancillary_count else family.link
        w = apply_rowwise(link, means, means.ndim - 1).reshape(len(means), -1)
        offset = compute_weighted_mean(data.offset)[:, None] if null.ndim == 2 else 0
        intercept = clear_nonfinite_values(w[:, :outputs] - offset)
    null[:, 0] = model.spec.intercept * intercept.reshape(-1, *model.shape[1:])
    return null, clear_nonfinite_values(w[:, outputs:])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FirthProblem(ObjectiveProblem):
    """The likelihood under Jeffreys' prior, whose optimum is finite even under separation."""

    likelihood: LinearProblem
    free: Array | None

    def prepare_data(self, dtype: Any) -> tuple[FirthProblem, Array]:
        likelihood, is_valid = self.likelihood.prepare_data(dtype)
        return replace(self, likelihood=likelihood), is_valid

    def compute_value(self, w: Array) -> Array:
        z = self.likelihood.compute_predictor(w)
        information = covariance.compute_expected_information(self.likelihood, z, self.free)
        return self.likelihood.compute_value(w) - compute_log_determinant(information) / 2

    def evaluate_quadratic_model(self, w: Array, subsample: Array | None = None) -> QuadraticModel:
        (value, grad), jvp = jax.linearize(self.value_and_grad, w)
        # lax.map bounds the memory: each column of the Hessian needs a copy of X.
        hessian = jax.lax.map(lambda axis: jvp(axis)[1], jnp.eye(len(w), dtype=w.dtype))
        return QuadraticModel(value, grad, hessian)

    def estimate_workspace_size(self, size: int) -> int:
        design_size = self.likelihood.design.stored.size
        return self.likelihood.estimate_workspace_size(size) + 4 * design_size


def compute_log_determinant(matrix: Array) -> Array:
    return 2 * jnp.sum(jnp.log(jnp.diagonal(jnp.linalg.cholesky(matrix))))
