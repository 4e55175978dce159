"""The model's data arrays, centered and padded so that similar shapes share a compilation."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from newtonjax.runtime.host import allocate_buffer, map_in_threads, split_into_blocks
from newtonjax.runtime.tracing import call_with_jit
from newtonjax.util.padding import round_up

# Padding options, coarsest first: (significant bits of the row count, column count multiple).
_PADDING_GRIDS = ((1, 16), (2, 8), (3, 4), (5, 1))
_MIN_PADDED_ROWS = 512
_MAX_PADDING_SIZE = 1 << 17  # Padding X by this many elements costs less than one call's overhead.
# Padding may exceed _MAX_PADDING_SIZE elements if it is at most this fraction of X.size.
_MAX_PADDING_FRACTION = 1 / 16


class ModelData(NamedTuple):
    """The data arrays of a fit. A leading axis of length 1 is broadcast across the batch."""

    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    offset: np.ndarray
    clusters: Any = None  # Each row's cluster code, or None without clustering.

    @property
    def batch_size(self) -> int:
        return max(map(len, jax.tree.leaves(self)))

    def map_arrays(self, fn: Callable[[np.ndarray], np.ndarray]) -> ModelData:
        return jax.tree.map(fn, self)

    def select_batch(self, indices: np.ndarray | slice) -> ModelData:
        return self.map_arrays(lambda array: array[indices] if len(array) > 1 else array)

    def select_element(self, index: int) -> ModelData:
        return self.map_arrays(lambda array: array[index % len(array)])

    def split_batch(self, batch_size: int) -> list[slice]:
        """Split `range(batch_size)` into slices for a thread pool, by the size of one fit's `X`."""
        return split_into_blocks(np.broadcast_to(self.X, (batch_size, *self.X.shape[1:])))


def build_model_data(
    raw: ModelData, intercept: bool, output_count: int
) -> tuple[ModelData, ModelData, np.ndarray]:
    """Return the centered data, a padded view of the same memory, and the column means.

    Centering avoids cancellation in a column with a large mean. Only a single fit is padded: with
    rows of weight 0 and columns of zeros.
    """
    X, weights = raw.X, raw.weights
    design_count, rows, columns = X.shape
    is_finite = np.isfinite(X @ np.ones(columns))
    if not is_finite.all():  # Zero the non-finite rows; a NaN weight makes their fits fail.
        X = np.where(is_finite[..., None], X, 0)
        weights = np.where(is_finite | (weights == 0), weights, np.nan)
    if raw.clusters is not None and (is_missing := np.isnan(raw.clusters)).any():
        weights = np.where(is_missing & (weights != 0), np.nan, weights)
    used = is_finite & ((weights != 0) if design_count > 1 else np.any(weights != 0, axis=0))
    fractions = intercept * used / np.maximum(used.sum(axis=1, keepdims=True), 1)

    terms = intercept + columns
    shape = get_padded_shape(rows, terms, output_count) if raw.batch_size == 1 else (rows, terms)
    design, centers = allocate_buffer((design_count, *shape)), np.zeros((design_count, 1, terms))

    def write_centered_block(block: slice) -> None:
        target, means = design[block], centers[block, :, intercept:]
        np.matmul(fractions[block, None], X[block], out=means)
        target[:, :rows, :intercept], target[:, :rows, terms:], target[:, rows:] = 1, 0, 0
        np.subtract(X[block], means, out=target[:, :rows, intercept:terms])

    map_in_threads(write_centered_block, split_into_blocks(design))
    data = raw._replace(X=design[:, :rows, :terms], weights=weights)
    if raw.batch_size > 1:
        return data, data, centers[:, 0]
    y, weights, offset, clusters = jax.tree.map(lambda x: pad_axis(x, shape[0], axis=1), data[1:])
    y = np.where(weights == 0, y[0, np.argmax(weights != 0)], y)  # Keeps unused rows' loss finite.
    return data, ModelData(design, y, weights, offset, clusters), centers[:, 0]


def center_columns(X: np.ndarray, centers: np.ndarray) -> np.ndarray:
    """Return `X - centers`. If `centers` includes the intercept, first prepend ones to `X`."""
    constant = np.ones((*X.shape[:-1], centers.shape[-1] - X.shape[-1]))
    return np.concatenate([constant, X], axis=-1) - centers[..., None, :]


def build_uncentering_matrix(centers: np.ndarray) -> np.ndarray:
    """Return the matrix that maps coefficients of centered columns to those of uncentered ones."""
    identity = np.eye(centers.shape[-1])
    return identity - identity[:, :1] * centers[..., None, :]


def get_padded_shape(rows: int, columns: int, output_count: int = 1) -> tuple[int, int]:
    limit = max(_MAX_PADDING_SIZE / output_count**2, _MAX_PADDING_FRACTION * rows * columns)
    for bits, divisor in _PADDING_GRIDS:
        shape = max(round_up(rows, bits), _MIN_PADDED_ROWS), -(-columns // divisor) * divisor
        if shape[0] * shape[1] - rows * columns <= limit:
            return shape
    return round_up(rows, bits), columns


def pad_axis(array: np.ndarray, length: int, fill_value: float = 0, axis: int = 0) -> np.ndarray:
    shape = list(array.shape)
    shape[axis] = length - shape[axis]
    padding = np.full(shape, fill_value, array.dtype)
    return np.concatenate([array, padding], axis) if shape[axis] else array


def apply_rowwise(fn: Callable[..., Any], array: np.ndarray, ndim: int, *args: Any) -> np.ndarray:
    """Return the jitted `fn(*args, rows)` in float64. A row is the last `ndim` axes of `array`."""
    outer_shape = array.shape[: array.ndim - ndim]
    rows = array.reshape(-1, *array.shape[len(outer_shape) :])
    length = get_padded_shape(len(rows), 1 + ndim)[0] if len(rows) > 1 else 1
    with jax.enable_x64():
        values = call_with_jit(fn, *args, pad_axis(rows, length))
    return np.array(np.asarray(values)[: len(rows)]).reshape(outer_shape + values.shape[1:])


def clear_nonfinite_values(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), values, 0)
