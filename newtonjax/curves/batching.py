"""Fitting a batch of curves: chunking, the choice of dtype, and padding of unequal lengths."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import DTypeLike

from newtonjax.curves.models import CurveModel, find_paddable_lengths
from newtonjax.curves.problem import CurveEstimate, CurveFitOptions, fit_curve
from newtonjax.curves.validation import Bounds
from newtonjax.objectives.precision import is_float32_cast_lossy
from newtonjax.result import Status
from newtonjax.runtime.chunks import BatchedInputs, compute_chunk_size, map_chunks
from newtonjax.util.padding import bucket_by_length, pad_indices, round_up, scatter_results

type Curve = tuple[Any, np.ndarray, np.ndarray | None]  # (x, y, sigma)

_FREE_PADDING_POINTS = 1 << 20  # Padding up to this many points is cheaper than a recompilation.
_LENGTH_BITS = 3  # Significant bits of a padded length. Padding adds at most 25% to a curve.
# Inputs above _MAX_MAGNITUDE or below its inverse need float64: a variance, which is the squared
# ratio of two inputs, could exceed float32's range of 1e-38 to 1e38.
_MAX_MAGNITUDE = 1e9
_MAX_VARIANCE = 1e30  # A variance above 1e30 or below 1e-30 may be out of float32's range.
_SAMPLE_SIZE = 32  # Number of curves whose input magnitudes are checked to choose the dtype.
_BLOCK_ELEMENTS = 1 << 22  # Points per block in `_find_out_of_range_fits`, to bound memory.


class CurveBatch(NamedTuple):
    """The inputs of a fit. `y`, `p0` and `mask` always have batch axes; other fields may not."""

    x: Any
    y: np.ndarray
    sigma: Any
    p0: np.ndarray
    bounds: Bounds
    mask: np.ndarray
    is_x_batched: bool = False

    def get_fit_arguments(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the arguments of `fit_curve`, and whether each of their leaves has batch axes."""
        inputs = {"y": self.y, "sigma": self.sigma, "p0": self.p0, "bounds": self.bounds}
        is_batched = jax.tree.map(lambda array: array.ndim > 1, inputs)
        is_batched["x"] = jax.tree.map(lambda _: self.is_x_batched, self.x)
        return inputs | {"x": self.x}, is_batched


class _MaskedCurveInputs(BatchedInputs):
    """Loads the curves in `batch.mask` by index, because reshaping could copy a memory map."""

    def __init__(self, batch: CurveBatch, dtype: DTypeLike):
        inputs, is_batched = batch.get_fit_arguments()
        (leaves, self.structure), flags = jax.tree.flatten(inputs), jax.tree.leaves(is_batched)
        self.batched_leaves = {i: x for i, x in enumerate(leaves) if flags[i]}
        self.shared_leaves = {i: cast_array(x, dtype) for i, x in enumerate(leaves) if not flags[i]}
        self.mask, self.indices, self.dtype = batch.mask, np.flatnonzero(batch.mask), dtype
        self.batch_size = len(self.indices)

    @property
    def element_bytes(self) -> int:
        entry_count = sum(array.size for array in self.batched_leaves.values())
        return entry_count * np.dtype(self.dtype).itemsize // self.mask.size

    def load_chunk(self, start: int, size: int) -> dict[int, Any]:
        index = np.unravel_index(pad_indices(self.indices[start:], size), self.mask.shape)
        leaves = {i: cast_array(x[index], self.dtype) for i, x in self.batched_leaves.items()}
        inputs = self.unflatten_inputs(self.shared_leaves | leaves)
        point_counts = np.sum(~np.isnan(inputs["y"]), axis=1)
        # With p0 = NaN the solver stops at step 0, so an underdetermined curve costs no iterations.
        inputs["p0"][point_counts < _count_free_parameters(inputs["p0"], inputs["bounds"])] = np.nan
        return leaves


