"""Control flow for code that is written for one problem and may run under `vmap`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.typing import ArrayLike


def select_tree[T](condition: ArrayLike, on_true: T, on_false: T) -> T:
    return jax.tree.map(
        lambda a, b: a if a is b else lax.select(condition, a, b), on_true, on_false
    )


def run_if_any[T](condition: Array, compute: Callable[[], T], default: T) -> T:
    """Return `compute()` where `condition` holds, and `default` elsewhere.

    Unlike with `lax.cond`, `compute` is skipped if `condition` is False for the whole batch.
    """
    is_needed = count_across_batch(condition) > 0
    return lax.cond(is_needed, lambda: select_tree(condition, compute(), default), lambda: default)


def count_across_batch(condition: Any) -> Array:
    """Count the batch elements (of a `vmap` or a SIMD vector) for which `condition` is true."""
    return _count_p.bind(jnp.asarray(condition, np.int32))


# The count is a primitive, so that the native compiler can reduce over a SIMD vector.
_count_p = Primitive("count_across_batch")
_count_p.def_impl(lambda count: count)
_count_p.def_abstract_eval(lambda count: count)
mlir.register_lowering(_count_p, lambda context, count: [count])
batching.primitive_batchers[_count_p] = lambda counts, axes: (
    _count_p.bind(jnp.sum(counts[0], dtype=np.int32)),
    None,
)
