"""Thread pools on the host, and aligned NumPy arrays that JAX can use without a copy."""

import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np

from newtonjax.util.environment import is_cpu_target_assumed

_BLOCK_BYTES = 2 << 20  # The bytes that one thread pool job copies, chosen to fit in the CPU cache.
# Limits the job queue. A long one triggers garbage collection, whose JAX callback discards Ctrl-C.
_QUEUED_JOBS_PER_THREAD = 8
_PAGE_BYTES = 4096
_MIN_ALIGNED_COPY_BYTES = 1 << 22  # Copying a smaller array is too fast to benefit from threads.

# The progress callback, called with the number of newly solved batch elements.
on_progress: ContextVar[Callable[[int], Any]] = ContextVar("on_progress", default=lambda _: None)


def count_usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def map_in_threads[T](fn: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
    """Map `fn` over `items` on every core. An interrupt cancels the items that have not started."""
    if (thread_count := min(count_usable_cores(), len(items))) < 2:
        return list(map(fn, items))
    with ThreadPoolExecutor(thread_count) as pool:
        queue_size = _QUEUED_JOBS_PER_THREAD * thread_count
        return list(pool.map(wrap_with_settings(fn), items, buffersize=queue_size))


def prefetch_items[T](load: Callable[[Any], T], items: Sequence[Any]) -> Iterator[T]:
    """Yield `load(item)` for each item, while another thread loads the next one."""
    with ThreadPoolExecutor(1) as pool:
        yield from pool.map(wrap_with_settings(load), items, buffersize=1)


def wrap_with_settings[T](fn: Callable[[Any], T]) -> Callable[[Any], T]:
    # These settings are thread-local.
    x64, device, errors = jax.config.jax_enable_x64, jax.config.jax_default_device, np.geterr()

    def call_with_settings(item: Any) -> T:
        with jax.enable_x64(x64), jax.default_device(device), np.errstate(**errors):
            return fn(item)

    return call_with_settings


def split_into_blocks(array: np.ndarray) -> list[slice]:
    step = math.ceil(_BLOCK_BYTES * len(array) / max(array.nbytes, 1))
    return [slice(start, start + step) for start in range(0, len(array), step)]


def allocate_buffer(shape: tuple[int, ...], dtype: Any = float) -> np.ndarray:
    """Return an uninitialized, page-aligned array, which JAX on a CPU uses without a copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + _PAGE_BYTES, np.uint8)
    return memory[-memory.ctypes.data % _PAGE_BYTES :][:size].view(dtype).reshape(shape)


def copy_aligned(array: np.ndarray, dtype: Any = None) -> np.ndarray:
    copy = allocate_buffer(array.shape, dtype or array.dtype)
    blocks = split_into_blocks(array)
    map_in_threads(lambda rows: np.copyto(copy[rows], array[rows], "unsafe"), blocks)
    return copy


def as_contiguous(value: Any, dtype: np.dtype) -> np.ndarray:
    """Return a C-contiguous, aligned NumPy array of `dtype`, without a copy if possible."""
    array = np.asarray(value)
    if array.dtype == dtype and array.flags.c_contiguous and array.flags.aligned:
        return array
    is_large = array.nbytes >= _MIN_ALIGNED_COPY_BYTES
    return copy_aligned(array, dtype) if is_large else array.astype(dtype, "C")


def align_host_array(leaf: Any) -> Any:
    """Copy a large NumPy `leaf` to aligned memory in threads, which is faster than JAX's copy."""
    if not isinstance(leaf, np.ndarray) or leaf.nbytes < _MIN_ALIGNED_COPY_BYTES:
        return leaf
    dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)
    is_aligned = leaf.ctypes.data % 64 == 0 and leaf.flags.c_contiguous and leaf.dtype == dtype
    return leaf if is_aligned or not is_cpu_target_assumed() else copy_aligned(leaf, dtype)