@np.errstate(over="ignore")  # A bound may overflow to inf; other overflows cause a float64 refit.
def cast_array(array: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    return np.asarray(array, dtype)


def _count_free_parameters(p0: np.ndarray, bounds: Bounds) -> Any:
    return np.sum(bounds[0] < bounds[1], axis=-1) if bounds else p0.shape[-1]


def _fit_in_dtype(options: CurveFitOptions, batch: CurveBatch, dtype: DTypeLike) -> CurveEstimate:
    """Fit the curves in `batch.mask`, in `dtype`. Other curves get the status `INVALID_DATA`."""
    inputs, parameter_count = _MaskedCurveInputs(batch, dtype), options.model.parameter_count
    estimates = allocate_estimates(batch.mask.size, parameter_count, dtype)
    if inputs.batch_size:
        workspace_bytes = 2 * (parameter_count + 2) ** 2 * np.dtype(dtype).itemsize
        chunk_size = compute_chunk_size(inputs, workspace_bytes)
        with jax.enable_x64(dtype == np.float64):
            results = map_chunks(partial(fit_curve, options), inputs, chunk_size, options.progress)
        scatter_results(estimates, inputs.indices, results)
    estimates = CurveEstimate(*(x.reshape(batch.mask.shape + x.shape[1:]) for x in estimates))
    min_point_count = np.maximum(_count_free_parameters(batch.p0, batch.bounds), 1)
    estimates.status[estimates.n_used < min_point_count] = Status.INVALID_DATA
    estimates.params[estimates.status == Status.INVALID_DATA] = np.nan
    for statistic in estimates.covariance, estimates.chi_square:
        statistic[estimates.status != Status.CONVERGED] = np.nan
    return estimates


def allocate_estimates(count: int, parameter_count: int, dtype: DTypeLike) -> CurveEstimate:
    params, covariance, chi_square, degrees_of_freedom = (
        np.full((count, *[parameter_count] * ndim), np.nan, dtype) for ndim in (1, 2, 0, 0)
    )
    n_used, status = np.zeros(count, np.int32), np.full(count, Status.INVALID_DATA, np.int32)
    return CurveEstimate(params, covariance, chi_square, n_used, degrees_of_freedom, status)


def fit_batch(options: CurveFitOptions, batch: CurveBatch) -> CurveEstimate:
    """Fit float32 data in float32, and refit in float64 the curves that overflow or underflow."""
    if not _can_use_float32(batch, options.f_scale):
        return _fit_in_dtype(options, batch, np.float64)
    estimate = _fit_in_dtype(options, batch, np.float32)
    needs_refit = _find_out_of_range_fits(estimate, batch)
    if not needs_refit.any():
        return estimate
    merged = _fit_in_dtype(options, batch._replace(mask=needs_refit), np.float64)
    params = estimate.params
    for bound in batch.bounds:  # A parameter on a float32 bound gets the exact float64 bound.
        params = np.where(estimate.params == cast_array(bound, np.float32), bound, params)
    for target, values in zip(merged, estimate._replace(params=params), strict=True):
        target[~needs_refit] = values[~needs_refit]
    return merged


def _can_use_float32(batch: CurveBatch, f_scale: float) -> bool:
    if batch.y.dtype != np.float32 or any(map(is_float32_cast_lossy, jax.tree.leaves(batch.x))):
        return False
    indices = np.flatnonzero(batch.mask)
    sample = indices[:: max(len(indices) // _SAMPLE_SIZE, 1)]
    return not (_is_out_of_range(np.asarray(f_scale)) or _has_extreme_inputs(batch, sample).any())


def _find_out_of_range_fits(estimate: CurveEstimate, batch: CurveBatch) -> np.ndarray:
    """Return a mask of the curves whose float32 fit may have overflowed or underflowed."""
    variances = np.diagonal(estimate.covariance, axis1=-2, axis2=-1)
    if batch.bounds:
        variances = np.where(batch.bounds[0] < batch.bounds[1], variances, 1)
    is_in_range = np.ones(batch.mask.shape, bool)
    for square in estimate.chi_square, *np.moveaxis(variances, -1, 0):
        is_in_range &= (square > 1 / _MAX_MAGNITUDE**2) & (square < _MAX_MAGNITUDE**2)
    indices = np.flatnonzero(batch.mask & ~is_in_range & (estimate.n_used > 0))
    needs_refit = np.zeros(batch.mask.shape, bool)
    block_size = max(_BLOCK_ELEMENTS // batch.y.shape[-1], 1)
    for start in range(0, len(indices), block_size):
        block = indices[start : start + block_size]
        index = np.unravel_index(block, batch.mask.shape)
        # Refit if a variance is outside 1e±30, unless chi_square is 0, which makes 0 correct.
        is_extreme = (variances[index] < 1 / _MAX_VARIANCE) | (variances[index] > _MAX_VARIANCE)
        is_inexact = (estimate.status[index] == Status.CONVERGED) & (estimate.chi_square[index] > 0)
        is_inexact &= estimate.degrees_of_freedom[index] > 0
        needs_refit[index] = is_inexact & is_extreme.any(-1) | _has_extreme_inputs(batch, block)
    return needs_refit


def _has_extreme_inputs(batch: CurveBatch, indices: np.ndarray) -> np.ndarray:
    """Return whether each curve in `indices` has an input magnitude that is unsafe in float32."""
    index = np.unravel_index(indices, batch.mask.shape)
    inputs = jax.tree.map(lambda x, flag: x[index] if flag else x[None], *batch.get_fit_arguments())
    p0, bounds = inputs.pop("p0"), inputs.pop("bounds")
    magnitudes = [np.abs(np.clip(p0, *bounds) if bounds else p0)]
    for array in jax.tree.leaves(inputs):
        values = np.abs(array, dtype=float)
        magnitudes.append(np.max(values, axis=-1, initial=0, where=np.isfinite(values)))
    is_extreme = np.zeros(len(indices), bool)
    for magnitude in magnitudes:
        is_extreme |= _is_out_of_range(magnitude).any(tuple(range(1, magnitude.ndim)))
    return is_extreme


def _is_out_of_range(magnitude: np.ndarray) -> np.ndarray:
    return (magnitude > _MAX_MAGNITUDE) | ((magnitude > 0) & (magnitude < 1 / _MAX_MAGNITUDE))


def pad_curves(model: CurveModel, curves: list[Curve]) -> Iterator[tuple[np.ndarray, Curve]]:
    """Yield `(indices, stacked curves)` per padded length. Only a pointwise `model` is padded."""
    lengths = np.array([len(y) for _, y, _ in curves])
    padded_lengths = lengths.copy()
    for indices in bucket_by_length(lengths, _FREE_PADDING_POINTS):
        padded_length = round_up(int(lengths[indices].max()), _LENGTH_BITS)
        candidates = set(lengths[indices].tolist()) - {0}
        paddable = find_paddable_lengths(model, curves[indices[0]][0], candidates, padded_length)
        padded_lengths[indices[np.isin(lengths[indices], paddable)]] = padded_length
    for length in np.unique(padded_lengths[padded_lengths > 0]):
        indices, points = np.flatnonzero(padded_lengths == length), np.arange(length)
        x, y, sigma = jax.tree.map(partial(_stack_points, points), *(curves[i] for i in indices))
        y[points >= lengths[indices, None]] = np.nan
        yield indices, (x, y, sigma)


def _stack_points(points: np.ndarray, *arrays: np.ndarray) -> np.ndarray:
    """Stack `arrays`, padding each by repeating its last point, which is in the model's domain."""
    return np.stack([array.take(points, axis=-1, mode="clip") for array in arrays])
