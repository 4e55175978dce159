"""A fallback to float64 for data that float32 cannot represent, such as timestamps."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from newtonjax.result import Result, Status
from newtonjax.runtime.interpreter import is_hoisted
from newtonjax.runtime.problem_instance import ProblemInstance
from newtonjax.runtime.tracing import find_traced_functions
from newtonjax.runtime.x64 import call_with_x64
from newtonjax.util.arrays import as_arrays, is_concrete

_MAX_DEVICE_READ_SIZE = 1 << 10  # Inspecting a JAX array with more elements would slow every call.
_FLOAT32 = np.finfo(np.float32)
_ENABLE_X64 = 'call jax.config.update("jax_enable_x64", True).'


def run_in_sufficient_precision[T](
    build_instance: Callable[[Any], ProblemInstance], run: Callable[[ProblemInstance], T], w0: Any
) -> T:
    """Return `run(build_instance(w0))`, computed in float64 if float32 would corrupt the data."""
    instance = build_instance(w0)
    if jax.config.jax_enable_x64:
        return run(instance)
    is_lossy = _has_lossy_array(instance)
    is_extreme = any(map(has_extreme_magnitude, _get_concrete_arrays(instance)))
    if not (is_lossy or is_extreme or _may_have_lossy_constant(instance)):
        return run(instance)
    del instance  # Free JAX's cached float32 copies of the data, or JAX would reuse them.

    def run_in_float64() -> T | None:
        try:
            wide = jax.tree.map(_create_array_view, build_instance(cast_start_to_float64(w0)))
        except TypeError:  # f supports only float32, for example in the carry of a scan.
            if is_lossy:
                raise
            with jax.enable_x64(False):
                _reject_rounded_timestamps(build_instance(w0), allow_equal=False)
            return None
        _reject_rounded_timestamps(wide, allow_equal=True)
        is_needed = is_lossy or is_extreme or _has_lossy_array(wide) or _has_lossy_literal(wide)
        return cast_to_32_bit(run(wide)) if is_needed else None

    result = call_with_x64(run_in_float64)
    return run(build_instance(w0)) if result is None else validate_float32_range(result)


def _create_array_view(leaf: Any) -> Any:
    """Return a new view, since JAX caches its float32 copy of an array by the array's identity."""
    return leaf.view(np.ndarray) if isinstance(leaf, np.ndarray) else leaf


def cast_start_to_float64(w0: Any) -> Any:
    return jax.tree.map(lambda x: x.astype(np.float64), as_arrays(w0, "w0"))


@np.errstate(over="ignore")
def cast_to_32_bit[T](wide: T) -> T:
    with jax.enable_x64(False):
        dtypes = jax.tree.map(lambda x: jax.dtypes.canonicalize_dtype(x.dtype), wide)
    return jax.tree.map(lambda x, dtype: x.astype(dtype), wide, dtypes)


def validate_float32_range(result: Any) -> Any:
    """Raise `ValueError` if a converged `w` overflowed float32. Under tracing, set `NON_FINITE`."""
    if not isinstance(result, Result):
        return result
    overflows: Any = False
    for w in jax.tree.leaves(result.w):
        is_infinite = (abs(w) == np.inf).any(tuple(range(result.status.ndim, w.ndim)))
        overflows |= result.converged & is_infinite
    if isinstance(overflows, jax.core.Tracer):
        return replace(result, status=jnp.where(overflows, Status.NON_FINITE.value, result.status))
    if np.any(overflows):
        remedy = f"Rescale the data, or {_ENABLE_X64}"
        raise ValueError(f"The solution is beyond the range of float32. {remedy}")
    return result


def _get_concrete_arrays(instance: ProblemInstance) -> Iterator[np.ndarray]:
    """Yield the problem's concrete data, including the arrays inside eager `vmap` tracers."""
    literal_ids = [id(traced.scalars) for traced in find_traced_functions(instance)]
    for leaf in jax.tree.leaves(
        (instance.problem, instance.constraints and instance.constraints.fn)
    ):
        while isinstance(leaf, jax.core.Tracer) and hasattr(leaf, "batch_dim"):
            leaf = leaf.val
        if isinstance(leaf, np.ndarray) and id(leaf) not in literal_ids:
            yield leaf
        is_local = is_concrete(leaf) and getattr(leaf, "is_fully_addressable", False)
        if is_local and leaf.size <= _MAX_DEVICE_READ_SIZE and leaf.dtype == np.float32:
            yield np.asarray(leaf)


