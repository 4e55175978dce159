"""`batch_solve`, for batches that need not fit in device memory."""

import numbers
from functools import partial
from typing import Any

import jax

from newtonjax.objectives import precision
from newtonjax.objectives.base import convert_argument
from newtonjax.objectives.preparation import validate_args
from newtonjax.result import Result, warn_if_failed
from newtonjax.runtime.chunks import BatchedInputs, compute_chunk_size, map_chunks
from newtonjax.solve import newton_solve
from newtonjax.util.arrays import as_arrays, count_bytes
from newtonjax.util.static import hide_static_leaves

_RESULT_COPY_COUNT = 4  # `Result` copies in memory at once: 2 chunks times 2 solver stages.


def batch_solve(
    f: Any,
    w0: Any,
    args: tuple[Any, ...] = (),
    *,
    in_axes: tuple[Any, ...] = (None, 0),
    chunk_size: int | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Result:
    """Solve a batch of problems from host or memory-mapped arrays of any size.

    The result equals that of `jax.vmap(newton_solve)`, but holds NumPy arrays. The batch is
    transferred in chunks to all local devices.

    Args:
        f: The objective. `f`, `w0`, `args` and `options` are as in `newton_solve`.
        in_axes: `(w0_axis, args_axes)` or `(w0_axis, args_axes, bounds_axes)`, as for `vmap`.
            By default, `w0` and `bounds` are broadcast, and arrays in `args` are mapped on axis 0.
        chunk_size: The number of problems in a chunk. The default depends on device memory.
        progress: Whether to show a progress bar. By default, the bar appears after three seconds.

    Examples:
        >>> squares = np.array([4.0, 9.0, 16.0])
        >>> print(nj.batch_solve(nj.Root(lambda x, c: x**2 - c), 1.0, (squares,)).w.round(4))
        [2. 3. 4.]
    """
    if not isinstance(in_axes, (tuple, list)) or len(in_axes) not in (2, 3):
        raise ValueError(f"in_axes must be (w0_axis, args_axes[, bounds_axes]), not {in_axes!r}.")
    if chunk_size is not None and not (isinstance(chunk_size, numbers.Integral) and chunk_size > 0):
        raise ValueError(f"chunk_size must be a positive integer, not {chunk_size!r}.")
    args, bounds = jax.tree.map(convert_argument, validate_args(args)), options.pop("bounds", None)
    (w0, bounds), restore_leaves = hide_static_leaves((w0, bounds))
    axes = [tuple(axis) if isinstance(axis, list) else axis for axis in (*in_axes, None)]
    solve = partial(newton_solve, f, **options)

    def solve_chunks(w0: Any) -> Result:
        inputs = {"w0": as_arrays(w0, "w0"), "args": args, "bounds": bounds}
        batch = BatchedInputs(inputs, dict(zip(inputs, axes, strict=False)))
        return map_chunks(solve, batch, chunk_size or _select_chunk_size(solve, batch), progress)

    # Check precision here: device transfer casts chunks to float32 before `newton_solve` runs.
    if not jax.config.jax_enable_x64 and any(map(precision.needs_float64, jax.tree.leaves(args))):
        with jax.enable_x64():
            result = solve_chunks(precision.cast_start_to_float64(w0))
            result = precision.validate_float32_range(precision.cast_to_32_bit(result))
    else:
        result = solve_chunks(w0)
    warn_if_failed(result)
    return restore_leaves(result)


def _select_chunk_size(solve: Any, batch: BatchedInputs) -> int:
    first = jax.tree.map(lambda array: array[0], batch.batched_leaves)
    types = jax.eval_shape(
        lambda x: solve(**batch.unflatten_inputs(batch.shared_leaves | x)), first
    )
    return compute_chunk_size(batch, _RESULT_COPY_COUNT * count_bytes(types))
