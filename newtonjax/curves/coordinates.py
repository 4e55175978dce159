"""The accepted types and shapes of `x`, and whether its leading axes index curves."""

from collections.abc import Mapping
from contextlib import suppress
from enum import IntEnum
from typing import Any

import jax
import numpy as np

from newtonjax.curves.models import CurveModel, find_used_inputs, trace_model
from newtonjax.curves.validation import Shape, convert_to_array

# The exceptions that a model may raise if x has an unexpected type or shape.
_FORM_ERRORS = (AssertionError, AttributeError, LookupError, TypeError, ValueError)


class _OutputKind(IntEnum):
    """The model's output shape for one choice of batch axes in `x`. A higher value is preferred."""

    INVALID = 0
    SCALAR = 1
    PER_POINT = 2


def read_columns(model: CurveModel, x: Any) -> Any:
    """Convert a DataFrame `x` to a dictionary of columns, unless `model` reads it as a matrix."""
    if not hasattr(x, "columns"):
        return x
    arrays = {}
    for name in x.columns:
        with suppress(TypeError):  # Skip non-numeric columns.
            arrays[name] = convert_to_array(x[name], "x")
    try:
        jaxpr = trace_model(model, arrays)
    except _FORM_ERRORS as column_error:
        try:
            trace_model(model, convert_to_array(x, "x"))
        except _FORM_ERRORS:
            column_error.add_note(f"The data frame x has the numeric columns {list(arrays)}.")
            if len(arrays) < len(x.columns) or isinstance(column_error, (KeyError, AttributeError)):
                raise column_error from None
        return x
    # An unused column is zeroed, so that its NaNs and its magnitude do not affect the fit.
    usage = zip(sorted(arrays), find_used_inputs(jaxpr), strict=True)
    return {name: x[name] if is_used else np.zeros(len(x)) for name, is_used in usage}


def convert_x(x: Any) -> Any:
    if isinstance(x, Mapping):
        return {name: convert_to_array(item, f"x[{name!r}]") for name, item in x.items()}
    if isinstance(x, tuple) and all(np.ndim(item) for item in x):
        return tuple(convert_to_array(item, "x") for item in x)
    return None if x is None else convert_to_array(x, "x")


def is_ragged(model: CurveModel, x: Any, y: Any) -> bool:
    if not (isinstance(y, (list, tuple)) and y and np.ndim(y[0])):
        return False
    return len(set(map(len, y))) > 1 or is_curve_list(model, x, len(y), len(y[0]))


def is_curve_list(model: CurveModel, x: Any, curve_count: int, point_count: int | None) -> bool:
    """Return whether `x` is a list with one item per curve, and not a list of coordinates."""
    if not (isinstance(x, list) and len(x) == curve_count):
        return False
    if any(isinstance(item, (tuple, Mapping)) or hasattr(item, "columns") for item in x):
        return True
    shape, *other_shapes = set(map(np.shape, x))
    if other_shapes or not shape:
        return bool(other_shapes)
    stacked = jax.ShapeDtypeStruct((curve_count, *shape), float)
    per_curve, shared = (_get_output_kind(model, stacked, ndim, point_count) for ndim in (1, 0))
    if per_curve and shared:
        _reject_ambiguous_x(model, stacked, 1)
    return bool(per_curve or not shared)


def has_batch_axes(model: CurveModel, x: Any, batch_shape: Shape, point_count: int | None) -> bool:
    """Return whether `x` has the leading axes `batch_shape`, or else is shared by all curves."""
    leaves, ndim = jax.tree.leaves(x), len(batch_shape)
    if not (ndim and leaves and all(leaf.shape[:-1][:ndim] == batch_shape for leaf in leaves)):
        return False
    if not (per_curve := _get_output_kind(model, x, ndim, point_count)):
        return False
    if isinstance(x, (tuple, dict)):  # Each item of x is one coordinate.
        return per_curve == _OutputKind.PER_POINT or not _get_output_kind(model, x, 0, point_count)
    if per_curve == (shared := _get_output_kind(model, x, 0, point_count)):
        _reject_ambiguous_x(model, x, ndim)
    return per_curve >= shared


def _get_output_kind(
    model: CurveModel, x: Any, batch_ndim: int, point_count: int | None
) -> _OutputKind:
    try:
        shape = trace_model(model, x, batch_ndim).out_avals[0].shape
    except _FORM_ERRORS:
        return _OutputKind.INVALID
    if len(shape) == 1 and point_count in (None, *shape):
        return _OutputKind.PER_POINT
    is_scalar = not shape and point_count in (None, jax.tree.leaves(x)[0].shape[-1])
    return _OutputKind.SCALAR if is_scalar else _OutputKind.INVALID


def _reject_ambiguous_x(model: CurveModel, x: Any, batch_ndim: int) -> None:
    """Raise `ValueError` for an ambiguous first axis of `x`, unless the model never reads `x`."""
    if any(find_used_inputs(trace_model(model, x, batch_ndim))):
        raise ValueError(
            f"x of shape {x.shape} is ambiguous: its first axis may index the curves or the "
            "coordinates, and the model accepts both. For coordinates that all curves share, pass "
            'tuple(x). For one x per curve, pass {"t": x} and read x["t"] in the model.'
        )
