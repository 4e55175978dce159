"""Status codes inside the solver, as int32 arrays."""

from typing import Any, cast

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from newtonjax.result import MAX_MASK_SIZE

# Internal statuses of an unfinished solve, which never appear in a `Result`.
RUNNING = -1
PENDING_TERMINATION_TEST = -2  # The iteration has stopped, and `finalize_state` sets the status.
NEEDS_FALLBACK = -3  # The stage was inconclusive, so the next one restarts from `w0`.
_STATUS_RADIX = 32  # Exceeds every `Status`, so that a code can also hold a parameter index.


def select_status(*cases: tuple[Any, Any], default: Any = RUNNING) -> Array:
    """Return the status of the first `(condition, status)` pair whose condition holds."""
    status = np.int32(default) if isinstance(default, int) else default
    for condition, code in reversed(cases):
        if condition is not False:
            code = np.int32(code) if isinstance(code, int) else code
            status = lax.select(condition, code, status)
    return cast(Array, status)


def encode_status(status: int, parameter_index: Array) -> Array:
    """Pack `status` and the `parameter_index` that caused the failure into one integer."""
    return np.int32(status) + _STATUS_RADIX * (parameter_index + 1)


def encode_mask(status: int, mask: Array) -> Array:
    """Pack `status` with `mask`: a bitset, or its first True index if mask.size > MAX_MASK_SIZE."""
    if mask.size > MAX_MASK_SIZE:
        code = jnp.argmax(mask).astype(np.int32)
    else:
        bits = 1 << np.arange(mask.size, dtype=np.int32)
        code = jnp.sum(jnp.where(mask, bits, 0), dtype=np.int32)
    return encode_status(status, jnp.where(mask.any(), code, -1))


def decode_status(code: Any) -> tuple[Array, Array]:
    """Return the status and the parameter index, which is -1 if the code holds none."""
    quotient = jnp.maximum(code, 0) // _STATUS_RADIX
    return code - _STATUS_RADIX * quotient, quotient - 1