def _has_lossy_array(instance: ProblemInstance) -> bool:
    return any(map(is_float32_cast_lossy, _get_concrete_arrays(instance)))


def _get_literals(instance: ProblemInstance, *primitives: str) -> list[float]:
    eqns = (eqn for fn in find_traced_functions(instance) for eqn in fn.program.body.eqns)
    operands = ((x, eqn) for eqn in eqns if eqn.primitive.name in primitives for x in eqn.invars)
    return [float(x.val) for x, eqn in operands if isinstance(x, Literal) and is_hoisted(x, eqn)]


def _has_lossy_literal(wide: ProblemInstance) -> bool:
    """Test whether float32 makes an added literal inaccurate, or a multiplier out of range."""
    offsets, factors = _get_literals(wide, "add", "sub"), _get_literals(wide, "mul", "div")
    return any(abs(x) > 1 and is_float32_cast_lossy(np.array(x)) for x in offsets) or any(
        0 < abs(x) < float(_FLOAT32.tiny) or float(_FLOAT32.max) < abs(x) < np.inf for x in factors
    )


def _get_32_bit_constants(instance: ProblemInstance) -> list[np.ndarray]:
    functions = find_traced_functions(instance)
    constants = (x for fn in functions for x in fn.data[: fn.program.constant_count])
    return [x for x in constants if isinstance(x, np.ndarray) and x.dtype.itemsize == 4]


def _may_have_lossy_constant(instance: ProblemInstance) -> bool:
    """Test whether constants that tracing rounded to 32 bits justify a second trace in float64."""
    offsets, factors = _get_literals(instance, "add", "sub"), _get_literals(instance, "mul", "div")
    return (
        any(_has_lossy_axis(x, is_rounded=True) for x in _get_32_bit_constants(instance))
        or any(abs(x) > MIN_LOSSY_OFFSET for x in offsets)
        or any(not float(_FLOAT32.tiny) <= abs(x) < np.inf for x in factors)
    )


def _reject_rounded_timestamps(instance: ProblemInstance, allow_equal: bool) -> None:
    """Raise `ValueError` if f closes over timestamps that were already rounded to float32."""
    for x in filter(has_rounded_timestamps, _get_32_bit_constants(instance)):
        if not (allow_equal and np.ptp(x) == 0):
            raise ValueError(
                f"f closes over an array of shape {x.shape}, whose differences near "
                f"{x.flat[0]:.3g} are lost in float32. Pass it in args as float64, or {_ENABLE_X64}"
            )


_MAX_RELATIVE_ERROR = 1e-4  # Limits rounding error / data range, to keep 4 correct digits.
_MAX_EXACT_INTEGER = 2.0**24  # Above this, float32 cannot represent every integer.
_MIN_TIMESTAMP_OFFSET = 4  # Timestamps typically exceed both 2**24 and 4 times their range.
# Above this ratio of magnitude to range, float32 rounding error can exceed _MAX_RELATIVE_ERROR.
MIN_LOSSY_OFFSET = _MAX_RELATIVE_ERROR * _MAX_EXACT_INTEGER / 2
# Above this ratio of magnitude to range, float32 differences have fewer than 2 correct digits.
_MAX_USABLE_OFFSET = _MAX_EXACT_INTEGER / 200
_SAMPLE_SIZE = 8  # The number of entries sampled along an axis to estimate their range.
_MIN_RELIABLE_LENGTH = 4  # With fewer entries on an axis, their range may be small by chance.
_MAX_MAGNITUDE = 2.0**44  # Larger data needs float64, as sums of its squares may overflow float32.
_WIDE_DTYPES = np.float64, np.int32, np.int64, np.uint32, np.uint64


def needs_float64(array: Any) -> bool:
    return is_float32_cast_lossy(array) or has_extreme_magnitude(array)


def is_float32_cast_lossy(array: Any) -> bool:
    """Test whether casting `array` to float32 corrupts the differences between its entries."""
    if not isinstance(array, np.ndarray) or array.dtype not in _WIDE_DTYPES:
        return False
    is_random_key = array.dtype == np.uint32 and array.shape[-1:] == (2,)
    return not is_random_key and _has_lossy_axis(array, is_rounded=False)


