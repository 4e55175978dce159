"""Ctrl-C for a long solve on a CPU. Python cannot handle a signal while compiled code runs."""

import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

import jax
import numpy as np

from newtonjax.runtime.host import allocate_buffer, wrap_with_settings
from newtonjax.runtime.problem_instance import ProblemInstance

# The loop reads `flags[iteration % FLAG_COUNT]`. A compiler would move the read of a single flag,
# or of a few flags that fit in registers, out of the loop.
FLAG_COUNT = 256
_POLL_SECONDS = 0.1  # On some platforms, a signal does not end a wait without a timeout.
# Below this FLOP count per Newton step, even 3,000 steps end within about two seconds.
_MIN_INTERRUPTIBLE_FLOPS = 1e6
_MIN_CONSTRAINED_ENTRIES = 100  # With a smaller Jacobian, a constrained step is also that fast.


def may_run_long(instance: ProblemInstance) -> bool:
    problem, size = instance.problem, instance.layout.size
    flop_count = size * (problem.estimate_flop_count(size) + size**2)
    return (
        problem.is_adaptive
        or instance.row_count * size >= _MIN_CONSTRAINED_ENTRIES
        or flop_count >= _MIN_INTERRUPTIBLE_FLOPS
    )


def call_interruptibly[T](solve: Callable[[np.ndarray], T]) -> T:
    """Return `solve(flags)` from a worker thread. After Ctrl-C, set `flags` so that it ends."""
    flags, pool = allocate_buffer((FLAG_COUNT,), np.int32), ThreadPoolExecutor(1)
    flags[:] = 0
    run = wrap_with_settings(lambda flags: jax.block_until_ready(solve(flags)))
    try:
        future = pool.submit(contextvars.copy_context().run, run, flags)
        while not future.done():
            wait([future], _POLL_SECONDS)
        return future.result()
    finally:
        flags[:] = 1
        pool.shutdown(wait=False)
