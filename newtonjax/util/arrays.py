"""Conversion and validation of a user's arrays, including their pandas indexes."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def as_arrays(tree: Any, name: str) -> Any:
    """Convert each leaf of `tree` to a real array. A list of numbers becomes one array."""

    def convert_leaf_to_array(path: Any, leaf: Any) -> Any:
        if callable(leaf):
            raise TypeError(
                f"{name}{jax.tree_util.keystr(path)} is a function, and not an array. Split a "
                "model into its arrays and the rest, as equinox.partition does, and join them in f."
            )
        if is_number_list(leaf):
            is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(leaf))
            leaf = jnp.asarray(leaf) if is_traced else np.asarray(leaf)
        return as_real(leaf, name)

    return jax.tree.map_with_path(convert_leaf_to_array, tree, is_leaf=is_number_list)


def as_real(value: Any, name: str) -> Any:
    """Convert `value` to a real array, without a device transfer. `name` labels error messages."""
    if isinstance(value, jax.Array):
        array: Any = value
    elif is_sparse(value):
        raise TypeError(
            f"{name} is sparse. Make it dense with .todense(). Only the X of a linear model in "
            "newton_solve or of estimators.LogisticRegression may stay sparse."
        )
    elif any(map(np.ma.isMaskedArray, value if isinstance(value, (list, tuple)) else [value])):
        array = np.ma.array(value, float).filled(np.nan)
    else:
        try:
            array = np.asarray(value)
        except ValueError:
            raise ValueError(f"{name} must be one array, but its parts differ in shape.") from None
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        raise TypeError(f"{name} is complex. Pass its real and imaginary parts separately.")
    if has_integer_overflow(array):
        return array.astype(float)
    if array.dtype.kind in "OUSMm":
        try:
            return array.astype(object).astype(float)
        except (TypeError, ValueError) as error:
            raise TypeError(f"{name} must hold real numbers: {error}") from None
    return array


def is_sparse(value: Any) -> bool:
    return hasattr(type(value), "todense")


def has_integer_overflow(array: Any) -> bool:
    """Return whether `array` has integers outside the range of JAX's dtype (32-bit without x64)."""
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "iu" or not array.size:
        return False
    limits = np.iinfo(jax.dtypes.canonicalize_dtype(array.dtype))
    return limits.dtype != array.dtype and (array.min() < limits.min or array.max() > limits.max)


def can_broadcast(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    trailing = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(size in (1, expected) for size, expected in trailing)


def count_bytes(tree: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def validate_static_shapes(types: Iterable[Any]) -> None:
    for shape in (getattr(x, "shape", ()) for x in types):
        if any(map(jax.export.is_symbolic_dim, shape)):
            raise ValueError(
                f"An array has the symbolic shape {shape}, but a solve needs concrete sizes. "
                "Export one program for each size, or loop over a symbolic batch with lax.map."
            )


def is_concrete(array: Any) -> bool:
    """Return whether `array` is neither None nor a tracer, so that its values can be validated."""
    return array is not None and not isinstance(array, jax.core.Tracer)


def is_number_list(node: Any) -> bool:
    # Accept 0-d arrays too, since `jit` converts each number in a list to a 0-d array.
    if not isinstance(node, list) or not node:
        return False
    return all(
        isinstance(x, (int, float, complex)) or getattr(x, "shape", None) == () or is_number_list(x)
        for x in node
    )


def validate_alignment(inputs: Mapping[str, Any]) -> None:
    """Raise `ValueError` if two of `inputs` have pandas indexes of equal length that differ."""
    first_by_length: dict[int, str] = {}
    for name, value in inputs.items():
        if not hasattr(value, "iloc"):
            continue
        first = first_by_length.setdefault(len(value.index), name)
        if not value.index.equals(inputs[first].index):
            raise ValueError(
                f"{first} and {name} have different indexes, so their rows may not correspond. "
                f"Align them, or pass {name}.to_numpy() to pair the rows by position."
            )
