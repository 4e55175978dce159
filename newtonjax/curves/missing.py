"""Handling of NaN in `x` and `y`, by default and under SciPy's `check_finite` and `nan_policy`."""

from typing import Any, NamedTuple

import jax
import numpy as np

from newtonjax.curves.models import CurveModel, is_pointwise


class NanHandling(NamedTuple):
    """SciPy's NaN options. By default no NaN check runs, so a memory-mapped `y` is not loaded."""

    check_finite: bool
    nan_policy: str | None

    def validate_data(self, x: Any, y: np.ndarray) -> None:
        if not (self.check_finite or self.nan_policy == "raise"):
            return
        for name, array in [*(("x", leaf) for leaf in jax.tree.leaves(x)), ("y", y)]:
            # min and max propagate NaN, and need no temporary mask as np.isfinite(array) would.
            extremes = [array.min(initial=0), array.max(initial=0)]
            if self.check_finite and not np.isfinite(extremes).all():
                raise ValueError(f"{name} contains NaN or infinite values, and check_finite=True.")
            if np.isnan(extremes).any():
                raise ValueError(f'{name} contains NaN, and nan_policy="raise".')

    def omit_points(self, x: Any, y: np.ndarray, sigma: Any) -> tuple[Any, np.ndarray, Any]:
        if self.nan_policy != "omit":
            return x, y, sigma
        is_kept = ~(np.isnan(y) | _find_missing_x(x, y.shape))
        if is_kept.all() or not is_kept.any():
            return x, y if is_kept.all() else np.full(y.shape, np.nan), sigma
        sigma = None if sigma is None else sigma[np.ix_(*[is_kept] * sigma.ndim)]
        return _take_points(x, is_kept), y[is_kept], sigma

    def mask_points(self, model: CurveModel, x: Any, y: np.ndarray, is_x_batched: bool) -> Any:
        """With `nan_policy="omit"`, return the batch `y` with NaN wherever `x` is NaN."""
        if self.nan_policy != "omit":
            return y
        is_missing = _find_missing_x(x, y.shape if is_x_batched else y.shape[-1:])
        y = np.where(is_missing, np.nan, y) if is_missing.any() else y
        if not _is_pointwise(model, x, y.ndim - 1 if is_x_batched else 0) and np.isnan(y.min()):
            raise ValueError(
                'nan_policy="omit" is not supported for an array of curves with a model that is '
                "not pointwise. Pass x and y as lists with one item per curve."
            )
        return y


def fill_shared_x(model: CurveModel, x: Any, y: np.ndarray, mask: np.ndarray) -> Any:
    """Replace each NaN point of an unbatched `x` by a valid point, to keep the gradient finite."""
    if not any(np.isnan(leaf).any() for leaf in jax.tree.leaves(x)):
        return x
    is_missing = _find_missing_x(x, y.shape[-1:])
    if not (is_missing.any() and np.isnan(y[..., is_missing][mask]).all()):
        raise ValueError('x contains NaN where y does not. Set y to NaN, or use nan_policy="omit".')
    if not _is_pointwise(model, x, 0):
        raise ValueError(
            "x contains NaN, and the model is not pointwise, so the NaN may affect other points. "
            'Fill in x, or pass nan_policy="omit" to remove those points.'
        )
    return _take_points(x, np.where(is_missing, np.argmin(is_missing), np.arange(y.shape[-1])))


def fill_batched_x(model: CurveModel, x: Any, y: np.ndarray) -> Any:
    """Replace each NaN point of a batched `x` by a valid point, wherever `y` is also NaN."""
    has_nan = any(np.isnan(leaf.min()) for leaf in jax.tree.leaves(x))
    if not (has_nan and _is_pointwise(model, x, y.ndim - 1)):
        return x
    is_missing = _find_missing_x(x, y.shape)
    replacement = np.argmin(is_missing, axis=-1, keepdims=True)
    indices = np.where(is_missing & np.isnan(y), replacement, np.arange(y.shape[-1]))

    def gather_points(leaf: np.ndarray) -> np.ndarray:
        coordinate_axes = tuple(range(y.ndim - 1, leaf.ndim - 1))
        return np.take_along_axis(leaf, np.expand_dims(indices, coordinate_axes), axis=-1)

    return jax.tree.map(lambda x: gather_points(x) if x.shape[-1] == y.shape[-1] else x, x)


def _is_pointwise(model: CurveModel, x: Any, batch_ndim: int) -> bool:
    first_x = jax.tree.map(lambda leaf: leaf[(0,) * batch_ndim], x)
    return is_pointwise(model.function, first_x, model.parameter_count)


def _take_points(x: Any, index: np.ndarray) -> Any:
    return jax.tree.map(lambda x: x[..., index] if x.shape[-1:] == index.shape else x, x)


def _find_missing_x(x: Any, shape: tuple[int, ...]) -> np.ndarray:
    is_missing = np.zeros(shape, bool)
    for leaf in jax.tree.leaves(x):
        if leaf.shape[-1:] == shape[-1:]:
            is_missing |= np.isnan(leaf).any(axis=tuple(range(len(shape) - 1, leaf.ndim - 1)))
    return is_missing