def has_rounded_timestamps(rounded: np.ndarray) -> bool:
    """Test whether `rounded` exceeds _MAX_EXACT_INTEGER and _MAX_USABLE_OFFSET times its range."""
    if rounded.dtype != np.float32 or rounded.size < 2:
        return False
    size, spread = float(np.max(abs(rounded))), float(np.max(rounded)) - float(np.min(rounded))
    return size > max(_MAX_EXACT_INTEGER, _MAX_USABLE_OFFSET * spread)


def _get_sample_slice(length: int) -> slice:
    return slice(None, None, max((length - 1) // (_SAMPLE_SIZE - 1), 1))


def has_extreme_magnitude(array: Any) -> bool:
    """Test whether the squares of `array` (per column, if tall) may be out of float32's range."""
    if not isinstance(array, np.ndarray) or array.dtype.kind != "f" or array.dtype.itemsize < 4:
        return False
    is_tall = array.ndim == 2 and array.shape[0] > array.shape[1]
    sample = abs(array[tuple(map(_get_sample_slice, array.shape[: array.ndim - is_tall]))])
    size = np.max(sample, 0 if is_tall else None, where=np.isfinite(sample), initial=0)
    # A single small number, such as a regularizer, does not indicate the scale of the data.
    is_tiny = (size > 0) & (size < 1 / _MAX_MAGNITUDE) & (array.size > 1)
    return bool(np.any(is_tiny | (size > _MAX_MAGNITUDE)))


def _has_lossy_axis(array: np.ndarray, is_rounded: bool) -> bool:
    """Return whether float32 rounding corrupts the differences between entries along any axis.

    If `is_rounded`, `array` already has 32 bits, so the maximum rounding error is assumed.
    """
    array = np.asarray(array)
    if array.size == 1:  # For a single number, use min(|value|, 1) as the range of the data.
        value = array.astype(float).reshape(1, 1)
        return bool(_is_column_lossy(value, np.minimum(abs(value[0]), 1), is_rounded)[0])
    return any(_is_lossy_along_axis(array, axis, is_rounded) for axis in range(array.ndim))


@np.errstate(all="ignore")
def _is_lossy_along_axis(array: np.ndarray, axis: int, is_rounded: bool) -> bool:
    if (length := array.shape[axis]) < 2 or not array.size:
        return False
    # Subsample `axis` and the middle axes. The first (batch) and last (columns) are read in full.
    index = [_get_sample_slice(n) for n in array.shape]
    for full_axis in {0, array.ndim - 1} - {axis}:
        index[full_axis] = slice(None)
    sample = np.moveaxis(array[tuple(index)], axis, 0)
    first, last = np.asarray(sample[0], float), np.asarray(sample[-1], float)
    is_safe = abs(first) < np.minimum(MIN_LOSSY_OFFSET * abs(first - last), _MAX_EXACT_INTEGER)
    if is_safe.all():
        return False
    lines = sample[:, ~is_safe].astype(float)
    spread = np.fmax.reduce(lines) - np.fmin.reduce(lines)
    is_lossy = _is_column_lossy(lines, spread, is_rounded)
    if is_rounded:  # Rounding may have made distinct numbers equal. Exclude intercept columns.
        is_lossy &= (spread > 0) | (abs(lines[0]) != 1) | (array.ndim == 1)
    else:
        is_lossy &= spread > 0
    return bool(is_lossy.sum() > (0 if length >= _MIN_RELIABLE_LENGTH else is_safe.size / 2))


@np.errstate(all="ignore")
def _is_column_lossy(lines: np.ndarray, spread: np.ndarray, is_rounded: bool) -> np.ndarray:
    size = np.fmax.reduce(abs(lines))
    if is_rounded:  # An int64 that overflowed 32 bits can have any range.
        return (size > _MAX_EXACT_INTEGER) | (size > MIN_LOSSY_OFFSET * spread)
    error = np.fmax.reduce(abs(lines.astype(np.float32) - lines))
    is_timestamp = (size > _MAX_EXACT_INTEGER) & (size > _MIN_TIMESTAMP_OFFSET * spread)
    return (is_timestamp & (error > 0)) | (error > _MAX_RELATIVE_ERROR * spread)
